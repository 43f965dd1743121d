"""The CPU kernels. docs/cpu.md says how the parts fit."""

from ..job import Job, Runner


def prepare(job: Job) -> Runner:
    """Plan a job, and compile its kernel or load it from disk."""
    from .runtime.launch import runner  # importing the package does not wait for Numba

    return runner(job)
