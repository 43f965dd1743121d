"""The functions of logits, beside the same mathematics in PyTorch."""

from functools import partial

import entmax
import pytest
import torch
from cases import inf, nan
from devices import TORCH_CPU
from torch_cases import (
    Recorder,
    assert_all_of_autograd,
    assert_near,
    assert_same,
    counting,
    everywhere,
    labels_for,
    randn,
    result_and_gradients,
)
from torch_cases import fresh_compiler as fresh_compiler

import numbasoftmax.torch as nst
from numbasoftmax.graph.rounds import schedule
from numbasoftmax.torch import _programs

thorough = pytest.mark.thorough


def entropy(z, dim=-1):
    return -(z.softmax(dim) * z.log_softmax(dim)).sum(dim)


def kl(p, q, dim=-1):
    return (p.softmax(dim) * (p.log_softmax(dim) - q.log_softmax(dim))).sum(dim)


def js(p, q, beta):
    mixture = (beta * p.softmax(-1) + (1 - beta) * q.softmax(-1)).log()
    return beta * kl(p, mixture) + (1 - beta) * kl(q, mixture)


def log_probs(z):
    """With the entropy. Id 1 is ignored."""
    picked = z.log_softmax(-1).gather(-1, labels_for(z)[..., None])[..., 0]
    return torch.stack([picked, entropy(z)]) * (labels_for(z) != 1)


def ours_with_entropy(x, **options):
    return nst.log_probs(x, labels_for(x), ignore_index=1, return_entropy=True, **options)


def some_ids(x):
    """Four a row, of which two are the same."""
    return counting(x, (2, 3, 4)) ** 2 % 7


def route(x):
    weights, experts = x.softmax(-1).topk(3)
    return weights / weights.sum(-1, keepdim=True), experts


routed, gathered = nst.rowwise(route), nst.rowwise(lambda x, ids: x.softmax(-1).gather(-1, ids))


def first_five(x):
    return counting(x, (7,)) < 5


# Ours and PyTorch's, of two rows of logits and a temperature.
CASES = {
    "log_probs and entropy": (
        lambda p, q, t: torch.stack(ours_with_entropy(p, temperature=t, softcap=2.0)),
        lambda p, q, t: log_probs(2 * (p / 2).tanh() / t),
    ),
    "kl_divergence": (
        lambda p, q, t: nst.kl_divergence(p, q, temperature=t),
        lambda p, q, t: kl(p / t, q / t),
    ),
    "js_divergence": (
        lambda p, q, t: nst.js_divergence(p, q, beta=0.3, temperature=t),
        lambda p, q, t: js(p / t, q / t, 0.3),
    ),
    "sparsemax": (
        lambda p, q, t: nst.sparsemax(p, temperature=t),
        lambda p, q, t: entmax.sparsemax(p / t),
    ),
    "entmax15": (
        lambda p, q, t: nst.entmax15(p, 1, temperature=0.7),
        lambda p, q, t: entmax.entmax15(p / 0.7, 1),
    ),
    "entropy, masked": (
        lambda p, q, t: nst.entropy(p, mask=first_five(p), keepdim=True),
        lambda p, q, t: entropy(p[..., :5])[..., None],
    ),
    "log_probs of several ids": (
        lambda p, q, t: nst.log_probs(p, some_ids(p), ignore_index=1),
        lambda p, q, t: p.log_softmax(-1).gather(-1, some_ids(p)) * (some_ids(p) != 1),
    ),
    "top_k": (lambda p, q, t: nst.top_k(p, 2, 1)[0], lambda p, q, t: p.topk(2, 1)[0]),
    "top_log_probs": (
        lambda p, q, t: torch.mul(*nst.top_log_probs(p, 3, temperature=t)),
        lambda p, q, t: torch.mul(*(p / t).log_softmax(-1).topk(3)),
    ),
    "a router": (lambda p, q, t: torch.mul(*routed(p)), lambda p, q, t: torch.mul(*route(p))),
    "a formula with ids": (
        lambda p, q, t: gathered(p, some_ids(p)),
        lambda p, q, t: p.softmax(-1).gather(-1, some_ids(p)),
    ),
    "log_probs, with the entropy unused": (
        lambda p, q, t: ours_with_entropy(p, temperature=t, softcap=2.0)[0],
        lambda p, q, t: log_probs(2 * (p / 2).tanh() / t)[0],
    ),
    "log_probs": (
        lambda p, q, t: nst.log_probs(p, labels_for(p), ignore_index=1),
        lambda p, q, t: log_probs(p)[0],
    ),
    "kl_divergence from a fixed teacher, on another axis": (
        lambda p, q, t: nst.kl_divergence(p.detach(), q, 1),
        lambda p, q, t: kl(p.detach(), q, 1),
    ),
}


def cases(quick):
    return pytest.mark.parametrize(
        "name", [pytest.param(n, marks=[] if k < quick else thorough) for k, n in enumerate(CASES)]
    )


