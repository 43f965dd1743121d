"""The order in which the rows are taken, where a large bias or mask is broadcast over a batch."""

from dataclasses import replace
from math import prod

from ...job import INPUT, ITEMSIZE, Job, Operand
from .access import Placed

LAP = 4 << 20  # bytes of rows between two uses of a line, past which L2 starts to lose it
SHORTEST = 512  # bytes in a row that need not lie beside the next


def sharers_together(placed: Placed) -> Placed:
    """The same job, with the rows that share a row of such an operand next to each other."""
    job = placed.job
    if len(job.batch) < 2 or job.teams or job.sequences or placed.lies_across():
        return placed
    size = job.columns * placed.itemsize
    for axis in range(len(job.batch) - 1) if size >= SHORTEST else ():
        lap = prod(job.batch[axis + 1 :]) * size
        if lap >= LAP and 8 * sum(_read_again(job, o, axis) for o in job.operands) >= lap:
            return replace(placed, job=_moved_last(job, axis))
    return placed


def _read_again(job: Job, operand: Operand, axis: int) -> int:
    """Its bytes that each step along the axis reads anew."""
    is_row = operand.role == INPUT or operand.name in ("mask", "bias")
    if not is_row or operand.batch[axis] or not any(operand.row):
        return 0
    inner = zip(job.batch[axis + 1 :], operand.batch[axis + 1 :], strict=True)
    return prod(size for size, stride in inner if stride) * job.columns * ITEMSIZE[operand.dtype]


def _moved_last(job: Job, axis: int) -> Job:
    def moved(values: tuple[int, ...]) -> tuple[int, ...]:
        return (*values[:axis], *values[axis + 1 :], *values[axis : axis + 1])

    operands = tuple(operand._replace(batch=moved(operand.batch)) for operand in job.operands)
    return replace(job, batch=moved(job.batch), operands=operands)
