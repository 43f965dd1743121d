"""Making tiles, computing on them and folding them, all within one thread."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...graph import primitives
from ..runtime import machine
from ..values import (
    Format,
    Fragments,
    Run,
    Slice,
    Tile,
)


def nested(function: Callable[..., Any], *values: Any) -> Any:
    """Apply a function to matching leaves of tuples. A lone leaf goes with each of the others'."""
    for branch in values:
        if isinstance(branch, tuple):
            columns = [each if isinstance(each, tuple) else [each] * len(branch) for each in values]
            return tuple([nested(function, *leaves) for leaves in zip(*columns, strict=True)])
    return function(*values)


# Making and reshaping tiles


def arange(count: int) -> Tile:
    """The integers from 0 to `count - 1`, as a tile."""
    return np.arange(count).reshape(-1, 1)


def constant(value: float, kind: Format) -> Tile:
    """A float for each row that the thread holds."""
    return np.full((1, kind.pack), value, kind.compute)


def repeat(tile: Tile, count: int) -> Tile:
    """Each element, `count` times over."""
    return np.repeat(tile, count, axis=0)


def spread(tile: Tile, count: int) -> Tile:
    """Each integer, followed by the `count - 1` after it."""
    return (tile + np.arange(count)).reshape(-1, 1)


def every(tile: Any, step: int) -> Any:
    """Every `step`-th element; nested."""
    return nested(lambda leaf: leaf[::step], tile)


def pushed(tile: Any, new: Any) -> Any:
    """Cut a tile into a run for each new element. Each loses its first, and gains that; nested.

    So a loop can step through registers, which cannot be indexed by a variable.
    """

    def push(old: Tile, last: Tile) -> Tile:
        runs = old.reshape(len(last), -1, old.shape[1])
        return np.concatenate([runs[:, 1:], last[:, None]], axis=1).reshape(old.shape)

    return nested(push, tile, new)


def _scan_places(size: int, vectors: int, width: int, reverse: bool) -> np.ndarray:
    """A tile's places in a scan's order. Each edge gets a vector, filled up with the place -1."""
    edges = np.full((size - vectors * width, width), -1)
    edges[:, 0] = np.arange(vectors * width, size)
    head, tail = np.split(edges.ravel(), 2)
    return np.concatenate([head, np.arange(vectors * width), tail])[:: -1 if reverse else 1]


def in_scan_order(tile: Any, fill: Any, vectors: int, width: int, reverse: bool) -> Any:
    """Whole vectors in the order of their columns: the head, the vectors and the tail; nested."""
    return nested(
        lambda leaf, spare: join(leaf, spare)[_scan_places(len(leaf), vectors, width, reverse)],
        tile,
        fill,
    )


def in_tile_order(tile: Tile, vectors: int, width: int, reverse: bool) -> Tile:
    """The reverse of `in_scan_order`."""
    size = vectors * width + len(tile) // width - vectors
    return tile[np.argsort(_scan_places(size, vectors, width, reverse))[-size:]]


def first_half(slice: Slice) -> Slice:
    """A slice without the later half of its vectors."""
    count = (len(slice.steps) + 1) // 2
    return slice._replace(steps=slice.steps[:count], inside=slice.inside[:count])


def join(first: Tile, second: Tile) -> Tile:
    """One tile, followed by another."""
    return np.concatenate([first, second])


def spliced(first: tuple[Tile, ...], second: tuple[Tile, ...], count: int) -> tuple[Tile, ...]:
    """The first `count` of one tuple, and the rest of the other."""
    return first[:count] + second[count:]


def interleave(tiles: tuple[Tile, ...]) -> Tile:
    """The first element of each tile, then the second of each, and so on."""
    return np.hstack(tiles).reshape(-1, 1)


def element(tile: Any, place: int) -> Any:
    """One column; nested. A tile of one column is the same at every place."""
    return nested(lambda leaf: leaf[[place % len(leaf)]], tile)


def scalar(tile: Tile) -> Any:
    """The first element as a plain number, to branch or loop on."""
    return tile.flat[0].item()


# Arithmetic; tiles have the usual operators too


def where(condition: Any, yes: Any, no: Any) -> Any:
    """`yes` where the condition holds, and `no` elsewhere; nested."""
    return nested(lambda a, b: np.where(condition, a, b), yes, no)


def add(first: Any, second: Any) -> Any:
    """`first + second`; nested."""
    return nested(np.add, first, second)


def maximum(first: Any, second: Any) -> Tile:
    """Of floats; nested. It may drop a NaN, which the exponential of `x - maxes` brings back."""
    return nested(np.fmax, first, second)


