"""The fused head's work on plain tensors: matrix products in pieces, with our kernels between.

There are two ways. `with_gradients` walks over chunks of tokens. It takes three products, but makes
the gradients before their scale is known. The other way walks over slices of the vocabulary, once
for their `summaries` and again for the `gradients`: four products, and any gradient from above.
"""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formulas import slices
from ..formulas.loss import loss_gradient
from ..job import ONE
from ..ops import arguments, partial
from ..ops.arguments import floats
from ..ops.loss import Loss, prepare, run_step
from ._operators import row_type
from ._sharding import checked_labels

SLICES = 4  # of the vocabulary, on each rank. Eight took 6 to 24% longer on an H100
CHUNKS = 4  # of the tokens. With more, a 16-bit total of the weight's gradient would lose digits
LONG_CHUNK = 2048  # tokens, at which a product takes far longer than reading its weight


class Head(NamedTuple):
    """A call. The tensors that may be learned come first."""

    hidden: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    temperatures: Tensor | None
    weight: Tensor | None
    labels: Tensor
    place: Tensor | None  # of a rank's rows: their first class, and the number of all classes
    temperature: float
    ignore_index: int
    smoothing: float
    softcap: float | None
    z_loss: float
    reduction: str
    gives: str  # "loss", "log_probs" or "log_probs and entropy"

    @property
    def tokens(self) -> int:
        return prod(self.hidden.shape[:-1])

    @property
    def statistics(self) -> list[str]:
        """The names of the numbers in a slice's summary."""
        spread, entropy = self.smoothing > 0, self.gives.endswith("entropy")
        return [*slices.EMPTY, *["spreads", "masses"] * spread, *["entropies"] * entropy]


def check(head: Head) -> None:
    """Shapes, types and devices, which a rank can tell alone. `_Work` checks the values too."""
    hidden, weight, bias, temperatures = head[:4]
    name = "labels" if head.gives == "loss" else "ids"
    if not hidden.is_floating_point():
        raise TypeError(f"hidden is {hidden.dtype}, but must be floats")
    if weight.ndim != 2 or hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"hidden has shape {tuple(hidden.shape)} and linear_weight {tuple(weight.shape)}, "
            "but they must have (..., features) and (classes, features)"
        )
    for word, x in ("linear_weight", weight), ("linear_bias", bias):
        if x is not None and x.dtype != hidden.dtype:
            raise TypeError(f"{word} is {x.dtype}, but must be {hidden.dtype} as hidden is")
        if x is not None and x.device != hidden.device:
            raise ValueError(f"{word} is on {x.device}, but must be on {hidden.device} with hidden")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"linear_bias has shape {tuple(bias.shape)}, but must have {tuple(weight.shape[:1])}"
        )
    checked_labels(name, head.labels, hidden)
    for word, x in ("weight", head.weight), ("temperature", temperatures):
        if x is not None and not x.is_cpu and x.device != hidden.device:
            raise ValueError(f"{word} is on {x.device}, but must be on {hidden.device} with hidden")


def _check_temperature(head: Head) -> None:
    arguments.valid_temperature(head.temperature)
    if head.temperatures is not None and head.temperatures.is_cpu and head.tokens:
        for extreme in _per_token(head.temperatures, head).aminmax():
            arguments.valid_temperature(float(extreme))


def _per_token(value: Tensor, head: Head) -> Tensor:
    shape = tuple(head.labels.shape)
    try:
        return (value if value.shape == shape else value.expand(*shape, 1)).reshape(-1).detach()
    except RuntimeError:
        raise ValueError(
            f"temperature has shape {tuple(value.shape)}, but must have shape {shape} or "
            f"broadcast to {(*shape, 1)}"
        ) from None


