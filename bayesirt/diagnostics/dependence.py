"""Dependence between items that ability does not explain."""

import numpy as np
import pandas as pd

from bayesirt.aliases import Seed
from bayesirt.core.requirements import check_ordered_scores
from bayesirt.diagnostics.chunks import build_pair_index
from bayesirt.diagnostics.groups import GroupData, Groups, divide_or_nan, stack_columns
from bayesirt.diagnostics.item_pairs import PairCheckSize, SelectedPairs
from bayesirt.diagnostics.joint_replication import RESIDUAL_ROW, JointCheck, JointGroups, ResponseTerms
from bayesirt.diagnostics.mean_squares import compute_residuals, compute_wle, is_at_wle
from bayesirt.diagnostics.pair_correlations import LAYER_COUNT, correlate_pairs
from bayesirt.diagnostics.pair_sums import Pairs
from bayesirt.diagnostics.replication import (
    DEFAULT_DRAW_COUNT,
    SIGNIFICANCE_LEVEL,
    PredictiveCheck,
    validate_draw_count,
)
from bayesirt.diagnostics.routing import choose_replication
from bayesirt.intervals import Columns, Interval
from bayesirt.quadrature import NodeTable
from bayesirt.results import Fit, validate_fit
from bayesirt.scoring.by_dimension import is_multidimensional
from bayesirt.scoring.joint_scores import get_factor_distribution

LARGE_Q3 = 0.2
# The correlation of two observations is always ±1.
_MIN_PERSON_COUNT = 3


