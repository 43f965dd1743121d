"""An output of the caller's may be an input itself, but must not overlap anything else."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from ..arrays import Layout
from ..job import ITEMSIZE
from ..launcher import Array, Launcher
from ..layout import broadcast, extent


class Extent(NamedTuple):
    """The bytes that an array spans, from its first element."""

    name: str
    layout: Layout
    low: int
    high: int
    written: bool
    per_element: bool  # an input or an output, which a kernel reads before it writes

    @classmethod
    def of(cls, name: str, layout: Layout, written: bool, per_element: bool) -> "Extent":
        low, high = extent(layout.shape, layout.strides, ITEMSIZE[layout.dtype])
        return cls(name, layout, low, high, written, per_element)


def require_apart(launcher: Launcher, extents: Sequence[Extent], arrays: Sequence[Array]) -> None:
    """Add the checks of the outputs, which come last. Most lie far apart, or are the same."""
    given = [pair for pair in zip(extents, arrays, strict=True) if not pair[1].late]
    for place, (out, written) in enumerate(given):
        for other, array in given[:place] if out.written else ():
            distance = f"{written.address} - ({array.address})"
            low, high = map(launcher.constant, (other.low - out.high, other.high - out.low))
            condition = f"{low} < {distance} < {high}"
            if other.per_element and out.per_element and not other.written:
                condition += f" and {distance}" * _same_places(other.layout, out.layout)
            check = launcher.later("check_overlap", functools.partial, _check, other, out)
            launcher.add(f"if {condition}: {check}({array.address}, {written.address})", late=False)


def _check(other: Extent, out: Extent, address: int, start: int) -> None:
    if _share_memory(_unread(other.layout, address), _unread(out.layout, start)):
        raise ValueError(
            f"out overlaps {other.name}, but must be that very array or lie apart from it"
        )


def _same_places(a: Layout, b: Layout) -> bool:
    same = broadcast(a.shape, a.strides, b.shape) == broadcast(b.shape, b.strides, b.shape)
    return same and ITEMSIZE[a.dtype] == ITEMSIZE[b.dtype]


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
