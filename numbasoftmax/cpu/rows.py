"""The kernel for rows of one length. A unit of work is a tile, or a piece of one."""

from .notes import finish, merge
from .passes import process
from .simd.compiler import inline
from .simd.frame import Frame
from .simd.memory import fence
from .simd.vectors import smaller
from .spec import MERGE, PARTIALS, SUMMARISE, WHOLE, WRITE
from .tiles import Tile, unravel


@inline
def _locate(job: Frame, scratch: int, index: int, piece: int, notes: int) -> Tile:
    origin = unravel(job.origin, job.batch_axes, index // job.tiles_across)
    row = index % job.tiles_across * job.strips * job.span
    strips = smaller(job.strips, (job.rows - row + job.span - 1) // job.span)
    start = piece * job.piece
    stop = smaller(start + job.piece, job.width)
    return Tile(job, origin, row, strips, start, stop, job.block, 0, notes, job.pitch, scratch)


@inline
def _turn(job: Frame, stage: int, unit: int) -> tuple[int, int, int]:
    """The tile, the piece and the stage of a unit. `WHOLE` takes a tile through all three."""
    if stage == MERGE:
        return unit, 0, MERGE
    if stage != WHOLE:
        return unit // job.pieces, unit % job.pieces, stage
    turns = 2 * job.pieces + 1 if job.has_out else job.pieces + 1
    index, turn = unit // turns, unit % turns
    if turn < job.pieces:
        return index, turn, SUMMARISE
    if turn == job.pieces:
        return index, 0, MERGE
    return index, turn - job.pieces - 1, WRITE


@inline
def split_kernel(job: Frame, scratch: int, stage: int, first: int, last: int) -> None:
    size = (1 + job.sums) * job.pitch
    for unit in range(first, last):
        index, piece, todo = _turn(job, stage, unit)
        notes = job.notes + (index * job.pieces + (piece if todo == SUMMARISE else 0)) * size
        tile = _locate(job, scratch, index, piece, notes)
        if todo == MERGE:
            merge(tile, notes + size, size, job.pieces - 1)
            finish(tile)
        else:
            process(tile, SUMMARISE if todo == SUMMARISE else WRITE)
    if job.streams:
        fence()


@inline
def kernel(job: Frame, scratch: int, stage: int, first: int, last: int) -> None:
    for unit in range(first, last):
        index, piece = (unit, 0) if job.reduces else (unit // job.pieces, unit % job.pieces)
        process(_locate(job, scratch, index, piece, scratch + PARTIALS), WHOLE)
    if job.streams:
        fence()
