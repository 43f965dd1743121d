"""Dropout, alone and fused into softmax."""

from math import prod
from typing import Any

from ..arrays import HOST, Array, kind_of
from ..formulas import dropout as formulas
from ..job import Scalars
from . import arguments
from .arguments import Input, floats, layout_of
from .call import run
from .describe import Request
from .softmax import Axis, rows

MODES = ("upscale_in_train", "downscale_in_infer")


def dropout(
    x: Array,
    p: float = 0.5,
    *,
    seed: int | Array | None = None,
    offset: int = 0,
    training: bool = True,
    mode: str = "upscale_in_train",
    axis: Axis = None,
    return_mask: bool = False,
    out: Array | None = None,
) -> Array:
    """Zero each element with probability `p`. A seed gives the same mask on every device.

    The mask varies along `axis` and is shared along the other axes. `return_mask` gives
    `(y, mask)`, True where kept.

    >>> dropout([1.0, 1.0, 1.0, 1.0], 0.5, seed=0)
    array([0., 2., 2., 2.])
    """
    inputs = {"x": floats("x", x)}
    scalars = _numbers(inputs, p, seed, offset, training, mode, draws=bool(training))
    results = _drop(inputs, axis, scalars, out, bool(training), bool(return_mask))
    return tuple(results) if return_mask else results[0]


def dropout_backward(
    dy: Array,
    p: float = 0.5,
    *,
    mask: Array | None = None,
    seed: int | Array | None = None,
    offset: int = 0,
    training: bool = True,
    mode: str = "upscale_in_train",
    axis: Axis = None,
    out: Array | None = None,
) -> Array:
    """The gradient of `dropout`, from its mask, or from its seed with no mask ever stored.

    >>> dropout_backward([1.0, 1.0], 0.75, mask=[True, False])
    array([4., 0.])
    """
    if training and (mask is None) == (seed is None):
        given = "neither" if mask is None else "both"
        raise ValueError(f"one of mask and seed must be given in training, but {given} were")
    inputs = {"x": floats("dy", dy)}
    draws = bool(training) and mask is None
    scalars = _numbers(inputs, p, seed, offset, training, mode, draws)
    if training and mask is not None:
        inputs["mask"] = arguments.booleans("mask", mask)
    return _drop(inputs, axis, scalars, out, draws)[0]


def _drop(
    inputs: dict[str, Input],
    axis: Any,
    scalars: Scalars,
    out: Any,
    draws: bool,
    with_mask: bool = False,
) -> list[Array]:
    graph = formulas.dropout.graph(*["draws"] * draws, *["with_mask"] * with_mask)
    varies = arguments.hashable_axis(axis)
    return run(Request(graph, None, random=draws, varies=varies), inputs, scalars, out)


def softmax_dropout(
    x: Array,
    p: float,
    *,
    seed: int | Array | None = None,
    offset: int = 0,
    temperature: float | Array = 1.0,
    mask: Array | None = None,
    bias: Array | None = None,
    lengths: Array | None = None,
    causal: bool | str = False,
    out: Array | None = None,
) -> Array:
    """`dropout(softmax(x), p)` over the last axis, in one pass.

    >>> softmax_dropout([1.0, 1.0, 1.0, 1.0], 0.5, seed=0)
    array([0. , 0.5, 0.5, 0.5])
    """
    inputs = {"x": floats("x", x)}
    scalars = _numbers(inputs, p, seed, offset)
    options = {"mask": mask, "bias": bias, "lengths": lengths, "causal": causal, "out": out}
    return rows(formulas.softmax_dropout, inputs, -1, temperature, {}, dropout=scalars, **options)


def softmax_dropout_backward(
    dy: Array,
    x: Array,
    p: float,
    *,
    seed: int | Array,
    offset: int = 0,
    temperature: float | Array = 1.0,
    mask: Array | None = None,
    bias: Array | None = None,
    lengths: Array | None = None,
    causal: bool | str = False,
    out: Array | None = None,
) -> Array:
    """The gradient of `x` in `softmax_dropout`. It needs neither the result nor the mask.

    >>> softmax_dropout_backward([1.0, 1.0], [0.0, 0.0], 0.5, seed=0)
    array([-0.5,  0.5])
    """
    if seed is None:
        raise ValueError("seed is None, but must be the seed of the forward pass")
    inputs = {"x": floats("x", x), "dy": floats("dy", dy)}
    scalars = _numbers(inputs, p, seed, offset)
    options = {"mask": mask, "bias": bias, "lengths": lengths, "causal": causal, "out": out}
    backward = formulas.softmax_dropout_backward
    return rows(backward, inputs, -1, temperature, {}, dropout=scalars, **options)


def _numbers(
    inputs: dict[str, Input],
    p: Any,
    seed: Any,
    offset: Any,
    training: bool = True,
    mode: Any = MODES[0],
    draws: bool = True,
) -> Scalars:
    p, offset = arguments.fraction("p", p), arguments.whole("offset", offset, 0, 2**64)
    upscale = arguments.choice("mode", mode, MODES) == "upscale_in_train"
    if training:
        threshold, scale = round(p * 2**32), 0.0 if p == 1 else 1 / (1 - p) if upscale else 1.0
    else:
        threshold, scale = 0, 1.0 if upscale else 1 - p
    if seed is None:
        seed = arguments.fresh_seed(inputs["x"]) if draws else 0
    elif kind_of(seed) and (stored := _stored_seed(seed)):
        inputs |= {"seed": stored} if draws else {}
        seed = 0
    return Scalars(1.0, threshold, scale, arguments.whole("seed", seed, 0, 2**64), offset)


def _stored_seed(seed: Array) -> Input | None:
    """A seed that the kernel reads from memory, so that each replay of a graph can change it."""
    taken = arguments.take("seed", seed)
    layout = layout_of(taken[1])
    if layout.device == HOST and not layout.shape:
        return None
    if layout.dtype != "int64" or prod(layout.shape) != 1:
        raise TypeError(
            f"seed is {layout.dtype} of shape {layout.shape}, but must be an integer or one int64"
        )
    return taken
