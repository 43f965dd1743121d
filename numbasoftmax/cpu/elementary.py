"""The elementary functions, on vectors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import float32, float64, int32, uint32, uint64

from .compiling.compiler import by_type, inline
from .compiling.vectors import (
    Vector,
    VectorType,
    absolute,
    cast,
    every,
    fma,
    from_libm,
    full_like,
    larger,
    polynomial,
    smaller,
    view,
    where,
)


class _Format(NamedTuple):
    """A type of float. Polynomials have their highest power first."""

    whole: Any  # the unsigned type of the same size
    fraction_bits: int
    bias: int
    exp: tuple[float, ...]  # for (exp(r) - 1) / r on |r| <= ln 2 / 2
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
# For -log(erfc(x)) / x from 0 to 4, and to 6: least squares, weighted by its effect on erf(x).
_ERF_32 = (
    *(4.0610449e-5, -3.8022452e-4, 1.2495071e-3, 2.0869026e-4, -0.019323597, 0.10281493),
    *(0.63661645, 1.1283792),
)  # within 4e-8
_ERF_64 = (
    *(-1.2108565585381478e-13, 5.270440580234049e-12, -1.0661334052818832e-10),
    *(1.3307688755568729e-9, -1.1462784780816511e-8, 7.20134755061453e-8, -3.383885176754583e-7),
    *(1.18719538289563e-6, -2.963333930941162e-6, 4.236455381078631e-6, 2.133861821009813e-6),
    *(-2.881782205199667e-5, 6.399480326675668e-5, 2.608424330502754e-5, -5.901878726696461e-4),
    *(1.6962196724105757e-3, -2.0919657570723114e-4, -0.019128446843122177, 0.10277260329445949),
    *(0.6366197723677143, 1.1283791670955121),
)  # within 4e-16
_LN2 = math.log(2)

# pi / 2 in three parts. The first two have 33 bits, so that up to a million of each is exact.
_HALF_PI = 1.57079632673412561417, 6.07710050630396597660e-11, 2.02226624879595063154e-21

# The C library takes one lane after another. Few formulas take the first three of a whole row.
arcsin, arccos, arctan = map(from_libm, ("asin", "acos", "atan"))
_far_sin, _far_cos, _wide_log10 = map(from_libm, ("sin", "cos", "log10"))


@by_type
def greatest(like: VectorType) -> Callable[[Vector], Vector]:
    """The greatest finite number, in every lane."""
    number = float(np.finfo(like.element.name).max)
    return lambda like: full_like(like, number)


@by_type
def epsilon(like: VectorType) -> Callable[[Vector], Vector]:
    """From 1 to the next number, in every lane."""
    number = float(np.finfo(like.element.name).eps)
    return lambda like: full_like(like, number)


def _exponential(x: VectorType, less_one: bool) -> Callable[[Vector], Vector]:
    whole, bits, bias, coefficients, _ = _FORMATS[x.element]
    series = polynomial(*coefficients)
    rounder = 1.5 * 2**bits + bias  # adding it rounds to an integer and applies the bias
    least, log2_e = -bias * _LN2, 1 / _LN2  # at the least, the bits of `two_to_n` spell 0

    def exponential(x: Vector) -> Vector:
        x = larger(x, least)
        biased = fma(x, log2_e, rounder)
        two_to_n = view(view(biased, whole) << bits, x)
        r = fma(biased - rounder, -_LN2, x)
        rest = -(1 - two_to_n) if less_one else two_to_n  # which keeps the sign of a zero
        return fma(series(r), r * two_to_n, rest)

    return exponential


@by_type
def exp_shifted(x: VectorType) -> Callable[[Vector], Vector]:
    """For x up to 88. NaN stays NaN; -inf, and results well below the normal numbers, give 0."""
    return _exponential(x, False)


@by_type
def _expm1_shifted(x: VectorType) -> Callable[[Vector], Vector]:
    """`exp(x) - 1` for such an x. Near 0 the power of two is 1, so nothing cancels."""
    return _exponential(x, True)


@by_type
def exp(x: VectorType) -> Callable[[Vector], Vector]:
    """For any x. Near overflow, `exp_shifted` would need a power of two that is past the floats."""
    top = math.floor(_FORMATS[x.element].bias * _LN2)

    def exponential(x: Vector) -> Vector:
        high = x > top
        result = exp_shifted(where(high, smaller(x - 2, top), x))
        return where(high, result * math.e**2, result)

    return exponential


@by_type
def floor(x: VectorType) -> Callable[[Vector], Vector]:
    """The largest whole number that is no larger. Not every processor has an instruction for it."""
    rounder = 2.0 ** _FORMATS[x.element].fraction_bits  # floats from here up are whole

    def whole_below(x: Vector) -> Vector:
        nearest = where(x < 0, x - rounder + rounder, x + rounder - rounder)
        below = where(nearest > x, nearest - 1, nearest)
        return where((absolute(x) < rounder) & (x != 0), below, x)

    return whole_below


@by_type
def exp2(x: VectorType) -> Callable[[Vector], Vector]:
    """`2 ** x`, which is exact for a whole number."""
    whole, bits, bias, _, _ = _FORMATS[x.element]
    rounder, most = 1.5 * 2**bits + bias, 2 * bias - 2

    def exponential(x: Vector) -> Vector:
        x = smaller(larger(x, -most), most)
        n = floor(x)
        half = floor(n / 2)  # 2 ** n may be past the floats, but each half of it is not
        first = view(view(half + rounder, whole) << bits, x)
        second = view(view(n - half + rounder, whole) << bits, x)
        return exp_shifted((x - n) * _LN2) * first * second

    return exponential


@inline
def expm1(x: Vector) -> Vector:
    """`exp(x) - 1`, accurate near 0."""
    return where(x > 80, exp(x), _expm1_shifted(x))


@inline
def tanh(x: Vector) -> Vector:
    """The hyperbolic tangent."""
    grown = _expm1_shifted(smaller(larger(x + x, -80), 80))
    return grown / (grown + 2)


@inline
def capped(x: Vector, cap: Vector) -> Vector:
    """`cap * tanh(x / cap)`, but -inf stays."""
    return where(x == -math.inf, x, cap * tanh(x * (1 / cap)))


@by_type
def logarithm(u: VectorType, excess: VectorType) -> Callable[[Vector, Vector], Vector]:
    """`log(u)` for a normal number above 0, where `excess` is `u - 1` before rounding."""
    whole, bits, bias, _, terms = _FORMATS[u.element]
    series = polynomial(*(2 / (2 * k + 1) for k in reversed(range(terms))))
    shift = int((2 - math.sqrt(2)) * 2**bits)  # carries into the exponent from sqrt(2) up

    def reduced(u: Vector, excess: Vector) -> Vector:
        exponent = ((view(u, whole) + shift) >> bits) - bias
        fraction = view(view(u, whole) - (exponent << bits), u)  # between sqrt(1/2) and sqrt(2)
        f = where(exponent == 0, excess, fraction - 1)
        s = f / (f + 2)
        return fma(cast(cast(exponent, int32), u), _LN2, s * series(s * s))

    return reduced


@inline
def _any_logarithm(u: Vector, excess: Vector) -> Vector:
    """Of 0, a negative number, infinity and NaN too."""
    special = where(u == 0, -math.inf, where(u < 0, math.nan, u))
    return where((u > 0) & (u < math.inf), logarithm(u, excess), special)


@inline
def quick_log(x: Vector) -> Vector:
    """Of a normal number above 0, or of NaN."""
    return fma(x, 0.0, logarithm(x, x - 1))


@inline
def log1p(x: Vector) -> Vector:
    """`log(1 + x)`, accurate near 0."""
    return where(x == 0, x, _any_logarithm(x + 1, x))  # which keeps the sign of a zero


@inline
def log(x: Vector) -> Vector:
    """The natural logarithm."""
    tiny = x < 2.0**-126
    u = where(tiny, x * 2.0**64, x)
    return _any_logarithm(u, u - 1) - where(tiny, 64 * _LN2, full_like(x, 0))


@inline
def log2(x: Vector) -> Vector:
    """The logarithm to base 2, which is exact for a power of two."""
    rough = log(x) * (1 / _LN2)
    nearest = floor(rough + 0.5)
    return where(exp2(nearest) == x, nearest, rough)


@by_type
def log10(x: VectorType) -> Callable[[Vector], Vector]:
    """The logarithm to base 10, which is exact for a power of ten."""
    if x.element == float64:
        return lambda x: _wide_log10(x)
    return lambda x: cast(log(cast(x, float64)) * (1 / math.log(10)), x)


@by_type
def erf(x: VectorType) -> Callable[[Vector], Vector]:
    """From 0 up it is `-expm1(-x * q(x))`, where `q` is so smooth that a polynomial fits it."""
    end, coefficients = (4.0, _ERF_32) if x.element == float32 else (6.0, _ERF_64)
    series = polynomial(*coefficients)

    def error_function(x: Vector) -> Vector:
        size = smaller(absolute(x), end)  # from where it rounds to 1
        result = -_expm1_shifted(-size * series(size))
        return where(x > 0, result, where(x < 0, -result, x))

    return error_function


@by_type
def _sine(x: VectorType, quarters: Any) -> Callable[[Vector, int], Vector]:
    """Of `x` plus so many quarters of a turn, for an `x` up to a million in size."""
    orders = range(5 if x.element == float32 else 9)[::-1]
    odd = polynomial(*((-1) ** k / math.factorial(2 * k + 1) for k in orders))
    even = polynomial(*((-1) ** k / math.factorial(2 * k) for k in orders))
    rounder, (high, middle, low) = 1.5 * 2**52, _HALF_PI

    def sine(x: Vector, quarters: int) -> Vector:
        wide = cast(x, float64)
        biased = fma(wide, 2 / math.pi, rounder)
        n, quadrant = biased - rounder, cast(view(biased, uint64), uint32) + quarters
        r = cast(wide - n * high - n * middle - n * low, x)
        value = where(quadrant & 1 == 0, r * odd(r * r), even(r * r))
        return where(quadrant & 2 == 0, value, -value)

    return sine


@inline
def sin(x: Vector) -> Vector:
    """The sine. A lane's bits do not depend on the others, even if one needs the C library."""
    near, value = absolute(x) < 1e6, _sine(x, 0)
    return value if every(near) else where(near, value, _far_sin(x))


