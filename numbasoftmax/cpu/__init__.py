"""The CPU kernels. docs/cpu.md says how the parts fit."""

import functools

from ..job import Job, Runner
from ..shield import imported
from . import edits


def prepare(job: Job) -> Runner:
    """Plan a job, and compile its kernel or load it from disk."""
    runner = imported(f"{__name__}.runtime.launch").runner
    if not edits.ever_used:
        return runner(job)
    under = functools.lru_cache(maxsize=16)(lambda _: runner(job))  # the planner reads the edits
    return lambda *arguments: under(edits.current.get())(*arguments)
