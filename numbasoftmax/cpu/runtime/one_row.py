"""A kernel as a Numba function, for one row of any width. It fills in the frame by itself."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numba
import numpy as np
from numba import literal_unroll

from ...job import ITEMSIZE, Job
from ..compiling.machine import pinned
from ..planning.plan import plan
from ..spec import BUFFER, FRAME, LINE, WHOLE
from .launch import Kernel, compiled, numbers_of, shape_of

ORIGIN, STRIDE, TEMPERATURE, RUN, WIDTH, PIECE = (
    FRAME.fields[name][1] // 8  # type: ignore[index]
    for name in ("origin", "row_stride", "temperature", "run", "width", "piece")
)


def runner(job: Job) -> Callable[..., None]:
    """`run(size, temperature, arrays)`, with an array of one axis for each operand.

    The job has `lengths`, so that a row of nothing can pass for one element that is masked.
    """
    chosen = plan(replace(job, invariant=True))
    chosen = replace(chosen, spec=replace(chosen.spec, blocked=True, overlapped=False))
    kernel, shape = Kernel(pinned(compiled(chosen.spec))), shape_of(*numbers_of(chosen))[0]
    template = np.frombuffer(bytes(FRAME.itemsize - len(shape)) + shape, np.int64).copy()
    along = np.array([not operand.per_row for operand in job.operands])
    itemsize = ITEMSIZE[chosen.spec.compute]

    @numba.njit
    def run(size: int, temperature: float, arrays: Any) -> None:
        frame, width = template.copy(), max(size, 1)
        scratch = np.empty(BUFFER + width * itemsize + 4 * LINE, np.uint8)
        start, slot = np.int64(scratch.ctypes.data), 0
        for array in literal_unroll(arrays):
            frame[ORIGIN + slot] = np.int64(array.ctypes.data) if array.size else start
            frame[STRIDE + slot] = array.strides[0] * along[slot]
            slot += 1  # noqa: SIM113  (`literal_unroll` cannot be enumerated)
        frame[RUN] = frame[WIDTH] = frame[PIECE] = width
        frame.view(np.float64)[TEMPERATURE] = temperature
        kernel(frame.ctypes.data, start + LINE + -start % LINE, WHOLE, 0, 1)
        _keep(frame, scratch, arrays)

    return run


@numba.extending.intrinsic
def _keep(_: Any, frame: Any, scratch: Any, arrays: Any) -> Any:
    """Numba frees an array after its last use, and cannot see the kernel's."""
    return numba.none(frame, scratch, arrays), lambda context, *_: context.get_dummy_value()


@numba.extending.register_jitable
def apart(row: Any, out: Any) -> Any:
    """The row, or a copy if writing `out` would change it before it is read."""
    start, end = _bounds(row)
    out_start, out_end = _bounds(out)
    is_out = row.ctypes.data == out.ctypes.data and row.strides == out.strides
    if end <= out_start or out_end <= start or (is_out and row.itemsize == out.itemsize):
        return row
    return row.copy()


@numba.extending.register_jitable
def _bounds(row: Any) -> tuple[Any, Any]:
    first = np.int64(row.ctypes.data)
    last = first + (row.size - 1) * row.strides[0]
    return min(first, last), max(first, last) + row.itemsize


_python_thread = numba.types.ExternalFunction("PyGILState_GetThisThreadState", numba.intp())


@numba.extending.register_jitable
def refuse_shapes() -> None:
    """Raise, unless this is one of Numba's own threads, where the exception would be lost."""
    if _python_thread():
        raise ValueError(
            "the rows, mask and out must have the same size, along axis 0, "
            "and out must not overlap itself"
        )
