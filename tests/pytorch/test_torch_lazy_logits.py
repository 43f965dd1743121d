"""`Logits`: whatever is done to one gives what it does to `F.linear`, or an error that says why."""

import copy
import io
import pickle
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from devices import TORCH_CPU
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint
from torch_cases import (
    assert_near,
    counting,
    everywhere,
    head_inputs,
    randn,
    result_and_gradients,
    token_labels,
)
from torch_cases import fresh_compiler as fresh_compiler
from torch_cases import logits_made as logits_made

import numbasoftmax as ns
import numbasoftmax.torch as nst
from numbasoftmax import lab
from numbasoftmax.lab.workbench.training import TINY

thorough = pytest.mark.thorough
CLASSES = 21


def table(cases, slow=()):
    marked = (pytest.param(f, id=n, marks=[thorough] * (n in slow)) for n, f in cases.items())
    return pytest.mark.parametrize("use", list(marked))


def assert_as_real(use, inputs, wrap=lambda f: f):
    ours = wrap(lambda *layer: use(nst.Logits(*layer)) * 1)
    expected = result_and_gradients(lambda *layer: use(F.linear(*layer)) * 1, *inputs)
    assert_near(result_and_gradients(ours, *inputs), expected)


def numbers(x, shape):
    return (counting(x, shape) + 1).double().sin()


def loss(x, **options):
    return nst.cross_entropy(x, token_labels(x, x.shape[-1]), **options)


@nst.rowwise
def margin(x, gain, *, label, scale):
    z = gain * x
    return scale * (np.max(z) - z[label]), np.argmax(z)


@nst.rowwise
def on_best_tokens(teacher, student):
    best, ids = ns.top_k(teacher, 4)
    return -np.sum(ns.softmax(best) * ns.log_softmax(student)[ids])


FUNCTIONS = {
    "cross_entropy": loss,
    "cross_entropy, soft": lambda x: nst.cross_entropy(x, numbers(x, x.shape).softmax(-1)),
    "causal_lm_loss": lambda x: nst.causal_lm_loss(x, token_labels(x, CLASSES), None, 7),
    "CrossEntropyLoss": lambda x: nst.CrossEntropyLoss()(x[0], token_labels(x[0], CLASSES)),
    "PyTorch's loss": lambda x: F.cross_entropy(
        x.view(-1, CLASSES), token_labels(x, CLASSES).flatten(), label_smoothing=0.1
    ),
    "logsumexp": lambda x: nst.logsumexp(x, 2, keepdim=True),
    "entropy": lambda x: nst.entropy(x, temperature=2 + numbers(x, (3, 1, 1))),
    "a mask for each sequence": lambda x: nst.entropy(x, mask=numbers(x, (3, 1, CLASSES)) > -0.5),
    "log_probs, filtered": lambda x: nst.log_probs(x, token_labels(x, CLASSES), top_k=20).exp(),
    "two heads": lambda x: nst.kl_divergence(x.tanh(), x),
    "a real teacher": lambda x: nst.kl_divergence(numbers(x, (3, 10, CLASSES))[:, 1:], x),
    "one teacher for all": lambda x: nst.js_divergence(x, numbers(x, (CLASSES,))),
    "sample": lambda x: torch.stack(nst.sample(x, seed=3, top_p=0.9, return_log_prob=True)),
    "log_probs of many ids": lambda x: nst.log_probs(x, counting(x, (3, 9, 4)) % 5),
    "top_k": lambda x: torch.stack(nst.top_k(x, 3)),
    "top_log_probs": lambda x: torch.stack(nst.top_log_probs(x, 3, temperature=0.7)),
    "a teacher's best tokens": lambda x: on_best_tokens(x.detach().tanh(), x),
    "a formula": lambda x: sum(margin(x, numbers(x, (CLASSES,)), label=2, scale=3.0)),
    "lengths and causal": lambda x: margin(
        x, 2.0, label=0, scale=1.0, causal="bottom_right", lengths=[[21], [15], [1]]
    )[0],
}
SLOW = "log_probs, filtered", "one teacher for all", "cross_entropy, soft", "top_log_probs"
SLOW += "a teacher's best tokens", "lengths and causal"
STEPS = {
    "arithmetic": lambda x: 1 - (2 * -x + 1 - 0.5) / 3,
    "powers": lambda x: 2 / (x**2 + 1),
    "a cap": lambda x: torch.tanh(x / 3) * 3,
    "in place": lambda x: x.mul_(2).__itruediv__(3).tanh_(),
    "casts": lambda x: x.to(x.device).double().clone(),
    "slices": lambda x: x[..., :-1, :].contiguous()[1:, None, 2],
    "a mask of tokens": lambda x: x[counting(x, (3, 9)) % 3 > 0],
    "reshapes": lambda x: x[:, 1:].reshape(-1, CLASSES).unsqueeze(0).flatten(0, 1),
}


