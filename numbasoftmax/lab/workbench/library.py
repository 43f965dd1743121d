"""The library as a variant: as it is, with edits of its code, or with the planner overridden."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from numbasoftmax.cpu.edits import edited
from numbasoftmax.gpu.compiling import compiler
from numbasoftmax.gpu.planning import plan
from numbasoftmax.gpu.runtime import phantom
from numbasoftmax.gpu.runtime.simulator import SimulatedArray
from numbasoftmax.lab.bench import sampling
from numbasoftmax.lab.cases import Case, Inputs
from numbasoftmax.lab.contenders import LIBRARY, Contender, Skip
from numbasoftmax.lab.devices import Call
from numbasoftmax.lab.problems import several
from numbasoftmax.lab.results import OURS
from numbasoftmax.lab.workbench import parts
from numbasoftmax.lab.workbench.snapshots import snapshot, state_of
from numbasoftmax.lab.workbench.variant import Code, Simulator, Variant, among, problem_of


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Library(Variant):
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
        if case.problem and not self.problem and (self.operation or not case.problem.is_formula):
            return "it runs a formula or one of its own functions, and the reference is neither"
        return ""

    def prepare(self, inputs: Inputs) -> Call:
        """A formula runs itself, whichever one the case is checked against."""
        if self.problem and (asked := inputs.case.problem):
            own = replace(self.problem, backward=asked.backward).given(dict(asked.values))
            inputs = replace(inputs, case=replace(inputs.case, problem=own))
        ours, *_ = sampling.CONTENDERS if inputs.case.operation == "sample" else LIBRARY
        return ours.prepare(inputs)

    def bind(self, inputs: Inputs) -> Call:
        self.admit(inputs.case)
        if simulated := inputs.device.kind == "simulator":
            hosts = [(n, a) for n, a in vars(inputs).items() if isinstance(a, np.ndarray)]
            arrays: Any = {name: SimulatedArray(array) for name, array in hosts}
            inputs = replace(inputs, **arrays, operands=tuple(map(SimulatedArray, inputs.operands)))
        plain, context = self.prepare(inputs), self.context()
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

        def call(x: Any, *others: Any) -> None:
            if case.problem:
                self.prepare(Inputs.of(case, Simulator(), (x, *others)))()
                return
            labels = replace(x, shape=case.shape[:-1], dtype="int64", strides=None)
            extra: dict[str, Any] = {
                "dy": x if case.backward else None,
                "labels": labels if case.operation.startswith("cross_entropy") else None,
                "offsets": replace(labels, shape=(2,)) if case.lengths else None,
            }
            self.prepare(Inputs(case, Simulator(), x, **extra))()

        if self.device == "cpu":
            return super().code(case, card)
        arrays = [phantom.Phantom(*case.layout(operand)) for operand in case.operands]
        with self.context()():
            programs = phantom.programs(call, *arrays, card=card)
        launches = [launch for program in programs for launch in program.launches]
        return [Code(n.kernel.block_size, partial(link, n.kernel), n.shared) for n in launches]

    def contender(self, operation: str) -> Contender:
        return replace(super().contender(operation), strict=True)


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
            problem = replace(problem, backward=True)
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
