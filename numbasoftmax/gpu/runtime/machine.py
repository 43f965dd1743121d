"""A GPU's threads and memory, played on the CPU, for the simulator.

Numba's own simulator gives each CUDA thread an OS thread and polls them. That takes seconds a
block, and has no shuffles or clusters. Here threads are greenlets that run until they must wait for
each other, so a run is repeatable. `races.py` finds what another order would have changed.
"""

import collections
import ctypes
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from ...compile_thread import without_gc
from .races import Access, Clock, History, KernelFault, Line, Name, merged

FIXED_BYTES = 48 * 1024  # of a block's shared memory; the dynamic part follows
SHARED_BYTES = FIXED_BYTES + 227 * 1024
WHOLE_WARP = 0xFFFFFFFF
_MACHINERY = (__package__, "numbasoftmax.gpu.instructions")  # modules that hold no kernel's lines
Region = tuple[int, int]  # the lowest address, and past the highest


class Event(NamedTuple):
    """One thread's share of one instruction."""

    kind: str  # such as "global read", "shared write", "shuffle", "barrier" or "special"
    launch: int
    block: int
    thread: int
    instruction: int  # the same for all threads at one place in the kernel, between two barriers
    address: Any  # or the lane that was absent, or the value that was beaten in a `max`
    size: int  # in bytes; or how many values, where there is no address
    line: Line


@dataclass
class Meeting:
    """Threads that wait for each other at one barrier, shuffle or vote."""

    arrived: int = 0  # a bit for each
    waiting: list["Thread"] = field(default_factory=list)
    offers: dict[int, Any] = field(default_factory=dict)


@dataclass
class Group:
    """A warp, a block or a cluster."""

    alive: int = 0  # a bit for each thread
    meetings: dict[tuple[Any, int], Meeting] = field(default_factory=dict)  # by purpose and mask
    shuffles: dict[int, int] = field(default_factory=dict)  # the time of the last, by its mask


@dataclass
class Block:
    number: int
    shared: np.ndarray = field(default_factory=lambda: allocate(SHARED_BYTES, np.uint8))
    arrays: dict[Any, np.ndarray] = field(default_factory=dict)
    used: int = 0


@dataclass
class Thread:
    number: int
    block: Block
    groups: dict[str, tuple[Group, int]]  # by scope, with its own bit in each
    task: Any
    clock: Clock = field(default_factory=dict)  # shared with others, so never changed in place
    fenced: bool = False
    barriers: int = 0  # that it has passed
    copies: list[Any] = field(default_factory=list)  # asynchronous, and not yet waited for

    def __post_init__(self) -> None:
        self.name: Name = self.block.number, self.number


class _State(threading.local):
    thread: Thread
    blocks: list[Block]
    regions: list[Region]
    shared: list[Region]
    ready: collections.deque[Thread]
    histories: dict[str, History]
    published: dict[int, Clock]  # by the address of an atomic
    positions: dict[int, list[Any]]  # in the source, by the `id` of a function's code
    time = 0  # counts accesses
    launch = 0
    log: list[Event] | None = None
    tells_instructions = True


state = _State()


# Running a grid


