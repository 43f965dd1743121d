"""Types, casts, copies and shapes."""

import functools
import math
import sys
from typing import Any

import numpy as np

from ..mistakes import OUTSIDE, as_typed, is_written_in_torch, refuse, unknown
from ..nodes import FLOATS, Node, as_node, node, ordered, substituted
from ..tracing import WHOLE, Value, check_axis, trace_of
from .results import cast, on_elements
from .table import PROPERTIES, Operand, spelt


class RowType:
    """`x.dtype`, which equals NumPy's type of that name and PyTorch's too."""

    def __init__(self, of: Value) -> None:
        self.of = of.copy()

    def __repr__(self) -> str:
        return f"<a formula's {kind_of(self) or 'float type'}>"

    def __eq__(self, other: object) -> bool:
        return self.name == kind_of(other)

    __hash__ = object.__hash__

    @property
    def name(self) -> str:
        return kind_of(self) or float_type_of(self.of)

    @property
    def dtype(self) -> np.dtype[Any]:
        """What NumPy asks of anything that it is given as a type."""
        return np.dtype(self.name)


_KINDS = ("bool", "uint8", "int8", "uint16", "int16", "int32", "int64", *FLOATS)
_LARGEST = {name: float(np.finfo(name).max) for name in ("float16", "float32", "float64")}
_LARGEST["bfloat16"] = 255 * 2.0**120


def _dtype(x: Value) -> Any:
    """`torch.finfo` and `torch.tensor` take nothing but PyTorch's own types."""
    name = kind_of(x)
    return getattr(sys.modules["torch"], name) if name and is_written_in_torch() else RowType(x)


def float_type_of(x: Value) -> str:
    if not (name := x.float_type or x.trace.float_type):
        problem = "this depends on the float type of the rows, which is not known here"
        refuse(problem, "the number or the choice itself, or give it as a keyword-only argument")
    return name


def kind_of(dtype: Any) -> str | None:
    """The name of a type, or of a value's. It is None for floats whose type is not known."""
    if isinstance(of := dtype.of if isinstance(dtype, RowType) else dtype, Value):
        return of.stored_type or of.float_type or of.trace.float_type
    is_named = type(dtype).__module__ == "torch" or dtype == "bfloat16"
    name = str(dtype).removeprefix("torch.") if is_named else np.dtype(dtype).name
    if name not in _KINDS:
        refuse(f"a formula cannot round to {name}", OUTSIDE)
    return name


def cast_if_given(x: Value, dtype: Any) -> Value:
    return x if dtype is None else cast(x, kind_of(dtype))


@spelt(torch="nan_to_num")
def _nan_to_num(
    x: Value, nan: Operand = 0.0, posinf: Operand = None, neginf: Operand = None
) -> Any:
    posinf = _LARGEST[float_type_of(x)] if posinf is None else posinf
    neginf = -_LARGEST[float_type_of(x)] if neginf is None else neginf
    finite = np.where(x == math.inf, posinf, np.where(x == -math.inf, neginf, x))
    return np.where(np.isnan(x), nan, finite)


spelt(np="nan_to_num")(lambda x, **options: _nan_to_num(x, **options))  # its second is `copy`


@spelt(np="astype")
def _astype(x: Value, dtype: Any, *, copy: bool = True) -> Value:
    made = cast(x, kind_of(dtype))
    may_be_itself = not copy and kind_of(made) == kind_of(x)
    return x.viewed_as(made) if may_be_itself else made


@spelt(torch="to type type_as")
def _to(x: Value, *given: Any, dtype: Any = None, copy: bool = False) -> Value:
    types = [each for each in (*given, dtype) if type(each).__name__ not in ("NoneType", "device")]
    return _astype(x, types[0] if types else x, copy=copy)


_CASTS = {
    "half": "float16", "bfloat16": "bfloat16", "float": "float32", "double": "float64",
    "long": "int64", "int": "int32", "short": "int16", "char": "int8", "byte": "uint8",
    "bool": "bool",
}  # fmt: skip
for _name, _kind in _CASTS.items():
    spelt(Tensor=_name)(functools.partial(_to, dtype=_kind))
