"""Item curves by group."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bayesirt.aliases import ColumnSelector, ItemSelector
from bayesirt.core.data_items import find_curve_indices, get_item_indices, get_item_split
from bayesirt.core.requirements import check_ordered_scores
from bayesirt.diagnostics.group_curves import (
    compute_expected_scores,
    compute_observed_scores,
    get_curve_groups,
)
from bayesirt.intervals import Interval
from bayesirt.plots.layout import create_item_panels, fit_legend, format_title, label_panels, shorten_labels
from bayesirt.results import Fit
from bayesirt.validation import validate_integer

_COMMON_COLOUR = "0.2"
# The maximum numbers of groups with intervals and points, and of legend entries. More would obscure the plot.
_MAX_DETAILED_GROUPS, _MAX_LEGEND_ENTRIES = 6, 40


def plot_group_curves(
    fit: Fit,
    theta: np.ndarray,
    items: ItemSelector | None,
    by: ColumnSelector | None,
    bins: int,
    interval: Interval,
    ax: Axes | None,
) -> Figure:
    """Draw a panel for each item of the data, with the expected and observed scores of each group."""
    check_ordered_scores(fit.model, "A plot of item curves by group")
    bins, curve_indices = validate_integer("bins", bins), find_curve_indices(fit.model, items)
    item_indices, (codes, curve_labels) = get_item_indices(fit.model)[curve_indices], get_curve_groups(fit)
    has_points = by is not None or (fit.data.n_responses > 0 and len(curve_labels) <= _MAX_DETAILED_GROUPS)
    observed = compute_observed_scores(fit, by, bins, curve_indices) if has_points else {}
    split = get_item_split(fit.model)
    colours = _assign_colours([*dict.fromkeys([*(curve_labels if split else ()), *observed])])
    panel_items = list(dict.fromkeys(item_indices.tolist()))
    figure, axes = create_item_panels(len(panel_items), ax)
    label_panels(axes, fit.data.item_ids[panel_items])
    expected = compute_expected_scores(fit, theta, curve_indices, interval)
    max_score, has_common_curve = fit.data.max_score, False
    for item, panel in zip(panel_items, axes, strict=True):
        rows = np.flatnonzero(item_indices == item)
        # Groups with the same curve share one line: the curve that the most groups have.
        shapes = np.unique(expected["score"][rows].round(9), axis=0, return_inverse=True)[1]
        counts = np.bincount(shapes)
        is_common = (shapes == counts.argmax()) & (counts.max() > 1 or split is None)
        lines = [(row, _COMMON_COLOUR) for row in rows[is_common][:1]]
        lines += [(row, colours[curve_labels[codes[curve_indices[row]]]]) for row in rows[~is_common]]
        has_common_curve |= bool(is_common.any())
        for row, colour in lines:
            score, lower, upper = (
                expected[f"score{s}"][row] / max_score[item] for s in ("", "_lower", "_upper")
            )
            if len(lines) <= _MAX_DETAILED_GROUPS:
                panel.fill_between(theta, lower, upper, color=colour, alpha=0.15, lw=0)
            line_width = 1.4 if len(lines) <= _MAX_DETAILED_GROUPS else 0.9
            panel.plot(theta, score, color=colour, lw=line_width, zorder=2 + (colour is _COMMON_COLOUR))
        for label, (ability, scores) in observed.items():
            style = ("o:" if by is not None else "o") if len(observed) <= _MAX_DETAILED_GROUPS else "-"
            panel.plot(
                ability[item],
                scores[item] / max_score[item],
                style,
                color=colours[label],
                ms=3.5,
                mfc="white",
                lw=0.8,
            )
        panel.set_ylim(-0.03, 1.03)

    data_style = "circles" if len(observed) <= _MAX_DETAILED_GROUPS else "thin lines"
    x_label = "Ability" + f" ({data_style}: data)" * bool(observed)
    y_label = "Probability" if max_score[panel_items].max() == 1 else "Expected score / maximum"
    legend_entries = [*[("Common curve", _COMMON_COLOUR)] * has_common_curve, *colours.items()]
    if ax is None:
        figure.supxlabel(x_label)
        figure.supylabel(y_label)
    else:
        ax.set(xlabel=x_label, ylabel=y_label)
    if len(legend_entries) <= _MAX_LEGEND_ENTRIES:
        columns = [*(split.columns if split else ()), *(() if by is None else fit.data.columns(by))]
        _add_legend(figure, ax, legend_entries, "/".join(map(str, dict.fromkeys(columns))))
    return figure


def _assign_colours(labels: Sequence[Any]) -> dict[Any, Any]:
    if len(labels) <= 10:
        return {label: f"C{index}" for index, label in enumerate(labels)}
    return dict(zip(labels, colormaps["turbo"](np.linspace(0.12, 0.92, len(labels))), strict=True))


def _add_legend(figure: Figure, ax: Axes | None, entries: Sequence[tuple[Any, Any]], title: str) -> None:
    labels = shorten_labels(label for label, _ in entries)
    handles = [
        Line2D([], [], color=entry[1], label=label) for label, entry in zip(labels, entries, strict=True)
    ]
    options: dict[str, Any] = {"title": format_title(title), "fontsize": "small", "frameon": False}
    options["ncols"] = 1 + (len(handles) - 1) // 14
    if ax is not None:
        ax.legend(handles=handles, **options)
        return
    fit_legend(figure.legend(handles=handles, loc="outside right upper", **options))