class _Work:
    """A checked call, with its tokens on one axis."""

    def __init__(self, head: Head) -> None:
        check(head)
        _check_temperature(head)
        self.head, self.wide = head, row_type(head.hidden)
        self.hidden = head.hidden.reshape(head.tokens, head.hidden.shape[-1])
        self.width = len(head.linear_weight)
        place: list[int] = [0, self.width] if head.place is None else head.place.tolist()
        self.start, classes = place
        labels, ignored = head.labels.reshape(-1), head.ignore_index
        if head.gives != "loss":
            arguments.within_classes("ids", arguments.integers("ids", labels)[1], classes, ignored)
        like = self.hidden.new_empty(()).expand(head.tokens, classes)
        options = head.smoothing, head.softcap, head.z_loss, head.reduction
        self.loss: Loss = prepare(like, labels, -1, head.weight, ignored, *options)
        self.values = self.loss.values | {"classes": classes}
        if head.gives != "loss":
            given = head.temperatures
            number = ONE if head.temperature == 1 else head.temperature
            self.values["temperature"] = number if given is None else _per_token(given, head)

    def logits(self, rows: slice, columns: slice) -> Tensor:
        """Each row starts on a multiple of 16 bytes, which the quick products need."""
        hidden, weight = self.hidden[rows], self.head.linear_weight[columns]
        out = hidden.new_empty(len(hidden), _rounded_up(len(weight), 8))[:, : len(weight)]
        if self.head.linear_bias is None:
            return torch.mm(hidden, weight.T, out=out)
        return torch.addmm(self.head.linear_bias[columns], hidden, weight.T, out=out)

    def slices(self) -> Iterator[slice]:
        step = -(-self.width // SLICES)
        return _pieces(self.width, _rounded_up(step, 128 if step > 1024 else 8))

    def operands(self, columns: slice) -> tuple[dict[str, Any], dict[str, Any]]:
        """The rows of a slice, its logits first, and the labels as its columns."""
        inputs = {"x": floats("logits", self.logits(slice(None), columns))}
        if table := self.loss.inputs.get("class_weight"):
            inputs["class_weight"] = floats("weight", table.array[self.start :][columns])
        labels = torch.as_tensor(self.values["labels"]).long()
        return inputs, {"label_column": labels - (self.start + columns.start)}


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _pieces(size: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, size)) for start in range(0, size, max(step, 1)))


def _add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """`total` may be float32 beside 16-bit factors. Before the `first` product it holds nothing."""
    if total.dtype == left.dtype:
        torch.addmm(total, left, right, beta=int(not first), out=total)
    elif total.is_cuda:
        torch.addmm(total, left, right, torch.float32, beta=int(not first), out=total)
    else:  # the CPU has no such product, so the factors are widened, a little at a time
        for part in _pieces(len(right), 256):
            _add_product(
                total, left[:, part].float(), right[part].float(), first and not part.start
            )


def empty_gradients(head: Head, needs: Sequence[bool], hidden_type: torch.dtype) -> list[Tensor]:
    """Of the hidden states, the weight, the bias and each token's temperature, or else empty."""
    hidden, weight, wide = head.hidden, head.linear_weight, row_type(head.hidden)
    shapes = hidden.shape, weight.shape, weight.shape[:1], hidden.shape[:-1]
    types = hidden_type, weight.dtype, wide, wide
    return [
        hidden.new_empty(shape if need else (0,), dtype=dtype)
        for shape, dtype, need in zip(shapes, types, needs, strict=True)
    ]


