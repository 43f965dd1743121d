"""Fills the compilers' disk caches from several processes, before anything is timed."""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress

from tqdm import tqdm

from numbasoftmax.lab.cases import Case, make_inputs
from numbasoftmax.lab.contenders import Contender
from numbasoftmax.lab.devices import Device, cores, open_device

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
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _hush)
    try:
        jobs = [pool.submit(_run_once, case, entry, device.kind) for case, entry in work]
        for _ in tqdm(as_completed(jobs), "compiling", len(jobs), leave=False, disable=None):
            pass
    finally:
        pool.shutdown(cancel_futures=True)


def _hush() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _run_once(case: Case, contender: Contender, kind: str) -> None:
    device = open_device(kind)
    with suppress(Exception), device.active():
        contender.call(make_inputs(case, device))()
