"""From a job and a card to a strategy and a launch shape. `plan` is a pure function.

The thresholds come from sweeps on an H100. They count registers and bytes, not columns, so one
table serves every type, operation and axis.
"""

from dataclasses import replace

from ..operations import operation_of
from .access import Placed
from .demand import BLOCK, FULL_TILE, TILE, Demand, demand_of, mostly_ends, width_of
from .plan import NO_WISH, STAGE_VECTORS, Card, Plan, Wish, ceil_div, power_of_two
from .teams import in_registers, rounded

PARKING = 96 * 1024  # bytes that a block parks, so that two take turns on a processor
LARGEST_SUMMARY = 48  # bytes
SLACK = 2 << 20  # enough that a split row's summary is ready when its second read starts


def plan(placed: Placed, card: Card, wish: Wish = NO_WISH) -> Plan:
    if placed.job.get("offsets"):
        chosen = _segments(placed, card, wish)
    elif hasattr(operation_of(placed.job), "compute"):
        chosen = _pointwise(placed, wish)
    else:
        chosen = _reducing(placed, card, wish)
    if chosen.block_size > 1024 or chosen.block_size % 32 or chosen.blocks > card.cluster:
        raise ValueError(
            f"{chosen.blocks} block(s) of {chosen.block_size} threads cannot be launched: a block "
            f"has 32 to 1024, and this card's clusters have up to {card.cluster} block(s)"
        )
    return replace(chosen, registers=wish.registers or chosen.registers)


def _reducing(placed: Placed, card: Card, wish: Wish) -> Plan:
    row = demand_of(placed, card, wish)
    attempts = {"staged": _staged, "parked": _parked, "split": _split}
    for strategy in [wish.strategy] if wish.strategy else _preferred(placed, row, card, wish):
        if chosen := attempts.get(strategy, in_registers)(placed, row, card, wish):
            return chosen
    return _reducing(placed, card, wish._replace(strategy=None))


def _preferred(placed: Placed, row: Demand, card: Card, wish: Wish) -> tuple[str, ...]:
    """The strategies to try, in order; "held" is warp, block or cluster. A split takes any row."""
    if wish.sets_shape or wish.width:
        return ("held", "split")
    if _repays_staging(placed, row, card):
        return ("staged", "held", "split")
    if _leaves_card_idle(row, card):
        return ("split",)
    if row.across > 2:
        return ("held", "split")
    if not row.writes and row.itemsize == 2 and row.held > BLOCK and row.sets > 4 * card.sms:
        return ("parked", "held", "split")  # one block streams each row, and keeps nothing
    return ("held", "parked", "split") if row.writes else ("held", "split")


def _repays_staging(placed: Placed, row: Demand, card: Card) -> bool:
    """Whether narrow loads would keep too few bytes in flight, for long enough to matter."""
    narrow = row.pack == 1 and (row.width == 1 or (row.width == 2 and row.vectors <= 5))
    many = placed.job.rows * placed.job.columns > 2**14 * row.values**2 * card.sms
    return mostly_ends(placed) and narrow and many


def _leaves_card_idle(row: Demand, card: Card) -> bool:
    """Whether a cluster to each row would give much work to few processors."""
    return row.sets * card.cluster < card.sms // 2 and row.read > card.cluster * PARKING


