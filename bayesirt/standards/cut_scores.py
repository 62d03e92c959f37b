"""The accuracy and consistency of decisions by sum score (Lee 2010)."""

from functools import partial

import numpy as np
import pandas as pd

from bayesirt.aliases import CutScores, ItemSelector, Label, Numbers
from bayesirt.errors import ModelError, format_labels
from bayesirt.intervals import Columns, Interval
from bayesirt.likelihood.sum_scores import compute_sum_distribution
from bayesirt.parameters import Values
from bayesirt.results import Fit
from bayesirt.scoring.alignment import ScaleAligner
from bayesirt.scoring.sum_scores import (
    DRAW_COUNT,
    Populations,
    ScoreTables,
    check_sum_scores,
    find_form,
    get_max_scores,
    summarise_statistics,
)
from bayesirt.standards.bookmark import parse_cuts
from bayesirt.standards.contingency import compute_cohen_kappa

# A tail probability below exp(−25) is rounded to 0.
_MAX_TAIL_EXPONENT, _TOLERANCE = 25, 1e-14
# With 4 nodes for each posterior SD, an expected score needs 28 nodes to reach a cut from such a tail. It
# therefore cannot reach it and return between nodes that are this far apart.
_SEARCH_STRIDE = 32
_STATISTICS = ("pass_rate", "accuracy", "too_low", "too_high", "consistency", "kappa")


def assess_cut_scores(
    fit: Fit,
    cuts: Numbers,
    *,
    items: ItemSelector | None = None,
    ability_cuts: CutScores | None = None,
    group: Label | None = None,
    ci_prob: float | None = None,
) -> pd.DataFrame:
    """Estimate the classification accuracy and consistency of cut scores on the sum score.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    cuts : number, or increasing numbers
        The cuts on the sum score. A score at or above a cut passes. A person's true status is pass if their
        expected score is at or above the cut.
    items : label, list of labels, glob or mask, optional
        The items of the test form. By default all, even if nobody took all of them.
    ability_cuts : numbers, or rows of `Bookmark.cuts`, optional
        One cut on the ability scale for each of `cuts`. The true status is then pass if the ability is at or
        above it. They are treated as exact, on the scale of the item estimates.
    group : label, optional
        The group of the fit whose distribution of ability is used. By default, all fitted persons.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        By ``cut``, each with its uncertainty over the draws: ``pass_rate``; ``accuracy``, the share of
        correct decisions; ``too_low`` and ``too_high``, the shares of false fails and false passes;
        ``consistency``, the share with the same decision in two independent administrations, and its
        ``kappa``. With several cuts, a last row "all" is for the levels that they make together.

    See Also
    --------
    Bookmark.accuracy : The same for cuts on the WLE.
    score_table : The ability for each sum score.

    References
    ----------
    Lee, W.-C. (2010). Classification consistency and accuracy for complex assessments using item response
    theory. *Journal of Educational Measurement*, 47, 1-17.

    Lord, F. M., & Wingersky, M. S. (1984). Comparison of IRT true-score and equipercentile observed-score
    "equatings". *Applied Psychological Measurement*, 8, 453-461.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("pisa_math"), "Rasch").fit("ml", seed=1)
    >>> birt.assess_cut_scores(fit, 6)[["pass_rate", "accuracy", "consistency"]].round(2)
         pass_rate  accuracy  consistency
    cut
    6         0.55      0.84         0.79
    """
    check_sum_scores(fit, "`assess_cut_scores`")
    interval, form = Interval.from_probability(ci_prob), find_form(fit, items, "items")
    raw_cuts, max_total = _validate_cuts("cuts", cuts), get_max_scores(fit)[form].sum()
    if (is_outside := (raw_cuts <= 0) | (raw_cuts > max_total)).any():
        raise ModelError(
            f"`cuts` must be sum scores above 0 and at most {max_total}, not "
            f"{format_labels(raw_cuts[is_outside])}. Pass cuts on the ability scale as `ability_cuts`."
        )
    theta_cuts = None if ability_cuts is None else _validate_cuts("ability_cuts", ability_cuts)
    if theta_cuts is not None and len(theta_cuts) != len(raw_cuts):
        raise ModelError(
            f"`ability_cuts` has {len(theta_cuts)} values and `cuts` has {len(raw_cuts)}. Give one for each."
        )
    # The true level is a step function of ability, whose integral needs denser nodes.
    populations = Populations.from_fit(fit, [form], group).halve_spacing()
    class_count = max(len(fit.model.distribution.class_labels), 1)
    assess_tables = partial(_assess_tables, form, raw_cuts, class_count)
    draws = np.array(
        [
            assess_tables(populations.compute_tables(draw), draw_cuts)
            for draw, draw_cuts in _align_cuts(fit, theta_cuts)
        ]
    )
    optimum = assess_tables(populations.compute_point_tables(), theta_cuts) if fit.is_optimum else None
    columns: Columns = {}
    for k, name in enumerate(_STATISTICS):
        columns |= summarise_statistics(interval, name, draws[:, k], None if optimum is None else optimum[k])
    labels = [int(cut) if cut.is_integer() else cut for cut in raw_cuts.tolist()]
    index = pd.Index(labels + ["all"] * (len(labels) > 1), name="cut")
    return interval.build_table(columns, index, weighted=fit.weighted)


