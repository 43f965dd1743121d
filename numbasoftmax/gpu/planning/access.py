"""How a job's operands can be loaded, and what its rows then demand of a card.

Rows *lie across* when neighbouring rows are closer together in memory than neighbouring columns, as
on any axis but the innermost. Then `across` neighbouring threads take neighbouring rows, `pack` of
them in each vector, so that loads stay coalesced. Those `across * pack` rows are a *set*.
"""

import functools
from dataclasses import dataclass, replace
from math import gcd, prod
from typing import Any, NamedTuple

from ...graph.rounds import Operation, listing
from ...job import (
    IMMEDIATE,
    INPUT,
    ITEMSIZE,
    OPTION,
    OUTPUT,
    POSITION,
    RESULT,
    TALLY,
    TOP,
    UNUSED,
    Job,
    Operand,
    rounds_of,
)
from ...layout import dense_strides
from ..compiling.generate import Variant, generated
from .plan import (
    PORTABLE_CLUSTER,
    SECTOR,
    VECTOR,
    WARP,
    Card,
    Overrides,
    Plan,
    ceil_div,
    power_of_two,
)

# A tile is the data that a thread holds in registers.
TILE = 32  # registers: the size that does best
ROOMY_TILE = 40  # still fits a limit of 64 registers, where little else is kept
FULL_TILE = 64  # the most that a thread has room for
BLOCK_REGISTERS = 16384  # of data, in a block that still shares its SM with another
FLOAT64_REGISTERS = 4  # that a float64 counts as: two for itself, and two for its long exponential
BUSY_BLOCKS = 4  # on each SM, that keep memory busy
HEAVY_STEPS = 16  # for each element. Past that, arithmetic needs the registers more than data does

INVARIANT_SETS = 1 << 20  # that a batch-invariant job is planned for, however many it has
MAX_INTERLEAVED_ROWS = WARP - 1  # more fill a warp's lanes as they lie
MIN_PEELED_VECTORS = 8  # in a row whose ends are worth peeling. A shorter one is mostly ends
MIN_ELEMENTS_TO_PACK_RESULTS = 1 << 22  # a smaller reduction gains more from twice the threads
MIN_ELEMENTS_FOR_SEAMS = 1 << 22  # in a smaller job, L2 keeps each sector until it is whole
MIN_ELEMENTS_TO_WIDEN = 1 << 24  # a smaller job loses more by being split than wide sets gain

# Up to these sizes the launch takes longer than the work, as in a step of decoding.
BRIEF_ROWS, BRIEF_COLUMNS, BRIEF_ELEMENTS = 1024, 4096, 1 << 21

REUSE_DISTANCE = 4 << 20  # bytes between two uses of a cache line, past which L2 starts to lose it
MIN_REORDERED_ROW = 512  # bytes. A shorter row needs to be read together with its neighbours

# Primitives that take each thread to have one row, so that no vector may hold several.
_ONE_ROW_A_THREAD = "is_inside", "is_column", "column", "zero_rows", "lookup"


