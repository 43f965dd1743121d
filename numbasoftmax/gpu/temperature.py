"""Temperature, fused into the multiplication that the exponential needs anyway."""

import functools
import math

import numpy as np

from .instructions import constant, exp2, scalar, where
from .settings import FLOAT, HAS_BIAS, LOWEST, SCALED
from .values import Row, Temperature, Tile

LOG2E = math.log2(math.e)
BOOST = 2.0**64  # brings a tiny temperature to where its reciprocal is finite


@functools.lru_cache(maxsize=64)
def host_temperature(temperature: float, dtype: str) -> tuple[float, ...]:
    """The fields of `Temperature` for a number."""
    top = int(np.finfo(dtype).maxexp) - 2
    if temperature == 0:
        return 2.0**top, 2.0**top, 2.0**top, 0.0
    mantissa, power = math.frexp(temperature)
    first = min(max(-power, -top), top) if abs(power) > 64 else 0
    fine = math.ldexp(1 / mantissa, min(max(-power - first, -top), top - 1))
    return 2.0**first, fine, fine * LOG2E, fine


def temperature_of(temperature: Tile) -> Temperature:
    """The same for a row's own temperature. One that is not allowed makes the row NaN."""
    frozen, one = temperature == 0, constant(1.0, FLOAT)
    allowed = (temperature >= 0) & (temperature <= -LOWEST)
    if HAS_BIAS:
        allowed = allowed & ~frozen
    coarse = where(frozen, one * -LOWEST, where(temperature < 1 / BOOST, one * BOOST, one))
    boosted = where(allowed, where(frozen, one * (4 / -LOWEST), temperature * coarse), math.nan)
    fine = 1 / boosted
    return Temperature(coarse, fine, LOG2E / boosted, where(frozen & allowed, 0.0, fine))


def is_frozen(row: Row) -> bool:
    """Whether the temperature is 0."""
    if SCALED:
        return scalar(row.temperature.slope == 0)
    return False


def divided(values: Tile, row: Row) -> Tile:
    """`values / temperature`."""
    if SCALED:
        return values * row.temperature.coarse * row.temperature.fine
    return values


def tempered(gaps: Tile, row: Row) -> Tile:
    """Differences of loaded values, as differences of logits.

    Subtracting comes first, so nothing overflows; except beside a bias, where the load has divided.
    """
    if HAS_BIAS:
        return gaps
    return divided(gaps, row)


def exp_shifted(gaps: Tile) -> Tile:
    """`exp` of what is not above 0."""
    return exp2(gaps * LOG2E)


def exponents_of(gaps: Tile, row: Row) -> Tile:
    """`tempered(gaps)` in base 2."""
    if SCALED and not HAS_BIAS:
        return gaps * row.temperature.coarse * row.temperature.exponent
    return gaps * LOG2E


def exp_tempered(gaps: Tile, row: Row) -> Tile:
    """`exp(tempered(gaps))`."""
    return exp2(exponents_of(gaps, row))


def chain_rule(gradient: Tile, row: Row) -> Tile:
    """From the gradient of the logits to that of `x`."""
    if SCALED:
        return gradient * row.temperature.slope * row.temperature.coarse
    return gradient
