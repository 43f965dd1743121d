"""The suites whose cases have options, draws, ids or gradients."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from stand_ins import entry
from stand_ins import short_timing as short_timing

import numbasoftmax as ns
from numbasoftmax.lab import results
from numbasoftmax.lab.arrays import several
from numbasoftmax.lab.bench import suites, waiting
from numbasoftmax.lab.cases import Case, Inputs
from numbasoftmax.lab.checks import Check, Promise
from numbasoftmax.lab.devices import open_device
from numbasoftmax.lab.implementations import LIBRARY
from numbasoftmax.lab.results import OURS
from numbasoftmax.lab.timing import contest

pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("short_timing")
CPU = open_device("cpu")
OPTIONS = {
    "mask": suites.mask(3, 1, 9),
    "bias": suites.bias(4, 9),
    "temperature": suites.TEMPERATURES,
}
OPTIONED = [
    Case.of("softmax", (3, 4, 9), sliced=True, **OPTIONS),
    Case.of("cross_entropy_with_grad", (3, 5, 7), axis=1, **dict(suites.LOSS_OPTIONS)),
]


def small(case):
    shape = tuple(min(size, 12) for size in case.shape)
    if len(shape) == 2:
        shape = min(case.shape[0], 64), min(case.shape[1], max(300, 2 * case.problem.narrowest))
    return replace(case, shape=shape, hidden=min(case.hidden, 16))


WORK = dict.fromkeys(
    (name, small(case))
    for name in ("logits", "sampling", "torch", "selection", "scans", "reductions", "heads")
    for case in suites.SUITES[name].cases("cpu")
) | dict.fromkeys(("mixed", case) for case in OPTIONED)
WORK |= dict.fromkeys(("selection", small(case)) for case in suites.selection("gpu")[1::6])
WORK |= dict.fromkeys(("heads", replace(small(case), layers=1)) for case in suites.heads("gpu")[3:])
SLOW = ("scans", "reductions", "heads")  # each case of theirs has kernels of its own to compile
each_case = pytest.mark.parametrize(("suite", "case"), WORK, ids=[case.name for _, case in WORK])


def entered(suite, case):
    variants = suites.SUITES[suite].variants
    return [each for each in variants if each.enters(case, "cpu") and each.name != "torch.compile"]


@pytest.mark.parametrize(
    ("suite", "case"),
    [pytest.param(s, c, id=c.name, marks=[pytest.mark.thorough] * (s in SLOW)) for s, c in WORK],
)
def test_the_library_and_its_peers_are_right(suite, case):
    rows = contest(case, CPU, entered(suite, case))
    assert {row.note or row.status for row in rows} == {"ok"}
    assert rows[0].contender == OURS and len(rows) > 1


@each_case
def test_each_result_is_checked(suite, case):
    inputs = Inputs.random(case, CPU)
    check, right = Check(inputs), several(entered(suite, case)[1].bind(inputs)())
    assert check.fault(right, Promise.PEER) == ""
    for place, result in enumerate(right):
        is_id = not case.problem.results[place].is_float
        promise = Promise.LIBRARY if is_id or case.problem.is_formula else Promise.PEER
        spoilt = result + 300 if is_id else result * (1.03 if case.dtype != "bfloat16" else 1.1)
        assert check.fault((*right[:place], spoilt, *right[place + 1 :]), promise)


@pytest.mark.parametrize("name", ["softmax", "cross_entropy", "log_probs", "kl_divergence"])
def test_a_large_gradient_is_checked_on_some_of_its_rows(name):
    inputs = Inputs.random(case := Case.of(name, (300, 1000), autograd=True), CPU)
    check, (right,) = Check(inputs), entered("logits", case)[1].bind(inputs)()
    assert check.fault(right, Promise.PEER) == ""
    right[-1] *= 1.03
    assert check.fault(right, Promise.PEER)


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_every_recorded_case_is_still_measured(kind):
    """On a card with too little memory, a head's case has a quarter of its tokens."""
    small = SimpleNamespace(half_dtype="bfloat16", free_bytes=0)
    work = [suites.select(suites.named(["all"]), kind, device=card) for card in (None, small)]
    names = {case.name for each in work for _, case in each}
    rows = [row for row in results.read_folder(results.recorded()) if row.device == kind]
    assert {row.case for row in rows if "distilgpt2" not in row.case} <= names


