"""What a simulated kernel finds in place of `numba.cuda`, `math`, `libdevice` and its arrays."""

import functools
import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..compiling.internals import Dim3, FakeCUDAAtomic, FakeCUDAModule
from . import machine

# As on a GPU, these keep float32 and overflow to inf, where Python's widen and raise.
_ANGLES = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_POWERS = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt")
_EXACT = ("fabs", "floor", "ceil", "trunc", "copysign", "fmod")
_SPECIAL: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _ANGLES + _POWERS},
    **{f"a{name}": getattr(np, f"arc{name}") for name in _ANGLES},
    "pow": np.power,
    "erf": lambda x: np.result_type(x, 1.0).type(math.erf(x)),
}
_FUNCTIONS = {name: getattr(np, name) for name in _EXACT} | {
    name: functools.partial(machine.special, function) for name, function in _SPECIAL.items()
}
MATH = SimpleNamespace(**vars(math) | _FUNCTIONS)
# Outside compiled code, Numba's `libdevice` functions return None.
LIBDEVICE = SimpleNamespace(
    **{f"{fast}{name}f": twin for name, twin in _FUNCTIONS.items() for fast in ("", "fast_")},
    rsqrtf=lambda x: 1 / MATH.sqrt(x),
    fast_fdividef=np.divide,
    fmaxf=np.fmax,
    fminf=np.fmin,
    frcp_rn=np.reciprocal,
)


def _choose(choose: Callable[..., Any], *values: Any) -> Any:
    """`max` or `min` as compiled: it drops NaN, and gives float32 for that and a 16-bit value."""
    if len(values) != 2:
        items = values if len(values) > 1 else values[0]
        return functools.reduce(functools.partial(_choose, choose), items)
    first, second = values
    if machine.state.log is not None and choose is max and first != second:
        machine.note("beaten", float(min(values)))
    best = choose(values) if first == first else second
    if type(first) is not type(second) and getattr(best, "itemsize", 0) == 2:
        return np.float32(best) if np.float32 in map(type, values) else best
    return best


BUILTINS = {"max": functools.partial(_choose, max), "min": functools.partial(_choose, min)}


class Memory(np.ndarray):
    """An array in global or shared memory, which tells the machine of each access.

    A vector is read with `array[i : i + n].copy()`, and written by assigning to that slice.
    """

    space: str

    @classmethod
    def of(cls, array: np.ndarray, space: str) -> "Memory":
        made = array.view(cls)
        made.space = space
        return made

    def __array_finalize__(self, source: Any) -> None:
        self.space = getattr(source, "space", "")

    def __array_wrap__(self, array: Any, context: Any = None, scalar: bool = False) -> Any:
        return array[()] if scalar else np.asarray(array)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __str__(self) -> str:
        return str(np.asarray(self))

    @functools.cached_property
    def address(self) -> int:
        return self.ctypes.data

    def __getitem__(self, index: Any) -> Any:
        value = super().__getitem__(index)
        if not isinstance(value, np.ndarray):
            self.touch("read", index)
        return value

    def __setitem__(self, index: Any, value: Any) -> None:
        target = super().__getitem__(index)
        if not isinstance(target, Memory):
            self.touch("write", index, np.array(value).astype(self.dtype).tobytes())
        else:
            value = value.copy() if isinstance(value, Memory) else value
            target.touch_all("write", np.full(target.shape, value, self.dtype))
        super().__setitem__(index, value)

    def copy(self, order: Any = "C") -> Any:
        self.touch_all("read")
        return np.array(self)

    def touch(self, kind: str, index: Any, data: bytes = b"") -> None:
        address, indices = self.address, index if isinstance(index, tuple) else (index,)
        for place, size, stride in zip(indices, self.shape, self.strides, strict=True):
            address += int(place) % size * stride
        if address % self.itemsize:
            raise ValueError(f"misaligned address: {self.itemsize} bytes at {address:#x}")
        machine.touch(self.space, kind, address, self.itemsize, data)

    def touch_all(self, kind: str, values: Any = None) -> None:
        if self.flags.c_contiguous:
            data = b"" if values is None else values.tobytes()
            machine.touch(self.space, kind, self.address, self.nbytes, data)
            return
        for index in np.ndindex(self.shape):
            self.touch(kind, index, b"" if values is None else values[index].tobytes())


def _numpy_type(dtype: Any) -> Any:
    return getattr(dtype, "name", dtype)  # a Numba type has the name of its NumPy type


class _Shared:
    def array(self, shape: Any, dtype: Any, alignment: int | None = None) -> np.ndarray:
        key = machine.call_site(sys._getframe(1))
        return Memory.of(machine.shared_array(key, shape, _numpy_type(dtype)), "shared")


