"""Item fit statistics."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bayesirt._backend import compile_kernel
from bayesirt.aliases import ColumnSelector, Seed
from bayesirt.core.data_items import get_item_indices
from bayesirt.core.requirements import check_ordered_scores
from bayesirt.data import Responses
from bayesirt.diagnostics.groups import GroupData, Groups, divide_or_nan, is_long_test, stack_columns
from bayesirt.diagnostics.joint_replication import RESIDUAL_ROW, JointCheck, JointGroups, ResponseTerms
from bayesirt.diagnostics.mean_squares import (
    compute_mean_squares,
    compute_null_sds,
    compute_t_value,
    compute_terms,
    compute_wle,
    is_at_wle,
    sum_residual_terms,
    sum_terms,
)
from bayesirt.diagnostics.replication import (
    DEFAULT_DRAW_COUNT,
    SIGNIFICANCE_LEVEL,
    PredictiveCheck,
    validate_draw_count,
)
from bayesirt.diagnostics.routing import choose_replication
from bayesirt.diagnostics.sum_score_fit import compute_sum_score_fit
from bayesirt.intervals import Columns, Interval
from bayesirt.models.multidimensional.marginals import has_simple_structure
from bayesirt.quadrature import NodeTable
from bayesirt.results import Fit, validate_fit
from bayesirt.scoring.by_dimension import analyse_dimensions, is_multidimensional

DEFAULT_INFIT_RANGE = 0.8, 1.2
LARGE_RMSD = 0.12
LOW_CORRELATION = 0.2
_RANGES = {"md": (-1.0, 1.0), "item_rest": (-1.0, 1.0)}


def item_fit(
    fit: Fit,
    by: ColumnSelector | None = None,
    *,
    at: str = "posterior",
    data: Responses | None = None,
    draws: int = DEFAULT_DRAW_COUNT,
    seed: Seed = None,
    ci_prob: float | None = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Check each item's fit, with infit and outfit, the RMSD, the item-rest correlation and S-X².

    Parameters
    ----------
    fit : Fit
        A fitted model.
    by : name, list of names or glob, optional
        Person columns, within whose groups the items are checked. Groups that the model does not have get
        their own mean and SD, with the item parameters fixed.
    at : {"posterior", "wle"}
        Whether the mean squares are averaged over each person's posterior, or evaluated at the weighted
        likelihood estimate (WLE). The WLE is fitted to the same responses, which biases the mean squares
        downwards, and it gives no draws.
    data : Responses, optional
        New persons, to check against the fit's items.
    draws : int
        The number of replicated data sets. 0 gives point estimates only.
    seed : int or Generator, optional
        Seeds the random numbers, so that the result is reproducible.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.
    progressbar : bool
        Whether to show a progress bar.

    Returns
    -------
    DataFrame
        By item, or by (``group``, ``item``), with the number of respondents ``n``. ``infit`` and ``outfit``
        are the weighted and the unweighted mean squared residual. Their expected value is 1, and larger
        values mean that the item discriminates less than modelled. ``infit_t`` and ``outfit_t`` standardise
        them. ``rmsd`` and ``md`` are the root mean squared and the mean deviation of the observed curve from
        the model's; ``md`` is positive where the item is easier than modelled. ``item_rest`` is the
        correlation with the score on the other items. ``s_x2``, ``s_x2_df`` and ``s_x2_p`` are the S-X² test,
        which needs no draws. They are NaN under routing, and without degrees of freedom.

        Draws add each statistic's uncertainty and posterior predictive ``_p``, and a ``flag`` with its
        ``reason``. An item that a group did not take has NaN, and an ``n`` of 0. Where an item has a curve
        for each group or rater, each response is compared with its own curve.

        With several abilities and one for each item, the first index level is ``dimension``. With
        cross-loadings or a general factor, the mean squares and ``md`` are averaged over the joint posterior,
        and the other statistics are omitted.

    See Also
    --------
    plot_item_fit : Plot one statistic.
    screen : Drop misfitting items.
    person_fit : The same for persons.
    assess_model_fit : The fit of the whole model.

    References
    ----------
    Kang, T., & Chen, T. T. (2008). Performance of the generalized S-X² item fit index for polytomous IRT
    models. *Journal of Educational Measurement*, 45, 391-406.

    Orlando, M., & Thissen, D. (2000). Likelihood-based item-fit indices for dichotomous item response theory
    models. *Applied Psychological Measurement*, 24, 50-64.

    Sinharay, S., Johnson, M. S., & Stern, H. S. (2006). Posterior predictive assessment of item response
    theory models. *Applied Psychological Measurement*, 30, 298-321.

    Wright, B. D., & Masters, G. N. (1982). *Rating scale analysis*. MESA Press.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("pisa_math"), "Rasch").fit("ml", seed=1)
    >>> birt.item_fit(fit, draws=0)[["infit", "outfit", "item_rest"]].head(4).round(2)
             infit  outfit  item_rest
    item
    M192Q01   0.98    0.97       0.42
    M406Q01   0.92    0.90       0.48
    M406Q02   0.89    0.80       0.49
    M423Q01   1.14    1.37       0.19
    """
    check_ordered_scores(validate_fit(fit).model, "`item_fit`")
    at_wle, draws, interval = is_at_wle(at), validate_draw_count(draws), Interval.from_probability(ci_prob)
    if has_simple_structure(fit.model):
        options = {"draws": draws, "seed": seed, "ci_prob": ci_prob, "progressbar": progressbar}
        return analyse_dimensions(item_fit, fit, by=by, at=at, data=data, **options)
    if is_multidimensional(fit):
        joint_groups = JointGroups.from_arguments(fit, at, by, data)
        return _check_items_jointly(joint_groups, draws, np.random.default_rng(seed), interval, progressbar)
    groups = Groups.from_fit(fit, by, data, may_coarsen=True)
    has_draws, (respondent_count, effective_count) = draws > 0 and not at_wle, _count_respondents(groups)
    rng, replication = np.random.default_rng(seed), choose_replication(groups, draws * has_draws)
    is_routed = replication != "marginal"
    compute_statistics = partial(_compute_item_statistics, groups=groups, is_routed=is_routed)
    check = PredictiveCheck(
        groups, compute_statistics, draws, rng, progressbar, one_sided_names=["rmsd"], replication=replication
    )
    # Routing administers harder items after a correct response, which biases the item-rest correlation.
    correlation_name = "item_ability" if is_routed else "item_rest"
    estimates = check.observed | _compute_mean_squares_with_sds(groups, effective_count, at_wle)
    columns = {"n": respondent_count} | _build_columns(
        check, estimates, has_draws, interval, correlation_name
    )
    # A sum score is as precise as a posterior, so it needs the full grid.
    sum_score_groups = Groups.from_fit(fit, by, data) if is_long_test(fit) else groups
    columns |= compute_sum_score_fit(sum_score_groups, respondent_count)
    attrs: dict[str, Any] = {"at": at.lower()}
    if has_draws:
        reason, attrs["routed"] = (
            _get_flag_reasons(fit, columns, estimates[correlation_name], check.get_sd(correlation_name)),
            is_routed,
        )
        columns |= {"flag": reason != "", "reason": reason}
    return groups.build_table(columns, fit.data.item_ids, interval, **attrs)


