"""The simulator finds what a GPU leaves to luck, in any order of threads, and nothing else."""

import numpy as np
import pytest
from cases import normal
from numpy import float32, int32

import numbasoftmax as ns
from numbasoftmax.gpu import language as gl
from numbasoftmax.gpu.planning.plan import forced
from numbasoftmax.gpu.runtime.races import KernelFault
from numbasoftmax.gpu.runtime.simulator import SimulatedArray, simulate
from numbasoftmax.gpu.toolchain import cuda

ALL = 0xFFFFFFFF


def run(kernel, *settings, blocks=1):
    y = np.zeros(64, float32)
    simulate(kernel, blocks, 64, (y, *settings))
    return y.tolist()


def wait(how):
    if how == "block":
        cuda.syncthreads()
    elif how == "warp":
        cuda.syncwarp()
    elif how == "half":
        cuda.syncwarp(0xFFFF << (cuda.laneid & 16))
    elif how == "shuffle":
        cuda.shfl_sync(ALL, 0, 0)


def hand_over(y, first, second, how, writer, other):
    slot, thread = cuda.shared.array(1, float32), cuda.threadIdx.x
    slot[0] = 1
    cuda.syncthreads()
    for action, who in (first, writer), (second, other):
        if thread == who and action == "read":
            y[thread] = slot[0]
        elif thread == who and action == "write":
            slot[0] = thread + 2
        elif thread == who:
            cuda.atomic.add(slot, 0, 1)
        wait(how)


LINES = {"read": "y[thread] = slot[0]", "write": "slot[0] = thread + 2", "atomic": "atomic.add"}


@pytest.mark.parametrize("second", LINES)
@pytest.mark.parametrize("first", LINES)
def test_two_accesses_race_unless_a_barrier_that_both_threads_share_parts_them(first, second):
    reach = {"": 1, "half": 16, "warp": 32, "block": 64, "shuffle": 32 if first == "read" else 1}
    for how, lanes in reach.items():
        for pair in (0, 1), (1, 0), (3, 19), (19, 3), (5, 37), (37, 5):
            if pair[0] // lanes == pair[1] // lanes or first == second != "write":
                run(hand_over, first, second, how, *pair)
            else:
                with pytest.raises(KernelFault, match="race on shared memory") as raised:
                    run(hand_over, first, second, how, *pair)
                assert LINES[first] in str(raised.value) and LINES[second] in str(raised.value)


def one_value_from_all(y):
    slot = cuda.shared.array(1, float32)
    slot[0] = 7
    y[cuda.threadIdx.x] = slot[0]
    y[0] = 7


def halves_of_a_word(y):
    halves = cuda.shared.array(32, np.uint32).view(np.float16)
    halves[cuda.threadIdx.x] = 7
    y[cuda.threadIdx.x] = halves[cuda.threadIdx.x]


