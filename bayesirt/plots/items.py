"""Item characteristic curves and information functions."""

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bayesirt.aliases import ColumnSelector, ItemSelector, Label
from bayesirt.core.data_items import find_curve_indices, get_item_split
from bayesirt.data.score_codes import list_score_codes
from bayesirt.diagnostics import empirical_curves, item_curves
from bayesirt.intervals import Interval
from bayesirt.plots.group_curves import plot_group_curves
from bayesirt.plots.layout import (
    check_panel_count,
    create_item_panels,
    fit_legend,
    get_or_create_axes,
    label_panels,
    shorten_labels,
)
from bayesirt.results import Fit, validate_fit
from bayesirt.scoring import information
from bayesirt.scoring.by_dimension import resolve_dimension
from bayesirt.scoring.densities import build_ability_grid

_MAX_SCORE_ENTRIES = 12


def plot_item_curves(
    fit: Fit,
    items: ItemSelector | None = None,
    *,
    by: ColumnSelector | None = None,
    bins: int = 10,
    ci_prob: float | None = None,
    ax: Axes | None = None,
    dimension: Label | None = None,
) -> Figure:
    """Plot the item characteristic curves with their intervals, over the observed proportions.

    If the fit's items differ by group, each panel has a curve for each group. A polytomous item is then drawn
    as its expected score, as it is with `by`.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    items : label, list of labels or glob, optional
        The items to include. By default, all.
    by : name, list of names or glob, optional
        Person columns. The observed curve of each of their groups is shown.
    bins : int
        The number of bands of ability for the observed proportions.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in, if there is only one panel. By default, a new figure is created.
    dimension : label, optional
        With several abilities, the one to draw. It can be omitted if all `items` measure the same one.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the panels.

    See Also
    --------
    item_curves : The model's curves.
    empirical_curves : The observed proportions.
    item_fit : Statistics of their difference.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("lsat"), "2PL").fit("ml", seed=1)
    >>> figure = birt.plot_item_curves(fit, ["item1", "item3"])
    """
    fit = resolve_dimension(fit, dimension, items)
    theta = build_ability_grid(validate_fit(fit))
    # Nominal items have no expected score, so each of their virtual items keeps a panel.
    if by is not None or (get_item_split(fit.model) and not fit.model.curves.is_nominal.any()):
        return plot_group_curves(fit, theta, items, by, bins, Interval.from_probability(ci_prob), ax)
    check_panel_count(len(find_curve_indices(fit.model, items)))
    model_curves = item_curves(fit, theta, items=items, ci_prob=ci_prob)
    empirical = empirical_curves(fit, bins, items=items) if fit.data.n_responses else None
    labels = model_curves.index.unique("item")
    figure, axes = create_item_panels(len(labels), ax)
    label_panels(axes, labels)
    legend_row_count = 0
    score_codes = list_score_codes(fit.model.model_data.data.items.loc[labels])
    for label, codes, panel in zip(labels, score_codes, axes, strict=True):
        curves = model_curves.xs(label, level="item")
        scores = curves.index.unique("score")
        drawn_scores = list(scores) if len(scores) > 2 else [1]
        colours = [_get_score_colour(score, len(scores)) for score in drawn_scores]
        probability, lower, upper = (
            _split_scores(curves[f"probability{suffix}"])[drawn_scores] for suffix in ("", "_lower", "_upper")
        )
        # One collection is far faster than a call of `fill_between` for each score.
        outline = np.broadcast_arrays(np.append(theta, theta[::-1]), np.hstack([lower, upper[:, ::-1]]))
        panel.add_collection(
            PolyCollection(list(np.stack(outline, axis=-1)), color=colours, alpha=0.25, lw=0)
        )
        for score, values, colour in zip(drawn_scores, probability, colours, strict=True):
            panel.plot(theta, values, color=colour, lw=1.4, label=str(codes[score] if codes else score))
        if empirical is not None:
            points = empirical.xs(label, level="item")
            ability, share = (_split_scores(points[name])[drawn_scores] for name in ("ability", "observed"))
            for x, y, colour in zip(ability, share, colours, strict=True):
                panel.plot(x, y, "o", ms=3.5, mfc="white", mec=colour)
        if len(scores) > 2 or codes:
            legend_row_count = max(legend_row_count, _add_score_legend(panel, "Code" if codes else "Score"))
    axes[0].set(ylim=(-0.03, 1.03 + 0.15 * legend_row_count), yticks=np.linspace(0, 1, 5))
    if ax is None:
        figure.supxlabel("Ability (lines: model; circles: data)" if empirical is not None else "Ability")
        figure.supylabel("Probability")
    else:
        ax.set(xlabel="Ability", ylabel="Probability")
    return figure


