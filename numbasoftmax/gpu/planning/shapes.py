"""The launch shapes of the strategies that each serve one layout, or one kind of work.

A function that is named for a strategy returns None where that strategy cannot serve.
"""

from dataclasses import replace
from typing import NamedTuple

from ...job import IMMEDIATE, ITEMSIZE, TALLY, VALUE
from . import sizes
from .access import (
    BUSY_BLOCKS,
    FLOAT64_REGISTERS,
    MIN_PEELED_VECTORS,
    ROOMY_TILE,
    TILE,
    Demand,
    Placed,
    can_interleave,
    can_stage,
    vector_width,
)
from .chunked import BYTES_IN_FLIGHT, parked_bytes, slack_of
from .held import BUSY_THREADS, NO_LIMIT
from .plan import (
    BLOCK,
    KB,
    REGISTERS_FOR_FOUR_BLOCKS,
    REGISTERS_FOR_THREE_BLOCKS,
    REGISTERS_FOR_TWO_BLOCKS,
    SM_REGISTERS,
    SMALL_BLOCK,
    VECTOR,
    WARP,
    Card,
    Overrides,
    Plan,
    ceil_div,
    coarse,
    power_of_two,
)

# Staged: many rows go through shared memory together

STAGED_VECTORS = 4  # that a thread copies, of rows that lie end to end
MIN_STAGED_ROWS = 8  # in a block, so that each block's stretch starts at a whole vector
STAGED_BLOCKS = 16  # on each SM, before a block takes more rows than it has threads for
MIN_LINE_BYTES = 256  # of each column of those rows


def staged(demand: Demand) -> Plan | None:
    if not can_stage(demand.placed):
        return None
    return _staged_across(demand) if demand.placed.lies_across() else _staged_end_to_end(demand)


