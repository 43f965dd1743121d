"""A vector type with Python's operators, and the few other things that kernels do to one.

A number beside a vector takes the vector's type and fills its lanes, so float32 never widens by
accident. Comparisons give vectors of booleans, which are the masks.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from .compiler import I8, I32, I64, Resolved, call, define, primitive

Vector: TypeAlias = Any  # annotations for what compiled code holds
Mask: TypeAlias = Any
Vectors: TypeAlias = Any  # a tuple of vectors of one type

_FLOATS = {types.float16: ir.HalfType(), types.float32: ir.FloatType()}
_FLOATS[types.float64] = ir.DoubleType()


class VectorType(types.Type):
    """Numba's type for an LLVM vector."""

    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        self.real, self.signed = element in _FLOATS, getattr(element, "signed", False)
        self.bits = getattr(element, "bitwidth", 1)
        self.ir = ir.VectorType(_FLOATS.get(element) or ir.IntType(self.bits), lanes)
        self.suffix = f"v{lanes}{'f' if self.real else 'i'}{self.bits}"
        super().__init__(f"{element}x{lanes}")

    def of(self, element: Any) -> "VectorType":
        return VectorType(element, self.lanes)


register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.ir))


def indices(lanes: Any) -> Any:
    lanes = list(lanes)
    return ir.VectorType(I32, len(lanes))(lanes)


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.VectorType(scalar.type, lanes)(None)
    return builder.shuffle_vector(
        builder.insert_element(empty, scalar, I32(0)), empty, indices([0] * lanes)
    )


