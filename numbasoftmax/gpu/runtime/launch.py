"""Turn a job into a runner on a GPU, real or simulated."""

from collections.abc import Sequence
from math import gcd
from typing import Any

from ...arrays import Array, Layout, allocator
from ...job import Job, Scalars
from ...shortcuts import Shortcuts
from ..planning.access import Placed
from ..planning.plan import NO_OVERRIDES, Overrides, overridden
from ..planning.program import SCRATCH, Program
from .memory import device, keep_for_replay
from .tunings import program_for

MOST_VARIANTS = 16  # of one job that are kept: each alignment, context and override has its own


class Launcher:
    """`run` is the job's `Runner`. The job is planned anew for each alignment of its operands."""

    __slots__ = ("count", "gpu", "job", "like", "stream_of", "usual", "variants")

    def __init__(self, job: Job, like: Layout) -> None:
        self.job, self.like, self.gpu = job, like, device(like.device)
        self.stream_of, self.count = like.kind.stream, len(job.operands) - job.numbers
        self.usual: tuple[Any, ...] | None = None  # the variant for aligned operands
        self.variants: dict[tuple[Any, ...], tuple[Any, ...]] = {}  # the others

    def run(self, addresses: Sequence[int], scalars: Scalars, array: Array) -> None:
        places = addresses[: self.count]
        if overridden.get() is NO_OVERRIDES and gcd(16, *places) == 16:
            if not (variant := self.usual):
                variant = self.usual = self._variant((0,) * self.count, self.gpu, NO_OVERRIDES)
        else:
            key = tuple([a & 15 for a in places]), self.gpu, overridden.get()
            if not (variant := self.variants.get(key)):
                if len(self.variants) >= MOST_VARIANTS:
                    self.variants.clear()
                variant = self.variants[key] = self._variant(*key)
        queue, numbers, allocate = variant
        values = [self.stream_of(array), 0, *addresses]
        if numbers:
            values += numbers(scalars)
        if allocate:
            scratch = allocate(array)
            values[SCRATCH] = self.like.kind.address(scratch)
            keep_for_replay(array, self.like, scratch)
        if other := queue(values):  # the stream is another context's, so plan for that one
            self.gpu, self.usual = other, None
            self.run(addresses, scalars, array)

    def _variant(self, remainders: tuple[int, ...], gpu: Any, overrides: Any) -> tuple[Any, ...]:
        job = self.job
        if overrides is NO_OVERRIDES:
            program = _quickly(job.operation, job, remainders, gpu)
        else:
            program = _program(job, remainders, gpu, overrides)
        scratch = program.scratch and allocator(self.like, (program.scratch,), "uint8")
        return gpu.launcher(program), program.numbers, scratch


def _program(
    job: Job, remainders: tuple[int, ...], gpu: Any, overrides: Overrides = NO_OVERRIDES
) -> Program:
    return program_for(Placed(job, remainders), gpu, overrides)


_quickly = Shortcuts(_program)
