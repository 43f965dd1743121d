"""The draw: its stream, its distribution, and its ends."""

import numpy as np
import pytest
import torch
from cases import FLOATS, bfloat16, coin_flips, combinations, float32, inf, nan, normal
from devices import CPU, FORCED, GPU, every_device, every_library, every_real_device, on
from scipy import stats
from test_filters import hard_rows, requests, settings

import numbasoftmax as ns
from numbasoftmax import reference

UNLIKELY = 1e-4  # the p-value below which a test of the draws fails
real_strategies = on(CPU, *FORCED if GPU else [])


def draw(device, x, **given):
    """With arrays for all, so that the tests share their kernels."""
    rows = len(x)
    given = settings(rows) | {"offset": np.zeros(rows, int), "mask": np.ones(x.shape, bool)} | given
    given["seed"] = np.asarray(given["seed"]).reshape(-1)
    return device.run("sample", logits=x, return_log_prob=True, **given), given


def assert_draws(device, x, **given):
    (ids, log_probs), given = draw(device, x, **given)
    right = reference.sample(x, **given)
    assert ids.dtype == np.int64 and log_probs.dtype == np.promote_types(x.dtype, float32)
    np.testing.assert_array_equal(ids, right[0])
    np.testing.assert_allclose(log_probs, right[1], 1e-5, 2e-6)
    return ids


@every_library
def test_the_token_that_a_seed_gives_never_changes(device):
    x = np.zeros((4, 1000), float32)
    assert device.run("sample", logits=x, seed=1).tolist() == [549, 131, 479, 687]
    assert device.run("sample", logits=x, seed=2**64 - 1, offset=2**63 + 5).tolist() == [
        6,
        598,
        457,
        136,
    ]


@every_device
@combinations("dtype", FLOATS, quick=lambda dtype: dtype == float32)
def test_one_call_serves_requests_that_differ(device, dtype):
    rows = device.size(120, 10)
    x, offset = normal((rows, 75), dtype), np.arange(rows) << 30
    given = requests(rows, 75) | {"mask": coin_flips(x.shape), "offset": offset}
    assert_draws(device, x, seed=np.arange(rows) * -(2**55), **given)


@on(*FORCED, sanitize=True)
@combinations(
    "width dtype", [72, 75], [bfloat16, float32], quick=lambda w, t: (w, t) == (72, bfloat16)
)
def test_every_strategy(device, width, dtype):
    width += device.size(448, 0)
    assert_draws(device, normal((5, width), dtype), seed=3, **requests(5, width))


@on(*GPU, sanitize=True)
@combinations("width dtype", [32_000, 50_257, 128_256], [float32, bfloat16])
def test_vocabularies(device, width, dtype):
    x = normal((7, width), dtype)
    assert_draws(device, x, seed=3, **requests(7, width))
    np.testing.assert_array_equal(
        device.run("sample", logits=x, seed=3), reference.sample(x, seed=3)[0]
    )


@every_real_device
def test_a_million_tokens(device):
    x = hard_rows(1_000_003)[[0, 7, 10]]
    assert_draws(device, x, seed=1, **settings(3, 1, [0, 0, 9000], [1, 0.9, 1]))
    np.testing.assert_array_equal(
        device.run("sample", logits=x, seed=1), reference.sample(x, seed=1)[0]
    )


@every_device
def test_rows_that_share_a_seed_have_streams_in_c_order(device):
    x = np.zeros((3, 2, 40), float32).transpose(1, 0, 2)
    for seed in (7, np.array([[[7]], [[8]]]), np.array([[7], [8], [9]], np.uint64) + 2**63):
        ids = device.run("sample", logits=x, seed=seed)
        np.testing.assert_array_equal(ids, reference.sample(x, seed=seed)[0])


@every_device
def test_a_row_with_its_own_seed_draws_as_it_would_alone(device):
    x, given = normal((6, 75)), requests(6, 75) | {"seed": np.arange(6) + 10}
    ids = assert_draws(device, x, **given)
    for rows in ([5, 3, 3, 0, 1], [4], [1]):
        some = {name: value[rows] for name, value in given.items()}
        np.testing.assert_array_equal(draw(device, x[rows], **some)[0][0], ids[rows])


@every_device
def test_only_temperature_0_is_greedy(device):
    x = np.zeros((24, 75), float32)
    x[:, [70, 9, 33]] = 1e4
    ids = assert_draws(device, x, seed=0, **settings(24, [0, 1e-30]))
    assert set(ids[::2]) == {9} and set(ids[1::2]) == {9, 33, 70}


@every_device
def test_a_row_with_nothing_to_draw_from(device):
    x, mask = np.zeros((5, 75), float32), np.ones((5, 75), bool)
    x[0, 7], x[1, 7], x[2], mask[3] = nan, inf, -inf, False
    for given in (settings(5), settings(5, 0), settings(5, 1, 3, 0.5, 0.1)):
        assert (assert_draws(device, x, seed=0, mask=mask, **given) == -1).tolist() == [
            1,
            1,
            1,
            1,
            0,
        ]
    assert device.run("sample", logits=x[[0, 1, 2]], seed=0).tolist() == [-1] * 3
    assert device.run("sample", logits=x[:, :0], seed=0).tolist() == [-1] * 5
    assert device.run("sample", logits=x[:0], seed=0).shape == (0,)


# Offsets at which seed 0 gives the least and the greatest word to a column from 200,000 on.
LEAST = {0: 323851124, 2: 2308494718, 3: 2026455315}
GREATEST = {0: 2387032690, 1: 993291103, 2: 1814147902, 3: 215908048}
ENDS = np.array([*LEAST.values(), *GREATEST.values()])


