"""The warp kernel, and any formula as such a page: `lab.export` and `lab.fork(plain=True)`."""

import ast
import inspect
import os
import re
import subprocess
import sys
from random import Random

import numpy as np
import pytest
import torch
from cases import bfloat16, float16, float32, float64
from exported import GPUS, Simulated
from formula_cases import as_tuple
from graph.random_formulas import PLAIN, SPECIAL, Call, assert_matches, expected, random_source
from shells import shell as shell

import numbasoftmax as ns
from numbasoftmax import lab
from numbasoftmax.accuracy import mismatch
from numbasoftmax.graph.primitives import FUNCTIONS
from numbasoftmax.lab import examples
from numbasoftmax.lab.bench import suites
from numbasoftmax.lab.ladder import RUNGS, warp

pytestmark = pytest.mark.filterwarnings("ignore:.*Grid size")
TYPES = [float32, bfloat16, float16, float64]
THOROUGH = pytest.mark.thorough
HALF = np.float32(0.5)
DOCS = ["entropy", "rms_norm", "layer_norm", "focal_loss", "gumbel_softmax", "sink_softmax"]


@pytest.fixture(params=["simulator", *GPUS])
def place(request, monkeypatch):
    return GPUS[request.param]() if request.param in GPUS else Simulated(monkeypatch)


@pytest.fixture
def export(tmp_path):
    """The launcher of a new file, for NumPy arrays."""

    def exported(place, formula, name=None, **options):
        path = lab.export(formula, tmp_path / f"page{len(os.listdir(tmp_path))}.py", **options)
        launcher = getattr(place.load(path), name or ast.parse(path.read_text()).body[-1].name)

        def put(value):
            if isinstance(value, tuple):
                return tuple(map(put, value))
            return place.put(value) if isinstance(value, np.ndarray) else value

        def call(*rows, **values):
            made = launcher(*put(rows), **{key: put(value) for key, value in values.items()})
            return tuple(map(place.get, made)) if isinstance(made, tuple) else place.get(made)

        call.launcher = launcher
        return call

    return exported


def normal(*shape, dtype=float32, seed=0):
    return np.random.default_rng(seed).normal(0, 2, shape).astype(dtype)


def assert_right(got, right, scale=None):
    assert not (wrong := mismatch(got, right, scale=scale)), wrong


def modules_of(text):
    nodes = list(ast.walk(ast.parse(text)))
    names = [a.name for node in nodes if isinstance(node, ast.Import) for a in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


# The warp kernel


def test_the_warp_kernel_is_one_plain_page_at_the_top_of_the_ladder():
    text = inspect.getsource(warp)
    assert modules_of(text) == {"numba", "llvmlite", "numpy"}
    assert sum(map(bool, text.splitlines())) <= 110
    assert [n for n, r in RUNGS.items() if r.device == "gpu"][-2:] == [
        "warp_softmax",
        "warp_log_softmax",
    ]
    assert lab.source("warp_softmax") == text.strip()


@pytest.mark.parametrize(
    ("dtype", "columns", "loads", "shuffles"),
    [("float32", 1024, "8x16B, 1x4B", 10), ("bfloat16", 128, "2x16B, 2x2B", 6)],
)
def test_the_warp_kernel_fits_its_width(dtype, columns, loads, shuffles):
    options = {"shape": (4096, columns), "dtype": dtype, "architecture": "sm_90"}
    facts = lab.inspect("warp_log_softmax", **options).iloc[0]
    assert (facts["loads"], facts["stores"], facts["shuffles"]) == (loads, loads, shuffles)
    assert facts["spilled bytes"] == facts["barriers"] == 0
    assert facts["exponentials"] <= columns // 2 ** (shuffles // 2) + 2


@pytest.mark.parametrize("columns", [33, 131, 257])
def test_the_warp_kernel_takes_a_tail_beyond_its_vectors(columns):
    x = normal(4, columns)
    assert_right(RUNGS["warp_softmax"](x), ns.reference.softmax(x))


@pytest.mark.parametrize("name", ["warp_softmax", "warp_log_softmax"])
def test_the_ladder_suite_has_a_case_for_the_warp_kernel(name):
    cases = [case for case in suites.ladder("gpu") if case.operation == RUNGS[name].operation]
    assert not all(map(RUNGS[name].refusal, cases))


def test_a_tuned_launch_shape_serves_every_width():
    rung = RUNGS["warp_softmax"]
    assert rung.tuned(log=True).fit and not rung.tuned(threads=8).fit
    with pytest.raises(ValueError, match="at most 256 columns"):
        rung.tuned(threads=8)(normal(2, 257))


@pytest.mark.skipif(not GPUS, reason="needs a GPU")
@pytest.mark.parametrize(("dtype", "columns", "log"), [(float32, 1023, 0), (float16, 130, 1)])
def test_gpu_warp_kernel_launches_by_itself(dtype, columns, log):
    x, numba = normal(301, columns, dtype=dtype), GPUS["gpu-numba"]()
    warp.softmax(numba.put(x), y := numba.put(np.zeros_like(x)), log=bool(log))
    reference = ns.reference.log_softmax if log else ns.reference.softmax
    assert_right(numba.get(y), reference(x))


# Forks


@pytest.mark.parametrize(
    ("arguments", "old", "new"),
    [
        ("'warp_log_softmax'", "ld.global.v4.b32 {$0, $1,", "ld.global.v4.b32 {$1, $0,"),
        ("entropy, plain=True", "ex2.approx", "lg2.approx"),
        pytest.param("entropy.backward, plain=True", "4, 2, 1)", "4, 2)", marks=THOROUGH),
        pytest.param("ns.softmax, plain=True", "max(row_max, x[k])", "x[k]", marks=THOROUGH),
    ],
    ids=lambda value: value.split(",")[0],
)
def test_a_fork_is_checked_as_it_stands_on_the_page(shell, arguments, old, new):
    shell.run("from numbasoftmax.lab.examples import entropy")
    report = shell.fork(arguments)
    assert report, report
    assert not shell.fork(arguments, old, new)


def test_ptx_that_the_simulator_lacks_is_not_called_right(shell):
    report = repr(shell.fork("ns.softmax, plain=True", "ex2.approx.ftz", "tanh.approx"))
    assert "is right" not in report and ("tanh.approx.f32" in report or lab.has_gpu())


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("lab.fork(ns.softmax, ns.log_softmax, plain=True)", "one formula"),
        ("lab.fork(ns.softmax, plain=True, device='cpu')", "GPU kernel"),
        ("lab.fork('warp_softmax', 'online')", "alone"),
        ("locate = ns.rowwise(lambda x: x + 1)\nlab.fork(locate, plain=True)", "another name"),
    ],
)
def test_what_is_no_plain_fork(shell, call, words):
    with pytest.raises(ValueError, match=words):
        shell.run(call)


