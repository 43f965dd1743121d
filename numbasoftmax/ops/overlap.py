"""An output of the caller's may be an input itself, but must not overlap anything else."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from ..arrays import Layout
from ..job import ITEMSIZE
from ..layout import broadcast


class Extent(NamedTuple):
    """The bytes that an array spans, from its first element."""

    name: str
    layout: Layout
    low: int
    high: int
    written: bool
    per_element: bool  # an input or an output, which a kernel reads before it writes


def check_overlap(extents: Sequence[Extent], addresses: Sequence[int]) -> None:
    """The outputs come last."""
    place = len(extents)
    while (out := extents[place := place - 1]).written:
        start = addresses[place]
        for other, address in zip(extents[:place], addresses, strict=False):
            if address + other.high <= start + out.low or start + out.high <= address + other.low:
                continue
            in_place = other.per_element and out.per_element and not other.written
            in_place = in_place and address == start and _same_places(other.layout, out.layout)
            if in_place:
                continue
            if _share_memory(_unread(other.layout, address), _unread(out.layout, start)):
                raise ValueError(
                    f"out overlaps {other.name}, but must be that very array or lie apart from it"
                )


def check_pair(extents: Sequence[Extent], addresses: Sequence[int]) -> None:
    """`check_overlap` of one input and `out`, in a third of the time where they lie far apart."""
    read, written = extents
    if read.low - written.high < addresses[1] - addresses[0] < read.high - written.low:
        check_overlap(extents, addresses)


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
