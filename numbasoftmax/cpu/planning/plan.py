"""From a job to a strategy and the sizes of its tiles. A pure function of the job and the machine.

The number of threads plays no part, so it cannot change a result's bits.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

from ...job import IMMEDIATE, ITEMSIZE, OUTPUT, UNUSED, Job, rounds_of
from ..compiling.generate import generated
from ..compiling.machine import Machine, host
from ..edits import in_place_of
from ..spec import BLOCK, DENSE, LINE, PLANE, SCATTERED, STRIPS, Layout, Spec

# Sizes in elements.
TINY, SMALL = 1 << 8, 1 << 12  # jobs not worth a kernel for their layout, and for their sizes
TILE = 1 << 11  # its input, its buffer, its result and the next input fit the first cache
COLUMN_TILE = 1 << 17  # fits the second, and is wide enough for long runs of memory
SHARED_FROM = 1 << 15  # a row that is worth sharing between threads, if there are few
CROSS_BLOCK = 16  # the lines of a transposed operand that one set of the second cache holds
STREAM_RUN = 512  # a shorter row gains less by streaming than it loses on the lines at its ends
OVERLAP_FROM = 640  # a shorter row in cache gains more by sharing a tile with others
SHORT_CUT = 1 << 10  # a longer row is filtered along its length, however it lies
WIDE_FROM = 512  # rows side by side, for which vectors as long as a line halve the loops' own work

FEW_ROWS, ENOUGH_TILES = 8, 16  # to keep the threads busy

# Sizes in vectors.
LONG = 8  # in a shorter row, a mask costs less than a branch that is hard to foresee
PIECE = 1 << 10  # so large that its statistics are under 1% of it
COLUMN_PIECE = 256
COLUMN_BLOCK = 8  # the lines of memory that a tile reads side by side
COLUMN_RUN = 4  # the fewest strips side by side, when tiles are narrowed to share them out
MOST_BLOCKS = 512  # in a piece: float64 drifts by 7e-17 an addition

# Sizes in bytes.
PAGE = 1 << 12
STREAM_FROM = 1 << 24  # an `out` that is more than the caches will keep for the caller
PARK_FROM = 1 << 16  # a row whose buffer would crowd it and its result out of the second cache
PARK_UP_TO = 1 << 23  # a tile that is still in cache when its sums are known

# Costs, where the three passes over one vector cost 10.
GATHER_COST, SCATTER_COST, STRIP_COST, TILE_COST = 20, 22, 15, 160

REASONS = {
    "rows": "Each row is read along its length, a few rows at a time, and stays in cache.",
    "packed": "The rows are so short that several share a vector.",
    "columns": "Neighbouring rows lie side by side in memory, so each lane takes one.",
    "interleaved": "A few rows are interleaved in memory, so a vector takes some of each.",
    "split": "The rows are too long for the cache, or too few for the threads, so they are cut up.",
    "pointwise": "Nothing is reduced, so the elements are shared out equally.",
    "segments": "Each thread takes equal shares of the elements, whatever sequences they are in.",
}


@dataclass(frozen=True)
class Plan:
    spec: Spec
    job: Job  # with the axis of the batch that tiles lie along moved to the end
    passed: int  # the axes that it was moved past
    strips: int  # in a tile
    block: int  # the columns in a running sum
    piece: int  # the columns in a unit of work
    ahead: tuple[int, int]  # the rows and columns from a vector to the one that it prefetches
    sequence_strides: tuple[int, ...]  # of each operand that is one a sequence, and else 0

    @property
    def strategy(self) -> str:
        if self.spec.segmented:
            return "segments"
        if self.spec.split:
            return "split"
        return self.spec.layout.name if self.spec.rounds else "pointwise"

    @property
    def cost(self) -> int:
        """Of the whole job, roughly, in vectors."""
        return _cost(self.job, self.spec.layout) * max(len(self.spec.rounds), 1) // 10

    @property
    def reason(self) -> str:
        return REASONS[self.strategy]


def plan(job: Job, machine: Machine | None = None) -> Plan:
    """How a job will run on a machine, by default this one."""
    machine, operation = machine or host(), _operation(job)
    formula = None if job.by_hand else job.operation
    compute = "float64" if formula and formula.graph.exact_sums else job.compute
    reduces, once = hasattr(operation, "sums"), len(rounds_of(operation)) == 1
    sequence_strides = tuple(o.row[-1] * o.per_row for o in job.operands)
    operands = (o._replace(row=(0,) * len(o.row)) if o.per_row else o for o in job.operands)
    job = replace(job, operands=tuple(operands))
    size, segmented = machine.vector_bytes, job.get("offsets") is not None
    lanes = size // ITEMSIZE[compute]
    iterates, selects, scans = (
        any(hasattr(each, member) for each in rounds_of(operation))
        for member in ("next_iterate", "selects", "scan")
    )
    passed, layout = _arrange(job, lanes, segmented)
    is_short = job.columns == job.row[-1] <= SHORT_CUT and not (job.top or segmented)
    samples = formula and formula.uses("perturbed")  # with one seed and temperature a vector
    if samples or (selects and not (layout.name == "columns" and is_short)):
        passed, layout = 0, _layouts(job, lanes, segmented)[0]
    job = _moved(job, passed)
    if layout.name == "columns" and not segmented and job.batch[-1] >= WIDE_FROM:
        size, lanes = LINE, LINE // ITEMSIZE[compute]
        layout = _layouts(job, lanes, segmented)[1]
    crossed = not (segmented or iterates or selects or samples or scans or job.invariant)
    crossed = crossed and _is_crossed(job, layout)
    if segmented:
        strips, block, piece = STRIPS, BLOCK * layout.depth, PIECE * layout.depth
    elif crossed:
        strips, block = min(STRIPS, job.batch[-1]), CROSS_BLOCK
        piece = min(job.columns, PLANE // (STRIPS * ITEMSIZE[compute]))
    else:
        strips, block, piece = _tile(job, layout, reduces, size)
    if iterates or (selects and (scans or segmented or len(job.row) > 1 or layout.span > 1)):
        piece = job.columns  # one thread takes a row through all its turns
    if selects and scans:
        strips = 1

    access = {o.name: SCATTERED if o.name == "offsets" else layout.access(o) for o in job.operands}
    along, nested = layout.span == 1 and not segmented, len(job.row) > 1
    split = reduces and piece < job.columns and not segmented
    out = job.get("out")
    row_bytes = job.columns * ITEMSIZE[out.dtype] if out and access["out"] == DENSE else 0
    parks = split and _can_park(job, layout) and strips * layout.span * row_bytes <= PARK_UP_TO
    run = job.row[-1] if along and not crossed else 0  # what is walked without a break
    cold = job.rows * row_bytes >= STREAM_FROM and not (job.accumulate or parks)
    plain = (
        along
        and getattr(operation, "loads_logits", False)
        and access[job.sources[0].name] == DENSE
        and not {"mask", "bias"} & set(access)
    )
    overlaps = reduces and once and len(job.having(OUTPUT)) == 1 and not (split or nested or scans)
    streams = run >= STREAM_RUN and cold
    draws = job.get("index") is not None  # its random words are drawn for one row at a time
    if overlapped := overlaps and not draws and (run >= OVERLAP_FROM or streams):
        strips = 1
    skips_chunks = selects and not nested and run >= TILE
    spec = Spec(
        operation,
        compute,
        tuple((operand.name, operand.dtype, access[operand.name]) for operand in job.operands),
        tuple(source.name for source in job.sources[:2]),
        layout,
        machine,
        size,
        segmented=segmented,
        per_sequence=segmented
        and (
            not formula
            or formula.uses("pick", "is_column", "column")
            or any(o.per_row and o.dtype not in IMMEDIATE for o in job.operands)
        ),
        drops_terms=getattr(operation, "drops_terms", False),
        nested=nested,
        long=along and job.row[-1] >= LONG * lanes and _may_stop_early(job, scans),
        crossed=crossed,
        blocked=segmented or nested or overlapped or job.columns > block,
        overlapped=overlapped,
        split=split,
        parks=parks,
        skips_chunks=skips_chunks,
        staged=hasattr(operation, "logits") and not (plain or segmented),
        streams=streams,
        last_first=job.last_first,
        nan_least=job.nan_least,
        scaled=job.scaled,
        accumulate=job.accumulate,
    )
    ahead = _ahead(job, spec, strips, block, piece)
    return Plan(spec, job, passed, strips, block, piece, ahead, sequence_strides)


def _operation(job: Job) -> Any:
    return job.operation if job.by_hand else in_place_of(generated(job.operation, job.top > 0))


def _moved(job: Job, passed: int) -> Job:
    """The job with one axis of its batch moved to the end, past `passed` others."""

    def move(sizes: tuple[int, ...]) -> tuple[int, ...]:
        axis = len(sizes) - 1 - passed
        return (*sizes[:axis], *sizes[axis + 1 :], sizes[axis])

    operands = tuple(operand._replace(batch=move(operand.batch)) for operand in job.operands)
    return replace(job, batch=move(job.batch), operands=operands)


def _arrange(job: Job, lanes: int, segmented: bool) -> tuple[int, Layout]:
    """The cheapest axis for tiles to lie along, counted from the last, and its layout."""
    if job.invariant:
        return 0, _layouts(job, lanes, segmented)[0]
    if (size := job.rows * job.columns) <= SMALL:
        general = [way for way in _layouts(job, lanes, segmented) if way.name != "packed"]
        return 0, min(general[: 1 if size <= TINY else 3], key=lambda layout: _cost(job, layout))
    near = [k for k in range(len(job.batch)) if prod(job.batch[len(job.batch) - k :]) < STRIPS]
    options = [(k, way) for k in near for way in _layouts(_moved(job, k), lanes, segmented)]
    return min(options, key=lambda option: _cost(_moved(job, option[0]), option[1]))


def _layouts(job: Job, lanes: int, segmented: bool) -> list[Layout]:
    rows, run = job.batch[-1], job.row[-1]
    layouts = [
        Layout("rows", tuple((0, column) for column in range(lanes))),
        Layout("columns", tuple((row, 0) for row in range(lanes))),
    ]
    if 2 <= run <= lanes // 2 and len(job.row) == 1 and not segmented:
        layouts.append(Layout("packed", tuple(divmod(k, run) for k in range(lanes // run * run))))
    if 2 <= rows <= lanes // 2:
        used = range(lanes // rows * rows)
        layouts.append(Layout("interleaved", tuple((k % rows, k // rows) for k in used)))
    return layouts


def _vectors(job: Job, layout: Layout) -> int:
    """Down one strip. Each run of a nested row starts a vector."""
    return job.columns // job.row[-1] * ceil_div(job.row[-1], layout.depth)


def _cost(job: Job, layout: Layout) -> int:
    moving = [
        o
        for o in job.operands
        if o.name != "offsets" and o.role != UNUSED and (o.row[-1] or o is job.sources[0])
    ]
    scattered = [operand.role for operand in moving if layout.access(operand) == SCATTERED]
    moves = sum(SCATTER_COST if role == OUTPUT else GATHER_COST for role in scattered)
    runs = job.columns // job.row[-1]
    strip = _vectors(job, layout) * (10 + moves) + runs * STRIP_COST
    strips = ceil_div(job.batch[-1], layout.span)
    return (strips * strip + ceil_div(strips, STRIPS) * TILE_COST) * (job.rows // job.batch[-1])


def _tile(job: Job, layout: Layout, reduces: bool, size: int) -> tuple[int, int, int]:
    """The strips in a tile, and the columns in a block and in a piece, for vectors of `size`."""
    lanes, vectors, side_by_side = len(layout.lanes), _vectors(job, layout), layout.depth == 1
    block, piece = layout.depth * (COLUMN_BLOCK if side_by_side else BLOCK), job.columns
    if layout.span == 1:  # its vectors are added in pairs
        block = min(2 * block, TILE // 2)
    if side_by_side and _aliases(job):
        block //= 4 if len(job.sources) > 1 else 2
    elif side_by_side:  # columns that are close together share their lines
        block = min(max(block, PAGE // max(_column_bytes(job), 1)), BLOCK)
    if _is_cut(job, layout, block, size) or (vectors > PIECE and not reduces):
        vectors = COLUMN_PIECE if side_by_side else PIECE
        piece = min(vectors * layout.depth, job.row[-1] * BLOCK)
    strips = TILE // (vectors * lanes)
    if side_by_side:
        shared = job.rows * ceil_div(job.columns, piece) // (lanes * ENOUGH_TILES)
        strips = max(strips, min(COLUMN_TILE // (vectors * lanes), max(shared, COLUMN_RUN)))
    return max(1, min(strips, STRIPS, ceil_div(job.batch[-1], layout.span))), block, piece


def _is_crossed(job: Job, layout: Layout) -> bool:
    """Whether an operand is transposed, with a stride that crowds a row into a few sets of the
    caches. Its lines would be gone before the next row came for its part of them."""
    if layout.name != "rows" or len(job.row) > 1 or job.rows * job.columns <= SMALL:
        return False
    across = (o for o in job.operands if o.dtype not in IMMEDIATE and abs(o.batch[-1]) == 1)
    return any(o.row[-1] and o.row[-1] * ITEMSIZE[o.dtype] % (PAGE // 4) == 0 for o in across)


def _is_cut(job: Job, layout: Layout, block: int, size: int) -> bool:
    vectors = _vectors(job, layout)
    kept = vectors * size  # the bytes of a strip in the buffer
    too_long = (
        kept > (PLANE // 16 if layout.depth == 1 else PLANE)  # columns need a wide tile
        or kept * getattr(_operation(job), "planes", 1) > 4 * PLANE
        or job.columns // job.row[-1] * ceil_div(job.row[-1], block) > MOST_BLOCKS
    )
    if too_long or job.invariant:
        return too_long
    return (job.rows < FEW_ROWS * layout.span and vectors * len(layout.lanes) > SHARED_FROM) or (
        kept > PARK_FROM and job.rows * kept < STREAM_FROM and _can_park(job, layout)
    )


def _can_park(job: Job, layout: Layout) -> bool:
    out = job.get("out")
    if not getattr(_operation(job), "scales", False) or out is None or job.invariant:
        return False
    return out.dtype == job.compute and layout.access(out) == DENSE


def _may_stop_early(job: Job, scans: bool) -> bool:
    """A long row's walk ends at `lengths` or `causal`, and then only `out` is filled."""
    fills_more = scans or len(job.having(OUTPUT)) > 1
    return not (fills_more and (job.get("lengths") or job.get("causal")))


def _aliases(job: Job) -> bool:
    """Whether the elements of a row all fall in one set of the first cache, which holds eight."""
    return _column_bytes(job) % PAGE == 0


def _column_bytes(job: Job) -> int:
    x = job.sources[0]
    return abs(x.row[-1]) * ITEMSIZE[x.dtype]


def _ahead(job: Job, spec: Spec, strips: int, block: int, piece: int) -> tuple[int, int]:
    if spec.segmented:
        return 0, ceil_div(TILE, job.rows)
    if spec.crossed:
        return 0, 2 * block
    if spec.layout.depth == 1:
        return (8 * spec.lanes, 0) if _aliases(job) else (0, block)
    return (0, piece) if piece < job.columns else (strips * spec.layout.span, 0)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
