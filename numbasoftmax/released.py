"""Names that earlier releases offered, and where they are now.

Saved notebooks import them, so each keeps working. Nothing in the package uses them.
"""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_FOLDERS = {
    "gpu.strategies": "parked pointwise rows segments split staged",
    "gpu.planning": "plan planner",
    "gpu.runtime": "phantom simulator",
}
MOVED = {f"gpu.{name}": f"{new}.{name}" for new in _FOLDERS for name in _FOLDERS[new].split()}


class _Aliases(MetaPathFinder, Loader):
    """Imports an old path as the very module that now stands for it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self) if package == __package__ and old in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.partition(".")[2]
        sys.modules[module.__name__] = import_module(f"{__package__}.{MOVED[old]}")


sys.meta_path.append(_Aliases())
import_module(f"{__package__}.gpu.plan")  # `numbasoftmax.gpu.plan.forced` needs no import
