"""The figures, each with a title that is worked out from its data. `FIGURES` is the table."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import isfinite, nan
from operator import attrgetter
from statistics import median
from textwrap import fill
from typing import Any, BinaryIO

from matplotlib.figure import Figure

from ...job import ITEMSIZE
from ..colours import COLOURS, colour
from ..problems import HEADS, LOSS, SEQUENCES
from ..results import BARE, COPY, OURS, PRODUCTS, Comparison, Result, of_one_machine, spelled
from . import charts
from .suites import OF_LOGITS, SUITES

Cases = Sequence[Comparison]
Drawing = tuple[Figure, str] | None  # with its finding; None when there is nothing to show

FEW = 10  # cases: more would make a page of bars
BEHIND = 1.05  # a peer is ahead when the library takes this many times as long


@dataclass(frozen=True)
class Plot:
    """Draws the cases that `takes` accepts, from one machine."""

    device: str
    takes: Callable[[Result], bool]
    draw: Callable[[Cases], Drawing]

    def cases(self, everything: Cases) -> list[Comparison]:
        ours = [c for c in everything if c.facts.device == self.device and OURS in c.timed]
        return of_one_machine([case for case in ours if self.takes(case.facts)])


def save(drawing: Drawing, hardware: str, file: BinaryIO) -> str:
    """Add the title, the hardware and the legend, write the picture, and return its finding."""
    if not drawing:
        return ""
    figure, finding = drawing
    figure.suptitle(fill(finding, 88), x=0.01, ha="left", fontsize=13, fontweight="bold")
    keys: dict[str, Any] = {}
    for axes in figure.axes:
        handles, names = axes.get_legend_handles_labels()
        keys |= dict(zip(names, handles, strict=True))
    order = [name for name in dict.fromkeys([*COLOURS, *keys]) if name in keys]
    figure.legend(
        [keys[name] for name in order],
        order,
        loc="outside lower center",
        ncols=min(len(keys), 6),
        frameon=False,
        title=f"Measured on {hardware}",
        fontsize=9,
    )
    charts.make_legible(figure)
    figure.savefig(file, format="png", dpi=110, metadata={"Software": OURS})
    return finding


def overview(cases: Cases) -> Drawing:
    """A machine's named cases; failing those, the first of its sweeps."""
    cases = [case for case in cases if isfinite(case.share()) and case.facts.suite != "ladder"]
    cases = [c for c in cases if c.facts.suite not in ("cliffs", "mixed", "widths")] or cases[:60]
    if not cases:
        return None
    figure = _shares(cases, memory=False)
    if len(cases) <= FEW:
        return figure, _finding("numbasoftmax runs", cases)
    finding = f"In the median case, numbasoftmax runs at {median(c.share() for c in cases):.0%}"
    finding += " of the copy limit"
    if rivals := [case for case in cases if case.best_peer]:
        finding += f". A peer is over 5% ahead in {len(_behind(rivals))} of {len(rivals)} cases"
    return figure, finding


def shares(subject: str, cases: Cases) -> Drawing:
    """The share of the copy limit, beside the peak memory where that was measured."""
    if not any(isfinite(case.share()) for case in cases):  # on the clock, with no copy beside them
        return times(cases)
    weighed = any(isfinite(case.mebibytes()) for case in cases)
    return _shares(cases, weighed), _finding(subject, cases)


def _shares(cases: Cases, memory: bool) -> Figure:
    """Bars for a few cases, and dots for more."""
    few = len(cases) <= FEW
    height = 0.6 + charts.bars_height(cases) if few else 2 + 0.21 * len(cases)
    figure, (speeds, *peaks) = charts.canvas(height, 1 + memory, sharey=True)
    if few:
        charts.bars(speeds, cases, form=_percent, timed=not memory)
    else:
        charts.dots(speeds, cases)
    charts.limit(speeds, "x")
    speeds.xaxis.set_major_formatter("{x:.0%}")
    for axes in peaks:
        if few:
            charts.bars(axes, cases, Comparison.mebibytes, "{:,.0f}".format)
        else:
            charts.dots(axes, cases, Comparison.mebibytes)
            axes.set_xscale("symlog", linthresh=1)
            axes.set_xlim(-0.2, 2 * axes.get_xlim()[1])
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.set_xlabel("Peak extra memory (MiB)")
        speeds.set_xlabel("Share of the copy limit")
    return figure


