"""Kernels run in IEEE's default mode, whichever thread calls them.

Rounding and flushing to zero are settings of each thread, which PyTorch and libraries that were
built with fast maths change. A row's bits would then depend on the thread that took it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir

_MXCSR, _FPCR = ir.IntType(32), ir.IntType(64)
_MXCSR_DEFAULT = 0x1F80  # every exception masked, to nearest, nothing flushed
_MXCSR_FLAGS = 0x3F  # the exceptions that have happened


@contextlib.contextmanager
def default_mode(builder: Any, triple: str) -> Iterator[None]:
    """What is emitted inside runs in the default mode, and the thread then gets its own back."""

    def call(name: str, result: Any, *values: Any) -> Any:
        signature = ir.FunctionType(result, [value.type for value in values])
        return builder.call(builder.module.declare_intrinsic(name, fnty=signature), values)

    if triple.startswith("x86_64"):
        own, default = builder.alloca(_MXCSR), builder.alloca(_MXCSR)
        call("llvm.x86.sse.stmxcsr", ir.VoidType(), own)
        settings = builder.and_(builder.load(own), _MXCSR(~_MXCSR_FLAGS))
        differs = builder.icmp_unsigned("!=", settings, _MXCSR(_MXCSR_DEFAULT))
        with builder.if_then(differs, likely=False):  # setting it takes longer than a short row
            builder.store(_MXCSR(_MXCSR_DEFAULT), default)
            call("llvm.x86.sse.ldmxcsr", ir.VoidType(), default)
        yield
        with builder.if_then(differs, likely=False):
            call("llvm.x86.sse.ldmxcsr", ir.VoidType(), own)
    elif triple.startswith(("aarch64", "arm64")):
        own = call("llvm.aarch64.get.fpcr", _FPCR)
        differs = builder.icmp_unsigned("!=", own, _FPCR(0))
        with builder.if_then(differs, likely=False):
            call("llvm.aarch64.set.fpcr", ir.VoidType(), _FPCR(0))
        yield
        with builder.if_then(differs, likely=False):
            call("llvm.aarch64.set.fpcr", ir.VoidType(), own)
    else:
        yield
