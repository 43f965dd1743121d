"""Cross-entropy, alone or with its gradient."""

from typing import Any

from ..arrays import HOST, Array
from ..formulas import loss as formulas
from ..gpu.runtime import memory
from ..job import Scalars
from . import arguments, partial
from .apply import apply
from .arguments import floats, layout_of

REDUCTIONS = ("none", "sum", "mean")


def cross_entropy(
    logits: Array,
    labels: Array,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Array:
    """`-log_softmax(logits)[label]` for classes on the last axis, in one read.

    The mean is over the labels that are not `ignore_index`. The loss is float32, or float64 for
    float64 logits.

    >>> cross_entropy([[0.0, 0.0], [5.0, 1.0]], [1, -100], reduction="none").round(4)
    array([0.6931, 0.    ])
    """
    return _loss("", logits, labels, ignore_index, label_smoothing, reduction, None)[0]


def cross_entropy_with_grad(
    logits: Array,
    labels: Array,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    out: Array | None = None,
) -> tuple[Array, Array]:
    """`cross_entropy` and its gradient, in one read and one write. `out` may be `logits`.

    >>> loss, grad = cross_entropy_with_grad([[0.0, 0.0]], [1])
    >>> grad
    array([[ 0.5, -0.5]])
    """
    options = ignore_index, label_smoothing, reduction, out
    loss, grad = _loss("with_gradient", logits, labels, *options)
    return loss, grad


def _loss(
    switch: str,
    logits: Any,
    labels: Any,
    ignore_index: Any,
    smoothing: Any,
    reduction: Any,
    out: Any,
) -> list[Array]:
    ignore_index = arguments.whole("ignore_index", ignore_index, -(2**63), 2**63)
    smoothing = arguments.fraction("label_smoothing", smoothing)
    reduction = arguments.choice("reduction", reduction, REDUCTIONS)
    x = floats("logits", logits)
    layout, dtype = layout_of(x[1]), partial.compute_type(x)
    classes = layout.shape[-1] if layout.shape else 1
    if not classes:
        raise ValueError(f"logits has shape {layout.shape}, but must have a class or more")
    taken, known = arguments.integers("labels", labels)
    if known is not None:
        counted = known[known != ignore_index]
        arguments.within("labels", counted, classes - 1, f"a class, or else {ignore_index}")

    labels, weight = arguments.beside(x, taken)[0], None
    if reduction == "mean":
        weight = partial.label_weight(labels, ignore_index, dtype)
    values = {"labels": labels, "label_smoothing": smoothing or None}
    values["weight"] = weight if switch == "with_gradient" else None
    graph = formulas.cross_entropy.graph(switch, *partial.present(values))
    scalars = Scalars(ignore_index=ignore_index, smoothing=smoothing, classes=classes)
    options = {"row_dtype": dtype, "smoothed": smoothing > 0, "scalars": scalars, "out": out}
    *grad, losses = apply(graph, {"x": x}, values, -1, **options)
    if reduction == "none":
        return [losses, *grad]
    if layout.device != HOST:
        memory.keep_for_replay(x[0], layout, losses, weight)
    return [partial.total(losses, None, weight=weight), *grad]
