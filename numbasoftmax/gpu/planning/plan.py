"""A strategy with its launch shape, and how to override the one that `planner` would choose."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

HELD = ("warp", "block", "cluster")  # in registers
STRATEGIES = (*HELD, "parked", "split", "staged", "streamed")  # that take rows along the last axis
STAGE_VECTORS = 4  # that a thread copies into shared memory
SLACK = 2 << 20  # enough that a split row's summary is ready when its second read starts


class Card(NamedTuple):
    capability: tuple[int, int]
    sms: int
    largest_cluster: int | None = None  # as the driver reports it, when there is one to ask

    @property
    def cluster(self) -> int:
        """The most blocks in a cluster. Only the large data-centre chips go past the portable 8."""
        if self.capability < (9, 0):
            return 1
        if self.largest_cluster:
            return self.largest_cluster
        return 16 if self.capability[0] in (9, 10) and self.sms > 100 else 8

    @property
    def shared(self) -> int:
        """Bytes of shared memory that a block can fill with asynchronous copies."""
        if self.capability < (8, 0):
            return 0
        if self.capability[0] in (9, 10):
            return 227 * 1024
        return (163 if self.capability == (8, 0) else 99) * 1024


H100 = Card((9, 0), 132)


@dataclass(frozen=True)
class Plan:
    """`settings.py` says what the numbers mean."""

    strategy: str
    reason: str
    threads: int
    vectors: int
    width: int = 1
    blocks: int = 1
    across: int = 1
    pack: int = 1
    groups: int = 1
    part_chunks: int = 1  # that a block takes of a split row
    parked_chunks: int = 1  # that wait in shared memory
    ceilings: int = 0  # chunks whose largest elements a thread has room to remember
    turns: int = 1  # sets of rows that a block takes, one after another
    borders: int = 1  # between stretches of sequences, that a warp mends
    longest: int = 0  # sequence that a team takes
    registers: int = 0  # the most that a thread may have, or 0 to leave it to the compiler
    slack: int = 0  # bytes that a split row's second read trails the end of its first by
    seams: bool = False  # see `seams.py`
    rows: int = 0  # that are interleaved
    any_width: bool = False  # the kernel takes every row that fits, whatever its alignment

    @property
    def block_size(self) -> int:
        return self.groups * self.threads * self.across

    @property
    def loaders(self) -> int:
        """The threads of a team that load interleaved rows: a multiple of their number."""
        return self.rows and self.threads * self.across // self.rows * self.rows


class Overrides(NamedTuple):
    """What `forced` overrides. `edits` pairs names with new functions or operations.

    `steps` is the strategy's own count: one of `Plan.part_chunks` and the four after it.
    """

    strategy: str | None = None
    threads: int | None = None
    vectors: int | None = None
    blocks: int | None = None
    width: int | None = None
    across: int | None = None
    pack: int | None = None
    block_size: int | None = None
    slack: int | None = None
    registers: int | None = None
    steps: int | None = None
    edits: tuple[tuple[str, Any], ...] = ()

    @property
    def sets_shape(self) -> bool:
        return bool(self.threads or self.vectors or self.blocks)

    @property
    def leaves_plan_free(self) -> bool:
        """Whether it has nothing but edits."""
        return self._replace(edits=()) == NO_OVERRIDES


NO_OVERRIDES = Overrides()
_RANGES = {"vectors": (1, 128), "blocks": (1, 1024), "registers": (16, 255)}
_RANGES |= {"steps": (1, 2**31), "slack": (1, 2**40)}
overridden = contextvars.ContextVar("overridden", default=NO_OVERRIDES)


@contextlib.contextmanager
def forced(**choices: Any) -> Iterator[None]:
    """Override the planner, for tests and experiments: see `Overrides`.

    A strategy that cannot hold the row is ignored. Numbers that cannot are a `ValueError`.
    """
    overrides = overridden.get()._replace(**choices)
    if overrides.strategy not in (None, *(known := (*STRATEGIES, "interleaved"))):
        raise ValueError(f"strategy is {overrides.strategy!r}, but must be one of {known}")
    for name in ("threads", "width", "across", "pack", "block_size"):
        value = getattr(overrides, name)
        if value is not None and value not in [1 << n for n in range(11)]:
            raise ValueError(f"{name} is {value}, but must be a power of two up to 1024")
    for name, (low, high) in _RANGES.items():
        value = getattr(overrides, name)
        if value is not None and not low <= value <= high:
            raise ValueError(f"{name} is {value}, but must lie in [{low}, {high}]")
    token = overridden.set(overrides)
    try:
        yield
    finally:
        overridden.reset(token)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least that is `n` or more."""
    return 1 << max(n - 1, 0).bit_length()
