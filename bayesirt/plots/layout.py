"""Figure layout, and the placement of users' labels, shared by the plots."""

import heapq
import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any
from unicodedata import east_asian_width

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.legend import Legend

from bayesirt.errors import ModelError
from bayesirt.plots.fonts import assign_fallback_fonts

MAX_PANELS = 120
#: Longer axes label only some of their rows or columns.
MAX_TICK_COUNT = 300
#: Whether new figures bypass pyplot, so that they open no window and need no closing.
IS_OFFSCREEN = ContextVar("is_offscreen", default=False)
_MAX_LABEL_LENGTH = 40
# In inches: the space for tick labels that the figure sizes include, and a line of a title.
_DEFAULT_LABEL_SPACE, _LINE_HEIGHT = 0.9, 0.17
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class _LabelLayout(ConstrainedLayoutEngine):
    """Selects the fonts before each draw, when all texts exist. It also marks the package's own figures."""

    def execute(self, fig: Figure) -> Any:  # noqa: ANN401 (as in the base class)
        assign_fallback_fonts(fig)
        return super().execute(fig)


def escape_label(label: object) -> str:
    """Escape `label` so that matplotlib neither parses it as mathtext nor omits it from a legend."""
    escaped = _CONTROL_CHARACTERS.sub(" ", str(label)).replace("$", r"\$")
    return f"\u200b{escaped}" if escaped.startswith("_") else escaped


def shorten_labels(labels: Iterable[object], max_length: int = _MAX_LABEL_LENGTH) -> list[str]:
    """Escape `labels`, and elide the middle of long ones as far as they remain distinct."""
    return list(map(escape_label, _elide_labels(labels, max_length)))


def _elide_labels(labels: Iterable[object], max_length: int) -> list[str]:
    texts = [str(label) for label in labels]
    while True:
        suffix_length = max_length // 3
        shortened = [
            f"{text[: max_length - suffix_length - 1]}…{text[-suffix_length:]}"
            if len(text) > max_length
            else text
            for text in texts
        ]
        if len(set(shortened)) == len(set(texts)):
            return shortened
        max_length += 6


def format_title(label: object, line_length: int = 24) -> str:
    """Escape `label`, and wrap it into lines that fit a panel."""
    text = str(label)
    # A character of an East Asian script is twice as wide as a Latin one.
    wide_share = sum(east_asian_width(character) == "W" for character in text) / max(len(text), 1)
    return "\n".join(map(escape_label, textwrap.wrap(text, round(line_length / (1 + wide_share)))))


def label_panels(axes: Sequence[Axes], labels: Iterable[object]) -> None:
    """Set a title on each panel of a grid, and enlarge the figure for titles of several lines."""
    titles = [format_title(text, 28) for text in _elide_labels(labels, 2 * _MAX_LABEL_LENGTH)]
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(title, fontsize="medium")
    row_count = grid.nrows if (grid := axes[0].get_gridspec()) else 1
    _enlarge_figure(axes[0], 0, _LINE_HEIGHT * row_count * max(title.count("\n") for title in titles))


def label_rows(
    ax: Axes, labels: Iterable[object], is_required: np.ndarray | None = None, **options: Any
) -> None:
    """Label the rows 0, 1, ... from the top, and widen the figure for long labels.

    Beyond `max_count` rows, evenly spaced ones are labelled, and those that `is_required` marks. The other
    `options` are text properties.
    """
    texts = shorten_labels(labels)
    _set_ticks(ax.yaxis, texts, is_required, options)
    ax.set_ylim(len(texts) - 0.4, -0.6)


def label_columns(
    ax: Axes, labels: Iterable[object], is_required: np.ndarray | None = None, **options: Any
) -> None:
    """As `label_rows`, with rotated labels along the x axis."""
    _set_ticks(ax.xaxis, shorten_labels(labels), is_required, {"rotation": 90} | options)


