"""Calls on one row from inside a user's own `numba.njit` function.

The call is traced as a formula, and becomes a call of the CPU kernel that serves any width.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload, typeof_impl

from ..graph.definitions import parameters_of, record
from ..graph.nodes import Graph
from ..shield import imported
from . import softmax
from .arguments import take
from .describe import Request, describe
from .formula import Formula

FUNCTIONS: list[Any] = [softmax.softmax, softmax.log_softmax, softmax.logsumexp]
_OPTIONS = ("axis", "mask", "out")
_SAMPLE = 1024  # columns: any width for which the planner walks along the row


def _teach(key: Any, target: Any, signature: inspect.Signature) -> None:
    def choose(*given: Any, **named: Any) -> Callable[..., Any]:
        variables = {f"argument{place}": kind for place, kind in enumerate(given)} | named
        bound = signature.bind(*list(variables)[: len(given)], **{name: name for name in named})
        return _implementation(target, bound.arguments, variables)

    overload(key, strict=False, prefer_literal=True)(choose)


def _formula_type(formula: Formula, _: Any) -> Any:
    """A function of its own for each use, since a formula may have changed since the last."""

    def key() -> None: ...

    own = formula.signature
    options = [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=None) for n in _OPTIONS]
    own = own.replace(parameters=[*own.parameters.values(), *options])
    _teach(key, formula, inspect.signature(formula) if hasattr(formula, "resolve") else own)
    context = imported("numbasoftmax.cpu.compiling.internals").cpu_target.typing_context
    context.refresh()
    return context.resolve_value_type(key)


def _implementation(target: Any, names: dict[str, str], kinds: dict[str, Any]) -> Any:
    """`names` gives the variable that each parameter comes in, and `kinds` each one's type."""
    names = {name: each for name, each in names.items() if kinds[each] != types.none}
    axis, mask, out = (names.pop(name, None) for name in _OPTIONS)
    graph = _traced(target, {name: kinds[each] for name, each in names.items()})
    rows = {name: names[graph.public[name]] for name in graph.inputs} | (
        {"mask": mask} if mask else {}
    )
    values = {name: names[graph.public[name]] for name in graph.values}
    if out and list(graph.results) != ["out"]:
        raise TypeError("out= in compiled code needs a formula whose only result is a row")

    first = rows[graph.inputs[0]]
    lines = [f"_size = {first}.size"]
    lines += _refuse(f"{axis} != 0 and {axis} != -1", "a row has only axis 0") if axis else []
    samples = {}
    for name, variable in rows.items():
        lines += _refuse(f"{variable}.size != _size", "the rows must have the same size")
        samples[name] = _sample(kinds[variable])
        if name == "mask" and samples[name].dtype != bool:
            raise TypeError(f"mask is {samples[name].dtype}, but must be boolean")
        if name != "mask" and samples[name].dtype.kind != "f":
            samples[name], rows[name] = np.empty(_SAMPLE), f"_{variable}_floats"
            lines.append(f"{rows[name]} = {variable}.astype(np.float64)")
    numbers = {"lengths": "_size"} | {name: values[name] for name in graph.reads}
    for name in graph.indices:
        if not isinstance(kinds[values[name]], types.Integer):
            raise TypeError(
                f"{graph.public[name]} is {kinds[values[name]]}, but must be an integer"
            )
    for name in numbers:
        samples[name] = np.empty((), "int64" if name in ("lengths", *graph.indices) else "float64")
    temperature = _checks(graph, values, lines)

    layouts = {name: take(name, sample).layout for name, sample in samples.items()}
    given = [take("out", _sample(kinds[out])).layout] if out else []
    request = Request(graph, scaled=bool(graph.temperature), broadcasts=True)
    job, outputs, *_ = describe(request, layouts, given)
    assert job
    for name, layout in outputs.items():
        rows[name] = out or f"_the_{name}"
        made = f"np.empty({'_size' if name in graph.rows else 1}, np.{layout.dtype})"
        lines += _refuse(f"{out}.size != _size", "out must have the row's size") if out else []
        lines += [f"_the_{name} = {made}"] * (not out)
    for name, variable in numbers.items():
        rows[name] = f"_the_{name}"
        lines.append(f"_the_{name} = np.full(1, {variable}, np.{samples[name].dtype})")
    operands = ", ".join(rows[operand.name] for operand in job.operands)
    results = [rows[name] + "[0]" * (name not in graph.rows) for name in graph.results]
    lines += [
        f"_run(_size, {temperature}, ({operands},))",
        f"return {', '.join(results)}{',' * graph.tupled}",
    ]

    run = imported("numbasoftmax.cpu.runtime.one_row").runner(job)
    source = f"def implementation({', '.join(kinds)}):\n    " + "\n    ".join(lines)
    exec(source, scope := {"np": np, "_run": run})
    return scope["implementation"]


def _traced(target: Any, kinds: dict[str, Any]) -> Graph:
    """Arrays are its rows, and numbers its row values. A flag must be a constant."""
    flags = {n: k.literal_value for n, k in kinds.items() if isinstance(k, types.BooleanLiteral)}
    rows = [name for name, kind in kinds.items() if isinstance(kind, types.Array)]
    values = [name for name in kinds if name not in (*flags, *rows)]
    for name in values:
        if not isinstance(kinds[name], types.Integer | types.Float | types.Boolean):
            raise TypeError(f"{name} is {kinds[name]}, but must be an array or a number")

    def function(*given: Any, **named: Any) -> Any:
        return target(**dict(zip(rows, given, strict=True)), **named, **flags)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in rows]
    parameters += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in values]
    vars(function)["__signature__"], function.__name__ = (
        inspect.Signature(parameters),
        target.__name__,
    )
    graph = record(function, parameters_of(function))
    return replace(graph, masked=-math.inf) if target is softmax.log_softmax else graph


def _sample(kind: Any) -> np.ndarray:
    if not isinstance(kind, types.Array) or kind.ndim != 1:
        raise TypeError(f"in compiled code a row is an array of one axis, and not {kind}")
    step = 1 if kind.layout in "CF" else 2
    return np.empty(step * _SAMPLE, str(kind.dtype))[::step]


def _checks(graph: Graph, values: dict[str, str], lines: list[str]) -> str:
    """Add those of the indices and of the temperature, and return the temperature."""
    for place in graph.positions:
        lines += _refuse(f"not 0 <= {place} < _size", "an index lies outside the row")
    for name, ignored in graph.picks.items():
        counts = f"{values[name]} != {values.get(ignored.data, ignored.data)}" if ignored else True
        lines += _refuse(
            f"not 0 <= {values[name]} < _size and {counts}", "an index lies outside the row"
        )
    divisor = graph.temperature
    temperature = str(values.get(divisor.data, divisor.data) if divisor else 1)
    lines += _refuse(
        f"not 0 <= {temperature} < np.inf", "temperature must be finite and not negative"
    )
    return f"float({temperature})"


def _refuse(condition: str, message: str) -> list[str]:
    return [f"if {condition}: raise ValueError({message!r})"]


for _function in FUNCTIONS:
    _teach(_function, _function, inspect.signature(_function))
typeof_impl.register(Formula)(_formula_type)
