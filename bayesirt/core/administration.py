"""Diagnostics of how items were assigned to persons."""

import numpy as np

from bayesirt.data import Responses

# The mean inter-item correlation is 0.1 to 0.4 for fixed forms, about 0.08 for multistage tests, and under
# 0.03 for item-level adaptive tests.
_MAX_ADAPTIVE_CORRELATION = 0.1


def is_complete(data: Responses) -> bool:
    """Return whether every person with responses has a score on every item."""
    return data.n_responses == np.count_nonzero(np.diff(data.cells.start)) * data.n_items


def may_be_adaptive(data: Responses) -> bool:
    """Return whether the design is incomplete and the mean inter-item correlation is low.

    Matching items to ability equalises the persons' proportions correct, which removes that correlation.
    """
    return not is_complete(data) and compute_mean_correlation(data) < _MAX_ADAPTIVE_CORRELATION


def compute_mean_correlation(data: Responses) -> float:
    """Return the mean inter-item covariance divided by the mean item variance, or 0 if that is undefined."""
    cells, counts, length = data.cells, data.category_counts, np.diff(data.cells.start)
    item_mean = counts @ np.arange(counts.shape[1]) / np.maximum(counts.sum(axis=1), 1)
    residual = cells.score - item_mean[cells.item]
    totals, sum_of_squares = np.add.reduceat(residual, cells.start[:-1][length > 0]), residual @ residual
    denominator = sum_of_squares / len(residual) * (length @ (length - 1))
    return float((totals @ totals - sum_of_squares) / denominator) if denominator else 0.0


def compute_targeting(data: Responses, difficulty: np.ndarray) -> float:
    """Return the correlation of approximate Rasch abilities with the mean `difficulty` of the items taken."""
    cells, length = data.cells, np.diff(data.cells.start)
    start, length = cells.start[:-1][length > 0], length[length > 0]
    mean_difficulty = np.add.reduceat(difficulty[cells.item], start) / length
    total = np.add.reduceat(cells.score, start, dtype=float)
    ability = mean_difficulty + np.log((total + 0.5) / (length - total + 0.5))
    return float(np.corrcoef(ability, mean_difficulty)[0, 1]) if np.ptp(mean_difficulty) > 1e-9 else 0.0
