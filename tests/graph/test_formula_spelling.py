"""Each spelling means what the same line does to a real row, in NumPy, SciPy or PyTorch."""

import inspect
import math
from math import sqrt

import numpy as np
import pytest
import scipy.special as sp
import torch
import torch.nn.functional as F
from cases import normal
from devices import GPU_CODE, on
from formula_cases import as_tuple

import numbasoftmax as ns

X, Y = normal((2, 4, 7), np.float64)
X[1], Y[1] = np.round(X[1]), np.round(Y[1])  # ties and zeros
X[2, :4] = 0.0, -0.0, -np.inf, 2.5
X[3, [2, 5]] = np.nan
LABELS = np.array([3, 0, 6, 2])


def zeroes_small(x):
    p = ns.softmax(x)
    p[p < 0.1] = 0
    return p / p.sum()


def scales_some(x, y):
    x[x > 0] *= 2
    x[y > 0] = y[y > 0] + 1
    return x


def adds_margin(x, *, i):
    z = x.copy()
    z[i] = np.cos(x[i]) + 1
    z[..., 0] -= 0.5
    z[np.argmin(x)] = 4
    return z, z[np.argmax(x)]


def two_hot(x, *, i):
    bins = 0.8 * i + 0.3
    low, log_p = np.floor(bins).astype(int), ns.log_softmax(x)
    return (low + 1 - bins) * log_p[low] + (bins - low) * log_p[low + 1]


def fills(x, y):
    z = x.clone()
    z.masked_fill_(y > 0, -1.0).add_(y, alpha=2).clamp_(max=1.5)
    return F.relu(z, inplace=True) + z


def unpacks(x):
    values, indices = x.min(dim=-1)
    return values, indices, torch.max(x, -1, keepdim=True).values, x.max(dim=0)[1]


def asks(x, y):
    assert x.size(-1) == y.size(-1)
    with torch.autocast(x.device.type, enabled=False):
        return (x if isinstance(x, torch.Tensor) else -x) + (y if torch.is_tensor(y) else -y)


def puts(x, y, *, i):
    z = np.log(y, where=y > 0, out=np.zeros_like(y)) if isinstance(y, np.ndarray) else None
    np.put_along_axis(z, i[..., None], 2.0, axis=-1)
    np.copyto(z, x, where=x > 1)
    return z, np.digitize(x, np.linspace(-1, 1, 5))


def rotated(x, angle):
    return x * math.cos(angle) + sqrt(x.shape[-1]) + math.log(x.shape[-1], 2)


def makes_rows(x, *, i):
    x, smooth, ones = np.asarray(x, dtype=np.float64), np.full(x.shape, 0.1), np.array(x)
    smooth[i] += 0.9
    ones.fill(1)
    return smooth * x, ones + np.zeros(x.shape[-1]), np.eye(x.shape[-1])[i] * x, rotated(x, i)


