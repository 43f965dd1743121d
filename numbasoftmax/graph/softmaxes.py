"""The softmax family inside a formula. The public functions come here when they get its values."""

import math
from typing import Any

import numpy as np

from .mistakes import refuse
from .nodes import node
from .tracing import Value, check_axis, limited, promoted, tempered

_INSTEAD = {
    "causal": "mask=condition, or causal= in the formula's own call to mask all its steps",
    "offsets": "it in the formula's own call, whose rows are then the sequences",
    **dict.fromkeys(("out", "dtype"), "it in the formula's own call"),
}


def tempered_logits(
    x: Value, axis: Any, temperature: Any = 1.0, mask: Any = None, bias: Any = None, **others: Any
) -> tuple[Any, Any]:
    """The logits, and which of them take part if not all do."""
    check_axis(axis)
    if not x.is_row:
        refuse("the softmax family takes a row, and this is one number", "it on a row")
    mask = limited(x, mask, others.pop("lengths", None))
    for name, given in others.items():
        if given is not None and given is not False:
            refuse(f"{name}= has no meaning inside a formula", _INSTEAD[name])
    logits = tempered(x, temperature)
    if bias is not None:
        added = x.trace.take(bias)
        if added.node.boolean:
            refuse("a bias is added to the logits, so it cannot be a condition", "mask=condition")
        is_operand = added.node.op in ("input", "value")  # a call checks its type
        biased = node("add", logits.number, added.number, data="bias" if is_operand else None)
        logits = x.trace.record(biased, True)
        mask = (bias != -math.inf) & (True if mask is None else mask)
    return logits if mask is None else np.where(mask, logits, -math.inf), mask


def softmax(x: Value, axis: Any = -1, **options: Any) -> Any:
    return _normalised("softmax", 0.0, x, axis, **options)


def log_softmax(x: Value, axis: Any = -1, **options: Any) -> Any:
    return _normalised("log_softmax", -math.inf, x, axis, **options)


def logsumexp(x: Value, axis: Any = -1, mask: Any = None) -> Any:
    """An array with no axes, as the call on a real row gives."""
    if chosen := x.among:
        x, mask = x.unselected(), Value(x.trace, chosen, True) & (True if mask is None else mask)
    total = node("logsumexp", tempered_logits(x, axis, mask=mask)[0].number)
    return x.trace.record(total, False, 0, _kind(x))


def expectation(values: Any, logits: Any, axis: Any = -1, mask: Any = None) -> Any:
    trace = (logits if isinstance(logits, Value) else values).trace
    kind = _kind(values, logits)
    logits, _ = tempered_logits(trace.take(logits), axis, mask=mask)
    weighted = node("expectation", trace.take(values).number, logits.number)
    mean: Any = trace.record(weighted, False, kind=kind)
    return mean if mask is None else np.where(np.sum(mask) > 0, mean, 0)


def _normalised(op: str, masked: float, x: Value, axis: Any, **options: Any) -> Any:
    logits, kept = tempered_logits(x, axis, **options)
    result = x.trace.record(node(op, logits.number), True, kind=_kind(x))
    return result if kept is None else np.where(kept, result, masked)


def _kind(*args: Any) -> str | None:
    return promoted(getattr(arg, "kind", None) for arg in args)
