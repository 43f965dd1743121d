"""What the planner knows of a card, what it decides, and how to override that."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

HELD = ("warp", "block", "cluster")  # the strategies that keep a row in registers
STRATEGIES = (*HELD, "parked", "split", "staged", "streamed")  # that take rows along the last axis

# What every card has
KB, MB = 1 << 10, 1 << 20
WARP = 32  # threads
MAX_BLOCK = 1024  # threads
VECTOR = 16  # bytes in the widest load
SECTOR = 32  # bytes that memory moves at the least
PORTABLE_CLUSTER = 8  # blocks, on any card that has clusters
COOPERATING_BLOCKS = 16  # that stand in for a cluster, on a card that has none
LARGE_CHIP = 100  # SMs. Only a larger chip has room for its architecture's largest cluster

SMALL_BLOCK = 128  # threads, where a block takes several rows
BLOCK = 256  # threads, where a row needs a block or more
LARGE_BLOCK = 512  # threads, where that saves a cluster

# Limits on a thread's registers, each of which lets so many blocks of 256 share an SM
SM_REGISTERS = 65536
REGISTERS_FOR_FOUR_BLOCKS = 64
REGISTERS_FOR_THREE_BLOCKS = 80
REGISTERS_FOR_TWO_BLOCKS = 128


class Architecture(NamedTuple):
    """The facts that follow from a compute capability. `sms` and `l2` are those of one card."""

    name: str  # of that card
    sms: int
    l2: int  # bytes
    shared: int  # bytes of shared memory that a block can have. An SM has at most 1 KB more
    threads: int  # that an SM holds
    blocks: int  # that an SM holds
    cluster: int = 1  # the most blocks in a cluster
    has_bfloat16: bool = True  # instructions
    has_async_copies: bool = True  # from global to shared memory

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start while the one before it ends. That came with clusters."""
        return self.cluster > 1


# Each line holds from its compute capability up to the next line's.
ARCHITECTURES = {
    (7, 5): Architecture("T4", 40, 4 * MB, 64 * KB, 1024, 16, 1, False, False),
    (8, 0): Architecture("A100", 108, 40 * MB, 163 * KB, 2048, 32),
    (8, 6): Architecture("RTX3090", 82, 6 * MB, 99 * KB, 1536, 16),
    (8, 9): Architecture("RTX4090", 128, 72 * MB, 99 * KB, 1536, 24),
    (9, 0): Architecture("H100", 132, 50 * MB, 227 * KB, 2048, 32, 16),
    (10, 0): Architecture("B200", 148, 126 * MB, 227 * KB, 2048, 32, 16),
    (11, 0): Architecture("Thor", 20, 32 * MB, 227 * KB, 1536, 24, PORTABLE_CLUSTER),
    (12, 0): Architecture("RTX5090", 170, 96 * MB, 99 * KB, 1536, 24, PORTABLE_CLUSTER),
}


def architecture_of(capability: tuple[int, int]) -> Architecture:
    earlier = (first for first in ARCHITECTURES if first <= capability)
    return ARCHITECTURES[max(earlier, default=min(ARCHITECTURES))]


class Card(NamedTuple):
    """A GPU, or the part of one that a context has. Where no driver was asked, the table serves."""

    capability: tuple[int, int]
    sms: int
    largest_cluster: int | None = None
    reported: Architecture | None = None

    @property
    def architecture(self) -> Architecture:
        return self.reported or architecture_of(self.capability)

    @property
    def cluster(self) -> int:
        """The most blocks in a cluster."""
        most = self.architecture.cluster
        if self.largest_cluster and most > 1:
            return self.largest_cluster
        return most if self.sms > LARGE_CHIP else min(most, PORTABLE_CLUSTER)

    @property
    def usual_blocks(self) -> int:
        """The most that hold a row between them in a usual plan: a cluster, where there is one."""
        return self.cluster if self.cluster > 1 else min(COOPERATING_BLOCKS, self.most_blocks)

    @property
    def most_blocks(self) -> int:
        """That can share a row, if they are of the usual size."""
        return self.room_for(BLOCK, 0)

    def room_for(self, block_size: int, registers: int) -> int:
        """How many such blocks can share a row. Unless they are a cluster, they may take a quarter
        of the card, and a place on half of its SMs: see `cooperative.py`."""
        per_sm = SM_REGISTERS // ((registers or REGISTERS_FOR_TWO_BLOCKS) * block_size)
        return max(self.sms * min(max(per_sm, 1), 2) // 4, self.cluster)

    @property
    def shared(self) -> int:
        return self.architecture.shared

    @property
    def l2(self) -> int:
        return self.architecture.l2


CARDS = {facts.name: Card(capability, facts.sms) for capability, facts in ARCHITECTURES.items()}
H100 = CARDS["H100"]


@dataclass(frozen=True)
class Plan:
    """A strategy and its launch shape. A field that `forced` can set has its keyword's name."""

    strategy: str
    reason: str
    threads: int  # per row, in one block
    vectors: int  # that each thread loads at once
    width: int = 1  # elements of a row in a vector
    blocks: int = 1  # per row: the cluster size
    cooperative: bool = False  # they meet in global memory instead: see `cooperative.py`
    across: int = 1  # neighbouring threads that take neighbouring rows, which lie side by side
    pack: int = 1  # neighbouring rows in a vector
    rows_per_block: int = 1  # side by side, each of these stands for `across * pack` rows
    registers: int = 0  # the most that a thread may have, or 0 to leave it to the compiler
    any_width: bool = False  # the kernel takes every row that fits, whatever its alignment
    seams: bool = False  # a block's warps store together: see `access.has_partial_sectors`

    # For one strategy or two
    rows_ahead: int = 0  # block, cluster: how much later the row is that it brings into L2
    part_chunks: int = 1  # split: chunks of a row that one block takes
    slack: int = 0  # split: bytes by which a row's second read trails the end of its first
    parked_chunks: int = 1  # parked: chunks that wait in shared memory
    chunk_maxes: int = 0  # streamed: chunks whose maximum a thread has room to remember
    passes: int = 1  # staged, tallied: how many times a block takes its `rows_per_block`
    borders: int = 1  # segments: borders between stretches that one warp mends
    longest: int = 0  # ragged: the longest sequence that does not get a whole block
    interleaved_rows: int = 0  # interleaved: rows that take turns in memory

    @property
    def block_size(self) -> int:
        return self.rows_per_block * self.threads * self.across

    @property
    def lanes(self) -> int:
        """The threads of one warp that share a row."""
        return max(min(self.threads, WARP // self.across), 1)

    @property
    def loaders(self) -> int:
        """The threads that load a set of interleaved rows: a multiple of their number."""
        rows = self.interleaved_rows
        return self.threads * self.across // rows * rows if rows else 0


class Overrides(NamedTuple):
    """What `forced` overrides. Most are fields of `Plan`.

    `steps` is the strategy's own count: `part_chunks`, `parked_chunks`, `passes`, `borders` or
    `longest`. `edits` pairs names with new functions or operations.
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
    cooperative: bool | None = None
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


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


def coarse_step(n: int) -> int:
    """The distance between the values of `coarse` near `n`."""
    return max(power_of_two(n) // 8, 1)


def coarse(n: int) -> int:
    """Round up to one of four steps in each doubling, so that a growing size needs few kernels."""
    return round_up(n, coarse_step(n))
