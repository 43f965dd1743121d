"""Calls from inside a user's own `numba.njit` function. They run on the CPU."""

import numba
import numpy as np
import pytest
from cases import assert_close, coin_flips, float32, inf, nan, normal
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


@pytest.mark.parametrize(
    "shape", [(2000, 3), (70, 1000), (5, 16_350), (3, 300_001), (2, 0)], ids=str
)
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
            assert_close(np.asarray(got, float32), each, 40)  # Numba returns a Python float
    assert np.isnan(with_a_formula(row, gain, 37)[1])


@numba.njit(parallel=True)
def scores(x, ids, temperatures, caps):
    out = np.full(len(x), 7.0)
    for i in numba.prange(len(x)):
        out[i] = ns.log_probs(x[i], ids[i], temperature=temperatures[i], softcap=caps[i])
    return out


@pytest.mark.parametrize(
    ("place", "value"), [(0, 4), (0, -1), (1, -1), (1, inf), (1, nan), (2, 0), (2, -3), (2, inf)]
)
def test_cpu_a_bad_value_gives_nan_and_spoils_no_other_row(place, value):
    for row in (0, 5):  # one for the calling thread, and one for another
        given = [np.ones(8, int), np.ones(8), np.full(8, 30.0)]
        given[place][row] = value
        right = np.where(np.arange(8) == row, nan, -np.log(4))
        assert_close(scores(np.zeros((8, 4)), *given), right)


@numba.njit(parallel=True)
def masked_rows(x, masks, widths, temperature):
    out = np.full_like(x, 7.0)
    for i in numba.prange(len(x)):
        ns.softmax(x[i], temperature=temperature, mask=masks[i, : widths[i]], out=out[i])
    return out


def test_cpu_a_bad_temperature_leaves_masked_entries_at_0():
    got = masked_rows(np.zeros((1, 2)), np.array([[True, False]]), np.array([2]), -1.0)
    assert_close(got, [[nan, 0]])


@pytest.mark.parametrize("row", [0, 5])
def test_cpu_a_wrong_size_in_a_parallel_loop_is_never_lost(row):
    widths = np.where(np.arange(8) == row, 3, 4)
    try:
        got = masked_rows(np.zeros((8, 4)), np.ones((8, 4), bool), widths, 1.0)
    except (ValueError, SystemError) as error:  # from the calling thread, as Numba passes it on
        assert "the same size" in f"{error} {error.__cause__}"
    else:
        assert_close(got, np.where(widths[:, None] == 3, nan, np.full(4, 0.25)))


@numba.njit
def into(row, out):
    return ns.log_softmax(row, out=out)


@pytest.mark.parametrize(
    ("read", "written"),
    [np.s_[:-1:2, 2::2], np.s_[2::2, :-1:2], np.s_[::2, ::2], np.s_[::2, ::-2], np.s_[:-1:2, 1::2]],
    ids=["later", "earlier", "in place", "reversed", "interleaved"],
)
def test_cpu_out_may_overlap_a_row_in_any_way(read, written):
    buffer = normal(201, "f8")
    right = reference.log_softmax(buffer[read])
    assert_close(into(buffer[read], buffer[written]), right)


def test_cpu_a_short_row_allocates_nothing():
    program = """
        import os
        os.environ["NUMBA_NRT_STATS"] = "1"
        import numba, numpy as np, numbasoftmax as ns
        from numba.core.runtime import rtsys

        @numba.njit
        def repeated(row, out, times):
            for _ in range(times):
                out[0] = ns.log_probs(ns.softmax(row, out=out), 1, temperature=0.5)

        counts = []
        for times in (0, 1, 100):
            repeated(np.ones(1000), np.ones(1000), times)
            counts.append(rtsys.get_allocation_stats().alloc)
        assert counts[2] - counts[1] == counts[1] - counts[0] > 0
    """
    succeed(start(program, "", prologue=""))


@numba.njit
def nested_sums(row, depth):
    return np.logaddexp(nested_sums(row, depth - 1), ns.logsumexp(row)) if depth else -np.inf


def test_cpu_a_deep_recursion_has_stack_enough():
    assert_close(nested_sums(np.zeros(3), 1000), np.log(3000))


@ns.rowwise
def best(x, counts):
    return np.argmax(x * counts), np.any(x > 1).astype(bool), x * counts


def test_cpu_integer_rows_and_results_keep_their_types():
    row, counts = normal(37), np.arange(37)
    place, large, scaled = numba.njit(lambda x, counts: best(x, counts))(row, counts)
    assert (place, large, scaled.dtype) == (np.argmax(row * counts), True, float32)
    assert isinstance(place, int) and isinstance(large, bool)


def test_cpu_a_formulas_arguments_may_have_any_name():
    formula = ns.rowwise(lambda x, *, np, float: x * np + float)
    call = numba.njit(lambda row: formula(row, np=2.0, float=1.0))
    assert_close(call(np.ones(3)), np.full(3, 3.0))


noisy = ns.rowwise(lambda x: x + np.random.rand())
flagged = ns.rowwise(lambda x, *, flags: np.where(flags & (x > 0), x, 0))
gathering = ns.rowwise(lambda x, ids: x[ids])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ns.softmax(x), "an array of one axis"),
        (lambda x: ns.softmax(x[0], causal=True), "causal"),
        (lambda x: ns.log_probs(x[0], 1.5), "must be an integer"),
        (lambda x: noisy(x[0]), "something else at each call"),
        (lambda x: flagged(x[0], flags=len(x)), "must be boolean"),
        (lambda x: gathering(x[0], np.arange(2)), "short row"),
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
