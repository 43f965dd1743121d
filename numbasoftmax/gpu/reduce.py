"""One reduction for every operation: from thread to warp, to block, to cluster.

Each level finds the maximum, rescales the sums to it once, and adds them. The order is fixed, so
every thread of a row ends with the same bits, on every run.
"""

from typing import Any

from .cooperative import exchange_states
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
    where,
    with_state,
)
from .scan import end_scan
from .settings import (
    ACROSS,
    ARGMAXES,
    BLOCK_LANES,
    BLOCK_READS,
    CLUSTER_SIZE,
    COOPERATIVE,
    ITERATES,
    LANES,
    MAILBOX_BYTES,
    MAILBOX_ROOM,
    OP,
    RESCALES,
    REVERSE,
    ROUND,
    SCANS,
    SCRATCH_READS,
    SELECTS,
    STATE,
    STATE_BYTES,
    THREADS_PER_ROW,
    TOTALS,
    WARP_BOX,
    WARP_READS,
    WARP_SLOTS,
    WARPS,
)
from .tile import block_index, row_in_block, thread_in_row, thread_index
from .toolchain import cuda
from .values import EachEarlierRound, Params, Row, Slice, State, Sums, Tile


def add_sums(first: Sums, second: Sums) -> Sums:
    """Combine the sums of two states that have the same maximum."""
    if ARGMAXES:
        return spliced(maximum(first, second), add(first, second), ARGMAXES)
    return add(first, second)


def fold_sums(sums: Sums) -> Sums:
    """Combine the sums of all the states that one thread holds."""
    if ARGMAXES:
        return spliced(fold_max(sums), fold_sum(sums), ARGMAXES)
    return fold_sum(sums)


def merge(row: Row, first: State, second: State) -> State:
    """Two partial states as one: the step of online softmax."""
    if RESCALES:
        maxes = maximum(first[0], second[0])
        if TOTALS:
            maxes = spliced(add(first[0], second[0]), maxes, TOTALS)
        return maxes, add_sums(OP.rescale(row, first, maxes), OP.rescale(row, second, maxes))
    return first[0], add(first[1], second[1])


def warp_reduce(row: Row, states: State, lanes: int) -> State:
    """Merge the states that each of some neighbouring threads of a warp holds."""
    maxes, sums = fold_max(states[0]), states[1]
    if TOTALS:
        maxes = spliced(fold_sum(states[0]), maxes, TOTALS)
    if RESCALES:
        for step in range(5):
            if 1 << step < lanes:
                others = shuffle_xor(maxes, ACROSS << step)
                if TOTALS:
                    maxes = spliced(add(maxes, others), maximum(maxes, others), TOTALS)
                else:
                    maxes = maximum(maxes, others)
        sums = OP.rescale(row, states, maxes)
    totals = fold_sums(sums)
    for step in range(5):
        if 1 << step < lanes:
            totals = add_sums(totals, shuffle_xor(totals, ACROSS << step))
    return maxes, totals


def join_cluster() -> None:
    """Comes first in a kernel, so that the blocks have met by the time that their rows arrive."""
    if CLUSTER_SIZE > 1 and not COOPERATIVE:
        if thread_index() == 0:
            open_mailbox(0, 0)
            if ROUND:
                open_earlier_mailboxes(0, 0)
        cluster_arrive()


