"""A `DTensor` among the operands. Each rank runs the program on the rows that it holds.

A loss or log-probability of rows that are split by classes takes the sharded path. Any other
placement is first made whole. A plain tensor beside a `DTensor` is the same on every rank.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..layout import dense_strides, resolve_axes
from ._autograd import ROUTES, evaluate
from ._logits import is_distributed
from ._products import Product, gathered, in_chunks, rows_of
from ._programs import Operands
from ._sharding import split_call

# The programs that have a sharded path, each with what that gives; and the operands that it takes.
_SPLIT = {
    "loss": "loss",
    "log_probs": "log_probs",
    "log_probs_and_entropy": "log_probs and entropy",
}
_SPLIT_OPTIONS = "weight", "temperature", "ignore_index", "label_smoothing", "softcap", "z_loss"

Cuts = list[int | None]  # for each axis of the mesh, the axis of a tensor that it cuts, if any


def _evaluate(
    program: str, given: Operands, dim: Any, keepdim: bool, dtype: Any, causal: Any
) -> Sequence[Tensor]:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh = next(x for x in given.values() if is_distributed(x)).device_mesh
    program = program.removeprefix("head ").replace("head_loss", "loss").removesuffix(" early")
    given, (name, _, reduction) = gathered(given), program.partition(" ")
    is_soft = name == "loss" and given["labels"].is_floating_point()
    inputs = (*rows_of(program)[0], "bias", "mask", *["labels"] * is_soft)
    rows = {n: given[n] for n in inputs if hasattr(given.get(n), "shape")}
    first = max(rows.values(), key=lambda x: (len(x.shape), -_cuts_of(x, mesh.ndim).count(None)))
    ndim = len(first.shape)
    axes = resolve_axes(dim, ndim)
    kept = [axis for axis in range(ndim) if axis not in axes]

    # An axis stays cut if the result does not depend on places along it.
    free = [a for a in kept if all(_fits(x.shape, first.shape, a) for x in rows.values())]
    shares_z_loss = reduction == "mean" and given.get("z_loss") and "weight" in given
    if "seed" in given or "offsets" in given or shares_z_loss:
        free = []
    cuts = _cuts_of(first, mesh.ndim)
    is_plain = set(given) <= {"logits", "labels", "ids", "overwrite", *_SPLIT_OPTIONS}
    can_split = name in _SPLIT and is_plain and not is_soft and not getattr(first, "steps", ())
    split = cuts.index(axes[0]) if can_split and len(axes) == 1 and axes[0] in cuts else None
    cuts = [a if a in free and not (causal and a == ndim - 2) else None for a in cuts]

    def placements(own: Cuts, otherwise: Any) -> list[Any]:
        return [
            Shard(axis) if axis is not None else Replicate() if cut is None else otherwise
            for axis, cut in zip(own, cuts, strict=True)
        ]

    def local(x: Any, axes_of_x: Sequence[int | None], classes: int | None = None) -> Any:
        """This rank's part. Ranks that share an operand each have a part of its gradient."""
        if not isinstance(x, Tensor):
            return x
        if not is_distributed(x):
            x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
        places = {
            a: k for k, a in enumerate(axes_of_x) if a in free and x.shape[k] == first.shape[a]
        }
        own = [classes if k == split else places.get(cut) for k, cut in enumerate(cuts)]
        x = x.redistribute(mesh, placements(own, Replicate()))
        return x.to_local(grad_placements=placements(own, Partial()))

    mine = {}
    for key, x in given.items():
        own = tuple(getattr(x, "shape", ()))
        is_per_row = key not in rows and (
            key == "lengths" or own == tuple(first.shape[a] for a in kept)
        )
        ends: Any = kept if is_per_row else [None] * len(own) if key == "weight" else range(ndim)
        along = [*[None] * len(own), *ends][len(ends) :]
        if isinstance(x, Product):
            hidden = local(x.hidden, [*along[:-1], None])
            mine[key] = Product(hidden, local(x.weight, [], 0), local(x.bias, [], 0), x.steps)
        elif key == "seed" and isinstance(x, Tensor) and not is_distributed(x):
            # Each rank may have drawn its own, and the first one's counts.
            mine[key] = DTensor.from_local(x.clone(), mesh, run_check=True).to_local()
        else:
            mine[key] = local(x, along, axes[0] if key == "logits" else None)

    is_partial = name == "loss" and reduction != "none" and any(cut is not None for cut in cuts)
    program = "loss sum" if is_partial else program
    if split is not None:
        results = _split(program, mine, axes[0], mesh.get_group(split))
    elif any(isinstance(x, Product) for x in mine.values()):
        results = in_chunks(program, mine, keepdim, dtype)
    else:
        results = evaluate(program, mine, dim, keepdim, dtype, causal)

    if is_partial:
        total = DTensor.from_local(results[0], mesh, placements([None] * mesh.ndim, Partial()))
        total = total.redistribute(mesh, [Replicate()] * mesh.ndim)
        if reduction == "sum":
            return [total]
        whole = {
            n: x.full_tensor() if is_distributed(x) else x
            for n, x in given.items()
            if n in ("labels", "weight") and not is_soft
        }
        count = _total_weight(whole, given["ignore_index"], first.shape, kept).to(results[0])
        return [total / DTensor.from_local(count, mesh, [Replicate()] * mesh.ndim)]
    made = []
    for result in results:
        own_axes = kept if result.ndim < ndim else list(range(ndim))
        shape = tuple(
            first.shape[a] if a in cuts else n for a, n in zip(own_axes, result.shape, strict=False)
        )
        own = [None if cut is None else own_axes.index(cut) for cut in cuts]
        layout = {"shape": torch.Size(shape), "stride": dense_strides(shape)}
        made.append(DTensor.from_local(result.contiguous(), mesh, placements(own, None), **layout))
    return made


