"""Softmax over sequences packed end to end."""

import numpy as np
import pytest
from cases import (
    FLOATS,
    SEQUENCES,
    arguments_for,
    assert_close,
    assert_same_bits,
    combinations,
    float32,
    inf,
    nan,
    normal,
)
from devices import CPU, GPU, GPU_CODE, OnHost, every_device, every_real_device, on

import numbasoftmax as ns
from numbasoftmax import reference
from numbasoftmax.gpu.planning.plan import forced

rng = np.random.default_rng(0)
SMALL = {
    "one": [300],
    "singletons": [1] * 70,
    "empty ones everywhere": [0, 0, 5, 0, 0, 0, 33, 1, 0],
    "a run of empty ones": [3, *[0] * 1500, 4],
    "short": rng.integers(1, 12, 40),
    "one long among short": [2, 3, 5000, 1, 4],
}
LARGE = {
    "a few elements each": rng.integers(0, 8, 6000),
    "sentences": rng.integers(10, 500, 800),
    "power law": np.minimum(rng.zipf(1.8, 3000), 100_000),
    "a million in one": [3, 1_000_003, 0, 70_000, 2],
    "ends on powers of two": [2**k for k in (8, 8, 9, 10, 11, 12, 13, 14, 15, 16)],
}


def packed(name, lengths, heads=(), dtype=float32, **options):
    offsets = np.cumsum([0, *lengths])
    return arguments_for(name, normal((offsets[-1], *heads), dtype), offsets=offsets, **options)


@every_device
@pytest.mark.parametrize("name", SEQUENCES)
@pytest.mark.parametrize("lengths", SMALL)
def test_small_batches(device, name, lengths):
    device.check(name, **packed(name, SMALL[lengths]))


@on(CPU, *GPU, sanitize=True)
@combinations("lengths name heads", LARGE, SEQUENCES, [(), (3,)])
def test_large_batches(device, lengths, name, heads):
    device.check(name, **packed(name, LARGE[lengths], heads))


@every_device
@combinations("heads name", [(1,), (8,), (3,), (2, 5), (70,)], SEQUENCES)
def test_each_head_is_normalised_alone(device, heads, name):
    device.check(name, **packed(name, [4, 0, 1, 37, 2], heads))


@every_device
@combinations("dtype name", FLOATS[1:], SEQUENCES)
def test_every_type(device, dtype, name):
    device.check(name, **packed(name, SMALL["short"], dtype=dtype))


@every_device
@pytest.mark.parametrize("name", SEQUENCES)
@pytest.mark.parametrize("temperature", [0.7, 0])
def test_temperature(device, name, temperature):
    device.check(name, **packed(name, SMALL["short"], temperature=temperature))


@every_device
def test_each_sequence_has_its_own_maximum(device):
    x = np.float32([0, 0, 4000, -4000, -4000])
    y = device.run("sequence_softmax", x=x, offsets=np.array([0, 3, 5]))
    assert_close(y, [0, 0, 1, 0.5, 0.5])


@every_device
@pytest.mark.parametrize("length", [3, 1500])
def test_nan_and_inf_stay_in_their_sequence(device, length):
    x = normal((7, length))
    x[0, -1], x[2, 0], x[4], x[5, :-1] = nan, inf, -inf, -inf
    y = device.check("sequence_softmax", x=x.ravel(), offsets=np.arange(8) * length)
    assert np.isnan(y).reshape(x.shape).all(1).tolist() == [1, 0, 1, 0, 1, 0, 0]


@every_device
def test_nan_in_a_gradient_stays_in_its_sequence(device):
    arguments = packed("sequence_softmax_backward", [3, 5, 2])
    arguments["dy"][4] = nan
    assert np.isnan(device.check("sequence_softmax_backward", **arguments)).sum() == 5


OFFSETS = {
    "int32": np.int32([0, 4, 4, 9]),
    "strided": np.int64([0, -1, 4, -1, 4, -1, 9])[::2],
    "on the host": np.int32([0, 4, 4, 9]).view(OnHost),
    "a list": [0, 4, 4, 9],
}


@every_device
@pytest.mark.parametrize("form", OFFSETS)
def test_forms_of_offsets(device, form):
    device.check("sequence_softmax", x=normal(9), offsets=OFFSETS[form])


@every_device
@pytest.mark.parametrize("offsets", [[0], [0, 0, 0]], ids=str)
def test_no_elements_at_all(device, offsets):
    assert device.run("sequence_softmax", x=normal(0), offsets=np.array(offsets)).shape == (0,)


# Offsets into 300 elements, and the range that they put in doubt.
BAD = {
    "negative": ([-(10**6), -5, 100, 300], 0, 100),
    "falling": ([300, 200, 100, 0], 0, 300),
    "all zero": ([0, 0, 0], 0, 300),
    "extreme": ([2**63 - 1, -(2**63), 2**32 + 1, 2**31, -(2**31)], 0, 300),
    "noise": (rng.integers(-400, 700, 200), 0, 300),
    "past the end": ([0, 100, 10**6], 100, 300),
    "short of both ends": ([50, 60, 70], 0, 300),
    "one too far": ([0, 20, 100, 301], 100, 300),
    "one too few": ([0, 20, 100, 299], 100, 300),
    "a late start": ([1, 40, 41, 300], 0, 40),
    "a step back": ([0, 9, 70, 150, 140, 200, 203, 300], 70, 200),
    "a wild one": ([0, 9, 70, 2**40, 140, 200, 300], 70, 300),
    "only one": ([0], 0, 300),
}


@on(GPU_CODE, sanitize=True)
@pytest.mark.parametrize("strategy", [None, "streamed"], ids=["segments", "ragged"])
@pytest.mark.parametrize("name", SEQUENCES)
@pytest.mark.parametrize("case", BAD)
def test_bad_offsets_on_a_gpu_give_nan_wherever_they_leave_doubt(device, name, case, strategy):
    """`run` also checks the guard zones."""
    for scale, heads in device.size([(1, ()), (1, (3,)), (70, ())], [(1, ())]):
        offsets, low, high = (np.asarray(each) for each in BAD[case])
        offsets = np.where(abs(offsets.astype(float)) < 2**50, offsets * scale, offsets)
        low, high, total = low * scale, high * scale, 300 * scale
        mended = [0, *(at for at in offsets if 0 < at <= low or high <= at < total), total]
        sound = arguments_for(name, normal((total, *heads)), offsets=np.array(mended))
        out = np.zeros((total, *heads), float32)
        with forced(strategy=strategy, **device.size({}, {"block_size": 32, "vectors": 1})):
            got = device.run(name, **sound | {"offsets": offsets, "out": out})
        right = getattr(reference, name)(**sound)
        right[low:high] = nan
        assert_close(got, right, 1)


@every_real_device
def test_the_same_call_gives_the_same_bits(device):
    x, offsets = map(device.put, packed("sequence_softmax", LARGE["power law"]).values())
    first = device.get(ns.sequence_softmax(x, offsets))
    for _ in range(20):
        assert_same_bits(device.get(ns.sequence_softmax(x, offsets)), first)
