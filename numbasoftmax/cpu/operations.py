"""What is computed on a row. The strategies move the data, and call these on each vector.

An operation has up to four functions:

    terms(at, row, x, peak)        -> what to keep of each element, and what to add to each sum
    rebase(at, sums, rise, factor) -> a piece's sums, under a peak that is higher by `rise`
    finish(at, row, peak, sums)    -> what `write` needs of the row; it may store a row's results
    write(at, row, x, peak, state) -> the element of `out`

`x` is the logits, -inf where masked; in `write` it is what `terms` kept, if the operation keeps.
The peak of a row with nothing above -inf is the least finite number, so `x - peak` is not NaN.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from numba import types

from ..registry import Registry
from .compiling.compiler import inline
from .compiling.frame import Cursor, of_operation
from .compiling.vectors import Vector, Vectors, fma, full_like, where
from .elementary import exp, log1p
from .formats import load, load_columns, store
from .hooks import Row, input_gradient, is_at, sharpened, tempered_exp
from .philox import is_kept

Terms = tuple[Vector, Vectors]


@inline
def unchanged(at: Cursor, sums: Vectors, rise: Vector, factor: Vector) -> Vectors:
    return sums


@inline
def pass_sums(at: Cursor, row: Row, peak: Vector, sums: Vectors) -> Vectors:
    return sums


@inline
def no_terms(at: Cursor, row: Row, x: Vector, peak: Vector) -> Terms:
    return x, (x,)


@inline
def copy(at: Cursor, row: Row, x: Vector, peak: Vector, state: Vectors) -> Vector:
    return x


# What the strategies call. Each is the function of that name of the kernel's operation.
terms = of_operation("terms", lambda job: types.Tuple((job.vector, job.sums)))
rebase = of_operation("rebase", lambda job: job.sums)
conclude = of_operation("finish", lambda job: job.sums)
write = of_operation("write", lambda job: job.vector)


@dataclass(frozen=True)
class Operation:
    name: str
    sums: int = 0  # how many `terms` returns
    peaked: bool = False  # the row's maximum is found first
    keeps: bool = False
    sums_dropped: bool = False  # `terms` needs dropout's random words too
    blank: float = 0.0  # what a masked element is in `out`
    terms: Any = field(default=no_terms, repr=False)
    rebase: Any = field(default=unchanged, repr=False)
    finish: Any = field(default=pass_sums, repr=False)
    write: Any = field(default=copy, repr=False)


@inline
def weight(at: Cursor) -> Vector:
    return load(at.weight, at.inside) if at.job.has_weight else full_like(at.job.zero, 1)


@inline
def exp_anywhere(x: Vector) -> Vector:
    """For inputs that should be at most 0, but are the caller's."""
    return where(x > 88, math.inf, exp(x))


# Softmax


@inline
def exp_terms(at: Cursor, row: Row, x: Vector, peak: Vector) -> Terms:
    e = tempered_exp(at, row, x - peak)
    return e, (e,)


@inline
def exp_rebase(at: Cursor, sums: Vectors, rise: Vector, factor: Vector) -> Vectors:
    return (sums[0] * factor,)


@inline
def softmax_finish(at: Cursor, row: Row, peak: Vector, sums: Vectors) -> Vectors:
    return (weight(at) / sums[0],)


@inline
def softmax_write(at: Cursor, row: Row, e: Vector, peak: Vector, state: Vectors) -> Vector:
    return e * state[0]


# Logarithms. The peaks are counted apart, because adding their 1 would round small terms away.


@inline
def log_terms(at: Cursor, row: Row, x: Vector, peak: Vector) -> Terms:
    e, zero = tempered_exp(at, row, x - peak), at.job.zero
    return e, (where(x == peak, 1, zero), where(x == peak, 0, e))


@inline
def log_rebase(at: Cursor, sums: Vectors, rise: Vector, factor: Vector) -> Vectors:
    peaks, rest = sums[0], sums[1]
    return where(rise == 0, peaks, 0), where(rise == 0, rest, (peaks + rest) * factor)


@inline
def log_total(sums: Vectors) -> Vector:
    return log1p((sums[0] - 1) + sums[1])


