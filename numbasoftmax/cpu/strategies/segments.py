"""The kernel for sequences. A unit of work is an equal share of the elements.

The sequences that lie inside a share are done at once. One that crosses its edge is cut into
pieces there, so a share has notes for two: the end of a sequence, and the start of another.
"""

from ..compiling.compiler import inline
from ..compiling.frame import Frame
from ..compiling.vectors import larger, smaller
from ..spec import MERGE, NOTES, ROOMS, SUMMARISE, WHOLE
from .passes import process
from .statistics import finish, merge
from .tiles import Tile, offset, place


@inline
def _containing(job: Frame, column: int) -> int:
    low, high = 0, job.sequences
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if offset(job, middle) <= column else (low, middle)
    return low


@inline
def _short_ones(job: Frame, sequence: int, end: int) -> int:
    """How many sequences from this one on make a tile: those that fit a block, and the share."""
    count, most = 0, smaller(job.strips, job.sequences - sequence)
    while count < most:
        stop = offset(job, sequence + count + 1)
        if stop > smaller(end, offset(job, sequence + count) + job.block):
            break
        count += 1
    return count


@inline
def _share(job: Frame, scratch: int, stage: int, share: int, heads: int) -> None:
    origin, row = place(job, heads, job.span)
    size = (1 + job.sums) * job.size
    ends = job.notes + 2 * heads * job.pieces * size
    starts = ends + job.pieces * size
    room, begin = scratch + ROOMS, share * job.piece
    end = smaller(begin + job.piece, job.width)
    sequence = _containing(job, begin)
    while offset(job, sequence) < end:
        start, stop = offset(job, sequence), offset(job, sequence + 1)
        strips, block, notes, todo = 1, job.block, room, WHOLE
        if start < begin or stop > end:
            notes, todo = starts + start // job.piece * size, stage
            if start < begin and stage == SUMMARISE:
                notes = ends + share * size
        elif stage != SUMMARISE:
            sequence = larger(sequence + 1, _containing(job, end - 1))
            continue
        elif stop - start <= block:
            strips, block = _short_ones(job, sequence, end), job.piece
            stop = offset(job, sequence + strips)
        first, last = larger(start, begin), smaller(stop, end)
        pitch = job.pitch if todo == WHOLE else job.size
        tile = Tile(
            job,
            origin,
            row,
            strips,
            first,
            last,
            block,
            sequence,
            notes,
            pitch,
            scratch,
            room + NOTES,
        )
        if todo != MERGE:
            process(tile, todo)
        elif start >= begin:
            merge(tile, notes, ends + (share + 1) * size, size, (stop - 1) // job.piece - share)
            finish(tile)
        sequence += strips


@inline
def kernel(job: Frame, scratch: int, stage: int, first: int, last: int) -> None:
    for unit in range(first, last):
        _share(job, scratch, stage, unit // job.tiles, unit % job.tiles)
