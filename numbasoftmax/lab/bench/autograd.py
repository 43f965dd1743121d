"""The `torch` suite: a model's head, and calls so small that only their overhead counts.

Each case is both passes through autograd, on the clock.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod, sqrt
from typing import Any

import numpy as np

from numbasoftmax import torch_private
from numbasoftmax.job import ITEMSIZE
from numbasoftmax.lab.cases import Case, Inputs, Judge, Task
from numbasoftmax.lab.contenders import Contender, tensors
from numbasoftmax.lab.devices import Call, Device
from numbasoftmax.lab.peers import compiled
from numbasoftmax.lab.results import BARE, OURS, PRODUCTS
from numbasoftmax.lab.samples import PEER_BOUND

HEADS, SMALL = ("linear_cross_entropy", "linear_log_probs"), ("softmax", "cross_entropy")
TINY, CHAIN = (4, 16), 24


@dataclass(frozen=True)
class Trained(Task):
    """`shape` is the logits'. The operands are those that get gradients, and then one more: the
    labels, or the softmax's `dy`."""

    wall: bool = True
    autograd: bool = True
    hidden: int = 0  # the width of a head's input
    layers: int = 1  # of softmaxes, each of which takes the last one's result

    @property
    def words(self) -> list[str]:
        return [f"{n}={getattr(self, n)}" for n in ("hidden", "layers") if getattr(self, n) > 1]

    @property
    def least_bytes(self) -> int:
        """What gets a gradient is read, and its gradient written."""
        elements = sum(self.shape) * self.hidden or prod(self.shape)
        return 2 * elements * ITEMSIZE[self.dtype]

    def arrays(self, device: Device, seed: int) -> list[Any]:
        random, (tokens, classes) = partial(device.random, dtype=self.dtype), self.shape
        labels = device.put(np.random.default_rng(0).integers(classes, size=tokens))
        if not self.hidden:
            last = random(self.shape, seed=seed + 1) if self.operation == "softmax" else labels
            return [random(self.shape, seed=seed), last]
        hidden = random((tokens, self.hidden), seed=seed)
        return [hidden, random((classes, self.hidden), seed=seed + 1), labels]

    def judge(self, inputs: Inputs) -> Judge:
        """Each whole gradient, against PyTorch's in float32."""
        right: list[Any] = []  # made on first use, since there may be no PyTorch

        def fault(gradients: Any, *, strict: bool) -> str | None:
            if not right:
                *leaves, last = _operands(inputs)
                right.extend(_both_passes(_plain(self), [*(x.float() for x in leaves), last])())
            for got, expected in zip(gradients, right, strict=True):
                size = expected.abs().max()  # or a long chain's squares would underflow
                error = float(((got - expected) / size).norm() / (expected / size).norm())
                if not error <= PEER_BOUND[self.dtype]:
                    return f"a gradient of shape {tuple(got.shape)} is off by {error:.1%}"
            return None

        return fault


def cases(kind: str) -> list[Case]:
    if kind == "gpu":
        dtype, sizes = "bfloat16", [(8192, 768, 50304), (8192, 4096, 128256)]
    else:
        dtype, sizes = "float32", [(1024, 256, 32000)]
    work: list[Case] = [
        Trained(name, (n, v), dtype, hidden=h) for name in HEADS for n, h, v in sizes
    ]
    work += [Trained("softmax", TINY, layers=layers) for layers in (1, CHAIN)]
    work += [Trained("cross_entropy", TINY)]
    shared = Case("cross_entropy", (2048, 50257), dtype, wall=True, autograd=True)  # `training`'s
    return work + [shared] * (kind == "gpu")


def _operands(inputs: Inputs) -> list[Any]:
    """A head's input is scaled so that its logits spread as other cases' do."""
    case: Any = inputs.case
    first, *others = tensors(inputs)
    return [first / (2 * sqrt(case.hidden)) if case.hidden else first, *others]


