"""Results on disk: a folder of CSV files, one a machine, with one row a case and contender.

People edit these files. A run rewrites only the cells that it measured, and keeps all the rest.
"""

import csv
import io
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from math import isnan, nan
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import category

from filelock import BaseFileLock, FileLock

from .colours import COLOURS

FORMAT = 1
TIMES = " \N{MULTIPLICATION SIGN} "
OURS, IN_PLACE, COPY = "numbasoftmax", "numbasoftmax in place", "copy"
PRODUCTS, BARE = "products alone", "bare autograd.Function"  # floors, as the copy is: not peers
# It ends the hardware's name when a GPU runs another card's plans, so every table and plot has it.
PLANS_ONLY = " (the cost of those plans, not that card's speed)"


@dataclass(frozen=True, kw_only=True)
class Result:
    """One row. Its numbers are whole, so no spreadsheet's decimal mark can change them."""

    format: int = FORMAT
    hardware: str
    device: str
    suite: str
    case: str
    contender: str
    status: str = "ok"  # or "skipped", "failed" or "wrong", with a `note` and no time
    nanoseconds: int | None = None
    spread_nanoseconds: int | None = None
    least_bytes: int | None = None
    peak_bytes: int | None = None
    operation: str = ""
    dtype: str = ""
    elements: int | None = None
    width: int | None = None
    note: str = ""
    date: str = ""
    commit: str = ""
    versions: str = ""


COLUMNS = [column.name for column in fields(Result)]
_NUMBERS = {column.name for column in fields(Result) if column.type is not str}
EARLIER_NOTES = "earlier notes"  # a column for those that a new result would have overwritten
_ROUTINE_NOTE = re.compile(r"(compiles=\d+|\w+ is not installed)?")  # certainly not a user's
_BYTE_ORDER_MARK = "\ufeff"


class Unreadable(ValueError):
    """A file that is not results. The message is one line, and names the file."""


def recorded() -> Path:
    """The folder of the results that come with the library."""
    packaged = Path(__file__).with_name("recorded")
    return packaged if packaged.is_dir() else Path(__file__).parents[2] / "figures" / "data"


def read_folder(folder: Path) -> list[Result]:
    return [result for path in sorted(folder.glob("*.csv")) for result in read(path)]


def read(path: Path) -> list[Result]:
    """The results in one file, as written here or as saved again by a spreadsheet."""
    return list(_results(_text(path), path))


def slug(hardware: str) -> str:
    """The stem of a machine's files."""
    return re.sub(r"[\W_]+", "-", hardware.removesuffix(PLANS_ONLY).lower()).strip("-")


class Store:
    """One machine's file. It is whole after every `add`, so an interrupted run loses nothing."""

    def __init__(self, folder: Path, hardware: str) -> None:
        self.path = folder / f"{slug(hardware)}.csv"
        self._sheet = _Sheet("", self.path)
        self._catch_up()  # an unreadable file is refused before anything is measured

    def add(self, results: Iterable[Result]) -> None:
        """Replace these cases, all their contenders at once: a ratio holds only within a run."""
        with locked(self.path.parent):
            self._catch_up()
            for case in comparisons(results):
                self._sheet.put(case.rows)
            write_whole(self.path, self._sheet.text.encode(errors="backslashreplace"))

    def _catch_up(self) -> None:
        """Someone may have changed the file. Parsing it takes as long as measuring a case."""
        text = _text(self.path) if self.path.exists() else ""
        if text != self._sheet.text:
            self._sheet = _Sheet(text, self.path)


class _Line(NamedTuple):
    """A record of the file. A title, a comment or the header has no `result`."""

    text: str
    cells: list[str]
    result: Result | None = None


