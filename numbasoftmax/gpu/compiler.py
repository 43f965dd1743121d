"""From a kernel to PTX, and on to machine code that is cached on disk. Neither needs a GPU."""

import functools
import importlib
import importlib.metadata
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

from .. import cache
from .program import Kernel, filled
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
    function = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    settings, edits = dict(kernel.settings), dict(kernel.edits)
    settings["OP"] = edits.get(settings["OP"].__name__, settings["OP"])
    return specialise(edits.get(name, function), edits | settings | names, wrap)


def load_instructions() -> None:
    """Teach Numba the functions in `instructions`, so that any `cuda.jit` kernel can call them."""
    require_toolchain()
    importlib.import_module(f"{__package__}.ptx_memory")


def to_ptx(kernel: Kernel) -> str:
    load_instructions()
    from .extension import device_function, type_of
    from .toolchain import cuda

    argument = type_of(filled(kernel.argument, [0]))
    function = source(kernel, device_function)
    options = {"cc": kernel.capability, "launch_bounds": kernel.block_size}
    return cuda.compile_ptx(function, (argument,), **options)[0]


def assemble(ptx: str, capability: tuple[int, int]) -> bytes:
    """A cubin. The driver would refuse PTX from a compiler newer than itself."""
    from cuda.core import Linker, LinkerOptions, ObjectCode

    options = LinkerOptions(arch="sm_{}{}".format(*capability))
    return bytes(Linker(ObjectCode.from_ptx(ptx.encode()), options=options).link("cubin").code)


def to_cubin(kernel: Kernel) -> tuple[bytes, bytes]:
    """The name of the entry point, and the machine code. Edited kernels stay off the disk."""

    def build() -> bytes:
        ptx = to_ptx(kernel)
        entry = re.findall(r"\.entry (\w+)", ptx)[0]
        return entry.encode() + b"\0" + assemble(ptx, kernel.capability)

    key = f"{cache.fingerprint('gpu')} {require_toolchain()} {kernel}"
    entry, _, cubin = (build() if kernel.edits else cache.fetch(key, build)).partition(b"\0")
    return entry, cubin
