"""The kernels for rows of one length. A unit of work is a tile, or a piece of one."""

from ..compiling.compiler import inline
from ..compiling.frame import Frame
from ..compiling.memory import fence
from ..compiling.vectors import smaller
from ..spec import MERGE, ROOMS, STAGES, STATISTICS, SUMMARISE, WHOLE, WRITE
from .passes import process
from .statistics import finish, merge, share_out
from .tiles import Tile, place


@inline
def locate(
    job: Frame,
    scratch: int,
    index: int,
    piece: int,
    round_index: int,
    statistics: int,
    whole: int,
    room: int,
) -> Tile:
    """`statistics` are the piece's own, and `whole` those that hold the state of its rows."""
    origin, row = place(job, index, job.strips * job.span)
    strips = smaller(job.strips, (job.rows - row + job.span - 1) // job.span)
    start, state = piece * job.piece, whole + (job.maxes + job.sums) * job.pitch
    stop = job.depth if job.packed else smaller(start + job.piece, job.width)
    return Tile(
        job,
        origin,
        row,
        strips,
        start,
        stop,
        job.block,
        0,
        statistics,
        state,
        job.pitch,
        round_index,
        scratch,
        room + STATISTICS,
    )


@inline
def kernel(job: Frame, scratch: int, stage: int, first: int, last: int) -> None:
    room = scratch + ROOMS
    for unit in range(first, last):
        index, piece = (unit, 0) if job.reduces else (unit // job.pieces, unit % job.pieces)
        process(locate(job, scratch, index, piece, 0, room, room, room), WHOLE)
    if job.streams:
        fence()


# Rows that are cut into pieces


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
    """A tile's shared statistics are those of its whole rows, and then those of each piece."""
    size, steps = job.fields * job.pitch, _steps(job) if stage == WHOLE else 1
    for number in range(first * steps, last * steps):
        index, piece, todo, round_index = _step(job, stage, number)
        merged = job.statistics + index * (1 + job.pieces) * size
        own, parked = merged + (1 + piece) * size, todo == WRITE and job.parks
        statistics, whole = (
            own if todo == SUMMARISE or parked else merged,
            own if parked else merged,
        )
        tile = locate(
            job,
            scratch,
            index,
            piece,
            round_index if job.rounds > 1 else 0,
            statistics,
            whole,
            scratch + ROOMS,
        )
        if todo == MERGE:
            merge(tile, own, own + size, size, job.pieces - 1)
            finish(tile)
            continue
        if parked:
            share_out(tile, merged)
        process(tile, SUMMARISE if todo == SUMMARISE else WRITE)
    if job.streams:
        fence()
