"""Conversion of replicated statistics to rows of estimates, standard errors and intervals."""

from typing import NamedTuple

import numpy as np
from scipy import special

from bayesirt.survey.design import Design
from bayesirt.survey.pooling import Pooled, rubin
from bayesirt.survey.statistics import Replicated


class GroupResult(NamedTuple):
    """A statistic of one group, with the group's person count and design degrees of freedom."""

    statistic: Replicated
    n: int
    df: int

    def subtract_group(self, other: GroupResult) -> GroupResult:
        """Subtract the group `other` within each replicate, which accounts for shared clusters."""
        left, right = self.statistic, other.statistic
        difference = Replicated(
            left.estimate - right.estimate,
            left.replicates - right.replicates,
            left.simple_variance + right.simple_variance,
        )
        # The smaller `df` is conservative whether or not the groups share clusters.
        return GroupResult(difference, self.n + other.n, min(self.df, other.df))

    def pool_values(self, design: Design) -> PooledResult:
        """Apply Rubin's rules to the estimates and their sampling variances under `design`."""
        value_count = len(self.statistic.estimate)
        variances = compute_sampling_variances(design, self.statistic)
        if not self.df:
            variances[:] = np.nan
        return PooledResult(
            rubin(self.statistic.estimate.reshape(value_count, -1), variances),
            self.statistic.simple_variance.reshape(value_count, -1).mean(axis=0),
            self.n,
            self.df,
            value_count,
            bool(np.isnan(self.statistic.replicates).any()),
        )


class PooledResult(NamedTuple):
    """A `GroupResult` pooled over its plausible values."""

    pooled: Pooled
    simple_variance: np.ndarray
    n: int
    df: int
    value_count: int
    has_missing_replicates: bool

    def subtract_independent(self, other: PooledResult) -> PooledResult:
        """Subtract the result of an independent sample: each variance component is the sum of the two."""
        left, right = self.pooled, other.pooled
        squared_imputation = left.imputation**2 + right.imputation**2
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            df = max(self.value_count - 1, 1) * (left.total + right.total) ** 2 / squared_imputation
        difference = Pooled(
            left.estimate - right.estimate,
            left.sampling + right.sampling,
            left.imputation + right.imputation,
            np.where(squared_imputation > 0, df, np.inf),
        )
        return PooledResult(
            difference,
            self.simple_variance + other.simple_variance,
            self.n + other.n,
            min(self.df, other.df),
            self.value_count,
            self.has_missing_replicates or other.has_missing_replicates,
        )

    def build_columns(self) -> dict[str, np.ndarray]:
        """Return the output columns of `estimate` for one group, without the interval."""
        pooled, size = self.pooled, len(self.pooled.estimate)
        se = np.sqrt(pooled.total)
        with np.errstate(divide="ignore", invalid="ignore"):
            deff = pooled.sampling / self.simple_variance
            effective_n = self.n / deff
            # Satterthwaite's rule: the sampling part is itself estimated, from the design's degrees of
            # freedom.
            sampling_share = np.where(se == 0, 1, pooled.sampling / pooled.total)
            interval_df = 1 / (1 / pooled.df + sampling_share**2 / self.df)
        return {
            "estimate": pooled.estimate,
            "se": se,
            "se_sampling": np.sqrt(pooled.sampling),
            "se_imputation": np.sqrt(pooled.imputation),
            "df": pooled.df if self.value_count > 1 else np.full(size, float(self.df)),
            "interval_df": interval_df,
            "deff": deff,
            "n": np.full(size, self.n),
            "effective_n": effective_n,
        }


def compute_sampling_variances(design: Design, statistic: Replicated) -> np.ndarray:
    """Return each value's sampling variances, (L, k), omitting NaN replicates and rescaling the others."""
    deviations = statistic.replicates - statistic.estimate
    deviations = deviations.reshape(*deviations.shape[:2], -1)
    first_only = design.first_value_only
    deviations[first_only] = deviations[first_only, :1]
    is_valid = ~np.isnan(deviations).any(axis=(1, 2))
    if not is_valid.any():
        return np.full(deviations.shape[1:], np.nan)
    coefficients = design.coefficients[is_valid]
    return np.tensordot(
        coefficients * (design.coefficients.sum() / coefficients.sum()), deviations[is_valid] ** 2, 1
    )


def add_intervals(
    columns: dict[str, np.ndarray], link_error: np.ndarray | None, bounds: np.ndarray, ci_prob: float
) -> dict[str, np.ndarray]:
    """Add the link error, whose variance is taken as known, and t intervals within `bounds`: (rows, 2)."""
    columns, link_columns = dict(columns), {}
    if link_error is not None:
        se, link_columns = np.hypot(columns["se"], link_error), {"se_link": link_error}
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            ratio = np.where(link_error > 0, se / columns["se"], 1)
            columns |= {"se": se, "interval_df": columns["interval_df"] * ratio**4}
    half_width = columns["se"] * special.stdtrit(columns["interval_df"], (1 + ci_prob) / 2)
    leading_columns = {
        "estimate": columns["estimate"],
        "se": columns["se"],
        "estimate_lower": np.clip(columns["estimate"] - half_width, *bounds.T),
        "estimate_upper": np.clip(columns["estimate"] + half_width, *bounds.T),
        "se_sampling": columns["se_sampling"],
        "se_imputation": columns["se_imputation"],
    }
    return leading_columns | link_columns | columns
