"""`numbasoftmax.torch` under autograd, the compiler, autocast, checkpoints and CUDA graphs."""

import subprocess
import sys
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import assert_close, assert_right, assert_same_bits, inf, nan
from devices import GPU, TORCH_CPU, on, to_numpy
from torch._functorch import config as partitioner
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch_cases import (
    CALLS,
    SHAPE,
    Recorder,
    assert_same,
    capture,
    counting,
    every_call,
    every_mask,
    everywhere,
    inputs_on,
    labels_for,
    learned_gradients,
    randn,
    result_and_gradients,
)
from torch_cases import fresh_compiler as fresh_compiler

import numbasoftmax.torch as nst


@everywhere
@every_call
def test_gradcheck(device, call):
    """This also runs each backward pass twice, as `retain_graph` does, and wants the same bits."""
    assert torch.autograd.gradcheck(call, inputs_on(device), check_batched_grad=True)


@everywhere
@every_call
def test_opcheck(device, call):
    with Recorder() as recorder:
        result_and_gradients(call, *inputs_on(device))
    (forward, args), *backward_calls = recorder.calls
    leaves = tree_map_only(torch.Tensor, lambda a: a.detach().requires_grad_(a.requires_grad), args)
    torch.library.opcheck(forward, leaves)
    assert 1 <= len(backward_calls) <= 2  # dropout before a bias takes one of its own
    for backward, backward_args in backward_calls:
        torch.library.opcheck(backward, tree_map_only(torch.Tensor, torch.detach, backward_args))


@everywhere
@every_call
def test_one_compiled_graph_serves_every_shape(device, call):
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape, stance in [((2, 3, 7), "default"), ((3, 4, 6), "fail_on_recompile")]:
        inputs = inputs_on(device, shape)
        with torch.compiler.set_stance(stance):
            got = result_and_gradients(compiled, *inputs)
        assert_same(got, result_and_gradients(call, *inputs))


def attention_and_loss(x, bias):
    weights = nst.softmax(2 * x, bias=bias, **every_mask(x))
    return nst.cross_entropy(nst.dropout(weights, 0.3, seed=1) + x, labels_for(x))


def two_draws(x):
    return torch.stack([nst.dropout(x), nst.dropout(x)])


@pytest.mark.thorough
@everywhere
def test_inductor(device):
    def model(x, bias):
        return attention_and_loss(x, bias), two_draws(x.detach())

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    inputs = inputs_on(device)
    got = result_and_gradients(lambda *inputs: compiled(*inputs)[0], *inputs)
    assert_same(got, result_and_gradients(attention_and_loss, *inputs))
    masks = [*compiled(*inputs)[1], *compiled(*inputs)[1]]
    assert len({to_numpy(mask).tobytes() for mask in masks}) == 4


@everywhere
def test_the_compiler_keeps_two_draws_apart_and_follows_manual_seed(device):
    compiled, x = torch.compile(two_draws, fullgraph=True, backend="aot_eager"), randn(device)
    torch.manual_seed(0)
    got = result_and_gradients(compiled, x)
    torch.manual_seed(0)
    assert_same(got, result_and_gradients(two_draws, x))
    assert not torch.equal(*got[0])


@everywhere
def test_a_changing_offset_does_not_recompile(device):
    def call(x, offset):
        return nst.dropout(x, seed=7, offset=offset)

    compiled, x = torch.compile(call, fullgraph=True, dynamic=True, backend="eager"), randn(device)
    for offset in range(20, 24):
        with torch.compiler.set_stance("fail_on_recompile" if offset > 20 else "default"):
            assert_same(compiled(x, offset), call(x, offset))


PYTORCH = {
    "softmax": partial(torch.softmax, dim=-1),
    "log_softmax": partial(torch.log_softmax, dim=-1),
    "logsumexp": partial(torch.logsumexp, dim=-1),
}


@everywhere
@pytest.mark.parametrize("name", [*PYTORCH, "cross_entropy"])
def test_results_and_gradients_match_pytorch(device, name):
    ours, theirs, x = getattr(nst, name), PYTORCH.get(name), randn(device, (6, 7))
    if name == "cross_entropy":
        options = {"label_smoothing": 0.1, "ignore_index": 1}
        ours = partial(ours, labels=labels_for(x), **options)
        theirs = partial(F.cross_entropy, target=labels_for(x), **options)
    assert_same(result_and_gradients(ours, x), result_and_gradients(theirs, x))


