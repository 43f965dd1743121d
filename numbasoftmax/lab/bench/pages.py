"""Writes a folder of figures: a page and a plot a machine, and an index of the findings.

Each file ends with a digest of the rest. One that was edited since, or that something else wrote,
is never replaced.
"""

import os
from collections.abc import Sequence
from hashlib import sha256
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import Any

from numbasoftmax.lab.bench import tables
from numbasoftmax.lab.bench.comparison import comparisons
from numbasoftmax.lab.files import write_whole
from numbasoftmax.lab.names import markdown
from numbasoftmax.lab.results import Result, slug

Outcome = dict[Path, bool]  # whether each file was written, or kept because it is not ours

NOTICE = "<!-- Written by `numbasoftmax figures` from data/*.csv. -->"
SEAL = b"<!-- numbasoftmax sha256 "  # a viewer shows nothing that follows a picture's last chunk
MARKS = (NOTICE.encode(), b"tEXtSoftware\0numbasoftmax")  # of our pages, and of our pictures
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

        outcome = _write_picture(picture, overview(comparisons(results)), hardware, parts)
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
            outcome |= _write_picture(path, figure.draw(cases), hardware, parts)
    return outcome | _write_page(index, parts)


def sealed(content: bytes) -> bytes:
    """With its digest. Line endings do not count, since Git may change them."""
    digest = sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]
    return content + SEAL + f"{digest} -->\n".encode()


def _write_page(path: Path, parts: Sequence[str]) -> Outcome:
    return {path: _write(path, ("\n\n".join([NOTICE, *parts]) + "\n\n").encode())}


def _write_picture(path: Path, drawing: Any, hardware: str, parts: list[str]) -> Outcome:
    """If it is written, a link to it joins the `parts` of the page that shows it."""
    from numbasoftmax.lab.bench.figures import save

    if not drawing:
        return {}
    finding = save(drawing, hardware, picture := BytesIO())
    if written := _write(path, picture.getvalue()):
        parts.append(f"![{markdown(finding)}]({path.name})")
    return {path: written}


def _write(path: Path, content: bytes) -> bool:
    """Write the file, unless the user has one there."""
    if os.path.lexists(path):
        old = path.read_bytes() if path.is_file() else b""
        body, seal, _ = old.rpartition(SEAL)
        if not seal and any(mark in old[:200] for mark in MARKS):
            # It was ours, but with no digest, nothing says whether it has been edited.
            spares = (path.with_suffix(f".earlier{n}{path.suffix}") for n in count(1))
            path.rename(next(spare for spare in spares if not os.path.lexists(spare)))
        elif sealed(body).replace(b"\r\n", b"\n") != old.replace(b"\r\n", b"\n"):
            return False
    write_whole(path, sealed(content))
    return True
