"""What a kernel knows when it is compiled (`Spec`), and what it reads when it runs (`FRAME`).

In a kernel both are attributes of `job`. No size is in the spec, so few kernels serve all shapes.
"""

import functools
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ..job import ITEMSIZE
from .machine import Machine

# How an operand's lanes lie in memory.
ABSENT, DENSE, UNIFORM, SCATTERED = "absent", "dense", "uniform", "scattered"

# What a call of a kernel does. Rows that are cut into pieces take the last three in turn.
WHOLE, SUMMARISE, MERGE, WRITE = range(4)

SLOTS = 16  # the most operands, and the most lanes
STRIPS = 64  # the most strips in a tile
BUFFER = 1 << 16  # the most elements that a tile keeps between its passes
PARTIALS = STRIPS * 4 * 64  # the bytes of a tile's running sums
NOTES = STRIPS * 5 * 64  # the bytes of its peaks and finished sums
SCRATCH = PARTIALS + NOTES + (BUFFER + STRIPS * SLOTS) * 8


@dataclass(frozen=True)
class Spec:
    operation: Any
    compute: str
    operands: tuple[tuple[str, str, str], ...]  # the name, type and access of each
    machine: Machine
    along: bool  # the lanes of a vector lie along one row
    folded: bool  # they lie over a few columns of a few rows. With neither, over one column
    segmented: bool
    split: bool  # rows are cut into pieces
    nested: bool  # a row has several axes
    staged: bool  # the first pass copies the logits to the buffer
    streams: bool  # `out` is written past the caches
    scaled: bool
    smoothed: bool
    accumulate: bool

    def has(self, name: str) -> bool:
        return any(operand[0] == name for operand in self.operands)

    @property
    def lanes(self) -> int:
        return self.machine.vector_bytes // ITEMSIZE[self.compute]

    @functools.cached_property
    def flags(self) -> dict[str, bool]:
        """The value of each of `FLAGS`. The code under a false one is compiled out."""
        labelled = self.has("labels") and self.has("x")
        return (
            vars(self)
            | {f"has_{name}": self.has(name) for name in OPERANDS}
            | {
                "peaked": self.operation.peaked,
                "reduces": self.operation.sums > 0,
                "keeps": self.operation.keeps and self.has("out"),
                "labelled": labelled,
                "limited": labelled or self.has("lengths") or self.has("causal"),
            }
        )


# The type in which a kernel loads each operand. None is the type of the arithmetic.
OPERANDS = (
    dict.fromkeys(("x", "dy", "bias", "out", "weight", "result", "peak", "log_total", "gap"))
    | dict.fromkeys(("lengths", "labels", "offsets", "seed", "causal", "index"), "int64")
    | {"mask": "boolean", "kept": "boolean", "temperature": "float64"}
)
FLAGS = {field.name for field in fields(Spec) if field.type is bool}
FLAGS |= {"peaked", "reduces", "keeps", "labelled", "limited"}
FLAGS |= {f"has_{name}" for name in OPERANDS}

# The part of the frame that changes at each call: the addresses, `Scalars`, and the shared notes.
CALL = [
    ("origin", "i8", SLOTS),
    ("temperature", "f8"),
    ("threshold", "i8"),
    ("scale", "f8"),
    ("seed", "u8"),
    ("offset", "u8"),
    ("ignore_index", "i8"),
    ("smoothing", "f8"),
    ("classes", "i8"),
    ("notes", "i8"),
]

# The part that the plan fixes. Strides count bytes.
SHAPE = [
    ("batch_stride", "i8", SLOTS),  # of each operand, on the last axis of the batch
    ("row_stride", "i8", SLOTS),  # and on the last axis of the row
    ("batch_axes", "i8"),  # the address of the other axes: see `tiles.unravel`
    ("row_axes", "i8"),
    ("rows", "i8"),  # on the last axis of the batch
    ("run", "i8"),  # the columns on the last axis of the row
    ("width", "i8"),  # the columns in all
    ("sequences", "i8"),
    ("span", "i8"),  # the rows in a vector
    ("depth", "i8"),  # the columns in a vector
    ("reciprocal", "i8"),  # 2**32 / depth, rounded up
    ("strips", "i8"),  # in a tile
    ("tiles", "i8"),  # in all
    ("tiles_across", "i8"),  # on the last axis of the batch
    ("block", "i8"),  # the columns in a block
    ("piece", "i8"),  # the columns in a piece
    ("pieces", "i8"),  # in a row
    ("pitch", "i8"),  # the bytes of one field of a tile's notes
    ("ahead", "i8"),  # the elements from a tile to the next
    ("lane_row", "i4", SLOTS),  # the row of each lane; `SLOTS` for a lane that is not used
    ("lane_column", "i4", SLOTS),
    ("partners", "i4", (4, SLOTS)),  # see `notes.fold`
]
FRAME = np.dtype([*CALL, *SHAPE])  # type: ignore[list-item]
