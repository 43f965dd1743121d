"""Where a compiler that rewrites formulas could be wrong in silence: one table for each way."""

import ast
import gc
import re
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import assert_close, assert_same_bits, combinations, float32, float64, inf, nan, normal
from devices import CPU, FORCED, GPU, GPU_CODE, TORCH_CPU, Simulator, every_device, on
from formula_cases import as_tuple, check_formula, in_pytorch, run_graph, seeded

import numbasoftmax as ns
import numbasoftmax.torch as nst
from numbasoftmax.cpu.compiling import generate as for_cpu
from numbasoftmax.gpu.compiling import generate as for_gpu
from numbasoftmax.gpu.runtime.phantom import Phantom, programs
from numbasoftmax.graph.gradients import gradient, smoothed
from numbasoftmax.graph.rounds import schedule
from numbasoftmax.graph.saving import with_statistics
from numbasoftmax.graph.source import executed

SIMULATOR = Simulator("simulator")
simulated = on(SIMULATOR)  # for what is the same on every device, since it compiles nothing


def table(name, *functions):
    ids = [f.__name__ if f.__name__ != "<lambda>" else str(k) for k, f in enumerate(functions)]
    return pytest.mark.parametrize(name, functions, ids=ids)


def results_of(device, function, *rows, **values):
    found = ns.rowwise(function)(*map(device.put, rows), **device.put_all(values))
    return device.get_all(as_tuple(found))


# A value that is compared has one spelling


@ns.rowwise
def ranks(x, *, label, heat):
    p, log_p = ns.softmax(x, temperature=heat), ns.log_softmax(x, temperature=heat)
    scaled = 0.3 * p / np.sum(x * x) + 0.1
    by_mask = np.sum(log_p * (x == np.max(x))) / 2  # each row has two maxima
    ties = [np.sum(row == row[label]) + np.sum(row > row[label]) for row in (p, log_p, scaled)]
    return *ties, np.sum(p == np.max(p)), np.sum(log_p == by_mask), np.sum(p / np.max(p) == 1)


@on(CPU, *FORCED)
def test_an_element_equals_itself_and_its_ties_in_any_thread(device):
    x, label = normal((9, device.width)), np.arange(9) * 3
    x[np.arange(9), label] = x[:, -1] = x.max(-1) + np.float32(0.25)
    for counts in results_of(device, ranks, x, label=label, heat=0.7):
        assert counts.tolist() == [2] * 9


@on(GPU_CODE)
@table("function", lambda x: ns.softmax(x), lambda x: np.exp(ns.log_softmax(x)) / np.sum(x * x))
def test_a_row_that_is_returned_has_the_bits_of_its_element(device, function):
    row, element = results_of(device, lambda x: (function(x), function(x)[40]), normal((9, 75)))
    assert_same_bits(element, row[:, 40].copy())


COMPARING = (
    lambda x, shift: np.max(ns.softmax(x + shift)),
    lambda x, shift: np.min(ns.log_softmax(x * shift, temperature=0.7)),
    lambda x, shift: np.max(np.tanh(x) * shift / np.sum(x * x)),
    lambda x, shift: np.sum(np.maximum(ns.softmax(x + shift), ns.softmax(x + shift)[3]) * x),
)


@every_device
@combinations("place", range(len(COMPARING)), quick=lambda place: place in (0, 3))
def test_the_gradient_of_a_shared_row_finds_what_was_compared(device, place):
    check_formula(device, ns.rowwise(COMPARING[place]), normal((24, 10)), normal(10, seed=1))


@table("function", *COMPARING)
def test_no_compared_row_is_cut_from_its_statistics(function):
    graph = ns.rowwise(function).graph()
    assert with_statistics(graph, graph.inputs)[0] is graph


@pytest.mark.parametrize(
    ("function", "allows_fma"),
    [
        (lambda x, y: ns.softmax(x + y), True),
        (lambda x, y: np.where(x * y > 0, x, y), True),
        (lambda x, y: ns.log_softmax(x, temperature=0.7)[0] * y, True),
        (lambda x, y: ns.softmax(x * y), False),
        (lambda x, y: np.sum(x * y + 1 > (x * y + 1)[0]), False),
        (lambda x, y: np.where(ns.softmax(x) > y, x, 0), False),
    ],
)
def test_a_gpu_rounds_every_product_where_a_fused_one_could_be_seen(function, allows_fma):
    [program] = programs(ns.rowwise(function), Phantom((64, 64)), Phantom((64, 64)))
    assert getattr(program.placed.operation, "allows_fma", True) == allows_fma


