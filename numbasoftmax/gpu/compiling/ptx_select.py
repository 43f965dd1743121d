"""The compiled twins of the instructions that selection needs: atomics, and floats as integers."""

import functools
import itertools
import math
from typing import Any

import numpy as np
from llvmlite.ir import IRBuilder

from ...job import ITEMSIZE
from ..values import Operand, Slice, Tile
from .ptx import (
    F32,
    I1,
    I32,
    I64,
    as_tile,
    asm,
    cast,
    common,
    each,
    fold_max,
    is_float,
    shared_address,
    twin,
)

_INFINITY = {32: 0x7F800000, 64: 0x7FF0000000000000}  # its bits


def _ordinal(b: IRBuilder, value: Any) -> Any:
    """How many floats a value lies above 0."""
    bits = b.bitcast(value, I32 if value.type == F32 else I64)
    last = bits.type.width - 1
    signs = b.ashr(bits, bits.type(last))
    return b.sub(b.xor(b.and_(bits, bits.type((1 << last) - 1)), signs), signs)


def _distance(b: IRBuilder, low: Any, high: Any) -> Any:
    return b.sub(_ordinal(b, high), _ordinal(b, low))


@twin
def floats_between(b: IRBuilder, low: Tile, high: Tile, shift: Any) -> Tile:
    def one(u: Any, v: Any) -> Any:
        distance = _distance(b, u, v)
        return cast(b, b.lshr(distance, cast(b, shift, distance.type)), I32)

    return each(one, low, high)


@twin
def span_bits(b: IRBuilder, low: Tile, high: Tile) -> Any:
    distance = _distance(b, low.flat[0], high.flat[0])
    zeros = asm(b, f"clz.b{distance.type.width} $0, $1;", [I32], distance)[0]
    return b.zext(b.sub(I32(distance.type.width), zeros), I64)


@twin
def stepped_down(b: IRBuilder, tile: Tile, steps: Any) -> Tile:
    def one(value: Any) -> Any:
        ordinal = _ordinal(b, value)
        kind = ordinal.type
        ordinal, lowest = b.sub(ordinal, cast(b, steps, kind)), kind(-_INFINITY[kind.width])
        ordinal = b.select(b.icmp_signed("<", ordinal, lowest), lowest, ordinal)
        negative = b.sub(kind(-(1 << kind.width - 1)), ordinal)
        bits = b.select(b.icmp_signed("<", ordinal, kind(0)), negative, ordinal)
        return b.bitcast(bits, value.type)

    return each(one, tile)


@twin
def add_down(b: IRBuilder, first: Tile, second: Tile) -> Tile:
    def one(u: Any, v: Any) -> Any:
        return asm(b, f"add.rm.f{32 if u.type == F32 else 64} $0, $1, $2;", [u.type], u, v)[0]

    return each(one, *common(b, first, second))


@twin
def rounded(b: IRBuilder, tile: Tile) -> Tile:
    def one(v: Any) -> Any:
        return asm(b, f"cvt.rni.s64.f{32 if v.type == F32 else 64} $0, $1;", [I64], v)[0]

    return each(one, tile)


@twin
def sum_of_rounded(b: IRBuilder, tile: Tile) -> Any:
    if tile.flat[0].type != F32:
        return functools.reduce(b.add, rounded(b, tile).flat)
    # Adding 2 ** 23 rounds to an integer, and leaves that in the low bits.
    bits = (b.bitcast(b.fadd(v, F32(2.0**23)), I32) for v in tile.flat)
    return b.zext(functools.reduce(b.add, bits, I32(-len(tile) * 0x4B000000 % 2**32)), I64)


@twin
def group_maxes(b: IRBuilder, tile: Tile, count: int) -> Tile:
    return np.concatenate([fold_max(b, tile[i::count]) for i in range(min(count, len(tile)))])


@twin
def quarters(b: IRBuilder, tile: Tile) -> tuple[Tile, ...]:
    kind = tile.flat[0].type
    nothing = as_tile(kind(math.nan if is_float(kind) else 0))
    return tuple(part if len(part) else nothing for part in np.array_split(tile, 4))


@twin
def afresh(b: IRBuilder, slice: Slice, tile: Tile) -> tuple[Slice, Tile]:
    def one(v: Any) -> Any:
        return asm(b, f"mov.b{32 if v.type == F32 else 64} $0, $1;", [v.type], v, memory=True)[0]

    return slice._replace(first=one(slice.first)), each(one, tile)


@twin
def running_sums(b: IRBuilder, tile: Tile) -> Tile:
    values = [cast(b, v, I32) if v.type == I1 else v for v in tile.flat]
    sums = np.fromiter(itertools.accumulate(values, b.add), object).reshape(-1, 1)
    return each(functools.partial(cast, b, kind=I64), sums)


@twin
def atomic_add(
    b: IRBuilder, operand: Operand, address: Any, places: Any, inside: Any, amounts: Any
) -> Tile:
    size, is_shared = ITEMSIZE[operand.format.dtype], operand.format.space == "shared"
    kind, start = I32 if size == 4 else I64, shared_address(b, address) if is_shared else address
    add = f"atom{'.shared' * is_shared}.add.u{8 * size} $0, [$1], $2"
    text = f"{{ .reg .pred p; setp.ne.u32 p, $3, 0; @p {add}; }}"

    def one(place: Any, flag: Any, amount: Any) -> Any:
        at = b.add(start, b.mul(cast(b, place, start.type), start.type(size)))
        old = asm(b, text, [kind], at, cast(b, amount, kind), cast(b, flag, I32), memory=True)[0]
        return cast(b, old, I64)

    return each(one, *map(as_tile, (places, inside, amounts)))


@twin
def cluster_barrier(b: IRBuilder) -> None:
    asm(b, "barrier.cluster.arrive; barrier.cluster.wait;", [], memory=True)
