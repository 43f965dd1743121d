"""The value that an operation on elements gives: its width and its type, or a change in place."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..mistakes import NO_IDS, refuse
from ..nodes import FLOATS, Node, common_width, node, where
from ..primitives import rounded
from ..tracing import WHOLE, Value, promoted, trace_of


def on_elements(
    build: Callable[..., Node],
    *given: Any,
    keeps_integers: bool = False,
    otherwise: int | None = None,
) -> Value:
    """A function of single elements. With no axis among the arguments, it has `otherwise`."""
    trace = trace_of(*given)
    args = _fitted([trace.take(each) for each in given])
    if (rows := [arg for arg in args if arg.is_row]) and all(row.ends for row in rows):
        return _on_ends(build, [arg.copy() for arg in args], keeps_integers)
    if flipped := all(arg.flipped for arg in args if arg.is_row):
        args = [arg.unflipped() for arg in args]
    if len(selections := {arg.among for arg in args if arg.is_row}) > 1:
        if any(each and each.data == "bits" for each in selections):  # x[y], and y is an argument
            refuse(*NO_IDS)
        problem = "these rows have different widths, since only some were chosen by this condition"
        refuse(problem, "x[condition] * y[condition], with the same condition for each")
    made, is_tensor = build(*(arg.unselected() for arg in args)), any(a.is_tensor for a in args)
    kind = _common_kind(args, made, keeps_integers)
    made = _wrapped(made, kind)
    axes = 1 if any(arg.axes for arg in args) else 0 if is_tensor else otherwise
    result = trace.record(made, bool(selections), axes, kind, common_width(a.width for a in args))
    result.among, result.is_tensor = next(iter(selections), None), is_tensor
    result.flipped = flipped and result.is_row
    return result


def _on_ends(build: Callable[..., Node], args: list[Value], keeps_integers: bool) -> Value:
    """A function of the elements of sorts, such as `-np.sort(-x)`, has only ends too."""

    def ends(k: int, from_the_end: bool) -> Value:
        parts = (arg.ends(k, from_the_end != arg.flipped) if arg.ends else arg for arg in args)
        return on_elements(build, *parts, keeps_integers=keeps_integers)

    first = next(arg for arg in args if arg.ends)
    return first.copy(ends=ends, flipped=False, kind=ends(1, False).kind)


def _fitted(args: list[Value]) -> list[Value]:
    """A selection of one element broadcasts. Any others must be equally wide."""
    if len({arg.width for arg in args if arg.is_row}) > 1:
        args = [arg[0].copy(axes=1) if arg.width == 1 else arg for arg in args]
    if len(counts := sorted({arg.width for arg in args if isinstance(arg.width, int)})) > 1:
        refuse(f"these rows have {counts[0]} and {counts[1]} elements", "the same k for both")
    return args


def _common_kind(args: Sequence[Value], made: Node, keeps_integers: bool) -> str | None:
    if made.boolean:
        return "bool" if any(arg.kind == "bool" for arg in args) else None
    kinds = {WHOLE if arg.is_boolean else arg.kind for arg in args}
    if promoted(kinds):
        return promoted(arg.float_type for arg in args)
    if None in kinds or not keeps_integers:
        return None
    typed = [kind for kind in kinds if kind and kind != WHOLE]
    return functools.reduce(lambda a, b: np.promote_types(a, b).name, typed) if typed else WHOLE


def _wrapped(whole: Node, kind: str | None) -> Node:
    """Wrap around as an integer of 8 or 16 bits does. Floats are not exact where wider ones do."""
    if kind not in ("int8", "uint8", "int16", "uint16"):
        return whole
    low, span = int(np.iinfo(kind).min), 2 ** np.iinfo(kind).bits
    return whole - span * node("floor", (whole - low) / span)


def truncated(value: Node) -> Node:
    return where(value < 0, -node("floor", -value), node("floor", value))


def cast(value: Value, kind: str | None) -> Value:
    """A new value of a type. None is that of the rows, which the arithmetic stands in for."""

    def build(each: Value) -> Node:
        if kind in ("bool", None):
            return each.truth if kind == "bool" else each.number
        if kind in FLOATS:
            return each.number if _holds(kind, each) else rounded(each.number, kind)
        if each.is_boolean or each.kind == kind:
            return each.number
        return _wrapped(each.number if each.is_integer else truncated(each.number) + 0, kind)

    value.trace.in_float64 |= kind == "float64"
    return on_elements(build, value).copy(kind=kind, axes=value.axes)


def _holds(kind: str, value: Value) -> bool:
    """Whether a cast to a float type has nothing to round."""
    if value.is_boolean or (value.is_integer and kind == "float32"):
        return True
    arithmetic = promoted([value.trace.float_type or "float64", "float32"])
    return promoted([kind, value.float_type or arithmetic]) == kind


def overwritten(target: Any, result: Value) -> Value:
    """`out=target`, which is also what `+=` does to an array. It fails where NumPy's would."""
    instead = "it with a plain =, as in total = total + x"
    if not isinstance(target, Value):
        refuse("a formula cannot write to an array from outside", instead)
    if result.trace.take(target).unselected().axes is None:
        refuse("out= takes an array, and this is one number", instead)
    if result.trace.in_no_grad and not (target.no_grad or target.is_integer):
        refuse("a change in place under torch.no_grad() keeps the old gradient", "x - y.detach()")
    if result.is_row > target.is_row or (result.axes and not target.axes):
        refuse("a number cannot grow into a row in place", instead)
    if result.is_row and (result.among is not target.among or target.width == 1 != result.width):
        refuse("these rows have different widths", instead)
    if target.is_boolean and not result.is_boolean:
        refuse("a condition cannot become a number in place", instead)
    if target.is_integer and target.kind != WHOLE and not result.is_integer:
        refuse("an integer cannot become a float in place", instead)
    result = result.unselected()
    target.flipped, result = result.flipped, result.unflipped()
    kept = result.node if target.is_boolean else result.number
    kept = kept if result.kind == target.kind else _wrapped(kept, target.kind)
    target.raw = Value(result.trace, kept, target.is_row, width=target.width).raw
    if target.kind == WHOLE and not result.is_integer:
        target.kind = None
    for view in target.views:
        view.changed_by = None if view is target else target
    return target
