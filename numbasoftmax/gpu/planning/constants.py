"""A kernel's settings, in the sections of `settings.py`, which says what each means."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...job import ITEMSIZE, OUTPUT, RESULT, TALLY, rounds_of
from .. import settings
from ..values import Format
from . import select, shapes, sizes
from .access import Placed
from .argument import column_sums_format
from .plan import HELD, VECTOR, Plan, ceil_div, coarse_step, power_of_two


def settings_of(
    kernel: str, placed: Placed, plan: Plan, formats: dict[str, Format]
) -> dict[str, Any]:
    """Those of the last round. `EARLIER` has what differs in each of the others."""
    compute = placed.job.compute
    *earlier, last = (_round_settings(placed, plan, each) for each in rounds_of(placed.operation))
    return {
        **last,
        "EARLIER": tuple(tuple(each.items()) for each in earlier),
        "ROW_EPILOGUE": hasattr(placed.operation, "row_epilogue"),
        "FLOAT": Format(compute, compute, pack=plan.pack, space="generic"),
        "LOWEST": float(np.finfo(compute).min),
        "EPSILON": float(np.finfo(compute).eps),
        **_option_settings(placed, plan, formats),
        **_launch_settings(plan),
        **_tile_settings(kernel, placed, plan, formats),
        **_strategy_settings(kernel, placed, plan),
    }


def _round_settings(placed: Placed, plan: Plan, this_round: Any) -> dict[str, Any]:
    compute, number = placed.job.compute, len(rounds_of(this_round)) - 1
    sums, maxes = getattr(this_round, "sums", 0), getattr(this_round, "maxes", 0)
    totals = getattr(this_round, "totals", 0)
    state = Format(compute, compute, pack=plan.pack, space="generic", sums=sums, maxes=maxes or 1)
    return {
        "OP": this_round,
        "ROUND": number,
        "ITERATES": hasattr(this_round, "next_iterate"),
        "SKIPS_CHUNKS": bool(plan.chunk_maxes) and hasattr(this_round, "threshold"),
        "RESCALES": maxes > 0,
        "ARGMAXES": getattr(this_round, "argmaxes", 0),
        "TOTALS": totals,
        "STATE": replace(state, totals=totals),
        "SCANS": this_round in placed.scans,
        "REVERSE": getattr(this_round, "reverse", False),
        "EXCLUSIVE": getattr(this_round, "exclusive", False),
        "CARRY_AT": sizes.carry_bytes(placed, plan, this_round) * plan.pack,
        "STATE_BYTES": sizes.state_bytes(placed, plan, this_round),
        "WARP_SLOTS": sizes.warp_states_bytes(placed, plan, this_round),
        "WARP_BOX": settings.WARP_BOX + number + 1,
        "MAILBOX_BYTES": sizes.mailbox_bytes(placed, plan, this_round),
        "MAILBOX_ROOM": sizes.mailbox_room(placed, plan, this_round),
        "POSTS_AT": sizes.posts_at(placed, plan, number) if plan.cooperative else 0,
        **select.settings(placed, plan, this_round),
    }


_HAS_OPERAND = {name: name[4:].lower() for name in vars(settings) if name.startswith("HAS_")}


def _option_settings(placed: Placed, plan: Plan, formats: dict[str, Format]) -> dict[str, Any]:
    job = placed.job
    # Past a row's end, a kernel that has stopped there can only fill `out`.
    written = [operand.name for operand in job.having(OUTPUT, RESULT, TALLY)]
    can_stop = written == ["out"] and plan.strategy != "pointwise"
    if placed.formula and placed.formula.uses("size", "is_inside"):  # these need the full width
        can_stop = False
    limit_masks = placed.limited and not can_stop
    return {
        "SCALED": job.scaled,
        "ACCUMULATE": job.accumulate,
        "LIMITED": placed.limited and can_stop,
        "LIMIT_MASKS": limit_masks,
        "MASKED": placed.masked or limit_masks,
        **{setting: operand in formats for setting, operand in _HAS_OPERAND.items()},
    }


def _launch_settings(plan: Plan) -> dict[str, Any]:
    warps = plan.threads // plan.lanes
    return {
        "BLOCK_SIZE": plan.block_size,
        "THREADS_PER_ROW": plan.threads,
        "ROWS_PER_BLOCK": plan.rows_per_block,
        "ACROSS": plan.across,
        "CLUSTER_SIZE": plan.blocks,
        "COOPERATIVE": plan.cooperative,
        "LANES": plan.lanes,
        "WARPS": warps,
        "WARP_READS": ceil_div(warps, plan.lanes),
        "BLOCK_READS": ceil_div(plan.blocks, plan.lanes),
        "BLOCK_LANES": min(plan.lanes, power_of_two(plan.blocks)),
        "SCRATCH_READS": max(8 // plan.pack, 2),
    }


def _tile_settings(
    kernel: str, placed: Placed, plan: Plan, formats: dict[str, Format]
) -> dict[str, Any]:
    job, index = placed.job, placed.job.get("index")
    if job.invariant:
        has_margins = placed.may_shift(plan.width)
    else:
        has_margins = any(each.by_words for each in formats.values())
    margin, edges = plan.width if has_margins else 0, 0
    has_ends = has_margins or plan.any_width or placed.peeled(plan.width) or job.get("offsets")
    if plan.interleaved_rows:
        edges = 1
    elif has_ends and placed.scans:  # one warp takes the head, and one the tail
        edges = 2 * ceil_div(plan.width - 1 + margin, plan.lanes)
    elif has_ends and kernel != "segments.segment_kernel":
        edges = ceil_div(2 * (plan.width - 1 + margin), plan.threads * plan.blocks)
    aligned_index = bool(index and formats["index"].access == "aligned")
    return {
        "VECTORS": plan.vectors,
        "WIDTH": plan.width,
        "PACK": plan.pack,
        "VECTOR_BYTES": sizes.vector_bytes(placed, plan),
        "RUN": plan.vectors * plan.width,
        "CHUNK": plan.vectors * plan.width * plan.threads * plan.blocks,
        "STRETCH": plan.lanes * plan.vectors * plan.width if placed.scans else 0,
        "FILLED": _untested_vectors(placed, plan),
        "HALVES": aligned_index and _has_path_for_short_rows(placed, plan),
        "EDGES": edges,
        "EDGES_FROM": -edges,
        "MARGIN": margin,
        "SEAMS": plan.seams,
        "FOLDED": placed.is_folded,
        "ALIGNED_INDEX": aligned_index,
        "SHARED_INDEX": bool(index and index.row == (0,)),
    }


def _untested_vectors(placed: Placed, plan: Plan) -> int:
    """How many of a tile's single elements are always inside the row. Tests of them all would
    outnumber the predicate registers, and take up to 1.28 times as long.

    It is the size of the next smaller tile, which the row overflows, so it makes no more kernels.
    """
    if plan.width > 1 or placed.limited or plan.strategy not in (*HELD, "staged"):
        return 0
    smaller = plan.vectors - coarse_step(plan.vectors)
    overflows = placed.job.columns >= smaller * plan.threads * plan.blocks
    return smaller if overflows and smaller > 4 else 0


def _has_path_for_short_rows(placed: Placed, plan: Plan) -> bool:
    """Whether rows that fit half a tile skip the other half. That is half as much code again, which
    only dropout's random words repay: causal dropout takes 1.14 to 1.21 times as long without."""
    in_one_block = plan.strategy in ("warp", "block") and not plan.any_width
    return in_one_block and placed.limited and placed.has_one_round and plan.vectors >= 4


