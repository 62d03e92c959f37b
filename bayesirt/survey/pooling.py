"""Rubin's rules for combining the analyses of plausible values."""

from typing import NamedTuple

import numpy as np


class Pooled(NamedTuple):
    """Estimates pooled over plausible values, with covariances (k, k) or variances (k,) as in the input.

    Attributes
    ----------
    estimate : ndarray, shape (k,)
    sampling : ndarray
        The mean sampling covariance.
    imputation : ndarray
        1 + 1/L times the covariance between the values' estimates; 0 for one value.
    df : ndarray, shape (k,)
        Rubin's degrees of freedom, which take the sampling variance as known; infinite if the values agree.
    """

    estimate: np.ndarray
    sampling: np.ndarray
    imputation: np.ndarray
    df: np.ndarray

    @property
    def total(self) -> np.ndarray:
        """The sum of the sampling and imputation components."""
        return self.sampling + self.imputation


def rubin(estimates: np.ndarray, sampling: np.ndarray) -> Pooled:
    """Pool k estimates from each of L plausible values.

    Parameters
    ----------
    estimates : ndarray, shape (L, k)
    sampling : ndarray, shape (L, k, k) or (L, k)
        Each value's sampling covariance, or its variances alone.

    Returns
    -------
    Pooled
    """
    estimates, sampling = np.asarray(estimates, float), np.asarray(sampling, float)
    value_count, between_df = len(estimates), max(len(estimates) - 1, 1)
    mean, within = estimates.mean(axis=0), sampling.mean(axis=0)
    scaled_deviations = (estimates - mean) * np.sqrt((1 + 1 / value_count) / between_df)
    between = (scaled_deviations**2).sum(axis=0)
    total = between + (np.diag(within) if within.ndim == 2 else within)
    with np.errstate(over="ignore"):
        df = between_df * np.divide(total, between, out=np.full(len(mean), np.inf), where=between > 0) ** 2
    return Pooled(mean, within, scaled_deviations.T @ scaled_deviations if within.ndim == 2 else between, df)
