"""The workbench: it passes what is right, catches what is wrong, and says where."""

import math
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from devices import GPU, TORCH_CPU, on
from numpy import float32
from shells import shell as shell

import numbasoftmax as ns
from numbasoftmax import accuracy, lab, reference
from numbasoftmax.gpu.toolchain import cuda
from numbasoftmax.lab import results
from numbasoftmax.lab.bench import run, suites
from numbasoftmax.lab.devices import open_device
from numbasoftmax.lab.ladder import RUNGS, TOP
from numbasoftmax.lab.results import COPY, OURS, Result
from numbasoftmax.lab.workbench import checking, forking
from numbasoftmax.lab.workbench.comparing import judge
from numbasoftmax.lab.workbench.inspecting import occupancy
from numbasoftmax.lab.workbench.library import library_parts
from numbasoftmax.lab.workbench.lookup import case_for
from numbasoftmax.lab.workbench.traffic import read_counters

libdevice = cuda.libdevice
SMALL = {"shape": (64, 256)}
no_gpu = pytest.mark.skipif(lab.has_gpu(), reason="a GPU would be used")


def with_numpy(x):
    exps = np.exp(x - x.max(axis=1, keepdims=True))
    return exps / exps.sum(axis=1, keepdims=True)


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """Invented times for the ladder's first case."""
    case = suites.ladder("gpu")[0]
    row = partial(Result, hardware="Test card", device="gpu", suite="ladder", case=case.name)
    row = partial(row, operation=case.operation)
    times = {"online": 4000, "register_tile": 2000, OURS: 1990, COPY: 1000}
    rows = [row(contender=name, nanoseconds=time) for name, time in times.items()]
    results.Store(tmp_path, "Test card").add(rows)
    results.Store(tmp_path, "Part").add(replace(row, hardware="Part") for row in rows[2:])
    monkeypatch.setattr(results, "recorded", lambda: tmp_path)


@pytest.mark.parametrize("name", RUNGS, ids=lambda name: f"{RUNGS[name].device}-{name}")
def test_every_rung_is_right(name):
    rung = RUNGS[name]
    if rung.settings.get("threads", 0) > 64 and not lab.has_gpu():  # each is slow to simulate
        work = case_for([rung], (1, 1), (*rung.dtypes, "float32")[0])
        report = checking.examine(rung, [work], 1027, brief=True)
        assert report, report
        rung = rung.tuned(threads=64)
    report = lab.check(rung)
    assert report, report


@pytest.mark.parametrize("columns", [33, 129, 257])
def test_settings_that_follow_the_width_take_every_width(columns):
    assert lab.run("warp_softmax", np.zeros(columns)).sum() == pytest.approx(1)


def test_the_ladder_suite_times_every_rung_of_its_case():
    case = replace(suites.ladder("cpu")[0], shape=(64, 256))
    rows = run.run_case(replace(suites.SUITES["ladder"], variants=()), case, open_device("cpu"))
    rungs = [name for name, rung in RUNGS.items() if rung.device == "cpu"]
    assert [row.contender for row in rows if row.nanoseconds] == [*rungs, COPY]
    work = {
        (kind, c.operation, c.problem.numbers.get("temperature", 1))
        for kind in ("cpu", "gpu")
        for c in suites.ladder(kind)
    }
    assert {(rung.device, rung.operation, rung.temperature) for rung in RUNGS.values()} == work


def no_maximum(x):
    return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)


def clamps(x):
    return with_numpy(np.maximum(x, x.max(axis=1, keepdims=True) - 50))


def skips_the_tail(x, y):
    whole = x.shape[1] if x.shape[1] < 32 else x.shape[1] // 4 * 4
    y[:, :whole] = with_numpy(x)[:, :whole]


def writes_past_the_end(x, y):
    y[:] = with_numpy(x)
    np.lib.stride_tricks.as_strided(y, (y.size + 1,), (4,))[-1] = 0


def changes_its_input(x):
    x -= x.max(axis=1, keepdims=True)
    return with_numpy(x)


