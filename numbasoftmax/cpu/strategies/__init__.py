"""The hand-written kernels. Each moves rows through the caches, for any operation."""
