"""Cross-entropy, alone or with its gradient."""

import math
from typing import Any, NamedTuple

from ..arrays import HOST, Array
from ..formulas import loss as formulas
from ..gpu.runtime import memory
from ..job import FLOATS
from ..layout import resolve_axes
from . import arguments, partial
from .apply import apply
from .arguments import Input, floats, layout_of
from .logits import valid_softcap

REDUCTIONS = ("none", "sum", "mean")


def cross_entropy(
    logits: Array,
    labels: Array,
    *,
    axis: int = -1,
    weight: Array | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: str = "mean",
) -> Array:
    """`-log_softmax(logits)[label]` for classes on `axis`, in one read.

    Float `labels` of the logits' shape are soft targets, and `weight` has one value a class. The
    mean is over the labels that are not `ignore_index`. The loss is float32, or float64 for float64
    logits.

    >>> cross_entropy([[0.0, 0.0], [5.0, 1.0]], [1, -100], reduction="none").round(4)
    array([0.6931, 0.    ])
    """
    options = axis, weight, ignore_index, label_smoothing, softcap, z_loss, reduction
    return prepare(logits, labels, *options).run("")[0]


def cross_entropy_with_grad(
    logits: Array,
    labels: Array,
    *,
    axis: int = -1,
    weight: Array | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    grad_scale: float | Array = 1.0,
    reduction: str = "mean",
    out: Array | None = None,
) -> tuple[Array, Array]:
    """`cross_entropy` and its gradient, in one read and one write. `out` may be `logits`.

    `grad_scale` multiplies the gradient before it is rounded.

    >>> loss, grad = cross_entropy_with_grad([[0.0, 0.0]], [1])
    >>> grad
    array([[ 0.5, -0.5]])
    """
    options = axis, weight, ignore_index, label_smoothing, softcap, z_loss, reduction
    scale = _valid_scale(grad_scale)
    loss, grad = prepare(logits, labels, *options).run("with_gradient", scale, out)
    return loss, grad


class Loss(NamedTuple):
    """A checked call: the operands of `formulas.cross_entropy`, and how to reduce its rows."""

    inputs: dict[str, Input]
    values: dict[str, Any]
    axis: int
    reduction: str
    share: Any  # of each row in a mean, or None
    classes: int

    def run(self, switch: str, grad_scale: Any = None, out: Any = None) -> list[Array]:
        """The loss, and then what the switch adds."""
        x, values = self.inputs["x"], self.values
        if switch == "with_gradient":
            values = values | {"weight": self.share, "grad_scale": grad_scale}
        *others, losses = apply(
            formulas.cross_entropy.graph(switch, *self.inputs, *partial.present(values)),
            dict(self.inputs),
            values,
            self.axis,
            row_dtype=partial.compute_type(x),
            along=("class_weight",),
            out=out,
        )
        if self.reduction == "none":
            return [losses, *others]
        if (layout := layout_of(x[1])).device != HOST:
            memory.keep_for_replay(x[0], layout, losses, self.share)
        return [partial.total(losses, None, weight=self.share), *others]


def prepare(
    logits: Any,
    labels: Any,
    axis: Any,
    weight: Any,
    ignore_index: Any,
    smoothing: Any,
    softcap: Any,
    z_loss: Any,
    reduction: Any,
) -> Loss:
    """Check a call, and queue the small kernels that weigh its labels."""
    ignore_index = arguments.whole("ignore_index", ignore_index, -(2**63), 2**63)
    values = valid_options(smoothing, softcap, z_loss, reduction)
    smoothing = values["label_smoothing"] or 0.0
    x = floats("logits", logits)
    inputs, shape, dtype = {"x": x}, layout_of(x[1]).shape, partial.compute_type(x)
    axis = arguments.whole("axis", axis, -(2**31), 2**31)
    classes = math.prod(shape[a] for a in resolve_axes(axis, len(shape)))
    if not classes:
        raise ValueError(f"logits has shape {shape}, but must have a class or more")
    table = None if weight is None else _class_weights(weight, x, classes)

    given, share = arguments.take("labels", labels), None
    if soft := layout_of(given[1]).shape == shape and layout_of(given[1]).dtype in FLOATS:
        inputs["targets"], rows = given, math.prod(shape) // classes
        share = (1 / rows if rows else math.nan) if reduction == "mean" else None
    else:
        labels = _hard_labels(given[0], x, classes, ignore_index)
        values |= {"labels": labels, "ignored": ignore_index}
        if table:
            own, per_weight, mean = partial.class_weights(labels, table[0], ignore_index, dtype)
            values["label_weight"] = own
            if reduction == "mean":
                share, values["z_share"] = per_weight, mean if values["z_loss"] else None
        elif reduction == "mean":
            share = partial.label_weight(labels, ignore_index, dtype)
    if table and (soft or smoothing):
        inputs["class_weight"] = table
    return Loss(inputs, values, axis, reduction, share, classes)


def valid_options(smoothing: Any, softcap: Any, z_loss: Any, reduction: Any) -> dict[str, Any]:
    """The numbers, by their names in the formula. One that is off is None."""
    smoothing = arguments.fraction("label_smoothing", smoothing)
    arguments.choice("reduction", reduction, REDUCTIONS)
    if not 0 <= (z_loss := arguments.real("z_loss", z_loss)) < math.inf:
        raise ValueError(f"z_loss is {z_loss}, but must be finite and not negative")
    cap = valid_softcap(softcap)
    return {"label_smoothing": smoothing or None, "softcap": cap, "z_loss": z_loss or None}


def _hard_labels(labels: Any, x: Input, classes: int, ignore_index: int) -> Array:
    taken, known = arguments.integers("labels", labels)
    arguments.within_classes("labels", known, classes, ignore_index)
    return arguments.beside(x, taken)[0]


def _class_weights(weight: Any, x: Input, classes: int) -> Input:
    taken = floats("weight", weight)
    if (shape := layout_of(taken[1]).shape) != (classes,):
        raise ValueError(f"weight has shape {shape}, but must have one value a class: ({classes},)")
    return arguments.beside(x, taken)


def _valid_scale(scale: Any) -> Any:
    """None for 1."""
    if arguments.is_number(scale):
        return None if float(scale) == 1 else float(scale)
    array, signature = floats("grad_scale", scale)
    if math.prod(shape := layout_of(signature).shape) != 1:
        raise ValueError(f"grad_scale has shape {shape}, but must be a number or an array of one")
    return array
