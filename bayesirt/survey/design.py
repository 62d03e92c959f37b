"""The sampling weights and replicates of a table of persons."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from bayesirt.errors import DataError
from bayesirt.survey.replicates import GeneratedReplicates, SuppliedReplicates

UNLIMITED_GROUPS = 2**31


class ReplicateBlock(NamedTuple):
    """An independent sample: ascending row indices, and replicates that reweight only those rows."""

    rows: np.ndarray
    replicates: SuppliedReplicates | GeneratedReplicates


@dataclass(frozen=True, eq=False, repr=False)
class Design:
    """Weights and replicates for the rows of a table of persons. Created by `Survey.design`.

    The variance of an estimate γ is Σ_r coefficients[r]·(γ_r − γ)², with γ_r its value under replicate r.

    Attributes
    ----------
    weight : ndarray, shape (n,)
        The weights as given, or ones.
    weighted : bool
        Whether weights were given.
    columns : list
        The person columns used.
    unit : ndarray of int, shape (n,)
        Each person's cluster, numbered from 0: the declared one, or else the persons whose weights every
        supplied replicate changes in the same direction. Where countries share replicates, as in PISA and
        TIMSS, such a unit spans countries: cross it with the country to get schools.
    """

    weight: np.ndarray
    weighted: bool
    columns: list[Any]
    unit: np.ndarray
    weight_scaling: str
    blocks: tuple[ReplicateBlock, ...]

    def __post_init__(self) -> None:
        for name in ("weight", "unit"):
            view = getattr(self, name).view()
            view.flags.writeable = False
            object.__setattr__(self, name, view)

    def __repr__(self) -> str:
        return (
            f"<Design: {len(self.weight):,} persons in {self.unit.max(initial=-1) + 1:,} units, "
            f"{'weighted' if self.weighted else 'unweighted'}, {self.n_replicates:,} replicates>"
        )

    @property
    def clustered(self) -> bool:
        """Whether any two persons share a unit."""
        return bool(self.unit.max(initial=-1) + 1 < len(self.unit))

    @cached_property
    def coefficients(self) -> np.ndarray:
        """The coefficient of each replicate's squared deviation."""
        return np.concatenate([block.replicates.coefficients for block in self.blocks])

    @property
    def n_replicates(self) -> int:
        """The number of replicates."""
        return len(self.coefficients)

    @property
    def df(self) -> int:
        """The design's degrees of freedom: units minus strata, or the rank of supplied replicates."""
        return sum(block.replicates.df for block in self.blocks)

    @cached_property
    def weight_totals(self) -> np.ndarray:
        """The sum of the weights under each replicate."""
        return self.replicate_totals(np.ones(len(self.weight)))

    @property
    def block_indices(self) -> np.ndarray:
        """Each person's index in `blocks`."""
        return self._block_coordinates[0]

    @property
    def linear_percentiles(self) -> np.ndarray:
        """By replicate, whether it is from a generated delete-one jackknife, which linearises percentiles."""
        return self._repeat_per_replicate([block.replicates.linear_percentiles for block in self.blocks])

    @property
    def first_value_only(self) -> np.ndarray:
        """By replicate, whether its rule takes the sampling variance from the first plausible value."""
        return self._repeat_per_replicate([block.replicates.first_value_only for block in self.blocks])

    def scaled_weight(self, group_codes: np.ndarray | None = None) -> np.ndarray:
        """Return the weights for a likelihood, which sum to the number of persons whose weight is above 0.

        Parameters
        ----------
        group_codes : ndarray of int, optional
            Each person's group. Under `weight_scaling` "group" a group's weights sum to its size, and under
            "equal" all groups get the same total.
        """
        person_count = np.count_nonzero(self.weight)
        if group_codes is None or self.weight_scaling == "total":
            return self.weight * (person_count / self.weight.sum())
        group = np.unique(group_codes, return_inverse=True)[1]
        size, total = np.bincount(group, self.weight > 0), np.bincount(group, self.weight)
        if not total.all():
            raise DataError("All weights of a group are 0, so they cannot be scaled. Exclude that group.")
        target = size if self.weight_scaling == "group" else person_count / len(size)
        return self.weight * (target / total)[group]

    def take(self, rows: Any) -> Design:
        """Return the domain selected by `rows` (indices, a mask or a slice), with the same replicates."""
        if not (isinstance(rows, np.ndarray) and rows.dtype.kind == "i"):
            rows = np.arange(len(self.weight))[rows]
        block_indices, row_indices = self._block_coordinates
        blocks = []
        for block_index, block in enumerate(self.blocks):
            block_rows = np.flatnonzero(block_indices[rows] == block_index)
            blocks.append(
                ReplicateBlock(block_rows, block.replicates.select_rows(row_indices[rows[block_rows]]))
            )
        unit = pd.factorize(self.unit[rows])[0]
        return copy.replace(self, weight=self.weight[rows], unit=unit, blocks=tuple(blocks))

    def split_samples(self, sample: np.ndarray) -> Design:
        """Return a design in which each code in `sample` has its own copy of the replicates."""
        blocks = []
        for rows, replicates in self.blocks:
            # A jackknife over persons has no spurious covariances once it is refined.
            is_by_person = isinstance(replicates, GeneratedReplicates) and replicates.ungrouped is not None
            codes = np.zeros(len(rows)) if is_by_person else sample[rows]
            for indices in pd.Series(codes).groupby(codes).indices.values():
                blocks.append(ReplicateBlock(rows[indices], replicates.select_rows(indices)))
        return copy.replace(self, blocks=tuple(blocks))

    def refine_jackknife(self, max_groups: int = UNLIMITED_GROUPS) -> Design:
        """Where persons are the units, return a jackknife over about `max_groups` groups instead of 100.

        By default it drops one person at a time: use its totals, never its `replicate_weights`.
        """
        blocks = tuple(
            ReplicateBlock(rows, replicates.refine_jackknife(max_groups)) for rows, replicates in self.blocks
        )
        return copy.replace(self, blocks=blocks)

    def replicate_weights(self, rows: Any = None) -> np.ndarray:
        """Return the replicate weights (persons × replicates) of all persons, or of `rows` as in `take`."""
        if rows is not None:
            return self.take(rows).replicate_weights()
        weights = np.repeat(self.weight[:, None], self.n_replicates, axis=1)
        start = 0
        for block in self.blocks:
            stop = start + len(block.replicates.coefficients)
            weights[self._get_row_selector(block), start:stop] += block.replicates.compute_weight_deviations()
            start = stop
        return weights

    def iterate_replicate_weights(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index and the weights of each replicate that differs from `weight` for these persons."""
        start = 0
        for block in self.blocks:
            deviations = block.replicates.iterate_weight_deviations() if len(block.rows) else ()
            for index, deviation in enumerate(deviations, start):
                if deviation.any():
                    weight = self.weight.copy()
                    weight[self._get_row_selector(block)] += deviation
                    yield index, weight
            start += len(block.replicates.coefficients)

    def replicate_totals(self, values: Any) -> np.ndarray:
        """Σ_p w_pr·values_p for each replicate r: (R, k) from dense or sparse values of shape (n, k)."""
        values = _to_float_matrix(values)
        return values.T @ self.weight + self._compute_total_deviations(values)

    def covariance(self, full: np.ndarray, replicates: np.ndarray) -> np.ndarray:
        """The (k, k) covariance of estimates `full` (k,), from their values under the `replicates` (R, k)."""
        scaled = np.reshape(np.asarray(replicates) - full, (self.n_replicates, -1))
        scaled = scaled * np.sqrt(self.coefficients)[:, None]
        return scaled.T @ scaled

    def total_covariance(self, values: Any) -> np.ndarray:
        """Return the (k, k) covariance of Σ_p w_p·values_p, for dense or sparse values of shape (n, k).

        Where persons are the units it is exact, regardless of their jackknife groups.
        """
        factor = self.compute_total_factor(values)
        return factor.T @ factor

    def compute_total_factor(self, values: Any) -> np.ndarray:
        """Return F, with a row for each replicate, such that ``F.T @ F`` is `total_covariance`."""
        design = self._ungrouped_design
        deviations = design._compute_total_deviations(_to_float_matrix(values))
        return np.sqrt(design.coefficients)[:, None] * deviations.reshape(design.n_replicates, -1)

    def draw_weight_perturbation(self, rng: np.random.Generator) -> np.ndarray:
        """Draw a weight perturbation under which the variance of any total equals its sampling variance."""
        design = self._ungrouped_design
        return design._combine_deviations(rng.normal(0, np.sqrt(design.coefficients)))

    def iterate_weight_perturbations(self, count: int) -> Iterator[np.ndarray]:
        """Yield `count` weight perturbations, under which the squared changes of a total sum to its variance.

        Each combines a random group of the replicates with random signs. The sum is unbiased, and is exact if
        `count` is the number of replicates.
        """
        rng = np.random.default_rng(0)
        groups = rng.permutation(self.n_replicates) % count
        factors = rng.choice([-1, 1], len(groups)) * np.sqrt(self.coefficients)
        return (self._combine_deviations(factors * (groups == group)) for group in range(count))

    def _combine_deviations(self, factors: np.ndarray) -> np.ndarray:
        """Return the replicate weights minus `weight`, summed over the replicates with these `factors`."""
        perturbation, start = np.empty(len(self.weight)), 0
        for rows, replicates in self.blocks:
            stop = start + len(replicates.coefficients)
            perturbation[rows], start = replicates.combine_deviations(factors[start:stop]), stop
        return perturbation

    @cached_property
    def _ungrouped_design(self) -> Design:
        return self.refine_jackknife()

    @cached_property
    def _block_coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        """Each person's block index, and their row index within that block."""
        block_indices, row_indices = np.empty((2, len(self.weight)), np.int64)
        for block_index, block in enumerate(self.blocks):
            block_indices[block.rows], row_indices[block.rows] = block_index, np.arange(len(block.rows))
        return block_indices, row_indices

    def _get_row_selector(self, block: ReplicateBlock) -> np.ndarray | slice:
        return slice(None) if len(block.rows) == len(self.weight) else block.rows

    def _compute_total_deviations(self, values: Any) -> np.ndarray:
        return np.concatenate(
            [
                block.replicates.compute_total_deviations(values[self._get_row_selector(block)])
                for block in self.blocks
            ]
        )

    def _repeat_per_replicate(self, by_block: list[bool]) -> np.ndarray:
        return np.repeat(by_block, [len(block.replicates.coefficients) for block in self.blocks])


def _to_float_matrix(values: Any) -> Any:
    return sparse.csr_array(values, dtype=float) if sparse.issparse(values) else np.asarray(values, float)
