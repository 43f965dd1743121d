"""Each kind of array as an address, a layout and a stream; and a new array of the same kind.

No library is imported for this: an array of a kind can only exist once its library is loaded.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import torch_private
from .compile_thread import imported
from .layout import Shape, dense_strides, slowest_first

Array = Any  # a NumPy, PyTorch, CuPy or Numba device array
Signature = tuple[Any, ...]  # (kind, dtype, shape, strides, device), in the library's own terms
HOST = "cpu"
HOST_PHANTOM = "phantom cpu"  # arrays with no memory, whose jobs are described as the CPU's are


class Layout(NamedTuple):
    """All that a plan needs to know of an array. Strides count elements."""

    kind: "Kind"
    dtype: str
    shape: Shape
    strides: Shape
    device: str


class Kind:
    """NumPy arrays. The other libraries override what they do differently."""

    has_current_stream = True
    pools_graph_memory = False  # whether memory freed during a capture stays with the graph
    written: Callable[[Array], None] | None = None  # tells the library that we overwrote an array

    def take(self, name: str, array: Array) -> tuple[Array, Signature]:
        """The array, or a copy if kernels cannot read it; and its `signature`."""
        if not (array.dtype.isnative and array.flags.aligned):
            array = array.astype(array.dtype.newbyteorder("="))
        return array, self.signature(array)

    def signature(self, array: Array) -> Signature:
        return self, array.dtype, array.shape, array.strides, HOST

    def key(self, array: Array) -> tuple[Any, ...]:
        """All that `take`, `layout` and `writable` look at. Every call makes and hashes one."""
        return array.dtype, array.shape, array.strides, array.flags.num & _ALIGNED_AND_WRITABLE

    def layout(self, signature: Signature) -> Layout:
        _, dtype, shape, strides, device = signature
        steps = tuple(stride // max(dtype.itemsize, 1) for stride in strides)
        device = device if isinstance(device, str) else f"cuda:{device}"
        return Layout(self, _type_name(dtype), shape, steps, device)

    def address(self, array: Array) -> int:
        # `data` follows the object header in NumPy's C ABI; `array.ctypes` takes 1 µs to build.
        return _read_pointer(id(array) + _HEADER).value

    def stream(self, array: Array) -> int:
        return 0

    def allocator(self, new: Layout, like: Layout) -> Callable[[Array], Array]:
        """A function that makes an array with the dense layout `new`, beside its argument."""
        dtype, order = numpy_dtype(new.dtype), slowest_first(new.shape, new.strides)
        if order == sorted(order) and self is NUMPY:
            return lambda _: np.empty(new.shape, dtype)
        if order == sorted(order):
            return lambda array: self.empty(array, new.shape, dtype)
        shape, back = tuple(new.shape[a] for a in order), tuple(map(int, np.argsort(order)))
        return lambda array: self.empty(array, shape, dtype).transpose(back)

    def empty(self, like: Array, shape: Shape, dtype: np.dtype) -> Array:
        return np.empty(shape, dtype)

    def is_differentiated(self, array: Array) -> bool:
        return False

    def to_float64(self, array: Array) -> Array:
        return array.astype(np.float64)

    def to_numpy(self, array: Array) -> np.ndarray:
        """The values of an array that is on the host."""
        return array

    def writable(self, array: Array) -> bool:
        return array.flags.writeable


_read_pointer, _HEADER = ctypes.c_size_t.from_address, object.__basicsize__
_ALIGNED_AND_WRITABLE = 0x100 | 0x400  # among the flags of NumPy's C ABI


class Torch(Kind):
    pools_graph_memory = True

    def __init__(self) -> None:
        self.torch = sys.modules["torch"]
        self.address = self.torch.Tensor.data_ptr  # type: ignore[method-assign]
        self.forward_ad = self.torch.autograd.forward_ad
        self.dual_level = torch_private.dual_level_reader()
        self.written = self.torch.autograd.graph.increment_version

    def is_differentiated(self, array: Array) -> bool:
        return (array.requires_grad and self.torch.is_grad_enabled()) or (
            self.dual_level() >= 0 and self.forward_ad.unpack_dual(array).tangent is not None
        )

    def key(self, array: Array) -> tuple[Any, ...]:
        """Strides and a `torch.device` are slow to make and to hash, so most keys have neither."""
        return (
            array.dtype,
            array.shape,
            array.is_contiguous() or array.stride(),
            array.get_device() if array.is_cuda else array.device,
            array.is_neg(),
            not array.data_ptr(),
            (array.requires_grad or self.dual_level() >= 0) and self.is_differentiated(array),
        )

    def take(self, name: str, array: Array) -> tuple[Array, Signature]:
        if self.is_differentiated(array):
            raise RuntimeError(
                f"{name} requires a gradient, which this function would cut: "
                "use numbasoftmax.torch for autograd, or detach the tensor"
            )
        try:
            if array.data_ptr() or array.is_meta or not array.numel():
                array = array.resolve_neg() if array.is_neg() else array
                return array, (self, array.dtype, array.shape, array.stride(), array.device)
        except RuntimeError:
            pass
        raise ValueError(f"{name} is sparse or has no memory, but must be a dense tensor")

    def signature(self, array: Array) -> Signature:
        return self, array.dtype, array.shape, array.stride(), array.device

    def layout(self, signature: Signature) -> Layout:
        _, dtype, shape, strides, device = signature
        return Layout(self, _type_name(dtype), tuple(shape), strides, _device_name(device))

    def stream(self, array: Array) -> int:
        return torch_private.raw_stream(array.get_device())

    def allocator(self, new: Layout, like: Layout) -> Callable[[Array], Array]:
        shape, strides, dtype = new.shape, new.strides, getattr(self.torch, new.dtype)
        if new.device == HOST:
            on_host = torch_private.empty_strided_cpu
            return lambda _: on_host(shape, strides, dtype)
        on_gpu, current = torch_private.empty_strided_cuda, torch_private.current_device
        ordinal = int(new.device.removeprefix("cuda:"))

        def allocate(array: Array) -> Array:
            if current() == ordinal:
                return on_gpu(shape, strides, dtype)
            return array.new_empty_strided(shape, strides, dtype=dtype)

        return allocate

    def to_float64(self, array: Array) -> Array:
        return array.double()

    def writable(self, array: Array) -> bool:
        return True

    def to_numpy(self, array: Array) -> np.ndarray:
        return (array.double() if array.dtype is self.torch.bfloat16 else array).numpy(force=True)


@functools.cache
def _device_name(device: Any) -> str:
    return HOST if device.type == HOST else str(device)


class DeviceKind(Kind):
    """What CuPy and Numba arrays share: NumPy's types and byte strides, on a GPU."""

    def take(self, name: str, array: Array) -> tuple[Array, Signature]:
        size = array.dtype.itemsize
        if not array.dtype.isnative or any(n % size for n in (self.address(array), *array.strides)):
            raise ValueError(
                f"{name} is byte-swapped or starts between elements, but on a GPU must be neither"
            )
        return array, self.signature(array)

    def key(self, array: Array) -> tuple[Any, ...]:
        """A launcher tests the address by itself."""
        return self.signature(array), self.writable(array)

    def writable(self, array: Array) -> bool:
        return True


