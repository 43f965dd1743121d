"""How long a user waits: for a warm call, a new shape, a cold cache and a new process."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from tempfile import TemporaryDirectory

from numbasoftmax.lab import examples
from numbasoftmax.lab.bench.contest import blank, contest, failure, timed
from numbasoftmax.lab.cases import Case, Inputs, make_inputs
from numbasoftmax.lab.contenders import LIBRARY, Contender
from numbasoftmax.lab.devices import Device, open_device
from numbasoftmax.lab.problems import Problem
from numbasoftmax.lab.results import OURS, Result
from numbasoftmax.lab.samples import Sample
from numbasoftmax.lab.timing import LEAST_ROUNDS, Timing
from numbasoftmax.registry import forget_plans

SHAPE = (256, 1024)
TINY = Case("softmax", (4, 16), cached=True, wall=True)
ENTROPY = Problem(examples.entropy)
TINY_FORMULA = replace(TINY, operation=ENTROPY.name, problem=ENTROPY)
NEW_PROCESS = Case("import_and_call", SHAPE)

# These two are named for their last shape. The width grows by one at each call.
NEW_SHAPE, DECODING = Case("new_shape", (32, 1280)), Case("decoding_loop", (32, 2048))
NEW_SHAPES = 256

# What each case runs, in a process of its own that has an empty cache.
FIRST_LOSS = Case("first_loss", SHAPE)
COLD = {
    Case("first_call", SHAPE): Case("softmax", SHAPE),
    Case("first_formula", SHAPE): Case.of(ENTROPY, SHAPE),
    FIRST_LOSS: Case("cross_entropy_with_grad", SHAPE),
    DECODING: Case("softmax", DECODING.shape),
}
PROGRAMS = {
    OURS: f"import numbasoftmax, numpy; numbasoftmax.softmax(numpy.ones({SHAPE}, 'float32'))",
    "import numba": "import numba",
}


def cases(kind: str) -> list[Case]:
    every = [TINY, TINY_FORMULA, NEW_SHAPE, *COLD, NEW_PROCESS]
    return [case for case in every if kind == "cpu" or case not in (FIRST_LOSS, NEW_PROCESS)]


def run(case: Case, device: Device, contenders: Sequence[Contender]) -> list[Result]:
    if case in COLD:
        with TemporaryDirectory() as empty:
            call = f"cold({device.kind!r}, {case.operation!r})"
            program = f"import {__name__} as waiting; waiting.{call}"
            seconds = float(_python(program, NUMBASOFTMAX_CACHE_DIR=empty).split()[-1])
            row = replace(blank(case, device, OURS), note=f"compiles={len(os.listdir(empty))}")
        return [timed(row, Timing.of([seconds]))]
    if case == NEW_SHAPE:
        sets = _growing(case, device, NEW_SHAPES)
        entered = [each for each in contenders if each.takes(sets[0].case, device)]
        return [_on_new_shapes(blank(case, device, each.name), each, sets) for each in entered]
    if case == NEW_PROCESS:
        _python(PROGRAMS[OURS])  # fills the cache
        rounds = [[_lifetime(p) for p in PROGRAMS.values()] for _ in range(LEAST_ROUNDS)]
        samples = zip(PROGRAMS, zip(*rounds, strict=True), strict=True)
        return [timed(blank(case, device, name), Timing.of(seconds)) for name, seconds in samples]
    return contest(case, device, contenders)


def cold(kind: str, operation: str) -> None:
    """Print the seconds that this process's first call takes, or all those of the decoding loop."""
    device, seconds = open_device(kind), 0.0
    [case] = [case for case in COLD if case.operation == operation]
    with device.active():
        work = COLD[case]
        sets = (
            _growing(work, device, work.width) if case == DECODING else [make_inputs(work, device)]
        )
        for inputs in sets:
            call = LIBRARY[0].prepare(inputs)
            device.synchronize()
            start = time.perf_counter()
            result = call()
            device.synchronize()
            seconds += time.perf_counter() - start
        print(seconds)
        sys.exit(Sample(inputs).fault(result, strict=True))


def _growing(last: Case, device: Device, count: int) -> list[Inputs]:
    """Softmaxes up to the shape of `last`, each a column wider, on one buffer."""
    rows, flat = last.shape[0], device.random((prod(last.shape),), last.dtype, 0)
    shapes = [(rows, last.width - short) for short in reversed(range(count))]
    return [Inputs(Case("softmax", s), device, flat[: prod(s)].reshape(s)) for s in shapes]


def _on_new_shapes(row: Result, contender: Contender, sets: Sequence[Inputs]) -> Result:
    """The median call, which leaves out the few that compile or are planned in full."""
    forget_plans()
    seconds = []
    try:
        for call in [contender.call(inputs) for inputs in sets]:
            start = time.perf_counter()
            result = call()
            seconds.append(time.perf_counter() - start)
    except Exception as error:
        return failure(row, error, trace=contender.strict)
    if fault := Sample(sets[-1]).fault(result, strict=contender.strict):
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
