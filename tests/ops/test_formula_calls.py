"""What a formula's call does with numbers, biases and options, and inside another formula."""

import numpy as np
import pytest
from cases import assert_close, coin_flips, normal
from devices import CPU, GPU_CODE, on

import numbasoftmax as ns
from numbasoftmax import reference
from numbasoftmax.gpu.language import (
    LOWEST,
    exp_tempered,
    load_logits,
    maximum,
    set_row_value,
    tile_max,
    tile_sum,
)
from numbasoftmax.ops.formula import Formula, hand_written

X, KEEP = normal((3, 5)), coin_flips((3, 5))
PRODUCT = ns.rowwise(lambda x, y: x * y)


@on(CPU, GPU_CODE)
def test_a_number_among_the_rows_is_rounded_once_and_widens_nothing(device):
    x = np.float16([1000, 2000])
    got = device.get(PRODUCT(device.put(x), 1e-8 / 3))  # which is 0 in float16
    assert got.dtype == np.float16
    assert_close(got, x.astype(float) * 1e-8 / 3)
    wide = device.get(PRODUCT(0.1, device.put(x), dtype="float64"))
    assert (wide == 0.1 * x.astype(float)).all()


@on(GPU_CODE)
def test_so_is_a_number_as_dy_and_as_b(device):
    x = np.float16([1e-3, 2e-3])
    gradient = PRODUCT.backward(1e5, device.put(x), device.put(x))[0]  # infinite in float16
    assert_close(device.get(gradient), 1e5 * x.astype(float))
    total = device.get(ns.logsumexp(device.put(x), b=1e-9))
    assert total.dtype == np.float16
    assert_close(total, reference.logsumexp(x, b=1e-9))


@ns.rowwise
def centred(x):
    x -= np.mean(x)
    return x


same = ns.rowwise(lambda x: x)
doubled = ns.rowwise(lambda x: x + x)
positive = ns.rowwise(lambda x: x > 0)
total = ns.rowwise(lambda x, y=2: np.sum(y) + np.sum(x))
picked = ns.rowwise(lambda x, *, place=1: x[place] / place)
twice = ns.rowwise(lambda x: (x, x))


def changes_a_result(x):
    y = same(x)
    y += 1
    return x - y


def changes_one_of_two(x):
    first, second = twice(x)
    first *= 2
    return first - second


OUTER = {
    "its argument is a copy": lambda x: centred(x) + x,
    "so is its result": changes_a_result,
    "and each of two": changes_one_of_two,
    "conditions go in as numbers": lambda x: doubled(x > 0),
    "and come out as numbers": lambda x: positive(x) + positive(x),
    "a number among the rows is a row": lambda x: total(x) + total(x, np.max(x)),
    "an index is an integer": lambda x: picked(x) + picked(x, place=3),
}


@pytest.mark.parametrize("function", OUTER.values(), ids=OUTER)
def test_cpu_a_formula_inside_another_acts_as_on_real_arrays(function):
    row = normal(5, "f8")
    assert_close(ns.rowwise(function).reference(row), function(row.copy()), 1)


branches = ns.rowwise(lambda x, *, k=2: x * 2 if k > 1 else x)
flagged = ns.rowwise(lambda x, *, flag: np.where(flag & (x > 0), x, 0))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: branches(x), "cannot branch"),
        (lambda x: same(x, x), "too many"),
        (lambda x: total(x, k=1), "unexpected keyword"),
        (lambda x: picked(x, place=x), "place is"),
        (lambda x: flagged(x, flag=2), "must be boolean"),
    ],
)
def test_cpu_and_it_has_the_errors_of_that_call(function, message):
    for call in (function, ns.rowwise(function)):
        with pytest.raises((TypeError, ValueError), match=message):
            call(X[0])


biased = ns.rowwise(lambda x, b: ns.softmax(x, bias=b))
BOOLEAN_BIASES = {
    "softmax": lambda: ns.softmax(X, bias=KEEP),
    "a list": lambda: ns.log_softmax(X, bias=KEEP.tolist()),
    "a number": lambda: ns.softmax(X, bias=True),
    "beside dropout": lambda: ns.softmax_dropout(X, 0.5, bias=KEEP),
    "its gradient": lambda: ns.softmax_dropout_backward(X, X, 0.5, seed=0, bias=KEEP),
    "the reference": lambda: reference.softmax(X, bias=KEEP),
    "a condition in a formula": lambda: ns.rowwise(lambda x: ns.softmax(x, bias=x > 0))(X),
    "a formula's row": lambda: biased(X, KEEP),
    "its row value": lambda: ns.rowwise(lambda x, *, b: ns.softmax(x, bias=b))(X, b=True),
    "its backward": lambda: biased.backward(X, X, KEEP),
    "its reference": lambda: biased.reference(X, KEEP),
    "an inner formula's": lambda: ns.rowwise(lambda x: biased(x, x > 0))(X),
    "passed through two": lambda: ns.rowwise(lambda x, y: biased(x, y))(X, KEEP),
}


@pytest.mark.parametrize("call", BOOLEAN_BIASES.values(), ids=BOOLEAN_BIASES)
def test_a_boolean_bias_is_refused(call):
    with pytest.raises(TypeError, match="mask="):
        call()


@on(GPU_CODE)
def test_the_librarys_functions_take_the_options_of_a_formulas_call(device):
    x, offsets = normal(9), [0, 4, 9]
    out = device.put(np.zeros(2))
    assert isinstance(ns.entropy, Formula)
    assert ns.entropy(device.put(x), offsets=offsets, dtype="float64", out=out) is out
    assert_close(device.get(out), [ns.entropy.reference(part) for part in (x[:4], x[4:])])


class Collision:
    """The sum of the squared probabilities."""

    maxes, sums, masked = 1, 2, 0.0

    @staticmethod
    def reduce(params, slice):
        logits = load_logits(params, slice)
        own_max = maximum(tile_max(logits, slice), LOWEST)
        exps = exp_tempered(logits - own_max, slice.row)
        return 0, (own_max, (tile_sum(exps, slice), tile_sum(exps * exps, slice)))

    @staticmethod
    def rescale(row, state, row_max):
        own_max, (exps, squares) = state
        factor = exp_tempered(own_max - row_max, row)
        return exps * factor, squares * factor * factor

    @staticmethod
    def row_epilogue(params, row, state):
        _, (exps, squares) = state
        set_row_value(params, params.result, row, squares / (exps * exps))


collision = hand_written(Collision, values=["temperature"])


@on(GPU_CODE)
@pytest.mark.parametrize(
    "options",
    [{}, {"axis": 0, "mask": KEEP | (X.max(0) == X)}, {"temperature": 0.5}, {"offsets": [0, 1, 3]}],
    ids=lambda options: " ".join(options),
)
def test_so_does_a_class_that_is_written_by_hand(device, options):
    squares = reference.softmax(X, **options) ** 2
    right = (
        np.add.reduceat(squares, [0, 1])
        if "offsets" in options
        else squares.sum(options.get("axis", -1))
    )
    assert_close(device.get(collision(device.put(X), **device.put_all(options))), right)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: collision(X), "written for a GPU"),
        (lambda: collision.backward(1.0, X), "no gradient"),
        (lambda: collision.reference(X), "no reference"),
        (lambda: ns.rowwise(lambda x: collision(x))(X), "no formula can call it"),
    ],
)
def test_what_a_class_cannot_do(call, message):
    with pytest.raises(TypeError, match=message):
        call()
