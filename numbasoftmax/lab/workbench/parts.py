"""The functions and operations of the library's GPU code, which an edit may replace."""

import inspect
import pkgutil
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from numbasoftmax import released
from numbasoftmax.formulas import dropout, loss, softmax
from numbasoftmax.gpu import instructions, strategies
from numbasoftmax.gpu.compiling.generate import generated
from numbasoftmax.graph.nodes import Graph
from numbasoftmax.graph.rounds import schedule

_HELPERS = ("grid", "hooks", "philox", "reduce", "rounds", "temperature", "tile")
# What each public function runs when it is given no options.
GRAPHS = {
    "softmax": softmax.softmax.graph(),
    "log_softmax": softmax.log_softmax.graph(),
    "logsumexp": softmax.logsumexp.graph(),
    "softmax_backward": softmax.softmax_backward.graph(),
    "log_softmax_backward": softmax.log_softmax_backward.graph(),
    "sequence_softmax": softmax.softmax.graph(),
    "sequence_softmax_backward": softmax.softmax_backward.graph(),
    "softmax_dropout": dropout.softmax_dropout.graph(),
    "softmax_dropout_backward": dropout.softmax_dropout_backward.graph(),
    "dropout": dropout.dropout.graph("draws"),
    "dropout_backward": dropout.dropout.graph("draws"),
    "cross_entropy_with_grad": loss.cross_entropy.graph("with_gradient", "weight"),
    "cross_entropy": loss.cross_entropy.graph(),
}
_PIECES = loss.total, loss.label_weight, loss.normalise, loss.exp_gradient


def operation_class(graph: Graph) -> Any:
    """What a graph compiles to, for rows with no mask."""
    return generated(schedule(graph, False))


@cache
def library_parts() -> dict[str, Any]:
    """By name."""
    modules = [f"strategies.{found.name}" for found in pkgutil.iter_modules(strategies.__path__)]
    parts: dict[str, Any] = {}
    for name in (*_HELPERS, *modules):
        parts |= defined_in(import_module(f"numbasoftmax.gpu.{name}"))
    for graph in (*GRAPHS.values(), *(piece.graph() for piece in _PIECES)):
        parts.setdefault(operation_class(graph).__name__, operation_class(graph))
    # An edit replaces every use of its name, so one that an instruction shares is left out.
    return {name: part for name, part in parts.items() if name not in defined_in(instructions)}


@cache
def released_parts() -> dict[str, Any]:
    """What the other names stand for, under which an earlier release forked parts."""
    old = defined_in(import_module("numbasoftmax.released.operations"))
    smoothed = loss.cross_entropy.graph("with_gradient", "weight", "label_smoothing")
    parts = {name: old[name] for name in released.LOSS_PARTS}
    parts |= {"SmoothedCrossEntropy": operation_class(smoothed)}
    parts |= {
        "LogSumExp": library_parts()["Logsumexp"],
        "heat_of": library_parts()["temperature_of"],
    }
    return parts


def defined_in(module: ModuleType) -> dict[str, Any]:
    members = inspect.getmembers(module, lambda m: inspect.isfunction(m) or inspect.isclass(m))
    return {
        member.__name__: member for _, member in members if member.__module__ == module.__name__
    }