class _Sheet:
    """A results file as its user left it. A line that no run replaces keeps its very bytes."""

    def __init__(self, text: str, path: Path) -> None:
        self.mark = _BYTE_ORDER_MARK if text.startswith(_BYTE_ORDER_MARK) else ""
        source = list(io.StringIO(text.removeprefix(self.mark), newline=""))
        if not text.removeprefix(self.mark).strip():
            source = [",".join(COLUMNS) + "\n"]
        heading = next((line for line in source if _is_header(line)), source[0])
        self.delimiter = max(",;\t", key=heading.count)
        self.newline = heading[len(heading.rstrip("\r\n")) :] or "\n"
        self.columns: dict[str, int] = {}  # where each of ours is
        self.lines: list[_Line] = []
        records = csv.reader(source, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        try:
            start = 0
            for cells in records:
                whole, start = "".join(source[start : records.line_num]), records.line_num
                ended = whole if whole.endswith(("\r", "\n")) else whole + self.newline
                self.lines.append(_Line(ended, cells, self._parse(cells) if self.columns else None))
                if not self.columns and whole.startswith(heading):
                    self.header, self.columns = len(self.lines) - 1, _columns(cells)
        except (ValueError, csv.Error) as error:
            raise Unreadable(f"cannot read {path}, line {records.line_num}: {error}") from None

    @property
    def text(self) -> str:
        return self.mark + "".join(line.text for line in self.lines)

    def put(self, rows: Sequence[Result]) -> None:
        """Write one case's results, each in the place of its contender's earlier one."""
        places: dict[str, int] = {}  # a second line for one contender is the user's copy
        runs: dict[str, tuple[str, ...]] = {}
        for place, (_, _, old) in enumerate(self.lines):
            if old and (old.hardware, old.case) == (rows[0].hardware, rows[0].case):
                places.setdefault(old.contender, place)
                runs.setdefault(old.contender, (old.date, old.commit, old.versions))
        end = max(places.values(), default=len(self.lines) - 1) + 1
        for row in rows:
            if (at := places.pop(row.contender, None)) is None:
                self.lines.insert(end, self._filled([], row))
                end += 1
            else:
                self.lines[at] = self._updated(self.lines[at], row)
        for contender, place in reversed(places.items()):
            # A line with another name, or that the last run did not write, is the user's own.
            if contender in COLOURS and runs[contender] == runs.get(OURS, runs[contender]):
                self.lines[place : place + 1] = self._retired(self.lines[place])

    def _updated(self, line: _Line, new: Result) -> _Line:
        """A note that the user may have typed stays, or moves aside for the new one."""
        cells, old = list(line.cells), line.result or new
        if old.note != new.note and not _ROUTINE_NOTE.fullmatch(old.note):
            if old.status == new.status == "ok" and not new.note:
                return self._filled(cells, replace(new, note=old.note))
            column = self._earlier_notes()
            cells += [""] * (column + 1 - len(cells))
            if (note := to_cell(old.note)) not in cells[column]:
                cells[column] = f"{cells[column]} | {note}" if cells[column] else note
        return self._filled(cells, new)

    def _retired(self, line: _Line) -> list[_Line]:
        """A contender that this run left out loses its time, and its line unless it has remarks."""
        assert line.result
        ours = {self.columns[name] for name in COLUMNS}
        remarks = [cell for place, cell in enumerate(line.cells) if cell and place not in ours]
        if not remarks and _ROUTINE_NOTE.fullmatch(line.result.note):
            return []
        untimed = replace(line.result, status="skipped", nanoseconds=None, spread_nanoseconds=None)
        return [self._filled(line.cells, replace(untimed, peak_bytes=None))]

    def _earlier_notes(self) -> int:
        """Where that column is. The first call adds it, beyond every cell that there is."""
        if EARLIER_NOTES not in self.columns:
            self.columns[EARLIER_NOTES] = width = max(len(line.cells) for line in self.lines)
            names = self.lines[self.header].cells
            self.lines[self.header] = self._line(
                [*names, *[""] * (width - len(names)), EARLIER_NOTES]
            )
        return self.columns[EARLIER_NOTES]

    def _filled(self, cells: list[str], row: Result) -> _Line:
        cells = cells + [""] * (len(self.lines[self.header].cells) - len(cells))
        for name, value in vars(row).items():
            cells[self.columns[name]] = "" if value is None else to_cell(str(value))
        return self._line(cells)._replace(result=row)

    def _line(self, cells: list[str]) -> _Line:
        csv.writer(text := io.StringIO(), delimiter=self.delimiter).writerow(cells)
        return _Line(text.getvalue().removesuffix("\r\n") + self.newline, cells)

    def _parse(self, cells: Sequence[str]) -> Result | None:
        row = {n: from_cell(cells[k].strip()) for n, k in self.columns.items() if k < len(cells)}
        has_format = re.fullmatch(r"\d[\d.,eE+]*", row.get("format", ""))
        is_named = all(row.get(name) for name in ("hardware", "case", "contender", "status"))
        if not (is_named or (has_format and row.get("device") in ("cpu", "gpu"))):
            return None
        if row.get("format") and _whole("format", row["format"]) != FORMAT:
            raise ValueError(
                f"the format is {row['format']!r}, and this release reads format {FORMAT}"
            )
        if missing := [name for name in COLUMNS if name not in row]:
            raise ValueError(f"the line ends before its {missing[0]!r}")
        values: dict[str, Any] = {
            n: _whole(n, row[n]) if n in _NUMBERS else row[n] for n in COLUMNS
        }
        if values["status"] == "ok" and not values["nanoseconds"]:
            raise ValueError("the status is ok, but there is no time")
        values["format"] = FORMAT
        return Result(**values)


def _text(path: Path) -> str:
    try:
        return path.read_bytes().decode()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or "it is not UTF-8 text; save it as CSV UTF-8"
        raise Unreadable(f"cannot read {path}: {reason}") from None


@lru_cache(maxsize=8)  # the workbench looks through the recorded times for each variant
def _results(text: str, path: Path) -> list[Result]:
    return [line.result for line in _Sheet(text, path).lines if line.result]


def _is_header(line: str) -> bool:
    return {"hardware", "contender", "spread_nanoseconds"} <= set(re.findall(r"\w+", line.lower()))


def _columns(header: Sequence[str]) -> dict[str, int]:
    """A user's column may share a name with one of ours, so the exact spelling goes first."""
    places: dict[str, int] = {}
    for spelling in (str.strip, lambda name: name.strip().lower()):
        for place, name in enumerate(header):
            places.setdefault(spelling(name), place)
    if missing := [name for name in COLUMNS if name not in places]:
        raise ValueError(f"there is no {missing[0]!r}; a line must name the columns")
    return {name: places[name] for name in (*COLUMNS, EARLIER_NOTES) if name in places}


def _whole(name: str, text: str) -> int | None:
    if not text:
        return None
    if re.fullmatch(r"\d+|[1-9]\d{0,2}([,. ']\d{3})+", text := " ".join(text.split())):
        return int(re.sub(r"\D", "", text))
    if re.fullmatch(r"\d+([,.]\d+)?([eE]\+?\d{1,2})?", text):
        return round(float(text.replace(",", ".")))
    raise ValueError(f"{name} is {text!r}, but must be a whole number")


# A case's results, read as ratios


class Comparison:
    """All the rows of one case on one machine. A figure is NaN where its row has none."""

    def __init__(self, rows: Sequence[Result]) -> None:
        self.rows = rows

    @property
    def facts(self) -> Result:
        """Any row, for the columns that they all share."""
        return self.rows[0]

    @property
    def name(self) -> str:
        return self.facts.case

    @property
    def width(self) -> int:
        return self.facts.width or 1

    @property
    def height(self) -> int:
        """How many rows of logits the case has."""
        return (self.facts.elements or 1) // self.width

    @property
    def timed(self) -> list[str]:
        """The contenders that have a time, without the copy."""
        return [row.contender for row in self.rows if row.nanoseconds and row.contender != COPY]

    @property
    def best_peer(self) -> str:
        peers = [name for name in self.timed if name not in (OURS, IN_PLACE, PRODUCTS, BARE)]
        return min(peers, key=self.seconds, default="")

    def row(self, contender: str) -> Result | None:
        return next((row for row in self.rows if row.contender == contender), None)

    def seconds(self, contender: str = OURS) -> float:
        row = self.row(contender)
        return row.nanoseconds / 1e9 if row and row.nanoseconds else nan

    def mebibytes(self, contender: str = OURS) -> float:
        """Its peak memory."""
        row = self.row(contender)
        return nan if not row or row.peak_bytes is None else row.peak_bytes / 2**20

    def share(self, contender: str = OURS) -> float:
        """Of the copy limit: the time of a copy of the least bytes, over the contender's time."""
        return self.seconds(COPY) / self.seconds(contender)

    def speedup(self, over: str | None = None) -> float:
        """Of the library over a peer, by default the best."""
        return self.seconds(over or self.best_peer) / self.seconds()


def comparisons(results: Iterable[Result]) -> list[Comparison]:
    """One for each machine and case, in their order."""
    cases: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        cases.setdefault((result.hardware, result.case), []).append(result)
    return [Comparison(rows) for rows in cases.values()]


def of_one_machine(cases: Sequence[Comparison]) -> list[Comparison]:
    """The cases of the machine that has the most times among them; among equals, the newest."""
    newest = sorted(cases, key=lambda case: case.facts.date, reverse=True)
    times = Counter(row.hardware for case in newest for row in case.rows if row.nanoseconds)
    chosen = [hardware for hardware, _ in times.most_common(1)]
    return [case for case in cases if case.facts.hardware in chosen]


def contenders(cases: Sequence[Comparison]) -> list[str]:
    """Those with a time, in one order everywhere."""
    names = dict.fromkeys(name for case in cases for name in case.timed)
    return [name for name in dict.fromkeys([*COLOURS, *names]) if name in names]


# Writing where other runs write too

LOCK = ".numbasoftmax.lock"


def locked(folder: Path) -> BaseFileLock:
    """Hold this from reading what a file is made from until that file is written."""
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / LOCK)


