"""The launch shape, the settings and the memory of a job that filters, or lists its top keys."""

from dataclasses import replace
from typing import Any

from ...job import FRACTION_BITS, ITEMSIZE, rounds_of
from ..settings import OWN_BINS
from ..values import Format, Operand
from .access import BLOCK_REGISTERS, TILE, Demand, Placed
from .plan import HELD, KB, VECTOR, WARP, Plan, ceil_div, power_of_two, round_up

BLOCK = 256  # threads, for a row that is streamed
BUSY_ROWS = 128  # on each SM, that fill it even with few threads each
BUSY_WARPS = 16  # on each SM. With so many, a row gets only enough threads for these shares:
LIST_SHARE, FILTER_SHARE = 256, 128  # elements for each thread
LONGEST_HELD_LIST, LONGEST_HELD_FILTER = 2048, 8192  # registers for a row, where rows are many
LONG_LIST = 512  # keys, past which twice the threads sort them nearly twice as fast
# Blocks on each SM, up to which rows are split. With more, meeting costs more than it gains.
LISTING_BLOCKS, FILTERING_BLOCKS = 1, 3
# The compiler would take over 100 registers, for the sake of searches that seldom run.
STREAMED_REGISTERS, HELD_REGISTERS = 64, 80
SHARED_ROOM = 44 * KB  # for the bins and the chunks' maxima, of the 48 that fixed arrays may take
NOTES_BYTES = 48  # of a row's shared memory, as `strategies/select_bins.py` lays it out
MAX_OWN_ENTRIES = 6  # of the list, that a thread sorts
MAXES_FOR_EACH_KEY = 4  # with so many maxima, a seventh more keys reach the floor than are wanted
CHUNK_MAX_ROOM = 16 * KB  # of a block's shared memory
MAX_CHUNK_MAXES = 32  # for each thread: one bit of a word each


def selecting_rounds(placed: Placed) -> list[Any]:
    return [each for each in rounds_of(placed.operation) if hasattr(each, "select")]


def least_threads(placed: Placed) -> int:
    """For a row in one block, so that they can sort its list."""
    return power_of_two(ceil_div(_least_room(placed.job.top), MAX_OWN_ENTRIES))


def _least_room(k: int) -> int:
    """The entries that a list has room for. It has few sizes, so that a new k seldom compiles."""
    return 3 * max(power_of_two(k), 16) // 2 if k else 0


