"""From the layouts of a call's arrays to its job. Whatever depends on shapes is checked here."""

from math import prod
from typing import NamedTuple

from .. import layout as geometry
from ..arrays import HOST, Layout
from ..job import POSITION, Job, Operand
from ..layout import Shape

PER_ELEMENT = ("x", "dy", "out", "mask", "bias", "kept")


class Request(NamedTuple):
    """A call, less its arrays and numbers."""

    operation: str
    axis: int | Shape | None = -1  # for dropout, the axes along which the mask varies
    outputs: tuple[str, ...] = ("out",)
    scaled: bool = False
    causal: bool | str = False
    dtype: str | None = None  # of `out`; by default that of the first input
    accumulate: bool = False
    random: bool = False
    smoothed: bool = False
    keepdims: bool = False
    row_dtype: str | None = None  # the same, for the outputs that are one a row


class Description(NamedTuple):
    job: Job | None  # None when there are no elements
    outputs: dict[str, Layout]
    starts: tuple[int, ...]  # of the positions, which follow the inputs and outputs in the job


def describe(request: Request, inputs: dict[str, Layout], out: Layout | None) -> Description:
    """The first input sets the shape, the device and the kind of the outputs."""
    x = next(iter(inputs.values()))
    _check_devices(request, inputs | ({"out": out} if out else {}))
    axes = geometry.resolve_axes(request.axis, len(x.shape))
    varying = tuple(n if a in axes else 1 for a, n in enumerate(x.shape))
    outputs = {name: _output(name, request, x, axes, varying, out) for name in request.outputs}
    arrays = inputs | outputs
    strides = {name: _spread(name, array, request, x.shape, axes) for name, array in arrays.items()}

    starts = []
    if request.causal:
        starts.append(_first_causal_length(request.causal, x.shape, axes))
        strides["causal"] = (0,) * (len(x.shape) - 2) + (1, 0)
    if request.random:
        shape = varying if request.operation == "dropout" else x.shape
        starts.append(0)
        strides["index"] = geometry.broadcast(shape, geometry.dense_strides(shape), x.shape) or ()
    if not prod(x.shape):
        return Description(None, outputs, ())

    order, steps = geometry.slowest_first(x.shape, x.strides), list(strides.values())
    if request.operation == "dropout":
        loops = geometry.merge(x.shape, order, steps)
        batch, row = loops[:-1], loops[-1:]
    else:
        batch = geometry.merge(x.shape, [a for a in order if a not in axes], steps)
        row = geometry.merge(x.shape, [a for a in order if a in axes], steps)
    single = [(1,) + (0,) * len(steps)]
    sizes, *batch_strides = zip(*batch or single, strict=True)
    width, *row_strides = zip(*row or single, strict=True)
    operands = tuple(
        Operand(
            name,
            arrays[name].dtype if name in arrays else POSITION,
            across,
            inputs[name].strides if name == "offsets" else along,
        )
        for name, across, along in zip(strides, batch_strides, row_strides, strict=True)
    )
    job = Job(
        request.operation,
        sizes,
        width,
        operands,
        scaled=request.scaled,
        smoothed=request.smoothed,
        accumulate=request.accumulate,
        fresh=out is None and "out" in outputs,
        sequences=inputs["offsets"].shape[0] - 1 if "offsets" in inputs else 0,
    )
    return Description(job, outputs, tuple(starts))


def _public(name: str, request: Request) -> str:
    """What the caller calls an operand."""
    if name == "x" and request.operation == "cross_entropy":
        return "logits"
    if name == "x" and request.operation.endswith("softmax_backward"):
        return "y"
    return name


def _check_devices(request: Request, arrays: dict[str, Layout]) -> None:
    (first, x), *others = ((_public(name, request), array) for name, array in arrays.items())
    if not x.device.startswith((HOST, "cuda", "simulator", "phantom")):
        raise TypeError(f"{first} is on {x.device}, but must be on the CPU or a CUDA GPU")
    for name, array in others:
        if array.device != x.device:
            raise ValueError(f"{name} is on {array.device}, but must be on {x.device} with {first}")


def _output(
    name: str, request: Request, x: Layout, axes: Shape, varying: Shape, out: Layout | None
) -> Layout:
    dtype, order = request.dtype or x.dtype, geometry.slowest_first(x.shape, x.strides)
    if name == "out" and out:
        if out.shape != x.shape:
            raise ValueError(f"out has shape {out.shape}, but must have shape {x.shape}")
        if out.dtype != dtype:
            raise ArgumentTypeError(f"out is {out.dtype}, but must be {dtype}")
        if geometry.overlaps_itself(out.shape, out.strides):
            raise ValueError(f"out has strides {out.strides}, but must not overlap itself")
        return out
    if name == "out":
        return x._replace(dtype=dtype, strides=geometry.dense_strides(x.shape, order))
    if name == "kept":
        return x._replace(
            dtype="bool", shape=varying, strides=geometry.dense_strides(varying, order)
        )
    shape = tuple(
        1 if a in axes else n for a, n in enumerate(x.shape) if request.keepdims or a not in axes
    )
    dtype = request.row_dtype or x.dtype
    return x._replace(dtype=dtype, shape=shape, strides=geometry.dense_strides(shape))


class ArgumentTypeError(TypeError, ValueError):
    """A wrong type for `out`: NumPy raises the one for this, and SciPy the other."""


def _spread(name: str, array: Layout, request: Request, shape: Shape, axes: Shape) -> Shape:
    """An operand's stride along each axis of the work."""
    if name in ("offsets", "seed"):
        return (0,) * len(shape)
    if name == "lengths" and len(axes) > 1:
        raise ValueError(f"axis is {axes}, but must be a single axis beside lengths")
    if name in PER_ELEMENT or (name, request.operation) == ("labels", "label_weight"):
        target = shape
    elif name == "temperature" or request.keepdims:
        target = tuple(1 if a in axes else n for a, n in enumerate(shape))
    else:
        target = tuple(n for a, n in enumerate(shape) if a not in axes)
    if name in ("dy", "labels") and array.shape != target:
        raise ValueError(f"{name} has shape {array.shape}, but must have shape {target}")
    strides = geometry.broadcast(array.shape, array.strides, target)
    if strides is None:
        raise ValueError(f"{name} has shape {array.shape}, but must broadcast to {target}")
    if len(target) == len(shape):
        return strides
    remaining = iter(strides)
    return tuple(0 if a in axes else next(remaining) for a in range(len(shape)))


def _first_causal_length(causal: bool | str, shape: Shape, axes: Shape) -> int:
    """How many entries the first query keeps. Each later one keeps one more."""
    if len(shape) < 2 or axes != (len(shape) - 1,):
        raise ValueError(
            f"causal needs scores of two axes or more, normalised along the last, "
            f"but the shape is {shape} and axis is {axes}"
        )
    queries, keys = shape[-2:]
    if causal is True and queries != keys:
        raise ValueError(
            f"causal is True, but the scores are {queries} x {keys}: for scores that are not "
            'square it must be "top_left" or "bottom_right"'
        )
    return 1 + (keys - queries if causal == "bottom_right" else 0)
