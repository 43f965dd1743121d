"""What a kernel knows when it is compiled (`Spec`), and what it reads when it runs (`FRAME`).

In a kernel both are attributes of `job`. Sizes are in the frame, so few kernels serve all shapes.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np

from ..job import ITEMSIZE, POSITION, Operand, rounds_of
from .compiling.machine import Machine

# How an operand's lanes lie in memory.
ABSENT, DENSE, UNIFORM, SCATTERED = "absent", "dense", "uniform", "scattered"

# What a call of a kernel does. Rows that are cut into pieces take the last three in turn.
STAGES = 4  # a kernel gets its stage plus this many for each earlier round
WHOLE, SUMMARISE, MERGE, WRITE = range(STAGES)

# The passes over a tile. The last is for the part of a result that goes past the caches.
MAXES, TERMS, RESULT, STREAMED = range(4)

# The kinds of scan, from 1 on.
SCANS = ("sum", "prod", "max", "logsumexp", "linear")
SUM, PROD, MAX, LOGSUMEXP, LINEAR = range(1, 6)

SLOTS = 32  # the most operands
MOST_ROUNDS = 64
MOST_SUMS, MOST_FIELDS = 64, 2048  # in a round; and of a row's statistics, with those remembered
STRIPS = 64  # the most strips in a tile
BLOCK = 64  # the most additions in a running sum: float32 drifts by 4e-8 with each
CHUNK = 4  # the vectors that a selection visits or skips together
RUN = 1024  # the most columns that it gathers candidates from, before it looks for room
CANDIDATES = (1 << 18) + 2 * RUN  # that it has room for, which is any vocabulary
LINE = 64  # the bytes of a line of memory, and of the widest vector

# A thread's scratch memory, as offsets in bytes. It starts with a tile's running sums.
CARRIES = STRIPS * MOST_SUMS * LINE  # a tile's running sums in float64
WORDS = CARRIES + 2 * CARRIES  # the random words for one block
STATISTICS, ROOM = WORDS + 3 * BLOCK * LINE, STRIPS * MOST_FIELDS * LINE  # a tile's, and their size
SHARED = STATISTICS + ROOM  # those of a second tile, or of all the pieces of a job
# A selection's number of candidates, and its bracket of keys. Then two floats: the bracket's lower
# end, and the least value that adds to its total weight.
COUNT, LOW, HIGH, LOW_VALUE, FLOOR_VALUE = range(SHARED + ROOM, SHARED + ROOM + 40, 8)
LIST = 8 * CANDIDATES + 5 * LINE  # so that its lists fall in different sets of the cache
KEYS, SPARE, IDS = range(COUNT + LINE, COUNT + 5 * LIST, 2 * LIST)  # payloads follow the first two
ENTRIES = 4096  # in the hash table of a short row's ids, of which each pair of operands has one
TABLES, TABLE = IDS + LIST, 16 * ENTRIES + LINE
BUFFER = -(-(TABLES + SLOTS // 2 * TABLE) // 4096) * 4096  # what a tile keeps between passes
PLANE = 1 << 20  # the bytes of each such row, past which it is cut into pieces
SCRATCH = BUFFER + 8 * PLANE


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

    @property
    def apart(self) -> int:
        """The lanes from one column to the next."""
        return self.lanes.index((0, 1)) if self.depth > 1 else 0

    def access(self, operand: Operand) -> str:
        offsets = [row * operand.batch[-1] + column * operand.row[-1] for row, column in self.lanes]
        if offsets == list(range(len(offsets))):
            return DENSE
        return SCATTERED if any(offsets) else UNIFORM


@dataclass(frozen=True)
class Spec:
    operation: Any  # a class, as `language.py` describes
    compute: str
    operands: tuple[tuple[str, str, str], ...]  # the name, type and access of each
    sources: tuple[str, ...]  # the inputs that are worth prefetching
    layout: Layout
    machine: Machine
    vector_bytes: int
    segmented: bool
    per_sequence: bool  # some operand has a value for each sequence
    drops_terms: bool  # `terms` needs dropout's random words too
    nested: bool  # a row has several axes
    long: bool  # rows are walked two vectors at a time, and no further than their limits
    blocked: bool  # a strip may have several blocks
    crossed: bool  # an operand is transposed, so a tile's rows take turns, a short block each
    overlapped: bool  # a tile is written while the next is summed
    split: bool  # rows are cut into pieces
    parks: bool  # the exponentials of a piece wait in `out` until the sums are known
    skips_chunks: bool  # a round that selects or has a threshold skips chunks of a row below it
    staged: bool  # the first pass copies the logits to the buffer
    streams: bool  # `out` is written past the caches
    last_first: bool  # these two are the job's
    nan_least: bool
    scaled: bool
    accumulate: bool
    alone: bool = False  # the job is one row, with a frame and scratch memory cut down to match

    def has(self, name: str) -> bool:
        return any(operand[0] == name for operand in self.operands)

    @property
    def lanes(self) -> int:
        return self.vector_bytes // ITEMSIZE[self.compute]

    @functools.cached_property
    def rounds(self) -> list[Any]:
        return rounds_of(self.operation) if hasattr(self.operation, "sums") else []

    def most(self, what: str) -> int:
        """Of "maxes" or of "sums", in any round."""
        return max((getattr(each, what, 0) for each in self.rounds), default=0)

    @property
    def fields(self) -> int:
        """Of a row's statistics: a round's maxima and sums, and then what is remembered."""
        return self.most("maxes") + self.most("sums") + getattr(self.operation, "state", 0)

    @property
    def planes(self) -> int:
        """The rows that the buffer holds at once."""
        return getattr(self.operation, "planes", 1)

    @property
    def carried(self) -> int:
        """The bytes in which a piece keeps its scans' states, for each strip."""
        return 4 * self.vector_bytes * self.planes if self.any_round("scan") else 0

    @property
    def offsets(self) -> tuple[int, int, int, int]:
        """Those of `CARRIES` and so on. A row alone needs little memory, unless it selects."""
        if not self.alone or self.any_round("selects"):
            return CARRIES, WORDS, STATISTICS, BUFFER
        sums = max(self.most("maxes"), self.most("sums")) * LINE
        return sums, 3 * sums, 3 * sums, 3 * sums + self.fields * LINE

    def any_round(self, member: str) -> bool:
        return any(hasattr(each, member) for each in self.rounds)

    def each_round(self, trait: Callable[[Any], int]) -> list[int]:
        return [int(trait(now)) for now in self.rounds] + [0] * (MOST_ROUNDS - len(self.rounds))

    def each_lane(self, used: Iterable[int], unused: int) -> list[int]:
        return [*used, *[unused] * (self.lanes - len(self.layout.lanes))]


