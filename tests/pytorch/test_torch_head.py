"""The fused head, beside its namesakes on `F.linear` in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from cases import inf
from devices import GPU, on
from torch.utils.checkpoint import checkpoint
from torch_cases import (
    EVERY_LOSS_OPTION,
    assert_near,
    capture,
    compiled_or_not,
    counting,
    everywhere,
    head_inputs,
    learned_gradients,
    plain_log_probs,
    plain_loss,
    randn,
    result_and_gradients,
    token_labels,
)
from torch_cases import fresh_compiler as fresh_compiler

import numbasoftmax.torch as nst
from numbasoftmax.torch import _chunks

thorough = pytest.mark.thorough
CLASSES = 100  # no multiple of 8, so the last four go apart


def fused_loss(hidden, weight, bias=None, labels=None, /, **options):
    labels = token_labels(hidden, len(weight)) if labels is None else labels
    return nst.linear_cross_entropy(hidden, weight, labels, linear_bias=bias, **options)


def unfused_loss(hidden, weight, bias=None, /, **options):
    return plain_loss(F.linear(hidden, weight, bias), token_labels(hidden, len(weight)), **options)


def fused_log_probs(hidden, weight, bias, temperature=1.0, **options):
    options |= {"linear_bias": bias, "temperature": temperature}
    results = nst.linear_log_probs(hidden, weight, token_labels(hidden, len(weight)), **options)
    return torch.stack(results) if options.get("return_entropy") else results


def unfused_log_probs(hidden, weight, bias, temperature=1.0, **options):
    logits, ids = F.linear(hidden, weight, bias), token_labels(hidden, len(weight))
    return plain_log_probs(logits, ids, temperature, **options)


def assert_equal_losses(inputs, wrap=lambda f: f, **options):
    ours, theirs = wrap(partial(fused_loss, **options)), partial(unfused_loss, **options)
    assert_near(learned_gradients(ours, inputs), learned_gradients(theirs, inputs))


def class_weights(device):
    return randn(device, (CLASSES,), seed=3).detach().abs()


@everywhere
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("every_option", [False, True])
def test_the_loss(device, reduction, every_option):
    options = EVERY_LOSS_OPTION | {"weight": class_weights(device)} if every_option else {}
    assert_equal_losses(head_inputs(device, CLASSES), reduction=reduction, **options)


@thorough
@everywhere
@pytest.mark.parametrize("option", [*EVERY_LOSS_OPTION, "weight"])
def test_each_option_of_the_loss_alone(device, option):
    value = (EVERY_LOSS_OPTION | {"weight": class_weights(device)})[option]
    assert_equal_losses(head_inputs(device, CLASSES), **{option: value})


@everywhere
@pytest.mark.parametrize("shape", [None, (), (3, 9)], ids=str)
def test_log_probs_with_every_option_and_a_learned_temperature(device, shape):
    inputs, options = head_inputs(device, CLASSES), {}
    if shape is not None:
        inputs += (randn(device, shape, seed=4).detach().exp().requires_grad_(),)
        options = {"softcap": 3.0, "return_entropy": True}
    functions = (partial(f, **options) for f in (fused_log_probs, unfused_log_probs))
    assert_near(*(result_and_gradients(function, *inputs) for function in functions))


@everywhere
def test_whole_slices_may_be_ruled_out_and_logits_may_lie_far_from_0(device):
    hidden, weight, bias = head_inputs(device, CLASSES)
    bias = (bias.detach() + 1e4).index_fill(0, torch.arange(60, 100, device=bias.device), -inf)
    ids, inputs = token_labels(hidden, 60), (hidden, weight, bias.requires_grad_())

    def ours(hidden, weight, bias):
        both = nst.linear_log_probs(hidden, weight, ids, linear_bias=bias, return_entropy=True)
        return torch.stack(both) + fused_loss(hidden, weight, bias, ids)

    def theirs(hidden, weight, bias):
        logits = F.linear(hidden, weight, bias)[..., :60]
        return plain_log_probs(logits, ids, return_entropy=True) + plain_loss(logits, ids)

    got, expected = result_and_gradients(ours, *inputs), result_and_gradients(theirs, *inputs)
    torch.testing.assert_close(got, expected, rtol=1e-9, atol=1e-9)


@everywhere
@pytest.mark.parametrize("frozen", [(0,), (1,), (1, 2), (0, 1)], ids=str)
def test_any_part_may_be_frozen(device, frozen):
    inputs = head_inputs(device, CLASSES)
    assert_equal_losses([x.detach() if k in frozen else x for k, x in enumerate(inputs)])


@everywhere
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_weight_may_be_tied_to_the_embedding(device, create_graph):
    _, weight, _ = head_inputs(device, CLASSES)
    losses = (f(weight[:27].sin(), weight) for f in (fused_loss, unfused_loss))
    assert_near(*(torch.autograd.grad(y, weight, create_graph=create_graph) for y in losses))


@everywhere
@pytest.mark.parametrize("shape", [(), (0,), (2, 0)], ids=str)
def test_one_token_or_none(device, shape):
    assert_equal_losses(head_inputs(device, CLASSES, shape), reduction="sum")


@everywhere
def test_many_tokens_take_more_chunks(device, monkeypatch):
    monkeypatch.setattr(_chunks, "LONG_CHUNK", 4)
    assert_equal_losses(head_inputs(device, CLASSES))


@everywhere
def test_a_retained_graph_and_a_checkpoint_give_the_same_gradients(device):
    inputs = head_inputs(device, CLASSES)
    loss = 3 * fused_loss(*inputs)
    first = torch.autograd.grad(loss, inputs, retain_graph=True)
    assert_near(first, torch.autograd.grad(loss, inputs))
    assert_near(first, torch.autograd.grad(3 * unfused_loss(*inputs), inputs))
    assert_equal_losses(inputs, lambda f: partial(checkpoint, f, use_reentrant=False))


@everywhere
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=thorough)])
def test_the_head_compiles_whole(device, backend):
    def both(functions):
        return lambda *inputs: functions[0](*inputs) + functions[1](*inputs)

    ours = both((fused_loss, fused_log_probs))
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    for shape, stance in [((3, 9), "default"), ((4, 7), "fail_on_recompile")]:
        inputs = head_inputs(device, CLASSES, shape)
        with torch.compiler.set_stance(stance):
            got = result_and_gradients(compiled, *inputs)
        assert_near(got, result_and_gradients(both((unfused_loss, unfused_log_probs)), *inputs))


@thorough
@everywhere
def test_second_derivatives_and_torch_func(device):
    inputs = head_inputs(device, CLASSES)
    for pair in (fused_loss, unfused_loss), (fused_log_probs, unfused_log_probs):
        totals = [lambda *inputs, f=f: f(*inputs).sum() for f in pair]
        assert_near(*(torch.autograd.functional.vhp(f, inputs, inputs) for f in totals))
        assert_near(*(torch.func.grad(f, (0, 1, 2))(*inputs) for f in totals))


def products_and_largest_tensor(step, inputs):
    """How many times the work of `F.linear` it does, and the size of its largest allocation."""
    with torch.profiler.profile(with_flops=True, profile_memory=True) as profile:
        step()
    events = profile.events()
    flops = sum(event.flops for event in events if event.name in ("aten::mm", "aten::addmm"))
    largest = max(max(e.self_cpu_memory_usage, e.self_device_memory_usage) for e in events)
    return flops / (2 * inputs[0].numel() * len(inputs[1])), largest


@everywhere
@pytest.mark.parametrize(
    ("how", "products"), [("mean", 3), ("none", 3.75), ("no_grad", 1), ("frozen", 2)]
)
def test_it_takes_few_products_and_never_holds_the_logits(device, how, products):
    hidden, weight, _ = head_inputs(device, 1024, (1024,))
    weight.requires_grad_(how != "frozen")

    def step():
        with torch.set_grad_enabled(how != "no_grad"):
            loss = fused_loss(hidden, weight, reduction="none" if how == "none" else "mean")
        if loss.requires_grad:
            loss.sum().backward()

    step()  # so that cuBLAS has its workspace
    done, largest = products_and_largest_tensor(step, (hidden, weight))
    assert done == products
    assert 0 < largest <= 1024 * 1024 * 8 / 4


@everywhere
@pytest.mark.parametrize(
    ("use", "products"),
    [
        (lambda x: nst.kl_divergence(x.detach() / 2, x), 5.75),
        (lambda x: nst.log_probs(x.tanh(), counting(x, (1024, 4)) % 1024), 4),
    ],
    ids=["a frozen teacher", "a step and a short row"],
)
def test_any_function_takes_one_product_more_and_never_holds_the_logits(device, use, products):
    hidden, weight, _ = head_inputs(device, 1024, (1024,))

    def step():
        use(nst.Logits(hidden, weight)).sum().backward()

    step()
    done, largest = products_and_largest_tensor(step, (hidden, weight))
    assert done == products
    assert 0 < largest <= 1024 * 1024 * 8 / 4


@everywhere
def test_the_large_products_of_two_learned_heads_are_aligned_at_an_odd_width(device, monkeypatch):
    heads, factors = [head_inputs(device, CLASSES, (32,)) for _ in range(2)], []

    def addmm(*given, original=torch.addmm, **options):
        factors.extend(x for x in (*given[1:3], options["out"]) if 96 in x.shape)
        return original(*given, **options)

    def divergence(layer, *inputs):
        return nst.kl_divergence(layer(*inputs[:3]), layer(*inputs[3:]) * 2)

    monkeypatch.setattr(torch, "addmm", addmm)
    calls = (partial(divergence, layer) for layer in (nst.Logits, F.linear))
    assert_near(*(result_and_gradients(call, *heads[0], *heads[1]) for call in calls))
    assert factors and all(size % 8 == 0 for x in factors for size in (*x.shape, max(x.stride())))


@everywhere
def test_each_token_has_its_own_gradient_from_above(device):
    inputs = head_inputs(device, CLASSES)
    dy = torch.arange(54.0, dtype=torch.float64, device=device.place).view(18, 3)[::2].T
    losses = (f(*inputs, reduction="none") for f in (fused_loss, unfused_loss))
    assert_near(*(torch.autograd.grad(loss, inputs, dy) for loss in losses))


@everywhere
def test_with_every_label_ignored_the_gradients_exist_and_are_0(device):
    inputs = head_inputs(device, CLASSES)
    loss = fused_loss(*inputs, torch.full((3, 9), -100, device=device.place))
    loss.backward()
    assert loss.isnan()
    assert all((x.grad == 0).all() for x in inputs)


def errors_beside_pytorchs(inputs, scale=1.0, **options):
    """For each gradient, our distance from float64 and that of PyTorch with a float32 loss."""
    wide = [x.detach().double().requires_grad_() for x in inputs]
    labels = token_labels(inputs[0], len(inputs[1]))
    right = torch.autograd.grad(scale * unfused_loss(*wide, **options).sum(), wide)
    theirs = plain_loss(F.linear(*inputs).float(), labels, **options)
    for loss in fused_loss(*inputs, **options), theirs:
        found = torch.autograd.grad(scale * loss.sum(), inputs)
        yield torch.stack([(got - want).norm() for got, want in zip(found, right, strict=True)])


@everywhere
@pytest.mark.parametrize(
    ("tokens", "reduction"), [(8192, "mean"), (65_536, "mean"), (65_536, "none")]
)
def test_in_bfloat16_many_tokens_add_no_error(device, tokens, reduction):
    inputs = head_inputs(device, 64, (tokens,), torch.bfloat16)
    ours, theirs = errors_beside_pytorchs(inputs, 0.3, reduction=reduction)
    assert (ours <= 2 * theirs).all()


@everywhere
@pytest.mark.parametrize("size", [1.0, 3000.0])
def test_in_float16_the_loss_scale_comes_before_any_rounding(device, size):
    """Scaled later, the small gradients would be 0, or else a sum of large ones infinite."""
    hidden, weight, bias = head_inputs(device, 64, (16_384,))
    inputs = [x.detach().half().requires_grad_() for x in (hidden * size, weight / size, bias)]
    ours, theirs = errors_beside_pytorchs(inputs, 4096 if size == 1 else 16)
    assert theirs.isfinite().all() and (ours <= 2 * theirs).all()


@everywhere
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_does_what_it_does_to_the_layer(device, compiled):
    inputs = head_inputs(device, 64, (512,), torch.float32)
    loss = compiled_or_not(fused_loss, compiled)
    with torch.autocast(device.place, torch.bfloat16):
        got = result_and_gradients(loss, *inputs)
    expected = result_and_gradients(lambda *a: fused_loss(*(x.bfloat16() for x in a)), *inputs)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert [x.dtype for x in got] == [torch.float32] * 4


@on(*GPU)
def test_a_cuda_graph_replays_the_head(device):
    inputs = head_inputs(device, CLASSES)
    graph, results = capture(lambda: result_and_gradients(fused_loss, *inputs))
    inputs[0].detach().mul_(2)
    graph.replay()
    assert_near(results, result_and_gradients(unfused_loss, *inputs))


@on(*GPU)
def test_a_bad_label_on_a_gpu_spoils_its_own_token(device):
    hidden, weight, _ = head_inputs(device, CLASSES, (3,))
    labels = torch.tensor([CLASSES, 0, -1], device=device.place)
    assert fused_loss(hidden, weight, None, labels, reduction="none").isnan().tolist() == [1, 0, 1]


@everywhere
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda h, w, b: fused_loss(h, w.T), ValueError, "features"),
        (lambda h, w, b: fused_loss(h, w.float()), TypeError, "linear_weight"),
        (lambda h, w, b: fused_loss(h, w, b[1:]), ValueError, "linear_bias"),
        (lambda h, w, b: fused_loss(h, w, b, [0, 1, 2]), ValueError, "labels has shape"),
        (lambda h, w, b: fused_loss(h, w, b, [[CLASSES] * 9] * 3), ValueError, "labels holds"),
        (lambda h, w, b: fused_loss(h, w, weight=b[1:].detach()), ValueError, "a class"),
        (lambda h, w, b: fused_loss(h, w, reduction="average"), ValueError, "reduction"),
        (lambda h, w, b: fused_log_probs(h, w, b, -1.0), ValueError, "temperature"),
        (lambda h, w, b: fused_log_probs(h, w, b, torch.ones(9)), ValueError, "temperature"),
        (lambda h, w, b: nst.linear_log_probs(h, w, [[-1] * 9] * 3), ValueError, "ids holds"),
    ],
)
def test_bad_arguments_are_named(device, call, error, message):
    with pytest.raises(error, match=message):
        call(*head_inputs(device, CLASSES))
