"""What selection needs.

Floats in their order are whole numbers, their *ordinals*: 0.0 and -0.0 are both 0.
"""

from typing import Any

import numpy as np

from ..runtime import machine
from ..values import (
    Operand,
    Slice,
    Tile,
)
from .tiles import fold_max, word


def _ordinals(tile: Tile) -> Tile:
    bits = tile.view(f"int{8 * tile.itemsize}")
    return np.where(bits < 0, -(bits & np.iinfo(bits.dtype).max), bits).astype(object)


def floats_between(low: Tile, high: Tile, shift: int) -> Tile:
    """How many floats lie above each `low` and up to `high`, in units of `1 << shift`, as words."""
    return word((_ordinals(high) - _ordinals(low)) >> shift)


def span_bits(low: Tile, high: Tile) -> int:
    """The bits that it takes to count the floats above `low` and up to `high`."""
    return int((_ordinals(high) - _ordinals(low)).item() % (1 << 8 * low.itemsize)).bit_length()


def stepped_down(tile: Tile, steps: int) -> Tile:
    """The float that lies so many floats below a single one, but at least -inf."""
    lowest = _ordinals(np.full_like(tile, -np.inf)).item()
    ordinal = max(_ordinals(tile).item() - steps, lowest)
    size = np.full(tile.shape, abs(ordinal), f"uint{8 * tile.itemsize}").view(tile.dtype)
    return -size if ordinal < 0 else size


def add_down(first: Tile, second: Tile) -> Tile:
    """`first + second`, rounded towards -inf. `second` is 0, or at least as large as `first`."""
    nearest = first + second
    return np.where(nearest - second > first, np.nextafter(nearest, -np.inf), nearest)


def rounded(tile: Tile) -> Tile:
    """The nearest 64-bit integers."""
    return np.rint(tile).astype(np.int64)


def sum_of_rounded(tile: Tile) -> int:
    """The sum of `rounded(tile)`, for floats from 0 to 2 ** 23, with no slow conversion."""
    return int(rounded(tile).sum())


def group_maxes(tile: Tile, count: int) -> Tile:
    """The maximum of each of up to `count` groups, to which the columns are dealt out in turn."""
    return np.concatenate([fold_max(tile[i::count]) for i in range(min(count, len(tile)))])


def quarters(tile: Tile) -> tuple[Tile, ...]:
    """A tile in four parts. One that would be empty has a NaN, or False."""
    nothing = np.full((1, 1), np.nan if tile.dtype.kind == "f" else False, tile.dtype)
    return tuple(part if len(part) else nothing for part in np.array_split(tile, 4))


def afresh(slice: Slice, tile: Tile) -> tuple[Slice, Tile]:
    """The same, but the compiler cannot keep what it computes from them across a loop's turns."""
    return slice, tile


def running_sums(tile: Tile) -> Tile:
    """Each integer or condition, plus those before it in the tile."""
    return np.cumsum(tile, axis=0, dtype=np.int64)


def atomic_add(operand: Operand, address: int, places: Any, inside: Any, amounts: Any) -> Tile:
    """Add to those of the integers from `address` on whose places are inside: the old values."""
    dtype, tiles = np.dtype(operand.format.dtype), map(np.atleast_2d, (places, inside, amounts))
    places, inside, amounts = np.broadcast_arrays(*tiles)
    olds = np.zeros(places.shape, np.int64)
    for i in np.flatnonzero(inside):
        at = address + int(places.flat[i]) * dtype.itemsize
        memory, _, space = machine.window(np.array([at]), dtype)
        if space == "shared" or machine.state.log is not None:
            machine.touch(space, "atomic", at, dtype.itemsize, part=int(i))
        olds.flat[i] = memory[0]
        memory += amounts.flat[i].astype(dtype)
    return olds
