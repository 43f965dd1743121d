"""The workbench on any operation: formulas, their edited kernels, and kernels with a reference."""

import math
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from numpy import float32
from stand_ins import ORDERING, distilled, drawn, list_mle, nucleus

import numbasoftmax as ns
from numbasoftmax import accuracy, lab, reference
from numbasoftmax.gpu.toolchain import cuda
from numbasoftmax.graph.gradients import gradient
from numbasoftmax.lab import examples, results
from numbasoftmax.lab.bench.formulas import route
from numbasoftmax.lab.cases import Case, Inputs
from numbasoftmax.lab.checks import Check, Promise
from numbasoftmax.lab.devices import open_device
from numbasoftmax.lab.examples import entropy, focal_loss, kl_divergence, rms_norm
from numbasoftmax.lab.timing import blank
from numbasoftmax.lab.workbench import checking
from numbasoftmax.lab.workbench.library import operation_class
from numbasoftmax.lab.workbench.variant import Simulator

X, Y = np.random.default_rng(0).normal(size=(2, 2, 3, 9)).astype(float32)
no_gpu = pytest.mark.skipif(lab.has_gpu(), reason="a GPU would be used")


@pytest.fixture(autouse=True)
def few_widths(monkeypatch):
    monkeypatch.setattr(checking, "WIDTHS", (1, 33))
    monkeypatch.setattr(checking, "STRATEGIES", ())


def edited(graph, old="", new=""):
    """The generated class, as a fork defines it."""
    original, names = operation_class(graph), {"__name__": "notebook"}
    assert old in original.source
    exec(original.source.replace(old, new), names)
    return names[original.__name__]


def dot(a, b, result, threads=1, start=0):
    row, total = cuda.blockIdx.x, float32(0)
    for column in range(start, a.shape[1]):
        total += float32(a[row, column]) * float32(b[row, column])
    result[row] = total


def norm(x, gain, y, threads=1, eps=0.5):
    row, total = cuda.blockIdx.x, float32(0)
    for column in range(x.shape[1]):
        total += float32(x[row, column]) ** 2
    scale = float32(1 / math.sqrt(total / x.shape[1] + eps))
    for column in range(x.shape[1]):
        y[row, column] = float32(gain[column]) * float32(x[row, column]) * scale


@ns.rowwise
def picked(x, weight, *, label):
    return (x * weight)[label]


def picked_backward(dy, x, weight, label, dx, dweight, threads=1, factor=1.0):
    row = cuda.blockIdx.x
    for column in range(x.shape[1]):
        dx[row, column] = dy[row] * weight[column] if column == label[row] else 0
    cuda.atomic.add(dweight, label[row], float32(factor) * dy[row] * x[row, label[row]])


@pytest.mark.parametrize(
    "formula",
    [
        pytest.param(formula, marks=[] if formula is entropy else [pytest.mark.thorough], id=name)
        for name, formula in vars(examples).items()
        if hasattr(formula, "backward")
    ],
)
def test_a_formula_is_checked_with_its_gradient(formula):
    report = lab.check(formula)
    assert report, report
    assert "its gradient" in report.summary and open_device("cpu").name in report.summary


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "log_probs" else [pytest.mark.thorough])
        for name in ns.__all__
        if hasattr(getattr(ns, name), "resolve")
    ],
)
def test_a_built_in_formula_is_checked_with_its_own_defaults(name):
    report = lab.check(lab.library(operation=getattr(ns, name), threads=32))
    assert report and "its gradient" in report.summary, report


@pytest.mark.parametrize(
    "formula",
    [
        pytest.param(f, marks=[] if f is route else [pytest.mark.thorough], id=f.name)
        for f in (*ORDERING, nucleus, drawn)
    ],
)
def test_selection_short_rows_and_scans_are_checked_with_their_gradients(formula):
    report = lab.check(formula)
    assert report and "its gradient" in report.summary, report


@pytest.mark.parametrize("given", [ns.top_k, ns.rowwise(lambda x: np.argsort(-x)[:3])])
def test_what_has_no_gradient_is_checked_alone(given):
    report = lab.check(given)
    assert report and "gradient" not in report.summary, report


@pytest.mark.parametrize("formula", [nucleus, drawn], ids=lambda formula: formula.name)
def test_a_sample_of_rows_is_checked_where_a_formula_filters_or_draws(formula):
    inputs = Inputs.random(case := Case.of(formula, (300, 300)), Simulator())
    assert [value.kind for value in case.problem.keywords] == ["index"]
    _, (x,), values = inputs.split()
    right = [
        y.astype(np.float32 if y.dtype == float else y.dtype)
        for y in formula.reference(x, **values)
    ]
    assert Check(inputs).fault(tuple(right), Promise.LIBRARY) == ""
    assert Check(inputs).fault((right[0] * 1.01, right[1]), Promise.LIBRARY)


