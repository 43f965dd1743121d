"""The ladder's suite and its figure: each rung beside the library and PyTorch."""

from collections.abc import Sequence
from typing import Any

from numbasoftmax.lab.bench.comparison import Comparison
from numbasoftmax.lab.bench.contest import contest
from numbasoftmax.lab.cases import Case
from numbasoftmax.lab.colours import colour
from numbasoftmax.lab.contenders import Contender
from numbasoftmax.lab.devices import Device
from numbasoftmax.lab.examples import plain_softmax
from numbasoftmax.lab.problems import Problem
from numbasoftmax.lab.results import OURS, Result

SHAPES = {"gpu": (16384, 4096), "cpu": (8192, 2048)}
RUNG = "#8fb4d9"  # a paler shade of the library's colour
BACKING = {"color": "white", "pad": 0.5}  # behind a label, which may lie on the limit's line


def cases(kind: str) -> list[Case]:
    shape = SHAPES[kind]
    if kind == "cpu":
        return [Case("softmax", shape, out=True)]
    return [
        Case("softmax", shape, out=True),
        Case("log_softmax", shape, out=True),
        Case("softmax", shape, out=True, temperature=0.5),
        Case("softmax", (2**19, 128), out=True),
        Case("softmax", shape, "bfloat16", out=True),
        Case.of(Problem(plain_softmax, backward=True), shape),
        Case("dropout", shape),
    ]


def run(case: Case, device: Device, contenders: Sequence[Contender]) -> list[Result]:
    from numbasoftmax.lab.ladder import RUNGS  # other suites need not wait for numba.cuda

    work = device.kind, case.operation, case.temperature
    rungs = [r for r in RUNGS.values() if (r.device, r.operation, r.temperature) == work]
    entries = [rung.contender(case.family) for rung in rungs if not rung.refusal(case)]
    return contest(case, device, [*entries, *contenders])


def shade(name: str) -> str:
    """Rungs and the user's kernels are named like Python functions, and share a colour."""
    return RUNG if name.split()[0].islower() and "." not in name and name != OURS else colour(name)


def draw(results: Sequence[Comparison]) -> tuple[Any, str]:
    from numbasoftmax.lab.bench import charts  # measuring needs no matplotlib

    figure, (axes,) = charts.canvas(1.8 + 0.26 * sum(len(case.timed) + 1 for case in results))
    labels: list[str] = []
    for case in results:
        axes.text(0.005, len(labels), case.case.case.removesuffix(" out"), va="center", size=10)
        labels.append("")
        for name in case.timed:
            bar = axes.barh(len(labels), case.share(name), color=shade(name))
            axes.bar_label(bar, [f"{case.share(name):.0%}"], padding=3, fontsize=9, bbox=BACKING)
            labels.append(name)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels), -1)
    axes.tick_params(axis="y", length=0)
    axes.margins(x=0.08)
    charts.limit(axes, "x")
    first = results[0]
    rungs = [name for name in first.timed if shade(name) == RUNG] or [OURS]
    climb = " to ".join(f"{first.share(name):.0%}" for name in (rungs[0], rungs[-1]))
    finding = f"One idea at a time, a plain kernel goes from {climb} of the copy limit"
    return figure, f"{finding}. The library runs at {first.share():.0%}"
