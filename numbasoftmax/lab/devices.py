"""Where a measurement runs: the choice of a device, and the CPU as one.

`open_device()` gives the GPU if there is one, else the CPU. A GPU holds PyTorch tensors when
PyTorch can use it, and Numba device arrays otherwise. Do GPU work inside `with device.active():`.
"""

import ctypes
import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import numba
import numpy as np

from ..cpu import release_memory
from ..cpu.runtime.threads import most_threads, quotas
from ..gpu.compiling import toolkit
from .arrays import (
    Array,
    Call,
    Device,
    Host,
    Shape,
    as_numpy,
)
from .results import counted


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