@pytest.mark.parametrize(
    ("filters", "draw", "fault"),
    [
        ({}, lambda x: x.argmax(-1), "land at"),
        ({"logits": "flat"}, lambda x: np.argsort(x)[:, 10], "land at"),
        ({"top_k": 5}, lambda x: np.argsort(x)[:, -6], "the filters remove"),
        ({"top_p": 0.9}, lambda x: x.argmin(-1), "the filters remove"),
    ],
)
def test_an_unfair_sampler_is_caught(filters, draw, fault):
    inputs = Inputs.random(Case.of("sample", (256, 300), **{"logits": "zipf"} | filters), CPU)
    assert fault in Check(inputs).fault(draw(inputs.arrays[0]), Promise.PEER)


@pytest.mark.parametrize(
    ("case", "passes", "bytes_a_row"),
    [
        (Case.of("log_probs", (10, 100)), 1, 16),
        (Case.of("log_probs", (10, 100), autograd=True), 3, 16),
        (Case.of("kl_divergence", (10, 100)), 2, 4),
        (Case.of("js_divergence", (10, 100), autograd=True), 5, 4),
        (Case.of("sparsemax", (10, 100)), 2, 0),
        (Case.of("softmax", (10, 100), autograd=True), 5, 0),
        (Case.of("cross_entropy", (10, 100), autograd=True, temporary=True), 4, 8),
        (Case.of("cross_entropy_with_grad", (2, 5, 100), sliced=True), 2, 8),
        (Case.of("sample", (10, 100)), 1, 8),
        (Case.of("linear_log_probs", (10, 90), hidden=10, autograd=True), 2, 12),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_least_bytes(case, passes, bytes_a_row):
    assert case.least_bytes == 4000 * passes + 10 * bytes_a_row


def test_a_small_old_card_gets_float16_and_a_smaller_head_and_hopper_what_is_recorded():
    def cases(**card):
        chosen = suites.select(
            suites.SUITES.values(), "gpu", device=card and SimpleNamespace(**card)
        )
        return [case for _, case in chosen]

    assert cases(half_dtype="bfloat16", free_bytes=79e9) == cases()
    on_a_t4 = cases(half_dtype="float16", free_bytes=15e9)
    assert not [case for case in on_a_t4 if "bfloat16" in case.name]
    heads = {case.shape for case in on_a_t4 if case.operation.startswith("linear")}
    assert heads == {(6000, 50257), (8192, 50304), (2048, 128256)}


def test_a_case_sets_batch_invariance_and_puts_it_back():
    with Case.of("softmax", (1, 1), invariant=True).mode():
        assert ns.set_batch_invariant(True)
    assert not ns.set_batch_invariant(False)


def test_the_work_pickles_for_the_workers():
    work = [(case, suite.variants) for suite, case in suites.select(suites.SUITES.values(), "gpu")]
    assert [case for case, _ in pickle.loads(pickle.dumps(work))] == [case for case, _ in work]


def test_new_shapes_are_checked_and_timed(monkeypatch):
    monkeypatch.setattr(waiting, "NEW_SHAPES", 3)
    wrong = entry("wrong", lambda inputs: inputs.arrays[0])
    (case,) = [case for case in waiting.cases("cpu") if case.alias == "new_shape"]
    rows = waiting.run(case, CPU, [LIBRARY, wrong])
    assert [(row.status, bool(row.nanoseconds)) for row in rows] == [("ok", True), ("wrong", False)]
