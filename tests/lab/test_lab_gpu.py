"""Each function of the workbench on a real GPU. `train` has its test in `test_lab.py`."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from test_lab_formulas import dot, edited, norm, picked, picked_backward

import numbasoftmax as ns
from numbasoftmax import accuracy, lab, reference
from numbasoftmax.gpu.toolchain import cuda
from numbasoftmax.lab.arrays import as_numpy
from numbasoftmax.lab.bench import run, suites
from numbasoftmax.lab.devices import open_device
from numbasoftmax.lab.examples import entropy, kl_divergence, rms_norm
from numbasoftmax.lab.ladder import RUNGS
from numbasoftmax.lab.workbench.variant import card

pytestmark = pytest.mark.skipif(not lab.has_gpu(), reason="needs a GPU")
X, Y = np.random.default_rng(0).normal(size=(2, 2, 3, 40)).astype("float32")
SHAPE = (512, 1024)


@pytest.fixture
def torch():
    if not hasattr(open_device(), "torch"):
        pytest.skip("needs PyTorch on the GPU")
    return open_device().torch


def passes(report):
    assert report, report
    assert open_device().name in report.summary


@pytest.mark.parametrize(
    "check",
    [
        lambda: lab.check(entropy, columns=20000, dtype="bfloat16"),
        lambda: lab.check(lab.library(edited(entropy.graph()), operation=entropy)),
        lambda: lab.check(RUNGS["online"].tuned(threads=64), columns=20000, dtype="bfloat16"),
        lambda: lab.check(lab.kernel(dot, reference=np.dot), dtype="float16"),
        lambda: lab.check(lab.kernel(picked_backward, reference=picked.backward, shared="weight")),
    ],
    ids=["formula", "edit", "rung", "numpy", "gradient"],
)
def test_gpu_check(check):
    passes(check())


def test_gpu_check_catches_what_only_the_gpu_is_wide_enough_for():
    def forgets(x, y, threads=1):
        for column in range(min(x.shape[1], 17000)):
            y[cuda.blockIdx.x, column] = x[cuda.blockIdx.x, column]

    report = lab.check(lab.kernel(forgets, reference=lambda x: x), columns=20000)
    assert f"is wrong on {open_device().name}" in report.summary
    assert report.shape == (1, 17001)


def test_gpu_run():
    assert not accuracy.mismatch(lab.run("register_tile", X), reference.softmax(X))
    assert np.allclose(lab.run(kl_divergence, X, Y), kl_divergence.reference(X, Y), atol=1e-5)
    both = [lab.run(entropy.backward, Y[..., 0], X, simulate=each) for each in (False, True)]
    assert np.allclose(*both, atol=1e-5)


def test_gpu_kernel_as_a_function_of_tensors(torch):
    mine = lab.kernel(norm, reference=rms_norm, shared="gain")
    x, gain = (torch.tensor(a, device="cuda").bfloat16() for a in (X, Y[0, 0]))
    x, gain = x[..., 1:].requires_grad_(), gain[1:]  # strided, and off the 16-byte grid
    got = mine(x, gain)
    assert (got.is_cuda, got.dtype, got.shape) == (True, torch.bfloat16, x.shape)
    right = rms_norm.reference(as_numpy(x), as_numpy(gain), eps=0.5)
    assert not accuracy.mismatch(as_numpy(got), right)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("variants", "options"),
    [
        ((entropy, "PyTorch", "torch.compile"), {"dtype": "bfloat16"}),
        ((entropy, "PyTorch", "torch.compile"), {"backward": True}),
        ((rms_norm, "PyTorch"), {"backward": True, "shared": "gain", "eps": 0.01}),
        (("backward_pass", "numbasoftmax", "PyTorch"), {}),
        (("register_tile", ns.softmax, "PyTorch"), {}),
        ((lab.kernel(dot, reference=np.dot),), {"dtype": "float16"}),
    ],
)
def test_gpu_compare(torch, variants, options):
    table = lab.compare(*variants, shape=SHAPE, **options)
    assert table["of copy"].notna().all(), table.verdict.tolist()
    assert f"Measured on {open_device().name}" in table.caption and table.figure


def test_gpu_function_of_tensors(torch):
    mine = lab.function(lambda x: torch.softmax(x, -1), device="gpu")
    passes(lab.check(mine))
    assert lab.compare(mine, shape=SHAPE)["µs"].notna().all()


@pytest.mark.parametrize("variant", [entropy, "register_tile"], ids=["formula", "rung"])
def test_gpu_sweep(variant):
    table = lab.sweep(variant, shape=SHAPE, threads=[128, 256])
    assert table["of copy"].notna().all(), table.note.tolist()


def test_gpu_inspect_and_diff_compile_for_this_card():
    table = lab.inspect(entropy, shape=SHAPE)
    assert "sm_{}{}".format(*card().capability) in table.caption and table.registers.item() > 0
    assert "SHFL" in lab.diff("shared_memory", "warp_shuffles", "sass")


@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_gpu_traffic():
    table = lab.traffic(entropy)
    if "ERR_NVGPUCTRPERM" in table.caption:
        pytest.skip("this user may not read the GPU's counters")
    assert "measured on the GPU, in sizes" in table.caption, table.caption
    assert table["read from memory"].item() > 0.5 and table["bytes read"].item() == 4


def test_gpu_ladder_suite_times_every_rung():
    device, timed = open_device(), set()
    for case in suites.ladder("gpu"):
        with device.active():
            small = replace(case, shape=(512, case.width))
            rows = run.run_case(suites.SUITES["ladder"], small, device)
        assert {row.status for row in rows} <= {"ok", "skipped"}, rows
        timed |= {row.contender for row in rows if row.nanoseconds}
    assert timed >= {name for name, rung in RUNGS.items() if rung.device == "gpu"}
