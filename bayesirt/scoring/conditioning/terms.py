"""Selection of the terms of the conditioning model: main effects, components, interactions and clusters."""

from collections.abc import Sequence
from functools import reduce
from itertools import combinations
from typing import NamedTuple

import numpy as np

from bayesirt.scoring.conditioning.covariates import (
    MAX_LEVELS,
    Covariate,
    compute_components,
    cross_classify_codes,
    is_same_partition,
)
from bayesirt.scoring.conditioning.regression import Block, Term

_MIN_COLUMNS_FOR_COMPONENTS = 10
# Interactions use this many unshrunk columns, and the same number of the most predictive other columns.
_LEADING_COLUMN_COUNT = 4
# Each unshrunk parameter adds variance to the plausible values. With at most 0.15·√n / (missing information)
# parameters, that bias is small relative to the standard error of the variance.
_UNSHRUNK_BUDGET = 0.15
_MIN_SIGNIFICANT_CHI_SQUARE = 15
_SLOPE_FACTOR_COUNT = 2
_IDENTIFIER_Z = 4


class ModelTerms(NamedTuple):
    """The terms of the mean (person-level and cluster-level) and of the log variance.

    `unshrunk_count` is the number of unshrunk parameters. With several abilities, the slopes between them
    differ by the levels of `slope_factors`.
    """

    mean: list[Term]
    clusters: list[Term]
    log_variance: list[Term]
    unshrunk_count: int
    slope_factors: list[np.ndarray]


def select_terms(
    group: Covariate | None,
    covariates: Sequence[Covariate],
    units: Sequence[Term],
    provisional_score: np.ndarray,
    uncertainty: np.ndarray,
    rng: np.random.Generator,
) -> ModelTerms:
    """`provisional_score` covers the persons with responses, and `uncertainty` all persons.

    If `provisional_score` has a column for each ability, a term counts by its largest effect.
    """
    clusters = [*units, *(covariate.main for covariate in covariates if covariate.is_cluster)]
    columns = [covariate for covariate in covariates if not covariate.is_cluster]
    identifier = _find_identifier(columns, clusters, provisional_score)
    clusters += identifier
    budget = _UNSHRUNK_BUDGET * np.sqrt(len(provisional_score)) / max(uncertainty.mean(), 0.15)
    # Categorical columns have priority in `budget`, because they are the usual reporting groups.
    prioritised, remaining = _split_by_budget(
        sorted(columns, key=lambda covariate: covariate.main.codes is None), budget
    )
    score = {covariate: _score_term(covariate.main, provisional_score) for covariate in columns}
    remaining.sort(key=lambda covariate: -score[covariate])
    # Shrinkage would only bias the strongest effects, so those have a separate budget.
    significant_count = sum(score[covariate] > _MIN_SIGNIFICANT_CHI_SQUARE for covariate in remaining)
    significant, over_budget = _split_by_budget(remaining[:significant_count], budget)
    unshrunk, shrunk = (
        [c.main for c in part]
        for part in (prioritised + significant, over_budget + remaining[significant_count:])
    )
    others = [
        c.main for c in sorted(prioritised[_LEADING_COLUMN_COUNT:] + remaining, key=lambda c: -score[c])
    ]
    leading = [c.main for c in prioritised[:_LEADING_COLUMN_COUNT]] + others[:_LEADING_COLUMN_COUNT]
    interactions = [_build_interaction(*pair) for pair in combinations(leading, 2)]
    factors = [term for term in leading if term.codes is not None][:_LEADING_COLUMN_COUNT]
    if group is not None:
        interactions += [
            _build_interaction(group.main, term) for term in leading + others[_LEADING_COLUMN_COUNT:]
        ]
        factors.insert(0, group.main)
        (clusters if group.is_cluster else unshrunk).insert(0, group.main)
    if len(factors) > 2:
        interactions.append(reduce(_build_interaction, factors))

    mean = _assign_block(unshrunk, Block.UNSHRUNK)
    if len(columns) >= _MIN_COLUMNS_FOR_COMPONENTS:
        mean += compute_components([covariate.main for covariate in columns], len(uncertainty), rng)
    mean += shrunk + [t for c in covariates for t in c.extra if not any(t is other for other in identifier)]
    # A unit inferred from replicate weights may contain schools of several countries, so clusters are crossed
    # with `factors`.
    cluster_cells = [_build_interaction(cluster, factor) for cluster in clusters for factor in factors]
    return ModelTerms(
        mean + [term for term in interactions if _is_estimable(term, clusters)],
        _assign_block(clusters, Block.INDEPENDENT)
        + [term for term in cluster_cells if _is_estimable(term, clusters)],
        _assign_block(unshrunk, Block.INDEPENDENT) + _assign_block(shrunk, Block.NONLINEAR),
        sum(covariate.parameter_count for covariate in prioritised + significant),
        [term.codes for term in factors[:_SLOPE_FACTOR_COUNT] if term.codes is not None],
    )


