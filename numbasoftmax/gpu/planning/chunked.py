"""The launch shapes of rows that threads take a chunk at a time: parked, streamed and split.

A function that is named for a strategy returns None where that strategy cannot serve.
"""

from dataclasses import replace

from . import select, sizes
from .access import BLOCK_REGISTERS, BUSY_BLOCKS, FULL_TILE, TILE, Demand, can_park
from .plan import (
    BLOCK,
    KB,
    MAX_BLOCK,
    MB,
    REGISTERS_FOR_THREE_BLOCKS,
    SMALL_BLOCK,
    WARP,
    Card,
    Plan,
    ceil_div,
    coarse,
    power_of_two,
)

BYTES_IN_FLIGHT = 64  # that a thread loads at once from a row that it does not hold


def _chunk_vectors(demand: Demand, tile: int) -> int:
    """The vectors that a thread loads at once, where it goes along a row chunk by chunk."""
    in_flight = max(BYTES_IN_FLIGHT // demand.vector_bytes, 1)
    return demand.overrides.vectors or min(demand.vectors_in(tile), in_flight)


# Parked: the row waits in shared memory

MAX_PARKED_BYTES = 96 * KB  # in each of two blocks on an SM. More would leave little to L1
MIN_STATE_ROOM = 48  # bytes left for each partial state beside a parked row
MAX_OVERFLOW = 1.5  # a row's size over what is parked of it. The rest is read again from L2
MIN_BYTES_FOR_A_BLOCK = 8 * KB  # that are parked. One warp takes fewer


def parked_bytes(card: Card, blocks: int) -> int:
    """What each block can park, if so many are to take turns on an SM."""
    return 2 * min(MAX_PARKED_BYTES, card.shared // 2 - KB) // blocks


def _parked_warps(card: Card, share: int) -> int:
    """The more bytes a block parks, the fewer blocks share an SM, so the more warps each needs."""
    if share > 2 * parked_bytes(card, 3):
        return 32
    if share > parked_bytes(card, 3):
        return 16
    return 8 if share > MIN_BYTES_FOR_A_BLOCK else 1


def parks_in_one_block(demand: Demand) -> bool:
    """Whether one block can park a row whose several rounds would each cross a cluster. Layer norm
    on 16,384 columns takes 1.36 times as long in a cluster."""
    placed = demand.placed
    if placed.has_one_round or not placed.writes or placed.iterates:
        return False
    fits = demand.set_bytes <= parked_bytes(demand.card, 3)
    return fits and demand.set_registers > BLOCK_REGISTERS


def _parked_blocks(demand: Demand) -> int:
    """Of a row. Where a cluster's would each fill an SM, more and smaller ones cooperate,
    unless the rows are so few that the card has an SM for each block."""
    card = demand.card
    if parks_in_one_block(demand):
        return 1
    has_an_sm_each = demand.sets * card.cluster <= card.sms and card.cluster > 1
    room = parked_bytes(card, 1) if has_an_sm_each else 2 * parked_bytes(card, 3)
    if demand.set_bytes > room * card.usual_blocks:
        return min(coarse(ceil_div(demand.set_bytes, parked_bytes(card, 3))), demand.most_blocks)
    wanted = power_of_two(ceil_div(demand.set_bytes, parked_bytes(card, 4)))
    return min(max(wanted, 2), card.usual_blocks)


def parked(demand: Demand) -> Plan | None:
    placed, card, overrides = demand.placed, demand.card, demand.overrides
    if not card.architecture.has_async_copies:
        return None
    cluster = overrides.blocks or _parked_blocks(demand)
    warps = _parked_warps(card, demand.set_bytes // cluster)
    used_warps = min(warps, BLOCK // WARP) if demand.across > 2 else warps
    threads = overrides.threads or used_warps * demand.lanes
    # A block of 32 warps has its SM to itself, and so twice the room.
    allowance = card.shared if overrides.steps else parked_bytes(card, 1 if warps == 32 else 2)
    in_a_third = max(allowance // (3 * threads * demand.across * demand.vector_bytes), 1)
    vectors = overrides.vectors or min(_chunk_vectors(demand, TILE), in_a_third)
    reason = "shared memory holds more of the row than registers do"
    plan = replace(demand.plan("parked", reason, threads, vectors), blocks=cluster)

    room = min(card.shared - _room_for_states(demand, plan), allowance)
    chunks = ceil_div(demand.vectors, threads * vectors * cluster)
    fitting = room // (plan.block_size * vectors * demand.vector_bytes)
    kept = min(overrides.steps or chunks, chunks, fitting)
    if kept < 1 or (chunks > MAX_OVERFLOW * kept and overrides.strategy != "parked"):
        return None
    if can_park(placed, demand.width, demand.pack):
        return replace(plan, parked_chunks=kept)
    # With nothing parked, a batch-invariant row still has its sums in the same order.
    return replace(plan, parked_chunks=0) if placed.job.invariant else None


def _room_for_states(demand: Demand, plan: Plan) -> int:
    """Bytes of shared memory that a parked row must leave free."""
    placed = demand.placed
    each = max(plan.pack * MIN_STATE_ROOM, sizes.state_bytes(placed, plan))
    last_round = (plan.threads // demand.lanes + plan.blocks + 1) * plan.across * each
    return last_round if placed.has_one_round else last_round + sizes.exchange_bytes(placed, plan)


# Streamed: the threads run along the row, and keep none of it

MIN_CHUNKS = 8  # for a thread that shares its row with others, to repay their meeting
FEW_WAVES = 24  # small blocks on each SM: three waves of them
MAX_L2_SHARE = 96 * KB  # of a row, in a block. With more, other rows wait long for their turn


def _l2_share(card: Card) -> int:
    """The bytes that a block can count on finding in L2 again, beside all the other blocks'."""
    return min(MAX_L2_SHARE, card.l2 // max(BUSY_BLOCKS * card.sms, 1))


def streamed(demand: Demand) -> Plan:
    placed, card, overrides = demand.placed, demand.card, demand.overrides
    if placed.selects:
        return select.streamed(demand)
    vectors = _chunk_vectors(demand, TILE)
    if demand.streams_neighbours and not overrides.blocks:
        return _streamed_neighbours(demand, vectors)
    one_chunk_each = power_of_two(ceil_div(demand.vectors, vectors))  # threads
    usual = max(min(one_chunk_each, BLOCK // WARP * demand.lanes), demand.lanes)
    threads = overrides.threads or usual

    reads_again = placed.writes or not placed.has_one_round
    to_fill_card = power_of_two(ceil_div(BUSY_BLOCKS * card.sms, demand.sets))
    to_stay_in_l2 = power_of_two(ceil_div(demand.set_bytes, _l2_share(card))) if reads_again else 1
    wanted = max(to_fill_card, to_stay_in_l2)
    most = demand.most_blocks if leaves_card_idle(demand) else card.usual_blocks
    cluster = overrides.blocks or max(min(wanted, one_chunk_each // threads, most), 1)
    is_short_of_blocks = cluster == most and to_fill_card > 2 * cluster
    if is_short_of_blocks and one_chunk_each >= 8 * threads * cluster:
        threads = overrides.threads or 2 * threads  # so each block needs more loads in flight
    is_free = not (overrides.sets_shape or placed.job.invariant)
    if is_free and placed.itemsize == 2 and not reads_again and (threads, wanted) == (BLOCK, 1):
        # Instructions bound it, and small blocks spend fewer on meeting. Two of them share a row
        # where the last wave would leave the card idle for long.
        blocks = 2 if demand.sets < FEW_WAVES * card.sms else 1
        if blocks <= card.cluster:
            threads, cluster = SMALL_BLOCK, blocks

    reason = "the row need not be kept, so its threads stream through it"
    if reads_again:
        reason = "nothing on the chip holds the row, so each round reads it again"
    plan = replace(demand.plan("streamed", reason, threads, vectors), blocks=cluster)
    if not reads_again and placed.operation.sums > 4 and placed.itemsize == 2:
        # The compiler would take over 90. A label's rank then takes 1.2 times as long.
        return replace(plan, registers=REGISTERS_FOR_THREE_BLOCKS)
    return plan


def _streamed_neighbours(demand: Demand, vectors: int) -> Plan:
    """A block takes several sets, so that it reads the sectors between them only once."""
    overrides = demand.overrides
    wanted = max(demand.vectors // (MIN_CHUNKS * vectors), 1)
    threads = overrides.threads or min(power_of_two(wanted + 1) // 2, BLOCK // WARP)
    is_small = vectors * demand.vector_registers < TILE and not demand.placed.is_heavy
    block_size = overrides.block_size or min(4 * WARP * threads, MAX_BLOCK if is_small else BLOCK)
    reason = "the rows need not be kept, so each warp streams through whole cache lines of them"
    plan = demand.plan("streamed", reason, threads, vectors)
    return replace(plan, rows_per_block=max(block_size // plan.block_size, 1))


# Split: blocks reduce parts of the row, and meet in global memory

MUCH_WORK = 96 * KB  # for one block: it takes longer than meeting in global memory does
MAX_SLACK = 2 * MB  # bytes: enough that a row's state is ready when its second read starts
ALL_FIRST_READS = 1 << 40  # a slack with which no second read starts before the first ones end
SHORT_SET = 4096  # vectors, which make enough parts only if blocks and tiles are small
MAX_LONG_PART = 16  # chunks
MERGED_BY_A_THREAD = 16  # parts' states, that the last block still merges soon


def slack_of(card: Card) -> int:
    """L2 must keep it, beside a row and all that is being read and written."""
    return min(MAX_SLACK, card.l2 // 16)


def leaves_card_idle(demand: Demand) -> bool:
    """Whether a cluster for each row would give much work to under half of the SMs. One row of two
    million columns takes twice as long that way."""
    card = demand.card
    is_few = demand.sets * card.usual_blocks < card.sms // 2
    return is_few and demand.set_bytes > card.usual_blocks * MUCH_WORK


def split(demand: Demand) -> Plan | None:
    placed, card, overrides = demand.placed, demand.card, demand.overrides
    if not placed.has_one_round:
        return None
    side_by_side = demand.across > 2
    if demand.vectors * demand.across <= SHORT_SET:
        warps, vectors = 2, 1
    else:
        tile = FULL_TILE if placed.itemsize == 2 and demand.pack > 1 else TILE
        warps, vectors = BLOCK // WARP, demand.vectors_in(tile)
    threads, vectors = overrides.threads or warps * demand.lanes, overrides.vectors or vectors

    # Enough parts to fill the card, and otherwise few enough that one block soon merges them.
    chunks = ceil_div(demand.vectors, threads * vectors)
    to_fill_card = (BUSY_BLOCKS // 2 if side_by_side else BUSY_BLOCKS) * card.sms
    merged = MERGED_BY_A_THREAD * threads * (4 if side_by_side else 1)
    parts = max(to_fill_card // demand.sets, merged)
    part_chunks, slack = ceil_div(chunks, parts), slack_of(card)
    if side_by_side or not placed.writes:  # L2 cannot help, so long parts share the cost of meeting
        in_one_wave = chunks * demand.sets // (to_fill_card + 1) + (1 if side_by_side else 0)
        # In many waves, short parts keep neighbours in step, and so share their sectors in L2.
        # Sets that are packed by four are wide enough to do better in long ones.
        in_step = side_by_side and demand.pack < 4 and in_one_wave > MAX_LONG_PART // 2
        longest = 4 if in_step else MAX_LONG_PART
        part_chunks = max(part_chunks, min(in_one_wave, chunks, longest))
        slack = ALL_FIRST_READS
    elif chunks * demand.sets > 8 * to_fill_card:  # a variance takes 1.1 times as long with one
        part_chunks = max(part_chunks, 2)

    reason = "no block or cluster holds the row"
    if leaves_card_idle(demand):
        reason = "so few rows fill the card only when they are split"
    plan = demand.plan("split", reason, threads, vectors)
    return replace(plan, part_chunks=overrides.steps or part_chunks, slack=overrides.slack or slack)
