"""Scans, such as a cumulative sum, as far as one warp takes them.

A scan is a round. In a kernel that has one, each warp holds a contiguous *stretch* of the row:

    vector    0     1     2     3     4     5     6     7
    thread    0     1     0     1     2     3     2     3
            └─ a warp of 2 lanes ─┘ └─── the next warp ───┘

`start_scan` finds the state before each vector, counted from the start of the stretch, and the
stretch's total. `row_reduce` turns the totals into each warp's *carry*, the state of all before
it, and `end_scan` runs from there through each vector.

In a row of several chunks, a warp's stretches follow each other. The round's pass saves the state
before each in scratch memory, so that later passes can take them in any order.

Each kind of scan is a class, from which its round inherits. A state is a tuple of tiles:

    identity()                the state of nothing
    lift(*rows)               that of each single element
    combine(earlier, later)   that of two neighbouring runs
    value(state)              what the formula sees
"""

import math
from typing import Any

from .hooks import live_places, quick_log1p
from .instructions import (
    absolute,
    constant,
    divide,
    element,
    every,
    exponent_of,
    get,
    in_scan_order,
    in_tile_order,
    ldexp,
    maximum,
    pushed,
    put,
    shuffle_from,
    weighted,
    where,
)
from .settings import (
    ACROSS,
    CARRY_AT,
    CARRY_BYTES,
    CHUNK,
    EDGES,
    EXCLUSIVE,
    FLOAT,
    LANES,
    OP,
    REVERSE,
    STATE,
    STRETCH,
    VECTORS,
    WIDTH,
)
from .temperature import exp_shifted
from .tile import thread_in_row, thread_index
from .values import Params, Slice, State, Sums, Tile, Unrolled

Started = tuple[Sums, Sums]  # the state of each element, and the state before each vector


class SumScan:
    """`np.cumsum`."""

    maxes, sums = 0, 1

    @staticmethod
    def identity() -> Sums:
        return (constant(-0.0, FLOAT),)

    @staticmethod
    def lift(values: Tile) -> Sums:
        return (values,)

    @staticmethod
    def combine(earlier: Sums, later: Sums) -> Sums:
        return (earlier[0] + later[0],)

    @staticmethod
    def value(state: Sums) -> Tile:
        return state[0]


class MaxScan(SumScan):
    """`np.maximum.accumulate`, in which a NaN stays."""

    @staticmethod
    def identity() -> Sums:
        return (constant(-math.inf, FLOAT),)

    @staticmethod
    def combine(earlier: Sums, later: Sums) -> Sums:
        stays = (earlier[0] > later[0]) | (earlier[0] != earlier[0])
        return where(stays, earlier, later)


class ProdScan:
    """`np.cumprod`, as a fraction and a power of two. The product of a run in the middle of a row
    may overflow where no product from the start does."""

    maxes, sums = 0, 2

    @staticmethod
    def identity() -> Sums:
        return constant(1.0, FLOAT), constant(0.0, FLOAT)

    @staticmethod
    def lift(values: Tile) -> Sums:
        exponents = exponent_of(values)
        return ldexp(values, -exponents), exponents

    @staticmethod
    def combine(earlier: Sums, later: Sums) -> Sums:
        fraction, exponent = earlier[0] * later[0], earlier[1] + later[1]
        return where(absolute(fraction) < 2, (fraction, exponent), (fraction * 0.5, exponent + 1))

    @staticmethod
    def value(state: Sums) -> Tile:
        return ldexp(state[0], state[1])


class LogsumexpScan:
    """`np.logaddexp.accumulate`, as a maximum and the sum of the other elements' exponentials.
    So each element takes one logarithm, which stays accurate near 0."""

    maxes, sums = 0, 2

    @staticmethod
    def identity() -> Sums:
        return constant(-math.inf, FLOAT), constant(0.0, FLOAT)

    @staticmethod
    def lift(values: Tile) -> Sums:
        return values, constant(0.0, FLOAT)

    @staticmethod
    def combine(earlier: Sums, later: Sums) -> Sums:
        (first, first_rest), (second, second_rest) = earlier, later
        factor = exp_shifted(where(first == second, 0.0, -absolute(first - second)))
        high, low = where(first > second, (first_rest, second_rest), (second_rest, first_rest))
        return maximum(first, second), high + (low * factor + factor)

    @staticmethod
    def value(state: Sums) -> Tile:
        return state[0] + quick_log1p(state[1])


