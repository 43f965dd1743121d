"""Which operands can move as vectors, given their strides and where they start."""

from dataclasses import dataclass

from ...job import ITEMSIZE, POSITION, Job, Operand
from ...layout import dense_strides

STREAMED = ("x", "dy", "out")


@dataclass(frozen=True)
class Placed:
    """A job, and each operand's address modulo 16."""

    job: Job
    remainders: tuple[int, ...]

    @property
    def streamed(self) -> list[Operand]:
        """The operands that carry the traffic."""
        return [o for o in self.job.operands if o.name in STREAMED] or [self.job.operands[0]]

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

    def widest(self) -> int:
        """How many elements of a row a vector can hold."""
        return 16 // self.itemsize if self.anchor.row == (1,) else 1

    def peeled(self, width: int) -> bool:
        """Whether a row may start or end inside a vector."""
        limited = self.job.get("lengths") or self.job.get("causal")
        places = (self.phase(self.anchor), self.job.columns, *self.anchor.batch)
        return width > 1 and (bool(limited) or any(n % width for n in places))

    def access(self, operand: Operand, width: int, pack: int) -> str:
        """See `Format.access`."""
        if pack > 1:
            return "aligned"
        if width == 1 or operand.row != (1,):
            return "strided"
        size = ITEMSIZE[operand.dtype]
        grain = 4 if operand.dtype == POSITION else min(width, 16 // size)
        ours = (self.phase(operand), *operand.batch)
        anchors = (self.phase(self.anchor), *self.anchor.batch)
        if width % grain == 0 and not any(
            (a - b) % grain for a, b in zip(ours, anchors, strict=True)
        ):
            return "aligned"
        return "shifted" if width * size == 16 and operand.name != "out" else "strided"

    def lies_across(self) -> bool:
        """Whether neighbouring rows lie closer together than neighbouring columns."""
        x = self.streamed[0]
        return 0 < abs(x.batch[-1]) < abs(x.row[-1])

    def packs(self, pack: int) -> bool:
        """Whether one aligned vector can hold a column of `pack` neighbouring rows."""
        return pack * self.itemsize <= 16 and all(
            operand.name in STREAMED
            and operand.batch[-1] == 1
            and not any(
                n % pack
                for n in (
                    self.phase(operand),
                    self.job.batch[-1],
                    *operand.batch[:-1],
                    *(operand.row if self.job.columns > 1 else ()),
                )
            )
            for operand in self.job.operands
        )

    def parks(self, width: int, pack: int) -> bool:
        """Whether `x` and `dy` are of one type, in vectors that asynchronous copies can move."""
        inputs = [o for o in self.job.operands if o.name in ("x", "dy")]
        aligned = all(self.access(o, width, pack) == "aligned" for o in inputs)
        sizes = {width * pack * ITEMSIZE[o.dtype] for o in inputs}
        return aligned and len(sizes) == 1 and min(sizes) >= 4

    def stageable(self) -> bool:
        """Whether the rows lie end to end, in one type, and all of each is read and written."""
        job, dtype = self.job, self.streamed[0].dtype
        if job.accumulate or job.get("lengths") or job.get("causal") or not job.get("x"):
            return False
        dense = dense_strides((*job.batch, job.columns))[:-1]
        return all(
            (o.dtype, o.row, o.batch, self.phase(o)) == (dtype, (1,), dense, 0)
            for o in self.streamed
        )
