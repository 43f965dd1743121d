"""A `DTensor` among the operands. Each rank runs the program on the rows that it holds.

A loss or log-probability of rows that are split by classes takes the sharded path. Any other
placement is first made whole. A plain tensor beside a `DTensor` is the same on every rank.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..layout import dense_strides, resolve_axes
from ._autograd import ROUTES, evaluate
from ._head_programs import in_chunks
from ._operators import is_distributed
from ._products import Product, gathered
from ._programs import Operands, rows_of
from ._sharding import split_call

# The programs that have a sharded path, each with what that gives; and the options that it takes.
_SPLIT = {
    "loss": "loss",
    "log_probs": "log_probs",
    "log_probs_and_entropy": "log_probs and entropy",
}
_SPLIT_OPTIONS = "weight", "temperature", "ignore_index", "label_smoothing", "softcap", "z_loss"

Cuts = list[int | None]  # for each axis of the mesh, the axis of a tensor that it cuts, if any


def _evaluate(
    program: str, parts: Operands, dim: Any, keepdim: bool, dtype: Any, causal: Any
) -> Sequence[Tensor]:
    program = program.removeprefix("head ").removeprefix("head_").removesuffix(" early")
    work = _Work(program, parts, dim, causal)
    mine = {name: work.own_part(name, x) for name, x in work.given.items()}
    adds_up = program in ("loss sum", "loss mean") and any(cut is not None for cut in work.cuts)
    own_program = "loss sum" if adds_up else program
    if work.split is not None:
        results = _split(own_program, mine, work.axes[0], work.mesh.get_group(work.split))
    elif any(isinstance(x, Product) for x in mine.values()):
        results = in_chunks(own_program, mine, keepdim, dtype)
    else:
        results = evaluate(own_program, mine, dim, keepdim, dtype, causal)
    if not adds_up:
        return [work.joined(each) for each in results]
    total = work.summed(results[0])
    return [work.joined(total if program == "loss sum" else total / work.total_weight(total))]


class _Work:
    """How a call is divided among the ranks, which follows the placements of its largest row."""

    def __init__(self, program: str, parts: Operands, dim: Any, causal: Any) -> None:
        self.mesh = next(x for x in parts.values() if is_distributed(x)).device_mesh
        self.given = given = gathered(parts)
        self.is_soft = program.startswith("loss ") and given["labels"].is_floating_point()
        names = (*rows_of(program)[0], "bias", "mask", *(["labels"] if self.is_soft else []))
        self.rows = {name: given[name] for name in names if hasattr(given.get(name), "shape")}
        rows = list(self.rows.values())
        sizes = [(len(x.shape), sum(cut is not None for cut in self._cuts(x))) for x in rows]
        first = rows[sizes.index(sorted(sizes)[-1])]
        self.shape, cuts = tuple(first.shape), self._cuts(first)
        self.axes = resolve_axes(dim, len(self.shape))
        self.kept = [axis for axis in range(len(self.shape)) if axis not in self.axes]

        # An axis stays cut unless the result depends on places along it, or on every label.
        is_whole = "seed" in given or "offsets" in given
        is_whole |= program == "loss mean" and "weight" in given and bool(given["z_loss"])
        free = [] if is_whole else [axis for axis in self.kept if self._has_full_size(axis)]
        self.cuts = [
            a if a in free and not (causal and a == len(self.shape) - 2) else None for a in cuts
        ]

        is_plain = all(
            n in ("logits", "labels", "ids", "overwrite", *_SPLIT_OPTIONS) for n in given
        )
        is_plain &= not (self.is_soft or (isinstance(first, Product) and first.steps))
        has_path = program.partition(" ")[0] in _SPLIT and is_plain and len(self.axes) == 1
        # The axis of the mesh over which the classes stay split.
        self.split = cuts.index(self.axes[0]) if has_path and self.axes[0] in cuts else None

    def _cuts(self, x: Any) -> Cuts:
        if isinstance(x, Product):
            last = len(x.shape) - 1
            pairs = zip(self._cuts(x.hidden), self._cuts(x.weight), strict=True)
            return [a if a not in (None, last) else last if b == 0 else None for a, b in pairs]
        placements = x.placements if is_distributed(x) else [None] * self.mesh.ndim
        return [p.dim % x.ndim if type(p) is dist.tensor.Shard else None for p in placements]

    def _has_full_size(self, axis: int) -> bool:
        """Whether the largest row is not itself broadcast along this axis."""
        back = len(self.shape) - axis
        sizes = [x.shape[-back] for x in self.rows.values() if len(x.shape) >= back]
        return all(size == 1 or size == self.shape[axis] for size in sizes)

    def _placements(self, own: Cuts, shared: Any = None) -> list[Any]:
        """`shared` is for where the work is cut, and this tensor is not."""
        same = dist.tensor.Replicate()
        return [
            dist.tensor.Shard(axis) if axis is not None else same if cut is None else shared or same
            for axis, cut in zip(own, self.cuts, strict=True)
        ]

    def own_part(self, name: str, x: Any) -> Any:
        """This rank's part of an operand."""
        if isinstance(x, Product):
            hidden = self._local(x.hidden, range(len(self.shape))[-len(x.shape) : -1])
            return Product(
                hidden, self._local(x.weight, (), 0), self._local(x.bias, (), 0), x.steps
            )
        if not isinstance(x, Tensor):
            return x
        if name == "seed" and not is_distributed(x):  # each rank may have drawn its own
            return dist.tensor.DTensor.from_local(x.clone(), self.mesh, run_check=True).to_local()
        one_a_row = name == "lengths" or tuple(x.shape) == tuple(self.shape[a] for a in self.kept)
        axes = self.kept if one_a_row and name not in self.rows else range(len(self.shape))
        along = () if name == "weight" else axes[len(axes) - x.ndim :]
        return self._local(x, along, self.axes[0] if name == "logits" else None)

    def _local(self, x: Any, along: Sequence[int], classes: int | None = None) -> Any:
        """The first axes of `x` lie `along` these of the work, and one may hold the `classes`.

        Ranks that share an operand each get a part of its gradient.
        """
        if x is None:
            return None
        x = x if is_distributed(x) else dist.tensor.DTensor.from_local(x, self.mesh)
        places: dict[Any, int] = {
            axis: k for k, axis in enumerate(along) if x.shape[k] == self.shape[axis]
        }
        own = [classes if k == self.split else places.get(cut) for k, cut in enumerate(self.cuts)]
        x = x.redistribute(self.mesh, self._placements(own))
        return x.to_local(grad_placements=self._placements(own, dist.tensor.Partial()))

    def joined(self, result: Tensor) -> Tensor:
        """The `DTensor` of which this rank's result is a part."""
        along = self.kept if result.ndim < len(self.shape) else list(range(result.ndim))
        pairs = zip(along, result.shape, strict=False)
        shape = torch.Size([self.shape[axis] if axis in self.cuts else n for axis, n in pairs])
        own = [along.index(cut) if cut is not None and result.ndim else None for cut in self.cuts]
        layout: Any = {"shape": shape, "stride": dense_strides(shape)}
        made = result.contiguous(), self.mesh, self._placements(own)
        return dist.tensor.DTensor.from_local(*made, **layout)

    def summed(self, number: Tensor) -> Tensor:
        """Over the ranks that hold other rows."""
        partial = self._placements([None] * self.mesh.ndim, dist.tensor.Partial())
        return dist.tensor.DTensor.from_local(number, self.mesh, partial).full_tensor()

    def total_weight(self, like: Tensor) -> Tensor | int:
        """What a mean of the loss divides by."""
        if self.is_soft:
            return prod(self.shape[axis] for axis in self.kept)
        found: Any = self.given["labels"], self.given.get("weight")
        labels, weight = [x.full_tensor() if is_distributed(x) else x for x in found]
        counted = labels.to(like.device) != self.given["ignore_index"]
        each = 1 if weight is None else weight.to(like)[labels.to(like.device).long() * counted]
        return (each * counted).sum()


def _split(program: str, mine: Operands, axis: int, group: Any) -> Sequence[Tensor]:
    x, (name, _, reduction) = mine["logits"], program.partition(" ")
    options = {key: mine[key] for key in _SPLIT_OPTIONS if key in mine}
    options["reduction"] = reduction or "none"
    # Only a gradient that the ranks must add up is worth waiting for the GPU.
    options["is_whole"] = isinstance(x, Product) or isinstance(mine.get("temperature"), Tensor)
    layer = x.layer if isinstance(x, Product) else x.movedim(axis, -1)
    return split_call(_SPLIT[name], layer, mine.get("labels", mine.get("ids")), group, **options)


ROUTES.append((is_distributed, _evaluate))
