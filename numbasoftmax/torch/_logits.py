"""Functions of logits. Each checks its arguments as its namesake does, and runs its formula."""

from typing import Any

from torch import Tensor

from ..ops import logits as ops
from . import _watched
from ._options import Dim
from ._rowwise import call_formula

for _formula in ops.FORMULAS.values():
    _watched.watch(_formula)


def _run(call: ops.Call) -> Any:
    options = {name: value for name, value in call.options.items() if name not in ("axis", "out")}
    return call_formula(call.formula, *call.rows, dim=call.options["axis"], **options)


def log_probs(
    logits: Tensor,
    ids: Any,
    dim: int = -1,
    *,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
) -> Any:
    """`numbasoftmax.log_probs`, differentiable in `logits` and `temperature`."""
    options = {"temperature": temperature, "mask": mask, "softcap": softcap}
    options |= {"ignore_index": ignore_index, "return_entropy": return_entropy}
    options |= {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    return _run(ops.log_probs.resolve(logits, ids, dim, **options))


def entropy(
    logits: Tensor,
    dim: Dim = -1,
    *,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    keepdims: bool = False,
    keepdim: bool = False,
) -> Tensor:
    """`numbasoftmax.entropy`, differentiable in `logits` and `temperature`."""
    options = {"temperature": temperature, "mask": mask, "keepdims": keepdims or keepdim}
    return _run(ops.entropy.resolve(logits, dim, **options))


def kl_divergence(
    p: Tensor,
    q: Tensor,
    dim: Dim = -1,
    *,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    keepdims: bool = False,
    keepdim: bool = False,
) -> Tensor:
    """`numbasoftmax.kl_divergence`, differentiable in `p`, `q` and `temperature`."""
    options = {"temperature": temperature, "mask": mask, "keepdims": keepdims or keepdim}
    return _run(ops.kl_divergence.resolve(p, q, dim, **options))


def js_divergence(
    p: Tensor,
    q: Tensor,
    dim: Dim = -1,
    *,
    beta: float = 0.5,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    keepdims: bool = False,
    keepdim: bool = False,
) -> Tensor:
    """`numbasoftmax.js_divergence`, differentiable in `p`, `q` and `temperature`."""
    options = {"temperature": temperature, "mask": mask, "keepdims": keepdims or keepdim}
    return _run(ops.js_divergence.resolve(p, q, dim, beta=beta, **options))


def sparsemax(
    x: Tensor, dim: Dim = -1, *, temperature: float | Tensor = 1.0, mask: Tensor | None = None
) -> Tensor:
    """`numbasoftmax.sparsemax`, differentiable in `x` and `temperature`."""
    return _run(ops.sparsemax.resolve(x, dim, temperature=temperature, mask=mask))


def entmax15(
    x: Tensor, dim: Dim = -1, *, temperature: float | Tensor = 1.0, mask: Tensor | None = None
) -> Tensor:
    """`numbasoftmax.entmax15`, differentiable in `x` and `temperature`."""
    return _run(ops.entmax15.resolve(x, dim, temperature=temperature, mask=mask))
