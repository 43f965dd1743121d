"""Draw a token from each row of logits, or list the most likely ones."""

import operator
from math import prod
from typing import Any

import numpy as np

from ..arrays import HOST, Array, Layout, numpy_dtype
from ..formulas import sampling as formulas
from ..gpu.runtime import memory
from ..graph.tracing import Value
from ..job import ITEMSIZE, ONE, Scalars
from ..launcher import in_turn, on_host, repeated, view
from . import arguments, inside
from .apply import checked_temperature
from .arguments import Input, floats, take
from .call import empty
from .describe import common_type
from .dispatch import launched
from .formula import built_in

MOST_LISTED = 1024  # by `top_log_probs`, which reads the logits once for each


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


@launched()
def top_log_probs(
    logits: Array, k: int, *, temperature: float | Array = ONE, mask: Array | None = None
) -> tuple[Array, Array]:
    """The log-probabilities and the ids of each row's `k` most likely tokens, in order.

    Among ties the lower id comes first. Where fewer are possible, `(-inf, -1)` fills the rest.

    >>> top_log_probs([0.0, -float("inf"), 0.0], 3)[1]
    array([ 0,  2, -1])
    """
    k, x = operator.index(arguments.whole("k", k, 0, MOST_LISTED + 1)), _vocabulary(logits)
    *batch, width = x.shape
    wide = common_type([x.dtype, "float32"])
    types = wide, "int64", wide  # of the log-probabilities, the ids and the logits
    lists = [empty(x.array, (*batch, k), dtype) for dtype in types]
    if type(checked := checked_temperature(temperature, x)) is Input:  # uploaded once
        temperature = checked.array
    if not prod(batch) * k:
        return lists[0], lists[1]
    if not width:
        nothing = np.broadcast_to(np.asarray(-np.inf, numpy_dtype(x.dtype)), (*batch, 1))
        x, mask = arguments.beside(x, take("logits", nothing)), None
    if x.device != HOST:  # the first launch ignores what it reads there, but sanitizers cannot know
        in_turn(_clear, lists[1], lists[1].layout)
        in_turn(_clear, lists[2], lists[2].layout)

    def columns(place: Any) -> tuple[Array, ...]:
        return tuple(view(each, each.shape[:-1], each.strides[:-1], place) for each in lists)

    # Each launch writes a column of the results, and reads the one before.
    for place in repeated(lists[0].launcher, k):
        _, last_id, last = columns(on_host(max, place - 1, 0))
        values = {"temperature": temperature, "place": place, "last": last, "last_id": last_id}
        like = tuple((dtype, None) for dtype in types)
        formula = built_in(formulas.next_best)
        formula.apply(x.array, **values, mask=mask, out=columns(place), like=like)
    return lists[0], lists[1]


def _clear(array: Array, layout: Layout) -> None:
    size, kind = prod(layout.shape) * ITEMSIZE[layout.dtype], layout.kind
    memory.device(layout.device).zero(kind.address(array), size, kind.stream(array))
