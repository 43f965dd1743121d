"""`sample` and the filters. The draws themselves are tested in `formulas/test_sampling.py`."""

import pytest
import torch
from cases import inf, nan
from devices import GPU, on
from torch_cases import (
    assert_near,
    capture,
    compiled_or_not,
    counting,
    everywhere,
    labels_for,
    learned_gradients,
    randn,
    result_and_gradients,
)
from torch_cases import fresh_compiler as fresh_compiler

import numbasoftmax as ns
import numbasoftmax.torch as nst

FILTERS = {"top_k": 5, "top_p": 0.8, "min_p": 0.1}


def kept(z, top_k, top_p, min_p):
    """By comparing every pair of tokens."""
    z = z.detach()
    larger = z[..., None, :] > z[..., None]
    p = z.masked_fill(larger.sum(-1) >= top_k, -inf).softmax(-1)
    return ((larger * p[..., None, :]).sum(-1) < top_p) & (p >= min_p * p.amax(-1, keepdim=True))


def filtered(z):
    return z.masked_fill(~kept(z, **FILTERS), -inf)


def log_filtered(z):
    return filtered(z).log_softmax(-1).masked_fill(~kept(z, **FILTERS), -inf)


# Ours and PyTorch's, of logits, a bias and a temperature.
CASES = {
    "softmax": (
        lambda x, bias, t: nst.softmax(x, temperature=0.7, **FILTERS),
        lambda x, bias, t: filtered(x / 0.7).softmax(-1),
    ),
    "log_softmax": (
        lambda x, bias, t: nst.log_softmax(x, temperature=t, bias=bias, **FILTERS),
        lambda x, bias, t: log_filtered(x / t + bias),
    ),
    "log_probs": (
        lambda x, bias, t: nst.log_probs(x, labels_for(x), temperature=0.7, **FILTERS),
        lambda x, bias, t: log_filtered(x / 0.7).gather(-1, labels_for(x)[..., None])[..., 0],
    ),
}


def inputs_on(device):
    temperature = randn(device, (2, 3, 1), seed=2).detach().exp().requires_grad_()
    return randn(device), randn(device, (3, 7), seed=1), temperature


@everywhere
@pytest.mark.parametrize("name", CASES)
def test_the_kept_set_is_a_constant_mask(device, name):
    (ours, theirs), inputs = CASES[name], inputs_on(device)
    expected = result_and_gradients(theirs, *inputs)
    assert (expected[1] == 0).any()
    for compiled in (False, True):
        assert_near(result_and_gradients(compiled_or_not(ours, compiled), *inputs), expected)


@everywhere
@pytest.mark.thorough
def test_filters_have_all_of_autograd(device):
    ours, inputs = CASES["softmax"][0], inputs_on(device)
    assert torch.autograd.gradcheck(ours, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(ours, inputs, fast_mode=True)


@everywhere
def test_a_setting_on_the_host_is_checked_at_every_call(device):
    x = randn(device).detach()
    top_p = torch.full((2, 3), 0.8, dtype=torch.float64)
    assert_near(nst.softmax(x, **FILTERS | {"top_p": top_p}), filtered(x).softmax(-1))
    with pytest.raises(ValueError, match="top_p"):
        nst.softmax(x, **FILTERS | {"top_p": top_p + 1})


def requests(x):
    """Each setting differs between the rows."""
    places = counting(x, x.shape[:-1])
    reals = {"temperature": places / 4, "top_p": 1 - places / 9, "min_p": places / 50}
    return reals | {"top_k": places % 4, "seed": places - 2, "offset": 3 * places}


@everywhere
@pytest.mark.parametrize("compiled", [False, True])
def test_sample_draws_what_its_namesake_does(device, compiled):
    x, sample = randn(device).detach(), compiled_or_not(nst.sample, compiled)
    for settings in ({"seed": 2**64 - 1, "offset": 2**63}, requests(x) | {"return_log_prob": True}):
        got, expected = sample(x, **settings), ns.sample(x, **settings)
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@everywhere
def test_a_decoding_loop_compiles_twice(device):
    x, graphs = randn(device).detach(), []
    step = torch.compile(
        lambda x, offset: nst.sample(x, seed=5, offset=offset),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )
    for offset in range(2, 8):
        assert torch.equal(step(x, offset), ns.sample(x, seed=5, offset=offset))
    assert len(graphs) == 2


@everywhere
@pytest.mark.parametrize("compiled", [False, True])
def test_with_no_seed_sample_follows_manual_seed(device, compiled):
    x = torch.zeros(40, 7, dtype=torch.float64, device=device.place)
    twice = compiled_or_not(lambda x: torch.stack([nst.sample(x), nst.sample(x)]), compiled)
    torch.manual_seed(1)
    first, second = twice(x), twice(x)
    torch.manual_seed(1)
    assert torch.equal(twice(x), first)
    assert len({tuple(ids.tolist()) for ids in (*first, *second)}) == 4
    assert len(first[0].unique()) > 3


@everywhere
@pytest.mark.parametrize("compiled", [False, True])
def test_the_drawn_log_probability_has_a_gradient(device, compiled):
    x, settings = randn(device), FILTERS | {"temperature": 0.7, "seed": 3}
    sample = compiled_or_not(nst.sample, compiled)
    ids = sample(x, return_log_prob=True, **settings)[0]
    assert_near(
        learned_gradients(lambda x: sample(x, return_log_prob=True, **settings)[1], [x]),
        learned_gradients(lambda x: log_filtered(x / 0.7).gather(-1, ids[..., None])[..., 0], [x]),
    )
    ids, log_probs = sample(x * nan, return_log_prob=True, **settings)
    assert (ids == -1).all()
    assert log_probs.isnan().all()


@everywhere
@pytest.mark.parametrize(
    "bad", [{"top_k": 1.5}, {"top_p": 2}, {"temperature": -1}, {"seed": -1}, {"offset": 0.5}]
)
def test_a_bad_setting_is_named(device, bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        nst.sample(randn(device), **bad)


@on(*GPU)
def test_each_replay_of_a_graph_draws_afresh(device):
    x = torch.zeros(40, 7, dtype=torch.float64, device=device.place)
    graph, ids = capture(lambda: nst.sample(x))
    draws = set()
    for _ in range(3):
        graph.replay()
        draws.add(tuple(ids.tolist()))
    assert len(draws) == 3
    x[:, 4] = 1000
    graph.replay()
    assert (ids == 4).all()