def _parked(placed: Placed, row: Demand, card: Card, wish: Wish) -> Plan | None:
    blocks = min(max(power_of_two(ceil_div(row.read, PARKING // 2)), 2), card.cluster)
    blocks = wish.blocks or (blocks if row.writes else 1)
    share = row.read // blocks if row.writes else min(row.read, PARKING // 2)
    # The more that a block parks, the fewer share a processor, so the more warps each needs.
    warps = 32 if share > 128 * 1024 else 16 if share > 64 * 1024 else 8 if share > 8192 else 1
    threads = wish.threads or (min(warps, 8) if row.across > 2 else warps) * row.warp
    vectors = wish.vectors or max(min(TILE // row.registers, 64 // row.size), 1)
    chunks = ceil_div(row.vectors, threads * vectors * blocks)
    summaries = (threads // row.warp + blocks + 1) * row.across * row.pack * LARGEST_SUMMARY
    room = min(card.shared - summaries, PARKING * (3 if wish.steps else max(warps // 16, 1)))
    steps = wish.steps or (chunks if row.writes else 1)
    steps = min(steps, chunks, room // (threads * row.across * vectors * row.size))
    overflows = row.writes and chunks > 1.5 * steps and wish.strategy != "parked"
    if steps < 1 or overflows or not placed.parks(row.width, row.pack):
        return None
    reason = "shared memory holds more of the row than registers do"
    if not row.writes:
        reason = "the row need not be kept, so one block streams through it"
    return row.plan("parked", reason, threads, vectors, blocks=blocks, steps=steps)


def _split(placed: Placed, row: Demand, card: Card, wish: Wish) -> Plan:
    small, side_by_side = row.vectors * row.across <= 4096, row.across > 2
    threads = wish.threads or (2 if small else 8) * row.warp
    tile = FULL_TILE if row.itemsize == 2 and side_by_side else TILE
    vectors = wish.vectors or (1 if small else max(tile // row.registers, 1))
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
    steps, slack = wish.steps or steps, wish.slack or slack
    return row.plan("split", reason, threads, vectors, steps=steps, slack=slack)


def _staged(placed: Placed, row: Demand, card: Card, wish: Wish) -> Plan | None:
    columns, block = placed.job.columns, wish.block_size or 128
    capacity = block * STAGE_VECTORS * placed.widest() // columns  # in rows
    threads = wish.threads or power_of_two(ceil_div(block, max(capacity, 1)))
    groups = block // threads
    # Eight rows or more, so that each block's stretch starts at a whole vector.
    if not placed.stageable() or threads > 32 or not 8 <= groups <= capacity:
        return None
    reason = "rows this short hold few whole vectors, so many go through shared memory at once"
    vectors = rounded(ceil_div(columns, threads))
    to_fill_card = ceil_div(placed.job.rows, 16 * groups * card.sms or 1)
    steps = min(wish.steps or to_fill_card, capacity // groups)
    return Plan("staged", reason, threads, vectors, groups=groups, steps=steps)


def _pointwise(placed: Placed, wish: Wish) -> Plan:
    width, block = width_of(placed, wish), wish.block_size or 256
    needed = max(placed.job.columns // width, 1)
    vectors = wish.vectors or (1 if width > 1 else 8 if needed > 64 else 2)
    threads = wish.threads or min(power_of_two(ceil_div(needed, vectors)), block)
    reason = "nothing is reduced, so any thread can take any element"
    return Plan("pointwise", reason, threads, vectors, width, groups=max(block // threads, 1))


def _segments(placed: Placed, card: Card, wish: Wish) -> Plan:
    """Sixteen heads or fewer to a block keep the summaries under a twentieth of the input."""
    width, across = placed.widest(), min(power_of_two(placed.job.rows), 16)
    if across > 1 or any(o.row != (1,) or placed.phase(o) for o in placed.streamed):
        width = 1
    threads = (wish.block_size or max(128, 16 * across)) // across
    vectors = wish.vectors or 16 // width
    if vectors * width > 32:
        raise ValueError(f"vectors is {vectors}, but must be at most {32 // width} for sequences")
    reason = "blocks share out elements, not sequences"
    short = placed.job.columns < 32 * placed.job.sequences
    crowded = across == 1 and placed.job.columns > 32 * card.sms * threads * vectors * width
    borders = power_of_two(wish.steps or ((4 if short else 2) if crowded else 1))  # to a warp
    steps = min(borders, 32 // across)
    return Plan("segments", reason, threads, vectors, width, across=across, steps=steps)
