"""Installed, it is whole: the wheel has the notebooks, and the command hands them out."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import numbasoftmax as ns
from numbasoftmax.__main__ import main

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(path.name for path in ROOT.glob("notebooks/*.ipynb"))


def test_the_wheel_is_whole_and_carries_no_litter(tmp_path, monkeypatch):
    build_wheel = pytest.importorskip("hatchling.build").build_wheel
    project, site = tmp_path / "project", tmp_path / "site"
    for folder in "numbasoftmax", "notebooks", "figures/data":
        shutil.copytree(ROOT / folder, project / folder)
        (project / folder / ".numbasoftmax.lock").touch()
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, project)
    shutil.copytree(
        ROOT / "notebooks", project / "notebooks/.ipynb_checkpoints", dirs_exist_ok=True
    )
    monkeypatch.chdir(project)
    name = build_wheel(str(tmp_path))
    assert name.startswith(f"numbasoftmax-{ns.__version__}-")
    with zipfile.ZipFile(tmp_path / name) as wheel:
        wheel.extractall(site)
    assert not list(site.rglob(".*"))
    assert list(site.glob("numbasoftmax/lab/recorded/*.csv"))

    program = (
        "from numbasoftmax.__main__ import main; main(['notebooks', 'to']); main(['--version'])"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=site, text=True)
    assert sorted(path.name for path in (site / "to").iterdir()) == NOTEBOOKS
    assert printed.endswith(f"\nnumbasoftmax {ns.__version__}\n")


def test_copying_the_notebooks_overwrites_nothing(tmp_path, capsys):
    mine, link = (tmp_path / name for name in NOTEBOOKS[:2])
    mine.write_text("mine")
    link.symlink_to(tmp_path / "elsewhere")
    assert main(["notebooks", str(tmp_path)]) == 0
    assert mine.read_text() == "mine" and not (tmp_path / "elsewhere").exists()
    assert capsys.readouterr().out.count("Kept") == 2
    assert main(["notebooks", str(mine)]) == 2
