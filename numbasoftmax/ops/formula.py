"""`rowwise`: a NumPy function of one row, as an operation on arrays with a gradient."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ..arrays import KINDS, Array
from ..graph.definitions import Definition
from ..graph.nodes import Graph
from ..graph.staleness import watches
from ..graph.tracing import Value, check_axis, refuse
from ..job import Scalars
from . import backward, checking
from .apply import apply
from .arguments import Axis, Input, as_row, floats, is_plain_number, result_type
from .call import run
from .describe import Request
from .plain import plain, plain_pair

Bound = tuple[Graph, list[Any], dict[str, Any]]  # with its rows and row values, as they were given
MOST_CHECKED = 64
_HASHED = frozenset([int, float, bool, str, type(None)])  # the options that can be a key


class _Checked(NamedTuple):
    """What a call came to whose only arrays were its rows. One like it need not be checked."""

    request: Request
    scalars: Scalars
    numbers: Sequence[float]
    graph: Graph
    run_plain: Callable[..., Array] | None  # where it has a row or two, one result and no numbers


class Formula:
    """What `rowwise` makes. Call it on arrays; `backward` is its gradient."""

    definition: Definition

    def __init__(self, function: Callable[..., Any]) -> None:
        function = function.definition.function if isinstance(function, Formula) else function
        functools.update_wrapper(self, function, updated=())
        del self.__wrapped__  # type: ignore[attr-defined]  # whose signature lacks the options
        self.definition = definition = Definition(function)
        self.function, self.name, self.signature = function, definition.name, definition.signature
        self.rows, self.values = definition.rows, definition.values
        parameters = definition.signature.parameters.values()
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._graphs: dict[frozenset[str], Graph] = {}
        self._watches: Sequence[Any] = ()
        self._checked: dict[Hashable, _Checked] = {}  # by the count of rows, and the options

    def __repr__(self) -> str:
        return f"<formula {self.definition.name}{self.definition.signature}>"

    def __reduce__(self) -> Any:
        """By name, as a function is, if it was made by the decorator."""
        home = getattr(self.definition.function, "__globals__", {})
        name = self.definition.name
        return name if home.get(name) is self else (Formula, (self.definition.function,))

    def __call__(self, *rows: Any, **options: Any) -> Any:
        """The options are the formula's row values, and `axis=-1, keepdims=False, mask=None,
        offsets=None, dtype=None, out=None`."""
        key: Any = len(rows)
        if options:
            kinds = tuple(map(type, options.values()))
            key = (key, kinds, *options.items()) if _HASHED.issuperset(kinds) else None
        for row in rows:
            if type(row) not in KINDS:
                key = None
        for look, seen in self._watches:
            if look() is not seen:
                key = None
        if (checked := self._checked.get(key)) is None:
            return self._call(key, *rows, **options)
        request, scalars, numbers, graph, run_plain = checked
        if run_plain:
            return run_plain(*rows) if len(rows) == 2 else run_plain(rows[0], None)
        inputs = {}
        for name, row in zip(graph.inputs, rows):  # noqa: B905
            inputs[name] = floats(graph.public[name], row)
        results = run(request, inputs, scalars, None, numbers)
        return tuple(results) if graph.tupled else results[0]

    def _call(
        self,
        key: Hashable,
        /,
        *rows: Any,
        axis: Axis = -1,
        keepdims: bool = False,
        mask: Array | None = None,
        offsets: Array | None = None,
        dtype: Any = None,
        out: Array | tuple[Array, ...] | None = None,
        **values: Any,
    ) -> Any:
        if traced := [each for each in (*rows, *values.values()) if type(each) is Value]:
            check_axis(axis)
            if not (mask is offsets is dtype is out is None):
                refuse("a formula inside another takes no options", "them in the outer call")
            if self.definition.is_built_in:  # whose numbers may be indices
                take = traced[0].trace.take
                rows = tuple(each if each is None else take(each) for each in rows)
                values = {name: v if v is None else take(v) for name, v in values.items()}
            return self.definition.function(*rows, **values)
        graph, rows_, values = self.bind(rows, values)
        if out is not None and len(out if type(out) is tuple else [out]) != len(graph.results):
            raise ValueError(f"out must have an array for each of the {len(graph.results)} results")
        options: dict[str, Any] = {
            "mask": mask,
            "offsets": offsets,
            "keepdims": keepdims,
            "out": out,
        }
        options |= {"dtype": dtype, "row_dtype": None if dtype is None else result_type(dtype)}
        inputs, axis = self.inputs(graph, rows_), sequence_axis(axis, offsets)
        if key and len(inputs) == len(rows) and self._is_repeatable(graph, values):
            options["runner"] = functools.partial(self._remember, key)
        results = apply(graph, inputs, values, axis, broadcasts=True, **options)
        return tuple(results) if graph.tupled else results[0]

    def _is_repeatable(self, graph: Graph, values: dict[str, Any]) -> bool:
        """An index is checked against the width, and a key cannot tell 0.0 from -0.0."""
        told = all(type(v) in _HASHED and (v or type(v) is not float) for v in values.values())
        return told and graph in self._graphs.values() and not (graph.picks or graph.positions)

    def _remember(
        self, key: Hashable, request: Any, inputs: Any, scalars: Scalars, _: None, numbers: Any
    ) -> list[Array]:
        graph = request.operation
        if len(self._checked) >= MOST_CHECKED:
            self._checked.clear()
        if len(inputs) == len(graph.inputs):
            make = None if numbers or graph.tupled else {1: plain, 2: plain_pair}.get(len(inputs))
            run_plain = make(request, scalars) if make else None
            self._checked[key] = _Checked(request, scalars, numbers, graph, run_plain)
        return run(request, inputs, scalars, None, numbers)

    def backward(
        self,
        dy: Any,
        /,
        *rows: Any,
        axis: Axis = -1,
        keepdims: bool = False,
        mask: Array | None = None,
        offsets: Array | None = None,
        **values: Any,
    ) -> Any:
        """The gradient of each row, in its shape and type; a tuple if there are several.

        `dy` has the shape of the result, and is a tuple if that is.
        """
        graph, rows_, values = self.bind(rows, values)
        dys = dy if graph.tupled and isinstance(dy, tuple | list) else (dy,)
        if len(dys) != len(graph.results) or (isinstance(dy, tuple) and not graph.tupled):
            count = len(graph.results)
            raise ValueError(f"dy must have an array for each result, and there are {count}")
        inputs, axis = self.inputs(graph, rows_), sequence_axis(axis, offsets)
        seeds = dict(zip(graph.results, dys, strict=True))
        found = backward.gradients(graph, graph.inputs, seeds, inputs, values, axis, mask, offsets)
        return tuple(found) if len(found) > 1 else found[0]

    def reference(
        self,
        /,
        *rows: Any,
        axis: Axis = -1,
        keepdims: bool = False,
        mask: Array | None = None,
        offsets: Array | None = None,
        **values: Any,
    ) -> Any:
        """The same function, computed by NumPy in float64 on arrays that are on the host."""
        graph, rows_, values = self.bind(rows, values)
        axis = sequence_axis(axis, offsets)
        results = checking.reference(graph, rows_, values, axis, keepdims, mask, offsets)
        return tuple(results) if graph.tupled else results[0]

    def bind(self, rows: Sequence[Any], values: dict[str, Any]) -> Bound:
        """Match a call's arguments to the formula's, which is traced again if it has changed."""
        definition = self.definition
        given = self._defaults | dict(zip(definition.rows, rows, strict=False)) | values
        fits = (
            len(rows) <= len(definition.rows)
            and not values.keys() & list(definition.rows)[: len(rows)]
        )
        if not fits or given.keys() != definition.signature.parameters.keys():
            try:
                definition.signature.bind(*rows, **values)
            except TypeError as error:
                raise TypeError(f"{definition.name}: {error}; its options are keywords") from None
        graph = self.graph(frozenset(name for name, value in given.items() if value is None))
        rows = [given[name] for name in definition.rows if given[name] is not None]
        return graph, rows, {operand: given[name] for name, operand in definition.values.items()}

    def graph(self, absent: frozenset[str] | None = None) -> Graph:
        """What it computes now with these arguments None; by default, those that default to it."""
        if absent is None:
            absent = frozenset(name for name, value in self._defaults.items() if value is None)
        if any(look() is not seen for look, seen in self._watches):
            self._graphs, self._checked = {}, {}
        if (graph := self._graphs.get(absent)) is None:
            watched, graph = watches(self.definition.function), self.definition.trace(absent)
            if not graph.inputs:
                raise TypeError(f"{self.definition.name} was given no row")
            if watched is not None:
                self._watches, self._graphs[absent] = watched, graph
        return graph

    @staticmethod
    def inputs(graph: Graph, rows: Sequence[Any]) -> dict[str, Input]:
        """A Python number among the rows takes the type and the device of the first array."""
        pairs = list(zip(graph.inputs, rows, strict=True))
        arrays = [pair for pair in pairs if not is_plain_number(pair[1])] or pairs
        taken = {name: floats(graph.public[name], row) for name, row in arrays}
        first = next(iter(taken.values()))
        return taken | {name: as_row(row, first) for name, row in pairs if name not in taken}


def built_in(function: Any) -> Any:
    """The formula of one of the library's functions in `formulas/`."""
    return function


def sequence_axis(axis: Axis, offsets: Any) -> Axis:
    if offsets is not None and axis not in (-1, 0):
        raise ValueError(f"axis is {axis}, but must not be given: sequences lie along axis 0")
    return axis if offsets is None else 0


def rowwise(function: Callable[..., Any]) -> Formula:
    """Make a NumPy function of one row into an operation on any array, on any device.

    Positional arguments are rows, and keyword-only ones are numbers, one a row.

    >>> import numpy as np
    >>> spread = rowwise(lambda x: np.max(x) - np.min(x))
    >>> spread([[1.0, 4.0, 2.0], [0.0, 0.0, 0.0]])
    array([3., 0.])
    >>> spread.backward(1.0, [1.0, 4.0, 2.0])
    array([-1.,  1.,  0.])
    """
    return Formula(function)
