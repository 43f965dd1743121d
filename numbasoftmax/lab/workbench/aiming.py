"""Chooses the columns at which to put a row's peak, from the simulator's log of who read what.

A maximum that misses one place is right on every row whose peak lies elsewhere. So each lane, each
warp and each place of a thread's tile gets the peak once. One row can serve one of each.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import count

import numpy as np

from numbasoftmax.gpu.runtime.machine import Event
from numbasoftmax.lab.arrays import Host

ALWAYS_AFFORDED = 64  # rows
BUDGET = 2_000_000  # simulated instructions, for more rows than that: a few seconds


def aim(log: Sequence[Event], x: Host) -> tuple[int, ...]:
    """A column for each row of a trial; or none, if that would take too long.

    Row `r` of the trial is taken to be read as row `r % len(x)` of `x` was.
    """
    numbers: dict[Hashable, int] = defaultdict(count().__next__)
    layouts = [
        np.array([[numbers[target] for target in targets] for targets in row])
        for row in _targets(log, x)
    ]
    wanted = np.ones(len(numbers), bool)
    most, peaks = max(ALWAYS_AFFORDED, BUDGET * len(x) // max(len(log), 1)), list[int]()
    while wanted.any():
        if len(peaks) == most:
            return ()
        layout = layouts[len(peaks) % len(x)]
        peaks.append(int(wanted[layout].sum(1).argmax()))
        wanted[layout[peaks[-1]]] = False
    return tuple(peaks)


def _targets(log: Sequence[Event], x: Host) -> list[list[list[Hashable]]]:
    """For each element, what a peak there would test: where it is first read, and last."""
    places: Counter[tuple[int, ...]] = Counter()
    reads: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for event in log:
        first = (event.address - x.ctypes.data) // x.itemsize if event.kind == "global read" else -1
        if 0 <= first < x.size:
            for element in range(first, first + max(event.size // x.itemsize, 1)):
                reader = event.launch, event.block, event.thread
                reads[element].append((event.block, event.thread, places[reader]))
                places[reader] += 1
    (rows, columns), unbeaten = x.shape, _unbeaten(log, x[0])
    targets: list[list[list[Hashable]]] = [[] for _ in range(rows)]
    for row, column in np.ndindex(rows, columns):
        special = column in (0, columns - 1) or (row == 0 and column in unbeaten)
        own: list[Hashable] = [(row, column) if special else None]
        start = (reads[row * columns] or [(0, 0, 0)])[0][0]
        for end in (0, -1):
            block, thread, place = (reads[row * columns + column] or [(0, 0, 0)])[end]
            own += (end, "lane", thread % 32), (end, block - start, thread // 32), (end, "k", place)
        targets[row].append(own)
    return targets


def _unbeaten(log: Sequence[Event], row: Host) -> list[int]:
    """A few columns that lost in no call of `max`, though all but the largest must, somewhere.

    If most did not, the kernel finds its maximum in another way, and this says nothing.
    """
    beaten = [event.address for event in log if event.kind == "beaten"]
    values = row.astype(np.float64)
    columns = np.flatnonzero(~np.isin(values, beaten) & (values < values.max())).tolist()
    return columns[:2] + columns[-2:] if 2 * len(columns) < len(row) else []
