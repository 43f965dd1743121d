"""A real GPU, through the CUDA driver.

Numba's own launcher costs several times a small kernel, and cannot ask for a cluster. Here a launch
is one `struct.pack_into` and one foreign call.
"""

import contextlib
import ctypes
import functools
import operator
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from ..compiling.compiler import entry_point, to_cubin
from ..planning.argument import SCRATCH, STREAM, Blank, leaves
from ..planning.plan import Card
from ..planning.program import Kernel, Launch, Program

_CODES = {"int64": "q", "float32": "f", "float64": "d"}
_CONFIG = "IIIIIIIQQQ"  # CUlaunchConfig: grid, block, shared bytes, stream, attributes, count
_SIZE_AT = struct.calcsize(_CONFIG)  # the size of the parameters follows, and then the parameters


def check(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned."""
    if result[0]:
        status = cu.CUresult(result[0])
        full = status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise (MemoryError if full else RuntimeError)(f"the CUDA driver reports {status.name}")
    return result[-1]


class _Buffers(threading.local):
    """Where this thread packs its launches."""

    def __init__(self) -> None:
        memory = (ctypes.c_uint64 * 512)()
        start = ctypes.addressof(memory)
        extra = (ctypes.c_void_p * 5)(1, start + _SIZE_AT + 8, 2, start + _SIZE_AT, 0)
        current = ctypes.c_void_p()
        self.all = memory, ctypes.byref(memory), ctypes.byref(extra), current, ctypes.byref(current)


_buffers = _Buffers()


def _address(name: str) -> int:
    """Of a driver function, to call with ready-made arguments that nothing converts or checks."""
    return int(check(cu.cuGetProcAddress(name.encode(), 12000, 0)[:2]))


class Gpu:
    def __init__(self, ordinal: int) -> None:
        check(cu.cuInit(0))
        device, which = check(cu.cuDeviceGet(ordinal)), cu.CUdevice_attribute
        major, minor, processors = (
            check(cu.cuDeviceGetAttribute(getattr(which, f"CU_DEVICE_ATTRIBUTE_{name}"), device))
            for name in (
                "COMPUTE_CAPABILITY_MAJOR",
                "COMPUTE_CAPABILITY_MINOR",
                "MULTIPROCESSOR_COUNT",
            )
        )
        if (major, minor) < (7, 5):
            raise RuntimeError(f"the GPU has compute capability {major}.{minor}, but needs 7.5")
        self.card = Card((major, minor), processors)
        self.context = check(cu.cuDevicePrimaryCtxRetain(device))
        self.functions: dict[Kernel, int] = {}
        self.launch_kernel = ctypes.CFUNCTYPE(ctypes.c_int)(_address("cuLaunchKernelEx"))
        self.get_context = ctypes.PYFUNCTYPE(ctypes.c_int)(_address("cuCtxGetCurrent"))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        check(cu.cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def load(self, launch: Launch) -> int:
        if launch.kernel not in self.functions:
            cubin = to_cubin(launch.kernel)
            with self.current():
                module = check(cu.cuModuleLoadData(cubin))
                function = check(cu.cuModuleGetFunction(module, entry_point(cubin)))
                if launch.cluster > 8:
                    allow = _attribute("NON_PORTABLE_CLUSTER_SIZE_ALLOWED")
                    check(cu.cuFuncSetAttribute(function, allow, 1))
                if launch.shared:
                    fixed = check(cu.cuFuncGetAttribute(_attribute("SHARED_SIZE_BYTES"), function))
                    allow = _attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES")
                    check(cu.cuFuncSetAttribute(function, allow, self.card.shared - fixed))
            self.functions[launch.kernel] = int(function)
        return self.functions[launch.kernel]

    def launcher(self, program: Program) -> Callable[[list[Any]], None]:
        """A function that queues the program, given the values for its blanks."""
        pointer = ctypes.c_void_p.from_param
        steps = [(pointer(self.load(launch)), *_packer(launch)) for launch in program.launches]
        context, zeroed = int(self.context), program.zeroed
        launch_kernel, get_context = self.launch_kernel, self.get_context

        def queue(values: list[Any]) -> None:
            memory, config, extra, current, current_address = _buffers.all
            get_context(current_address)
            if current.value != context:
                with self.current():
                    return queue(values)
            if zeroed:
                check(cu.cuMemsetD32Async(values[SCRATCH], 0, zeroed // 4, values[STREAM]))
            for function, pack_into, pick, constants in steps:
                pack_into(memory, 0, *pick(constants + values))
                if status := launch_kernel(config, function, None, extra):
                    check((status,))

        return queue

    def capturing(self, stream: int) -> bool:
        with self.current():
            return bool(check(cu.cuStreamIsCapturing(stream)))

    def write(self, address: int, values: np.ndarray, stream: int) -> None:
        """The driver takes its own copy of the values, except in a graph."""
        with self.current():
            check(cu.cuMemcpyHtoDAsync(address, values.ctypes.data, values.nbytes, stream))

    def follow(self, streams: Sequence[int], others: Sequence[int]) -> None:
        """Make later work on `streams` wait for what `others` hold now. The host does not wait."""
        with self.current():
            for other in others:
                event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
                try:
                    check(cu.cuEventRecord(event, other))
                    for stream in streams:
                        check(cu.cuStreamWaitEvent(stream, event, 0))
                finally:
                    cu.cuEventDestroy(event)


def _packer(launch: Launch) -> tuple[Any, Any, list[Any]]:
    """How to lay out a launch: `pack_into(memory, 0, *pick(constants + values))`."""
    parameters = list(leaves(launch.work))
    codes = "".join(_CODES[p.dtype] if isinstance(p, Blank) else "q" for p in parameters)
    array, count = _launch_attributes(launch.cluster, launch.kernel.starts_early)
    attributes = ctypes.addressof(array), count
    shape = launch.grid, 1, 1, launch.kernel.block_size, 1, 1, launch.shared
    fields = [*shape, Blank(STREAM), *attributes, struct.calcsize(codes), *parameters]
    codes = f"{_CONFIG}Q{codes}"
    whole = struct.pack(codes, *(0 if isinstance(field, Blank) else field for field in fields))

    # Whatever lies between two blanks is packed now, and copied as one string at each launch.
    blanks = [(i, field) for i, field in enumerate(fields) if isinstance(field, Blank)]
    layout, constants, places, done = "=", [], [], 0
    for i, blank in blanks:
        end = struct.calcsize(codes[: i + 1])
        constants.append(whole[done : end - struct.calcsize(codes[i])])
        places += [len(constants) - 1, len(blanks) + 1 + blank.index]
        layout, done = f"{layout}{len(constants[-1])}s{codes[i]}", end
    pack_into = struct.Struct(f"{layout}{len(whole) - done}s").pack_into
    return pack_into, operator.itemgetter(*places, len(blanks)), [*constants, whole[done:]]


def _attribute(name: str) -> Any:
    return getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")


@functools.cache
def _launch_attributes(cluster: int, early: bool) -> tuple[Any, int]:
    """An array of CUlaunchAttribute, each an id, padding, and 64 bytes of value."""
    ids = cu.CUlaunchAttributeID
    wanted: list[Any] = []
    if cluster > 1:
        wanted.append((ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, 0, cluster, 1, 1))
    if early and check(cu.cuDriverGetVersion()) >= 12030:  # graphs refuse it before CUDA 12.3
        wanted.append((ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 0, 1))
    rows: list[Any] = [tuple(map(int, row)) for row in wanted]
    return (ctypes.c_uint32 * 18 * 2)(*rows), len(rows)
