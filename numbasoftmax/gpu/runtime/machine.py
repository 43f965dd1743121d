"""A GPU's threads and memory, played on the CPU, for the simulator.

Numba's own simulator gives each CUDA thread an OS thread and polls them. That takes seconds a
block, and has no shuffles or clusters. Here threads are greenlets that run until they must wait for
each other. So a run is repeatable, and a missing barrier gives a wrong result every time.
"""

import collections
import ctypes
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

FIXED_BYTES = 48 * 1024  # of a block's shared memory; the dynamic part follows
SHARED_BYTES = FIXED_BYTES + 227 * 1024
Region = tuple[int, int]  # the lowest address, and past the highest


@dataclass
class Meeting:
    """Threads that wait for each other: a warp, a block or a cluster."""

    alive: int = 0
    waiting: list["Thread"] = field(default_factory=list)
    offers: dict[int, Any] = field(default_factory=dict)


@dataclass
class Block:
    number: int
    shared: np.ndarray = field(default_factory=lambda: np.full(SHARED_BYTES, 0xFF, np.uint8))
    arrays: dict[Any, np.ndarray] = field(default_factory=dict)
    used: int = 0


@dataclass
class Thread:
    number: int
    block: Block
    meetings: dict[str, Meeting]
    task: Any = None
    copies: list[Any] = field(default_factory=list)  # asynchronous, and not yet waited for


class _State(threading.local):
    thread: Thread
    blocks: list[Block]
    regions: list[Region]
    shared: list[Region]
    ready: collections.deque[Thread]


state = _State()


def run(
    body: Callable[[], None], blocks: int, threads: int, cluster: int, regions: Iterable[Region]
) -> None:
    """Run `body` as each thread of a grid, one cluster at a time. It may touch only `regions`."""
    from greenlet import greenlet

    regions = list(regions)
    for first in range(0, blocks, cluster):
        state.blocks = [Block(number) for number in range(first, first + cluster)]
        starts = [block.shared.ctypes.data for block in state.blocks]
        state.regions, state.shared = regions, [(start, start + SHARED_BYTES) for start in starts]
        state.ready = collections.deque()
        meetings: dict[Any, Meeting] = collections.defaultdict(Meeting)
        for block in state.blocks:
            for number in range(threads):
                keys = {"warp": (block.number, number // 32), "block": block.number, "cluster": ()}
                mine = {scope: meetings[key] for scope, key in keys.items()}
                state.ready.append(Thread(number, block, mine, greenlet(_quietly(body))))
                for meeting in mine.values():
                    meeting.alive += 1
        while state.ready:
            _resume(state.ready.popleft())
        if meetings[()].alive:
            raise RuntimeError("deadlock: threads wait at different barriers or shuffles")


def _quietly(body: Callable[[], None]) -> Callable[[], None]:
    return np.errstate(all="ignore")(body)  # a GPU overflows without a word


def _resume(thread: Thread) -> None:
    state.thread = thread
    try:
        thread.task.switch()
    except Exception as error:
        error.add_note(f"in thread {thread.number} of block {thread.block.number}")
        raise
    if thread.task.dead:
        for meeting in thread.meetings.values():
            meeting.alive -= 1
            _release(meeting)


def _release(meeting: Meeting) -> None:
    if meeting.waiting and len(meeting.waiting) == meeting.alive:
        state.ready.extendleft(reversed(meeting.waiting))  # a warp runs ahead as far as it can
        meeting.waiting, meeting.offers = [], {}


def meet(scope: str, offer: Any = None) -> dict[int, Any]:
    """Wait for the "warp", "block" or "cluster". Returns what each thread offered, by number."""
    thread = state.thread
    meeting = thread.meetings[scope]
    offers = meeting.offers
    offers[thread.number] = offer
    meeting.waiting.append(thread)
    _release(meeting)
    thread.task.parent.switch()
    return offers


def shuffle(value: Any, source: Callable[[int], int]) -> Any:
    warp, lane = divmod(state.thread.number, 32)
    return meet("warp", value).get(warp * 32 + source(lane), value)


def shared_array(key: Any, shape: Any, dtype: Any) -> np.ndarray:
    """The block's array for `key`. It starts as NaN, to expose a read before any write."""
    block = state.thread.block
    if shape == 0:
        return block.shared[FIXED_BYTES + -block.shared.ctypes.data % 16 :]
    if key not in block.arrays:
        start = block.used + -(block.shared.ctypes.data + block.used) % 16
        block.used = start + int(np.prod(shape)) * np.dtype(dtype).itemsize
        block.arrays[key] = block.shared[start : block.used].view(dtype).reshape(shape)
    return block.arrays[key]


def in_block(address: int, rank: int) -> int:
    return address - state.thread.block.shared.ctypes.data + state.blocks[rank].shared.ctypes.data


def read(addresses: np.ndarray, dtype: Any, space: str = "generic") -> np.ndarray:
    memory, indices = _window(addresses, np.dtype(dtype), space)
    return memory[indices]


def write(addresses: np.ndarray, values: np.ndarray, space: str = "generic") -> None:
    memory, indices = _window(addresses, values.dtype, space)
    memory[indices] = values


def _window(addresses: np.ndarray, dtype: np.dtype, space: str) -> tuple[np.ndarray, np.ndarray]:
    places = addresses.tolist()
    if not places:
        return np.empty(0, dtype), addresses
    low, high = min(places), max(places) + dtype.itemsize
    if not any(start <= low and high <= end for start, end in state.regions):
        if not any(start <= low and high <= end for start, end in state.shared):
            raise IndexError(f"out of bounds: bytes {low:#x} to {high:#x} lie in no array")
        if space != "generic":
            raise ValueError(
                f'shared memory needs a format whose space is "generic", not "{space}"'
            )
    everything: Any = (ctypes.c_char * 2**62).from_address(low)  # one type for every size
    memory = np.frombuffer(everything, dtype, (high - low) // dtype.itemsize)
    return memory, (addresses - low) // dtype.itemsize