def exp2(tile: Tile) -> Tile:
    """In float32, one hardware instruction, good to 2 units in the last place."""
    return machine.special(np.exp2, tile)


def log1p(tile: Tile) -> Tile:
    """`log(1 + tile)`, accurate near 0."""
    return machine.special(np.log1p, tile)


def exp(tile: Tile) -> Tile:
    """`e ** tile`, for any argument. `exp_shifted` is quicker where none is above 0."""
    return machine.special(np.exp, tile)


def expm1(tile: Tile) -> Tile:
    """`exp(tile) - 1`, accurate near 0."""
    return machine.special(np.expm1, tile)


def log(tile: Tile) -> Tile:
    """The natural logarithm."""
    return machine.special(np.log, tile)


def quick_log(tile: Tile) -> Tile:
    """In float32, one hardware instruction. Near 1, only its absolute error is small."""
    return machine.special(np.log, tile)


def quick_log2(tile: Tile) -> Tile:
    """The logarithm to base 2. In float32, one hardware instruction."""
    return machine.special(np.log2, tile)


def log2(tile: Tile) -> Tile:
    """The logarithm to base 2, which is exact for a power of two."""
    return machine.special(np.log2, tile)


def log10(tile: Tile) -> Tile:
    """The logarithm to base 10."""
    return machine.special(np.log10, tile)


def sin(tile: Tile) -> Tile:
    """The sine, accurate for any argument."""
    return machine.special(np.sin, tile)


def cos(tile: Tile) -> Tile:
    """The cosine, accurate for any argument."""
    return machine.special(np.cos, tile)


def arcsin(tile: Tile) -> Tile:
    """The inverse of the sine."""
    return machine.special(np.arcsin, tile)


def arccos(tile: Tile) -> Tile:
    """The inverse of the cosine."""
    return machine.special(np.arccos, tile)


def arctan(tile: Tile) -> Tile:
    """The inverse of the tangent."""
    return machine.special(np.arctan, tile)


def erf(tile: Tile) -> Tile:
    """The error function."""
    return machine.special(primitives.erf, tile)


def floor(tile: Tile) -> Tile:
    """The largest whole number that is no larger, as a float."""
    return np.floor(tile)


def exponent_of(tile: Tile) -> Tile:
    """The largest power of two that is not above each float's size; 0 for 0, inf and NaN."""
    return np.where(np.isfinite(tile) & (tile != 0), np.frexp(tile)[1] - 1, 0).astype(tile.dtype)


def ldexp(tile: Tile, exponents: Tile) -> Tile:
    """`tile * 2 ** exponents`, for floats that are whole numbers of any size."""
    return np.ldexp(tile, exponents.clip(-4096, 4096).astype(np.int32))


def tanh(tile: Tile) -> Tile:
    """The hyperbolic tangent."""
    return machine.special(np.tanh, tile)


def sqrt(tile: Tile) -> Tile:
    """The square root."""
    return machine.special(np.sqrt, tile)


def power(base: Tile, exponent: Tile) -> Tile:
    """`base ** exponent`."""
    return machine.special(np.power, base, exponent)


def absolute(tile: Tile) -> Tile:
    """The absolute value."""
    return np.absolute(tile)


def weighted(weight: Tile, value: Tile) -> Tile:
    """`weight * value`, but 0 where the weight is 0, whatever the value."""
    return np.where(weight == 0, 0, weight * value)


def quotient(first: Tile, second: Tile) -> Tile:
    """`first / second`. In float32 it is good to 2 units in the last place, and has no branch."""
    return first / second


def fma(first: Tile, second: Tile, third: Tile) -> Tile:
    """`first * second + third`, in a way that the compiler cannot vary from place to place."""
    return first * second + third


def as_float(tile: Tile, kind: Format) -> Tile:
    """A tile of any type, in the type of the arithmetic: `as_float(tile, FLOAT)`."""
    return tile.astype(kind.compute)


def as_float16(tile: Tile) -> Tile:
    """The nearest float16, in the type of the arithmetic."""
    return primitives.PRIMITIVES["as_float16"].numpy(tile).astype(tile.dtype)


def as_bfloat16(tile: Tile) -> Tile:
    """The nearest bfloat16, in the type of the arithmetic."""
    return primitives.PRIMITIVES["as_bfloat16"].numpy(tile).astype(tile.dtype)


def as_float32(tile: Tile) -> Tile:
    """The nearest float32, in the type of the arithmetic."""
    return tile.astype(np.float32).astype(tile.dtype)


