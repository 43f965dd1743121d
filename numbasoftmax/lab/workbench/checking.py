"""Which trials a variant gets, and a report of what failed and of what was not tried."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from html import escape
from importlib.util import find_spec
from itertools import combinations
from math import gcd, inf, prod
from typing import Any, NamedTuple

import numpy as np

from ...accuracy import mismatch
from ...gpu.planning.plan import STRATEGIES
from ...job import FLOATS, ITEMSIZE
from ...reference import cross_entropy
from ..arrays import Device, several
from ..cases import SHAPES, Case, Inputs
from ..checks import Check
from ..devices import open_device
from ..implementations import Variant
from ..ladder import RUNGS
from ..peers import Peer
from ..problems import FORWARD, LIBRARY, LOSS, SELECTING, problem_of
from .display import MESSAGE
from .kernels import Kernel
from .library import (
    FORWARD_LOSS,
    OPERATIONS,
    Library,
    graphs_of,
    is_refusal,
    library_parts,
    unreached,
)
from .lookup import case_for, resolve, run
from .mistakes import describe, is_gpu_code
from .snapshots import helper_edits, redefined
from .trials import FLAT, HIGH, LOW, MASKED, Outcome, Trial, attempt, kinds_for, sized
from .variant import Function, Simulator, card, has_gpu, type_names

WIDTHS = (1, 2, 7, 32, 33, 260, 1027, 4096)  # around a vector, a warp and a block
# Columns. A simulated thread is a Python function, so it gets many only where there is no GPU.
QUICKLY_SIMULATED, MOST_SIMULATED, MOST_COLUMNS = 2**14, 2**17, 2**21
QUICKLY_SEARCHED = 260  # columns, past which a simulated sampler gets only two rows
# These get the trials that a formula gets. The library's other functions are only screened.
TRIED = (*FORWARD, *SELECTING, "dropout", "sample")
CPU_PIECES = 2**18 + 3  # columns: the library's CPU kernels take a wider row in pieces


@dataclass(frozen=True, repr=False)
class Report:
    """True if the variant is right. Else `shape` is the smallest failing one that was found."""

    name: str
    summary: str
    fault: str = ""
    shape: tuple[int, ...] | None = None
    untried: tuple[str, ...] = ()
    shown: str = ""  # what else the trials ruled out

    def __bool__(self) -> bool:
        return not self.fault

    @property
    def details(self) -> str:
        untried = (f"Not tried: {each}." for each in self.untried)
        return "\n".join([self.fault or self.shown, *untried]).strip()

    def __repr__(self) -> str:
        return f"{self.name} {self.summary}\n{self.details}".strip()

    def _repr_html_(self) -> str:
        mark, colour = ("✓", "#009e73") if self else ("✗", "#d55e00")
        details = f'<pre style="{MESSAGE}">{escape(self.details)}</pre>' if self.details else ""
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" '
            f'style="border-left: 4px solid {colour}; padding: 4px 10px">{mark} '
            f"<b>{escape(self.name)}</b> {escape(self.summary)}{details}</div>"
        )


def check(
    variant: Any, *, columns: int | None = None, reference: Any = None, dtype: Any = None
) -> Report:
    """Check a variant on odd widths, its own edges, -inf and large values; also at `columns`.

    A formula's gradient is checked too. `reference` is a formula, its `backward`, or a NumPy
    function of rows. GPU code runs on the simulator first, where a stray write does no harm.
    """
    if columns is not None and (not isinstance(columns, int) or columns < 1):
        raise ValueError(f"columns is {columns!r}, but must be a positive integer")
    chosen = held = resolve(variant)
    if reference is not None:
        problem = problem_of(reference, shared=chosen.problem.shared if chosen.problem else ())
        held = replace(chosen, problem=problem, operation=problem.name)
        chosen = chosen if isinstance(chosen, Library) and chosen.operation else held
    if held.parts and reference is None and (name := redefined(held.problem)):
        advice = f"It is held to an earlier {name}. Run its own cell again, or fork the new {name}."
        return Report(held.name, f"was not checked: {name} has changed since it was made.", advice)
    types = type_names(dtype) or chosen.dtypes or ("float32",)
    if isinstance(held, Library) and not held.problem and held.operation == FORWARD_LOSS:
        works = [Case.of(FORWARD_LOSS, (1, 1), name) for name in types]
    else:
        works = [case_for([held], (1, 1), name) for name in types]
    if isinstance(chosen, Library) and held.problem and held.problem.is_formula:
        passes = works[0].problem.passes
        edited = {edit.__name__ for edit in chosen.edits}
        # An edit of one pass leaves the other as it was.
        passes = [each for each in passes if edited and edited <= graphs_of(each).keys()] or passes
        works = [Case(problem, (1, 1), name) for name in types for problem in passes]
    if isinstance(chosen, Library) and chosen.edits:
        report = _of_edits(chosen, works, columns)
    else:
        report = examine(chosen, works, columns, patient=True)
    if isinstance(chosen, Kernel) and (helpers := helper_edits(chosen.body)):
        report = replace(report, name=f"{report.name}, with your {' and '.join(helpers)},")
    others = [name for name in chosen.dtypes or FLOATS if name not in types]
    if report and others:
        return replace(report, untried=(*report.untried, f"{', '.join(others)}; give dtype="))
    return report


def _of_edits(variant: Library, works: Sequence[Case], columns: int | None) -> Report:
    """An edit that softmax does not use is looked for in the library's other functions."""
    with unreached(variant) as waiting:
        report = examine(variant, works, columns, patient=True)
        for name in () if variant.operation or not works[0].problem.built_in else OPERATIONS[1:]:
            if not (report and (before := set(waiting))):
                break
            others = [replace(work, problem=LIBRARY[name]) for work in works]
            if found := examine(variant, others, 33, brief=True):
                if waiting == before:
                    continue
                found = examine(variant, others, columns, patient=True)
            if not found:
                return replace(found, name=f"{found.name}, in {name},")
            summary = f"{report.summary} In {name}, it {found.summary}"
            untried = tuple(dict.fromkeys(report.untried + found.untried))
            report = replace(report, summary=summary, untried=untried)
    if report and waiting:
        names = ", ".join(sorted(waiting))
        untried = (f"{names}, which none of these calls ran", *report.untried)
        if len(waiting) == len(variant.edits):
            return Report(report.name, "was not checked.", "No edit ran.", untried=untried[:1])
        return replace(report, summary=f"{report.summary} But {names} never ran.", untried=untried)
    return report


