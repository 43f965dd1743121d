"""Results as text: tables for a terminal, and a folder with a page and a plot for each machine.

Each file in that folder ends with a digest of the rest. One that was edited since, or that
something else wrote, is never replaced.
"""

import os
import re
from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from io import BytesIO
from itertools import count, permutations
from math import isnan
from pathlib import Path
from textwrap import fill
from typing import Any

from ..results import (
    COPY,
    IN_PLACE,
    OURS,
    PLANS_ONLY,
    Comparison,
    Result,
    comparisons,
    contenders,
    counted,
    duration,
    of_one_machine,
    one_line,
    slug,
    spelled,
    write_whole,
)
from .suites import headlines

Outcome = dict[Path, bool]  # whether each file was written, or kept because it is not ours

NOTICE = "<!-- Written by `numbasoftmax figures` from data/*.csv. -->"
SEAL = b"<!-- numbasoftmax sha256 "  # a viewer shows nothing that follows a picture's last chunk
MARKS = (NOTICE.encode(), b"tEXtSoftware\0numbasoftmax")  # of our pages, and of our pictures
KEY = (
    "A time is a median, ± half the interquartile range. *Of copy* is the share of the copy limit. "
    "*Speedup* is over the best peer in the same run: below 1, the peer wins."
)
WORST = 10  # cases of a random suite that a page lists
SCREEN_WIDTH = 80
# An underscore inside a word, as in log_softmax, is no emphasis.
_MARKUP = re.compile(r"[\\`*<>&\[\]$~|]|(?<!\w)_|_(?!\w)")

# The project's README has its tables of times between these marks.
START, END = "<!-- times: written by `numbasoftmax figures` -->", "<!-- end of times -->"


def write_machine(results: Sequence[Result], folder: Path, plots: bool = True) -> Outcome:
    """The tables of one machine's results, and its overview plot."""
    hardware = results[0].hardware
    page, picture = (folder / f"{slug(hardware)}{suffix}" for suffix in (".md", ".png"))
    runs = dict.fromkeys((row.date, row.commit, row.versions) for row in results)
    parts = [f"# {markdown(hardware)}", KEY]
    outcome: Outcome = {}
    if plots:
        from .figures import overview

        outcome = _write_picture(picture, overview(comparisons(results)), hardware, parts)
    parts += [report(results), "## Runs"]
    parts.append(table(["Date", "Commit", "Versions"], list(runs)))
    return _write_page(page, parts) | outcome


def write_all(results: Sequence[Result], folder: Path) -> Outcome:
    """Every machine's page, the figures that have results, and README.md to show them."""
    from .figures import FIGURES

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
            path, hardware = folder / f"{name}.png", cases[0].facts.hardware
            outcome |= _write_picture(path, figure.draw(cases), hardware, parts)
    outcome |= _write_page(index, parts)
    return outcome | _write_headlines(folder.resolve().parent / "README.md", everything)


def _write_headlines(readme: Path, everything: Sequence[Comparison]) -> Outcome:
    """Replace what stands between `START` and `END`, if the file has them."""
    before, _, rest = (readme.read_bytes() if readme.is_file() else b"").partition(START.encode())
    _, end, after = rest.partition(END.encode())
    tables = [table for kind in ("gpu", "cpu") if (table := _headlines(everything, kind))]
    if not (end and tables):
        return {}
    write_whole(readme, before + "\n\n".join([START, *tables, END]).encode() + after)
    return {readme: True}


def _headlines(everything: Sequence[Comparison], kind: str) -> str:
    """The table of one card, or of one processor."""
    labels = {case.name: words for case, words in headlines(kind).items()}
    known = [c for c in everything if c.facts.device == kind and c.name in labels and c.timed]
    own_speed = [case for case in known if not case.facts.hardware.endswith(PLANS_ONLY)]
    cases = sorted(of_one_machine(own_speed), key=lambda case: [*labels].index(case.name))
    if not cases:
        return ""
    header = [markdown(cases[0].facts.hardware), OURS, "Of a copy's speed", "Eager PyTorch"]
    rows = [[*header, "Best other peer"], ["---"] * 5]
    for case in cases:
        costs = {name: duration(case.seconds(name)) for name in case.timed}
        if "hidden=" in case.name:  # a head saves memory more than time
            costs = {n: f"{time}, {case.mebibytes(n):,.0f} MiB" for n, time in costs.items()}
        other = Comparison([row for row in case.rows if row.contender != "PyTorch"]).best_peer
        work = f"{labels[case.name]}, {spelled(' '.join(case.name.split()[1:3]))}"
        peers = costs.get("PyTorch", ""), other and f"{costs[other]}, {markdown(other)}"
        rows.append([work, costs.get(OURS, ""), _number(case.share(), ".0%"), *peers])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def sealed(content: bytes) -> bytes:
    """With its digest. Line endings do not count, since Git may change them."""
    digest = sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]
    return content + SEAL + f"{digest} -->\n".encode()


def _write_page(path: Path, parts: Sequence[str]) -> Outcome:
    return {path: _write(path, ("\n\n".join([NOTICE, *parts]) + "\n\n").encode())}


def _write_picture(path: Path, drawing: Any, hardware: str, parts: list[str]) -> Outcome:
    """If it is written, a link to it joins the `parts` of the page that shows it."""
    from .figures import save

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


