"""The library's operations, and the functions of its GPU code, which an edit may replace."""

import inspect
import pkgutil
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from numbasoftmax import released
from numbasoftmax.formulas import dropout, loss, softmax
from numbasoftmax.gpu import instructions, strategies
from numbasoftmax.graph.nodes import Graph
from numbasoftmax.graph.rounds import schedule
from numbasoftmax.ops.formula import Formula
from numbasoftmax.shield import imported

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
_RELEASED = {
    "LogSumExp": GRAPHS["logsumexp"],
    "SmoothedCrossEntropy": loss.cross_entropy.graph("with_gradient", "weight", "label_smoothing"),
}


def operation_class(graph: Graph, device: str = "gpu") -> Any:
    """What a graph compiles to, for rows with no mask."""
    generate = imported(f"numbasoftmax.{device}.compiling.generate")
    return generate.generated(schedule(graph, False))


def formula_of(given: Any) -> tuple[Formula | None, bool]:
    """The formula that this is or belongs to, if any, and whether this is its `backward`."""
    if inspect.ismethod(given) and isinstance(given.__self__, Formula):
        return (given.__self__, True) if given.__name__ == "backward" else (None, False)
    given = vars(given).get("formula") if inspect.isfunction(given) else given
    return given if isinstance(given, Formula) else None, False


@cache
def named_graphs() -> dict[str, Graph]:
    """The built-in operations, by the names of their classes now and in earlier releases."""
    graphs: dict[str, Graph] = {}
    for graph in (*GRAPHS.values(), *(piece.graph() for piece in _PIECES)):
        graphs.setdefault(operation_class(graph).__name__, graph)
    return graphs | _RELEASED


@cache
def library_parts() -> dict[str, Any]:
    """By name."""
    modules = [f"strategies.{found.name}" for found in pkgutil.iter_modules(strategies.__path__)]
    parts: dict[str, Any] = {}
    for name in (*_HELPERS, *modules):
        parts |= defined_in(import_module(f"numbasoftmax.gpu.{name}"))
    parts |= {n: operation_class(g) for n, g in named_graphs().items() if n not in _RELEASED}
    # An edit replaces every use of its name, so one that an instruction shares is left out.
    return {name: part for name, part in parts.items() if name not in defined_in(instructions)}


@cache
def released_parts() -> dict[str, Any]:
    """What the other names stand for, under which an earlier release forked parts."""
    old = defined_in(import_module("numbasoftmax.released.operations"))
    parts = {name: old[name] for name in released.LOSS_PARTS}
    parts |= {name: operation_class(graph) for name, graph in _RELEASED.items()}
    return parts | {"heat_of": library_parts()["temperature_of"]}


def defined_in(module: ModuleType) -> dict[str, Any]:
    members = inspect.getmembers(module, lambda m: inspect.isfunction(m) or inspect.isclass(m))
    return {
        member.__name__: member for _, member in members if member.__module__ == module.__name__
    }
