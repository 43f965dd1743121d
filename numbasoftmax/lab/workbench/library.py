"""The library as a variant: as it is, with edits of its code, or with the planner overridden."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import CodeType, FrameType
from typing import Any, Self

from numbasoftmax.cpu.edits import edited
from numbasoftmax.gpu.compiling import compiler
from numbasoftmax.gpu.planning import plan
from numbasoftmax.gpu.planning.program import Program
from numbasoftmax.gpu.runtime import phantom
from numbasoftmax.gpu.runtime.simulator import SimulatedArray
from numbasoftmax.lab.arrays import Call, several
from numbasoftmax.lab.cases import Case, Inputs, Skip
from numbasoftmax.lab.implementations import Code, Ours
from numbasoftmax.lab.problems import problem_of
from numbasoftmax.lab.results import OURS
from numbasoftmax.lab.workbench import parts
from numbasoftmax.lab.workbench.snapshots import snapshot, state_of
from numbasoftmax.lab.workbench.variant import Simulator, among


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Library(Ours):
    edits: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        with plan.forced(**self.settings):  # refuses bad settings now
            pass

    def tuned(self, **settings: Any) -> Self:
        return replace(super().tuned(**settings), device=self.device or "gpu")

    def context(self) -> Callable[[], AbstractContextManager[None]]:
        """Makes contexts in which functions and formulas run this variant, as it is defined now."""
        if self.device == "cpu":
            graphs = parts.named_graphs() | (parts.graphs_of(self.problem) if self.problem else {})
            originals = [parts.operation_class(graphs[e.__name__], "cpu") for e in self.edits]
            return partial(edited, *zip(originals, map(snapshot, self.edits), strict=True))
        edits = tuple((edit.__name__, edit) for edit in self.edits)
        if edits:  # compiled kernels are looked up by their edits, so this keeps them fresh
            edits += (("", state_of(*self.edits)),)
        return partial(plan.forced, **self.settings, edits=edits)

    @property
    def parts(self) -> tuple[Any, ...]:
        return self.edits

    def refusal(self, case: Case) -> str:
        if not (case.problem.built_in or self.problem) and (
            self.operation or not case.problem.is_formula
        ):
            return "it runs a formula or one of its own functions, and the reference is neither"
        return ""

    def _call(self, inputs: Inputs) -> Call:
        """A formula runs itself, whichever one the case is checked against."""
        if self.problem and not (asked := inputs.case.problem).built_in:
            own = self.problem.in_pass(asked.backward).given(dict(asked.options))
            inputs = replace(inputs, case=replace(inputs.case, problem=own))
        return super().bind(inputs)

    def bind(self, inputs: Inputs) -> Call:
        self.admit(inputs.case)
        if simulated := inputs.device.kind == "simulator":
            arrays, out = (tuple(map(SimulatedArray, each)) for each in (inputs.arrays, inputs.out))
            inputs = replace(inputs, arrays=arrays, out=out)
        plain, context = self._call(inputs), self.context()
        if not self.device and not simulated:
            return plain

        def call() -> Any:
            try:
                with context():
                    return tuple(a.host for a in several(plain())) if simulated else plain()
            except ValueError as error:
                if is_refusal(error):
                    raise Skip(str(error)) from None
                raise

        return call

    def code(self, case: Case, card: plan.Card) -> list[Code]:
        def link(kernel: Any, output: str) -> bytes:
            return (
                compiler.to_ptx(kernel).encode() if output == "ptx" else compiler.to_cubin(kernel)
            )

        if self.device == "cpu":
            return super().code(case, card)
        launches = [launch for each in self.programs(case, card) for launch in each.launches]
        return [Code(n.kernel.block_size, partial(link, n.kernel), n.shared) for n in launches]

    def programs(self, case: Case, card: plan.Card) -> list[Program]:
        def call(*arrays: phantom.Phantom) -> None:
            self._call(Inputs(replace(case, out=False), Simulator(), arrays))()

        arrays = [phantom.Phantom(*case.layout(operand)) for operand in case.problem.operands]
        with self.context()():
            return phantom.programs(call, *arrays, card=card)


def library(
    *edits: Any, name: str = "", operation: Any = None, reference: Any = None, **settings: Any
) -> Library:
    """The library, with functions or operations replaced by `edits` of the same names.

    `operation`, or `reference`, is a formula or the name of a public function. The settings
    override the GPU's planner: those of `plan.Overrides`, such as `threads` and `vectors`.
    """
    if reference is not None and operation is not None:
        raise TypeError("give operation or reference, not both: they mean the same")
    operation = reference if operation is None else operation
    names, problem, own = [getattr(edit, "__name__", None) for edit in edits], None, []
    if operation is not None and not isinstance(operation, str):
        if not (problem := problem_of(operation)).is_formula:
            raise TypeError(f"the library runs formulas, so write ns.rowwise({problem.name})")
        own = list(parts.graphs_of(problem))
        if own[1] in names and own[0] not in names:  # so that what is timed is what was edited
            problem = problem.in_pass(backward=True)
    for edit, known in zip(edits, names, strict=True):
        if known not in own and known not in parts.library_parts():
            advice = f"This formula's are {' and '.join(own)}" if own else "Give operation=formula"
            advice = f". {advice}" * inspect.isclass(edit)
            raise ValueError(
                f"{edit!r} replaces nothing: an edit keeps the name of its original{advice}"
            )
    device = parts.device_of(edits[0]) if edits else None
    if any(parts.device_of(edit) != device for edit in edits):
        raise ValueError("some of these edits are for the CPU and some for the GPU: part them")
    if device == "cpu" and operation is None:
        operation = parts.function_running(parts.named_graphs().get(str(names[0]))) or "softmax"
    operation = problem.name if problem else operation and timed(operation)
    free = [field for field in plan.Overrides._fields if field != "edits" and device != "cpu"]
    label = (problem.name if problem else OURS) + " edited" * bool(edits)
    variant = Library(label, device, operation, dict.fromkeys(free), problem, edits=edits)
    variant = variant.tuned(**settings) if settings else variant
    return replace(variant, name=name or variant.name)


def is_refusal(error: Exception) -> bool:
    """Whether the planner turned down forced settings, which is no fault of the code's."""
    return any(words in str(error) for words in ("cannot hold", "cannot be launched"))