def with_gradients(head: Head, needs: Sequence[bool]) -> list[Tensor]:
    """The mean or the sum of the loss, and its gradients."""
    work = _Work(head)
    loss, tokens, step = work.loss.counted(), head.tokens, _rounded_up(-(-head.tokens // CHUNKS), 8)
    d_hidden, d_weight, d_bias, _ = empty_gradients(head, needs, head.hidden.dtype)
    # Shorter chunks need a float32 total, which is as large as twice `features` tokens' logits.
    if d_weight.dtype == work.wide or step > LONG_CHUNK + 2 * work.hidden.shape[1]:
        shape, step = d_weight.shape, min(step, LONG_CHUNK)
        del d_weight
        d_weight = work.hidden.new_empty(shape, dtype=work.wide)
    losses = work.hidden.new_empty(tokens, dtype=work.wide)
    d_bias.zero_()
    for rows in _pieces(tokens, step):
        logits = work.logits(rows, slice(None))
        values = {k: v[rows] if getattr(v, "ndim", 0) else v for k, v in loss.values.items()}
        inputs = loss.inputs | {"x": floats("logits", logits)}
        chunk = loss._replace(inputs=inputs, values=values, reduction="none")
        chunk.with_gradient(None, (logits, losses[rows]))
        if needs[0]:
            torch.mm(logits, head.linear_weight, out=d_hidden.view(work.hidden.shape)[rows])
        if needs[1]:
            _add_product(d_weight, logits.T, work.hidden[rows], not rows.start)
        if needs[2]:
            d_bias += partial.total(logits, 0)
        del logits, inputs, chunk  # before the next are made
    return [loss.reduced(losses)[0], d_hidden, d_weight.to(head.hidden.dtype), d_bias]


def summaries(head: Head) -> Tensor:
    """With shape (statistics, slices, tokens)."""
    work, names = _Work(head._replace(reduction="none")), head.statistics
    made = work.hidden.new_empty(len(names), SLICES, head.tokens, dtype=work.wide)
    switches = ["with_spread"] * ("spreads" in names) + ["with_entropy"] * ("entropies" in names)
    pieces = list(work.slices())
    for place, columns in enumerate(pieces):
        inputs, values = work.operands(columns)
        run_step(
            slices.summary, inputs, work.values | values, -1, switches, out=tuple(made[:, place])
        )
        del inputs
    if len(pieces) < SLICES:
        for name, numbers in zip(names, made, strict=True):
            numbers[len(pieces) :] = slices.EMPTY.get(name, 0)
    return made


def merged(head: Head, summaries: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and the statistics of each token: its entropy if asked, peak and `log_total`."""
    work, shape = _Work(head), head.labels.shape
    inputs = {name: floats(name, x) for name, x in zip(head.statistics, summaries, strict=True)}
    formula = slices.loss if head.gives == "loss" else slices.log_probs
    result, *statistics = run_step(formula, inputs, work.values, 0)
    if head.reduction != "none":
        result = work.loss.reduced(result)[0]
    elif len(statistics) > 2:
        result = torch.stack([result.view(shape), statistics[0].view(shape)])
    else:
        result = result.view(shape).clone()  # autograd refuses a write to a view that it returns
    return result, torch.stack(statistics)


def gradients(head: Head, dy: Tensor, statistics: Tensor, needs: Sequence[bool]) -> list[Tensor]:
    """Those of `merged`. That of the hidden states is not rounded yet, since ranks add theirs."""
    work = _Work(head)
    made = d_hidden, d_weight, d_bias, d_temperature = empty_gradients(head, needs, work.wide)
    *entropy, peak, log_total = statistics
    values = work.values | {"peak": peak, "log_total": log_total}
    if entropy:
        dy, values["entropy_dy"], values["entropy"] = dy[0], dy[1].reshape(-1), entropy[0]
    values["dy"] = dy.reshape(-1) if head.reduction == "none" else dy
    formula: Callable[..., Any] = slices.log_probs_gradient
    switches = ["with_temperature"] if needs[3] else []
    if head.gives == "loss":
        formula, values = loss_gradient, values | work.loss.gradient_values()
    d_temperature.zero_()
    for columns in work.slices():
        inputs, own = work.operands(columns)
        logits, *parts = run_step(
            formula, inputs, values | own, -1, switches, out=inputs["x"].array
        )
        if needs[0]:
            total = d_hidden.view(work.hidden.shape)
            _add_product(total, logits, head.linear_weight[columns], not columns.start)
        if needs[1]:
            torch.mm(logits.T, work.hidden, out=d_weight[columns])
        if needs[2]:
            partial.total(logits, 0, out=d_bias[columns])
        if needs[3]:
            d_temperature += parts[0].view(d_temperature.shape)
        del logits, inputs
    if not work.width:
        d_hidden.zero_()
    return made
