"""Keeps a user's name as text, where Markdown or a spreadsheet would read it as something else."""

import re
from unicodedata import category

# An underscore inside a word, as in log_softmax, is no emphasis.
_MARKUP = re.compile(r"[\\`*<>&\[\]$~|]|(?<!\w)_|_(?!\w)")
# Where a spreadsheet may start a cell, whichever of the delimiters its locale uses.
_CELL_START = r"((?:^|[;\t\r\n])\s*)"
_FORMULA = r"(?='*[-=+@])"


def spelled_out(character: str) -> str:
    r"""As in a Python string: `\n`, `\u4e2d`."""
    return character.encode("unicode_escape").decode()


def one_line(text: str) -> str:
    """With line breaks, control codes and a file name's undecodable bytes spelled out."""
    return "".join(spelled_out(c) if category(c) in ("Cc", "Cs", "Zl", "Zp") else c for c in text)


def markdown(text: str) -> str:
    """Words that look like markup become code, which reads better in a terminal than escapes."""
    return " ".join(_code(w) if _MARKUP.search(w) else w for w in one_line(text).split(" "))


def fence(text: str, least: int = 1) -> str:
    """A run of backticks that is longer than any in the text."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def to_cell(text: str) -> str:
    """An apostrophe goes before whatever a spreadsheet would run as a formula."""
    return re.sub(_CELL_START + _FORMULA, r"\1'", text)


def from_cell(text: str) -> str:
    return re.sub(f"{_CELL_START}'{_FORMULA}", r"\1", text)


def _code(word: str) -> str:
    space = " " * ("`" in word)
    return f"{fence(word)}{space}{word}{space}{fence(word)}"
