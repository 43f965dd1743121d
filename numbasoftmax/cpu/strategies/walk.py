"""A pass along one stretch of a row, and what it does with each vector on the way."""

import math

from ..compiling.compiler import inline, replacing
from ..compiling.frame import Cursor, Frame, cursor, epilogue, logits, maxima, restrict, terms
from ..compiling.memory import peek, poke
from ..compiling.vectors import Vector, Vectors, first, full_like, larger, plus, smaller, where
from ..elementary import greatest
from ..formats import load, prefetch, store, store_streaming
from ..hooks import Row, describe, is_before, unmasked
from ..philox import draw, first_word, forget
from ..spec import LINE, MAXES, RESULT, STREAMED, TERMS
from .tiles import Stretch, Tile, cursor_at, known, offset, rows_inside, skip_of, vectors, within

# One vector. Its `slot` is its place in the buffer. A step first computes and then stores, so that
# two can be computed together: LLVM would not move the second's loads past the first's store.

_at_slot = replacing("slot")


@inline
def _result(at: Cursor, row: Row, slot: int) -> Vector:
    job, last = at.job, larger(at.job.rounds - 1, 0)
    if job.parks:
        x = load(at.out, at.live)
    elif job.buffered:
        x = peek(slot, job.zero)
    else:
        x = logits(last, at, row)
        if job.keeps:
            x, _ = terms(last, at, row, x)
    value = where(at.live, epilogue(last, at, row, x), job.blank)
    return value + load(at.out, at.inside) if job.accumulate else value


@inline
def compute(now: int, at: Cursor, row: Row, slot: int) -> tuple[Vector, Vectors]:
    """What to `put`, and what to `combine` with the rest of the row."""
    job, round_index, row = at.job, row.known.round_index, _at_slot(row, slot)
    if now >= RESULT:
        return _result(at, row, slot), job.zeros
    x = peek(slot, job.zero) if job.staged and now == TERMS else logits(round_index, at, row)
    if now == TERMS:
        return terms(round_index, at, row, x)
    values = maxima(round_index, at, row, x)
    if job.skips_chunks and job.notes[round_index]:  # a NaN counts as infinite
        ends = full_like(values, -math.inf if job.nan_least else math.inf)
        values = larger(ends, values) if job.nan_least else smaller(ends, values)
    return x, values


@inline
def put(now: int, round_index: int, at: Cursor, slot: int, value: Vector) -> None:
    job = at.job
    if now == STREAMED:
        store_streaming(at.out, value)
    elif now == RESULT or (now == TERMS and job.parks):
        store(at.out, value)
    elif (
        job.staged
        if now == MAXES
        else job.keeps and not job.split and round_index == job.rounds - 1
    ):
        poke(slot, value)


@inline
def neutral(job: Frame, now: int) -> Vectors:
    return full_like(job.zeros, -greatest(job.zero)) if now == MAXES else job.zeros


@inline
def combine(now: int, these: Vectors, those: Vectors) -> Vectors:
    return larger(these, those) if now == MAXES else plus(these, those)


# A stretch of vectors

_LEAD = 256  # the columns by which a piece asks ahead for its `out`


@inline
def _moved(at: Cursor, rows: int, columns: int) -> Cursor:
    return cursor(at.job, at.origin, at.row + rows, at.column + columns, at.inside, at.live)


@inline
def _prefetch(tile: Tile, at: Cursor, now: int) -> None:
    """Along rows, the arithmetic of the terms hides the wait for the next tile and for `out`.
    Side by side, a tile is too large for that, so each pass asks for its own lines. Asking for
    a part of `out` that another thread is writing would take it from that thread."""
    job, round_index = at.job, tile.round_index
    ahead = _moved(at, job.rows_ahead, job.columns_ahead)
    if job.alone:
        return
    if job.side_by_side:
        reads = now == (MAXES if job.has_maxes[0] else TERMS) and round_index == 0
        reads |= now >= RESULT and not (job.buffered or job.parks)
        writes = now >= RESULT or (now == TERMS and job.parks)
    else:
        last = now == TERMS and round_index == job.rounds - 1
        reads = last and (job.has_maxes[0] != 0 or job.streams or round_index > 0)
        writes = last and not (job.streams or job.overlapped) and (job.parks or not job.split)
    if reads:
        prefetch(ahead.first_source)
        prefetch(ahead.second_source)
    if writes and job.along:
        prefetch(_moved(at, 0, _LEAD if job.split else 0).out)
    elif writes:
        prefetch((ahead if job.parks or job.side_by_side else at).out)


@inline
def _limited(at: Cursor, row: Row) -> Cursor:
    return restrict(at, is_before(at, row.limit)) if at.job.limited else at


@inline
def _step(tile: Tile, now: int, at: Cursor, row: Row, slot: int, result: Vectors) -> Vectors:
    _prefetch(tile, at, now)
    at = unmasked(at)
    value, part = compute(now, at, row, slot)
    put(now, tile.round_index, at, slot, value)
    return combine(now, result, part)


@inline
def two_steps(tile: Tile, now: int, at: Cursor, row: Row, slot: int, result: Vectors) -> Vectors:
    job, round_index, after = at.job, tile.round_index, _moved(at, 0, at.job.depth)
    _prefetch(tile, at, now)
    if job.size >= LINE:
        _prefetch(tile, after, now)
    value, part = compute(now, unmasked(at), row, slot)
    next_value, next_part = compute(now, unmasked(after), row, slot + job.size)
    put(now, round_index, at, slot, value)
    put(now, round_index, after, slot + job.size, next_value)
    return combine(now, result, combine(now, part, next_part))


@inline
def walk(tile: Tile, stretch: Stretch, now: int, result: Vectors) -> tuple[Vectors, int]:
    """Take the pass `now` down a stretch: pairs of vectors, single ones, and a ragged end. Returns
    `result` with its maxima or sums, and the column it came to: a long row ends at its limit."""
    job, start, stop, words = (
        tile.job,
        stretch.start,
        stretch.stop,
        tile.scratch + tile.job.words_at,
    )
    rows = rows_inside(job, stretch.row)
    at = cursor_at(job, stretch, start, rows)
    statistics = known(tile, skip_of(job, stretch.strip))
    begins = offset(job, tile.sequence + stretch.strip) if job.per_sequence else 0
    row = describe(at, statistics, words if now == MAXES else first_word(at, words), begins)
    if job.long and job.limited:
        stop = larger(smaller(stop, first(row.limit)), start)
    if job.draws and now == MAXES:
        forget(at, words)
    elif job.draws and (now >= RESULT or job.drops_terms):
        draw(at, stop - start, words)
    whole = (stop - start) // job.depth if job.along or stretch.row + job.span <= job.rows else 0
    paired, count = whole & ~1 if job.long else 0, vectors(job, stop - start)

    for k in range(0, paired, 2):
        at = cursor_at(job, stretch, start + k * job.depth, job.everywhere)
        result = two_steps(tile, now, at, row, stretch.slot + k * job.size, result)
    for k in range(paired, whole):
        at = cursor_at(job, stretch, start + k * job.depth, job.everywhere)
        at = at if job.long else _limited(at, row)
        result = _step(tile, now, at, row, stretch.slot + k * job.size, result)
    for k in range(whole, count):
        column = start + k * job.depth
        at = cursor_at(job, stretch, column, rows & within(job, stretch.stop - column))
        result = _step(tile, now, _limited(at, row), row, stretch.slot + k * job.size, result)
        if job.along:  # there is no more, but LLVM cannot tell
            break
    return result, start + count * job.depth
