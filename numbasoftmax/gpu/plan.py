"""From a job and a card to a strategy and a launch shape. `plan` is a pure function."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .access import Placed
from .operations import OPERATIONS

STRATEGIES = ("warp", "block", "cluster", "parked", "split", "staged")
TILES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # vectors a thread: few, so few kernels compile
MOST_PARTS = 4096  # of a split row: one block merges them all
STAGE_VECTORS = 4


class Card(NamedTuple):
    capability: tuple[int, int]
    processors: int

    @property
    def cluster(self) -> int:
        """The most blocks in a cluster. Only the large data-centre chips go past the portable 8."""
        if self.capability < (9, 0):
            return 1
        return 16 if self.capability[0] in (9, 10) and self.processors > 100 else 8

    @property
    def shared(self) -> int:
        """Bytes of shared memory that a block can fill with asynchronous copies."""
        if self.capability < (8, 0):
            return 0
        return 1024 * (
            163 if self.capability == (8, 0) else 227 if self.capability[0] in (9, 10) else 99
        )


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
    steps: int = 1  # chunks in a part of a split row, or rows that staged threads take in turn
    registers: int = 0
    slack: int = 0  # bytes that a split row's second read trails the end of its first by

    @property
    def block_size(self) -> int:
        return self.groups * self.threads * self.across


class Wish(NamedTuple):
    """What `forced` overrides. `edits` pairs names with new functions or operations."""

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


NO_WISH = Wish()
wishes = contextvars.ContextVar("wishes", default=NO_WISH)


@contextlib.contextmanager
def forced(**choices: Any) -> Iterator[None]:
    """Override the planner, for tests and experiments: see `Wish`.

    A strategy that cannot hold the row is ignored. Numbers that cannot are a `ValueError`.
    """
    wish = wishes.get()._replace(**choices)
    if wish.strategy not in (None, *STRATEGIES):
        raise ValueError(f"strategy is {wish.strategy!r}, but must be one of {STRATEGIES}")
    for name in ("threads", "blocks", "width", "across", "pack", "block_size"):
        value = getattr(wish, name)
        if value is not None and value not in [1 << n for n in range(11)]:
            raise ValueError(f"{name} is {value}, but must be a power of two up to 1024")
    if wish.vectors is not None and not 1 <= wish.vectors <= 128:
        raise ValueError(f"vectors is {wish.vectors}, but must lie in [1, 128]")
    token = wishes.set(wish)
    try:
        yield
    finally:
        wishes.reset(token)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least that is `n` or more."""
    return 1 << max(n - 1, 0).bit_length()


def plan(placed: Placed, card: Card, wish: Wish = NO_WISH) -> Plan:
    chosen = _choose(placed, card, wish)
    return replace(chosen, registers=wish.registers or chosen.registers)


def _choose(placed: Placed, card: Card, wish: Wish) -> Plan:
    if placed.job.get("offsets"):
        return _segments(placed, wish)
    if hasattr(OPERATIONS[placed.job.operation], "compute"):
        return _pointwise(placed, wish)
    return _staged(placed, wish) or _rows(placed, card, wish)


def _width(placed: Placed, wish: Wish) -> int:
    """Short rows that need their ends peeled would be mostly ends."""
    width = placed.widest()
    short = placed.peeled(width) and placed.job.columns < 8 * width
    return min(width, wish.width or (1 if short else width))


def _tile(needed: int) -> int:
    return next((size for size in TILES if size >= needed), needed)