def at_the_maximum(x, y):
    return np.where(0.3 * x + 0.75 >= 0.3 * np.max(x) + 0.75, y, 0)


def test_a_number_that_a_second_kernel_compares_is_rounded_as_it_would_be_there():
    x, y = Phantom((64, 64)), Phantom((64,))
    kernels = programs(ns.rowwise(at_the_maximum).backward, x, x, y)
    assert [each.placed.operation.allows_fma for each in kernels] == [False, False]


@every_device
def test_the_gradient_of_a_shared_row_finds_a_scaled_maximum(device):
    x, y = normal((200, 4), float32), normal(4, float32, seed=1)
    found = ns.rowwise(at_the_maximum).backward(*map(device.put, (np.ones_like(x), x, y)))
    assert device.get_all(found)[1].tolist() == np.bincount(x.argmax(-1)).tolist()


# Statements that work in place


def out_on_a_kept_number(x):
    norm = np.sum(x * x, axis=-1, keepdims=True)
    np.sqrt(norm, out=norm)
    return x / norm


def a_kept_number_changes_under_both_names(x):
    before = after = np.max(x, keepdims=True) + 1
    after *= 2
    return x * before


def a_scalar_is_replaced(x):
    before = after = np.max(x)
    after *= 2
    return x * before + after


def a_scalar_grows_into_a_row(x):
    before = total = np.sum(x)
    total += x
    return total * before


def a_choice_between_scalars_is_an_array(x):
    before = after = np.where(np.sum(x) > 0, np.max(x), 1)
    after -= 5
    return x * before


def a_logsumexp_is_an_array(x):
    before = after = ns.logsumexp(x)
    after -= 5
    return x * before


def a_copy_stays(x):
    same, copied, plus = x, x.copy(), +x
    x **= 2
    return same + 10 * copied + 100 * plus


def out_is_another_row(x):
    y = x + 1
    np.exp(np.max(x), out=y)
    return x + y


def a_condition_becomes_a_number(x):
    np.greater(x, 0, out=x)
    return x + x


def conditions_stay_conditions(x):
    either = x > 0
    either += x > 3
    return x * either + (np.maximum(x > 0, x > 3) + (x > 0)) + ((x > 0)[0] + (x > 0)[2])


@simulated
@table(
    "function",
    out_on_a_kept_number,
    a_kept_number_changes_under_both_names,
    a_scalar_is_replaced,
    a_scalar_grows_into_a_row,
    a_choice_between_scalars_is_an_array,
    a_logsumexp_is_an_array,
    a_copy_stays,
    out_is_another_row,
    a_condition_becomes_a_number,
    conditions_stay_conditions,
)
def test_a_statement_does_what_it_does_to_real_arrays(device, function):
    x = np.float32([3, -1, 4])
    assert_close(results_of(device, function, x)[0], function(x.astype(float64)))


@table(
    "function",
    lambda x: np.sqrt(total := np.sum(x), out=total),
    lambda x: np.sum(x, keepdims=True).__iadd__(x),
    lambda x: (x > 0).__imul__(x),
)
def test_what_numpy_refuses_in_place_is_refused(function):
    for call in (function, ns.rowwise(function)):
        with pytest.raises((TypeError, ValueError)):
            call(np.float32([3, -1, 4]))


def test_a_formula_does_not_pretend_to_write_to_an_array_from_outside():
    total = np.zeros(())
    with pytest.raises(TypeError, match="from outside"):
        ns.rowwise(lambda x: np.add(total, np.sum(x), out=total))(np.ones(3))


# Integers


@pytest.mark.parametrize(
    ("function", "conditions", "exact"),
    [
        (lambda x, *, a, b: np.where(a & b, x, 0), "ab", ""),
        (lambda x, *, a, b: np.where(~a | (x > b), x, 0), "a", ""),
        (lambda x, *, a, b: np.where(np.logical_and(a, b != 0), x * a, 0), "", ""),
        (lambda x, *, a, b: x * (a - b), "", "ab"),
        (lambda x, *, a, b: np.where(2 * a == b, x, 0), "", "ab"),
        (lambda x, *, a, b: np.where(a == 2**24 + 1, x, x - b), "", "a"),
    ],
)
def test_a_graph_says_which_row_values_a_float_cannot_stand_for(function, conditions, exact):
    graph = ns.rowwise(function).graph()
    found = [
        "".join(sorted(map(graph.public.get, each))) for each in (graph.conditions, graph.exact)
    ]
    assert found == [conditions, exact]


