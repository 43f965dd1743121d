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
from ..compiling.memory import (
    atomic_add,
    atomic_read,
    atomic_swap,
    call_address,
    pause,
    peek,
    poke,
    publish,
)
from ..compiling.vectors import smaller
from ..spec import SCRATCH
from .threads import thread_count as thread_count

MOST_THREADS = 1024  # the shares that the board has room for
APART = 128  # bytes between counters that different threads write
# The board. `_JOB` has the frame, the threads and the stage. From `_TICKETS` on, each thread's
# share has a count of the tickets left, each for a few units. `_OWED` counts those not yet done.
_JOB, _OWED, _TICKETS = 0, APART, 2 * APART
_PATIENCE = 1 << 13  # pauses before a helper sleeps: some 200 microseconds


@inline
def _share(task: int, share: int, threads: int) -> tuple[int, int, int]:
    """Its first unit, its end, and its tickets. The first share is never empty."""
    units, grain = peek(task + 16, task), peek(task + 24, task)
    start, stop = -(-units * share // threads), -(-units * (share + 1) // threads)
    return start, stop, -((start - stop) // grain)


@inline
def _drain(board: int, share: int, scratch: int) -> None:
    """Do what is left of a share. The job is read with a ticket in hand, so it cannot end."""
    counter, done = board + _TICKETS + share * APART, 0
    while atomic_read(counter) > 0:
        left = atomic_add(counter, -1)
        if left <= 0:
            break
        frame, task = peek(board + _JOB, done), peek(board + _JOB + 16, done)
        start, stop, tickets = _share(task, share, peek(board + _JOB + 8, done))
        kernel, stage, grain = peek(task, done), peek(task + 8, done), peek(task + 24, done)
        first = start + (tickets - left) * grain
        call_address(kernel, frame, scratch, stage, first, smaller(first + grain, stop))
        done += 1
    if done:
        atomic_add(board + _OWED, -done)


@inline
def _work(board: int, me: int, scratch: int) -> None:
    """One's own share first, which keeps it in one's own cache, and then the others'."""
    threads = atomic_read(board + _JOB + 8)
    for k in range(threads):
        if k and not atomic_read(board + _OWED):
            break
        _drain(board, (me + k) % threads, scratch)


@inline
def _lead(board: int, scratch: int, frame: int, schedule: int, threads: int) -> None:
    poke(board + _JOB, frame)
    poke(board + _JOB + 8, threads)
    while peek(schedule, schedule):
        poke(board + _JOB + 16, schedule)
        owed = 0
        for share in range(threads):
            _, _, tickets = _share(schedule, share, threads)
            owed += tickets
        atomic_swap(board + _OWED, owed)
        for share in range(threads):
            _, _, tickets = _share(schedule, share, threads)
            if tickets:
                publish(board + _TICKETS + share * APART, tickets)
        _work(board, 0, scratch)
        while atomic_read(board + _OWED):
            pause()
        schedule += 32


@inline
def _help(board: int, me: int, scratch: int) -> None:
    idle = 0
    while idle < _PATIENCE:
        if atomic_read(board + _TICKETS + me * APART) > 0:
            _work(board, me, scratch)
            idle = 0
        pause()
        idle += 1


@inline
def _join(board: int, me: int, scratch: int, frame: int, schedule: int, threads: int) -> None:
    if me:
        _help(board, me, scratch)
    else:
        _lead(board, scratch, frame, schedule, threads)


@functools.cache
def _compiled() -> Any:
    host = machine.host()
    code = machine.load("pool", host, lambda: build(_join, (numba.int64,) * 6, host))
    word, data = ctypes.c_int64, ctypes.c_char_p
    return ctypes.CFUNCTYPE(None, word, word, word, data, data, word)(machine.pinned(code))


def aligned(size: int) -> tuple[int, np.ndarray]:
    """The address of so many new bytes, and the array that owns them."""
    memory = np.empty(size + APART, np.uint8)
    return -(-memory.ctypes.data // APART) * APART, memory


class _Scratch(threading.local):
    """A thread's own memory. Only the pages that its tiles touch are ever backed.

    A caller holds the array beside its address: at exit, Python frees a daemon thread's
    `threading.local` even while that thread is in a kernel.
    """

    def __init__(self) -> None:
        self.held = aligned(SCRATCH)


scratch = _Scratch()


class _Pool:
    def __init__(self) -> None:
        self.board, self.memory = aligned(_TICKETS + MOST_THREADS * APART)
        self.memory.fill(0)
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
    pool, join = _pool, _compiled()
    if pool.busy.locked():
        return False
    with pool.busy:
        pool.wake(threads - 1)
        join(pool.board, 0, own, frame, schedule, threads)
    return True
