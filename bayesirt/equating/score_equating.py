"""IRT true-score and observed-score equating of two forms (Kolen & Brennan, chapter 6)."""

from functools import partial

import numpy as np
import pandas as pd

from bayesirt._backend.ufuncs import compute_exp
from bayesirt.aliases import ItemSelector, Label
from bayesirt.core.data_items import get_item_indices
from bayesirt.data import find_connected_subsets
from bayesirt.errors import DataError, ModelError, format_labels
from bayesirt.intervals import Interval
from bayesirt.parameters import Values
from bayesirt.results import Fit
from bayesirt.scoring.sum_scores import (
    DRAW_COUNT,
    Populations,
    ScoreTables,
    check_sum_scores,
    find_form,
    get_max_scores,
    summarise_statistics,
)
from bayesirt.validation import check_choice

type Forms = tuple[np.ndarray, np.ndarray]

# Dense near 0, and wide enough (±100) to reach the asymptotes of items with small slopes.
_SEARCH_NODES = 1.35 * np.sinh(np.linspace(-5, 5, 61))
_ITERATION_COUNT = 8
# The numbers of scores on X whose abilities are nodes, for the estimates and for each draw.
_MAX_ROOT_COUNT, _MAX_DRAW_ROOT_COUNT = 1000, 50
_ASYMPTOTE_TOLERANCE = 1e-9


def equate_scores(
    fit: Fit,
    form_x: ItemSelector,
    form_y: ItemSelector,
    method: str = "true",
    *,
    group: Label | None = None,
    ci_prob: float | None = None,
) -> pd.DataFrame:
    """Equate two test forms: find the equivalent on `form_y` of each sum score on `form_x`.

    Parameters
    ----------
    fit : Fit
        A fit that has the items of both forms on one scale.
    form_x, form_y : label, list of labels, glob or mask
        The items of each form. The forms may overlap, and differ in length.
    method : {"true", "observed"}
        "true" is IRT true-score equating, which matches the expected scores at the same ability. Below the
        sum of the lower asymptotes, and above that of the upper ones, it interpolates linearly to the zero
        and the perfect scores. "observed" is IRT observed-score equating, which matches percentile ranks in
        the score distributions that the model implies.
    group : label, optional
        The group of the fit whose distribution of ability "observed" uses. By default, all fitted persons.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        By ``score`` on `form_x`: ``equated`` with its uncertainty over the draws. ``equated_sd`` is the
        standard error of equating.

    Raises
    ------
    DataError
        If no persons, anchors or declared population put the forms on a common scale.

    See Also
    --------
    score_table : Convert sum scores to abilities.
    link : Put two calibrations on one scale.

    References
    ----------
    Kolen, M. J., & Brennan, R. L. (2014). *Test equating, scaling, and linking* (3rd ed.). Springer.

    Lord, F. M., & Wingersky, M. S. (1984). Comparison of IRT true-score and equipercentile observed-score
    "equatings". *Applied Psychological Measurement*, 8, 453-461.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("lsat"), "2PL").fit("ml", seed=1)
    >>> easy_form, hard_form = ["item1", "item3", "item5"], ["item2", "item3", "item4"]
    >>> birt.equate_scores(fit, easy_form, hard_form)[["equated"]].round(2)
           equated
    score
    0         0.00
    1         0.45
    2         1.41
    3         3.00
    """
    check_choice("method", method, ("true", "observed"))
    check_sum_scores(fit, "`equate_scores`")
    interval = Interval.from_probability(ci_prob)
    forms = find_form(fit, form_x, "form_x"), find_form(fit, form_y, "form_y")
    _check_common_scale(fit, forms)
    if method == "true":
        if group is not None:
            raise ModelError('True-score equating does not depend on `group`. Omit it, or use "observed".')
        _check_increasing_scores(fit, forms)
        equate_draw, (theta, draw_theta) = partial(_equate_true_scores, fit, forms), _choose_nodes(fit, forms)
        estimate = equate_draw(theta, fit.point)
        # The error of interpolating between fewer nodes is nearly the same in every draw.
        correction = estimate - equate_draw(draw_theta, fit.point)
        draws = [equate_draw(draw_theta, draw) + correction for draw in fit.select_draws(DRAW_COUNT)]
        optimum = estimate if fit.is_optimum else None
    else:
        populations = Populations.from_fit(fit, forms, group)
        equate_tables = partial(_equate_observed_scores, forms)
        draws = list(map(equate_tables, populations.thin_nodes(forms).iterate_tables(DRAW_COUNT)))
        optimum = equate_tables(populations.compute_point_tables()) if fit.is_optimum else None
    item_ids = fit.model.model_data.data.item_ids
    return interval.build_table(
        summarise_statistics(interval, "equated", np.array(draws), optimum),
        pd.RangeIndex(len(draws[0]), name="score"),
        method=method,
        weighted=fit.weighted,
        items={"form_x": item_ids[forms[0]].tolist(), "form_y": item_ids[forms[1]].tolist()},
    )


def equate_percentile_ranks(shares_x: np.ndarray, shares_y: np.ndarray) -> np.ndarray:
    """Return the equipercentile equivalents of the scores on X. Each score is uniform over ±0.5."""

    def match_ranks(shares_x: np.ndarray, shares_y: np.ndarray) -> np.ndarray:
        cdf_y = np.cumulative_sum(shares_y, include_initial=True)
        return np.interp(np.cumsum(shares_x) - shares_x / 2, cdf_y, np.arange(len(cdf_y)) - 0.5)

    # Ranks near 1 lose their precision, so the upper half is matched from the highest score down.
    from_above = len(shares_y) - 1 - match_ranks(shares_x[::-1], shares_y[::-1])[::-1]
    return np.where(np.cumsum(shares_x) < 0.5, match_ranks(shares_x, shares_y), from_above)


