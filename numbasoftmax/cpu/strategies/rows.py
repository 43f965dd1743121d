"""The kernels for rows of one length. A unit of work is a tile, or a piece of one."""

from ..compiling.compiler import inline
from ..compiling.frame import Frame
from ..compiling.memory import fence
from ..compiling.vectors import plus, smaller
from ..formats import prefetch, to_line
from ..spec import MERGE, NOTES, ROOM, ROOMS, SUMMARISE, WHOLE, WRITE
from .passes import add_terms, find_peaks, process, write_out
from .statistics import collect, finish, merge, share_out
from .tiles import Stretch, Tile, cursor_at, cut, place, vectors


@inline
def _locate(job: Frame, scratch: int, index: int, piece: int, notes: int, room: int) -> Tile:
    origin, row = place(job, index, job.strips * job.span)
    strips = smaller(job.strips, (job.rows - row + job.span - 1) // job.span)
    start, buffer = piece * job.piece, room + NOTES
    stop = job.depth if job.packed else smaller(start + job.piece, job.width)
    return Tile(
        job, origin, row, strips, start, stop, job.block, 0, notes, job.pitch, scratch, buffer
    )


@inline
def kernel(job: Frame, scratch: int, stage: int, first: int, last: int) -> None:
    room = scratch + ROOMS
    for unit in range(first, last):
        index, piece = (unit, 0) if job.reduces else (unit // job.pieces, unit % job.pieces)
        process(_locate(job, scratch, index, piece, room, room), WHOLE)
    if job.streams:
        fence()


# Wide rows


@inline
def _row(tile: Tile, strip: int) -> Stretch:
    slot = tile.buffer + strip * vectors(tile.job, tile.stop) * tile.job.size
    return Stretch(tile.origin, strip, tile.row + strip, 0, tile.stop, slot, 0, True)


@inline
def _overlap(tile: Tile, behind: Tile, strip: int, sums: bool, writes: bool) -> None:
    """Take turns, a block at a time, so that the stores drain during the arithmetic. The writing
    keeps ahead in the buffer that they may share, and its blocks end where lines of `out` do."""
    job, this, that = tile.job, _row(tile, strip), _row(behind, strip)
    shift = to_line(cursor_at(job, that, 0, job.everywhere).out)
    if job.streams:  # the line that this row shares with the next is written through the cache
        prefetch(cursor_at(job, this, job.width - 1, job.everywhere).out)
    start, written, number = 0, 0, 0
    while start < job.width:
        stop = smaller(start + job.block, job.width)
        if writes:
            end = smaller(stop + shift, job.width)
            write_out(behind, cut(job, that, written, end, 0))
            written = end
        if sums:
            add_terms(tile, cut(job, this, start, stop, number))
        start, number = stop, number + 1


@inline
def overlapped_kernel(job: Frame, scratch: int, stage: int, first: int, last: int) -> None:
    """Each tile is written while the next is summed, so there is one turn more than tiles."""
    rooms = scratch + ROOMS
    behind = _locate(job, scratch, first, 0, rooms, rooms)
    for unit in range(first, last + 1):
        room, sums, writes = rooms + (unit & 1) * ROOM, unit < last, unit > first
        index = smaller(unit, last - 1)
        tile = _locate(job, scratch, index, 0, room, room if job.staged else rooms)
        if sums:
            find_peaks(tile)
        for k in range(job.strips):
            _overlap(tile, behind, k, sums and k < tile.strips, writes and k < behind.strips)
        if sums:
            collect(tile, job.zeros, plus, 1)
            finish(tile)
        behind = tile
    if job.streams:
        fence()


# Rows that are cut into pieces


@inline
def _turns(job: Frame) -> int:
    """To take a tile through all stages."""
    return 2 * job.pieces + 1 if job.has_out else job.pieces + 1


@inline
def _turn(job: Frame, stage: int, number: int) -> tuple[int, int, int]:
    """The tile, the piece and the stage of a turn."""
    if stage == MERGE:
        return number, 0, MERGE
    if stage != WHOLE:
        return number // job.pieces, number % job.pieces, stage
    index, turn = number // _turns(job), number % _turns(job)
    if turn < job.pieces:
        return index, turn, SUMMARISE
    if turn == job.pieces:
        return index, 0, MERGE
    return index, 2 * job.pieces - turn, WRITE  # backwards, since the last pieces are in cache


@inline
def split_kernel(job: Frame, scratch: int, stage: int, first: int, last: int) -> None:
    """A tile's shared notes are those of its whole rows, and then those of each piece."""
    size, turns = (1 + job.sums) * job.pitch, _turns(job) if stage == WHOLE else 1
    for number in range(first * turns, last * turns):
        index, piece, todo = _turn(job, stage, number)
        merged = job.notes + index * (1 + job.pieces) * size
        own = merged + (1 + piece) * size
        notes = own if todo == SUMMARISE or (todo == WRITE and job.parks) else merged
        tile = _locate(job, scratch, index, piece, notes, scratch + ROOMS)
        if todo == MERGE:
            merge(tile, own, own + size, size, job.pieces - 1)
            finish(tile)
            continue
        if todo == WRITE and job.parks:
            share_out(tile, merged)
        process(tile, SUMMARISE if todo == SUMMARISE else WRITE)
    if job.streams:
        fence()
