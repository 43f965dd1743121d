"""A formula's graph as the PyTorch function that a user would write for it."""

import math
import operator
from collections.abc import Callable, Sequence
from math import inf, prod
from typing import Any

import torch
from torch import Tensor

from ..graph.nodes import SIZED, Node, as_node, equal, node, ordered, where
from .arrays import arithmetic
from .cases import Case, Skip
from .problems import Problem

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
    "item": operator.getitem,
    "tempered": lambda x, t: x if isinstance(t, float) and t == 1 else x / t,
}
_SCANS: dict[str, Function] = {
    "sum": torch.cumsum,
    "prod": torch.cumprod,
    "max": lambda x, axis: x.cummax(axis).values,
    "logsumexp": torch.logcumsumexp,
}


def translate(case: Case) -> Function:
    """A function of the case's operands, in float32 or float64 arithmetic.

    A backward pass gets no saved tensors, as ours gets none, so it runs the forward pass too.
    """
    problem, forward = case.problem, _forward(case)
    if not problem.backward:
        return forward
    count = len(problem.dys)
    learned = [k for k, row in enumerate(problem.arguments) if row.is_float]

    def backward(*operands: Tensor) -> Any:
        def of_rows(*rows: Tensor) -> tuple[Tensor, ...]:
            given = list(operands[count:])
            for place, row in zip(learned, rows, strict=True):
                given[place] = row
            return tuple(each for each in forward(*given) if each.is_floating_point())

        rows = [operands[count + place] for place in learned]
        return torch.func.vjp(of_rows, *rows)[1](operands[:count])

    return backward


def _forward(case: Case) -> Function:
    """The graph becomes a plain list of steps, which `torch.compile` unrolls."""
    graph, made = case.problem.graph, _as_written(case.problem)
    nodes = ordered(made[result] for result in graph.results.values())
    compute = getattr(torch, "float64" if graph.in_float64 else arithmetic(case.dtype))
    steps = [(_step(each, case, compute), [*map(nodes.index, each.args)]) for each in nodes]
    ends = []
    for result, operand in zip(
        graph.results.values(), case.problem.in_pass(False).results, strict=True
    ):
        shape, dtype = case.layout(operand)
        ends.append((nodes.index(made[result]), operand.per_row, shape, getattr(torch, dtype)))

    def forward(*operands: Tensor) -> tuple[Tensor, ...]:
        values: list[Any] = []
        for step, places in steps:
            values.append(step(operands, *[values[place] for place in places]))
        results = []
        for place, per_row, shape, dtype in ends:
            value = _tensor(values[place], operands[0], compute).to(dtype)
            value = value.squeeze(case.along) if per_row and value.ndim else value
            results.append(value.expand(shape).contiguous())
        return tuple(results)

    return forward


def _as_written(problem: Problem) -> dict[Node, Node]:
    """What each node becomes when numbers are constants, and `topk` gives values beside ids."""
    graph, numbers, made = problem.graph, problem.numbers, dict[Node, Node]()
    has_nan = any(math.isnan(each.data) for each in graph.find("constant"))  # as a mask makes
    for old in ordered(graph.results.values()):
        args = [made[arg] for arg in old.args]
        is_of_ids = [arg.op == "top_ids" for arg in old.args]
        if old.op in ("value", "integer") and numbers.get(graph.public[old.data]) is not None:
            made[old] = as_node(numbers[graph.public[old.data]])
        elif old.op == "top_ids":
            key = args[0]
            if old.data.nan_least and has_nan:
                key = where(equal(key, key), key, -inf)
            made[old] = node("item", node("topk", key, data=old.data.k), node("position", data=1))
        elif old.op == "gather" and is_of_ids[1] and old.args[1].args[0] is old.args[0]:
            made[old] = node("item", args[1].args[0], node("position", data=0))
        elif old.op == "less" and is_of_ids[0] and args[1] is as_node(0):  # no mask, so no padding
            made[old] = as_node(False)
        else:
            made[old] = node(old.op, *args, data=old.data)
    return made


