"""Each strategy's launch shape: threads per row, cluster size, rows per block, vectors per thread.

A function that is named for a strategy returns None where that strategy cannot serve.
"""

import math
from dataclasses import replace
from typing import Any

from ...job import ITEMSIZE, rounds_of
from . import select
from .access import (
    BLOCK_REGISTERS,
    BUSY_BLOCKS,
    FLOAT64_REGISTERS,
    FULL_TILE,
    MIN_PEELED_VECTORS,
    ROOMY_TILE,
    TILE,
    Demand,
    Placed,
    can_interleave,
    can_park,
    can_stage,
    has_partial_sectors,
    vector_width,
)
from .plan import (
    HELD,
    KB,
    MAX_BLOCK,
    MB,
    VECTOR,
    WARP,
    Card,
    Overrides,
    Plan,
    ceil_div,
    coarse,
    power_of_two,
    round_up,
)

SMALL_BLOCK = 128  # threads, where a block takes several rows
BLOCK = 256  # threads, where a row needs a block or more
LARGE_BLOCK = 512  # threads, where that saves a cluster
BUSY_THREADS = 256  # on each SM. With fewer, rows are spread over more threads than they need
BYTES_IN_FLIGHT = 64  # that a thread loads at once from a row that it does not hold

# Limits on a thread's registers. An SM has 65,536, so each lets so many blocks of 256 share one.
REGISTERS_FOR_FOUR_BLOCKS = 64
REGISTERS_FOR_THREE_BLOCKS = 80
REGISTERS_FOR_TWO_BLOCKS = 128
NO_LIMIT = 0


def _plan(demand: Demand, strategy: str, reason: str, threads: int, vectors: int) -> Plan:
    return Plan(
        strategy,
        reason,
        threads,
        vectors,
        demand.width,
        across=demand.across,
        pack=demand.pack,
        any_width=demand.any_width,
    )


