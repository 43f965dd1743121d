"""Top-k, top-p and min-p against a sort in float64, and `top_log_probs`."""

import numpy as np
import pytest
import torch
from cases import (
    FLOATS,
    assert_close,
    bfloat16,
    coin_flips,
    combinations,
    float32,
    float64,
    inf,
    nan,
    normal,
)
from devices import (
    CPU,
    FORCED,
    GPU,
    GPU_CODE,
    OnHost,
    every_device,
    every_library,
    every_real_device,
    on,
)

import numbasoftmax as ns
from numbasoftmax import reference
from numbasoftmax.gpu.planning.plan import forced
from numbasoftmax.gpu.runtime.phantom import Phantom, programs


def settings(rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Arrays of one type, so that the tests share their kernels."""
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    given = {
        n: np.resize(np.asarray(v, int if n == "top_k" else float), rows) for n, v in given.items()
    }
    return given | {"temperature": given["temperature"][:, None]}


def requests(rows, width):
    return settings(
        rows,
        temperature=[0.7, 1, 0, 3, 1e-3, 1, 50],
        top_k=[0, 5, 1, width // 3, -1],
        top_p=[0.9, 1, 0.5, 0.999, 0, 0.2],
        min_p=[0, 0, 0.05, 0, 1e-6, 0, 0, 1],
    )


def assert_keeps(device, x, **given):
    """`top_k` is exact, and the other two may err by 1e-5."""
    got = device.run("log_softmax", x=x, **given).astype(float64)
    top_p, min_p = given["top_p"], given["min_p"]
    fewest, most = (
        reference.log_softmax(x, **given | {"top_p": p, "min_p": np.minimum(m, 1)}) > -inf
        for p, m in [
            (np.where(top_p < 1, top_p - 1e-5, 1), min_p * (1 + 1e-5)),
            (np.minimum(top_p + 1e-5, 1), min_p * (1 - 1e-5)),
        ]
    )
    plain = {name: given[name] for name in ("temperature", "bias") if name in given}
    with np.errstate(over="ignore"):
        visible = reference.log_softmax(x, mask=most, **plain).astype(x.dtype) > -inf
    kept = got > -inf
    assert not (fewest & visible & ~kept).any() and not (kept & ~most).any()
    assert_close(got.astype(x.dtype), reference.log_softmax(x, mask=kept, **plain), 1)


@every_device
@combinations("dtype", FLOATS, quick=lambda dtype: dtype in (float32, bfloat16))
def test_one_call_serves_requests_that_differ(device, dtype):
    rows = device.size(120, 10)
    assert_keeps(device, normal((rows, 72), dtype), **requests(rows, 72))


@on(*FORCED, sanitize=True)
@combinations("dtype", [float32, bfloat16], quick=lambda dtype: dtype == float32)
def test_every_strategy(device, dtype):
    width = device.width // 8 * 8
    assert_keeps(device, normal((5, width), dtype), **requests(5, width))


def hard_rows(width):
    rng, ramp = np.random.default_rng(0), np.arange(width, dtype=float)
    rows = {
        "flat": np.zeros(width),
        "two values": rng.integers(0, 2, width),
        "signed zeros": np.where(ramp % 2, 0.0, -0.0),
        "neighbours": 1 + rng.permutation(width) * 2.0**-23,
        "subnormal": rng.integers(-99, 99, width) * 2.0**-149,
        "every size": rng.choice([-1, 1], width) * 2.0 ** rng.uniform(-120, 120, width),
        "far from 0": normal(width) + 1e4,
        "a few possible": np.where(ramp % (width // 3), -inf, ramp / width),
        "masked by a large number": np.where(ramp % 9, -1e9, normal(width)),
        "masked by the lowest": np.where(ramp % 9, np.finfo(float32).min, normal(width)),
        "a power law": rng.permutation(-1.05 * np.log(ramp + 1)),
    }
    return np.array(list(rows.values()), float32)


@every_device
@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1), (20, 1), (71, 1), (0, 0.9), (20, 0.5)])
def test_hard_rows(device, top_k, top_p):
    x = hard_rows(72)
    assert_keeps(device, x, **settings(len(x), 1, top_k, top_p))


@on(GPU_CODE, sanitize=True)
def test_chunks_that_are_skipped_hide_nothing(device):
    """Each thread has several chunks, and a NaN lies among the least likely tokens."""
    x = hard_rows(device.size(2000, 300))[[1, 7, 10, 10]]
    x[-1, x[-1].argmin()], given = nan, settings(4, 0.7, [200, 9, 0, 5], [1, 1, 0.9, 0.9])
    with forced(strategy="streamed", threads=32, vectors=1, blocks=device.size(2, 1)):
        assert_keeps(device, x[:3], **{name: value[:3] for name, value in given.items()})
        assert np.isnan(device.run("log_softmax", x=x, **given)[-1]).all()
        assert programs(ns.log_softmax, x, **given)[0].plan.chunk_maxes > 1


@every_real_device
def test_a_nan_among_the_least_likely_tokens_of_a_wide_row_is_not_skipped(device):
    x = normal((3, 5003))
    x[0, 2500], x[1, -1] = nan, nan
    y = device.run("log_softmax", x=x, **settings(3, 0.7, 5, 0.9))
    assert np.isnan(y).all(-1).tolist() == [True, True, False]


@every_real_device
@pytest.mark.parametrize(("width", "top_k"), [(50_257, 5_000), (1_000_000, 40_000)])
def test_wide_rows(device, width, top_k):
    x = hard_rows(width)[[0, 3, 8, 10] if width > 10**5 else slice(None)]
    assert_keeps(device, x, **settings(len(x), 1, [top_k, 0, top_k], [1, 0.95, 0.9]))


@on(*GPU, sanitize=True)
@combinations("width dtype", [8_000, 32_000, 128_256, 262_144], [float32, bfloat16])
def test_vocabularies(device, width, dtype):
    assert_keeps(device, normal((7, width), dtype), **requests(7, width))


@every_device
def test_a_filter_never_removes_everything(device):
    for dtype in (float32, bfloat16):
        x = np.tile(np.arange(72).astype(dtype), (3, 1))
        y = device.run("log_softmax", x=x, **settings(3, top_p=[1e-9, 0, 1], min_p=[0, 0, 1]))
        assert (y[:, -1] == 0).all() and (y[:, :-1] == -inf).all()


@every_device
def test_top_k_past_the_vocabulary_is_no_filter(device):
    x = normal((4, 5))
    y = device.run("log_softmax", x=x, **settings(4, top_k=[5, 6, 2**32 + 1, -1]))
    assert_close(y, reference.log_softmax(x), 1)


@every_device
def test_special_rows_are_as_in_softmax(device):
    x = np.zeros((3, 72), float32)
    x[0, 7], x[1, 7], x[2] = nan, inf, -inf
    assert np.isnan(device.run("log_softmax", x=x, **settings(3, 1, 3, 0.5))).all()


@every_device
@combinations("option", ["mask", "bias", "lengths", "axis"])
def test_beside_the_other_options(device, option):
    x, given = normal((8, 8)), {"top_k": 2**40, "top_p": 0.8, "min_p": 0.01, "temperature": 0.5}
    values = {"mask": coin_flips(x.shape), "bias": normal(8, seed=1), "lengths": np.arange(8)}
    given[option] = values.get(option, 0)
    if option == "bias" and device is CPU:
        given["top_k"] = 3
    assert_close(device.run("softmax", x=x, **given), reference.softmax(x, **given))


@every_device
def test_log_probs_treat_the_kept_set_as_a_constant_mask(device):
    x, given = normal((6, 40)), {"top_k": 9, "top_p": 0.9, "temperature": 0.7}
    ids = np.argsort(-x)[np.arange(6), [0, 1, 2, 0, 30, 0]]
    ids[-1], kept = -100, reference.softmax(x, **given) > 0
    dys, masked = (normal(6, seed=1), normal(6, seed=2)), {"mask": kept, "temperature": 0.7}
    right = ns.log_probs.reference(x, ids, return_entropy=True, **masked)
    assert right[0][4] == -inf
    got = device.run("log_probs", logits=x, ids=ids, return_entropy=True, **given)
    theirs = ns.log_probs.reference(x, ids, return_entropy=True, **given)
    for found, computed, expected in zip(got, theirs, right, strict=True):
        assert_close(found, expected, 1)
        np.testing.assert_allclose(computed, expected, atol=1e-14)

    leaf = torch.tensor(x.astype(float64), requires_grad=True)
    logs = torch.log_softmax(torch.where(torch.tensor(kept), leaf / 0.7, -1e4), -1)
    counts = torch.tensor(kept[np.arange(6), ids % 40] & (ids >= 0))
    total = logs[range(6), ids % 40] * counts * torch.tensor(dys[0])
    total -= (logs.exp() * logs).sum(-1) * torch.tensor(dys[1] * (ids >= 0))
    placed = tuple(map(device.put, dys)), device.put(x), device.put(ids)
    dx = ns.log_probs.backward(*placed, return_entropy=True, **given)
    assert_close(device.get(dx), torch.autograd.grad(total.sum(), leaf)[0].numpy(), 1)


BAD = [("top_k", -2), ("top_p", -0.1), ("top_p", 1.5), ("top_p", nan), ("min_p", 2), ("min_p", -1)]


@pytest.mark.parametrize(("name", "value"), [*BAD, ("top_k", 2.5)])
def test_a_bad_setting_on_the_host_is_refused(name, value):
    for function in (ns.softmax, ns.log_softmax, ns.sample):
        for given in (value, np.array([1, value])):
            with pytest.raises(ValueError, match=name):
                function(np.zeros((2, 3)), **{name: given})


@on(GPU_CODE)
@pytest.mark.parametrize(("name", "value"), BAD)
def test_a_bad_setting_on_a_gpu_spoils_its_own_row(device, name, value):
    x, given = normal((3, 72)), settings(3, 1, 5, 0.9)
    right = reference.log_softmax(x, **given)
    given[name][1], right[1] = value, nan
    assert_close(device.run("log_softmax", x=x, **given), right, 1)
    with pytest.raises(ValueError, match=name):
        device.run("log_softmax", x=x, **given | {name: given[name].view(OnHost)})


def test_a_new_value_compiles_nothing():
    logits = Phantom((64, 128_256), "bfloat16")
    kernels = {
        programs(ns.sample, logits, seed=seed, **given)[0].launches[0].kernel
        for seed, given in enumerate(
            [{"top_k": 50}, {"top_p": 0.9, "temperature": 0.7}, {"min_p": 0.1, "temperature": 0}]
        )
    }
    assert len(kernels) == 1


def test_a_row_past_the_limit_is_refused():
    x = np.broadcast_to(float32.type(0), 2**24 + 1)
    for call in (ns.sample, lambda x: ns.top_log_probs(x, 1), lambda x: ns.softmax(x, top_k=2)):
        with pytest.raises(ValueError, match="up to 16777216"):
            call(x)


def assert_lists(device, x, k, **given):
    logs = reference.log_softmax(x, **given)
    order = np.argsort(np.where(logs > -inf, -x.astype(float64), inf), kind="stable")[..., :k]
    right = np.take_along_axis(logs, order, -1)
    log_probs, ids = device.run("top_log_probs", logits=x, k=k, **given)
    assert ids.dtype == np.int64 and log_probs.dtype == np.promote_types(x.dtype, float32)
    np.testing.assert_array_equal(ids, np.where(right > -inf, order, -1))
    assert_close(log_probs, right, 1)


@every_library
def test_top_log_probs_lists_ties_by_id(device):
    assert_lists(device, np.round(normal((2, 3, 72))), device.size(64, 5))
    assert_lists(device, normal(72), 1)


@on(CPU, *FORCED, sanitize=True)
def test_top_log_probs_in_every_strategy(device):
    x = np.round(normal((9, device.width))).astype(bfloat16)
    temperature = np.resize([0.7, 0, 3], (9, 1))
    assert_lists(device, x, 4, mask=coin_flips(x.shape), temperature=temperature)


@every_real_device
def test_top_log_probs_of_hard_rows(device):
    assert_lists(device, hard_rows(50_257)[[0, 1, 3, 6, 7, 10]], 20)


@every_device
def test_top_log_probs_pads(device):
    lowest = np.finfo(float32).min
    x = np.array([[0, -inf, 0, lowest], [-inf] * 4, [0, nan, 1, 2], [0, inf, 1, 2]], float32)
    log_probs, ids = device.run("top_log_probs", logits=x, k=6)
    assert ids.tolist() == [[0, 2, 3, -1, -1, -1], *[[-1] * 6] * 3]
    right = [[-np.log(2)] * 2 + [lowest] + [-inf] * 3, [-inf] * 6, [nan] * 6, [nan] * 6]
    assert_close(log_probs, np.array(right))
    for shape, k in [((0, 4), 2), ((4, 4), 0), ((4, 0), 2)]:
        log_probs, ids = device.run("top_log_probs", logits=np.zeros(shape, float32), k=k)
        assert ids.shape == (shape[0], k) and (ids == -1).all() and (log_probs == -inf).all()
