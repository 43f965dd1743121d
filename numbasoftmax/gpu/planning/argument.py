"""A kernel's one argument, `params`.

Its sizes and strides are known once a job is planned. Its addresses and numbers change with each
call, so it has a `Blank` for each of those. A call supplies a list of *values*: the stream, the
scratch memory, each operand's address, and then the numbers.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...job import IMMEDIATE, ITEMSIZE, OUTPUT, RESULT, TALLY, VALUE, Job, Scalars
from ...layout import dense_strides
from ..temperature import host_temperature
from ..values import Format, Operand, Params, Temperature, divisor, short_divisor
from .access import Placed
from .plan import VECTOR, Card, Plan

STREAM, SCRATCH, ADDRESSES = 0, 1, 2  # places among a call's values
Numbers = Callable[[Scalars], Sequence[Any]]  # works out the numbers among them


@dataclass(frozen=True)
class Blank:
    """A place in a kernel's argument for one of the values that change with each call."""

    index: int
    dtype: str = "int64"


def formats_of(placed: Placed, plan: Plan, card: Card) -> dict[str, Format]:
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


def column_sums_format(placed: Placed, plan: Plan) -> Format:
    """Of the sums that a thread of `tallied_kernel` keeps in shared memory."""
    compute = placed.job.compute
    width = min(plan.width, VECTOR // ITEMSIZE[compute])
    return Format(compute, compute, width, access="aligned", space="generic")


def params_of(job: Job, formats: dict[str, Format], own_fields: dict[str, Any]) -> Params:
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


def transformed(value: Any, change: Callable[[Any], Any]) -> Any:
    """An argument with `change` applied to each leaf."""
    if not isinstance(value, tuple):
        return value if isinstance(value, Format) else change(value)
    items = [transformed(item, change) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def filled(params: Params, values: Sequence[Any]) -> Params:
    """An argument as its kernel sees it, with a call's values in its blanks. Floats are tiles."""

    def fill(leaf: Any) -> Any:
        if not isinstance(leaf, Blank):
            return leaf
        value = values[leaf.index]
        return value if leaf.dtype == "int64" else np.full((1, 1), value, leaf.dtype)

    return transformed(params, fill)


def numbers_of(placed: Placed) -> tuple[dict[str, Any], Numbers | None]:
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
