"""Bad `offsets` and `lengths` on a GPU reach every result of a formula, and its gradients."""

import numpy as np
import pytest
from cases import assert_close, normal
from devices import GPU_CODE, every_device, on

import numbasoftmax as ns
from numbasoftmax.ops.apply import apply
from numbasoftmax.ops.arguments import floats


@ns.rowwise
def several(x, gain):
    return ns.softmax(x), x * gain + 1, np.sum(x)


@on(GPU_CODE, sanitize=True)
def test_bad_offsets_spoil_every_result_of_the_sequences_in_doubt(device):
    x, gain = normal((40, 3)), normal(3)
    bad, good = np.array([0, 5, 12, 30, 20, 33, 40]), np.array([0, 5, 12, 20, 30, 33, 40])
    got = device.get_all(several(device.put(x), device.put(gain), offsets=device.put(bad)))
    right = several.reference(x, gain, offsets=good)
    right[0][12:33] = right[1][12:33] = right[2][2:5] = np.nan
    for each, expected in zip(got, right, strict=True):
        assert_close(each, expected, 1)
    dys = tuple(device.put(np.ones_like(each)) for each in got)
    rows = device.put(x), device.put(gain)
    dx, dgain = device.get_all(several.backward(dys, *rows, offsets=device.put(bad)))
    assert np.isnan(dx[12:33]).all() and np.isfinite(dx[:12]).all() and np.isnan(dgain).all()


def with_lengths(device, formula, x, gain, lengths):
    graph = formula.graph()
    rows = {n: floats(n, device.put(row)) for n, row in zip(graph.inputs, (x, gain), strict=True)}
    return map(device.get, apply(graph, rows, {}, lengths=device.put(lengths), broadcasts=True))


scaled = ns.rowwise(lambda x, gain: (x * gain + 1, x - gain))
FORMULAS = pytest.mark.parametrize("formula", [several, scaled], ids=["a round", "pointwise"])


@every_device
@FORMULAS
def test_every_result_is_written_past_a_rows_length(device, formula):
    x, gain, lengths = normal((3, device.width)), normal(device.width), np.array([0, 9, 70])
    right = formula.reference(x, gain, mask=np.arange(device.width) < lengths[:, None])
    for each, expected in zip(with_lengths(device, formula, x, gain, lengths), right, strict=True):
        assert_close(each, expected, 10)


@on(GPU_CODE)
@FORMULAS
def test_a_bad_length_spoils_every_result_of_its_row(device, formula):
    for each in with_lengths(device, formula, normal((3, 75)), normal(75), np.array([-1, 9, 76])):
        assert np.isnan(each[[0, 2]]).all() and np.isfinite(each[1]).all()