def compute_point_statistics(fit: Fit, at: str) -> pd.DataFrame:
    """Return ``n``, ``infit`` and ``item_rest`` of `item_fit` for one ability, without the cost of S-X²."""
    groups = Groups.from_fit(fit, may_coarsen=True)
    respondent_count, effective_count = _count_respondents(groups)
    statistics = _compute_item_statistics(
        groups.group_data[0], groups.compute_tables()[0], groups, is_routed=False
    )
    infit = _compute_mean_squares_with_sds(groups, effective_count, is_at_wle(at))["infit"]
    columns = {"n": respondent_count[0], "infit": infit[0], "item_rest": statistics["item_rest"]}
    return pd.DataFrame(columns, fit.data.item_ids)


def _count_respondents(groups: Groups) -> tuple[np.ndarray, np.ndarray]:
    """Return `GroupData.count_respondents` by group and item of the data."""
    counts = [groups.merge_curves(group).count_respondents() for group in groups.group_data]
    respondent_count, effective_count = map(np.array, zip(*counts, strict=True))
    return respondent_count, effective_count


def _build_columns(
    check: PredictiveCheck, estimates: Columns, has_draws: bool, interval: Interval, correlation_name: str
) -> Columns:
    columns: Columns = {}
    for name in filter(estimates.__contains__, ("infit", "outfit", "rmsd", "md", "item_rest")):
        columns[name] = estimates[name]
        if has_draws:
            columns |= interval.summarise_normal(
                name, estimates[name], check.get_sd(name), _RANGES.get(name, (0, np.inf))
            )
        if (null_sd := estimates.get(f"{name}_null")) is not None:
            columns[f"{name}_t"] = compute_t_value(
                estimates[name], null_sd * (check.get_design_factor(name) if has_draws else 1)
            )
        if has_draws:
            columns[f"{name}_p"] = check.get_p_value(correlation_name if name == "item_rest" else name)
    return columns


