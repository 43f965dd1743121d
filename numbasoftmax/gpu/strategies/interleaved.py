"""A few rows that take turns in one stretch of memory, as on axis 1 of (64, 5000, 9).

Some threads read such a *set* in whole vectors, as if it were one row. Only LOADERS of them
do, a multiple of the number of rows, so a place in a thread's vectors belongs to the same row in
all of them. The thread reduces each such *fragment* by itself. A table in shared memory then sorts
the fragments by row, and from there on neighbouring threads have neighbouring rows, as on any axis.

A set that no cluster holds is split into parts, as in `split.py`.
"""

from ..hooks import store_result
from ..instructions import (
    arange,
    divide,
    element,
    get,
    join,
    mailbox,
    narrow,
    offset,
    per_element,
    per_fragment,
    put,
)
from ..reduce import join_cluster, merge, row_reduce, warp_reduce
from ..settings import (
    ACROSS,
    CLUSTER_SIZE,
    HAS_OUT,
    INTERLEAVED,
    LOADERS,
    OP,
    ROW_EPILOGUE,
    ROWS_PER_BLOCK,
    STATE,
    STATE_BYTES,
    TABLE_BYTES,
    TABLE_READS,
    THREADS_PER_ROW,
    VECTORS,
    WIDTH,
)
from ..tile import block_index, locate_row, row_in_block, thread_index
from ..toolchain import cuda
from ..values import Fragments, Params, Row, State
from .split import await_state, post_state

TABLE_BOX = 1001  # the number of a mailbox that is no round's


def interleaved_kernel(params: Params) -> None:
    """A set of rows that a block or a cluster holds in registers."""
    join_cluster()
    row = own_row(
        params,
        block_index() // CLUSTER_SIZE * ROWS_PER_BLOCK + row_in_block(),
    )
    slice = partition_set(params, row, block_index() % CLUSTER_SIZE)
    held, pieces = OP.reduce(params, slice)
    state = row_reduce(row, sorted_by_row(slice, per_fragment(pieces, WIDTH)))
    if HAS_OUT:
        store_result(params, slice, OP.epilogue(params, slice, held, dealt_out(slice, state)))
    if ROW_EPILOGUE and thread_in_set() < ACROSS and block_index() % CLUSTER_SIZE == 0:
        OP.row_epilogue(params, row, state)


def interleaved_split_kernel(params: Params) -> None:
    """A longer set: each block reduces one part, and then writes an earlier one."""
    piece = block_index()
    if piece < params.pieces:
        group, part = divide(piece, params.parts)
        row, pieces = own_row(params, group), per_fragment(get(0, False, STATE), WIDTH)
        for chunk in range(part * params.steps, (part + 1) * params.steps):
            own = OP.reduce(params, partition_set(params, row, chunk))[1]
            pieces = merge(row, pieces, per_fragment(own, WIDTH))
        post_state(params, row, group, part, sorted_by_row(partition_set(params, row, 0), pieces))
    if HAS_OUT and piece >= params.lag:
        group, part = divide(piece - params.lag, params.parts)
        row, state = own_row(params, group), get(await_state(params, group), True, STATE)
        states = dealt_out(partition_set(params, row, 0), state)
        for chunk in range(part * params.steps, (part + 1) * params.steps):
            slice = partition_set(params, row, chunk)
            store_result(
                params, slice, OP.epilogue(params, slice, OP.reduce(params, slice)[0], states)
            )


def thread_in_set() -> int:
    """This thread's number among those that share a set."""
    return thread_index() % (THREADS_PER_ROW * ACROSS)


def row_in_set() -> int:
    """Which row of the set this thread helps to merge. Spare lanes only follow the last."""
    return min(thread_index() % ACROSS, INTERLEAVED - 1)


def own_row(params: Params, number: int) -> Row:
    """That row, in the set with this number."""
    row = locate_row(params, number * INTERLEAVED + row_in_set())
    live = row.live and thread_index() % ACROSS < INTERLEAVED
    return Row(row.number, live, row.length, row.temperature)


def partition_set(params: Params, row: Row, chunk: int) -> Fragments:
    """A thread's share of one chunk of the set.

    Places count elements from the start of the thread's own row. Of what lies before the set's
    first vector and after its last, a thread takes one element.
    """
    thread, own, size = thread_in_set(), row_in_set(), row.length * INTERLEAVED
    head = (own - params.phase - offset(row.number, params.sizes, params.phases)) & (WIDTH - 1)
    end = head + ((size - head) & -WIDTH)
    first = head + (chunk * VECTORS * LOADERS + thread) * WIDTH
    steps = arange(VECTORS) * (LOADERS * WIDTH)
    inside = steps < narrow(end - first if thread < LOADERS else 0)
    edge = thread // (2 * ACROSS) * INTERLEAVED
    is_edge = edge + own < head
    if thread & ACROSS:
        edge = size - INTERLEAVED - edge
        is_edge = edge + own >= end
    edges_inside = (arange(1) == 0) & (is_edge & row.live & (chunk == 0))
    return Fragments(row, first - own, steps, inside, arange(1) + edge, edges_inside, 0, head)


def table_of_set() -> int:
    """The address of the set's table in shared memory."""
    return mailbox(TABLE_BYTES, TABLE_BOX) + row_in_block() * (TABLE_BYTES // ROWS_PER_BLOCK)


def sorted_by_row(slice: Fragments, pieces: State) -> State:
    """From the states of a thread's fragments to that of its share of its own row.

    They lie in the table as in memory, with a gap after each thread's against bank conflicts.
    """
    thread, table = thread_in_set(), table_of_set()
    if thread < LOADERS:
        put(table + thread * (WIDTH + 1) * STATE_BYTES + arange(WIDTH) * STATE_BYTES, pieces, STATE)
    cuda.syncthreads()
    first = (row_in_set() + WIDTH * INTERLEAVED - slice.head) % INTERLEAVED
    first += thread // ACROSS * INTERLEAVED
    steps = arange(TABLE_READS) * (THREADS_PER_ROW * INTERLEAVED // WIDTH)  # in threads
    places = table + (first + first // WIDTH) * STATE_BYTES + steps * ((WIDTH + 1) * STATE_BYTES)
    share = get(places, steps < narrow(LOADERS - first // WIDTH), STATE)
    return merge(slice.row, warp_reduce(slice.row, share, 1), element(pieces, -1))


def dealt_out(slice: Fragments, state: State) -> State:
    """From the state of the thread's own row to that of each element's, through a list of the
    rows that runs on past the last, so that a thread's fragments are neighbours in it."""
    thread, rows = thread_in_set(), table_of_set() + LOADERS * (WIDTH + 1) * STATE_BYTES
    place = thread % ACROSS + thread // ACROSS * INTERLEAVED
    if thread % ACROSS < INTERLEAVED and place < INTERLEAVED + WIDTH:
        put(rows + place * STATE_BYTES, state, STATE)
    cuda.syncthreads()
    fragments = (
        rows
        + (slice.head + thread * WIDTH) % INTERLEAVED * STATE_BYTES
        + arange(WIDTH) * STATE_BYTES
    )
    places = join(fragments, arange(1) + (rows + row_in_set() * STATE_BYTES))
    return per_element(get(places, True, STATE), VECTORS)