class CuPy(DeviceKind):
    def __init__(self) -> None:
        self.cupy = sys.modules["cupy"]

    def signature(self, array: Array) -> Signature:
        return self, array.dtype, array.shape, array.strides, array.data.device_id

    def address(self, array: Array) -> int:
        return array.data.ptr

    def stream(self, array: Array) -> int:
        return self.cupy.cuda.get_current_stream(array.data.device_id).ptr

    def empty(self, like: Array, shape: Shape, dtype: np.dtype) -> Array:
        if like.data.device_id == self.cupy.cuda.runtime.getDevice():
            return self.cupy.ndarray(shape, dtype)
        with like.device:
            return self.cupy.ndarray(shape, dtype)


class NumbaDevice(DeviceKind):
    """Numba has no current stream: an array carries its own."""

    has_current_stream = False

    def __init__(self) -> None:
        self.cuda = sys.modules["numba.cuda"]

    def signature(self, array: Array) -> Signature:
        return self, array.dtype, array.shape, array.strides, self.ordinal(array)

    def ordinal(self, array: Array) -> int:
        from cuda.bindings import driver

        which = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        if not array.size:
            return int(self.cuda.get_current_device().id)
        return int(driver.cuPointerGetAttribute(which, self.address(array))[1])

    def address(self, array: Array) -> int:
        return array.device_ctypes_pointer.value or 0

    def stream(self, array: Array) -> int:
        return int(array.stream)

    def allocator(self, new: Layout, like: Layout) -> Callable[[Array], Array]:
        dtype, ordinal = numpy_dtype(new.dtype), int(new.device.removeprefix("cuda:"))
        strides = tuple(stride * dtype.itemsize for stride in new.strides)

        def allocate(array: Array) -> Array:
            with self.cuda.gpus[ordinal]:
                return self.cuda.device_array(new.shape, dtype, strides, stream=array.stream)

        return allocate


NUMPY = Kind()
KINDS: dict[type, Kind] = {np.ndarray: NUMPY}


def kind_of(array: Any) -> Kind | None:
    """The kind of an array, or None for anything else, which NumPy may still be able to read."""
    cls = type(array)
    if cls not in KINDS:
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if torch and isinstance(array, torch.Tensor):
            if array.__torch_dispatch__ != torch.Tensor.__torch_dispatch__:
                raise TypeError(
                    f"a {cls.__name__} has no memory of its own: use numbasoftmax.torch"
                )
            KINDS[cls] = KINDS.get(torch.Tensor) or KINDS.setdefault(torch.Tensor, Torch())
        elif cupy and isinstance(array, cupy.ndarray):
            KINDS[cls] = KINDS.setdefault(cupy.ndarray, CuPy())
        elif hasattr(cls, "__cuda_ndarray__"):
            KINDS[cls] = NumbaDevice()
    return KINDS.get(cls)


def numpy_dtype(dtype: Any) -> np.dtype:
    if isinstance(dtype, str) and dtype == "bfloat16":
        return np.dtype(imported("ml_dtypes").bfloat16)
    return np.dtype(dtype)


def dtype_name(dtype: Any) -> str:
    """The name of a NumPy or PyTorch type."""
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    return numpy_dtype(dtype).name


_type_name = functools.lru_cache(maxsize=64)(dtype_name)  # NumPy takes microseconds to name a type


def allocator(like: Layout, shape: Shape, dtype: str) -> Callable[[Array], Array]:
    """A function that makes a C-ordered array of the same kind and device as its argument."""
    return like.kind.allocator(
        like._replace(dtype=dtype, shape=shape, strides=dense_strides(shape)), like
    )
