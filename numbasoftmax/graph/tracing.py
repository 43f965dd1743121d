"""Run a formula once on stand-ins for its arguments, and record what it computes.

A stand-in has an array's operators and indexing. It hands every named function to `spelling/`.
"""

import contextlib
import functools
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NoReturn, Protocol

import numpy as np

from .mistakes import (
    NO_FLIPS,
    NO_IDS,
    NO_SCATTERS,
    NO_SLICES,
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
    users_place,
)
from .nodes import FLOATS, Draw, Node, Width, as_node, common_width, equal, node, ordered, where
from .primitives import rounded

MOST_STEPS = 500
MOST_CONSTANTS = 64  # in a list or an array beside a short row
_FAR = 2**40  # stands for the width of a row that is being sliced
WHOLE = "whole"  # the kind of a count or a Python int: a whole number with no type of its own


class Spelling(Protocol):
    """`spelling/`, which is built on this file."""

    def call(
        self, library: str, name: str, args: Sequence[Any], options: Mapping[str, Any]
    ) -> Any: ...

    def attribute(self, value: "Value", name: str) -> Any: ...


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
        """That of the rows together, if it is known."""
        return promoted(self.row_types.values()) or ("float64" if self.row_types else None)

    @property
    def in_no_grad(self) -> bool:
        return self.is_running and _is_in_no_grad()

    def run(self, function: Callable[..., Any], /, *rows: Any, **values: Any) -> Any:
        try:
            with _gradients_enabled():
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
                if isinstance(value, Value) and value._node.args and name.strip("_"):
                    self.labels.setdefault(value._node, name)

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
        if given._node.is_constant and given.is_integer and not given.is_row:
            return int(given._node.data)
        leaves = [each for each in ordered([given._node]) if not (each.args or each.is_constant)]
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
        if _length(given) in self.short_widths:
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


def _length(given: Any) -> int | None:
    """That of a few plain numbers in a list, an array or a tensor."""
    if not isinstance(given, list | range) and getattr(given, "ndim", None) != 1:
        return None
    if isinstance(given, Value) or not 0 < len(given) <= MOST_CONSTANTS:
        return None
    are_numbers = all(isinstance(plain(each), numbers.Real) for each in given)
    return len(given) if are_numbers else None


def _is_in_no_grad() -> bool:
    is_enabled = getattr(sys.modules.get("torch"), "is_grad_enabled", None)
    return is_enabled is not None and not is_enabled()


