"""One run of a variant on awkward values, between guard zones, against float64."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from numbasoftmax import accuracy, reference
from numbasoftmax.lab.bench.sampling import Requests
from numbasoftmax.lab.cases import DROPOUT, Case, Inputs, row_values
from numbasoftmax.lab.contenders import Skip
from numbasoftmax.lab.devices import Device
from numbasoftmax.lab.problems import Array, Expected, Operand, in_units, several
from numbasoftmax.lab.workbench.library import Library
from numbasoftmax.lab.workbench.mistakes import describe, misspelt
from numbasoftmax.lab.workbench.variant import Variant, blank, on_host

GUARD, SENTINEL = 2**14, -12345  # elements on each side of an array, and their value
LONE_PEAK = "logits with one 1,000 ahead"


def _lone_peak(row: Array) -> Array:
    """Only this shows a maximum that missed some columns: of an odd row, often the last."""
    place = row.size - 1 if row.size % 2 else row.argmax()
    return row + 1e3 * (np.arange(row.size) == place)


# Each changes a row of ordinary logits.
KINDS: dict[str, Callable[[Any], Any]] = {
    "ordinary logits": lambda row: row,
    "logits with -inf": lambda row: np.where(np.arange(row.size, 0, -1) % 3 == 1, row, -np.inf),
    "logits with one far ahead": lambda row: row + 20 * (np.arange(row.size) == row.size // 2),
    "logits near +10,000": lambda row: row + 1e4,
    "logits near -10,000": lambda row: row - 1e4,
    LONE_PEAK: _lone_peak,
}
POSITIVE = "positive values"  # in every input, for a function that takes roots or logarithms


class Trial(NamedTuple):
    """The rows have the `kinds` in turn: first those of one input, then those of the next."""

    rows: int
    columns: int
    kinds: tuple[str, ...]

    def operands(self, case: Case) -> list[Array]:
        dys = len(case.problem.dys) if case.problem else 0
        varied = [k for k, each in enumerate(case.operands) if k >= dys and each.kind == "row"]
        kinds, made = np.resize(self.kinds, self.rows), []
        drawn = np.maximum(np.cumsum(kinds != LONE_PEAK), 1)  # that kind reuses the row before it
        for k, operand in enumerate(case.operands):
            x = np.random.default_rng(k).normal(0, 2, (self.columns, drawn[-1])).T[drawn - 1]
            for row, kind in enumerate(kinds):
                if kind == POSITIVE:
                    x[row] = np.abs(x[row]) + 0.1
                elif k == varied[row // len(self.kinds) % len(varied)]:
                    x[row] = KINDS[kind](x[row])
            if operand.per_row:
                x = row_values(operand, self.rows, self.columns, k)
            elif operand.kind == "shared":
                x = x[-1]
            made.append(np.ascontiguousarray(x, operand.dtype(case.dtype)))
        return made


def kinds_for(case: Case) -> tuple[str, ...]:
    """A gradient that sums over the rows would be spoilt by any one that holds -inf.

    A log-softmax may be the logarithm of a softmax, which underflows beside a lone peak.
    """
    kinds = (*KINDS, POSITIVE) if case.problem else tuple(KINDS)
    kinds = tuple(kind for kind in kinds if (kind, case.operation) != (LONE_PEAK, "log_softmax"))
    return tuple(kind for kind in kinds if not (case.periodic and "-inf" in kind))


class Outcome(NamedTuple):
    status: str  # "right", "wrong", "error", "misspelt", "unsupported" or "skipped"
    text: str = ""
    unjudged: tuple[str, ...] = ()  # the kinds of row for which the reference has no answer

    @property
    def fails(self) -> bool:
        return self.status in ("wrong", "error", "misspelt")


def sized(work: Case, shape: tuple[int, int]) -> Case:
    if work.operation == "sample":
        return Requests("sample", shape, work.dtype)
    return replace(work, shape=shape)


def attempt(variant: Variant, work: Case, device: Device, trial: Trial) -> Outcome:
    """`work` says what is computed, and in which type. The trial gives its shape."""
    case = replace(sized(work, trial[:2]), out=not work.problem)
    sources = trial.operands(case)
    starts = [*sources, *(blank(result, case) for result in case.results)]
    before = [_guarded(values, k < len(sources)) for k, values in enumerate(starts)]
    try:
        with device.active():
            buffers = [device.put(values) for values in before]
            arrays = [
                b[GUARD:-GUARD].reshape(s.shape) for b, s in zip(buffers, starts, strict=True)
            ]
            inputs = Inputs.of(case, device, arrays[: len(sources)], arrays[len(sources) :])
            results = several(variant.bind(inputs)())
            if fault := _misshapen(results, starts[len(sources) :]):
                held = f"\nIt is held to {case.operation}. For other work, give reference=."
                return Outcome("wrong", fault + held * (not case.problem))
            got = [on_host(result, device) for result in results]
            after = [on_host(buffer, device) for buffer in buffers]
    except Skip as reason:
        return Outcome("skipped", str(reason))
    except Exception as error:
        lacking = isinstance(error, AttributeError | NotImplementedError)
        if lacking and variant.is_plain_kernel and device.kind == "simulator":  # it has compiled
            return Outcome("unsupported", describe(error, ()))
        status = "misspelt" if misspelt(error, variant.parts) else "error"
        return Outcome(status, describe(error, variant.parts))
    for k, operand in enumerate((*case.operands, *case.results)):
        changed = before[k].view(f"u{before[k].itemsize}") != after[k].view(f"u{after[k].itemsize}")
        changed[GUARD:-GUARD] &= k < len(sources)
        if changed.any():
            return Outcome("wrong", _stray(operand, int(changed.argmax()) - GUARD, starts[k].shape))
    if isinstance(case, Requests):
        return _judge_draws(case, sources[0], got[0])
    return _judge(variant, case, trial, sources, got)


def _guarded(values: Array, is_input: bool) -> Array:
    fill = np.nan if is_input and values.dtype.kind != "i" else SENTINEL
    guard = np.full(GUARD, fill).astype(values.dtype)
    return np.concatenate([guard, values.reshape(-1), guard])


def _misshapen(results: Sequence[Any], wanted: Sequence[Array]) -> str:
    if len(results) != len(wanted):
        return f"It returned {len(results)} result(s), and the reference has {len(wanted)}."
    for result, like in zip(results, wanted, strict=True):
        if (shape := getattr(result, "shape", None)) is None:
            return "It returned no array."
        if shape != like.shape:
            return f"It returned the shape {tuple(shape)}, and not {like.shape}."
    return ""


def _stray(operand: Operand, place: int, shape: tuple[int, ...]) -> str:
    if 0 <= place < prod(shape):
        index = [int(each) for each in np.unravel_index(place, shape)]
        return f"It changed its input, at {operand.name}{index}."
    side = "before the start" if place < 0 else "past the end"
    distance = -place if place < 0 else place - prod(shape) + 1
    return f"It wrote out of bounds, {distance} element(s) {side} of {operand.name}."


def _expected(variant: Variant, case: Case, sources: Sequence[Array]) -> list[Expected]:
    if case.problem:
        pairs = zip(case.operands, sources, strict=True)
        columns = [a[:, None] if each.per_row else np.atleast_2d(a) for each, a in pairs]
        return case.problem.expected(columns, case.dtype)
    options = {"temperature": variant.temperature}
    if case.operation == "dropout":
        options = {"p": variant.settings.get("p", DROPOUT), "seed": variant.settings.get("seed", 1)}
    right = getattr(reference, case.operation)(sources[0], **options)
    # Near 0, only the library promises a relative bound.
    loose = case.operation == "log_softmax" and not isinstance(variant, Library)
    return [(right, in_units(np.full(right.shape, float(loose)), case.dtype))]


def _judge_draws(case: Requests, logits: Array, ids: Array) -> Outcome:
    """The stream of random numbers is defined, so each draw has one right token."""
    right, _ = reference.sample(logits, **case.settings)
    for row in np.flatnonzero(ids != right):
        asked = (f"{n}={v[row]:g}" for n, v in case.settings.items() if np.ndim(v))
        drew = f"Row {row} drew token {ids[row]}, and its seed gives {right[row]}"
        return Outcome("wrong", f"{drew}, with {', '.join(asked)}.")
    return Outcome("right")


def _judge(
    variant: Variant, case: Case, trial: Trial, sources: Sequence[Array], got: Sequence[Array]
) -> Outcome:
    """A formula must have NaN where NumPy does. For other code, such a row has no right answer;
    nor has one in which a NumPy function overflows."""
    expected, excused = _expected(variant, case, sources), np.zeros(trial.rows, bool)
    kinds, problem = np.resize(trial.kinds, trial.rows), case.problem
    if problem and not (isinstance(variant, Library) and problem.is_formula and not case.backward):
        may_overflow = np.array([not problem.is_formula and ",000" in kind for kind in kinds])
        for right, _ in expected:
            excused |= np.isnan(right).any(-1) | (may_overflow & np.isinf(right).any(-1))
    for result, values, (right, scale) in zip(case.results, got, expected, strict=True):
        mine = values.astype(result.dtype(case.dtype)).reshape(right.shape)
        ignored = excused.any() if result.kind == "shared" else excused[:, None]
        mine, right, scale = (
            np.where(ignored, np.zeros((), each.dtype), each).reshape(values.shape)
            for each in np.broadcast_arrays(mine, right, scale)
        )
        if found := accuracy.mismatch(mine, right, scale=scale):
            hint = "\nA NaN may also be an element that was never written, or a read out of bounds."
            which = f"{result.name}: " * (len(got) > 1)
            return Outcome("wrong", f"{which}{found}{hint * bool(np.isnan(found.got))}")
    if excused.all():
        return Outcome("skipped", "the reference is NaN in every row")
    return Outcome("right", "", tuple(dict.fromkeys(map(str, kinds[excused]))))
