"""`numba.cuda`, imported in a way that works with every NumPy, and that explains a bad install."""

import importlib
import importlib.util

import numpy as np

from .compiling import toolkit

toolkit.checked_numba_cuda()

# numba-cuda 0.30 registers `np.row_stack`, which NumPy 2.5 removed. The alias lasts for the import.
_alias = not hasattr(np, "row_stack") and importlib.util.find_spec("numba_cuda")
if _alias:
    vars(np)["row_stack"] = np.vstack
try:
    from numba import cuda

    if _alias:
        importlib.import_module("numba.cuda.np.arrayobj")
except Exception as error:  # such as cuda-core's refusal of an older cuda-bindings
    raise ImportError(f"numba.cuda cannot be imported ({error}). {toolkit.advice()}") from error
finally:
    if _alias:
        del vars(np)["row_stack"]

__all__ = ["cuda"]
