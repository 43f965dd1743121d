"""A check tries a kernel's own edges and says what it left out. A mistake is told as it is."""

import math

import numba
import numpy as np
import pytest
from numpy import float32

import numbasoftmax as ns
from numbasoftmax import lab
from numbasoftmax.gpu.toolchain import cuda
from numbasoftmax.lab import examples
from numbasoftmax.lab.ladder.pieces import LOWEST, block_max, block_sum
from numbasoftmax.lab.workbench import checking
from numbasoftmax.lab.workbench.lookup import case_for

no_gpu = pytest.mark.skipif(lab.has_gpu(), reason="a GPU would be used")


def serial(x, y, threads=1, tile=5, chunk=11, wrong_at=0.0):
    row, peak, total = cuda.blockIdx.x, float32(-math.inf), 0.0
    for column in range(x.shape[1]):
        peak = max(peak, x[row, column])
    for column in range(x.shape[1]):
        total += np.float64(math.exp(x[row, column] - peak))
    for column in range(x.shape[1] - (x.shape[1] == wrong_at)):
        y[row, column] = math.exp(x[row, column] - peak) / total


def with_numpy(x):
    exps = np.exp(x - x.max(axis=1, keepdims=True))
    return exps / exps.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(("widest", "width"), [(24, 24), (24, 23), (99, 55), (99, 12), (4, 4)])
def test_a_kernel_is_tried_at_its_widest_row_and_at_the_edges_of_its_settings(widest, width):
    report = lab.check(lab.kernel(serial, widest=lambda: widest).tuned(wrong_at=float(width)))
    assert (bool(report), report.shape) == (False, (1, width))


def test_a_callable_is_tried_at_the_edges_of_its_settings():
    def blocked(x, block=100):
        return with_numpy(x) * float32(x.shape[1] != block + 1)

    assert lab.check(blocked).shape == (1, 101)


def test_the_library_is_tried_where_its_forced_tile_is_full():
    assert {2047, 2048, 2049} <= set(checking.edges(lab.library(threads=64, vectors=4), "float16"))


def test_a_wide_row_that_is_asked_for_is_tried(monkeypatch):
    monkeypatch.setattr(checking, "QUICKLY_SIMULATED", 40)
    monkeypatch.setattr(checking, "WIDTHS", (7,))
    assert lab.check(lab.kernel(serial).tuned(wrong_at=80.0), columns=80).shape == (1, 80)


def test_a_report_says_what_was_not_tried():
    report = lab.check(lab.kernel(serial, widest=lambda: 24), columns=20000)
    assert report
    for text in repr(report), report._repr_html_():
        assert "4,096 and 20,000 columns: it holds at most 24 columns" in text
        assert "float64; give dtype=" in text
        assert ("a real GPU" in text) != lab.has_gpu()
    assert "Not tried: 4,000,000 columns" in repr(lab.check(with_numpy, columns=4_000_000))
    report = lab.check(ns.logsumexp, columns=20000)
    assert "Not tried: 20,000 columns" in repr(report)


def helper(value):
    return flaot32(value)  # noqa: F821


def in_a_helper(x, y, threads=1):
    y[0, 0] = helper(x[0, 0])


def of_a_module(x, y, threads=1):
    y[0, cuda.threadidx.x] = x[0, 0]


def of_an_array(x, y, threads=1):
    y[0, 0] = x.shap[1]


def of_a_variable(x, y, threads=1):
    total = x[0, 0]
    totl += total  # noqa: F821
    y[0, 0] = totl


def in_numpy(x):
    return np.epx(x)


@numba.njit
def compiled(x, y):
    y[:] = flaot32(x)  # noqa: F821


