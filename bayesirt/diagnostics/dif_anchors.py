"""DIF grades, and the selection of anchor items without DIF."""

import numpy as np
from scipy.special import stdtr

from bayesirt.diagnostics.replication import SIGNIFICANCE_LEVEL
from bayesirt.intervals import Columns

#: 1 and 1.5 on the delta scale of the Educational Testing Service, in logits.
MODERATE_DIF, LARGE_DIF = 1 / 2.35, 1.5 / 2.35
# With only two items, DIF cannot be attributed to either one.
_MIN_ITEM_COUNT = 3
_OUTLIER_Z, _MAD_TO_SD = 2.5, 1.4826
# With more items, evenly spaced order statistics are the candidates for the initial location.
_MAX_CANDIDATE_COUNT = 500


def grade_dif(abs_logit: np.ndarray, se: np.ndarray, df: np.ndarray) -> Columns:
    """Grade B is moderate and significant; C is large and significantly above `MODERATE_DIF`."""
    # A single anchor has no DIF by definition, and its `se` is only rounding error.
    se = np.where(se > 1e-9, se, np.nan)
    p = 2 * stdtr(df, -abs_logit / se)
    flag = (p < SIGNIFICANCE_LEVEL) & (abs_logit >= MODERATE_DIF)
    is_large = (
        flag & (abs_logit >= LARGE_DIF) & (stdtr(df, (MODERATE_DIF - abs_logit) / se) < SIGNIFICANCE_LEVEL)
    )
    return {
        "p": p,
        "grade": np.select([np.isnan(abs_logit), is_large, flag], ["", "C", "B"], "A"),
        "flag": flag,
    }


def select_anchors(
    difference: np.ndarray,
    variance: np.ndarray,
    is_common: np.ndarray,
    slope: np.ndarray,
    anchor_indices: np.ndarray | None,
) -> np.ndarray:
    """A groups × items mask of the anchors, which determine each group's ability difference."""
    if anchor_indices is not None:
        return is_common & np.isin(np.arange(difference.shape[1]), anchor_indices)
    is_anchor = np.zeros_like(is_common)
    for group_index, item_mask in enumerate(is_common):
        if item_mask.sum() >= _MIN_ITEM_COUNT:
            is_anchor[group_index, item_mask] = _find_inliers(
                difference[group_index, item_mask], np.sqrt(variance[group_index, item_mask])
            )
            is_anchor[group_index] = _purify_anchors(
                is_anchor[group_index], difference[group_index], variance[group_index], slope
            )
    return is_anchor


def _find_inliers(difference: np.ndarray, se: np.ndarray) -> np.ndarray:
    """A mask of the items whose `difference` is near a least-trimmed-squares estimate of location.

    Items with DIF in one direction would bias a mean, and a median to a lesser degree. Where all items
    vary by more than `se`, as in any large sample, the outlier threshold is scaled up to match.
    """
    candidates = np.sort(difference)[:: -(-len(difference) // _MAX_CANDIDATE_COUNT)]
    squares = np.sort(((difference - candidates[:, None]) / se) ** 2, axis=1)
    centre = candidates[squares[:, : len(difference) // 2 + 1].sum(axis=1).argmin()]
    is_inlier = np.ones(len(difference), bool)
    for _ in range(20):
        z = np.abs(difference - centre) / se
        is_inlier = z <= _OUTLIER_Z * max(1, _MAD_TO_SD * np.median(z[is_inlier]))
        centre = np.average(difference[is_inlier], weights=se[is_inlier] ** -2)
    return is_inlier


def _purify_anchors(
    is_anchor: np.ndarray, difference: np.ndarray, variance: np.ndarray, slope: np.ndarray
) -> np.ndarray:
    """Drop anchors of grade C, largest first. With overdispersed items, `_find_inliers` keeps them."""
    is_anchor = is_anchor.copy()
    while True:
        precision = is_anchor / variance
        abs_logit = np.abs(difference - np.average(difference, weights=precision)) * slope
        # `variance` takes the abilities as known, so this grade is never lower than the reported one.
        se = np.sqrt(np.maximum(variance - 1 / precision.sum(), 0)) * slope
        if not (is_large := is_anchor & (grade_dif(abs_logit, se, np.array(np.inf))["grade"] == "C")).any():
            return is_anchor
        is_anchor[np.argmax(abs_logit * is_large)] = False