def _check_items_jointly(
    groups: JointGroups, draws: int, rng: np.random.Generator, interval: Interval, progressbar: bool
) -> pd.DataFrame:
    def sum_by_item(group: GroupData, terms: ResponseTerms, rows: list[int]) -> tuple[np.ndarray, np.ndarray]:
        weight, cells = group.weight[group.cells.person], group.cells
        values = [*(terms.get_terms(cells.score, row) * weight for row in rows), weight]
        sums = groups.sum_curves(
            np.array([np.bincount(cells.item, x, group.booklets.n_items) for x in values])
        )
        return sums[:-1], sums[-1]

    def compute_statistics(group: GroupData, terms: ResponseTerms) -> Columns:
        sums, total = sum_by_item(group, terms, [0, 1, 2, RESIDUAL_ROW])
        deviation = divide_or_nan(sums[-1], total * groups.fit.data.max_score)
        return compute_mean_squares(sums, total) | {"md": deviation}

    check, null_sds = JointCheck(groups, compute_statistics, draws, rng, progressbar), []
    respondent_count, effective_count = _count_respondents(groups)
    for group, terms, size in zip(groups.group_data, groups.compute_tables(), effective_count, strict=True):
        null_sds.append(_scale_null_sds(*sum_by_item(group, terms, [*range(RESIDUAL_ROW)]), size))
    estimates = check.observed | stack_columns(null_sds)
    columns = {"n": respondent_count} | _build_columns(check, estimates, draws > 0, interval, "")
    if draws:
        masks = _find_infit_flags(columns)
        reason = np.select(list(masks.values()), list(masks), "")
        columns |= {"flag": reason != "", "reason": reason}
    return groups.build_table(columns, groups.fit.data.item_ids, interval, at="posterior")


def _scale_null_sds(sums: np.ndarray, respondent_count: np.ndarray, effective_count: np.ndarray) -> Columns:
    return {
        f"{name}_null": sd * np.sqrt(divide_or_nan(respondent_count, effective_count))
        for name, sd in compute_null_sds(sums, respondent_count).items()
    }


def _find_infit_flags(columns: Columns) -> dict[str, np.ndarray]:
    infit, is_misfit = columns["infit"], columns["infit_p"] < SIGNIFICANCE_LEVEL
    return {
        "high infit": is_misfit & (infit > DEFAULT_INFIT_RANGE[1]),
        "low infit": is_misfit & (infit < DEFAULT_INFIT_RANGE[0]),
    }


def _compute_item_statistics(group: GroupData, tables: NodeTable, groups: Groups, is_routed: bool) -> Columns:
    counts = group.compute_expected_counts(tables)
    residual_counts, term_sums, deviation_sums = sum_residual_terms(
        counts, group.compute_probabilities(tables)
    )
    residual_counts = groups.sum_curves(residual_counts, axis=1)
    term_sums, deviation_sums = groups.sum_curves(term_sums), groups.sum_curves(deviation_sums)
    counts, max_score = groups.sum_curves(counts, axis=1), groups.fit.data.max_score
    node_counts = counts.sum(axis=0)
    respondent_count = node_counts.sum(axis=1)
    distance = (residual_counts**2 / np.maximum(node_counts, 1e-300)).sum(axis=(0, 2))
    total = np.arange(len(counts)) @ counts.sum(axis=2)
    statistics = compute_mean_squares(term_sums, respondent_count) | {
        "rmsd": np.sqrt(divide_or_nan(distance, respondent_count * (max_score + 1))),
        "md": divide_or_nan(deviation_sums, respondent_count * max_score),
        "item_rest": _compute_item_rest_correlations(
            groups.merge_curves(group), np.nan_to_num(divide_or_nan(total, respondent_count)), max_score
        ),
    }
    if is_routed:
        statistics["item_ability"] = _correlate_with_ability(counts, tables.nodes)
    return statistics