def test_those_offsets_give_the_ends():
    for offsets, word in ((LEAST, 0), (GREATEST, 2**32 - 1)):
        for column, offset in offsets.items():
            assert reference.philox([2**31 + 50_000, 0, offset, 0], [0, 0])[column] == word


@every_real_device
def test_a_masked_token_never_wins_at_the_ends_of_the_random_words(device):
    given = {"seed": np.zeros(len(ENDS), int), "offset": ENDS}
    x = np.full((len(ENDS), 200_005), -inf, float32)
    x[:, -5:] = [-inf, -9000, nan, -9001, 80]
    assert set(assert_draws(device, x, mask=x < 0, **given)) <= {200_001, 200_003}
    x, mask = np.zeros((len(ENDS), 200_003), float32), np.ones((len(ENDS), 200_003), bool)
    mask[:, -1] = False
    assert 200_002 not in assert_draws(device, x, mask=mask, **given)


@every_real_device
def test_a_token_of_probability_1e_9_can_be_drawn(device):
    x = np.full((2, 200_003), -inf, float32)
    x[:, 0], x[:, 200_000] = 0, np.log(1e-9)
    ids = assert_draws(device, x, seed=[0, 0], offset=np.array([LEAST[0], 0]))
    assert ids.tolist() == [200_000, 0]


def fit(ids, probabilities):
    """The chi-squared test's p-value. What is impossible must never be drawn."""
    counts, possible = np.bincount(ids, minlength=len(probabilities)), probabilities > 0
    assert not counts[~possible].any()
    return stats.chisquare(counts[possible], probabilities[possible] * len(ids)).pvalue


def independence(first, second):
    return stats.chi2_contingency(stats.contingency.crosstab(first, second).count).pvalue


def many(device, row, count, **given):
    x = np.broadcast_to(row, (count, len(row)))
    return device.get(ns.sample(device.put(x), **device.put_all(given)))


@real_strategies
@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 30, "top_p": 0.9, "min_p": 0.02}], ids=["all", "filtered"]
)
def test_draws_follow_the_distribution_and_a_small_bias_would_show(device, filters):
    row, given = np.resize(normal(40) / 3, 72), {"temperature": 0.8} | filters
    right = reference.softmax(row, **given)
    ids = many(device, row, 1_000_000, seed=1, **given)
    assert fit(ids, right) > UNLIKELY

    warmer = reference.softmax(row, mask=right > 0, temperature=0.8 * (1.06 if filters else 1.03))
    favouring = np.where(np.arange(len(ids)) % 400, ids, ids.max())  # one draw in 400
    assert fit(ids, warmer) < UNLIKELY and fit(favouring, right) < UNLIKELY


@real_strategies
def test_rare_tokens_at_the_far_end_of_a_wide_16_bit_row(device):
    """Each has 2e-5 of the mass, which a running sum in the logits' type would never reach."""
    width, rare, count = 32_768, 8_192, 200_000 if device.name == "gpu" else 5_000
    row = np.full(width, -30, bfloat16)
    row[0], row[-rare:] = 0, -10.5
    groups = np.maximum(np.arange(width) - (width - rare - 512), 0) // 512
    right = np.bincount(groups, reference.softmax(row))
    ids = groups[many(device, row, count, seed=2)]
    assert fit(ids, right) > UNLIKELY
    assert fit(np.where(ids == 16, 15, ids), right) < UNLIKELY


@every_real_device
def test_rows_seeds_and_offsets_are_independent(device):
    row, count = np.resize(normal(8) / 4, 72), 200_000
    steps, same = np.arange(count), np.full(count, 5)

    def tokens(**given):
        return many(device, row, count, **given) % 8

    by_row = tokens(seed=5)
    series = by_row, tokens(seed=steps, offset=same), tokens(seed=same, offset=steps)
    for ids in series:
        assert fit(ids, reference.softmax(row[:8])) > UNLIKELY
        assert independence(ids[::2], ids[1::2]) > UNLIKELY
    others = [tokens(seed=6), tokens(seed=5 + 2**32), tokens(seed=5, offset=1), *series[1:]]
    assert all(independence(by_row, ids) > UNLIKELY for ids in others)
    assert independence(by_row, np.where(steps % 100, others[0], by_row)) < UNLIKELY


def test_no_seed_draws_afresh():
    x = np.zeros((4, 1000), float32)
    assert ns.sample(x).tolist() != ns.sample(x).tolist()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"seed": -1}, "seed"),
        ({"seed": 1.5}, "seed"),
        ({"seed": [0.5, 1]}, "seed"),
        ({"seed": [1, 2, 3]}, "seed has shape"),
        ({"offset": [0, -1]}, "offset"),
        ({"offset": [1, 2, 3]}, "offset has shape"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_bad_arguments(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ns.sample(np.zeros((2, 5)), **given)


@on(*GPU)
def test_a_graph_replays_with_new_settings_and_seeds(device):
    x, given = normal((6, 32_000), bfloat16), requests(6, 32_000) | {"seed": np.arange(6)}
    logits, here = device.put(x), device.put_all(given)
    listed, graph = ns.top_log_probs(logits, 3), torch.cuda.CUDAGraph()
    ns.sample(logits, **here)
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="seed"):
            ns.sample(logits)
        ids, again = ns.sample(logits, **here), ns.top_log_probs(logits, 3)
    for name in ("seed", "top_k"):
        given[name] += 7
        here[name] += 7
    graph.replay()
    np.testing.assert_array_equal(device.get(ids), reference.sample(x, **given)[0])
    assert all(map(torch.equal, listed, again))
