"""Log-probabilities, entropy and divergences, against SciPy and PyTorch in float64."""

import math

import numpy as np
import pytest
import torch
from cases import (
    assert_close,
    bfloat16,
    coin_flips,
    combinations,
    float16,
    float32,
    float64,
    inf,
    nan,
    normal,
)
from devices import CPU, FORCED, GPU, GPU_CODE, OnHost, every_device, every_real_device, on
from formula_cases import as_tuple, check_formula, largest
from scipy import special, stats

import numbasoftmax as ns
from numbasoftmax import reference
from numbasoftmax.gpu.runtime.phantom import Phantom, programs

LOG3 = math.log(3)


def log_p(logits, temperature=1.0, mask=None, softcap=None):
    """With masked entries far below the rest, so that autograd meets no infinity."""
    dropped = logits == -inf if mask is None else (logits == -inf) | ~torch.tensor(mask)
    logits = torch.where(dropped, 0, logits)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    scaled = logits / torch.tensor(np.asarray(temperature, float64))[..., None]
    return torch.where(dropped, -1e4, scaled).log_softmax(-1)


def kl(p, q):
    return (p.exp() * (p - q)).sum(-1)


def in_pytorch(name, *rows, ids=None, return_entropy=False, beta=0.5, **options):
    p, *others = (log_p(row, **options) for row in rows)
    if name == "kl_divergence":
        return (kl(p, *others),)
    if name == "js_divergence":
        mixture = torch.logaddexp(p + math.log(beta), others[0] + math.log(1 - beta))
        return (beta * kl(p, mixture) + (1 - beta) * kl(others[0], mixture),)
    entropy = -kl(p, 0)
    if name == "entropy":
        return (entropy,)
    ids = torch.tensor(np.asarray(ids, np.int64))
    picked = p.gather(-1, ids.clamp(min=0)[..., None])[..., 0]
    return tuple(torch.where(ids == -100, 0, r) for r in (picked, entropy)[: 1 + return_entropy])


def assert_nats(got, expected):
    bounds = (1e-5, 2e-6) if got.dtype == float32 else (1e-12, 1e-14)
    np.testing.assert_allclose(got, expected, *bounds)


def check(device, name, *rows, gradient=True, **options):
    function, leaves = getattr(ns, name), [torch.tensor(row.astype(float64)) for row in rows]
    here, placed = [device.put(row) for row in rows], device.put_all(options)
    results = as_tuple(device.get_all(function(*here, **placed)))
    expected = in_pytorch(name, *(leaf.requires_grad_() for leaf in leaves), **options)
    own = as_tuple(function.reference(*rows, **options))
    for got, right, defined in zip(results, expected, own, strict=True):
        assert got.dtype == (float64 if rows[0].dtype == float64 else float32)
        assert_nats(got, right.detach())
        assert_nats(defined, right.detach())
        assert name == "log_probs" or not np.signbit(got).any()
    if gradient:
        dys = [normal(got.shape, got.dtype, seed=5 + k) for k, got in enumerate(results)]
        dy = tuple(map(device.put, dys))
        found = function.backward(dy if len(dy) > 1 else dy[0], *here, **placed)
        right = torch.autograd.grad(expected, leaves, [torch.tensor(dy).double() for dy in dys])
        for got, row, each in zip(as_tuple(device.get_all(found)), rows, right, strict=True):
            assert got.dtype == row.dtype
            assert_close(got, each.numpy(), largest(each.numpy()))
    return results


def call_of(name, shape, dtype=float32):
    rows = [normal(shape, dtype, seed) for seed in range(1 + name.endswith("divergence"))]
    ids = np.arange(shape[0]) * 7 % shape[-1]
    ids[1::4] = -100
    return rows, {"log_probs": {"ids": ids, "return_entropy": True}}.get(name, {})


NAMES = ["log_probs", "entropy", "kl_divergence", "js_divergence"]


