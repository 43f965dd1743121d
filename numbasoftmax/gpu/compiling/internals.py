"""The private names of numba-cuda that the GPU kernels need. No other module imports one."""

from .. import toolchain  # noqa: F401  (must load before numba.cuda)

# isort: split
from numba.cuda import dispatcher
from numba.cuda.core.imputils import lower_constant
from numba.cuda.descriptor import cuda_target
from numba.cuda.simulator.kernelapi import Dim3, FakeCUDAAtomic, FakeCUDAModule
from numba.cuda.typeconv import Conversion
from numba.cuda.typing.templates import AbstractTemplate, infer_global

__all__ = [
    "AbstractTemplate",
    "Conversion",
    "Dim3",
    "FakeCUDAAtomic",
    "FakeCUDAModule",
    "cuda_target",
    "dispatcher",
    "infer_global",
    "lower_constant",
]
