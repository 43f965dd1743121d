"""Adding up partial results, such as each row's loss, or its part of a gradient."""

import functools
from typing import Any

from ..arrays import Array
from ..formulas import loss
from ..graph import definitions
from ..graph.nodes import Graph
from .apply import apply
from .arguments import Axis, floats
from .describe import compute_type


def total(x: Array, axis: Axis = -1, *, weight: Array | None = None, **options: Any) -> Array:
    taken, graph = floats("x", x), total_graph(weighted=weight is not None)
    options["row_dtype"] = compute_type([taken.dtype])
    return apply(graph, {"x": taken}, {"weight": weight}, axis, **options)[0]


@functools.cache
def total_graph(weighted: bool) -> Graph:
    """The graph of `total`. It is no `Formula`, since the gradient of a `Formula` calls `total`."""
    parameters = definitions.parameters_of(loss.total)
    return definitions.record(loss.total, parameters, () if weighted else ("weight",))