def _set_ticks(
    axis: Axis,
    texts: list[str],
    is_required: np.ndarray | None,
    options: dict[str, Any],
) -> None:
    style: dict[str, Any] = {"fontsize": "small"} | options
    max_count = style.pop("max_count", MAX_TICK_COUNT)
    step = max(math.ceil(len(texts) / max_count), 1)
    is_labelled = np.arange(len(texts)) % step == 0
    if is_required is not None and step > 1:
        # A regular label next to a required one would overlap it.
        is_adjacent = np.convolve(is_required, np.ones(2 * step - 1), "same") > 0
        is_labelled = is_required | (is_labelled & ~is_adjacent)
    axis.set_ticks(np.flatnonzero(is_labelled), np.array(texts, object)[is_labelled].tolist(), **style)
    longest = heapq.nlargest(5, axis.get_ticklabels(), key=lambda text: len(text.get_text().encode()))
    width, height = np.max([(0, 0), *map(measure_artist, longest)], axis=0)
    is_vertical = axis is axis.axes.yaxis
    extra_space = max((width if is_vertical else height) - _DEFAULT_LABEL_SPACE, 0)
    _enlarge_figure(axis.axes, extra_space * is_vertical, extra_space * (not is_vertical))


def fit_legend(legend: Legend) -> None:
    """Widen the figure by the width of a `legend` that lies beside the axes."""
    _enlarge_figure(legend, measure_artist(legend)[0], 0)


def measure_artist(artist: Artist) -> np.ndarray:
    """Return the width and height of `artist` in inches."""
    assign_fallback_fonts(artist)
    return np.array(artist.get_window_extent().size) / get_root_figure(artist).dpi


def get_root_figure(artist: Artist) -> Figure:
    figure = artist.get_figure(root=True)
    assert isinstance(figure, Figure)
    return figure


def _enlarge_figure(artist: Artist, width: float, height: float) -> None:
    """Add inches to the figure of `artist`, unless the user created it."""
    figure = get_root_figure(artist)
    if isinstance(figure.get_layout_engine(), _LabelLayout):
        figure.set_size_inches(figure.get_figwidth() + width, figure.get_figheight() + height)


def create_figure(size: tuple[float, float]) -> Figure:
    return (Figure if IS_OFFSCREEN.get() else plt.figure)(figsize=size, layout=_LabelLayout())


def get_or_create_axes(ax: Axes | None, size: tuple[float, float] = (6.4, 4.2)) -> Axes:
    if ax is None:
        ax = create_figure(size).add_subplot()
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def check_panel_count(panel_count: int, parameter_name: str = "items") -> None:
    if panel_count > MAX_PANELS:
        raise ModelError(
            f"{panel_count} panels are more than one figure can show. "
            f"Choose up to {MAX_PANELS} with `{parameter_name}=`."
        )


def create_item_panels(item_count: int, ax: Axes | None) -> tuple[Figure, list[Axes]]:
    """Create a panel for each item, or use `ax` for a single item."""
    if ax is None:
        return create_panel_grid(item_count)
    if item_count > 1:
        raise ModelError("`ax` holds one item. Choose it with `items=`.")
    return get_root_figure(ax), [ax]


def create_panel_grid(
    panel_count: int,
    parameter_name: str = "items",
    size: tuple[float, float] = (2.7, 2.2),
    sharey: bool = True,
    column_multiple: int = 1,
    **options: Any,
) -> tuple[Figure, list[Axes]]:
    """Create a figure with a grid of `panel_count` axes."""
    check_panel_count(panel_count, parameter_name)
    column_count = min(panel_count, max(4, math.ceil(math.sqrt(panel_count))))
    column_count += -column_count % column_multiple
    row_count = math.ceil(panel_count / column_count)
    figsize = max(size[0] * column_count, 5), max(size[1] * row_count + 0.6, 3.6)
    figure = create_figure(figsize)
    axes = list(np.ravel(figure.subplots(row_count, column_count, sharey=sharey, squeeze=False, **options)))
    for ax in axes[panel_count:]:
        ax.remove()
    for ax in axes[:panel_count]:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes[:panel_count]