def _fits(shape: Sequence[int], whole: Sequence[int], axis: int) -> bool:
    """Whether a row broadcasts to `whole` along this axis, and not `whole` to the row."""
    own = axis - len(whole)
    return len(shape) <= len(whole) and (len(shape) < -own or shape[own] in (1, whole[axis]))


def _cuts_of(x: Any, count: int) -> Cuts:
    from torch.distributed.tensor import Shard

    if not isinstance(x, Product):
        placements = x.placements if is_distributed(x) else [None] * count
        return [each.dim % x.ndim if type(each) is Shard else None for each in placements]
    last = x.hidden.ndim - 1
    pairs = zip(_cuts_of(x.hidden, count), _cuts_of(x.weight, count), strict=True)
    return [
        tokens if tokens not in (None, last) else last if classes == 0 else None
        for tokens, classes in pairs
    ]


def _split(program: str, mine: Operands, axis: int, group: Any) -> Sequence[Tensor]:
    x, (name, _, reduction) = mine["logits"], program.partition(" ")
    options = {key: mine[key] for key in _SPLIT_OPTIONS if key in mine}
    # Only a gradient that the ranks must add up is worth waiting for the GPU.
    is_whole = isinstance(x, Product) or isinstance(mine.get("temperature"), Tensor)
    layer = x.layer if isinstance(x, Product) else x.movedim(axis, -1)
    labels, reduction = mine.get("labels", mine.get("ids")), reduction or "none"
    return split_call(
        _SPLIT[name], layer, labels, group, reduction=reduction, is_whole=is_whole, **options
    )


def _total_weight(
    whole: Operands, ignored: int, shape: Sequence[int], kept: Sequence[int]
) -> Tensor:
    """What a mean of the loss divides by. Soft labels are not among the operands."""
    if "labels" not in whole:
        return torch.tensor([shape[axis] for axis in kept]).prod()
    labels, weight = whole["labels"], whole.get("weight")
    counted = labels != ignored
    if weight is None:
        return counted.sum()
    return (weight.to(labels.device)[labels.long() * counted] * counted).sum()


ROUTES.append((is_distributed, _evaluate))
