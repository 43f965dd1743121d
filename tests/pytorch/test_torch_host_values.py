"""Lists, NumPy arrays and numbers count as they were at the call, and with all their digits."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch_cases import assert_same, everywhere, labels_for, randn, result_and_gradients
from torch_cases import fresh_compiler as fresh_compiler

import numbasoftmax.torch as nst
from numbasoftmax.torch import _random


@nst.rowwise
def scaled(x, gain=1.0, *, by=1.0):
    return x * gain * by


def layer(x):
    return torch.eye(7, dtype=x.dtype, device=x.device)


REALS = np.arange(1, 7).reshape(2, 3) / 7  # float32 holds none of them
INTEGERS = np.array([[0, 6, 2], [3, 1, 5]])
WEIGHTS = np.arange(1, 8) / 9

# A call on `x` and one host value, and that value.
CALLS = {
    "softmax, temperature": (lambda x, v: nst.softmax(x, temperature=v), REALS),
    "softmax, lengths": (lambda x, v: nst.softmax(x, lengths=v), INTEGERS),
    "softmax, top_p": (lambda x, v: nst.softmax(x, top_p=v), REALS),
    "softmax_dropout": (lambda x, v: nst.softmax_dropout(x, 0.3, seed=1, temperature=v), REALS),
    "sequence_softmax": (lambda x, v: nst.sequence_softmax(x.flatten(), v), np.array([0, 2, 42])),
    "entropy": (lambda x, v: nst.entropy(x, temperature=v), REALS),
    "log_probs": (nst.log_probs, INTEGERS),
    "cross_entropy, labels": (nst.cross_entropy, INTEGERS),
    "cross_entropy, weight": (lambda x, v: nst.cross_entropy(x, labels_for(x), weight=v), WEIGHTS),
    "the head, labels": (lambda x, v: nst.linear_cross_entropy(x, layer(x), v), INTEGERS),
    "the head, weight": (
        lambda x, v: nst.linear_cross_entropy(x, layer(x), labels_for(x), weight=v),
        WEIGHTS,
    ),
    "the head, temperature": (
        lambda x, v: nst.linear_log_probs(x, layer(x), labels_for(x), temperature=v),
        REALS,
    ),
    "a row value": (lambda x, v: scaled(x, by=v), REALS),
}


@everywhere
@pytest.mark.parametrize(("call", "value"), CALLS.values(), ids=CALLS)
def test_an_array_or_a_list_is_the_tensor_that_it_was_at_the_call(device, call, value):
    x = randn(device)
    expected = result_and_gradients(lambda x: call(x, torch.tensor(value, device=x.device)), x)

    def then_overwritten(x, buffer):
        y = call(x, buffer)
        buffer[...] = 1
        return y

    backwards, swapped = value[::-1].copy()[::-1], value.astype(value.dtype.newbyteorder())
    for buffer in value.copy(), backwards, swapped:
        assert_same(result_and_gradients(lambda x, b=buffer: then_overwritten(x, b), x), expected)
    assert_same(result_and_gradients(lambda x: call(x, value.tolist()), x), expected)


NUMBERS = {
    "temperature": lambda x, v: nst.softmax(x, temperature=v),
    "p": lambda x, v: nst.dropout(x, v, seed=np.uint64(2**64 - 1)),
    "label_smoothing": lambda x, v: nst.cross_entropy(x, labels_for(x), label_smoothing=v),
    "the head": lambda x, v: nst.linear_log_probs(x, layer(x), labels_for(x), temperature=v),
    "a row value": lambda x, v: scaled(x, by=v),
    "a row": lambda x, v: scaled(x, v),
}


@everywhere
@pytest.mark.parametrize("call", NUMBERS.values(), ids=NUMBERS)
def test_a_numpy_scalar_is_its_number(device, call):
    x = randn(device)
    for number in np.float64(0.1), np.float32(0.1), np.array(0.1):
        got, expected = (
            result_and_gradients(lambda x, v=v: call(x, v), x) for v in (number, float(number))
        )
        assert_same(got, expected)


def test_cpu_a_list_among_the_rows_takes_the_type_of_the_arithmetic():
    x = torch.ones(7, dtype=torch.float64)
    assert scaled(x, WEIGHTS.tolist()).tolist() == WEIGHTS.tolist()
    assert scaled(x.float().to("meta"), WEIGHTS.tolist()).dtype == torch.float32


@everywhere
@pytest.mark.parametrize("compiled", [False, True])
def test_a_number_among_the_rows_is_not_rounded_to_16_bits(device, compiled):
    """1e-8 is 0 in float16."""
    x = torch.full((2, 7), 1e4, dtype=torch.float16, device=device.place, requires_grad=True)
    call = torch.compile(scaled, fullgraph=True, backend="aot_eager") if compiled else scaled
    y = call(x, 1e-8, by=1e4)
    torch.testing.assert_close(y, torch.ones_like(x))
    torch.testing.assert_close(torch.autograd.grad(y, x, x)[0], torch.ones_like(x))


@everywhere
@pytest.mark.parametrize(
    "call",
    [nst.softmax, nst.log_softmax, lambda x, bias: nst.softmax_dropout(x, 0.5, bias=bias)],
    ids=["softmax", "log_softmax", "softmax_dropout"],
)
def test_a_boolean_bias_is_refused(device, call):
    x = randn(device)
    with pytest.raises((TypeError, ValueError), match="mask"):
        call(x, bias=x > 0)


def test_cpu_a_row_value_may_have_the_name_of_anything_of_ours():
    f = nst.rowwise(lambda x, *, self, formula, seed, lengths: x * self + formula * seed - lengths)
    x = torch.ones(2, 7, dtype=torch.float64)
    assert_same(f(x, self=2, formula=3, seed=4, lengths=5), 9 * x)


@pytest.mark.parametrize("how", ["eager", "compiled", "made in compiled code"])
def test_cpu_no_cache_keeps_a_formulas_closure_alive(how):
    def use(layer):
        def function(x):
            return x * layer.in_features

        formula = nst.rowwise(function)
        call = (lambda x: nst.rowwise(function)(x)) if "made" in how else lambda x: formula(x)
        if how != "eager":
            call = torch.compile(call, fullgraph=True, backend="eager")
        call(layer.weight).sum().backward()
        return weakref.ref(layer)

    reference = use(torch.nn.Linear(7, 2, dtype=torch.float64))
    torch.compiler.reset()
    gc.collect()
    assert reference() is None


def test_cpu_the_hosts_draw_is_philox():
    """`test_stored_seeds.py` holds it to `torch.randint` on a GPU. These are Random123's words."""

    class Generator:
        offset = 0

        def initial_seed(self):
            return 0

        def get_offset(self):
            return self.offset

        def set_offset(self, offset):
            self.offset = offset

    generator = Generator()
    assert _random._draw_on_host(generator) == 0x6627E8D5_E169C58D % 2**62
    assert generator.offset == 4
