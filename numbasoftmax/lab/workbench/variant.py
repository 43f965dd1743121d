"""What the workbench checks and times: a callable, or the library with changes.

`kernels.py` adds plain `numba.cuda` kernels.
"""

import inspect
import pickle
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf, prod
from types import FunctionType
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from numbasoftmax import released
from numbasoftmax.gpu.compiling import compiler
from numbasoftmax.gpu.compiling.specialise import specialise
from numbasoftmax.gpu.planning import plan
from numbasoftmax.gpu.runtime import phantom
from numbasoftmax.gpu.runtime.simulator import SimulatedArray
from numbasoftmax.graph.gradients import gradient
from numbasoftmax.graph.rounds import schedule
from numbasoftmax.graph.source import class_names
from numbasoftmax.job import FLOATS
from numbasoftmax.lab.cases import Case, Inputs
from numbasoftmax.lab.contenders import FORWARD, LIBRARY, Contender, Skip
from numbasoftmax.lab.devices import Call, Cpu, Device, open_device
from numbasoftmax.lab.problems import Array, Operand, Problem, several
from numbasoftmax.lab.results import OURS
from numbasoftmax.lab.workbench.mistakes import explained
from numbasoftmax.ops.formula import Formula

Matrix = Any  # rows of logits or of results, in C order


class Code(NamedTuple):
    """One compiled launch."""

    block_size: int
    link: Callable[[str], bytes]  # gives the "ptx" or the "cubin"
    shared: int = 0  # bytes that the launch asks for, beyond the kernel's own arrays


class Simulator(Cpu):
    """A device with NumPy arrays, on which GPU variants run as Python."""

    kind = "simulator"

    def __init__(self) -> None:
        self.name = "the simulator"


@dataclass(frozen=True, eq=False, repr=False)
class Variant:
    """One way to compute an operation. `device` and `operation` are None where any will do.

    With a `problem`, the operation is its name.
    """

    name: str
    device: str | None
    operation: str | None
    settings: Mapping[str, Any] = field(default_factory=dict)
    problem: Problem | None = None
    dtypes: tuple[str, ...] = ()  # those that it takes, if not all
    is_plain_kernel: ClassVar[bool] = False

    def __repr__(self) -> str:
        return f"<variant {self.name}>"

    def tuned(self, **settings: Any) -> Self:
        """A copy with other settings."""
        for name in settings:
            if name not in self.settings:
                known = ", ".join(self.settings) or "none"
                raise ValueError(f"{self.name} has no setting {name!r}. Its settings: {known}")
        changes = ", ".join(f"{name}={value}" for name, value in settings.items())
        return replace(
            self, name=f"{self.name} ({changes})", settings={**self.settings, **settings}
        )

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
        return ()

    def refusal(self, case: Case) -> str:
        """What it takes, if this case is something else; or ""."""
        if self.dtypes and case.dtype not in self.dtypes:
            return f"it takes {' or '.join(self.dtypes)}, not {case.dtype}"
        return f"it holds at most {self.widest:,} columns" if case.width > self.widest else ""

    def admit(self, case: Case) -> None:
        if reason := self.refusal(case):
            raise Skip(reason)

    def bind(self, inputs: Inputs) -> Call:
        """A call that computes the case and returns its result."""
        raise NotImplementedError

    def code(self, case: Case, card: plan.Card) -> list[Code]:
        raise ValueError(f"{self.name} is not a Numba GPU kernel, so it has no PTX or SASS")

    def contender(self, operation: str) -> Contender:
        return Contender(self.name, self.bind, (operation,))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Function(Variant):
    body: Any
    only_rows: bool = False

    def __call__(self, *arguments: Any) -> Any:
        return self.body(*arguments, **self.settings)

    @property
    def parts(self) -> tuple[Any, ...]:
        return (self.body,)

    def refusal(self, case: Case) -> str:
        count, reads = len(arrays_of(self.body)), len(case.operands)
        if count not in (reads, reads + len(case.results)):
            return wrong_count(count, case)
        return (self.only_rows and not_rows(case)) or super().refusal(case)

    def bind(self, inputs: Inputs) -> Call:
        self.admit(inputs.case)
        arrays = inputs.operands or (inputs.x,)
        results = () if len(arrays_of(self.body)) == len(arrays) else targets(inputs)

        def call() -> Any:
            try:
                returned = self(*arrays, *results)
            except Exception:
                with explained(self.parts):  # entered only now, since the call is timed
                    raise
            return results or returned

        return call


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Library(Variant):
    edits: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        with plan.forced(**self.settings):  # refuses bad settings now
            pass

    def tuned(self, **settings: Any) -> Self:
        return replace(super().tuned(**settings), device="gpu")

    def overrides(self) -> dict[str, Any]:
        """What `plan.forced` needs, for the public functions to run this variant on a GPU."""
        edits = tuple((released.present_name(edit.__name__), edit) for edit in self.edits)
        if edits:  # compiled kernels are looked up by their edits, so this keeps them fresh
            edits += (("", state_of(*self.edits)),)
        return {**self.settings, "edits": edits}

    def applied(self) -> AbstractContextManager[None]:
        """A context in which the public functions and formulas run this variant."""
        return plan.forced(**self.overrides())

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
        return LIBRARY[0].prepare(inputs)

    def bind(self, inputs: Inputs) -> Call:
        self.admit(inputs.case)
        if simulated := inputs.device.kind == "simulator":
            hosts = [(n, a) for n, a in vars(inputs).items() if isinstance(a, np.ndarray)]
            arrays: Any = {name: SimulatedArray(array) for name, array in hosts}
            inputs = replace(inputs, **arrays, operands=tuple(map(SimulatedArray, inputs.operands)))
        plain, overrides = self.prepare(inputs), self.overrides()
        if not self.device and not simulated:
            return plain

        def call() -> Any:
            try:
                with plan.forced(**overrides):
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

        arrays = [phantom.Phantom(*case.layout(operand)) for operand in case.operands]
        with self.applied():
            programs = phantom.programs(call, *arrays, card=card)
        launches = [launch for program in programs for launch in program.launches]
        return [Code(n.kernel.block_size, partial(link, n.kernel), n.shared) for n in launches]

    def contender(self, operation: str) -> Contender:
        return replace(super().contender(operation), strict=True)


