"""Detection of reverse-keyed items from item-rest correlations."""

import numpy as np

from bayesirt.data import Responses, find_connected_subsets
from bayesirt.data.classical import compute_item_rest_correlations

#: The minimum z statistic at which an item's keying direction is significant.
MIN_Z = 2.5
_SAMPLED_CELL_COUNT = 200_000
_MAX_ITERATIONS, _MAX_NOISE_SHARE = 20, 0.1


def find_reversed_items(data: Responses) -> np.ndarray:
    """Return a mask of the items whose direction is opposite to that of the majority.

    Reversed items cancel the others in a rest score, so items are reflected until all correlate positively.
    """
    if data.n_responses > (cell_count := max(_SAMPLED_CELL_COUNT, 1000 * data.n_items)):
        share = cell_count / data.n_responses
        data = data.select(persons=np.random.default_rng(0).random(data.n_persons) < share)
    cells, sqrt_count = data.cells, np.sqrt(data.category_counts.sum(axis=1))
    sign, z = np.ones(data.n_items), np.nan_to_num(compute_item_rest_correlations(data)) * sqrt_count
    previous_total = -np.inf
    for _ in range(_MAX_ITERATIONS):
        # Reflecting all negative items at once would oscillate when both directions are among them.
        if not (negative_count := np.count_nonzero(z < -1e-9)):
            break
        # In a large item bank, some correlations are negative by chance whichever items are reflected.
        if z.sum() < previous_total and z.min() > -MIN_Z and negative_count < _MAX_NOISE_SHARE * len(z):
            break
        previous_total = z.sum()
        sign[np.argsort(z)[: (negative_count + 1) // 2]] *= -1
        scores = np.where(sign[cells.item] < 0, data.max_score[cells.item] - cells.score, cells.score)
        z = (
            np.nan_to_num(compute_item_rest_correlations(data.with_scores(scores.astype(np.int8))))
            * sqrt_count
        )
    is_known = z > MIN_Z
    if (sign < 0).any():
        for items, _ in find_connected_subsets(data):
            majority = (sign * is_known)[items].sum() or (sign * z)[items].sum()
            sign[items] *= -1 if majority < 0 else 1
    return is_known & (sign < 0)
