"""The loss and its gradient."""

import numpy as np
import pytest
import torch
from cases import (
    FLOATS,
    LOSSES,
    arguments_for,
    assert_close,
    combinations,
    float32,
    inf,
    nan,
    normal,
)
from devices import FORCED, OnHost, every_device, every_real_device, every_strategy, on

from numbasoftmax import reference

REDUCTIONS = ("mean", "sum", "none")
WITH_GRAD = "cross_entropy_with_grad"


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("label_smoothing", [0, 0.1, 1])
def test_the_reference_means_what_pytorch_does(reduction, label_smoothing):
    options = {"reduction": reduction, "label_smoothing": label_smoothing, "ignore_index": 2}
    logits, labels = normal((4, 5), np.float64), np.array([0, 2, 4, 1])
    tensor = torch.tensor(logits, requires_grad=True)
    theirs = torch.nn.functional.cross_entropy(tensor, torch.tensor(labels), **options)
    theirs.sum().backward()
    loss, grad = reference.cross_entropy_with_grad(logits, labels, **options)
    assert_close(loss, theirs.detach().numpy())
    assert_close(grad, tensor.grad.numpy(), scale=1)


@every_device
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("label_smoothing", [0, 0.1])
def test_reductions_and_smoothing(device, name, reduction, label_smoothing):
    options = {"reduction": reduction, "label_smoothing": label_smoothing}
    device.check(name, logits=normal((2, 2, 75)), labels=np.array([[0, -100], [74, 31]]), **options)


@every_strategy
@combinations("dtype", FLOATS[:2], quick=lambda dtype: dtype == float32)
def test_smoothing_in_place_with_labels_at_both_ends(device, dtype):
    logits = normal((3, device.width), dtype)
    labels = np.array([0, -100, logits.shape[1] - 1])
    logits[1] = nan
    device.check(WITH_GRAD, logits=logits, labels=labels, label_smoothing=0.1, out=logits)


@every_device
def test_smoothing_does_not_cancel_on_large_logits(device):
    arguments = arguments_for(WITH_GRAD, 1e4 + normal((2, 75)), label_smoothing=0.5)
    device.check(WITH_GRAD, **arguments)


@every_device
def test_an_ignored_label_is_not_used_as_an_index(device):
    options = {"labels": np.array([1, 2, 10]), "ignore_index": 10, "reduction": "none"}
    loss = device.run("cross_entropy", logits=np.zeros((3, 5), float32), **options)
    assert_close(loss, [1.609438, 1.609438, 0])


@every_device
def test_an_ignored_row_has_loss_0_and_gradient_0_whatever_it_holds(device):
    logits = normal((4, 75))
    logits[0], logits[1, 3], logits[2] = nan, inf, -inf
    loss, grad = device.check(
        WITH_GRAD, logits=logits, labels=np.array([3, 3, 3, 4]), ignore_index=3
    )
    assert np.isfinite(loss)
    assert not grad[:3].any()


@every_device
@pytest.mark.parametrize("rows", [2, 0])
@pytest.mark.parametrize(("reduction", "expected"), [("mean", nan), ("sum", 0)])
def test_no_label_counts(device, rows, reduction, expected):
    arguments = {"logits": normal((rows, 75)), "labels": np.full(rows, -100)}
    loss, grad = device.run(WITH_GRAD, **arguments, reduction=reduction)
    assert_close(loss, expected)
    assert_close(grad, np.zeros((rows, 75)))


@every_device
@pytest.mark.parametrize(
    ("logits", "label", "loss", "grad"),
    [
        ([-inf, 0], 1, 0, [0, 0]),
        ([-inf, 0], 0, inf, [-1, 1]),
        ([20, 0], 0, 2.0611536e-9, [-2.0611536e-9, 2.0611536e-9]),
        ([1e8, 1e8], 0, 0.6931472, [-0.5, 0.5]),
        ([0, -1000], 1, 1000, [1, -1]),
        ([nan, 0], 1, nan, [nan, nan]),
        ([5], 0, 0, [0]),
    ],
)
def test_known_values(device, logits, label, loss, grad):
    got = device.run(WITH_GRAD, logits=np.float32(logits), labels=np.array(label))
    assert_close(got[0], loss)
    assert_close(got[1], grad, scale=np.arange(len(logits)) == label)


LABELS = {
    "int32": np.int32([74, 0, -100]),
    "uint8, where -100 would wrap to 156": np.uint8([74, 0, 156]),
    "strided": np.int64([74, -1, 0, -1, -100])[::2],
    "on the host": np.int32([74, 0, -100]).view(OnHost),
    "a list": [74, 0, -100],
}


@every_device
@pytest.mark.parametrize("form", LABELS)
def test_forms_of_labels(device, form):
    device.check(WITH_GRAD, logits=normal((3, 160)), labels=LABELS[form])


@every_device
def test_logits_shifted_against_their_labels(device):
    labels = np.arange(8).reshape(2, 4)
    device.check(WITH_GRAD, logits=normal((2, 4, 75))[:, :-1], labels=labels[:, 1:], out=None)


@on(*FORCED, sanitize=True)
def test_a_bad_label_on_a_gpu_gives_a_nan_loss(device):
    labels = np.array([75, -1, 2**32 + 1, -(2**63), 4])
    loss, _ = device.run(WITH_GRAD, logits=normal((5, 75)), labels=labels, reduction="none")
    assert np.isnan(loss).tolist() == [True, True, True, True, False]


@every_real_device
def test_a_long_mean_does_not_drift(device):
    logits, labels = np.zeros((2**22, 10), float32), np.zeros(2**22, np.int64)
    assert_close(device.run("cross_entropy", logits=logits, labels=labels), 2.302585093)
