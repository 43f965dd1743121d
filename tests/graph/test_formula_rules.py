"""What a formula means: its results, its gradient, and the options of its call."""

import numpy as np
import pytest
from cases import (
    assert_close,
    assert_same_bits,
    bfloat16,
    coin_flips,
    combinations,
    float16,
    float32,
    float64,
    inf,
    nan,
    normal,
    poisoned,
)
from devices import CPU, FORCED, GPU, GPU_CODE, OnHost, every_device, every_real_device, on
from formula_cases import as_tuple, check_formula

import numbasoftmax as ns
from numbasoftmax import reference
from numbasoftmax.gpu.planning.plan import forced
from numbasoftmax.gpu.runtime.phantom import Phantom, programs
from numbasoftmax.graph.gradients import seeds_of
from numbasoftmax.graph.rounds import schedule
from numbasoftmax.graph.saving import with_statistics
from numbasoftmax.lab import examples
from numbasoftmax.lab.examples import entropy, focal_loss, kl_divergence, layer_norm, rms_norm
from numbasoftmax.ops.apply import apply
from numbasoftmax.ops.arguments import take

SHAPE = (3, 37)


def example_call(name, shape=SHAPE, dtype=float32):
    x, other = normal(shape, dtype), normal(shape, dtype, seed=1)
    gain, shift = normal(shape[-1], dtype, seed=2), normal(shape[-1], dtype, seed=3)
    return {
        "entropy": ([x], {}),
        "kl_divergence": ([x, other], {}),
        "plain_softmax": ([x], {}),
        "rms_norm": ([x, gain], {}),
        "layer_norm": ([x, gain, shift], {}),
        "focal_loss": ([x], {"label": np.arange(shape[0]) * 7 % shape[-1]}),
        "gumbel_softmax": ([x, other], {"temperature": 0.5}),
        "sink_softmax": ([x], {"sink": normal(shape[0]) + 3}),
    }[name]


EXAMPLES = [name for name, value in vars(examples).items() if hasattr(value, "backward")]


@every_device
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples(device, name):
    rows, values = example_call(name)
    check_formula(device, getattr(examples, name), *rows, **values)


@on(*FORCED, sanitize=True)
@combinations(
    "name dtype",
    ["entropy", "kl_divergence", "layer_norm"],
    [float32, bfloat16],
    quick=lambda name, dtype: (name == "entropy") == (dtype == bfloat16),
)
def test_every_strategy(device, name, dtype):
    rows, values = example_call(name, (9, device.width), dtype)
    check_formula(device, getattr(examples, name), *rows, **values)


@pytest.mark.thorough
@every_real_device
@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 151_936), bfloat16),
        ((1, 1_200_003), float32),
        ((3, 5000), float64),
        ((600, 9000), float16),
    ],
    ids=str,
)
def test_wide_rows_in_each_type(device, name, shape, dtype):
    rows, values = example_call(name, shape, dtype)
    check_formula(device, getattr(examples, name), *rows, **values)


@on(CPU)
@pytest.mark.parametrize("name", ["kl_divergence", "layer_norm"])
def test_rows_that_the_cpu_cuts_into_pieces(device, name):
    rows, values = example_call(name, (2, 70_001))
    rows[0][0] += np.linspace(0, 20, 70_001, dtype=float32)
    check_formula(device, getattr(examples, name), *rows, gradient=name == "layer_norm", **values)


@ns.rowwise
def every_function(x, y):
    return (
        np.exp(x) + np.where(np.isnan(y), 0, np.abs(y) == 7),
        np.expm1(x),
        np.log(x),
        np.log1p(x),
        np.tanh(x),
        x**y,
        np.logaddexp(x, y),
        np.maximum(np.sqrt(x), y) / np.clip(y, -2, 3) * np.isfinite(np.minimum(x, 0)),
    )


