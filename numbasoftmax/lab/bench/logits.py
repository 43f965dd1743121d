"""The `logits` suite: log-probabilities, divergences, sparse maps and the loss with its options."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

import numbasoftmax as ns
from numbasoftmax import accuracy, reference
from numbasoftmax.job import ITEMSIZE
from numbasoftmax.lab.cases import Inputs, Judge, Task, labels
from numbasoftmax.lab.contenders import LOSS, Contender, tensors
from numbasoftmax.lab.devices import Call, Device, as_tensor
from numbasoftmax.lab.peers import compiled
from numbasoftmax.lab.problems import several
from numbasoftmax.lab.results import OURS
from numbasoftmax.lab.samples import far_off, sampled_rows

DIVERGENCES, SPARSE = ("kl_divergence", "js_divergence"), ("sparsemax", "entmax15")
NUMBERS = ("log_probs", *DIVERGENCES)  # which write no row
SOFTCAP, Z_LOSS = 30.0, 1e-4
ELEMENTS = {"gpu": 2**28, "cpu": 2**24}


@dataclass(frozen=True)
class Logits(Task):
    """The operands are the logits that get the gradient, and then what the function needs.

    So a divergence's are the student's `q`, and then the teacher's `p`.
    """

    @property
    def words(self) -> list[str]:
        """The `formulas` suite has a user's divergence under the same name."""
        notes = {"log_probs": "+entropy", "kl_divergence": "built-in", LOSS[0]: "+options"}
        return notes.get(self.operation, "").split()

    @property
    def least_bytes(self) -> int:
        reads = 1 + (self.operation in DIVERGENCES)
        passes = 2 * reads + 1 if self.autograd else reads + (self.operation not in NUMBERS)
        return passes * prod(self.shape) * ITEMSIZE[self.dtype]

    def arrays(self, device: Device, seed: int) -> list[Any]:
        x = device.random(self.shape, self.dtype, seed)
        if self.operation in DIVERGENCES:
            return [x, device.random(self.shape, self.dtype, seed + 1)]
        if self.operation in LOSS:
            return [x, device.put(labels(self)), device.put(self._weights())]
        return [x, device.put(labels(self))] if self.operation == "log_probs" else [x]

    def judge(self, inputs: Inputs) -> Judge:
        (index,) = sampled_rows(self)
        rows = index[:, :1] // self.width
        places = {self.shape: index, self.shape[:1]: rows}
        picked = [
            inputs.device.gather(array, places[tuple(array.shape)])
            for array in inputs.operands[:2]  # the third is the classes' weights
        ]
        expected = self._expected(*(a if a.shape[1] > 1 else a[:, 0] for a in picked))

        def fault(results: Any, *, strict: bool) -> str | None:
            for result, (right, scale) in zip(several(results), expected, strict=True):
                got = inputs.device.gather(result, index if right.shape[1] > 1 else rows)
                if strict and not self.autograd:
                    found: Any = accuracy.mismatch(got, right, scale=scale)
                else:
                    found = far_off(self, got.astype(np.float64), right, scale)
                if found:
                    return str(found)
            return None

        return fault

    def _weights(self) -> Any:
        """Their mean over the labels is 1, so a row's gradient needs no other row."""
        weights = np.random.default_rng(1).uniform(0.5, 2, self.width)
        return (weights / weights[labels(self)].mean()).astype(np.float32)

    def _expected(self, x: Any, *others: Any) -> list[tuple[Any, Any]]:
        """For some rows: each result's right values, and the scale of the documented bound."""
        count, x = self.shape[0], x.astype(np.float64)
        if self.autograd:
            others = tuple(a.astype(np.float64) if a.ndim > 1 else a for a in others)
            function = partial(_plain(self.operation), dtype=as_tensor(x).dtype)
            (dx,) = _both_passes(function, [*map(as_tensor, (x, *others))], count)()
            return [(dx.numpy(), None)]
        if self.operation in LOSS:
            slope, z = np.cosh(x / SOFTCAP) ** -2 / count, SOFTCAP * np.tanh(x / SOFTCAP)
            ids, pull = others[0][:, None], 2 * Z_LOSS * reference.logsumexp(z, keepdims=True)
            weight = self._weights()[ids]
            target = weight * (np.arange(self.width) == ids)
            return [(slope * ((weight + pull) * reference.softmax(z) - target), slope * target)]
        if self.operation == "softmax":
            return [(reference.softmax(x), None)]
        right = _call(self.operation, getattr(ns, self.operation).reference)(x, *others)
        scale = 0.1 if self.operation in SPARSE else 0.2
        return [(each.reshape(len(x), -1), scale) for each in several(right)]


