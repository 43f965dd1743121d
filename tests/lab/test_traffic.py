"""The simulator's counts are those that a reader works out by hand."""

import numpy as np
import pytest
from numpy import float32

import numbasoftmax as ns
from numbasoftmax import lab
from numbasoftmax.gpu.toolchain import cuda
from numbasoftmax.lab.cases import Case
from numbasoftmax.lab.ladder import RUNGS
from numbasoftmax.lab.workbench import traffic


@pytest.fixture(autouse=True)
def only_the_simulator(monkeypatch):
    monkeypatch.setattr(traffic, "has_gpu", lambda: False)


@pytest.mark.parametrize(
    ("name", "shape", "right"),
    [
        # bytes read and written, sectors read and written, conflicts, shuffles, barriers, special
        ("thread_per_row", (64, 16), (12, 4, 3, 1, 0, 0, 0, 2)),
        ("shared_memory", (2, 1024), (12, 4, 3 / 8, 1 / 8, 0, 0, 18 / 4, 2)),
        ("warp_shuffles", (2, 1024), (12, 4, 3 / 8, 1 / 8, 0, 20 / 4, 2 / 4, 2)),
        ("register_tile", (1, 4096), (4, 4, 1 / 8, 1 / 8, 0, 20 / 16, 2 / 16, 1)),
        ("temperature_pass", (1, 4096), (8, 8, 2 / 8, 2 / 8, 0, 20 / 16, 2 / 16, 1)),
    ],
)
def test_a_rungs_counts(name, shape, right):
    table = lab.traffic(name, shape=shape)
    assert tuple(table.loc[name]) == right
    assert "counted by the simulator" in table.caption


@pytest.mark.parametrize(("dtype", "size"), [("float32", 4), ("bfloat16", 2)])
def test_the_library_reads_and_writes_once_in_whole_sectors(dtype, size):
    (row,) = lab.traffic(ns.softmax, dtype=dtype).itertuples(index=False)
    assert row[:5] == (size, size, size / 32, size / 32, 0)


def strided(x, y, threads=32, step=1, width=1):
    slots = cuda.shared.array(32 * 64, float32)
    place = cuda.laneid * step
    slots[place : place + width] = x[0, cuda.laneid * step]


@pytest.mark.parametrize(
    ("step", "width", "sectors", "conflicts"),
    [
        (0, 1, 1, 0),
        (1, 1, 4, 0),
        (2, 1, 8, 1),
        (32, 1, 32, 31),
        (33, 1, 32, 0),
        (4, 4, 16, 0),
        (8, 4, 32, 4),
    ],
)
def test_sectors_and_bank_conflicts_follow_the_stride(step, width, sectors, conflicts):
    kernel = lab.kernel(strided).tuned(step=step, width=width)
    counts = traffic.counts(kernel, Case.of("softmax", (1, 2048)))
    assert (2048 * counts["sectors read"], 2048 * counts["bank conflicts"]) == (sectors, conflicts)


@pytest.mark.parametrize(
    ("variant", "title", "lines", "cost"),
    [
        (RUNGS["thread_per_row"], "reads 12 bytes an element, out of 96", 32, "32 sectors a warp"),
        (RUNGS["shared_memory"], "reads 12 bytes an element, out of 12", 4, "4 sectors a warp"),
        (ns.softmax, "reads 4 bytes an element, out of 4", 2, "16 sectors a warp"),
    ],
)
def test_a_picture_has_a_line_for_each_instruction(variant, title, lines, cost):
    picture = lab.accesses(variant, **{"shape": (4096, 128)} if variant is ns.softmax else {})
    axes = picture.axes[0]
    assert title in picture.get_suptitle() and "Simulated" in picture.get_supxlabel()
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert labels[0].startswith("read x") and labels[-1].startswith("write y")
    assert len(labels) >= lines and picture._repr_png_().startswith(b"\x89PNG")
    assert {label.get_text() for label in axes.child_axes[0].get_yticklabels()} == {cost}


def test_a_pictures_bricks_lie_where_the_lanes_read():
    axes = lab.accesses(lab.kernel(strided).tuned(step=3), shape=(1, 96)).axes[0]
    starts = [path.vertices[:, 0].min() for path in axes.collections[1].get_paths()]
    assert starts == np.arange(0, 96, 3).tolist()


def test_the_default_shape_has_rows_that_every_variant_holds():
    assert "524288x128" in lab.traffic("warp_softmax", "warp_per_row").caption
    assert "65536x1024" in lab.compare("warp_softmax", "numbasoftmax").caption
