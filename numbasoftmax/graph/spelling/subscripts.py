"""`x[...]`, to read and to assign: one place, a condition, a row of ids, or a slice."""

import math
from typing import Any

import numpy as np

from ..mistakes import NO_IDS, NO_SCATTERS, NO_SLICES, NO_SORTS, WITH_DIM, refuse, users_place
from ..nodes import Node, equal, node, where
from ..tracing import WHOLE, Value, constants_in, gathered, plain
from .results import cast, overwritten

_FAR = 2**40  # stands for the width of a row that is being sliced


def get_item(x: Value, given: Any) -> Value:
    if isinstance(given, tuple) and len(given) > 1 and given[-1] is None and x.is_row:
        if (taken := x[given[:-1] if len(given) > 2 else given[0]]).is_row:
            instead = "the row itself if that axis is a batch's, or else that step after the call"
            refuse("a formula sees one row, which cannot get a second axis", instead)
        return taken[..., None]  # x[..., -1, None]
    index, is_view = _one_index(given)
    if index is Ellipsis:
        return x.viewed_as(x.copy(axes=x.axes or 0))
    if index is None and not x.axes:
        return x.viewed_as(x.copy(axes=1))
    if not x.is_row:
        if x.chosen and type(index) is int:
            return x.chosen()[index]
        if x.axes and type(index) is int and index in (0, -1):  # after keepdims
            return x.copy(axes=0 if x.is_tensor else None)
        problem = "this is one number, which has no such element"
        refuse(problem, f"the number itself, or {WITH_DIM}")
    if isinstance(index, slice):
        return x.viewed_as(_sliced(x, index).copy(is_tensor=x.is_tensor))
    if count := constants_in(index):
        if count == 1:
            return x[index[0]].copy(axes=1)
        index = x.trace.constants(index)
        if index.kind == WHOLE:
            index = np.where(index < 0, index + x.trace.columns(x.width), index)
    if x.ends:
        if not isinstance(place := x.trace.constant(index, "int"), int):
            refuse(*NO_SORTS)
        return x[place : place + 1 or None][0]
    if (index := _taken_index(x, index)).is_row:
        if index.is_integer and not index.is_boolean:
            return _at_ids(x, index).copy(is_tensor=x.is_tensor or index.is_tensor)
        return selected(x, _selector(index))
    if x.flipped:
        return x.unflipped()[x.trace.columns(x.width) - 1 - index]
    element = node("pick", x.number, index.index)
    if x.node.boolean:
        element = node("greater", element, 0, data="element")
    axes = index.axes or (0 if is_view or x.is_tensor else None)
    found = x.trace.record(element, False, axes, x.kind)
    found.is_tensor, found.place = x.is_tensor, index.index
    return x.viewed_as(found) if (is_view or x.is_tensor) and not index.axes else found


def _at_ids(x: Value, ids: Value) -> Value:
    """`x[ids]`. It is flipped if they are, and likewise has only ends."""
    for row in (x, ids):  # an argument that is seen to hold ids
        row.kind = "int64" if row.kind == WHOLE and row.raw.op == "input" else row.kind
    if ends := ids.ends:
        row = x.copy()
        return ids.copy(ends=lambda *end: _at_ids(row, ends(*end)), kind=x.kind)
    found = gathered(x, ids.unflipped().number)
    return x.trace.record(found, True, kind=x.kind).copy(flipped=ids.flipped)


def _sliced(x: Value, part: slice) -> Value:
    """A slice of one element is a number, as after `keepdims`, so that it fits any row."""
    start, stop, step = (
        x.trace.constant(each, "int") for each in (part.start, part.stop, part.step)
    )
    if any(isinstance(each, Value) for each in (start, stop, step)):
        refuse(*(NO_SORTS if x.ends else NO_SLICES))
    if (start, stop, step) == (None, None, -1) and not x.among:
        x.trace.reordered_at = users_place()
        return x.copy(flipped=not x.flipped)
    if isinstance(x.width, int):
        places = range(x.width)[start:stop:step]
    else:  # Two made-up widths tell whether the slice lies at one end, and at which.
        places, wider = (range(n)[start:stop:step] for n in (_FAR, 2 * _FAR))
        from_the_end = places != wider
        if len(places) != len(wider) or not (x.ends or len(places) == 1):
            refuse(*(NO_SORTS if x.ends else NO_SLICES))
        if x.ends and places:
            k = _FAR - min(places) if from_the_end else max(places) + 1
            end = x.ends(k, from_the_end != x.flipped)
            shift = _FAR - k if from_the_end else 0
            places = range(places.start - shift, places.stop - shift, places.step)
            return _at_places(end[::-1] if from_the_end else end, places)
        if from_the_end:
            places = range(places.start - _FAR, places.stop - _FAR, places.step)
    return _at_places(x, places)


