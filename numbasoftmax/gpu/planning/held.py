"""The launch shape of rows that a warp, a block or a cluster keeps in registers."""

import math
from dataclasses import replace

from ...job import INPUT
from .access import (
    BLOCK_REGISTERS,
    FULL_TILE,
    ROOMY_TILE,
    TILE,
    Demand,
    Placed,
    has_partial_sectors,
)
from .chunked import slack_of
from .plan import (
    BLOCK,
    HELD,
    KB,
    LARGE_BLOCK,
    REGISTERS_FOR_FOUR_BLOCKS,
    REGISTERS_FOR_THREE_BLOCKS,
    REGISTERS_FOR_TWO_BLOCKS,
    SMALL_BLOCK,
    VECTOR,
    WARP,
    Plan,
    ceil_div,
    coarse,
    power_of_two,
)

BUSY_THREADS = 256  # on each SM. With fewer, rows are spread over more threads than they need
MIN_PREFETCHED_ROW = 32 * KB  # bytes
NO_LIMIT = 0  # on registers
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
    reshapes = trims and threads == BLOCK and not overrides.sets_shape
    if reshapes and cluster > 1:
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
        if reshapes and demand.placed.has_costly_scan and 2 * cluster <= demand.card.cluster:
            threads, cluster = threads // 2, 2 * cluster  # with fewer warps to combine in turn
        reason = "the row needs the registers of several blocks"
        plan = demand.plan("cluster", reason, threads, vectors)
        return replace(plan, blocks=cluster, registers=registers, rows_ahead=_rows_ahead(demand))
    # Blocks can only be started so fast, so where a thread has little to load they are larger.
    block_size = BLOCK if vectors * demand.vector_bytes < VECTOR else SMALL_BLOCK
    rows_per_block = max((overrides.block_size or block_size) // (threads * demand.across), 1)
    strategy = "block" if threads > demand.lanes else "warp"
    plan = demand.plan(strategy, f"a {strategy} can hold the row", threads, vectors)
    plan = replace(plan, rows_per_block=rows_per_block, registers=registers)
    return replace(plan, rows_ahead=_rows_ahead(demand))


def _rows_ahead(demand: Demand) -> int:
    """Few wide rows fit on an SM, so memory idles while they are computed. Each then asks for a row
    that starts a little later. The loss on a vocabulary takes 1.07 times as long without. Two
    inputs keep memory busy by themselves, and a short job only loses."""
    placed, row_bytes = demand.placed, demand.set_bytes
    if [each.row for each in placed.fetched] != [(1,)] or placed.limited or not placed.writes:
        return 0
    rows = (demand.overrides.slack or slack_of(demand.card)) // row_bytes
    return rows if row_bytes >= MIN_PREFETCHED_ROW and rows > 1 and demand.sets > 24 * rows else 0


def _threads_per_row(demand: Demand) -> int:
    """Over all of the row's blocks."""
    threads = demand.threads_for(_tile_to_aim_for(demand))
    one_vector_each = power_of_two(demand.vectors)
    if demand.across == 1:
        to_hold_row = power_of_two(ceil_div(demand.vectors, demand.vectors_in(FULL_TILE)))
        threads = max(min(threads, one_vector_each), to_hold_row, _threads_to_coalesce(demand))
    to_fill_card = power_of_two(
        ceil_div(BUSY_THREADS * demand.card.sms, demand.sets * demand.across)
    )
    return max(threads, min(to_fill_card, one_vector_each))


def _tile_to_aim_for(demand: Demand) -> int:
    """A `TILE` as a rule, and more where instructions bound the work."""
    placed, threads = demand.placed, demand.threads_for(TILE)
    if _gains_by_full_tiles(demand, threads):
        return FULL_TILE
    if placed.itemsize == 2 and _is_bound_by_meeting(demand):
        return ROOMY_TILE if placed.writes else FULL_TILE
    return TILE


def _is_bound_by_meeting(demand: Demand) -> bool:
    """Whether the instructions that each thread spends on meeting the others count, beside those
    for its exponentials. Such work takes 1.1 to 2 times as long with twice the threads."""
    placed = demand.placed
    if demand.width * placed.itemsize != VECTOR or demand.set_registers > BLOCK_REGISTERS:
        return False
    if demand.across > 1 or placed.selects or placed.has_costly_scan or placed.itemsize == 8:
        return False
    if not (placed.formula and placed.formula.uses("exp_shifted")):
        return False
    is_alone = len(placed.job.having(INPUT)) == 1 and not (placed.masked or placed.limited)
    return not placed.writes or (placed.itemsize == 2 and placed.has_one_round and is_alone)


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
    if placed.masked or _shifts(demand):
        registers += 16  # further loads in flight
    return registers <= REGISTERS_FOR_THREE_BLOCKS


def _shifts(demand: Demand) -> bool:
    """Whether an input is aligned unlike the others, as a gain is beside rows of odd width."""
    placed = demand.placed
    accesses = [placed.access(o, demand.width, 1) for o in placed.job.having(INPUT)]
    return "shifted" in accesses and not placed.job.invariant


def _threads_to_coalesce(demand: Demand) -> int:
    """The fewest threads per row with which a warp still makes good use of each cache line."""
    itemsize = demand.placed.itemsize
    one_line = 8  # threads whose whole vectors make 128 bytes
    if demand.width * demand.pack * itemsize < VECTOR:
        loads, size = 4, 28  # bytes: L1 makes up for narrow loads up to this much a thread
        threads = max(ceil_div(demand.vectors, loads), ceil_div(demand.set_bytes, size))
        return min(power_of_two(threads), one_line)
    if _is_bound_by_meeting(demand) and not demand.placed.writes:  # L1 serves up to four vectors
        return min(power_of_two(ceil_div(demand.vectors, 4)), 2 if itemsize == 2 else 4)
    if _is_bound_by_meeting(demand) and demand.vectors <= 12:  # stores must fill whole sectors
        return min(power_of_two(demand.vectors), 2 if demand.vectors <= 4 else 4)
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
    """The cluster size and the vectors for 16-bit rows, which instructions bound. They need tiles
    that just fill a limit on registers, with few spare places."""
    placed, card, tile = demand.placed, demand.card, vectors * demand.vector_registers
    if placed.itemsize != 2:
        return cluster, vectors

    def with_tile(tile: int) -> tuple[int, int]:
        return ceil_div(demand.vectors, BLOCK * demand.vectors_in(tile)), demand.vectors_in(tile)

    shapes = []
    if not (placed.has_one_round or placed.writes or placed.draws):  # its blocks take long to meet
        shapes = [with_tile(FULL_TILE + TILE // 2), with_tile(FULL_TILE)]
    elif card.cluster == 1 and tile > TILE:  # cooperating takes a dozen registers
        shapes = [with_tile(ROOMY_TILE + 8), with_tile(ROOMY_TILE)]
    elif _is_plain(demand) and not placed.is_heavy and TILE < tile < FULL_TILE:
        shapes = [with_tile(FULL_TILE if placed.has_moments else ROOMY_TILE), (cluster, vectors)]
    fitting = [shape for shape in shapes if 1 < shape[0] <= card.usual_blocks]
    return min(fitting, key=math.prod, default=(cluster, vectors))


def _is_plain(demand: Demand) -> bool:
    """Whether it has one input in vectors, and no option that needs registers of its own."""
    placed = demand.placed
    if len(placed.job.having(INPUT)) > 1 and _shifts(demand):  # `tiles` may not count a gain
        return False
    return not (demand.width == 1 or placed.tiles > 1 or placed.masked or placed.draws)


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

    if not _is_plain(demand):
        return NO_LIMIT
    if placed.itemsize == 2 and threads <= BLOCK and is_large_tile:
        if tile > ROOMY_TILE and not placed.has_one_round:
            return REGISTERS_FOR_TWO_BLOCKS  # a round's terms lie beside the tile
        if placed.has_moments and placed.writes and tile > ROOMY_TILE:
            return REGISTERS_FOR_TWO_BLOCKS  # with no limit, the entropy's gradient would take 170
        if not placed.has_moments and tile <= ROOMY_TILE and 1 < cluster <= demand.card.cluster:
            return REGISTERS_FOR_FOUR_BLOCKS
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
