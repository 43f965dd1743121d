"""Import this only while compiling: its decorator loads the compiler, which takes seconds."""

import torch

from .. import torch_private


@torch.compiler.assume_constant_result
def has_memory_budget() -> bool:
    """Whether the compiler is asked to save fewer activations, everywhere or in this region."""
    region = torch.fx.traceback.get_current_meta().get("custom", {})
    return torch_private.find("memory_budget") < 1 or any("memory_budget" in str(k) for k in region)
