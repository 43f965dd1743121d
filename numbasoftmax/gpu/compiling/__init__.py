"""From a kernel and its constants to machine code, through Numba."""
