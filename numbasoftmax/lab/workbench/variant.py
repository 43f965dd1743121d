"""Any callable of the user's as a variant, and what all of the workbench's variants share.

`kernels.py` adds plain `numba.cuda` kernels, and `library.py` the library with changes.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from ...gpu.planning import plan
from ...gpu.runtime import machine, memory
from ...job import FLOATS
from ..arrays import Array, Call, Device, Host, Shape, as_numpy, as_tensor, several
from ..cases import Case, Inputs, Skip
from ..devices import Cpu, open_device
from ..implementations import Variant
from ..problems import FORWARD, LIBRARY, Operand, problem_of
from .mistakes import explained
from .snapshots import recompile

Matrix = Any  # rows of logits or of results, in C order


class Simulator(Cpu):
    """A device with NumPy arrays, on which GPU variants run as Python."""

    kind = "simulator"

    def __init__(self, watches_results: bool = True) -> None:
        self.name = "the simulator"
        self.watches_results = watches_results  # for races, which takes up to half its time

    def put(self, values: Host) -> Host:
        array = machine.allocate(values.shape, values.dtype)
        array[...] = values
        return array


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Function(Variant):
    only_rows: bool = False

    def __call__(self, *arguments: Any) -> Any:
        recompile(self.body)
        return self.body(*arguments, **self.settings)

    def refusal(self, case: Case) -> str:
        count, reads = len(arrays_of(self.body)), len(case.problem.operands) - bool(case.lengths)
        if count not in (reads, reads + len(case.problem.results)):
            return wrong_count(count, case)
        return (self.only_rows and not_rows(case)) or super().refusal(case)

    def bind(self, inputs: Inputs) -> Call:
        self.admit(inputs.case)
        with explained(self.parts):
            recompile(self.body)
        arrays = inputs.arrays[:-1] if inputs.case.lengths else inputs.arrays  # not the offsets
        results = () if len(arrays_of(self.body)) == len(arrays) else targets(inputs)

        def call() -> Any:
            try:
                returned = self.body(*arrays, *results, **self.settings)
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
    return Function(*fields, body, only_rows=only_rows)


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
    names = ", ".join(each.name for each in (*case.problem.operands, *case.problem.results))
    advice = "; for other work, give reference=" if case.problem.built_in else ""
    return f"it takes {count} arrays, but {case.operation} has {names}{advice}"


def blank(result: Operand, case: Case) -> Host:
    """A result as it starts: a NaN with all bits set, which no arithmetic gives; 0 if rows add."""
    shape, dtype = case.layout(result)
    if result.kind == "shared" or not result.is_float:
        return np.full(shape, 0 if result.kind == "shared" else -2).astype(dtype)
    return machine.allocate(shape, dtype)


def targets(inputs: Inputs) -> tuple[Array, ...]:
    """The arrays to write into: those of the inputs, or else blank ones."""
    if inputs.out:
        return inputs.out
    case, small = inputs.case, replace(inputs.case, shape=(64, 64), axis=-1)
    return tuple(
        inputs.device.repeat(blank(r, small), case.layout(r)[0]) for r in case.problem.results
    )


def on_host(array: Array, device: Device) -> Host:
    array = getattr(array, "host", array)
    return device.gather(array, np.arange(prod(array.shape))[None]).reshape(array.shape)


def has_gpu() -> bool:
    """Whether GPU code runs here for real, and not on the simulator."""
    return open_device().kind == "gpu"


def device_for(variant: Variant, simulate: bool = False) -> Device:
    """GPU code runs on the simulator where there is no GPU, or when that is asked for."""
    if isinstance(variant, Function) or variant.device == "cpu":
        return open_device(variant.device or "cpu")
    return Simulator() if simulate or not has_gpu() else open_device()


def card(architecture: str | None = None) -> plan.Card:
    """The card to plan and compile for: one such as "sm_80", or this machine's, or an H100."""
    if architecture:
        digits = architecture.removeprefix("sm_")
        if not digits.isdecimal() or int(digits) < 75:
            raise ValueError(f"architecture is {architecture!r}, but must be 'sm_75' or later")
        capability = divmod(int(digits), 10)
        if has_gpu() and card().capability == capability:
            return card()
        return plan.Card(capability, plan.architecture_of(capability).sms)
    return memory.device("cuda:0").card if has_gpu() else plan.H100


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


def call(
    variant: Variant, arrays: Sequence[Any], options: Mapping[str, Any], simulate: bool = False
) -> Any:
    """Rows lie along the last axis. Tensors give tensors, and anything else NumPy arrays.

    The options are settings, or the arrays of a reference's row values.
    """
    problem, options = variant.problem or LIBRARY[variant.operation or "softmax"], dict(options)
    named = [each.name for each in problem.keywords]
    arrays = [*arrays, *(options.pop(name) for name in named if name in options)]
    if len(arrays) != len(problem.operands):
        names = ", ".join(each.name for each in problem.operands)
        raise TypeError(f"{variant.name} takes {names}, but was given {len(arrays)} array(s)")
    variant = variant.tuned(**options) if options else variant
    if problem.built_in:
        problem = problem.given(variant.settings)
    arrays = [each if _is_tensor(each) else np.asarray(each) for each in arrays]
    rows = [a for a, each in zip(arrays, problem.operands, strict=True) if each.kind == "row"]
    shape = np.broadcast_shapes(*(tuple(row.shape) for row in rows))
    if not shape or not prod(shape):
        raise ValueError(f"{variant.name} takes rows with an element, not the shape {shape}")
    dtype, taken = str(rows[0].dtype).removeprefix("torch."), variant.dtypes or FLOATS
    dtype = dtype if dtype in taken else "float32" if "float32" in taken else taken[0]
    whole = Case(problem, shape, dtype)
    case = replace(whole, shape=(prod(shape[:-1]), shape[-1]))
    device = device_for(variant, simulate)
    stays = device.torch and getattr(rows[0], "is_cuda", False)
    with device.active(), explained(variant.parts):
        operands = [
            _placed(array, device, *whole.layout(each), case.layout(each)[0])
            for array, each in zip(arrays, problem.operands, strict=True)
        ]
        try:
            made = several(variant.bind(Inputs(case, device, tuple(operands)))())
        except Skip as reason:
            raise ValueError(f"{variant.name} cannot run on {shape}: {reason}") from None
        results = [
            (array if stays else on_host(array, device)).reshape(whole.layout(each)[0])
            for array, each in zip(made, problem.results, strict=True)
        ]
    if _is_tensor(rows[0]):
        results = [as_tensor(result).to(rows[0].device) for result in results]
    return tuple(results) if len(results) > 1 else results[0]


def _is_tensor(array: Any) -> bool:
    return hasattr(array, "is_cuda")


def _placed(array: Array, device: Device, shape: Shape, dtype: str, flat: Shape) -> Array:
    """Contiguous, and aligned as a fresh array is."""
    if device.torch and getattr(array, "is_cuda", False):
        array = array.detach().to(getattr(device.torch, dtype)).expand(shape).reshape(flat)
        return array.clone().contiguous() if array.data_ptr() % 16 else array.contiguous()
    values = np.broadcast_to(as_numpy(array), shape).reshape(flat)
    return device.put(np.array(values, dtype, order="C"))
