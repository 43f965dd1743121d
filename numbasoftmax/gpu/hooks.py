"""The options that act where a tile is loaded or stored, whatever the operation and strategy."""

import math
from typing import Any

from ..graph.primitives import FAR, NEAR
from .instructions import (
    constant,
    exp2,
    fma,
    fold_max,
    fold_sum,
    halfway,
    join,
    log1p,
    maximum,
    quotient,
    reciprocal,
    scalar,
    seldom,
    tanh,
    tile_sum,
    vector_sums,
    where,
)
from .settings import (
    ACCUMULATE,
    EDGES,
    EPSILON,
    FLOAT,
    HAS_BIAS,
    HAS_MASK,
    INTERLEAVED,
    LOWEST,
    MASKED,
    OP,
    SEAMS,
    VECTORS,
    WIDTH,
)
from .temperature import LOG2E, divided
from .tile import cover, load, present, store, whole
from .toolchain import cuda
from .values import Operand, Row, Span, Tile, Work


def takes_part(work: Work, span: Span) -> Tile:
    """What `mask` and `bias` leave. Columns past `lengths` and `causal` are not in the span."""
    if HAS_MASK and HAS_BIAS:
        return load(work, work.mask, span, False) & (load(work, work.bias, span, 0.0) != -math.inf)
    if HAS_MASK:
        return load(work, work.mask, span, False)
    return load(work, work.bias, span, 0.0) != -math.inf


def live_places(work: Work, span: Span) -> Tile:
    """The places of the tile that hold an element which takes part."""
    if MASKED:
        return present(span) & takes_part(work, span)
    return present(span)


def live_sum(work: Work, span: Span, values: Tile) -> Tile:
    """`tile_sum` of the places that take part. With no mask, one test serves a whole vector."""
    if MASKED or INTERLEAVED:
        return tile_sum(where(live_places(work, span), values, 0.0), span)
    sums = vector_sums(whole(span, values), VECTORS, WIDTH)
    if EDGES:
        return tile_sum(where(join(span.inside, span.edges_inside), sums, 0.0), span)
    return tile_sum(where(span.inside, sums, 0.0), span)


def blanked(work: Work, span: Span, values: Tile) -> Tile:
    """For a result that arithmetic alone would not make right where it is masked."""
    if MASKED:
        return where(takes_part(work, span), values, OP.masked)
    return values


def log_total(total: Tile, rest: Tile) -> Tile:
    """`log(total)`. A total near 1 has a single maximum, so `rest` is all that it has above 1."""
    return log1p(where((total > 0.5) & (total < 1.5), rest, total - 1))


def floored(values: Tile) -> Tile:
    """-inf as the lowest finite float, so that 0 times it is 0."""
    return maximum(values, LOWEST)


def highest(values: Tile) -> Tile:
    """The largest in a tile, or NaN if it may hold one."""
    total = fold_sum(values)
    return where(total != total, total, fold_max(values))


def between(low: Tile, high: Tile) -> Tile:
    """Halfway by value at the scale of logits, and by bits at any other."""
    return where((high - low > NEAR) & (high - low < FAR), (low + high) / 2, halfway(low, high))


def capped(values: Tile, cap: Tile) -> Tile:
    """`cap * tanh(values / cap)`, but -inf stays. In float32 it takes two thirds of the
    instructions of that, and ends in no product that the compiler could fuse."""
    if EPSILON < 2.0**-23:  # float64
        return where(values == -math.inf, values, fma(cap, tanh(values * (1 / cap)), -0.0))
    exponents = values * maximum(quotient(2 * LOG2E, cap), 1.2e-38)  # -inf stays, whatever the cap
    far = fma(reciprocal(fma(exp2(exponents), 0.5, 0.5)), -cap, cap)
    s = exponents * exponents  # below 3, a minimax polynomial has a relative error of 8e-8
    series = fma(fma(fma(s, 3.2496647e-6, -9.0477642e-5), s, 1.920709e-3), s, -4.0036867e-2)
    return where((s < 3) | (values == -math.inf), fma(values, series * s, values), far)


def zero_rows(condition: Tile, values: Tile) -> Tile:
    """`where(condition, 0, values)` for a condition on the row that is rare."""
    if scalar(condition):
        seldom()
        values = where(condition, 0.0, values)
    return values


def load_masked(work: Work, operand: Operand, span: Span, fill: float) -> Tile:
    values = load(work, operand, span, fill)
    if MASKED:
        return where(takes_part(work, span), values, fill)
    return values


def load_logits(work: Work, span: Span) -> Tile:
    """`x`, and -inf where it is masked. Beside a bias, `x / temperature + bias`."""
    logits = load(work, work.x, span, -math.inf)
    if HAS_BIAS:
        bias = load(work, work.bias, span, 0.0)
        logits = where(bias == -math.inf, bias, divided(logits, span.row) + bias)
    if HAS_MASK:
        logits = where(load(work, work.mask, span, False), logits, -math.inf)
    return logits


def store_result(work: Work, span: Any, values: Tile) -> None:
    if MASKED:
        values = whole(span, values)
        # Masked entries come out right by arithmetic alone, unless their row is NaN or empty.
        # Reading the mask again in that rare case frees the registers that would remember it.
        check = fold_sum(values)
        if scalar(check != check):
            values = where(takes_part(work, span), values, OP.masked)
    if ACCUMULATE:
        values = values + load(work, work.out, span, 0.0)
    if SEAMS:
        cuda.syncthreads()
    store(work, work.out, span, values)


def store_cut_off(work: Work, row: Row, thread: int, chunk: int) -> None:
    """Write the columns past `lengths` and `causal`, which are never read."""
    if row.live and not ACCUMULATE:
        span = cover(work, row, row.length, work.columns, thread, chunk, parked=0)
        store(work, work.out, span, constant(OP.masked, FLOAT))
