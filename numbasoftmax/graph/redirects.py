"""Let a formula call `math.sqrt(n)` or `np.zeros(n)` with one of its values, such as a row's width.

NumPy and PyTorch hand most calls to a stand-in among the arguments. These functions do not. So a
formula that names one is recorded as a copy of itself, in whose globals they lead to `spelling/`.
"""

import functools
import math
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from . import spelling
from .mistakes import needs_a_number
from .nodes import ordered
from .staleness import package_of, reads_of
from .tracing import Value

_MATH = "sqrt exp expm1 log log2 log10 log1p sin cos tan tanh floor ceil pow"
_TAKE_SHAPES = "zeros", "ones", "empty", "full"
_REDIRECTED = {
    "math": _MATH.split(),
    "numpy": [*_TAKE_SHAPES, "arange", "linspace", "eye", "array", "asarray"],
    "torch": [*_TAKE_SHAPES, "arange", "linspace", "tensor", "as_tensor"],
}
_LIBRARIES = ("numbasoftmax", "numpy", "scipy", "torch")


def redirected(function: Any, callers: tuple[Any, ...] = ()) -> Any:
    """The function, or a copy of it if it or one of its helpers needs that."""
    is_users = type(function) is FunctionType and package_of(function) not in _LIBRARIES
    if not is_users or function in callers:
        return function
    swaps = {}
    for read in filter(lambda read: read.is_global, reads_of(function.__code__) or ()):
        found = function.__globals__.get(read.name)
        if isinstance(found, ModuleType):
            if any(name in _REDIRECTED.get(found.__name__, ()) for name in read.attributes[:1]):
                swaps[read.name] = _redirected_module(found)
        elif isinstance(found, BuiltinFunctionType) and found.__module__ == "math":
            swaps[read.name] = getattr(_redirected_module(math), found.__name__)
        elif (helper := redirected(found, (*callers, function))) is not found:
            swaps[read.name] = helper
    if not swaps:
        return function
    scope = function.__globals__ | swaps
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)


@functools.cache
def _redirected_module(real: ModuleType) -> ModuleType:
    module = ModuleType(real.__name__)
    vars(module).update({name: _redirect(real, name) for name in _REDIRECTED[real.__name__]})
    vars(module)["__getattr__"] = functools.partial(getattr, real)
    return module


def _redirect(module: ModuleType, name: str) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        shape = args[0] if name in _TAKE_SHAPES and args and isinstance(args[0], tuple) else ()
        values = [each for each in (*shape, *args, *options.values()) if type(each) is Value]
        if not values:
            return getattr(module, name)(*args, **options)
        for each in values:
            each.trace.constant(each, "int")  # if the call is refused, a Python int may serve
            # On a tensor, `math` would cut the gradient of the row.
            if module.__name__ == "math" and not all(v.per_row for v in ordered([each.raw])):
                needs_a_number(f"math.{name}")
        if name == "log" and len(args) == 2:  # with a base
            return call(args[0]) / call(args[1])
        return spelling.call("torch" if module.__name__ == "torch" else "np", name, args, options)

    return call