def passed_along(y):
    slot, lane = cuda.shared.array(2, float32)[cuda.threadIdx.x // 32 :], cuda.laneid
    if lane == 0:
        slot[0] = 7
    for pair in range(31):
        if pair <= lane <= pair + 1:
            cuda.syncwarp(3 << pair)
    y[cuda.threadIdx.x] = slot[0]


def behind_a_flag(y, fenced=True):
    slot, flag = cuda.shared.array(1, float32), cuda.shared.array(1, int32)
    flag[0] = 0
    cuda.syncthreads()
    if cuda.threadIdx.x == 63:
        slot[0] = 7
        if fenced:
            cuda.threadfence_block()
        cuda.atomic.exch(flag, 0, 1)
    while cuda.atomic.add(flag, 0, 0) == 0:
        pass
    y[cuda.threadIdx.x] = slot[0]


def after_others_return(y):
    slots, thread = cuda.shared.array(64, float32), cuda.threadIdx.x
    slots[thread] = 3.5
    if thread % 32 >= 16:
        return
    cuda.syncthreads()
    y[thread] = y[thread + 16] = slots[thread + 16] + cuda.shfl_xor_sync(ALL, float32(3.5), 8)


def halves_of_a_warp(y):
    total = float32(7 / 16)
    for distance in (8, 4, 2, 1):  # the upper lanes add garbage, which is never used
        total += cuda.shfl_down_sync(0xFFFF << (cuda.laneid & 16), total, distance)
    if cuda.laneid < 16:
        y[cuda.threadIdx.x] = cuda.shfl_sync(0xFFFF, total, 0)
    else:
        y[cuda.threadIdx.x] = cuda.shfl_sync(0xFFFF0000, total, 16)


def overwritten_in_turn(y):
    y[63 - cuda.threadIdx.x] = 1
    cuda.syncthreads()
    y[cuda.threadIdx.x] += 6


@pytest.mark.parametrize(
    "kernel",
    [
        one_value_from_all,
        halves_of_a_word,
        passed_along,
        behind_a_flag,
        after_others_return,
        halves_of_a_warp,
        overwritten_in_turn,
    ],
)
def test_a_right_kernel_runs(kernel):
    assert run(kernel) == [7] * 64


def unwritten(y):
    slots = cuda.shared.array(65, float32)
    slots[cuda.threadIdx.x] = 1
    cuda.syncthreads()
    y[cuda.threadIdx.x] = max(1, slots[cuda.threadIdx.x + 1])


def no_fence(y):
    behind_a_flag(y, False)


def one_element(y):
    y[0] = cuda.threadIdx.x


def across_blocks(y):
    y[cuda.threadIdx.x] = cuda.blockIdx.x
    cuda.syncthreads()


def outside_the_mask(y):
    cuda.any_sync(0xFFFF, True)


def two_masks(y):
    cuda.shfl_sync(ALL if cuda.laneid else 3, 1, 0)


def two_barriers(y):
    if cuda.threadIdx.x < 32:
        cuda.syncthreads()  # of the first warp
    cuda.syncthreads()  # of all


def misaligned(y):
    y[1:3].view(np.uint64)[0] = 0


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (unwritten, r"nothing wrote.\n  thread 63 .* max\(1, slots"),
        (no_fence, r"race on shared memory.*\n.*slot\[0\] = 7\n.* = slot\[0\]"),
        (one_element, r"race on global memory.*\n  thread 0 .*\n  thread 1 "),
        (across_blocks, r"race on global memory.*\n.* block 0 .*\n.* block 1 "),
        (outside_the_mask, r"Lane 16 is not in its own mask, 0xffff.*\n.*any_sync"),
        (two_masks, r"deadlock.*\n.*shfl_sync"),
        (two_barriers, r"deadlock.*\n.*first warp\n.*of all"),
        (misaligned, "misaligned"),
    ],
)
def test_a_fault_is_shown_with_its_lines(kernel, words):
    with pytest.raises((KernelFault, ValueError), match=words):
        run(kernel, blocks=1 + (kernel is across_blocks))


def test_a_lane_outside_the_mask_gives_garbage_that_no_maximum_drops():
    def kernel(y):
        if cuda.laneid < 16:
            y[cuda.threadIdx.x] = max(0, cuda.shfl_xor_sync(0xFFFF, float32(1), 16))

    assert run(kernel)[:16] == [np.inf] * 16


@pytest.mark.parametrize(
    ("vote", "right"),
    [
        (lambda lane: cuda.ballot_sync(0xFF, lane % 2), 0xAA),
        (lambda lane: cuda.any_sync(0xFF, lane == 7) + 2 * cuda.any_sync(0xFF, lane == 8), 1),
        (lambda lane: cuda.all_sync(0xFF, lane < 8) + 2 * cuda.all_sync(0xFF, lane < 7), 1),
        (lambda lane: cuda.eq_sync(0xFF, False) + 2 * cuda.eq_sync(0xFF, lane), 1),
        (lambda lane: cuda.match_any_sync(0xFF, lane // 4) >> (lane & 4), 0xF),
        (lambda lane: cuda.match_all_sync(0xFF, 5)[0] + cuda.match_all_sync(0xFF, lane)[0], 0xFF),
        (lambda lane: cuda.activemask(), 0xFF),
        (lambda lane: cuda.popc(cuda.lanemask_lt()) - lane, 0),
    ],
)
def test_warp_votes(vote, right):
    def kernel(y):
        if cuda.laneid < 8:
            y[cuda.threadIdx.x] = vote(cuda.laneid)

    assert run(kernel) == ([right] * 8 + [0] * 24) * 2


def test_the_librarys_kernels_are_held_to_their_barriers():
    def row_reduce(row, state):
        slots, thread = gl.mailbox(64 * gl.STATE_BYTES), gl.thread_index()
        gl.put(slots + thread * gl.STATE_BYTES, state, gl.STATE)
        return gl.get(slots, True, gl.STATE)  # thread 0's, which has always run first

    edited = forced(strategy="block", threads=64, edits=(("row_reduce", row_reduce),))
    with edited, pytest.raises(KernelFault, match=r"gl.put\(slots.*\n.*gl.get\(slots"):
        ns.softmax(SimulatedArray(normal((1, 75))))
