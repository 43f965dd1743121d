"""Scans, selection and short rows mean what the same lines do to a real row."""

import inspect

import numpy as np
import pytest
import torch
from cases import normal
from devices import GPU_CODE, on
from formula_cases import as_tuple

import numbasoftmax as ns
from numbasoftmax.graph import stored

X, Y = normal((2, 6, 9), np.float64)
X[1] = np.round(X[1])  # ties and zeros
X[2, :5] = -np.inf, 0.0, -0.0, -np.inf, 2.5
X[3, [2, 5]] = np.nan
X[4] = np.nan, -np.inf, np.nan, np.inf, np.nan, -np.inf, np.nan, np.nan, np.nan
X[5] *= 400
ROWS = {"x": X, "y": Y, "ids": np.array([[3, 0, 3, 8]] * 3 + [[1, 2, 7, 7]] * 3), "w": Y[:, :4]}


def router(x):
    weights, experts = x.softmax(-1).topk(3)
    return weights / weights.sum(), experts


def order(x):
    return np.argsort(x, kind="stable")


def ranked(x, **options):
    return torch.sort(x, stable=True, **options)


def nucleus_of_the_best(y):
    values, _ = y.topk(5)
    dropped = values.softmax(-1).cumsum(-1) > 0.7
    dropped[..., 1:] = dropped[..., :-1].clone()
    dropped[..., 0] = False
    values = values.masked_fill(dropped, -9)
    values[1::2] *= 2
    first, second, *_ = values
    return values, first - second


# fmt: off
IN_NUMPY = [
    lambda x: (np.cumsum(x), x.cumprod(), np.logaddexp.accumulate(x), np.maximum.accumulate(x)),
    lambda x, y: (np.cumsum(x[::-1] * y[::-1])[::-1], np.flip(np.minimum.accumulate(np.flip(x)))),
    lambda x: (np.cumsum(x > 0), np.logical_or.accumulate(x > 0), np.cumsum(x)[-1], x[-2:-1] * x),
    lambda x: (x[::-1][2], np.argmax(x[::-1]), x[::-1].sum(), x[::-1].max(), np.var(x[::-1])),
    lambda x: (np.sort(x)[-3:], np.sort(x)[:5], np.sort(x)[::-1][:4], -np.sort(-x)[:4]),
    lambda x: (order(x)[-5:], order(x)[:5], order(-x)[:6], order(x)[::-1][:6], order(x)[-4:-1]),
    lambda x: (order(x)[:-4:-1], order(x)[3::-1], order(x)[::-1][-3:], order(x)[1:7:2]),
    lambda x: (np.sort(x)[-2], np.sort(x)[1], np.partition(x, -3)[-3], order(x)[-1], order(x)[0]),
    lambda x, y: (y[order(x)][-3:], y[order(x)[-3:]] * np.sort(y)[:3], np.cumsum(np.sort(y)[-3:])),
    lambda x: (np.where(x >= np.sort(x)[-3:][:1], x, 0), np.sort(np.sort(x)[-4:] ** 2)),
    lambda x, ids, w: (x[ids], ns.softmax(x[ids] + w), np.sum(x[ids] * w) * x, x[ids].mean()),
    lambda x, ids: (ids[np.argmax(x[ids])], np.sort(x[ids])[-2:], np.take_along_axis(x, ids, -1)),
    lambda x, ids: (x[(ids + 1) % 9], x[::-1][ids], (x > 0)[ids], x[ids][1], x[ids].size / x.size),
    lambda x, ids: (ns.positions(ids) * x[ids], np.ones_like(ids).sum(), np.ones_like(x)),
    lambda x, y: (y[order(x)[:4]] / np.log2(np.arange(2, 6)), x[[3, -1]], np.median(order(x)[:4])),
    lambda x: (np.diff(np.sort(x)[-3:]), np.isin(2, order(x)[:4]), len(order(x)[:4]) * x),
    lambda x, y: ((-np.sort(-x))[:3], (np.sort(x)[::-1] * 2 > np.sort(y))[:3], (order(x) + 1)[-1]),
    lambda x, y: (np.isin(ns.positions(x), order(x)[:3]), np.isin(order(x)[:3], order(y)[-4:])),
]
IN_PYTORCH = [
    lambda x: (x.cumsum(-1), torch.cumprod(x, dim=0), x.logcumsumexp(-1), *x.cummax(-1)),
    lambda x: (x.flip(-1).logcumsumexp(-1).flip(-1), *x.cummin(0), x.flip(0).cumprod(0).flip([0])),
    lambda x: (x.flip(0).cummax(0).values.flip(0), x.sum() * torch.ones_like(x).cumsum(0)),
    lambda x, y: (*y.topk(3), *torch.topk(y, 2, largest=False), *y.kthvalue(3), x * y.topk(1)[0]),
    lambda x: tuple(each[:6] for each in (*ranked(x), *ranked(x, descending=True))),
    lambda x: tuple(each[-6:] for each in (*ranked(x), *ranked(x, descending=True))),
    lambda x, y: x.masked_fill(y < y.topk(4).values[..., -1, None], 0) + y.topk(4)[0][..., -1:],
    lambda x, ids, w: (w.softmax(-1) * x.log_softmax(-1).gather(-1, ids)).sum(),
    lambda x, ids, w: (x[ids].cumsum(0) / w.abs().sum() * x.mean(), x[ids].max(dim=0).values),
    lambda x, y: (x[y.topk(5).indices].var(dim=0) * y, y.topk(5)[0].topk(2, largest=False)[0]),
    lambda x, y: (router(y)[0] * x[router(y)[1]], router(y)[1]),
    lambda y: (y.exp().sort()[0][:2], y.sort(-1, True).indices[:2]),
    nucleus_of_the_best,
]
# fmt: on


