"""Programs: all that the one operator can run, each named by a text.

A text starts with a user's formula as JSON, or with the name of a built-in program and some words
for its options. Any number of derivatives may follow, each after a bar:

    softmax bias|gradient x,bias out|tangent x

`into x` says that a formula is itself a gradient, to be summed down to the shape and type of `x`.
`saving x 3,0.2.0` adds to the results the three row statistics that the gradient of `x` needs.

Exported models and the compiler's cache hold these texts, so they are a stored format. A graph's
statistics may change with each release, so that step names its own.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import numbasoftmax as ns

from ..arrays import dtype_name
from ..formulas import autograd, dropout, loss, slices, softmax
from ..graph import stored
from ..graph.gradients import gradient, seeds_of, smoothed, tangent
from ..graph.nodes import Graph, as_node
from ..graph.saving import with_statistics
from ..job import ONE
from ..layout import resolve_axes
from ..ops import backward, partial
from ..ops.apply import apply
from ..ops.arguments import Axis, floats, hashable_axis
from ..ops.arguments import result_type as result_name
from ..ops.describe import Request, Widths, common_type
from ..ops.dispatch import launched
from ..ops.dropout import random_options
from ..ops.formula import Formula, built_in
from ..ops.logits import FORMULAS, SELECTIONS
from ..ops.loss import Loss, prepare
from ..ops.sampling import draw
from ._operators import constant, result_like, result_type, row_type

Operands = Mapping[str, Any]  # tensors and numbers, by their names in a kernel
Names = tuple[str, ...]
RANDOM = "p", "seed", "offset"  # the operands of dropout
_LIMITS = "mask", "bias", "lengths", "offsets"  # which say what takes part in a row

BUILT_IN = {
    "softmax": softmax.softmax,
    "log_softmax": softmax.log_softmax,
    "logsumexp": softmax.logsumexp,
    "filtered_softmax": softmax.softmax,
    "filtered_log_softmax": autograd.filtered_log_softmax,
    "softmax_backward": softmax.softmax_backward,
    "log_softmax_backward": softmax.log_softmax_backward,
    "logsumexp_backward": softmax.logsumexp_backward,
    "cross_entropy": loss.cross_entropy,
    "label_weights": autograd.label_weights,
    "average": autograd.average,
    "total": loss.total,
    "scaled": autograd.scaled,
    "unless_undrawn": autograd.unless_undrawn,
    "slice_summary": slices.summary,
    "slice_statistics": slices.statistics,
    "slice_loss": slices.loss,
    "slice_loss_backward": loss.loss_gradient,
    "slice_log_probs": slices.log_probs,
    "slice_log_probs_backward": slices.log_probs_gradient,
    "slice_share": loss.copy,
    "slice_log_softmax": slices.log_softmax,
    "slice_log_softmax_backward": slices.log_softmax_gradient,
}

# A graph that was traced here has the formula's own variable names, and its kernels may be loaded.
_traced: weakref.WeakValueDictionary[str, Graph] = weakref.WeakValueDictionary()
_texts: weakref.WeakKeyDictionary[Graph, str] = weakref.WeakKeyDictionary()


class Program(NamedTuple):
    graph: Graph
    seeds: Names = ()  # the operands that the last derivative added
    likes: Names = ()  # for a gradient, the operand whose shape and type each result has
    saved: int = 0  # how many of the last results are statistics
    reads: tuple[int, ...] = ()  # the places, among those, of the ones that follow the seeds


@dataclass(frozen=True, eq=False)
class Call:
    """All of a call but the values of its operands. `call_of` makes each once."""

    text: str
    names: Names  # of the operands
    dim: Axis
    keepdim: bool
    dtype: torch.dtype | None
    causal: bool | str
    name: str  # of the built-in program, or "" for a user's formula or any derivative
    words: Names  # that follow the name

    @property
    def options(self) -> tuple[Axis, bool, torch.dtype | None, bool | str]:
        return self.dim, self.keepdim, self.dtype, self.causal

    @property
    def saves(self) -> bool:
        """Whether statistics follow the results."""
        return self.text.rpartition("|")[2].startswith("saving ")


@functools.lru_cache(maxsize=4096, typed=True)
def call_of(text: str, names: Names, *options: Any) -> Call:
    """A built-in formula gets a word for each of its optional arguments that is among `names`."""
    first, *steps = text.split("|")
    name, *words = first.split(" ")
    if not steps and (formula := _formula_of(name)):
        optional = [p.name for p in formula.signature.parameters.values() if p.default is None]
        words += [each for each in optional if each in names and each not in words]
        text = " ".join([name, *words])
    if first.startswith("{") or any(not step.startswith("saving ") for step in steps):
        name, words = "", []
    dim, keepdim, dtype, causal = options
    return Call(text, names, dim, keepdim, dtype, causal, name, tuple(words))


def _formula_of(name: str) -> Formula | None:
    return built_in(BUILT_IN[name]) if name in BUILT_IN else FORMULAS.get(name)


def text_of(graph: Graph) -> str:
    """The text of a user's formula."""
    if (text := _texts.get(graph)) is None:
        text = _texts[graph] = stored.to_text(graph)
        _traced[text] = graph
    return text


