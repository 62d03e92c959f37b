"""Plots of a recovery study."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from bayesirt.aliases import Labels
from bayesirt.errors import ModelError
from bayesirt.labels import match_names
from bayesirt.plots.layout import create_panel_grid, escape_label

_BAND_PROBABILITY = 0.95


def plot_recovery(table: pd.DataFrame, parameters: Labels | None = None) -> Figure:
    """Plot the result of a parameter recovery study or of simulation-based calibration.

    For given true values, the panels show bias and RMSE, and coverage, against the true value. The bars are
    95% Monte Carlo intervals. For ranks, each line is one label's empirical distribution function minus the
    uniform one. All lines of a panel stay within its band with a probability of at least 95%.

    Parameters
    ----------
    table : DataFrame
        The result of `run_recovery_study`.
    parameters : name, list of names or glob, optional
        The parameters to show. By default, all.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the panels.

    See Also
    --------
    run_recovery_study : Run the study.

    Examples
    --------
    >>> model = birt.IRT(birt.datasets.load("lsat"), "Rasch")
    >>> table = birt.run_recovery_study(model, model.fit("ml", seed=1), 5, "ml", seed=1)
    >>> figure = birt.plot_recovery(table, "difficulty")
    """
    columns = set(table.columns) if isinstance(table, pd.DataFrame) else set()
    is_ranks = "rank" in columns and "max_rank" in table.attrs
    if not (is_ranks or {"bias", "coverage_mcse"} <= columns) or "parameter" not in table.index.names:
        raise ModelError("`table` must be the result of birt.run_recovery_study, with all its index levels.")
    tables = dict(iter(table.groupby("parameter", sort=False)))
    names = list(tables) if parameters is None else match_names(parameters, pd.Index(tables), "parameter")
    if is_ranks:
        figure, axes = create_panel_grid(len(names), "parameters", (3.0, 2.4))
        for ax, name in zip(axes, names, strict=True):
            _draw_rank_distributions(ax, tables[name]["rank"], table.attrs["max_rank"])
            ax.set_title(escape_label(name))
        figure.supxlabel("Fractional rank of the true value", fontsize="medium")
        figure.supylabel("ECDF − uniform", fontsize="medium")
        return figure
    figure, axes = create_panel_grid(
        2 * len(names), "parameters", (3.0, 2.4), sharey=False, column_multiple=2
    )
    z = stats.norm.ppf((1 + _BAND_PROBABILITY) / 2)
    for error_ax, coverage_ax, name in zip(axes[::2], axes[1::2], names, strict=True):
        rows = tables[name]
        for ax, column, label, style in (
            (error_ax, "bias", "Bias", "oC0"),
            (error_ax, "rmse", "RMSE", "sC1"),
            (coverage_ax, "coverage", None, "oC2"),
        ):
            error = z * rows[f"{column}_mcse"]
            ax.errorbar(rows["true"], rows[column], error, fmt=style, ms=3.5, elinewidth=0.8, label=label)
            ax.set_xlabel(f"True {escape_label(name)}")
        error_ax.axhline(0, color="0.3", lw=0.8, zorder=0)
        error_ax.set_ylabel("Error")
        if "ci_prob" in table.attrs:
            coverage_ax.axhline(table.attrs["ci_prob"], color="0.3", lw=0.8, zorder=0)
        coverage_ax.set(ylabel="Coverage", ylim=(min(max(coverage_ax.get_ylim()[0], -0.02), 0.6), 1.02))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def _draw_rank_distributions(ax: Axes, ranks: pd.Series, max_rank: int) -> None:
    by_label = ranks.groupby("label", sort=False)
    uniform = np.linspace(0, 1, max_rank + 2)
    for _, values in by_label:
        counts = np.bincount(values, minlength=max_rank + 1)
        ecdf = np.cumulative_sum(counts, include_initial=True) / len(values)
        ax.plot(uniform, ecdf - uniform, color="C0", lw=0.9, alpha=max(by_label.ngroups**-0.4, 0.2))
    # Kolmogorov's band with Bonferroni's correction, which is conservative for discrete ranks.
    limit = stats.kstwo.isf((1 - _BAND_PROBABILITY) / by_label.ngroups, by_label.size().min())
    ax.axhspan(-limit, limit, color="0.92", zorder=0)
    ax.axhline(0, color="0.3", lw=0.8)
    ax.set_xlim(0, 1)
