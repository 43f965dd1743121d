"""Import this only while compiling: its decorators load the compiler, which takes seconds.

The compiler runs these functions once, as it traces, and puts nothing of them in its graph.
"""

from collections.abc import Callable
from typing import Any

import torch

from .. import torch_private


@torch.compiler.assume_constant_result
def has_memory_budget() -> bool:
    """Whether the compiler is asked to save fewer activations, everywhere or in this region."""
    region = torch.fx.traceback.get_current_meta().get("custom", {})
    return torch_private.find("memory_budget") < 1 or any("memory_budget" in str(k) for k in region)


@torch.compiler.assume_constant_result
def call_while_tracing(function: Callable[[Any], Any], argument: Any) -> Any:
    return function(argument)
