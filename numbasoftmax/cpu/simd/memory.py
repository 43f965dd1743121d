"""Loads and stores: of an operand's lanes under a mask, and of a kernel's own scratch memory."""

from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, register_model

from ...job import POSITION
from ..spec import ABSENT, DENSE, UNIFORM
from .compiler import I32, I64, POINTER, Resolved, call, primitive
from .vectors import VectorType, broadcast

Place: TypeAlias = Any

_STORED = {"bool": types.uint8, "float16": types.uint16, "bfloat16": types.uint16}
_STORED[POSITION] = types.int64


class PlaceType(types.Type):
    """Where the lanes of one operand lie: an address, each lane's offset from it, and the bytes
    from a column to the next."""

    def __init__(self, dtype: str, access: str, loaded: VectorType, native_half: bool) -> None:
        self.dtype, self.access, self.loaded = dtype, access, loaded
        self.native_half = native_half
        self.stored = loaded.of(_STORED.get(dtype) or getattr(types, dtype))
        self.offsets = loaded.of(types.int64)
        self.ir = ir.LiteralStructType([I64, self.offsets.ir, I64])
        super().__init__(f"{access} {dtype} as {loaded} {native_half}")


register_model(PlaceType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.ir))


def _read(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _write(builder: Any, address: Any, value: Any, align: int = 1) -> Any:
    return builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=align)


def _addresses(builder: Any, place: Any, lanes: int) -> Any:
    start = broadcast(builder, builder.extract_value(place, 0), lanes)
    return builder.add(start, builder.extract_value(place, 1))


def _gather(builder: Any, addresses: Any, kind: VectorType, mask: Any) -> Any:
    pointers = builder.inttoptr(addresses, ir.VectorType(POINTER, kind.lanes))
    name = f"llvm.masked.gather.{kind.suffix}.v{kind.lanes}p0"
    return call(builder, name, kind.ir, pointers, I32(1), mask, kind.ir(None))


@primitive
def address(place: PlaceType) -> Resolved:
    return types.int64, lambda _, builder, value: builder.extract_value(value, 0)


@primitive
def read(place: PlaceType, mask: VectorType) -> Resolved:
    """The lanes as they are stored. Those outside the mask are not touched."""
    kind = place.stored

    def emit(_: Any, builder: Any, at: Any, lanes: Any) -> Any:
        start, zeros = builder.extract_value(at, 0), kind.ir(None)
        if place.access == ABSENT:
            return zeros
        if place.dtype == POSITION and place.access == UNIFORM:
            return broadcast(builder, start, kind.lanes)
        if place.dtype == POSITION:
            return _addresses(builder, at, kind.lanes)
        if place.access == UNIFORM:
            value = broadcast(builder, _read(builder, start, kind.ir.element), kind.lanes)
            return builder.select(lanes, value, zeros)
        if place.access == DENSE:
            name, pointer = f"llvm.masked.load.{kind.suffix}.p0", builder.inttoptr(start, POINTER)
            return call(builder, name, kind.ir, pointer, I32(1), lanes, zeros)
        return _gather(builder, _addresses(builder, at, kind.lanes), kind, lanes)

    return kind, emit


@primitive
def read_one(place: PlaceType) -> Resolved:
    """The first lane, as a number."""
    element = place.stored.ir.element
    if place.access == ABSENT:
        return place.stored.element, lambda *_: element(0)
    return place.stored.element, lambda _, b, at: _read(b, b.extract_value(at, 0), element)


@primitive
def read_columns(place: PlaceType, columns: VectorType, mask: VectorType) -> Resolved:
    """Like `read`, with each lane moved along its row by `columns`."""

    def emit(_: Any, builder: Any, at: Any, steps: Any, lanes: Any) -> Any:
        moves = builder.mul(steps, broadcast(builder, builder.extract_value(at, 2), mask.lanes))
        addresses = builder.add(_addresses(builder, at, mask.lanes), moves)
        return _gather(builder, addresses, place.stored, lanes)

    return place.stored, emit


