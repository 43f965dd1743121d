"""Inside a formula, the library's functions give what they give on real arrays."""

import numpy as np
import pytest
import torch
from cases import normal
from devices import GPU_CODE, on
from formula_cases import as_tuple

import numbasoftmax as ns
import numbasoftmax.torch as nst
from numbasoftmax.graph.evaluate import evaluate
from numbasoftmax.graph.gradients import gradient, seeds_of

X, Y = normal((2, 4, 9), np.float64)
KEEP = np.random.default_rng(0).random(X.shape) < 0.6
KEEP[1], KEEP[2] = False, True
LABELS = np.array([3, 0, 6, 2])


@ns.rowwise
def mixture(x, y):
    places = ns.positions(x) * (x > y) + np.argmax(x)
    scans = np.cumsum(x) + np.cumprod(y) + np.logaddexp.accumulate(x) + np.maximum.accumulate(y)
    return scans + places + x.var() + y.min() + x[2], x.size + np.sum(ns.softmax(y) * x)


@ns.rowwise
def ends(x, y):
    x = np.where(y > 0.5, np.nan, np.where(y < -0.5, -np.inf, x))
    return np.argsort(x)[-7:], np.argsort(x)[:7], np.where(y[np.argsort(y)[:2]] < 9, y.mean(), 0)


MASKED = [
    lambda x, y, **keep: ns.entropy(x, temperature=0.5, **keep),
    lambda x, y, **keep: ns.kl_divergence(x, y, **keep),
    lambda x, y, **keep: ns.js_divergence(x, y, **keep),
    lambda x, y, **keep: ns.sparsemax(x, **keep),
    lambda x, y, **keep: ns.log_probs(x, 2, return_entropy=True, **keep),
    lambda x, y, **keep: ns.logsumexp(x, b=y * y, **keep),
    lambda x, y, **keep: mixture(x, y, **keep),
    lambda x, y, **keep: ends(x, y, **keep),
    lambda x, y, **keep: ns.top_k(x, 7, **keep),
    lambda x, y, **keep: ns.top_log_probs(x, 7, temperature=0.5, **keep),
]


def gradients(formula, rows, mask):
    graph = formula.bind(rows, {})[0]
    derived = gradient(graph, graph.inputs[:2])
    seeds = seeds_of(derived, graph, (name in graph.rows for name in graph.results))
    results = evaluate(graph, dict(zip(graph.inputs, rows, strict=True)), mask).values()
    dys = {name: Y[:, : each.shape[1]] for name, each in zip(seeds, results, strict=True)}
    return list(evaluate(derived, dict(zip(graph.inputs, rows, strict=True)) | dys, mask).values())


@pytest.mark.parametrize("call", MASKED, ids=range(len(MASKED)))
def test_a_mask_inside_is_the_mask_of_that_call(call):
    """The arguments come from reductions, which the mask must not reach."""
    inside = ns.rowwise(lambda x, y, keep: call(x - x.mean(), y / y.std(), mask=keep))
    outside, plain = (
        ns.rowwise(lambda x, y: call(x, y)),
        ns.rowwise(lambda x, y, keep: call(x, y, mask=keep)),
    )
    right = outside.reference(X - X.mean(-1)[:, None], Y / Y.std(-1)[:, None], mask=KEEP)
    np.testing.assert_allclose(
        *(np.column_stack(as_tuple(each)) for each in (inside.reference(X, Y, KEEP), right)), 1e-9
    )
    spoilt = np.where(KEEP, X, np.nan)
    found = gradients(plain, [spoilt, Y, KEEP], KEEP | True)
    np.testing.assert_allclose(found, gradients(outside, [spoilt, Y], KEEP), 1e-9, 1e-12)


