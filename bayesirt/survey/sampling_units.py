"""The strata of a sample and the units drawn in each."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesirt.errors import DataError, format_labels
from bayesirt.labels import check_no_missing_values, factorize_groups, find_first_rows, join_labels

# Each stratum's label with its clusters' labels, or with its number of persons where those are the units.
type SamplingUnitIndex = tuple[tuple[str, tuple[str, ...] | int], ...]


class SamplingUnits(NamedTuple):
    """Sampling units, numbered stratum by stratum. Under a subset, some have no persons.

    Attributes
    ----------
    unit : ndarray of int, shape (n_persons,)
        Each person's unit.
    sizes : ndarray of int, shape (n_strata,)
        The number of units in each stratum.
    """

    unit: np.ndarray
    sizes: np.ndarray

    @property
    def stratum(self) -> np.ndarray:
        """Each unit's stratum."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @property
    def start(self) -> np.ndarray:
        """Each stratum's first unit."""
        return np.cumsum(self.sizes) - self.sizes

    def group_units_randomly(self, max_groups: int, seed: int) -> SamplingUnits:
        """Assign the units at random to about `max_groups` groups, at least two in each stratum."""
        allocated_counts = np.ceil(max_groups * self.sizes / self.sizes.sum()).astype(np.int64)
        sizes = np.minimum(self.sizes, np.maximum(allocated_counts, 2))
        stratum = self.stratum[self.unit]
        permutation = np.random.default_rng(seed).permutation(len(stratum))
        rank = np.empty_like(permutation)
        rank[permutation] = _rank_within_groups(stratum[permutation])
        return SamplingUnits((np.cumsum(sizes) - sizes)[stratum] + rank % sizes[stratum], sizes)


def factorize_as_text(persons: pd.DataFrame, columns: list[Any]) -> tuple[np.ndarray, pd.Index]:
    """Return each person's group code, and labels that are invariant to casting integers to floats."""
    if not columns:
        return np.zeros(len(persons), np.int64), pd.Index([""])
    check_no_missing_values(persons[columns], "persons")
    codes, _ = factorize_groups(persons[columns], sort=False)
    unique_rows = persons[columns].iloc[find_first_rows(codes)].astype(object)
    return codes, join_labels(unique_rows.map(_format_label))


def _format_label(label: object) -> str:
    """Format `label` as a string, with 3.0 as "3"."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def build_unit_index(persons: pd.DataFrame, stratum: list[Any], cluster: list[Any]) -> SamplingUnitIndex:
    """Return the strata and units in `persons`, sorted so that the result is independent of row order."""
    stratum_codes, strata = factorize_as_text(persons, stratum)
    if not cluster:
        return tuple(sorted(zip(strata.tolist(), np.bincount(stratum_codes).tolist(), strict=True)))
    cluster_codes, clusters = factorize_as_text(persons, cluster)
    pairs = np.unique(stratum_codes * len(clusters) + cluster_codes)
    clusters_by_stratum: dict[str, list[str]] = {}
    for stratum_label, cluster_label in zip(
        strata[pairs // len(clusters)], clusters[pairs % len(clusters)], strict=True
    ):
        clusters_by_stratum.setdefault(stratum_label, []).append(cluster_label)
    return tuple((label, tuple(sorted(clusters_by_stratum[label]))) for label in sorted(clusters_by_stratum))


def assign_units(
    persons: pd.DataFrame, stratum: list[Any], cluster: list[Any], unit_index: SamplingUnitIndex
) -> SamplingUnits:
    """Look up each person's sampling unit in `unit_index`."""
    sizes = np.array([units if isinstance(units, int) else len(units) for _, units in unit_index], np.int64)
    stratum_codes, strata = factorize_as_text(persons, stratum)
    if cluster:
        cluster_codes, clusters = factorize_as_text(persons, cluster)
        pairs = [(label, unit) for label, units in unit_index if isinstance(units, tuple) for unit in units]
        person_keys = pd.MultiIndex([strata, clusters], [stratum_codes, cluster_codes])
        unit = pd.MultiIndex.from_tuples(pairs, names=[0, 1]).get_indexer(person_keys)
    else:
        codes = pd.Index([label for label, _ in unit_index]).get_indexer(strata)[stratum_codes]
        rank = _rank_within_groups(codes)
        stratum_size = np.append(sizes, 0)[codes]
        unit = np.where(rank < stratum_size, np.append(np.cumsum(sizes) - sizes, 0)[codes] + rank, -1)
    if (unit < 0).any():
        raise DataError(
            f"The persons {format_labels(persons.index[unit < 0])} are outside the sample for whose subsets "
            "this survey was made. Declare a new `Survey` for them."
        )
    return SamplingUnits(unit, sizes)


def _rank_within_groups(codes: np.ndarray) -> np.ndarray:
    """Return, for each entry of `codes`, the number of preceding entries with the same code."""
    return pd.Series(codes).groupby(codes).cumcount().to_numpy()
