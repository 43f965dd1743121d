"""From a kernel to PTX, and on to machine code that is cached on disk. Neither needs a GPU."""

import functools
import importlib
import importlib.metadata
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

from ... import cache
from ..instructions import wait_for_earlier_kernels
from ..planning.argument import filled
from ..planning.program import Kernel
from ..values import Work
from .specialise import specialise


@functools.cache
def require_toolchain() -> str:
    """The compiler's version."""
    try:
        return importlib.metadata.version("numba-cuda")
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(
            'GPU kernels need the "cu12" or the "cu13" extra of numbasoftmax, to match the driver'
        ) from None


def source(kernel: Kernel, wrap: Callable[[FunctionType], Any] = lambda f: f, **names: Any) -> Any:
    """The kernel as a Python function, with its settings and edits bound."""
    module, name = kernel.name.split(".")
    function = getattr(importlib.import_module(f"numbasoftmax.gpu.strategies.{module}"), name)
    settings, edits = dict(kernel.settings), dict(kernel.edits)
    return specialise(edits.get(name, function), edits | settings | names, wrap)


def load_instructions() -> None:
    """Teach Numba the functions in `instructions`, so that any `cuda.jit` kernel can call them."""
    require_toolchain()
    importlib.import_module(f"{__package__}.ptx_memory")


def to_lto(kernel: Kernel) -> bytes:
    load_instructions()
    from .extension import compile_lto, device_function, type_of

    arguments = (type_of(filled(kernel.argument, [0])),)
    function, bounds = source(kernel, device_function), [kernel.block_size]
    if kernel.starts_early:
        function = _waiting_first(device_function(function))
    if kernel.registers:  # as the number of blocks that must fit on a processor
        threads = min(65536 // kernel.registers, 2048, 32 * kernel.block_size)
        bounds.append(max(threads // kernel.block_size, 1))
    return compile_lto(function, arguments, kernel.capability, launch_bounds=tuple(bounds))


def _waiting_first(kernel: Any) -> Callable[[Work], None]:
    def entry(work: Work) -> None:
        wait_for_earlier_kernels()
        kernel(work)

    entry.__qualname__ = kernel.__name__  # for profilers
    return entry


def link(lto: bytes, capability: tuple[int, int], output: str) -> bytes:
    """The "ptx" or the "cubin".

    From PTX the linker would make relocatable code, which takes up to twice the registers, and the
    driver would refuse PTX from a compiler newer than itself. Hence link-time optimisation.
    """
    from cuda.core import Linker, LinkerOptions, ObjectCode

    arch = "sm_{}{}".format(*capability)
    options = LinkerOptions(arch=arch, link_time_optimization=True, ptx=output == "ptx" or None)
    return bytes(Linker(ObjectCode.from_ltoir(lto), options=options).link(output).code)


def to_ptx(kernel: Kernel) -> str:
    return link(to_lto(kernel), kernel.capability, "ptx").rstrip(b"\0").decode()


def to_cubin(kernel: Kernel) -> bytes:
    """The key covers only this package's source, so other people's code stays off the disk."""

    def build() -> bytes:
        return link(to_lto(kernel), kernel.capability, "cubin")

    key = f"{cache.fingerprint('gpu')} {require_toolchain()} {kernel}"
    ours = dict(kernel.settings)["OP"].__module__.startswith("numbasoftmax.gpu.")
    return cache.fetch(key, build) if ours and not kernel.edits else build()


def entry_point(cubin: bytes) -> bytes:
    """The kernel's mangled name, from the section that holds its parameters."""
    return re.findall(rb"\.nv\.constant0\.(\w+)", cubin)[0]