@simulated
def test_integers_that_a_float_cannot_stand_for_are_refused(device):
    x = device.put(np.ones(2, float32))
    both = ns.rowwise(lambda x, *, a, b: np.where(a & b, x, 0))
    assert device.get(both(x, a=True, b=True)).tolist() == [1, 1]
    with pytest.raises(TypeError, match="boolean"):
        both(x, a=1, b=2)
    elapsed = ns.rowwise(lambda x, *, start, end: x * (end - start))
    assert device.get(elapsed(x, start=5, end=8)).tolist() == [3, 3]
    with pytest.raises(ValueError, match="exactly"):
        elapsed(x, start=1_700_000_000, end=1_700_000_001)
    starts, x = np.array([5, 1_700_000_000]), device.put(np.ones((2, 1), float32))
    on_device = elapsed(x, start=device.put(starts), end=device.put(starts + 1))
    assert_close(device.get(on_device), [[1], [nan]])


# Signed zeros, infinities and NaN

POINTS = [0.0, -0.0, 1, -1, 0.5, -2, inf, -inf, nan]
REWRITTEN = (
    lambda x: (x + 0, 0 + x, x - 0, 0 - x, x + -0.0, -(-x), x * -1, x / -4),  # noqa: B002
    lambda x: (x**0.5, x**-0.5, x**-1, x**0, x**1, x**3, x**-3, np.log1p(x)),
    lambda x: (np.sum(x) ** 0.5, np.max(x) ** 0, np.min(x), np.mean(-x), x[0], -x[0], x * 0),
    lambda x: (x * 1e40, x / 1e-50, np.sum(x * 1e40), np.sum(x / 1e-50), np.sum(x < 1e-50)),
)


@every_device
@pytest.mark.parametrize("place", range(len(REWRITTEN)))
def test_a_rewrite_keeps_numpys_zeros_and_infinities(device, place):
    x = np.float32(POINTS)[:, None].repeat(3, 1)
    with np.errstate(all="ignore"):
        expected = map(np.array, zip(*map(REWRITTEN[place], x), strict=True))
    for got, right in zip(results_of(device, REWRITTEN[place], x), expected, strict=True):
        assert_close(got, right)
        assert np.signbit(got[right == 0]).tolist() == np.signbit(right[right == 0]).tolist()


@simulated
def test_an_element_of_a_choice_between_an_early_and_a_late_condition(device):
    function = lambda x: np.where((x > np.mean(x)) | (x < 0), x, 7)[1]  # noqa: E731
    assert results_of(device, function, np.float32([[3, -1], [3, 1]]))[0].tolist() == [-1, 7]


@simulated
def test_a_masked_element_is_0_whatever_its_zero_would_become(device):
    mask = np.array([True, False])
    function = lambda x: np.exp(-1 / (x * np.sum(x)))  # noqa: E731
    assert_close(results_of(device, function, np.float32([-1, 5]), mask=mask)[0], [np.exp(-1), 0])


# Derivatives at 0, at kinks and far out

FAR = [0.0, 1, -1, 0.5, 2, 100, -100, 1e-12, 1e12, -1e12]
PRIMITIVES = (
    lambda x, y: np.exp(x) + np.expm1(y),
    lambda x, y: np.log(x) + np.log1p(y),
    lambda x, y: np.tanh(x) * np.sqrt(y),
    lambda x, y: np.abs(x) * y**3 + x**1 + x**0,
    lambda x, y: x / y,
    lambda x, y: x**y,
    lambda x, y: np.logaddexp(x, y),
    lambda x, y: x / (1 + np.exp(-y)),
    lambda x, y: np.sqrt(np.maximum(x, 0)) + np.log(np.clip(y, 0, 2)),
    lambda x, y: np.minimum(x, y) * np.maximum(x, y) + np.clip(x, y, 1),
    lambda x, y: np.where(x > 0, np.log(x), y) * y,
)


