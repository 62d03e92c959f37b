"""Missing codes directly above or below an item's scale, found from the persons' other responses."""

from typing import NamedTuple

import numpy as np

from bayesirt.data.codes import DECLARE_CODES_HINT
from bayesirt.data.score_sample import Z_THRESHOLD, RestScores, ScoreSample, create_hash_weights
from bayesirt.errors import format_labels

# The z statistics need this many responses to an item, and this many distinct response patterns.
MIN_RESPONSE_COUNT, MIN_PATTERN_COUNT = 50, 20
MIN_ITEM_TREND, MIN_POOLED_TREND = 3, 2
ORDERING_TOLERANCE = 0.03
MAX_CODE_COUNT, MAX_CODE_SHARE = 2, 1 / 3
# The minimum number of distinct values at which an item is tested for a low code, such as 0 on a 1-4 scale.
MIN_LOW_CODE_LEVEL_COUNT = 5


class Contrasts(NamedTuple):
    """Rest-score z statistics by item. `above_top` and `above_middle` are signed by the linear `trend`.

    `above_top` compares the suspected codes with the scale's top value, and `above_middle` with the point
    halfway between that and the mean. Codes that are missing at random lie at the mean.
    """

    trend: np.ndarray
    above_top: np.ndarray
    above_middle: np.ndarray

    @property
    def is_significant(self) -> np.ndarray:
        """A mask of the items whose contrasts indicate a missing code without pooling over items."""
        return (abs(self.trend) > MIN_ITEM_TREND) & (self.above_top < -Z_THRESHOLD) & (self.above_middle < 0)


def find_missing_codes(sample: ScoreSample, lowest: np.ndarray) -> dict[int, str]:
    """Return warning messages by item index, for extreme values that deviate from the rest-score trend.

    These are not errors, because a nominal category or a response style can give the same distribution.
    """
    is_candidate = sample.is_range_inferred & (sample.max_score > 1)
    if not is_candidate.any():
        return {}
    is_code = find_code_categories(
        sample, is_candidate & (sample.category_counts.sum(axis=1) >= MIN_RESPONSE_COUNT)
    )
    if not is_code.any():
        return {}
    patterns = sample.table.astype(np.uint64) @ create_hash_weights(len(lowest))
    if len(np.unique(patterns)) < MIN_PATTERN_COUNT:
        return {}
    return {
        index: (
            f"{format_labels(np.flatnonzero(is_code[index]) + lowest[index])} looks like a missing code, but "
            "is read as a score. On the other items, the persons who have it do not continue the trend of "
            f"this item's other values. {DECLARE_CODES_HINT} If it is a score, declare the range with "
            "`max_score=`."
        )
        for index in np.flatnonzero(is_code.any(axis=1)).tolist()
    }


def find_code_categories(sample: ScoreSample, is_candidate: np.ndarray) -> np.ndarray:
    """Return an items × scores mask of the categories whose rest scores indicate a missing code."""
    is_used = (sample.category_counts > 0) & is_candidate[:, None]
    rank, level_count = is_used.cumsum(axis=1) - 1, is_used.sum(axis=1, keepdims=True)
    for code_count in range(1, MAX_CODE_COUNT + 1):
        scale_length = level_count - code_count
        is_tested = is_used & (scale_length >= 2)
        if not is_tested.any():
            break
        is_code, is_top = is_tested & (rank >= scale_length), is_tested & (rank == scale_length - 1)
        is_bottom = is_tested & (scale_length > 2) & (rank == 0)
        is_flagged = compute_contrasts(sample.rest_scores, is_code, is_top).is_significant
        is_flagged |= find_shared_codes(sample, is_code, is_top, is_bottom)
        if is_flagged.any():
            return is_code & is_flagged[:, None]
    is_tested = is_used & (level_count >= MIN_LOW_CODE_LEVEL_COUNT)
    is_code = is_tested & (rank == 0)
    if not is_code.any():
        return is_code
    contrasts = compute_contrasts(sample.rest_scores, is_code, is_tested & (rank == 1), direction=-1)
    return is_code & contrasts.is_significant[:, None]


