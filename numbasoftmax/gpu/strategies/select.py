"""Selection: find where a row's largest keys end, by histograms. The filters and top-k all use it.

It is a kind of round, in a row that is held or streamed. A *search* has a bracket of keys. Each of
its passes counts or weighs the keys into bins, and keeps the one bin in which the running sum from
the top reaches its goal. All sums are integers, so no order of threads or blocks can change them.

Most keys never enter a bin. The k-th largest of the threads' maxima is a *floor* under the k-th
largest key, and a streamed row is read again only in the chunks that reach it.

Blocks that share a row add their bins up in global memory. `select_top.py` lists what is found.
"""

import math
from typing import Any, NamedTuple

from ...graph.nodes import WIDEST
from ..cooperative import sync_row
from ..hooks import live_places
from ..instructions import (
    add_down,
    afresh,
    any_lane,
    arange,
    atomic_add,
    cluster_barrier,
    constant,
    exp2,
    floats_between,
    fold_any,
    fold_max,
    fold_sum,
    group_maxes,
    load_elements,
    load_vectors,
    mailbox,
    maximum,
    quarters,
    quick_log2,
    rounded,
    running_sums,
    scalar,
    shuffle_xor,
    span_bits,
    stepped_down,
    store_elements,
    store_vectors,
    where,
    word,
)
from ..reduce import row_reduce
from ..settings import (
    ACROSS,
    BIN_BITS,
    BINS_AT,
    CLUSTER_SIZE,
    COOPERATIVE,
    FLOAT,
    FLOOR_MAXES,
    GLOBAL_BINS_AT,
    IS_HELD,
    LANES,
    LOWEST,
    NAN_LEAST,
    OWN_BIN_VECTORS,
    OWN_BINS,
    ROWS_PER_BLOCK,
    SELECT_BLOCK_BYTES,
    SELECT_ROW_BYTES,
    SPARE_BITS,
    THREADS_PER_ROW,
    WARPS,
)
from ..temperature import LOG2E
from ..tile import block_index, chunks_in, columns, row_in_block, thread_in_row, thread_index, whole
from ..toolchain import cuda
from ..values import Format, Operand, Params, Row, Slice, Tile
from .streamed import (
    EVERY_CHUNK,
    chunk_of,
    chunks_reaching,
    next_chunk,
    reduce_chunk,
    stored_chunk_maxes,
)

SELECT_BOX = 1200  # the number of a mailbox that is no round's
# A row's notes in shared memory, by their byte. The warps' sums and then the bins follow.
FOUND, TURN, COUNTERS, WARP_SUMS = 0, 24, 32, 48
NOTES = WARP_SUMS // 8
# These say how to load and store.
COUNT = Operand(0, (), (), Format("uint32", space="generic"))
SUM = Operand(0, (), (), Format("int64", space="generic"))
BIN = Operand(0, (), (), Format("uint32", space="shared"))
FOUR_BINS = Operand(0, (), (4,), Format("uint32", width=4, access="aligned", space="generic"))

Source = Any  # of a held row, the thread's slice and its keys. Of a streamed one, its `Place`


class Keys(NamedTuple):
    """Some of a thread's keys."""

    values: Tile  # -inf where no element takes part
    columns: Tile
    live: Tile  # whether one does


class Bins(NamedTuple):
    """A bracket, cut into bins from the top down."""

    least: Tile  # the last bin reaches down to here
    low: Tile
    high: Tile
    offset: Tile  # with one added, the floats lie evenly. With 0, bins go by the keys' own bits
    shift: int  # a bin has `1 << shift` floats


class Law(NamedTuple):
    """A key's mass is the integer nearest to `unit * 2 ** ((key - peak) * slope)`."""

    peak: Tile
    slope: Tile
    unit: Tile


class Goal(NamedTuple):
    """What a search looks for: the highest key from which the sum up to the top is enough."""

    enough: int
    share: float  # if it is not negative, enough is this share of the first pass's sum
    most: int  # with a sum of up to this, the search need not go on to a single key
    spare_bits: int  # the last bits of every key are 0, as in a float32 that was 16 bits


# The filters


