"""From a job and a card to a strategy and a launch shape. `plan` is a pure function.

The thresholds come from sweeps on an H100. They count registers and bytes, not columns, so one
table serves every type, operation and axis.
"""

from dataclasses import replace

from ...job import ITEMSIZE, TALLY
from .access import Placed
from .constants import exchange_bytes, slot_bytes
from .demand import BLOCK, FULL_TILE, TILE, Demand, demand_of, width_of
from .interleaving import interleaved, repays_interleaving
from .plan import NO_OVERRIDES, SLACK, Card, Overrides, Plan, ceil_div, power_of_two
from .seams import with_seams
from .sequences import for_sequences
from .staging import repays_staging, staged
from .tallies import for_tallies
from .teams import in_registers

PARKING = 96 * 1024  # bytes that a block parks, so that two take turns on an SM
ONE_LOT = 64 * 1024  # bytes of a row that each of three blocks on an SM can park whole
SUMMARY_ROOM = 48  # bytes left for each summary beside a parked row, at the least
FIXED_SHARED = 46 * 1024  # bytes that a kernel's own arrays may take
CEILING_ROOM = 32 * 1024  # of those, for the largest element of each chunk
STREAMED_FROM = 16384  # registers of data in a row that is not written


def plan(placed: Placed, card: Card, overrides: Overrides = NO_OVERRIDES) -> Plan:
    if placed.job.get("offsets"):
        chosen = for_sequences(placed, card, overrides)
    elif placed.job.having(TALLY):
        chosen = for_tallies(placed)
    elif hasattr(placed.operation, "compute"):
        chosen = _pointwise(placed, overrides)
    else:
        chosen = _reducing(placed, card, overrides)
    if chosen.block_size > 1024 or chosen.block_size % 32 or chosen.blocks > card.cluster:
        raise ValueError(
            f"{chosen.blocks} block(s) of {chosen.block_size} threads cannot be launched: a block "
            f"has 32 to 1024, and this card's clusters have up to {card.cluster} block(s)"
        )
    return replace(chosen, registers=overrides.registers or chosen.registers)


