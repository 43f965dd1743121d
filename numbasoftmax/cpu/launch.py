"""From a plan to a function that runs it: the frame, the compiled kernel, and the threads."""

import ctypes
import functools
import mmap
import struct
import sys
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from ..job import ITEMSIZE, Job, Runner, Scalars
from . import machine, pool, rows, segments
from .plan import Plan, plan
from .simd.compiler import build
from .simd.frame import FrameType
from .spec import FRAME, MERGE, SHAPE, SLOTS, SUMMARISE, WHOLE, WRITE, Spec

PER_THREAD = 1 << 14  # elements: below this, handing work over costs more than doing it
GRAIN = 1 << 15  # elements that a thread takes at a time
HUGE_PAGE = 1 << 21

_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * 4)


def module(spec: Spec) -> Any:
    """The optimised LLVM module of a kernel."""
    kernel = segments.kernel if spec.segmented else rows.split_kernel if spec.split else rows.kernel
    job = FrameType(spec.compute, spec.lanes, spec.operation.sums)
    return build(kernel, (job, *[numba.int64] * 4), spec.machine, spec, FRAME.itemsize)


@functools.cache
def _compiled(spec: Spec) -> int:
    return machine.load(repr(spec), lambda: module(spec))


def runner(job: Job) -> Runner:
    chosen = plan(job)
    address = _compiled(chosen.spec)
    kernel, axes = _Kernel(address), _outer_axes(job)
    sizes = _sizes(job, chosen)
    shape = _shape(job, chosen, sizes, axes)
    count = len(job.operands)
    pack = struct.Struct(f"={count}q{8 * (SLOTS - count)}xdqdQQqdqq{len(shape)}s").pack
    by_tile, by_piece = _stages(chosen, sizes)
    notes_bytes, most_threads = _notes_bytes(chosen, sizes), job.rows * job.columns // PER_THREAD
    scratch, units = pool.scratch, by_tile[0][1]
    out = _untouched(job)

    def run_small(addresses: Sequence[int], scalars: Scalars, _: Any, keep: Any = axes) -> None:
        kernel(pack(*addresses, *scalars, 0, shape), scratch.address, stage, 0, units)

    def run(addresses: Sequence[int], scalars: Scalars, _: Any, keep: Any = axes) -> None:
        if out:
            _ask_for_huge_pages(addresses[out[0]], out[1])
        notes = np.empty(notes_bytes, np.uint8) if notes_bytes else None
        frame = pack(*addresses, *scalars, 0 if notes is None else notes.ctypes.data, shape)
        threads = min(pool.thread_count(), most_threads)
        stages = by_tile if sizes["tiles"] >= 4 * threads else by_piece
        if threads < 2 or not pool.run(address, frame, stages, threads):
            for stage, units, _ in by_tile:
                kernel(frame, scratch.address, stage, 0, units)

    stage = by_tile[0][0]
    return run if notes_bytes or most_threads > 1 else run_small


