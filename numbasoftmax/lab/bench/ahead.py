"""Fills the compilers' disk caches from several processes, before anything is timed."""

import multiprocessing
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from tqdm import tqdm

from numbasoftmax.lab.cases import Case, make_inputs
from numbasoftmax.lab.contenders import Contender
from numbasoftmax.lab.devices import Device, as_tensor, cores, open_device
from numbasoftmax.lab.peers import compiled

WORKER_BYTES = 9 * 2**29  # of GPU memory: a context, and the largest case
LEAST_WORKERS = 3  # fewer do not repay their start
MOST_WORKERS = {"cpu": 6, "gpu": 16}  # the CPU has few kernels, which more would compile twice


def compile_ahead(work: Sequence[tuple[Case, Contender]], device: Device) -> None:
    """Run each contender that compiles once on its case. What fails here is reported when timed."""
    work = [(case, entry) for case, entry in work if entry.compiles and entry.takes(case, device)]
    work.sort(key=lambda pair: pair[1].strict)  # the peers take longest, so they start first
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
    _load_peers([entry for _, entry in work], device)
    with tqdm(desc="compiling", total=len(work), leave=False, disable=None) as progress:
        while any(process.is_alive() for process in crew):
            time.sleep(0.1)
            progress.update(min(taken.value, len(work)) - progress.n)


def _load_peers(contenders: Sequence[Contender], device: Device) -> None:
    """This process has nothing else to do meanwhile, and their first use takes many seconds."""
    for module in {module for entry in contenders for module in entry.needs}:
        with suppress(Exception):
            import_module(module)
    if any(entry.name == "torch.compile" for entry in contenders):
        with suppress(Exception), device.active():
            compiled(lambda x: x + x, None)(as_tensor(device.random((8,), "float32", 0)))


def _worker(work: Sequence[tuple[Case, Contender]], taken: Any, kind: str) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which `os._exit` would leak
    device = open_device(kind)
    while True:
        with taken.get_lock():
            place, taken.value = taken.value, taken.value + 1
        if place >= len(work):
            os._exit(0)  # the caches are written, and tearing the libraries down takes seconds
        case, contender = work[place]
        # A kernel that faults makes `active` raise, which leaves the rest to the other workers.
        with device.active(), case.mode(), suppress(Exception):
            contender.call(make_inputs(case, device))()
