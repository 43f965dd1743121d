"""How many threads a call may use."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numba

from ..compiling.internals import parallel

ROOT = Path("/")


def thread_count() -> int:
    """`most_threads`, or what `numba.set_num_threads` has lowered it to."""
    most = _most(numba.config.NUMBA_NUM_THREADS)
    # It appears when Numba starts its threads. `numba.get_num_threads` would start them, and so
    # reset OpenMP's count for PyTorch, and it takes two locks.
    lowered = vars(parallel).get("_get_num_threads")
    return min(most, lowered()) if lowered else most


def most_threads() -> int:
    """NUMBA_NUM_THREADS if it is set; else the cores, within OMP_NUM_THREADS and the CPU quota."""
    return _most(numba.config.NUMBA_NUM_THREADS)


@functools.cache
def _most(numbas: int) -> int:
    if "NUMBA_NUM_THREADS" in os.environ or numbas != numba.config.NUMBA_DEFAULT_NUM_THREADS:
        return numbas
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    asked = int(outermost) if outermost.isdecimal() else 0
    return min(numbas, asked or numbas, *quotas())


def quotas() -> Iterator[int]:
    """The cores' worth of time that this process's control group has, and each one above it."""
    try:
        groups = [line.split(":", 2) for line in _read("proc/self/cgroup").splitlines()]
    except OSError:
        return
    for _, controllers, group in groups:
        if not controllers:  # version 2
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        for folder in (group, *PurePosixPath(group).parents):
            with contextlib.suppress(OSError, ValueError):  # no quota is "max", or -1
                text = " ".join(_read(f"{mount}{folder}/{file}") for file in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _read(path: str) -> str:
    return (ROOT / path).read_text()


if hasattr(os, "register_at_fork"):  # a worker often sets OMP_NUM_THREADS as it starts
    os.register_at_fork(after_in_child=_most.cache_clear)