def examine(
    variant: Variant,
    works: Sequence[Case],
    columns: int | None,
    *,
    brief: bool = False,
    patient: bool = False,
) -> Report:
    """Run a variant's trials. Each of the `works` gives an operation and a type, but no shape.

    With `brief`, `columns` is the only wide trial. With `patient`, the simulator takes wider rows,
    and a formula is tried on the CPU too.
    """
    name = variant.name
    is_screened = works[0].problem.built_in and works[0].operation not in TRIED
    if is_screened and isinstance(variant, Library):
        return screen(variant, works, columns)
    if isinstance(variant, Function) and not variant.device and is_gpu_code(variant.body):
        return Report(name, "was not checked.", "It is GPU code. Put @lab.kernel above its def.")
    if isinstance(variant, Function) and variant.device == "gpu" and not has_gpu():
        return Report(name, "was not checked.", "It needs a GPU.")
    most = MOST_SIMULATED if patient and not has_gpu() else QUICKLY_SIMULATED
    evidence = _Evidence()
    for work in works:
        if work.problem.built_in and not isinstance(variant, Library):
            work = replace(work, problem=work.problem.given(variant.settings))
        if reason := variant.refusal(sized(work, (1, work.problem.narrowest))):
            return Report(name, "was not checked.", f"{reason[0].upper()}{reason[1:]}.")
        if fault := _compile(variant, work, columns or WIDTHS[-1]):
            return Report(name, "does not compile.", fault)
        runs = list(_schedule(variant, work, columns, brief, patient))
        for form, device, trials in runs:
            for trial in trials:  # the list grows, as the simulator shows where to put peaks
                if trial.columns > (most if device.kind == "simulator" else MOST_COLUMNS):
                    outcome = Outcome("skipped", f"that is too wide for a check on {device.name}")
                else:
                    outcome = attempt(form, work, device, trial)
                if outcome.fails:
                    return _smallest(form, work, device, trial, outcome)
                if outcome.status == "unsupported":
                    if has_gpu():
                        break
                    return Report(name, "needs a GPU: the simulator cannot run it.", outcome.text)
                evidence.add(work, device, trial, outcome)
                if outcome.peaks:  # a kernel's last trials are on the GPU, if there is one
                    later = runs[-1].trials if isinstance(form, Kernel) else trials
                    later.append(Trial.aimed(trial.columns, outcome.peaks))
                elif trial.kinds == (FLAT,) and outcome.status == "right":
                    # It has too many places to aim at each, so aim in a narrower row.
                    narrower = [_flat(work, n) for n in (33, 260) if n < trial.columns][-1:]
                    trials += [each for each in narrower if each not in trials]
    return evidence.report(name)


