"""One case: check every variant, then time those that are right beside the copy limit."""

import re
import traceback
from collections.abc import Sequence
from dataclasses import replace
from math import prod

from tqdm import tqdm

from numbasoftmax.lab.arrays import Call, Device
from numbasoftmax.lab.cases import Case, Inputs, Skip
from numbasoftmax.lab.checks import Check
from numbasoftmax.lab.implementations import Ours, Variant
from numbasoftmax.lab.results import COPY, Result
from numbasoftmax.lab.timing import Timing, buffer_sets, measure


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

    count = 1 if case.cached else buffer_sets(device, case.least_bytes)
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
