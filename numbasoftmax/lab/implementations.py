"""A variant is one implementation of some functions: all that is checked or timed is one.

This file has the library's own. `peers.py` adds other libraries, and the workbench a user's
callables, kernels and edits.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from itertools import compress
from math import inf
from typing import Any, ClassVar, NamedTuple, Self

import numba
import numpy as np

import numbasoftmax as ns

from ..gpu.planning.plan import Card
from .arrays import Array, Call, Device, Host, several
from .cases import Case, Inputs, Skip
from .checks import Promise
from .problems import IN_NJIT, LOSS, Problem
from .results import IN_PLACE, OURS


class Code(NamedTuple):
    """One compiled launch."""

    block_size: int
    link: Callable[[str], bytes]  # gives the "ptx" or the "cubin"
    shared: int = 0  # bytes that the launch asks for, beyond the kernel's own arrays


@dataclass(frozen=True, eq=False, repr=False)
class Variant:
    """A subclass defines `bind`. Where several share a name, the fastest stands for it."""

    name: str
    device: str | None = None  # "cpu" or "gpu"; None where either will do
    operation: str | None = None  # the function that it computes; None where any will do
    settings: Mapping[str, Any] = field(default_factory=dict)
    problem: Problem | None = None  # its reference, if that is a formula or a NumPy function
    dtypes: tuple[str, ...] = ()  # those that it takes, if not all
    body: Any = None  # the user's own function, of a callable or a kernel
    needs: tuple[str, ...] = ()  # modules
    captures: bool = True  # never waits for the GPU, so a CUDA graph can replay it
    compiles: bool = False  # into a cache on disk, which other processes can fill ahead

    promise: ClassVar[Promise] = Promise.PEER  # to which a result is held before it is timed

    def __repr__(self) -> str:
        return f"<variant {self.name}>"

    def bind(self, inputs: Inputs) -> Call:
        """Do the untimed set-up, and return a call that gives the case's results."""
        raise NotImplementedError

    def code(self, case: Case, card: Card) -> list[Code]:
        raise ValueError(f"{self.name} is not a Numba GPU kernel, so it has no PTX or SASS")

    def tuned(self, **settings: Any) -> Self:
        """A copy with other settings."""
        for name in settings:
            if name not in self.settings:
                known = ", ".join(self.settings) or "none"
                raise ValueError(f"{self.name} has no setting {name!r}. Its settings: {known}")
        name = f"{self.name} ({in_words(settings)})"
        return replace(self, name=name, settings={**self.settings, **settings})

    @property
    def temperature(self) -> float:
        return float(self.settings.get("temperature", 1))

    @property
    def widest(self) -> float:
        """The most columns that it takes."""
        return inf

    @property
    def parts(self) -> tuple[Any, ...]:
        """The user's own functions and classes in it."""
        return () if self.body is None else (self.body,)

    def enters(self, case: Case, kind: str) -> bool:
        """Whether it has a line among the case's results on this kind of device, timed or not."""
        return self.device in (None, kind)

    def lacks(self, case: Case, device: Device) -> str:
        """Why it cannot run on this machine, or ""."""
        needs = (*case.needs, *self.needs)
        for module in needs:
            if not find_spec(module):
                return f"{module} is not installed"
        if device.kind == "gpu" and "torch" in needs and not device.torch:
            return "this build of PyTorch cannot use the GPU"
        return ""

    def refusal(self, case: Case) -> str:
        """What it takes, if this case is something else; or ""."""
        if self.dtypes and case.dtype not in self.dtypes:
            return f"it takes {' or '.join(self.dtypes)}, not {case.dtype}"
        if case.width < (least := case.problem.narrowest):
            return f"it takes at least {least:,} columns"
        return f"it holds at most {self.widest:,} columns" if case.width > self.widest else ""

    def admit(self, case: Case) -> None:
        if reason := self.refusal(case):
            raise Skip(reason)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ours(Variant):
    """The library, called as a user calls it. If it is wrong, a run of the benchmark fails."""

    in_place: bool = False  # a loss writes its gradient over the logits
    promise: ClassVar[Promise] = Promise.LIBRARY

    def enters(self, case: Case, kind: str) -> bool:
        return super().enters(case, kind) and (case.problem.family == LOSS or not self.in_place)

    def bind(self, inputs: Inputs) -> Call:
        case, problem = inputs.case, inputs.case.problem
        if case.autograd:
            from . import pytorch

            return pytorch.ours(inputs)
        if problem.family == IN_NJIT:
            return partial(_logsumexp_of_each_row, *inputs.arrays)
        dys, arguments, keywords = inputs.split()
        keywords |= problem.numbers if problem.built_in else dict(problem.options)
        if (case.axes or case.axis != -1) and not case.lengths:
            keywords["axis"] = case.axes or case.axis
        if not problem.built_in:
            return _formula_call(problem, dys, arguments, keywords)
        if self.in_place:  # on a copy, made in a way that serves any kind of array
            arguments[0] = keywords["out"] = ns.dropout(arguments[0], training=False)
        elif case.out:
            keywords["out"] = inputs.out[0]
        call = partial(getattr(ns, problem.name), *arguments, **keywords)
        return (lambda: call()[1]) if problem.name == LOSS else call


def in_words(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def _formula_call(
    problem: Problem, dys: list[Array], arguments: list[Array], keywords: dict[str, Any]
) -> Call:
    formula, graph = problem.function, problem.graph
    named = dict(zip((each.name for each in problem.arguments), arguments, strict=True))
    rows = [named.get(name) for name in formula.rows]  # None for those left out
    if not problem.backward:
        return partial(formula, *rows, **keywords)
    dy = tuple(None if name in graph.integers else dys.pop(0) for name in graph.results)
    call = partial(formula.backward, dy if graph.tupled else dy[0], *rows, **keywords)
    are_floats = [each.is_float for each in problem.arguments]  # ids have no gradient to check
    return call if all(are_floats) else lambda: tuple(compress(several(call()), are_floats))


@numba.njit
def _logsumexp_of_each_row(x: Host) -> Host:
    totals = np.empty(len(x), x.dtype)
    for row in range(len(x)):
        totals[row] = ns.logsumexp(x[row])
    return totals


LIBRARY = Ours(OURS, compiles=True)
LIBRARY_IN_PLACE = Ours(IN_PLACE, compiles=True, in_place=True)
