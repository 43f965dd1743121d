"""A last axis that is split over ranks. They exchange a few numbers a row, and never logits.

Every call starts with `agree`, one exchange of a fixed size in which the ranks compare their
arguments. A rank whose own arguments are bad takes part through `withdraw`, so none waits for it.

Every rank must run its collectives in one order, and the compiler keeps the order only of those
that it can see. So no `operator` here communicates: each `composite` does, between its operators.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import torch_private
from ..formulas.slices import EMPTY
from ..ops import arguments
from ..ops.describe import ArgumentTypeError
from ..ops.loss import valid_options
from ._autograd import evaluate
from ._head_programs import in_chunks
from ._logits import product_of, real
from ._loss import may_overwrite, reduced
from ._operands import as_operand, as_tensor
from ._operators import composite, flattened, is_distributed, is_transformed, operator, row_type
from ._products import Product, checked_product, spread

WITHDRAWN = -1  # in place of a rank's width
WAITS = -1  # in place of the size of a rank's next exchange
SUMMARY = "peaks", "log_totals", "picks", "spreads", "masses"  # the last two for smoothing
_SWITCHES = {"masses": " with_spread", "entropies": " with_entropy"}


def sharded_log_softmax(x: Tensor, *, group: Any = None) -> Tensor:
    """This rank's slice of the log-softmax over every rank's slice of the last axis."""
    name = name_of(group)
    try:
        _check_slice("x", x := real(x))
    except Exception:
        withdraw(x, name)
        raise
    return split_log_softmax(x, name)


def sharded_cross_entropy(
    logits: Tensor,
    labels: Any,
    *,
    group: Any = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    inplace_backward: bool = False,
) -> Tensor:
    """`cross_entropy` over every rank's slice of the classes, in rank order and of any width.

    `labels` count over the whole axis and are the same on every rank, and so is the loss.
    """
    x, group = product_of(logits), dist.group.WORLD if group is None else group
    layer = x.layer if isinstance(x, Product) and not x.steps else real(logits)
    options: Any = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    overwrite = bool(inplace_backward and may_overwrite())
    options |= {"reduction": reduction, "is_whole": False, "overwrite": overwrite}
    return split_call("loss", layer, labels, group, **options)[0]


class Split(NamedTuple):
    """A checked call of the loss or of log-probabilities. Exported models hold these fields."""

    hidden: Tensor  # or else this rank's logits, with no layer
    linear_weight: Tensor | None
    linear_bias: Tensor | None
    temperatures: Tensor | None
    weight: Tensor | None
    labels: Tensor
    place: Tensor | None  # what `agree` gives
    temperature: float
    ignore_index: int
    smoothing: float
    softcap: float | None
    z_loss: float
    reduction: str
    gives: str  # "loss", "log_probs" or "log_probs and entropy"

    @property
    def logits(self) -> Tensor | Product:
        if self.linear_weight is None:
            return self.hidden
        return Product(self.hidden, self.linear_weight, self.linear_bias)

    @property
    def summary_names(self) -> tuple[str, ...]:
        if self.gives.endswith("entropy"):
            return (*SUMMARY[:3], "entropies")
        return SUMMARY[: 5 if self.smoothing else 3]


def split_call(
    gives: str,
    layer: Any,
    labels: Any,
    group: Any,
    *,
    weight: Any = None,
    temperature: Any = 1.0,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: str = "none",
    is_whole: bool = True,
    overwrite: bool = False,
) -> Sequence[Tensor]:
    """`layer` is this rank's logits, or the three tensors of their product.

    A call that `is_whole` gives each rank the whole gradient of `hidden`, and waits for the GPU.
    """
    name, is_product = name_of(group), isinstance(layer, tuple)
    try:
        x, *rest = checked_product(*map(real, layer)).layer if is_product else (layer, None, None)
        _check_slice("hidden" if is_product else "logits", x)
        if is_product:
            _check_slice("linear_weight", layer[1])
        labels = checked_labels("labels" if gives == "loss" else "ids", labels, x)
        valid_options(label_smoothing, softcap, z_loss, reduction)
        weight, temperature = as_operand("weight", weight), as_operand("temperature", temperature)
        if weight is not None and weight.requires_grad and torch.is_grad_enabled():
            raise RuntimeError("a split vocabulary has no learned class weights")
        each = (
            per_row(temperature, labels).to(x.device) if isinstance(temperature, Tensor) else None
        )
        number = arguments.real("temperature", temperature) if each is None else 1.0
        ignore_index = arguments.whole("ignore_index", ignore_index, *arguments.INT64)
        numbers = number, ignore_index, label_smoothing, softcap, z_loss, reduction, gives
    except Exception:
        withdraw(layer[0] if is_product else layer, name)
        raise
    return _split_rows(x, *rest, each, weight, labels, None, *numbers, name, is_whole, overwrite)


def per_row(temperature: Tensor, labels: Tensor) -> Tensor:
    if temperature.shape == labels.shape:
        return temperature
    try:
        return temperature.expand(*labels.shape, 1)[..., 0]
    except RuntimeError:
        raise ValueError(
            f"temperature has shape {tuple(temperature.shape)}, but must have shape "
            f"{tuple(labels.shape)} or broadcast to {(*labels.shape, 1)}"
        ) from None


def _check_slice(name: str, x: Tensor) -> None:
    if is_transformed():
        raise RuntimeError("a split vocabulary has no forward mode, and no torch.func")
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}, but must be a tensor")
    if is_distributed(x):
        raise TypeError(
            f"{name} is a DTensor, which knows its own group: call the function that takes none"
        )
    if not x.ndim:
        raise ValueError(f"{name} has shape (), but must have a last axis to split")
    if x.is_complex() or not (x.is_floating_point() or x.is_cpu):
        raise TypeError(f"{name} is {x.dtype}, but must be floats")


def checked_labels(name: str, given: Any, x: Tensor) -> Tensor:
    """A tensor of one integer for each row of `x`, on its device or on the host."""
    labels = as_tensor(name, given)
    if labels.shape != x.shape[:-1]:
        shapes = tuple(labels.shape), tuple(x.shape[:-1])
        raise ValueError(f"{name} has shape {shapes[0]}, but must have shape {shapes[1]}")
    if (labels.is_floating_point() or labels.dtype == torch.bool) and labels.numel():
        raise ArgumentTypeError(f"{name} is {labels.dtype}, but must be integers")
    if not labels.is_cpu and labels.device != x.device:
        raise ValueError(f"{name} is on {labels.device}, but must be on {x.device}")
    return labels


# The two functions, for arguments that are checked. A rank's part is one slice of the row.


@composite
def split_log_softmax(x: Tensor, group: str) -> Tensor:
    learns = x.requires_grad and torch.is_grad_enabled()  # the backward pass communicates too
    facts, size = f"log_softmax {x.dtype} {learns}", 2 * math.prod(x.shape[:-1])
    place = agree(x, x.shape[-1], facts, x.shape[:-1], [], WAITS if _may_wait(x) else size, group)
    summaries = _gather_summaries(summary_of(x.detach(), {}, SUMMARY[:2]), 2, place, group)
    return slice_log_softmax(x, summaries, group)


def summary_of(x: Any, values: dict[str, Any], names: Sequence[str]) -> Sequence[Tensor]:
    """Some numbers for each row of this rank's logits, which may be a product."""
    like, switch = x.hidden if isinstance(x, Product) else x, _SWITCHES.get(names[-1], "")
    if not x.shape[-1]:
        return [like.new_full(x.shape[:-1], EMPTY.get(n, 0), dtype=row_type(like)) for n in names]
    if isinstance(x, Product):
        return in_chunks("slice_summary" + switch, {"x": x, **values})
    return evaluate("slice_summary" + switch, {"x": x, **values}, dtype=row_type(x))


