"""`nst.rowwise` beside the same mathematics in PyTorch: eager, compiled, captured and exported."""

import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from devices import GPU, on
from torch_cases import (
    assert_all_of_autograd,
    assert_same,
    capture,
    counting,
    everywhere,
    labels_for,
    randn,
    result_and_gradients,
)
from torch_cases import fresh_compiler as fresh_compiler

import numbasoftmax as ns
import numbasoftmax.torch as nst
from numbasoftmax.graph import stored

thorough = pytest.mark.thorough


@nst.rowwise
def norm(x, gain, *, eps=0.25):
    square = np.mean(x * x) + eps
    return gain * x / np.sqrt(square), square


def torch_norm(x, gain, eps=0.25, dim=-1):
    square = x.square().mean(dim, keepdim=True) + eps
    return gain * x / square.sqrt(), square.squeeze(dim)


@ns.rowwise
def surprise(x, *, label, temperature=1.0):
    return -ns.log_softmax(x, temperature=temperature)[label]


def joined(results):
    return torch.cat([result.flatten() for result in results])


def norm_inputs(device, **options):
    return randn(device, **options), randn(device, (7,), seed=1)


def in_sequences(x, gain, eps):
    parts = zip(x.split([1, 5]), eps, strict=True)
    rows, numbers = zip(*(torch_norm(part, gain, e, 0) for part, e in parts), strict=True)
    return joined([torch.cat(rows), torch.stack(numbers)])


def positive(device, shape):
    return randn(device, shape, seed=2).detach().exp().requires_grad_()


# The shapes of the gain and of `eps`; ours; and PyTorch's.
CASES = {
    "both results": (
        (7,),
        (2, 3),
        lambda x, gain, eps: joined(norm(x, gain, eps=eps)),
        lambda x, gain, eps: joined(torch_norm(x, gain, eps[..., None])),
    ),
    "one result is not used": (
        (7,),
        (),
        lambda x, gain, eps: norm(x, gain, eps=eps)[1] + 0 * gain[0],
        lambda x, gain, eps: torch_norm(x, gain, eps)[1] + 0 * gain[0],
    ),
    "a number for a row": (
        (7,),
        (3, 1),
        lambda x, gain, eps: norm(x, 2, eps=eps, keepdims=True)[0],
        lambda x, gain, eps: torch_norm(x, 2, eps)[0],
    ),
    "another axis": (
        (2, 1, 1),
        (2, 1, 7),
        lambda x, gain, eps: joined(norm(x, gain, eps=eps, dim=1, keepdim=True)),
        lambda x, gain, eps: joined(torch_norm(x, gain, eps, 1)),
    ),
    "a mask": (
        (7,),
        (2, 3, 1),
        lambda x, gain, eps: norm(x, gain, eps=eps, mask=counting(x, (7,)) < 5)[0],
        lambda x, gain, eps: torch.nn.functional.pad(
            torch_norm(x[..., :5], gain[:5], eps)[0], (0, 2)
        ),
    ),
    "sequences": (
        (7,),
        (2, 1),
        lambda x, gain, eps: joined(norm(x.flatten(0, 1), gain, eps=eps, offsets=[0, 1, 6])),
        lambda x, gain, eps: in_sequences(x.flatten(0, 1), gain, eps),
    ),
    "an index and a temperature": (
        (),
        (2, 1, 1),
        lambda x, gain, t: nst.rowwise(surprise)(x, label=labels_for(x), temperature=t),
        lambda x, gain, t: -(x / t).log_softmax(-1).gather(-1, labels_for(x)[..., None])[..., 0],
    ),
}
QUICK = "both results", "one result is not used", "an index and a temperature"
every_case = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else thorough) for name in CASES]
)


def case(device, name):
    gain, eps, ours, theirs = CASES[name]
    return (randn(device), randn(device, gain, seed=1), positive(device, eps)), ours, theirs


@everywhere
@every_case
def test_rows_and_row_values_get_pytorchs_gradients(device, name):
    inputs, ours, theirs = case(device, name)
    assert_same(result_and_gradients(ours, *inputs), result_and_gradients(theirs, *inputs))


@everywhere
@every_case
def test_a_formula_compiles_whole(device, name):
    inputs, ours, theirs = case(device, name)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same(result_and_gradients(compiled, *inputs), result_and_gradients(theirs, *inputs))


@thorough
@everywhere
@every_case
def test_a_formula_has_all_of_autograd(device, name):
    inputs, ours, _ = case(device, name)
    assert_all_of_autograd(ours, inputs)


