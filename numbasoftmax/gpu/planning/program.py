"""From a plan to its launches: which kernels run, on what grid, with how much scratch memory."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...job import ITEMSIZE, TALLY, Job
from .. import settings
from ..values import Format, Operand, Params, divisor
from .access import Placed
from .argument import SCRATCH, Blank, Numbers, leaves, numbers_of, transform, work_of
from .constants import (
    formats_of,
    lot_bytes,
    settings_of,
    slot_bytes,
    totals_format,
)
from .interleaving import as_one_stretch
from .ordering import sharers_together
from .plan import NO_OVERRIDES, Card, Overrides, Plan, ceil_div
from .planner import plan
from .staging import stage_bytes, stage_pitch


@dataclass(frozen=True)
class Kernel:
    """All that compiled code depends on. Sizes and strides are not part of it."""

    name: str  # "module.function"
    settings: tuple[tuple[str, Any], ...]
    argument: Params  # with every integer 0
    types: str = field(repr=False)  # that as text, since named tuples compare as plain ones
    block_size: int
    registers: int  # the most that a thread may have, or 0 to leave it to the compiler
    capability: tuple[int, int]
    edits: tuple[tuple[str, Any], ...]
    blanks: tuple[int, ...] = field(repr=False)  # the index of each, which the code does not use

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.name, self.settings, self.argument, self.block_size, self.registers))

    @property
    def starts_early(self) -> bool:
        """Whether its launch overlaps the end of the kernel before, which it then waits for."""
        return self.capability >= (9, 0)


class Launch(NamedTuple):
    kernel: Kernel
    grid: int
    cluster: int
    shared: int  # bytes, beyond the kernel's fixed arrays
    sizes: tuple[int, ...]  # the integers of its argument, in order

    @property
    def work(self) -> Params:
        """The kernel's argument, with these sizes and with its blanks."""
        sizes, indices = iter(self.sizes), iter(self.kernel.blanks)
        return transform(
            self.kernel.argument,
            lambda leaf: Blank(next(indices), leaf.dtype) if leaf else next(sizes),
        )


class Program(NamedTuple):
    placed: Placed
    plan: Plan
    launches: tuple[Launch, ...]
    numbers: Numbers | None
    scratch: int  # bytes
    zeroed: int  # of which this many must start as 0


class _Step(NamedTuple):
    """A launch, as a strategy asks for it. `fields` join the kernel's argument."""

    name: str
    shape: Plan
    grid: int
    fields: dict[str, Any]
    shared: int = 0


def build(placed: Placed, card: Card, overrides: Overrides = NO_OVERRIDES) -> Program:
    placed = replace(placed, edits=overrides.edits) if overrides.edits else placed
    given, placed = placed, sharers_together(placed)
    chosen = plan(placed, card, overrides)
    placed = as_one_stretch(placed) if chosen.rows else placed
    job = placed.job
    blanks, numbers = numbers_of(job)
    steps, scratch, zeroed = _steps(placed, chosen)

    def launch(step: _Step) -> Launch:
        if step.grid >= 2**31:
            raise ValueError(f"{job.rows} rows of {job.columns} are more than one launch can hold")
        shape, fields = step.shape, blanks | step.fields
        formats = formats_of(placed, shape, card)
        constants = settings_of(step.name, placed, shape, formats)
        if constants["EDGES"]:
            fields |= {"phase": placed.grid[0], "phases": placed.grid[1:]}
        work = work_of(job, formats, fields)
        parameters = list(leaves(work))
        empty = transform(work, lambda leaf: Blank(0, leaf.dtype) if isinstance(leaf, Blank) else 0)
        kernel = Kernel(
            step.name,
            tuple(constants.items()),
            empty,
            repr(empty),
            shape.block_size,
            shape.registers,
            card.capability,
            overrides.edits,
            tuple(each.index for each in parameters if isinstance(each, Blank)),
        )
        sizes = tuple(each for each in parameters if not isinstance(each, Blank))
        return Launch(_first_seen(kernel), step.grid, shape.blocks, step.shared, sizes)

    return Program(given, chosen, tuple(map(launch, steps)), numbers, scratch, zeroed)


@functools.lru_cache(maxsize=1024)
def _first_seen(kernel: Kernel) -> Kernel:
    """One object for equal kernels, since comparing two takes longer than a launch."""
    return kernel


