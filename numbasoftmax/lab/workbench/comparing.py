"""Times variants once they have passed their checks: side by side, or one over its settings.

With no GPU, it shows the times that come with the library, or else what a variant compiles to.
"""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from math import isfinite, log2, nan, prod
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ...ops.formula import Formula
from .. import examples, results
from ..arrays import Call, Device
from ..bench import charts, formulas
from ..cases import SHAPES, Case
from ..colours import colour
from ..devices import open_device
from ..implementations import Variant, in_words
from ..ladder import RUNGS
from ..peers import PEERS, Peer
from ..results import COPY, OURS, Comparison, Result, comparisons
from ..timing import Timing, contest, measure
from .checking import verdict
from .display import Table, titled
from .inspecting import facts
from .library import Library
from .lookup import buffered, case_for, resolve, resolve_all, usual_shape
from .traffic import counts
from .variant import Function, card, has_gpu

FACTS = ("registers", "spilled bytes", "occupancy", "loads")  # shown where a time is missing


def compare(
    *variants: Any,
    shape: tuple[int, ...] | None = None,
    dtype: str = "float32",
    steps: bool = False,
    device: str | None = None,
    backward: bool = False,
    **options: Any,
) -> Table:
    """Check and time variants, formulas, callables and peers. Speedups are over the first.

    With `steps`, each is over the one before. The options are `operation`, `axis`, `causal` and
    `lengths`; or for a formula `axis`, numbers for its row values, and `shared`, the rows that are
    one vector. With no GPU, GPU variants show their recorded times, if all have one, or else
    what they compile to and their `traffic`.
    """
    chosen = resolve_all(variants, peers=True)
    kinds = {variant.device for variant in chosen} | {device}
    if len(kinds - {None}) > 1:
        raise ValueError("a comparison runs on one device, but some of these need the other")
    bare = [variant for variant in chosen if isinstance(variant, Function) and not variant.device]
    kind = next(filter(None, kinds), "cpu" if bare else open_device().kind)
    chosen = [replace(variant, device=kind) if variant in bare else variant for variant in chosen]
    if kind not in SHAPES:
        raise ValueError(f"device is {kind!r}, but must be 'cpu' or 'gpu'")
    shape = shape or usual_shape(chosen, kind)
    case = buffered(case_for(chosen, shape, dtype, backward=backward, **options))
    faults = {}
    for variant in chosen:
        reason = variant.refusal(case)
        if fault := f"skipped: {reason}" if reason else verdict(variant, case):
            faults[variant.name] = fault
    right = [variant for variant in chosen if variant.name not in faults]
    if kind == "gpu" and not has_gpu():
        rows = stored(case, right)
        if any(v.name not in {r.contender for r in rows} for v in right if not isinstance(v, Peer)):
            rows = []  # a time beside a count would compare nothing
        where = f"Recorded on {rows[0].hardware}; no GPU here" if rows else "No GPU here"
        untimed = [v for v in right if v.name not in {row.contender for row in rows}]
        others = {variant.name: _without_a_time(variant, case) for variant in untimed}
        if any(len(line) > 1 for line in others.values()):
            where += "; compiled for an H100, and counted for each element by the simulator"
    else:
        rows = time(case, open_device(kind), right)
        where = f"Measured on {open_device(kind).name}"
        others = {variant.name: {"verdict": "does not run this case"} for variant in right}
    others |= {name: {"verdict": fault} for name, fault in faults.items()}
    lines = _lines([variant.name for variant in chosen], Comparison(rows), others, steps)
    title = case.name.removesuffix(" out")
    table = Table.of(lines, f"{title}. {where}.")
    table["verdict"] = table.pop("verdict")
    table.figure = _plot(table, title, where)
    return table