def cases(kind: str) -> list[Logits]:
    def case(name: str, width: int, dtype: str, **flags: Any) -> Logits:
        return Logits(name, (ELEMENTS[kind] // width, width), dtype, **flags)

    dtype, widths = ("bfloat16", (32000, 151936)) if kind == "gpu" else ("float32", (32000,))
    work = [
        case(name, width, dtype, autograd=both)
        for name in NUMBERS
        for both in (False, True)
        for width in widths
    ]
    work += [case(name, width, "float32") for name in SPARSE for width in (1024, 32000)]
    work += [case(LOSS[0], width, dtype) for width in widths]
    if kind == "gpu":
        work += [case("softmax", width, dtype) for width in (1024, 50257)]
        twins = ("log_probs", "kl_divergence", "softmax", *LOSS)
        work += [replace(each, invariant=True) for each in work if each.operation in twins]
    return work


def _call(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """One of the library's functions, as a function of a case's operands."""
    if name in DIVERGENCES:
        return lambda q, p: function(p, q)
    if name in LOSS:
        options = {"softcap": SOFTCAP, "z_loss": Z_LOSS}
        return lambda x, ids, weight: function(x, ids, weight=weight, **options)[1]
    return partial(function, return_entropy=True) if name == "log_probs" else function


def _plain(name: str) -> Callable[..., Any]:
    """As a PyTorch user writes it, with the arithmetic in float32."""
    import torch
    from torch.nn.functional import cross_entropy

    def log_probs(x: Any, ids: Any, dtype: Any = torch.float32) -> Any:
        log_p = x.log_softmax(-1, dtype=dtype)
        return log_p.gather(-1, ids[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)

    def kl_divergence(q: Any, p: Any, dtype: Any = torch.float32) -> Any:
        log_p, log_q = p.log_softmax(-1, dtype=dtype), q.log_softmax(-1, dtype=dtype)
        return (log_p.exp() * (log_p - log_q)).sum(-1)

    def js_divergence(q: Any, p: Any, dtype: Any = torch.float32) -> Any:
        log_p, log_q = p.log_softmax(-1, dtype=dtype), q.log_softmax(-1, dtype=dtype)
        first, second = log_p.exp(), log_q.exp()
        log_mixture = ((first + second) / 2).log()
        return (first * (log_p - log_mixture) + second * (log_q - log_mixture)).sum(-1) / 2

    def loss(x: Any, ids: Any, weight: Any) -> Any:
        z = SOFTCAP * torch.tanh(x.float() / SOFTCAP)
        return cross_entropy(z, ids, weight) + Z_LOSS * z.logsumexp(-1).square().mean()

    functions: Any = log_probs, kl_divergence, js_divergence, loss
    return functions[(*NUMBERS, *LOSS).index(name)]


def _both_passes(function: Callable[..., Any], operands: list[Any], count: int) -> Call:
    """The gradient of each result's mean over `count` rows, or else of a loss."""
    import torch

    x, *others = operands
    leaf, dy = x.detach().requires_grad_(), torch.full((len(x),), 1 / count, device=x.device)

    def call() -> Any:
        results = several(function(leaf, *others))
        return torch.autograd.grad(results, leaf, [dy if r.ndim else None for r in results])

    return call


def _bind(function: Callable[..., Any], inputs: Inputs) -> Call:
    if inputs.case.autograd or inputs.case.operation in LOSS:
        return _both_passes(function, tensors(inputs), inputs.case.shape[0])
    return partial(function, *tensors(inputs))


def _ours(inputs: Inputs) -> Call:
    name = inputs.case.operation
    return partial(_call(name, getattr(ns, name)), *inputs.operands)


def _trained(inputs: Inputs) -> Call:
    import numbasoftmax.torch as nst

    name = inputs.case.operation
    return _bind(_call(name, getattr(nst, name)), inputs)


def _eager(inputs: Inputs) -> Call:
    return _bind(_plain(inputs.case.operation), inputs)


def _compiled(inputs: Inputs) -> Call:
    return _bind(compiled(_plain(inputs.case.operation), inputs.case), inputs)


def _entmax(inputs: Inputs) -> Call:
    import entmax

    return _bind(getattr(entmax, inputs.case.operation), inputs)


def _trl(inputs: Inputs) -> Call:
    from trl.kernels.logprob_entropy import selective_log_softmax_and_entropy

    return _bind(selective_log_softmax_and_entropy, inputs)


def _liger(inputs: Inputs) -> Call:
    """Its divergences take log-probabilities and give a mean, so only their gradients compare."""
    from liger_kernel.ops import cross_entropy, jsd, kl_div, sparsemax

    name, (x, *others) = inputs.case.operation, inputs.operands
    if name == "sparsemax":
        return partial(sparsemax.LigerSparsemaxFunction.apply, x, -1)
    if name in LOSS:  # the forward pass writes the gradient over the logits
        logits, options = x.clone().requires_grad_(), (-100, Z_LOSS, 0.0, "mean", SOFTCAP, False)
        return lambda: cross_entropy.cross_entropy_forward(logits, *others, *options)[-1]

    def divergence(*rows: Any) -> Any:
        logs = [each.float().log_softmax(-1) for each in rows]
        if name == "js_divergence":
            return jsd.LigerJSDFunction.apply(*logs)
        return kl_div.LigerKLDivLossFunction.apply(*logs, "batchmean", True)

    return _bind(divergence, inputs)


# The peers take milliseconds, which hide Python with no CUDA graph.
_peer = partial(Contender, needs=("torch",), captures=False)
_triton = partial(_peer, devices=("gpu",), compiles=True)
_LIGER, _ALL = ("torch", "liger_kernel"), NUMBERS + LOSS
CONTENDERS = (
    Contender(OURS, _ours, (*_ALL, *SPARSE, "softmax"), strict=True, compiles=True),
    _peer(OURS, _trained, NUMBERS, autograd=True, strict=True, compiles=True),
    *(
        entry
        for both in (False, True)
        for entry in (
            _peer("PyTorch", _eager, _ALL, autograd=both),
            _peer("torch.compile", _compiled, _ALL, autograd=both, compiles=True),
            _triton("TRL", _trl, ("log_probs",), needs=("torch", "trl"), autograd=both),
        )
    ),
    _triton("Liger", _liger, ("sparsemax", *LOSS), needs=_LIGER),
    _triton("Liger", _liger, DIVERGENCES, needs=_LIGER, autograd=True),
    _peer("entmax", _entmax, SPARSE, needs=("torch", "entmax")),
)
