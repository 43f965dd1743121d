"""Each case as a PyTorch user writes it: the peers' functions, and the reference for autograd."""

import math
import operator
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from numbasoftmax import torch_private
from numbasoftmax.graph.nodes import Graph, Node, as_node, ordered, substituted
from numbasoftmax.lab import examples
from numbasoftmax.lab.cases import Case, Inputs, Skip
from numbasoftmax.lab.devices import Call, Shape, arithmetic, as_tensor
from numbasoftmax.lab.problems import BACKWARD, FORWARD, LOSS, Problem, gradient_of

Function = Callable[..., Any]

_latest: dict[Hashable, Function] = {}  # what `compile_once` made last


def eager(inputs: Inputs) -> Call:
    case, problem = inputs.case, inputs.case.problem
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
        return translate(problem, case.shape, case.dtype, case.axis)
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


def kl_divergence(p: Tensor, q: Tensor, dim: int) -> Tensor:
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
}


# A formula's graph in PyTorch


# These take Python numbers as they are. Other primitives have their namesakes in `torch`.
_OPERATORS: dict[str, Function] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    **dict.fromkeys(("temperature", "guarded", "stationary", "cast"), lambda x: x),
    "is_ignored": operator.eq,
    "not_negative": lambda x: x.clamp(min=0),
    "quick_log": torch.log,
    "tempered": lambda x, t: x if isinstance(t, float) and t == 1 else x / t,
}


def translate(problem: Problem, shape: Shape, dtype: str, axis: int) -> Function:
    """A function of the problem's operands, in float32 or float64 arithmetic.

    A backward pass gets no saved tensors, as ours gets none, so it runs the forward pass too.
    """
    forward = _forward(problem, shape, dtype, axis)
    if not problem.backward:
        return forward
    first, last = len(problem.dys), len(problem.dys) + len(problem.arguments)

    def backward(*operands: Any) -> Any:
        def of_rows(*rows: Any) -> Any:
            return forward(*rows, *operands[last:])

        return torch.func.vjp(of_rows, *operands[first:last])[1](operands[:first])

    return backward


def _forward(problem: Problem, shape: Shape, dtype: str, axis: int) -> Function:
    """The graph becomes a plain list of steps, which `torch.compile` unrolls."""
    graph, numbers = problem.graph, problem.numbers
    names = [each.name for each in (*problem.arguments, *problem.keywords)]
    given = {
        leaf: as_node(numbers[graph.public[leaf.data]])
        for leaf in graph.find("value", "integer")
        if numbers.get(graph.public[leaf.data]) is not None
    }
    made = substituted(graph.results.values(), given)
    nodes = ordered(made[result] for result in graph.results.values())
    compute = torch.float64 if graph.in_float64 else getattr(torch, arithmetic(dtype))
    steps = [
        (_step(each, graph, names, shape, axis, compute), [nodes.index(a) for a in each.args])
        for each in nodes
    ]
    ends = []
    for name, result in graph.results.items():
        usual = dtype if name in graph.rows else arithmetic(dtype)
        kind = getattr(torch, graph.types.get(name, usual))
        ends.append((nodes.index(made[result]), name in graph.rows, kind))
    kept = list(shape)
    kept[axis] = 1

    def forward(*operands: Any) -> Any:
        values: list[Any] = []
        for step, places in steps:
            values.append(step(operands, *[values[place] for place in places]))
        results = []
        for place, is_row, kind in ends:
            value = _tensor(values[place], operands[0], compute).to(kind)
            if is_row:
                results.append(value.expand(shape).contiguous())
            else:
                results.append(value.expand(kept).squeeze(axis).contiguous())
        return tuple(results)

    return forward


def _step(
    value: Node, graph: Graph, names: list[str], shape: Shape, axis: int, compute: Any
) -> Function:
    """A function of all the operands, and then of the node's arguments."""
    op, data = value.op, value.data
    if op in ("constant", "position", "size", "width"):
        number = float(shape[axis]) if op in ("size", "width") else data
        return lambda _: number
    along = [size if a == axis % len(shape) else 1 for a, size in enumerate(shape)]

    def columns(operands: Any) -> Any:
        return torch.arange(shape[axis], device=operands[0].device).view(along)

    if op == "column":
        return lambda operands: columns(operands).to(compute).expand(shape)
    if op == "is_column":
        return lambda operands, index: columns(operands) == index
    if op == "is_inside":
        return lambda _, index: (index >= 0) & (index < shape[axis])
    if op in ("input", "value", "integer"):
        place = names.index(graph.public[data])
        if op == "input":
            return lambda operands: operands[place].to(compute)
        kind = torch.int64 if op == "integer" else compute
        return lambda operands: operands[place].to(kind).unsqueeze(axis)
    if op in _OPERATORS:
        plain = _OPERATORS[op]
        return lambda _, *args: plain(*args)
    if op == "pick":
        if value.args[1].op in ("position", "constant"):
            return lambda _, x, index: x.narrow(axis, int(index), 1)
        if value.args[1].op != "integer":
            return lambda operands, x, index: _element(x, index, columns(operands), axis)
        return lambda _, x, index: x.expand(shape).gather(axis, index)
    masks = any(math.isinf(each.data) for each in graph.find("constant"))
    if not (function := _along(axis, shape, masks).get(op) or getattr(torch, op, None)):
        raise Skip(f"PyTorch has no counterpart of the step {op!r}")
    return lambda operands, *args: function(*[_tensor(a, operands[0], compute) for a in args])


def _along(axis: int, shape: Shape, masks: bool) -> dict[str, Function]:
    def expectation(values: Any, logits: Any) -> Any:
        weights = torch.softmax(logits, axis)
        if masks:  # a user would pay for this only in a formula that has -inf in it
            values = torch.where(weights == 0, 0.0, values)
        return (weights * values).sum(axis, keepdim=True)

    return {
        "sum": lambda x: x.sum(axis, keepdim=True),
        "max": lambda x: x.amax(axis, keepdim=True),
        "logsumexp": lambda x: x.logsumexp(axis, keepdim=True),
        "softmax": lambda x: torch.softmax(x, axis),
        "log_softmax": lambda x: torch.log_softmax(x, axis),
        "expectation": expectation,
        "spread": lambda x: x.expand(shape),
        "equal": torch.eq,
        "rint": torch.round,
        "weighted": lambda weight, x: weight * torch.where(weight == 0, 0.0, x),
    }


def _element(x: Any, index: Any, columns: Any, axis: int) -> Any:
    """At a computed index, which may lie outside the row."""
    is_column = columns == index
    found = torch.where(is_column, x, 0.0).sum(axis, keepdim=True)
    return torch.where(is_column.any(axis, keepdim=True), found, math.nan)


def _tensor(value: Any, like: Any, compute: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value
    kind = torch.bool if isinstance(value, bool) else compute
    return torch.full((), value, dtype=kind, device=like.device)
