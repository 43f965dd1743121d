"""The `params.top` largest keys of a row, in order: a floor, a compaction, and a sort.

The keys that reach the floor go to a list with room for half as many again. If they overflow it, as
in a sorted row, a search of the keys themselves raises the floor. If ties still overflow it,
another search finds the last column that is needed among those.
"""

import math
from typing import Any

from ...graph.nodes import WIDEST
from ..hooks import live_places
from ..instructions import (
    arange,
    atomic_add,
    constant,
    fold_sum,
    get,
    group_maxes,
    interleave,
    load_elements,
    pitch,
    running_sums,
    scalar,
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
from ..tile import block_index, columns, has_bad_length, row_address, thread_in_row, whole
from ..values import Operand, Params, Row, Slice, Tile
from .select import (
    COUNT,
    COUNTERS,
    Bins,
    Goal,
    Source,
    count,
    count_keys,
    floor_of,
    global_table,
    in_any,
    open_table,
    ranked,
    search,
    sync_block,
    sync_blocks,
    table,
    visit,
)

SHORT = 64  # entries, up to which a warp needs no search for its floor
FEW = 256  # entries, up to which comparing all pairs is quicker than merging


Bounds = tuple[Tile, Tile, Tile]  # the bracket of the least key that is taken; its last precedence


def list_top(params: Params, row: Row, source: Source, peak: Tile) -> Tile:
    """Store the row's largest keys in `top_values`, and their columns in `top_ids`."""
    open_table(params)
    k, lowest = params.top, constant(-math.inf, FLOAT)
    if IS_HELD and WARPS == 1 and CLUSTER_SIZE == 1 and LIST_ROOM <= SHORT:
        low = floor_by_shuffles(row, whole(source[0], source[1]), k)
    else:
        low = floor_of(params, row, source, k, peak) if params.columns > LIST_ROOM else lowest
    listed = compact(params, row, source, (low, low, lowest), 0)
    if in_any(listed > LIST_ROOM):
        listed = compact(params, row, source, tighter_bounds(params, row, source, low), 1)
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


def tighter_bounds(params: Params, row: Row, source: Source, floor: Tile) -> Bounds:
    """Bounds within which there are enough keys, and no more than the list has room for."""
    last, widest = constant(-math.inf, FLOAT), constant(WIDEST, FLOAT)
    goal = Goal(params.top, -1.0, LIST_ROOM, SPARE_BITS)
    low, high, reached = search(params, row, count_keys, source, (floor, floor, -last), goal)
    if in_any(reached > LIST_ROOM):
        goal, bracket = Goal(params.top, -1.0, LIST_ROOM, 0), (-widest, -widest, widest)
        found = search(params, row, count_ties, (source, (low, high, last)), bracket, goal)[0]
        last = where(reached > LIST_ROOM, found, last)
    return low, high, last


def precedence(keys: Tile, places: Tile) -> Tile:
    """What decides among keys that rank alike: first being NaN or not, and then the column.

    The higher comes first. It is a whole number, from -WIDEST up to below WIDEST.
    """
    by_column = places if LAST_FIRST else (WIDEST - 1) - places
    return where(keys != keys if NAN_LEAST else keys == keys, by_column - WIDEST, by_column)


def tie_keys(params: Params, slice: Slice, keys: Tile, bounds: Bounds) -> Tile:
    """The precedence of the keys in the bracket. Higher keys get WIDEST, and lower ones NaN."""
    ranks = ranked(params, slice, keys)
    among = where(ranks > bounds[1], WIDEST, precedence(keys, columns(slice)))
    return where(ranks >= bounds[0], among, math.nan)


def count_ties(params: Params, row: Row, source: tuple[Source, Bounds], bins: Bins) -> None:
    visit(params, row, source[0], source[1][0], count_tied_tile, (bins, source[1]))


def count_tied_tile(params: Params, slice: Slice, keys: Tile, carry: tuple[Bins, Bounds]) -> Any:
    count(tie_keys(params, slice, keys, carry[1]), carry[0])
    return carry


# The list. Each entry is a key and its column.


def compact(params: Params, row: Row, source: Source, bounds: Bounds, attempt: int) -> int:
    """List the keys within the bounds, in any order, and say how many there are."""
    counter = (global_table(params) if CLUSTER_SIZE > 1 else table() + COUNTERS) + 4 * attempt
    visit(params, row, source, bounds[0], compact_tile, (bounds, counter))
    sync_blocks()
    return scalar(load_elements(COUNT, counter, True, 0))


def compact_tile(params: Params, slice: Slice, keys: Tile, carry: tuple[Bounds, int]) -> Any:
    bounds, counter = carry
    if scalar(bounds[2] > -math.inf):
        taken = tie_keys(params, slice, keys, bounds) >= bounds[2]
    else:
        is_nan_out = scalar(bounds[0] > -math.inf) if NAN_LEAST else False
        taken = where(is_nan_out, keys >= bounds[0], ~(keys < bounds[0])) & live_places(
            params, slice
        )
    more = scalar(fold_sum(word(taken)))
    if more:
        first = scalar(atomic_add(COUNT, counter, 0, True, word(more)))
        if first + more <= LIST_ROOM:
            addresses = (
                list_of(params) + (first - 1) * ENTRY_BYTES + running_sums(taken) * ENTRY_BYTES
            )
            store_vectors(ENTRY, addresses, taken, interleave((keys, columns(slice))))
    return carry


def list_of(params: Params) -> int:
    """In shared memory the list takes the place of the bins."""
    if CLUSTER_SIZE > 1:
        return global_table(params) + 16 + 3 * (8 << BIN_BITS)
    return table() + BINS_AT


def write_sorted(params: Params, row: Row, listed: int) -> None:
    """Each thread takes a few entries, finds their places in the order, and stores them there."""
    own = arange(OWN_ENTRIES) * THREADS_PER_ROW + thread_in_row()
    exists = own < listed
    keys, (places,) = get(list_of(params) + own * ENTRY_BYTES, exists, ENTRY.format)
    ranks = where(keys != keys, -math.inf if NAN_LEAST else math.inf, keys)
    order = where(exists, sorted_places((ranks, precedence(keys, places)), own, listed), own)
    values = where(has_bad_length(params, row.number), math.nan, where(exists, keys, -math.inf))
    write(params, params.top_values, row, order, values)
    write(params, params.top_ids, row, order, where(exists, places, -1.0))


def write(params: Params, operand: Operand, row: Row, order: Tile, values: Tile) -> None:
    addresses = row_address(params, operand, row.number) + order * pitch(operand)
    store_elements(operand, addresses, (order < params.top) & row.live, values, 0)


Entries = tuple[Tile, Tile]  # the ranks of some keys, and their precedences


def sorted_places(entries: Entries, own: Tile, listed: int) -> Tile:
    """How many of the list come before each of this thread's entries."""
    exists, start = own < listed, table() + BINS_AT
    store_vectors(ENTRY, start + own * ENTRY_BYTES, exists, interleave(entries))
    sync_block()
    if LIST_ROOM <= FEW:
        before = word(own & 0)
        for other in range(listed):
            before += word(comes_before(start + other * ENTRY_BYTES, True, entries))
        return (own & 0) + before

    # A merge sort. Each entry finds by bisection how many of the neighbouring run come before it.
    order, run = own, 1
    while in_any(run < listed):
        neighbours, before, step = (order ^ run) & -run, own & 0, run
        while step:
            other = neighbours + before + (step - 1)
            inside = exists & (before < run) & (other < listed)
            before += where(comes_before(start + other * ENTRY_BYTES, inside, entries), step, 0)
            step >>= 1
        order = (order & -2 * run) + (order & run - 1) + before
        sync_block()
        store_vectors(ENTRY, start + order * ENTRY_BYTES, exists, interleave(entries))
        sync_block()
        run *= 2
    return order


def comes_before(addresses: Any, inside: Any, entries: Entries) -> Tile:
    """Whether the entries at some addresses come before ours."""
    rank, (tie,) = get(addresses, inside, ENTRY.format)
    return ((rank > entries[0]) | ((rank == entries[0]) & (tie > entries[1]))) & inside
