"""Figures as SVG elements for an HTML page."""

import io
import re
import warnings
from collections.abc import Callable

import matplotlib.style
from matplotlib.artist import Artist

from bayesirt.plots.layout import IS_OFFSCREEN, get_root_figure


def render_svg(draw_plot: Callable[[], Artist], id_salt: str) -> str:
    """Return the figure of `draw_plot` in the default style, with its labels as escaped text.

    `id_salt` must differ between the figures of a page, whose element ids share one namespace.
    """
    style, buffer = {"svg.fonttype": "none", "svg.hashsalt": id_salt}, io.StringIO()
    with IS_OFFSCREEN.set(True), matplotlib.style.context(["default", style]), warnings.catch_warnings():
        # The browser draws the text with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        get_root_figure(draw_plot()).savefig(buffer, format="svg", metadata=metadata)
    # HTML needs no XML prologue or namespaces, and the ids of groups repeat in every figure.
    svg = buffer.getvalue()[buffer.getvalue().index("<svg") :]
    svg = re.sub(r' xmlns(?::xlink)?="[^"]*"', "", svg, count=2)
    return re.sub(r">\s+<", "><", re.sub(r'<g id="[^"]*"', "<g", svg))
