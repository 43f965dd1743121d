"""The results store: its format, what a run replaces, and files that went through other hands."""

import csv
import io
from dataclasses import replace
from pathlib import Path

import pytest

from numbasoftmax.lab import results
from numbasoftmax.lab.results import LOCK, Store, Unreadable, read, read_folder

VERSION_1 = Path(__file__).parents[1] / "stored" / "results_v1.csv"
TEXT = VERSION_1.read_text()
HARDWARE = "AMD EPYC (znver5), 2 threads"


def saved_again(edit=lambda cells: cells, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(map(edit, csv.reader(io.StringIO(TEXT))))
    return text.getvalue()


def numbers_as(form):
    return lambda cells: [form(int(cell)) if cell.isdigit() else cell for cell in cells]


def test_format_1_reads():
    first, *others = read(VERSION_1)
    assert (first.hardware, first.case) == (HARDWARE, "softmax float32 4096x128 out")
    assert (first.nanoseconds, first.least_bytes, first.peak_bytes) == (89395, 4194304, None)
    assert [row.nanoseconds for row in others if row.status == "skipped"] == [None] * 3


def test_format_1_is_written_back_unchanged(tmp_path):
    store = Store(tmp_path, HARDWARE)
    store.add(read(VERSION_1))
    assert store.path.read_text() == TEXT


SPREADSHEETS = {
    "byte order mark and CRLF": "\ufeff" + saved_again(),
    "semicolons": saved_again(delimiter=";"),
    "tabs": saved_again(delimiter="\t"),
    "everything quoted": saved_again(quoting=csv.QUOTE_ALL),
    "columns moved, one added": saved_again(lambda cells: ["mine", *cells[::-1]]),
    "a title and a comment": f"sep=,\nMy runs; all of them\n\n{TEXT}2027, fan was off\n",
    "empty rows": TEXT + ",,,\n\n",
    "thousands": saved_again(numbers_as("{:,}".format)),
    "decimal commas": saved_again(numbers_as("{},00".format), delimiter=";"),
    "scientific": saved_again(numbers_as("{:.9E}".format)),
}


@pytest.mark.parametrize("text", SPREADSHEETS.values(), ids=SPREADSHEETS)
def test_a_file_still_reads_after_a_spreadsheet_saved_it(tmp_path, text):
    (path := tmp_path / "saved.csv").write_bytes(text.encode())
    assert read(path) == read(VERSION_1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x89PNG\xff\x00", "not UTF-8"),
        (b"a,b\n1,2\n", "line 1: there is no 'format'"),
        (b"a note of my own\n", "line 1: there is no 'format'"),
        (TEXT.replace("\n1,", "\n2,").encode(), "the format is '2'"),
        (TEXT.replace("89395", "fast").encode(), "line 2: nanoseconds is 'fast'"),
        (TEXT.replace("89395", "").encode(), "no time"),
        (TEXT[:300].encode(), "line 2"),
    ],
)
def test_an_unreadable_file_gets_one_line_and_is_left_alone(tmp_path, content, message):
    (path := tmp_path / "chip.csv").write_bytes(content)
    with pytest.raises(Unreadable, match=message) as caught:
        Store(tmp_path, "Chip")
    assert "chip.csv" in str(caught.value) and "\n" not in str(caught.value)
    assert path.read_bytes() == content


def test_a_run_replaces_only_the_same_cases_of_the_same_machine(tmp_path):
    old = read(VERSION_1)
    theirs = [replace(row, hardware="Another chip") for row in old]
    Store(tmp_path, HARDWARE).add(old)
    Store(tmp_path, "Another chip").add(theirs)
    again = replace(old[0], nanoseconds=7)
    Store(tmp_path, HARDWARE).add([again])
    kept = [row for row in old if row.case != again.case]
    assert read_folder(tmp_path) == [again, *kept, *theirs]


