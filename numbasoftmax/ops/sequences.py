"""Softmax over sequences that are packed end to end."""

from ..arrays import Array
from ..formulas import softmax as formulas
from .apply import apply
from .arguments import floats


def sequence_softmax(
    x: Array, offsets: Array, *, temperature: float | Array = 1.0, out: Array | None = None
) -> Array:
    """The softmax of each `x[offsets[i]:offsets[i + 1]]` along axis 0. Other axes are heads.

    >>> sequence_softmax([3.0, 7.0, 7.0], [0, 1, 1, 3])
    array([1. , 0.5, 0.5])
    """
    graph, inputs = formulas.softmax.graph(), {"x": floats("x", x)}
    return apply(graph, inputs, {"temperature": temperature}, 0, offsets=_given(offsets), out=out)[
        0
    ]


def sequence_softmax_backward(
    dy: Array,
    y: Array,
    offsets: Array,
    *,
    temperature: float | Array = 1.0,
    out: Array | None = None,
) -> Array:
    """The gradient of `x`, where `y = sequence_softmax(x, offsets)`.

    >>> sequence_softmax_backward([5.0, 1.0, 0.0], [1.0, 0.5, 0.5], [0, 1, 3])
    array([ 0.  ,  0.25, -0.25])
    """
    graph, inputs = formulas.softmax_backward.graph(), {"y": floats("y", y), "dy": floats("dy", dy)}
    return apply(graph, inputs, {"temperature": temperature}, 0, offsets=_given(offsets), out=out)[
        0
    ]


def _given(offsets: Array) -> Array:
    if offsets is None:
        raise ValueError("offsets is None, but must be integers")
    return offsets
