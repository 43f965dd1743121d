"""The compiled twins of `instructions/memory.py`.

Every access is predicated, not branched around, so that all of a thread's loads are in flight at
once. Between memory and a tile, values are 32-bit words.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder

from ...job import FLOATS, IMMEDIATE, ITEMSIZE, POSITION
from ..instructions import as_state, neutrals, tiles_of
from ..values import Divisor, Format, Operand, ShortDivisor, State, Tile
from .ptx import (
    F32,
    F64,
    I16,
    I32,
    I64,
    REGISTERS,
    as_tile,
    asm,
    bfloat16_bits,
    cast,
    each,
    shared_address,
    twin,
)

_SHAPES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}
_LOADS = {"global": "ld.global", "streaming": "ld.global", "generic": "ld", "fresh": "ld.volatile"}
_STORES = {
    "global": "st.global",
    "streaming": "st.global.cs",
    "generic": "st",
    "fresh": "st.volatile",
}


def _registers(first: int, count: int) -> str:
    names = ", ".join(f"${i}" for i in range(first, first + count))
    return f"{{{names}}}" if count > 1 else names


def _only_if(flag: int, instruction: str) -> str:
    return f"{{ .reg .pred p; setp.ne.u32 p, ${flag}, 0; @p {instruction}; }}"


def _pieces(b: IRBuilder, address: Any, size: int, words: list[Any]) -> list[tuple[Any, Any]]:
    """Some words in runs of `size` bytes, each with its address."""
    starts = range(0, len(words), size // 4)
    return [(b.add(address, I64(4 * i)), words[i : i + size // 4]) for i in starts]


def read(
    b: IRBuilder, space: str, address: Any, inside: Any, size: int, fill: list[Any]
) -> list[Any]:
    """`size` bytes as words, or the words of `fill` when not inside."""
    if size not in _SHAPES:
        pieces = _pieces(b, address, 16, fill)
        return [w for at, part in pieces for w in read(b, space, at, inside, 4 * len(part), part)]
    n = len(fill)
    text = "".join(f"mov.b32 ${i}, ${n + 2 + i}; " for i in range(n))
    text += _only_if(n + 1, f"{_LOADS[space]}.{_SHAPES[size]} {_registers(0, n)}, [${n}]")
    return asm(b, text, [I32] * n, cast(b, address, I64), cast(b, inside, I32), *fill, memory=True)


def write(b: IRBuilder, space: str, address: Any, inside: Any, size: int, words: list[Any]) -> None:
    if size not in _SHAPES:
        for at, part in _pieces(b, address, 16, words):
            write(b, space, at, inside, 4 * len(part), part)
        return
    text = _only_if(1, f"{_STORES[space]}.{_SHAPES[size]} [$0], {_registers(2, len(words))}")
    asm(b, text, [], cast(b, address, I64), cast(b, inside, I32), *words, memory=True)


def unpack(b: IRBuilder, kind: Format, words: list[Any], count: int) -> list[Any]:
    size = ITEMSIZE[kind.dtype]

    def value(i: int) -> Any:
        if size == 8:
            low, high = (b.zext(w, I64) for w in words[2 * i : 2 * i + 2])
            bits = b.or_(low, b.shl(high, I64(32)))
            return b.bitcast(bits, F64) if kind.dtype == "float64" else bits
        word, shift = words[i * size // 4], i * size % 4 * 8
        if kind.dtype == "float32":
            return b.bitcast(word, F32)
        if kind.dtype == "bfloat16":
            return b.bitcast(b.and_(word, I32(-65536)) if shift else b.shl(word, I32(16)), F32)
        if kind.dtype == "float16":
            half = "high" if shift else "low"
            text = f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $1; cvt.f32.f16 $0, {half}; }}"
            return asm(b, text, [F32], word)[0]
        if kind.dtype == "bool":
            return b.icmp_unsigned("!=", b.and_(word, I32(0xFF << shift)), I32(0))
        bits = b.trunc(b.lshr(word, I32(shift)), ir.IntType(8 * size))
        return b.zext(bits, I64) if kind.dtype.startswith("u") else b.sext(bits, I64)

    values = [value(i) for i in range(count)]
    return [cast(b, v, REGISTERS[kind.compute]) for v in values] if kind.dtype in FLOATS else values


def pack(b: IRBuilder, kind: Format, values: list[Any]) -> list[Any]:
    size = ITEMSIZE[kind.dtype]
    if kind.dtype in ("float16", "bfloat16"):
        singles = [cast(b, v, F32) for v in values + values[: len(values) % 2]]
        return [_halves(b, kind, *singles[i : i + 2]) for i in range(0, len(singles), 2)]
    integer = ir.IntType(8 * size)
    if kind.dtype in FLOATS:
        bits = [b.bitcast(cast(b, v, REGISTERS[kind.dtype]), integer) for v in values]
    else:
        bits = [cast(b, v, integer) for v in values]
    if size == 8:
        return [b.trunc(b.lshr(v, I64(shift)), I32) for v in bits for shift in (0, 32)]
    words = [I32(0)] * -(-len(bits) * size // 4)
    for i, v in enumerate(bits):
        word, byte = divmod(i * size, 4)
        words[word] = b.or_(words[word], b.shl(cast(b, v, I32), I32(8 * byte)))
    return words


def _halves(b: IRBuilder, kind: Format, low: Any, high: Any) -> Any:
    """Two float32 values, rounded to 16 bits each, in one word."""
    if kind.ampere:
        name = "f16x2" if kind.dtype == "float16" else "bf16x2"
        return asm(b, f"cvt.rn.{name}.f32 $0, $1, $2;", [I32], high, low)[0]

    def half(value: Any) -> Any:
        if kind.dtype == "float16":
            return b.zext(asm(b, "cvt.rn.f16.f32 $0, $1;", [I16], value)[0], I32)
        return bfloat16_bits(b, value)

    return b.or_(half(low), b.shl(half(high), I32(16)))


def _read_values(
    b: IRBuilder, kind: Format, space: str, addresses: Any, inside: Any, fill: Any, count: int
) -> Tile:
    """`count` contiguous values from each address, along a new last axis."""
    size, filler = count * ITEMSIZE[kind.dtype], pack(b, kind, [fill] * count)
    if ITEMSIZE[kind.dtype] == 2 and kind.dtype in FLOATS:  # one instruction clears two registers
        is_zero = b.icmp_unsigned("==", b.bitcast(cast(b, fill, F32), I32), I32(0))
        filler = [b.select(is_zero, I32(0), word) for word in filler]
    places, flags = np.broadcast_arrays(as_tile(addresses), as_tile(inside))
    fetch: Any = read
    if kind.by_words and count > 1:  # whole vectors lie between a thread's, so all shift alike
        fetch = functools.partial(_read_shifted, skip=b.and_(places.flat[0], I64(3)))
    words = [
        fetch(b, space, *pair, size, filler) for pair in zip(places.flat, flags.flat, strict=True)
    ]
    values = [value for vector in words for value in unpack(b, kind, vector, count)]
    return np.fromiter(values, object).reshape(*places.shape, count)


def _read_shifted(
    b: IRBuilder, space: str, address: Any, inside: Any, size: int, fill: Any, skip: Any
) -> list[Any]:
    """A vector at any address, cut out of the aligned words that it straddles."""
    pieces = _pieces(b, b.sub(address, skip), 4, fill + fill[:1])
    words = [w for at, part in pieces for w in read(b, space, at, inside, 4, part)]
    bits = b.shl(b.trunc(skip, I32), I32(3))
    return [
        asm(b, "shf.r.wrap.b32 $0, $1, $2, $3;", [I32], *words[i : i + 2], bits)[0]
        for i in range(size // 4)
    ]


def _strided(b: IRBuilder, operand: Operand, addresses: Tile, inside: Any) -> tuple[Tile, Tile]:
    """The address and the predicate of each element of some vectors."""
    steps = [b.mul(pitch(b, operand), I64(k)) for k in range(operand.format.width)]
    places = each(b.add, addresses, np.fromiter(steps, object)[None])
    return places.reshape(-1, 1), np.broadcast_to(as_tile(inside), places.shape).reshape(-1, 1)


def _packed(b: IRBuilder, kind: Format, addresses: Any) -> Tile:
    """The addresses of the same column in each row of a pack."""
    steps = np.arange(kind.pack, dtype=object)[None] * ITEMSIZE[kind.dtype]
    return each(lambda a, step: b.add(cast(b, a, I64), I64(step)), addresses, steps)


def _write_values(
    b: IRBuilder, kind: Format, addresses: Any, inside: Any, tile: Any, first: int, count: int
) -> None:
    places, flags = np.broadcast_arrays(as_tile(addresses), as_tile(inside))
    tile, total = as_tile(tile), places.size * count
    values = list(tile[first:].flat) if len(tile) > 1 else list(tile.flat) * total
    for i, pair in enumerate(zip(places.flat, flags.flat, strict=True)):
        words = pack(b, kind, values[i * count : (i + 1) * count])
        write(b, kind.space, *pair, count * ITEMSIZE[kind.dtype], words)


@twin
def divide(b: IRBuilder, number: Any, by: Divisor | ShortDivisor) -> tuple[Any, Any]:
    if isinstance(by, ShortDivisor):
        number, size, multiplier, shift = (cast(b, each, I32) for each in (number, *by))
        high = asm(b, "mul.hi.u32 $0, $1, $2;", [I32], b.shl(number, I32(1)), multiplier)[0]
        quotient = b.lshr(high, shift)
        return b.zext(quotient, I64), b.zext(b.sub(number, b.mul(quotient, size)), I64)
    number = cast(b, number, I64)
    high = asm(b, "mul.hi.u64 $0, $1, $2;", [I64], b.shl(number, I64(1)), by.multiplier)[0]
    quotient = b.lshr(high, by.shift)
    return quotient, b.sub(number, b.mul(quotient, by.size))


@twin
def offset(b: IRBuilder, index: Any, sizes: tuple[Divisor, ...], strides: tuple[Any, ...]) -> Any:
    def one(index: Any) -> Any:
        index, total = cast(b, index, I64), I64(0)
        if not strides:
            return total
        for size, stride in zip(sizes[::-1], strides[:0:-1], strict=False):
            index, place = divide(b, index, size)
            total = b.add(total, b.mul(place, stride))
        return b.add(total, b.mul(index, strides[0]))

    def of_many(index: Any) -> Any:
        """With no remainders: each axis adds a jump, which is the same for all the indices."""
        total = b.mul(cast(b, index, I64), strides[-1])
        for size, inner, outer in zip(sizes[::-1], strides[::-1], strides[-2::-1], strict=False):
            index = divide(b, index, size)[0]
            total = b.add(total, b.mul(index, b.sub(outer, b.mul(size.size, inner))))
        return total

    return each(of_many, index) if isinstance(index, np.ndarray) else one(index)


@twin
def pitch(b: IRBuilder, operand: Operand) -> Any:
    kind = operand.format
    contiguous = kind.access != "strided" and kind.pack == 1
    return I64(ITEMSIZE[kind.dtype]) if contiguous else operand.row[-1]


@twin
def load_elements(b: IRBuilder, operand: Operand, addresses: Any, inside: Any, fill: Any) -> Tile:
    kind = operand.format
    if kind.dtype == POSITION:
        return as_tile(addresses)
    if kind.dtype in IMMEDIATE:
        whole = I32 if kind.compute == "float32" else I64
        return each(lambda v: b.bitcast(cast(b, v, whole), REGISTERS[kind.compute]), addresses)
    return _read_values(b, kind, kind.space, _packed(b, kind, addresses), inside, fill, 1)[..., 0]


@twin
def store_elements(
    b: IRBuilder, operand: Operand, addresses: Any, inside: Any, tile: Any, first: int
) -> None:
    kind, tile = operand.format, as_tile(tile)
    tile = np.broadcast_to(tile, (len(tile), kind.pack))
    _write_values(b, kind, _packed(b, kind, addresses), inside, tile, first, 1)


@twin
def load_vectors(b: IRBuilder, operand: Operand, addresses: Tile, inside: Any, fill: Any) -> Tile:
    kind = operand.format
    if kind.access != "aligned" and not kind.by_words:
        return load_elements(b, operand, *_strided(b, operand, addresses, inside), fill)
    count = kind.width * kind.pack
    return _read_values(b, kind, kind.space, addresses, inside, fill, count).reshape(-1, kind.pack)


@twin
def store_vectors(b: IRBuilder, operand: Operand, addresses: Tile, inside: Any, tile: Tile) -> None:
    kind = operand.format
    if kind.access != "aligned":
        store_elements(b, operand, *_strided(b, operand, addresses, inside), tile, 0)
    else:
        tile = np.broadcast_to(tile, (len(tile), kind.pack))
        _write_values(b, kind, addresses, inside, tile, 0, kind.width * kind.pack)


@twin
def add_to_totals(b: IRBuilder, totals: Operand, address: Any, step: int, tile: Tile) -> None:
    width, kind = totals.format.width, f"f{8 * ITEMSIZE[totals.format.dtype]}"
    names, shape = [f"t{i}" for i in range(width)], f".v{width}" * (width > 1)
    vector = f"{{{', '.join(names)}}}" if width > 1 else names[0]
    adds = "".join(f"add.{kind} {name}, {name}, ${i + 1}; " for i, name in enumerate(names))
    start = shared_address(b, address)
    for k, values in enumerate(tile.reshape(-1, width)):
        place = f"[$0+{k * step}]"
        text = f"{{ .reg .{kind} {', '.join(names)}; ld.shared{shape}.{kind} {vector}, {place}; "
        text += f"{adds}st.shared{shape}.{kind} {place}, {vector}; }}"
        asm(b, text, [], start, *values, memory=True)


@twin
def store_column_sums(
    b: IRBuilder, operands: Any, places: Tile, inside: Tile, joined: Tile
) -> None:
    for k, operand in enumerate(operands):
        addresses = each(b.add, each(b.mul, places, operand.row[-1]), operand.address)
        store_elements(b, operand, addresses, inside, joined, k * len(places))


@twin
def store_to_each(
    b: IRBuilder, operands: Any, sizes: Any, row: Any, column: Any, value: Tile
) -> None:
    for operand in operands:
        start = b.add(operand.address, offset(b, row, sizes, operand.batch))
        store_elements(b, operand, b.add(start, b.mul(column, operand.row[-1])), True, value, 0)


@twin
def copy_vectors(b: IRBuilder, targets: Tile, sources: Tile, inside: Tile) -> None:
    pairs = zip(sources.flat, inside.flat, strict=True)
    vectors = [read(b, "generic", *pair, 16, [I32(0)] * 4) for pair in pairs]
    for target, flag, words in zip(targets.flat, inside.flat, vectors, strict=True):
        write(b, "generic", target, flag, 16, words)


@twin
def early(b: IRBuilder, operand: Operand) -> Any:
    return I64(operand.format.early)


@twin
def park_vectors(
    b: IRBuilder, operand: Operand, targets: Tile, sources: Tile, inside: Tile
) -> None:
    kind = operand.format
    size = kind.width * kind.pack * ITEMSIZE[kind.dtype]
    text = _only_if(2, f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}")
    for target, source, flag in zip(targets.flat, sources.flat, inside.flat, strict=True):
        asm(b, text, [], shared_address(b, target), source, cast(b, flag, I32), memory=True)


@twin
def prefetch(b: IRBuilder, addresses: Tile, inside: Tile) -> None:
    for address, flag in zip(addresses.flat, inside.flat, strict=True):
        asm(b, _only_if(1, "prefetch.global.L2 [$0]"), [], address, cast(b, flag, I32), memory=True)


@twin
def parked_wait(b: IRBuilder) -> None:
    asm(b, "cp.async.wait_all;", [], memory=True)


def _parts(b: IRBuilder, addresses: Any, kind: Format) -> list[Tile]:
    """The addresses of each maximum and each sum, for each row of a pack."""
    places, size = _packed(b, kind, addresses), kind.pack * ITEMSIZE[kind.dtype]
    return [each(b.add, places, I64(k * size)) for k in range(kind.maxes + kind.sums)]


@twin
def get(b: IRBuilder, addresses: Any, inside: Any, kind: Format) -> State:
    pairs = zip(_parts(b, addresses, kind), neutrals(kind), strict=True)
    tiles = [_read_values(b, kind, "fresh", at, inside, fill, 1)[..., 0] for at, fill in pairs]
    return as_state(tiles, kind)


@twin
def put(b: IRBuilder, addresses: Any, state: State, kind: Format) -> None:
    for places, tile in zip(_parts(b, addresses, kind), tiles_of(state, kind), strict=True):
        _write_values(b, kind, places, True, tile, 0, 1)


@twin
def address_of(b: IRBuilder, pointer: Any) -> Any:
    return b.ptrtoint(pointer, I64)


@twin
def count_up(b: IRBuilder, address: Any) -> Any:
    text = "atom.acq_rel.gpu.global.add.u32 $0, [$1], 1;"
    return b.zext(asm(b, text, [I32], address, memory=True)[0], I64)


@twin
def read_count(b: IRBuilder, address: Any) -> Any:
    return b.zext(
        asm(b, "ld.acquire.gpu.global.u32 $0, [$1];", [I32], address, memory=True)[0], I64
    )
