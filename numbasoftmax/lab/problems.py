"""What a formula, its gradient or a NumPy function takes, what it gives, and the right values."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import numbasoftmax as ns
from numbasoftmax.accuracy import RELATIVE_BOUND
from numbasoftmax.graph.evaluate import evaluate
from numbasoftmax.graph.gradients import gradient
from numbasoftmax.graph.nodes import Graph
from numbasoftmax.lab.devices import Shape
from numbasoftmax.lab.rounding import scales
from numbasoftmax.ops.formula import Formula

Array = NDArray[Any]
Expected = tuple[Array, Array]  # float64 values, and their scale for `accuracy.mismatch`


class Operand(NamedTuple):
    """An array that is read or written."""

    name: str
    kind: str  # "row"; "shared", one vector for all rows; "number" or "index", one for each row

    @property
    def per_row(self) -> bool:
        return self.kind in ("number", "index")

    def shape(self, shape: Shape, axis: int = -1) -> Shape:
        axis %= len(shape)
        if self.per_row:
            return shape[:axis] + shape[axis + 1 :]
        return shape if self.kind == "row" else (shape[axis],)

    def dtype(self, dtype: str) -> str:
        return {"index": "int64", "number": arithmetic(dtype)}.get(self.kind, dtype)


def arithmetic(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def in_units(scale: Array, dtype: str) -> Array:
    """For a 16-bit result, the scale whose last place is twice the error of float32 arithmetic."""
    if dtype in RELATIVE_BOUND:
        return scale
    return scale * RELATIVE_BOUND["float32"] * 2.0 ** int(ml_dtypes.finfo(dtype).nmant + 2)


@dataclass(frozen=True)
class Problem:
    """`function` is a formula, or any NumPy function of rows, which has no `backward`.

    Its operands are the `dys`, the `rows`, and then the row values that have no number.
    """

    function: Any
    backward: bool = False
    shared: tuple[str, ...] = ()  # the rows that are one vector, as a layer's weights are
    values: tuple[tuple[str, float], ...] = ()  # numbers for row values, in place of defaults

    def __post_init__(self) -> None:
        if self.backward and not self.is_formula:
            raise ValueError(f"only a formula has a derived gradient: ns.rowwise({self.name[:-9]})")
        if self.shared and not set(self.shared) < set(names := [row.name for row in self.rows]):
            raise ValueError(f"shared is {self.shared}, but must name some of {names}, not all")

    def given(self, values: Mapping[str, Any]) -> "Problem":
        """With those of these numbers that are among its row values."""
        keywords = [p.name for p in self.parameters.values() if p.kind == p.KEYWORD_ONLY]
        mine = dict(self.values) | {name: values[name] for name in keywords if name in values}
        return replace(self, values=tuple(mine.items()))

    @property
    def name(self) -> str:
        name = getattr(self.function, "__name__", "function").strip("<>")
        return name + "_backward" * self.backward

    @property
    def is_formula(self) -> bool:
        return isinstance(self.function, Formula)

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        if self.is_formula:
            own = self.function.definition.signature.parameters
            if (function := public(self.function)) is self.function:
                return dict(own)
            # The function has the defaults. What it may leave out, as it does a filter, stays out.
            outer = dict(inspect.signature(function).parameters)
            outer |= {name: p for name, p in own.items() if p.default is None}
            return {name: p.replace(default=outer.get(name, p).default) for name, p in own.items()}
        if isinstance(self.function, np.ufunc):
            names = [f"x{k}" for k in range(self.function.nin)]
            return {n: inspect.Parameter(n, inspect.Parameter.POSITIONAL_ONLY) for n in names}
        return inspect.signature(self.function).parameters

    @property
    def graph(self) -> Graph:
        """A formula's forward pass, as it is now."""
        given = dict(self.values)
        absent = (n for n, p in self.parameters.items() if given.get(n, p.default) is None)
        graph: Graph = self.function.graph(frozenset(absent))
        return graph

    @property
    def numbers(self) -> dict[str, Any]:
        """The row values that are the same in every row, or None."""
        keywords = (p for p in self.parameters.values() if p.kind == p.KEYWORD_ONLY)
        defaults = {
            p.name: p.default for p in keywords if isinstance(p.default, int | float | None)
        }
        return defaults | dict(self.values)

    @property
    def rows(self) -> list[Operand]:
        if self.is_formula:
            names = [self.graph.public[name] for name in self.graph.inputs]
        else:
            names = [p.name for p in self._required() if p.kind < p.VAR_POSITIONAL]
        return [Operand(name, "shared" if name in self.shared else "row") for name in names]

    @property
    def row_values(self) -> list[Operand]:
        """Those that need an array."""
        graph = self.graph if self.is_formula else None
        indices = [graph.public[name] for name in graph.indices] if graph else []
        names = [p.name for p in self._required() if p.kind == p.KEYWORD_ONLY]
        return [Operand(name, "index" if name in indices else "number") for name in names]

    @property
    def dys(self) -> list[Operand]:
        return self._forward_results("dy") if self.backward else []

    @property
    def operands(self) -> list[Operand]:
        return [*self.dys, *self.rows, *self.row_values]

    @property
    def results(self) -> list[Operand]:
        if self.backward:
            return [row._replace(name=f"d{row.name}") for row in self.rows]
        return self._forward_results("y")

    def split(self, arrays: Sequence[Any]) -> tuple[list[Any], list[Any], dict[str, Any]]:
        """An array for each operand, as the `dys`, the rows, and all the row values by name."""
        first, last = len(self.dys), len(self.dys) + len(self.rows)
        values = dict(zip((each.name for each in self.row_values), arrays[last:], strict=True))
        return list(arrays[:first]), list(arrays[first:last]), self.numbers | values

    def arguments(self, arrays: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The same, as the formula or its `backward` takes them."""
        dys, rows, values = self.split(arrays)
        named = dict(zip((row.name for row in self.rows), rows, strict=True))
        first = [tuple(dys) if self.graph.tupled else dys[0]] if dys else []
        return first + [named.get(name) for name in self.function.definition.rows], values

    def expected(self, arrays: Sequence[Array], dtype: str, counts: Any = 1) -> list[Expected]:
        """For host arrays with one leading axis, in which a number has size 1 on the last.

        A shared vector's gradient is summed over the rows, each of them `counts` times.
        """
        dys, rows, values = self.split(arrays)
        found = (self._derived if self.is_formula else self._computed)(dys, rows, values)
        expected = []
        for result, (right, scale) in zip(self.results, found, strict=True):
            if result.kind == "shared":
                terms = right, scale + np.abs(right)
                with np.errstate(invalid="ignore"):
                    right, scale = (np.sum(counts * each, 0, keepdims=True) for each in terms)
            scale = np.where(np.isfinite(scale), scale, 0)
            expected.append((right, in_units(scale, result.dtype(dtype))))
        return expected

    def _required(self) -> list[inspect.Parameter]:
        given = dict(self.values)
        return [p for p in self.parameters.values() if p.default is p.empty and p.name not in given]

    def _forward_results(self, stem: str) -> list[Operand]:
        if self.is_formula:
            are_rows = [name in self.graph.rows for name in self.graph.results]
        else:
            values = self.numbers | {each.name: 1.0 for each in self.row_values}
            returned = self._one_row([np.linspace(1, 2, 64)] * len(self.rows), values)
            are_rows = [each.size > 1 for each in returned]
            if any(each.shape not in ((), (1,), (64,)) for each in returned):
                raise TypeError(f"{self.name} must return a row, a number, or a tuple of those")
        names = [stem, *(f"{stem}{k + 1}" for k in range(1, len(are_rows)))]
        return [Operand(n, "row" if r else "number") for n, r in zip(names, are_rows, strict=True)]

    def _derived(self, dys: list[Any], rows: list[Any], values: dict[str, Any]) -> list[Expected]:
        graph = forward = self.graph
        operands = dict(zip(graph.inputs, rows, strict=True))
        operands |= {name: np.asarray(values[graph.public[name]]) for name in graph.values}
        if self.backward:
            graph = gradient(forward, forward.inputs)
            for name, dy in zip(forward.results, dys, strict=True):
                group = graph.inputs if name in forward.rows else graph.values
                operands[next(each for each in group if each not in operands)] = dy
        keep = np.ones(np.broadcast_shapes(*(row.shape for row in rows)), bool)
        right, scale = (evaluate(each, operands, keep).values() for each in (graph, scales(graph)))
        return list(zip(right, scale, strict=True))

    @np.errstate(all="ignore")
    def _computed(self, _: list[Any], rows: list[Any], values: dict[str, Any]) -> list[Expected]:
        """A function's steps cannot be seen. So its scale is its largest result in the row, at
        least 1 for a number, and more if the last bits of its inputs would move it further."""
        rows = list(np.broadcast_arrays(*(row.astype(np.float64) for row in rows)))
        right = self._each_row(rows, values)
        scale = [np.abs(each) for each in right]
        random, nudge = np.random.default_rng(0), 2.0**-22
        for signs in (1, *random.choice([-1, 1], (2, *rows[0].shape))):
            moved = self._each_row([row * (1 + nudge * signs) for row in rows], values)
            moves = (np.abs(a - b) / nudge / 8 for a, b in zip(moved, right, strict=True))
            scale = list(map(np.fmax, scale, moves))
        return [
            (each, np.max(s, -1, keepdims=True, initial=result.per_row, where=np.isfinite(s)))
            for result, each, s in zip(self.results, right, scale, strict=True)
        ]

    def _each_row(self, rows: list[Array], values: dict[str, Any]) -> list[Array]:
        lines = []
        for k in range(len(rows[0])):
            mine = {n: float(v[k, 0]) if np.ndim(v) else v for n, v in values.items()}
            lines.append(self._one_row([row[k].copy() for row in rows], mine))
        return [np.stack(each).reshape(len(lines), -1) for each in zip(*lines, strict=True)]

    @np.errstate(all="ignore")
    def _one_row(self, rows: list[Array], values: dict[str, Any]) -> list[Array]:
        return [np.asarray(each, np.float64) for each in several(self.function(*rows, **values))]


def formula_of(given: Any) -> tuple[Formula | None, bool]:
    """The formula that this is or belongs to, if any, and whether this is its `backward`."""
    if inspect.ismethod(given) and isinstance(given.__self__, Formula):
        return given.__self__, given.__name__ == "backward"
    for function in _built_in():
        if given is function.backward or given is function.reference:
            return function.formula, given is function.backward
    given = vars(given).get("formula") if inspect.isfunction(given) else given
    return given if isinstance(given, Formula) else None, False


def _built_in() -> list[Any]:
    """The public functions that are a formula under a signature of their own."""
    return [each for name in ns.__all__ if hasattr(each := getattr(ns, name), "formula")]


def public(formula: Formula) -> Any:
    """What a user calls: the formula, or the library's function that is made of it."""
    return next((each for each in _built_in() if each.formula is formula), formula)


def several(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)
