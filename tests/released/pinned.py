"""Reads the files in this folder. Release 0.1.0 wrote them, so they are never written again."""

import re
from pathlib import Path

FOLDER = Path(__file__).parent


def lines(name):
    return (FOLDER / name).read_text(encoding="utf-8").splitlines()


def sections(name):
    """The text under each `#### title` line, by title."""
    _, *parts = re.split(r"^#### (.*)\n", "\n".join(lines(name)), flags=re.MULTILINE)
    return {title: text.strip() for title, text in zip(parts[::2], parts[1::2], strict=True)}
