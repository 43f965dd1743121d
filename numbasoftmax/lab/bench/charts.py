"""The few kinds of chart that the figures are made of."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from math import isfinite
from textwrap import fill
from typing import Any

from matplotlib.axes import Axes
from matplotlib.category import StrCategoryFormatter
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, NullFormatter

from ..colours import colour
from ..results import COPY, OURS, Comparison, contenders, duration, spelled, spelled_out

Value = Callable[[Comparison, str], float]  # of a contender in a case; NaN for none

SHARE = "Share of the copy limit (higher is faster)"
WIDTH = 10  # inches
RUNG = "#8fb4d9"  # a paler shade of the library's colour
BACKING = {"color": "white", "pad": 0.5}  # behind a label, which may lie on the limit's line
LONGEST = 72  # characters in a line of a label; more would squeeze the plot away


def canvas(height: float, panels: int = 1, *, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(WIDTH, height), layout=ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.08))
    row = list(figure.subplots(1, panels, squeeze=False, sharey=sharey)[0])
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
    return figure, row


def shade(name: str) -> str:
    """Rungs and the user's kernels are named like Python functions, and share a colour."""
    return RUNG if name.split()[0].islower() and "." not in name and name != OURS else colour(name)


def number(value: float) -> str:
    """Two decimals; fewer for a large value, and more for one that would read as 0."""
    return f"{value:.{0 if value >= 10 else 2 if value >= 0.01 else 3}f}"


def bars(
    axes: Axes,
    cases: Sequence[Comparison],
    value: Value = Comparison.share,
    form: Callable[[float], str] = number,
    timed: bool = False,
) -> None:
    """A group of labelled bars a case, the first on top. With `timed`, labels add the time."""
    order, centres, place = contenders(cases), [], 0.0
    for case in cases:
        names = [name for name in order if name in case.timed]
        centres.append(place + (len(names) - 1) / 2)
        for name in names:
            if isfinite(length := value(case, name)):
                bar = axes.barh(place, length, 0.92, color=colour(name), label=name)
                text = form(length) + (f"  ({duration(case.seconds(name))})" if timed else "")
                axes.bar_label(bar, [text], padding=3, fontsize=8, bbox=BACKING)
            place += 1
        place += 1
    axes.set_yticks(
        centres, [spelled(case.name).replace(" ", "\n", 1) for case in cases], fontsize=9
    )
    axes.set_ylim(place - 1, -1)
    axes.margins(x=0.16 if timed else 0.12)
    axes.tick_params(axis="y", length=0)


def dots(axes: Axes, cases: Sequence[Comparison], value: Value = Comparison.share) -> None:
    """A line a case, with a dot for each contender: for more cases than bars can hold."""
    lines = range(len(cases))
    for name in contenders(cases):
        values, size = [value(case, name) for case in cases], 8 if name == OURS else 5.5
        axes.plot(values, lines, "o", color=colour(name), label=name, markersize=size)
    axes.grid(alpha=0.25)
    axes.set_yticks(lines, [spelled(case.name) for case in cases], fontsize=8)
    axes.set_ylim(len(cases), -1)


def listed(axes: Axes, names: Iterable[str], values: Any, labels: Any, **style: Any) -> None:
    """A labelled bar for each name, the first on top."""
    names = list(names)
    bars = axes.barh(range(len(names)), values, **style)
    axes.bar_label(bars, labels, padding=4, bbox=BACKING)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.margins(x=0.2)


def bars_height(cases: Sequence[Comparison]) -> float:
    return 1.9 + 0.16 * sum(max(2, len(case.timed)) + 1 for case in cases)


def lines(
    axes: Axes,
    cases: Sequence[Comparison],
    position: Callable[[Comparison], float],
    value: Value = Comparison.share,
) -> None:
    """A line a contender, on a logarithmic axis."""
    for name in contenders(cases):
        points = sorted((position(c), value(c, name)) for c in cases if name in c.timed)
        width, layer = (2.6, 3) if name == OURS else (1.3, 2)
        (line,) = axes.plot(*zip(*points, strict=True), "o-", color=colour(name), label=name)
        line.set(linewidth=width, markersize=2 + width, zorder=layer)
    logarithmic(axes, "x")
    axes.grid(alpha=0.25)


def logarithmic(axes: Axes, which: str, base: int = 2) -> None:
    """A logarithmic axis with plain numbers on it."""
    getattr(axes, f"set_{which}scale")("log", base=base)
    axis = getattr(axes, f"{which}axis")
    if base == 10:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda n, _: _short(n)))
    axis.set_minor_formatter(NullFormatter())


def limit(axes: Axes, which: str) -> None:
    """Name the axis of shares, and draw the copy limit on it."""
    line = axes.axvline if which == "x" else axes.axhline
    line(1, color=colour(COPY), linestyle="--", linewidth=1, label="copy limit", zorder=0.9)
    top = max(1.08, getattr(axes, f"get_{which}lim")()[1])
    axes.set(**{f"{which}label": SHARE, f"{which}lim": (0, top)})


def make_legible(figure: Figure) -> None:
    """Once all the text is there, make it show as written: no mathematics, and no empty boxes."""
    for axis in [axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)]:
        categories = isinstance(axis.get_major_formatter(), StrCategoryFormatter)
        if categories or isinstance(axis.get_major_locator(), FixedLocator):
            # Each drawing asks the axis for these labels again, so the axis must learn them.
            labels = axis.get_ticklabels()
            written = [label.get_text() for label in labels]
            mended = [_wrapped(_mend(label)) for label in labels]
            if mended != written:
                axis.set_ticks(axis.get_ticklocs(), mended)
    for text in figure.findobj(Text):
        if text.get_text() and (mended_text := _mend(text)) != text.get_text():
            text.set_text(_wrapped(mended_text))


def _mend(text: Text) -> str:
    """Give the text the fonts that it needs, and return the words that those can show."""
    text.set_parse_math(False)
    font, shown = text.get_fontproperties(), ""
    for character in text.get_text():
        if character == "\n" or _has(findfont(font), character):
            shown += character
        elif family := _family_with(character, font.copy()):
            text.set_fontfamily(list(dict.fromkeys([*font.get_family(), family])))
            shown += character
        else:
            shown += spelled_out(character)
    return shown


@cache
def _family_with(character: str, style: FontProperties) -> str | None:
    # Last Resort has every character, as a box.
    fonts = [font for font in fontManager.ttflist if not font.name.startswith("Last Resort")]
    for family in sorted({font.name for font in fonts if _has(font.fname, character)}):
        face = style.copy()
        face.set_family(family)
        if _has(findfont(face), character):  # its bold face may have fewer characters
            return family
    return None


def _has(path: str, character: str) -> bool:
    return character.isprintable() and bool(get_font(path).get_char_index(ord(character)))


def _wrapped(text: str) -> str:
    lines = text.split("\n")
    return "\n".join(fill(line, LONGEST) if len(line) > LONGEST else line for line in lines)


def _short(number: float) -> str:
    for unit, size in ("M", 2**20), ("K", 2**10):
        if number % size == 0:
            return f"{number / size:.0f}{unit}"
    return f"{number:,.0f}" if number >= 1 else f"{number:g}"
