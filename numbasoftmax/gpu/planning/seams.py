"""Rows side by side whose columns lie off the grid of 32-byte sectors."""

from dataclasses import replace

from ...job import OUTPUT
from .access import Placed
from .plan import Card, Plan

FEWEST = 1 << 22  # elements


def is_off_grid(placed: Placed) -> bool:
    job, outputs = placed.job, placed.job.having(OUTPUT)
    if not placed.lies_across() or len(outputs) != 1 or job.rows * job.columns < FEWEST:
        return False
    [out], size = outputs, placed.itemsize
    dense = out.batch[-1] == 1 and out.dtype == placed.streamed[0].dtype and len(out.row) == 1
    return dense and job.batch[-1] >= 128 and out.row[-1] * size % 32 != 0


def with_seams(placed: Placed, chosen: Plan, card: Card) -> Plan:
    if placed.edits or not is_off_grid(placed):
        return chosen
    halo = 32 // placed.itemsize * placed.job.fresh
    if chosen.strategy == "staged":
        return replace(chosen, halo=halo * (placed.itemsize > 2))
    if chosen.strategy not in ("warp", "block", "cluster"):
        return chosen
    team = chosen.threads * chosen.across
    if chosen.blocks == 1 and team <= 128 and chosen.vectors * chosen.pack * placed.tiles <= 64:
        chosen = replace(chosen, groups=512 // team)
    halo *= chosen.groups * chosen.across * chosen.pack >= 4 * halo
    return replace(chosen, seams=chosen.groups > 1, halo=halo)