@everywhere
@table(FUNCTIONS, slow=SLOW)
def test_a_function_that_gives_numbers_never_makes_them(device, use, logits_made):
    assert_as_real(use, head_inputs(device, CLASSES))
    assert not logits_made


@everywhere
@table(STEPS)
@pytest.mark.parametrize("then", [loss, nst.entropy])
def test_steps_that_stay_lazy(device, use, then, logits_made):
    assert_as_real(lambda x: then(use(x)), head_inputs(device, CLASSES)[:2])
    assert not logits_made


@everywhere
@pytest.mark.parametrize("shapes", [((CLASSES,), ()), ((3, 1, CLASSES), (3, 9)), ((), (9, 1))])
def test_the_other_operands_have_gradients_too(device, shapes, logits_made):
    inputs = *head_inputs(device, CLASSES), *(randn(device, each, seed=5) for each in shapes)

    def use(layer, hidden, weight, bias, gain, scale):
        return margin(layer(hidden, weight, bias), gain, label=2, scale=scale)[0]

    assert_near(*(result_and_gradients(partial(use, f), *inputs) for f in (nst.Logits, F.linear)))
    assert not logits_made


@everywhere
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_steps_round_as_the_real_ones_do(device, dtype, logits_made):
    hidden, weight, _ = head_inputs(device, 24, dtype=dtype)
    hidden, weight = (4 * hidden).round(), (4 * weight).round()  # so that any product is exact
    steps = lambda x: x.float(), lambda x: x / 7 + 100, lambda x: (x.float() + 1000).double()
    for step in steps:
        lazy, made = (step(f(hidden, weight)) for f in (nst.Logits, F.linear))
        assert (lazy.shape, lazy.dtype, lazy.device) == (made.shape, made.dtype, made.device)
        torch.testing.assert_close(nst.entropy(lazy), nst.entropy(made))
    assert not logits_made


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, dy):
        return 3 * dy


class Same(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, dy: -dy)


def written_through_a_view(x):
    view, other, scaled, packed = x[1], x[:, 2], x * 2, x[:, 1:].contiguous()
    view.zero_()
    return sum(nst.entropy(each).sum() for each in (x, other, scaled, packed))


def written_in_place(x):
    view = x[1:]
    assert x.add_(1) is x
    x[..., 0] = 5
    return view


def hooked(x):
    x.register_hook(lambda gradient: 2 * gradient)
    return loss(x / 2)


def first_read_with_no_gradient(x, mode):
    with mode():
        assert not (x / 2).requires_grad
        x.max()
    return x


ANYTHING_ELSE = {
    "rows": nst.softmax,
    "another axis": lambda x: nst.entropy(x, 1),
    "more tokens than it has": lambda x: nst.kl_divergence(x[0], x),
    "PyTorch's functions": lambda x: torch.cat([x, x.mT.softmax(1).mT]) @ x[0].T,
    "classes": lambda x: x[..., 1:] + x[:, :, 0, None] + x[[0, 2, 1]].sum(),
    "a tensor's arithmetic": lambda x: x * numbers(x, (CLASSES,)) + torch.add(x, 1, alpha=2),
    "a write to a view": written_through_a_view,
    "writes": written_in_place,
    "a new module": lambda x: torch.nn.CrossEntropyLoss()(x[0], token_labels(x[0], CLASSES)),
    "a hook": hooked,
    "no_grad": partial(first_read_with_no_gradient, mode=torch.no_grad),
    "inference_mode": partial(first_read_with_no_gradient, mode=torch.inference_mode),
    "an autograd function": lambda x: loss(Doubled.apply(x / 2)) + x.sum(),
    "one that returns its input": lambda x: loss(Same.apply(x)),
    "a checkpoint": lambda x: checkpoint(torch.sin, x.tanh(), use_reentrant=False),
    "torch.func": lambda x: torch.func.grad(lambda y: (y * x).sin().sum())(numbers(x, x.shape)),
    "a pytree": lambda x: tree_map(torch.sin, {"logits": [x]})["logits"][0],
}


@everywhere
@table(ANYTHING_ELSE)
def test_anything_else_gives_what_the_real_tensor_does(device, use):
    assert_as_real(use, head_inputs(device, CLASSES))


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


COPIES = {
    "numpy": lambda x: x.cpu().numpy(),
    "NumPy's": lambda x: np.asarray(x.cpu()),
    "tolist": lambda x: x.tolist(),
    "torch.tensor": lambda x: torch.asarray(x, copy=True),
    "dlpack": torch.from_dlpack,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "torch.save": saved_and_loaded,
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "iteration": list,
    "strides": lambda x: (x[:, 1:].stride(), x[:, 1:].is_contiguous()),
}


