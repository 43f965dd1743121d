"""A GPU's memory and streams, for what happens around a launch."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...arrays import Array, Layout, allocator
from ...compile_thread import imported
from ..compiling.toolkit import require_toolchain

DEVICES: dict[str, Any] = {}
_kept_for_replay: list[Any] = []


def device(name: str) -> Any:
    """The `driver.Gpu` for a name such as "cuda:0", or what stands in for one."""
    if name not in DEVICES:
        require_toolchain()
        DEVICES[name] = imported(f"{__package__}.driver").Gpu(int(name.removeprefix("cuda:")))
    return DEVICES[name]


def capturing(array: Array, layout: Layout) -> bool:
    """Whether work on an array goes into a CUDA graph."""
    return device(layout.device).capturing(layout.kind.stream(array))


def keep_for_replay(array: Array, layout: Layout, *temporaries: Array) -> None:
    """A graph uses its temporaries at each replay, and only PyTorch's allocator knows that."""
    if not layout.kind.pools_graph_memory and capturing(array, layout):
        _kept_for_replay.extend(temporaries)


def write(address: int, values: np.ndarray, array: Array, layout: Layout) -> None:
    """Queue a copy from the host, on the stream of `array`."""
    values = values.copy()  # the caller may change its own, and pinned memory is read late
    if capturing(array, layout):
        _kept_for_replay.append(values)
    device(layout.device).write(address, values, layout.kind.stream(array))


def upload(values: np.ndarray, array: Array, layout: Layout) -> Array:
    """A copy of some host values beside `array`."""
    copy = allocator(layout, values.shape, values.dtype.name)(array)
    if values.size:
        write(layout.kind.address(copy), values, array, layout)
    keep_for_replay(array, layout, copy)
    return copy


@contextlib.contextmanager
def in_order(arrays: Sequence[Array], layouts: Sequence[Layout]) -> Iterator[None]:
    """Run on the first array's stream as if also on the streams of the others."""
    ours, *streams = (layout.kind.stream(a) for a, layout in zip(arrays, layouts, strict=True))
    gpu, others = device(layouts[0].device), list(set(streams) - {ours})
    if others:
        gpu.follow([ours], others)
    yield
    if others:
        gpu.follow(others, [ours])
