"""The checks themselves: they pass what is right and reject what is broken."""

import numpy as np
import pytest
import scipy.special
from cases import FLOATS, assert_close, bfloat16, float16, float32, float64, inf, nan, normal
from devices import CPU

import numbasoftmax as ns
from numbasoftmax import reference
from numbasoftmax.accuracy import gradient_scale, mismatch

X = normal((4, 5000), float64)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
@pytest.mark.parametrize("axis", [-1, None, (0, 1)], ids=str)
def test_the_reference_agrees_with_scipy(name, axis):
    assert_close(getattr(reference, name)(X, axis), getattr(scipy.special, name)(X, axis))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_the_reference_gradient_is_the_derivative(name):
    x, dy, step = (normal((3, 6), float64, seed) for seed in range(3))
    options = {"temperature": 0.7, "lengths": [6, 3, 0]}

    def f(x):
        y = getattr(reference, name)(x, **options)
        return np.where(np.isfinite(y), y * dy, 0).sum()

    y = getattr(reference, name)(x, **options)
    dx = getattr(reference, f"{name}_backward")(dy, y, **options)
    assert (dx * step).sum() == pytest.approx((f(x + 1e-6 * step) - f(x - 1e-6 * step)) / 2e-6)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_correctly_rounded_result_passes(dtype):
    y = reference.softmax(X)
    assert mismatch(y.astype(dtype), y) is None


@pytest.mark.parametrize(
    ("got", "dtype", "expected", "passes"),
    [
        (1 + 0.9e-5, float32, 1, True),
        (1 + 1.1e-5, float32, 1, False),
        (1 + 0.9e-13, float64, 1, True),
        (1 + 1.1e-13, float64, 1, False),
        (1 + 2**-10, float16, 1, True),
        (1 + 2**-9, float16, 1, False),
        (1 + 2**-7, bfloat16, 1, True),
        (1 + 2**-6, bfloat16, 1, False),
        (1e-30, float32, 2e-30, False),
        (0, float32, 1e-39, True),
        (0, float32, 1e-37, False),
        (0, float16, 1e-6, False),
        (1e-44, float32, 0, False),
        (nan, float32, nan, True),
        (nan, float32, 1, False),
        (1, float32, nan, False),
        (inf, float32, -inf, False),
        (-3e38, float32, -inf, False),
        (-inf, float16, -7e4, True),
        (-inf, float16, -6e4, False),
    ],
)
def test_the_bounds(got, dtype, expected, passes):
    assert (mismatch(np.array([got], dtype), [expected]) is None) == passes


def test_a_scale_widens_the_bound_but_hides_no_nan():
    assert mismatch(np.float32([1e-6]), [0], scale=1) is None
    assert mismatch(np.float32([1e-4]), [0], scale=1)
    assert mismatch(np.float32([nan]), [0], scale=1)
    assert mismatch(np.float32([1]), [0], scale=inf)


def test_a_mismatch_says_where_and_how_many():
    wrong = mismatch(np.float32([[1, 2.5], [9, 4]]), [[1, 2], [3, 4]])
    assert (wrong.where, wrong.got, wrong.expected, wrong.count) == ((1, 0), 9, 3, 2)


def test_a_result_of_another_shape_is_not_broadcast():
    with pytest.raises(ValueError, match="shape"):
        mismatch(np.ones((1, 3)), np.ones((2, 3)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_gradient_that_forgets_its_sum_is_rejected(dtype):
    y, dy = reference.softmax(X), normal(X.shape, float64, seed=1)
    right, scale = reference.softmax_backward(dy, y), gradient_scale(dy, y)
    assert mismatch(right.astype(dtype), right, scale=scale) is None
    assert mismatch((y * dy).astype(dtype), right, scale=scale)


def beyond(array):
    return np.lib.stride_tricks.as_strided(array, (array.size + 1,), (array.itemsize,))


BREAKAGES = {
    "leaves the last element unwritten": lambda x, out: out[-1, -1:].fill(nan),
    "writes zeros": lambda x, out: out.fill(0),
    "flushes small results": lambda x, out: np.putmask(out, out < 1e-7, 0),
    "misses a term of the sum": lambda x, out: np.divide(out, 1 - out[:, -1:], out=out),
    "rounds through float16": lambda x, out: np.copyto(out, out.astype(float16)),
    "swaps two rows": lambda x, out: np.copyto(out[:2], out[1::-1]),
    "writes past the end": lambda x, out: beyond(out)[-1:].fill(0),
    "reads past the end": lambda x, out: np.add(out, 0 * beyond(x)[-1], out=out),
    "changes its input": lambda x, out: np.subtract(x, 1, out=x),
}


@pytest.mark.parametrize("breakage", [None, *BREAKAGES])
def test_the_suite_catches_a_kernel_that(monkeypatch, breakage):
    def kernel(x, out):
        out[...] = reference.softmax(x)
        if breakage:
            BREAKAGES[breakage](x, out)
        return out

    monkeypatch.setattr(ns, "softmax", kernel)
    try:
        CPU.check("softmax", x=X.astype(float32))
    except AssertionError:
        assert breakage
    else:
        assert not breakage
