"""Loads and stores: of an operand's lanes under a mask, and of a kernel's own scratch memory."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from ...job import BITS, POSITION
from ..spec import ABSENT, DENSE, UNIFORM, Spec
from .compiler import I32, I64, POINTER, Resolved, call, primitive
from .machine import host
from .vectors import VectorType, broadcast, indices

Place: TypeAlias = Any

_STORED = {"bool": types.uint8, "float16": types.uint16, "bfloat16": types.uint16}
_STORED |= {POSITION: types.int64} | {bits: getattr(types, name) for name, bits in BITS.items()}


class PlaceType(types.Type):
    """Where the lanes of one operand lie: an address, each lane's offset from it, the bytes from a
    column to the next, and the lanes that exist. In a dense place those are the first few."""

    def __init__(self, dtype: str, access: str, loaded: VectorType, spec: Spec) -> None:
        self.dtype, self.access, self.loaded = dtype, access, loaded
        self.stored = loaded.of(_STORED.get(dtype) or getattr(types, dtype))
        self.offsets = loaded.of(types.int64)
        self.ir = ir.LiteralStructType([I64, self.offsets.ir, I64, loaded.of(types.boolean).ir])
        self.native_half = spec.machine.converts_float16
        self.masks_loads = spec.machine.masks(self.stored.bits)
        # AVX's masked store is slow on AMD, but quicker than branches that cannot be foreseen.
        self.masks_stores = self.masks_loads and (spec.machine.has("avx512bw") or spec.segmented)
        abilities = self.native_half, self.masks_loads, self.masks_stores
        super().__init__(f"{access} {dtype} as {loaded} {abilities}")


register_model(PlaceType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.ir))


def _read(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _write(builder: Any, address: Any, value: Any, align: int = 1) -> Any:
    return builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=align)


def _addresses(builder: Any, place: Any, lanes: int) -> Any:
    start = broadcast(builder, builder.extract_value(place, 0), lanes)
    return builder.add(start, builder.extract_value(place, 1))


def _scattered(builder: Any, addresses: Any, mask: Any, one: Any, some: Any) -> None:
    """Emit `one(lane, address)` for each lane where all are in the mask, and else `some(pointers)`.
    Single moves are quicker than the instructions that gather and scatter."""
    lanes = addresses.type.count
    bits = builder.bitcast(mask, ir.IntType(lanes))
    with builder.if_else(builder.icmp_signed("==", bits, bits.type(-1))) as (whole, ragged):
        with whole:
            for lane in map(I32, range(lanes)):
                one(lane, builder.extract_element(addresses, lane))
        with ragged:
            some(builder.inttoptr(addresses, ir.VectorType(POINTER, lanes)))


def _gather(builder: Any, addresses: Any, kind: VectorType, mask: Any) -> Any:
    result = cgutils.alloca_once_value(builder, kind.ir(None))

    def one(lane: Any, start: Any) -> None:
        value = _read(builder, start, kind.ir.element)
        builder.store(builder.insert_element(builder.load(result), value, lane), result)

    def some(pointers: Any) -> None:
        name = f"llvm.masked.gather.{kind.suffix}.v{kind.lanes}p0"
        builder.store(call(builder, name, kind.ir, pointers, I32(1), mask, kind.ir(None)), result)

    _scattered(builder, addresses, mask, one, some)
    return builder.load(result)


def _scatter(builder: Any, addresses: Any, kind: VectorType, mask: Any, vector: Any) -> None:
    def one(lane: Any, start: Any) -> None:
        _write(builder, start, builder.extract_element(vector, lane))

    def some(pointers: Any) -> None:
        name = f"llvm.masked.scatter.{kind.suffix}.v{kind.lanes}p0"
        call(builder, name, ir.VoidType(), vector, pointers, I32(1), mask)

    _scattered(builder, addresses, mask, one, some)


def _parts(builder: Any, place: Any, kind: VectorType) -> Iterator[tuple[int, Any, Any]]:
    """The lanes that exist as a sum of powers of two, the largest first: each power, whether it
    is in the sum, and its address. LLVM's own stand-in for a masked move branches on each lane."""
    bits = builder.bitcast(builder.extract_value(place, 3), ir.IntType(kind.lanes))
    count = builder.ctpop(builder.zext(bits, I64))
    for power in (kind.lanes >> k for k in range(kind.lanes.bit_length())):
        before = builder.mul(builder.and_(count, I64(-2 * power)), I64(kind.bits // 8))
        present = builder.icmp_unsigned("!=", builder.and_(count, I64(power)), I64(0))
        yield power, present, builder.add(builder.extract_value(place, 0), before)


def _read_in_parts(builder: Any, place: Any, kind: VectorType) -> Any:
    result, lanes = cgutils.alloca_once_value(builder, kind.ir(None)), range(kind.lanes)
    for power, present, start in reversed(list(_parts(builder, place, kind))):
        with builder.if_then(present):
            part = _read(builder, start, ir.VectorType(kind.ir.element, power))
            part = builder.shuffle_vector(part, part, indices(k % power for k in lanes))
            picks = indices(k if k < power else kind.lanes + k - power for k in lanes)
            builder.store(builder.shuffle_vector(part, builder.load(result), picks), result)
    return builder.load(result)


def _write_in_parts(builder: Any, place: Any, kind: VectorType, vector: Any) -> None:
    for power, present, start in _parts(builder, place, kind):
        left = vector.type.count
        part = builder.shuffle_vector(vector, vector, indices(range(power)))
        with builder.if_then(present):
            _write(builder, start, part)
        if power < left:
            rest = builder.shuffle_vector(vector, vector, indices(range(power, left)))
            vector = builder.select(present, rest, part)


@primitive
def address(place: PlaceType) -> Resolved:
    return types.int64, lambda _, builder, value: builder.extract_value(value, 0)


@primitive
def read(place: PlaceType, mask: VectorType) -> Resolved:
    """The lanes as they are stored, and 0 outside the mask."""
    kind = place.stored

    def emit(_: Any, builder: Any, at: Any, lanes: Any) -> Any:
        start, exist = builder.extract_value(at, 0), builder.extract_value(at, 3)
        zeros = kind.ir(None)
        if place.access == ABSENT:
            return zeros
        if place.dtype in BITS.values():
            bits = builder.trunc(start, ir.IntType(kind.bits))
            return broadcast(builder, builder.bitcast(bits, kind.ir.element), kind.lanes)
        if place.dtype == POSITION and place.access == UNIFORM:
            return broadcast(builder, start, kind.lanes)
        if place.dtype == POSITION:
            return _addresses(builder, at, kind.lanes)
        if place.access == UNIFORM:
            value = broadcast(builder, _read(builder, start, kind.ir.element), kind.lanes)
        elif place.access != DENSE:
            value = _gather(builder, _addresses(builder, at, kind.lanes), kind, exist)
        elif place.masks_loads:
            name, pointer = f"llvm.masked.load.{kind.suffix}.p0", builder.inttoptr(start, POINTER)
            value = call(builder, name, kind.ir, pointer, I32(1), exist, zeros)
        else:
            value = _read_in_parts(builder, at, kind)
        return builder.select(lanes, value, zeros)

    return kind, emit


@primitive
def read_at(place: PlaceType, offsets: VectorType, mask: VectorType) -> Resolved:
    """What lies so many bytes beyond each lane's place, and 0 outside the mask."""
    kind = place.stored

    def emit(_: Any, builder: Any, at: Any, steps: Any, lanes: Any) -> Any:
        addresses = builder.add(_addresses(builder, at, kind.lanes), steps)
        return _gather(builder, addresses, kind, lanes)

    return kind, emit


@primitive
def write_at(
    place: PlaceType, offsets: VectorType, mask: VectorType, values: VectorType
) -> Resolved:
    """Write the lanes of the mask so many bytes beyond their places."""

    def emit(_: Any, builder: Any, at: Any, steps: Any, lanes: Any, vector: Any) -> None:
        addresses = builder.add(_addresses(builder, at, values.lanes), steps)
        _scatter(builder, addresses, values, lanes, vector)

    return types.none, emit


@primitive
def read_one(place: PlaceType) -> Resolved:
    """The first lane, as a number."""
    element = place.stored.ir.element
    if place.access == ABSENT:
        return place.stored.element, lambda *_: element(0)
    return place.stored.element, lambda _, b, at: _read(b, b.extract_value(at, 0), element)


@primitive
def write(place: PlaceType, values: VectorType) -> Resolved:
    """Write the lanes that exist."""

    def emit(_: Any, builder: Any, at: Any, vector: Any) -> None:
        exist = builder.extract_value(at, 3)
        if place.access == DENSE and place.masks_stores:
            name = f"llvm.masked.store.{values.suffix}.p0"
            target = builder.inttoptr(builder.extract_value(at, 0), POINTER)
            call(builder, name, ir.VoidType(), vector, target, I32(1), exist)
        elif place.access == DENSE:
            _write_in_parts(builder, at, values, vector)
        elif place.access == UNIFORM:  # so they hold one value, and the first exists
            _write(builder, builder.extract_value(at, 0), builder.extract_element(vector, I32(0)))
        elif place.access != ABSENT:
            _scatter(builder, _addresses(builder, at, values.lanes), values, exist, vector)

    return types.none, emit


@primitive
def stream(place: PlaceType, values: VectorType) -> Resolved:
    """Write a whole, aligned vector past the caches. `fence` must follow."""

    def emit(_: Any, builder: Any, at: Any, vector: Any) -> None:
        store = _write(
            builder, builder.extract_value(at, 0), vector, values.lanes * values.bits // 8
        )
        store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return types.none, emit


@primitive
def fence() -> Resolved:
    return types.none, lambda _, builder: builder.fence("seq_cst")


@primitive
def prefetch_line(place: PlaceType) -> Resolved:
    """Ask for the line of memory at a dense place. It never faults."""

    def emit(_: Any, builder: Any, at: Any) -> None:
        if place.access == DENSE:
            pointer = builder.inttoptr(builder.extract_value(at, 0), POINTER)
            call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))

    return types.none, emit


