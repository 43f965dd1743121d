"""Work that reduces nothing: each set of threads takes one chunk of one row."""

from ..instructions import divide
from ..settings import OP, ROWS_PER_BLOCK, THREADS_PER_ROW
from ..tile import block_index, locate_row, partition, store, thread_index
from ..values import Params


def pointwise_kernel(params: Params) -> None:
    """Load a tile, compute on it and store it."""
    piece = block_index() * ROWS_PER_BLOCK + thread_index() // THREADS_PER_ROW
    number, chunk = divide(piece, params.parts)
    row = locate_row(params, number)
    slice = partition(params, row, 0, row.length, thread_index() % THREADS_PER_ROW, chunk, parked=0)
    store(params, params.out, slice, OP.compute(params, slice))
