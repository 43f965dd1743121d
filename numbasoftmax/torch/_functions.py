"""The public functions of rows. Each names a program and its operands, for `evaluate`."""

from typing import Any

import torch
from torch import Tensor

from ..job import ONE
from ..launcher import example
from ..ops import logits as ops
from ..ops.arguments import INT64, choice, filters, whole
from ..ops.dropout import MODES
from ._autograd import evaluate
from ._operands import Dim, as_operand
from ._operators import eager, is_learned, is_transformed, needs_real, result_type
from ._random import fresh_seed, seeded
from ._rowwise import formula_operands


@eager("dim", "causal")
def softmax(
    x: Tensor,
    dim: Dim = -1,
    *,
    temperature: float | Tensor = ONE,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    lengths: Any = None,
    causal: bool | str = False,
    dtype: torch.dtype | None = None,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
) -> Tensor:
    """`numbasoftmax.softmax`, differentiable in `x`, `bias` and `temperature`."""
    operands = {"x": x, "bias": bias, "mask": mask, "lengths": lengths, "temperature": temperature}
    return _normalised("softmax", operands, filters(top_k, top_p, min_p), dim, dtype, causal)


@eager("dim", "causal")
def log_softmax(
    x: Tensor,
    dim: Dim = -1,
    *,
    temperature: float | Tensor = ONE,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    lengths: Any = None,
    causal: bool | str = False,
    dtype: torch.dtype | None = None,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
) -> Tensor:
    """`numbasoftmax.log_softmax`, differentiable in `x`, `bias` and `temperature`."""
    operands = {"x": x, "bias": bias, "mask": mask, "lengths": lengths, "temperature": temperature}
    return _normalised("log_softmax", operands, filters(top_k, top_p, min_p), dim, dtype, causal)


def _normalised(
    program: str,
    operands: dict[str, Any],
    chosen: dict[str, Any],
    dim: Dim,
    dtype: torch.dtype | None,
    causal: bool | str,
) -> Tensor:
    x = operands["x"]
    if chosen:
        program, operands = "filtered_" + program, operands | formula_operands({"x": x}, chosen)
    return evaluate(program, operands, dim, False, dtype or _autocast_type(x), causal)[0]


def _autocast_type(x: Tensor) -> torch.dtype | None:
    """CUDA autocast makes PyTorch's own forms return float32. Ours do, with no copy of `x`."""
    widen = torch.is_autocast_enabled() and example(x).is_cuda and example(x).dtype != torch.float64
    return torch.float32 if widen else None


@eager("dim")
def logsumexp(
    x: Tensor,
    dim: Dim = -1,
    *,
    keepdims: bool = False,
    keepdim: bool = False,
    mask: Tensor | None = None,
) -> Tensor:
    """`numbasoftmax.logsumexp`, differentiable in `x`."""
    dtype = _autocast_type(x) or result_type(example(x))
    return evaluate("logsumexp", {"x": x, "mask": mask}, dim, bool(keepdims or keepdim), dtype)[0]


@eager()
def sequence_softmax(x: Tensor, offsets: Any, *, temperature: float | Tensor = ONE) -> Tensor:
    """`numbasoftmax.sequence_softmax`, differentiable in `x` and `temperature`."""
    if offsets is None:
        raise ValueError("offsets is None, but must be integers")
    return evaluate("softmax", {"x": x, "offsets": offsets, "temperature": temperature}, 0)[0]


def dropout(
    x: Tensor,
    p: float = 0.5,
    *,
    seed: int | Tensor | None = None,
    offset: int = 0,
    training: bool = True,
    mode: str = "upscale_in_train",
    axis: Dim = None,
    return_mask: bool = False,
) -> Any:
    """`numbasoftmax.dropout`, differentiable in `x`. By default it follows `torch.manual_seed`."""
    if seed is None and training:  # here, since a launcher's body does not run at each call
        seed = fresh_seed(x)
    return _dropout(x, p, seed, offset, training, mode, axis, return_mask)


@eager("training", "axis", "return_mask")
def _dropout(
    x: Tensor,
    p: float,
    seed: Any,
    offset: int,
    training: bool,
    mode: str,
    axis: Dim,
    return_mask: bool,
) -> Any:
    program = "dropout " + choice("mode", mode, MODES) + (" training" if training else "")
    if not training and mode == "upscale_in_train" and 0 <= p <= 1 and not return_mask:
        return x
    operands = {"x": x, "p": p, "seed": seed if training else 0, "offset": offset}
    if return_mask:
        return tuple(evaluate(program + " return_mask", operands, axis))
    return evaluate(program, operands, axis)[0]


@seeded("x")
@eager("causal")
def softmax_dropout(
    x: Tensor,
    p: float,
    *,
    seed: int | Tensor | None = None,
    offset: int = 0,
    temperature: float | Tensor = ONE,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    lengths: Any = None,
    causal: bool | str = False,
) -> Tensor:
    """`numbasoftmax.softmax_dropout`, differentiable in `x`, `bias` and `temperature`."""
    operands = {"x": x, "bias": bias, "mask": mask, "lengths": lengths, "temperature": temperature}
    operands |= {"p": p, "seed": seed, "offset": offset}
    return evaluate("softmax_dropout", operands, causal=causal)[0]


