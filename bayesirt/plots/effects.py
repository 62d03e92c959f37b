"""Plots of the effects of a factor's levels."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayesirt.diagnostics import summarise_effects
from bayesirt.errors import ModelError
from bayesirt.plots.layout import (
    create_panel_grid,
    escape_label,
    format_title,
    get_or_create_axes,
    get_root_figure,
    label_rows,
    shorten_labels,
)
from bayesirt.results import Fit

_MAX_LABELLED_LEVELS, _EXTREME_LABEL_COUNT = 60, 5
_DEFAULT_COLOUR, _NONZERO_COLOUR = "0.55", "C0"


def plot_effects(fit: Fit, factor: str, *, ci_prob: float | None = None, ax: Axes | None = None) -> Figure:
    """Draw a caterpillar plot of a factor's effects, with a panel for each parameter that it affects.

    Intervals that exclude zero are blue. With more than 60 levels, the five at each end are labelled.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    factor : str
        The factor as the formula names it, as in `summarise_effects`.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in, if there is only one panel. By default, a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the panels.

    See Also
    --------
    summarise_effects : The effects.

    Examples
    --------
    >>> data = birt.datasets.load("verbal_aggression").dichotomise("right")
    >>> fit = birt.IRT(data, "Rasch", formula="difficulty ~ btype + mode").fit("ml", seed=1)
    >>> figure = birt.plot_effects(fit, "btype")
    """
    table = summarise_effects(fit, factor, ci_prob=ci_prob)
    tables = (
        {name: rows.droplevel("parameter") for name, rows in table.groupby("parameter", sort=False)}
        if "parameter" in table.index.names
        else {table.attrs["parameter"]: table}
    )
    if ax is not None and len(tables) > 1:
        raise ModelError(f"`ax` holds one parameter, but {factor!r} has effects on {len(tables)}. Omit `ax`.")
    level_count = max(map(len, tables.values()))
    height = max(1.4 + 0.17 * level_count, 2.4) if level_count <= _MAX_LABELLED_LEVELS else 6.0
    if len(tables) == 1:
        axes = [get_or_create_axes(ax, (6.4, height))]
    else:
        axes = create_panel_grid(len(tables), "factor", (4.4, height), sharey=False)[1]
    for panel, (parameter, rows) in zip(axes, tables.items(), strict=True):
        _draw_caterpillar(panel, rows.sort_values("effect", na_position="first"))
        panel.set_xlabel(f"Effect on {escape_label(parameter)} ({table.attrs['ci_prob']:.0%} intervals)")
    axes[0].set_ylabel(format_title(f"{factor} ({level_count:,} levels)", int(9 * height)))
    return get_root_figure(axes[0])


def _draw_caterpillar(ax: Axes, table: pd.DataFrame) -> None:
    row, is_labelled = np.arange(len(table)), len(table) <= _MAX_LABELLED_LEVELS
    is_nonzero = (table["effect_lower"] > 0) | (table["effect_upper"] < 0)
    colours = np.where(is_nonzero, _NONZERO_COLOUR, _DEFAULT_COLOUR).tolist()
    line_width = float(np.clip(200 / len(table), 0.2, 1.2))
    ax.hlines(row, table["effect_lower"], table["effect_upper"], colors=colours, lw=line_width)
    ax.scatter(
        table["effect"], row, s=16 if is_labelled else 3, c=colours if is_labelled else "0.1", lw=0, zorder=3
    )
    ax.axvline(0, color="0.3", lw=0.8, zorder=0)
    ax.locator_params(axis="x", nbins=6)
    if is_labelled:
        label_rows(ax, table.index)
    margin = max(0.7, 0.02 * len(table))
    ax.set_ylim(-margin, len(table) - 1 + margin)
    if is_labelled:
        return
    labels = shorten_labels(table.index, 24)
    ax.set_yticks([])
    # The extreme rows are too close to label in place, so their labels are spaced out beside the axis.
    finite_rows = row[table["effect"].notna().to_numpy()]
    for rows, origin, step in ((finite_rows, 0.02, 0.035), (finite_rows[::-1], 0.98, -0.035)):
        for rank, index in enumerate(rows[:_EXTREME_LABEL_COUNT]):
            ax.annotate(
                labels[index],
                (table["effect_upper" if step > 0 else "effect_lower"].iloc[index], index),
                (0.99 if step > 0 else 0.02, origin + step * rank),
                textcoords="axes fraction",
                ha="right" if step > 0 else "left",
                va="center",
                fontsize="small",
                arrowprops={"arrowstyle": "-", "color": "0.8", "lw": 0.5, "relpos": (float(step < 0), 0.5)},
            )
