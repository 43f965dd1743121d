"""Passes that skip most of a long row, for filters that keep only its largest elements.

The first pass notes the maximum of each chunk in the buffer. A later round has a `threshold`, and
visits only the chunks that rise above it. A tile is one row.
"""

from numba import float64

from ..compiling.frame import only_if
from ..compiling.memory import peek, poke, reduce_each
from ..compiling.vectors import cast, lane_bits, larger, smaller, trailing_zeros
from ..elementary import greatest
from ..hooks import describe
from ..operations import threshold
from ..spec import CHUNK, MAXES
from .statistics import add_partial
from .steps import combine, neutral
from .tiles import Tile, cursor_at, cut, known, whole_row
from .walk import walk


@only_if("skips_chunks")
def note_maxima(tile: Tile) -> None:
    job, row, chunk = tile.job, whole_row(tile), CHUNK * tile.job.depth
    maxes, start, note = neutral(job, MAXES), 0, tile.buffer
    while start < row.stop:
        for lane in range(job.lanes):
            stop = smaller(start + chunk, row.stop)
            own, _ = walk(tile, cut(job, row, start, stop, 0), MAXES, neutral(job, MAXES))
            poke(tile.scratch + lane * job.size, own, 0, 1)
            maxes, start = larger(maxes, own), stop
        poke(note, reduce_each(tile.scratch, job.zeros, larger, 1), 0, 1)
        note += job.size
    add_partial(tile, row, MAXES, maxes)


@only_if("skips_chunks")
def skipping_pass(tile: Tile, now: int) -> None:
    """Visit each run of chunks above the threshold. One with a NaN was noted as infinite."""
    job, row, chunk = tile.job, whole_row(tile), CHUNK * tile.job.depth
    at = cursor_at(job, row, 0, job.everywhere)
    least = smaller(
        threshold(tile.round_index, at, describe(at, known(tile, 0), 0, 0)), greatest(job.zero)
    )
    total, begin, note = cast(neutral(job, now), float64), 0, tile.buffer
    while begin < row.stop:
        above = lane_bits(~(peek(note, least) <= least))
        while above:
            beyond = above + (above & -above)  # the carry runs through the lowest run of ones
            start = smaller(begin + trailing_zeros(above) * chunk, row.stop)
            stop = smaller(begin + trailing_zeros(beyond) * chunk, row.stop)
            part, _ = walk(tile, cut(job, row, start, stop, 0), now, neutral(job, now))
            total, above = combine(now, total, cast(part, float64)), above & beyond
        begin, note = begin + job.lanes * chunk, note + job.size
    add_partial(tile, row, now, cast(total, job.zero))
