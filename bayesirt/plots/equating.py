"""Plots of links and trends."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from pandas.api.types import is_numeric_dtype

from bayesirt.aliases import Labels
from bayesirt.equating import Link, Trend
from bayesirt.equating.linking import DRIFT_THRESHOLD
from bayesirt.errors import ModelError, suggest_name
from bayesirt.plots.layout import escape_label, get_or_create_axes, label_rows

_MARKERS = "osD^vP"
_MAX_LINES = 10


def plot_trend(result: Trend, *, ax: Axes | None = None) -> Axes:
    """Plot the overall mean on each occasion with its interval, and a thin line for each group.

    Parameters
    ----------
    result : Trend
        The result of `trend`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    See Also
    --------
    trend : The estimates.
    plot_changes : The changes with their own intervals.
    plot_group_means : The groups' intervals.

    Examples
    --------
    >>> items = {"difficulty": [-1.5, -1, -0.5, 0, 0, 0.5, 1, 1.5]}
    >>> old = birt.simulate_responses("Rasch", items, 500, seed=1)
    >>> new = birt.simulate_responses("Rasch", items, 500, mean=0.3, seed=2)
    >>> data = birt.Responses.concat({2015: old, 2018: new}, "year")
    >>> result = birt.trend(data, "year", method="ml", seed=1)
    >>> ax = birt.plot_trend(result)
    """
    (_, overall), *groups = _split_by_group(_validate_trend(result).means)
    ax, labels = get_or_create_axes(ax), overall.index
    x = pd.Series(labels if is_numeric_dtype(labels) else np.arange(len(labels)), labels)
    label_groups = len(groups) <= _MAX_LINES
    for k, (group, group_means) in enumerate(groups):
        style: dict[str, Any] = (
            {"color": f"C{k}", "label": escape_label(group)} if label_groups else {"color": "0.75"}
        )
        ax.plot(x.loc[group_means.index], group_means["mean"], ".-", lw=1, alpha=0.7, **style)
    ax.errorbar(
        x,
        overall["mean"],
        _compute_half_width(overall, "mean"),
        fmt="o-",
        color="k",
        capsize=3,
        label="Overall",
    )
    ax.set_xticks(x, [escape_label(label) for label in labels])
    ax.set_ylabel(f"Mean, with its {_format_interval_level(result.means)} interval")
    if groups:
        ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def plot_group_means(result: Trend, occasions: Labels | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot each group's mean on the common scale with its interval, with the occasions side by side.

    Parameters
    ----------
    result : Trend
        The result of `trend`, usually with `by`.
    occasions : label or list of labels, optional
        The occasions to show. By default, all.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    See Also
    --------
    trend : The estimates.
    plot_trend : The means over time.

    Examples
    --------
    >>> items = {"difficulty": [-1.5, -1, -0.5, 0, 0, 0.5, 1, 1.5]}
    >>> old = birt.simulate_responses("Rasch", items, 500, seed=1)
    >>> new = birt.simulate_responses("Rasch", items, 500, mean=0.3, seed=2)
    >>> data = birt.Responses.concat({2015: old, 2018: new}, "year")
    >>> result = birt.trend(data, "year", method="ml", seed=1)
    >>> ax = birt.plot_group_means(result, [2015, 2018])
    """
    groups = dict(_split_by_group(_validate_trend(result).means))
    labels = next(iter(groups.values())).index
    selected_occasions = (
        labels.tolist() if occasions is None else list(np.atleast_1d(np.array(occasions, object)))
    )
    if unknown := [label for label in selected_occasions if label not in labels]:
        raise ModelError(f"There is no occasion {unknown[0]!r}. {suggest_name(unknown[0], labels)}")
    ax, rows = _create_row_axes(ax, list(groups))
    for k, label in enumerate(selected_occasions):
        occasion_means = pd.DataFrame([table.reindex([label]).iloc[0] for table in groups.values()])
        y, marker = rows + 0.5 * ((k + 0.5) / len(selected_occasions) - 0.5), _MARKERS[k % len(_MARKERS)]
        ax.errorbar(
            occasion_means["mean"],
            y,
            xerr=_compute_half_width(occasion_means, "mean"),
            fmt=marker,
            ms=5,
            lw=1,
            label=escape_label(label),
        )
    ax.set_xlabel(f"Mean, with its {_format_interval_level(result.means)} interval")
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def plot_changes(result: Trend, *, statistic: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot each change between two occasions with its interval.

    The line is the interval from all sources of error, and the bar is that from sampling error alone.

    Parameters
    ----------
    result : Trend
        The result of `trend`.
    statistic : str, optional
        One of the trend's `statistics`, or "shares". By default, all that are in scale points.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    See Also
    --------
    trend : The estimates.
    plot_trend : The means over time.

    Examples
    --------
    >>> items = {"difficulty": [-1.5, -1, -0.5, 0, 0, 0.5, 1, 1.5]}
    >>> old = birt.simulate_responses("Rasch", items, 500, seed=1)
    >>> new = birt.simulate_responses("Rasch", items, 500, mean=0.3, seed=2)
    >>> data = birt.Responses.concat({2015: old, 2018: new}, "year")
    >>> result = birt.trend(data, "year", method="ml", seed=1)
    >>> ax = birt.plot_changes(result)
    """
    table, quantity = _select_changes(_validate_trend(result).changes, statistic)
    names = [": ".join([*map(str, key[:-2]), f"{key[-2]} to {key[-1]}"]) for key in table.index]
    (ax, rows), half_width = _create_row_axes(ax, names), _compute_half_width(table, "change")
    ax.axvline(0, color="0.6", lw=0.8)
    ax.errorbar(
        table["change"], rows, xerr=half_width, fmt="o", color="k", ms=4, lw=1, label="All sources", zorder=3
    )
    sampling_half_width = half_width * table["se_sampling"] / table["se"]
    ax.barh(
        rows,
        2 * sampling_half_width,
        0.4,
        table["change"] - sampling_half_width,
        color="C0",
        alpha=0.4,
        label="Sampling alone",
    )
    ax.set_xlabel(f"{quantity}, with its {_format_interval_level(table)} interval")
    ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return ax


def plot_link(link: Link, *, ax: Axes | None = None) -> Axes:
    """Plot each link item's drift in logits, with a bar of ±2 SD.

    If the link's table has no drift, the RMSD between each item's two curves is plotted instead. Flagged
    items are red.

    Parameters
    ----------
    link : Link
        The result of `link`, or one of `Trend.item_links`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    See Also
    --------
    link : Estimate a link.

    Examples
    --------
    >>> countries = birt.datasets.load("timss").split("country")
    >>> fits = [birt.IRT(data, "Rasch").fit("ml", seed=1) for data in countries.values()]
    >>> link = birt.link(*fits)
    >>> ax = birt.plot_link(link)
    """
    if not isinstance(link, Link):
        raise ModelError(
            f"Expected a Link, from `link` or a trend's `item_links`, not {type(link).__name__}."
        )
    table = link.table
    codes, items = pd.factorize(table.index.get_level_values("item"))
    ax, colours = _create_row_axes(ax, list(items), 0.22)[0], np.where(table["flag"], "C3", "0.25")
    if "drift" in table:
        median_drift = table["drift"].median()
        ax.axvspan(median_drift - DRIFT_THRESHOLD, median_drift + DRIFT_THRESHOLD, color="0.93", zorder=0)
        ax.axvline(0, color="0.6", lw=0.8)
        half_width = 2 * table["drift_sd"]
        ax.hlines(codes, table["drift"] - half_width, table["drift"] + half_width, colours.tolist(), lw=1)
    ax.scatter(table.get("drift", table["rmsd"]), codes, 16, colours, zorder=3)
    ax.set_xlabel(
        "Drift in logits, ± 2 SD; harder to the right" if "drift" in table else "RMSD of the curves"
    )
    return ax


def _select_changes(table: pd.DataFrame, statistic: str | None) -> tuple[pd.DataFrame, str]:
    """Return the rows of `table` to plot, which have one unit, and the name of their quantity."""
    has_level = "statistic" in table.index.names
    labels = table.index.get_level_values("statistic") if has_level else pd.Index(["mean"] * len(table))
    is_share = labels.isin(table.attrs["band_labels"])
    if statistic is None:
        is_selected = is_share if is_share.all() else ~is_share
    else:
        is_selected = is_share if statistic == "shares" else labels == statistic
    if not is_selected.any():
        names = [*labels.unique(), *["shares"] * bool(is_share.any())]
        raise ModelError(f"The trend has no statistic {statistic!r}. {suggest_name(statistic, names)}")
    return table[is_selected], "Change in share" if is_share[is_selected].any() else "Change"


def _validate_trend(result: object) -> Trend:
    if not isinstance(result, Trend):
        raise ModelError(f"Expected the result of `trend`, not {type(result).__name__}.")
    return result


def _split_by_group(means: pd.DataFrame) -> list[tuple[Any, pd.DataFrame]]:
    if "group" not in means.index.names:
        return [("all", means)]
    return [(group, means.xs(group, level="group")) for group in means.index.unique("group")]


def _create_row_axes(ax: Axes | None, labels: list[Any], height: float = 0.36) -> tuple[Axes, np.ndarray]:
    ax, rows = get_or_create_axes(ax, (6.4, max(2.6, 1.2 + height * len(labels)))), np.arange(len(labels))
    label_rows(ax, labels)
    ax.use_sticky_edges = False
    return ax, rows


def _compute_half_width(table: pd.DataFrame, name: str) -> pd.Series:
    return table[f"{name}_upper"] - table[name]


def _format_interval_level(table: pd.DataFrame) -> str:
    return f"{100 * table.attrs['ci_prob']:g}%"
