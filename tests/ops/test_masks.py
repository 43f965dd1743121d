"""`mask`, `bias`, `lengths` and `causal`, alone and together, forward and backward."""

import numpy as np
import pytest
from cases import (
    BACKWARD,
    FLOATS,
    FORWARD,
    MASKED,
    arguments_for,
    assert_close,
    coin_flips,
    combinations,
    float32,
    inf,
    nan,
    normal,
)
from devices import (
    CPU,
    FORCED,
    GPU,
    GPU_CODE,
    OnHost,
    every_device,
    every_strategy,
    on,
)

from numbasoftmax import reference


def masks_for(shape, dtype=float32):
    """One of each kind, for scores of this shape."""
    bias = normal(shape[-2:], dtype, seed=3)
    bias[~coin_flips(bias.shape, seed=4)] = -inf
    return {
        "mask": coin_flips(shape, seed=5),
        "bias": bias,
        "lengths": np.random.default_rng(6).integers(shape[-1] // 2, shape[-1] + 1, shape[:-1]),
        "causal": "bottom_right",
    }


def spoil_what_is_masked(arguments):
    """Put NaN and inf wherever the call has been told not to look."""
    masks = {key: arguments.get(key) for key in ("mask", "bias", "lengths", "causal")}
    for key in {"x", "y", "dy"} & set(arguments):
        values = arguments[key]
        masked = reference.softmax(np.zeros(values.shape), arguments.get("axis", -1), **masks) == 0
        values[masked] = np.resize([nan, inf, -inf, 1e4], masked.sum())
    return arguments


@every_device
@combinations("name kind", MASKED, ["mask", "bias", "lengths", "causal"])
def test_each_kind_alone(device, name, kind):
    x = normal((2, 2, 75))
    arguments = arguments_for(name, x, **{kind: masks_for(x.shape)[kind]})
    device.check(name, **spoil_what_is_masked(arguments))


@every_strategy
@combinations("name", MASKED, quick=lambda name: name in ("softmax", "log_softmax_backward"))
def test_masks_given_together_intersect(device, name):
    x = normal((2, 2, device.width))
    arguments = arguments_for(name, x, temperature=0.7, **masks_for(x.shape))
    device.check(name, **spoil_what_is_masked(arguments))


@every_device
@combinations("dtype bias_dtype", FLOATS[1:], FLOATS[:2], quick=lambda *pair: pair == FLOATS[1::-1])
def test_masks_and_bias_in_other_types(device, dtype, bias_dtype):
    x = normal((2, 2, 75), dtype)
    device.check("log_softmax", x=x, **masks_for(x.shape, bias_dtype))


@on(CPU, *GPU, sanitize=True)
@combinations("shape", [(2, 3, 197, 197), (3, 4, 50257), (50, 9, 10)])
def test_masks_at_the_shapes_of_real_models(device, shape):
    arguments = arguments_for("softmax", normal(shape), temperature=0.7, **masks_for(shape))
    device.check("softmax", **spoil_what_is_masked(arguments))


@every_device
def test_a_masked_value_does_not_leak(device):
    mask = np.array([True, True, False])
    y = device.run("softmax", x=np.float32([1, 1, nan]), mask=mask)
    assert_close(y, [0.5, 0.5, 0])
    dx = device.run("softmax_backward", dy=np.float32([1, 0, nan]), y=y, mask=mask)
    assert_close(dx, [0.25, -0.25, 0])


NOTHING_LEFT = {
    "lengths": np.array([75, 0]),
    "mask": np.array([[True], [False]]).repeat(75, axis=1),
    "bias": np.float32([[0], [-inf]]).repeat(75, axis=1),
}


@every_strategy
@pytest.mark.parametrize("kind", NOTHING_LEFT)
def test_a_row_with_nothing_left_gives_zeros(device, kind):
    y = device.run("softmax", x=np.zeros((2, 75), float32), **{kind: NOTHING_LEFT[kind]})
    assert_close(y, np.repeat([[1 / 75], [0]], 75, axis=1))


@every_device
@combinations("name", MASKED[1:], quick=lambda name: name in ("log_softmax", BACKWARD[0]))
def test_a_row_with_nothing_left_has_log_minus_inf_and_gradient_0(device, name):
    arguments = arguments_for(name, normal((2, 75)), lengths=NOTHING_LEFT["lengths"])
    assert (device.check(name, **arguments)[1] == (-inf if name == "log_softmax" else 0)).all()


@every_strategy
def test_masked_entries_stay_0_in_a_row_of_nan(device):
    x, mask = normal((3, 75)), np.tile(np.arange(75) % 3 > 0, (3, 1))
    x[0, 1], x[1, 74], x[2, mask[2]] = nan, inf, -inf
    assert_close(device.run("softmax", x=x, mask=mask), np.where(mask, nan, 0))


@every_device
def test_a_backward_pass_knows_only_the_masks_it_is_given(device):
    y = np.float32([0, -inf])
    assert_close(device.run("log_softmax_backward", dy=np.float32([1, 2]), y=y), [-2, 2])


@every_device
@combinations(
    "shape kind",
    [(2, 1, 1, 19), (3, 19), (19,), (2, 1, 3, 1), ()],
    ["mask", "bias"],
    quick=lambda shape, kind: kind == "mask" or len(shape) == 4,
)
def test_mask_and_bias_broadcast(device, shape, kind):
    operand = coin_flips(shape) if kind == "mask" else normal(shape, seed=3)
    device.check("softmax", x=normal((2, 2, 3, 19)), **{kind: operand})


LENGTHS = {
    "int32": np.int32([[0, 19, 7], [1, 18, 4]]),
    "uint8": np.uint8([[0, 19, 7], [1, 18, 4]]),
    "one a batch": np.int64([[5], [19]]),
    "one a query": np.int64([3, 0, 19]),
    "on the host": np.int32([[5], [19]]).view(OnHost),
    "a list": [[0, 19, 7], [1, 18, 4]],
    "a number": 7,
}


@every_device
@pytest.mark.parametrize("form", LENGTHS)
def test_forms_of_lengths(device, form):
    device.check("softmax", x=normal((2, 3, 19)), lengths=LENGTHS[form])


@on(*FORCED, sanitize=True)
def test_a_bad_length_on_a_gpu_gives_a_row_of_nan(device):
    width = device.width
    lengths = np.array([-1, 7, width + 1, width, 2**32 + 3, 0, -(2**63), 2**63 - 1])
    x, good = normal((8, width)), [1, 3, 5]
    y = device.run("softmax", x=x, lengths=lengths, out=np.zeros_like(x))
    assert_close(y[good], reference.softmax(x[good], lengths=lengths[good]))
    assert np.isnan(np.delete(y, good, 0)).all()


@on(GPU_CODE)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("log_softmax", {"causal": "top_left"}),
        ("softmax", {"top_k": 2}),
        ("softmax_dropout", {"p": 0.5, "seed": 1}),
        ("softmax_backward", {"accumulate": True}),
        ("log_softmax_backward", {"mask": np.zeros(75, bool)}),
    ],
)
def test_no_option_hides_a_bad_length(device, name, options):
    arguments = arguments_for(name, normal((2, 75))) | options | {"out": np.zeros((2, 75), "f4")}
    spoilt, sound = np.isnan(device.run(name, **arguments, lengths=np.uint8([200, 3])))
    assert spoilt.all() and not sound.any()


