"""Plots of variance components, after Marcq & Braeken (2022)."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bayesirt.aliases import Label, Labels
from bayesirt.data import Responses
from bayesirt.errors import DataError, ModelError, format_labels, suggest_name
from bayesirt.labels import convert_to_list
from bayesirt.latent.model_data import validate_responses
from bayesirt.models.crossed_checks import factorize_schools
from bayesirt.plots.layout import (
    create_panel_grid,
    escape_label,
    format_title,
    get_or_create_axes,
    label_columns,
    label_rows,
    shorten_labels,
)
from bayesirt.results import Fit
from bayesirt.variance import VarianceStudy

type Fits = VarianceStudy | Mapping[Any, Any] | Fit

_COLOURS = {"pupil": "#0072b2", "school": "#8ecae6", "item": "#e69f00", "residual": "0.85"}
_MARKERS = "os^Dv"


def plot_variance_components(
    study: Fits, domain: Label | None = None, *, starred: Labels = (), ci_prob: float | None = None
) -> Figure:
    """Plot each country's shares of the variance, beside its ratio of item variance to person variance.

    The countries are sorted by that ratio, highest first.

    Parameters
    ----------
    study : VarianceStudy, mapping or Fit
        A study, a mapping of fits of `Crossed`, or one such fit.
    domain : label, optional
        The domain to show. It is required if the study has several.
    starred : label or list of labels
        Countries to mark with a star, such as those that took the test on paper.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the panels.

    See Also
    --------
    variance_components : The values.
    plot_variance_profiles : One share across the domains.

    References
    ----------
    Marcq, K., & Braeken, J. (2022). The blind side: Exploring item variance in PISA 2018 cognitive domains.
    *Assessment in Education: Principles, Policy & Practice*.

    Examples
    --------
    >>> import pandas as pd
    >>> table = pd.DataFrame({
    ...     "country": ["A", "B", "C"] * 2,
    ...     "domain": ["math"] * 3 + ["reading"] * 3,
    ...     "intercept": [0.1, -0.4, 0.5, 0.6, 0.2, 0.9],
    ...     "var_pupil": [0.9, 0.7, 1.1, 0.8, 0.7, 1.0],
    ...     "var_school": [0.5, 0.6, 0.1, 0.4, 0.5, 0.1],
    ...     "var_item": [1.9, 2.1, 1.6, 1.3, 1.5, 1.2],
    ... })
    >>> study = birt.VarianceStudy.from_estimates(table)
    >>> figure = birt.plot_variance_components(study, "math")
    """
    study = _to_variance_study(study)
    if domain is None and len(study.domains) == 1:
        domain = study.domains[0]
    if domain not in study.domains:
        raise ModelError(
            f"`domain` must name one domain, not {domain!r}. {suggest_name(domain, study.domains)}"
        )
    table = study.components(ci_prob=ci_prob).xs(domain, level="domain")
    item = table.xs("item", level="source").sort_values("ratio", ascending=False)
    figure, (share_ax, ratio_ax) = create_panel_grid(
        2, size=(4.4, _compute_figure_height(item)), width_ratios=[5, 3]
    )
    y, left = np.arange(len(item)), np.zeros(len(item))
    for source, colour in _COLOURS.items():
        share = table["share"].xs(source, level="source").loc[item.index].to_numpy()
        share_ax.barh(y, share, 0.8, left, color=colour, label=source)
        left += share
    share_ax.set(xlim=(0, 1), xlabel="Share of the variance")
    share_ax.xaxis.set_major_formatter(PercentFormatter(1))
    _label_countries(share_ax, item.index, starred, study)

    ratio_ax.axvline(1, color="0.5", ls="--", lw=1)
    _draw_estimates(ratio_ax, item, "ratio", y, color="0.15")
    ratio_ax.set(xlabel="Item variance / person variance", xlim=(0, None))
    ratio_ax.grid(axis="y", alpha=0.25)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    if len(study.domains) > 1:
        figure.suptitle(escape_label(domain))
    return figure


def plot_variance_profiles(
    study: Fits,
    source: str = "item",
    *,
    countries: Labels | None = None,
    starred: Labels = (),
    ci_prob: float | None = None,
) -> Figure:
    """Plot one source's share of the variance across the domains, with a panel for each country.

    The solid line is the country, and the dashed line is the mean of all countries.

    Parameters
    ----------
    study : VarianceStudy or mapping
        A study of several domains, or the fits of `Crossed` that `VarianceStudy` accepts.
    source : {"item", "pupil", "school", "person", "residual"}
        The variance component.
    countries : label or list of labels, optional
        The countries to show. By default, all.
    starred : label or list of labels
        Countries to mark with a star, such as those that took the test on paper.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the panels.

    See Also
    --------
    VarianceStudy.components : The values.
    plot_variance_components : All shares in one domain.

    References
    ----------
    Marcq, K., & Braeken, J. (2022). The blind side: Exploring item variance in PISA 2018 cognitive domains.
    *Assessment in Education: Principles, Policy & Practice*.

    Examples
    --------
    >>> import pandas as pd
    >>> table = pd.DataFrame({
    ...     "country": ["A", "B", "C"] * 2,
    ...     "domain": ["math"] * 3 + ["reading"] * 3,
    ...     "intercept": [0.1, -0.4, 0.5, 0.6, 0.2, 0.9],
    ...     "var_pupil": [0.9, 0.7, 1.1, 0.8, 0.7, 1.0],
    ...     "var_school": [0.5, 0.6, 0.1, 0.4, 0.5, 0.1],
    ...     "var_item": [1.9, 2.1, 1.6, 1.3, 1.5, 1.2],
    ... })
    >>> study = birt.VarianceStudy.from_estimates(table)
    >>> figure = birt.plot_variance_profiles(study, "item")
    """
    study = _to_variance_study(study)
    table = study.components(ci_prob=ci_prob)
    if source not in (sources := table.index.unique("source")):
        raise ModelError(f"Unknown source {source!r}. {suggest_name(source, sources)}")
    if len(study.domains) < 2:
        raise ModelError("A profile runs over domains, and the study has one. Use plot_variance_components.")
    selected_countries = study.countries if countries is None else _validate_countries(countries, study)
    table, x = table.xs(source, level="source"), np.arange(len(study.domains))
    average = table["share"].groupby("domain").mean().loc[study.domains]
    figure, axes = create_panel_grid(len(selected_countries), "countries", (1.55, 1.35), sharex=True)
    for position, (country, name) in enumerate(
        zip(selected_countries, _format_country_labels(selected_countries, starred, study), strict=True)
    ):
        ax, profile = axes[position], table.xs(country, level="country").reindex(study.domains)
        ax.plot(x, average, "--", color="0.5", lw=1)
        ax.vlines(x, profile["share_lower"], profile["share_upper"], color="C0", lw=1)
        ax.plot(x, profile["share"], "o-", color="C0", ms=3, lw=1.3)
        ax.set_title(format_title(name, 18), fontsize="small")
        ax.set_xticks(x, shorten_labels(study.domains, 16), rotation=45, ha="right")
        column_count = ax.get_gridspec().ncols  # type: ignore[union-attr]
        ax.tick_params(labelsize="small", labelbottom=position + column_count >= len(axes))
    axes[0].set(xlim=(-0.3, x[-1] + 0.3), ylim=(0, None))
    axes[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.supylabel(f"The {source} share of the variance")
    figure.supxlabel("Solid: the country. Dashed: the mean of all countries.", fontsize="medium")
    return figure


def plot_success_probability(
    study: Fits, *, starred: Labels = (), ci_prob: float | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the probability that an average pupil answers an average item correctly, by country and domain.

    Parameters
    ----------
    study : VarianceStudy, mapping or Fit
        A study, a mapping of fits of `Crossed`, or one such fit.
    starred : label or list of labels
        Countries to mark with a star, such as those that took the test on paper.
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
    success_probability : The values.

    References
    ----------
    Marcq, K., & Braeken, J. (2022). The blind side: Exploring item variance in PISA 2018 cognitive domains.
    *Assessment in Education: Principles, Policy & Practice*.

    Examples
    --------
    >>> import pandas as pd
    >>> table = pd.DataFrame({
    ...     "country": ["A", "B", "C"] * 2,
    ...     "domain": ["math"] * 3 + ["reading"] * 3,
    ...     "intercept": [0.1, -0.4, 0.5, 0.6, 0.2, 0.9],
    ...     "var_pupil": [0.9, 0.7, 1.1, 0.8, 0.7, 1.0],
    ...     "var_school": [0.5, 0.6, 0.1, 0.4, 0.5, 0.1],
    ...     "var_item": [1.9, 2.1, 1.6, 1.3, 1.5, 1.2],
    ... })
    >>> study = birt.VarianceStudy.from_estimates(table)
    >>> ax = birt.plot_success_probability(study, starred="B")
    """
    study = _to_variance_study(study)
    table, domains = study.estimates(ci_prob=ci_prob), study.domains
    order = table["probability"].groupby("country").mean().sort_values(ascending=False).index
    ax = get_or_create_axes(ax, (6.4, _compute_figure_height(order) + 0.8))
    for k, domain in enumerate(domains):
        y = np.arange(len(order)) + 0.6 * (k - (len(domains) - 1) / 2) / len(domains)
        domain_table = table.xs(domain, level="domain").reindex(order)
        _draw_estimates(
            ax,
            domain_table,
            "probability",
            y,
            color=f"C{k}",
            marker=_MARKERS[k % len(_MARKERS)],
            label=escape_label(domain),
        )
    _label_countries(ax, order, starred, study)
    ax.axvline(0.5, color="0.5", ls="--", lw=1)
    ax.grid(axis="y", alpha=0.25)
    ax.set(xlim=(0, 1), xlabel="Probability of success, with all effects at zero")
    if len(domains) > 1:
        column_count = np.clip(50 // (6 + max(len(str(domain)) for domain in domains)), 1, 4)
        ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=column_count)
    return ax


