"""One launch of a call: describe it, make its outputs, and hand the job to its device."""

import array as packing
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import arrays, cpu
from .._shortcuts import shortened
from ..arrays import HOST, NUMPY, Layout, kind_of, numpy_dtype
from ..compile_thread import imported
from ..gpu.runtime import launch as gpu_launch
from ..graph.nodes import Graph, without_columns
from ..job import BITS, INPUT, ITEMSIZE, OUTPUT, Job, Scalars
from ..launcher import Array, Launcher, example, in_turn, launcher_of, on_host
from ..layout import Shape, dense_strides
from .arguments import Input, as_row, beside, is_plain_number, take
from .describe import Request, describe, public
from .dispatch import forget_plans, launched
from .overlap import Extent, require_apart

DEFAULTS = Scalars()
MOST_OPERATIONS = 512  # that have plans. With one more, all plans are forgotten

_planned: set[int] = set()  # the id of each


def launching(body: Callable[..., list[arrays.Array]]) -> Callable[..., list[arrays.Array]]:
    """Make `run(request, inputs, scalars, out, numbers)` from a body that adds to a launcher.

    With stand-ins among the operands, its launches join the launcher that is being written. With
    none, they are a whole call, and get a launcher of their own.
    """

    @launched("request", "names")
    def alone(
        request: Request, names: tuple[str, ...], given: Any, outs: Any, scalars: Any, numbers: Any
    ) -> list[arrays.Array]:
        first = take(names[0], given[0])
        inputs = {
            name: as_row(each, first) if is_plain_number(each) else take(name, each)
            for name, each in zip(names, given, strict=True)
        }
        return run(request, inputs, Scalars(*scalars), outs, numbers)

    def run(
        request: Request,
        inputs: dict[str, Input],
        scalars: Scalars = DEFAULTS,
        out: Any = None,
        numbers: Sequence[float] = (),
    ) -> list[arrays.Array]:
        outs = () if out is None else out if type(out) is tuple else (out,)
        given = tuple([each.array for each in inputs.values()])
        operands = given, outs, tuple(scalars), tuple(numbers)
        if launcher := launcher_of(operands):
            return body(launcher, request, inputs, scalars, outs, numbers)
        return alone(request, tuple(inputs), *operands)

    return run


@launching
def run(
    launcher: Launcher,
    request: Request,
    inputs: dict[str, Input],
    scalars: Scalars,
    outs: Sequence[Any],
    numbers: Sequence[float],
) -> list[arrays.Array]:
    """The operation's outputs. `outs` are the first few, with None for any to make.

    `numbers` are the values of `request.numbers`.
    """
    if number_rows := tuple([name for name in inputs if is_plain_number(inputs[name].array)]):
        request = request._replace(number_rows=number_rows)
    targets = [None if each is None else _target(each) for each in outs]
    job, made, starts, extents, shape = shortened(
        (_describe, request.operation),
        _describe,
        request,
        tuple([(name, each.layout) for name, each in inputs.items()]),
        tuple([target and target.layout for target in targets]),
    )
    first = next(iter(inputs.values()))
    own = [launcher.array(target.array) for target in targets if target]
    like, remaining = launcher.array(first.array), iter(own)
    written = [_new(like, new) if new else next(remaining) for new in made]

    if job:
        _count(request.operation)
        inputs = inputs | {n: number_row(inputs[n].array, job.compute, first) for n in number_rows}
        read = [launcher.array(each.array) for each in inputs.values()]
        if own:
            require_apart(launcher, extents, read + own)
        others = [*starts, *map(_encoded, job.operands[len(job.operands) - job.numbers :], numbers)]
        _device(first.layout).add_launch(launcher, job, read + written, others, scalars)
    else:
        _run_empty(request, inputs, scalars, written, numbers, shape)
    for place, (each, target) in enumerate(zip(outs, targets, strict=True)):
        if target:
            _hand_back(each, target)
            written[place] = each
    return written


def _describe(
    request: Request, named: tuple[tuple[str, Layout], ...], outs: tuple[Layout | None, ...]
) -> tuple[Job | None, tuple[Layout | None, ...], Shape, tuple[Extent, ...], Shape]:
    """The job; the layout of each output to make; the starts of its positions; the bytes that the
    inputs and the caller's outputs span, if there are such outputs; and the shape of the work."""
    layouts = dict(named)
    job, outputs, starts, shape = describe(request, layouts, outs)
    own = [name for name, out in zip(outputs, outs, strict=False) if out]
    made = tuple(None if name in own else new for name, new in outputs.items())
    layouts |= {name: outputs[name] for name in own}
    elements = {operand.name for operand in job.having(INPUT, OUTPUT)} if job else set()
    extents = tuple(
        Extent.of(public(name, request), layout, name in own, name in elements)
        for name, layout in layouts.items()
        if own
    )
    return job, made, starts, extents, shape


