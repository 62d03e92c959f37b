"""The range of scores of items that share thresholds.

Unless it is declared, an item's `max_score` is its highest observed score. A difficult or rarely rated item
would then get the thresholds of a shorter scale.
"""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
from scipy.special import gammainc

from bayesirt.data import Responses
from bayesirt.families import Family
from bayesirt.measurement.columns import get_family_masks

# An item with a higher expected count of a score does not lack it by chance.
_MAX_EXPECTED_COUNT, _MIN_P_VALUE = 10.0, 0.001


def extend_score_ranges(
    data: Responses, families: Sequence[Family], anchor_ids: Collection[object]
) -> Responses:
    """Give the items that may lack their highest scores by chance the next longer range of their family."""
    max_score, counts = data.max_score.astype(int), data.category_counts
    for family, family_mask in get_family_masks(families).items():
        if not family.has_shared_thresholds:
            continue
        for score in np.unique(max_score[family_mask])[-2::-1]:
            longer_range = max_score[family_mask & (max_score > score)].min()
            members = family_mask & (max_score == score)
            is_declared = data.item_ids[members].isin(anchor_ids).any() or (
                score > 1 and not counts[members, score].all()
            )
            reference_counts = counts[family_mask & (max_score == longer_range)]
            if not is_declared and _is_absent_by_chance(score + 1, counts[members], reference_counts):
                max_score[members] = longer_range
    if np.array_equal(max_score, data.max_score):
        return data
    return data.with_items(pd.DataFrame({"max_score": max_score}, data.item_ids))


def _is_absent_by_chance(score: int, counts: np.ndarray, reference_counts: np.ndarray) -> bool:
    """Test whether the number of items without `score` is plausible if all items had it in their range."""
    low, middle, high = reference_counts[:, score - 2 : score + 1].T.astype(float)
    if not (low * high).any() or not middle.any():
        return False
    # Extrapolate each item's log counts with the second difference of the reference items.
    factor, all_counts = (low * high).sum() / (middle**2).sum(), np.vstack([counts, reference_counts])
    expected_counts = factor * all_counts[:, score - 1] ** 2.0 / (all_counts[:, score - 2] + 1)
    p_value = gammainc(len(counts), np.exp(-expected_counts).sum())
    return p_value > _MIN_P_VALUE and expected_counts[: len(counts)].mean() < _MAX_EXPECTED_COUNT
