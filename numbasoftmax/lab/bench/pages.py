"""Writes a folder of figures: a page and a plot a machine, and an index of the findings.

A file that something else wrote is never replaced.
"""

import os
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

from numbasoftmax.lab.bench import tables
from numbasoftmax.lab.bench.comparison import comparisons
from numbasoftmax.lab.files import write_whole
from numbasoftmax.lab.names import markdown
from numbasoftmax.lab.results import OURS, Result, slug

Outcome = dict[Path, bool]  # whether each file was written, or kept because it is not ours

# These mark a page as ours, those of earlier releases too: the words must not change.
NOTICE = "<!-- Written by `numbasoftmax figures` from data/*.csv. -->"
KEY = (
    "A time is a median, ± half the interquartile range. *Of copy* is the share of the copy limit. "
    "*Speedup* is over the best peer in the same run: below 1, the peer wins."
)


def write_machine(results: Sequence[Result], folder: Path, plots: bool = True) -> Outcome:
    """The tables of one machine's results, and its overview plot."""
    hardware = results[0].hardware
    page, picture = (folder / f"{slug(hardware)}{suffix}" for suffix in (".md", ".png"))
    runs = dict.fromkeys((row.date, row.commit, row.versions) for row in results)
    parts = [f"# {markdown(hardware)}", KEY]
    outcome: Outcome = {}
    if plots:
        from numbasoftmax.lab.bench.figures import overview

        outcome = _write_picture(picture, overview(comparisons(results)), hardware, page, parts)
    parts += [tables.report(results), "## Runs"]
    parts.append(tables.table(["Date", "Commit", "Versions"], list(runs)))
    return _write_page(page, parts) | outcome


def write_all(results: Sequence[Result], folder: Path) -> Outcome:
    """Every machine's page, every figure that has results, and README.md to show them."""
    from numbasoftmax.lab.bench.figures import FIGURES

    folder.mkdir(parents=True, exist_ok=True)
    index, links = folder / "README.md", []
    outcome: Outcome = {}
    for hardware in dict.fromkeys(row.hardware for row in results):
        outcome |= write_machine([row for row in results if row.hardware == hardware], folder)
        if outcome[page := folder / f"{slug(hardware)}.md"]:
            links.append(f"- [{markdown(hardware)}]({page.name})")
    parts = ["# Figures", "Every time behind these figures, by machine:", "\n".join(links)]
    everything = comparisons(results)
    for name, figure in FIGURES.items():
        if cases := figure.cases(everything):
            path, hardware = folder / f"{name}.png", cases[0].case.hardware
            outcome |= _write_picture(path, figure.draw(cases), hardware, index, parts)
    return outcome | _write_page(index, parts)


def _write_page(path: Path, parts: Sequence[str]) -> Outcome:
    if os.path.lexists(path) and not _our_page(path):
        return {path: False}
    write_whole(path, ("\n\n".join([NOTICE, *parts]) + "\n").encode())
    return {path: True}


def _write_picture(
    path: Path, drawing: Any, hardware: str, page: Path, parts: list[str]
) -> Outcome:
    """If it is written, a link to it joins the `parts` of the page that shows it."""
    from numbasoftmax.lab.bench.figures import save

    if not drawing:
        return {}
    if os.path.lexists(path) and not _is_our_picture(path, page):
        return {path: False}
    finding = save(drawing, hardware, picture := BytesIO())
    write_whole(path, picture.getvalue())
    parts.append(f"![{markdown(finding)}]({path.name})")
    return {path: True}


def _our_page(path: Path) -> str:
    """The text of a page that we wrote; otherwise ""."""
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    return text if text.startswith(NOTICE) else ""


def _is_our_picture(path: Path, page: Path) -> bool:
    from PIL import Image

    try:
        with Image.open(path, formats=["PNG"]) as image:
            notes, width = image.info, image.width
    except OSError:
        return False
    # Release 0.1.0 signed no pictures. They are known by their form, and by our page's link.
    unsigned = list(notes) == ["dpi"] and (round(notes["dpi"][0]), width) == (110, 1100)
    return notes.get("Software") == OURS or (unsigned and f"]({path.name})" in _our_page(page))
