"""Noticing that a layer's tensors have changed while its logits were still to be made."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import torch_private
from ._operators import PLAIN, is_distributed

_is_tracing = torch.compiler.is_dynamo_compiling
_version_of, _base_of = torch_private.version.__get__, torch_private.view_base.__get__


class Sources:
    """The user's tensors, with what tells whether they are still as they were."""

    def __init__(self, given: Sequence[Any]) -> None:
        self.tensors = [x for x in given if type(x) in PLAIN or is_distributed(x)]
        self.states, self.sample = self.states_now(), self.sample_now()
        self.is_stepped = False  # by an optimizer. Compiled code can read only this
        _all_sources().add(self)

    def states_now(self) -> list[tuple[Any, ...]]:
        """A sharded model frees a weight by emptying its storage."""
        return [
            (x.is_inference() or _version_of(x), x.untyped_storage().nbytes(), x.data_ptr())
            for x in self.tensors
        ]

    def sample_now(self) -> Tensor | None:
        """The bytes of each row's first element, since a write through `.data` has no version."""
        plain = [x.detach() for x in self.tensors if type(x) in PLAIN and not x.is_meta]
        firsts = [(x[..., :1] if x.ndim > 1 else x).reshape(-1) for x in plain]
        with torch.autocast("cuda" if plain and plain[0].is_cuda else "cpu", enabled=False):
            return torch.cat(firsts).view(torch.uint8) if firsts else None


@functools.cache
def _all_sources() -> weakref.WeakSet[Sources]:
    """A fused optimizer, such as `Trainer`'s, writes its weights and leaves their versions."""
    alive = weakref.WeakSet[Sources]()

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not _is_tracing() and alive:
            weights = (x for group in optimizer.param_groups for x in group["params"])
            stepped = {id(x) for x in weights if x.grad is not None}
            for sources in alive:
                bases = (each for x in sources.tensors for each in (x, _base_of(x)))
                sources.is_stepped |= not stepped.isdisjoint(map(id, bases))

    register_optimizer_step_post_hook(after_step)
    return alive


def check_unchanged(
    sources: Sources | None, values: bool = False, waits: bool = True
) -> Tensor | None:
    """With `values` it compares those too. If that may not wait for a GPU, it gives the answer."""
    if sources is None:
        return None
    is_changed = sources.is_stepped or (
        not _is_tracing() and sources.states != sources.states_now()
    )
    if values and not is_changed and not _is_tracing() and sources.sample is not None:
        now: Any = sources.sample_now()
        differs: Tensor = (sources.sample != now).any()
        if differs.is_cuda and (not waits or torch.cuda.is_current_stream_capturing()):
            return differs
        is_changed = bool(differs)
    if is_changed:
        raise RuntimeError(
            "these logits were never made, and the hidden states or the weight have since been "
            "changed in place or freed: read the logits before the optimizer's step"
        )
    return None
