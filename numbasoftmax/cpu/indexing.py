"""Loads and stores at computed columns, for `x[ids]` and its gradient: see `graph/indexing.py`.

The long row comes as a row value, so the planner sees only the short one. `step` is the bytes from
one of its columns to the next, and `width` is how many it has.
"""

from typing import Any

from numba import int64

from .compiling.compiler import inline
from .compiling.frame import Cursor
from .compiling.vectors import Mask, Vector, cast, first, full_like, where
from .formats import load_beyond, store_beyond


@inline
def _locate(lanes: Mask, ids: Vector, step: Vector, width: Vector) -> tuple[Vector, Mask]:
    """The bytes from the row's start to each id's element, and whether it has one."""
    inside = lanes & (ids >= 0) & (ids < cast(width, ids))
    return cast(where(inside, ids, 0), int64) * step, inside


@inline
def gather(at: Cursor, operand: Any, ids: Vector, step: Vector, width: Vector) -> Vector:
    """`operand[ids]` as floats, and 0 for an id outside the row."""
    offsets, inside = _locate(at.inside, ids, step, width)
    return load_beyond(operand, offsets, inside)


@inline
def matching_sum(
    at: Cursor,
    terms: Any,
    their_ids: Any,
    ids: Vector,
    step: Vector,
    ids_step: Vector,
    width: Vector,
) -> Vector:
    """For each id, the sum of the terms that have it. They are added in the order of their row."""
    total = full_like(ids, 0)
    for column in range(first(width)):
        matches = ids == load_beyond(their_ids, ids_step * column, at.inside)
        total = total + where(matches, load_beyond(terms, step * column, at.inside), 0)
    return total


@inline
def put_at(
    at: Cursor, operand: Any, ids: Vector, values: Vector, step: Vector, width: Vector
) -> Vector:
    """`operand[ids] = values`, for the ids inside the row. Equal ids must have equal values."""
    offsets, inside = _locate(at.live, ids, step, width)
    store_beyond(operand, offsets, inside, values)
    return values
