"""One reduction for every operation: from thread to warp, to block, to cluster.

Each level finds the highest peak, rebases the sums to it once, and adds them. The order is fixed,
so every thread of a row ends with the same bits, on every run.
"""

from typing import Any

from .grid import block_index, thread_index
from .instructions import (
    add,
    any_lane,
    arange,
    cluster_arrive,
    cluster_wait,
    expect,
    expect_again,
    fold_max,
    fold_sum,
    get,
    interleave,
    mailbox,
    maximum,
    put,
    receive,
    scalar,
    send,
    shuffle_xor,
    spliced,
)
from .settings import (
    ACROSS,
    BLOCK_LANES,
    BLOCK_READS,
    BLOCKS,
    GREATEST,
    LANES,
    MAILBOX_BYTES,
    MAILBOX_ROOM,
    OP,
    PEAKED,
    REPEATS,
    ROUND,
    SCRATCH_READS,
    SLOT,
    SUMMARY,
    THREADS,
    WARP_BOX,
    WARP_READS,
    WARP_SLOTS,
    WARPS,
)
from .toolchain import cuda
from .values import EachEarlierRound, Row, Summary, Sums, Tile, Work


def joined(first: Sums, second: Sums) -> Sums:
    if GREATEST:
        return spliced(maximum(first, second), add(first, second), GREATEST)
    return add(first, second)


def folded(sums: Sums) -> Sums:
    if GREATEST:
        return spliced(fold_max(sums), fold_sum(sums), GREATEST)
    return fold_sum(sums)


def merge(row: Row, first: Summary, second: Summary) -> Summary:
    if PEAKED:
        peak = maximum(first[0], second[0])
        return peak, joined(OP.rebase(row, first, peak), OP.rebase(row, second, peak))
    return first[0], add(first[1], second[1])


def across_lanes(row: Row, summaries: Summary, lanes: int) -> Summary:
    """Merge the summaries that each of some neighbouring threads of a warp holds."""
    peak, sums = fold_max(summaries[0]), summaries[1]
    if PEAKED:
        for step in range(5):
            if 1 << step < lanes:
                peak = maximum(peak, shuffle_xor(peak, ACROSS << step))
        sums = OP.rebase(row, summaries, peak)
    totals = folded(sums)
    for step in range(5):
        if 1 << step < lanes:
            totals = joined(totals, shuffle_xor(totals, ACROSS << step))
    return peak, totals


def join_cluster() -> None:
    """Comes first in a kernel, so that the blocks have met by the time that their rows arrive."""
    if BLOCKS > 1:
        if thread_index() == 0:
            open_mailbox(0, 0)
            if ROUND:
                open_earlier_mailboxes(0, 0)
        cluster_arrive()


def mailbox_of(turn: int) -> int:
    """A barrier of 16 bytes, and then a slot for each block.

    A round that repeats alternates between two, since a block may be one turn ahead of another.
    """
    return mailbox(MAILBOX_ROOM, ROUND) + (turn & 1) * (MAILBOX_ROOM // 2)


def open_mailbox(work: Work, state: int) -> int:
    expect(mailbox_of(0), MAILBOX_BYTES - 16)
    if REPEATS:
        expect(mailbox_of(1), MAILBOX_BYTES - 16)
    return state


open_earlier_mailboxes: Any = EachEarlierRound(open_mailbox)


def in_any_row(flags: Tile) -> bool:
    """Among the rows whose threads meet. By then all have read the summaries of a turn."""
    flag = scalar(fold_sum(interleave((flags,)))) > 0
    if WARPS > 1 or BLOCKS > 1:
        return cuda.syncthreads_or(int(flag)) != 0
    return any_lane(flag)


def across_row(row: Row, summary: Summary) -> Summary:
    """Merge the summaries of all the threads that share a row."""
    if LANES > 1:
        summary = across_lanes(row, summary, LANES)
    thread = thread_index() // ACROSS % THREADS
    lane = thread % LANES
    if WARPS > 1:
        slots = mailbox(WARP_SLOTS, WARP_BOX)
        group = thread_index() // (ACROSS * THREADS)
        slots += (group * WARPS * ACROSS + thread_index() % ACROSS) * SLOT
        if lane == 0:
            put(slots + thread // LANES * ACROSS * SLOT, summary, SUMMARY)
        cuda.syncthreads()
        places = slots + (arange(WARP_READS) * LANES + lane % WARPS) * (ACROSS * SLOT)
        summary = across_lanes(row, get(places, True, SUMMARY), min(LANES, WARPS))
    if BLOCKS > 1:
        turn = 0
        if REPEATS:  # its guesses come with their turn
            turn = row.summaries[ROUND][1]  # type: ignore[attr-defined]
        barrier = mailbox_of(turn)
        slots = barrier + 16 + thread_index() % ACROSS * SLOT
        ours = slots + block_index() % BLOCKS * ACROSS * SLOT
        if ROUND == 0 and turn == 0:
            cluster_wait()
        for step in range(BLOCK_READS):  # tell each block, in its own shared memory
            if thread < min(LANES, BLOCKS - step * LANES):
                send(ours, barrier, step * LANES + thread, summary, SUMMARY)
        receive(barrier, turn >> 1)
        if REPEATS and thread_index() == 0:
            expect_again(barrier, MAILBOX_BYTES - 16)
        ranks = arange(BLOCK_READS) * LANES + lane % BLOCK_LANES
        posted = get(slots + ranks * (ACROSS * SLOT), ranks < BLOCKS, SUMMARY)
        summary = across_lanes(row, posted, BLOCK_LANES)
    return summary


def gather(row: Row, address: int, pitch: int, count: int, thread: int) -> Summary:
    """Merge this thread's share of `count` stored summaries, `pitch` bytes apart."""
    summary = get(0, False, SUMMARY)
    for first in range(thread, count, THREADS * SCRATCH_READS):
        places = arange(SCRATCH_READS) * THREADS + first
        stored = get(address + places * pitch, places < count, SUMMARY)
        summary = merge(row, summary, across_lanes(row, stored, 1))
    return summary
