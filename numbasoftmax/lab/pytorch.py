"""Each case as a PyTorch user writes it: with PyTorch alone, and with `numbasoftmax.torch`."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import torch_private
from . import examples
from .arrays import Call, as_tensor
from .cases import Case, Inputs, Skip
from .problems import BACKWARD, FORWARD, LOSS, MODELS, gradient_of
from .translation import Function, translate

CONTEXT = 1024  # tokens in a model's sequence
LOSS_SCALE = 2**10  # or in float16 the gradients of its logits would underflow
# Those of GPT-2 and Qwen2.5-0.5B, beyond the sizes that a case gives.
MODEL_SHAPES: dict[str, dict[str, Any]] = {
    "gpt2_step": {"model_type": "gpt2", "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "qwen_step": {
        "model_type": "qwen2",
        "intermediate_size": 4864,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
    },
}

_latest: dict[Hashable, Function] = {}  # what `compile_once` made last


def eager(inputs: Inputs) -> Call:
    case, problem = inputs.case, inputs.case.problem
    if problem.family in MODELS:
        return training_step(inputs, lambda model, tokens: model(tokens, labels=tokens).loss)
    if problem.function in (examples.rms_norm, examples.layer_norm) and (norm := _norm(inputs)):
        return norm
    if case.out and problem.family in BACKWARD:
        dy, y = tensors(inputs).arrays
        into = {"grad_input" if problem.name == BACKWARD[0] else "out": as_tensor(inputs.out[0])}
        return partial(getattr(torch_private, problem.name), dy, y, case.axis, y.dtype, **into)
    if problem.family in FORWARD and not problem.options:  # with no Python around it
        function = getattr(torch, problem.name)
        if case.autograd:
            return gradients(partial(function, dim=case.axis), inputs)
        into = {"out": as_tensor(inputs.out[0])} if case.out else {}
        return partial(function, *tensors(inputs).split()[1], case.axis, **into)
    return bind(function_of(case), inputs)


def ours(inputs: Inputs) -> Call:
    """Both passes through `numbasoftmax.torch`."""
    from .. import torch as nst

    case, name, options = inputs.case, inputs.case.problem.name, inputs.case.problem.numbers
    if name in MODELS:
        return training_step(inputs, lambda model, x: model(x, labels=x).loss, nst.fuse_head)
    if name == "linear_kl_divergence":
        return gradients(
            lambda *x: nst.kl_divergence(nst.Logits(*x[:2]), nst.Logits(*x[2:])).mean(), inputs
        )
    if name == "linear_log_probs_at":
        return gradients(lambda h, w, ids: nst.log_probs(nst.Logits(h, w), ids), inputs)
    if case.axis != -1:
        options["dim"] = case.axis
    if case.temporary:
        options["inplace_backward"] = True
    return gradients(partial(getattr(nst, name), **options), inputs)


def training_step(
    inputs: Inputs, loss_of: Function, prepare: Function = lambda model: model
) -> Call:
    """Both passes of a Transformers model with random weights, under autocast in 16 bits."""
    from transformers import AutoConfig, AutoModelForCausalLM

    case, labels = inputs.case, as_tensor(inputs.arrays[1])
    config = AutoConfig.for_model(
        **MODEL_SHAPES[case.problem.name],
        vocab_size=case.width,
        hidden_size=case.hidden,
        num_hidden_layers=case.layers,
        num_attention_heads=max(case.hidden // 64, 2),
        use_cache=False,
    )
    with torch.random.fork_rng(range(labels.is_cuda)), labels.device:
        torch.manual_seed(0)
        model = prepare(AutoModelForCausalLM.from_config(config))
    tokens, dtype = labels.view(-1, min(len(labels), CONTEXT)), getattr(torch, case.dtype)
    weights = list(dict.fromkeys([model.get_output_embeddings().weight, *model.parameters()]))

    def call() -> Tensor:
        with torch.autocast(tokens.device.type, dtype, enabled=dtype.itemsize == 2):
            loss = loss_of(model, tokens)
        return torch.autograd.grad(loss * LOSS_SCALE, weights)[0]

    return call


def compiled(inputs: Inputs) -> Call:
    """A formula's graph is part of the key, since a later cell may change what it computes."""
    case = inputs.case
    key = case, case.problem.is_formula and case.problem.graph
    return bind(compile_once(function_of(case), key), inputs)


