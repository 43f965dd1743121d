"""The built-in functions under second derivatives, forward mode and `torch.func`."""

from functools import partial

import pytest
import torch
from torch import func
from torch_cases import (
    CALLS,
    MORE_CALLS,
    assert_same,
    counting,
    everywhere,
    inputs_on,
    randn,
    result_and_gradients,
)
from torch_cases import fresh_compiler as fresh_compiler

import numbasoftmax.torch as nst

QUICK = "softmax", "dropout, with mask"
every_call = pytest.mark.parametrize(
    "call",
    [
        pytest.param(call, id=name, marks=[] if name in QUICK else pytest.mark.thorough)
        for name, call in (CALLS | MORE_CALLS).items()
        if "cross_entropy" not in name
    ],
)


@everywhere
@every_call
def test_second_derivatives_and_forward_mode(device, call):
    inputs = inputs_on(device)
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, check_fwd_over_rev=True, fast_mode=True)


@everywhere
@every_call
def test_vmap_of_grad_is_a_loop_of_backward_passes(device, call):
    def loss(x, bias):
        return call(x, bias).sin().sum()

    (x, bias), other = inputs_on(device), randn(device, seed=3)
    got = torch.vmap(func.grad(loss, (0, 1)), (1, None))(torch.stack([x, other], 1), bias)
    each = [
        torch.autograd.grad(loss(a, bias), (a, bias), materialize_grads=True) for a in (x, other)
    ]
    assert_same(got, tuple(map(torch.stack, zip(*each, strict=True))))


WAYS = {
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "hessian": func.hessian,
    "jacfwd twice": lambda f: func.jacfwd(func.jacfwd(f)),
    "jacrev of jacfwd": lambda f: func.jacrev(func.jacfwd(f)),
    "jacrev three times": lambda f: func.jacrev(func.jacrev(func.jacrev(f))),
    "vjp, called later": lambda f: lambda x: func.vjp(f, x)[1](f(x)),
    "jvp by two backward passes": lambda f: lambda x: torch.autograd.functional.jvp(f, x, x),
}


@pytest.mark.thorough
@everywhere
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_transforms_give_what_they_do_for_pytorchs_functions(device, name, way):
    x = randn(device, (2, 7))
    assert_same(way(getattr(nst, name))(x), way(partial(getattr(torch, name), dim=-1))(x))


@everywhere
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_under_vmap_obeys_its_randomness(device, randomness):
    x = randn(device).expand(2, -1, -1, -1)
    assert torch.equal(*torch.vmap(nst.dropout, randomness=randomness)(x)) == (randomness == "same")
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(nst.dropout)(x)


@everywhere
@pytest.mark.parametrize(
    ("shape", "bias_shape", "dim", "causal"),
    [
        ((3, 5, 200), (3, 5, 200), -1, "bottom_right"),
        pytest.param((3, 5, 200), (200,), 1, False, marks=pytest.mark.thorough),
        pytest.param((400, 400, 12), (12,), -1, "top_left", marks=pytest.mark.thorough),
    ],
)
def test_each_of_several_gradients_is_0_past_the_end_of_a_row(
    device, shape, bias_shape, dim, causal
):
    """A learned temperature makes one kernel give them all. In the last case a GPU tallies."""
    inputs = randn(device, shape), randn(device, bias_shape, seed=1), randn(device, ()).exp()
    lengths = 1 + 37 * counting(inputs[0], inputs[0].select(dim, 0).shape) % shape[dim]
    kept = torch.ones_like(inputs[0]).cumsum(dim) <= lengths.unsqueeze(dim)
    kept = kept.tril(shape[2] - shape[1] if causal == "bottom_right" else 0) if causal else kept

    def ours(x, bias, t):
        return nst.softmax(x, dim, bias=bias, temperature=t, lengths=lengths, causal=causal)

    def theirs(x, bias, t):
        return (x / t + bias).masked_fill(~kept, -torch.inf).softmax(dim)

    expected = result_and_gradients(theirs, *inputs)
    torch.use_deterministic_algorithms(True)  # new tensors then hold NaN
    try:
        got = result_and_gradients(ours, *inputs)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(got, expected, rtol=1e-9, atol=1e-9)


# Each takes logits that are divided already, or else a temperature; and the shape of that.
TEMPERED = {
    "softmax": (lambda x, bias, **t: nst.softmax(x, **t), (2, 3)),
    "log_softmax": (lambda x, bias, **t: nst.log_softmax(x, bias=bias, **t), ()),
    "softmax_dropout": (
        lambda x, bias, **t: nst.softmax_dropout(x, 0.3, seed=1, bias=bias, **t),
        (2, 3),
    ),
    "sequence_softmax": (lambda x, bias, **t: nst.sequence_softmax(x, [0, 2], **t), (3, 1)),
}


@everywhere
@pytest.mark.parametrize("learned", [True, pytest.param(False, marks=pytest.mark.thorough)])
@pytest.mark.parametrize(
    "name", ["softmax", *(pytest.param(n, marks=pytest.mark.thorough) for n in list(TEMPERED)[1:])]
)
def test_a_temperature_is_a_row_value_and_may_be_learned(device, name, learned):
    call, shape = TEMPERED[name]
    t = randn(device, shape, seed=2).detach().exp().requires_grad_(learned)
    inputs = [*inputs_on(device), *[t] * learned]
    got = result_and_gradients(lambda x, bias, *_: call(x, bias, temperature=t), *inputs)
    divisor = t[..., None] if shape == (2, 3) else t
    assert_same(got, result_and_gradients(lambda x, bias, *_: call(x / divisor, bias), *inputs))