def timed(operation: str) -> str:
    return among(operation, parts.OPERATIONS)


@contextmanager
def unreached(variant: Library) -> Iterator[set[str]]:
    """The names of its edits, each of which leaves the set once the simulator has called it.

    A check needs this, since a kernel that never runs is never wrong.
    """
    waiting = {edit.__name__ for edit in variant.edits}
    if variant.device == "cpu":  # compiled code cannot be watched, but the name tells
        yield (
            set()
            if variant.problem
            else waiting - {parts.class_name(parts.GRAPHS[str(variant.operation)])}
        )
        return
    names = {_place(code): edit.__name__ for edit in variant.edits for code in _codes(edit)}
    before = sys.getprofile()

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            waiting.discard(names.get(_place(frame.f_code), ""))
            if not waiting:  # watching makes the simulator several times slower
                sys.setprofile(before)

    sys.setprofile(note)
    try:
        yield waiting
    finally:
        sys.setprofile(before)


def _codes(edit: Any) -> list[CodeType]:
    members = (
        [member for _, member in inspect.getmembers(edit)] if inspect.isclass(edit) else [edit]
    )
    functions = (getattr(member, "py_func", member) for member in members)
    return [function.__code__ for function in functions if inspect.isfunction(function)]


def _place(code: CodeType) -> tuple[str, int]:
    """What runs is a copy, with its settings bound."""
    return code.co_filename, code.co_firstlineno
