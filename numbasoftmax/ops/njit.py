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

from ..arrays import Layout
from ..compile_thread import imported
from ..graph.definitions import parameters_of, record
from ..graph.nodes import WIDEST, Graph, converting
from ..graph.staleness import watcher
from ..job import RESULT, Job
from . import softmax
from .apply import check_booleans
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

    overload(key, {"forceinline": True}, strict=False, prefer_literal=True)(choose)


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
    if mask and _sample(kinds[mask]).dtype != bool:
        raise TypeError(f"mask is {kinds[mask].dtype}, but must be boolean")
    if out and list(graph.results) != ["out"]:
        raise TypeError("out= in compiled code needs a formula whose only result is a row")
    if out and isinstance(kinds[out], types.Array) and not kinds[out].mutable:
        raise TypeError("out is read-only, but must be writable")

    samples = {name: _sample(kinds[variable]) for name, variable in rows.items()}
    lines = [f"_ns_{name} = _ns.borrowed({variable})" for name, variable in rows.items()]
    rows = {name: f"_ns_{name}" for name in rows}
    operands = dict(rows)
    lines.append(f"_ns_size = {rows[graph.inputs[0]]}.size")
    whole = tuple(name for name in graph.inputs if samples[name].dtype.kind != "f")
    if whole == graph.inputs:  # with no floats beside them, integers count as float64
        samples |= dict.fromkeys(whole, np.empty(_SAMPLE))
        operands |= {name: f"{rows[name]}.astype(_ns_np.float64)" for name in whole}
    else:
        graph = converting(graph, whole)
    for name in graph.reads:
        dtype = "int64" if name in graph.indices else "float64"
        samples[name], operands[name] = np.empty((), dtype), f"_ns_np.{dtype}({variables[name]})"
    job, outputs = _job(graph, samples, _sample(kinds[out]) if out else None)

    spoiled = []  # the lines that give every result its value for a bad call
    for name, layout in outputs.items():
        dtype, operands[name] = f"_ns_np.{layout.dtype}", f"_ns_{name}"
        bad = "_ns_np.nan" if "float" in layout.dtype else 0 if layout.dtype == "bool" else -1
        if name not in graph.rows:
            lines.append(f"_ns_{name} = {dtype}({bad})")
            continue
        new = f"_ns_np.empty(_ns_size, {dtype})"
        lines += [f"_ns_own_{name} = {out or new}", f"_ns_{name} = _ns.borrowed(_ns_own_{name})"]
        spoiled.append(f"_ns_{name}[:] = {bad}")

    out = out and "_ns_out"
    fits = [f"{variable}.size == _ns_size" for variable in (*rows.values(), out) if variable]
    fits += [f"({axis} == 0 or {axis} == -1)"] if axis else []
    fits += [f"({out}.strides[0] != 0 or _ns_size < 2)"] if out else []
    temperature, allowed = _allowed(graph, variables, kinds, job.compute)
    numbers = "".join(f"_ns_{each.name}, " for each in job.having(RESULT))

    def run(names: dict[str, str]) -> str:
        listed = "".join(f"{names[each.name]}, " for each in job.operands)
        return f"({numbers}) = _ns_run(_ns_size, {temperature}, ({listed}))"

    branches = {f"if not ({' and '.join(fits)})": ["_ns.refuse_shapes()", *spoiled]}
    if mask:
        masked = (name for name in graph.results if name in graph.rows)
        spoiled = ["_ns_kept = _ns_mask.copy()", *spoiled]
        spoiled += [f"_ns_{name}[~_ns_kept] = _ns_masked" for name in masked]
    branches[f"elif not ({allowed})"] = spoiled or ["pass"]
    if out:  # the row is computed apart, and then copied
        overlaps = " or ".join(f"_ns.overlaps({each}, {out})" for each in rows.values())
        steps = [f"_ns_apart = _ns_np.empty_like({out})", run(operands | {"out": "_ns_apart"})]
        branches[f"elif {overlaps}"] = [*steps, "_ns.copy(_ns_apart, _ns_out)"]
    for test, body in (branches | {"else": [run(operands)]}).items():
        lines += [f"{test}:", *(f"    {line}" for line in body)]
    results = [f"_ns_own_{n}" if n in graph.rows else f"_ns_{n}" for n in graph.results]
    lines.append(f"return {', '.join(results)}{',' * graph.tupled}")

    one_row = imported("numbasoftmax.cpu.runtime.one_row")
    scope = {"_ns": one_row, "_ns_np": np, "_ns_run": one_row.runner(job)}
    scope["_ns_masked"] = graph.masked
    exec(f"def implementation({', '.join(kinds)}):\n    " + "\n    ".join(lines), scope)
    return scope["implementation"]


def _job(
    graph: Graph, samples: dict[str, np.ndarray], out: np.ndarray | None
) -> tuple[Job, dict[str, Layout]]:
    """The job and its outputs. It is described with `lengths`, so it allows for an empty row."""
    samples = samples | {"lengths": np.empty((), "int64")}
    layouts = {name: take(name, sample).layout for name, sample in samples.items()}
    given = [] if out is None else [take("out", out).layout]
    request = Request(graph, scaled=bool(graph.temperature), broadcasts=True)
    job, outputs, *_ = describe(request, layouts, given)
    assert job
    return replace(job, operands=tuple(o for o in job.operands if o.name != "lengths")), outputs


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
    dtypes = {name: _dtype(kinds[name]) for name in (*rows, *values)}
    graph, again = (record(function, parameters_of(function), types=dtypes) for _ in range(2))
    if graph.has_short_rows or graph.find("perturbed"):
        does = "selects or gathers a short row" if graph.has_short_rows else "draws a token"
        raise TypeError(
            f"{graph.name} {does}, which compiled code cannot do. Call it from Python, on all the "
            "rows at once"
        )
    if graph.results != again.results:
        raise TypeError(
            f"{graph.name} computes something else at each call, and compiled code would keep one "
            "of those for ever. Pass what changes, such as a random number, as a row value"
        )
    return replace(graph, masked=-math.inf) if target is softmax.log_softmax else graph


def _dtype(kind: Any) -> str:
    return str(types.unliteral(getattr(kind, "dtype", kind)))


def _check_types(graph: Graph, kinds: dict[str, Any]) -> None:
    for name, kind in kinds.items():
        if name in graph.indices and not isinstance(kind, types.Integer):
            raise TypeError(f"{graph.public[name]} is {_dtype(kind)}, but must be an integer")
    check_booleans(graph, {name: np.empty((), _dtype(kind)) for name, kind in kinds.items()})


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
    if graph.counts:
        tests.append(f"_ns_size <= {WIDEST}")
    for name in graph.exact if compute == "float32" else ():
        if isinstance(kinds[variables[name]], types.Integer):
            tests.append(f"{-WIDEST} < {variables[name]} < {WIDEST}")
    return temperature, " and ".join(tests)


for _function in (softmax.softmax, softmax.log_softmax, softmax.logsumexp):
    _teach(_function, weakref.ref(_function), inspect.signature(_function))
typeof_impl.register(Formula)(_formula_type)
