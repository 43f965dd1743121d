"""The processor that kernels are compiled for, and loading their code into this process."""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numba

from ... import cache
from ...compile_thread import on_compile_thread
from .internals import get_host_cpu_features


class Machine(NamedTuple):
    triple: str
    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def vector_bytes(self) -> int:
        """Two registers make a vector where they hold 16 bytes, which hides their latency."""
        return 64 if self.has("avx512bw") else 32

    @property
    def converts_float16(self) -> bool:
        """Elsewhere LLVM would call a library function that the process may not have."""
        return self.has("f16c") or self.triple.startswith(("aarch64", "arm64"))

    def masks(self, bits: int) -> bool:
        """Whether one instruction moves some lanes of this size and leaves the others."""
        return self.has("avx512bw") or (self.has("avx") and bits >= 32)

    def target(self) -> Any:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple(self.triple)
        # With the JIT's own model, x86 loads the address of each constant again inside loops.
        model = ("pic", "small") if self.triple.startswith("x86_64") else ("default", "jitdefault")
        return target.create_target_machine(self.name, self.features, 3, *model, jit=True)


@functools.cache
@on_compile_thread
def host() -> Machine:
    """This processor, or the one that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES describe."""
    name, features = numba.config.CPU_NAME, numba.config.CPU_FEATURES
    if features is None:
        features = "" if name else get_host_cpu_features()
    triple = llvm.get_process_triple() + "-elf" * (os.name == "nt")  # the JIT loads no COFF
    return Machine(triple, name or llvm.get_host_cpu_name(), features)


class Code(NamedTuple):
    """A function in memory. It is unloaded with its engine, so whoever may call it holds this."""

    address: int
    engine: Any


@on_compile_thread
def load(name: str, machine: Machine, build: Callable[[], Any], operation: Any = None) -> Code:
    """The function `entry` in the module that `build` makes.

    It is cached by `name`, and by the code of the `operation` that it runs.
    """
    key = name, repr(machine), cache.operation_key(operation, "cpu") if operation else ""
    code = cache.fetch("cpu", key, lambda: machine.target().emit_object(build()))
    # llvmlite's memory manager keeps code and constants close, as the small model needs.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine.target(), use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return Code(engine.get_function_address("entry"), engine)


def pinned(code: Code) -> int:
    """The address of code that is never unloaded, because compiled code or NumPy holds it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(code.engine))
    return code.address