# fmt: off
CALLS = [
    lambda x, y, i: (ns.softmax(x, lengths=i), ns.entropy(x, lengths=i + 1)),
    lambda x, y, i: (ns.softmax_backward(y, x, temperature=2), ns.log_softmax_backward(y, -x * x)),
    lambda x, y, i: (nst.softmax(x, -1, temperature=0.5), nst.logsumexp(x, keepdim=True)[..., 0]),
    lambda x, y, i: (nst.entropy(x), nst.kl_divergence(x, y), nst.log_probs(x, i), nst.entmax15(y)),
    lambda x, y, i: nst.cross_entropy(x, i, reduction="none", label_smoothing=0.1),
]
# fmt: on


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("soft", [False, True])
def test_the_loss_takes_its_options_from_arguments(reduction, soft):
    def loss(x, y, *, i, eps, cap):
        options = {"label_smoothing": eps, "softcap": cap, "z_loss": cap, "reduction": reduction}
        labels = y * y if soft else i
        return ns.cross_entropy_with_grad(x, labels, weight=1 + y * y, grad_scale=cap, **options)

    formula, values = ns.rowwise(loss), {"eps": 0.1, "cap": 3.0}
    right = zip(
        *(loss(x, y, i=i, **values) for x, y, i in zip(X, Y, LABELS, strict=True)), strict=True
    )
    for got, wanted in zip(formula.reference(X, Y, i=LABELS, **values), right, strict=True):
        np.testing.assert_allclose(got, wanted, 1e-9, 1e-12)
    with pytest.raises(ValueError, match="eps"):
        formula(X, Y, i=LABELS, eps=1.5, cap=3.0)


@pytest.mark.parametrize("call", CALLS, ids=range(len(CALLS)))
def test_a_call_inside_is_the_call_outside(call):
    found = ns.rowwise(lambda x, y, *, i: call(x, y, i)).reference(X, Y, i=LABELS)
    right = call(*map(torch.tensor, (X, Y, LABELS)))
    for got, wanted in zip(as_tuple(found), as_tuple(right), strict=True):
        np.testing.assert_allclose(got, wanted, 1e-9, 1e-12)


def penalised(x, y, *, seed, step, t):
    settings = {"temperature": t, "top_p": 0.9, "seed": seed, "offset": step}
    return ns.sample(x - 0.1 * y, **settings, return_log_prob=True)


@on(GPU_CODE)
@pytest.mark.parametrize("seed", [2**63 + 5, np.array([7, 8, 7, 9])], ids=["shared", "each"])
def test_a_draw_inside_gives_the_token_that_it_gives_outside(device, seed):
    values = {"seed": seed, "step": 3, "t": np.array([1, 0, 2, 0.5])}
    formula, right = ns.rowwise(penalised), penalised(X, Y, **values)
    found = device.get_all(formula(device.put(X), device.put(Y), **device.put_all(values)))
    for token, log_prob in (found, formula.reference(X, Y, **values)):
        np.testing.assert_array_equal(token, right[0], strict=True)
        np.testing.assert_allclose(log_prob, right[1], 1e-9)


def test_a_draw_from_a_short_row_has_a_gradient():
    @nst.rowwise
    def draw(x, *, seed):
        values, ids = x.topk(4)
        place, log_prob = nst.sample(values, seed=seed, return_log_prob=True)
        return ids[place], log_prob

    x = torch.tensor(X, requires_grad=True)
    (token, log_prob), (values, ids) = draw(x, seed=torch.tensor(LABELS)), x.topk(4)
    place, right = nst.sample(values, seed=torch.tensor(LABELS), return_log_prob=True)
    torch.testing.assert_close(token, ids[range(4), place])
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (log_prob, right)))


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: ns.sample(x), "seed as a keyword-only argument"),
        (lambda x: nst.sample(x), "seed as a keyword-only argument"),
        (lambda x: ns.sample(x, seed=1) + ns.sample(x, seed=2), "a formula for each draw"),
        (lambda x: ns.sample(x, seed=1, temperature=x.std()), "logits / t"),
    ],
)
def test_a_draw_that_no_kernel_can_make_is_refused(function, advice):
    with pytest.raises(TypeError, match=advice):
        ns.rowwise(function)(X)
