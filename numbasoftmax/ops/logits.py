"""Functions of logits. Each is a formula under a signature of its own.

Each also takes the other `options` of a formula's call, such as `offsets`, `dtype` and `out`.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import Array
from ..formulas import logits as formulas
from ..formulas import softmax as family
from ..graph import ordering
from ..graph.nodes import MOST_SELECTED
from ..graph.tracing import Value, check_axis
from ..job import ONE
from ..layout import resolve_axes
from . import arguments
from .arguments import INT64, Axis
from .call import empty
from .describe import compute_type
from .dispatch import launched
from .formula import Call, Formula, PublicFormula, built_in

# By the names that exported models hold. Each function below adds its own.
FORMULAS: dict[str, Formula] = {
    "masked_expectation": built_in(family.masked_expectation),
    "log_probs_and_entropy": built_in(formulas.log_probs_and_entropy),
    "log_probs_of_ids": built_in(formulas.log_probs_of_ids),
}
# Likewise those that have a formula for each k.
SELECTIONS = {"top_k": formulas.top_k_of, "top_log_probs": formulas.top_log_probs_of}


def _signature_of(function: Callable[..., Any]) -> Callable[[Callable[..., Call]], Any]:
    def decorate(resolve: Callable[..., Call]) -> Formula:
        return FORMULAS.setdefault(function.__name__, PublicFormula(function, resolve))

    return decorate


def _call(name: str, /, *rows: Any, **options: Any) -> Call:
    return Call(FORMULAS[name], rows, options)


def _spoiled_unless_between(logits: Any, value: Any, low: float, high: float) -> Any:
    """Inside a formula a row value cannot be refused, so a bad one makes its row NaN."""
    return np.where((value > low) & (value < high), logits, math.nan)


def valid_softcap(softcap: Any) -> Any:
    if softcap is None or type(softcap) is Value:
        return softcap
    if not 0 < (cap := arguments.real("softcap", softcap)) < math.inf:
        raise ValueError(f"softcap is {cap}, but must be positive and finite")
    return cap


@_signature_of(family.expectation)
def expectation(
    values: Array,
    logits: Array,
    axis: Axis = -1,
    *,
    keepdims: bool = False,
    mask: Array | None = None,
    **options: Any,
) -> Any:
    """`sum(softmax(logits) * values)`, in one read. Where the weight is 0, so is the term.

    >>> expectation([1.0, 3.0, float("inf")], [0.0, 0.0, -float("inf")])
    array(2.)
    """
    options |= {"axis": axis, "keepdims": keepdims}
    if mask is not None and Value in (type(values), type(logits)):
        return _call("masked_expectation", values, logits, mask, **options)
    return _call("expectation", values, logits, mask=mask, **options)


@_signature_of(formulas.log_probs)
def log_probs(
    logits: Array,
    ids: Array,
    axis: int = -1,
    *,
    temperature: float | Array = ONE,
    mask: Array | None = None,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    **options: Any,
) -> Any:
    """`log_softmax(logits)[id]` for each row, with no row written. An ignored id gives 0.

    `ids` with as many axes as the logits have `k` entries on `axis`, and so has the result.
    With `return_entropy` it gives `(log_probs, entropy)`, from one read. The filters are those of
    `sample`.

    >>> log_probs([[0.0, 0.0], [5.0, 1.0]], [1, -100]).round(4)
    array([-0.6931,  0.    ])
    """
    if type(ignore_index) is not Value:
        ignore_index = arguments.whole("ignore_index", ignore_index, *INT64)
    if type(softcap) is Value:
        logits = _spoiled_unless_between(logits, softcap, 0, math.inf)
    if options.get("offsets") is None and _lists_ids(logits, ids):
        name, options["with_entropy"] = "log_probs_of_ids", return_entropy
    else:
        name = "log_probs_and_entropy" if return_entropy else "log_probs"
    return _call(
        name,
        logits,
        ids=ids,
        temperature=temperature,
        softcap=valid_softcap(softcap),
        ignore_index=ignore_index,
        axis=axis,
        mask=mask,
        **arguments.filters(top_k, top_p, min_p),
        **options,
    )


def _lists_ids(logits: Any, ids: Any) -> bool:
    """Whether each row has a row of ids, and not one."""
    if Value in (type(logits), type(ids)):
        return type(ids) is Value and ids.is_row
    if arguments.is_number(ids):
        return False
    return len(arguments.take("ids", ids).shape) == len(arguments.take("logits", logits).shape) > 0


@launched("axis")
def top_k(x: Array, k: int, axis: int = -1, *, mask: Array | None = None) -> tuple[Array, Array]:
    """The `k` largest values of each row and their ids, largest first. NaN is the largest.

    Among ties the lower id comes first. Where the mask leaves fewer, `(-inf, -1)` fills the rest.

    >>> top_k([1.0, 3.0, 2.0, 3.0], 3)
    (array([3., 3., 2.]), array([1, 3, 2]))
    """
    if type(x) is Value:
        check_axis(axis)
        return ordering.best(x, k, mask=mask)
    return _selected("top_k", x, k, axis, mask=mask)


@launched()
def top_log_probs(
    logits: Array, k: int, *, temperature: float | Array = ONE, mask: Array | None = None
) -> tuple[Array, Array]:
    """The log-probabilities and the ids of each row's `k` most likely tokens, in order.

    Among ties the lower id comes first. Where fewer are possible, `(-inf, -1)` fills the rest.

    >>> top_log_probs([0.0, -float("inf"), 0.0], 3)[1]
    array([ 0,  2, -1])
    """
    return _selected("top_log_probs", logits, k, -1, temperature=temperature, mask=mask)


def valid_k(k: Any) -> int:
    return operator.index(arguments.whole("k", k, 0, MOST_SELECTED + 1))


def _selected(name: str, x: Any, k: Any, axis: int, **options: Any) -> tuple[Array, Array]:
    if type(x) is Value:
        return built_in(SELECTIONS[name](k))(x, **options)
    count, taken = valid_k(k), arguments.floats(called := "x" if name == "top_k" else "logits", x)
    if not taken.shape:
        raise ValueError(f"{called} has shape (), but must have an axis to select along")
    if count:
        return built_in(SELECTIONS[name](count))(taken.array, axis=axis, **options)
    axes = resolve_axes(arguments.hashable_axis(axis), len(taken.shape))
    shape = tuple(0 if a in axes else size for a, size in enumerate(taken.shape))
    dtype = taken.dtype if name == "top_k" else compute_type([taken.dtype])
    return empty(taken.array, shape, dtype), empty(taken.array, shape, "int64")


@_signature_of(formulas.entropy)
def entropy(
    logits: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = ONE,
    mask: Array | None = None,
    keepdims: bool = False,
    **options: Any,
) -> Any:
    """The entropy of `softmax(logits / temperature)`, in nats.

    >>> entropy([0.0, 0.0, -float("inf")]).round(4)
    np.float64(0.6931)
    """
    options |= {"axis": axis, "mask": mask, "keepdims": keepdims}
    return _call("entropy", logits, temperature=temperature, **options)


@_signature_of(formulas.kl_divergence)
def kl_divergence(
    p: Array,
    q: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = ONE,
    mask: Array | None = None,
    keepdims: bool = False,
    **options: Any,
) -> Any:
    """`KL(softmax(p) || softmax(q))`, in nats. Both arguments are logits.

    >>> kl_divergence([[0.0, 1.0], [0.0, 0.0]], [[5.0, 6.0], [0.0, -float("inf")]])
    array([ 0., inf])
    """
    options |= {"axis": axis, "mask": mask, "keepdims": keepdims}
    return _call("kl_divergence", p, q, temperature=temperature, **options)


@_signature_of(formulas.js_divergence)
def js_divergence(
    p: Array,
    q: Array,
    axis: Axis = -1,
    *,
    beta: float = 0.5,
    temperature: float | Array = ONE,
    mask: Array | None = None,
    keepdims: bool = False,
    **options: Any,
) -> Any:
    """`beta KL(P || M) + (1 - beta) KL(Q || M)`, where `M = beta P + (1 - beta) Q`.

    `P` and `Q` are the softmaxes of the logits `p` and `q`.

    >>> js_divergence([0.0, -float("inf")], [-float("inf"), 0.0]).round(4)
    np.float64(0.6931)
    """
    if type(beta) is Value:
        p = _spoiled_unless_between(p, beta, 0, 1)
    elif not 0 < (beta := arguments.real("beta", beta)) < 1:
        raise ValueError(
            f"beta is {beta}, but must lie strictly between 0 and 1: at the ends, use kl_divergence"
        )
    options |= {"axis": axis, "mask": mask, "keepdims": keepdims}
    return _call("js_divergence", p, q, beta=beta, temperature=temperature, **options)


@_signature_of(formulas.sparsemax)
def sparsemax(
    x: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = ONE,
    mask: Array | None = None,
    out: Array | None = None,
    **options: Any,
) -> Any:
    """`max(x / temperature - t, 0)`, with the `t` that makes the sum 1.

    >>> sparsemax([1.0, 0.5, -2.0]).round(4)
    array([0.75, 0.25, 0.  ])
    """
    return _call("sparsemax", x, temperature=temperature, axis=axis, mask=mask, out=out, **options)


@_signature_of(formulas.entmax15)
def entmax15(
    x: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = ONE,
    mask: Array | None = None,
    out: Array | None = None,
    **options: Any,
) -> Any:
    """`max(x / temperature / 2 - t, 0)**2`, with the `t` that makes the sum 1.

    >>> entmax15([1.0, 0.5, -2.0]).round(4)
    array([0.674, 0.326, 0.   ])
    """
    return _call("entmax15", x, temperature=temperature, axis=axis, mask=mask, out=out, **options)