def mailbox_of(iteration: int) -> int:
    """A barrier of 16 bytes, and then a slot for each block.

    A round that repeats alternates between two, since a block may be one iteration ahead.
    """
    return mailbox(MAILBOX_ROOM, ROUND) + (iteration & 1) * (MAILBOX_ROOM // 2)


def open_mailbox(params: Params, carry: int) -> int:
    """Set up this round's barriers, before any other block can send to them."""
    expect(mailbox_of(0), MAILBOX_BYTES - 16)
    if ITERATES:
        expect(mailbox_of(1), MAILBOX_BYTES - 16)
    return carry


open_earlier_mailboxes: Any = EachEarlierRound(open_mailbox)


def in_any_row(flags: Tile) -> bool:
    """Whether a flag is set in any of the rows whose threads meet.

    It is a barrier too, so afterwards all those threads have read this iteration's states.
    """
    flag = scalar(fold_sum(interleave((flags,)))) > 0
    if WARPS > 1 or CLUSTER_SIZE > 1:
        return cuda.syncthreads_or(int(flag)) != 0
    return any_lane(flag)


def post_to_warps(state: State) -> int:
    """Tell the row's other warps in this block. Returns the address of the first one's state."""
    thread, slots = thread_in_row(), mailbox(WARP_SLOTS, WARP_BOX)
    slots += (row_in_block() * WARPS * ACROSS + thread_index() % ACROSS) * STATE_BYTES
    if thread % LANES == 0:
        put(slots + thread // LANES * ACROSS * STATE_BYTES, state, STATE)
    cuda.syncthreads()
    return slots


def post_to_blocks(row: Row, state: State) -> int:
    """Tell the row's other blocks. Returns the address of the first one's state."""
    thread, iteration = thread_in_row(), 0
    if ITERATES:  # the iterate comes with the number of its iteration
        iteration = row.states[ROUND][1]  # type: ignore[attr-defined]
    barrier = mailbox_of(iteration)
    slots = barrier + 16 + thread_index() % ACROSS * STATE_BYTES
    ours = slots + block_index() % CLUSTER_SIZE * ACROSS * STATE_BYTES
    if COOPERATIVE:
        if thread == 0:
            put(ours, state, STATE)
        exchange_states(barrier + 16, iteration)
        return slots
    if ROUND == 0 and iteration == 0:
        cluster_wait()
    for step in range(BLOCK_READS):  # tell each block, in its own shared memory
        if thread < min(LANES, CLUSTER_SIZE - step * LANES):
            send(ours, barrier, step * LANES + thread, state, STATE)
    receive(barrier, iteration >> 1)
    if ITERATES and thread_index() == 0:
        expect_again(barrier, MAILBOX_BYTES - 16)
    return slots


def row_reduce(row: Row, state: State) -> State:
    """Merge the states of all the threads that share a row. In a scan, of the earlier warps."""
    if SCANS:
        return row_scan(row, state)
    if LANES > 1:
        state = warp_reduce(row, state, LANES)
    lane = thread_in_row() % LANES
    if WARPS > 1:
        ranks = arange(WARP_READS) * LANES + lane % WARPS
        posted = get(post_to_warps(state) + ranks * (ACROSS * STATE_BYTES), True, STATE)
        state = warp_reduce(row, posted, min(LANES, WARPS))
    if CLUSTER_SIZE > 1:
        slots, ranks = post_to_blocks(row, state), arange(BLOCK_READS) * LANES + lane % BLOCK_LANES
        posted = get(slots + ranks * (ACROSS * STATE_BYTES), ranks < CLUSTER_SIZE, STATE)
        state = warp_reduce(row, posted, BLOCK_LANES)
    return state


def row_scan(row: Row, state: State) -> State:
    """From the total of this warp's part of a row to its carry: the total of all before it."""
    carry = OP.identity()
    if WARPS > 1:
        carry, total = scan_posted(post_to_warps(state), WARPS, thread_in_row() // LANES)
        state = state[0], total
    if CLUSTER_SIZE > 1:
        slots, own = post_to_blocks(row, state), block_index() % CLUSTER_SIZE
        carry = OP.combine(scan_posted(slots, CLUSTER_SIZE, own)[0], carry)
    return state[0], carry


def scan_posted(slots: int, count: int, own: int) -> tuple[Sums, Sums]:
    """The total of the posted states before our own, and of them all. Their order matters."""
    before = total = OP.identity()
    for step in range(count):
        rank = count - 1 - step if REVERSE else step
        before = where(rank == own, total, before)
        total = OP.combine(total, get(slots + rank * (ACROSS * STATE_BYTES), True, STATE)[1])
    return before, total


def merge_stored(row: Row, address: int, pitch: int, count: int, thread: int) -> State:
    """Merge this thread's share of `count` stored states, `pitch` bytes apart."""
    state = get(0, False, STATE)
    for first in range(thread, count, THREADS_PER_ROW * SCRATCH_READS):
        places = arange(SCRATCH_READS) * THREADS_PER_ROW + first
        stored = get(address + places * pitch, places < count, STATE)
        state = merge(row, state, warp_reduce(row, stored, 1))
    return state


# Several rounds. What one round holds of a tile goes on to the next.

Carry = tuple[Slice, Any]  # a slice, and what the round before held of it


def reduce_slice(params: Params, carry: Carry) -> tuple[Any, State]:
    """Run this round's `reduce` on a slice, with what the round before held."""
    if ROUND:
        return OP.reduce(params, carry[0], carry[1])
    return OP.reduce(params, carry[0])


def iterate_again(params: Params, row: Row, state: State) -> tuple[bool, Any]:
    """Whether any row of these threads needs another iteration, and this row's next iterate."""
    again, iterate = OP.next_iterate(params, row, state)
    return in_any_row(again), iterate


def run_round(params: Params, carry: Carry) -> tuple[Any, State]:
    """Reduce a row that is in registers: what the thread holds now, and the whole row's state."""
    slice = carry[0]
    if ITERATES:
        iterate, iteration = OP.first_iterate(params, slice.row), 0
        while True:
            trial = with_state(slice, (iterate, iteration))
            held, own = OP.reduce(params, trial, carry[1])
            sums = row_reduce(trial.row, own)[1]
            again, iterate = iterate_again(params, slice.row, (iterate, sums))
            if not again:
                return held, (iterate, sums)
            iteration += 1
    elif SELECTS:
        held, keys = reduce_slice(params, carry)
        return held, (OP.select(params, slice.row, (slice, keys)), ())
    else:
        held, own = reduce_slice(params, carry)
        return held, row_reduce(slice.row, own)


def run_earlier_round(params: Params, carry: Carry) -> Carry:
    """Run a round that is not the last, and hand its state on to the next."""
    held, state = run_round(params, carry)
    if SCANS:
        return with_state(carry[0], state), (end_scan(params, carry[0], held[0], state), held[1])
    return with_state(carry[0], state), held


def replay_round(params: Params, carry: Carry) -> Carry:
    """Work out again what an earlier round held. The slice already knows that round's state."""
    slice, held = carry[0], reduce_slice(params, carry)[0]
    if SCANS:
        state = slice.row.states[ROUND]  # type: ignore[attr-defined]
        return slice, (end_scan(params, slice, held[0], state), held[1])
    return slice, held


run_earlier_rounds: Any = EachEarlierRound(run_earlier_round)
replay_earlier_rounds: Any = EachEarlierRound(replay_round)
