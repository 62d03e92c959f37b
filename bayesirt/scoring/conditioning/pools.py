"""The partition of the persons into pools, each with a separate conditioning model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.errors import format_labels, warn
from bayesirt.labels import factorize_groups
from bayesirt.latent.model_data import ModelData
from bayesirt.parallel import map_parallel
from bayesirt.scoring.conditioning.covariates import (
    MAX_LEVELS,
    Column,
    Covariate,
    cross_classify_codes,
    encode_column,
    is_same_partition,
)
from bayesirt.scoring.conditioning.regression import Block, Term
from bayesirt.scoring.conditioning.terms import ModelTerms, select_terms
from bayesirt.validation import check_memory_limit

#: A group with this many persons with responses is a pool. Smaller groups share one.
MIN_POOL_SIZE = 500
_MIN_REPORTED_LEVEL_SIZE = 20
_SHARED_CLUSTER_Z = 4


@dataclass(frozen=True, eq=False)
class Pool:
    """`members` are person indices. Those with responses come first, and have a `weight`.

    The weights sum to Kish's effective sample size, so that the posterior varies as weighted estimates do.
    """

    members: np.ndarray
    terms: ModelTerms
    rng: np.random.Generator
    weight: np.ndarray
    #: The mean weight in each person's cluster.
    cluster_weight: np.ndarray

    @property
    def tested_count(self) -> int:
        return len(self.weight)

    @property
    def has_terms(self) -> bool:
        return bool(self.terms.mean or self.terms.clusters)

    def shrink_untested_terms(self, has_responses: np.ndarray) -> Pool:
        """Estimate the scale of each unshrunk term that has a level without responses on some ability.

        Under a fixed wide prior, the effect of a booklet on a domain that it omits would be arbitrary.
        `has_responses` is members × abilities.
        """

        def shrink_term(term: Term) -> Term:
            if term.block != Block.UNSHRUNK or term.codes is None:
                return term
            is_large = np.bincount(term.codes) >= _MIN_REPORTED_LEVEL_SIZE
            is_tested = all(np.bincount(term.codes, column)[is_large].all() for column in has_responses.T)
            return term if is_tested else term._replace(block=Block.INDEPENDENT)

        return replace(self, terms=self.terms._replace(mean=list(map(shrink_term, self.terms.mean))))


@dataclass(frozen=True, eq=False)
class Conditioning:
    """The conditioning variables: the model's `groups` and `cluster_factors`, `columns`, and the survey."""

    model_data: ModelData
    groups: Sequence[Any]
    #: The columns of each factor.
    cluster_factors: Sequence[Sequence[Any]]
    columns: Sequence[Any]
    #: Whether the persons are other than the fitted ones.
    is_new: bool

    @property
    def is_redundant(self) -> bool:
        """Whether there is nothing to condition on beyond what the fit has estimated."""
        return not (self.columns or self.model_data.has_survey or self.is_new)

    def create_pools(
        self,
        pattern: np.ndarray,
        provisional_score: np.ndarray,
        uncertainty: np.ndarray,
        rng: np.random.Generator,
    ) -> list[Pool]:
        """Arguments are by person. `uncertainty` is the ratio of posterior to prior variance."""
        model_data, is_tested = self.model_data, self.model_data.weight > 0
        persons, design = model_data.data.persons, model_data.data.design
        series = [persons[name] for name in self.columns]
        check_memory_limit(
            f"Conditioning {len(persons):,} persons on {len(self.columns):,} columns",
            len(persons) * sum(4 if column.dtype.kind == "f" else 2 for column in series),
            "Name fewer columns, or draw the values of some groups at a time, by passing them as `data=`.",
        )
        columns = list(map(Column.from_series, series))
        self._warn_of_untested_levels(columns, is_tested)
        group = model_data.covariates.person_groups
        units = [factorize_groups(persons[list(names)], sort=False)[0] for names in self.cluster_factors]
        units += [design.unit] if design is not None and design.clustered else []
        labels = [column.codes for column in columns if column.is_label]
        clusters = units + [codes for codes in labels if codes.max() >= MAX_LEVELS]
        pool = self._assign_pools(
            group, clusters, provisional_score.reshape(len(group), -1).mean(axis=1), is_tested
        )

        def create_pool(task: tuple[np.ndarray, np.random.Generator]) -> Pool:
            members, pool_rng = task
            tested = members[is_tested[members]]
            codes = pd.factorize(group[members])[0]
            encoded = [
                encode_column(column.select_rows(members), len(tested), pool_rng) for column in columns
            ]
            covariates = [covariate for covariate in encoded if covariate is not None]
            terms = select_terms(
                Covariate(Term(Block.MAIN, codes)) if codes.any() else None,
                covariates,
                _find_distinct_units([unit[members] for unit in units], covariates),
                provisional_score[tested],
                uncertainty[members],
                pool_rng,
            )
            weight = model_data.weight[tested]
            scaled_weight = cluster_weight = _scale_weights(weight, codes[: len(tested)])
            if terms.clusters:
                cluster = terms.clusters[0].codes
                assert cluster is not None
                cluster_mean = pd.Series(weight).groupby(cluster[: len(tested)]).transform("mean").to_numpy()
                cluster_weight = _scale_weights(cluster_mean, codes[: len(tested)])
            return Pool(members, terms, pool_rng, scaled_weight, cluster_weight)

        # The persons are ordered by group and pattern, for cache locality. Sorting unique keys needs no
        # stable algorithm, which is several times slower.
        order = np.sort(pattern * np.int64(len(group)) + np.arange(len(group))) % len(group)
        order = order[np.lexsort((group[order], ~is_tested[order], pool[order]))]
        members = np.split(order, np.bincount(pool).cumsum()[:-1])
        return map_parallel(create_pool, list(zip(members, rng.spawn(len(members)), strict=True)))

    def _assign_pools(
        self,
        group: np.ndarray,
        clusters: Sequence[np.ndarray],
        provisional_score: np.ndarray,
        is_tested: np.ndarray,
    ) -> np.ndarray:
        """Split by each group column, unless that would separate persons who share a cluster effect."""
        pool = group
        if group.any() and clusters:
            group_mean = np.bincount(group, provisional_score * is_tested) / np.maximum(
                np.bincount(group, is_tested), 1
            )
            residual = (provisional_score - group_mean[group]) * is_tested
            pool = np.zeros_like(group)
            for name in self.groups:
                codes = Column.from_series(self.model_data.data.persons[name]).codes
                if not any(_is_effect_shared(cluster, codes, residual) for cluster in clusters):
                    pool = cross_classify_codes(pool, codes)
        size = np.bincount(pool, is_tested)
        is_small, shared_pool = size < MIN_POOL_SIZE, -1
        if self.columns and size[is_small].sum() < MIN_POOL_SIZE and not is_small.all():
            # The small groups total fewer than `MIN_POOL_SIZE` persons, so they are merged into the smallest
            # other pool.
            shared_pool = int(np.argmin(np.where(is_small, np.inf, size)))
        return pd.factorize(np.where(is_small[pool], shared_pool, pool))[0]

    def _warn_of_untested_levels(self, columns: Sequence[Column], is_tested: np.ndarray) -> None:
        if is_tested.all() or not is_tested.any():
            return
        for name, (codes, *_) in zip(self.columns, columns, strict=True):
            is_untested = np.bincount(codes, is_tested) == 0
            is_untested &= np.bincount(codes) >= _MIN_REPORTED_LEVEL_SIZE
            if codes.max() < MAX_LEVELS and is_untested.any():
                levels = self.model_data.data.persons[name][is_untested[codes]].unique()
                warn(
                    f"No person with the level {format_labels(levels)} of {format_labels([name])} has "
                    "responses, so their values follow the distribution of the other levels. Exclude them "
                    "from comparisons."
                )


