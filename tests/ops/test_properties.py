"""Seeded random calls: any function, shape, strides, type, axis and options."""

import cases
import numpy as np
import pytest
from cases import arguments_for, coin_flips, inf, normal, poisoned
from devices import CPU, FORCED, GPU_CODE, on


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_layout(rng, array, reverse):
    """A copy with its axes in any order, cut with steps out of a larger array."""
    if rng.random() < 0.5 or not array.ndim:
        return array
    order = rng.permutation(array.ndim)
    steps = rng.choice([1, 1, 2, -1 if reverse else 1], array.ndim)
    spare = rng.integers(0, 3, array.ndim)
    larger = np.zeros((np.multiply(array.shape, abs(steps)) + spare)[order], array.dtype)
    cuts = tuple(slice(k, None) for k in spare)
    view = larger.transpose(np.argsort(order))[cuts][tuple(slice(None, None, k) for k in steps)]
    view[...] = array
    return view


def random_broadcast(rng, shape):
    return tuple(n if rng.random() < 0.7 else 1 for n in shape)


def random_options(rng, name, shape, dtype):
    def sometimes():
        return rng.random() < 0.3

    options, axis = {}, len(shape) - 1
    if name in cases.ANY_AXIS + cases.DROPOUT and rng.random() < 0.6:
        axis = options["axis"] = int(rng.integers(len(shape)))
    if name in (*cases.MASKED, "logsumexp") and sometimes():
        options["mask"] = coin_flips(random_broadcast(rng, shape))
    if name in cases.MASKED:
        if sometimes():
            options["bias"] = normal(random_broadcast(rng, shape), dtype, seed=3)
        if sometimes():
            rows = random_broadcast(rng, shape[:axis] + shape[axis + 1 :])
            options["lengths"] = np.asarray(rng.integers(0, shape[axis] + 1, rows))
        if sometimes() and 0 < axis == len(shape) - 1:
            options["causal"] = pick(rng, ["top_left", "bottom_right"])
        if sometimes():
            rows = random_broadcast(rng, (*shape[:axis], 1, *shape[axis + 1 :]))
            options["temperature"] = rng.uniform(0.5, 2, rows).astype(dtype)
    if name in cases.MASKED + cases.SEQUENCES and sometimes():
        options["temperature"] = rng.uniform(0.5, 2)
    if name in cases.LOSSES:
        options["reduction"] = pick(rng, ["none", "sum", "mean"])
        options["label_smoothing"], options["ignore_index"] = pick(rng, [0, 0.2]), 0
    return options


def check_random_call(device, seed):
    rng = np.random.default_rng(seed)
    name, dtype = pick(rng, cases.EVERY_FUNCTION), pick(rng, cases.FLOATS)
    shape = [int(n) for n in rng.integers(1, device.size(6, 4), rng.integers(1, device.size(5, 4)))]
    long_axis = -1 if rng.random() < 0.7 else rng.integers(len(shape))
    shape[long_axis] = int(2 ** rng.uniform(0, device.size(13, 9)))
    x = normal(shape, dtype, seed)
    if name in cases.FORWARD and rng.random() < 0.3:
        x[~coin_flips(shape, seed + 1)] = -inf
    arguments = arguments_for(name, x, **random_options(rng, name, x.shape, dtype))
    if name in cases.WRITES_OUT:
        arguments["out"] = pick(rng, [None, poisoned(shape, dtype)])
    for key, value in arguments.items():
        if isinstance(value, np.ndarray):
            arguments[key] = random_layout(rng, value, device.negative_strides)
    print(name, {k: (v.shape, v.strides) if np.ndim(v) else v for k, v in arguments.items()})
    device.check(name, **arguments)


def seeds(quick, thorough):
    marks = [[]] * quick + [[pytest.mark.thorough]] * thorough
    return pytest.mark.parametrize("seed", [pytest.param(k, marks=m) for k, m in enumerate(marks)])


@on(CPU, GPU_CODE)
@seeds(12, 58)
def test_random_calls(device, seed):
    check_random_call(device, seed)


@on(*FORCED)
@seeds(2, 6)
def test_random_calls_in_every_strategy(device, seed):
    check_random_call(device, 1000 * (1 + FORCED.index(device)) + seed)
