"""A piece of work to time, and its inputs on a device."""

from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

import numbasoftmax as ns
from numbasoftmax.job import ITEMSIZE
from numbasoftmax.lab.devices import Device, Shape
from numbasoftmax.lab.logits import read_logits
from numbasoftmax.lab.names import one_line

DROPOUT = 0.1  # the rate in every case that drops
LONGEST = 1_000_000  # sequence, under the power law


@dataclass(frozen=True)
class Case:
    """One public function, named by `operation`, on contiguous arrays of one shape and type."""

    operation: str
    shape: Shape
    dtype: str = "float32"
    axis: int = -1
    temperature: float = 1.0  # of a forward softmax or log-softmax
    causal: bool = False
    lengths: str = ""  # of sequences: a range such as "1-40", or "zipf"
    out: bool = False  # into a buffer that exists, for each contender that can
    cached: bool = False  # on the same buffers each time, so that they stay in the GPU's cache
    wall: bool = False  # on the clock, so that the Python call counts
    autograd: bool = False  # forward and backward, through PyTorch's autograd
    temporary: bool = False  # each call first copies the logits, as a model's last layer makes them
    logits: Path | None = field(default=None, repr=False)  # a file in place of random data
    key: str | None = field(default=None, repr=False)  # which of that file's arrays

    @property
    def name(self) -> str:
        """Identifies the case among a machine's results."""
        flags = ("causal", "out", "cached", "wall", "autograd", "temporary")
        words = [self.operation, self.dtype, "x".join(map(str, self.shape))]
        words += [f"axis={self.axis}"] * (self.axis != -1 and not self.lengths)
        words += [f"lengths={self.lengths}"] * bool(self.lengths)
        words += [f"temperature={self.temperature:g}"] * (self.temperature != 1)
        words += [flag for flag in flags if getattr(self, flag)]
        if self.logits:
            words.append(one_line(self.logits.stem + (f":{self.key}" if self.key else "")))
        return " ".join(words).strip()

    @property
    def width(self) -> int:
        return self.shape[self.axis]

    @property
    def plain(self) -> bool:
        return self.temperature == 1 and not self.causal

    @property
    def backward(self) -> bool:
        return self.operation.endswith("_backward")

    @property
    def least_bytes(self) -> int:
        """What any implementation must read and write."""
        passes = 1 if self.operation == "logsumexp" else 2 + self.backward
        if self.autograd and self.operation != "cross_entropy":
            passes += 3
        passes += 2 * self.temporary
        size = prod(self.shape) * ITEMSIZE[self.dtype]
        unread = size * (self.width - 1) // (2 * self.width) if self.causal else 0
        return passes * size - unread + (offsets(self).nbytes if self.lengths else 0)


@dataclass(frozen=True)
class Inputs:
    """A case's arrays on a device. In a backward pass, `x` is the forward result."""

    case: Case
    device: Device
    x: Any
    dy: Any = None
    labels: Any = None
    offsets: Any = None
    out: Any = None


def make_inputs(case: Case, device: Device, number: int = 0) -> Inputs:
    """The case's `number`th set of buffers, the same in every run."""
    seed = crc32(case.name.encode()) + 2 * number
    arrays = {}
    if case.logits:
        x = device.put(np.array(read_logits(case.logits, case.key), case.dtype, order="C"))
    else:
        x = device.random(case.shape, case.dtype, seed)
    if case.lengths:
        arrays["offsets"] = device.put(offsets(case))
    if case.backward:
        x = _forward(case, x, arrays.get("offsets"))
    if case.operation.startswith("cross_entropy"):
        arrays["labels"] = device.put(labels(case))
    elif case.backward or case.autograd:
        arrays["dy"] = device.random(case.shape, case.dtype, seed + 1)
    if case.out:
        arrays["out"] = device.empty(case.shape, case.dtype)
    return Inputs(case, device, x, **arrays)


def labels(case: Case) -> NDArray[np.int64]:
    return np.random.default_rng(0).integers(case.width, size=case.shape[:-1])


@lru_cache(maxsize=1)
def offsets(case: Case) -> NDArray[np.int64]:
    """Random sequences that fill the first axis; the last one is cut to fit."""
    total, random = case.shape[0], np.random.default_rng(0)
    if case.lengths == "zipf":
        lengths = np.minimum(random.zipf(1.8, total // 8 + 1), LONGEST)
        lengths[min(100, lengths.size - 1)] = min(LONGEST, total // 4)  # never left to chance
    else:
        low, high = map(int, case.lengths.split("-"))
        lengths = random.integers(low, high + 1, 4 * total // (low + high) + 1)
    ends = np.cumsum(lengths)
    return np.concatenate([[0], ends[ends < total], [total]])


def _forward(case: Case, x: Any, starts: Any) -> Any:
    name = case.operation.removesuffix("_backward")
    if case.lengths:
        return getattr(ns, name)(x, starts)
    if hasattr(x, name):  # a tensor's own method, which saves compiling a kernel
        return getattr(x, name)(case.axis)
    return getattr(ns, name)(x, case.axis)
