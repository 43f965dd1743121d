"""Kinds of array, layouts, and `out`."""

import numpy as np
import pytest
import torch
from cases import (
    ANY_AXIS,
    DROPOUT,
    EVERY_FUNCTION,
    FLOATS,
    FORWARD,
    LOSSES,
    SEQUENCES,
    WRITES_OUT,
    arguments_for,
    assert_close,
    assert_right,
    coin_flips,
    combinations,
    float32,
    float64,
    inf,
    normal,
    poisoned,
    shifted,
)
from devices import (
    CPU,
    GPU,
    TORCH_CPU,
    every_device,
    every_library,
    every_strategy,
    on,
)

import numbasoftmax as ns
from numbasoftmax import reference


def inside(array, *steps):
    """A copy that lies in a larger array, at `larger[steps]`."""
    shape = [n * abs(step.step or 1) + 3 for n, step in zip(array.shape, steps, strict=True)]
    view = np.zeros(shape, array.dtype)[steps][tuple(map(slice, array.shape))]
    view[...] = array
    return view


LAYOUTS = {
    "cut from wider rows": lambda a: inside(a, *np.s_[:, :]),
    "transposed": lambda a: np.asfortranarray(a),
    "every other column": lambda a: inside(a, *np.s_[:, ::2]),
    "every other row": lambda a: inside(a, *np.s_[1::2, 1:]),
    "columns reversed": lambda a: inside(a, *np.s_[:, ::-1]),
    "rows reversed": lambda a: inside(a, *np.s_[::-1, :]),
}
BROADCASTS = {
    "one row repeated": lambda a: np.broadcast_to(a[:1], a.shape),
    "one column repeated": lambda a: np.broadcast_to(a[:, :1], a.shape),
    "one element repeated": lambda a: np.broadcast_to(a[:1, :1], a.shape),
}


@every_library
@pytest.mark.parametrize("name", EVERY_FUNCTION)
def test_the_result_is_the_same_kind_of_array(device, name):
    arguments = arguments_for(name, normal((2, 75)))
    result = getattr(ns, name)(**device.put_all(arguments))
    for array in result if isinstance(result, tuple) else [result]:
        assert type(array) is type(device.put(normal(1)))
    assert_right(name, arguments, device.get_all(result))


@every_library
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_library_in_every_type(device, dtype):
    device.check("softmax", x=normal((2, 75), dtype), out=None)


@every_library
def test_every_library_returns_masks(device):
    device.check("dropout", x=normal((2, 75)), seed=1, return_mask=True, out=None)


@every_library
@pytest.mark.parametrize("layout", LAYOUTS | BROADCASTS)
def test_any_layout_of_the_input(device, layout):
    device.check("softmax", x=(LAYOUTS | BROADCASTS)[layout](normal((3, 75))), out=None)


@every_device
@combinations("layout name", LAYOUTS, ["softmax", "dropout", "sequence_softmax", LOSSES[1]])
def test_any_layout_of_out(device, layout, name):
    arguments = arguments_for(name, normal((3, 75)))
    device.check(name, **arguments, out=LAYOUTS[layout](poisoned((3, 75))))


@every_device
@combinations(
    "layout name",
    LAYOUTS | BROADCASTS,
    ["softmax_backward", "softmax_dropout_backward", "sequence_softmax_backward"],
    quick=lambda _, name: name == "softmax_backward",
)
def test_any_layout_of_the_gradient(device, layout, name):
    arguments = arguments_for(name, normal((3, 75)))
    arguments["dy"] = (LAYOUTS | BROADCASTS)[layout](arguments["dy"])
    device.check(name, **arguments)


@every_device
@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2), (2, 0, 1), (2, 1, 0)], ids=str)
def test_dense_layouts_in_any_order_of_axes(device, order):
    x = normal((3, 4, 9)).transpose(order)
    for axis in range(3):
        device.check("softmax", x=x, axis=axis, out=None)


@every_device
def test_the_last_position_of_a_batch_of_logits(device):
    device.check("softmax", x=normal((3, 4, 75))[:, -1, :], out=None)


@every_device
def test_many_axes_that_do_not_merge(device):
    device.check("softmax", x=normal((3,) * 6 + (5,))[(slice(2),) * 6], out=None)