def test_a_wrong_id_is_caught_and_a_narrow_row_is_refused():
    def experts(x, order=-1):
        ids = np.argsort(-reference.softmax(x), stable=True)[:, :8]
        return ns.softmax(np.take_along_axis(x, ids, 1)), ids[:, ::order]

    assert lab.check(lab.function(experts, reference=route).tuned(order=1))
    assert lab.check(lab.function(experts, reference=route)).fault.startswith("y2: ")
    assert "at least 8 columns" in lab.compare(route, shape=(4, 7), device="cpu").verdict.item()


def test_a_formula_in_stages_is_shown_planned_and_counted(tmp_path):
    assert re.findall("# Stage .", lab.source(distilled)) == ["# Stage 1", "# Stage 2"]
    assert len(lab.explain(distilled, (64, 1000))) == len(lab.inspect(distilled)) == 2
    assert 4 <= lab.traffic(distilled, shape=(8, 512))["bytes read"].item() < 5
    ids = np.array([1, 1, 4])
    got = lab.run(distilled, X, ids, Y[..., :3], simulate=True)
    assert np.allclose(got, distilled.reference(X, ids, Y[..., :3]))
    for refused, words in (
        (lambda: lab.fork(distilled), "runs in stages"),
        (lambda: lab.fork(ns.top_log_probs), "runs in stages"),
        (lambda: lab.export(route, tmp_path / "page.py"), "selects or gathers a short row"),
        (lambda: lab.fork(list_mle, plain=True), "scans, which a plain kernel does not do"),
    ):
        with pytest.raises(ValueError, match=words):
            refused()


def test_a_built_in_formula_keeps_its_public_signature():
    ids = np.array([[1, 2, 3], [0, -100, 4]])
    got = lab.run(ns.log_probs, X, ids, temperature=2, simulate=True)
    assert np.allclose(got, ns.log_probs.reference(X, ids, temperature=2))
    assert len(lab.explain(ns.log_probs, X, ids)) == len(lab.explain(ns.entropy.backward, X)) == 1


def test_an_edit_is_held_to_its_formula():
    graph = entropy.graph()
    mine = lab.library(edited(graph), reference=entropy)
    assert np.allclose(lab.run(mine, X, simulate=True), entropy.reference(X))
    wrong = edited(graph, "params.result, row, ", "params.result, row, 0.001 + ")
    assert "is wrong on the simulator." in repr(lab.check(lab.library(wrong, operation=entropy)))
    with pytest.raises(ValueError, match="This formula's are KlDivergence and KlDivergenceBack"):
        lab.library(wrong, operation=kl_divergence)


@pytest.mark.thorough
def test_an_edit_of_the_gradient_is_held_to_it():
    wrong = edited(
        gradient(entropy.graph(), ("arg_x",)), "params.dy, slice.row)", "params.dy, slice.row) * 2"
    )
    mine = lab.library(wrong, operation=entropy)
    assert mine.problem.backward
    assert "in the gradient" in lab.check(mine).summary


