"""The kernel for sequences. A unit of work is an equal share of the elements.

The sequences that lie inside a share are done at once. One that crosses its edge is cut into
pieces there, so a share has statistics for two: the end of a sequence, and the start of another.
"""

from ..compiling.compiler import inline, replacing
from ..compiling.frame import Frame
from ..compiling.vectors import larger, smaller
from ..spec import MERGE, STAGES, STATISTICS, SUMMARISE, WHOLE
from .rounds import merge, process
from .tiles import new_tile, offset, place, with_statistics

_in_sequence = replacing("sequence", "block", "round_index")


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
def _goes_on(job: Frame, sequence: int, end: int) -> bool:
    """Whether a share has this sequence too. Empty ones at its end are its own."""
    empty_here = job.per_sequence and sequence < job.sequences and offset(job, sequence + 1) == end
    return empty_here or offset(job, sequence) < end


@inline
def _share(job: Frame, scratch: int, stage: int, round_index: int, share: int, heads: int) -> None:
    origin, row = place(job, heads, job.span)
    size = job.record
    ends = job.statistics + 2 * heads * job.pieces * size
    starts = ends + job.pieces * size
    room, begin = scratch + STATISTICS, share * job.piece
    end = smaller(begin + job.piece, job.width)
    sequence = 0 if job.per_sequence and not share else _containing(job, begin)
    while _goes_on(job, sequence, end):
        start, stop = offset(job, sequence), offset(job, sequence + 1)
        strips, block, own, whole, todo = 1, job.block, room, room, WHOLE
        if start < begin or stop > end:
            whole, todo = starts + start // job.piece * size, stage
            own = ends + share * size if start < begin else whole
        elif stage != SUMMARISE or round_index > 0:
            sequence = larger(sequence + 1, _containing(job, end - 1))
            continue
        elif stop - start <= block:
            strips, block = _short_ones(job, sequence, end), job.piece
            stop = offset(job, sequence + strips)
        tile = new_tile(job, scratch, origin, row, strips, larger(start, begin), smaller(stop, end))
        tile = _in_sequence(tile, sequence, block, round_index)
        pitch = job.pitch if todo == WHOLE else job.size
        tile = with_statistics(tile, own if stage == SUMMARISE else whole, whole, own, pitch)
        if todo != MERGE:
            process(tile, todo)
        elif start >= begin:
            merge(tile, own, ends + (share + 1) * size, size, (stop - 1) // job.piece - share)
        sequence += strips


@inline
def kernel(job: Frame, scratch: int, stage: int, first: int, last: int) -> None:
    round_index = stage // STAGES if job.rounds > 1 else 0
    for unit in range(first, last):
        _share(job, scratch, stage % STAGES, round_index, unit // job.tiles, unit % job.tiles)
