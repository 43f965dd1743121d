"""The private names of Numba, llvmlite and NumPy that the CPU needs. No other module has one."""

from typing import Any

from llvmlite.binding import ffi
from llvmlite.binding.newpassmanagers import NewPassManager
from numba.core.codegen import CodeLibrary, get_host_cpu_features
from numba.core.compiler import Compiler, CompilerBase, DefaultPassBuilder, Flags, compile_extra
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_global
from numba.np.ufunc import parallel
from numpy._core._multiarray_umath import _ARRAY_API as numpy_api

from ...compile_thread import inner_locks

__all__ = [
    "AbstractTemplate",
    "AttributeTemplate",
    "CodeLibrary",
    "Compiler",
    "CompilerBase",
    "DefaultPassBuilder",
    "Flags",
    "compile_extra",
    "cpu_target",
    "free_pass_manager",
    "get_host_cpu_features",
    "global_compiler_lock",
    "infer_global",
    "numpy_api",
    "parallel",
]

# Any thread may be inside LLVM, freeing a kernel that nothing uses any more.
inner_locks.append(ffi.lib._lock)


def free_pass_manager(manager: Any) -> None:
    """llvmlite never does, since `ObjectRef._dispose` hides the one that frees its 150 KiB."""
    NewPassManager._dispose(manager)
    manager.detach()