@every_device
@combinations("dtype", [float32, float64])
def test_each_function_is_numpys_on_special_and_extreme_values(device, dtype):
    points = [
        nan,
        inf,
        -inf,
        0,
        1,
        -1,
        0.5,
        -0.3,
        2,
        -2,
        3,
        1e-4,
        -1e-9,
        1e-30,
        0.999,
        20,
        88.5,
        -80,
    ]
    x, y = (grid.astype(dtype) for grid in np.meshgrid(points, [*points[:13], -0.5]))
    got = device.get_all(every_function(device.put(x), device.put(y)))
    with np.errstate(all="ignore"):
        expected = every_function.function(x.astype(float64), y.astype(float64))
    for place, (mine, right) in enumerate(zip(got, expected, strict=True)):
        cancelling = np.minimum(np.fmax(np.abs(x), np.abs(y)), 1) if place == 6 else None
        assert_close(mine, right, cancelling)


@ns.rowwise
def reductions(x):
    return np.sum(x), x.max(), np.min(x), x.mean(), x.size, ns.logsumexp(x), entropy(x), 2 * x + 1


SPECIAL = np.float32(
    [[1, 2, 4], [1, nan, 4], [-inf, -inf, -inf], [1, inf, -inf], [0, np.log(3), -inf]]
)


@every_device
def test_reductions_give_numpys_nan_and_inf(device):
    total, top, least, mean, size, _, entropies, _ = check_formula(
        device, reductions, SPECIAL, mask=np.ones(3, bool), gradient=False
    )
    with np.errstate(all="ignore"):
        for got, function in zip(
            (total, top, least, mean), (np.sum, np.max, np.min, np.mean), strict=True
        ):
            assert_close(got, function(SPECIAL.astype(float64), axis=1))
    assert size.tolist() == [3] * 5
    assert_close(entropies[1:], [nan, nan, nan, 0.5623351446])


@every_device
def test_a_masked_entry_is_not_in_the_row_whatever_it_holds(device):
    x, mask = np.float32([[1, nan, 3], [inf, nan, 2]]), np.array([[True, False, True], [False] * 3])
    *numbers, row = check_formula(device, reductions, x, mask=mask, gradient=False)
    assert_close(np.array(numbers)[:5, 0], [4, 3, 1, 2, 2])
    assert_close(np.array(numbers)[:, 1], [0, -inf, inf, nan, 0, -inf, 0])
    assert row.tolist() == [[3, 0, 7], [0, 0, 0]]
    gradient = entropy.backward(1.0, device.put(x), mask=device.put(mask))
    assert (device.get(gradient)[~mask] == 0).all() and device.get(gradient)[0, 0] > 0


@every_device
@pytest.mark.parametrize("shape", [(2, 0), (0, 3)], ids=str)
def test_no_elements(device, shape):
    check_formula(device, reductions, normal(shape), gradient=False)
    x, gain = device.put(normal(shape)), device.put(normal(shape[1]))
    assert device.get(rms_norm.backward(x, x, gain)[1]).tolist() == [0] * shape[1]


@ns.rowwise
def standardised(x, *, gain):
    centred = x - np.mean(x)
    return gain * centred / np.sqrt(np.mean(centred**2) + 1), np.max(x), np.sum(x * gain)


@every_device
@combinations("heads", [(), (3,)])
def test_sequences_have_their_own_numbers_and_may_be_empty(device, heads):
    long = device.size(40_000, 70)
    offsets = np.cumsum([0, 0, 0, 5, 0, long, 1, 0, 64, 65, 0, 0])
    x, gain = normal((offsets[-1], *heads)), normal((len(offsets) - 1, *heads), seed=1)
    with forced(steps=device.size(None, 64)):
        _, tops, _ = check_formula(device, standardised, x, offsets=offsets, gain=gain, scale=4)
    assert (tops[np.diff(offsets) == 0] == -inf).all()


@every_device
def test_sequences_with_no_elements_at_all(device):
    _, tops, totals = check_formula(
        device, standardised, normal(0), offsets=np.zeros(3, int), gain=1.0, gradient=False
    )
    assert (tops.tolist(), totals.tolist()) == ([-inf] * 2, [0, 0])


@every_device
def test_an_index_counts_from_the_start_of_its_sequence(device):
    check_formula(
        device, focal_loss, normal(9), offsets=np.array([0, 2, 9]), label=np.array([1, 5])
    )