def filter_cut(
    params: Params, row: Row, source: Source, scale: Tile, top_k: Tile, top_p: Tile, peak: Tile
) -> Tile:
    """The highest float that top-k and then top-p drop, or -inf."""
    open_table(params)
    least = constant(-math.inf, FLOAT)
    takes_k = scalar(top_k <= WIDEST)
    if in_any(takes_k):
        k = max(int(scalar(where(takes_k, top_k, 2 * WIDEST))), 1)
        floor = floor_of(params, row, source, k, peak)
        goal = Goal(k, -1.0, k, SPARE_BITS)
        least = search(params, row, count_keys, source, (floor, floor, peak), goal)[0]

    takes_p = scalar(top_p < 1)
    if in_any(takes_p):
        slope, top_p = scale * LOG2E, where(takes_p, top_p, 0.0)
        peak = where(peak < math.inf, peak, -LOWEST)  # so that no mass in the bracket is NaN
        # Together, the keys below `low` weigh less than what top-p drops. That is only a hint.
        reach = quick_log2(constant(params.columns, FLOAT) / (1 - top_p))
        low = maximum(least, peak - reach / slope)
        # Rounding all masses one way moves their sum by 2e-6 of the peak's, and it fits 63 bits.
        law = Law(peak, slope, constant(min(params.columns << 18, 2**39 - 2**16), FLOAT))
        goal = Goal(1, float(scalar(top_p)), 0, SPARE_BITS)
        found = search(params, row, weigh_keys, (source, law), (least, low, peak), goal)[0]
        least = where(takes_p, found, least)
    return stepped_down(least, 1)


