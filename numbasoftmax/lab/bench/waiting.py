"""How long a user waits: for a tiny warm call, for the first call ever, and for a new process."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from tempfile import TemporaryDirectory

from numbasoftmax.lab import examples
from numbasoftmax.lab.bench.contest import blank, contest, timed
from numbasoftmax.lab.cases import Case, make_inputs
from numbasoftmax.lab.contenders import LIBRARY, Contender
from numbasoftmax.lab.devices import Device, open_device
from numbasoftmax.lab.problems import Problem
from numbasoftmax.lab.results import OURS, Result
from numbasoftmax.lab.samples import Sample
from numbasoftmax.lab.timing import LEAST_ROUNDS, Timing

SHAPE = (256, 1024)
TINY = Case("softmax", (4, 16), cached=True, wall=True)
FIRST_CALL, NEW_PROCESS = Case("first_call", SHAPE), Case("import_and_call", SHAPE)
ENTROPY = Problem(examples.entropy)
TINY_FORMULA = replace(TINY, operation=ENTROPY.name, problem=ENTROPY)
FIRST_FORMULA = Case("first_formula", SHAPE)
FIRST_WORK = {FIRST_CALL: Case("softmax", SHAPE), FIRST_FORMULA: Case.of(ENTROPY, SHAPE)}
PROGRAMS = {
    OURS: f"import numbasoftmax, numpy; numbasoftmax.softmax(numpy.ones({SHAPE}, 'float32'))",
    "import numba": "import numba",
}


def cases(kind: str) -> list[Case]:
    return [TINY, TINY_FORMULA, *FIRST_WORK, *[NEW_PROCESS] * (kind == "cpu")]


def run(case: Case, device: Device, contenders: Sequence[Contender]) -> list[Result]:
    if case in FIRST_WORK:
        with TemporaryDirectory() as empty:
            call = f"first_call({device.kind!r}, {case.operation!r})"
            program = f"import {__name__} as waiting; waiting.{call}"
            seconds = float(_python(program, NUMBASOFTMAX_CACHE_DIR=empty).split()[-1])
        return [timed(blank(case, device, OURS), Timing.of([seconds]))]
    if case == NEW_PROCESS:
        _python(PROGRAMS[OURS])  # fills the cache
        rounds = [[_lifetime(p) for p in PROGRAMS.values()] for _ in range(LEAST_ROUNDS)]
        samples = zip(PROGRAMS, zip(*rounds, strict=True), strict=True)
        return [timed(blank(case, device, name), Timing.of(seconds)) for name, seconds in samples]
    return contest(case, device, contenders)


def first_call(kind: str, operation: str) -> None:
    """Print the seconds that this process's first softmax, or first formula, takes."""
    device = open_device(kind)
    with device.active():
        inputs = make_inputs(FIRST_WORK[Case(operation, SHAPE)], device)
        device.synchronize()
        start = time.perf_counter()
        result = LIBRARY[0].prepare(inputs)()
        device.synchronize()
        print(time.perf_counter() - start)
        sys.exit(Sample(inputs).fault(result, strict=True))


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
