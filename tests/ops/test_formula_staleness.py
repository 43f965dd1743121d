"""A formula computes what its function would now, and is cached by what it computes."""

import os
import pickle
import random
import sys
import time
from collections import namedtuple
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from cases import assert_close, normal
from devices import GPU_CODE, Simulator, on
from processes import start, succeed

import numbasoftmax as ns
from numbasoftmax.gpu.runtime.phantom import Phantom, programs
from numbasoftmax.gpu.runtime.simulator import SimulatedArray
from numbasoftmax.graph import definitions
from numbasoftmax.lab.examples import entropy

X = normal((2, 5))
CHANGES = {
    "a constant": ("K = 2", "K", "K = 3"),
    "a helper": ("def k(): return 2", "k()", "def k(): return 3"),
    "a helper's constant": ("K = 2\ndef k(): return K", "k()", "K = 3"),
    "a closure": (
        "def make(n):\n def put(m):\n  nonlocal n\n  n = m\n return lambda: n, put\n"
        "k, put = make(2)",
        "k()",
        "put(3)",
    ),
    "a list": ("K = [2]", "K[0]", "K[0] = 3"),
    "an array": ("K = np.array([2.0])", "K[0]", "K += 1"),
    "an attribute": ("K = SimpleNamespace(k=2)", "K.k", "K.k = 3"),
    "a module's": ("m = ModuleType('m')\nm.k = 2", "m.k", "m.k = 3"),
    "a module passed on": (
        "m = ModuleType('m')\nm.k = 2\ndef k(settings): return settings.k",
        "k(m)",
        "m.k = 3",
    ),
    "a module under another name": ("m = ModuleType('m')\nm.k = 2", "(n := m).k", "m.k = 3"),
    "a class's": ("class C: k = 2", "C.k", "C.k = 3"),
    "an inherited one": ("class C: k = 2\nc = C()", "c.k", "C.k = 3"),
    "a property": ("K = [2]\nclass C: k = property(lambda _: K[0])\nc = C()", "c.k", "K[0] = 3"),
    "a method": ("class C:\n def k(self): return self.n\nc = C()\nc.n = 2", "c.k()", "c.n = 3"),
    "a function's": ("def k(): pass\nk.n = 2", "k.n", "k.n = 3"),
    "one read elsewhere": ("def k(): pass\nk.n = 2\ndef n(f): return f.n", "n(k)", "k.n = 3"),
    "a default": ("def k(n=2): return n", "k()", "k.__defaults__ = (3,)"),
    "a keyword's default": ("def k(*, n=2): return n", "k()", "k.__kwdefaults__['n'] = 3"),
    "a helper's code": ("def k(): return 2", "k()", "k.__code__ = (lambda: 3).__code__"),
    "a built-in name": ("", "abs(-2)", "def abs(n): return 3"),
    "an import": (
        "patch(sys, 'k', 2)\ndef k():\n import sys\n return sys.k",
        "k()",
        "sys.k = 3",
    ),
    "a name set on NumPy": ("patch(np, 'k', 2)", "np.k", "np.k = 3"),
    "the environment": ("set_variable('K', '2')", "int(os.getenv('K'))", "set_variable('K', '3')"),
    "a file": ("file.write_text('2')", "np.loadtxt(str(file)).item()", "file.write_text('3')"),
    "a named tuple's": ("K = namedtuple('K', 'k')(2)", "K.k", "K = K._replace(k=3)"),
    "a number of your own": (
        "class N(float): pass\nK = N(0)\nK.k = 2",
        "K.k",
        "K.k = 3",
    ),
    "an inner formula's constant": ("K = 2\nk = ns.rowwise(lambda x: K)", "k(x)", "K = 3"),
    "another formula": (
        "K = 2\nk = ns.rowwise(lambda x: K)",
        "k(x)",
        "k = ns.rowwise(lambda x: 3)",
    ),
}


@pytest.fixture
def scope(monkeypatch, tmp_path):
    """A notebook's variables."""
    names = {"ns": ns, "np": np, "os": os, "sys": sys, "time": time, "random": random}
    names |= {
        "SimpleNamespace": SimpleNamespace,
        "ModuleType": ModuleType,
        "namedtuple": namedtuple,
    }
    names |= {"patch": partial(monkeypatch.setattr, raising=False), "file": tmp_path / "k"}
    return names | {"set_variable": monkeypatch.setenv, "__name__": "__main__"}


@on(Simulator("simulator"))  # no device has a part in this
@pytest.mark.parametrize(("before", "factor", "after"), CHANGES.values(), ids=CHANGES)
def test_a_later_cell_changes_what_a_formula_reads(device, before, factor, after, scope):
    exec(f"{before}\n@ns.rowwise\ndef f(x): return x * {factor}", scope)
    formula, x = scope["f"], device.put(X)
    for k in (2, 3):
        for _ in range(2):  # the second call finds a launcher
            assert_close(device.get(formula(x)), k * X.astype(float))
        assert_close(device.get(formula.backward(x, x)), k * X.astype(float))
        assert_close(formula.reference(X), k * X.astype(float))
        exec(after, scope)


