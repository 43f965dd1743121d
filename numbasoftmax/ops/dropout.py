"""Dropout, alone and fused into softmax."""

from math import prod
from typing import Any

from ..arrays import HOST, Array, kind_of
from ..formulas import dropout as formulas
from ..job import ONE, Scalars
from ..launcher import example
from . import arguments
from .arguments import Axis, Input, floats
from .dispatch import launched
from .formula import built_in

MODES = ("upscale_in_train", "downscale_in_infer")


@launched("axis")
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
    taken, varies = floats("x", x), arguments.hashable_axis(axis)
    options = random_options(taken, p, seed, offset, training, mode, draws=bool(training))
    options |= {"draws": training, "with_mask": return_mask, "varies": varies, "out": out}
    results = built_in(formulas.dropout).apply(taken.array, axis=None, **options)
    return tuple(results) if return_mask else results[0]


@launched("axis")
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
    taken, varies = floats("dy", dy), arguments.hashable_axis(axis)
    draws, mask = bool(training) and mask is None, mask if training else None
    options = random_options(taken, p, seed, offset, training, mode, draws)
    options |= {"draws": draws, "mask": mask, "varies": varies, "out": out}
    return built_in(formulas.dropout).apply(taken.array, axis=None, **options)[0]


@launched()
def softmax_dropout(
    x: Array,
    p: float,
    *,
    seed: int | Array | None = None,
    offset: int = 0,
    temperature: float | Array = ONE,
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
    taken = floats("x", x)
    options = random_options(taken, p, seed, offset) | {"temperature": temperature, "out": out}
    options |= {"mask": mask, "lengths": lengths, "causal": causal}
    return built_in(formulas.softmax_dropout).apply(taken.array, bias, **options)[0]


@launched()
def softmax_dropout_backward(
    dy: Array,
    x: Array,
    p: float,
    *,
    seed: int | Array,
    offset: int = 0,
    temperature: float | Array = ONE,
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
    taken = floats("x", x)
    options = random_options(taken, p, seed, offset) | {"temperature": temperature, "out": out}
    options |= {"mask": mask, "lengths": lengths, "causal": causal}
    return built_in(formulas.softmax_dropout_backward).apply(taken.array, dy, bias, **options)[0]


def random_options(
    x: Input,
    p: Any,
    seed: Any,
    offset: Any,
    training: bool = True,
    mode: Any = MODES[0],
    draws: bool = True,
) -> dict[str, Any]:
    """The options of `Formula.apply` that say which elements are kept, and how they are scaled."""
    p, offset = arguments.fraction("p", p), arguments.whole("offset", offset, 0, 2**64)
    upscale = arguments.choice("mode", mode, MODES) == "upscale_in_train"
    if training:
        threshold, scale = round(p * 2**32), 0.0 if p == 1 else 1 / (1 - p) if upscale else 1.0
    else:
        threshold, scale = 0, 1.0 if upscale else 1 - p
    inputs = {}
    if seed is None:
        seed = arguments.fresh_seed(x) if draws else 0
    elif stored := _stored_seed(seed):
        inputs, seed = {"seed": stored} if draws else {}, 0
    scalars = Scalars(1.0, threshold, scale, arguments.whole("seed", seed, 0, 2**64), offset)
    return {"scalars": scalars, "random": draws, "more_inputs": inputs}


def _stored_seed(seed: Array) -> Input | None:
    """A seed that the kernel reads from memory, so that each replay of a graph can change it."""
    if not kind_of(example(seed)):
        return None
    _, layout = taken = arguments.take("seed", seed)
    if layout.device == HOST and not layout.shape:
        return None
    if layout.dtype != "int64" or prod(layout.shape) != 1:
        raise TypeError(
            f"seed is {layout.dtype} of shape {layout.shape}, but must be an integer or one int64"
        )
    return taken
