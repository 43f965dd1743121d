"""Run a request: look up its plan, make the outputs, and hand the addresses to the device.

`run` is on the path of every call, so all that can be is worked out once, in `prepare`.
"""

import array as packing
import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from .. import cpu
from ..arrays import HOST, KINDS, NUMPY, Array, Layout, Signature, kind_of, numpy_dtype
from ..gpu.runtime import launch, memory
from ..graph.nodes import Graph
from ..job import BITS, INPUT, ITEMSIZE, OUTPUT, POSITION, Runner, Scalars
from ..layout import Shape, extent
from ..registry import PLAN_CACHES
from ..shortcuts import Shortcuts
from .arguments import Input, beside, layout_of, take
from .describe import Request, describe, public
from .overlap import Extent, check_overlap

DEFAULTS = Scalars()
MOST_CALLS = 4096  # that stay prepared


class Call(NamedTuple):
    runner: Runner | None  # None when there are no elements
    allocators: Sequence[Callable[[Array], Array] | None]  # of each output that is not given
    starts: tuple[int, ...]
    layouts: tuple[Layout, ...]  # the inputs, then the outputs that the caller gave
    extents: tuple[Extent, ...]  # of the same
    one_stream: bool  # all arrays are of a kind that has a current stream, or on the host
    encoders: tuple[Callable[[Any], int], ...]  # turn each number into its bits
    shape: Shape


class Launch(NamedTuple):
    call: Call
    inputs: dict[str, Input]
    results: list[Array]
    numbers: list[int]  # what follows the arrays' addresses
    scalars: Scalars


launches: ContextVar[list[Launch] | None] = ContextVar("launches", default=None)  # `run` adds to it


def run(
    request: Request,
    inputs: dict[str, Input],
    scalars: Scalars = DEFAULTS,
    out: Any = None,
    numbers: Sequence[float] = (),
) -> list[Array]:
    """The operation's outputs. `out` stands for the first, or is a tuple with None for any to make.

    `numbers` are the values of `request.numbers`.
    """
    key, addresses, arrays = [], [], []
    for name, (array, signature) in inputs.items():
        key.append((name, signature))
        addresses.append(signature[0].address(array))
        arrays.append(array)
    like, address_of = arrays[0], key[0][1][0].address
    if out is None:
        call, results = prepare(request, (), *key), []
        for allocate in call.allocators:
            results.append(result := allocate(like))  # type: ignore[misc]
            addresses.append(address_of(result))
    else:
        outs = out if type(out) is tuple else (out,)
        targets = [None if each is None else _target(each) for each in outs]
        call = prepare(request, tuple([target and target[1] for target in targets]), *key)
        given = [(*target, target[1][0].address(target[0])) for target in targets if target]
        check_overlap(call.extents, addresses + [address for _, _, address in given])
        arrays += [target for target, _, _ in given]
        results, remaining = [], iter(given)
        for place, allocate in enumerate(call.allocators):
            results.append(allocate(like) if allocate else outs[place])
            addresses.append(address_of(results[-1]) if allocate else next(remaining)[2])
    addresses += call.starts
    if numbers:
        addresses += map(operator.call, call.encoders, numbers)
    if (seen := launches.get()) is not None:
        seen.append(Launch(call, inputs, results, addresses[len(key) + len(results) :], scalars))
    if call.runner is None:
        _run_empty(request, inputs, scalars, results, numbers, call.shape)
        return results
    if call.one_stream:
        call.runner(addresses, scalars, like)
    else:
        with memory.in_order(arrays, call.layouts):
            call.runner(addresses, scalars, like)
    if out is not None:
        for each, target in zip(outs, targets, strict=True):
            if target:
                if target[0] is not each:
                    each[...] = target[0]
                target[1][0].written(each)
    return results


@functools.lru_cache(maxsize=MOST_CALLS)
def prepare(
    request: Request, outs: tuple[Signature | None, ...], *inputs: tuple[str, Signature]
) -> Call:
    job, x, made, rest = _describe(request.operation, request, outs, inputs)
    runner = job and (cpu.prepare(job) if x.device == HOST else launch.Launcher(job, x).run)
    return Call._make((runner, [new and _allocator(new, x) for new in made], *rest))


