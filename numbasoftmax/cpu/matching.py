"""The gradient of `x[ids]` for many ids, whose terms are added up in a hash table."""

import math
from typing import Any

from numba import int64

from .compiling.compiler import inline
from .compiling.frame import Cursor, Frame
from .compiling.memory import peek, peek_lane, poke
from .compiling.vectors import Vector, cast, first, smaller, where
from .formats import load_beyond
from .hooks import Row
from .indexing import matching_sum
from .spec import ENTRIES, LINE, TABLE, TABLES

_FEW, _MOST = 128, ENTRIES // 4  # ids


@inline
def _entry(job: Frame, table: int, wanted: float) -> int:
    """The address of an id in a hash table, or of the empty entry where it belongs."""
    place = int64(wanted) * 0x9E3779B1 >> 20 if abs(wanted) < 2**31 else 0
    while True:
        entry = table + (place & ENTRIES - 1) * 2 * job.itemsize
        found, place = peek(entry, wanted), place + 1
        if (found == wanted) | (found != found):  # one branch, which is easy to foresee
            return entry


@inline
def _tabulate(
    at: Cursor, table: int, terms: Any, ids: Any, step: Vector, ids_step: Vector, count: int
) -> None:
    """Fill a hash table with each id and the sum of its terms. An empty entry is NaN and 0."""
    job = at.job
    for entry in range(table, table + ENTRIES * 2 * job.itemsize, job.size):
        poke(entry, where(job.lane_column & 1 == 0, math.nan, job.zero))
    for start in range(0, count, job.lanes):
        columns = cast(job.lane_column, int64) + start
        these = load_beyond(ids, ids_step * columns, columns < count)
        their_terms = load_beyond(terms, step * columns, columns < count)
        for lane in range(smaller(count - start, job.lanes)):
            if these[lane] == these[lane]:
                entry, term = _entry(job, table, these[lane]), their_terms[lane]
                poke(entry, these[lane])
                poke(entry + job.itemsize, peek(entry + job.itemsize, term) + term)


@inline
def sum_by_id(
    at: Cursor,
    row: Row,
    number: int,
    terms: Any,
    their_ids: Any,
    ids: Vector,
    step: Vector,
    ids_step: Vector,
    width: Vector,
) -> Vector:
    """For each id, the sum of the terms that have it. They are added in the order of their row.

    Comparing all pairs is quickest for few ids. More go in this sum's own hash table, which is
    filled when a pass starts on a row, or comes back to it from another.
    """
    job, total, count = at.job, at.job.zero, first(width)
    starts_at_0 = job.along and not (job.overlapped or at.across) and job.width <= _MOST
    if not (starts_at_0 and _FEW < count <= _MOST):
        return matching_sum(at, terms, their_ids, ids, step, ids_step, width)
    owner = row.known.scratch + TABLES + number * TABLE  # the row that the table after it is for
    if at.column == 0 or peek(owner, count) != at.row:
        poke(owner, at.row)
        _tabulate(at, owner + LINE, terms, their_ids, step, ids_step, count)
    for lane in range(job.lanes):
        found = peek_lane(_entry(job, owner + LINE, ids[lane]) + job.itemsize, total)
        total = where(job.lane_column == lane, found, total)
    return total