def edited(tmp_path, text):
    (store := Store(tmp_path, HARDWARE)).path.write_bytes(text.encode())
    return store


@pytest.mark.parametrize("text", SPREADSHEETS.values(), ids=SPREADSHEETS)
def test_a_new_case_leaves_every_other_byte_as_it_was(tmp_path, text):
    old, store = read(VERSION_1), edited(tmp_path, text)
    store.add([new := replace(old[0], case="new")])
    assert store.path.read_bytes().startswith(text.encode()) and read(store.path) == [*old, new]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_case_that_is_measured_again_keeps_the_users_cells_and_rows(tmp_path, delimiter):
    def lines(text):
        return list(csv.reader(io.StringIO(text), delimiter=delimiter))

    def with_remarks(cells):
        mine = "Date" if cells[0] == "format" else "=B2/1000" if "SciPy" not in cells else ""
        return [mine, *cells[::-1], *["beyond the header", "a\nb"] * ("copy" in cells)]

    header, *rows = lines(saved_again(with_remarks, delimiter=delimiter))
    own = [cell.replace("PyTorch", "my kernel") for cell in rows[1]]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(
        [["A title"], header, own, *rows]
    )
    store, (ours, *_, copy) = edited(tmp_path, text.getvalue()), read(VERSION_1)[:6]
    store.add([replace(ours, nanoseconds=7), replace(copy, nanoseconds=5)])

    after = lines(store.path.read_text())
    assert after[:3] == [["A title"], header, own] and after[8:] == rows[6:]
    assert [row[0] for row in after[3:8]] == ["=B2/1000"] * 5
    assert after[7][-2:] == ["beyond the header", "a\nb"]
    times = {row.contender: row.nanoseconds for row in read(store.path)[1:6]}
    assert times == {
        "numbasoftmax": 7,
        "PyTorch": None,
        "ONNX Runtime": None,
        "JAX": None,
        "copy": 5,
    }


@pytest.mark.parametrize("before", ["ok", "failed"])
@pytest.mark.parametrize("after", ["ok", "failed", "absent"])
def test_a_note_outlives_its_measurement(tmp_path, before, after):
    ours, peer, *_ = read(VERSION_1)
    store = Store(tmp_path, HARDWARE)
    store.add([ours, replace(peer, status=before, note="fan was off")])
    again = replace(peer, status=after, note="why" if after == "failed" else "")
    for _ in range(2):
        Store(tmp_path, HARDWARE).add([ours] if after == "absent" else [ours, again])
    assert store.path.read_text().count("fan was off") == 1
    assert read(store.path)[1].status == after.replace("absent", "skipped")


def test_a_peer_that_the_user_timed_by_hand_stays(tmp_path):
    ours, peer, *_ = read(VERSION_1)
    (store := Store(tmp_path, HARDWARE)).add([ours, by_hand := replace(peer, versions="")])
    store.add([ours])
    assert read(store.path) == [ours, by_hand]


def test_a_linked_file_stays_linked_and_private(tmp_path):
    (real := tmp_path / "elsewhere.txt").write_text(TEXT)
    real.chmod(0o600)
    (store := Store(tmp_path, HARDWARE)).path.symlink_to(real)
    store.add([new := replace(read(VERSION_1)[0], case="new")])
    assert read(real)[-1] == new and real.stat().st_mode & 0o777 == 0o600


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    old = read(VERSION_1)
    store = Store(tmp_path, HARDWARE)
    store.add(old)

    def interrupt(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(csv, "writer", interrupt)
    with pytest.raises(KeyboardInterrupt):
        store.add([replace(old[0], nanoseconds=7)])
    assert set(tmp_path.iterdir()) == {store.path, tmp_path / LOCK} and read(store.path) == old


def test_the_recorded_results_read_and_name_no_path():
    assert results.recorded().is_dir()
    assert not [row for row in read_folder(results.recorded()) if "/" in row.case + row.hardware]
