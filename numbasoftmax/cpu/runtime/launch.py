"""From a plan to a function that runs it: the frame, the compiled kernel, and the threads."""

import ctypes
import functools
import mmap
import struct
import sys
from collections.abc import Sequence
from math import prod
from typing import Any

import numba
import numpy as np

from ...job import ITEMSIZE, Job, Runner, Scalars
from ..compiling import machine
from ..compiling.compiler import build
from ..compiling.frame import FrameType
from ..planning.plan import Plan, ceil_div, plan
from ..spec import FRAME, MERGE, ROOM, ROOMS, SHAPE, SLOTS, STAGES, SUMMARISE, WHOLE, WRITE, Spec
from ..strategies import rows, segments
from . import pool

PER_THREAD = 1 << 14  # elements: below this, handing work over costs more than doing it
GRAIN = 1 << 15  # elements that a thread takes at a time
OVERLAPPED = 16  # tiles that it takes at the least, since the last one overlaps nothing
HUGE_PAGE = 1 << 21

Stages = list[tuple[int, int, int]]
_SHAPE = np.dtype(SHAPE)
_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * 4)
Kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)  # with the frame's address


def module(spec: Spec) -> Any:
    """The optimised LLVM module of a kernel."""
    kernel = rows.overlapped_kernel if spec.overlapped else rows.kernel
    kernel = segments.kernel if spec.segmented else rows.split_kernel if spec.split else kernel
    job = FrameType(spec.compute, spec.lanes, max(spec.most("peaks"), spec.most("sums")))
    return build(kernel, (job, *[numba.int64] * 4), spec.machine, spec, FRAME.itemsize)


@functools.cache
def compiled(spec: Spec) -> int:
    return machine.load(repr(spec), spec.machine, lambda: module(spec), spec.operation)


def runner(job: Job) -> Runner:
    chosen = plan(job)
    job, sizes = chosen.job, _sizes(chosen)
    address, (shape, axes) = compiled(chosen.spec), shape_of(chosen)
    kernel, count = _Kernel(address), len(job.operands)
    pack = struct.Struct(f"={count}q{8 * (SLOTS - count)}xdqdQQqdqq{len(shape)}s").pack
    by_tile, by_piece = _stages(chosen, sizes)
    whole_tiles, single_pieces = pool.schedule(address, by_tile), pool.schedule(address, by_piece)
    shared_bytes, most_threads = statistics_bytes(chosen), job.rows * job.columns // PER_THREAD
    scratch, (stage, units, _), out = pool.scratch, by_tile[0], _untouched(job)

    # The frame has the addresses of `axes`, so each function keeps them alive.
    def run_small(addresses: Sequence[int], scalars: Scalars, _: Any, keep: Any = axes) -> None:
        own, _memory = scratch.held
        kernel(pack(*addresses, *scalars, 0, shape), own, stage, 0, units)

    def run(addresses: Sequence[int], scalars: Scalars, _: Any, keep: Any = axes) -> None:
        if out:
            _ask_for_huge_pages(addresses[out[0]], out[1])
        own, _memory = scratch.held
        statistics = np.empty(shared_bytes, np.uint8) if shared_bytes > ROOM else None
        # Pieces need only one of the thread's two rooms.
        shared = own + ROOMS + ROOM if statistics is None else statistics.ctypes.data
        frame = pack(*addresses, *scalars, shared, shape)
        threads = min(pool.thread_count(), most_threads)
        schedule = whole_tiles if sizes["tiles"] >= 4 * threads else single_pieces
        if threads < 2 or not pool.run(schedule, frame, own, threads):
            for stage, units, _ in by_tile:
                kernel(frame, own, stage, 0, units)

    return run if shared_bytes or most_threads > 1 else run_small


