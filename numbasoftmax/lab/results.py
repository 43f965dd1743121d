"""Results on disk: a folder of CSV files, one a machine, with one row a case and contender."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from pathlib import Path

from numbasoftmax.lab.files import locked, write_whole
from numbasoftmax.lab.names import from_cell, to_cell

FORMAT = 1
OURS, IN_PLACE, COPY = "numbasoftmax", "numbasoftmax in place", "copy"
PRODUCTS, BARE = "products alone", "bare autograd.Function"  # floors, as the copy is: not peers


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


class Unreadable(ValueError):
    """A file that is not results. The message is one line, and names the file."""


def recorded() -> Path:
    """The folder of the results that come with the library."""
    packaged = Path(__file__).with_name("recorded")
    return packaged if packaged.is_dir() else Path(__file__).parents[2] / "figures" / "data"


def read_folder(folder: Path) -> list[Result]:
    return [result for path in sorted(folder.glob("*.csv")) for result in read(path)]


def read(path: Path) -> list[Result]:
    """The rows of one file, as written here or as saved again by a spreadsheet."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or "it is not UTF-8 text; save it as CSV UTF-8"
        raise Unreadable(f"cannot read {path}: {reason}") from None
    return list(_rows(text, path))


@lru_cache(maxsize=8)  # the workbench looks through the recorded times for each variant
def _rows(text: str, path: Path) -> list[Result]:
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    lines = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = [name.strip().lower() for name in next(lines, [])]
        rows = [_parse(header, cells) for cells in lines if any(map(str.strip, cells))]
        if header and "format" not in header:  # a file of one line, which a run must not replace
            raise ValueError("there is no 'format'; the first line must name the columns")
        return rows
    except (ValueError, csv.Error) as error:
        raise Unreadable(f"cannot read {path}, line {lines.line_num}: {error}") from None


def slug(hardware: str) -> str:
    """The stem of a machine's files."""
    return re.sub(r"[\W_]+", "-", hardware.lower()).strip("-")


class Store:
    """One machine's file. It is whole after every `add`, so an interrupted run loses nothing."""

    def __init__(self, folder: Path, hardware: str) -> None:
        self.path = folder / f"{slug(hardware)}.csv"
        self._content: bytes | None = None  # of the file, when `_lines` were made
        self._lines: dict[tuple[str, str], str] = {}
        self._catch_up()  # an unreadable file is refused before anything is measured

    def add(self, results: Iterable[Result]) -> None:
        """Replace these cases, all their contenders at once: a ratio holds only within a run."""
        with locked(self.path.parent):
            self._catch_up()
            self._lines |= _lines(results)
            text = "".join([",".join(COLUMNS), "\n", *self._lines.values()])
            self._content = text.encode(errors="backslashreplace")
            write_whole(self.path, self._content)

    def _catch_up(self) -> None:
        """Another run may have added cases. Parsing them all takes as long as measuring one."""
        content = self.path.read_bytes() if self.path.is_file() else None
        if content is None or content != self._content:
            self._lines = _lines(read(self.path) if self.path.exists() else [])
            self._content = content


def by_case(results: Iterable[Result]) -> dict[tuple[str, str], list[Result]]:
    """The results under their hardware and case, in their order."""
    cases: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        cases.setdefault((result.hardware, result.case), []).append(result)
    return cases


def _lines(results: Iterable[Result]) -> dict[tuple[str, str], str]:
    lines = {}
    for case, rows in by_case(results).items():
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(_cells, rows))
        lines[case] = text.getvalue()
    return lines


def _cells(row: Result) -> list[object]:
    return [to_cell(value) if isinstance(value, str) else value for value in vars(row).values()]


def _parse(header: Sequence[str], cells: Sequence[str]) -> Result:
    row = {name: from_cell(cell.strip()) for name, cell in zip(header, cells, strict=False)}
    if "format" in row and _whole("format", row["format"]) != FORMAT:
        raise ValueError(f"the format is {row['format']!r}, and this release reads format {FORMAT}")
    if missing := [name for name in COLUMNS if name not in row]:
        raise ValueError(f"there is no {missing[0]!r}; the first line must name the columns")
    result = Result(**{n: _whole(n, row[n]) if n in _NUMBERS else row[n] for n in COLUMNS})  # type: ignore[arg-type]
    if result.status == "ok" and not result.nanoseconds:
        raise ValueError("the status is ok, but there is no time")
    return result


def _whole(name: str, text: str) -> int | None:
    if not text:
        return None
    if re.fullmatch(r"\d+|[1-9]\d{0,2}([,. ']\d{3})+", text := " ".join(text.split())):
        return int(re.sub(r"\D", "", text))
    if re.fullmatch(r"\d+([,.]\d+)?([eE]\+?\d{1,2})?", text):
        return round(float(text.replace(",", ".")))
    raise ValueError(f"{name} is {text!r}, but must be a whole number")