@every_device
@combinations("name dtype", NAMES, [float32, float64, bfloat16], quick=lambda _, t: t == float32)
def test_masked_vocabularies_with_a_temperature_for_each_row(device, name, dtype):
    rows, options = call_of(name, (4, 37), dtype)
    mask = coin_flips((4, 37))
    mask[:, ::7] = True  # the ids
    for row in rows:
        row[~mask], row[:, 3] = nan, -inf
    options |= {"log_probs": {"softcap": 3.0}, "js_divergence": {"beta": 0.1}}.get(name, {})
    check(device, name, *rows, mask=mask, temperature=np.array([0.3, 1, 2, 9]), **options)


@on(*FORCED, sanitize=True)
@combinations("name", NAMES, quick=lambda name: name == "js_divergence")
def test_every_strategy(device, name):
    rows, options = call_of(name, (9, device.width + device.width % 8 * 7), bfloat16)
    check(device, name, *rows, **options)


@every_real_device
@combinations(
    "name width",
    NAMES,
    [151_936, 1000, 50_257, 1_000_003],
    quick=lambda name, width: (name, width) == ("kl_divergence", 151_936),
)
def test_near_equal_rows_far_from_0(device, name, width):
    rows, options = call_of(name, (6, width))
    rows[0] *= np.array([0.01, 0.3, 1, 1, 3, 10], float32)[:, None]
    if len(rows) > 1:
        rows[1] = rows[0] + rows[1] * np.array([1e-4, 1e-2, 1e-3, 1, 1e-3, 1e-2], float32)[:, None]
        rows[1] -= np.array([0, 50, 0, 3, -700, 0], float32)[:, None]
    rows[0] += np.array([0, 100, 1000, -1e4, 30, 0], float32)[:, None]
    check(device, name, *rows, gradient=False, temperature=0.7, **options)


@every_device
@pytest.mark.parametrize("name", NAMES[2:])
def test_a_row_is_exactly_0_from_itself(device, name):
    x = device.put(normal((6, device.size(5000, 37))) * 3 + 20)
    assert not device.get(getattr(ns, name)(x, x, temperature=0.7)).any()


@every_real_device
def test_scipy_agrees(device):
    p, q = normal((4, 37)), normal((4, 37), seed=1)
    first, second = (special.softmax(each.astype(float64), -1) for each in (p, q))
    assert_nats(device.get(ns.entropy(device.put(p))), stats.entropy(first, axis=-1))
    got = ns.kl_divergence(device.put(p), device.put(q))
    assert_nats(device.get(got), stats.entropy(first, second, axis=-1))


@every_device
def test_0_times_minus_infinity(device):
    x = device.put(np.array([0, LOG3, -inf], float32))
    assert_close(device.get(ns.entropy(x)), 0.562335)
    assert_close(device.get(ns.entropy.backward(1.0, x)), [0.205990, -0.205990, 0])


@every_device
def test_a_gap_that_overflows_16_bits(device):
    assert device.get(ns.entropy(device.put(np.array([60000, -60000], float16)))) == 0


@every_device
def test_log_probabilities_are_not_rounded_to_the_logits_type(device):
    got = ns.log_probs(device.put(np.array([24, 9, 3.5], bfloat16)), 0, temperature=0.7)
    assert device.get(got).dtype == float32
    assert_close(device.get(got), -4.941487e-10)


@every_device
def test_tokens_that_one_side_rules_out_or_both(device):
    p = np.array([[0, LOG3, -inf], [0, -200, -inf], [0, -inf, -inf], [nan, 0, 0]], float32)
    q = np.array([[LOG3, 0, -inf], [0, -inf, -inf], [0, 0, -inf], [0, 0, -inf]], float32)
    p, q, dy = map(device.put, (p, q, np.array([1, 0, 1, 0], float32)))
    assert_close(device.get(ns.kl_divergence(p, q)), [0.549306, inf, math.log(2), nan])
    dp, dq = device.get_all(ns.kl_divergence.backward(dy, p, q))
    assert_close(dp, [[-0.411980, 0.411980, 0], [0] * 3, [0] * 3, [0] * 3])
    assert_close(dq, [[0.5, -0.5, 0], [0] * 3, [-0.5, 0.5, 0], [0] * 3])


