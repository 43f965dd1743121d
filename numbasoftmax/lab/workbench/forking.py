"""The real source of a variant or a formula: to read, or in the notebook to edit."""

import ast
import inspect
import json
import re
import sys
from importlib.util import resolve_name
from itertools import chain
from textwrap import dedent
from typing import Any, NamedTuple

from IPython import get_ipython

import numbasoftmax as ns

from ...graph.nodes import Graph, identifier, unused
from ...graph.stages import graphs_of
from ...job import rounds_of
from ..exporting.page import Page
from ..implementations import Variant
from ..ladder import RUNGS, TOP, pieces, warp
from ..problems import formula_of, problem_of
from ..results import OURS
from .display import Text
from .library import (
    GRAPHS,
    OPERATIONS,
    STAGED,
    Library,
    defined_in,
    function_running,
    library_parts,
    named_graphs,
    operation_class,
)
from .lookup import is_public, pick, resolve
from .snapshots import replaces_helper

LANGUAGE = "numbasoftmax.gpu.language"  # which has all that the library's GPU code uses
MAIN_KERNEL = ("row_kernel", "whole_row")  # with `Softmax`, what "numbasoftmax" stands for
_CALL = re.compile(r"^(?=(\w+\.)*fork\([^;\n]*\)[ \t]*(#.*)?$)", re.MULTILINE)  # a line to itself
_VARIANT = re.compile(r"^mine(?= = )|(?<=^lab\.check\()mine", re.MULTILINE)
_LAST_CHECK = re.compile(r"^(lab\.check\(\w+\))\Z", re.MULTILINE)


class _Piece(NamedTuple):
    """What one name stands for."""

    bodies: list[Any]
    edits: list[Any]  # those of the bodies that `lab.library` is given
    operation: Any = None  # that checks them: a formula, or the name of a public function
    stages: tuple[Any, ...] = ()  # the first of the bodies of each, if it runs in stages


def source(*names: Any, device: str = "gpu") -> Text:
    """The source of variants, of the device functions that they use, or of a formula's kernel.

    An operation has a kernel for each `device`. The ladder's top rung is a whole file.
    """
    if len(names) == 1 and isinstance(names[0], str) and names[0] in TOP:
        return Text.of(inspect.getsource(warp).strip(), "python")
    found = [_piece(name, device) for name in names]
    titles = {body: f"# Stage {n}\n" for piece in found for n, body in enumerate(piece.stages, 1)}
    texts = [titles.get(body, "") + _text(body) for body in _bodies(found)]
    return Text.of("\n\n".join(texts).strip(), "python")


def fork(*names: Any, device: str = "gpu", plain: bool = False) -> None:
    """Put `source(*names)` in place of this call, to edit and run.

    Outside IPython it prints the source, and so it does on Colab, which lets no cell be rewritten.
    With `plain`, a formula becomes the kernel that `export` writes, as a `lab.kernel`.
    """
    text = cell(*names, device=device, plain=plain)
    shell = get_ipython()
    if not shell or type(shell).__module__.startswith("google.colab"):
        print(text)
    elif plain:
        offer(shell, f"{Page(names[0]).problem.name} as a plain kernel", text)
    else:
        titles = (n if isinstance(n, str) else _piece(n, device).bodies[-1].__name__ for n in names)
        offer(shell, ", ".join(titles) + (" for the CPU" if device == "cpu" else ""), text)


