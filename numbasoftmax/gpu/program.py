"""From a plan to its launches: each kernel's constants, its argument, and its grid."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..job import ITEMSIZE, Job, Scalars
from . import settings
from .access import STREAMED, Placed
from .operations import operation_of
from .plan import NO_WISH, STAGE_VECTORS, Card, Plan, Wish, ceil_div
from .planner import plan
from .temperature import host_heat
from .values import Format, Heat, Operand, Work, divisor

STREAM, SCRATCH, ADDRESSES = 0, 1, 2  # where these lie among a call's values; its numbers follow
Numbers = Callable[[Scalars], Sequence[Any]]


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
    argument: Work  # with every integer 0
    fields: tuple[str, ...]
    block_size: int
    registers: int  # the most that a thread may have, or 0 to leave it to the compiler
    capability: tuple[int, int]
    edits: tuple[tuple[str, Any], ...]

    @property
    def starts_early(self) -> bool:
        """Whether its launch overlaps the end of the kernel before, which it then waits for."""
        return self.capability >= (9, 0)


class Launch(NamedTuple):
    kernel: Kernel
    grid: int
    cluster: int
    shared: int  # bytes, beyond the kernel's fixed arrays
    work: Work


class Program(NamedTuple):
    placed: Placed
    plan: Plan
    launches: tuple[Launch, ...]
    numbers: Numbers | None
    scratch: int  # bytes
    zeroed: int  # of which this many must start as 0


def leaves(value: Any) -> Iterator[Any]:
    """The integers and blanks of an argument, in the order of the kernel's parameters."""
    if isinstance(value, tuple):
        for item in value:
            yield from leaves(item)
    elif not isinstance(value, Format):
        yield value


