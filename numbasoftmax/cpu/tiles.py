"""A tile is the work that one thread takes through all passes while it is in cache.

It is a few strips, and a strip is a run of vectors down one row, or down a few rows side by side.
"""

from typing import Any, NamedTuple

from .formats import load_one, unaligned
from .hooks import Row, columns, describe, unmasked
from .simd.compiler import inline
from .simd.frame import Cursor, Frame, cursor, restrict
from .simd.memory import peek, peek_lane, poke
from .simd.vectors import Mask, Vector, Vectors, every, first, full_like, larger, smaller
from .spec import NOTES, PARTIALS, SLOTS

AXIS_BYTES = 8 + 8 * SLOTS


class Tile(NamedTuple):
    job: Frame
    origin: Vector  # the address of each operand, at the outer axes of the batch
    row: int  # the first, on the last axis of the batch
    strips: int
    start: int  # columns
    stop: int
    block: int  # a running sum takes this many columns, and is then added to the strip's
    sequence: int  # the first, where the strips are sequences
    notes: int  # the address of each row's peak and sums
    pitch: int  # the bytes from one of those fields to the next
    scratch: int  # the address of this thread's memory


@inline
def unravel(origin: Vector, axes: int, index: int) -> Vector:
    """Move each operand to a flat index. `axes` lists a size and strides for each, last first."""
    while index > 0:
        size = peek(axes, index)
        origin = origin + peek(axes + 8, origin) * (index % size)
        index, axes = index // size, axes + AXIS_BYTES
    return origin


@inline
def offset(job: Frame, sequence: int) -> int:
    at = cursor(job, job.origin, 0, sequence, job.everywhere, job.everywhere)
    return load_one(at.offsets)


@inline
def rows_inside(job: Frame, row: int) -> Mask:
    return job.everywhere if job.along else job.lane_row < smaller(job.rows - row, job.span)


@inline
def recall(tile: Tile, strip: int) -> tuple[Vector, Vectors]:
    """The peak and the sums of the row that each lane of a strip is in."""
    job = tile.job
    if job.along:
        note = tile.notes + strip * job.itemsize
        return peek_lane(note, (job.zero,), 0)[0], peek_lane(
            note + tile.pitch, job.zeros, tile.pitch
        )
    note = tile.notes + strip * job.size
    return peek(note, job.zero), peek(note + tile.pitch, job.zeros, tile.pitch)


@inline
def _enter(at: Cursor, row: Row, cut: bool) -> Cursor:
    if at.job.limited and cut:
        at = restrict(at, columns(at) < row.limit)
    return unmasked(at)


@inline
def sweep(tile: Tile, step: Any, combine: Any, identity: Vectors, writes: bool) -> None:
    """Call `step` on each vector, and leave what it returns, combined, in the partial results.

    Entries past a row's limit are visited only by the pass that `writes`, and never read.
    """
    job = tile.job
    block = job.width if job.along and writes else tile.block
    buffer, begin = tile.scratch + PARTIALS + NOTES, tile.start
    while begin < tile.stop:
        origin, skipped, end = tile.origin, 0, smaller(begin + block, tile.stop)
        if job.nested:
            origin = unravel(origin, job.row_axes, begin // job.run)
            skipped = begin - begin % job.run
            end = smaller(end, skipped + job.run)
        for strip in range(tile.strips):
            index, start, stop = tile.row + strip * job.span, begin - skipped, end - skipped
            if job.segmented:
                index = tile.row
                start = larger(start, offset(job, tile.sequence + strip))
                stop = smaller(stop, offset(job, tile.sequence + strip + 1))
            rows = rows_inside(job, index)
            at = cursor(job, origin, index, start, rows, rows)
            result = _walk(at, stop, buffer, recall(tile, strip), step, combine, identity, writes)
            if not writes:
                partial = tile.scratch + strip * job.size * len(identity)
                if begin > tile.start:
                    result = combine(peek(partial, identity, job.size), result)
                poke(partial, result, job.size)
            buffer += _vectors(job, stop - start) * job.size
        begin = end


@inline
def _vectors(job: Frame, count: int) -> int:
    """The vectors that `count` columns take, with no division at run time."""
    padded = count + job.depth - 1
    return padded * job.reciprocal >> 32 if job.folded else padded // job.depth


@inline
def _walk(
    at: Cursor,
    stop: int,
    slot: int,
    known: Any,
    step: Any,
    combine: Any,
    result: Vectors,
    writes: bool,
) -> Vectors:
    """One strip: whole vectors, then the ragged end, then what lies past the limit."""
    job, origin, index, column, rows = at.job, at.origin, at.row, at.column, at.inside
    row, reach, everywhere = describe(at), stop, job.everywhere
    if job.along and job.limited:
        reach = smaller(stop, first(row.limit))
    if job.streams and job.along and writes:
        head = smaller(unaligned(at.out), stop - column)
        if head > 0:
            inside = job.lane_column < head
            step(
                _enter(cursor(job, origin, index, column, inside, inside), row, True),
                row,
                slot,
                known,
            )
            column, slot = column + head, slot + head * job.itemsize
    if every(rows):
        while column + job.depth <= reach:
            here = _enter(
                cursor(job, origin, index, column, everywhere, everywhere), row, not job.along
            )
            result = combine(result, step(here, row, slot, known))
            column, slot = column + job.depth, slot + job.size
    while column < reach:
        inside = rows & (job.lane_column < smaller(stop - column, job.lanes))
        here = _enter(cursor(job, origin, index, column, inside, inside), row, True)
        result = combine(result, step(here, row, slot, known))
        column, slot = column + job.depth, slot + job.size
    if job.along and job.limited and writes:
        while column < stop:
            inside = job.lane_column < smaller(stop - column, job.lanes)
            step(
                cursor(job, origin, index, column, inside, full_like(inside, False)),
                row,
                slot,
                known,
            )
            column += job.depth
    return result
