"""The interface of a quadrature rule."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayesirt.errors import ModelError
from bayesirt.latent import LatentDistribution, ModelData, NormalWeights
from bayesirt.likelihood import GridLikelihood, NormalLikelihood, SplineLikelihood
from bayesirt.measurement import ItemTensors, MeasurementModel
from bayesirt.parameters import GraphContext, GraphDeclaration, Tensor, Tensors, Values


class NodeTable(NamedTuple):
    """The kernel's arguments for one draw: log-probabilities by (score, item), and log weights by pattern."""

    nodes: np.ndarray
    log_table: np.ndarray
    log_weights: np.ndarray


@dataclass(frozen=True, eq=False)
class Integrand[Distribution: LatentDistribution]:
    """The joint density of abilities and responses, at one draw of the reported variables."""

    measurement: MeasurementModel
    distribution: Distribution
    model_data: ModelData
    values: Values


@dataclass(frozen=True, eq=False)
class SymbolicIntegrand[Distribution: LatentDistribution]:
    """The same in a graph. `items` and `latent` are the results of the two parts' `add_variables`."""

    measurement: MeasurementModel
    distribution: Distribution
    context: GraphContext
    items: ItemTensors
    latent: Tensors

    def build_log_table(self, abilities: Tensor) -> Tensor:
        return self.measurement.build_log_table(self.context, self.items, abilities)


class Quadrature[Distribution: LatentDistribution](ABC):
    """An immutable rule for the integral over a `Distribution`. The defaults suit an exact rule."""

    @property
    @abstractmethod
    def node_count(self) -> int: ...

    @abstractmethod
    def declare_inputs(self, declaration: GraphDeclaration, integrand: Integrand[Distribution]) -> None:
        """Add the nodes and the responses. The values of `integrand` may be incomplete."""

    @abstractmethod
    def add_likelihood(self, integrand: SymbolicIntegrand[Distribution]) -> None:
        """Add the weighted marginal log-likelihood to the PyMC model in context."""

    def locate_pattern_weights(self, integrand: Integrand[Distribution]) -> tuple[str, np.ndarray | slice]:
        """Return the graph's input that has the weights of the response patterns, and their indices in it."""
        return "plan.weight", slice(None)

    def compute_node_table(self, integrand: Integrand[Distribution]) -> NodeTable:
        """Return the integrand at a single set of nodes on one ability, if the rule has such nodes."""
        integrand.measurement.check_unidimensional()
        raise ModelError(
            f"This needs nodes that all persons share, which {type(self).__name__} does not have."
        )

    def compute_loglik(self, integrand: Integrand[Distribution]) -> np.ndarray:
        """Return the marginal log-likelihood of each response pattern."""
        return integrand.model_data.plan.compute_loglik(*self.compute_node_table(integrand)[1:])

    def compute_posterior_moments(self, integrand: Integrand[Distribution]) -> np.ndarray:
        """Return the posterior means of the abilities and of their squares: 2 × patterns × dimensions."""
        nodes, log_table, log_weights = self.compute_node_table(integrand)
        posterior = np.zeros((len(integrand.model_data.plan.group), len(nodes)))
        integrand.model_data.plan.compute_loglik(log_table, log_weights, add_to=posterior)
        return np.stack([posterior @ nodes, posterior @ nodes**2])[..., None]

    def is_accurate(self, integrand: Integrand[Distribution], tolerance_factor: float) -> bool:
        """Return whether the estimated error is within `tolerance_factor` times the rule's tolerance."""
        return True

    def is_centred(self, integrand: Integrand[Distribution]) -> bool:
        """Return whether any local correction of the rule was measured near the optimum `integrand`."""
        return True

    def refine_nodes(self, integrand: Integrand[Distribution], may_coarsen: bool = False) -> Self:
        """Return the smallest accurate rule that is at least about as dense as this one."""
        return self

    def refine_for_scoring(self, integrand: Integrand[Distribution], is_new_data: bool) -> Self:
        """Return a rule that is accurate for individual posteriors. New persons may need more nodes."""
        return self

    def halve_spacing(self) -> Quadrature:
        """Return the rule with twice the density of nodes, if it approximates a continuous ability."""
        return self

    def check_draws(self, integrands: Sequence[Integrand[Distribution]]) -> list[str]:
        """Return warning messages if the rule's error distorts the posterior at these draws."""
        return []

    def summarise_loglik(self, integrand: Integrand[Distribution], loglik: float) -> dict[str, float]:
        """Return the "loglik" for the criteria, given the graph's at the optimum, and any "loglik_error"."""
        return {"loglik": loglik}

    def to_attributes(self) -> dict[str, Any]:
        """Return the attributes, numbers or text, under which a fit records this rule."""
        return {}

    def restore_from_attributes(
        self, attributes: Mapping[Any, Any], integrand: Integrand[Distribution]
    ) -> Self:
        """Return the rule that `to_attributes` recorded. `integrand` is at the fit's estimates."""
        return self


def build_node_sum(log_table: Tensor, log_weights: Tensor | NormalWeights, plan: Iterable[Tensor]) -> Tensor:
    """Return the kernel's sum. `plan` has the tensors of `Plan.arrays`."""
    if isinstance(log_weights, NormalWeights):
        moments = pt.stack(pt.broadcast_arrays(log_weights.mean, log_weights.sd))
        if log_weights.polynomials is None:
            node = NormalLikelihood().make_node(log_table, moments, log_weights.nodes, *plan)
        else:
            parameters = pt.concatenate([log_weights.polynomials.reshape((2, -1)), moments], axis=1)
            node = SplineLikelihood().make_node(log_table, parameters, log_weights.nodes, *plan)
    else:
        node = GridLikelihood().make_node(log_table, log_weights, *plan)
    return cast("Tensor", node.outputs[0])


def add_responses(
    log_table: Tensor, log_weights: Tensor | NormalWeights, plan: Iterable[Tensor], name: str = "responses"
) -> Tensor:
    """Add `build_node_sum` to the PyMC model in context."""
    return pm.Potential(name, build_node_sum(log_table, log_weights, plan))


def add_node_sum(
    context: GraphContext, log_table: Tensor, log_weights: Tensor | NormalWeights, rows: Tensor | None = None
) -> None:
    """Add the likelihood of the responses that `ModelData.graph_inputs` declared.

    `rows` is the table that the plan refers to, if that is not `log_table`.
    """
    add_responses(log_table if rows is None else rows, log_weights, context.get_inputs("plan").values())
    add_count_correction(context, log_table)


def add_count_correction(context: GraphContext, log_table: Tensor) -> None:
    """Add the term that restores the likelihood of data that were reduced to sum scores."""
    if "count_correction" in context.inputs:
        pm.Potential("count_correction_term", pt.sum(context.inputs["count_correction"] * log_table[:, 0]))
