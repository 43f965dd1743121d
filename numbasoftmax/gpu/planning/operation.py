"""The class that a job's kernels run: generated, written by hand, or an edit of either."""

from typing import Any

from ...job import INPUT, TALLY, Job
from ..compiling.generate import Variant, generated
from ..operations import OPERATIONS


def operation_of(job: Job, edits: tuple[tuple[str, Any], ...] = ()) -> Any:
    if isinstance(job.operation, str):
        original = OPERATIONS[job.operation]
    else:
        broadcast = frozenset(o.name for o in job.having(INPUT) if o not in job.sources)
        original = generated(
            job.operation, Variant(broadcast, tuple(o.name for o in job.having(TALLY)))
        )
    edit = dict(edits).get(original.__name__, original)
    if hasattr(edit, "operands") and edit.operands != original.operands:
        raise ValueError(
            f"the edit of {original.__name__} has the operands {edit.operands}, "
            f"but this call has {original.operands}"
        )
    return edit
