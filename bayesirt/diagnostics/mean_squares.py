"""Infit and outfit, which are ratios of sums over the responses of an item or of a person."""

from collections.abc import Iterator

import numpy as np

from bayesirt._backend.ufuncs import compute_exp
from bayesirt.diagnostics.groups import GroupData, Groups, divide_or_nan
from bayesirt.errors import ModelError, suggest_name
from bayesirt.intervals import Columns
from bayesirt.scoring.roots import find_roots

_AT_OPTIONS = ("posterior", "wle")
# In the tails of a steep item curve, the variance underflows.
_MIN_VARIANCE = 1e-12
_CELLS_PER_CHUNK = 1 << 15


def is_at_wle(at: str) -> bool:
    if str(at).lower() not in _AT_OPTIONS:
        raise ModelError(f"Unknown `at` {at!r}. {suggest_name(at, _AT_OPTIONS)}")
    return at.lower() == "wle"


def compute_deviations(log_p: np.ndarray) -> np.ndarray:
    """Return each score minus the expected score, from log-probabilities with scores along axis 0."""
    scores = np.arange(len(log_p), dtype=float).reshape(-1, *[1] * (log_p.ndim - 1))
    return scores - (scores * compute_exp(log_p)).sum(axis=0)


def compute_terms(log_p: np.ndarray, with_variances: bool = True) -> np.ndarray:
    """Return each score's contribution to the five sums, along a new first axis.

    They are (x − E)², W, (x − E)²/W and, if `with_variances`, C − W² and C/W² − 1, for variance W and fourth
    central moment C.
    """
    squared_deviation = compute_deviations(log_p) ** 2
    weighted = compute_exp(log_p) * squared_deviation
    variance = np.maximum(weighted.sum(axis=0), _MIN_VARIANCE)
    terms = [squared_deviation, variance, squared_deviation / variance]
    if with_variances:
        fourth_moment = (weighted * squared_deviation).sum(axis=0)
        terms += [fourth_moment - variance**2, fourth_moment / variance**2 - 1]
    return np.stack(np.broadcast_arrays(*terms))


def sum_residual_terms(
    counts: np.ndarray, probability: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the residual counts, and by item the sums of the first three `compute_terms` and of x − E.

    Both arguments are scores × items × nodes. The sums over scores come first, which avoids most temporaries.
    """
    scores, node_counts = np.arange(len(counts), dtype=float), counts.sum(axis=0)
    deviation = scores[:, None, None] - np.tensordot(scores, probability, 1)
    squares, variance = (np.einsum("siq,siq,siq->iq", x, deviation, deviation) for x in (counts, probability))
    variance = np.maximum(variance, _MIN_VARIANCE)
    sums = np.array([x.sum(axis=1) for x in (squares, variance * node_counts, squares / variance)])
    return counts - node_counts * probability, sums, np.einsum("siq,siq->i", counts, deviation)


def compute_mean_squares(sums: np.ndarray, response_count: np.ndarray) -> Columns:
    """Return infit and outfit, from the sums of `compute_terms` over `response_count` responses."""
    return {"infit": divide_or_nan(sums[0], sums[1]), "outfit": divide_or_nan(sums[2], response_count)}


def compute_null_sds(sums: np.ndarray, response_count: np.ndarray) -> Columns:
    """Return the SDs of the mean squares under the model, given known abilities."""
    infit, outfit = np.sqrt(np.maximum(sums[3:], 0))
    return {"infit": divide_or_nan(infit, sums[1]), "outfit": divide_or_nan(outfit, response_count)}


def compute_t_value(mean_square: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Return the Wilson-Hilferty transform of `mean_square`, which is approximately standard normal."""
    # The bias term is valid down to one degree of freedom. It is unbounded for near-certain responses.
    return 3 * divide_or_nan(np.cbrt(mean_square) - 1, sd) + np.minimum(sd, np.sqrt(2)) / 3


def compute_wle(groups: Groups) -> np.ndarray:
    """Return each person's weighted likelihood estimate."""
    fit, model_data = groups.fit, groups.model_data
    return find_roots(fit, model_data, fit.point, weighted=True).ability[model_data.plan.pattern]


def _iterate_log_probabilities(
    groups: Groups, group: GroupData, ability: np.ndarray
) -> Iterator[tuple[slice, np.ndarray, tuple[np.ndarray, np.ndarray]]]:
    """Yield slices of cells, their log-probabilities (scores × cells), and the observed scores' indices."""
    fit, cells = groups.fit, group.cells
    theta = np.repeat(ability[group.rows], np.diff(cells.start))
    for start in range(0, len(theta), _CELLS_PER_CHUNK):
        cell_slice = slice(start, start + _CELLS_PER_CHUNK)
        log_p = fit.model.curves.compute_log_probabilities(
            fit.point, theta[cell_slice, None], item=cells.item[cell_slice]
        )[0][..., 0]
        yield cell_slice, log_p, (cells.score[cell_slice], np.arange(log_p.shape[1]))


def compute_residuals(groups: Groups, group: GroupData, ability: np.ndarray) -> np.ndarray:
    """Return for each cell the observed minus the expected score at the person's `ability`."""
    return np.concatenate(
        [
            compute_deviations(log_p)[score_indices]
            for _, log_p, score_indices in _iterate_log_probabilities(groups, group, ability)
        ]
    )


def sum_terms(groups: Groups, group: GroupData, ability: np.ndarray, by_person: bool) -> np.ndarray:
    """Sum `compute_terms` at each person's `ability`: by person if `by_person`, else weighted and by item."""
    person = group.cells.person
    bin_index, bin_count = (
        (person, len(group.rows)) if by_person else (group.cells.item, group.booklets.n_items)
    )
    sums = np.zeros((5, bin_count))
    for cell_slice, log_p, score_indices in _iterate_log_probabilities(groups, group, ability):
        cell_terms = compute_terms(log_p)[:, *score_indices] * (
            1 if by_person else group.weight[person[cell_slice]]
        )
        sums += [np.bincount(bin_index[cell_slice], row, bin_count) for row in cell_terms]
    return sums
