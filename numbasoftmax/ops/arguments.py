"""Checks on single arguments. An array comes back as an `Input`, ready for a launch.

Each works on real arguments and on a launcher's stand-ins alike.
"""

import functools
import math
import numbers
import operator
import secrets
from typing import Any, NamedTuple

import numpy as np

from .. import launcher
from ..arrays import HOST, KINDS, NUMPY, Array, Kind, Layout, Signature, dtype_name, kind_of
from ..gpu.runtime import memory
from ..job import FLOATS, INTEGERS, Scalars
from ..launcher import STAND_INS, example, launcher_of
from ..layout import Shape, dense_strides

Axis = int | tuple[int, ...] | None
INT64 = -(2**63), 2**63  # its range
FEW = 64  # values, which a Python loop checks sooner than NumPy does


class Input(NamedTuple):
    """An array that a kernel can read, or a stand-in for one."""

    array: Array
    layout: Layout

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> str:
        return self.layout.dtype

    @property
    def device(self) -> str:
        return self.layout.device


class ArgumentTypeError(TypeError, ValueError):
    """A wrong type for `out` or a count: NumPy raises the one for this, and SciPy the other."""


# Arrays


@functools.lru_cache(maxsize=1024)
def _layout(signature: Signature) -> Layout:
    return signature[0].layout(signature)


def take(name: str, given: Any) -> Input:
    """An array of any type, or anything that NumPy can read as one."""
    if type(given) is launcher.Array and (given.late or given.layout is not given.whole):
        return Input(given, given.layout)
    array = example(given)
    if (kind := KINDS.get(type(array)) or kind_of(array)) is None:
        if not (writing := launcher_of([given])):
            return take(name, _as_array(name, given))
        made = launcher.on_host(_as_array, name, given)
        key = writing.constant(NUMPY.key(made.example))  # a list's layout is not in a call's key
        writing.require(f"{writing.call(NUMPY.key, made)} == {key}")
        return take(name, made)
    readable, signature = kind.take(name, array)
    if readable is not array:
        return take(name, launcher.on_host(_readable, kind, name, given))
    return Input(given, given.layout if type(given) is launcher.Array else _layout(signature))


def _as_array(name: str, given: Any) -> np.ndarray:
    if np.ma.is_masked(given):
        raise TypeError(f"{name} is a masked array, but must be a plain one: use mask=")
    try:
        return np.asarray(given)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be an array, but NumPy cannot read it: {error}") from None


def _readable(kind: Kind, name: str, array: Array) -> Array:
    return kind.take(name, array)[0]


def floats(name: str, array: Any) -> Input:
    """Integers and booleans on the host become float64."""
    taken = take(name, array)
    if taken.dtype in FLOATS:
        return taken
    if taken.device == HOST and taken.dtype in (*INTEGERS, "bool"):
        return take(name, launcher.on_host(taken.layout.kind.to_float64, taken.array))
    raise TypeError(f"{name} is {taken.dtype}, but must be one of {', '.join(FLOATS)}")


def booleans(name: str, array: Any) -> Input:
    taken = take(name, array)
    if taken.dtype != "bool":
        raise TypeError(f"{name} is {taken.dtype}, but must be boolean")
    return taken


def as_integers(name: str, array: Any) -> Input:
    """On the host they become int64, so that one kernel serves every type."""
    taken = take(name, array)
    host = taken.device == HOST
    if taken.dtype not in INTEGERS and not (host and 0 in taken.shape):
        error = ValueError if host else TypeError
        raise error(f"{name} is {taken.dtype}, but must be integers")
    # Offsets can be as many as the data.
    dtype = "int32" if name == "offsets" and taken.dtype == "int32" else "int64"
    if not host or (taken.dtype == dtype and taken.layout.strides == dense_strides(taken.shape)):
        return taken
    if taken.dtype == "uint64":
        within(name, host_values(taken), 2**63 - 1, "the range of int64")
    layout = Layout(NUMPY, dtype, taken.shape, dense_strides(taken.shape), HOST)
    return Input(
        launcher.on_host(np.asarray, host_values(taken), dtype, "C", layout=layout), layout
    )


def integers(name: str, array: Any) -> tuple[Input, np.ndarray | None]:
    """Integers, and their values when they are on the host, where the caller can check them."""
    taken = as_integers(name, array)
    return taken, host_values(taken) if taken.device == HOST else None


def host_values(taken: Input) -> np.ndarray:
    """An array on the host, of any kind, as a NumPy array."""
    kind = taken.layout.kind
    if taken.device != HOST:
        raise TypeError(f"an array is on {taken.device}, but must be on the host")
    if kind is NUMPY:
        return taken.array
    dtype = "float64" if taken.dtype == "bfloat16" else taken.dtype
    layout = taken.layout._replace(kind=NUMPY, dtype=dtype)
    return launcher.on_host(kind.to_numpy, taken.array, layout=layout)


def beside(x: Input, small: Input) -> Input:
    """A small array, moved to the GPU that holds `x` if it is on the host."""
    if x.device == HOST or small.device != HOST:
        return small
    values = host_values(small)
    if not (writing := launcher_of([x.array, values])):
        return take("", memory.upload(values, x.array, x.layout))
    widened = small.dtype == "bfloat16" and small.layout.kind is not NUMPY
    dtype, like = "float64" if widened else small.dtype, writing.array(x.array)
    layout = x.layout._replace(dtype=dtype, shape=small.shape, strides=dense_strides(small.shape))
    upload = writing.call(memory.upload, values, like, like.whole)
    return Input(writing.new_array("uploaded", upload, like, layout), layout)