def coerce(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    if given == wanted:
        return value
    if isinstance(wanted, VectorType):
        return broadcast(builder, context.cast(builder, value, given, wanted.element), wanted.lanes)
    return context.cast(builder, value, given, wanted)


def _each(builder: Any, values: Any, one: Callable[[Any], Any]) -> Any:
    """`one(vector)`, or the same for each vector of a tuple."""
    if isinstance(values.type, ir.VectorType):
        return one(values)
    return cgutils.pack_array(builder, list(map(one, cgutils.unpack_tuple(builder, values))))


def _lanewise(kinds: Any, emit: Callable[..., Any], result: Any = None) -> Resolved:
    """`emit(builder, kind, *values)` on vectors of one kind, or on each member of their tuples."""
    if isinstance(kinds[0], types.UniTuple):
        member = kinds[0].dtype

        def members(context: Any, builder: Any, *tuples: Any) -> Any:
            groups = zip(*(cgutils.unpack_tuple(builder, t) for t in tuples), strict=True)
            return cgutils.pack_array(builder, [emit(builder, member, *g) for g in groups])

        return kinds[0], members
    vectors = {kind for kind in kinds if isinstance(kind, VectorType)}
    if len(vectors) != 1:
        return None
    (kind,) = vectors

    def lanes(context: Any, builder: Any, *values: Any) -> Any:
        pairs = zip(values, kinds, strict=True)
        return emit(builder, kind, *(coerce(context, builder, *pair, kind) for pair in pairs))

    return kind.of(result) if result else kind, lanes


def _define_operator(key: Any, emit: Callable[..., Any], result: Any = None) -> None:
    def resolve(*kinds: Any) -> Resolved:
        fits = all(isinstance(kind, VectorType | types.Number | types.Boolean) for kind in kinds)
        return _lanewise(kinds, emit, result) if fits else None

    patterns = (VectorType, types.Any), (types.Number, VectorType)
    define(key, resolve, *patterns)


def _arithmetic(real: str, whole: str) -> Callable[..., Any]:
    return lambda builder, kind, u, v: getattr(builder, real if kind.real else whole)(u, v)


def _comparison(sign: str) -> Callable[..., Any]:
    def emit(builder: Any, kind: VectorType, u: Any, v: Any) -> Any:
        if kind.real:
            return (builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered)(sign, u, v)
        return (builder.icmp_signed if kind.signed else builder.icmp_unsigned)(sign, u, v)

    return emit


for _name in ("add", "sub", "mul"):
    _define_operator(getattr(operator, _name), _arithmetic(f"f{_name}", _name))
for _name, _instruction in dict(and_="and_", or_="or_", xor="xor", lshift="shl").items():
    _define_operator(getattr(operator, _name), _arithmetic("", _instruction))
_define_operator(operator.truediv, _arithmetic("fdiv", ""))
_define_operator(operator.rshift, _arithmetic("", "lshr"))  # always shifts zeros in
for _name, _sign in dict(lt="<", le="<=", gt=">", ge=">=", eq="==", ne="!=").items():
    _define_operator(getattr(operator, _name), _comparison(_sign), types.boolean)


def _define_unary(key: Any, emit: Callable[..., Any]) -> None:
    define(key, lambda v: _lanewise((v,), emit), (VectorType,))


_define_unary(operator.neg, lambda builder, _, v: builder.fneg(v))
_define_unary(operator.invert, lambda builder, _, v: builder.not_(v))


def _intrinsic(name: str) -> Any:
    def emit(builder: Any, kind: VectorType, v: Any) -> Any:
        return call(builder, f"llvm.{name}.{kind.suffix}", kind.ir, v)

    def resolve(v: VectorType) -> Resolved:
        return _lanewise((v,), emit)

    resolve.__doc__ = f"LLVM's `{name}` of each lane."
    return primitive(resolve)


absolute, sqrt = _intrinsic("fabs"), _intrinsic("sqrt")


def from_libm(name: str) -> Any:
    """Make `f(v)`, which calls a function of the C library on one lane after another."""

    def emit(builder: Any, kind: VectorType, v: Any) -> Any:
        symbol, result = name + "f" if kind.bits == 32 else name, kind.ir(None)
        for lane in map(I32, range(kind.lanes)):
            value = call(builder, symbol, kind.ir.element, builder.extract_element(v, lane))
            result = builder.insert_element(result, value, lane)
        # By way of the global offset table, since llvmlite reserves no memory for a call's stub.
        builder.module.globals[symbol].attributes.add("nonlazybind")
        return result

    def resolve(v: VectorType) -> Resolved:
        return _lanewise((v,), emit)

    resolve.__doc__ = f"The C library's `{name}` of each lane."
    return primitive(resolve)


def _extreme(sign: str) -> Callable[..., Any]:
    return lambda builder, kind, u, v: builder.select(_comparison(sign)(builder, kind, v, u), v, u)


def _choose(kinds: Any, sign: str) -> Resolved:
    if all(isinstance(kind, types.Integer) for kind in kinds):
        return types.int64, lambda _, b, u, v: b.select(b.icmp_signed(sign, v, u), v, u)
    return _lanewise(kinds, _extreme(sign))


@primitive
def larger(u: Any, v: Any) -> Resolved:
    """Of vectors, tuples of them, or int64. Where `v` is NaN the result is `u`."""
    return _choose((u, v), ">")


@primitive
def smaller(u: Any, v: Any) -> Resolved:
    """The reverse of `larger`."""
    return _choose((u, v), "<")


@primitive
def plus(u: Any, v: Any) -> Resolved:
    """`u + v`, for tuples of vectors too."""
    return _lanewise((u, v), _arithmetic("fadd", "add"))


@primitive
def fma(u: Any, v: Any, w: Any) -> Resolved:
    """`u * v + w`, in one instruction where there is one."""
    return _lanewise((u, v, w), lambda b, k, *x: call(b, f"llvm.fmuladd.{k.suffix}", k.ir, *x))


@primitive
def where(mask: VectorType, u: Any, v: Any) -> Resolved:
    """`u` in the lanes of the mask, and `v` in the others."""

    def emit(context: Any, builder: Any, lanes: Any, *arms: Any) -> Any:
        select = _lanewise((u, v), lambda builder, _, *pair: builder.select(lanes, *pair))
        return select and select[1](context, builder, *arms)

    return v if isinstance(u, types.Number) else u, emit


@primitive
def full_like(like: Any, value: Any) -> Resolved:
    """A vector, or a tuple of them, with `value` in every lane."""

    def emit(context: Any, builder: Any, _: Any, number: Any) -> Any:
        if isinstance(like, VectorType):
            return coerce(context, builder, number, value, like)
        member = coerce(context, builder, number, value, like.dtype)
        return cgutils.pack_array(builder, [member] * len(like))

    return like, emit


def convert(builder: Any, value: Any, given: VectorType, wanted: VectorType) -> Any:
    if given.real != wanted.real:
        to_real = builder.sitofp if given.signed else builder.uitofp
        return (to_real if wanted.real else builder.fptosi)(value, wanted.ir)
    if wanted.bits < given.bits:
        return (builder.fptrunc if given.real else builder.trunc)(value, wanted.ir)
    widen = builder.fpext if given.real else builder.sext if given.signed else builder.zext
    return widen(value, wanted.ir)


def _element(kind: Any) -> Any:
    return kind.element if isinstance(kind, VectorType) else kind.instance_type


@primitive
def cast(v: Any, to: Any) -> Resolved:
    """The same numbers in another type: a Numba scalar type, or that of another vector."""
    given = getattr(v, "dtype", v)
    wanted = given.of(_element(to))
    result = wanted if v == given else types.UniTuple(wanted, len(v))
    return result, lambda _, b, values, __: _each(b, values, lambda u: convert(b, u, given, wanted))


@primitive
def view(v: VectorType, to: Any) -> Resolved:
    """The same bits in another type."""
    wanted = VectorType(_element(to), v.bits * v.lanes // _element(to).bitwidth)
    return wanted, lambda _, builder, value, __: builder.bitcast(value, wanted.ir)


@primitive
def first(v: VectorType) -> Resolved:
    """The first lane, as a number. An integer is an int64."""
    kind = v.element if v.real else types.int64
    return kind, lambda c, b, value: c.cast(b, b.extract_element(value, I32(0)), v.element, kind)


def _lane(v: Any, place: Any) -> Resolved:
    if not isinstance(v, VectorType):
        return None
    return v.element, lambda _, builder, value, number: builder.extract_element(value, number)


define(operator.getitem, _lane, (VectorType, types.Integer))


@primitive
def every(mask: VectorType) -> Resolved:
    """Whether all lanes are in a mask."""
    name = f"llvm.vector.reduce.and.{mask.suffix}"
    return types.boolean, lambda _, builder, value: call(builder, name, ir.IntType(1), value)


@primitive
def lane_bits(mask: VectorType) -> Resolved:
    """A bit for each lane, from the lowest up."""
    return types.int64, lambda _, b, value: b.zext(b.bitcast(value, ir.IntType(mask.lanes)), I64)


@primitive
def count_set(mask: VectorType) -> Resolved:
    """How many lanes are in a mask."""
    bits = ir.IntType(mask.lanes)
    return types.int64, lambda _, b, value: b.ctpop(b.zext(b.bitcast(value, bits), I64))


@primitive
def trailing_zeros(number: Any) -> Resolved:
    return types.int64, lambda _, builder, value: builder.cttz(value, cgutils.true_bit)


@primitive
def lane_numbers(like: VectorType) -> Resolved:
    return like, lambda *_: like.ir(list(range(like.lanes)))


def shuffle(pattern: Callable[[int], Any]) -> Any:
    """Make `f(u, v)`, which picks the lanes `pattern(lanes of u)` out of `u` followed by `v`."""

    def resolve(u: VectorType, v: VectorType) -> Resolved:
        picks = indices(pattern(u.lanes))
        result = VectorType(u.element, picks.type.count)
        return result, lambda _, builder, *pair: builder.shuffle_vector(*pair, picks)

    return primitive(resolve)


def _permuted(builder: Any, value: Any, numbers: Any) -> Any:
    result = value.type(None)  # LLVM makes one shuffle of this
    for lane in map(I32, range(value.type.count)):
        picked = builder.extract_element(value, builder.extract_element(numbers, lane))
        result = builder.insert_element(result, picked, lane)
    return result


@primitive
def permute(v: Any, picks: VectorType) -> Resolved:
    """Lane `i` of the result is lane `picks[i]` of `v`, or of each vector of a tuple."""
    return v, lambda _, b, values, numbers: _each(b, values, lambda u: _permuted(b, u, numbers))


@primitive
def across(v: Any, combine: Any) -> Resolved:
    """All the lanes of a vector combined, in every lane; or likewise each vector of a tuple."""
    kind = getattr(v, "dtype", v)

    def emit(context: Any, builder: Any, values: Any, _: Any) -> Any:
        def one(value: Any) -> Any:
            for bit in range(kind.lanes.bit_length() - 1):
                partners = indices(lane ^ 1 << bit for lane in range(kind.lanes))
                other = builder.shuffle_vector(value, value, partners)
                value = combine.typing_key(kind, kind)[1](context, builder, value, other)
            return value

        return _each(builder, values, one)

    return v, emit


@primitive
def compressed(v: VectorType, mask: VectorType) -> Resolved:
    """The lanes of a mask, moved down in order to the first places. The others hold anything."""

    def emit(_: Any, builder: Any, value: Any, lanes: Any) -> Any:
        if v.lanes * v.bits == 512:  # only AVX-512 has such vectors, and an instruction for this
            name = f"llvm.experimental.vector.compress.{v.suffix}"
            return call(builder, name, v.ir, value, lanes, v.ir(ir.Undefined))
        kind, places = ir.VectorType(I8, v.lanes), range(v.lanes)
        orders = [sorted(places, key=lambda k: not bits >> k & 1) for bits in range(1 << v.lanes)]
        listed = ir.ArrayType(kind, len(orders))(list(map(kind, orders)))
        table = cgutils.global_constant(builder, "orders", listed)
        row = builder.zext(builder.bitcast(lanes, ir.IntType(v.lanes)), I32)
        order = builder.load(builder.gep(table, [I32(0), row]))
        return _permuted(builder, value, builder.zext(order, ir.VectorType(I32, v.lanes)))

    return v, emit


def polynomial(highest: float, *others: float) -> Any:
    """Make `f(x)`, which is Horner's rule on these coefficients."""

    def emit(builder: Any, kind: VectorType, x: Any) -> Any:
        result = kind.ir(float(highest))
        for other in map(float, others):
            result = call(
                builder, f"llvm.fmuladd.{kind.suffix}", kind.ir, result, x, kind.ir(other)
            )
        return result

    return primitive(lambda x: _lanewise((x,), emit))
