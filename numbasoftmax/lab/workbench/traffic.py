"""What a GPU kernel does to memory, from the simulator's log: as counts, and as a picture.

A *request* is one load or store instruction of one warp. Global memory serves it in whole sectors
of 32 bytes. Shared memory serves one word from each of its 32 banks at a time.
"""

import csv
import shutil
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from io import BytesIO
from math import gcd, prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from numba import cloudpickle

from ...gpu.planning.plan import (
    MAX_BLOCK,
    PORTABLE_CLUSTER,
    SECTOR,
    STRATEGIES,
    VECTOR,
    WARP,
    ceil_div,
    power_of_two,
)
from ...gpu.runtime import machine
from ...gpu.runtime.machine import Event
from ...job import ITEMSIZE
from ...ops.formula import Formula
from ..arrays import Host, several
from ..bench import charts
from ..cases import SHAPES, Case, Inputs
from ..devices import open_device
from ..implementations import Variant
from ..results import counted
from .checking import MOST_SIMULATED, verdict
from .display import Table, titled
from .kernels import Kernel
from .library import Library
from .lookup import buffered, case_for, resolve, resolve_all, usual_shape
from .mistakes import explained
from .variant import Simulator, blank, card, has_gpu

BANKS = 32
COUNTED, DRAWN = 2**13, 2**8  # elements: enough to fill any block, and to see each in a picture
MOST_THREADS = 2048
MOST_STEPS = 40  # in a picture
_LANES = ScalarMappable(Normalize(-0.5, WARP - 0.5), "turbo")
_INSTRUCTIONS = {"shuffle": "shuffles", "barrier": "barriers", "special": "special functions"}
_COUNTS = ("bytes read", "bytes written", "sectors read", "sectors written", "bank conflicts")
Request = list[Event]


class Run(NamedTuple):
    """A variant's first rows, on the simulator."""

    case: Case
    log: list[Event]
    arrays: dict[str, Host]


def traffic(
    *variants: Any, shape: tuple[int, ...] = SHAPES["gpu"], dtype: str = "float32"
) -> Table:
    """Bytes, sectors, bank conflicts, shuffles, barriers and special functions, for each element.

    The simulator counts them. With a GPU and Nsight Compute, what reached its memory is added.
    """
    chosen = resolve_all(variants)
    if shape is SHAPES["gpu"]:  # the default narrows to what these kernels hold
        shape = usual_shape(chosen, "gpu")
    case = buffered(case_for(chosen, shape, dtype))
    rows = {variant.name: counts(variant, case) for variant in chosen}
    caption = f"{case.name.removesuffix(' out')}. For each element, counted by the simulator. "
    caption += f"One coalesced pass takes {ITEMSIZE[case.dtype] / SECTOR:g} sectors."
    if has_gpu():
        faults = [f"{v.name} {fault}" for v in chosen if (fault := verdict(v, case, brief=True))]
        found = faults[0] if faults else bytes_moved(chosen, case)
        if isinstance(found, str):
            return Table.of(rows, f"{caption} Nothing was measured on the GPU: {found}")
        rows = {name: row | dict(found[name]) for name, row in rows.items()}
        caption += " The last three columns were measured on the GPU, in sizes of the input."
    return Table.of(rows, caption)


def counts(variant: Variant, case: Case) -> dict[str, float]:
    """For each element. Each thread's shuffle or barrier counts as one."""
    run, totals = simulated(variant, case, COUNTED), Counter[str]()
    for event in run.log:
        totals[_INSTRUCTIONS.get(event.kind, "")] += event.size
    for request in _requests(run.log).values():
        space, kind = request[0].kind.split()
        if space == "shared":
            totals["bank conflicts"] += _bank_conflicts(request)
        else:
            way = "read" if kind == "read" else "written"
            totals[f"bytes {way}"] += sum(event.size for event in request)
            totals[f"sectors {way}"] += len(_units(request, SECTOR))
    elements = prod(run.case.shape)
    return {name: totals[name] / elements for name in (*_COUNTS, *_INSTRUCTIONS.values())}


