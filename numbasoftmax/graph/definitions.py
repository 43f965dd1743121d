"""A Python function as a formula: its parameters, and its graph for the arguments that it gets."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from .names import operand_name, result_names
from .nodes import REDUCTIONS, Graph, Node, node
from .rounds import schedule
from .tracing import TooLarge, Trace, Value

MOST_ROWS, MOST_VALUES, MOST_RESULTS, MOST_REDUCTIONS, MOST_ROUNDS = 4, 12, 8, 40, 16
OPTIONS = ("axis", "dim", "keepdims", "keepdim", "mask", "offsets", "dtype", "out")


class Definition:
    """`rows` and `values` map the function's parameters to the names that they have in a kernel."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"a formula is a function, and {function!r} is not one")
        self.function, self.name = function, str(getattr(function, "__name__", "formula"))
        self.is_built_in = str(getattr(function, "__module__", "")).startswith(
            "numbasoftmax.formulas"
        )
        self.rows: dict[str, str] = {}
        self.values: dict[str, str] = {}
        self.signature = inspect.signature(function)
        for name, parameter in self.signature.parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(f"{self.name} takes {parameter}, but must name each argument")
            if name in OPTIONS:
                raise TypeError(
                    f"{self.name} takes {name}, which is an option of every call: rename it"
                )
            group = self.values if parameter.kind == parameter.KEYWORD_ONLY else self.rows
            group[name] = operand_name(name, [*self.rows.values(), *self.values.values()])
        if not self.rows:
            raise TypeError(f"{self.name} takes no row, but must have a positional argument")
        self.limit("rows", len(self.rows), MOST_ROWS, "; make numbers keyword-only")
        self.limit("row values", len(self.values), MOST_VALUES)
        self.known: dict[Any, Graph] = {}

    def limit(self, what: str, count: int, most: int, advice: str = "") -> None:
        if count > most:
            raise TooLarge(f"{self.name} has {count} {what}, but may have up to {most}{advice}")

    def trace(self, absent: Collection[str] = ()) -> Graph:
        """The graph with the `absent` arguments None. The same mathematics is the same graph."""
        trace = Trace()

        def stand_in(name: str, operand: str, op: str) -> Value | None:
            return None if name in absent else Value(trace, node(op, data=operand), op == "input")

        rows = [stand_in(*names, "input") for names in self.rows.items()]
        values = {name: stand_in(name, operand, "value") for name, operand in self.values.items()}
        returned = trace.run(self.function, *rows, **values)
        results = [
            self._result(trace, each)
            for each in (returned if isinstance(returned, tuple) else [returned])
        ]
        self.limit("results", len(results), MOST_RESULTS)
        if not results:
            self._result(trace, returned)
        names = result_names([result.is_row for result in results])
        nodes: dict[str, Node] = {n: r.number for n, r in zip(names, results, strict=True)}
        key = tuple(nodes.items()), frozenset(absent), isinstance(returned, tuple)
        if key not in self.known:
            graph = Graph(
                self.name,
                tuple(operand for name, operand in self.rows.items() if name not in absent),
                tuple(operand for name, operand in self.values.items() if name not in absent),
                nodes,
                frozenset(n for n, r in zip(names, results, strict=True) if r.is_row),
                labels=trace.labels,
                public={operand: name for name, operand in (self.rows | self.values).items()},
                tupled=isinstance(returned, tuple),
            )
            self.limit("reductions", len(graph.find(*REDUCTIONS)), MOST_REDUCTIONS)
            rounds = len(schedule(graph, False).rounds)
            self.limit("reductions that wait for each other", rounds, MOST_ROUNDS)
            self.known = dict(list(self.known.items())[-15:]) | {key: graph}
        return self.known[key]

    def _result(self, trace: Trace, returned: Any) -> Value:
        if not isinstance(returned, Value | int | float):
            code = getattr(self.function, "__code__", None)
            place = f'\n  File "{code.co_filename}", line {code.co_firstlineno}' if code else ""
            raise TypeError(
                f"{self.name} returns {returned!r}. Instead, return a row, a number, or a tuple of "
                f"those{place}"
            )
        return trace.take(returned)
