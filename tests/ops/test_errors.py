"""Bad input is refused before anything is written, with the argument's name."""

import numpy as np
import pytest
import torch
from cases import WRITES_OUT, arguments_for, coin_flips, inf, nan, normal, poisoned
from devices import CPU, GPU, GPU_CODE, TORCH_CPU, OnHost, every_device, on
from torch.autograd import forward_ad

import numbasoftmax as ns

SHAPE = (3, 5)
FUSED_BACKWARD, WITH_GRAD = "softmax_dropout_backward", "cross_entropy_with_grad"

# The function, and what is changed in a good call. The error names the first change.
BAD_VALUES = [
    ("softmax", {"axis": 2}),
    ("softmax", {"axis": -3}),
    ("softmax", {"axis": (1, -1)}),
    ("logsumexp", {"axis": (0, 2)}),
    ("softmax", {"temperature": -1.0}),
    ("softmax", {"temperature": nan}),
    ("log_softmax_backward", {"temperature": inf}),
    ("softmax", {"temperature": 0, "bias": normal(5)}),
    ("softmax", {"temperature": np.ones(SHAPE)}),
    ("softmax", {"temperature": np.ones((2, 1))}),
    ("softmax", {"mask": coin_flips(4)}),
    ("softmax", {"mask": coin_flips((2, *SHAPE))}),
    ("logsumexp", {"mask": coin_flips(3)}),
    ("softmax", {"bias": normal(3)}),
    ("softmax", {"lengths": [1, 2, 6]}),
    ("softmax", {"lengths": [1, 2, -1]}),
    ("softmax", {"lengths": [1, 2, 2.5]}),
    ("softmax", {"lengths": np.uint64([1, 2, 2**63]).view(OnHost)}),
    ("softmax", {"lengths": np.array([1, 2])}),
    ("softmax", {"lengths": 2, "axis": None}),
    ("softmax", {"causal": True}),
    ("softmax", {"causal": "lower"}),
    ("softmax", {"causal": "top_left", "axis": 0}),
    ("softmax", {"causal": "top_left", "x": normal(5), "out": None}),
    ("softmax", {"out": poisoned((5, 3))}),
    ("softmax", {"out": poisoned((1, *SHAPE))}),
    ("softmax", {"out": poisoned(SHAPE, np.float64)}),
    ("softmax", {"out": poisoned(SHAPE), "dtype": np.float16}),
    ("softmax", {"out": np.broadcast_to(poisoned(5), SHAPE)}),
    ("softmax_backward", {"dy": normal((1, 16)), "y": normal((1, 1)), "out": None}),
    ("softmax_backward", {"dy": normal((1, 5))}),
    ("softmax_backward", {"accumulate": True, "out": None}),
    ("sequence_softmax", {"offsets": [1, 3]}),
    ("sequence_softmax", {"offsets": [0, 2]}),
    ("sequence_softmax", {"offsets": [0, 4]}),
    ("sequence_softmax", {"offsets": [0, 2, 1, 3]}),
    ("sequence_softmax", {"offsets": [0, 1.5, 3]}),
    ("sequence_softmax", {"offsets": []}),
    ("sequence_softmax", {"offsets": np.array([[0, 3]])}),
    ("sequence_softmax", {"temperature": -1}),
    ("sequence_softmax", {"temperature": np.ones((3, 1))}),
    ("sequence_softmax_backward", {"dy": normal((3, 4))}),
    ("dropout", {"p": -0.1}),
    ("dropout", {"p": 1.1}),
    ("dropout", {"p": nan}),
    ("dropout", {"p": 2, "training": False}),
    ("dropout", {"seed": -1}),
    ("dropout", {"seed": 2**64}),
    ("dropout", {"offset": -1}),
    ("dropout", {"offset": 2**64}),
    ("dropout", {"mode": "upscale"}),
    ("dropout", {"axis": 2}),
    ("dropout_backward", {"seed": None}),
    ("dropout_backward", {"mask": coin_flips(SHAPE)}),
    ("dropout_backward", {"mask": coin_flips(4), "seed": None}),
    ("softmax_dropout", {"p": 1.1}),
    (FUSED_BACKWARD, {"seed": None}),
    (FUSED_BACKWARD, {"dy": normal((3, 4))}),
    (WITH_GRAD, {"labels": [0, 1, 5]}),
    (WITH_GRAD, {"labels": [0, 1, -1]}),
    (WITH_GRAD, {"labels": [0, 1, -100], "ignore_index": 0}),
    (WITH_GRAD, {"labels": np.uint64([0, 1, 2**64 - 100]).view(OnHost)}),
    (WITH_GRAD, {"labels": [0.0, 1.0, 2.5]}),
    (WITH_GRAD, {"labels": np.array([0, 1])}),
    (WITH_GRAD, {"labels": np.array([0])}),
    (WITH_GRAD, {"label_smoothing": 1.5}),
    (WITH_GRAD, {"label_smoothing": -0.1}),
    (WITH_GRAD, {"reduction": "average"}),
    (WITH_GRAD, {"out": poisoned((3, 4))}),
]
BAD_TYPES = [
    ("softmax", {"x": normal(SHAPE).astype(np.complex64)}),
    ("softmax", {"axis": 1.0}),
    ("softmax", {"axis": True}),
    ("softmax", {"dtype": np.int32}),
    ("softmax", {"dtype": "wide"}),
    ("softmax", {"temperature": "hot"}),
    ("softmax", {"mask": normal(SHAPE)}),
    ("softmax", {"out": [[0.0] * 5] * 3}),
    ("dropout", {"seed": 1.5}),
    ("dropout", {"p": "half"}),
    (WITH_GRAD, {"ignore_index": 0.5}),
]


