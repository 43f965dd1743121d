"""From a plan to its launches: which kernels run, with which settings and argument, on what grid.

A kernel has one argument, `params`. Its sizes and strides are known once a job is planned. Its
addresses and numbers change with each call, so it has a `Blank` for each of those. A call supplies
a list of *values*: the stream, the scratch memory, each operand's address, and then the numbers.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ...job import IMMEDIATE, ITEMSIZE, OUTPUT, RESULT, TALLY, VALUE, Job, Scalars, rounds_of
from ...layout import dense_strides
from .. import settings
from ..temperature import host_temperature
from ..values import Format, Operand, Params, Temperature, divisor, short_divisor
from . import select, shapes
from .access import Placed, as_one_stretch, reordered_for_reuse
from .plan import (
    HELD,
    NO_OVERRIDES,
    SECTOR,
    VECTOR,
    WARP,
    Card,
    Overrides,
    Plan,
    architecture_of,
    ceil_div,
    coarse_step,
    power_of_two,
    round_up,
)
from .planner import plan as plan_for

STREAM, SCRATCH, ADDRESSES = 0, 1, 2  # places among a call's values
Numbers = Callable[[Scalars], Sequence[Any]]  # works out the numbers among them


@dataclass(frozen=True)
class Blank:
    """A place in a kernel's argument for one of the values that change with each call."""

    index: int
    dtype: str = "int64"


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
    def cooperative(self) -> bool:
        """Whether its blocks must all run at once: see `cooperative.py`."""
        return bool(dict(self.settings)["COOPERATIVE"])

    @property
    def starts_early(self) -> bool:
        """Whether its launch overlaps the end of the kernel before, which it then waits for."""
        return architecture_of(self.capability).overlaps_launches and not self.cooperative