def cell(*names: Any, device: str = "gpu", plain: bool = False) -> str:
    if not names:
        raise ValueError("name what to fork: a formula, or one of lab.variants()")
    if plain:
        if len(names) > 1 or device != "gpu":
            raise ValueError("plain=True makes a GPU kernel of one formula: call lab.fork for each")
        return _plain(names[0])
    if top := [rung for rung in TOP.values() if any(n is rung or n == rung.name for n in names)]:
        if len(names) > 1:
            raise ValueError(f"{top[0].name} is a whole page: call lab.fork for it alone")
        return _top(top[0])
    found = [_piece(name, device) for name in names]
    if any(piece.stages for piece in found):
        raise ValueError(
            "it selects or gathers, and so runs in stages, which cannot be edited. "
            "lab.source shows them. Each kernel that lab.explain names forks by its name"
        )
    bodies, texts, ending, members = _bodies(found), [], "", {"numbasoftmax": {"lab"}}
    for body in bodies:
        text = _text(body)
        if "@lab." in text:
            name = f"my_{body.__name__}"
            text = text.replace(f"def {body.__name__}(", f"def {name}(", 1)
            ending += f"lab.check({name})\n"
        elif body.__module__ == pieces.__name__:
            text = f"@replaces_helper  # in every kernel of this notebook, however deep\n{text}"
            members[replaces_helper.__module__] = {"replaces_helper"}
        texts.append(text)
    if edits := [*dict.fromkeys(edit.__name__ for piece in found for edit in piece.edits)]:
        operations = [*dict.fromkeys(piece.operation for piece in found if piece.operation)]
        if len(operations) > 1 and not all(isinstance(each, str) for each in operations):
            raise ValueError("a fork is checked against one formula: call lab.fork for each")
        if operations and not isinstance(operations[0], str):
            edits.append(f"operation={_variable(operations[0], members)}")
        elif operations and operations[0] != "softmax":
            edits.append(f'operation="{operations[0]}"')
        ending += f"mine = lab.library({', '.join(edits)})\nlab.check(mine)\n"
    return "\n\n".join([_imports(bodies, members), *texts, ending]).strip()


def _plain(given: Any) -> str:
    page, members = Page(given), {"numbasoftmax": {"lab"}}
    formula, backward = formula_of(given)
    if formula:
        reference = f"reference={_variable(formula, members)}" + (".backward" if backward else "")
    else:
        reference = f'operation="{given.__name__}"'
    return page.cell(reference, _imports([], members))


def _top(rung: Variant) -> str:
    """The whole of `warp.py`, with the workbench in place of its launcher."""
    text = inspect.getsource(warp)
    text = text[text.index("import math") : text.index("@functools.cache")]
    text = text.replace("import numpy as np\n", "")
    text = text.replace("\n\ninline = ", "\n\nfrom numbasoftmax import lab\n\ninline = ")
    head = f"""@lab.kernel(
    operation="{rung.operation}",
    dtype={json.dumps(rung.dtypes)},
    widest=lambda threads, tile: threads * tile,
    fit=launch_shape,  # without this line, the defaults below serve every width
    fastmath=True,
)
def my_{rung.name}("""
    text = text.replace("@inline\ndef warp_softmax(", head)
    return text.replace("= False", f"= {rung.settings['log']}") + f"lab.check(my_{rung.name})"


def _bodies(found: list[_Piece]) -> list[Any]:
    return list(dict.fromkeys(body for piece in found for body in piece.bodies))


def _piece(given: Any, device: str) -> _Piece:
    if device not in ("cpu", "gpu"):
        raise ValueError(f"device is {device!r}, but must be 'cpu' or 'gpu'")
    if isinstance(given, str):
        if given in named_graphs():
            return _generated(named_graphs()[given], device)
        parts = library_parts() | defined_in(pieces)
        given = pick(given, {**RUNGS, **parts, OURS: Library(OURS, None, None)})
    if formula := formula_of(given)[0]:
        return _generated(problem_of(given).computed, device, formula)
    given = resolve(given) if is_public(given) else given
    if isinstance(given, Library):
        if given.edits:
            bodies = [body for edit in given.edits for body in rounds_of(edit)]
            return _Piece(bodies, list(given.edits), given.operation)
        if given.operation in STAGED:
            return _generated(STAGED[given.operation], device)
        if given.operation not in (None, *GRAPHS):
            raise ValueError(f"ns.{given.operation} runs no kernel, so it has no source here")
        piece = _generated(GRAPHS[given.operation or "softmax"], device)
        if given.operation in OPERATIONS:
            return piece._replace(operation=given.operation)
        if given.operation or device == "cpu":
            return piece
        kernel = [library_parts()[name] for name in MAIN_KERNEL]
        return _Piece(piece.bodies + kernel, piece.edits + kernel)
    body = given.body if isinstance(given, Variant) else given
    body = getattr(body, "py_func", body)
    is_part = body in library_parts().values()
    if device == "cpu" and is_part:
        raise ValueError(f"{body.__name__} is GPU code. On the CPU, operations and formulas fork")
    return _Piece([body], [body] * is_part)


