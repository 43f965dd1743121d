"""What each pass does with one vector. Its `slot` is its place in the buffer.

A step first computes and then stores, so that two can be computed together: the compiler would not
move the second's loads past the first's store.
"""

import math

from ..compiling.compiler import inline
from ..compiling.frame import Cursor, Frame
from ..compiling.memory import peek, poke
from ..compiling.vectors import Vector, Vectors, full_like, larger, plus, smaller, where
from ..elementary import greatest
from ..formats import load, store, store_streaming
from ..hooks import Row
from ..operations import epilogue, logits, maxima, terms
from ..spec import MAXES, RESULT, STREAMED, TERMS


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
            x, _ = terms(last, at, row, x)
    value = where(at.live, epilogue(last, at, row, x), job.blank)
    return value + load(at.out, at.inside) if job.accumulate else value


@inline
def compute(now: int, at: Cursor, row: Row, slot: int) -> tuple[Vector, Vectors]:
    """What to `put`, and what to `combine` with the rest of the row."""
    job, round_index = at.job, row.known.round_index
    if now >= RESULT:
        return _result(at, row, slot), job.zeros
    x = peek(slot, job.zero) if job.staged and now == TERMS else logits(round_index, at, row)
    if now == TERMS:
        return terms(round_index, at, row, x)
    values = maxima(round_index, at, row, x)
    if job.skips_chunks and round_index == 0:  # a NaN counts as infinite
        values = smaller(full_like(values, math.inf), values)
    return x, values


@inline
def put(now: int, round_index: int, at: Cursor, slot: int, value: Vector) -> None:
    job = at.job
    if now == STREAMED:
        store_streaming(at.out, value)
    elif now == RESULT or (now == TERMS and job.parks):
        store(at.out, value)
    elif (
        job.staged
        if now == MAXES
        else job.keeps and not job.split and round_index == job.rounds - 1
    ):
        poke(slot, value)


@inline
def neutral(job: Frame, now: int) -> Vectors:
    return full_like(job.zeros, -greatest(job.zero)) if now == MAXES else job.zeros


@inline
def combine(now: int, these: Vectors, those: Vectors) -> Vectors:
    return larger(these, those) if now == MAXES else plus(these, those)