def q3(
    fit: Fit,
    *,
    at: str = "posterior",
    draws: int = DEFAULT_DRAW_COUNT,
    seed: Seed = None,
    ci_prob: float | None = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Check local independence with Yen's Q3, the correlation between the residuals of two items.

    Each correlation uses the persons who took both items. A large value suggests a shared passage, an item
    that gives away another's answer, or a further dimension.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    at, draws, seed, ci_prob, progressbar
        As in `item_fit`.

    Returns
    -------
    DataFrame
        By (``item1``, ``item2``), each pair once: the number of persons ``n``, ``q3``, and ``adjusted``,
        which is ``q3`` minus its mean over all pairs. Draws add their uncertainty, the posterior predictive
        ``p``, and ``flag``, which is true where ``adjusted`` is beyond ±0.2 and ``p`` is below 0.05. A pair
        with a constant item, or that fewer than three persons took, has NaN. ``attrs`` has the ``mean`` of
        ``q3``, the ``mean_absolute`` of ``adjusted``, and the latter's ``p``, which tests all pairs at once.

        With several abilities, the residuals come from their joint posterior, and pairs across dimensions are
        included. ``adjusted`` then subtracts the mean over the pairs within the same dimension, or over those
        across dimensions.

    See Also
    --------
    plot_q3 : Plot the result.
    odds_ratios : Another check of pairs.
    Multidimensional : Model testlets.

    References
    ----------
    Yen, W. M. (1984). Effects of local item dependence on the fit and equating performance of the
    three-parameter logistic model. *Applied Psychological Measurement*, 8, 125-145.

    Examples
    --------
    Items of the same testlet are the most dependent:

    >>> fit = birt.IRT(birt.datasets.load("pisa_math"), "Rasch").fit("ml", seed=1)
    >>> birt.q3(fit, draws=0)[["q3", "adjusted"]].nlargest(2, "q3").round(2)
                       q3  adjusted
    item1   item2
    M406Q01 M406Q02  0.23      0.30
    M496Q01 M496Q02  0.21      0.28
    """
    check_ordered_scores(validate_fit(fit).model, "`q3`")
    at_wle, draws, interval = is_at_wle(at), validate_draw_count(draws), Interval.from_probability(ci_prob)
    is_joint = is_multidimensional(fit)
    groups = JointGroups.from_arguments(fit, at) if is_joint else Groups.from_fit(fit, may_coarsen=True)
    draws = 0 if at_wle else draws
    size = PairCheckSize(statistic_count=2, value_count=10 if draws else 2, layer_count=LAYER_COUNT)
    selected = SelectedPairs.from_groups("q3", groups, draws, size, _MIN_PERSON_COUNT)
    (group,), pairs = groups.group_data, selected.pairs
    is_constant = np.count_nonzero(groups.model_data.data.category_counts, axis=1) < 2
    constant_pairs = np.flatnonzero(is_constant[pairs.first] | is_constant[pairs.second])
    pair_classes = _classify_pairs(fit, pairs) if is_joint else [slice(None)]

    def correlate_residuals(group: GroupData, residuals: np.ndarray) -> Columns:
        correlation = correlate_pairs(group, selected, residuals)
        correlation[constant_pairs] = np.nan
        adjusted = correlation.copy()
        for rows in pair_classes:
            adjusted[rows] -= _compute_mean(correlation[rows])
        return {"q3": correlation, "adjusted": adjusted, "mean_absolute": _compute_mean(np.abs(adjusted))}

    def compute_statistics(group: GroupData, tables: NodeTable) -> Columns:
        probability = group.compute_probabilities(tables)
        expected = np.tensordot([np.arange(len(probability))], probability, 1)
        return correlate_residuals(group, group.cells.score - group.average_curves(tables, expected)[:, 0])

    def compute_joint_statistics(group: GroupData, terms: ResponseTerms) -> Columns:
        return correlate_residuals(group, terms.get_terms(group.cells.score, RESIDUAL_ROW))

    arguments = draws, np.random.default_rng(seed), progressbar, ["mean_absolute"]
    check = (
        JointCheck(groups, compute_joint_statistics, *arguments)
        if is_joint
        else PredictiveCheck(
            groups,
            compute_statistics,
            *arguments,
            replication=choose_replication(groups, draws),
            tested_names=["adjusted", "mean_absolute"],
        )
    )
    if at_wle:
        estimates = stack_columns(
            [correlate_residuals(group, compute_residuals(groups, group, compute_wle(groups)))]
        )
    else:
        estimates = check.observed
    columns = {"n": selected.respondent_count}
    attrs = {
        "mean": _compute_mean(estimates["q3"]).item(),
        "mean_absolute": estimates["mean_absolute"].item(),
    }
    for name in ("q3", "adjusted"):
        estimate = estimates[name]
        columns |= (
            interval.summarise_normal(name, estimate, check.get_sd(name)) if draws else {name: estimate}
        )
    if draws:
        attrs |= {} if is_joint else {"routed": check.replication != "marginal"}
        columns["p"], attrs["p"] = check.get_p_value("adjusted"), check.get_p_value("mean_absolute").item()
        columns["flag"] = (columns["p"] < SIGNIFICANCE_LEVEL) & (np.abs(columns["adjusted"]) > LARGE_Q3)
    return groups.build_table(
        columns,
        build_pair_index(groups.model_data.data.item_ids),
        interval,
        selected.is_selected,
        at=at.lower(),
        **attrs,
    )


def _classify_pairs(fit: Fit, pairs: Pairs) -> list[np.ndarray | slice]:
    """Partition `pairs` by the last dimension that both items measure, if any, on which Q3's bias depends."""
    classes = np.zeros(len(pairs.first), int)
    for index, mask in enumerate(get_factor_distribution(fit).factor_loadings.assignment.is_member.T):
        classes[mask[pairs.first] & mask[pairs.second]] = index + 1
    return [np.flatnonzero(classes == index) for index in np.unique(classes)]


def _compute_mean(values: np.ndarray) -> np.ndarray:
    """As `np.nanmean`, which copies `values` and warns if all are NaN."""
    is_valid = ~np.isnan(values)
    return divide_or_nan(values.sum(where=is_valid), np.count_nonzero(is_valid))
