"""The loss leaves its logits alone, unless `inplace_backward=True` lets the gradient take them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch_cases import SHAPE, assert_same, everywhere, labels_for, randn, result_and_gradients
from torch_cases import fresh_compiler as fresh_compiler

import numbasoftmax.torch as nst


def in_place(logits):
    return nst.cross_entropy(logits, labels_for(logits), inplace_backward=True)


def pytorch(logits):
    return F.cross_entropy(logits.flatten(0, 1), labels_for(logits).flatten())


def is_overwritten(x, make=torch.clone, loss_of=in_place, **options):
    """Whether the backward pass changes the logits `make(x)`. The gradient must be right."""
    logits = make(x)
    before, loss = logits.detach().clone(), loss_of(logits)
    loss /= 2
    assert_same(
        torch.autograd.grad(loss, x, **options), torch.autograd.grad(pytorch(make(x)) / 2, x)
    )
    return not torch.equal(logits, before)


@everywhere
def test_logits_that_no_tensor_holds_are_left_alone_by_default(device):
    """Another process or stream may be reading them, and so may a hook."""
    x, seen = randn(device), []
    loss = nst.cross_entropy(x.clone(), labels_for(x))
    node = loss.grad_fn
    hook = node.register_hook(lambda *_: seen.append(node.saved_tensors[0].clone()))
    loss.backward()
    hook.remove()
    assert torch.equal(seen[0], x)


DENSE_OR_NOT = {
    "dense": torch.clone,
    "transposed": lambda x: x.clone().transpose(0, 1),
    "sliced": lambda x: x.clone()[:, :-1, :5],
}


@everywhere
@pytest.mark.parametrize("make", DENSE_OR_NOT.values(), ids=DENSE_OR_NOT)
def test_the_gradient_takes_the_place_of_the_logits(device, make):
    x, seen = randn(device), []
    assert is_overwritten(x, make)
    logits = make(x)
    logits.register_hook(lambda gradient: seen.append(gradient.data_ptr()))
    in_place(logits).backward()
    assert seen == [logits.data_ptr()]


KEPT = {
    "expanded": {"make": lambda x: x[:1, :1].clone().expand(SHAPE)},
    "overlapping": {"make": lambda x: x.clone().as_strided(SHAPE, (9, 3, 1))},
    "a leaf": {"make": lambda x: x},
    "a view of a leaf": {"make": lambda x: x[:, 1:]},
    "retain_graph": {"retain_graph": True},
    "create_graph": {"create_graph": True, "retain_graph": False},
}


@everywhere
@pytest.mark.parametrize("options", KEPT.values(), ids=KEPT)
def test_logits_that_cannot_take_the_gradient_are_left_alone(device, options):
    assert not is_overwritten(randn(device), **options)


@everywhere
def test_a_retained_graph_gives_the_same_gradient_again(device):
    x = randn(device)
    loss = in_place(x.clone())
    assert_same(torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(loss, x))


@everywhere
def test_another_layer_that_saved_the_logits_raises(device):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        in_place(randn(device).tanh()).backward()


WITHOUT_VERSIONS = {
    "checkpoint": lambda layer: partial(checkpoint, layer, use_reentrant=False),
    "compiled": lambda layer: torch.compile(layer, fullgraph=True, backend="aot_eager"),
}


@everywhere
@pytest.mark.parametrize("wrap", WITHOUT_VERSIONS.values(), ids=WITHOUT_VERSIONS)
def test_nothing_is_overwritten_where_autograd_would_not_notice(device, wrap):
    x = randn(device)
    got = result_and_gradients(wrap(lambda x: in_place(x.tanh())), x)
    assert_same(got, result_and_gradients(lambda x: pytorch(x.tanh()), x))


@everywhere
def test_logits_that_a_hook_saved_are_left_alone(device):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        assert not is_overwritten(randn(device), torch.tanh)