def test_run_takes_a_formula_with_its_rows_values_and_options():
    label, mask = np.array([[1, 2, 3], [0, 8, 4]]), Y > -1
    for formula, rows, options in [
        (kl_divergence, (X, Y), {"axis": 1, "mask": mask}),
        (focal_loss, (X,), {"label": label}),
    ]:
        got = lab.run(formula, *rows, simulate=True, **options)
        assert np.allclose(got, formula.reference(*rows, **options), atol=1e-6)
    assert lab.run(entropy.backward, Y[..., 0], X, simulate=True).shape == X.shape


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_kernel_takes_several_inputs_of_any_type_and_gives_a_number_a_row(dtype):
    mine = lab.kernel(dot, reference=lambda a, b: a @ b)
    assert (report := lab.check(mine, dtype=dtype)), report
    a, b = X.astype(dtype), Y[0, 0].astype(dtype)
    got = mine(a, b)
    assert got.dtype == float32 and np.allclose(got, a.astype(float) @ b.astype(float), atol=1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("right", [lambda a, b: a @ b, ns.rowwise(lambda a, b: np.sum(a * b))])
def test_a_reference_may_be_given_to_the_check(right):
    assert lab.check(lab.kernel(dot), reference=right)
    assert lab.check(lab.kernel(dot).tuned(start=1), reference=right).shape == (1, 1)
    assert lab.check(lambda a, b: (a * b).sum(1), reference=right)
    assert not lab.check(lambda a, b: (a * b).sum(1) * float32(1.001), reference=right)
    assert "give reference=" in repr(lab.check(lab.kernel(dot)))


def test_a_setting_is_the_references_row_value_and_a_shared_row_is_a_vector():
    mine = lab.kernel(norm, reference=rms_norm, shared="gain", dtype=ml_dtypes.bfloat16)
    assert (report := lab.check(mine)), report
    assert "the reference is NaN or overflows, of logits with -inf" in repr(report)
    x, gain = X.astype("bfloat16"), Y[0, 0].astype("bfloat16")
    assert not accuracy.mismatch(mine(x, gain), rms_norm.reference(x, gain, eps=0.5))


def test_a_backward_kernel_is_held_to_the_derived_gradient():
    mine = lab.kernel(picked_backward, reference=picked.backward, shared="weight")
    assert (report := lab.check(mine)), report
    assert lab.check(mine.tuned(factor=1.001)).fault.startswith("dweight: ")
    dx, dweight = mine(2.0, [[1, 2, 3]], [4, 5, 6], label=[1])
    assert (dx.tolist(), dweight.tolist()) == ([[0, 10, 0]], [0, 4, 0])


def test_a_reference_that_is_always_nan_passes_nothing():
    assert "was not checked" in repr(lab.check(lambda x: x, reference=lambda x: x * np.nan))


def test_the_dropout_rung_draws_the_librarys_mask():
    got = lab.run("regenerated_mask", X, p=0.3, seed=2**40 + 7)
    assert not accuracy.mismatch(got, reference.dropout(X, 0.3, seed=2**40 + 7))


@pytest.mark.parametrize("backward", [False, True])
def test_a_comparison_makes_its_peers_and_its_copy_limit_from_the_formula(backward):
    pytest.importorskip("torch")
    table = lab.compare(entropy, "PyTorch", shape=(6, 1027), device="cpu", backward=backward)
    assert table["of copy"].notna().all(), table.verdict
    assert table.caption.startswith(f"entropy{'_backward' * backward} float32 6x1027")


@no_gpu
def test_only_the_same_mathematics_shows_a_recorded_time(tmp_path, monkeypatch):
    row = blank(Case.of(entropy, (8, 8)), open_device("cpu"), results.OURS)
    row = replace(row, device="gpu", nanoseconds=2000)
    results.Store(tmp_path, row.hardware).add([row, replace(row, contender=results.COPY)])
    monkeypatch.setattr(results, "recorded", lambda: tmp_path)

    def namesake(body):
        body.__name__ = "entropy"
        return lab.compare(ns.rowwise(body), shape=(8, 8), device="gpu")

    assert namesake(lambda x: -ns.expectation(ns.log_softmax(x), x))["µs"].item() == 2
    other = namesake(lambda x: np.sum(x))
    assert other["µs"].isna().all() and other.registers.item() > 0


@pytest.mark.thorough
def test_inspect_and_sweep_take_a_formula():
    assert lab.inspect(entropy).loads["entropy"].endswith("x16B")
    assert "16B" in lab.inspect(rms_norm, backward=True, shared="gain").stores.iloc[0]
    assert lab.sweep(entropy, threads=[128, 256]).note.tolist() == ["", ""]
    assert "+class KlDivergence" in lab.diff(entropy, kl_divergence)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: lab.kernel(dot, reference=entropy), "takes 3 arrays, but entropy has x, y"),
        (lambda: lab.kernel(dot, reference=3), "must be a formula or a NumPy function"),
        (lambda: lab.kernel(dot, dtype="int8"), "dtype is 'int8'"),
        (lambda: lab.kernel(norm, reference=rms_norm, shared="gian"), "must name some of"),
        (lambda: lab.kernel(dot, reference=kl_divergence)(X), "takes p, q, but was given 1"),
        (lambda: lab.library(operation=np.sum), "ns.rowwise(sum)"),
        (lambda: lab.compare(entropy, rms_norm), "differ in their inputs or results"),
        (lambda: lab.compare(entropy, "online"), "differ in operation"),
        (lambda: lab.compare(entropy, causal=True), "has no option 'causal'"),
        (lambda: lab.compare("online", backward=True), "is a forward pass"),
    ],
)
def test_bad_input_gets_a_clear_error(call, words):
    with pytest.raises((ValueError, TypeError), match=re.escape(words)):
        call()
