"""In a notebook: an edit runs or is said not to, and a mistake is shown at the user's line."""

import traceback

import pytest
from shells import shell as shell

from numbasoftmax import lab
from numbasoftmax.lab.workbench import checking, forking, trials

FORMULA = "@ns.rowwise\ndef mass(x):\n    return np.sum(np.exp(x - np.max(x)))"


@pytest.fixture(autouse=True)
def few_trials(monkeypatch):
    monkeypatch.setattr(checking, "WIDTHS", (33,))
    monkeypatch.setattr(checking, "STRATEGIES", ())
    monkeypatch.setattr(checking, "edges", lambda *_: [])


def exchanges(shell):
    ptx = shell.run("str(lab.inspect(my_register_tile, show='ptx')),")[0]
    return ptx.count("shfl.") + ptx.count("st.shared")


@pytest.mark.parametrize(
    ("helper", "old", "new"),
    [("warp_sum", "2, 1)", "2)"), ("block_sum", "return warp_sum(", "return (")],
)
def test_an_edited_helper_runs_however_deep_and_outlasts_the_kernels_imports(
    shell, helper, old, new
):
    kernel = forking.cell("register_tile").replace("int = 256", "int = 64")
    assert shell.run(kernel)
    before = exchanges(shell)
    shell.fork(repr(helper), old, new)
    for report in shell.run("lab.check(my_register_tile)"), shell.run(kernel):
        assert not report and f"with your {helper}" in report.name
    assert exchanges(shell) < before
    assert shell.run("lab.run('register_tile', [0, 0])").tolist() == [0.5, 0.5]


def test_a_cpu_kernel_follows_its_helpers_and_constants(shell):
    shell.run("from numba import njit\nFACTOR = 2\n@njit\ndef scaled(v): return v * FACTOR")
    shell.run("@lab.function\n@njit\ndef mine(x, y): y[0, 0] = scaled(x[0, 0])")
    for cell, right in ("", 2), ("FACTOR = 3", 3), ("@njit\ndef scaled(v): return -v", -1):
        shell.run(cell)
        assert shell.run("lab.run(mine, [1])") == [right]


def test_a_fork_is_not_checked_against_a_formula_that_has_been_replaced(shell):
    shell.run(FORMULA)
    shell.run(forking.cell(shell.user_ns["mass"]).rpartition("\n")[0])
    shell.run(f"\n{FORMULA}")
    assert shell.run("lab.check(mine)")
    shell.run(f"{FORMULA} * 2")
    report = shell.run("lab.check(mine)")
    assert not report and "mass has changed" in report.summary


@pytest.mark.parametrize(
    ("fork", "old", "new", "advice"),
    [
        ("'warp_per_row'", "values[k] = math", "values[k / 1] = math", "Divide with //"),
        ("'warp_softmax'", "& (width - 1)", "/ 1 & (width - 1)", "a / that should be //"),
        ("'warp_per_row'", "array(tile,", "array(columns,", "must be a constant"),
        ("'warp_per_row'", "0xFFFFFFFF, peak,", "peak,", "shfl_xor_sync(0xFFFFFFFF, value"),
        ("'warp_per_row'", "peak, distance)", "peak, distance, 32)", "but no width"),
        ("'warp_per_row'", "math.exp(values", "exp(values", "Write math.exp"),
        ("mass", "exp(x", "np.exp(x", "from numbasoftmax.gpu.language import exp"),
        ("mass", "exp(x", "log(x", "from numbasoftmax.gpu.language import log"),
        ("mass, device='cpu'", "exp(x", "math.exp(x", "from numbasoftmax.cpu.language import exp"),
        ("'explicit_vectors'", "lanes.exp(", "math.exp(", "Write lanes.exp"),
    ],
)
def test_what_does_not_compile_is_shown_with_its_line_and_what_to_write(
    shell, fork, old, new, advice
):
    shell.run(FORMULA)
    report = shell.fork(fork, old, new)
    *words, line = report.fault.splitlines()
    assert advice in words[0] and new in line and len(words) < 5


def modules_in(raised):
    return {frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(raised.tb)}


@pytest.mark.parametrize(
    "mistake", ["np.concatenate([x, x])", "x if x.sum() else -x", "np.expp(x)", "y"]
)
@pytest.mark.parametrize(
    "use",
    [
        "lab.check(f)",
        "lab.compare(f)",
        "f(np.ones(3))",
        "f.backward(np.ones(3), np.ones(3))",
        "f.reference(np.ones(3))",
        "import torch, numbasoftmax.torch as nst; nst.rowwise(f)(torch.ones(3))",
    ],
)
def test_a_mistake_in_a_formula_shows_only_the_users_frames(shell, mistake, use):
    with pytest.raises((TypeError, AttributeError, NameError)) as raised:
        shell.run(f"@ns.rowwise\ndef f(x):\n    return {mistake}\n{use}")
    assert not [name for name in modules_in(raised) if name.startswith("num")]
    assert traceback.extract_tb(raised.tb)[-1].line == f"return {mistake}"


@pytest.mark.parametrize(("error", "whole"), [(KeyboardInterrupt, False), (KeyError, True)])
def test_a_stop_hides_the_librarys_frames_but_a_fault_of_its_own_does_not(
    monkeypatch, error, whole
):
    scope = {"__name__": "numpy", "error": error}
    exec("def fails(*_): raise error", scope)
    monkeypatch.setattr(trials, "_guarded", scope["fails"])
    with pytest.raises(error) as raised:
        lab.check(lambda x: x)
    assert (trials.__name__ in modules_in(raised)) == whole


@pytest.mark.parametrize("rung", ["thread_per_row", "shared_memory", "online"])
def test_a_kernel_without_its_decorator_is_told_so(shell, rung):
    assert "Put @lab.kernel above" in shell.fork(repr(rung), "@lab.kernel\n", "").fault


def test_a_shape_among_the_variants_is_told_its_keyword():
    with pytest.raises(TypeError, match=r"Write shape=\(64, 20\)"):
        lab.compare("online", (64, 20))