@dataclass(frozen=True)
class Placed:
    """A job, and each operand's address modulo 16."""

    job: Job
    remainders: tuple[int, ...]
    edits: tuple[tuple[str, Any], ...] = ()

    # The operation

    @property
    def formula(self) -> Operation | None:
        """What the job computes, unless its operation is written by hand."""
        return self.job.operation if isinstance(self.job.operation, Operation) else None

    @functools.cached_property
    def operation(self) -> Any:
        """The class that the kernels run: generated, written by hand, or an edit of either."""
        job = self.job
        if isinstance(job.operation, Operation):
            broadcast = frozenset(o.name for o in job.having(INPUT) if o not in job.sources)
            summed = tuple(o.name for o in job.having(TALLY))
            operation = listing(job.operation) if job.top else job.operation
            original = generated(operation, Variant(broadcast, summed))
        else:
            original = job.operation
        edit = dict(self.edits).get(original.__name__, original)
        if hasattr(edit, "operands") and edit.operands != original.operands:
            raise ValueError(
                f"the edit of {original.__name__} has the operands {edit.operands}, "
                f"but this call has {original.operands}"
            )
        return edit

    @property
    def rounds(self) -> int:
        return len(rounds_of(self.operation))

    @property
    def has_one_round(self) -> bool:
        """Only such an operation can use the "split" strategy, whose blocks keep nothing."""
        return self.rounds == 1 and not self.scans

    @property
    def scans(self) -> list[Any]:
        """The rounds that are scans."""
        return [each for each in rounds_of(self.operation) if hasattr(each, "reverse")]

    @property
    def iterates(self) -> bool:
        """Whether a round repeats until its row is done."""
        return any(hasattr(each, "next_iterate") for each in rounds_of(self.operation))

    @property
    def has_costly_scan(self) -> bool:
        """Whether combining two of a scan's states takes more than a plain sum or maximum."""
        return any(each.sums > 1 for each in self.scans)

    @functools.cached_property
    def selects(self) -> bool:
        """Whether a round filters the row, or lists its top keys."""
        return any(hasattr(each, "select") for each in rounds_of(self.operation))

    @property
    def is_heavy(self) -> bool:
        """Whether it has several rounds or much arithmetic, and so needs many warps at once."""
        return not self.has_one_round or bool(self.formula and self.formula.steps > HEAVY_STEPS)

    @property
    def has_moments(self) -> bool:
        """Whether it sums products or differences beside the exponentials, as an entropy does. The
        compiler then keeps the terms of both, which takes the registers of a second tile."""
        sums = self.formula.rounds[0].sums if self.formula and self.formula.rounds else ()
        terms = {term.op for each in sums for term in each.args[:1]}
        return "exp_shifted" in terms and not terms.isdisjoint(("multiply", "subtract"))

    @property
    def tiles(self) -> int:
        """How many a thread holds at once. Broadcast inputs pass through one more, but in one round
        of 16 bits that is too small to count: layer norm takes 1.17 times as long if it does."""
        broadcasts = len(self.job.sources) < len(self.job.having(INPUT))
        if self.itemsize == 2 and self.has_one_round and self.writes:
            broadcasts = False
        tiles: int = getattr(self.operation, "tiles", 1)
        return max(len(self.job.sources), tiles, 2 if broadcasts else 1)

    @property
    def element_registers(self) -> int:
        """The registers that each column of a row takes, over all the tiles."""
        return self.tiles * (FLOAT64_REGISTERS if self.job.compute == "float64" else 1)

    # The options

    @property
    def limited(self) -> bool:
        """Whether `lengths` or `causal` cuts rows short."""
        return bool(self.job.get("lengths") or self.job.get("causal"))

    @property
    def masked(self) -> bool:
        return bool(self.job.get("mask") or self.job.get("bias"))

    @property
    def draws(self) -> bool:
        """Whether it draws a random word for each element, as dropout does."""
        return bool(self.job.get("index"))

    @property
    def writes(self) -> bool:
        """Whether it writes a row, and not only a number for each."""
        return bool(self.job.get("out"))

    # The operands

    @functools.cached_property
    def streamed(self) -> list[Operand]:
        """The operands that carry the traffic."""
        return self.job.sources + [o for o in self.job.having(OUTPUT) if o.dtype != "bool"]

    @property
    def fetched(self) -> list[Operand]:
        """The inputs that a strategy may fetch ahead. It leaves any others to the operation."""
        return self.job.sources[:2]

    @functools.cached_property
    def itemsize(self) -> int:
        """Bytes in the widest element that is streamed."""
        return max(ITEMSIZE[operand.dtype] for operand in self.streamed)

    @property
    def elements(self) -> int:
        return self.job.rows * self.job.columns

    @property
    def neighbours(self) -> int:
        """The rows along the batch's innermost axis."""
        return self.job.batch[-1]

    @property
    def pitch(self) -> int:
        """Bytes from one column of a row to the next."""
        return self.streamed[0].row[-1] * self.itemsize

    @property
    def is_folded(self) -> bool:
        """Whether a row runs over several axes."""
        return len(self.job.row) > 1

    def lies_across(self) -> bool:
        """Whether neighbouring rows lie closer together than neighbouring columns."""
        x = self.streamed[0]
        return 0 < abs(x.batch[-1]) < abs(x.row[-1]) and not self.job.invariant

    def is_crossed(self) -> bool:
        """Whether one operand is dense along the rows and another across them, as when the softmax
        of a channels-last image gets a contiguous result."""
        job = self.job
        if self.is_folded or job.invariant or self.neighbours < WARP // 2:
            return False
        if job.columns < (WARP // 2 if self.writes else 8 * WARP):  # L1 serves short rows' loads
            return False
        is_across = any(o.batch[-1] == 1 and abs(o.row[-1]) > 1 for o in self.streamed)
        return is_across and self.anchor.row == (1,)

    # Vectors along a row

    @property
    def anchor(self) -> Operand:
        """The operand whose alignment the vectors follow: `out`, since only loads can shift.

        A sampler's follow its random words, which come four at a time. A draw from a vocabulary of
        odd size takes 1.7 times as long if they follow the logits.
        """
        out, index = self.job.get("out"), self.job.get("index")
        if index and not out and self.streamed[0].row == (1,):
            return index
        return out if out and out.row[-1] == 1 else self.streamed[0]

    def phase(self, operand: Operand) -> int:
        """Elements from a 16-byte boundary to the operand's start."""
        return self.remainders[self.job.operands.index(operand)] // ITEMSIZE[operand.dtype]

    @property
    def phases(self) -> tuple[int, ...]:
        """Columns from a vector's start to the first row's, and from each row's to the next."""
        places = (self.phase(self.anchor), *self.anchor.batch)
        return (0,) * len(places) if self.job.invariant else places

    def widest(self) -> int:
        """How many elements of a row a vector can hold."""
        job, most = self.job, VECTOR // self.itemsize
        if self.is_folded:  # a vector must lie within the last axis, and no ends can be peeled
            if self.anchor.row[-1] != 1 or self.limited or self.draws:
                return 1
            return gcd(
                most, *(n % most for n in (job.row[-1], *self.anchor.row[:-1], *self.phases))
            )
        if job.invariant:  # vectors start at column 0, and only loads can shift
            return gcd(most, job.columns % most) if job.having(OUTPUT) else most
        return most if self.anchor.row == (1,) else 1

    def peeled(self, width: int) -> bool:
        """Whether a row may start or end inside a vector, so that its ends are loaded singly."""
        places = (self.job.columns, *self.phases)
        return width > 1 and (self.limited or any(n % width for n in places))

    def is_mostly_ends(self) -> bool:
        """Whether rows are so short that peeling their ends would leave few vectors."""
        widest = self.widest()
        return self.peeled(widest) and self.job.columns < MIN_PEELED_VECTORS * widest

    def may_shift(self, width: int) -> bool:
        """Whether rows have margins, so that loads may shift. In a batch-invariant job that must
        follow from the width alone."""
        return not self.job.invariant or self.job.columns % width != 0

    def access(self, operand: Operand, width: int, pack: int) -> str:
        """Whether an operand's vectors are "aligned", "shifted" or "strided": see `Format`."""
        if pack > 1:
            return "strided" if self.is_shared(operand) else "aligned"
        if operand.per_row or operand.role in (TALLY, TOP) or operand.row[-1:] != (1,):
            return "strided"
        counts = operand.dtype == POSITION  # random words, which Philox makes four at a time
        step = 4 if counts else min(width, VECTOR // ITEMSIZE[operand.dtype])
        pairs = zip((self.phase(operand), *operand.batch), self.phases, strict=True)
        shifts = [own - anchor for own, anchor in pairs] + [*operand.row[:-1]]
        if self.is_folded and (counts or width == 1):
            return "strided"
        if width % step == 0 and not any(shift % step for shift in shifts):
            return "aligned"
        return "strided" if counts or self.is_folded else "shifted"

    def by_words(self, operand: Operand, width: int) -> bool:
        """Whether shifted 16-bit vectors are cut out of aligned words: the loss on `x[:, :-1]`
        takes 1.15 times as long without. Such loads reach past their vector, so the row needs
        margins, which cost more than a mask or a bias would gain."""
        gains = operand.role != OUTPUT and operand.name not in ("mask", "bias")
        return gains and self.may_shift(width) and ITEMSIZE[operand.dtype] == 2 and width > 1

    # Vectors across rows

    def is_shared(self, operand: Operand) -> bool:
        """Whether one load serves neighbouring rows, and costs little beside their vectors."""
        is_broadcast = operand.role == INPUT and operand not in self.job.sources
        is_number = operand.per_row and operand.dtype in IMMEDIATE
        return (is_broadcast and not operand.batch[-1]) or is_number or operand.role == UNUSED

    def can_pack(self, pack: int) -> bool:
        """Whether one aligned vector can hold a column of `pack` neighbouring rows."""
        job = self.job
        if self.selects or (self.formula and self.formula.uses(*_ONE_ROW_A_THREAD)):
            return False
        is_large = self.elements >= MIN_ELEMENTS_TO_PACK_RESULTS
        roles = (INPUT, OUTPUT, RESULT) if is_large else (INPUT, OUTPUT)

        def in_vectors(operand: Operand) -> bool:
            along = operand.row if job.columns > 1 else ()
            places = self.phase(operand), self.neighbours, *operand.batch[:-1], *along
            moves = operand.role in roles and "float" in operand.dtype
            fits = pack * ITEMSIZE[operand.dtype] <= VECTOR and not any(n % pack for n in places)
            return moves and fits and operand.batch[-1] == 1

        return all(self.is_shared(o) or in_vectors(o) for o in job.operands)


# Which strategies a job's layout allows


def can_park(placed: Placed, width: int, pack: int) -> bool:
    """Whether the fetched inputs are of one size, in vectors that an asynchronous copy can move."""
    aligned = all(placed.access(o, width, pack) == "aligned" for o in placed.fetched)
    sizes = {width * pack * ITEMSIZE[o.dtype] for o in placed.fetched}
    return aligned and len(sizes) == 1 and min(sizes) in (4, 8, 16)


def can_stage(placed: Placed) -> bool:
    """Whether the rows lie end to end or side by side, alike in every operand that moves, and all
    of each is read and written."""
    job, x = placed.job, placed.streamed[0]
    if job.invariant or job.accumulate or placed.limited or "float" not in x.dtype:
        return False
    if placed.lies_across():
        layout = x.row[-1:], (*x.batch[:-1], 1), placed.phase(x)
    else:
        layout = (1,), dense_strides((*job.batch, job.columns))[:-1], 0
    return all(
        (o.dtype, o.row, o.batch, placed.phase(o)) == (x.dtype, *layout) for o in placed.streamed
    )


def can_interleave(placed: Placed) -> bool:
    """Whether the rows differ in nothing but their elements, which lie alike in every operand."""
    job, rows, formula = placed.job, placed.neighbours, placed.formula
    if not formula or any(isinstance(edit, type) for _, edit in placed.edits):
        return False  # a class that is written by hand may take a tile to hold one row
    if rows > MAX_INTERLEAVED_ROWS or placed.limited or not placed.lies_across():
        return False
    if formula.uses("pick", *_ONE_ROW_A_THREAD) or not placed.has_one_round:
        return False
    flat, width = as_one_stretch(placed), VECTOR // placed.itemsize

    def fits(operand: Operand, flattened: Operand) -> bool:
        if operand.role in (INPUT, OUTPUT) or operand.name in ("mask", "bias"):
            dense = (operand.batch[-1], operand.row) == (1, (rows,))
            return dense and flat.access(flattened, width, 1) == "aligned"
        if operand.role == OPTION:
            return operand.name == "temperature" and not operand.batch[-1]
        shared = operand.dtype in IMMEDIATE or not operand.batch[-1]
        return shared or operand.role in (RESULT, UNUSED)

    return rows * job.columns >= width and all(map(fits, job.operands, flat.job.operands))


def has_partial_sectors(placed: Placed) -> bool:
    """Whether rows side by side are written off the grid of sectors, as in an odd-sized image.

    Two warps then write parts of one sector. Unless they do so at nearly the same time, each such
    seam costs about as much as moving 130 more bytes. So a block's warps wait for each other before
    they store, and blocks are large, so that few seams lie between two of them. Such rows take up
    to 1.25 times as long without.
    """
    outputs = placed.job.having(OUTPUT)
    if not placed.lies_across() or len(outputs) != 1 or placed.elements < MIN_ELEMENTS_FOR_SEAMS:
        return False
    [out] = outputs
    dense = out.batch[-1] == 1 and out.dtype == placed.streamed[0].dtype and len(out.row) == 1
    off_grid = out.row[-1] * placed.itemsize % SECTOR != 0
    return dense and off_grid and placed.neighbours >= 4 * WARP


# The same work, seen another way


def as_one_stretch(placed: Placed) -> Placed:
    """Interleaved rows as their kernel sees them, in which a step along a row is one element."""
    operands = (o if o.per_row else o._replace(row=(1,)) for o in placed.job.operands)
    return replace(placed, job=replace(placed.job, operands=tuple(operands)))


def reordered_for_reuse(placed: Placed, card: Card) -> Placed:
    """Where a large bias or mask is broadcast over an axis of the batch, make that axis the
    innermost. The rows that share a row of it then run together, while L2 still has it: they take
    1.10 times as long without."""
    job = placed.job
    if len(job.batch) < 2 or job.teams or job.sequences or placed.lies_across():
        return placed
    row_bytes = job.columns * placed.itemsize
    if row_bytes < MIN_REORDERED_ROW:
        return placed
    for axis in range(len(job.batch) - 1):
        distance = prod(job.batch[axis + 1 :]) * row_bytes
        if distance >= min(REUSE_DISTANCE, card.l2 // 8):
            reread = sum(_bytes_read_again(job, operand, axis) for operand in job.operands)
            if 8 * reread >= distance:  # an eighth of the input's own traffic
                return replace(placed, job=_with_axis_last(job, axis))
    return placed


def _bytes_read_again(job: Job, operand: Operand, axis: int) -> int:
    """How much of an operand each step along an axis of the batch reads once more."""
    is_row = operand.role == INPUT or operand.name in ("mask", "bias")
    if not is_row or operand.batch[axis] or not any(operand.row):
        return 0
    inner = zip(job.batch[axis + 1 :], operand.batch[axis + 1 :], strict=True)
    return prod(size for size, stride in inner if stride) * job.columns * ITEMSIZE[operand.dtype]


def _with_axis_last(job: Job, axis: int) -> Job:
    def moved(values: tuple[int, ...]) -> tuple[int, ...]:
        return (*values[:axis], *values[axis + 1 :], values[axis])

    operands = tuple(operand._replace(batch=moved(operand.batch)) for operand in job.operands)
    return replace(job, batch=moved(job.batch), operands=operands)


# What rows demand


class Demand(NamedTuple):
    """A job on a card, with its vectors chosen: what one set of rows asks of its threads."""

    placed: Placed
    card: Card
    overrides: Overrides
    width: int  # these three are as in `Plan`
    across: int
    pack: int
    sets: int  # in the job
    vectors: int  # in a row; its peeled ends have places of their own
    any_width: bool = False

    @property
    def vector_elements(self) -> int:
        """In one vector of each tile."""
        return self.width * self.pack * self.placed.tiles

    @property
    def vector_bytes(self) -> int:
        return self.vector_elements * self.placed.itemsize

    @property
    def vector_registers(self) -> int:
        return self.width * self.pack * self.placed.element_registers

    @property
    def set_bytes(self) -> int:
        return self.vectors * self.across * self.vector_bytes

    @property
    def set_registers(self) -> int:
        return self.vectors * self.across * self.vector_registers

    @property
    def lanes(self) -> int:
        """The threads that a whole warp gives to each of its rows."""
        return max(WARP // self.across, 1)

    @property
    def most_blocks(self) -> int:
        """That can share a row. A warp reads all their states, up to eight in each lane."""
        return max(min(self.card.most_blocks, 8 * self.lanes), self.card.usual_blocks)

    @property
    def streams_neighbours(self) -> bool:
        """Whether many long rows side by side are read just once, as for a sum down a middle axis.

        Nothing need hold them, so each warp can read whole cache lines. Off the grid of sectors
        that pays in shorter rows, unless instructions bound them, as they do in 16 bits.
        """
        placed = self.placed
        if placed.writes or placed.selects or not placed.has_one_round or placed.itemsize == 8:
            return False
        off_grid = placed.itemsize == 4 and placed.pitch % SECTOR != 0
        is_long = self.set_registers > (WARP * FULL_TILE if off_grid else BLOCK_REGISTERS)
        return is_long and self.across == WARP and self.sets > BUSY_BLOCKS * self.card.sms

    def plan(self, strategy: str, reason: str, threads: int, vectors: int) -> Plan:
        """With these vectors."""
        plan = Plan(strategy, reason, threads, vectors, self.width, any_width=self.any_width)
        return replace(plan, across=self.across, pack=self.pack)

    def threads_for(self, tile: int) -> int:
        """The threads per row, over all blocks, that leave each a tile of so many registers."""
        return power_of_two(ceil_div(self.vectors * self.vector_registers, tile))

    def vectors_in(self, tile: int) -> int:
        """How many fit a tile of so many registers, but at least one."""
        return max(tile // self.vector_registers, 1)


def demand_of(placed: Placed, card: Card, overrides: Overrides) -> Demand:
    """Choose the vectors: along a row where rows lie end to end, and across rows otherwise."""
    job = placed.job
    if _is_brief(placed, overrides):
        demand = _demand(placed, card, overrides, width=placed.widest())
        vectors = 8 if demand.vectors <= 8 else max(power_of_two(demand.vectors), WARP)
        return demand._replace(vectors=vectors, any_width=True)
    if job.columns == 1 and placed.can_pack(2) and not job.invariant:
        pack = overrides.pack or (4 if placed.can_pack(4) else 2)
        return _demand(placed, card, overrides, pack=pack)
    if placed.is_crossed() and not placed.selects:
        return _crossed(placed, card, overrides)
    if not placed.lies_across():
        return _demand(placed, card, overrides, width=vector_width(placed, overrides))
    if overrides.across:
        return _demand(placed, card, overrides, across=overrides.across, pack=overrides.pack or 2)
    return _side_by_side(placed, card, overrides)


def vector_width(placed: Placed, overrides: Overrides) -> int:
    """The widest vector; but a short row takes the widest that divides it, and so has no ends."""
    width = placed.widest()
    if overrides.width:
        return min(width, overrides.width)
    if placed.is_mostly_ends():
        while placed.peeled(width):
            width //= 2
    # A scan shuffles and combines once for each vector, which only a plain sum or maximum affords.
    if placed.has_costly_scan and width == 4 and not (placed.peeled(8) or placed.is_folded):
        return 8
    return width


def _is_brief(placed: Placed, overrides: Overrides) -> bool:
    """Whether the launch takes longer than the work. In a decoding loop the width grows with each
    call, and a few kernels for all widths save the wait to compile one for each."""
    job = placed.job
    if job.rows > BRIEF_ROWS or job.columns > min(BRIEF_COLUMNS, BRIEF_ELEMENTS // job.rows):
        return False
    has_vectors = placed.widest() > 1 and not (placed.lies_across() or placed.is_folded)
    return has_vectors and overrides.leaves_plan_free and not job.invariant


def _crossed(placed: Placed, card: Card, overrides: Overrides) -> Demand:
    """Half a warp goes across the rows and vectors go along them, so that a warp moves whole
    sectors of every operand. With either alone, it takes 2 to 9 times as long."""
    width = vector_width(placed, overrides)
    if placed.peeled(width) and placed.writes and placed.anchor.role != OUTPUT:
        width = 1  # or neighbouring rows would store different columns at once
    return _demand(placed, card, overrides, width=width, across=overrides.across or WARP // 2)


def _side_by_side(placed: Placed, card: Card, overrides: Overrides) -> Demand:
    """How many neighbours a set has. The longer the rows, the fewer fit: down to one sector."""
    job, itemsize = placed.job, placed.itemsize

    def taking(across: int, pack: int) -> Demand:
        return _demand(placed, card, overrides, across=across, pack=pack)

    demand = taking(WARP, overrides.pack or (1 if itemsize == 8 else 2))
    if demand.streams_neighbours:
        return demand
    if job.columns > FULL_TILE:  # several threads share a row. Half a warp still reads two sectors
        demand = taking(WARP if demand.pack * itemsize <= 2 else WARP // 2, demand.pack)

    cluster_registers = BLOCK_REGISTERS * min(card.usual_blocks, PORTABLE_CLUSTER)
    off_grid = itemsize == 4 and placed.neighbours > 2 * WARP and placed.pitch % SECTOR != 0
    could_widen = demand.pack == 1 and job.fresh and off_grid
    if (
        could_widen
        and 2 * demand.set_registers <= cluster_registers
        and has_partial_sectors(placed)
    ):
        return taking(WARP, 1)  # so that few sectors lie between two blocks

    while demand.set_registers > cluster_registers:
        column_bytes = demand.across * demand.pack * itemsize
        if column_bytes <= SECTOR:
            break
        fits_full_tiles = demand.set_registers <= 2 * BLOCK_REGISTERS * card.usual_blocks
        if off_grid and column_bytes == 2 * SECTOR and fits_full_tiles:
            return demand  # off the grid of sectors, a set half as wide would still touch two
        demand = taking(demand.across // 2, demand.pack)

    if demand.set_registers > BLOCK_REGISTERS * max(card.usual_blocks, 2) and demand.across > 2:
        # It will be split, so a set may read whole cache lines. But with few sets, wider ones would
        # leave one block to merge them all.
        wider = itemsize == 2 and placed.neighbours >= 1024 and placed.can_pack(4)
        return taking(WARP, overrides.pack or (4 if wider else 2))
    # To hold a single sector of each column pays only if that is whole, and is written. Otherwise
    # it takes up to twice as long as to split a wide set.
    is_thin = demand.across * demand.pack * itemsize <= SECTOR and placed.neighbours > 2 * WARP
    is_wasted = placed.pitch % SECTOR or not placed.writes
    if is_thin and is_wasted and placed.has_one_round and placed.elements >= MIN_ELEMENTS_TO_WIDEN:
        return taking(WARP, overrides.pack or 2)
    return demand


def _demand(
    placed: Placed, card: Card, overrides: Overrides, width: int = 1, across: int = 1, pack: int = 1
) -> Demand:
    """With these vectors, as far as the job allows them."""
    job = placed.job
    if pack > 1 and not placed.can_pack(pack):
        pack = 1
    across = min(across, power_of_two(ceil_div(placed.neighbours, pack)))
    sets = INVARIANT_SETS if job.invariant else ceil_div(job.rows, across * pack)
    return Demand(placed, card, overrides, width, across, pack, sets, max(job.columns // width, 1))
