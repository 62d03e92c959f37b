"""Distractor analysis: how the choice of each option of a keyed item relates to the rest score."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesirt.data.classical import compute_rest_scores, divide_or_nan
from bayesirt.data.codes import NUMBER, Code, normalize_code
from bayesirt.data.options import NO_OPTION
from bayesirt.data.responses import Responses
from bayesirt.errors import DataError

#: A correlation, or a difference of two, is significant beyond this many standard errors.
MIN_Z = 3
#: The smallest correlations of a distractor that is flagged, and of one that is proposed as the key.
MIN_DISTRACTOR_CORRELATION, MIN_KEY_CORRELATION = 0.05, 0.1
# The normal approximation fails for an option with fewer respondents.
_MIN_CHOICE_COUNT = 5


class OptionChoices(NamedTuple):
    """`options` has a row for each option of each keyed item. The arrays have a value for each response."""

    options: pd.DataFrame
    option_index: np.ndarray
    rest_score: np.ndarray


def analyse_distractors(data: Responses) -> pd.DataFrame:
    """Analyse the options of multiple-choice items, to find wrong keys and faulty distractors.

    In a sound item, choosing the key correlates positively with the score on the other items, and choosing a
    distractor correlates negatively. The statistics are unweighted, and cover only the items that have a key.

    Parameters
    ----------
    data : Responses
        Read with `key=`, or by `read_timss`.

    Returns
    -------
    DataFrame
        By (``item``, ``option``): ``n``, the ``share`` of the item's respondents, ``item_rest`` (the
        correlation of choosing the option with the rest score of `Responses.describe`), ``is_key``, and a
        ``flag`` with its ``reason``. ``attrs["likely_keys"]`` maps each item whose key seems wrong to the
        option that behaves like one. Codes in `wrong=` have rows too, and are never flagged.

    Raises
    ------
    DataError
        If no item has a key.

    See Also
    --------
    plot_distractors : Plot the options' shares against the rest score.
    Responses.describe : Classical item statistics.

    Examples
    --------
    >>> import pandas as pd
    >>> options = {"q1": "AAAABCAB", "q2": "BBBACCBA", "q3": "CCACABCB"}
    >>> frame = pd.DataFrame({item: list(choices) for item, choices in options.items()})
    >>> data = birt.Responses.from_wide(frame, key={"q1": "A", "q2": "B", "q3": "C"})
    >>> birt.analyse_distractors(data).loc["q1", ["n", "share", "item_rest", "is_key"]].round(2)
            n  share  item_rest  is_key
    option
    A       5   0.62       0.89    True
    B       2   0.25      -0.67   False
    C       1   0.12      -0.44   False
    """
    options, option_index, rest_score = collect_choices(data)
    item = options["item"].to_numpy()
    counts = np.bincount(option_index, minlength=len(options))
    if not (has_rest := np.isfinite(rest_score)).all():
        option_index, rest_score = option_index[has_rest], rest_score[has_rest]
    option_sums = np.array(
        [np.bincount(option_index, values, len(options)) for values in (None, rest_score, rest_score**2)]
    )

    def sum_by_item(values: np.ndarray) -> np.ndarray:
        return np.bincount(item, values)[item]

    respondent_count, rest_sum, rest_square_sum = map(sum_by_item, option_sums)
    share, rest_mean = (divide_or_nan(sums, respondent_count) for sums in (option_sums[0], rest_sum))
    rest_variance = divide_or_nan(rest_square_sum, respondent_count) - rest_mean**2
    correlation = divide_or_nan(
        divide_or_nan(option_sums[1], respondent_count) - share * rest_mean,
        np.sqrt(np.where(rest_variance > 1e-12, share * (1 - share) * rest_variance, 0)),
    )
    reason = _get_flag_reasons(options, correlation, counts, respondent_count)
    index = pd.MultiIndex.from_arrays([data.item_ids[item], options["option"]], names=["item", "option"])
    table = pd.DataFrame(
        {
            "n": counts,
            "share": counts / sum_by_item(counts),
            "item_rest": correlation,
            "is_key": options["is_key"].to_numpy(),
            "flag": reason != "",
            "reason": pd.array(reason, dtype="str"),
        },
        index,
    )
    table.attrs["likely_keys"] = dict(index[reason == "likely key"].tolist())
    return table


def collect_choices(data: Responses) -> OptionChoices:
    """Return the responses to keyed items. Stacked occasions share an option that has the same code."""
    if not isinstance(data, Responses):
        raise DataError(f"`data` must be Responses, not {type(data).__name__}. For a fit, pass `fit.data`.")
    chosen = data.chosen_options
    if chosen is None or not (has_option := chosen.indices != NO_OPTION).any():
        raise DataError(
            "These responses have scores only, and no chosen options. Read the unscored responses with "
            "`key=`, as in `Responses.from_wide(frame, key={'q1': 'B', 'q2': 'D'})`."
        )
    cells = slice(None) if has_option.all() else np.flatnonzero(has_option)
    rows, column = chosen.indices[cells].astype(np.intp), chosen.table["column"].to_numpy()
    item_by_row, item_by_column = np.full(len(column), -1, np.int32), np.full(column.max() + 1, -1)
    item_by_row[rows] = data.cells.item[cells]
    np.maximum.at(item_by_column, column, item_by_row)
    item = item_by_column[column]
    codes = [normalize_code(label) for label in chosen.table["label"].tolist()]
    score, is_key, is_nonresponse = (
        chosen.table[name].to_numpy() for name in ("score", "is_key", "is_nonresponse")
    )
    is_listed = (item >= 0) & (is_key | (item_by_row >= 0))
    listed = np.flatnonzero(is_listed).tolist()
    listed.sort(key=lambda row: (item[row], is_nonresponse[row], isinstance(codes[row], str), codes[row]))
    index_by_code: dict[tuple[int, Code], int] = {}
    option_by_row = np.full(len(item), -1)
    for row in listed:
        option_by_row[row] = index_by_code.setdefault((item[row], codes[row]), len(index_by_code))
    targets = option_by_row[listed]
    first_rows = np.array(listed)[np.unique(targets, return_index=True)[1]]
    options = pd.DataFrame(
        {
            "item": item[first_rows],
            "option": list(map(_parse_label, chosen.table["label"].iloc[first_rows].tolist())),
            "is_key": np.bincount(targets, is_key[listed]) > 0,
            "is_distractor": np.bincount(targets, (is_key | is_nonresponse | (score > 0))[listed]) == 0,
        }
    )
    return OptionChoices(options, option_by_row[rows], compute_rest_scores(data)[1][cells])


def _parse_label(label: str) -> Code:
    return normalize_code(label) if re.fullmatch(NUMBER, label) else label


def _get_flag_reasons(
    options: pd.DataFrame, correlation: np.ndarray, counts: np.ndarray, respondent_count: np.ndarray
) -> np.ndarray:
    item, is_key, is_distractor = (options[name].to_numpy() for name in ("item", "is_key", "is_distractor"))
    correlation = np.nan_to_num(correlation)
    margin = MIN_Z / np.sqrt(np.maximum(respondent_count, 1))

    def find_item_maximum(mask: np.ndarray) -> np.ndarray:
        maximum = np.full(item.max() + 1, -np.inf)
        np.maximum.at(maximum, item[mask], correlation[mask])
        return maximum[item]

    is_testable, key_correlation = counts >= _MIN_CHOICE_COUNT, find_item_maximum(is_key)
    is_positive = is_distractor & is_testable & (correlation > np.maximum(margin, MIN_DISTRACTOR_CORRELATION))
    is_likely_key = (
        is_positive
        & (correlation == find_item_maximum(is_positive))
        & (
            correlation
            > np.maximum(MIN_KEY_CORRELATION, key_correlation + np.maximum(key_correlation, margin))
        )
    )
    reason_masks = {
        "likely key": is_likely_key,
        "positive correlation": is_positive,
        "key with negative correlation": is_key & is_testable & (correlation < -margin),
        "key never chosen": is_key & (np.bincount(item, counts * is_key)[item] == 0) & (margin < 0.5),
    }
    return np.select(list(reason_masks.values()), list(reason_masks), "")
