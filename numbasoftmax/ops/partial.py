"""The library's own formulas as steps of a larger function, such as the loss or the head."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..arrays import Array
from ..formulas import loss
from . import formula  # which needs this module in turn, for the sums of its gradients
from .apply import apply
from .arguments import Axis, Input, floats


def compute_type(x: Input) -> str:
    return "float64" if x.dtype == "float64" else "float32"


def run(
    function: Callable[..., Any],
    inputs: Mapping[str, Input],
    values: Mapping[str, Any],
    axis: Axis = -1,
    switches: Sequence[str] = (),
    **options: Any,
) -> list[Array]:
    """A formula's results, from those of the `values` that it has and that are not None.

    By default, what is one a row has the type of the arithmetic on the first input.
    """
    present = [name for name, value in values.items() if value is not None]
    graph = formula.built_in(function).graph(*switches, *inputs, *present)
    options.setdefault("row_dtype", compute_type(next(iter(inputs.values()))))
    return apply(graph, dict(inputs), values, axis, along=("class_weight",), **options)


def total(x: Array, axis: Axis = -1, *, weight: Array | None = None, **options: Any) -> Array:
    return run(loss.total, {"x": floats("x", x)}, {"weight": weight}, axis, **options)[0]
