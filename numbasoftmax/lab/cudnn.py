"""cuDNN's softmax, called in the library that PyTorch has loaded: PyTorch itself never calls it."""

import ctypes
from functools import cache
from math import prod
from typing import Any

import torch

ACCURATE, LOG = 1, 2  # cudnnSoftmaxAlgorithm_t
INSTANCE, CHANNEL = 0, 1  # cudnnSoftmaxMode_t
NCHW = 0
TYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 9}


def version() -> int | None:
    """Such as 91900; None when PyTorch has no cuDNN."""
    return torch.backends.cudnn.version()


def softmax(*inputs: Any, out: Any, axis: int, log: bool = False) -> Any:
    """The forward pass of `x`, or the backward pass of `y, dy`, on the current stream."""
    outer, inner = prod(out.shape[:axis]), prod(out.shape[axis:][1:])
    layout = _descriptor(TYPES[out.dtype], outer, out.shape[axis], inner)
    scalar = ctypes.c_double if out.dtype == torch.float64 else ctypes.c_float
    *read, written = ((layout, ctypes.c_void_p(tensor.data_ptr())) for tensor in (*inputs, out))
    _call(
        "cudnnSoftmaxForward" if len(inputs) == 1 else "cudnnSoftmaxBackward",
        _handle(torch.cuda.current_stream().cuda_stream),
        LOG if log else ACCURATE,
        INSTANCE if inner == 1 else CHANNEL,
        ctypes.byref(scalar(1)),
        *(part for operand in read for part in operand),
        ctypes.byref(scalar(0)),
        *written,
    )
    return out


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(f"libcudnn.so.{(version() or 0) // 10000}")
    library.cudnnGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(_library().cudnnGetErrorString(status).decode())


@cache
def _handle(stream: int) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _call("cudnnCreate", ctypes.byref(handle))
    _call("cudnnSetStream", handle, ctypes.c_void_p(stream))
    return handle


@cache
def _descriptor(dtype: int, outer: int, length: int, inner: int) -> ctypes.c_void_p:
    descriptor = ctypes.c_void_p()
    _call("cudnnCreateTensorDescriptor", ctypes.byref(descriptor))
    _call("cudnnSetTensor4dDescriptor", descriptor, NCHW, dtype, outer, length, inner, 1)
    return descriptor
