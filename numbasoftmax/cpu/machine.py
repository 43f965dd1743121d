"""The processor that kernels are compiled for, and loading their code into this process."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
import numba

from .. import cache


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

    def target(self) -> Any:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple(self.triple)
        relocation = "static" if target.name.startswith("x86") else "default"
        return target.create_target_machine(self.name, self.features, 3, relocation, jit=True)


@functools.cache
def host() -> Machine:
    """This processor, or the one that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES describe."""
    name, features = numba.config.CPU_NAME, numba.config.CPU_FEATURES
    if features is None:
        features = "" if name else numba.core.codegen.get_host_cpu_features()
    return Machine(llvm.get_process_triple(), name or llvm.get_host_cpu_name(), features)


_engines = []  # each owns the memory of one function, which a thread may be running at any time


def load(name: str, build: Callable[[], Any]) -> int:
    """The address of the function `entry` in the module that `build` makes, cached by `name`."""
    versions = numba.__version__, llvmlite.__version__, cache.fingerprint("cpu")
    code = cache.fetch(repr((name, host(), versions)), lambda: host().target().emit_object(build()))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), host().target())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address("entry")
