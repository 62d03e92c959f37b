"""The table that `estimate` returns: its row order, index and intervals."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesirt.errors import format_labels, warn
from bayesirt.survey.link_error import LinkError, align_link_error
from bayesirt.survey.results import PooledResult, add_intervals


class ResultRows(NamedTuple):
    """The rows of one statistic of one dimension in one group.

    `bounds` is the range of a statistic without a unit. `dimension` is None for a single variable.
    """

    group: int
    dimension: Any
    statistic: Any
    component_labels: pd.Index | None
    bounds: tuple[float, float] | None
    result: PooledResult


def build_result_table(
    parts: Sequence[ResultRows],
    groups: pd.Index | None,
    link_error: LinkError | None,
    ci_prob: float,
    *,
    has_statistic_level: bool,
    is_difference: bool,
) -> pd.DataFrame:
    """Return the rows in the order of the groups. The index has the levels that apply."""
    parts = sorted(parts, key=lambda part: part.group)
    labels = pd.Index(["all"], name="group") if groups is None else groups
    _warn_about_standard_errors(parts, labels)
    by_row = [part for part in parts for _ in part.result.pooled.estimate]
    levels = {
        "group": labels[[part.group for part in by_row]],
        "dimension": pd.Index([part.dimension for part in by_row], name="dimension", tupleize_cols=False),
        "statistic": pd.Index([part.statistic for part in by_row], name="statistic", tupleize_cols=False),
    }
    if by_row[0].dimension is None:
        del levels["dimension"]
    if groups is None:
        del levels["group"]
    is_unitless = np.array([part.bounds is not None for part in by_row])
    unbounded = (-np.inf, np.inf)
    bounds = np.array([unbounded if is_difference else part.bounds or unbounded for part in by_row], float)
    by_part = [part.result.build_columns() for part in parts]
    columns = add_intervals(
        {name: np.concatenate([columns[name] for columns in by_part]) for name in by_part[0]},
        None if link_error is None else align_link_error(link_error, levels, is_unitless),
        bounds,
        ci_prob,
    )
    if not has_statistic_level:
        del levels["statistic"]
    return pd.DataFrame(
        columns, _combine_levels([*levels.values(), *_build_component_level(parts)] or [labels])
    )


def _build_component_level(parts: Sequence[ResultRows]) -> list[pd.Index]:
    """Return the level of bands, classes or terms, with "" for scalars, or no level if all are scalars."""
    names = {part.component_labels.name for part in parts if part.component_labels is not None}
    if not names:
        return []
    labels = [
        label
        for part in parts
        for label in ([""] if part.component_labels is None else part.component_labels)
    ]
    return [pd.Index(labels, name=names.pop() if len(names) == 1 else "component", tupleize_cols=False)]


def _combine_levels(levels: list[pd.Index]) -> pd.Index:
    if len(levels) == 1:
        return levels[0]
    # Levels are in output order, so that the index is lexsorted and `unstack` preserves the band order.
    codes, labels = zip(*(level.factorize() for level in levels), strict=True)
    return pd.MultiIndex(labels, np.array(codes), names=[level.name for level in levels])


def _warn_about_standard_errors(parts: Sequence[ResultRows], labels: pd.Index) -> None:
    if single_unit_groups := sorted({part.group for part in parts if not part.result.df}):
        warn(
            f"There is no standard error for {format_labels(labels[single_unit_groups])}: all persons of a "
            "group are in one sampling unit. Use larger groups."
        )
    if sparse_groups := sorted(
        {part.group for part in parts if part.result.df and part.result.has_missing_replicates}
    ):
        warn(
            f"The standard errors for {format_labels(labels[sparse_groups])} are doubtful: some replicates "
            "retain too few persons for an estimate, and were excluded. Merge small groups or rare levels."
        )
