"""From a kernel to PTX, and on to machine code that is cached on disk. Neither needs a GPU."""

import contextlib
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

from ... import cache
from ...compile_thread import imported, on_compile_thread
from ..instructions import wait_for_earlier_kernels
from ..planning.argument import filled
from ..planning.plan import SM_REGISTERS, architecture_of
from ..planning.program import Kernel
from ..values import Params
from . import toolkit
from .specialise import specialise


def source(kernel: Kernel, wrap: Callable[[FunctionType], Any] = lambda f: f, **names: Any) -> Any:
    """The kernel as a Python function, with its settings and edits bound."""
    module, name = kernel.name.split(".")
    function = getattr(imported(f"numbasoftmax.gpu.strategies.{module}"), name)
    settings, edits = dict(kernel.settings), dict(kernel.edits)
    function = edits.get(name, function)
    if kernel.cooperative:
        function = imported("numbasoftmax.gpu.cooperative").cooperating(function)
    return specialise(function, edits | settings | names, wrap)


def load_instructions() -> None:
    """Teach Numba the functions in `instructions`, so that any `cuda.jit` kernel can call them."""
    toolkit.require_toolchain()
    if imported("numba").config.ENABLE_CUDASIM:
        raise RuntimeError("NUMBA_ENABLE_CUDASIM is set, but must not be to compile a GPU kernel")
    for twins in ("ptx_memory", "ptx_select", "ptx_threads"):
        imported(f"{__package__}.{twins}")


@on_compile_thread
def to_lto(kernel: Kernel) -> bytes:
    load_instructions()
    from .extension import compile_lto, device_function, forget, type_of

    made: list[Any] = []

    def compiled(function: Any) -> Any:
        made.append(device_function(function))
        return made[-1]

    arguments = (type_of(filled(kernel.argument, [0])),)
    function, bounds = source(kernel, compiled), [kernel.block_size]
    if kernel.starts_early:
        function = _waiting_first(compiled(function))
    if kernel.registers:  # as the number of blocks that must fit on an SM
        most = architecture_of(kernel.capability)
        threads = min(
            SM_REGISTERS // kernel.registers, most.threads, most.blocks * kernel.block_size
        )
        bounds.append(max(threads // kernel.block_size, 1))
    # A profiler shows this name. An older numba-cuda takes no `abi_name`, and mangles the other.
    operation = re.sub(r"\W", "_", dict(kernel.settings)["OP"].__name__, flags=re.ASCII)
    function.__qualname__ = name = f"{operation}_{kernel.name.partition('.')[2]}"
    options = {"launch_bounds": tuple(bounds), "abi_info": {"abi_name": name}}
    try:
        return compile_lto(function, arguments, kernel.capability, **options)
    finally:
        forget(made)


def _waiting_first(kernel: Any) -> Callable[[Params], None]:
    def entry(params: Params) -> None:
        wait_for_earlier_kernels()
        kernel(params)

    return entry


@on_compile_thread
def link(lto: bytes, capability: tuple[int, int], output: str, fuses: bool = True) -> bytes:
    """The "ptx" or the "cubin".

    From PTX the linker would make relocatable code, which takes up to twice the registers, and the
    driver would refuse PTX from a compiler newer than itself. Hence link-time optimisation.
    """
    from cuda.bindings import nvjitlink

    try:
        nvjitlink.version()
    except Exception as error:  # it has no such function before 12.3
        raise toolkit.old_linker(error) from None
    # `cuda.core` would write "-fma=false", which nvJitLink 13.0 refuses.
    options = ["-arch=sm_{}{}".format(*capability), "-lto", *["-fma=0"] * (not fuses)]
    options += ["-ptx"] * (output == "ptx")
    with toolkit.compiling_for(capability), contextlib.ExitStack() as stack:
        try:
            linker = nvjitlink.create(len(options), options)
            stack.callback(nvjitlink.destroy, linker)
            nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, lto, len(lto), "kernel")
        except Exception as error:  # so far it has only read the options and the code's header
            raise toolkit.old_linker(error) from None
        try:
            nvjitlink.complete(linker)
        except nvjitlink.nvJitLinkError as error:
            error.add_note(_read(nvjitlink, linker, "error_log").decode(errors="replace"))
            raise
        return _read(nvjitlink, linker, f"linked_{output}")


def _read(nvjitlink: Any, linker: int, name: str) -> bytes:
    text = bytearray(getattr(nvjitlink, f"get_{name}_size")(linker))
    getattr(nvjitlink, f"get_{name}")(linker, text)
    return bytes(text)


def _built(kernel: Kernel, output: str, runs_on: tuple[int, int]) -> bytes:
    fuses = getattr(dict(kernel.settings)["OP"], "allows_fma", True)
    return link(to_lto(kernel), runs_on, output, fuses)


def to_ptx(kernel: Kernel) -> str:
    return _built(kernel, "ptx", kernel.capability).rstrip(b"\0").decode()


def to_cubin(kernel: Kernel, runs_on: tuple[int, int] | None = None) -> bytes:
    """Machine code for the kernel's own compute capability, or for a later one that it runs on."""
    target = runs_on or kernel.capability
    code = None if kernel.edits else cache.operation_key(dict(kernel.settings)["OP"], "gpu")
    key = toolkit.versions(), str(kernel), str(target), code
    return cache.fetch("gpu", key, lambda: _built(kernel, "cubin", target))


def entry_point(cubin: bytes) -> bytes:
    """The kernel's name, from the section that holds its parameters."""
    return re.findall(rb"\.nv\.constant0\.(\w+)", cubin)[0]
