"""A cluster in software: any number of blocks share a row, and meet in global memory.

Blocks that wait for each other must all get to run. A GPU starts a grid's blocks in order, and a
row's blocks are neighbours, so at most one row is ever partly started. The planner gives a row at
most a quarter of the card, so the rest of its blocks find room, even beside other streams' kernels.

CUDA's own cooperative launch would wait until its whole grid fits. That never happens beside a
kernel which is itself waiting for our results, as an early `irecv` may be.

Each row has zeroed scratch memory: a counter, and then each round's mailboxes.
"""

from collections.abc import Callable

from .instructions import count_up, load_elements, mailbox, read_count, scalar, store_elements
from .settings import BLOCK_SIZE, CLUSTER_SIZE, MAILBOX_BYTES, MAILBOX_ROOM, POSTS_AT
from .tile import block_index, thread_index
from .toolchain import cuda
from .values import Format, Operand, Params

SCRATCH_BOX = 1100  # the number of a mailbox that is no round's
ADDRESS = Operand(0, (), (), Format("int64", space="generic"))  # these say how to load and store
WORD = Operand(0, (), (), Format("uint32", space="generic"))
POST = Operand(0, (), (), Format("int64", space="fresh"))


def cooperating(kernel: Callable[[Params], None]) -> Callable[[Params], None]:
    """The same kernel, which first notes where its row's scratch memory lies."""

    def entry(params: Params) -> None:
        if thread_index() == 0:
            scratch = params.scratch + block_index() // CLUSTER_SIZE * params.row_bytes
            store_elements(ADDRESS, mailbox(8, SCRATCH_BOX), True, scratch, 0)
        cuda.syncthreads()
        kernel(params)

    return entry


def row_scratch() -> int:
    """The address of the scratch memory that the row's blocks share."""
    return scalar(load_elements(ADDRESS, mailbox(8, SCRATCH_BOX), True, 0))


def sync_row() -> None:
    """Wait for all the row's blocks. Afterwards, each sees what the others wrote before."""
    cuda.syncthreads()
    if thread_index() == 0:
        counter = row_scratch()
        everyone = (count_up(counter) // CLUSTER_SIZE + 1) * CLUSTER_SIZE
        while read_count(counter) < everyone:
            cuda.nanosleep(0)
    cuda.syncthreads()


def exchange_states(slots: int, iteration: int) -> None:
    """Fill a mailbox in shared memory, of which the first warp has filled this block's slot.

    Each 32-bit word travels in one 8-byte store with the number of its iteration. So a reader sees
    when it has arrived, with no fence and no second trip to memory.
    """
    words = (MAILBOX_BYTES - 16) // 4 // CLUSTER_SIZE  # in a slot; a cluster's barrier takes 16
    posts = row_scratch() + POSTS_AT + (iteration & 1) * MAILBOX_ROOM
    thread, ours = thread_index(), block_index() % CLUSTER_SIZE * words
    cuda.syncwarp()
    for step in range((words + 31) // 32):
        if thread < min(words - step * 32, 32):
            place = ours + step * 32 + thread
            value = load_elements(WORD, slots + 4 * place, True, 0)
            store_elements(POST, posts + 8 * place, True, value + ((iteration + 1) << 32), 0)
    for step in range((words * CLUSTER_SIZE + BLOCK_SIZE - 1) // BLOCK_SIZE):
        place = step * BLOCK_SIZE + thread
        if place < words * CLUSTER_SIZE and not ours <= place < ours + words:
            post = await_post(posts + 8 * place, iteration)
            store_elements(WORD, slots + 4 * place, True, post, 0)
    cuda.syncthreads()


def await_post(address: int, iteration: int) -> int:
    """Wait for another block's word of this iteration."""
    while True:
        post = scalar(load_elements(POST, address, True, 0))
        if post >> 32 == iteration + 1:
            return post
        cuda.nanosleep(0)
