"""A GPU as a `Device`, with PyTorch tensors or with Numba device arrays."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib.util import find_spec
from math import prod
from typing import Any
from weakref import finalize

import numpy as np
from cuda.bindings import driver

from ..gpu.runtime import memory
from ..gpu.runtime.contexts import check
from .arrays import DEVIATION, Array, Call, Device, Host, Shape, as_numpy, as_tensor
from .results import PLANS_ONLY

COPY_THREADS, COPY_TILE = 256, 8


def open_gpu() -> Device:
    if find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            return TorchGpu()
    return NumbaGpu()


class Gpu(Device):
    """The part that needs only the driver. `stream` is the handle that all work is queued on."""

    kind = "gpu"

    def __init__(self, stream: int) -> None:
        gpu = memory.device(f"cuda:{int(check(driver.cuCtxGetDevice()))}")
        self.stream, self.cache_bytes = stream, gpu.card.l2
        self.name = gpu.name + PLANS_ONLY * bool(gpu.plays)
        self.half_dtype = "bfloat16" if gpu.card.architecture.has_bfloat16 else "float16"
        self.free_bytes = check(driver.cuMemGetInfo()[:2])
        self.spare_bytes = 0  # that may stay cached after `active`, to save allocating them again

    def synchronize(self) -> None:
        check(driver.cuCtxSynchronize())

    def seconds(self, calls: Sequence[Call]) -> list[float]:
        """The GPU's time for each call. All are queued first, so that it never runs dry."""
        events = [check(driver.cuEventCreate(0)) for _ in range(len(calls) + 1)]
        try:
            check(driver.cuEventRecord(events[0], self.stream))
            for call, end in zip(calls, events[1:], strict=True):
                call()
                check(driver.cuEventRecord(end, self.stream))
            self.synchronize()
            return [check(r) / 1e3 for r in map(driver.cuEventElapsedTime, events, events[1:])]
        finally:
            for event in events:
                driver.cuEventDestroy(event)

    def capture(self, call: Call) -> Call:
        """Record a call's work in a CUDA graph, and return its replay."""
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        check(driver.cuStreamBeginCapture(self.stream, relaxed))
        try:
            call()
        finally:
            ended = driver.cuStreamEndCapture(self.stream)
        graph = check(ended)
        executable = check(driver.cuGraphInstantiate(graph, 0))

        def replay() -> None:
            check(driver.cuGraphLaunch(executable, self.stream))

        finalize(replay, driver.cuGraphDestroy, graph)
        finalize(replay, driver.cuGraphExecDestroy, executable)
        return replay


