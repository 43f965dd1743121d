"""Finds races in a simulated kernel, whichever order its threads happened to run in.

Each word of memory remembers the accesses since it was last written. Each thread has a vector
clock: up to what time it knows the accesses of other threads, and of whole blocks. A barrier merges
the clocks of those who meet. Two accesses race if one writes, and neither thread knew of the other.
"""

import ctypes
import linecache
from collections.abc import Callable, Iterable
from types import CodeType
from typing import NamedTuple

Name = tuple[int, int]  # of a thread: its block's number, and its own
Clock = dict[Name | int, int]  # by a thread's name, or by a block's number
_CONFLICTS = {
    "read": ("write", "atomic"),
    "atomic": ("write", "read"),
    "write": ("write", "atomic", "read"),
}
_VERBS = {"read": "reads", "write": "writes", "atomic": "updates it atomically"}


class KernelFault(RuntimeError):
    """What a GPU leaves undefined, and may get right by luck: a race, or a bad mask."""


class Line(NamedTuple):
    code: CodeType
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.code.co_filename, self.number).strip()
        return f"in {self.code.co_name}, line {self.number}: {text}"


class Access(NamedTuple):
    kind: str  # "read", "write" or "atomic"
    thread: Name
    time: int
    low: int  # its first byte
    high: int
    line: Line

    def __str__(self) -> str:
        block, thread = self.thread
        return f"thread {thread} of block {block} {_VERBS[self.kind]}, {self.line}"

    def overlaps(self, other: "Access") -> bool:
        return self.low < other.high and other.low < self.high

    def covers(self, other: "Access", word: int) -> bool:
        """Whether it has all of the other's bytes in a word."""
        return self.low <= max(other.low, word) and min(other.high, word + 4) <= self.high


def merged(clocks: Iterable[Clock]) -> Clock:
    result: Clock = {}
    for clock in {id(each): each for each in clocks}.values():
        result |= {name: time for name, time in clock.items() if time > result.get(name, -1)}
    return result


class History:
    """The accesses to one space of memory, "shared" or "global"."""

    def __init__(self, space: str) -> None:
        self.space = space
        self.words: dict[int, dict[str, list[Access]]] = {}  # by address, and then by kind
        self.unwritten: Access | None = None  # the first read of shared memory before any write

    def add(
        self, new: Access, clock: Clock, shuffled_since: Callable[[Access], bool], data: bytes
    ) -> None:
        """Note an access, or raise its race. A write comes here with its `data`, before it is made.

        A shuffle waits for other lanes, but is no fence: it orders only their earlier reads.
        """
        for word in range(new.low & -4, new.high, 4):
            if earlier := self.words.setdefault(word, {}):
                rivals = _unknown(earlier, new, clock)
                rivals = [old for old in rivals if not (old.kind == "read" and shuffled_since(old))]
                if rivals and not _same_value(earlier, word, new, rivals, data):
                    raise KernelFault(self._describe(rivals[-1], new))
                if new.kind == "write" and not rivals:  # forget what it covers
                    for olds in earlier.values():
                        olds[:] = [old for old in olds if not new.covers(old, word)]
            if new.kind != "write" and self.space == "shared" and not self.unwritten:
                self.unwritten = None if any(map(new.overlaps, earlier.get("write", ()))) else new
            earlier.setdefault(new.kind, []).append(new)

    def _describe(self, first: Access, second: Access) -> str:
        (block, one), (other_block, other) = first.thread, second.thread
        advice = "Put cuda.syncthreads() between them"
        if one // 32 == other // 32:
            advice += ", or cuda.syncwarp() if only lanes of one warp share it"
        if block != other_block or first.kind == second.kind:
            advice = "Give each its own element, or use an atomic"
        return (
            f"A race on {self.space} memory: two threads use one element, in no fixed order.\n"
            f"  {first}\n  {second}\n{advice}."
        )


def _unknown(earlier: dict[str, list[Access]], new: Access, clock: Clock) -> list[Access]:
    """The accesses that conflict with a new one, and that its thread's clock does not cover."""
    block, found = new.thread[0], []
    barrier = clock.get(block, -1)
    for kind in _CONFLICTS[new.kind]:
        for old in reversed(earlier.get(kind, ())):
            if old.time <= barrier and old.thread[0] == block:
                break  # the rest came before that barrier too
            known = old.time <= max(clock.get(old.thread, -1), clock.get(old.thread[0], -1))
            if old.thread != new.thread and not known and new.overlaps(old):
                found.append(old)
    return found


def _same_value(
    earlier: dict[str, list[Access]], word: int, new: Access, rivals: list[Access], data: bytes
) -> bool:
    """Threads may all write one value, and each may then read it: the order cannot matter."""
    kinds = {old.kind for old in rivals}
    if "atomic" in (new.kind, *kinds) or "write" not in kinds:
        return False
    if new.kind == "write":
        low, high = max(word, new.low), min(word + 4, new.high)
        return data[low - new.low : high - new.low] == ctypes.string_at(low, high - low)
    racing = {old.time for old in rivals}
    seen = {(old.low, old.high) for old in earlier["write"] if old.time not in racing}
    return all((old.low, old.high) in seen for old in rivals)
