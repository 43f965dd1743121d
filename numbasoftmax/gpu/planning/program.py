"""From a job to all that runs it: its plan, and each launch's kernel, argument and grid."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..values import Params
from .access import Placed, as_one_stretch, reordered_for_reuse
from .argument import Blank, Numbers, formats_of, leaves, numbers_of, params_of, transformed
from .constants import settings_of
from .plan import NO_OVERRIDES, Card, Overrides, Plan, architecture_of
from .planner import plan as plan_for
from .schedules import Step, schedule_of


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
        """Whether a row's blocks meet in global memory: see `cooperative.py`."""
        return bool(dict(self.settings)["COOPERATIVE"])

    @property
    def starts_early(self) -> bool:
        """Whether its launch overlaps the end of the kernel before, which it then waits for."""
        return architecture_of(self.capability).overlaps_launches


class Launch(NamedTuple):
    """One kernel on one grid."""

    kernel: Kernel
    grid: int
    cluster: int
    shared: int  # bytes, beyond the kernel's fixed arrays
    sizes: tuple[int, ...]  # the integers of its argument, in order

    @property
    def params(self) -> Params:
        """The kernel's argument, with these sizes and with its blanks."""
        sizes, indices = iter(self.sizes), iter(self.kernel.blanks)
        return transformed(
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
    blanks, numbers = numbers_of(placed)
    schedule = schedule_of(placed, plan)
    launches = tuple(_launch(step, placed, card, blanks) for step in schedule.steps if step.grid)
    return Program(given, plan, launches, numbers, schedule.scratch, schedule.zeroed)


def _launch(step: Step, placed: Placed, card: Card, blanks: dict[str, Any]) -> Launch:
    job, shape, fields = placed.job, step.shape, blanks | step.fields
    if step.grid >= 2**31:
        raise ValueError(f"{job.rows} rows of {job.columns} are more than one launch can hold")
    formats = formats_of(placed, shape, card)
    constants = settings_of(step.kernel, placed, shape, formats)
    if constants["EDGES"]:
        fields |= {"phase": placed.phases[0], "phases": placed.phases[1:]}
    params = params_of(job, formats, fields)
    values = list(leaves(params))
    empty = transformed(params, lambda v: Blank(0, v.dtype) if isinstance(v, Blank) else 0)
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
    cluster = 1 if shape.cooperative else shape.blocks
    return Launch(_first_seen(kernel), step.grid, cluster, step.shared, sizes)


@functools.lru_cache(maxsize=1024)
def _first_seen(kernel: Kernel) -> Kernel:
    """One object for equal kernels, since comparing two takes longer than a launch."""
    return kernel