@pytest.mark.parametrize(
    ("variant", "words", "line"),
    [
        (lab.kernel(in_a_helper), "'flaot32' is not defined. Did you mean 'float32'", "flaot32(va"),
        (lab.kernel(of_a_module), "no attribute 'threadidx'. Did you mean 'threadIdx'", "cuda.th"),
        (lab.kernel(of_an_array), "no attribute 'shap'", "x.shap[1]"),
        (lab.kernel(of_a_variable), "'totl' is read before it is set", "totl += total"),
        (lab.function(in_numpy), "numpy has no attribute 'epx'. Did you mean 'exp'", "np.epx(x)"),
        (lab.function(compiled), "'flaot32' is not defined", "y[:] = flaot32(x)"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_misspelt_name_is_shown_with_its_line(variant, words, line):
    report = lab.check(variant)
    assert not report
    assert "wrong" not in repr(report) and "nopython" not in repr(report)
    assert words in report.fault and line in report.fault
    uses = [lambda: lab.run(variant, np.ones((1, 2)))]
    for use in uses + [lambda: lab.inspect(variant)] * (variant.device == "gpu"):
        with pytest.raises(NameError, match=words):
            use()


def test_an_error_is_not_a_wrong_result():
    def divides(x):
        return 1 // 0

    report = lab.check(divides)
    assert "raised an error" in report.summary and "return 1 // 0" in report.fault


@pytest.mark.parametrize(
    ("variant", "options", "words"),
    [
        ("register_tile", {"shape": (8, 5000)}, "it holds at most 4,096 columns"),
        (lab.kernel(serial, widest=lambda: 24), {"shape": (8, 25)}, "it holds at most 24 columns"),
        (lab.library(threads=1, vectors=1, blocks=1), {"shape": (8, 5000)}, "cannot hold"),
        ("packed_loads", {}, "it takes bfloat16, not float32"),
        ("plain_loop", {"dtype": "float64"}, "it takes float32, not float64"),
        ("explicit_vectors", {"dtype": "float16"}, "it takes float32, not float16"),
        ("plain_loop", {"axis": 0}, "along their last axis"),
        ("parallel_loop", {"shape": (2, 4, 8)}, "two-dimensional"),
        ("plain_loop", {"causal": True}, "with no mask"),
    ],
)
def test_a_comparison_says_what_a_variant_takes(variant, options, words):
    (verdict,) = lab.compare(variant, **{"shape": (8, 8)} | options).verdict
    assert verdict.startswith("skipped: ") and words in verdict


def test_a_variant_of_your_own_may_be_named_in_quotes():
    mine = lab.function(with_numpy)  # noqa: F841
    assert lab.check("mine") and lab.check("with_numpy")
    with pytest.raises(ValueError, match="Try: mine"):
        lab.check("mien")


@no_gpu
def test_with_no_gpu_a_comparison_and_a_sweep_show_machine_code_and_the_nearest_record():
    table = lab.compare("register_tile", "PyTorch", shape=(1_000_000, 64))
    assert table["µs"].isna().all() and table.registers["register_tile"] > 0
    assert table.verdict.str.contains(r"Nearest recorded: \d+% of the copy limit .* NVIDIA").all()
    swept = lab.sweep("register_tile", threads=[256])
    assert swept.occupancy.item() > 0 and "Nearest recorded" in swept.caption


def test_the_legend_of_a_training_run_keeps_every_name():
    torch = pytest.importorskip("torch")
    from numbasoftmax.lab.workbench import training

    columns = dict.fromkeys(["ms a step", "peak MiB", "largest gap"], 1.0)
    curves = dict.fromkeys(["_mine", "theirs"], torch.ones(2))
    figure = training._plot(training.Table.of(dict.fromkeys(curves, columns)), curves, "")
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == [*curves]


def tiled(x, y, threads=64, tile=8, skipped=0.0, in_sum=0.0):
    """Its maximum, or its sum, leaves out the places for which `MISSES[skipped]` holds."""
    row, thread, values = cuda.blockIdx.x, cuda.threadIdx.x, cuda.local.array(tile, float32)
    peak, total, misses = LOWEST, float32(0), [*MISSES.values()][int(skipped)]
    for k in range(tile):
        column = k * threads + thread
        values[k] = x[row, column] if column < x.shape[1] else -math.inf
        if in_sum or not misses(thread, k, x.shape[1]):
            peak = max(peak, values[k])
    peak = block_max(peak)
    for k in range(tile):
        values[k] = math.exp(values[k] - peak)
        if not (in_sum and misses(thread, k, x.shape[1])):
            total += values[k]
    total = block_sum(total)
    for k in range(tile):
        if k * threads + thread < x.shape[1]:
            y[row, k * threads + thread] = values[k] / total


MISSES = {
    "a place": lambda thread, k, columns: k == 5,
    "a lane": lambda thread, k, columns: thread % 32 == 21,
    "a place at odd widths": lambda thread, k, columns: k == 6 and columns % 2,
    "one element": lambda thread, k, columns: (thread, k) == (43, 3),
}


@pytest.mark.parametrize(("dtype", "in_sum"), [("float32", 0), ("float32", 1), ("bfloat16", 0)])
@pytest.mark.parametrize("missed", MISSES)
def test_a_maximum_or_a_sum_that_misses_any_place_is_caught(monkeypatch, missed, dtype, in_sum):
    if (missed, dtype) == ("one element", "bfloat16"):
        dtype = "float64"  # 16 bits have too few values to tell which element never lost
    monkeypatch.setattr(checking, "_compile", lambda *_: "")
    monkeypatch.setattr(checking, "_smallest", lambda *_: checking.Report("", "", "wrong"))
    monkeypatch.setattr(checking, "kinds_for", lambda _: ("logits near -10,000",))  # no luck
    kernel = lab.kernel(tiled, widest=lambda threads, tile: threads * tile)
    kernel = kernel.tuned(skipped=float([*MISSES].index(missed)), in_sum=float(in_sum))
    monkeypatch.setattr(checking, "has_gpu", lambda: False)
    assert lab.check(kernel, dtype=dtype).fault == "wrong"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("operation", ["softmax", "log_softmax"])
def test_a_callable_gets_a_peak_in_every_column(operation):
    def mine(x):
        shifted = x - np.delete(x, np.s_[777:778], 1).max(1, keepdims=True)
        logs = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
        return logs if operation == "log_softmax" else np.exp(logs)

    report = lab.check(lab.function(mine, operation=operation))
    assert "peak is in column 777" in report.summary and report.shape == (1, 778)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: np.exp(x) / (1 + np.sum(np.exp(x))), "But the formula overflows on logits near"),
        (lambda x: np.log(1 + np.exp(x)), "But the formula overflows"),
        (lambda x: np.mean(x * x) - np.mean(x) ** 2, "But the formula cancels on logits near"),
        (lambda x: np.sqrt(np.mean(x * x) - np.mean(x) ** 2 + 1e-3), "the formula cancels"),
        (lambda x: np.mean((x - np.mean(x)) ** 2), "large values"),
        (lambda x: x * np.log(x), "is right"),
        (examples.layer_norm, "large values"),
        (examples.sink_softmax, "with -inf and large values"),
    ],
)
def test_the_headline_says_when_a_formula_overflows_or_cancels(monkeypatch, function, words):
    monkeypatch.setattr(checking, "WIDTHS", (260, 1027))
    monkeypatch.setattr(checking, "STRATEGIES", ())
    monkeypatch.setattr(checking, "has_gpu", lambda: False)
    variant = lab.library(operation=ns.rowwise(function), threads=32)
    summary = checking.examine(variant, [case_for([variant], (1, 1), "float32")], None).summary
    assert words in summary
    assert ("the formula" in words) == ("overflow" in summary or "cancel" in summary)
    assert not ("the formula" in words and "large values" in summary)