def as_integer(tile: Tile) -> Tile:
    """Whole floats as int64."""
    return tile.astype(np.int64)


def reciprocal(tile: Tile) -> Tile:
    """In float32, one hardware instruction, where `1 / tile` takes about ten."""
    return 1 / tile


def word(value: Any) -> Tile:
    """The low 32 bits of integers, unsigned."""
    return np.atleast_2d(value & 0xFFFFFFFF).astype(np.uint32)


def multiply_wide(words: Tile, factor: int) -> tuple[Tile, Tile]:
    """The high and the low word of each product."""
    product = words.astype(np.uint64) * np.uint64(factor)
    return (product >> np.uint64(32)).astype(np.uint32), product.astype(np.uint32)


def narrow(value: int) -> int:
    """Clamp to 32 bits, so that comparing with it takes one instruction instead of two."""
    return max(-(2**31), min(value, 2**31 - 1))


def lowest_bit(bits: int) -> int:
    """The place of the first of 32 that is set."""
    return (bits & -bits).bit_length() - 1


def fold_max(tile: Tile) -> Tile:
    """The maximum over a tile's columns, within this thread; nested."""
    return nested(lambda leaf: np.fmax.reduce(leaf, axis=0, keepdims=True), tile)


def fold_sum(tile: Any) -> Any:
    """The sum over a tile's columns, within this thread; nested."""
    return nested(lambda leaf: leaf.sum(axis=0, keepdims=True), tile)


def fold_any(conditions: Tile) -> bool:
    """Whether any of a tile's conditions holds, within this thread."""
    return bool(conditions.any())


def has_nan(tile: Tile) -> bool:
    """Whether a tile holds a NaN. One instruction tests two floats."""
    return bool(np.isnan(tile).any())


def first_where(conditions: Tile, tile: Tile, otherwise: float) -> Tile:
    """The first of some rising numbers whose condition holds. Further conditions are ignored."""
    conditions = conditions[: len(tile)]
    found = np.take_along_axis(tile, conditions.argmax(axis=0, keepdims=True), axis=0)
    return np.where(conditions.any(axis=0), found, otherwise)


def vector_sums(tile: Tile, vectors: int, width: int) -> Tile:
    """The sum of each of the first vectors, followed by the single elements as they are."""
    sums = tile[: vectors * width].reshape(vectors, width, -1).sum(axis=1)
    return np.concatenate([sums, tile[vectors * width :]])


def tile_max(tile: Tile, slice: Slice | Run | Fragments) -> Tile:
    """The maximum of what this thread holds of each row.

    Of packed sequences or interleaved rows, each element gets that of its own.
    """
    if isinstance(slice, Fragments):
        return by_fragment(fold_max, tile, slice)
    return _segments(np.fmax, tile, slice.starts) if np.ndim(slice.starts) else fold_max(tile)


def tile_sum(tile: Tile, slice: Slice | Run | Fragments) -> Tile:
    """The sum of what this thread holds of each row, as `tile_max` is the maximum."""
    if isinstance(slice, Fragments):
        return by_fragment(fold_sum, tile, slice)
    return _segments(np.add, tile, slice.starts) if np.ndim(slice.starts) else fold_sum(tile)


def sum_where(conditions: Tile, tile: Tile, slice: Slice | Run | Fragments) -> Tile:
    """`tile_sum` where the conditions hold. A predicated addition saves a selection."""
    return tile_sum(np.where(conditions, tile, 0), slice)


def _segments(function: np.ufunc, tile: Tile, starts: Tile) -> Tile:
    begins = np.concatenate([[True], starts[1:, 0]])
    return function.reduceat(tile, np.flatnonzero(begins), axis=0)[np.cumsum(begins) - 1]


def by_fragment(fold: Callable[[Tile], Tile], tile: Tile, slice: Fragments) -> Tile:
    """Fold each fragment of interleaved rows, and give each element its own fragment's result."""
    vectors = tile[:-1].reshape(len(slice.steps), -1)
    return per_element(join(fold(vectors).T, tile[-1:]), len(vectors))


def per_fragment(values: Any, width: int) -> Any:
    """From a value for each element to one for each place in a vector, and the edge's; nested."""
    return nested(lambda leaf: leaf[np.append(np.arange(width), -1) % len(leaf)], values)


def per_element(values: Any, vectors: int) -> Any:
    """The reverse of `per_fragment`."""
    return nested(lambda leaf: join(np.tile(leaf[:-1], (vectors, 1)), leaf[-1:]), values)


def seldom() -> None:
    """Keeps a branch: the compiler would otherwise do its work always, and select."""
