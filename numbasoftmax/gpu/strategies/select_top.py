"""The `params.top` largest keys of a row, in order: a floor, a compaction, and a sort.

The keys that reach the floor go to a list, which has room for half as many again. If they overflow
it, they mostly tie at the floor, so the next attempt takes only the first of those. If that fails
too, as in a sorted row, searches find the least key that is needed, and the last column among its
ties.
"""

import math
from typing import Any

from ...graph.nodes import WIDEST
from ..instructions import (
    arange,
    atomic_add,
    constant,
    element,
    fold_any,
    get,
    group_maxes,
    interleave,
    load_elements,
    pitch,
    running_sums,
    scalar,
    stepped_down,
    store_elements,
    store_vectors,
    where,
    word,
)
from ..reduce import warp_reduce
from ..settings import (
    BIN_BITS,
    BINS_AT,
    CLUSTER_SIZE,
    ENTRY,
    ENTRY_BYTES,
    FLOAT,
    FLOOR_MAXES,
    IS_HELD,
    LANES,
    LAST_FIRST,
    LIST_ROOM,
    NAN_LEAST,
    OWN_ENTRIES,
    SPARE_BITS,
    THREADS_PER_ROW,
    WARPS,
)
from ..tile import block_index, has_bad_length, row_address, thread_in_row, whole
from ..values import Operand, Params, Row, Tile
from .select import (
    Bins,
    Keys,
    Source,
    count_in_bins,
    count_keys,
    counting,
    floor_of,
    ranks_of,
    search,
    visit,
)
from .select_bins import (
    COUNT,
    COUNTERS,
    global_table,
    in_any,
    open_table,
    row_table,
    sync_block,
    sync_blocks,
)

SHORT = 64  # entries, up to which a warp needs no search for its floor
FEW = 256  # entries, up to which comparing all pairs is quicker than merging

Bounds = tuple[Tile, Tile, Tile]  # the bracket of the least key to take; the least precedence in it


def list_top(params: Params, row: Row, source: Source, peak: Tile) -> Tile:
    """Store the row's largest keys in `top_values`, and their columns in `top_ids`."""
    open_table(params)
    k, lowest = params.top, constant(-math.inf, FLOAT)
    if IS_HELD and WARPS == 1 and CLUSTER_SIZE == 1 and LIST_ROOM <= SHORT:
        low = floor_by_shuffles(row, whole(source[0], source[1]), k)
    else:
        low = floor_of(params, row, source, k, peak) if params.columns > LIST_ROOM else lowest
    listed = compact(params, row, source, (low, low, lowest), 0, list_from_floor)
    if in_any(listed > LIST_ROOM):
        needed, bounds = min(k, listed), guessed_bounds(params, row, low, listed)
        listed = compact(params, row, source, bounds, 1, list_within)
        if in_any(not needed <= listed <= LIST_ROOM):
            bounds = exact_bounds(params, row, source, low)
            listed = compact(params, row, source, bounds, 2, list_within)
    if block_index() % CLUSTER_SIZE == 0:
        write_sorted(params, row, listed)
    return lowest


def floor_by_shuffles(row: Row, keys: Tile, k: int) -> Tile:
    """For a few keys of a row in one warp, taking the maxima one by one beats a search."""
    maxes, floor = group_maxes(keys, FLOOR_MAXES), constant(math.inf, FLOAT)
    for _ in range(k):
        maxes = where(maxes < floor, maxes, -math.inf)
        floor = warp_reduce(row, (maxes, ()), LANES)[0]
    return floor


def guessed_bounds(params: Params, row: Row, floor: Tile, listed: int) -> Bounds:
    """Bounds that would be right if the keys that were listed all tied, and lay evenly."""
    share = constant(params.top + LIST_ROOM, FLOAT) / constant(2 * max(listed, 1), FLOAT)
    column = (1 - share if LAST_FIRST else share) * row.length
    last = where(listed > LIST_ROOM, precedence(floor, column), -math.inf)
    return floor, stepped_down(floor, 1 - (1 << SPARE_BITS)), last


def exact_bounds(params: Params, row: Row, source: Source, floor: Tile) -> Bounds:
    """Bounds within which there are enough keys, and no more than the list has room for."""
    last, widest = constant(-math.inf, FLOAT), constant(WIDEST, FLOAT)
    goal = counting(params.top, LIST_ROOM, SPARE_BITS)
    low, high, reached = search(params, row, count_keys, source, (floor, floor, -last), goal)
    if in_any(reached > LIST_ROOM):
        goal, bracket = counting(params.top, LIST_ROOM, 0), (-widest, -widest, widest)
        found = search(params, row, count_ties, (source, (low, high, last)), bracket, goal)[0]
        last = where(reached > LIST_ROOM, found, last)
    return low, high, last


def precedence(keys: Tile, places: Tile) -> Tile:
    """What decides among keys that rank alike: first being NaN or not, and then the column.

    The higher comes first. It is a whole number, from -WIDEST up to below WIDEST.
    """
    by_column = places if LAST_FIRST else (WIDEST - 1) - places
    return where(keys != keys if NAN_LEAST else keys == keys, by_column - WIDEST, by_column)


def tie_keys(part: Keys, bounds: Bounds) -> Tile:
    """The precedence of the keys in the bracket. Higher keys get WIDEST, and lower ones NaN."""
    ranks = ranks_of(part.values)
    among = where(ranks > bounds[1], WIDEST, precedence(part.values, part.columns))
    return where(ranks >= bounds[0], among, math.nan)