def slice_log_softmax(x: Tensor, summaries: Sequence[Tensor], group: str) -> Tensor:
    """From the summaries of every rank, which lie along their first axis."""
    rows = dict(zip(SUMMARY, summaries, strict=False))
    peak, log_total = evaluate("slice_statistics", rows, 0, False, row_type(x))
    operands = {"x": x, "peak": peak, "log_total": log_total}
    return evaluate(f"slice_log_softmax group={group}", operands)[0]


def slice_log_softmax_backward(dy: Tensor, y: Tensor, group: str) -> Tensor:
    (mine,) = evaluate("total", {"x": dy.detach()})
    operands = {"y": y, "dy": dy, "total": sum_over_ranks(mine, group)}
    return evaluate("slice_log_softmax_backward", operands)[0]


@composite
@flattened
def _split_rows(call: Split, group: str, is_whole: bool, overwrite: bool) -> list[Tensor]:
    results = split_rows(call, group, is_whole, overwrite)[0]
    return list(results[: 2 if call.gives.endswith("entropy") else 1])


def split_rows(
    call: Split, group: str, is_whole: bool, overwrite: bool = False
) -> tuple[Sequence[Tensor], Tensor]:
    """What `merged` gives, and each label as a column of this rank's slice."""
    size = WAITS if is_whole or _may_wait(call.labels) else len(SUMMARY) * call.labels.numel()
    place = agree(*shared_by_ranks(call, is_whole), size, group)
    call = call._replace(place=place)
    values = slice_values(call)
    summaries = _gather_summaries(own_summary(call, values), len(SUMMARY), place, group)
    result, *rest = merged(
        call, values | {"overwrite": overwrite or None}, summaries, group, is_whole
    )
    # An ignored label gives 0 even from NaN, and may be another rank's real one.
    return [_nan_unless_agreed(result, place), *rest], values["label_column"]