def _device(like: Layout) -> Any:
    """The CPU's module imports Numba, which is too slow to come with the package."""
    return imported(f"{cpu.__name__}.runtime.launch") if like.device == HOST else gpu_launch


def _count(operation: object) -> None:
    """A plan keeps its operation's graph, source and kernels alive, so their number has a bound."""
    if id(operation) not in _planned and len(_planned) >= MOST_OPERATIONS:
        _planned.clear()
        forget_plans()
    _planned.add(id(operation))


def empty(like: Any, shape: Shape, dtype: str, strides: Shape | None = None) -> Any:
    """A new array of the same kind and on the same device, by default in C order."""
    layout = take("like", like).layout
    new = layout._replace(dtype=dtype, shape=shape, strides=strides or dense_strides(shape))
    return _new(like, new) if type(like) is Array else _allocator(new, layout)(like)


def _new(like: Array, new: Layout) -> Array:
    launcher = like.launcher
    allocate = launcher.later("allocate", _allocator, new, like.whole)
    return launcher.new_array("out", f"{allocate}({like.name})", like, new)


def _allocator(new: Layout, like: Layout) -> Callable[[arrays.Array], arrays.Array]:
    make = like.kind.allocator(new, like)
    if like.kind is not NUMPY:
        return make
    return cpu.recycled(make, math.prod(new.shape) * ITEMSIZE[new.dtype])


def number_row(number: Any, dtype: str, first: Input) -> Input:
    return beside(first, take("a number", on_host(_rounded, number, dtype)))


def _rounded(number: float, dtype: str) -> np.ndarray:
    """Too large a number becomes infinite, with no warning."""
    return np.frombuffer(
        packing.array("f" if dtype == "float32" else "d", [number]), dtype
    ).reshape(())


def _bits(code: str, number: float) -> int:
    return int.from_bytes(packing.array(code, (number,)), sys.byteorder, signed=True)


def _encoded(operand: Any, number: Any) -> Any:
    """A number as the integer that stands where an address would. An index is one already."""
    if operand.dtype not in BITS.values():
        return number
    return on_host(_bits, "f" if operand.dtype == BITS["float32"] else "d", number)


def _target(out: Any) -> Input:
    """Where kernels write: `out`, or a copy of it when it is byte-swapped or unaligned."""
    if type(out) is Array and out.late:
        return Input(out, out.layout)
    array = example(out)
    kind = NUMPY if isinstance(array, np.ndarray) else kind_of(array)
    if kind is None:
        raise TypeError(f"out is a {type(array).__name__}, but must be an array")
    if not kind.writable(array):
        raise ValueError("out is read-only, but must be writable")
    return take("out", out)


def _hand_back(out: Any, target: Input) -> None:
    if target.array is not out:
        in_turn(_copy_back, out, target.array)
    if target.layout.kind.written and not (type(out) is Array and out.late):
        in_turn(target.layout.kind.written, out)


def _copy_back(out: arrays.Array, copy: arrays.Array) -> None:
    out[...] = copy


def _zeros(shape: Shape, dtype: str, _: arrays.Array) -> np.ndarray:
    """The last argument makes each call allocate them, so that no launcher holds them."""
    return np.zeros(shape, numpy_dtype(dtype))


def _run_empty(
    request: Request,
    inputs: dict[str, Input],
    scalars: Scalars,
    results: list[Array],
    numbers: Sequence[float],
    shape: Shape,
) -> None:
    """A row of nothing still has results: those of a row of one element that is masked."""
    outs = tuple(each if math.prod(each.shape) else None for each in results)
    if all(out is None for out in outs):
        return
    first = next(iter(inputs.values()))
    like = results[0].launcher.array(first.array)
    if "offsets" in inputs:
        sequences = inputs["offsets"].shape[0] - 1
        shape, request = (sequences, 0, *shape[1:]), request._replace(axis=1, keepdims=False)
    shape = tuple(max(size, 1) for size in shape)

    def zeros(shape: Shape, dtype: str) -> Input:
        return beside(first, take("x", on_host(_zeros, shape, dtype, like.origin or like)))

    options = ("bias", "lengths", "offsets", "mask")
    standing = {name: given for name, given in inputs.items() if name not in options}
    standing |= {n: zeros(shape, inputs[n].dtype) for n in request.operation.inputs if n in inputs}
    if request.varies is None:  # dropout's mask may have elements where its input has none
        standing["mask"] = zeros((), "bool")
    likes = tuple(
        (dtype, own if out is not None else None)
        for (dtype, own), out in zip(request.like, outs, strict=False)
    )
    if isinstance(request.operation, Graph):
        request = request._replace(operation=without_columns(request.operation))
    run(request._replace(like=likes, number_rows=()), standing, scalars, outs, numbers)
