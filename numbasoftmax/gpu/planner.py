"""From a job and a card to a strategy and a launch shape. `plan` is a pure function.

The thresholds come from sweeps on an H100. They count registers and bytes, not columns, so one
table serves every type, operation and axis.
"""

from dataclasses import replace
from typing import NamedTuple

from .access import Placed
from .operations import operation_of
from .plan import NO_WISH, STAGE_VECTORS, Card, Plan, Wish, ceil_div, power_of_two

TILE = 32  # registers of data that a thread does best with
FULL_TILE = 64  # and has room for
BLOCK = 16384  # registers of data in a block that still shares its processor with another
BUSY = 256  # threads to a processor, below which rows are spread thinner
LOT = 96 * 1024  # bytes that a block parks, so that two take turns on a processor
MOST_PARTS = 4096  # of a split row: one block merges them all


class Demand(NamedTuple):
    """What a set of `across * pack` rows asks of the threads that share it."""

    width: int
    across: int
    pack: int
    sets: int
    vectors: int  # in a row; its peeled ends have places of their own
    registers: int  # that a vector fills
    size: int  # bytes that a vector is read from
    itemsize: int

    @property
    def held(self) -> int:
        return self.vectors * self.across * self.registers

    @property
    def read(self) -> int:
        return self.vectors * self.across * self.size

    def plan(self, strategy: str, reason: str, threads: int, vectors: int, **rest: int) -> Plan:
        shape = {"width": self.width, "across": self.across, "pack": self.pack}
        return Plan(strategy, reason, threads, vectors, **shape, **rest)


def plan(placed: Placed, card: Card, wish: Wish = NO_WISH) -> Plan:
    if placed.job.get("offsets"):
        chosen = _segments(placed, wish)
    elif hasattr(operation_of(placed.job), "compute"):
        chosen = _pointwise(placed, wish)
    else:
        chosen = _reducing(placed, card, wish)
    if chosen.block_size > 1024 or chosen.block_size % 32 or chosen.blocks > card.cluster:
        raise ValueError(
            f"{chosen.blocks} block(s) of {chosen.block_size} threads cannot be launched: a block "
            f"has 32 to 1024, and this card's clusters have up to {card.cluster} block(s)"
        )
    return replace(chosen, registers=wish.registers or chosen.registers)


def _reducing(placed: Placed, card: Card, wish: Wish) -> Plan:
    row = _demand(placed, wish)
    attempts = {
        "staged": lambda: _staged(placed, wish),
        "parked": lambda: _parked(row, card, wish) if placed.parks(row.width, row.pack) else None,
        "split": lambda: _split(row, wish),
    }
    for strategy in [wish.strategy] if wish.strategy else _preferred(placed, row, card, wish):
        if chosen := attempts.get(strategy, lambda: _in_registers(row, card, wish))():
            return chosen
    return _reducing(placed, card, wish._replace(strategy=None))


def _preferred(placed: Placed, row: Demand, card: Card, wish: Wish) -> tuple[str, ...]:
    """The strategies to try, in order. The last can always hold the row."""
    few = row.sets * card.cluster < card.processors // 2
    if wish.threads or wish.vectors or wish.blocks or wish.width:
        return "registers", "split"
    if _mostly_ends(placed):
        return "staged", "registers", "split"
    if few and row.read > card.cluster * LOT:
        return ("split",)  # only it can put every processor to work
    return "registers", "parked", "split"


def _mostly_ends(placed: Placed) -> bool:
    """Whether rows are so short that peeling their ends would leave few vectors."""
    return placed.peeled(placed.widest()) and placed.job.columns < 8 * placed.widest()


def _width(placed: Placed, wish: Wish) -> int:
    return min(placed.widest(), wish.width or (1 if _mostly_ends(placed) else 16))