@primitive
def peek(at: Any, like: Any, pitch: Any = None) -> Resolved:
    """A value like `like` from an address. The members of a tuple lie `pitch` bytes apart."""

    def emit(context: Any, builder: Any, start: Any, _: Any, step: Any = None) -> Any:
        if pitch is None:
            return _read(builder, start, context.get_value_type(like))
        starts = (builder.add(start, builder.mul(step, I64(k))) for k in range(len(like)))
        return cgutils.pack_array(builder, [_read(builder, s, like.dtype.ir) for s in starts])

    return types.unliteral(like), emit


@primitive
def peek_lane(at: Any, like: VectorType) -> Resolved:
    """One number from an address, in every lane."""
    return like, lambda _, b, start, __: broadcast(b, _read(b, start, like.ir.element), like.lanes)


@primitive
def poke(at: Any, value: Any, pitch: Any = None, count: Any = None) -> Resolved:
    """Store a value; or the first `count` members of a tuple, `pitch` bytes apart."""

    def emit(
        _: Any, builder: Any, start: Any, values: Any, step: Any = None, end: Any = None
    ) -> None:
        if pitch is None:
            _write(builder, start, values)
            return
        for k, member in enumerate(cgutils.unpack_tuple(builder, values)):
            with builder.if_then(builder.icmp_signed("<", I64(k), end)):
                _write(builder, builder.add(start, builder.mul(step, I64(k))), member)

    return types.none, emit


