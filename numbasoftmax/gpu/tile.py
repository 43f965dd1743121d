"""Which columns a thread holds, and their trip between memory and its registers."""

import math
from typing import Any

from ..graph.nodes import WIDEST
from .instructions import (
    arange,
    as_float,
    constant,
    early,
    fetched,
    first_where,
    fold_any,
    fold_max,
    fold_sum,
    has_nan,
    join,
    load_elements,
    load_vectors,
    maximum,
    narrow,
    offset,
    park_vectors,
    pitch,
    prefetch,
    repeat,
    scalar,
    seldom,
    shuffle_xor,
    spread,
    store_elements,
    store_vectors,
    tile_sum,
    where,
)
from .settings import (
    ACROSS,
    BLOCK_SIZE,
    CACHE_LINE,
    CARRY_BYTES,
    CHUNK,
    CLUSTER_SIZE,
    EDGES,
    EDGES_FROM,
    FILLED,
    FLOAT,
    FOLDED,
    HAS_CAUSAL,
    HAS_LENGTHS,
    HAS_TEMPERATURE,
    LANES,
    LIMITED,
    LINES_AHEAD,
    MARGIN,
    PACK,
    PARKED,
    ROWS_PER_BLOCK,
    SCALED,
    SEGMENTED,
    STRETCH,
    THREADS_PER_ROW,
    TWO_INPUTS,
    VECTOR_BYTES,
    VECTORS,
    WARPS,
    WIDTH,
)
from .temperature import temperature_of
from .toolchain import cuda
from .values import Operand, Params, Row, Slice, Tile

# Where a thread stands. The masks change no value: they prove that an index is not negative, so
# `//` and `%` by a power of two compile to one instruction each, with no correction for signs.


def thread_index() -> int:
    """`cuda.threadIdx.x`."""
    return cuda.threadIdx.x & (BLOCK_SIZE - 1)


def block_index() -> int:
    """`cuda.blockIdx.x`."""
    return cuda.blockIdx.x & 0x7FFFFFFF


def row_in_block() -> int:
    """Which of its block's ROWS_PER_BLOCK this thread works on."""
    return thread_index() // (ACROSS * THREADS_PER_ROW)


def thread_in_row() -> int:
    """This thread's number among those of its block that share its row."""
    return thread_index() // ACROSS % THREADS_PER_ROW


def row_of(group: int) -> int:
    """This thread's row, in the set of rows with this number."""
    return (group * ACROSS + thread_index() % ACROSS) * PACK


def row_and_thread() -> tuple[int, int]:
    """A thread's row, and its place among the threads of the block or cluster that share it."""
    block, place = block_index(), thread_index()
    group = block // CLUSTER_SIZE * ROWS_PER_BLOCK + place // (ACROSS * THREADS_PER_ROW)
    thread = block % CLUSTER_SIZE * THREADS_PER_ROW + place // ACROSS % THREADS_PER_ROW
    return row_of(group), thread


# Rows


def row_address(params: Params, operand: Operand, number: int) -> int:
    """The address of a row's first element in an operand."""
    return operand.address + offset(number, params.sizes, operand.batch)


def row_value(params: Params, operand: Operand, number: int) -> Tile:
    """The value of an operand that has one a row."""
    return load_elements(operand, row_address(params, operand, number), True, 0)


def set_row_value(params: Params, operand: Operand, row: Row, value: Tile) -> None:
    """Store a result that is one number a row."""
    address = row_address(params, operand, row.number)
    if HAS_LENGTHS:
        value = where(has_bad_length(params, row.number), math.nan, value)
    if PACK > 1:
        store_vectors(operand, arange(1) + address, row.live, value)
    else:
        store_elements(operand, address, row.live, value, 0)


def load_value(params: Params, operand: Operand, row: Row) -> Tile:
    """A row value of any type, as a float."""
    return as_float(row_value(params, operand, row.number), FLOAT)


