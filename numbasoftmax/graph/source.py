"""Nodes as lines of Python that a person can read: the formula's names, and a step a line."""

import ast
import hashlib
import linecache
import math
import re
import sys
import textwrap
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from types import ModuleType
from typing import Any

from .nodes import ARGUMENT, Node, identifier, ordered, unused
from .primitives import CALL, COMPARE, PRIMITIVES, UNARY
from .rounds import Operation, is_hook, is_state

LONGEST = 56  # characters in an expression that gets no line of its own
# For what the formula left unnamed. Any other value is named for its operation.
_NOUNS = {
    "add": "added", "subtract": "difference", "multiply": "product", "divide": "quotient",
    "negative": "negated", "where": "chosen", "sum": "total", "pick": "picked", "exp": "exps",
    "exp_shifted": "exps", "log": "logs", "sqrt": "root", "absolute": "magnitude",
    "weighted": "term", "is_kept": "kept", "keep_scale": "scale", "tanh": "squashed",
    "root": "threshold", "lookup": "entries", "quick_log": "logs", "capped": "squashed",
    "tempered": "scaled", "scan": "running",
}  # fmt: skip
# What a reduction is, where lowering has nothing more to say of it.
_PURPOSES = {
    "row_max": "a maximum, which skips NaN and is never -inf",
    "sum": "a sum",
    "pick": "one element, as a sum to which the others add 0",
    "cut": "where the largest elements end",
    "iterate": "changes from one iteration to the next, until the row is done",
}
# A comment for the first line that has each of these.
_REASONS = {
    "LOWEST": "Never -inf, so that a thread with nothing but -inf does not compute -inf - -inf.",
    "floored(": "floored() makes -inf finite, so that its weight of 0 gives 0 and not NaN.",
    "weighted(": "weighted(w, v) is w * v, but 0 where w is 0, even beside NaN or inf.",
    "log_total(": "log_total() is log(total), from log1p(rest) where the total is close to 1.",
    "exp_shifted(": "exp_shifted() is exp() of what is not above 0, with no test for overflow.",
    "exp_tempered(": "exp_tempered() divides by the temperature inside the exponential.",
    "zero_rows(": "zero_rows() is where(condition, 0, values), as a branch that is seldom taken.",
    "less_at_column(": "less_at_column() subtracts from one column, which most threads can skip.",
    "quotient(": "quotient() divides to 2 units in the last place, and is much quicker than /.",
    "live_sum(": "live_sum() skips masked places and those past the row's end.",
    "sum_where(": "sum_where() is the sum of where(condition, values, 0), in fewer instructions.",
    "pick_stored(": "pick_stored() gives the element in the one thread that holds it, or else 0.",
    "first_place(": "first_place() counts from the far end, so that the first column is largest.",
    "start_scan(": "start_scan() scans this warp's columns. The strategy adds the earlier warps'.",
    "blanked(": "blanked() gives masked elements their result, which arithmetic alone would not.",
    "recall(": "recall() reads a number that an earlier round worked out once for the row.",
    "allows_fma": "Values are compared, so each must be rounded alike wherever it is computed.",
}
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def literal(value: float) -> str:
    return (
        repr(value)
        if math.isfinite(value)
        else repr(value).replace("inf", "math.inf").replace("nan", "math.nan")
    )


def class_names(operation: Operation) -> list[str]:
    """One for each round. The last is the operation's own."""
    name = identifier("".join(word.capitalize() for word in identifier(operation.name).split("_")))
    name = name.capitalize() if name.isupper() else name  # capitals are a kernel's constants
    return [f"{name}Round{k + 1}" for k in range(len(operation.rounds) - 1)] + [name]


def as_tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