def _both_passes(function: Callable[..., Any], operands: list[Any]) -> Call:
    import torch

    *leaves, last = (x.detach() for x in operands)
    leaves = [x.requires_grad_() for x in leaves]
    if last.is_floating_point():
        return lambda: torch.autograd.grad(function(*leaves), leaves, last)
    return lambda: torch.autograd.grad(function(*leaves, last), leaves)


def _chain(softmax: Callable[..., Any], layers: int) -> Callable[..., Any]:
    def chain(x: Any) -> Any:
        for _ in range(layers):
            x = softmax(x, -1)
        return x

    return chain


def _plain(case: Any) -> Callable[..., Any]:
    import torch
    from torch.nn.functional import cross_entropy, linear

    def loss(hidden: Any, weight: Any, labels: Any) -> Any:
        return cross_entropy(linear(hidden, weight).float(), labels)

    def log_probs(hidden: Any, weight: Any, ids: Any) -> Any:
        return _scored(linear(hidden, weight).float().log_softmax(-1).gather(-1, ids[:, None]))

    functions = loss, log_probs, _chain(torch.softmax, case.layers), cross_entropy
    return functions[(HEADS + SMALL).index(case.operation)]


def _scored(log_probs: Any) -> Any:
    """A loss whose gradient differs from token to token, as a policy's does."""
    return log_probs.square().mean()


def _ours(inputs: Inputs) -> Call:
    import numbasoftmax.torch as nst

    case: Any = inputs.case
    function = getattr(nst, case.operation)
    if case.operation == "linear_log_probs":
        return _both_passes(lambda *given: _scored(function(*given)), _operands(inputs))
    chained = case.operation == "softmax"
    return _both_passes(_chain(function, case.layers) if chained else function, _operands(inputs))


def _eager(inputs: Inputs) -> Call:
    return _both_passes(_plain(inputs.case), _operands(inputs))


def _compiled(inputs: Inputs) -> Call:
    return _both_passes(compiled(_plain(inputs.case), inputs.case), _operands(inputs))


def _liger(inputs: Inputs) -> Call:
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    fused = LigerFusedLinearCrossEntropyFunction.apply
    return _both_passes(lambda *given: fused(*given)[0], _operands(inputs))


def _products(inputs: Inputs) -> Call:
    """The head's three matrix products, with the gradient of the logits made beforehand."""
    from torch.nn.functional import cross_entropy

    hidden, weight, labels = _operands(inputs)
    (dlogits,) = _both_passes(
        lambda x, y: cross_entropy(x.float(), y), [hidden @ weight.T, labels]
    )()

    def call() -> Any:
        hidden.matmul(weight.T)
        return dlogits @ weight, dlogits.T @ hidden

    return call


def _bare(inputs: Inputs) -> Call:
    """PyTorch's own kernels in an `autograd.Function`: the least that any extension pays."""
    import torch

    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Any, dim: int) -> Any:
            ctx.save_for_backward(y := torch.softmax(x, dim))
            return y

        @staticmethod
        def backward(ctx: Any, dy: Any) -> Any:
            (y,) = ctx.saved_tensors
            return torch_private.softmax_backward(dy, y, -1, y.dtype), None

    case: Any = inputs.case
    return _both_passes(_chain(Softmax.apply, case.layers), _operands(inputs))


_entry = partial(Contender, needs=("torch",), autograd=True)
CONTENDERS = (
    _entry(OURS, _ours, HEADS + SMALL, strict=True, compiles=True),
    _entry("PyTorch", _eager, HEADS + SMALL),
    _entry("torch.compile", _compiled, HEADS, compiles=True),
    _entry("Liger", _liger, HEADS[:1], ("gpu",), needs=("torch", "liger_kernel"), compiles=True),
    _entry(PRODUCTS, _products, HEADS[:1]),
    _entry(BARE, _bare, SMALL[:1]),
)
