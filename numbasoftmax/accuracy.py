"""The one comparison with float64 that the tests, the benchmark and the workbench share."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

RELATIVE_BOUND = {"float32": 1e-5, "float64": 1e-13}  # 16-bit types: one unit in the last place


@dataclass(frozen=True)
class Mismatch:
    """The worst wrong element of a result, and how many are wrong.

    `error` and `bound` are absolute. A misplaced NaN or inf has an infinite error.
    """

    where: tuple[int, ...]
    got: float
    expected: float
    error: float
    bound: float
    count: int

    def __str__(self) -> str:
        return (
            f"{self.count:,} wrong, the worst at {list(self.where)}: got {self.got:.9g}, "
            f"expected {self.expected:.9g} (off by {self.error:.3g}, allowed {self.bound:.3g})"
        )


@np.errstate(all="ignore")
def mismatch(
    got: ArrayLike, expected: ArrayLike, *, scale: ArrayLike | None = None
) -> Mismatch | None:
    """None when `got` is as close to `expected` as its type promises; else what is wrong.

    The bound is relative to each expected value, or to `scale` where that is larger: the size of
    the terms that cancel in it. NaN and inf must be in the same places, and so must zeros that
    have no scale. A value too small for the type of the arithmetic may be flushed to 0.

    >>> print(mismatch(np.float32([0.5, 0]), [0.5, 1e-9]))
    1 wrong, the worst at [1]: got 0, expected 1e-09 (off by 1e-09, allowed 1e-14)
    """
    got, expected = np.asarray(got), np.asarray(expected).astype(np.float64, copy=False)
    if got.shape != expected.shape:
        raise ValueError(f"the result has shape {got.shape}, but must have {expected.shape}")
    size = np.abs(expected) if scale is None else np.fmax(np.abs(expected), scale)
    bound = np.where(np.isfinite(size), _bound(size, got.dtype), 0)
    wide = got.astype(np.float64)
    error = np.abs(wide - expected)
    wrong = ~(error <= bound)
    if wrong.any():  # equal infinities, NaN beside NaN, and values that overflow the type
        wrong &= (got != expected.astype(got.dtype)) & ~(np.isnan(wide) & np.isnan(expected))
    if not wrong.any():
        return None
    error = np.where(np.isnan(error), np.inf, error)
    worst = np.argmax(np.where(wrong, error / bound, -1))
    where = tuple(int(k) for k in np.unravel_index(worst, got.shape))
    value, right, off, allowed = (float(array[where]) for array in (wide, expected, error, bound))
    return Mismatch(where, value, right, off, allowed, int(wrong.sum()))


@np.errstate(all="ignore")
def gradient_scale(
    dy: ArrayLike, y: ArrayLike, axis: int | tuple[int, ...] | None = -1, *, log: bool = False
) -> NDArray[np.float64]:
    """The `scale` for `softmax_backward(dy, y)`, or with `log` for `log_softmax_backward`.

    Each element is a difference of its own term and its share of the row's sum. The sum's terms
    cancel too, so it counts as no smaller than their Euclidean norm.
    """
    dy, y = np.asarray(dy).astype(np.float64), np.asarray(y).astype(np.float64)
    terms, share = (dy, np.exp(y)) if log else (dy * y, y)
    norm = np.sqrt(np.square(terms).sum(axis, keepdims=True))
    return np.fmax(np.abs(terms), share * np.fmax(np.abs(terms.sum(axis, keepdims=True)), norm))


def _bound(size: NDArray[np.float64], dtype: np.dtype[Any]) -> NDArray[np.float64]:
    if dtype.kind in "biu":
        return np.zeros_like(size)
    if dtype.name in RELATIVE_BOUND:
        bound = RELATIVE_BOUND[dtype.name] * size
    else:
        limits = ml_dtypes.finfo(dtype)
        exponent = np.frexp(np.maximum(size, float(limits.tiny)))[1]
        bound = np.ldexp(1.0, exponent - 1 - limits.nmant)
    tiny = float(np.finfo(np.float64 if dtype.name == "float64" else np.float32).tiny)
    return np.where(size == 0, 0, np.where(size < tiny, np.maximum(bound, tiny), bound))
