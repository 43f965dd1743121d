"""Nodes as lines of Python that a person can read: the formula's names, and a step a line."""

import ast
import hashlib
import linecache
import math
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from types import ModuleType
from typing import Any

from .names import identifier, unused
from .nodes import Node, ordered
from .primitives import CALL, COMPARE, PRIMITIVES, UNARY
from .rounds import Operation, is_hook, is_summary

LONGEST = 56  # characters in an expression that gets no line of its own
# For what the formula left unnamed. Any other value is named for its operation.
_NOUNS = {
    "peak": "row_max",
    "add": "added", "subtract": "difference", "multiply": "product", "divide": "quotient",
    "negative": "negated", "where": "chosen", "sum": "total", "pick": "picked", "exp": "exps",
    "exp_gap": "exps", "log": "logs", "sqrt": "root", "absolute": "magnitude", "tempered": "scaled",
    "weighted": "term", "is_kept": "kept", "keep_scale": "scale", "tanh": "squashed",
    "root": "threshold", "lookup": "entries", "quick_log": "logs", "capped": "squashed",
}  # fmt: skip


def literal(value: float) -> str:
    return (
        repr(value)
        if math.isfinite(value)
        else repr(value).replace("inf", "math.inf").replace("nan", "math.nan")
    )


def class_names(operation: Operation) -> list[str]:
    """One for each round. The last is the operation's own."""
    name = identifier("".join(word.capitalize() for word in identifier(operation.name).split("_")))
    name = unused(name, ("FLOAT", "LOWEST"))
    return [f"{name}Round{k + 1}" for k in range(len(operation.rounds) - 1)] + [name]


def as_class(name: str, attributes: Sequence[str], functions: Sequence[str]) -> str:
    methods = [f"@staticmethod\n{function}" for function in functions]
    return f"class {name}:\n" + textwrap.indent("\n".join([*attributes, "", *methods]), "    ")


def as_tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


class Writer:
    """Gives each node one name in all the functions of an operation.

    `spell(node)` is a device's template for a node, or None for the one that all share. `{}`
    stands for each argument, or for each of the nodes that come with the template. `filled`
    is its template for a constant that stands alone.
    """

    def __init__(
        self,
        operation: Operation,
        language: ModuleType,
        spell: Callable[[Node], Any],
        filled: str,
    ) -> None:
        self.labels = operation.labels
        self.language = language
        self.spell, self.filled = spell, filled
        self.names: dict[Node, str] = {}
        self.taken = set(vars(language))
        self.taken.update(class_names(operation))
        self.taken |= {
            "math",
            "params",
            "slice",
            "row",
            "held",
            "state",
            "live",
            "at",
            "sums",
            "maxes",
        }

    def name(self, value: Node) -> str:
        if value not in self.names:
            label = self.labels.get(value) or _NOUNS.get(value.op)
            if value.op == "own_peak":
                label = f"own_{self.name(value.args[0]).removeprefix('row_')}"
            elif value.op in ("input", "value", "integer"):
                label = value.data
            self.names[value] = unused(
                identifier(label or ("test" if value.boolean else value.op)), self.taken
            )
            self.taken.add(self.names[value])
        return self.names[value]

    def module(self, text: str) -> str:
        """The text, under the imports that it needs."""
        used = {each.id for each in ast.walk(ast.parse(text)) if isinstance(each, ast.Name)}
        lines = ["import math\n"] * ("math" in used)
        if needed := sorted(used.intersection(vars(self.language)) - {"math"}):
            lines.append(f"from {self.language.__name__} import {', '.join(needed)}")
        return "\n".join(lines) + f"\n\n\n{text}"


class Body:
    """The lines of one function, which computes the `roots` from what is `given`."""

    def __init__(self, writer: Writer, roots: Iterable[Node], given: Collection[Node] = ()) -> None:
        self.writer, self.given, self.lines = writer, set(given), list[str]()
        self.texts: dict[Node, tuple[str, int]] = {}
        roots = list(roots)
        self.needs = ordered(roots, arguments=self.arguments)
        self.uses = Counter([*roots, *(arg for each in self.needs for arg in self.arguments(each))])

    def arguments(self, value: Node) -> Sequence[Node]:
        if value in self.given or is_summary(value) or is_hook(value):
            return ()
        spelling = self.writer.spell(value)
        return spelling[1] if isinstance(spelling, tuple) else value.args

    def text(self, root: Node) -> str:
        """An expression for the node, after adding the lines that it needs."""
        for each in ordered([root], self.texts.__contains__, self.arguments):
            if each not in self.texts:
                self.texts[each] = self._write(each)
        return (
            self.writer.filled.format(literal(root.data))
            if root.is_constant
            else self.texts[root][0]
        )

    def start_with(self, early: Callable[[Node], bool]) -> None:
        for each in filter(early, self.needs):
            self.text(each)

    def variable(self, value: Node) -> str:
        if (text := self.text(value)) != (name := self.writer.name(value)):
            self.lines.append(f"{name} = {text}")
            self.texts[value] = name, CALL
        return name

    def _write(self, value: Node) -> tuple[str, int]:
        if value.is_constant:
            return literal(value.data), UNARY if value.data < 0 else CALL
        if value.op == "temperature":
            return "", CALL
        template = None if value in self.given else self.writer.spell(value)
        template = template[0] if isinstance(template, tuple) else template
        if value in self.given or (template is None and is_summary(value)):
            return self.writer.name(value), CALL
        binding = CALL if template else PRIMITIVES[value.op].binding
        args = self.arguments(value)
        texts = [self._argument(value, args, place, binding) for place in range(len(args))]
        text = (template or PRIMITIVES[value.op].text).format(*texts)
        stands_alone = not args or value in self.writer.labels or self.uses[value] > 1
        if not stands_alone and len(text) <= LONGEST:
            return text, binding
        self.lines.append(f"{self.writer.name(value)} = {text}")
        return self.writer.name(value), CALL

    def _argument(self, value: Node, args: Sequence[Node], place: int, binding: int) -> str:
        arg = args[place]
        text, tightness = self.texts[arg]
        if binding < CALL:
            loose = tightness < binding or (tightness == binding and (place or binding == COMPARE))
            return f"({text})" if loose else text
        # A number takes the type of the value beside it, so one of them must have a type.
        beside = value.op == "where" and (place == 2 or not value.args[2].is_constant)
        return self.writer.filled.format(text) if arg.is_constant and not beside else text

    def function(self, signature: str) -> str:
        return f"def {signature}:\n" + textwrap.indent("\n".join(self.lines), "    ") + "\n"


def executed(source: str, wanted: str) -> Any:
    """A class that the source defines, which keeps its `source`. Tracebacks find its lines."""
    name = f"numbasoftmax_generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = path = f"<{name}>"
        linecache.cache[path] = len(source), None, source.splitlines(True), path
        exec(compile(source, path, "exec"), vars(module))
        getattr(module, wanted).source = source
        sys.modules.setdefault(name, module)
    return getattr(sys.modules[name], wanted)
