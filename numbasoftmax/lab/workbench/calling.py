"""A kernel or a callable of the user's, on the user's own arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from numbasoftmax.job import FLOATS
from numbasoftmax.lab.cases import Case, Inputs
from numbasoftmax.lab.contenders import Skip
from numbasoftmax.lab.devices import Device, as_numpy, as_tensor, open_device
from numbasoftmax.lab.problems import several
from numbasoftmax.lab.workbench.mistakes import explained
from numbasoftmax.lab.workbench.variant import Function, Simulator, Variant, has_gpu, on_host


def call(
    variant: Variant, arrays: Sequence[Any], options: Mapping[str, Any], simulate: bool = False
) -> Any:
    """Rows lie along the last axis. Tensors give tensors, and anything else NumPy arrays.

    The options are settings, or the arrays of a reference's row values.
    """
    problem, options = variant.problem, dict(options)
    work = Case.of(problem, ()) if problem else Case(variant.operation or "softmax", ())
    named = [each.name for each in problem.row_values] if problem else []
    arrays = [*arrays, *(options.pop(name) for name in named if name in options)]
    if len(arrays) != len(work.operands):
        names = ", ".join(each.name for each in work.operands)
        raise TypeError(f"{variant.name} takes {names}, but was given {len(arrays)} array(s)")
    variant = variant.tuned(**options) if options else variant
    arrays = [each if _is_tensor(each) else np.asarray(each) for each in arrays]
    rows = [a for a, each in zip(arrays, work.operands, strict=True) if each.kind == "row"]
    shape = np.broadcast_shapes(*(tuple(row.shape) for row in rows))
    if not shape or not prod(shape):
        raise ValueError(
            f"{variant.name} takes rows of at least one element, not the shape {shape}"
        )
    dtype, taken = str(rows[0].dtype).removeprefix("torch."), variant.dtypes or FLOATS
    dtype = dtype if dtype in taken else "float32" if "float32" in taken else taken[0]
    whole = replace(work, shape=shape, dtype=dtype)
    case = replace(whole, shape=(prod(shape[:-1]), shape[-1]))
    device: Device = Simulator() if simulate or not has_gpu() else open_device()
    if isinstance(variant, Function):
        device = open_device(variant.device or "cpu")
    stays = hasattr(device, "torch") and getattr(rows[0], "is_cuda", False)
    with device.active(), explained(variant.parts):
        operands = [
            _placed(array, device, *whole.layout(each), case.layout(each)[0])
            for array, each in zip(arrays, case.operands, strict=True)
        ]
        try:
            made = several(variant.bind(Inputs.of(case, device, operands))())
        except Skip as reason:
            raise ValueError(f"{variant.name} cannot run on {shape}: {reason}") from None
        results = [
            (array if stays else on_host(array, device)).reshape(whole.layout(each)[0])
            for array, each in zip(made, case.results, strict=True)
        ]
    if _is_tensor(rows[0]):
        results = [as_tensor(result).to(rows[0].device) for result in results]
    return tuple(results) if len(results) > 1 else results[0]


def _is_tensor(array: Any) -> bool:
    return hasattr(array, "is_cuda")


def _placed(array: Any, device: Any, shape: Any, dtype: str, flat: Any) -> Any:
    """Contiguous, and aligned as a fresh array is."""
    if hasattr(device, "torch") and getattr(array, "is_cuda", False):
        array = array.detach().to(getattr(device.torch, dtype)).expand(shape).reshape(flat)
        return array.clone().contiguous() if array.data_ptr() % 16 else array.contiguous()
    values = np.broadcast_to(as_numpy(array), shape).reshape(flat)
    return device.put(np.array(values, dtype, order="C"))
