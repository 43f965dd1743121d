"""A kernel with the pieces that it uses, as a file to keep or as a notebook's cell."""

import ast
import inspect
import itertools
import keyword
import numbers
import os
import re
import symtable
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import numbasoftmax as ns

from ...gpu.planning.plan import ceil_div, power_of_two
from ...graph.gradients import seeds_of
from ...graph.nodes import Graph, identifier, unused
from ...graph.source import literal
from ...job import ITEMSIZE, ONE
from ..implementations import in_words
from ..ladder import warp
from ..problems import Problem, formula_of, problem_of
from ..workbench.variant import type_names
from . import pieces
from .kernel import KernelWriter

TILE, FULL_TILE = 32, 64  # registers of data that a thread does best with, and has room for
MOST_THREADS = 512  # in a block whose threads may each have 128 registers
UNROLLED = 1000  # instructions, up to which the compiler unrolls a loop, and so uses registers
PAGE = 200  # lines, past which the imports and the definitions close up


class Shape(NamedTuple):
    threads: int  # that share a row
    rows: int  # in a block
    tile: int  # a thread's columns, without those of the row's head and tail


def export(
    formula: Any, path: str | os.PathLike[str], *, dtype: Any = "float32", columns: int = 1024
) -> Path:
    """Write a formula, its `backward`, `ns.softmax` or `ns.log_softmax` as a file of its own.

    The file has a kernel in plain `numba.cuda`, and a launcher named after the formula for
    contiguous rows of up to `columns`. It does not need this package. Nothing is overwritten.
    """
    text, path = Page(formula, dtype, columns).file(), Path(path)
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    return path


