"""The launch shape, the settings and the memory of a job that filters, or lists its top keys."""

from dataclasses import replace
from typing import Any

from ...job import FRACTION_BITS, ITEMSIZE, rounds_of
from ..values import Format, Operand
from .access import TILE, Demand, Placed
from .plan import HELD, KB, VECTOR, WARP, Plan, ceil_div, power_of_two, round_up

BLOCK = 256  # threads, for a row that is streamed
RESIDENT_THREADS = 1024  # on each SM, with 64 registers each
NOTES_BYTES = 48  # of a row's shared memory, as `strategies/select.py` lays it out
MAX_OWN_ENTRIES = 6  # of the list, that a thread sorts
MAXES_FOR_EACH_KEY = 4  # with so many maxima, a seventh more keys reach the floor than are wanted
CHUNK_MAX_ROOM = 16 * KB  # of a block's shared memory
MAX_CHUNK_MAXES = 32  # for each thread: one bit of a word each
KNOBS: dict[str, int] = {}


def selecting_rounds(placed: Placed) -> list[Any]:
    return [each for each in rounds_of(placed.operation) if hasattr(each, "select")]


def least_threads(placed: Placed) -> int:
    """For a row in one block, so that they can sort its list."""
    return power_of_two(ceil_div(_least_room(placed.job.top), MAX_OWN_ENTRIES))


def _least_room(k: int) -> int:
    """The entries that a list has room for. It has few sizes, so that a new k seldom compiles."""
    return 3 * max(power_of_two(k), 16) // 2 if k else 0


def with_list(demand: Demand, plan: Plan) -> Plan:
    """Any shape, with enough threads for each row to sort its list."""
    threads = least_threads(demand.placed)
    if plan.threads >= threads:
        return plan
    if plan.strategy not in HELD:
        return streamed(demand)
    return replace(
        plan,
        strategy="block" if plan.strategy == "warp" and threads > demand.lanes else plan.strategy,
        threads=threads,
        vectors=ceil_div(plan.vectors * plan.threads, threads),
        rows_per_block=max(plan.rows_per_block * plan.threads // threads, 1),
    )


def streamed(demand: Demand) -> Plan:
    """Each block waits for the others several times, so all the blocks should run at once."""
    placed, card, overrides = demand.placed, demand.card, demand.overrides
    vectors = overrides.vectors or min(demand.vectors_in(TILE // 2), 4)
    warps = min(power_of_two(ceil_div(demand.vectors, vectors * demand.lanes)), BLOCK // WARP)
    threads = max(overrides.threads or warps * demand.lanes, least_threads(placed))
    chunks = ceil_div(demand.vectors, threads * vectors)
    fitting = RESIDENT_THREADS * card.sms // (demand.sets * threads * demand.across)
    most = demand.most_blocks if chunks > 32 * card.usual_blocks else card.usual_blocks
    blocks = overrides.blocks or power_of_two(max(min(fitting, chunks, most), 1) + 1) // 2

    size = threads * demand.across * ITEMSIZE[placed.job.compute]
    own_chunks = ceil_div(placed.job.columns, demand.width * vectors * threads * blocks)
    return Plan(
        "streamed",
        "after one read, each round visits only the chunks that hold its largest elements",
        threads,
        vectors,
        demand.width,
        blocks,
        across=demand.across,
        registers=64 if placed.itemsize < 8 else 0,
        chunk_maxes=min(power_of_two(own_chunks), CHUNK_MAX_ROOM // size, MAX_CHUNK_MAXES),
    )


def _own_bins(plan: Plan) -> int:
    """Of a histogram, that each thread clears and adds up."""
    return KNOBS.get("own_bins", 4)


def _own_entries(placed: Placed, plan: Plan) -> int:
    return ceil_div(_least_room(placed.job.top), plan.threads)


def _list_bytes(placed: Placed, plan: Plan) -> int:
    """With one more entry, which ends it."""
    entries = _own_entries(placed, plan) * plan.threads + 1
    return round_up(entries * 2 * ITEMSIZE[placed.job.compute], VECTOR)


def _bins_at(plan: Plan) -> int:
    return round_up(NOTES_BYTES + 8 * (plan.threads // plan.lanes), VECTOR)


def _row_bytes(placed: Placed, plan: Plan) -> int:
    bins = 8 * _own_bins(plan) * plan.threads
    return _bins_at(plan) + max(bins, _list_bytes(placed, plan))


def shared_bytes(placed: Placed, plan: Plan) -> int:
    """That a block needs to select."""
    if not placed.selects:
        return 0
    chunk_maxes = plan.chunk_maxes * plan.block_size * ITEMSIZE[placed.job.compute]
    return plan.rows_per_block * plan.across * _row_bytes(placed, plan) + chunk_maxes


def _global_bytes(placed: Placed, plan: Plan) -> int:
    """For one round of one row: the list's counters, three tables of bins, and the list."""
    return VECTOR + 3 * 8 * _own_bins(plan) * plan.threads + _list_bytes(placed, plan)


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
        floor_maxes = KNOBS.get("maxes") or ceil_div(wanted, plan.threads * plan.blocks)
    else:
        floor_maxes = plan.chunk_maxes if getattr(this_round, "is_ranked", False) else 0
    stored = job.get(getattr(this_round, "key", ""))
    kept_bits = FRACTION_BITS.get(stored.dtype if stored else "", FRACTION_BITS[job.compute])
    entry = Format(job.compute, job.compute, 2, access="aligned", space="generic", sums=1)
    own_bins, own_entries = _own_bins(plan), _own_entries(placed, plan)
    earlier = rounds.index(this_round) if this_round in rounds else 0
    return common | {
        "IS_HELD": is_held,
        "FLOOR_MAXES": floor_maxes,
        "SPARE_BITS": max(FRACTION_BITS[job.compute] - kept_bits, 0),
        "OWN_BINS": own_bins,
        "OWN_BIN_VECTORS": own_bins // 4,
        "BIN_BITS": (own_bins * plan.threads).bit_length() - 1,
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
