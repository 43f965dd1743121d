"""A row's histogram, which `select.py` searches: its memory, and how threads and blocks add it up.

Each thread owns four neighbouring bins in shared memory, which it clears and reads. Blocks that
share a row add theirs up in global memory, where three tables take turns: one is being added to,
the next is being cleared, and slower blocks may still be reading the last.

    shared    notes | a sum for each warp | the bins' low words | their high words
    global    the list's counters | three tables of bins | the list
"""

from ..cooperative import sync_row
from ..instructions import (
    any_lane,
    arange,
    atomic_add,
    cluster_barrier,
    fold_any,
    fold_sum,
    load_elements,
    load_vectors,
    mailbox,
    running_sums,
    scalar,
    shuffle_xor,
    store_elements,
    store_vectors,
    where,
    word,
)
from ..settings import (
    ACROSS,
    BIN_BITS,
    BINS_AT,
    CLUSTER_SIZE,
    COOPERATIVE,
    GLOBAL_BINS_AT,
    LANES,
    OWN_BINS,
    ROWS_PER_BLOCK,
    SELECT_BLOCK_BYTES,
    SELECT_ROW_BYTES,
    THREADS_PER_ROW,
    WARPS,
)
from ..tile import block_index, row_in_block, thread_in_row, thread_index
from ..toolchain import cuda
from ..values import Format, Operand, Params, Tile

SELECT_BOX = 1200  # the number of a mailbox that is no round's
# A row's notes in shared memory, by their byte. The warps' sums and then the bins follow.
FOUND, TURN, COUNTERS, WARP_SUMS = 0, 24, 32, 48
NOTES = WARP_SUMS // 8
# These say how to load and store.
COUNT = Operand(0, (), (), Format("uint32", space="generic"))
SUM = Operand(0, (), (), Format("int64", space="generic"))
BIN = Operand(0, (), (), Format("uint32", space="shared"))
FOUR_BINS = Operand(0, (), (4,), Format("uint32", width=4, access="aligned", space="generic"))


def row_table() -> int:
    """The address of this row's shared memory."""
    return mailbox(SELECT_BLOCK_BYTES, SELECT_BOX) + row_slot() * SELECT_ROW_BYTES


def global_table(params: Params) -> int:
    """The address of the global memory that this row's blocks share."""
    number = block_index() // CLUSTER_SIZE * (ROWS_PER_BLOCK * ACROSS) + row_slot()
    return params.scratch + params.tables + number * params.table_bytes + GLOBAL_BINS_AT


def row_slot() -> int:
    """Which of its block's rows this thread works on."""
    return row_in_block() * ACROSS + thread_index() % ACROSS


def noted(address: int) -> int:
    """Read one of the row's notes."""
    return scalar(load_elements(SUM, address, True, 0))


def open_table(params: Params) -> None:
    """Clear the notes, and all that the row's blocks will add to first."""
    thread = thread_in_row()
    sync_block()  # any selection before has read its notes
    store_elements(SUM, row_table() + 8 * arange(NOTES), thread == 0, 0, 0)
    if CLUSTER_SIZE > 1:
        clear_global_bins(params, 0)
        store_elements(SUM, global_table(params) + 8 * arange(2), thread == 0, 0, 0)
    sync_blocks()


# One pass


def bin_addresses() -> Tile:
    """Of the low words of this thread's own bins, which are one vector."""
    return arange(1) + (row_table() + BINS_AT + 4 * OWN_BINS * thread_in_row())


def clear_bins() -> None:
    """Empty the row's bins, before a pass."""
    store_vectors(FOUR_BINS, bin_addresses(), True, word(0))
    store_vectors(FOUR_BINS, bin_addresses() + (4 << BIN_BITS), True, word(0))
    sync_block()


def add_counts(places: Tile, inside: Tile) -> None:
    """Add 1 to each of some bins."""
    atomic_add(BIN, row_table() + BINS_AT, places, inside, 1)


def add_masses(places: Tile, masses: Tile, inside: Tile) -> None:
    """Shared memory adds only 32 bits at once, so a second table has the high words and carries.

    An atomic under a condition becomes a branch. It is quicker to add 0, to the thread's own bin.
    """
    lows, own = row_table() + BINS_AT, thread_in_row()
    olds = atomic_add(BIN, lows, where(inside, places, own), True, word(masses))
    highs = word((masses + olds) >> 32)
    atomic_add(BIN, lows + (4 << BIN_BITS), where(highs != 0, places, own), True, highs)


