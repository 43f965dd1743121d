"""What each formula computes now, in a form that `torch.compile` checks before every call.

The compiler cannot trace a formula, and a result that it assumes constant would go stale. But it
reads a module's attribute as it is, and guards on its value. So a question is an attribute's name.
"""

import weakref
from typing import Any

from ..ops.formula import Formula
from ._program import text_of

_formulas: weakref.WeakValueDictionary[int, Formula] = weakref.WeakValueDictionary()
_made: list[Formula] = []  # inside a compiled function, where nothing else holds them


def watch(function: Any) -> None:
    if id(function) not in _formulas and not isinstance(function, Formula):
        _made.append(Formula(function))
        _formulas[id(function)] = _made[-1]
    _formulas.setdefault(id(function), function)


def bound(formula: Formula, rows: Any, values: dict[str, Any]) -> tuple[Any, ...]:
    """The program; whether it gives a tuple; and the rows and the row values, as named pairs."""
    graph, rows, values = formula.bind(rows, values)
    named = tuple(zip(graph.inputs, rows, strict=True)), tuple(values.items())
    return text_of(formula, graph), graph.tupled, *named


def __getattr__(question: str) -> tuple[Any, ...]:
    """`bound`, for a formula's id and a word for each argument, which stands in for it.

    The word is a row's place or a keyword, after an underscore if the argument is None.
    """
    identity, *words = question.split("__and__")
    if not identity.startswith("formula_"):
        raise AttributeError(f"module {__name__!r} has no attribute {question!r}")
    given = {word[1:]: None if word[0] == "_" else word[1:] for word in words}
    rows = [given.pop(word) for word in list(given) if word.isdigit()]
    return bound(_formulas[int(identity.removeprefix("formula_"))], rows, given)
