"""The Rasch likelihood by sum scores, with analytic derivatives in the cluster effects and the intercepts.

A cluster is a level of the random effect on the mean of ability, such as a school.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy import sparse
from scipy.special import logit

from bayesirt.core import LatentVariableModel
from bayesirt.estimation.laplace.bordered_hessian import BorderedHessian
from bayesirt.estimation.laplace.implicit_information import MAX_EXPLICIT_LEVEL_COUNT, InformationBuilder
from bayesirt.estimation.laplace.integral import LikelihoodPoint, ParameterVectors
from bayesirt.estimation.laplace.item_information import compute_item_information
from bayesirt.estimation.laplace.node_sums import NodeSums, create_integrator
from bayesirt.latent import Normal
from bayesirt.latent.normal import compute_normal_log_weights
from bayesirt.parameters import GaussianSite, Independent, RandomEffect
from bayesirt.quadrature import Grid
from bayesirt.quadrature.interpolated_grid import InterpolatedGrid

_INITIAL_RESIDUAL_SD = 0.85
# The approximate ratio of an item's intercept to the logit of its proportion correct.
_ATTENUATION = 1.2


def is_random_item_rasch(model: LatentVariableModel) -> bool:
    """Return whether `RaschLikelihood` is the conditional likelihood of `model`."""
    effects, distribution, curves = model.effects, model.distribution, model.measurement.virtual_items
    targets = [term.target for term in effects.random_terms]
    if effects.is_general or targets not in (["intercept"], ["mean", "intercept"]):
        return False
    *cluster_terms, item_term = effects.random_terms
    return bool(
        model.measurement.slope_codes is not None
        and curves.score_count == 2
        and np.all(curves.fixed_values["slope"] == 1)
        and not item_term.columns
        and item_term.levels.equals(curves.labels)
        and item_term.level_table is not None
        and all(term.level_table is None for term in cluster_terms)
        and all(term.target in ("mean", "intercept") for term in effects.fixed_terms)
        and isinstance(distribution, Normal)
        and not distribution.group_columns
        and not distribution.mean.free_count
        and not model.measurement.has_uncertain_anchors
    )


@dataclass(frozen=True, eq=False)
class RaschLikelihood:
    """A `ConditionalLikelihood` whose levels are the clusters, if any, and then the items."""

    model: LatentVariableModel
    grid: Grid

    @property
    def level_variables(self) -> dict[str, RandomEffect]:
        terms = self.model.effects.random_terms
        return {term.name: term for term in terms} | dict.fromkeys(["intercept", "difficulty"], terms[-1])

    def bind_parameters(
        self, parameters: ParameterVectors, coefficients: np.ndarray
    ) -> Callable[[np.ndarray], LikelihoodPoint]:
        distribution = get_normal_distribution(self.model)
        fixed_mean = distribution.mean.fixed_values + self._predictor_matrix @ coefficients
        return partial(self._evaluate_likelihood, fixed_mean, parameters[distribution.sd][0])

    def _evaluate_likelihood(
        self, fixed_mean: np.ndarray, sd: float, level_values: np.ndarray
    ) -> LikelihoodPoint:
        """`fixed_mean` is the mean of ability by covariate pattern, without the cluster effect."""
        cluster_count, nodes = self._cluster_count, self._nodes
        cluster_effect, intercept = np.split(level_values, [cluster_count])
        mean = fixed_mean + cluster_effect[self._cluster_index] if cluster_count else fixed_mean
        log_weights = compute_normal_log_weights(nodes, mean, np.full(len(mean), sd))
        sums = self._integrate_abilities(intercept, log_weights)
        person_counts = sums.person_counts
        prior_mean = np.exp(log_weights) @ nodes
        mean_gradient = (person_counts @ nodes - person_counts.sum(axis=1) * prior_mean) / sd**2
        cluster_gradient = np.bincount(self._cluster_index, mean_gradient, cluster_count)[:cluster_count]
        return LikelihoodPoint(
            sums.loglik,
            np.concatenate([cluster_gradient, sums.item_gradient]),
            lambda: mean_gradient @ self._predictor_matrix,
            partial(self._compute_hessian, sums, log_weights, sd),
        )

    def _compute_hessian(self, sums: NodeSums, log_weights: np.ndarray, sd: float) -> BorderedHessian:
        """Apply Louis's identity: the expected information minus the posterior variance of the score."""
        plan, nodes, cluster_count = sums.plan, self._nodes, self._cluster_count
        posterior = np.zeros((len(plan.group), len(nodes)))
        plan.compute_loglik(sums.log_table, log_weights, add_to=posterior)
        cluster_index = self._cluster_index[plan.group]
        prior_variance = _compute_variances(np.exp(log_weights), nodes)[plan.group]
        variance_reduction = np.maximum(prior_variance - _compute_variances(posterior, nodes), 0)
        diagonal = np.bincount(cluster_index, plan.weight * variance_reduction, cluster_count)
        diagonal = diagonal[:cluster_count] / sd**4
        moments = sums.probability, sums.probability * (1 - sums.probability)
        if isinstance(self.grid, InterpolatedGrid) or len(sums.probability) > MAX_EXPLICIT_LEVEL_COUNT:
            start = self.model.effects.coefficient_count
            design = self._mean_design[plan.group][:, start : start + cluster_count]
            return BorderedHessian(
                diagonal,
                *self._information_builder.compute_information(
                    moments, (plan, sums.log_table, log_weights), posterior, nodes / sd**2, design
                ),
            )
        border, dense = compute_item_information(
            self.model, moments, posterior, nodes[None], self._cluster_index
        )
        # The last clusters of a layout may have no persons.
        border = np.pad(border, ((0, max(cluster_count - len(border), 0)), (0, 0)))
        return BorderedHessian(diagonal, border[:cluster_count] / sd**2, dense)

    @cached_property
    def _information_builder(self) -> InformationBuilder:
        data = self.model.reduced_data.data
        return InformationBuilder(data.cells, self.grid, np.arange(data.n_items), data.n_items)

    @cached_property
    def _integrate_abilities(self) -> Callable[[np.ndarray, np.ndarray], NodeSums]:
        return create_integrator(self.model, self.grid)

    @cached_property
    def _nodes(self) -> np.ndarray:
        return self.grid.nodes

    @cached_property
    def _cluster_count(self) -> int:
        return sum(len(term.levels) for term in self.model.effects.random_terms[:-1])

    @cached_property
    def _cluster_index(self) -> np.ndarray:
        """The cluster index of each covariate pattern, or 0 in a model without clusters."""
        start = self.model.effects.coefficient_count
        indicators = self._mean_design[:, start : start + self._cluster_count]
        return (indicators @ np.arange(self._cluster_count)).astype(int)

    @cached_property
    def _predictor_matrix(self) -> np.ndarray:
        """The matrix that maps the coefficients to the mean of each covariate pattern."""
        return self._mean_design[:, : self.model.effects.coefficient_count].toarray()

    @property
    def _mean_design(self) -> sparse.csr_array:
        covariates = self.model.model_data.covariates
        shape = len(covariates.group), self.model.effects.coefficient_count + self._cluster_count
        return covariates.designs.get("mean", sparse.csr_array(shape))


def get_normal_distribution(model: LatentVariableModel) -> Normal:
    assert isinstance(model.distribution, Normal)
    return model.distribution


def compute_classical_start(model: LatentVariableModel) -> tuple[dict[Independent, float], GaussianSite]:
    """Return initial values of some parameters, and the items' sites, from the proportions correct."""
    counts, effects = model.data.category_counts, model.effects
    proportion = (counts[:, 1] + 0.5) / (counts.sum(axis=1) + 1)
    intercept = _ATTENUATION * logit(proportion)
    information = counts.sum(axis=1) * proportion * (1 - proportion)
    initial_values = {
        get_normal_distribution(model).sd: _INITIAL_RESIDUAL_SD,
        effects.random_terms[-1].sd: max(intercept.std(), 0.1),
    }
    for term in effects.fixed_terms:
        if term.target == "intercept" and term.coding is None:
            initial_values[term.coefficients] = intercept.mean()
    padding = sum(len(term.levels) for term in effects.random_terms[:-1]), 0
    return initial_values, GaussianSite(
        np.pad(information, padding), np.pad(information * intercept, padding)
    )


def _compute_variances(weights: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    return weights @ nodes**2 - (weights @ nodes) ** 2
