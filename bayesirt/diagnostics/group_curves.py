"""Expected scores by item and group, under the model and in the data."""

from dataclasses import replace
from typing import Any

import numpy as np

from bayesirt.aliases import ColumnSelector
from bayesirt.core.data_items import get_item_indices, get_item_split
from bayesirt.diagnostics.groups import Groups, coarsen_quadrature, divide_or_nan
from bayesirt.intervals import Interval
from bayesirt.labels import factorize_groups
from bayesirt.results import Fit
from bayesirt.validation import check_curve_memory

_DRAW_COUNT = 200


def get_curve_groups(fit: Fit) -> tuple[np.ndarray, list[Any]]:
    """Return each virtual item's code, and the labels of the levels that select among an item's curves."""
    if (split := get_item_split(fit.model)) is None:
        return np.zeros(fit.data.n_items, int), [None]
    codes, labels = factorize_groups(split.table, sort=True)
    return codes, labels.tolist()


def compute_expected_scores(
    fit: Fit, theta: np.ndarray, curve_indices: np.ndarray, interval: Interval
) -> dict[str, np.ndarray]:
    """Return "score" and its uncertainty, as virtual items × abilities."""
    score_count = fit.model.measurement.score_count
    check_curve_memory(len(curve_indices), len(theta), 2 * _DRAW_COUNT + score_count)

    def compute_scores(draw: dict[str, np.ndarray]) -> np.ndarray:
        probability = np.exp(fit.model.curves.compute_log_probabilities(draw, theta, item=curve_indices)[0])
        return np.tensordot(np.arange(len(probability)), probability, 1)

    draws = np.array([compute_scores(draw) for draw in fit.select_draws(_DRAW_COUNT)])
    columns = interval.summarise_draws("score", draws)
    return columns | {"score": compute_scores(fit.point)} if fit.is_optimum else columns


def compute_observed_scores(
    fit: Fit, by: ColumnSelector | None, bins: int, curve_indices: np.ndarray
) -> dict[Any, tuple[np.ndarray, np.ndarray]]:
    """Return by group the mean ability and score, as items of the data × bands of equal size.

    Without `by`, the groups are those of `get_curve_groups`. Only the selected virtual items count.
    """
    groups = Groups.from_fit(fit, by, fit_distributions=False, may_coarsen=True)
    groups = replace(groups, quadrature=coarsen_quadrature(fit.quadrature).halve_spacing().halve_spacing())
    (tables, *_), is_selected = groups.compute_tables(), np.zeros(groups.model_data.data.n_items, bool)
    is_selected[curve_indices] = True
    item_indices, nodes = get_item_indices(fit.model), tables.nodes

    def summarise_bands(counts: np.ndarray, is_member: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mass = counts[:, is_member].sum(axis=(0, 1))
        level = np.nan_to_num(divide_or_nan(mass.cumsum() - mass / 2, mass.sum()))
        is_in_band = np.minimum(level * bins, bins - 1).astype(int)[:, None] == np.arange(bins)
        total = counts.sum(axis=0)
        sums = np.stack([total, total * nodes, np.tensordot(np.arange(len(counts)), counts, 1)]) @ is_in_band
        by_item, rows = np.zeros((3, fit.data.n_items, bins)), is_member & is_selected
        np.add.at(by_item.swapaxes(0, 1), item_indices[rows], sums.swapaxes(0, 1)[rows])
        return divide_or_nan(by_item[1], by_item[0]), divide_or_nan(by_item[2], by_item[0])

    if groups.labels is None:
        counts, (codes, labels) = groups.group_data[0].compute_expected_counts(tables), get_curve_groups(fit)
        return {label: summarise_bands(counts, codes == code) for code, label in enumerate(labels)}
    # The mean and SD are estimated by group, so that a difference in ability does not appear as DIF.
    tables = fit.model.compute_node_table(fit.point, groups.model_data, groups.quadrature)
    partition = np.zeros_like(groups.model_data.covariates.group)
    adjusted = (group.fit_ability_distribution(tables, partition) for group in groups.group_data)
    return {
        label: summarise_bands(
            group.compute_expected_counts(group.select_tables(tables)), np.ones_like(is_selected)
        )
        for label, group in zip(groups.labels.tolist(), adjusted, strict=True)
    }
