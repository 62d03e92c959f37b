"""The plot of a multidimensional fit."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayesirt.core.data_items import get_item_indices
from bayesirt.dimensions import dimension_correlations, dimension_table, general_share, summarise_slopes
from bayesirt.measurement.columns import is_slope
from bayesirt.plots.layout import MAX_TICK_COUNT, create_panel_grid, label_rows, shorten_labels
from bayesirt.results import Fit
from bayesirt.scoring.joint_scores import get_factor_distribution

_MAX_LEGEND_GROUP_COUNT = 10


def plot_dimensions(fit: Fit, *, ci_prob: float | None = None) -> Figure:
    """Plot the items' slopes by dimension, the latent correlations and the general factor's share.

    Further panels have the factors' SDs if any is free, and their means if there are groups. The Rasch family
    has no panel of slopes. Each estimate has its interval.

    Parameters
    ----------
    fit : Fit
        A fit of `Multidimensional`.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the panels.

    See Also
    --------
    summarise_slopes : The slopes.
    dimension_correlations : The correlations.
    general_share : The share.

    Examples
    --------
    >>> data = birt.datasets.load("verbal_aggression").dichotomise("right")
    >>> fit = birt.Multidimensional(data, "mode", family="Rasch").fit("ml", seed=1)
    >>> figure = birt.plot_dimensions(fit)
    """
    distribution = get_factor_distribution(fit)
    families, summaries = fit.model.measurement.virtual_items.families, []
    has_slopes = any(not family.unit_slope for family in families) and any(map(is_slope, fit.get_names()))
    population = dimension_table(fit, ci_prob=ci_prob)
    if distribution.group_columns:
        summaries.append((population, "mean", "Mean of the factor", 0.0))
    if distribution.sd.free_count or not has_slopes:
        summaries.append((population, "sd", "SD of the factor", 0.0))
    # The reference value of a correlation is that of one trait. Above 0.5, the general factor dominates.
    if "correlation" in fit.get_names():
        summaries.append((dimension_correlations(fit, ci_prob=ci_prob), "correlation", "Correlation", 1.0))
    if "general_share" in fit.get_names():
        table = general_share(fit, ci_prob=ci_prob)
        summaries.append((table, "general_share", "Share of the general factor", 0.5))
    row_count = max([fit.data.n_items * has_slopes, *(len(summary[0]) for summary in summaries)])
    height = 1.2 + 0.2 * min(row_count, MAX_TICK_COUNT)
    figure, axes = create_panel_grid(has_slopes + len(summaries), size=(4, height), sharey=False)
    if has_slopes:
        _draw_slopes(axes[0], fit, ci_prob)
    for ax, (table, name, title, reference_value) in zip(axes[has_slopes:], summaries, strict=True):
        _format_axes(
            ax, _draw_groups(ax, table, name, len(distribution.design.groups)), title, reference_value
        )
        if reference_value:
            ax.set_xlim(min(table[name].min(), table[f"{name}_lower"].min(), 0) - 0.03, 1.03)
    return figure


def _draw_groups(ax: Axes, table: pd.DataFrame, name: str, group_count: int) -> pd.Index:
    """Draw a row for each dimension or pair, with an interval for each group. Return the rows' labels."""
    if "group" not in table.index.names:
        _draw_intervals(ax, table, name, np.arange(len(table)), color="0.2")
    else:
        for k, label in enumerate(shorten_labels(f"group {x}" for x in table.index.unique("group"))):
            rows = np.arange(count := len(table) // group_count)
            offset = 0.5 * (k - (group_count - 1) / 2) / group_count
            _draw_intervals(ax, table.iloc[rows + k * count], name, rows + offset, f"C{k}", "s", label=label)
        if group_count <= _MAX_LEGEND_GROUP_COUNT:
            ax.legend(fontsize="small", frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
        table = table.iloc[:count].droplevel("group")
    return pd.Index([" – ".join(map(str, key)) for key in table.index.to_frame().itertuples(index=False)])


def _draw_slopes(ax: Axes, fit: Fit, ci_prob: float | None) -> None:
    distribution, table = get_factor_distribution(fit), summarise_slopes(fit, ci_prob=ci_prob)
    loadings, general_count = distribution.factor_loadings, distribution.general_count
    assignment, (item, factor) = loadings.assignment, np.nonzero(loadings.factor_mask)
    # The curves of one item share a row, unless their slopes differ.
    item_indices = get_item_indices(fit.model)
    slopes = np.column_stack([item_indices, np.nan_to_num(loadings.compute_slope_matrix(fit.point))])
    curves = np.sort(np.unique(slopes, axis=0, return_index=True)[1])
    curves = curves[np.argsort(assignment.dimension_indices[curves], kind="stable")]
    is_split = np.bincount(item_indices[curves])[item_indices[curves]] > 1
    labels = assignment.items[curves].where(is_split, fit.data.item_ids[item_indices[curves]])
    rows = pd.Index(curves).get_indexer(item)
    is_drawn, offsets = rows >= 0, np.zeros(len(item))
    if loadings.further_slopes:
        counts = loadings.factor_mask.sum(axis=1)[item]
        offsets = 0.6 * (loadings.factor_mask.cumsum(axis=1)[item, factor] - (counts + 1) / 2) / counts
    elif general_count:
        # An item has one slope for the general factor and its testlet.
        is_drawn &= (factor > 0) | ~assignment.is_assigned[item]
    for k, label in enumerate(shorten_labels(distribution.factors)):
        if (mask := is_drawn & (factor == k)).any():
            style = (
                {"color": "0.2", "mfc": "white"} if k < general_count else {"color": f"C{k - general_count}"}
            )
            _draw_intervals(ax, table[mask], "slope", (rows + offsets)[mask], label=label, **style)
    _format_axes(ax, labels, "Slope", 0)
    column_count = 3 if max(len(str(label)) for label in assignment.dimensions) <= 10 else 1
    ax.legend(fontsize="small", frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=column_count)


def _draw_intervals(
    ax: Axes, table: pd.DataFrame, name: str, rows: np.ndarray, color: str, marker: str = "o", **style: str
) -> None:
    ax.hlines(rows, table[f"{name}_lower"], table[f"{name}_upper"], color=color, lw=1.2)
    ax.plot(table[name], rows, marker, ms=4.5, color=color, **style)  # type: ignore[arg-type]


def _format_axes(ax: Axes, labels: pd.Index, title: str, reference_value: float) -> None:
    label_rows(ax, labels)
    ax.axvline(reference_value, color="0.6", lw=0.8, ls="--", zorder=0)
    ax.set_xlabel(title)
