"""`job` and `at`, through which a kernel sees its spec, frame, operands and operation."""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model

from ...job import ITEMSIZE
from ..spec import (
    ABSENT,
    DENSE,
    FLAGS,
    FRAME,
    LANES,
    MOST_ROUNDS,
    NUMBERS,
    OPTIONS,
    SCATTERED,
    SLOTS,
    TRAITS,
    UNIFORM,
    Spec,
)
from .compiler import I32, I64, POINTER, Resolved, define, inlined, late, meaning, primitive
from .internals import AttributeTemplate
from .memory import PlaceType
from .vectors import VectorType, broadcast

Frame: TypeAlias = Any
Cursor: TypeAlias = Any


def _constant(kind: Any, value: Any) -> Resolved:
    return kind, lambda context, *_: context.get_value_type(kind)(value)


def _field(builder: Any, frame: Any, name: str, kind: Any, skip: int = 0) -> Any:
    pointer = builder.gep(frame, [I64(FRAME.fields[name][1] + skip)])  # type: ignore[index]
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


class FrameType(types.Type):
    """A pointer to a frame. Its attributes are the frame's fields, the spec's constants, and those
    in `known`. Kernels with the same vectors and bundle share all their Numba code.

    A bundle has room for a round's maxima, or its sums. LLVM drops the members that none stores.
    """

    def __init__(self, compute: str, lanes: int, most: int) -> None:
        self.ir, self.vector = POINTER, VectorType(getattr(types, compute), lanes)
        self.bundle = types.UniTuple(self.vector, next(n for n in (4, 16, 64) if n >= most))
        self.known = {
            "lanes": (types.int64, lanes),
            "itemsize": (types.int64, ITEMSIZE[compute]),
            "size": (types.int64, lanes * ITEMSIZE[compute]),  # of a vector, in bytes
            "zero": (self.vector, None),
            "zeros": (self.bundle, None),
            "integers": (self.vector.of(getattr(types, f"int{self.vector.bits}")), None),  # zeros
            "most": (types.int64, 2 ** (self.vector.bits - 1) - 1),  # that such a lane holds
        }
        super().__init__(f"job of {self.bundle}")

    def attribute(self, name: str) -> Resolved:
        if name in self.known:
            return _constant(*self.known[name])
        if found := self.constant(name):
            kind, value_in = found
            return late(name, kind, lambda spec: _constant(kind, value_in(spec)))
        kind = from_dtype(FRAME[name].base)
        kind = VectorType(kind, SLOTS) if FRAME[name].shape else kind
        return kind, lambda context, b, frame: _field(b, frame, name, context.get_value_type(kind))

    def constant(self, name: str) -> tuple[Any, Callable[[Spec], Any]] | None:
        """The type of one of a spec's constants, and the function that gives its value."""
        if name in FLAGS:
            return types.boolean, FLAGS[name]
        if name in NUMBERS:
            return types.int64, NUMBERS[name]
        if name in LANES:
            return self.vector.of(types.int32), LANES[name]
        if name in TRAITS:
            return VectorType(types.int64, MOST_ROUNDS), lambda spec: spec.each_round(TRAITS[name])
        if name == "everywhere":  # the lanes that the layout uses
            mask = self.vector.of(types.boolean)
            return mask, lambda spec: spec.each_lane([1] * len(spec.layout.lanes), 0)
        if name == "blank":  # the result for a masked element
            return types.float64, lambda spec: getattr(spec.operation, "masked", 0.0)
        return None


class CursorType(types.Type):
    """The place of one vector in the work. Its attributes are `MEMBERS`, and the operands by
    name. A cursor `across` a tile has one row in each lane."""

    MEMBERS = ("job", "origin", "row", "column", "inside", "live")

    def __init__(self, job: FrameType, across: bool) -> None:
        self.job, self.across = job, across
        mask, origin = job.vector.of(types.boolean), VectorType(types.int64, SLOTS)
        self.members = job, origin, types.int64, types.int64, mask, mask
        self.ir = ir.LiteralStructType([POINTER, origin.ir, I64, I64, mask.ir, mask.ir])
        super().__init__(f"{'across' if across else 'in'} {job}")

    def attribute(self, name: str) -> Resolved:
        if name == "across":
            return _constant(types.boolean, self.across)
        if name not in self.MEMBERS:
            return OperandType(name, self), lambda _, __, at: at
        k = self.MEMBERS.index(name)
        return self.members[k], lambda _, builder, at: builder.extract_value(at, k)