def one_maximum(x):
    exps = np.exp(x - x.max())
    return exps / exps.sum(axis=1, keepdims=True)


def maximum_skips_the_tail(x):
    whole = x.shape[1] if x.shape[1] < 32 else x.shape[1] // 4 * 4
    exps = np.exp(x - x[:, :whole].max(axis=1, keepdims=True))
    return exps / exps.sum(axis=1, keepdims=True)


def returns_nothing(x):
    with_numpy(x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("broken", "shape", "words"),
    [
        (no_maximum, (1, 1), "near +10,000"),
        (clamps, (1, 2), "with -inf"),
        (skips_the_tail, (1, 33), "It never wrote y[0, 32]"),
        (writes_past_the_end, (1, 1), "1 element(s) past the end of y"),
        (changes_its_input, (1, 1), "changed its input"),
        (one_maximum, (4, 1), "mixed logits"),
        (maximum_skips_the_tail, (1, 33), "one 1,000 ahead"),
        (returns_nothing, (1, 1), "no array"),
        (lambda x: x.sum(axis=1), (1, 1), "held to softmax. For other work, give reference="),
    ],
)
def test_a_report_gives_the_smallest_failing_shape_and_the_fault(broken, shape, words):
    report = lab.check(broken)
    assert not report
    assert report.shape == shape
    assert words in repr(report)


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("shared_memory", "        cuda.syncthreads()\n        half", "        half", "A race on"),
        ("thread_per_row", "x[row, column] - peak", "x[row, column]", "It overflows in my_thread"),
        ("thread_per_row", "peak = LOWEST", "peak = float32(0)", "An underflow"),
        (
            "warp_per_row",
            "0xFFFFFFFF, peak",
            "0xFFFF << (lane & 16), peak",
            "not in the mask, in my",
        ),
        ("thread_per_row", "cuda.grid(1)", "cuda.grid(1) / 1", "An index is a float"),
        ("thread_per_row", "row >= x.shape[0]", "row > x.shape[0]", "in my_thread_per_row, line"),
        ("online", "math.exp(logit", "math.expo(logit", "does not compile"),
        ("numbasoftmax", "x - own_max", "x", "wrong on the simulator"),
    ],
)
def test_a_broken_gpu_fork_is_caught(shell, name, old, new, words):
    report = shell.fork(repr(name), old, new)
    assert not report
    assert words in repr(report)


def test_an_edit_is_checked_in_the_strategy_that_uses_it(shell, monkeypatch):
    monkeypatch.setattr(checking, "WIDTHS", (33,))
    report = shell.fork('"split_kernel"', "-> None:\n", "-> None:\n    return\n")
    assert "strategy=split" in report.name
    assert not report


def test_an_edit_of_the_library_gets_a_peak_in_each_place(shell, monkeypatch):
    monkeypatch.setattr(checking, "WIDTHS", (1024,))
    monkeypatch.setattr(checking, "_compile", lambda *_: "")
    shell.run("from numbasoftmax.gpu.language import arange, where")
    skips = "tile_max(where(arange(len(x)) == 13, -math.inf, x), slice)"
    assert "peak is in column" in shell.fork('"Softmax"', "tile_max(x, slice)", skips).summary


def test_an_edit_is_checked_in_the_function_that_uses_it(shell, monkeypatch):
    monkeypatch.setattr(checking, "WIDTHS", (33,))
    monkeypatch.setattr(checking, "STRATEGIES", ())
    monkeypatch.setattr(checking, "OPERATIONS", ("softmax", "log_softmax", "dropout"))
    monkeypatch.setattr(checking, "_compile", lambda *_: "")
    assert "in dropout, is wrong" in repr(shell.fork('"five_rounds"', "one_round(words)", "words"))
    report = shell.fork('"tallied_kernel"')
    assert not report and "was not checked" in report.summary
    assert "Not tried: tallied_kernel, which none of these calls ran" in repr(report)


