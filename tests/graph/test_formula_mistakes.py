"""A mistake in a formula shows the user's line, and what to write instead."""

import math

import numpy as np
import pytest
import scipy.special as sp
import torch
import torch.nn.functional as F
from cases import normal, poisoned
from torch.distributions import Categorical

import numbasoftmax as ns
import numbasoftmax.torch as nst
from numbasoftmax.gpu.runtime.phantom import Phantom, programs
from numbasoftmax.graph.source import class_names
from numbasoftmax.lab.examples import entropy, kl_divergence, rms_norm

X, TABLE = normal((3, 5)), np.ones(5)


def changes_a_view(x):
    y = x.detach()
    y += 1
    return x


def changes_under_a_view(x):
    first = x[..., 0]
    x[0] = 1
    return x * first


def unpacks(x):
    values, _ = x.max()
    return values


MISTAKES = [
    (lambda x: x if x.max() > 0 else -x, "np.where", "x if x.max() > 0"),
    (lambda x: max(x.sum(), 0), "np.maximum", "max(x.sum(), 0)"),
    (lambda x: x % 2, r"astype\(int\)", "x % 2"),
    (lambda x: x / len(x), r"x.shape\[-1\]", "len(x)"),
    (lambda x: math.exp(x.sum()), "np.exp", "math.exp"),
    (lambda x: sum(v for v in x), "np.sum", "for v in x"),
    (lambda x: x / x.shape[1], r"x.shape\[-1\]", "x.shape[1]"),
    (lambda x: x[1:], "ns.positions", "x[1:]"),
    (lambda x: x[:, 0], "no index for the batch", "x[:, 0]"),
    (lambda x: x[x * 2], r"astype\(int\)", "x[x * 2]"),
    (lambda x: np.sort(x), r"np.sort\(x\)\[-k:\]", "np.sort(x)"),
    (lambda x: np.argsort(x)[2:], "outside the formula", "np.argsort(x)"),
    (lambda x: np.cumsum(x[::-1]), "before and after", "x[::-1]"),
    (lambda x: x + x.flip(0), "before and after", "x.flip(0)"),
    (lambda x: x.topk(2)[0] + x.topk(3)[0], "the same k", "x.topk(2)"),
    (lambda x: x.topk(1)[0].add_(x), "a plain =", "add_"),
    (lambda x: x.__setitem__(TABLE > 0, 1), r"x\[i\] for each", "TABLE > 0"),
    (lambda x: x.topk(2)[0][2], "one that it has", "x.topk(2)"),
    (lambda x: x.topk(x.shape[-1] // 2), "k as a constant", "x.topk"),
    (lambda x: x.topk(1025), "outside the formula", "x.topk"),
    (lambda x: x[x > 0] + x, "same condition", "x[x > 0] + x"),
    (lambda x: ns.softmax(x[x > 0]), "mask=condition", "x[x > 0]"),
    (lambda x: x * TABLE, "as an argument", "x * TABLE"),
    (lambda x: np.sum(x, axis=1), "axis=-1", "axis=1"),
    (lambda x: F.softmax(x, dim=1), "dim=-1", "dim=1"),
    (lambda x: x.max(axis=-1).values, "dim=-1", ".values"),
    (lambda x: x.max()[0], "dim=-1", "[0]"),
    (lambda x, *, t=0.5: x if t > 0 else -x, "np.where", "if t > 0"),
    (lambda x: x.unsqueeze(0), "the row itself", "unsqueeze"),
    (lambda x: np.cumsum(np.sort(x))[-2], "outside the formula", "np.cumsum"),
    (lambda x: np.where(x > 0 & x.sum(), 1, 0), "brackets", "x > 0 & x"),
    (lambda x: ns.softmax(x.sum()), "on a row", "ns.softmax(x.sum())"),
    (lambda x: ns.softmax(x, bias=x > 0), "mask=", "bias=x > 0"),
    (lambda x: np.sum(x > 0) & 1, "brackets", "& 1"),
    (lambda x: ns.softmax(x, causal=True), "mask=", "causal=True"),
    (lambda x: ns.softmax(x, dtype="float32"), "own call", "dtype="),
    (lambda x: entropy(x, causal=True), "outer call", "entropy(x, causal"),
    (lambda x: x.to(torch.float8_e5m2), "outside the formula", "float8"),
    (lambda x: x.scatter(-1, x.topk(2).indices, 0), "after the call", "scatter"),
    (lambda x: x.reshape(2, -1), "outside the formula", "reshape"),
    (lambda x: x.view(5), "outside the formula", "view"),
    (lambda x: 1 in x.topk(2).indices, "np.any", "1 in"),
    (lambda x: np.exp(x, where=x > 0), "np.where", "where="),
    (changes_under_a_view, r"\.copy\(\)", "x * first"),
    (unpacks, "dim=-1", "x.max()"),
]
# The name that the user typed, and the advice.
UNKNOWN = [
    (lambda x: np.median(x), "np.median", "outside the formula"),
    (lambda x: np.exp(x).repeat(2), ".repeat", "outside the formula"),
    (lambda x: np.subtract.accumulate(x), "np.subtract.accumulate", "outside the formula"),
    (lambda x: torch.roll(x, 2), "torch.roll", "outside the formula"),
    (lambda x: torch.cat([x, x]), "torch.cat", "outside the formula"),
    (lambda x: sp.digamma(x), "sp.digamma", "outside the formula"),
    (lambda x: ns.dropout(x), "ns.dropout", "outside the formula"),
    (lambda x: nst.dropout(x, seed=0), "nst.dropout", "outside the formula"),
    (lambda x: Categorical(logits=x).entropy(), "Categorical", "ns.entropy"),
    (lambda x: np.mean([x, 2 * x], axis=0), "np.mean", r"\(a \+ b"),
    (lambda x: sp.logsumexp(x), "sp.logsumexp", "ns.logsumexp"),
    (lambda x: sp.softmax(x, axis=-1), "sp.softmax", "ns.softmax"),
    (lambda x: x * np.arange(x.size), "np.arange", "ns.positions"),
    (lambda x: x * torch.arange(x.shape[-1] - 1), "torch.arange", "ns.positions"),
    (lambda x: x * np.linspace(0, 1, x.size), "np.linspace", "ns.positions"),
    (lambda x: x + np.ones(x.size), "np.ones", "ones_like"),
    (lambda x: (1 - np.eye(x.shape[-1])) @ x, "all of np.eye", "ns.positions"),
    (lambda x: x.exp(dim=-1), "x.exp with dim=", "outside the formula"),
    (lambda x: np.diff(x), "np.diff", "outside the formula"),
]


@pytest.mark.parametrize(("function", "name", "advice"), UNKNOWN, ids=[m[1] for m in UNKNOWN])
def test_an_unknown_function_is_named_as_it_was_typed(function, name, advice):
    with pytest.raises(
        TypeError, match=f"^a formula cannot use {name}.* Instead, write .*{advice}"
    ) as caught:
        ns.rowwise(function)(X)
    assert f'"{__file__}", line {function.__code__.co_firstlineno},' in str(caught.value)


def test_a_result_that_was_changed_through_a_view_is_refused():
    with pytest.raises(TypeError, match="may share its memory"):
        ns.rowwise(changes_a_view)(X)


@pytest.mark.parametrize(
    ("function", "error", "near"),
    [
        (lambda x: np.expp(x), AttributeError, "exp"),
        (lambda logits: logitz + 1, NameError, "logits"),  # noqa: F821
        (lambda x: x.sigmod(), TypeError, "sigmoid"),
    ],
)
def test_a_misspelt_name_gets_a_suggestion(function, error, near):
    with pytest.raises(error, match=rf"Did you mean {near}\?") as caught:
        ns.rowwise(function)(X)
    assert __file__ in str(caught.value)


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
        (lambda x, axis=-1: x, "remove the argument"),
        (lambda x: x[x > 0], "no fixed width"),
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
        (lambda a, b, c, d, e, f, g, h, i: a, "9 rows, but may have up to 8"),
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
