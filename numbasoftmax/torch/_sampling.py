"""`sample`: a token from each row of logits."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import numbasoftmax as ns

from ._logits import log_probs
from ._operator import is_transformed, operator, row_type
from ._options import as_tensor, row_value, unfrozen
from ._seed import fresh_seed, signed

_REALS, _WORDS = ("temperature", "top_p", "min_p"), ("seed", "offset")
_SETTINGS = (*_REALS, "top_k", *_WORDS)


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    mask: Tensor | None = None,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    return_log_prob: bool = False,
) -> Any:
    """`numbasoftmax.sample`. By default it follows `torch.manual_seed`.

    The log-probability is differentiable in `logits` and `temperature`.
    """
    seed = fresh_seed(logits.device) if seed is None else seed
    given = zip(_SETTINGS, (temperature, top_p, min_p, top_k, seed, offset), strict=True)
    settings = {name: row_value(unfrozen(value, logits), logits) for name, value in given}
    tensors = [each if isinstance(each, Tensor) else None for each in settings.values()]
    learned = any(each is not None and each.requires_grad for each in (logits, *tensors))
    scored = bool(return_log_prob) and ((learned and torch.is_grad_enabled()) or is_transformed())
    ids, log_prob = _sample(
        logits.detach(),
        as_tensor(mask),
        *[each if each is None else each.detach() for each in tensors],
        *[_number(name, value) for name, value in settings.items()],
        bool(return_log_prob) and not scored,
    )
    if scored:
        options = {name: value for name, value in settings.items() if name not in _WORDS}
        log_prob = log_probs(logits, ids, mask=mask, ignore_index=-1, **options)
        log_prob = log_prob.masked_fill(ids < 0, math.nan)
    return (ids, log_prob) if return_log_prob else ids


def _number(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        return 0
    if name in _WORDS:
        return signed(name, value)
    return min(value, 2**62) if name == "top_k" else value


def _fake(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    rows = logits.shape[:-1]
    ids = logits.new_empty(rows, dtype=torch.int64)
    return ids, logits.new_empty(rows if rest[-1] else (0,), dtype=row_type(logits))


@operator(_fake)
def _sample(
    logits: Tensor,
    mask: Tensor | None,
    temperatures: Tensor | None,
    top_ps: Tensor | None,
    min_ps: Tensor | None,
    top_ks: Tensor | None,
    seeds: Tensor | None,
    offsets: Tensor | None,
    temperature: float,
    top_p: float,
    min_p: float,
    top_k: int,
    seed: int,
    offset: int,
    with_log_prob: bool,
) -> tuple[Tensor, Tensor]:
    """A tensor takes the place of its number. The log-probabilities are empty unless asked for."""
    tensors: Sequence[Any] = temperatures, top_ps, min_ps, top_ks, seeds, offsets
    numbers = temperature, top_p, min_p, top_k, seed % 2**64, offset % 2**64
    given = zip(_SETTINGS, tensors, numbers, strict=True)
    settings = {name: number if tensor is None else tensor for name, tensor, number in given}
    drawn = ns.sample(logits, mask=mask, return_log_prob=with_log_prob, **settings)
    if with_log_prob:
        return drawn[0].contiguous(), drawn[1].contiguous()
    return drawn.contiguous(), logits.new_empty(0, dtype=row_type(logits))