@everywhere
@table(COPIES)
def test_its_values_can_be_taken_out(device, use):
    inputs = head_inputs(device, CLASSES)
    assert_near(*(use(f(*inputs).detach()) for f in (nst.Logits, F.linear)))


def test_cpu_it_prints_its_values_and_its_facts_cost_nothing(logits_made):
    layer = torch.ones(2, 3, 1), torch.ones(4, 1, requires_grad=True)
    x = nst.Logits(*layer)
    assert isinstance(x, torch.Tensor) and isinstance(x, nst.Logits) and x.requires_grad
    assert (x.shape, x.size(1), len(x), x.ndim, x.numel()) == ((2, 3, 4), 3, 2, 3, 24)
    with pytest.raises(TypeError, match=r"use numbasoftmax\.torch"):
        ns.softmax(x)
    assert not logits_made
    assert repr(x) == repr(F.linear(*layer)) and f"{x[0, 0, 0]:.1f}" == "1.0"
    with pytest.raises(TypeError, match="not Logits"):
        torch.ones(1).topk(x)


@everywhere
def test_autocast_counts_where_it_was_made_and_not_where_it_is_read(device):
    inputs = head_inputs(device, CLASSES, dtype=torch.float32)
    with torch.autocast(device.place, torch.bfloat16):
        narrow, expected = nst.Logits(*inputs), F.linear(*inputs)
    wide = nst.Logits(*inputs)
    with torch.autocast(device.place, torch.bfloat16):
        assert torch.equal(wide, inputs[2].new_tensor(wide.tolist()))
    assert torch.equal(narrow, expected) and torch.equal(wide, F.linear(*inputs))


@everywhere
def test_its_own_gradient_is_there_if_asked_for_in_time(device):
    inputs, found = head_inputs(device, CLASSES), []
    for x in nst.Logits(*inputs), F.linear(*inputs):
        x.retain_grad()
        (value := loss(x)).backward(retain_graph=True)
        found.append([x.grad.clone(), *torch.autograd.grad(value, x)])
    assert_near(*found)
    value = loss((x := nst.Logits(*inputs)) / 2)
    for late in (
        x.retain_grad,
        partial(x.register_hook, print),
        lambda: torch.autograd.grad(value, x),
    ):
        with pytest.raises(RuntimeError, match="before their first use"):
            late()


def fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], fused=True).step()


@everywhere
@pytest.mark.parametrize("read", [torch.sum, nst.entropy])
@pytest.mark.parametrize(
    "change",
    [
        lambda hidden, weight, bias: hidden.detach().mul_(2),
        lambda hidden, weight, bias: bias.detach().zero_(),
        lambda hidden, weight, bias: fused_step(weight),
        lambda hidden, weight, bias: weight.untyped_storage().resize_(0),
    ],
)
def test_a_layer_that_has_changed_since_is_an_error(device, change, read):
    inputs = [x.detach().clone().requires_grad_() for x in head_inputs(device, CLASSES)]
    late, early = nst.Logits(*inputs)[1:] / 2, nst.Logits(*inputs)
    expected = early.sum()
    change(*inputs)
    with pytest.raises(RuntimeError, match="changed in place or freed"):
        read(late)
    assert early.sum() == expected


@everywhere
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("part", range(3))
def test_so_is_a_write_that_leaves_no_version(device, mode, part):
    with mode():
        inputs = [x.detach().clone() for x in head_inputs(device, CLASSES)]
        x = nst.Logits(*inputs) / 2
        inputs[part].data[-1].mul_(2)
        if x.is_cuda:  # a function does not wait for the GPU to find out
            assert nst.logsumexp(x).isnan().all()
        for read in [torch.sum] if x.is_cuda else [torch.sum, nst.logsumexp]:
            with pytest.raises(RuntimeError, match="changed in place"):
                read(x)


@everywhere
@table({name: FUNCTIONS[name] for name in ("cross_entropy", "two heads")})
def test_a_retained_graph_checkpoints_and_batched_gradients(device, use, logits_made):
    inputs = head_inputs(device, CLASSES)
    y, expected = (use(f(*inputs)).sum() for f in (nst.Logits, F.linear))
    expected = torch.autograd.grad(expected, inputs)
    assert_near(torch.autograd.grad(y, inputs, retain_graph=True), expected)
    batch = torch.autograd.grad(y, inputs, y.new_ones(2), is_grads_batched=True)
    assert_near([each[1] for each in batch], list(expected))
    assert_as_real(use, inputs, lambda f: partial(checkpoint, f, use_reentrant=False))
    checkpoint(lambda *x: use(nst.Logits(*x)).sum(), *inputs, use_reentrant=True).backward()
    assert_near(tuple(x.grad for x in inputs), expected)
    assert not logits_made


