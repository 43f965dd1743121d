"""Times variants and peers in turn, once they have passed their checks."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from math import nan
from typing import Any

from matplotlib.figure import Figure

from numbasoftmax.lab.bench import charts, sampling
from numbasoftmax.lab.bench.comparison import Comparison
from numbasoftmax.lab.bench.contest import contest
from numbasoftmax.lab.bench.ladder import BACKING, SHAPES, shade
from numbasoftmax.lab.cases import Case
from numbasoftmax.lab.contenders import FORWARD
from numbasoftmax.lab.devices import Device, open_device
from numbasoftmax.lab.ladder import RUNGS
from numbasoftmax.lab.peers import PEERS
from numbasoftmax.lab.results import Result
from numbasoftmax.lab.timing import Timing
from numbasoftmax.lab.workbench.checking import examine
from numbasoftmax.lab.workbench.display import Table, titled
from numbasoftmax.lab.workbench.inspecting import facts
from numbasoftmax.lab.workbench.library import Library
from numbasoftmax.lab.workbench.lookup import Peer, case_for, resolve_all
from numbasoftmax.lab.workbench.stored import nearest, stored
from numbasoftmax.lab.workbench.variant import Function, Variant, card, has_gpu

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
    one vector. With no GPU, GPU variants show their recorded times, or else what they compile to.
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
    case = buffered(case_for(chosen, shape or SHAPES[kind], dtype, backward=backward, **options))
    faults = {v.name: f"skipped: {why}" for v in chosen if (why := v.refusal(case))}
    faults |= {
        v.name: fault for v in chosen if v.name not in faults and (fault := verdict(v, case))
    }
    right = [variant for variant in chosen if variant.name not in faults]
    if kind == "gpu" and not has_gpu():
        rows = stored(case, right)
        where = f"Recorded on {rows[0].hardware}; no GPU here" if rows else "No GPU here"
        untimed = [v for v in right if v.name not in {row.contender for row in rows}]
        others = {variant.name: _without_a_time(variant, case) for variant in untimed}
        where += "; compiled for an H100" * any(len(line) > 1 for line in others.values())
    else:
        rows = time(case, open_device(kind), right)
        where = f"Measured on {open_device(kind).name}"
        others = {variant.name: {"verdict": "does not run this case"} for variant in right}
    others |= {name: {"verdict": fault} for name, fault in faults.items()}
    lines = _lines([variant.name for variant in chosen], Comparison(tuple(rows)), others, steps)
    title = case.name.removesuffix(" out")
    table = Table.of(lines, f"{title}. {where}.")
    table["verdict"] = table.pop("verdict")
    table.figure = _plot(table, title, where)
    return table


def buffered(case: Case) -> Case:
    """Kernels write into `y`, so the others get a buffer too."""
    return replace(case, out=case.family in FORWARD and not (case.causal or case.autograd))


def verdict(variant: Variant, case: Case, *, brief: bool = False) -> str:
    """Why a variant may not be timed, or "". Timing checks a sample of every result again."""
    trusted = isinstance(variant, Library) and not variant.edits
    if trusted or isinstance(variant, Peer) or variant in RUNGS.values():
        return ""
    work = Case(case.operation, (1, 1), case.dtype, problem=case.problem)
    if isinstance(variant, Function):
        if not (case.problem or case.operation in FORWARD) or case.axis != -1 or case.causal:
            return ""
        work = work if variant.dtypes else replace(work, dtype="float32")
    report = examine(variant, [work], case.width, brief=brief)
    return "" if report else " ".join(f"{report.summary} {report.fault}".split())


def time(case: Case, device: Device, variants: Sequence[Variant]) -> list[Result]:
    contenders = []
    for variant in variants:
        if not isinstance(variant, Peer):
            contenders.append(variant.contender(case.family))
        else:
            contenders += [p for p in (*PEERS, *sampling.CONTENDERS) if p.name == variant.name]
    with device.active(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # from PyG's import, in a notebook
        warnings.filterwarnings("ignore", module="torch")  # on its own internals, while it compiles
        return contest(case, device, contenders)


def _without_a_time(variant: Variant, case: Case) -> dict[str, Any]:
    """What can be learnt with no GPU: its machine code, and the nearest time that is recorded."""
    line: dict[str, Any] = {}
    if not isinstance(variant, Peer | Function):
        try:
            found = facts(variant.code(case, card())[0], card())
            line = {name: found[name] for name in FACTS}
        except ValueError as error:  # the planner refuses its settings
            return {"verdict": f"skipped: {error}"}
        except ImportError:  # no compiler is installed
            pass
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
