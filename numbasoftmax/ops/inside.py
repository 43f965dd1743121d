"""The two public functions that are meant for use inside a formula. Both take real rows too."""

import sys
from typing import Any

import numpy as np

from ..graph import spelling
from ..graph.tracing import Value


def positions(x: Any) -> Any:
    """The row 0, 1, 2 ... as wide as `x`. Under a mask, each element keeps its place.

    >>> positions([5.0, 7.0, 9.0])
    array([0, 1, 2])
    """
    if type(x) is Value:
        return spelling.positions(x)
    if hasattr(x, "detach"):
        return sys.modules["torch"].arange(x.shape[-1], device=x.device)
    return np.arange(np.shape(x)[-1], dtype=np.int64)


def stop_gradient(v: Any) -> Any:
    """The same values, through which no gradient passes.

    >>> stop_gradient(2.0)
    2.0
    """
    if type(v) is Value:
        return spelling.stop_gradient(v)
    return v.detach() if hasattr(v, "detach") else v
