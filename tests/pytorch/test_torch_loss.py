"""The loss's options, its drop-in forms, and PyTorch's own samples for what we replace."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from devices import GPU, on
from torch.utils.checkpoint import checkpoint
from torch_cases import (
    EVERY_LOSS_OPTION,
    SHAPE,
    assert_near,
    capture,
    everywhere,
    learned_gradients,
    plain_loss,
    randn,
    result_and_gradients,
    token_labels,
)
from torch_cases import fresh_compiler as fresh_compiler

import numbasoftmax.torch as nst

thorough = pytest.mark.thorough
hard_and_soft = pytest.mark.parametrize("soft", [False, True], ids=["hard", "soft"])


def case(device, soft, reduction="mean", learned=False):
    """Ours and PyTorch's with every option, on dimension 1; and the logits, labels and weights."""
    x = randn(device, (2, 7, 3))
    labels = randn(device, x.shape, seed=1).detach().abs() if soft else token_labels(x.mT, 7)
    weight = randn(device, (7,), seed=2).detach().abs().requires_grad_(learned and soft)
    options = EVERY_LOSS_OPTION | {"reduction": reduction}

    def ours(x, labels, weight):
        return nst.cross_entropy(x, labels, dim=1, weight=weight, **options)

    def theirs(x, labels, weight):
        return plain_loss(x.mT, labels.mT if soft else labels, weight=weight, **options)

    return ours, theirs, (x, labels.requires_grad_(learned and soft), weight)


@everywhere
@hard_and_soft
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_option_at_once(device, soft, reduction):
    ours, theirs, inputs = case(device, soft, reduction)
    for _ in range(2):  # the second call replays the first
        assert_near(learned_gradients(ours, inputs), learned_gradients(theirs, inputs))
        inputs[0].detach().mul_(2)


@everywhere
def test_a_repeated_mean_follows_its_labels(device):
    """Each call ignores another number of them. On a GPU, the later calls replay the first."""
    for seed in range(3):
        x = randn(device, seed=seed)
        labels = token_labels(x, 7)
        labels[0, :seed] = -100
        inputs, loss = (x, labels), partial(checkpoint, nst.cross_entropy, use_reentrant=False)
        assert_near(learned_gradients(loss, inputs), learned_gradients(plain_loss, inputs))
        assert_near(learned_gradients(nst.cross_entropy, inputs), learned_gradients(loss, inputs))
        with torch.inference_mode():
            assert_near(nst.cross_entropy(x.clone(), labels.clone()), plain_loss(x, labels))


@everywhere
@pytest.mark.parametrize("compiled", [False, True])
def test_soft_targets_and_weights_may_be_learned(device, compiled):
    ours, theirs, inputs = case(device, True, learned=True)
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    assert_near(learned_gradients(ours, inputs), learned_gradients(theirs, inputs))


