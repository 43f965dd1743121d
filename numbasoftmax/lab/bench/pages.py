"""Writes a folder of figures: a page and a plot a machine, and an index of the findings."""

from collections.abc import Sequence
from pathlib import Path

from numbasoftmax.lab.bench import tables
from numbasoftmax.lab.bench.comparison import comparisons
from numbasoftmax.lab.results import Result, slug

NOTICE = "<!-- Written by `numbasoftmax figures` from data/*.csv. -->"
KEY = (
    "A time is a median, ± half the interquartile range. *Of copy* is the share of the copy limit. "
    "*Speedup* is over the best peer in the same run: below 1, the peer wins."
)


def write_machine(results: Sequence[Result], folder: Path, plots: bool = True) -> list[Path]:
    """The tables of one machine's results, and its overview plot."""
    hardware = results[0].hardware
    page, picture = (folder / f"{slug(hardware)}{suffix}" for suffix in (".md", ".png"))
    runs = dict.fromkeys((row.date, row.commit, row.versions) for row in results)
    parts = [NOTICE, f"# {hardware}", KEY, tables.report(results), "## Runs"]
    parts.append(tables.table(["Date", "Commit", "Versions"], list(runs)))
    written = [page]
    if plots:
        from numbasoftmax.lab.bench.figures import overview, save

        if finding := save(overview(comparisons(results)), hardware, picture):
            parts.insert(3, f"![{finding}]({picture.name})")
            written.append(picture)
    _write(page, parts)
    return written


def write_all(results: Sequence[Result], folder: Path) -> list[Path]:
    """Every machine's page, every figure that has results, and README.md to show them."""
    from numbasoftmax.lab.bench.figures import FIGURES, save

    folder.mkdir(parents=True, exist_ok=True)
    machines = list(dict.fromkeys(row.hardware for row in results))
    written = []
    for hardware in machines:
        written += write_machine([row for row in results if row.hardware == hardware], folder)
    links = [f"- [{hardware}]({slug(hardware)}.md)" for hardware in machines]
    parts = [NOTICE, "# Figures", "Every time behind these figures, by machine:", "\n".join(links)]
    everything = comparisons(results)
    for name, figure in FIGURES.items():
        path = folder / f"{name}.png"
        cases = figure.cases(everything)
        if cases and (finding := save(figure.draw(cases), cases[0].case.hardware, path)):
            parts.append(f"![{finding}]({path.name})")
            written.append(path)
    _write(folder / "README.md", parts)
    return [*written, folder / "README.md"]


def _write(path: Path, parts: Sequence[str]) -> None:
    path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