def headline(cases: Cases) -> Drawing:
    types = [t for t in ("float32", "bfloat16") if any(c.facts.dtype == t for c in cases)]
    figure, panels = charts.canvas(5, len(types), sharey=True)
    for axes, dtype in zip(panels, types, strict=True):
        charts.lines(axes, [case for case in cases if case.facts.dtype == dtype], _width)
        axes.set(title=dtype, xlabel="Columns")
    for axes in panels:
        charts.limit(axes, "y")
        axes.label_outer()
    widths = [case.width for case in cases]
    finding = f"Softmax runs at {_span((c.share() for c in cases), _percent)} of the copy limit"
    finding += f" from {min(widths):,} to {max(widths):,} columns"
    named = [case for case in cases if case.facts.suite != "widths"]  # where every peer ran
    if peers := _span((case.share(case.best_peer) for case in named), _percent):
        finding += f"; the best peer at {peers}"
    return figure, finding


def sampling(cases: Cases) -> Drawing:
    """Time against rows, with a panel for each set of filters."""
    groups: dict[str, list[Comparison]] = {}
    for case in cases:
        groups.setdefault(" ".join(case.name.split()[4:]), []).append(case)
    figure, panels = charts.canvas(4.4, len(groups), sharey=True)
    for axes, (title, group) in zip(panels, groups.items(), strict=True):
        charts.lines(axes, group, _height, _microseconds)
        rows, reads = [*map(_height, group)], [_microseconds(case, COPY) for case in group]
        axes.plot(rows, reads, "--", color=colour(COPY), linewidth=1, label="copy limit")
        charts.logarithmic(axes, "y", 10)
        axes.set(xlabel=f"Rows of {group[0].width:,}", xticks=rows)
        axes.set_title(title if "=" in title else f"{title}, no filter", fontsize=10)
    panels[0].set_ylabel("Time of a call (µs)")
    finding = f"A batch is sampled in {_span(map(_microseconds, cases), charts.number)} µs"
    return figure, finding + _over_peers(cases)


def head(cases: Cases) -> Drawing:
    """Time against peak memory. The best place is at the bottom left."""
    cases = cases[-4:]  # more panels would not fit
    figure, panels = charts.canvas(4.4, len(cases))
    for axes, case in zip(panels, cases, strict=True):
        for name in case.timed:
            time, ink = 1e3 * case.seconds(name), colour(name)
            if name == PRODUCTS:
                axes.axhline(time, linestyle="--", linewidth=1, color=ink, label=name)
            else:
                axes.plot(case.mebibytes(name), time, "o", markersize=9, color=ink, label=name)
        operation, dtype, shape, *options, hidden = case.name.split()[:-2]
        size = (case.height + case.width) * int(hidden.removeprefix("hidden=")) * ITEMSIZE[dtype]
        axes.axvline(size / 2**20, color="black", ls=":", linewidth=1, label="gradients alone")
        title = operation.removeprefix("linear_"), spelled(shape), " ".join([*options, hidden])
        axes.set_title("\n".join(title), fontsize=9)
        axes.margins(0.12)
        axes.update_datalim([(0, 0)])  # so that the margin is a share of the whole axis
        axes.set(xlabel="Peak memory (MiB)", xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.25)
    panels[0].set_ylabel("Time of both passes (ms)")
    peers = {case.best_peer for case in cases} - {""}
    if not peers:
        return figure, "The fused head, in time and memory"
    times = _span((1 / case.speedup() for case in cases), charts.number)
    finding = f"The fused head takes {times} times as long as {_best(cases)}"
    if memory := _span(
        (c.mebibytes() / (c.mebibytes(c.best_peer) or nan) for c in cases), _percent
    ):
        finding += f", in {memory} of its memory"
    return figure, finding


def times(cases: Cases) -> Drawing:
    figure, (axes,) = charts.canvas(charts.bars_height(cases))
    charts.bars(axes, cases, _microseconds)
    axes.set_xlabel("Time on the clock (µs)")
    if floors := _span((1 / case.speedup(BARE) for case in cases), charts.number):
        return figure, f"A tiny softmax takes {floors} times as long as a bare autograd.Function"
    return figure, "Calls on the clock" + _over_peers(cases)


