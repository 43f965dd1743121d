"""Addresses, loads and stores."""

from typing import Any

import numpy as np

from ...job import BITS, FLOATS, IMMEDIATE, ITEMSIZE, POSITION
from ..runtime import machine
from ..values import (
    Divisor,
    Format,
    LaterRow,
    Operand,
    Params,
    ShortDivisor,
    Slice,
    State,
    Tile,
)
from .tiles import arange, repeat


def _broadcast(value: Any, shape: tuple[int, ...]) -> Tile:
    """On small tiles, this is several times as quick as `np.broadcast_to`."""
    return value if getattr(value, "shape", None) == shape else np.full(shape, value)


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
