"""IPython behind a front end like JupyterLab, which heeds one request for input a cell."""

import pytest


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """`run(text)` gives a cell's value, and `run_all(cells)` the cells as they stand afterwards.

    `fork(arguments, old, new)` forks, edits and runs a cell.
    """
    from IPython.core.interactiveshell import InteractiveShell

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell.instance()

    def run(text):
        request, cells = {"content": {"code": text}}, [text]
        shell.get_parent = lambda: request

        def set_next_input(new, replace=False):
            cells[:] = [new] if replace else [text, new]

        shell.set_next_input = set_next_input
        outcome = shell.run_cell(text, store_history=True)
        outcome.raise_error()
        return outcome.result, cells

    def fork(arguments, old="", new=""):
        (cell,) = shell.run_all([f"lab.fork({arguments})"])
        assert old in cell
        return shell.run(cell.replace(old, new))

    shell.run, shell.fork = lambda text: run(text)[0], fork
    shell.run_all = lambda cells: [after for cell in cells for after in run(cell)[1]]
    shell.run("import numpy as np\nimport numbasoftmax as ns\nfrom numbasoftmax import lab")
    yield shell
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()
