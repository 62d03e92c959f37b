"""The replicates of one sample, stored as deviations from the full-sample weights."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from bayesirt.survey.sampling_units import SamplingUnits
from bayesirt.survey.schemes import ReplicationScheme, build_jackknife

# Eigenvalues below this fraction of the largest eigenvalue are treated as rounding error.
RANK_TOLERANCE = 1e-6
# The maximum number of elements in a temporary array that has an axis of replicates.
MAX_CHUNK_SIZE = 2_000_000


def to_dense(matrix: Any) -> np.ndarray:
    """Convert a sparse or dense `matrix` to an ndarray."""
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


@dataclass(frozen=True, eq=False)
class SuppliedReplicates:
    """Replicate weights supplied with the data. `weight_deviation` is persons × replicates."""

    weight: np.ndarray
    unit: np.ndarray
    weight_deviation: np.ndarray
    coefficients: np.ndarray
    # Both flags are true only for some generated replicates: see `GeneratedReplicates`.
    linear_percentiles = False
    first_value_only = False

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the same replicates, restricted to `rows`."""
        return type(self)(self.weight[rows], self.unit[rows], self.weight_deviation[rows], self.coefficients)

    def refine_jackknife(self, max_groups: int) -> Self:
        """Return `self`, because supplied replicates cannot be regrouped."""
        return self

    def compute_weight_deviations(self) -> np.ndarray:
        """Return replicate weights minus full weights: persons × replicates."""
        return self.weight_deviation

    def iterate_weight_deviations(self) -> Iterator[np.ndarray]:
        """Yield the columns of `compute_weight_deviations`."""
        yield from self.weight_deviation.T

    def combine_deviations(self, factors: np.ndarray) -> np.ndarray:
        """Return ``compute_weight_deviations() @ factors``."""
        return self.weight_deviation @ factors

    def compute_total_deviations(self, values: Any) -> np.ndarray:
        """Return replicate totals minus full totals: replicates × columns."""
        return (values.T @ self.weight_deviation).T

    @cached_property
    def df(self) -> int:
        """The rank of the replicates among these persons, at most their number of units minus 1."""
        weighted_rows = np.flatnonzero(self.weight)
        rows = weighted_rows[np.unique(self.unit[weighted_rows], return_index=True)[1]]
        if len(rows) < 2:
            return 0
        change = self.weight_deviation[rows] / self.weight[rows, None]
        rank = np.linalg.matrix_rank(change.T @ change, rtol=RANK_TOLERANCE, hermitian=True)
        return min(int(rank), len(rows) - 1)


@dataclass(frozen=True, eq=False)
class GeneratedReplicates:
    """Replicates stored as factors by sampling unit, which avoids a persons × replicates array.

    Attributes
    ----------
    ungrouped : SamplingUnits or None
        The persons as units, where `sample` contains random groups of them.
    linear_percentiles : bool
        Whether percentiles need linearising: the delete-one jackknife is inconsistent for them.
    first_value_only : bool
        Whether the sampling variance is that of the first plausible value alone.
    """

    weight: np.ndarray
    sample: SamplingUnits
    scheme: ReplicationScheme
    ungrouped: SamplingUnits | None = None
    seed: int = 0
    linear_percentiles: bool = False
    first_value_only: bool = False

    @property
    def coefficients(self) -> np.ndarray:
        """The coefficient of each replicate's squared deviation."""
        return self.scheme.coefficients

    def select_rows(self, rows: np.ndarray) -> GeneratedReplicates:
        """Return the same replicates, restricted to `rows`."""
        sample = self.sample._replace(unit=self.sample.unit[rows])
        ungrouped = self.ungrouped and self.ungrouped._replace(unit=self.ungrouped.unit[rows])
        return copy.replace(self, weight=self.weight[rows], sample=sample, ungrouped=ungrouped)

    def refine_jackknife(self, max_groups: int) -> GeneratedReplicates:
        """If persons were grouped, return the jackknife over about `max_groups` groups."""
        if self.ungrouped is None:
            return self
        sample = self.ungrouped.group_units_randomly(max_groups, self.seed)
        return copy.replace(self, sample=sample, scheme=build_jackknife(sample))

    def compute_weight_deviations(self, columns: slice = slice(None)) -> np.ndarray:
        """Return replicate weights minus full weights: persons × the replicates in `columns`."""
        unit, (by_unit, by_stratum, _) = self.sample.unit, self.scheme
        change = to_dense(by_unit[:, columns][unit])
        if by_stratum is not None:
            change += to_dense(by_stratum[:, columns][self.sample.stratum[unit]])
        # A dropped unit's two terms cancel to -1 only within rounding.
        change[change < -1 + 1e-12] = -1
        change *= self.weight[:, None]
        return change

    def iterate_weight_deviations(self) -> Iterator[np.ndarray]:
        """Yield the columns of `compute_weight_deviations`, without allocating all of them."""
        column_count = max(MAX_CHUNK_SIZE // max(len(self.weight), 1), 1)
        for start in range(0, len(self.coefficients), column_count):
            yield from self.compute_weight_deviations(slice(start, start + column_count)).T

    def combine_deviations(self, factors: np.ndarray) -> np.ndarray:
        """Return ``compute_weight_deviations() @ factors``, without allocating that matrix."""
        by_unit, by_stratum, _ = self.scheme
        change = by_unit @ factors + (
            0 if by_stratum is None else (by_stratum @ factors)[self.sample.stratum]
        )
        return self.weight * change[self.sample.unit]

    def compute_total_deviations(self, values: Any) -> np.ndarray:
        """Return replicate totals minus full totals: replicates × columns."""
        by_unit, by_stratum, _ = self.scheme
        deviations = to_dense(by_unit.T @ (self.unit_sums @ values))
        if by_stratum is not None:
            deviations += to_dense(by_stratum.T @ (self.stratum_sums @ values))
        return deviations

    @cached_property
    def df(self) -> int:
        """Units minus strata, counting only units that contain a person with positive weight."""
        nonempty_units = np.unique(self.sample.unit[self.weight > 0])
        by_stratum = np.bincount(self.sample.stratum[nonempty_units], minlength=len(self.sample.sizes))
        stratified_df = int(np.minimum(by_stratum, self.sample.sizes - 1).sum())
        return max(0, min(stratified_df, len(nonempty_units) - 1, len(self.coefficients)))

    @cached_property
    def unit_sums(self) -> sparse.csc_array:
        return self._build_sum_matrix(self.sample.unit, self.sample.sizes.sum())

    @cached_property
    def stratum_sums(self) -> sparse.csc_array:
        return self._build_sum_matrix(self.sample.stratum[self.sample.unit], len(self.sample.sizes))

    def _build_sum_matrix(self, codes: np.ndarray, size: int) -> sparse.csc_array:
        return sparse.csc_array((self.weight, codes, np.arange(len(codes) + 1)), shape=(size, len(codes)))
