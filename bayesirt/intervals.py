"""Estimates with their uncertainty, as the columns of a table."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import ndtri

from bayesirt.validation import validate_probability

type Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class Interval:
    """An interval's probability, and whether it is equal-tailed ("eti") or of highest density ("hdi")."""

    prob: float
    kind: str

    @classmethod
    def from_probability(cls, ci_prob: float | None) -> Self:
        """Use ArviZ's `rcParams`, unless `ci_prob` is given."""
        from arviz_base import rcParams

        prob = rcParams["stats.ci_prob"] if ci_prob is None else ci_prob
        return cls(validate_probability("ci_prob", prob), rcParams["stats.ci_kind"])

    @property
    def tails(self) -> tuple[float, float]:
        return (1 - self.prob) / 2, (1 + self.prob) / 2

    def summarise_draws(self, name: str, draws: np.ndarray, is_ratio: bool = False) -> Columns:
        """Summarise `draws` along axis 0.

        If `is_ratio`, use the median and a robust SD, as the mean may not exist.
        """
        with np.errstate(invalid="ignore"):
            # A vectorised sort makes the partitions of `np.quantile` several times faster.
            ordered = np.moveaxis(draws, 0, -1).copy()
            ordered.sort()
            lower, upper, median, below, above = np.quantile(
                ordered, [*self.tails, 0.5, 0.158655, 0.841345], axis=-1, overwrite_input=True
            )
            if self.kind == "hdi":
                from arviz_stats.base import array_stats

                lower, upper = np.moveaxis(array_stats.hdi(draws, self.prob, axis=0), -1, 0)
            centre, sd = (
                (median, (above - below) / 2)
                if is_ratio
                else (draws.mean(axis=0), draws.std(axis=0, ddof=len(draws) > 1))
            )
        is_constant = (draws == draws[0]).all(axis=0)
        return build_columns(
            name,
            *(
                np.where(is_constant, a, b)
                for a, b in ((draws[0], centre), (0, sd), (draws[0], lower), (draws[0], upper))
            ),
        )

    def summarise_normal(
        self,
        name: str,
        estimate: np.ndarray,
        se: np.ndarray,
        support: tuple[float, float] = (-np.inf, np.inf),
    ) -> Columns:
        """Return the columns of `estimate` and `se` with a Wald interval, truncated to `support`."""
        half_width = ndtri(self.tails[1]) * se
        return build_columns(
            name,
            estimate,
            se,
            np.clip(estimate - half_width, *support),
            np.clip(estimate + half_width, *support),
        )

    def build_table(self, columns: Columns, index: pd.Index, **attrs: Any) -> pd.DataFrame:
        """Return `columns` as a table whose ``attrs`` record this interval's probability and kind."""
        table = pd.DataFrame(columns, index)
        table.attrs = {"ci_prob": self.prob, "ci_kind": self.kind, **attrs}
        return table


def build_columns(
    name: str, estimate: np.ndarray, sd: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> Columns:
    return {name: estimate, f"{name}_sd": sd, f"{name}_lower": lower, f"{name}_upper": upper}
