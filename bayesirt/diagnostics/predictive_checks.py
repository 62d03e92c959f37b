"""Whether the model reproduces the total scores, and the association within pairs of items."""

import numpy as np
import pandas as pd

from bayesirt.aliases import ColumnSelector, Seed
from bayesirt.core.requirements import check_ordered_scores
from bayesirt.diagnostics.chunks import build_pair_index
from bayesirt.diagnostics.groups import GroupData, Groups, divide_or_nan
from bayesirt.diagnostics.item_pairs import PairCheckSize, SelectedPairs
from bayesirt.diagnostics.pair_tables import count_pairs
from bayesirt.diagnostics.replication import (
    DEFAULT_DRAW_COUNT,
    SIGNIFICANCE_LEVEL,
    PredictiveCheck,
    validate_draw_count,
)
from bayesirt.diagnostics.routing import check_imputable, choose_replication, detect_routing
from bayesirt.intervals import Columns, Interval
from bayesirt.quadrature import NodeTable
from bayesirt.results import Fit, validate_fit
from bayesirt.scoring.by_dimension import run_by_dimension


@run_by_dimension
def score_distribution(
    fit: Fit,
    by: ColumnSelector | None = None,
    *,
    draws: int = DEFAULT_DRAW_COUNT,
    seed: Seed = None,
    ci_prob: float | None = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Check the distribution of sum scores against its posterior predictive distribution.

    The replicated data have the same booklets. A run of flagged scores suggests that ability is not normal,
    or that the family lacks a guessing parameter.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    by, draws, seed, ci_prob, progressbar
        As in `item_fit`, except that `draws` cannot be 0.

    Returns
    -------
    DataFrame
        By ``score``, or by (``group``, ``score``): the ``observed`` proportion of persons, the ``expected``
        one with its predictive interval, ``p``, and ``flag``, which is true where ``p`` is below 0.05.
        ``attrs["routed"]`` is true if the booklets depend on ability. The sum score is then that on all
        items, with the scores on those not administered imputed.

        With several abilities, each dimension is analysed separately, in the index level ``dimension``.

    See Also
    --------
    plot_score_distribution : Plot the result.
    run_predictive_check : Check any other statistic.

    References
    ----------
    Sinharay, S., Johnson, M. S., & Stern, H. S. (2006). Posterior predictive assessment of item response
    theory models. *Applied Psychological Measurement*, 30, 298-321.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("lsat"), "Rasch").fit("ml", seed=1)
    >>> birt.score_distribution(fit, seed=1)[["observed", "expected"]].tail(3).round(2)
           observed  expected
    score
    3          0.20      0.21
    4          0.32      0.31
    5          0.31      0.31
    """
    check_ordered_scores(validate_fit(fit).model, "`score_distribution`")
    draws, interval, groups = (
        validate_draw_count(draws, optional=False),
        Interval.from_probability(ci_prob),
        Groups.from_fit(fit, by),
    )
    cells, max_score, is_routed = (
        groups.model_data.data.cells,
        groups.model_data.data.max_score,
        detect_routing(groups),
    )
    if is_routed:
        check_imputable(fit.model)
    score_count = 1 + int(
        max_score.sum() if is_routed else _sum_by_person(cells.start, max_score[cells.item]).max()
    )

    def compute_statistics(group: GroupData, _: NodeTable) -> Columns:
        total = _sum_by_person(group.cells.start, group.cells.score) + group.imputed_total
        return {"share": np.bincount(total, group.weight, score_count) / group.weight.sum()}

    rng = np.random.default_rng(seed)
    if is_routed:
        check = PredictiveCheck(groups, compute_statistics, draws, rng, progressbar, replication="completed")
    else:
        check = PredictiveCheck(groups, compute_statistics, draws, rng, progressbar, is_parameter_free=True)
    columns = _build_comparison_columns(check, "share", interval, (0, 1))
    return groups.build_table(columns, pd.RangeIndex(score_count, name="score"), interval, routed=is_routed)


@run_by_dimension
def odds_ratios(
    fit: Fit,
    *,
    draws: int = DEFAULT_DRAW_COUNT,
    seed: Seed = None,
    ci_prob: float | None = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Check each item pair's log odds ratio against its posterior predictive distribution.

    A single deviating pair suggests local dependence. An item that deviates in all its pairs probably has the
    wrong slope. A polytomous item is dichotomised near its median.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    draws, seed, ci_prob, progressbar
        As in `item_fit`, except that `draws` cannot be 0.

    Returns
    -------
    DataFrame
        By (``item1``, ``item2``), each pair once: the number of persons ``n``; the ``observed`` log odds
        ratio, and the ``expected`` one with its predictive interval; ``z``, their difference in predictive
        SDs; ``p``; and ``flag``, which is true where ``p`` is below 0.05. Values are NaN where ``n`` is 0.
        Each cell count is increased by 0.5.

        With several abilities, each dimension is analysed separately, in the index level ``dimension``.

    See Also
    --------
    plot_odds_ratios : Plot the result.
    q3 : Residual correlations.

    References
    ----------
    Sinharay, S., Johnson, M. S., & Stern, H. S. (2006). Posterior predictive assessment of item response
    theory models. *Applied Psychological Measurement*, 30, 298-321.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("lsat"), "Rasch").fit("ml", seed=1)
    >>> birt.odds_ratios(fit, seed=1)[["observed", "expected"]].head(3).round(1)
                 observed  expected
    item1 item2
    item1 item2       0.7       0.8
          item3       0.9       0.8
          item4       0.9       0.8
    """
    check_ordered_scores(validate_fit(fit).model, "`odds_ratios`")
    draws, interval, groups = (
        validate_draw_count(draws, optional=False),
        Interval.from_probability(ci_prob),
        Groups.from_fit(fit, may_coarsen=True),
    )
    size = PairCheckSize(statistic_count=1, value_count=7, layer_count=2)
    selected = SelectedPairs.from_groups("odds_ratios", groups, draws, size)
    counts = groups.model_data.data.category_counts
    imbalance = np.abs(counts.cumsum(axis=1) - counts.sum(axis=1, keepdims=True) / 2)
    split_score = np.minimum(imbalance.argmin(axis=1), groups.model_data.data.max_score - 1)
    is_high = np.arange(fit.model.measurement.score_count)[:, None] > split_score

    def compute_statistics(group: GroupData, tables: NodeTable) -> Columns:
        table = count_pairs(group, selected, tables, is_high)
        table += 0.5
        return {"log": np.log(table[:, 0, 0] * table[:, 1, 1] / (table[:, 0, 1] * table[:, 1, 0]))}

    rng, replication = np.random.default_rng(seed), choose_replication(groups, draws)
    check = PredictiveCheck(
        groups, compute_statistics, draws, rng, progressbar, is_parameter_free=True, replication=replication
    )
    columns = {"n": selected.respondent_count} | _build_comparison_columns(
        check, "log", interval, (-np.inf, np.inf)
    )
    return groups.build_table(
        columns,
        build_pair_index(groups.model_data.data.item_ids),
        interval,
        selected.is_selected,
        routed=replication != "marginal",
    )


def _sum_by_person(start: np.ndarray, cell_values: np.ndarray) -> np.ndarray:
    """The sum of `cell_values` for each person."""
    return np.diff(np.concatenate([[0], cell_values.cumsum(dtype=np.int64)])[start])


def _build_comparison_columns(
    check: PredictiveCheck, name: str, interval: Interval, support: tuple[float, float]
) -> Columns:
    observed = check.observed[name] if check.is_parameter_free else check.get_realised_mean(name)
    (mean, sd), p = check.get_predictive_moments(name), check.get_p_value(name)
    return {
        "observed": observed,
        **interval.summarise_normal("expected", mean, sd, support),
        "z": divide_or_nan(observed - mean, sd),
        "p": p,
        "flag": p < SIGNIFICANCE_LEVEL,
    }
