"""Loads and stores that convert between an operand's type and the type of the arithmetic."""

import math
from collections.abc import Callable
from typing import Any

from numba.types import boolean, float16, float32, int64, none, uint16, uint32

from .compiling.compiler import I64, by_type, inline, primitive
from .compiling.frame import on_operand
from .compiling.memory import (
    Place,
    PlaceType,
    address,
    prefetch_line,
    read,
    read_at,
    read_one,
    stream,
    write,
    write_at,
)
from .compiling.vectors import Mask, Vector, cast, view, where
from .spec import LINE


@inline
def from_bfloat16(bits: Vector) -> Vector:
    return view(cast(bits, uint32) << 16, float32)


@inline
def to_bfloat16(value: Vector) -> Vector:
    bits = view(where(value == value, value, math.nan), uint32)  # a NaN's bits may not carry
    return cast((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, uint16)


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


@inline
def as_float32(values: Vector) -> Vector:
    """The nearest float32, in the type of the arithmetic."""
    return cast(cast(values, float32), values)


@inline
def as_float16(values: Vector) -> Vector:
    """The nearest float16, in the type of the arithmetic."""
    return cast(from_float16(to_float16(cast(values, float32))), values)


@inline
def as_bfloat16(values: Vector) -> Vector:
    """The nearest bfloat16, in the type of the arithmetic."""
    return cast(from_bfloat16(to_bfloat16(cast(values, float32))), values)


@by_type
def _decoded(place: PlaceType, stored: Any) -> Callable[..., Vector]:
    """From what a place stores to the type in which it is loaded."""
    element = place.loaded.element
    if place.dtype == "bfloat16":
        return lambda _, bits: cast(from_bfloat16(bits), element)
    if place.dtype == "float16" and place.native_half:
        return lambda _, bits: cast(cast(view(bits, float16), float32), element)
    if place.dtype == "float16":
        return lambda _, bits: cast(from_float16(bits), element)
    return (lambda _, stored: stored != 0) if element == boolean else lambda _, v: cast(v, element)


@by_type
def _encoded(place: PlaceType, value: Any) -> Callable[..., Vector]:
    """The reverse."""
    element = place.stored.element
    if place.dtype == "bfloat16":
        return lambda _, value: to_bfloat16(cast(value, float32))
    if place.dtype == "float16" and place.native_half:
        return lambda _, value: view(cast(cast(value, float32), float16), uint16)
    if place.dtype == "float16":
        return lambda _, value: to_float16(cast(value, float32))
    return lambda _, value: cast(value, element)


@inline
def _load(place: Place, mask: Mask) -> Vector:
    """`(operand, mask)`: the operand's lanes at the cursor, and 0 outside the mask."""
    return _decoded(place, read(place, mask))


@inline
def _load_beyond(place: Place, offsets: Vector, mask: Mask) -> Vector:
    """`(operand, offsets, mask)`: what lies so many bytes beyond each lane's place, or else 0."""
    return _decoded(place, read_at(place, offsets, mask))


@inline
def _lookup(place: Place, indices: Vector, size: Vector) -> Vector:
    """`(table, indices, size)`: some entries of a table, and NaN for an index outside it."""
    inside = (indices >= 0) & (indices < size)
    return where(inside, _load_beyond(place, indices * _itemsize(place), inside), math.nan)


@inline
def _store(place: Place, value: Vector) -> None:
    """`(operand, value)`: store the lanes that exist, in the operand's type."""
    write(place, _encoded(place, value))


@inline
def _stream(place: Place, value: Vector) -> None:
    """`(operand, value)`: store a whole, aligned vector past the caches."""
    stream(place, _encoded(place, value))


@inline
def _store_beyond(place: Place, offsets: Vector, mask: Mask, value: Vector) -> None:
    """`(operand, offsets, mask, value)`: store the lanes of the mask so many bytes further on."""
    write_at(place, offsets, mask, _encoded(place, value))


_itemsize = primitive(lambda place: (int64, lambda *_: I64(place.stored.bits // 8)))


_lanes, _number, _nothing = (lambda lanes: lanes), (lambda _: int64), (lambda _: none)

# An operand that the job does not have reads as 0, and ignores what is written to it.
load = on_operand(_load, _lanes)
load_integers = on_operand(_load, _lanes, "int64")
lookup = on_operand(_lookup, _lanes)
load_beyond = on_operand(_load_beyond, _lanes)
store_beyond = on_operand(_store_beyond, _nothing)
load_one = on_operand(read_one, _number)  # (operand): the first lane of an integer operand
store = on_operand(_store, _nothing)
store_streaming = on_operand(_stream, _nothing)
prefetch = on_operand(prefetch_line, _nothing)  # (operand)
address_of = on_operand(address, _number)  # (operand)
itemsize = on_operand(_itemsize, _number)  # (operand)


@inline
def past_line(operand: Any) -> int:
    """The elements since a line of memory began."""
    return address_of(operand) % LINE // itemsize(operand)


@inline
def to_line(operand: Any) -> int:
    """The elements until the next begins."""
    return -address_of(operand) % LINE // itemsize(operand)