class Writer:
    """Gives each node one name in all the functions of an operation.

    `spell(node)` is a device's template for a node, or None for the one that all share. `{}`
    stands for each argument, or for each of the nodes that come with the template. `filled`
    is its template for a constant that stands alone.

    Until `named` has the whole text, a node's name starts with an underscore. Only then is it
    known which names the kernel uses itself, so no list of those is needed.
    """

    def __init__(
        self, operation: Operation, language: ModuleType, spell: Callable[[Node], Any], filled: str
    ) -> None:
        self.operation, self.labels = operation, operation.labels
        self.language, self.spell, self.filled = language, spell, filled
        self.names: dict[Node, str] = {}
        self.taken: set[str] = set()

    def name(self, value: Node) -> str:
        if value not in self.names:
            label = self.labels.get(value) or _NOUNS.get(value.op)
            if value.op == "own_max":
                label = f"own_{self.name(value.args[0])[1:].removeprefix('row_')}"
            elif value.op in ("input", "converted", "value", "integer"):
                label = value.data.removeprefix(ARGUMENT)
            label = identifier(label or ("test" if value.boolean else value.op))
            self.names[value] = unused(f"_{label}", self.taken)
            self.taken.add(self.names[value])
        return self.names[value]

    def module(self, classes: Iterable[tuple[Sequence[str], Sequence[str]]]) -> str:
        """The whole source, given the attributes and the functions of each round's class."""
        parts = []
        for place, (attributes, functions) in enumerate(classes):
            name = class_names(self.operation)[place]
            methods = (f"@staticmethod\n{function}" for function in functions)
            body = "\n".join([*self.purpose(place), *attributes, "", *methods])
            scan = self.operation.rounds[place].scan if self.operation.rounds else None
            base = f"{scan.data.kind.capitalize()}Scan" if scan else ""
            name += f"({base})" * hasattr(self.language, base)
            parts.append(f"class {name}:\n{textwrap.indent(body, '    ')}")
        text = self.named(_explained("\n\n".join(parts)), class_names(self.operation))
        _, free = _names_in(text)
        lines = ["import math\n"] * ("math" in free)
        if needed := sorted(free.intersection(vars(self.language)) - {"math"}):
            lines.append(f"from {self.language.__name__} import {', '.join(needed)}")
        return "\n".join(lines) + f"\n\n\n{text}"

    def named(self, text: str, others: Iterable[str] = ()) -> str:
        """The text with each node's final name, which is no other name in it nor in `others`."""
        ours = set(others).union(*_names_in(text)) - self.taken
        final = {name: name[1:] for name in self.taken}
        for name in sorted(name for name in self.taken if name[1:] in ours):
            final[name] = unused(name[1:], {*ours, *final.values()})
        return re.sub(r"\b_\w+", lambda found: final.get(found[0], found[0]), text)

    def purpose(self, place: int) -> list[str]:
        """A comment that says what a round finds."""
        rounds = self.operation.rounds
        if not rounds:
            return ["# Nothing is reduced: each element is computed by itself."]
        now, which = rounds[place], f"Round {place + 1} of {len(rounds)}"
        which = which if len(rounds) > 1 else "One round"
        if now.scan:
            return [f"# {which} carries a state along each row, to find {self.name(now.scan)}."]
        lines = [f"# {which} finds, for each row:"]
        for each in (*now.iterates, *now.maxes, *now.sums, *filter(None, [now.cut])):
            purpose = self.operation.purposes.get(each) or _PURPOSES[each.op]
            lines.append(f"#   {self.name(each)}: {purpose}")
        return lines


def _names_in(text: str) -> tuple[set[str], set[str]]:
    """The names that some source binds, and those that it needs from elsewhere."""
    syntax = list(ast.walk(ast.parse(text)))
    names = [each for each in syntax if isinstance(each, ast.Name)]
    bound = {each.id for each in names if isinstance(each.ctx, ast.Store)}
    bound |= {each.arg for each in syntax if isinstance(each, ast.arg)}
    return bound, {each.id for each in names} - bound


def _explained(text: str) -> str:
    """The source, with a comment above the first use of each step that would surprise a reader."""
    for word, reason in _REASONS.items():
        line = rf"^( +)(?![ #])(?=.*\b{re.escape(word)})"
        text = re.sub(line, rf"\1# {reason}\n\1", text, count=1, flags=re.MULTILINE)
    return text


class Body:
    """The lines of one function, which computes the `roots` from what is `given`."""

    def __init__(self, writer: Writer, roots: Iterable[Node], given: Collection[Node] = ()) -> None:
        self.writer, self.given, self.lines = writer, set(given), list[str]()
        self.texts: dict[Node, tuple[str, int]] = {}
        roots = list(roots)
        self.needs = dict.fromkeys(ordered(roots, arguments=self.arguments))
        self.uses = Counter([*roots, *(arg for each in self.needs for arg in self.arguments(each))])

    def arguments(self, value: Node) -> Sequence[Node]:
        if value in self.given or is_state(value) or is_hook(value):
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
        if value in self.given or (template is None and is_state(value)):
            return self.writer.name(value), CALL
        binding = CALL if template else PRIMITIVES[value.op].binding
        args = self.arguments(value)
        texts = [self._argument(value, args, place, binding) for place in range(len(args))]
        text = (template or PRIMITIVES[value.op].text).format(*texts)
        stands_alone = not args or value in self.writer.labels or self.uses[value] > 1
        if not stands_alone and len(re.sub(r"\b_", "", text)) <= LONGEST:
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
    """A class that the source defines, which keeps its `source`.

    Numba, `inspect` and tracebacks find its module and its lines, for as long as the class lives.
    """
    name = f"numbasoftmax_generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    if known := _classes.get(name):
        return known
    module, path = ModuleType(name), f"<{name}>"
    scope: dict[str, Any] = {"__name__": name, "__file__": path}
    exec(compile(source, path, "exec"), scope)
    scope[wanted].source = source
    if _classes.setdefault(name, scope[wanted]) is scope[wanted]:  # else another thread was first
        # Without the classes, which `sys.modules` would keep alive.
        vars(module).update((k, v) for k, v in scope.items() if not isinstance(v, type))
        sys.modules[name] = module
        linecache.cache[path] = len(source), None, source.splitlines(True), path
        weakref.finalize(scope[wanted], _forget, module).atexit = False
    return _classes[name]


def _forget(module: ModuleType) -> None:
    if sys.modules.get(module.__name__) is module:
        del sys.modules[module.__name__]
        linecache.cache.pop(str(module.__file__), None)
