"""Which of NVIDIA's compilers are installed, and what to install when they do not fit.

Asking does not import numba-cuda, which is slow.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import json
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from ...compile_thread import imported, on_compile_thread

NUMBA_CUDA = "0.30"  # the one series that works, since `internals.py` uses its private names
FIRST_DRIVER = {12: 525, 13: 580}  # the oldest driver that runs each CUDA


def installed(package: str) -> str | None:
    """A package's version, if it is there."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def checked_numba_cuda() -> str | None:
    """The version of numba-cuda, if it is there. One that cannot work is an `ImportError`."""
    version = installed("numba-cuda")
    if version and not version.startswith(f"{NUMBA_CUDA}."):
        raise ImportError(
            f"GPU kernels need numba-cuda {NUMBA_CUDA}, but {version} is installed. {advice()}"
        )
    return version


@functools.cache
@on_compile_thread
def require_toolchain() -> str:
    """The version of numba-cuda, which must be there."""
    if not (version := checked_numba_cuda()):
        raise ImportError(f"GPU kernels need numba-cuda, which is not installed. {advice()}")
    return version


@functools.cache
@on_compile_thread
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
        raise ImportError(f"GPU kernels need {name}, which was not found. {advice()}") from error


def _build_of(path: str) -> str:
    """NVVM reports 2.0 in every toolkit, so a file's size and its start stand for its version."""
    with open(path, "rb") as file:
        return f"{os.path.getsize(path)}:{hashlib.sha256(file.read(1 << 20)).hexdigest()}"


def old_linker(cause: Exception) -> RuntimeError:
    """The error for an nvJitLink that cannot read what NVVM writes."""
    return RuntimeError(
        f"nvJitLink ({_library('nvJitLink')}) is too old: it must be 12.3 or later, and no older "
        f"than NVVM ({_library('nvvm')}). It reported: {cause}. {advice()}"
    )


@contextlib.contextmanager
def compiling_for(capability: tuple[int, int]) -> Iterator[None]:
    """If a compile fails for a card that the toolkit does not know, say so."""
    try:
        yield
    except Exception as error:
        nvrtc = imported("cuda.bindings.nvrtc")  # the only one of the compilers that lists them
        (_, known), (_, major, minor) = nvrtc.nvrtcGetSupportedArchs(), nvrtc.nvrtcVersion()
        wanted = 10 * capability[0] + capability[1]
        if wanted in known or wanted < min(known):
            raise
        parts = "nvcc,nvjitlink,nvrtc" if major == 12 else "nvjitlink,nvrtc,nvvm"
        message = (
            f"The GPU (sm_{wanted}) is newer than the installed CUDA toolkit ({major}.{minor}), "
            "which cannot compile for it. Upgrade the toolkit, and start Python again:\n    "
            + _pip("install", "--upgrade", f"cuda-toolkit[{parts}]=={major}.*")
        )
        if major == 12:
            message += (
                "\nA card that is newer than CUDA 12.9 needs CUDA 13, for PyTorch too:\n    "
                + install_command(13)
            )
        raise RuntimeError(message) from error


def old_driver(driver: int, cuda: int) -> str:
    """What to do about a driver that runs only an earlier CUDA. It gives 12.4 as 12040."""
    message = (
        f"The NVIDIA driver is too old: it runs CUDA {driver // 1000}.{driver % 1000 // 10}, but "
        f"the installed packages are for CUDA {cuda}. Install driver {FIRST_DRIVER[cuda]} or later"
    )
    if driver < 12000:
        return message
    return f"{message}, or change to CUDA 12, for PyTorch too:\n    {install_command(12)}"


def advice() -> str:
    """The sentences that end an error: which extra suits this machine, and how to install it."""
    limits = {"PyTorch is built for": _cuda_of_pytorch(), "the driver runs": _cuda_of_driver()}
    found = {name: major for name, major in limits.items() if major}
    cuda = 12 if min(found.values(), default=13) <= 12 else 13
    facts = " and ".join(f"{name} CUDA {major}" for name, major in found.items())
    return (
        'The extra, "cu12" or "cu13", must match both the driver and PyTorch\'s CUDA. '
        + (f"Here {facts}. " if facts else "")
        + f"Run this, and start Python again:\n    {install_command(cuda)}"
    )


def install_command(cuda: int) -> str:
    """The command that adds the extra for CUDA 12 or 13, from where numbasoftmax came."""
    command = _pip("install", *_requirement(f"cu{cuda}"))
    newer = [name for name in ("nvidia-nvjitlink", "nvidia-nvvm") if installed(name)]
    if cuda == 12 and newer:  # CUDA 13's compilers, which would be found first
        return f"{_pip('uninstall', '--yes', *newer)} && {command}"
    return command


def _pip(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", *arguments])


def _requirement(extra: str) -> list[str]:
    """pip's arguments for this package. It is not on PyPI, so they give its path or its URL."""
    root = Path(__file__).parents[3]
    if (root / "pyproject.toml").exists():
        return ["--editable", f"{root}[{extra}]"]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if text := importlib.metadata.distribution("numbasoftmax").read_text("direct_url.json"):
            origin = json.loads(text)
            url = origin["url"]
            if vcs := origin.get("vcs_info"):
                url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
            return [f"numbasoftmax[{extra}] @ {url}"]
    return [f"PATH_TO_A_CLONE[{extra}]"]


def _cuda_of_pytorch() -> int | None:
    try:
        return int(importlib.import_module("torch.version").cuda.split(".")[0])
    except Exception:  # there is none, it is built for the CPU, or it is broken too
        return None


def _cuda_of_driver() -> int | None:
    """Asked without cuda-bindings, which may be what is missing."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000
