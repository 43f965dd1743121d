"""A variant over a grid of its settings, as a heat map."""

from itertools import product
from math import nan
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from numbasoftmax.lab.bench import charts
from numbasoftmax.lab.bench.comparison import Comparison
from numbasoftmax.lab.bench.ladder import SHAPES
from numbasoftmax.lab.cases import Case
from numbasoftmax.lab.devices import open_device
from numbasoftmax.lab.workbench.comparing import buffered, time, verdict
from numbasoftmax.lab.workbench.display import Table, titled
from numbasoftmax.lab.workbench.inspecting import facts
from numbasoftmax.lab.workbench.lookup import case_for, resolve
from numbasoftmax.lab.workbench.stored import nearest
from numbasoftmax.lab.workbench.variant import Function, Variant, card, has_gpu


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
    case = buffered(
        case_for([chosen], shape or SHAPES[kind], dtype, backward=backward, shared=shared)
    )
    if not chosen.refusal(case) and (fault := verdict(chosen, case)):
        raise ValueError(f"{chosen.name} {fault}")
    live = kind == "cpu" or has_gpu()
    value = "of copy" if live else "occupancy"
    rows, ready = {}, {}
    for point in product(*grid.values()):
        rows[point] = {value: nan, "note": ""}
        try:
            tuned = chosen.tuned(**dict(zip(grid, point, strict=True)))
            _admit(tuned, case)
            rows[point] |= {} if live else facts(tuned.code(case, card())[0], card())
            ready[point] = tuned
        except ValueError as error:
            rows[point]["note"] = str(error)
    if live:
        times = Comparison(tuple(time(case, open_device(kind), list(ready.values()))))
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


def _admit(tuned: Variant, case: Case) -> None:
    if fault := tuned.refusal(case) or verdict(tuned, case, brief=True):
        raise ValueError(fault)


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
        point = ", ".join(f"{key}={value}" for key, value in zip(grid, best, strict=True))
        finding = (
            f"{label}: from {np.nanmin(values):.0%} to {np.nanmax(values):.0%}, highest at {point}"
        )
    return titled(figure, finding, f"{title}. {where}")
