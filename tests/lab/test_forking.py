"""Forks of formulas and of CPU operations, how they enter a notebook, and how they are shown."""

import re
from html import unescape

import numpy as np
import pytest
from cases import normal
from shells import shell as shell

import numbasoftmax as ns
from numbasoftmax import lab
from numbasoftmax.gpu.planning.plan import H100
from numbasoftmax.lab import examples
from numbasoftmax.lab.devices import open_device
from numbasoftmax.lab.ladder import RUNGS, pieces
from numbasoftmax.lab.workbench import checking, display, forking
from numbasoftmax.lab.workbench.library import (
    GRAPHS,
    OPERATIONS,
    defined_in,
    library_parts,
    named_graphs,
)
from numbasoftmax.lab.workbench.lookup import case_for
from numbasoftmax.lab.workbench.snapshots import snapshot

DEVICES = pytest.mark.parametrize("where", ["gpu", "cpu"])
FORMULA = "@ns.rowwise\ndef entropy(x):\n    return -ns.expectation(ns.log_softmax(x), x)"


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(lab, "check", lambda variant: variant, raising=False)


def definitions(cell):
    return cell.rpartition("\nmine = ")[0]


@pytest.mark.parametrize(
    "call",
    [
        'lab.fork("online")',
        'from numbasoftmax.lab import fork\nfork("online")  # to try',
        'for name in ["online"]:\n    lab.fork(name)',
        'lab.fork(\n    "online"\n)',
        'lab.fork("online"); lab.fork("online")',
    ],
    ids=range(5),
)
def test_run_all_adds_no_copy_and_the_edit_stands(shell, unchecked, call):
    (cell,) = shell.run_all([call])
    assert cell.count("def my_online") == cell.count("threads: int = 256") == 1
    cells = [cell.replace("threads: int = 256", "threads: int = 64")]
    assert shell.run_all(shell.run_all(cells)) == cells
    assert shell.user_ns["my_online"].settings["threads"] == 64


def test_the_rest_of_the_cell_is_kept(shell, unchecked):
    (cell,) = shell.run_all(['a = 1\nlab.fork("online"); b = 2\nlab.fork("Softmax")\nc = 3'])
    shell.run("del a, b, c")
    assert shell.run_all([cell]) == [cell] and shell.run("a + b + c") == 6


def test_every_fork_of_one_cell_appears(shell, unchecked, capsys):
    (cell,) = shell.run_all(['lab.fork("online")\nlab.fork("Softmax")\nlab.fork("LogSoftmax")'])
    shell.run(cell)
    assert shell.run("mine.edits, mine2.edits") == shell.run("(Softmax,), (LogSoftmax,)")
    assert capsys.readouterr().out.count("<variant") == 3


def test_colab_ignores_a_cells_new_text_so_a_fork_is_printed_there(shell, monkeypatch, capsys):
    monkeypatch.setattr(type(shell), "__module__", "google.colab._shell")
    assert shell.run_all(['lab.fork("online")']) == ['lab.fork("online")']
    assert forking.cell("online") in capsys.readouterr().out


def test_a_terminal_gets_every_fork_at_its_next_prompt(shell):
    del shell.get_parent, shell.set_next_input
    shell.run_cell('lab.fork("online"); lab.fork("Softmax")')
    assert "def my_online" in shell.rl_next_input and "class Softmax" in shell.rl_next_input
    shell.run_cell('lab.fork("online")')
    assert "def my_online" in shell.rl_next_input and "class Softmax" not in shell.rl_next_input


@DEVICES
@pytest.mark.parametrize(
    ("given", "ending"),
    [
        ("entropy", "Entropy, operation=entropy"),
        ("entropy.backward", "EntropyBackward, operation=entropy"),
        ("examples.layer_norm", "LayerNorm, operation=layer_norm"),
        ("ns.expectation", "Expectation, operation=expectation"),
        ("ns.entropy", "Entropy, operation=entropy2"),
        ("ns.log_probs.backward", "LogProbsBackward, operation=log_probs"),
        ("spread", "Lambda, operation=spread"),
        ("ns.log_softmax", 'LogSoftmax, operation="log_softmax"'),
    ],
)
def test_a_fork_of_a_formula_names_it(shell, unchecked, where, given, ending):
    shell.run(FORMULA)
    shell.run("from numbasoftmax.lab import examples\nspread = ns.rowwise(lambda x: x - np.min(x))")
    (cell,) = shell.run_all([f"lab.fork({given}, device={where!r})"])
    assert cell.endswith(f"\nmine = lab.library({ending})\nlab.check(mine)")
    assert f"numbasoftmax.{where}." in cell
    mine = shell.run(cell)
    assert mine.device == where
    assert lab.source(mine) == shell.run(f"lab.source({given}, device={where!r})")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("lab.fork()", "name what to fork"),
        ("lab.fork(ns.rowwise(lambda x: x))", "assign it"),
        ("lab.fork(entropy, ns.expectation)", "one formula"),
        ("lab.fork(entropy, device='tpu')", "device"),
        ("lab.fork('row_reduce', device='cpu')", "GPU code"),
    ],
)
def test_what_does_not_fork(shell, call, words):
    shell.run(FORMULA)
    with pytest.raises(ValueError, match=words):
        shell.run(call)


def test_every_part_forks():
    for name in [*RUNGS, *library_parts(), *defined_in(pieces), "numbasoftmax"]:
        assert lab.source(name) and compile(forking.cell(name), name, "exec")


@DEVICES
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.thorough) for name in [*GRAPHS, *named_graphs()]]
)
def test_a_fork_of_a_built_in_operation_passes_its_check(shell, where, name):
    report = shell.run(forking.cell(getattr(ns, name, name), device=where))
    assert report, report


