"""Which columns a thread holds, and their trip between memory and its registers."""

import math
from typing import Any

from . import instructions as do
from .grid import own_sectors
from .instructions import arange, fold_sum, join, offset, pitch, repeat, scalar, spread, where
from .settings import (
    BLOCK_SIZE,
    BLOCKS,
    EDGES,
    EDGES_FROM,
    FILLED,
    FLOAT,
    FOLDED,
    HALO,
    HAS_CAUSAL,
    HAS_LENGTHS,
    HAS_TEMPERATURE,
    LINE,
    MARGIN,
    PACK,
    PARKED,
    SCALED,
    SEGMENTED,
    THREADS,
    VECTOR_BYTES,
    VECTORS,
    WIDTH,
)
from .temperature import temperature_of
from .values import Operand, Row, Span, Tile, Work


def row_address(work: Work, operand: Operand, number: int) -> int:
    return operand.address + offset(number, work.sizes, operand.batch)


def row_value(work: Work, operand: Operand, number: int) -> Tile:
    """The value of an operand that has one a row."""
    return do.load(operand, row_address(work, operand, number), True, 0)


def set_row_value(work: Work, operand: Operand, row: Row, value: Tile) -> None:
    address = row_address(work, operand, row.number)
    if PACK > 1:
        do.store_vectors(operand, arange(1) + address, row.live, value)
    else:
        do.store(operand, address, row.live, value, 0)


def load_value(work: Work, operand: Operand, row: Row) -> Tile:
    """A row value of any type, as a float."""
    return do.as_float(row_value(work, operand, row.number), FLOAT)


def locate(work: Work, number: int) -> Row:
    """A row. Spare threads get one of length 0, so that they still join every shuffle."""
    live = number < work.rows
    number = number if live else 0
    length = work.columns if live else 0
    if HAS_CAUSAL:
        length = max(0, min(length, row_address(work, work.causal, number)))
    if HAS_LENGTHS:
        length = max(0, min(length, scalar(row_value(work, work.lengths, number))))
    if HAS_TEMPERATURE:
        return Row(number, live, length, temperature_of(row_value(work, work.temperature, number)))
    if SCALED:
        return Row(number, live, length, work.temperature)
    return Row(number, live, length, 0)


def cover(work: Work, row: Row, low: int, high: int, thread: int, chunk: int, parked: int) -> Span:
    """A thread's share of the columns from `low` to `high`: neighbours get neighbouring vectors.

    Columns before the first 16-byte boundary and after the last are dealt out one by one, so odd
    widths and misaligned rows keep their vectors. Longer rows take further chunks.
    """
    team, head, end = THREADS * BLOCKS, 0, high
    if EDGES:
        phase = work.phase + offset(row.number, work.sizes, work.phases) + low
        head = min(high - low, (-phase & (WIDTH - 1)) + MARGIN)
        end = low + head + (max(0, high - low - head - MARGIN) & -WIDTH)
    first = low + head + (chunk * VECTORS * team + thread) * WIDTH
    steps = arange(VECTORS) * (team * WIDTH)
    inside = steps < do.narrow(end - first)
    if FILLED:
        inside = where(arange(VECTORS) < FILLED, row.live, inside)
    if EDGES:
        place = arange(EDGES) * team + thread
        edges = place + where(place < head, low, end - head)
        return Span(row, first, steps, inside, edges, (edges < high) & (chunk == 0), parked, False)
    return Span(row, first, steps, inside, 0, False, parked, False)


def vector_addresses(work: Work, operand: Operand, span: Span) -> Tile:
    start = row_address(work, operand, span.row.number)
    if FOLDED:
        return start + offset(span.steps + span.first, work.row_sizes, operand.row)
    return start + span.first * pitch(operand) + span.steps * pitch(operand)


def edge_addresses(work: Work, operand: Operand, span: Span) -> Tile:
    return row_address(work, operand, span.row.number) + span.edges * pitch(operand)


def load(work: Work, operand: Operand, span: Any, fill: Any) -> Tile:
    """The thread's tile of an operand, with `fill` wherever the row has ended."""
    if SEGMENTED:
        return span.loaded[do.early(operand)]
    if PARKED and do.early(operand) >= 0 and span.parked:
        tile = do.load_vectors(operand, parking(operand, span), span.inside, fill)
    else:
        tile = do.load_vectors(operand, vector_addresses(work, operand, span), span.inside, fill)
    if EDGES:
        edges = do.load(operand, edge_addresses(work, operand, span), span.edges_inside, fill)
        return join(tile, edges)
    return tile


def store(work: Work, operand: Operand, span: Span, tile: Tile) -> None:
    addresses, inside = vector_addresses(work, operand, span), span.inside
    if HALO and not LINE:
        inside = inside & own_sectors(addresses, 32 // HALO)
    do.store_vectors(operand, addresses, inside, tile)
    if EDGES:
        do.store(operand, edge_addresses(work, operand, span), span.edges_inside, tile, EDGES_FROM)


def parking(operand: Operand, span: Span) -> Tile:
    """Where the vectors wait in shared memory: next to those of neighbouring threads."""
    places = do.early(operand) * VECTORS + arange(VECTORS)
    return span.parked + places * (BLOCK_SIZE * VECTOR_BYTES)


def park(work: Work, operand: Operand, span: Span) -> None:
    sources = vector_addresses(work, operand, span)
    do.park_vectors(operand, parking(operand, span), sources, span.inside)


def present(span: Span) -> Tile:
    """Whether each place of the tile holds a column."""
    if EDGES:
        return join(repeat(span.inside, WIDTH), span.edges_inside)
    return repeat(span.inside, WIDTH)


def whole(span: Span, values: Tile) -> Tile:
    """With a value in every place, even if it is the same in all."""
    return where(present(span) | True, values, values)


def may_hold(span: Span, column: int) -> bool:
    """False for most threads, at the cost of one comparison instead of one an element."""
    near = (column - span.first) & (THREADS * (BLOCKS & -BLOCKS) * WIDTH - 1) < WIDTH
    if EDGES:
        return near | (scalar(fold_sum(span.edges == column)) > 0)
    return near


def columns(span: Span) -> Tile:
    """The column of each place, as a float."""
    run = do.as_float(spread(span.steps, WIDTH), FLOAT) + do.constant(span.first, FLOAT)
    if EDGES:
        return join(run, do.as_float(span.edges, FLOAT))
    return run


def is_column(span: Span, column: int) -> Tile:
    matches = spread(span.steps, WIDTH) == do.narrow(column - span.first)
    if EDGES:
        return join(matches, span.edges == column)
    return matches


def pick(tile: Tile, span: Span, index: Tile) -> Tile:
    """The element in a column, from the one thread that holds it. The others give 0."""
    picked, column = do.constant(0.0, FLOAT), scalar(index)
    if may_hold(span, column):
        picked = do.tile_sum(where(is_column(span, column) & present(span), tile, 0.0), span)
    return picked


def less_at_column(tile: Tile, span: Span, index: Tile, amount: Tile) -> Tile:
    """The tile, with `amount` taken from one column. Most threads skip it."""
    tile = whole(span, tile)
    if may_hold(span, scalar(index)):
        tile = where(is_column(span, scalar(index)), tile - amount, tile)
    return tile


def is_inside(row: Row, index: Tile) -> Tile:
    return (index >= 0) & (index < row.length)


def lookup(table: Operand, indices: Tile, size: Tile) -> Tile:
    """The entries of a table, and NaN for an index outside it."""
    addresses = table.address + indices * table.row[-1]
    return do.load(table, addresses, (indices >= 0) & (indices < size), math.nan)
