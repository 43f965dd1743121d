"""Selection: a row's largest keys in order, or the cut that the top-k and top-p filters make.

A pass gathers *candidates*: the keys from some bound up, as integers in the order of the floats.
That bound is the k-th largest of the maxima of the row's parts, so few keys are gathered, and
most of a long row is skipped. A search by halving then finds the key that enough candidates reach,
by their number or by their weight. A row that is sorted, or all equal, costs a few passes more.
"""

import math

from numba import float64

from ..compiling.compiler import inline
from ..compiling.frame import Frame, cursor, only_if, settings
from ..compiling.memory import peek, peek_lane, poke
from ..compiling.vectors import (
    Vector,
    Vectors,
    across,
    cast,
    compressed,
    count_set,
    every,
    first,
    larger,
    plus,
    smaller,
    where,
)
from ..elementary import greatest
from ..formats import store
from ..hooks import describe
from ..keys import ordered, unordered
from ..spec import (
    CANDIDATES,
    CHUNK,
    COUNT,
    FLOOR_VALUE,
    HIGH,
    IDS,
    KEYS,
    LIST,
    LOW,
    LOW_VALUE,
    MAXES,
    RUN,
    SPARE,
    TERMS,
)
from .passes import next_run, sweep
from .tiles import Tile, cursor_at, known, narrowed, one_strip, rows_inside, whole_row, within

_FIRST_GUESS, _WIDENING = 32, 16  # the chunks in which top-p looks first, and how many times more


@inline
def _keys(job: Frame, keys: int, place: int, count: int) -> Vector:
    """A vector of a list of keys. Those past its end are below all others."""
    found = peek(keys + place * job.itemsize, job.integers)
    return where(within(job, count - place), found, -job.most - 1)


@inline
def _measure(job: Frame, keys: int, count: int, least: int, weighs: bool) -> float:
    """The number of a list's keys that reach `least`, or their weight, from the list after it."""
    number, weight = 0, cast(job.zero, float64)
    for place in range(0, count, job.lanes):
        reach = _keys(job, keys, place, count) >= least
        number += count_set(reach)
        if weighs:
            weights = peek(keys + LIST + place * job.itemsize, job.zero)
            weight = weight + cast(where(reach, weights, 0), float64)
    return first(across(weight, plus)) if weighs else float64(number)


@inline
def _middle(low: int, high: int) -> int:
    """Their mean, rounded up, with no overflow."""
    return (low | high) - ((low ^ high) >> 1)


@inline
def _among_few(job: Frame, keys: int, count: int, enough: float, weighs: bool) -> int:
    """The lowest key of a short list that has less than `enough` above it, or else its highest."""
    least = job.integers + job.most
    for start in range(0, count, job.lanes):
        own, above = _keys(job, keys, start, count), job.zero
        for key in range(keys, keys + count * job.itemsize, job.itemsize):
            weight = peek_lane(key + LIST, above) if weighs else job.zero + 1
            above = where(peek_lane(key, own) > own, above + weight, above)
        stays = within(job, count - start) & ((above < enough) | (above == 0))
        least = where(stays, smaller(least, own), least)
    return first(across(least, smaller))


@inline
def _search(tile: Tile, keys: int, count: int, enough: float, slack: int, weighs: bool) -> int:
    """The highest key that `enough` of a list reach, or a lower one that `slack` more may.

    Each turn keeps only the half of the range that holds that key, so the list soon is short.
    """
    job, spare, low, high = tile.job, tile.scratch + SPARE, -tile.job.most, tile.job.most
    while count > 2 * job.lanes:
        lows, highs, kept = job.integers + high, job.integers + low, 0
        for place in range(0, count, job.lanes):
            these, end = _keys(job, keys, place, count), spare + kept * job.itemsize
            stay = (these >= low) & (these <= high)
            lows = where(stay, smaller(lows, these), lows)
            highs = where(stay, larger(highs, these), highs)
            poke(end, compressed(these, stay))
            if weighs:
                poke(end + LIST, compressed(peek(keys + LIST + place * job.itemsize, these), stay))
            kept += count_set(stay)
        keys, count = spare, kept
        low, high = first(across(lows, smaller)), first(across(highs, larger))
        if low >= high or (not weighs and count <= enough + slack):
            return low
        if count > 2 * job.lanes:
            middle = _middle(low, high)
            found = _measure(job, keys, count, middle, weighs)
            if found >= enough:
                low = middle
            else:
                high, enough = middle - 1, enough - found
    return _among_few(job, keys, count, enough, weighs)


