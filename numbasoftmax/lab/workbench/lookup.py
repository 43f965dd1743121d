"""From what a user passes to variants, and to the case that they all do. `run` calls one."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from inspect import getdoc
from typing import Any

import numpy as np

import numbasoftmax as ns

from ...gpu.runtime.simulator import SimulatedArray
from ..arrays import Device, as_numpy
from ..cases import SHAPES, Case
from ..implementations import Variant, in_words
from ..ladder import RUNGS
from ..peers import PEERS
from ..problems import FORWARD, SELECTING, Problem, formula_of, problem_of
from ..results import OURS
from .display import Table, numbered
from .kernels import kernel
from .library import USUAL_K, Library, library, timed
from .mistakes import explained
from .variant import (
    call,
    device_for,
    function,
    on_host,
    type_names,
)

USUAL_FILTERS = {"top_k": 50, "top_p": 0.9}


def variants() -> Table:
    """The ladder's rungs, each with its idea."""
    rows = {
        name: {
            "idea": getdoc(rung.body),
            "device": rung.device,
            "operation": rung.operation,
            "settings": in_words(rung.settings),
        }
        for name, rung in RUNGS.items()
    }
    return Table.of(rows)


def resolve(given: Any, *, peers: bool = False) -> Variant:
    if isinstance(given, Variant):
        return given
    if formula_of(given)[0]:
        return library(operation=given)
    if is_public(given):
        return replace(library(), operation=given.__name__)
    if callable(given):
        if type(given).__name__ == "CUDADispatcher":
            return kernel(given)
        return replace(function(given), device=None, operation=None)  # those of the others
    known = {**RUNGS, OURS: library()}
    if peers:
        known |= {peer.name: replace(peer, device=None) for peer in PEERS}
    return resolve(pick(given, known))


def is_public(given: Any) -> bool:
    return any(given is getattr(ns, name) for name in ns.__all__)


def resolve_all(given: tuple[Any, ...], *, peers: bool = False) -> list[Variant]:
    """With distinct names: two runs of one cell give two variants of the same name."""
    if not given:
        raise ValueError("name at least one variant: lab.variants() lists the ladder's")
    found = [resolve(item, peers=peers) for item in given]
    pairs = zip(found, numbered([variant.name for variant in found]), strict=True)
    return [v if v.name == name else replace(v, name=name) for v, name in pairs]


def pick(name: Any, known: dict[str, Any]) -> Any:
    if not isinstance(name, str):
        hint = ""
        if isinstance(name, list | tuple):
            is_shape = all(isinstance(each, int) for each in name)
            hint = f". Write shape={name}" if is_shape else ". Put * before a list of them"
        raise TypeError(f"{name!r} is not a variant, the name of one, or a callable{hint}")
    if name in known:
        return known[name]
    if name in (own := _users_names()):
        return own[name]
    theirs = [key for key, it in own.items() if isinstance(it, Variant) or formula_of(it)[0]]
    near = get_close_matches(name, [*known, *theirs]) or [*known, *theirs]
    raise ValueError(f"nothing is called {name!r}. Try: {', '.join(near)}")


def _users_names() -> dict[str, Any]:
    """The variants and callables that the code which called the lab can see."""
    frame: Any = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("numbasoftmax."):
        frame = frame.f_back
    scope = {**frame.f_globals, **frame.f_locals}
    by_own_name = {value.name: value for value in scope.values() if isinstance(value, Variant)}
    return by_own_name | {k: v for k, v in scope.items() if isinstance(v, Variant) or callable(v)}


def buffered(case: Case) -> Case:
    """Kernels write into `y`, so the others get a buffer too."""
    return replace(case, out=case.problem.family in FORWARD and not (case.causal or case.autograd))


def usual_shape(chosen: Sequence[Variant], kind: str) -> tuple[int, int]:
    """The default shape, or as many elements in the widest rows that all these variants hold."""
    rows, columns = SHAPES[kind]
    width = int(min(columns, *(variant.widest for variant in chosen)))
    return rows * columns // width, width


