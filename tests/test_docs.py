"""The manual: its examples run, the code that it quotes is current, and its links lead somewhere.

`test_gpu_plan.py` runs the hand-written operation in `gpu.md`.
"""

import functools
import inspect
import re
import shutil
import textwrap
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import assert_close

import numbasoftmax as ns
from numbasoftmax import reference
from numbasoftmax.cpu import language as cl
from numbasoftmax.gpu import language as gl
from numbasoftmax.graph import definitions, nodes, tracing
from numbasoftmax.graph.rounds import schedule
from numbasoftmax.lab import examples
from numbasoftmax.lab.ladder import warp
from numbasoftmax.lab.workbench.library import named_graphs

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
each_page = pytest.mark.parametrize("page", PAGES)
# Where a page's file names may start, besides the repository and the package.
FOLDERS = {
    "benchmarks": ("lab",),
    "cpu": ("cpu",),
    "gpu": ("gpu", "gpu/strategies"),
    "workbench": ("lab",),
}
# Blocks that do not run alone: quoted kernels and classes, and forks, which need a notebook.
NOT_RUN = re.compile(r"\A(class|row_max|slice) |^(lab\.fork\(|@gl\.operation)", re.MULTILINE)


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", text_of(page), re.DOTALL)


def prose_of(path):
    return re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)


@functools.cache
def run(page):
    """The names that the page's examples leave."""
    names = {"__name__": "manual"}
    for number, block in enumerate(blocks_of(page), 1):
        if not NOT_RUN.search(block):
            exec(compile(block, f"block {number} of {PAGES[page].name}", "exec"), names)
    return names


def test_cpu_the_readme():
    names = run("README")
    assert_close(names["nats"], ns.entropy.reference(names["x"]))


def test_the_readme_quotes_the_warps_softmax():
    quoted = blocks_of("README")[0]
    assert quoted.count("warp_reduce(") == 2
    assert textwrap.indent(quoted, "    ") in inspect.getsource(warp)


def test_cpu_the_api():
    assert_close(run("api")["y"].sum(-1), np.ones(8))


def test_cpu_the_functions_of_logits():
    names = run("logits")
    assert_close(names["log_p"], reference.log_softmax(names["student"]).diagonal())


def test_cpu_sampling():
    names = run("sampling")
    assert_close(names["log_p"], names["scored"], 1)


def test_cpu_the_formulas():
    names = run("formulas")
    assert_close(names["nats"], names["exact"])
    np.testing.assert_allclose(names["logits"].grad, names["grad"], atol=1e-6)
    assert blocks_of("formulas")[-1].strip() == names["source"]


@pytest.mark.parametrize(
    "name", ["entropy", "rms_norm", "layer_norm", "focal_loss", "gumbel_softmax", "sink_softmax"]
)
def test_cpu_a_formula_is_the_benchmarks_and_has_the_rounds_that_the_page_says(name):
    shown, timed = run("formulas")[name], getattr(examples, name)
    assert shown.graph().results == timed.graph().results
    assert shown.function.__kwdefaults__ == timed.function.__kwdefaults__
    # A GPU merges its threads' means and squares online. The CPU takes a pass for each.
    on_gpu, on_cpu = (len(schedule(shown.graph(), False, online=on).rounds) for on in (True, False))
    assert (on_gpu, on_cpu) == (1, 2 if name == "layer_norm" else 1)


def test_the_limits_of_a_formula():
    limits = re.findall(r"\| ([\d,]+) \|", text_of("limits"))
    assert [int(each.replace(",", "")) for each in limits] == [
        definitions.MOST_ROWS,
        definitions.MOST_VALUES,
        definitions.MOST_RESULTS,
        definitions.MOST_REDUCTIONS,
        definitions.MOST_ROUNDS,
        nodes.MOST_SELECTED,
        tracing.MOST_STEPS,
    ]


@pytest.mark.thorough
def test_cpu_pytorch():
    names = run("torch")
    assert names["logits"].grad.any() and names["gain"].grad.any()


@pytest.mark.thorough
def test_cpu_the_head():
    names = run("head")
    assert names["hidden"].grad.any() and names["head"].weight.grad.any()


def test_exporting_writes_both_files():
    folder = run("exporting")["folder"]
    assert sorted(path.name for path in folder.iterdir()) == ["rms_norm.py", "rms_norm_backward.py"]
    shutil.rmtree(folder)


@pytest.mark.parametrize("page", ["cpu", "gpu", "limits"])
def test_a_pages_first_example_gets_the_plan_that_it_names(page):
    call, strategy = re.search(r'^(lab\.explain\(.*\))  #.*?"(\w+)"', text_of(page), re.M).groups()
    on_hopper = {} if page == "cpu" else {"architecture": "sm_90"}
    lab = types.SimpleNamespace(explain=functools.partial(run(page)["lab"].explain, **on_hopper))
    assert eval(call, {"ns": ns, "lab": lab})["strategy"].item() == strategy


def test_cpu_the_divergence_in_place_of_pytorchs():
    names = run("migrating")
    torch.testing.assert_close(names["after"], names["before"])


def test_the_upgrade_tables_name_what_exists():
    """Each helper, type and setting, in the column of what to write now."""
    tables = text_of("CHANGELOG").partition("| Helper, also")[2]
    now = " ".join(line.split(" | ")[-1] for line in tables.splitlines()[1:])
    known = {*vars(gl), *vars(cl), *named_graphs(), "tile"}
    assert len(names := set(re.findall(r"`(\w+)[`(]", now))) > 50
    assert names - known == set()


def test_cpu_the_recipe_for_an_unsorted_index():
    names = run("migrating")
    scores, index = names["scores"], names["index"]
    for node in range(names["nodes"]):
        edges = index == node
        torch.testing.assert_close(names["weights"][edges], scores[edges].softmax(0))


@pytest.mark.parametrize("page", ["api", "logits", "sampling"])
def test_each_signature_is_real(page):
    """A page may leave a keyword to another page."""
    rows = re.findall(r"^\| `(\w+)\(([^`]*)\)` \|", text_of(page), re.MULTILINE)
    assert rows
    for name, listed in rows:
        real = inspect.signature(getattr(ns, name)).parameters
        if "..." not in listed:
            for shown in inspect.signature(eval(f"lambda {listed}: 0")).parameters.values():
                assert shown == real[shown.name].replace(annotation=shown.empty), name


@each_page
def test_each_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose_of(PAGES[page])):
        file, _, anchor = link.partition("#")
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in anchors, link


@each_page
def test_each_source_file_exists(page):
    starts = [ROOT, *(ROOT / "numbasoftmax" / each for each in ("", *FOLDERS.get(page, ())))]
    names = re.findall(r"`([\w./]+(?:\.py|/))`", prose_of(PAGES[page]))
    assert [name for name in names if not any((start / name).exists() for start in starts)] == []