@inline
def log_softmax_finish(at: Cursor, row: Row, peak: Vector, sums: Vectors) -> Vectors:
    return full_like(sums, log_total(sums) + (peak - peak))  # NaN for a peak of +inf


@inline
def log_softmax_write(at: Cursor, row: Row, x: Vector, peak: Vector, state: Vectors) -> Vector:
    return sharpened(at, row, x - peak) - state[0]


@inline
def logsumexp_finish(at: Cursor, row: Row, peak: Vector, sums: Vectors) -> Vectors:
    store(at.result, peak + log_total(sums))
    return sums


# The loss. Smoothing needs two more sums: of `peak - x`, and of the columns, to rebase that.


@inline
def gap_terms(at: Cursor, row: Row, x: Vector, peak: Vector) -> Terms:
    e, (peaks, rest) = log_terms(at, row, x, peak)
    return e, (peaks, rest, where(at.live, peak - x, 0), where(at.live, 1, at.job.zero))


@inline
def gap_rebase(at: Cursor, sums: Vectors, rise: Vector, factor: Vector) -> Vectors:
    peaks, rest = log_rebase(at, sums, rise, factor)
    return peaks, rest, fma(sums[3], rise, sums[2]), sums[3]


@inline
def summary_finish(at: Cursor, row: Row, peak: Vector, sums: Vectors) -> Vectors:
    logarithm = log_total(sums) + (peak - peak)
    store(at.peak, where(logarithm == -math.inf, logarithm, peak))
    store(at.log_total, logarithm)
    store(at.gap, sums[-2] / sums[-1])
    return sums


@inline
def loss_finish(at: Cursor, row: Row, peak: Vector, sums: Vectors) -> Vectors:
    job, counted = at.job, at.inside & (row.limit > 0)
    gap = peak - load_columns(at.x, row.label, counted)
    if job.smoothed:
        chosen = gap * (1 - job.smoothing) if job.smoothing < 1 else job.zero
        gap = fma(sums[-2] / sums[-1], job.smoothing, chosen)
    logarithm = log_total(sums) + (peak - peak)
    store(at.result, where(counted, gap + logarithm, 0))
    store(at.peak, peak)
    store(at.log_total, logarithm)
    return full_like(sums, 1 / (sums[0] + sums[1]) + (peak - peak))


@inline
def target(at: Cursor, row: Row) -> Vector:
    smoothing = at.job.smoothing
    floor = smoothing / at.job.classes
    return where(is_at(at, row.label), floor + (1 - smoothing), full_like(at.job.zero, floor))


@inline
def loss_write(at: Cursor, row: Row, e: Vector, peak: Vector, state: Vectors) -> Vector:
    return (e * state[0] - target(at, row)) * weight(at)


@inline
def label_terms(at: Cursor, row: Row, x: Vector, peak: Vector) -> Terms:
    counted = at.live & (load(at.labels, at.live) != at.job.ignore_index)
    return x, (where(counted, 1, at.job.zero),)


@inline
def label_finish(at: Cursor, row: Row, peak: Vector, sums: Vectors) -> Vectors:
    store(at.result, 1 / sums[0])
    return sums


@inline
def total_terms(at: Cursor, row: Row, x: Vector, peak: Vector) -> Terms:
    return x, (where(at.live, x, 0),)


@inline
def total_finish(at: Cursor, row: Row, peak: Vector, sums: Vectors) -> Vectors:
    store(at.result, sums[0] * weight(at))
    return sums


@inline
def normalise(at: Cursor, row: Row, x: Vector, peak: Vector, state: Vectors) -> Vector:
    return (x - load(at.peak, at.inside)) - load(at.log_total, at.inside)


@inline
def exp_gradient(at: Cursor, row: Row, x: Vector, peak: Vector, state: Vectors) -> Vector:
    p = exp_anywhere(normalise(at, row, x, peak, state))
    return fma(weight(at), p - target(at, row) if at.job.labelled else p, load(at.dy, at.live))


# Gradients. Here `x` is the forward result.


@inline
def backward_terms(at: Cursor, row: Row, y: Vector, peak: Vector) -> Terms:
    return y, (where(at.live, y, 0) * load(at.dy, at.live),)