def _split_scores(column: pd.Series) -> np.ndarray:
    """Return one item's `column` with a row for each score."""
    return column.to_numpy().reshape(len(column.index.unique("score")), -1)


def _get_score_colour(score: int, score_count: int) -> str:
    if score_count > 10:
        return to_hex(colormaps["turbo"](0.1 + 0.85 * score / score_count))
    return f"C{score if score_count > 2 else 0}"


def _add_score_legend(ax: Axes, title: str) -> int:
    """Add a legend at the top of `ax`, and return its number of rows."""
    handles = ax.get_legend_handles_labels()[0]
    handles = handles[:: -(-len(handles) // _MAX_SCORE_ENTRIES)]
    ax.legend(
        handles=[Line2D([], [], ls="none", label=title), *handles],
        loc="upper center",
        ncols=min(len(handles) + 1, 7),
        fontsize="x-small",
        frameon=False,
        handlelength=0.7,
        handletextpad=0.3,
        columnspacing=0.6,
        borderaxespad=0,
    )
    return 1 + len(handles) // 7


def plot_information(
    fit: Fit,
    items: ItemSelector | None = None,
    *,
    by_item: bool = False,
    ci_prob: float | None = None,
    ax: Axes | None = None,
    dimension: Label | None = None,
) -> Axes:
    """Plot the test information function with its interval.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    items : label, list of labels or glob, optional
        The items to include. By default, all.
    by_item : bool
        Whether to draw each item's information instead of the sum.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default, a new figure is created.
    dimension : label, optional
        With several abilities, the one to draw. By default, each has a line.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    See Also
    --------
    information : The values.
    plot_wright_map : The targeting of the items.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("lsat"), "2PL").fit("ml", seed=1)
    >>> ax = birt.plot_information(fit, by_item=True)
    """
    fit = fit if dimension is None else resolve_dimension(fit, dimension, items)
    table = information(
        fit, build_ability_grid(validate_fit(fit)), items=items, by_item=by_item, ci_prob=ci_prob
    )
    ax = get_or_create_axes(ax)
    levels = table.index.names[:-1]
    lines = (
        [(label, curve.droplevel(levels)) for label, curve in table.groupby(level=levels[-1], sort=False)]
        if levels
        else [("", table)]
    )
    labels = shorten_labels(label for label, _ in lines)
    for k, (_, curve) in enumerate(lines):
        (line,) = ax.plot(
            curve.index, curve["information"], ls=("-", "--", ":")[k // 10 % 3], label=labels[k]
        )
        ax.fill_between(
            curve.index,
            curve["information_lower"],
            curve["information_upper"],
            color=line.get_color(),
            alpha=0.15,
            lw=0,
        )
    if levels and len(lines) <= 30:
        options = {"fontsize": "x-small", "frameon": False, "ncols": 1 + len(lines) // 21}
        fit_legend(ax.legend(loc="upper left", bbox_to_anchor=(1, 1), **options))
    ax.set(xlabel="Ability", ylabel="Item information" if by_item else "Test information", ylim=(0, None))
    return ax