@everywhere
@pytest.mark.parametrize(
    "name", [QUICK[0], *(pytest.param(n, marks=thorough) for n in list(CASES)[1:])]
)
@pytest.mark.parametrize("batched", [0, *(pytest.param(k, marks=thorough) for k in (1, 2))])
def test_vmap_gives_each_sample_its_own_gradients(device, name, batched):
    inputs, *functions = case(device, name)
    inputs = [torch.stack([t, 2 * t], -1) if k == batched else t for k, t in enumerate(inputs)]
    places = tuple(-1 if k == batched else None for k in range(3))
    got, expected = (
        torch.vmap(torch.func.grad(lambda *a, f=f: f(*a).sin().sum(), (0, 1, 2)), places)(*inputs)
        for f in functions
    )
    assert_same(got, expected)


@thorough
@everywhere
def test_a_gradient_of_0_from_above_hides_no_second_derivative(device):
    """The first derivative has a branch there, to keep NaN out."""
    ours = nst.rowwise(lambda x, y: np.sum(np.where(y > 0, (x / y) ** 2 + np.sqrt(y) * x, 0)))

    def theirs(x, y):
        return ((x[:2] / y[:2]) ** 2 + y[:2].sqrt() * x[:2]).sum()

    x, y = torch.tensor([[0.0, 1, 1, 1], [2, 3, 0, -1]], dtype=torch.float64, device=device.place)
    for way in (torch.autograd.functional.hvp, torch.autograd.functional.jvp):
        assert_same(way(ours, (x, y), (y, y)), way(theirs, (x, y), (y, y)))


@everywhere
def test_only_what_needs_a_gradient_gets_one(device):
    x, gain = norm_inputs(device)
    y = norm(x.detach(), gain)[0]
    assert y.grad_fn.apply(torch.ones_like(y), None)[2] is None
    assert not norm(x.detach(), gain.detach())[0].requires_grad


@everywhere
def test_results_are_contiguous_and_have_the_types_of_the_formulas(device):
    x, gain = norm_inputs(device)
    for place in (x.device, "meta"):
        y, square = norm(x.detach().transpose(0, 1).to(place), gain.detach().to(place))
        assert y.is_contiguous() and square.is_contiguous()
    x, gain = x.to("meta", torch.bfloat16), gain.to("meta", torch.bfloat16)
    assert [y.dtype for y in norm(x, gain)] == [torch.bfloat16, torch.float32]
    assert [y.dtype for y in norm(x, gain.half())] == [torch.float32] * 2
    assert [y.dtype for y in norm(x, gain, dtype=torch.float16)] == [torch.float16] * 2


@thorough
@everywhere
def test_under_autocast_each_gradient_has_its_own_type(device):
    x, gain = randn(device, dtype=torch.bfloat16), randn(device, (7,), torch.float32, seed=1)
    with torch.autocast(device.place, torch.bfloat16):
        got = result_and_gradients(lambda *rows: norm(*rows)[0], x, gain)
    right = result_and_gradients(lambda x, gain: torch_norm(x.float(), gain)[0], x, gain)
    torch.testing.assert_close(got, right)


@everywhere
def test_new_shapes_and_numbers_do_not_recompile(device):
    def model(x, gain, eps):
        return norm(x, gain, eps=eps)[0]

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape, eps, stance in [((2, 3, 7), 0.5, "default"), ((3, 4, 7), 1.5, "fail_on_recompile")]:
        inputs = [tensor.detach() for tensor in norm_inputs(device, shape=shape)]
        with torch.compiler.set_stance(stance):
            assert_same(compiled(*inputs, eps), torch_norm(*inputs, eps)[0])


@everywhere
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=thorough)])
def test_a_changed_closure_is_never_served_stale(device, backend):
    def scaled_by(factor):
        return nst.rowwise(lambda x: factor * x)

    factor, x = 2, randn(device)
    closed = nst.rowwise(lambda x: factor * x)
    compiled = torch.compile(lambda formula, x: formula(x), fullgraph=True, backend=backend)
    for factor in (2, 3):
        for formula in (closed, scaled_by(factor)):
            got = result_and_gradients(lambda x, formula=formula: compiled(formula, x), x)
            assert_same(got, result_and_gradients(lambda x, factor=factor: factor * x, x))


def test_cpu_a_lambda_that_is_made_in_compiled_code_breaks_the_graph_and_runs():
    x = torch.ones(2, 7, dtype=torch.float64)
    assert_same(torch.compile(lambda x: nst.rowwise(lambda y: 2 * y)(x), backend="eager")(x), 2 * x)


@thorough
@everywhere
def test_inductor_runs_a_formula_on_a_transposed_input(device):
    def model(function):
        return lambda x, gain: joined(function(x.cos().mT, gain[:3])).sin()

    compiled, inputs = torch.compile(model(norm), fullgraph=True), norm_inputs(device)
    expected = result_and_gradients(model(torch_norm), *inputs)
    assert_same(result_and_gradients(compiled, *inputs), expected)


