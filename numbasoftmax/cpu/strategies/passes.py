"""The three passes over a tile: find the peaks, add up the terms, write the result.

A step handles one vector. Its `slot` is its place in the buffer, and `known` its rows' notes.
"""

from typing import Any

from ..compiling.compiler import inline
from ..compiling.frame import Cursor
from ..compiling.memory import peek, poke
from ..compiling.vectors import Vector, Vectors, full_like, larger, plus, smaller, where
from ..elementary import greatest
from ..formats import address_of, load, past_line, store, store_streaming, to_line
from ..hooks import Row, logits
from ..operations import terms, write
from ..spec import LINE, PEAKS, RESULT, SUMMARISE, TERMS, WHOLE, WRITE
from .statistics import add_partial, collect, finish
from .tiles import Stretch, Tile, cursor_at, cut, sweep, within
from .walk import walk


@inline
def _peak_step(at: Cursor, row: Row, slot: int, known: Any) -> Vectors:
    x = logits(at, row)
    if at.job.staged:
        poke(slot, x)
    return (x,)


@inline
def _peaks(tile: Tile, stretch: Stretch) -> None:
    peaks, _ = walk(tile, stretch, PEAKS, _peak_step, larger, (0 - greatest(tile.job.zero),))
    add_partial(tile, stretch, peaks, larger)


@inline
def find_peaks(tile: Tile) -> None:
    if tile.job.peaked:
        sweep(tile, _peaks, False)
        collect(tile, (tile.job.zero,), larger, 0)


@inline
def _terms_step(at: Cursor, row: Row, slot: int, known: Any) -> Vectors:
    job = at.job
    kept, sums = terms(at, row, peek(slot, job.zero) if job.staged else logits(at, row), known[0])
    if job.parks:
        store(at.out, kept)
    elif job.keeps and not job.split:
        poke(slot, kept)
    return sums


@inline
def add_terms(tile: Tile, stretch: Stretch) -> None:
    sums, _ = walk(tile, stretch, TERMS, _terms_step, plus, tile.job.zeros)
    add_partial(tile, stretch, sums, plus)


@inline
def _result(at: Cursor, row: Row, slot: int, known: Any) -> Vector:
    job = at.job
    if job.parks:
        x = load(at.out, at.live)
    elif job.buffered:
        x = peek(slot, job.zero)
    else:
        x = logits(at, row)
        if job.keeps:
            x = terms(at, row, x, known[0])[0]
    value = where(at.live, write(at, row, x, known[0], known[1]), job.blank)
    return value + load(at.out, at.inside) if job.accumulate else value


@inline
def _write_step(at: Cursor, row: Row, slot: int, known: Any) -> Vectors:
    store(at.out, _result(at, row, slot, known))
    return (at.job.zero,)


@inline
def _stream_step(at: Cursor, row: Row, slot: int, known: Any) -> Vectors:
    store_streaming(at.out, _result(at, row, slot, known))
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
    if address_of(at.out) == address_of(at.x) or not aligned:  # a tensor may start at any byte
        tail = head
    bounds = start, head, tail, stop
    for part in range(3):
        if bounds[part] < bounds[part + 1]:
            _write(tile, cut(job, stretch, bounds[part], bounds[part + 1], 0), part == 1)


@inline
def process(tile: Tile, stage: int) -> None:
    """Take a tile through a stage. To `WRITE` a piece of a sequence, its buffer is filled again."""
    job = tile.job
    if stage != WRITE:
        find_peaks(tile)
    if job.reduces:
        if stage != WRITE or (job.keeps and job.segmented):
            sweep(tile, add_terms, True)
        if stage != WRITE:
            collect(tile, job.zeros, plus, 1)
        if stage == WHOLE:
            finish(tile)
    if job.has_out and stage != SUMMARISE:
        sweep(tile, write_out, job.draws)
