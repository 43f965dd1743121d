"""Run an exported file through its own launcher: on a GPU, or with the simulator in its place."""

import importlib.util
from types import SimpleNamespace

import numpy as np
import torch
from devices import to_numpy

from numbasoftmax.gpu.runtime.simulator import simulate
from numbasoftmax.gpu.toolchain import cuda
from numbasoftmax.lab.arrays import as_tensor


def imported(path):
    spec = importlib.util.spec_from_file_location("page", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class OnHost:
    """What a launcher takes for one of Numba's device arrays."""

    def __init__(self, host):
        self.host, self.shape, self.dtype, self.ndim = host, host.shape, host.dtype, host.ndim
        strides = None if host.flags.c_contiguous else host.strides
        data = host.ctypes.data, False
        self.__cuda_array_interface__ = {"shape": host.shape, "strides": strides, "data": data}

    def bind(self, stream):
        return self

    def copy_to_device(self, source, stream):
        self.host[...] = source.host


def blank(shape, dtype):
    return OnHost(np.full(shape, 0xFFFF if dtype == np.uint16 else np.nan, dtype))


class SimulatedKernel:
    def __init__(self, kernel, compiles):
        self.kernel, self.compiles = kernel, compiles

    def __getitem__(self, launch):
        return lambda *arguments: self.run(*launch[:2], [getattr(a, "host", a) for a in arguments])

    def run(self, grid, block, arguments):
        if self.compiles:
            from numba.cuda.typing.typeof import typeof

            from numbasoftmax.gpu.compiling.extension import compile_lto

            compile_lto(self.kernel.py_func, tuple(map(typeof, arguments)), (9, 0))
        simulate(self.kernel, grid, block, arguments)


class Simulated:
    compiles = False
    put = OnHost

    def __init__(self, monkeypatch):
        def view(face, owner, sync):
            return OnHost(owner.host.reshape(face["shape"]).view(face["typestr"]))

        stand_ins = {
            "get_current_device": lambda: SimpleNamespace(id=0),
            "from_cuda_array_interface": view,
            "external_stream": int,
            "device_array": blank,
            "device_array_like": lambda like: blank(like.shape, like.dtype),
            "to_device": lambda host, stream: OnHost(host.copy()),
        }
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(cuda, name, stand_in)

    def load(self, path):
        page = imported(path)
        for name, value in vars(page).items():
            if hasattr(value, "py_func") and not value.targetoptions["device"]:
                setattr(page, name, SimulatedKernel(value, self.compiles))
        return page

    def get(self, array):
        return array.host

    def part(self, array, index):
        return OnHost(array.host[index])


class Torch:
    load, get = staticmethod(imported), staticmethod(to_numpy)

    def put(self, host):
        return as_tensor(host).cuda()

    def part(self, array, index):
        return array[index]


class Numba(Torch):
    """Numba cannot copy bfloat16 to or from the host, so values travel as their bits."""

    def put(self, host):
        return cuda.to_device(host.view(f"u{host.itemsize}")).view(host.dtype)

    def get(self, array):
        return array.view(f"u{array.dtype.itemsize}").copy_to_host().view(array.dtype)


class Cupy(Torch):
    def put(self, host):
        return importlib.import_module("cupy").asarray(host)

    def get(self, array):
        return array.get()


GPUS = (
    {"gpu-torch": Torch, "gpu-numba": Numba, "gpu-cupy": Cupy} if torch.cuda.is_available() else {}
)
if not importlib.util.find_spec("cupy"):
    GPUS.pop("gpu-cupy", None)
