"""`inplace_backward=True`: the caller lets a backward pass write its gradient over an input.

The write bumps the input's version, so another layer that saved it raises instead of reading it.
"""

import torch
from torch import Tensor

from .. import torch_private
from ..layout import overlaps_itself
from ._operator import Context, is_direct

_ALLOWED = "numbasoftmax.inplace_backward"


def allow_overwriting(result: Tensor) -> None:
    """Mark the node that made `result`. A compiled graph has none, and plans its own memory."""
    if not torch.compiler.is_compiling() and result.grad_fn and not _hooks_are_saving():
        result.grad_fn.metadata[_ALLOWED] = True  # type: ignore[index]


def may_overwrite(ctx: Context, x: Tensor, dy: Tensor) -> bool:
    """Whether the caller allowed it, and the gradient can take the place of the saved `x`."""
    if torch.compiler.is_compiling() or _ALLOWED not in ctx.metadata:
        return False
    base = torch_private.view_base.__get__(x)
    return (
        is_direct((x, dy))
        and not (torch.is_grad_enabled() or torch_private.keeps_graph())  # `x` is read again
        and not (x if base is None else base).is_leaf  # its `grad` would share its memory
        and not overlaps_itself(x.shape, x.stride())
    )


def _hooks_are_saving() -> bool:
    """Autograd checks no version of what a saved-tensor hook or a checkpoint hands back."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True
