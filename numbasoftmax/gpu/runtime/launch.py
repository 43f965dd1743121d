"""Turn a job into a runner on a GPU, real or simulated."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd
from typing import Any

from ...arrays import Array, Layout, allocator
from ...job import INPUT, OUTPUT, Job, Runner, Scalars
from ...shortcuts import Shortcuts
from ..planning.access import Placed
from ..planning.argument import SCRATCH
from ..planning.plan import NO_OVERRIDES, Overrides, overridden
from ..planning.program import Program
from .memory import device, keep_for_replay
from .tunings import program_for

MOST_VARIANTS = 16  # of one job that are kept: each alignment, context and override has its own


def prepare(job: Job, like: Layout) -> Runner:
    gpu, stream_of, count = device(like.device), like.kind.stream, len(job.operands) - job.numbers
    variants: dict[tuple[Any, ...], tuple[Any, ...]] = {}
    usual = None  # the variant for aligned operands

    def variant(remainders: tuple[int, ...], overrides: Overrides) -> tuple[Any, ...]:
        if not (found := variants.get(key := (remainders, gpu, overrides))):
            plain = overrides is NO_OVERRIDES
            program = _quickly(job.operation, job, *key[:2]) if plain else _program(job, *key)
            scratch = program.scratch and allocator(like, (program.scratch,), "uint8")
            if len(variants) >= MOST_VARIANTS:
                variants.clear()
            variants[key] = found = gpu.launcher(program), program.numbers, scratch
        return found

    def run(addresses: Sequence[int], scalars: Scalars, array: Array) -> None:
        nonlocal gpu, usual
        places = addresses[:count]
        if overridden.get() is NO_OVERRIDES and gcd(16, *places) == 16:
            usual = usual or variant((0,) * count, NO_OVERRIDES)
            queue, numbers, allocate = usual
        else:
            queue, numbers, allocate = variant(tuple([a & 15 for a in places]), overridden.get())
        values = [stream_of(array), 0, *addresses]
        if numbers:
            values += numbers(scalars)
        if allocate:
            scratch = allocate(array)
            values[SCRATCH] = like.kind.address(scratch)
            keep_for_replay(array, like, scratch)
        if other := queue(values):  # the stream is another context's, so plan for that one
            gpu, usual = other, None
            run(addresses, scalars, array)

    return run


def _program(
    job: Job, remainders: tuple[int, ...], gpu: Any, overrides: Overrides = NO_OVERRIDES
) -> Program:
    if job.columns == 1:  # any stride will do, and 1 lets such rows pass as contiguous
        operands = (o._replace(row=(1,)) if o.role in (INPUT, OUTPUT) else o for o in job.operands)
        job = replace(job, operands=tuple(operands))
    return program_for(Placed(job, remainders), gpu, overrides)


_quickly = Shortcuts(_program)
