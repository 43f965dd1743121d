"""Cross-entropy, alone or with its gradient."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..arrays import Array
from ..formulas import loss as formulas
from ..graph.mistakes import refuse
from ..graph.tracing import Value, check_axis
from ..job import FLOATS
from ..layout import resolve_axes
from . import arguments, inside, partial
from .apply import apply
from .arguments import INT64, Axis, Input, floats, take
from .describe import compute_type
from .dispatch import launched
from .formula import built_in
from .logits import valid_softcap

REDUCTIONS = ("none", "sum", "mean")


@launched("axis")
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
    if type(logits) is Value:
        return _inside(logits, labels, *options)
    return prepare(logits, labels, *options).value()


def _inside(
    x: Value, labels: Any, axis: Any, weight: Any, ignore_index: Any, *options: Any, **gradient: Any
) -> Any:
    """The call inside a formula, where an option may be one of the formula's values."""
    check_axis(axis)
    *given, reduction = options
    off = 0.0, None, 0.0
    smoothing, softcap, z_loss = (
        default if type(v) is Value else v for v, default in zip(given, off, strict=True)
    )
    values = valid_options(smoothing, softcap, z_loss, reduction)
    values |= {name: v for name, v in zip(values, given, strict=True) if type(v) is Value}
    is_mean = reduction == "mean"
    return inside.cross_entropy(x, labels, weight, ignore_index, is_mean, values | gradient)


@launched("axis")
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
    if type(logits) is Value:
        if out is not None:
            refuse("out= has no meaning inside a formula", "it in the formula's own call")
        return _inside(logits, labels, *options, grad_scale=grad_scale)
    scale = _valid_scale(grad_scale)
    return prepare(logits, labels, *options).with_gradient(scale, out)


class Loss(NamedTuple):
    """A checked call: the operands of `formulas.cross_entropy`, and how to reduce its rows."""

    inputs: dict[str, Input]
    values: dict[str, Any]
    axis: int
    reduction: str
    classes: int
    share: Any = None  # of each row in a mean, where that is known without counting the labels

    def value(self) -> Array:
        return self.reduced(self._rows()[0])[0]

    def with_statistics(self) -> list[Array]:
        """The loss, each row's `peak` and `log_total`, and the share of a mean over hard labels."""
        peak, log_total, losses = self._rows("with_summary")
        loss, share = self.reduced(losses)
        has_share = self.reduction == "mean" and "labels" in self.values
        return [loss, peak, log_total, share] if has_share else [loss, peak, log_total]

    def with_gradient(self, scale: Any = None, out: Any = None) -> tuple[Array, Array]:
        loss = self.counted()
        gradient, losses = loss._rows("with_gradient", out=out, weight=loss.share, grad_scale=scale)
        return loss.reduced(losses)[0], gradient

    def gradient(self, dy: Array, peak: Array, log_total: Array, share: Any, out: Any) -> Array:
        """The gradient of the logits, from what `with_statistics` gave."""
        if "targets" in self.inputs:  # their sum takes a reduction anyway
            return self._replace(reduction="none").with_gradient(dy, out)[1]
        values = self.values | {"dy": dy, "peak": peak, "log_total": log_total}
        values |= {
            "classes": self.classes,
            "share": self.counted().share if share is None else share,
        }
        if table := self.inputs.get("class_weight"):
            values["total_weight"] = partial.total(table.array)
        return run_step(formulas.loss_gradient, self.inputs, values, self.axis, out=out)[0]

    def counted(self) -> "Loss":
        """The same call, with the `share` of a mean. That may take a small kernel."""
        if self.reduction != "mean" or self.share is not None:
            return self
        labels, wide = take("labels", self.values["labels"]), compute_type([self.inputs["x"].dtype])
        values = {"ignored": self.values["ignored"]}
        made = run_step(formulas.label_weight, {"labels": labels}, values, None, row_dtype=wide)
        return self._replace(share=made[0])

    def reduced(self, losses: Array) -> Sequence[Any]:
        """The loss from that of each row; and each row's share of a mean, or else None."""
        if self.reduction == "none":
            return losses, None
        if self.reduction == "sum" or self.share is not None:
            return partial.total(losses, None, weight=self.share), self.share
        inputs = {"x": floats("x", losses), "labels": take("labels", self.values["labels"])}
        return run_step(formulas.mean, inputs, self.values, None)

    def _rows(self, *switches: str, out: Any = None, **more: Any) -> list[Array]:
        """What the switches add, and then each row's loss."""
        values = self.values | more
        return run_step(formulas.cross_entropy, self.inputs, values, self.axis, switches, out=out)


