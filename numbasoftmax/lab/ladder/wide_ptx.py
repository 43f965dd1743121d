"""The compiled twins of `wide.py`."""

import math
from typing import Any

from llvmlite.ir import IRBuilder

from numbasoftmax.gpu.compiling.extension import compiles
from numbasoftmax.gpu.compiling.ptx import F32, I32, I64, cast
from numbasoftmax.gpu.compiling.ptx_memory import read, write
from numbasoftmax.lab.ladder import wide


def _address(b: IRBuilder, pointer: Any, index: Any) -> Any:
    return b.ptrtoint(b.gep(pointer, [cast(b, index, I64)]), I64)


@compiles(wide.load)
def load(b: IRBuilder, pointer: Any, index: Any, inside: Any) -> tuple[Any, ...]:
    fill = [b.bitcast(F32(-math.inf), I32)] * 4
    words = read(b, "global", _address(b, pointer, index), inside, 16, fill)
    return tuple(b.bitcast(word, F32) for word in words)


@compiles(wide.store)
def store(b: IRBuilder, pointer: Any, index: Any, inside: Any, four: Any) -> None:
    words = [b.bitcast(cast(b, value, F32), I32) for value in four]
    write(b, "global", _address(b, pointer, index), inside, 16, words)
