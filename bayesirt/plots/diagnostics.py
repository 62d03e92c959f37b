"""Diagnostic plots. Each takes the table that its diagnostic returned, which avoids recomputation."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.special import ndtr

from bayesirt.diagnostics import Screening
from bayesirt.diagnostics.dependence import LARGE_Q3
from bayesirt.diagnostics.item_statistics import DEFAULT_INFIT_RANGE, LARGE_RMSD, LOW_CORRELATION
from bayesirt.diagnostics.margins import LARGE_Z
from bayesirt.diagnostics.replication import SIGNIFICANCE_LEVEL
from bayesirt.errors import ModelError, suggest_name
from bayesirt.labels import join_labels
from bayesirt.plots.layout import (
    MAX_TICK_COUNT,
    create_panel_grid,
    format_title,
    get_or_create_axes,
    get_root_figure,
    label_columns,
    label_rows,
)

_DEFAULT_COLOUR, _FLAGGED_COLOUR = "0.25", "C3"
_FLAGGED_MARKER = "D"
_MAX_HEATMAP_LABELS = 120
# Each statistic's axis label and acceptable range.
_STATISTICS = {
    "infit": ("Infit", DEFAULT_INFIT_RANGE),
    "outfit": ("Outfit", DEFAULT_INFIT_RANGE),
    "rmsd": ("RMSD", (0, LARGE_RMSD)),
    "md": ("Mean deviation", (-LARGE_RMSD, LARGE_RMSD)),
    "item_rest": ("Item-rest correlation", (LOW_CORRELATION, 1)),
}


def plot_item_fit(table: pd.DataFrame, statistic: str = "infit", *, ax: Axes | None = None) -> Figure:
    """Plot one item fit statistic, with a panel for each group.

    The usual range of the statistic is shaded, and flagged items are red.

    Parameters
    ----------
    table : DataFrame
        The result of `item_fit`, or some of its rows.
    statistic : {"infit", "outfit", "rmsd", "md", "item_rest"}
        The column to plot.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in, if there is only one panel. By default, a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the panels.

    See Also
    --------
    item_fit : The statistics.
    plot_item_curves : The observed and modelled curves.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("lsat"), "Rasch").fit("ml", seed=1)
    >>> figure = birt.plot_item_fit(birt.item_fit(fit, draws=0), "outfit")
    """
    if statistic not in _STATISTICS:
        raise ModelError(f"Unknown statistic {statistic!r}. {suggest_name(statistic, _STATISTICS)}")
    _check_table(table, "item_fit", ["item"], ["infit"])
    name, acceptable_range = _STATISTICS[statistic]
    figure, group_panels = _create_group_panels(table, ax, by_item=True)
    for panel, group_table in group_panels:
        _draw_estimates(panel, group_table, statistic)
        panel.axvspan(*acceptable_range, color="0.93", zorder=0)
        panel.set(xlabel=name)
    _add_flag_legend(figure, ax, table, "Flagged")
    return figure


def plot_dif(table: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """Plot each item's differential item functioning with its interval, with a panel for each group.

    Items of grade B or C are red.

    Parameters
    ----------
    table : DataFrame
        The result of `dif`, or some of its rows.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in, if there is only one panel. By default, a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the panels.

    See Also
    --------
    dif : The estimates.
    plot_item_curves : The observed curves of each group.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("pisa_math"), "Rasch").fit("ml", seed=1)
    >>> figure = birt.plot_dif(birt.dif(fit, "female", seed=1))
    """
    _check_table(table, "dif", ["item"], ["dif"])
    comparative = "Steeper" if table.attrs.get("parameter") == "slope" else "Harder"
    if "reference" not in table.attrs:
        baseline = "the reference group"
    elif (reference := table.attrs["reference"]) is None:
        baseline = "all groups pooled"
    else:
        baseline = _format_group(table, reference)
    figure, group_panels = _create_group_panels(table, ax, by_item=True)
    for panel, group_table in group_panels:
        _draw_estimates(panel, group_table, "dif")
        panel.axvline(0, color="0.6", lw=0.8, zorder=0)
        line_length = 70 if len(group_panels) == 1 else 36
        panel.set(xlabel=format_title(f"{comparative} than in {baseline}", line_length))
    _add_flag_legend(figure, ax, table, "Grade B or C")
    return figure


def plot_screening(screening: Screening, *, ax: Axes | None = None) -> Axes:
    """Plot each item's infit before and after screening.

    The accepted range is shaded, and dropped items are marked with a cross.

    Parameters
    ----------
    screening : Screening
        The result of `screen`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    See Also
    --------
    screen : Run the screening.
    plot_item_fit : The statistics of one fit.

    Examples
    --------
    >>> model = birt.IRT(birt.datasets.load("pisa_math"), "Rasch")
    >>> result = birt.screen(model, infit=(0.8, 1.1), method="ml", seed=1)
    >>> ax = birt.plot_screening(result)
    """
    if not isinstance(screening, Screening):
        raise ModelError(f"Expected the result of birt.screen, not {type(screening).__name__}.")
    items = screening.items
    ax, row = get_or_create_axes(ax, (6.4, _compute_figure_height(len(items)))), np.arange(len(items))
    ax.axvspan(*screening.infit, color="0.93", zorder=0)
    before, dropped = items["infit_before"].to_numpy(), items["dropped"].to_numpy()
    ax.plot(before[~dropped], row[~dropped], "o", ms=6, mfc="white", mec=_DEFAULT_COLOUR, label="Before")
    ax.plot(items["infit_after"], row, "o", ms=3.5, color=_DEFAULT_COLOUR, label="After")
    ax.plot(before[dropped], row[dropped], "X", ms=7, color=_FLAGGED_COLOUR, label="Dropped")
    label_rows(ax, items.index, dropped)
    ax.legend(frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    ax.set(xlabel="Infit")
    return ax


def plot_person_fit(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot a histogram of the persons' outfit t against the standard normal density.

    The count axis is logarithmic, so that a few aberrant persons in the right tail are visible.

    Parameters
    ----------
    table : DataFrame
        The result of `person_fit`, or some of its rows.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    See Also
    --------
    person_fit : The statistics.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("pisa_math"), "Rasch").fit("ml", seed=1)
    >>> ax = birt.plot_person_fit(birt.person_fit(fit, draws=0))
    """
    _check_table(table, "person_fit", ["person"], ["outfit_t"])
    ax = get_or_create_axes(ax)
    _draw_normal_histogram(ax, table["outfit_t"])
    ax.set(xlabel="Outfit t (line: standard normal)", ylabel="Persons")
    return ax