class OperandType(types.Type):
    """An operand at a cursor. How it is stored is known only when the kernel is linked."""

    def __init__(self, operand: str, at: CursorType, element: str | None = None) -> None:
        self.operand, self.at, self.ir = operand, at, at.ir
        element = element or OPTIONS.get(operand)
        self.loaded = at.job.vector.of(getattr(types, element)) if element else at.job.vector
        super().__init__(f"{operand} as {self.loaded} {at}")

    def place(self, spec: Spec) -> tuple[PlaceType, int]:
        """Its storage and its slot in the frame."""
        sources = dict(zip(("first_source", "second_source"), spec.sources, strict=False))
        for slot, (operand, dtype, access) in enumerate(spec.operands):
            if operand == sources.get(self.operand, self.operand):
                access = SCATTERED if self.at.across and not spec.alone else access
                return PlaceType(dtype, access, self.loaded, spec), slot
        return PlaceType(self.loaded.element.name, ABSENT, self.loaded, spec), 0

    def locate(self, spec: Spec, context: Any, builder: Any, at: Any) -> Any:
        (place, slot), job = self.place(spec), self.at.job
        if place.access == ABSENT:
            return place.ir(None)
        frame, origin, row, column, inside = (builder.extract_value(at, k) for k in range(5))
        batch_stride = _field(builder, frame, "batch_stride", I64, 8 * slot)
        row_stride = _field(builder, frame, "row_stride", I64, 8 * slot)
        along, folded = FLAGS["along"](spec), FLAGS["folded"](spec)
        if place.access in (DENSE, UNIFORM) and not folded:
            step = I64(ITEMSIZE[place.dtype] * (place.access == DENSE))
            batch_stride, row_stride = (batch_stride, step) if along else (step, row_stride)

        def spread(numbers: Any, stride: Any) -> Any:
            strides = broadcast(builder, stride, job.vector.lanes)
            return builder.mul(place.offsets.ir(list(numbers)), strides)

        own_rows = self.at.across and along
        rows = range(job.vector.lanes) if own_rows else LANES["lane_row"](spec)
        sequences = own_rows and spec.segmented  # each lane has a sequence of the same head
        apart = (
            _field(builder, frame, "sequence_stride", I64, 8 * slot) if sequences else batch_stride
        )
        offsets = spread(rows, apart)
        if not self.at.across:
            offsets = builder.add(offsets, spread(LANES["lane_column"](spec), row_stride))
        start = builder.add(builder.mul(row, batch_stride), builder.mul(column, row_stride))
        start = builder.add(builder.extract_element(origin, I32(slot)), start)
        return cgutils.make_anonymous_struct(builder, [start, offsets, row_stride, inside])


def on_operand(
    function: Any, result: Callable[[VectorType], Any], element: str | None = None
) -> Any:
    """Make a function of an operand from one of its `Place`. `result` gives the type that
    it returns, from the type in which the operand is loaded, which `element` may set.
    """

    def resolve(operand: OperandType, *others: Any) -> Resolved:
        operand = OperandType(operand.operand, operand.at, element)

        def definition(spec: Spec) -> Resolved:
            kind, emit = meaning(function, operand.place(spec)[0], *others)
            return kind, lambda c, b, at, *values: emit(
                c, b, operand.locate(spec, c, b, at), *values
            )

        return late(f"{function.__name__} {operand} {others}", result(operand.loaded), definition)

    resolve.__doc__ = function.__doc__
    return primitive(resolve)


