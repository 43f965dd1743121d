"""Each graph that autograd runs goes by a text, which an operator can carry.

The text is a user's formula as JSON, or the name of a built-in one and of its optional arguments.
Any number of derivatives may follow, each after a bar:

    softmax bias|gradient x,bias out|tangent x

Exported models hold these texts, so they are a stored format. One more step is never stored:
`saving x` adds the row statistics that the gradient of `x` needs to the results.
"""

import functools
import weakref
from typing import NamedTuple

from ..formulas import kept, loss, softmax
from ..graph import stored
from ..graph.gradients import gradient
from ..graph.higher import seeds_of, smoothed, tangent
from ..graph.nodes import Graph
from ..graph.saving import with_statistics
from ..ops.formula import Formula
from ..ops.logits import FORMULAS

BUILT_IN = {
    "softmax": softmax.softmax,
    "softmax_backward": softmax.softmax_backward,
    "log_softmax": softmax.log_softmax,
    "log_softmax_backward": softmax.log_softmax_backward,
    "kept_log_softmax": kept.kept_log_softmax,
    "logsumexp": softmax.logsumexp,
    "cross_entropy": loss.cross_entropy,
}

# The gradients that are written by hand, with their seeds and what they are the gradients of.
_WRITTEN = {"logsumexp|gradient x result": (softmax.logsumexp_backward, ("weight",), ("x",))}

# A graph that was traced here has the formula's own names, and its kernels may be loaded.
_traced: weakref.WeakValueDictionary[str, Graph] = weakref.WeakValueDictionary()


class Program(NamedTuple):
    graph: Graph
    seeds: tuple[str, ...] = ()  # the operands that the last derivative added
    likes: tuple[str, ...] = ()  # for a gradient, the operand whose shape and type each result has
    saved: int = 0  # how many of the last results are statistics
    reads: tuple[int, ...] = ()  # the places, among those, of the ones that follow the seeds


@functools.lru_cache(maxsize=1024)
def text_of(formula: Formula, graph: Graph) -> str:
    if FORMULAS.get(graph.name) is formula:
        return " ".join([graph.name, *(graph.public[n] for n in (*graph.inputs, *graph.values))])
    _traced[text := stored.to_text(graph)] = graph
    return text


@functools.lru_cache(maxsize=1024)
def program_of(text: str) -> Program:
    if text in _WRITTEN:
        return Program(_WRITTEN[text][0].graph(), *_WRITTEN[text][1:])
    earlier, _, last = text.rpartition("|")
    name, *words = last.split(" ")
    if not earlier and last.startswith("{"):
        return Program(_traced.get(last) or stored.from_text(last))
    if not earlier and name in BUILT_IN:
        return Program(BUILT_IN[name].graph(*words))
    if not earlier and name in FORMULAS:
        parameters = FORMULAS[name].definition.signature.parameters
        return Program(FORMULAS[name].graph(frozenset(parameters).difference(words)))
    if not earlier or name not in ("saving", "gradient", "tangent"):
        raise ValueError(f"this numbasoftmax has no operation {name!r}: upgrade it")
    graph, seeds, likes, saved, _ = program_of(earlier)
    graph = smoothed(graph, seeds) if seeds else graph
    operands, *results = (tuple(word.split(",")) for word in words)
    if name == "saving":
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


def _reading(saving: str, wanted: tuple[str, ...], given: tuple[str, ...]) -> Program:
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
    seeds = plain.seeds + backward.values[len(plain.graph.values) :]
    return Program(backward, seeds, wanted, reads=tuple(map(saved.index, needed)))


@functools.lru_cache(maxsize=1024)
def saving_of(text: str, wanted: tuple[str, ...]) -> str:
    """The same text, where saving gains nothing or is not safe.

    The gradient of a maximum looks for its very bits, which another kernel may round otherwise.
    """
    if "|" in text or program_of(text).graph.find("max"):
        return text
    saving = f"{text}|saving {','.join(wanted)}"
    return saving if program_of(saving).saved else text


def unsaved(saving: str) -> str:
    return saving.rpartition("|")[0]


@functools.lru_cache(maxsize=1024)
def gradient_of(text: str, wanted: tuple[str, ...], given: tuple[bool, ...]) -> str:
    """`given` says which results have a gradient from above."""
    results = (
        name for name, has in zip(program_of(text).graph.results, given, strict=False) if has
    )
    return f"{text}|gradient {','.join(wanted)} {','.join(results)}"


def tangent_of(text: str, moved: tuple[str, ...]) -> str:
    return f"{text}|tangent {','.join(moved)}"
