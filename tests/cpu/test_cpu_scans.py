"""Scans in each of the CPU's layouts and kernels."""

import numpy as np
import pytest
from cases import coin_flips, float32, normal

import numbasoftmax as ns


@ns.rowwise
def scans(x):
    """Of each kind, from both ends, on another's result, and into a later round."""
    suffixes = np.logaddexp.accumulate(x[::-1])[::-1]
    running = np.cumsum(ns.softmax(suffixes - np.maximum.accumulate(x)))
    return suffixes, running, np.cumprod(1 + np.tanh(x) / 1024), np.mean(running)


def assert_all_close(got, right):
    for ours, theirs in zip(got, right, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=3e-5, atol=3e-6)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        pytest.param((70, 37), -1, id="rows"),
        pytest.param((2, 40_001), -1, id="split"),
        pytest.param((2, 100, 70), 1, id="columns"),
        pytest.param((3001, 3), -1, id="packed", marks=pytest.mark.thorough),
        pytest.param((7, 1001, 3), 1, id="interleaved", marks=pytest.mark.thorough),
        pytest.param((3000, 70), 0, id="split columns", marks=pytest.mark.thorough),
        pytest.param((9, 3000), -1, id="long rows", marks=pytest.mark.thorough),
    ],
)
def test_each_layout_under_a_mask(shape, axis):
    x, options = normal(shape), {"axis": axis, "mask": coin_flips(shape)}
    assert_all_close(scans(x, **options), scans.reference(x, **options))


@pytest.mark.parametrize("heads", [(), pytest.param((3,), marks=pytest.mark.thorough)], ids=str)
def test_sequences_that_are_empty_short_or_longer_than_a_share(heads):
    offsets = np.cumsum([0, 0, 5, 17, 1, 40_000, 0, 3, 2000, 20_000, 33])
    x = normal((offsets[-1], *heads))
    assert_all_close(scans(x, offsets=offsets), scans.reference(x, offsets=offsets))


@pytest.mark.parametrize("shape", [(9, 100), pytest.param((2, 40_001), marks=pytest.mark.thorough)])
def test_a_gradient_takes_linear_and_exclusive_scans(shape):
    formula = ns.rowwise(lambda x: np.logaddexp.accumulate(x))
    x, dy = normal(shape, "f8"), np.abs(normal(shape, "f8"))
    later = np.logaddexp.accumulate((np.log(dy) - np.logaddexp.accumulate(x, -1))[:, ::-1], -1)
    np.testing.assert_allclose(formula.backward(dy, x), np.exp(x + later[:, ::-1]), rtol=1e-9)


def test_a_long_row_does_not_drift_or_ever_fall():
    x = np.where(coin_flips((3_000_000,)), float32.type(0.1), 0)
    got = ns.rowwise(lambda x: np.cumsum(x))(x)
    np.testing.assert_array_equal(got, np.cumsum(x, dtype="f8").astype(float32))


@pytest.mark.thorough
def test_a_row_that_one_thread_takes_whole_may_be_longer_than_its_buffer():
    formula, x = ns.rowwise(lambda x: np.cumsum(ns.sparsemax(x))), normal((2, 1_200_000))
    np.testing.assert_allclose(formula(x), np.cumsum(ns.sparsemax(x), -1), atol=1e-6)


def test_several_axes_are_refused():
    with pytest.raises(ValueError, match="single axis"):
        scans(normal((2, 3, 4)).T, axis=(0, 2))
