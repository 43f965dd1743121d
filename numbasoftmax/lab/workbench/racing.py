"""Times any calls on the clock, with their peak memory."""

from collections.abc import Mapping
from math import nan
from typing import Any

from matplotlib.axes import Axes

from numbasoftmax.lab.arrays import Call, Device
from numbasoftmax.lab.bench import charts
from numbasoftmax.lab.colours import colour
from numbasoftmax.lab.devices import open_device
from numbasoftmax.lab.timing import measure
from numbasoftmax.lab.workbench.display import Table, titled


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
        bars = axes.barh(table.index, table[column], color=colours)
        axes.bar_label(bars, fmt=lambda n: f"{n:,.0f}" if n >= 100 else f"{n:.3g}", padding=3)
        axes.set(xlabel=label, yticks=[], ylim=(len(table) - 0.4, -0.6))
        axes.margins(x=0.25)
    panels[0].set_yticks(range(len(table)), table.index, fontsize=9)
