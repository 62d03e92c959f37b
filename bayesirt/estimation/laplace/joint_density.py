"""The marginal mode of a formula model with many parameters, from the joint density with its effects.

One gradient of the marginal density takes about ten of the graph. The log determinant is nearly quadratic,
so it is expanded around a point, and the parameters and the effects are then optimised together.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from scipy import sparse

from bayesirt.estimation.laplace.marginal_density import MarginalDensity
from bayesirt.estimation.low_rank_sandwich import Meat
from bayesirt.estimation.sandwich import build_meat
from bayesirt.inference.block_lbfgs import run_block_lbfgs
from bayesirt.inference.blocks import BlockStructure

_MAX_EXPANSION_COUNT, _MAX_STEP_COUNT = 12, 2000
# The largest change of a covariance coordinate under one expansion.
_MAX_COVARIANCE_STEP = 0.5
_JACOBIAN_STEP = 1e-6
# For each coordinate, the improvement in log density below which an expansion, or a step, is the last.
_EXPANSION_TOLERANCE, _STEP_TOLERANCE = 1e-4, 1e-7


@dataclass(frozen=True, eq=False)
class ExpandedDensity:
    """A point has the coordinates of `marginal`, then z. Its profile over z approximates `marginal`."""

    marginal: MarginalDensity
    #: The point of the expansion, with the conditional mode of z.
    start: np.ndarray
    #: The gradient of −½·log det, and the rows of its negative Hessian for the covariance coordinates.
    determinant_gradient: np.ndarray
    determinant_precision: np.ndarray

    @classmethod
    def from_point(cls, marginal: MarginalDensity, point: np.ndarray, is_final: bool = False) -> Self:
        """If `is_final`, the profile's precision is raised to `compute_min_precisions`."""
        size, state = len(marginal.likelihood.indices), marginal.integrate_effects(point)
        start, zeros = np.append(point, state.z), np.zeros((len(point) - size, len(point)))
        joint = cls(marginal, start, np.zeros(len(point)), zeros)
        states, steps = marginal.shift_covariance(point)
        gradients = np.array([marginal.compute_gradient(x) for x in (state, *states)])
        marginal_diagonal = np.diag(gradients[0, size:] - gradients[1:, size:]) / steps
        joint_points = np.array([np.append(x.point, x.z) for x in (state, *states)])
        gradients -= joint.evaluate_batch(joint_points)[1][:, : len(point)]
        precision = (gradients[0] - gradients[1:]) / steps[:, None]
        precision[:, size:] = (precision[:, size:] + precision[:, size:].T) / 2
        if is_final:
            precision[:, size:] += np.diag(
                np.maximum(marginal.compute_min_precisions(state) - marginal_diagonal, 0)
            )
        return cls(marginal, start, gradients[0], precision)

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        (value,), (gradient,) = self.evaluate_batch(point[None])
        return value, gradient

    def evaluate_batch(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        covariance, size, stop = self.marginal.covariance, *self._limits
        parameters, covariance_points, z = np.split(points, self._limits, axis=1)
        factors, (rows, columns) = (
            [*map(covariance.build_factor, covariance_points)],
            covariance.entry_indices,
        )
        effects = [factor @ row for factor, row in zip(factors, z, strict=True)]
        values, graph_gradients = self.marginal.likelihood.evaluate_batch(np.hstack([parameters, effects]))
        gradients = np.empty_like(points)
        gradients[:, :size] = graph_gradients[:, :size]
        for k, level_gradient in enumerate(graph_gradients[:, size:]):
            entry_gradient = level_gradient[rows] * z[k, columns]
            gradients[k, size:stop] = covariance.convert_gradient(covariance_points[k], entry_gradient)
            gradients[k, stop:] = level_gradient @ factors[k] - z[k]
        offsets = points[:, :stop] - self.start[:stop]
        products = offsets[:, size:] @ self.determinant_precision
        products[:, size:] = offsets @ self.determinant_precision.T
        gradients[:, :stop] += self.determinant_gradient - products
        values = values + covariance.compute_log_prior(covariance_points) - np.vecdot(z, z) / 2
        return values + np.vecdot(offsets, self.determinant_gradient - products / 2), gradients

    def build_meat(self, point: np.ndarray) -> Meat:
        """Return the meat at `point`, without the terms of the log determinant."""
        likelihood, covariance, (size, stop) = (
            self.marginal.likelihood,
            self.marginal.covariance,
            self._limits,
        )
        parameters, covariance_point, z = np.split(point, self._limits)
        factor, steps = covariance.build_factor(covariance_point), _JACOBIAN_STEP * np.eye(stop - size)
        changes = [(covariance.build_factor(covariance_point + step) - factor) @ z for step in steps]
        covariance_jacobian = sparse.csr_array(np.reshape(changes, (-1, len(z))).T / _JACOBIAN_STEP)
        jacobian = sparse.block_diag(
            [sparse.eye_array(size), sparse.hstack([covariance_jacobian, factor])], "csr"
        )
        graph_point = likelihood.convert_vectors(np.append(parameters, factor @ z))
        meat = build_meat(likelihood.objective, graph_point).transform_coordinates(
            likelihood.build_jacobian() @ jacobian
        )
        # The precision of z is 1, and includes one factor of the level's weight.
        level_terms = np.pad(covariance.level_weights, (stop, 0))
        return meat._replace(
            multiply_prior=lambda vectors: meat.multiply_prior(vectors) + vectors * level_terms
        )

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        (size, stop), radius = self._limits, np.full(len(self.start), np.inf)
        radius[size:stop] = _MAX_COVARIANCE_STEP
        bounds = np.array([self.start - radius, self.start + radius])
        bounds[:, :stop] = np.clip(bounds[:, :stop], *self.marginal.bounds)
        return bounds[0], bounds[1]

    @cached_property
    def blocks(self) -> BlockStructure:
        """The graph's blocks, one for each covariance coordinate, and one for each level of a factor."""
        likelihood, (size, stop) = self.marginal.likelihood, self._limits
        graph_blocks, level_blocks = likelihood.objective.blocks, likelihood.hessian_builder.order.blocks
        block = np.arange(len(self.start)) + len(graph_blocks.block)
        block[:size] = graph_blocks.block[likelihood.indices]
        block[stop + level_blocks] = block[stop + level_blocks[:, :1]]
        term_indices = self.marginal.covariance.effects.random_effects.term_indices
        others = np.append(np.arange(size - stop, 0) - 1 - term_indices.max(), -1 - term_indices)
        variable = np.append(graph_blocks.variable[likelihood.indices], others)
        return BlockStructure(pd.factorize(block)[0], pd.factorize(variable)[0])

    @property
    def _limits(self) -> tuple[int, int]:
        """The indices of the first covariance coordinate and of the first z."""
        return len(self.marginal.likelihood.indices), len(self.determinant_gradient)


def find_approximate_marginal_mode(marginal: MarginalDensity, point: np.ndarray) -> np.ndarray:
    """Expand the log determinant and optimise the joint density in turn."""
    for _ in range(_MAX_EXPANSION_COUNT):
        density = ExpandedDensity.from_point(marginal, point)
        start, size = density.start, len(density.start)
        joint_point, value, *_ = run_block_lbfgs(
            cast(Any, density), start, density.blocks, density.bounds, _MAX_STEP_COUNT, _STEP_TOLERANCE * size
        )
        point = joint_point[: len(point)]
        if value - density(start)[0] < _EXPANSION_TOLERANCE * size:
            break
    return point
