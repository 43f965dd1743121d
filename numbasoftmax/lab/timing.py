"""Times calls on the CPU or a GPU. `contest` checks a case's variants first, and times those right.

For `measure`, a contender is a list of calls that do the same work on different buffers, and take
no arguments. They run in turn, so that a call does not find its data in the cache; `buffer_sets`
says how many it takes. Contenders take turns too, so that a drift in clock speed hits all alike.
"""

import re
import time
import traceback
from collections import deque
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from math import ceil, prod
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from .. import compile_thread
from .arrays import Call, Device
from .cases import Case, Inputs, Skip
from .checks import Check
from .implementations import Ours, Variant
from .results import COPY, Result

Key = TypeVar("Key", bound=Hashable)

MOST_SETS = 32  # work so small that this many sets fit in the cache is bound by latency anyway
BATCH = 1e-3  # seconds: long enough to hide the events and the graph's own launch
QUEUE = 0.01  # seconds of a GPU's calls on the clock: Python runs ahead, as it does in training
GPU_BUDGET, WALL_BUDGET = 0.01, 0.09  # seconds a contender
LONGEST_LAP = 0.02  # seconds: a contender this slow gets fewer buffers, which can only help it
SLOW = 0.05  # seconds: a GPU call this long is timed once, since nothing else counts beside it
LEAST_ROUNDS = 3
LEAST_GAP = 0.02  # closer times can swap places from one run to the next, however steady each is


@dataclass(frozen=True)
class Timing:
    """Seconds a call: the median of the samples, and their interquartile range."""

    median: float
    spread: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        low, median, high = np.percentile(samples, [25, 50, 75])
        return cls(float(median), float(high - low))

    def differs_from(self, base: "Timing") -> bool:
        """A gap counts when it exceeds both interquartile ranges together."""
        noise = max(self.spread + base.spread, LEAST_GAP * base.median)
        return abs(self.median - base.median) > noise


