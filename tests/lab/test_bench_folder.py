"""The folder of results and figures is shared: with other runs, and with the user's own files."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import Timeout
from PIL import Image

from numbasoftmax.__main__ import main
from numbasoftmax.lab import results
from numbasoftmax.lab.bench import pages, run
from numbasoftmax.lab.devices import Cpu
from numbasoftmax.lab.results import Store, locked, read

ROWS = [
    replace(r, hardware="Chip") for r in read(Path(__file__).parents[1] / "stored/results_v1.csv")
]
FILES = ["README.md", "chip.md", "chip.png", "cpu.png"]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command on a chip whose results are stored, and returns what it printed."""
    Store(tmp_path / "data", "Chip").add(ROWS)
    chip = Cpu()
    chip.name = "Chip"
    monkeypatch.setattr(run, "compile_ahead", lambda *work, **options: None)
    monkeypatch.setattr("numbasoftmax.__main__.open_device", lambda kind: chip)
    monkeypatch.setattr(run, "benchmark", lambda *work, **options: ROWS)

    def call(name):
        assert main([name, *["--suite", "core"] * (name == "bench"), "--out", str(tmp_path)]) == 0
        return capsys.readouterr().out

    return call


def test_runs_at_once_keep_each_others_rows(tmp_path):
    stores = [Store(tmp_path, "Chip") for _ in range(4)]
    rows = [replace(ROWS[0], case=f"case {n}") for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: stores[n % 4].add([rows[n]]), range(40)))
    assert set(read(stores[0].path)) == set(rows)


@pytest.mark.parametrize("name", ["bench", "figures"])
def test_pages_are_made_from_results_read_under_the_lock(command, tmp_path, monkeypatch, name):
    def is_held():
        try:
            with locked(tmp_path).acquire(blocking=False):
                return False
        except Timeout:
            return True

    held = []
    monkeypatch.setattr(results, "read", lambda path: held.append(is_held()) or read(path))
    monkeypatch.setattr("numbasoftmax.lab.bench.pages._write_picture", lambda *_: {})
    command(name)
    assert held[-1]


@pytest.mark.parametrize(("name", "files"), [("figures", FILES), ("bench", FILES[1:3])])
def test_a_users_files_are_kept_and_named(command, tmp_path, name, files):
    (tmp_path / "README.md").write_text("# Mine\n\n![Mine](cpu.png)\n")
    (tmp_path / "chip.md").write_bytes(b"\xff not UTF-8")
    (tmp_path / "chip.png").write_text("not a picture")
    Image.new("RGB", (9, 9)).save(tmp_path / "cpu.png")
    before = {file: (tmp_path / file).read_bytes() for file in FILES}
    said = command(name)
    assert before == {file: (tmp_path / file).read_bytes() for file in FILES}
    assert all(f"Kept {tmp_path / file}" in said for file in files)


def test_our_own_files_are_replaced_until_the_user_edits_one(command, tmp_path):
    command("figures")
    page, index, picture = (tmp_path / name for name in ("chip.md", "README.md", "cpu.png"))
    page.write_bytes(page.read_bytes().replace(b"\n", b"\r\n"))  # as Git does on Windows
    assert "Kept" not in command("figures")

    page.write_bytes(page.read_bytes().replace(b"## Runs", b"The fan was off.\n## Runs"))
    index.write_bytes(index.read_bytes() + b"My conclusion\n")
    Image.new("RGB", (9, 9)).save(picture)
    before = [path.read_bytes() for path in (page, index, picture)]
    said = command("figures")
    assert before == [path.read_bytes() for path in (page, index, picture)]
    assert said.count("Kept") == 3 and f"Wrote the plot {tmp_path / 'chip.png'}" in said


def test_a_file_of_ours_with_no_digest_is_set_aside(command, tmp_path):
    command("bench")
    for suffix in ".md", ".png":
        path = tmp_path / f"chip{suffix}"
        path.write_bytes(old := path.read_bytes().rpartition(pages.SEAL)[0] + b"perhaps an edit")
        (tmp_path / f"chip.earlier1{suffix}").write_text("taken")
        assert "Kept" not in command("bench")
        assert (tmp_path / f"chip.earlier2{suffix}").read_bytes() == old
