"""One run of a variant on awkward values, between guard zones, against float64."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from math import prod
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ...gpu.runtime import machine
from ...gpu.runtime.machine import Event
from ...gpu.runtime.races import KernelFault
from ..arrays import Array, Device, Host, arithmetic, several
from ..cases import Case, Inputs, Skip, row_values
from ..checks import Check, Promise
from ..implementations import Ours, Variant
from ..problems import SELECTING, Operand
from ..references import Rows, out_of_range
from .kernels import Kernel
from .mistakes import cannot_compile, describe, misspelt, uses_atomics
from .variant import Simulator, blank, on_host

GUARD, SENTINEL = 2**14, -12345  # elements on each side of an array, and their value
ORDINARY, MASKED = "ordinary logits", "logits with -inf"
HIGH, LOW = "logits near +10,000", "logits near -10,000"
LONE_PEAK = "logits with one 1,000 ahead"
FLAT = "nearly equal logits"  # each counts in a sum. On the simulator, their run guides `aim`
POSITIVE = "positive values"  # in every input, for a function that takes roots or logarithms
CANCELLED = 3e-3  # an error that leaves a float32 result fewer than three of its seven digits


def _lone_peak(row: Host) -> Host:
    """Only this shows a maximum that missed some columns: of an odd row, often the last."""
    place = row.size - 1 if row.size % 2 else row.argmax()
    return row + 1e3 * (np.arange(row.size) == place)


# Each changes a row of ordinary logits.
KINDS: dict[str, Callable[[Host], Host]] = {
    ORDINARY: lambda row: row,
    MASKED: lambda row: np.where(np.arange(row.size, 0, -1) % 3 == 1, row, -np.inf),
    "logits with one far ahead": lambda row: row + 20 * (np.arange(row.size) == row.size // 2),
    HIGH: lambda row: row + 1e4,
    LOW: lambda row: row - 1e4,
    LONE_PEAK: _lone_peak,
}
# What a NaN or an infinity most likely means, where the kinds before this one were right.
CAUSES = {
    ORDINARY: "A read out of bounds gives NaN here, and so does a local array that was never set.",
    MASKED: "-inf - -inf is NaN, and so is 0 * -inf. Start a running maximum from a finite value.",
    HIGH: "An overflow: exp gives inf above 88.7. Subtract the row's maximum first.",
    LOW: "An underflow: every exp gives 0. The maximum must start below any logit, and not at 0.",
    LONE_PEAK: "An overflow, or a sum of 0: the maximum or the sum may miss the peak's column.",
}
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
    peaks: tuple[int, ...] = ()  # in place of the kinds: the column of each row's lone peak

    @classmethod
    def aimed(cls, columns: int, peaks: Iterable[int]) -> "Trial":
        peaks = tuple(peaks)
        return cls(len(peaks), columns, (LONE_PEAK,), peaks)

    def operands(self, case: Case) -> list[Host]:
        varied, kinds, made = _varied(case), np.resize(self.kinds, self.rows), []
        drawn = np.maximum(np.cumsum(kinds != LONE_PEAK), 1)  # that kind reuses the row before it
        for k, operand in enumerate(case.problem.operands):
            width = operand.width if operand.kind == "short" else self.columns
            x = np.random.default_rng(k).normal(0, 2, (width, drawn[-1])).T[drawn - 1]
            for row, kind in enumerate(kinds):
                if kind == POSITIVE:
                    x[row] = np.abs(x[row]) + 0.1
                elif kind == FLAT:
                    x[row] /= 100
                elif self.peaks and k in varied:
                    is_peak = np.arange(self.columns) == min(self.peaks[row], self.columns - 1)
                    # The logarithm of a softmax underflows beside a peak, but is right at -inf.
                    behind = -np.inf if case.operation == "log_softmax" else x[row]
                    x[row] = np.where(is_peak, x[row] + 1e3 * (1 + varied.index(k)), behind)
                elif k == varied[row // len(self.kinds) % len(varied)]:
                    x[row] = KINDS[kind](x[row])
            if operand.per_row:
                x = row_values(operand, self.rows, self.columns, k)
            elif operand.kind == "shared":
                x = x[-1]
            elif operand.values == "ids":  # some of which repeat
                x = np.random.default_rng(k).integers(self.columns, size=x.shape)
                x[::2, -1] = x[::2, 0]
            elif operand.values == "mask":
                x = x > -1
            made.append(np.ascontiguousarray(x, operand.dtype(case.dtype)))
        return made


def _varied(case: Case) -> list[int]:
    """Which operands get the kinds of row."""
    operands, dys = case.problem.operands, len(case.problem.dys)
    return [k for k, x in enumerate(operands) if k >= dys and x.kind == "row" and x.is_float]


def kinds_for(case: Case) -> tuple[str, ...]:
    """A gradient that sums over the rows would be spoilt by any one that holds -inf.

    A log-softmax may be the logarithm of a softmax, which underflows beside a lone peak.
    """
    kinds = tuple(KINDS) if case.problem.built_in else (*KINDS, POSITIVE)
    kinds = tuple(kind for kind in kinds if (kind, case.operation) != (LONE_PEAK, "log_softmax"))
    return tuple(kind for kind in kinds if not (case.periodic and kind == MASKED))


class Outcome(NamedTuple):
    status: str  # "right", "wrong", "error", "misspelt", "unsupported" or "skipped"
    text: str = ""
    unjudged: tuple[str, ...] = ()  # the kinds of row for which the reference has no answer
    weakness: str = ""  # of the formula itself, which its kernel shares
    peaks: tuple[int, ...] = ()  # where to aim next, after a trial of FLAT rows

    @property
    def fails(self) -> bool:
        return self.status in ("wrong", "error", "misspelt")


def sized(work: Case, shape: tuple[int, int]) -> Case:
    if work.problem.family == "sample":
        return Case.of("sample", shape, work.dtype, -1, **REQUESTS, seed=shape[1], offset=2**32 + 1)
    return replace(work, shape=shape)


def attempt(
    variant: Variant, work: Case, device: Device, trial: Trial, explain: bool = False
) -> Outcome:
    """`work` says what is computed, and in which type. The trial gives its shape.

    With `explain`, which is slower, a wrong result comes with its likely cause.
    """
    aims = trial.kinds == (FLAT,) and device.kind == "simulator"
    if trial.peaks and device.kind == "simulator":  # the trial that aimed it has looked for races
        device = Simulator(watches_results=uses_atomics(variant.parts))  # which need the watch
    recording = machine.recording(False) if aims or explain else nullcontext(list[machine.Event]())
    case = sized(work, trial[:2])
    case = replace(case, out=case.problem.built_in and case.operation not in ("sample", *SELECTING))
    sources = trial.operands(case)
    starts = [*sources, *(blank(result, case) for result in case.problem.results)]
    before = [_guarded(values, k < len(sources)) for k, values in enumerate(starts)]
    try:
        with device.active(), recording as log:
            buffers = [device.put(values) for values in before]
            pairs = zip(buffers, starts, strict=True)
            arrays = tuple(buffer[GUARD:-GUARD].reshape(like.shape) for buffer, like in pairs)
            inputs = Inputs(case, device, arrays[: len(sources)], arrays[len(sources) :])
            results = several(variant.bind(inputs)())
            if problem := _misshapen(results, starts[len(sources) :]):
                held = f"\nIt is held to {case.operation}. For other work, give reference=."
                return Outcome("wrong", problem + held if case.problem.built_in else problem)
            got = [on_host(result, device) for result in results]
            after = [on_host(buffer, device) for buffer in buffers]
    except Skip as reason:
        return Outcome("skipped", str(reason))
    except KernelFault as fault:
        return Outcome("wrong", str(fault))
    except Exception as error:
        lacking = isinstance(error, AttributeError | NotImplementedError)
        if lacking and isinstance(variant, Kernel) and device.kind == "simulator":
            return Outcome("unsupported", describe(error, ()))  # since it has compiled
        status = "misspelt" if misspelt(error, variant.parts) or cannot_compile(error) else "error"
        return Outcome(status, describe(error, variant.parts))
    for k, operand in enumerate((*case.problem.operands, *case.problem.results)):
        changed = before[k].view(f"u{before[k].itemsize}") != after[k].view(f"u{after[k].itemsize}")
        changed[GUARD:-GUARD] &= k < len(sources)
        if changed.any():
            return Outcome("wrong", _stray(operand, int(changed.argmax()) - GUARD, starts[k].shape))
    outcome = _judge(variant, case, trial, sources, got)
    if explain and outcome.fails:
        return outcome._replace(text=f"{outcome.text}\n{_cause(case, trial, got, outcome, log)}")
    return outcome._replace(peaks=aim(log, arrays[_varied(case)[0]])) if aims else outcome


def _cause(
    case: Case, trial: Trial, got: Sequence[Host], outcome: Outcome, log: Sequence[machine.Event]
) -> str:
    for result, values in zip(case.problem.results, got, strict=True):
        unwritten = np.argwhere(values.view(f"i{values.itemsize}") == -1)
        if unwritten.size and result.is_float:
            return f"It never wrote {result.name}{unwritten[0].tolist()}."
    for event in log:
        if event.kind == "absent lane":
            taken = f"Lane {event.thread % 32} takes a value from lane {event.address}"
            return f"{taken}, which has returned or is not in the mask, {event.line}"
    if outcome.weakness or len(trial.kinds) > 1 or not re.search("got -?(nan|inf)", outcome.text):
        return ""
    lines = [f"\nIt overflows {event.line}" for event in log if event.kind == "overflow"]
    return CAUSES.get(trial.kinds[0], "") + "".join(lines[:1])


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
            excused |= np.isnan(part.values).any(-1)
            excused |= may_overflow & np.isinf(part.values).any(-1)
    for part in check.parts if problem.is_formula and problem.backward else ():
        # A gradient whose terms overflow may be NaN, where float64 still has room for them.
        sizes = np.abs(part.values)
        excused |= ((sizes > np.finfo(arithmetic(case.dtype)).max) & (sizes < np.inf)).any(-1)
    pairs = zip(got, problem.results, strict=True)
    results = tuple(values.astype(result.dtype(case.dtype)) for values, result in pairs)
    weakness = _weakness(case, kinds, check, results) if problem.is_formula else ""
    if fault := check.fault(results, Promise.LIBRARY if is_ours else Promise.KERNEL, excused):
        # An edit that strays from its formula is no weakness of the formula's.
        return Outcome("wrong", fault, weakness="" if variant.parts else weakness)
    if excused.all():
        return Outcome("skipped", "the reference is NaN in every row")
    return Outcome("right", "", tuple(dict.fromkeys(map(str, kinds[excused]))), weakness)


@np.errstate(all="ignore")
def _weakness(case: Case, kinds: Host, check: Check, results: Sequence[Host]) -> str:
    """How a formula fails on large values, although it has results for small ones; or "".

    Its error bound cannot tell, since that grows as terms cancel. Narrow rows cancel by chance.
    """
    small, arrays = np.isin(kinds, (ORDINARY, POSITIVE)), check.inputs.arrays
    large = np.isin(kinds, (HIGH, LOW, LONE_PEAK))
    for part, result, got in zip(check.parts, case.problem.results, results, strict=True):
        if result.kind == "shared" or not result.is_float or case.width < 32:
            continue
        got, right = got.astype(np.float64).reshape(part.values.shape), part.values
        usual = np.abs(right[small & np.isfinite(right).all(1)]).max(initial=-1)
        for row in np.flatnonzero(large & ~part.unsure & (usual >= 0)):
            errors = np.nan_to_num(np.abs(got[row] - right[row]), nan=np.inf)
            gives = f"on {kinds[row]}: it gives {got[row, errors.argmax()]:.3g}"
            if not np.isfinite(got[row]).all():
                pairs = zip(arrays, case.problem.operands, strict=True)
                own = [(a if o.kind == "shared" else a[row]).reshape(1, -1) for a, o in pairs]
                if how := out_of_range(case.problem, Rows(own, case.dtype, np.array([row]), 1)):
                    return f"{how} {gives}"
            limits, size = ml_dtypes.finfo(result.dtype(case.dtype)), np.abs(right[row]).max()
            if np.inf > size > limits.max:
                return f"overflows {case.dtype} {gives}"
            lost = errors.max() > max(CANCELLED, 4 * float(limits.eps)) * max(size, usual)
            if lost and np.isfinite(size) and kinds[row] != LONE_PEAK:
                return f"cancels {gives}, where {right[row, errors.argmax()]:.3g} is right"
    return ""


# Where to put a row's peak. A maximum that misses one place is right on every row whose peak lies
# elsewhere. So each lane, each warp and each place of a thread's tile gets the peak once, and the
# simulator's log says which columns those are. One row can serve one of each.

ALWAYS_AFFORDED = 64  # rows
BUDGET = 2_000_000  # simulated instructions, for more rows than that: a few seconds


def aim(log: Sequence[Event], x: Host) -> tuple[int, ...]:
    """A column for each row of a trial; or none, if that would take too long.

    Row `r` of the trial is taken to be read as row `r % len(x)` of `x` was.
    """
    numbers: dict[Hashable, int] = defaultdict(count().__next__)
    layouts = [
        np.array([[numbers[target] for target in targets] for targets in row])
        for row in _targets(log, x)
    ]
    wanted = np.ones(len(numbers), bool)
    most, peaks = max(ALWAYS_AFFORDED, BUDGET * len(x) // max(len(log), 1)), list[int]()
    while wanted.any():
        if len(peaks) == most:
            return ()
        layout = layouts[len(peaks) % len(x)]
        peaks.append(int(wanted[layout].sum(1).argmax()))
        wanted[layout[peaks[-1]]] = False
    return tuple(peaks)


def _targets(log: Sequence[Event], x: Host) -> list[list[list[Hashable]]]:
    """For each element, what a peak there would test: where it is first read, and last."""
    places: Counter[tuple[int, ...]] = Counter()
    reads: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for event in log:
        first = (event.address - x.ctypes.data) // x.itemsize if event.kind == "global read" else -1
        if 0 <= first < x.size:
            for element in range(first, first + max(event.size // x.itemsize, 1)):
                reader = event.launch, event.block, event.thread
                reads[element].append((event.block, event.thread, places[reader]))
                places[reader] += 1
    (rows, columns), unbeaten = x.shape, _unbeaten(log, x[0])
    targets: list[list[list[Hashable]]] = [[] for _ in range(rows)]
    for row, column in np.ndindex(rows, columns):
        special = column in (0, columns - 1) or (row == 0 and column in unbeaten)
        own: list[Hashable] = [(row, column) if special else None]
        start = (reads[row * columns] or [(0, 0, 0)])[0][0]
        for end in (0, -1):
            block, thread, place = (reads[row * columns + column] or [(0, 0, 0)])[end]
            own += (end, "lane", thread % 32), (end, block - start, thread // 32), (end, "k", place)
        targets[row].append(own)
    return targets


def _unbeaten(log: Sequence[Event], row: Host) -> list[int]:
    """A few columns that lost in no call of `max`, though all but the largest must, somewhere.

    If most did not, the kernel finds its maximum in another way, and this says nothing.
    """
    beaten = [event.address for event in log if event.kind == "beaten"]
    values = row.astype(np.float64)
    columns = np.flatnonzero(~np.isin(values, beaten) & (values < values.max())).tolist()
    return columns[:2] + columns[-2:] if 2 * len(columns) < len(row) else []