def _strategy_settings(kernel: str, placed: Placed, plan: Plan) -> dict[str, Any]:
    itemsize = ITEMSIZE[placed.job.compute]
    sums_width = column_sums_format(placed, plan).width
    column_sums = len(placed.job.having(TALLY)) * plan.vectors * plan.width
    line = sizes.line_bytes(placed, plan) // VECTOR if kernel == "staged.across_kernel" else 0
    lines_ahead = ceil_div(plan.vectors * sizes.vector_bytes(placed, plan), settings.CACHE_LINE)
    fragments, readers = plan.loaders * plan.width, plan.interleaved_rows * plan.threads
    return {
        "TWO_INPUTS": len(placed.fetched) > 1,
        "LINES_AHEAD": lines_ahead if plan.rows_ahead else 0,
        "PARKED": plan.strategy == "parked",
        "PARKED_BYTES": sizes.chunk_bytes(placed, plan),
        "CHUNK_MAXES": plan.chunk_maxes,
        "CHUNK_MAX_BYTES": plan.chunk_maxes * plan.block_size * itemsize,
        "CARRY_BYTES": sizes.carry_bytes(placed, plan),
        "COPIES": shapes.STAGED_VECTORS,
        "STAGE_BYTES": shapes.STAGED_VECTORS * VECTOR * plan.block_size,
        "LINE": line,
        "INTERLEAVED": plan.interleaved_rows,
        "LOADERS": plan.loaders,
        "TABLE_BYTES": sizes.table_bytes(placed, plan),
        "TABLE_READS": ceil_div(fragments, readers) if readers else 0,
        "SEGMENTED": kernel == "segments.segment_kernel",
        "SEGMENT_SLOTS": (plan.threads + 1) * plan.across * sizes.state_bytes(placed, plan),
        "LONG": plan.strategy == "ragged" and not plan.longest,
        "COLUMN_SUM_VECTORS": column_sums // sums_width,
        "COLUMN_SUM_BYTES": sums_width * itemsize,
        "COLUMN_SUM_STEP": sums_width * itemsize * plan.block_size,
    }
