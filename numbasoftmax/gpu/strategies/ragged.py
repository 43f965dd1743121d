"""Packed sequences, for any operation: each is a row that a team streams through.

The first launch gives a team to every sequence, and skips the long ones. The second has a block
for each stretch of `work.longest` elements, which takes a long sequence if one starts there.
`segments.py` is quicker, for the operations that it can run.

Whatever the offsets hold, everything that becomes an address is clamped first.
"""

from ..grid import block_index, thread_index
from ..instructions import advance, divide, scalar
from ..settings import ACROSS, GROUPS, LONG, THREADS
from ..tile import locate
from ..values import Row, Work
from .segments import first_from, offsets_at
from .streamed import stream_row


def ragged_kernel(work: Work) -> None:
    team, thread = thread_index() // (THREADS * ACROSS), thread_index() // ACROSS % THREADS
    place, heads = divide(block_index() * GROUPS + team, work.sets)
    sequence = place
    if LONG:  # the sequence over the end of this block's stretch
        sequence = max(first_from(work, (place + 1) * work.longest) - 1, 0)
    exists, sequence = sequence < work.sequences, min(sequence, work.sequences - 1)
    start = max(0, min(scalar(offsets_at(work, sequence, True)), work.columns))
    length = max(start, min(scalar(offsets_at(work, sequence + 1, True)), work.columns)) - start
    if LONG:
        if length <= work.longest or start < place * work.longest:
            return
    else:
        exists = exists and length <= work.longest
    seen = advance(work, sequence, start)
    row = locate(seen, heads * ACROSS + thread_index() % ACROSS)
    live = row.live and exists
    stream_row(seen, Row(row.number, live, length if live else 0, row.temperature), (thread, 0))
