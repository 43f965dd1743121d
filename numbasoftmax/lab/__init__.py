"""The workbench: change a kernel, and see whether it is right, whether it is faster, and why.

Names load on first use, so that the benchmark runs without pandas or matplotlib. Editors and
type checkers find them in `__init__.pyi`.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

_HOMES = {
    "check": "checking",
    "compare": "comparing",
    "diff": "inspecting",
    "explain": "explaining",
    "figure": "display",
    "forget_tunings": "tuning",
    "fork": "forking",
    "function": "variant",
    "has_gpu": "variant",
    "inspect": "inspecting",
    "kernel": "kernels",
    "language_model": "language",
    "library": "library",
    "list_tunings": "tuning",
    "race": "racing",
    "run": "running",
    "source": "forking",
    "sweep": "sweeping",
    "traffic": "nsight",
    "train": "training",
    "tune": "tuning",
    "variants": "lookup",
}
_EXTRA = ("IPython", "greenlet", "matplotlib", "pandas")
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name] not in ("variant", "kernels", "library") and not all(map(find_spec, _EXTRA)):
        raise ImportError(f"lab.{name} needs the lab extra: pip install 'numbasoftmax[lab]'")
    if name in ("train", "language_model") and not find_spec("torch"):
        raise ImportError(f"lab.{name} needs the torch extra: pip install 'numbasoftmax[torch]'")
    return getattr(import_module(f"{__name__}.workbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