# The type in which a kernel loads each option. None, as for any other operand, is the arithmetic's.
OPTIONS = (
    dict.fromkeys(("bias", "out", "table", "top_ids"))
    | dict.fromkeys(("lengths", "offsets", "seed", "counter", "causal", "index"), "int64")
    | {"mask": "boolean", "temperature": "float64"}
)

# The constants that a kernel reads as attributes of `job`. LLVM drops the code that they rule out.
FLAGS: dict[str, Callable[[Spec], bool]] = {
    **{field.name: attrgetter(field.name) for field in fields(Spec) if field.type is bool},
    **{f"has_{name}": methodcaller("has", name) for name in OPTIONS},
    "along": lambda spec: spec.layout.span == 1,  # the lanes lie along one row
    "folded": lambda spec: min(spec.layout.span, spec.layout.depth) > 1,  # over rows and columns
    "packed": lambda spec: spec.layout.name == "packed",
    "side_by_side": lambda spec: spec.layout.name == "columns" and not spec.segmented,
    "keeps": lambda spec: getattr(spec.operation, "keeps", False),
    "buffered": lambda spec: not spec.split and (spec.staged or FLAGS["keeps"](spec)),
    "draws": lambda spec: spec.layout.span == 1 and ("index", POSITION, DENSE) in spec.operands,
    "limited": lambda spec: spec.has("lengths") or spec.has("causal"),
    "reduces": lambda spec: bool(spec.rounds),
    "iterates": lambda spec: spec.any_round("next_iterate"),
    "selects": lambda spec: spec.any_round("selects"),
    "cuts_along": lambda spec: spec.any_round("settings") and spec.layout.span == 1,
    "cuts_across": lambda spec: spec.any_round("settings") and spec.layout.span > 1,
    "scans": lambda spec: spec.any_round("scan"),
}
NUMBERS: dict[str, Callable[[Spec], int]] = {
    **{name: attrgetter(name) for name in ("fields", "planes", "carried")},
    **{name: attrgetter(f"layout.{name}") for name in ("span", "depth", "apart")},
    **{name: methodcaller("most", name) for name in ("maxes", "sums")},
    "rounds": lambda spec: len(spec.rounds),
    "carries_at": lambda spec: spec.offsets[0],
    "words_at": lambda spec: spec.offsets[1],
    "statistics_at": lambda spec: spec.offsets[2],
    "buffer_at": lambda spec: spec.offsets[3],
}
LANES: dict[str, Callable[[Spec], list[int]]] = {
    "lane_row": lambda spec: spec.each_lane((row for row, _ in spec.layout.lanes), SLOTS),
    "lane_column": lambda spec: spec.each_lane((column for _, column in spec.layout.lanes), 0),
}
# These come from a round's class, and a kernel indexes them by the round's number.
TRAITS: dict[str, Callable[[Any], int]] = {
    "has_maxes": lambda now: getattr(now, "maxes", 0) > 0,
    "has_threshold": lambda now: hasattr(now, "threshold"),
    "iterating": lambda now: hasattr(now, "next_iterate"),
    "notes": lambda now: getattr(now, "notes", False),
    "selecting": lambda now: hasattr(now, "selects"),
    "takes_top": lambda now: getattr(now, "selects", "") == "top",
    "scan_kind": lambda now: hasattr(now, "scan") and 1 + SCANS.index(now.scan),
    "scan_reverse": lambda now: getattr(now, "reverse", False),
    "scan_exclusive": lambda now: getattr(now, "exclusive", False),
    "scan_plane": lambda now: getattr(now, "plane", 0),
}

# The part of the frame that changes at each call: addresses, `Scalars` and shared statistics.
CALL = [
    ("origin", "i8", SLOTS),
    ("temperature", "f8"),
    ("threshold", "i8"),
    ("scale", "f8"),
    ("seed", "u8"),
    ("offset", "u8"),
    ("statistics", "i8"),
]

# The part that the plan fixes. Strides count bytes.
SHAPE = [
    ("batch_stride", "i8", SLOTS),  # of each operand, on the last axis of the batch
    ("row_stride", "i8", SLOTS),  # and on the last axis of the row
    ("sequence_stride", "i8", SLOTS),  # and from a sequence to the next, if it is one a row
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
    ("pitch", "i8"),  # the bytes of one field of a tile's statistics
    ("record", "i8"),  # the bytes of a piece's statistics, with its scans' states
    ("shared", "i8"),  # and of those of all a tile's pieces, with its notes
    ("strip", "i8"),  # the bytes of a strip in the buffer
    ("plane", "i8"),  # and of all the strips
    ("top", "i8"),
    ("rows_ahead", "i8"),  # from a unit of work to the next
    ("columns_ahead", "i8"),
]
FRAME = np.dtype([*CALL, *SHAPE])  # type: ignore[list-item]
