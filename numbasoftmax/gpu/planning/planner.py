"""The rules that choose a strategy for a job on a card. `plan` is a pure function."""

import math
from collections.abc import Callable
from dataclasses import replace

from ...job import IMMEDIATE, INPUT, OUTPUT, RESULT, TALLY, VALUE
from . import chunked, select, shapes, sizes
from .access import (
    BLOCK_REGISTERS,
    BUSY_BLOCKS,
    HEAVY_STEPS,
    MAX_INTERLEAVED_ROWS,
    Demand,
    Placed,
    demand_of,
)
from .held import held, with_seams
from .plan import (
    HELD,
    KB,
    MAX_BLOCK,
    NO_OVERRIDES,
    PORTABLE_CLUSTER,
    SECTOR,
    VECTOR,
    WARP,
    Card,
    Overrides,
    Plan,
)

MAX_EXCHANGE_BYTES = 46 * KB  # of the 48 KB that a kernel's own shared arrays may take
MAX_SEGMENT_SUMS = 4  # in `strategies/segments.py`, where each is a whole tile of registers

# Staging costs a trip through shared memory and two barriers, which only a large job repays.
STAGED_ELEMENTS_PER_SM = 1 << 14  # of short rows; times the square of the elements in a vector
STAGED_ROWS_PER_SM = 1024  # of rows side by side
MIN_STAGED_NEIGHBOURS = 1024

MIN_INTERLEAVED_ELEMENTS = 1 << 21  # in a job. A smaller one ran a tenth slower interleaved
MIN_INTERLEAVED_VECTORS = 64  # in a set, for its table to be worth filling


def plan(placed: Placed, card: Card, overrides: Overrides = NO_OVERRIDES) -> Plan:
    """The strategy and the launch shape for a job."""
    if placed.job.get("offsets"):
        if _is_like_softmax(placed) and overrides.strategy != "streamed":
            chosen = shapes.segments(placed, card, overrides)
        else:
            chosen = shapes.ragged(placed, overrides)
    elif placed.job.having(TALLY):
        chosen = shapes.tallied(placed, card)
    elif hasattr(placed.operation, "compute"):
        chosen = shapes.pointwise(placed, overrides)
    else:
        chosen = _plan_for_rows(placed, card, overrides)
    is_block = chosen.block_size <= MAX_BLOCK and chosen.block_size % WARP == 0
    most = card.room_for(chosen.block_size, overrides.registers or chosen.registers)
    if not is_block or chosen.blocks > most:
        raise ValueError(
            f"{chosen.blocks} block(s) of {chosen.block_size} threads cannot be launched: a block "
            f"has 32 to 1024, and on this card up to {most} such block(s) can share a row"
        )
    if chosen.blocks > (1 if overrides.cooperative else card.cluster):
        chosen = replace(chosen, cooperative=True)
    return replace(chosen, registers=overrides.registers) if overrides.registers else chosen


# The rules for rows that are reduced


def has_given_shape(demand: Demand) -> bool:
    """`forced` gave numbers, or the job is so brief that one kernel serves all widths."""
    return demand.overrides.sets_shape or bool(demand.overrides.width) or demand.any_width


def has_many_short_rows(demand: Demand) -> bool:
    """Such as rows of 10: their narrow loads would keep too few bytes in flight. They take 1.14 to
    1.25 times as long unstaged."""
    placed = demand.placed
    if placed.lies_across() or demand.pack > 1 or not placed.is_mostly_ends():
        return False
    is_narrow = demand.width == 1 or (demand.width == 2 and demand.vectors <= 5)
    per_sm = STAGED_ELEMENTS_PER_SM * demand.vector_elements**2
    return is_narrow and placed.elements > per_sm * demand.card.sms


def has_many_rows_off_the_grid(demand: Demand) -> bool:
    """Such as the channels of an odd-sized image: narrow stores would fill sectors by halves.
    Unstaged, they take up to 1.41 times as long in 16 bits, and 1.04 in float32."""
    placed, job = demand.placed, demand.placed.job
    if not (placed.lies_across() and placed.writes) or placed.pitch % SECTOR == 0:
        return False
    is_large = placed.neighbours >= MIN_STAGED_NEIGHBOURS and job.columns > WARP
    return is_large and job.rows > STAGED_ROWS_PER_SM * demand.card.sms


def reads_neighbours_once(demand: Demand) -> bool:
    """Such as a sum down axis 1 of (16, 4096, 4095), which takes 1.27 times as long in clusters."""
    return demand.streams_neighbours


def has_wide_sets(demand: Demand) -> bool:
    """Several rows side by side, which are split when no cluster holds them, and never parked."""
    return demand.across > 2


def reads_wide_rows_once(demand: Demand) -> bool:
    """One pass is all there is, so holding the row gains nothing and would need a cluster."""
    placed = demand.placed
    if placed.writes or not placed.has_one_round or demand.set_registers <= BLOCK_REGISTERS:
        return False
    return placed.is_heavy or demand.sets > BUSY_BLOCKS * demand.card.sms


def reads_wide_rows_twice(demand: Demand) -> bool:
    """Such as a sum over two softmaxes of a vocabulary. A cluster would fill its SMs' registers and
    leave memory idle, so it takes 1.15 times as long as reading the row again from L2."""
    placed = demand.placed
    if placed.writes or placed.rounds != 2 or placed.itemsize != 2 or not placed.formula:
        return False
    is_light = placed.formula.steps <= HEAVY_STEPS and not (placed.scans or placed.iterates)
    is_wide = demand.set_registers > BLOCK_REGISTERS * PORTABLE_CLUSTER
    return is_light and is_wide and demand.sets > BUSY_BLOCKS * demand.card.sms


