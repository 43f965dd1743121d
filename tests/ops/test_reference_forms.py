"""`reference` takes every form of argument that its function does, and means the same by it."""

import numpy as np
import pytest
import torch
from cases import assert_close, coin_flips, normal
from devices import CPU, GPU_CODE, on, to_numpy

import numbasoftmax as ns
from numbasoftmax import reference

X, DY = normal((3, 3, 3), "f8"), normal((3, 3, 3), "f8", seed=1)  # any axis could pass for another
T, Y = np.arange(1.0, 10).reshape(3, 3), reference.softmax(X)
FLAT, OFFSETS = normal((9, 2), "f8"), np.array([0, 4, 4, 9])

FORMS = {
    "one temperature a row": ("softmax", [X], {"temperature": T}),
    "with size 1 on the axis": ("softmax", [X], {"temperature": T[:, :1]}),
    "on another axis": ("log_softmax", [X, 0], {"temperature": T}),
    "on a list of axes": ("softmax", [X, [1, 2]], {"temperature": [1, 2, 3]}),
    "in a gradient": ("softmax_backward", [DY, Y], {"temperature": T}),
    "in the other gradient": ("log_softmax_backward", [DY, np.log(Y)], {"temperature": T}),
    "beside dropout": ("softmax_dropout", [X, 0.5], {"temperature": T, "seed": 1}),
    "in its gradient": ("softmax_dropout_backward", [DY, X, 0.5], {"temperature": T, "seed": 1}),
    "filters on two axes": ("softmax", [X, (1, 2)], {"top_k": [1, 2, 5], "temperature": 2}),
    "filters on all": ("softmax", [X, None], {"top_p": 0.5, "temperature": 2}),
    "tensors": ("softmax", [torch.tensor(X)], {"temperature": torch.tensor(T)}),
    "bfloat16": ("softmax", [torch.tensor(X).bfloat16()], {}),
    "a seed in an array": ("dropout", [X, 0.5], {"seed": np.array([-5])}),
    "NumPy's numbers": (
        "dropout",
        [X, np.float32(0.1)],
        {"seed": np.int32(5), "offset": np.int8(1)},
    ),
    "p in an array": ("dropout", [X, np.array(0.5)], {"seed": 1}),
    "only the ids": ("sample", [X], {"seed": 3, "temperature": T, "return_log_prob": False}),
}


@pytest.mark.parametrize(("name", "given", "options"), FORMS.values(), ids=FORMS)
def test_cpu_a_form_of_argument(name, given, options):
    got, right = (getattr(home, name)(*given, **options) for home in (ns, reference))
    assert_close(to_numpy(got) if torch.is_tensor(got) else got, right, "backward" in name or None)


SEQUENCES = {
    "a bias": ("softmax", [FLAT], {"bias": normal(2, "f8"), "temperature": T[:, :2]}),
    "filters": ("log_softmax", [FLAT], {"top_k": 2, "mask": coin_flips((9, 2))}),
    "a gradient": ("log_softmax_backward", [FLAT, -np.abs(FLAT)], {}),
    "one number each": ("logsumexp", [FLAT], {}),
}


@on(CPU, GPU_CODE)
@pytest.mark.parametrize(("name", "given", "options"), SEQUENCES.values(), ids=SEQUENCES)
def test_the_softmax_family_takes_offsets_as_a_formula_does(device, name, given, options):
    got = getattr(ns, name)(*map(device.put, given), offsets=OFFSETS, **device.put_all(options))
    assert_close(device.get(got), getattr(reference, name)(*given, offsets=OFFSETS, **options), 1)
