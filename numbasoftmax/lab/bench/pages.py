"""Writes a folder of figures: a page and a plot a machine, and an index of the findings.

Each file ends with a digest of the rest. One that was edited since, or that something else wrote,
is never replaced.
"""

import os
from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from io import BytesIO
from itertools import count
from math import isnan
from pathlib import Path
from textwrap import fill, shorten
from typing import Any

from numbasoftmax.lab.results import (
    COPY,
    IN_PLACE,
    OURS,
    Comparison,
    Result,
    comparisons,
    contenders,
    markdown,
    slug,
    write_whole,
)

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
    parts += [report(results), "## Runs"]
    parts.append(table(["Date", "Commit", "Versions"], list(runs)))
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


# Tables in Markdown, aligned so that they read in a terminal too

WORST_CLIFFS = 10
SCREEN_WIDTH = 80


def report(results: Sequence[Result]) -> str:
    """A table a suite for one machine's results, then who was left out and why."""
    sections = []
    for suite in dict.fromkeys(row.suite for row in results):
        cases = comparisons(row for row in results if row.suite == suite)
        lead = ""
        if suite in ("cliffs", "mixed") and len(cases) > WORST_CLIFFS:
            lead = f"The {WORST_CLIFFS} of {len(cases)} cases with the least speedup:\n\n"
            ranked = sorted(cases, key=lambda c: c.seconds() if isnan(c.speedup()) else c.speedup())
            cases = [case for case in ranked if OURS in case.timed][:WORST_CLIFFS]
        parts = [lead + _times(cases), _memory(cases), _scaling(cases), _invariance(cases)]
        sections += [f"## {markdown(suite)}", *filter(None, parts)]
    if absent := _absent(results):
        sections += ["## Not timed", absent]
    return "\n\n".join(sections)


def summary(results: Sequence[Result]) -> str:
    """A few cases for one screen of a terminal: what was checked, the times, and who has none."""
    cases = comparisons(results)
    right = sum(OURS in case.timed for case in cases)
    peers = [name for name in contenders(cases) if name not in (OURS, IN_PLACE)]
    rows = [["", OURS, "copy", "of copy", *peers, "speedup" if peers else ""]]
    for case in cases:
        ours, share, speedup = case.row(OURS), case.share(), case.speedup()
        rows.append(
            [
                case.case.case.replace("_with_grad", ""),
                duration(case.seconds()) or (ours.status if ours else ""),
                duration(case.seconds(COPY)),
                "" if isnan(share) else f"{share:.0%}",
                *(duration(case.seconds(name)) for name in peers),
                "" if isnan(speedup) else f"{speedup:.1f}x",
            ]
        )
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        " ".join(
            [
                name.ljust(first),
                *(cell.rjust(width + 1) for cell, width in zip(cells, widths, strict=True)),
            ]
        ).rstrip()
        for name, *cells in rows
    ]
    key = '"copy" only moves the bytes that the case must read and write.'
    key += " The speedup is over the fastest peer." if peers else ""
    checked = f"Checked against float64: numbasoftmax is right in {right} of {len(cases)} cases."
    return "\n".join([checked, "", *lines, "", fill(key, SCREEN_WIDTH), *_untimed(results)])


def _untimed(results: Sequence[Result]) -> list[str]:
    """A line for each contender that has no time at all, or that went wrong."""
    timed = {row.contender for row in results if row.nanoseconds}
    lines: dict[str, str] = {}
    for row in results:
        if row.status in ("wrong", "failed"):
            lines[row.contender] = f"{row.contender}: {row.status} on {row.case}: {row.note}"
        elif row.contender not in timed:
            lines.setdefault(row.contender, f"{row.contender} was skipped: {row.note}.")
    return [shorten(line, 2 * SCREEN_WIDTH) for line in lines.values()]


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Markdown, without the columns that are empty; "" for no rows."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    ruled = []
    for column in columns:
        name, *cells = (markdown(text).replace("|", r"\|") for text in column)
        width = max(3, *map(len, [name, *cells]))
        ruled.append([text.ljust(width) for text in (name, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*ruled, strict=True))


def duration(seconds: float) -> str:
    if isnan(seconds):
        return ""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.{2 if seconds * scale < 10 else 1}f} {unit}"


def _ratio(value: float) -> str:
    return "" if isnan(value) else f"{value:.2f}"


def _times(cases: Sequence[Comparison]) -> str:
    others = [name for name in contenders(cases) if name != OURS]
    rows = []
    for case in cases:
        ours = case.row(OURS)
        if ours and ours.nanoseconds:
            spread = (ours.spread_nanoseconds or 0) / ours.nanoseconds
            time = f"{duration(case.seconds())} ±{spread / 2:.0%}"
        else:
            time = ours.status if ours else ""
        ratios = _ratio(case.share()), _ratio(case.speedup())
        rows.append([case.case.case, time, *ratios, *(duration(case.seconds(n)) for n in others)])
    return table(["Case", OURS, "Of copy", "Speedup", *others], rows)


def _memory(cases: Sequence[Comparison]) -> str:
    names = contenders(cases)
    peaks = [{row.contender: row.peak_bytes for row in case.rows} for case in cases]
    rows = [
        [
            case.case.case,
            *("" if (p := peak.get(n)) is None else f"{p / 2**20:,.1f}" for n in names),
        ]
        for case, peak in zip(cases, peaks, strict=True)
        if peak.get(OURS) is not None
    ]
    return table(["Peak memory beyond the inputs, MiB", *names], rows)


def _scaling(cases: Sequence[Comparison]) -> str:
    """Sequences of the same kind, at ten times the elements."""
    packed = [case for case in cases if "lengths=" in case.case.case]
    rows = [
        [large.case.case, _ratio(large.seconds() / small.seconds())]
        for large in packed
        for small in packed
        if _kind(large) == _kind(small)
        and round((large.case.elements or 0) / (small.case.elements or 1), 1) == 10
    ]
    return table(["Scaling", "Time over that of a tenth of the elements"], rows)


def _invariance(cases: Sequence[Comparison]) -> str:
    usual = {f"{case.case.case} invariant": case for case in cases}
    rows = [
        [twin.case.case, _ratio(case.seconds() / twin.seconds())]
        for case in cases
        if (twin := usual.get(case.case.case))
    ]
    return table(["Batch-invariant mode", "Time over that with the mode off"], rows)


def _kind(case: Comparison) -> tuple[object, ...]:
    row = case.case
    return row.operation, row.case.split()[-1], (row.elements or 0) // (row.width or 1)


def _absent(results: Sequence[Result]) -> str:
    skipped = Counter((row.contender, row.note) for row in results if row.status == "skipped")
    lines = [
        f"- {name} was skipped in {count} case{'s' * (count > 1)}: {note}"
        for (name, note), count in skipped.items()
    ]
    lines += [
        f"- {row.contender} {'was wrong' if row.status == 'wrong' else 'failed'} "
        f"on {row.case}: {row.note}"
        for row in results
        if row.status in ("wrong", "failed")
    ]
    lines += [f"- {row.case}: {row.note}" for row in results if row.status == "ok" and row.note]
    return "\n".join(map(markdown, lines))
