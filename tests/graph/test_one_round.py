"""What shares one round on a GPU: a mean and the squares about it; a maximum and its place."""

import numpy as np
import pytest
from cases import assert_close, normal
from devices import CPU, FORCED, GPU_CODE, every_device, every_strategy, on
from formula_cases import check_formula

import numbasoftmax as ns
from numbasoftmax.gpu.planning.plan import forced
from numbasoftmax.graph.gradients import gradient
from numbasoftmax.graph.rounds import schedule


@ns.rowwise
def layer_norm(x, gain, shift, *, eps=1e-5):
    centred = x - np.mean(x)
    return centred / np.sqrt(np.mean(centred**2) + eps) * gain + shift


@ns.rowwise
def moments(x):
    return np.mean(x), np.var(x), x - np.mean(x)


@ns.rowwise
def correlation(x, y):
    return np.mean((x - x.mean()) * (y - y.mean())) / (x.std() * y.std())


def rounds(graph):
    return len(schedule(graph, False, online=True).rounds)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.std(x, ddof=1),
        lambda x: x.var(dim=-1),
        lambda x: np.sum(np.square(x - x.sum() / x.shape[-1])),
        lambda x: np.linalg.norm(x.mean() - x),
        lambda x: np.mean(0.5 * abs(x - x.sum() * 0.125) ** 2),
        lambda x: (x - x.mean()) @ (x - x.mean()) + ns.logsumexp(x) + x.sum(),
        lambda x: np.var(np.tanh(x)),
        lambda x: np.var(x, where=x > 2.5) + x[x < 3.5].std() + np.var(x),
    ],
)
@on(GPU_CODE)
def test_a_variance_takes_one_round_however_it_is_spelt(device, function):
    formula = ns.rowwise(function)
    assert rounds(formula.graph()) == 1
    check_formula(device, formula, normal((2, 8), np.float32) + 3, gradient=False)


def test_a_covariance_and_the_gradient_of_layer_norm_take_one_round():
    graph = layer_norm.graph()
    assert rounds(correlation.graph()) == rounds(gradient(graph, graph.inputs)) == 1


@every_strategy
def test_layer_norm_and_its_gradient_under_a_mask(device):
    x, gain, shift = normal((3, 4, device.width), np.float32)
    mask = normal(x.shape, np.float32, seed=5) > np.array([[-9], [0], [1], [9]])
    check_formula(device, layer_norm, x + 5, gain, shift, mask=mask)


@every_strategy
def test_a_constant_row_is_its_mean_and_has_no_variance(device):
    values = np.float32([-54321.1, 0.1, 3e-30, 7e18])
    x = np.repeat(values[:, None], 43 if device.strategy == "staged" else 1000, axis=1)
    mean, variance, centred = device.get_all(moments(device.put(x)))
    assert (mean == values).all()
    assert not variance.any()
    assert not centred.any()


@every_device
def test_so_has_a_constant_part_of_a_row(device):
    x = np.where(normal((2, 1000)) > 0, np.float32(-54321.1), np.float32([[np.inf], [np.nan]]))
    assert not device.get(ns.rowwise(lambda x: x[x < 0].var())(device.put(x))).any()


@on(CPU, GPU_CODE, FORCED[-1])
def test_a_variance_keeps_its_digits_beside_an_offset_or_an_outlier(device):
    x = normal((3, device.size(100_003, 3001)), np.float32)
    x[0] += 1e4
    x[1, 0] = 1e6
    x[2] = np.sort(x[2]) - 300
    variance = device.get_all(moments(device.put(x)))[1]
    np.testing.assert_allclose(variance, x.astype(np.float64).var(-1), rtol=2e-6)


@every_device
def test_moments_of_nan_infinities_and_overflow_are_numpys(device):
    x = normal((5, 70), np.float32)
    x[0, 3], x[1, 69], x[2, 0], x[3, [1, 40]] = np.nan, np.inf, -np.inf, (np.inf, -np.inf)
    x[4] *= 1e30
    with np.errstate(all="ignore"):
        expected = x.mean(-1), x.var(-1), x - x.mean(-1, keepdims=True)
    for got, right in zip(device.get_all(moments(device.put(x))), expected, strict=True):
        np.testing.assert_allclose(got, right, rtol=1e-4)


@pytest.mark.parametrize("options", [{"axis": 0}, {"axis": 1}, {"offsets": [0, 0, 7, 40]}], ids=str)
@every_device
def test_a_correlation_on_any_axis(device, options):
    x, y = normal((2, 40, 5, 6), np.float64)
    got = device.get(correlation(device.put(x + 100), device.put(y + x), **options))
    assert_close(got, correlation.reference(x + 100, y + x, **options), 100)


@ns.rowwise
def evaluation(x, *, label):
    return ns.log_softmax(x)[label], np.argmax(x), np.argmin(x), np.sum(x > x[label])


@pytest.mark.parametrize("masked", [False, True])
@on(*FORCED, sanitize=True)
def test_an_argmax_and_a_rank_share_the_round_of_a_softmax(device, masked):
    x = np.round(normal((7, device.width), np.float32))  # so there are ties
    x[0, [9, 30]], x[0, 2], x[1], x[2], x[3, -1] = np.nan, np.inf, -np.inf, -np.inf, 9
    x[2, 20] = np.finfo(np.float32).min
    mask = normal(x.shape, np.float32, seed=2) > np.array([[-1]] * 6 + [[9]]) if masked else None
    assert rounds(evaluation.graph()) == 1
    check_formula(device, evaluation, x, label=np.arange(7) * 7, mask=mask, gradient=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: np.sum(ns.softmax(x) * ns.softmax(y, temperature=0.5)),
        lambda x, y: np.sum(ns.softmax(x) ** 2) + np.mean(y * ns.softmax(x)),
        lambda x, y: np.sum(ns.softmax(x) * (ns.log_softmax(x) - ns.log_softmax(y))),
    ],
)
@on(CPU, FORCED[-1])
def test_a_sum_under_softmaxes_shares_their_round(device, function):
    formula, (x, y) = ns.rowwise(function), normal((2, 8, 300), np.float32)
    x[0, 5], x[1, 7], x[2], y[3, 9], y[4, 2] = np.nan, -np.inf, -np.inf, -np.inf, np.inf
    x[5, :200] = y[5, :200] = -3e38  # as a model masks
    mask = np.arange(300) < np.array([[300]] * 6 + [[40], [0]])
    assert rounds(formula.graph()) == 1
    with forced(vectors=1, threads=32):
        check_formula(device, formula, x, y, mask=mask, gradient=False, scale=1)


@on(GPU_CODE)
def test_a_variance_of_interleaved_rows(device):
    x = normal((2, 301, 3), np.float32) + 50
    with forced(strategy="interleaved"):
        check_formula(device, moments, x, axis=1, gradient=False)
