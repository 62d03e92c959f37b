"""Plots of a scaling study, and of the effects of the item response function's family."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy.cluster import hierarchy

from bayesirt.aliases import ItemSelector, Numbers
from bayesirt.errors import ModelError
from bayesirt.families import Family, family_named
from bayesirt.plots.layout import (
    create_panel_grid,
    escape_label,
    fit_legend,
    get_or_create_axes,
    label_rows,
    shorten_labels,
)
from bayesirt.results import Fit
from bayesirt.uncertainty.clustering import compute_ward_linkage, model_distances
from bayesirt.uncertainty.curves import Curves, convert_to_curves, optimal_weights, project_curves
from bayesirt.uncertainty.misspecification import Method, misspecification_bias
from bayesirt.uncertainty.model_error import ModelWeights
from bayesirt.uncertainty.study import ScalingStudy

type Sources = Curves | Fit | Mapping[Any, Curves | Fit]

_ABILITY_GRID = np.linspace(-4, 4, 161)
_MARKERS = "o^vsDPX<>*p"
_LINE_STYLES = ("-", "--", "-.", ":")
_MAX_LABELS = 12


def plot_model_dendrogram(
    study: ScalingStudy | pd.DataFrame, statistic: str = "mean", *, ax: Axes | None = None
) -> Axes:
    """Plot Ward's hierarchical clustering of the models by the similarity of their group estimates.

    Parameters
    ----------
    study : ScalingStudy or DataFrame
        A scaling study, or a table with a row for each group and a column for each model.
    statistic : str
        "mean", "sd", or a percentile such as "p10".
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    See Also
    --------
    model_distances : The distances that are clustered.
    scaling_study : Run a study.

    References
    ----------
    Robitzsch, A. (2022). On the choice of the item response model for scaling PISA data: Model selection
    based on information criteria and quantifying model uncertainty. *Entropy*, 24(6), 760.

    Ward, J. H. (1963). Hierarchical grouping to optimize an objective function. *Journal of the American
    Statistical Association*, 58, 236-244.

    Examples
    --------
    >>> import pandas as pd
    >>> by_model = pd.DataFrame({"1PL": [510, 490], "2PL": [512, 488], "3PL": [517, 483]}, ["A", "B"])
    >>> ax = birt.plot_model_dendrogram(by_model)
    """
    distances = model_distances(study, statistic)
    tree, ax = compute_ward_linkage(distances), get_or_create_axes(ax)
    labels = shorten_labels(distances.index)
    hierarchy.dendrogram(
        tree, labels=labels, orientation="right", link_color_func=lambda _: "C0", leaf_font_size=10, ax=ax
    )
    ax.set_xlabel("Ward distance, from mean absolute\ndifferences over the groups")
    return ax


def plot_model_error(
    study: ScalingStudy,
    statistic: str = "mean",
    model_weights: ModelWeights = "paper",
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot each model's deviation from the composite estimate by group, over a band of one standard error.

    Parameters
    ----------
    study : ScalingStudy
        The result of `scaling_study`.
    statistic : str
        "mean", "sd", or a percentile such as "p10".
    model_weights : "paper", "uniform" or mapping
        The weights of the models, as in `model_error`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    See Also
    --------
    ScalingStudy.uncertainty : The composite and its errors.
    plot_model_dendrogram : Cluster the models.

    Examples
    --------
    >>> data = birt.datasets.load("fims")
    >>> study = birt.scaling_study(data, "country", ["1PL", "2PL"], "ml", None, n_values=5, seed=1)
    >>> ax = birt.plot_model_error(study, "mean")
    """
    if not isinstance(study, ScalingStudy):
        raise ModelError(f"Expected the result of scaling_study, not {type(study).__name__}.")
    table = study.uncertainty(statistic, model_weights).sort_values("composite")
    deviations = study.by_model(statistic).sub(table["composite"], axis=0).loc[table.index]
    ax, rows = get_or_create_axes(ax, (7.5, max(3.8, 1.2 + 0.26 * len(table)))), np.arange(len(table))
    ax.use_sticky_edges = False
    ax.barh(rows, 2 * table["se"], 0.7, -table["se"], color="0.9", label="± SE")
    ax.axvline(0, color="0.5", lw=0.8)
    for k, (model, model_deviations) in enumerate(deviations.items()):
        ax.plot(
            model_deviations,
            rows,
            _MARKERS[k % len(_MARKERS)],
            color=f"C{k}",
            ms=5,
            mfc="none",
            label=escape_label(model),
        )
    decimals = 0 if table["composite"].abs().max() >= 20 else 2
    label_rows(ax, [f"{group} ({value:.{decimals}f})" for group, value in table["composite"].items()])
    ax.set(xlabel=f"Departure from the composite {statistic}", ylim=(-0.6, len(table) - 0.4))
    fit_legend(ax.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1)))
    return ax


