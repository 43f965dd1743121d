"""The benchmark: its checks, its timing, its suites and its command."""

import subprocess
import sys
from dataclasses import replace
from math import prod

import numpy as np
import pytest
from stand_ins import entry
from stand_ins import short_timing as short_timing

from numbasoftmax import reference
from numbasoftmax.__main__ import main
from numbasoftmax.lab import timing
from numbasoftmax.lab.bench import run, suites
from numbasoftmax.lab.cases import LONGEST, Case, Inputs, offsets
from numbasoftmax.lab.checks import Check, Promise
from numbasoftmax.lab.devices import open_device
from numbasoftmax.lab.peers import PEERS
from numbasoftmax.lab.problems import DROPOUT
from numbasoftmax.lab.results import COPY, OURS, read_folder
from numbasoftmax.lab.timing import contest

CPU = open_device("cpu")
SMALL = Case.of("softmax", (64, 100))


pytestmark = pytest.mark.usefixtures("short_timing")


def right(inputs):
    return reference.softmax(inputs.arrays[0], inputs.case.axis).astype(np.float32)


def outcomes(case, *contenders):
    return {row.contender: row for row in contest(case, CPU, contenders)}


def broken_in_the_last_row(inputs):
    y = right(inputs)
    y[-1, -1] = np.nan
    return y


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        broken_in_the_last_row,
        lambda inputs: np.zeros_like(inputs.arrays[0]),
        lambda inputs: right(inputs) * 1.1,
        lambda inputs: reference.softmax(inputs.arrays[0], 0).astype(np.float32),
    ],
)
def test_a_wrong_contender_gets_no_time(function, strict):
    rows = outcomes(
        SMALL, entry("right", right, strict=strict), entry("x", function, strict=strict)
    )
    assert (rows["x"].status, rows["x"].nanoseconds) == ("wrong", None)
    assert rows["right"].nanoseconds and rows[COPY].nanoseconds


def test_a_peer_may_be_less_accurate_than_the_library():
    def rough(inputs):
        return right(inputs) * np.float32(1.0001)

    rows = outcomes(SMALL, entry("peer", rough), entry("ours", rough, strict=True))
    assert (rows["peer"].status, rows["ours"].status) == ("ok", "wrong")


def test_a_contender_that_writes_nothing_does_not_inherit_the_last_answer():
    def writes(inputs):
        inputs.out[0][...] = right(inputs)
        return inputs.out[0]

    idle = entry("idle", lambda inputs: inputs.out[0])
    rows = outcomes(replace(SMALL, out=True), entry("writes", writes), idle)
    assert (rows["writes"].status, rows["idle"].status) == ("ok", "wrong")


def test_a_missing_or_failing_peer_is_named_and_stops_nothing():
    def fails(inputs):
        raise OSError("no /home/someone/lib.so here\nand more")

    missing = entry("missing", right, needs=("not_a_module",))
    rows = outcomes(SMALL, missing, entry("fails", fails), entry("right", right))
    assert rows["missing"].note == "not_a_module is not installed"
    assert (rows["fails"].status, rows["fails"].note) == ("failed", "OSError: no <path> here")
    assert rows["right"].nanoseconds


@pytest.mark.parametrize(("p", "passes"), [(DROPOUT, True), (0.0, False), (0.2, False)])
def test_dropout_must_drop_at_its_rate(p, passes):
    inputs = Inputs.random(Case.of("dropout", (64, 100)), CPU)
    kept = np.random.default_rng(0).random(inputs.arrays[0].shape) >= p
    result = np.float32(kept * inputs.arrays[0] / (1 - DROPOUT))
    assert (Check(inputs).fault(result, Promise.PEER) == "") == passes
    assert Check(inputs).fault(result, Promise.LIBRARY)  # whose mask follows from its seed
    right = np.float32(reference.dropout(inputs.arrays[0], p, seed=1))
    assert (Check(inputs).fault(right, Promise.LIBRARY) == "") == passes


