"""Run a formula once on stand-ins for its arguments, and record what it computes.

A stand-in has an array's operators. It hands them, its methods and its indexing to `spelling/`.
"""

import math
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from types import FrameType
from typing import Any, NoReturn, Protocol

import numpy as np

from .mistakes import (
    NO_FLIPS,
    NO_SORTS,
    WITH_DIM,
    NeedsConstants,
    TooLarge,
    as_typed,
    expected_type,
    explained,
    formulas_frames,
    needs_a_number,
    refuse,
    unknown,
)
from .nodes import FLOATS, Draw, Node, Width, as_node, common_width, equal, node, ordered, where

MOST_STEPS = 500
MOST_CONSTANTS = 64  # in a list or an array beside a short row
WHOLE = "whole"  # the kind of a count or a Python int: a whole number with no type of its own


class Spelling(Protocol):
    """`spelling/`, which is built on this file."""

    def call(
        self, library: str, name: str, args: Sequence[Any], options: Mapping[str, Any]
    ) -> Any: ...

    def attribute(self, value: "Value", name: str) -> Any: ...

    def get_item(self, x: "Value", given: Any) -> "Value": ...

    def set_item(self, x: "Value", given: Any, value: Any) -> None: ...


class Trace:
    """One run of a formula. It learns the names of the variables from the formula's frames.

    `types` names the type of each operand, where it is known. Python's own are "int" and "flag".
    """

    def __init__(self, spelling: Spelling, types: Mapping[str, str]) -> None:
        self.spelling, self.types = spelling, types
        self.row_types: dict[str, str] = {}
        self.short_widths = {1}  # so far, and so the lengths that a list of constants may have
        self.needed: set[str] = set()  # the operands that it would take as constants
        self.labels: dict[Node, str] = {}
        self.frames: set[FrameType] = set()
        self.temperature: Node | None = None
        self.draw: Draw | None = None
        self.in_float64 = False  # something was cast to it
        self.steps = 0
        self.is_running = False
        self.reordered_at = ""  # the user's last sort or flip, which only a later use can fault

    def stand_in(self, op: str, operand: str) -> "Value":
        """An argument. Integers have no type of their own, so what comes of them is a float."""
        leaf, dtype, is_row = node(op, data=operand), self.types.get(operand, ""), op != "value"
        if is_row and dtype in ("int", "flag"):  # a Python number, which stands for a row of floats
            dtype = ""
        if is_row and dtype:
            self.row_types[operand] = dtype
        if is_row and dtype == "bool":
            leaf = node("not_equal", leaf, 0, data="bits")
        return Value(self, leaf, is_row, kind=WHOLE if "int" in dtype else None)

    @property
    def float_type(self) -> str | None:
        """The float type of the rows together, if it is known."""
        return promoted(self.row_types.values()) or ("float64" if self.row_types else None)

    @property
    def in_no_grad(self) -> bool:
        return self.is_running and _is_in_no_grad()

    def run(self, function: Callable[..., Any], /, *rows: Any, **values: Any) -> Any:
        try:
            # So that a `torch.no_grad()` in the formula can be told from one around its call.
            with sys.modules["torch"].enable_grad() if _is_in_no_grad() else nullcontext():
                self.is_running = True
                return function(*rows, **values)
        except Exception as error:
            if self.needed:
                raise NeedsConstants(*self.needed) from None
            if better := explained(error):
                raise better.with_traceback(error.__traceback__) from None
            raise
        finally:
            self.is_running = False
            self.learn_names()
            self.frames.clear()

    def learn_names(self) -> None:
        for frame in self.frames:
            for name, value in frame.f_locals.items():
                if isinstance(value, Value) and value.raw.args and name.strip("_"):
                    self.labels.setdefault(value.raw, name)

    def record(
        self,
        result: Node,
        is_row: bool,
        axes: int | None = None,
        kind: str | None = None,
        width: Width | None = None,
    ) -> "Value":
        self.steps += 1
        if self.steps > MOST_STEPS:
            problem = f"a formula may have up to {MOST_STEPS} steps, and this one has more"
            refuse(problem, "fewer turns of a loop, or two formulas", TooLarge)
        self.learn_names()
        self.frames = set(formulas_frames())
        if isinstance(result.width, int):
            self.short_widths.add(result.width)
        return Value(self, result, is_row, axes, kind, width)

    def constant(self, given: Any, *types: str) -> Any:
        """A size or a switch as a Python number, if it is one. Anything else is itself.

        If it comes only from arguments of these types, the formula will be recorded again for them.
        """
        if not isinstance(given, Value):
            return plain(given)
        if given.raw.is_constant and given.is_integer and not given.is_row:
            return int(given.raw.data)
        leaves = [each for each in ordered([given.raw]) if not (each.args or each.is_constant)]
        if all(each.op == "value" and self.types.get(each.data) in types for each in leaves):
            self.needed |= {each.data for each in leaves}
        return given

    def columns(self, width: Width | None) -> Any:
        """`x.shape[-1]`, which for a selection is a plain number."""
        if isinstance(width, int):
            return width
        return self.record(node("width", data=width), False, kind=WHOLE)

    def take(self, given: Any) -> "Value":
        if isinstance(given, Value):
            if given.trace is not self:
                refuse("this value was kept from another run of a formula", "it as an argument")
            return given
        if constants_in(given) in self.short_widths:
            return self.constants(given)
        if not isinstance(number := plain(given), numbers.Real | np.bool_):
            problem = f"a formula cannot compute with this {type(given).__name__} from outside"
            refuse(problem, "it as an argument: positional for a row, keyword-only for a number")
        kind = WHOLE if isinstance(number, numbers.Integral) else None
        return Value(self, as_node(number), False, kind=kind)

    def constants(self, given: Any) -> "Value":
        """A list or an array from outside as a short row, such as the discounts of a ranking."""
        *others, last = items = [self.take(each) for each in given]
        kind = WHOLE if all(each.kind == WHOLE for each in items) else None
        if not others:
            return last.copy(axes=1)
        row, places = last.number, node("column", data=len(items))
        for place, each in enumerate(others):
            row = where(equal(places, place), each.number, row)
        row = row > 0 if all(each.is_boolean for each in items) else row
        return self.record(row, True, kind=kind, width=len(items))