@everywhere
def test_second_derivatives(device):
    inputs = head_inputs(device, CLASSES)
    totals = [lambda *x, f=f: nst.logsumexp(f(*x) / 2).sum() for f in (nst.Logits, F.linear)]
    assert_near(*(torch.autograd.functional.vhp(f, inputs, inputs) for f in totals))


def test_cpu_in_inference_mode_and_in_an_exported_model():
    inputs = head_inputs(TORCH_CPU, CLASSES)

    class Head(torch.nn.Module):
        def forward(self, *layer):
            return nst.Logits(*layer)

    assert_near(torch.export.export(Head(), inputs).module()(*inputs), F.linear(*inputs))
    with torch.inference_mode():
        x, made = (f(inputs[0].sin(), *inputs[1:])[1:] for f in (nst.Logits, F.linear))
        assert_near([nst.entropy(x), x.mul_(2).sum()], [nst.entropy(made), 2 * made.sum()])


def test_cpu_a_nested_tensor_has_real_logits():
    hidden, *layer = head_inputs(TORCH_CPU, CLASSES)
    nested = torch.nested.as_nested_tensor([hidden[0], hidden[1, :2]], layout=torch.jagged)
    assert_near(*(f(nested, *layer).values() for f in (nst.Logits, F.linear)))


def test_the_lab_distils_a_model_from_a_teacher():
    def recipe(layer):
        def kl(hidden, weight, teacher_hidden, teacher_weight):
            teacher = layer(teacher_hidden, teacher_weight)
            return nst.kl_divergence(teacher, layer(hidden, weight)).mean()

        return partial(F.scaled_dot_product_attention, is_causal=True), kl

    table = lab.train({"real": recipe(F.linear), "lazy": recipe(nst.Logits)}, steps=5, size=TINY)
    assert 0 <= table["largest gap"]["lazy"] < table["last loss"]["real"] / 10


# Under the compiler.

PURE = {name: step for name, step in STEPS.items() if name != "in place"}
UNSEEN_OR_WRITTEN = "a new module", "an autograd function", "a write to a view", "writes"
compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")


def has_whole_product(function, inputs):
    """One with all the classes. Those of chunks take the last five apart."""
    function(*inputs)
    with torch.profiler.profile(record_shapes=True) as profile:
        function(*inputs)
    products = (each for each in profile.events() if each.name in ("aten::mm", "aten::addmm"))
    return any([8, CLASSES] in each.input_shapes for each in products)


def every_step(x):
    return loss(STEPS["arithmetic"](STEPS["a cap"](STEPS["reshapes"](x.double()))))


@everywhere
@table(
    {"steps": every_step} | FUNCTIONS | {n: lambda x, f=f: loss(f(x)) for n, f in PURE.items()},
    slow={*FUNCTIONS, *STEPS} - {"two heads", "PyTorch's loss", "a formula"},
)
def test_it_stays_lazy_in_compiled_code(device, use):
    inputs = head_inputs(device, CLASSES)
    assert_as_real(use, inputs, compiled)
    assert not has_whole_product(compiled(lambda *layer: use(nst.Logits(*layer))), inputs)


@everywhere
@table({name: ANYTHING_ELSE[name] for name in UNSEEN_OR_WRITTEN})
def test_compiled_code_makes_it_when_it_must(device, use):
    assert_as_real(use, head_inputs(device, CLASSES), compiled)


@everywhere
def test_it_goes_into_compiled_code_and_comes_out(device, logits_made):
    inputs = head_inputs(device, CLASSES)
    assert_as_real(compiled(loss), inputs)
    halved = compiled(lambda *layer: nst.Logits(*layer) / 2)
    got = result_and_gradients(lambda *layer: loss(halved(*layer)), *inputs)
    assert_near(got, result_and_gradients(lambda *layer: loss(F.linear(*layer) / 2), *inputs))
    assert not logits_made and not has_whole_product(halved, inputs)
    assert has_whole_product(lambda *layer: halved(*layer).sum(), inputs)
    with pytest.raises(RuntimeError, match=r"give it logits\.clone"):
        Doubled.apply(halved(*inputs))
    got = result_and_gradients(lambda *layer: Doubled.apply(halved(*layer).clone()), *inputs)
    assert_near(got, result_and_gradients(lambda *x: Doubled.apply(F.linear(*x) / 2), *inputs))
    late = nst.Logits(*(layer := [each.detach().clone() for each in inputs]))
    fused_step(layer[1])
    with pytest.raises(RuntimeError, match="changed in place"):
        torch.compile(nst.entropy, backend="aot_eager")(late)
    x, expected = halved(*inputs), F.linear(*inputs) / 2
    inputs[1].detach().zero_()
    assert_near(torch.asarray(x.detach(), copy=True), expected)
