"""What a kernel knows when it is compiled (`Spec`), and what it reads when it runs (`FRAME`).

In a kernel both are attributes of `job`. Sizes are in the frame, so few kernels serve all shapes.
"""

import functools
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from ..job import ITEMSIZE, POSITION, Operand
from .compiling.machine import Machine

# How an operand's lanes lie in memory.
ABSENT, DENSE, UNIFORM, SCATTERED = "absent", "dense", "uniform", "scattered"

# What a call of a kernel does. Rows that are cut into pieces take the last three in turn.
WHOLE, SUMMARISE, MERGE, WRITE = range(4)

# The passes over a tile.
PEAKS, TERMS, RESULT = range(3)

SLOTS = 16  # the most operands, and the most lanes
STRIPS = 64  # the most strips in a tile
BLOCK = 64  # the most vectors in a running sum: float32 drifts by 4e-8 an addition
LINE = 64  # the bytes of a line of memory, and of the widest vector

# A thread's scratch memory, as offsets in bytes. It starts with a tile's running sums.
CARRIES = STRIPS * 4 * LINE  # a tile's running sums in float64
WORDS = CARRIES + STRIPS * 8 * LINE  # the random words for one block
ROOMS = WORDS + 2 * BLOCK * LINE  # two tiles each have a room, for their notes and their buffer
NOTES, BUFFER = STRIPS * 5 * LINE, 1 << 20
ROOM = NOTES + BUFFER + STRIPS * LINE
SCRATCH = ROOMS + 2 * ROOM


class Layout(NamedTuple):
    """How a vector lies over the work: the row and the column of each lane that is used."""

    name: str
    lanes: tuple[tuple[int, int], ...]

    @property
    def span(self) -> int:
        """The rows in a vector."""
        return self.lanes[-1][0] + 1

    @property
    def depth(self) -> int:
        """The columns in a vector."""
        return self.lanes[-1][1] + 1

    def access(self, operand: Operand) -> str:
        offsets = [row * operand.batch[-1] + column * operand.row[-1] for row, column in self.lanes]
        if offsets == list(range(len(offsets))):
            return DENSE
        return SCATTERED if any(offsets) else UNIFORM


@dataclass(frozen=True)
class Spec:
    operation: Any
    compute: str
    operands: tuple[tuple[str, str, str], ...]  # the name, type and access of each
    layout: Layout
    machine: Machine
    segmented: bool
    nested: bool  # a row has several axes
    long: bool  # rows are walked two vectors at a time, and no further than their limits
    blocked: bool  # a strip may have several blocks
    crossed: bool  # an operand is transposed, so a tile's rows take turns, a short block each
    overlapped: bool  # a tile is written while the next is summed
    split: bool  # rows are cut into pieces
    parks: bool  # the exponentials of a piece wait in `out` until the sums are known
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
    def constants(self) -> dict[str, Any]:
        """The value of each of `FLAGS`, `NUMBERS` and `LANES`. LLVM drops what they rule out."""
        labelled, layout = self.has("labels") and self.has("x"), self.layout
        keeps = self.operation.keeps and self.has("out")
        unused = self.lanes - len(layout.lanes)
        lane_of = {place: lane for lane, place in enumerate(layout.lanes)}

        def lanes_of(column: Any) -> list[int]:
            return [lane_of.get((r, column(c)), -1) for r, c in layout.lanes] + [-1] * unused

        return (
            vars(self)
            | {f"has_{name}": self.has(name) for name in OPERANDS}
            | {
                "along": layout.span == 1,
                "folded": layout.span > 1 and layout.depth > 1,
                "packed": layout.name == "packed",
                "side_by_side": layout.name == "columns" and not self.segmented,
                "buffered": not self.split and (self.staged or keeps),
                "peaked": self.operation.peaked,
                "reduces": self.operation.sums > 0,
                "keeps": keeps,
                "draws": layout.span == 1 and ("index", POSITION, DENSE) in self.operands,
                "sums_dropped": self.operation.sums_dropped,
                "labelled": labelled,
                "limited": labelled or self.has("lengths") or self.has("causal"),
                "blank": self.operation.blank,
                "span": layout.span,
                "depth": layout.depth,
                "everywhere": [1] * len(layout.lanes) + [0] * unused,
                "lane_row": [row for row, _ in layout.lanes] + [SLOTS] * unused,
                "lane_column": [column for _, column in layout.lanes] + [0] * unused,
                "lane_4_on": lanes_of(lambda column: column + 4),
                "lane_2_on": lanes_of(lambda column: column + 2),
                "lane_1_on": lanes_of(lambda column: column + 1),
                "lane_first": lanes_of(lambda column: 0),
            }
        )


# The type in which a kernel loads each operand. None is the type of the arithmetic.
OPERANDS = (
    dict.fromkeys(("x", "dy", "bias", "out", "weight", "result", "peak", "log_total", "gap"))
    | dict.fromkeys(("lengths", "labels", "offsets", "seed", "causal", "index"), "int64")
    | {"mask": "boolean", "kept": "boolean", "temperature": "float64"}
)
FLAGS = {field.name for field in fields(Spec) if field.type is bool}
FLAGS |= {"along", "folded"}  # the lanes lie along one row; over a few columns of a few rows
FLAGS |= {"packed", "side_by_side", "buffered"}
FLAGS |= {"peaked", "reduces", "keeps", "draws", "sums_dropped", "labelled", "limited"}
FLAGS |= {f"has_{name}" for name in OPERANDS}
NUMBERS = {"blank": "float64", "span": "int64", "depth": "int64"}
# For each lane: its row and column, the lanes some columns on in its row (or -1), and the first.
LANES = {"lane_row", "lane_column", "lane_4_on", "lane_2_on", "lane_1_on", "lane_first"}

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
    ("strips", "i8"),  # in a tile
    ("tiles", "i8"),  # in all
    ("tiles_across", "i8"),  # on the last axis of the batch
    ("tiles_between", "i8"),  # from one of those to the next
    ("block", "i8"),  # the columns in a block
    ("piece", "i8"),  # the columns in a piece
    ("pieces", "i8"),  # in a row
    ("pitch", "i8"),  # the bytes of one field of a tile's notes
    ("rows_ahead", "i8"),  # from a unit of work to the next
    ("columns_ahead", "i8"),
]
FRAME = np.dtype([*CALL, *SHAPE])  # type: ignore[list-item]
