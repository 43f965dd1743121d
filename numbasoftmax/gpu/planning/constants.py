"""From a plan to the values of `settings`, and to the format of each operand."""

from typing import Any

import numpy as np

from ...job import ITEMSIZE, OUTPUT, RESULT, TALLY, rounds_of
from .. import settings
from ..values import Format
from .access import Placed
from .plan import HELD, STAGE_VECTORS, Card, Plan, ceil_div, power_of_two
from .staging import line_bytes


def slot_bytes(placed: Placed, shape: Plan, operation: Any = None) -> int:
    """Of a stored summary, by default the last round's."""
    operation = operation or placed.operation
    fields = getattr(operation, "sums", 0) + max(getattr(operation, "maxes", 0), 1)
    return fields * shape.pack * ITEMSIZE[placed.job.compute]


def exchange_bytes(placed: Placed, shape: Plan) -> int:
    """The shared memory in which warps and blocks meet, over all rounds."""
    rounds = [_round_settings(placed, shape, each) for each in rounds_of(placed.operation)]
    meets = shape.threads * shape.across > 32
    return _table_bytes(placed, shape) + sum(
        each["WARP_SLOTS"] * meets + each["MAILBOX_ROOM"] * (shape.blocks > 1) for each in rounds
    )


def _table_bytes(placed: Placed, shape: Plan) -> int:
    """Of `interleaved.py`: each team's strands, and then its rows."""
    entries = shape.loaders * (shape.width + 1) + shape.rows + shape.width
    return shape.groups * entries * slot_bytes(placed, shape) if shape.rows else 0


def _vector_bytes(placed: Placed, shape: Plan) -> int:
    return shape.width * shape.pack * ITEMSIZE[placed.fetched[0].dtype]


def lot_bytes(placed: Placed, shape: Plan) -> int:
    return len(placed.fetched) * shape.vectors * shape.block_size * _vector_bytes(placed, shape)