def _step(value: Node, case: Case, compute: torch.dtype) -> Function:
    """A function of all the operands, and then of the node's arguments."""
    op, data, problem, axis = value.op, value.data, case.problem, case.axis
    graph, operands = problem.graph, (*problem.arguments, *problem.keywords)
    names, shape = [each.name for each in operands], list(case.shape)
    if op in SIZED and (width := graph.widths.get(data)):  # a `k`, or an operand as wide
        like = None if isinstance(width, int) else operands[names.index(graph.public[width])]
        shape[axis] = case.layout(like)[0][axis] if like else int(width)
    size = prod(shape[each] for each in case.along)
    line = [size if each == axis % len(shape) else 1 for each in range(len(shape))]

    def columns(given: Sequence[Tensor]) -> Tensor:
        return torch.arange(size, device=given[0].device).view(line)

    match op:
        case "constant" | "position":
            return lambda _: data
        case "size" | "width":
            return lambda _: float(size)
        case "column":
            return lambda given: columns(given).to(compute).expand(shape)
        case "is_column":
            return lambda given, index: columns(given) == index
        case "is_inside":
            return lambda _, index: (index >= 0) & (index < size)
        case "input":
            place = names.index(graph.public[data])
            return lambda given: given[place].to(compute)
        case "value" | "integer":
            place = names.index(graph.public[data])
            dtype = torch.int64 if op == "integer" else compute
            return lambda given: given[place].to(dtype).unsqueeze(axis)
        case "pick" if value.args[1].op != "integer":
            return lambda _, x, index: _element(x, index, axis)
        case "pick" | "gather":
            return lambda _, x, ids: x.gather(axis, ids.long()) if x.ndim > 1 else x[ids.long()]
        case _ if op in _OPERATORS:
            plain = _OPERATORS[op]
            return lambda _, *args: plain(*args)
    masks = any(math.isinf(each.data) for each in graph.find("constant"))
    function = _along_rows(data, case, shape, masks).get(op) or getattr(torch, op, None)
    if not function:
        raise Skip(
            f"the formula calls a filter, a draw or a search ({op!r}): write the peer by hand"
        )
    return lambda given, *args: function(*[_tensor(each, given[0], compute) for each in args])


def _along_rows(data: Any, case: Case, shape: Sequence[int], masks: bool) -> dict[str, Function]:
    """The steps that have no namesake in `torch`, or one that takes a dimension."""
    axis, axes = case.axis, case.along

    def expectation(values: Tensor, logits: Tensor) -> Tensor:
        weights = torch.softmax(logits, axis)
        if masks:  # a user would pay for this only in a formula that has -inf in it
            values = torch.where(weights == 0, 0.0, values)
        return (weights * values).sum(axis, keepdim=True)

    def scan(x: Tensor) -> Tensor:
        running = _SCANS[data.kind]
        return running(x.flip(axis), axis).flip(axis) if data.reverse else running(x, axis)

    return {
        "sum": lambda x: x.sum(axes, keepdim=True),
        "max": lambda x: x.amax(axes, keepdim=True),
        "argmax": lambda x: x.argmax(axis, keepdim=True),
        "logsumexp": lambda x: x.logsumexp(axes, keepdim=True),
        "log_total": lambda x: -x.log_softmax(axis).amax(axis, keepdim=True),
        "softmax": lambda x: torch.softmax(x, axis),
        "log_softmax": lambda x: torch.log_softmax(x, axis),
        "expectation": expectation,
        "scan": scan,
        "topk": lambda x: x.topk(data, axis),
        "spread": lambda x: x.expand(shape),
        "equal": torch.eq,
        "rint": torch.round,
        "weighted": lambda weight, x: weight * torch.where(weight == 0, 0.0, x),
    }


def _element(x: Tensor, index: Tensor | float, axis: int) -> Tensor:
    """At a computed index, which may lie outside the row."""
    if not isinstance(index, Tensor):
        return x.narrow(axis, int(index), 1)
    inside = index.long().clamp(0, x.shape[axis] - 1)
    return torch.where(inside == index, x.gather(axis, inside), math.nan)


def _tensor(value: Any, like: Tensor, compute: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return value
    kind = torch.bool if isinstance(value, bool) else compute
    return torch.full((), value, dtype=kind, device=like.device)