def _sizes(job: Job, chosen: Plan) -> dict[str, int]:
    """The numbers in the frame."""
    layout, spec = chosen.layout, chosen.spec
    strips = chosen.strips
    across = -(-job.batch[-1] // (layout.span * (1 if spec.segmented else strips)))
    pieces = -(-job.columns // chosen.piece)
    x = job.operands[0]
    ahead = strips * layout.span * x.batch[-1]
    if spec.segmented:
        ahead = 2048
    elif pieces > 1 and layout.name != "columns":
        ahead = chosen.piece * x.row[-1]
    return {
        "rows": job.batch[-1],
        "run": job.row[-1],
        "width": job.columns,
        "sequences": job.sequences,
        "span": layout.span,
        "depth": layout.depth,
        "reciprocal": -(-(2**32) // layout.depth),
        "strips": strips,
        "tiles": job.rows // job.batch[-1] * across,
        "tiles_across": across,
        "block": chosen.block,
        "piece": chosen.piece,
        "pieces": pieces,
        "pitch": spec.machine.vector_bytes * (-(-strips // spec.lanes) if spec.along else strips),
        "ahead": ahead,
    }


def _strides(job: Job, part: str, axis: int) -> list[int]:
    strides = [getattr(o, part)[axis] * ITEMSIZE[o.dtype] for o in job.operands]
    return strides + [0] * (SLOTS - len(strides))


def _outer_axes(job: Job) -> dict[str, np.ndarray]:
    """The tables that `tiles.unravel` reads."""
    tables = {}
    for part, shape in (("batch", job.batch), ("row", job.row)):
        outer = reversed(range(len(shape) - 1))
        table = [[shape[axis], *_strides(job, part, axis)] for axis in outer]
        tables[f"{part}_axes"] = np.array(table, np.int64)
    return tables


def _shape(job: Job, chosen: Plan, sizes: dict[str, int], axes: dict[str, np.ndarray]) -> bytes:
    """The part of the frame that is the same at every call."""
    lanes = chosen.layout.lanes
    unused = SLOTS - len(lanes)
    lane_of = {place: lane for lane, place in enumerate(lanes)}
    partners = [
        [lane_of.get((row, column + step), -1) for row, column in lanes] + [-1] * unused
        for step in (4, 2, 1)
    ]
    partners.append([lane_of[row, 0] for row, _ in lanes] + [0] * unused)
    fields = sizes | {name: table.ctypes.data for name, table in axes.items()}
    tables = {
        "batch_stride": _strides(job, "batch", -1),
        "row_stride": _strides(job, "row", -1),
        "lane_row": [row for row, _ in lanes] + [SLOTS] * unused,
        "lane_column": [column for _, column in lanes] + [0] * unused,
        "partners": partners,
    }
    return np.array(tuple((fields | tables)[field[0]] for field in SHAPE), _SHAPE).tobytes()


_SHAPE = np.dtype(SHAPE)
Stages = list[tuple[int, int, int]]


def _stages(chosen: Plan, sizes: dict[str, int]) -> tuple[Stages, Stages]:
    """Each stage with its units and grain: where a thread takes whole tiles, and where pieces."""
    spec, tiles, pieces = chosen.spec, sizes["tiles"], sizes["pieces"]
    strips = 1 if spec.segmented else chosen.strips
    units = tiles * pieces
    grain = max(1, min(GRAIN // (strips * chosen.layout.span * chosen.piece), units // 16))
    if spec.segmented:
        stages = [
            (stage, units, grain) for stage in (SUMMARISE, MERGE, WRITE)[: 3 if pieces > 1 else 1]
        ]
        return stages, stages
    if not spec.split:
        return [(WHOLE, units, grain)], [(WHOLE, units, grain)]
    writes = spec.has("out")
    turns = pieces * (1 + writes) + 1
    by_piece = [(SUMMARISE, units, grain), (MERGE, tiles, 1), (WRITE, units, grain)]
    return [(WHOLE, tiles * turns, turns)], by_piece[: 2 + writes]


def _notes_bytes(chosen: Plan, sizes: dict[str, int]) -> int:
    spec = chosen.spec
    if sizes["pieces"] == 1 or not spec.operation.sums:
        return 0
    pitch = 2 * spec.machine.vector_bytes if spec.segmented else sizes["pitch"]
    return sizes["tiles"] * sizes["pieces"] * (1 + spec.operation.sums) * pitch


def _untouched(job: Job) -> tuple[int, int] | None:
    """The slot and the bytes of a fresh `out`, if huge pages would speed up its first touch."""
    out = job.get("out")
    if not (out and job.fresh and sys.platform == "linux"):
        return None
    size = job.rows * job.columns * ITEMSIZE[out.dtype]
    return (job.operands.index(out), size) if size >= 2 * HUGE_PAGE else None


@functools.cache
def _madvise() -> Any:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return madvise


def _ask_for_huge_pages(address: int, size: int) -> None:
    """As NumPy does for its own arrays. Small pages cost more to fault in than the softmax."""
    skip = -address % mmap.PAGESIZE
    _madvise()(address + skip, size - skip, mmap.MADV_HUGEPAGE)