@everywhere
@pytest.mark.parametrize("soft", [False, pytest.param(True, marks=thorough)])
def test_a_gradient_penalty(device, soft):
    ours, theirs, (x, *rest) = case(device, soft)

    def penalised(function):
        (slope,) = torch.autograd.grad(function(x.sin(), *rest), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    assert_near(penalised(ours), penalised(theirs))


@thorough
@everywhere
@hard_and_soft
def test_per_sample_gradients_and_forward_mode(device, soft):
    *functions, (x, labels, weight) = case(device, soft)
    batch = torch.stack([x, 2 * x]), torch.stack([labels, labels.flip(0)]), weight
    got = torch.vmap(torch.func.grad(functions[0]), (0, 0, None))(*batch)
    each = [torch.func.grad(functions[1])(*pair, weight) for pair in zip(*batch[:2], strict=True)]
    assert_near(got, torch.stack(each))
    assert_near(*(torch.func.jacfwd(f)(x, labels, weight) for f in functions))


@pytest.mark.parametrize("transformed", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"reduction": "average"},
        {"label_smoothing": 2.0},
        {"z_loss": -1.0},
        {"softcap": 0.0},
        {"weight": torch.ones(3)},
        {"labels": torch.zeros(3, dtype=torch.int64)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_cpu_bad_arguments_are_named(options, transformed):
    loss = partial(nst.cross_entropy, **{"labels": torch.ones(2, 3, dtype=torch.int64)} | options)
    with pytest.raises(ValueError, match=next(iter(options))):
        (torch.func.grad(loss) if transformed else loss)(torch.zeros(SHAPE))


def as_module(input, target, **options):
    return nst.CrossEntropyLoss(**options)(input, target)


OURS = {
    "softmax": nst.softmax,
    "log_softmax": nst.log_softmax,
    "logsumexp": lambda x, dim, keepdim=False: nst.logsumexp(x, dim, keepdim=keepdim),
    "nn.functional.cross_entropy": as_module,
}


@thorough
@everywhere
@pytest.mark.parametrize("name", OURS)
def test_every_sample_of_pytorchs_own(device, name):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    count = 0
    for info in (each for each in op_db if each.name == name):
        for sample in info.sample_inputs(device.place, torch.float64, requires_grad=True):
            inputs = [sample.input, *sample.args]
            calls = (partial(f, **sample.kwargs) for f in (OURS[name], info.op))
            got, expected = (learned_gradients(call, inputs) for call in calls)
            torch.testing.assert_close(got, expected, equal_nan=True)
            count += 1
    assert count > 5


@everywhere
@pytest.mark.parametrize("shape", [(7,), (2, 7, 7)], ids=str)
def test_the_module_takes_classes_where_pytorch_does(device, shape):
    """Also when another dimension has the same size."""
    x, weight = randn(device, shape), randn(device, (7,), seed=2).detach().abs()
    labels = token_labels(x, 7)
    ours, theirs = nst.CrossEntropyLoss(weight), torch.nn.CrossEntropyLoss(weight)
    assert_near(learned_gradients(ours, (x, labels)), learned_gradients(theirs, (x, labels)))
    assert ours.state_dict().keys() == theirs.state_dict().keys()


@everywhere
@pytest.mark.parametrize("count", [5, torch.tensor(5)], ids=["number", "tensor"])
def test_micro_batches_add_up_to_the_batchs_mean(device, count):
    """They have 3, 0 and 2 targets."""
    x = randn(device, (3, 1, 4, 7))
    labels = torch.tensor([[0, 1, 2, 3], [4, -100, -100, -100], [-100, 5, -100, 6]]).to(x.device)

    def accumulated(x):
        return sum(nst.causal_lm_loss(a, b[None], 7, count) for a, b in zip(x, labels, strict=True))

    def whole(x):
        return F.cross_entropy(x[:, 0, :-1].mT, labels[:, 1:])

    assert_near(result_and_gradients(accumulated, x), result_and_gradients(whole, x))


@everywhere
def test_the_causal_loss_takes_shifted_labels_and_saves_no_copy(device):
    x, saved = randn(device), []
    labels = token_labels(x, 7)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = nst.causal_lm_loss(x, None, shift_labels=labels.flatten(), use_cache=False)
    assert_near(loss, F.cross_entropy(x.mT, labels))
    assert [t.data_ptr() for t in saved if t.numel() >= x.numel()] == [x.data_ptr()]


@on(*GPU)
def test_the_causal_loss_does_not_wait_for_the_gpu(device):
    x, count = randn(device), torch.tensor(3, device=device.place)
    loss = partial(nst.causal_lm_loss, labels=token_labels(x, 7), num_items_in_batch=count)
    graph, results = capture(lambda: result_and_gradients(loss, x))
    count += 1
    graph.replay()
    assert_near(results, result_and_gradients(loss, x))


@thorough
@everywhere
@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": torch.tensor(40)}], ids=str)
def test_a_transformers_model_keeps_its_loss_and_gradients(device, options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=75, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device.place)
    labels = token_labels(torch.empty(2, 9, 1, device=device.place), 75)

    def step():
        loss = model(labels.clamp(min=0), labels=labels, **options).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    expected = step()
    model.loss_function = nst.causal_lm_loss
    assert model.loss_function is nst.causal_lm_loss
    torch.testing.assert_close(step(), expected)