def has_bad_length(params: Params, number: int) -> bool:
    """Whether the row's entry in `lengths` lies outside it. All its results are then NaN."""
    if HAS_LENGTHS:
        length = scalar(row_value(params, params.lengths, number))
        return (length < 0) | (length > params.columns)
    return False


def row_limit(params: Params, number: int) -> int:
    """How many columns `lengths` and `causal` leave of a row. A bad length leaves none."""
    limit = params.columns
    if HAS_CAUSAL:
        limit = max(0, min(limit, row_address(params, params.causal, number)))
    if HAS_LENGTHS:
        limit = min(limit, scalar(row_value(params, params.lengths, number)))
    return 0 if has_bad_length(params, number) else limit


def locate_row(params: Params, number: int) -> Row:
    """The row with this number: its length and its temperature.

    Spare threads get one of length 0, so that they still join every shuffle.
    """
    live = number < params.rows
    number = number if live else 0
    length = params.columns if live else 0
    if LIMITED:
        length = min(length, row_limit(params, number))
    if HAS_TEMPERATURE:
        return Row(
            number, live, length, temperature_of(row_value(params, params.temperature, number))
        )
    if SCALED:
        return Row(number, live, length, params.temperature)
    return Row(number, live, length, 0)


# Tiles


def partition(
    params: Params, row: Row, low: int, high: int, thread: int, chunk: int, parked: int
) -> Slice:
    """A thread's share of the columns from `low` to `high`: neighbours get neighbouring vectors.

    Columns before the first 16-byte boundary and after the last are dealt out one by one, so odd
    widths and misaligned rows keep their vectors. Longer rows take further chunks.
    """
    threads, head, end = THREADS_PER_ROW * CLUSTER_SIZE, 0, high
    if EDGES:
        phase = params.phase + offset(row.number, params.sizes, params.phases) + low
        head = min(high - low, (-phase & (WIDTH - 1)) + MARGIN)
        end = low + head + (max(0, high - low - head - MARGIN) & -WIDTH)
    if STRETCH:
        return partition_for_scans(row, (low, low + head, end, high), thread, chunk, parked)
    first = low + head + (chunk * VECTORS * threads + thread) * WIDTH
    steps = arange(VECTORS) * (threads * WIDTH)
    inside = steps < narrow(end - first)
    if FILLED:
        inside = where(arange(VECTORS) < FILLED, row.live, inside)
    if EDGES:
        place = arange(EDGES) * threads + thread
        edges = place + where(place < head, low, end - head)
        return Slice(row, first, steps, inside, edges, (edges < high) & (chunk == 0), parked, False)
    return Slice(row, first, steps, inside, 0, False, parked, False)