def _generated(graph: Graph, device: str, operation: Any = None) -> _Piece:
    if graph.has_short_rows:
        stages = [rounds_of(operation_class(each, device)) for each in graphs_of(graph)]
        return _Piece([*chain(*stages)], [], stages=tuple(rounds[0] for rounds in stages))
    made = operation_class(graph, device)
    return _Piece(rounds_of(made), [made], operation or function_running(graph))


def _variable(formula: Any, members: dict[str, set[str]]) -> str:
    """The notebook's own name for a formula, or else one to import, which joins `members`."""
    shell, function = get_ipython(), formula.function
    scopes = {"": shell.user_ns} if shell else {}
    scopes |= {"numbasoftmax": vars(ns), function.__module__: getattr(function, "__globals__", {})}
    for home, scope in scopes.items():
        names = [n for n, v in scope.items() if n[0] != "_" and formula_of(v) == (formula, False)]
        if names:
            name = formula.__name__ if formula.__name__ in names else names[0]
            if home in ("", "__main__"):
                return str(name)
            free = unused(name, scopes.get("", ()))  # the notebook may have an `entropy` of its own
            members.setdefault(home, set()).add(name if free == name else f"{name} as {free}")
            return free
    if shell:
        raise ValueError("the fork needs a name for this formula: assign it to a variable first")
    return identifier(formula.name)


def _text(body: Any) -> str:
    if not inspect.isclass(body) or body.__module__ != "__main__":
        return dedent(inspect.getsource(body))
    # Python cannot find a class in a notebook, but its methods know their cell.
    method = next(filter(inspect.isroutine, vars(body).values()))
    text = "".join(inspect.findsource(inspect.unwrap(method))[0])
    node = next(n for n in ast.parse(text).body if getattr(n, "name", None) == body.__name__)
    return f"{ast.get_source_segment(text, node)}\n"


def _imports(bodies: list[Any], members: dict[str, set[str]]) -> str:
    """What the bodies need from their modules. Those of a notebook have it already."""
    lines = set()
    for body in bodies:
        module = sys.modules[body.__module__]
        if module.__name__ == "__main__":
            continue
        own = LANGUAGE if module.__name__.startswith("numbasoftmax.gpu.") else module.__name__
        used = {n.id for n in ast.walk(ast.parse(_text(body))) if isinstance(n, ast.Name)}
        wanted = (used & vars(module).keys()) - {other.__name__ for other in bodies}
        for node in ast.parse(inspect.getsource(module)).body:
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            for alias in [a for a in node.names if (a.asname or a.name) in wanted]:
                wanted.remove(alias.asname or alias.name)
                if isinstance(node, ast.Import):
                    lines.add(f"import {ast.unparse(alias)}")
                else:
                    home = resolve_name("." * node.level + (node.module or ""), module.__package__)
                    home = own if home.startswith("numbasoftmax") and own == LANGUAGE else home
                    members.setdefault(home, set()).add(ast.unparse(alias))
        members.setdefault(own, set()).update(wanted)
    imports = [f"from {home} import {', '.join(sorted(m))}" for home, m in members.items() if m]
    others = sorted(line for line in imports if not line.startswith("from numbasoftmax"))
    groups = sorted(lines), others, sorted(set(imports) - set(others))
    return "\n\n".join("\n".join(group) for group in groups if group) + "\n"


class _Pending:
    """What the running cell has asked for so far. A front end heeds one request a cell."""

    run: Any = None
    text = ""


def offer(shell: Any, title: str, source: str) -> None:
    """Put forked source into a notebook, once.

    A kernel cannot see the notebook, so it cannot know whether an earlier run added a cell. It can
    see the cell that is running. So the source goes into that one, as with IPython's `%load`.
    """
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
