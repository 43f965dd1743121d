"""Calls from inside a user's own `numba.njit` function. They run on the CPU."""

import numba
import numpy as np
import pytest
from cases import assert_close, coin_flips, float32, inf, normal
from numba.core.errors import TypingError
from processes import start, succeed

import numbasoftmax as ns
from numbasoftmax import reference


@numba.njit(parallel=True)
def softmaxes(x, temperature):
    out = np.empty_like(x)
    for i in numba.prange(len(x)):
        ns.softmax(x[i], temperature=temperature, out=out[i])
    return out


@numba.njit
def masked(row, mask):
    return ns.log_softmax(row, -1, mask=mask)


@ns.rowwise
def scored(x, gain, *, token, shift=0.5):
    return ns.sparsemax(x) * gain + shift, ns.log_probs(x, token) - ns.logsumexp(x)


@numba.njit
def with_a_formula(row, gain, token):
    return scored(row, gain, token=token)


@pytest.mark.parametrize("shape", [(2000, 3), (70, 1000), (3, 300_001), (2, 0)], ids=str)
def test_cpu_rows_of_any_width_in_a_parallel_loop(shape):
    x = normal(shape)
    got = softmaxes(x, 0.7)
    assert got.dtype == float32
    assert_close(got, reference.softmax(x, temperature=0.7))


def test_cpu_a_strided_row_with_a_mask():
    row, mask = normal((37, 3), "f8")[::-1, 1], coin_flips(37)
    assert_close(masked(row, mask), reference.log_softmax(row, mask=mask))
    with pytest.raises(ValueError, match="the same size"):
        masked(row, mask[1:].copy())


def test_cpu_a_formula_with_several_rows_and_results():
    row, gain = normal(37), np.arange(37)
    for token in (5, -100):
        right = scored.reference(row, gain, token=token)
        for got, each in zip(with_a_formula(row, gain, token), right, strict=True):
            assert_close(got, each, 40)
    with pytest.raises(ValueError, match="outside the row"):
        with_a_formula(row, gain, 37)


def test_cpu_a_bad_temperature():
    with pytest.raises(ValueError, match="temperature must be finite"):
        numba.njit(lambda row, t: ns.softmax(row, temperature=t, out=row))(normal(3), inf)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ns.softmax(x), "an array of one axis"),
        (lambda x: ns.softmax(x[0], causal=True), "causal"),
        (lambda x: ns.log_probs(x[0], 1.5), "must be an integer"),
    ],
)
def test_what_compiled_code_cannot_do(function, message):
    with pytest.raises((TypeError, TypingError), match=message):
        numba.njit(function)(normal((2, 3)))


def test_cpu_numba_may_be_imported_later():
    program = """
        import numbasoftmax as ns, sys
        assert "numba" not in sys.modules
        import numba, numpy as np
        f = numba.njit(lambda row: ns.logsumexp(row))
        assert abs(f(np.zeros(4)) - np.log(4)) < 1e-15 and f(np.zeros(0)) == -np.inf
    """
    succeed(start(program, "", prologue=""))
