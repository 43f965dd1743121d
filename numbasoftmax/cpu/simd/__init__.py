"""Explicit vectors for Numba. All the LLVM IR of the CPU kernels is in this package."""
