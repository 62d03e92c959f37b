"""Quadrature over a general factor and, given that, over each dimension separately."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayesirt.data import Responses
from bayesirt.latent import ModelData
from bayesirt.latent.multivariate_normal import MultivariateNormal
from bayesirt.likelihood.two_tier import TwoTierLikelihood, TwoTierPlan
from bayesirt.parameters import GraphDeclaration, Values
from bayesirt.quadrature.base import Quadrature, SymbolicIntegrand
from bayesirt.quadrature.block_grid import FactorIntegrand
from bayesirt.quadrature.expectation_propagation import ExpectationPropagation
from bayesirt.quadrature.interpolated_grid import is_long_test
from bayesirt.quadrature.normal_nodes import WeightedNodes, get_normal_nodes
from bayesirt.quadrature.segments import MAX_TOTAL_ERROR, get_segment_plan

#: The multiple of a rule's size with which its error at the centre is estimated.
REFERENCE_SIZE_FACTOR = 8
# Larger slopes, which occur before convergence, are clipped when the nodes are placed.
_MAX_SLOPE = 4
# Posterior moments need more nodes than the likelihood.
_SCORING_SIZE_FACTOR, _SCORING_TOLERANCE, _MAX_SCORING_SIZE = 4, 0.002, 2**16
# From this many steps in all items, or this many for each item, the table of curves dominates the cost.
_MAX_STEP_COUNT, _MAX_MEAN_STEP_COUNT = 500, 20


@dataclass(frozen=True, eq=False)
class TwoTier(Quadrature[MultivariateNormal]):
    """About `size` nodes on a general and a specific axis, for one population of uncorrelated dimensions.

    The `NodePlacement` estimator selects the nodes, and checks the accuracy. `compute_loglik` subtracts the
    rule's error at the values `centre`, which is about the same at any draw.
    """

    size: int
    #: The SD of a typical person's posterior on each axis.
    posterior_sd: Sequence[float] = (1.0, 1.0)
    centre: Values | None = field(default=None, repr=False)
    _corrections: WeakKeyDictionary[ModelData, np.ndarray] = field(
        default_factory=WeakKeyDictionary, init=False, repr=False
    )

    @property
    def node_count(self) -> int:
        return self.size

    def with_size(self, size: int) -> Self:
        return replace(self, size=size)

    def place_nodes(self, integrand: FactorIntegrand) -> Self:
        """Return the rule whose axes suit the information in `integrand`."""
        model_data, blocks = integrand.model_data, _get_item_blocks(integrand)
        counts = model_data.data.category_counts
        scores, respondent_counts = np.arange(counts.shape[1]), np.maximum(counts.sum(axis=1), 1)
        variance = counts @ scores**2 / respondent_counts - (counts @ scores / respondent_counts) ** 2
        slopes = integrand.distribution.factor_loadings.compute_slope_matrix(integrand.values)
        weights = np.clip(slopes, -_MAX_SLOPE, _MAX_SLOPE) @ _compute_tier_weights(integrand)
        general, specific = weights.T * np.sqrt(np.maximum(variance, 0))
        respondent_share = respondent_counts / max(np.count_nonzero(model_data.response_counts), 1)
        specific_precision = 1 + np.bincount(blocks, specific**2)
        # Integrating out the specific factors gives the Schur complement.
        cross_terms = np.bincount(blocks, np.sqrt(respondent_share) * general * specific)
        information = respondent_share @ general**2 - np.sum(cross_terms**2 / specific_precision)
        posterior_sd = np.array([1 + max(information, 0), specific_precision.max()]) ** -0.5
        return replace(self, posterior_sd=posterior_sd.tolist(), centre=None)

    def declare_inputs(self, declaration: GraphDeclaration, integrand: FactorIntegrand) -> None:
        general, specific = self._get_axis_nodes()
        declaration.inputs |= {"nodes": self._build_product_nodes(), "log_weights": general.log_weights}
        declaration.add_inputs(
            "plan", specific_log_weights=specific.log_weights, **_get_plan(integrand).arrays
        )

    def add_likelihood(self, integrand: SymbolicIntegrand[MultivariateNormal]) -> None:
        inputs, plan = integrand.context.inputs, integrand.context.get_inputs("plan").values()
        nodes, correlation = inputs["nodes"], integrand.latent["general_correlation"][:, None]
        abilities = integrand.latent["sd"][:, None] * (
            correlation * nodes[0] + pt.sqrt(1 - correlation**2) * nodes[1]
        )
        node = TwoTierLikelihood().make_node(
            integrand.build_log_table(abilities), inputs["log_weights"], *plan
        )
        pm.Potential("responses", node.outputs[0])

    def compute_uncorrected_loglik(self, integrand: FactorIntegrand) -> np.ndarray:
        """Return each pattern's log-likelihood as the graph computes it."""
        log_weights = (axis.log_weights for axis in self._get_axis_nodes())
        return _get_plan(integrand).compute_loglik(self._compute_log_tables(integrand), *log_weights)

    def locate_pattern_weights(self, integrand: FactorIntegrand) -> tuple[str, slice]:
        return "plan.outer.weight", slice(None)

    def compute_posterior_moments(self, integrand: FactorIntegrand) -> np.ndarray:
        plan, log_tables = _get_plan(integrand), self._compute_log_tables(integrand)
        (general, general_log_weights), (specific, specific_log_weights) = self._get_axis_nodes()
        posterior = np.zeros((len(plan.outer.group), len(general)))
        plan.compute_loglik(log_tables, general_log_weights, specific_log_weights, add_to=posterior)
        # The posterior means of s, g·s and s² − 1, which are all 0 for a block without responses.
        segment_moments = np.zeros((3, len(plan.segment_pattern)))
        for index, log_table in enumerate(log_tables):
            conditional = np.zeros((len(plan.inner.group), len(specific)))
            plan.inner.compute_loglik(log_table, specific_log_weights, add_to=conditional)
            means = np.stack([specific, general[index] * specific, specific**2 - 1]) @ conditional.T
            segment_moments += means[:, plan.inner.pattern] * posterior[plan.segment_pattern, index]
        distribution = integrand.distribution
        # Column 0 is the general factor. Its specific weight is 0, so it can absorb the unassigned items.
        moments = np.zeros((3, len(posterior), column_count := len(distribution.ability_labels)))
        moments[:, plan.segment_pattern, (plan.segment_block + 1) % column_count] = segment_moments
        weights = _compute_tier_weights(integrand)
        general_weight, specific_weight = (
            np.vstack([[1, 0], weights]) if distribution.loading else weights
        ).T
        mean = np.outer(posterior @ general, general_weight) + specific_weight * moments[0]
        mean_square = (
            np.outer(posterior @ general**2, general_weight**2)
            + 2 * general_weight * specific_weight * moments[1]
            + specific_weight**2 * (moments[2] + 1)
        )
        return np.stack([mean, mean_square])

    def compute_loglik(self, integrand: FactorIntegrand) -> np.ndarray:
        loglik, model_data = self.compute_uncorrected_loglik(integrand), integrand.model_data
        if self.centre is None:
            return loglik
        if model_data not in self._corrections:
            centre_integrand = replace(integrand, values=self.centre)
            self._corrections[model_data] = -self.estimate_errors(centre_integrand, REFERENCE_SIZE_FACTOR)
        return loglik + self._corrections[model_data]

    def estimate_errors(self, integrand: FactorIntegrand, size_factor: int = 4) -> np.ndarray:
        """Return each pattern's uncorrected log-likelihood minus that with `size_factor` times the nodes."""
        reference = self.with_size(size_factor * self.size)
        return self.compute_uncorrected_loglik(integrand) - reference.compute_uncorrected_loglik(integrand)

    def increase_size(self, integrand: FactorIntegrand, tolerance: float, max_size: int) -> Self:
        """Add nodes until the RMS error of a person's log-likelihood is below `tolerance`."""
        size, weight = self.size, integrand.model_data.plan.weight
        while size < max_size:
            if (
                np.average(self.with_size(size).estimate_errors(integrand) ** 2, weights=weight)
                < tolerance**2
            ):
                break
            size = math.ceil(size * 1.5)
        return self.with_size(min(size, max_size))

    def refine_for_scoring(self, integrand: FactorIntegrand, is_new_data: bool) -> Self:
        rule = self.with_size(_SCORING_SIZE_FACTOR * self.size)
        if is_new_data and integrand.model_data.data.n_responses:
            return rule.increase_size(integrand, _SCORING_TOLERANCE, max(rule.size, _MAX_SCORING_SIZE))
        return rule

    def check_draws(self, integrands: Sequence[FactorIntegrand]) -> list[str]:
        errors = [draw.model_data.plan.weight @ self.estimate_errors(draw) for draw in integrands]
        if (error_sd := np.std(errors)) > MAX_TOTAL_ERROR:
            return [
                f"With {self.size:,} nodes, the error of the log-likelihood varies by {error_sd:.1f} between "
                f"draws, which distorts the posterior. Pass nodes={4 * self.size}."
            ]
        return []

    def to_attributes(self) -> dict[str, Any]:
        centre = {name: values.tolist() for name, values in (self.centre or {}).items()}
        placement = {"sd": list(self.posterior_sd), "centre": centre}
        return {"node_count": self.size, "node_placement": json.dumps(placement)}

    def restore_from_attributes(  # type: ignore[override]
        self, attributes: Mapping[Any, Any], integrand: FactorIntegrand
    ) -> Quadrature:
        # The choice of the rule depends on the responses, which a saved fit may omit.
        if "block_grid" in attributes:
            source = ExpectationPropagation.from_data(
                integrand.model_data.data, integrand.distribution.factor_loadings
            )
            return source.restore_from_attributes(attributes, integrand)
        rule = self.with_size(int(attributes["node_count"]))
        # Format 1 stores no "node_placement" for a wrapped trace.
        if "node_placement" not in attributes:
            return replace(rule.place_nodes(integrand), centre=integrand.values)
        placement = json.loads(attributes["node_placement"])
        centre = {name: np.array(values, float) for name, values in placement["centre"].items()}
        return replace(rule, posterior_sd=placement["sd"], centre=centre or None)

    def _get_axis_nodes(self) -> list[WeightedNodes]:
        """Return the general and the specific nodes, whose counts are inversely proportional to the SDs."""
        mean_sd = math.sqrt(math.prod(self.posterior_sd))
        return [get_normal_nodes(sd, round(self.size**0.5 * mean_sd / sd)) for sd in self.posterior_sd]

    def _build_product_nodes(self) -> np.ndarray:
        """Return 2 × nodes, in which the specific axis varies fastest."""
        general, specific = self._get_axis_nodes()
        return np.reshape(np.meshgrid(general.nodes, specific.nodes, indexing="ij"), (2, -1))

    def _compute_log_tables(self, integrand: FactorIntegrand) -> list[np.ndarray]:
        """Return for each general node the kernel's table over the specific nodes."""
        abilities = _compute_tier_weights(integrand) @ self._build_product_nodes()
        table = integrand.measurement.compute_log_table(integrand.values, abilities)
        return np.split(table, self._get_axis_nodes()[0].nodes.size, axis=1)


