"""Turn a job into a runner on a GPU, real or simulated."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from math import gcd
from typing import Any

from ...arrays import Array, Layout, allocator
from ...job import Job, Runner, Scalars
from ..planning.access import STREAMED, Placed
from ..planning.argument import SCRATCH
from ..planning.plan import NO_WISH, Wish, wishes
from ..planning.program import build
from .memory import device, keep_for_replay


def prepare(job: Job, like: Layout) -> Runner:
    gpu, stream_of, address_of = device(like.device), like.kind.stream, like.kind.address
    if job.columns == 1:  # any stride will do, and 1 lets such rows pass as contiguous
        operands = (o._replace(row=(1,)) if o.name in STREAMED else o for o in job.operands)
        job = replace(job, operands=tuple(operands))

    @functools.lru_cache(maxsize=16)
    def variant(gpu: Any, wish: Wish, remainders: tuple[int, ...]) -> tuple[Any, ...]:
        program = build(Placed(job, remainders), gpu.card, wish)
        scratch = program.scratch and allocator(like, (program.scratch,), "uint8")
        return gpu.launcher(program), program.numbers, scratch

    usual = None  # the variant for aligned operands

    def run(addresses: Sequence[int], scalars: Scalars, array: Array) -> None:
        nonlocal gpu, usual
        if wishes.get() is NO_WISH and gcd(16, *addresses) == 16:
            usual = usual or variant(gpu, NO_WISH, (0,) * len(addresses))
            queue, numbers, allocate = usual
        else:
            remainders = tuple([a & 15 for a in addresses])
            queue, numbers, allocate = variant(gpu, wishes.get(), remainders)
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