def function(
    body: Any = None,
    /,
    *,
    device: str = "cpu",
    operation: str = "softmax",
    reference: Any = None,
    dtype: Any = None,
    only_rows: bool = False,
) -> Any:
    """Make a variant of any callable `f(x) -> y` or `f(x, y)`; also as a decorator.

    Parameters with numbers as defaults are its settings. On the "cpu" it gets NumPy arrays. On the
    "gpu" it gets PyTorch tensors (without PyTorch, Numba's), and must not wait for the GPU.
    `reference` and `dtype` are as for `kernel`. With `only_rows`, it takes two-dimensional arrays
    along their last axis, and no mask.
    """
    if body is None:
        options = {"reference": reference, "dtype": dtype, "only_rows": only_rows}
        return partial(function, device=device, operation=operation, **options)
    if device not in ("cpu", "gpu"):
        raise ValueError(f"device is {device!r}, but must be 'cpu' or 'gpu'")
    name = getattr(body, "__name__", "function").strip("<>")
    if not arrays_of(body):
        raise TypeError(f"{name} must take x, or x and y; other parameters need defaults")
    problem = None if reference is None else problem_of(reference)
    operation = problem.name if problem else among(operation, FORWARD)
    fields = name, device, operation, settings_of(body), problem, type_names(dtype)
    return Function(*fields, body=body, only_rows=only_rows)


def library(
    *edits: Any, name: str = "", operation: Any = None, reference: Any = None, **settings: Any
) -> Library:
    """The library's GPU code, with functions or operations replaced by `edits` of the same names.

    `operation`, or `reference`, is a formula or the name of a public function. The settings
    override the planner: those of `plan.Overrides`, such as `threads` and `vectors`.
    """
    from numbasoftmax.lab.workbench.parts import library_parts, released_parts

    if reference is not None and operation is not None:
        raise TypeError("give operation or reference, not both: they mean the same")
    operation = reference if operation is None else operation
    names, problem, own = [getattr(edit, "__name__", None) for edit in edits], None, []
    if operation is not None and not isinstance(operation, str):
        if not (problem := problem_of(operation)).is_formula:
            raise TypeError(f"the library runs formulas, so write ns.rowwise({problem.name})")
        graphs = problem.graph, gradient(problem.graph, problem.graph.inputs)
        own = [class_names(schedule(graph, False))[-1] for graph in graphs]
        if own[1] in names and own[0] not in names:  # so that what is timed is what was edited
            problem = replace(problem, backward=True)
    for edit, known in zip(edits, names, strict=True):
        if known not in own and known not in library_parts() | released_parts():
            advice = f"This formula's are {' and '.join(own)}" if own else "Give operation=formula"
            advice = f". {advice}" * inspect.isclass(edit)
            raise ValueError(
                f"{edit!r} replaces nothing: an edit keeps the name of its original{advice}"
            )
    operation = problem.name if problem else operation and timed(operation)
    free = dict.fromkeys(field for field in plan.Overrides._fields if field != "edits")
    label = (problem.name if problem else OURS) + " edited" * bool(edits)
    variant = Library(label, "gpu" if edits else None, operation, free, problem, edits=edits)
    variant = variant.tuned(**settings) if settings else variant
    return replace(variant, name=name or variant.name)


