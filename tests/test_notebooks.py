"""Every notebook runs from top to bottom, with or without a GPU."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from numbasoftmax import compile_thread, lab
from numbasoftmax.lab import examples

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
MEANT_TO_FAIL = {"07_your_own_kernel": 1}  # checks of a kernel that the notebook then mends
AFRESH = "import gc; gc.set_threshold(50_000, 20, 100)\n%reset -f"


def assert_clean(path, notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    texts = [output.data.get("text/plain", "") for output in outputs if "data" in output]
    faults = ("is wrong", "wrong:", "failed:", "does not compile")
    found = [text for text in texts if any(fault in text for fault in faults)]
    assert not re.search(r"(?<![\w.])/(home|tmp|Users|opt|root)/", str(outputs))
    assert len(found) == MEANT_TO_FAIL.get(path.stem, 0), found


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """One kernel for all, since importing and starting the compilers takes most of the time."""
    folder = str(tmp_path_factory.mktemp("notebooks"))
    variables = os.environ | {
        "IPYTHONDIR": folder,
        "OMP_WAIT_POLICY": "passive",  # spinning is slow beside other tests
        "HF_HUB_OFFLINE": "1",  # so the language model is the small one
        "HF_HUB_CACHE": folder,
    }
    client = NotebookClient(new_notebook(), timeout=600)
    with client.setup_kernel(env=variables, cwd=folder):
        yield client


@each_notebook
def test_a_notebook_runs(path, client):
    client.nb = notebook = nbformat.read(path, 4)
    notebook.cells.insert(0, new_code_cell(AFRESH))
    client.execute(cleanup_kc=False)
    assert_clean(path, notebook)


@pytest.mark.parametrize(
    ("notebook", "fork", "words"),
    [
        ("01_tour", "warp_softmax", "shifted = values[k] - row_max"),
        ("01_tour", "warp_softmax", "lane * width"),
        ("03_log_softmax", "LogSoftmax", "log_total(total, rest)"),
        ("10_formula", examples.entropy, "weighted(total, fall)"),
    ],
)
def test_what_a_notebook_says_to_change_is_in_the_fork(notebook, fork, words):
    (path,) = [path for path in NOTEBOOKS if path.stem == notebook]
    assert f"`{words}`" in "".join(cell.source for cell in nbformat.read(path, 4).cells[-2:])
    assert words in lab.source(fork)


@each_notebook
def test_a_stored_output_says_so_and_from_where(path):
    for outputs in filter(None, (cell.get("outputs") for cell in nbformat.read(path, 4).cells)):
        assert re.match(r"Stored output, from \w+", outputs[0].data["text/plain"])
        assert not [o for o in outputs if compile_thread.MESSAGE in o.get("text", "")]


@each_notebook
def test_a_notebook_is_stored_with_its_results(path):
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in o.get("data", ()) for cell in cells for o in cell.outputs)
    assert_clean(path, notebook)
