"""Import this only while compiling: its decorators load the compiler, which takes seconds."""

import sys
from typing import Any

import torch

from .. import torch_private
from . import _watched


@torch.compiler.assume_constant_result
def has_memory_budget() -> bool:
    """Whether the compiler is asked to save fewer activations, everywhere or in this region."""
    region = torch.fx.traceback.get_current_meta().get("custom", {})
    return torch_private.find("memory_budget") < 1 or any("memory_budget" in str(k) for k in region)


@torch.compiler.assume_constant_result
def watch(function: Any) -> None:
    _watched.watch(function)


@torch.compiler.assume_constant_result
def allow_in_graph(module: str, name: str) -> None:
    """By name, since Dynamo decides how to treat a function when it first meets it."""
    torch.compiler.allow_in_graph(getattr(sys.modules[module], name))
