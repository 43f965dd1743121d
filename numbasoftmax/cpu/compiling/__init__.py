"""The vector type and the linker: the only LLVM IR, and all use of Numba's extension API."""
