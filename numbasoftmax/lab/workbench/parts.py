"""The library's operations, and the functions of its GPU code, which an edit may replace."""

import inspect
import pkgutil
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from numbasoftmax.compile_thread import imported
from numbasoftmax.formulas import dropout, loss, sampling, softmax
from numbasoftmax.gpu import instructions, strategies
from numbasoftmax.graph.gradients import gradient
from numbasoftmax.graph.nodes import Graph
from numbasoftmax.graph.rounds import schedule
from numbasoftmax.graph.source import class_names
from numbasoftmax.lab.problems import BACKWARD, DROPPING, FORWARD, LOSS, SEQUENCES, Problem
from numbasoftmax.ops.formula import built_in

_HELPERS = ("hooks", "philox", "reduce", "temperature", "tile")
_LABELS, _GRADIENT = ("labels", "ignored"), ("with_gradient", "weight")
# The functions that the workbench checks and times by name. The others are formulas.
OPERATIONS = (*FORWARD, *BACKWARD, *DROPPING, *SEQUENCES, LOSS, "logsumexp", "sample")
# What each public function runs when it is given no options; the sampler, with its filters.
GRAPHS = {
    "softmax": built_in(softmax.softmax).graph(),
    "log_softmax": built_in(softmax.log_softmax).graph(),
    "logsumexp": built_in(softmax.logsumexp).graph(),
    "softmax_backward": built_in(softmax.softmax_backward).graph(),
    "log_softmax_backward": built_in(softmax.log_softmax_backward).graph(),
    "sequence_softmax": built_in(softmax.softmax).graph(),
    "sequence_softmax_backward": built_in(softmax.softmax_backward).graph(),
    "softmax_dropout": built_in(dropout.softmax_dropout).graph(),
    "softmax_dropout_backward": built_in(dropout.softmax_dropout_backward).graph(),
    "dropout": built_in(dropout.dropout).graph("draws"),
    "dropout_backward": built_in(dropout.dropout).graph("draws"),
    "cross_entropy_with_grad": built_in(loss.cross_entropy).graph(*_LABELS, *_GRADIENT),
    "cross_entropy": built_in(loss.cross_entropy).graph(*_LABELS),
    "sample": built_in(sampling.sample).graph("top_k", "top_p", "min_p"),
    "top_log_probs": built_in(sampling.next_best).graph(),
}
_PIECES = loss.total, loss.label_weight


def operation_class(graph: Graph, device: str = "gpu") -> Any:
    """What a graph compiles to, for rows with no mask."""
    generate = imported(f"numbasoftmax.{device}.compiling.generate")
    return generate.generated(schedule(graph, False))


def class_name(graph: Graph) -> str:
    return class_names(schedule(graph, False))[-1]


def graphs_of(problem: Problem) -> dict[str, Graph]:
    """A formula's forward and backward pass, by the names of their classes."""
    graphs = problem.graph, gradient(problem.graph, problem.graph.inputs)
    return {class_name(graph): graph for graph in graphs}


def function_running(graph: Graph | None) -> str | None:
    """The function, among those that the lab times, that runs this graph."""
    return next((each for each in OPERATIONS if GRAPHS[each] is graph), None)


def device_of(edit: Any) -> str:
    """A function is a GPU helper, and a GPU operation has one of these methods."""
    on_gpu = not inspect.isclass(edit) or hasattr(edit, "reduce") or hasattr(edit, "compute")
    return "gpu" if on_gpu else "cpu"


@cache
def named_graphs() -> dict[str, Graph]:
    """The built-in operations, by the names of their classes."""
    graphs: dict[str, Graph] = {}
    for graph in (*GRAPHS.values(), *(built_in(piece).graph() for piece in _PIECES)):
        graphs.setdefault(class_name(graph), graph)
    return graphs


@cache
def library_parts() -> dict[str, Any]:
    """By name."""
    modules = [f"strategies.{found.name}" for found in pkgutil.iter_modules(strategies.__path__)]
    parts: dict[str, Any] = {}
    for name in (*_HELPERS, *modules):
        parts |= defined_in(import_module(f"numbasoftmax.gpu.{name}"))
    parts |= {n: operation_class(g) for n, g in named_graphs().items()}
    # An edit replaces every use of its name, so one that an instruction shares is left out.
    return {name: part for name, part in parts.items() if name not in defined_in(instructions)}


def defined_in(module: ModuleType) -> dict[str, Any]:
    members = inspect.getmembers(module, lambda m: inspect.isfunction(m) or inspect.isclass(m))
    return {
        member.__name__: member for _, member in members if member.__module__ == module.__name__
    }
