"""A kernel's one argument, with blanks for the values that change from call to call."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...job import IMMEDIATE, ITEMSIZE, OUTPUT, RESULT, TALLY, VALUE, Job, Scalars
from ..temperature import host_temperature
from ..values import Format, Operand, Params, Temperature, divisor, short_divisor

STREAM, SCRATCH, ADDRESSES = 0, 1, 2  # where these lie among a call's values; its numbers follow
Numbers = Callable[[Scalars], Sequence[Any]]


@dataclass(frozen=True)
class Blank:
    """A place in a kernel's argument for one of the values that change with each call."""

    index: int
    dtype: str = "int64"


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


def filled(work: Params, values: Sequence[Any]) -> Params:
    """An argument as its kernel sees it: floats are tiles."""

    def fill(leaf: Any) -> Any:
        if not isinstance(leaf, Blank):
            return leaf
        value = values[leaf.index]
        return value if leaf.dtype == "int64" else np.full((1, 1), value, leaf.dtype)

    return transform(work, fill)


@functools.cache
def work_type(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Params", fields)  # type: ignore[misc]


def work_of(job: Job, formats: dict[str, Format], fields: dict[str, Any]) -> Params:
    operands = {}
    for place, (name, dtype, *strides, role) in enumerate(job.operands):
        batch, row = (tuple(stride * ITEMSIZE[dtype] for stride in steps) for steps in strides)
        if role == VALUE and dtype in IMMEDIATE:
            batch = row = ()
        if name == "table":  # it lies beside the work, and not over it
            row = (ITEMSIZE[dtype],)
        address: Any = Blank(ADDRESSES + place)
        field = "mask_index" if name == "index" else name  # a tuple has a method of that name
        operands[field] = Operand(address, batch, row, formats[name])
    if tallies := job.having(TALLY):
        fields = fields | {"tallies": tuple(operands[each.name] for each in tallies)}
    if job.get("offsets"):  # what bad offsets spoil
        for field, role in ("per_element", OUTPUT), ("per_sequence", RESULT):
            fields = fields | {field: tuple(operands[each.name] for each in job.having(role))}
    few = job.rows < 2**30  # so that even a spare thread's row has a number below 2**31
    sizes = tuple(map(short_divisor if few else divisor, job.batch[1:]))
    row_sizes = tuple(map(divisor, job.row[1:]))
    shapes = {"sizes": sizes, "row_sizes": row_sizes, "rows": job.rows, "columns": job.columns}
    fields = operands | shapes | fields
    return work_type(tuple(fields))(**fields)


def numbers_of(job: Job) -> tuple[dict[str, Any], Numbers | None]:
    """The fields that come from a call's scalars, and a function that works out their values."""
    fields: dict[str, Any] = {}
    sources: list[Numbers] = []
    count, compute = ADDRESSES + len(job.operands), job.compute

    def add(names: Sequence[str], dtype: str, source: Numbers) -> None:
        for name in names:
            fields[name] = Blank(count + len(fields), dtype)
        sources.append(source)

    if job.get("index"):
        add(("key", "offset", "threshold"), "int64", _random_numbers)
    if not isinstance(job.operation, str) and job.operation.uses("keep_scale"):
        add(("scale",), compute, _scale)
    if job.scaled and not job.get("temperature"):
        add(Temperature._fields, compute, _temperature(compute))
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