def floor_of(params: Params, row: Row, source: Source, k: int, peak: Tile) -> Tile:
    """A number that at least `k` keys reach, and not many more; or -inf."""
    if IS_HELD:
        maxes = group_maxes(whole(source[0], source[1]), FLOOR_MAXES)
    elif FLOOR_MAXES:
        maxes = stored_chunk_maxes(row)
    else:
        return constant(-math.inf, FLOAT)
    negated = maximum(fold_max(where(maxes > LOWEST, -maxes, LOWEST)), LOWEST)
    low = -row_reduce(row, (negated, ()))[0]
    goal = Goal(k, -1.0, k + k // 8 + 3, SPARE_BITS)
    return search(params, row, count_maxes, maxes, (low, low, peak), goal)[0]


# The search


def search(
    params: Params, row: Row, fill: Any, source: Any, bracket: tuple[Tile, Tile, Tile], goal: Goal
) -> tuple[Tile, Tile, int]:
    """The last bracket, and the sum from its low end up. That end is -inf if all is not enough.

    `fill(params, row, source, bins)` adds to the bins. A row that is done takes further passes with
    its neighbours, which only narrow its bracket.
    """
    (least, low, high), (enough, share, most, spare_bits) = bracket, goal
    # Most floats lie next to 0. So a bracket that reaches there is cut by value, in its first pass.
    size = maximum(-low, high)
    offset = where((low <= 0) & (size < 2.0**100), 4 * size, 0.0)
    above, reached, found, again = 0, 0, False, True
    while again:
        span = span_bits(add_down(low, offset), add_down(high, offset))
        bins = Bins(least, low, high, offset, max(span - BIN_BITS, 0))
        clear_bins()
        fill(params, row, source, bins)
        own = own_bins(params)
        before, total = sums_before(scalar(fold_sum(own)))
        if share >= 0:
            enough, share = max(int(total * share), 1), -1.0
        place, sum_above, reached = find_bin(own, above + before, enough)
        found = above + total >= enough
        if found:
            least, high = edges_of(bins, place)
            low, above = least, sum_above
        offset = constant(0.0, FLOAT)
        again = in_any(found and reached > most and span_bits(low, high) > spare_bits)
    return where(found, low, -math.inf), high, reached if found else 0


def bin_of(keys: Tile, bins: Bins) -> Tile:
    """The number of each key's bin, if it lies in the bracket."""
    top = add_down(bins.high, bins.offset)
    return floats_between(add_down(keys, bins.offset), top, bins.shift)


def edges_of(bins: Bins, place: int) -> tuple[Tile, Tile]:
    """The lowest and the highest float of a bin. Taking the offset away again is exact."""
    top = add_down(bins.high, bins.offset)
    low = stepped_down(top, ((place + 1) << bins.shift) - 1) - bins.offset
    past_high = stepped_down(top, (place << bins.shift) - 1) - bins.offset
    is_last = place == scalar(bin_of(bins.low, bins))
    return where(is_last, bins.least, low), where(place == 0, bins.high, stepped_down(past_high, 1))


def find_bin(own: Tile, before: int, enough: int) -> tuple[int, int, int]:
    """The bin in which the running sum becomes enough, and that sum without and with it."""
    sums, thread, note = running_sums(own) + before, thread_in_row(), row_table() + FOUND
    is_it = (sums >= enough) & (sums - own < enough)
    if fold_any(is_it):
        places = arange(OWN_BINS) + thread * OWN_BINS
        store_elements(SUM, note, True, fold_sum(where(is_it, places, 0)), 0)
        store_elements(SUM, note + 8, True, fold_sum(where(is_it, sums - own, 0)), 0)
        store_elements(SUM, note + 16, True, fold_sum(where(is_it, sums, 0)), 0)
    sync_block()
    return noted(note), noted(note + 8), noted(note + 16)


def sums_before(own: int) -> tuple[int, int]:
    """Of a number from each of the row's threads in this block: the sum before ours, and of all."""
    lane, before, total = thread_in_row() % LANES, 0, own
    for step in range(5):
        if 1 << step < LANES:
            other = shuffle_xor(total, ACROSS << step)
            before, total = before + (other if lane >> step & 1 else 0), total + other
    if WARPS > 1:
        warp, warps = thread_in_row() // LANES, arange(WARPS)
        store_elements(SUM, row_table() + WARP_SUMS + 8 * warp, lane == 0, total, 0)
        cuda.syncthreads()
        totals = load_elements(SUM, row_table() + WARP_SUMS + 8 * warps, True, 0)
        before += scalar(fold_sum(where(warps < warp, totals, 0)))
        total = scalar(fold_sum(totals))
    return before, total


# What fills the bins


def visit(params: Params, row: Row, source: Source, low: Tile, action: Any, carry: Any) -> Any:
    """`carry = action(part, carry)`, on all the thread's keys that may reach `low`."""
    if IS_HELD:
        slice, keys = afresh(source[0], whole(source[0], source[1]))  # to spare the registers
        return visit_tile(params, slice, keys, action, carry)
    wanted = chunks_reaching(row, low) if FLOOR_MAXES else EVERY_CHUNK
    chunk, chunks = next_chunk(wanted, 0), chunks_in(row)
    while chunk < chunks:
        slice = chunk_of(params, row, source, chunk)
        keys = whole(slice, reduce_chunk(params, slice)[1])
        carry = visit_tile(params, slice, keys, action, carry)
        chunk = next_chunk(wanted, chunk + 1)
    return carry


def visit_tile(params: Params, slice: Slice, tile: Tile, action: Any, carry: Any) -> Any:
    """Go by quarters: most have nothing to do, and all at once would take too many registers."""
    keys, places = quarters(tile), quarters(columns(slice))
    live = quarters(live_places(params, slice))
    carry = action(Keys(keys[0], places[0], live[0]), carry)
    carry = action(Keys(keys[1], places[1], live[1]), carry)
    carry = action(Keys(keys[2], places[2], live[2]), carry)
    return action(Keys(keys[3], places[3], live[3]), carry)


def ranks_of(values: Tile) -> Tile:
    """Keys as a search sees them, with an infinity for NaN."""
    return where(values != values, -math.inf if NAN_LEAST else math.inf, values)


def count_in_bins(ranks: Tile, live: Any, bins: Bins) -> None:
    """Count those that take part, and lie in the bracket."""
    inside = (ranks >= bins.low) & (ranks <= bins.high) & live
    if fold_any(inside):
        atomic_add(BIN, row_table() + BINS_AT, bin_of(ranks, bins), inside, 1)


def count_maxes(params: Params, row: Row, maxes: Tile, bins: Bins) -> None:
    """Fill the bins with the thread's maxima."""
    count_in_bins(maxes, True, bins)


def count_keys(params: Params, row: Row, source: Source, bins: Bins) -> None:
    """Fill the bins with the thread's keys."""
    visit(params, row, source, bins.low, count_part, bins)


def count_part(part: Keys, bins: Bins) -> Bins:
    """A step of `count_keys`."""
    count_in_bins(ranks_of(part.values), part.live, bins)
    return bins


def weigh_keys(params: Params, row: Row, source: tuple[Source, Law], bins: Bins) -> None:
    """Fill the bins with the keys' masses. The many below the bracket are added in registers."""
    tail = visit(params, row, source[0], bins.least, weigh_part, (bins, source[1], 0))[2]
    for step in range(5):
        if 1 << step < LANES:
            tail += shuffle_xor(tail, ACROSS << step)
    adds = (arange(1) + tail > 0) & (thread_in_row() % LANES == 0)
    add_masses(bin_of(bins.low, bins), adds, arange(1) + tail)


def weigh_part(part: Keys, carry: tuple[Bins, Law, int]) -> tuple[Bins, Law, int]:
    """A step of `weigh_keys`. What takes no part is -inf, and weighs nothing."""
    (bins, law, tail), keys = carry, part.values
    inside = (keys >= bins.low) & (keys <= bins.high)
    if scalar(bins.least < bins.low) or fold_any(inside):
        masses = rounded(exp2((keys - law.peak) * law.slope) * law.unit)
        tail += scalar(fold_sum(where((keys >= bins.least) & (keys < bins.low), masses, 0)))
        if fold_any(inside):
            add_masses(bin_of(keys, bins), inside, masses)
    return bins, law, tail


def add_masses(places: Tile, inside: Tile, masses: Tile) -> None:
    """Shared memory adds only 32 bits at once, so a second table has the high words and carries."""
    lows = row_table() + BINS_AT
    highs = word((masses + atomic_add(BIN, lows, places, inside, word(masses))) >> 32)
    atomic_add(BIN, lows + (4 << BIN_BITS), places, inside & (highs != 0), highs)


# A row's memory. In global memory it has three tables of bins that take turns, and then its list.


def row_table() -> int:
    """The address of this row's shared memory."""
    return mailbox(SELECT_BLOCK_BYTES, SELECT_BOX) + row_slot() * SELECT_ROW_BYTES


def global_table(params: Params) -> int:
    """The address of the global memory that this row's blocks share."""
    number = block_index() // CLUSTER_SIZE * (ROWS_PER_BLOCK * ACROSS) + row_slot()
    return params.scratch + params.tables + number * params.table_bytes + GLOBAL_BINS_AT


def row_slot() -> int:
    """Which of its block's rows this thread works on."""
    return row_in_block() * ACROSS + thread_index() % ACROSS


def noted(address: int) -> int:
    """Read one of the row's notes."""
    return scalar(load_elements(SUM, address, True, 0))


def open_table(params: Params) -> None:
    """Clear the notes, and all that the row's blocks will add to first."""
    thread = thread_in_row()
    sync_block()  # any selection before has read its notes
    store_elements(SUM, row_table() + 8 * arange(NOTES), thread == 0, 0, 0)
    if CLUSTER_SIZE > 1:
        clear_global_bins(params, 0)
        store_elements(SUM, global_table(params) + 8 * arange(2), thread == 0, 0, 0)
    sync_blocks()


def bin_addresses() -> Tile:
    """Of the low words of this thread's own bins, in vectors."""
    first = row_table() + BINS_AT + 4 * OWN_BINS * thread_in_row()
    return first + 16 * arange(OWN_BIN_VECTORS)


def clear_bins() -> None:
    """Empty the row's bins, before a pass."""
    store_vectors(FOUR_BINS, bin_addresses(), True, word(0))
    store_vectors(FOUR_BINS, bin_addresses() + (4 << BIN_BITS), True, word(0))
    sync_block()


def own_bins(params: Params) -> Tile:
    """This thread's few neighbouring bins, once the whole row has been added."""
    sync_block()
    highs = load_vectors(FOUR_BINS, bin_addresses() + (4 << BIN_BITS), True, 0)
    own = load_vectors(FOUR_BINS, bin_addresses(), True, 0) + (highs << 32)
    if CLUSTER_SIZE > 1:
        turn = noted(row_table() + TURN)
        atomic_add(SUM, global_bins(params, turn), global_places(), own > 0, own)
        clear_global_bins(params, turn + 1)  # all have read it, before the last pass's barrier
        sync_blocks()
        store_elements(SUM, row_table() + TURN, thread_in_row() == 0, turn + 1, 0)
        own = load_elements(SUM, global_bins(params, turn) + 8 * global_places(), True, 0)
    return own


def global_bins(params: Params, turn: int) -> int:
    """The address of the bins in which the row's blocks meet, in one of their passes."""
    return global_table(params) + 16 + turn % 3 * (8 << BIN_BITS)


def global_places() -> Tile:
    """Of this thread's own bins. There, neighbouring threads have neighbouring places."""
    return arange(OWN_BINS) * THREADS_PER_ROW + thread_in_row()


def clear_global_bins(params: Params, turn: int) -> None:
    """The row's first block empties those."""
    is_first = block_index() % CLUSTER_SIZE == 0
    store_elements(SUM, global_bins(params, turn) + 8 * global_places(), is_first, 0, 0)


def sync_block() -> None:
    """Wait for the row's threads in this block."""
    if WARPS > 1 or CLUSTER_SIZE > 1:
        cuda.syncthreads()
    else:
        cuda.syncwarp()


def sync_blocks() -> None:
    """Wait for all the row's threads. Afterwards, each sees what the others wrote before."""
    if COOPERATIVE:
        sync_row()
    elif CLUSTER_SIZE > 1:
        cluster_barrier()
    else:
        sync_block()


def in_any(flag: bool) -> bool:
    """Whether a row's flag is set in any of the rows whose threads wait for each other."""
    if WARPS > 1 or CLUSTER_SIZE > 1:
        return flag if ROWS_PER_BLOCK * ACROSS == 1 else cuda.syncthreads_or(int(flag)) != 0
    return any_lane(flag)