def inputs_on(device):
    temperature = randn(device, (2, 3, 1), seed=2).detach().exp().requires_grad_()
    return randn(device), randn(device, seed=1), temperature


@everywhere
@cases(9)
@pytest.mark.parametrize("compiled", [False, True])
def test_results_and_gradients(device, name, compiled):
    (ours, theirs), inputs = CASES[name], inputs_on(device)
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    assert_near(result_and_gradients(ours, *inputs), result_and_gradients(theirs, *inputs))


@everywhere
@cases(0)
def test_all_of_autograd(device, name):
    ours, (p, *others) = CASES[name][0], inputs_on(device)
    if "fixed" in name:
        assert_all_of_autograd(partial(ours, p), others)
    else:
        assert_all_of_autograd(ours, [p, *others])


@everywhere
def test_saved_statistics_are_no_constants_to_a_second_derivative(device):
    x = randn(device)
    got, expected = (
        torch.autograd.functional.vhp(lambda x, f=f: f(x).sum(), x, x)
        for f in (nst.entropy, entropy)
    )
    assert_near(got, expected)


@pytest.mark.parametrize(
    ("call", "rounds"),
    [
        (lambda p, q: nst.log_probs(p, labels_for(p), return_entropy=True)[0], 0),
        (lambda p, q: sum(nst.log_probs(p, labels_for(p), return_entropy=True)), 0),
        (lambda p, q: nst.entropy(p), 0),
        (lambda p, q: nst.kl_divergence(p, q), 0),
        (lambda p, q: nst.js_divergence(p, q), 0),
        (lambda p, q: nst.sparsemax(p), 1),
    ],
)
def test_a_backward_pass_repeats_no_reduction_of_the_forward_pass(call, rounds):
    """Meta tensors have no kernels, but ask for the same programs."""
    p, q = torch.empty(2, 3, 7, device="meta")
    y = call(p.requires_grad_(), q)
    with Recorder() as recorder:
        y.sum().backward()
    (program,) = (_programs.program_of(args[0]) for _, args in recorder.calls)
    assert len(program.likes) == 1
    assert len(schedule(program.graph, False).rounds) == rounds


@everywhere
def test_minus_infinity_and_an_unused_row_add_nothing_to_a_gradient(device):
    rows = [[0, 1.0986122886681098, -inf], [nan, 0, 0]]
    x = torch.tensor(rows, dtype=torch.float64, device=device.place, requires_grad=True)
    nst.entropy(x)[0].backward()
    slope = 3 / 16 * 1.0986122886681098
    assert_same(x.grad, x.new_tensor([[slope, -slope, 0], [0, 0, 0]]))


def test_cpu_an_exported_model_names_a_built_in_formula_and_trains():
    class Model(torch.nn.Module):
        def forward(self, x):
            return nst.entropy(x)

    x = torch.arange(42.0).double().view(2, 3, 7).sin().requires_grad_()
    program = torch.export.export(Model(), (x,))
    (call,) = program.graph.find_nodes(
        op="call_function", target=torch.ops.numbasoftmax.evaluate.default
    )
    assert call.args[0] == "entropy"
    assert_near(result_and_gradients(program.module(), x), result_and_gradients(entropy, x))


def test_cpu_short_rows_are_exported_for_any_batch_and_width():
    class Model(torch.nn.Module):
        def forward(self, x, ids):
            return torch.cat([nst.log_probs(x, ids, ignore_index=1), nst.top_k(x, 2)[0]], -1)

    x, free = randn(TORCH_CPU), torch.export.Dim.DYNAMIC
    shapes = [{0: free, 2: free}] * 2
    program = torch.export.export(Model(), (x, some_ids(x)), dynamic_shapes=shapes).module()
    x, ids = randn(TORCH_CPU, (5, 3, 11)), counting(x, (5, 3, 6)) % 11
    assert_same(*(result_and_gradients(lambda x, f=f: f(x, ids), x) for f in (program, Model())))


@everywhere
def test_short_rows_under_vmap(device):
    x = randn(device)
    for call in (routed, lambda x: nst.top_k(x, 2), lambda x: nst.top_k(x, 0)):
        assert_same(torch.func.vmap(call, 1, 1)(x), call(x))


@everywhere
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nst.js_divergence(x, x, beta=1), "kl_divergence"),
        (lambda x: nst.log_probs(x, [[0, 1, 7]] * 2), "ids holds 7"),
        (lambda x: nst.log_probs(x, [[[0, 7]]]), "ids holds 7"),
        (lambda x: nst.top_k(x, 8), "k is 8, but must be at most 7"),
        (lambda x: nst.log_probs(x, labels_for(x), softcap=0), "softcap"),
        (lambda x: nst.entropy(x, temperature=-1), "temperature"),
        (lambda x: nst.kl_divergence(x, x[..., :2]), "broadcast"),
    ],
)
def test_bad_arguments_are_named(device, call, message):
    with pytest.raises(ValueError, match=message):
        call(randn(device))
