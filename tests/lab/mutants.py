"""Each rung of the ladder with one barrier, bound, mask or index changed."""

import ast
import inspect
import textwrap
from dataclasses import replace
from types import FunctionType
from typing import NamedTuple

import numba

from numbasoftmax.gpu.compiling.specialise import specialise
from numbasoftmax.lab.ladder import RUNGS

INDEX_ARGUMENTS = {"load4": (1, 2), "store4": (1, 2), "load16": (1, 3), "store16": (1, 3)}
INDEX_ARGUMENTS |= {"load_tile": (2,), "store_tile": (1,), "load": (1,), "store": (1,)}


class Mutant(NamedTuple):
    rung: str
    function: FunctionType  # the rung's own, or a helper
    kind: str
    line: str  # as it now reads; the head of a block comes with its first line
    source: str

    def __str__(self):
        return f"{self.function.__name__}: {self.line}"

    def variants(self):
        """One for each rung that has this body."""
        body = RUNGS[self.rung].body
        return [self.in_place_of(rung) for rung in RUNGS.values() if rung.body is body]

    def in_place_of(self, rung):
        scope = dict(self.function.__globals__)
        exec(self.source, scope)
        changed = scope[self.function.__name__]
        if rung.device == "cpu":
            parallel = rung.body.targetoptions.get("parallel", False)
            return replace(rung, body=numba.njit(changed, parallel=parallel))
        body = changed
        if self.function is not rung.body:
            body = specialise(rung.body, {changed.__name__: changed})
        rung = replace(rung, body=body)
        return rung.tuned(threads=64) if rung.settings["threads"] > 64 else rung  # two warps do


def every_mutant():
    """A helper is changed under the last rung that calls it."""
    owners = {}
    for name, rung in RUNGS.items():
        body = getattr(rung.body, "py_func", rung.body)
        owners.setdefault(body, name)
        if rung.device == "gpu" and rung.operation == "softmax":
            helpers = []
            specialise(body, {}, helpers.append)
            owners |= {original(helper): name for helper in sorted(helpers, key=repr)}
    return [mutant for function, name in owners.items() for mutant in mutants_of(name, function)]


def original(helper):
    found = inspect.getmodule(helper.__code__).__dict__[helper.__name__]
    return getattr(found, "py_func", found)


def mutants_of(rung, function):
    tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    tree.decorator_list = []
    lines = ast.unparse(tree).splitlines()  # with each statement on one line
    for kind, old, new in changes(ast.parse("\n".join(lines))):
        number = old.lineno - 1
        line = lines[number][: old.col_offset] + new + lines[number][old.end_col_offset :]
        source = "\n".join([*lines[:number], line, *lines[number + 1 :]])
        if kind == "barrier":
            line = f"no barrier after {lines[number - 1].strip()}"
        elif line.endswith(":"):
            line += f" {lines[number + 1].strip()}"
        yield Mutant(rung, function, kind, line.strip(), source)


def changes(tree):
    """The kind of each change, the node that it replaces, and the new text."""

    def off_by_one(kind, node, steps=("+ 1", "- 1")):
        return [(kind, node, ast.unparse(ast.parse(f"({ast.unparse(node)}) {s}"))) for s in steps]

    for node in ast.walk(tree):
        called = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
        if isinstance(node, ast.Expr) and ast.unparse(node) == "cuda.syncthreads()":
            yield "barrier", node, "pass"
        elif isinstance(node, ast.Compare):
            for operator, bound in zip(node.ops, node.comparators, strict=True):
                if isinstance(operator, ast.Eq):
                    yield from off_by_one("bound", bound, ["+ 1"])
                elif ast.unparse(bound) != "threshold":  # of a random word, and not of a place
                    yield from off_by_one("bound", bound)
        elif called == "range":
            if len(node.args) == 1:
                yield "bound", node, f"range(1, {ast.unparse(node.args[0])})"
            for bound in node.args[:2]:
                yield from off_by_one("bound", bound)
        elif isinstance(node, ast.For) and ast.unparse(node.iter) == "(16, 8, 4, 2, 1)":
            for shorter in "8, 4, 2, 1", "16, 8, 4, 2", "16, 8, 4, 2, 1, 1":
                yield "bound", node.iter, f"({shorter})"
        elif called.startswith("shfl"):
            for mask in "0xFFFF", "0xFFFFFFFE", "1 << cuda.laneid", "0xFFFF << (cuda.laneid & 16)":
                yield "mask", node.args[0], mask
            yield from off_by_one("index", node.args[2], ["+ 1"])
        elif called in INDEX_ARGUMENTS:
            for place in INDEX_ARGUMENTS[called]:
                yield from off_by_one("index", node.args[place])
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value).endswith(".shape"):
            yield "bound", node, f"({ast.unparse(node)} - 1)"
        elif isinstance(node, ast.Subscript):
            for index in getattr(node.slice, "elts", [node.slice]):
                if not isinstance(index, ast.Slice):
                    yield from off_by_one("index", index)