@on(GPU_CODE, sanitize=True)
def test_garbage_offsets_on_a_gpu_touch_nothing_outside(device):
    from devices import Placed

    x, out = Placed(device, normal(75)), Placed(device, poisoned(75))
    with forced(steps=16):
        examples.plain_softmax(
            x.array, offsets=device.put(np.array([-5, 70, 3, 2**40, 20])), out=out.array
        )
    out.assert_untouched("out", but_elements=True)
    x.assert_untouched("x")


@every_device
@pytest.mark.parametrize("form", ["without the axis", "with size 1", "on the host"])
def test_temperature_is_a_row_value(device, form):
    x, temperature = normal((3, 5)), np.float32([0.5, 0, 2])
    given = {
        "without the axis": temperature,
        "with size 1": temperature[:, None],
        "on the host": temperature.view(OnHost),
    }[form]
    expected = reference.softmax(x, temperature=temperature[:, None])
    assert_close(device.run("softmax", x=x, temperature=given), expected)


@every_device
def test_each_sequence_has_a_temperature(device):
    x, offsets, temperature = normal(15), np.array([0, 5, 10, 15]), np.float32([0.5, 0, 2])
    options = {"offsets": offsets, "temperature": temperature}
    y = reference.softmax(x.reshape(3, 5), temperature=temperature[:, None])
    dx = reference.softmax_backward(x.reshape(3, 5), y, temperature=temperature[:, None]).ravel()
    y = y.ravel()
    assert_close(device.run("sequence_softmax", x=x, **options), y)
    assert_close(device.run("sequence_softmax_backward", dy=x, y=float32.type(y), **options), dx, 1)
    assert_close(reference.sequence_softmax(x, **options), y)
    assert_close(reference.sequence_softmax_backward(x, y, **options), dx)


@on(CPU)
def test_several_rows_of_several_blocks_keep_their_places_between_passes(device):
    for shape in [(4, 523), (9, 600), (4, 1024), (3, 2000)]:
        check_formula(device, kl_divergence, normal(shape), normal(shape, seed=1))
        device.check("softmax", x=normal(shape), mask=coin_flips(shape))


def test_a_new_row_value_compiles_nothing():
    x, gain = Phantom((64, 512)), Phantom((512,))
    kernels = {
        programs(rms_norm, x, gain, eps=eps)[0].launches[0].kernel for eps in (1e-6, 1, -3.5)
    }
    assert len(kernels) == 1


@ns.rowwise
def two_temperatures(p, q, *, t):
    return (
        ns.expectation(ns.log_softmax(p, temperature=t), ns.log_softmax(q, temperature=t * 2)) * t
    )


@on(GPU_CODE)
def test_a_second_temperature_is_computed(device):
    check_formula(
        device, two_temperatures, normal(SHAPE), normal(SHAPE, seed=1), t=np.float32([1, 2, 0.5])
    )


@on(GPU_CODE)
@pytest.mark.parametrize(
    ("types", "dtype", "row", "number"),
    [
        ((bfloat16, bfloat16), None, bfloat16, float32),
        ((bfloat16, float16), None, float32, float32),
        ((float32, float64), None, float64, float64),
        ((float32, float32), "float16", float16, float16),
    ],
)
def test_the_types_of_results(device, types, dtype, row, number):
    formula = ns.rowwise(lambda x, y: (x + y, np.sum(x * y)))
    rows = [normal(SHAPE, each, k) for k, each in enumerate(types)]
    results = device.get_all(formula(*map(device.put, rows), dtype=dtype, keepdims=True))
    assert [(each.dtype, each.shape) for each in results] == [(row, SHAPE), (number, (3, 1))]
    for got, expected in zip(results, formula.reference(*rows, keepdims=True), strict=True):
        assert_close(got, expected, 4)


@on(GPU_CODE)
@pytest.mark.parametrize("axis", [0, (0, 2), None], ids=str)
def test_any_axes(device, axis):
    x, gain = normal((4, 3, 6)), normal((3, 1), seed=1)
    check_formula(device, rms_norm, x, gain, axis=axis, gradient=axis == 0)


