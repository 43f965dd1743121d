"""When a few rows are read as one stretch, and in what shape: see `strategies/interleaved.py`."""

from dataclasses import replace

from ...job import IMMEDIATE, INPUT, OPTION, OUTPUT, RESULT, UNUSED, Operand
from .access import BY_ROW, Placed
from .demand import BLOCK, TILE, Demand
from .plan import SLACK, Card, Overrides, Plan, ceil_div, power_of_two
from .teams import BUSY, ROOMY_TILE

MOST_ROWS = 31
FEWEST_VECTORS = 64  # in a set, for its table to be worth filling
FEWEST_ELEMENTS = 1 << 21  # in a job, below which the two further barriers show


def as_one_stretch(placed: Placed) -> Placed:
    """The job as the kernel sees it, in which a step along a row is one element."""
    operands = (o if o.per_row else o._replace(row=(1,)) for o in placed.job.operands)
    return replace(placed, job=replace(placed.job, operands=tuple(operands)))


def repays_interleaving(placed: Placed, row: Demand, card: Card) -> bool:
    """Not where threads hold or park neighbouring rows in pairs, with none to spare."""
    job = placed.job
    room = BLOCK * card.cluster * (4 if row.writes and row.across <= 2 else 1)
    if row.pack > 1 and job.batch[-1] == row.pack * row.across and row.held <= room:
        return False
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
        shared = operand.dtype in IMMEDIATE or not operand.batch[-1]
        return shared or operand.role in (RESULT, UNUSED)

    return rows * job.columns >= width and all(map(fits, job.operands, flat.job.operands))


def interleaved(placed: Placed, row: Demand, card: Card, overrides: Overrides) -> Plan | None:
    if not _can_interleave(placed):
        return None
    rows, width = placed.job.batch[-1], 16 // placed.itemsize
    across, sets = power_of_two(rows), placed.job.rows // rows
    registers = width * placed.tiles * (4 if placed.job.compute == "float64" else 1)
    most = max((TILE if row.heavy else 2 * ROOMY_TILE) // registers, 1)
    needed = rows * placed.job.columns // width

    def chunks_of(team: int, vectors: int) -> int:
        return ceil_div(needed, team // rows * rows * vectors)

    team = max(32, across * max(width, overrides.threads or 0))
    busy = min(ceil_div(BUSY * card.sms, sets), needed)  # threads to a set, that fill the card
    while team < 256 and not overrides.threads and (chunks_of(team, most) > 1 or team < busy):
        team *= 2
    blocks = overrides.blocks or max(chunks_of(team, most), min(busy // team, card.cluster))
    blocks = power_of_two(blocks) if placed.edits else blocks  # see `teams._fewest_blocks`
    reason = "the rows take turns in memory, so whole vectors hold some of each"
    chosen = Plan("interleaved", reason, team // across, 1, width, across=across, rows=rows)
    vectors = chunks_of(team, blocks)
    if blocks <= card.cluster and vectors <= most and not overrides.steps:
        groups = max((overrides.block_size or 128) // team, 1) if blocks == 1 else 1
        cap = 0 if row.heavy or placed.tiles > 1 else 80 if vectors * registers <= 48 else 128
        return replace(chosen, vectors=vectors, blocks=blocks, groups=groups, registers=cap)
    vectors = overrides.vectors or max(TILE // registers, 1)
    # Short parts let L2 serve the second read. Where it cannot, long ones meet less often.
    steps = 8 if needed * 16 > 4 * SLACK else 4 // placed.itemsize or 1
    steps = min(steps, ceil_div(chunks_of(team, vectors) * sets, 8 * card.sms or 1))
    slack = overrides.slack or SLACK
    return replace(chosen, vectors=vectors, part_chunks=overrides.steps or steps, slack=slack)