def _equate_observed_scores(forms: Forms, tables: ScoreTables) -> np.ndarray:
    return equate_percentile_ranks(
        *(joint.sum(axis=1) for joint in tables.iterate_joint_distributions(forms))
    )


def _equate_true_scores(fit: Fit, forms: Forms, theta: np.ndarray, draw: Values) -> np.ndarray:
    max_x, max_y = (get_max_scores(fit)[form].sum() for form in forms)
    _, (expected_x, expected_y) = _select_increasing_range(
        theta, _compute_expected_scores(fit, forms, draw, theta)
    )
    equated = np.interp(np.arange(max_x + 1), [0, *expected_x, max_x], [0, *expected_y, max_y])
    equated[0], equated[-1] = 0, max_y
    return equated


def _choose_nodes(fit: Fit, forms: Forms) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes for the estimates, and fewer for the draws.

    They are the search nodes, and the abilities at which scores on X are expected under the estimates.
    """
    search_nodes, scores = _get_search_nodes(fit), np.arange(1, get_max_scores(fit)[forms[0]].sum())
    scores = _thin_values(scores, _MAX_ROOT_COUNT)
    roots, theta, expected = search_nodes, np.empty(0), np.empty((2, 0))
    # Each iteration adds the next ability of the method of false position for every score.
    for _ in range(_ITERATION_COUNT):
        theta, order = np.unique(np.append(theta, roots), return_index=True)
        expected = np.hstack([expected, _compute_expected_scores(fit, forms, fit.point, roots)])[:, order]
        increasing_theta, (expected_x, _) = _select_increasing_range(theta, expected)
        roots = np.interp(scores, expected_x, increasing_theta)
    return np.union1d(search_nodes, roots), np.union1d(
        search_nodes, _thin_values(roots, _MAX_DRAW_ROOT_COUNT)
    )


def _thin_values(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` of `values`, densest at both ends, where the equating function is curved."""
    if len(values) <= max_count:
        return values
    positions = (len(values) - 1) * np.sin(np.linspace(0, np.pi / 2, max_count)) ** 2
    return values[np.unique(positions.round().astype(int))]


def _select_increasing_range(theta: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the part of `theta` between the minima and the maxima of both forms' curves, and these curves.

    A negative slope or a quadratic term reverses a test characteristic curve in its tails.
    """
    centre, first, last = np.searchsorted(theta, (theta[0] + theta[-1]) / 2), 0, len(theta) - 1
    for curve in expected:
        highest = np.flatnonzero(curve >= curve[centre:].max() - _ASYMPTOTE_TOLERANCE)[-1]
        lowest = np.argmax(curve <= curve[: highest + 1].min() + _ASYMPTOTE_TOLERANCE)
        first, last = max(first, int(lowest)), min(last, highest)
    rows = slice(min(first, last), last + 1)
    return theta[rows], np.maximum.accumulate(expected[:, rows], axis=1)


def _get_search_nodes(fit: Fit) -> np.ndarray:
    return _SEARCH_NODES + (np.mean(fit.point["mean"]) if "mean" in fit.point else 0)


def _compute_expected_scores(fit: Fit, forms: Forms, draw: Values, theta: np.ndarray) -> np.ndarray:
    """Return the test characteristic curves, as forms × abilities."""
    log_probabilities = fit.model.curves.compute_log_probabilities(draw, theta, item=np.concatenate(forms))[0]
    by_item = np.tensordot(np.arange(1, len(log_probabilities)), compute_exp(log_probabilities[1:]), 1)
    return np.add.reduceat(by_item, [0, len(forms[0])])


def _check_increasing_scores(fit: Fit, forms: Forms) -> None:
    centre = _get_search_nodes(fit)[len(_SEARCH_NODES) // 2]
    expected = _compute_expected_scores(fit, forms, fit.point, centre + np.array([-2.0, 2.0]))
    for name, (lower, upper) in zip(("form_x", "form_y"), expected, strict=True):
        if not lower < upper:
            raise ModelError(
                f"The expected score on `{name}` does not increase with ability ({lower:.2f} at "
                f"{centre - 2:.1f}, {upper:.2f} at {centre + 2:.1f}). Check the keys of its items."
            )


def _check_common_scale(fit: Fit, forms: Forms) -> None:
    """Raise if the items of `forms` are in subsets that no person, anchor or declared mean connects."""
    model, data = fit.model, fit.data
    curves, item_indices = model.measurement.virtual_items, get_item_indices(model)
    is_mean_declared = "mean" in (model.settings.get("fixed") or {})
    if not data.n_persons or is_mean_declared or not curves.item_effects.has_item_values("intercept"):
        return
    # An item without responses is a subset of its own.
    subset = -1 - np.arange(data.n_items)
    for code, (items, _) in enumerate(find_connected_subsets(data)):
        subset[items] = code
    is_anchor = curves.has_fixed_location.reshape(-1, len(item_indices)).all(axis=0)
    items = np.unique(item_indices[np.concatenate(forms)])
    codes = pd.unique(subset[items])
    if len(codes) > 1 and not np.isin(codes, subset[item_indices[is_anchor]]).all():
        description = "; ".join(
            f"({format_labels(data.item_ids[items[subset[items] == code]], 4)})" for code in codes[:8]
        )
        raise DataError(
            f"`form_x` and `form_y` have no common scale: no person links the items {description}. Fit with "
            "common items or `anchors`. If the forms were assigned at random, declare one population with "
            'fixed={"mean": 0}.'
        )
