"""The loss's axis, class weights, soft targets, softcap, z-loss and scale, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import assert_close, bfloat16, float16, float32, float64, inf, nan, normal, poisoned
from devices import FORCED, GPU, GPU_CODE, OnHost, every_device, every_real_device, on
from formula_cases import largest

import numbasoftmax as ns
from numbasoftmax import reference


def in_pytorch(logits, labels, axis=-1, weight=None, softcap=None, z_loss=0, grad_scale=1, **rest):
    leaf = torch.tensor(logits.astype(float64), requires_grad=True)
    z = softcap * torch.tanh(leaf / softcap) if softcap else leaf
    z, soft = z.movedim(axis, -1), labels.shape == logits.shape
    targets = torch.tensor(np.moveaxis(labels.astype(float64), axis, -1) if soft else labels)
    flat = targets.reshape(-1, z.shape[-1]) if soft else targets.reshape(-1)
    weight = None if weight is None else torch.tensor(np.array(weight, float64))
    loss = F.cross_entropy(z.reshape(-1, z.shape[-1]), flat, weight, **rest)
    counted = torch.ones(z.shape[:-1], dtype=bool) if soft else targets != -100
    extra = z_loss * z.logsumexp(-1) ** 2 * counted
    reduced = {"mean": extra.sum() / counted.sum(), "sum": extra.sum(), "none": extra}
    extra = reduced[rest.get("reduction", "mean")]
    loss = loss.reshape(extra.shape) + extra
    gradient = torch.autograd.grad(loss.sum(), leaf)[0].numpy()
    return loss.detach().numpy(), gradient * np.asarray(grad_scale).item()


def check(device, logits, labels, alone=False, **options):
    arguments = {"logits": logits, "labels": labels} | options
    loss, gradient = device.run("cross_entropy_with_grad", **arguments)
    right_loss, right = in_pytorch(**arguments)
    assert_close(loss, right_loss)
    assert_close(gradient, right, largest(right))
    defined = reference.cross_entropy_with_grad(**arguments)
    for ours, theirs in zip(defined, (right_loss, right), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)
    if alone:
        arguments.pop("grad_scale", None)
        assert_close(device.run("cross_entropy", **arguments), right_loss)


def labels_for(shape, axis=-1):
    labels = np.random.default_rng(0).integers(shape[axis], size=np.delete(shape, axis))
    labels.flat[1::4] = -100
    return labels


def weights_for(classes, dtype=float32):
    return np.abs(normal(classes, dtype, seed=3))


EVERYTHING = {"label_smoothing": 0.1, "softcap": 3.0, "z_loss": 0.05, "grad_scale": 8.0}
THOROUGH = pytest.mark.thorough


@every_device
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("soft", [False, True])
def test_every_option_at_once(device, soft, reduction):
    shape = (2, 11, 3)
    labels = np.abs(normal(shape, seed=1)) / 9 if soft else labels_for(shape, 1)
    options = EVERYTHING | {"weight": weights_for(11), "reduction": reduction}
    check(device, normal(shape), labels, axis=1, alone=reduction == "mean", **options)


@THOROUGH
@every_device
@pytest.mark.parametrize("option", [*EVERYTHING, "weight", None])
@pytest.mark.parametrize("soft", [False, True])
def test_each_option_alone(device, option, soft):
    labels = np.abs(normal((5, 37), seed=1)) / 9 if soft else labels_for((5, 37))
    options = (EVERYTHING | {"weight": weights_for(37)}).items()
    check(device, normal((5, 37)), labels, alone=True, **{k: v for k, v in options if k == option})


@on(*FORCED if GPU else FORCED[3:5], sanitize=True)
def test_every_strategy(device):
    shape = (9, device.width // 8 * 8)
    options = EVERYTHING | {"weight": weights_for(shape[1]), "label_smoothing": 0}
    check(device, normal(shape, bfloat16), labels_for(shape), **options)


@THOROUGH
@every_real_device
@pytest.mark.parametrize(("width", "dtype"), [(151_936, bfloat16), (50_257, float32), (9, float64)])
@pytest.mark.parametrize("soft", [False, True])
def test_wide_rows(device, width, dtype, soft):
    shape = (6, width)
    labels = (np.abs(normal(shape, seed=1)) / width).astype(dtype) if soft else labels_for(shape)
    options = EVERYTHING | {"weight": weights_for(width, dtype), "softcap": 30.0}
    check(device, normal(shape, dtype) * 3, labels, **options)


@every_device
def test_an_ignored_label_does_not_index_the_weights(device):
    weight = np.array([9, 0.5, 9, 2, 9, 4])[1::2]  # strided, and wider than the logits
    options = {"label_smoothing": 0.2, "weight": weight.view(OnHost)}
    check(device, normal((3, 3)), np.array([2, -100, 0]), **options)


@every_device
def test_a_target_of_0_on_minus_infinity_adds_0(device):
    logits, targets = np.float32([[0, 0, -inf]] * 2), np.float32([[0.25, 0.75, 0], [0, 0.5, 0.5]])
    loss, grad = device.run(
        "cross_entropy_with_grad", logits=logits, labels=targets, reduction="none"
    )
    assert_close(loss, [np.log(2), inf])
    assert_close(grad, [[0.25, -0.25, 0], [0.5, 0, -0.5]], 1)


@on(GPU_CODE)
def test_the_scale_comes_before_the_rounding(device):
    logits, scale = np.array([[0, -18]] * 2, float16), np.array([2.0**15], float32)
    _, grad = device.run(
        "cross_entropy_with_grad", logits=logits, labels=np.zeros(2, int), grad_scale=scale
    )
    assert_close(grad[:, 1], [np.exp(-18) * 2**14] * 2)


@on(GPU_CODE, sanitize=True)
def test_a_bad_label_on_a_gpu_reads_no_weight_and_spoils_one_row(device):
    arguments = {"logits": np.zeros((3, 2), float32), "labels": np.array([1 << 40, 1, -5])}
    loss, grad = device.run("cross_entropy_with_grad", **arguments, weight=np.float32([1, 3]))
    assert_close(grad, [[nan, nan], [0.5, -0.5], [nan, nan]])
    assert np.isnan(loss)


@on(GPU_CODE)
@pytest.mark.parametrize(
    "labels", [np.zeros(0, int), np.zeros((0, 2), float32)], ids=["hard", "soft"]
)
def test_the_mean_of_no_rows_is_nan(device, labels):
    arguments = {"logits": np.zeros((0, 2), float32), "labels": labels}
    assert np.isnan(device.run("cross_entropy", **arguments, weight=np.float32([1, 3])))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": np.ones(4)}, "one value a class"),
        ({"weight": np.ones((1, 5))}, "one value a class"),
        ({"softcap": -1}, "positive and finite"),
        ({"z_loss": -1}, "not negative"),
        ({"z_loss": nan}, "not negative"),
        ({"grad_scale": np.ones(2)}, "an array of one"),
        ({"axis": 2}, "axis"),
        ({"axis": 0}, "labels"),
    ],
)
def test_a_wrong_option_writes_nothing(options, message):
    out = poisoned((2, 5))
    with pytest.raises(ValueError, match=message):
        ns.cross_entropy_with_grad(normal((2, 5)), [0, 1], out=out, **options)
    assert np.isnan(out).all()
