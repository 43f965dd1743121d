"""Packed sequences, for any operation: each is a row that a few threads stream through.

The first launch gives a few lanes to every sequence, and skips the long ones. The second has a
block for each stretch of `params.longest` elements, which takes a long sequence if one starts
there. `segments.py` is quicker, for the operations that it can run.

Whatever the offsets hold, everything that becomes an address is clamped first. A third launch
checks them: see `offsets.py`.
"""

from ..instructions import advance, divide, scalar
from ..settings import ACROSS, LONG, ROWS_PER_BLOCK
from ..tile import block_index, locate_row, row_in_block, thread_in_row, thread_index
from ..values import Params, Row
from .offsets import first_from, offsets_at
from .streamed import stream_row


def ragged_kernel(params: Params) -> None:
    """Stream through one sequence, as `streamed.py` does through a row."""
    thread = thread_in_row()
    place, heads = divide(block_index() * ROWS_PER_BLOCK + row_in_block(), params.sets)
    sequence = place
    if LONG:  # the sequence over the end of this block's stretch
        sequence = max(first_from(params, (place + 1) * params.longest) - 1, 0)
    exists, sequence = sequence < params.sequences, min(sequence, params.sequences - 1)
    start = max(0, min(scalar(offsets_at(params, sequence, True)), params.columns))
    length = max(start, min(scalar(offsets_at(params, sequence + 1, True)), params.columns)) - start
    if LONG:
        if length <= params.longest or start < place * params.longest:
            return
    else:
        exists = exists and length <= params.longest
    seen = advance(params, sequence, start)
    row = locate_row(seen, heads * ACROSS + thread_index() % ACROSS)
    live = row.live and exists
    stream_row(seen, Row(row.number, live, length if live else 0, row.temperature), (thread, 0))
