"""A plain `numba.cuda` kernel as a variant: compile it, launch it, or simulate it."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from types import FunctionType
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from ... import cache as disk
from ...cache import function_key
from ...compile_thread import on_compile_thread
from ...gpu.compiling import compiler, toolkit
from ...gpu.compiling.specialise import specialise
from ...gpu.planning.plan import Card, ceil_div
from ...gpu.runtime.simulator import simulate
from ...job import ITEMSIZE
from ...tracebacks import with_short_tracebacks
from ..arrays import Call, Shape
from ..cases import Case, Inputs
from ..implementations import Code, Variant
from ..problems import FORWARD, problem_of
from .snapshots import helper_edits, state_of
from .variant import (
    Simulator,
    among,
    arrays_of,
    call,
    card,
    not_rows,
    settings_of,
    targets,
    type_names,
    wrong_count,
)

Layout = tuple[Shape, str]
Fit = Callable[[int, int], dict[str, Any]]  # from the columns and an element's bytes to settings


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Kernel(Variant):
    limit: Callable[..., int] | None = None
    then: "Kernel | None" = None
    fastmath: bool = False
    fit: Fit | None = None

    def __call__(self, *arrays: Any, **options: Any) -> Any:
        """Its results for these inputs. The options are settings, or the reference's row values."""
        return call(self, arrays, options)

    def __getitem__(self, _: Any) -> NoReturn:
        raise TypeError(f"the workbench launches it: call {self.name}(x), which returns the result")

    def __post_init__(self) -> None:
        if not isinstance(self.block_size, int) or not 1 <= self.block_size <= 1024:
            raise ValueError(f"threads x rows is {self.block_size}, but a block has 1 to 1024")

    def tuned(self, **settings: Any) -> Self:
        """A copy with other settings. If they include one that `fit` chooses, it chooses none."""
        fits = self.fit and settings.keys().isdisjoint(self.fit(1, 4))
        return replace(super().tuned(**settings), fit=self.fit if fits else None)

    def fitted(self, case: Case) -> "Kernel":
        """With the settings for this case."""
        if not self.fit or case.width > self.widest:
            return replace(self, fit=None)
        settings = {**self.settings, **self.fit(case.width, ITEMSIZE[case.dtype])}
        return replace(self, settings=settings, fit=None, limit=None)  # they suit this width

    @property
    def block_size(self) -> int:
        return self.settings["threads"] * self.settings.get("rows", 1)

    @property
    def widest(self) -> float:
        names = inspect.signature(self.limit).parameters if self.limit else ()
        own = self.limit(*(self.settings[name] for name in names)) if self.limit else math.inf
        return min(own, self.then.widest) if self.then else own

    @property
    def parts(self) -> tuple[Any, ...]:
        following = self.then.parts if self.then else ()
        return self.body, *helper_edits(self.body).values(), *following

    def refusal(self, case: Case) -> str:
        count = len(arrays_of(self.body))
        if count != len(_layouts(case)):
            return wrong_count(count, case)
        rate = case.problem.numbers.get("p") if case.problem.built_in else None
        if rate is not None and self.settings.get("p", rate) != rate:
            return f"dropout is timed at p={rate}"
        return not_rows(case) or super().refusal(case)

    def code(self, case: Case, card: Card) -> list[Code]:
        if self.fit:
            return self.fitted(case).code(case, card)
        if (count := len(arrays_of(self.body))) != len(_layouts(case)):
            raise ValueError(f"{self.name} cannot be compiled: {wrong_count(count, case)}")
        arrays = tuple((len(shape), dtype) for shape, dtype in _layouts(case))
        options = tuple(self.settings.values()), self.fastmath, self.block_size, card.capability
        functions = self.body, *helper_edits(self.body).values()
        source = _Source(functions, state_of(*functions), arrays, *options)
        own = Code(self.block_size, partial(_link, source))
        return [own, *(self.then.code(_following(case), card) if self.then else ())]

    def bind(self, inputs: Inputs) -> Call:
        if self.fit:
            return self.fitted(inputs.case).bind(inputs)
        self.admit(case := inputs.case)
        results = targets(inputs)
        arrays = (*inputs.arrays, *results)
        grid = ceil_div(case.shape[0], self.settings.get("rows", 1))
        if isinstance(inputs.device, Simulator):
            unwatched = inputs.arrays if inputs.device.watches_results else arrays
            body = specialise(self.body, helper_edits(self.body))
            launch = grid, self.block_size, (*arrays, *self.settings.values()), len(unwatched)
            steps: list[Call] = [partial(simulate, body, *launch)]
        else:
            steps = [_launch(self.code(case, card())[0], grid, inputs, arrays)]
        if self.then:
            in_place = Inputs(_following(case), inputs.device, results[:1], results[:1])
            steps.append(self.then.bind(in_place))

        def run() -> Any:
            for step in steps:
                step()
            return results

        return run


