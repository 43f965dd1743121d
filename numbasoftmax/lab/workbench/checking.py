"""Checks a variant against float64 on awkward inputs, between guard zones."""

import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from html import escape
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from numbasoftmax import accuracy, reference
from numbasoftmax.gpu.planning.plan import STRATEGIES
from numbasoftmax.lab.bench.ladder import SHAPES
from numbasoftmax.lab.cases import Case, Inputs, make_inputs
from numbasoftmax.lab.contenders import FORWARD, Skip
from numbasoftmax.lab.devices import Device, open_device
from numbasoftmax.lab.samples import Sample
from numbasoftmax.lab.workbench.kernels import Kernel
from numbasoftmax.lab.workbench.lookup import resolve
from numbasoftmax.lab.workbench.variant import (
    Function,
    Library,
    Simulator,
    Variant,
    card,
    has_gpu,
    is_refusal,
    timed,
)

WIDTHS = (1, 2, 7, 32, 33, 260, 1027, 4096)  # around a vector, a warp and a block
MOST_SIMULATED = 2**14  # columns: a simulated thread is a Python function
GUARD, SENTINEL = 2**14, np.float32(-12345)  # elements on each side of an array, and their value

# Each changes a row of ordinary logits.
KINDS: dict[str, Callable[[Any], Any]] = {
    "ordinary logits": lambda row: row,
    "logits with -inf": lambda row: np.where(np.arange(row.size, 0, -1) % 3 == 1, row, -np.inf),
    "logits with one far ahead": lambda row: row + 20 * (np.arange(row.size) == row.size // 2),
    "logits near +10,000": lambda row: row + 1e4,
    "logits near -10,000": lambda row: row - 1e4,
}


class Trial(NamedTuple):
    rows: int
    columns: int
    kinds: tuple[str, ...] = tuple(KINDS)  # of the rows, in turn

    def logits(self) -> Any:
        x = np.random.default_rng(0).normal(0, 2, (self.columns, self.rows)).T
        kinds = np.resize(self.kinds, self.rows)
        return np.array([KINDS[kind](row) for kind, row in zip(kinds, x, strict=True)], "float32")


@dataclass(frozen=True, repr=False)
class Report:
    """True if the variant is right. Else `shape` is the smallest failing one that was found."""

    name: str
    summary: str
    fault: str = ""
    shape: tuple[int, ...] | None = None

    def __bool__(self) -> bool:
        return not self.fault

    def __repr__(self) -> str:
        return f"{self.name} {self.summary}\n{self.fault}".strip()

    def _repr_html_(self) -> str:
        mark, colour = ("✓", "#009e73") if self else ("✗", "#d55e00")
        fault = f"<pre>{escape(self.fault)}</pre>" * (not self)
        return (
            f'<div style="border-left: 4px solid {colour}; padding: 4px 10px">'
            f"{mark} <b>{escape(self.name)}</b> {escape(self.summary)}{fault}</div>"
        )


class _Unsupported(Exception):
    """The simulator lacks something that the kernel uses."""


def check(variant: Any, *, columns: int | None = None) -> Report:
    """Check a variant on odd widths, -inf and large values, and also at `columns` if given.

    GPU code runs on the simulator first, where a stray write cannot end the session.
    """
    if columns is not None and (not isinstance(columns, int) or columns < 1):
        raise ValueError(f"columns is {columns!r}, but must be a positive integer")
    return examine(resolve(variant), WIDTHS, columns)


def examine(variant: Variant, widths: tuple[int, ...], columns: int | None) -> Report:
    if variant.operation not in (None, *FORWARD):
        return screen(variant, Case(timed(variant.operation), (3, 1027)))
    if fault := _compile(variant, columns or WIDTHS[-1]):
        return Report(variant.name, "does not compile.", fault)
    if isinstance(variant, Function) and variant.device == "gpu" and not has_gpu():
        return Report(variant.name, "was not checked.", "It needs a GPU.")
    places: list[str] = []
    shapes: set[Any] = set()
    for form, device, trials in _schedule(variant, widths, columns):
        try:
            for trial in trials:
                if _fault(form, device, trial, shapes):
                    return _smallest(form, device, trial)
            places += [device.name] * bool(trials and device.name not in places)
        except _Unsupported as error:
            if not has_gpu():
                return Report(variant.name, "needs a GPU: the simulator cannot run it.", str(error))
    if not shapes:
        return Report(variant.name, "was not checked.", "It takes none of the shapes.")
    summary = f"is right on {len(shapes)} shapes, with -inf and large values"
    return Report(variant.name, f"{summary}, on {' and '.join(places)}.")


def screen(variant: Variant, case: Case) -> Report:
    """The library's other operations: one small case on the simulator."""
    if case.operation.startswith("sequence"):
        case = replace(case, shape=(5000,), axis=0, lengths="1-40")
    inputs = make_inputs(case, Simulator())
    try:
        fault = Sample(inputs).fault(variant.bind(inputs)(), strict=True)
    except Exception as error:
        fault = _describe(error)
    summary = f"is {'wrong' if fault else 'right'} on {case.name}, on the simulator."
    return Report(variant.name, summary, fault or "", case.shape if fault else None)


def _compile(variant: Variant, columns: int) -> str:
    """The simulator takes any Python, so only the compiler can say what a GPU will refuse."""
    edited = isinstance(variant, Library) and variant.edits and not has_gpu()
    if not (isinstance(variant, Kernel) or edited) or not find_spec("numba_cuda"):
        return ""
    try:
        case = Case(variant.operation or "softmax", (SHAPES["gpu"][0], columns))
        for code in variant.code(case, card()):
            code.link("cubin")
    except Exception as error:
        return "" if is_refusal(error) else _describe(error)
    return ""


def _schedule(
    variant: Variant, widths: tuple[int, ...], columns: int | None
) -> Iterator[tuple[Variant, Device, list[Trial]]]:
    asked = [Trial(len(KINDS), columns)] if columns and columns not in widths else []
    trials = [Trial(len(KINDS), width) for width in widths] + asked
    spare = [Trial(variant.settings.get("rows", 1) + len(KINDS), 7)]  # a block is left part full
    tall = [Trial(1031, 132)] if widths else []
    if isinstance(variant, Function):
        yield variant, open_device(variant.device or "cpu"), trials + tall
        return
    yield variant, Simulator(), [t for t in trials + spare if t.columns <= MOST_SIMULATED]
    if isinstance(variant, Library):
        if widths and not any(variant.settings.values()):
            few = [Trial(len(KINDS), 7), Trial(len(KINDS), 1027)]
            for strategy in STRATEGIES:  # small shapes reach few of them unforced
                yield variant.tuned(strategy=strategy), Simulator(), few
        trials, spare, tall = [Trial(len(KINDS), columns or WIDTHS[-1])], [], []  # one compile
    if has_gpu():
        yield variant, open_device(), trials + spare + tall


def _fault(variant: Variant, device: Device, trial: Trial, ran: set[Any]) -> str:
    """What is wrong, or "". A shape that the variant takes is added to `ran`."""
    x, operation = trial.logits(), variant.operation or "softmax"
    starts = np.pad(x.reshape(-1), GUARD, constant_values=np.nan), np.full(x.size, np.nan, x.dtype)
    before = starts[0], np.pad(starts[1], GUARD, constant_values=SENTINEL)
    try:
        with device.active():
            buffers = [device.put(values) for values in before]
            source, target = (buffer[GUARD:-GUARD].reshape(x.shape) for buffer in buffers)
            case = Case(operation, x.shape, out=True)
            result = variant.bind(Inputs(case, device, source, out=target))()
            if (shape := getattr(result, "shape", None)) != x.shape:
                return f"It returned {'no array' if shape is None else f'the shape {shape}'}."
            got = device.gather(result, np.arange(x.size).reshape(x.shape))
            after = [device.gather(b, np.arange(x.size + 2 * GUARD)[None])[0] for b in buffers]
    except Skip:
        return ""
    except Exception as error:
        lacking = isinstance(error, AttributeError | NotImplementedError)
        if lacking and isinstance(variant, Kernel) and device.kind == "simulator":
            raise _Unsupported(_describe(error)) from None
        return _describe(error)
    ran.add(x.shape)
    after[1][GUARD:-GUARD] = starts[1]
    for name, old, new in zip("xy", before, after, strict=True):
        if (changed := np.flatnonzero(old.view("uint32") != new.view("uint32"))).size:
            return _stray(name, changed[0] - GUARD, x.shape)
    expected = getattr(reference, operation)(x, temperature=variant.temperature)
    loose = operation == "log_softmax" and not isinstance(variant, Library)
    scale = 1.0 if loose else None  # near 0, only the library promises a relative bound
    if found := accuracy.mismatch(got.astype("float32"), expected, scale=scale):
        hint = "\nA NaN may also be an element that was never written, or a read out of bounds."
        return f"{found}{hint * bool(np.isnan(found.got))}"
    return ""


def _stray(name: str, place: int, shape: tuple[int, ...]) -> str:
    if 0 <= place < shape[0] * shape[1]:
        return f"It changed its input, at x{list(divmod(int(place), shape[1]))}."
    side = "before the start" if place < 0 else "past the end"
    distance = -place if place < 0 else place - shape[0] * shape[1] + 1
    return f"It wrote out of bounds, {distance} element(s) {side} of {name}."


def _smallest(variant: Variant, device: Device, trial: Trial) -> Report:
    """Try one kind of row, then fewer rows, then fewer columns."""

    def fails(smaller: Trial) -> str:
        return _fault(variant, device, smaller, set())

    fault = fails(trial) or "It failed once and then passed: threads may be racing."
    if "CUDA" in fault and device.kind == "gpu":
        fault += "\nThe GPU may now refuse all work until the notebook's kernel is restarted."
    else:
        alone = (trial._replace(kinds=(kind,)) for kind in KINDS)
        trial = next(filter(fails, alone), trial)
        for axis in ("rows", "columns"):
            passing = 0
            while passing + 1 < getattr(trial, axis):
                middle: Any = {axis: (passing + getattr(trial, axis)) // 2 if passing else 1}
                if fails(trial._replace(**middle)):
                    trial = trial._replace(**middle)
                else:
                    passing = middle[axis]
        fault = fails(trial) or fault
    if trial.rows * trial.columns <= 8:
        fault += f"\nx = {np.array2string(trial.logits(), separator=', ')}"
    kinds = trial.kinds[0] if len(trial.kinds) == 1 else "mixed logits"
    summary = f"is wrong on {device.name}. Smallest failing shape: {trial[:2]}, on {kinds}."
    return Report(variant.name, summary, fault, trial[:2])


def _describe(error: Exception) -> str:
    """The error, and the last line of the user's that it passed through."""
    text = "\n".join([f"{type(error).__name__}: {error}".strip(), *getattr(error, "__notes__", ())])
    text = re.sub(r"\x1b\[[\d;]*m", "", text)  # Numba colours its errors
    frames = zip(traceback.walk_tb(error.__traceback__), _lines(error), strict=True)
    for (frame, _), line in reversed(list(frames)):
        if not str(frame.f_globals.get("__name__")).startswith(("numba", "numpy", "contextlib")):
            return f"{text}\nin {frame.f_code.co_name}: {line}"
    return text


def _lines(error: Exception) -> list[str | None]:
    return [entry.line for entry in traceback.extract_tb(error.__traceback__)]
