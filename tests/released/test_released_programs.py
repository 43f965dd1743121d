"""What a user copied from a release still runs: its docs, its notebooks and its forked cells."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from cases import assert_close, float32, normal
from pinned import lines, sections

from numbasoftmax import lab, reference

PROGRAMS = sections("programs.txt")
# A title lists every argument of `lab.fork` that wrote the cell.
CELLS = {title.split()[0]: cell for title, cell in sections("cells.txt").items()}
PIECES = [name for name, cell in CELLS.items() if "lab.check(" not in cell]
KINDS = {
    "GPU rung": "register_tile",
    "CPU rung": "plain_loop",
    "the library": "numbasoftmax",
    "device function": "load_logits",
    "strategy kernel": "split_kernel",
    "operation": "LogSoftmaxBackward",
    "loss": "CrossEntropy",
}


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """IPython. `run(cell)` gives the value of the cell's last line."""
    from IPython.core.interactiveshell import InteractiveShell

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setattr("numbasoftmax.lab.workbench.checking.WIDTHS", (1, 33, 1027))
    shell = InteractiveShell.instance()

    def run(cell):
        outcome = shell.run_cell(cell, store_history=True)
        outcome.raise_error()
        return outcome.result

    shell.run = run
    yield shell
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


def definitions(name):
    """A cell without the check that ends it."""
    return CELLS[name].partition("\nlab.check(")[0]


def run(title, **context):
    exec(PROGRAMS[title], context)
    return context


def test_the_first_example():
    names = run("README: arrays")
    loss, grad = reference.cross_entropy_with_grad(names["x"], np.arange(8))
    assert_close(names["loss"], loss)
    np.testing.assert_allclose(names["grad"], grad, rtol=1e-4)


def test_the_pytorch_examples(one_rank):
    names = run("torch: autograd")
    assert not names["weights"].triu(1).any()
    assert names["logits"].grad.any()
    hidden, labels = torch.from_numpy(normal((4, 8))), torch.tensor([0, 3, 9, 1])
    model = torch.nn.Linear(8, 10, bias=False)
    right = torch.nn.functional.cross_entropy(model(hidden), labels)
    (gradient,) = torch.autograd.grad(right, model.weight)
    context = {"nst": names["nst"], "labels": labels, "model": model, "tokens": hidden}
    context |= {"hidden": hidden, "my_rows_of_the_output_matrix": model.weight}
    for title in "torch: sharded", "torch: temporary logits":
        model.zero_grad()
        loss = run(title, tensor_parallel_group=dist.group.WORLD, **context)["loss"]
        torch.testing.assert_close((loss, model.weight.grad), (right, gradient))


def test_an_operation_of_ones_own(notebook):
    from numbasoftmax.gpu.simulator import SimulatedArray

    from numbasoftmax.gpu.operations import OPERATIONS

    x = normal((3, 75))
    try:
        notebook.run(PROGRAMS["gpu: Collision"])
        result = notebook.user_ns["collision"](SimulatedArray(x))
    finally:
        OPERATIONS.pop("collision", None)
    np.testing.assert_allclose(result.host, (reference.softmax(x) ** 2).sum(-1), rtol=1e-5)


@pytest.mark.parametrize(
    "title", ["README: workbench", pytest.param("workbench: fork", marks=pytest.mark.thorough)]
)
def test_the_workbench_examples(notebook, title):
    notebook.run(definitions("register_tile"))
    assert any("my_register_tile" in name for name in notebook.run(PROGRAMS[title]).index)


def test_the_naive_kernel_is_caught(notebook):
    report = notebook.run(PROGRAMS["workbench: naive"])
    assert (bool(report), report.shape) == (False, (1, 1))


def test_the_imports_of_the_notebooks():
    for line in lines("imports.txt"):
        exec(line, {})


def test_every_cell_imports_and_defines(notebook):
    start, failures = set(notebook.user_ns), {}
    for name in CELLS:
        notebook.drop_by_id({k: v for k, v in notebook.user_ns.items() if k not in start})
        try:
            notebook.run(definitions(name))
        except Exception as error:
            failures[name] = repr(error)
    assert not failures


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in KINDS.values() else [pytest.mark.thorough])
        for name in CELLS
        if name not in PIECES
    ],
)
def test_a_cell_passes_its_check(notebook, name):
    report = notebook.run(CELLS[name])
    assert report, report


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n == "block_max" else [pytest.mark.thorough]) for n in PIECES],
)
def test_a_forked_piece_serves_a_forked_rung(notebook, name):
    rungs = [cell for cell in CELLS.values() if "@lab.kernel" in cell and f" {name}(" in cell]
    text, _, check = (rungs or [CELLS["register_tile"]])[0].rpartition("\n")
    for cell in text, CELLS[name]:
        notebook.run(cell)
    report = notebook.run(check)
    assert report, report


def test_an_edit_of_a_cell_takes_effect(notebook):
    notebook.run(definitions("Softmax").replace("return exps * factor", "return exps * factor * 2"))
    assert lab.run(notebook.user_ns["mine"], np.zeros(2, float32)).tolist() == [1, 1]