@primitive
def reduce_each(at: Any, like: Any, combine: Any, members: Any) -> Resolved:
    """Reduce as many stored tuples of `members` as a vector has lanes: tuple `i` gives lane `i`.

    It takes three instructions a vector, where reducing them one by one takes eight.
    """
    kind = like.dtype
    size = kind.lanes * kind.bits // 8

    def emit(context: Any, builder: Any, start: Any, _: Any, __: Any, stride: Any) -> Any:
        merge = combine.typing_key(kind, kind)[1]

        def halves(count: int) -> list[Any]:
            """Shuffles are quick within 16 bytes, so the first levels stay there."""
            n, near = kind.lanes, 128 // kind.bits
            if count <= near:
                starts = [s + side for s in range(0, n, near) for side in (0, n)]
                picks = [s + k for s in starts for k in range(0, near, 2)]
                return [indices(picks), indices(k + 1 for k in picks)]
            picks = [s + k for s in range(0, 2 * n, 2 * near) for k in range(near)]
            return [indices(picks), indices(k + near for k in picks)]

        def tree(member: int, low: int, count: int) -> Any:
            if count == 1:
                offset = builder.add(builder.mul(stride, I64(low * size)), I64(member * size))
                return _read(builder, builder.add(start, offset), kind.ir)
            pair = tree(member, low, count // 2), tree(member, low + count // 2, count // 2)
            return merge(
                context, builder, *(builder.shuffle_vector(*pair, h) for h in halves(count))
            )

        return cgutils.pack_array(builder, [tree(k, 0, kind.lanes) for k in range(len(like))])

    return like, emit


def _atomic(operation: str) -> Any:
    """Make `f(address, value)`, which changes an int64 that threads share and returns its last."""

    def emit(_: Any, builder: Any, start: Any, value: Any) -> Any:
        pointer = builder.inttoptr(start, I64.as_pointer())
        return builder.atomic_rmw(operation, pointer, value, "seq_cst")

    return primitive(lambda at, value: (types.int64, emit))


atomic_add, atomic_swap = _atomic("add"), _atomic("xchg")


@primitive
def atomic_read(at: Any) -> Resolved:
    def emit(_: Any, builder: Any, start: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(start, I64.as_pointer()), "seq_cst", 8)

    return types.int64, emit


@primitive
def publish(at: Any, value: Any) -> Resolved:
    """Store an int64. A thread that reads it atomically sees all that was stored before."""

    def emit(_: Any, builder: Any, start: Any, number: Any) -> None:
        builder.store_atomic(number, builder.inttoptr(start, I64.as_pointer()), "release", 8)

    return types.none, emit


@primitive
def pause() -> Resolved:
    """While a thread waits, this leaves its core to the other thread that shares it."""

    def emit(_: Any, builder: Any) -> None:
        if host().triple.startswith("x86_64"):
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif host().triple.startswith(("aarch64", "arm64")):
            call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))

    return types.none, emit


@primitive
def call_address(function: Any, *arguments: Any) -> Resolved:
    """Call the C function at an address, with int64 arguments, and an int64 result if any."""
    signature = ir.FunctionType(I64, [I64] * len(arguments)).as_pointer()
    return types.int64, lambda _, b, at, *values: b.call(b.inttoptr(at, signature), values)
