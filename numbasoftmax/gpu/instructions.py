"""The instructions that kernels are made of, each defined in NumPy.

The simulator runs these definitions. On a GPU, Numba compiles their twins in `compiling/ptx.py`.
Those that say "nested" also take tuples of tiles, such as a state.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..graph import primitives
from ..job import BITS, FLOATS, FRACTION_BITS, IMMEDIATE, ITEMSIZE, POSITION
from .runtime import machine
from .values import (
    Divisor,
    Format,
    Fragments,
    LaterRow,
    Operand,
    Params,
    Run,
    ShortDivisor,
    Slice,
    State,
    Tile,
)


def nested(function: Callable[..., Any], *values: Any) -> Any:
    """Apply a function to matching leaves of tuples. A lone leaf goes with each of the others'."""
    for branch in values:
        if isinstance(branch, tuple):
            columns = [each if isinstance(each, tuple) else [each] * len(branch) for each in values]
            return tuple([nested(function, *leaves) for leaves in zip(*columns, strict=True)])
    return function(*values)


def _broadcast(value: Any, shape: tuple[int, ...]) -> Tile:
    """On small tiles, this is several times as quick as `np.broadcast_to`."""
    return value if getattr(value, "shape", None) == shape else np.full(shape, value)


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


def halfway(first: Tile, second: Tile) -> Tile:
    """The float that has as many floats between it and the one as between it and the other."""
    return primitives.halfway(first, second)


def as_stored(tile: Tile, operand: Operand) -> Tile:
    """Without the last bits, which the operand's type lacks."""
    spare = FRACTION_BITS[tile.dtype.name] - FRACTION_BITS[operand.format.dtype]
    return (tile.view(f"int{8 * tile.itemsize}") & -(1 << spare)).view(tile.dtype)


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
    """The first of a tile's columns whose condition holds. Any further conditions are ignored."""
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


# Memory


def divide(number: Any, by: Divisor | ShortDivisor) -> tuple[Any, Any]:
    """`divmod` of a number that is not negative."""
    return divmod(number, by.size)


def offset(index: Any, sizes: tuple[Divisor, ...], strides: tuple[int, ...]) -> Any:
    """Where the element at a flat index lies, given the sizes of all axes but the first.

    A single stride stands for axes that merge.
    """
    total = 0
    if not strides:  # a number, in place of an array
        return total
    for size, stride in zip(sizes[::-1], strides[:0:-1], strict=False):
        index, place = divide(index, size)
        total = total + place * stride
    return total + index * strides[0]


def pitch(operand: Operand) -> int:
    """Bytes from one column to the next: a constant, when they are known to be contiguous."""
    return operand.row[-1]


def load_elements(operand: Operand, addresses: Any, inside: Any, fill: Any) -> Tile:
    """One column from each address, or `fill` where it is not inside."""
    return _load(operand.format, _packed(operand.format, addresses), inside, fill)


def store_elements(operand: Operand, addresses: Any, inside: Any, tile: Tile, first: int) -> None:
    """One column to each address that is inside, from column `first` of the tile on."""
    _store(operand.format, _packed(operand.format, addresses), inside, tile, first)


def load_vectors(operand: Operand, addresses: Tile, inside: Any, fill: Any) -> Tile:
    """A vector from each address, in one instruction when the operand is aligned."""
    kind = operand.format
    return _load(kind, *_elements(operand, addresses, inside), fill, _moved_at_once(kind))


def store_vectors(operand: Operand, addresses: Tile, inside: Any, tile: Tile) -> None:
    """Store a vector at each address that is inside, in one instruction if it is aligned."""
    kind = operand.format
    count = kind.width * kind.pack if kind.access == "aligned" else 1
    _store(kind, *_elements(operand, addresses, inside), tile, 0, count)