@seeded("logits")
@eager()
def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = ONE,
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
    settings = {"temperature": temperature, **filters(top_k, top_p, min_p)}
    operands = formula_operands({"logits": logits}, settings)
    operands |= {"mask": mask, "seed": seed, "offset": offset}
    learned = torch.is_grad_enabled() and any(map(is_learned, operands.values()))
    if differentiable := learned or is_transformed():
        needs_real(logits)
        operands = {n: x.detach() if isinstance(x, Tensor) else x for n, x in operands.items()}
    if not return_log_prob:
        return evaluate("sample", operands)[0]
    if not differentiable:
        return tuple(evaluate("sample return_log_prob", operands))
    (ids,) = evaluate("sample", operands)
    log_prob = log_probs(logits, ids, mask=mask, ignore_index=-1, **settings)
    return ids, evaluate("unless_undrawn", {"x": log_prob, "ids": ids}, ())[0]


@eager("dim")
def log_probs(
    logits: Tensor,
    ids: Any,
    dim: int = -1,
    *,
    temperature: float | Tensor = ONE,
    mask: Tensor | None = None,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
) -> Any:
    """`numbasoftmax.log_probs`, differentiable in `logits` and `temperature`."""
    values = {
        "ids": as_operand("ids", ids),
        "temperature": temperature,
        "mask": mask,
        "softcap": ops.valid_softcap(softcap),
        "ignore_index": whole("ignore_index", ignore_index, *INT64),
        **filters(top_k, top_p, min_p),
    }
    operands = formula_operands({"logits": logits}, values)
    if len(getattr(operands["ids"], "shape", ())) == len(operands["logits"].shape) > 0:
        program = "log_probs_of_ids with_entropy" if return_entropy else "log_probs_of_ids"
        results = evaluate(program, operands, dim)
        return tuple(results) if return_entropy else results[0]
    if return_entropy:
        return tuple(evaluate("log_probs_and_entropy", operands, dim))
    return evaluate("log_probs", operands, dim)[0]


@eager("dim")
def top_k(x: Tensor, k: int, dim: int = -1, *, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`numbasoftmax.top_k`. The values are differentiable in `x`."""
    return _selected("top_k", formula_operands({"x": x}, {"mask": mask}), k, dim)


@eager()
def top_log_probs(
    logits: Tensor, k: int, *, temperature: float | Tensor = ONE, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`numbasoftmax.top_log_probs`, differentiable in `logits` and `temperature`."""
    operands = formula_operands({"logits": logits}, {"temperature": temperature, "mask": mask})
    return _selected("top_log_probs", operands, k, -1)


def _selected(name: str, operands: dict[str, Any], k: int, dim: int) -> tuple[Tensor, Tensor]:
    count = ops.valid_k(k)
    if not count:  # no formula has an empty row
        needs_real(*operands.values())
    values, ids = evaluate(f"{name} {count or 1}", operands, dim)
    return (values, ids) if count else (values.narrow(dim, 0, 0), ids.narrow(dim, 0, 0))


@eager("dim")
def entropy(
    logits: Tensor,
    dim: Dim = -1,
    *,
    temperature: float | Tensor = ONE,
    mask: Tensor | None = None,
    keepdims: bool = False,
    keepdim: bool = False,
) -> Tensor:
    """`numbasoftmax.entropy`, differentiable in `logits` and `temperature`."""
    operands = formula_operands({"logits": logits}, {"temperature": temperature, "mask": mask})
    return evaluate("entropy", operands, dim, bool(keepdims or keepdim))[0]


@eager("dim")
def kl_divergence(
    p: Tensor,
    q: Tensor,
    dim: Dim = -1,
    *,
    temperature: float | Tensor = ONE,
    mask: Tensor | None = None,
    keepdims: bool = False,
    keepdim: bool = False,
) -> Tensor:
    """`numbasoftmax.kl_divergence`, differentiable in `p`, `q` and `temperature`."""
    operands = formula_operands({"p": p, "q": q}, {"temperature": temperature, "mask": mask})
    return evaluate("kl_divergence", operands, dim, bool(keepdims or keepdim))[0]


@eager("dim")
def js_divergence(
    p: Tensor,
    q: Tensor,
    dim: Dim = -1,
    *,
    beta: float = 0.5,
    temperature: float | Tensor = ONE,
    mask: Tensor | None = None,
    keepdims: bool = False,
    keepdim: bool = False,
) -> Tensor:
    """`numbasoftmax.js_divergence`, differentiable in `p`, `q` and `temperature`."""
    beta = ops.js_divergence.resolve(p, q, beta=beta).options["beta"]  # which checks it
    values = {"beta": beta, "temperature": temperature, "mask": mask}
    operands = formula_operands({"p": p, "q": q}, values)
    return evaluate("js_divergence", operands, dim, bool(keepdims or keepdim))[0]


@eager("dim")
def sparsemax(
    x: Tensor, dim: Dim = -1, *, temperature: float | Tensor = ONE, mask: Tensor | None = None
) -> Tensor:
    """`numbasoftmax.sparsemax`, differentiable in `x` and `temperature`."""
    operands = formula_operands({"x": x}, {"temperature": temperature, "mask": mask})
    return evaluate("sparsemax", operands, dim)[0]


@eager("dim")
def entmax15(
    x: Tensor, dim: Dim = -1, *, temperature: float | Tensor = ONE, mask: Tensor | None = None
) -> Tensor:
    """`numbasoftmax.entmax15`, differentiable in `x` and `temperature`."""
    operands = formula_operands({"x": x}, {"temperature": temperature, "mask": mask})
    return evaluate("entmax15", operands, dim)[0]