PLAN_CACHES.append(prepare.cache_clear)


def _allocator(new: Layout, like: Layout) -> Callable[[Array], Array]:
    make = like.kind.allocator(new, like)
    if like.kind is not NUMPY:
        return make
    return cpu.recycled(make, math.prod(new.shape) * ITEMSIZE[new.dtype])


@Shortcuts
def _describe(
    request: Request, outs: tuple[Signature | None, ...], inputs: tuple[tuple[str, Signature], ...]
) -> tuple[Any, ...]:
    """The job, the first input's layout, that of each output to make, and the rest of `Call`."""
    layouts = {name: signature[0].layout(signature) for name, signature in inputs}
    given = [out[0].layout(out) if out else None for out in outs]
    job, outputs, starts, shape = describe(request, layouts, given)
    x = next(iter(layouts.values()))
    own = [name for name, out in zip(outputs, given, strict=False) if out]
    made = tuple(None if name in own else new for name, new in outputs.items())
    layouts |= {name: outputs[name] for name in own}
    elements = {operand.name for operand in job.having(INPUT, OUTPUT)} if job else set()
    extents = tuple(
        Extent(
            public(name, request),
            a,
            *extent(a.shape, a.strides, ITEMSIZE[a.dtype]),
            name in own,
            name in elements,
        )
        for name, a in layouts.items()
        if outs
    )
    one_stream = x.device == HOST or all(
        a.kind is x.kind and a.kind.has_current_stream for a in layouts.values()
    )
    types = {operand.name: operand.dtype for operand in job.operands} if job else {}
    encoders = tuple(_ENCODERS[types.get(name, POSITION)] for name in request.numbers)
    return job, x, made, (starts, tuple(layouts.values()), extents, one_stream, encoders, shape)


def _bits(code: str) -> Callable[[Any], int]:
    return lambda number: int.from_bytes(packing.array(code, (number,)), sys.byteorder, signed=True)


_ENCODERS = {BITS["float32"]: _bits("f"), BITS["float64"]: _bits("d")}
_ENCODERS[POSITION] = lambda number: number


def _target(out: Any) -> Input:
    """Where kernels write: `out`, or a copy of it when it is byte-swapped or unaligned."""
    kind = KINDS.get(type(out)) or (NUMPY if isinstance(out, np.ndarray) else kind_of(out))
    if kind is None:
        raise TypeError(f"out is a {type(out).__name__}, but must be an array")
    if not kind.writable(out):
        raise ValueError("out is read-only, but must be writable")
    return kind.take("out", out)


def _run_empty(
    request: Request,
    inputs: dict[str, Input],
    scalars: Scalars,
    results: list[Array],
    numbers: Sequence[float],
    shape: Shape,
) -> None:
    """A row of nothing still has results: those of a row of one element that is masked."""
    outs = tuple(r if math.prod(layout_of(take("out", r)[1]).shape) else None for r in results)
    if all(out is None for out in outs):
        return
    first, graph = next(iter(inputs.values())), request.operation
    if "offsets" in inputs:
        sequences = layout_of(inputs["offsets"][1]).shape[0] - 1
        shape, request = (sequences, 0, *shape[1:]), request._replace(axis=1, keepdims=False)
    shape = tuple(max(size, 1) for size in shape)

    def zeros(shape: Shape, dtype: str) -> Input:
        return beside(first, take("x", np.zeros(shape, numpy_dtype(dtype))))

    rows = graph.inputs if isinstance(graph, Graph) else ("x", "dy")
    options = ("bias", "lengths", "offsets", "mask")
    standing = {name: given for name, given in inputs.items() if name not in options}
    standing |= {n: zeros(shape, layout_of(inputs[n][1]).dtype) for n in rows if n in inputs}
    if request.varies is None:  # dropout's mask may have elements where its input has none
        standing["mask"] = zeros((), "bool")
    like = tuple(
        (dtype, own if out is not None else None)
        for (dtype, own), out in zip(request.like, outs, strict=False)
    )
    run(request._replace(like=like), standing, scalars, outs, numbers)