def plot_residuals(table: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """Plot a histogram of standardised residuals against the standard normal, with a panel for each group.

    Dashed lines mark z = ±6.

    Parameters
    ----------
    table : DataFrame
        The result of `residuals`, or some of its rows.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in, if there is only one panel. By default, a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the panels.

    See Also
    --------
    residuals : The residuals.
    plot_model_residuals : Compare several fits.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("pisa_math"), "Rasch").fit("ml", seed=1)
    >>> figure = birt.plot_residuals(birt.residuals(fit, kind="bivariate", draws=0))
    """
    _check_table(table, "residuals", [], ["z", "n", "expected"])
    figure, group_panels = _create_group_panels(table, ax, by_item=False)
    for panel, group_table in group_panels:
        _draw_normal_histogram(panel, group_table["z"])
        for limit in (-LARGE_Z, LARGE_Z):
            panel.axvline(limit, color=_FLAGGED_COLOUR, lw=0.8, ls="--")
        panel.set(xlabel="z (line: standard normal)", ylabel="Cells")
    return figure


def plot_q3(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot the adjusted Q3 of each pair of items as a heatmap.

    Flagged pairs have a dot, and pairs without responses are grey. A block of high values suggests a testlet
    or a further dimension.

    Parameters
    ----------
    table : DataFrame
        The result of `q3`, or some of its rows.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    See Also
    --------
    q3 : The statistics.
    plot_odds_ratios : The same for odds ratios.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("pisa_math"), "Rasch").fit("ml", seed=1)
    >>> ax = birt.plot_q3(birt.q3(fit, draws=0))
    """
    _check_table(table, "q3", ["item1", "item2"], ["adjusted"])
    return _draw_pair_heatmap(table, "adjusted", "Adjusted Q3", LARGE_Q3, ax)


def plot_odds_ratios(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot the standardised deviation of each item pair's log odds ratio from the model's, as a heatmap.

    Flagged pairs have a dot, and pairs without responses are grey. A whole row of high or low values suggests
    a wrong slope.

    Parameters
    ----------
    table : DataFrame
        The result of `odds_ratios`, or some of its rows.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    See Also
    --------
    odds_ratios : The statistics.
    plot_q3 : The same for residual correlations.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("lsat"), "Rasch").fit("ml", seed=1)
    >>> ax = birt.plot_odds_ratios(birt.odds_ratios(fit, draws=50, seed=1))
    """
    _check_table(table, "odds_ratios", ["item1", "item2"], ["z"])
    return _draw_pair_heatmap(table, "z", "Log odds ratio, in SDs from the model's", 4, ax)


def plot_score_distribution(table: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """Plot the observed distribution of sum scores over the model's predictive band, by group.

    Parameters
    ----------
    table : DataFrame
        The result of `score_distribution`, or some of its rows.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in, if there is only one panel. By default, a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the panels.

    See Also
    --------
    score_distribution : The proportions.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("lsat"), "Rasch").fit("ml", seed=1)
    >>> figure = birt.plot_score_distribution(birt.score_distribution(fit, draws=50, seed=1))
    """
    _check_table(table, "score_distribution", ["score"], ["observed", "expected_lower"])
    figure, group_panels = _create_group_panels(table, ax, by_item=False)
    for panel, group_table in group_panels:
        score = group_table.index.get_level_values("score")
        panel.fill_between(
            score, group_table["expected_lower"], group_table["expected_upper"], alpha=0.25, lw=0
        )
        panel.plot(score, group_table["expected"], lw=1.2)
        panel.scatter(score, group_table["observed"], s=14, c=_get_colours(group_table), zorder=3)
        panel.locator_params(axis="x", integer=True)
        panel.set(xlabel="Total score (band: model; dots: data)", ylabel="Share of persons")
    group_panels[0][0].set_ylim(bottom=0)
    _add_flag_legend(figure, ax, table, f"p < {SIGNIFICANCE_LEVEL:g}", marker="o")
    return figure


def _check_table(table: object, source: str, levels: Sequence[str], columns: Sequence[str]) -> None:
    if not (
        isinstance(table, pd.DataFrame)
        and len(table)
        and set(levels) <= set(table.index.names)
        and set(columns) <= set(table.columns)
    ):
        raise ModelError(f"`table` must be the result of birt.{source}, or a subset of its rows.")


def _compute_figure_height(item_count: int) -> float:
    return 1.6 + 0.17 * min(item_count, MAX_TICK_COUNT)


def _create_group_panels(
    table: pd.DataFrame, ax: Axes | None, by_item: bool
) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    """Create a panel for each group's rows. `by_item` reindexes all groups to the same items."""
    if "dimension" in table.index.names:
        table = table.droplevel("dimension") if by_item else _group_by_dimension(table)
    grouped = "group" in table.index.names
    group_tables = (
        {
            label: group_table.droplevel("group")
            for label, group_table in table.groupby(level="group", sort=False)
        }
        if grouped
        else {None: table}
    )
    if by_item:
        group_tables = {
            label: group_table.reindex(table.index.unique("item"))
            for label, group_table in group_tables.items()
        }
    if ax is not None and len(group_tables) > 1:
        raise ModelError("`ax` holds one group. Choose it with table.loc[[label]].")
    size = (3.4, _compute_figure_height(len(table.index.unique("item")))) if by_item else (4.0, 3.0)
    if len(group_tables) == 1:
        axes = [get_or_create_axes(ax, (6.4, size[1] if by_item else 4.2))]
    else:
        axes = create_panel_grid(len(group_tables), "table", size, sharex=True)[1]
    for panel, label in zip(axes if grouped else [], group_tables, strict=False):
        panel.set_title(format_title(_format_group(table, label), 32 if len(axes) > 1 else 60))
        panel.tick_params(labelbottom=True)
    if by_item:
        # The panels share their y axis.
        is_flagged = np.any([_get_flags(rows) for rows in group_tables.values()], axis=0)
        label_rows(axes[0], table.index.unique("item"), is_flagged)
        for panel in axes:
            panel.tick_params(axis="y", labelsize="small")
    return get_root_figure(axes[0]), list(zip(axes, group_tables.values(), strict=True))


def _group_by_dimension(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with each dimension, or each group within it, as a group."""
    levels = table.index.to_frame(index=False)
    outer = levels.filter(["dimension", "group"])
    inner = levels.drop(columns=outer.columns).assign(group=join_labels(outer))
    result = table.set_axis(pd.MultiIndex.from_frame(inner))
    result.attrs = {**table.attrs, "by": ["dimension", *table.attrs.get("by", ())]}
    return result


def _format_group(table: pd.DataFrame, label: object) -> str:
    """Return a text such as "sex = female", with the columns that the diagnostic grouped by."""
    columns = "/".join(map(str, table.attrs.get("by", ())))
    return f"{columns} = {label}" if columns else f"group {label}"


def _get_flags(table: pd.DataFrame) -> np.ndarray:
    return table["flag"].eq(True).to_numpy() if "flag" in table else np.zeros(len(table), bool)


def _get_colours(table: pd.DataFrame) -> list[str]:
    return [_FLAGGED_COLOUR if flag else _DEFAULT_COLOUR for flag in _get_flags(table)]


def _draw_estimates(ax: Axes, table: pd.DataFrame, name: str) -> None:
    row, colours = np.arange(len(table)), _get_colours(table)
    if f"{name}_lower" in table:
        ax.hlines(row, table[f"{name}_lower"], table[f"{name}_upper"], colors=colours, lw=1)
    ax.scatter(table[name], row, s=16, c=colours, zorder=3)
    # The shape marks a flag in greyscale print.
    flags = _get_flags(table)
    ax.scatter(table[name][flags], row[flags], s=24, c=_FLAGGED_COLOUR, marker=_FLAGGED_MARKER, zorder=3)
    ax.grid(axis="y", color="0.9", lw=0.5)
    ax.set_axisbelow(True)


def _add_flag_legend(
    figure: Figure, ax: Axes | None, table: pd.DataFrame, label: str, marker: str = _FLAGGED_MARKER
) -> None:
    if ax is not None or not _get_flags(table).any():
        return
    handle = Line2D([], [], color=_FLAGGED_COLOUR, marker=marker, ms=4, ls="none", label=label)
    figure.legend(
        handles=[handle], fontsize="small", loc="outside lower right", frameon=False, handletextpad=0.1
    )


def _draw_normal_histogram(ax: Axes, values: pd.Series) -> None:
    values = values[np.isfinite(values)]
    range_values = np.append(values, [-4, 4])
    edges = np.linspace(range_values.min(), range_values.max(), 41)
    ax.hist(values, list(edges), color="0.75")
    ax.plot((edges[1:] + edges[:-1]) / 2, len(values) * np.diff(ndtr(edges)), lw=1.3)
    ax.set(yscale="log", ylim=(0.5, 2 * len(values) + 1))


def _draw_pair_heatmap(
    table: pd.DataFrame, column: str, label: str, min_colour_limit: float, ax: Axes | None
) -> Axes:
    # Millions of pairs are far faster to index by their codes than by their labels.
    index = cast("pd.MultiIndex", table.index)
    first, second = (index.names.index(name) for name in ("item1", "item2"))
    label_codes, labels = index.levels[first].append(index.levels[second]).factorize()
    offsets = np.append(index.codes[first], index.codes[second] + np.int64(len(index.levels[first])))
    positions, item_codes = pd.factorize(label_codes[offsets])
    items, (row, col) = (
        labels[item_codes],
        (bound(*positions.reshape(2, -1)) for bound in (np.minimum, np.maximum)),
    )
    matrix = np.full((len(items), len(items)), np.nan)
    matrix[row, col] = matrix[col, row] = table[column]
    side_length = max(5.0, 0.7 * _compute_figure_height(min(len(items), _MAX_HEATMAP_LABELS)))
    ax, flagged = get_or_create_axes(ax, (side_length + 1.2, side_length)), _get_flags(table)
    colour_limit = np.nanmax([min_colour_limit, table[column].abs().max()])
    image = ax.imshow(matrix, cmap="RdBu_r", vmin=-colour_limit, vmax=colour_limit, interpolation="none")
    ax.scatter(row[flagged], col[flagged], s=9, c="black", edgecolors="white", linewidths=0.4)
    ax.set_facecolor("0.7")
    for label_axis in (label_rows, label_columns):
        label_axis(ax, items, fontsize="x-small", max_count=_MAX_HEATMAP_LABELS)
    ax.set_ylim(len(items) - 0.5, -0.5)
    ax.figure.colorbar(image, ax=ax, label=label, shrink=0.7)
    return ax
