"""Draw a token from each row of logits."""

from typing import Any

from ..arrays import Array
from ..formulas import sampling as formulas
from ..graph.tracing import Value
from ..job import ONE
from . import arguments, inside
from .arguments import Input, floats
from .call import DEFAULTS
from .describe import compute_type
from .dispatch import launched
from .formula import built_in


@launched()
def sample(
    logits: Array,
    *,
    temperature: float | Array = ONE,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    mask: Array | None = None,
    seed: int | Array | None = None,
    offset: int | Array = 0,
    return_log_prob: bool = False,
) -> Any:
    """An id for each row, drawn from `softmax(logits, ...)` with the same settings.

    Each setting is one number, or one a row. A row with nothing to draw from gives -1.

    >>> sample([[0.0, 9.0, 1.0], [2.0, 2.0, 0.0]], temperature=[1, 0], top_k=1, seed=0)
    array([1, 0])
    """
    settings = temperature, top_k, top_p, min_p, mask, seed, offset
    return draw(logits, *settings, return_log_prob)


@launched("first_row")
def draw(
    logits: Array,
    temperature: float | Array = ONE,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    mask: Array | None = None,
    seed: int | Array | None = None,
    offset: int | Array = 0,
    return_log_prob: bool = False,
    first_row: int = 0,
) -> Any:
    """`sample`, on the part of a batch that starts at `first_row`. The head draws in such parts."""
    filters = arguments.filters(top_k, top_p, min_p)
    if type(logits) is Value:
        options = {"with_log_prob": return_log_prob, **filters}
        return inside.sample(logits, temperature, mask, seed, offset, **options)
    x, inputs = floats("logits", logits), dict[str, Input]()
    if not x.shape:
        raise ValueError("logits has shape (), but must have the vocabulary as its last axis")
    seed = arguments.fresh_seed(x) if seed is None else seed
    scalars = arguments.random_words(x, inputs, DEFAULTS, seed, offset)
    results = built_in(formulas.sample).apply(
        x.array,
        temperature=temperature,
        **filters,
        with_log_prob=return_log_prob,
        mask=mask,
        scalars=scalars,
        more_inputs=inputs,
        first_row=first_row,
        like=(("int64", None), (compute_type([x.dtype]), None)),
    )
    return tuple(results) if return_log_prob else results[0]