def own_bins(params: Params) -> Tile:
    """This thread's few neighbouring bins, once the whole row has been added."""
    sync_block()
    highs = load_vectors(FOUR_BINS, bin_addresses() + (4 << BIN_BITS), True, 0)
    own = load_vectors(FOUR_BINS, bin_addresses(), True, 0) + (highs << 32)
    if CLUSTER_SIZE > 1:
        turn = noted(row_table() + TURN)
        atomic_add(SUM, global_bins(params, turn), global_places(), own > 0, own)
        clear_global_bins(params, turn + 1)  # all have read it, before the last pass's barrier
        sync_blocks()
        store_elements(SUM, row_table() + TURN, thread_in_row() == 0, turn + 1, 0)
        own = load_elements(SUM, global_bins(params, turn) + 8 * global_places(), True, 0)
    return own


def global_bins(params: Params, turn: int) -> int:
    """The address of the bins in which the row's blocks meet, in one of their passes."""
    return global_table(params) + 16 + turn % 3 * (8 << BIN_BITS)


def global_places() -> Tile:
    """Of this thread's own bins. There, neighbouring threads have neighbouring places."""
    return arange(OWN_BINS) * THREADS_PER_ROW + thread_in_row()


def clear_global_bins(params: Params, turn: int) -> None:
    """The row's first block empties those."""
    is_first = block_index() % CLUSTER_SIZE == 0
    store_elements(SUM, global_bins(params, turn) + 8 * global_places(), is_first, 0, 0)


def find_bin(own: Tile, before: int, enough: int) -> tuple[int, int, int]:
    """The bin in which the running sum becomes enough, and that sum without and with it."""
    sums, thread, note = running_sums(own) + before, thread_in_row(), row_table() + FOUND
    is_it = (sums >= enough) & (sums - own < enough)
    if fold_any(is_it):
        places = arange(OWN_BINS) + thread * OWN_BINS
        store_elements(SUM, note, True, fold_sum(where(is_it, places, 0)), 0)
        store_elements(SUM, note + 8, True, fold_sum(where(is_it, sums - own, 0)), 0)
        store_elements(SUM, note + 16, True, fold_sum(where(is_it, sums, 0)), 0)
    sync_block()
    return noted(note), noted(note + 8), noted(note + 16)


def sums_before(own: int) -> tuple[int, int]:
    """Of a number from each of the row's threads in this block: the sum before ours, and of all."""
    lane, before, total = thread_in_row() % LANES, 0, own
    for step in range(5):
        if 1 << step < LANES:
            other = shuffle_xor(total, ACROSS << step)
            before, total = before + (other if lane >> step & 1 else 0), total + other
    if WARPS > 1:
        warp, warps = thread_in_row() // LANES, arange(WARPS)
        store_elements(SUM, row_table() + WARP_SUMS + 8 * warp, lane == 0, total, 0)
        cuda.syncthreads()
        totals = load_elements(SUM, row_table() + WARP_SUMS + 8 * warps, True, 0)
        before += scalar(fold_sum(where(warps < warp, totals, 0)))
        total = scalar(fold_sum(totals))
    return before, total


# Waiting


def sync_block() -> None:
    """Wait for the row's threads in this block."""
    if WARPS > 1 or CLUSTER_SIZE > 1:
        cuda.syncthreads()
    else:
        cuda.syncwarp()


def sync_blocks() -> None:
    """Wait for all the row's threads. Afterwards, each sees what the others wrote before."""
    if COOPERATIVE:
        sync_row()
    elif CLUSTER_SIZE > 1:
        cluster_barrier()
    else:
        sync_block()


def in_any(flag: bool) -> bool:
    """Whether a row's flag is set in any of the rows whose threads wait for each other."""
    if WARPS > 1 or CLUSTER_SIZE > 1:
        return flag if ROWS_PER_BLOCK * ACROSS == 1 else cuda.syncthreads_or(int(flag)) != 0
    return any_lane(flag)
