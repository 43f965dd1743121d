"""The CPU kernels. docs/cpu.md says how the parts fit."""

from ..job import Job, Runner
from ..shield import imported


def prepare(job: Job) -> Runner:
    """Plan a job, and compile its kernel or load it from disk."""
    return imported(f"{__name__}.runtime.launch").runner(job)
