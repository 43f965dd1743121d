"""The exponential and the logarithm, on vectors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import float32, float64, uint32, uint64

from .simd.compiler import by_type
from .simd.vectors import Vector, VectorType, cast, fma, polynomial, view, where


class _Format(NamedTuple):
    whole: Any  # the unsigned type of the same size
    fraction_bits: int
    bias: int
    exp: tuple[float, ...]  # a polynomial for exp(r) on |r| <= ln 2 / 2, highest power first
    log_terms: int


_MINIMAX = 0.008290229, 0.041898392, 0.1666764, 0.49999145, 0.9999997, 1  # within 1e-7
_TAYLOR = tuple(1 / math.factorial(k) for k in reversed(range(13)))
_FORMATS = {
    float32: _Format(uint32, 23, 127, _MINIMAX, 5),
    float64: _Format(uint64, 52, 1023, _TAYLOR, 10),
}
_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_LOW = -2.1219444005469058e-4


@by_type
def exp(x: VectorType) -> Callable[[Vector], Vector]:
    """For x up to 88. NaN stays NaN; -inf, and results too small to be normal, give 0."""
    whole, bits, bias, coefficients, _ = _FORMATS[x.element]
    series = polynomial(*coefficients)
    rounder = 1.5 * 2**bits + bias  # adding it rounds to an integer and applies the bias
    least, log2_e = (1.005 - bias) * math.log(2), 1 / math.log(2)

    def exponential(x: Vector) -> Vector:
        biased = fma(x, log2_e, rounder)
        n = biased - rounder
        r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
        two_to_n = view(view(biased, whole) << bits, x)
        return where(x < least, 0, series(r) * two_to_n)

    return exponential


@by_type
def log1p(x: VectorType) -> Callable[[Vector], Vector]:
    """`log(1 + x)` for a finite x >= 0, NaN or -1."""
    whole, bits, bias, _, terms = _FORMATS[x.element]
    series = polynomial(*(2 / (2 * k + 1) for k in reversed(range(terms))))
    shift = int((2 - math.sqrt(2)) * 2**bits)  # carries into the exponent from sqrt(2) up

    def logarithm(x: Vector) -> Vector:
        u = x + 1
        exponent = ((view(u, whole) + shift) >> bits) - bias
        fraction = view(view(u, whole) - (exponent << bits), x)  # between sqrt(1/2) and sqrt(2)
        f = where(exponent == 0, x, fraction - 1)  # 1 + x would round a small x away
        s = f / (f + 2)
        result = fma(cast(cast(exponent, uint32), x), _LN2_HIGH + _LN2_LOW, s * series(s * s))
        return where(u > 0, result, u - math.inf)

    return logarithm