@DEVICES
@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("ns.cross_entropy", "0.0, loss)", "0.0, 2 * loss)"),
        ("ns.cross_entropy_with_grad", "0.0, loss)", "0.0, 2 * loss)"),  # not the gradient
        ("'Total'", "total + 0.0", "total + 1.0"),
        ("'LabelWeight'", "total + 0.0", "total + 1.0"),
        ("ns.softmax_dropout_backward", "* centred", "* 2.0 * centred"),
    ],
)
def test_the_check_of_a_fork_judges_what_was_edited(shell, where, name, right, wrong):
    report = shell.fork(f"{name}, device='{where}'")
    assert report, report
    report = shell.fork(f"{name}, device='{where}'", right, wrong)
    assert report.summary.startswith("is wrong"), report


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_fork_of_a_function_is_the_class_that_it_runs(shell, unchecked, name):
    mine = shell.run(forking.cell(getattr(ns, name)))
    launches = mine.code(case_for([mine], (64, 64), "float32"), H100)
    assert any(dict(code.link.args[0].settings).get("OP") is mine.edits[0] for code in launches)


def test_a_cpu_edit_is_held_to_its_formula_and_serves_no_other_kernel(shell, monkeypatch):
    monkeypatch.setattr(checking, "WIDTHS", (7,))
    shell.run("@ns.rowwise\ndef energy(x):\n    return np.mean(x * x)")
    report = shell.fork("energy, device='cpu'", "(x * x,)", "(x * x * x,)")
    assert f"is wrong on {open_device('cpu').name}" in report.summary and report.shape == (1, 1)
    with pytest.raises(ValueError, match="needs another Energy"):
        shell.run("lab.run(mine, [[1.0, 2.0]], mask=np.array([True, False]))")


def test_a_cpu_edit_is_never_stale_nor_on_disk_nor_in_other_calls(shell, tmp_path, monkeypatch):
    x = np.zeros((1, 2), "float32")
    assert ns.softmax(x)[0, 0] == 0.5
    monkeypatch.setenv("NUMBASOFTMAX_CACHE_DIR", str(tmp_path / "cache"))
    cell = definitions(forking.cell(ns.softmax, device="cpu"))
    shell.run(re.sub(r"return (.*)\s*\Z", r"return changed(\1)", cell))

    def first():
        return lab.run(lab.library(shell.user_ns["Softmax"]), x)[0, 0]

    for text, value in [
        ("def changed(y): return y * SCALE\nSCALE = 2.0", 1),
        ("SCALE = 4.0", 2),
        ("def changed(y): return y + SCALE", 4.5),
    ]:
        shell.run(text)
        assert first() == value
    assert snapshot(shell.user_ns["Softmax"]) is snapshot(shell.user_ns["Softmax"])
    assert ns.softmax(x)[0, 0] == 0.5
    assert not (tmp_path / "cache").exists()


def test_explain_takes_a_formula_and_its_gradient():
    x, gain = (4096, 1024), (1024,)
    assert len(lab.explain(examples.entropy, x, (8, 8), x)) == 3
    assert len(lab.explain(examples.rms_norm, x, gain)) == 1
    assert len(lab.explain(x, function=examples.kl_divergence)) == 1
    assert len(lab.explain(examples.focal_loss, normal((4, 8)), label=0, device="cpu")) == 1
    with_dy = lab.explain(examples.rms_norm.backward, x, x, gain)
    assert with_dy.equals(lab.explain(examples.rms_norm.backward, x, gain)) and len(with_dy) == 2
    assert with_dy.caption.startswith("rms_norm.backward")


def contrast(ink, paper):
    def luminance(colour):
        channels = np.frombuffer(bytes.fromhex(colour), "uint8") / 255
        return ((channels + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722] + 0.05

    return max(luminance(ink) / luminance(paper), luminance(paper) / luminance(ink))


def test_a_listing_keeps_its_lines_and_is_coloured_for_both_themes():
    for text, least in (lab.diff("warp_shuffles", "online"), 3), (lab.source("online"), 4):
        html = text._repr_html_()
        assert "white-space: pre;" in html and "overflow: auto" in html
        assert unescape(re.sub("<.*?>", "", html)).strip() == text.strip()
        inks = set(re.findall(r"color: #(\w{6})", html))
        assert len(inks) >= least and "background" not in html
        assert min(contrast(ink, paper) for ink in inks for paper in ("ffffff", "111111")) > 4


def test_a_long_verdict_is_whole_and_wraps(monkeypatch):
    shown, verdict = [], "is wrong, " * 100
    monkeypatch.setattr(display, "display", lambda data, raw: shown.append(data))
    display.Table.of({"mine": {"verdict": verdict}})._ipython_display_()
    assert all(verdict.strip() in text for text in shown[0].values())
    assert "pre-wrap" in shown[0]["text/html"] and "min-width" in shown[0]["text/html"]
    for message in display.Text(verdict), checking.Report("mine", "is wrong.", verdict):
        assert "pre-wrap; word-break: normal" in message._repr_html_()


@pytest.mark.parametrize(("columns", "tables"), [(5, 1), (6, 2), (12, 3)])
def test_a_wide_table_is_shown_in_bands_that_each_name_the_rows(monkeypatch, columns, tables):
    shown, row = [], {f"measure_{k:02}": k for k in range(columns)}
    monkeypatch.setattr(display, "display", lambda data, raw: shown.append(data["text/html"]))
    display.Table.of({"my_warp_softmax": row})._ipython_display_()
    assert shown[0].count("<table") == shown[0].count("my_warp_softmax") == tables
    assert re.findall(r"measure_\d+", shown[0]) == list(row)