@every_device
def test_a_softcap_does_not_revive_padding(device):
    x = device.put(np.array([0, 0, -inf], float32))
    assert_close(device.get(ns.log_probs(x, 0, softcap=2)), -math.log(2))
    assert_close(device.get(ns.log_probs.backward(1.0, x, 0, softcap=2)), [0.5, -0.5, 0])


@every_device
@pytest.mark.parametrize("name", NAMES)
def test_special_rows(device, name):
    """NaN, +inf, only -inf, all masked, and NaN with a dy of 0. It shares its kernels above."""
    rows, options = call_of(name, (5, 37))
    rows[0][0, 3], rows[0][1, 3], rows[0][2], rows[0][4] = nan, inf, -inf, nan
    mask = np.arange(5)[:, None] != np.full(37, 3)
    if options:
        options |= {"ids": np.zeros(5, int), "softcap": None}
    options = device.put_all(options | {"mask": mask, "temperature": np.ones(5)})
    function, here = getattr(ns, name), [device.put(row) for row in rows]
    *picked, nats = as_tuple(device.get_all(function(*here, **options)))
    assert_close(nats, [nan, nan, nan, 0, nan])
    for each in picked:
        assert_close(each, [nan, nan, nan, -inf, nan])
    dy = device.put(np.array([1, 1, 1, 1, 0], float32))
    for got in as_tuple(function.backward((dy, dy) if picked else dy, *here, **options)):
        assert not device.get(got)[3:].any()
    assert np.isnan(device.get(as_tuple(got)[0])[0]).all() or name == "kl_divergence"


@every_device
def test_at_temperature_0_the_maxima_share_the_mass(device):
    p, q = device.put(np.array([[1, 1, 0]] * 2, float32)), np.array([[2, 2, 2], [2, 0, 0]], float32)
    assert_close(device.get(ns.entropy(p, temperature=0.0)), [math.log(2)] * 2)
    got = ns.kl_divergence(p, device.put(q), temperature=0.0)
    assert_close(device.get(got), [math.log(1.5), inf])


@on(GPU_CODE, sanitize=True)
def test_a_bad_id_on_a_gpu_spoils_its_own_row_only(device):
    x, ids = device.put(np.zeros((4, 2), float32)), device.put(np.array([2, 1, -1, -100]))
    assert_close(device.get(ns.log_probs(x, ids)), [nan, -math.log(2), nan, 0])
    got = device.get(ns.log_probs.backward(1.0, x, ids))
    assert_close(got, [[nan, nan], [-0.5, 0.5], [nan, nan], [0, 0]])


@on(GPU_CODE)
def test_another_axis_and_ids_on_the_host(device):
    x, ids = normal((2, 5, 3)), np.array([[0, 4, 7], [1, 2, 3]])
    got = ns.log_probs(device.put(x), ids.view(OnHost), 1, ignore_index=7)
    right = np.take_along_axis(special.log_softmax(x.astype(float64), 1), ids[:, None] % 5, 1)[:, 0]
    assert_close(device.get(got), np.where(ids == 7, 0, right))


@every_device
@combinations(
    "dtype options",
    [bfloat16, float64],
    [{}, {"return_entropy": True, "temperature": 0.7, "softcap": 3.0}, {"top_k": 4}],
    quick=lambda dtype, options: dtype == bfloat16 and not options,
)
def test_several_ids_give_what_each_does_alone(device, dtype, options):
    x, mask = normal((4, 11), dtype), coin_flips((4, 11))
    ids = np.array([[0, 3, 3], [10, -100, 1], [-100] * 3, [5, 6, 7]])
    x[2], x[3, 5] = nan, -inf
    here = device.put(x), device.put(ids)
    got = as_tuple(device.get_all(ns.log_probs(*here, mask=device.put(mask), **options)))
    alone = [as_tuple(ns.log_probs.reference(x, each, mask=mask, **options)) for each in ids.T]
    assert got[0].dtype == np.promote_types(dtype, float32)
    assert_close(got[0], np.stack([each[0] for each in alone], -1), 1)
    if len(got) > 1:
        assert_close(got[1], alone[0][1], 1)
    dy, options = normal(ids.shape), options | {"return_entropy": False}
    dx = device.get(ns.log_probs.backward(device.put(dy), *here, mask=device.put(mask), **options))
    parts = (
        ns.log_probs.backward(dy[:, k], x.astype(float64), ids[:, k], mask=mask, **options)
        for k in range(3)
    )
    assert_close(dx, sum(parts), 1)


