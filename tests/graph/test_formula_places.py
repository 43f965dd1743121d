"""Places, types and limits: what a formula's own spelling leaves to the kernels and to the call."""

import numpy as np
import pytest
import scipy.special as sp
import torch
from cases import assert_close, bfloat16, float16, float32, float64, normal
from devices import CPU, FORCED, GPU_CODE, TORCH_CPU, on

import numbasoftmax as ns
import numbasoftmax.torch as nst

X = normal((6, 40))
LENGTHS = np.array([40, 0, 7, 33, 1, 20])
MASK = normal((6, 40), seed=3) > -0.5


@ns.rowwise
def places(x, *, i):
    best = np.argmax(x)
    return x * ns.positions(x) / x.shape[-1], best, x[best - i], x[i]


@ns.rowwise
def one_row_of_places(x):
    return np.where(ns.positions(x) == np.argmin(x), x[35], x / x.shape[-1])


@ns.rowwise
def quantised(x):
    scale = np.max(np.abs(x)) / 127
    return np.round(x / scale).astype(np.int8), (x > 0).astype(bool), ns.positions(x), scale


@ns.rowwise
def penalised(x, counts, allowed):
    return ns.softmax(np.where(allowed & (counts < 4), x - 0.5 * counts, -9))


def check(device, formula, *rows, **options):
    found = device.get_all(formula(*map(device.put, rows), **device.put_all(options)))
    right = formula.reference(*rows, **options)
    pairs = zip(found, right, strict=True) if isinstance(right, tuple) else [(found, right)]
    for got, wanted in pairs:
        if wanted.dtype == float64:
            assert_close(got, wanted, 1)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)
    return found


@on(CPU, *FORCED)
def test_places_in_each_strategy(device):
    check(device, places, X, i=np.arange(6), mask=MASK)


@on(CPU, GPU_CODE)
@pytest.mark.parametrize(
    "options",
    [{"axis": 0}, {"offsets": np.array([0, 2, 3, 6]), "mask": MASK}, {"lengths": LENGTHS}],
    ids=["across", "sequences", "lengths"],
)
def test_places_count_masked_elements(device, options):
    check(device, places, X, i=0, **options)


@on(CPU, GPU_CODE)
def test_argmax_is_the_first_among_ties_or_the_first_nan(device):
    x = np.array([[1, 3, 3], [0, np.nan, np.nan], [-np.inf] * 3, [9, 2, 2], [1, 1, 1]], float32)
    mask = np.array([[1, 1, 1]] * 3 + [[0, 1, 1], [0, 0, 0]], bool)
    ids = check(device, ns.rowwise(lambda x: np.argmax(x)), x, mask=mask)
    assert ids.tolist() == [1, 1, 0, 1, -1]
    assert ids.dtype == np.int64


@on(GPU_CODE)
def test_a_computed_index_outside_the_row_gives_nan(device):
    i = np.array([-1, 39, 40, 0.5, np.nan, 1e20], float32)
    found = check(device, ns.rowwise(lambda x, *, i: x[i + 0]), X, i=i)
    np.testing.assert_array_equal(found, [np.nan, X[1, 39], *[np.nan] * 4])


def test_places_need_one_axis():
    with pytest.raises(ValueError, match="single axis"):
        ns.rowwise(lambda x: np.argmax(x))(X, axis=None)


@on(GPU_CODE)
@pytest.mark.parametrize("options", [{"lengths": LENGTHS}, {"causal": "bottom_right"}], ids=str)
def test_lengths_and_causal_act_as_a_mask(device, options):
    limits = options.get("lengths", 35 + np.arange(6))
    mask = np.arange(40) < limits[:, None]
    found = check(device, one_row_of_places, X, **options)
    assert_close(found, one_row_of_places.reference(X, mask=mask), 1)
    dy, x = device.put(X[::-1].copy()), device.put(X)
    gradients = [
        device.get(one_row_of_places.backward(dy, x, **device.put_all(each)))
        for each in (options, {"mask": mask})
    ]
    np.testing.assert_allclose(*gradients, atol=1e-6)


def test_an_argument_may_be_called_lengths():
    formula = ns.rowwise(lambda x, *, lengths: np.sum(x) / lengths)
    np.testing.assert_allclose(formula.reference(X, lengths=2), X.sum(-1) / 2, 1e-5)


@on(CPU, *FORCED)
def test_a_result_that_was_cast_has_its_type(device):
    found = check(device, quantised, X.astype(float16) if device is CPU else X)
    assert [each.dtype for each in found] == [np.int8, np.bool_, np.int64, float32]


