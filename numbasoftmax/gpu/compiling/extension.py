"""Everything that touches Numba's CUDA extension API, which its successor replaces.

It teaches Numba two types, tiles and compile-time constants, and hands `ptx.py` their LLVM values.
"""

import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import numpy as np
from llvmlite import ir

from ..toolchain import cuda
from ..values import Format
from .internals import AbstractTemplate, cuda_target, dispatcher, infer_global, lower_constant

# isort: split
from numba.cuda import cgutils, types
from numba.cuda.extending import lower_builtin, models, register_model, typeof_impl

_LLVM = {
    types.boolean: ir.IntType(1),
    types.uint32: ir.IntType(32),
    types.int64: ir.IntType(64),
    types.float32: ir.FloatType(),
    types.float64: ir.DoubleType(),
}
_NUMBA = {str(llvm): numba for numba, llvm in _LLVM.items()}


class TileType(types.Type):
    def __init__(self, element: Any, shape: tuple[int, ...]) -> None:
        self.element, self.shape = element, shape
        self.llvm = ir.ArrayType(_LLVM[element], shape[0] * shape[1])
        super().__init__(f"Tile({element}, {shape[0]}x{shape[1]})")


class FormatType(types.Type):
    def __init__(self, value: Format) -> None:
        self.value = value
        super().__init__(f"Format{tuple(vars(value).values())}")


register_model(TileType)(lambda manager, t: models.PrimitiveModel(manager, t, t.llvm))
register_model(FormatType)(lambda manager, t: models.StructModel(manager, t, []))
typeof_impl.register(Format)(lambda value, _: FormatType(value))
lower_constant(FormatType)(lambda c, b, t, _: c.get_value_type(t)(None))


def type_of(value: Any) -> Any:
    """The Numba type of a kernel's argument, or of what an emitter returns."""
    if value is None:
        return types.none
    if isinstance(value, Format):
        return FormatType(value)
    if isinstance(value, tuple):
        cls = type(value) if hasattr(value, "_fields") else None
        return types.BaseTuple.from_types([type_of(item) for item in value], cls)
    if isinstance(value, np.ndarray):
        first = value.flat[0]
        element = type_of(first) if value.dtype == object else getattr(types, value.dtype.name)
        return TileType(element, value.shape)
    return types.int64 if isinstance(value, int) else _NUMBA[str(value.type)]


def _unwrap(context: Any, builder: ir.IRBuilder, kind: Any, value: ir.Value) -> Any:
    """Tiles become NumPy arrays of LLVM values, so that NumPy does the broadcasting."""
    if isinstance(kind, TileType):
        items = [builder.extract_value(value, i) for i in range(kind.llvm.count)]
        return np.fromiter(items, object).reshape(kind.shape)
    if isinstance(kind, FormatType):
        return kind.value
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if isinstance(kind, types.BaseTuple):
        items = [
            _unwrap(context, builder, k, builder.extract_value(value, i))
            for i, k in enumerate(kind)
        ]
        return (
            kind.instance_class(*items) if isinstance(kind, types.BaseNamedTuple) else tuple(items)
        )
    if isinstance(kind, types.Array):
        return context.make_array(kind)(context, builder, value).data
    if isinstance(kind, types.Integer):
        return context.cast(builder, value, kind, types.int64)
    return value


def _wrap(context: Any, builder: ir.IRBuilder, value: Any) -> ir.Value:
    if value is None:
        return context.get_dummy_value()
    if isinstance(value, Format):
        return context.get_value_type(FormatType(value))(None)
    if isinstance(value, tuple):
        return context.make_tuple(
            builder, type_of(value), [_wrap(context, builder, v) for v in value]
        )
    if isinstance(value, np.ndarray):
        return cgutils.pack_array(builder, list(value.flat))
    return ir.IntType(64)(value) if isinstance(value, int) else value


def compiles(function: Callable[..., Any], operator: bool = False) -> Callable[[Any], Any]:
    """Compile calls to `function` with the decorated `emit(builder, *arguments)`.

    The type of the result is read off a trial emission. An operator applies beside a tile only.
    """

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        def call(context: Any, builder: ir.IRBuilder, kinds: Any, values: Any) -> Any:
            pairs = zip(kinds, values, strict=True)
            return emit(builder, *(_unwrap(context, builder, *pair) for pair in pairs))

        @functools.cache
        def result_type(kinds: tuple[Any, ...]) -> Any:
            context = cuda_target.target_context
            shape = ir.FunctionType(ir.VoidType(), [context.get_value_type(k) for k in kinds])
            trial = ir.Function(ir.Module(), shape, "trial")
            return type_of(
                call(context, ir.IRBuilder(trial.append_basic_block()), kinds, trial.args)
            )

        class Template(AbstractTemplate):
            key, prefer_literal = function, True

            def generic(self, kinds: tuple[Any, ...], keywords: Any) -> Any:
                if operator and not any(isinstance(kind, TileType) for kind in kinds):
                    return None
                return result_type(tuple(kinds))(*kinds)

        def lower(context: Any, builder: ir.IRBuilder, called: Any, values: Any) -> ir.Value:
            return _wrap(context, builder, call(context, builder, called.args, values))

        infer_global(function)(Template)
        for pattern in _operand_patterns() if operator else [(types.VarArg(types.Any),)]:
            lower_builtin(function, *pattern)(lower)
        return emit

    return register


def _operand_patterns() -> Iterator[tuple[Any, ...]]:
    yield from [(TileType,), (TileType, TileType)]
    for number in (types.Number, types.Boolean):
        yield from [(TileType, number), (number, TileType)]


def device_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return cuda.jit(device=True, forceinline=True)(function)


def forget(device_functions: list[Any]) -> None:
    """Free their compiled forms, which numba-cuda would keep for ever: a MiB for each kernel."""
    for function in device_functions:
        for result in function.overloads.values():
            cuda_target.target_context.remove_user_function(result.entry_point)
        function.overloads.clear()
    cuda_target.target_context._get_constants._cache.clear()  # whose keys are their types


# numba-cuda asks the current GPU what to compile device functions for, whatever `cc` says, and has
# no option for it. Inside `compile_lto` it gets the target's answer, and elsewhere its own.
_target: ContextVar[Any] = ContextVar("target", default=None)
_current_device = dispatcher.get_current_device
dispatcher.get_current_device = lambda: _target.get() or _current_device()


def compile_lto(kernel: Any, arguments: Any, capability: tuple[int, int], **options: Any) -> bytes:
    """`cuda.compile`, with no need of a GPU."""
    options |= {"device": False, "abi": "numba", "output": "ltoir"}
    token = _target.set(SimpleNamespace(compute_capability=capability))
    try:
        return bytes(cuda.compile(kernel, arguments, cc=capability, **options)[0])
    finally:
        _target.reset(token)
