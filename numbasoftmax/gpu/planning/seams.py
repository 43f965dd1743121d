"""Rows side by side whose columns lie off the grid of 32-byte sectors, as in an odd-sized image.

Two warps then write parts of one sector. Unless they do so at nearly the same time, each such
*seam* costs about as much as moving 130 more bytes. So a block's warps wait for each other before
they store, and blocks are large, so that few such sectors lie between two of them.
"""

from dataclasses import replace

from ...job import OUTPUT
from .access import Placed
from .plan import HELD, Plan

SECTOR = 32  # bytes
FEWEST = 1 << 22  # elements in a job, below which L2 keeps its sectors until they are whole


def has_seams(placed: Placed) -> bool:
    job, outputs = placed.job, placed.job.having(OUTPUT)
    if not placed.lies_across() or len(outputs) != 1 or job.rows * job.columns < FEWEST:
        return False
    [out] = outputs
    dense = out.batch[-1] == 1 and out.dtype == placed.streamed[0].dtype and len(out.row) == 1
    off_grid = out.row[-1] * placed.itemsize % SECTOR != 0
    return dense and off_grid and job.batch[-1] >= 128 and not placed.edits


def with_seams(placed: Placed, chosen: Plan, heavy: bool) -> Plan:
    """In 16 bits, a heavy kernel has no instructions to spare."""
    busy = placed.itemsize == 2 and heavy
    if busy or chosen.strategy not in HELD or not has_seams(placed):
        return chosen
    team = chosen.threads * chosen.across
    if chosen.blocks == 1 and team <= 128 and chosen.vectors * chosen.pack * placed.tiles <= 64:
        chosen = replace(chosen, groups=512 // team)
    return replace(chosen, seams=chosen.groups > 1)
