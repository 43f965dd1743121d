"""The folder of results and figures is shared: with other runs, and with the user's own files."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import Timeout
from PIL import Image

from numbasoftmax.__main__ import main
from numbasoftmax.lab import results
from numbasoftmax.lab.bench import run
from numbasoftmax.lab.files import locked
from numbasoftmax.lab.results import Store, read

ROWS = [replace(r, hardware="Chip") for r in read(Path(__file__).parent / "data/results_v1.csv")]
NOTICE = (
    "<!-- Written by `numbasoftmax figures` from data/*.csv. -->\n"  # as release 0.1.0 wrote it
)
FILES = ["README.md", "chip.md", "chip.png", "cpu.png"]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command on a chip whose results are stored, and returns what it printed."""
    Store(tmp_path / "data", "Chip").add(ROWS)
    chip = type("Chip", (), {"name": "Chip", "kind": "cpu"})
    monkeypatch.setattr("numbasoftmax.__main__.open_device", lambda kind: chip)
    monkeypatch.setattr(run, "benchmark", lambda *work, **options: ROWS)

    def call(name):
        assert main([name, "--out", str(tmp_path)]) == 0
        return capsys.readouterr().out

    return call


def unsigned_picture(path):
    """In the form of release 0.1.0's."""
    Image.new("RGBA", (1100, 9)).save(path, dpi=(110, 110))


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
    unsigned_picture(tmp_path / "cpu.png")
    before = {file: (tmp_path / file).read_bytes() for file in FILES}
    said = command(name)
    assert before == {file: (tmp_path / file).read_bytes() for file in FILES}
    assert all(f"Kept {tmp_path / file}" in said for file in files)


def test_our_own_files_are_replaced_until_the_user_takes_one_over(command, tmp_path):
    for page, picture in ("README.md", "cpu.png"), ("chip.md", "chip.png"):
        (tmp_path / page).write_text(f"{NOTICE}\n![A finding]({picture})\n")
        unsigned_picture(tmp_path / picture)
    said = command("figures")
    assert all(f"Wrote {tmp_path / file}" in said for file in FILES)

    (tmp_path / "chip.md").unlink()  # a signed picture needs no page
    Image.new("RGB", (9, 9)).save(tmp_path / "cpu.png")
    said = command("figures")
    assert f"Wrote {tmp_path / 'chip.png'}" in said and f"Kept {tmp_path / 'cpu.png'}" in said
    assert "cpu.png" not in (tmp_path / "README.md").read_text(encoding="utf-8")
