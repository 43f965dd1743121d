"""Which of NVIDIA's compilers are installed. Asking does not import numba-cuda, which is slow."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
from typing import Any

from ...shield import imported, shielded


@functools.cache
@shielded
def require_toolchain() -> str:
    """The version of numba-cuda."""
    try:
        return importlib.metadata.version("numba-cuda")
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(
            'GPU kernels need the "cu12" or the "cu13" extra of numbasoftmax, to match the driver'
        ) from None


@functools.cache
@shielded
def versions() -> str:
    """Of all that stands between Numba and a cubin, for the key of the cache."""
    version, finder = require_toolchain(), imported("cuda.pathfinder")
    files = [_library("nvvm"), _library("nvJitLink")]
    with contextlib.suppress(finder.BitcodeLibNotFoundError):  # then it is the one beside NVVM
        files.append(finder.find_bitcode_lib("device"))
    return " ".join([version, *map(_build_of, files)])


def _library(name: str) -> str:
    finder = imported("cuda.pathfinder")
    try:
        return finder.load_nvidia_dynamic_lib(name).abs_path
    except finder.DynamicLibNotFoundError as error:
        raise ImportError(
            f'GPU kernels need {name}, which the "cu12" or the "cu13" extra of numbasoftmax brings'
        ) from error


def _build_of(path: str) -> str:
    """NVVM reports 2.0 in every toolkit, so a file's size and its start stand for its version."""
    with open(path, "rb") as file:
        return f"{os.path.getsize(path)}:{hashlib.sha256(file.read(1 << 20)).hexdigest()}"


def old_linker(cause: Any) -> RuntimeError:
    """The error for an nvJitLink that cannot read what NVVM writes."""
    return RuntimeError(
        f"nvJitLink ({_library('nvJitLink')}) is too old: it must be 12.3 or later, and no older "
        f"than NVVM ({_library('nvvm')}). Upgrade nvidia-nvjitlink, or if PyTorch pins it, "
        f"install the cuda-toolkit of the same version. It reported: {cause}"
    )