def write_whole(path: Path, content: bytes) -> None:
    """A reader, or a run after an interrupt, finds the old file or the new one, never a part."""
    path = path.resolve()  # a link stays a link
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    try:
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


# A user's name stays text, where a terminal or a spreadsheet would read it as something else

# Where a spreadsheet may start a cell, whichever of the delimiters its locale uses.
_CELL_START = r"((?:^|[;\t\r\n])\s*)"
_FORMULA = r"(?='*[-=+@])"


def spelled_out(character: str) -> str:
    r"""As in a Python string: `\n`, `\u4e2d`."""
    return character.encode("unicode_escape").decode()


def one_line(text: str) -> str:
    """With line breaks, control codes and a file name's undecodable bytes spelled out."""
    return "".join(spelled_out(c) if category(c) in ("Cc", "Cs", "Zl", "Zp") else c for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def duration(seconds: float) -> str:
    if isnan(seconds):
        return ""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.{2 if seconds * scale < 10 else 1}f} {unit}"


def spelled(name: str) -> str:
    """A case's name with its shape as a reader would write it. A file's name stays as it is."""
    shape = re.compile(r"(?<!\S)\d+(x\d+)*(?!\S)")
    return shape.sub(lambda m: TIMES.join(f"{int(n):,}" for n in m[0].split("x")), name, 1)


def to_cell(text: str) -> str:
    """An apostrophe goes before whatever a spreadsheet would run as a formula."""
    return re.sub(_CELL_START + _FORMULA, r"\1'", text)


def from_cell(text: str) -> str:
    return re.sub(f"{_CELL_START}'{_FORMULA}", r"\1", text)
