"""The compiled twins of `instructions/tiles.py`: each emits LLVM IR or a line of PTX.

A tile arrives as a NumPy array of LLVM values, a literal as a Python number, and any other integer
as an `i64`. The other `ptx_*.py` files build on the helpers here.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder

from .. import instructions
from ..instructions import nested
from ..values import Format, Fragments, Run, Slice, Tile
from .extension import compiles

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64, VOID = ir.FloatType(), ir.DoubleType(), ir.VoidType()
REGISTERS = {"float32": F32, "float64": F64}
_CONSTRAINTS = {"i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}
CHAINS = 4  # in a fold: short enough to overlap, and few enough to leave the registers to the tile


def twin(emit: Callable[..., Any]) -> Callable[..., Any]:
    return compiles(getattr(instructions, emit.__name__))(emit)


def asm(b: IRBuilder, text: str, results: Sequence[Any], *inputs: Any, memory: bool = False) -> Any:
    """Inline PTX, whose `$n` count the results and then the inputs. Returns a list of results."""
    letters = [f"=&{_CONSTRAINTS[str(result)]}" for result in results]
    letters += [_CONSTRAINTS[str(value.type)] for value in inputs] + ["~{memory}"] * memory
    returned = ir.LiteralStructType(results) if len(results) > 1 else (*results, VOID)[0]
    shape = ir.FunctionType(returned, [value.type for value in inputs])
    pure = () if memory else ("readnone", "nounwind")  # so that an unused result costs nothing
    code = ir.InlineAsm(shape, text, ",".join(letters), side_effect=memory)
    value = b.call(code, inputs, attrs=pure)
    return [b.extract_value(value, i) for i in range(len(results))] if len(results) > 1 else [value]


def libdevice(b: IRBuilder, name: str, *values: Any) -> Any:
    kind = values[0].type
    name = f"__nv_{name}{'f' * (kind == F32)}"
    shape = ir.FunctionType(kind, [value.type for value in values])
    return b.call(b.module.globals.get(name) or ir.Function(b.module, shape, name), values)


def is_float(kind: ir.Type) -> bool:
    return kind in (F32, F64)


def cast(b: IRBuilder, value: Any, kind: ir.Type) -> Any:
    """Floats round, `i64` is signed, and narrower integers are not."""
    if not isinstance(value, ir.Value):
        return kind(float(value) if is_float(kind) else int(value))
    if value.type == kind:
        return value
    if is_float(value.type) and not is_float(kind):
        return b.fptosi(value, kind)
    if is_float(value.type):
        return b.fptrunc(value, kind) if kind == F32 else b.fpext(value, kind)
    if is_float(kind):
        return b.sitofp(value, kind) if value.type == I64 else b.uitofp(value, kind)
    return b.trunc(value, kind) if kind.width < value.type.width else b.zext(value, kind)


def as_tile(value: Any) -> Tile:
    return value if isinstance(value, np.ndarray) else np.fromiter([value], object).reshape(1, 1)


def each(function: Callable[..., Any], *values: Any) -> Tile:
    return np.frompyfunc(function, len(values), 1)(*map(as_tile, values))


def common(b: IRBuilder, *values: Any) -> list[Tile]:
    """Values of one type: a tile's before a number's, and a float's before an integer's."""
    tiles = [value.flat[0].type for value in values if isinstance(value, np.ndarray)]
    numbers = [value.type for value in values if isinstance(value, ir.Value)]
    kind = next(filter(is_float, tiles + numbers), (*tiles, *numbers, I64)[0])
    return [each(lambda item: cast(b, item, kind), value) for value in values]


def define_operator(function: Any, for_floats: str | None, for_integers: str | None) -> None:
    def apply(b: IRBuilder, u: Any, v: Any) -> Any:
        name = for_floats if is_float(u.type) else for_integers
        if name is None:
            raise TypeError(f"{function.__name__} is not defined on tiles of {u.type}")
        if name[0].isalpha():
            return getattr(b, name)(u, v)
        if is_float(u.type):
            return (b.fcmp_unordered if name == "!=" else b.fcmp_ordered)(name, u, v)
        return (b.icmp_signed if u.type == I64 else b.icmp_unsigned)(name, u, v)

    def emit(b: IRBuilder, *values: Any) -> Tile:
        return each(functools.partial(apply, b), *common(b, *values))

    compiles(function, operator=True)(emit)
    if in_place := getattr(operator, f"i{function.__name__.rstrip('_')}", None):
        compiles(in_place, operator=True)(emit)


for _name, _names in {
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "truediv": ("fdiv", None),
    "and_": (None, "and_"),
    "or_": (None, "or_"),
    "xor": (None, "xor"),
    "lshift": (None, "shl"),
    "rshift": (None, "lshr"),
    "lt": ("<", "<"),
    "le": ("<=", "<="),
    "gt": (">", ">"),
    "ge": (">=", ">="),
    "eq": ("==", "=="),
    "ne": ("!=", "!="),
}.items():
    define_operator(getattr(operator, _name), *_names)

compiles(operator.invert, operator=True)(lambda b, tile: each(b.not_, tile))
compiles(operator.neg, operator=True)(
    lambda b, tile: each(lambda v: b.fsub(v.type(-0.0), v) if is_float(v.type) else b.neg(v), tile)
)

# These only move values about, so their definitions work on LLVM values too.
for _name in (
    "repeat",
    "every",
    "pushed",
    "in_scan_order",
    "in_tile_order",
    "first_half",
    "join",
    "interleave",
    "spliced",
    "element",
    "redirect",
    "fetched",
    "with_state",
    "per_fragment",
    "per_element",
):
    _same = getattr(instructions, _name)
    compiles(_same)(functools.partial(lambda f, b, *values: f(*values), _same))


@twin
def advance(b: IRBuilder, params: Any, sequence: Any, start: Any) -> Any:
    def step(address: Any, count: Any, by: Any) -> Any:
        return b.add(address, b.mul(cast(b, count, I64), cast(b, by, I64)))

    return instructions.advance(params, sequence, start, step)


@twin
def arange(b: IRBuilder, count: int) -> Tile:
    return each(I64, np.arange(count).astype(object).reshape(-1, 1))


@twin
def constant(b: IRBuilder, value: Any, kind: Format) -> Tile:
    return as_tile(cast(b, value, REGISTERS[kind.compute])).repeat(kind.pack, axis=1)


@twin
def spread(b: IRBuilder, tile: Tile, count: int) -> Tile:
    return each(b.add, tile, arange(b, count).T).reshape(-1, 1)


@twin
def scalar(b: IRBuilder, tile: Tile) -> Any:
    return tile.flat[0]


@twin
def where(b: IRBuilder, condition: Any, yes: Any, no: Any) -> Any:
    condition = each(lambda item: cast(b, item, I1), condition)
    return nested(lambda u, v: each(b.select, condition, *common(b, u, v)), yes, no)


def _add(b: IRBuilder, u: Any, v: Any) -> Any:
    return b.fadd(u, v) if is_float(u.type) else b.add(u, v)


def _max(b: IRBuilder, u: Any, v: Any) -> Any:
    if u.type == F32:
        return asm(b, "max.f32 $0, $1, $2;", [F32], u, v)[0]
    return b.select(b.fcmp_ordered(">", u, v), u, v)  # `max.f64` takes twice the instructions


def _min(b: IRBuilder, u: Any, v: Any) -> Any:
    return asm(b, f"min.f{32 if u.type == F32 else 64} $0, $1, $2;", [u.type], u, v)[0]


@twin
def add(b: IRBuilder, first: Any, second: Any) -> Any:
    return nested(lambda u, v: each(functools.partial(_add, b), *common(b, u, v)), first, second)


@twin
def maximum(b: IRBuilder, first: Any, second: Any) -> Tile:
    return nested(lambda u, v: each(functools.partial(_max, b), *common(b, u, v)), first, second)


def _exp2_double(b: IRBuilder, x: Any) -> Any:
    """Without libdevice's branches, so that a tile's exponentials overlap. Subnormals give 0."""
    magic = F64(1.5 * 2**52)  # adding it rounds to an integer, and leaves that in the low bits
    rounded = b.fadd(x, magic)
    fraction, series = b.fsub(x, b.fsub(rounded, magic)), F64(0)
    for n in range(12, -1, -1):
        term = F64(math.log(2) ** n / math.factorial(n))
        series = term if n == 12 else b.fadd(b.fmul(series, fraction), term)
    power = b.bitcast(b.shl(b.add(b.bitcast(rounded, I64), I64(1023)), I64(52)), F64)
    result = b.select(b.fcmp_ordered("<", x, F64(-1022)), F64(0), b.fmul(series, power))
    return b.select(b.fcmp_ordered(">", x, F64(1023)), F64(math.inf), result)


@twin
def exp2(b: IRBuilder, tile: Tile) -> Tile:
    if tile.flat[0].type == F64:
        return each(functools.partial(_exp2_double, b), tile)
    return each(lambda v: asm(b, "ex2.approx.ftz.f32 $0, $1;", [F32], v)[0], tile)


def _define_elementwise(name: str, in_libdevice: str, quick: str = "") -> None:
    """`quick` is an instruction that serves in float32."""

    def one(b: IRBuilder, *values: Any) -> Any:
        if quick and values[0].type == F32:
            places = ", ".join(f"${i}" for i in range(len(values) + 1))
            return asm(b, f"{quick} {places};", [F32], *values)[0]
        return libdevice(b, in_libdevice, *values) if in_libdevice else b.fdiv(*values)

    compiles(getattr(instructions, name))(
        lambda b, *tiles: each(functools.partial(one, b), *common(b, *tiles))
    )


for _name in ("expm1", "log", "log1p", "log10", "tanh", "sin", "cos", "erf", "floor"):
    _define_elementwise(_name, _name)
for _name in ("sin", "cos", "tan"):
    _define_elementwise(f"arc{_name}", f"a{_name}")
_define_elementwise("absolute", "fabs")
_define_elementwise("sqrt", "sqrt", "sqrt.approx.f32")
_define_elementwise("quick_log2", "log2", "lg2.approx.ftz.f32")
_define_elementwise("quotient", "", "div.full.f32")


@twin
def power(b: IRBuilder, base: Tile, exponent: Tile) -> Tile:
    def one(u: Any, v: Any) -> Any:
        raised = libdevice(b, "pow", u, v)
        if u.type == F32:
            return raised
        is_two = b.fcmp_ordered("==", u, F64(2))  # in float64, `pow` misses some powers of two
        return b.select(is_two, libdevice(b, "exp2", v), raised)

    return each(one, *common(b, base, exponent))


@twin
def log2(b: IRBuilder, tile: Tile) -> Tile:
    def one(v: Any) -> Any:  # libdevice's may be off by one in the last place
        rough = libdevice(b, "log2", v)
        nearest = libdevice(b, "rint", rough)
        return b.select(b.fcmp_ordered("==", libdevice(b, "exp2", nearest), v), nearest, rough)

    return each(one, tile)


@twin
def exponent_of(b: IRBuilder, tile: Tile) -> Tile:
    def one(v: Any) -> Any:
        power = libdevice(b, "logb", v)
        is_finite = b.fcmp_ordered("<", libdevice(b, "fabs", power), v.type(math.inf))
        return b.select(is_finite, power, v.type(0))

    return each(one, tile)


@twin
def ldexp(b: IRBuilder, tile: Tile, exponents: Tile) -> Tile:
    def one(v: Any, power: Any) -> Any:
        whole = asm(b, "cvt.rzi.s16.f32 $0, $1;", [I16], cast(b, power, F32))[0]  # it saturates
        return libdevice(b, "ldexp", v, b.sext(whole, I32))

    return each(one, tile, exponents)


@twin
def fma(b: IRBuilder, *tiles: Any) -> Tile:
    def one(*values: Any) -> Any:
        kind = values[0].type
        return asm(b, f"fma.rn.f{32 if kind == F32 else 64} $0, $1, $2, $3;", [kind], *values)[0]

    return each(one, *common(b, *tiles))


@twin
def exp(b: IRBuilder, tile: Tile) -> Tile:
    if tile.flat[0].type == F64:
        return each(lambda v: libdevice(b, "exp", v), tile)
    return exp2(b, each(lambda v: b.fmul(v, F32(math.log2(math.e))), tile))


@twin
def quick_log(b: IRBuilder, tile: Tile) -> Tile:
    def one(v: Any) -> Any:
        if v.type == F64:
            return libdevice(b, "log", v)
        return b.fmul(asm(b, "lg2.approx.ftz.f32 $0, $1;", [F32], v)[0], F32(math.log(2)))

    return each(one, tile)


@twin
def weighted(b: IRBuilder, weight: Tile, value: Tile) -> Tile:
    def one(u: Any, v: Any) -> Any:  # selecting first leaves a product that can fuse with a sum
        return b.fmul(u, b.select(b.fcmp_ordered("==", u, u.type(0)), u.type(0), v))

    return each(one, *common(b, weight, value))


@twin
def as_float(b: IRBuilder, tile: Tile, kind: Format) -> Tile:
    return each(lambda v: cast(b, v, REGISTERS[kind.compute]), tile)


def bfloat16_bits(b: IRBuilder, single: Any) -> Any:
    """The nearest bfloat16 in the low half of a word, by integer arithmetic, which any card has."""
    bits = b.bitcast(single, I32)
    to_even = b.add(b.and_(b.lshr(bits, I32(16)), I32(1)), I32(0x7FFF))
    rounded = b.lshr(b.add(bits, to_even), I32(16))
    return b.select(b.fcmp_unordered("uno", single, single), I32(0x7FFF), rounded)


@twin
def as_float16(b: IRBuilder, tile: Tile) -> Tile:
    kind = "f32" if tile.flat[0].type == F32 else "f64"
    text = f"{{ .reg .b16 half; cvt.rn.f16.{kind} half, $1; cvt.{kind}.f16 $0, half; }}"
    return each(lambda v: asm(b, text, [v.type], v)[0], tile)


@twin
def as_bfloat16(b: IRBuilder, tile: Tile) -> Tile:
    def one(value: Any) -> Any:
        single = value
        if value.type == F64:  # an odd last bit for what is cut off keeps it from rounding twice
            single = asm(b, "cvt.rz.f32.f64 $0, $1;", [F32], value)[0]
            is_cut = b.zext(b.fcmp_ordered("!=", b.fpext(single, F64), value), I32)
            single = b.bitcast(b.or_(b.bitcast(single, I32), is_cut), F32)
        return cast(b, b.bitcast(b.shl(bfloat16_bits(b, single), I32(16)), F32), value.type)

    return each(one, tile)


@twin
def as_float32(b: IRBuilder, tile: Tile) -> Tile:
    return each(lambda v: cast(b, cast(b, v, F32), v.type), tile)


@twin
def as_integer(b: IRBuilder, tile: Tile) -> Tile:
    return each(lambda v: cast(b, v, I64), tile)


@twin
def reciprocal(b: IRBuilder, tile: Tile) -> Tile:
    if tile.flat[0].type == F64:
        return each(lambda v: b.fdiv(F64(1), v), tile)
    return each(lambda v: asm(b, "rcp.approx.ftz.f32 $0, $1;", [F32], v)[0], tile)


@twin
def word(b: IRBuilder, value: Any) -> Tile:
    return each(lambda v: cast(b, v, I32), value)


@twin
def multiply_wide(b: IRBuilder, words: Tile, factor: int) -> tuple[Tile, Tile]:
    text = f"{{ .reg .b64 p; mul.wide.u32 p, $2, {factor}; mov.b64 {{$1, $0}}, p; }}"
    return np.frompyfunc(lambda v: tuple(asm(b, text, [I32, I32], v)), 1, 2)(words)


@twin
def narrow(b: IRBuilder, value: Any) -> Any:
    return b.sext(asm(b, "cvt.sat.s32.s64 $0, $1;", [I32], cast(b, value, I64))[0], I64)


@twin
def lowest_bit(b: IRBuilder, bits: Any) -> Any:
    text = "brev.b32 $0, $1; bfind.shiftamt.u32 $0, $0;"
    return b.zext(b.and_(asm(b, text, [I32], cast(b, bits, I32))[0], I32(31)), I64)


def _fold(combine: Callable[[Any, Any], Any], tile: Tile) -> Tile:
    chains = [tile[i::CHAINS] for i in range(min(CHAINS, len(tile)))]
    step = functools.partial(each, combine)
    return functools.reduce(step, (functools.reduce(step, chain[:, None]) for chain in chains))


@twin
def fold_max(b: IRBuilder, tile: Tile) -> Tile:
    return nested(functools.partial(_fold, functools.partial(_max, b)), tile)


@twin
def fold_sum(b: IRBuilder, tile: Any) -> Any:
    def total(leaf: Tile) -> Tile:
        counted = each(lambda v: b.zext(v, I64) if v.type == I1 else v, leaf)
        return _fold(functools.partial(_add, b), counted)

    return nested(total, tile)


@twin
def fold_any(b: IRBuilder, conditions: Tile) -> Any:
    return functools.reduce(b.or_, conditions.flat)


@twin
def has_nan(b: IRBuilder, tile: Tile) -> Any:
    half = (len(tile) + 1) // 2
    return fold_any(b, each(functools.partial(b.fcmp_unordered, "uno"), tile[:half], tile[-half:]))


@twin
def first_where(b: IRBuilder, conditions: Tile, tile: Tile, otherwise: Any) -> Tile:
    # Forwards like the sums, so that a condition which both use need not wait in a register.
    # The tile rises, so its first is its least.
    found = where(b, conditions[:1], tile[:1], otherwise)
    for place in range(1, len(tile)):
        least = each(functools.partial(_min, b), found, tile[[place]])
        found = where(b, conditions[[place]], least, found)
    return found


@twin
def vector_sums(b: IRBuilder, tile: Tile, vectors: int, width: int) -> Tile:
    columns = tile[: vectors * width].reshape(vectors, width, -1).swapaxes(0, 1)
    return np.concatenate(
        [functools.reduce(functools.partial(each, b.fadd), columns), tile[vectors * width :]]
    )


def _segments(b: IRBuilder, combine: Any, tile: Tile, starts: Tile) -> Tile:
    """Scan forwards, then carry each segment's last value back."""
    values, begins = tile[:, 0].copy(), starts[:, 0]
    for i in range(1, len(values)):
        values[i] = b.select(begins[i], values[i], combine(b, values[i - 1], values[i]))
    for i in range(len(values) - 1, 0, -1):
        values[i - 1] = b.select(begins[i], values[i - 1], values[i])
    return values[:, None]