spelt(torch="is_floating_point")(lambda x: not x.is_integer)
_array = spelt(np="array")(lambda x, dtype=None: cast_if_given(x, dtype).copy(axes=x.axes or 0))
spelt(np="copy")(lambda x: _array(x))
spelt(torch="clone")(lambda x: x.copy())
spelt(torch="contiguous")(lambda x: x.viewed_as(x.copy()))


@spelt(np="asarray", torch="as_tensor")
def _asarray(x: Value, dtype: Any = None) -> Value:
    is_itself = x.axes is not None and (dtype is None or kind_of(dtype) == kind_of(x))
    return x if is_itself else _array(x, dtype)


@spelt(torch="detach")
def stop_gradient(x: Value) -> Value:
    def build(each: Value) -> Node:
        return each.node if each.is_integer else node("detach", each.node)

    return x.viewed_as(on_elements(build, x).copy(kind=x.kind, axes=x.axes))


spelt(torch="tensor")(lambda x, *, dtype=None: stop_gradient(_array(x, dtype)))


@spelt(np="size", torch="numel")
def size_of(x: Value) -> Any:
    """How many elements take part."""
    if x.among:
        return np.sum(Value(x.trace, x.among, True))
    size = node("size", data=x.width) if x.is_row else as_node(1)
    return x.trace.record(size, False, kind=WHOLE)


class _RowShape(tuple[Value]):
    def __getitem__(self, axis: Any) -> Any:
        if not isinstance(axis, slice) and axis not in (0, -1):
            refuse(f"a formula sees one row, which has no axis {axis}", "x.shape[-1] for its width")
        return super().__getitem__(axis)


def is_width(count: Operand) -> bool:
    return isinstance(count, Value) and count.node.op == "width"


@spelt(np="shape")
def _shape(x: Value) -> tuple[Any, ...]:
    if not x.is_row:
        return (1,) * (x.axes or 0)
    return _RowShape([size_of(x) if x.among else x.trace.columns(x.width)])


@spelt("full_like")
def full_like(x: Value, fill_value: Operand, dtype: Any = None) -> Value:
    fill = cast(x.trace.take(fill_value), x.stored_type if dtype is None else kind_of(dtype))
    full = on_elements(lambda _, each: each.node, x, fill, otherwise=0)
    return full.copy(kind=fill.kind if dtype is not None else x.kind)


spelt("zeros_like empty_like")(lambda x, dtype=None: full_like(x, 0, dtype))
spelt("ones_like")(lambda x, dtype=None: full_like(x, 1, dtype))
spelt(torch="fill")(lambda x, value: full_like(x, value))
spelt(torch="copy")(lambda x, src: full_like(x, src))
spelt(torch="zero")(lambda x: full_like(x, 0))
spelt(torch="new_tensor")(lambda x, data: cast(x.trace.take(data), x.stored_type))


@spelt(torch="new_full")
def _new_full(x: Value, size: Any, fill_value: Operand, dtype: Any = None) -> Value:
    fill = cast(x.trace.take(fill_value), x.stored_type if dtype is None else kind_of(dtype))
    return _broadcast_to(fill, size).copy()


def _one_size(*shape: Any) -> Any:
    """The size of a shape's one axis, or None if it has no axis."""
    while len(shape) == 1 and isinstance(shape[0], tuple | list):
        shape = tuple(shape[0])
    if len(shape) > 1:
        refuse("a formula sees one row, which has one axis", OUTSIDE)
    return shape[0] if shape else None


@spelt("broadcast_to", torch="expand")
def _broadcast_to(x: Value, *shape: Any) -> Value:
    size = _one_size(*shape)
    if not isinstance(size, Value) and size in (None, 1, -1):
        return x.viewed_as(x.copy(axes=x.axes or int(size is not None)))
    if not (is_width(size) or (isinstance(size, int) and size in x.trace.short_widths)):
        refuse("a formula's call says how wide its rows are", "x.shape as the shape")
    row = Value(x.trace, as_node(0), True, width=size if isinstance(size, int) else size.node.data)
    return x.viewed_as(on_elements(lambda _, each: each.node, row, x).copy(kind=x.kind))


