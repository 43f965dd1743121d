"""The three passes over a tile: find the peaks, add up the terms, write the result.

A step handles one vector. Its `slot` is its place in the buffer.
"""

from ..compiling.compiler import inline
from ..compiling.frame import Cursor, each_round
from ..compiling.memory import peek, poke
from ..compiling.vectors import Vector, Vectors, full_like, larger, plus, smaller, where
from ..elementary import greatest
from ..formats import address_of, load, past_line, store, store_streaming, to_line
from ..hooks import Row
from ..operations import logits, maxima, terms, write
from ..spec import LINE, PEAKS, RESULT, SUMMARISE, TERMS, WHOLE, WRITE
from .statistics import add_partial, collect, finish, first_guesses, next_guesses
from .tiles import Stretch, Tile, cursor_at, cut, in_round, sweep, within
from .walk import walk


@inline
def _peak_step(at: Cursor, row: Row, slot: int) -> Vectors:
    x = logits(row.known.turn, at, row)
    if at.job.staged:
        poke(slot, x)
    return maxima(row.known.turn, at, row, x)


@inline
def _peaks(tile: Tile, stretch: Stretch) -> None:
    lowest = full_like(tile.job.zeros, -greatest(tile.job.zero))
    peaks, _ = walk(tile, stretch, PEAKS, _peak_step, larger, lowest)
    add_partial(tile, stretch, peaks, larger, tile.job.peaks)


@inline
def find_peaks(tile: Tile) -> None:
    if tile.job.peaked >> tile.turn & 1:
        sweep(tile, _peaks, False)
        collect(tile, larger, 0, tile.job.peaks)


@inline
def _terms_step(at: Cursor, row: Row, slot: int) -> Vectors:
    job, turn = at.job, row.known.turn
    kept, sums = terms(turn, at, row, peek(slot, job.zero) if job.staged else logits(turn, at, row))
    if job.parks:
        store(at.out, kept)
    elif job.keeps and not job.split and turn == job.rounds - 1:
        poke(slot, kept)
    return sums


@inline
def add_terms(tile: Tile, stretch: Stretch) -> None:
    sums, _ = walk(tile, stretch, TERMS, _terms_step, plus, tile.job.zeros)
    add_partial(tile, stretch, sums, plus, tile.job.sums)


@inline
def _result(at: Cursor, row: Row, slot: int) -> Vector:
    job, last = at.job, larger(at.job.rounds - 1, 0)
    if job.parks:
        x = load(at.out, at.live)
    elif job.buffered:
        x = peek(slot, job.zero)
    else:
        x = logits(last, at, row)
        if job.keeps:
            x = terms(last, at, row, x)[0]
    value = where(at.live, write(last, at, row, x), job.blank)
    return value + load(at.out, at.inside) if job.accumulate else value


@inline
def _write_step(at: Cursor, row: Row, slot: int) -> Vectors:
    store(at.out, _result(at, row, slot))
    return (at.job.zero,)


@inline
def _stream_step(at: Cursor, row: Row, slot: int) -> Vectors:
    store_streaming(at.out, _result(at, row, slot))
    return (at.job.zero,)


@inline
def _write(tile: Tile, stretch: Stretch, streams: bool) -> None:
    """The results, and then blanks from the row's limit on."""
    job = tile.job
    if streams:
        _, column = walk(tile, stretch, RESULT, _stream_step, plus, (job.zero,))
    else:
        _, column = walk(tile, stretch, RESULT, _write_step, plus, (job.zero,))
    while job.long and job.limited and column < stretch.stop:
        inside = within(job, stretch.stop - column)
        at, value = cursor_at(job, stretch, column, inside), full_like(job.zero, job.blank)
        if streams:
            store_streaming(at.out, value)
        else:
            store(at.out, value + load(at.out, inside) if job.accumulate else value)
        column += job.depth


@inline
def write_out(tile: Tile, stretch: Stretch) -> None:
    """Only whole lines of memory can go past the caches. In place, they are in them already."""
    job = tile.job
    if not job.streams:
        _write(tile, stretch, False)
        return
    start, stop = stretch.start, stretch.stop
    at = cursor_at(job, stretch, start, job.everywhere)
    head = smaller(start + to_line(at.out), stop)
    tail = larger(stop - past_line(cursor_at(job, stretch, stop, job.everywhere).out), head)
    aligned = address_of(cursor_at(job, stretch, head, job.everywhere).out) % LINE == 0
    if (
        address_of(at.out) == address_of(at.first_source) or not aligned
    ):  # a tensor may start at any byte
        tail = head
    bounds = start, head, tail, stop
    for part in range(3):
        if bounds[part] < bounds[part + 1]:
            _write(tile, cut(job, stretch, bounds[part], bounds[part + 1], 0), part == 1)


@inline
def _round(whole: Tile, stage: int, turn: int) -> None:
    """To `WRITE` a piece of a sequence, its buffer is filled again."""
    job, tile = whole.job, in_round(whole, turn)
    repeats, again = job.repeats >> turn & 1, stage == WHOLE or turn == whole.turn
    if repeats:  # such a row is never cut into pieces
        first_guesses(tile)
    while again:
        if stage != WRITE:
            find_peaks(tile)
        if stage != WRITE or (job.keeps and job.segmented):
            sweep(tile, add_terms, True)
        if stage != WRITE:
            collect(tile, plus, job.peaks, job.sums)
        again = next_guesses(tile) if repeats else False
        if stage == WHOLE and not again:
            finish(tile)


@inline
def process(tile: Tile, stage: int) -> None:
    """Take a tile through a stage of its round, or through the `WHOLE` of every round."""
    each_round(_round, tile, stage)
    if tile.job.has_out and stage != SUMMARISE:
        sweep(tile, write_out, tile.job.draws)
