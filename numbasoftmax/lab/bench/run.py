"""A run of the benchmark: compile ahead on all cores, then measure and store one case at a time."""

import multiprocessing
import os
import platform
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from tqdm import tqdm

import numbasoftmax

from ..arrays import Device, as_tensor
from ..cases import Case, Inputs, Skip
from ..devices import cores, open_device
from ..implementations import Ours, Variant
from ..results import OURS, Result, Store
from ..timing import blank, contest, failure, progress
from . import waiting
from .suites import Suite

Work = Sequence[tuple[Suite, Case]]

ROOM = 16 * 2**30  # of GPU memory, for the largest case and its graphs
PACKAGES = {
    "cpu": "numba numpy torch entmax torch_geometric onnxruntime jax scipy",
    "gpu": "numba-cuda torch triton liger_kernel trl entmax torch_geometric",
}
WORKER_BYTES = 9 * 2**29  # of GPU memory: a context, and the largest case
LEAST_WORKERS = 3  # fewer do not repay their start
MOST_WORKERS = {"cpu": 6, "gpu": 16}  # the CPU has few kernels, which more would compile twice


def benchmark(
    work: Work, device: Device, store: Store, *, peers: bool, commit: str
) -> Iterator[Result]:
    """The results, each case's stored before it is yielded."""
    if device.kind == "gpu":
        gpu: Any = device
        gpu.spare_bytes = (gpu.free_bytes - ROOM) // 2
    stamp: Any = {"date": str(date.today()), "commit": commit, "versions": _versions(device)}
    with progress("Measuring", len(work)) as bar:
        for suite, case in work:
            bar.set_postfix_str(case.name)
            try:
                with device.active(), case.mode():
                    rows = run_case(suite, case, device, peers)
            except Exception as error:
                rows = [failure(blank(case, device, OURS), error, trace=True)]
            store.add(rows := [replace(row, suite=suite.name, **stamp) for row in rows])
            bar.update()
            yield from rows
            try:
                device.synchronize()
            except RuntimeError:
                tqdm.write(f"Stopped: {case.name} left the GPU unusable in this process.")
                return


def run_case(suite: Suite, case: Case, device: Device, peers: bool = True) -> list[Result]:
    variants = _entrants(suite, peers)
    if case.alias:
        return waiting.run(case, device, variants)
    if suite.rungs:
        variants = _rungs(case, device) + variants
    return contest(case, device, variants, memory=suite.memory)


def checkout_commit() -> str:
    """The commit that the library runs from, or "" when it is not in a checkout."""
    root = Path(numbasoftmax.__file__).parents[1]
    if (root / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
            done = subprocess.run(command, cwd=root, text=True, capture_output=True, check=True)
            return done.stdout.strip()
    return ""


def _entrants(suite: Suite, peers: bool) -> list[Variant]:
    return [variant for variant in suite.variants if peers or isinstance(variant, Ours)]


def _rungs(case: Case, device: Device) -> list[Variant]:
    """Those that do this case's work."""
    try:
        from ..ladder import RUNGS  # other suites need not wait for numba.cuda
    except ModuleNotFoundError as error:
        missing = str(error.name).replace("numba.cuda", "numba_cuda").partition(".")[0]
        raise Skip(f"{missing} is not installed") from None
    work = device.kind, case.operation, case.problem.numbers.get("temperature", 1)
    suited = (r for r in RUNGS.values() if (r.device, r.operation, r.temperature) == work)
    return [rung for rung in suited if not rung.refusal(case)]


def _versions(device: Device) -> str:
    versions = {"python": platform.python_version(), "numbasoftmax": numbasoftmax.__version__}
    for package in PACKAGES[device.kind].split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    if device.torch:
        with suppress(RuntimeError):  # PyTorch refuses a cuDNN that it was not built for
            versions["cudnn"] = device.torch.backends.cudnn.version()
    return " ".join(f"{name}={version}" for name, version in versions.items())


def compile_ahead(work: Work, device: Device, *, peers: bool) -> None:
    """Run each variant that compiles once on its case. What fails here is reported when timed."""
    pairs = [
        (case, each)
        for suite, case in work
        for each in _entrants(suite, peers)
        if each.compiles and each.enters(case, device.kind)
        if not (case.alias or each.lacks(case, device))
    ]
    # Heads and peers take longest, so they start first.
    pairs.sort(key=lambda pair: (not pair[0].hidden, isinstance(pair[1], Ours)))
    room = device.free_bytes // WORKER_BYTES
    workers = min(cores(), len(pairs) // 2, MOST_WORKERS[device.kind], room)
    if workers < LEAST_WORKERS:
        return
    context = multiprocessing.get_context("spawn")
    taken = context.Value("i", 0)
    arguments = (pairs, taken, device.kind)
    crew = [context.Process(target=_worker, args=arguments, daemon=True) for _ in range(workers)]
    for process in crew:
        process.start()
    _load_peers(pairs, device)
    with progress("Compiling", len(pairs)) as bar:
        while any(process.is_alive() for process in crew):
            time.sleep(0.1)
            bar.update(min(taken.value, len(pairs)) - bar.n)


def _load_peers(pairs: Sequence[tuple[Case, Variant]], device: Device) -> None:
    """This process has nothing else to do meanwhile, and their first use takes many seconds."""
    for module in {module for case, each in pairs for module in case.needs + each.needs}:
        with suppress(Exception):
            import_module(module)
    if any(each.name == "torch.compile" for _, each in pairs):
        with suppress(Exception), device.active():
            from ..pytorch import compile_once

            compile_once(lambda x: x + x, None)(as_tensor(device.random((8,), "float32", 0)))


def _worker(work: Sequence[tuple[Case, Variant]], taken: Any, kind: str) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which `os._exit` would leak
    device = open_device(kind)
    while True:
        with taken.get_lock():
            place, taken.value = taken.value, taken.value + 1
        if place >= len(work):
            os._exit(0)  # the caches are written, and tearing the libraries down takes seconds
        case, variant = work[place]
        # A kernel that faults makes `active` raise, which leaves the rest to the other workers.
        with device.active(), case.mode(), suppress(Exception):
            variant.bind(Inputs.random(case, device))()
