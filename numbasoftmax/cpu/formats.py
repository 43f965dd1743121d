"""Loads and stores that convert between an operand's type and the type of the arithmetic."""

from collections.abc import Callable
from typing import Any

from numba.core.types import float16, float32, int64, uint16, uint32

from .simd.compiler import by_type, inline
from .simd.memory import Place, PlaceType, address, read, stream, write
from .simd.vectors import Mask, Vector, cast, every, view, where


@inline
def from_bfloat16(bits: Vector) -> Vector:
    return view(cast(bits, uint32) << 16, float32)


@inline
def to_bfloat16(value: Vector) -> Vector:
    bits = view(value, uint32)
    nearest_even = bits + 0x7FFF + ((bits >> 16) & 1)
    return cast(where(value == value, nearest_even, 0x7FC00000) >> 16, uint16)


@inline
def from_float16(bits: Vector) -> Vector:
    """For processors with no instruction for it."""
    wide = cast(bits, uint32)
    magnitude = (wide & 0x7FFF) << 13
    finite = view(view(magnitude, float32) * 2.0**112, uint32)  # moves the exponent's bias
    unsigned = where(magnitude >= 0x7C00 << 13, magnitude | 0x7F800000, finite)
    return view(unsigned | ((wide & 0x8000) << 16), float32)


@inline
def to_float16(value: Vector) -> Vector:
    bits = view(value, uint32)
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    subnormal = view(view(magnitude, float32) + 0.5, uint32) - (126 << 23)  # the sum rounds it
    result = where(magnitude < 113 << 23, subnormal, normal)
    result = where(value == value, where(magnitude < 143 << 23, result, 0x7C00), 0x7E00)
    return cast(result | ((bits >> 16) & 0x8000), uint16)


@by_type
def decode(place: PlaceType, stored: Any) -> Callable[..., Vector]:
    """What `read` gave, with no loss: as float32, float64, int64 or a mask."""
    if place.dtype == "bool":
        return lambda place, stored: stored != 0
    if place.dtype == "bfloat16":
        return lambda place, stored: from_bfloat16(stored)
    if place.dtype == "float16" and place.native_half:
        return lambda place, stored: cast(view(stored, float16), float32)
    if place.dtype == "float16":
        return lambda place, stored: from_float16(stored)
    element = stored.element if stored.real else int64
    return lambda place, stored: cast(stored, element)


@by_type
def encode(place: PlaceType, value: Any) -> Callable[..., Vector]:
    if place.dtype == "bfloat16":
        return lambda place, value: to_bfloat16(cast(value, float32))
    if place.dtype == "float16" and place.native_half:
        return lambda place, value: view(cast(cast(value, float32), float16), uint16)
    if place.dtype == "float16":
        return lambda place, value: to_float16(cast(value, float32))
    element = place.stored.element
    return lambda place, value: cast(value, element)


@by_type
def load(place: PlaceType, mask: Mask) -> Callable[..., Vector]:
    """The lanes of an operand, 0 outside the mask. Floats come in the type of the arithmetic."""
    if "float" not in place.dtype:
        return lambda place, mask: decode(place, read(place, mask))
    compute = place.compute.element
    return lambda place, mask: cast(decode(place, read(place, mask)), compute)


@inline
def store(place: Place, value: Vector, mask: Mask) -> None:
    write(place, encode(place, value), mask)


@by_type
def unaligned(place: PlaceType) -> Callable[..., int]:
    """The elements from a dense place to the next boundary of a whole vector."""
    itemsize, lanes = place.stored.bits // 8, place.stored.lanes
    return lambda place: (-address(place) & (itemsize * lanes - 1)) // itemsize


@by_type
def store_streaming(place: PlaceType, value: Vector, mask: Mask) -> Callable[..., None]:
    """Like `store`, and past the caches where the vector is whole and aligned."""
    size = place.stored.bits // 8 * place.stored.lanes

    def streaming(place: Place, value: Vector, mask: Mask) -> None:
        if every(mask) and address(place) & (size - 1) == 0:
            stream(place, encode(place, value))
        else:
            store(place, value, mask)

    return streaming
