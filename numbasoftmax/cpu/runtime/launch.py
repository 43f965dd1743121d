"""From a plan to a function that runs it: the frame, the compiled kernel, and the threads."""

import ctypes
import functools
import mmap
import struct
import sys
from array import array
from collections.abc import Sequence
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import numba
import numpy as np

from ..._shortcuts import shortened
from ...job import ITEMSIZE, Job, Scalars
from ...launcher import Array, Launcher
from .. import edits
from ..compiling import machine
from ..compiling.compiler import build
from ..compiling.frame import FrameType
from ..planning.plan import Plan, ceil_div, plan
from ..spec import (
    BUFFER,
    CHUNK,
    FRAME,
    MERGE,
    ROOM,
    SCRATCH,
    SHAPE,
    SHARED,
    SLOTS,
    STAGES,
    SUMMARISE,
    WHOLE,
    WRITE,
    Spec,
)
from ..strategies import overlapped, rows, segments
from . import pool

SHARED_FROM, PER_THREAD = 2560, 640  # vectors that repay handing work over at all, and to one more
GRAIN = 1 << 15  # elements that a thread takes at a time
OVERLAPPED = 16  # tiles that it takes at the least, since the last one overlaps nothing
HUGE_PAGE = 1 << 21
MOST_KERNELS = 512  # that stay loaded with no launcher to use them

Stage = tuple[int, int, int]  # its number, its units of work, and how many a thread takes at a time
Stages = list[Stage]
_SHAPE = struct.Struct(f"{np.dtype(SHAPE).itemsize // 8}q")
_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * 4)


def module(spec: Spec) -> Any:
    """The optimised LLVM module of a kernel."""
    kernel = overlapped.kernel if spec.overlapped else rows.kernel
    kernel = segments.kernel if spec.segmented else rows.split_kernel if spec.split else kernel
    job = FrameType(spec.compute, spec.lanes, max(spec.most("maxes"), spec.most("sums")))
    if spec.alone:
        return build(rows.lone_kernel, (job, numba.int64), spec.machine, spec, FRAME.itemsize)
    return build(kernel, (job, *[numba.int64] * 4), spec.machine, spec, FRAME.itemsize)


@functools.lru_cache(maxsize=MOST_KERNELS)
def compiled(spec: Spec) -> machine.Code:
    return machine.load(repr(spec), spec.machine, lambda: module(spec), spec.operation)


class _Planned(NamedTuple):
    """All that a launch takes from a plan, as plain data."""

    spec: Spec
    numbers: tuple[tuple[int, ...], ...]
    by_tile: tuple[Stage, ...]
    by_piece: tuple[Stage, ...]
    tiles: int
    most_threads: int
    shared_bytes: int
    own_bytes: int  # of scratch memory, where a thread's own is too small, and else 0
    fresh: tuple[int, int] | None  # see `_untouched`


def _planned(job: Job) -> _Planned:
    chosen = plan(job)
    sizes = _sizes(chosen)
    by_tile, by_piece = map(tuple, _stages(chosen, sizes))
    worth = chosen.cost // PER_THREAD if chosen.cost >= SHARED_FROM else 1
    most_threads = min(worth, by_piece[0][1], pool.MOST_THREADS)
    own_bytes = scratch_bytes(chosen) if scratch_bytes(chosen) > SCRATCH else 0
    counts = sizes["tiles"], 1 if own_bytes else most_threads, statistics_bytes(chosen), own_bytes
    stages = by_tile, by_piece
    return _Planned(chosen.spec, numbers_of(chosen), *stages, *counts, _untouched(chosen.job))


class _Launch:
    """A plan with its kernel, compiled or loaded from disk. It owns what the frame points to."""

    __slots__ = ("axes", "by_piece", "by_tile", "code", "kernel", "pack", "planned", "shape")

    def __init__(self, planned: _Planned) -> None:
        self.planned, self.code = planned, compiled(planned.spec)
        self.kernel, self.pack = _Kernel(self.code.address), _packer(len(planned.spec.operands))
        self.shape, self.axes = shape_of(*planned.numbers)
        if planned.most_threads > 1:
            self.by_tile = pool.schedule(self.code.address, planned.by_tile)
            self.by_piece = pool.schedule(self.code.address, planned.by_piece)

    def in_threads(self, *values: Any) -> None:
        *_, stages, _, tiles, most_threads, shared_bytes, own_bytes, fresh = self.planned
        if fresh:
            _ask_for_huge_pages(values[fresh[0]], fresh[1])
        own, _memory = pool.aligned(own_bytes) if own_bytes else pool.scratch.held
        statistics = np.empty(shared_bytes, np.uint8) if shared_bytes > ROOM else None
        shared = own + SHARED if statistics is None else statistics.ctypes.data
        frame = self.pack(*values, shared, self.shape)
        if (threads := min(pool.thread_count(), most_threads)) > 1:
            schedule = self.by_tile if tiles >= 4 * threads else self.by_piece
            if pool.run(schedule, frame, own, threads):
                return
        for stage, units, _ in stages:
            self.kernel(frame, own, stage, 0, units)


