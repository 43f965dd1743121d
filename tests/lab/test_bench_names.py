"""A user's name stays legible text, wherever it is written."""

import csv
import html
import re
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import mistune
import pytest
from matplotlib.font_manager import fontManager

from numbasoftmax.lab.bench import charts, figures, pages
from numbasoftmax.lab.cases import Case, File
from numbasoftmax.lab.results import COPY, OURS, TIMES, Result, Store, comparisons, read
from numbasoftmax.lab.workbench import display

MARKUP = ["a$_$b", "a|b", "<b>a", "*a*", "_a_", "[a](b)", "`a", "&lt;", "~~a~~", "a\\", "中文"]
# A name, and how a plot shows it with Matplotlib's own fonts, of which only STIX has the arc.
PLOTTED = {"a$_$b": "a$_$b", "中文": r"\u4e2d\u6587", "a\N{ARC}": "a\N{ARC}", "2024": "2024"}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # as for a missing glyph


def rows_for(name):
    case = Case.of("softmax", (8, 100), logits=File(Path(f"{name}.npy"))).name
    row = Result(hardware="Chip", device="cpu", suite="logits", case=case, contender=OURS)
    failed = replace(row, contender="peer", status="failed", note="why")
    return [replace(row, nanoseconds=2), replace(row, contender=COPY, nanoseconds=1), failed]


@pytest.fixture
def few_fonts(monkeypatch):
    own = [font for font in fontManager.ttflist if "mpl-data" in font.fname]
    monkeypatch.setattr(fontManager, "ttflist", own)
    charts._family_with.cache_clear()


@pytest.mark.parametrize("name", MARKUP)
def test_in_a_page(tmp_path, name):
    rows = [replace(row, hardware=f"Chip {name}", commit=name) for row in rows_for(name)]
    (page,) = pages.write_machine(rows, tmp_path, plots=False)
    render = mistune.create_markdown(escape=False, plugins=["table", "strikethrough", "math"])
    shown = re.sub("</?code>", "", render(page.read_text(encoding="utf-8"))).replace(r"\|", "|")
    texts = [html.unescape(text) for text in re.findall(r"<(?:h1|td|li)>([^<]*)</", shown)]
    case = f"softmax float32 8x100 {name}"
    assert {f"Chip {name}", case, f"peer failed on {case}: why", name} <= set(texts)


@pytest.mark.parametrize(("name", "shown"), PLOTTED.items())
def test_in_the_benchmarks_plot(few_fonts, name, shown):
    drawing = figures.overview(comparisons(rows_for(name)))
    figures.save(drawing, name, BytesIO())
    (label,) = drawing[0].axes[0].get_yticklabels()
    assert label.get_text() == f"softmax\nfloat32 8{TIMES}100 {shown}"
    assert drawing[0].legends[0].get_title().get_text() == f"Measured on {shown}"


@pytest.mark.parametrize(("name", "shown"), PLOTTED.items())
def test_in_a_workbench_plot(few_fonts, name, shown):
    figure, (axes,) = charts.canvas(2)
    axes.barh([name], [1], label=name)
    axes.legend()
    display.titled(figure, name, name).savefig(BytesIO())
    texts = [*axes.get_yticklabels(), *axes.get_legend().get_texts(), *figure.texts]
    assert [text.get_text() for text in texts] == [shown] * 4


def test_a_long_name_leaves_room_for_the_plot(few_fonts):
    figures.save(figures.overview(comparisons(rows_for("中" * 40))), "Chip", BytesIO())


def test_in_a_notebook(monkeypatch):
    shown = []
    monkeypatch.setattr(display, "display", lambda data, raw: shown.append(data["text/html"]))
    display.Table.of({"<b>": {"<b>": "<b>"}}, "<b>")._ipython_display_()
    assert shown[0].count("&lt;b&gt;") == 4 and "mathjax_ignore" in shown[0]
    listing = display.Text.of("```\n<b>", "python")._repr_markdown_()
    assert "<b>" not in mistune.html(listing)


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@a", "'=1", "a;=1", "a\t=1", "'a", "a-b"])
def test_in_a_results_file(tmp_path, text):
    rows = [replace(row, commit=text) for row in rows_for(text)]
    (store := Store(tmp_path, "Chip")).add(rows)
    assert read(store.path) == rows
    for delimiter in ",;\t":
        lines = csv.reader(store.path.read_text().splitlines(), delimiter=delimiter)
        assert not [cell for line in lines for cell in line if cell.startswith(tuple("=+-@"))]


@pytest.mark.parametrize(
    ("name", "shown"),
    [("a\nb", r"a\nb"), ("\x1b[1m", r"\x1b[1m"), ("\udce9", r"\udce9"), ("a ", "a")],
)
def test_a_name_that_is_no_line_of_text_is_still_one_case(tmp_path, name, shown):
    for _ in range(2):
        (store := Store(tmp_path, "Chip")).add(rows_for(name))
    assert [row.case for row in read(store.path)] == [f"softmax float32 8x100 {shown}"] * 3