def _sizes(chosen: Plan) -> dict[str, int]:
    """The numbers in the frame."""
    job, spec, strips = chosen.job, chosen.spec, chosen.strips
    step = spec.layout.span * (1 if spec.segmented else strips)
    across, pieces = ceil_div(job.batch[-1], step), ceil_div(job.columns, chosen.piece)
    groups = ceil_div(strips, spec.lanes) if spec.layout.span == 1 else strips
    return {
        "rows": job.batch[-1],
        "run": job.row[-1],
        "width": job.columns,
        "sequences": job.sequences,
        "strips": strips,
        "tiles": job.rows // job.batch[-1] * across,
        "tiles_across": across,
        "tiles_between": prod(job.batch[-1 - chosen.passed : -1]),
        "block": chosen.block,
        "piece": chosen.piece,
        "pieces": pieces,
        "pitch": groups * spec.machine.vector_bytes,
        "rows_ahead": chosen.ahead[0],
        "columns_ahead": chosen.ahead[1],
    }


def _strides(job: Job, part: str, axis: int) -> list[int]:
    return _in_bytes(job, [getattr(o, part)[axis] for o in job.operands])


def _in_bytes(job: Job, strides: Sequence[int]) -> list[int]:
    steps = [step * ITEMSIZE[o.dtype] for step, o in zip(strides, job.operands, strict=True)]
    return steps + [0] * (SLOTS - len(steps))


def _outer_axes(chosen: Plan, sizes: dict[str, int]) -> dict[str, np.ndarray]:
    """The tables that `tiles.unravel` reads. Tiles are counted in the order of memory."""

    def table(part: str) -> list[list[int]]:
        outer = reversed(list(enumerate(getattr(chosen.job, part)[:-1])))
        return [[size, *_strides(chosen.job, part, axis)] for axis, size in outer]

    batch = table("batch")
    batch.insert(chosen.passed, [sizes["tiles_across"]] + [0] * SLOTS)
    return {"batch_axes": np.array(batch, np.int64), "row_axes": np.array(table("row"), np.int64)}


def shape_of(chosen: Plan) -> tuple[bytes, dict[str, np.ndarray]]:
    """The part of the frame that is the same at every call, and the tables that it points to."""
    sizes = _sizes(chosen)
    axes = _outer_axes(chosen, sizes)
    fields: dict[str, Any] = sizes | {name: table.ctypes.data for name, table in axes.items()}
    fields |= {f"{part}_stride": _strides(chosen.job, part, -1) for part in ("batch", "row")}
    fields["sequence_stride"] = _in_bytes(chosen.job, chosen.sequence_strides)
    return np.array(tuple(fields[name] for name in _SHAPE.names or ()), _SHAPE).tobytes(), axes


def _stages(chosen: Plan, sizes: dict[str, int]) -> tuple[Stages, Stages]:
    """Each stage with its units and grain: where a thread takes whole tiles, and where pieces."""
    spec, tiles, pieces = chosen.spec, sizes["tiles"], sizes["pieces"]
    strips = 1 if spec.segmented else chosen.strips
    units = tiles * pieces
    grain = max(1, min(GRAIN // (strips * spec.layout.span * chosen.piece), units // 16))
    merges = (units, grain) if spec.segmented else (tiles, 1)
    by_piece = []
    for earlier in range(0, STAGES * len(spec.rounds), STAGES):
        by_piece += [(earlier + SUMMARISE, units, grain), (earlier + MERGE, *merges)]
    by_piece += [(STAGES * (len(spec.rounds) - 1) + WRITE, units, grain)] * spec.has("out")
    if spec.segmented:
        stages = by_piece if pieces > 1 else by_piece[:1]
        return stages, stages
    if spec.overlapped:
        grain = max(grain, OVERLAPPED)
    if not spec.split:
        return [(WHOLE, units, grain)], [(WHOLE, units, grain)]
    return [(WHOLE, tiles, 1)], by_piece


def statistics_bytes(chosen: Plan) -> int:
    """The memory that threads share, for the statistics of pieces."""
    spec, sizes = chosen.spec, _sizes(chosen)
    if sizes["pieces"] == 1 or not spec.rounds:
        return 0
    pitch = 2 * spec.machine.vector_bytes if spec.segmented else sizes["pitch"]
    return sizes["tiles"] * (1 + sizes["pieces"]) * spec.fields * pitch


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
