"""The kernel that writes each row in the loop that sums the next.

The sums keep the arithmetic units busy and the writing the ports to memory, so together they take
little longer than the sums alone. A tile is one row.
"""

from ..compiling.compiler import inline, replacing
from ..compiling.frame import Frame
from ..compiling.memory import fence
from ..compiling.vectors import first, larger, smaller
from ..formats import prefetch, to_line
from ..hooks import describe
from ..spec import PLANE, RESULT, SHARED, STATISTICS, STREAMED, TERMS
from .passes import can_stream, find_maxes, write_out
from .rows import locate
from .statistics import add_partial, collect, finish
from .tiles import Tile, cursor_at, cut, known, whole_row, with_statistics
from .walk import two_steps, walk

_with_buffer = replacing("buffer")


@inline
def _overlap(tile: Tile, behind: Tile, sums: bool, writes: bool) -> None:
    """The writing is `shift` columns ahead, so it starts on a line of `out`, and it has read each
    part of the buffer before the sums replace it. What the loop cannot write goes first."""
    job, this, that = tile.job, whole_row(tile), whole_row(behind)
    pair, everywhere = 2 * job.depth, job.everywhere
    here, there = cursor_at(job, this, 0, everywhere), cursor_at(job, that, 0, everywhere)
    row, its_row = describe(here, known(tile, 0), 0, 0), describe(there, known(behind, 0), 0, 0)
    shift = to_line(there.out)
    shared = smaller(first(row.limit), smaller(first(its_row.limit), job.width) - shift)
    both = sums and writes and (not job.streams or can_stream(job, that, shift))
    shared = larger(shared, 0) // pair * pair if both else 0
    if job.streams:  # the line that this row shares with the next is written through the cache
        prefetch(cursor_at(job, this, job.width - 1, everywhere).out)
    bounds = 0, shift, shift + shared, job.width
    for part in range(0, 4 if writes else 0, 2):
        write_out(behind, cut(job, that, bounds[part], bounds[part + 1], 0))

    start, number, now = 0, 0, STREAMED if job.streams else RESULT
    while sums and start < job.width:
        stop, total = smaller(start + job.block, job.width), job.zeros
        while start < smaller(stop, shared):
            at, slot = cursor_at(job, that, start + shift, everywhere), start * job.itemsize
            two_steps(behind, now, at, its_row, that.slot + slot + shift * job.itemsize, total)
            at = cursor_at(job, this, start, everywhere)
            total = two_steps(tile, TERMS, at, row, this.slot + slot, total)
            start += pair
        rest = cut(job, this, start, stop, number)
        total, _ = walk(tile, rest, TERMS, total)
        add_partial(tile, rest, TERMS, total)
        start, number = stop, number + 1


@inline
def kernel(job: Frame, scratch: int, stage: int, first: int, last: int) -> None:
    """There is one turn more than there are rows."""
    behind = locate(job, scratch, first, 0)
    for unit in range(first, last + 1):
        tile, sums = locate(job, scratch, smaller(unit, last - 1), 0), unit < last
        statistics = scratch + (SHARED if unit & 1 else STATISTICS)
        tile = with_statistics(tile, statistics, statistics, 0, job.pitch)
        if job.staged and unit & 1:
            tile = _with_buffer(tile, tile.buffer + 2 * PLANE)
        if sums:
            find_maxes(tile)
        _overlap(tile, behind, sums, unit > first)
        if sums:
            collect(tile, TERMS)
            finish(tile)
        behind = tile
    if job.streams:
        fence()
