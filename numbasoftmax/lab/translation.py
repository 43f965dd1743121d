"""A formula's graph as the PyTorch function that a user would write for it."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from numbasoftmax.graph.nodes import Graph, Node, as_node, ordered, substituted
from numbasoftmax.lab.arrays import Shape, arithmetic
from numbasoftmax.lab.cases import Skip
from numbasoftmax.lab.problems import Problem

Function = Callable[..., Any]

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
