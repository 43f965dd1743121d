"""Which edits of the library a check really ran. A kernel that never runs is never wrong."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from numbasoftmax.lab.workbench.library import Library
from numbasoftmax.lab.workbench.parts import GRAPHS, class_name


@contextmanager
def unreached(variant: Library) -> Iterator[set[str]]:
    """The names of its edits, each of which leaves the set once the simulator has called it."""
    waiting = {edit.__name__ for edit in variant.edits}
    if variant.device == "cpu":  # compiled code cannot be watched, but the name tells
        yield set() if variant.problem else waiting - {class_name(GRAPHS[str(variant.operation)])}
        return
    names = {_place(code): edit.__name__ for edit in variant.edits for code in _codes(edit)}
    before = sys.getprofile()

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            waiting.discard(names.get(_place(frame.f_code), ""))
            if not waiting:  # watching makes the simulator several times slower
                sys.setprofile(before)

    sys.setprofile(note)
    try:
        yield waiting
    finally:
        sys.setprofile(before)


def _codes(edit: Any) -> list[CodeType]:
    members = (
        [member for _, member in inspect.getmembers(edit)] if inspect.isclass(edit) else [edit]
    )
    functions = (getattr(member, "py_func", member) for member in members)
    return [function.__code__ for function in functions if inspect.isfunction(function)]


def _place(code: CodeType) -> tuple[str, int]:
    """What runs is a copy, with its settings bound."""
    return code.co_filename, code.co_firstlineno
