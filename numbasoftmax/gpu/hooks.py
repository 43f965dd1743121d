"""The options that act where a tile is loaded or stored, whatever the operation and strategy."""

import math
from typing import Any

from .instructions import (
    absolute,
    constant,
    exp2,
    fma,
    fold_max,
    fold_sum,
    join,
    log1p,
    maximum,
    quick_log,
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
    HAS_LENGTHS,
    HAS_MASK,
    INTERLEAVED,
    LIMIT_MASKS,
    LOWEST,
    MASKED,
    OP,
    SEAMS,
    VECTORS,
    WIDTH,
)
from .temperature import LOG2E, divided, exponents_of
from .tile import has_bad_length, is_before, load, partition, present, row_limit, store, whole
from .toolchain import cuda
from .values import Operand, Params, Row, Slice, Tile


def takes_part(params: Params, slice: Slice) -> Tile:
    """Which places of the tile the call's masks leave. Only call it if MASKED."""
    if LIMIT_MASKS:
        within = is_before(slice, row_limit(params, slice.row.number))
        return within & unmasked(params, slice) if HAS_MASK or HAS_BIAS else within
    return unmasked(params, slice)


def unmasked(params: Params, slice: Slice) -> Tile:
    """Which places `mask`, and a bias of -inf, leave."""
    if HAS_MASK and HAS_BIAS:
        kept = load(params, params.mask, slice, False)
        return kept & (load(params, params.bias, slice, 0.0) != -math.inf)
    if HAS_MASK:
        return load(params, params.mask, slice, False)
    return load(params, params.bias, slice, 0.0) != -math.inf


def masked_result(params: Params, row: Row) -> Tile:
    """The result of an element that takes no part."""
    if HAS_LENGTHS:
        return where(has_bad_length(params, row.number), math.nan, constant(OP.masked, FLOAT))
    return constant(OP.masked, FLOAT)


def live_places(params: Params, slice: Slice) -> Tile:
    """The places of the tile that hold an element which takes part."""
    if MASKED:
        return present(slice) & takes_part(params, slice)
    return present(slice)


def live_sum(params: Params, slice: Slice, values: Tile) -> Tile:
    """`tile_sum` of the places that take part. With no mask, one test serves a whole vector."""
    if MASKED or INTERLEAVED:
        return tile_sum(where(live_places(params, slice), values, 0.0), slice)
    sums = vector_sums(whole(slice, values), VECTORS, WIDTH)
    if EDGES:
        return tile_sum(where(join(slice.inside, slice.edges_inside), sums, 0.0), slice)
    return tile_sum(where(slice.inside, sums, 0.0), slice)


def blanked(params: Params, slice: Slice, values: Tile) -> Tile:
    """For a result that arithmetic alone would not make right where it is masked."""
    if MASKED:
        return where(takes_part(params, slice), values, masked_result(params, slice.row))
    return values


def log_total(total: Tile, rest: Tile) -> Tile:
    """`log(total)`. A total near 1 has a single maximum, so `rest` is all that it has above 1."""
    return log1p(where((total > 0.5) & (total < 1.5), rest, total - 1))


def quick_log1p(values: Tile) -> Tile:
    """`log1p` of what is not negative. In float32 it has no branch, and half the instructions."""
    if EPSILON < 2.0**-23:  # float64
        return log1p(values)
    s = values * reciprocal(2 + values)  # the result is 2 * arctanh(s)
    s2 = s * s
    series = (((s2 * (2 / 9) + 2 / 7) * s2 + 2 / 5) * s2 + 2 / 3) * s2 + 2
    return where(values < 0.5, s * series, quick_log(1 + values))


def floored(values: Tile) -> Tile:
    """-inf as the lowest finite float, so that 0 times it is 0."""
    return maximum(values, LOWEST)


def entropy_sum(exps: Tile, gaps: Tile, slice: Slice) -> Tile:
    """The sum of `exps * floored(tempered(gaps))`, from the exponents that gave those `exps`."""
    return tile_sum(exps * floored(exponents_of(gaps, slice.row)), slice) * (1 / LOG2E)


def highest(values: Tile) -> Tile:
    """The largest in a tile, or NaN if it holds one."""
    total = fold_sum(absolute(values))
    return where(total != total, total, fold_max(values))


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


def load_masked(params: Params, operand: Operand, slice: Slice, fill: float) -> Tile:
    """The thread's tile of an operand, with `fill` past the row's end and where it is masked."""
    values = load(params, operand, slice, fill)
    if MASKED:
        return where(takes_part(params, slice), values, fill)
    return values


def load_logits(params: Params, slice: Slice) -> Tile:
    """`x`, and -inf where it is masked. Beside a bias, `x / temperature + bias`."""
    logits = load(params, params.x, slice, -math.inf)
    if HAS_BIAS:
        bias = load(params, params.bias, slice, 0.0)
        logits = where(bias == -math.inf, bias, divided(logits, slice.row) + bias)
    if HAS_MASK:
        logits = where(load(params, params.mask, slice, False), logits, -math.inf)
    if LIMIT_MASKS:
        logits = where(is_before(slice, row_limit(params, slice.row.number)), logits, -math.inf)
    return logits


def store_result(params: Params, slice: Any, values: Tile) -> None:
    """Store a tile of the result in `out`, with the call's mask and `accumulate` applied."""
    if MASKED:
        values = whole(slice, values)
        # Masked entries come out right by arithmetic alone, unless their row is NaN or empty.
        # Reading the mask again in that rare case frees the registers that would remember it.
        check = fold_sum(values)
        if LIMIT_MASKS:  # a bad length counts as such a row
            check = check + masked_result(params, slice.row)
        if scalar(check != check):
            values = where(takes_part(params, slice), values, masked_result(params, slice.row))
    if ACCUMULATE:
        values = values + load(params, params.out, slice, 0.0)
    if SEAMS:
        cuda.syncthreads()
    store(params, params.out, slice, values)


def store_cut_off(params: Params, row: Row, thread: int, chunk: int) -> None:
    """Write the columns past `lengths` and `causal`, which are never read."""
    if row.live and (not ACCUMULATE or has_bad_length(params, row.number)):
        slice = partition(params, row, row.length, params.columns, thread, chunk, parked=0)
        store(params, params.out, slice, masked_result(params, row))
