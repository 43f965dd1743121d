"""A real GPU, through the CUDA driver.

Numba's own launcher costs several times a small kernel, and cannot ask for a cluster. Here a launch
is one `struct.pack_into` and one foreign call, in a function that is generated for its kernel.
"""

import ctypes
import functools
import hashlib
import operator
import os
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from ..._shortcuts import forget_shortcuts
from ..compiling.compiler import entry_point, to_cubin
from ..planning.argument import SCRATCH, STREAM, Blank, leaves
from ..planning.program import Kernel, Launch, Program
from .contexts import AS_CARD, Contexts, allow, as_another_card, card_of, check, entered

_CODES = {"int64": "q", "float32": "f", "float64": "d"}
_CONFIG = "IIIIIIIQQQ"  # CUlaunchConfig: grid, block, shared bytes, stream, attributes, count
_SIZE_AT = struct.calcsize(_CONFIG)  # the size of the parameters follows, and then the parameters
_MOST_STREAMS = 1024  # that a context remembers as its own
_MOST_KERNELS = 1024  # that it finds without their code. Each keeps its operation's source alive


class _Buffers(threading.local):
    """Where this thread packs its launches."""

    def __init__(self) -> None:
        memory = (ctypes.c_uint64 * 512)()
        start = ctypes.addressof(memory)
        extra = (ctypes.c_void_p * 5)(1, start + _SIZE_AT + 8, 2, start + _SIZE_AT, 0)
        current = ctypes.c_uint64()
        self.all = memory, ctypes.byref(memory), ctypes.byref(extra), current, ctypes.byref(current)


_buffers = _Buffers()


def _address(name: str) -> int:
    """Of a driver function, to call with ready-made arguments that nothing converts or checks."""
    return int(check(cu.cuGetProcAddress(name.encode(), 12000, 0)[:2]))


class Gpu:
    """A card as one context has it: by default the primary context, with all of the SMs.

    A green context has only some, and a context that was reset has lost its kernels. So each is a
    `Gpu` of its own, with its own plans, and a launch checks that it has come to the right one.
    """

    def __init__(self, ordinal: int, context: Any = None, first: "Gpu | None" = None) -> None:
        self.contexts: Contexts = first.contexts if first else Contexts(ordinal)
        self.context = self.contexts.primary() if context is None else context
        self.ordinal, self.identity = ordinal, int(check(cu.cuCtxGetId(self.context)))
        real, self.plays = card_of(self.context, self.contexts.device), os.environ.get(AS_CARD)
        self.card = as_another_card(real, self.plays) if self.plays else real
        self.capability = real.capability
        self.functions: dict[Kernel, _Loaded] = {}
        self.handles: dict[bytes, Any] = {}  # of all the functions, by a digest of their code
        self.streams: set[int] = set()
        self.launch_kernel = ctypes.CFUNCTYPE(ctypes.c_int)(_address("cuLaunchKernelEx"))
        self.get_identity = ctypes.PYFUNCTYPE(ctypes.c_int)(_address("cuCtxGetId"))
        self.family: dict[tuple[int, int], Gpu] = first.family if first else {}
        self.family[int(self.context), self.identity] = self

    @functools.cached_property
    def name(self) -> str:
        name = check(cu.cuDeviceGetName(256, self.contexts.device)).split(b"\0")[0].decode().strip()
        return f"{name} with {self.plays} plans" if self.plays else str(name)

    def owner(self, stream: int) -> "Gpu":
        """Where work on a stream runs. A handle may be used again, but an identity never is."""
        context = self.contexts.of_stream(stream)
        key = int(context), int(check(cu.cuCtxGetId(context)))
        gpu = self.family.get(key) or Gpu(self.ordinal, context, self)
        if gpu is not self:
            self.streams.discard(stream)
        if len(gpu.streams) > _MOST_STREAMS:
            gpu.streams.clear()
        gpu.streams.add(stream)
        return gpu

    def load(self, launch: Launch) -> "_Loaded":
        """Code is never unloaded, since a CUDA graph may replay it at any time."""
        if loaded := self.functions.get(launch.kernel):
            return loaded
        cubin = to_cubin(launch.kernel, self.capability)
        digest = hashlib.sha256(cubin).digest()
        with entered(self.context):
            if digest not in self.handles:
                module = check(cu.cuModuleLoadData(cubin))
                self.handles[digest] = check(cu.cuModuleGetFunction(module, entry_point(cubin)))
            allow(self.handles[digest], launch.cluster, self.card.shared if launch.shared else 0)
        if len(self.functions) >= _MOST_KERNELS:
            self.functions.clear()
            forget_shortcuts()  # which would load their kernels again, perhaps in a dead context
        self.functions[launch.kernel] = loaded = _loaded(int(self.handles[digest]), launch)
        return loaded

    def launcher(self, program: Program) -> Callable[[list[Any]], "Gpu | None"]:
        """A function that queues the program, given the values for its blanks.

        If the stream is another context's, it queues nothing and returns that context's `Gpu`.
        """
        steps, blanks = list[Any](), list[tuple[int, ...]]()
        for launch in program.launches:
            loaded = self.load(launch)
            steps += loaded.function, loaded.pack_into, *loaded.between(launch)
            blanks.append(loaded.blanks)
        calls = self.get_identity, self.identity, self.streams, self.launch_kernel, self.detour
        make = _queue_maker(tuple(blanks), bool(program.zeroed))
        return make(*calls, program.zeroed, *steps)

    def detour(self, queue: Callable[..., Any], values: list[Any]) -> "Gpu | None":
        """For a stream that is new, or a context that is not the current one."""
        if (owner := self.owner(values[STREAM])) is not self:
            return owner
        with entered(self.context):
            return queue(values, sure=True)

    def capturing(self, stream: int) -> bool:
        with entered(self.contexts.of_stream(stream)):
            return bool(check(cu.cuStreamIsCapturing(stream)))

    def write(self, address: int, values: np.ndarray, stream: int) -> None:
        """The driver takes its own copy of the values, except in a graph."""
        with entered(self.contexts.of_stream(stream)):
            check(cu.cuMemcpyHtoDAsync(address, values.ctypes.data, values.nbytes, stream))

    def follow(self, streams: Sequence[int], others: Sequence[int]) -> None:
        """Make later work on `streams` wait for what `others` hold now. The host does not wait."""
        contexts = {stream: self.contexts.of_stream(stream) for stream in (*streams, *others)}
        for other in others:
            with entered(contexts[other]):
                event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
                try:
                    check(cu.cuEventRecord(event, other))
                    for stream in streams:
                        with entered(contexts[stream]):
                            check(cu.cuStreamWaitEvent(stream, event, 0))
                finally:
                    cu.cuEventDestroy(event)