@twin
def tile_max(b: IRBuilder, tile: Tile, slice: Slice | Run | Fragments) -> Tile:
    if isinstance(slice, Fragments):
        return instructions.by_fragment(functools.partial(fold_max, b), tile, slice)
    return _segments(b, _max, tile, slice.starts) if np.ndim(slice.starts) else fold_max(b, tile)


@twin
def tile_sum(b: IRBuilder, tile: Tile, slice: Slice | Run | Fragments) -> Tile:
    if isinstance(slice, Fragments):
        return instructions.by_fragment(functools.partial(fold_sum, b), tile, slice)
    return _segments(b, _add, tile, slice.starts) if np.ndim(slice.starts) else fold_sum(b, tile)


@twin
def sum_where(b: IRBuilder, conditions: Tile, tile: Tile, slice: Slice | Run | Fragments) -> Tile:
    terms = where(b, conditions, tile, 0.0)
    if isinstance(slice, Fragments) or np.ndim(slice.starts):
        return tile_sum(b, terms, slice)
    conditions, tile = np.broadcast_arrays(conditions, tile)
    chains = terms[:CHAINS]
    for place in range(CHAINS, len(tile)):
        chain = chains[[place % CHAINS]]
        chains[place % CHAINS] = where(b, conditions[[place]], add(b, chain, tile[[place]]), chain)
    return fold_sum(b, chains)


@twin
def seldom(b: IRBuilder) -> None:
    asm(b, "pmevent 0;", [], memory=True)  # it counts for profilers, and cannot be speculated


def shared_address(b: IRBuilder, address: Any) -> Any:
    return b.trunc(asm(b, "cvta.to.shared.u64 $0, $1;", [I64], address)[0], I32)