def run_step(
    function: Callable[..., Any],
    inputs: Mapping[str, Input],
    values: Mapping[str, Any],
    axis: Axis = -1,
    switches: Sequence[str] = (),
    **options: Any,
) -> list[Array]:
    """One formula of the loss or the head, on those of the `values` that it has and are not None.

    By default, what is one a row has the type of the arithmetic on the first input.
    """
    present = [name for name, value in values.items() if value is not None]
    graph = built_in(function).graph(*switches, *inputs, *present)
    options.setdefault("row_dtype", compute_type([next(iter(inputs.values())).dtype]))
    return apply(graph, dict(inputs), values, axis, along=("class_weight",), **options)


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
    ignore_index = arguments.whole("ignore_index", ignore_index, *INT64)
    values = valid_options(smoothing, softcap, z_loss, reduction)
    x = floats("logits", logits)
    inputs, shape = {"x": x}, x.shape
    axis = arguments.whole("axis", axis, -(2**31), 2**31)
    classes = math.prod(shape[a] for a in resolve_axes(axis, len(shape)))
    if not classes:
        raise ValueError(f"logits has shape {shape}, but must have a class or more")
    table = None if weight is None else _class_weights(weight, x, classes)

    given, share = take("labels", labels), None
    if soft := given.shape == shape and given.dtype in FLOATS:
        inputs["targets"], rows = given, math.prod(shape) // classes
        share = 1 / rows if rows else math.nan
    else:
        labels = _hard_labels(given.array, x, classes, ignore_index)
        values |= {"labels": labels.array, "ignored": ignore_index}
        if table:
            values["label_weight"], share, mean = _label_weights(labels, table, ignore_index, x)
            if reduction == "mean" and values["z_loss"]:
                values["z_share"] = mean
    if table and (soft or values["label_smoothing"]):
        inputs["class_weight"] = table
    return Loss(inputs, values, axis, reduction, classes, share if reduction == "mean" else None)


def valid_options(smoothing: Any, softcap: Any, z_loss: Any, reduction: Any) -> dict[str, Any]:
    """The numbers, by their names in the formula. One that is off is None."""
    smoothing = arguments.fraction("label_smoothing", smoothing)
    arguments.choice("reduction", reduction, REDUCTIONS)
    if not 0 <= (z_loss := arguments.real("z_loss", z_loss)) < math.inf:
        raise ValueError(f"z_loss is {z_loss}, but must be finite and not negative")
    cap = valid_softcap(softcap)
    return {"label_smoothing": smoothing or None, "softcap": cap, "z_loss": z_loss or None}


def _hard_labels(labels: Array, x: Input, classes: int, ignore_index: int) -> Input:
    taken, known = arguments.integers("labels", labels)
    arguments.within_classes("labels", known, classes, ignore_index)
    return arguments.beside(x, taken)


def _class_weights(weight: Array, x: Input, classes: int) -> Input:
    taken = floats("weight", weight)
    if (shape := taken.shape) != (classes,):
        raise ValueError(f"weight has shape {shape}, but must have one value a class: ({classes},)")
    return arguments.beside(x, taken)


def _label_weights(labels: Input, table: Input, ignore_index: int, x: Input) -> list[Array]:
    """The weight of each label, or 0 if it is ignored; one over their sum; and their mean."""
    if table.layout.strides != (1,):
        table = floats("weight", run_step(formulas.copy, {"x": table}, {})[0])
    inputs, wide = {"labels": labels, "table": table}, compute_type([x.dtype])
    values = {"ignored": ignore_index, "classes": table.shape[0]}
    return run_step(formulas.class_weights, inputs, values, None, dtype=wide, row_dtype=wide)


def _valid_scale(scale: float | Array) -> float | Array | None:
    """The checked `grad_scale`, or None if it is 1."""
    if arguments.is_number(scale):
        number = arguments.real("grad_scale", scale)
        return None if number == 1 else number
    taken = floats("grad_scale", scale)
    if math.prod(shape := taken.shape) != 1:
        raise ValueError(f"grad_scale has shape {shape}, but must be a number or an array of one")
    return taken.array
