"""Where a thread stands.

The masks change no value. They prove that the index is not negative, so `//` and `%` by a power of
two compile to one instruction each, without Python's correction for signs.
"""

from .settings import ACROSS, BLOCK_SIZE, BLOCKS, GROUPS, PACK, THREADS
from .toolchain import cuda


def thread_index() -> int:
    return cuda.threadIdx.x & (BLOCK_SIZE - 1)


def block_index() -> int:
    return cuda.blockIdx.x & 0x7FFFFFFF


def row_and_thread() -> tuple[int, int]:
    """A thread's row, and its place among the threads of the block or cluster that share it."""
    block, place = block_index(), thread_index()
    group = block // BLOCKS * GROUPS + place // (ACROSS * THREADS)
    thread = block % BLOCKS * THREADS + place // ACROSS % THREADS
    return (group * ACROSS + place % ACROSS) * PACK, thread
