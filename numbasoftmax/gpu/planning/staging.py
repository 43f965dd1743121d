"""When rows go through shared memory, and in what shape: see `strategies/staged.py`."""

from .access import Placed
from .demand import TILE, Demand, mostly_ends
from .plan import STAGE_VECTORS, Card, Overrides, Plan, ceil_div, power_of_two
from .teams import rounded

STAGE = 48 * 1024  # bytes of rows side by side that a block stages, so that four share an SM
SHORTEST_LINE = 256  # bytes of each of their columns


def repays_staging(placed: Placed, row: Demand, card: Card) -> bool:
    """Whether narrow loads would keep too few bytes in flight, or narrow stores would fill too
    many sectors by halves, for long enough to matter."""
    if placed.lies_across():
        job, pitch = placed.job, placed.streamed[0].row[-1] * row.itemsize
        many = job.batch[-1] >= 1024 and job.columns > 32 and job.rows > 1024 * card.sms
        return row.writes and pitch % 32 != 0 and many
    narrow = row.pack == 1 and (row.width == 1 or (row.width == 2 and row.vectors <= 5))
    many = placed.job.rows * placed.job.columns > 2**14 * row.values**2 * card.sms
    return mostly_ends(placed) and narrow and many


def staged(placed: Placed, row: Demand, card: Card, overrides: Overrides) -> Plan | None:
    if placed.lies_across():
        return _side_by_side(placed, row, card, overrides)
    columns, block = placed.job.columns, overrides.block_size or 128
    capacity = block * STAGE_VECTORS * placed.widest() // columns  # in rows
    threads = overrides.threads or power_of_two(ceil_div(block, max(capacity, 1)))
    groups = block // threads
    # Eight rows or more, so that each block's stretch starts at a whole vector.
    if not placed.stageable() or threads > 32 or not 8 <= groups <= capacity:
        return None
    reason = "rows this short hold few whole vectors, so many go through shared memory at once"
    vectors = rounded(ceil_div(columns, threads))
    to_fill_card = ceil_div(placed.job.rows, 16 * groups * card.sms or 1)
    steps = min(overrides.steps or to_fill_card, capacity // groups)
    return Plan("staged", reason, threads, vectors, groups=groups, turns=steps)


def _side_by_side(placed: Placed, row: Demand, card: Card, overrides: Overrides) -> Plan | None:
    columns, block, size = placed.job.columns, overrides.block_size or 256, row.itemsize
    per_thread = TILE // (placed.tiles * (4 if size == 8 else 1)) or 1
    threads = overrides.threads or power_of_two(ceil_div(columns, per_thread))
    if threads == 8 and size == 4 and not overrides.threads:
        threads = 16  # as measured on odd images
    if not placed.stageable() or threads > 32:
        return None
    read = columns * len(placed.fetched) * size  # of one row
    rows = overrides.steps or power_of_two(STAGE // read + 1) // 2
    rows = min(max(power_of_two(rows), block // threads, SHORTEST_LINE // size), block)
    reason = "the columns lie off the grid of sectors, so they go through shared memory in vectors"
    vectors, turns = rounded(ceil_div(columns, threads)), rows * threads // block
    chosen = Plan(
        "staged", reason, threads, vectors, across=32 // threads, groups=block // 32, turns=turns
    )
    fits = len(placed.fetched) * stage_bytes(placed, chosen) <= min(card.shared, 2 * STAGE)
    return chosen if fits and rows * size >= SHORTEST_LINE else None


def line_bytes(placed: Placed, shape: Plan) -> int:
    """Of one column of the rows that a block stages side by side."""
    return shape.turns * shape.groups * shape.across * placed.itemsize


def stage_pitch(placed: Placed, shape: Plan) -> int:
    """Bytes between staged lines. Each lies on the 16-byte grid as it does in memory, and the
    lines that a warp reads at once start in different banks."""
    gap = ceil_div(shape.across * placed.itemsize, 16) * 16 * (shape.threads > 1)
    return line_bytes(placed, shape) + gap + placed.streamed[0].row[-1] * placed.itemsize % 16


def stage_bytes(placed: Placed, shape: Plan) -> int:
    """For the lines of one operand."""
    return ceil_div(placed.job.columns * stage_pitch(placed, shape), 16) * 16 + 16
