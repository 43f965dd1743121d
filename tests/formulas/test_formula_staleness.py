"""A formula computes what its function would now, and is cached by what it computes."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from cases import assert_close, normal
from devices import GPU_CODE, on
from processes import start, succeed

import numbasoftmax as ns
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
    "another formula": (
        "K = 2\nk = ns.rowwise(lambda x: K)",
        "k(x)",
        "k = ns.rowwise(lambda x: 3)",
    ),
}


@on(GPU_CODE)
@pytest.mark.parametrize(("before", "factor", "after"), CHANGES.values(), ids=CHANGES)
def test_a_later_cell_changes_what_a_formula_reads(device, before, factor, after):
    scope = {"ns": ns, "np": np, "SimpleNamespace": SimpleNamespace, "__name__": "__main__"}
    exec(f"{before}\n@ns.rowwise\ndef f(x): return x * {factor}", scope)
    formula, x = scope["f"], device.put(X)
    for k in (2, 3):
        for _ in range(2):  # the second call takes the short path
            assert_close(device.get(formula(x)), k * X.astype(float))
        assert_close(device.get(formula.backward(x, x)), k * X.astype(float))
        assert_close(formula.reference(X), k * X.astype(float))
        exec(after, scope)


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


@on(GPU_CODE)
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
