"""The library as a variant: as it is, with edits of its code, or with the planner overridden."""

import inspect
import pkgutil
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from types import CodeType, FrameType, ModuleType
from typing import Any, Self

from ...compile_thread import imported
from ...cpu.edits import edited
from ...formulas import dropout, logits, loss, sampling, softmax
from ...gpu import instructions, strategies
from ...gpu.compiling import compiler
from ...gpu.planning import plan
from ...gpu.planning.program import Program
from ...gpu.runtime import phantom
from ...gpu.runtime.simulator import SimulatedArray
from ...graph.nodes import Graph
from ...graph.rounds import schedule
from ...graph.source import class_names
from ...ops.formula import built_in
from ...ops.partial import total_graph
from ..arrays import Call, several
from ..cases import Case, Inputs, Skip
from ..implementations import Code, Ours
from ..problems import (
    BACKWARD,
    DROPPING,
    FORWARD,
    LOSS,
    SELECTING,
    SEQUENCES,
    Problem,
    problem_of,
)
from ..results import OURS
from .snapshots import snapshot, state_of
from .variant import Simulator, among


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
            own = graphs_of(*self.problem.passes) if self.problem else _run_by(self.operation)
            graphs = named_graphs() | own
            originals = [operation_class(graphs[e.__name__], "cpu") for e in self.edits]
            return partial(edited, *zip(originals, map(snapshot, self.edits), strict=True))
        edits = tuple((edit.__name__, edit) for edit in self.edits)
        if edits:  # compiled kernels are looked up by their edits, so this keeps them fresh
            edits += (("", state_of(*self.edits)),)
        return partial(plan.forced, **self.settings, edits=edits)

    @property
    def parts(self) -> tuple[Any, ...]:
        return self.edits

    def refusal(self, case: Case) -> str:
        runs_it = case.problem.is_formula and not self.operation
        if not (case.problem.built_in or self.problem or runs_it):
            return "it runs a formula or one of its own functions, and the reference is neither"
        return super().refusal(case)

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
            if output == "ptx":
                return compiler.to_ptx(kernel).encode()
            return compiler.to_cubin(kernel)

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
        own = list(graphs_of(*problem.passes))
        if own[1:] and own[1] in names and own[0] not in names:  # the edited pass is the one timed
            problem = problem.in_pass(backward=True)
    for edit, known in zip(edits, names, strict=True):
        if known not in own and known not in library_parts():
            advice = f"This formula's are {' and '.join(own)}" if own else "Give operation=formula"
            advice = "A formula with stages has none" if problem and not own else advice
            advice = f". {advice}" if inspect.isclass(edit) else ""
            raise ValueError(
                f"{edit!r} replaces nothing: an edit keeps the name of its original{advice}"
            )
    device = device_of(edits[0]) if edits else None
    if any(device_of(edit) != device for edit in edits):
        raise ValueError("some of these edits are for the CPU and some for the GPU: part them")
    if device == "cpu" and operation is None:
        operation = function_running(named_graphs().get(str(names[0]))) or "softmax"
    operation = problem.name if problem else operation and among(operation, CHECKED + SELECTING)
    free = [field for field in plan.Overrides._fields if field != "edits" and device != "cpu"]
    label = (problem.name if problem else OURS) + (" edited" if edits else "")
    variant = Library(label, device, operation, dict.fromkeys(free), problem, edits=edits)
    variant = variant.tuned(**settings) if settings else variant
    return replace(variant, name=name or variant.name)


def is_refusal(error: Exception) -> bool:
    """Whether the planner turned down forced settings, which is no fault of the code's."""
    return any(words in str(error) for words in ("cannot hold", "cannot be launched"))


def timed(operation: str) -> str:
    return among(operation, OPERATIONS + SELECTING)


@contextmanager
def unreached(variant: Library) -> Iterator[set[str]]:
    """The names of its edits, each of which leaves the set once the simulator has called it.

    A check needs this, since a kernel that never runs is never wrong.
    """
    waiting = {edit.__name__ for edit in variant.edits}
    if variant.device == "cpu":  # compiled code cannot be watched, but the name tells
        yield (set() if variant.problem else waiting - _run_by(variant.operation).keys())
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
    members = dict(inspect.getmembers(edit)).values() if inspect.isclass(edit) else [edit]
    functions = (getattr(member, "py_func", member) for member in members)
    return [function.__code__ for function in functions if inspect.isfunction(function)]


def _place(code: CodeType) -> tuple[str, int]:
    """What runs is a copy, with its settings bound."""
    return code.co_filename, code.co_firstlineno


# The parts that an edit may replace

