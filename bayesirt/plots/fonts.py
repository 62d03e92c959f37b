"""Fallback fonts for labels in scripts that matplotlib's default font lacks."""

from functools import cache

from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text


def assign_fallback_fonts(artist: Artist) -> None:
    """Append installed fonts to each text of `artist` that has characters without a glyph."""
    for text in artist.findobj(Text):
        if (content := text.get_text()).isascii():
            continue
        font = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
        missing = (c for c in dict.fromkeys(content) if c.isprintable() and not font.get_char_index(ord(c)))
        if fallbacks := list(filter(None, map(_find_font_family, missing))):
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *fallbacks])))


@cache
def _find_font_family(character: str) -> str | None:
    """Return an installed family with a glyph for `character`. Sans-serif families have priority."""
    entries = [entry for entry in font_manager.fontManager.ttflist if entry.style == "normal"]
    for entry in sorted(entries, key=lambda entry: (entry.weight != 400, "Sans" not in entry.name)):
        # The Last Resort font has a placeholder for every character.
        if "LastResort" not in entry.name.replace(" ", "") and ord(character) in _read_charset(entry.fname):
            return entry.name
    return None


@cache
def _read_charset(path: str) -> frozenset[int]:
    try:
        return frozenset(FT2Font(path).get_charmap())
    except OSError, RuntimeError:  # matplotlib's font cache can list a font that was removed.
        return frozenset()