def test_every_fork_is_a_cell_that_runs(shell, monkeypatch):
    monkeypatch.setattr(lab, "check", lambda variant: variant, raising=False)
    start = set(shell.user_ns)
    for name in [*RUNGS, *library_parts(), OURS, ns.cross_entropy_with_grad]:
        shell.drop_by_id({key: value for key, value in shell.user_ns.items() if key not in start})
        variant = shell.run(forking.cell(name))
        if name not in TOP:  # whose source is a whole file, with its launcher
            assert lab.source(variant).replace("def my_", "def ") == lab.source(name)


def test_a_later_cell_reaches_a_gpu_kernel_and_its_machine_code(shell):
    shell.run("from numpy import float32\nfrom numbasoftmax import lab")
    shell.run("@lab.kernel\ndef fill(x, y, threads=1):\n    y[0, 0] = value()")
    for text, value in (("def value(): return float32(N)\nN = 2", 2), ("N = 3", 3)):
        shell.run(text)
        fill = shell.user_ns["fill"]
        assert lab.run(fill, [0]) == [value]
        assert str(float32(value).view("int32")) in lab.inspect(fill, show="ptx")


def test_a_later_cell_reaches_an_edit_of_the_library(shell):
    shell.run("SCALE = 1.0")
    shell.run(forking.cell(OURS).replace("exps * share", "exps * share * SCALE").rsplit("\n", 1)[0])
    mine = shell.user_ns["mine"]
    assert lab.run(mine, float32([0, 0])).tolist() == [0.5, 0.5]
    shell.run("SCALE = 2.0")
    assert lab.run(mine, float32([0, 0])).tolist() == [1, 1]