@functools.lru_cache(maxsize=1024)
def program_of(text: str) -> Program:
    earlier, _, last = text.rpartition("|")
    name, *words = last.split(" ")
    if not earlier and last.startswith("{"):
        return Program(_traced.get(last) or stored.from_text(last))
    if not earlier and (formula := _formula_of(name)):
        return Program(formula.graph(*words))
    if not earlier and name in SELECTIONS:  # the one word is k
        return Program(built_in(SELECTIONS[name](int(*words))).graph())
    if not earlier or name not in ("saving", "gradient", "tangent", "into"):
        raise ValueError(f"this numbasoftmax has no operation {name!r}: upgrade it")
    graph, seeds, likes, saved, _ = program_of(earlier)
    operands, *results = (tuple(word.split(",")) for word in words)
    if name == "into":
        from_above = (each for each in (*graph.inputs, *graph.values) if each in ("dy", "weight"))
        return Program(graph, tuple(from_above), operands)
    graph = smoothed(graph, seeds) if seeds else graph
    if name == "saving":
        count, release = results[0] if results else (0, ns.__version__)
        if release != ns.__version__:  # zeros take their place, and no gradient reads them
            zeros = {f"result{len(graph.results) + 2 + k}": as_node(0) for k in range(int(count))}
            return Program(replace(graph, results={**graph.results, **zeros}), saved=int(count))
        saving = with_statistics(graph, operands)[0]
        return Program(saving, saved=len(saving.results) - len(graph.results))
    if saved:
        return _reading(earlier, operands, results[0])
    if name == "gradient":
        derived = gradient(graph, operands, results[0])
        seeds = seeds_of(derived, graph, (result in graph.rows for result in results[0]))
        return Program(derived, seeds, operands)
    derived = tangent(graph, operands)
    seeds = seeds_of(derived, graph, (operand not in graph.values for operand in operands))
    return Program(derived, seeds, likes)


def _reading(saving: str, wanted: Names, given: Names) -> Program:
    """A gradient from the saved statistics. That of fewer results may need fewer, or others."""
    graph = program_of(unsaved(saving)).graph
    plain = program_of(f"{unsaved(saving)}|gradient {','.join(wanted)} {','.join(given)}")
    forward, backward = with_statistics(graph, wanted, given)
    saved, needed = (
        list(each.results.values())[len(graph.results) :]
        for each in (program_of(saving).graph, forward)
    )
    if not set(needed) <= set(saved):
        return plain
    seeds = plain.seeds + seeds_of(backward, plain.graph, (not each.per_row for each in needed))
    return Program(backward, seeds, wanted, reads=tuple(map(saved.index, needed)))


def unsaved(saving: str) -> str:
    return saving.rpartition("|")[0]


def rows_of(program: str) -> tuple[Names, str]:
    """The names of a program's rows, and the widest that it gives: numbers, short rows or rows."""
    return constant(_rows_of, program)


def _rows_of(program: str) -> tuple[Names, str]:
    name = program.partition(" ")[0]
    if name in WHOLE:
        return (("logits",), "numbers") if name in ("loss", "sample") else (("x",), "rows")
    graph = program_of(program).graph
    if not graph.has_short_rows:
        return graph.inputs, "rows" if graph.rows else "numbers"
    is_wide = any(graph.widths[name] in graph.masked_widths for name in graph.rows)
    return graph.inputs, "rows" if is_wide else "short rows" if graph.rows else "numbers"


def is_row_of(program: str, name: str) -> bool:
    return name in ("mask", *rows_of(program)[0])