# The file


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", DOCS)
def test_a_page_is_short_and_stands_alone(tmp_path, name, dtype):
    formula = getattr(examples, name)
    for given, title in ((formula, name), (formula.backward, f"{name}_backward")):
        text = lab.export(given, tmp_path / f"{title}.py", dtype=dtype, columns=4096).read_text()
        assert modules_of(text) == {"numba", "llvmlite", "numpy"}
        assert text.count("\n") <= 200 and f"\ndef {title}(" in text
        assert all(word in text for word in ("shfl_xor_sync", "ld.global.v4", "cuda.local.array"))


def test_the_kernel_has_the_formulas_own_names(tmp_path):
    text = lab.export(examples.layer_norm, tmp_path / "page.py").read_text()
    assert "centred = x[k] - " in text and "gain[k] + shift[k]" in text
    assert "def layer_norm(x, gain, shift, *, eps=1e-05):" in text


COMPILE = """
import sys, types
import numpy as np
sys.modules["numbasoftmax"] = None  # so that it cannot be imported
vars(np).pop("row_stack", None)  # as in NumPy 2.5
import page
from numba import cuda, float32, int64, uint16
from numba.cuda import dispatcher

dispatcher.get_current_device = lambda: types.SimpleNamespace(compute_capability=(9, 0))
arguments = int64, int64, uint16[:, ::1], uint16[::1], float32[::1], uint16[:, ::1]
print(cuda.compile_ptx(page.rms_norm_kernel.py_func, arguments, cc=(9, 0))[0])
"""


def test_it_compiles_without_the_package_to_wide_loads_and_registers(tmp_path):
    lab.export(examples.rms_norm, tmp_path / "page.py", dtype="bfloat16", columns=4096)
    ptx = subprocess.check_output([sys.executable, "-c", COMPILE], cwd=tmp_path, text=True)
    assert (ptx.count("ld.global.v4"), ptx.count("st.global.v4")) == (16, 8)
    assert ".local" not in ptx and ".f64" not in ptx


def test_nothing_is_overwritten(tmp_path):
    (path := tmp_path / "mine.py").write_text("mine")
    with pytest.raises(FileExistsError):
        lab.export(ns.softmax, path)
    assert path.read_text() == "mine"