@primitive
def write(place: PlaceType, values: VectorType, mask: VectorType) -> Resolved:
    def emit(_: Any, builder: Any, at: Any, vector: Any, lanes: Any) -> None:
        if place.access == DENSE:
            name = f"llvm.masked.store.{values.suffix}.p0"
            target = builder.inttoptr(builder.extract_value(at, 0), POINTER)
        elif place.access == ABSENT:
            return
        else:
            name = f"llvm.masked.scatter.{values.suffix}.v{values.lanes}p0"
            addresses = _addresses(builder, at, values.lanes)
            target = builder.inttoptr(addresses, ir.VectorType(POINTER, values.lanes))
        call(builder, name, ir.VoidType(), vector, target, I32(1), lanes)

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
def prefetch_ahead(place: PlaceType, ahead: Any) -> Resolved:
    """Ask for the line `ahead` elements past a dense place. It never faults."""

    def emit(_: Any, builder: Any, at: Any, elements: Any) -> None:
        if place.access == DENSE:
            distance = builder.mul(elements, I64(place.stored.bits // 8))
            pointer = builder.inttoptr(builder.add(builder.extract_value(at, 0), distance), POINTER)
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
def peek_lane(at: Any, like: Any, pitch: Any) -> Resolved:
    """Like `peek` of a tuple, where each vector is one number in all its lanes."""

    def emit(_: Any, builder: Any, start: Any, __: Any, step: Any) -> Any:
        starts = (builder.add(start, builder.mul(step, I64(k))) for k in range(len(like)))
        numbers = (_read(builder, s, like.dtype.ir.element) for s in starts)
        return cgutils.pack_array(
            builder, [broadcast(builder, n, like.dtype.lanes) for n in numbers]
        )

    return like, emit


@primitive
def poke(at: Any, value: Any, pitch: Any = None) -> Resolved:
    def emit(_: Any, builder: Any, start: Any, values: Any, step: Any = None) -> None:
        if pitch is None:
            _write(builder, start, values)
            return
        for k, member in enumerate(cgutils.unpack_tuple(builder, values)):
            _write(builder, builder.add(start, builder.mul(step, I64(k))), member)

    return types.none, emit


@primitive
def reduce_each(at: Any, like: Any, combine: Any) -> Resolved:
    """Reduce as many consecutive tuples as a vector has lanes: tuple `i` gives lane `i`.

    It takes three instructions a vector, where reducing them one by one takes eight.
    """
    kind = like.dtype
    size = kind.lanes * kind.bits // 8

    def emit(context: Any, builder: Any, start: Any, *_: Any) -> Any:
        merge = combine.typing_key(kind, kind)[1]
        halves = [ir.VectorType(I32, kind.lanes)(list(range(k, 2 * kind.lanes, 2))) for k in (0, 1)]

        def tree(member: int, low: int, count: int) -> Any:
            if count == 1:
                offset = I64((low * len(like) + member) * size)
                return _read(builder, builder.add(start, offset), kind.ir)
            pair = tree(member, low, count // 2), tree(member, low + count // 2, count // 2)
            return merge(context, builder, *(builder.shuffle_vector(*pair, h) for h in halves))

        return cgutils.pack_array(builder, [tree(k, 0, kind.lanes) for k in range(len(like))])

    return like, emit


@primitive
def atomic_add(at: Any, amount: Any) -> Resolved:
    """Add to an int64 that threads share, and return what it held before."""

    def emit(_: Any, builder: Any, start: Any, value: Any) -> Any:
        return builder.atomic_rmw(
            "add", builder.inttoptr(start, I64.as_pointer()), value, "seq_cst"
        )

    return types.int64, emit


@primitive
def atomic_read(at: Any) -> Resolved:
    def emit(_: Any, builder: Any, start: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(start, I64.as_pointer()), "seq_cst", 8)

    return types.int64, emit


@primitive
def call_address(function: Any, *arguments: Any) -> Resolved:
    """Call the C function at an address, with int64 arguments."""
    signature = ir.FunctionType(ir.VoidType(), [I64] * len(arguments)).as_pointer()
    return types.none, lambda _, b, at, *values: b.call(b.inttoptr(at, signature), values)
