"""Run GPU kernels, from their real source, with no GPU. It needs the `lab` extra.

>>> import numbasoftmax as ns
>>> ns.softmax(SimulatedArray(np.zeros(2, np.float32))).host
array([0.5, 0.5], dtype=float32)
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import arrays
from ...job import IMMEDIATE, ITEMSIZE, TALLY
from ...layout import extent
from ..compiling.compiler import source
from ..compiling.internals import Dim3, FakeCUDAModule
from ..compiling.specialise import specialise
from ..planning.plan import Card
from ..planning.program import ADDRESSES, SCRATCH, Program, filled
from . import machine
from .memory import DEVICES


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
        array = np.empty(shape, dtype)
        array.reshape(-1).view(np.uint8)[:] = 0xFF  # NaN, to expose what no thread writes
        return SimulatedArray(array)

    def writable(self, array: SimulatedArray) -> bool:
        return array.host.flags.writeable


arrays.KINDS[SimulatedArray] = _Simulated()


class _Shared:
    def array(self, shape: Any, dtype: Any, alignment: int | None = None) -> np.ndarray:
        caller = sys._getframe(1)
        kind = getattr(dtype, "name", dtype)  # a Numba type has the name of its NumPy type
        return machine.shared_array((id(caller.f_globals), caller.f_lasti), shape, kind)


class _Cuda(FakeCUDAModule):
    """The `cuda` of Numba's simulator, on the threads of `machine`, with shuffles added."""

    threadIdx = property(lambda _: Dim3(machine.state.thread.number, 0, 0))
    blockIdx = property(lambda _: Dim3(machine.state.thread.block.number, 0, 0))
    laneid = property(lambda _: machine.state.thread.number % 32)
    shared = _Shared()

    def syncthreads(self) -> None:
        machine.meet("block")

    def syncthreads_count(self, value: Any) -> int:
        return sum(map(bool, machine.meet("block", value).values()))

    def syncthreads_or(self, value: Any) -> int:
        return int(any(machine.meet("block", value).values()))

    def syncthreads_and(self, value: Any) -> int:
        return int(all(machine.meet("block", value).values()))

    def syncwarp(self, mask: int = -1) -> None:
        machine.meet("warp")

    def shfl_sync(self, mask: int, value: Any, source: int) -> Any:
        return machine.shuffle(value, lambda lane: source % 32)

    def shfl_xor_sync(self, mask: int, value: Any, distance: int) -> Any:
        return machine.shuffle(value, lambda lane: lane ^ distance)

    def shfl_up_sync(self, mask: int, value: Any, distance: int) -> Any:
        return machine.shuffle(value, lambda lane: lane - distance)

    def shfl_down_sync(self, mask: int, value: Any, distance: int) -> Any:
        return machine.shuffle(value, lambda lane: lane + distance)


def simulate(
    kernel: Any,
    grid: int,
    block: int,
    arguments: Sequence[Any],
    regions: Sequence[machine.Region] = (),
) -> None:
    """`kernel[grid, block](*arguments)` for any kernel. `instructions` may touch only `regions`."""
    fake = _Cuda((grid, 1, 1), (block, 1, 1), 0)
    function = specialise(kernel, {"cuda": fake})
    machine.run(functools.partial(function, *arguments), grid, block, 1, regions)


class Simulator:
    """Stands where `driver.Gpu` does. Its card is small, so that few rows fill it."""

    name, card = "the simulator", Card((9, 0), sms=0)

    def launcher(self, program: Program) -> Callable[[list[Any]], None]:
        steps = []
        for launch in program.launches:
            fake = _Cuda((launch.grid, 1, 1), (launch.kernel.block_size, 1, 1), 0)
            steps.append((launch, launch.params, source(launch.kernel, cuda=fake)))

        def run(values: list[Any]) -> None:
            regions = _regions(program, values)
            if program.zeroed:
                ctypes.memset(values[SCRATCH], 0, program.zeroed)
            for launch, work, function in steps:
                body = functools.partial(function, filled(work, values))
                machine.run(body, launch.grid, launch.kernel.block_size, launch.cluster, regions)

        return run

    def capturing(self, stream: int) -> bool:
        return False

    def write(self, address: int, values: np.ndarray, stream: int) -> None:
        ctypes.memmove(address, values.ctypes.data, values.nbytes)

    def zero(self, address: int, size: int, stream: int) -> None:
        ctypes.memset(address, 0, size)


DEVICES["simulator"] = Simulator()


def _regions(program: Program, values: list[Any]) -> list[machine.Region]:
    job, regions = program.placed.job, [(values[SCRATCH], values[SCRATCH] + program.scratch)]
    for operand, address in zip(job.operands, values[ADDRESSES:], strict=False):
        row = (job.sequences,) if job.get("offsets") and operand.per_row else job.row
        if operand.name == "offsets" or operand.role == TALLY:
            row = (job.teams * job.columns if operand.role == TALLY else job.sequences + 1,)
        low, high = extent(job.batch + row, operand.batch + operand.row, ITEMSIZE[operand.dtype])
        if operand.name == "table":
            high = job.entries * ITEMSIZE[operand.dtype]
        regions += [(address + low, address + high)] * (operand.dtype not in IMMEDIATE)
    return regions
