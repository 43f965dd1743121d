"""The GPU's selection in each kind of launch, on rows that defeat its floor, against a sort."""

import numpy as np
import pytest
from cases import FLOATS, bfloat16, coin_flips, combinations, float32, float64, inf, nan, normal
from devices import GPU, GPU_CODE, on

import numbasoftmax as ns
from numbasoftmax import reference
from numbasoftmax.gpu.planning.plan import CARDS, forced
from numbasoftmax.gpu.runtime.phantom import Phantom, programs

STREAMED = {"strategy": "streamed", "threads": 32, "vectors": 1}
LAUNCHES = {
    "lanes": {"strategy": "warp", "threads": 16, "vectors": 16},
    "block": {"strategy": "block", "threads": 64},
    "held cluster": {"strategy": "cluster", "threads": 32, "blocks": 2},
    "streamed": STREAMED,
    "cluster": STREAMED | {"blocks": 2},
    "cooperative": STREAMED | {"blocks": 3, "cooperative": True},
}


def hostile_rows(width, dtype=float32):
    rng, ramp = np.random.default_rng(0), np.arange(width)
    rows = {
        "ordinary": normal(width),
        "all equal": np.zeros(width),
        "rising": ramp / 7,
        "few values, and signed zeros": rng.choice([-1, -0.0, 0.0], width),
        "mostly -inf": np.where(ramp % (width // 3), -inf, ramp),
        "not finite": rng.choice([nan, inf, -inf, 1], width),
        "one NaN, among the least": np.where(ramp == width - 2, nan, -ramp),
        "every size": rng.choice([-1, 1], width) * 2.0 ** rng.uniform(-150, 128, width),
        "ties that are not spread evenly": (ramp > width // 2) & (ramp < width - 9),
    }
    with np.errstate(over="ignore"):
        return np.array(list(rows.values())).astype(dtype)


def assert_top(device, x, k, axis=-1, **options):
    values, ids = device.run("top_k", x=x, k=k, axis=axis, **options)
    x, masked = x.astype(float64), ~options.get("mask", np.ones(x.shape, bool))
    order = np.lexsort((-x, ~np.isnan(x), masked), axis).take(range(k), axis)
    padded = np.take_along_axis(masked, order, axis)
    np.testing.assert_array_equal(ids, np.where(padded, -1, order))
    right = np.where(padded, -inf, np.take_along_axis(x, order, axis))
    np.testing.assert_array_equal(values.astype(float64), right)


@on(GPU_CODE, sanitize=True)
@combinations("launch dtype", LAUNCHES, FLOATS)
def test_top_k_in_each_launch(device, launch, dtype):
    with forced(**LAUNCHES[launch]):
        assert_top(device, hostile_rows(device.size(499, 139), dtype), 7)


@on(GPU_CODE, sanitize=True)
@combinations("launch dtype", LAUNCHES, FLOATS[::-1])
def test_filters_in_each_launch(device, launch, dtype):
    """A `top_p` of 0.77 lies on no border between two of these rows' values."""
    x = hostile_rows(device.size(499, 139), dtype)[[0, 0, 0, 3, 4]]
    given = {"top_k": np.array([9, 0, 100, 3, 5]), "top_p": np.array([1] + [0.77] * 4)}
    with forced(**LAUNCHES[launch]):
        kept = device.run("log_softmax", x=x, **given) > -inf
    np.testing.assert_array_equal(kept, reference.log_softmax(x, **given) > -inf)


@on(GPU_CODE)
def test_top_p_reaches_tokens_that_are_too_light_for_the_first_bins(device):
    x = normal((2, 700)) / 4 - [[9], [7]]
    x[:, 5] = 0
    kept = device.run("softmax", x=x.astype(float32), top_p=0.97) > 0
    np.testing.assert_array_equal(kept, reference.softmax(x.astype(float32), top_p=0.97) > 0)
    assert kept.sum(-1).min() > 300


@on(GPU_CODE, sanitize=True)
def test_a_long_list_is_sorted_by_merging(device):
    assert_top(device, hostile_rows(900)[: device.size(8, 2)], 300)


@on(GPU_CODE)
def test_more_chunks_than_a_thread_has_slots(device):
    with forced(**STREAMED):
        assert_top(device, hostile_rows(32 * 4 * 35)[[0, 6]], 3)


@on(GPU_CODE, sanitize=True)
@combinations("launch", ["planned", "streamed"], quick=lambda _: True)
def test_a_mask_on_another_axis(device, launch):
    x = hostile_rows(90).T[:, :5].copy()
    mask = coin_flips(x.shape) & (np.arange(90)[:, None] < [90, 90, 9, 0, 90])
    with forced(**{"strategy": "streamed", "threads": 8} if launch == "streamed" else {}):
        assert_top(device, x, 12, axis=0, mask=mask)


@ns.rowwise
def ends(x):
    """NumPy's sort puts NaN last, and of its largest ties the last."""
    return np.argsort(x, kind="stable")[-6:], np.argsort(-x, kind="stable")[:6]


@on(GPU_CODE)
def test_the_ends_of_numpys_sort(device):
    x = hostile_rows(139)[[1, 3, 5, 6]]
    with forced(**STREAMED):
        largest, first = device.get_all(ends(device.put(x)))
    np.testing.assert_array_equal(largest, np.argsort(x, kind="stable")[:, -6:])
    np.testing.assert_array_equal(first, np.argsort(-x, kind="stable")[:, :6])


@ns.rowwise
def two_filters(x, y):
    """The second has no maxima of chunks to go by, and the list's key waits for both."""
    return ns.top_k(ns.softmax(x, top_p=0.8) + ns.softmax(y * 2, top_k=5), 4)


@on(GPU_CODE, sanitize=True)
def test_selections_that_follow_each_other(device):
    x, y = normal((2, 300)), normal((2, 300), seed=1)
    with forced(**LAUNCHES["cluster"]):
        values, ids = device.get_all(two_filters(device.put(x), device.put(y)))
    right = two_filters.reference(x, y)
    np.testing.assert_array_equal(ids, right[1])
    np.testing.assert_allclose(values, right[0], 1e-5)


@on(*GPU, sanitize=True)
@pytest.mark.parametrize(
    ("width", "k", "dtype"),
    [
        (128_256, 64, bfloat16),
        (50_257, 1024, float32),
        (4099, 1000, float64),
        (3_000_001, 5, bfloat16),
    ],
)
def test_wide_rows(device, width, k, dtype):
    assert_top(device, hostile_rows(width, dtype), k)


@on(*GPU)
def test_no_batch_or_launch_changes_a_token(device):
    x = (normal((300, 32_000)) / 3).astype(bfloat16)
    given = {"top_p": 0.9, "temperature": 0.7}
    ids = device.run("sample", logits=x, seed=np.arange(300), **given)
    with forced(blocks=5, cooperative=True):
        some = device.run("sample", logits=x[:40], seed=np.arange(40), **given)
    np.testing.assert_array_equal(some, ids[:40])


@pytest.mark.parametrize("card", ["T4", "H100"])
def test_few_wide_rows_are_split_and_a_new_k_seldom_compiles(card):
    x = Phantom((2, 151_936), "float16")
    [sampler] = programs(ns.sample, x, top_p=0.9, seed=0, card=CARDS[card])
    assert sampler.plan.blocks >= 8
    lists = [programs(ns.top_k, x, k, card=CARDS[card])[0] for k in (33, 50, 64)]
    assert len({each.launches[0].kernel for each in lists}) == 1
