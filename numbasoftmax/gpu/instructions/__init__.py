"""The instructions that kernels are made of, each defined in NumPy.

The simulator runs these definitions. On a GPU, Numba compiles their twins, which for `tiles.py` are
in `compiling/ptx.py`, and for the other files in `compiling/ptx_*.py`.
Those that say "nested" also take tuples of tiles, such as a state.
"""

# ruff: noqa: F403
from .memory import *
from .selection import *
from .threads import *
from .tiles import *
