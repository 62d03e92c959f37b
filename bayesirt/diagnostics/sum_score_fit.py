"""S-X² (Orlando & Thissen, 2000; Kang & Chen, 2008): each item's scores given the person's sum score."""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import chdtrc

from bayesirt.core import LatentVariableModel
from bayesirt.core.data_items import get_item_indices
from bayesirt.diagnostics.cell_merging import merge_sparse_cells
from bayesirt.diagnostics.forms import (
    MIN_CLUSTER_COUNT,
    Forms,
    assign_clusters,
    detect_strong_routing,
    select_segments,
)
from bayesirt.diagnostics.groups import GroupData, Groups, divide_or_nan, is_long_test
from bayesirt.intervals import Columns
from bayesirt.likelihood.sum_scores import compute_scores_given_sums, compute_sum_distribution
from bayesirt.parallel import limit_blas_threads
from bayesirt.quadrature import NodeTable

# The effective number of persons in a stratum that pools several forms.
_STRATUM_SIZE = 25
# Scattered omissions give nearly every person a separate form. These limits bound the time to about a second.
_MAX_TERM_COUNT, _MIN_FORM_COUNT = 2e9, 100
# The limit for a form of median length, which about 2,000 binary items reach, and for the minimum of forms.
_MAX_FORM_TERM_COUNT = 2e10
_MIN_NODE_MASS = 1e-10


def compute_sum_score_fit(groups: Groups, respondent_count: np.ndarray) -> Columns:
    """Return ``s_x2``, ``s_x2_df`` and ``s_x2_p``. These and `respondent_count` are groups × items."""
    counts, max_score = groups.model_data.response_counts, groups.model_data.data.max_score
    length = np.median(counts[counts > 0])
    term_count = _count_terms(length, length * max_score.mean() * groups.quadrature.node_count)
    # Given a routed form, the sum score does not have the distribution of a fixed form.
    if term_count > _MAX_FORM_TERM_COUNT or detect_strong_routing(groups):
        statistic, df, p = np.full((3, *respondent_count.shape), np.nan)
    else:
        is_fitted_data = groups.model_data is groups.fit.model.model_data
        parameter_counts = count_item_parameters(groups.fit.model) * is_fitted_data
        # Groups that share parameters each lose their share of the degrees of freedom.
        shares = respondent_count / np.maximum(respondent_count.sum(axis=0), 1)
        with limit_blas_threads():
            statistic, df, p = np.stack(
                [
                    _test_items(groups, group, tables, parameter_counts * share)
                    for group, tables, share in zip(
                        groups.group_data, groups.compute_tables(), shares, strict=True
                    )
                ],
                axis=1,
            )
    return {"s_x2": statistic, "s_x2_df": df, "s_x2_p": p}


def count_item_parameters(model: LatentVariableModel) -> np.ndarray:
    """Return for each item of the data the number of parameter columns with an estimate of its own."""
    curves, item_count = model.measurement.virtual_items, model.data.n_items
    copy_count, item_indices = model.measurement.item_map.copy_count, get_item_indices(model)
    counts = np.zeros(item_count)
    for column, is_free in curves.is_free.items():
        is_common = np.array([curves.parameter_names[column] in family.common for family in curves.families])
        is_specific = is_free & ~is_common & curves.item_effects.has_item_values(column)
        by_class = is_specific.reshape(copy_count, -1).sum(axis=0)
        column_counts = np.zeros(item_count)
        np.maximum.at(column_counts, item_indices, by_class)
        if (design := curves.item_effects.designs.get(column)) is not None:
            rows, effects = design.nonzero()
            effects, items = np.unique([effects, item_indices[rows % len(item_indices)]], axis=1)
            specific_items = items[np.bincount(effects)[effects] == 1]
            column_counts[specific_items] = np.maximum(column_counts[specific_items], 1)
        counts += column_counts
    return counts