def _demand(placed: Placed, wish: Wish) -> Demand:
    job, width, across, pack = placed.job, _width(placed, wish), 1, 1
    if placed.lies_across():
        width, pack = 1, wish.pack or 2
        pack = pack if placed.packs(pack) else 1
        # A short row leaves room for a whole warp's worth of neighbours.
        most = 32 if job.columns <= 256 else 32 // pack
        across = wish.across or min(power_of_two(ceil_div(job.batch[-1], pack)), most)
    values = width * pack * (2 if job.get("dy") else 1)
    sets, vectors = ceil_div(job.rows, across * pack), max(job.columns // width, 1)
    registers = values * (4 if job.compute == "float64" else 1)  # its exponential is long
    size = placed.itemsize
    return Demand(width, across, pack, sets, vectors, registers, values * size, size)


def _tile(vectors: int) -> int:
    """Rounded up to three significant bits, so that a growing width compiles few kernels."""
    step = max(power_of_two(vectors) // 8, 1)
    return ceil_div(vectors, step) * step


def _in_registers(row: Demand, card: Card, wish: Wish) -> Plan | None:
    threads, blocks = _team(row, card, wish)
    if wish.vectors:
        team = power_of_two(ceil_div(row.vectors, wish.vectors))
        most = wish.threads or max(threads, 256 // row.across)
        blocks = wish.blocks or max(min(team // most, card.cluster), 1)
        threads = max(team // blocks, 1)
    elif wish.threads:
        blocks = power_of_two(ceil_div(row.vectors * row.registers, FULL_TILE * wish.threads))
    elif wish.blocks:
        threads = max(threads * blocks // wish.blocks, 32 // row.across, 1)
    threads, blocks = wish.threads or threads, wish.blocks or blocks
    vectors = wish.vectors or _tile(ceil_div(row.vectors, threads * blocks))

    chosen_by_hand = wish.threads or wish.vectors or wish.blocks
    if not chosen_by_hand and vectors * row.registers > FULL_TILE:
        return None
    if vectors * threads * blocks < row.vectors or vectors * row.registers > 4 * FULL_TILE:
        raise ValueError(
            f"{blocks} block(s) of {threads} threads with {vectors} vectors each cannot hold a row "
            f"of {row.vectors} vectors in registers"
        )
    if blocks > 1:
        reason = "the row needs the registers of several blocks"
        return row.plan("cluster", reason, threads, vectors, blocks=blocks)
    groups = max((wish.block_size or 128) // (threads * row.across), 1)
    if threads > 1 and threads * row.across > 32:
        return row.plan("block", "a block can hold the row", threads, vectors, groups=groups)
    return row.plan("warp", "a warp can hold the row", threads, vectors, groups=groups)


def _team(row: Demand, card: Card, wish: Wish) -> tuple[int, int]:
    """The threads of a block, and the blocks, that share a row."""
    team = power_of_two(ceil_div(row.vectors * row.registers, TILE))
    if row.across == 1:
        team = max(team, min(power_of_two(row.vectors), 8))  # so that a warp reads whole lines
    wanted = power_of_two(ceil_div(card.processors * BUSY, row.sets * row.across))
    team, few = max(team, min(wanted, power_of_two(row.vectors))), wanted > team
    warp = max(32 // row.across, 1)
    if wish.strategy == "warp":
        return min(team, warp), 1
    if wish.strategy == "block" or card.cluster == 1:
        return max(min(team, 16 * warp), 2 * warp if wish.strategy == "block" else 1), 1
    if wish.strategy != "cluster" and row.held <= BLOCK:
        return min(team, 16 * warp), 1
    threads = max(min(team // 2, 8 * warp), warp)
    # 16-bit values fill their registers by half, so it takes a full tile to keep memory busy.
    blocks = team // threads // (2 if row.itemsize == 2 and not few else 1)
    return threads, max(2, min(blocks, card.cluster))


def _parked(row: Demand, card: Card, wish: Wish) -> Plan | None:
    blocks = wish.blocks or min(max(power_of_two(ceil_div(row.read, LOT)), 2), card.cluster)
    share = row.read // blocks
    warps = 32 if share > 1.5 * LOT else 16 if share > LOT // 2 else 8 if share > 8192 else 1
    threads = wish.threads or max(32 * warps // row.across, 1)
    vectors = wish.vectors or max(min(TILE // row.registers, 64 // row.size), 1)
    summaries = (threads // max(32 // row.across, 1) + blocks + 1) * row.across * row.pack * 48
    chunk = threads * row.across * vectors * row.size
    most = (
        card.shared - summaries
        if wish.steps
        else min(card.shared - summaries, LOT * max(warps // 16, 1))
    )
    chunks = ceil_div(row.vectors, threads * vectors * blocks)
    steps = min(wish.steps or chunks, chunks, most // chunk)
    if steps < 1 or (wish.strategy != "parked" and chunks > 1.5 * steps):
        return None
    reason = "shared memory holds more of the row than registers do"
    return row.plan("parked", reason, threads, vectors, blocks=blocks, steps=steps)


def _split(row: Demand, wish: Wish) -> Plan:
    small = row.vectors * row.across <= 4096
    threads = wish.threads or max((64 if small else 256) // row.across, 1)
    vectors = wish.vectors or (1 if small else max(TILE // row.registers, 1))
    steps = wish.steps or ceil_div(row.vectors, threads * vectors * MOST_PARTS)
    reason = "no block or cluster can hold the row, so it is read again from L2"
    return row.plan("split", reason, threads, vectors, steps=steps, slack=wish.slack or 3 << 20)


def _staged(placed: Placed, wish: Wish) -> Plan | None:
    columns, block = placed.job.columns, wish.block_size or 128
    capacity = block * STAGE_VECTORS * placed.widest() // columns  # in rows
    threads = wish.threads or power_of_two(ceil_div(block, max(capacity, 1)))
    groups = block // threads
    # Eight rows or more, so that each block's stretch starts at a whole vector.
    if not placed.stageable() or threads > 32 or not 8 <= groups <= capacity:
        return None
    reason = "rows this short hold few whole vectors, so many go through shared memory at once"
    vectors = _tile(ceil_div(columns, threads))
    return Plan("staged", reason, threads, vectors, groups=groups, steps=capacity // groups)


def _pointwise(placed: Placed, wish: Wish) -> Plan:
    width, block = _width(placed, wish), wish.block_size or 256
    needed = max(placed.job.columns // width, 1)
    vectors = wish.vectors or (1 if width > 1 else 8 if needed > 64 else 2)
    threads = wish.threads or min(power_of_two(ceil_div(needed, vectors)), block)
    reason = "nothing is reduced, so any thread can take any element"
    return Plan("pointwise", reason, threads, vectors, width, groups=max(block // threads, 1))


def _segments(placed: Placed, wish: Wish) -> Plan:
    """Sixteen heads or fewer to a block keep the summaries under a twentieth of the input."""
    width, across = placed.widest(), min(power_of_two(placed.job.rows), 16)
    if across > 1 or any(o.row != (1,) or placed.phase(o) for o in placed.streamed):
        width = 1
    threads = (wish.block_size or max(128, 16 * across)) // across
    vectors = wish.vectors or 16 // width
    if vectors * width > 32:
        raise ValueError(f"vectors is {vectors}, but must be at most {32 // width} for sequences")
    reason = "blocks share out elements, not sequences"
    return Plan("segments", reason, threads, vectors, width, across=across)
