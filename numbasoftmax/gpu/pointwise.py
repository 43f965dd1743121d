"""Work that reduces nothing: each set of threads takes one chunk of one row."""

from .settings import GROUPS, OP, THREADS
from .tile import cover, locate, store
from .toolchain import cuda
from .values import Work


def pointwise_kernel(work: Work) -> None:
    piece = cuda.blockIdx.x * GROUPS + cuda.threadIdx.x // THREADS
    row = locate(work, piece // work.parts)
    span = cover(work, row, 0, row.length, cuda.threadIdx.x % THREADS, piece % work.parts)
    store(work, work.out, span, OP.compute(work, span))