def partition_for_scans(
    row: Row, bounds: tuple[int, int, int, int], thread: int, chunk: int, parked: int
) -> Slice:
    """The same with a contiguous stretch for each warp: see `scan.py`.

    The bounds are those of the row's head, its vectors and its tail. The first half of the edges
    is for the head, which goes with the first stretch. The tail goes with the last vectors.
    """
    (low, start, end, high), lane, chunks = bounds, thread % LANES, 1
    if CARRY_BYTES:
        chunks = (high - low + CHUNK - 1) // CHUNK
    stretches = WARPS * CLUSTER_SIZE * chunks
    stretch = thread // LANES * chunks + chunk if chunk < chunks else stretches
    first, steps = start + stretch * STRETCH + lane * WIDTH, arange(VECTORS) * (LANES * WIDTH)
    inside = steps < narrow(end - first)
    if EDGES:
        in_head, place = arange(EDGES) < EDGES // 2, arange(EDGES) * LANES + lane
        edges = place + where(in_head, low, end - EDGES // 2 * LANES)
        is_last = stretch == min((end - start) // STRETCH, stretches - 1)
        edges_inside = where(in_head, (edges < start) & (stretch == 0), (edges < high) & is_last)
        return Slice(row, first, steps, inside, edges, edges_inside, parked, False)
    return Slice(row, first, steps, inside, 0, False, parked, False)


def chunks_in(row: Row) -> int:
    """How many chunks a pass takes. Scans shuffle in each, so a warp's lanes must then agree."""
    chunks = (row.length + CHUNK - 1) // CHUNK
    if STRETCH:
        for step in range(5):
            chunks = max(chunks, shuffle_xor(chunks, 1 << step))
    return chunks


def vector_addresses(params: Params, operand: Operand, slice: Slice) -> Tile:
    """Where each of the slice's vectors starts in an operand."""
    start = row_address(params, operand, slice.row.number)
    if FOLDED:
        return start + offset(slice.steps + slice.first, params.row_sizes, operand.row)
    return start + slice.first * pitch(operand) + slice.steps * pitch(operand)


def edge_addresses(params: Params, operand: Operand, slice: Slice) -> Tile:
    """Where each of the slice's single elements lies in an operand."""
    return row_address(params, operand, slice.row.number) + slice.edges * pitch(operand)


def load(params: Params, operand: Operand, slice: Any, fill: Any) -> Tile:
    """The thread's tile of an operand, with `fill` wherever the row has ended."""
    if SEGMENTED:
        return slice.loaded[early(operand)]
    if PARKED and early(operand) >= 0 and slice.parked:
        tile = load_vectors(operand, parking(operand, slice), slice.inside, fill)
    else:
        tile = load_vectors(operand, vector_addresses(params, operand, slice), slice.inside, fill)
    if EDGES:
        edges = load_elements(
            operand, edge_addresses(params, operand, slice), slice.edges_inside, fill
        )
        return join(tile, edges)
    return tile


def store(params: Params, operand: Operand, slice: Slice, tile: Tile) -> None:
    """Store the thread's tile to an operand, wherever the row has a column for it."""
    store_vectors(operand, vector_addresses(params, operand, slice), slice.inside, tile)
    if EDGES:
        store_elements(
            operand, edge_addresses(params, operand, slice), slice.edges_inside, tile, EDGES_FROM
        )


def parking(operand: Operand, slice: Slice) -> Tile:
    """Where the vectors wait in shared memory: next to those of neighbouring threads."""
    places = early(operand) * VECTORS + arange(VECTORS)
    return slice.parked + places * (BLOCK_SIZE * VECTOR_BYTES)


def park(params: Params, operand: Operand, slice: Slice) -> None:
    """Start to copy the slice's vectors to shared memory. `parked_wait` waits for them."""
    sources = vector_addresses(params, operand, slice)
    park_vectors(operand, parking(operand, slice), sources, slice.inside)


def fetch_ahead(params: Params, slice: Slice) -> None:
    """Start to bring the inputs of a later slice into L2."""
    prefetch(vector_addresses(params, fetched(params, 0), slice), slice.inside)
    if TWO_INPUTS:
        prefetch(vector_addresses(params, fetched(params, 1), slice), slice.inside)


def prefetch_row(params: Params, operand: Operand, number: int, thread: int) -> None:
    """The same for a whole contiguous row, with one request for each cache line."""
    starts = (arange(LINES_AHEAD) * (THREADS_PER_ROW * CLUSTER_SIZE) + thread) * CACHE_LINE
    size = params.columns * pitch(operand) if number < params.rows else 0
    prefetch(row_address(params, operand, number) + starts, starts < narrow(size))


def present(slice: Slice) -> Tile:
    """Whether each place of the tile holds a column."""
    if EDGES:
        return join(repeat(slice.inside, WIDTH), slice.edges_inside)
    return repeat(slice.inside, WIDTH)


def whole(slice: Slice, values: Tile) -> Tile:
    """With a value in every place, even if it is the same in all."""
    return where(present(slice) | True, values, values)


def may_hold(slice: Slice, column: int) -> bool:
    """False for most threads, at the cost of one comparison instead of one an element."""
    threads = LANES if STRETCH else THREADS_PER_ROW * (CLUSTER_SIZE & -CLUSTER_SIZE)
    near = (column - slice.first) & (threads * WIDTH - 1) < WIDTH
    if EDGES:
        return near | (scalar(fold_sum(slice.edges == column)) > 0)
    return near


def columns(slice: Slice) -> Tile:
    """The column of each place, as a float."""
    run = as_float(spread(slice.steps, WIDTH), FLOAT) + constant(slice.first, FLOAT)
    if EDGES:
        return join(run, as_float(slice.edges, FLOAT))
    return run


def is_column(slice: Slice, column: int) -> Tile:
    """Whether each place of the tile holds this column."""
    matches = spread(slice.steps, WIDTH) == narrow(column - slice.first)
    if EDGES:
        return join(matches, slice.edges == column)
    return matches


def is_before(slice: Slice, column: int) -> Tile:
    """Whether each place of the tile lies before this column."""
    before = spread(slice.steps, WIDTH) < narrow(column - slice.first)
    if EDGES:
        return join(before, slice.edges < column)
    return before


def pick(tile: Tile, slice: Slice, index: Tile) -> Tile:
    """The element in a column, from the one thread that holds it. The others give 0."""
    picked, column = constant(0.0, FLOAT), scalar(index)
    if may_hold(slice, column):
        picked = tile_sum(where(is_column(slice, column) & present(slice), tile, 0.0), slice)
    return picked


def load_element(params: Params, operand: Operand, row: Row, index: Tile) -> Tile:
    """The element in a column, straight from memory."""
    address = row_address(params, operand, row.number)
    address += offset(scalar(index), params.row_sizes, operand.row)
    return load_elements(operand, address, is_inside(row, index), 0.0)


def pick_stored(params: Params, operand: Operand, slice: Slice, index: Tile) -> Tile:
    """`pick` of an input. To load it again is quicker than to search the tile, and the row's other
    threads all wait for this one."""
    picked, column = constant(0.0, FLOAT), scalar(index)
    if may_hold(slice, column):
        holds = fold_any(slice.inside & (slice.steps == narrow(column - slice.first) & -WIDTH))
        if EDGES:
            holds |= fold_any(slice.edges_inside & (slice.edges == column))
        if holds:
            picked = load_element(params, operand, slice.row, index)
    return picked


def first_place(conditions: Tile, slice: Slice) -> Tile:
    """`WIDEST` less this thread's first column whose condition holds, or 0 if none does."""
    steps = as_float(spread(slice.steps, WIDTH), FLOAT)
    found = first_where(conditions, steps, math.inf)  # each is a constant, which costs no register
    place = maximum(constant(WIDEST - slice.first, FLOAT) - found, 0.0)
    if EDGES:
        places = join(steps * 0.0, WIDEST - as_float(slice.edges, FLOAT))
        return maximum(place, fold_max(where(conditions, places, 0.0)))
    return place


def first_nan(tile: Tile, slice: Slice) -> Tile:
    """The same for the first NaN, which is rare."""
    place = constant(0.0, FLOAT)
    if has_nan(tile):
        seldom()
        place = first_place(tile != tile, slice)
    return place


def less_at_column(tile: Tile, slice: Slice, index: Tile, amount: Tile) -> Tile:
    """The tile, with `amount` taken from one column. Most threads skip it."""
    tile = whole(slice, tile)
    if may_hold(slice, scalar(index)):
        tile = where(is_column(slice, scalar(index)), tile - amount, tile)
    return tile


def is_inside(row: Row, index: Tile) -> Tile:
    """Whether an index lies within the row."""
    return (index >= 0) & (index < row.length)


def lookup(table: Operand, indices: Tile, size: Tile) -> Tile:
    """The entries of a table, and NaN for an index outside it."""
    addresses = table.address + indices * table.row[-1]
    return load_elements(table, addresses, (indices >= 0) & (indices < size), math.nan)