def constants_in(given: Any) -> int | None:
    """The length of a short list, array or tensor of plain numbers. None for anything else."""
    if not isinstance(given, list | range) and getattr(given, "ndim", None) != 1:
        return None
    if isinstance(given, Value) or not 0 < len(given) <= MOST_CONSTANTS:
        return None
    are_numbers = all(isinstance(plain(each), numbers.Real) for each in given)
    return len(given) if are_numbers else None


def _is_in_no_grad() -> bool:
    is_enabled = getattr(sys.modules.get("torch"), "is_grad_enabled", None)
    return is_enabled is not None and not is_enabled()


def promoted(types: Iterable[str | None]) -> str | None:
    """The narrowest float type that holds each float type among these."""
    if len(floats := set(FLOATS).intersection(types)) > 1:
        return "float64" if "float64" in floats else "float32"
    return next(iter(floats), None)


def plain(given: Any) -> Any:
    """The number in an array or a tensor of no axes, unless it is learned. Else, what is given."""
    if isinstance(given, Value | type) or getattr(given, "requires_grad", False):
        return given
    return given.item() if getattr(given, "ndim", None) == 0 and hasattr(given, "item") else given


def trace_of(*given: Any) -> Trace:
    """The trace of the first of these, or of their items, that is a formula's value."""
    items = (item for each in given if isinstance(each, list | tuple) for item in each)
    return next(each.trace for each in (*given, *items) if isinstance(each, Value))


def _in_place(ufunc: np.ufunc) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: ufunc(self, other, out=None if self.axes is None else self)