def _find_identifier(
    columns: Sequence[Covariate], clusters: Sequence[Term], provisional_score: np.ndarray
) -> list[Term]:
    """Return the effects by value of at most one numeric column that acts as a cluster, such as school ids.

    Its values must explain twice what its other terms do, and significantly more than `clusters` do.
    """
    cluster_score = max((_score_term(term, provisional_score) for term in clusters), default=0.0)
    best, best_score = [], -np.inf
    for column in columns:
        for term in column.extra:
            if term.codes is None or (level_count := term.codes.max() + 1) <= MAX_LEVELS:
                continue
            smooth_score = max(_score_term(t, provisional_score) for t in column.extra if t is not term)
            threshold = max(2 * smooth_score, cluster_score) + _IDENTIFIER_Z * np.sqrt(2 * level_count)
            if (score := _score_term(term, provisional_score)) > max(threshold, best_score):
                best, best_score = [term], score
    return best


def _split_by_budget(
    covariates: Sequence[Covariate], budget: float
) -> tuple[list[Covariate], list[Covariate]]:
    """Return the covariates whose parameters fit in `budget`, in order, and the others."""
    selected, excluded = [], []
    for covariate in covariates:
        if covariate.parameter_count <= budget:
            budget -= covariate.parameter_count
            selected.append(covariate)
        else:
            excluded.append(covariate)
    return selected, excluded


def _assign_block(terms: Sequence[Term], block: Block) -> list[Term]:
    return [term._replace(block=block) for term in terms]


def _build_interaction(first: Term, second: Term) -> Term:
    codes = [term.codes for term in (first, second) if term.codes is not None]
    multipliers = [term.multiplier for term in (first, second) if term.multiplier is not None]
    return Term(
        Block.INTERACTION,
        reduce(cross_classify_codes, codes) if codes else None,
        reduce(np.multiply, multipliers) if multipliers else None,
    )


def _is_estimable(term: Term, clusters: Sequence[Term]) -> bool:
    """Return False if the mean cell size is below 2, or if `term` duplicates a cluster variable."""
    if term.codes is None or term.multiplier is not None:
        return True
    return bool(2 * term.codes.max() < len(term.codes)) and not any(
        codes is not None and is_same_partition(codes, term.codes) for _, codes, _ in clusters
    )


def _score_term(term: Term, provisional_score: np.ndarray) -> float:
    """Return the χ² statistic of `term` against `provisional_score`, minus its degrees of freedom."""
    if provisional_score.ndim > 1:
        return max(_score_term(term, column) for column in provisional_score.T)
    if len(provisional_score) < 2 or not provisional_score.std():
        return 0.0
    standardised = (provisional_score - provisional_score.mean()) / provisional_score.std()
    if term.codes is None:
        assert term.multiplier is not None
        return float(
            (term.multiplier[: len(provisional_score)] @ standardised) ** 2 / len(provisional_score) - 1
        )
    codes = term.codes[: len(provisional_score)]
    return float(
        np.sum(np.bincount(codes, standardised) ** 2 / np.maximum(np.bincount(codes), 1)) - codes.max()
    )