class _Local:
    def __init__(self) -> None:
        self.unset: dict[tuple[Any, ...], np.ndarray] = {}  # a copy is ten times as quick to make

    def array(self, shape: Any, dtype: Any, alignment: int | None = None) -> np.ndarray:
        parity = machine.state.thread.block.number % 2
        if (unset := self.unset.get(key := (shape, dtype, parity))) is None:
            unset = self.unset[key] = machine.garbage(np.empty(shape, _numpy_type(dtype)))
        return unset.copy()  # NumPy aligns to 16 bytes


class _Atomic:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        plain = getattr(FakeCUDAAtomic(), name)

        def atomic(array: Memory, *arguments: Any) -> Any:
            machine.pause()  # so that a thread which spins on a flag lets another set it
            index = (0,) * array.ndim if name == "compare_and_swap" else arguments[0]
            np.asarray(array)[index]  # raises if it is out of bounds
            array.touch("atomic", index)
            return plain(np.asarray(array), *arguments)

        return atomic


def _bits(flags: dict[int, Any]) -> int:
    return sum(1 << lane for lane, flag in flags.items() if flag)


class Cuda(FakeCUDAModule):
    """The `cuda` of Numba's simulator, on the threads of `machine`, with shuffles and votes."""

    threadIdx = property(lambda _: Dim3(machine.state.thread.number, 0, 0))
    blockIdx = property(lambda _: Dim3(machine.state.thread.block.number, 0, 0))
    laneid = property(lambda _: machine.state.thread.number % 32)
    shared, local, atomic = _Shared(), _Local(), _Atomic()

    def __init__(self, grid: int, block: int) -> None:
        super().__init__((grid, 1, 1), (block, 1, 1), 0)
        self._active: dict[Any, dict[int, bool]] = {}

    def syncthreads(self) -> None:
        machine.barrier("block")

    def syncthreads_count(self, value: Any) -> int:
        return sum(map(bool, machine.barrier("block", value).values()))

    def syncthreads_or(self, value: Any) -> int:
        return int(any(machine.barrier("block", value).values()))

    def syncthreads_and(self, value: Any) -> int:
        return int(all(machine.barrier("block", value).values()))

    def syncwarp(self, mask: int = machine.WHOLE_WARP) -> None:
        machine.meet("warp", "syncwarp", mask=mask)

    def threadfence(self) -> None:
        machine.state.thread.fenced = True

    threadfence_block = threadfence_system = threadfence

    # A GPU reads only the low five bits of a lane or a distance.

    def shfl_sync(self, mask: int, value: Any, source: int) -> Any:
        return machine.shuffle(value, lambda lane: int(source) % 32, mask)

    def shfl_xor_sync(self, mask: int, value: Any, distance: int) -> Any:
        return machine.shuffle(value, lambda lane: lane ^ int(distance) % 32, mask)

    def shfl_up_sync(self, mask: int, value: Any, distance: int) -> Any:
        return machine.shuffle(value, lambda lane: lane - int(distance) % 32, mask)

    def shfl_down_sync(self, mask: int, value: Any, distance: int) -> Any:
        return machine.shuffle(value, lambda lane: lane + int(distance) % 32, mask)

    def ballot_sync(self, mask: int, flag: Any) -> int:
        return _bits(machine.vote(flag, mask))

    def any_sync(self, mask: int, flag: Any) -> bool:
        return any(machine.vote(flag, mask).values())

    def all_sync(self, mask: int, flag: Any) -> bool:
        return all(machine.vote(flag, mask).values())

    def eq_sync(self, mask: int, flag: Any) -> bool:
        return len(set(map(bool, machine.vote(flag, mask).values()))) == 1

    def match_any_sync(self, mask: int, value: Any) -> int:
        return _bits({lane: other == value for lane, other in machine.vote(value, mask).items()})

    def match_all_sync(self, mask: int, value: Any) -> tuple[int, bool]:
        same = all(other == value for other in machine.vote(value, mask).values())
        return mask * same, same

    def lanemask_lt(self) -> int:
        return (1 << self.laneid) - 1

    def activemask(self) -> int:
        """The lanes that come to this call before they wait anywhere."""
        caller, (block, thread) = sys._getframe(1), machine.state.thread.name
        key = block, thread // 32, machine.call_site(caller)
        lanes = self._active.setdefault(key, {})
        lanes[self.laneid] = True
        machine.pause()
        if self._active.get(key) is lanes:
            del self._active[key]
        return _bits(lanes)

    def nanosleep(self, nanoseconds: int) -> None:
        machine.pause()
