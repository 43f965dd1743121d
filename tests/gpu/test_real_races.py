"""What the simulator calls a fault is one on a GPU, and what it passes gives the same there.

A faulty kernel may hang or spoil its context, so each runs in a process of its own: this file.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from numpy import float32

from numbasoftmax.gpu.runtime.races import KernelFault
from numbasoftmax.gpu.runtime.simulator import simulate
from numbasoftmax.gpu.toolchain import cuda

X = np.arange(1, 4097, dtype=float32) % 7 + 1


def first_thread_writes(x, y, waits):
    slot = cuda.shared.array(1, float32)
    if cuda.threadIdx.x == 0:
        total = float32(0)
        for k in range(len(x)):
            total += x[k]
        slot[0] = total
    if waits:
        cuda.syncthreads()
    y[cuda.threadIdx.x] = slot[0]


def lanes_swap(x, y, waits):
    slots, thread = cuda.shared.array(64, float32), cuda.threadIdx.x
    slots[thread] = x[thread]
    if waits:
        cuda.syncwarp(0xFFFFFFFF)
    y[thread] = slots[thread ^ 1]


def half_warps(x, y, in_mask):
    mask, total = 0xFFFF << (cuda.laneid & 16 if in_mask else 0), x[cuda.threadIdx.x]
    for distance in (8, 4, 2, 1):
        total += cuda.shfl_xor_sync(mask, total, distance)
    cuda.syncwarp(mask)
    y[cuda.threadIdx.x] = total


def votes(x, y, _):
    thread, lane = cuda.threadIdx.x, cuda.laneid
    if lane < 12:
        flag = x[thread] > 3
        total = cuda.ballot_sync(0xFFF, flag) + 4096 * cuda.any_sync(0xFFF, flag)
        total += 8192 * cuda.all_sync(0xFFF, flag) + 16384 * cuda.eq_sync(0xFFF, flag)
        y[thread] = total + cuda.shfl_up_sync(0xFFF, x[thread], 2) / 8


KERNELS = {each.__name__: each for each in (first_thread_writes, lanes_swap, half_warps, votes)}


def simulated(name, right):
    simulate(KERNELS[name], 1, 64, (X, y := np.zeros(64, float32), right), inputs=1)
    return y.tolist()


def on_the_gpu(names, right, tool=None):
    """The results, or None if the process failed; and all that it printed."""
    if not cuda.is_available():
        pytest.skip("needs a GPU")
    if tool and not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    command = ["compute-sanitizer", "--tool", tool] if tool else []
    command += [sys.executable, __file__, str(int(right)), *names]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
    with subprocess.Popen(command, env=env, text=True, **options) as process:
        try:
            output = process.communicate(timeout=120)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            pytest.fail(f"it hung:\n{process.communicate()[0]}")
    lines = [line for line in output.splitlines() if line.startswith("[[")]
    return json.loads(lines[0]) if lines else None, output


@pytest.mark.parametrize("name", ["first_thread_writes", "lanes_swap", "half_warps"])
def test_the_simulator_tells_each_kernel_from_its_faulty_twin(name):
    assert all(simulated(name, True))
    with pytest.raises(KernelFault):
        simulated(name, False)


@pytest.mark.parametrize(
    ("tool", "clean"), [("racecheck", ": 0 hazards"), ("synccheck", ": 0 err")]
)
def test_gpu_gives_the_simulators_results_for_the_right_twins(tool, clean):
    results, output = on_the_gpu(KERNELS, True, tool)
    assert results == [simulated(name, True) for name in KERNELS], output
    assert clean in output


def test_gpu_gives_a_wrong_result_with_no_barrier():
    results, output = on_the_gpu(["first_thread_writes"], False)
    assert results and results != [simulated("first_thread_writes", True)], output


def test_gpu_racecheck_finds_both_races():
    output = on_the_gpu(["first_thread_writes", "lanes_swap"], False, "racecheck")[1]
    assert "Race reported" in output, output
    assert "first_thread_writes" in output and "lanes_swap" in output, output


def test_gpu_synccheck_finds_lanes_outside_their_mask():
    output = on_the_gpu(["half_warps"], False, "synccheck")[1]
    assert re.search("barrier error|illegal.instruction", output, re.IGNORECASE), output


if __name__ == "__main__":
    found = []
    for name in sys.argv[2:]:
        y = cuda.to_device(np.zeros(64, float32))
        cuda.jit(KERNELS[name])[1, 64](cuda.to_device(X), y, int(sys.argv[1]))
        found.append(y.copy_to_host().tolist())
    print(json.dumps(found), flush=True)
