"""Tables and figures, drawn from made-up times whose findings are known."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from numbasoftmax.__main__ import main
from numbasoftmax.lab import results
from numbasoftmax.lab.bench import figures, pages, suites
from numbasoftmax.lab.results import COPY, OURS, Store, comparisons
from numbasoftmax.lab.timing import blank

SLOWDOWN = {COPY: 1.0, OURS: 1.25}  # and 2.5 for every peer
WEIGHED = ("fused", "training", "logits", "torch", "heads")


def made_up(kind, hardware, *names):
    """The library at 80% of the copy limit and every peer at 40%, in each case of the suites."""
    device = SimpleNamespace(kind=kind, name=hardware)
    rows = []
    for suite, case in suites.select([suites.SUITES[name] for name in names], kind):
        entered = [entry.name for entry in suite.variants if entry.enters(case, kind)]
        for name in dict.fromkeys([OURS, *entered, *[COPY] * (not case.wall)]):
            time = round(case.least_bytes * 4 * SLOWDOWN.get(name, 2.5))
            row = replace(blank(case, device, name), suite=suite.name, nanoseconds=time)
            rows.append(replace(row, peak_bytes=2**20) if suite.name in WEIGHED else row)
    return rows


def finding(name, rows):
    plot = figures.plot_named(name)
    return plot.draw(plot.cases(comparisons(rows)))[1]


def test_the_command_draws_every_figure_and_titles_state_the_data(tmp_path):
    Store(tmp_path / "data", "A card").add(rows := made_up("gpu", "A card", *suites.SUITES))
    Store(tmp_path / "data", "A chip").add(made_up("cpu", "A chip", "core"))
    assert main(["figures", "--out", str(tmp_path)]) == 0
    index = (tmp_path / "README.md").read_text(encoding="utf-8")
    for name in figures.FIGURES:
        assert f"({name}.png)" in index
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert "80% of the copy limit from 8 to 1,048,576 columns" in index
    for name in "hard", "dropout":  # which only `lab.figure` draws
        assert "runs at 80% of the copy limit, 2.00 times as fast as PyTorch" in finding(name, rows)
    assert "The functions of logits run at 80% of the copy limit, 2.00 times as fast" in index
    assert "µs, 2.00 times as fast as PyTorch](sampling.png)" in index
    assert "The fused head takes 0.50 times as long as PyTorch, in 100% of its memory" in index
    assert "takes 0.50 times as long as a bare autograd.Function" in finding("overhead", rows)
    assert "ahead in 0 of 208 random cases" in index
    assert "[A card](a-card.md)" in index
    assert "| 0.80    | 2.00 " in (tmp_path / "a-chip.md").read_text(encoding="utf-8")


def test_titles_admit_losses():
    rows = made_up("gpu", "A card", "cliffs")
    rows[0] = replace(rows[0], nanoseconds=rows[0].nanoseconds * 4)
    assert "ahead in 1 of 208 random cases. Speedup: median 2.00, worst 0.50" in finding(
        "cliffs", rows
    )


def test_training_names_the_size_up_to_which_pytorch_wins():
    rows = [
        replace(row, nanoseconds=1)
        if (row.contender, row.operation) == ("PyTorch", "softmax") and row.elements <= 32 * 50257
        else row
        for row in made_up("gpu", "A card", "training")
    ]
    assert "softmax 2.0 times (PyTorch wins up to 32 rows)" in finding("training", rows)


def test_a_figure_comes_from_one_machine_the_one_with_most_results():
    rows = made_up("gpu", "Few", "core") + made_up("gpu", "Many", "core", "widths")
    cases = figures.FIGURES["headline"].cases(comparisons(rows))
    assert {case.facts.hardware for case in cases} == {"Many"}


def test_among_machines_with_as_many_results_the_newest_is_drawn():
    dates = {"Old": "2026-01-01", "New": "2026-02-01", "Older": "2025-01-01"}
    rows = [replace(r, date=dates[name]) for name in dates for r in made_up("gpu", name, "core")]
    cases = figures.FIGURES["headline"].cases(comparisons(rows))
    assert {case.facts.hardware for case in cases} == {"New"}


@pytest.fixture(scope="module")
def without_peers():
    rows = [*made_up("gpu", "A card", *suites.SUITES), *made_up("cpu", "A chip", "core")]
    return comparisons(row for row in rows if row.contender in SLOWDOWN)


@pytest.mark.parametrize(
    "name", [*figures.FIGURES, "overhead", "hard", "heads", "mixed", "core-cpu"]
)
def test_results_without_peers_still_draw(name, without_peers):
    plot = figures.plot_named(name)
    cases = plot.cases(without_peers)
    drawing = cases and plot.draw(cases)
    assert not drawing or "nan" not in drawing[1]


def test_the_report_shows_scaling_memory_and_who_has_no_time():
    rows = made_up("gpu", "A card", "sequences", "fused")
    absent = {"nanoseconds": None, "note": "a reason"}
    rows[0] = replace(rows[0], status="wrong", **absent)
    rows[1] = replace(rows[1], status="skipped", **absent)
    report = pages.report(rows)
    assert f"- {OURS} was wrong on {rows[0].case}: a reason" in report
    assert "- PyG was skipped in 1 case: a reason" in report
    assert "Peak memory" in report
    scaling = report.split("| Scaling")[1].split("\n\n")[0].splitlines()[2:]
    assert [round(float(line.split("|")[2])) for line in scaling[1:]] == [10, 10, 10]


def test_the_report_shows_what_batch_invariance_costs():
    rows = [
        replace(row, nanoseconds=round(row.nanoseconds * 1.1)) if "invariant" in row.case else row
        for row in made_up("gpu", "A card", "logits")
    ]
    lines = pages.report(rows).split("| Batch-invariant mode")[1].splitlines()[2:]
    assert {line.split("|")[2].strip() for line in lines} == {"1.10"}
    assert {row.contender for row in rows if "invariant" in row.case} == {OURS, COPY}


def test_a_folder_with_no_results_gets_the_recorded_ones(tmp_path, monkeypatch):
    Store(tmp_path / "recorded", "A chip").add(made_up("cpu", "A chip", "dropout"))
    monkeypatch.setattr(results, "recorded", lambda: tmp_path / "recorded")
    assert main(["figures", "--out", str(tmp_path / "new")]) == 0
    assert (tmp_path / "new" / "a-chip.png").exists()


def test_a_page_names_a_run_with_no_times(tmp_path):
    failed = {"status": "failed", "nanoseconds": None, "note": "a reason", "commit": "abc1234"}
    row = replace(made_up("cpu", "A chip", "dropout")[0], **failed)
    (page,) = pages.write_machine([row], tmp_path, plots=False)
    runs = page.read_text(encoding="utf-8").split("## Runs")[1]
    assert "abc1234" in runs
    assert "a reason" not in runs


def test_the_readmes_table_is_rewritten_from_one_card_and_nothing_around_it(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "FIGURES", {})
    monkeypatch.setattr(pages, "_write_picture", lambda *_: {})
    played = f"Card with T4 plans{results.PLANS_ONLY}"
    for hardware, suite in ("Few", "core"), ("A card", "headlines"), (played, "headlines"):
        rows = [replace(row, date=hardware) for row in made_up("gpu", hardware, suite)]
        Store(tmp_path / "figures" / "data", hardware).add(rows)
    before, after = f"# Mine\r\n{pages.START}", f"{pages.END}\r\nMore"
    (readme := tmp_path / "README.md").write_bytes(f"{before}old{after}".encode())
    assert main(["figures", "--out", str(tmp_path / "figures")]) == 0
    text = readme.read_bytes().decode()
    header, _, *lines = text.removeprefix(before).removesuffix(after).strip().splitlines()
    assert header.startswith("| A card | numbasoftmax |")
    assert len(lines) == len(suites.headlines("gpu")) and all("80%" in x for x in lines[:-1])
    page = tmp_path / "figures" / "card-with-t4-plans.md"
    assert "not that card's speed" in page.read_text(encoding="utf-8")

    readme.write_text(f"No end {pages.START}")
    assert main(["figures", "--out", str(tmp_path / "figures")]) == 0
    assert readme.read_text() == f"No end {pages.START}"