def _reducing(placed: Placed, card: Card, overrides: Overrides) -> Plan:
    row = demand_of(placed, card, overrides)
    attempts = {"staged": staged, "parked": _parked, "split": _split, "streamed": _streamed}
    attempts["interleaved"] = interleaved
    for strategy in (
        [overrides.strategy] if overrides.strategy else _preferred(placed, row, card, overrides)
    ):
        if chosen := attempts.get(strategy, in_registers)(placed, row, card, overrides):
            chosen = with_seams(placed, chosen, row.heavy)
            if exchange_bytes(placed, chosen) <= FIXED_SHARED or chosen.across == 1:
                return chosen
            if not chosen.rows:  # an interleaved table cannot shrink, so the next strategy is tried
                return _reducing(placed, card, overrides._replace(across=row.across // 2, pack=1))
    return _reducing(placed, card, overrides._replace(strategy=None))


def _preferred(placed: Placed, row: Demand, card: Card, overrides: Overrides) -> tuple[str, ...]:
    """The strategies to try, in order. "held" is warp, block or cluster."""
    usual = _usual(placed, row, card, overrides)
    interleaves = overrides.leaves_plan_free and repays_interleaving(placed, row, card)
    return ("interleaved", *usual) if interleaves else usual


def _usual(placed: Placed, row: Demand, card: Card, overrides: Overrides) -> tuple[str, ...]:
    unheld = ("streamed",) if placed.job.invariant else ("split", "streamed")
    if overrides.sets_shape or overrides.width:
        return ("held", *unheld)
    if row.any_width:
        return ("held", *unheld)
    if repays_staging(placed, row, card):
        return ("staged", "held", *unheld)
    if _leaves_card_idle(row, card):
        return ("split", "held", "streamed")
    if row.across > 2:
        return ("held", *unheld)
    if _needs_no_holding(placed, row, card) or (placed.sifts and row.held > BLOCK):
        return ("streamed",)
    if _saves_cluster_barriers(placed, row):
        return ("parked", "held", *unheld)
    return ("held", "parked", *unheld) if row.writes else ("held", *unheld)


def _needs_no_holding(placed: Placed, row: Demand, card: Card) -> bool:
    """Whether one pass over a wide row is all there is, and a block to each fills the card."""
    one_pass = placed.has_one_round and not row.writes
    return one_pass and row.held > STREAMED_FROM and (row.heavy or row.sets > 4 * card.sms)


def _saves_cluster_barriers(placed: Placed, row: Demand) -> bool:
    """Whether one block can park a row whose several rounds would each cross a cluster."""
    rounds = (
        row.writes and not placed.has_one_round and not hasattr(placed.operation, "next_iterate")
    )
    return rounds and row.held > BLOCK and row.read <= ONE_LOT


def _leaves_card_idle(row: Demand, card: Card) -> bool:
    """Whether a cluster to each row would give much work to few SMs."""
    return row.sets * card.cluster < card.sms // 2 and row.read > card.cluster * PARKING


def _parked(placed: Placed, row: Demand, card: Card, overrides: Overrides) -> Plan | None:
    blocks = min(max(power_of_two(ceil_div(row.read, PARKING // 2)), 2), card.cluster)
    blocks = overrides.blocks or (1 if _saves_cluster_barriers(placed, row) else blocks)
    share = row.read // blocks
    # The more that a block parks, the fewer share an SM, so the more warps each needs.
    warps = 32 if share > 128 * 1024 else 16 if share > 64 * 1024 else 8 if share > 8192 else 1
    threads = overrides.threads or (min(warps, 8) if row.across > 2 else warps) * row.warp
    vectors = overrides.vectors or max(min(TILE // row.registers, 64 // row.size), 1)
    chunks = ceil_div(row.vectors, threads * vectors * blocks)
    slot = max(row.pack * SUMMARY_ROOM, slot_bytes(placed, row.plan("", "", 1, 1)))
    summaries = (threads // row.warp + blocks + 1) * row.across * slot
    if not placed.has_one_round:
        summaries += exchange_bytes(placed, row.plan("", "", threads, 1, blocks=blocks))
    room = min(card.shared - summaries, PARKING * (3 if overrides.steps else max(warps // 16, 1)))
    steps = min(
        overrides.steps or chunks, chunks, room // (threads * row.across * vectors * row.size)
    )
    overflows = chunks > 1.5 * steps and overrides.strategy != "parked"
    parks = placed.parks(row.width, row.pack)
    if steps < 1 or overflows or not (parks or placed.job.invariant):
        return None
    steps *= parks  # with none parked, a batch-invariant row still has its sums in the same order
    reason = "shared memory holds more of the row than registers do"
    return row.plan("parked", reason, threads, vectors, blocks=blocks, parked_chunks=steps)


def _streamed(placed: Placed, row: Demand, card: Card, overrides: Overrides) -> Plan:
    tile = TILE // 2 if placed.sifts else TILE  # the smaller a chunk, the more often it is skipped
    vectors = overrides.vectors or max(min(tile // row.registers, 64 // row.size), 1)
    team = power_of_two(ceil_div(row.vectors, vectors))
    threads = overrides.threads or max(min(team, 8 * row.warp), row.warp)
    to_fill_card = power_of_two(ceil_div(4 * card.sms, row.sets))
    reads_again = row.writes or not placed.has_one_round
    to_stay_in_l2 = power_of_two(ceil_div(row.read, PARKING)) if reads_again else 1
    wanted = max(to_fill_card, to_stay_in_l2)
    blocks = overrides.blocks or max(min(wanted, team // threads, card.cluster), 1)
    if blocks == card.cluster and to_fill_card > 2 * blocks and team >= 8 * threads * blocks:
        threads = overrides.threads or 2 * threads  # so few blocks that each needs more in flight
    reason = "the row need not be kept, so its threads stream through it"
    if reads_again:
        reason = "nothing on the chip holds the row, so each round reads it again"
    chosen = row.plan("streamed", reason, threads, vectors, blocks=blocks)
    return _sifting(placed, chosen, card, overrides) if placed.sifts else chosen


def _sifting(placed: Placed, chosen: Plan, card: Card, overrides: Overrides) -> Plan:
    """A streamed plan with its ceilings, if there is room for them."""
    free = not (overrides.threads or overrides.blocks)
    if free and chosen.threads == 256 and 1 < chosen.blocks <= card.cluster // 2:
        chosen = replace(chosen, threads=128, blocks=2 * chosen.blocks)  # reaches twice the SMs
    chunk = chosen.width * chosen.vectors * chosen.threads * chosen.blocks
    ceilings = power_of_two(ceil_div(placed.job.columns, chunk))
    room = min(CEILING_ROOM // (chosen.block_size * ITEMSIZE[placed.job.compute]), 32)
    if chosen.pack > 1 or ceilings > room:
        return chosen
    reason = "after one read, each round visits only the chunks that hold its largest elements"
    return replace(chosen, reason=reason, ceilings=ceilings, registers=64 * (placed.itemsize < 8))


def _split(placed: Placed, row: Demand, card: Card, overrides: Overrides) -> Plan | None:
    if not placed.has_one_round:
        return None
    small, side_by_side = row.vectors * row.across <= 4096, row.across > 2
    threads = overrides.threads or (2 if small else 8) * row.warp
    tile = FULL_TILE if row.itemsize == 2 and side_by_side else TILE
    vectors = overrides.vectors or (1 if small else max(tile // row.registers, 1))
    chunks = ceil_div(row.vectors, threads * vectors)
    # Enough parts to fill the card, and otherwise few enough that one block soon merges them.
    enough = (2 if side_by_side else 4) * card.sms
    steps = ceil_div(chunks, max(enough // row.sets, 16 * threads))
    reason = "no block or cluster holds the row"
    if _leaves_card_idle(row, card):
        reason = "so few rows fill the card only when they are split"
    slack = SLACK
    if not row.writes or side_by_side:  # L2 cannot help, so long parts share the cost of meeting
        slack = 1 << 40
        share = chunks * row.sets // (enough + 1) + (1 if side_by_side else 0)
        steps = max(steps, min(share, chunks, 16))
    steps, slack = overrides.steps or steps, overrides.slack or slack
    return row.plan("split", reason, threads, vectors, part_chunks=steps, slack=slack)


def _pointwise(placed: Placed, overrides: Overrides) -> Plan:
    width, block = width_of(placed, overrides), overrides.block_size or 256
    needed = max(placed.job.columns // width, 1)
    vectors = 1 if width > 1 else 8 if needed > 64 else 2
    if placed.job.get("index") and placed.peeled(width) and needed > 1 << 20:
        vectors = 4  # every thread tests for the row's ends, and dropout has no time to spare
    vectors = overrides.vectors or vectors
    threads = overrides.threads or min(power_of_two(ceil_div(needed, vectors)), block)
    reason = "nothing is reduced, so any thread can take any element"
    return Plan("pointwise", reason, threads, vectors, width, groups=max(block // threads, 1))
