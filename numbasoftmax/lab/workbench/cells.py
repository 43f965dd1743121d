"""Puts forked source into a notebook, once.

A kernel cannot see the notebook, so it cannot know whether an earlier run added a cell. It can see
the cell that is running. So the source goes into that one, as with IPython's `%load`.
"""

import re
from typing import Any

_CALL = re.compile(r"^(?=(\w+\.)*fork\([^;\n]*\)[ \t]*(#.*)?$)", re.MULTILINE)  # a line to itself
_VARIANT = re.compile(r"^mine(?= = )|(?<=^lab\.check\()mine", re.MULTILINE)
_LAST_CHECK = re.compile(r"^(lab\.check\(\w+\))\Z", re.MULTILINE)


class _Pending:
    """What the running cell has asked for so far. A front end heeds one request a cell."""

    run: Any = None
    text = ""


def offer(shell: Any, title: str, source: str) -> None:
    request = shell.get_parent() if hasattr(shell, "get_parent") else None
    cell = (request or {}).get("content", {}).get("code")  # None in a terminal
    run = request if cell else shell.displayhook.exec_result
    pending = _Pending.text if run is not None and run is _Pending.run else ""
    text = pending or _CALL.sub("# ", cell or "")
    # The heading stops a call that could not be commented out, such as one in a loop.
    heading = f"# A fork of {title}: edit it, and run the cell."
    if heading not in text.splitlines():
        if taken := len(re.findall(r"^mine\d* = lab\.library", text, re.MULTILINE)):
            source = _VARIANT.sub(f"mine{taken + 1}", source)
        text = _LAST_CHECK.sub(r"display(\1)", text.strip())  # only a cell's last value is shown
        _Pending.run, _Pending.text = run, f"{text}\n\n{heading}\n{source}".strip()
        shell.set_next_input(_Pending.text, replace=bool(cell))
