"""How long a user waits: for a warm call, a new shape, a cold cache and a new process."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from tempfile import TemporaryDirectory

from ...ops.dispatch import forget_plans
from .. import examples
from ..arrays import Device
from ..cases import Case, Inputs, Skip
from ..checks import Check
from ..devices import open_device
from ..implementations import LIBRARY, Ours, Variant
from ..problems import LOSS
from ..results import OURS, Result
from ..timing import LEAST_ROUNDS, Timing, blank, failure, timed

SHAPE = (256, 1024)
NEW_SHAPES = 256
PROGRAMS = {
    OURS: f"import numbasoftmax, numpy; numbasoftmax.softmax(numpy.ones({SHAPE}, 'float32'))",
    "import numba": "import numba",
}


def cases(kind: str) -> list[Case]:
    """`run` measures those with an alias. Where the width grows, the name has the last shape."""
    every = [
        Case.of("softmax", (4, 16), cached=True, wall=True),
        Case.of(examples.entropy, (4, 16), cached=True, wall=True),
        Case.of("softmax", (32, 1280), alias="new_shape"),
        Case.of("softmax", SHAPE, alias="first_call"),
        Case.of(examples.entropy, SHAPE, alias="first_formula"),
        Case.of(LOSS, SHAPE, alias="first_loss"),
        Case.of("softmax", (32, 2048), alias="decoding_loop"),
        Case.of("softmax", SHAPE, alias="import_and_call"),
    ]
    return [c for c in every if kind == "cpu" or c.alias not in ("first_loss", "import_and_call")]


def run(case: Case, device: Device, variants: Sequence[Variant]) -> list[Result]:
    if case.alias == "new_shape":
        sets = _growing(case, device, NEW_SHAPES)
        entered = [each for each in variants if each.enters(case, device.kind)]
        return [_on_new_shapes(blank(case, device, each.name), each, sets) for each in entered]
    if case.alias == "import_and_call":
        _python(PROGRAMS[OURS])  # fills the cache
        rounds = [[_lifetime(p) for p in PROGRAMS.values()] for _ in range(LEAST_ROUNDS)]
        samples = zip(PROGRAMS, zip(*rounds, strict=True), strict=True)
        return [timed(blank(case, device, name), Timing.of(seconds)) for name, seconds in samples]
    with TemporaryDirectory() as empty:
        program = f"import {__name__} as waiting; waiting.cold({device.kind!r}, {case.alias!r})"
        seconds = float(_python(program, NUMBASOFTMAX_CACHE_DIR=empty).split()[-1])
        row = replace(blank(case, device, OURS), note=f"compiles={len(os.listdir(empty))}")
    return [timed(row, Timing.of([seconds]))]


def cold(kind: str, alias: str) -> None:
    """Print the seconds that this process's first call takes, or all those of the decoding loop."""
    device, seconds = open_device(kind), 0.0
    [case] = [case for case in cases(kind) if case.alias == alias]
    with device.active():
        grows = alias == "decoding_loop"
        sets = _growing(case, device, case.width) if grows else [Inputs.random(case, device)]
        for inputs in sets:
            call = LIBRARY.bind(inputs)
            device.synchronize()
            start = time.perf_counter()
            result = call()
            device.synchronize()
            seconds += time.perf_counter() - start
        print(seconds)
        sys.exit(Check(inputs).fault(result, LIBRARY.promise) or None)


def _growing(last: Case, device: Device, count: int) -> list[Inputs]:
    """Softmaxes up to the shape of `last`, each a column wider, on one buffer."""
    rows, flat = last.shape[0], device.random((prod(last.shape),), last.dtype, 0)
    shapes = [(rows, last.width - short) for short in reversed(range(count))]
    return [Inputs(replace(last, shape=s), device, (flat[: prod(s)].reshape(s),)) for s in shapes]


def _on_new_shapes(row: Result, variant: Variant, sets: Sequence[Inputs]) -> Result:
    """The median call, which leaves out the few that compile or are planned in full."""
    if reason := variant.lacks(sets[0].case, sets[0].device):
        return failure(row, Skip(reason))
    forget_plans()
    seconds = []
    try:
        for call in [variant.bind(inputs) for inputs in sets]:
            start = time.perf_counter()
            result = call()
            seconds.append(time.perf_counter() - start)
    except Exception as error:
        return failure(row, error, trace=isinstance(variant, Ours))
    if fault := Check(sets[-1]).fault(result, variant.promise):
        return replace(row, status="wrong", note=fault)
    return timed(row, Timing.of(seconds))


def _lifetime(program: str) -> float:
    start = time.perf_counter()
    _python(program)
    return time.perf_counter() - start


def _python(program: str, **variables: str) -> str:
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2] or f"exit {done.returncode}")
    return done.stdout
