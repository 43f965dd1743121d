"""A seed still gives the dropout mask and the tokens that it gave in release 0.1.0."""

import numpy as np
import pytest
import torch
from cases import float32
from devices import GPU, TORCH_CPU, every_device, on

import numbasoftmax.torch as nst
from numbasoftmax import reference

# What dropout keeps of 4 x 16 elements, by seed, offset and rate.
MASKS = {
    (7, 0, 0.25): "1100110100111100111111111101111101111001111111101110010101100010",
    (2**63 + 12345, 0, 0.5): "0110110000100011001111001100101011010111111110010011000001010101",
    (7, 2**32 + 3, 0.1): "1111111111011101111111111111111111111111111111111111101111111111",
}


def bits(key):
    return np.array([bit == "1" for bit in MASKS[key]]).reshape(4, 16)


@every_device
@pytest.mark.parametrize("key", MASKS, ids=str)
def test_a_seed_keeps_its_mask(device, key):
    options = dict(zip(("seed", "offset", "p"), key, strict=True))
    x = np.ones((4, 16), float32)
    for name in "dropout", "softmax_dropout":
        np.testing.assert_array_equal(device.run(name, x=x, **options) != 0, bits(key))
        np.testing.assert_array_equal(getattr(reference, name)(x, **options) != 0, bits(key))


LOGITS = (3 * np.sin(np.arange(8 * 75) * 1.7)).reshape(8, 75).astype(float32)
TOKENS = {
    "plain": ({"seed": 7}, [5, 44, 65, 54, 15, 7, 9, 42]),
    "all 64 bits": (
        {"seed": 2**63 + 12345, "offset": 2**32 + 3, "temperature": 0.7},
        [30, 3, 32, 68, 4, 66, 2, 27],
    ),
    "filtered": (
        {"seed": 7, "top_k": 20, "top_p": 0.8, "min_p": 0.1, "temperature": 2.0},
        [56, 44, 65, 64, 15, 7, 9, 23],
    ),
    "a seed for each row": (
        {"seed": np.arange(8) % 3, "offset": np.arange(8) // 2},
        [67, 40, 55, 12, 23, 70, 24, 56],
    ),
}
every_draw = pytest.mark.parametrize(("options", "tokens"), TOKENS.values(), ids=TOKENS)


@every_device
@every_draw
def test_a_seed_keeps_its_tokens(device, options, tokens):
    assert device.run("sample", logits=LOGITS, **options).tolist() == tokens


@on(TORCH_CPU, *GPU)
@every_draw
def test_a_seed_keeps_its_tokens_in_pytorch(device, options, tokens):
    assert nst.sample(device.put(LOGITS), **options).tolist() == tokens


@on(TORCH_CPU, *GPU)
def test_the_seed_after_manual_seed_is_the_one_that_randint_draws(device):
    """So a seeded program keeps its masks, and eager, compiled and captured calls agree."""
    x = torch.ones(4, 16, device=device.place)
    for seed in 0, 2**63 + 12345:
        torch.manual_seed(seed)
        got = [nst.dropout(x) for _ in range(3)], torch.rand_like(x)
        torch.manual_seed(seed)
        seeds = [torch.randint(2**62, (1,), device=x.device) for _ in range(3)]
        expected = [nst.dropout(x, seed=each) for each in seeds], torch.rand_like(x)
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