@inline
def _bound(tile: Tile, wanted: int) -> int:
    """A key that `wanted` elements reach, since so many parts' maxima do; or else the lowest.

    The parts of a long row are its chunks, and those of a short one are the lanes.
    """
    job = tile.job
    chunks, bound = tile.stop // (CHUNK * job.lanes), -job.most
    if job.skips_chunks and wanted <= chunks:
        bound = _search(tile, tile.notes, chunks, float64(wanted), wanted // 8, False)
    elif not job.skips_chunks and wanted <= job.lanes < tile.stop - tile.start:
        sweep(tile, MAXES)
        poke(tile.scratch, ordered(job, peek(tile.scratch, job.zero)))
        bound = _among_few(job, tile.scratch, job.lanes, float64(wanted), False)
    empty = first(ordered(job, -greatest(job.zero)))  # what a part with nothing in it has
    return bound if bound > empty else -job.most


@inline
def _gather(tile: Tile, start: int, floor: int, count: int, most: int) -> tuple[int, int, float]:
    """Add to `count` candidates from a column on, until the row ends or there are over `most`.

    Returns the column that it came to, their number, and the weight of the keys from `floor` up.
    """
    job, weight = tile.job, cast(tile.job.zero, float64)
    low = peek_lane(tile.scratch + LOW, job.integers)
    poke(tile.scratch + LOW_VALUE, first(unordered(job, low)))
    poke(tile.scratch + FLOOR_VALUE, first(unordered(job, job.integers + floor)))
    poke(tile.scratch + COUNT, count)
    while start < tile.stop and count <= most:
        stop = smaller(start + RUN, tile.stop)
        if job.skips_chunks:
            start, stop = next_run(tile, start, job.integers + floor)
        if start < stop:
            sweep(narrowed(tile, start, stop), TERMS)
            weight = weight + cast(peek(tile.scratch, job.zero), float64)
        start, count = stop, peek(tile.scratch + COUNT, count)
    return start, count, first(across(weight, plus))


# The largest keys, in order


@inline
def _prune(tile: Tile, count: int) -> int:
    """Drop all candidates but the `top` best and a few more, and raise the bracket to match."""
    job, scratch = tile.job, tile.scratch
    least = _search(tile, scratch + KEYS, count, float64(job.top), job.lanes // 2, False)
    poke(scratch + LOW, least if job.last_first else smaller(least + 1, job.most))
    ties, places = 0, job.top  # the keys that equal the least, and the places left for them
    for place in range(0, count, job.lanes):
        keys = _keys(job, scratch + KEYS, place, count)
        ties, places = ties + count_set(keys == least), places - count_set(keys > least)
    seen, kept = places - ties if job.last_first else 0, 0  # counted from the first tie that stays
    for place in range(0, count, job.lanes):
        keys = _keys(job, scratch + KEYS, place, count)
        before, seen = seen, seen + count_set(keys == least)
        stay = keys >= least if seen > 0 and before < places else keys > least
        source, end = scratch + place * job.itemsize, scratch + kept * job.itemsize
        poke(end + KEYS, compressed(keys, stay))
        poke(end + KEYS + LIST, compressed(peek(source + KEYS + LIST, keys), stay))
        poke(end + IDS, compressed(peek(source + IDS, keys), stay))
        kept += count_set(stay)
    return kept


@inline
def _above(job: Frame, keys: int, start: int, stop: int, bars: Vector) -> Vector:
    """For each lane, how many of some keys are above its bar. It takes them two at a time."""
    even = odd = job.integers
    for key in range(keys + start * job.itemsize, keys + stop * job.itemsize, 2 * job.itemsize):
        even = where(peek_lane(key, bars) > bars, even + 1, even)
        odd = where(peek_lane(key + job.itemsize, bars) > bars, odd + 1, odd)
    return even + odd


@inline
def _write_in_order(tile: Tile, count: int) -> None:
    """A candidate's place is the number of those that beat it. Counting them takes no branch, so
    it is quicker than a sort even for the largest `top`."""
    job, scratch, size = tile.job, tile.scratch, tile.job.itemsize
    keys, ids, values = scratch + KEYS, scratch + SPARE, scratch + SPARE + LIST
    poke(keys + count * size, job.integers - job.most - 1)  # the partner of an odd last key
    for start in range(0, count, job.lanes):
        own, stop = peek(keys + start * size, job.integers), smaller(start + job.lanes, count)
        # The bars for the candidates before and after these. An equal key beats the lower bar.
        before, after = (own, own - 1) if job.last_first else (own - 1, own)
        ranks = _above(job, keys, 0, start, before) + _above(job, keys, stop, count, after)
        for lane in range(stop - start):
            bars = where(job.lane_column > lane, before, where(job.lane_column < lane, after, own))
            ranks = where(peek_lane(keys + (start + lane) * size, own) > bars, ranks + 1, ranks)
        for place in range(start, stop):
            rank = ranks[place - start]
            poke(ids + rank * size, peek(scratch + IDS + place * size, rank))
            poke(values + rank * size, peek(keys + LIST + place * size, rank))
    for place in range(0, job.top, job.lanes):
        inside, found = within(job, job.top - place), within(job, count - place)
        at = cursor(job, tile.origin, tile.row, place, inside, inside)
        store(at.top_values, where(found, peek(values + place * size, job.zero), -math.inf))
        store(at.top_ids, where(found, peek(ids + place * size, job.integers), -1))


@only_if("has_top_ids")
def _take_top(tile: Tile) -> None:
    job, start, count = tile.job, tile.start, 0
    low = _bound(tile, job.top)
    poke(tile.scratch + LOW, low)
    poke(tile.scratch + HIGH, job.most)
    while start < tile.stop:
        low = peek(tile.scratch + LOW, low)
        start, count, _ = _gather(tile, start, low, count, 2 * job.top + RUN)
        if count > job.top + job.lanes:
            count = _prune(tile, count)
    _write_in_order(tile, count)


# The filters' cut


@inline
def _settings(tile: Tile) -> Vectors:
    """Top-k and top-p, as float64."""
    at = cursor_at(tile.job, whole_row(tile), tile.start, rows_inside(tile.job, tile.row))
    return cast(settings(tile.round_index, at, describe(at, known(tile, 0), 0, 0)), float64)


@inline
def _below(job: Frame, keys: Vector) -> Vector:
    """The next lower float. That is not -0.0 for 0.0, since the two are equal."""
    return unordered(job, where(keys == 0, -2, keys - 1))


@inline
def _least_kept(tile: Tile, low: int, enough: float, weighs: bool) -> int:
    """The highest key from `low` up that `enough` keys reach, or that share of their weight.

    It gathers the keys from a probe to `high`. If they are too few, the next probe is lower. If
    they are more than there is room for, it is higher.
    """
    job, keys, high = tile.job, tile.scratch + KEYS, tile.job.most - 1  # which leaves out NaN
    wanted, needs_total = _FIRST_GUESS if weighs else int(enough), weighs
    probe = -job.most
    while True:
        if probe < low:
            probe = smaller(larger(_bound(tile, wanted), low), high)
        poke(tile.scratch + LOW, probe)
        poke(tile.scratch + HIGH, high)
        start, count, found, total, lists = tile.start, 0, 0.0, 0.0, 0
        while start < tile.stop:
            floor = low if needs_total else probe
            start, count, weight = _gather(tile, start, floor, 0, CANDIDATES - RUN)
            found += _measure(job, keys, count, probe, weighs)
            total, lists = total + weight, lists + 1
        if needs_total:
            enough, needs_total = enough * total, False
        if found < enough and probe > low:
            high, enough, probe = probe - 1, enough - found, -job.most
            wanted = smaller(wanted * _WIDENING, tile.stop)
        elif found < enough or probe == high or found == 0:
            return probe
        elif lists > 1:
            low, probe = probe, _middle(probe, high)
        else:
            return _search(tile, keys, count, enough, 0, weighs)


@only_if("cuts_along")
def _cut_along(tile: Tile) -> None:
    """Store the float below the least logit that stays, as the round's maximum."""
    job, both = tile.job, _settings(tile)
    least = first(ordered(job, -greatest(job.zero)))
    for weighs in range(2):
        enough = first(both[weighs])
        if enough < (1 if weighs else tile.stop - tile.start):
            least = _least_kept(tile, least, enough, weighs == 1)
    poke(tile.statistics, first(_below(job, job.integers + least)))


# Short rows that lie side by side each keep to a lane, which is ten times as quick as taking them
# apart. The lists then hold all their keys and weights, and a cut is found a bit at a time.


@inline
def _measure_lanes(tile: Tile, least: Vector, weighs: bool) -> Vector:
    job, keys = tile.job, tile.scratch + KEYS
    number, weight = job.integers, cast(job.zero, float64)
    for key in range(keys, keys + tile.stop * job.size, job.size):
        reach = peek(key, least) >= least
        number = where(reach, number + 1, number)
        if weighs:
            weight = weight + cast(where(reach, peek(key + LIST, job.zero), 0), float64)
    return weight if weighs else cast(number, float64)


@only_if("cuts_across")
def _cut_across(tile: Tile) -> None:
    job, both = tile.job, _settings(tile)
    least = ordered(job, -greatest(job.zero))
    sweep(tile, TERMS)
    for weighs in range(2):
        enough, found = both[weighs], job.integers - job.most - 1
        is_on = (enough < (1 if weighs else tile.stop)) & rows_inside(job, tile.row)
        if every(~is_on):
            continue
        if weighs:  # the largest logit has weight 1, so even a tiny top_p keeps it
            enough = larger(enough * _measure_lanes(tile, least, True), 0.5)
        is_done = ~is_on
        for bit in range(8 * job.itemsize - 1, -1, -1):
            trial = found + (1 << bit)
            reached = _measure_lanes(tile, trial, weighs == 1)
            found = where(reached >= enough, trial, found)
            is_done = is_done | (reached == enough)
            if not weighs and every(is_done):  # exactly k keys reach it
                break
        least = where(is_on, larger(found, least), least)
    poke(tile.statistics, _below(job, least))


@only_if("selects")
def select(tile: Tile) -> None:
    for strip in range(tile.strips):
        if tile.job.takes_top[tile.round_index]:
            _take_top(one_strip(tile, strip))
        else:  # a kernel has only one of the two
            _cut_along(one_strip(tile, strip))
            _cut_across(one_strip(tile, strip))