_QUEUE = """
def make(get_identity, identity, streams, launch_kernel, detour, zeroed, {steps}):
    def queue(values, sure=False):
        memory, config, extra, current, current_address = buffers.all
        elsewhere = get_identity(None, current_address) or current.value != identity
        if (elsewhere or values[{stream}] not in streams) and not sure:
            return detour(queue, values)
        {launches}
    return queue
"""


@functools.lru_cache(maxsize=_MOST_KERNELS)
def _queue_maker(blanks: tuple[tuple[int, ...], ...], zeroes: bool) -> Callable[..., Any]:
    """For launches with these blanks. A loop over launches and blanks would treble the time."""
    steps, lines = list[str](), list[str]()
    if zeroes:
        lines.append(f"zero(values[{SCRATCH}], zeroed, values[{STREAM}])")
    for n, indices in enumerate(blanks):
        fixed = [f"fixed{n}_{k}" for k in range(len(indices) + 1)]
        steps += f"function{n}", f"pack_into{n}", *fixed
        fields = "".join(f"{fixed[k]}, values[{index}], " for k, index in enumerate(indices))
        lines.append(f"pack_into{n}(memory, 0, {fields}{fixed[-1]})")
        lines.append(f"if status := launch_kernel(config, function{n}, None, extra):")
        if n == 0:  # a stream of a green context may have been given the handle of one of ours
            lines.append("    if not sure: return detour(queue, values)")
        lines.append("    check((status,))")
    source = _QUEUE.format(steps=", ".join(steps), stream=STREAM, launches="\n        ".join(lines))
    scope: dict[str, Any] = {"buffers": _buffers, "check": check, "zero": _zero_words}
    exec(compile(source, "<numbasoftmax queue>", "exec"), scope)
    return scope["make"]


def _zero_words(address: int, size: int, stream: int) -> None:
    check(cu.cuMemsetD32Async(address, 0, size // 4, stream))


class _Loaded(NamedTuple):
    """A kernel, and how to lay out a launch: `pack_into` takes strings and blanks by turns.

    What lies between two blanks is packed once for a shape, and copied as one string at a launch.
    """

    function: Any
    pack_into: Callable[..., None]
    blanks: tuple[int, ...]  # the index of each among a call's values
    between: Callable[[Launch], list[bytes]]


def _loaded(function: int, launch: Launch) -> _Loaded:
    kernel, parameters = launch.kernel, list(leaves(launch.params))
    codes = "".join(_CODES[p.dtype] if isinstance(p, Blank) else "q" for p in parameters)
    array, count = _launch_attributes(launch.cluster, kernel.starts_early)
    block, rest = kernel.block_size, (ctypes.addressof(array), count, struct.calcsize(codes))
    fields, codes = [*[0] * 7, Blank(STREAM), *rest, *parameters], f"{_CONFIG}Q{codes}"
    blanks = {i: field for i, field in enumerate(fields) if isinstance(field, Blank)}

    # A blank is aligned as C would, and then skipped.
    padded = (f"0{c}{struct.calcsize(c)}x" if i in blanks else c for i, c in enumerate(codes))
    pack = struct.Struct("".join(padded)).pack
    layout, gaps, done = "=", list[slice](), 0
    for i in blanks:
        end = struct.calcsize(codes[: i + 1])
        start = end - struct.calcsize(codes[i])
        gaps.append(slice(done, start))
        layout, done = f"{layout}{start - done}s{codes[i]}", end
    split = operator.itemgetter(*gaps, slice(done, None))

    def between(each: Launch) -> list[bytes]:
        return [*split(pack(each.grid, 1, 1, block, 1, 1, each.shared, *rest, *each.sizes))]

    pack_into = struct.Struct(f"{layout}{struct.calcsize(codes) - done}s").pack_into
    indices = tuple(blank.index for blank in blanks.values())
    return _Loaded(ctypes.c_void_p.from_param(function), pack_into, indices, between)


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