@every_device
def test_out_takes_a_number_a_row_or_a_tuple_and_may_be_an_input(device):
    x, gain = normal(SHAPE), normal(37, seed=1)
    here, out = device.put(x), device.put(poisoned(3))
    assert entropy(here, out=out) is out
    assert_close(device.get(out), entropy.reference(x))
    assert rms_norm(here, device.put(gain), out=here) is here
    assert_close(device.get(here), rms_norm.reference(x, gain))
    with pytest.raises(ValueError, match="overlaps"):
        ns.rowwise(lambda x: (x, -x))(here, out=(here, here))


@every_device
def test_tied_maxima_share_the_gradient_and_an_untaken_branch_adds_nothing(device):
    formula = ns.rowwise(lambda x: np.max(x) + np.sum(np.where(x > 0, np.sqrt(x), 0)))
    gradient = formula.backward(1.0, device.put(np.float32([4, 0, -1, 4, 1])))
    assert_close(device.get(gradient), [0.75, 0, 0, 0.75, 0.5])


@every_device
def test_a_weight_of_0_silences_its_term(device):
    x = np.float32([[0, np.log(3), -inf]] * 3)
    assert_close(device.get(entropy.backward(1.0, device.put(x))), [[0.2059898, -0.2059898, 0]] * 3)
    values = np.float32([[1, 5, inf], [1, 5, nan], [inf, 0, 0]])
    assert_close(device.get(ns.expectation(device.put(values), device.put(x))), [4, 4, inf])


@on(GPU_CODE, sanitize=True)
def test_an_index_outside_the_row(device):
    x, labels = normal(SHAPE), np.array([-1, 36, 37])
    for formula_input in (x, device.put(x)):
        with pytest.raises(ValueError, match="label holds -1"):
            focal_loss(formula_input, label=labels)
    assert np.isnan(device.get(focal_loss(device.put(x), label=device.put(labels)))).tolist() == [
        True,
        False,
        True,
    ]


@on(GPU_CODE, sanitize=True)
@combinations(
    "width dtype",
    [24, 23, 1000],
    [float32, bfloat16],
    quick=lambda *case: case in [(24, bfloat16), (23, float32), (1000, bfloat16)],
)
def test_a_gains_gradient_is_tallied_in_the_same_pass(device, width, dtype):
    """PyTorch's own layer norm is the reference, since a loop over so many rows would be slow."""
    import torch

    count = (
        device.size(2**25, 2**14 if width > 100 else 2**13)
        // width
        // (1 if width > 100 or not GPU else 4)
    )
    (x, gain, shift), dy = (
        example_call("layer_norm", (count, width), dtype)[0],
        normal((count, width), dtype, 5),
    )
    card = {} if GPU else {"card": device_card(device)}
    assert programs(layer_norm.backward, dy, x, gain, shift, **card)[0].plan.strategy == "tallied"
    here = [device.put(array) for array in (dy, x, gain, shift)]
    got = device.get_all(layer_norm.backward(*here))
    leaves = [torch.tensor(array.astype(float64), requires_grad=True) for array in (x, gain, shift)]
    y = torch.nn.functional.layer_norm(leaves[0], (width,), *leaves[1:])
    for mine, right in zip(
        got, torch.autograd.grad(y, leaves, torch.tensor(dy.astype(float64))), strict=True
    ):
        assert_close(mine, right.numpy(), right.abs().max().item())
    if GPU:
        assert_same_bits(device.get(layer_norm.backward(*here)[1]), got[1])


def device_card(device):
    from numbasoftmax.gpu.runtime.simulator import Simulator

    return Simulator.card