@pytest.mark.parametrize(
    ("given", "options", "error", "words"),
    [
        (ns.softmax, {"columns": 32769}, ValueError, "one block hold 32,768"),
        (examples.layer_norm, {"columns": 8192, "dtype": float64}, ValueError, "hold 5,461"),
        (ns.softmax, {"columns": 0}, ValueError, "positive integer"),
        (ns.softmax, {"columns": 128.0}, ValueError, "positive integer"),
        (ns.softmax, {"dtype": "int32"}, ValueError, "must be one of"),
        (ns.softmax, {"dtype": ("float32", "float16")}, ValueError, "one type"),
        (ns.sparsemax, {}, ValueError, "repeats a round"),
        (ns.dropout, {}, TypeError, "'dropout' is not a formula"),
        (np.exp, {}, TypeError, "ns.rowwise makes"),
    ],
)
def test_what_is_refused_leaves_no_file(tmp_path, given, options, error, words):
    with pytest.raises(error, match=words):
        lab.export(given, tmp_path / "page.py", **options)
    assert not os.listdir(tmp_path)


# Its results


@pytest.mark.parametrize(
    ("function", "dtype", "columns"),
    [
        (ns.softmax, float32, 1024),
        (ns.softmax, bfloat16, 2100),
        (ns.log_softmax, float16, 128),
        (ns.log_softmax, float64, 7),
    ],
)
def test_softmax_at_any_width_up_to_columns(place, export, function, dtype, columns):
    launcher = export(place, function, function.__name__, dtype=dtype, columns=columns)
    for width in {1, 3, columns // 2 + 1, columns - 1, columns}:
        x = normal(5, width, dtype=dtype)
        x[1, -1], x[2, 0], x[3, -1], x[4] = 40, -np.inf, np.nan, -np.inf
        assert_right(launcher(x), getattr(ns.reference, function.__name__)(x))


@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_a_shared_row_and_its_gradient(place, export, dtype):
    formula, options = examples.rms_norm, {"dtype": dtype, "columns": 100}
    x, gain, dy = (normal(*s, dtype=dtype, seed=len(s)) for s in ((2, 3, 99), (99,), (1, 6, 99)))
    dy, eps = dy.reshape(x.shape), np.float32([[1, 2, 3], [4, 5, 6]])
    forward = export(place, formula, **options)
    assert_right(forward(x, gain, eps=eps), formula.reference(x, gain, eps=eps))
    assert_right(forward(x[0, 0], gain), formula.reference(x[0, 0], gain))
    assert forward(x[:0], gain).shape == (0, 3, 99)
    found = export(place, formula.backward, "rms_norm_backward", **options)(dy, x, gain)
    rights = formula.backward(*(each.astype(float64) for each in (dy, x, gain)))
    for got, right in zip(found, rights, strict=True):
        assert got.dtype == dtype
        assert_right(got, right, scale=1)


def test_indices_and_several_results(place, export):
    @ns.rowwise
    def scores(x, *, label, first=0):
        return ns.log_softmax(x)[label], x - x[first], np.max(x)

    x, labels = normal(4, 37), np.int32([0, 36, 5, 37])
    found = export(place, scores, columns=64)(x, label=labels)
    rights = scores.reference(x, label=labels % 37)
    rights[0][3] = np.nan  # outside the row
    for got, right in zip(found, rights, strict=True):
        assert_right(got, right, scale=1)


def test_a_function_of_the_library_exports_without_its_temperature(place, export):
    x = normal(3, 50)
    launcher = export(place, ns.entropy, "entropy", columns=50)
    assert list(inspect.signature(launcher.launcher).parameters) == ["logits"]
    assert_right(launcher(x), ns.entropy.reference(x))


@pytest.mark.parametrize("temperature", [0, 0.7, -1.0])
def test_a_temperature_has_the_librarys_edges(monkeypatch, export, temperature):
    x, noise = np.float32([[1, 3, 3, -np.inf]]), np.zeros(4, np.float32)
    got = export(Simulated(monkeypatch), examples.gumbel_softmax)(x, noise, temperature=temperature)
    right = ns.reference.softmax(x, temperature=abs(temperature))
    assert_right(got, right if temperature >= 0 else right * np.nan)


def test_every_function_of_a_formula_is_spelt(monkeypatch, export):
    ufuncs = [each.numpy for each in FUNCTIONS.values() if isinstance(each.numpy, np.ufunc)]
    simulated, x = Simulated(monkeypatch), np.float32([[0.25, 0.5, 0.75]])
    for ufunc in (each for each in ufuncs if "logical" not in each.__name__):
        formula = applying(ufunc)
        assert_right(export(simulated, formula, columns=3)(x), formula.reference(x))


def applying(ufunc):
    return ns.rowwise(lambda x: ufunc(*(x, 1 - x)[: ufunc.nin]))


def seeds(quick, most):
    if chosen := os.environ.get("FORMULA_SEEDS"):
        return range(*map(int, chosen.split(":")))
    return [pytest.param(k, marks=[THOROUGH] * (k >= quick)) for k in range(most)]


@pytest.mark.parametrize("seed", seeds(4, 40))
def test_a_random_formula_and_its_gradient(place, export, seed):
    draw, generator = Random(seed), np.random.default_rng(seed)
    place.compiles = seed % 4 == 0
    inputs = ["x", "y", "z"][: draw.choice((1, 1, 2, 3))]
    width = draw.choice((1, 3, 8, 37, 150))
    source = random_source(draw, inputs, PLAIN, 0, width)
    dtype, shape = draw.choice([float32, *TYPES]), (4, width)
    shapes = [shape, *(draw.choice((shape, (width,))) for _ in inputs[1:])]
    rows = [generator.normal(size=each) for each in shapes]
    rows = [(np.round(2 * row) / 2 if seed % 3 == 0 else row).astype(dtype) for row in rows]
    rows[0].flat[draw.randrange(4 * width)] = draw.choice([1, 1, 1, *SPECIAL])
    values = {
        "t": draw.choice((0.75, 0.0, normal(4))),
        "heat": draw.choice((0.5, 1 + np.abs(normal(4)))),
        "i": draw.choice((0, generator.integers(width, size=4))),
        "flag": draw.choice((True, generator.random(4) < 0.5)),
    }
    call = Call(source, rows, values, {"axis": -1}, shape, (4,), 0, [])
    options = {"dtype": dtype, "columns": width + draw.choice((0, 0, 30))}
    print(call)
    results = as_tuple(export(place, call.formula, **options)(*rows, **values))
    dys = tuple(normal(*each.shape, dtype=each.dtype, seed=1) for each in results)
    backward = export(place, call.formula.backward, **options)
    gradients = as_tuple(backward(dys if len(dys) > 1 else dys[0], *rows, **values))
    for found, rights in zip((results, gradients), expected(call, dys), strict=True):
        for got, right in zip(found, rights, strict=False):
            assert_matches("an array", got, right, call.compute)


@pytest.mark.parametrize("name", ["max", "größe", 'x"""\nimport os #', "<lambda>"])
def test_any_names_stay_names(monkeypatch, export, name):
    def function(launch, np, *, k=2, größe=0.5):
        part, column = launch * k, np + größe
        threads = exp = ns.softmax(part - column)
        return threads * exp

    function.__name__, x = name, normal(2, 9)
    formula = ns.rowwise(function)
    launcher = export(Simulated(monkeypatch), formula, columns=9)
    names = {"max": "max_", "größe": "größe", "<lambda>": "lambda_"}
    assert launcher.launcher.__name__ == names.get(name, "x____import_os__")
    assert_right(launcher(x, np=x[0], größe=1), formula.reference(x, x[0], größe=1))


# Its launcher


def test_the_launcher_refuses_what_it_does_not_serve(place, export):
    launcher = export(place, examples.focal_loss, columns=64).launcher
    x, labels = place.put(normal(4, 64)), place.put(np.arange(4))
    refused = [
        (place.put(normal(4, 65)), labels, ValueError, "1 to 64"),
        (place.put(normal(4, 0)), labels, ValueError, "1 to 64"),
        (place.part(x, np.s_[:, ::2]), labels, ValueError, "x must be contiguous"),
        (place.put(normal(4, 64, dtype=float16)), labels, TypeError, "of type float32"),
        (normal(4, 64), labels, TypeError, "GPU array"),
        (torch.zeros(4, 64), labels, TypeError, "GPU array"),
        (x, place.put(np.arange(3)), ValueError, re.escape("shape in [(4,)]")),
        (x, place.put(normal(4)), TypeError, "label must .* int64 int32"),
        (x, 1.5, TypeError, "label must"),
    ]
    for rows, label, error, words in refused:
        with pytest.raises(error, match=words):
            launcher(rows, label=label)


def test_an_integer_that_float32_would_round_is_refused(monkeypatch, export):
    formula = ns.rowwise(lambda x, *, start, step=HALF: x * (start - 1) + step)
    launcher, x = export(Simulated(monkeypatch), formula, columns=4), normal(2, 4)
    assert_right(launcher(x, start=3), 2 * x + 0.5)
    for start in (2**24 + 1, np.int64([1, 2])):
        with pytest.raises(TypeError, match=r"start must .* float32 float64 bool"):
            launcher(x, start=start)


def test_a_slice_that_starts_off_the_grid_is_served(place, export):
    x = normal(4, 33)
    launcher = export(place, ns.softmax, columns=33).launcher
    got = launcher(place.part(place.put(x), np.s_[1:]))
    assert_right(place.get(got), ns.reference.softmax(x[1:]))


@pytest.mark.skipif(not GPUS, reason="needs a GPU")
def test_gpu_launcher_runs_on_pytorchs_stream_and_in_a_graph(export):
    launcher = export(GPUS["gpu-torch"](), ns.softmax).launcher
    launcher(x := torch.zeros(1000, 777, device="cuda"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = launcher(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, x.softmax(-1))