@every_device
@pytest.mark.parametrize(
    ("queries", "keys", "causal", "kept"),
    [
        (3, 3, True, [1, 2, 3]),
        (2, 4, "top_left", [1, 2]),
        (2, 4, "bottom_right", [3, 4]),
        (4, 2, "top_left", [1, 2, 2, 2]),
        (4, 2, "bottom_right", [0, 0, 1, 2]),
        (1, 5, "bottom_right", [5]),
        (1, 5, "top_left", [1]),
        (1, 1, True, [1]),
    ],
)
def test_causal_keeps_a_triangle(device, queries, keys, causal, kept):
    y = device.check("softmax", x=normal((2, queries, keys)), causal=causal)
    assert ((y > 0) == (np.arange(keys) < np.c_[kept])).all()


@every_device
def test_causal_follows_the_axes_and_not_the_memory(device):
    device.check("softmax", x=normal((2, 9, 9)).swapaxes(1, 2), causal=True, out=None)


@every_device
@combinations("name axis", FORWARD + BACKWARD, [0, 1], quick=lambda *c: c == ("softmax", 1))
def test_masks_on_other_axes(device, name, axis):
    x = normal((5, 5, 7))
    masks = masks_for(x.shape) | {"lengths": np.arange(35).reshape(5, 7) % 6, "causal": False}
    device.check(name, **spoil_what_is_masked(arguments_for(name, x, axis=axis, **masks)))


@every_device
def test_a_mask_over_several_axes(device):
    device.check("softmax", x=normal((3, 4, 5)), axis=(0, 2), mask=coin_flips((4, 5)))


@every_strategy
def test_logsumexp_leaves_out_what_is_masked(device):
    mask = coin_flips((2, 75))
    mask[1] = False
    x = np.where(mask, normal((2, 75)), nan)
    assert device.check("logsumexp", x=x, mask=mask)[1] == -inf


@every_device
@pytest.mark.parametrize("size", [1e3, 1e5])
def test_a_large_bias_costs_the_rounding_of_the_sum(device, size):
    x, bias = normal((3, 75)), np.full(75, size, np.float32)
    y, expected = device.run("softmax", x=x, bias=bias), reference.softmax(x)
    bound = 1e-5 + 2 * np.finfo(np.float32).eps * np.abs(x + bias).max()
    assert (np.abs(y - expected) <= bound * expected).all()
