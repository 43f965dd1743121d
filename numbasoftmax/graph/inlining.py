"""One formula called inside another. It runs again on the outer one's values.

A mask for that call alone cannot be the kernel's. So each reduction that the call makes is given
what it ignores, wherever the mask is false.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from ..reference import valid_bias
from .definitions import Parameters, results_of, traits_of
from .mistakes import refuse
from .nodes import Graph, Node, Width, node, ordered, where
from .ordering import top_ids_where
from .redirects import redirected
from .tracing import WHOLE, Trace, Value, promoted, trace_of

_SOFTMAXES = ("softmax", "log_softmax", "logsumexp", "log_total")
# What each reduction ignores in its first arguments.
_IGNORED: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("sum", "pick", "gather"), (0,)),
    **dict.fromkeys(("max", "row_max", "argmax", "cut", *_SOFTMAXES), (-math.inf,)),
    **dict.fromkeys(("expectation", "centred"), (0, -math.inf)),
}
_SKIPPED_BY_SCANS = {"sum": 0, "prod": 1, "max": -math.inf, "logsumexp": -math.inf}


def inlined(
    function: Callable[..., Any],
    parameters: Parameters,
    graph: Graph,
    given: Mapping[str, Any],
    mask: Any,
) -> list[Value]:
    """The function's results. `graph` is its own, which says how it uses each argument.

    As on real arrays, arguments and results are new values: conditions become numbers, and numbers
    among the rows become rows.
    """
    trace, named = trace_of(*given.values()), dict(given)
    operands, is_ours = parameters.rows | parameters.values, traits_of(function) is not None
    taken = {name: trace.take(given[name]) for name in operands if given[name] is not None}
    rows = [taken[name] for name in parameters.rows if name in taken and taken[name].is_row]
    keep = None if mask is None else trace.take(mask).condition
    widths = (
        _masked_widths(graph, {operands[name]: taken[name] for name in taken}) if keep else set()
    )

    used = {each.data for each in graph.find("value", "integer")}
    unused = [] if is_ours else [name for name in parameters.values if operands[name] not in used]
    for name, value in taken.items():
        operand, kind = operands[name], WHOLE if "int" in type_of(value) else promoted([value.kind])
        if type(given[name]) in (int, bool) and name in unused:
            continue  # a size or a switch, which the graph holds as a constant
        if operand in graph.biases and value.is_boolean:
            valid_bias("bool")
        is_condition, number = operand in graph.conditions, value.number
        if keep and (number.args or value.is_row):
            number = node("argument", number)  # behind which the mask does not reach
        if is_condition and value.condition:
            number = node("not_equal", number, 0, data="bits") if keep else value.condition
        if name in parameters.rows:
            width = value.width or (rows[0].width if rows else None)
            named[name] = Value(trace, number, bool(rows), 1, kind, width)
        elif value.is_row:
            refuse(f"{name} is one number a row, and this is a row", "a reduction of it")
        elif is_ours or not (
            type(given[name]) is int and operand in graph.indices  # which may be a constant place
        ):
            named[name] = Value(trace, number, False, kind=kind)

    returned = redirected(function)(*[named.pop(name) for name in parameters.rows], **named)
    results = [_as_returned(each) for each in results_of(function, trace, returned)]
    return _masked(trace, results, keep, widths) if keep else results


def type_of(value: Value) -> str:
    """The name of a value's type, as an array of it would have, or "" if that is not known."""
    if value.node.op == "value":
        return value.trace.types.get(value.node.data, "")
    if value.is_integer:
        return "bool" if value.is_boolean else "int64"
    return value.float_type or ""


def _as_returned(value: Value) -> Value:
    """An inner formula's result: a float, unless it is an id or was cast."""
    kept = value.node if value.kind == "bool" else value.number
    kind = None if value.kind == WHOLE else value.kind
    return Value(value.trace, kept, value.is_row, 0, kind, value.width)


def _masked_widths(graph: Graph, given: Mapping[str, Value]) -> set[Width | None]:
    """The outer formula's names for the widths that the inner one's mask applies to."""
    masked, short = set[Width | None](), {each for each in graph.widths if isinstance(each, int)}
    for name, value in given.items():
        is_masked = not graph.has_short_rows or graph.widths.get(name) in graph.masked_widths
        (masked if is_masked else short).update([value.width] if value.is_row else [])  # type: ignore[list-item]
    if not masked.isdisjoint(short):
        refuse("this mask would fit the ids as well as the row", "np.where(mask, x, -np.inf)")
    return masked


def _masked(
    trace: Trace, results: list[Value], keep: Node, widths: set[Width | None]
) -> list[Value]:
    made: dict[Node, Node] = {}
    for each in ordered([value.number for value in results], lambda v: v.op == "argument"):
        rows = [arg.width for arg in each.args if not arg.per_row]
        is_masked = (each.data if each.op == "size" else next(iter(rows), "")) in widths
        if each.op == "argument":  # a masked element gets no gradient, whatever it holds
            made[each] = where(keep, each.args[0], 0) if is_masked else each.args[0]
        else:
            args = [made[arg] for arg in each.args]
            made[each] = (
                _step(each, args, keep) if is_masked else node(each.op, *args, data=each.data)
            )
    found = []
    for value in results:
        kept = where(keep, made[value.number], 0) if value.width in widths else made[value.number]
        kept = kept > 0 if value.is_boolean else kept
        found.append(Value(trace, kept, value.is_row, 0, value.kind, value.width))
    return found


def _step(step: Node, args: list[Node], keep: Node) -> Node:
    def count(width: Any) -> Node:
        return node("sum", where(keep, node("spread", 1, data=width), 0))

    if step.op == "size":
        return count(step.data)
    if step.op == "top_ids":
        return top_ids_where(keep, args[0], step.data)
    fills = (_SKIPPED_BY_SCANS[step.data.kind],) if step.op == "scan" else _IGNORED.get(step.op, ())
    for place, fill in enumerate(fills):
        row = args[place]
        if row.op == "tempered":
            args[place] = node("tempered", where(keep, row.args[0], fill), row.args[1])
        else:
            args[place] = where(keep, row, fill)
    made = node(step.op, *args, data=step.data)
    return where(count(args[1].width) > 0, made, 0) if step.op == "expectation" else made