def test_cpu_ids_with_the_axis_keep_it_even_for_one():
    x = normal((3, 5))
    assert ns.log_probs(x, [[0], [1], [2]]).shape == (3, 1)
    assert ns.log_probs(x, [[0, 1, 2, 1, 0]], 0).shape == (1, 5)


@every_device
def test_top_k_orders_ties_and_special_values(device):
    x = np.array([[1, nan, 3, 3, inf, -inf], [-0.0, 0, -inf, -inf, -0.0, -1]], float32)
    values, ids = device.run("top_k", x=x, k=6)
    assert ids.dtype == np.int64 and ids.tolist() == [[1, 4, 2, 3, 0, 5], [0, 1, 4, 5, 2, 3]]
    np.testing.assert_array_equal(values, np.take_along_axis(x, ids, -1), strict=True)
    assert np.signbit(values[1, :3]).tolist() == [True, False, True]
    mask = np.array([[1, 0, 0, 0, 0, 1], [0] * 6], bool)
    values, ids = device.run("top_k", x=x, k=3, mask=mask)
    assert ids.tolist() == [[0, 5, -1], [-1] * 3]
    assert values.tolist() == [[1, -inf, -inf], [-inf] * 3]


@every_real_device
@combinations("dtype k axis", [bfloat16, float32, float16, float64], [1024, 1, 70], [-1, 0])
def test_top_k_is_the_start_of_a_stable_sort(device, dtype, k, axis):
    x = normal((3, 5003) if axis else (5003, 3), dtype)
    values, ids = device.run("top_k", x=x, k=k, axis=axis)
    order = np.argsort(-x.astype(float64), axis, kind="stable").take(range(k), axis)
    np.testing.assert_array_equal(ids, order)
    np.testing.assert_array_equal(values, np.take_along_axis(x, order, axis), strict=True)


def test_cpu_top_k_of_nothing():
    assert [each.shape for each in ns.top_k(normal((4, 5)), 0, 0)] == [(0, 5)] * 2
    assert [each.shape for each in ns.top_k(normal((0, 5)), 2)] == [(0, 2)] * 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ns.log_probs(x, [0, 5]), ValueError, r"ids holds 5, but must lie in \[0, 5\)"),
        (lambda x: ns.log_probs(x, [0, -1]), ValueError, "ids holds -1"),
        (lambda x: ns.log_probs(x, [0.0, 1.0]), ValueError, "must be integers"),
        (lambda x: ns.log_probs(x, [0, 1, 2]), ValueError, "ids has shape"),
        (lambda x: ns.log_probs(x, [[0, -100, 5]]), ValueError, "ids holds 5"),
        (lambda x: ns.log_probs(x, [[0.0, 1.0]]), ValueError, "must be integers"),
        (lambda x: ns.top_k(x, 6), ValueError, "k is 6, but must be at most 5"),
        (lambda x: ns.top_k(x, 1025), ValueError, "k is 1025"),
        (lambda x: ns.top_k(x, -1), ValueError, "k is -1"),
        (lambda x: ns.top_k(x, 2.0), TypeError, "must be an integer"),
        (lambda x: ns.top_k(x, 2, None), ValueError, "needs one axis"),
        (lambda x: ns.top_k(x[0, 0], 1), ValueError, "must have an axis"),
        (lambda x: ns.log_probs(x, [0, 1], softcap=0), ValueError, "positive and finite"),
        (lambda x: ns.log_probs(x, [0, 1], softcap=inf), ValueError, "positive and finite"),
        (lambda x: ns.entropy(x, temperature=-1), ValueError, "temperature"),
        (lambda x: ns.entropy(x, temperature=[1, nan]), ValueError, "temperature"),
        (lambda x: ns.js_divergence(x, x, beta=0), ValueError, "use kl_divergence"),
        (lambda x: ns.js_divergence(x, x, beta=1), ValueError, "use kl_divergence"),
        (lambda x: ns.kl_divergence(x, x[:, :3]), ValueError, "p has shape .* and q has shape"),
        (lambda x: ns.sparsemax.backward(x, x, out=x), TypeError, "takes out"),
    ],
)
def test_a_wrong_call(call, error, message):
    with pytest.raises(error, match=message):
        call(normal((2, 5)))


