"""Every device and kind of array that this machine has, behind one way to call and check.

Tests describe their operands as NumPy arrays. A `Device` copies each into a buffer of its own
with the same strides and alignment, and fills everything around the elements with NaN. So a stray
read spoils the result, and a stray write is seen.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
import torch
from cases import WRITES_OUT, assert_right, poisoned
from numpy.lib.array_utils import byte_bounds

import numbasoftmax as ns
from numbasoftmax.gpu.planning.plan import STRATEGIES

HAS_GPU = torch.cuda.is_available()
GUARD = 256  # bytes on each side of an operand
POISON = 0xFF  # NaN in every float type


class OnHost(np.ndarray):
    """`array.view(OnHost)` is passed as it is, beside data on any device."""


@dataclass(frozen=True)
class Device:
    """NumPy arrays on the CPU. Subclasses say how another kind of array wraps a buffer."""

    name: str = "cpu"
    strategy: str | None = None
    negative_strides = True

    def __str__(self):
        return f"{self.name}-{self.strategy}" if self.strategy else self.name

    def upload(self, buffer):
        return buffer

    def view(self, buffer, start, like):
        return np.ndarray(like.shape, like.dtype, buffer, start, like.strides)

    def get(self, array):
        assert isinstance(array, np.ndarray | np.generic)
        return np.asarray(array)

    def size(self, full, simulated):
        """The simulator needs small inputs."""
        return simulated if self.name == "simulator" else full

    @property
    def width(self):
        """An odd width that the forced strategy can hold."""
        return 43 if self.strategy == "staged" else self.size(523, 75)

    def put(self, array):
        return Placed(self, array).array

    def put_all(self, arguments):
        return {k: self.put(v) if type(v) is np.ndarray else v for k, v in arguments.items()}

    def get_all(self, result):
        return tuple(map(self.get, result)) if isinstance(result, tuple) else self.get(result)

    def run(self, name, **arguments):
        """Call `ns.<name>` here and return NumPy arrays. Unless `out` is given, it is poison."""
        if name in WRITES_OUT and "out" not in arguments:
            like = arguments[WRITES_OUT[name]]
            arguments["out"] = poisoned(like.shape, arguments.get("dtype") or like.dtype)
        placed = {id(v): Placed(self, v) for v in arguments.values() if type(v) is np.ndarray}
        here = {k: placed[id(v)].array if id(v) in placed else v for k, v in arguments.items()}
        result = getattr(ns, name)(**here)
        results = result if isinstance(result, tuple) else (result,)
        assert here.get("out") is None or any(array is here["out"] for array in results)
        for key, value in arguments.items():
            if id(value) in placed:
                placed[id(value)].assert_untouched(key, but_elements=value is arguments.get("out"))
        return self.get_all(result)

    def check(self, name, **arguments):
        """`run`, and compare with the reference."""
        result = self.run(name, **arguments)
        assert_right(name, arguments, result)
        return result


class Placed:
    """A copy of a NumPy array on a device, between guard zones."""

    def __init__(self, device, source):
        if not device.negative_strides and min(source.strides, default=0) < 0:
            pytest.skip(f"{device} arrays have no negative strides")
        low, high = byte_bounds(source) if source.size else (source.ctypes.data,) * 2
        self.device, self.source = device, source
        self.start = GUARD + low % 16 + source.ctypes.data - low
        self.before = np.full(2 * GUARD + 16 + (high - low) // 16 * 16 + 16, POISON, np.uint8)
        self.elements(self.before)[...] = source
        self.buffer = device.upload(self.before.copy())
        self.array = device.view(self.buffer, self.start, source)

    def elements(self, buffer):
        return Device().view(buffer, self.start, self.source)

    def assert_untouched(self, name, but_elements=False):
        after = self.device.get(self.buffer).copy()
        if but_elements:
            self.elements(after)[...] = self.elements(self.before)
        changed = np.flatnonzero(after != self.before) - self.start
        assert not changed.size, f"bytes {changed} from the start of {name} were overwritten"


class Simulator(Device):
    def upload(self, buffer):
        from numbasoftmax.gpu.runtime.simulator import SimulatedArray

        return SimulatedArray(buffer)

    def view(self, buffer, start, like):
        return self.upload(super().view(buffer.host, start, like))

    def get(self, array):
        return array.host


class Torch(Device):
    negative_strides = False

    @property
    def place(self):
        return "cuda" if self.name.startswith("gpu") else "cpu"

    def upload(self, buffer):
        return torch.from_numpy(buffer).to(self.place)

    def view(self, buffer, start, like):
        strides = [stride // like.itemsize for stride in like.strides]
        typed = buffer.view(getattr(torch, like.dtype.name))
        return typed.as_strided(like.shape, strides, start // like.itemsize)

    def get(self, array):
        assert array.device.type == self.place
        return to_numpy(array)


class CuPy(Device):
    def upload(self, buffer):
        return pytest.importorskip("cupy").asarray(buffer)

    def view(self, buffer, start, like):
        return type(buffer)(like.shape, like.dtype, buffer.data + start, like.strides)

    def get(self, array):
        return array.get(order="A")


class Numba(Device):
    negative_strides = False

    def upload(self, buffer, stream=0):
        from numbasoftmax.gpu.toolchain import cuda

        return cuda.to_device(buffer, stream)

    def view(self, buffer, start, like):
        if like.dtype == ml_dtypes.bfloat16:
            pytest.skip("Numba's device arrays have no bfloat16")
        memory = buffer.gpu_data.view(start)
        return type(buffer)(like.shape, like.strides, like.dtype, buffer.stream, memory)

    def get(self, array):
        return array.copy_to_host()


def to_numpy(tensor):
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def on(*devices, sanitize=False):
    """Run a test once a device. With `sanitize`, its GPU runs join `-m sanitize`."""
    params = []
    for device in devices:
        marks = [pytest.mark.sanitize] if sanitize and device.name.startswith("gpu") else []
        params.append(pytest.param(device, id=str(device), marks=marks))
    return pytest.mark.parametrize("device", params, indirect=True)


CPU = Device()
TORCH_CPU = Torch("cpu-torch")
GPU_CODE = Torch("gpu") if HAS_GPU else Simulator("simulator")  # whatever runs the GPU's kernels
FORCED = [type(GPU_CODE)(GPU_CODE.name, strategy) for strategy in STRATEGIES]
# Unless it is forced, a small job takes a kernel that suits any width.
WARP, STAGED = (FORCED[STRATEGIES.index(name)] for name in ("warp", "staged"))
GPU = [GPU_CODE] if HAS_GPU else []
GPU_LIBRARIES = [GPU_CODE, CuPy("gpu-cupy"), Numba("gpu-numba")] if HAS_GPU else []

every_device = on(CPU, GPU_CODE, sanitize=True)
every_strategy = on(CPU, *FORCED, sanitize=True)
every_library = on(CPU, TORCH_CPU, *GPU_LIBRARIES or [GPU_CODE])
every_real_device = on(CPU, *GPU)  # for inputs too large to simulate