@everywhere
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("on_host", [False, True])
def test_the_loss_in_narrow_types_keeps_the_bounds(device, dtype, on_host):
    x, labels = randn(device, (3, 523), dtype), [522, -100, 0]
    before = x.detach().clone()
    loss = nst.cross_entropy(x, labels if on_host else torch.tensor(labels, device=x.device))
    loss.backward()
    arguments = {"logits": to_numpy(before), "labels": labels}
    assert_right("cross_entropy_with_grad", arguments, (to_numpy(loss), to_numpy(x.grad)))
    assert torch.equal(x, before)


@everywhere
def test_a_loss_with_every_label_ignored_has_gradient_0(device):
    x = torch.full(SHAPE, nan, device=device.place, dtype=torch.float64, requires_grad=True)
    loss = nst.cross_entropy(x, torch.full(SHAPE[:-1], -100, device=x.device))
    loss.backward()
    assert loss.isnan()
    assert (x.grad == 0).all()


@everywhere
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_bias_of_minus_inf_masks_the_gradient_too(device, name):
    x = torch.tensor([1, 1, nan], device=device.place, dtype=torch.float64, requires_grad=True)
    bias = x.new_tensor([0, 0, -inf]).requires_grad_()
    getattr(nst, name)(x, bias=bias).backward(x.new_tensor([1, 0, nan]))
    step = 0.25 if name == "softmax" else 0.5
    for gradient in (x.grad, bias.grad):
        assert_close(to_numpy(gradient), [step, -step, 0])


BIASED = {
    "softmax": (nst.softmax, PYTORCH["softmax"]),
    "log_softmax": (nst.log_softmax, PYTORCH["log_softmax"]),
    "softmax_dropout": (
        partial(nst.softmax_dropout, p=0.25, seed=1),
        lambda z: nst.dropout(z.softmax(-1), 0.25, seed=1),
    ),
}


@everywhere
@pytest.mark.parametrize(("call", "plain"), BIASED.values(), ids=BIASED)
@pytest.mark.parametrize(("temperature", "size"), [(128.0, 1e-3), (0.02, 2e4)])
def test_the_gradient_of_a_bias_is_accurate_in_its_own_type(device, call, plain, temperature, size):
    """`dx` underflows in float16, or overflows; and a float16 result has too few digits."""
    x = (temperature * randn(device, (3, 8))).detach().half().requires_grad_()
    bias = randn(device, (8,), torch.float32, seed=1)
    dy = (size * counting(x, x.shape).sin()).half()
    dx, got = torch.autograd.grad(call(x, bias=bias, temperature=temperature), (x, bias), dy)
    wide = [tensor.detach().double().requires_grad_() for tensor in (x, bias)]
    y = plain(wide[0] / temperature + wide[1])
    right_dx, right = torch.autograd.grad(y, wide, dy.double())
    torch.testing.assert_close(got, right.float(), rtol=1e-5, atol=1e-5 * size)
    atol = 1e-5 * size / temperature + 2**-24
    torch.testing.assert_close(dx, right_dx.half(), rtol=2**-10, atol=atol)


@everywhere
def test_logsumexp_of_an_empty_row_that_nothing_uses_has_gradient_0(device):
    x = torch.tensor([[-inf, -inf], [0, 0]], device=device.place, dtype=torch.float64)
    nst.logsumexp(x.requires_grad_())[1].backward()
    assert_close(to_numpy(x.grad), [[0, 0], [0.5, 0.5]])


@everywhere
@every_call
@pytest.mark.parametrize("which", [0, 1], ids=["x", "bias"])
def test_any_tensor_may_be_the_result_of_a_collective(device, call, which):
    inputs = list(inputs_on(device))
    expected = result_and_gradients(call, *inputs)
    inputs[which] = AsyncCollectiveTensor(inputs[which].detach()).requires_grad_()
    assert_same([1 * got for got in result_and_gradients(call, *inputs)], expected)


@everywhere
@pytest.mark.parametrize("name", PYTORCH)
def test_autocast_gives_the_types_that_pytorch_does(device, name):
    x = randn(device, (3, 75), torch.bfloat16)
    with torch.autocast(device.place, torch.bfloat16):
        y, theirs = getattr(nst, name)(x), PYTORCH[name](x)
    assert y.dtype == theirs.dtype
    assert_close(to_numpy(y), to_numpy(PYTORCH[name](x.double())))
    got = result_and_gradients(lambda _: y, x)[1]
    expected = result_and_gradients(PYTORCH[name], x.double())[1]
    assert got.dtype == torch.bfloat16
    assert_close(to_numpy(got), to_numpy(expected), scale=2 * expected.abs().max().item())


