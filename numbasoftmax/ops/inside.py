"""The public functions that are meant for use inside a formula, and how the others get there."""

import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..formulas import loss, sampling
from ..graph import spelling
from ..graph.builtin import is_within
from ..graph.mistakes import as_typed, refuse, unknown
from ..graph.nodes import Draw
from ..graph.tracing import Value
from .arguments import whole

_FILTERS = "top_k", "top_p", "min_p"
_LOSS_BOUNDS = {"label_smoothing": (0, 1), "softcap": (1e-37, 1e37), "z_loss": (0, 1e37)}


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


def cross_entropy(
    x: Value, labels: Any, weight: Any, ignore_index: Any, is_mean: bool, options: Mapping[str, Any]
) -> Any:
    """The loss of one row, and with a `grad_scale` among the options its gradient too.

    Its mean is NaN if its one label is ignored.
    """
    trace, with_gradient = x.trace, "grad_scale" in options
    values: dict[str, Any] = {name: trace.take(v) for name, v in options.items() if v is not None}
    allowed: Any = True
    for name, bounds in _LOSS_BOUNDS.items():
        if type(options[name]) is Value:
            allowed = allowed & is_within(values[name], *bounds)
    if weight is not None and not (weight := trace.take(weight)).is_row:
        refuse("weight has one value a class", "it as a row, among the positional arguments")

    targets, labels, share = None, trace.take(labels), trace.take(1)
    if labels.is_row:
        targets = labels
    else:
        labels = labels.copy(width=x.width)  # of the row that it must lie in, which may be short
        values |= {"labels": labels, "ignored": trace.take(ignore_index)}
        if weight is not None:
            values["label_weight"] = weight[labels]
        if is_mean:
            share = values["z_share"] = values.get("label_weight", share)
            allowed = allowed & (labels != values["ignored"])
    found = loss.cross_entropy(
        x, targets, weight, weight=1 / share, with_gradient=with_gradient, **values
    )
    total = np.where(allowed, found["result"] / share, math.nan)
    return (total, found["out"]) if with_gradient else total


def sample(
    logits: Value, temperature: Any, mask: Any, seed: Any, offset: Any, **options: Any
) -> Any:
    """`ns.sample`. The `options` are those of its formula. A kernel has one stream of noise."""
    trace, draw = logits.trace, Draw(_word("seed", seed), _word("offset", offset))
    temperature = trace.take(temperature)
    is_given = temperature.node.op in ("value", "constant")
    if trace.draw not in (None, draw):
        refuse("a formula draws with one seed and one offset", "a formula for each draw")
    if not is_given or trace.temperature not in (None, temperature.node):
        problem = "a formula that samples has one temperature, a constant or an argument"
        refuse(problem, "logits / t for any other")
    trace.draw, trace.temperature = draw, temperature.node
    kept = logits if mask is None else np.where(mask, logits, -math.inf)
    settings: dict[str, Any] = {
        name: trace.take(options.pop(name)) for name in _FILTERS if name in options
    }
    token, *log_prob = sampling.sample(
        kept, temperature=temperature, **settings, **options
    ).values()
    token = token.copy(kind="int64")
    return (token, *log_prob) if log_prob else token


def _word(name: str, given: Any) -> int | str:
    if type(given) is Value and given.node.op == "value":
        return str(given.node.data)
    if type(given) is Value or given is None:
        problem = f"in a formula, the {name} of a draw is a constant or an argument"
        refuse(problem, f"{name}={name}, with {name} as a keyword-only argument")
    return int(whole(name, given, 0, 2**64))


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
