"""What the workbench checks and times: a variant, the simplest of which is any callable.

`kernels.py` adds plain `numba.cuda` kernels, and `library.py` the library with changes.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf, prod
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from numbasoftmax.gpu.planning import plan
from numbasoftmax.job import FLOATS
from numbasoftmax.lab.cases import Case, Inputs
from numbasoftmax.lab.contenders import FORWARD, Contender, Skip
from numbasoftmax.lab.devices import Call, Cpu, Device, open_device
from numbasoftmax.lab.problems import Array, Operand, Problem, formula_of, several
from numbasoftmax.lab.workbench.mistakes import explained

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


def problem_of(reference: Any, shared: Any = ()) -> Problem:
    if not callable(reference):
        raise TypeError(f"reference is {reference!r}, but must be a formula or a NumPy function")
    formula, backward = formula_of(reference)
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
    return np.full(shape, {"shared": 0, "index": -2}.get(result.kind, np.nan), dtype)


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


def among(operation: str, known: tuple[str, ...]) -> str:
    if operation not in known:
        raise ValueError(f"operation is {operation!r}, but must be one of {known}")
    return operation


def settings_of(body: Any) -> dict[str, Any]:
    return {p.name: p.default for p in _parameters(body) if isinstance(p.default, int | float)}


def arrays_of(body: Any) -> list[inspect.Parameter]:
    return [p for p in _parameters(body) if p.default is p.empty and p.kind < p.VAR_POSITIONAL]


def _parameters(body: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(getattr(body, "py_func", body)).parameters.values())
    except ValueError:  # written in C, with no signature
        return [inspect.Parameter("x", inspect.Parameter.POSITIONAL_ONLY)]
