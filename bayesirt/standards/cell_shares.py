"""The shares of a 2×2 table's cells, with their sampling covariance."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bayesirt.errors import DataError
from bayesirt.survey import Design

_MIN_VARIANCE = 1e-20


@dataclass(frozen=True, eq=False)
class CellShares:
    """`counts` is draws × 4, weighted, and each row sums to the number of persons.

    `covariance` is draws × 4 × 4 under a design, and None without one.
    """

    counts: np.ndarray
    kish_count: float
    covariance: np.ndarray | None = None
    df: float = np.inf

    @classmethod
    def from_persons(cls, cell: np.ndarray, weight: np.ndarray, design: Design | None) -> Self:
        """Compute the weighted counts from `cell`, the cell index of each person in each draw."""
        total = weight.sum()
        counts = np.array([np.bincount(column, weight * (len(weight) / total), 4) for column in cell.T])
        kish_count = total**2 / (weight @ weight)
        if design is None:
            return cls(counts, kish_count)
        if design.df < 1:
            raise DataError(
                "The classified persons are all in one sampling unit, so their standard errors are undefined."
            )
        covariance = [
            design.total_covariance((np.eye(4)[column] - share) / total)
            for column, share in zip(cell.T, counts / len(weight), strict=True)
        ]
        return cls(counts, kish_count, np.array(covariance), design.df)

    @property
    def shares(self) -> np.ndarray:
        return self.counts / self.counts.sum(axis=1, keepdims=True)

    def compute_effective_counts(self, gradient: np.ndarray) -> np.ndarray:
        """Return the counts of a simple random sample with equal variance for a measure with `gradient`.

        Without a design, or where the measure is constant or undefined, their total is `kish_count`.
        """
        size = np.full(len(self.shares), self.kish_count)
        if self.covariance is not None:
            centred = gradient - np.sum(self.shares * gradient, axis=1, keepdims=True)
            variance = np.einsum("di,dij,dj->d", centred, self.covariance, centred)
            np.divide(
                np.sum(self.shares * centred**2, axis=1), variance, size, where=variance > _MIN_VARIANCE
            )
        return self.shares * size[:, None]
