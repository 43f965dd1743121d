"""A plain `numba.cuda` kernel as a variant: compile it, launch it, or simulate it."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from importlib import import_module
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from numbasoftmax import cache as disk
from numbasoftmax import provenance
from numbasoftmax.gpu.compiling import compiler, toolkit
from numbasoftmax.gpu.compiling.specialise import specialise
from numbasoftmax.gpu.planning.plan import Card, ceil_div
from numbasoftmax.lab.cases import Case, Inputs
from numbasoftmax.lab.contenders import Skip
from numbasoftmax.lab.devices import Call
from numbasoftmax.lab.workbench.variant import Code, Variant, card, forward, settings_of, state_of
from numbasoftmax.shield import shielded

# As on a GPU, these keep float32 and overflow to inf, where Python's widen and raise.
_LIKE_NUMPY = {name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "log1p", "sqrt")}
_MATH = SimpleNamespace(**vars(math) | _LIKE_NUMPY)
# Outside compiled code, Numba's `libdevice` functions return None.
_LIBDEVICE = SimpleNamespace(
    **{f"{fast}{name}f": twin for name, twin in _LIKE_NUMPY.items() for fast in ("", "fast_")},
    fast_fdividef=np.divide,
    fmaxf=np.fmax,
    frcp_rn=np.reciprocal,
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Kernel(Variant):
    body: Any
    limit: Callable[..., int] | None = None
    then: "Kernel | None" = None
    fastmath: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.block_size, int) or not 1 <= self.block_size <= 1024:
            raise ValueError(f"threads x rows is {self.block_size}, but a block has 1 to 1024")

    @property
    def block_size(self) -> int:
        return self.settings["threads"] * self.settings.get("rows", 1)

    @property
    def widest(self) -> float:
        names = inspect.signature(self.limit).parameters if self.limit else ()
        own = self.limit(*(self.settings[name] for name in names)) if self.limit else math.inf
        return min(own, self.then.widest) if self.then else own

    def code(self, case: Case, card: Card) -> list[Code]:
        options = tuple(self.settings.values()), self.fastmath, self.block_size, card.capability
        source = _Source(self.body, state_of(self.body), *options)
        own = Code(self.block_size, partial(_link, source))
        return [own, *(self.then.code(case, card) if self.then else ())]

    def bind(self, inputs: Inputs) -> Call:
        case = inputs.case
        if case.dtype != "float32" or len(case.shape) != 2 or case.axis != -1 or case.causal:
            raise Skip("it takes rows of float32, with no mask")
        if case.width > self.widest:
            raise Skip(f"it holds at most {self.widest:,} columns")
        grid = ceil_div(case.shape[0], self.settings.get("rows", 1))
        if inputs.device.kind == "simulator":
            steps = [self._simulation(grid, inputs)]
        else:
            steps = [_launch(self.code(case, card())[0], grid, inputs)]
        if self.then:
            steps.append(self.then.bind(replace(inputs, x=inputs.out)))

        def call() -> Any:
            for step in steps:
                step()
            return inputs.out

        return call

    def _simulation(self, grid: int, inputs: Inputs) -> Call:
        from numbasoftmax.gpu.runtime.simulator import simulate

        body = specialise(self.body, {"math": _MATH, "libdevice": _LIBDEVICE})
        arguments = inputs.x, inputs.out, *self.settings.values()
        return partial(simulate, body, grid, self.block_size, arguments)


def kernel(
    body: Any = None,
    /,
    *,
    operation: str = "softmax",
    widest: Callable[..., int] | None = None,
    then: Kernel | None = None,
    fastmath: bool = False,
) -> Any:
    """Make a variant of `def name(x, y, threads=256, ...)`, which gets rows of float32.

    The parameters after `y` are its settings, and are constants when it compiles. Each block
    takes `rows` rows (1 if there is no such setting), and has `threads` threads for each.
    `widest` maps settings to the most columns that it holds. `then` runs next, in place on `y`.
    """
    if body is None:
        return partial(kernel, operation=operation, widest=widest, then=then, fastmath=fastmath)
    fastmath = fastmath or bool(getattr(body, "targetoptions", {}).get("fastmath"))
    body = getattr(body, "py_func", body)
    settings = settings_of(body)
    if list(inspect.signature(body).parameters)[2:] != list(settings) or "threads" not in settings:
        raise TypeError(
            f"{body.__name__} must take x, y, and then settings that have numbers as defaults, "
            f"threads among them: def {body.__name__}(x, y, threads=256)"
        )
    fields = body.__name__, "gpu", forward(operation), settings
    return Kernel(*fields, body=body, limit=widest, then=then, fastmath=fastmath)


class _Source(NamedTuple):
    """All that a kernel's machine code depends on."""

    body: FunctionType
    state: tuple[Any, ...]
    settings: tuple[Any, ...]
    fastmath: bool
    block_size: int
    capability: tuple[int, int]


@lru_cache(maxsize=256)
def _link(source: _Source, output: str) -> bytes:
    def build() -> bytes:
        code = compiler.link(_lto(source), source.capability, output)
        return code.rstrip(b"\0") if output == "ptx" else code

    body = provenance.of_function(source.body, "ladder")
    return disk.fetch("ladder", (toolkit.versions(), body, repr(source[2:]), output), build)


@lru_cache(maxsize=16)
@shielded
def _lto(source: _Source) -> bytes:
    compiler.load_instructions()
    import_module("numbasoftmax.lab.ladder.wide_ptx")
    from numbasoftmax.gpu.compiling.extension import compile_lto, types
    from numbasoftmax.gpu.toolchain import cuda

    matrix = types.Array(types.float32, 2, "C")
    arguments = (matrix, matrix, *map(types.Omitted, source.settings))
    inline = cuda.jit(device=True, forceinline=True, fastmath=source.fastmath)
    options = {"launch_bounds": source.block_size, "fastmath": source.fastmath}
    return compile_lto(specialise(source.body, {}, inline), arguments, source.capability, **options)


def _launch(code: Code, grid: int, inputs: Inputs) -> Call:
    """Through the driver, so that what runs is the very code that `inspect` shows."""
    from cuda.bindings import driver

    from numbasoftmax.lab.gpus import checked

    gpu: Any = inputs.device
    function, shape = _load(code.link("cubin")), (grid, 1, 1, code.block_size, 1, 1)
    values = np.array([*_fields(inputs.x), *_fields(inputs.out)], np.uint64)

    def call() -> None:
        pointers = values.ctypes.data + 8 * np.arange(values.size, dtype=np.uint64)
        checked(driver.cuLaunchKernel(function, *shape, 0, gpu.stream, pointers.ctypes.data, 0))

    return call


def _fields(array: Any) -> tuple[int, ...]:
    """Numba's array: two owners, the size, the item size, the data, the shape and the strides."""
    rows, columns = array.shape
    address = array.__cuda_array_interface__["data"][0]
    return 0, 0, rows * columns, 4, address, rows, columns, 4 * columns, 4


@cache
def _load(cubin: bytes) -> Any:
    from cuda.bindings import driver

    from numbasoftmax.lab.gpus import checked

    module = checked(driver.cuModuleLoadData(cubin))
    return checked(driver.cuModuleGetFunction(module, compiler.entry_point(cubin)))