def _staged_end_to_end(demand: Demand) -> Plan | None:
    job, overrides = demand.placed.job, demand.overrides
    block_size = overrides.block_size or SMALL_BLOCK
    capacity = block_size * STAGED_VECTORS * demand.placed.widest() // job.columns  # rows
    threads = overrides.threads or power_of_two(ceil_div(block_size, max(capacity, 1)))
    rows_per_block = block_size // threads
    if threads > WARP or not MIN_STAGED_ROWS <= rows_per_block <= capacity:
        return None
    to_fill_card = ceil_div(job.rows, max(STAGED_BLOCKS * demand.card.sms * rows_per_block, 1))
    passes = min(overrides.steps or to_fill_card, capacity // rows_per_block)
    reason = "rows this short hold few whole vectors, so many go through shared memory at once"
    vectors = coarse(ceil_div(job.columns, threads))
    return Plan("staged", reason, threads, vectors, rows_per_block=rows_per_block, passes=passes)


def _staged_across(demand: Demand) -> Plan | None:
    placed, overrides = demand.placed, demand.overrides
    columns, itemsize, inputs = placed.job.columns, placed.itemsize, len(placed.fetched)
    block_size = overrides.block_size or BLOCK
    per_thread = max(TILE // (placed.tiles * (FLOAT64_REGISTERS if itemsize == 8 else 1)), 1)
    threads = power_of_two(ceil_div(columns, per_thread))
    if threads == 8 and itemsize == 4:
        threads = 16  # as measured on odd images
    threads = overrides.threads or threads
    if threads > WARP:
        return None

    room = parked_bytes(demand.card, 4)
    fitting = power_of_two(room // (columns * inputs * itemsize) + 1) // 2  # rounded down
    rows = power_of_two(overrides.steps or fitting)
    rows = min(max(rows, block_size // threads, MIN_LINE_BYTES // itemsize), block_size)
    plan = Plan(
        "staged",
        "the columns lie off the grid of sectors, so they go through shared memory in vectors",
        threads,
        coarse(ceil_div(columns, threads)),
        across=WARP // threads,
        rows_per_block=block_size // WARP,
        passes=rows * threads // block_size,
    )
    fits = inputs * sizes.stage_bytes(placed, plan) <= 2 * room
    return plan if fits and rows * itemsize >= MIN_LINE_BYTES else None


# Interleaved: a few rows that take turns in memory are read as one stretch


def interleaved(demand: Demand) -> Plan | None:
    placed, card, overrides = demand.placed, demand.card, demand.overrides
    if not can_interleave(placed):
        return None
    rows, width = placed.neighbours, VECTOR // placed.itemsize
    across, sets = power_of_two(rows), placed.job.rows // rows
    set_vectors = rows * placed.job.columns // width
    vector_registers = width * placed.element_registers
    most_vectors = max((TILE if placed.is_heavy else 2 * ROOMY_TILE) // vector_registers, 1)

    def share(threads: int, pieces: int) -> int:
        """The set's vectors for each of the threads that load, over so many pieces."""
        return ceil_div(set_vectors, threads // rows * rows * pieces)

    threads = max(WARP, across * max(width, overrides.threads or 0))  # for a set, in one block
    to_fill_card = min(ceil_div(BUSY_THREADS * card.sms, sets), set_vectors)
    while threads < BLOCK and not overrides.threads:
        if share(threads, most_vectors) <= 1 and threads >= to_fill_card:
            break
        threads *= 2
    wanted = max(share(threads, most_vectors), min(to_fill_card // threads, card.cluster))
    cluster = overrides.blocks or wanted
    reason = "the rows take turns in memory, so whole vectors hold some of each"
    plan = Plan(
        "interleaved", reason, threads // across, 1, width, across=across, interleaved_rows=rows
    )

    vectors = share(threads, cluster)
    if cluster <= card.cluster and vectors <= most_vectors and not overrides.steps:  # it is held
        plan = replace(plan, vectors=vectors, blocks=cluster)
        if cluster == 1:
            block_size = overrides.block_size or SMALL_BLOCK
            plan = replace(plan, rows_per_block=max(block_size // threads, 1))
        if placed.is_heavy or placed.tiles > 1:
            return plan
        is_small = vectors * vector_registers <= TILE + TILE // 2
        limit = REGISTERS_FOR_THREE_BLOCKS if is_small else REGISTERS_FOR_TWO_BLOCKS
        return replace(plan, registers=limit)

    # It is split. Short parts let L2 serve the second read; where it cannot, long ones meet less.
    vectors = overrides.vectors or max(TILE // vector_registers, 1)
    outgrows_l2 = set_vectors * VECTOR > 4 * slack_of(card)
    part_chunks = 8 if outgrows_l2 else max(4 // placed.itemsize, 1)
    to_fill_card = ceil_div(share(threads, vectors) * sets, max(2 * BUSY_BLOCKS * card.sms, 1))
    part_chunks = overrides.steps or min(part_chunks, to_fill_card)
    return replace(
        plan, vectors=vectors, part_chunks=part_chunks, slack=overrides.slack or slack_of(card)
    )


# Pointwise: nothing is reduced

MANY_VECTORS = 1 << 20  # so that larger tiles still leave the card full of threads
MAX_COLUMNS_ACROSS = 16  # that a thread takes, of rows side by side


def pointwise(placed: Placed, overrides: Overrides) -> Plan:
    block_size, across, registers = overrides.block_size or BLOCK, 1, NO_LIMIT
    width = 1 if placed.lies_across() else vector_width(placed, overrides)
    row_vectors, most_threads = max(placed.job.columns // width, 1), block_size
    if placed.lies_across():  # as in the gradient of an image's loss
        across = min(overrides.across or WARP, power_of_two(placed.neighbours))
        most_threads = max(WARP // across, 1)
        vectors = _evenly(row_vectors, most_threads, MAX_COLUMNS_ACROSS)
    elif placed.draws and placed.peeled(width) and row_vectors > MANY_VECTORS:
        vectors = 4  # every thread tests for the row's ends, and dropout has no time to spare
        if placed.itemsize == 2 and not overrides.vectors:
            registers = REGISTERS_FOR_FOUR_BLOCKS  # the compiler would take 66
    elif _has_much_work_by_row(placed) and row_vectors <= 4 * BLOCK:
        most_threads = min(2 * WARP, block_size)
        vectors = _evenly(
            row_vectors, most_threads, min(TILE // (width * placed.element_registers), 4)
        )
    elif _has_much_work_by_row(placed) and width > 1:
        vectors = 4 if placed.peeled(width) and row_vectors > 16 * BLOCK else 2
    elif width > 1:
        vectors = 1
    else:  # it takes several single elements to keep as many bytes in flight
        vectors = 8 if row_vectors > 2 * WARP else 2
    vectors = overrides.vectors or vectors
    threads = overrides.threads or min(power_of_two(ceil_div(row_vectors, vectors)), most_threads)
    reason = "nothing is reduced, so any thread can take any element"
    plan = Plan("pointwise", reason, threads, vectors, width, across=across, registers=registers)
    return replace(plan, rows_per_block=max(block_size // (threads * across), 1))


def _has_much_work_by_row(placed: Placed) -> bool:
    """Whether each thread loads its row's values, or all its ids. With one vector for each thread,
    both passes of `log_probs` take 1.2 times as long on a vocabulary, and twice on 10 classes."""
    if placed.formula and placed.formula.uses("matching"):
        return True
    has_statistics = any(each.dtype not in IMMEDIATE for each in placed.job.having(VALUE))
    return has_statistics and placed.elements > 4 * MANY_VECTORS


def _evenly(row_vectors: int, most_threads: int, most_vectors: int) -> int:
    """The vectors in a tile, so that a row's last chunk is nearly as full as the others."""
    most_vectors = max(most_vectors, 1)
    threads = min(power_of_two(ceil_div(row_vectors, most_vectors)), most_threads)
    chunks = ceil_div(row_vectors, threads * most_vectors)
    return coarse(ceil_div(row_vectors, threads * chunks))


# Segments and ragged: packed sequences, whose heads are the job's rows

SEGMENT_RUN, MAX_SEGMENT_RUN = 16, 32  # consecutive elements that a thread takes
MAX_SEGMENT_HEADS = 16  # in a block, which keeps the states under a twentieth of the input
CROWDED_STRETCHES = 32  # on each SM, past which a warp mends several borders
LONGEST_SEQUENCE = 8192  # that a few lanes take. A whole block takes a longer one


def segments(placed: Placed, card: Card, overrides: Overrides) -> Plan:
    job = placed.job
    across = min(power_of_two(job.rows), MAX_SEGMENT_HEADS)
    is_aligned = across == 1 and all(o.row == (1,) and not placed.phase(o) for o in placed.streamed)
    width = placed.widest() if is_aligned else 1
    threads = (overrides.block_size or max(SMALL_BLOCK, WARP // 2 * across)) // across
    vectors = overrides.vectors or SEGMENT_RUN // width
    if vectors * width > MAX_SEGMENT_RUN:
        most = MAX_SEGMENT_RUN // width
        raise ValueError(f"vectors is {vectors}, but must be at most {most} for sequences")
    borders = 1
    if across == 1 and job.columns > CROWDED_STRETCHES * card.sms * threads * vectors * width:
        borders = 4 if job.columns < WARP * job.sequences else 2  # short sequences need few lanes
    borders = min(power_of_two(overrides.steps or borders), WARP // across)
    reason = "blocks share out elements, not sequences"
    return Plan("segments", reason, threads, vectors, width, across=across, borders=borders)


def ragged(placed: Placed, overrides: Overrides) -> Plan:
    """The shape suits a sequence of the mean length, with from a quarter of a warp to a whole."""
    job = placed.job
    mean_length, across = job.columns // max(job.sequences, 1), min(power_of_two(job.rows), 8)
    in_vectors = across == 1 and mean_length >= 2 * MIN_PEELED_VECTORS * placed.widest()
    width = placed.widest() if in_vectors else 1
    most_vectors = BYTES_IN_FLIGHT // VECTOR
    vectors = overrides.vectors or max(min(TILE // (width * placed.tiles), most_vectors), 1)
    one_chunk_each = power_of_two(ceil_div(mean_length, vectors * width))
    threads = min(max(one_chunk_each, WARP // 4), WARP // across)
    return Plan(
        "ragged",
        "a few lanes stream through each sequence, and a block through each long one",
        threads,
        vectors,
        width,
        across=across,
        rows_per_block=SMALL_BLOCK // (threads * across),
        longest=overrides.steps or LONGEST_SEQUENCE,
    )


# Tallied: persistent groups of threads take row after row, and keep sums of the columns

RESIDENT_THREADS = 512  # that stay on each SM, with 128 registers each
MIN_GROUP_ROWS = 8  # with fewer, the groups' sums would be a large array themselves
TALLIED_EXCHANGE_BYTES = 8 * KB  # of shared memory, left free beside the sums


class Tallies(NamedTuple):
    """What a job sums over its rows."""

    rows: int
    columns: int
    outputs: int  # that are summed
    compute: str
    column_bytes: int  # that each column of a row takes, over all the inputs


class _TalliedShape(NamedTuple):
    groups: int  # that fill the card, or 0 if the job does not suit them
    threads: int  # in each
    resident: int  # threads on an SM


def tallied_shape(card: Card, work: Tallies) -> _TalliedShape:
    """The first shape that suits, from large tiles to small. RMS norm's gradient takes 1.39 times
    as long without this strategy."""

    def taking(tile: int, resident: int = RESIDENT_THREADS) -> _TalliedShape:
        threads = max(power_of_two(ceil_div(work.columns, tile)), 4)
        count = max(card.sms * resident, SMALL_BLOCK, threads) // threads
        sums_bytes = work.outputs * resident * tile * ITEMSIZE[work.compute]
        fits = threads <= resident and sums_bytes + TALLIED_EXCHANGE_BYTES <= card.shared
        suits = fits and work.rows >= MIN_GROUP_ROWS * count
        return _TalliedShape(count if suits else 0, threads, resident)

    if work.compute == "float64":
        return taking(8)
    # Instructions bound two inputs of 16 bits, and a thread's share of the exchange takes many.
    # With small tiles, layer norm's gradient takes 1.1 to 1.7 times as long.
    if work.column_bytes <= 4 and work.columns > 8 * ROOMY_TILE:
        is_narrow = work.columns <= SMALL_BLOCK * ROOMY_TILE
        large = taking(ROOMY_TILE, 3 * SMALL_BLOCK) if is_narrow else taking(TILE)
        if large.groups:
            return large
    return taking(16 if work.columns <= 16 * RESIDENT_THREADS else TILE)


def tallied(placed: Placed, card: Card) -> Plan:
    job, width = placed.job, placed.widest()
    # A thread must have the same columns in every row, so no row may have peeled ends or margins.
    while placed.peeled(width) or any(
        placed.access(o, width, 1) == "shifted" and placed.by_words(o, width) for o in job.operands
    ):
        width //= 2
    column_bytes = sum(ITEMSIZE[operand.dtype] for operand in job.sources)
    work = Tallies(job.rows, job.columns, len(job.having(TALLY)), job.compute, column_bytes)
    _, threads, resident = tallied_shape(card, work)
    return Plan(
        "tallied",
        "each group of threads takes many rows, and adds up what they share",
        threads,
        ceil_div(job.columns, threads * width),
        width,
        rows_per_block=max(SMALL_BLOCK // threads, 1),
        passes=ceil_div(job.rows, job.teams),
        registers=SM_REGISTERS // resident // 8 * 8,
    )
