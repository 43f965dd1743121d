"""Sparsemax and 1.5-entmax, against the `entmax` package in float64."""

import entmax
import numpy as np
import pytest
import torch
from cases import (
    assert_close,
    bfloat16,
    coin_flips,
    combinations,
    float32,
    float64,
    inf,
    nan,
    normal,
)
from devices import CPU, FORCED, GPU, GPU_CODE, every_device, every_real_device, on
from formula_cases import largest

import numbasoftmax as ns
from numbasoftmax.gpu.planning.plan import forced

NAMES = ["sparsemax", "entmax15"]


def expected(name, x, dy, axis=-1, temperature=1.0, mask=True):
    leaf = torch.tensor(x.astype(float64), requires_grad=True)
    scaled = leaf / torch.tensor(np.asarray(temperature, float64))
    y = getattr(entmax, name)(torch.where(torch.tensor(mask), scaled, -1e9), axis)
    return y.detach().numpy(), torch.autograd.grad(y, leaf, torch.tensor(dy.astype(float64)))[
        0
    ].numpy()


def assert_near(got, right):
    if got.dtype.itemsize == 2:
        assert_close(got, right, 2**-10)
    else:
        np.testing.assert_allclose(got, right, 0, 1e-6 if got.dtype == float32 else 1e-14)


def check(device, name, x, gradient=True, **options):
    function, dy, placed = getattr(ns, name), normal(x.shape, x.dtype, 1), device.put_all(options)
    y, dx = expected(name, x, dy, **options)
    got = device.get(function(device.put(x), **placed))
    assert got.dtype == x.dtype
    assert_near(got, y)
    assert_near(function.reference(x, **options), y)
    if gradient:
        found = function.backward(device.put(dy), device.put(x), **placed)
        assert_close(device.get(found), dx, max(largest(dx), 1))
    return got


@every_device
@combinations("name dtype", NAMES, [float32, float64])
def test_masks_and_temperatures(device, name, dtype):
    x, temperature = normal((4, 37), dtype), np.array([[0.5], [1], [4], [100]])
    x[:, 5] = -1e6
    check(device, name, x, mask=coin_flips(x.shape), temperature=temperature)


@on(*FORCED, sanitize=True)
@combinations(
    "name dtype", NAMES, [float32, bfloat16], quick=lambda n, t: (n, t) == (NAMES[0], float32)
)
def test_every_strategy_on_rows_that_take_different_numbers_of_turns(device, name, dtype):
    width = device.width if device.strategy == "staged" else device.width // 8 * 8
    x = normal((9, width)) * np.geomspace(1e-3, 10, 9)[:, None]
    # At temperature 1, a 16-bit entry can lie exactly on the threshold, and have no gradient.
    check(device, name, x.astype(dtype), gradient=bool(GPU), temperature=0.7)


@every_device
@combinations("shape", [(2, 9, 6), (1, 40, 3), (3, 300, 70)], quick=lambda shape: shape[0] == 2)
def test_another_axis(device, shape):
    if device.name != "simulator" or shape[1] < 100:
        check(device, "sparsemax", normal(shape) / 4, gradient=False, axis=1)
    else:
        pytest.skip("too large to simulate")


def hard_rows(width):
    """Flat, tied, a crowd at the threshold, and gaps that make Newton's method creep."""
    rng, ranks = np.random.default_rng(0), np.arange(width)
    crowd = np.where(ranks == 3, 0, -0.5)
    rows = [np.zeros(width), np.full(width, 1e30), ranks % 3, crowd, crowd * 2, crowd * 4]
    rows += [crowd + rng.normal(0, 1e-6, width), -ranks / width, -((ranks / width) ** 8)]
    rows += [-(0.5 ** (ranks % 40)), np.log(ranks + 1) / -50, rng.normal(0, 1e-4, width) + 5]
    return np.array(rows, float32)


@every_real_device
@combinations(
    "name width", NAMES, [30_000, 1000, 151_936, 1_000_003], quick=lambda _, width: width == 30_000
)
def test_no_row_is_too_hard(device, name, width):
    x = hard_rows(width)
    got = device.get(getattr(ns, name)(device.put(x)))
    assert_near(got, expected(name, x - x.max(-1, keepdims=True).astype(float64), x)[0])
    assert_close(got[:2].astype(float64).sum(-1).astype(float32), [1, 1])


@every_device
@pytest.mark.parametrize("name", NAMES)
def test_special_rows_are_as_in_softmax(device, name):
    x = [
        [3e8, 3e8, 2e8],
        [0, -inf, 0],
        [nan, 0, 0],
        [inf, 0, 0],
        [-inf] * 3,
        [nan] * 3,
        [1, 0.9, 1],
    ]
    mask = np.arange(7)[:, None] != np.full(3, 5)
    options = {"mask": mask, "temperature": np.array([1, 1, 1, 1, 1, 1, 0.0])}
    right = [[0.5, 0.5, 0], [0.5, 0, 0.5], *[[nan] * 3] * 3, [0] * 3, [0.5, 0, 0.5]]
    function, x = getattr(ns, name), np.array(x, float32)
    assert_close(device.get(function(device.put(x), **device.put_all(options))), right)
    assert_close(function.reference(x, **options), right)


@ns.rowwise
def two_searches(p, q):
    return np.sum((ns.sparsemax(p) - ns.entmax15(q)) ** 2) + np.max(p - np.mean(p))


@every_device
@combinations("sequences", [True, False], quick=bool)
def test_a_formula_may_have_several_searches(device, sequences):
    p, q = normal(45) / 2, normal(45, seed=1)
    offsets = np.array([0, 7, 8, 45] if sequences else [0, 45])
    options = {"offsets": device.put(offsets)} if sequences else {}
    got = device.get(two_searches(device.put(p), device.put(q), **options))
    pieces = zip(np.split(p, offsets[1:-1]), np.split(q, offsets[1:-1]), strict=True)
    right = [
        np.sum((expected(NAMES[0], a, a)[0] - expected(NAMES[1], b, b)[0]) ** 2)
        + a.max()
        - a.mean()
        for a, b in pieces
    ]
    assert_close(got.reshape(-1), right, 1)


@on(*GPU, sanitize=True)
@pytest.mark.parametrize("blocks", [2, 16])
def test_many_clusters_reuse_their_mailboxes(device, blocks):
    x = normal((300, 4096)) * np.geomspace(1e-3, 10, 300, dtype=float32)[:, None]
    with forced(strategy="cluster", blocks=blocks):
        check(device, "sparsemax", x, gradient=False)


@on(CPU, GPU_CODE)
def test_in_place(device):
    x = device.put(np.array([[1, 0.5, -2]], float32))
    assert ns.sparsemax(x, out=x) is x
    assert_close(device.get(x), [[0.75, 0.25, 0]])
