"""Calls on one row from inside a user's own `numba.njit` function.

The call is recorded as a formula, and becomes a call of the CPU kernel that serves any width.

Numba loses an exception that is raised in a thread of a `prange` loop, and that thread's remaining
rows with it. So a bad value gives NaN, as on a GPU, and never an exception.
"""

import inspect
import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload, typeof_impl

from ..compile_thread import imported
from ..graph.definitions import parameters_of, record
from ..graph.nodes import WIDEST, Graph
from ..graph.staleness import watcher
from ..reference import valid_bias
from . import softmax
from .apply import check_condition
from .arguments import take
from .describe import Request, describe
from .formula import Formula, PublicFormula

_OPTIONS = ("axis", "mask", "out")
_SAMPLE = 1024  # columns: any width for which the planner walks along the row


def _teach(key: Any, target: Callable[[], Any], signature: inspect.Signature) -> None:
    """Tell Numba that calling `key` is calling `target()`."""

    def choose(*given: Any, **named: Any) -> Callable[..., Any]:
        variables = {f"_ns_{place}": kind for place, kind in enumerate(given)} | named
        bound = signature.bind(*list(variables)[: len(given)], **{name: name for name in named})
        names = dict(bound.arguments)
        return _implementation(target(), names | names.pop("options", {}), variables)

    overload(key, strict=False, prefer_literal=True)(choose)


def _formula_type(formula: Formula, _: Any) -> Any:
    """Numba keeps what it compiled for a type, so each state of a formula has one of its own."""
    is_unchanged, known = vars(formula).get("_numba_type", (lambda: False, None))
    if is_unchanged():
        return known

    def key() -> None: ...

    if isinstance(formula, PublicFormula):
        signature = inspect.signature(formula)
    else:
        options = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in _OPTIONS]
        parameters = [*formula.signature.parameters.values()]
        signature = inspect.Signature(parameters + [each.replace(default=None) for each in options])
    _teach(key, weakref.ref(formula), signature)  # Numba keeps its overloads for ever
    context = imported("numbasoftmax.cpu.compiling.internals").cpu_target.typing_context
    context.refresh()
    known = context.resolve_value_type(key)
    vars(formula)["_numba_type"] = watcher(formula.function, Formula), known
    return known


def _implementation(target: Any, names: dict[str, str], kinds: dict[str, Any]) -> Any:
    """`names` gives the variable that each parameter comes in, and `kinds` each one's type.

    The caller's keywords are variables here, so all others start with `_ns`.
    """
    absent = [name for name, each in names.items() if kinds[each] == types.none]
    names = {name: each for name, each in names.items() if name not in absent}
    axis, mask, out = (names.pop(name, None) for name in _OPTIONS)
    absent = [name for name in absent if name not in _OPTIONS]
    graph = _recorded(target, {name: kinds[each] for name, each in names.items()}, absent)
    variables = {name: names[graph.public[name]] for name in (*graph.inputs, *graph.values)}
    _check_types(graph, {name: kinds[each] for name, each in variables.items()})
    rows = {name: variables[name] for name in graph.inputs} | ({"mask": mask} if mask else {})
    numbers = {"lengths": "_ns_size"} | {name: variables[name] for name in graph.reads}
    if mask and _sample(kinds[mask]).dtype != bool:
        raise TypeError(f"mask is {kinds[mask].dtype}, but must be boolean")
    if out and list(graph.results) != ["out"]:
        raise TypeError("out= in compiled code needs a formula whose only result is a row")
    if out and isinstance(kinds[out], types.Array) and not kinds[out].mutable:
        raise TypeError("out is read-only, but must be writable")

    lines, samples = [f"_ns_size = {rows[graph.inputs[0]]}.size"], {}
    for name, variable in rows.items():
        samples[name] = _sample(kinds[variable])
        if name != "mask" and samples[name].dtype.kind != "f":
            samples[name], variable = np.empty(_SAMPLE), f"{variable}.astype(_ns_np.float64)"
        elif out:
            variable = f"_ns.apart({variable}, {out})"
        lines.append(f"_ns_{name} = {variable}")
    for name, variable in numbers.items():
        dtype = "int64" if name in ("lengths", *graph.indices) else "float64"
        samples[name] = np.empty((), dtype)
        lines.append(f"_ns_{name} = _ns_np.full(1, {variable}, _ns_np.{dtype})")

    layouts = {name: take(name, sample).layout for name, sample in samples.items()}
    given = [take("out", _sample(kinds[out])).layout] if out else []
    request = Request(graph, scaled=bool(graph.temperature), broadcasts=True)
    job, outputs, *_ = describe(request, layouts, given)
    assert job
    for name, layout in outputs.items():
        size = "_ns_size" if name in graph.rows else 1
        lines.append(f"_ns_{name} = {out or f'_ns_np.empty({size}, _ns_np.{layout.dtype})'}")

    fits = [f"{variable}.size == _ns_size" for variable in (*rows.values(), out) if variable]
    fits += [f"({axis} == 0 or {axis} == -1)"] if axis else []
    fits += [f"({out}.strides[0] != 0 or _ns_size < 2)"] if out else []
    temperature, allowed = _allowed(graph, variables, kinds, job.compute)
    operands = ", ".join(f"_ns_{operand.name}" for operand in job.operands)
    lines += [f"if not ({' and '.join(fits)}):", "    _ns.refuse_shapes()"]
    lines += [f"    _ns_{name}[:] = _ns_np.nan" for name in outputs]
    lines += [f"elif {allowed}:", f"    _ns_run(_ns_size, {temperature}, ({operands},))", "else:"]
    for name in outputs:
        spoiled = "_ns_np.where(_ns_mask, _ns_np.nan, _ns_masked)" if mask else "_ns_np.nan"
        lines.append(f"    _ns_{name}[:] = {spoiled if name in graph.rows else '_ns_np.nan'}")
    results = [f"_ns_{name}" + "[0]" * (name not in graph.rows) for name in graph.results]
    lines.append(f"return {', '.join(results)}{',' * graph.tupled}")

    one_row = imported("numbasoftmax.cpu.runtime.one_row")
    scope = {"_ns": one_row, "_ns_np": np, "_ns_run": one_row.runner(job)}
    scope["_ns_masked"] = graph.masked
    exec(f"def implementation({', '.join(kinds)}):\n    " + "\n    ".join(lines), scope)
    return scope["implementation"]


