"""The kernels for rows of one length. A unit of work is a tile, or a piece of one."""

from ..compiling.compiler import inline, replacing
from ..compiling.frame import Frame
from ..compiling.memory import fence
from ..compiling.vectors import smaller
from ..spec import LINE, MERGE, STAGES, SUMMARISE, WHOLE, WRITE
from .rounds import merge, process
from .statistics import share_out
from .tiles import Tile, in_round, narrowed, new_tile, place, with_statistics


@inline
def locate(job: Frame, scratch: int, index: int, piece: int) -> Tile:
    """A piece of a tile, in its first round, with its statistics in the thread's own memory."""
    origin, row = place(job, index, job.strips * job.span)
    strips = smaller(job.strips, (job.rows - row + job.span - 1) // job.span)
    start = piece * job.piece
    stop = job.depth if job.packed else smaller(start + job.piece, job.width)
    return new_tile(job, scratch, origin, row, strips, start, stop)


@inline
def kernel(job: Frame, scratch: int, stage: int, first: int, last: int) -> None:
    for unit in range(first, last):
        index, piece = (unit, 0) if job.reduces else (unit // job.pieces, unit % job.pieces)
        process(locate(job, scratch, index, piece), WHOLE)
    if job.streams:
        fence()


@inline
def lone_kernel(job: Frame, scratch: int) -> None:
    """For one row. All that the other kernels work out about tiles is known, and folds away."""
    process(new_tile(job, scratch + -scratch % LINE, job.origin, 0, 1, 0, job.width), WHOLE)


# Rows that are cut into pieces

_with_notes = replacing("notes")


@inline
def _steps(job: Frame) -> int:
    """To take a tile through all stages."""
    return job.rounds * (job.pieces + 1) + (job.pieces if job.has_out else 0)


@inline
def _step(job: Frame, stage: int, number: int) -> tuple[int, int, int, int]:
    """The tile, the piece, the stage and the round of a step."""
    if stage % STAGES == MERGE:
        return number, 0, MERGE, stage // STAGES
    if stage != WHOLE:
        return number // job.pieces, number % job.pieces, stage % STAGES, stage // STAGES
    index, step = number // _steps(job), number % _steps(job)
    round_index, piece = step // (job.pieces + 1), step % (job.pieces + 1)
    if round_index == job.rounds:  # backwards, since the last pieces are in cache
        return index, job.pieces - 1 - piece, WRITE, round_index - 1
    return (
        (index, piece, SUMMARISE, round_index)
        if piece < job.pieces
        else (index, 0, MERGE, round_index)
    )


@inline
def split_kernel(job: Frame, scratch: int, stage: int, first: int, last: int) -> None:
    """A tile's shared statistics are those of its whole rows and of each piece, then its notes."""
    size, steps = job.record, _steps(job) if stage == WHOLE else 1
    for number in range(first * steps, last * steps):
        index, piece, todo, round_index = _step(job, stage, number)
        merged = job.statistics + index * job.shared
        own, parked = merged + (1 + piece) * size, todo == WRITE and job.parks
        statistics = own if todo == SUMMARISE or parked else merged
        tile = locate(job, scratch, index, piece)
        tile = with_statistics(tile, statistics, own if parked else merged, own, job.pitch)
        tile = _with_notes(tile, merged + (1 + job.pieces) * size)
        tile = in_round(tile, round_index if job.rounds > 1 else 0)
        if todo == MERGE:
            merge(narrowed(tile, 0, job.width), own, own + size, size, job.pieces - 1)
            continue
        if parked:
            share_out(tile, merged)
        process(tile, SUMMARISE if todo == SUMMARISE else WRITE)
    if job.streams:
        fence()
