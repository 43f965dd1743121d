"""Turn a job into a runner on a GPU, real or simulated."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from math import gcd
from typing import Any

from ...arrays import Array, Layout, allocator
from ...job import IMMEDIATE, INPUT, OUTPUT, Job, Runner, Scalars
from ..planning.access import Placed
from ..planning.argument import SCRATCH
from ..planning.plan import NO_OVERRIDES, Overrides, overridden
from .memory import device, keep_for_replay
from .tunings import program_for


def prepare(job: Job, like: Layout) -> Runner:
    gpu, stream_of, address_of = device(like.device), like.kind.stream, like.kind.address
    if job.columns == 1:  # any stride will do, and 1 lets such rows pass as contiguous
        operands = (o._replace(row=(1,)) if o.role in (INPUT, OUTPUT) else o for o in job.operands)
        job = replace(job, operands=tuple(operands))

    @functools.lru_cache(maxsize=16)
    def variant(gpu: Any, overrides: Overrides, remainders: tuple[int, ...]) -> tuple[Any, ...]:
        program = program_for(Placed(job, remainders), gpu, overrides)
        scratch = program.scratch and allocator(like, (program.scratch,), "uint8")
        return gpu.launcher(program), program.numbers, scratch

    count = sum(not (o.per_row and o.dtype in IMMEDIATE) for o in job.operands)  # numbers come last
    usual = None  # the variant for aligned operands

    def run(addresses: Sequence[int], scalars: Scalars, array: Array) -> None:
        nonlocal gpu, usual
        places = addresses[:count]
        if overridden.get() is NO_OVERRIDES and gcd(16, *places) == 16:
            usual = usual or variant(gpu, NO_OVERRIDES, (0,) * count)
            queue, numbers, allocate = usual
        else:
            queue, numbers, allocate = variant(
                gpu, overridden.get(), tuple([a & 15 for a in places])
            )
        values = [stream_of(array), 0, *addresses]
        if numbers:
            values += numbers(scalars)
        if allocate:
            scratch = allocate(array)
            values[SCRATCH] = address_of(scratch)
            keep_for_replay(array, like, scratch)
        if other := queue(values):  # the stream is another context's, so plan for that one
            gpu, usual = other, None
            run(addresses, scalars, array)

    return run
