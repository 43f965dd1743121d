"""Where a thread stands.

The masks change no value. They prove that the index is not negative, so `//` and `%` by a power of
two compile to one instruction each, without Python's correction for signs.
"""

from .settings import BLOCK_SIZE
from .toolchain import cuda


def thread_index() -> int:
    return cuda.threadIdx.x & (BLOCK_SIZE - 1)


def block_index() -> int:
    return cuda.blockIdx.x & 0x7FFFFFFF