spelt(torch="expand_as")(lambda x, other: _broadcast_to(x, _shape(other)))
spelt(torch="new_zeros new_empty")(lambda x, *size, **options: _new_full(x, size, 0, **options))
spelt(torch="new_ones")(lambda x, *size, **options: _new_full(x, size, 1, **options))


def _full(size: Any, fill_value: Operand, dtype: Any = None, *, floats: str | None = None) -> Value:
    """`floats` is the type that a float has by default. None is that of the rows."""
    fill = trace_of(size, fill_value).take(fill_value)
    return _new_full(fill, size, fill, dtype or (None if fill.is_integer else floats))


_torch_full = spelt(torch="full")(functools.partial(_full, floats="float32"))
spelt(torch="zeros empty")(lambda *size, dtype=None: _torch_full(_one_size(size), 0.0, dtype))
spelt(torch="ones")(lambda *size, dtype=None: _torch_full(_one_size(size), 1.0, dtype))
spelt(np="full")(_full)
spelt(np="zeros empty")(lambda shape, dtype=None: _full(shape, 0.0, dtype))
spelt(np="ones")(lambda shape, dtype=None: _full(shape, 1.0, dtype))


def places_in(width: Operand) -> Any:
    """The row 0, 1, 2 ... for a function that was given a row's width as its size."""
    if not is_width(width):
        unknown(as_typed("this function"))
    return width.trace.record(node("column", data=width.node.data), True, kind="int64")


@spelt("arange")
def _arange(start: Value, end: Operand = None, step: Operand = 1, dtype: Any = None) -> Value:
    """Any range that has as many elements as a row, whatever its width."""
    trace = start.trace
    start, end, step = map(trace.take, (0, start, step) if end is None else (start, end, step))
    trace.constant(end, "int")
    count = (end.number - start.number) / step.number
    for width in (each for each in ordered([count]) if each.op == "width"):
        if all(substituted([count], {width: n})[count] is n for n in map(as_node, (7, 1000))):
            return cast_if_given(places_in(Value(trace, width, False)) * step + start, dtype)
    unknown(as_typed("arange"))


@spelt(np="linspace")
def _linspace(
    start: Value, stop: Operand, num: Operand = None, endpoint: bool = True, *, dtype: Any = None
) -> Value:
    shares = places_in(num) / (np.maximum(num - 1, 1) if endpoint else num)
    return cast_if_given(np.where(shares == 1, stop, start + (stop - start) * shares), dtype)


spelt(torch="linspace")(lambda x, end, steps, *, dtype=None: _linspace(x, end, steps, dtype=dtype))


@spelt("reshape", torch="view")
def _reshape(x: Value, *shape: Any) -> Value:
    """Reshape to the shape that it has, or between a number and an array of one."""
    size = _one_size(*shape)
    if not x.is_row and not isinstance(size, Value) and size in (None, 1, -1):
        return x.viewed_as(x.copy(axes=int(size is not None)))
    if not (x.is_row and (is_width(size) or (isinstance(size, int) and size in (-1, x.width)))):
        refuse("a formula cannot reshape a row, since it keeps each element in its place", OUTSIDE)
    return x.viewed_as(x.copy())


spelt("ravel", torch="flatten")(lambda x: _reshape(x, -1))
spelt(np="flatten")(lambda x: _reshape(x.copy(), -1))
spelt(torch="view_as reshape_as")(lambda x, other: _reshape(x, _shape(other)))


_ndim = spelt(np="ndim", torch="dim ndimension")(lambda x: x.axes or 0)
PROPERTIES.update(
    {
        "size": size_of,
        "shape": _shape,
        "ndim": _ndim,
        "dtype": _dtype,
        "data": stop_gradient,
        "T": lambda x: x,
        # That of the constants that a formula makes beside its rows.
        "device": lambda x: torch.device("cpu") if (torch := sys.modules.get("torch")) else "cpu",
    }
)


@spelt(np="expand_dims", torch="unsqueeze")
def _unsqueeze(x: Value, axis: Any = -1) -> Value:
    check_axis(axis)
    return x[..., None]


@spelt("squeeze")
def _squeeze(x: Value, axis: Any = None) -> Value:
    check_axis(axis)
    return x.viewed_as(x.copy(axes=1 if x.is_row else 0))
