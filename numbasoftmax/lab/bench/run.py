"""A run of the benchmark: compile ahead, then measure and store one case at a time."""

import platform
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

from tqdm import tqdm

import numbasoftmax
from numbasoftmax import notice
from numbasoftmax.lab.bench.ahead import compile_ahead
from numbasoftmax.lab.bench.contest import blank, failure
from numbasoftmax.lab.bench.suites import Suite
from numbasoftmax.lab.cases import Case
from numbasoftmax.lab.contenders import Contender
from numbasoftmax.lab.devices import Device
from numbasoftmax.lab.results import OURS, Result, Store

ROOM = 16 * 2**30  # of GPU memory, for the largest case and its graphs
PACKAGES = {
    "cpu": "numba numpy torch entmax torch_geometric onnxruntime jax scipy",
    "gpu": "numba-cuda torch triton liger_kernel trl entmax torch_geometric",
}


def benchmark(
    work: Sequence[tuple[Suite, Case]], device: Device, store: Store, *, peers: bool, commit: str
) -> Iterator[Result]:
    """The results, each case's stored before it is yielded."""
    start, last = time.perf_counter(), {suite.name: case for suite, case in work}

    def field(suite: Suite) -> list[Contender]:
        return [contender for contender in suite.contenders if peers or contender.strict]

    def report(stage: str) -> None:
        nonlocal start
        if len(last) > 1:
            tqdm.write(f"{stage}: {time.perf_counter() - start:.0f} s", sys.stderr)
        start = time.perf_counter()

    compile_ahead([(case, entry) for suite, case in work for entry in field(suite)], device)
    report("compiling ahead")
    if device.kind == "gpu":
        gpu: Any = device
        gpu.spare_bytes = (gpu.free_bytes - ROOM) // 2
    stamp = {"date": date.today().isoformat(), "commit": commit, "versions": _versions(device)}
    with _progress(len(work)) as progress:
        for suite, case in work:
            progress.set_description_str(case.name)
            try:
                with device.active(), case.mode():
                    rows = suite.run(case, device, field(suite))
            except Exception as error:
                rows = [failure(blank(case, device, OURS), error, trace=True)]
            rows = [replace(row, suite=suite.name, **stamp) for row in rows]  # type: ignore[arg-type]
            store.add(rows)
            progress.update()
            yield from rows
            if not _usable(device):
                tqdm.write(f"Stopped: {case.name} left the GPU unusable in this process.")
                return
            if case == last[suite.name]:
                report(suite.name)


def checkout_commit() -> str:
    """The commit that the library runs from, or "" when it is not in a checkout."""
    root = Path(numbasoftmax.__file__).parents[1]
    if (root / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
            done = subprocess.run(command, cwd=root, text=True, capture_output=True, check=True)
            return done.stdout.strip()
    return ""


@contextmanager
def _progress(cases: int) -> Iterator[Any]:
    """A bar on a terminal. It replaces the notice that a kernel is compiling."""
    form = "Checking and timing {bar:20} {n}/{total} [{elapsed}] {desc}"
    token = notice.silenced.set(True)
    try:
        with tqdm(total=cases, bar_format=form, mininterval=0, leave=False, disable=None) as bar:
            yield bar
    finally:
        notice.silenced.reset(token)


def _usable(device: Device) -> bool:
    try:
        device.synchronize()
    except RuntimeError:
        return False
    return True


def _versions(device: Device) -> str:
    versions = {"python": platform.python_version(), "numbasoftmax": numbasoftmax.__version__}
    for package in PACKAGES[device.kind].split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    if hasattr(device, "torch"):
        with suppress(RuntimeError):  # PyTorch refuses a cuDNN that it was not built for
            versions["cudnn"] = device.torch.backends.cudnn.version()
    return " ".join(f"{name}={version}" for name, version in versions.items())