def _at_places(x: Value, places: range) -> Value:
    if not places:
        refuse("this slice has no elements", "one that has")
    if len(places) == x.width:
        return x.copy(flipped=len(places) > 1 and x.flipped != (places.step < 0))
    if len(places) == 1:
        return x[places[0]].copy(axes=1)
    ids = places.start + places.step * node("column", data=len(places))
    return _at_ids(x, Value(x.trace, ids, True))


def set_item(x: Value, given: Any, value: Any) -> None:
    index, _ = _one_index(given)
    new = x.trace.take(value)
    if index is Ellipsis:
        overwritten(x, cast(new, x.stored_type))
        return
    if not x.is_row:
        refuse("a formula cannot assign to part of one number", "np.where(condition, new, n)")
    if isinstance(index, slice) and isinstance(x.width, int):
        _set_slice(x, range(x.width)[index], new)
        return
    if constants_in(index) and not new.is_row:
        for place in index:
            x[place] = new
        return
    index = _taken_index(x, index)
    if x.changed_by is new and not index.is_row and new.place is index.index:
        x.changed_by = None  # x[..., i] += 1, which puts the changed element back
    if index.is_row and index.is_integer and not index.is_boolean:
        refuse(*NO_SCATTERS)
    chosen = _selector(index) if index.is_row else node("is_column", index.index, data=x.width)
    if new.is_row and new.among is not chosen:
        problem = "what is assigned must be one number, or be taken with the same condition"
        refuse(problem, "x[condition] = y[condition]")
    new = cast(new.unselected(), x.stored_type)
    result: Any = np.where(Value(x.trace, chosen, True), new, x)
    if not index.is_row and not result.is_boolean:
        is_inside = node("is_inside", index.index, data=x.width)
        result.raw = where(is_inside, result.number, math.nan)
    overwritten(x, result)


def _set_slice(x: Value, places: range, new: Value) -> None:
    if new.is_row and new.width != len(places):
        refuse(f"this slice has {len(places)} elements, and the row has not", "the same slice")
    if x.changed_by is new:  # x[1:] += 1, which puts the changed slice back
        x.changed_by = None
    new = cast(new, x.stored_type)
    at = (node("column", data=x.width) - places.start) / places.step
    is_set = (at >= 0) & (at < len(places)) & equal(at, node("floor", at))
    if new.is_row:
        new = _at_ids(new, Value(x.trace, where(is_set, at, 0), True))
    overwritten(x, np.where(Value(x.trace, is_set, True), new, x))  # type: ignore[arg-type]


def _one_index(given: Any) -> tuple[Any, bool]:
    """The index of the last axis, and whether `...` came before it, which asks for a view."""
    is_view = isinstance(given, tuple) and len(given) == 2 and given[0] is Ellipsis
    index = given[1] if is_view else given
    is_all = isinstance(index, slice) and index.start is index.stop is index.step is None
    return Ellipsis if is_all else index, is_view


def _taken_index(x: Value, index: Any) -> Value:
    if isinstance(index, slice):
        refuse(*NO_SLICES)
    if isinstance(index, tuple) or index is None:
        refuse("a formula sees one row, which has one axis", "x[i], with no index for the batch")
    if isinstance(plain(index), list | bool | float):
        refuse("an index is one whole number, or a row of conditions", "x[i] for each place")
    if isinstance(place := plain(index), int):
        if isinstance(x.width, int) and not -x.width <= place < x.width:
            refuse(f"this row has {x.width} elements, and no [{place}]", "one that it has")
        index = x.trace.columns(x.width) + place if place < 0 else place
    return x.trace.take(index)


def _selector(index: Value) -> Node:
    if not index.node.boolean and index.node.op != "input":
        refuse(*NO_IDS)
    return index.condition


def selected(row: Value, condition: Node) -> Value:
    """`row[condition]`."""
    if not row.is_row:
        refuse("only a row has elements to choose from", "np.where(condition, number, 0)")
    return row.copy(raw=row.node, among=condition, flipped=False)