# fmt: off
IN_NUMPY = [
    lambda x: (np.var(x), x.var(ddof=1), np.std(x, axis=-1, keepdims=True), x.std(-1, ddof=2)),
    lambda x: tuple(np.linalg.norm(x, order) for order in (None, 1, 2, np.inf, -np.inf, 0, 3)),
    lambda x, y: (x @ y, np.dot(x, y), x.dot(y), np.inner(x, y), np.average(x, weights=y * y + 1)),
    lambda x: (np.prod(x), (1 + x * x).prod(), np.multiply.reduce(x - 1), np.ptp(x)),
    lambda x: (np.any(x > 1), (x > -1).all(), np.count_nonzero(x), np.all(x), x.any()),
    lambda x: (np.logaddexp.reduce(x), np.maximum.reduce(x), np.add.reduce(x, axis=-1)),
    lambda x, y: (np.sum(x, where=y > 0), x.max(where=y > 0, initial=-1), x.var(where=y > -1)),
    lambda x, y: (x[y > -1].mean(), x[y > -1].min(), x[y > 0].size, np.std(x[y > -1], ddof=1)),
    lambda x, y: (np.sum(x[x > 0] * np.log(x[x > 0])), ns.logsumexp(x[y > -1])),
    lambda x: (np.sign(x), np.ceil(x), np.trunc(3 * x), np.round(x), x.round(1), np.isinf(x)),
    lambda x: (np.reciprocal(x), np.exp2(x), np.tan(x), np.sinh(x), np.cosh(x), np.log2(abs(x))),
    lambda x: (np.sin(x), np.arccos(x / 9), np.arcsin(x / 9), np.arctan(x), np.log10(abs(x))),
    lambda x, y: (sp.expit(x), sp.log_expit(x), sp.erf(x), sp.xlogy(x, abs(y)), sp.entr(abs(x))),
    lambda x, y: (sp.rel_entr(abs(x), abs(y)), sp.xlog1py(x, abs(y)), sp.logit(sp.expit(x))),
    lambda x: (np.polyval([2, -1, 0.5], x), np.nan_to_num(x, nan=1, posinf=9, neginf=-9)),
    lambda x: (x / x.shape[-1], x * np.shape(x)[0] + x.ndim, (x > 0).astype(x.dtype) - 2),
    lambda x: (np.zeros_like(x) + np.ones_like(x), np.full_like(x, 2.5), np.ones_like(x > 0)),
    lambda x, *, i: (x[..., i], x - x.max(-1)[..., None], np.take_along_axis(x, i[..., None], -1)),
    lambda x: (np.argmax(x), x.argmin(-1), np.argmax(x > 0), ns.positions(x) * x),
    lambda x, y, *, i: (y[np.argmax(x)], x[np.maximum(i - 1, 0)], np.argmax(x, axis=-1) == i),
    lambda x: (x[x.shape[-1] - 1], ns.positions(x) % 3, (ns.positions(x) - 3) // 2),
    lambda x, y: ((40 * y).astype(np.int8) * 3, (x > 0).astype(bool), (y > 0).astype(int).sum(), x),
    lambda x: (ns.softmax(x, top_p=0.8), ns.log_softmax(2 * x, top_k=3, mask=x > -1)),
    lambda x, y: ns.softmax(x, temperature=0.5, bias=y, min_p=0.2),
    lambda x, y, *, i: (
        ns.cross_entropy(x, i, label_smoothing=0.1), ns.cross_entropy(x, ns.softmax(y)),
        ns.cross_entropy(x, i, weight=y * y + 1, z_loss=0.1), ns.log_probs(x, np.argmax(y)),
        ns.cross_entropy(x, i, weight=y * y + 1, reduction="sum", ignore_index=3),
    ),
    lambda x, y: (np.nansum(x), np.nanmean(x), np.nanmax(x), np.fmax(x, y), np.fmin(y, x)),
    lambda x, y: (np.arcsinh(x), np.copysign(y, x), np.heaviside(x, 0.5), np.isclose(x, y, 0.5)),
    lambda x, y: (np.select([x < -1, x > 1], [0, y], x), np.einsum("i,i", x, y), np.nan_to_num(x)),
    lambda x, y, *, i: (np.delete(x, i).max(), np.searchsorted(ns.positions(y) / 2, i), x[[2]] * y),
    lambda x, *, i: (np.isin(i, [0, 2]), np.broadcast_to(i, x.shape) * x.ravel(), x[-1]),
    lambda x: (np.arange(x.shape[-1] + 1, 1, -1) * x, x.T @ np.linspace(-1, 2, x.shape[-1])),
    lambda x: x * np.linspace(0, math.pow(x.shape[-1], 2), x.shape[-1], endpoint=False),
    lambda x, y: (np.cumsum(np.sort(y)[::-1])[2], np.sort(y).cumprod()[:2]),
    zeroes_small, scales_some, adds_margin, two_hot, puts, makes_rows,
]
IN_PYTORCH = [
    lambda x: (torch.exp(x), x.abs().sqrt(), x.neg().exp2(), torch.rsqrt(x * x + 1), x.pow(2)),
    lambda x: (x.sigmoid(), F.relu(x), F.softplus(x, beta=2), F.logsigmoid(x), F.silu(x), x.erf()),
    lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.elu(x), F.leaky_relu(x, 0.2)),
    lambda x: (x.clamp(min=0), torch.clamp(x, -1, 1), x.clamp_max(0.5), torch.sign(x), x.floor()),
    lambda x, y: (x.masked_fill(y > 0, -9), torch.where(x > y, x, 0.0), x.where(y > 0, y)),
    lambda x, y: (torch.max(x, y), torch.minimum(x, torch.tensor(0.5)), torch.tensor(2.0) - x),
    lambda x, y: (x.lerp(y, 0.25), x.mul(y).div(3).sub(y, alpha=2), x.ge(y) & ~x.eq(0), x.isnan()),
    lambda x: (x.sum(dim=-1), torch.mean(x, -1, True), x.amax(-1), torch.min(x), x.logsumexp(-1)),
    lambda x: (x.var(dim=-1), torch.std(x), x.std(unbiased=False), x.var(-1, correction=2)),
    lambda x: (*torch.var_mean(x.tanh(), dim=-1), torch.prod(x), torch.any(x > 1), x.argmax(-1)),
    lambda x: (x.norm(), x.norm(p=1, dim=-1), torch.linalg.vector_norm(x, ord=3)),
    lambda x: (torch.linalg.norm(x, dim=-1, keepdim=True), torch.norm(x, float("inf"))),
    lambda x: (x.softmax(-1), F.log_softmax(x, dim=-1), torch.softmax(x, 0), F.softmin(x, -1)),
    lambda x, y: (F.normalize(x, dim=-1), F.cosine_similarity(x, y, dim=-1), torch.dot(x, y)),
    lambda x, y: (F.layer_norm(x, x.shape[-1:], y), F.rms_norm(x, (x.size(-1),), eps=1e-6)),
    lambda x, y: (F.kl_div(x, y.softmax(-1), reduction="sum"), F.mse_loss(x, y)),
    lambda x, y, *, i: (F.cross_entropy(x, i, label_smoothing=0.1), F.cross_entropy(x, y.abs())),
    lambda x, *, i: (x.gather(-1, i.unsqueeze(-1)).squeeze(-1), F.one_hot(i, x.shape[-1])),
    lambda x: (x * x.detach(), ns.stop_gradient(x.sum()) * x, x.numel() * x.contiguous()),
    lambda x, y: ((x > 0).to(x.dtype), (x > 0).type_as(y), (y * 3).long(), torch.zeros_like(x)),
    lambda x, y: (torch.xlogy(x.abs(), y.abs()), torch.special.expit(x), torch.square(x)),
    lambda x, y: (F.hardtanh(x), (x / 9).atanh(), F.binary_cross_entropy_with_logits(x, y.abs())),
    lambda x, y: x * (x.shape == y.shape),
    lambda x: x * F.one_hot(x.argmax(-1), x.size(-1)),
    lambda x, y: (x * F.one_hot(y.argmax(-1), x.size(-1)))[x.argmax(-1)],
    lambda x: (F.mish(x), F.selu(x), F.celu(x), F.relu6(x), F.softsign(x), F.hardswish(x)),
    lambda x, y: (F.smooth_l1_loss(x, y), F.huber_loss(x, y, delta=0.5), F.l1_loss(x, y), x.frac()),
    lambda x, y: F.binary_cross_entropy_with_logits(x, y.abs(), y.data**2, pos_weight=y.data),
    lambda x, y: (F.binary_cross_entropy(y.sigmoid(), y.cos() ** 2), x.dist(y), x.addcmul(x, y)),
    lambda x, y, *, i: (F.nll_loss(x, i), F.cross_entropy(x, i, y.data.exp(), label_smoothing=0.1)),
    lambda x, *, i: x.new_zeros(x.shape).scatter_(-1, i.view(-1), 0.9) * x.view(-1),
    lambda x, y, *, i: (torch.einsum("...i,...i->...", x, y), x[i.div(2, rounding_mode="floor")]),
    lambda x, y: (x.max(-1).values, x.min(-1)[1], *y.max(0), x.max(-1, True)[0], x.max(y)),
    lambda x, y: (F.threshold(x, 0.1, 2), F.hardshrink(x), y.logit(0.1), x.clone().copy_(y)),
    lambda x, y: (x.masked_select(y > -1).mean(), torch.bucketize(x, torch.tensor([0.0, 1.0]))),
    lambda x, *, i: x.scatter_add(-1, i[None], x.max()[None]).to(x.device, non_blocking=True),
    lambda x: (x * torch.arange(x.size(-1), device=x.device), x / torch.arange(1, x.size(0) + 1)),
    lambda x: (torch.ones(x.shape) + x, torch.full(x.size(), 2) * x, torch.zeros(x.size(0)) - x),
    lambda x: (x * torch.linspace(0, 3, x.size(-1)), x * torch.tensor(x.size(-1))),
    lambda x, y: (y.sum(-1, True), y.std(-1, False), y.cos().argsort(-1, True)[0]),
    lambda x: (x.nan_to_num(1.0), x.exp().add(1).acosh()),
    fills, unpacks, asks,
]
# fmt: on
CASES = [
    pytest.param(function, put, id=f"line {function.__code__.co_firstlineno}")
    for table, put in ((IN_NUMPY, np.array), (IN_PYTORCH, torch.tensor))
    for function in table
]