def as_row(number: float, like: Input) -> Input:
    """A Python number among the rows. It broadcasts and widens nothing, and `call.run` rounds it
    once, to the type of the arithmetic."""
    return Input(number, like.layout._replace(shape=(), strides=()))


def check_between(
    message: str, values: np.ndarray, low: float, high: float, ignored: Any = None
) -> None:
    """Refuse the first value that is not in [low, high] and is not the `ignored` one.

    The message may name it as {bad}, and also {high}, {ignored} and {width}, which is high + 1.
    """
    if values.size > FEW:
        with np.errstate(invalid="ignore"):
            if ignored is None and low <= values.min() and values.max() <= high:
                return
            outside = ~((values >= low) & (values <= high))
        values = values[outside if ignored is None else outside & (values != ignored)][:1]
    for value in values.ravel().tolist():
        if not low <= value <= high and value != ignored:
            raise ValueError(message.format(bad=value, high=high, width=high + 1, ignored=ignored))


def within(name: str, values: np.ndarray, top: int, what: str, ignored: Any = None) -> None:
    other = "" if ignored is None else ", or else {ignored}"
    message = f"{name} holds {{bad}}, but must lie in [0, {{high}}]: {what}{other}"
    launcher.on_host(check_between, message, values, 0, top, ignored)


def within_classes(name: str, values: np.ndarray | None, classes: int, ignored: int) -> None:
    """Labels that are on the host."""
    if values is not None:
        within(name, values, classes - 1, "a class", ignored)


# Numbers


def is_plain_number(value: Any) -> bool:
    kind = type(value)
    return (type(value.example) if kind is launcher.Number else kind) in (float, int, bool)


def is_number(value: Any) -> bool:
    """A Python or NumPy number, or a 0-d array on the host."""
    given = value.example if type(value) in STAND_INS else value
    if type(given) in (float, int):
        return True
    if kind_of(given):
        taken = take("a number", value)
        return taken.device == HOST and not taken.shape and taken.dtype in FLOATS + INTEGERS
    if isinstance(given, numbers.Real | np.generic):
        return not isinstance(given, str | bytes | np.complexfloating)
    return False


def real(name: str, value: Any) -> float:
    if type(example(value)) is float:
        return value
    if not is_number(value):
        raise TypeError(f"{name} is a {type(example(value)).__name__}, but must be a number")
    return launcher.on_host(float, value)


def fraction(name: str, value: Any) -> float:
    number = real(name, value)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} is {number}, but must lie in [0, 1]")
    return number


def whole(name: str, value: Any, low: int, high: int) -> int:
    """An integer from `low` up to, but without, `high`."""
    try:
        number = value if type(example(value)) is int else launcher.on_host(operator.index, value)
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
    if type(top_k) is int and type(top_p) is type(min_p) is float and top_p == 1:
        if top_k == 0 and min_p == 0:  # the defaults, which every eager `nst.softmax` has
            return {}
    elif top_k is top_p is min_p is None:  # as a formula has them
        return {}
    is_count = is_plain_number(top_k) and isinstance(top_k, int) and not isinstance(top_k, bool)
    plain = is_count and is_plain_number(top_p) and is_plain_number(min_p)
    if plain and top_k in (0, -1) and top_p == 1 and min_p == 0:
        return {}
    return {"top_k": min(top_k, 2**62) if is_count else top_k, "top_p": top_p, "min_p": min_p}


def random_words(
    x: Input, inputs: dict[str, Input], scalars: Scalars, seed: Any, offset: Any
) -> Scalars:
    """A sampler's seed and offset. A number joins the `scalars`, and an array joins `inputs`."""
    seed = _random_word(x, inputs, "seed", "seed", seed)
    return scalars._replace(seed=seed, offset=_random_word(x, inputs, "counter", "offset", offset))


def _random_word(x: Input, inputs: dict[str, Input], operand: str, name: str, given: Any) -> int:
    if is_number(given):
        return whole(name, given, 0, 2**64)
    taken = take(name, given)
    if taken.device == HOST and taken.dtype == "uint64":  # the same bits
        taken = take(name, launcher.on_host(np.ndarray.astype, host_values(taken), "int64"))
    elif taken.device == HOST and name == "offset":
        taken, known = integers(name, taken.array)
        within(name, known, 2**63 - 1, "a count")  # type: ignore[arg-type]
    inputs[operand] = beside(x, as_integers(name, taken.array))
    return 0


def fresh_seed(x: Input) -> int:
    return launcher.on_host(_fresh_seed, x.array, x.layout)


def _fresh_seed(array: Array, layout: Layout) -> int:
    if layout.device != HOST and memory.capturing(array, layout):
        raise RuntimeError(
            "seed is None during CUDA graph capture, so every replay would repeat one draw: pass a "
            "seed (an int64 array on the GPU can change between replays), or use numbasoftmax.torch"
        )
    return secrets.randbits(64)


# Options


def result_type(dtype: Any) -> str:
    try:
        if (name := dtype_name(dtype)) in FLOATS:
            return name
    except TypeError:
        pass
    raise TypeError(f"dtype is {dtype!r}, but must be one of {', '.join(FLOATS)}")


def choice(name: str, value: Any, options: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, options))}")
    return value


def valid_causal(causal: Any) -> bool | str:
    if isinstance(causal, bool | np.bool_):
        return bool(causal)
    if isinstance(causal, str) and causal in ("top_left", "bottom_right"):
        return causal
    raise ValueError(f'causal is {causal!r}, but must be False, True, "top_left" or "bottom_right"')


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


def sequence_axis(axis: Axis, offsets: Any) -> Axis:
    if offsets is not None and axis not in (-1, 0):
        raise ValueError(f"axis is {axis}, but must not be given: sequences lie along axis 0")
    return axis if offsets is None else 0