@on(CPU, GPU_CODE)
def test_a_cast_to_float64_widens_the_arithmetic(device):
    formula = ns.rowwise(lambda x: (x.astype(float64) + 1e9 - 1e9).astype(x.dtype) * x)
    x = X.astype(bfloat16)
    assert check(device, formula, x).dtype == bfloat16
    assert formula(X[:0]).dtype == float32
    assert ns.rowwise(lambda x: x.astype(float64).sum())(X[:0]).dtype == float64


@on(CPU, *FORCED)
def test_integer_and_boolean_rows_widen_nothing(device):
    x, counts = X.astype(float16), np.arange(240).reshape(6, 40) % 5
    assert check(device, penalised, x, counts, MASK[0]).dtype == float16


@on(GPU_CODE)
def test_the_gradient_of_an_integer_row_is_a_float(device):
    counts = (np.arange(240).reshape(6, 40) % 5).astype(np.int32)
    rows = X, X, counts, MASK
    dx, dcounts, _ = device.get_all(penalised.backward(*map(device.put, rows)))
    assert dx.dtype == dcounts.dtype == float32
    np.testing.assert_allclose(dcounts, -0.5 * dx, atol=1e-7)


@on(GPU_CODE)
def test_a_row_of_width_0_has_that_width_and_no_element(device):
    formula = ns.rowwise(lambda x: (x.sum() + x.shape[-1], x[x.size]))
    width, element = device.get_all(formula(device.put(X[:, :0])))
    assert (width == 0).all()
    assert np.isnan(element).all()


def test_a_row_of_ids_is_not_taken_for_a_condition():
    formula = ns.rowwise(lambda x, ids: x[ids].sum())
    np.testing.assert_allclose(formula.reference(X, np.ones(40, int)), 40 * np.float64(X[:, 1]))
    np.testing.assert_allclose(formula.reference(X, np.ones(40, bool)), X.sum(-1, np.float64))
    for call in (formula, formula.reference):
        with pytest.raises(TypeError, match="ids must hold integers"):
            call(X, np.ones(40))


@on(GPU_CODE)
def test_eight_rows(device):
    formula = ns.rowwise(lambda a, b, c, d, e, f, g, h: ns.softmax(a * b + c * d) * e + f * g * h)
    rows = list(normal((8, 2, 9)))
    check(device, formula, *rows)
    found = formula.backward(*map(device.put, [rows[0], *rows]))
    assert_close(device.get(found[7]), rows[0] * rows[5].astype(float) * rows[6], 1)


@on(GPU_CODE)
def test_gradients_stay_finite_far_out(device):
    formula = ns.rowwise(lambda x, p: sp.expit(x) + sp.log_expit(x) + sp.erf(x) + sp.xlogy(p, p))
    x, p = np.array([[-1e4, -200, 200, 1e4], [0, 0, 1, 1]], float32)
    dx, dp = device.get_all(formula.backward(*map(device.put, (np.ones_like(x), x, p))))
    np.testing.assert_allclose([dx, dp], [[1, 1, 0, 0], [0, 0, 1, 1]], atol=1e-30)


def router(x, counts):
    weight, expert = (x - 0.1 * counts).softmax(-1).max(dim=-1)
    return weight.double() * x.shape[-1], expert, x.sin().detach() * x


class Routed(torch.nn.Module):
    formula = staticmethod(nst.rowwise(router))

    def forward(self, x, counts, lengths):
        return self.formula(x, counts, lengths=lengths, causal="bottom_right")


@on(TORCH_CPU)
@pytest.mark.parametrize("way", ["eager", "compiled", "exported"])
def test_in_pytorch(device, way):
    x, counts = torch.tensor(X, requires_grad=True), torch.arange(240).view(6, 40) % 5
    given, model = (x, counts, torch.full((6,), 30)), Routed()
    if way == "compiled":
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
    elif way == "exported":
        model = torch.export.export(model, given).module()
    found = model(*given)
    rows = [router(row[:30], count[:30]) for row, count in zip(x, counts, strict=True)]
    weight, expert, row = map(torch.stack, zip(*rows, strict=True))
    right = weight * 40 / 30, expert, torch.nn.functional.pad(row, (0, 10))
    torch.testing.assert_close(found, right, rtol=1e-5, atol=1e-6)
    gradients = [torch.autograd.grad(each[0].sum() + each[2].sum(), x) for each in (found, right)]
    torch.testing.assert_close(*gradients)