@pytest.mark.parametrize(
    ("formula", "shapes"),
    [(rms_norm, [(64, 4096), (4096,)]), (kl_divergence, [(8, 64, 512), (64, 512)])],
)
def test_a_broadcast_inputs_gradient_needs_no_array_of_the_full_size(formula, shapes):
    rows = [Phantom(shape, "bfloat16") for shape in shapes]
    dy = rows[0] if formula is rms_norm else 1.0
    written = [
        o for p in programs(formula.backward, dy, *rows) for o in p.placed.job.having("output")
    ]
    assert [operand.dtype for operand in written] == ["bfloat16"]


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        ("entropy", 1, 1),
        ("kl_divergence", 1, 1),
        ("focal_loss", 1, 1),
        ("sink_softmax", 1, 1),
        ("plain_softmax", 2, 3),
    ],
)
def test_the_softmax_family_shares_one_round(name, forward, backward):
    rows, values = example_call(name)
    formula = getattr(examples, name)
    dy = np.asarray(as_tuple(formula.reference(*rows, **values))[0], float32)
    calls = programs(formula, *rows, **values), programs(formula.backward, dy, *rows, **values)
    assert [len(call[0].placed.job.operation.rounds) for call in calls] == [forward, backward]


@on(GPU_CODE)
@pytest.mark.parametrize(
    ("call", "rounds"),
    [
        (lambda x, y: ns.log_probs.resolve(x, np.array([0, -100, 7]), return_entropy=True), 0),
        (lambda x, y: ns.kl_divergence.resolve(x, y, temperature=0.7), 0),
        (lambda x, y: ns.js_divergence.resolve(x, y), 0),
        (lambda x, y: ns.entmax15.resolve(x), 1),
        (lambda x, y: (rms_norm, (x, y), {}), 1),
    ],
)
def test_saved_statistics_spare_the_backward_pass_its_rounds(device, call, rounds):
    x = normal(SHAPE)
    x[0, 4] = -50
    formula, rows, options = call(device.put(x), device.put(normal(SHAPE, seed=1)))
    values = {k: v for k, v in options.items() if k not in ("axis", "mask", "keepdims", "out")}
    backward = check_saved_statistics(device, formula, rows, values, np.arange(37) % 5 != 3)
    assert len(schedule(backward, True).rounds) == rounds


@on(CPU, GPU_CODE)
@pytest.mark.parametrize("kept", [37, 3], ids=["all", "fewer than k"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: ns.top_k(x, 5)[0],
        lambda x: ns.top_k(ns.softmax(x), 2)[0] / np.sum(ns.top_k(ns.softmax(x), 2)[0]),
        lambda x: np.sum(np.exp(ns.top_k(x, 5)[0])) * np.sum(np.exp(ns.top_k(-x, 4)[0])),
        lambda x: np.sum(ns.top_k(ns.top_k(x, 6)[0], 2)[0] ** 2),
    ],
    ids=["values", "a router", "two selections", "one of another"],
)
def test_saved_ids_spare_the_backward_pass_its_selections(device, function, kept):
    x = device.put(np.round(normal(SHAPE) * 2) / 2)  # with ties
    backward = check_saved_statistics(device, ns.rowwise(function), [x], {}, np.arange(37) < kept)
    assert not backward.find("top_ids")


@on(GPU_CODE)
@pytest.mark.parametrize("shape", [(37, 70), (5, 3), (19, 2)])
def test_saved_statistics_of_rows_side_by_side(device, shape):
    rows, mask = [device.put(normal(shape, seed=k)) for k in (0, 1)], coin_flips(shape)
    mask[0] = True
    check_saved_statistics(device, kl_divergence, rows, {}, mask, axis=0)


def check_saved_statistics(device, formula, rows, values, mask, axis=-1):
    """The gradient from what the forward pass saves must be the plain one. It returns its graph."""
    graph, taken, named = formula.bind(rows, values)
    forward, backward = with_statistics(graph, graph.inputs)
    inputs, shared = formula.inputs(graph, taken), {"mask": device.put(mask), "axis": axis}
    made = apply(forward, dict(inputs), named, broadcasts=True, **shared)
    dys = made[: len(graph.results)]
    seeds = seeds_of(backward, graph, (name in forward.rows for name in forward.results))
    more = dict(zip(seeds, made, strict=True))
    inputs |= {name: take(name, more.pop(name)) for name in backward.inputs if name in more}
    right = formula.backward(tuple(dys) if graph.tupled else dys[0], *rows, **shared, **values)
    found = apply(backward, inputs, named | more, broadcasts=True, **shared)
    for got, each in zip(found, as_tuple(right), strict=True):
        assert_close(device.get(got), device.get(each), np.abs(device.get(each)).max())
    return backward
