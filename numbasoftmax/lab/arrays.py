"""A measurement's arrays: what a `Device` does with them, and how they reach the host."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from math import prod
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Call = Callable[[], Any]
Shape = tuple[int, ...]
Array = Any  # of any library, on any device
Host = NDArray[Any]

DEVIATION = 2.0  # of random logits: wide enough for a row to have a clear maximum


class Device(ABC):
    """What the lab needs from a CPU or a GPU. Types are names, such as "bfloat16"."""

    kind: str  # "cpu", "gpu" or "simulator"
    name: str  # the hardware, which identifies a machine's results
    half_dtype = "bfloat16"  # the 16-bit type that it has instructions for
    cache_bytes = 0  # of a GPU's L2 cache
    free_bytes = sys.maxsize  # of a GPU's memory
    torch: Any = None  # the module, if its arrays are PyTorch's

    def active(self) -> AbstractContextManager[None]:
        """A context in which work goes to this device's stream. It frees memory at its end."""
        return nullcontext()

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all queued work."""

    def random(self, shape: Shape, dtype: str, seed: int) -> Array:
        """An array of normal logits."""
        return self.repeat(noise(dtype, seed)[: prod(shape)], shape)

    def peak_bytes(self, call: Call) -> int | None:
        """The most memory that a call adds, its result included; None if that is unknown."""
        return None

    @abstractmethod
    def empty(self, shape: Shape, dtype: str) -> Array:
        """An array that holds anything."""

    @abstractmethod
    def put(self, values: Host) -> Array:
        """A copy of a host array."""

    @abstractmethod
    def repeat(self, values: Host, shape: Shape) -> Array:
        """`np.resize(values, shape)`, made without passing through the host."""

    @abstractmethod
    def gather(self, array: Array, index: Host) -> Host:
        """`array.flat[index]` on the host, for a contiguous array and a 2-d index."""

    @abstractmethod
    def copies(self, source: Array, target: Array) -> Sequence[Call]:
        """The ways to copy an array. The fastest is the copy limit."""


def noise(dtype: str, seed: int) -> Host:
    """About a million normal logits, to be repeated: drawing 2^27 afresh would take seconds."""
    return _normal(dtype)[seed % 4096 :][:1_048_573]  # a prime, so rows do not repeat


def as_numpy(array: Array) -> Host:
    """Any library's array on the host, with its type kept."""
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        if array.dtype == torch.bfloat16:
            return as_numpy(array.detach().view(torch.int16)).view(ml_dtypes.bfloat16)
        array = array.detach().cpu()
    return np.asarray(array)


def as_tensor(array: Array) -> Array:
    """A tensor as it is, or a NumPy array as a tensor on the same memory if that is writable."""
    import torch

    if isinstance(array, np.ndarray) and array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    if isinstance(array, np.ndarray) and not array.flags.writeable:  # PyTorch would warn
        array = array.copy()
    return torch.as_tensor(array)


@cache
def _normal(dtype: str) -> Host:
    return np.random.default_rng(0).normal(0, DEVIATION, 2**20 + 4096).astype(dtype)


def arithmetic(dtype: str) -> str:
    """The type in which values of this type are computed."""
    return "float64" if dtype == "float64" else "float32"


def several(results: Array | tuple[Array, ...]) -> tuple[Array, ...]:
    return results if isinstance(results, tuple) else (results,)