def find_shared_codes(
    sample: ScoreSample, is_code: np.ndarray, is_top: np.ndarray, is_bottom: np.ndarray
) -> np.ndarray:
    """Return a mask of the items with a missing code, by contrasts pooled over items of equal `max_score`."""
    is_tested, is_flagged = is_code.any(axis=1), np.zeros(len(is_code), bool)
    excess = (sample.category_counts * (is_code - MAX_CODE_SHARE)).sum(axis=1)
    groups = [
        is_tested & (sample.max_score == highest) for highest in set(sample.max_score[is_tested].tolist())
    ]
    if not (groups := [is_member for is_member in groups if excess[is_member].sum() <= 0]):
        return is_flagged
    # Omissions are correlated across items, so the rest score excludes `is_code`. It also excludes
    # `is_bottom`, the lowest category of longer scales, as an extreme response style would give the same
    # contrast.
    rest = sample.compute_rest_scores(is_included=~(is_code | is_bottom))
    trend, above_top, above_middle = compute_contrasts(rest, is_code, is_top)
    signs = sample.rest_scores.loading_signs
    for is_member in groups:
        is_pooled = is_member & (abs(trend) > MIN_POOLED_TREND)
        if 2 * is_pooled.sum() <= is_member.sum() or above_middle[is_pooled].sum() > 0:
            continue
        statistic = pool_statistics(above_top[is_pooled])
        if statistic < -Z_THRESHOLD and is_bottom[is_member].sum() < is_code[is_member].sum():
            # Fewer `is_bottom` than `is_code` categories were excluded, so a response style is not ruled out.
            # If the frequency of `is_code` on other items increases with this item's score (`ordering` > 0),
            # those categories are valid scores, and `statistic` is penalised.
            shares = compute_contrasts(sample.compute_rest_scores(is_code, signs=signs), is_code, is_top)
            ordering = pool_statistics((shares.trend * signs)[is_member])
            # The items have common respondents, so the noise in `ordering` increases with the association
            # between their suspected codes.
            ordering -= ORDERING_TOLERANCE * pool_statistics(abs(shares.above_top[is_member]))
            statistic = 0 if ordering > MIN_POOLED_TREND else statistic + Z_THRESHOLD * max(ordering, 0)
        if statistic < -Z_THRESHOLD:
            is_flagged |= is_pooled & (above_top < 0)
    return is_flagged


def pool_statistics(statistics: np.ndarray) -> float:
    """Return Stouffer's combination of the z `statistics`."""
    return float(statistics.sum() / np.sqrt(len(statistics)))


def compute_contrasts(
    rest: RestScores, is_code: np.ndarray, is_top: np.ndarray, direction: int = 1
) -> Contrasts:
    """Return the contrasts of the `is_code` categories.

    If `direction` is -1, the codes lie below the scale, and `is_top` marks its lowest value.
    """
    counts, sums, squares = rest.counts, rest.sums, rest.squares
    values = direction * np.arange(counts.shape[1])

    def compute_count_and_mean(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count = (counts * mask).sum(axis=1)
        return count, (sums * mask).sum(axis=1) / count

    with np.errstate(divide="ignore", invalid="ignore"):  # An empty category gives a statistic of 0.
        (code_count, code_mean), (top_count, top_mean) = (
            compute_count_and_mean(is_code),
            compute_count_and_mean(is_top),
        )
        scale_count, scale_mean = compute_count_and_mean(~is_code)
        within = (squares - sums**2 / np.maximum(counts, 1)).sum(axis=1)
        sd = np.sqrt(within / (counts.sum(axis=1) - (counts > 0).sum(axis=1)))
        centred = ~is_code * (values - ((counts * ~is_code) @ values / scale_count)[:, None])
        trend = (centred * sums).sum(axis=1) / np.sqrt((centred**2 * counts).sum(axis=1)) / sd
        error = np.sign(trend) * sd * np.sqrt(1 / code_count + 1 / top_count)
        statistics = (
            trend,
            (code_mean - top_mean) / error,
            (code_mean - (top_mean + scale_mean) / 2) / error,
        )
    return Contrasts(*np.where(np.isfinite(statistics), statistics, 0))