def table(cases):
    ids = [f"{name}-{next(iter(changes))}" for name, changes in cases]
    return pytest.mark.parametrize(("name", "changes"), cases, ids=ids)


def assert_refused(device, error, name, changes):
    arguments = arguments_for(name, normal(SHAPE))
    arguments |= {"out": poisoned(SHAPE)} if name in WRITES_OUT else {}
    given = arguments | changes
    placed = device.put_all(given)
    with pytest.raises(error, match=rf"\b{next(iter(changes))}\b"):
        getattr(ns, name)(**placed)
    if type(given.get("out")) is np.ndarray:
        assert np.isnan(device.get(placed["out"])).all()


@every_device
@table(BAD_VALUES)
def test_bad_values(device, name, changes):
    assert_refused(device, ValueError, name, changes)


@every_device
@table(BAD_TYPES)
def test_bad_types(device, name, changes):
    assert_refused(device, TypeError, name, changes)


@on(CPU, TORCH_CPU)
@table(
    [
        ("softmax", {"temperature": np.float32([[1], [-1], [1]])}),
        ("softmax", {"temperature": np.float32([[1], [nan], [1]])}),
        ("softmax", {"temperature": np.float32([[1], [inf], [1]])}),
        ("softmax", {"temperature": np.float32([[1], [0], [1]]), "bias": normal(5)}),
        ("softmax", {"lengths": np.array([1, 2, 6])}),
        ("sequence_softmax", {"offsets": np.array([0, 2, 1, 3])}),
        (WITH_GRAD, {"labels": np.array([0, 1, 5])}),
    ]
)
def test_values_in_arrays_on_the_host_are_checked(device, name, changes):
    assert_refused(device, ValueError, name, changes)


@on(GPU_CODE)
@table(
    [
        ("softmax", {"x": np.ones(SHAPE, np.int32)}),
        ("softmax", {"x": coin_flips(SHAPE)}),
        ("softmax", {"lengths": np.float32([1, 2, 3])}),
        (WITH_GRAD, {"labels": np.float32([1, 2, 3])}),
    ]
)
def test_nothing_is_converted_on_a_gpu(device, name, changes):
    assert_refused(device, TypeError, name, changes)


@on(GPU_CODE)
@table(
    [
        ("softmax", {"mask": coin_flips(SHAPE).view(OnHost)}),
        ("softmax", {"bias": normal(SHAPE).view(OnHost)}),
        ("softmax", {"out": poisoned(SHAPE).view(OnHost)}),
        ("softmax_backward", {"dy": normal(SHAPE).view(OnHost)}),
        (WITH_GRAD, {"labels": np.array([0, 1, 2]), "logits": normal(SHAPE).view(OnHost)}),
    ]
)
def test_operands_on_two_devices(device, name, changes):
    assert_refused(device, ValueError, name, changes)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@on(TORCH_CPU, *GPU)
@pytest.mark.parametrize("spoil", [freed, torch.Tensor.to_sparse])
def test_a_tensor_with_no_dense_memory_is_refused(device, spoil):
    with pytest.raises(ValueError, match="dense"):
        ns.softmax(spoil(torch.ones(2, 3, device=device.place)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_cpu_a_forward_mode_tangent_is_never_dropped():
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="gradient"):
        ns.softmax(forward_ad.make_dual(torch.ones(3), torch.ones(3)))


def test_cpu_out_must_be_writable():
    out = poisoned(SHAPE)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out"):
        ns.softmax(normal(SHAPE), out=out)


@pytest.mark.parametrize("x", [["a", "b"], [[1.0], [1.0, 2.0]], None, {"a": 1}], ids=str)
def test_cpu_input_that_is_not_numbers(x):
    with pytest.raises((TypeError, ValueError), match=r"^x "):
        ns.softmax(x)


@on(TORCH_CPU, *GPU)
@pytest.mark.parametrize("operand", ["x", "bias", "temperature", "out"])
def test_a_tensor_that_needs_a_gradient_is_never_cut_from_its_graph(device, operand):
    shapes = {"x": SHAPE, "bias": SHAPE, "temperature": (3, 1), "out": SHAPE}
    arguments = {name: torch.ones(shape, device=device.place) for name, shape in shapes.items()}
    arguments[operand].requires_grad_()
    with pytest.raises(RuntimeError, match=r"numbasoftmax\.torch"):
        ns.softmax(**arguments)