def launch_shape(columns: int, dtype: str, kernel: KernelWriter) -> Shape:
    """Few threads with large tiles, as far as registers allow. The figures are an H200's."""
    width, writes, tiles = 16 // ITEMSIZE[dtype], bool(kernel.graph.rows), kernel.tiles_at_once
    vectors = max(columns // width, 1)
    if width == 8 and tiles > 1 and kernel.loads_late:
        tiles -= 1  # a 16-bit gain stays packed until it is used: up to a fifth faster
    registers = vectors * width * tiles * (2 if dtype == "float64" else 1)
    threads = power_of_two(ceil_div(registers, TILE))
    if width == 8 and (threads > 64 or not writes):
        threads //= 2  # 16-bit values take a full tile to keep memory busy
    to_unroll = power_of_two(ceil_div(vectors, max(UNROLLED // kernel.longest_loop() // width, 1)))
    to_fill_lines = min(16 if width < 8 else 8, power_of_two(ceil_div(vectors, 2)))
    if not writes:
        to_fill_lines //= 2  # the shuffles weigh more there: a tenth at 128 columns
    threads = min(max(threads, to_unroll, to_fill_lines), power_of_two(vectors), MOST_THREADS)
    return Shape(threads, max(128 // threads, 1), ceil_div(vectors, threads) * width)


class Page:
    """A formula's kernel, for one type and up to so many columns."""

    problem: Problem
    dtype: str
    columns: int
    width: int  # elements in a 16-byte vector
    forward: Graph
    graph: Graph  # that, or its gradient
    seeds: tuple[str, ...]  # the operands that are the gradients of the forward results
    public: dict[str, str]  # what callers call each operand
    defaults: dict[str, Any]
    fixed: dict[str, float]  # the row values that are constants
    values: list[str]  # and the others
    exact: tuple[str, ...]  # those that NumPy keeps exact as integers, and float32 might round
    kernel: KernelWriter
    shape: Shape

    def __init__(self, given: Any, dtype: Any = "float32", columns: int = 1024) -> None:
        if len(dtypes := type_names(dtype)) != 1:
            raise ValueError(f"dtype is {dtype!r}, but must be one type")
        if not isinstance(columns, numbers.Integral) or isinstance(columns, bool) or columns < 1:
            raise ValueError(f"columns is {columns!r}, but must be a positive integer")
        self.dtype, self.columns, self.problem = dtypes[0], int(columns), _problem(given)
        self.forward = forward = self.problem.graph
        self.graph, self.seeds = self.problem.computed, ()
        if self.problem.backward:
            self.seeds = seeds_of(self.graph, forward, (r in forward.rows for r in forward.results))

        self.public = {name: forward.public[name] for name in (*forward.inputs, *forward.values)}
        for seed in self.seeds:
            self.public[seed] = unused("dy", self.public.values())
        own = {n: p.default for n, p in self.problem.function.signature.parameters.items()}
        defaults = {n: v.item() for n, v in own.items() if isinstance(v, np.generic)}
        defaults = self.problem.numbers | defaults
        self.defaults = {n: defaults[p] for n, p in self.public.items() if p in defaults}
        # The library's functions export with no temperature, as they run when they are given none.
        self.fixed = {name: 1.0 for name, value in self.defaults.items() if value is ONE}
        self.values = [name for name in self.graph.values if name not in self.fixed]
        self.exact = self.graph.exact if self.dtype != "float64" else ()
        self.kernel = KernelWriter(self.graph, self.dtype, self.fixed, early=self.seeds)

        self.width = 16 // ITEMSIZE[self.dtype]
        registers = self.kernel.tiles_at_once * (2 if self.dtype == "float64" else 1)
        if self.columns > (most := MOST_THREADS * FULL_TILE // registers):
            raise ValueError(
                f"columns is {columns:,}, but for {self.problem.name} in {self.dtype} the "
                f"registers of one block hold {most:,}. The library itself takes any width"
            )
        self.shape = launch_shape(self.columns, self.dtype, self.kernel)

    def file(self) -> str:
        rows = [name for name in (*self.seeds, *self.forward.inputs) if name in self.graph.inputs]
        kernel = unused(f"{identifier(self.problem.name)}_kernel", self.public.values())
        arrays, body = self.body("count, width", [*rows, *self.values])
        head = f"@cuda.jit(launch_bounds=THREADS * ROWS)\ndef {kernel}(count, width, {arrays}):"
        code = f"{head}\n{body}"
        code = "".join(self.pieces(_globals(code) | {"launch"})) + f"\n{code}"
        launch = unused("launch", self.public.values())
        code = code.replace("def launch(", f"def {launch}(")
        name = self.problem.name
        name = name if name.isidentifier() and not keyword.iskeyword(name) else identifier(name)
        if name in _globals(code):  # such as "max", which the page itself calls
            name += "_"
        text = "\n".join(
            [
                f'"""{name} on a GPU, for {self.dtype} rows of up to {self.columns:,} columns. '
                'It needs only Numba."""\n',
                _imports(code),
                f'DTYPE, COLUMNS, WIDTH = "{self.dtype}", {self.columns}, {self.width}'
                "  # WIDTH elements make a 16-byte vector",
                "THREADS, ROWS, TILE = {}, {}, {}".format(*self.shape)
                + "  # threads a row, rows a block, and a thread's columns",
                'vars(np).setdefault("row_stack", np.vstack)'
                "  # numba-cuda 0.30 needs it; NumPy 2.5 has none",
                code,
                self.launcher(name, f"{launch}({kernel}", rows),
            ]
        )
        if text.count("\n") > PAGE:
            text = re.sub(r"(?<=\w)\nimport (?=\w+\n)", ", ", text)
            text = re.sub(r"\n(?=\n)|(?<=},)\n {17}", "", text)
        return text

    def cell(self, reference: str, imports: str) -> str:
        """`reference` is the option of `lab.kernel` that says what the kernel must compute."""
        required = [name for name in self.forward.values if name not in self.defaults]
        name = f"my_{identifier(self.problem.name)}"
        settings = in_words(self.shape._asdict())
        options = f'{reference}, dtype="{self.dtype}", widest=lambda threads, tile: threads * tile'
        arrays, body = self.body("*{}.shape", [*self.seeds, *self.forward.inputs, *required])
        body = re.sub(r"\b(THREADS|ROWS|TILE)\b", lambda found: found[0].lower(), body)
        kernel = f"def {name}({arrays}, {settings}):\n{body}"
        code = "".join(self.pieces(_globals(kernel)))
        if taken := _globals(code) & _globals(f"dict({reference})"):
            raise ValueError(f"the kernel has its own {taken.pop()}: give the formula another name")
        code += f"\n@lab.kernel({options})\n{kernel}"
        width = f"WIDTH = {self.width}  # elements in a 16-byte vector"
        return f"{_imports(code)}\n{imports}\n{width}\n{code}\nlab.check({name})"

    def body(self, shape: str, operands: list[str]) -> list[str]:
        """The kernel's arrays, which are the `operands` and the results, and then its lines."""
        kernel, graph = self.kernel, self.graph
        arrays = {name: kernel.fresh(f"{self.public[name]}_in") for name in operands}
        sources = {name: _number(value) for name, value in self.defaults.items()}
        for name, array in arrays.items():
            sources[name] = array if name in graph.inputs else f"at({array}, part.row)"
        targets = {
            name: (kernel.fresh(result.name), kernel.fresh(f"{result.name}_out"))
            for name, result in zip(graph.results, self.problem.results, strict=True)
        }
        parameters = ", ".join([*arrays.values(), *(array for _, array in targets.values())])
        shape = shape.format(arrays[self.forward.inputs[0]])
        lines = [f"part = partition({shape}, THREADS, ROWS, TILE)", *kernel.lines(sources, targets)]
        body = textwrap.indent("\n".join(lines), "    ")
        others = "count", "width", "threads", "rows", "tile"
        text = kernel.writer.named(f"def kernel({parameters}):\n{body}\n", others)
        return text.removeprefix("def kernel(").split("):\n", 1)

    def pieces(self, names: set[str]) -> Iterator[str]:
        """The text of each piece that these names need, with a blank line around a function."""
        texts = {name: self.adapted(text) for name, text in _pieces().items()}
        while more := {n for name in names & texts.keys() for n in _globals(texts[name])} - names:
            names = names | more
        was_function = False
        for name in filter(names.__contains__, texts):
            is_function = f"def {name}(" in texts[name]
            yield "\n" * (is_function or was_function) + texts[name]
            was_function = is_function

    def adapted(self, text: str) -> str:
        """A piece in this page's type, without the lines that it has no use for."""
        keeps = {
            "values": bool(self.values),
            "exact": bool(self.exact),
            "shared": len(self.graph.inputs) > 1,
            "sums": self.problem.backward and len(self.forward.inputs) > 1,
        }
        keeps["nosums"] = not keeps["sums"]
        text = re.sub(r"(.*)  # if (\w+)\n", lambda line: f"{line[1]}\n" * keeps[line[2]], text)
        if self.dtype != "bfloat16":  # Numba converts the other types itself
            text = re.sub(r"narrow\((.*)\)", r"\1", text).replace("widen(", "float32(")
        if self.dtype == "float64":
            text = re.sub(r"(?<!types\.)float32", "float64", text)
            text = text.replace(".f32", ".f64").replace("=f,f,f", "=d,d,d")
        return text

    def launcher(self, name: str, call: str, rows: list[str]) -> str:
        """A function with the formula's own signature."""
        graph, public, given = self.graph, self.public, dict(self.public)
        if self.forward.tupled:
            given |= {seed: f"{public[self.seeds[0]]}[{k}]" for k, seed in enumerate(self.seeds)}
        parameters = [public[each] for each in (*self.seeds[:1], *self.forward.inputs)]
        if keywords := [each for each in self.forward.values if each not in self.fixed]:
            defaults = {each: f"={_number(value)}" for each, value in self.defaults.items()}
            parameters += ["*", *(public[each] + defaults.get(each, "") for each in keywords)]

        def row_value(value: str) -> str:
            integers = "" if value in self.exact else " int64 int32"
            kinds = f'{self.kernel.float}, "float32 float64{integers} bool"'
            if value in graph.indices or value in graph.conditions:
                kinds = 'int, "int64 int32"' if value in graph.indices else 'int, "bool"'
            return f'("{public[value]}", {given[value]}, {kinds})'

        named = ", ".join(f'"{public[row]}": {given[row]}' for row in rows)
        values = ", ".join(map(row_value, self.values))
        are_rows = [result in graph.rows for result in graph.results]
        call = f"    return {call}, {{{named}}}, [{values}], {are_rows})"
        call += "" if graph.tupled else "[0]"
        call = call if len(call) <= 100 else call.replace("}, [", "},\n                  [", 1)
        return f"def {name}({', '.join(parameters)}):\n{call}\n"


def _problem(given: Any) -> Problem:
    if given is ns.softmax or given is ns.log_softmax:

        def function(x: Any) -> Any:
            return given(x)

        function.__name__ = given.__name__
        return problem_of(ns.rowwise(function))
    formula, backward = formula_of(given)
    if formula is None:
        raise TypeError(
            f"{getattr(given, '__name__', given)!r} is not a formula, a formula's backward, "
            "ns.softmax or ns.log_softmax. ns.rowwise makes a formula of a function"
        )
    return problem_of(formula, backward)


@cache
def _pieces() -> dict[str, str]:
    """The source of each definition, with the comments above it and no blank lines."""
    found = {}
    for module in warp, pieces:
        source = re.sub(r"def (\w+)\((.+)\) -> .+:", _untyped, inspect.getsource(module))
        lines = source.splitlines(keepends=True)
        for before, each in itertools.pairwise(ast.parse(source).body):
            target = each.targets[0] if isinstance(each, ast.Assign) else each
            if name := getattr(target, "name", getattr(target, "id", None)):
                found[name] = "".join(filter(str.strip, lines[before.end_lineno : each.end_lineno]))
    return found


def _untyped(signature: re.Match[str]) -> str:
    names = re.findall(r"(\w+): ", signature[2])
    return f"def {signature[1]}({', '.join(names)}):"


def _globals(code: str) -> set[str]:
    """The names that it defines or uses, apart from each function's own."""
    tables, names = [symtable.symtable(code, "page", "exec")], set[str]()
    for table in tables:
        tables += table.get_children()
        names |= {each.get_name() for each in table.get_symbols() if each.is_global()}
    return names


def _number(value: Any) -> str:
    return repr(bool(value)) if isinstance(value, bool) else literal(value)


def _imports(code: str) -> str:
    names = _globals(code)
    lines = [
        f"import {each}" for each in ("collections", "math", "operator", "sys") if each in names
    ]
    lines += ["", "import numpy as np", "from llvmlite import ir", "from numba import cuda, types"]
    types = ", ".join(sorted(names & {"float32", "float64", "uint32"}))
    return "\n".join([*lines, f"from numpy import {types}\n"])