IMPURE = {
    "NumPy's generator": ("", "np.random.rand()"),
    "one imported by name": ("from numpy.random import rand", "rand()"),
    "one of your own": ("draw = np.random.default_rng(0)", "draw.random()"),
    "Python's": ("", "random.random()"),
    "the clock": ("", "time.perf_counter_ns() % 1000003"),
    "NumPy passed on": ("def k(xp): return xp.random.rand()", "k(np)"),
    "a counter": ("n = 0\ndef k():\n global n\n n += 1\n return n", "k()"),
    "an iterator": ("ns_ = iter(range(9))", "next(ns_)"),
    "a Python ufunc": ("k = np.frompyfunc(lambda _: random.random(), 1, 1)", "k(0)"),
}


@pytest.mark.parametrize(("before", "term"), IMPURE.values(), ids=IMPURE)
def test_what_differs_at_each_call_is_never_frozen(before, term, scope):
    exec(f"{before}\n@ns.rowwise\ndef f(x): return x + {term}", scope)
    zero = SimulatedArray(np.zeros(1))
    assert len({scope["f"](zero).host[0] for _ in range(3)}) == 3


STEADY = {
    "NumPy and math": ("import math", "np.sum(x) * math.pi + np.log(np.finfo(np.float32).eps)"),
    "another formula": ("inner = ns.rowwise(lambda x: x * 2)", "inner(x) + ns.entropy(x)"),
    "attributes": ("c = SimpleNamespace(d=SimpleNamespace(k=2))", "x * c.d.k"),
    "helpers and loops": ("def k(n=2): return sum(n for _ in range(3))", "x * k()"),
}


@pytest.mark.parametrize(("before", "result"), STEADY.values(), ids=STEADY)
def test_a_formula_whose_reads_can_be_watched_is_recorded_once(before, result, scope, monkeypatch):
    exec(f"{before}\n@ns.rowwise\ndef f(x): return {result}", scope)
    programs(scope["f"], Phantom((2, 5)))
    monkeypatch.setattr(definitions, "record", None)
    assert programs(scope["f"], Phantom((3, 7)))


def test_a_formulas_own_defaults_may_change():
    def scaled(x, y=1.0, *, k=2.0):
        return x * k + y

    formula, x = ns.rowwise(scaled), SimulatedArray(np.ones(1))
    assert formula(x).host == 3
    scaled.__kwdefaults__["k"], scaled.__defaults__ = 5.0, (2.0,)
    assert formula(x).host == 7


def test_cpu_kernels_are_kept_on_disk_by_what_they_compute(tmp_path):
    def kernels_after(constant):
        check = f"assert ns.rowwise(lambda x: x + {constant})(x[0, :1] * 0) == {constant}"
        succeed(start(check, tmp_path))
        return {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}

    first = kernels_after(2)
    assert first and kernels_after(2) == first
    assert len(kernels_after(3)) == len(first) + 1


def test_a_formula_pickles_by_name():
    assert pickle.loads(pickle.dumps(entropy)) is entropy
    assert pickle.loads(pickle.dumps(ns.entropy)) is ns.entropy
    assert pickle.loads(pickle.dumps(ns.softmax)) is ns.softmax


@on(Simulator("simulator"))  # its many kernels would take a GPU most of a minute to compile
def test_a_call_like_an_earlier_one_takes_nothing_from_it_that_differs(device):
    shift = 1

    @ns.rowwise
    def formula(x, y=2.0, *, k=1.0):
        return x * y + shift, np.max(x) / k

    x = np.abs(X)
    calls = [((x, x[0]), {}), ((x[:, :3], 3.0), {}), ((x,), {}), ((x, x), {"axis": 0})]
    calls += [((x, x), {"k": k}) for k in (2, 0.5, 0.0, -0.0, x[:, 0])]
    for shift in 1, 1, 5:  # noqa: B007
        for rows, options in calls:
            got = formula(*(r if np.isscalar(r) else device.put(r) for r in rows), **options)
            for own, right in zip(got, formula.reference(*rows, **options), strict=True):
                np.testing.assert_allclose(device.get(own), right, 1e-6)
    with pytest.raises(TypeError, match="axis"):
        formula(device.put(x), device.put(x), axis=False)


@on(GPU_CODE)
def test_an_index_is_checked_at_every_call(device):
    pick = ns.rowwise(lambda x, *, place: x[place])
    for _ in range(2):
        assert_close(device.get(pick(device.put(X), place=4)), X[:, 4])
    with pytest.raises(ValueError, match="place holds 4"):
        pick(device.put(X[:, :4].copy()), place=4)