class TorchGpu(Gpu):
    def __init__(self) -> None:
        import torch

        self.torch, self._stream = torch, torch.cuda.Stream()
        self._first_graph: Any = None  # keeps alive the pool of memory that later graphs share
        torch.cuda.synchronize()  # makes the context current
        super().__init__(self._stream.cuda_stream)

    @contextmanager
    def active(self) -> Iterator[None]:
        self.synchronize()
        with self.torch.cuda.stream(self._stream):
            yield
        self.synchronize()
        if self.torch.cuda.memory_reserved() > self.spare_bytes:
            self._first_graph = None
            self.torch.cuda.empty_cache()  # nothing else returns a dead graph's memory

    def capture(self, call: Call) -> Call:
        # PyTorch's allocator and random generator must know of the capture.
        graph = self.torch.cuda.CUDAGraph()
        first, self._first_graph = self._first_graph, None  # a failed capture spoils its pool
        pool = None if first is None else first.pool()
        graph.capture_begin(pool=pool, capture_error_mode="relaxed")
        try:
            call()
        except BaseException:
            with suppress(RuntimeError):  # which would only say that there was an earlier error
                graph.capture_end()
            raise
        graph.capture_end()
        self._first_graph = graph if first is None else first
        return graph.replay

    def empty(self, shape: Shape, dtype: str) -> Array:
        return self.torch.empty(shape, dtype=getattr(self.torch, dtype), device="cuda")

    def random(self, shape: Shape, dtype: str, seed: int) -> Array:
        generator = self.torch.Generator("cuda").manual_seed(seed)
        return self.empty(shape, dtype).normal_(0, DEVIATION, generator=generator)

    def put(self, values: Host) -> Array:
        return as_tensor(values).cuda()

    def repeat(self, values: Host, shape: Shape) -> Array:
        repeated = self.put(values.reshape(-1)).repeat(-(-prod(shape) // values.size))
        return repeated[: prod(shape)].view(shape)

    def gather(self, array: Array, index: Host) -> Host:
        return as_numpy(array.reshape(-1)[self.put(index)])

    def copies(self, source: Array, target: Array) -> Sequence[Call]:
        return partial(target.copy_, source), partial(self.torch.neg, source, out=target)

    def peak_bytes(self, call: Call) -> int | None:
        self.torch.cuda.reset_peak_memory_stats()
        before = self.torch.cuda.memory_allocated()
        call()
        return int(self.torch.cuda.max_memory_allocated() - before)


class NumbaGpu(Gpu):
    def __init__(self) -> None:
        from ..gpu.toolchain import cuda

        self.cuda: Any = cuda
        self._stream = self.cuda.stream()
        super().__init__(int(self._stream))

    @contextmanager
    def active(self) -> Iterator[None]:
        self.synchronize()
        with self.cuda.defer_cleanup():  # a graph writes to results that Python has dropped
            yield
            self.synchronize()
        self.cuda.current_context().deallocations.clear()

    def empty(self, shape: Shape, dtype: str) -> Array:
        return self.cuda.device_array(shape, np.dtype(dtype), stream=self._stream)

    def repeat(self, values: Host, shape: Shape) -> Array:
        array = self.empty(shape, values.dtype.name)
        start, size = _address(array), array.size * array.dtype.itemsize
        filled = self._upload(values.reshape(-1)[: array.size], start)
        while filled < size:
            self._copy(start, start + filled, min(filled, size - filled))
            filled *= 2
        return array

    def put(self, values: Host) -> Array:
        array = self.empty(values.shape, values.dtype.name)
        self._upload(np.ascontiguousarray(values), _address(array))
        return array

    def gather(self, array: Array, index: Host) -> Host:
        self.synchronize()
        rows = []
        for places in index:
            first = int(places.min())
            span = np.empty(places.max() + 1 - first, array.dtype)
            source = _address(array) + first * span.itemsize
            check(driver.cuMemcpyDtoH(span.ctypes.data, source, span.nbytes))
            rows.append(span[places - first])
        return np.stack(rows)

    def copies(self, source: Array, target: Array) -> Sequence[Call]:
        size = source.size * source.dtype.itemsize
        blocks = -(-source.size // (COPY_THREADS * COPY_TILE))
        kernel = _copy_kernel()[blocks, COPY_THREADS, self._stream]
        by_driver = partial(self._copy, _address(source), _address(target), size)
        return by_driver, partial(kernel, source, target)

    def _copy(self, source: int, target: int, size: int) -> None:
        check(driver.cuMemcpyDtoDAsync(target, source, size, self.stream))

    def _upload(self, values: Host, target: int) -> int:
        check(driver.cuMemcpyHtoDAsync(target, values.ctypes.data, values.nbytes, self.stream))
        self.synchronize()
        return values.nbytes


def _address(array: Array) -> int:
    return int(array.device_ctypes_pointer.value)


@cache
def _copy_kernel() -> Any:
    from ..gpu.toolchain import cuda

    @cuda.jit
    def copy(source: Array, target: Array) -> None:
        first = cuda.blockIdx.x * COPY_THREADS * COPY_TILE + cuda.threadIdx.x
        tile = cuda.local.array(COPY_TILE, np.float32)
        for k in range(COPY_TILE):
            tile[k] = source[min(first + k * COPY_THREADS, source.size - 1)]
        for k in range(COPY_TILE):
            if first + k * COPY_THREADS < source.size:
                target[first + k * COPY_THREADS] = tile[k]

    return copy
