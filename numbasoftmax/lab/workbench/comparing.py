"""Times variants and peers in turn, once they have passed their checks."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from math import nan
from typing import Any

from matplotlib.figure import Figure

from numbasoftmax.lab import results
from numbasoftmax.lab.bench import charts
from numbasoftmax.lab.bench.comparison import Comparison
from numbasoftmax.lab.bench.contest import contest
from numbasoftmax.lab.bench.ladder import BACKING, SHAPES, shade
from numbasoftmax.lab.cases import Case
from numbasoftmax.lab.contenders import FORWARD
from numbasoftmax.lab.devices import Device, open_device
from numbasoftmax.lab.ladder import RUNGS
from numbasoftmax.lab.peers import PEERS
from numbasoftmax.lab.results import COPY, Result
from numbasoftmax.lab.workbench.checking import WIDTHS, examine
from numbasoftmax.lab.workbench.display import Table, titled
from numbasoftmax.lab.workbench.lookup import Peer, case_for, resolve_all
from numbasoftmax.lab.workbench.variant import Function, Library, Variant, has_gpu

LEAST_GAP = 0.02  # closer times can swap places from one run to the next, however steady each is


def compare(
    *variants: Any,
    shape: tuple[int, ...] | None = None,
    dtype: str = "float32",
    steps: bool = False,
    device: str | None = None,
    **options: Any,
) -> Table:
    """Check and time variants, callables and peers. Speedups are over the first.

    With `steps`, each is over the one before. The options are fields of `cases.Case`, such as
    `operation`, `axis` and `causal`. With no GPU, GPU variants show their recorded times.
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
    case = buffered(case_for(chosen, shape or SHAPES[kind], dtype, **options))
    faults = {v.name: fault for v in chosen if (fault := verdict(v, case, WIDTHS))}
    right = [variant for variant in chosen if variant.name not in faults]
    if kind == "gpu" and not has_gpu():
        rows = _recorded(case, right)
        where = f"Recorded on {rows[0].hardware}; no GPU here" if rows else "No GPU here"
        absent = "no time is recorded: it needs a GPU"
    else:
        rows = time(case, open_device(kind), right)
        where, absent = f"Measured on {open_device(kind).name}", "does not run this case"
    names = [variant.name for variant in chosen]
    lines = _lines(names, Comparison(tuple(rows)), faults, absent, steps)
    title = case.name.removesuffix(" out")
    table = Table.of(lines, f"{title}. {where}.")
    table.figure = _plot(table, title, where)
    return table


def buffered(case: Case) -> Case:
    """Kernels write into `y`, so the others get a buffer too."""
    return replace(case, out=case.operation in FORWARD and not (case.causal or case.autograd))


def verdict(variant: Variant, case: Case, widths: tuple[int, ...]) -> str:
    """Why a variant may not be timed, or "". Timing checks a sample of every result again."""
    trusted = isinstance(variant, Library) and not variant.edits
    if trusted or isinstance(variant, Peer) or variant in RUNGS.values():
        return ""
    plain = case.operation in FORWARD and case.axis == -1 and not case.causal
    if isinstance(variant, Function) and not plain:
        return ""
    report = examine(replace(variant, operation=case.operation), widths, case.width)
    return "" if report else " ".join(repr(report).removeprefix(variant.name).split())[:240]


def time(case: Case, device: Device, variants: Sequence[Variant]) -> list[Result]:
    contenders = []
    for variant in variants:
        if not isinstance(variant, Peer):
            contenders.append(variant.contender(case.operation))
        else:
            contenders += [peer for peer in PEERS if peer.name == variant.name]
    with device.active(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # from PyG's import, in a notebook
        return contest(case, device, contenders)


def _recorded(case: Case, variants: Sequence[Variant]) -> list[Result]:
    """From the card with the most of them. A user's variant never borrows its namesake's time."""
    known = [v for v in variants if v.device is None or v in RUNGS.values()]
    names = {COPY, *(variant.name for variant in known)}
    for stored in (case, replace(case, out=False)):
        rows = [r for r in results.read_folder(results.recorded()) if r.case == stored.name]
        if rows := [row for row in rows if row.device == "gpu" and row.contender in names]:
            return max(results.by_case(rows).values(), key=len)
    return []


def _lines(
    names: Sequence[str], times: Comparison, faults: dict[str, str], absent: str, steps: bool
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
            line["verdict"] = faults.get(name, absent)
        lines[name] = line
    return lines


def judge(row: Result, base: Result) -> str:
    """A gap counts when it exceeds both interquartile ranges together."""
    gap = (row.nanoseconds or 0) - (base.nanoseconds or 0)
    noise = (row.spread_nanoseconds or 0) + (base.spread_nanoseconds or 0)
    if abs(gap) <= max(noise, LEAST_GAP * (base.nanoseconds or 0)):
        return f"cannot tell from {base.contender}"
    return f"{'slower' if gap > 0 else 'faster'} than {base.contender}"


def _plot(table: Table, title: str, where: str) -> Figure | None:
    timed = table.dropna(subset=["of copy"])
    if timed.empty:
        return None
    figure, (axes,) = charts.canvas(1.4 + 0.34 * len(timed))
    shares = timed["of copy"]
    spread = shares * timed["± µs"] / timed["µs"]
    bars = axes.barh(timed.index, shares, xerr=spread, color=[*map(shade, timed.index)])
    axes.bar_label(bars, [f"{share:.0%}" for share in shares], padding=4, bbox=BACKING)
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0)
    axes.margins(x=0.08)
    charts.limit(axes, "x")
    finding = f"The fastest runs at {shares.max():.0%} of the copy limit"
    if len(timed) > 1:
        finding += f", and the slowest at {shares.min():.0%}"
    return titled(figure, finding, f"{title}. {where}")