def add_to_totals(totals: Operand, address: int, step: int, tile: Tile) -> None:
    """Add a tile to vectors in shared memory that lie `step` bytes apart, one vector at a time."""
    addresses = address + arange(len(tile) // totals.format.width) * step
    store_vectors(totals, addresses, True, load_vectors(totals, addresses, True, 0.0) + tile)


def store_column_sums(
    operands: tuple[Operand, ...], places: Tile, inside: Tile, add_sums: Tile
) -> None:
    """Store each operand's part of some joined tiles, at the same elements of each."""
    for k, operand in enumerate(operands):
        store_elements(
            operand, operand.address + places * operand.row[-1], inside, add_sums, k * len(places)
        )


def store_to_each(
    operands: tuple[Operand, ...], sizes: tuple[Divisor, ...], row: int, column: int, value: Tile
) -> None:
    """Store one value at the same row and column of several operands."""
    for operand in operands:
        address = operand.address + offset(row, sizes, operand.batch) + column * operand.row[-1]
        store_elements(operand, address, True, value, 0)


def _elements(operand: Operand, addresses: Tile, inside: Any) -> tuple[Tile, Tile]:
    kind, inside = operand.format, _broadcast(inside, addresses.shape)
    starts, size = addresses[inside], kind.width * kind.pack * ITEMSIZE[kind.dtype]
    if kind.access == "aligned" and (starts % min(size, 16)).any():
        raise ValueError("misaligned address")
    if kind.by_words:  # the GPU reads all of one word more than the vector has
        machine.window(np.concatenate([starts & -4, (starts & -4) + size + 3]), np.dtype("uint8"))
    along = (addresses + np.arange(kind.width) * operand.row[-1]).reshape(-1, 1)
    return _packed(kind, along), repeat(inside, kind.width)


def _moved_at_once(kind: Format) -> int:
    """How many elements of a vector one load instruction reads."""
    if kind.access == "aligned":
        return kind.width * kind.pack
    return max(4 // ITEMSIZE[kind.dtype], 1) if kind.by_words and kind.width > 1 else 1


def _packed(kind: Format, addresses: Any) -> Tile:
    """The addresses of the same column in each row of a pack."""
    return np.atleast_2d(addresses) + np.arange(kind.pack) * ITEMSIZE[kind.dtype]


def _load(kind: Format, addresses: Tile, inside: Any, fill: Any, count: int = 1) -> Tile:
    if kind.dtype in IMMEDIATE:
        whole = addresses.astype(np.int32 if kind.dtype == BITS["float32"] else np.int64)
        return whole if kind.dtype == POSITION else whole.view(kind.compute)
    register = kind.compute if kind.dtype in FLOATS else "bool" if kind.dtype == "bool" else "int64"
    inside = _broadcast(inside, addresses.shape)
    tile = np.full(addresses.shape, fill, register)
    tile[inside] = machine.read(addresses, inside, kind.dtype, kind.space, count)
    return tile


def _store(
    kind: Format, addresses: Tile, inside: Any, tile: Tile, first: int, count: int = 1
) -> None:
    tile = np.atleast_2d(tile)
    values = tile if len(tile) == 1 else tile[first:][: len(addresses)]
    inside, values = (_broadcast(a, addresses.shape) for a in (inside, values))
    machine.write(addresses, inside, values.astype(kind.dtype), kind.space, count)


def copy_vectors(targets: Tile, sources: Tile, inside: Tile) -> None:
    """Move 16 bytes from each source to each target, in global or shared memory."""
    if ((targets | sources)[inside] % 16).any():
        raise ValueError("misaligned address")
    vectors = np.zeros(inside.shape, "V16")
    vectors[inside] = machine.read(sources, inside, "V16")
    machine.write(targets, inside, vectors)


def early(operand: Operand) -> int:
    """`Format.early`, as a constant."""
    return operand.format.early


def park_vectors(operand: Operand, targets: Tile, sources: Tile, inside: Tile) -> None:
    """Start to copy vectors from global to shared memory, past the registers."""
    source, target = (_elements(operand, a, inside) for a in (sources, targets))
    count = _moved_at_once(operand.format)
    values = _load(operand.format, *source, 0, count)
    machine.state.thread.copies.append((operand.format, *target, values, 0, count))


def parked_wait() -> None:
    """Wait for the copies that this thread has started."""
    while machine.state.thread.copies:
        _store(*machine.state.thread.copies.pop())


def get(addresses: Any, inside: Any, kind: Format) -> State:
    """The states stored at some addresses, past L1; where not inside, that of nothing."""
    size, places = ITEMSIZE[kind.dtype], _packed(kind, addresses)
    fills = enumerate(neutrals(kind))
    return as_state([_load(kind, places + i * kind.pack * size, inside, v) for i, v in fills], kind)


def neutrals(kind: Format) -> list[float]:
    """The state of nothing."""
    lowest = [float(np.finfo(kind.dtype).min)] * (kind.maxes - kind.totals)
    return [0.0] * kind.totals + lowest + [0.0] * kind.sums


def as_state(tiles: list[Tile], kind: Format) -> State:
    """A state from the list of its maxima and sums."""
    return tiles[0] if kind.maxes == 1 else tuple(tiles[: kind.maxes]), tuple(tiles[kind.maxes :])


def tiles_of(state: State, kind: Format) -> list[Tile]:
    """The list of a state's maxima and sums."""
    maxes = state[0] if kind.maxes > 1 else state[:1]
    return [_broadcast(tile, (len(tile), kind.pack)) for tile in (*maxes, *state[1])]


def put(addresses: Any, state: State, kind: Format) -> None:
    """Store a state, or the first few of a tile of them."""
    size, places = ITEMSIZE[kind.dtype], _packed(kind, addresses)
    for i, tile in enumerate(tiles_of(state, kind)):
        _store(kind, places + i * kind.pack * size, True, tile, 0)


def address_of(array: np.ndarray) -> int:
    """The address of a shared array's first byte."""
    return array.ctypes.data


def fetched(params: Params, place: int) -> Operand:
    """The first or the second of the inputs that a strategy fetches ahead."""
    return next(each for each in params if isinstance(each, Operand) and each.format.early == place)


def redirect(params: Params, first: int, second: int, *row: int) -> Params:
    """The same `params` with `out` and the first input at `first`, and the second at `second`.

    They keep their strides, unless `row` gives others.
    """

    def moved(name: str, field: Any) -> Any:
        place = 0 if name == "out" else field.format.early if isinstance(field, Operand) else -1
        if place < 0:
            return field
        return field._replace(address=(first, second)[place], row=row or field.row)

    return type(params)(*map(moved, params._fields, params))


def advance(
    params: Params, sequence: int, start: int, step: Any = lambda a, n, by: a + n * by
) -> Params:
    """The same `params`, seen from a sequence that begins at element `start`."""

    def moved(name: str, field: Any) -> Any:
        if name in ("phase", "start"):
            return step(field, start, 1)
        if not isinstance(field, Operand) or not field.row or name == "offsets":
            return field
        count = sequence if field.format.per_row else start
        return field._replace(address=step(field.address, count, field.row[-1]))

    return type(params)(*map(moved, params._fields, params))


def with_state(place: Any, state: tuple[Any, Any]) -> Any:
    """A row, or a slice of one, that also knows the whole row's state of one more round."""
    if isinstance(place, Slice):
        return place._replace(row=with_state(place.row, state))
    return LaterRow._make((*place[:4], (*getattr(place, "states", ()), state)))


def prefetch(addresses: Tile, inside: Tile) -> None:
    """Start to bring some lines of memory into L2."""


def count_up(address: int) -> int:
    """Add 1 to a 32-bit counter, after this thread's writes and before its reads: the old count."""
    machine.state.thread.fenced = True
    counter = _counter(address)
    counter += 1
    return int(counter[0]) - 1


def read_count(address: int) -> int:
    """Read a counter before this thread's later reads."""
    return int(_counter(address)[0])


def _counter(address: int) -> np.ndarray:
    machine.touch("global", "atomic", address, 4)
    return machine.window(np.array([address]), np.dtype("int32"))[0]


# Selection. Floats in their order are whole numbers, their *ordinals*: 0.0 and -0.0 are both 0.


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


# Other threads


def shuffle_xor(value: Any, distance: int) -> Any:
    """The value of the lane whose number differs from ours in the bits of `distance`; nested."""
    return machine.shuffle(value, lambda lane: lane ^ distance)


def shuffle_up(value: Any, distance: int) -> Any:
    """The value of the lane `distance` below ours, or our own if there is none; nested."""
    return machine.shuffle(value, lambda lane: lane - distance)


def shuffle_from(value: Any, lane: int) -> Any:
    """The value of one of the warp's lanes; nested."""
    return machine.shuffle(value, lambda _: lane)


def any_lane(flag: bool) -> bool:
    """Whether it is true in any thread of the warp."""
    return any(machine.vote(flag).values())


def wait_for_earlier_kernels() -> None:
    """Until those before ours on the stream have ended, and their writes can be seen."""


def mailbox(size: int, number: int = 0) -> int:
    """Shared memory that is the same for every caller, which Numba's own arrays cannot be."""
    return address_of(machine.shared_array(("mailbox", number), size, np.uint8))


def expect(barrier: int, size: int) -> None:
    """Set up a barrier in shared memory that opens once `size` bytes have been sent to it."""


def expect_again(barrier: int, size: int) -> None:
    """Make a barrier that has opened wait for `size` more bytes."""


def cluster_arrive() -> None:
    """Say that this block is running, with its mailbox set up."""


def cluster_wait() -> None:
    """Wait until every block of the cluster has said so."""
    machine.barrier("cluster")


def cluster_barrier() -> None:
    """Wait for all the cluster's threads. Afterwards, each sees what the others wrote before."""
    machine.barrier("cluster")


def send(address: int, barrier: int, rank: int, state: State, kind: Format) -> None:
    """`put`, at the same place in the shared memory of any block of the cluster."""
    put(machine.in_block(address, rank), state, kind)


def receive(barrier: int, before: int = 0) -> None:
    """Wait for the bytes expected by a barrier that has opened `before` times.

    A cluster barrier would wait for a fence on all of memory.
    """
    machine.barrier("cluster")
