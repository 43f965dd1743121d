"""What a job's rows ask of a card, in registers and bytes: the planner's one measure of a shape."""

from typing import Any, NamedTuple

from .access import Placed
from .plan import Card, Overrides, Plan, ceil_div, power_of_two
from .seams import has_seams

TILE = 32  # registers of data that a thread does best with
FULL_TILE = 64  # and has room for
BLOCK = 16384  # registers of data in a block that still shares its SM with another
HEAVY = 16  # steps an element, past which arithmetic needs the registers more than data does
MANY = 1 << 20  # rows that a batch-invariant job is planned for, however many it has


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
    heavy: bool  # it has several rounds or much arithmetic, and so needs many warps at once
    any_width: bool = False  # see `Plan`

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
        if self.itemsize == 8 and self.width > 1:
            return TILE
        return FULL_TILE + TILE // 2 * (self.heavy and not self.writes and self.itemsize == 2)

    @property
    def warp(self) -> int:
        """The threads of a warp that share a row."""
        return max(32 // self.across, 1)

    def plan(self, strategy: str, reason: str, threads: int, vectors: int, **rest: int) -> Plan:
        shape: Any = {"width": self.width, "across": self.across, "pack": self.pack}
        return Plan(strategy, reason, threads, vectors, any_width=self.any_width, **shape | rest)


def mostly_ends(placed: Placed) -> bool:
    """Whether rows are so short that peeling their ends would leave few vectors."""
    return placed.peeled(placed.widest()) and placed.job.columns < 8 * placed.widest()


def width_of(placed: Placed, overrides: Overrides) -> int:
    """A short row takes the widest vector that divides it, and so has no ends."""
    width = placed.widest()
    if overrides.width:
        return min(width, overrides.width)
    if mostly_ends(placed):
        while placed.peeled(width):
            width //= 2
    return width


def _is_brief(placed: Placed, overrides: Overrides) -> bool:
    """Whether the launch takes longer than the work, as in a step of decoding. There the width
    grows with each call, and a few kernels for all widths save a wait for each new one."""
    job, free = placed.job, overrides.leaves_plan_free
    small = job.rows <= 1024 and job.columns <= min(4096, 2**21 // job.rows)
    return small and free and placed.widest() > 1 and not (job.invariant or placed.lies_across())


def demand_of(placed: Placed, card: Card, overrides: Overrides) -> Demand:
    job = placed.job
    steps = 0 if isinstance(job.operation, str) else job.operation.steps
    heavy = steps > HEAVY or not placed.has_one_round

    def demand(width: int, across: int, pack: int) -> Demand:
        pack = pack if pack > 1 and placed.packs(pack) else 1
        across = min(across, power_of_two(ceil_div(job.batch[-1], pack)))
        values = width * pack * placed.tiles
        registers = values * (4 if job.compute == "float64" else 1)  # its exponential is long
        sets, vectors = ceil_div(job.rows, across * pack), max(job.columns // width, 1)
        sets = MANY if job.invariant else sets
        size, writes = placed.itemsize, bool(job.get("out"))
        return Demand(width, across, pack, sets, vectors, values, size, registers, writes, heavy)

    if _is_brief(placed, overrides):
        row = demand(placed.widest(), 1, 1)
        vectors = 8 if row.vectors <= 8 else max(power_of_two(row.vectors), 32)
        return row._replace(vectors=vectors, any_width=True)
    if job.columns == 1 and placed.packs(2) and not job.invariant:  # vectors hold neighbours
        return demand(1, 1, overrides.pack or (4 if placed.packs(4) else 2))
    if not placed.lies_across():
        return demand(width_of(placed, overrides), 1, 1)
    if overrides.across:
        return demand(1, overrides.across, overrides.pack or 2)
    # The longer the rows, the fewer neighbours fit beside them: down to one 32-byte sector.
    row = demand(1, 32, overrides.pack or (1 if placed.itemsize == 8 else 2))
    if job.columns > 64:
        row = demand(1, 32 if row.pack * row.itemsize <= 2 else 16, row.pack)
    most = BLOCK * min(card.cluster, 8)
    ragged = row.itemsize == 4 and job.batch[-1] > 64 and placed.streamed[0].row[-1] % 8
    if ragged and row.pack == 1 and job.fresh and 2 * row.held <= most and has_seams(placed):
        return demand(1, 32, 1)  # so that few sectors lie between two blocks
    while row.held > most and row.across * row.pack * row.itemsize > 32:
        if ragged and row.across * row.pack == 16 and row.held <= 2 * BLOCK * card.cluster:
            return row  # off the grid of sectors, a set half as wide would still touch two
        row = demand(1, row.across // 2, row.pack)
    if row.held > BLOCK * max(card.cluster, 2) and row.across > 2:  # a split reads whole lines
        many = row.itemsize == 2 and job.batch[-1] >= 1024  # or one block would merge them all
        return demand(1, 32, overrides.pack or (4 if many and placed.packs(4) else 2))
    return row
