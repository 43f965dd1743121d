"""A Python function as a formula: its parameters, and its graph for the arguments that it gets."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from . import spelling
from .mistakes import TooLarge
from .nodes import ARGUMENT, REDUCTIONS, Graph, identifier, result_names, unused
from .redirects import redirected
from .rounds import schedule
from .stages import graphs_of
from .tracing import Trace, Value, returned
from .widths import with_widths

MOST_ROWS, MOST_VALUES, MOST_RESULTS, MOST_REDUCTIONS, MOST_ROUNDS = 8, 12, 8, 40, 16
OPTIONS = ("axis", "dim", "keepdims", "keepdim", "mask", "offsets", "dtype", "out")


class Parameters(NamedTuple):
    """`rows` and `values` map a function's parameters to the names that they have in a kernel."""

    signature: inspect.Signature
    rows: dict[str, str]
    values: dict[str, str]
    switches: tuple[str, ...]  # which only the library's own formulas have


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", "formula"))


def traits_of(function: Callable[..., Any]) -> dict[str, Any] | None:
    """What `builtin` gave one of the library's formulas. A user's has None."""
    return getattr(function, "formula_traits", None)


def parameters_of(function: Callable[..., Any]) -> Parameters:
    if not callable(function):
        raise TypeError(f"a formula is a function, and {function!r} is not one")
    signature, traits, formula = inspect.signature(function), traits_of(function), name_of(function)
    rows, values, switches = dict[str, str](), dict[str, str](), list[str]()
    for name, parameter in signature.parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"{formula} takes {parameter}, but must name each argument")
        if name in OPTIONS:
            instead = "remove the argument, and write -1 for it inside"
            if name not in ("axis", "dim"):
                instead = "remove the argument and give it to the call, or else rename it"
            raise TypeError(f"{formula} takes {name}, which is an option of every call: {instead}")
        group = values if parameter.kind == parameter.KEYWORD_ONLY else rows
        if traits is None:
            group[name] = unused(ARGUMENT + identifier(name), [*rows.values(), *values.values()])
        elif parameter.default is False:
            switches.append(name)
        else:
            group[name] = name
    if not rows:
        raise TypeError(f"{formula} takes no row, but must have a positional argument")
    if traits is None:
        _limit(formula, "rows", len(rows), MOST_ROWS, "; make numbers keyword-only")
        _limit(formula, "row values", len(values), MOST_VALUES)
    return Parameters(signature, rows, values, tuple(switches))


def record(
    function: Callable[..., Any],
    parameters: Parameters,
    absent: Collection[str] = (),
    switched_on: Collection[str] = (),
    types: Mapping[str, str | int] | None = None,
) -> Graph:
    """Run the function on stand-ins, with None for the `absent` arguments.

    `types` names the type of each argument, where it is known: `x[y]` depends on that of `y`. A
    number there is the argument itself, for a formula that raised `NeedsConstants`.
    """
    operands = parameters.rows | parameters.values
    types = types or {}
    trace = Trace(spelling, {operands[n]: t for n, t in types.items() if isinstance(t, str)})
    traits = dict(traits_of(function) or {})

    def stand_in(name: str, operand: str, is_row: bool) -> Value | int | None:
        if isinstance(constant := types.get(name), int):
            return constant
        op = "bias" if operand == "bias" else "input" if is_row else "value"
        return None if name in absent else trace.stand_in(op, operand)

    def present(group: dict[str, str]) -> tuple[str, ...]:
        return tuple(each for name, each in group.items() if name not in absent and each != "bias")

    if not (inputs := present(parameters.rows)):
        raise TypeError(f"{name_of(function)} was given no row")
    rows = [stand_in(name, operand, True) for name, operand in parameters.rows.items()]
    values = {name: stand_in(name, operand, False) for name, operand in parameters.values.items()}
    switches = {name: name in switched_on for name in parameters.switches}
    given = trace.run(redirected(function), *rows, **values, **switches)

    if isinstance(given, dict) and traits_of(function) is not None:
        results, nodes = given, {name: value.node for name, value in given.items()}
    else:
        listed = results_of(function, trace, given)
        results = dict(zip(result_names([each.is_row for each in listed]), listed, strict=True))
        nodes = {name: returned(value) for name, value in results.items()}
    public = {operand: name for name, operand in operands.items()}
    graph = Graph(
        name_of(function),
        inputs,
        present(parameters.values),
        nodes,
        frozenset(name for name, value in results.items() if value.is_row),
        labels=trace.labels,
        public=public | traits.pop("public", {}),
        tupled=isinstance(given, tuple) or len(results) > 1,
        in_float64=trace.in_float64,
        **traits,
    )
    return with_widths(graph)


def results_of(function: Callable[..., Any], trace: Trace, given: Any) -> list[Value]:
    """What a formula returned, as a list."""
    results = given if isinstance(given, tuple) and given else [given]
    code = getattr(function, "__code__", None)
    place = f'\n  File "{code.co_filename}", line {code.co_firstlineno}' if code else ""
    for each in results:
        if isinstance(each, Value) and each.among:
            raise TypeError(
                f"{name_of(function)} returns x[condition], which has no fixed width. Instead, "
                f"return the whole row and the condition, and select after the call{place}"
            )
        if not isinstance(each, Value | int | float):
            raise TypeError(
                f"{name_of(function)} returns {each!r}. Instead, return a row, a number, or a "
                f"tuple of those{place}"
            )
    _limit(name_of(function), "results", len(results), MOST_RESULTS)
    return [trace.take(each) for each in results]


def check_limits(graph: Graph) -> None:
    """Refuse a user's formula that has too many reductions or rounds."""
    _limit(graph.name, "reductions", len(graph.find(*REDUCTIONS)), MOST_REDUCTIONS)
    rounds = max(len(schedule(each, False).rounds) for each in graphs_of(graph))
    _limit(graph.name, "reductions that wait for each other", rounds, MOST_ROUNDS)


def _limit(formula: str, what: str, count: int, most: int, advice: str = "") -> None:
    if count > most:
        raise TooLarge(f"{formula} has {count} {what}, but may have up to {most}{advice}")