def report(results: Sequence[Result]) -> str:
    """A table a suite for one machine's results, then who was left out and why."""
    sections = []
    for suite in dict.fromkeys(row.suite for row in results):
        cases = comparisons(row for row in results if row.suite == suite)
        lead = ""
        if suite in ("cliffs", "mixed") and len(cases) > WORST:
            lead = f"The {WORST} of {len(cases)} cases with the least speedup:\n\n"
            ranked = sorted(cases, key=lambda c: c.seconds() if isnan(c.speedup()) else c.speedup())
            cases = [case for case in ranked if OURS in case.timed][:WORST]
        parts = [lead + _times(cases), _memory(cases), _scaling(cases), _invariance(cases)]
        sections += [f"## {markdown(suite)}", *filter(None, parts)]
    if absent := _absent(results):
        sections += ["## Not timed", "\n".join(f"- {markdown(line)}" for line in absent)]
    return "\n\n".join(sections)


def summary(results: Sequence[Result]) -> str:
    """A few cases for one screen of a terminal: what was checked, the times, and who has none."""
    cases = comparisons(results)
    right = sum(OURS in case.timed for case in cases)
    peers = [name for name in contenders(cases) if name not in (OURS, IN_PLACE)]
    rows = [["", OURS, "copy", "of copy", *peers, "speedup" if peers else ""]]
    for case in cases:
        name, ours = case.name.replace("_with_grad", ""), _our_time(case)
        copy, *others = (duration(case.seconds(each)) for each in (COPY, *peers))
        speedup = "" if isnan(case.speedup()) else f"{case.speedup():.1f}x"
        rows.append([name, ours, copy, _number(case.share(), ".0%"), *others, speedup])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in rows
    ]
    key = '"copy" only moves the bytes that the case must read and write.'
    key += " The speedup is over the fastest peer." if peers else ""
    checked = f"Checked against float64: numbasoftmax is right in {right} of {len(cases)} cases."
    # A peer that only lacks some of the cases has gaps in its column, and needs no line.
    absent = _absent([r for r in results if r.status != "skipped" or r.contender not in peers])
    return "\n".join([checked, "", *lines, "", fill(key, SCREEN_WIDTH), *absent])


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Markdown, without the columns that are empty; "" for no rows."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    ruled = []
    for column in columns:
        name, *cells = (markdown(text).replace("|", r"\|") for text in column)
        width = max(3, *map(len, [name, *cells]))
        ruled.append([text.ljust(width) for text in (name, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*ruled, strict=True))


def _number(value: float, form: str = ".2f") -> str:
    return "" if isnan(value) else format(value, form)


def _our_time(case: Comparison) -> str:
    """Or the status that says why there is none."""
    return duration(case.seconds()) or getattr(case.row(OURS), "status", "")


def _times(cases: Sequence[Comparison]) -> str:
    others = [name for name in contenders(cases) if name != OURS]
    rows = []
    for case in cases:
        time = _our_time(case)
        if (ours := case.row(OURS)) and ours.nanoseconds:
            time += f" ±{(ours.spread_nanoseconds or 0) / ours.nanoseconds / 2:.0%}"
        ratios = _number(case.share()), _number(case.speedup())
        rows.append([case.name, time, *ratios, *(duration(case.seconds(n)) for n in others)])
    return table(["Case", OURS, "Of copy", "Speedup", *others], rows)


def _memory(cases: Sequence[Comparison]) -> str:
    names, weighed = contenders(cases), [case for case in cases if not isnan(case.mebibytes())]
    rows = [[case.name, *(_number(case.mebibytes(n), ",.1f") for n in names)] for case in weighed]
    return table(["Peak memory beyond the inputs, MiB", *names], rows)


def _scaling(cases: Sequence[Comparison]) -> str:
    """Sequences of the same kind, at ten times the elements."""

    def kind(case: Comparison) -> tuple[object, ...]:
        return case.facts.operation, case.name.split()[-1], case.height

    rows = [
        [large.name, _number(large.seconds() / small.seconds())]
        for large, small in permutations([c for c in cases if "lengths=" in c.name], 2)
        if kind(large) == kind(small) and round(large.width / small.width, 1) == 10
    ]
    return table(["Scaling", "Time over that of a tenth of the elements"], rows)


def _invariance(cases: Sequence[Comparison]) -> str:
    usual = {f"{case.name} invariant": case for case in cases}
    pairs = [(usual[case.name], case) for case in cases if case.name in usual]
    rows = [[off.name, _number(on.seconds() / off.seconds())] for off, on in pairs]
    return table(["Batch-invariant mode", "Time over that with the mode off"], rows)


def _absent(results: Sequence[Result]) -> list[str]:
    """A line for each contender's reason to be skipped, for each fault and for each note."""
    skipped = Counter((row.contender, row.note) for row in results if row.status == "skipped")
    lines = [
        f"{name} was skipped in {counted(count, 'case')}: {note}"
        for (name, note), count in skipped.items()
    ]
    verbs = {"wrong": "was wrong", "failed": "failed"}
    lines += [
        f"{r.contender} {verbs[r.status]} on {r.case}: {r.note}"
        for r in results
        if r.status in verbs
    ]
    return lines + [f"{row.case}: {row.note}" for row in results if row.status == "ok" and row.note]


def markdown(text: str) -> str:
    """Words that look like markup become code, which reads better in a terminal than escapes."""
    return " ".join(_code(w) if _MARKUP.search(w) else w for w in one_line(text).split(" "))


def fence(text: str, least: int = 1) -> str:
    """A run of backticks that is longer than any in the text."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(word: str) -> str:
    space = " " if "`" in word else ""
    return f"{fence(word)}{space}{word}{space}{fence(word)}"
