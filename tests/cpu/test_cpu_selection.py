"""Selection on the CPU, on rows that defeat its bounds, in each kernel."""

import numpy as np
import pytest
from cases import coin_flips, float32, float64, inf, nan, normal

import numbasoftmax as ns
from numbasoftmax import reference
from numbasoftmax.cpu.compiling.machine import host
from numbasoftmax.cpu.planning import plan
from numbasoftmax.ops.dispatch import forget_plans

thorough = pytest.mark.thorough
# Shorter than a vector, bounded by lanes, by chunks, and past the room for candidates.
WIDTHS = [5, 300, 70_001, 600_001]


def hostile(width, dtype=float32):
    x = normal((9, width), dtype)
    x[0], x[1], x[2] = 1, np.sort(x[1]), -np.sort(x[2])
    x[3] = x[3].round()  # many ties, and zeros of both signs
    x[4, ::16] += 100  # all in one lane
    x[5, 3:], x[6, ::7] = -inf, nan
    x[7] *= 1e-40
    return x


def assert_top(x, k, **options):
    right = ns.rowwise(lambda x: ns.top_k(x, k)).reference(x, **options)
    np.testing.assert_array_equal(ns.top_k(x, k, **options), right)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", [float32, pytest.param(float64, marks=thorough)])
def test_the_top_of_hostile_rows(width, dtype):
    x = hostile(width, dtype)
    order = np.lexsort((-x, ~np.isnan(x)), -1)
    for k in {min(k, width) for k in (1, 8, 50, 1024)}:
        values, ids = ns.top_k(x, k)
        np.testing.assert_array_equal(ids, order[:, :k])
        assert values.tobytes() == np.take_along_axis(x, ids, -1).tobytes()


@pytest.mark.parametrize("width", [300, pytest.param(70_001, marks=thorough)])
def test_the_ends_of_a_stable_sort(width):
    ends = ns.rowwise(lambda x: (np.argsort(x)[-40:], np.argsort(-x)[:40]))
    x = hostile(width)
    last, first = ends(x)
    np.testing.assert_array_equal(last, np.argsort(x, kind="stable")[:, -40:])
    np.testing.assert_array_equal(first, np.argsort(-x, kind="stable")[:, :40])


@pytest.mark.parametrize("width", [300, pytest.param(5000, marks=thorough)])
def test_masked_rows_on_another_axis(width):
    x = np.ascontiguousarray(hostile(width).T)
    assert_top(x, 200, axis=0, mask=coin_flips(x.shape))


@thorough
@pytest.mark.parametrize("width", [300, 70_001])
def test_the_key_may_be_a_scan(width):
    formula, x = ns.rowwise(lambda x: ns.top_k(np.cumsum(x), 9)), normal((3, width))
    right = ns.top_k(np.cumsum(x, -1, float64).astype(float32), 9)
    np.testing.assert_array_equal(formula(x), right)


def assert_filters(x, top_k, top_p, **options):
    """`top_k` is exact, and `top_p` may err by 1e-5."""
    kept = ns.log_softmax(x, top_k=top_k, top_p=top_p, **options) > -inf
    fewest, most = (
        reference.log_softmax(x, top_k=top_k, top_p=p, **options) > -inf
        for p in (top_p * (1 - 1e-5 * (top_p < 1)), min(top_p + 1e-5, 1))
    )
    assert (fewest <= kept).all() and (kept <= most).all()


@pytest.mark.parametrize("width", [*WIDTHS[:3], pytest.param(WIDTHS[3], marks=thorough)])
def test_the_cuts_of_hostile_rows(width):
    for top_k, top_p in [(3, 1.0), (0, 0.9), (width * 2 // 3, 0.99)]:
        assert_filters(hostile(width), top_k, top_p)


@pytest.mark.parametrize("dtype", [float32, pytest.param(float64, marks=thorough)])
def test_the_cuts_of_rows_that_lie_side_by_side(dtype):
    x = np.tile(hostile(30, dtype).T, 5).copy()
    for top_k, top_p in [(3, 1.0), (0, 0.9), (20, 0.5), (0, 0.0)]:
        assert_filters(x, top_k, top_p, axis=0, mask=coin_flips(x.shape))


@thorough
def test_cuts_over_several_axes_and_of_sequences():
    x = normal((40, 3, 50))
    assert_filters(x, 70, 0.8, axis=(0, 2))
    formula, offsets = ns.rowwise(lambda x: ns.softmax(x, top_k=4)), np.array([0, 2, 2, 30, 40])
    right = formula.reference(x, offsets=offsets)
    np.testing.assert_allclose(formula(x, offsets=offsets), right, rtol=1e-5)


@pytest.mark.skipif(not host().has("avx512bw"), reason="the other tests take this path")
def test_without_an_instruction_that_compresses(monkeypatch, request):
    avx2 = host()._replace(name="haswell", features="+avx,+avx2,+f16c,+fma")
    monkeypatch.setattr(plan, "host", lambda: avx2)
    forget_plans()
    request.addfinalizer(forget_plans)
    assert_top(hostile(300), 50)
