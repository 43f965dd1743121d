"""The exponential and the logarithm, on vectors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import float32, float64, uint32, uint64

from .compiling.compiler import by_type
from .compiling.vectors import (
    Vector,
    VectorType,
    cast,
    fma,
    full_like,
    larger,
    polynomial,
    view,
    where,
)


class _Format(NamedTuple):
    whole: Any  # the unsigned type of the same size
    fraction_bits: int
    bias: int
    exp: tuple[
        float, ...
    ]  # a polynomial for (exp(r) - 1) / r on |r| <= ln 2 / 2, highest power first
    log_terms: int


_EXP_32 = 0.008290229, 0.041898392, 0.1666764, 0.49999145, 0.9999997  # within 1e-7
_EXP_64 = (
    *(2.7620088445409746e-7, 2.763265575933203e-6, 2.4801521295954376e-5, 1.984119061583585e-4),
    *(1.3888888917213717e-3, 8.333333367332009e-3, 0.04166666666662413, 0.16666666666615607),
    *(0.5, 1.0000000000000013),
)  # within 1e-15
_FORMATS = {
    float32: _Format(uint32, 23, 127, _EXP_32, 5),
    float64: _Format(uint64, 52, 1023, _EXP_64, 10),
}
_LN2 = math.log(2)


@by_type
def greatest(like: VectorType) -> Callable[[Vector], Vector]:
    """The greatest finite number, in every lane."""
    number = float(np.finfo(like.element.name).max)
    return lambda like: full_like(like, number)


@by_type
def exp(x: VectorType) -> Callable[[Vector], Vector]:
    """For x up to 88. NaN stays NaN; -inf, and results well below the normal numbers, give 0."""
    whole, bits, bias, coefficients, _ = _FORMATS[x.element]
    series = polynomial(*coefficients)
    rounder = 1.5 * 2**bits + bias  # adding it rounds to an integer and applies the bias
    least, log2_e = -bias * _LN2, 1 / _LN2  # at the least, the bits of `two_to_n` spell 0

    def exponential(x: Vector) -> Vector:
        x = larger(x, least)
        biased = fma(x, log2_e, rounder)
        two_to_n = view(view(biased, whole) << bits, x)
        r = fma(biased - rounder, -_LN2, x)
        return fma(series(r), r * two_to_n, two_to_n)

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
        result = fma(cast(cast(exponent, uint32), x), _LN2, s * series(s * s))
        return where(u > 0, result, u - math.inf)

    return logarithm