def count_ties(params: Params, row: Row, source: tuple[Source, Bounds], bins: Bins) -> None:
    """Fill the bins with the thread's `tie_keys`."""
    visit(params, row, source[0], source[1][0], count_tied_part, (bins, source[1]))


def count_tied_part(part: Keys, carry: tuple[Bins, Bounds]) -> tuple[Bins, Bounds]:
    """A step of `count_ties`."""
    count_in_bins(tie_keys(part, carry[1]), part.live, carry[0])
    return carry


# The list. Each entry is a key and its column.

Listing = tuple[Bounds, int, int]  # what to list; the addresses of the list's counter and entries


def compact(
    params: Params, row: Row, source: Source, bounds: Bounds, attempt: int, step: Any
) -> int:
    """List the keys within the bounds, in any order, and count them."""
    counter = (global_table(params) if CLUSTER_SIZE > 1 else row_table() + COUNTERS) + 4 * attempt
    visit(params, row, source, bounds[0], step, (bounds, counter, list_of(params)))
    sync_blocks()
    return scalar(load_elements(COUNT, counter, True, 0))


def list_from_floor(part: Keys, listing: Listing) -> Listing:
    """The usual step of `compact`, in which only the floor counts."""
    keys, floor = part.values, listing[0][0]
    reaches = (keys >= floor) | (floor == -math.inf) if NAN_LEAST else ~(keys < floor)
    add_to_list(part, reaches & part.live, listing)
    return listing


def list_within(part: Keys, listing: Listing) -> Listing:
    """The step that also chooses among ties."""
    add_to_list(part, (tie_keys(part, listing[0]) >= listing[0][2]) & part.live, listing)
    return listing


def add_to_list(part: Keys, taken: Tile, listing: Listing) -> None:
    """List some keys. Those that find no room are only counted."""
    if fold_any(taken):
        counts = running_sums(taken)
        more = scalar(element(counts, -1))
        first = scalar(atomic_add(COUNT, listing[1], 0, True, more))
        if first + more <= LIST_ROOM:
            addresses = listing[2] + (first - 1) * ENTRY_BYTES + counts * ENTRY_BYTES
            store_vectors(ENTRY, addresses, taken, interleave((part.values, part.columns)))


def list_of(params: Params) -> int:
    """In shared memory the list takes the place of the bins."""
    if CLUSTER_SIZE > 1:
        return global_table(params) + 16 + 3 * (8 << BIN_BITS)
    return row_table() + BINS_AT


def write_sorted(params: Params, row: Row, listed: int) -> None:
    """Each thread takes a few entries, finds their places in the order, and stores them there."""
    own = arange(OWN_ENTRIES) * THREADS_PER_ROW + thread_in_row()
    exists = own < listed
    keys, (places,) = get(list_of(params) + own * ENTRY_BYTES, exists, ENTRY.format)
    entries = ranks_of(keys), precedence(keys, places)
    order = where(exists, sorted_places(entries, own, listed), own)
    values = where(has_bad_length(params, row.number), math.nan, where(exists, keys, -math.inf))
    write_listed(params, params.top_values, row, order, values)
    write_listed(params, params.top_ids, row, order, where(exists, places, -1.0))


def write_listed(params: Params, operand: Operand, row: Row, order: Tile, values: Tile) -> None:
    """Store those values whose places in the order are among the first."""
    addresses = row_address(params, operand, row.number) + order * pitch(operand)
    store_elements(operand, addresses, (order < params.top) & row.live, values, 0)


Entries = tuple[Tile, Tile]  # the ranks of some keys, and their precedences


def sorted_places(entries: Entries, own: Tile, listed: int) -> Tile:
    """How many of the list come before each of this thread's entries."""
    exists, start = own < listed, row_table() + BINS_AT
    store_vectors(ENTRY, start + own * ENTRY_BYTES, exists, interleave(entries))
    if LIST_ROOM <= FEW:
        sync_block()
        before = word(own & 0)
        for other in range(listed):
            before += word(comes_before(arange(1) + other, entries))
        return (own & 0) + before

    # A merge sort. Each entry finds by bisection how many of the neighbouring run come before it.
    # What lies past the list's end reads as one more entry, which comes before none.
    end = arange(1) + (start + listed * ENTRY_BYTES)
    store_vectors(ENTRY, end, thread_in_row() == 0, constant(-math.inf, FLOAT))
    sync_block()
    order, run = word(own), 1
    while in_any(run < listed):
        neighbours = at = (order ^ run) & word(-run)
        step = run
        while step:
            step >>= 1
            next_at = at + max(step, 1)
            other = where(next_at > listed, listed, next_at - 1)
            at = where(comes_before(other, entries), next_at, at)
        order = order - (order & run) + (at - neighbours)
        sync_block()
        store_vectors(ENTRY, start + ((own & 0) + order) * ENTRY_BYTES, exists, interleave(entries))
        sync_block()
        run *= 2
    return (own & 0) + order


def comes_before(places: Tile, entries: Entries) -> Tile:
    """Whether the entries at some places of the list come before ours."""
    addresses = row_table() + BINS_AT + (arange(1) + places) * ENTRY_BYTES
    rank, (tie,) = get(addresses, True, ENTRY.format)
    return (rank > entries[0]) | ((rank == entries[0]) & (tie > entries[1]))
