"""`torch.vmap`. A batch is one more axis of rows, so it takes one call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._call import Call, Shapes
from ._operator import LIBRARY
from ._program import program_of

Batched = tuple[Any, int]  # results, and where their batch is
_SLOTS = 32  # as many tensors as a kernel takes


def batched(
    evaluate: Callable[[Call, Sequence[Tensor]], Sequence[Tensor]],
    size: int,
    places: Sequence[int | None],
    call: Call,
    tensors: Sequence[Tensor],
) -> Batched:
    """`places` says where each tensor has its batch, if it has one."""
    if dict(zip(call.names, places, strict=True)).get("offsets") is not None:
        return one_by_one(lambda *each: evaluate(call, each), size, places, tensors)
    graph, _, likes, *_ = program_of(call.program)
    given = {
        name: tensor[None] if place is None else tensor.movedim(place, 0)
        for name, tensor, place in zip(call.names, tensors, places, strict=True)
    }
    own: Any = {name: tensor.shape[1:] for name, tensor in given.items()}
    shapes, at = Shapes(graph, own, call.dim), int("offsets" in given)  # sequences lie along 0

    def lifted(name: str, tensor: Tensor) -> Tensor:
        if name == "offsets":
            return tensor[0]
        shape = shapes.aligned(own[name]) if name in graph.values else shapes.padded(own[name])
        tensor = tensor.reshape(len(tensor), *shape[name == "lengths" and bool(shapes.axes) :])
        if name in (graph.inputs[0], *likes):  # each sample has a gradient of its own
            tensor = tensor.expand(size, *tensor.shape[1:])
        return tensor.movedim(0, at)

    dim = 0 if at else tuple(axis + 1 for axis in shapes.axes)
    results = evaluate(call._replace(dim=dim), [lifted(*each) for each in given.items()])
    if not likes:
        return tuple(results), at
    pairs = zip(results, likes, strict=True)
    return tuple(result.movedim(at, 0).reshape(size, *own[name]) for result, name in pairs), 0


def one_by_one(
    function: Callable[..., Any], size: int, places: Sequence[Any], given: Sequence[Any]
) -> Batched:
    pairs = list(zip(given, places, strict=True))
    samples = [
        function(*(each if place is None else each.select(place, k) for each, place in pairs))
        for k in range(size)
    ]
    if isinstance(samples[0], Tensor):
        return torch.stack(samples), 0
    return tuple(map(torch.stack, zip(*samples, strict=True))), 0


def serve_batched_gradients(name: str) -> None:
    """Let a formula's operator run under `is_grads_batched=True` and `vectorize=True`.

    They use an older vmap, which loops over an operator only if it has no lists of tensors.
    """
    operator = getattr(torch.ops.numbasoftmax, name)
    options = (
        "float[] reals, int[] integers, int[]? dim, bool keepdim, ScalarType? dtype, str causal"
    )
    slots = ", ".join(f"Tensor? tensor{k}=None" for k in range(_SLOTS))

    def one_result(place: int, program: str, names: str, *rest: Any) -> Tensor:
        return operator(program, names, [x for x in rest[6:] if x is not None], *rest[:6])[place]

    def results(program: str, names: str, tensors: Sequence[Tensor], *rest: Any) -> list[Tensor]:
        graph, _, likes, *_ = program_of(program)
        looped = getattr(torch.ops.numbasoftmax, f"{name}_result")
        return [
            looped(k, program, names, *rest, *tensors) for k in range(len(likes or graph.results))
        ]

    LIBRARY.define(
        f"{name}_result(int place, str program, str names, {options}, {slots}) -> Tensor"
    )
    LIBRARY.impl(f"{name}_result", one_result, "CompositeImplicitAutograd")
    LIBRARY.impl(name, results, "Batched")