def arguments(function):
    names = inspect.signature(function).parameters
    return [X, Y][: 1 + ("y" in names)], {"i": LABELS} if "i" in names else {}


@np.errstate(all="ignore")
def on_real_rows(function, put, rows, values):
    """Each result of the function itself, for one row after another."""
    found = []
    for k in range(len(rows[0])):
        mine = {name: put(value[k])[()] for name, value in values.items()}
        found.append(as_tuple(function(*(put(row[k]) for row in rows), **mine)))
    return [
        np.stack([np.squeeze(np.asarray(v)) for v in each]) for each in zip(*found, strict=True)
    ]


@on(GPU_CODE)
@pytest.mark.parametrize(("function", "put"), CASES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_results_are_those_of_real_rows(device, function, put):
    (rows, values), formula = arguments(function), ns.rowwise(function)
    right = on_real_rows(function, put, rows, values)
    here = formula(*map(device.put, rows), **device.put_all(values))
    for results in (formula.reference(*rows, **values), device.get_all(here)):
        for place, (got, wanted) in enumerate(zip(as_tuple(results), right, strict=True)):
            np.testing.assert_allclose(got, wanted, 1e-9, 1e-12, err_msg=f"result {place}")
            assert got.dtype in (wanted.dtype, np.float64)


@on(GPU_CODE)
@pytest.mark.parametrize(("function", "put"), CASES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_gradients_are_those_of_real_rows(device, function, put):
    """PyTorch's, with ties and zeros. For NumPy's spelling, differences in a row that has none."""
    (rows, values), formula = arguments(function), ns.rowwise(function)
    count = 2 if put is torch.tensor else 1
    rows, values = [row[:count] for row in rows], {n: v[:count] for n, v in values.items()}
    results = as_tuple(formula.reference(*rows, **values))
    dys = [normal(each.shape, np.float64, seed=k) for k, each in enumerate(results)]
    dy = tuple(map(device.put, dys)) if len(dys) > 1 else device.put(dys[0])
    found = formula.backward(dy, *map(device.put, rows), **device.put_all(values))
    right = (by_autograd if count == 2 else by_differences)(function, rows, values, dys)
    for got, wanted in zip(as_tuple(device.get_all(found)), right, strict=True):
        is_known = ~np.isnan(np.asarray(wanted))  # PyTorch has none for xlogy(0, 0), say
        np.testing.assert_allclose(got[is_known], np.asarray(wanted)[is_known], 1e-5, 1e-6)


def by_autograd(function, rows, values, dys):
    leaves = [torch.tensor(row, requires_grad=True) for row in rows]
    total = 0 * sum(leaf.sum() for leaf in leaves)
    for k in range(len(rows[0])):
        mine = {name: torch.tensor(value[k]) for name, value in values.items()}
        results = as_tuple(function(*(leaf[k] for leaf in leaves), **mine))
        total += sum((y * torch.tensor(dy[k])).sum() for y, dy in zip(results, dys, strict=True))
    return torch.autograd.grad(total, leaves)


def by_differences(function, rows, values, dys):
    def at(place, step):
        moved = [row + step * (k == place) for k, row in enumerate(rows)]
        return [np.float64(y) for y in on_real_rows(function, np.array, moved, values)]

    def slope(place, step):
        pairs = zip(at(place, step), at(place, -step), dys, strict=True)
        return sum(np.sum(np.where(a == b, 0, a - b) * dy) for a, b, dy in pairs) / 2e-6

    steps = 1e-6 * np.eye(rows[0].size)
    return [[[slope(place, step) for step in steps]] for place in range(len(rows))]