def _steps(placed: Placed, shape: Plan) -> tuple[list[_Step], int, int]:
    """The launches, the bytes of scratch memory, and how many of those must start as 0."""
    job, sets = placed.job, ceil_div(placed.job.rows, shape.across * shape.pack)
    chunks = ceil_div(max(job.columns // shape.width, 1), shape.threads * shape.vectors)
    grid = ceil_div(sets, shape.groups) * shape.blocks
    match shape.strategy:
        case "split":
            return _split(placed, shape, "split.split_kernel", sets, chunks)
        case "interleaved":
            return _interleaved(placed, shape)
        case "segments":
            return _segments(placed, shape, sets)
        case "parked":
            shared = shape.parked_chunks * lot_bytes(placed, shape)
            step = _Step(
                "streamed.streamed_kernel", shape, grid, {"steps": shape.parked_chunks}, shared
            )
        case "staged" if placed.lies_across():
            step = _staged_across(placed, shape)
        case "staged":
            grid = ceil_div(grid, shape.turns)
            step = _Step("staged.staged_kernel", shape, grid, {"steps": shape.turns})
        case "streamed":
            step = _Step("streamed.streamed_kernel", shape, grid, {})
        case "ragged":
            return _ragged(placed, shape, sets), 0, 0
        case "tallied":
            step = _tallied(placed, shape)
        case "pointwise":
            grid = ceil_div(sets * chunks, shape.groups)
            step = _Step("pointwise.pointwise_kernel", shape, grid, {"parts": divisor(chunks)})
        case _:
            step = _Step("rows.row_kernel", shape, grid, {})
    return [step], 0, 0


def _interleaved(placed: Placed, shape: Plan) -> tuple[list[_Step], int, int]:
    sets, vectors = placed.job.rows // shape.rows, placed.job.columns * shape.rows // shape.width
    if shape.slack:
        chunks = ceil_div(vectors, shape.loaders * shape.vectors)
        return _split(placed, shape, "interleaved.interleaved_split_kernel", sets, chunks)
    grid = ceil_div(sets, shape.groups) * shape.blocks
    return [_Step("interleaved.interleaved_kernel", shape, grid, {})], 0, 0


def _split(
    placed: Placed, shape: Plan, name: str, sets: int, chunks: int
) -> tuple[list[_Step], int, int]:
    job, parts = placed.job, ceil_div(chunks, shape.part_chunks)
    pieces, zeroed = sets * parts, ceil_div(sets, 4) * 16
    part_bytes = shape.part_chunks * lot_bytes(placed, shape)
    lag = min(parts + shape.slack // part_bytes, pieces) if job.get("out") else 0
    fields = {"parts": divisor(parts), "steps": shape.part_chunks, "pieces": pieces, "lag": lag}
    fields |= {"scratch": Blank(SCRATCH), "zeroed": zeroed}
    scratch = zeroed + sets * (parts + 1) * shape.across * slot_bytes(placed, shape)
    return [_Step(name, shape, pieces + lag, fields)], scratch, zeroed


def _staged_across(placed: Placed, shape: Plan) -> _Step:
    inner, size = placed.job.batch[-1], stage_bytes(placed, shape)
    held = shape.turns * shape.groups * shape.across
    parts = ceil_div(inner, held)
    fields = {"parts": divisor(parts), "steps": shape.turns, "inner": inner}
    fields |= {"stage_pitch": stage_pitch(placed, shape), "stage_bytes": size}
    grid = placed.job.rows // inner * parts
    return _Step("staged.across_kernel", shape, grid, fields, len(placed.fetched) * size)


def _tallied(placed: Placed, shape: Plan) -> _Step:
    job, size = placed.job, ITEMSIZE[placed.job.compute]
    totals = Operand(0, (), (size,), totals_format(placed, shape))
    shared = len(job.having(TALLY)) * shape.vectors * shape.width * shape.block_size * size
    fields = {"steps": shape.turns, "teams": job.teams, "totals": totals}
    return _Step("tallied.tallied_kernel", shape, job.teams // shape.groups, fields, shared)


def _checking_blocks(job: Job) -> int:
    """Of 128 threads, which each check eight offsets at once. 1,024 fill any card."""
    return min(ceil_div(job.sequences + 2, 128 * 8), 1024)


def _ragged(placed: Placed, shape: Plan, sets: int) -> list[_Step]:
    job, name = placed.job, "ragged.ragged_kernel"
    fields = {"sets": divisor(sets), "sequences": job.sequences, "longest": shape.longest}
    fields["checkers"] = _checking_blocks(job)
    block = replace(shape, threads=256 // shape.across, groups=1, longest=0)
    checker = replace(block, threads=128, across=1, vectors=1, width=1)
    stretches = (job.columns - 1) // shape.longest if job.sequences else 0
    steps = [
        _Step(name, shape, ceil_div(job.sequences * sets, shape.groups), fields),
        _Step(name, block, stretches * sets, fields),
        _Step("offsets.offsets_kernel", checker, _checking_blocks(job), fields),
    ]
    return [step for step in steps if step.grid]


def _segments(placed: Placed, shape: Plan, sets: int) -> tuple[list[_Step], int, int]:
    job, stretch = placed.job, shape.threads * shape.vectors * shape.width
    parts = ceil_div(job.columns, stretch)
    fields = {
        "scratch": Blank(SCRATCH),
        "borders": Operand(0, (0,), (0,), Format("int64")),
        "parts": parts,
        "sets": divisor(sets),
        "heads": divisor(job.rows),
        "stretch": divisor(stretch),
        "sequences": job.sequences,
        "checkers": _checking_blocks(job),
    }
    block = replace(shape, threads=128, across=1)
    width, lanes = placed.widest() if shape.across == 1 else 1, 32 // shape.across // shape.borders
    teams = replace(
        shape, threads=lanes, groups=4 * shape.borders, width=width, vectors=16 // width
    )
    links = _checking_blocks(job) + (parts - 1) // settings.LINK_EVERY * job.rows
    steps = [
        _Step("segments.border_kernel", block, ceil_div(parts + 1, block.block_size), fields),
        _Step("segments.segment_kernel", shape, parts * sets, fields),
        _Step("segments.link_kernel", block, links, fields),
        _Step("segments.mend_kernel", teams, ceil_div((parts - 1) * sets, teams.groups), fields),
    ]
    scratch = (parts + 1) * 24 + parts * job.rows * 2 * slot_bytes(placed, shape)
    return [step for step in steps if step.grid], scratch, 0
