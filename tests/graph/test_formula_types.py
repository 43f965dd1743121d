"""A formula is recorded for the types of its arguments, and a cast does what it does to a row."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import normal
from devices import CPU, GPU_CODE, on

import numbasoftmax as ns
import numbasoftmax.torch as nst
from numbasoftmax.graph.primitives import PRIMITIVES

X = normal((3, 40), np.float64)
X[0, :6] = 70000, 65519, 1e-7, -1e-9, 1 + 2.0**-11, 1 + 3 * 2.0**-8  # limits, and ties


def assigns(x, counts):
    counts = counts.copy()
    counts[0] = 0.5
    counts[counts > 2] = -1.7
    return x + counts + np.full_like(counts, 2.9)


def test_what_is_put_into_an_integer_row_is_truncated():
    counts, formula = np.arange(120).reshape(3, 40) % 5, ns.rowwise(assigns)
    for given in (counts, counts + 0.0, counts.tolist(), (counts + 0.0).tolist()):
        right = [assigns(x, np.array(row)) for x, row in zip(X, given, strict=True)]
        np.testing.assert_allclose(formula.reference(X, given), right)
        np.testing.assert_allclose(formula(X, given), right)


def test_a_boolean_row_is_a_condition_and_an_integer_value_an_integer():
    formula = ns.rowwise(lambda x, m, *, i: x * (m + m) + x[i // 2] * (i % 3))
    right = X * (X > 0) + X[range(3), [0, 2, 3]][:, None] * [[1], [2], [0]]
    np.testing.assert_allclose(formula.reference(X, X > 0, i=[1, 5, 6]), right)


@on(GPU_CODE)
def test_large_integers_come_back_whole(device):
    x, documents = np.float32(X), 2**40 + np.arange(120).reshape(3, 40)
    formula = ns.rowwise(lambda x, d: (d[np.argmax(x)], d.max() + 1, x + (d > 0)))
    best, end, floats = device.get_all(formula(device.put(x), device.put(documents)))
    np.testing.assert_array_equal(best, documents[range(3), x.argmax(-1)], strict=True)
    np.testing.assert_array_equal(end, documents[:, -1] + 1)
    assert floats.dtype == np.float32


@on(GPU_CODE)
def test_ids_keep_their_type_beside_integers_that_the_host_cannot_check(device):
    formula = ns.rowwise(lambda x, *, a, b: (np.argmax(x), x.sum() * (a - b)))
    values = device.put_all({"a": np.arange(3), "b": np.array([0, 1, 2**24])})
    ids, totals = device.get_all(formula(device.put(np.float32(X)), **values))
    np.testing.assert_array_equal(ids[:2], X[:2].argmax(-1), strict=True)
    np.testing.assert_array_equal(totals, [0, 0, np.nan])


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32"])
def test_the_reference_rounds_as_pytorch_does(name):
    powers = torch.exp2(torch.linspace(-150, 127.99, 4001))
    x = torch.cat([powers, -powers, torch.tensor([*X[0], np.inf, np.nan, -0.0]).float()]).double()
    x = x * (1 + 2.0**-24 * (name == "float32"))
    with np.errstate(all="ignore"):
        found = PRIMITIVES[f"as_{name}"].numpy(x.numpy())
    np.testing.assert_array_equal(found, x.to(getattr(torch, name)).double())


# fmt: off
CASTS = [
    (lambda x: x.float().double() - x, "float64"),
    (lambda x: x.float(), "float64"),
    (lambda x: x - x.half().float(), "float32"),
    (lambda x: x.half(), "float32"),
    (lambda x: x - x.to(torch.bfloat16), "float32"),
    (lambda x: x.float() / 3, "float16"),
    (lambda x: (x.float() * 1.5).to(x.dtype) - x.float() * 1.5, "float16"),
    (lambda x: (x.float() * 1.5).type_as(x), "float16"),
    (lambda x: x.masked_fill(x < 0, torch.finfo(x.dtype).min), "float16"),
    (lambda x: torch.nan_to_num(x / 0) * (x.dtype == torch.float32), "float32"),
]
# fmt: on


@on(CPU, GPU_CODE)
@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        pytest.param(*case, id=f"{k}", marks=[pytest.mark.thorough] * (k % 2))
        for k, case in enumerate(CASTS)
    ],
)
def test_a_cast_rounds_and_gives_its_type(device, function, dtype):
    x = torch.tensor(X[:, 1:] if dtype == "float16" else X).to(getattr(torch, dtype))
    found, right = device.get(ns.rowwise(function)(device.put(x.numpy()))), function(x).numpy()
    assert found.dtype == right.dtype
    np.testing.assert_allclose(found, right, rtol=3e-7)


def test_a_cast_passes_the_gradient_on_and_a_number_stays_float32():
    formula, x = ns.rowwise(lambda x: (3 * x.half()).sum()), np.float32(X[1:])
    assert formula(x).dtype == np.float32
    np.testing.assert_array_equal(formula.backward(np.ones(2, np.float32), x), 3)


def test_limits_are_those_of_the_rows_type():
    formula = ns.rowwise(lambda x: x.sum() * 0 + np.finfo(x.dtype).eps + F.rms_norm(x, x.shape))
    for dtype in (np.float32, np.float64):
        x = np.full(4, 1e-4, dtype)
        right = np.finfo(dtype).eps + F.rms_norm(torch.tensor(x), (4,)).numpy()
        np.testing.assert_allclose(formula.reference(x), right, 1e-6)


def weighs_without_gradient(x):
    with torch.no_grad():
        weights, same = x.softmax(-1), x.clone()
    return (weights * x + same).sum()


@pytest.mark.parametrize("around", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_no_grad_stops_the_gradient_only_if_it_is_inside(around):
    formula = ns.rowwise(weighs_without_gradient)
    with around():
        dx = formula.backward(np.ones(2), X[1:])
    np.testing.assert_allclose(dx, torch.tensor(X[1:]).softmax(-1))


def gates(x, *, k=2, turns=1, hard=False, scale=1):
    for _ in range(turns):
        x = x - x.mean() / 2
    kth = np.sort(x)[-k] if hard else np.sum(np.sort(x)[-k - 1 :] / np.arange(1, k + 2))
    return scale * x * kth


def test_an_int_may_be_a_size_and_a_bool_a_switch():
    formula = ns.rowwise(gates)
    for values in ({}, {"k": 3, "scale": 2}, {"hard": True, "turns": 2}, {"k": 1, "hard": True}):
        right = [gates(x, **values) for x in X]
        np.testing.assert_allclose(formula.reference(X, **values), right)
    outer = ns.rowwise(lambda x, *, k: formula(x, k=k, hard=True))
    np.testing.assert_allclose(outer.reference(X, k=1), right)
    assert formula.bind([X], {"scale": 3})[0] is formula.bind([X], {"scale": 4})[0]
    with pytest.raises(TypeError, match="a fixed count"):
        formula(X, k=np.array([1, 2, 3]))


def test_compiled_code_follows_a_size():
    formula = nst.rowwise(lambda x, *, k, soft: x.topk(k)[0].softmax(-1) if soft else x.topk(k)[0])
    compiled = torch.compile(
        lambda *a: formula(a[0], k=a[1], soft=a[2]), backend="eager", fullgraph=True
    )
    for k, soft in ((2, True), (3, True), (4, False)):
        right = (x := torch.tensor(X)).topk(k).values
        torch.testing.assert_close(compiled(x, k, soft), right.softmax(-1) if soft else right)
