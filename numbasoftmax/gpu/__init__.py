"""The GPU kernels, and what plans, compiles and launches them. `docs/gpu.md` is the map."""