class _Evidence:
    """What the trials that did not fail have shown. A report claims no more."""

    def __init__(self) -> None:
        self.shapes: set[tuple[int, int]] = set()
        self.places: dict[str, None] = {}
        self.judged: dict[tuple[str, bool], set[str]] = {}  # kinds of row, by type and pass
        self.unjudged: dict[str, None] = {}
        self.skipped: dict[str, set[int]] = {}  # widths, by the reason
        self.aimed: dict[str, set[int]] = {}  # widths, by where the peaks were
        self.weakness = ""

    def add(self, work: Case, device: Device, trial: Trial, outcome: Outcome) -> None:
        judged = self.judged.setdefault((work.dtype, work.problem.backward), set())
        if outcome.status == "skipped":
            self.skipped.setdefault(outcome.text, set()).add(trial.columns)
            return
        judged |= set(trial.kinds[: trial.rows]) - set(outcome.unjudged)
        self.shapes.add(trial[:2])
        self.places[device.name] = None
        self.unjudged |= dict.fromkeys(outcome.unjudged)
        self.weakness = self.weakness or _whose(work, outcome.weakness)
        if trial.peaks and not outcome.unjudged:
            where = "column" if trial.rows >= trial.columns else "lane, warp and place of a tile"
            self.aimed.setdefault(where, set()).add(trial.columns)

    def report(self, name: str) -> Report:
        widths, simulated = {width for _, width in self.shapes}, Simulator().name in self.places
        untried = [
            f"{_listed(skipped - widths)} columns: {reason}"
            for reason, skipped in self.skipped.items()
            if skipped - widths
        ]
        if kinds := "; ".join(self.unjudged):
            untried.append(f"rows in which the reference is NaN or overflows, of {kinds}")
        if not widths:
            return Report(name, "was not checked.", "No shape could be tried.", None, (*untried,))
        if simulated and not has_gpu():
            untried.append("a real GPU, since there is none here")
        shown = ["No race on shared memory, in any order of threads."] if simulated else []
        for where, aimed in self.aimed.items():
            shown.append(f"A peak was put in each {where}, at {_listed(aimed)} columns.")
        return Report(name, self._summary(max(widths)), untried=(*untried,), shown=" ".join(shown))

    def _summary(self, widest: int) -> str:
        types, passes = (dict.fromkeys(each) for each in zip(*self.judged, strict=True))
        verb = "is right, and so is its gradient," if len(passes) > 1 else "is right"
        words = f"{'matches its formula' if self.weakness else verb} on {len(self.shapes)} shapes "
        words += f"of {' and '.join(types)}, up to {widest:,} columns"
        kinds = set.intersection(*self.judged.values())
        held = {"-inf": MASKED in kinds, "large values": kinds >= {HIGH, LOW} and not self.weakness}
        if any(held.values()):
            words += f", with {' and '.join(values for values in held if held[values])}"
        words += f", on {' and '.join(self.places)}."
        return f"{words} But {self.weakness}." if self.weakness else words


def _whose(work: Case, weakness: str) -> str:
    return weakness and f"{'its gradient' if work.problem.backward else 'the formula'} {weakness}"


def _listed(widths: Iterable[int]) -> str:
    *others, last = (f"{width:,}" for width in sorted(widths))
    return f"{', '.join(others)} and {last}" if others else last


def verdict(variant: Variant, case: Case, *, brief: bool = False) -> str:
    """Why a variant may not be timed, or "". Timing checks a sample of every result again."""
    trusted = isinstance(variant, Library) and not variant.edits
    if trusted or isinstance(variant, Peer) or variant in RUNGS.values():
        return ""
    built_in = case.problem.built_in
    work = Case(LIBRARY[case.operation] if built_in else case.problem, (1, 1), case.dtype)
    if isinstance(variant, Function):
        if (built_in and case.operation not in FORWARD) or case.axis != -1 or case.causal:
            return ""
        work = work if variant.dtypes else replace(work, dtype="float32")
    report = examine(variant, [work], case.width, brief=brief)
    return "" if report else " ".join(f"{report.summary} {report.fault}".split())


