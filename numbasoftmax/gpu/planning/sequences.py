"""The strategy and the launch shape for packed sequences."""

import math

from ...job import IMMEDIATE, INPUT, OUTPUT, RESULT, VALUE
from .access import Placed
from .demand import TILE
from .plan import Card, Overrides, Plan, ceil_div, power_of_two

LONGEST = 8192  # sequence that a team takes; a block takes a longer one
MOST_SUMS = 4  # in `segments.py`, where each is a whole tile of registers


def for_sequences(placed: Placed, card: Card, overrides: Overrides) -> Plan:
    shares_elements = _fits_segments(placed) and overrides.strategy != "streamed"
    return _segments(placed, card, overrides) if shares_elements else _ragged(placed, overrides)


def _fits_segments(placed: Placed) -> bool:
    """Whether it is like a softmax: one round, one row out, and nothing that is one a sequence."""
    job, operation = placed.job, placed.job.operation
    per_sequence = any(o.dtype not in IMMEDIATE for o in job.having(VALUE, RESULT))
    if per_sequence or job.get("mask") or job.having(INPUT) != placed.fetched:
        return False
    if isinstance(operation, str):
        return True
    now, *later = operation.rounds
    fills = {operation.fills[o.name] for o in placed.fetched}
    plain = all(map(operation.is_neutral, (*now.peaks, *now.sums))) and not operation.uses(
        "pick", "is_column"
    )
    small = len(now.peaks) < 2 and len(now.sums) <= MOST_SUMS and len(job.having(OUTPUT)) == 1
    return plain and small and not later and fills == {-math.inf if now.peaks else 0.0}


def _ragged(placed: Placed, overrides: Overrides) -> Plan:
    job = placed.job
    mean, across = job.columns // max(job.sequences, 1), min(power_of_two(job.rows), 8)
    width = placed.widest() if across == 1 and mean >= 16 * placed.widest() else 1
    vectors = overrides.vectors or max(min(TILE // (width * placed.tiles), 4), 1)
    threads = min(max(power_of_two(ceil_div(mean, vectors * width)), 8), 32 // across)
    groups, longest = 128 // (threads * across), overrides.steps or LONGEST
    reason = "a team streams through each sequence, and a block through each long one"
    return Plan(
        "ragged", reason, threads, vectors, width, across=across, groups=groups, longest=longest
    )


def _segments(placed: Placed, card: Card, overrides: Overrides) -> Plan:
    """Sixteen heads or fewer to a block keep the summaries under a twentieth of the input."""
    width, across = placed.widest(), min(power_of_two(placed.job.rows), 16)
    if across > 1 or any(o.row != (1,) or placed.phase(o) for o in placed.streamed):
        width = 1
    threads = (overrides.block_size or max(128, 16 * across)) // across
    vectors = overrides.vectors or 16 // width
    if vectors * width > 32:
        raise ValueError(f"vectors is {vectors}, but must be at most {32 // width} for sequences")
    reason = "blocks share out elements, not sequences"
    short = placed.job.columns < 32 * placed.job.sequences
    crowded = across == 1 and placed.job.columns > 32 * card.sms * threads * vectors * width
    borders = power_of_two(overrides.steps or ((4 if short else 2) if crowded else 1))  # to a warp
    steps = min(borders, 32 // across)
    return Plan("segments", reason, threads, vectors, width, across=across, borders=steps)
