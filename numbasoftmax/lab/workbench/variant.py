"""What the workbench checks and times: a callable, or the library with changes.

`kernels.py` adds plain `numba.cuda` kernels.
"""

import inspect
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from types import FunctionType
from typing import Any, NamedTuple, Self

import numpy as np

from numbasoftmax import released
from numbasoftmax.gpu.compiling import compiler
from numbasoftmax.gpu.compiling.specialise import specialise
from numbasoftmax.gpu.planning import plan
from numbasoftmax.gpu.runtime import phantom
from numbasoftmax.lab.cases import Case, Inputs
from numbasoftmax.lab.contenders import FORWARD, LIBRARY, Contender, Skip
from numbasoftmax.lab.devices import Call, Cpu, open_device
from numbasoftmax.lab.results import OURS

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
    """One way to compute an operation. `device` and `operation` are None where any will do."""

    name: str
    device: str | None
    operation: str | None
    settings: Mapping[str, Any] = field(default_factory=dict)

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

    def __call__(self, *arguments: Any) -> Any:
        return self.body(*arguments, **self.settings)

    def bind(self, inputs: Inputs) -> Call:
        if len(_arrays_of(self.body)) == 1:
            return partial(self, inputs.x)

        def call() -> Any:
            self(inputs.x, inputs.out)
            return inputs.out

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

    def bind(self, inputs: Inputs) -> Call:
        if simulated := inputs.device.kind == "simulator":
            from numbasoftmax.gpu.runtime.simulator import SimulatedArray

            hosts = [(n, a) for n, a in vars(inputs).items() if isinstance(a, np.ndarray)]
            arrays: Any = {name: SimulatedArray(array) for name, array in hosts}
            inputs = replace(inputs, **arrays)
        plain, overrides = LIBRARY[0].prepare(inputs), self.overrides()
        if not self.device and not simulated:
            return plain

        def call() -> Any:
            try:
                with plan.forced(**overrides):
                    return plain().host if simulated else plain()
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

        def call(x: Any) -> None:
            labels = replace(x, shape=case.shape[:-1], dtype="int64", strides=None)
            extra = {
                "dy": x if case.backward else None,
                "labels": labels if case.operation.startswith("cross_entropy") else None,
                "offsets": replace(labels, shape=(2,)) if case.lengths else None,
            }
            LIBRARY[0].prepare(Inputs(case, Simulator(), x, **extra))()

        x = phantom.Phantom(case.shape, case.dtype)
        with plan.forced(**self.overrides()):
            programs = phantom.programs(call, x, card=card)
        launches = [launch for program in programs for launch in program.launches]
        return [Code(n.kernel.block_size, partial(link, n.kernel), n.shared) for n in launches]

    def contender(self, operation: str) -> Contender:
        return replace(super().contender(operation), strict=True)


def function(body: Any = None, /, *, device: str = "cpu", operation: str = "softmax") -> Any:
    """Make a variant of any callable `f(x) -> y` or `f(x, y)`; also as a decorator.

    Parameters with numbers as defaults are its settings. On the "cpu" it gets NumPy arrays. On the
    "gpu" it gets PyTorch tensors (without PyTorch, Numba's), and must not wait for the GPU.
    """
    if body is None:
        return partial(function, device=device, operation=operation)
    if device not in ("cpu", "gpu"):
        raise ValueError(f"device is {device!r}, but must be 'cpu' or 'gpu'")
    name = getattr(body, "__name__", "function").strip("<>")
    if len(_arrays_of(body)) not in (1, 2):
        raise TypeError(f"{name} must take x, or x and y; other parameters need defaults")
    return Function(name, device, forward(operation), settings_of(body), body=body)


def library(*edits: Any, name: str = "", operation: str | None = None, **settings: Any) -> Library:
    """The library's GPU code, with functions or operations replaced by `edits` of the same names.

    The settings override the planner: those of `plan.Overrides`, such as `threads` and `vectors`.
    """
    from numbasoftmax.lab.workbench.parts import library_parts, released_parts

    operation = operation and timed(operation)
    for edit in edits:
        if getattr(edit, "__name__", None) not in library_parts() | released_parts():
            raise ValueError(f"{edit!r} replaces nothing: an edit keeps the name of its original")
    free = dict.fromkeys(field for field in plan.Overrides._fields if field != "edits")
    label = f"{OURS} edited" if edits else OURS
    variant = Library(label, "gpu" if edits else None, operation, free, edits=edits)
    variant = variant.tuned(**settings) if settings else variant
    return replace(variant, name=name or variant.name)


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
    if operation not in LIBRARY[0].operations:
        raise ValueError(f"operation is {operation!r}, but must be one of {LIBRARY[0].operations}")
    return operation


def forward(operation: str) -> str:
    if operation not in FORWARD:
        raise ValueError(f"operation is {operation!r}, but must be one of {FORWARD}")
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


def _arrays_of(body: Any) -> list[inspect.Parameter]:
    return [p for p in _parameters(body) if p.default is p.empty and p.kind < p.VAR_POSITIONAL]


def _parameters(body: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(getattr(body, "py_func", body)).parameters.values())
    except ValueError:  # written in C, with no signature
        return [inspect.Parameter("x", inspect.Parameter.POSITIONAL_ONLY)]
