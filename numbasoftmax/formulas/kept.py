"""The filtered log-softmax, as autograd differentiates it."""

import math

import numpy as np

from ..graph.builtin import Number, Row, builtin
from .softmax import log_softmax


@builtin(masked=-math.inf)
def kept_log_softmax(
    x: Row, bias: Row = None, *, temperature: Number, top_k: Number, top_p: Number, min_p: Number
) -> Row:
    """As a masked token does, one that is dropped takes no gradient from above."""
    filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    y = log_softmax.function(x, bias, temperature=temperature, **filters)
    return np.where(y == -math.inf, -math.inf, y)
