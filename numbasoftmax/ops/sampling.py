"""Draw a token from each row of logits."""

from typing import Any

from ..arrays import Array
from ..formulas import sampling as formulas
from ..graph.tracing import Value
from ..job import ONE, Scalars
from . import arguments, inside
from .arguments import Input, floats
from .describe import common_type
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
    x, inputs = _vocabulary(logits), dict[str, Input]()
    key = arguments.random_word(
        x, inputs, "seed", "seed", arguments.fresh_seed(x) if seed is None else seed
    )
    results = built_in(formulas.sample).apply(
        x.array,
        temperature=temperature,
        **filters,
        with_log_prob=return_log_prob,
        mask=mask,
        scalars=Scalars(
            seed=key, offset=arguments.random_word(x, inputs, "counter", "offset", offset)
        ),
        more_inputs=inputs,
        first_row=first_row,
        like=(("int64", None), (common_type([x.dtype, "float32"]), None)),
    )
    return tuple(results) if return_log_prob else results[0]


def _vocabulary(logits: Array) -> Input:
    taken = floats("logits", logits)
    if not taken.shape:
        raise ValueError("logits has shape (), but must have the vocabulary as its last axis")
    return taken
