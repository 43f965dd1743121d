"""Formulas in the benchmark: their cases, their checks and their peers."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import numbasoftmax as ns
from numbasoftmax.lab import examples, timing
from numbasoftmax.lab.bench import suites
from numbasoftmax.lab.bench.contest import contest
from numbasoftmax.lab.cases import Case, make_inputs
from numbasoftmax.lab.contenders import LIBRARY
from numbasoftmax.lab.devices import open_device
from numbasoftmax.lab.peers import PEERS
from numbasoftmax.lab.problems import Problem
from numbasoftmax.lab.results import COPY, OURS
from numbasoftmax.lab.samples import Sample

CPU = open_device("cpu")
EAGER = [peer for peer in PEERS if peer.name == "PyTorch"]
PROBLEMS = list(dict.fromkeys(case.problem for case in suites.formulas("gpu")))
BUILT_IN = [Problem(f) for f in (ns.log_probs, ns.kl_divergence, ns.js_divergence)]
NORM = Problem(examples.layer_norm, True, ("gain", "shift"))
needs_gpu = pytest.mark.skipif(open_device().kind != "gpu", reason="needs a GPU")


@ns.rowwise
def mixed(x, y, *, k, scale=2.0):
    kept = (x > y.min()) | ~np.isnan(y) & (x == x.max())
    logits = np.where(kept, np.clip(x, -3, scale), -np.inf)
    row = np.logaddexp(np.maximum(x, 0), np.tanh(y)) * np.log(x.size) + np.abs(x[0]) * k
    return row, ns.expectation(ns.log_softmax(logits), logits) + np.mean(kept), x * 0 + k


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(timing, "WALL_BUDGET", 1e-3)
    monkeypatch.setattr(timing, "_let_threads_sleep", lambda: None)


def outcomes(case, device, contenders):
    with device.active():
        rows = contest(case, device, contenders)
    return {row.contender: row.note or row.status for row in rows if row.contender != COPY}


@pytest.mark.parametrize(
    ("case", "size"),
    [
        (Case.of(Problem(examples.entropy), (10, 100), "bfloat16"), 2000 + 40),
        (Case.of(Problem(examples.kl_divergence, True), (10, 100)), 40 + 4 * 4000),
        (Case.of(Problem(examples.focal_loss), (10, 100), "float64"), 8000 + 80 + 80),
        (Case.of(NORM, (10, 100), "float16"), 3 * 2000 + 4 * 200),
    ],
)
def test_least_bytes_are_those_of_the_operands_and_results(case, size):
    assert case.least_bytes == size


def test_cases_pickle_for_the_workers():
    cases = suites.formulas("gpu")
    assert pickle.loads(pickle.dumps(cases)) == cases


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "problem", [*PROBLEMS, *BUILT_IN, Problem(mixed)], ids=lambda problem: problem.name
)
def test_pytorch_meets_the_strict_bound_of_each_formula_and_gradient(problem, backward):
    pytest.importorskip("torch")
    problem, strict = replace(problem, backward=backward), [replace(p, strict=True) for p in EAGER]
    case = Case.of(problem, (2, 70, 33), axis=-1 if problem.shared else 1)
    assert outcomes(case, CPU, strict) == {"PyTorch": "ok"}


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.001), ("bfloat16", 1.03)])
@pytest.mark.parametrize("spoilt", [None, 0, 1, 2])
def test_every_gradient_is_checked_and_a_shared_one_sums_every_row(spoilt, dtype, factor):
    inputs = make_inputs(Case.of(NORM, (150, 33), dtype), CPU)
    right = [values for values, _ in NORM.expected(inputs.operands, dtype)]
    results = [
        (each * (factor if k == spoilt else 1)).astype(dtype) for k, each in enumerate(right)
    ]
    assert bool(Sample(inputs).fault(tuple(results), strict=True)) == (spoilt is not None)


def test_the_expected_values_are_the_formulas_reference():
    inputs = make_inputs(Case.of(Problem(examples.kl_divergence), (5, 33)), CPU)
    ((right, _),) = inputs.case.problem.expected(inputs.operands, "float32")
    assert (right[:, 0] == examples.kl_divergence.reference(*inputs.operands)).all()


def test_a_file_of_logits_gets_its_entropy(tmp_path):
    np.save(path := tmp_path / "real.npy", np.random.default_rng(0).normal(size=(4, 9)).astype("f"))
    (case,) = [case for case in suites.of_file(path).cases("gpu") if case.problem]
    assert case.name == "entropy float32 4x9 real"
    assert (make_inputs(case, CPU).x == np.load(path)).all()
    assert outcomes(case, CPU, LIBRARY) == {OURS: "ok"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "kind",
    [pytest.param("cpu", marks=pytest.mark.thorough), pytest.param("gpu", marks=needs_gpu)],
)
@pytest.mark.parametrize("problem", [Problem(examples.focal_loss), NORM], ids=lambda p: p.name)
def test_the_library_and_both_peers_run_a_formula(problem, kind):
    pytest.importorskip("torch")
    found = outcomes(Case.of(problem, (300, 1024), "bfloat16"), open_device(kind), LIBRARY + PEERS)
    assert found == dict.fromkeys([OURS, "PyTorch", "torch.compile"], "ok")
