"""The public functions that are meant for use inside a formula, and how the others get there."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..graph import spelling
from ..graph.mistakes import as_typed, unknown
from ..graph.tracing import Value


def positions(x: Any) -> Any:
    """The row 0, 1, 2 ... as wide as `x`. Under a mask, each element keeps its place.

    >>> positions([5.0, 7.0, 9.0])
    array([0, 1, 2])
    """
    if type(x) is Value:
        return spelling.positions(x)
    if hasattr(x, "detach"):
        return sys.modules["torch"].arange(x.shape[-1], device=x.device)
    return np.arange(np.shape(x)[-1], dtype=np.int64)


def stop_gradient(v: Any) -> Any:
    """The same values, through which no gradient passes.

    >>> stop_gradient(2.0)
    2.0
    """
    if type(v) is Value:
        return spelling.stop_gradient(v)
    return v.detach() if hasattr(v, "detach") else v


def called_by_torch_name(
    function: Callable[..., Any], given: Sequence[Any], named: Mapping[str, Any]
) -> Any:
    """A function of `numbasoftmax.torch` on a formula's values: its namesake in `numbasoftmax`."""
    name = function.__name__.lstrip("_")
    if not (namesake := getattr(sys.modules["numbasoftmax"], name, None)):
        unknown(as_typed(f"nst.{name}"))
    options = inspect.signature(function).bind(*given, **named).arguments
    options.pop("inplace_backward", None)
    if "dim" in options:
        options["axis"] = options.pop("dim")
    if options.pop("keepdim", False):
        options["keepdims"] = True
    results = namesake(**options)
    for each in results if isinstance(results, tuple) else [results]:
        each.is_tensor, each.axes = True, each.axes or 0
    return results
