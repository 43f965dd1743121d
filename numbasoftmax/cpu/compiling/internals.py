"""The private names of Numba and NumPy that the CPU kernels need. No other module imports one."""

from numba.core.codegen import CodeLibrary, get_host_cpu_features
from numba.core.compiler import Compiler, CompilerBase, DefaultPassBuilder, Flags, compile_extra
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_global
from numba.np.ufunc import parallel
from numpy._core._multiarray_umath import _ARRAY_API as numpy_api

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
    "get_host_cpu_features",
    "global_compiler_lock",
    "infer_global",
    "numpy_api",
    "parallel",
]
