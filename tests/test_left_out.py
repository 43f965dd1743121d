"""A run ends by saying which tests it did not run, and why."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = """
import pytest

def test_runs(): pass
def test_unwanted(): pass

@pytest.mark.thorough
@pytest.mark.parametrize("n", range(3))
def test_long(n): pass

@pytest.mark.soak
def test_soak(): pass

@pytest.mark.parametrize("device", [], indirect=True)
def test_on_a_gpu(device): pass

@pytest.mark.parametrize("n", range(2))
def test_skips(n): pytest.skip("too wide")
"""


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_run_counts_what_it_did_not_run_by_reason(tmp_path, workers):
    for name in "conftest.py", "left_out.py":
        shutil.copy(Path(__file__).with_name(name), tmp_path)
    (tmp_path / "test_suite.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "-qrs", "-n", workers, "-k", "not unwanted"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert [line.strip("= ") for line in output.splitlines()[-7:-1]] == [
        "not run: 5 left out, 3 skipped",
        "3 left out: marked thorough; run with --thorough",
        "1 left out: marked soak; run with -m soak",
        "1 left out: not chosen by your options",
        "2 skipped: too wide",
        "1 skipped: needs a GPU",
    ]
