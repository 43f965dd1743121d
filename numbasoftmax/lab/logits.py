"""Reads a user's logits from NumPy, PyTorch and safetensors files. No pickled code is run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..job import FLOATS
from .arrays import as_numpy

Arrays = dict[str, Callable[[], Any]]  # a function that loads each array, by its name

FORMATS = {
    ".npy": ".npy file of numbers (.npz, .pt and .safetensors files need their suffix)",
    ".npz": ".npz file of numbers",
    ".safetensors": f".safetensors file of {', '.join(FLOATS)}",
    **dict.fromkeys(
        (".pt", ".pth"), "PyTorch file of plain tensors (other objects would run code)"
    ),
}


def read_logits(path: Path, key: str | None = None) -> NDArray[Any]:
    """The file's only array, or the one named `key`, as rows of its last axis."""
    try:
        path.open("rb").close()  # from here on, a failure is the content's
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    with _explained(path):
        arrays = _open(path)
    load = _choose(path, arrays, key)
    with _explained(path):
        values = as_numpy(load())
    if values.dtype == "V2":  # how NumPy saves bfloat16
        values = values.view(ml_dtypes.bfloat16)
    if values.dtype.name not in FLOATS or not values.size:
        found = f"{values.dtype} of shape {values.shape}"
        raise ValueError(f"{path} holds {found}, but must hold logits of {', '.join(FLOATS)}")
    return values.reshape(-1, values.shape[-1] if values.ndim else 1)


def _choose(path: Path, arrays: Arrays, key: str | None) -> Callable[[], Any]:
    if not arrays:
        raise ValueError(f"{path} holds no arrays")
    if key is None and len(arrays) == 1:
        (key,) = arrays
    if key is not None and key in arrays:
        return arrays[key]
    if list(arrays) == [""]:
        raise ValueError(f"{path} holds one array, which has no name: leave out --key")
    found = f"holds {len(arrays)} arrays" if key is None else f"has no array {key!r}"
    raise ValueError(f"{path} {found}. Pick one with --key: {', '.join(map(repr, arrays))}")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        library = str(error.name).partition(".")[0]
        raise ValueError(f"reading {path} needs {library}: pip install {library}") from None
    except MemoryError:
        raise ValueError(f"cannot read {path}: it does not fit in memory") from None
    except Exception:  # each library has errors of its own for a damaged file
        kind = FORMATS.get(path.suffix.lower(), FORMATS[".npy"])
        raise ValueError(f"cannot read {path}: it is not a whole {kind}") from None


def _open(path: Path) -> Arrays:
    match path.suffix.lower():
        case ".npz":
            archive = np.load(path, allow_pickle=False)
            return {name: partial(archive.get, name) for name in archive.files}
        case ".safetensors":
            from safetensors import safe_open

            file = safe_open(path, "numpy")
            return {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
        case ".pt" | ".pth":
            import torch

            return dict(_tensors(torch.load(path, map_location="cpu", weights_only=True)))
    return {"": partial(np.lib.format.open_memmap, path, mode="r")}


def _tensors(saved: Any, *place: Any) -> Iterator[tuple[str, Any]]:
    """Those in any nest of dictionaries and lists, with names such as "outputs.0"."""
    if isinstance(saved, Mapping | list | tuple):
        for name, part in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            yield from _tensors(part, *place, name)
    elif hasattr(saved, "to_dense"):
        yield ".".join(map(str, place)), saved.to_dense
