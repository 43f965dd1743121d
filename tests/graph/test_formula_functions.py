"""The functions of elements that need an instruction of each device, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.special as sp
from cases import float32, float64
from devices import CPU, GPU_CODE, on

import numbasoftmax as ns

EDGES = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -3.5, 0.49999997, 1e-20, -1e-20, 1000.0]
EDGES += [2.0**23 + 1, 1e9, -1e30, np.inf, -np.inf, np.nan]


def smooth(x):
    curves = np.sin, np.cos, np.arcsin, np.arccos, np.arctan, sp.erf, np.log2, np.log10
    return tuple(curve(x) for curve in curves)


def exact(x, n):
    return np.floor(x), np.rint(x), 2.0**n, np.log2(2.0**n), np.floor(3 * n / 3)


def row(dtype):
    return np.array([*EDGES, *np.linspace(-4, 4, 101)], dtype)


@on(CPU, GPU_CODE)
@pytest.mark.parametrize("dtype", [float32, float64])
@np.errstate(all="ignore")
def test_smooth_functions_are_accurate(device, dtype):
    x = row(dtype)
    found = device.get_all(ns.rowwise(smooth)(device.put(x)))
    for got, right in zip(found, smooth(x.astype(float)), strict=True):
        np.testing.assert_allclose(got, right, rtol=16 * np.finfo(dtype).eps)


@on(CPU, GPU_CODE)
@pytest.mark.parametrize("dtype", [float32, float64])
def test_rounding_and_powers_of_two_are_exact(device, dtype):
    x = row(dtype)
    n = (2 * np.arange(len(x)) - len(x) + 1).astype(dtype)
    found = device.get_all(ns.rowwise(exact)(device.put(x), device.put(n)))
    for got, right in zip(found, exact(x, n), strict=True):
        np.testing.assert_array_equal(got, right)
        assert (np.signbit(got) == np.signbit(right))[right == 0].all()