def test_run_takes_settings_and_the_options_of_a_public_function():
    x = np.random.default_rng(0).normal(size=(2, 3, 5)).astype(float32)
    got = lab.run("temperature_fused", x, temperature=2.0, threads=32)
    assert not accuracy.mismatch(got, reference.softmax(x, temperature=2))
    assert not accuracy.mismatch(
        lab.run(ns.logsumexp, x, axis=1), reference.logsumexp(x, 1), scale=1
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_wrong_variant_gets_no_time_and_is_no_baseline():
    table = lab.compare(no_maximum, with_numpy, "SciPy", **SMALL)
    assert table.loc["no_maximum"].drop("verdict").isna().all()
    assert "is wrong" in table.verdict["no_maximum"]
    assert table.verdict["with_numpy"] == "the baseline"
    assert table.speedup["SciPy"] == pytest.approx(table["µs"].iloc[1] / table["µs"].iloc[2])


def test_a_callable_is_held_to_the_operation_and_axis_of_the_comparison():
    def down(x):
        return with_numpy(x.T).T.copy()

    table = lab.compare(with_numpy, down, axis=0, **SMALL)
    assert table["µs"].notna().tolist() == [False, True]
    assert lab.compare(with_numpy, operation="log_softmax", **SMALL)["µs"].isna().all()


@pytest.mark.parametrize(
    ("time", "spread", "words"),
    [(900, 10, "faster"), (1100, 10, "slower"), (900, 120, "cannot tell"), (990, 0, "cannot tell")],
)
def test_a_gap_within_the_noise_is_no_verdict(time, spread, words):
    base = Result(hardware="", device="", suite="", case="", contender="", nanoseconds=1000)
    assert judge(replace(base, nanoseconds=time, spread_nanoseconds=spread), base).startswith(words)


@no_gpu
def test_recorded_times_are_labelled_and_never_lent(recorded, monkeypatch):
    table = lab.compare("online", "register_tile", OURS, steps=True)
    assert "Recorded on Test card" in table.caption
    assert "Recorded on Test card" in table.figure.get_supxlabel()
    assert table["of copy"].round(2).tolist() == [0.25, 0.5, 0.5]
    assert table.verdict.tolist()[1:] == ["faster than online", "cannot tell from register_tile"]
    namesake = replace(RUNGS["register_tile"])
    monkeypatch.setattr(checking, "examine", lambda *_, **__: True)
    table = lab.compare("register_tile", namesake).dropna(axis="columns", how="all")
    assert "µs" not in table and table.notna().all(axis=None)
    assert (
        table["sectors read"].tolist() == [0.125] * 2
        and "simulator" in lab.compare(namesake).caption
    )
    assert lab.compare("online", shape=(8, 8))["µs"].isna().all()


def test_a_recorded_figure_states_its_finding(recorded):
    assert "from 25% to 50% of the copy limit" in lab.figure("ladder").metadata["alt"]
    assert "No results are recorded" in lab.figure("headline").data


def test_a_sweep_times_the_points_that_are_right():
    def scaled(x, factor=1, spare=0):
        return with_numpy(x) * float32(factor)

    table = lab.sweep(scaled, factor=[1, 2], spare=[0, 1], **SMALL)
    assert table["of copy"].notna().tolist() == [True, True, False, False]
    assert "is wrong" in table.note[2, 0]


def test_a_sweep_of_a_gpu_kernel_says_why_a_point_is_missing():
    table = lab.sweep("register_tile", threads=[128, 256, 2048])
    assert table.note.tolist()[:2] == ["it holds at most 2,048 columns", ""]
    assert "1 to 1024" in table.note.iloc[2]


@pytest.mark.parametrize("settings", [{"blocks": 64}, {"threads": 1, "vectors": 1, "blocks": 1}])
def test_settings_that_the_planner_refuses_are_not_called_wrong(settings):
    assert "is wrong" not in repr(lab.check(lab.library(**settings)))


def test_inspection_reads_the_machine_code():
    facts = lab.inspect("warp_shuffles", "register_tile")
    assert "16B" not in facts.loads["warp_shuffles"]
    assert facts.loads["register_tile"].startswith("4x16B")
    assert facts.exponentials["register_tile"] == 16
    assert facts.barriers.tolist() == [2, 2]
    assert facts["spilled bytes"].tolist() == [0, 0]
    assert re.search(r"^\+.*LDG\.E\.128", lab.diff("warp_shuffles", "register_tile", "sass"), re.M)


def test_a_profiler_sees_the_names_of_the_operation_and_the_kernel():
    assert ".entry LogSoftmax_row_kernel(" in lab.inspect(ns.log_softmax, show="ptx")


def test_fast_math_reaches_the_compiler_and_libdevice_runs_on_the_simulator():
    @cuda.jit(fastmath=True)
    def fast(x, y, threads=1):
        y[0, 0] = math.exp(x[0, 0]) / libdevice.fast_expf(x[0, 1])

    assert lab.run(fast, [1, 1], simulate=True)[0] == 1
    assert "div.approx" in lab.inspect(fast, show="ptx")
    assert "div.approx" not in lab.inspect(lab.kernel(fast.py_func), show="ptx")


def test_inspection_shows_spills_on_another_architecture():
    def spills(x, y, threads=32):
        values = cuda.local.array(64, float32)
        for k in range(x.shape[1]):
            values[k] = math.exp(x[0, k])
        y[0, 0] = values[x.shape[0]]

    assert lab.inspect(lab.kernel(spills), architecture="sm_75")["spilled bytes"].item() == 256
    ptx = lab.inspect(lab.kernel(spills), show="ptx", architecture="sm_75")
    assert ".target sm_75" in ptx
    assert len(re.findall(r"^\s*\.param", ptx, re.M)) == 18  # what a launch passes: two arrays


@pytest.mark.parametrize(
    ("threads", "registers", "shared", "capability", "share"),
    [
        (256, 32, 0, (9, 0), 1),
        (256, 33, 0, (9, 0), 0.75),
        (32, 32, 0, (9, 0), 0.5),
        (256, 32, 100 * 1024, (9, 0), 0.25),
        (1024, 32, 0, (8, 6), 2 / 3),
    ],
)
def test_occupancy(threads, registers, shared, capability, share):
    assert occupancy(threads, registers, shared, capability) == share


def test_counters_are_read_for_each_launch():
    report = '==PROF== Connected\n"ID","Metric Name","Metric Value"\n'
    report += '"0","a","1,024"\n"0","b","2"\n"1","a","3"\n'
    assert read_counters(report) == [{"a": 1024, "b": 2}, {"a": 3}]


def test_explain_takes_arrays_and_shapes():
    shapes = (4096, 65536), np.zeros((4096, 64), float32)
    assert lab.explain(*shapes, architecture="sm_90").blocks.gt(1).tolist() == [True, False]
    older = lab.explain(*shapes, architecture="sm_80")  # which has no clusters
    assert (older.blocks.eq(1) | older.strategy.str.endswith("cooperative")).all()
    if not lab.has_gpu():
        assert "sm_75 with 40 SMs" in lab.explain(*shapes, architecture="sm_75").caption
    assert lab.explain(*shapes, device="cpu").why.str.len().gt(0).all()


@pytest.mark.thorough
@on(*GPU or [TORCH_CPU])  # as `train` chooses
def test_our_attention_and_loss_train_as_pytorchs_do_and_a_wrong_one_does_not(device, request):
    import torch
    from torch.nn import functional

    import numbasoftmax.torch as nst
    from numbasoftmax.lab.workbench.training import TINY

    def ours(q, k, v, causal=True):
        return nst.softmax(q @ k.mT, temperature=q.shape[-1] ** 0.5, causal=causal) @ v

    def loss(logits, labels):  # under autocast, PyTorch would round log-probabilities to bfloat16
        return functional.cross_entropy(logits.float(), labels)

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # its threads spin, which is slow beside other tests
    sdpa = partial(functional.scaled_dot_product_attention, is_causal=True)
    recipes = {"PyTorch": (sdpa, loss), "ours": (ours, nst.cross_entropy)}
    recipes["leaky"] = partial(sdpa, is_causal=False), loss
    table = lab.train(recipes, size=TINY)
    assert table["last loss"].max() < math.log(TINY.vocabulary) - 1
    assert table["largest gap"]["ours"] < table["largest gap"]["leaky"] / 10


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: lab.check("regster_tile"), "Try: register_tile"),
        (lambda: lab.check(3), "is not a variant"),
        (lambda: lab.check("online", columns=0), "columns is 0"),
        (lambda: lab.compare(), "at least one"),
        (lambda: lab.compare("online", "plain_loop"), "one device"),
        (lambda: lab.compare("online", "log_direct"), "differ in operation"),
        (lambda: lab.compare("online", shape=(0, 4)), "positive integers"),
        (lambda: lab.compare("online", dtype="int8"), "dtype is 'int8'"),
        (lambda: lab.compare("online", axis=2), "axis is 2"),
        (lambda: lab.compare(OURS, operation="softmx"), "operation is 'softmx'"),
        (lambda: lab.sweep("online", tile=[4]), "no setting 'tile'"),
        (lambda: lab.inspect("plain_loop"), "not a Numba GPU kernel"),
        (lambda: lab.inspect("online", architecture="sm_60"), "'sm_75' or later"),
        (lambda: lab.kernel(lambda x, y: None), "threads among them"),
        (
            lambda: lab.kernel(lambda x, y, threads=1, size=4: None, widest=lambda tile: tile),
            "widest takes tile, but the settings of <lambda> are threads, size",
        ),
        (lambda: lab.library(with_numpy), "replaces nothing"),
        (lambda: lab.run("register_tile", np.zeros(5000)), "at most 4,096 columns"),
        (lambda: lab.compare(["online", OURS]), "Put * before"),
        (lambda: lab.compare(ns.sequence_softmax, lengths="1 to 9"), "lengths is '1 to 9'"),
        (lambda: lab.explain(4096, 1024), "arrays or shapes"),
        (lambda: RUNGS["online"][1, 32], "call online(x)"),
        (lambda: lab.train({"mine": with_numpy}), "pairs by name"),
        (lambda: lab.traffic("plain_loop"), "not a Numba GPU kernel"),
        (lambda: lab.traffic("register_tile", shape=(4, 5000)), "at most 4,096 columns"),
        (lambda: lab.accesses("online", shape=(1, 10**6)), "up to 131,072 columns"),
        (lambda: lab.figure("nothing"), "Try: "),
    ],
)
def test_bad_input_gets_a_clear_error(call, words):
    with pytest.raises((ValueError, TypeError), match=re.escape(words)):
        call()
