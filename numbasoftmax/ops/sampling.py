"""Draw a token from each row of logits, or list the most likely ones."""

import contextlib
import functools
from math import prod
from typing import Any

import numpy as np

from ..arrays import HOST, Array, allocator, numpy_dtype
from ..formulas import sampling as formulas
from ..gpu.runtime import memory
from ..job import ITEMSIZE, Scalars
from . import arguments
from .apply import apply
from .arguments import Input, floats, layout_of, take
from .call import prepare
from .describe import Request, common_type

MOST_LISTED = 1024  # by `top_log_probs`, which reads the logits once for each


def sample(
    logits: Array,
    *,
    temperature: float | Array = 1.0,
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
    inputs = {"logits": (x := _vocabulary(logits))}
    key = _word(inputs, "seed", "seed", arguments.fresh_seed(x) if seed is None else seed)
    scalars = Scalars(seed=key, offset=_word(inputs, "counter", "offset", offset))
    values = arguments.filters(top_k, top_p, min_p)
    graph = formulas.sample.graph(*values, *["with_log_prob"] * bool(return_log_prob))
    like = ("int64", None), (common_type([layout_of(x[1]).dtype, "float32"]), None)
    values["temperature"] = temperature
    results = apply(graph, inputs, values, mask=mask, scalars=scalars, like=like)
    return tuple(results) if return_log_prob else results[0]


def _vocabulary(logits: Array) -> Input:
    taken = floats("logits", logits)
    if not layout_of(taken[1]).shape:
        raise ValueError("logits has shape (), but must have the vocabulary as its last axis")
    return taken


def _word(inputs: dict[str, Input], operand: str, name: str, given: Any) -> int:
    """64 bits for the generator. A number comes back checked, and an array joins `inputs`."""
    if type(given) is int or arguments.is_number(given):
        return arguments.whole(name, given, 0, 2**64)
    taken = take(name, given)
    if (layout := layout_of(taken[1])).device == HOST and layout.dtype == "uint64":
        given = arguments.on_host(taken).astype(np.int64)  # the same bits
    taken, known = arguments.integers(name, given)
    if known is not None and name == "offset" and layout.dtype != "uint64":
        arguments.within(name, known, 2**63 - 1, "a count")
    inputs[operand] = arguments.beside(inputs["logits"], taken)
    return 0


def top_log_probs(
    logits: Array, k: int, *, temperature: float | Array = 1.0, mask: Array | None = None
) -> tuple[Array, Array]:
    """The log-probabilities and the ids of each row's `k` most likely tokens, in order.

    Among ties the lower id comes first. Where fewer are possible, `(-inf, -1)` fills the rest.

    >>> top_log_probs([0.0, -float("inf"), 0.0], 3)[1]
    array([ 0,  2, -1])
    """
    k, x = arguments.whole("k", k, 0, MOST_LISTED + 1), _vocabulary(logits)
    if (shape := layout_of(x[1]).shape)[-1] == 0:
        nothing = np.full((*shape[:-1], 1), -np.inf, numpy_dtype(layout_of(x[1]).dtype))
        x, mask = arguments.beside(x, take("logits", nothing)), None
    values = {"temperature": temperature, "place": 0, "last": 0, "last_id": 0}
    runner = functools.partial(_place_by_place, k)
    log_probs, ids = apply(
        formulas.next_best.graph(), {"logits": x}, values, mask=mask, runner=runner
    )
    return log_probs, ids


def _place_by_place(
    k: int, request: Request, inputs: dict[str, Input], scalars: Scalars, *_: Any
) -> list[Array]:
    """Each launch writes a column of the results, and reads the one before."""
    x, like = inputs["logits"][0], layout_of(inputs["logits"][1])
    wide = common_type([like.dtype, "float32"])
    types = wide, "int64", wide
    lists = [allocator(like, (*like.shape[:-1], k), dtype)(x) for dtype in types]
    if not prod(like.shape) * k:
        return lists[:2]
    whole = [like.kind.signature(each) for each in lists]
    column = [(kind, dtype, shape[:-1], steps[:-1], on) for kind, dtype, shape, steps, on in whole]
    request = request._replace(numbers=("place",), like=tuple((dtype, None) for dtype in types))
    signatures = {name: given[1] for name, given in inputs.items()}
    call = prepare(
        request, tuple(column), *signatures.items(), ("last", column[2]), ("last_id", column[1])
    )
    assert call.runner
    arrays = [array for array, _ in inputs.values()]
    given = [signature[0].address(array) for array, signature in inputs.values()]
    starts = [(like.kind.address(each), ITEMSIZE[t]) for each, t in zip(lists, types, strict=True)]
    with (
        contextlib.nullcontext()
        if call.one_stream
        else memory.in_order(arrays, call.layouts[: len(arrays)])
    ):
        before = [start for start, _ in starts]
        # The first launch ignores what it reads there, but `compute-sanitizer` cannot know.
        for start, size in starts[1:] if like.device != HOST else ():
            size *= prod(like.shape[:-1]) * k
            memory.device(like.device).zero(start, size, like.kind.stream(x))
        for place in range(k):
            now = [start + place * size for start, size in starts]
            call.runner([*given, before[2], before[1], *now, call.encoders[0](place)], scalars, x)
            before = now
    if like.device != HOST:
        memory.keep_for_replay(x, like, lists[2])
    return lists[:2]