@pytest.mark.parametrize(
    "case",
    [
        Case.of("softmax", (3, 50, 7), axis=1, out=True),
        Case.of("log_softmax", (5, 33), "bfloat16"),
        Case.of("softmax_backward", (5, 33), out=True),
        Case.of("log_softmax_backward", (3, 50, 7), axis=1, out=True),
        Case.of("logsumexp", (3, 50, 7), axis=1),
        Case.of("dropout", (50, 33)),
        Case.of("softmax_dropout", (2, 3, 16, 16), causal=True),
        Case.of("cross_entropy_with_grad", (5, 33)),
        Case.of("cross_entropy", (5, 33), wall=True, autograd=True),
        Case.of("cross_entropy", (5, 33), wall=True, autograd=True, temporary=True),
        Case.of("softmax", (5, 33), temperature=0.5, out=True),
        Case.of("softmax", (3, 16, 16), causal=True),
        Case.of("log_softmax", (5, 33), wall=True, autograd=True),
        Case.of("sequence_softmax", (300,), axis=0, lengths="1-40"),
        Case.of("sequence_softmax", (300, 8), axis=0, lengths="zipf"),
    ],
    ids=lambda case: case.name,
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_peer_computes_its_case(case):
    pytest.importorskip("torch")
    # JAX's threads would be alive when other tests fork. Each way of calling a peer counts.
    peers = [
        replace(peer, name=str(k))
        for k, peer in enumerate(PEERS)
        if peer.name not in ("JAX", "torch.compile")
    ]
    rows = [row for row in contest(case, CPU, peers) if row.contender != COPY]
    assert {row.status for row in rows} - {"skipped"} == {"ok"}, rows


class Queue:
    """Stands in for a GPU on which each call takes the seconds that it says."""

    kind, cache_bytes = "gpu", 1000

    def __init__(self):
        self.log, self.captured = [], 0

    def call(self, name, seconds):
        return lambda: self.log.append((name, seconds))

    def synchronize(self):
        pass

    def capture(self, call):
        self.captured += 1
        return call

    def seconds(self, calls):
        self.turns, times = [], []
        for call in calls:
            self.log.clear()
            call()
            self.turns.append(self.log[0][0])
            times.append(sum(seconds for _, seconds in self.log))
        return times


def test_gpu_timing_interleaves_contenders_and_averages_over_their_buffers():
    gpu = Queue()
    calls = {"a": [gpu.call("a", 1e-6), gpu.call("a", 3e-6)], "b": [gpu.call("b", 1.0)]}
    found = timing.measure(calls | {"bad": [lambda: 1 / 0]}, gpu, uncaptured=["b"])
    assert (found["a"].median, found["b"].median) == pytest.approx((2e-6, 1.0))
    assert isinstance(found["bad"], ZeroDivisionError)
    assert "".join(gpu.turns[1:7]) == "ababab" and gpu.turns.count("b") == 3
    assert gpu.captured == 1


def test_a_very_slow_gpu_call_is_timed_once(monkeypatch):
    monkeypatch.setattr(timing, "_clock", lambda call, gpu: gpu.seconds([call])[0])
    gpu, made = Queue(), []
    found = timing.measure({"slow": [lambda: made.append(gpu.call("slow", 0.7)())] * 8}, gpu)
    assert (found["slow"].median, len(made), gpu.captured) == (0.7, 2, 0)


@pytest.mark.parametrize("name", ["softmax", "log_softmax_backward", "logsumexp"])
@pytest.mark.parametrize("promise", [Promise.PEER, Promise.LIBRARY])
def test_the_ends_of_a_very_long_row_are_checked(name, promise):
    inputs = Inputs.random(Case.of(name, (1, 300_007)), CPU)
    result = np.float32(getattr(reference, name)(*inputs.arrays))
    assert (check := Check(inputs)).fault(result, promise) == ""
    result.flat[-1] = np.nan
    assert check.fault(result, promise)


def test_buffers_exceed_three_times_the_cache():
    assert [timing.buffer_sets(Queue(), size) for size in (3001, 3000, 400, 1)] == [1, 2, 8, 32]
    assert timing.buffer_sets(CPU, 1) == 1


def test_a_timing_is_a_median_and_an_interquartile_range():
    assert timing.Timing.of([1, 2, 3, 4, 100]) == timing.Timing(3, 2)


@pytest.mark.parametrize(
    ("case", "size"),
    [
        (Case.of("softmax", (10, 10)), 800),
        (Case.of("softmax_backward", (10, 10), "bfloat16"), 600),
        (Case.of("logsumexp", (10, 10), "float64"), 880),
        (Case.of("softmax", (10, 10), causal=True), 400 + 55 * 4),
        (Case.of("sequence_softmax", (100,), axis=0, lengths="10-10"), 800 + 11 * 8),
    ],
)
def test_least_bytes(case, size):
    assert case.least_bytes == size


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_a_name_is_one_case_and_the_cliff_hunt_ranges_widely(kind):
    work = suites.select(suites.SUITES.values(), kind)
    assert len({case.name for _, case in work}) == len(work)
    others = suites.select(suites.named(["all"]), kind)
    assert "quick" not in {suite.name for suite, _ in others}
    hunt = [case for suite, case in work if suite.name == "cliffs"]
    assert len(hunt) >= 200 and hunt == list(dict.fromkeys(suites.SUITES["cliffs"].cases(kind)))
    assert min(case.width for case in hunt) == 1 and max(case.width for case in hunt) > 2**21
    assert len({(case.operation, case.dtype, case.axis) for case in hunt}) > 30


def test_sequences_fill_their_array_and_the_power_law_reaches_a_million():
    for case in suites.sequences("cpu")[:4]:
        lengths = np.diff(offsets(case))
        assert lengths.sum() == case.shape[0] and lengths.min() > 0
        assert (lengths.max() == LONGEST) >= (case.lengths == "zipf" and prod(case.shape[1:]) == 1)


def without(packages, folder, *arguments):
    """Runs the command in `folder`, as if these packages were not installed."""
    program = f"""if True:
        import runpy
        from importlib.machinery import PathFinder
        find = PathFinder.find_spec
        PathFinder.find_spec = lambda name, *more: None if name in {packages} else find(name, *more)
        runpy.run_module("numbasoftmax", run_name="__main__")"""
    command = [sys.executable, "-c", program, "bench", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8")


def test_with_no_flags_the_report_is_one_screen_and_the_records_are_left_alone(tmp_path):
    done = without(["torch", "pandas", "IPython", "numba_cuda"], tmp_path)
    assert done.returncode == 0, done.stderr
    lines = (done.stdout + done.stderr).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 100
    assert "is right in 7 of 7 cases" in done.stdout and "SciPy" in lines[3]
    assert "PyTorch was skipped in 7 cases: torch is not installed" in lines
    (plot,) = tmp_path.rglob("*.png")
    assert f"Wrote the plot {plot.relative_to(tmp_path)}" in lines
    assert [path.name for path in (tmp_path / "figures").iterdir()] == ["quick"]


def test_a_case_that_needs_a_missing_package_is_skipped(tmp_path):
    done = without(
        ["torch", "matplotlib"],
        tmp_path,
        "--device",
        "cpu",
        "--suite",
        "all",
        "--match",
        "autograd",
    )
    assert done.returncode == 0, done.stdout
    rows = read_folder(tmp_path / "figures" / "data")
    assert {row.suite for row in rows} == {"logits", "training", "torch", "heads", "awkward"}
    assert {(row.status, row.note) for row in rows} == {("skipped", "torch is not installed")}


def test_the_ladder_is_skipped_without_the_gpu_compiler(tmp_path):
    done = without(["numba_cuda", "numba.cuda.core", "matplotlib"], tmp_path, "--suite", "ladder")
    assert done.returncode == 0, done.stdout
    assert "skipped in 1 case: numba_cuda is not installed" in done.stdout


def test_bench_on_a_plain_install_leaves_a_table_and_names_what_plots_need(tmp_path):
    np.save(tmp_path / "real.npy", np.random.default_rng(0).normal(size=(2, 4, 100)).astype(">f4"))
    absent = ["torch", "scipy", "pandas", "matplotlib", "jax", "onnxruntime", "numba_cuda"]
    done = without(absent, tmp_path, "real.npy", "--match", "^softmax.*100 real", "--commit", "abc")
    assert done.returncode == 0, done.stderr
    assert "| softmax float32 8x100 real |" in done.stdout
    assert "PyTorch was skipped in 1 case: torch is not installed" in done.stdout
    assert "pip install matplotlib" in done.stdout
    rows = read_folder(tmp_path / "figures" / "data")
    assert [row.contender for row in rows if row.nanoseconds] == [OURS, COPY]
    assert {row.commit for row in rows} == {"abc"} and "numba=" in rows[0].versions


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command on a suite of two cases that another module has added."""

    def command(*contenders):
        added = suites.Suite("added", lambda _: [SMALL, Case.of("softmax", (3, 5))], contenders)
        monkeypatch.setitem(suites.SUITES, "added", added)
        return main(["bench", "--device", "cpu", "--suite", "added", "--out", str(tmp_path)])

    return command


def test_the_run_fails_when_the_library_is_wrong_but_not_when_a_peer_is(bench, tmp_path):
    assert bench(entry(OURS, right, strict=True), entry("peer", broken_in_the_last_row)) == 0
    assert len(list(tmp_path.glob("*.png"))) == 1
    assert bench(entry(OURS, broken_in_the_last_row, strict=True)) == 1


def test_a_run_may_only_compile_or_only_measure(tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setattr(run, "compile_ahead", lambda work, *_, **__: compiled.append(len(work)))
    command = [
        "bench",
        "--device",
        "cpu",
        "--no-peers",
        "--match",
        "65536x8 out",
        "--out",
        str(tmp_path),
    ]
    assert main([*command, "--only", "compile"]) == 0 and not read_folder(tmp_path / "data")
    assert main([*command, "--only", "measure"]) == 0 and read_folder(tmp_path / "data")
    assert compiled == [1]
    assert main([*command, "--as-card", "T4"]) == 2


@pytest.mark.skipif(open_device().kind != "gpu", reason="needs a GPU")
def test_gpu_results_of_another_cards_plans_say_so(tmp_path):
    options = "--suite", "cards", "--as-card", "T4", "--no-peers", "--match", "^softmax.*151936"
    done = without(["matplotlib"], tmp_path, *options)
    assert done.returncode == 0, done.stdout + done.stderr
    (page,) = (tmp_path / "figures").glob("*-with-t4-plans.md")
    assert all("not that card's speed" in text for text in (done.stdout, page.read_text()))


def test_an_interrupted_run_keeps_its_finished_cases(bench, tmp_path):
    def interrupted(inputs):
        if inputs.case != SMALL:
            raise KeyboardInterrupt
        return right(inputs)

    assert bench(entry(OURS, interrupted)) == 130
    assert {row.case for row in read_folder(tmp_path / "data")} == {SMALL.name}


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "cannot read"),
        (lambda path: path.write_bytes(b""), "not a whole .npy file"),
        (lambda path: path.write_text("1,2,3,4,5,6"), "not a whole .npy file"),
        (lambda path: np.save(path, np.array([{}])), "not a whole .npy file"),
        (lambda path: np.save(path, np.arange(3)), "holds int64"),
        (lambda path: np.save(path, np.zeros((0, 3))), "of shape (0, 3)"),
    ],
)
def test_unreadable_logits_get_one_line_and_nothing_is_written(tmp_path, capsys, write, message):
    write(path := tmp_path / "logits.npy")
    assert main(["bench", str(path), "--out", str(tmp_path / "out")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and "logits.npy" in line
    assert not (tmp_path / "out").exists()
