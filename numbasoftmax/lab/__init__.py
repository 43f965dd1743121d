"""The workbench: change a kernel, and see whether it is right, whether it is faster, and why.

Names load on first use, so that the benchmark runs without pandas or matplotlib.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .workbench.checking import check as check
    from .workbench.comparing import compare as compare
    from .workbench.display import figure as figure
    from .workbench.explaining import explain as explain
    from .workbench.forking import fork as fork
    from .workbench.forking import source as source
    from .workbench.inspecting import diff as diff
    from .workbench.inspecting import inspect as inspect
    from .workbench.kernels import kernel as kernel
    from .workbench.library import library as library
    from .workbench.lookup import variants as variants
    from .workbench.nsight import traffic as traffic
    from .workbench.running import run as run
    from .workbench.sweeping import sweep as sweep
    from .workbench.training import train as train
    from .workbench.tuning import forget_tunings as forget_tunings
    from .workbench.tuning import list_tunings as list_tunings
    from .workbench.tuning import tune as tune
    from .workbench.variant import function as function
    from .workbench.variant import has_gpu as has_gpu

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
    "library": "library",
    "list_tunings": "tuning",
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
    if name == "train" and not find_spec("torch"):
        raise ImportError("lab.train needs the torch extra: pip install 'numbasoftmax[torch]'")
    return getattr(import_module(f"{__name__}.workbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