def _member(name: str, result: Callable[[FrameType], Any]) -> Any:
    """Make `f(round_index, at, ...)`, which calls the member `name` of that round's class.

    Where the round has no such function, the result is zeros.
    """

    def resolve(_: Any, at: CursorType, *others: Any) -> Resolved:
        kind, others = result(at.job), tuple(map(types.unliteral, others))

        def definition(spec: Spec) -> Resolved:
            def emit(context: Any, builder: Any, round_index: Any, *values: Any) -> Any:
                found = cgutils.alloca_once_value(builder, context.get_value_type(kind)(None))
                for number, each in enumerate(spec.rounds or [spec.operation]):
                    if hasattr(each, name):
                        with builder.if_then(builder.icmp_signed("==", round_index, I64(number))):
                            call = inlined(getattr(each, name), at, *others)[1]  # type: ignore[index]
                            builder.store(call(context, builder, *values), found)
                return builder.load(found)

            return kind, emit

        return late(f"operation's {name}", kind, definition)

    return primitive(resolve)


# How the strategies call the members that `language.py` describes.
logits = _member("logits", lambda job: job.vector)
maxima = _member("maxima", lambda job: job.bundle)
terms = _member("terms", lambda job: types.Tuple((job.vector, job.bundle)))
rescale = _member("rescale", lambda job: job.bundle)
row_epilogue = _member("row_epilogue", lambda job: types.none)
first_iterate = _member("first_iterate", lambda job: types.none)
next_iterate = _member("next_iterate", lambda job: job.vector.of(types.boolean))
threshold = _member("threshold", lambda job: job.vector)
settings = _member("settings", lambda job: job.bundle)
epilogue = _member("epilogue", lambda job: job.vector)


@primitive
def each_round(function: Any, *others: Any) -> Resolved:
    """`function(*others, round_index)` for each round, with the index as a constant."""
    others = tuple(map(types.unliteral, others))

    def definition(spec: Spec) -> Resolved:
        def emit(context: Any, builder: Any, _: Any, *values: Any) -> None:
            for round_index in range(len(spec.rounds)):
                meaning(function.typing_key, *others, types.int64)[1](
                    context, builder, *values, I64(round_index)
                )

        return types.none, emit

    return late(f"each round's {function.typing_key.__name__}", types.none, definition)


def only_if(flag: str) -> Callable[[Any], Any]:
    """Like `inline`, for a function with no result. Without the flag, it is not even compiled."""

    def decorate(function: Any) -> Any:
        def resolve(*given: Any) -> Resolved:
            def definition(spec: Spec) -> Resolved:
                nothing = types.none, lambda *_: None
                return inlined(function, *given) if FLAGS[flag](spec) else nothing

            symbol = f"{function.__name__} {[*map(types.unliteral, given)]}"
            return late(symbol, types.none, definition)

        define(function, resolve)
        return function

    return decorate


@primitive
def bundled(at: CursorType, values: Any) -> Resolved:
    """Some vectors as the first members of a bundle."""

    def emit(_: Any, builder: Any, __: Any, members: Any) -> Any:
        spare = [at.job.vector.ir(None)] * (len(at.job.bundle) - len(values))
        return cgutils.pack_array(builder, cgutils.unpack_tuple(builder, members) + spare)

    return at.job.bundle, emit


def _register(kind: Any) -> None:
    def resolve(_: Any, owner: Any, name: str) -> Any:
        return owner.attribute(name)[0]

    def lower(context: Any, builder: Any, owner: Any, value: Any, name: str) -> Any:
        return owner.attribute(name)[1](context, builder, value)

    register_model(kind)(lambda manager, owner: models.PrimitiveModel(manager, owner, owner.ir))
    infer_getattr(
        type(kind.__name__, (AttributeTemplate,), {"key": kind, "generic_resolve": resolve})
    )
    lower_getattr_generic(kind)(lower)


_register(FrameType)
_register(CursorType)
register_model(OperandType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.ir))


def _pack(_: Any, builder: Any, *members: Any) -> Any:
    return cgutils.make_anonymous_struct(builder, members)


@primitive
def cursor(job: FrameType, *_: Any) -> Resolved:
    """`cursor(job, origin, row, column, inside, live)`. `origin` has the address of each operand
    at row and column 0; the lanes `inside` exist, and those that are `live` take part."""
    return CursorType(job, False), _pack


@primitive
def cursor_across(job: FrameType, *_: Any) -> Resolved:
    return CursorType(job, True), _pack


@primitive
def restrict(at: CursorType, live: VectorType) -> Resolved:
    """The cursor with only those of its live lanes that are in `live`."""
    return at, lambda _, b, at, live: b.insert_value(at, b.and_(b.extract_value(at, 5), live), 5)
