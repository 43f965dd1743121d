"""Finds races in a simulated kernel, whichever order its threads happened to run in.

Each word of memory remembers the accesses since it was last written. Each thread has a vector
clock: up to what time it knows the accesses of other threads, and of whole blocks. A barrier merges
the clocks of those who meet. Two accesses race if one writes, and neither thread knew of the other.
"""

import ctypes
import linecache
from collections import defaultdict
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

    def known(self, clock: Clock) -> bool:
        return self.time <= max(clock.get(self.thread, -1), clock.get(self.thread[0], -1))


def merged(clocks: Iterable[Clock]) -> Clock:
    result: Clock = {}
    for clock in {id(each): each for each in clocks}.values():
        result |= {name: time for name, time in clock.items() if time > result.get(name, -1)}
    return result


class History:
    """The accesses to one space of memory, "shared" or "global"."""

    def __init__(self, space: str) -> None:
        self.space = space
        self.words: dict[str, dict[int, list[Access]]] = {k: defaultdict(list) for k in _CONFLICTS}
        self.unwritten: Access | None = None  # the first read of shared memory before any write

    def add(
        self, new: Access, clock: Clock, shuffled_since: Callable[[Access], bool], data: bytes
    ) -> None:
        """Note an access, or raise its race. A write comes here with its `data`, before it is made.

        A shuffle waits for other lanes, but is no fence: it orders only their earlier reads.
        """
        barrier = clock.get(new.thread[0], -1)
        for word in range(new.low & -4, new.high, 4):
            rivals = []
            for kind in _CONFLICTS[new.kind]:
                for old in reversed(self.words[kind].get(word, ())):
                    if old.time <= barrier and old.thread[0] == new.thread[0]:
                        break
                    if old.thread == new.thread or old.low >= new.high or new.low >= old.high:
                        continue
                    if not (old.known(clock) or (kind == "read" and shuffled_since(old))):
                        rivals.append(old)
            if rivals and not self._same_value(word, new, rivals, data):
                raise KernelFault(self._describe(rivals[-1], new))
            if new.kind == "write" and not rivals:
                self._overwrite(word, new)
            elif self.space == "shared" and not self.unwritten:
                writes = self.words["write"].get(word, ())
                if not any(old.low < new.high and new.low < old.high for old in writes):
                    self.unwritten = new
            self.words[new.kind][word].append(new)

    def _same_value(self, word: int, new: Access, rivals: list[Access], data: bytes) -> bool:
        """Threads may all write one value, and each may then read it: the order cannot matter."""
        kinds = {old.kind for old in rivals}
        if "atomic" in kinds or new.kind == "atomic" or "write" not in kinds:
            return False
        if new.kind == "write":
            low, high = max(word, new.low), min(word + 4, new.high)
            return data[low - new.low : high - new.low] == ctypes.string_at(low, high - low)
        racing = {old.time for old in rivals}
        seen = {(old.low, old.high) for old in self.words["write"][word] if old.time not in racing}
        return all((old.low, old.high) in seen for old in rivals)

    def _overwrite(self, word: int, new: Access) -> None:
        """Forget the accesses to the bytes of a word that a write covers."""
        for words in self.words.values():
            if olds := words.pop(word, None):
                words[word] = [
                    old
                    for old in olds
                    if max(old.low, word) < new.low or min(old.high, word + 4) > new.high
                ]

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