class Launch(NamedTuple):
    """One kernel on one grid."""

    kernel: Kernel
    grid: int
    cluster: int  # blocks that share a row
    shared: int  # bytes, beyond the kernel's fixed arrays
    sizes: tuple[int, ...]  # the integers of its argument, in order

    def within(self, resident: int) -> "Launch":
        """A cooperative launch on a card that holds so many of its blocks at once."""
        return self._replace(grid=min(self.grid, resident // self.cluster * self.cluster))

    @property
    def params(self) -> Params:
        """The kernel's argument, with these sizes and with its blanks."""
        sizes, indices = iter(self.sizes), iter(self.kernel.blanks)
        return _transformed(
            self.kernel.argument,
            lambda leaf: Blank(next(indices), leaf.dtype) if leaf else next(sizes),
        )


class Program(NamedTuple):
    """All that runs a job."""

    placed: Placed
    plan: Plan
    launches: tuple[Launch, ...]
    numbers: Numbers | None
    scratch: int  # bytes
    zeroed: int  # of which this many must start as 0


def build(placed: Placed, card: Card, overrides: Overrides = NO_OVERRIDES) -> Program:
    """Plan a job, and work out its launches."""
    given = replace(placed, edits=overrides.edits) if overrides.edits else placed
    placed = reordered_for_reuse(given, card)
    plan = plan_for(placed, card, overrides)
    if plan.interleaved_rows:
        placed = as_one_stretch(placed)
    blanks, numbers = _numbers(placed)
    schedule = _SCHEDULES[plan.strategy](placed, plan)
    if plan.cooperative:
        schedule = _cooperative(placed, plan, schedule)
    if _carry_bytes(placed, plan):
        schedule = _with_carries(placed, plan, schedule)
    if placed.selects:
        schedule = _selecting(placed, plan, schedule)
    launches = tuple(_launch(step, placed, card, blanks) for step in schedule.steps if step.grid)
    return Program(given, plan, launches, numbers, schedule.scratch, schedule.zeroed)


# Each strategy's launches


class _Step(NamedTuple):
    """A launch, as a strategy asks for it."""

    kernel: str
    shape: Plan
    grid: int
    fields: dict[str, Any]  # of `params`, beside those that every kernel has
    shared: int = 0


class _Schedule(NamedTuple):
    steps: list[_Step]
    scratch: int = 0  # these two are as in `Program`
    zeroed: int = 0


def _sets(placed: Placed, plan: Plan) -> int:
    """Of rows that share their threads."""
    return ceil_div(placed.job.rows, plan.interleaved_rows or plan.across * plan.pack)


def _chunks(placed: Placed, plan: Plan) -> int:
    """How many tiles each thread would need, if one block took a whole set."""
    if plan.interleaved_rows:
        vectors = placed.job.columns * plan.interleaved_rows // plan.width
        return ceil_div(vectors, plan.loaders * plan.vectors)
    return ceil_div(max(placed.job.columns // plan.width, 1), plan.threads * plan.vectors)


def _grid(placed: Placed, plan: Plan) -> int:
    """The blocks that take every set at once."""
    return ceil_div(_sets(placed, plan), plan.rows_per_block) * plan.blocks


def _chunk_bytes(placed: Placed, plan: Plan) -> int:
    """That a block fetches for one chunk."""
    return len(placed.fetched) * plan.vectors * plan.block_size * _vector_bytes(placed, plan)


def _vector_bytes(placed: Placed, plan: Plan) -> int:
    return plan.width * plan.pack * ITEMSIZE[placed.fetched[0].dtype]


def _one_launch(kernel: str, placed: Placed, plan: Plan) -> _Schedule:
    return _Schedule([_Step(kernel, plan, _grid(placed, plan), {})])


def _cooperative(placed: Placed, plan: Plan, schedule: _Schedule) -> _Schedule:
    """The same launch, with scratch memory in which each row's blocks meet."""
    [step] = schedule.steps
    row_bytes = round_up(settings.COUNTER_BYTES + _posts_at(placed, plan, placed.rounds), SECTOR)
    fields = {"scratch": Blank(SCRATCH), "row_bytes": row_bytes, "planned_blocks": step.grid}
    size = step.grid // plan.blocks * row_bytes
    return _Schedule([step._replace(fields=step.fields | fields)], size, size)


def _with_carries(placed: Placed, plan: Plan, schedule: _Schedule) -> _Schedule:
    """The same launches, with scratch memory for the state of each scan before each stretch."""
    job, stretch = placed.job, plan.lanes * plan.vectors * plan.width
    slots = (2 if job.sequences else 1) * job.columns // stretch + 1
    fields = {"scratch": Blank(SCRATCH), "carries": schedule.scratch}
    fields |= {"start": 0, "stretch": divisor(stretch)}
    steps = [step._replace(fields=step.fields | fields) for step in schedule.steps]
    size = slots * job.rows * _carry_bytes(placed, plan)
    return _Schedule(steps, schedule.scratch + size, schedule.zeroed)


def _carry_bytes(placed: Placed, plan: Plan, before: Any = None) -> int:
    """That one row saves for a stretch: for all scans, or for those before one of them."""
    scans = placed.scans if plan.strategy in ("streamed", "parked", "ragged") else []
    scans = scans[: scans.index(before)] if before in scans else scans
    return sum(shapes.state_bytes(placed, plan, each) for each in scans) // plan.pack


def _selecting(placed: Placed, plan: Plan, schedule: _Schedule) -> _Schedule:
    """The same launches, with scratch memory for the bins and the list of each row's blocks."""
    fields: dict[str, Any] = {"top": placed.job.top}
    size, rows = select.table_bytes(placed, plan), _grid(placed, plan) // plan.blocks * plan.across
    if size:
        fields |= {"scratch": Blank(SCRATCH), "tables": schedule.scratch, "table_bytes": size}
    steps = [step._replace(fields=step.fields | fields) for step in schedule.steps]
    return _Schedule(steps, schedule.scratch + rows * size, schedule.zeroed)


def _posts_at(placed: Placed, plan: Plan, number: int) -> int:
    """Where the mailboxes of a round start in a row's scratch memory."""
    earlier = rounds_of(placed.operation)[:number]
    rooms = sum(shapes.mailbox_room(placed, plan, each) for each in earlier)
    return round_up(plan.row_scratch, VECTOR) + 2 * rooms


def _parked(placed: Placed, plan: Plan) -> _Schedule:
    fields, shared = {"steps": plan.parked_chunks}, plan.parked_chunks * _chunk_bytes(placed, plan)
    return _Schedule([_Step("streamed.streamed_kernel", plan, _grid(placed, plan), fields, shared)])


def _split(placed: Placed, plan: Plan, kernel: str = "split.split_kernel") -> _Schedule:
    sets, parts = _sets(placed, plan), ceil_div(_chunks(placed, plan), plan.part_chunks)
    pieces, lag = sets * parts, 0
    if placed.writes and plan.across > 2 and not plan.interleaved_rows:
        lag = pieces  # such sets advance together, so none is complete before the end
    elif placed.writes:  # a block writes the piece so many places back
        lag = min(parts + plan.slack // (plan.part_chunks * _chunk_bytes(placed, plan)), pieces)
    counters = round_up(4 * sets, VECTOR)  # bytes
    states = sets * (parts + 1) * plan.across * shapes.state_bytes(placed, plan)
    fields = {"parts": divisor(parts), "steps": plan.part_chunks, "pieces": pieces, "lag": lag}
    fields |= {"scratch": Blank(SCRATCH), "zeroed": counters, "sets": divisor(sets)}
    return _Schedule([_Step(kernel, plan, pieces + lag, fields)], counters + states, counters)


def _interleaved(placed: Placed, plan: Plan) -> _Schedule:
    if plan.slack:
        return _split(placed, plan, "interleaved.interleaved_split_kernel")
    return _one_launch("interleaved.interleaved_kernel", placed, plan)


def _staged(placed: Placed, plan: Plan) -> _Schedule:
    if not placed.lies_across():
        grid = ceil_div(_grid(placed, plan), plan.passes)
        return _Schedule([_Step("staged.staged_kernel", plan, grid, {"steps": plan.passes})])
    inner, size = placed.neighbours, shapes.stage_bytes(placed, plan)
    parts = ceil_div(inner, plan.passes * plan.rows_per_block * plan.across)
    fields = {"parts": divisor(parts), "steps": plan.passes, "inner": inner}
    fields |= {"stage_pitch": shapes.stage_pitch(placed, plan), "stage_bytes": size}
    grid, shared = placed.job.rows // inner * parts, len(placed.fetched) * size
    return _Schedule([_Step("staged.across_kernel", plan, grid, fields, shared)])


def _pointwise(placed: Placed, plan: Plan) -> _Schedule:
    chunks = _chunks(placed, plan)
    grid = ceil_div(_sets(placed, plan) * chunks, plan.rows_per_block)
    return _Schedule([_Step("pointwise.pointwise_kernel", plan, grid, {"parts": divisor(chunks)})])


def _tallied(placed: Placed, plan: Plan) -> _Schedule:
    job, itemsize = placed.job, ITEMSIZE[placed.job.compute]
    totals = Operand(0, (), (itemsize,), _column_sums_format(placed, plan))
    shared = len(job.having(TALLY)) * plan.vectors * plan.width * plan.block_size * itemsize
    fields = {"steps": plan.passes, "groups": job.teams, "own_sums": totals}
    grid = job.teams // plan.rows_per_block
    return _Schedule([_Step("tallied.tallied_kernel", plan, grid, fields, shared)])


def _checking_blocks(job: Job) -> int:
    """The small blocks that check the offsets, eight to a thread at once. 1,024 fill any card."""
    return min(ceil_div(job.sequences + 2, shapes.SMALL_BLOCK * 8), 1024)


def _ragged(placed: Placed, plan: Plan) -> _Schedule:
    job, sets, checkers = placed.job, _sets(placed, plan), _checking_blocks(placed.job)
    fields = {"sets": divisor(sets), "sequences": job.sequences, "longest": plan.longest}
    fields["checkers"] = checkers
    for_long = replace(plan, threads=shapes.BLOCK // plan.across, rows_per_block=1, longest=0)
    for_offsets = replace(for_long, threads=shapes.SMALL_BLOCK, across=1, vectors=1, width=1)
    short_grid = ceil_div(job.sequences * sets, plan.rows_per_block)
    stretches = (job.columns - 1) // plan.longest if job.sequences else 0
    steps = [
        _Step("ragged.ragged_kernel", plan, short_grid, fields),
        _Step("ragged.ragged_kernel", for_long, stretches * sets, fields),
        _Step("offsets.offsets_kernel", for_offsets, checkers, fields),
    ]
    return _Schedule(steps)


def _segments(placed: Placed, plan: Plan) -> _Schedule:
    job, sets, checkers = placed.job, _sets(placed, plan), _checking_blocks(placed.job)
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
    one_block = replace(plan, threads=shapes.SMALL_BLOCK, across=1)
    width = placed.widest() if plan.across == 1 else 1
    for_mending = replace(
        plan,
        threads=WARP // plan.across // plan.borders,
        rows_per_block=shapes.SMALL_BLOCK // WARP * plan.borders,
        width=width,
        vectors=shapes.SEGMENT_RUN // width,
    )
    border_grid = checkers + ceil_div(parts + 1, shapes.SMALL_BLOCK)
    link_grid = checkers + (parts - 1) // settings.LINK_EVERY * job.rows
    mend_grid = ceil_div((parts - 1) * sets, for_mending.rows_per_block)
    steps = [
        _Step("segments.border_kernel", one_block, border_grid, fields),
        _Step("segments.segment_kernel", plan, parts * sets, fields),
        _Step("segments.link_kernel", one_block, link_grid, fields),
        _Step("segments.mend_kernel", for_mending, mend_grid, fields),
    ]
    borders = (parts + 1 + checkers) * 3 * ITEMSIZE["int64"]  # each has three numbers
    heads_and_tails = parts * job.rows * 2 * shapes.state_bytes(placed, plan)
    return _Schedule(steps, borders + heads_and_tails)


_SCHEDULES: dict[str, Callable[[Placed, Plan], _Schedule]] = {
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


def _launch(step: _Step, placed: Placed, card: Card, blanks: dict[str, Any]) -> Launch:
    job, shape, fields = placed.job, step.shape, blanks | step.fields
    if step.grid >= 2**31:
        raise ValueError(f"{job.rows} rows of {job.columns} are more than one launch can hold")
    formats = _formats(placed, shape, card)
    constants = _settings(step.kernel, placed, shape, formats)
    if constants["EDGES"]:
        fields |= {"phase": placed.phases[0], "phases": placed.phases[1:]}
    params = _params(job, formats, fields)
    values = list(leaves(params))
    empty = _transformed(params, lambda v: Blank(0, v.dtype) if isinstance(v, Blank) else 0)
    kernel = Kernel(
        step.kernel,
        tuple(constants.items()),
        empty,
        repr(empty),
        shape.block_size,
        shape.registers,
        card.capability,
        placed.edits,
        tuple(each.index for each in values if isinstance(each, Blank)),
    )
    sizes = tuple(each for each in values if not isinstance(each, Blank))
    return Launch(_first_seen(kernel), step.grid, shape.blocks, step.shared, sizes)


@functools.lru_cache(maxsize=1024)
def _first_seen(kernel: Kernel) -> Kernel:
    """One object for equal kernels, since comparing two takes longer than a launch."""
    return kernel


# A kernel's settings, in the sections of `settings.py`, which says what each means


def _settings(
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
        "CARRY_AT": _carry_bytes(placed, plan, this_round) * plan.pack,
        "STATE_BYTES": shapes.state_bytes(placed, plan, this_round),
        "WARP_SLOTS": shapes.warp_states_bytes(placed, plan, this_round),
        "WARP_BOX": settings.WARP_BOX + number + 1,
        "MAILBOX_BYTES": shapes.mailbox_bytes(placed, plan, this_round),
        "MAILBOX_ROOM": shapes.mailbox_room(placed, plan, this_round),
        "POSTS_AT": _posts_at(placed, plan, number) if plan.cooperative else 0,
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
        "VECTOR_BYTES": _vector_bytes(placed, plan),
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
    sums_width = _column_sums_format(placed, plan).width
    column_sums = len(placed.job.having(TALLY)) * plan.vectors * plan.width
    line = shapes.line_bytes(placed, plan) // VECTOR if kernel == "staged.across_kernel" else 0
    fragments, readers = plan.loaders * plan.width, plan.interleaved_rows * plan.threads
    return {
        "TWO_INPUTS": len(placed.fetched) > 1,
        "PARKED": plan.strategy == "parked",
        "PARKED_BYTES": _chunk_bytes(placed, plan),
        "CHUNK_MAXES": plan.chunk_maxes,
        "CHUNK_MAX_BYTES": plan.chunk_maxes * plan.block_size * itemsize,
        "CARRY_BYTES": _carry_bytes(placed, plan),
        "COPIES": shapes.STAGED_VECTORS,
        "STAGE_BYTES": shapes.STAGED_VECTORS * VECTOR * plan.block_size,
        "LINE": line,
        "INTERLEAVED": plan.interleaved_rows,
        "LOADERS": plan.loaders,
        "TABLE_BYTES": shapes.table_bytes(placed, plan),
        "TABLE_READS": ceil_div(fragments, readers) if readers else 0,
        "SEGMENTED": kernel == "segments.segment_kernel",
        "SEGMENT_SLOTS": (plan.threads + 1) * plan.across * shapes.state_bytes(placed, plan),
        "LONG": plan.strategy == "ragged" and not plan.longest,
        "COLUMN_SUM_VECTORS": column_sums // sums_width,
        "COLUMN_SUM_BYTES": sums_width * itemsize,
        "COLUMN_SUM_STEP": sums_width * itemsize * plan.block_size,
    }


# A kernel's argument


def _formats(placed: Placed, plan: Plan, card: Card) -> dict[str, Format]:
    """How the kernel loads or stores each operand."""
    formats, fetched = {}, placed.fetched
    for operand in placed.job.operands:
        is_fetched, is_out = operand in fetched, operand.name == "out"
        if plan.strategy == "staged" and (is_fetched or is_out):
            space = "generic"  # it passes through shared memory
        elif plan.strategy == "parked" and is_fetched:
            space = "generic"
        elif plan.slack and is_out:
            space = "streaming"  # so that L2 keeps the input for its second read
        else:
            space = "global"
        access = placed.access(operand, plan.width, plan.pack)
        if operand.name in ("offsets", "table"):
            access = "strided"
        elif plan.any_width and access == "aligned" and operand.name in ("mask", "bias"):
            access = "shifted"  # as at most other widths, so that they share the kernel
        formats[operand.name] = Format(
            operand.dtype,
            placed.job.compute,
            plan.width,
            1 if placed.is_shared(operand) else plan.pack,
            access,
            space,
            early=fetched.index(operand) if is_fetched else -1,
            ampere=card.architecture.has_bfloat16,
            per_row=operand.per_row,
            by_words=access == "shifted" and placed.by_words(operand, plan.width),
        )
    return formats


def _column_sums_format(placed: Placed, plan: Plan) -> Format:
    """Of the sums that a thread of `tallied_kernel` keeps in shared memory."""
    compute = placed.job.compute
    width = min(plan.width, VECTOR // ITEMSIZE[compute])
    return Format(compute, compute, width, access="aligned", space="generic")


def _params(job: Job, formats: dict[str, Format], own_fields: dict[str, Any]) -> Params:
    operands = {}
    for place, (name, dtype, *strides, role) in enumerate(job.operands):
        batch, row = (tuple(stride * ITEMSIZE[dtype] for stride in steps) for steps in strides)
        if role == VALUE and dtype in IMMEDIATE:
            batch = row = ()
        if name == "table":  # it has an axis of its own
            row = (ITEMSIZE[dtype],)
        elif len(row) > 1 and row == tuple(row[-1] * n for n in dense_strides(job.row)):
            row = row[-1:]  # its own axes merge, so its addresses need no division
        address: Any = Blank(ADDRESSES + place)
        attribute = "mask_index" if name == "index" else name  # a tuple has a method of that name
        operands[attribute] = Operand(address, batch, row, formats[name])

    def having(role: str) -> tuple[Operand, ...]:
        return tuple(operands[each.name] for each in job.having(role))

    few = job.rows < 2**30  # so that even a spare thread's row has a number below 2**31
    fields = {
        **operands,
        "sizes": tuple(map(short_divisor if few else divisor, job.batch[1:])),
        "row_sizes": tuple(map(short_divisor if job.columns <= 2**31 else divisor, job.row[1:])),
        "rows": job.rows,
        "columns": job.columns,
        **own_fields,
    }
    if job.having(TALLY):
        fields["column_sums"] = having(TALLY)
    if job.get("offsets"):  # what bad offsets spoil
        fields |= {"per_element": having(OUTPUT), "per_sequence": having(RESULT)}
    return _params_type(tuple(fields))(**fields)


@functools.lru_cache(maxsize=1024)
def _params_type(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Params", fields)  # type: ignore[misc]


def leaves(value: Any) -> Iterator[Any]:
    """The integers and blanks of an argument, in the order of the kernel's parameters."""
    if isinstance(value, tuple):
        for item in value:
            yield from leaves(item)
    elif not isinstance(value, Format):
        yield value


def _transformed(value: Any, change: Callable[[Any], Any]) -> Any:
    """An argument with `change` applied to each leaf."""
    if not isinstance(value, tuple):
        return value if isinstance(value, Format) else change(value)
    items = [_transformed(item, change) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def filled(params: Params, values: Sequence[Any]) -> Params:
    """An argument as its kernel sees it, with a call's values in its blanks. Floats are tiles."""

    def fill(leaf: Any) -> Any:
        if not isinstance(leaf, Blank):
            return leaf
        value = values[leaf.index]
        return value if leaf.dtype == "int64" else np.full((1, 1), value, leaf.dtype)

    return _transformed(params, fill)


def _numbers(placed: Placed) -> tuple[dict[str, Any], Numbers | None]:
    """The fields that come from a call's scalars, and a function that works out their values."""
    job = placed.job
    fields: dict[str, Any] = {}
    sources: list[Numbers] = []

    def add(names: Sequence[str], dtype: str, source: Numbers) -> None:
        for name in names:
            fields[name] = Blank(ADDRESSES + len(job.operands) + len(fields), dtype)
        sources.append(source)

    if placed.draws:
        add(("key", "offset", "threshold"), "int64", _random_numbers)
    if placed.formula and placed.formula.uses("keep_scale"):
        add(("scale",), job.compute, _scale)
    if job.scaled and not job.get("temperature"):
        add(Temperature._fields, job.compute, _temperature(job.compute))
        fields["temperature"] = Temperature(*map(fields.pop, Temperature._fields))
    return fields, _joined(*sources) if len(sources) > 1 else next(iter(sources), None)


# Equal jobs get the very same functions, so that their programs are equal too.
@functools.lru_cache(maxsize=64)
def _joined(*sources: Numbers) -> Numbers:
    return lambda scalars: [number for source in sources for number in source(scalars)]


@functools.cache
def _temperature(compute: str) -> Numbers:
    return lambda scalars: host_temperature(scalars.temperature, compute)


def _scale(scalars: Scalars) -> tuple[float]:
    return (scalars.scale,)


def _random_numbers(scalars: Scalars) -> tuple[int, int, int]:
    return _signed(scalars.seed), _signed(scalars.offset), scalars.threshold


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)
