"""Statistics of subsets of persons on the common scale, and the standard errors of their differences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.special import stdtr

from bayesirt.equating.affine import IDENTITY, compose_transformations, invert_transformation
from bayesirt.equating.chain import Chain
from bayesirt.equating.link_items import compute_satterthwaite_df
from bayesirt.survey import Design
from bayesirt.survey.statistics import compute_srs_variance

MEAN, SD = 0, 1


@dataclass(frozen=True, eq=False)
class ContrastEstimates:
    """Estimates on the common scale for subsets of persons, each within the occasion in `occasion_codes`.

    The statistics are those of `GroupStatistics`. `value` is subsets × statistics, `gradient` is subsets ×
    statistics × (shift, stretch), `shape_gradient` is subsets × link items × (shift, stretch) × statistics,
    and the covariances are statistics × subsets × subsets. `pooled_df` is the degrees of freedom of all
    subsets combined, which is less than the sum of `df` if they share clusters.
    """

    chain: Chain
    use_item_draws: bool
    occasion_codes: np.ndarray
    value: np.ndarray
    gradient: np.ndarray
    shape_gradient: np.ndarray
    sampling: np.ndarray
    calibration: np.ndarray
    simple_variance: np.ndarray
    df: np.ndarray
    pooled_df: int
    is_identified: np.ndarray

    @classmethod
    def from_subsets(
        cls,
        chain: Chain,
        design: Design,
        subsets: Sequence[np.ndarray],
        use_item_draws: bool,
        quantile_levels: Sequence[float] = (),
        cuts: Sequence[float] = (),
    ) -> Self:
        """Compute the sampling error with the items fixed. The items' errors are uncorrelated with it."""
        occasion_codes, domains = (
            chain.occasions.occasion_codes[[rows[0] for rows in subsets]],
            [design.take(rows) for rows in subsets],
        )
        transformations = chain.transformations[occasion_codes]
        results = [
            chain.scorers[occasion].compute_statistics(
                rows, domain.weight, transformation[0], quantile_levels, np.array(cuts)
            )
            for occasion, rows, domain, transformation in zip(
                occasion_codes, subsets, domains, transformations, strict=True
            )
        ]
        gradient = np.array([result.gradient for result in results])
        statistic_count = gradient.shape[1]
        shape_gradient = [
            result.shape_gradient[chain.scorers[k].pool.item_indices[k, chain.occasions.is_link_item]]
            for k, result in zip(occasion_codes, results, strict=True)
        ]
        pooled_design = design.take(np.concatenate(subsets))
        scaled_influences = [
            result.influence / domain.weight.sum() for result, domain in zip(results, domains, strict=True)
        ]
        covariance = pooled_design.total_covariance(
            sparse.block_diag(list(map(sparse.coo_array, scaled_influences)), "csr")
        )
        if use_item_draws:
            # In this form, the error of a scale's origin cancels exactly where the items' draws define it.
            scale_errors = IDENTITY - compose_transformations(
                transformations[:, :1], invert_transformation(transformations[:, 1:])
            )
            deviations = np.array([result.deviations for result in results]) + scale_errors @ gradient.mT
            calibration = [np.atleast_2d(np.cov(draws)) for draws in np.moveaxis(deviations, -1, 0)]
        else:
            variances = [result.error / len(rows) for result, rows in zip(results, subsets, strict=True)]
            calibration = [np.diag(row**2 * variances) for row in gradient[..., 0].T]
        return cls(
            chain,
            use_item_draws,
            occasion_codes,
            np.array([result.value for result in results]),
            gradient,
            np.array(shape_gradient),
            np.array([covariance[k::statistic_count, k::statistic_count] for k in range(statistic_count)]),
            np.array(calibration),
            np.array(
                [
                    compute_srs_variance(domain, result.influence)[MEAN]
                    for domain, result in zip(domains, results, strict=True)
                ]
            ),
            np.array([domain.df for domain in domains]),
            pooled_design.df,
            np.array([result.is_identified for result in results]),
        )

    def compute_errors(self, statistic: int, later: int, earlier: int | None = None) -> dict[str, float]:
        """Return the errors of `statistic` in subset `later`, or of its difference from subset `earlier`."""
        subset_indices = [later] if earlier is None else [later, earlier]
        signs = np.array([1, -1][: len(subset_indices)])
        contrast = np.bincount(subset_indices, signs, len(self.occasion_codes))
        sampling, calibration = (
            max(contrast @ matrix[statistic] @ contrast, 0) for matrix in (self.sampling, self.calibration)
        )
        link = self.chain.errors.compute_variance(
            self.occasion_codes[subset_indices].tolist(),
            signs[:, None] * self.gradient[subset_indices, statistic],
            signs[:, None, None] * self.shape_gradient[subset_indices, ..., statistic],
        )
        # The variance of the link items' differences includes their calibration error, which must be counted
        # only once.
        link_variance = link.drift_variance if self.use_item_draws else link.variance
        sampling_variances = self.sampling[statistic, subset_indices, subset_indices]
        design_df = np.fmin(
            compute_satterthwaite_df(
                sampling_variances.sum(), *zip(sampling_variances, self.df[subset_indices], strict=True)
            ),
            self.pooled_df,
        )
        sampling = sampling if self.df[subset_indices].all() else np.nan
        total_variance = sampling + calibration + link_variance
        return {
            "se": np.sqrt(total_variance),
            "se_sampling": np.sqrt(sampling),
            "se_calibration": np.sqrt(calibration),
            "se_link": np.sqrt(link_variance),
            "link_error": np.sqrt(link.variance),
            "df": compute_satterthwaite_df(
                total_variance, (sampling, design_df), (link.variance * (link_variance > 0), link.df)
            ),
        }

    def compute_effect_size(self, later: int, earlier: int) -> float:
        mean, sd = self.value[[later, earlier], :2].T
        return (mean[0] - mean[1]) / np.sqrt(np.mean(sd**2))


def compute_significance(t: Any, df: Any) -> dict[str, Any]:
    """Return `t`, its two-sided p value, and the lowest significant level of .01 and .05."""
    p = 2 * stdtr(df, -np.abs(t))
    return {"t": t, "p": p, "significant_at": np.select([p < 0.01, p < 0.05], [0.01, 0.05], np.nan)}


def classify_effect_size(effect_size: Any) -> np.ndarray:
    magnitude = np.abs(effect_size)
    return np.select(
        [magnitude < 0.2, magnitude < 0.5, magnitude <= 0.8], ["trivial", "small", "moderate"], "large"
    )


def compute_years_of_learning(
    change: Any, effect_size: Any, gain: float | None, gain_effect_size: float | None
) -> Any:
    """Return `change` / `gain` (one year's gain on the same scale), or `effect_size` / `gain_effect_size`."""
    return change / gain if gain else effect_size / (gain_effect_size or np.nan)
