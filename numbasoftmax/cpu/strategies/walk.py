"""The inner loops: a pass takes a step on each vector of a stretch."""

from typing import Any

from ..compiling.compiler import inline
from ..compiling.frame import Cursor, cursor, restrict
from ..compiling.vectors import Vectors, first, larger, smaller
from ..formats import prefetch
from ..hooks import Row, describe, is_before, unmasked
from ..philox import draw, first_word, forget
from ..spec import LINE, PEAKS, RESULT, TERMS, WORDS
from .tiles import Stretch, Tile, cursor_at, known, offset, rows_inside, vectors, within


@inline
def _moved(at: Cursor, rows: int, columns: int) -> Cursor:
    return cursor(at.job, at.origin, at.row + rows, at.column + columns, at.inside, at.live)


@inline
def _prefetch(at: Cursor, now: int, turn: int) -> None:
    """Along rows, the arithmetic of the terms hides the wait for the next tile and for `out`.
    Side by side, a tile is too large for that, so each pass asks for its own lines."""
    job = at.job
    ahead = _moved(at, job.rows_ahead, job.columns_ahead)
    if job.side_by_side:
        reads = now == (PEAKS if job.peaked & 1 else TERMS) and turn == 0
        reads |= now == RESULT and not (job.buffered or job.parks)
        writes = now == RESULT or (now == TERMS and job.parks)
    else:
        reads = (
            now == TERMS and turn == job.rounds - 1 and (job.peaked != 0 or job.streams or turn > 0)
        )
        writes = (
            now == TERMS
            and turn == job.rounds - 1
            and not job.streams
            and (job.parks or not job.split)
        )
    if reads:
        prefetch(ahead.first_source)
        prefetch(ahead.second_source)
    if writes and job.overlapped:
        prefetch(_moved(at, -job.strips, job.block).out)
    elif writes:
        prefetch((ahead if job.parks or job.side_by_side else at).out)


@inline
def _limited(at: Cursor, row: Row) -> Cursor:
    return restrict(at, is_before(at, row.limit)) if at.job.limited else at


@inline
def walk(
    tile: Tile, stretch: Stretch, now: int, step: Any, combine: Any, result: Vectors
) -> tuple[Vectors, int]:
    """Combine what `step` makes of each vector in the pass `now`: pairs, single vectors, and a
    ragged end. Also returns the column that it came to, since a long row ends at its limit."""
    job, start, stop, words = tile.job, stretch.start, stretch.stop, tile.scratch + WORDS
    rows = rows_inside(job, stretch.row)
    at = cursor_at(job, stretch, start, rows)
    statistics = known(tile, stretch.strip * (job.itemsize if job.along else job.size))
    begins = offset(job, tile.sequence + stretch.strip) if job.per_sequence else 0
    row = describe(at, statistics, words if now == PEAKS else first_word(at, words), begins)
    if job.long and job.limited:
        stop = larger(smaller(stop, first(row.limit)), start)
    if job.draws and now == PEAKS:
        forget(words)
    elif job.draws and (now == RESULT or job.drops_terms):
        draw(at, stop - start, words)
    whole = (stop - start) // job.depth if job.along or stretch.row + job.span <= job.rows else 0
    paired, count = whole & ~1 if job.long else 0, vectors(job, stop - start)

    for k in range(0, paired, 2):
        at = cursor_at(job, stretch, start + k * job.depth, job.everywhere)
        after, slot = _moved(at, 0, job.depth), stretch.slot + k * job.size
        _prefetch(at, now, tile.turn)
        if job.size >= LINE:
            _prefetch(after, now, tile.turn)
        one = step(unmasked(at), row, slot)
        other = step(unmasked(after), row, slot + job.size)
        result = combine(result, combine(one, other))
    for k in range(paired, whole):
        at = cursor_at(job, stretch, start + k * job.depth, job.everywhere)
        _prefetch(at, now, tile.turn)
        at = unmasked(at if job.long else _limited(at, row))
        result = combine(result, step(at, row, stretch.slot + k * job.size))
    for k in range(whole, count):
        column = start + k * job.depth
        at = cursor_at(job, stretch, column, rows & within(job, stretch.stop - column))
        _prefetch(at, now, tile.turn)
        at = unmasked(_limited(at, row))
        result = combine(result, step(at, row, stretch.slot + k * job.size))
        if job.along:  # there is no more, but LLVM cannot tell
            break
    return result, start + count * job.depth
