"""Correlations between the random effects of one factor, with an LKJ prior."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt

from bayesirt.errors import ModelError
from bayesirt.parameters.correlations import CORRELATION, build_cholesky_factor, compute_partial_correlations
from bayesirt.parameters.graph import GraphContext, GraphDeclaration, Tensor
from bayesirt.parameters.independent import Independent
from bayesirt.parameters.prior import Prior
from bayesirt.parameters.terms import RandomEffect
from bayesirt.parameters.variables import ReportedVariable


@dataclass(frozen=True, eq=False)
class EffectCorrelation:
    """The correlation matrix of `terms`, which have the same levels and are adjacent in `Effects`."""

    name: str
    terms: Sequence[RandomEffect]
    concentration: float

    @classmethod
    def from_priors(cls, name: str, terms: Sequence[RandomEffect], priors: Mapping[str, Prior]) -> Self:
        prior = priors.get(name, CORRELATION.prior)
        settings = dict(prior.settings)
        if prior.distribution != "Beta" or settings.get("alpha", 0) != settings.get("beta"):
            raise ModelError(f'The prior for {name!r} must be like Prior("Beta", alpha=2, beta=2): LKJ(2).')
        return cls(name, terms, settings["alpha"])

    @cached_property
    def pairs(self) -> list[tuple[RandomEffect, RandomEffect]]:
        return list(combinations(self.terms, 2))

    @cached_property
    def labels(self) -> pd.Index:
        names = [f"{first.description}, {second.description}" for first, second in self.pairs]
        return pd.Index(names, name=f"{self.name.removeprefix('correlation_')}_pair")

    @cached_property
    def partial_correlations(self) -> list[Independent]:
        """The partial correlation of each pair. Under the LKJ prior these are independent."""
        shapes = self.concentration + (len(self.terms) - 2 - np.triu_indices(len(self.terms), 1)[0]) / 2
        return [
            Independent(
                self.name,
                CORRELATION,
                Prior("Beta", alpha=shape, beta=shape),
                np.full(1, np.nan),
                self.labels[[k]],
            )
            for k, shape in enumerate(shapes.tolist())
        ]

    def describe_variable(self) -> ReportedVariable:
        is_reflected = [(a.reflection_point is None) != (b.reflection_point is None) for a, b in self.pairs]
        return ReportedVariable(self.labels, True, (-1, 1), np.where(is_reflected, 0.0, np.nan))

    def compute_free_values(self, values: np.ndarray | None) -> list[np.ndarray | None]:
        """Return the value of each of `partials`, from correlations along the last axis."""
        if values is None:
            return [None] * len(self.pairs)
        free_values = (1 + compute_partial_correlations(values)) / 2
        return list(np.split(free_values, len(self.pairs), axis=-1))


def declare_correlation_inputs(
    declaration: GraphDeclaration, terms: Sequence[RandomEffect], blocks: Sequence[EffectCorrelation]
) -> None:
    """Add the layout of one block-diagonal correlation matrix over all `terms`, of size at least 1."""
    size, level_counts = max(len(terms), 1), np.array([len(term.levels) for term in terms], int)
    pairs = np.array([[terms.index(term) for term in pair] for block in blocks for pair in block.pairs], int)
    first, second = pairs.reshape(-1, 2).T.copy()
    level_index = np.arange(level_counts.sum()) - np.repeat(
        level_counts.cumsum() - level_counts, level_counts
    )
    width = int(level_counts.max(initial=1))
    declaration.add_inputs(
        "effect_correlation",
        first=first,
        second=second,
        lower_index=second * size + first,
        identity=np.eye(size),
        lower_mask=np.tri(size, k=-1),
        table_index=np.repeat(np.arange(len(terms)), level_counts) * width + level_index,
        empty_table=np.zeros(size * width),
    )


def build_correlation_factor(context: GraphContext, free_values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Cholesky factor of the matrix over all terms, and the correlation of each pair."""
    inputs = context.get_inputs("effect_correlation")
    identity = inputs["identity"]
    partials = pt.zeros_like(identity).ravel()[inputs["lower_index"]].set(2 * free_values - 1)
    factor = build_cholesky_factor(partials.reshape(identity.shape), inputs["lower_mask"], identity)
    return factor, (factor[inputs["first"]] * factor[inputs["second"]]).sum(axis=1)


def multiply_by_level(context: GraphContext, matrix: Tensor, vector: Tensor) -> Tensor:
    """Multiply the terms' elements of `vector` at each level by `matrix`."""
    inputs = context.get_inputs("effect_correlation")
    table = inputs["empty_table"][inputs["table_index"]].set(vector).reshape((matrix.shape[0], -1))
    return pt.dot(matrix, table).ravel()[inputs["table_index"]]
