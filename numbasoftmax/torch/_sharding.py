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
from ._autograd import as_tensor, evaluate
from ._loss import may_overwrite, reduced
from ._operators import composite, is_transformed, operator, row_type

WITHDRAWN = -1  # in place of a rank's width
WAITS = -1  # in place of the size of a rank's next exchange
SUMMARY = "peaks", "log_totals", "picks", "spreads", "masses"  # the last two for smoothing


def sharded_log_softmax(x: Tensor, *, group: Any = None) -> Tensor:
    """This rank's slice of the log-softmax over every rank's slice of the last axis."""
    name = name_of(group)
    try:
        _check_slice("x", x)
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
    name = name_of(group)
    try:
        _check_slice("logits", logits)
        labels = checked_labels("labels", labels, logits)
        ignore_index = arguments.whole("ignore_index", ignore_index, *arguments.INT64)
        smoothing = valid_options(label_smoothing, None, 0.0, reduction)["label_smoothing"] or 0.0
    except Exception:
        withdraw(logits, name)
        raise
    overwrite = bool(inplace_backward and may_overwrite())
    return _split_cross_entropy(logits, labels, name, ignore_index, smoothing, reduction, overwrite)


def _check_slice(name: str, x: Tensor) -> None:
    if is_transformed():
        raise RuntimeError("a split vocabulary has no forward mode, and no torch.func")
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}, but must be a tensor")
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
    summaries = _gather_summaries(summary_of(x.detach(), {}), 2, place, group)
    return slice_log_softmax(x, summaries, group)


def summary_of(x: Tensor, values: dict[str, Any], smoothed: bool = False) -> Sequence[Tensor]:
    """The first numbers of `SUMMARY` for each row: two, or three with a label, or all."""
    if x.shape[-1]:
        program = "slice_summary with_spread" if smoothed else "slice_summary"
        return evaluate(program, {"x": x, **values}, dtype=row_type(x))
    names = SUMMARY[: 5 if smoothed else 3 if values else 2]
    return [x.new_full(x.shape[:-1], EMPTY.get(name, 0), dtype=row_type(x)) for name in names]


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


class SplitLoss(NamedTuple):
    loss: Tensor
    peak: Tensor
    log_total: Tensor


@composite
def _split_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    group: str,
    ignore_index: int,
    smoothing: float,
    reduction: str,
    overwrite: bool,
) -> Tensor:
    return split_loss(logits, labels, group, ignore_index, smoothing, reduction, overwrite)[0].loss


def split_loss(
    logits: Tensor,
    labels: Tensor,
    group: str,
    ignore_index: int,
    smoothing: float,
    reduction: str,
    overwrite: bool = False,
) -> tuple[SplitLoss, Tensor]:
    """The loss, and each label as a column of this rank's slice."""
    facts = f"cross_entropy {logits.dtype} {smoothing} {reduction}"
    size = WAITS if _may_wait(labels) else len(SUMMARY) * labels.numel()
    place = agree(
        logits, logits.shape[-1], facts, [ignore_index, *labels.shape], [labels], size, group
    )
    columns = label_columns(labels, place, ignore_index)
    mine = summary_of(logits.detach(), {"label_column": columns}, smoothing > 0)
    summaries = _gather_summaries(mine, len(SUMMARY), place, group)
    values = {"labels": labels, "ignored": ignore_index, "classes": place[1]}
    values |= {"label_column": columns, "overwrite": overwrite or None}
    merged = slice_loss(logits, summaries, values, smoothing, reduction)
    # An ignored label gives 0 even from NaN, and may be another rank's real one.
    return merged._replace(loss=_nan_unless_agreed(merged.loss, place)), columns


def slice_loss(
    logits: Tensor,
    summaries: Sequence[Tensor],
    values: dict[str, Any],
    smoothing: float,
    reduction: str,
) -> SplitLoss:
    """From the summaries of every rank, which lie along their first axis."""
    rows = dict(zip(SUMMARY[: 5 if smoothing else 3], summaries, strict=False))
    operands = {**rows, **values, "x": logits, "label_smoothing": smoothing or None}
    losses, peak, log_total = evaluate("slice_loss", operands, 0, False, row_type(logits))
    counts = None
    if reduction == "mean":
        labels = {"x": peak, "labels": values["labels"], "ignored": values["ignored"]}
        counts = evaluate("label_weights", labels, ())[0]
    return SplitLoss(reduced(losses, counts, reduction), peak, log_total)


@operator(lambda labels, place, _: place.new_empty(labels.shape))
def label_columns(labels: Tensor, place: Tensor, ignore_index: int) -> Tensor:
    """Each label as a column of this rank's slice, which it may lie outside."""
    if labels.is_cpu:
        known = arguments.integers("labels", labels)[1]
        arguments.within_classes("labels", known, int(place[1]), ignore_index)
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
