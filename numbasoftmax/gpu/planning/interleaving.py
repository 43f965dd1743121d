"""When a few rows are read as one stretch, and in what shape: see `strategies/interleaved.py`."""

from dataclasses import replace

from ...job import IMMEDIATE, INPUT, OPTION, OUTPUT, RESULT, UNUSED, Operand
from .access import BY_ROW, Placed
from .demand import FULL_TILE, TILE, Demand
from .plan import SLACK, Card, Overrides, Plan, ceil_div, power_of_two
from .teams import BUSY, rounded

MOST_ROWS = 31
FEWEST_VECTORS = 96  # in a set, for its table to be worth filling
FEWEST_ELEMENTS = 1 << 21  # in a job, below which the two further barriers show


def as_one_stretch(placed: Placed) -> Placed:
    """The job as the kernel sees it, in which a step along a row is one element."""
    operands = (o if o.per_row else o._replace(row=(1,)) for o in placed.job.operands)
    return replace(placed, job=replace(placed.job, operands=tuple(operands)))


def repays_interleaving(placed: Placed) -> bool:
    job = placed.job
    if job.batch[-1] > MOST_ROWS or job.rows * job.columns < FEWEST_ELEMENTS:
        return False
    return job.batch[-1] * job.columns * placed.itemsize >= 16 * FEWEST_VECTORS


def _can_interleave(placed: Placed) -> bool:
    """Whether the rows differ in nothing but their elements, which lie alike in every operand."""
    job, rows = placed.job, placed.job.batch[-1]
    by_hand = isinstance(job.operation, str) or any(isinstance(e, type) for _, e in placed.edits)
    if by_hand or rows > MOST_ROWS or placed.limited or not placed.lies_across():
        return False
    if job.operation.uses("pick", *BY_ROW) or not placed.has_one_round:  # type: ignore[union-attr]
        return False
    flat, width = as_one_stretch(placed), 16 // placed.itemsize

    def fits(operand: Operand, seen: Operand) -> bool:
        if operand.role in (INPUT, OUTPUT) or operand.name in ("mask", "bias"):
            dense = (operand.batch[-1], operand.row) == (1, (rows,))
            return dense and flat.access(seen, width, 1) == "aligned"
        if operand.role == OPTION:
            return operand.name == "temperature" and not operand.batch[-1]
        return (
            operand.role in (RESULT, UNUSED) or operand.dtype in IMMEDIATE or not operand.batch[-1]
        )

    return rows * job.columns >= width and all(map(fits, job.operands, flat.job.operands))


def interleaved(placed: Placed, row: Demand, card: Card, overrides: Overrides) -> Plan | None:
    if not _can_interleave(placed):
        return None
    rows, width = placed.job.batch[-1], 16 // placed.itemsize
    across, sets = power_of_two(rows), placed.job.rows // rows
    registers = width * placed.tiles * (4 if placed.job.compute == "float64" else 1)
    most = max((TILE if row.heavy else FULL_TILE) // registers, 1)
    needed = rows * placed.job.columns // width

    def vectors_for(team: int, blocks: int) -> int:
        return rounded(ceil_div(needed, team // rows * rows * blocks))

    team, blocks = max(32, across * max(width, overrides.threads or 0)), 1
    while vectors_for(team, blocks) > most or (
        sets * team * blocks < BUSY * card.sms and team * blocks < needed
    ):
        if team < 256 and not overrides.threads:
            team *= 2
        elif blocks < card.cluster:
            blocks *= 2
        else:
            break
    blocks = overrides.blocks or blocks
    vectors, groups = vectors_for(team, blocks), max((overrides.block_size or 128) // team, 1)
    reason = "the rows take turns in memory, so whole vectors hold some of each"
    chosen = Plan("interleaved", reason, team // across, vectors, width, blocks, across, rows=rows)
    if vectors <= (overrides.vectors or most) and not overrides.steps:
        return replace(chosen, groups=groups if blocks == 1 else 1)
    vectors = overrides.vectors or max(most // 2, 1)
    chunks = ceil_div(needed, team // rows * rows * vectors)
    steps = overrides.steps or max(min(chunks * sets // (8 * card.sms), chunks, 4), 1)
    slack = overrides.slack or SLACK
    return replace(chosen, vectors=vectors, blocks=1, part_chunks=steps, slack=slack)
