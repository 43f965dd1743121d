"""Which operands can move as vectors, given their strides and where they start."""

import functools
from dataclasses import dataclass
from math import gcd
from typing import Any

from ...job import (
    IMMEDIATE,
    INPUT,
    ITEMSIZE,
    OUTPUT,
    POSITION,
    RESULT,
    TALLY,
    UNUSED,
    Job,
    Operand,
    rounds_of,
)
from ...layout import dense_strides
from .operation import operation_of

PACKS_RESULTS_FROM = 1 << 22  # elements. A smaller reduction gains more from twice the threads
BY_ROW = "is_inside", "is_column", "column", "zero_rows", "lookup"  # take a thread to have one


@dataclass(frozen=True)
class Placed:
    """A job, and each operand's address modulo 16."""

    job: Job
    remainders: tuple[int, ...]
    edits: tuple[tuple[str, Any], ...] = ()

    @functools.cached_property
    def operation(self) -> Any:
        return operation_of(self.job, self.edits)

    @functools.cached_property
    def streamed(self) -> list[Operand]:
        """The operands that carry the traffic."""
        return self.job.sources + [o for o in self.job.having(OUTPUT) if o.dtype != "bool"]

    @property
    def fetched(self) -> list[Operand]:
        """The inputs that a strategy may fetch ahead. It leaves any others to the operation."""
        return self.job.sources[:2]

    @property
    def tiles(self) -> int:
        """That a thread holds at once. The inputs that rows share pass through one more."""
        shares = len(self.job.sources) < len(self.job.having(INPUT))
        return max(len(self.job.sources), getattr(self.operation, "tiles", 1), 1 + shares)

    @property
    def has_one_round(self) -> bool:
        """Only such an operation can be split."""
        return self.rounds == 1

    @property
    def rounds(self) -> int:
        return len(rounds_of(self.operation))

    @property
    def sifts(self) -> bool:
        """Whether its later rounds need only the largest elements."""
        return hasattr(rounds_of(self.operation)[0], "chunk_max")

    @property
    def itemsize(self) -> int:
        return max(ITEMSIZE[operand.dtype] for operand in self.streamed)

    @property
    def anchor(self) -> Operand:
        """The operand whose alignment the vectors follow: `out`, since only loads can shift."""
        out = self.job.get("out")
        return out if out and out.row == (1,) else self.streamed[0]

    def phase(self, operand: Operand) -> int:
        """Elements from a 16-byte boundary to the operand's start."""
        return self.remainders[self.job.operands.index(operand)] // ITEMSIZE[operand.dtype]

    @property
    def grid(self) -> tuple[int, ...]:
        """Columns from a vector's start to the first row's, and from each row's to the next."""
        places = (self.phase(self.anchor), *self.anchor.batch)
        return (0,) * len(places) if self.job.invariant else places

    def shifts(self, width: int) -> bool:
        """Whether rows have margins, so that loads may shift. In a batch-invariant job that must
        follow from the width alone."""
        return not self.job.invariant or self.job.columns % width != 0

    def widest(self) -> int:
        """How many elements of a row a vector can hold."""
        if self.job.invariant:  # vectors start at column 0, and only loads can shift
            most = 16 // self.itemsize
            return gcd(most, self.job.columns % most) if self.job.having(OUTPUT) else most
        return 16 // self.itemsize if self.anchor.row == (1,) else 1

    @property
    def limited(self) -> bool:
        return bool(self.job.get("lengths") or self.job.get("causal"))

    def peeled(self, width: int) -> bool:
        """Whether a row may start or end inside a vector."""
        places = (self.job.columns, *self.grid)
        return width > 1 and (self.limited or any(n % width for n in places))

    def access(self, operand: Operand, width: int, pack: int) -> str:
        """See `Format.access`."""
        if pack > 1:
            return "strided" if self.is_shared(operand) else "aligned"
        if operand.row != (1,) or operand.per_row or operand.role == TALLY:
            return "strided"
        counted = operand.dtype == POSITION
        step = 4 if counted else min(width, 16 // ITEMSIZE[operand.dtype])
        ours = zip((self.phase(operand), *operand.batch), self.grid, strict=True)
        if width % step == 0 and not any((a - b) % step for a, b in ours):
            return "aligned"
        return "strided" if counted else "shifted"

    def by_words(self, operand: Operand, width: int) -> bool:
        """See `Format.by_words`. Such loads reach past their vector, so the row needs margins,
        which cost more than a mask or a bias would gain."""
        gains = operand.role != OUTPUT and operand.name not in ("mask", "bias")
        return gains and self.shifts(width) and ITEMSIZE[operand.dtype] == 2 and width > 1

    def lies_across(self) -> bool:
        """Whether neighbouring rows lie closer together than neighbouring columns."""
        x = self.streamed[0]
        return 0 < abs(x.batch[-1]) < abs(x.row[-1]) and not self.job.invariant

    def is_shared(self, operand: Operand) -> bool:
        """Whether one load serves neighbouring rows, and costs little beside their vectors."""
        broadcast = (
            operand.role == INPUT and operand not in self.job.sources and not operand.batch[-1]
        )
        return (
            broadcast or operand.role == UNUSED or (operand.per_row and operand.dtype in IMMEDIATE)
        )

    def packs(self, pack: int) -> bool:
        """Whether one aligned vector can hold a column of `pack` neighbouring rows."""
        job = self.job
        large = job.rows * job.columns >= PACKS_RESULTS_FROM
        roles = (INPUT, OUTPUT, RESULT) if large else (INPUT, OUTPUT)

        def in_vectors(operand: Operand) -> bool:
            along = operand.row if job.columns > 1 else ()
            places = self.phase(operand), job.batch[-1], *operand.batch[:-1], *along
            moves = operand.role in roles and "float" in operand.dtype
            fits = pack * ITEMSIZE[operand.dtype] <= 16 and not any(n % pack for n in places)
            return moves and fits and operand.batch[-1] == 1

        by_row = not isinstance(job.operation, str) and job.operation.uses(*BY_ROW)
        return not by_row and all(self.is_shared(o) or in_vectors(o) for o in job.operands)

    def parks(self, width: int, pack: int) -> bool:
        """Whether the fetched inputs are of one size, in vectors that can be copied ahead."""
        aligned = all(self.access(o, width, pack) == "aligned" for o in self.fetched)
        sizes = {width * pack * ITEMSIZE[o.dtype] for o in self.fetched}
        return aligned and len(sizes) == 1 and min(sizes) in (4, 8, 16)

    def stageable(self) -> bool:
        """Whether the rows lie end to end or side by side, alike in every operand that moves, and
        all of each is read and written."""
        job, x = self.job, self.streamed[0]
        if job.invariant or job.accumulate or self.limited or "float" not in x.dtype:
            return False
        layout: tuple[Any, ...] = (1,), dense_strides((*job.batch, job.columns))[:-1], 0
        if self.lies_across():
            layout = x.row[-1:], (*x.batch[:-1], 1), self.phase(x)
        return all(
            (o.dtype, o.row, o.batch, self.phase(o)) == (x.dtype, *layout) for o in self.streamed
        )