class LinearScan:
    """`h = weighted(a, h) + b`, which the other scans' gradients need. A run is one such step."""

    maxes, sums = 0, 2

    @staticmethod
    def identity() -> Sums:
        return constant(1.0, FLOAT), constant(0.0, FLOAT)

    @staticmethod
    def lift(factors: Tile, terms: Tile) -> Sums:
        return factors, terms

    @staticmethod
    def combine(earlier: Sums, later: Sums) -> Sums:
        return weighted(later[0], earlier[0]), weighted(later[0], earlier[1]) + later[1]

    @staticmethod
    def value(state: Sums) -> Tile:
        return state[1]


def start_scan(params: Params, slice: Slice, lifted: Sums) -> tuple[Started, State]:
    """What `end_scan` needs of the warp's stretch, and the stretch's total."""
    identity = OP.identity()
    items = where(live_places(params, slice), lifted, identity)
    items = in_scan_order(items, identity, VECTORS, WIDTH, REVERSE)
    totals = along_vectors(params, (every(items, WIDTH), items))[0]
    totals = scan_lanes(params, (totals, 1))[0]
    in_earlier_lanes = where(lane_in_scan() > 0, from_lane(totals, lane_in_scan() - 1), identity)
    starts, total = across_vectors(params, (from_lane(totals, LANES - 1), identity))
    return (items, OP.combine(starts, in_earlier_lanes)), (constant(0.0, FLOAT), total)


def add_element(params: Params, carry: tuple[Sums, Sums]) -> tuple[Sums, Sums]:
    """Add each vector's next element to its total."""
    totals, items = carry[0], pushed(carry[1], carry[0])
    return OP.combine(totals, every(items, WIDTH)), items


def add_lanes(params: Params, carry: tuple[Sums, int]) -> tuple[Sums, int]:
    """One step of Hillis and Steele's scan, for all the vectors at once."""
    (totals, distance), lane = carry, lane_in_scan()
    longer = OP.combine(from_lane(totals, lane - distance), totals)
    return where(lane >= distance, longer, totals), 2 * distance


def add_vector(params: Params, carry: tuple[Sums, Sums]) -> tuple[Sums, Sums]:
    """Add the next vector's total to the stretch's, and leave the state before it in its place."""
    totals, total = carry
    return pushed(totals, total), OP.combine(total, element(totals, 0))


def scan_element(params: Params, carry: tuple[Sums, Sums]) -> tuple[Sums, Sums]:
    """Add each vector's next element to its state, and leave the result in its place."""
    items, before = carry
    after = OP.combine(before, every(items, WIDTH))
    return pushed(items, before if EXCLUSIVE else after), after


along_vectors: Any = Unrolled(add_element, lambda: WIDTH - 1)
scan_lanes: Any = Unrolled(add_lanes, lambda: LANES.bit_length() - 1)
across_vectors: Any = Unrolled(add_vector, lambda: VECTORS + EDGES)
through_vectors: Any = Unrolled(scan_element, lambda: WIDTH)


def lane_in_scan() -> int:
    """This thread's place among its row's lanes, in the scan's direction."""
    lane = thread_in_row() % LANES
    return LANES - 1 - lane if REVERSE else lane


def from_lane(states: Sums, place: int) -> Sums:
    """The states of one of the row's lanes, counted in the scan's direction."""
    if LANES > 1:
        lane = (LANES - 1 - place if REVERSE else place) & (LANES - 1)
        return shuffle_from(states, thread_index() & 31 & ~((LANES - 1) * ACROSS) | lane * ACROSS)
    return states


def end_scan(params: Params, slice: Slice, started: Started, carry: State) -> Tile:
    """The scan's value for each element, given the state of all that earlier warps hold."""
    (items, starts), before = started, carry[1]
    if CARRY_BYTES:
        address, is_saved = carry_slot(params, slice)
        before = OP.combine(
            before, where(is_saved, get(address, is_saved, STATE)[1], OP.identity())
        )
    items = through_vectors(params, (items, OP.combine(before, starts)))[0]
    return in_tile_order(OP.value(items), VECTORS, WIDTH, REVERSE)


def carry_slot(params: Params, slice: Slice) -> tuple[int, bool]:
    """Where the state of the warp's earlier chunks is saved, and whether it needs to be."""
    row, stretch = slice.row, (slice.first - thread_in_row() % LANES * WIDTH) // STRETCH
    # A packed sequence that saves any has at most two slots for each whole stretch.
    slot = divide(2 * params.start, params.stretch)[0] + stretch
    address = params.scratch + params.carries + (slot * params.rows + row.number) * CARRY_BYTES
    return address + CARRY_AT, row.length > max(CHUNK, stretch * STRETCH)


def save_carry(params: Params, slice: Slice, state: State) -> None:
    """Save the state of the warp's chunks before this one."""
    address, is_saved = carry_slot(params, slice)
    if is_saved and thread_in_row() % LANES == 0:
        put(address, state, STATE)
