"""One run of a variant on awkward values, between guard zones, against float64."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from numbasoftmax.gpu.runtime.races import KernelFault
from numbasoftmax.lab.arrays import Array, Device, Host, several
from numbasoftmax.lab.cases import Case, Inputs, Skip, row_values
from numbasoftmax.lab.checks import Check, Promise
from numbasoftmax.lab.implementations import Ours, Variant
from numbasoftmax.lab.problems import Operand
from numbasoftmax.lab.workbench.kernels import Kernel
from numbasoftmax.lab.workbench.mistakes import describe, misspelt
from numbasoftmax.lab.workbench.variant import Simulator, blank, on_host

GUARD, SENTINEL = 2**14, -12345  # elements on each side of an array, and their value
LONE_PEAK = "logits with one 1,000 ahead"


def _lone_peak(row: Host) -> Host:
    """Only this shows a maximum that missed some columns: of an odd row, often the last."""
    place = row.size - 1 if row.size % 2 else row.argmax()
    return row + 1e3 * (np.arange(row.size) == place)


# Each changes a row of ordinary logits.
KINDS: dict[str, Callable[[Host], Host]] = {
    "ordinary logits": lambda row: row,
    "logits with -inf": lambda row: np.where(np.arange(row.size, 0, -1) % 3 == 1, row, -np.inf),
    "logits with one far ahead": lambda row: row + 20 * (np.arange(row.size) == row.size // 2),
    "logits near +10,000": lambda row: row + 1e4,
    "logits near -10,000": lambda row: row - 1e4,
    LONE_PEAK: _lone_peak,
}
POSITIVE = "positive values"  # in every input, for a function that takes roots or logarithms
# Each row of a draw has settings of its own, at which a wrong cut often changes the token.
REQUESTS = {
    "temperature": Operand("temperature", "number", values=(4, 4, 4, 4, 4, 0, 0.5, 1)),
    "top_k": Operand("top_k", "index", values=(50, 0, 0, 1, 2, 3)),
    "top_p": Operand("top_p", "number", values=(0.6, 1, 1, 1, 0, 0.3, 0.9)),
    "min_p": Operand("min_p", "number", values=(0.3, 0, 0, 0, 0.6)),
}


class Trial(NamedTuple):
    """The rows have the `kinds` in turn: first those of one input, then those of the next."""

    rows: int
    columns: int
    kinds: tuple[str, ...]

    def operands(self, case: Case) -> list[Host]:
        dys = len(case.problem.dys)
        varied = [
            k for k, each in enumerate(case.problem.operands) if k >= dys and each.kind == "row"
        ]
        kinds, made = np.resize(self.kinds, self.rows), []
        drawn = np.maximum(np.cumsum(kinds != LONE_PEAK), 1)  # that kind reuses the row before it
        for k, operand in enumerate(case.problem.operands):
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
    kinds = tuple(KINDS) if case.problem.built_in else (*KINDS, POSITIVE)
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
    if work.problem.family == "sample":
        return Case.of("sample", shape, work.dtype, -1, **REQUESTS, seed=shape[1], offset=2**32 + 1)
    return replace(work, shape=shape)


def attempt(variant: Variant, work: Case, device: Device, trial: Trial) -> Outcome:
    """`work` says what is computed, and in which type. The trial gives its shape."""
    case = sized(work, trial[:2])
    case = replace(case, out=case.problem.built_in and case.operation != "sample")
    sources = trial.operands(case)
    starts = [*sources, *(blank(result, case) for result in case.problem.results)]
    before = [_guarded(values, k < len(sources)) for k, values in enumerate(starts)]
    try:
        with device.active():
            buffers = [device.put(values) for values in before]
            arrays = [
                b[GUARD:-GUARD].reshape(s.shape) for b, s in zip(buffers, starts, strict=True)
            ]
            inputs = Inputs(
                case, device, tuple(arrays[: len(sources)]), tuple(arrays[len(sources) :])
            )
            results = several(variant.bind(inputs)())
            if problem := _misshapen(results, starts[len(sources) :]):
                held = f"\nIt is held to {case.operation}. For other work, give reference=."
                return Outcome("wrong", problem + held * case.problem.built_in)
            got = [on_host(result, device) for result in results]
            after = [on_host(buffer, device) for buffer in buffers]
    except Skip as reason:
        return Outcome("skipped", str(reason))
    except KernelFault as fault:
        return Outcome("wrong", str(fault))
    except Exception as error:
        lacking = isinstance(error, AttributeError | NotImplementedError)
        if (
            lacking and isinstance(variant, Kernel) and device.kind == "simulator"
        ):  # it has compiled
            return Outcome("unsupported", describe(error, ()))
        status = "misspelt" if misspelt(error, variant.parts) else "error"
        return Outcome(status, describe(error, variant.parts))
    for k, operand in enumerate((*case.problem.operands, *case.problem.results)):
        changed = before[k].view(f"u{before[k].itemsize}") != after[k].view(f"u{after[k].itemsize}")
        changed[GUARD:-GUARD] &= k < len(sources)
        if changed.any():
            return Outcome("wrong", _stray(operand, int(changed.argmax()) - GUARD, starts[k].shape))
    return _judge(variant, case, trial, sources, got)


def _guarded(values: Host, is_input: bool) -> Host:
    fill = np.nan if is_input and values.dtype.kind != "i" else SENTINEL
    guard = np.full(GUARD, fill).astype(values.dtype)
    return np.concatenate([guard, values.reshape(-1), guard])


def _misshapen(results: Sequence[Array], wanted: Sequence[Host]) -> str:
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


def _judge(
    variant: Variant, case: Case, trial: Trial, sources: Sequence[Host], got: Sequence[Host]
) -> Outcome:
    """A formula must have NaN where NumPy does. For other code, such a row has no right answer;
    nor has one in which a NumPy function overflows."""
    check = Check(Inputs(case, Simulator(), tuple(sources)), every_row=True)
    problem, is_ours = case.problem, isinstance(variant, Ours)
    kinds, excused = np.resize(trial.kinds, trial.rows), np.zeros(trial.rows, bool)
    if not problem.built_in and not (is_ours and problem.is_formula and not problem.backward):
        may_overflow = np.array([not problem.is_formula and ",000" in kind for kind in kinds])
        for part in check.parts:
            excused |= np.isnan(part.values).any(-1) | (
                may_overflow & np.isinf(part.values).any(-1)
            )
    pairs = zip(got, problem.results, strict=True)
    results = tuple(values.astype(result.dtype(case.dtype)) for values, result in pairs)
    if fault := check.fault(results, Promise.LIBRARY if is_ours else Promise.KERNEL, excused):
        hint = "\nA NaN may also be an element that was never written, or a read out of bounds."
        return Outcome("wrong", fault + hint if "got nan" in fault else fault)
    if excused.all():
        return Outcome("skipped", "the reference is NaN in every row")
    return Outcome("right", "", tuple(dict.fromkeys(map(str, kinds[excused]))))
