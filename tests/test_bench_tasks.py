"""The suites whose cases bring their own operands and checks: logits, sampling, torch and mixed."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import numbasoftmax as ns
from numbasoftmax.lab import timing
from numbasoftmax.lab.bench import hunt, suites, waiting
from numbasoftmax.lab.bench.autograd import Trained
from numbasoftmax.lab.bench.contest import contest
from numbasoftmax.lab.bench.logits import Logits
from numbasoftmax.lab.bench.options import WithOptions
from numbasoftmax.lab.bench.sampling import Sampling
from numbasoftmax.lab.cases import make_inputs
from numbasoftmax.lab.devices import open_device
from numbasoftmax.lab.problems import several
from numbasoftmax.lab.results import OURS

pytest.importorskip("torch")
CPU = open_device("cpu")


def small(case):
    case = replace(case, shape=(min(case.shape[0], 64), min(case.width, 300)))
    return replace(case, hidden=16) if getattr(case, "hidden", 0) else case


OPTIONED = [
    WithOptions("softmax", (3, 4, 9), mask=(3, 1, 9), bias=(4, 9), heated=True, sliced=True),
    WithOptions("cross_entropy_with_grad", (3, 5, 7), axis=1, numbers=hunt.LOSS_OPTIONS),
]


WORK = dict.fromkeys(
    (name, small(case))
    for name in ("logits", "sampling", "torch")
    for case in suites.SUITES[name].cases("cpu")
) | dict.fromkeys(("mixed", case) for case in OPTIONED)
each_case = pytest.mark.parametrize(("suite", "case"), WORK, ids=[case.name for _, case in WORK])


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(timing, "WALL_BUDGET", 1e-3)
    monkeypatch.setattr(timing, "_let_threads_sleep", lambda: None)


def entered(suite, case):
    contenders = suites.SUITES[suite].contenders
    return [c for c in contenders if c.takes(case, CPU) and c.name != "torch.compile"]


@each_case
def test_the_library_and_its_peers_are_right(suite, case):
    rows = contest(case, CPU, entered(suite, case))
    assert {row.note or row.status for row in rows} == {"ok"}
    assert rows[0].contender == OURS and len(rows) > 1


@each_case
def test_each_result_is_checked(suite, case):
    inputs = make_inputs(case, CPU)
    judge, right = case.judge(inputs), several(entered(suite, case)[1].call(inputs)())
    for place, result in enumerate(right):
        spoilt = (*right[:place], result + 300 if suite == "sampling" else result * 1.03)
        spoilt += right[place + 1 :]
        assert judge(spoilt[0] if suite == "sampling" else spoilt, strict=False)


@pytest.mark.parametrize(
    ("filters", "draw", "fault"),
    [
        ({}, lambda x: x.argmax(-1), "land at"),
        ({"flat": True}, lambda x: np.argsort(x)[:, 10], "land at"),
        ({"top_k": 5}, lambda x: np.argsort(x)[:, -6], "the filters remove"),
        ({"top_p": 0.9}, lambda x: x.argmin(-1), "the filters remove"),
    ],
)
def test_an_unfair_sampler_is_caught(filters, draw, fault):
    inputs = make_inputs(case := Sampling("sample", (256, 300), **filters), CPU)
    assert fault in case.judge(inputs)(draw(inputs.x), strict=False)


@pytest.mark.parametrize(
    ("case", "passes"),
    [
        (Logits("log_probs", (10, 100)), 1),
        (Logits("log_probs", (10, 100), autograd=True), 3),
        (Logits("kl_divergence", (10, 100)), 2),
        (Logits("js_divergence", (10, 100), autograd=True), 5),
        (Logits("sparsemax", (10, 100)), 2),
        (Logits("cross_entropy_with_grad", (10, 100)), 2),
        (Sampling("sample", (10, 100)), 1),
        (Trained("linear_log_probs", (10, 90), hidden=10), 2),
    ],
)
def test_least_bytes(case, passes):
    assert case.least_bytes == 4000 * passes


def test_a_case_sets_batch_invariance_and_puts_it_back():
    with Logits("softmax", (1, 1), invariant=True).mode():
        assert ns.set_batch_invariant(True)
    assert not ns.set_batch_invariant(False)


def test_the_work_pickles_for_the_workers():
    work = [
        (case, suite.contenders) for suite, case in suites.select(suites.SUITES.values(), "gpu")
    ]
    assert [case for case, _ in pickle.loads(pickle.dumps(work))] == [case for case, _ in work]


def test_new_shapes_are_checked_and_timed(monkeypatch):
    monkeypatch.setattr(waiting, "NEW_SHAPES", 3)
    ours = suites.SUITES["waiting"].contenders[0]
    wrong = replace(ours, name="wrong", prepare=lambda inputs: lambda: inputs.x)
    rows = waiting.run(waiting.NEW_SHAPE, CPU, [ours, wrong])
    assert [(row.status, bool(row.nanoseconds)) for row in rows] == [("ok", True), ("wrong", False)]