USUAL_K = 8
_HELPERS = ("hooks", "philox", "reduce", "scan", "temperature", "tile")
_LABELS, _GRADIENT = ("labels", "ignored"), ("with_gradient", "weight")
# The functions that the workbench checks and times by name. The others are formulas.
OPERATIONS = (
    *FORWARD,
    *BACKWARD,
    *DROPPING,
    "softmax_dropout_backward",
    *SEQUENCES,
    LOSS,
    "logsumexp",
    "sample",
)
FORWARD_LOSS = "cross_entropy"  # which is checked, but timed only through autograd
CHECKED = (*OPERATIONS, FORWARD_LOSS)
# What each public function runs when it is given no options; the sampler, with its filters.
GRAPHS = {
    "softmax": built_in(softmax.softmax).graph(),
    "log_softmax": built_in(softmax.log_softmax).graph(),
    "logsumexp": built_in(softmax.logsumexp).graph(),
    "softmax_backward": built_in(softmax.softmax_backward).graph(),
    "log_softmax_backward": built_in(softmax.log_softmax_backward).graph(),
    "sequence_softmax": built_in(softmax.softmax).graph(),
    "sequence_softmax_backward": built_in(softmax.softmax_backward).graph(),
    "softmax_dropout": built_in(dropout.softmax_dropout).graph(),
    "softmax_dropout_backward": built_in(dropout.softmax_dropout_backward).graph(),
    "dropout": built_in(dropout.dropout).graph("draws"),
    "dropout_backward": built_in(dropout.dropout).graph("draws"),
    "cross_entropy_with_grad": built_in(loss.cross_entropy).graph(*_LABELS, *_GRADIENT),
    "cross_entropy": built_in(loss.cross_entropy).graph(*_LABELS),
    "sample": built_in(sampling.sample).graph("top_k", "top_p", "min_p"),
}
# These run in stages, which can be read but not edited.
STAGED = {
    "top_k": built_in(logits.top_k_of(USUAL_K)).graph(),
    "top_log_probs": built_in(logits.top_log_probs_of(USUAL_K)).graph(),
}
# The small kernels that turn the rows' losses into a mean, in `cross_entropy_with_grad`.
_PIECES = total_graph(weighted=True), built_in(loss.label_weight).graph()


def operation_class(graph: Graph, device: str = "gpu") -> Any:
    """What a graph compiles to, for rows with no mask."""
    generate = imported(f"numbasoftmax.{device}.compiling.generate")
    return generate.generated(schedule(graph, False, online=device == "gpu"))


def class_name(graph: Graph) -> str:
    return class_names(schedule(graph, False))[-1]


def graphs_of(*passes: Problem) -> dict[str, Graph]:
    """What an edit may replace in a formula's passes, by the names of their classes."""
    return {
        class_name(each.computed): each.computed for each in passes if not each.graph.has_short_rows
    }


def function_running(graph: Graph | None) -> str | None:
    """The function, among those that the lab checks, that runs this graph."""
    return next((name for name in CHECKED if graph in _run_by(name).values()), None)


@cache
def _run_by(function: str | None) -> dict[str, Graph]:
    """What an edit may replace in a public function, by the names of their classes."""
    if function not in GRAPHS:
        return {}
    graphs = (GRAPHS[function], *_PIECES) if function == LOSS else (GRAPHS[function],)
    return {class_name(graph): graph for graph in graphs}


def device_of(edit: Any) -> str:
    """A function is a GPU helper, and a GPU operation has one of these methods."""
    on_gpu = not inspect.isclass(edit) or hasattr(edit, "reduce") or hasattr(edit, "compute")
    return "gpu" if on_gpu else "cpu"


@cache
def named_graphs() -> dict[str, Graph]:
    """The built-in operations, by the names of their classes."""
    return dict(ChainMap(*map(_run_by, GRAPHS)))  # of two with one name, the first


@cache
def library_parts() -> dict[str, Any]:
    """By name."""
    modules = [f"strategies.{found.name}" for found in pkgutil.iter_modules(strategies.__path__)]
    parts: dict[str, Any] = {}
    for name in (*_HELPERS, *modules):
        parts |= defined_in(import_module(f"numbasoftmax.gpu.{name}"))
    parts |= {n: operation_class(g) for n, g in named_graphs().items()}
    # An edit replaces every use of its name, so one that an instruction shares is left out.
    return {name: part for name, part in parts.items() if not hasattr(instructions, name)}


def defined_in(module: ModuleType) -> dict[str, Any]:
    """Its functions and classes, but for named tuples, which have no code to edit."""
    members = inspect.getmembers(module, lambda m: inspect.isfunction(m) or inspect.isclass(m))
    own = (member for _, member in members if member.__module__ == module.__name__)
    return {member.__name__: member for member in own if not hasattr(member, "_fields")}