def run(
    body: Callable[[], None], blocks: int, threads: int, cluster: int, regions: Iterable[Region]
) -> None:
    """Run `body` as each thread of a grid, one cluster at a time. It may touch only `regions`."""
    from greenlet import greenlet

    state.regions, state.histories = list(regions), {"global": History("global")}
    state.published, state.positions, state.launch = {}, {}, state.launch + 1
    quietly = np.errstate(all="ignore")(body)  # a GPU overflows without a word
    for first in range(0, blocks, cluster):
        state.blocks = [Block(number) for number in range(first, first + cluster)]
        starts = [block.shared.ctypes.data for block in state.blocks]
        state.shared = [(start, start + SHARED_BYTES) for start in starts]
        groups: dict[Any, Group] = collections.defaultdict(Group)
        everyone = []
        for rank, block in enumerate(state.blocks):
            for number in range(threads):
                mine = {
                    "warp": (groups[rank, number // 32], 1 << number % 32),
                    "block": (groups[rank], 1 << number),
                    "cluster": (groups[()], 1 << rank * threads + number),
                }
                everyone.append(Thread(number, block, mine, greenlet(quietly)))
                for group, bit in mine.values():
                    group.alive |= bit
        with without_gc():  # the histories of accesses are many, and have no cycles
            _run_cluster(everyone)


def _run_cluster(threads: list[Thread]) -> None:
    state.ready = collections.deque(threads)
    shared = state.histories["shared"] = History("shared")
    try:
        while state.ready:
            _resume(state.ready.popleft())
    except Exception as error:
        if isinstance(error, KernelFault):
            raise
        if not shared.unwritten:  # else its garbage is the likelier cause
            error.add_note(f"in thread {state.thread.number} of block {state.thread.block.number}")
            raise
    if shared.unwritten:  # only now, since a write that came later would have shown a race
        raise KernelFault(f"A read of shared memory that nothing wrote.\n  {shared.unwritten}")
    if stuck := {_line(t.task.gr_frame): t.number for t in threads if not t.task.dead}:
        places = [f"\n  thread {number} waits {line}" for line, number in stuck.items()]
        raise KernelFault(
            "A deadlock: all threads must reach the same barrier, and all the lanes in a mask must "
            f"shuffle with that mask.{''.join(places)}"
        )


def _resume(thread: Thread) -> None:
    state.thread = thread
    thread.task.switch()
    if thread.task.dead:  # nobody waits for a thread that has returned
        for group, bit in thread.groups.values():
            group.alive ^= bit
            for key, meeting in list(group.meetings.items()):
                if meeting.arrived == key[1] & group.alive:
                    _release(group, key)


def _line(frame: Any) -> Line:
    """The kernel's own line, on which a frame of the simulator is at work."""
    while frame.f_globals.get("__name__", "").startswith(_MACHINERY) and frame.f_back:
        frame = frame.f_back
    return Line(frame.f_code, frame.f_lineno)


# Waiting for other threads


def meet(scope: str, purpose: Any, offer: Any = None, mask: int = -1) -> dict[int, Any]:
    """Wait for the threads of the "warp", "block" or "cluster" that are in the mask.

    Returns what each offered, by its lane in a warp, or else by its number.
    """
    thread = state.thread
    group, bit = thread.groups[scope]
    place, key = thread.number, (purpose, mask)
    if scope == "warp":
        place, key = place % 32, (purpose, int(mask) & WHOLE_WARP)
        if not key[1] & bit:
            raise KernelFault(
                f"Lane {place} is not in its own mask, {key[1]:#x}. A mask names all the lanes "
                f"that take part.\n  {_line(sys._getframe())}"
            )
    meeting = group.meetings.get(key) or group.meetings.setdefault(key, Meeting())
    meeting.arrived |= bit
    meeting.offers[place] = offer
    meeting.waiting.append(thread)
    if meeting.arrived == key[1] & group.alive:
        _release(group, key)
    thread.task.parent.switch()
    return meeting.offers


def _release(group: Group, key: tuple[Any, int]) -> None:
    purpose, mask = key
    waiting = group.meetings.pop(key).waiting
    state.ready.extendleft(reversed(waiting))  # a warp runs ahead as far as it can
    if purpose in ("shuffle", "vote"):
        group.shuffles[mask] = state.time
        return
    names = (t.name if purpose == "syncwarp" else t.block.number for t in waiting)
    clock = merged([*(t.clock for t in waiting), dict.fromkeys(names, state.time)])
    for thread in waiting:
        thread.clock = clock


def barrier(scope: str, offer: Any = None) -> dict[int, Any]:
    """Wait for the whole "block" or "cluster", at this very line."""
    note("barrier")
    state.thread.barriers += 1
    return meet(scope, _line(sys._getframe()), offer)


def shuffle(value: Any, source: Callable[[int], int], mask: int = WHOLE_WARP) -> Any:
    """The value of the lane `source(lane)`, or our own if that is outside the warp."""
    if state.log is not None:
        note("shuffle", size=_words(value))
    offers, lane = meet("warp", "shuffle", value, mask), source(state.thread.number % 32)
    if lane in offers or not 0 <= lane < 32:
        return offers.get(lane, value)
    note("absent lane", lane)  # no fault yet: the kernel may never use the value
    return garbage(value)


def vote(flag: Any, mask: int = WHOLE_WARP) -> dict[int, Any]:
    """The flag of each lane in the mask."""
    note("shuffle")
    return meet("warp", "vote", flag, mask)


def pause() -> None:
    """Let the other threads run first."""
    state.ready.append(state.thread)
    state.thread.task.parent.switch()


def garbage(like: Any) -> Any:
    """An undefined value. A maximum would drop NaN, so it is infinite, with the block's sign."""
    if isinstance(like, tuple):
        return tuple(map(garbage, like))
    huge = np.inf if np.asarray(like).dtype.kind in "fV" else 0x7F7F7F7F
    values = np.full(np.shape(like), huge * (-1) ** state.thread.block.number)
    return values.astype(np.asarray(like).dtype)[()]


def _words(value: Any) -> int:
    if isinstance(value, tuple):
        return sum(map(_words, value))
    return -(-np.asarray(value).nbytes // 4)


# The log, from which the workbench counts and draws


@contextmanager
def recording(instructions: bool = True) -> Iterator[list[Event]]:
    """Log what every simulated thread does meanwhile. Telling `instructions` apart is slow."""
    before, state.log, state.tells_instructions = state.log, [], instructions
    try:
        yield state.log
    finally:
        state.log = before


def note(kind: str, address: Any = 0, size: int = 1, part: int = 0) -> None:
    """Log an event, if a log is kept. `part` tells apart the instructions of one call."""
    if state.log is None:
        return
    thread, frame = state.thread, sys._getframe(1)
    place: list[Any] = [part, thread.barriers]
    caller: FrameType | None = frame if state.tells_instructions else None
    while caller:
        place.append(call_site(caller))
        caller = caller.f_back
    state.log.append(
        Event(kind, state.launch, *thread.name, hash(tuple(place)), address, size, _line(frame))
    )


def call_site(frame: FrameType) -> tuple[int, Any]:
    """Where in its source a frame is. `f_lasti` alone shifts as Python warms up."""
    code = frame.f_code
    if id(code) not in state.positions:
        state.positions[id(code)] = list(code.co_positions())
    return id(frame.f_globals), state.positions[id(code)][frame.f_lasti // 2]


def special(function: Callable[..., Any], *values: Any) -> Any:
    """Apply a function of the special function unit, such as `np.exp`."""
    result = function(*values)
    if state.log is not None:
        note("special", size=np.size(result))
        if np.any((result == np.inf) & (values[0] < np.inf)):
            note("overflow")
    return result


# Memory


def allocate(shape: Any, dtype: Any) -> np.ndarray:
    """An array that is aligned as on a GPU. It starts as NaN, to expose what no thread writes."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = np.full(size + 256, 0xFF, np.uint8)
    return room[-room.ctypes.data % 256 :][:size].view(dtype).reshape(shape)


def shared_array(key: Any, shape: Any, dtype: Any) -> np.ndarray:
    """The block's array for `key`. With a shape of 0, it is the dynamic part."""
    block = state.thread.block
    if shape == 0:
        return block.shared[FIXED_BYTES:].view(dtype)
    if key not in block.arrays:
        start = block.used + -block.used % 16
        block.used = start + int(np.prod(shape)) * np.dtype(dtype).itemsize
        block.arrays[key] = block.shared[start : block.used].view(dtype).reshape(shape)
    return block.arrays[key]


def in_block(address: int, rank: int) -> int:
    return address - state.thread.block.shared.ctypes.data + state.blocks[rank].shared.ctypes.data


def touch(space: str, kind: str, address: int, size: int, data: bytes = b"", part: int = 0) -> None:
    """Log a "read", an "atomic" or a "write" of `data` before it happens, and raise its race."""
    thread = state.thread
    state.time += 1
    if state.log is not None:
        note(f"{space} {kind}", address, size, part)
    access = Access(kind, thread.name, state.time, address, address + size, _line(sys._getframe()))
    state.histories[space].add(access, thread.clock, _shuffled_since, data)
    if kind == "atomic":  # after a fence, it passes on all that this thread knows
        known = [thread.clock, state.published.get(address, {})]
        thread.clock = merged(known)
        if thread.fenced:
            state.published[address] = thread.clock | {thread.name: state.time}


def _shuffled_since(access: Access) -> bool:
    """Whether this thread and the one that made an access have met in a shuffle since."""
    (block, other), thread = access.thread, state.thread
    warp, bit = thread.groups["warp"]
    both = bit | 1 << other % 32
    met = any(mask & both == both and time >= access.time for mask, time in warp.shuffles.items())
    return met and (block, other // 32) == (thread.block.number, thread.number // 32)


def read(
    addresses: np.ndarray, inside: np.ndarray, dtype: Any, space: str = "generic", count: int = 1
) -> np.ndarray:
    """The elements at those addresses that are inside. An instruction moves `count` of them."""
    memory, indices, found = window(addresses[inside], np.dtype(dtype), space)
    _touch_each(found, addresses, inside, count, memory.itemsize)
    return memory[indices]


def write(
    addresses: np.ndarray,
    inside: np.ndarray,
    values: np.ndarray,
    space: str = "generic",
    count: int = 1,
) -> None:
    """The reverse of `read`. There is a value for each address, inside or not."""
    memory, indices, found = window(addresses[inside], values.dtype, space)
    _touch_each(found, addresses, inside, count, memory.itemsize, values)
    memory[indices] = values[inside]


def _touch_each(
    space: str, addresses: np.ndarray, inside: np.ndarray, count: int, size: int, values: Any = None
) -> None:
    """Global memory is large, so the library's accesses to it are followed only in a recording."""
    if space == "global" and state.log is None:
        return
    kind, data = ("read", b"") if values is None else ("write", values.tobytes())
    size *= count
    pairs = zip(addresses.flat[::count].tolist(), inside.flat[::count].tolist(), strict=True)
    for part, (address, is_inside) in enumerate(pairs):
        if is_inside:
            touch(space, kind, address, size, data[part * size : (part + 1) * size], part)


def window(
    addresses: np.ndarray, dtype: np.dtype, space: str = "generic"
) -> tuple[np.ndarray, np.ndarray, str]:
    """An array over some addresses, their indices in it, and whether it is "global" or "shared"."""
    places, found = addresses.tolist(), "global"
    if not places:
        return np.empty(0, dtype), addresses, found
    low, high = min(places), max(places) + dtype.itemsize
    if not any(start <= low and high <= end for start, end in state.regions):
        if not any(start <= low and high <= end for start, end in state.shared):
            raise IndexError(f"out of bounds: bytes {low:#x} to {high:#x} lie in no array")
        if space != "generic":
            raise ValueError(
                f'shared memory needs a format whose space is "generic", not "{space}"'
            )
        found = "shared"
    everything: Any = (ctypes.c_char * 2**62).from_address(low)  # one type for every size
    memory = np.frombuffer(everything, dtype, (high - low) // dtype.itemsize)
    return memory, (addresses - low) // dtype.itemsize, found
