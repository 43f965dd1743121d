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
CAP = 80  # registers in all, so that three blocks of full tiles take turns on a processor, not two
BLOCK = 16384  # registers of data in a block that still shares its processor with another
BUSY = 256  # threads to a processor, below which rows are spread thinner
LOT = 96 * 1024  # bytes that a block parks, so that two take turns on a processor
SLACK = 2 << 20  # enough that a split row's summary is ready when its second read starts


class Demand(NamedTuple):
    """What a set of `across * pack` rows asks of the threads that share it."""

    width: int
    across: int
    pack: int
    sets: int
    vectors: int  # in a row; its peeled ends have places of their own
    values: int  # in a vector, over all the inputs
    itemsize: int
    registers: int  # that a vector fills
    writes: bool

    @property
    def size(self) -> int:
        """Bytes that a vector is read from."""
        return self.values * self.itemsize

    @property
    def held(self) -> int:
        return self.vectors * self.across * self.registers

    @property
    def read(self) -> int:
        return self.vectors * self.across * self.size

    @property
    def room(self) -> int:
        """The largest tile in a cluster. Past 8 values in float64, parking does better."""
        return TILE if self.itemsize == 8 and self.width > 1 else FULL_TILE

    @property
    def warp(self) -> int:
        """The threads of a warp that share a row."""
        return max(32 // self.across, 1)

    def plan(self, strategy: str, reason: str, threads: int, vectors: int, **rest: int) -> Plan:
        shape = {"width": self.width, "across": self.across, "pack": self.pack}
        return Plan(strategy, reason, threads, vectors, **shape, **rest)


def plan(placed: Placed, card: Card, wish: Wish = NO_WISH) -> Plan:
    if placed.job.get("offsets"):
        chosen = _segments(placed, card, wish)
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
    row = _demand(placed, card, wish)
    attempts = {"staged": _staged, "parked": _parked, "split": _split}
    for strategy in [wish.strategy] if wish.strategy else _preferred(placed, row, card, wish):
        if chosen := attempts.get(strategy, _in_registers)(placed, row, card, wish):
            return chosen
    return _reducing(placed, card, wish._replace(strategy=None))


def _preferred(placed: Placed, row: Demand, card: Card, wish: Wish) -> tuple[str, ...]:
    """The strategies to try, in order. A split can hold any row."""
    few = row.sets * card.cluster < card.processors // 2
    if wish.threads or wish.vectors or wish.blocks or wish.width:
        return ("registers", "split")
    if _mostly_ends(placed) and placed.job.rows * placed.job.columns > 4096 * card.processors:
        return ("staged", "registers", "split")
    if few and row.read > card.cluster * LOT:
        return ("split",)  # only it can put every processor to work
    if row.across > 2:
        return ("registers", "split")
    if not row.writes and row.itemsize == 2 and row.held > BLOCK and row.sets > 4 * card.processors:
        return ("parked", "registers", "split")  # one block streams each row, and keeps nothing
    return ("registers", "parked", "split") if row.writes else ("registers", "split")


def _mostly_ends(placed: Placed) -> bool:
    """Whether rows are so short that peeling their ends would leave few vectors."""
    return placed.peeled(placed.widest()) and placed.job.columns < 8 * placed.widest()


def _width(placed: Placed, wish: Wish) -> int:
    return min(placed.widest(), wish.width or (1 if _mostly_ends(placed) else 16))


def _demand(placed: Placed, card: Card, wish: Wish) -> Demand:
    job = placed.job

    def demand(width: int, across: int, pack: int) -> Demand:
        pack = pack if pack > 1 and placed.packs(pack) else 1
        across = min(across, power_of_two(ceil_div(job.batch[-1], pack)))
        values = width * pack * (2 if job.get("dy") else 1)
        registers = values * (4 if job.compute == "float64" else 1)  # its exponential is long
        sets, vectors = ceil_div(job.rows, across * pack), max(job.columns // width, 1)
        writes = bool(job.get("out"))
        return Demand(
            width, across, pack, sets, vectors, values, placed.itemsize, registers, writes
        )

    if not placed.lies_across():
        return demand(_width(placed, wish), 1, 1)
    if wish.across:
        return demand(1, wish.across, wish.pack or 2)
    # The longer the rows, the fewer neighbours fit beside them: down to one 32-byte sector.
    row = demand(1, 32, wish.pack or (1 if placed.itemsize == 8 else 2))
    if job.columns > 64:
        row = demand(1, 32 if row.pack * row.itemsize <= 2 else 16, row.pack)
    most = BLOCK * min(card.cluster, 8)
    while row.held > most and row.across * row.pack * row.itemsize > 32:
        row = demand(1, row.across // 2, row.pack)
    if row.held > BLOCK * max(card.cluster, 2) and row.across > 2:  # a split reads whole lines
        return demand(1, 32, wish.pack or (4 if row.itemsize == 2 and placed.packs(4) else 2))
    return row


def _tile(vectors: int) -> int:
    """Rounded up to three significant bits, so that a growing width compiles few kernels."""
    step = max(power_of_two(vectors) // 8, 1)
    return ceil_div(vectors, step) * step


def _in_registers(placed: Placed, row: Demand, card: Card, wish: Wish) -> Plan | None:
    threads, blocks = _team(placed, row, card, wish)
    if wish.vectors:
        team = power_of_two(ceil_div(row.vectors, wish.vectors))
        most = wish.threads or max(threads, 8 * row.warp)
        blocks = wish.blocks or max(min(team // most, card.cluster), 1)
        threads = max(team // blocks, 1)
    elif wish.threads:
        blocks = power_of_two(ceil_div(row.vectors * row.registers, FULL_TILE * wish.threads))
    elif wish.blocks:
        threads = max(threads * blocks // wish.blocks, row.warp)
    threads, blocks = wish.threads or threads, wish.blocks or blocks
    vectors = wish.vectors or _tile(ceil_div(row.vectors, threads * blocks))
    tile = vectors * row.registers

    if tile > (row.room if blocks > 1 else FULL_TILE) and not (
        wish.threads or wish.vectors or wish.blocks
    ):
        return None
    if vectors * threads * blocks < row.vectors or tile > 4 * FULL_TILE:
        raise ValueError(
            f"{blocks} block(s) of {threads} threads with {vectors} vectors each cannot hold a row "
            f"of {row.vectors} vectors in registers"
        )
    lean = row.width > 1 and not any(map(placed.job.get, ("dy", "mask", "bias", "index")))
    cap = CAP if lean and row.itemsize == 2 and TILE < tile <= FULL_TILE and threads <= 256 else 0
    if tile <= TILE and threads == 512 and row.itemsize == 8 and lean:
        cap = 64  # two blocks to a processor
    if blocks > 1:
        reason = "the row needs the registers of several blocks"
        return row.plan("cluster", reason, threads, vectors, blocks=blocks, registers=cap)
    groups = max((wish.block_size or 128) // (threads * row.across), 1)
    name = "block" if threads > row.warp else "warp"
    reason = f"a {name} can hold the row"
    return row.plan(name, reason, threads, vectors, groups=groups, registers=cap)


def _team(placed: Placed, row: Demand, card: Card, wish: Wish) -> tuple[int, int]:
    """The threads of a block, and the blocks, that share a row."""
    team = power_of_two(ceil_div(row.vectors * row.registers, TILE))
    if row.across > 1 and team * row.across > 128 and (team > 4 or row.itemsize == 2):
        team //= 2  # each thread merges the summaries of many warps, so fewer do better
    if row.across == 1:
        if row.itemsize == 2 and team > (32 if placed.job.get("index") else 64):
            team //= 2  # they fill registers by half: it takes a full tile to keep memory busy
        team = max(team, min(power_of_two(row.vectors), 8))  # so that a warp reads whole lines
    busy = power_of_two(ceil_div(card.processors * BUSY, row.sets * row.across))
    team, warp = max(team, min(busy, power_of_two(row.vectors))), row.warp
    if wish.strategy == "warp":
        return min(team, warp), 1
    if wish.strategy == "block":
        return max(min(team, 16 * warp), 2 * warp), 1
    if card.cluster == 1 or (row.held <= BLOCK and wish.strategy != "cluster"):
        return min(team, 16 * warp), 1
    overflows = row.itemsize > 2 and row.held > card.cluster * 256 * row.room
    threads = max(min(team // 2, (16 if overflows else 8) * warp), warp)
    return threads, max(2, min(team // threads, card.cluster))


def _parked(placed: Placed, row: Demand, card: Card, wish: Wish) -> Plan | None:
    blocks = min(max(power_of_two(ceil_div(row.read, LOT // 2)), 2), card.cluster)
    blocks = wish.blocks or (blocks if row.writes else 1)
    share = row.read // blocks if row.writes else min(row.read, LOT // 2)
    warps = 32 if share > 1.5 * LOT else 16 if share > 0.7 * LOT else 8 if share > 8192 else 1
    threads = wish.threads or warps * row.warp
    vectors = wish.vectors or max(min(TILE // row.registers, 64 // row.size), 1)
    chunks = ceil_div(row.vectors, threads * vectors * blocks)
    summaries = (threads // row.warp + blocks + 1) * row.across * row.pack * 48
    room = min(card.shared - summaries, LOT * (3 if wish.steps else max(warps // 16, 1)))
    steps = wish.steps or (chunks if row.writes else 1)
    steps = min(steps, chunks, room // (threads * row.across * vectors * row.size))
    overflows = row.writes and chunks > 1.5 * steps and wish.strategy != "parked"
    if steps < 1 or overflows or not placed.parks(row.width, row.pack):
        return None
    reason = "shared memory holds more of the row than registers do"
    if not row.writes:
        reason = "the row need not be kept, so one block streams through it"
    return row.plan("parked", reason, threads, vectors, blocks=blocks, steps=steps)


def _split(placed: Placed, row: Demand, card: Card, wish: Wish) -> Plan:
    small = row.vectors * row.across <= 4096
    threads = wish.threads or (2 if small else 8) * row.warp
    tile = FULL_TILE if row.itemsize == 2 and row.across > 2 else TILE
    vectors = wish.vectors or (1 if small else max(tile // row.registers, 1))
    chunks = ceil_div(row.vectors, threads * vectors)
    # Enough parts to fill the card, and otherwise few enough that one block soon merges them.
    steps = ceil_div(chunks, max(4 * card.processors // row.sets, 16 * threads))
    if row.writes and row.across <= 2:
        reason, slack = "no cluster can hold the row, so it is read again from L2", SLACK
    else:  # long parts, which share the cost of meeting
        reason, slack = "no cluster can hold the row, so it is read in long parts", 1 << 40
        steps = max(steps, min(chunks * row.sets // (4 * card.processors + 1), chunks, 16))
    steps, slack = wish.steps or steps, wish.slack or slack
    return row.plan("split", reason, threads, vectors, steps=steps, slack=slack)


def _staged(placed: Placed, row: Demand, card: Card, wish: Wish) -> Plan | None:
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


def _segments(placed: Placed, card: Card, wish: Wish) -> Plan:
    """Sixteen heads or fewer to a block keep the summaries under a twentieth of the input."""
    width, across = placed.widest(), min(power_of_two(placed.job.rows), 16)
    if across > 1 or any(o.row != (1,) or placed.phase(o) for o in placed.streamed):
        width = 1
    threads = (wish.block_size or max(128, 16 * across)) // across
    vectors = wish.vectors or 16 // width
    if vectors * width > 32:
        raise ValueError(f"vectors is {vectors}, but must be at most {32 // width} for sequences")
    reason = "blocks share out elements, not sequences"
    short = placed.job.columns < 32 * placed.job.sequences
    crowded = across == 1 and placed.job.columns > 32 * card.processors * threads * vectors * width
    steps = min(
        power_of_two(wish.steps or ((4 if short else 2) if crowded else 1)), 32 // across
    )  # borders that share a warp
    return Plan("segments", reason, threads, vectors, width, across=across, steps=steps)
