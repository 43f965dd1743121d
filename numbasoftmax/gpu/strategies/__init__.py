"""The hand-written kernels. Each moves rows through the machine, for any operation."""