def is_two_tier_efficient(data: Responses, distribution: MultivariateNormal) -> bool:
    """Return whether `TwoTier` needs few nodes, and a table that is cheaper than expectation propagation.

    That rule has one axis of nodes, but costs as much for an item with two slopes as for a dimension.
    """
    has_large_table = data.max_score.sum() >= _MAX_STEP_COUNT and (
        not distribution.factor_loadings.further_slopes or data.max_score.mean() >= _MAX_MEAN_STEP_COUNT
    )
    return not (is_long_test(data) or has_large_table)


def _compute_tier_weights(integrand: FactorIntegrand) -> np.ndarray:
    """Return the matrix from the general and the specific node to the factors."""
    (correlation,) = integrand.distribution.compute_general_correlations(integrand.values)
    return integrand.values["sd"][:, None] * np.column_stack([correlation, np.sqrt(1 - correlation**2)])


def _get_item_blocks(integrand: FactorIntegrand) -> np.ndarray:
    return integrand.distribution.factor_loadings.assignment.dimension_indices


def _get_plan(integrand: FactorIntegrand) -> TwoTierPlan:
    model_data, blocks, score_count = (
        integrand.model_data,
        _get_item_blocks(integrand),
        integrand.measurement.score_count,
    )
    return get_segment_plan(
        model_data,
        (TwoTierPlan, blocks.tobytes()),
        lambda responses: TwoTierPlan.from_patterns(model_data.plan, responses, blocks, score_count),
    )
