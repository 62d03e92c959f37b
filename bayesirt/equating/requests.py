"""The statistics that a trend reports."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bayesirt.errors import DataError, ModelError, suggest_name
from bayesirt.labels import convert_to_list
from bayesirt.survey.requests import build_statistic_request, parse_quantile_level

_MOMENTS = ("mean", "sd")


@dataclass(frozen=True, eq=False)
class StatisticSelection:
    """`indices` maps each reported label to its index in `GroupStatistics`. `cuts` are in scale points."""

    indices: dict[str, int]
    quantile_levels: list[float]
    cuts: np.ndarray
    band_labels: list[str]

    @classmethod
    def from_options(cls, statistics: object, cuts: object) -> Self:
        names = ["mean"] if statistics is None else convert_to_list(statistics)
        if cuts is None and "shares" in names:
            raise DataError("The statistic 'shares' needs `cuts=`, such as `cuts=[400, 600]`.")
        edges, band_labels = (np.empty(0), []) if cuts is None else _validate_cuts(cuts)
        if not (names := [*names, *["shares"] * (cuts is not None)]):
            raise DataError("`statistics` is empty. Name at least one, such as 'mean' or 'p10'.")
        levels = {name: level for name in names if (level := _parse_statistic(name)) is not None}
        labels = [*_MOMENTS, *levels, *band_labels]
        indices = {
            label: labels.index(label)
            for name in names
            for label in (band_labels if name == "shares" else [name])
        }
        return cls(indices, list(levels.values()), edges, band_labels)

    def is_share(self, index: int) -> bool:
        return index >= len(_MOMENTS) + len(self.quantile_levels)

    def check_method(self, method: str) -> None:
        if method == "jml" and (self.quantile_levels or self.band_labels):
            raise ModelError(
                'method="jml" has one ability estimate for each raw score, whose percentiles and shares are '
                'biased. Use method="ml".'
            )


def _validate_cuts(cuts: object) -> tuple[np.ndarray, list[str]]:
    """Return `cuts` as numbers, and the labels of their bands in `estimate`."""
    labels = build_statistic_request("shares", pd.DataFrame([0.0]), cuts, ()).component_labels
    assert labels is not None
    return np.array(convert_to_list(cuts), float), labels.tolist()


def _parse_statistic(name: object) -> float | None:
    """Return the cumulative probability of a percentile, or None for another valid `name`."""
    if isinstance(name, str) and name in (*_MOMENTS, "shares"):
        return None
    try:
        level = parse_quantile_level(name)
    except DataError:
        level = None
    if level is None:
        raise DataError(
            f"Unknown statistic {name!r}. {suggest_name(name, (*_MOMENTS, 'p10', 'p90', 'shares'))} "
            "Any percentile above 0 and below 100 is valid: the median is 'p50'."
        )
    return level