@everywhere
def test_the_compiler_takes_a_transformed_formula(device):
    inputs, ours, theirs = case(device, QUICK[0])
    got, expected = (
        torch.func.grad(lambda *a, f=f: f(*a).sum(), (0, 1, 2)) for f in (ours, theirs)
    )
    assert_same(torch.compile(got, fullgraph=True, backend="aot_eager")(*inputs), expected(*inputs))


@on(*GPU)
@pytest.mark.parametrize("how", ["captured", "reduce-overhead"])
def test_a_cuda_graph_replays_a_formula(device, how):
    inputs, ours, theirs = case(device, QUICK[0])
    if how == "captured":
        graph, results = capture(lambda: result_and_gradients(ours, *inputs))
    compiled = torch.compile(ours, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        for tensor in inputs:
            tensor.detach().mul_(1.5)
        if how == "captured":
            graph.replay()
        else:
            torch.compiler.cudagraph_mark_step_begin()
            results = result_and_gradients(compiled, *inputs)
        assert_same(results, result_and_gradients(theirs, *inputs))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gain = norm, torch.nn.Parameter(torch.arange(7.0).double())

    def forward(self, x):
        return self.norm(x, self.gain)[0]


@pytest.mark.parametrize("strict", [False, True])
def test_cpu_a_formula_exports(strict):
    x = torch.arange(42.0).double().view(2, 3, 7)
    program = torch.export.export(Layer(), (x,), strict=strict)
    assert_same(program.module()(x + 1), torch_norm(x + 1, Layer().gain)[0])


@thorough
def test_cpu_an_exported_formula_trains_in_a_new_process(tmp_path):
    x = torch.arange(42.0).double().view(2, 3, 7).requires_grad_()
    torch.export.save(torch.export.export(Layer(), (x,)), tmp_path / "model.pt2")
    code = """if True:
        import torch, numbasoftmax.torch
        x = torch.arange(42.0).double().view(2, 3, 7).requires_grad_()
        torch.export.load("model.pt2").module()(x).sum().backward()
        torch.save(x.grad, "gradient.pt")
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    torch_norm(x, Layer().gain)[0].sum().backward()
    assert_same(torch.load(tmp_path / "gradient.pt"), x.grad)


# What an exported model holds for `surprise`. Later releases must still run it.
STORED = (
    '{"version":1,"name":"surprise","inputs":{"x":"x"},"values":{"label":"label","temperature_"'
    ':"temperature"},"nodes":[["input","x"],["value","temperature_"],["temperature",null,1],["t'
    'empered",null,0,2],["log_softmax",null,3],["integer","label"],["pick",null,4,5],["negative'
    '",null,6]],"results":[[7,false]]}'
)


def test_cpu_a_stored_formula_keeps_its_meaning():
    x, text = torch.arange(42.0).double().view(2, 3, 7).sin(), json.dumps(json.loads(STORED))
    operands = "x label temperature_", [x, labels_for(x)], [0.5], []
    (got,) = torch.ops.numbasoftmax.formula(text, *operands, [-1], False, None, "False")
    assert_same(got, CASES[QUICK[2]][3](x, None, 0.5))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "upgrade"),
        ('"x"', '"x.y"', "not a name"),
        ('"x"', '"mask"', "cannot name an operand"),
        ('"results"', '"outcomes"', "damaged"),
        ("}", "", "damaged"),
    ],
)
def test_a_stored_formula_that_cannot_be_read_is_refused(old, new, message):
    with pytest.raises(ValueError, match=message):
        stored.from_text(STORED.replace(old, new))


def test_a_model_that_holds_a_formula_can_be_copied_and_pickled():
    assert copy.deepcopy(Layer()).norm is pickle.loads(pickle.dumps(Layer())).norm is norm
    again = pickle.loads(pickle.dumps(nst.rowwise(surprise)))
    assert type(again) is type(norm) and again.function is surprise.function


def test_one_formula_may_call_another():
    outer = nst.rowwise(lambda x: norm(x, 2)[1])
    assert outer.reference(np.ones(3)) == 1.25


@everywhere
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"axis": 0}, TypeError, "axis"),
        ({"dim": 3}, ValueError, "must lie in"),
        ({"eps": torch.ones(5)}, ValueError, "eps has shape"),
        ({"offsets": [0, 1]}, ValueError, "offsets"),
    ],
)
def test_bad_arguments_of_a_formula_are_named(device, options, error, message):
    with pytest.raises(error, match=message):
        norm(*norm_inputs(device), **options)
