"""Formulas in the benchmark: their cases, their checks and their peers."""

import pickle

import numpy as np
import pytest
from stand_ins import ORDERING
from stand_ins import short_timing as short_timing

import numbasoftmax as ns
from numbasoftmax.lab import examples
from numbasoftmax.lab.bench import suites
from numbasoftmax.lab.cases import Case, Inputs
from numbasoftmax.lab.checks import Check, Promise
from numbasoftmax.lab.devices import open_device
from numbasoftmax.lab.implementations import LIBRARY
from numbasoftmax.lab.peers import PEERS
from numbasoftmax.lab.problems import problem_of
from numbasoftmax.lab.references import Rows, expected_of
from numbasoftmax.lab.results import COPY, OURS
from numbasoftmax.lab.timing import contest

CPU = open_device("cpu")
PROBLEMS = list(dict.fromkeys(case.problem for case in suites.formulas("gpu")))
BUILT_IN = [problem_of(f) for f in (ns.log_probs, ns.kl_divergence, ns.js_divergence)]
NORM = problem_of(examples.layer_norm, True, ("gain", "shift"))
needs_gpu = pytest.mark.skipif(open_device().kind != "gpu", reason="needs a GPU")


@ns.rowwise
def mixed(x, y, *, k, scale=2.0):
    kept = (x > y.min()) | ~np.isnan(y) & (x == x.max())
    logits = np.where(kept, np.clip(x, -3, scale), -np.inf)
    row = np.logaddexp(np.maximum(x, 0), np.tanh(y)) * np.log(x.size) + np.abs(x[0]) * k
    return row, ns.expectation(ns.log_softmax(logits), logits) + np.mean(kept), x * 0 + k


@ns.rowwise
def spelt(x, y):
    z = x.sigmoid() + np.sin(y) * np.arccos(np.tanh(x)).detach() + x.erf() * np.log2(1 + y * y)
    z[np.argmax(y)] = x.std() + x[np.argmin(y)]
    z[1] = np.floor(x[0]) + np.rint(y[0])
    return z * ns.positions(x) / x.shape[-1]


pytestmark = pytest.mark.usefixtures("short_timing")


def outcomes(case, device, contenders):
    with device.active():
        rows = contest(case, device, contenders)
    return {row.contender: row.note or row.status for row in rows if row.contender != COPY}


@pytest.mark.parametrize(
    ("case", "size"),
    [
        (Case(problem_of(examples.entropy), (10, 100), "bfloat16"), 2000 + 40),
        (Case(problem_of(examples.kl_divergence, True), (10, 100)), 40 + 4 * 4000),
        (Case(problem_of(examples.focal_loss), (10, 100), "float64"), 8000 + 80 + 80),
        (Case(NORM, (10, 100), "float16"), 3 * 2000 + 4 * 200),
    ],
)
def test_least_bytes_are_those_of_the_operands_and_results(case, size):
    assert case.least_bytes == size


def test_cases_pickle_for_the_workers():
    cases = suites.formulas("gpu")
    assert pickle.loads(pickle.dumps(cases)) == cases


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "problem",
    [*PROBLEMS, *BUILT_IN, *map(problem_of, (mixed, spelt, *ORDERING))],
    ids=lambda problem: problem.name,
)
def test_pytorch_meets_the_strict_bound_of_each_formula_and_gradient(problem, backward):
    pytest.importorskip("torch")
    case = Case(problem.in_pass(backward), (2, 70, 33), axis=-1 if problem.shared else 1)
    (peer,) = [peer for peer in PEERS if peer.name == "PyTorch" and peer.enters(case, "cpu")]
    inputs = Inputs.random(case, CPU)
    assert Check(inputs).fault(peer.bind(inputs)(), Promise.LIBRARY) == ""


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.001), ("bfloat16", 1.03)])
@pytest.mark.parametrize("spoilt", [None, 0, 1, 2])
def test_every_gradient_is_checked_and_a_shared_one_sums_every_row(spoilt, dtype, factor):
    inputs = Inputs.random(Case(NORM, (150, 33), dtype), CPU)
    right = [
        each.values for each in expected_of(NORM, Rows(inputs.arrays, dtype, np.arange(150), 150))
    ]
    results = [
        (each * (factor if k == spoilt else 1)).astype(dtype) for k, each in enumerate(right)
    ]
    assert bool(Check(inputs).fault(tuple(results), Promise.LIBRARY)) == (spoilt is not None)


@pytest.mark.parametrize("formula", ORDERING, ids=lambda formula: formula.name)
def test_ids_and_short_rows_are_checked_like_any_result(formula):
    pytest.importorskip("torch")
    inputs = Inputs.random(case := Case.of(formula, (5, 33)), CPU)
    (peer,) = [peer for peer in PEERS if peer.name == "PyTorch" and peer.enters(case, "cpu")]
    check, right = Check(inputs), peer.bind(inputs)()
    for place, result in enumerate(right):
        spoilt = result * 1.001 if result.is_floating_point() else result + 1
        assert check.fault((*right[:place], spoilt, *right[place + 1 :]), Promise.LIBRARY)


def test_keys_that_only_rounding_tells_apart_may_be_selected_in_either_order():
    case = Case.of(ORDERING[3], (2, 4))
    x, bias = (
        np.float32([[1, 1, 0, -1], [1, 1, 0, -1]]),
        np.float32([[0, 1e-9, 0, 0], [0, 1, 0, 0]]),
    )
    assert Check(Inputs(case, CPU, (x, bias))).parts[0].unsure.tolist() == [True, False]


def test_the_expected_values_are_the_formulas_reference():
    inputs = Inputs.random(Case(problem_of(examples.kl_divergence), (5, 33)), CPU)
    (part,) = Check(inputs).parts
    assert (part.values[:, 0] == examples.kl_divergence.reference(*inputs.arrays)).all()


def test_a_file_of_logits_gets_its_entropy(tmp_path):
    np.save(path := tmp_path / "real.npy", np.random.default_rng(0).normal(size=(4, 9)).astype("f"))
    (case,) = [case for case in suites.of_file(path).cases("gpu") if case.problem.is_formula]
    assert case.name == "entropy float32 4x9 real"
    assert (Inputs.random(case, CPU).arrays[0] == np.load(path)).all()
    assert outcomes(case, CPU, [LIBRARY]) == {OURS: "ok"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "kind",
    [pytest.param("cpu", marks=pytest.mark.thorough), pytest.param("gpu", marks=needs_gpu)],
)
@pytest.mark.parametrize("problem", [problem_of(examples.focal_loss), NORM], ids=lambda p: p.name)
def test_the_library_and_both_peers_run_a_formula(problem, kind):
    pytest.importorskip("torch")
    found = outcomes(Case(problem, (300, 1024), "bfloat16"), open_device(kind), [LIBRARY, *PEERS])
    assert found == dict.fromkeys([OURS, "PyTorch", "torch.compile"], "ok")