@every_strategy
@pytest.mark.parametrize("operand", ["dy", "y", "out"])
def test_each_operand_misaligned_on_its_own(device, operand):
    x = normal((2, device.width // 8 * 8))
    arguments = arguments_for("softmax_backward", x) | {"out": poisoned(x.shape)}
    device.check("softmax_backward", **arguments | {operand: shifted(arguments[operand])})


@every_device
@combinations(
    "name dtype",
    [name for name in EVERY_FUNCTION if name != "softmax_backward"],
    FLOATS[:2],
    quick=lambda name, dtype: dtype == float32 and name in ("softmax", "dropout", LOSSES[1]),
)
def test_every_function_with_each_operand_misaligned(device, name, dtype):
    x = normal((2, 72), dtype)
    options = {"mask": coin_flips(x.shape), "bias": normal(x.shape, dtype, seed=3)}
    arguments = arguments_for(name, x, **options if name == "softmax" else {})
    if name in WRITES_OUT:
        arguments["out"] = poisoned(x.shape, dtype)
    for key, value in arguments.items():
        if isinstance(value, np.ndarray):
            device.check(name, **arguments | {key: shifted(value, 3)})


@every_strategy
@combinations("name", ["softmax", "softmax_backward", LOSSES[1]])
def test_out_may_be_the_input_in_every_strategy(device, name):
    arguments = arguments_for(name, normal((2, device.width)))
    device.check(name, **arguments, out=arguments[WRITES_OUT[name]])


@every_device
@pytest.mark.parametrize("name", WRITES_OUT)
def test_out_may_be_any_input(device, name):
    arguments = arguments_for(name, normal((2, 75)))
    for key in sorted({"x", "y", "dy", "logits"} & set(arguments)):
        device.check(name, **arguments, out=arguments[key])


OVERLAPS = {
    "one element on": lambda a: (a[:, :-1], a[:, 1:]),
    "one row on": lambda a: (a[:-1], a[1:]),
    "transposed": lambda a: (a, a.T),
    "one row repeated": lambda a: (np.broadcast_to(a[0], a.shape), a),
}


@every_device
@pytest.mark.parametrize("overlap", OVERLAPS)
def test_a_partial_overlap_is_right_or_refused(device, overlap):
    whole = normal((9, 9))
    buffer = device.upload(whole.reshape(-1).view(np.uint8).copy())
    views = OVERLAPS[overlap](whole)
    x, out = (device.view(buffer, view.ctypes.data - whole.ctypes.data, view) for view in views)
    try:
        ns.softmax(x, out=out)
    except ValueError as error:
        assert "out" in str(error)
        assert device.get(buffer).tobytes() == whole.tobytes()
    else:
        assert_close(device.get(out), reference.softmax(views[0]))


@every_library
@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0,), (2, 0, 3)], ids=str)
def test_empty_arrays_give_empty_results(device, shape):
    for name in set(EVERY_FUNCTION) - set(LOSSES) - {"logsumexp"}:
        result = device.run(name, **arguments_for(name, normal(shape)), out=None)
        assert (result.shape, result.dtype) == (shape, float32)


@every_library
def test_logsumexp_of_an_empty_row_is_minus_inf(device):
    assert_close(device.run("logsumexp", x=normal((3, 0))), [-inf] * 3)
    assert device.run("logsumexp", x=normal((0, 3))).shape == (0,)


@on(CPU, TORCH_CPU, *GPU)
@pytest.mark.parametrize("name", ANY_AXIS + DROPOUT)
def test_a_0d_array_is_a_row_of_one(device, name):
    assert device.check(name, **arguments_for(name, normal(()))).shape == ()


HOST_INPUTS = {
    "list": [1, 2],
    "tuple of floats": (1.0, 2.0),
    "range": range(2),
    "uint8": np.uint8([1, 2]),
    "int8 at its ends": np.int8([-128, 127]),
    "int64": np.int64([2**40, 2**40 + 1]),
    "bool": np.array([False, True]),
    "Python number": 3,
}


@pytest.mark.parametrize("kind", HOST_INPUTS)
def test_cpu_integers_and_lists_become_float64(kind):
    y = ns.softmax(HOST_INPUTS[kind])
    assert (type(y), y.dtype) == (np.ndarray, float64)
    assert_close(y, reference.softmax(HOST_INPUTS[kind]))


def test_cpu_integer_tensors_become_float64():
    y = ns.softmax(torch.tensor([1, 2], dtype=torch.uint8))
    assert y.dtype == torch.float64
    assert_close(y.numpy(), [0.2689414213699951, 0.7310585786300049])


def test_cpu_data_frames_give_numpy_arrays():
    frame = pytest.importorskip("pandas").DataFrame({"a": [1.0, 2.0], "b": [3, 5]})
    y = ns.softmax(frame)
    assert type(y) is np.ndarray
    assert_close(y, reference.softmax(frame))


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def between_elements(array):
    """A copy whose address and strides are not multiples of its item size."""
    records = np.zeros(array.shape, [("pad", np.uint8), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def byte_swapped(array):
    return array.astype(array.dtype.newbyteorder())


@pytest.mark.parametrize("oddity", [read_only, between_elements, byte_swapped])
@pytest.mark.parametrize("name", ["softmax_backward", "cross_entropy", SEQUENCES[0]])
def test_cpu_inputs_that_only_numpy_has(name, oddity):
    arguments = arguments_for(name, normal((3, 75)))
    odd = {key: oddity(value) for key, value in arguments.items()}
    assert_right(name, arguments, getattr(ns, name)(**odd))


@pytest.mark.parametrize("oddity", [between_elements, byte_swapped])
def test_cpu_outputs_that_only_numpy_has(oddity):
    x, out = normal((3, 75)), oddity(poisoned((3, 75)))
    assert ns.softmax(x, out=out) is out
    assert_close(out.astype(float32), reference.softmax(x))


@on(TORCH_CPU, *GPU)
def test_a_lazily_negated_tensor_is_read_with_its_sign(device):
    x = normal((3, 75))
    negated = torch.complex(device.put(x), device.put(x)).conj().imag
    assert_close(device.get(ns.softmax(negated)), reference.softmax(-x))


@on(TORCH_CPU, *GPU)
@pytest.mark.parametrize("name", FORWARD)
def test_pytorch_is_told_when_a_tensor_is_overwritten(device, name):
    x = device.put(normal((2, 75)))
    weight = torch.ones_like(x, requires_grad=True)
    product = (weight * x).sum()
    getattr(ns, name)(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@on(TORCH_CPU, *GPU)
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_parameter_is_an_ordinary_input_where_no_gradient_is_recorded(device, context):
    x = normal((2, 75))
    parameter = torch.nn.Parameter(device.put(x).clone())
    with context():
        y = ns.softmax(parameter, out=torch.empty_like(parameter))
    assert_close(device.get(y), reference.softmax(x))