def compile_once(function: Function, key: Hashable) -> Function:
    """`torch.compile` of a function. Calls in a row with one key share it: a case's buffers do."""
    if key not in _latest:
        torch.compiler.reset()  # or it would stop compiling after eight shapes of one function
        options: dict[str, Any] = {
            "compile_threads": 1,  # one kernel does not repay a pool of processes
            "autotune_local_cache": False,  # a choice made on a busy GPU must not be kept
        }
        _latest.clear()
        _latest[key] = torch.compile(function, fullgraph=True, dynamic=False, options=options)
    return _latest[key]


def bind(function: Function, inputs: Inputs) -> Call:
    """A call of a function of the case's arrays; of its gradient, where that is the result."""
    if inputs.case.autograd or inputs.case.problem.family == LOSS:
        return gradients(function, inputs)
    if not inputs.case.problem.built_in:
        return partial(function, *tensors(inputs).arrays)
    _, arguments, keywords = tensors(inputs).split()
    return partial(function, *arguments, **keywords)


def gradients(function: Function, inputs: Inputs, *, mean: bool = False) -> Call:
    """A call of both passes. With `mean`, the function gives one number, so it takes no `dy`."""
    case, (dys, arguments, keywords) = inputs.case, tensors(inputs).split()
    leaves = []
    for k, operand in enumerate(case.problem.arguments):
        if gradient_of(operand) in case.problem.results:
            arguments[k] = arguments[k].detach().requires_grad_()
            leaves.append(arguments[k])
    first, *others = arguments
    layers, temporary, upstream = range(case.layers), case.temporary, None if mean else dys or None

    def call() -> tuple[Tensor, ...]:
        y = first.clone() if temporary else first
        for _ in layers:
            y = function(y, *others, **keywords)
        return torch.autograd.grad(y, leaves, upstream)

    return call


def tensors(inputs: Inputs) -> Inputs:
    return replace(inputs, arrays=tuple(map(as_tensor, inputs.arrays)))


def widened(x: Tensor) -> Tensor:
    """In the type of the arithmetic."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def function_of(case: Case) -> Function:
    """A function of the case's arrays, with its numbers bound."""
    problem = case.problem
    if problem.is_formula:
        return translate(case)
    if not problem.built_in:
        raise Skip("it is made from a formula, and the reference is a NumPy function")
    plain, numbers = FUNCTIONS[problem.name], problem.numbers | {"dim": case.axis}
    numbers.pop("seed", None)  # PyTorch has its own generator
    return lambda *arguments, **keywords: plain(*arguments, **keywords, **numbers)


def _logits(
    x: Tensor,
    temperature: Tensor | float | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    causal: bool = False,
    top_p: float = 1,
) -> Tensor:
    if isinstance(temperature, Tensor):
        x = x / temperature[..., None]
    elif temperature is not None:
        x = x / temperature
    if bias is not None:
        x = widened(x) + bias
    if mask is not None:
        x = x.masked_fill(~mask, -inf)
    if causal:
        place = torch.arange(x.shape[-1], device=x.device)
        x = x.masked_fill(place > place[:, None], -inf)
    if top_p < 1:  # as `generate` does it
        ascending, ids = x.sort()
        is_cut = ascending.softmax(-1).cumsum(-1) <= 1 - top_p
        x = x.masked_fill(is_cut.scatter(-1, ids, is_cut), -inf)
    return x


def softmax(x: Tensor, dim: int, **options: Any) -> Tensor:
    return _logits(x, **options).softmax(dim).to(x.dtype)


def log_softmax(x: Tensor, dim: int, **options: Any) -> Tensor:
    return _logits(x, **options).log_softmax(dim).to(x.dtype)