def _is_effect_shared(cluster: np.ndarray, group: np.ndarray, residual: np.ndarray) -> bool:
    """Whether a cluster's residuals agree across groups, as within a school but not across countries."""
    cell = cross_classify_codes(cluster, group)
    sums, cluster_of_cell = np.bincount(cell, residual), np.zeros(cell.max() + 1, int)
    cluster_of_cell[cell] = cluster
    first, second, fourth = (np.bincount(cluster_of_cell, sums**power) for power in (1, 2, 4))
    # The sum of products over pairs of cells, against its SD under random signs.
    return bool(
        np.sum(first**2 - second) > _SHARED_CLUSTER_Z * np.sqrt(2 * abs(np.sum(second**2 - fourth))) + 1e-6
    )


def _find_distinct_units(units: Sequence[np.ndarray], covariates: Sequence[Covariate]) -> list[Term]:
    """Return the sampling units as terms, without duplicates of a column or an earlier unit."""
    known = [covariate.main.codes for covariate in covariates if covariate.is_cluster]
    terms = []
    for unit in units:
        codes = pd.factorize(unit)[0]
        if codes.any() and not any(other is not None and is_same_partition(codes, other) for other in known):
            known.append(codes)
            terms.append(Term(Block.INDEPENDENT, codes))
    return terms


def _scale_weights(weight: np.ndarray, group: np.ndarray) -> np.ndarray:
    return weight * np.bincount(group, weight)[group] / np.bincount(group, weight**2)[group]