def suited(demand: Demand, plan: Plan) -> Plan:
    """Another strategy's shape, changed to suit a job that selects."""
    placed, least = demand.placed, least_threads(demand.placed)
    if not placed.selects or plan.strategy not in HELD:
        return plan if plan.threads >= least else streamed(demand)
    threads, is_free = plan.threads, demand.overrides.leaves_plan_free and not demand.any_width
    is_busy = demand.sets > BUSY_ROWS * demand.card.sms
    if placed.job.top and is_free and plan.across == plan.blocks == 1 and is_busy:
        threads = min(threads, max(demand.threads_for(TILE), 8))  # each has much fixed work
    threads = max(threads, least)
    vectors = ceil_div(plan.vectors * plan.threads, threads)
    is_small = vectors * demand.vector_registers <= TILE and threads * plan.across <= BLOCK
    return replace(
        plan,
        strategy="cluster" if plan.blocks > 1 else "block" if threads > demand.lanes else "warp",
        threads=threads,
        vectors=vectors,
        rows_per_block=max(plan.rows_per_block * plan.threads // threads, 1),
        registers=plan.registers or (HELD_REGISTERS if is_small else 0),
    )


def streams(demand: Demand) -> bool:
    """Each thread of a row has much fixed work. So where rows fill the card, they do better with
    fewer threads than could hold them: on 9,000 columns, by 1.2 to 4 times."""
    k, is_busy = demand.placed.job.top, demand.sets > demand.card.sms and demand.across == 1
    if not is_busy or demand.vectors < MAXES_FOR_EACH_KEY * k:
        return demand.set_registers > BLOCK_REGISTERS
    return demand.set_registers > (LONGEST_HELD_LIST if k else LONGEST_HELD_FILTER)


def streamed(demand: Demand) -> Plan:
    """The shape for a row that is streamed."""
    placed, card, overrides, k = demand.placed, demand.card, demand.overrides, demand.placed.job.top
    # A filter comes back to more chunks than a list does, so they are smaller.
    vectors = min(demand.vectors_in(TILE if k else TILE // 2), 4)
    while vectors > 1 and demand.vectors // vectors < 3 * k:  # the floor needs the chunks' maxima
        vectors //= 2
    vectors = overrides.vectors or vectors
    most_warps = (2 * BLOCK if k > LONG_LIST else BLOCK) // WARP
    warps = min(power_of_two(ceil_div(demand.vectors, vectors * demand.lanes)), most_warps)
    to_fill_card = ceil_div(BUSY_WARPS * card.sms, demand.sets)
    to_share_out = ceil_div(placed.job.columns, demand.lanes * (LIST_SHARE if k else FILTER_SHARE))
    warps = min(warps, power_of_two(max(to_fill_card, to_share_out)))
    threads = max(overrides.threads or warps * demand.lanes, least_threads(placed))

    chunks = ceil_div(demand.vectors, threads * vectors)
    fitting = (LISTING_BLOCKS if k else FILTERING_BLOCKS) * card.sms // demand.sets
    is_huge = chunks > MAX_CHUNK_MAXES * card.usual_blocks
    most = min(fitting, power_of_two(chunks), demand.most_blocks if is_huge else card.usual_blocks)
    blocks = overrides.blocks or power_of_two(max(most, 1) + 1) // 2  # rounded down
    is_shared = not k and threads == BLOCK and 2 < 2 * blocks <= card.cluster
    if is_shared and not overrides.sets_shape:  # smaller blocks wait less: a tenth faster
        threads, blocks = threads // 2, 2 * blocks

    reason = "after one read, each round visits only the chunks that hold its largest elements"
    plan = Plan("streamed", reason, threads, vectors, demand.width, blocks, across=demand.across)
    room = min(CHUNK_MAX_ROOM, SHARED_ROOM - shared_bytes(placed, plan))
    slots = min(room // (plan.block_size * ITEMSIZE[placed.job.compute]), MAX_CHUNK_MAXES)
    own_chunks = ceil_div(placed.job.columns, demand.width * vectors * threads * blocks)
    return replace(
        plan,
        registers=STREAMED_REGISTERS if placed.job.compute == "float32" else 0,
        chunk_maxes=min(power_of_two(own_chunks), power_of_two(max(slots, 0) + 1) // 2),
    )


def _own_entries(placed: Placed, plan: Plan) -> int:
    return ceil_div(_least_room(placed.job.top), plan.threads)


def _list_bytes(placed: Placed, plan: Plan) -> int:
    """With one more entry, which ends it."""
    entries = _own_entries(placed, plan) * plan.threads + 1
    return round_up(entries * 2 * ITEMSIZE[placed.job.compute], VECTOR)


def _bins_at(plan: Plan) -> int:
    return round_up(NOTES_BYTES + 8 * (plan.threads // plan.lanes), VECTOR)


def _row_bytes(placed: Placed, plan: Plan) -> int:
    bins = 8 * OWN_BINS * plan.threads
    return _bins_at(plan) + max(bins, _list_bytes(placed, plan))


def shared_bytes(placed: Placed, plan: Plan) -> int:
    """That a block needs to select."""
    if not placed.selects:
        return 0
    chunk_maxes = plan.chunk_maxes * plan.block_size * ITEMSIZE[placed.job.compute]
    return plan.rows_per_block * plan.across * _row_bytes(placed, plan) + chunk_maxes


def _global_bytes(placed: Placed, plan: Plan) -> int:
    """For one round of one row: the list's counters, three tables of bins, and the list."""
    return VECTOR + 3 * 8 * OWN_BINS * plan.threads + _list_bytes(placed, plan)


def table_bytes(placed: Placed, plan: Plan) -> int:
    """Of global memory, for each row whose blocks select together."""
    return len(selecting_rounds(placed)) * _global_bytes(placed, plan) if plan.blocks > 1 else 0


def settings(placed: Placed, plan: Plan, this_round: Any) -> dict[str, Any]:
    """Those of one round: see `settings.py`."""
    if not placed.selects:
        return {}
    job, rounds, itemsize = placed.job, selecting_rounds(placed), ITEMSIZE[placed.job.compute]
    notes = bool(plan.chunk_maxes) and hasattr(this_round, "chunk_max")
    common = {"SELECTS": this_round in rounds, "NOTES_MAXES": notes}
    is_held = plan.strategy not in ("streamed", "parked", "ragged")
    if is_held:  # a filter's k is not known
        wanted = MAXES_FOR_EACH_KEY * power_of_two(job.top or WARP)
        floor_maxes = ceil_div(wanted, plan.threads * plan.blocks)
    else:
        floor_maxes = plan.chunk_maxes if getattr(this_round, "is_ranked", False) else 0
    stored = job.get(getattr(this_round, "key", ""))
    kept_bits = FRACTION_BITS.get(stored.dtype if stored else "", FRACTION_BITS[job.compute])
    entry = Format(job.compute, job.compute, 2, access="aligned", space="generic", sums=1)
    own_entries = _own_entries(placed, plan)
    earlier = rounds.index(this_round) if this_round in rounds else 0
    return common | {
        "IS_HELD": is_held,
        "FLOOR_MAXES": floor_maxes,
        "SPARE_BITS": max(FRACTION_BITS[job.compute] - kept_bits, 0),
        "BIN_BITS": (OWN_BINS * plan.threads).bit_length() - 1,
        "BINS_AT": _bins_at(plan),
        "GLOBAL_BINS_AT": earlier * _global_bytes(placed, plan),
        "SELECT_ROW_BYTES": _row_bytes(placed, plan),
        "SELECT_BLOCK_BYTES": plan.rows_per_block * plan.across * _row_bytes(placed, plan),
        "LAST_FIRST": job.last_first,
        "NAN_LEAST": job.nan_least,
        "OWN_ENTRIES": own_entries,
        "LIST_ROOM": own_entries * plan.threads,
        "ENTRY": Operand(0, (), (itemsize,), entry),
        "ENTRY_BYTES": 2 * itemsize,
    }