def kernel(
    body: Any = None,
    /,
    *,
    operation: str = "softmax",
    reference: Any = None,
    shared: str | Sequence[str] = (),
    dtype: Any = None,
    widest: Callable[..., int] | None = None,
    then: Kernel | None = None,
    fastmath: bool = False,
    fit: Fit | None = None,
) -> Any:
    """Make a variant of `def name(x, y, threads=256, ...)`: its inputs, its results, its settings.

    Settings are constants when it compiles. Each block takes `rows` rows (1 if there is no such
    setting), and has `threads` threads for each.

    `reference` is what it computes: a formula, a formula's `backward`, or a NumPy function of rows.
    The inputs are then its `dy`s, its rows, and the row values that have no default. A result that
    is one number a row has one dimension, and so has a row that `shared` names.

    `dtype` lists the types that it takes, if not all. `widest` maps settings to the most columns
    that it holds. `then` runs next, in place on the first result. `fit(columns, itemsize)` gives
    settings that follow the width, in place of their defaults.
    """
    if body is None:
        options = {name: value for name, value in locals().items() if name != "body"}
        return partial(with_short_tracebacks(kernel), **options)
    fastmath = fastmath or bool(getattr(body, "targetoptions", {}).get("fastmath"))
    body = getattr(body, "py_func", body)
    name, settings, count = body.__name__, settings_of(body), len(arrays_of(body))
    rest = list(inspect.signature(body).parameters)[count:]
    if count < 2 or rest != list(settings) or "threads" not in settings:
        raise TypeError(
            f"{name} must take its inputs, its results, and then settings that have numbers as "
            f"defaults, threads among them: def {name}(x, y, threads=256)"
        )
    if widest and (unknown := inspect.signature(widest).parameters.keys() - settings.keys()):
        raise TypeError(
            f"widest takes {', '.join(sorted(unknown))}, but the settings of {name} are "
            f"{', '.join(settings)}. Give them the same names in both"
        )
    if shared and reference is None:
        raise TypeError("shared names rows of the reference, but there is no reference")
    problem = None if reference is None else problem_of(reference, shared=shared)
    operation = problem.name if problem else among(operation, (*FORWARD, "dropout"))
    if problem and count != len(_layouts(case := Case(problem, (1, 1)))):
        raise TypeError(f"{name} does not fit its reference: {wrong_count(count, case)}")
    fields = name, "gpu", operation, settings, problem, type_names(dtype)
    return Kernel(*fields, body, limit=widest, then=then, fastmath=fastmath, fit=fit)


def _following(case: Case) -> Case:
    """The arrays of a `then` kernel: a row in, and a row out."""
    return Case.of("softmax", case.shape, case.dtype)


def _layouts(case: Case) -> list[Layout]:
    """Of a kernel's arrays, in their order."""
    return [case.layout(each) for each in (*case.problem.operands, *case.problem.results)]


class _Source(NamedTuple):
    """All that a kernel's machine code depends on."""

    functions: tuple[FunctionType, ...]  # the kernel, and then the edits of its helpers
    state: tuple[Any, ...]
    arrays: tuple[tuple[int, str], ...]  # the dimensions and the type of each
    settings: tuple[Any, ...]
    fastmath: bool
    block_size: int
    capability: tuple[int, int]


@lru_cache(maxsize=256)
def _link(source: _Source, output: str) -> bytes:
    def build() -> bytes:
        code = compiler.link(_lto(source), source.capability, output)
        return code.rstrip(b"\0") if output == "ptx" else code

    places = (function_key(each, "ladder") for each in source.functions)
    return disk.fetch("ladder", (toolkit.versions(), *places, repr(source[2:]), output), build)


@lru_cache(maxsize=16)
@on_compile_thread
def _lto(source: _Source) -> bytes:
    compiler.load_instructions()
    from ...gpu.compiling.extension import compile_lto, types
    from ...gpu.toolchain import cuda
    from .bfloat16 import BFLOAT16

    arrays = [
        types.Array(BFLOAT16 if dtype == "bfloat16" else getattr(types, dtype), dimensions, "C")
        for dimensions, dtype in source.arrays
    ]
    arguments = (*arrays, *map(types.Omitted, source.settings))
    inline = cuda.jit(device=True, forceinline=True, fastmath=source.fastmath)
    options = {"launch_bounds": source.block_size, "fastmath": source.fastmath}
    body, *edits = source.functions
    body = specialise(body, {edit.__name__: edit for edit in edits}, inline)
    return compile_lto(body, arguments, source.capability, **options)


def _launch(code: Code, grid: int, inputs: Inputs, arrays: Sequence[Any]) -> Call:
    """Through the driver, so that what runs is the very code that `inspect` shows."""
    from cuda.bindings import driver

    from ...gpu.runtime.contexts import check

    gpu: Any = inputs.device
    function, shape = _load(code.link("cubin")), (grid, 1, 1, code.block_size, 1, 1)
    pairs = zip(arrays, _layouts(inputs.case), strict=True)
    values = np.array([n for array, layout in pairs for n in _fields(array, *layout)], np.uint64)

    def launch(alive: Sequence[Any] = arrays) -> None:  # `values` has only their addresses
        pointers = values.ctypes.data + 8 * np.arange(values.size, dtype=np.uint64)
        check(driver.cuLaunchKernel(function, *shape, 0, gpu.stream, pointers.ctypes.data, 0))

    return launch


def _fields(array: Any, shape: Shape, dtype: str) -> tuple[int, ...]:
    """Numba's array: two owners, the size, the item size, the data, the shape and the strides."""
    is_tensor, size = hasattr(array, "data_ptr"), np.dtype(dtype).itemsize
    address = array.data_ptr() if is_tensor else array.device_ctypes_pointer.value
    strides = [size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return 0, 0, math.prod(shape), size, address, *shape, *strides


@cache
def _load(cubin: bytes) -> Any:
    from cuda.bindings import driver

    from ...gpu.runtime.contexts import check

    module = check(driver.cuModuleLoadData(cubin))
    return check(driver.cuModuleGetFunction(module, compiler.entry_point(cubin)))
