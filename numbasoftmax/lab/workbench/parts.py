"""The functions and operations of the library's GPU code, which an edit may replace."""

import inspect
import pkgutil
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from numbasoftmax import gpu
from numbasoftmax.gpu import instructions


@cache
def library_parts() -> dict[str, Any]:
    """By name. Device code is what imports the settings of a kernel."""
    parts: dict[str, Any] = {}
    for found in pkgutil.walk_packages(gpu.__path__, f"{gpu.__name__}."):
        spec = found.module_finder.find_spec(found.name, None)
        if spec and ".settings import" in spec.loader.get_source(found.name):  # type: ignore[union-attr]
            parts |= defined_in(import_module(found.name))
    # An edit replaces every use of its name, so one that an instruction shares is left out.
    return {name: part for name, part in parts.items() if name not in defined_in(instructions)}


def defined_in(module: ModuleType) -> dict[str, Any]:
    members = inspect.getmembers(module, lambda m: inspect.isfunction(m) or inspect.isclass(m))
    return {name: member for name, member in members if member.__module__ == module.__name__}
