"""The Wright map, or item-person map."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayesirt.aliases import ItemSelector, Label, Numbers
from bayesirt.core.data_items import find_curve_indices
from bayesirt.core.distinct_curves import label_distinct_curves
from bayesirt.core.requirements import check_ordered_scores
from bayesirt.data.score_codes import list_score_codes
from bayesirt.equating import Scale
from bayesirt.equating.scales import select_dimension_scale
from bayesirt.errors import ModelError
from bayesirt.intervals import Interval
from bayesirt.labels import convert_to_list
from bayesirt.plots.layout import (
    MAX_TICK_COUNT,
    create_figure,
    format_title,
    label_columns,
    shorten_labels,
)
from bayesirt.results import Fit, validate_fit
from bayesirt.results.cell_sizes import MIN_CELL_SIZE
from bayesirt.scoring.by_dimension import find_dimension, resolve_dimension
from bayesirt.scoring.densities import (
    GroupDensities,
    build_ability_grid,
    compute_fitted_densities,
    compute_posterior_densities,
)
from bayesirt.scoring.thresholds import Thresholds, compute_thresholds
from bayesirt.validation import validate_probability

#: Cut scores, or a mapping from the name of each level to its lowest score.
type LevelCuts = Numbers | Mapping[Any, float]

# In inches. With long labels, the figure still fits A4 and US Letter in landscape.
_PAGE_SIZE, _PERSON_WIDTH, _MARGIN_WIDTH = (10.6, 5.6), 1.2, 0.8
_MIN_COLUMN_WIDTH, _MAX_COLUMN_WIDTH = 0.078, 0.22
_MAX_LABELLED_GROUPS = 6
_MARKERS, _COLOURS = "osDPh*", ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


def plot_wright_map(
    fit: Fit,
    *,
    items: ItemSelector | None = None,
    scale: Scale | None = None,
    cuts: LevelCuts | None = None,
    rp: float = 0.5,
    ci_prob: float | None = None,
    dimension: Label | None = None,
) -> Figure:
    """Plot a Wright map: the distribution of ability beside the items' Thurstonian thresholds, on one scale.

    Parameters
    ----------
    fit : Fit
        A fitted model. The distribution is the weighted sum of its persons' posteriors, by group. A fit that
        was saved without persons shows the model's distribution.
    items : label, list of labels or glob, optional
        By default all. Up to 100 fit a landscape page, and more widen the figure.
    scale : Scale or Link, optional
        The reporting scale. By default, the fit's.
    cuts : numbers, or mapping from level names to numbers, optional
        The lowest score of each proficiency level, on the displayed scale and in increasing order.
    rp : float
        The response probability. Threshold k is the ability at which the probability of a score of at least k
        equals `rp`.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.
    dimension : label, optional
        With several abilities, the one to draw. It can be omitted if all `items` measure the same one.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the panels.

    See Also
    --------
    reporting_scale : Define the scale.
    plot_information : The precision at each ability.
    Bookmark : Set the cuts.

    References
    ----------
    Wright, B. D., & Stone, M. H. (1979). *Best test design*. MESA Press.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("pisa_math"), "Rasch").fit("ml", seed=1)
    >>> figure = birt.plot_wright_map(fit, scale=birt.reporting_scale(fit), cuts={"Basic": 450, "High": 600})
    """
    dimension = find_dimension(fit, dimension, items)
    fit, scale = resolve_dimension(fit, dimension, items), select_dimension_scale(scale, dimension)
    curve_indices = find_curve_indices(validate_fit(fit).model, items)
    return WrightMap(fit, curve_indices, scale, cuts, rp, ci_prob).draw_figure()


class WrightMap:
    """The contents of a map on the displayed scale, which can be drawn on several pages."""

    def __init__(
        self,
        fit: Fit,
        curve_indices: np.ndarray,
        scale: Scale | None,
        cuts: LevelCuts | None,
        rp: float,
        ci_prob: float | None,
    ) -> None:
        if len(fit.model.distribution.class_labels):
            raise ModelError("A mixture has classes, not a density of ability. Use birt.plot_class_scores.")
        check_ordered_scores(fit.model, "A Wright map")
        if not isinstance(scale, Scale | None):
            raise ModelError(
                f"`scale` must be a Scale, as birt.reporting_scale returns it, not {type(scale).__name__}."
            )
        theta = build_ability_grid(fit)
        if not len(curve_indices):
            raise ModelError("The `items=` selection leaves no items.")
        self.fit, self.rp, self.interval = (
            fit,
            validate_probability("rp", rp),
            Interval.from_probability(ci_prob),
        )
        self.cuts, self.is_rescaled = _parse_cuts(cuts), scale is not None
        shift, stretch = (0.0, 1.0) if scale is None else (scale.shift, scale.stretch)

        # The threshold of an item with a near-zero slope is unbounded, and would compress the axis.
        bounds = theta[0] - np.ptp(theta) / 3, theta[-1] + np.ptp(theta) / 3
        labels = label_distinct_curves(fit.model, fit.point, curve_indices)
        curve_indices, labels = curve_indices[~labels.duplicated()], labels.unique()
        *locations, is_decreasing = compute_thresholds(fit, curve_indices, self.rp, bounds, self.interval)
        order = np.argsort(np.nanmean(locations[0].clip(*bounds), axis=0), kind="stable")
        estimate, lower, upper = (stretch * values[:, order] + shift for values in locations)
        self.thresholds = Thresholds(estimate, lower, upper, is_decreasing[:, order])
        self.labels = labels[order]
        self.score_labels = _format_score_labels(fit.model.model_data.data.items.iloc[curve_indices])

        densities = (
            compute_posterior_densities(fit) if fit.data.n_responses else compute_fitted_densities(fit, theta)
        )
        self.densities = densities._replace(theta=stretch * densities.theta + shift)
        cumulative = densities.density.sum(axis=0).cumsum()
        person_range = np.interp([0.001, 0.999], cumulative / cumulative[-1], self.densities.theta)
        low, high = np.sort(stretch * np.array(bounds) + shift)
        if len(self.cuts) and not self.cuts.between(2 * low - high, 2 * high - low).all():
            raise ModelError(
                f"`cuts` must be on the displayed scale, where the persons range from {person_range[0]:.3g} "
                f"to {person_range[1]:.3g}, but are {self.cuts.tolist()}. Pass the `scale` that they are on."
            )
        values = np.concatenate([person_range, estimate[np.isfinite(estimate)], self.cuts])
        self.limits = values.min() - 0.05 * np.ptp(values), values.max() + 0.05 * np.ptp(values)

    def draw_figure(self, columns: slice = slice(None), size: tuple[float, float] = _PAGE_SIZE) -> Figure:
        """Draw the persons beside some `columns` of the sorted items, within `size` if they fit."""
        labels, (page_width, height) = self.labels[columns], size
        other_width = _PERSON_WIDTH + _MARGIN_WIDTH + (1.0 if len(self.cuts) else 0)
        column_count = min(len(labels), MAX_TICK_COUNT)
        column_width = np.clip(
            (page_width - other_width) / column_count, _MIN_COLUMN_WIDTH, _MAX_COLUMN_WIDTH
        )
        item_width = max(column_width * column_count, 4.4)
        figure = create_figure((other_width + item_width, height))
        person_ax, item_ax = figure.subplots(1, 2, sharey=True, width_ratios=[_PERSON_WIDTH, item_width])
        for ax in (person_ax, item_ax):
            ax.spines[["top", "right"]].set_visible(False)
        self._draw_persons(person_ax)
        self._draw_thresholds(item_ax, columns, marker_size=min(4.5, 45 * column_width))
        label_columns(item_ax, labels, fontsize=min(8.3, 72 * column_width))
        self._draw_levels(person_ax, item_ax)
        person_ax.set(ylim=self.limits, ylabel="Scale score" if self.is_rescaled else "Ability")
        return figure

    def _draw_persons(self, ax: Axes) -> None:
        (theta, density, _), distribution = self.densities, self.fit.model.distribution
        is_shown = _select_groups(self.densities)
        labels = shorten_labels(distribution.design.labels[is_shown], 18)
        is_labelled = 0 < len(labels) <= _MAX_LABELLED_GROUPS
        for label, row in zip(
            labels, density[is_shown] / density[is_shown].sum(axis=1)[:, None], strict=True
        ):
            style = {"lw": 1.3} if is_labelled else {"lw": 0.5, "color": "0.7"}
            (line,) = ax.plot(row, theta, label=label, **style)
            if is_labelled:
                ax.fill_betweenx(theta, row, color=line.get_color(), alpha=0.15, lw=0)
        handles = list(ax.lines)
        if not is_labelled:
            handles = ax.plot(density.sum(axis=0) / density.sum(), theta, color="C0", lw=1.6, label="All")
        if len(density) > 1:
            title = format_title("/".join(map(str, distribution.group_columns)), 18)
            ax.legend(
                handles=handles,
                title=title,
                fontsize="x-small",
                title_fontsize="x-small",
                frameon=False,
                loc="upper left",
                handlelength=1,
                borderaxespad=0.1,
            ).set_in_layout(False)
        x_label = "Persons" if self.fit.data.n_responses else "Fitted population"
        ax.set(xlabel=x_label, xticks=[], xlim=(ax.get_xlim()[1], 0))

    def _draw_thresholds(self, ax: Axes, columns: slice, marker_size: float) -> None:
        estimate, lower, upper, is_decreasing = (values[:, columns] for values in self.thresholds)
        x = np.broadcast_to(np.arange(estimate.shape[1]), estimate.shape)
        lower, upper = lower.clip(*self.limits), upper.clip(*self.limits)
        is_finite, score_count = np.isfinite(estimate), len(self.score_labels)
        colours: Any = _COLOURS
        if score_count > len(_COLOURS):
            colours = colormaps["viridis"](np.linspace(0, 0.9, score_count))

        def draw_markers(mask: np.ndarray, marker: str, colour: object, label: str) -> None:
            if mask.any():
                y = estimate[mask].clip(*self.limits)
                style = {"ms": marker_size, "mew": 0, "clip_on": False, "in_layout": False}
                ax.plot(x[mask], y, marker, color=colour, label=label, **style)  # type: ignore[arg-type]

        for k, label in enumerate(self.score_labels):
            mask = is_finite & ~is_decreasing & (np.arange(len(estimate)) == k)[:, None]
            ax.vlines(x[mask], lower[mask], upper[mask], colors=[colours[k]], lw=0.8)
            # A long rating scale has a legend entry for its first and last thresholds only.
            has_entry = score_count <= 10 or k in (0, score_count - 1)
            draw_markers(mask, _MARKERS[k % len(_MARKERS)], colours[k], label if has_entry else "")
        draw_markers(is_decreasing, "X", "C3", "Decreasing curve")
        draw_markers(np.isposinf(estimate), "^", "0.2", "Above the range")
        draw_markers(np.isneginf(estimate), "v", "0.2", "Below the range")
        if len(ax.lines) > 1 or not is_finite.all() or is_decreasing.any():
            options = {"fontsize": "small", "frameon": False, "handletextpad": 0.1, "columnspacing": 1}
            ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, **options)
        ax.set_xlabel(
            f"Items, easiest first: thresholds at a probability of {self.rp:g}, "
            f"with {100 * self.interval.prob:g}% intervals",
            fontsize="small",
        )
        ax.set_xlim(-0.8, estimate.shape[1] - 0.2)
        ax.grid(axis="x", color="0.93", lw=0.5)
        ax.set_axisbelow(True)

    def _draw_levels(self, person_ax: Axes, item_ax: Axes) -> None:
        if not len(self.cuts):
            item_ax.grid(axis="y", color="0.9", lw=0.5)
        for name, cut in self.cuts.items():
            for ax in (person_ax, item_ax):
                ax.axhline(cut, color="0.35", lw=0.7, ls="--", zorder=1)
            text = format_title(f"{name}: {round(cut, 2):g}".removeprefix(": "), 18)
            item_ax.annotate(
                text,
                (1, cut),
                (3, 0),
                xycoords=("axes fraction", "data"),
                textcoords="offset points",
                va="center",
                fontsize="x-small",
            )


def _parse_cuts(cuts: LevelCuts | None) -> pd.Series:
    """Return the cuts by level name, which is empty for plain numbers."""
    if isinstance(cuts, Mapping | pd.Series):
        names, values = list(dict(cuts)), list(dict(cuts).values())
    else:
        values = [] if cuts is None else convert_to_list(cuts)
        names = [""] * len(values)
    numbers = pd.to_numeric(pd.Series(values, names, dtype=object), errors="coerce").astype(float)
    if not (np.isfinite(numbers).all() and (np.diff(numbers) > 0).all()):
        raise ModelError(
            "`cuts` must be finite numbers in increasing order, or a mapping from level names to those, "
            f"not {cuts!r}."
        )
    return numbers


def _select_groups(densities: GroupDensities) -> np.ndarray:
    """Return a mask of the groups to draw. A small group's density would disclose its persons' results."""
    if not densities.person_counts.any():
        return np.ones(len(densities.density), bool)
    is_large = densities.person_counts >= MIN_CELL_SIZE
    if is_large.sum() == 1 and not is_large.all():
        return np.zeros_like(is_large)
    # Many groups are drawn with their pooled density, from which a small remainder could be subtracted.
    has_small_remainder = 0 < densities.person_counts[~is_large].sum() < MIN_CELL_SIZE
    return (
        np.zeros_like(is_large) if has_small_remainder and is_large.sum() > _MAX_LABELLED_GROUPS else is_large
    )


def _format_score_labels(items: pd.DataFrame) -> list[str]:
    """Return the legend entry of each threshold, with the file's codes if all items have the same."""
    codes, scores = list_score_codes(items), range(1, items["max_score"].max() + 1)
    lowest = codes[0][0] if codes[0] else 0
    if all(item_codes and item_codes[:2] == [lowest, lowest + 1] for item_codes in codes):
        return [f"Code ≥ {lowest + score}" for score in scores]
    # Scores are numbered from 0, which a reader of 1-based or reversed codes would misread.
    return [f"Threshold {score}" if any(codes) else f"Score ≥ {score}" for score in scores]