def shared_by_ranks(
    call: Split, is_whole: bool
) -> tuple[Tensor, int, str, list[int], list[Tensor]]:
    """The first arguments of `agree`. Gradients matter where they take a collective."""
    shared = [x for x in (call.labels, call.temperatures, call.weight) if x is not None]
    types = [None if x is None else x.dtype for x in (call.hidden, call.temperatures, call.weight)]
    learns = [x is not None and x.requires_grad and torch.is_grad_enabled() for x in call[:4]]
    options = call.temperature, call.smoothing, call.softcap, call.z_loss
    numbers = [None if each is None else float(each) for each in options]
    needs = is_whole and (learns[0], learns[3], any(learns))
    facts = repr((types, numbers, call.reduction, call.gives, needs))
    sizes = [call.ignore_index, *(n for x in shared for n in (x.ndim, *x.shape))]
    sizes += [] if call.linear_weight is None else [call.hidden.shape[-1]]
    return call.hidden, call.logits.shape[-1], facts, sizes, shared


def slice_values(call: Split) -> dict[str, Any]:
    """The operands of the formulas in `slices.py`, but for the logits and their summaries."""
    assert call.place is not None
    first, classes = call.place[:2].to(call.hidden.device)
    temperature = call.temperature if call.temperatures is None else call.temperatures
    checked = call.temperature, *(x if x is None else x.detach() for x in call[3:5])
    columns = label_columns(call.labels, call.place, call.ignore_index, *checked).to(first.device)
    labels = {"labels": call.labels, "ignored": call.ignore_index}
    values = labels | {"label_column": columns, "softcap": call.softcap}
    if call.gives != "loss":
        return values | {"temperature": temperature}
    values |= {"classes": classes, "label_smoothing": call.smoothing or None}
    values["z_loss"] = call.z_loss or None
    if call.weight is None:
        return values
    table = call.weight.detach().to(call.hidden.device, row_type(call.hidden))
    every = {"x": table.expand(*columns.shape, -1), "class_weight": table}
    values["label_weight"], counted = evaluate("label_weights", every | labels)
    if call.z_loss and call.reduction == "mean":
        weights = {"x": values["label_weight"], "counts": counted}
        (values["z_share"],) = evaluate("average", weights, None)
    if call.smoothing:
        own = first + torch.arange(call.logits.shape[-1], device=table.device)
        values |= {"class_weight": table[own], "total_weight": evaluate("total", {"x": table})[0]}
    return values


def own_summary(call: Split, values: dict[str, Any]) -> Sequence[Tensor]:
    """It has no gradient: that of `merged` goes straight to the logits."""
    read = {n: values.get(n) for n in ("label_column", "softcap", "temperature", "class_weight")}
    fixed = {name: x.detach() if isinstance(x, Tensor) else x for name, x in read.items()}
    return summary_of(call.logits.detach(), fixed, call.summary_names)