def _test_items(
    groups: Groups, group: GroupData, tables: NodeTable, parameter_counts: np.ndarray
) -> np.ndarray:
    """Return a row of statistics, a row of degrees of freedom and a row of p-values.

    Persons with the same form, sum score and prior share a *profile*, which has an *entry* for each item.
    """
    cells, max_score, item_count = group.cells, groups.model_data.data.max_score, len(parameter_counts)
    forms = Forms.from_cells(cells.start, cells.item, len(max_score))
    totals = np.diff(np.cumulative_sum(cells.score, dtype=np.int64, include_initial=True)[cells.start])
    max_totals = np.diff(np.cumulative_sum(max_score[forms.item], include_initial=True)[forms.start])
    keys = (forms.person_form * (totals.max() + 1) + totals) * len(tables.log_weights) + group.prior_index
    profile = pd.factorize(keys, sort=True)[0]
    person = np.empty(profile.max() + 1, np.int64)
    person[profile] = np.arange(len(profile))
    form, total = forms.person_form[person], totals[person]
    entry_start, form_cells = select_segments(forms.start, form)
    entry_profile = np.arange(len(form)).repeat(np.diff(entry_start))
    is_selected = _select_forms(forms, max_totals * len(tables.nodes))[form]
    probability = np.zeros((len(entry_profile), len(tables.log_table) // len(max_score)))
    curves, prior = group.compute_probabilities(tables), np.exp(tables.log_weights)
    profiles = form[is_selected], total[is_selected], group.prior_index[person[is_selected]]
    if is_long_test(groups.fit):
        nodes = _select_nodes(curves, max_score, forms, profiles, prior)
        curves, prior = curves.take(nodes, axis=2), prior.take(nodes, axis=1)
    probability[is_selected[entry_profile]] = compute_scores_given_sums(
        curves, max_score, forms[:2], profiles, prior
    )
    item_indices = get_item_indices(groups.fit.model)
    entry_item = item_indices[forms.item[form_cells]]
    # Forms that differ only in the virtual items of a group have the same sum scores.
    booklet = Forms.from_cells(forms.start, item_indices[forms.item], item_count).person_form[form]
    weight, person_count = np.bincount(profile, group.weight), np.bincount(profile, group.weight > 0)
    # The lowest and the highest sum score determine every response.
    is_informative = (weight > 0) & (total > 0) & (total < max_totals[form])
    entries = np.flatnonzero(is_informative[entry_profile] & probability.any(axis=1))
    entries = entries[np.argsort(entry_item[entries], kind="stable")]
    bounds = np.searchsorted(entry_item[entries], np.arange(item_count + 1))

    # Cell 0 collects the responses that are excluded.
    table_cells, cell_bounds, table_df = np.zeros(probability.shape, np.int64), [1], np.zeros(item_count)
    for item, item_entries in enumerate(np.split(entries, bounds[1:-1])):
        cell_bounds.append(cell_bounds[-1])
        if not len(item_entries):
            continue
        rows, score_count = entry_profile[item_entries], groups.fit.data.max_score[item] + 1
        item_probability = probability[item_entries, :score_count]
        stratum = _assign_strata(
            item_probability, weight[rows], booklet[rows], total[rows], max_totals[form[rows]]
        )
        expected = np.column_stack([np.bincount(stratum, weight[rows] * p) for p in item_probability.T])
        merged_cells, table_df[item] = merge_sparse_cells(expected, np.bincount(stratum, person_count[rows]))
        table_cells[item_entries, :score_count] = cell_bounds[-1] + merged_cells[stratum]
        cell_bounds[-1] += merged_cells.max() + 1

    has_survey, cell_count, lengths = groups.model_data.has_survey, cell_bounds[-1], np.diff(cells.start)
    cluster = assign_clusters(groups.model_data, group.rows) if has_survey else np.zeros_like(profile)
    response_cells = table_cells[select_segments(entry_start, profile)[1], cells.score]
    observed = np.bincount(
        (cluster * cell_count).repeat(lengths) + response_cells,
        group.weight.repeat(lengths),
        (cluster.max() + 1) * cell_count,
    ).reshape(-1, cell_count)
    by_profile = sparse.csr_array(
        (probability.ravel(), table_cells.ravel(), entry_start * probability.shape[1]),
        (len(form), cell_count),
    )
    expected = (sparse.csr_array((group.weight, (cluster, profile))) @ by_profile).toarray()
    residuals = np.nan_to_num(divide_or_nan(observed - expected, np.sqrt(expected.sum(axis=0))))

    df = table_df - parameter_counts * np.average(is_selected, weights=weight)
    results = np.full((3, item_count), np.nan)
    for item in np.flatnonzero(df > 0).tolist():
        item_residuals = residuals[:, cell_bounds[item] : cell_bounds[item + 1]]
        statistic = np.sum(item_residuals.sum(axis=0) ** 2)
        results[:, item] = (
            _adjust_for_design(statistic, item_residuals, df[item], table_df[item])
            if has_survey
            else (statistic, df[item], chdtrc(df[item], statistic))
        )
    return results


def _count_terms(lengths: np.ndarray, table_sizes: np.ndarray) -> np.ndarray:
    return lengths * np.log2(np.maximum(lengths, 1)) * table_sizes


def _select_forms(forms: Forms, table_sizes: np.ndarray) -> np.ndarray:
    """Return a mask of the most frequent forms whose recursions have `_MAX_TERM_COUNT` terms in all."""
    lengths = np.diff(forms.start)
    order = np.argsort(-np.bincount(forms.person_form), kind="stable")
    term_counts = _count_terms(lengths, table_sizes)[order].cumsum()
    form_count, max_count = np.searchsorted(term_counts, [_MAX_TERM_COUNT, _MAX_FORM_TERM_COUNT])
    is_selected = np.zeros(len(lengths), bool)
    is_selected[order[: max(form_count, min(_MIN_FORM_COUNT, max_count), 1)]] = True
    return is_selected


def _select_nodes(
    curves: np.ndarray,
    max_score: np.ndarray,
    forms: Forms,
    profiles: tuple[np.ndarray, ...],
    prior: np.ndarray,
) -> np.ndarray:
    """Return the nodes that have posterior mass given any profile, as in `compute_scores_given_sums`."""
    (form, total, prior_row), has_mass = profiles, np.zeros(prior.shape[1], bool)
    for index in np.unique(form):
        items, is_member = forms.item[forms.start[index] : forms.start[index + 1]], form == index
        joint = compute_sum_distribution(curves[:, items], max_score[items])[total[is_member]]
        joint *= prior[prior_row[is_member]]
        has_mass |= (joint > _MIN_NODE_MASS * joint.max(axis=1, keepdims=True)).any(axis=0)
    return np.flatnonzero(has_mass)


def _assign_strata(
    probability: np.ndarray, weight: np.ndarray, form: np.ndarray, total: np.ndarray, max_total: np.ndarray
) -> np.ndarray:
    """Number an item's strata: sum scores within one form, or else quantile bins of its expected score."""
    max_score = probability.shape[1] - 1
    if (form == form[0]).all():
        # Within `max_score` of either limit of `total`, some of the item's scores are impossible.
        stratum = np.clip(total, max_score, max_total[0] - max_score)
    else:
        count = min(np.average(max_total, weights=weight) - 1, weight.sum() / _STRATUM_SIZE)
        order, stratum = np.argsort(probability @ np.arange(max_score + 1)), np.empty_like(total)
        stratum[order] = (weight[order].cumsum() - weight[order] / 2) / weight.sum() * max(round(count), 1)
    return (np.bincount(stratum) > 0).cumsum()[stratum] - 1


def _adjust_for_design(
    statistic: float, residuals: np.ndarray, df: float, table_df: float
) -> tuple[float, float, float]:
    """Return the first-order Rao-Scott statistic, `df` and the second-order p. `residuals` is by cluster."""
    if np.count_nonzero(residuals.any(axis=1)) < MIN_CLUSTER_COUNT:
        return np.nan, np.nan, np.nan
    products = residuals @ residuals.T
    trace = products.trace()
    np.fill_diagonal(products, 0)
    reference_df = df * min(trace**2 / np.sum(products**2) / table_df, 1)
    adjusted = statistic * table_df / trace
    return adjusted, df, chdtrc(reference_df, adjusted * reference_df / df)
