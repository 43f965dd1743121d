"""Which kernels each strategy launches, on what grid, and with how much scratch memory."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ...job import ITEMSIZE, TALLY, Job
from .. import settings
from ..values import Format, Operand, divisor
from . import select, shapes, sizes
from .access import Placed
from .argument import SCRATCH, Blank, column_sums_format
from .plan import BLOCK, HELD, SECTOR, SMALL_BLOCK, VECTOR, WARP, Plan, ceil_div, round_up


class Step(NamedTuple):
    """A launch, as a strategy asks for it."""

    kernel: str
    shape: Plan
    grid: int
    fields: dict[str, Any]  # of `params`, beside those that every kernel has
    shared: int = 0


class Schedule(NamedTuple):
    steps: list[Step]
    scratch: int = 0  # these two are as in `Program`
    zeroed: int = 0

    def extended(self, size: int, **fields: Any) -> "Schedule":
        """With `size` more bytes of scratch memory, and more fields for each kernel."""
        if size:
            fields["scratch"] = Blank(SCRATCH)
        steps = [step._replace(fields=step.fields | fields) for step in self.steps]
        return self._replace(steps=steps, scratch=self.scratch + size)


def schedule_of(placed: Placed, plan: Plan) -> Schedule:
    """The strategy's launches, with the scratch memory that the operation's rounds need."""
    job, schedule = placed.job, _SCHEDULES[plan.strategy](placed, plan)
    grid = sizes.grid(placed, plan)
    if plan.cooperative:  # where each row's blocks meet
        each = round_up(sizes.posts_at(placed, plan, placed.rounds), SECTOR)
        schedule = schedule.extended(grid // plan.blocks * each, row_bytes=each)
        schedule = schedule._replace(zeroed=schedule.scratch)
    if each := sizes.carry_bytes(placed, plan):  # the state of each scan before each stretch
        stretch = plan.lanes * plan.vectors * plan.width
        size = ((2 if job.sequences else 1) * job.columns // stretch + 1) * job.rows * each
        schedule = schedule.extended(
            size, carries=schedule.scratch, start=0, stretch=divisor(stretch)
        )
    if plan.rows_ahead:
        schedule = schedule.extended(0, rows_ahead=plan.rows_ahead)
    if placed.selects:
        schedule = schedule.extended(0, top=job.top)
    if each := select.table_bytes(placed, plan):  # the bins and the list of each row's blocks
        size = grid // plan.blocks * plan.across * each
        schedule = schedule.extended(size, tables=schedule.scratch, table_bytes=each)
    return schedule


def _one_launch(kernel: str, placed: Placed, plan: Plan) -> Schedule:
    return Schedule([Step(kernel, plan, sizes.grid(placed, plan), {})])


def _parked(placed: Placed, plan: Plan) -> Schedule:
    grid, shared = sizes.grid(placed, plan), plan.parked_chunks * sizes.chunk_bytes(placed, plan)
    fields = {"steps": plan.parked_chunks}
    return Schedule([Step("streamed.streamed_kernel", plan, grid, fields, shared)])


def _split(placed: Placed, plan: Plan, kernel: str = "split.split_kernel") -> Schedule:
    sets, parts = sizes.sets(placed, plan), ceil_div(sizes.chunks(placed, plan), plan.part_chunks)
    pieces, lag = sets * parts, 0
    if placed.writes and plan.across > 2 and not plan.interleaved_rows:
        lag = pieces  # such sets advance together, so none is complete before the end
    elif placed.writes:  # a block writes the piece so many places back
        part_bytes = plan.part_chunks * sizes.chunk_bytes(placed, plan)
        lag = min(parts + plan.slack // part_bytes, pieces)
    counters = round_up(4 * sets, VECTOR)  # bytes
    states = sets * (parts + 1) * plan.across * sizes.state_bytes(placed, plan)
    fields = {"parts": divisor(parts), "steps": plan.part_chunks, "pieces": pieces, "lag": lag}
    fields |= {"scratch": Blank(SCRATCH), "zeroed": counters, "sets": divisor(sets)}
    return Schedule([Step(kernel, plan, pieces + lag, fields)], counters + states, counters)


def _interleaved(placed: Placed, plan: Plan) -> Schedule:
    if plan.slack:
        return _split(placed, plan, "interleaved.interleaved_split_kernel")
    return _one_launch("interleaved.interleaved_kernel", placed, plan)


def _staged(placed: Placed, plan: Plan) -> Schedule:
    if not placed.lies_across():
        grid = ceil_div(sizes.grid(placed, plan), plan.passes)
        return Schedule([Step("staged.staged_kernel", plan, grid, {"steps": plan.passes})])
    inner, size = placed.neighbours, sizes.stage_bytes(placed, plan)
    parts = ceil_div(inner, plan.passes * plan.rows_per_block * plan.across)
    fields = {"parts": divisor(parts), "steps": plan.passes, "inner": inner}
    fields |= {"stage_pitch": sizes.stage_pitch(placed, plan), "stage_bytes": size}
    grid, shared = placed.job.rows // inner * parts, len(placed.fetched) * size
    return Schedule([Step("staged.across_kernel", plan, grid, fields, shared)])


def _pointwise(placed: Placed, plan: Plan) -> Schedule:
    sets, chunks = sizes.sets(placed, plan), sizes.chunks(placed, plan)
    grid = ceil_div(sets * chunks, plan.rows_per_block)
    fields = {"sets": divisor(sets)} if plan.across > 2 else {"parts": divisor(chunks)}
    return Schedule([Step("pointwise.pointwise_kernel", plan, grid, fields)])


def _tallied(placed: Placed, plan: Plan) -> Schedule:
    job, itemsize = placed.job, ITEMSIZE[placed.job.compute]
    totals = Operand(0, (), (itemsize,), column_sums_format(placed, plan))
    shared = len(job.having(TALLY)) * plan.vectors * plan.width * plan.block_size * itemsize
    fields = {"steps": plan.passes, "groups": job.teams, "own_sums": totals}
    grid = job.teams // plan.rows_per_block
    return Schedule([Step("tallied.tallied_kernel", plan, grid, fields, shared)])


def _checking_blocks(job: Job) -> int:
    """The small blocks that check the offsets, eight to a thread at once. 1,024 fill any card."""
    return min(ceil_div(job.sequences + 2, SMALL_BLOCK * 8), 1024)


def _ragged(placed: Placed, plan: Plan) -> Schedule:
    job, sets, checkers = placed.job, sizes.sets(placed, plan), _checking_blocks(placed.job)
    fields = {"sets": divisor(sets), "sequences": job.sequences, "longest": plan.longest}
    fields["checkers"] = checkers
    for_long = replace(plan, threads=BLOCK // plan.across, rows_per_block=1, longest=0)
    for_offsets = replace(for_long, threads=SMALL_BLOCK, across=1, vectors=1, width=1)
    short_grid = ceil_div(job.sequences * sets, plan.rows_per_block)
    stretches = (job.columns - 1) // plan.longest if job.sequences else 0
    steps = [
        Step("ragged.ragged_kernel", plan, short_grid, fields),
        Step("ragged.ragged_kernel", for_long, stretches * sets, fields),
        Step("offsets.offsets_kernel", for_offsets, checkers, fields),
    ]
    return Schedule(steps)


def _segments(placed: Placed, plan: Plan) -> Schedule:
    job, sets, checkers = placed.job, sizes.sets(placed, plan), _checking_blocks(placed.job)
    stretch = plan.threads * plan.vectors * plan.width
    parts = ceil_div(job.columns, stretch)
    fields = {
        "scratch": Blank(SCRATCH),
        "borders": Operand(0, (0,), (0,), Format("int64")),
        "parts": parts,
        "sets": divisor(sets),
        "heads": divisor(job.rows),
        "stretch": divisor(stretch),
        "sequences": job.sequences,
        "checkers": checkers,
    }
    one_block = replace(plan, threads=SMALL_BLOCK, across=1)
    width = placed.widest() if plan.across == 1 else 1
    for_mending = replace(
        plan,
        threads=WARP // plan.across // plan.borders,
        rows_per_block=SMALL_BLOCK // WARP * plan.borders,
        width=width,
        vectors=shapes.SEGMENT_RUN // width,
    )
    border_grid = checkers + ceil_div(parts + 1, SMALL_BLOCK)
    link_grid = checkers + (parts - 1) // settings.LINK_EVERY * job.rows
    mend_grid = ceil_div((parts - 1) * sets, for_mending.rows_per_block)
    steps = [
        Step("segments.border_kernel", one_block, border_grid, fields),
        Step("segments.segment_kernel", plan, parts * sets, fields),
        Step("segments.link_kernel", one_block, link_grid, fields),
        Step("segments.mend_kernel", for_mending, mend_grid, fields),
    ]
    borders = (parts + 1 + checkers) * 3 * ITEMSIZE["int64"]  # each has three numbers
    heads_and_tails = parts * job.rows * 2 * sizes.state_bytes(placed, plan)
    return Schedule(steps, borders + heads_and_tails)


_SCHEDULES: dict[str, Callable[[Placed, Plan], Schedule]] = {
    **dict.fromkeys(HELD, functools.partial(_one_launch, "rows.row_kernel")),
    "streamed": functools.partial(_one_launch, "streamed.streamed_kernel"),
    "parked": _parked,
    "split": _split,
    "interleaved": _interleaved,
    "staged": _staged,
    "pointwise": _pointwise,
    "tallied": _tallied,
    "ragged": _ragged,
    "segments": _segments,
}