def plot_crossed_design(
    data: Responses,
    school: Label,
    *,
    n_schools: int = 3,
    n_pupils: int = 4,
    n_items: int = 14,
    ax: Axes | None = None,
) -> Axes:
    """Draw a diagram of how pupils are nested in schools and crossed with items.

    It shows the first few schools and pupils, and items that are spread evenly over the test. A dot is a
    response, and a filled dot has full credit.

    Parameters
    ----------
    data : Responses
        The scored responses.
    school : name
        The person column of schools.
    n_schools, n_pupils, n_items : int
        The numbers of schools, of pupils in each school, and of items to show.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    See Also
    --------
    Crossed : The model of this design.

    References
    ----------
    Marcq, K., & Braeken, J. (2022). The blind side: Exploring item variance in PISA 2018 cognitive domains.
    *Assessment in Education: Principles, Policy & Practice*.

    Examples
    --------
    >>> ax = birt.plot_crossed_design(birt.datasets.load("pisa_math"), "school")
    """
    if min(n_schools, n_pupils, n_items) < 1 or not validate_responses(data).n_responses:
        raise ModelError("The diagram needs responses, and at least one school, pupil and item.")
    codes, schools = factorize_schools(data, data.columns(school))
    school_rows = [np.flatnonzero(codes == code)[:n_pupils] for code in range(min(n_schools, len(schools)))]
    items = np.unique(np.linspace(0, data.n_items - 1, n_items).round().astype(int))
    subset = data.with_survey(None).select(persons=data.person_ids[np.concatenate(school_rows)])
    scores = subset.to_wide().to_numpy()[:, items]
    y = np.arange(len(scores)) + 0.6 * np.repeat(np.arange(len(school_rows)), list(map(len, school_rows)))
    ax = get_or_create_axes(ax, (3.8 + 0.32 * len(items), 1.6 + 0.3 * y[-1]))

    ax.hlines(y, -1, len(items) - 0.6, color="0.85", lw=1, zorder=0)
    ax.vlines(np.arange(len(items)), -0.6, y[-1] + 0.4, color=_COLOURS["item"], alpha=0.35, lw=1, zorder=0)
    row, column = np.nonzero(~np.isnan(scores))
    is_full_credit = scores[row, column] == data.max_score[items][column]
    ax.scatter(column, y[row], 36, np.where(is_full_credit, "0.15", "white"), edgecolors="0.15")
    box = {"boxstyle": "round", "ec": "none"}
    for label, rows in zip(schools, np.split(y, np.cumsum(list(map(len, school_rows)))[:-1]), strict=False):
        for pupil_y in rows:
            ax.plot(
                [-6.4, -4.6, -1], [rows.mean(), pupil_y, pupil_y], color=_COLOURS["school"], lw=1, zorder=0
            )
        ax.text(
            -6.4,
            rows.mean(),
            format_title(label, 14),
            ha="right",
            va="center",
            bbox=box | {"fc": _COLOURS["school"]},
        )
    for label, pupil_y in zip(shorten_labels(subset.person_ids, 14), y, strict=True):
        style = box | {"fc": _COLOURS["pupil"]}
        ax.text(
            -2.8,
            pupil_y,
            label,
            ha="center",
            va="center",
            color="white",
            fontsize="small",
            bbox=style,
        )
    for x, heading, alignment in ((-6.4, "Schools", "right"), (-2.8, "Pupils", "center")):
        ax.text(x, -1, heading, ha=alignment, fontweight="bold")
    ax.set(xlim=(-10, len(items) - 0.4), ylim=(y[-1] + 0.6, -0.7), yticks=[])
    label_columns(ax, data.item_ids[items])
    ax.tick_params(top=False, bottom=False, labeltop=True, labelbottom=False)
    ax.set_xlabel("Pupils are nested in schools, and crossed with items (●  right, ○  wrong)")
    ax.spines[:].set_visible(False)
    return ax


