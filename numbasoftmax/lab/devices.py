"""Where a measurement runs, and the arrays that pass between there and the host.

`open_device()` gives the GPU if there is one, else the CPU. A GPU holds PyTorch tensors when
PyTorch can use it, and Numba device arrays otherwise. Do GPU work inside `with device.active():`.
"""

import ctypes
import os
import platform
import re
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numba
import numpy as np
from numpy.typing import NDArray

from ..cpu import release_memory
from ..cpu.runtime.threads import most_threads, quotas
from ..gpu.compiling import toolkit
from .results import counted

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


# Devices


class NoDevice(RuntimeError):
    """The GPU that was asked for cannot be used."""


@cache
def open_device(kind: str | None = None) -> Device:
    """The device of this kind, "cpu" or "gpu"; by default, the GPU if there is one."""
    if kind == "cpu":
        return Cpu()
    if kind != "gpu":
        with suppress(NoDevice):
            if find_spec("numba_cuda"):
                return open_device("gpu")
        return open_device("cpu")
    try:
        toolkit.require_toolchain()
        from . import gpus

        gpus.check(gpus.driver.cuInit(0))
    except Exception as error:  # with no driver to load, each release of the bindings has its own
        raise NoDevice(f"no CUDA GPU can be used: {error}") from None
    return gpus.open_gpu()


def half_dtype() -> str:
    """The 16-bit type to work in: "bfloat16", or "float16" on a GPU without it, such as a T4."""
    return open_device().half_dtype


class Cpu(Device):
    """The host, with NumPy arrays and as many threads as the library may use."""

    kind = "cpu"

    def __init__(self) -> None:
        self.threads = most_threads()
        _share_thread_count(self.threads)
        self.name = f"{_processor()}, {counted(self.threads, 'thread')}"
        self._pool = ThreadPoolExecutor(self.threads)

    def empty(self, shape: Shape, dtype: str) -> Host:
        return np.empty(shape, dtype)

    def put(self, values: Host) -> Host:
        return values.copy()

    def repeat(self, values: Host, shape: Shape) -> Host:
        return np.resize(values, shape)

    def gather(self, array: Array, index: Host) -> Host:
        return as_numpy(array).reshape(-1)[index]

    def copies(self, source: Array, target: Array) -> Sequence[Call]:
        parts = [np.array_split(array, self.threads) for array in (target, source)]
        return (
            partial(np.copyto, target, source),
            lambda: list(self._pool.map(np.copyto, *parts)),
            partial(_parallel_copy, source, target),  # starts far sooner than Python's threads
        )

    def peak_bytes(self, call: Call) -> int | None:
        release_memory()
        try:
            ctypes.CDLL(None).malloc_trim(0)  # glibc: memory freed earlier would be reused unseen
            Path("/proc/self/clear_refs").write_text("5")  # Linux: forget the high-water mark
        except (AttributeError, OSError, TypeError):
            return None
        before = _high_water()
        call()
        return max(0, _high_water() - before)


def cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min([count, *quotas()])


def _share_thread_count(threads: int) -> None:
    """Left alone, Numba and PyTorch would each heed only some of the limits."""
    if threads < numba.config.NUMBA_NUM_THREADS:
        numba.set_num_threads(threads)
    limited = threads != numba.config.NUMBA_DEFAULT_NUM_THREADS or "OMP_NUM_THREADS" in os.environ
    if limited and find_spec("torch"):
        import torch

        torch.set_num_threads(threads)


@numba.njit(parallel=True)
def _parallel_copy(source: Host, target: Host) -> None:
    for i in numba.prange(source.size):
        target[i] = source[i]


def _high_water() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _processor() -> str:
    """The processor's model. Virtual machines often hide it, so LLVM's name for it is added."""
    from llvmlite.binding import get_host_cpu_name

    model = platform.processor() or platform.machine()
    with suppress(OSError, IndexError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            model = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)
        else:
            model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    model = re.sub(r"\((R|TM)\)| CPU| Processor| @.*", "", model).strip()
    return f"{model} ({get_host_cpu_name()})"
