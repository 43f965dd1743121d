"""Checks on single arguments. An array comes back as an `Input`, ready for `call.run`."""

import functools
import math
import numbers
import operator
import secrets
from typing import Any

import numpy as np

from ..arrays import HOST, KINDS, NUMPY, Array, Layout, Signature, dtype_name, kind_of, numpy_dtype
from ..gpu.runtime import memory
from ..job import FLOATS, INTEGERS

Input = tuple[Array, Signature]
Axis = int | tuple[int, ...] | None
# The default temperature, known by its identity. Only a call that gives none gets the kernel that
# does not divide, so that no value which is given, 1.0 included, needs a kernel of its own.
ONE = float("1")


@functools.lru_cache(maxsize=1024)
def layout_of(signature: Signature) -> Layout:
    return signature[0].layout(signature)


def take(name: str, array: Any) -> Input:
    """An array of any type."""
    kind = KINDS.get(type(array)) or kind_of(array)
    if kind is None:
        if np.ma.is_masked(array):
            raise TypeError(f"{name} is a masked array, but must be a plain one: use mask=")
        try:
            kind, array = NUMPY, np.asarray(array)
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"{name} must be an array, but NumPy cannot read it: {error}"
            ) from None
    return kind.take(name, array)


_TYPE_NAMES: dict[Any, str] = {}  # of each library's own type objects, to skip the layout


def type_of(signature: Signature) -> str:
    own = signature[1]
    return _TYPE_NAMES.get(own) or _TYPE_NAMES.setdefault(own, layout_of(signature).dtype)


def floats(name: str, array: Any) -> Input:
    taken = array, signature = take(name, array)
    if type_of(signature) in FLOATS:
        return taken
    layout = layout_of(signature)
    if layout.device == HOST and layout.dtype in (*INTEGERS, "bool"):
        return take(name, layout.kind.to_float64(array))
    raise TypeError(f"{name} is {layout.dtype}, but must be one of {', '.join(FLOATS)}")


def booleans(name: str, array: Any) -> Input:
    taken = take(name, array)
    if (dtype := type_of(taken[1])) != "bool":
        raise TypeError(f"{name} is {dtype}, but must be boolean")
    return taken


def integers(name: str, array: Any) -> tuple[Input, np.ndarray | None]:
    """Integers, and their values when they are on the host, where the caller can check them."""
    taken = array, signature = take(name, array)
    layout = layout_of(signature)
    host = layout.device == HOST
    if layout.dtype not in INTEGERS and not (host and 0 in layout.shape):
        raise (ValueError if host else TypeError)(f"{name} is {layout.dtype}, but must be integers")
    if not host:
        return taken, None
    keep = name == "offsets" and layout.dtype == "int32"  # these can be as many as the data
    if layout.dtype == "uint64":
        within(name, np.asarray(array), 2**63 - 1, "the range of int64")
    values = np.asarray(array, np.int32 if keep else np.int64, order="C")
    return take(name, values), values


def beside(x: Input, small: Input) -> Input:
    """A small array, moved to the GPU that holds `x` if it is on the host."""
    like = layout_of(x[1])
    if like.device == HOST or layout_of(small[1]).device != HOST:
        return small
    return take("", memory.upload(on_host(small), x[0], like))


def is_plain_number(value: Any) -> bool:
    return type(value) in (float, int, bool)


def as_row(number: float, like: Input) -> Input:
    """A Python number as an array that broadcasts against `like`, and does not widen it."""
    return beside(like, take("a number", np.asarray(number, numpy_dtype(layout_of(like[1]).dtype))))


def on_host(taken: Input) -> np.ndarray:
    """The values of an array on the host, of any kind."""
    array, layout = taken[0], layout_of(taken[1])
    if layout.dtype == "bfloat16" and layout.kind is not NUMPY:
        array = layout.kind.to_float64(array)
    return np.asarray(array.detach() if hasattr(array, "detach") else array)


def result_type(dtype: Any) -> str:
    try:
        if (name := dtype_name(dtype)) in FLOATS:
            return name
    except TypeError:
        pass
    raise TypeError(f"dtype is {dtype!r}, but must be one of {', '.join(FLOATS)}")


def within(name: str, values: np.ndarray, top: int, what: str) -> None:
    if values.size and not 0 <= values.min() <= values.max() <= top:
        bad = values[(values < 0) | (values > top)].flat[0]
        raise ValueError(f"{name} holds {bad}, but must lie in [0, {top}]: {what}")


def within_classes(name: str, values: np.ndarray | None, classes: int, ignored: int) -> None:
    """Labels that are on the host."""
    if values is not None:
        within(name, values[values != ignored], classes - 1, f"a class, or else {ignored}")


def real(name: str, value: Any) -> float:
    """A Python or NumPy number, or a 0-d array on the host."""
    if not is_number(value):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a number")
    return float(value)


def is_number(value: Any) -> bool:
    if type(value) in (float, int):
        return True
    if type(value) not in KINDS and isinstance(value, numbers.Real | np.generic):
        return not isinstance(value, str | bytes | np.complexfloating)
    if kind_of(value) is None:
        return False
    layout = layout_of(take("a number", value)[1])
    return layout.device == HOST and not layout.shape and layout.dtype in FLOATS + INTEGERS


def fraction(name: str, value: Any) -> float:
    number = real(name, value)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} is {number}, but must lie in [0, 1]")
    return number


def whole(name: str, value: Any, low: int, high: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but must be an integer") from None
    if not low <= number < high:
        raise ValueError(f"{name} is {number}, but must lie in [{low}, {high})")
    return number


def valid_temperature(value: float, biased: bool = False) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"temperature is {value}, but must be finite and not negative")
    if biased and value == 0:
        raise ValueError("temperature is 0, but must be above 0 beside a bias")
    return abs(value)  # -0.0 would flip the sign of 1 / temperature


def filters(top_k: Any, top_p: Any, min_p: Any) -> dict[str, Any]:
    """All three by name, so that one kernel serves any values; or none, if all are plainly off."""
    numbers = type(top_k) is int and is_plain_number(top_p) and is_plain_number(min_p)
    if numbers and top_k in (0, -1) and top_p == 1 and min_p == 0:
        return {}
    top_k = min(top_k, 2**62) if type(top_k) is int else top_k
    return {"top_k": top_k, "top_p": top_p, "min_p": min_p}


def fresh_seed(x: Input) -> int:
    layout = layout_of(x[1])
    if layout.device != HOST and memory.capturing(x[0], layout):
        raise RuntimeError(
            "seed is None during CUDA graph capture, so every replay would repeat one draw: pass a "
            "seed (an int64 array on the GPU can change between replays), or use numbasoftmax.torch"
        )
    return secrets.randbits(64)


def choice(name: str, value: Any, options: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, options))}")
    return value


def hashable_axis(axis: Any) -> Any:
    """`axis` in a form that tells 1 from True and 1.0 when it is a key."""
    if axis is None:
        return None
    given = axis if isinstance(axis, tuple | list) else (axis,)
    try:
        if not any(isinstance(a, bool) for a in given):
            return tuple(map(operator.index, given))
    except TypeError:
        pass
    raise TypeError(f"axis is {axis!r}, but must be an integer, a tuple of them or None")