def two_derivatives(device, formula, x, y):
    """Of `sum(formula(x, y))`: in `x` and in `y`; then those of the first, and of the second."""
    graph, ones = formula.graph(), np.ones_like(x)
    first = gradient(graph, graph.inputs)
    dy = seeded(first, graph, [ones])
    operands = dict(zip(graph.inputs, (x, y), strict=True)) | dy
    found = run_graph(device, first, operands, [x.shape] * 2, x.dtype)
    for name in first.results:
        second = gradient(smoothed(first, tuple(dy)), graph.inputs, (name,))
        more = {second.inputs[-1]: ones}
        found += run_graph(device, second, operands | more, [x.shape] * 2, x.dtype)
    return found


def two_of_pytorchs(formula, x, y):
    def derivatives(value):
        if not value.requires_grad:
            return [0 * leaf.detach() for leaf in leaves]
        return torch.autograd.grad(value.sum(), leaves, create_graph=True, materialize_grads=True)

    leaves = [torch.tensor(each, requires_grad=True) for each in (x, y)]
    first = derivatives(in_pytorch(formula)(*leaves))
    return [
        each.numpy(force=True) for each in (*first, *derivatives(first[0]), *derivatives(first[1]))
    ]


@on(CPU, *GPU)
@pytest.mark.thorough
@pytest.mark.parametrize("place", range(len(PRIMITIVES)))
def test_compiled_derivatives(device, place):
    test_a_derivative_is_pytorchs_wherever_that_is_finite(device, place)


