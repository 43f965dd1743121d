"""Results as they look in a notebook."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from io import BytesIO
from itertools import accumulate
from math import ceil
from textwrap import fill
from typing import Any

import pandas as pd
from IPython.display import HTML, Image, display
from matplotlib.figure import Figure
from pygments import highlight, token
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.style import Style

from .. import results
from ..bench.charts import make_legible
from ..bench.figures import plot_named, save
from ..bench.pages import fence
from ..results import comparisons

_FORMATS = {"µs": "{:,.1f}", "± µs": "{:,.1f}", "of copy": "{:.0%}", "occupancy": "{:.0%}"}
_FORMATS |= {"last loss": "{:.4f}", "largest gap": "{:.2g}", "peak MiB": "{:,.0f}"}
_FORMATS |= dict.fromkeys(("registers", "spilled bytes"), "{:,.0f}")
_FORMATS |= dict.fromkeys(("sectors read", "sectors written", "bank conflicts"), "{:.3f}")
_STYLES: Any = [{"selector": "th.row_heading", "props": "text-align: left"}]
_HEADING: Any = [{"selector": "th", "props": "text-align: left"}]
_WINDOW, _MOST_ROWS = 80, 12  # 80 characters fit beside JupyterLab's sidebar at 1,024 pixels

# Words wrap, but a narrow window scrolls the table before it squeezes a sentence into a ribbon.
_WORDS = {"text-align": "left", "white-space": "pre-wrap", "overflow-wrap": "break-word"}
_SENTENCE, _SENTENCE_WIDTH = 40, 22  # characters
_SENTENCES = {"min-width": f"{_SENTENCE_WIDTH}ch", "overflow-wrap": "anywhere"}
_LISTING = "white-space: pre; overflow: auto; margin: 0; font-size: 13px; line-height: 1.35"
# Jupyter's own style for <pre> breaks lines in the middle of words.
MESSAGE = "white-space: pre-wrap; word-break: normal; overflow-wrap: break-word"


class _Ink(Style):
    """Middle tones, legible on white and on black. Other text keeps the theme's colour."""

    styles = {  # noqa: RUF012
        token.Keyword: "bold #2b7bd1",
        token.Name.Function: "#a35bd1",
        token.Name.Class: "#a35bd1",
        token.Name.Decorator: "#a35bd1",
        token.Number: "#b8651b",
        token.String: "#23884f",
        token.Comment: "italic #787878",
        token.Generic.Inserted: "#23884f",
        token.Generic.Deleted: "#d9453d",
        token.Generic.Subheading: "#2b7bd1",
    }


class Table(pd.DataFrame):
    """A data frame that shows its `caption` and its `figure` too. What derives from it is plain."""

    _metadata = ["caption", "figure"]  # noqa: RUF012
    caption = ""
    figure: Figure | None = None

    @classmethod
    def of(cls, rows: Mapping[Any, Mapping[str, Any]], caption: str = "") -> "Table":
        table = cls(list(rows.values()), index=list(rows))
        table.caption = caption
        return table

    def _ipython_display_(self) -> None:
        shown = self.dropna(axis="columns", how="all")
        html = f'<p style="margin: 0 0 0.4em">{escape(self.caption, quote=False)}</p>'
        *first, last = (shown[names] for names in _bands(shown))  # the last has every row
        html += "".join(_html(band.dropna(how="all")) for band in first) + _html(last)
        # Jupyter would typeset whatever lies between two dollar signs.
        html = f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'
        display({"text/html": html, "text/plain": f"{self.caption}\n{shown.to_string()}"}, raw=True)
        if self.figure:
            picture = BytesIO()
            self.figure.savefig(picture, dpi=90)
            display(Image(picture.getvalue(), metadata={"alt": self.figure.get_suptitle()}))


def _bands(table: pd.DataFrame) -> list[list[Any]]:
    """The columns in even groups that each fit a narrow window, to be shown one under another."""

    def width(name: Any, values: Any) -> int:
        """In characters, with its padding, once its words have wrapped."""
        if _has_sentences(values):
            return _SENTENCE_WIDTH + 2
        cells = (f"{v:,.2f}" if isinstance(v, float) else str(v) for v in (name, *values))
        return max(len(word) for cell in cells for word in cell.split() or [""]) + 2

    widths = [width(name, table[name]) for name in table]
    room = max(_WINDOW - width("", table.index), 1)
    if len(table) > _MOST_ROWS or sum(widths) <= room:  # a long table is worse in pieces
        return [list(table)]
    share = sum(widths) / ceil(sum(widths) / room)
    bands = defaultdict(list)
    for name, own, end in zip(table, widths, accumulate(widths), strict=True):
        bands[(end - own / 2) // share].append(name)
    return list(bands.values())


def _has_sentences(values: Iterable[Any]) -> bool:
    return any(len(str(value)) > _SENTENCE for value in values)


def _html(table: pd.DataFrame) -> str:
    formats: Any = {name: form for name, form in _FORMATS.items() if name in table}
    words: Any = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    long: Any = [name for name in words if _has_sentences(table[name])]
    style = table.style.format(formats, precision=2, thousands=",", na_rep="", escape="html")
    style.set_properties(words, **_WORDS).set_properties(long, **_SENTENCES)
    style.set_table_styles(_STYLES).set_table_attributes('style="margin: 0 0 0.8em"')
    style.set_table_styles({name: _HEADING for name in words}, overwrite=False)
    style.format_index(escape="html").format_index(escape="html", axis="columns")
    return style.to_html()


class Text(str):
    """Source, assembly or a diff: a string that a notebook shows with colours."""

    language = ""

    @classmethod
    def of(cls, text: str, language: str) -> "Text":
        made = cls(text)
        made.language = language
        return made

    def _repr_html_(self) -> str:
        """Code keeps its lines and scrolls sideways. A message, which has no language, wraps."""
        lexer = get_lexer_by_name(self.language or "text", stripnl=False)
        html = highlight(self, lexer, HtmlFormatter(style=_Ink, noclasses=True, nowrap=True))
        style = _LISTING if self.language else MESSAGE
        if self.language == "text":  # assembly, which runs to thousands of lines
            style += "; max-height: 48em"
        return f'<pre class="tex2jax_ignore mathjax_ignore" style="{style}">{html}</pre>'

    def _repr_markdown_(self) -> str:
        return f"{fence(self, 3)}{self.language}\n{self}\n{fence(self, 3)}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def numbered(names: Sequence[str]) -> list[str]:
    """Each repeat with its number: pandas cannot style rows of the same name."""
    repeats = [names[:place].count(name) for place, name in enumerate(names)]
    return [f"{name} #{n + 1}" if n else name for name, n in zip(names, repeats, strict=True)]


def titled(figure: Figure, finding: str, hardware: str) -> Figure:
    figure.suptitle(fill(finding, 92), x=0.01, ha="left", fontweight="bold")
    figure.supxlabel(hardware, x=0.99, ha="right", fontsize=9, color="#555555")
    make_legible(figure)
    return figure


def figure(name: str) -> Any:
    """One of the benchmark's figures, drawn from the results that come with the library."""
    plot, picture = plot_named(name), BytesIO()
    cases = plot.cases(comparisons(results.read_folder(results.recorded())))
    if cases and (
        title := save(plot.draw(cases), f"{cases[0].facts.hardware} (recorded)", picture)
    ):
        # The alt= of Image is newer than the IPython 7 of Colab.
        return Image(picture.getvalue(), metadata={"alt": title}, width=900)
    return HTML("No results are recorded for this figure: run <code>numbasoftmax bench</code>.")
