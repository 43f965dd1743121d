"""An element of a kernel's bfloat16 array. It computes as float32, and rounds when stored.

Numba's own type converts by calling CUDA C++, which would take headers and seconds to compile.
"""

from typing import Any

from llvmlite import ir

from numbasoftmax.gpu.compiling.extension import types

# isort: split
from numba.cuda.extending import lower_cast, models, register_model

from numbasoftmax.gpu.compiling.internals import Conversion, dispatcher

_HALF, _WORD = ir.IntType(16), ir.IntType(32)


class Bfloat16(types.Number):  # type: ignore[misc]
    bitwidth = 16

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return {types.float32: Conversion.promote, types.float64: Conversion.safe}.get(other)

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.unsafe if isinstance(other, types.Float | types.Integer) else None

    def unify(self, context: Any, other: Any) -> Any:
        return context.unify_pairs(types.float32, other)


BFLOAT16 = Bfloat16("bfloat16")
# Numba makes local and shared arrays of a type that is not its own only if that is a structure.
register_model(Bfloat16)(
    lambda manager, t: models.StructModel(manager, t, [("bits", types.uint16)])
)


def _widen(context: Any, b: ir.IRBuilder, source: Any, target: Any, stored: Any) -> Any:
    half = b.extract_value(stored, 0)
    value = b.bitcast(b.shl(b.zext(half, _WORD), _WORD(16)), ir.FloatType())
    return context.cast(b, value, types.float32, target)


def _round(context: Any, b: ir.IRBuilder, source: Any, target: Any, value: Any) -> Any:
    """To the nearest, and to even at a tie."""
    value = context.cast(b, value, source, types.float32)
    if dispatcher.get_current_device().compute_capability >= (8, 0):  # the one compiled for
        kind = ir.FunctionType(_HALF, [value.type])
        half = b.asm(kind, "cvt.rn.bf16.f32 $0, $1;", "=h,f", [value], side_effect=False)
    else:
        bits = b.bitcast(value, _WORD)
        odd = b.and_(b.lshr(bits, _WORD(16)), _WORD(1))
        half = b.trunc(b.lshr(b.add(b.add(bits, _WORD(0x7FFF)), odd), _WORD(16)), _HALF)
        half = b.select(b.fcmp_unordered("uno", value, value), _HALF(0x7FFF), half)
    return b.insert_value(context.get_constant_undef(target), half, 0)


lower_cast(Bfloat16, types.Float)(_widen)
lower_cast(types.Float, Bfloat16)(_round)
lower_cast(types.Integer, Bfloat16)(_round)
