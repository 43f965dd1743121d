"""Work that reduces nothing: each group of threads takes one chunk of one set of rows."""

from ..settings import OP, ROWS_PER_BLOCK
from ..tile import block_index, locate_row, partition, row_in_block, row_of, store, thread_in_row
from ..values import Params
from .split import locate_piece


def pointwise_kernel(params: Params) -> None:
    """Load a tile, compute on it and store it."""
    group, chunk = locate_piece(params, block_index() * ROWS_PER_BLOCK + row_in_block())
    row = locate_row(params, row_of(group))
    slice = partition(params, row, 0, row.length, thread_in_row(), chunk, parked=0)
    store(params, params.out, slice, OP.compute(params, slice))