@simulated
@pytest.mark.parametrize("place", range(len(PRIMITIVES)))
def test_a_derivative_is_pytorchs_wherever_that_is_finite(device, place):
    formula, (x, y) = ns.rowwise(PRIMITIVES[place]), np.float32(np.meshgrid(FAR, FAR))
    rough, exact = (two_of_pytorchs(formula, x.astype(t), y.astype(t)) for t in (float32, float64))
    for k, got in enumerate(two_derivatives(device, formula, x, y)):
        finite = np.isfinite(rough[k]) & np.isfinite(rough[k // 2 - 1 if k > 1 else k])
        wrong = finite & np.isnan(got)
        agreed = finite & np.isclose(rough[k], exact[k], 1e-5, 1e-7)
        if k in (3, 4):  # PyTorch's two mixed derivatives of x ** 0 differ, and one is wrong
            agreed &= np.isclose(exact[3], exact[4])
        wrong |= agreed & ~np.isclose(got, exact[k], 1e-4, 1e-6)
        assert not wrong.any(), (
            f"derivative {k} at {x[wrong]}, {y[wrong]} is {got[wrong]}, {exact[k][wrong]}"
        )


@simulated
@table("function", lambda x, y: np.logaddexp(x, y), lambda x, y: y / (1 + np.exp(-x)))
def test_a_softplus_and_a_sigmoid_have_derivatives_far_out(device, function):
    x = np.float32([-1000, -100, 100, 1000])
    found = two_derivatives(device, ns.rowwise(function), x, np.ones(4, float32))
    assert_close(np.array(found), np.round(found), 1)
    assert np.isfinite(found).all()


@on(TORCH_CPU)
@pytest.mark.thorough
def test_a_third_derivative_at_zero_and_far_out(device):
    def ours(x, *, p):
        chosen = np.where(x > 0, np.sqrt(x), x**3)
        return np.sum(np.logaddexp(x, 0) + chosen + np.maximum(x, 0) ** p + x / (1 + np.exp(-x)))

    def theirs(x):
        chosen = torch.where(x > 0, x.abs().clamp(min=1e-9).sqrt(), x**3)
        return (
            -torch.nn.functional.logsigmoid(-x) + chosen + x.relu() ** 4 + x * x.sigmoid()
        ).sum()

    found = []
    for function in (lambda x: nst.rowwise(ours)(x, p=4.0), theirs):
        x = torch.tensor([-500, -1, 0, 0.5, 500], dtype=torch.float64, requires_grad=True)
        y = function(x)
        for _ in range(3):
            [y] = torch.autograd.grad(y.sum(), x, create_graph=True)
        found.append(y)
    torch.testing.assert_close(*found)


# Rows with nothing in them


@on(TORCH_CPU)
@pytest.mark.parametrize("how", ["mask", "offsets"])
def test_an_empty_row_gives_a_learned_value_only_what_its_results_owe_it(device, how):
    @nst.rowwise
    def formula(x, *, s):
        scaled = s * x / np.sqrt(np.mean(x * x) * s + 1)
        return scaled, np.sum(scaled) + s**2, s * np.mean(x)

    x, s = torch.tensor([[1.0, 2], [3, 4]]), torch.tensor([0.5, 3], requires_grad=True)
    if how == "mask":
        row, number, mean = formula(x, s=s, mask=torch.tensor([[True], [False]]))
    else:
        row, number, mean = formula(x[0], s=s, offsets=torch.tensor([0, 2, 2]))
    [found] = torch.autograd.grad(row.sum() + number.sum() + mean[0], s)
    scaled = s[0] * x[0] / (x[0].square().mean() * s[0] + 1).sqrt()
    [right] = torch.autograd.grad(2 * scaled.sum() + s.square().sum() + s[0] * 1.5, s)
    torch.testing.assert_close(found, right)


@simulated
def test_a_sum_of_weighted_log_probabilities_is_0_in_an_empty_row(device):
    function = lambda x: np.sum(x * ns.log_softmax(x))  # noqa: E731
    assert results_of(device, function, normal((1, 3)), mask=np.zeros(3, bool))[0].tolist() == [0]


# Whatever the limits allow has a gradient


def shared_steps(x, y):
    x = ns.log_softmax(x)
    for _ in range(160):
        x = x - 0.01 * (x - y)
    return np.sum(x)


def one_number_used_often(x, y):
    mean = np.mean(x * y)
    for _ in range(240):
        x = np.tanh(x * mean)
    return x


def many_numbers(x, y):
    mean = np.mean(x * y)
    for _ in range(80):
        mean = np.tanh(mean) + 0.5
        x = np.tanh(x * mean)
    return x


def many_softmaxes(x, y):
    return sum(np.mean(ns.log_softmax(x * (k / 9))) * y for k in range(40)) / 40


def many_factors(x, y):
    mean = np.mean(y)
    for _ in range(490):
        x = x * mean
    return np.sum(np.maximum(x, y))


def many_rounds(x, y):
    for _ in range(16):
        x = np.tanh(x - np.max(x * y) / 2)
    return x


@simulated
@table(
    "function",
    shared_steps,
    one_number_used_often,
    many_numbers,
    many_softmaxes,
    many_factors,
    many_rounds,
)
def test_a_formula_at_the_limits_has_a_gradient(device, function):
    formula, x = ns.rowwise(function), 1 + normal((2, 2, 5), float64) / 1000
    graph, depth = formula.graph(), sys.getrecursionlimit()
    sys.setrecursionlimit(250)  # no pass may recurse on a graph's depth
    try:
        assert for_cpu.generated(schedule(gradient(graph, graph.inputs), True))
    finally:
        sys.setrecursionlimit(depth)
    check_formula(device, formula, *x, scale=1)


@simulated
def test_a_gradient_with_more_operands_than_a_kernel_takes(device):
    names = [f"t{k}" for k in range(12)]
    results = ", ".join(f"a * b * t{k} + c * d * t{k + 4}" for k in range(8))
    graph = ns.rowwise(eval(f"lambda a, b, c, d, *, {', '.join(names)}: ({results})")).graph()
    derived, ones = gradient(graph, (*graph.inputs, *graph.values)), np.ones((2, 3), float32)
    operands = dict.fromkeys(derived.inputs, ones) | dict.fromkeys(derived.values, 2.0)
    found = run_graph(device, derived, operands, [(2, 3)] * 16, float32)
    assert [each.flat[0] for each in found] == [16] * 4 + [3] * 4 + [6] * 4 + [3] * 4


# The manual's examples, as people copy them


def example(name):
    page = (Path(__file__).parents[2] / "docs/formulas.md").read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    [found] = [s for text in blocks for s in ast.parse(text).body if getattr(s, "name", "") == name]
    exec(ast.unparse(found), scope := {"np": np, "ns": ns})
    return scope[name]


def with_a_sink(x, sink):
    return torch.cat([x, torch.full_like(x[:, :1], sink)], -1).softmax(-1)[:, :-1]


def focal(x, gamma):
    """From the other classes' share, which float64 holds even where `p` rounds to 1."""
    log_miss = x[:, 1:].logsumexp(-1) - x.logsumexp(-1)
    return (gamma * log_miss).exp() * torch.nn.functional.softplus(x[:, 1:].logsumexp(-1) - x[:, 0])


LOGITS = [[0, 0, 0], [1, 2, -inf], [-100, -101, -102], [120, 0, 0], [95, 0, 0], [60, 0, 1]]
LOGITS += [[-120, 0, 1], [1e30, 0, -1e30], [-3e38, -3e38, -3e38]]
NORMED = [[0, 0, 0], [5, 5, 5], [1e-30, 0, -1e-30], [1e15, -1e15, 0], [0, 0, 1]]
EXAMPLES = [
    *(
        ("sink_softmax", [*LOGITS, [-inf] * 3], {"sink": s}, with_a_sink)
        for s in (0.0, 200.0, -200.0)
    ),
    ("sink_softmax", LOGITS, {"sink": -inf}, with_a_sink),
    *(("focal_loss", LOGITS[:-1], {"gamma": gamma}, focal) for gamma in (0.0, 0.01, 0.5, 2.0)),
    ("rms_norm", NORMED, {"eps": 1e-6}, lambda x, eps: torch.rms_norm(x, (3,), eps=eps)),
    ("layer_norm", NORMED, {"eps": 1e-5}, lambda x, eps: torch.layer_norm(x, (3,), eps=eps)),
]


@every_device
@pytest.mark.parametrize(
    ("name", "x", "values", "right"), EXAMPLES, ids=[f"{e[0]}-{e[2]}" for e in EXAMPLES]
)
def test_an_example_at_its_edges(device, name, x, values, right):
    x, formula = np.float32(x), example(name)
    leaf = torch.tensor(x.astype(float64), requires_grad=True)
    y = right(leaf, **values)
    dy = normal(y.shape)
    [dx] = torch.autograd.grad(y, leaf, torch.tensor(dy.astype(float64)))
    others = {"rms_norm": [1.0], "layer_norm": [1.0, 0.0]}.get(name, [])
    rows = [device.put(each) for each in (x, *(np.full_like(x, other) for other in others))]
    values = values | {"label": 0} if name == "focal_loss" else values
    assert_close(device.get(formula(*rows, **values)), y.numpy(force=True), 1)
    found = as_tuple(formula.backward(device.put(dy), *rows, **values))[0]
    assert_close(device.get(found), dx.numpy(), np.fmax(dx.abs().amax(-1, keepdim=True).numpy(), 4))


# Generated source

NAMES = (
    "heat inner bias lengths causal temperature seed index count table scale dy",
    "self np math params slice row at state FLOAT where result out2",
    "β τ _x x_ __x x1 _1 arg_x lambda_ statistic function rows",
)


@on(SIMULATOR, Simulator("simulator", "staged"), CPU, TORCH_CPU)
@pytest.mark.parametrize("names", NAMES, ids=["options", "kernels", "alike"])
def test_an_argument_may_have_any_name(device, names):
    values = {name: np.float32(k + 1) for k, name in enumerate(names.split())}
    total = " + ".join(f"{name} * {2**k}" for k, name in enumerate(values))
    function = eval(f"lambda x, *, {', '.join(values)}: x * x.sum() + ({total})")
    formula, x = (nst if device is TORCH_CPU else ns).rowwise(function), normal((4, 43))
    right = np.array([function(row, **values) for row in x.astype(float64)])
    numbers = {name: float(value) for name, value in values.items()}
    assert_close(device.get(formula(device.put(x), **numbers)), right)


def test_a_formulas_variables_keep_their_names_unless_the_kernel_needs_them():
    def function(x):
        params = tile_sum = np.tanh(x)
        slice = at = exp = np.exp(x)
        spread = np.sum(params * tile_sum) * np.sum(slice * at * exp)
        return spread * x * spread

    for generate in (for_gpu, for_cpu):
        source = generate.generated(schedule(ns.rowwise(function).graph(), False)).source
        assigned = set(re.findall(r"(\w+) = ", source))
        assert {"x", "spread"} <= assigned
        assert not assigned & {"at", "exp"} and "# One round finds" in source
    assert_close(results_of(SIMULATOR, function, np.ones(1, float32))[0], function(np.ones(1)))


def test_generated_code_is_freed_with_its_class():
    made = executed("class Passing:\n    pass\n", "Passing")
    name, alive = made.__module__, weakref.ref(made)
    assert executed(made.source, "Passing") is made and name in sys.modules
    del made
    gc.collect()
    assert alive() is None and name not in sys.modules
