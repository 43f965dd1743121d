"""A variant on the user's own arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import numbasoftmax as ns
from numbasoftmax.gpu.runtime.simulator import SimulatedArray
from numbasoftmax.lab.arrays import Device, as_numpy
from numbasoftmax.lab.devices import open_device
from numbasoftmax.lab.workbench.library import Library
from numbasoftmax.lab.workbench.lookup import resolve
from numbasoftmax.lab.workbench.mistakes import explained
from numbasoftmax.lab.workbench.variant import Simulator, call, has_gpu, on_host


def run(variant: Any, x: Any, *more: Any, simulate: bool = False, **options: Any) -> Any:
    """The result of a variant or a formula on host values, as a NumPy array.

    GPU code runs on the GPU. With none, or with `simulate`, it runs on the simulator, where
    `print` and `breakpoint` work. The options are a variant's settings, or the keywords of a
    formula or of one of the library's functions: `run(ns.dropout, x, p=0.1, seed=7)`.
    """
    chosen = resolve(variant)
    if isinstance(chosen, Library):
        device: Device = Simulator() if simulate or not has_gpu() else open_device()
        device = open_device("cpu") if chosen.device == "cpu" else device
        return _library(chosen, (x, *more), device, options)
    arrays = [as_numpy(each) for each in (x, *more)]
    if not (chosen.problem or chosen.dtypes):
        arrays = [each.astype(np.float32) for each in arrays]
    return call(chosen, arrays, options, simulate)


def _library(
    variant: Library, arrays: Sequence[Any], device: Device, options: Mapping[str, Any]
) -> Any:
    def put(values: Any) -> Any:
        values = np.array(as_numpy(values), order="C")
        return SimulatedArray(values) if device.kind == "simulator" else device.put(values)

    def floats(values: Any) -> Any:
        values = as_numpy(values)
        return put(values if values.dtype.kind in "fV" else values.astype(float))

    problem = variant.problem
    with device.active(), variant.context()(), explained(variant.parts):
        if not problem:
            function = getattr(ns, variant.operation or "softmax")
            given = [floats(arrays[0]), *(put(a) if np.ndim(a) else a for a in arrays[1:])]
        else:
            function = problem.function.backward if problem.backward else problem.function
            tupled = problem.backward and problem.graph.tupled
            given = [tuple(map(floats, arrays[0])) if tupled else floats(arrays[0])]
            count = len(problem.function.rows) + problem.backward
            given += [*map(floats, arrays[1:count]), *arrays[count:]]
        masks = {name: put(a) for name, a in options.items() if name == "mask" and a is not None}
        result = function(*given, **{**options, **masks})
        if isinstance(result, tuple):
            return tuple(on_host(array, device) for array in result)
        return on_host(result, device)