def _chunk_vectors(demand: Demand, tile: int) -> int:
    """The vectors that a thread loads at once, where it goes along a row chunk by chunk."""
    in_flight = max(BYTES_IN_FLIGHT // demand.vector_bytes, 1)
    return demand.overrides.vectors or min(demand.vectors_in(tile), in_flight)


# Held: a warp, a block or a cluster keeps the row in registers

MAX_FORCED_TILE = 4 * FULL_TILE  # more registers than a thread can have
MIN_BLOCKS_TO_TRIM = 16  # on each SM. With fewer, the card is not short of room for blocks


def held(demand: Demand) -> Plan | None:
    """The "warp", "block" or "cluster" strategy, whichever the row's size calls for."""
    overrides = demand.overrides
    threads, cluster = _as_overridden(demand, *_threads_and_cluster(demand))
    vectors = overrides.vectors or coarse(ceil_div(demand.vectors, threads * cluster))
    tile = vectors * demand.vector_registers
    largest = _largest_tile_in_cluster(demand) if cluster > 1 else FULL_TILE
    if tile > largest and vectors > 1 and not overrides.sets_shape:
        return None

    is_crowded = demand.sets * cluster > MIN_BLOCKS_TO_TRIM * demand.card.sms
    trims = is_crowded and not overrides.blocks
    if trims and threads == BLOCK and cluster > 1 and not overrides.sets_shape:
        cluster, vectors = _least_padded(demand, cluster, vectors)
        tile = vectors * demand.vector_registers
    if trims and _has_room_for_another_vector(demand, threads, tile):
        vectors, tile = vectors + 1, ROOMY_TILE  # so fewer blocks, with as many on each SM
    if vectors * threads * cluster < demand.vectors or tile > MAX_FORCED_TILE:
        raise ValueError(
            f"{cluster} block(s) of {threads} threads with {vectors} vectors each cannot hold a "
            f"row of {demand.vectors} vectors in registers"
        )
    registers = _register_limit(demand, threads, cluster, tile)
    if trims:
        cluster = _trimmed(cluster, needed=ceil_div(demand.vectors, threads * vectors))

    if cluster > 1:
        reason = "the row needs the registers of several blocks"
        plan = _plan(demand, "cluster", reason, threads, vectors)
        return replace(plan, blocks=cluster, registers=registers)
    # Blocks can only be started so fast, so where a thread has little to load they are larger.
    block_size = BLOCK if vectors * demand.vector_bytes < VECTOR else SMALL_BLOCK
    rows_per_block = max((overrides.block_size or block_size) // (threads * demand.across), 1)
    strategy = "block" if threads > demand.lanes else "warp"
    plan = _plan(demand, strategy, f"a {strategy} can hold the row", threads, vectors)
    return replace(plan, rows_per_block=rows_per_block, registers=registers)


def _threads_per_row(demand: Demand) -> int:
    """Over all of the row's blocks. It starts from a `TILE` for each thread."""
    threads = demand.threads_for(TILE)
    one_vector_each = power_of_two(demand.vectors)
    if _gains_by_full_tiles(demand, threads):
        threads //= 2
    if demand.across == 1:
        to_hold_row = power_of_two(ceil_div(demand.vectors, demand.vectors_in(FULL_TILE)))
        threads = max(min(threads, one_vector_each), to_hold_row, _threads_to_coalesce(demand))
    to_fill_card = power_of_two(
        ceil_div(BUSY_THREADS * demand.card.sms, demand.sets * demand.across)
    )
    return max(threads, min(to_fill_card, one_vector_each))


def _gains_by_full_tiles(demand: Demand, threads: int) -> bool:
    """Whether half as many threads per row do better, each with twice the tile."""
    placed = demand.placed
    if demand.across > 1:  # each thread merges the states of all the row's warps
        return threads * demand.across > SMALL_BLOCK and (threads > 4 or placed.itemsize == 2)
    # A 16-bit element fills half of its register, so it takes a full tile to keep memory busy.
    if placed.itemsize != 2 or placed.is_heavy:
        return False
    most_with_small_tiles = 2 * WARP
    if placed.draws:  # dropout turns to full tiles sooner, and on causal rows sooner still
        most_with_small_tiles = WARP // 2 if placed.limited else WARP
    return threads > most_with_small_tiles and _fits_three_blocks(demand)


def _fits_three_blocks(demand: Demand) -> bool:
    """Whether a kernel with a full tile would stay within its limit on registers, by estimate."""
    placed = demand.placed
    vectors = coarse(ceil_div(demand.vectors, demand.threads_for(FULL_TILE)))
    registers = vectors * demand.vector_registers + 4  # the tile, and addresses
    registers += 4 * placed.operation.sums
    if placed.peeled(demand.width):
        registers += 4  # the row's ends
    shifts = any(placed.access(o, demand.width, 1) == "shifted" for o in placed.fetched)
    if placed.masked or (shifts and not placed.job.invariant):
        registers += 16  # further loads in flight
    return registers <= REGISTERS_FOR_THREE_BLOCKS


def _threads_to_coalesce(demand: Demand) -> int:
    """The fewest threads per row with which a warp still makes good use of each cache line."""
    itemsize = demand.placed.itemsize
    one_line = 8  # threads whose whole vectors make 128 bytes
    if demand.width * demand.pack * itemsize < VECTOR:
        loads, size = 4, 28  # bytes: L1 makes up for narrow loads up to this much a thread
        threads = max(ceil_div(demand.vectors, loads), ceil_div(demand.set_bytes, size))
        return min(power_of_two(threads), one_line)
    lines = 2 if itemsize == 4 and demand.vectors >= WARP else 1
    return min(power_of_two(demand.vectors), lines * one_line)


def _threads_and_cluster(demand: Demand) -> tuple[int, int]:
    """Share a row's threads out: how many in each block, and the cluster size."""
    card, strategy, lanes = demand.card, demand.overrides.strategy, demand.lanes
    total = _threads_per_row(demand)
    in_block, in_large_block = BLOCK // WARP * lanes, LARGE_BLOCK // WARP * lanes
    if strategy == "warp":
        return min(total, lanes), 1
    if strategy == "block":
        return max(min(total, in_large_block), 2 * lanes), 1
    # Meeting in global memory costs more than in a cluster, and more than a crowded block does.
    in_one_block = BLOCK_REGISTERS if card.cluster > 1 else 2 * BLOCK_REGISTERS
    if demand.set_registers <= in_one_block and strategy != "cluster":
        return min(total, in_large_block), 1
    # A 16-bit row that the largest cluster of usual blocks cannot hold does better parked.
    capacity = card.usual_blocks * BLOCK * _largest_tile_in_cluster(demand)
    needs_large_blocks = demand.placed.itemsize > 2 and demand.set_registers > capacity
    threads = max(min(total // 2, in_large_block if needs_large_blocks else in_block), lanes)
    return threads, max(min(total // threads, card.usual_blocks), 2)


def _as_overridden(demand: Demand, threads: int, cluster: int) -> tuple[int, int]:
    """The threads and the cluster size that go with what `forced` sets."""
    overrides = demand.overrides
    if overrides.vectors:
        total = power_of_two(ceil_div(demand.vectors, overrides.vectors))
        most = overrides.threads or max(threads, BLOCK // WARP * demand.lanes)
        cluster = overrides.blocks or max(min(total // most, demand.card.usual_blocks), 1)
        threads = power_of_two(ceil_div(total, power_of_two(cluster)))
    elif overrides.threads:
        cluster = demand.threads_for(FULL_TILE * overrides.threads)
    elif overrides.blocks:
        threads = max(threads * cluster // power_of_two(overrides.blocks), demand.lanes)
    return overrides.threads or threads, overrides.blocks or cluster


def _largest_tile_in_cluster(demand: Demand) -> int:
    placed = demand.placed
    if placed.itemsize == 8 and demand.width > 1:
        return TILE  # past 8 values of float64, parking does better
    if placed.itemsize == 2 and placed.is_heavy and not placed.writes:
        return FULL_TILE + TILE // 2  # the alternative would read the row again in each round
    return FULL_TILE


def _has_room_for_another_vector(demand: Demand, threads: int, tile: int) -> bool:
    """Whether it is a plain float64 kernel, whose limit on registers leaves room for more data."""
    placed = demand.placed
    is_plain = placed.tiles == 1 and not placed.is_heavy and not demand.overrides.sets_shape
    in_float64_vectors = placed.itemsize == 8 and demand.width > 1
    return is_plain and in_float64_vectors and threads == LARGE_BLOCK and tile == TILE


def _least_padded(demand: Demand, cluster: int, vectors: int) -> tuple[int, int]:
    """The cluster size and the vectors for 16-bit rows whose blocks take long to meet. They need
    large tiles with few spare places: a sum over two softmaxes takes 1.38 times as long without."""
    placed, card = demand.placed, demand.card
    if placed.itemsize == 2 and not (placed.has_one_round or placed.writes or placed.draws):
        tiles = FULL_TILE + TILE // 2, FULL_TILE
    elif placed.itemsize == 2 and card.cluster == 1 and vectors * demand.vector_registers > TILE:
        tiles = ROOMY_TILE + 8, ROOMY_TILE  # cooperating takes a dozen registers
    else:
        return cluster, vectors
    shapes = [(ceil_div(demand.vectors, BLOCK * v), v) for v in map(demand.vectors_in, tiles)]
    fitting = [shape for shape in shapes if 1 < shape[0] <= card.usual_blocks]
    return min(fitting, key=math.prod, default=(cluster, vectors))


def _trimmed(cluster: int, needed: int) -> int:
    """A cluster may have any size. But each size is another kernel, so it must save an eighth."""
    return needed if 2 < needed <= cluster * 7 // 8 else cluster


def _register_limit(demand: Demand, threads: int, cluster: int, tile: int) -> int:
    """A limit, where the compiler would take a few registers too many for one more block."""
    placed = demand.placed
    writes_16_bits_in_one_round = placed.itemsize == 2 and placed.writes and placed.has_one_round
    is_large_tile = TILE < tile <= FULL_TILE

    # A heavy kernel needs 1,024 threads on an SM to hide its barriers, even if a few values spill.
    if placed.is_heavy and threads in (BLOCK, LARGE_BLOCK) and tile <= TILE and placed.itemsize < 8:
        if placed.rounds > 2 and not placed.writes and threads == BLOCK:
            return REGISTERS_FOR_THREE_BLOCKS  # the sampler's many rounds would spill too many
        return REGISTERS_FOR_FOUR_BLOCKS
    if placed.is_heavy and threads == BLOCK and tile <= ROOMY_TILE and writes_16_bits_in_one_round:
        return REGISTERS_FOR_FOUR_BLOCKS
    # Causal dropout has two paths, for short rows and long ones, which would take 168.
    if writes_16_bits_in_one_round and placed.draws and placed.limited and placed.tiles == 1:
        return REGISTERS_FOR_TWO_BLOCKS if is_large_tile else NO_LIMIT
    if placed.is_heavy and threads == BLOCK and tile > FULL_TILE:
        return REGISTERS_FOR_TWO_BLOCKS

    # The rest are for one input in vectors, with no option that needs registers of its own.
    if demand.width == 1 or placed.tiles > 1 or placed.masked or placed.draws:
        return NO_LIMIT
    if placed.itemsize == 2 and threads <= BLOCK and is_large_tile:
        # With a limit an aligned full tile spills, and two blocks of it keep memory busy.
        two_suffice = tile == FULL_TILE and cluster <= 4 and not placed.peeled(demand.width)
        return NO_LIMIT if two_suffice else REGISTERS_FOR_THREE_BLOCKS
    if placed.itemsize == 8 and threads == LARGE_BLOCK and tile <= ROOMY_TILE:
        return REGISTERS_FOR_FOUR_BLOCKS  # two large blocks on an SM, and not one
    return NO_LIMIT


def with_seams(placed: Placed, plan: Plan) -> Plan:
    """Add the large blocks and the barrier that `has_partial_sectors` describes, if they help."""
    if placed.itemsize == 2 and placed.is_heavy:
        return plan  # it has no instructions to spare
    if plan.strategy not in HELD or not has_partial_sectors(placed):
        return plan
    set_threads, tile = plan.threads * plan.across, plan.vectors * plan.pack * placed.tiles
    if plan.blocks == 1 and set_threads <= SMALL_BLOCK and tile <= FULL_TILE:
        plan = replace(plan, rows_per_block=LARGE_BLOCK // set_threads)
    return replace(plan, seams=plan.rows_per_block > 1)


# Parked: the row waits in shared memory

MAX_PARKED_BYTES = 96 * KB  # in each of two blocks on an SM. More would leave little to L1
MIN_STATE_ROOM = 48  # bytes left for each partial state beside a parked row
MIN_BYTES_FOR_A_BLOCK = 8 * KB  # that are parked. One warp takes fewer


def _parked_bytes(card: Card, blocks: int) -> int:
    """What each block can park, if so many are to take turns on an SM."""
    return 2 * min(MAX_PARKED_BYTES, card.shared // 2 - KB) // blocks


def _parked_warps(card: Card, share: int) -> int:
    """The more bytes a block parks, the fewer blocks share an SM, so the more warps each needs."""
    if share > _parked_bytes(card, 1):
        return 32
    if share > _parked_bytes(card, 3):
        return 16
    return 8 if share > MIN_BYTES_FOR_A_BLOCK else 1


def parks_in_one_block(demand: Demand) -> bool:
    """Whether one block can park a row whose several rounds would each cross a cluster. Layer norm
    on 16,384 columns takes 1.36 times as long in a cluster."""
    placed = demand.placed
    if placed.has_one_round or not placed.writes or hasattr(placed.operation, "next_iterate"):
        return False
    fits = demand.set_bytes <= _parked_bytes(demand.card, 3)
    return fits and demand.set_registers > BLOCK_REGISTERS


def _parked_blocks(demand: Demand) -> int:
    """Of a row. One that is too much for a cluster goes to as many blocks as can cooperate."""
    card = demand.card
    if parks_in_one_block(demand):
        return 1
    if leaves_card_idle(demand):
        return demand.most_blocks
    if demand.set_bytes > 2 * _parked_bytes(card, 3) * card.usual_blocks:
        return min(coarse(ceil_div(demand.set_bytes, _parked_bytes(card, 3))), demand.most_blocks)
    wanted = power_of_two(ceil_div(demand.set_bytes, _parked_bytes(card, 4)))
    return min(max(wanted, 2), card.usual_blocks)


def parked(demand: Demand) -> Plan | None:
    """What finds no room is read again, mostly from L2."""
    placed, card, overrides = demand.placed, demand.card, demand.overrides
    if not card.architecture.has_async_copies:
        return None
    cluster = overrides.blocks or _parked_blocks(demand)
    share = demand.set_bytes // cluster
    is_alone = demand.sets == 1 and cluster > card.usual_blocks  # on its SM, so it needs more warps
    warps = _parked_warps(card, 2 * share if is_alone else share)
    used_warps = min(warps, BLOCK // WARP) if demand.across > 2 else warps
    threads = overrides.threads or used_warps * demand.lanes
    # A block of 32 warps has its SM to itself, and so twice the room.
    allowance = card.shared if overrides.steps else _parked_bytes(card, 1 if warps == 32 else 2)
    in_a_third = max(allowance // (3 * threads * demand.across * demand.vector_bytes), 1)
    vectors = overrides.vectors or min(_chunk_vectors(demand, TILE), in_a_third)
    reason = "shared memory holds more of the row than registers do"
    plan = replace(_plan(demand, "parked", reason, threads, vectors), blocks=cluster)

    room = min(card.shared - _room_for_states(demand, plan), allowance)
    chunks = ceil_div(demand.vectors, threads * vectors * cluster)
    fitting = room // (plan.block_size * vectors * demand.vector_bytes)
    kept = min(overrides.steps or chunks, chunks, fitting)
    if kept < 1:
        return None
    if can_park(placed, demand.width, demand.pack):
        return replace(plan, parked_chunks=kept)
    # With nothing parked, a batch-invariant row still has its sums in the same order.
    return replace(plan, parked_chunks=0) if placed.job.invariant else None


def _room_for_states(demand: Demand, plan: Plan) -> int:
    """Bytes of shared memory that a parked row must leave free."""
    placed = demand.placed
    each = max(plan.pack * MIN_STATE_ROOM, state_bytes(placed, plan))
    last_round = (plan.threads // demand.lanes + plan.blocks + 1) * plan.across * each
    return last_round if placed.has_one_round else last_round + exchange_bytes(placed, plan)


# Streamed: the threads run along the row, and keep none of it

MIN_CHUNKS = 8  # for a thread that shares its row with others, to repay their meeting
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

    reason = "the row need not be kept, so its threads stream through it"
    if reads_again:
        reason = "nothing on the chip holds the row, so each round reads it again"
    return replace(_plan(demand, "streamed", reason, threads, vectors), blocks=cluster)


def _streamed_neighbours(demand: Demand, vectors: int) -> Plan:
    """A block takes several sets, so that it reads the sectors between them only once."""
    overrides = demand.overrides
    wanted = max(demand.vectors // (MIN_CHUNKS * vectors), 1)
    threads = overrides.threads or min(power_of_two(wanted + 1) // 2, BLOCK // WARP)
    is_small = vectors * demand.vector_registers < TILE and not demand.placed.is_heavy
    block_size = overrides.block_size or min(4 * WARP * threads, MAX_BLOCK if is_small else BLOCK)
    reason = "the rows need not be kept, so each warp streams through whole cache lines of them"
    plan = _plan(demand, "streamed", reason, threads, vectors)
    return replace(plan, rows_per_block=max(block_size // plan.block_size, 1))


# Split: blocks reduce parts of the row, and meet in global memory

MUCH_WORK = 96 * KB  # for one block: it takes longer than meeting in global memory does
MAX_SLACK = 2 * MB  # bytes: enough that a row's state is ready when its second read starts
ALL_FIRST_READS = 1 << 40  # a slack with which no second read starts before the first ones end
SHORT_SET = 4096  # vectors, which make enough parts only if blocks and tiles are small
MAX_LONG_PART = 16  # chunks
MERGED_BY_A_THREAD = 16  # parts' states, that the last block still merges soon


def _slack(card: Card) -> int:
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
        tile = FULL_TILE if placed.itemsize == 2 and side_by_side else TILE
        warps, vectors = BLOCK // WARP, demand.vectors_in(tile)
    threads, vectors = overrides.threads or warps * demand.lanes, overrides.vectors or vectors

    # Enough parts to fill the card, and otherwise few enough that one block soon merges them.
    chunks = ceil_div(demand.vectors, threads * vectors)
    to_fill_card = (BUSY_BLOCKS // 2 if side_by_side else BUSY_BLOCKS) * card.sms
    merged = MERGED_BY_A_THREAD * threads * (4 if side_by_side else 1)
    parts = max(to_fill_card // demand.sets, merged)
    part_chunks, slack = ceil_div(chunks, parts), _slack(card)
    if side_by_side or not placed.writes:  # L2 cannot help, so long parts share the cost of meeting
        in_one_wave = chunks * demand.sets // (to_fill_card + 1) + (1 if side_by_side else 0)
        # In many waves, short parts keep neighbours in step, and so share their sectors in L2.
        longest = 4 if side_by_side and in_one_wave > MAX_LONG_PART // 2 else MAX_LONG_PART
        part_chunks = max(part_chunks, min(in_one_wave, chunks, longest))
        slack = ALL_FIRST_READS

    reason = "no block or cluster holds the row"
    if leaves_card_idle(demand):
        reason = "so few rows fill the card only when they are split"
    plan = _plan(demand, "split", reason, threads, vectors)
    return replace(plan, part_chunks=overrides.steps or part_chunks, slack=overrides.slack or slack)


# Staged: many rows go through shared memory together

STAGED_VECTORS = 4  # that a thread copies, of rows that lie end to end
MIN_STAGED_ROWS = 8  # in a block, so that each block's stretch starts at a whole vector
STAGED_BLOCKS = 16  # on each SM, before a block takes more rows than it has threads for
MIN_LINE_BYTES = 256  # of each column of those rows


def staged(demand: Demand) -> Plan | None:
    if not can_stage(demand.placed):
        return None
    return _staged_across(demand) if demand.placed.lies_across() else _staged_end_to_end(demand)


def _staged_end_to_end(demand: Demand) -> Plan | None:
    job, overrides = demand.placed.job, demand.overrides
    block_size = overrides.block_size or SMALL_BLOCK
    capacity = block_size * STAGED_VECTORS * demand.placed.widest() // job.columns  # rows
    threads = overrides.threads or power_of_two(ceil_div(block_size, max(capacity, 1)))
    rows_per_block = block_size // threads
    if threads > WARP or not MIN_STAGED_ROWS <= rows_per_block <= capacity:
        return None
    to_fill_card = ceil_div(job.rows, max(STAGED_BLOCKS * demand.card.sms * rows_per_block, 1))
    passes = min(overrides.steps or to_fill_card, capacity // rows_per_block)
    reason = "rows this short hold few whole vectors, so many go through shared memory at once"
    vectors = coarse(ceil_div(job.columns, threads))
    return Plan("staged", reason, threads, vectors, rows_per_block=rows_per_block, passes=passes)


def _staged_across(demand: Demand) -> Plan | None:
    placed, overrides = demand.placed, demand.overrides
    columns, itemsize, inputs = placed.job.columns, placed.itemsize, len(placed.fetched)
    block_size = overrides.block_size or BLOCK
    per_thread = max(TILE // (placed.tiles * (FLOAT64_REGISTERS if itemsize == 8 else 1)), 1)
    threads = power_of_two(ceil_div(columns, per_thread))
    if threads == 8 and itemsize == 4:
        threads = 16  # as measured on odd images
    threads = overrides.threads or threads
    if threads > WARP:
        return None

    room = _parked_bytes(demand.card, 4)
    fitting = power_of_two(room // (columns * inputs * itemsize) + 1) // 2  # rounded down
    rows = power_of_two(overrides.steps or fitting)
    rows = min(max(rows, block_size // threads, MIN_LINE_BYTES // itemsize), block_size)
    plan = Plan(
        "staged",
        "the columns lie off the grid of sectors, so they go through shared memory in vectors",
        threads,
        coarse(ceil_div(columns, threads)),
        across=WARP // threads,
        rows_per_block=block_size // WARP,
        passes=rows * threads // block_size,
    )
    fits = inputs * stage_bytes(placed, plan) <= 2 * room
    return plan if fits and rows * itemsize >= MIN_LINE_BYTES else None


# Interleaved: a few rows that take turns in memory are read as one stretch


def interleaved(demand: Demand) -> Plan | None:
    placed, card, overrides = demand.placed, demand.card, demand.overrides
    if not can_interleave(placed):
        return None
    rows, width = placed.neighbours, VECTOR // placed.itemsize
    across, sets = power_of_two(rows), placed.job.rows // rows
    set_vectors = rows * placed.job.columns // width
    vector_registers = width * placed.element_registers
    most_vectors = max((TILE if placed.is_heavy else 2 * ROOMY_TILE) // vector_registers, 1)

    def share(threads: int, pieces: int) -> int:
        """The set's vectors for each of the threads that load, over so many pieces."""
        return ceil_div(set_vectors, threads // rows * rows * pieces)

    threads = max(WARP, across * max(width, overrides.threads or 0))  # for a set, in one block
    to_fill_card = min(ceil_div(BUSY_THREADS * card.sms, sets), set_vectors)
    while threads < BLOCK and not overrides.threads:
        if share(threads, most_vectors) <= 1 and threads >= to_fill_card:
            break
        threads *= 2
    wanted = max(share(threads, most_vectors), min(to_fill_card // threads, card.cluster))
    cluster = overrides.blocks or wanted
    reason = "the rows take turns in memory, so whole vectors hold some of each"
    plan = Plan(
        "interleaved", reason, threads // across, 1, width, across=across, interleaved_rows=rows
    )

    vectors = share(threads, cluster)
    if cluster <= card.cluster and vectors <= most_vectors and not overrides.steps:  # it is held
        plan = replace(plan, vectors=vectors, blocks=cluster)
        if cluster == 1:
            block_size = overrides.block_size or SMALL_BLOCK
            plan = replace(plan, rows_per_block=max(block_size // threads, 1))
        if placed.is_heavy or placed.tiles > 1:
            return plan
        is_small = vectors * vector_registers <= TILE + TILE // 2
        limit = REGISTERS_FOR_THREE_BLOCKS if is_small else REGISTERS_FOR_TWO_BLOCKS
        return replace(plan, registers=limit)

    # It is split. Short parts let L2 serve the second read; where it cannot, long ones meet less.
    vectors = overrides.vectors or max(TILE // vector_registers, 1)
    outgrows_l2 = set_vectors * VECTOR > 4 * _slack(card)
    part_chunks = 8 if outgrows_l2 else max(4 // placed.itemsize, 1)
    to_fill_card = ceil_div(share(threads, vectors) * sets, max(2 * BUSY_BLOCKS * card.sms, 1))
    part_chunks = overrides.steps or min(part_chunks, to_fill_card)
    return replace(
        plan, vectors=vectors, part_chunks=part_chunks, slack=overrides.slack or _slack(card)
    )


# Pointwise: nothing is reduced

MANY_VECTORS = 1 << 20  # in a row, so that larger tiles still leave the card full of threads


def pointwise(placed: Placed, overrides: Overrides) -> Plan:
    width, block_size = vector_width(placed, overrides), overrides.block_size or BLOCK
    row_vectors = max(placed.job.columns // width, 1)
    if placed.draws and placed.peeled(width) and row_vectors > MANY_VECTORS:
        vectors = 4  # every thread tests for the row's ends, and dropout has no time to spare
    elif width > 1:
        vectors = 1
    else:  # it takes several single elements to keep as many bytes in flight
        vectors = 8 if row_vectors > 2 * WARP else 2
    vectors = overrides.vectors or vectors
    threads = overrides.threads or min(power_of_two(ceil_div(row_vectors, vectors)), block_size)
    reason = "nothing is reduced, so any thread can take any element"
    rows_per_block = max(block_size // threads, 1)
    return Plan("pointwise", reason, threads, vectors, width, rows_per_block=rows_per_block)


# Segments and ragged: packed sequences, whose heads are the job's rows

SEGMENT_RUN, MAX_SEGMENT_RUN = 16, 32  # consecutive elements that a thread takes
MAX_SEGMENT_HEADS = 16  # in a block, which keeps the states under a twentieth of the input
CROWDED_STRETCHES = 32  # on each SM, past which a warp mends several borders
LONGEST_SEQUENCE = 8192  # that a few lanes take. A whole block takes a longer one


def segments(placed: Placed, card: Card, overrides: Overrides) -> Plan:
    job = placed.job
    across = min(power_of_two(job.rows), MAX_SEGMENT_HEADS)
    is_aligned = across == 1 and all(o.row == (1,) and not placed.phase(o) for o in placed.streamed)
    width = placed.widest() if is_aligned else 1
    threads = (overrides.block_size or max(SMALL_BLOCK, WARP // 2 * across)) // across
    vectors = overrides.vectors or SEGMENT_RUN // width
    if vectors * width > MAX_SEGMENT_RUN:
        most = MAX_SEGMENT_RUN // width
        raise ValueError(f"vectors is {vectors}, but must be at most {most} for sequences")
    borders = 1
    if across == 1 and job.columns > CROWDED_STRETCHES * card.sms * threads * vectors * width:
        borders = 4 if job.columns < WARP * job.sequences else 2  # short sequences need few lanes
    borders = min(power_of_two(overrides.steps or borders), WARP // across)
    reason = "blocks share out elements, not sequences"
    return Plan("segments", reason, threads, vectors, width, across=across, borders=borders)


def ragged(placed: Placed, overrides: Overrides) -> Plan:
    """The shape suits a sequence of the mean length, with from a quarter of a warp to a whole."""
    job = placed.job
    mean_length, across = job.columns // max(job.sequences, 1), min(power_of_two(job.rows), 8)
    in_vectors = across == 1 and mean_length >= 2 * MIN_PEELED_VECTORS * placed.widest()
    width = placed.widest() if in_vectors else 1
    most_vectors = BYTES_IN_FLIGHT // VECTOR
    vectors = overrides.vectors or max(min(TILE // (width * placed.tiles), most_vectors), 1)
    one_chunk_each = power_of_two(ceil_div(mean_length, vectors * width))
    threads = min(max(one_chunk_each, WARP // 4), WARP // across)
    return Plan(
        "ragged",
        "a few lanes stream through each sequence, and a block through each long one",
        threads,
        vectors,
        width,
        across=across,
        rows_per_block=SMALL_BLOCK // (threads * across),
        longest=overrides.steps or LONGEST_SEQUENCE,
    )


# Tallied: persistent groups of threads take row after row, and keep sums of the columns

RESIDENT_THREADS = 512  # that stay on each SM, with 128 registers each
MIN_GROUP_ROWS = 8  # with fewer, the groups' sums would be a large array themselves
TALLIED_EXCHANGE_BYTES = 8 * KB  # of shared memory, left free beside the sums


def tallied_groups(card: Card, rows: int, columns: int, outputs: int, compute: str) -> int:
    """How many groups fill the card, or 0 if this strategy cannot sum so many `outputs`.

    RMS norm's gradient takes 1.39 times as long without.
    """
    threads = _tallied_threads(columns, compute)
    groups = max(card.sms * RESIDENT_THREADS, SMALL_BLOCK, threads) // threads
    sums_bytes = outputs * RESIDENT_THREADS * _tallied_tile(columns, compute) * ITEMSIZE[compute]
    fits = threads <= RESIDENT_THREADS and sums_bytes + TALLIED_EXCHANGE_BYTES <= card.shared
    return groups if fits and rows >= MIN_GROUP_ROWS * groups else 0


def tallied(placed: Placed) -> Plan:
    job, width = placed.job, placed.widest()
    # A thread must have the same columns in every row, so no row may have peeled ends or margins.
    while placed.peeled(width) or any(
        placed.access(o, width, 1) == "shifted" and placed.by_words(o, width) for o in job.operands
    ):
        width //= 2
    threads = _tallied_threads(job.columns, job.compute)
    return Plan(
        "tallied",
        "each group of threads takes many rows, and adds up what they share",
        threads,
        ceil_div(job.columns, threads * width),
        width,
        rows_per_block=max(SMALL_BLOCK // threads, 1),
        passes=ceil_div(job.rows, job.teams),
        registers=REGISTERS_FOR_TWO_BLOCKS,
    )


def _tallied_tile(columns: int, compute: str) -> int:
    """The most columns that a thread takes: 16 fit its registers, and 32 spill a few."""
    if compute == "float64":
        return 8
    return 16 if columns <= 16 * RESIDENT_THREADS else 32


def _tallied_threads(columns: int, compute: str) -> int:
    return max(power_of_two(ceil_div(columns, _tallied_tile(columns, compute))), 4)


# The shared memory that a shape takes. `this_round` is an operation's class for one round.


def state_bytes(placed: Placed, plan: Plan, this_round: Any = None) -> int:
    """Of one stored partial state, by default the last round's."""
    this_round = this_round or placed.operation
    numbers: int = getattr(this_round, "sums", 0) + max(getattr(this_round, "maxes", 0), 1)
    return numbers * plan.pack * ITEMSIZE[placed.job.compute]


def warp_states_bytes(placed: Placed, plan: Plan, this_round: Any) -> int:
    """Where the warps of a block meet: a state for each row of each warp."""
    return plan.block_size // plan.lanes * state_bytes(placed, plan, this_round)


def mailbox_bytes(placed: Placed, plan: Plan, this_round: Any) -> int:
    """Where the blocks of a cluster meet: a barrier, and a state for each row of each block."""
    return 16 + plan.blocks * plan.across * state_bytes(placed, plan, this_round)


def mailbox_room(placed: Placed, plan: Plan, this_round: Any) -> int:
    """A round that repeats takes turns between two mailboxes."""
    count = 2 if hasattr(this_round, "next_iterate") else 1
    return count * round_up(mailbox_bytes(placed, plan, this_round), 8)


def table_bytes(placed: Placed, plan: Plan) -> int:
    """Where interleaved rows' states are sorted: those of each fragment, and then of each row."""
    if not plan.interleaved_rows:
        return 0
    entries = plan.loaders * (plan.width + 1) + plan.interleaved_rows + plan.width
    return plan.rows_per_block * entries * state_bytes(placed, plan)


def exchange_bytes(placed: Placed, plan: Plan) -> int:
    """All of those, over all rounds."""
    total = table_bytes(placed, plan) + select.shared_bytes(placed, plan)
    for this_round in rounds_of(placed.operation):
        if plan.threads * plan.across > WARP:
            total += warp_states_bytes(placed, plan, this_round)
        if plan.blocks > 1:
            total += mailbox_room(placed, plan, this_round)
    return total


def line_bytes(placed: Placed, plan: Plan) -> int:
    """Of one column of the rows that a block stages side by side."""
    return plan.passes * plan.rows_per_block * plan.across * placed.itemsize


def stage_pitch(placed: Placed, plan: Plan) -> int:
    """Bytes between staged lines. Each lies on the 16-byte grid as it does in memory, and the
    lines that a warp reads at once start in different banks."""
    gap = round_up(plan.across * placed.itemsize, VECTOR) if plan.threads > 1 else 0
    return line_bytes(placed, plan) + gap + placed.pitch % VECTOR


def stage_bytes(placed: Placed, plan: Plan) -> int:
    """For the staged lines of one operand."""
    return round_up(placed.job.columns * stage_pitch(placed, plan), VECTOR) + VECTOR