def add_launch(
    launcher: Launcher, job: Job, arrays: Sequence[Array], others: Sequence[Any], scalars: Scalars
) -> None:
    """Plan a job, and add the lines that run it.

    `others` are the operands that follow the arrays, each as an integer.
    """
    launcher.require_same(edits.current)  # which the planner reads
    launcher.is_general = launcher.is_general and not edits.current.get()
    planned = shortened((_planned, job.operation, edits.current.get()), _planned, job)
    launch = launcher.later("launch", _Launch, planned)
    values = ", ".join([*[a.address for a in arrays], *map(launcher.text, (*others, *scalars))])
    if planned.most_threads > 1 or planned.shared_bytes or planned.own_bytes:
        launcher.add(f"{launch}.in_threads({values})")
        return
    stage, units, _ = planned.by_tile[0]
    frame = f"{launch}.pack({values}, 0, {launch}.shape)"
    work = f"{launcher.constant(stage, 'stage')}, 0, {launcher.constant(units, 'units')}"
    launcher.add(f"_own, _held = {launcher.constant(pool.scratch, 'scratch')}.held")
    launcher.add(f"{launch}.kernel({frame}, _own, {work})")


def _sizes(chosen: Plan) -> dict[str, int]:
    """The numbers in the frame."""
    job, spec, strips = chosen.job, chosen.spec, chosen.strips
    step = spec.layout.span * (1 if spec.segmented else strips)
    across, pieces = ceil_div(job.batch[-1], step), ceil_div(job.columns, chosen.piece)
    groups = ceil_div(strips, spec.lanes) if spec.layout.span == 1 else strips
    pitch = groups * spec.vector_bytes
    record = spec.fields * pitch + strips * spec.carried
    if spec.segmented:  # a piece is of one sequence
        record = spec.fields * spec.vector_bytes + spec.carried
    ends = strips if spec.segmented else 0  # a sequence's last vector is partly used
    strip = (ceil_div(chosen.piece, spec.layout.depth) + ends + 1) * spec.vector_bytes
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
        "pitch": pitch,
        "record": record,
        "shared": (1 + pieces) * record + _notes_bytes(chosen),
        "strip": strip,
        "plane": (strip if spec.segmented else strips * strip) if spec.any_round("scan") else 0,
        "top": job.top,
        "rows_ahead": chosen.ahead[0],
        "columns_ahead": chosen.ahead[1],
    }


def _strides(job: Job, part: str, axis: int) -> list[int]:
    return _in_bytes(job, [getattr(o, part)[axis] for o in job.operands])


def _in_bytes(job: Job, strides: Sequence[int]) -> list[int]:
    steps = [step * ITEMSIZE[o.dtype] for step, o in zip(strides, job.operands, strict=True)]
    return steps + [0] * (SLOTS - len(steps))


def numbers_of(chosen: Plan) -> tuple[tuple[int, ...], ...]:
    """The frame's strides and sizes, and the two tables that `tiles.unravel` reads. Tiles are
    counted in the order of memory."""
    job, sizes = chosen.job, _sizes(chosen)

    def table(part: str) -> list[list[int]]:
        outer = reversed(list(enumerate(getattr(job, part)[:-1])))
        return [[size, *_strides(job, part, axis)] for axis, size in outer]

    batch = table("batch")
    batch.insert(chosen.passed, [sizes["tiles_across"]] + [0] * SLOTS)
    last = _strides(job, "batch", -1), _strides(job, "row", -1)
    strides = *last, _in_bytes(job, chosen.sequence_strides)
    ordered = [sizes[name] for name, *_ in SHAPE if name in sizes]
    return tuple(tuple(chain(*each)) for each in (strides, [ordered], batch, table("row")))


def shape_of(strides: Any, sizes: Any, *tables: Any) -> tuple[bytes, list[Any]]:
    """The part of the frame that is the same at every call, and the tables that it points to."""
    axes = [array("q", table) for table in tables]
    return _SHAPE.pack(*strides, *[each.buffer_info()[0] for each in axes], *sizes), axes


@functools.cache
def _packer(operands: int) -> Any:
    return struct.Struct(f"={operands}q{8 * (SLOTS - operands)}xdqdQQq{_SHAPE.size}s").pack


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
    return sizes["tiles"] * sizes["shared"] * (2 if spec.segmented else 1)


def scratch_bytes(chosen: Plan) -> int:
    """The memory that each thread needs."""
    return BUFFER + chosen.spec.planes * _sizes(chosen)["plane"] + _notes_bytes(chosen)


def _notes_bytes(chosen: Plan) -> int:
    """Of the maximum of each chunk of a row, and of a vector that may be read past them."""
    spec = chosen.spec
    vectors = chosen.job.columns // (CHUNK * spec.lanes**2) + 2
    return vectors * spec.vector_bytes if spec.skips_chunks else 0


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
