"""Loads and stores that convert between an operand's type and the type of the arithmetic."""

import math
from collections.abc import Callable
from typing import Any

from numba.types import boolean, float16, float32, int64, none, uint16, uint32, uint64

from ..job import FRACTION_BITS
from .compiling.compiler import by_type, inline, primitive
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
from .compiling.vectors import Vector, cast, view, where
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
    """The nearest numbers of that type, in the type of the arithmetic. The next two are alike."""
    return cast(cast(values, float32), values)


@inline
def as_float16(values: Vector) -> Vector:
    return cast(from_float16(to_float16(cast(values, float32))), values)


@inline
def as_bfloat16(values: Vector) -> Vector:
    return cast(from_bfloat16(to_bfloat16(cast(values, float32))), values)


def _coding(place: PlaceType) -> tuple[Any, Any]:
    """From what is stored to numbers that LLVM can convert; and from their type back."""
    if place.dtype == "bfloat16":
        return from_bfloat16, to_bfloat16
    if place.dtype == "float16":
        return (_from_half, _to_half) if place.native_half else (from_float16, to_float16)
    return _is_true if place.loaded.element == boolean else _same, _same


_same = primitive(lambda vector: (vector, lambda _, __, value: value))
_is_true = inline(lambda stored: stored != 0)
_from_half = inline(lambda bits: cast(view(bits, float16), float32))
_to_half = inline(lambda value: view(cast(value, float16), uint16))


@by_type
def _load(place: PlaceType, mask: Any) -> Callable[..., Vector]:
    """`(operand, mask)`: the operand's lanes at the cursor, and 0 outside the mask."""
    (decode, _), element = _coding(place), place.loaded.element
    return lambda place, mask: cast(decode(read(place, mask)), element)


@by_type
def _lookup(place: PlaceType, indices: Any, size: Any) -> Callable[..., Vector]:
    """`(table, indices, size)`: some entries of a table, and NaN for an index outside it."""
    itemsize = place.stored.bits // 8

    def look_up(place: Place, indices: Vector, size: Vector) -> Vector:
        inside = (indices >= 0) & (indices < size)
        return where(inside, _load_beyond(place, indices * itemsize, inside), math.nan)

    return look_up


@by_type
def _load_beyond(place: PlaceType, offsets: Any, mask: Any) -> Callable[..., Vector]:
    """`(operand, offsets, mask)`: what lies so many bytes beyond each lane's place, or else 0."""
    (decode, _), element = _coding(place), place.loaded.element
    return lambda place, offsets, mask: cast(decode(read_at(place, offsets, mask)), element)


@by_type
def _store_beyond(place: PlaceType, offsets: Any, mask: Any, value: Any) -> Callable[..., None]:
    """`(operand, offsets, mask, value)`: store the lanes of the mask so many bytes further on."""
    _, encode = _coding(place)
    element = place.stored.element if encode is _same else float32
    return lambda place, offsets, mask, value: write_at(
        place, offsets, mask, encode(cast(value, element))
    )


def _storing(move: Any) -> Any:
    def choose(place: PlaceType, value: Any) -> Callable[..., None]:
        """`(operand, value)`: store the lanes that exist, in the operand's type."""
        _, encode = _coding(place)
        element = place.stored.element if encode is _same else float32
        return lambda place, value: move(place, encode(cast(value, element)))

    choose.__name__ = move.__name__  # which names its symbol
    return by_type(choose)


@by_type
def _as_stored(place: PlaceType, value: Any) -> Callable[..., Vector]:
    """`(operand, value)`: the value without the last bits, which the operand's type lacks."""
    spare = FRACTION_BITS[value.element.name] - FRACTION_BITS[place.dtype]
    whole = uint32 if value.element == float32 else uint64
    return lambda place, value: view(view(value, whole) >> spare << spare, value)


@by_type
def _past_line(place: PlaceType) -> Callable[..., int]:
    itemsize = place.stored.bits // 8
    return lambda place: address(place) % LINE // itemsize


@by_type
def _to_line(place: PlaceType) -> Callable[..., int]:
    itemsize = place.stored.bits // 8
    return lambda place: -address(place) % LINE // itemsize


_lanes, _number, _nothing = (lambda lanes: lanes), (lambda _: int64), (lambda _: none)

# An operand that the job does not have reads as 0, and ignores what is written to it.
load = on_operand(_load, _lanes)
load_integers = on_operand(_load, _lanes, "int64")
lookup = on_operand(_lookup, _lanes)
load_beyond = on_operand(_load_beyond, _lanes)
store_beyond = on_operand(_store_beyond, _nothing)
load_one = on_operand(read_one, _number)  # (operand): the first lane of an integer operand
as_stored = on_operand(_as_stored, _lanes)
store = on_operand(_storing(write), _nothing)
store_streaming = on_operand(_storing(stream), _nothing)  # a whole, aligned vector, uncached
prefetch = on_operand(prefetch_line, _nothing)  # (operand)
address_of = on_operand(address, _number)  # (operand)
past_line = on_operand(_past_line, _number)  # (operand): the elements since a line of memory began
to_line = on_operand(_to_line, _number)  # (operand): the elements until the next begins
