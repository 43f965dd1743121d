"""Run a request: look up its plan, make the outputs, and hand the addresses to the device.

`run` is on the path of every call, so all that can be is worked out once, in `prepare`.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from .. import cpu
from ..arrays import HOST, KINDS, NUMPY, Array, Layout, Signature, kind_of, numpy_dtype
from ..gpu.runtime import launch, memory
from ..job import FLOATS, ITEMSIZE, Runner, Scalars
from ..layout import broadcast, extent
from ..registry import PLAN_CACHES
from .arguments import Input, floats, layout_of
from .describe import Request, describe

DEFAULTS = Scalars()


class Call(NamedTuple):
    runner: Runner
    allocators: tuple[Callable[[Array], Array], ...]
    starts: tuple[int, ...]
    layouts: dict[str, Layout]  # the inputs, then `out` when the caller gave it
    extents: tuple[tuple[int, int], ...]  # of the same
    one_stream: bool  # all arrays are of a kind that has a current stream, or on the host


def run(
    request: Request, inputs: dict[str, Input], scalars: Scalars = DEFAULTS, out: Any = None
) -> list[Array]:
    """The outputs that the request names. The caller's `out` stands for the first."""
    key, addresses, arrays = [], [], []
    for name, (array, signature) in inputs.items():
        key.append((name, signature))
        addresses.append(signature[0].address(array))
        arrays.append(array)
    like = arrays[0]
    if out is None:
        call, results = prepare(request, None, *key), []
    else:
        target, signature = _target(out)
        call, results = prepare(request, signature, *key), [out]
        addresses.append(signature[0].address(target))
        arrays.append(target)
        _check_overlap(call, addresses)
    for allocate in call.allocators:
        result = allocate(like)
        results.append(result)
        addresses.append(key[0][1][0].address(result))
    addresses += call.starts
    if call.one_stream:
        call.runner(addresses, scalars, like)
    else:
        with memory.in_order(arrays, list(call.layouts.values())):
            call.runner(addresses, scalars, like)
    if out is not None:
        if target is not out:
            out[...] = target
        signature[0].written(out)
    return results


def run_plain(operation: str, x: Any, axis: int, out: Any) -> Array:
    """`run` for one array and no options, which on a small array is half of what `run` costs."""
    if kind := KINDS.get(type(x)):
        x = kind.adopt("x", x)
        signature = kind.signature(x)
        if out is None and (call := _prepare_plain(operation, axis, signature, None)):
            out = call.allocators[0](x)
            call.runner((kind.address(x), kind.address(out)), DEFAULTS, x)
            return out
        ready = type(out) is type(x) and kind.writable(out) and kind.adopt("out", out) is out
        if ready and (call := _prepare_plain(operation, axis, signature, kind.signature(out))):
            addresses = kind.address(x), kind.address(out)
            _check_overlap(call, addresses)
            call.runner(addresses, DEFAULTS, x)
            kind.written(out)
            return out
    return run(Request(operation, axis), {"x": floats("x", x)}, out=out)[0]


@functools.lru_cache(maxsize=4096)
def _prepare_plain(operation: str, axis: int, x: Signature, out: Signature | None) -> Call | None:
    if layout_of(x).dtype not in FLOATS or (out and not x[0].has_current_stream):
        return None
    return prepare(Request(operation, axis), out, ("x", x))


@functools.lru_cache(maxsize=4096)
def prepare(request: Request, out: Signature | None, *inputs: tuple[str, Signature]) -> Call:
    layouts = {name: signature[0].layout(signature) for name, signature in inputs}
    given = out[0].layout(out) if out else None
    job, outputs, starts = describe(request, layouts, given)
    x = next(iter(layouts.values()))
    runner: Runner
    if job is None:
        runner = functools.partial(_fill, request.operation, "weight" in layouts, outputs)
    else:
        runner = cpu.prepare(job) if x.device == HOST else launch.prepare(job, x)
    allocators = tuple(x.kind.allocator(new, x) for new in outputs.values() if new is not given)
    if given:
        layouts["out"] = given
    extents = tuple(extent(a.shape, a.strides, ITEMSIZE[a.dtype]) for a in layouts.values())
    one_stream = x.device == HOST or all(
        a.kind is x.kind and a.kind.has_current_stream for a in layouts.values()
    )
    return Call(runner, allocators, starts, layouts, extents, one_stream)


PLAN_CACHES.extend([prepare.cache_clear, _prepare_plain.cache_clear])


def _target(out: Any) -> Input:
    """Where kernels write: `out`, or a copy of it when it is byte-swapped or unaligned."""
    kind = KINDS.get(type(out)) or (NUMPY if isinstance(out, np.ndarray) else kind_of(out))
    if kind is None:
        raise TypeError(f"out is a {type(out).__name__}, but must be an array")
    if not kind.writable(out):
        raise ValueError("out is read-only, but must be writable")
    target = kind.adopt("out", out)
    return target, kind.signature(target)


def _check_overlap(call: Call, addresses: Sequence[int]) -> None:
    start, (low, high) = addresses[-1], call.extents[-1]
    for name, address, (lowest, highest) in zip(
        call.layouts, addresses[:-1], call.extents, strict=False
    ):
        if address + highest <= start + low or start + high <= address + lowest:
            continue
        array, out = call.layouts[name], call.layouts["out"]
        in_place = name in ("x", "dy") and address == start and _same_places(array, out)
        if not in_place and _share_memory(_unread(array, address), _unread(out, start)):
            raise ValueError(
                f"out overlaps {name}, but must be that very array or lie apart from it"
            )


def _same_places(a: Layout, b: Layout) -> bool:
    return ITEMSIZE[a.dtype] == ITEMSIZE[b.dtype] and (
        a.strides == b.strides
        or broadcast(a.shape, a.strides, a.shape) == broadcast(b.shape, b.strides, b.shape)
    )


def _unread(layout: Layout, address: int) -> np.ndarray:
    """A NumPy array over any device's memory, good only for arithmetic on addresses."""
    size = ITEMSIZE[layout.dtype]
    interface = {
        "version": 3,
        "typestr": f"|V{size}",
        "data": (address, True),
        "shape": layout.shape,
        "strides": tuple(stride * size for stride in layout.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share_memory(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return np.shares_memory(a, b, max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _fill(
    operation: str,
    weighted: bool,
    outputs: dict[str, Layout],
    addresses: Sequence[int],
    scalars: Scalars,
    like: Array,
) -> None:
    """The runner of a job with no elements: a row of nothing still has a result."""
    of_nothing = {"total": math.nan if weighted else 0, "label_weight": math.inf}
    of_nothing["dropout"] = scalars.threshold < 2**32
    for (name, layout), address in zip(outputs.items(), addresses[-len(outputs) :], strict=True):
        if math.prod(layout.shape):
            value = 0 if name == "gap" else of_nothing.get(operation, -math.inf)
            values = np.full(layout.shape, value, numpy_dtype(layout.dtype))
            if layout.device == HOST:
                ctypes.memmove(address, values.ctypes.data, values.nbytes)
            else:
                memory.write(address, values, like, layout)
