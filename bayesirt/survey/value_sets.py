"""Detection of columns that are plausible values of one variable."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.errors import DataError, format_labels

_MAX_CHECKED_ROWS = 20_000
# Plausible values of one variable agree within these tolerances, plus `_Z_LIMIT` standard errors.
_MEAN_TOLERANCE, _LOG_SD_TOLERANCE, _CORRELATION_TOLERANCE, _Z_LIMIT = 0.25, 0.25, 0.15, 5
# The minimum correlation between columns whose names do not identify them as plausible values.
_MIN_UNNAMED_CORRELATION = 0.6


def check_value_set(table: pd.DataFrame) -> None:
    """Raise unless the columns can be plausible values of one variable."""
    if table.shape[1] < 2:
        return
    stems = {_get_stem(name) for name in table.columns}
    reason: str | None
    if len(stems) > 1 and all(re.search(r"(?i)^pv\*.|^[ab]s[a-z]{4}\*$", stem) for stem in stems):
        reason = "their names are those of different variables"
    else:
        reason = _find_difference(table)
    if reason:
        raise DataError(
            f"The columns {format_labels(table.columns)} are not plausible values of one variable: {reason}. "
            "Pass the result of `birt.plausible_values`, the columns of one set, or a single column."
        )


def find_value_sets(table: pd.DataFrame, value_names: Sequence[Any]) -> dict[str, list[Any]]:
    """Return the sets of plausible values among the regressors in `table`, by a name such as "PV*READ"."""
    by_stem = defaultdict(list)
    for name in table.columns:
        by_stem[_get_stem(name)].append(name)
    sets = {}
    for stem, names in by_stem.items():
        names = sorted(names, key=_get_numbers)
        has_matching_numbers = list(map(_get_numbers, names)) == sorted(map(_get_numbers, value_names))
        is_named = re.search(r"(?i)(?<![a-z])pv|plausible|^[ab]s[a-z]{4}\*$", stem) is not None
        if len(names) < 2 or not (is_named or has_matching_numbers) or _find_difference(table[names]):
            continue
        if is_named or table[names].corr(numeric_only=True).min(axis=None) > _MIN_UNNAMED_CORRELATION:
            sets[stem] = names
    return sets


def sort_value_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Sort the columns by the numbers in their names, so that PV10 follows PV9."""
    return table.iloc[:, sorted(range(table.shape[1]), key=lambda index: _get_numbers(table.columns[index]))]


def _get_stem(name: object) -> str:
    # Later digits belong to the variable's name, as in "PV3_F2".
    return re.sub(r"\d+", "*", str(name), count=1 if re.match(r"(?i)pv\d", str(name)) else 0)


def _get_numbers(name: object) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", str(name))]


def _find_difference(table: pd.DataFrame) -> str | None:
    """Describe a significant difference between the columns of `table`, or return None."""
    if any(dtype.kind not in "biuf" for dtype in table.dtypes):
        return None
    numbers = table.iloc[:: 1 + len(table) // _MAX_CHECKED_ROWS].to_numpy(float, na_value=np.nan)
    numbers = numbers[np.isfinite(numbers).all(axis=1)]
    if len(numbers) < 2:
        return None
    sampling_margin, sd = _Z_LIMIT * np.sqrt(2 / len(numbers)), numbers.std(axis=0)
    if np.ptp(numbers.mean(axis=0)) > (_MEAN_TOLERANCE + sampling_margin) * sd.max():
        return "their means differ"
    # The SD of a rare class's indicator varies much more than that of a continuous value.
    if not (numbers % 1).any():
        return None
    if sd.min() < sd.max() * np.exp(-_LOG_SD_TOLERANCE - sampling_margin):
        return "their SDs differ"
    if (
        sd.all()
        and np.ptp(np.corrcoef(numbers.T)[np.triu_indices(len(sd), 1)])
        > _CORRELATION_TOLERANCE + sampling_margin
    ):
        return "their correlations differ"
    return None
