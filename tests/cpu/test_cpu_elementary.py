"""The functions that the CPU computes with vector code of its own, to a few last places."""

import numpy as np
import pytest
from cases import float32, float64, inf, nan
from scipy.special import erf

import numbasoftmax as ns

FUNCTIONS = {"erf": erf, "sin": np.sin, "cos": np.cos, "log10": np.log10}
all_of_them = ns.rowwise(lambda x: tuple(function(x) for function in FUNCTIONS.values()))
TOLERANCE = {float32: 7e-7, float64: 3e-15}  # erf adds its own error to that of expm1
SIZES = [np.linspace(0, 7, 20_001), np.geomspace(1e-37, 1e37, 20_001), np.arange(9999) * np.pi / 2]


@pytest.mark.parametrize("dtype", [float32, float64])
def test_each_is_within_a_few_last_places(dtype):
    x = np.concatenate([*SIZES, [inf, nan]]).astype(dtype)
    x = np.concatenate([x, -x])
    for (name, function), got in zip(FUNCTIONS.items(), all_of_them(x), strict=True):
        with np.errstate(all="ignore"):
            right = function(x.astype(float64))
        np.testing.assert_allclose(got, right, TOLERANCE[dtype], err_msg=name)
        assert (np.signbit(got) == np.signbit(right))[right == 0].all(), name


@pytest.mark.parametrize("dtype", [float32, float64])
def test_what_must_be_exact(dtype):
    erfs, _, cosines, logs = all_of_them(np.array([0, *10.0 ** np.arange(11)], dtype))
    assert (erfs[-1], cosines[0]) == (1, 1)
    np.testing.assert_array_equal(logs[1:], np.arange(11))