def throughput(cases: Cases) -> Drawing:
    """The CPU, where arithmetic counts too: into a buffer, and allocating the result."""
    groups = {
        "Into a buffer (out=)": [case for case in cases if case.name.endswith(" out")],
        "Allocating the result": [case for case in cases if not case.name.endswith(" out")],
    }
    groups = {title: group for title, group in groups.items() if group}
    figure, panels = charts.canvas(max(map(charts.bars_height, groups.values())), len(groups))
    for axes, (title, group) in zip(panels, groups.items(), strict=True):
        charts.bars(axes, group, _billions)
        axes.set(title=title, xlabel="Billion elements a second (higher is faster)")
        shapes = [spelled(case.name.split()[2]) for case in group]
        axes.set_yticks(axes.get_yticks(), shapes)
    if speedups := _span((case.speedup() for case in cases), charts.number):
        return figure, f"On the CPU, float32 softmax runs {speedups} times as fast as the best peer"
    rates = _span((_billions(case, OURS) for case in cases), charts.number)
    return figure, f"On the CPU, float32 softmax takes {rates} billion elements a second"


def training(cases: Cases) -> Drawing:
    """Wall time against rows for each operation that was swept, and the loss's peak memory."""
    sweeps: dict[tuple[str, int], list[Comparison]] = {}
    temporary = [case for case in cases if case.name.endswith(" temporary")]
    for case in sorted((case for case in cases if case not in temporary), key=_height):
        sweeps.setdefault((case.facts.operation, case.width), []).append(case)
    sweeps = {key: sweep for key, sweep in sweeps.items() if len(sweep) > 1}
    if not sweeps:
        return None
    figure, panels = charts.canvas(4.8, len(sweeps) + 1)
    findings = []
    for axes, ((operation, width), sweep) in zip(panels, sweeps.items(), strict=False):
        charts.lines(axes, sweep, _height, _microseconds)
        charts.logarithmic(axes, "y", 10)
        axes.set(title=operation, xlabel=f"Rows of {width:,}", ylabel="Wall time (µs)")
        if isfinite(speedup := sweep[-1].speedup("PyTorch")):
            lost = [case.height for case in sweep if case.speedup("PyTorch") < 1]
            small = f"PyTorch wins up to {max(lost):,} rows" if lost else "PyTorch never wins"
            findings.append(f"{operation} {speedup:.1f} times ({small})")
    charts.bars(panels[-1], temporary, Comparison.mebibytes, "{:,.0f}".format)
    shapes = [f"{case.height:,} rows\nof {case.width:,}" for case in temporary]
    panels[-1].set_yticks(panels[-1].get_yticks(), shapes)
    panels[-1].set(title="cross_entropy", xlabel="Peak memory with the logits (MiB)")
    lead = f"Speed through autograd at {sweep[-1].height:,} rows, over eager PyTorch's: "
    return figure, lead + "; ".join(findings) if findings else "Forward and backward, in wall time"


def ladder(results: Cases) -> Drawing:
    figure, (axes,) = charts.canvas(1.8 + 0.26 * sum(len(case.timed) + 1 for case in results))
    labels: list[str] = []
    for case in results:
        axes.text(0.005, len(labels), case.name.removesuffix(" out"), va="center", size=10)
        labels.append("")
        for name in case.timed:
            bar = axes.barh(len(labels), case.share(name), color=charts.shade(name))
            axes.bar_label(
                bar, [f"{case.share(name):.0%}"], padding=3, fontsize=9, bbox=charts.BACKING
            )
            labels.append(name)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels), -1)
    axes.tick_params(axis="y", length=0)
    axes.margins(x=0.08)
    charts.limit(axes, "x")
    first = results[0]
    rungs = [name for name in first.timed if charts.shade(name) == charts.RUNG] or [OURS]
    climb = " to ".join(f"{first.share(name):.0%}" for name in (rungs[0], rungs[-1]))
    finding = f"One idea at a time, a plain kernel goes from {climb} of the copy limit"
    return figure, f"{finding}. The library runs at {first.share():.0%}"