class Shapes:
    """The shape that a call works on, and those of what is one a row. Sizes may be symbolic."""

    def __init__(self, graph: Graph, shapes: Mapping[str, Sequence[int]], dim: Axis) -> None:
        rows = {name: tuple(shapes.get(name, ())) for name in graph.inputs}
        if graph.has_short_rows:
            widths = Widths(graph, rows, dim)
            whole = widths.shapes[widths.masked]
            self.rows = {name: widths.shapes[graph.widths[name]] for name in graph.rows}
        else:
            whole = tuple(torch.broadcast_shapes(*rows.values()))
            self.rows = dict.fromkeys(graph.rows, whole)  # the shape of each such result
        self.whole = whole
        self.axes = axes = resolve_axes(dim, len(whole))
        self.kept = tuple(1 if a in axes else n for a, n in enumerate(whole))
        self.dropped = tuple(n for a, n in enumerate(whole) if a not in axes)
        if "offsets" in shapes:
            self.kept = self.dropped = (shapes["offsets"][0] - 1, *whole[1:])

    def aligned(self, value: Sequence[int]) -> tuple[int, ...]:
        """A row value's shape, with every axis of the work."""
        return self.kept if tuple(value) == self.dropped else self.padded(value)

    def padded(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (1,) * (len(self.whole) - len(shape)) + tuple(shape)


def _shapes_of(graph: Graph, given: Operands, dim: Axis) -> Shapes:
    return Shapes(graph, {n: x.shape for n, x in given.items() if hasattr(x, "shape")}, dim)


@launched("call")
def run(call: Call, operands: tuple[Any, ...]) -> Sequence[Tensor]:
    """Launch a call's kernels, with no gradient."""
    given = dict(zip(call.names, operands, strict=True))
    return WHOLE.get(call.name, _FORMULA).run(call, given)


def empty_results(call: Call, operands: Sequence[Any]) -> list[Tensor]:
    """Tensors with the shapes, types and strides of what `run` gives, for tracing."""
    given = dict(zip(call.names, operands, strict=True))
    return WHOLE.get(call.name, _FORMULA).empty(call, given)


def _run_formula(call: Call, given: Operands) -> Sequence[Tensor]:
    graph, _, likes, *_ = program_of(call.text)
    inputs = Formula.inputs(graph, [given[name] for name in graph.inputs])
    values = {"temperature": ONE, **given}
    options: dict[str, Any] = {name: given.get(name) for name in _LIMITS}
    options["causal"] = call.causal
    if not likes:
        options |= {"keepdims": call.keepdim, "out": given.get("out"), "contiguous": True}
        options |= {"dtype": call.dtype, "row_dtype": call.dtype and result_name(call.dtype)}
        options["check_indices"] = "label_column" not in given  # it may lie in another slice
        return apply(graph, inputs, values, call.dim, broadcasts=True, **options)
    kinds = tuple((given[name].dtype, given[name].shape) for name in likes)
    found = backward.summed(graph, kinds, inputs, values, call.dim, given.get("out"), **options)
    for place, name in enumerate(likes):
        if name in graph.values:  # there is a gradient for each row, and rows may share the value
            shapes = _shapes_of(graph, given, call.dim)
            own = shapes.aligned(given[name].shape)
            shared = tuple(axis for axis, size in enumerate(own) if size != shapes.kept[axis])
            found[place] = partial.total(found[place], shared, like=(kinds[place],))
    return found


def _empty_formula(call: Call, given: Operands) -> list[Tensor]:
    """A result is contiguous, and a gradient has the layout of its operand."""
    graph, _, likes, *_ = program_of(call.text)
    rows = [given[name] for name in graph.inputs if isinstance(given[name], Tensor)]
    if likes:
        return [result_like(given[name]).to(rows[0].device) for name in likes]
    shapes = _shapes_of(graph, given, call.dim)
    floating = [row for row in rows if row.is_floating_point()] or rows
    common = common_type([dtype_name(result_type(row)) for row in floating])
    dtype = result_name(call.dtype) if call.dtype else None
    request = Request(graph, dtype=dtype, row_dtype=dtype, broadcasts=True)
    number = shapes.kept if call.keepdim else shapes.dropped
    types = {name: getattr(torch, request.type_of(name, common)) for name in graph.results}
    return [rows[0].new_empty(shapes.rows.get(name, number), dtype=types[name]) for name in types]


def _run_dropout(call: Call, given: Operands) -> Sequence[Tensor]:
    """Its `dim` is the axes along which the mask varies."""
    x, mode, training = floats("x", given["x"]), call.words[0], "training" in call.words
    p, seed, offset = (given.get(name) for name in RANDOM)
    options = random_options(x, p, seed, offset, training, mode, draws=training)
    options |= {"draws": training, "with_mask": "return_mask" in call.words, "dtype": call.dtype}
    varies = hashable_axis(call.dim)
    return built_in(dropout.dropout).apply(x.array, axis=None, varies=varies, **options)


def _empty_dropout(call: Call, given: Operands) -> list[Tensor]:
    x = given["x"]
    if "return_mask" not in call.words:
        return [result_like(x, call.dtype)]
    varies = resolve_axes(call.dim, x.ndim)
    shape = [size if axis in varies else 1 for axis, size in enumerate(x.shape)]
    return [result_like(x, call.dtype), result_like(x, torch.bool, shape)]


def _run_softmax_dropout(call: Call, given: Operands) -> Sequence[Tensor]:
    """And its backward pass."""
    operands = {name: value for name, value in given.items() if name not in RANDOM}
    p, seed, offset = (given.get(name) for name in RANDOM)
    options = random_options(floats("x", given["x"]), p, seed, offset)
    options |= {"temperature": ONE, "causal": call.causal, "contiguous": True} | operands
    return built_in(getattr(dropout, call.name)).apply(**options)


def _empty_contiguous(call: Call, given: Operands) -> list[Tensor]:
    return [given["x"].new_empty(given["x"].shape, dtype=result_type(given["x"]))]


def _run_sample(call: Call, given: Operands) -> Sequence[Tensor]:
    scored = "return_log_prob" in call.words
    options = {**given, "first_row": int(given.get("first_row", 0)), "return_log_prob": scored}
    results = draw(**options)
    return results if scored else [results]


def _empty_sample(call: Call, given: Operands) -> list[Tensor]:
    logits = given["logits"]
    types = [torch.int64, row_type(logits)] if "return_log_prob" in call.words else [torch.int64]
    return [logits.new_empty(logits.shape[:-1], dtype=dtype) for dtype in types]


def prepared_loss(call: Call, given: Operands) -> Loss:
    names = "weight", "ignore_index", "label_smoothing", "softcap", "z_loss"
    options = [*map(given.get, names), *call.words]  # the one word is the reduction
    return prepare(given["logits"], given.get("labels"), call.dim, *options)


def _run_loss(call: Call, given: Operands) -> Sequence[Tensor]:
    loss = prepared_loss(call, given)
    return loss.with_statistics() if call.saves else [loss.value()]


def _empty_loss(call: Call, given: Operands) -> list[Tensor]:
    logits, (reduction,) = given["logits"], call.words
    axes = resolve_axes(call.dim, logits.ndim)
    rows = [size for axis, size in enumerate(logits.shape) if axis not in axes]
    shapes = [rows if reduction == "none" else []]
    if call.saves:
        has_share = reduction == "mean" and not given["labels"].is_floating_point()
        shapes += [rows, rows, []] if has_share else [rows, rows]
    return [logits.new_empty(shape, dtype=row_type(logits)) for shape in shapes]


def _run_loss_backward(call: Call, given: Operands) -> Sequence[Tensor]:
    names = "dy", "peak", "log_total", "share", "out"
    return [prepared_loss(call, given).gradient(*map(given.get, names))]


class Steps(NamedTuple):
    run: Callable[[Call, Operands], Sequence[Tensor]]
    empty: Callable[[Call, Operands], list[Tensor]]


_FORMULA = Steps(_run_formula, _empty_formula)

# These programs are a whole function of `numbasoftmax`, which draws random numbers or takes several
# kernels. Their operands have the names of its arguments, and they have no graph to differentiate.
WHOLE = {
    "dropout": Steps(_run_dropout, _empty_dropout),
    "softmax_dropout": Steps(_run_softmax_dropout, _empty_contiguous),
    "softmax_dropout_backward": Steps(_run_softmax_dropout, _empty_contiguous),
    "sample": Steps(_run_sample, _empty_sample),
    "loss": Steps(_run_loss, _empty_loss),
    "loss_backward": Steps(_run_loss_backward, lambda _, given: [result_like(given["logits"])]),
}