def totals_format(placed: Placed, shape: Plan) -> Format:
    """Of a thread's tallies, in shared memory."""
    compute = placed.job.compute
    return Format(
        compute, compute, min(shape.width, 16 // ITEMSIZE[compute]), 1, "aligned", "generic"
    )


def formats_of(placed: Placed, shape: Plan, card: Card) -> dict[str, Format]:
    formats, fetched = {}, placed.fetched
    for operand in placed.job.operands:
        space, early = "global", fetched.index(operand) if operand in fetched else -1
        if (shape.strategy == "staged" and operand.name == "out") or (
            shape.strategy in ("staged", "parked") and early >= 0
        ):
            space = "generic"
        elif shape.slack and operand.name == "out":
            space = "streaming"
        access = placed.access(operand, shape.width, shape.pack)
        if operand.name in ("offsets", "table"):
            access = "strided"
        elif shape.any_width and access == "aligned" and operand.name in ("mask", "bias"):
            access = "shifted"
        formats[operand.name] = Format(
            operand.dtype,
            placed.job.compute,
            shape.width,
            1 if placed.is_shared(operand) else shape.pack,
            access,
            space,
            early,
            ampere=card.capability >= (8, 0),
            per_row=operand.per_row,
            by_words=access == "shifted" and placed.by_words(operand, shape.width),
        )
    return formats


def _lanes(shape: Plan) -> int:
    return max(1, min(shape.threads, 32 // shape.across))


def _filled(placed: Placed, shape: Plan) -> int:
    """Tests of single elements outnumber the predicate registers. The count is that of the next
    smaller tile, which the row overflows, so that it makes no more kernels."""
    whole = shape.strategy in (*HELD, "staged") and not placed.limited and not placed.edits
    smaller = shape.vectors - max(power_of_two(shape.vectors) // 8, 1)
    overflows = placed.job.columns >= smaller * shape.threads * shape.blocks
    return smaller if whole and overflows and shape.width == 1 and smaller > 4 else 0


def _halves(placed: Placed, shape: Plan, formats: dict[str, Format]) -> bool:
    """It makes half as much code again, which only dropout's random words repay."""
    draws = "index" in formats and formats["index"].access == "aligned"
    whole = shape.strategy in ("warp", "block") and not (shape.any_width or placed.edits)
    return draws and whole and placed.limited and placed.has_one_round and shape.vectors > 3


def _round_settings(placed: Placed, shape: Plan, operation: Any) -> dict[str, Any]:
    compute, slot = placed.job.compute, slot_bytes(placed, shape, operation)
    maxes = getattr(operation, "maxes", 0)
    counts: Any = {"sums": getattr(operation, "sums", 0), "maxes": max(maxes, 1)}
    repeats, mailbox = hasattr(operation, "next_iterate"), 16 + shape.blocks * shape.across * slot
    return {
        "OP": operation,
        "ROUND": len(rounds_of(operation)) - 1,
        "ITERATES": repeats,
        "SKIPS_CHUNKS": bool(shape.ceilings) and hasattr(operation, "threshold"),
        "STATE": Format(compute, compute, pack=shape.pack, space="generic", **counts),
        "STATE_BYTES": slot,
        "RESCALES": maxes > 0,
        "ARGMAXES": getattr(operation, "argmaxes", 0),
        "WARP_SLOTS": shape.block_size // _lanes(shape) * slot,
        "WARP_BOX": settings.WARP_BOX + len(rounds_of(operation)),
        "MAILBOX_BYTES": mailbox,
        "MAILBOX_ROOM": ceil_div(mailbox, 8) * 8 * (1 + repeats),
    }


def settings_of(
    name: str, placed: Placed, shape: Plan, formats: dict[str, Format]
) -> dict[str, Any]:
    """Those of the last round. `EARLIER` has what differs in each of the others."""
    job, operation, lanes = placed.job, placed.operation, _lanes(shape)
    *earlier, last = (_round_settings(placed, shape, each) for each in rounds_of(operation))
    warps, segmented = shape.threads // lanes, name == "segments.segment_kernel"
    margin = shape.width * any(kind.by_words for kind in formats.values())
    if job.invariant:
        margin = shape.width * placed.shifts(shape.width)
    peeled = margin or shape.any_width or placed.peeled(shape.width) or job.get("offsets")
    edges = 2 * (shape.width - 1 + margin) if peeled and not segmented else 0
    edges = 1 if shape.rows else ceil_div(edges, shape.threads * shape.blocks)
    # Past a row's end, a kernel that has stopped there can only fill `out`.
    written = job.having(OUTPUT, RESULT, TALLY)
    only_out = [o.name for o in written] == ["out"] and shape.strategy != "pointwise"
    index, totals = job.get("index"), totals_format(placed, shape)
    return (
        last
        | {
            "EARLIER": tuple(tuple(each.items()) for each in earlier),
            "FLOAT": Format(job.compute, job.compute, pack=shape.pack, space="generic"),
            "LOWEST": float(np.finfo(job.compute).min),
            "EPSILON": float(np.finfo(job.compute).eps),
            "ROW_EPILOGUE": hasattr(operation, "row_epilogue"),
            "THREADS_PER_ROW": shape.threads,
            "ACROSS": shape.across,
            "ROWS_PER_BLOCK": shape.groups,
            "CLUSTER_SIZE": shape.blocks,
            "BLOCK_SIZE": shape.block_size,
            "LANES": lanes,
            "WARPS": warps,
            "WARP_READS": ceil_div(warps, lanes),
            "SCRATCH_READS": max(8 // shape.pack, 2),
            "BLOCK_READS": ceil_div(shape.blocks, lanes),
            "BLOCK_LANES": min(lanes, power_of_two(shape.blocks)),
            "SEGMENT_SLOTS": (shape.threads + 1) * shape.across * last["STATE_BYTES"],
            "VECTORS": shape.vectors,
            "FILLED": _filled(placed, shape),
            "HALVES": _halves(placed, shape, formats),
            "WIDTH": shape.width,
            "RUN": shape.vectors * shape.width,
            "CHUNK": shape.vectors * shape.width * shape.threads * shape.blocks,
            "CHUNK_MAXES": shape.ceilings,
            "CHUNK_MAX_BYTES": shape.ceilings * shape.block_size * ITEMSIZE[job.compute],
            "PARKED": shape.strategy == "parked",
            "VECTOR_BYTES": _vector_bytes(placed, shape),
            "PARKED_BYTES": lot_bytes(placed, shape),
            "PACK": shape.pack,
            "EDGES": edges,
            "EDGES_FROM": -edges,
            "MARGIN": margin,
            "SEAMS": shape.seams,
            "FOLDED": len(job.row) > 1,
            "ALIGNED_INDEX": bool(index and formats["index"].access == "aligned"),
            "SHARED_INDEX": bool(index and index.row == (0,)),
            "COPIES": STAGE_VECTORS,
            "STAGE_BYTES": STAGE_VECTORS * 16 * shape.block_size,
            "LINE": line_bytes(placed, shape) // 16 * (name == "staged.across_kernel"),
            "INTERLEAVED": shape.rows,
            "LOADERS": shape.loaders,
            "TABLE_BYTES": _table_bytes(placed, shape),
            "TABLE_READS": ceil_div(shape.loaders * shape.width, shape.rows * shape.threads or 1),
            "SEGMENTED": segmented,
            "TWO_INPUTS": len(placed.fetched) > 1,
            "LONG": shape.strategy == "ragged" and not shape.longest,
            "COLUMN_SUM_VECTORS": len(job.having(TALLY))
            * shape.vectors
            * shape.width
            // totals.width,
            "COLUMN_SUM_BYTES": totals.width * ITEMSIZE[job.compute],
            "COLUMN_SUM_STEP": totals.width * ITEMSIZE[job.compute] * shape.block_size,
            "SCALED": job.scaled,
            "ACCUMULATE": job.accumulate,
            "LIMITED": placed.limited and only_out,
            "LIMIT_MASKS": placed.limited and not only_out,
            "MASKED": "mask" in formats or "bias" in formats or (placed.limited and not only_out),
        }
        | {flag: flag[4:].lower() in formats for flag in vars(settings) if flag.startswith("HAS_")}
    )
