"""A tile is the work that one thread takes through all passes while it is in cache.

It is a few strips, and a strip is a run of vectors down one row, or down a few rows side by side.
"""

from typing import NamedTuple

from ..compiling.compiler import inline, replacing
from ..compiling.frame import Cursor, Frame, cursor
from ..compiling.memory import peek
from ..compiling.vectors import Mask, Vector, Vectors, lane_numbers, larger, permute, smaller
from ..formats import load_one
from ..hooks import Known
from ..spec import BLOCK, SLOTS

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
    statistics: int  # the address of each row's maxima and sums
    state: int  # and of what its rounds remember
    pitch: int  # the bytes from one of those fields to the next
    round_index: int  # the present round
    scratch: int  # the address of this thread's running sums
    buffer: int  # the address of what is kept between passes
    carries: int  # of the states of a piece's scans
    notes: int  # and of the maximum of each chunk of the row


class Stretch(NamedTuple):
    """One block of one strip."""

    origin: Vector  # where rows are nested, at the outer axes of the row too
    strip: int
    row: int
    start: int  # columns
    stop: int
    slot: int  # its place in the buffer
    number: int  # of the block
    last: bool  # of the blocks


@inline
def unravel(origin: Vector, axes: int, index: int) -> Vector:
    """Move each operand to a flat index. `axes` lists a size and strides for each, last first."""
    while index > 0:
        size = peek(axes, index)
        origin = origin + peek(axes + 8, origin) * (index % size)
        index, axes = index // size, axes + AXIS_BYTES
    return origin


@inline
def place(job: Frame, index: int, step: int) -> tuple[Vector, int]:
    """The origin and the first row of a tile, where tiles are `step` rows apart."""
    row = index // job.tiles_between % job.tiles_across * step
    return unravel(job.origin, job.batch_axes, index), row


@inline
def offset(job: Frame, sequence: int) -> int:
    at = cursor(job, job.origin, 0, sequence, job.everywhere, job.everywhere)
    return load_one(at.offsets)


@inline
def rows_inside(job: Frame, row: int) -> Mask:
    return job.everywhere if job.along else job.lane_row < smaller(job.rows - row, job.span)


@inline
def skip_of(job: Frame, strip: int) -> int:
    """The bytes from the start of each field of a tile's statistics to those of a strip."""
    return strip * (job.itemsize if job.along else job.size)


@inline
def known(tile: Tile, skip: int) -> Known:
    """The statistics of the rows whose own lie `skip` bytes into each field."""
    return Known(
        tile.statistics + skip, tile.state + skip, tile.pitch, tile.round_index, tile.scratch
    )


@inline
def new_tile(
    job: Frame, scratch: int, origin: Vector, row: int, strips: int, start: int, stop: int
) -> Tile:
    """A tile in its first round, which keeps everything in the thread's own memory."""
    buffer, records = scratch + job.buffer_at, scratch + job.statistics_at
    block, pitch = (BLOCK * job.lanes, job.size) if job.alone else (job.block, job.pitch)
    notes = buffer + job.planes * job.plane
    tile = Tile(
        job, origin, row, strips, start, stop, block, 0, 0, 0, 0, 0, scratch, buffer, 0, notes
    )
    return with_statistics(tile, records, records, 0, pitch)


@inline
def with_statistics(tile: Tile, present: int, whole: int, piece: int, pitch: int) -> Tile:
    """The tile with three records: where its `present` round's maxima and sums go, what its
    `whole` rows remember, and the one of its `piece`, which keeps the states of scans."""
    job = tile.job
    state, carries = whole + (job.maxes + job.sums) * pitch, piece + job.fields * pitch
    return _with_records(tile, present, state, carries, pitch)


_with_records = replacing("statistics", "state", "carries", "pitch")
in_round = replacing("round_index")
_with_columns = replacing("start", "stop", "buffer")
_with_row = replacing("strips", "row", "sequence", "statistics", "state")


@inline
def narrowed(tile: Tile, start: int, stop: int) -> Tile:
    """Some columns of a tile that is one row."""
    return _with_columns(tile, start, stop, tile.buffer + (start - tile.start) * tile.job.itemsize)


@inline
def one_strip(tile: Tile, strip: int) -> Tile:
    """A strip as a tile of its own."""
    job, sequence, skip = tile.job, tile.sequence + strip, skip_of(tile.job, strip)
    row, start, stop = tile.row + strip * job.span, tile.start, tile.stop
    if job.segmented:
        start, stop = larger(start, offset(job, sequence)), smaller(stop, offset(job, sequence + 1))
        row = tile.row
    tile = _with_row(tile, 1, row, sequence, tile.statistics + skip, tile.state + skip)
    return _with_columns(tile, start, stop, tile.buffer + strip * job.strip)


@inline
def at_sequence(tile: Tile, origin: Vector, strip: int) -> Vector:
    """Move what is one a sequence to that of a strip."""
    job = tile.job
    return origin + job.sequence_stride * (tile.sequence + strip) if job.per_sequence else origin


@inline
def vectors(job: Frame, count: int) -> int:
    """How many `count` columns take."""
    return (count + job.depth - 1) // job.depth


@inline
def whole_row(tile: Tile) -> Stretch:
    """Of a tile that is one row."""
    return Stretch(tile.origin, 0, tile.row, tile.start, tile.stop, tile.buffer, 0, True)


@inline
def cut(job: Frame, whole: Stretch, start: int, stop: int, number: int) -> Stretch:
    """Some columns of a stretch along a row."""
    slot, last = whole.slot + (start - whole.start) * job.itemsize, stop == whole.stop
    return Stretch(whole.origin, whole.strip, whole.row, start, stop, slot, number, last)


@inline
def cursor_at(job: Frame, stretch: Stretch, column: int, inside: Mask) -> Cursor:
    return cursor(job, stretch.origin, stretch.row, column, inside, inside)


@inline
def from_column(job: Frame, values: Vectors, moves: Vector) -> Vectors:
    """Each lane takes the values from so many columns further on in its row."""
    return permute(values, (lane_numbers(job.lane_column) + moves * job.apart) & job.lanes - 1)


@inline
def within(job: Frame, count: int) -> Mask:
    """The lanes in a vector's first `count` columns."""
    return job.lane_column < smaller(count, job.lanes)
