"""The counts and the bytes that follow from a plan.

`this_round` is an operation's class for one round.
"""

from typing import Any

from ...job import ITEMSIZE, rounds_of
from . import select
from .access import Placed
from .plan import VECTOR, WARP, Plan, ceil_div, round_up


def sets(placed: Placed, plan: Plan) -> int:
    """Of rows that share their threads."""
    return ceil_div(placed.job.rows, plan.interleaved_rows or plan.across * plan.pack)


def chunks(placed: Placed, plan: Plan) -> int:
    """How many tiles each thread would need, if one block took a whole set."""
    if plan.interleaved_rows:
        vectors = placed.job.columns * plan.interleaved_rows // plan.width
        return ceil_div(vectors, plan.loaders * plan.vectors)
    return ceil_div(max(placed.job.columns // plan.width, 1), plan.threads * plan.vectors)


def grid(placed: Placed, plan: Plan) -> int:
    """The blocks that take every set at once."""
    return ceil_div(sets(placed, plan), plan.rows_per_block) * plan.blocks


def chunk_bytes(placed: Placed, plan: Plan) -> int:
    """That a block fetches for one chunk."""
    return len(placed.fetched) * plan.vectors * plan.block_size * vector_bytes(placed, plan)


def vector_bytes(placed: Placed, plan: Plan) -> int:
    return plan.width * plan.pack * ITEMSIZE[placed.fetched[0].dtype]


# Shared memory


def state_bytes(placed: Placed, plan: Plan, this_round: Any = None) -> int:
    """Of one stored partial state, by default the last round's."""
    this_round = this_round or placed.operation
    numbers: int = getattr(this_round, "sums", 0) + max(getattr(this_round, "maxes", 0), 1)
    return numbers * plan.pack * ITEMSIZE[placed.job.compute]


def warp_states_bytes(placed: Placed, plan: Plan, this_round: Any) -> int:
    """Where the warps of a block meet: a state for each row of each warp."""
    return plan.block_size // plan.lanes * state_bytes(placed, plan, this_round)


def mailbox_bytes(placed: Placed, plan: Plan, this_round: Any) -> int:
    """Where the blocks of a cluster meet: a barrier, and a state for each row of each block."""
    return 16 + plan.blocks * plan.across * state_bytes(placed, plan, this_round)


def mailbox_room(placed: Placed, plan: Plan, this_round: Any) -> int:
    """A round that repeats takes turns between two mailboxes."""
    count = 2 if hasattr(this_round, "next_iterate") else 1
    return count * round_up(mailbox_bytes(placed, plan, this_round), 8)


def table_bytes(placed: Placed, plan: Plan) -> int:
    """Where interleaved rows' states are sorted: those of each fragment, and then of each row."""
    if not plan.interleaved_rows:
        return 0
    entries = plan.loaders * (plan.width + 1) + plan.interleaved_rows + plan.width
    return plan.rows_per_block * entries * state_bytes(placed, plan)


def exchange_bytes(placed: Placed, plan: Plan) -> int:
    """All of those, over all rounds."""
    total = table_bytes(placed, plan) + select.shared_bytes(placed, plan)
    for this_round in rounds_of(placed.operation):
        if plan.threads * plan.across > WARP:
            total += warp_states_bytes(placed, plan, this_round)
        if plan.blocks > 1:
            total += mailbox_room(placed, plan, this_round)
    return total


def line_bytes(placed: Placed, plan: Plan) -> int:
    """Of one column of the rows that a block stages side by side."""
    return plan.passes * plan.rows_per_block * plan.across * placed.itemsize


def stage_pitch(placed: Placed, plan: Plan) -> int:
    """Bytes between staged lines. Each lies on the 16-byte grid as it does in memory, and the
    lines that a warp reads at once start in different banks."""
    gap = round_up(plan.across * placed.itemsize, VECTOR) if plan.threads > 1 else 0
    return line_bytes(placed, plan) + gap + placed.pitch % VECTOR


def stage_bytes(placed: Placed, plan: Plan) -> int:
    """For the staged lines of one operand."""
    return round_up(placed.job.columns * stage_pitch(placed, plan), VECTOR) + VECTOR


# Scratch memory


def carry_bytes(placed: Placed, plan: Plan, before: Any = None) -> int:
    """That one row saves for a stretch: for all scans, or for those before one of them."""
    scans = placed.scans if plan.strategy in ("streamed", "parked", "ragged") else []
    scans = scans[: scans.index(before)] if before in scans else scans
    return sum(state_bytes(placed, plan, each) for each in scans) // plan.pack


def posts_at(placed: Placed, plan: Plan, number: int) -> int:
    """Where the mailboxes of a round start in a cooperative row's, after its counter."""
    earlier = rounds_of(placed.operation)[:number]
    rooms = sum(mailbox_room(placed, plan, each) for each in earlier)
    return VECTOR + 2 * rooms
