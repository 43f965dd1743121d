"""Run GPU kernels, from their real source, with no GPU. It needs the `lab` extra.

>>> import numbasoftmax as ns
>>> ns.softmax(SimulatedArray(np.zeros(2, np.float32))).host
array([0.5, 0.5], dtype=float32)
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ... import arrays
from ...job import IMMEDIATE, ITEMSIZE, POSITION, TALLY, TOP
from ...layout import extent
from ..compiling.compiler import source
from ..compiling.specialise import specialise
from ..planning.argument import ADDRESSES, SCRATCH, filled
from ..planning.plan import Card
from ..planning.program import Program
from . import intrinsics, machine
from .memory import DEVICES
from .simulated_cuda import BUILTINS, LIBDEVICE, MATH, Cuda, Memory


@dataclass(eq=False)
class SimulatedArray:
    """A NumPy array that the public functions treat as one on a GPU."""

    host: np.ndarray

    def transpose(self, axes: tuple[int, ...]) -> "SimulatedArray":
        return SimulatedArray(self.host.transpose(axes))


class _Simulated(arrays.DeviceKind):
    def take(self, name: str, array: SimulatedArray) -> tuple[SimulatedArray, arrays.Signature]:
        return array, self.signature(array)

    def signature(self, array: SimulatedArray) -> arrays.Signature:
        return self, array.host.dtype, array.host.shape, array.host.strides, "simulator"

    def address(self, array: SimulatedArray) -> int:
        return array.host.ctypes.data

    def empty(self, like: Any, shape: tuple[int, ...], dtype: np.dtype) -> SimulatedArray:
        return SimulatedArray(machine.allocate(shape, dtype))

    def writable(self, array: SimulatedArray) -> bool:
        return array.host.flags.writeable


arrays.KINDS[SimulatedArray] = _Simulated()


def simulate(kernel: Any, grid: int, block: int, arguments: Sequence[Any], inputs: int = 0) -> None:
    """`kernel[grid, block](*arguments)` for any kernel, on NumPy arrays.

    Nothing can race on the first `inputs` arrays, which it only reads, so they are not watched.
    """
    function = specialise(kernel, BUILTINS, twin=functools.partial(_twin, Cuda(grid, block)))
    written = [each for each in arguments[inputs:] if isinstance(each, np.ndarray)]

    def watched(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        if machine.state.log is None and not any(np.may_share_memory(value, w) for w in written):
            return value
        return Memory.of(value, "global")

    regions = [byte_bounds(each) for each in arguments if isinstance(each, np.ndarray)]
    machine.run(functools.partial(function, *map(watched, arguments)), grid, block, 1, regions)


def _twin(fake: Cuda, value: Any) -> Any:
    """What stands in for a global of a simulated kernel, under whatever name it was imported."""
    if isinstance(value, ModuleType):
        twins = {"numba.cuda": fake, "numba.cuda.libdevice": LIBDEVICE, "math": MATH}
        return twins.get(value.__name__, value)
    if intrinsics.is_intrinsic(value):
        return intrinsics.simulated(value)
    home = {"numba.cuda.libdevice": LIBDEVICE, "math": MATH}.get(getattr(value, "__module__", ""))
    return getattr(home, value.__name__, value) if home else value


class Simulator:
    """Stands where `driver.Gpu` does. Its card is small, so that few rows fill it."""

    name, card = "the simulator", Card((9, 0), sms=0)

    def launcher(self, program: Program) -> Callable[[list[Any]], None]:
        steps = []
        for launch in program.launches:
            fake = Cuda(launch.grid, launch.kernel.block_size)
            steps.append((launch, launch.params, source(launch.kernel, cuda=fake)))

        def run(values: list[Any]) -> None:
            regions = _regions(program, values)
            if program.zeroed:
                ctypes.memset(values[SCRATCH], 0, program.zeroed)
            for launch, work, function in steps:
                body = functools.partial(function, filled(work, values))
                together = dict(launch.kernel.settings)["CLUSTER_SIZE"]
                machine.run(body, launch.grid, launch.kernel.block_size, together, regions)

        return run

    def capturing(self, stream: int) -> bool:
        return False

    def write(self, address: int, values: np.ndarray, stream: int) -> None:
        ctypes.memmove(address, values.ctypes.data, values.nbytes)


DEVICES["simulator"] = Simulator()


def _regions(program: Program, values: list[Any]) -> list[machine.Region]:
    job, regions = program.placed.job, [(values[SCRATCH], values[SCRATCH] + program.scratch)]
    given = list(zip(job.operands, values[ADDRESSES:], strict=False))
    integers = {operand.name: value for operand, value in given if operand.dtype == POSITION}
    widest = max((n for name, n in integers.items() if name.startswith("width")), default=1)
    for operand, address in given:
        row = (job.sequences,) if job.get("offsets") and operand.per_row else job.row
        row = (job.top,) if operand.role == TOP else row
        if operand.name == "offsets" or operand.role == TALLY:
            row = (job.teams * job.columns if operand.role == TALLY else job.sequences + 1,)
        low, high = extent(job.batch + row, operand.batch + operand.row, ITEMSIZE[operand.dtype])
        if operand.name == "table":
            high = job.entries * ITEMSIZE[operand.dtype]
        reach = integers.get(f"step_{operand.name}", 0) * (widest - 1)  # see `gpu/indexing.py`
        low, high = low + min(reach, 0), high + max(reach, 0)
        regions += [(address + low, address + high)] * (operand.dtype not in IMMEDIATE)
    return regions