def plot_optimal_weights(
    curves: Sources, items: ItemSelector | None = None, *, theta: Numbers | None = None
) -> Figure:
    """Plot item curves beside their locally optimal weights.

    Parameters
    ----------
    curves : Curves, Fit or mapping
        The curves of binary items. A mapping from names to curves or fits compares models.
    items : label, list of labels or glob, optional
        The items to include. By default, all.
    theta : sequence, optional
        The abilities. By default, from −4 to 4.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the panels.

    See Also
    --------
    optimal_weights : The weights.
    plot_projection : The same for curves and their projections.

    Examples
    --------
    >>> figure = birt.plot_optimal_weights(birt.Curves.of("3PL", slope=1, intercept=0, guessing=[0.1, 0.3]))
    """
    labels, lines = [], []
    for name, source in _to_source_mapping(curves).items():
        table = optimal_weights(
            convert_to_curves(source), _ABILITY_GRID if theta is None else theta, items=items
        )
        item_ids = table.index.unique("item").tolist()
        labels += [
            [name] * (name is not None) + [item] * (len(item_ids) > 1 or name is None) for item in item_ids
        ]
        points = table.reset_index("ability")[["ability", "probability", "weight"]].to_numpy()
        lines += np.split(points, len(item_ids))
    figure, axes = create_panel_grid(2, size=(4.4, 3.2), sharey=False)
    for column, ax in enumerate(axes, 1):
        if len(lines) > _MAX_LABELS:
            colors = rcParams["axes.prop_cycle"].by_key().get("color")
            ax.add_collection(LineCollection([line[:, [0, column]] for line in lines], colors=colors))
            ax.autoscale_view()
            continue
        for line, label, style in zip(lines, labels, cycle(_LINE_STYLES)):
            ax.plot(line[:, 0], line[:, column], style, label=", ".join(shorten_labels(label)))
    axes[0].set(xlabel="Ability", ylabel="Probability", ylim=(-0.03, 1.03))
    axes[1].set(xlabel="Ability", ylabel="Locally optimal weight")
    axes[1].set_ylim(bottom=min(0, axes[1].get_ylim()[0]))
    if len(lines) <= _MAX_LABELS:
        handles = axes[0].get_legend_handles_labels()[0]
        fit_legend(figure.legend(handles=handles, frameon=False, fontsize="small", loc="outside right upper"))
    return figure


def plot_projection(
    curves: Curves | Fit,
    families: Sequence[str | Family] | str = ("2PL", "3PL"),
    items: ItemSelector | None = None,
) -> Figure:
    """Plot item curves and their closest curves in other families, beside their locally optimal weights.

    Parameters
    ----------
    curves : Curves or Fit
        The curves of binary items.
    families : str, or list of str or Family
        The families to project them onto.
    items : label, list of labels or glob, optional
        The items to include. By default, all.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the panels.

    See Also
    --------
    project_curves : The projected parameters.
    optimal_weights : The weights.

    Examples
    --------
    >>> figure = birt.plot_projection(birt.Curves.of("3PL", slope=1, intercept=0, guessing=0.2), "2PL")
    """
    sources = {"Given": convert_to_curves(curves)}
    for family in map(family_named, [families] if isinstance(families, str | Family) else families):
        sources[f"Closest {family.name}"] = Curves.of(family, project_curves(curves, family, items=items))
    return plot_optimal_weights(sources, items)


def plot_misspecification_bias(
    true: Curves | Fit,
    working: Sources,
    *,
    theta: Numbers | None = None,
    method: Method = "exact",
    items: ItemSelector | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the asymptotic bias of the ability estimate under misspecified curves, against the true ability.

    Parameters
    ----------
    true : Curves or Fit
        The curves that the responses follow.
    working : Curves, Fit or mapping
        The curves under which ability is estimated. A mapping from names to them compares working models.
    theta : sequence, optional
        The true abilities. By default, from −3 to 3.
    method, items
        As in `misspecification_bias`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    See Also
    --------
    misspecification_bias : The values.

    Examples
    --------
    >>> true = birt.Curves.of("3PL", slope=1.5, intercept=[-1, 0, 1], guessing=0.2)
    >>> working = birt.Curves.of("2PL", birt.project_curves(true, "2PL"))
    >>> ax = birt.plot_misspecification_bias(true, working)
    """
    theta = np.linspace(-3, 3, 121) if theta is None else theta
    biases = {
        name: misspecification_bias(true, source, theta, method=method, items=items)["bias"]
        for name, source in _to_source_mapping(working).items()
    }
    ax = get_or_create_axes(ax)
    ax.axhline(0, color="0.5", lw=0.8)
    for k, (name, bias) in enumerate(biases.items()):
        ax.plot(bias, _LINE_STYLES[k % len(_LINE_STYLES)], label=escape_label(name))
    ax.set(xlabel="True ability", ylabel="Bias of the estimated ability")
    if isinstance(working, Mapping):
        ax.legend(title="Working model", frameon=False)
    return ax


def _to_source_mapping(sources: Sources) -> Mapping[Any, Curves | Fit]:
    return sources if isinstance(sources, Mapping) else {None: sources}
