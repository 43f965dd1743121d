"""One call of a program on plain tensors: the shapes of its results, and its kernels."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arrays import dtype_name
from ..graph.nodes import Graph
from ..layout import resolve_axes
from ..ops import backward, partial
from ..ops.apply import apply
from ..ops.arguments import Input, beside, floats, hashable_axis, integers
from ..ops.describe import common_type, first_causal_length
from ._operator import result_like, result_type
from ._options import BOOLEANS, Dim
from ._program import program_of
from ._replay import replayed

_OPTIONS = ("mask", "bias", "lengths", "offsets")


class Call(NamedTuple):
    """All but the tensors. Operands go by the names that they have in a kernel."""

    program: str
    names: tuple[str, ...]  # of the tensors
    numbers: dict[str, float]
    dim: Dim
    keepdim: bool
    dtype: torch.dtype | None
    causal: str


class Shapes:
    """The shape that a call works on, and those of what is one a row. Sizes may be symbolic."""

    def __init__(self, graph: Graph, shapes: dict[str, Sequence[int]], dim: Dim) -> None:
        self.whole = whole = tuple(torch.broadcast_shapes(*(shapes[n] for n in graph.inputs)))
        self.axes = axes = resolve_axes(hashable_axis(dim), len(whole))
        self.kept = tuple(1 if a in axes else n for a, n in enumerate(whole))
        self.dropped = tuple(n for a, n in enumerate(whole) if a not in axes)
        if "offsets" in shapes:
            self.kept = self.dropped = (shapes["offsets"][0] - 1, *whole[1:])

    def aligned(self, value: Sequence[int]) -> tuple[int, ...]:
        """A row value's shape, with every axis of the work."""
        return self.kept if tuple(value) == self.dropped else self.padded(value)

    def padded(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (1,) * (len(self.whole) - len(shape)) + tuple(shape)


def shapes_of(call: Call, tensors: Sequence[Tensor]) -> Shapes:
    shapes: Any = {name: tensor.shape for name, tensor in zip(call.names, tensors, strict=True)}
    return Shapes(program_of(call.program).graph, shapes, call.dim)


def empty_results(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    """A result is contiguous, and a gradient has the layout of its operand."""
    graph, _, likes, *_ = program_of(call.program)
    given = dict(zip(call.names, tensors, strict=True))
    first = given[graph.inputs[0]]
    if likes:
        return [result_like(given[name]).to(first.device) for name in likes]
    shapes = shapes_of(call, tensors)
    common = getattr(torch, common_type([dtype_name(result_type(given[n])) for n in graph.inputs]))
    row = shapes.whole, common
    number = (
        shapes.kept if call.keepdim else shapes.dropped,
        torch.promote_types(common, torch.float32),
    )
    kinds = (row if name in graph.rows else number for name in graph.results)
    return [first.new_empty(shape, dtype=call.dtype or dtype) for shape, dtype in kinds]


def run(call: Call, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    numbers = repr((call.numbers, call.dim))  # which tells 1 from 1.0, and 0.0 from -0.0
    key = call.program, call.names, numbers, call.keepdim, call.dtype, call.causal
    return replayed(_run, key, tensors, call, tensors)


def _run(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    graph, _, likes, *_ = program_of(call.program)
    given: dict[str, Any] = dict(zip(call.names, tensors, strict=True), **call.numbers)
    inputs = {name: floats(graph.public.get(name, name), given[name]) for name in graph.inputs}
    options = {name: given[name] for name in _OPTIONS if name in given}
    options["causal"] = BOOLEANS.get(call.causal, call.causal)
    if likes:
        if "lengths" in options or options["causal"]:
            options = _as_mask(options, shapes_of(call, tensors), inputs[graph.inputs[0]])
        kinds = tuple((dtype_name(given[name].dtype), tuple(given[name].shape)) for name in likes)
        found = backward.summed(graph, kinds, inputs, given, call.dim, **options)
        for place, name in enumerate(likes):
            if name in graph.values:
                found[place] = _summed(found[place], kinds[place], shapes_of(call, tensors))
        return found
    if graph.rows and not all(given[name].is_contiguous() for name in graph.inputs):
        options["out"] = tuple(empty_results(call, tensors))
    if call.dtype is not None:
        options |= {"dtype": call.dtype, "row_dtype": dtype_name(call.dtype)}
    return apply(graph, inputs, given, call.dim, keepdims=call.keepdim, broadcasts=True, **options)


def _as_mask(options: dict[str, Any], shapes: Shapes, x: Input) -> dict[str, Any]:
    """`lengths` and `causal` as part of the mask. The forward pass has checked them.

    Past the end of a row, kernels write only their first output, and only if they tally nothing.
    """
    options, (axis,), device = dict(options), shapes.axes or (0,), x[0].device
    limits = []
    if (lengths := options.pop("lengths", None)) is not None:
        lengths = torch.as_tensor(beside(x, integers("lengths", lengths)[0])[0]).long()
        limits.append(lengths.expand(shapes.dropped).reshape(shapes.kept))
    if causal := options.pop("causal"):
        first = first_causal_length(causal, shapes.whole, shapes.axes)
        limits.append(torch.arange(first, first + shapes.whole[-2], device=device)[:, None])
    width = shapes.whole[axis:][:1]
    columns = torch.arange(prod(width), device=device)
    kept = columns.view(width + (1,) * len(shapes.whole[axis + 1 :])) < reduce(
        torch.minimum, limits
    )
    return options | {"mask": kept & options["mask"] if "mask" in options else kept}


def _summed(gradient: Tensor, like: tuple[str, tuple[int, ...]], shapes: Shapes) -> Tensor:
    """From a gradient for each row to that of a row value, which rows may share."""
    shared = tuple(a for a, n in enumerate(shapes.aligned(like[1])) if n != shapes.kept[a])
    if shared:
        return partial.total(gradient, shared, like=(like,))
    return gradient.view(like[1]).to(getattr(torch, like[0]))
