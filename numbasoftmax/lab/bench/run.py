"""A run of the benchmark: compile ahead on all cores, then measure and store one case at a time."""

import multiprocessing
import os
import platform
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from tqdm import tqdm

import numbasoftmax
from numbasoftmax import compile_thread
from numbasoftmax.lab.bench import waiting
from numbasoftmax.lab.bench.suites import Suite
from numbasoftmax.lab.cases import Case, Inputs, Skip
from numbasoftmax.lab.devices import Device, as_tensor, cores, open_device
from numbasoftmax.lab.implementations import Ours, Variant
from numbasoftmax.lab.results import OURS, Result, Store
from numbasoftmax.lab.timing import blank, contest, failure

ROOM = 16 * 2**30  # of GPU memory, for the largest case and its graphs
PACKAGES = {
    "cpu": "numba numpy torch entmax torch_geometric onnxruntime jax scipy",
    "gpu": "numba-cuda torch triton liger_kernel trl entmax torch_geometric",
}
WORKER_BYTES = 9 * 2**29  # of GPU memory: a context, and the largest case
LEAST_WORKERS = 3  # fewer do not repay their start
MOST_WORKERS = {"cpu": 6, "gpu": 16}  # the CPU has few kernels, which more would compile twice


def benchmark(
    work: Sequence[tuple[Suite, Case]], device: Device, store: Store, *, peers: bool, commit: str
) -> Iterator[Result]:
    """The results, each case's stored before it is yielded."""
    start, last = time.perf_counter(), {suite.name: case for suite, case in work}

    def report(stage: str) -> None:
        nonlocal start
        if len(last) > 1:
            tqdm.write(f"{stage}: {time.perf_counter() - start:.0f} s", sys.stderr)
        start = time.perf_counter()

    compile_ahead(
        [(case, each) for suite, case in work for each in _entrants(suite, peers)], device
    )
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
                    rows = run_case(suite, case, device, peers)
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
        from numbasoftmax.lab.ladder import RUNGS  # other suites need not wait for numba.cuda
    except ModuleNotFoundError as error:
        missing = str(error.name).replace("numba.cuda", "numba_cuda").partition(".")[0]
        raise Skip(f"{missing} is not installed") from None
    work = device.kind, case.operation, case.problem.numbers.get("temperature", 1)
    suited = (r for r in RUNGS.values() if (r.device, r.operation, r.temperature) == work)
    return [rung for rung in suited if not rung.refusal(case)]


@contextmanager
def _progress(cases: int) -> Iterator[Any]:
    """A bar on a terminal. It replaces the notice that a kernel is compiling."""
    form = "Measuring {bar:14} {n}/{total} [{elapsed}] {desc}"
    token = compile_thread.silenced.set(True)
    try:
        with tqdm(total=cases, bar_format=form, mininterval=0, leave=False, disable=None) as bar:
            yield bar
    finally:
        compile_thread.silenced.reset(token)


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


def compile_ahead(work: Sequence[tuple[Case, Variant]], device: Device) -> None:
    """Run each variant that compiles once on its case. What fails here is reported when timed."""
    work = [
        (case, each)
        for case, each in work
        if each.compiles
        and each.enters(case, device.kind)
        and not (case.alias or each.lacks(case, device))
    ]
    work.sort(
        key=lambda pair: isinstance(pair[1], Ours)
    )  # the peers take longest, so they start first
    workers = min(cores(), len(work) // 2, MOST_WORKERS[device.kind])
    workers = min(workers, getattr(device, "free_bytes", workers * WORKER_BYTES) // WORKER_BYTES)
    if workers < LEAST_WORKERS:
        return
    context = multiprocessing.get_context("spawn")
    taken = context.Value("i", 0)
    arguments = (work, taken, device.kind)
    crew = [context.Process(target=_worker, args=arguments, daemon=True) for _ in range(workers)]
    for process in crew:
        process.start()
    _load_peers([each for _, each in work], device)
    with tqdm(desc="compiling", total=len(work), leave=False, disable=None) as progress:
        while any(process.is_alive() for process in crew):
            time.sleep(0.1)
            progress.update(min(taken.value, len(work)) - progress.n)


def _load_peers(variants: Sequence[Variant], device: Device) -> None:
    """This process has nothing else to do meanwhile, and their first use takes many seconds."""
    for module in {module for each in variants for module in each.needs}:
        with suppress(Exception):
            import_module(module)
    if any(each.name == "torch.compile" for each in variants):
        with suppress(Exception), device.active():
            from numbasoftmax.lab.pytorch import compile_once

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
