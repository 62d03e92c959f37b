"""Item parameters as columns. A parameter with a category axis has one numbered column for each category."""

from collections.abc import Iterable, Sequence
from string import digits

import numpy as np
import pandas as pd

from bayesirt.families import Family
from bayesirt.parameters import PARAMETER_SPECS

FIRST_STEP_COLUMN = "step1"
_LEADING_COLUMNS = ("slope", "intercept", "difficulty", "guessing", "slipping")


def list_step_columns(step_count: int) -> list[str]:
    return _number_columns("step", step_count)


def list_gap_columns(step_count: int, name: str = "gap") -> list[str]:
    """Return the columns of the differences between adjacent steps."""
    return _number_columns(name, step_count - 1)


def is_step(column: str) -> bool:
    return _get_stem(column) == "step"


def is_gap(column: str) -> bool:
    return _get_stem(column) in ("gap", "threshold_gap")


def is_slope(column: str) -> bool:
    """Return whether `column` is the slope of an item, or of a nominal item's category."""
    return column == "slope" or _get_stem(column) == "category_slope"


def is_intercept(column: str) -> bool:
    """Return whether `column` is the intercept of an item, or of a nominal item's category."""
    return column == "intercept" or _get_stem(column) == "category_intercept"


def get_parameter_name(column: str, families: Iterable[Family]) -> str:
    """Return the name under which `families` list the parameter in `column`."""
    stem = _get_stem(column)
    return stem if is_gap(column) or any(stem in family.by_category for family in set(families)) else column


def list_columns(family: Family, name: str, step_count: int) -> list[str]:
    """Return the columns of the parameter `name`, for an item with `step_count` steps."""
    if name not in family.category_axes:
        return [name]
    return _number_columns(name, step_count + 1 - family.category_axes[name])


def list_parameter_columns(family: Family, step_count: int) -> list[str]:
    return [column for name in family.parameters for column in list_columns(family, name, step_count)]


def get_common_codes(family: Family, name: str, max_score: np.ndarray) -> np.ndarray:
    """Return equal codes, from 0 to `max_score`, for the items that share a value if `name` is common."""
    return max_score.astype(int) * (name in family.category_axes)


def infer_max_score(table: pd.DataFrame, known_max_score: pd.Series) -> pd.Series:
    """Return the highest score of each item in a table like `Fit.items`.

    The numbered columns of a user's family may be scalars, so `known_max_score` decides for those.
    """
    stems = pd.Series({name: _get_stem(name) for name in table if name not in PARAMETER_SPECS}, dtype=str)
    stems = stems[stems != stems.index]
    counts = table[stems.index].notna().T.groupby(stems).sum().T
    built_in = counts.reindex(columns=["step", "category_slope"], fill_value=0).max(axis=1)
    inferred = np.fmin(counts.max(axis=1).fillna(0), known_max_score.reindex(table.index))
    return built_in.where(built_in > 0, inferred).clip(lower=1).astype(int)


def get_family_masks(families: Sequence[Family]) -> dict[Family, np.ndarray]:
    """Return a mask of the items of each distinct family, in order of appearance."""
    return {family: np.array([other is family for other in families]) for family in dict.fromkeys(families)}


def get_parameter_columns(families: Sequence[Family], max_score: np.ndarray) -> dict[str, np.ndarray]:
    """Return a mask of the items that have each parameter column."""
    masks: dict[str, np.ndarray] = {}
    for family, family_mask in get_family_masks(families).items():
        for step_count in np.unique(max_score[family_mask])[::-1].tolist():
            for name in list_parameter_columns(family, step_count):
                masks[name] = masks.get(name, False) | (family_mask & (max_score == step_count))
    return masks


def get_sort_key(column: str) -> tuple[int, int]:
    """Return the key that sorts columns as `Fit.items` lists them."""
    if is_step(column) or is_gap(column):
        return len(_LEADING_COLUMNS) + 1 + is_gap(column), int(column[len(_get_stem(column)) :])
    return _LEADING_COLUMNS.index(column) if column in _LEADING_COLUMNS else len(_LEADING_COLUMNS), 0


def _number_columns(name: str, count: int) -> list[str]:
    return [f"{name}{k}" for k in range(1, count + 1)]


def _get_stem(column: str) -> str:
    return column.rstrip(digits)
