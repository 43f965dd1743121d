"""Threads that share the units of a kernel.

Numba's own threading layers die after `fork` (OpenMP), abort on calls from two threads
(workqueue), or may be missing (TBB). These are plain Python threads in compiled code: they watch a
board for a moment after each job, since waking a thread costs as much as a small job, then sleep.
"""

import ctypes
import functools
import os
import struct
import threading
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from ..compiling import machine
from ..compiling.compiler import build, inline
from ..compiling.memory import atomic_add, atomic_read, call_address, peek, poke
from ..compiling.vectors import smaller
from ..spec import SCRATCH
from .threads import thread_count as thread_count

MOST_THREADS = 1024  # the shares that the board has room for
APART = 128  # bytes between counters that different threads write
# The board. `_POSTED` is odd while a job is open, and `_INSIDE` counts the helpers in it.
# `_JOB` has the frame, the threads and the stage; `_NEXT` the units taken from each share.
_POSTED, _INSIDE, _JOB, _NEXT = 0, APART, 2 * APART, 3 * APART
_PATIENCE = 1 << 19  # looks at the board before a helper sleeps: some 200 microseconds


@inline
def _work(board: int, me: int, scratch: int) -> None:
    """Take turns of one's own share, which keeps it in one's own cache, then of the others'."""
    job = board + _JOB
    frame, threads, task = peek(job, me), peek(job + 8, me), peek(job + 16, me)
    kernel, stage = peek(task, me), peek(task + 8, me)
    units, grain = peek(task + 16, me), peek(task + 24, me)
    for k in range(threads if me < threads else 0):
        share = (me + k) % threads
        start, stop = units * share // threads, units * (share + 1) // threads
        while True:
            first = start + atomic_add(board + _NEXT + share * APART, grain)
            if first >= stop:
                break
            call_address(kernel, frame, scratch, stage, first, smaller(first + grain, stop))


@inline
def _lead(board: int, scratch: int, frame: int, schedule: int, threads: int) -> None:
    poke(board + _JOB, frame)
    poke(board + _JOB + 8, threads)
    while peek(schedule, schedule):
        poke(board + _JOB + 16, schedule)
        for share in range(threads):
            poke(board + _NEXT + share * APART, 0)
        atomic_add(board + _POSTED, 1)
        _work(board, 0, scratch)
        atomic_add(board + _POSTED, 1)
        while atomic_read(board + _INSIDE):
            pass
        schedule += 32


@inline
def _help(board: int, me: int, scratch: int) -> None:
    done, idle = 0, 0
    while idle < _PATIENCE:
        posted, idle = atomic_read(board + _POSTED), idle + 1
        if posted & 1 and posted != done:
            atomic_add(board + _INSIDE, 1)
            if atomic_read(board + _POSTED) == posted:  # or it closed before we were counted
                _work(board, me, scratch)
                idle = 0 if me < peek(board + _JOB + 8, me) else idle
            atomic_add(board + _INSIDE, -1)
            done = posted


@inline
def _join(board: int, me: int, scratch: int, frame: int, schedule: int, threads: int) -> None:
    if me:
        _help(board, me, scratch)
    else:
        _lead(board, scratch, frame, schedule, threads)


@functools.cache
def _compiled() -> Any:
    host = machine.host()
    address = machine.load("pool", host, lambda: build(_join, (numba.int64,) * 6, host))
    word, data = ctypes.c_int64, ctypes.c_char_p
    return ctypes.CFUNCTYPE(None, word, word, word, data, data, word)(address)


def _aligned(memory: np.ndarray) -> int:
    return -(-memory.ctypes.data // APART) * APART


class _Scratch(threading.local):
    """A thread's own memory. Only the pages that its tiles touch are ever backed.

    A caller holds the array beside its address: at exit, Python frees a daemon thread's
    `threading.local` even while that thread is in a kernel.
    """

    def __init__(self) -> None:
        memory = np.empty(SCRATCH + APART, np.uint8)
        self.held = _aligned(memory), memory


scratch = _Scratch()


class _Pool:
    def __init__(self) -> None:
        self.memory = np.zeros(_NEXT + (MOST_THREADS + 1) * APART, np.uint8)
        self.board = _aligned(self.memory)
        self.busy = threading.Lock()
        self.bells: list[threading.Lock] = []  # a helper sleeps on its bell while that is locked

    def serve(self, me: int, bell: threading.Lock) -> None:
        own, _memory = scratch.held
        while bell.acquire():
            _compiled()(self.board, me, own, None, None, 0)

    def wake(self, helpers: int) -> None:
        while len(self.bells) < helpers:
            bell = threading.Lock()
            arguments = len(self.bells) + 1, bell
            try:
                threading.Thread(None, self.serve, "numbasoftmax", arguments, daemon=True).start()
            except RuntimeError:  # at exit, or at a limit on threads: the others take its share
                break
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


def schedule(kernel: int, stages: Sequence[tuple[int, int, int]]) -> bytes:
    """What `run` takes: each `(stage, units, grain)` after its kernel's address, and then a 0."""
    return b"".join(struct.pack("4q", kernel, *stage) for stage in stages) + bytes(8)


def run(schedule: bytes, frame: bytes, own: int, threads: int) -> bool:
    """Run the stages in turn, with `own` as scratch. False when another caller has the helpers."""
    pool, join, threads = _pool, _compiled(), min(threads, MOST_THREADS)
    if pool.busy.locked():
        return False
    with pool.busy:
        pool.wake(threads - 1)
        join(pool.board, 0, own, frame, schedule, threads)
    return True
