"""The three passes over a tile: find the peaks, add up the terms, write the result."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .formats import load, prefetch, store, store_streaming
from .hooks import Row, logits
from .notes import collect, finish
from .operations import terms, write
from .simd.compiler import by_type, inline
from .simd.frame import Cursor
from .simd.memory import peek, poke
from .simd.vectors import Vector, Vectors, VectorType, full_like, larger, plus, where
from .spec import SUMMARISE, WHOLE, WRITE
from .tiles import Tile, sweep


@by_type
def _least(like: VectorType) -> Callable[[Vector], Vector]:
    least = float(np.finfo(like.element.name).min)
    return lambda like: full_like(like, least)


@inline
def _peak_step(at: Cursor, row: Row, slot: int, known: Any) -> Vectors:
    x = logits(at, row)
    if at.job.staged:
        poke(slot, x)
    return (x,)


@inline
def _terms_step(at: Cursor, row: Row, slot: int, known: Any) -> Vectors:
    job = at.job
    if job.peaked:
        prefetch(at.x, job.ahead)
    x = peek(slot, job.zero) if job.staged else logits(at, row)
    kept, sums = terms(at, row, x, known[0])
    if job.keeps:
        poke(slot, kept)
    return sums


@inline
def _write_step(at: Cursor, row: Row, slot: int, known: Any) -> Vectors:
    job = at.job
    x = peek(slot, job.zero) if job.keeps or job.staged else logits(at, row)
    value = where(at.live, write(at, row, x, known[0], known[1]), job.blank)
    if job.accumulate:
        value = value + load(at.out, at.inside)
    if job.streams:
        store_streaming(at.out, value, at.inside)
    else:
        store(at.out, value, at.inside)
    return (value,)


@inline
def process(tile: Tile, stage: int) -> None:
    """Take a tile through a stage. To `WRITE` a piece, its buffer is first filled again."""
    job = tile.job
    if job.peaked:
        least = (_least(job.zero),)
        if stage != WRITE or job.staged:
            sweep(tile, _peak_step, larger, least, False)
        if stage != WRITE:
            collect(tile, least, larger, 0)
    if job.reduces:
        if stage != WRITE or job.keeps:
            sweep(tile, _terms_step, plus, job.zeros, False)
        if stage != WRITE:
            collect(tile, job.zeros, plus, 1)
        if stage == WHOLE:
            finish(tile)
    if job.has_out and stage != SUMMARISE:
        sweep(tile, _write_step, plus, (job.zero,), True)
