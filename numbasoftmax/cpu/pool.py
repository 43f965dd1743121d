"""Threads that share the units of a kernel.

Numba's own threading layers die after `fork` (OpenMP), abort on calls from two threads
(workqueue), or may be missing (TBB). These are plain Python threads in compiled code: they watch a
board for a moment after each job, since waking a thread costs as much as a small job, then sleep.
"""

import ctypes
import functools
import os
import threading
from typing import Any

import numba
import numpy as np

from . import machine
from .simd.compiler import build, inline
from .simd.memory import atomic_add, atomic_read, call_address, peek, poke
from .simd.vectors import smaller
from .spec import SCRATCH

LINE = 128  # bytes between counters that different threads write
# The board. `_POSTED` is odd while a job is open, and `_INSIDE` counts the helpers in it.
_POSTED, _INSIDE, _JOB, _NEXT = 0, LINE, 2 * LINE, 3 * LINE
_PATIENCE = 1 << 19  # looks at the board before a helper sleeps: some 200 microseconds


@inline
def _work(board: int, me: int, scratch: int) -> None:
    """Take turns of one's own share, which keeps it in one's own cache, then of the others'."""
    job = board + _JOB
    kernel, frame, stage = peek(job, me), peek(job + 8, me), peek(job + 16, me)
    units, grain, threads = peek(job + 24, me), peek(job + 32, me), peek(job + 40, me)
    turns = (units + grain - 1) // grain
    for k in range(threads if me < threads else 0):
        share = (me + k) % threads
        while True:
            turn = turns * share // threads + atomic_add(board + _NEXT + share * LINE, 1)
            if turn >= turns * (share + 1) // threads:
                break
            last = smaller((turn + 1) * grain, units)
            call_address(kernel, frame, scratch, stage, turn * grain, last)


@inline
def _lead(board: int, scratch: int, job: tuple[int, ...]) -> None:
    for k in range(len(job)):
        poke(board + _JOB + 8 * k, job[k])
    for share in range(job[-1]):
        poke(board + _NEXT + share * LINE, 0)
    atomic_add(board + _POSTED, 1)
    _work(board, 0, scratch)
    atomic_add(board + _POSTED, 1)
    while atomic_read(board + _INSIDE):
        pass


@inline
def _help(board: int, me: int, scratch: int) -> None:
    done, idle = 0, 0
    while idle < _PATIENCE:
        posted, idle = atomic_read(board + _POSTED), idle + 1
        if posted & 1 and posted != done:
            atomic_add(board + _INSIDE, 1)
            if atomic_read(board + _POSTED) == posted:  # or it closed before we were counted
                _work(board, me, scratch)
                idle = 0 if me < peek(board + _JOB + 40, me) else idle
            atomic_add(board + _INSIDE, -1)
            done = posted


@inline
def _join(
    board: int,
    me: int,
    scratch: int,
    kernel: int,
    frame: int,
    stage: int,
    units: int,
    grain: int,
    threads: int,
) -> None:
    if me:
        _help(board, me, scratch)
    else:
        _lead(board, scratch, (kernel, frame, stage, units, grain, threads))


@functools.cache
def _compiled() -> Any:
    address = machine.load("pool", lambda: build(_join, (numba.int64,) * 9, machine.host()))
    word = ctypes.c_int64
    return ctypes.CFUNCTYPE(None, *[word] * 4, ctypes.c_char_p, *[word] * 4)(address)


def _aligned(memory: np.ndarray) -> int:
    return -(-memory.ctypes.data // LINE) * LINE


class _Scratch(threading.local):
    """A thread's own memory. Only the pages that its tiles touch are ever backed."""

    def __init__(self) -> None:
        self.memory = np.empty(SCRATCH + LINE, np.uint8)
        self.address = _aligned(self.memory)


scratch = _Scratch()


def thread_count() -> int:
    """Numba's, without starting its threading layer, which would reset OpenMP's for PyTorch."""
    try:
        numba.threading_layer()
    except ValueError:
        return numba.config.NUMBA_NUM_THREADS
    return numba.get_num_threads()


class _Pool:
    def __init__(self) -> None:
        self.memory = np.zeros(_NEXT + (numba.config.NUMBA_NUM_THREADS + 1) * LINE, np.uint8)
        self.board = _aligned(self.memory)
        self.busy = threading.Lock()
        self.bells: list[threading.Lock] = []  # a helper sleeps on its bell while that is locked

    def serve(self, me: int, bell: threading.Lock) -> None:
        while bell.acquire():
            _compiled()(self.board, me, scratch.address, 0, None, 0, 0, 0, 0)

    def wake(self, helpers: int) -> None:
        while len(self.bells) < helpers:
            bell = threading.Lock()
            arguments = len(self.bells) + 1, bell
            threading.Thread(None, self.serve, "numbasoftmax", arguments, daemon=True).start()
            self.bells.append(bell)
        for bell in self.bells[:helpers]:
            if bell.locked():
                bell.release()


_pool = _Pool()


def _start_again() -> None:
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_again)


def run(kernel: int, frame: bytes, stages: Any, threads: int) -> bool:
    """Run each `(stage, units, grain)` in turn. False when another caller has the helpers."""
    pool, join = _pool, _compiled()
    if pool.busy.locked():
        return False
    with pool.busy:
        pool.wake(threads - 1)
        for stage, units, grain in stages:
            join(pool.board, 0, scratch.address, kernel, frame, stage, units, grain, threads)
    return True
