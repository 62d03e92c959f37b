"""Observed and model-implied proportions of each score and of each pair of scores."""

import math

import numpy as np
import pandas as pd

from bayesirt.aliases import ColumnSelector, Seed
from bayesirt.diagnostics.chunks import build_pair_index
from bayesirt.diagnostics.groups import GroupData, Groups, divide_or_nan
from bayesirt.diagnostics.item_pairs import PairCheckSize, SelectedPairs
from bayesirt.diagnostics.pair_tables import compute_expected_pair_counts, count_pairs
from bayesirt.diagnostics.replication import (
    DEFAULT_DRAW_COUNT,
    SIGNIFICANCE_LEVEL,
    PredictiveCheck,
    Replication,
    validate_draw_count,
)
from bayesirt.diagnostics.routing import detect_routing
from bayesirt.intervals import Columns, Interval
from bayesirt.parallel import limit_blas_threads
from bayesirt.quadrature import NodeTable
from bayesirt.results import Fit
from bayesirt.scoring.by_dimension import run_by_dimension
from bayesirt.validation import check_choice

_KINDS = ("univariate", "bivariate")
LARGE_Z = 6


@run_by_dimension
def residuals(
    fit: Fit,
    by: ColumnSelector | None = None,
    *,
    kind: str = "univariate",
    draws: int = DEFAULT_DRAW_COUNT,
    seed: Seed = None,
    ci_prob: float | None = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Compute standardised residuals of the proportions of each score, or of each pair of scores.

    The residual is z = (O − nπ)/√(nπ(1 − π)), where O is the observed count among n respondents and π is the
    proportion that the model implies.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    by, draws, seed, ci_prob, progressbar
        As in `item_fit`.
    kind : {"univariate", "bivariate"}
        Whether the cells are the scores of each item, or those of each pair's contingency table. A fit nearly
        reproduces the univariate proportions, so these are informative mainly with `by`.

    Returns
    -------
    DataFrame
        By (``item``, ``score``) or (``item1``, ``item2``, ``score1``, ``score2``), after ``group`` if there
        is one: ``n``, the shares ``observed`` and ``expected``, and ``z``; NaN where ``n`` is 0. Draws add
        the predictive interval of ``expected``, ``p``, and ``flag``, where it is below 0.05.
        ``attrs["share_large"]`` is the share of cells with z beyond ±6. ``attrs["routed"]`` says that
        the booklets depend on ability; ``expected`` then comes from the respondents' posteriors.

        With several abilities, each dimension is analysed separately, in the index level ``dimension``.

    See Also
    --------
    plot_residuals : Plot the result.
    plot_model_residuals : Compare several fits.
    assess_model_fit : One test of these margins.

    References
    ----------
    Feseker, T., Gnambs, T., & Artelt, C. (2021). Setting a standard for low reading proficiency: A comparison
    of the bookmark procedure and constrained mixture Rasch model. *PLOS ONE*, 16(11), e0257871.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("lsat"), "Rasch").fit("ml", seed=1)
    >>> table = birt.residuals(fit, kind="bivariate", draws=0)
    >>> table[["observed", "expected", "z"]].head(4).round(2)
                               observed  expected     z
    item1 item2 score1 score2
    item1 item2 0      0           0.08      0.08 -0.37
                       1           0.09      0.09  0.36
                1      0           0.26      0.26  0.23
                       1           0.57      0.57 -0.20
    """
    check_choice("kind", kind, _KINDS)
    draws, interval, groups = (
        validate_draw_count(draws),
        Interval.from_probability(ci_prob),
        Groups.from_fit(fit, by, may_coarsen=True),
    )
    is_bivariate, score_count = kind == "bivariate", fit.model.measurement.score_count
    if is_bivariate:
        size = PairCheckSize(score_count**2, (9 if draws else 6) * score_count**2, layer_count=score_count)
        selected = SelectedPairs.from_groups("residuals", groups, draws, size)
        _, is_selected, respondent_count, effective_count, _ = selected
        scores = np.indices((score_count, groups.model_data.data.n_items), np.int8)[0]
    else:
        respondent_count, effective_count = groups.count_respondents()
        is_selected = np.ones(respondent_count.shape[1], bool)
    is_routed = detect_routing(groups)

    def compute_statistics(group: GroupData, tables: NodeTable) -> Columns:
        counts = (
            count_pairs(group, selected, tables, scores)
            if is_bivariate
            else _count_item_scores(group, score_count)
        )
        return {"share": _compute_shares(counts)}

    def compute_expected_shares(group: GroupData, tables: NodeTable) -> np.ndarray:
        return _compute_shares(
            compute_expected_pair_counts(group, selected, tables, is_routed)
            if is_bivariate
            else _compute_expected_item_counts(group, tables, is_routed)
        )

    replication: Replication = "conditional" if is_routed else "marginal"
    rng = np.random.default_rng(seed)
    check = PredictiveCheck(
        groups, compute_statistics, draws, rng, progressbar, is_parameter_free=True, replication=replication
    )
    with limit_blas_threads():
        expected = np.array(
            list(map(compute_expected_shares, groups.group_data, groups.compute_tables(), strict=True))
        )
    columns = {"observed": check.observed["share"], "expected": expected}
    variance = divide_or_nan(np.maximum(expected * (1 - expected), 0), effective_count[:, is_selected, None])
    z = divide_or_nan(columns["observed"] - expected, np.sqrt(variance, out=variance))
    if draws:
        z, p = z / check.get_design_factor("share"), check.get_p_value("share")
        columns |= interval.summarise_normal(
            "expected", expected, check.get_predictive_moments("share")[1], (0, 1)
        )
    columns |= {"z": z, "p": p, "flag": p < SIGNIFICANCE_LEVEL} if draws else {"z": z}
    index, is_possible = _build_cell_index(fit, is_bivariate)
    if not is_possible.all():
        columns = {name: values[:, is_possible[is_selected]] for name, values in columns.items()}
    z, cell_counts = columns["z"].reshape(len(expected), -1), is_possible.sum(axis=1)
    large_share = divide_or_nan((np.abs(z) > LARGE_Z).sum(axis=1), np.isfinite(z).sum(axis=1))
    return groups.build_table(
        {"n": respondent_count.repeat(cell_counts, axis=1)} | columns,
        index,
        interval,
        is_selected.repeat(cell_counts),
        share_large=groups.label_values(large_share),
        routed=is_routed,
    )


def _build_cell_index(fit: Fit, is_bivariate: bool) -> tuple[pd.MultiIndex, np.ndarray]:
    """Return the labels of the possible cells, and their mask, which has a row for each item or pair."""
    data, scores = fit.model.model_data.data, pd.RangeIndex(fit.model.measurement.score_count)
    is_possible = np.arange(len(scores)) <= data.max_score[:, None]
    if not is_bivariate:
        item, score = np.nonzero(is_possible)
        return pd.MultiIndex.from_arrays([data.item_ids[item], score], names=["item", "score"]), is_possible
    (first, second), item_pairs = np.triu_indices(data.n_items, 1), build_pair_index(data.item_ids)
    is_possible = is_possible[first, :, None] & is_possible[second, None, :]
    codes = [codes[:, None, None] for codes in item_pairs.codes] + [*np.indices((len(scores),) * 2, np.int8)]
    index = pd.MultiIndex(
        [*item_pairs.levels, scores, scores],
        [np.broadcast_to(values, is_possible.shape)[is_possible] for values in codes],
        names=[*item_pairs.names, "score1", "score2"],
    )
    return index, is_possible.reshape(-1, len(scores) ** 2)


def _compute_shares(counts: np.ndarray) -> np.ndarray:
    """Normalise each item's or pair's table in place, and return it as a row."""
    counts = counts.reshape(-1, math.prod(counts.shape[1:]))
    totals = counts @ np.ones(counts.shape[1])
    counts /= np.where(totals > 0, totals, np.nan)[:, None]
    return counts


def _count_item_scores(group: GroupData, score_count: int) -> np.ndarray:
    cells, item_count = group.cells, group.booklets.n_items
    weight = group.repeat_by_cell(group.weight)
    return np.bincount(cells.item * score_count + cells.score, weight, item_count * score_count).reshape(
        item_count, -1
    )


def _compute_expected_item_counts(group: GroupData, tables: NodeTable, is_routed: bool) -> np.ndarray:
    # With a constant likelihood, each person's posterior equals their prior.
    log_table = tables.log_table if is_routed else np.zeros_like(tables.log_table)
    mass = group.compute_expected_counts(tables._replace(log_table=log_table)).sum(axis=0)
    return np.einsum("iq,siq->is", mass, group.compute_probabilities(tables))