def transform(value: Any, change: Callable[[Any], Any]) -> Any:
    """An argument with `change` applied to each leaf."""
    if not isinstance(value, tuple):
        return value if isinstance(value, Format) else change(value)
    items = [transform(item, change) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def filled(work: Work, values: Sequence[Any]) -> Work:
    """An argument as its kernel sees it: floats are tiles."""

    def fill(leaf: Any) -> Any:
        if not isinstance(leaf, Blank):
            return leaf
        value = values[leaf.index]
        return value if leaf.dtype == "int64" else np.full((1, 1), value, leaf.dtype)

    return transform(work, fill)


def build(placed: Placed, card: Card, wish: Wish = NO_WISH) -> Program:
    job, chosen = placed.job, plan(placed, card, wish)
    blanks, numbers = _numbers(job)
    sets = ceil_div(job.rows, chosen.across * chosen.pack)
    chunks = ceil_div(max(job.columns // chosen.width, 1), chosen.threads * chosen.vectors)
    slot = _slot(job, chosen)

    def launch(name: str, shape: Plan, grid: int, shared: int = 0, **fields: Any) -> Launch:
        if grid >= 2**31:
            raise ValueError(f"{job.rows} rows of {job.columns} are more than one launch can hold")
        formats = _formats(placed, shape, card)
        constants = _settings(name, placed, shape, formats)
        if constants["EDGES"]:
            fields |= {"phase": placed.phase(placed.anchor), "phases": placed.anchor.batch}
        work = _work(job, formats, blanks | fields)
        argument = transform(
            work, lambda leaf: replace(leaf, index=0) if isinstance(leaf, Blank) else 0
        )
        kernel = Kernel(
            name,
            tuple(constants.items()),
            argument,
            work._fields,
            shape.block_size,
            shape.registers,
            card.capability,
            wish.edits,
        )
        return Launch(kernel, grid, shape.blocks, shared, work)

    scratch = zeroed = 0
    if chosen.strategy == "split":
        parts = ceil_div(chunks, chosen.steps)
        pieces, zeroed = sets * parts, ceil_div(sets, 4) * 16
        scratch = zeroed + sets * (parts + 1) * chosen.across * slot
        held = chosen.block_size * chosen.steps * chosen.vectors * chosen.width * chosen.pack
        part_bytes = held * placed.itemsize * (2 if job.get("dy") else 1)
        lag = min(parts + chosen.slack // part_bytes, pieces) if job.get("out") else 0
        fields: dict[str, Any] = {
            "parts": divisor(parts),
            "steps": chosen.steps,
            "pieces": pieces,
            "lag": lag,
            "zeroed": zeroed,
        }
        launches = [
            launch("split.split_kernel", chosen, pieces + lag, scratch=Blank(SCRATCH), **fields)
        ]
    elif chosen.strategy == "parked":
        grid, shared = (
            ceil_div(sets, chosen.groups) * chosen.blocks,
            chosen.steps * _lot(job, chosen),
        )
        launches = [launch("parked.parked_kernel", chosen, grid, shared, steps=chosen.steps)]
    elif chosen.strategy == "staged":
        grid = ceil_div(job.rows, chosen.groups * chosen.steps)
        launches = [launch("staged.staged_kernel", chosen, grid, steps=chosen.steps)]
    elif chosen.strategy == "pointwise":
        grid = ceil_div(job.rows * chunks, chosen.groups)
        launches = [launch("pointwise.pointwise_kernel", chosen, grid, parts=divisor(chunks))]
    elif chosen.strategy == "segments":
        stretch = chosen.threads * chosen.vectors * chosen.width
        parts = ceil_div(job.columns, stretch)
        scratch = (parts + 1) * 24 + parts * job.rows * 2 * slot
        borders = Operand(0, (0,), (0,), Format("int64"))
        step = functools.partial(
            launch,
            scratch=Blank(SCRATCH),
            borders=borders,
            parts=parts,
            sets=divisor(sets),
            heads=divisor(job.rows),
            stretch=divisor(stretch),
            sequences=job.sequences,
        )
        block = replace(chosen, threads=128, across=1)
        width = placed.widest() if chosen.across == 1 else 1
        teams = replace(
            chosen,
            threads=32 // chosen.across // chosen.steps,
            groups=4 * chosen.steps,
            width=width,
            vectors=16 // width,
        )
        steps = [
            ("segments.border_kernel", block, ceil_div(parts + 1, block.block_size)),
            ("segments.segment_kernel", chosen, parts * sets),
            ("segments.link_kernel", block, (parts - 1) // settings.NEAR * job.rows),
            ("segments.mend_kernel", teams, ceil_div((parts - 1) * sets, teams.groups)),
        ]
        launches = [step(name, shape, grid) for name, shape, grid in steps if grid]
    else:
        launches = [
            launch("rows.row_kernel", chosen, ceil_div(sets, chosen.groups) * chosen.blocks)
        ]
    return Program(placed, chosen, tuple(launches), numbers, scratch, zeroed)


def _slot(job: Job, shape: Plan) -> int:
    return (getattr(operation_of(job), "sums", 0) + 1) * shape.pack * ITEMSIZE[job.compute]


def _vector_bytes(job: Job, shape: Plan) -> int:
    return shape.width * shape.pack * ITEMSIZE[job.operands[0].dtype]


def _lot(job: Job, shape: Plan) -> int:
    operands = 2 if job.get("dy") else 1
    return operands * shape.vectors * shape.block_size * _vector_bytes(job, shape)


def _formats(placed: Placed, shape: Plan, card: Card) -> dict[str, Format]:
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


def _settings(name: str, placed: Placed, shape: Plan, formats: dict[str, Format]) -> dict[str, Any]:
    job, operation = placed.job, operation_of(placed.job)
    slot, lanes = _slot(job, shape), max(1, min(shape.threads, 32 // shape.across))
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
        "LOT": _lot(job, shape),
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


@functools.cache
def work_type(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Work", fields)  # type: ignore[misc]


def _work(job: Job, formats: dict[str, Format], fields: dict[str, Any]) -> Work:
    operands = {}
    for place, (name, dtype, *strides) in enumerate(job.operands):
        batch, row = (tuple(stride * ITEMSIZE[dtype] for stride in steps) for steps in strides)
        address: Any = Blank(ADDRESSES + place)
        field = "mask_index" if name == "index" else name  # a tuple has a method of that name
        operands[field] = Operand(address, batch, row, formats[name])
    sizes, row_sizes = (tuple(map(divisor, shape[1:])) for shape in (job.batch, job.row))
    shapes = {"sizes": sizes, "row_sizes": row_sizes, "rows": job.rows, "columns": job.columns}
    fields = operands | shapes | fields
    return work_type(tuple(fields))(**fields)


def _numbers(job: Job) -> tuple[dict[str, Any], Numbers | None]:
    """The fields that come from a call's scalars, and a function that works out their values."""
    fields: dict[str, Any] = {}
    sources: list[Numbers] = []
    count, compute, columns = ADDRESSES + len(job.operands), job.compute, job.columns

    def add(names: str, dtype: str, source: Numbers) -> None:
        for name in names.split():
            fields[name] = Blank(count + len(fields), dtype)
        sources.append(source)

    if job.get("index"):
        add(
            "key offset threshold",
            "int64",
            lambda s: (_signed(s.seed), _signed(s.offset), s.threshold),
        )
    if "dropout" in job.operation:
        add("scale", compute, lambda s: (s.scale,))
    if job.get("labels"):
        add("ignore_index", "int64", lambda s: (s.ignore_index,))
        add(
            "confidence smoothing floor",
            compute,
            lambda s: (1 - s.smoothing, s.smoothing, s.smoothing / s.classes),
        )
    if job.smoothed or job.get("gap"):
        add("per_column", compute, lambda s: (1 / columns,))
    if job.scaled and not job.get("temperature"):
        add(" ".join(Heat._fields), compute, lambda s: host_heat(s.temperature, compute))
        fields["heat"] = Heat(*map(fields.pop, Heat._fields))
    if not sources:
        return fields, None
    return fields, lambda scalars: [number for source in sources for number in source(scalars)]


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)
