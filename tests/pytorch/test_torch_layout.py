"""Results lie in memory as PyTorch's do, and released operators keep the layout that they had."""

import pytest
import torch
import torch.nn.functional as F
from torch_cases import assert_same, counting, everywhere, labels_for, randn, result_and_gradients
from torch_cases import fresh_compiler as fresh_compiler

import numbasoftmax.torch as nst


def two_sequences(x):
    return counting(x, (3,)).clamp(max=1) * x.shape[0]


# Ours, and what PyTorch would lay out in its place.
PAIRS = {
    "softmax": (nst.softmax, lambda x: x.softmax(-1)),
    "log_softmax": (lambda x: nst.log_softmax(x, 1), lambda x: x.log_softmax(1)),
    "logsumexp": (nst.logsumexp, lambda x: x.logsumexp(-1)),
    "sequence_softmax": (
        lambda x: nst.sequence_softmax(x, two_sequences(x)),
        lambda x: x.softmax(0),
    ),
    "dropout": (lambda x: nst.dropout(x, seed=1), F.dropout),
    "softmax_dropout": (
        lambda x: nst.softmax_dropout(x, 0.5, seed=1),
        lambda x: F.dropout(x.softmax(-1)),
    ),
    "cross_entropy": (
        lambda x: nst.cross_entropy(x, labels_for(x), reduction="none"),
        lambda x: F.cross_entropy(x.movedim(-1, 1), labels_for(x), reduction="none"),
    ),
}
VIEWS = {
    "rows transposed": lambda x: x.transpose(0, 1),
    "columns transposed": lambda x: x.mT,
    "expanded": lambda x: x[:1].expand(x.shape),
}


@everywhere
@pytest.mark.parametrize(("ours", "theirs"), PAIRS.values(), ids=PAIRS)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_results_have_the_strides_of_pytorchs(device, ours, theirs, view):
    x = view(randn(device))
    assert ours(x).stride() == theirs(x).stride()
    assert (
        ours(torch.empty_strided(x.shape, x.stride(), device="meta")).stride() == ours(x).stride()
    )
    assert_same(result_and_gradients(ours, x), result_and_gradients(ours, x.contiguous()))


@everywhere
def test_a_compiled_model_can_view_the_result(device):
    def model(x):
        return nst.softmax(x.transpose(0, 1)).view(-1)

    compiled, x = torch.compile(model, fullgraph=True, backend="aot_eager"), randn(device)
    assert_same(result_and_gradients(compiled, x), result_and_gradients(model, x))


OPERATORS, NO_OPTIONS = torch.ops.numbasoftmax, (None, None, None, None, 1.0, "False")
RELEASED = {
    "softmax": lambda x: OPERATORS.softmax(x, *NO_OPTIONS, [-1], False, None),
    "softmax_dropout": lambda x: OPERATORS.softmax_dropout(x, *NO_OPTIONS, None, 1, 0, 0.5),
    "sequence_softmax": lambda x: OPERATORS.sequence_softmax(x, two_sequences(x), 1.0),
}


@everywhere
@pytest.mark.parametrize("name", RELEASED)
def test_a_stored_graph_can_view_the_result_of_a_released_operator(device, name):
    def stored(x):
        return RELEASED[name](x.transpose(0, 1)).transpose(0, 1).view(-1)

    def model(x):
        return PAIRS[name][0](x.transpose(0, 1)).transpose(0, 1).flatten()

    x = randn(device)
    for function in (stored, torch.compile(stored, fullgraph=True, backend="aot_eager")):
        assert_same(result_and_gradients(function, x), result_and_gradients(model, x))