def _rows(placed: Placed, card: Card, wish: Wish) -> Plan:
    job = placed.job
    width, across, pack = _width(placed, wish), 1, 1
    if placed.lies_across():
        width = 1
        pack = wish.pack or 2
        pack = pack if placed.packs(pack) else 1
        across = wish.across or min(power_of_two(ceil_div(job.batch[-1], pack)), 32 // pack)
    needed = max(job.columns // width, 1)  # the peeled ends have places of their own
    if wish.strategy == "parked":
        if not placed.parks(width, pack) or not card.shared:
            return _rows(placed, card, wish._replace(strategy=None))
        threads, vectors, blocks = (
            wish.threads or max(32 // across, 1),
            wish.vectors or 2,
            wish.blocks or 2,
        )
        lot = (
            threads
            * across
            * vectors
            * width
            * pack
            * placed.itemsize
            * (2 if job.get("dy") else 1)
        )
        chunks = ceil_div(needed, threads * vectors * blocks)
        steps = min(
            wish.steps or chunks,
            (card.shared - 2048 - 64 * across * pack * max(threads * across // 32, blocks) // 4)
            // lot,
            chunks,
        )
        return Plan("parked", "", threads, vectors, width, blocks, across, pack, steps=steps)

    # Registers that each vector fills. Threads do best with 32 full, and have room for 64.
    cost = width * pack * (2 if job.get("dy") else 1) * (2 if job.compute == "float64" else 1)
    team = power_of_two(ceil_div(needed * cost, 32))
    if across == 1:
        team = max(team, min(power_of_two(needed), 8))  # so that a warp reads whole lines
    sets = ceil_div(job.rows, across * pack)
    while sets * team * across < card.processors * 256 and team < needed and team * across < 4096:
        team *= 2  # too few rows to fill the card: spread them thinner
    most_threads = (256 if card.cluster > 1 else 512) // across
    least = {"block": 64, "cluster": 128}.get(wish.strategy or "", 1) // across
    blocks = 1 if wish.strategy in ("warp", "block") else card.cluster
    if wish.strategy == "warp":
        most_threads = max(32 // across, 1)
    if wish.vectors:
        team = power_of_two(ceil_div(needed, wish.vectors))
    team = max(team, least)
    threads = wish.threads or min(team // 2 if wish.strategy == "cluster" else team, most_threads)
    if wish.threads and not wish.vectors:
        team = threads * power_of_two(ceil_div(needed * cost, 64 * threads))
    blocks = wish.blocks or max(1, min(team // threads, blocks))
    vectors = wish.vectors or _tile(ceil_div(needed, threads * blocks))

    shape = Plan("", "", threads, vectors, width, blocks, across, pack)
    fits = vectors * threads * blocks >= needed and (
        wish.vectors or vectors * cost <= 64 * (1 + bool(job.get("dy")))
    )
    if wish.strategy == "split" or (not fits and wish[:4] == NO_WISH[:4]):
        return _split(shape, needed, cost, wish)
    if not fits and wish[1:4] == NO_WISH[1:4]:
        return _rows(placed, card, wish._replace(strategy=None))
    if (
        not fits
        or blocks > card.cluster
        or threads * across > 1024
        or (blocks > 1 and threads * across < 32)
    ):
        raise ValueError(
            f"{blocks} block(s) of {threads} threads with {vectors} vectors each cannot hold a row "
            f"of {job.columns} on this card"
        )
    if blocks > 1:
        return replace(shape, strategy="cluster", reason="the row needs several blocks' registers")
    groups = max((wish.block_size or 128) // (threads * across), 1)
    if threads * across > 32 and threads > 1:
        return replace(shape, strategy="block", groups=groups, reason="a block can hold the row")
    return replace(shape, strategy="warp", groups=groups, reason="a warp can hold the row")


def _split(shape: Plan, needed: int, cost: int, wish: Wish) -> Plan:
    block, vectors = (64, 1) if needed * shape.across <= 4096 else (256, max(32 // cost, 1))
    threads, vectors = wish.threads or max(block // shape.across, 1), wish.vectors or vectors
    return replace(
        shape,
        strategy="split",
        reason="no block or cluster can hold the row, so it is read again from L2",
        threads=max(threads, 32 // shape.across),
        vectors=vectors,
        blocks=1,
        steps=wish.steps or ceil_div(ceil_div(needed, threads * vectors), MOST_PARTS),
        slack=wish.slack or 4 << 20,
    )


def _staged(placed: Placed, wish: Wish) -> Plan | None:
    columns, width = placed.job.columns, placed.widest()
    wanted = (
        wish == NO_WISH._replace(edits=wish.edits) and placed.peeled(width) and columns < 8 * width
    )
    if not (wanted or wish.strategy == "staged") or not placed.stageable():
        return None
    block = wish.block_size or 128
    capacity = block * STAGE_VECTORS * width // columns  # in rows
    threads = wish.threads or power_of_two(ceil_div(block, max(capacity, 1)))
    if threads > block // 8 or threads > 32 or block // threads > capacity:
        return None  # eight rows or more, so that each block's stretch starts at a whole vector
    groups = block // threads
    reason = "rows this short hold few whole vectors, so many go through shared memory at once"
    vectors = _tile(ceil_div(columns, threads))
    return Plan("staged", reason, threads, vectors, groups=groups, steps=capacity // groups)


def _pointwise(placed: Placed, wish: Wish) -> Plan:
    width, block = _width(placed, wish), wish.block_size or 128
    needed = max(placed.job.columns // width, 1)
    vectors = wish.vectors or (2 if width > 1 else 8 if needed > 64 else 2)
    threads = wish.threads or min(power_of_two(ceil_div(needed, vectors)), block)
    reason = "nothing is reduced, so any thread can take any element"
    return Plan("pointwise", reason, threads, vectors, width, groups=max(block // threads, 1))


def _segments(placed: Placed, wish: Wish) -> Plan:
    """Sixteen heads or fewer to a block keep the summaries under a twentieth of the input."""
    width, across = placed.widest(), min(power_of_two(placed.job.rows), 16)
    if across > 1 or any(o.row != (1,) or placed.phase(o) for o in placed.streamed):
        width = 1
    threads, vectors = (
        (wish.block_size or max(128, 16 * across)) // across,
        wish.vectors or 16 // width,
    )
    reason = "blocks share out elements, not sequences"
    return Plan("segments", reason, threads, vectors, width, across=across)