def _correlate_with_ability(counts: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Each item's correlation of score and ability, from `counts` as scores × items × nodes."""
    # The entry [item, a, b] is the mean of score^a·ability^b.
    score_powers, node_powers = (np.vander(x, 3, increasing=True) for x in (np.arange(len(counts)), nodes))
    moments = np.tensordot(score_powers, counts @ node_powers, (0, 0)).swapaxes(0, 1)
    moments = divide_or_nan(moments, moments[:, :1, :1])
    x, y = moments[:, 1, 0], moments[:, 0, 1]
    xy, xx, yy = moments[:, 1, 1] - x * y, moments[:, 2, 0] - x * x, moments[:, 0, 2] - y * y
    return divide_or_nan(xy, np.sqrt(np.where(np.minimum(xx, yy) > 1e-12, xx * yy, 0)))


def _compute_mean_squares_with_sds(groups: Groups, effective_count: np.ndarray, at_wle: bool) -> Columns:
    """The mean squares, and as ``_null`` their SDs under the model for `effective_count` respondents."""
    ability, group_columns = compute_wle(groups) if at_wle else None, []
    for group, tables, sample_size in zip(
        groups.group_data, groups.compute_tables(), effective_count, strict=True
    ):
        counts = group.compute_expected_counts(tables)
        respondent_count = groups.sum_curves(counts.sum(axis=(0, 2)))
        if ability is None:
            sums = np.einsum("ksiq,siq->ki", compute_terms(group.reshape_by_item(tables.log_table)), counts)
        else:
            sums = sum_terms(groups, group, ability, by_person=False)
        sums = groups.sum_curves(sums)
        null_columns = _scale_null_sds(sums, respondent_count, sample_size)
        group_columns.append(compute_mean_squares(sums, respondent_count) | null_columns)
    return stack_columns(group_columns)


def _compute_item_rest_correlations(group: GroupData, mean: np.ndarray, max_score: np.ndarray) -> np.ndarray:
    """The item-rest correlation of `Responses.describe`, weighted, and fast enough for every replicate."""
    respondent_count, *sums = _compute_item_rest_sums(
        *group.cells, group.weight, mean, max_score.astype(float)
    ).T
    x, y, xx, yy, xy = divide_or_nan(np.array(sums), respondent_count)
    has_variance = np.minimum(xx - x * x, yy - y * y) > 1e-12
    return divide_or_nan(xy - x * y, np.sqrt(np.where(has_variance, (xx - x * x) * (yy - y * y), 0)))


@compile_kernel(error_model="numpy")
def _compute_item_rest_sums(
    start: np.ndarray,
    item: np.ndarray,
    score: np.ndarray,
    weight: np.ndarray,
    mean: np.ndarray,
    max_score: np.ndarray,
) -> np.ndarray:
    sums = np.zeros((len(mean), 6))
    for person in range(len(weight)):
        total, max_total, w = 0.0, 0.0, weight[person]
        for cell in range(start[person], start[person + 1]):
            total += score[cell] - mean[item[cell]]
            max_total += max_score[item[cell]]
        for cell in range(start[person], start[person + 1] if start[person + 1] - start[person] > 1 else 0):
            i = item[cell]
            x = score[cell] - mean[i]
            y = (total - x) / (max_total - max_score[i])
            sums[i, 0] += w
            sums[i, 1] += w * x
            sums[i, 2] += w * y
            sums[i, 3] += w * x * x
            sums[i, 4] += w * y * y
            sums[i, 5] += w * x * y
    return sums


def _get_flag_reasons(
    fit: Fit, columns: Columns, correlation: np.ndarray, correlation_sd: np.ndarray
) -> np.ndarray:
    """For each item, the first type of misfit that is both large and significant."""
    infit = columns["infit"]
    is_misfit = columns["infit_p"] < SIGNIFICANCE_LEVEL
    # A free slope absorbs a weak or reversed item, which then fits well.
    is_underdiscriminating = (is_misfit & (infit > 1)) | has_low_slope(fit)
    reason_masks = {
        "reversed": is_underdiscriminating & (correlation < -2 * correlation_sd),
        "weak": is_underdiscriminating & (correlation < LOW_CORRELATION),
        **_find_infit_flags(columns),
        "off its curve": (columns["rmsd_p"] < SIGNIFICANCE_LEVEL) & (columns["rmsd"] > LARGE_RMSD),
    }
    return np.select(list(reason_masks.values()), list(reason_masks), "")


def has_low_slope(fit: Fit) -> np.ndarray:
    """A mask of the estimated slopes that are significantly below half of the median slope."""
    is_free = fit.model.measurement.virtual_items.is_free.get("slope")
    if is_free is None or not is_free.any():
        return np.zeros(fit.data.n_items, bool)
    is_low = is_free & (
        np.quantile(fit.get_values("slope"), 1 - SIGNIFICANCE_LEVEL, axis=0)
        < np.median(fit.point["slope"]) / 2
    )
    # An item with several curves is flagged if most of them have `is_low`.
    return np.bincount(get_item_indices(fit.model), 2.0 * is_low - 1, fit.data.n_items) > 0
