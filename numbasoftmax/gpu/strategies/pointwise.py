"""Work that reduces nothing: each set of threads takes one chunk of one row."""

from ..grid import block_index, thread_index
from ..instructions import divide
from ..settings import GROUPS, OP, THREADS
from ..tile import cover, locate, store
from ..values import Work


def pointwise_kernel(work: Work) -> None:
    piece = block_index() * GROUPS + thread_index() // THREADS
    number, chunk = divide(piece, work.parts)
    row = locate(work, number)
    span = cover(work, row, 0, row.length, thread_index() % THREADS, chunk, parked=0)
    store(work, work.out, span, OP.compute(work, span))