@on(GPU_CODE)
def test_a_formula_may_call_them(device):
    @ns.rowwise
    def objective(p, q, *, token):
        return ns.log_probs(p, token) + 0.1 * ns.entropy(p) - ns.kl_divergence(p, q, temperature=2)

    p, q, token = normal((3, 9)), normal((3, 9), seed=1), np.array([1, -100, 8])
    right = ns.log_probs.reference(p, token) + 0.1 * ns.entropy.reference(p)
    got = objective(device.put(p), device.put(q), token=device.put(token))
    assert_close(device.get(got), right - ns.kl_divergence.reference(p, q, temperature=2), 4)


@pytest.mark.parametrize("name", NAMES)
def test_the_logits_are_read_once_and_nothing_else_is_as_large(name):
    rows, options = call_of(name, (4096, 1))
    [program] = programs(
        getattr(ns, name), *[Phantom((4096, 151_936), "bfloat16")] * len(rows), **options
    )
    once = program.plan.strategy != "streamed" or len(program.placed.job.operation.rounds) == 1
    assert once and not program.placed.job.get("out") and not program.scratch


SIGNED = [
    ([-inf, -inf], [1, 1]),
    ([0, 0], [1, -1]),
    ([0, 0], [0, 0]),
    ([inf, 0], [-1, 1]),
    ([inf, inf], [1, -1]),
    ([inf, 0], [0, 1]),
    ([nan, 0], [0, 1]),
    ([nan, 0], [1, 1]),
    ([0, 0], [inf, 1]),
    ([0, 0], [nan, 1]),
    ([1000, 1001], [3, -2]),
    ([-1000, -1001], [1e-3, 5]),
]


@every_device
@combinations("return_sign", [True, False], quick=bool)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logsumexp_with_weights_is_scipys(device, return_sign):
    x, b = (np.array(column, float32) for column in zip(*SIGNED, strict=True))
    got = ns.logsumexp(device.put(x), b=device.put(b), return_sign=return_sign)
    right = special.logsumexp(x.astype(float64), -1, b.astype(float64), return_sign=return_sign)
    for ours in (device.get_all(got), reference.logsumexp(x, b=b, return_sign=return_sign)):
        for each, expected in zip(as_tuple(ours), as_tuple(right), strict=True):
            assert_close(each, expected, 1)


@on(GPU_CODE)
def test_logsumexp_broadcasts_its_weights_and_takes_a_type(device):
    x, b = normal((3, 4, 5), bfloat16), np.abs(normal((4, 1)))
    got = device.get(ns.logsumexp(device.put(x), (1, 2), b=b.view(OnHost), keepdims=True))
    assert got.dtype == float32
    assert_close(got, special.logsumexp(x.astype(float64), (1, 2), b, keepdims=True))
    wide = device.get(ns.logsumexp(device.put(x), dtype="float32"))
    assert wide.dtype == float32
    assert_close(wide, special.logsumexp(x.astype(float64), -1))
    size, sign = device.get_all(
        ns.logsumexp(device.put(np.float32([[0], [-inf]])), return_sign=True)
    )
    assert (size.tolist(), sign.tolist()) == ([0, -inf], [1, 0])


@ns.rowwise
def soft_loss(x, targets):
    return -np.sum(targets * ns.log_softmax(x))


@on(CPU, *FORCED[2:5] if not GPU else FORCED)
def test_a_weighted_sum_of_log_probabilities_takes_one_round(device):
    shape = (2, 70_001 if device is CPU else device.width)
    check_formula(device, soft_loss, normal(shape), np.abs(normal(shape, seed=1)), gradient=False)
    [program] = programs(soft_loss, Phantom(shape), Phantom(shape))
    assert len(program.placed.job.operation.rounds) == 1
