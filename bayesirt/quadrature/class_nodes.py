"""The sum over latent classes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from scipy.special import log_softmax

from bayesirt.latent.class_shares import PATTERN_LOG_SHARES
from bayesirt.latent.classes import ClassDistribution
from bayesirt.parameters import GraphDeclaration
from bayesirt.quadrature.base import Integrand, NodeTable, Quadrature, SymbolicIntegrand, add_node_sum
from bayesirt.quadrature.grid import COARSENING_FACTOR, Grid, choose_grid, is_grid_accurate, read_grid


@dataclass(frozen=True)
class ClassNodes(Quadrature[ClassDistribution]):
    """One node for each class, or a `grid` in SDs from each class's location. Nodes are grouped by class."""

    class_count: int
    grid: Grid | None = None

    def __str__(self) -> str:
        return repr(self.grid or self)

    @property
    def node_count(self) -> int:
        return self.class_count * len(self.standard_nodes)

    @cached_property
    def standard_nodes(self) -> np.ndarray:
        """The nodes within a class."""
        return self.grid.nodes if self.grid else np.zeros(1)

    @cached_property
    def standard_log_weights(self) -> np.ndarray:
        return log_softmax(-(self.standard_nodes**2) / 2)

    def declare_inputs(self, declaration: GraphDeclaration, integrand: Integrand) -> None:
        declaration.inputs |= {"nodes": self.standard_nodes, **integrand.model_data.graph_inputs}
        if self.grid:
            declaration.inputs["log_weights"] = self.standard_log_weights

    def add_likelihood(self, integrand: SymbolicIntegrand[ClassDistribution]) -> None:
        inputs, log_weights = integrand.context.inputs, integrand.latent[PATTERN_LOG_SHARES]
        if self.grid:
            log_weights = pt.flatten(log_weights[..., None] + inputs["log_weights"], 2)
        abilities = integrand.distribution.build_curve_abilities(integrand.latent, inputs["nodes"])
        add_node_sum(integrand.context, integrand.build_log_table(abilities), log_weights)

    def compute_node_table(self, integrand: Integrand[ClassDistribution]) -> NodeTable:
        distribution, values = integrand.distribution, integrand.values
        nodes = values["location"][:, None] + np.outer(
            distribution.get_class_sds(values), self.standard_nodes
        )
        log_shares = distribution.shares.compute_log_shares(values, integrand.model_data.covariates)
        log_weights = (log_shares[..., None] + self.standard_log_weights).reshape(-1, nodes.size)
        return NodeTable(nodes.ravel(), self._compute_log_table(integrand), log_weights)

    def compute_score_probabilities(self, integrand: Integrand[ClassDistribution]) -> np.ndarray:
        """Return the probability of each score within each class: scores × items × classes."""
        shape = integrand.measurement.score_count, -1, self.class_count, len(self.standard_nodes)
        probabilities = np.exp(self._compute_log_table(integrand).reshape(shape))
        return probabilities @ np.exp(self.standard_log_weights) if self.grid else probabilities[..., 0]

    def is_accurate(self, integrand: Integrand, tolerance_factor: float) -> bool:
        loglik = partial(self._compute_loglik_on_grid, integrand)
        return not self.grid or is_grid_accurate(
            loglik, integrand.model_data.plan.weight, self.grid, tolerance_factor
        )

    def refine_nodes(self, integrand: Integrand, may_coarsen: bool = False) -> Self:
        if not self.grid:
            return self
        loglik, weight = partial(self._compute_loglik_on_grid, integrand), integrand.model_data.plan.weight
        spacing = self.grid.spacing * (COARSENING_FACTOR if may_coarsen else 1)
        return replace(self, grid=choose_grid(loglik, weight, np.zeros(1), np.ones(1), spacing))

    def halve_spacing(self) -> Self:
        return replace(self, grid=self.grid.halve_spacing()) if self.grid else self

    def to_attributes(self) -> dict[str, Any]:
        return self.grid.to_attributes() if self.grid else {}

    def restore_from_attributes(self, attributes: Mapping[Any, Any], integrand: Integrand) -> Self:
        return replace(self, grid=read_grid(attributes)) if self.grid else self

    def _compute_log_table(self, integrand: Integrand[ClassDistribution]) -> np.ndarray:
        abilities = integrand.distribution.compute_curve_abilities(integrand.values, self.standard_nodes)
        return integrand.measurement.compute_log_table(integrand.values, abilities)

    def _compute_loglik_on_grid(self, integrand: Integrand, grid: Grid) -> np.ndarray:
        return replace(self, grid=grid).compute_loglik(integrand)
