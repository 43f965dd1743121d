"""Arrays past 2^32 elements, memory that runs out, and memory that must stay flat."""

import gc
import mmap
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
from cases import assert_close, assert_right, float32, normal
from devices import CPU, GPU, GPU_LIBRARIES, every_real_device, on, to_numpy

import numbasoftmax as ns
from numbasoftmax import reference
from numbasoftmax.ops.dispatch import MOST_LAUNCHERS

ROWS, WIDTH = 2**22 + 8, 1024
PLACES = [0, 2**21 - 1, 2**21, 2**22 - 1, 2**22, ROWS - 1]  # rows beside elements 2^31 and 2^32


@pytest.fixture
def huge(device, tmp_path_factory):
    """Zeros, but for the rows at `PLACES`. Parallel workers take turns, for lack of memory."""
    with filelock.FileLock(tmp_path_factory.getbasetemp().parent / "numbasoftmax-huge.lock"):
        x = torch.zeros(ROWS, WIDTH, dtype=torch.bfloat16, device="cuda")
        for row in PLACES:
            x[row] = device.put(normal(WIDTH, seed=row))
        yield x
        x.untyped_storage().resize_(0)  # pytest keeps a failed test's arguments
        torch.cuda.empty_cache()


def sample(x):
    return np.stack([to_numpy(x[row]) for row in PLACES])


@pytest.mark.huge
@on(*GPU)
def test_rows_past_2_to_the_32(device, huge):
    x = sample(huge)
    assert_right("logsumexp", {"x": x}, sample(ns.logsumexp(huge)))
    y = sample(ns.softmax(huge, out=huge))
    assert_right("softmax", {"x": x}, y)
    assert (huge[-7:-1] == 1 / WIDTH).all()
    dy = torch.randn_like(huge[0]).expand_as(huge)
    dx = sample(ns.softmax_backward(dy, huge, out=huge))
    assert_right("softmax_backward", {"dy": sample(dy), "y": y}, dx)


@pytest.mark.huge
@on(*GPU)
def test_a_loss_past_2_to_the_32(device, huge):
    labels = torch.arange(ROWS, device="cuda") % WIDTH
    arguments = {"logits": sample(huge), "labels": sample(labels), "reduction": "none"}
    loss, grad = ns.cross_entropy_with_grad(huge, labels, reduction="none", out=huge)
    assert_right("cross_entropy_with_grad", arguments, (sample(loss), sample(grad)))


@pytest.mark.huge
@on(*GPU)
def test_columns_past_2_to_the_32(device, huge):
    x = huge.view(8, -1)
    ends = to_numpy(x[:, :WIDTH]), to_numpy(x[:, -WIDTH:])
    ns.softmax(x, 0, out=x)
    for before, after in zip(ends, (x[:, :WIDTH], x[:, -WIDTH:]), strict=True):
        assert_close(to_numpy(after), reference.softmax(before, 0))


@pytest.mark.huge
@on(*GPU)
@pytest.mark.parametrize("width", [2**31 + 2, ROWS * WIDTH])
def test_one_huge_row_is_right_or_refused(device, huge, width):
    row = huge.zero_().view(-1)[:width]
    row[-1] = 22
    try:
        ns.softmax(row, out=row)
    except ValueError as error:
        assert "must" in str(error)
        assert row[-1] == 22
    else:
        expected = np.array([1, 1, np.exp(22)]) / (width - 1 + np.exp(22))
        assert_close(np.stack([to_numpy(row[k]) for k in (0, -2, -1)]), expected)


@pytest.mark.huge
@on(*GPU)
def test_sequences_past_2_to_the_32(device, huge):
    x, offsets = sample(huge), torch.arange(ROWS + 1, device="cuda") * WIDTH
    ns.sequence_softmax(huge.view(-1), offsets, out=huge.view(-1))
    assert_close(sample(huge), reference.softmax(x))


@pytest.mark.huge
@on(*GPU)
@pytest.mark.parametrize("name", ["dropout", "softmax_dropout"])
def test_a_dropout_mask_past_2_to_the_32(device, huge, name):
    x = sample(huge) if name == "dropout" else reference.softmax(sample(huge))
    kept = reference.is_kept(np.c_[PLACES] * WIDTH + np.arange(WIDTH), 0.5, seed=7)
    getattr(ns, name)(huge, 0.5, seed=7, out=huge)
    assert_close(sample(huge), reference.dropout_backward(x, 0.5, mask=kept))


@on(CPU, *GPU_LIBRARIES)
def test_running_out_of_memory_raises_and_the_next_call_works(device):
    rows = 2**36 if device is CPU else 2**26  # past the address space, and past any GPU
    row = normal(4096)
    x = device.view(device.upload(row.view(np.uint8)), 0, np.broadcast_to(row, (rows, 4096)))
    with pytest.raises(Exception, match=r"(?i)out.of.memory|unable to allocate"):
        ns.softmax(x)
    device.check("softmax", x=normal((2, 75)), out=None)


def megabytes_in_use(device):
    """Of this process on the host, and of every process on the GPU."""
    gc.collect()
    host = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    if device is CPU:
        return np.array([host]) / 2**20
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return np.array([host, total - free]) / 2**20


@pytest.mark.soak
@every_real_device
def test_memory_stays_flat_over_100_000_calls(device):
    """Few widths need few kernels. Each shape is new, and each half has more than a cache holds."""
    shapes = [(rows, width) for rows in range(512, 2812) for width in (5, 24, 75, 128)]
    shapes = np.random.default_rng(0).permutation(shapes).tolist()
    first, second = shapes[:-5000], shapes[-5000:]
    assert min(len(first), len(second)) > MOST_LAUNCHERS
    pool = device.put(normal(2812 * 128, float32))

    def calls(shapes, repeats):
        for rows, width in shapes:
            flat, labels = pool[: rows * width], np.zeros(rows, np.int64)
            x = flat.reshape(rows, width)
            for _ in range(repeats):
                ns.sequence_softmax(flat, [0, rows, rows * width])
                ns.dropout(flat)
                ns.softmax(x)
                ns.cross_entropy(x, labels)

    calls(first, 1)  # load every kernel and fill every cache of plans
    before = megabytes_in_use(device)
    calls(second, 5)
    assert (megabytes_in_use(device) - before < 16).all()
