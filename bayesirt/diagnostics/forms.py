"""The structure of a sample, for M2 and S-X²: its forms, its clusters and the strength of routing."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from bayesirt.data.score_sample import create_hash_weights
from bayesirt.diagnostics.groups import Groups
from bayesirt.diagnostics.routing import compute_booklet_features
from bayesirt.labels import find_first_rows
from bayesirt.latent import ModelData

#: Sampling units are merged into at most this many clusters, which remain independent.
MAX_CLUSTER_COUNT = 100
MIN_CLUSTER_COUNT = 8
# The share of the variance of ability that the forms explain: about 0.01 from items that were not reached,
# and over 0.3 under routing and stopping rules.
_MIN_ROUTED_VARIANCE_SHARE = 0.05
# The 99.9th percentile of chi-square with 2 degrees of freedom.
_CRITICAL_VALUE = 13.8


class Forms(NamedTuple):
    """The distinct sets of administered items. Form f has ``item[start[f]:start[f + 1]]``."""

    start: np.ndarray
    item: np.ndarray
    person_form: np.ndarray

    @classmethod
    def from_cells(cls, start: np.ndarray, item: np.ndarray, item_count: int) -> Self:
        """`start` and `item` are as in `Cells`."""
        cumulative_hashes = np.cumulative_sum(create_hash_weights(item_count)[item], include_initial=True)
        person_form = pd.factorize(np.diff(cumulative_hashes[start]))[0]
        form_start, cells = select_segments(start, find_first_rows(person_form))
        return cls(form_start, item[cells].astype(np.int64), person_form)


def select_segments(start: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets and the indices of the concatenated segments ``start[r]:start[r + 1]`` of `rows`."""
    lengths = start[rows + 1] - start[rows]
    offsets = np.cumulative_sum(lengths, include_initial=True)
    return offsets, np.repeat(start[rows] - offsets[:-1], lengths) + np.arange(offsets[-1])


def assign_clusters(model_data: ModelData, rows: np.ndarray) -> np.ndarray:
    """Number the independent clusters of the persons at `rows`. Persons without weight are in cluster 0."""
    design, has_weight = model_data.data.design, model_data.weight[rows] > 0
    cluster = np.zeros(len(rows), np.int64)
    cluster[has_weight] = pd.factorize((rows if design is None else design.unit[rows])[has_weight])[0]
    return cluster % MAX_CLUSTER_COUNT


def detect_strong_routing(groups: Groups) -> bool:
    """Return whether the length and easiness of a person's form explain much of their ability.

    `detect_routing` also detects the slight relation that items not reached cause in any large sample.
    """
    if np.isin(groups.model_data.response_counts, (0, groups.fit.data.n_items)).all():
        return False
    explained, total, effective_count = 0.0, 0.0, 0.0
    for group, tables in zip(groups.group_data, groups.compute_tables(), strict=True):
        columns = np.column_stack([*compute_booklet_features(group, tables), np.diff(group.cells.start)])
        columns -= np.average(columns, axis=0, weights=group.weight)
        columns = columns.round(9) * np.sqrt(group.weight)[:, None]
        residual, features = columns[:, 0], columns[:, 1:]
        explained += residual @ features @ np.linalg.lstsq(features, residual)[0]
        total, effective_count = total + residual @ residual, effective_count + group.weight.sum()
    chance_share = (_CRITICAL_VALUE + 3 * (len(groups.group_data) - 1)) / effective_count
    return bool(explained > total * max(_MIN_ROUTED_VARIANCE_SHARE, chance_share))
