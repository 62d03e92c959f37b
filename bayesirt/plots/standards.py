"""Plots of latent classes and cuts, after Feseker, Gnambs & Artelt (2021)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy import stats

from bayesirt.aliases import CutScores
from bayesirt.core.requirements import check_ordered_scores
from bayesirt.diagnostics import residuals
from bayesirt.diagnostics.margins import LARGE_Z
from bayesirt.errors import DataError, ModelError
from bayesirt.plots.layout import create_panel_grid, escape_label, get_or_create_axes, label_columns
from bayesirt.results import Fit, validate_fit
from bayesirt.standards import Selection, class_profiles, classify
from bayesirt.standards.bookmark import parse_cuts
from bayesirt.survey.values import build_value_table

_MAX_DISCRETE_SCORES = 60


def plot_class_criteria(selection: Selection, *, ax: Axes | None = None) -> Axes:
    """Plot the AIC, BIC and aBIC against the number of classes, each relative to its minimum.

    Parameters
    ----------
    selection : Selection
        The result of `select_classes`. A dotted line marks its choice.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    See Also
    --------
    select_classes : The criteria.

    Examples
    --------
    >>> data = birt.datasets.load("pisa_math")
    >>> selection = birt.select_classes(data, [1, 2, 3], 0, replication=False, loo=False, starts=2, seed=1)
    >>> ax = birt.plot_class_criteria(selection)
    """
    if not isinstance(selection, Selection):
        raise ModelError(f"Expected the result of select_classes, not {type(selection).__name__}.")
    ax = get_or_create_axes(ax)
    for (name, label), marker in zip(
        {"aic": "AIC", "bic": "BIC", "abic": "aBIC"}.items(), "os^", strict=True
    ):
        values = selection.table[name]
        ax.plot(values - values.min(), marker=marker, ms=5, mfc="white", label=label)
    if selection.chosen:
        ax.axvline(selection.chosen, color="0.3", lw=1, ls=":", label="Chosen")
    # A symlog axis: the criteria decrease by thousands over the first classes, but differences of tens
    # determine the selection.
    ax.set_yscale("symlog", linthresh=10)
    ax.set(
        xlabel="Classes",
        ylabel="Above the lowest",
        xticks=selection.table.index,
        ylim=(-1, 1.5 * ax.get_ylim()[1]),
    )
    ax.legend(frameon=False)
    return ax


def plot_class_profiles(fit: Fit, *, ci_prob: float | None = None, ax: Axes | None = None) -> Axes:
    """Plot each latent class's probability of the highest score on each item, with its interval.

    Parameters
    ----------
    fit : Fit
        A fit of a mixture, such as `MixtureRasch` or `LatentClass`.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    See Also
    --------
    class_profiles : The probabilities.

    Examples
    --------
    >>> fit = birt.MixtureRasch(birt.datasets.load("pisa_math"), 2, starts=2).fit("ml", seed=1)
    >>> ax = birt.plot_class_profiles(fit)
    """
    table, items = class_profiles(fit, ci_prob=ci_prob), fit.data.item_ids
    ax, x = (
        get_or_create_axes(ax, (float(np.clip(2.5 + 0.2 * len(items), 7.5, 24)), 4.6)),
        np.arange(len(items)),
    )
    for (label, profile), share in zip(table.groupby("class"), fit.point["share"], strict=True):
        colour = _get_class_colour(label)
        ax.fill_between(
            x, profile["probability_lower"], profile["probability_upper"], color=colour, alpha=0.25, lw=0
        )
        ax.plot(x, profile["probability"], "o-", color=colour, ms=3, lw=1.2, label=f"{label} ({share:.0%})")
    label_columns(ax, items)
    ax.set(ylabel="Probability of the highest score", ylim=(-0.03, 1.03))
    ax.legend(title="Class", frameon=False, loc="upper left", bbox_to_anchor=(1, 1), reverse=True)
    return ax


def plot_class_scores(fit: Fit, scores: pd.Series | pd.DataFrame, cuts: CutScores | None = None) -> Figure:
    """Plot the distribution of the persons' scores by their most probable latent class.

    The four panels show the overall density, box plots, frequency polygons and the individual scores.

    Parameters
    ----------
    fit : Fit
        A fit of a mixture. Sampling weights are not used.
    scores : Series or DataFrame
        A score for each person, such as ``abilities(rasch_fit, "wle")``.
    cuts : numbers, or rows of `Bookmark.cuts`, optional
        Cut scores on the scale of `scores`. Each is a dashed line, with a band of one SD to either side.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the panels.

    See Also
    --------
    classify : The classes.
    Bookmark.cuts : Cuts from a panel.

    Examples
    --------
    >>> fit = birt.MixtureRasch(birt.datasets.load("pisa_math"), 2, starts=2).fit("ml", seed=1)
    >>> rasch_fit = birt.IRT(fit.data, "Rasch").fit("ml", seed=1)
    >>> figure = birt.plot_class_scores(fit, birt.abilities(rasch_fit, "wle"), cuts=0)
    """
    modal = classify(fit)["modal"]
    scores = scores["ability"] if isinstance(scores, pd.DataFrame) and "ability" in scores else scores
    score = pd.to_numeric(build_value_table(fit.data.persons, scores).iloc[:, 0], errors="coerce")
    modal, score = modal[is_finite := np.isfinite(score)], score[is_finite]
    if score.nunique() < 2:
        raise DataError("`scores` must be numbers that differ between persons, such as their WLEs.")
    figure, (density_ax, box_ax, polygon_ax, person_ax) = create_panel_grid(
        4, size=(3.3, 3.2), sharey=False, sharex=True
    )
    # With few distinct scores, equal-width bins would alternate between one and two score values.
    bin_centres = (
        np.unique(score.round(6))
        if score.round(6).nunique() <= _MAX_DISCRETE_SCORES
        else np.linspace(score.min(), score.max(), 21)
    )
    edges = np.concatenate([[-np.inf], (bin_centres[1:] + bin_centres[:-1]) / 2, [np.inf]])
    theta = np.linspace(score.min() - score.std() / 2, score.max() + score.std() / 2, 200)
    density_ax.fill_between(theta, stats.gaussian_kde(score, 0.3)(theta), color="0.7")
    rng = np.random.default_rng(0)
    for label, class_scores in score.groupby(modal):
        line: dict[str, Any] = {"color": _get_class_colour(label)}
        style: dict[str, Any] = {f"{part}props": line for part in ("box", "whisker", "cap", "median")}
        box_ax.boxplot(
            class_scores,
            positions=[label],
            widths=0.6,
            orientation="horizontal",
            flierprops={"ms": 2},
            **style,
        )
        polygon_ax.plot(bin_centres, np.histogram(class_scores, edges)[0], **line)
        jittered_y = label + rng.uniform(-0.3, 0.3, len(class_scores))
        person_ax.plot(class_scores, jittered_y, ".", ms=2, alpha=0.3, rasterized=True, **line)
    person_ax.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for ax, label in zip(figure.axes, ("Density", "Modal class", "Persons", "Modal class"), strict=True):
        ax.set(xlabel="Score", ylabel=label)
        for cut, sd in () if cuts is None else parse_cuts(cuts):
            ax.axvspan(cut - sd, cut + sd, color="0.2", alpha=0.12, lw=0)
            ax.axvline(cut, color="0.2", lw=1, ls="--")
    return figure


def plot_difficulties(fits: Mapping[Any, Fit], *, ax: Axes | None = None) -> Axes:
    """Plot two fits' item difficulties against each other, with their intervals and their correlation.

    Parameters
    ----------
    fits : mapping
        Two fits by name, each with one difficulty for each item, such as fits of `IRT` and `MixtureRasch`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    See Also
    --------
    Fit.items : The difficulties.
    plot_link : The drift of items between two calibrations.

    Examples
    --------
    >>> data = birt.datasets.load("lsat")
    >>> fits = {family: birt.IRT(data, family).fit("ml", seed=1) for family in ["Rasch", "2PL"]}
    >>> ax = birt.plot_difficulties(fits)
    """
    tables = [fit.items() for fit in _validate_fits(fits).values()]
    if len(tables) != 2 or not all("difficulty" in table and table.index.nlevels == 1 for table in tables):
        raise ModelError(
            "`fits` must contain two fits with one difficulty for each item, such as IRT and MixtureRasch."
        )
    for fit in fits.values():
        check_ordered_scores(fit.model, "`plot_difficulties`")
    x, y = tables[0].align(tables[1], join="inner", axis=0)
    if len(x) < 2:
        raise DataError("The two fits have fewer than two items in common.")
    ax, first, second = get_or_create_axes(ax, (4.8, 4.6)), x["difficulty"], y["difficulty"]
    ax.axline((first.mean(), second.mean()), slope=1, color="0.7", lw=1)
    ax.hlines(second, x["difficulty_lower"], x["difficulty_upper"], lw=0.8)
    ax.vlines(first, y["difficulty_lower"], y["difficulty_upper"], lw=0.8)
    ax.plot(first, second, "o", ms=3.5)
    xlabel, ylabel = (f"Difficulty: {escape_label(name)}" for name in fits)
    ax.set(xlabel=xlabel, ylabel=ylabel, title=f"r = {first.corr(second):.4f}")
    return ax


def plot_model_residuals(fits: Mapping[Any, Fit]) -> Figure:
    """Compare fits by box plots of their univariate and bivariate standardised residuals.

    Each box is labelled with the proportion of residuals beyond ±6.

    Parameters
    ----------
    fits : mapping
        The fits, by name.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the panels.

    See Also
    --------
    residuals : The residuals.
    plot_residuals : A histogram for one fit.

    References
    ----------
    Feseker, T., Gnambs, T., & Artelt, C. (2021). Setting a standard for low reading proficiency: A comparison
    of the bookmark procedure and constrained mixture Rasch model. *PLOS ONE*, 16(11), e0257871.

    Examples
    --------
    >>> data = birt.datasets.load("lsat")
    >>> fits = {family: birt.IRT(data, family).fit("ml", seed=1) for family in ["Rasch", "2PL"]}
    >>> figure = birt.plot_model_residuals(fits)
    """
    figure, axes = create_panel_grid(2, size=(4.2, 3.4), sharey=False)
    for ax, kind in zip(axes, ("univariate", "bivariate"), strict=True):
        z = {
            name: residuals(fit, kind=kind, draws=0)["z"].dropna()
            for name, fit in _validate_fits(fits).items()
        }
        labels = [
            f"{escape_label(name)}\n{(values.abs() > LARGE_Z).mean():.1%} beyond"
            for name, values in z.items()
        ]
        ax.boxplot(list(z.values()), tick_labels=labels, widths=0.5, flierprops={"ms": 3})
        for limit in (-LARGE_Z, LARGE_Z):
            ax.axhline(limit, color="C3", lw=0.8, ls="--")
        ax.set(title=kind.capitalize(), ylabel="z")
    return figure


def _validate_fits(fits: Mapping[Any, Fit]) -> dict[Any, Fit]:
    if not isinstance(fits, Mapping) or not fits:
        raise ModelError(
            '`fits` must be a mapping of fits, such as {"Rasch": rasch_fit, "Classes": mixture_fit}.'
        )
    return {name: validate_fit(fit) for name, fit in fits.items()}


def _get_class_colour(label: int) -> str:
    return f"C{label - 1}"