def cliffs(cases: Cases) -> Drawing:
    if not (cases := [case for case in cases if case.best_peer]):
        return None
    figure, (axes,) = charts.canvas(5.5)
    for peer in sorted({case.best_peer for case in cases}):
        for across, marker, where in ((False, "o", "last axis"), (True, "^", "another axis")):
            cloud = [
                c for c in cases if c.best_peer == peer and ("axis=" in c.facts.case) == across
            ]
            points = [case.width for case in cloud], [case.speedup() for case in cloud]
            axes.plot(
                *points, marker, color=colour(peer), alpha=0.75, label=f"over {peer}, {where}"
            )
    axes.axhline(1, color="black", linewidth=1, label="level")
    charts.logarithmic(axes, "x")
    charts.logarithmic(axes, "y")
    axes.grid(alpha=0.25)
    axes.set(xlabel="Length of the normalised axis", ylabel="Speedup over the faster peer (times)")
    speedups = [case.speedup() for case in cases]
    finding = f"A peer is over 5% ahead in {len(_behind(cases))} of {len(cases)} random cases"
    return figure, f"{finding}. Speedup: median {median(speedups):.2f}, worst {min(speedups):.2f}"


def _finding(subject: str, cases: Cases) -> str:
    finding = f"{subject} at {_span((case.share() for case in cases), _percent)} of the copy limit"
    return finding + _over_peers(cases)


def _over_peers(cases: Cases) -> str:
    speedups = _span((case.speedup() for case in cases), charts.number)
    return speedups and f", {speedups} times as fast as {_best(cases)}"


def _best(cases: Cases) -> str:
    peer, *others = {case.best_peer for case in cases} - {""}
    return "the best peer" if others else peer


_width, _height = attrgetter("width"), attrgetter("height")


def _microseconds(case: Comparison, contender: str = OURS) -> float:
    return 1e6 * case.seconds(contender)


def _billions(case: Comparison, contender: str) -> float:
    return (case.facts.elements or 0) / case.seconds(contender) / 1e9


def _behind(cases: Cases) -> list[Comparison]:
    return [case for case in cases if case.speedup() * BEHIND < 1]


def _percent(share: float) -> str:
    return f"{share:.0%}"


def _span(values: Iterable[float], form: Callable[[float], str]) -> str:
    """Such as "93% to 99%"; "" for no values."""
    known = sorted(filter(isfinite, values))
    return " to ".join(dict.fromkeys(form(value) for value in known[:1] + known[-1:]))


def _in(suite: str, *operations: str) -> Callable[[Result], bool]:
    return lambda row: row.suite == suite and row.operation in (operations or [row.operation])


def _of_logits(row: Result) -> bool:
    """A file's cases are in this suite too."""
    return _in("logits", *OF_LOGITS, LOSS)(row) and not row.case.endswith(" invariant")


def _of_heads(row: Result) -> bool:
    return row.operation in HEADS and bool(re.search(r" hidden=\d+ wall autograd$", row.case))


def _swept(row: Result) -> bool:
    """A plain softmax of many rows, whichever suite it belongs to."""
    plain = row.operation == "softmax" and len(row.case.split()) == 3
    return (
        plain and row.suite in ("core", "hard", "widths") and row.dtype in ("float32", "bfloat16")
    )


# Those that the manual and the notebooks show. `numbasoftmax figures` writes them.
FIGURES = {
    "headline": Plot("gpu", _swept, headline),
    "cpu": Plot("cpu", _in("core"), throughput),
    "sequences": Plot(
        "gpu", _in("sequences", SEQUENCES[0]), partial(shares, "Packed sequences run")
    ),
    "fused": Plot("gpu", _in("fused"), partial(shares, "Fused masks, dropout and loss run")),
    "logits": Plot("gpu", _of_logits, partial(shares, "The functions of logits run")),
    "sampling": Plot("gpu", _in("sampling"), sampling),
    "head": Plot("gpu", _of_heads, head),
    "ladder": Plot("gpu", _in("ladder"), ladder),
    "training": Plot("gpu", _in("training"), training),
    "cliffs": Plot("gpu", _in("cliffs"), cliffs),
}


def plot_named(name: str) -> Plot:
    """One of `FIGURES`, or any suite's. With "-cpu" after the name, it has the CPU's results."""
    stem, device = name.removesuffix("-cpu"), "cpu" if name.endswith("cpu") else "gpu"
    if stem in FIGURES:
        return replace(FIGURES[stem], device=device)
    if stem == "overhead":
        return Plot(device, _in("torch", "softmax", "cross_entropy"), times)
    if stem not in SUITES:
        raise ValueError(f"there is no figure {name!r}. Try: {', '.join(FIGURES | SUITES)}")
    subject = f"The suite {stem!r} runs"
    return Plot(device, _in(stem), cliffs if stem == "mixed" else partial(shares, subject))
