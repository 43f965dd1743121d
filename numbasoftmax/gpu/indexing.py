"""Loads and stores at computed columns, for `x[ids]` and its gradient: see `graph/indexing.py`.

The long row comes as a row value, so the planner sees only the short one. `step` is the bytes from
one of its columns to the next, and `width` is how many it has.
"""

from .hooks import live_places
from .instructions import (
    as_float,
    as_integer,
    constant,
    load_elements,
    scalar,
    store_elements,
    where,
)
from .settings import FLOAT
from .tile import row_address, whole
from .values import Operand, Params, Row, Slice, Tile


def _locate(
    params: Params, operand: Operand, row: Row, ids: Tile, step: Tile, width: Tile
) -> tuple[Tile, Tile]:
    """The address of each id's element, and whether it has one."""
    inside = (ids >= 0) & (ids < as_float(width, FLOAT))
    offsets = as_integer(where(inside, ids, 0.0)) * step
    return row_address(params, operand, row.number) + offsets, inside


def gather(params: Params, operand: Operand, row: Row, ids: Tile, step: Tile, width: Tile) -> Tile:
    """`operand[ids]` as floats, and 0 for an id outside the row."""
    addresses, inside = _locate(params, operand, row, ids, step, width)
    return as_float(load_elements(operand, addresses, inside, 0), FLOAT)


def matching_sum(
    params: Params,
    terms: Operand,
    their_ids: Operand,
    row: Row,
    ids: Tile,
    step: Tile,
    ids_step: Tile,
    width: Tile,
) -> Tile:
    """For each id, the sum of the terms that have it. They are added in the order of their row."""
    total = where(ids == ids, constant(0.0, FLOAT), 0.0)
    term_at = row_address(params, terms, row.number)
    id_at = row_address(params, their_ids, row.number)
    left = scalar(width)
    while left > 0:  # products for the addresses would take most of the instructions
        their_id = as_float(load_elements(their_ids, id_at, True, 0), FLOAT)
        term = as_float(load_elements(terms, term_at, True, 0), FLOAT)
        total = where(ids == their_id, total + term, total)
        term_at, id_at, left = term_at + scalar(step), id_at + scalar(ids_step), left - 1
    return total


def put_at(
    params: Params, operand: Operand, slice: Slice, ids: Tile, values: Tile, step: Tile, width: Tile
) -> Tile:
    """`operand[ids] = values`, for the ids inside the row. Equal ids must have equal values."""
    addresses, inside = _locate(params, operand, slice.row, whole(slice, ids), step, width)
    store_elements(operand, addresses, inside & live_places(params, slice), values, 0)
    return values