def _recorded(target: Any, kinds: dict[str, Any], absent: list[str]) -> Graph:
    """Arrays are its rows, and numbers its row values. A flag must be a constant."""
    fixed = {n: k.literal_value for n, k in kinds.items() if isinstance(k, types.BooleanLiteral)}
    rows = [name for name, kind in kinds.items() if isinstance(kind, types.Array)]
    values = [name for name in kinds if name not in (*fixed, *rows)]
    for name in values:
        if not isinstance(kinds[name], types.Integer | types.Float | types.Boolean):
            raise TypeError(f"{name} is {kinds[name]}, but must be an array or a number")
    fixed |= dict.fromkeys(absent)

    def function(*given: Any, **named: Any) -> Any:
        return target(**dict(zip(rows, given, strict=True)), **named, **fixed)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in rows]
    parameters += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in values]
    vars(function)["__signature__"] = inspect.Signature(parameters)
    function.__name__ = getattr(target, "__name__", "formula")
    graph, again = (record(function, parameters_of(function)) for _ in range(2))
    if graph.results != again.results:
        raise TypeError(
            f"{graph.name} computes something else at each call, and compiled code would keep one "
            "of those for ever. Pass what changes, such as a random number, as a row value"
        )
    return replace(graph, masked=-math.inf) if target is softmax.log_softmax else graph


def _check_types(graph: Graph, kinds: dict[str, Any]) -> None:
    for name, kind in kinds.items():
        dtype = str(types.unliteral(getattr(kind, "dtype", kind)))
        if name in graph.indices and not isinstance(kind, types.Integer):
            raise TypeError(f"{graph.public[name]} is {dtype}, but must be an integer")
        if name in graph.conditions:
            check_condition(graph.public[name], dtype)
        if name in graph.biases:
            valid_bias(dtype)


def _sample(kind: Any) -> np.ndarray:
    if not isinstance(kind, types.Array) or kind.ndim != 1:
        raise TypeError(f"in compiled code a row is an array of one axis, and not {kind}")
    step = 1 if kind.layout in "CF" else 2
    return np.empty(step * _SAMPLE, str(kind.dtype))[::step]


def _allowed(
    graph: Graph, variables: dict[str, str], kinds: dict[str, Any], compute: str
) -> tuple[str, str]:
    """The temperature, and a test of the values that the kernel would not turn to NaN itself."""
    divisor = graph.temperature
    temperature = f"_ns_np.float64({variables.get(divisor.data, divisor.data) if divisor else 1})"
    tests = [f"0 <= {temperature} < _ns_np.inf"]
    for name in graph.exact if compute == "float32" else ():
        if isinstance(kinds[variables[name]], types.Integer):
            tests.append(f"{-WIDEST} < {variables[name]} < {WIDEST}")
    return temperature, " and ".join(tests)


for _function in (softmax.softmax, softmax.log_softmax, softmax.logsumexp):
    _teach(_function, weakref.ref(_function), inspect.signature(_function))
typeof_impl.register(Formula)(_formula_type)
