"""From a plan to the values of `settings`, and to the format of each operand."""

from typing import Any

import numpy as np

from ...job import ITEMSIZE, Job
from .. import settings
from ..operations import operation_of
from ..values import Format
from .access import STREAMED, Placed
from .plan import STAGE_VECTORS, Card, Plan, ceil_div


def slot_bytes(job: Job, shape: Plan) -> int:
    return (getattr(operation_of(job), "sums", 0) + 1) * shape.pack * ITEMSIZE[job.compute]


def _vector_bytes(job: Job, shape: Plan) -> int:
    return shape.width * shape.pack * ITEMSIZE[job.operands[0].dtype]


def lot_bytes(job: Job, shape: Plan) -> int:
    operands = 2 if job.get("dy") else 1
    return operands * shape.vectors * shape.block_size * _vector_bytes(job, shape)


def formats_of(placed: Placed, shape: Plan, card: Card) -> dict[str, Format]:
    formats = {}
    for operand in placed.job.operands:
        space, early = "global", {"x": 0, "dy": 1}.get(operand.name, -1)
        if (shape.strategy == "staged" and operand.name in STREAMED) or (
            shape.strategy == "parked" and early >= 0
        ):
            space = "generic"
        elif shape.strategy == "split" and operand.name == "out":
            space = "streaming"
        access = placed.access(operand, shape.width, shape.pack)
        formats[operand.name] = Format(
            operand.dtype,
            placed.job.compute,
            shape.width,
            shape.pack,
            "strided" if operand.name == "offsets" else access,
            space,
            early,
            ampere=card.capability >= (8, 0),
        )
    return formats


def settings_of(
    name: str, placed: Placed, shape: Plan, formats: dict[str, Format]
) -> dict[str, Any]:
    job, operation = placed.job, operation_of(placed.job)
    slot, lanes = slot_bytes(job, shape), max(1, min(shape.threads, 32 // shape.across))
    warps, segmented = shape.threads // lanes, name == "segments.segment_kernel"
    margin = shape.width * any(kind.access == "shifted" for kind in formats.values())
    peeled = margin or placed.peeled(shape.width) or shape.strategy == "segments"
    edges = 2 * (shape.width - 1 + margin) if peeled and not segmented else 0
    index = job.get("index")
    return {
        "OP": operation,
        "FLOAT": Format(job.compute, job.compute, pack=shape.pack),
        "SUMMARY": Format(
            job.compute,
            job.compute,
            pack=shape.pack,
            space="generic",
            sums=getattr(operation, "sums", 0),
        ),
        "SLOT": slot,
        "LOWEST": float(np.finfo(job.compute).min),
        "PEAKED": getattr(operation, "peaked", False),
        "REPORTS": hasattr(operation, "report"),
        "THREADS": shape.threads,
        "ACROSS": shape.across,
        "GROUPS": shape.groups,
        "BLOCKS": shape.blocks,
        "BLOCK_SIZE": shape.block_size,
        "LANES": lanes,
        "WARPS": warps,
        "WARP_READS": ceil_div(warps, lanes),
        "SCRATCH_READS": max(8 // shape.pack, 2),
        "BLOCK_READS": ceil_div(shape.blocks, lanes),
        "WARP_SLOTS": shape.groups * warps * shape.across * slot,
        "MAILBOX_BYTES": 16 + shape.blocks * shape.across * slot,
        "SEGMENT_SLOTS": (shape.threads + 1) * shape.across * slot,
        "VECTORS": shape.vectors,
        "WIDTH": shape.width,
        "RUN": shape.vectors * shape.width,
        "CHUNK": shape.vectors * shape.width * shape.threads * shape.blocks,
        "PARKED": shape.strategy == "parked",
        "VECTOR_BYTES": _vector_bytes(job, shape),
        "LOT": lot_bytes(job, shape),
        "PACK": shape.pack,
        "EDGES": ceil_div(edges, shape.threads * shape.blocks),
        "MARGIN": margin,
        "FOLDED": len(job.row) > 1,
        "ALIGNED_INDEX": bool(index and formats["index"].access == "aligned"),
        "SHARED_INDEX": bool(index and index.row == (0,)),
        "COPIES": STAGE_VECTORS,
        "STAGE_BYTES": STAGE_VECTORS * 16 * shape.block_size,
        "SEGMENTED": segmented,
        "SCALED": job.scaled,
        "SMOOTHED": job.smoothed,
        "ACCUMULATE": job.accumulate,
        "LIMITED": "lengths" in formats or "causal" in formats,
        "MASKED": "mask" in formats or "bias" in formats,
    } | {flag: flag[4:].lower() in formats for flag in vars(settings) if flag.startswith("HAS_")}