def merged(
    call: Split, values: dict[str, Any], summaries: Sequence[Tensor], group: Any, is_whole: bool
) -> Sequence[Tensor]:
    """The results, from the summaries of every rank, which lie along their first axis.

    A loss comes with each row's `peak` and `log_total`.
    """
    operands = spread({"x": call.logits, **values})
    for name in ("x.hidden", "temperature") if is_whole else ():
        if isinstance(x := operands.get(name), Tensor) and x.requires_grad:
            (operands[name],) = evaluate(f"slice_share group={group}", {"x": x})
    operands = dict(zip(call.summary_names, summaries, strict=False)) | operands
    program = "slice_loss" if call.gives == "loss" else "slice_log_probs"
    result, *rest = evaluate(program, operands, 0, False, row_type(call.hidden))
    counts = values.get("label_weight")
    if call.reduction == "mean" and counts is None:
        labels = {"x": rest[0], "labels": values["labels"], "ignored": values["ignored"]}
        counts = evaluate("label_weights", labels, ())[0]
    return reduced(result, counts, call.reduction), *rest


@operator(lambda labels, place, *_: place.new_empty(labels.shape))
def label_columns(
    labels: Tensor,
    place: Tensor,
    ignore_index: int,
    temperature: float = 1.0,
    temperatures: Tensor | None = None,
    weight: Tensor | None = None,
) -> Tensor:
    """Each label as a column of this rank's slice, which it may lie outside.

    Here every rank refuses the same bad values, even one that has no classes to work on.
    """
    if labels.is_cpu:
        known = arguments.integers("labels", labels)[1]
        arguments.within_classes("labels", known, int(place[1]), ignore_index)
    if weight is not None and weight.shape != (classes := int(place[1]),):
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, but must have one value a class: ({classes},)"
        )
    on_host = temperatures is not None and temperatures.is_cpu and temperatures.numel()
    for each in temperatures.aminmax() if on_host else [temperature]:  # type: ignore[union-attr]
        arguments.valid_temperature(float(each))
    return (labels.to(place) - place[0]).contiguous()


def _gather_summaries(
    mine: Sequence[Tensor], count: int, place: Tensor, group: str
) -> Sequence[Tensor]:
    """Every rank's summary: `count` float64 tensors, with the ranks along their first axis.

    The size must not follow the options or the type, in which ranks that do not wait may differ.
    """
    padded = mine[0].new_zeros((count, *mine[0].shape), dtype=torch.float64)
    padded[: len(mine)] = torch.stack(list(mine))
    return gather(_nan_unless_agreed(padded, place), group).unbind(1)


def _nan_unless_agreed(x: Tensor, place: Tensor) -> Tensor:
    return x * torch.where(place[2] > 0, 1.0, math.nan).to(x.dtype)


# Comparing the ranks.


def agree(
    x: Tensor,
    width: int,
    facts: str,
    sizes: Sequence[int],
    shared: Sequence[Tensor],
    next_size: int,
    group: str,
) -> Tensor:
    """On the device of `x`: this rank's first class, the number of classes, and whether they agree.

    The ranks must have the same `facts`, `sizes` and `shared` values. If they do not, all raise.
    But a call that may not wait for the GPU goes on to an exchange of `next_size` numbers.
    """
    mine = describe_rank(
        x.detach(), width, facts, list(sizes), [t.detach() for t in shared], next_size
    )
    ranks = torch_private.group_named(group)
    return compare_ranks(gather(mine, group), ranks.rank(), next_size == WAITS, _is_on_host(group))


def withdraw(x: Any, group: str) -> None:
    """Tell the other ranks that this one is about to raise, and keep them from waiting for it."""
    device = x.device if isinstance(x, Tensor) else torch.device("cpu")
    if device.type != "cuda" and dist.get_backend(torch_private.group_named(group)) == "nccl":
        device = torch.device("cuda")
    everyone = gather(torch.tensor([WITHDRAWN, 0, 0, WAITS], device=device), group)
    if not _is_on_host(group) and (size := int(everyone[:, 3].max())) != WAITS:
        gather(everyone.new_full((size,), math.nan, dtype=torch.float64), group)