@everywhere
def test_dtype_widens_the_result_and_not_the_gradient(device):
    x = randn(device, (3, 75), torch.bfloat16)
    y = nst.softmax(x, dtype=torch.float32)
    dy = randn(device, y.shape, y.dtype, seed=1).detach()
    y.backward(dy)
    assert_right("softmax", {"x": to_numpy(x), "dtype": np.float32}, to_numpy(y))
    arguments = {"dy": to_numpy(dy), "y": to_numpy(y), "dtype": to_numpy(x).dtype}
    assert_right("softmax_backward", arguments, to_numpy(x.grad))


RANDOM = {"dropout": nst.dropout, "softmax_dropout": partial(nst.softmax_dropout, p=0.5)}


@everywhere
@pytest.mark.parametrize("call", RANDOM.values(), ids=RANDOM)
def test_dropout_follows_manual_seed(device, call):
    x = randn(device)
    torch.manual_seed(0)
    first, second = call(x), call(x)
    torch.manual_seed(0)
    assert torch.equal(call(x), first)
    assert not torch.equal(first, second)


@everywhere
def test_a_seed_gives_the_mask_that_it_does_outside_pytorch(device):
    x, options = randn(device), {"seed": 2**64 - 1, "offset": 2**63}
    assert_right("dropout", {"x": to_numpy(x)} | options, to_numpy(nst.dropout(x, **options)))


@everywhere
def test_inference_draws_no_random_number(device):
    x, generator = randn(device), getattr(torch, device.place.replace("cpu", "random"))
    state = generator.get_rng_state()
    assert nst.dropout(x, training=False) is x
    assert nst.dropout(x, training=False, return_mask=True)[1].all()
    assert torch.equal(generator.get_rng_state(), state)


@everywhere
@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.parametrize("how", ["reentrant", "plain", "compiled"])
def test_a_checkpoint_recomputes_the_same_mask(device, name, how):
    def layer(x):
        return checkpoint(lambda x: RANDOM[name](x).square(), x, use_reentrant=how == "reentrant")

    if how == "compiled":
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    x = randn(device)
    y = layer(x)
    y.sum().backward()
    survivors = 2 * (x if name == "dropout" else x.softmax(-1)) * (y != 0)
    assert_same(x.grad, torch.autograd.grad(survivors.square().sum(), x)[0])


def assert_the_mask_is_differentiated(name, x, layer):
    """`layer` squares two draws. They must differ, and each must have its own gradient."""
    y = layer(x)
    y.sum().backward()
    survivors = 2 * (x if name == "dropout" else x.softmax(-1)) * (y != 0)
    assert_same(x.grad, torch.autograd.grad(survivors.square().sum(), x)[0])
    assert not torch.equal(*y)


@everywhere
@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.parametrize("budget", [0.5, 0.0])
@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)]
)
def test_a_memory_budget_keeps_the_mask(device, name, budget, backend):
    def layer(x):
        return torch.stack([RANDOM[name](x).square(), RANDOM[name](x).square()])

    with partitioner.patch(activation_memory_budget=budget):
        compiled = torch.compile(layer, fullgraph=True, backend=backend)
        assert_the_mask_is_differentiated(name, randn(device), compiled)


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "region_activation_memory_budget"), reason="an older PyTorch"
)
def test_cpu_the_memory_budget_of_a_region_keeps_the_mask():
    def layer(x):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return two_draws(x).square()

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_the_mask_is_differentiated("dropout", randn(TORCH_CPU), compiled)