def cross_entropy(
    x: Tensor,
    labels: Tensor,
    dim: int = -1,
    weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    softcap: float = 0.0,
    z_loss: float = 0.0,
) -> Tensor:
    """With any option, in float32."""
    if weight is not None or label_smoothing or softcap or z_loss:
        x = widened(x)
    if dim == -1 and x.ndim > 2:
        x, labels = x.flatten(0, -2), labels.flatten()
    if softcap:
        x = softcap * torch.tanh(x / softcap)
    loss = functional.cross_entropy(x, labels, weight, label_smoothing=label_smoothing)
    return loss + z_loss * x.logsumexp(1).square().mean() if z_loss else loss


def log_probs(x: Tensor, ids: Tensor, dim: int = -1, return_entropy: bool = False) -> Any:
    log_p = _log_p(x)
    picked = log_p.gather(-1, ids[:, None])[:, 0]
    return (picked, -(log_p.exp() * log_p).sum(-1)) if return_entropy else picked


def kl_divergence(p: Tensor, q: Tensor, dim: int = -1) -> Tensor:
    log_p, log_q = _log_p(p), _log_p(q)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def js_divergence(p: Tensor, q: Tensor, dim: int) -> Tensor:
    log_p, log_q = _log_p(p), _log_p(q)
    first, second = log_p.exp(), log_q.exp()
    log_mixture = ((first + second) / 2).log()
    return (first * (log_p - log_mixture) + second * (log_q - log_mixture)).sum(-1) / 2


def sample(x: Tensor, dim: int, temperature: float = 1, top_k: int = 0, top_p: float = 1) -> Tensor:
    """As a server does it: `topk` where that is enough, and else a sort."""
    ids = None
    if top_k or top_p < 1:
        x, ids = x.topk(top_k) if top_k else x.sort(descending=True)
    p = (x.float() / temperature).softmax(-1)
    if top_p < 1:
        p = torch.where(p.cumsum(-1) - p < top_p, p, 0.0)
    drawn = (p / torch.empty_like(p).exponential_()).argmax(-1)  # `multinomial`, unchecked
    return drawn if ids is None else ids.gather(-1, drawn[:, None])[:, 0]


def _log_p(x: Tensor) -> Tensor:
    return x.log_softmax(-1, dtype=torch.promote_types(x.dtype, torch.float32))


def _backward(name: str) -> Function:
    operator = getattr(torch.ops.aten, f"_{name}_data").default
    return lambda dy, y, dim: operator(dy, y, dim, y.dtype)


def _norm(inputs: Inputs) -> Call | None:
    """PyTorch's own kernel for a norm among the examples, if its weights are vectors."""
    problem = inputs.case.problem
    if problem.shared != tuple(each.name for each in problem.arguments[1:]):
        return None
    dys, rows, _ = tensors(inputs).split()
    norm = getattr(functional, problem.function.__name__)
    x, *weights = leaves = [row.detach().requires_grad_(problem.backward) for row in rows]
    forward = partial(norm, x, x.shape[-1:], *weights, eps=problem.numbers["eps"])
    return (lambda: torch.autograd.grad(forward(), leaves, dys)) if dys else forward


FUNCTIONS: dict[str, Function] = {
    "softmax": softmax,
    "log_softmax": log_softmax,
    **{name: _backward(name) for name in BACKWARD},
    "logsumexp": lambda x, dim: x.logsumexp(dim),
    "dropout": lambda x, dim, p: functional.dropout(x, p),
    "softmax_dropout": lambda x, p, **options: functional.dropout(softmax(x, **options), p),
    LOSS: cross_entropy,
    "cross_entropy": cross_entropy,
    "log_probs": log_probs,
    "kl_divergence": kl_divergence,
    "js_divergence": js_divergence,
    "sample": sample,
    "linear_cross_entropy": lambda h, w, labels, dim: cross_entropy(widened(h @ w.T), labels),
    "linear_log_probs": lambda h, w, ids, dim: log_probs(h @ w.T, ids),
    "linear_kl_divergence": lambda g, v, h, w, dim: kl_divergence(g @ v.T, h @ w.T).mean(),
    "linear_log_probs_at": lambda h, w, ids, dim, k: _log_p(h @ w.T).gather(-1, ids),
    "top_k": lambda x, dim, k: tuple(x.topk(k, dim)),
    "top_log_probs": lambda x, dim, k: tuple(_log_p(x).topk(k)),
}
