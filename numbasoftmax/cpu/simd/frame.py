"""`job` and `at`, through which a kernel sees its spec, its frame and its operands."""

import functools
import itertools
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.imputils import lower_getattr_generic
from numba.core.registry import cpu_target
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import models, register_model
from numba.np.numpy_support import from_dtype

from ...job import ITEMSIZE
from ..spec import ABSENT, DENSE, FRAME, OPERANDS, SCATTERED, SLOTS, UNIFORM, Spec
from .compiler import I32, I64, POINTER, Resolved, primitive
from .memory import PlaceType
from .vectors import VectorType, broadcast, indices

Frame: TypeAlias = Any
Cursor: TypeAlias = Any

_serial = itertools.count()


class FrameType(types.Type):
    """A pointer to a frame. Its attributes are the frame's fields, the spec's constants, and
    `zero`, `zeros` and `everywhere`: a vector, the operation's empty sums, and a full mask."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.constants, self.ir = spec, spec.constants, POINTER
        self.vector = VectorType(getattr(types, spec.compute), self.constants["lanes"])
        super().__init__(f"job{next(_serial)}")

    def attribute(self, name: str) -> Resolved:
        if name in self.constants:
            value = self.constants[name]
            kind = cpu_target.typing_context.resolve_value_type(value)
            return kind, lambda context, b, _: context.get_constant_generic(b, kind, value)
        if name in ("zero", "zeros"):
            sums = types.UniTuple(self.vector, max(self.constants["sums"], 1))
            kind = self.vector if name == "zero" else sums
            return kind, lambda context, *_: context.get_value_type(kind)(None)
        if name == "everywhere":
            return self.vector.of(types.boolean), lambda *_: self.vector.of(types.boolean).ir(1)
        if name in ("lane_row", "lane_column") and not self.spec.folded:
            kind = self.vector.of(types.int32)
            counts = self.spec.along == (name == "lane_column")
            return kind, lambda *_: indices(lane * counts for lane in range(kind.lanes))
        return self.field(name)

    def field(self, name: str) -> Resolved:
        dtype, offset = FRAME[name], FRAME.fields[name][1]  # type: ignore[index]
        kind = from_dtype(dtype.base)
        if dtype.shape:
            kind = self.vector.of(kind) if kind == types.int32 else VectorType(kind, SLOTS)
        if dtype.ndim < 2:
            return kind, lambda c, b, frame: _constant(b, frame, offset, c.get_value_type(kind))
        starts = range(offset, offset + dtype.itemsize, dtype.itemsize // dtype.shape[0])
        return (
            types.UniTuple(kind, len(starts)),
            lambda _, b, frame: cgutils.pack_array(
                b, [_constant(b, frame, s, kind.ir) for s in starts]
            ),
        )


frame_type = functools.cache(FrameType)


def _constant(builder: Any, frame: Any, offset: int, kind: Any) -> Any:
    pointer = builder.bitcast(builder.gep(frame, [I64(offset)]), kind.as_pointer())
    return builder.load(pointer, align=1)


class CursorType(types.Type):
    """The place of one vector in the work. Its attributes are `MEMBERS`, and each operand's
    `Place` by the operand's name. A cursor `across` a tile has one row in each lane."""

    MEMBERS = ("job", "origin", "row", "column", "inside", "live")

    def __init__(self, job: FrameType, across: bool) -> None:
        self.job, self.across = job, across
        mask, origin = job.vector.of(types.boolean), VectorType(types.int64, SLOTS)
        self.members = job, origin, types.int64, types.int64, mask, mask
        self.ir = ir.LiteralStructType([POINTER, origin.ir, I64, I64, mask.ir, mask.ir])
        super().__init__(f"{'across' if across else 'at'} {job}")

    def attribute(self, name: str) -> Resolved:
        if name in self.MEMBERS:
            k = self.MEMBERS.index(name)
            return self.members[k], lambda _, builder, at: builder.extract_value(at, k)
        spec = self.job.spec
        native_half = spec.machine.converts_float16
        for slot, (operand, dtype, access) in enumerate(spec.operands):
            if operand == name:
                place = PlaceType(
                    dtype, SCATTERED if self.across else access, self.job.vector, native_half
                )
                return place, functools.partial(self.locate, place, slot)
        place = PlaceType(OPERANDS[name], ABSENT, self.job.vector, native_half)
        return place, lambda *_: place.ir(None)

    def locate(self, place: PlaceType, slot: int, context: Any, builder: Any, at: Any) -> Any:
        frame, origin, row, column = (builder.extract_value(at, k) for k in range(4))
        along, lanes = self.job.spec.along, self.job.vector.lanes
        batch_stride, row_stride = (
            _constant(builder, frame, FRAME.fields[name][1] + 8 * slot, I64)  # type: ignore[index]
            for name in ("batch_stride", "row_stride")
        )
        if along and place.access in (DENSE, UNIFORM):
            row_stride = I64(ITEMSIZE[place.dtype] * (place.access == DENSE))

        def spread(name: str, stride: Any) -> Any:
            numbers = self.job.attribute(name)[1](context, builder, frame)  # type: ignore[index]
            numbers = indices(range(lanes)) if self.across and along else numbers
            return builder.mul(
                builder.sext(numbers, place.offsets.ir), broadcast(builder, stride, lanes)
            )

        offsets = spread("lane_row", batch_stride)
        if not self.across:
            offsets = builder.add(offsets, spread("lane_column", row_stride))
        start = builder.add(
            builder.extract_element(origin, I32(slot)), builder.mul(row, batch_stride)
        )
        start = builder.add(start, builder.mul(column, row_stride))
        return cgutils.make_anonymous_struct(builder, [start, offsets, row_stride])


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
