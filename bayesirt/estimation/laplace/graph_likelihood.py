"""A model's graph as a function of its random effects and its other parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from bayesirt.estimation.laplace.effect_hessian import HessianBuilder
from bayesirt.estimation.laplace.integral import LikelihoodPoint
from bayesirt.estimation.objective import Objective, repeat_by_coordinate
from bayesirt.parameters import Independent


@dataclass(frozen=True, eq=False)
class GraphLikelihood:
    """The density of `objective`, without the distribution of the effects.

    Its start must have no sites and no correlations. The SDs keep their initial values, so that each score
    is a constant multiple of its effect. A vector has the coordinates of `parameters`, then all effects.
    """

    objective: Objective

    @cached_property
    def parameters(self) -> list[Independent]:
        excluded = set(self.objective.model.effects.random_effects.parameters)
        return [parameter for parameter in self.objective.graph_parameters if parameter not in excluded]

    @cached_property
    def indices(self) -> np.ndarray:
        """The graph's coordinates for `parameters`."""
        return self._find_coordinates(self.parameters)

    @cached_property
    def hessian_builder(self) -> HessianBuilder:
        return HessianBuilder(self.objective.model, self.objective.quadrature)

    def evaluate_outputs(self, point: np.ndarray, effects: np.ndarray) -> dict[str, np.ndarray]:
        """Return the reported variables. The SDs and the correlations of the effects are arbitrary."""
        vectors = np.concatenate([point, effects], axis=-1)
        return self.objective.graph.evaluate_outputs(self.convert_vectors(vectors))

    def evaluate_batch(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density and its gradient for each row of `vectors`."""
        points, (sources, targets, scale) = self.convert_vectors(vectors), self._coordinate_map
        values, point_gradients = self.objective.density.evaluate_batch(points)
        if self.objective.objective_type != "ml":
            scores = points[:, score_indices := targets[len(self.indices) :]]
            values = values + np.sum(scores**2, axis=1) / 2
            point_gradients[:, score_indices] += scores
        gradients = np.zeros_like(vectors)
        gradients[:, sources] = point_gradients[:, targets] / scale
        return values, gradients

    def bind_parameters(self, point: np.ndarray) -> Callable[[np.ndarray], LikelihoodPoint]:
        """Return the likelihood as a function of the effects."""

        def evaluate_likelihood(effects: np.ndarray) -> LikelihoodPoint:
            (value,), (gradient,) = self.evaluate_batch(np.append(point, effects)[None])
            return LikelihoodPoint(
                value,
                gradient[len(point) :],
                lambda: gradient[: len(point)],
                lambda: self.hessian_builder.compute_hessian(self.evaluate_outputs(point, effects)),
            )

        return evaluate_likelihood

    def convert_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Return the graph's coordinates."""
        sources, targets, scale = self._coordinate_map
        points = np.tile(self.objective.density.start, (*vectors.shape[:-1], 1))
        points[..., targets] = vectors[..., sources] / scale
        return points

    def build_jacobian(self) -> sparse.csr_array:
        """Return the derivatives of `convert_vectors`, with a row for each of the graph's coordinates."""
        (sources, targets, scale), objective = self._coordinate_map, self.objective
        shape = (
            len(objective.density.start),
            len(self.indices) + len(objective.model.effects.random_effects.is_free),
        )
        return sparse.csr_array((1 / scale, (targets, sources)), shape)

    @cached_property
    def _coordinate_map(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The indices in a vector, those in the graph's coordinates, and the ratio of the two values."""
        effects, size = self.objective.model.effects.random_effects, len(self.indices)
        values = self.objective.graph.evaluate_outputs(self.objective.density.start)
        sd = np.concatenate([values[term.sd.name] for term in effects.terms])[effects.term_indices]
        return (
            np.append(np.arange(size), size + np.flatnonzero(effects.is_free)),
            np.append(self.indices, self._find_coordinates([term.scores for term in effects.terms])),
            np.append(np.ones(size), sd[effects.is_free]),
        )

    def _find_coordinates(self, selected: list[Independent]) -> np.ndarray:
        parameters = self.objective.graph_parameters
        return np.flatnonzero(repeat_by_coordinate(parameters, [p in selected for p in parameters]))
