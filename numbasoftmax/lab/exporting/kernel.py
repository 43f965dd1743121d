"""A graph as the body of a plain kernel: a loop over a thread's tile for each round of reductions.

A block holds the whole row, so a sum can simply wait for the maximum before it. Nothing is
rescaled, as it is in the library's kernels.
"""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...graph.nodes import (
    Graph,
    Node,
    as_node,
    equal,
    identifier,
    node,
    ordered,
    unused,
    where,
)
from ...graph.primitives import PRIMITIVES
from ...graph.rounds import schedule
from ...graph.source import Body, Writer, literal
from . import pieces

# What a thread starts with, how it takes in a term, and how threads combine what they have.
_SUM = "0.0", "{0} += {1}", "operator.add"
_REDUCTIONS = {"sum": _SUM, "pick": _SUM, "row_max": ("LOWEST", "{0} = max({0}, {1})", "max")}
_SPELLINGS = {
    "size": "FLOAT(part.columns)",
    "column": "FLOAT(column)",
    "is_column": "(column == {})",
    "is_inside": "(({0} >= 0) & ({0} < part.columns))",
    "position": "DATA",
}
_IN_MATH = {"absolute": "fabs", "power": "pow"}  # besides arccos and its kin, which are acos
_NUMBER = re.compile(r"(?<![\w.])(\d+\.\d+(e[+-]\d+)?|\de[+-]\d+|math\.inf|math\.nan)\b")


