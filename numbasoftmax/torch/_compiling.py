"""Import this only while compiling: its decorators load the compiler, which takes seconds.

The compiler runs these functions once, as it traces, and puts nothing of them in its graph.
"""

from collections.abc import Callable
from typing import Any

import torch

from .. import torch_private
from . import _rowwise


@torch.compiler.assume_constant_result
def has_memory_budget() -> bool:
    """Whether the compiler is asked to save fewer activations, everywhere or in this region."""
    region = torch.fx.traceback.get_current_meta().get("custom", {})
    return torch_private.find("memory_budget") < 1 or any("memory_budget" in str(k) for k in region)


@torch.compiler.assume_constant_result
def register(function: Callable[..., Any]) -> None:
    _rowwise.register(function)
