"""Dropout, alone and fused into softmax. One seed gives one mask everywhere."""

import numpy as np
import pytest
from cases import (
    DROPOUT,
    FLOATS,
    FUSED,
    arguments_for,
    assert_close,
    assert_same_bits,
    coin_flips,
    combinations,
    float32,
    inf,
    nan,
    normal,
    shifted,
)
from devices import CPU, GPU, every_device, every_real_device, every_strategy, on

from numbasoftmax import reference

MODES = ("upscale_in_train", "downscale_in_infer")

# The known answers that Random123 publishes for Philox4x32-10: counter, key, result.
PHILOX = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([2**32 - 1] * 4, [2**32 - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def mask_of(device, shape, **options):
    return device.run("dropout", x=np.ones(shape, float32), return_mask=True, **options)[1]


@pytest.mark.parametrize(("counter", "key", "result"), PHILOX)
def test_the_reference_generator_gives_the_published_answers(counter, key, result):
    assert reference.philox(counter, key).tolist() == result


@every_device
def test_an_element_is_kept_when_its_word_reaches_the_threshold(device):
    for k, word in enumerate(PHILOX[0][2]):
        assert mask_of(device, 4, p=word / 2**32, seed=0)[k]
        assert not mask_of(device, 4, p=(word + 1) / 2**32, seed=0)[k]


@every_device
@pytest.mark.parametrize(
    ("seed", "offset"), [(0, 0), (1, 2**32), (2**32, 1), (2**63, 2**63), (2**64 - 1, 2**64 - 1)]
)
def test_every_bit_of_seed_and_offset_counts(device, seed, offset):
    device.check("dropout", x=normal(75), seed=seed, offset=offset, return_mask=True)


@every_device
@pytest.mark.parametrize("size", [1, 3, 4, 17, 1024, 2051])
def test_any_size(device, size):
    device.check("dropout", x=normal(size), p=0.1, seed=7, return_mask=True)
    device.check("dropout", x=normal(size), p=0.1, seed=7)


@on(CPU, *GPU, sanitize=True)
def test_enough_work_to_fill_the_device(device):
    device.check("dropout", x=normal((1031, 2053)), p=0.1, seed=7, return_mask=True)


@every_device
@combinations("dtype return_mask", FLOATS[1:], [True, False])
def test_the_mask_is_the_same_for_every_type(device, dtype, return_mask):
    device.check("dropout", x=normal((3, 75), dtype), p=0.1, seed=7, return_mask=return_mask)


VIEWS = {
    "transposed": lambda: normal((9, 14)).T,
    "transposed and strided": lambda: normal((18, 21))[::2, 1::3].T,
    "cut from wider rows": lambda: normal((5, 40))[:, :27],
    "reversed": lambda: normal((5, 27))[::-1, ::-1],
    "misaligned": lambda: shifted(normal(131)),
    "broadcast": lambda: np.broadcast_to(normal(27), (5, 27)),
}


@every_device
@pytest.mark.parametrize("view", VIEWS)
def test_the_mask_follows_c_order_and_not_the_memory(device, view):
    device.check("dropout", x=VIEWS[view](), seed=7, return_mask=True, out=None)


@every_device
@pytest.mark.parametrize("axis", [0, 1, -1, (0, 1), (2, 0), ()], ids=str)
def test_the_mask_is_shared_along_the_other_axes(device, axis):
    x = normal((5, 6, 7))
    y, mask = device.check("dropout", x=x, seed=7, axis=axis, return_mask=True)
    assert_same_bits(device.run("dropout_backward", dy=x, mask=mask, axis=axis), y)
    assert_same_bits(device.run("dropout_backward", dy=x, seed=7, axis=axis), y)


@every_device
@pytest.mark.parametrize("name", DROPOUT)
@pytest.mark.parametrize(
    ("mode", "training", "factors"),
    [
        ("upscale_in_train", True, {0, 4}),
        ("upscale_in_train", False, {1}),
        ("downscale_in_infer", True, {0, 1}),
        ("downscale_in_infer", False, {0.25}),
    ],
)
def test_modes(device, name, mode, training, factors):
    arguments = arguments_for(name, np.ones(75, float32), p=0.75, mode=mode, training=training)
    assert set(device.check(name, **arguments).tolist()) == factors


@every_device
def test_inference_needs_no_seed_and_keeps_everything(device):
    x = normal(75)
    y, mask = device.run("dropout", x=x, training=False, return_mask=True)
    assert_same_bits(y, x)
    assert mask.all()
    assert_same_bits(device.run("dropout_backward", dy=x, training=False), x)


@every_device
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("p", [0, 0.5, 1])
def test_a_dropped_entry_is_exactly_0(device, mode, p):
    x = np.resize(np.float32([nan, inf, -inf, 1]), 75)
    y, mask = device.check("dropout", x=x, p=p, mode=mode, seed=7, return_mask=True)
    assert (y[~mask] == 0).all()
    assert (mask.all(), mask.any()) == (p == 0, p < 1)
    device.check("dropout_backward", dy=x, p=p, mode=mode, mask=mask)


@every_device
def test_at_p_1_the_shared_mask_of_an_empty_array_keeps_nothing(device):
    assert mask_of(device, (0, 3), p=1, axis=1, seed=7).tolist() == [[False] * 3]


@every_device
def test_the_backward_pass_takes_any_mask(device):
    device.check("dropout_backward", dy=normal((3, 75)), p=0.3, mask=coin_flips((75, 3)).T)


@every_device
def test_no_seed_draws_a_fresh_one(device):
    assert (mask_of(device, 128) != mask_of(device, 128)).any()
    first, second = (device.run("softmax_dropout", x=normal((2, 75)), p=0.5) for _ in range(2))
    assert ((first == 0) != (second == 0)).any()


def assert_rate(events, rate):
    assert abs(events.mean() - rate) < 5 * np.sqrt(rate * (1 - rate) / events.size)


@every_real_device
@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_the_rate_is_p(device, p):
    assert_rate(~mask_of(device, 2**20, p=p, seed=11), p)


@every_real_device
def test_masks_are_independent_across_seeds_offsets_and_places(device):
    mask = mask_of(device, 2**18, seed=1, offset=0)
    for seed, offset in [(2, 0), (1 + 2**32, 0), (1, 1), (1, 2**32), (0, 1)]:
        other = mask_of(device, 2**18, seed=seed, offset=offset)
        for lag in (0, 1, 4):  # an offset is a new stream, not a step along the old one
            assert_rate(np.roll(other, lag) == mask, 0.5)
    for lag in (1, 2, 4, 32, 1024):
        assert_rate(np.roll(mask, lag) == mask, 0.5)


@every_strategy
def test_the_fused_form_equals_dropout_of_softmax(device):
    x = normal((3, device.width))
    two_steps = device.run("dropout", x=device.run("softmax", x=x), p=0.25, seed=7)
    assert_close(device.run("softmax_dropout", x=x, p=0.25, seed=7), two_steps)


@every_device
@combinations("view name", VIEWS, FUSED, quick=lambda *c: c == ("cut from wider rows", FUSED[0]))
def test_the_fused_mask_follows_c_order_too(device, view, name):
    device.check(name, **arguments_for(name, VIEWS[view]()), out=None)


@every_device
@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("p", [0, 1])
def test_the_fused_form_at_the_ends_of_p(device, name, p):
    device.check(name, **arguments_for(name, normal((2, 75)), p=p))


@every_device
def test_the_fused_form_drops_nan_too(device):
    x, dy = normal((2, 75)), normal((2, 75), seed=3)
    dy[~reference.dropout(x, 0.5, seed=7, return_mask=True)[1]] = nan
    assert np.isfinite(device.check(FUSED[1], dy=dy, x=x, p=0.5, seed=7)).all()
    x[0, 3] = nan
    device.check(FUSED[0], x=x, p=0.5, seed=7)


@every_real_device
@combinations("shape name", [(2, 197, 197), (3, 50257), (700, 10)], FUSED)
def test_the_fused_form_at_the_shapes_of_real_models(device, shape, name):
    device.check(name, **arguments_for(name, normal(shape)))
