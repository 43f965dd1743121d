"""From a job to a strategy and the sizes of its tiles. A pure function of the job and the machine.

The number of threads plays no part, so it cannot change a result's bits.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ..job import ITEMSIZE, Job, Operand
from .machine import Machine, host
from .operations import OPERATIONS, Operation
from .spec import BUFFER, DENSE, SCATTERED, STRIPS, UNIFORM, Spec

# Sizes count elements.
TILE = 1 << 12  # a tile's input, buffer and result fit the first cache together
PIECE = 1 << 14  # so large that its notes are under 1% of it
BLOCK = 64  # vectors in a running sum, and sums in a piece: float32 drifts by 4e-8 an addition
COLUMN_BLOCK = 16  # the lines of memory that a tile reads side by side
COLUMN_PIECE = 256  # vectors down a piece of a tall column
SMALL = 256
GATHER_COST = 4  # a gather or a scatter, over all else that is done to a vector
FEW_ROWS = 8  # fewer long rows than this are cut into pieces, to share them between threads
STREAM_FROM = 1 << 24  # bytes of `out`: more than the caches will keep for the caller
STREAM_WIDTH = 256  # narrower rows have too few whole, aligned vectors

REASONS = {
    "rows": "Each row is read along its length, a few rows at a time, and stays in cache.",
    "packed": "The rows are so short that several share a vector.",
    "columns": "Neighbouring rows lie side by side in memory, so each lane takes one.",
    "interleaved": "A few rows are interleaved in memory, so a vector takes some of each.",
    "split": "The rows are too long for the cache, or too few for the threads, so they are cut up.",
    "pointwise": "Nothing is reduced, so the elements are shared out equally.",
    "segments": "Each thread takes equal shares of the elements, whatever sequences they are in.",
}


class Layout(NamedTuple):
    """How a vector lies over the work: the row and the column of each lane that is used."""

    name: str
    lanes: tuple[tuple[int, int], ...]

    @property
    def span(self) -> int:
        return self.lanes[-1][0] + 1

    @property
    def depth(self) -> int:
        return self.lanes[-1][1] + 1

    def access(self, operand: Operand) -> str:
        offsets = [row * operand.batch[-1] + column * operand.row[-1] for row, column in self.lanes]
        if offsets == list(range(len(offsets))):
            return DENSE
        return SCATTERED if any(offsets) else UNIFORM


@dataclass(frozen=True)
class Plan:
    strategy: str
    reason: str
    spec: Spec
    layout: Layout
    strips: int  # in a tile
    block: int  # columns
    piece: int  # columns


def plan(job: Job, machine: Machine | None = None) -> Plan:
    """How a job will run on a machine, by default this one."""
    machine, operation = machine or host(), _operation(job)
    # The sums of a loss are few, and their terms may cancel.
    compute = "float64" if job.operation in ("total", "label_weight") else job.compute
    lanes = machine.vector_bytes // ITEMSIZE[compute]
    layout = _layout(job, lanes)
    along, segmented = layout.name == "rows", job.get("offsets") is not None
    strips, block, piece = _tile(job, layout, lanes, operation, segmented)
    split = operation.sums > 0 and piece < job.columns and not segmented

    access = {operand.name: layout.access(operand) for operand in job.operands}
    if segmented:
        access["offsets"] = SCATTERED
    out = job.get("out")
    large = out is not None and job.rows * job.columns * ITEMSIZE[out.dtype] >= STREAM_FROM
    cold = large and not (job.fresh or job.accumulate or segmented)
    plain = along and access.get("x") == DENSE and not {"mask", "bias"} & set(access)
    spec = Spec(
        operation,
        compute,
        tuple((operand.name, operand.dtype, access[operand.name]) for operand in job.operands),
        machine,
        along=along,
        folded=layout.name in ("packed", "interleaved"),
        segmented=segmented,
        split=split,
        nested=len(job.row) > 1,
        staged=operation.peaked and not plain,
        streams=cold and along and access["out"] == DENSE and job.row[-1] >= STREAM_WIDTH,
        scaled=job.scaled,
        smoothed=job.smoothed,
        accumulate=job.accumulate,
    )
    strategy = "split" if split else layout.name
    strategy = "segments" if segmented else strategy if operation.sums else "pointwise"
    return Plan(strategy, REASONS[strategy], spec, layout, strips, block, piece)


def _operation(job: Job) -> Operation:
    name = job.operation.removeprefix("sequence_")
    needs_gap = job.get("gap") or (job.smoothed and name == "cross_entropy")
    return OPERATIONS[f"smoothed {name}" if needs_gap else name]


def _layout(job: Job, lanes: int) -> Layout:
    """The layout that fills the most lanes with the fewest gathers."""
    rows, run = job.batch[-1], job.row[-1]
    layouts = [
        Layout("rows", tuple((0, column) for column in range(lanes))),
        Layout("columns", tuple((row, 0) for row in range(lanes))),
    ]
    if 2 <= run <= lanes // 2 and len(job.row) == 1 and not job.get("offsets"):
        layouts.append(Layout("packed", tuple(divmod(k, run) for k in range(lanes // run * run))))
    if 2 <= rows <= lanes // 2:
        used = range(lanes // rows * rows)
        layouts.append(Layout("interleaved", tuple((k % rows, k // rows) for k in used)))

    def cost(layout: Layout) -> float:
        moving = [o for o in job.operands if o.name != "offsets" and (o.row[-1] or o.name == "x")]
        gathers = sum(layout.access(operand) == SCATTERED for operand in moving)
        filled = min(layout.span, rows) * min(layout.depth, run)
        return (1 + GATHER_COST * gathers * filled / lanes) / filled

    # A small job is not worth a kernel of its own.
    return layouts[0] if job.rows * job.columns <= SMALL else min(layouts, key=cost)


def _tile(
    job: Job, layout: Layout, lanes: int, operation: Operation, segmented: bool
) -> tuple[int, int, int]:
    """The strips in a tile, and the columns in a block and in a piece."""
    width, depth = job.columns, layout.depth
    side_by_side = layout.name == "columns"
    block = depth * (COLUMN_BLOCK if side_by_side and not segmented else BLOCK)
    if segmented:
        return STRIPS, block, depth * PIECE // 16
    # Each run of a nested row starts a vector, and a sum.
    runs = width // job.row[-1]
    vectors, sums = runs * -(-job.row[-1] // depth), runs * -(-job.row[-1] // block)
    few = job.rows < FEW_ROWS * layout.span and vectors * lanes > 2 * PIECE
    piece = width
    if sums > BLOCK or few or (not operation.sums and vectors * lanes > PIECE):
        vectors = COLUMN_PIECE if side_by_side else PIECE // 16
        piece = min(vectors * depth, job.row[-1] * BLOCK)
    if side_by_side:
        strips = max(min(BUFFER // (vectors * lanes), 16), TILE // (vectors * lanes))
    else:
        strips = TILE // (vectors * lanes) if width <= block else 1
    return max(1, min(strips, STRIPS, -(-job.batch[-1] // layout.span))), block, piece