def edges(variant: Variant, dtype: str) -> list[int]:
    """The widths at which a variant's own settings make it change course, and one to each side."""
    settings = variant.settings
    if isinstance(variant, Library):
        sizes = [settings[name] for name in ("threads", "vectors", "blocks") if settings.get(name)]
        marks = {16 // ITEMSIZE[dtype] * prod(sizes[: k + 1]) for k in range(len(sizes))}
    else:
        sizes = [v for k, v in settings.items() if type(v) is int and k not in ("rows", "seed")]
        groups = (*combinations(sizes, 1), *combinations(sizes, 2), sizes)
        marks = {prod(group) for group in groups if group}
    marks |= {int(variant.widest)} if variant.widest < inf else set()
    around = {mark + step for mark in marks for step in (-1, 0, 1)}
    return sorted(width for width in around if 1 <= width <= variant.widest)


def screen(variant: Variant, works: Sequence[Case], columns: int | None) -> Report:
    """The library's other operations: one small case of each type."""
    width, on_cpu = min(columns or 1027, QUICKLY_SIMULATED), variant.device == "cpu"
    device = open_device("cpu") if on_cpu else Simulator()
    for work in works:
        case = Case(work.problem, (3, width), work.dtype)
        if case.operation.startswith("sequence"):
            case = replace(case, shape=(5000,), axis=0, lengths="1-40")
        inputs, where = Inputs.random(case, device), f"on {case.name}, on {device.name}."
        try:
            fault = ""
            if case.problem.results:
                fault = Check(inputs).fault(variant.bind(inputs)(), variant.promise)
            if not fault and case.operation in (LOSS, FORWARD_LOSS):
                fault = _wrong_loss(variant, inputs)
        except Exception as error:
            return Report(variant.name, f"raised an error {where}", describe(error, variant.parts))
        if fault:
            return Report(variant.name, f"is wrong {where}", fault, case.shape)
    asked = [f"{columns:,} columns"] if columns and columns != case.width else []
    untried = (*asked, "other shapes and special values" + ("" if on_cpu else ", and a real GPU"))
    return Report(variant.name, f"is right {where}", untried=untried)


def _wrong_loss(variant: Variant, inputs: Inputs) -> str:
    """A `Check` judges rows, and so only the gradient. The loss is one number for them all."""
    got = run(replace(variant, operation=inputs.case.operation), *inputs.arrays, simulate=True)
    wrong = mismatch(several(got)[0], cross_entropy(*inputs.arrays))
    return f"the loss: {wrong}" if wrong else ""


def _compile(variant: Variant, work: Case, columns: int) -> str:
    """The simulator takes any Python, so only the compiler can say what a GPU will refuse."""
    edited = isinstance(variant, Library) and variant.edits and variant.device == "gpu"
    edited = edited and not has_gpu()
    if not (isinstance(variant, Kernel) or edited) or not find_spec("numba_cuda"):
        return ""
    try:
        for code in variant.code(sized(work, (SHAPES["gpu"][0], columns)), card()):
            code.link("cubin")
    except Exception as error:
        return "" if is_refusal(error) else describe(error, variant.parts)
    return ""


class _Run(NamedTuple):
    """Trials of a variant, or of a form of it with a forced strategy, on one device."""

    variant: Variant
    device: Device
    trials: list[Trial]


def _schedule(
    variant: Variant, work: Case, columns: int | None, brief: bool, patient: bool
) -> Iterator[_Run]:
    """All the trials of one work, with those on the simulator before any on a GPU."""
    kinds, least, is_library = kinds_for(work), work.problem.narrowest, isinstance(variant, Library)
    inputs = sum(row.kind == "row" for row in work.problem.arguments)
    draws = work.operation == "sample"  # a row gives only one to judge, so there are more rows
    height, block = len(kinds) * (3 if draws else inputs), variant.settings.get("rows", 1)

    def fitting(width: int) -> int:
        return int(min(max(width, least), variant.widest))

    def at(*widths: int) -> list[Trial]:
        return [Trial(height, width, kinds) for width in dict.fromkeys(widths)]

    usual = [] if brief else [max(width, least) for width in WIDTHS]
    own, asked = [] if brief else edges(variant, work.dtype), [columns] if columns else []
    trials = at(*usual, *own, *asked)
    # Blocks that are left part full, one that is just filled, and many.
    trials += [Trial(rows, fitting(7), kinds) for rows in dict.fromkeys((block + height, block, 1))]
    tall = [] if brief else [Trial(1031, fitting(132), kinds)]
    # Only a user's code gets a peak in every place. A draw and dropout have no peak to miss.
    aims = not brief and variant.parts and work.operation not in ("sample", "dropout")
    ends = dict.fromkeys(fitting(width) for width in (260, 1027) if aims)
    every_column = [Trial.aimed(width, range(width)) for width in ends]

    if isinstance(variant, Function) or variant.device == "cpu":
        wide = at(CPU_PIECES) if is_library and not brief else []
        trials += tall + wide + every_column
        yield _Run(variant, open_device(variant.device or "cpu"), trials)
        return
    flat = [_flat(work, width) for width in _widths_to_aim_in(variant, usual, own) if aims]
    yield _Run(variant, Simulator(), _quicker(trials, draws) + flat)
    if isinstance(variant, Library):
        # Stages cannot be edited, and each would take as long as a whole formula does.
        is_staged = work.problem.is_formula and work.problem.graph.has_short_rows
        if not (brief or any(variant.settings.values()) or (is_staged and not variant.edits)):
            forced = _quicker(at(1027), draws) if draws else at(fitting(7), fitting(1027))
            originals = (library_parts().get(edit.__name__) for edit in variant.edits)
            homes = {each.__module__.rpartition(".")[2] for each in originals if each and aims}
            for strategy in STRATEGIES:  # small shapes reach few of them unforced
                flat = [_flat(work, 1027)] if strategy in homes else []
                yield _Run(variant.tuned(strategy=strategy), Simulator(), forced + flat)
        if patient and variant.problem and not variant.device:
            yield _Run(variant, open_device("cpu"), at(1027, *asked))
        # On a GPU each width may be a kernel to compile, so it gets few.
        too_wide = [width for width in own if width > QUICKLY_SIMULATED]
        trials, tall, every_column = at(*too_wide, columns or WIDTHS[-1]), [], []
    if has_gpu():
        yield _Run(variant, open_device(), trials + tall + every_column[:1])


def _widths_to_aim_in(variant: Variant, usual: list[int], own: list[int]) -> list[int]:
    """Kernels often take one path where rows are whole vectors, and another at odd widths."""
    quick = [n for n in (*usual, *own) if n <= min(variant.widest, QUICKLY_SIMULATED)]
    widest, odd = max(quick, default=0), max((n for n in quick if n % 2), default=0)
    has_one_path = isinstance(variant, Library) and not own
    return [n for n in ([widest - 1] if has_one_path else [widest // 8 * 8, odd]) if n > 0]


def _quicker(trials: list[Trial], draws: bool) -> list[Trial]:
    """A sampler takes many rounds, in each of which every simulated thread runs."""
    return [t._replace(rows=2) if draws and t.columns > QUICKLY_SEARCHED else t for t in trials]


def _flat(work: Case, columns: int) -> Trial:
    """It has a row at each distance from the 16-byte grid that rows of this width come to."""
    return Trial(16 // gcd(16, columns * ITEMSIZE[work.dtype]), columns, (FLAT,))


def _smallest(variant: Variant, work: Case, device: Device, trial: Trial, first: Outcome) -> Report:
    """Try one kind of row, then fewer rows, then fewer columns."""
    if first.status == "misspelt":
        return Report(variant.name, "cannot run.", first.text)

    def fails(smaller: Trial) -> str:
        outcome = attempt(variant, work, device, smaller)
        return outcome.text if outcome.status == first.status else ""

    fault = first.text
    if "CUDA" in fault and device.kind == "gpu":
        fault += "\nThe GPU may now refuse all work until the notebook's kernel is restarted."
    elif not fails(trial):
        fault += "\nIt failed once and then passed: threads may be racing."
    else:
        alone = (trial._replace(kinds=(kind,)) for kind in trial.kinds)
        if trial.peaks:
            alone = (Trial.aimed(trial.columns, [peak]) for peak in trial.peaks)
        trial = next(filter(fails, alone), trial)
        for axis in ("rows", "columns"):
            passing = 0
            while passing + 1 < getattr(trial, axis):
                middle: Any = {axis: (passing + getattr(trial, axis)) // 2 if passing else 1}
                if fails(trial._replace(**middle)):
                    trial = trial._replace(**middle)
                else:
                    passing = middle[axis]
        explained = attempt(variant, work, device, trial, explain=True)
        fault = explained.text.strip() if explained.fails else fault
    if trial.rows * trial.columns <= 8:
        case = sized(work, trial[:2])
        for operand, values in zip(case.problem.operands, trial.operands(case), strict=True):
            fault += f"\n{operand.name} = {np.array2string(values, separator=', ')}"
    kinds = trial.kinds[0] if len(trial.kinds) == 1 else "mixed logits"
    if trial.peaks:
        column = min(trial.peaks[trial.rows - 1], trial.columns - 1)
        kinds = f"a row whose peak is in column {column}"
    summary = "is wrong" if first.status == "wrong" else "raised an error"
    summary += f" on {device.name}" + (", in the gradient" if work.problem.backward else "")
    summary += "" if work.dtype == "float32" else f", in {work.dtype}"
    summary += f". Smallest failing shape: {trial[:2]}, on {kinds}."
    if first.weakness:
        summary += f" The cause may be that {_whose(work, first.weakness)}."
    return Report(variant.name, summary, fault, trial[:2])