def selects_in_wide_rows(demand: Demand) -> bool:
    """Most of such a row is needed only once, so holding it would gain little."""
    return demand.placed.selects and select.streams(demand)


def selects(demand: Demand) -> bool:
    return demand.placed.selects


def writes_rows(demand: Demand) -> bool:
    """The row is needed twice, so what registers cannot hold is worth keeping in shared memory.
    Rows of 524,288 in 16 bits take 1.18 times as long when they are split."""
    return demand.placed.writes


# The first rule that holds names the strategies to try. "held" is warp, block or cluster.
RULES: tuple[tuple[Callable[[Demand], bool], tuple[str, ...]], ...] = (
    (has_given_shape, ("held",)),
    (selects_in_wide_rows, ("streamed",)),
    (selects, ("held",)),
    (has_many_short_rows, ("staged", "held")),
    (has_many_rows_off_the_grid, ("staged", "held")),
    (reads_neighbours_once, ("streamed",)),
    (chunked.leaves_card_idle, ("split", "held")),
    (has_wide_sets, ("held",)),
    (reads_wide_rows_once, ("streamed",)),
    (reads_wide_rows_twice, ("streamed",)),
    (chunked.parks_in_one_block, ("parked", "held")),
    (writes_rows, ("held", "parked")),
)
SHAPES: dict[str, Callable[[Demand], Plan | None]] = {
    **dict.fromkeys(("held", *HELD), held),
    "interleaved": shapes.interleaved,
    "parked": chunked.parked,
    "split": chunked.split,
    "staged": shapes.staged,
    "streamed": chunked.streamed,
}


def has_few_long_neighbours(demand: Demand) -> bool:
    """Such as axis 1 of (64, 5000, 9), where a lane for each row would leave lanes idle. They take
    1.5 to 3.2 times as long when they are not interleaved."""
    placed, job = demand.placed, demand.placed.job
    if demand.pack > 1 and placed.neighbours == demand.pack * demand.across:  # no lane is idle
        capacity = BLOCK_REGISTERS * demand.card.usual_blocks
        if placed.writes and demand.across <= 2:
            capacity *= 4  # it can be parked
        if demand.set_registers <= capacity:
            return False
    if placed.neighbours > MAX_INTERLEAVED_ROWS or placed.elements < MIN_INTERLEAVED_ELEMENTS:
        return False
    return placed.neighbours * job.columns * placed.itemsize >= MIN_INTERLEAVED_VECTORS * VECTOR


def _strategies(demand: Demand) -> list[str]:
    """Those to try, in order. The last one serves any row."""
    strategies = []
    if demand.overrides.leaves_plan_free and has_few_long_neighbours(demand):
        strategies.append("interleaved")
    strategies += next((named for holds, named in RULES if holds(demand)), ("held",))
    if not demand.placed.job.invariant:  # a row's parts depend on the number of rows
        strategies.append("split")
    return [*strategies, "streamed"]


def _plan_for_rows(placed: Placed, card: Card, overrides: Overrides) -> Plan:
    demand = demand_of(placed, card, overrides)
    for strategy in [overrides.strategy] if overrides.strategy else _strategies(demand):
        if not (chosen := SHAPES[strategy](demand)):
            continue
        chosen = select.suited(demand, with_seams(placed, chosen))
        room = card.room_for(chosen.block_size, chosen.registers)
        if chosen.blocks > room and not overrides.sets_shape:
            if chosen.strategy != "streamed":  # which serves with any number
                continue
            chosen = replace(chosen, blocks=room)
        if sizes.exchange_bytes(placed, chosen) <= MAX_EXCHANGE_BYTES or chosen.across == 1:
            return chosen
        # Too many states would meet in shared memory, so take narrower sets. An interleaved set
        # cannot shrink, and gives way to the next strategy.
        if not chosen.interleaved_rows:
            narrower = overrides._replace(across=demand.across // 2, pack=1)
            return _plan_for_rows(placed, card, narrower)
    # The forced strategy could not serve. A parked row's shape suits a streamed one too.
    instead = "streamed" if overrides.strategy == "parked" and overrides.sets_shape else None
    return _plan_for_rows(placed, card, overrides._replace(strategy=instead))


# The rule for packed sequences


def _is_like_softmax(placed: Placed) -> bool:
    """Whether `segments` can run it: one round, one row out, and nothing that is one a sequence.
    `ragged` takes 2.7 to 8 times as long."""
    job, formula = placed.job, placed.formula
    per_sequence = any(o.dtype not in IMMEDIATE for o in job.having(VALUE, RESULT))
    if per_sequence or job.get("mask") or job.having(INPUT) != placed.fetched:
        return False
    if not formula:
        return True
    first, *later = formula.rounds
    if later or len(first.maxes) > 1 or len(first.sums) > MAX_SEGMENT_SUMS:
        return False
    if len(job.having(OUTPUT)) != 1 or formula.uses("pick", "is_column"):
        return False
    if formula.uses("column", "exists", "converted", "scan") or formula.graph.integers:
        return False
    # The kernel pads with one value, which must add nothing to any reduction.
    padding = -math.inf if first.maxes else 0.0
    pads_alike = {formula.fills[o.name] for o in placed.fetched} == {padding}
    return pads_alike and all(map(formula.is_neutral, (*first.maxes, *first.sums)))
