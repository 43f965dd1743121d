"""A call's arguments as operands, and as the lists that the operator's schema takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..launcher import STAND_INS, example
from ..ops import arguments
from ..ops.arguments import Axis, hashable_axis
from ._operators import NUMBERS, needs_real
from ._programs import Call, Operands, call_of

Dim = int | Sequence[int] | None
BOOLEANS = {"False": False, "True": True}  # a schema holds `causal` as a text


def as_operand(name: str, value: Any) -> Any:
    """A tensor or a Python number. Anything else is copied now, and keeps all its digits."""
    if (
        value is None
        or isinstance(value, Tensor)
        or type(value) in NUMBERS
        or type(value) in STAND_INS
    ):
        return value
    if isinstance(value, list | tuple):  # `as_tensor` would fix symbolic sizes among its items
        needs_real(value)
        tensor = torch.tensor(value)
        return torch.tensor(value, dtype=torch.float64) if tensor.is_floating_point() else tensor
    if torch.compiler.is_dynamo_compiling() or hasattr(value, "__cuda_array_interface__"):
        return torch.as_tensor(value).clone()
    array = np.array(arguments.host_values(arguments.take(name, value)), order="C")
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} is {value!r}, but must be a number, a tensor or an array")
    return torch.as_tensor(array) if array.ndim else array.item()


def as_tensor(name: str, value: Any) -> Tensor:
    """`as_operand`, for what must be a tensor even if it is one number."""
    operand = as_operand(name, value)
    if operand is None:
        raise TypeError(f"{name} is None, but must be a tensor or an array")
    if isinstance(example(operand), Tensor):
        return operand
    needs_real(operand)
    return torch.tensor(operand)


def as_axis(dim: Dim) -> Axis:
    if type(dim) is int:
        return dim
    axes = hashable_axis(dim)
    return axes[0] if axes and len(axes) == 1 else axes


def packed(
    program: str, operands: Operands, dim: Dim, keepdim: bool, dtype: Any, causal: Any
) -> tuple[Any, ...]:
    """The operator's arguments. The names are those of the tensors, the reals and the integers.

    What is no int64 goes as one, with a mark after its name.
    """
    tensors: dict[str, Tensor] = {}
    reals: dict[str, float] = {}
    integers: dict[str, int | torch.SymInt] = {}
    for name, given in operands.items():
        value = as_operand(name, given)
        if isinstance(value, Tensor):
            tensors[name] = value
        elif isinstance(value, bool):
            integers[name + ":bool"] = int(value)
        elif isinstance(value, torch.SymInt) or (
            isinstance(value, int) and -(2**63) <= value < 2**63
        ):
            integers[name] = value
        elif isinstance(value, int) and 0 <= value < 2**64:
            integers[name + ":unsigned"] = value - 2**64
        elif isinstance(value, int) and name in ("seed", "offset"):
            raise ValueError(f"{name} is {value}, but must lie in [0, {2**64})")
        elif value is not None and not (name == "temperature" and value == 1):
            reals[name] = value
    names = " ".join([*tensors, *reals, *integers])
    values = list(tensors.values()), list(reals.values()), list(integers.values())
    dims = dim if dim is None or isinstance(dim, tuple | list) else (dim,)
    return program, names, *values, dims, keepdim, dtype, str(causal)


def unpacked(
    program: str,
    names: str,
    tensors: Sequence[Tensor],
    reals: Sequence[float],
    integers: Sequence[int],
    dim: Sequence[int] | None,
    keepdim: bool,
    dtype: torch.dtype | None,
    causal: str,
) -> tuple[Call, list[Any]]:
    """The call and its operands, from the operator's arguments."""
    plain, operands = [], []
    for word, value in zip(names.split(), [*tensors, *reals, *integers], strict=True):
        name, _, mark = word.partition(":")
        plain.append(name)
        operands.append(bool(value) if mark == "bool" else value + 2**64 if mark else value)  # type: ignore[operator]
    options = as_axis(dim), keepdim, dtype, BOOLEANS.get(causal, causal)
    return call_of(program, tuple(plain), *options), operands
