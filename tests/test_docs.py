"""The manual: its examples run, the code that it quotes is current, and its links lead somewhere.

`test_gpu_plan.py` runs the hand-written operation in `gpu.md`.
"""

import functools
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import assert_close

import numbasoftmax as ns
from numbasoftmax import reference
from numbasoftmax.graph import definitions, tracing
from numbasoftmax.graph.rounds import schedule
from numbasoftmax.lab import examples

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
each_page = pytest.mark.parametrize("page", PAGES)
# Where a page's file names may start, besides the repository and the package.
FOLDERS = {
    "benchmarks": ("lab",),
    "cpu": ("cpu",),
    "gpu": ("gpu", "gpu/strategies"),
    "workbench": ("lab",),
}


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", text_of(page), re.DOTALL)


def prose_of(path):
    return re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)


@functools.cache
def run(page):
    """The names that the page leaves. Generated classes are quoted, and a fork needs a notebook."""
    names = {"__name__": "manual"}
    for number, block in enumerate(blocks_of(page), 1):
        if not block.startswith("class ") and "lab.fork" not in block:
            exec(compile(block, f"block {number} of {PAGES[page].name}", "exec"), names)
    return names


def test_cpu_the_readme():
    names = run("README")
    assert_close(names["nats"], ns.entropy.reference(names["x"]))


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
    ("name", "rounds"),
    {
        "entropy": 1,
        "rms_norm": 1,
        "layer_norm": 2,
        "focal_loss": 1,
        "gumbel_softmax": 1,
        "sink_softmax": 1,
    }.items(),
)
def test_cpu_a_formula_is_the_benchmarks(name, rounds):
    shown, timed = run("formulas")[name], getattr(examples, name)
    assert shown.graph().results == timed.graph().results
    assert shown.function.__kwdefaults__ == timed.function.__kwdefaults__
    assert len(schedule(shown.graph(), False).rounds) == rounds


def test_the_limits_of_a_formula():
    limits = text_of("formulas").partition("## Limits")[2]
    assert list(map(int, re.findall(r"\| (\d+) \|", limits))) == [
        definitions.MOST_ROWS,
        definitions.MOST_VALUES,
        definitions.MOST_RESULTS,
        definitions.MOST_REDUCTIONS,
        definitions.MOST_ROUNDS,
        tracing.MOST_STEPS,
    ]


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