def simulated(variant: Variant, case: Case, elements: int) -> Run:
    """Run whole blocks of rows, with about that many elements, as they would in the whole case."""
    if not isinstance(variant, Kernel | Library) or variant.device == "cpu":
        raise ValueError(f"{variant.name} is not a Numba GPU kernel, so it cannot be simulated")
    if reason := variant.refusal(case):
        raise ValueError(f"{variant.name} cannot run on {case.shape}: {reason}")
    if case.width > MOST_SIMULATED or case.axis not in (-1, len(case.shape) - 1) or case.lengths:
        raise ValueError(f"the simulator follows a last axis of up to {MOST_SIMULATED:,} columns")
    if isinstance(variant, Kernel):
        settings = variant.fitted(case).settings
        threads, together = settings["threads"], settings.get("rows", 1)
        if together * case.width > COUNTED:  # a warp's rows will do
            together = min(together, ceil_div(WARP, threads))
    else:
        plan, *others = (each.plan for each in variant.programs(case, card()))
        threads, together = plan.threads * plan.blocks, 1
        if not others and plan.strategy in STRATEGIES and plan.blocks <= PORTABLE_CLUSTER:
            sizes = {"threads": plan.threads, "vectors": plan.vectors, "blocks": plan.blocks}
            variant = variant.tuned(strategy=plan.strategy, **sizes)  # few rows get another plan
    rows = power_of_two(min(ceil_div(elements, case.width), ceil_div(MAX_BLOCK, threads)))
    if isinstance(variant, Kernel):  # a block to each short row would take long, and say no more
        rows = min(rows, ceil_div(MOST_THREADS, variant.fitted(case).settings["threads"]))
    if elements == COUNTED:  # rows at each distance from a sector's start
        rows = max(rows, SECTOR // gcd(SECTOR, case.width * ITEMSIZE[case.dtype]))
    rows = ceil_div(rows, together) * together
    if case.causal:
        rows = case.width  # which all differ
    if min(rows, case.rows) * case.width > 8 * MOST_SIMULATED:
        raise ValueError(f"{variant.name} is too slow to simulate at {case.width:,} columns")
    case, device = replace(case, shape=(min(rows, case.rows), case.width), axis=-1), Simulator()
    arrays = tuple(map(device.put, Inputs.random(case, device).arrays))
    out = tuple(device.put(blank(result, case)) for result in case.problem.results)
    with machine.recording() as log, explained(variant.parts):
        results = several(variant.bind(Inputs(case, device, arrays, out))())
    names = tuple(each.name for each in (*case.problem.operands, *case.problem.results))
    return Run(case, log, dict(zip(names, (*arrays, *results), strict=False)))


def _requests(log: Sequence[Event]) -> dict[tuple[int, ...], Request]:
    """By launch, instruction, how often the warp has run that before, block and warp."""
    turns = Counter[tuple[int, ...]]()
    requests: dict[tuple[int, ...], Request] = defaultdict(list)
    for event in log:
        if event.kind.startswith(("global", "shared")):
            turns[own := (event.launch, event.instruction, event.block, event.thread)] += 1
            warp = event.block, event.thread // WARP
            requests[event.launch, event.instruction, turns[own], *warp].append(event)
    return requests


def _units(events: Iterable[Event], size: int) -> set[int]:
    """The sectors, or the words, that some accesses touch."""
    ranges = (range(e.address // size, ceil_div(e.address + e.size, size)) for e in events)
    return {unit for each in ranges for unit in each}


def _bank_conflicts(request: Request) -> int:
    """How many more passes it takes than it must. Wide accesses go a part of the warp at a time."""
    lanes, parts = WARP * 4 // min(max(request[0].size, 4), VECTOR), defaultdict(list)
    for event in request:
        parts[event.thread // lanes].append(event)
    words = [_units(part, 4) for part in parts.values()]
    passes = sum(max(Counter(word % BANKS for word in each).values()) for each in words)
    return passes - sum(ceil_div(len(each), BANKS) for each in words)


class Picture(Figure):
    """A figure that shows itself in a notebook, with no backend."""

    def _repr_png_(self) -> bytes:
        self.savefig(file := BytesIO(), format="png", dpi=110)
        return file.getvalue()


def accesses(
    variant: Any, *, shape: tuple[int, ...] | None = None, dtype: str = "float32"
) -> Figure:
    """A picture of which lane touches which element of global memory, and when.

    Each line is one instruction. Where its colours run on without a gap, it is coalesced. Grey is
    the rest of each sector, which is not used. Of a large shape, it shows the first rows.
    """
    chosen = resolve(variant)
    if shape is None:  # a row for each lane, if they do not share one
        rows = ceil_div(WARP, chosen.settings.get("threads") or WARP)
        shape = rows, int(min(DRAWN // rows, chosen.widest))
    run = simulated(chosen, buffered(case_for([chosen], shape, dtype)), 4 * DRAWN)
    steps, (rows, columns) = _steps(run), run.case.shape
    shown = steps[:MOST_STEPS]
    height = 1.9 + min(0.45 * len(shown), 1.2 + 0.15 * len(shown))
    figure = Picture(figsize=(charts.WIDTH, height), layout="constrained")
    axes = figure.subplots()
    axes.set(xlim=(0, rows * columns), ylim=(len(shown) - 0.5, -0.5))
    labels = [_draw(axes, k, run.arrays[name], name, each) for k, (name, each) in enumerate(shown)]
    costs = axes.secondary_yaxis("right")
    for side, texts in (axes, [each[0] for each in labels]), (costs, [each[1] for each in labels]):
        side.set_yticks(range(len(shown)), texts, fontsize=9)
        side.tick_params(axis="y", length=0)
        side.spines[["top", "left", "right"]].set_visible(False)
    axes.set(xlabel="Element, in the order of memory", ylabel="\N{LEFTWARDS ARROW} Time")
    if rows > 1:
        starts = range(0, rows, ceil_div(rows, 8))
        axes.set_xticks([row * columns for row in starts], [f"row {row}" for row in starts])
    key = figure.colorbar(_LANES, ax=axes, location="top", shrink=0.35, aspect=28, anchor=(1, 0))
    key.set_ticks([0, 8, 16, 24, 31], labels=["lane 0", "8", "16", "24", "31"], fontsize=8)

    reads = [each for _, requests in steps for each in requests if each[0].kind == "global read"]
    used, moved = (size * sum(len(_units(each, size)) for each in reads) for size in (1, SECTOR))
    finding = f"{chosen.name} reads {used / (rows * columns):.3g} bytes an element, "
    finding += f"out of {moved / (rows * columns):.3g} in the sectors that it asks for"
    where = f"Simulated on {rows} x {columns:,} {run.case.dtype}. Grey is the rest of each sector"
    if len(shown) < len(steps):
        where += f". The first {len(shown)} of {len(steps):,} instructions"
    return titled(figure, finding, where)


def _draw(axes: Axes, line: int, array: Host, name: str, warps: list[Request]) -> tuple[str, str]:
    """One instruction: a brick for each lane, over its sectors. Returns its two labels."""

    def bricks(starts: list[int], size: int, colours: Any) -> None:
        width = size / array.itemsize
        places = [((start - array.ctypes.data) / array.itemsize, width) for start in starts]
        outline = "white" if width > axes.get_xlim()[1] / 150 else "face"
        axes.broken_barh(places, (line - 0.42, 0.84), facecolor=colours, ec=outline, lw=0.4)

    events = [event for request in warps for event in request]
    sectors = [_units(request, SECTOR) for request in warps]
    bricks([SECTOR * sector for each in sectors for sector in each], SECTOR, "#d9d9d9")
    lanes = np.array([event.thread % WARP for event in events])
    bricks([event.address for event in events], events[0].size, _LANES.to_rgba(lanes))
    most, verb = max(map(len, sectors)), events[0].kind.split()[1]
    return f"{verb} {name}, {events[0].size} B", f"{counted(most, 'sector')} a warp"


def _steps(run: Run) -> list[tuple[str, list[Request]]]:
    """For each instruction on an array of rows, in order: the array, and each warp's request."""
    ages, times = Counter[tuple[int, int]](), {}
    for event in run.log:
        ages[event.block, event.thread] += 1
        times[id(event)] = event.launch, ages[event.block, event.thread]
    steps: dict[tuple[Any, ...], list[Request]] = defaultdict(list)
    for key, request in _requests(run.log).items():
        for name, array in run.arrays.items():
            holds = 0 <= request[0].address - array.ctypes.data < array.nbytes
            if holds and array.shape[-1:] == run.case.shape[-1:]:
                steps[name, *key[:3]].append(request)
    if not steps:
        raise ValueError("there is nothing to draw: the kernel touches none of its rows")
    order = sorted(steps, key=lambda key: max(times[id(each[0])] for each in steps[key]))
    return [(key[0], steps[key]) for key in order]


# The GPU's own counters. Nsight Compute runs this module on the variants

METRICS = {
    "dram__bytes_read.sum": "read from memory",
    "dram__bytes_write.sum": "written to memory",
    "lts__t_bytes.sum": "through L2",
}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Another process cannot find a notebook's formula by its name."""
        if type(value) is Formula:
            return Formula, (value.function,)
        return super().reducer_override(value)  # type: ignore[no-untyped-call]


def bytes_moved(variants: Sequence[Variant], case: Case) -> dict[str, Counter[str]] | str:
    """What reached each level of memory, in sizes of the input; or why that cannot be known."""
    if not shutil.which("ncu"):
        return "Nsight Compute's ncu is not on the PATH."
    owners = [variant.name for variant in variants for _ in variant.code(case, card())]
    with TemporaryDirectory() as folder:
        with (path := Path(folder, "work")).open("wb") as file:
            _Pickler(file).dump((variants, case))
        command = "ncu --csv --print-units base --clock-control none --profile-from-start off"
        replay = ["--metrics", ",".join(METRICS), sys.executable, "-m", __name__, str(path)]
        run = subprocess.run(command.split() + replay, capture_output=True, text=True)
    if run.returncode or not (launches := read_counters(run.stdout)):
        return f"Nsight Compute could not read the counters:\n{run.stdout}{run.stderr}"
    size, totals = (
        prod(case.shape) * ITEMSIZE[case.dtype],
        {name: Counter[str]() for name in owners},
    )
    for owner, counters in zip(owners, launches, strict=True):
        totals[owner].update({name: counters[metric] / size for metric, name in METRICS.items()})
    return totals


def read_counters(report: str) -> list[dict[str, float]]:
    """Each launch's metrics, from what `ncu --csv` prints."""
    launches: dict[str, dict[str, float]] = {}
    for row in csv.DictReader(line for line in report.splitlines() if line.startswith('"')):
        count = float(row["Metric Value"].replace(",", ""))
        launches.setdefault(row["ID"], {})[row["Metric Name"]] = count
    return list(launches.values())


def _replay(work: Path) -> None:
    from cuda.bindings import driver

    variants, case = cloudpickle.loads(work.read_bytes())
    device = open_device("gpu")
    with device.active():
        inputs = Inputs.random(case, device)
        calls = [variant.bind(inputs) for variant in variants]
        device.synchronize()
        driver.cuProfilerStart()
        for call in calls:
            call()
        device.synchronize()
        driver.cuProfilerStop()


if __name__ == "__main__":
    _replay(Path(sys.argv[1]))