def time(case: Case, device: Device, variants: Sequence[Variant]) -> list[Result]:
    ways = [variant for variant in variants if not isinstance(variant, Peer)]
    for variant in variants:  # a peer's name stands for each way to call it
        ways += [peer for peer in PEERS if isinstance(variant, Peer) and peer.name == variant.name]
    with device.active(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # from PyG's import, in a notebook
        warnings.filterwarnings("ignore", module="torch")  # on its own internals, while it compiles
        return contest(case, device, ways)


def _without_a_time(variant: Variant, case: Case) -> dict[str, Any]:
    """What can be learnt with no GPU: its machine code, its traffic, and the nearest record."""
    line: dict[str, Any] = {}
    if not isinstance(variant, Peer | Function):
        try:
            found = facts(variant.code(case, card())[0], card())
            line = {name: found[name] for name in FACTS}
        except ValueError as error:  # the planner refuses its settings
            return {"verdict": f"skipped: {error}"}
        except ImportError:  # no compiler is installed
            pass
        with suppress(ValueError):  # a case that the simulator does not follow
            line |= counts(variant, case)
    return line | {"verdict": f"its time needs a GPU. {nearest(case, variant)}".strip()}


def _lines(
    names: Sequence[str], times: Comparison, others: dict[str, dict[str, Any]], steps: bool
) -> dict[str, dict[str, Any]]:
    lines, base = {}, None
    for name in names:
        row = times.row(name)
        line: dict[str, Any] = dict.fromkeys(("µs", "± µs", "of copy", "speedup"), nan)
        if row and row.nanoseconds:
            line["µs"], line["± µs"] = row.nanoseconds / 1e3, (row.spread_nanoseconds or 0) / 2e3
            line["of copy"] = times.share(name)
            line["speedup"] = times.seconds((base or row).contender) / times.seconds(name)
            line["verdict"] = judge(row, base) if base else "the baseline"
            base = row if steps or not base else base
        elif row:
            line["verdict"] = f"{row.status}: {row.note}"
        else:
            line |= others[name]
        lines[name] = line
    return lines


def judge(row: Result, base: Result) -> str:
    mine, theirs = (Timing(r.nanoseconds or 0, r.spread_nanoseconds or 0) for r in (row, base))
    if not mine.differs_from(theirs):
        return f"cannot tell from {base.contender}"
    return f"{'slower' if mine.median > theirs.median else 'faster'} than {base.contender}"


def _plot(table: Table, title: str, where: str) -> Figure | None:
    timed = table.dropna(subset=["of copy"])
    if timed.empty:
        return None
    figure, (axes,) = charts.canvas(1.4 + 0.34 * len(timed))
    shares = timed["of copy"]
    spread = shares * timed["± µs"] / timed["µs"]
    labels, colours = shares.map("{:.0%}".format), [*map(charts.shade, timed.index)]
    charts.listed(axes, timed.index, shares, labels, xerr=spread, color=colours)
    charts.limit(axes, "x")
    finding = f"The fastest runs at {shares.max():.0%} of the copy limit"
    if len(timed) > 1:
        finding += f", and the slowest at {shares.min():.0%}"
    return titled(figure, finding, f"{title}. {where}")


def sweep(
    variant: Any,
    *,
    shape: tuple[int, ...] | None = None,
    dtype: str = "float32",
    backward: bool = False,
    shared: Any = (),
    **settings: Any,
) -> Table:
    """Time every combination of one or two settings, such as `threads=[128, 256], tile=[16, 32]`.

    With no GPU, a GPU variant is compiled instead, and the map shows its occupancy.
    """
    chosen = resolve(variant)
    grid = {name: list(np.atleast_1d(values).tolist()) for name, values in settings.items()}
    if len(grid) not in (1, 2) or not all(grid.values()):
        raise ValueError("give the values of one or two settings, such as threads=[128, 256]")
    chosen.tuned(**{name: chosen.settings.get(name) for name in grid})  # refuses unknown names
    kind = chosen.device or ("cpu" if isinstance(chosen, Function) else "gpu")
    shape = shape or usual_shape([chosen], kind)
    case = buffered(case_for([chosen], shape, dtype, backward=backward, shared=shared))
    if not chosen.refusal(case) and (fault := verdict(chosen, case)):
        raise ValueError(f"{chosen.name} {fault}")
    live = kind == "cpu" or has_gpu()
    value = "of copy" if live else "occupancy"
    rows, ready = {}, {}
    for point in product(*grid.values()):
        rows[point] = {value: nan, "note": ""}
        try:
            tuned = chosen.tuned(**dict(zip(grid, point, strict=True)))
            if fault := tuned.refusal(case) or verdict(tuned, case, brief=True):
                raise ValueError(fault)
            rows[point] |= {} if live else facts(tuned.code(case, card())[0], card())
            ready[point] = tuned
        except ValueError as error:
            rows[point]["note"] = str(error)
    if live:
        times = Comparison(time(case, open_device(kind), list(ready.values())))
        for point, tuned in ready.items():
            note = getattr(times.row(tuned.name), "note", "")
            rows[point] = {"µs": 1e6 * times.seconds(tuned.name), "note": note}
            rows[point][value] = times.share(tuned.name)
    where = f"Measured on {open_device(kind).name}" if live else "No GPU here: compiled for an H100"
    title = f"{chosen.name}, {case.name.removesuffix(' out')}"
    table = Table.of(rows, f"{title}. {where}. {'' if live else nearest(case, chosen)}".strip())
    table.index = table.index.map(tuple).set_names(list(grid))
    table["note"] = table.pop("note")
    table.figure = _heat_map(table[value].to_numpy(), grid, value, title, where)
    return table


def _heat_map(values: Any, grid: dict[str, Any], name: str, title: str, where: str) -> Figure:
    *down, across = grid
    values = values.reshape(-1, len(grid[across]))
    figure, (axes,) = charts.canvas(1.6 + 0.6 * len(values))
    top = max(1, np.nanmax(values, initial=0))
    image = axes.imshow(values, cmap="viridis", vmin=0, vmax=top, aspect="auto")
    label = "Share of the copy limit" if name == "of copy" else "Occupancy"
    figure.colorbar(image, label=label)
    for (row, column), value in np.ndenumerate(values):
        text = "see its note" if np.isnan(value) else f"{value:.0%}"
        ink = "white" if value < 0.6 * top else "black"
        axes.text(column, row, text, ha="center", va="center", color=ink)
    axes.set_xticks(range(len(grid[across])), grid[across])
    axes.set_yticks(range(len(values)), grid[down[0]] if down else [""])
    axes.set(xlabel=across, ylabel="".join(down))
    finding = "No point could run"
    if not np.isnan(values).all():
        best = list(product(*grid.values()))[np.nanargmax(values)]
        point = in_words(dict(zip(grid, best, strict=True)))
        span = f"from {np.nanmin(values):.0%} to {np.nanmax(values):.0%}"
        finding = f"{label}: {span}, highest at {point}"
    return titled(figure, finding, f"{title}. {where}")


def stored(case: Case, variants: Sequence[Variant]) -> list[Result]:
    """This case's rows, from the card with the most of them."""
    names = {COPY: COPY} | {name: v.name for v in variants if (name := _recorded_name(v, case))}
    for each in (case, replace(case, out=False)):
        rows = [row for row in _rows(case) if row.case == each.name and row.contender in names]
        rows = [replace(row, contender=names[row.contender]) for row in rows]
        if any(row.contender != COPY for row in rows):
            return list(results.of_one_machine(comparisons(rows))[0].rows)
    return []


def nearest(case: Case, variant: Variant) -> str:
    """A sentence on the most similar case in which it was timed, or ""."""

    def distance(other: Comparison) -> float:
        row, words = other.facts, set(case.name.split()[3:]) ^ set(other.name.split()[3:])
        sizes = (row.width or 1) / case.width, ((row.elements or 1) / prod(case.shape)) ** 0.25
        unlike = (row.dtype != case.dtype) + 2 * len(words - {"out"})
        return sum(abs(log2(ratio)) for ratio in sizes) + 2 * unlike

    name = _recorded_name(variant, case)
    timed = [each for each in comparisons(_rows(case)) if name and isfinite(each.share(name))]
    if not timed:
        return ""
    best = min(timed, key=distance)
    where = f"{best.name.removesuffix(' out')}, on {best.facts.hardware}"
    return f"Nearest recorded: {best.share(name):.0%} of the copy limit for {where}"


def _rows(case: Case) -> list[Result]:
    """A formula has recorded times only if it computes what the example of its name does."""
    if not (problem := case.problem).built_in:
        example = (vars(examples) | vars(formulas)).get(getattr(problem.function, "__name__", ""))
        known = problem.is_formula and isinstance(example, Formula)
        if not known or replace(problem, function=example).graph.results != problem.graph.results:
            return []
    rows = [row for row in results.read_folder(results.recorded()) if row.device == "gpu"]
    return [row for row in rows if row.operation == case.operation]


def _recorded_name(variant: Variant, case: Case) -> str:
    """A user's variant never borrows its namesake's time."""
    if variant in RUNGS.values():
        return variant.name
    if variant.device:
        return ""
    if isinstance(variant, Library) and variant.problem:
        return OURS if variant.problem.function is case.problem.function else ""
    return OURS if isinstance(variant, Library) else variant.name


# Any calls, unchecked


def race(calls: Mapping[str, Call], *, device: str | None = None) -> Table:
    """The time and the peak memory of calls that take no arguments. Nothing is checked.

    `device` is where they work, "cpu" or "gpu"; by default, the GPU if there is one.
    """
    if not isinstance(calls, Mapping) or not calls or not all(map(callable, calls.values())):
        raise TypeError('race takes calls by name, as in lab.race({"mine": lambda: f(x)})')
    where = open_device(device)
    with where.active():
        table = Table.of(costs(calls, where), f"Measured on {where.name}.")
    figure, panels = charts.canvas(1.5 + 0.4 * len(table), 2)
    draw_costs(table, "ms", panels, [*map(colour, calls)])
    times, finding = table["ms"], f"A call takes {table['ms'].min():.3g} ms"
    if len(table) > 1:
        finding = f"{times.idxmin()} is {times.max() / times.min():.1f} times as fast as "
        finding += str(times.idxmax())
    table.figure = titled(figure, finding, f"Measured on {where.name}")
    return table


def costs(calls: Mapping[str, Call], device: Device) -> dict[str, dict[str, float]]:
    timings: Any = measure({name: [call] for name, call in calls.items()}, device, wall=True)
    rows = {}
    for name, call in calls.items():
        if isinstance(timing := timings[name], Exception):
            raise timing
        mebibytes = nan if (peak := device.peak_bytes(call)) is None else peak / 2**20
        rows[name] = {"ms": 1e3 * timing.median, "± ms": 5e2 * timing.spread, "peak MiB": mebibytes}
    return rows


def draw_costs(table: Table, time: str, panels: list[Axes], colours: list[str]) -> None:
    units = {time: f"Time ({time})", "peak MiB": "Peak extra memory (MiB)"}
    for axes, (column, label) in zip(panels, units.items(), strict=True):
        labels = [f"{n:,.0f}" if n >= 100 else f"{n:.3g}" for n in table[column]]
        charts.listed(axes, table.index, table[column], labels, color=colours)
        axes.tick_params(labelleft=axes is panels[0], labelsize=9)
        axes.set_xlabel(label)