def case_for(chosen: list[Variant], shape: Any, dtype: Any, **options: Any) -> Case:
    """The work that all these variants do."""
    sizes = shape if isinstance(shape, tuple | list) else ()
    if not sizes or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"shape is {shape!r}, but must be positive integers, such as (4096, 1024)")
    if not -len(shape) <= options.get("axis", -1) < len(shape):
        raise ValueError(f"axis is {options['axis']}, but must be an axis of {shape}")
    if len(types := type_names(dtype)) != 1:
        raise ValueError(f"dtype is {dtype!r}, but must be one type")
    backward, shared = options.pop("backward", False), options.pop("shared", ())
    named = {v.operation for v in chosen if not v.problem} | {options.pop("operation", None)}
    problems = any(v.problem for v in chosen)
    temperatures = {v.temperature for v in chosen if v.body} or {1.0}
    if len(named - {None}) + problems > 1 or len(temperatures) > 1:
        raise ValueError("these differ in operation or temperature, so they do not compare")
    if problems:
        problem = _common_problem(chosen, backward, shared).given(options)
        options = {name: value for name, value in options.items() if name not in problem.numbers}
        if extra := options.keys() - {"axis", "cached", "wall"}:
            raise ValueError(f"{problem.name} has no option {min(extra)!r}")
        if problem.shared and options.get("axis", -1) not in (-1, len(shape) - 1):
            raise ValueError("shared vectors lie along the last axis")
        return Case(problem, tuple(shape), types[0], **options)
    if shared:
        raise ValueError("shared names rows of a formula, and none of these has one")
    operation = next(filter(None, named), "softmax")
    if backward and not operation.endswith("_backward"):
        if any(v.body and v.operation for v in chosen):
            raise ValueError("backward is True, but a kernel among these is a forward pass")
        operation += "_backward"
    if operation == "sample":
        return _sampling(tuple(shape), types[0], options)
    temperature = temperatures.pop()
    defaults: dict[str, Any] = {} if temperature == 1 else {"temperature": temperature}
    if operation in SELECTING:
        defaults["k"] = USUAL_K
    if operation.startswith("sequence"):
        defaults |= {"axis": 0, "lengths": "10-500"}
        if not re.fullmatch(r"\d+-[1-9]\d*|zipf", str(lengths := (defaults | options)["lengths"])):
            raise ValueError(f"lengths is {lengths!r}, but must be 'zipf' or a range, as '10-500'")
    return Case.of(timed(operation), tuple(shape), types[0], **defaults | options)


def _sampling(shape: tuple[int, ...], dtype: str, options: dict[str, Any]) -> Case:
    if extra := options.keys() - {"temperature", "top_k", "top_p", "flat"}:
        raise ValueError(f"sample takes temperature, top_k, top_p or flat here, not {min(extra)}")
    if len(shape) != 2:
        raise ValueError(f"shape is {shape}, but must be the rows and the vocabulary")
    filters = {} if options.keys() & USUAL_FILTERS.keys() else USUAL_FILTERS
    options = {"temperature": 0.7, "top_k": 0, "top_p": 1} | filters | options
    if not (options["temperature"] > 0 and 0 < options["top_p"] <= 1):
        raise ValueError("a timed draw needs a temperature above 0, and 0 < top_p <= 1")
    law = "flat" if options.pop("flat", False) else "zipf"
    return Case.of("sample", shape, dtype, logits=law, **options)


def _common_problem(chosen: list[Variant], backward: bool, shared: str | Sequence[str]) -> Problem:
    """All are held to the first formula, of which the peers are made; or to the first function."""
    held = [(v, v.problem) for v in chosen if v.problem]
    backward = backward or any(problem.backward for _, problem in held)
    if any(p.backward != backward and not isinstance(v, Library) for v, p in held):
        raise ValueError("some of these are a forward pass and some a backward pass")
    problems = [problem.in_pass(backward) for _, problem in held]
    if len({(len(p.operands), *(each.per_row for each in p.results)) for p in problems}) > 1:
        raise ValueError("these variants differ in their inputs or results, so they do not compare")
    first = next((problem for problem in problems if problem.is_formula), problems[0])
    shared = shared or next((problem.shared for problem in problems if problem.shared), ())
    for variant, _ in reversed(held):
        first = first if isinstance(variant, Library) else first.given(variant.settings)
    return problem_of(first.function, backward, shared, dict(first.options))


# A variant on the user's own arrays


def run(variant: Any, x: Any, *more: Any, simulate: bool = False, **options: Any) -> Any:
    """The result of a variant or a formula on host values, as a NumPy array.

    GPU code runs on the GPU. With none, or with `simulate`, it runs on the simulator, where
    `print` and `breakpoint` work. The options are a variant's settings, or the keywords of a
    formula or of one of the library's functions: `run(ns.dropout, x, p=0.1, seed=7)`.
    """
    chosen = resolve(variant)
    if isinstance(chosen, Library):
        return _library(chosen, (x, *more), device_for(chosen, simulate), options)
    arrays = [as_numpy(each) for each in (x, *more)]
    if not (chosen.problem or chosen.dtypes):
        arrays = [each.astype(np.float32) for each in arrays]
    return call(chosen, arrays, options, simulate)


def _library(
    variant: Library, arrays: Sequence[Any], device: Device, options: Mapping[str, Any]
) -> Any:
    def put(values: Any) -> Any:
        values = np.array(as_numpy(values), order="C")
        return SimulatedArray(values) if device.kind == "simulator" else device.put(values)

    def floats(values: Any) -> Any:
        values = as_numpy(values)
        return put(values if values.dtype.kind in "fV" else values.astype(float))

    problem = variant.problem
    with device.active(), variant.context()(), explained(variant.parts):
        if not problem:
            function = getattr(ns, variant.operation or "softmax")
            given = [floats(arrays[0]), *(put(a) if np.ndim(a) else a for a in arrays[1:])]
        else:
            function = problem.function.backward if problem.backward else problem.function
            tupled = problem.backward and problem.graph.tupled
            given = [tuple(map(floats, arrays[0])) if tupled else floats(arrays[0])]
            count = len(problem.function.rows) + problem.backward
            given += [*map(put, arrays[1:count]), *arrays[count:]]  # which may be ids
        masks = {name: put(a) for name, a in options.items() if name == "mask" and a is not None}
        result = function(*given, **{**options, **masks})
        if isinstance(result, tuple):
            return tuple(on_host(array, device) for array in result)
        return on_host(result, device)
