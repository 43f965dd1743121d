"""A fresh seed from PyTorch's generator, so that `manual_seed` and checkpoints know of it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..compile_thread import imported, on_compile_thread
from ._operators import Body, eager_mode, operator

SEEDS = 2**62
_WORD = 2**32 - 1


def seeded(first: str) -> Callable[[Body], Body]:
    """Draw a `seed` for a call that has none, on the device of its `first` argument.

    It goes around `eager`, whose body does not run at each call.
    """

    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def with_seed(*given: Any, seed: Any = None, **named: Any) -> Any:
            if seed is None and (given or first in named):
                seed = fresh_seed(given[0] if given else named[first])
            return function(*given, seed=seed, **named)

        return with_seed

    return decorate


def fresh_seed(x: Tensor) -> Tensor | int:
    """What `torch.randint(SEEDS, (1,))` draws on the device of `x`."""
    if eager_mode() is not None:
        if x.is_cuda and type(x) is Tensor and not torch.cuda.is_current_stream_capturing():
            return _draw_on_host(torch.cuda.default_generators[x.get_device()])
    elif torch.compiler.is_dynamo_compiling():
        from ._compiling import has_memory_budget

        # To meet a budget, the compiler may draw again in the backward pass. Only inside a
        # checkpoint does it first put the generator back.
        if has_memory_budget():
            return checkpoint(_draw_apart, x.device, use_reentrant=False)
    return _draw(x.device)


def _draw(device: torch.device) -> Tensor:
    return torch.randint(SEEDS, (1,), device=device)


def _draw_on_host(generator: torch.Generator) -> int:
    """The number that `_draw` would give on a GPU, without the launch that doubles a call's time.

    A GPU's generator is only a seed and an offset, which the host keeps. A draw takes the first
    two words of one block of Philox4x32-10, and moves the offset past that block's four.
    """
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    key = generator.initial_seed()
    return _compiled_philox()(key & _WORD, key >> 32, offset // 4) % SEEDS


def _philox(low: int, high: int, counter: int) -> int:
    """The first two words of a block. Compiled, integers wrap, so each word is masked."""
    a, b, c, d = counter & _WORD, counter >> 32, 0, 0
    for _ in range(10):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b = (second >> 32 ^ b ^ low) & _WORD, second & _WORD
        c, d = (first >> 32 ^ d ^ high) & _WORD, first & _WORD
        low, high = low + 0x9E3779B9, high + 0xBB67AE85
    return a << 32 | b


@functools.cache
@on_compile_thread
def _compiled_philox() -> Callable[[int, int, int], int]:
    """Python would take 2 to 5 microseconds a draw. This takes a third of a second, once."""
    return imported("numba").njit("int64(int64, int64, int64)")(_philox)


def _draw_apart(device: torch.device) -> Tensor:
    """The compiler merges equal calls of an operator, but never two of `empty`."""
    return _draw_seed(torch.empty(1, dtype=torch.int64, device=device))


@operator(torch.empty_like, torch.Tag.nondeterministic_seeded)
def _draw_seed(like: Tensor) -> Tensor:
    """Inductor would swap a bare `randint` for a draw of its own, outside the checkpoint."""
    return _draw(like.device)
