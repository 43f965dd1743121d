"""What earlier releases offered, and where it is now, so that saved notebooks keep working."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ..job import Job, Scalars

_FOLDERS = {
    "gpu.strategies": "parked pointwise rows segments split staged",
    "gpu.planning": "plan planner",
    "gpu.runtime": "phantom simulator",
}
MOVED = {f"gpu.{name}": f"{new}.{name}" for new in _FOLDERS for name in _FOLDERS[new].split()}
MOVED |= {
    f"gpu.operations.{name}": "released.operations" for name in ("forward", "loss", "pointwise")
}
RENAMED = {
    "gpu.planning.plan": {"Wish": "Overrides"},
    "gpu.temperature": {"heat_of": "temperature_of"},
    "gpu.values": {"Heat": "Temperature"},
}
FIELDS = {"heat": "temperature"}  # of a row, and of a kernel's argument
# The class that an edit of 0.1.0 names, where a generated one has another name.
CLASSES = {
    "SoftmaxDropout": "Softmax",
    "LogsumexpBackward": "Softmax",
    "Logsumexp": "LogSumExp",
    "Summary": "CrossEntropy",
}
LOSS_PARTS = ("summarise_logits", "less_target")  # which only its `CrossEntropy` calls

_PACKAGE = __name__.rpartition(".")[0]


class _Aliases(MetaPathFinder, Loader):
    """Imports an old path as the very module that now stands for it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self) if package == _PACKAGE and old in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = _module(MOVED[module.__name__.partition(".")[2]])


def _module(name: str) -> ModuleType:
    return import_module(f"{_PACKAGE}.{name}")


def install() -> None:
    sys.meta_path.append(_Aliases())
    _module("gpu.operations").__path__ = []  # it was a package
    _module("gpu.plan")  # `numbasoftmax.gpu.plan.forced` needs no import
    for home, names in RENAMED.items():
        vars(_module(home)).update({old: getattr(_module(home), new) for old, new in names.items()})


def present_name(old: str) -> str:
    return next((names[old] for names in RENAMED.values() if old in names), old)


def with_present_names(function: FunctionType) -> CodeType:
    """The code of a device function, reading the fields by the names that they have now."""
    code, taken = function.__code__, function.__globals__
    names = (name if name in taken else FIELDS.get(name, name) for name in code.co_names)
    return code.replace(co_names=tuple(names))


def edited(job: Job, original: Any, edits: dict[str, Any]) -> Any:
    """The operation that stands in for `original`, among edits that 0.1.0 may have forked."""
    name = CLASSES.get(original.__name__, original.__name__)
    if name == "CrossEntropy" and (job.smoothed or job.get("gap")):
        name = "SmoothedCrossEntropy"
    if name == "CrossEntropy" and edits.keys() & LOSS_PARTS:
        original = _module("released.operations").CrossEntropy
    edit = edits.get(name, original)
    return original if hasattr(edit, "operands") else edit


def operand_aliases(job: Job, operands: dict[str, Any]) -> dict[str, Any]:
    """The first input was always `x`."""
    return {} if "x" in operands else {"x": operands[job.sources[0].name]}


def numbers(job: Job) -> dict[str, tuple[str, Callable[[Scalars], tuple[Any]]]]:
    """The fields of a kernel's argument that hand-written code may read, with their types."""
    floats: dict[str, Callable[[Scalars], tuple[Any]]] = {
        "scale": lambda s: (s.scale,),
        "confidence": lambda s: (1 - s.smoothing,),
        "smoothing": lambda s: (s.smoothing,),
        "floor": lambda s: (s.smoothing / s.classes,),
        "per_column": lambda s: (1 / job.columns,),
    }
    fields = {name: (job.compute, source) for name, source in floats.items() if not job.get(name)}
    return fields | {"ignore_index": ("int64", lambda s: (s.ignore_index,))}