@inline
def cos(x: Vector) -> Vector:
    """The cosine, likewise."""
    near, value = absolute(x) < 1e6, _sine(x, 1)
    return value if every(near) else where(near, value, _far_cos(x))


@by_type
def power(base: VectorType, exponent: VectorType) -> Callable[[Vector, Vector], Vector]:
    """`base ** exponent`, with NumPy's special values."""
    rounder = 2.0 ** _FORMATS[base.element].fraction_bits  # floats from here up are whole

    def raised(base: Vector, exponent: Vector) -> Vector:
        size, count = absolute(base), absolute(exponent)
        whole = (count >= rounder) | (count + rounder - rounder == count)
        odd = whole & (count < 2 * rounder) & (count / 2 + rounder - rounder != count / 2)
        result = where(size == 2, exp2(exponent), exp(exponent * log(size)))
        result = where((size == 1) & (count == count), 1, result)
        result = where(odd & ((base < 0) | (1 / base < 0)), -result, result)  # -0.0 counts
        result = where((base < 0) & (size < math.inf) & ~whole, math.nan, result)
        return where((exponent == 0) | (base == 1), 1, result)

    return raised


@inline
def reciprocal(x: Vector) -> Vector:
    """`1 / x`."""
    return 1 / x


@inline
def weighted(weight: Vector, value: Vector) -> Vector:
    """`weight * value`, but 0 where the weight is 0, whatever the value."""
    return weight * where(weight == 0, 0, value)


@inline
def floored(values: Vector) -> Vector:
    """-inf as the lowest finite float, so that 0 times it is 0."""
    return larger(values, -greatest(values))


@inline
def log_total(total: Vector, rest: Vector) -> Vector:
    """`log(total)`. A total near 1 has a single maximum, so `rest` is all that it has above 1."""
    return log1p(where((total > 0.5) & (total < 1.5), rest, total - 1))