def buffer_sets(device: Device, size: int) -> int:
    """How many sets of buffers of `size` bytes exceed three times a GPU's L2 cache; 1 on a CPU."""
    return min(MOST_SETS, 3 * device.cache_bytes // size + 1)


def measure(
    contenders: Mapping[Key, Sequence[Call]],
    device: Device,
    *,
    wall: bool = False,
    uncaptured: Collection[Key] = (),
) -> dict[Key, Timing | Exception]:
    """Time each contender, inside `device.active()`. One that raises gets its exception instead.

    On a GPU this is the GPU's own time, replayed from a CUDA graph: a call must queue its work on
    `device.stream` (PyTorch's current stream) and never wait for it. Name those that do wait in
    `uncaptured`. With `wall`, and on the CPU, it is the time on the clock, Python included.
    """
    on_gpu = device.kind == "gpu" and not wall
    batches: dict[Key, _Batch] = {}
    failures: dict[Key, Exception] = {}
    for key, calls in contenders.items():
        try:
            batches[key] = _Batch(calls, device, on_gpu, on_gpu and key not in uncaptured)
        except Exception as error:
            failures[key] = error.with_traceback(None)  # whose frames would hold its arrays
    samples = _gpu_samples(batches, device) if on_gpu else _wall_samples(batches, device)
    timings = {key: Timing.of([s / batches[key].count for s in samples[key]]) for key in batches}
    return {key: timings.get(key) or failures[key] for key in contenders}


@contextmanager
def progress(title: str, total: int) -> Iterator[Any]:
    """A bar on a terminal or in a notebook. It replaces the notice that a kernel is compiling."""
    screen, token = compile_thread.screen(), compile_thread.silenced.set(True)
    form = "{desc} {bar:14} {n}/{total} [{elapsed}]{postfix}"
    try:
        with tqdm(None, title, total, False, screen, bar_format=form, disable=not screen) as bar:
            yield bar
    finally:
        compile_thread.silenced.reset(token)


class _Batch:
    """`count` calls in a row, which take about `seconds`."""

    def __init__(self, calls: Sequence[Call], device: Device, on_gpu: bool, capture: bool) -> None:
        _clock(calls[0], device)  # may compile
        self.count, self.seconds = 1, _clock(calls[0], device)
        self.timed = on_gpu and self.seconds > SLOW
        if self.timed:
            return
        calls = calls[: ceil(LONGEST_LAP / self.seconds)]
        if len(calls) > 1:
            _clock(partial(_in_turn, calls, len(calls)), device)  # the allocator grows
        once = _clock(partial(_in_turn, calls, len(calls)), device)
        laps = ceil((BATCH if on_gpu or device.kind == "cpu" else QUEUE) / once)
        self.count, self.seconds = laps * len(calls), laps * once
        self.run: Call = partial(_in_turn, calls, self.count)
        gpu: Any = device
        if capture:
            self.run = gpu.capture(self.run)
        if on_gpu:
            self.seconds = gpu.seconds([self.run] * 2)[1]


def _in_turn(calls: Sequence[Call], count: int) -> None:
    # Results are held for a lap, or an allocator would hand every call the same cached memory.
    results: deque[Any] = deque(maxlen=len(calls) - 1)
    for call in islice(cycle(calls), count):
        results.append(call())


def _clock(call: Call, device: Device) -> float:
    start = time.perf_counter()
    call()
    device.synchronize()
    return max(time.perf_counter() - start, 1e-7)


def _gpu_samples(batches: Mapping[Key, _Batch], gpu: Any) -> dict[Key, list[float]]:
    """One queue of all the batches. A slow contender drops out once its budget is spent."""
    order = [
        key
        for turn in range(round(GPU_BUDGET / BATCH))
        for key, batch in batches.items()
        if not batch.timed and (turn < LEAST_ROUNDS or turn * batch.seconds < GPU_BUDGET)
    ]
    queue = [batches[key].run for key in order[:1] + order]  # the first finds the GPU idle
    samples = {key: [batch.seconds] * batch.timed for key, batch in batches.items()}
    for key, seconds in zip(order, gpu.seconds(queue)[1:], strict=True):
        samples[key].append(seconds)
    return samples


def _wall_samples(batches: Mapping[Key, _Batch], device: Device) -> dict[Key, list[float]]:
    turn = WALL_BUDGET / LEAST_ROUNDS
    samples: dict[Key, list[float]] = {key: [] for key in batches}
    for _ in range(LEAST_ROUNDS):
        for key, batch in batches.items():
            if device.kind == "cpu":
                _let_threads_sleep()
            if batch.seconds < turn:
                _clock(batch.run, device)  # wakes its threads, and brings its data back
            end = time.perf_counter() + turn
            while time.perf_counter() < end:
                samples[key].append(_clock(batch.run, device))
    return samples


def _let_threads_sleep() -> None:
    """Thread pools spin for a while after a call, and would slow the next library down."""
    nap = 0.005
    for _ in range(60):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 5:
            return


# A case: check each variant, and time those that are right


def contest(
    case: Case, device: Device, variants: Sequence[Variant], *, memory: bool = False
) -> list[Result]:
    """A result for each name among the variants that enter the case, and one for the copy."""
    entered = [variant for variant in variants if variant.enters(case, device.kind)]
    rows, able = [blank(case, device, variant.name) for variant in entered], {}
    for place, variant in enumerate(entered):
        if reason := variant.lacks(case, device):
            rows[place] = failure(rows[place], Skip(reason))
        else:
            able[place] = variant
    if not able:  # the inputs or the check may need the missing package too
        return _fastest_of_each(rows)

    count = 1 if case.cached or case.hidden else buffer_sets(device, case.least_bytes)
    sets = [Inputs.random(case, device, number) for number in range(count)]
    check = Check(sets[0])
    ready: dict[int, Sequence[Call]] = {}
    for place, variant in able.items():
        try:
            calls = [variant.bind(inputs) for inputs in sets]
            for buffer in sets[0].out:
                buffer[...] = float("nan")  # or the last variant's answer would pass
            if fault := check.fault(calls[0](), variant.promise):
                rows[place] = replace(rows[place], status="wrong", note=fault)
                continue
            if memory:
                rows[place] = replace(rows[place], peak_bytes=device.peak_bytes(calls[0]))
            ready[place] = calls
        except Exception as error:
            rows[place] = failure(rows[place], error, trace=isinstance(variant, Ours))
    if not case.wall:
        for way in _copies(case, device, count):
            ready[len(rows)] = way
            rows.append(blank(case, device, COPY))
    waiting = [place for place, variant in able.items() if case.autograd or not variant.captures]
    for place, timing in measure(ready, device, wall=case.wall, uncaptured=waiting).items():
        rows[place] = (
            timed(rows[place], timing)
            if isinstance(timing, Timing)
            else failure(rows[place], timing)
        )
    return _fastest_of_each(rows)


def blank(case: Case, device: Device, contender: str) -> Result:
    """A row that says what was run, and nothing yet of how it went."""
    return Result(
        hardware=device.name,
        device=device.kind,
        suite="",
        case=case.name,
        contender=contender,
        least_bytes=case.least_bytes,
        operation=case.operation,
        dtype=case.dtype,
        elements=prod(case.shape),
        width=case.width,
    )


def timed(row: Result, timing: Timing) -> Result:
    median, spread = round(timing.median * 1e9), round(timing.spread * 1e9)
    return replace(row, nanoseconds=max(1, median), spread_nanoseconds=spread)


def failure(row: Result, error: Exception, *, trace: bool = False) -> Result:
    if isinstance(error, Skip):
        return replace(row, status="skipped", note=str(error))
    if trace:
        tqdm.write(f"{row.case}:\n{''.join(traceback.format_exception(error))}")
    line = f"{type(error).__name__}: {error}".splitlines()[0]
    anonymous = re.sub(r"(?<!\w)([A-Z]:)?([/\\][\w.@-]+){2,}", "<path>", line)  # rows get shared
    return replace(row, status="failed", note=anonymous[:160])


def _copies(case: Case, device: Device, count: int) -> list[Sequence[Call]]:
    """Each way of copying as many bytes as the case must move, over `count` sets of buffers."""
    shape = (max(1, case.least_bytes // 8),)
    pairs = [
        (device.random(shape, "float32", k), device.empty(shape, "float32")) for k in range(count)
    ]
    return list(zip(*(device.copies(*pair) for pair in pairs), strict=True))


def _fastest_of_each(rows: Sequence[Result]) -> list[Result]:
    ranked = sorted(rows, key=lambda row: row.nanoseconds or float("inf"))
    names = dict.fromkeys(row.contender for row in rows)
    return [next(row for row in ranked if row.contender == name) for name in names]
