"""The table itself, and how a call or a method finds its line in it."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from ..mistakes import OUTSIDE, as_typed, is_written_in_torch, refuse, unknown
from ..ordering import Chosen
from ..tracing import Value, plain, trace_of
from .results import overwritten

Function = TypeVar("Function", bound=Callable[..., Any])
Operand = Any  # a `Value` or a Python number

TABLE: dict[str, dict[str, Callable[..., Any]]] = {"np": {}, "torch": {}, "Tensor": {}}
PROPERTIES: dict[str, Callable[[Value], Any]] = {}
# These make a method PyTorch's.
_ONLY_TORCH = {"dim", "keepdim", "correction", "unbiased", "descending", "other"}
_ABOUT_MEMORY = {"device", "memory_format", "non_blocking"}  # options that change no value
_START_WITH_LISTS = "polyval", "einsum", "select"
# The table's functions have NumPy's words for these.
_ALIASES = {"dim": "axis", "dims": "axis", "keepdim": "keepdims"}


def spelt(both: str = "", **names: str) -> Callable[[Function], Function]:
    """Enter a function under some names for `both` libraries, for `np`, or for `torch`.

    A `Tensor` name is a method that differs from PyTorch's function of that name.
    """

    def enter(function: Function) -> Function:
        for library, table in TABLE.items():
            shared = both if library != "Tensor" else ""
            table.update(dict.fromkeys(f"{shared} {names.get(library, '')}".split(), function))
        return function

    return enter


def find(library: str, name: str) -> Callable[..., Any] | None:
    if library == "np":
        return TABLE["np"].get(name)
    name = name.strip("_").removeprefix("special_").removeprefix("linalg_")
    return TABLE[library].get(name) or TABLE["torch"].get(name)


def call(library: str, name: str, args: Sequence[Any], typed: Mapping[str, Any]) -> Any:
    """A function of a library, on arguments of which at least one is a formula's value."""
    if not (function := find(library, name)):
        unknown(as_typed(f"{library}.{name}"))
    trace, args = trace_of(*args, *typed.values()), list(map(plain, args))
    options = {_ALIASES.get(k, k): plain(v) for k, v in typed.items() if k not in _ABOUT_MEMORY}
    args = args or [options.pop(key) for key in ("condition", "input", "a") if key in options]
    target = options.pop("out", None)
    target = target[0] if isinstance(target, tuple) else target
    is_ufunc = isinstance(getattr(np, name, None), np.ufunc)
    chosen = options.pop("where", None) if is_ufunc and target is not None else None
    if options.pop("inplace", False) or (name.endswith("_") and not name.endswith("__")):
        target = args[0]
    if args and not isinstance(args[0], tuple) and name not in _START_WITH_LISTS:
        args[0] = trace.take(args[0])
    try:
        result = function(*args, **options)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # from inside the function
            raise
        unused = options.keys() - inspect.signature(function).parameters
        odd = [f"{key}=" for key in typed if _ALIASES.get(key, key) in unused]
        _refuse_options(as_typed(f"{library}.{name}"), odd)
    for each in result if isinstance(result, tuple) else [result]:
        if library != "np" and isinstance(each, Value) and not any(each is arg for arg in args):
            each.is_tensor, each.axes = True, each.axes or 0
    result = result if chosen is None else np.where(chosen, result, target)
    return result if target is None else overwritten(target, result)


def _refuse_options(shown: str, odd: list[str]) -> NoReturn:
    if odd == ["where="]:
        refuse(f"a formula cannot use {shown} with where=", "np.where(condition, result, other)")
    if not odd:
        refuse(f"a formula cannot use {shown} in this way", f"options as keywords, or {OUTSIDE}")
    refuse(f"a formula cannot use {shown} with {' and '.join(odd)}", OUTSIDE)


def attribute(value: Value, name: str) -> Any:
    """A method that both libraries have is NumPy's, unless its arguments are PyTorch's."""
    if name in PROPERTIES:
        return PROPERTIES[name](value)
    if value.chosen and name in Chosen._fields:
        return getattr(value.chosen(), name)
    is_numpys = hasattr(np.ndarray, name) and name in TABLE["np"]
    if not (is_numpys or find("Tensor", name)):
        is_real = hasattr(np.ndarray, name) or hasattr(
            getattr(sys.modules.get("torch"), "Tensor", 0), name
        )
        unknown(f".{name}", () if is_real else [*TABLE["np"], *TABLE["torch"]])

    def method(*args: Any, **options: Any) -> Any:
        # NumPy takes no bool by position, and PyTorch does: `x.sum(-1, True)`.
        is_torchs = _ONLY_TORCH.intersection(options) or bool in map(type, args)
        library = "np" if is_numpys and not is_torchs else "Tensor"
        if name == "sort" and (value.is_tensor or is_written_in_torch()):
            library = "Tensor"  # NumPy's is refused anyway
        if library == "np" and name in ("sort", "partition"):
            problem = f"NumPy's .{name}() puts a whole row in order in place"
            refuse(problem, f"np.{name}(x, ...) and one end of it, or PyTorch's x.sort(dim=-1)")
        if name in ("max", "min") and args and (len(args) > 1 or isinstance(args[0], Value)):
            library = "Tensor"  # NumPy's takes neither keepdims there nor another array
        if name == "fill":  # NumPy's works in place, as PyTorch's `fill_` does
            return call("Tensor", "fill_", (value, *args), options)
        result = call(library, name, (value, *args), options)
        if library == "np" and name in ("max", "min") and args and not options:
            result.chosen = functools.partial(call, "Tensor", name, (value.copy(), *args), {})
        return result

    return method
