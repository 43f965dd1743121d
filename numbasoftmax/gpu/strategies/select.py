"""Selection: find where a row's largest keys end, by histograms. The filters and top-k all use it.

It is a kind of round, in a row that is held or streamed. A *search* has a bracket of keys. Each of
its passes counts or weighs the keys into bins, and keeps the one bin in which the running sum from
the top reaches its goal. All sums are integers, so no order of threads or blocks can change them.

Most keys never enter a bin. The k-th largest of the threads' maxima is a *floor* under the k-th
largest key, and a streamed row is read again only in the chunks that reach it.

`select_bins.py` keeps the histogram, and `select_top.py` lists the top keys.
"""

import math
from typing import Any, NamedTuple

from ...graph.nodes import WIDEST
from ..hooks import live_places
from ..instructions import (
    add_down,
    afresh,
    arange,
    constant,
    exp2,
    floats_between,
    fma,
    fold_any,
    fold_max,
    fold_sum,
    group_maxes,
    maximum,
    quarters,
    quick_log2,
    rounded,
    scalar,
    shuffle_xor,
    span_bits,
    stepped_down,
    sum_of_rounded,
    where,
)
from ..reduce import row_reduce
from ..settings import (
    ACROSS,
    BIN_BITS,
    FLOAT,
    FLOOR_MAXES,
    IS_HELD,
    LANES,
    LOWEST,
    NAN_LEAST,
    SPARE_BITS,
)
from ..temperature import LOG2E
from ..tile import chunks_in, columns, thread_in_row, whole
from ..values import Params, Row, Slice, Tile
from .select_bins import (
    add_counts,
    add_masses,
    clear_bins,
    find_bin,
    in_any,
    open_table,
    own_bins,
    sums_before,
)
from .streamed import (
    EVERY_CHUNK,
    chunk_of,
    chunks_reaching,
    next_chunk,
    reduce_chunk,
    stored_chunk_maxes,
)

LIGHT_BITS = 22.9  # a lower mass gets no bin in a first pass. That is most, in a peaked row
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
    """A key's mass is the integer nearest to `2 ** ((key - peak) * slope + bits)`."""

    peak: Tile
    slope: Tile
    bits: Tile


class Goal(NamedTuple):
    """What a search looks for: the highest key from which the sum up to the top is enough."""

    enough: int
    most: int  # with a sum of up to this, the search need not go on to a single key
    spare_bits: int  # the last bits of every key are 0, as in a float32 that was 16 bits
    share: float  # in a search by mass, enough is this share of the first pass's sum; or else -1
    law: Law


def counting(enough: int, most: int, spare_bits: int) -> Goal:
    """The goal of a search in which each key counts 1."""
    zero = constant(0.0, FLOAT)
    return Goal(enough, most, spare_bits, -1.0, Law(zero, zero, zero))


def mass_of(keys: Tile, law: Law) -> Tile:
    """Before it is rounded."""
    return exp2(fma(keys - law.peak, law.slope, law.bits))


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
        goal = counting(k, k, SPARE_BITS)
        least = search(params, row, count_keys, source, (floor, floor, peak), goal)[0]

    takes_p = scalar(top_p < 1)
    if in_any(takes_p):
        share = float(scalar(where(takes_p, top_p, 0.0)))
        peak = where(peak < math.inf, peak, -LOWEST)  # so that no mass in the bracket is NaN
        law = Law(peak, scale * LOG2E, mass_bits(params.columns))
        weighed = maximum(least, peak - (law.bits + 2) / law.slope)  # lower masses round to 0
        heavy = maximum(least, peak - (law.bits - LIGHT_BITS) / law.slope)
        goal = Goal(1, 0, SPARE_BITS, share, law)
        found = search(params, row, weigh_keys, (source, law), (weighed, heavy, peak), goal)[0]
        least = where(takes_p, found, least)
    return stepped_down(least, 1)


def mass_bits(width: int) -> Tile:
    """Of the peak's mass. Rounding all masses one way then moves their sum by under 4e-6 of it, in
    a row of up to 4 million; and the sum of the widest row's fits 63 bits."""
    bits = maximum(quick_log2(constant(width, FLOAT)) + 17, 34.0)
    return where(bits < 38.99, bits, 38.99)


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
    goal = counting(k, k + k // 8 + 3, SPARE_BITS)
    return search(params, row, count_maxes, maxes, (low, low, peak), goal)[0]


# The search


def search(
    params: Params, row: Row, fill: Any, source: Any, bracket: tuple[Tile, Tile, Tile], goal: Goal
) -> tuple[Tile, Tile, int]:
    """The last bracket, and the sum from its low end up. That end is -inf if all is not enough.

    `fill(params, row, source, bins)` adds to the bins. A row that is done takes further passes with
    its neighbours, which only narrow its bracket. That is `least, low, high`, as in `Bins`.
    """
    (least, low, high), (enough, most, spare_bits, share, law) = bracket, goal
    above, reached, found, is_wide, again = 0, 0, False, True, True
    while again:
        # Most floats lie next to 0. So a bracket that reaches there is first cut by value.
        size = maximum(-low, high)
        offset = where((low <= 0) & (size < 2.0**100) & is_wide, 4 * size, 0.0)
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
            is_wide, low, above = scalar(least < low), least, sum_above
        has_one_key = scalar(constant(reached - above + 1, FLOAT) < 1.9 * mass_of(low, law))
        is_done = reached <= most or has_one_key or span_bits(low, high) <= spare_bits
        again = in_any(found and not is_done)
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
        add_counts(bin_of(ranks, bins), inside)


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
    """Fill the bins with the keys' masses. The light ones are added up in registers."""
    tail = visit(params, row, source[0], bins.least, weigh_part, (bins, source[1], 0))[2]
    for step in range(5):
        if 1 << step < LANES:
            tail += shuffle_xor(tail, ACROSS << step)
    if tail and thread_in_row() % LANES == 0:
        add_masses(bin_of(bins.low, bins), arange(1) + tail, arange(1) == 0)


def weigh_part(part: Keys, carry: tuple[Bins, Law, int]) -> tuple[Bins, Law, int]:
    """A step of `weigh_keys`. What takes no part is -inf, and weighs nothing."""
    (bins, law, tail), keys = carry, part.values
    if scalar(bins.least < bins.low):
        is_light = (keys >= bins.least) & (keys < bins.low)
        if fold_any(is_light):
            tail += sum_of_rounded(where(is_light, mass_of(keys, law), 0.0))
    inside = (keys >= bins.low) & (keys <= bins.high)
    if fold_any(inside):
        add_masses(bin_of(keys, bins), rounded(where(inside, mass_of(keys, law), 0.0)), inside)
    return bins, law, tail
