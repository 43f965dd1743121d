"""Functions of logits. Each is a formula under a signature of its own."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..arrays import Array
from ..formulas import logits as formulas
from ..formulas import softmax as family
from ..graph.tracing import Value
from . import arguments
from .arguments import Axis
from .formula import Formula

FORMULAS = {
    function.__name__: Formula(function)
    for function in (
        family.expectation,
        family.masked_expectation,
        formulas.log_probs,
        formulas.log_probs_and_entropy,
        formulas.entropy,
        formulas.kl_divergence,
        formulas.js_divergence,
        formulas.sparsemax,
        formulas.entmax15,
    )
}


class Call(NamedTuple):
    formula: Formula
    rows: tuple[Any, ...]
    options: dict[str, Any]


def _call(name: str, *rows: Any, **options: Any) -> Call:
    return Call(FORMULAS[name], rows, options)


def _public(bind: Callable[..., Call]) -> Any:
    """The function that makes the call, with a `backward` and a `reference` that do likewise."""

    @functools.wraps(bind)
    def function(*given: Any, **named: Any) -> Any:
        formula, rows, options = bind(*given, **named)
        return formula(*rows, **options)

    def unwritten(*given: Any, **named: Any) -> Call:
        call = bind(*given, **named)
        if call.options.pop("out", None) is not None:
            raise TypeError(f"only {bind.__name__} itself takes out")
        return call

    def backward(dy: Any, /, *given: Any, **named: Any) -> Any:
        """The gradient of the logits. After `dy` come the arguments of the call."""
        formula, rows, options = unwritten(*given, **named)
        return formula.backward(dy, *rows, **options)

    def reference(*given: Any, **named: Any) -> Any:
        """The same call, computed by NumPy in float64."""
        formula, rows, options = unwritten(*given, **named)
        return formula.reference(*rows, **options)

    methods = {"backward": backward, "reference": reference, "bind": bind, "resolve": bind}
    vars(function).update(methods, formula=FORMULAS[bind.__name__])
    function.__annotations__ = bind.__annotations__ | {"return": Array}
    return function


def valid_softcap(softcap: Any) -> Any:
    if softcap is None or type(softcap) is Value:
        return softcap
    if not 0 < (cap := arguments.real("softcap", softcap)) < math.inf:
        raise ValueError(f"softcap is {cap}, but must be positive and finite")
    return cap


@_public
def expectation(
    values: Array,
    logits: Array,
    axis: Axis = -1,
    *,
    keepdims: bool = False,
    mask: Array | None = None,
) -> Any:
    """`sum(softmax(logits) * values)`, in one read. Where the weight is 0, so is the term.

    >>> expectation([1.0, 3.0, float("inf")], [0.0, 0.0, -float("inf")])
    array(2.)
    """
    if mask is not None and Value in (type(values), type(logits)):
        return _call("masked_expectation", values, logits, mask, axis=axis)
    return _call("expectation", values, logits, axis=axis, keepdims=keepdims, mask=mask)


@_public
def log_probs(
    logits: Array,
    ids: Array,
    axis: int = -1,
    *,
    temperature: float | Array = 1.0,
    mask: Array | None = None,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
) -> Any:
    """`log_softmax(logits)[id]` for each row, with no row written. An ignored id gives 0.

    With `return_entropy` it gives `(log_probs, entropy)`, from one read. The filters are those of
    `sample`.

    >>> log_probs([[0.0, 0.0], [5.0, 1.0]], [1, -100]).round(4)
    array([-0.6931,  0.    ])
    """
    if type(ignore_index) is not Value:
        ignore_index = arguments.whole("ignore_index", ignore_index, -(2**63), 2**63)
    return _call(
        "log_probs_and_entropy" if return_entropy else "log_probs",
        logits,
        ids=ids,
        temperature=temperature,
        softcap=valid_softcap(softcap),
        ignore_index=ignore_index,
        axis=axis,
        mask=mask,
        **arguments.filters(top_k, top_p, min_p),
    )


@_public
def entropy(
    logits: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = 1.0,
    mask: Array | None = None,
    keepdims: bool = False,
) -> Any:
    """The entropy of `softmax(logits / temperature)`, in nats.

    >>> entropy([0.0, 0.0, -float("inf")]).round(4)
    np.float64(0.6931)
    """
    options = {"axis": axis, "mask": mask, "keepdims": keepdims}
    return _call("entropy", logits, temperature=temperature, **options)


@_public
def kl_divergence(
    p: Array,
    q: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = 1.0,
    mask: Array | None = None,
    keepdims: bool = False,
) -> Any:
    """`KL(softmax(p) || softmax(q))`, in nats. Both arguments are logits.

    >>> kl_divergence([[0.0, 1.0], [0.0, 0.0]], [[5.0, 6.0], [0.0, -float("inf")]])
    array([ 0., inf])
    """
    options = {"axis": axis, "mask": mask, "keepdims": keepdims}
    return _call("kl_divergence", p, q, temperature=temperature, **options)


@_public
def js_divergence(
    p: Array,
    q: Array,
    axis: Axis = -1,
    *,
    beta: float = 0.5,
    temperature: float | Array = 1.0,
    mask: Array | None = None,
    keepdims: bool = False,
) -> Any:
    """`beta KL(P || M) + (1 - beta) KL(Q || M)`, where `M = beta P + (1 - beta) Q`.

    `P` and `Q` are the softmaxes of the logits `p` and `q`.

    >>> js_divergence([0.0, -float("inf")], [-float("inf"), 0.0]).round(4)
    np.float64(0.6931)
    """
    if type(beta) is not Value and not 0 < (beta := arguments.real("beta", beta)) < 1:
        raise ValueError(
            f"beta is {beta}, but must lie strictly between 0 and 1: at the ends, use kl_divergence"
        )
    options = {"axis": axis, "mask": mask, "keepdims": keepdims}
    return _call("js_divergence", p, q, beta=beta, temperature=temperature, **options)


@_public
def sparsemax(
    x: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = 1.0,
    mask: Array | None = None,
    out: Array | None = None,
) -> Any:
    """`max(x / temperature - t, 0)`, with the `t` that makes the sum 1.

    >>> sparsemax([1.0, 0.5, -2.0]).round(4)
    array([0.75, 0.25, 0.  ])
    """
    return _call("sparsemax", x, temperature=temperature, axis=axis, mask=mask, out=out)


@_public
def entmax15(
    x: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = 1.0,
    mask: Array | None = None,
    out: Array | None = None,
) -> Any:
    """`max(x / temperature / 2 - t, 0)**2`, with the `t` that makes the sum 1.

    >>> entmax15([1.0, 0.5, -2.0]).round(4)
    array([0.674, 0.326, 0.   ])
    """
    return _call("entmax15", x, temperature=temperature, axis=axis, mask=mask, out=out)
