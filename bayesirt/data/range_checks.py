"""Whether the values of items without a declared range are plausible as scores."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from bayesirt.data.codes import MAX_SCORE_GAP, ScoredColumn, ScoringRule
from bayesirt.errors import DataError

# From this many persons on, a column whose values are all distinct is treated as an id column.
MIN_ID_COUNT = 8
# Small samples have unobserved scores. Up to the first count, a score is valid if any other item has it;
# up to the second, if most polytomous items have it.
MAX_TINY_RESPONSE_COUNT, MAX_SMALL_RESPONSE_COUNT = 10, 50


def find_range_errors(rules: Sequence[ScoringRule], scored: Mapping[int, ScoredColumn]) -> dict[int, str]:
    """Error messages by item index, for values that are more often missing codes or ids than scores."""
    scores_by_item = {
        index: {value - (rules[index].lowest or 0) for value in column.values}
        for index, column in scored.items()
        if column.values
    }
    polytomous = [scores for scores in scores_by_item.values() if max(scores) > 1]
    item_counts = Counter(score for scores in polytomous for score in scores)
    common_scores = {score for score, count in item_counts.items() if 2 * count > len(polytomous)}
    all_scores = set().union(*scores_by_item.values())
    second_highest = sorted([0, 0, *map(max, scores_by_item.values())])[-2]

    def get_shared_scores(column: ScoredColumn) -> set[int]:
        """Return the scores that count as valid for `column` because other items have them."""
        count = len(column.scores)
        if count > MAX_TINY_RESPONSE_COUNT:
            has_gap = np.diff(column.values).max(initial=0) > MAX_SCORE_GAP
            return set() if has_gap or count > MAX_SMALL_RESPONSE_COUNT else common_scores
        is_row_number = np.array_equal(column.scores, np.arange(1, count + 1))
        is_id = is_row_number and (count > 3 or count > second_highest)
        return set() if is_id or column.max_score > second_highest + 1 else all_scores

    errors = {}
    for index, scores in scores_by_item.items():
        rule, column = rules[index], scored[index]
        if MIN_ID_COUNT <= len(column.scores) == len(scores) == column.max_score + 1:
            errors[index] = (
                "no two persons have the same value, as in a column of ids. Name ids with `person=`. "
                "If these are scores, declare the range with `max_score=`."
            )
            continue
        if len(scores) == column.max_score + 1:  # Every score is used.
            continue
        with suppress(DataError):
            pooled = sorted(
                score for score in scores | get_shared_scores(column) if score <= column.max_score
            )
            rule.check_range([score + (rule.lowest or 0) for score in pooled])
            continue
        try:
            rule.check_range(column.values)
        except DataError as error:
            errors[index] = str(error)
    return errors
