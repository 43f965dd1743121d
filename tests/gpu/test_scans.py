"""Scans in the GPU's kernels: each kind, from either end, in each strategy and layout."""

import numpy as np
import pytest
import torch
from cases import assert_close, normal
from devices import FORCED, GPU_CODE, on
from formula_cases import as_tuple, check_formula, largest
from ml_dtypes import bfloat16

import numbasoftmax as ns
from numbasoftmax.gpu.planning.plan import forced


@ns.rowwise
def each_kind(x):
    return np.cumsum(x), np.cumprod(x), np.logaddexp.accumulate(x), np.maximum.accumulate(x)


@ns.rowwise
def cdf(x):
    return np.cumsum(ns.softmax(x))


@ns.rowwise
def list_mle(x):
    return np.sum(np.logaddexp.accumulate(x[::-1])[::-1] - x)


@ns.rowwise
def there_and_back(x):
    """Scans of both directions that feed each other, a later round, a pick and the result."""
    there = np.cumsum(x)
    back = np.cumsum(there[::-1] * x[::-1])[::-1]
    return back - np.mean(back) + there[0], back[0]


def check(device, formula, *rows, **options):
    return check_formula(device, formula, *rows, gradient=False, **options)


@on(*FORCED, sanitize=True)
def test_scans_feed_each_other_and_later_rounds_under_a_mask(device):
    x = normal((3, device.width), np.float32)
    check(device, there_and_back, x, mask=normal(x.shape, np.float32, seed=3) > -0.5)


@pytest.mark.parametrize(
    "shape",
    [
        {"strategy": "warp", "threads": 2},
        {"strategy": "block", "threads": 64},
        {"strategy": "cluster", "threads": 64, "blocks": 3, "vectors": 1},
        {"strategy": "streamed", "threads": 64, "blocks": 1, "vectors": 1},
        {"strategy": "parked", "threads": 32, "blocks": 2, "vectors": 1, "steps": 2},
        {"strategy": "streamed", "threads": 32, "blocks": 2, "vectors": 1, "cooperative": True},
    ],
    ids=lambda shape: "-".join(map(str, shape.values())),
)
@on(GPU_CODE, sanitize=True)
def test_a_state_is_carried_across_lanes_warps_blocks_and_chunks(device, shape):
    width = 37 if shape["strategy"] == "warp" else 701
    x = np.round(normal((2, width), np.float32))  # whole numbers add up exactly
    formula = ns.rowwise(lambda x: (np.cumsum(x), np.cumsum(x[::-1])[::-1]))
    with forced(**shape):
        there, back = device.get_all(formula(device.put(x)))
    assert (there == x.cumsum(-1)).all()
    assert (back == x[:, ::-1].cumsum(-1)[:, ::-1]).all()


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
@on(GPU_CODE)
def test_each_kind_in_each_type(device, dtype):
    x = (1 + normal((2, 75), np.float64) / 16).astype(dtype)
    check(device, each_kind, x)


@on(GPU_CODE)
def test_nan_infinities_and_zeros_are_numpys(device):
    x = normal((6, 70), np.float32)
    x[0, 9], x[1, [5, 40]], x[2, :33], x[3, [4, 60]] = np.nan, np.inf, -np.inf, (np.inf, -np.inf)
    x[4] = [-0.0] + [1e20] * 69  # any two later ones overflow
    x[5] = [0] + [-40] * 69  # far below the last place of 1
    with np.errstate(all="ignore"):
        expected = zip(*map(each_kind.function, x), strict=True)
    results = device.get_all(each_kind(device.put(x)))
    assert np.signbit(results[0][4, 0])
    for got, right in zip(results, expected, strict=True):
        np.testing.assert_allclose(got[:4], np.array(right)[:4], rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(got[4:], np.array(right)[4:], rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((90, 6), {"axis": 0}),
        ((2, 40, 5), {"axis": 1}),
        ((3, 70), {"lengths": np.array([70, 0, 33])}),
        ((9, 9), {"causal": True}),
        ((700,), {"offsets": [0, 0, 1, 9, 300, 310, 700]}),
        ((200, 3), {"offsets": [0, 5, 190, 200]}),
    ],
    ids=["axis0", "axis1", "lengths", "causal", "offsets", "heads"],
)
@on(GPU_CODE, FORCED[-1], sanitize=True)
def test_any_axis_lengths_and_sequences(device, shape, options):
    with forced(vectors=1 if device.strategy else None):
        for formula in (cdf, list_mle):
            check(device, formula, normal(shape, np.float32), **options)


@on(GPU_CODE, FORCED[-1])
def test_gradients_are_pytorchs(device):
    def function(x):
        return x.cumsum(-1) + x.cumprod(-1) + x.logcumsumexp(-1) + x.cummax(-1).values

    x, dy = 1 + normal((2, 2, 150), np.float64) / 8
    with forced(vectors=1 if device.strategy else None):
        [got] = as_tuple(ns.rowwise(function).backward(device.put(dy), device.put(x)))
    leaf = torch.tensor(x, requires_grad=True)
    [right] = torch.autograd.grad(function(leaf), leaf, torch.tensor(dy))
    assert_close(device.get(got), right.numpy(), largest(right.numpy()))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.cumsum(ns.softmax(x, top_k=9)),
        lambda x: ns.softmax(np.cumsum(x), top_k=9),
        lambda x: ns.top_k(np.cumsum(x), 5),
        lambda x: ns.sparsemax(np.cumsum(x)) + np.cumsum(ns.sparsemax(x)),
        lambda x: (np.var(np.cumsum(x)), np.argmax(np.cumsum(x))),
    ],
)
@on(GPU_CODE, FORCED[-1])
def test_scans_beside_selection_and_rounds_that_repeat(device, function):
    x = np.round(normal((2, 333), np.float32) * 4) / 4
    with forced(**{"vectors": 1, "threads": 32} if device.strategy else {}):
        check(device, ns.rowwise(function), x)