@contextlib.contextmanager
def _gradients_enabled() -> Iterator[None]:
    """So that a `torch.no_grad()` in a formula can be told from one around its first call."""
    with sys.modules["torch"].enable_grad() if _is_in_no_grad() else contextlib.nullcontext():
        yield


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
    """That of the first of these, or of their items, that is a formula's value."""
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
    chosen     in `x.max(-1)`, which may be meant as PyTorch's: gives `(values, indices)`
    no_grad    it was made under `torch.no_grad()`, and is detached when it is used outside
    width      that of a row, by one of its names
    flipped    it is `x[::-1]`. The node is still that of `x`
    ends       in a sort, of which only the ends exist: `ends(k, from_the_end)` gives one
    """

    __slots__ = (
        *("_node", "among", "axes", "changed_by", "chosen", "is_row", "is_tensor", "kind", "place"),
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
        self._node = node("spread", value, data=width) if spreads else value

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
            return self.unselected()._node
        if not isinstance(self.width, int):
            refuse(*NO_FLIPS, place=self.trace.reordered_at)
        return _gathered(self.unflipped(), self.width - 1 - node("column", data=self.width))

    def unflipped(self) -> "Value":
        """The row that `x[::-1]` was taken from. Any other value is itself."""
        return self.copy(flipped=False) if self.flipped else self

    def unselected(self) -> "Value":
        """The whole row that `x[condition]` was taken from. Any other value is itself."""
        if self.changed_by is not None:
            problem = "this value may share its memory with one that was changed in place"
            refuse(problem, "the change to a .copy(), or with a plain =")
        if self.no_grad and not self.trace.in_no_grad:
            self._node = self._node if self.is_integer else node("detach", self._node)
            self.no_grad = False
        if self.ends:
            refuse(*NO_SORTS, place=self.trace.reordered_at)
        return self.copy(among=None) if self.among else self

    @property
    def number(self) -> Node:
        """As a float: True is 1."""
        value = self.node
        if value.boolean:  # an element of a row of conditions is NaN for an index outside it
            value = value.args[0] if value.data in ("element", "bits") else where(value, 1, 0)
        return node("spread", value, data=self.width) if self.is_row and value.per_row else value

    @property
    def truth(self) -> Node:
        return self.node if self.node.boolean else node("not_equal", self.node, 0)

    @property
    def condition(self) -> Node:
        """For what takes only booleans. A call checks that an operand is one."""
        if self.node.op in ("value", "input"):
            return node("not_equal", self.node, 0, data="bits")
        if not self.node.boolean:
            refuse("&, | and ~ combine conditions, not numbers", "(a > 0) & (b > 0), in brackets")
        return self.node

    @property
    def is_boolean(self) -> bool:
        return self._node.boolean

    @property
    def is_integer(self) -> bool:
        return self.is_boolean or self.kind not in (None, *FLOATS)

    @property
    def float_type(self) -> str | None:
        """The type of a float: from a cast, or from the rows that it comes from. Else None."""
        if self.kind or self.is_boolean:
            return promoted([self.kind])
        rows = (each.data for each in ordered([self._node]) if each.op == "input")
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
        twin = Value(self.trace, self._node, self.is_row, self.axes, self.kind, self.width)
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
        if self._node.op != "size":
            refuse("a formula's value is no function", "x.shape[-1] for the width of a row")
        check_axis(dim, "dim")
        columns = self.trace.columns(self._node.data)
        return (columns,) if dim is None else columns

    __iadd__, __isub__ = _in_place(np.add), _in_place(np.subtract)
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.divide)
    __iand__, __ior__ = _in_place(np.bitwise_and), _in_place(np.bitwise_or)
    __ixor__, __ipow__ = _in_place(np.bitwise_xor), _in_place(np.power)
    __imod__, __ifloordiv__ = _in_place(np.remainder), _in_place(np.floor_divide)

    # Indexing

    def __getitem__(self, given: Any) -> "Value":
        if isinstance(given, tuple) and len(given) > 1 and given[-1] is None and self.is_row:
            return self[given[:-1] if len(given) > 2 else given[0]][..., None]  # x[..., -1, None]
        index, is_view = self._one_index(given)
        if index is Ellipsis:
            return self.viewed_as(self.copy(axes=self.axes or 0))
        if index is None and not self.axes:
            return self.viewed_as(self.copy(axes=1))
        if not self.is_row:
            if self.chosen and type(index) is int:
                return self.chosen()[index]
            if self.axes and type(index) is int and index in (0, -1):  # after keepdims
                return self.copy(axes=0 if self.is_tensor else None)
            problem = "this is one number, which has no such element"
            refuse(problem, f"the number itself, or {WITH_DIM}")
        if isinstance(index, slice):
            return self.viewed_as(self._sliced(index).copy(is_tensor=self.is_tensor))
        if count := _length(index):
            if count == 1:
                return self[index[0]].copy(axes=1)
            index = self.trace.constants(index)
            if index.kind == WHOLE:
                index = np.where(index < 0, index + self.trace.columns(self.width), index)
        if self.ends:
            if not isinstance(place := self.trace.constant(index, "int"), int):
                refuse(*NO_SORTS)
            return self[place : place + 1 or None][0]
        if (index := self._taken_index(index)).is_row:
            if index.is_integer and not index.is_boolean:
                return self._at_ids(index).copy(is_tensor=self.is_tensor or index.is_tensor)
            return selected(self, _selector(index))
        if self.flipped:
            return self.unflipped()[self.trace.columns(self.width) - 1 - index]
        element = node("pick", self.number, index.index)
        if self.node.boolean:
            element = node("greater", element, 0, data="element")
        axes = index.axes or (0 if is_view or self.is_tensor else None)
        found = self.trace.record(element, False, axes, self.kind)
        found.is_tensor, found.place = self.is_tensor, index.index
        return self.viewed_as(found) if (is_view or self.is_tensor) and not index.axes else found

    def _at_ids(self, ids: "Value") -> "Value":
        """`x[ids]`. It is flipped if they are, and likewise has only ends."""
        for row in (self, ids):  # an argument that is seen to hold ids
            row.kind = "int64" if row.kind == WHOLE and row._node.op == "input" else row.kind
        if ends := ids.ends:
            row = self.copy()
            return ids.copy(ends=lambda *end: row._at_ids(ends(*end)), kind=self.kind)
        found = _gathered(self, ids.unflipped().number)
        return self.trace.record(found, True, kind=self.kind).copy(flipped=ids.flipped)

    def _sliced(self, part: slice) -> "Value":
        """A slice of one element is a number, as after `keepdims`, so that it fits any row."""
        start, stop, step = (
            self.trace.constant(each, "int") for each in (part.start, part.stop, part.step)
        )
        if any(isinstance(each, Value) for each in (start, stop, step)):
            refuse(*(NO_SORTS if self.ends else NO_SLICES))
        if (start, stop, step) == (None, None, -1) and not self.among:
            self.trace.reordered_at = users_place()
            return self.copy(flipped=not self.flipped)
        if isinstance(self.width, int):
            places = range(self.width)[start:stop:step]
        else:  # the same for every row that is wide enough, if it lies at one end
            places, wider = (range(n)[start:stop:step] for n in (_FAR, 2 * _FAR))
            from_the_end = places != wider
            if len(places) != len(wider) or not (self.ends or len(places) == 1):
                refuse(*(NO_SORTS if self.ends else NO_SLICES))
            if self.ends and places:
                k = _FAR - min(places) if from_the_end else max(places) + 1
                end = self.ends(k, from_the_end != self.flipped)
                shift = _FAR - k if from_the_end else 0
                places = range(places.start - shift, places.stop - shift, places.step)
                return (end[::-1] if from_the_end else end)._at_places(places)
            if from_the_end:
                places = range(places.start - _FAR, places.stop - _FAR, places.step)
        return self._at_places(places)

    def _at_places(self, places: range) -> "Value":
        if not places:
            refuse("this slice has no elements", "one that has")
        if len(places) == self.width:
            return self.copy(flipped=len(places) > 1 and self.flipped != (places.step < 0))
        if len(places) == 1:
            return self[places[0]].copy(axes=1)
        ids = places.start + places.step * node("column", data=len(places))
        return self._at_ids(Value(self.trace, ids, True))

    def __setitem__(self, given: Any, value: Any) -> None:
        index, _ = self._one_index(given)
        new = self.trace.take(value)
        if index is Ellipsis:
            overwritten(self, cast(new, self.stored_type))
            return
        if not self.is_row:
            refuse("a formula cannot assign to part of one number", "np.where(condition, new, n)")
        if isinstance(index, slice) and isinstance(self.width, int):
            self._set_slice(range(self.width)[index], new)
            return
        if _length(index) and not new.is_row:
            for place in index:
                self[place] = new
            return
        index = self._taken_index(index)
        if self.changed_by is new and not index.is_row and new.place is index.index:
            self.changed_by = None  # x[..., i] += 1, which puts the changed element back
        if index.is_row and index.is_integer and not index.is_boolean:
            refuse(*NO_SCATTERS)
        if index.is_row:
            chosen = _selector(index)
        else:
            chosen = node("is_column", index.index, data=self.width)
        if new.is_row and new.among is not chosen:
            problem = "what is assigned must be one number, or be taken with the same condition"
            refuse(problem, "x[condition] = y[condition]")
        new = cast(new.unselected(), self.stored_type)
        result: Any = np.where(Value(self.trace, chosen, True), new, self)
        if not index.is_row and not result.is_boolean:
            is_inside = node("is_inside", index.index, data=self.width)
            result._node = where(is_inside, result.number, math.nan)
        overwritten(self, result)

    def _set_slice(self, places: range, new: "Value") -> None:
        if new.is_row and new.width != len(places):
            refuse(f"this slice has {len(places)} elements, and the row has not", "the same slice")
        if self.changed_by is new:  # x[1:] += 1, which puts the changed slice back
            self.changed_by = None
        new = cast(new, self.stored_type)
        at = (node("column", data=self.width) - places.start) / places.step
        is_set = (at >= 0) & (at < len(places)) & equal(at, node("floor", at))
        if new.is_row:
            new = new._at_ids(Value(self.trace, where(is_set, at, 0), True))
        overwritten(self, np.where(Value(self.trace, is_set, True), new, self))  # type: ignore[arg-type]

    @property
    def stored_type(self) -> str | None:
        """What a value is cast to when it is put into this one."""
        return "bool" if self.is_boolean else "int64" if self.kind == WHOLE else self.kind

    @staticmethod
    def _one_index(given: Any) -> tuple[Any, bool]:
        """The index of the last axis, and whether `...` came before it, which asks for a view."""
        is_view = isinstance(given, tuple) and len(given) == 2 and given[0] is Ellipsis
        index = given[1] if is_view else given
        is_all = isinstance(index, slice) and index.start is index.stop is index.step is None
        return Ellipsis if is_all else index, is_view

    def _taken_index(self, index: Any) -> "Value":
        if isinstance(index, slice):
            refuse(*NO_SLICES)
        if isinstance(index, tuple) or index is None:
            refuse(
                "a formula sees one row, which has one axis", "x[i], with no index for the batch"
            )
        if isinstance(plain(index), list | bool | float):
            refuse("an index is one whole number, or a row of conditions", "x[i] for each place")
        if isinstance(place := plain(index), int):
            if isinstance(self.width, int) and not -self.width <= place < self.width:
                refuse(f"this row has {self.width} elements, and no [{place}]", "one that it has")
            index = self.trace.columns(self.width) + place if place < 0 else place
        return self.trace.take(index)

    # What Python would need real values for

    def __bool__(self) -> bool:
        if isinstance(known := self.trace.constant(self, "flag"), int):
            return bool(known)
        test = self._node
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


def _selector(index: Value) -> Node:
    if not index.node.boolean and index.node.op != "input":
        refuse(*NO_IDS)
    return index.condition


def _gathered(row: Value, ids: Node) -> Node:
    if row.flipped:
        ids = row.trace.take(row.trace.columns(row.width)).number - 1 - ids
    found = node("gather", row.unflipped().number, ids)
    return node("greater", found, 0, data="element") if row.is_boolean else found


def selected(row: Value, condition: Node) -> Value:
    """`row[condition]`."""
    if not row.is_row:
        refuse("only a row has elements to choose from", "np.where(condition, number, 0)")
    return row.copy(_node=row.node, among=condition, flipped=False)


def check_axis(axis: Any, name: str = "axis") -> None:
    if isinstance(axis, Value) or axis not in (None, 0, -1, (0,), (-1,), [0], [-1]):
        problem = f"a formula sees one row, which has no axis {axis}"
        refuse(problem, f"{name}=-1 here. The formula's call says where the rows lie")


def on_elements(
    build: Callable[..., Node],
    *given: Any,
    keeps_integers: bool = False,
    otherwise: int | None = None,
) -> Value:
    """A function of single elements. With no axis among the arguments, it has `otherwise`."""
    trace = trace_of(*given)
    args = _fitted([trace.take(each) for each in given])
    if (rows := [arg for arg in args if arg.is_row]) and all(row.ends for row in rows):
        return _on_ends(build, [arg.copy() for arg in args], keeps_integers)
    if flipped := all(arg.flipped for arg in args if arg.is_row):
        args = [arg.unflipped() for arg in args]
    if len(selections := {arg.among for arg in args if arg.is_row}) > 1:
        if any(each and each.data == "bits" for each in selections):  # x[y], and y is an argument
            refuse(*NO_IDS)
        problem = "these rows have different widths, since only some were chosen by this condition"
        refuse(problem, "x[condition] * y[condition], with the same condition for each")
    made, is_tensor = build(*(arg.unselected() for arg in args)), any(a.is_tensor for a in args)
    kind = _common_kind(args, made, keeps_integers)
    made = _wrapped(made, kind)
    axes = 1 if any(arg.axes for arg in args) else 0 if is_tensor else otherwise
    result = trace.record(made, bool(selections), axes, kind, common_width(a.width for a in args))
    result.among, result.is_tensor = next(iter(selections), None), is_tensor
    result.flipped = flipped and result.is_row
    return result


def _on_ends(build: Callable[..., Node], args: list[Value], keeps_integers: bool) -> Value:
    """A function of the elements of sorts, such as `-np.sort(-x)`, has only ends too."""

    def ends(k: int, from_the_end: bool) -> Value:
        parts = (arg.ends(k, from_the_end != arg.flipped) if arg.ends else arg for arg in args)
        return on_elements(build, *parts, keeps_integers=keeps_integers)

    first = next(arg for arg in args if arg.ends)
    return first.copy(ends=ends, flipped=False, kind=ends(1, False).kind)


def _fitted(args: list[Value]) -> list[Value]:
    """A selection of one element broadcasts. Any others must be equally wide."""
    if len({arg.width for arg in args if arg.is_row}) > 1:
        args = [arg[0].copy(axes=1) if arg.width == 1 else arg for arg in args]
    if len(counts := sorted({arg.width for arg in args if isinstance(arg.width, int)})) > 1:
        refuse(f"these rows have {counts[0]} and {counts[1]} elements", "the same k for both")
    return args


def _common_kind(args: Sequence[Value], made: Node, keeps_integers: bool) -> str | None:
    if made.boolean:
        return "bool" if any(arg.kind == "bool" for arg in args) else None
    kinds = {WHOLE if arg.is_boolean else arg.kind for arg in args}
    if promoted(kinds):
        return promoted(arg.float_type for arg in args)
    if None in kinds or not keeps_integers:
        return None
    typed = [kind for kind in kinds if kind and kind != WHOLE]
    return functools.reduce(lambda a, b: np.promote_types(a, b).name, typed) if typed else WHOLE


def _wrapped(whole: Node, kind: str | None) -> Node:
    """As an integer of 8 or 16 bits overflows. Floats hold no wider one exactly so far out."""
    if kind not in ("int8", "uint8", "int16", "uint16"):
        return whole
    low, span = int(np.iinfo(kind).min), 2 ** np.iinfo(kind).bits
    return whole - span * node("floor", (whole - low) / span)


def truncated(value: Node) -> Node:
    return where(value < 0, -node("floor", -value), node("floor", value))


def cast(value: Value, kind: str | None) -> Value:
    """A new value of a type. None is that of the rows, which the arithmetic stands in for."""

    def build(each: Value) -> Node:
        if kind in ("bool", None):
            return each.truth if kind == "bool" else each.number
        if kind in FLOATS:
            return each.number if _holds(kind, each) else rounded(each.number, kind)
        if each.is_boolean or each.kind == kind:
            return each.number
        return _wrapped(each.number if each.is_integer else truncated(each.number) + 0, kind)

    value.trace.in_float64 |= kind == "float64"
    return on_elements(build, value).copy(kind=kind, axes=value.axes)


def _holds(kind: str, value: Value) -> bool:
    """Whether a cast to a float type has nothing to round."""
    if value.is_boolean or (value.is_integer and kind == "float32"):
        return True
    arithmetic = promoted([value.trace.float_type or "float64", "float32"])
    return promoted([kind, value.float_type or arithmetic]) == kind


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


def overwritten(target: Any, result: Value) -> Value:
    """`out=target`, which is also what `+=` does to an array. It fails where NumPy's would."""
    instead = "it with a plain =, as in total = total + x"
    if not isinstance(target, Value):
        refuse("a formula cannot write to an array from outside", instead)
    if result.trace.take(target).unselected().axes is None:
        refuse("out= takes an array, and this is one number", instead)
    if result.trace.in_no_grad and not (target.no_grad or target.is_integer):
        refuse("a change in place under torch.no_grad() keeps the old gradient", "x - y.detach()")
    if result.is_row > target.is_row or (result.axes and not target.axes):
        refuse("a number cannot grow into a row in place", instead)
    if result.is_row and (result.among is not target.among or target.width == 1 != result.width):
        refuse("these rows have different widths", instead)
    if target.is_boolean and not result.is_boolean:
        refuse("a condition cannot become a number in place", instead)
    if target.is_integer and target.kind != WHOLE and not result.is_integer:
        refuse("an integer cannot become a float in place", instead)
    result = result.unselected()
    target.flipped, result = result.flipped, result.unflipped()
    kept = result.node if target.is_boolean else result.number
    kept = kept if result.kind == target.kind else _wrapped(kept, target.kind)
    target._node = Value(result.trace, kept, target.is_row, width=target.width)._node
    if target.kind == WHOLE and not result.is_integer:
        target.kind = None
    for view in target.views:
        view.changed_by = None if view is target else target
    return target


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