def _to_variance_study(study: Fits) -> VarianceStudy:
    if isinstance(study, VarianceStudy):
        return study
    return VarianceStudy({"all": study} if isinstance(study, Fit) else study)


def _compute_figure_height(rows: Sized) -> float:
    return min(0.9 + 0.19 * len(rows), 60)


def _validate_countries(countries: Labels, study: VarianceStudy) -> pd.Index:
    selected_countries = pd.Index(convert_to_list(countries))
    if len(unknown := selected_countries[~selected_countries.isin(study.countries)]):
        raise DataError(
            f"The study has no {format_labels(unknown)}. {suggest_name(unknown[0], study.countries)}"
        )
    return selected_countries


def _format_country_labels(countries: pd.Index, starred: Labels, study: VarianceStudy) -> list[str]:
    starred_countries = _validate_countries(starred, study)
    return [str(country) + "*" * (country in starred_countries) for country in countries]


def _label_countries(ax: Axes, countries: pd.Index, starred: Labels, study: VarianceStudy) -> None:
    label_rows(ax, _format_country_labels(countries, starred, study))


def _draw_estimates(
    ax: Axes, table: pd.DataFrame, name: str, y: np.ndarray, color: str, marker: str = "o", **style: Any
) -> None:
    ax.hlines(y, table[f"{name}_lower"], table[f"{name}_upper"], color=color, lw=1)
    ax.plot(table[name], y, marker, color=color, ms=4, **style)
