"""Makes a figure's text show as it was written: no mathematics, and no empty boxes."""

from functools import cache
from textwrap import fill

from matplotlib.category import StrCategoryFormatter
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator

from numbasoftmax.lab.names import spelled_out

LONGEST = 72  # characters in a line of a label; more would squeeze the plot away


def make_legible(figure: Figure) -> None:
    """Call it once all the text is there. A character that no font has is spelled out."""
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