def _validate_cuts(name: str, cuts: CutScores) -> np.ndarray:
    values = np.array([cut for cut, _ in parse_cuts(cuts)])
    if (np.diff(values) <= 0).any():
        raise ModelError(f"`{name}` must be in increasing order, without repeats, not {values.tolist()}.")
    return values


def _align_cuts(fit: Fit, ability_cuts: np.ndarray | None) -> list[tuple[Values, np.ndarray | None]]:
    """Return each draw with `ability_cuts` on its scale."""
    draws = fit.select_draws(DRAW_COUNT)
    if ability_cuts is None:
        return [(draw, None) for draw in draws]
    counts = fit.model.model_data.data.category_counts.sum(axis=1)
    aligner = ScaleAligner(fit, np.median(ability_cuts), 1.0, counts)
    return [(draw, aligner.find_alignment(draw).to_draw_scale(ability_cuts)) for draw in draws]


def _assess_tables(
    form: np.ndarray, cuts: np.ndarray, class_count: int, tables: ScoreTables, ability_cuts: np.ndarray | None
) -> np.ndarray:
    """Return `_STATISTICS` × rows, for each cut and then, if there are several, for all together."""
    stride, weights = _SEARCH_STRIDE if class_count == 1 else 1, tables.weights[0]
    observed, expected_score = _compute_pass_probabilities(form, cuts, tables, stride)
    if ability_cuts is None:
        true = _compute_fractions_above(expected_score, cuts, class_count)
    else:
        true = _compute_fractions_above(tables.nodes, ability_cuts, class_count)
    rows = [
        [observed[k] @ weights, *_compare_levels(observed[[k]], true[[k]], weights)] for k in range(len(cuts))
    ]
    if len(cuts) > 1:
        rows.append([np.nan, *_compare_levels(observed, true, weights)])
    return np.transpose(rows)


def _compute_pass_probabilities(
    form: np.ndarray, cuts: np.ndarray, tables: ScoreTables, stride: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return P(sum score ≥ cut) as cuts × nodes, and the expected sum score at each node.

    The curves are evaluated at every `stride`-th node, and at all nodes near a cut. The expected score is
    interpolated elsewhere.
    """
    max_score, indices = tables.max_score[form], np.arange(len(tables.nodes))
    knots = np.append(indices[:-1:stride], indices[-1])
    mean, side = _locate_cuts(tables.compute_probabilities(form, knots), max_score, cuts)
    # The interpolated sign is ±1 only between knots that are both on the same side of a cut.
    near = np.flatnonzero(np.any([np.abs(np.interp(indices, knots, row)) < 1 for row in side], axis=0))
    expected_score, probabilities = np.interp(indices, knots, mean), tables.compute_probabilities(form, near)
    expected_score[near], side = _locate_cuts(probabilities, max_score, cuts)
    above, is_uncertain = 1.0 * (expected_score > cuts[:, None]), (side == 0).any(axis=0)
    distribution = compute_sum_distribution(probabilities.compress(is_uncertain, 2), max_score, _TOLERANCE)
    above[:, near[is_uncertain]] = (np.arange(len(distribution)) >= cuts[:, None]) @ distribution
    return above, expected_score


def _locate_cuts(
    probabilities: np.ndarray, max_score: np.ndarray, cuts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the expected sum scores, and as cuts × nodes the sign of a sum score minus the cut.

    The sign is 0 unless it is certain by Bernstein's inequality.
    """
    scores = np.arange(len(probabilities))
    mean, mean_square = np.tensordot([scores, scores**2], probabilities, 1)
    distance, variance = mean.sum(axis=0) - cuts[:, None], (mean_square - mean**2).sum(axis=0)
    tail_exponent = distance**2 / (2 * (variance + max_score.max() * np.abs(distance) / 3) + 1e-9)
    return mean.sum(axis=0), np.sign(distance) * (tail_exponent >= _MAX_TAIL_EXPONENT)


def _compute_fractions_above(values: np.ndarray, cuts: np.ndarray, class_count: int) -> np.ndarray:
    """Return the fraction of each node's cell in which `values` reach each cut, as cuts × nodes."""
    by_class = values.reshape(class_count, -1)
    if by_class.shape[1] == 1:
        return 1.0 * (values >= cuts[:, None])
    cell_width = np.abs(np.gradient(by_class, axis=1)).ravel()
    # An expected score attains the maximum only by rounding, so the floor exceeds the rounding error.
    return np.clip(0.5 + (values - cuts[:, None] - 1e-9) / np.maximum(cell_width, 1e-10), 0, 1)


def _compare_levels(observed: np.ndarray, true: np.ndarray, weights: np.ndarray) -> list[float]:
    """Return `_STATISTICS` after the first. `observed` and `true` are P(at or above a cut), cuts × nodes."""
    observed, true = (-np.diff(above, axis=0, prepend=1, append=0) for above in (observed, true))
    confusion, retest = (true * weights) @ observed.T, (observed * weights) @ observed.T
    return [
        np.trace(confusion),
        np.tril(confusion, -1).sum(),
        np.triu(confusion, 1).sum(),
        np.trace(retest),
        compute_cohen_kappa(retest[None])[0].item(),
    ]
