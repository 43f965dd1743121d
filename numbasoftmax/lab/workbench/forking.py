"""A variant's real source: to read, or in a new cell to edit."""

import ast
import inspect
import sys
from importlib.util import resolve_name
from textwrap import dedent
from typing import Any

from IPython import get_ipython

from numbasoftmax.job import rounds_of
from numbasoftmax.lab.contenders import LIBRARY
from numbasoftmax.lab.ladder import RUNGS, pieces
from numbasoftmax.lab.results import OURS
from numbasoftmax.lab.workbench.display import Text
from numbasoftmax.lab.workbench.lookup import is_public, pick, resolve
from numbasoftmax.lab.workbench.parts import (
    GRAPHS,
    defined_in,
    library_parts,
    operation_class,
    released_parts,
)
from numbasoftmax.lab.workbench.variant import Library, Variant
from numbasoftmax.ops.formula import Formula

MAIN_PARTS = ("Softmax", "row_kernel", "whole_row")  # what "numbasoftmax" stands for


def source(*names: Any) -> Text:
    """The source of variants, of the device functions that they use, or of a formula's kernel."""
    return Text.of("\n\n".join(map(_text, _bodies(names))).strip(), "python")


def fork(*names: Any) -> None:
    """Put `source(*names)` in a new cell, ready to edit and run. Outside IPython, print it."""
    if shell := get_ipython():
        shell.set_next_input(cell(*names))
    else:
        print(cell(*names))


def cell(*names: Any) -> str:
    bodies = _bodies(names)
    edits = [body.__name__ for body in bodies if _is_edit(body)]
    texts, ending = [], ""
    for body in bodies:
        text = _text(body)
        if "@lab." in text:
            name = f"my_{body.__name__}"
            text = text.replace(f"def {body.__name__}(", f"def {name}(", 1)
            ending += f"lab.check({name})\n"
        texts.append(text)
    if edits:
        timed = [name for name in LIBRARY[0].operations if _operation(name) in bodies]
        operation = f', operation="{timed[0]}"' if timed and timed[0] != "softmax" else ""
        ending += f"mine = lab.library({', '.join(edits)}{operation})\nlab.check(mine)\n"
    return "\n\n".join([_imports(bodies), *texts, ending]).strip()


def _is_edit(body: Any) -> bool:
    """Whether it can stand in for a part of a public function."""
    known = *library_parts().values(), *released_parts().values()
    return body in known or body in map(_operation, GRAPHS)


def _bodies(names: tuple[Any, ...]) -> list[Any]:
    bodies: list[Any] = []
    for name in names:
        if isinstance(name, str):
            known = {
                **RUNGS,
                **library_parts(),
                **released_parts(),
                **defined_in(pieces),
                OURS: Library(OURS, None, None),
            }
            name = pick(name, known)
        name = getattr(name, "formula", name)
        if isinstance(name, Formula):
            bodies += rounds_of(operation_class(name.graph()))
            continue
        name = resolve(name) if is_public(name) else name
        if isinstance(name, Library) and (name.edits or name.operation):
            bodies += name.edits or [_operation(name.operation or "")]
        elif isinstance(name, Library):
            bodies += [library_parts()[part] for part in MAIN_PARTS]
        else:
            body = vars(name)["body"] if isinstance(name, Variant) else name
            bodies.append(getattr(body, "py_func", body))
    return list(dict.fromkeys(bodies))


def _operation(function: str) -> Any:
    """The class behind a public function."""
    return operation_class(GRAPHS[function])


def _text(body: Any) -> str:
    if not inspect.isclass(body) or body.__module__ != "__main__":
        return dedent(inspect.getsource(body))
    # Python cannot find a class in a notebook, but its methods know their cell.
    method = next(filter(inspect.isroutine, vars(body).values()))
    text = "".join(inspect.findsource(inspect.unwrap(method))[0])
    node = next(n for n in ast.parse(text).body if getattr(n, "name", None) == body.__name__)
    return f"{ast.get_source_segment(text, node)}\n"


def _imports(bodies: list[Any]) -> str:
    """What the bodies need from their modules. Those of a notebook have it already."""
    lines, members = set(), {"numbasoftmax": {"lab"}}
    for body in bodies:
        module = sys.modules[body.__module__]
        if module.__name__ == "__main__":
            continue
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
                    members.setdefault(home, set()).add(ast.unparse(alias))
        members.setdefault(module.__name__, set()).update(wanted)
    imports = [f"from {home} import {', '.join(sorted(m))}" for home, m in members.items() if m]
    others = sorted(line for line in imports if not line.startswith("from numbasoftmax"))
    groups = sorted(lines), others, sorted(set(imports) - set(others))
    return "\n\n".join("\n".join(group) for group in groups if group) + "\n"
