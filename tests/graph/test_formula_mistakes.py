"""A mistake in a formula shows the user's line, and what to write instead."""

import math

import numpy as np
import pytest
from cases import normal, poisoned

import numbasoftmax as ns
from numbasoftmax.gpu.runtime.phantom import Phantom, programs
from numbasoftmax.graph.source import class_names
from numbasoftmax.lab.examples import entropy, kl_divergence, rms_norm

X, TABLE = normal((3, 5)), np.ones(5)


def assigns(x):
    x[0] = 1
    return x


MISTAKES = [
    (lambda x: x if x.max() > 0 else -x, "np.where", "x if x.max() > 0"),
    (lambda x: max(x.sum(), 0), "np.maximum", "max(x.sum(), 0)"),
    (lambda x: np.sort(x), "a threshold", "np.sort(x)"),
    (lambda x: x / x.std(), r"np.sqrt\(np.mean", "x.std()"),
    (lambda x: x / np.linalg.norm(x), r"np.sqrt\(np.sum", "np.linalg.norm(x)"),
    (lambda x: x @ x, r"np.sum\(x \* y\)", "x @ x"),
    (lambda x: np.cumsum(x), "arithmetic", "np.cumsum(x)"),
    (lambda x: x % 2, "arithmetic", "x % 2"),
    (lambda x: x / len(x), "x.size", "len(x)"),
    (lambda x: math.exp(x.sum()), "np.exp", "math.exp"),
    (lambda x: sum(v for v in x), "np.sum", "for v in x"),
    (lambda x: x[1:], "np.where", "x[1:]"),
    (lambda x: x[x > 0], "np.where", "x[x > 0]"),
    (lambda x: x * TABLE, "as an argument", "x * TABLE"),
    (lambda x: np.sum(x, axis=1), "axis= in", "axis=1"),
    (lambda x: np.where(x > 0 & x, 1, 0), "brackets", "x > 0 & x"),
    (lambda x: ns.softmax(x.sum()), "on a row", "ns.softmax(x.sum())"),
    (lambda x: ns.softmax(x, bias=x > 0), "mask=", "bias=x > 0"),
    (lambda x: np.sum(x > 0) & 1, "brackets", "& 1"),
    (lambda x: ns.softmax(x, causal=True), "mask=", "causal=True"),
    (lambda x: ns.softmax(x, dtype="float32"), "own call", "dtype="),
    (lambda x: entropy(x, mask=x > 0), "outer call", "mask=x > 0"),
    (lambda x: ns.dropout(x), "arithmetic", "ns.dropout(x)"),
    (assigns, "np.where", "x[0] = 1"),
]


@pytest.mark.parametrize(("function", "advice", "line"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_shows_its_line(function, advice, line):
    out = poisoned(X.shape)
    with pytest.raises(TypeError, match=f"Instead, write .*{advice}") as caught:
        ns.rowwise(function)(X, out=out)
    assert __file__ in str(caught.value)
    assert line in str(caught.value).splitlines()[-1]
    assert np.isnan(out).all()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: None, "return a row, a number"),
        (lambda x: [x, x], "return a row, a number"),
        (lambda x: (), "return a row, a number"),
        (lambda *rows: rows[0], "must name each argument"),
        (lambda x, mask: x, "rename it"),
        (lambda *, t: t, "takes no row"),
        ("entropy", "is a function"),
    ],
)
def test_a_function_that_is_no_formula(function, message):
    with pytest.raises(TypeError, match=message):
        ns.rowwise(function)(X)


def test_clip_is_a_method_too():
    graph = ns.rowwise(lambda x: x.clip(0) + x.clip(max=1)).bind((X,), {})[0]
    same = ns.rowwise(lambda x: np.clip(x, 0, None) + np.clip(x, None, 1)).bind((X,), {})[0]
    assert graph.results == same.results


def long_chain(x):
    for _ in range(10**9):
        x = np.tanh(x)


def many_rounds(x):
    for _ in range(17):
        x = np.tanh(x - np.mean(x))
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (long_chain, "up to 500 steps"),
        (many_rounds, "17 reductions that wait for each other, but may have up to 16"),
        (lambda x: sum(np.sum(x + k) for k in range(41)), "may have up to 40"),
        (lambda x: tuple(x + k for k in range(9)), "9 results"),
        (lambda a, b, c, d, e: a, "5 rows, but may have up to 4"),
    ],
)
def test_a_formula_past_a_limit_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        ns.rowwise(function)(X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: entropy(X, 0), TypeError, "its options are keywords"),
        (lambda: entropy(X, temperature=2), TypeError, "temperature"),
        (lambda: kl_divergence(X), TypeError, "'q'"),
        (lambda: kl_divergence(X, X[:, :4]), ValueError, "must broadcast"),
        (lambda: rms_norm(X, TABLE, eps=np.ones(5)), ValueError, "eps has shape"),
        (lambda: rms_norm(X, TABLE, eps="small"), TypeError, "eps is"),
        (lambda: entropy(X, offsets=[0, 3], axis=1), ValueError, "must not be given"),
        (lambda: entropy(X, offsets=[0, 2]), ValueError, "offsets"),
        (lambda: entropy(X, out=np.empty(5, "f4")), ValueError, "out has shape"),
        (lambda: entropy.backward(X, X), ValueError, "dy has shape"),
        (lambda: rms_norm.backward((X, X), X, TABLE), ValueError, "an array for each result"),
    ],
)
def test_a_wrong_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_users_names_stay_names_in_the_source():
    def function(work, σ, *, out2):
        span = lambda_ = tile_sum = work * σ
        return np.sum(span + lambda_ * tile_sum) * out2

    function.__name__ = '"""; raise SystemExit #'
    [program] = programs(ns.rowwise(function), Phantom((8, 8)), Phantom((8, 8)), out2=2.0)
    assert class_names(program.placed.job.operation) == ["RaiseSystemexit"]
    assert '"""' not in program.placed.operation.source
