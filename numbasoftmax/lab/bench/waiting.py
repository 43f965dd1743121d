"""How long a user waits: for a tiny warm call, for the first call ever, and for a new process."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from tempfile import TemporaryDirectory

import numbasoftmax as ns
from numbasoftmax.lab.bench.contest import blank, contest, timed
from numbasoftmax.lab.cases import Case, make_inputs
from numbasoftmax.lab.contenders import Contender
from numbasoftmax.lab.devices import Device, open_device
from numbasoftmax.lab.results import OURS, Result
from numbasoftmax.lab.samples import Sample
from numbasoftmax.lab.timing import LEAST_ROUNDS, Timing

SHAPE = (256, 1024)
TINY = Case("softmax", (4, 16), cached=True, wall=True)
FIRST_CALL, NEW_PROCESS = Case("first_call", SHAPE), Case("import_and_call", SHAPE)
PROGRAMS = {
    OURS: f"import numbasoftmax, numpy; numbasoftmax.softmax(numpy.ones({SHAPE}, 'float32'))",
    "import numba": "import numba",
}


def cases(kind: str) -> list[Case]:
    return [TINY, FIRST_CALL, NEW_PROCESS] if kind == "cpu" else [TINY, FIRST_CALL]


def run(case: Case, device: Device, contenders: Sequence[Contender]) -> list[Result]:
    if case == FIRST_CALL:
        with TemporaryDirectory() as empty:
            program = f"import {__name__} as waiting; waiting.first_call({device.kind!r})"
            seconds = float(_python(program, NUMBASOFTMAX_CACHE_DIR=empty).split()[-1])
        return [timed(blank(case, device, OURS), Timing.of([seconds]))]
    if case == NEW_PROCESS:
        _python(PROGRAMS[OURS])  # fills the cache
        rounds = [[_lifetime(p) for p in PROGRAMS.values()] for _ in range(LEAST_ROUNDS)]
        samples = zip(PROGRAMS, zip(*rounds, strict=True), strict=True)
        return [timed(blank(case, device, name), Timing.of(seconds)) for name, seconds in samples]
    return contest(case, device, contenders)


def first_call(kind: str) -> None:
    """Print the seconds that this process's first softmax takes."""
    device = open_device(kind)
    with device.active():
        inputs = make_inputs(Case("softmax", SHAPE), device)
        device.synchronize()
        start = time.perf_counter()
        result = ns.softmax(inputs.x)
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