def formula_in(given: Any) -> Formula | None:
    """The formula behind a formula, one of its methods, or a public function."""
    given = given.__self__ if inspect.ismethod(given) else given
    given = vars(given).get("formula") if inspect.isfunction(given) else given
    return given if isinstance(given, Formula) else None


def problem_of(reference: Any, shared: Any = ()) -> Problem:
    if not callable(reference):
        raise TypeError(f"reference is {reference!r}, but must be a formula or a NumPy function")
    formula = formula_in(reference)
    backward = bool(formula) and inspect.ismethod(reference) and reference.__name__ == "backward"
    return Problem(formula or reference, backward, names_in(shared))


def names_in(given: Any) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def type_names(dtype: Any) -> tuple[str, ...]:
    """Of one type or several, each a name, or NumPy's or PyTorch's."""
    given = () if dtype is None else dtype if isinstance(dtype, tuple | list) else (dtype,)
    names = tuple(getattr(t, "__name__", str(t)).removeprefix("torch.") for t in given)
    if not set(names) <= set(FLOATS):
        raise ValueError(f"dtype is {dtype!r}, but must be one of {FLOATS}")
    return names


def not_rows(case: Case) -> str:
    plain = len(case.shape) == 2 and case.axis in (-1, 1) and not (case.causal or case.lengths)
    return "" if plain else "it takes two-dimensional arrays along their last axis, with no mask"


def wrong_count(count: int, case: Case) -> str:
    names = ", ".join(each.name for each in (*case.operands, *case.results))
    advice = "" if case.problem else "; for other work, give reference="
    return f"it takes {count} arrays, but {case.operation} has {names}{advice}"


def blank(result: Operand, case: Case) -> Array:
    """A result as it starts: NaN, to expose what is never written; 0 if rows add to it."""
    shape, dtype = case.layout(result)
    return np.full(shape, 0 if result.kind == "shared" else np.nan, dtype)


def targets(inputs: Inputs) -> tuple[Any, ...]:
    """The arrays to write into: those of the inputs, or else blank ones."""
    if inputs.out is not None:
        return several(inputs.out)
    case, small = inputs.case, replace(inputs.case, shape=(64, 64), axis=-1)
    return tuple(inputs.device.repeat(blank(r, small), case.layout(r)[0]) for r in case.results)


def on_host(array: Any, device: Device) -> Array:
    array = getattr(array, "host", array)
    return device.gather(array, np.arange(prod(array.shape))[None]).reshape(array.shape)


def has_gpu() -> bool:
    """Whether GPU code runs here for real, and not on the simulator."""
    return open_device().kind == "gpu"


def card(architecture: str | None = None) -> plan.Card:
    """The card to plan and compile for: one such as "sm_80", or this machine's, or an H100."""
    if architecture:
        digits = architecture.removeprefix("sm_")
        if not digits.isdecimal() or int(digits) < 75:
            raise ValueError(f"architecture is {architecture!r}, but must be 'sm_75' or later")
        return plan.H100._replace(capability=divmod(int(digits), 10))
    if not has_gpu():
        return plan.H100
    from numbasoftmax.gpu.runtime.memory import device

    return device("cuda:0").card


def is_refusal(error: Exception) -> bool:
    """Whether the planner turned down forced settings, which is no fault of the code's."""
    return any(words in str(error) for words in ("cannot hold", "cannot be launched"))


def timed(operation: str) -> str:
    return among(operation, LIBRARY[0].operations)


def among(operation: str, known: tuple[str, ...]) -> str:
    if operation not in known:
        raise ValueError(f"operation is {operation!r}, but must be one of {known}")
    return operation


def settings_of(body: Any) -> dict[str, Any]:
    return {p.name: p.default for p in _parameters(body) if isinstance(p.default, int | float)}


def state_of(*parts: Any) -> tuple[Any, ...]:
    """The code and constants that device code reaches now. Any later cell may change them."""
    reached: list[FunctionType] = []

    def note(function: FunctionType) -> FunctionType:
        reached.append(function)
        return function

    for part in parts:
        specialise(_holding(part), {}, note)
    named = [f.__globals__.get(name) for f in reached for name in f.__code__.co_names]
    constants = [v for v in named if isinstance(v, int | float | tuple | np.generic | np.ndarray)]
    return pickle.dumps(constants), *((f.__code__, f.__defaults__) for f in reached)


def _holding(part: Any) -> Callable[[], Any]:
    """`specialise` starts from a function, and a part may be a class."""
    return lambda: part


def arrays_of(body: Any) -> list[inspect.Parameter]:
    return [p for p in _parameters(body) if p.default is p.empty and p.kind < p.VAR_POSITIONAL]


def _parameters(body: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(getattr(body, "py_func", body)).parameters.values())
    except ValueError:  # written in C, with no signature
        return [inspect.Parameter("x", inspect.Parameter.POSITIONAL_ONLY)]