class KernelWriter:
    """`lines` are the kernel's. Its variables start with "_" until `writer.named` has them all.

    The `fixed` row values are constants, and the `early` inputs are loaded before any loop.
    """

    def __init__(
        self, graph: Graph, dtype: str, fixed: Mapping[str, float], early: Collection[str]
    ) -> None:
        self.graph, self.float = graph, "float64" if dtype == "float64" else "float32"
        if graph.has_short_rows or graph.find("scan"):
            raise self.refusal(
                "selects or gathers a short row" if graph.has_short_rows else "scans"
            )
        self.operation = operation = schedule(graph, False)
        if any(each.iterates for each in operation.rounds):
            raise self.refusal("repeats a round until its row is done")
        if graph.integers or (graph.in_float64 and dtype != "float64"):
            raise self.refusal("has ids or casts that need a second type")
        roots = {**operation.outputs, **operation.results}
        made: dict[Node, Node] = {}
        for each in ordered(roots.values()):
            is_fixed = each.op == "value" and each.data in fixed
            args = [made[arg] for arg in each.args]
            made[each] = as_node(fixed[each.data]) if is_fixed else self.plain(each, *args)
        self.results = {name: made[roots[name]] for name in graph.results}
        self.originals = {new: old for old, new in made.items() if old.op in _REDUCTIONS}
        labels = {made[old]: label for old, label in operation.labels.items() if old in made}
        self.writer = Writer(replace(operation, labels=labels), pieces, self.spell, "{}")

        self.nodes = ordered(self.results.values())
        waits: dict[Node, int] = {}
        for each in self.nodes:
            waits[each] = max(map(waits.__getitem__, each.args), default=0)
            waits[each] += each.op in _REDUCTIONS
        self.rounds = [
            [each for each in self.nodes if each.op in _REDUCTIONS and waits[each] == number + 1]
            for number in range(max(waits.values()))
        ]
        self.loops = [[arg for each in now for arg in each.args] for now in self.rounds]
        self.loops.append([value for name, value in self.results.items() if name in graph.rows])
        self.find_tiles(early)

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"{self.graph.name} {reason}, which a plain kernel does not do")

    def plain(self, value: Node, *args: Node) -> Node:
        """A step with no thread's own maximum in it, and with nothing that needs the library."""
        made = node(value.op, *args, data=value.data)
        first, last = (args[0], args[-1]) if args else (made, made)
        match made.op if made.args == args else "":
            case "own_max":
                return first
            case "temperature":  # one that is not allowed makes the row NaN
                return where((first >= 0) & (first < math.inf), node("absolute", first), math.nan)
            case "tempered":  # at 0, the maxima share the mass
                return where(equal(first, 0) & (last < 1e-37), 0, first / last)
            case "chain_rule":
                return where(equal(last, 0), 0, first / last)
            case "zero_rows":
                return where(first, 0, last)
            case "capped":
                return where(equal(first, -math.inf), first, last * node("tanh", first / last))
            case "epsilon":
                return as_node(np.finfo(self.float).eps)
        return made

    def spell(self, value: Node) -> str | None:
        """The template for a step, or None for the operator in the table of primitives."""
        op, single = value.op, self.float == "float32"
        if value.is_constant:
            return None
        if op in _SPELLINGS:
            return _SPELLINGS[op].replace("FLOAT", self.float).replace("DATA", str(value.data))
        if op not in PRIMITIVES or not PRIMITIVES[op].text:
            raise self.refusal(f"needs the library's own code for {op!r}")
        if op in ("add", "subtract") and not self.operation.fuses:
            exact = ("input", "value", "constant", "add", "subtract", "size", *_REDUCTIONS)
            if any(arg.op not in exact for arg in value.args):
                return "plus({}, {})" if op == "add" else "plus({}, -({}))"
        if op == "reciprocal" or (op == "divide" and not value.per_row and value.data != "exact"):
            dividend = "1.0" if op == "reciprocal" else "{}"
            return f"quotient({dividend}, {{}})" if single else f"(({dividend}) / ({{}}))"
        primitive = PRIMITIVES[op]
        name, call, arguments = primitive.text.partition("(")
        if not (call and name):
            return None
        name = primitive.numpy.__name__ if isinstance(primitive.numpy, np.ufunc) else name
        if name in vars(pieces) and (single or name != "exp"):
            return f"{name}({arguments}"
        if not hasattr(math, name := _IN_MATH.get(name, re.sub("^arc", "a", name))):
            raise self.refusal(f"needs the library's own code for {op!r}")
        return f"math.{name}({arguments}"

    def find_tiles(self, early: Collection[str]) -> None:
        """The inputs, and what one loop computes and a later one reads, are held in tiles.

        An input is loaded before the first loop that needs it, which saves a gain its registers.
        """
        # Each tile is there from the start of one loop until the end of another.
        first = {each: 0 for each in self.nodes if each.op == "input" and each.data in early}
        last: dict[Node, int] = {}
        for loop, roots in enumerate(self.loops):
            for each in ordered(roots, lambda v: v.per_row or v in first):
                if each in first or each.op == "input":
                    first.setdefault(each, loop)
                    last[each] = loop
                elif not (each.per_row or each.boolean or each.op == "column"):
                    first[each] = loop + 1
        self.tiles: dict[Node, int] = {each: loop for each, loop in first.items() if each in last}
        at_once = (sum(first[v] <= k <= last[v] for v in last) for k in range(len(self.loops)))
        self.tiles_at_once: int = max(1, *at_once)
        self.loads_late: bool = any(
            each.op == "input" and 0 < loop == len(self.rounds) for each, loop in self.tiles.items()
        )

    def longest_loop(self) -> int:
        """Roughly how many instructions it has for each element."""

        def cost(step: Node) -> int:
            if step.op in ("pick", "is_column", "column"):
                return 20
            call = str(step.op in PRIMITIVES and self.spell(step))
            return 120 if "math.pow" in call else 30 if "math." in call else 1

        costs = []
        for loop, now in enumerate([*self.rounds, []]):
            body = self.body(loop)
            steps = (each for each in body.needs if not (each.per_row or each in body.given))
            costs.append(sum(map(cost, [*steps, *now])))
        return max(1, *costs)

    def fresh(self, label: str) -> str:
        name = unused(f"_{identifier(label)}", self.writer.taken)
        self.writer.taken.add(name)
        return name

    def lines(
        self, sources: Mapping[str, str], targets: Mapping[str, tuple[str, str]]
    ) -> list[str]:
        """`sources` has an expression for each operand; `targets`, a tile and an array."""
        name, graph = self.writer.name, self.graph
        values = [each for each in self.nodes if each.op in ("value", "integer")]
        outputs = [result for result in graph.results if result in graph.rows]
        tiles = [*map(name, self.tiles), *(targets[result][0] for result in outputs)]
        lines = [
            "# Tiles live in registers once the loops are unrolled. Spare places cost nothing."
        ]
        lines += _in_threes([(tile, f"cuda.local.array(128, {self.float})") for tile in tiles])
        for each in values:
            kind = self.float if each.op == "value" else "np.int64"
            lines.append(f"{name(each)} = {kind}({sources[each.data]})")

        # One body has all that is one number a row. Each loop first asks it for what it needs.
        numbers = [value for result, value in self.results.items() if result not in graph.rows]
        needs = [self.numbers_in(roots) for roots in self.loops]
        known = [*values, *(each for now in self.rounds for each in now)]
        row = Body(self.writer, [*numbers, *(each for need in needs for each in need)], known)
        for loop, now in enumerate([*self.rounds, []]):
            for each in needs[loop]:
                row.variable(each)
            texts = [] if now else [row.text(each) for each in numbers]
            lines += [""] * (loop > 0) + [*map(self.typed, row.lines)]
            for each in (v for v, first in self.tiles.items() if v.op == "input" and first == loop):
                fill = self.typed(literal(self.operation.fills[each.data]))
                lines.append(f"load_tile({name(each)}, {sources[each.data]}, part, {fill})")
            row.lines.clear()
            lines += self.round(loop, now) if now else []
        tile_names = [targets[result][0] for result in outputs]
        body = self.body(len(self.rounds))
        for tile, value in zip(tile_names, self.loops[-1], strict=True):
            text = body.text(value)
            if body.uses[value] == 1 and body.lines and body.lines[-1].startswith(f"{text} = "):
                text = body.lines.pop().partition(" = ")[2]  # it needs no name but the tile's
            body.lines.append(f"{tile}[k] = {text}")
        lines += self.loop(body) if outputs else []
        lines += ["store_tile({}, {}, part)".format(*targets[result]) for result in outputs]
        if numbers:
            arrays = [targets[result][1] for result in graph.results if result not in graph.rows]
            lines.append("if part.lane == 0 and part.columns > 0:")
            for array, text in zip(arrays, texts, strict=True):
                lines.append(f"    {array}[part.row] = {self.typed(text)}")
        return lines

    def numbers_in(self, roots: Iterable[Node]) -> list[Node]:
        found = ordered(roots, lambda each: each.per_row)
        return [each for each in found if each.per_row and not each.is_constant]

    def body(self, loop: int) -> Body:
        """The steps of a loop, after those that fill the tiles of later ones."""
        roots = self.loops[loop]
        held = [v for v, first in self.tiles.items() if first == loop + 1 and v.op != "input"]
        given = [*self.numbers_in(roots), *(v for v, first in self.tiles.items() if first <= loop)]
        body = Body(self.writer, [*roots, *held], given)
        for each in held:
            body.variable(each)
        return body

    def round(self, loop: int, reductions: Sequence[Node]) -> list[str]:
        body, starts, ends = self.body(loop), dict[str, list[str]](), []
        for each in reductions:
            (start, step, combine), name = _REDUCTIONS[each.op], self.writer.name(each)
            term, original = body.text(each.args[0]), self.originals[each]
            if each.op == "pick":
                term = f"where(inside & (column == {body.text(each.args[1])}), {term}, 0.0)"
            elif not self.operation.is_neutral(original):
                term = f"where(inside, {term}, {start})"
            body.lines.append(step.format(name, term))
            starts.setdefault(start, []).append(name)
            ends.append((name, f"row_reduce({name}, {combine}, THREADS)"))
        lines = [f"{' = '.join(names)} = {self.typed(start)}" for start, names in starts.items()]
        for each in reductions:
            purpose = self.operation.purposes.get(self.originals[each], "rescaled")
            if "rescaled" not in purpose:
                lines.insert(
                    0, f"# {self.writer.name(each)}: {purpose.replace('that sum', 'the total')}"
                )
        if loop == 0:
            lines.insert(0, "# Each thread reduces its own tile. Then the threads of the row meet.")
        return [*lines, *self.loop(body), *_in_threes(ends)]

    def loop(self, body: Body) -> list[str]:
        tiles = set(map(self.writer.name, self.tiles))
        lines = [
            re.sub(r"\b_\w+", lambda v: f"{v[0]}[k]" if v[0] in tiles else v[0], self.typed(line))
            for line in body.lines
        ]
        if re.search(r"\b(column|inside)\b", "\n".join(lines)):
            lines.insert(0, "column, inside = locate(part, k)")
        return ["for k in range(part.places):", *(f"    {line}" for line in lines)]

    def typed(self, text: str) -> str:
        """To Numba a bare number is a float64, which would make all the arithmetic so."""
        return _NUMBER.sub(rf"{self.float}(\g<0>)", text)


def _in_threes(assignments: Sequence[tuple[str, str]]) -> list[str]:
    groups = (zip(*assignments[k : k + 3], strict=True) for k in range(0, len(assignments), 3))
    return [f"{', '.join(names)} = {', '.join(values)}" for names, values in groups]