@everywhere
@pytest.mark.parametrize(
    ("name", "saves"),
    [("softmax", "y"), ("dropout", ""), ("softmax_dropout", "x"), ("cross_entropy", "x")],
)
def test_only_what_is_needed_is_saved(device, name, saves):
    (x, bias), saved = inputs_on(device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = CALLS[name](x, bias)
    large = [tensor.data_ptr() for tensor in saved if tensor.numel() >= x.numel()]
    assert large == [{"x": x, "y": y}[key].data_ptr() for key in saves]


@everywhere
@every_call
def test_nothing_of_the_callers_is_overwritten(device, call):
    inputs = inputs_on(device)
    y = call(*inputs)
    tensors = [*inputs, y, torch.rand_like(y)]
    before = [to_numpy(tensor).copy() for tensor in tensors]
    y.backward(tensors[-1])
    for tensor, values in zip(tensors, before, strict=True):
        assert_same_bits(to_numpy(tensor), values)


@everywhere
@every_call
def test_second_derivatives(device, call):
    assert torch.autograd.gradgradcheck(
        call, inputs_on(device), fast_mode=True, check_batched_grad=True
    )


@everywhere
def test_a_repeated_call_follows_its_options_and_its_values(device):
    """From the second call on, it takes the launcher that the first one wrote."""
    for seed, temperature in product((0, 1), (0.5, 0.7)):
        x, ours = randn(device, seed=seed), partial(nst.softmax, temperature=temperature)
        y, gradient = result_and_gradients(PYTORCH["softmax"], x / temperature)
        assert_same(result_and_gradients(ours, x), [y, gradient / temperature])
        assert_same(ours(x.detach()), y)


@everywhere
@every_call
def test_a_warm_call_runs_only_its_launchers(device, call):
    """But a list among the arguments is converted at each call."""
    inputs, names = inputs_on(device), set()
    expected = result_and_gradients(call, *inputs)
    sys.setprofile(lambda frame, *_: names.add(frame.f_code.co_name))
    try:
        with torch.autograd.set_multithreading_enabled(False):
            got = result_and_gradients(call, *inputs)
    finally:
        sys.setprofile(None)
    assert_same(got, expected)
    assert "backward" in names and "describe" not in names
    assert ("evaluate" in names) == (call is CALLS["sequence_softmax"])


@everywhere
def test_a_launcher_follows_what_needs_a_gradient(device):
    x, bias = inputs_on(device)
    for learned in product((False, True), repeat=3):
        inputs = [t.detach().requires_grad_(on) for t, on in zip((x, bias), learned, strict=False)]
        with torch.set_grad_enabled(learned[2]):
            y, right = nst.softmax(inputs[0], bias=inputs[1]), sum(inputs).softmax(-1)
        assert y.requires_grad == right.requires_grad
        if y.requires_grad:
            assert_same(*(learned_gradients(lambda *_, y=y: y, inputs) for y in (y, right)))


@everywhere
def test_a_gradient_of_zeros_with_no_memory_behind_it(device):
    x = randn(device)
    nst.softmax(x).sgn().sum().backward()
    assert (x.grad == 0).all()


@everywhere
@pytest.mark.parametrize("shape", [(0, 7), (3, 0)], ids=str)
def test_empty_tensors(device, shape):
    for call in (nst.softmax, nst.logsumexp, nst.dropout):
        assert result_and_gradients(call, randn(device, shape))[1].shape == shape


def test_cpu_meta_tensors_give_shapes():
    x = torch.empty(SHAPE, device="meta", dtype=torch.bfloat16)
    assert nst.softmax(x).shape == SHAPE
    assert nst.cross_entropy(x, labels_for(x)).dtype == torch.float32


@everywhere
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("softmax", {"temperature": -1}),
        ("softmax", {"causal": True}),
        ("dropout", {"p": 2, "training": False}),
        ("dropout", {"seed": -1}),
        ("dropout", {"offset": 2**64}),
        ("cross_entropy", {"labels": [[0, 1, 7]] * 2}),
    ],
)
def test_bad_arguments_are_named(device, name, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        getattr(nst, name)(randn(device), **options)


@on(*GPU)
def test_a_cuda_graph_replays_forward_and_backward(device):
    inputs = inputs_on(device)
    graph, results = capture(lambda: result_and_gradients(attention_and_loss, *inputs))
    fresh = inputs_on(device, seed=5)
    for static, values in zip(inputs, fresh, strict=True):
        static.detach().copy_(values.detach())
    graph.replay()
    assert_same(results, result_and_gradients(attention_and_loss, *fresh))


@on(*GPU)
@pytest.mark.parametrize("how", ["captured", "reduce-overhead"])
def test_each_replay_draws_a_fresh_mask_and_its_backward_pass_agrees(device, how):
    x, masks = randn(device, (4, 75)), set()
    if how == "captured":
        graph, results = capture(lambda: result_and_gradients(nst.dropout, x))
    else:
        compiled = torch.compile(nst.dropout, fullgraph=True, mode=how)
    for _ in range(5):
        if how == "captured":
            graph.replay()
        else:
            torch.compiler.cudagraph_mark_step_begin()
            results = result_and_gradients(compiled, x)
        y, dx = map(to_numpy, results)
        assert ((y == 0) == (dx == 0)).all()
        masks.add(y.tobytes())
    assert len(masks) == 5


def test_a_missing_pytorch_names_the_extra():
    code = "import sys; sys.modules['torch'] = None; import numbasoftmax.torch"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ".[torch]" in result.stderr