@inline
def backward_write(at: Cursor, row: Row, y: Vector, peak: Vector, sums: Vectors) -> Vector:
    return input_gradient(at, row, y * (load(at.dy, at.live) - sums[0]))


@inline
def log_backward_terms(at: Cursor, row: Row, y: Vector, peak: Vector) -> Terms:
    return y, (load(at.dy, at.live),)


@inline
def log_backward_write(at: Cursor, row: Row, y: Vector, peak: Vector, sums: Vectors) -> Vector:
    return input_gradient(at, row, load(at.dy, at.live) - exp_anywhere(y) * sums[0])


# Dropout


@inline
def dropout(at: Cursor, row: Row, x: Vector, peak: Vector, state: Vectors) -> Vector:
    kept = is_kept(at, row.words) if at.job.has_index else at.live
    store(at.kept, kept)
    return where(kept, x * at.job.scale, 0) if at.job.scale != 0 else at.job.zero


@inline
def dropped_write(at: Cursor, row: Row, e: Vector, peak: Vector, state: Vectors) -> Vector:
    return dropout(at, row, e * state[0], peak, state)


@inline
def dropped_backward_terms(at: Cursor, row: Row, x: Vector, peak: Vector) -> Terms:
    e = tempered_exp(at, row, x - peak)
    return e, (e, e * dropout(at, row, load(at.dy, at.live), peak, (e,)))


@inline
def dropped_backward_rebase(at: Cursor, sums: Vectors, rise: Vector, factor: Vector) -> Vectors:
    return sums[0] * factor, sums[1] * factor


@inline
def dropped_backward_finish(at: Cursor, row: Row, peak: Vector, sums: Vectors) -> Vectors:
    return 1 / sums[0], sums[1] / sums[0]


@inline
def dropped_backward_write(at: Cursor, row: Row, e: Vector, peak: Vector, state: Vectors) -> Vector:
    dy = dropout(at, row, load(at.dy, at.live), peak, (e,))
    return input_gradient(at, row, e * state[0] * (dy - state[1]))


_EXP: dict[str, Any] = dict(sums=1, peaked=True, keeps=True, terms=exp_terms, rebase=exp_rebase)
_LOG: dict[str, Any] = dict(sums=2, peaked=True, terms=log_terms, rebase=log_rebase)
_GAP: dict[str, Any] = dict(sums=4, peaked=True, terms=gap_terms, rebase=gap_rebase)
_LOSS: dict[str, Any] = dict(keeps=True, finish=loss_finish, write=loss_write)

OPERATIONS = Registry(
    (operation.name, operation)
    for operation in (
        Operation("softmax", **_EXP, finish=softmax_finish, write=softmax_write),
        Operation(
            "log_softmax",
            **_LOG,
            blank=-math.inf,
            finish=log_softmax_finish,
            write=log_softmax_write,
        ),
        Operation("logsumexp", **_LOG, finish=logsumexp_finish),
        Operation("softmax_backward", 1, terms=backward_terms, write=backward_write),
        Operation("log_softmax_backward", 1, terms=log_backward_terms, write=log_backward_write),
        Operation("cross_entropy", **_LOG, **_LOSS),
        Operation("smoothed cross_entropy", **_GAP, **_LOSS),
        Operation("summary", **_LOG, finish=summary_finish),
        Operation("smoothed summary", **_GAP, finish=summary_finish),
        Operation("label_weight", 1, terms=label_terms, finish=label_finish),
        Operation("total", 1, terms=total_terms, finish=total_finish),
        Operation("normalise", write=normalise),
        Operation("exp_gradient", write=exp_gradient),
        Operation("dropout", write=dropout),
        Operation("softmax_dropout", **_EXP, finish=softmax_finish, write=dropped_write),
        Operation(
            "softmax_dropout_backward",
            sums=2,
            peaked=True,
            keeps=True,
            sums_dropped=True,
            terms=dropped_backward_terms,
            rebase=dropped_backward_rebase,
            finish=dropped_backward_finish,
            write=dropped_backward_write,
        ),
    )
)