def _may_wait(x: Tensor) -> bool:
    """Whether a call on this tensor may read from its device."""
    return x.is_cpu


def _is_on_host(group: str) -> bool:
    """Gloo sends from the host, so it has waited for the GPU already."""
    return dist.get_backend(torch_private.group_named(group)) == "gloo"


@operator(lambda x, *_: x.new_empty(4, dtype=torch.int64))
def describe_rank(
    x: Tensor,
    width: int,
    facts: str,
    sizes: Sequence[int],
    shared: Sequence[Tensor],
    next_size: int,
) -> Tensor:
    """The width, a hash of what the host knows, a hash of the shared values, and `next_size`.

    It takes `x` so that the compiler does not merge two calls' collectives on one rank alone.
    """
    digest = hashlib.blake2b(repr((facts, list(sizes))).encode(), digest_size=7).digest()
    mine = x.new_zeros(4, dtype=torch.int64)
    for place, number in (0, width), (1, int.from_bytes(digest)), (3, next_size):
        mine[place].fill_(number)  # a copy from the host would wait
    for salt, values in enumerate(shared):
        mine[2].add_(_checksum(values, salt))
    return mine


def _checksum(values: Tensor, salt: int) -> Tensor:
    """64 bits that depend on each value and its place, so that no two changes cancel but by chance.

    Each is mixed as in SplitMix64, whose constants are written here as signed integers.
    """
    bits = values.double().view(torch.int64) if values.is_floating_point() else values.long()
    places = torch.arange(salt << 40, (salt << 40) + bits.numel(), device=bits.device)
    bits = bits.flatten() + (places + 1) * (0x9E3779B97F4A7C15 - 2**64)
    for factor in 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64:
        bits = (bits ^ (bits >> 32 & 0xFFFFFFFF)) * factor
    return (bits ^ (bits >> 32 & 0xFFFFFFFF)).sum()


@operator(lambda everyone, *_: everyone.new_empty(3))
def compare_ranks(everyone: Tensor, rank: int, waits: bool, on_host: bool) -> Tensor:
    """What `agree` gives, from each rank's description. Either every rank raises, or none does."""
    if waits or on_host:
        widths, digests, checksums, next_sizes = everyone.T.tolist()
        all_wait = set(next_sizes) == {WAITS}
        if (all_wait or on_host) and WITHDRAWN in widths:
            raise ValueError(
                f"rank {widths.index(WITHDRAWN)} was given bad arguments: see its error"
            )
        if (all_wait or on_host) and len(set(digests)) > 1:
            raise ValueError(
                "the ranks differ in their options, in the shape or type of their inputs, or in "
                "what needs a gradient, but must differ only in their slices of the classes"
            )
        if all_wait and len(set(checksums)) > 1:
            raise ValueError(
                "the ranks differ in their labels, ids, temperatures or class weights, but must "
                "all have the same"
            )
    agreed = (everyone[:, 1:3] == everyone[0, 1:3]).all()
    return torch.stack([everyone[:rank, 0].sum(), everyone[:, 0].sum(), agreed.long()])


# Collectives that the compiler can see.


def name_of(group: Any) -> str:
    """A schema cannot carry a process group, so an operator finds it by name."""
    if not dist.is_initialized():
        raise RuntimeError("there is no process group: call torch.distributed.init_process_group")
    return (dist.group.WORLD if group is None else group).group_name  # type: ignore[union-attr]


def sum_over_ranks(mine: Tensor, group: str) -> Tensor:
    return torch_private.wait(torch_private.all_reduce(mine, "sum", group))


def gather(mine: Tensor, group: str) -> Tensor:
    """Every rank's copy, along a new first axis.

    It is a sum with zeros, which is exact, since gloo's traceable gather takes no GPU tensors.
    """
    ranks = torch_private.group_named(group)
    everyone = mine.new_zeros((ranks.size(), *mine.shape))
    everyone[ranks.rank()] = mine
    return sum_over_ranks(everyone, group)
