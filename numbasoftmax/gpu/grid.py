"""Where a thread stands.

The masks change no value. They prove that the index is not negative, so `//` and `%` by a power of
two compile to one instruction each, without Python's correction for signs.
"""

from .instructions import word
from .settings import ACROSS, BLOCK_SIZE, BLOCKS, GROUPS, HALO, PACK, THREADS
from .toolchain import cuda
from .values import Tile


def thread_index() -> int:
    return cuda.threadIdx.x & (BLOCK_SIZE - 1)


def block_index() -> int:
    return cuda.blockIdx.x & 0x7FFFFFFF


def row_and_thread() -> tuple[int, int]:
    """A thread's row, and its place among the threads of the block or cluster that share it."""
    block, place = block_index(), thread_index()
    group = block // BLOCKS * GROUPS + place // (ACROSS * THREADS)
    thread = block % BLOCKS * THREADS + place // ACROSS % THREADS
    number = (group * ACROSS + place % ACROSS) * PACK
    if HALO:
        number = (number - (block // BLOCKS + 1) * HALO) & (2**62 - 1)  # a negative one is no row
    return number, thread


def own_sectors(addresses: Tile, size: int) -> Tile:
    """Whether each sector starts among the rows that this block does not leave to the next."""
    place = thread_index() // (ACROSS * THREADS) * ACROSS + thread_index() % ACROSS
    start = word(place * PACK * size - (addresses & 31))
    return start < (GROUPS * ACROSS * PACK - HALO) * size