@on(GPU_CODE)
@pytest.mark.parametrize(
    ("scan", "x", "dx"),
    [
        (np.cumprod, [2, 0, 3, 0, 5], [1, 8, 0, 0, 0]),
        (np.maximum.accumulate, [1, 1, 0, 2, -np.inf], [1, 2, 0, 2, 0]),
        (np.logaddexp.accumulate, [-np.inf, -np.inf, 0, -np.inf, 0], [0, 0, 2.5, 0, 0.5]),
        (np.logaddexp.accumulate, [-9e4, 0, -9e4, 9e4, 0], [1, 2, 0, 2, 0]),
    ],
)
def test_a_scans_gradient_is_finite_at_zeros_ties_and_infinities(device, scan, x, dx):
    found = ns.rowwise(lambda x: scan(x)).backward(1.0, device.put(np.float32(x)))
    np.testing.assert_allclose(device.get(found), dx, 1e-6)


def cases(table, put):
    return [pytest.param(each, put, id=f"line {each.__code__.co_firstlineno}") for each in table]


def rows_of(function):
    return [ROWS[name] for name in inspect.signature(function).parameters]


CASES = cases(IN_NUMPY, np.array) + cases(IN_PYTORCH, torch.tensor)


@on(GPU_CODE)
@pytest.mark.parametrize(("function", "put"), CASES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_results_are_those_of_real_rows(device, function, put):
    rows, formula = rows_of(function), ns.rowwise(function)
    by_row = [as_tuple(function(*map(put, each))) for each in zip(*rows, strict=True)]
    right = [np.stack(each) for each in zip(*by_row, strict=True)]
    for results in (formula.reference(*rows), device.get_all(formula(*map(device.put, rows)))):
        for place, (got, wanted) in enumerate(zip(as_tuple(results), right, strict=True)):
            np.testing.assert_allclose(got, wanted, 1e-9, 1e-12, err_msg=f"result {place}")
            assert got.dtype in (wanted.dtype, np.float64)


@pytest.mark.parametrize(("function", "put"), CASES)
def test_a_stored_formula_opens_as_it_was(function, put):
    graph = ns.rowwise(function).bind(rows_of(function), {})[0]
    opened = stored.from_text(stored.to_text(graph))
    assert (opened.results, opened.widths) == (graph.results, graph.widths)


@on(GPU_CODE)
@pytest.mark.parametrize(("function", "put"), cases(IN_PYTORCH, torch.tensor))
def test_gradients_are_pytorchs(device, function, put):
    rows, formula = [row[[0, 1, 5]] for row in rows_of(function)], ns.rowwise(function)
    results = as_tuple(formula.reference(*rows))
    dys = [normal(y.shape, np.float64, seed=k) for k, y in enumerate(results)]
    leaves = [put(row, requires_grad=row.dtype == float) for row in rows]
    total = 0
    for k in range(3):
        results = as_tuple(function(*(leaf[k] for leaf in leaves)))
        total += sum((y * put(dy[k])).sum() for y, dy in zip(results, dys, strict=True))
    total.backward()
    dy = tuple(map(device.put, dys)) if len(dys) > 1 else device.put(dys[0])
    found = as_tuple(device.get_all(formula.backward(dy, *map(device.put, rows))))
    for got, leaf in zip(found, leaves, strict=True):
        np.testing.assert_allclose(got, 0 if leaf.grad is None else leaf.grad, 1e-9, 1e-12)