class Value(np.lib.mixins.NDArrayOperatorsMixin):
    """What a formula sees in place of a row or a number.

    axes       the `ndim` of the array that NumPy would have here, or None for a scalar. It decides
               what `+=` does: an array changes under all its names, and a scalar is replaced
    kind       the type that it has from a cast or as an id; `WHOLE`; or None for the rows' own
    is_tensor  it comes from one of PyTorch's functions, and so is never a scalar
    among      in `x[condition]`, the condition. The node is still that of the whole row
    views      all the values that would share its memory. After a change to one of them, the
               others have it as `changed_by`, and may not be used
    place      in `x[..., i]`, the index
    raw        its node, which `node` gives only where it stands for the value as it is
    chosen     in `x.max(-1)`, which may be meant as PyTorch's: gives `(values, indices)`
    no_grad    it was made under `torch.no_grad()`, and is detached when it is used outside
    width      that of a row, by one of its names
    flipped    it is `x[::-1]`. The node is still that of `x`
    ends       in a sort, of which only the ends exist: `ends(k, from_the_end)` gives one
    """

    __slots__ = (
        *("raw", "among", "axes", "changed_by", "chosen", "is_row", "is_tensor", "kind", "place"),
        *("ends", "flipped", "no_grad", "trace", "views", "width"),
    )

    def __init__(
        self,
        trace: Trace,
        value: Node,
        is_row: bool,
        axes: int | None = None,
        kind: str | None = None,
        width: Width | None = None,
    ) -> None:
        self.trace, self.is_row, self.axes = trace, is_row, 1 if is_row else axes
        self.kind, self.is_tensor, self.views = kind, False, list[Value]()
        self.among: Node | None = None
        self.place: Node | None = None
        self.changed_by: Value | None = None
        self.chosen: Callable[[], tuple[Value, Value]] | None = None
        self.no_grad = trace.in_no_grad
        self.ends: Callable[[int, bool], Value] | None = None
        self.flipped, self.width = False, common_width([value.width, width]) if is_row else None
        spreads = is_row and value.per_row and not value.boolean
        self.raw = node("spread", value, data=width) if spreads else value

    def __repr__(self) -> str:
        return f"<a formula's {'row' if self.is_row else 'number'}>"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """To the user's own `isinstance`, a row is what it would be outside a formula."""
        return (self.is_row and expected_type(sys._getframe(1))) or Value

    @property
    def node(self) -> Node:
        if self.among:
            problem = "x[condition] has no fixed width, so it must end in a reduction such as a sum"
            refuse(problem, "np.where(condition, ...) or mask=condition, on the whole row")
        if not self.flipped or self.ends:
            return self.unselected().raw
        if not isinstance(self.width, int):
            refuse(*NO_FLIPS, place=self.trace.reordered_at)
        return gathered(self.unflipped(), self.width - 1 - node("column", data=self.width))

    def unflipped(self) -> "Value":
        """The row that `x[::-1]` was taken from. Any other value is itself."""
        return self.copy(flipped=False) if self.flipped else self

    def unselected(self) -> "Value":
        """The whole row that `x[condition]` was taken from. Any other value is itself."""
        if self.changed_by is not None:
            problem = "this value may share its memory with one that was changed in place"
            refuse(problem, "the change to a .copy(), or with a plain =")
        if self.no_grad and not self.trace.in_no_grad:
            self.raw = self.raw if self.is_integer else node("detach", self.raw)
            self.no_grad = False
        if self.ends:
            refuse(*NO_SORTS, place=self.trace.reordered_at)
        return self.copy(among=None) if self.among else self

    @property
    def number(self) -> Node:
        """Its node as a float, in which True is 1."""
        value = self.node
        if value.boolean:  # an element of a row of conditions is NaN for an index outside it
            value = value.args[0] if value.data in ("element", "bits") else where(value, 1, 0)
        return node("spread", value, data=self.width) if self.is_row and value.per_row else value

    @property
    def truth(self) -> Node:
        return self.node if self.node.boolean else node("not_equal", self.node, 0)

    @property
    def condition(self) -> Node:
        """Its node, for what takes only booleans. A call checks that an operand is one."""
        if self.node.op in ("value", "input"):
            return node("not_equal", self.node, 0, data="bits")
        if not self.node.boolean:
            refuse("&, | and ~ combine conditions, not numbers", "(a > 0) & (b > 0), in brackets")
        return self.node

    @property
    def is_boolean(self) -> bool:
        return self.raw.boolean

    @property
    def is_integer(self) -> bool:
        return self.is_boolean or self.kind not in (None, *FLOATS)

    @property
    def stored_type(self) -> str | None:
        """What a value is cast to when it is put into this one."""
        return "bool" if self.is_boolean else "int64" if self.kind == WHOLE else self.kind

    @property
    def float_type(self) -> str | None:
        """The type of a float: from a cast, or from the rows that it comes from. Else None."""
        if self.kind or self.is_boolean:
            return promoted([self.kind])
        rows = (each.data for each in ordered([self.raw]) if each.op == "input")
        return promoted(map(self.trace.row_types.get, rows))

    @property
    def index(self) -> Node:
        """A number as a place in a row. A computed one stays a float, and is -1 unless whole."""
        value = self.node
        if self.is_row or value.boolean:
            refuse("an index is one whole number", "x[condition] or x[i]")
        if value.is_constant:
            return node("position", data=int(value.data) if value.data % 1 == 0 else -1)
        if value.op == "value":
            return node("integer", data=value.data)
        return value if self.is_integer else where(equal(node("floor", value), value), value, -1)

    def copy(self, **changes: Any) -> "Value":
        """The same value, which a change in place to this one does not reach."""
        twin = Value(self.trace, self.raw, self.is_row, self.axes, self.kind, self.width)
        twin.is_tensor, twin.among, twin.changed_by = self.is_tensor, self.among, self.changed_by
        twin.flipped, twin.ends = self.flipped, self.ends
        twin.no_grad |= self.no_grad
        for name, each in changes.items():
            setattr(twin, name, each)
        return twin

    def viewed_as(self, view: "Value") -> "Value":
        """The view, which on a real row would share this value's memory."""
        self.views += [view] if self.views else [self, view]
        view.views = self.views
        return view

    def keeping_dims(self, keepdims: Any) -> "Value":
        """A reduction's result, which `keepdims` makes an array of one element."""
        return self.copy(axes=1) if keepdims else self

    # Functions, by their names

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *given: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self.trace.spelling.call("np", name, given, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return self.trace.spelling.call("np", function.__name__, args, options)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), options: Any = None
    ) -> Any:
        name, given = function.__name__, [*args, *(options or {}).values()]
        is_method = function.__qualname__.startswith("Tensor")
        library = "Tensor" if is_method else "torch"
        return trace_of(*given).spelling.call(library, name, args, options or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.trace.spelling.attribute(self, name)

    def __call__(self, dim: Any = None) -> Any:
        """NumPy's `x.size` is a number, and PyTorch's a method. So that number can be called."""
        if self.raw.op != "size":
            refuse("a formula's value is no function", "x.shape[-1] for the width of a row")
        check_axis(dim)
        columns = self.trace.columns(self.raw.data)
        return (columns,) if dim is None else columns

    __iadd__, __isub__ = _in_place(np.add), _in_place(np.subtract)
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.divide)
    __iand__, __ior__ = _in_place(np.bitwise_and), _in_place(np.bitwise_or)
    __ixor__, __ipow__ = _in_place(np.bitwise_xor), _in_place(np.power)
    __imod__, __ifloordiv__ = _in_place(np.remainder), _in_place(np.floor_divide)

    def __getitem__(self, index: Any) -> "Value":
        return self.trace.spelling.get_item(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.trace.spelling.set_item(self, index, value)

    # What Python would need real values for

    def __bool__(self) -> bool:
        if isinstance(known := self.trace.constant(self, "flag"), int):
            return bool(known)
        test = self.raw
        if test.op in ("equal", "not_equal") and all(arg.op == "width" for arg in test.args):
            return test.op == "equal"  # rows that meet must broadcast, or the call fails
        problem = "a formula cannot branch on its values, with if, while, and, or, min or max"
        refuse(problem, "np.where(condition, a, b), & and |, np.minimum or np.maximum")

    def __index__(self) -> int:
        if not isinstance(known := self.trace.constant(self, "int"), int):
            needs_a_number(as_typed("this"))
        return known

    def __float__(self) -> float:
        return float(self.__index__())

    def __round__(self, decimals: int | None = None) -> Any:
        return np.round(self, decimals or 0)

    def __contains__(self, value: Any) -> NoReturn:
        refuse("`in` needs a real array", "np.any(ids == label)")

    def __iter__(self) -> Iterator["Value"]:
        if self.chosen:
            return iter(self.chosen())
        if isinstance(self.width, int):
            return (self[place] for place in range(self.width))
        if self.is_row:
            refuse("a formula cannot loop over a row", "np.sum, np.max or arithmetic on all of it")
        refuse("one number cannot be unpacked", WITH_DIM)

    def __len__(self) -> int:
        if not isinstance(self.width, int) or self.among:
            unknown("len")
        return self.width

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        unknown(as_typed("a function that needs a real array"))


def gathered(row: Value, ids: Node) -> Node:
    if row.flipped:
        ids = row.trace.take(row.trace.columns(row.width)).number - 1 - ids
    found = node("gather", row.unflipped().number, ids)
    return node("greater", found, 0, data="element") if row.is_boolean else found


def check_axis(axis: Any) -> None:
    if isinstance(axis, Value) or axis not in (None, 0, -1, (0,), (-1,), [0], [-1]):
        problem = f"a formula sees one row, which has no axis {axis}"
        refuse(problem, "axis=-1 or dim=-1 here. The formula's call says where the rows lie")


def _may_be_large(whole: Node, trace: Trace) -> bool:
    """Whether it comes from a row of integers that float32 may not hold, such as documents' ids."""
    steps = ordered([whole], lambda v: v.boolean, lambda v: v.args[: 1 if v.op == "pick" else None])
    types = (trace.row_types.get(each.data, "") for each in steps if each.op == "input")
    return any(dtype.endswith(("int32", "int64")) for dtype in types)


def returned(value: Value) -> Node:
    """A formula's result. One with a type of its own says so, and stays within that type."""
    result, kind, usual = value.number, value.kind, value.trace.float_type
    if kind == WHOLE and _may_be_large(result, value.trace):
        value.trace.in_float64, kind = True, "int64" if result.op == "pick" else "float64"
    if kind in FLOATS:
        if not value.is_row:  # numbers are never narrower than float32
            kind, usual = promoted([kind, "float32"]), usual and promoted([usual, "float32"])
        result = result.args[0] if result.op == f"as_{kind}" else result  # the store rounds it
        return result if kind == usual != "float64" else node("cast", result, data=kind)
    if kind in (None, WHOLE):
        return result
    if kind != "bool":
        limits = np.iinfo(str(kind))
        result = where((result >= limits.min) & (result < limits.max + 1), result, 0)
    return node("cast", result, data=kind)


def limited(x: Value, mask: Any, lengths: Any) -> Any:
    """The mask, without what `lengths` leaves out."""
    if lengths is None:
        return mask
    leading = x.trace.record(node("column", data=x.width), True) < lengths
    return leading if mask is None else leading & mask


def tempered(x: Value, temperature: Any) -> Value:
    """`x / temperature` for a softmax, in which the maxima share the mass at 0."""
    trace, divisor = x.trace, x.trace.take(temperature)
    t = divisor.number
    if divisor.is_row:
        refuse("a temperature is one number a row", "x / t for a row of them")
    if t.is_constant and not 0 <= t.data < math.inf:
        raise ValueError(f"temperature is {t.data}, but must be finite and not negative")
    if t.is_constant and t.data == 1:
        return x
    if t.op in ("value", "constant") and trace.temperature in (None, t):
        trace.temperature = t
        return trace.record(node("tempered", x.number, node("temperature", t)), True)
    # A kernel has a hook for one temperature. Any other costs a round.
    gap = x.number - node("detach", node("max", x.number))
    frozen = where(equal(t, 0), where(equal(gap, 0), 0, -math.inf), math.nan)
    return trace.record(where(t > 0, gap / t, frozen), True)
