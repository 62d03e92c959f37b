"""Standard errors of an ML fit whose correlation, partial correlation or loading is on a bound.

The partial correlations are singular coordinates there, but the likelihood is smooth in the correlations
themselves, and has a finite curvature in each of them.
"""

import numpy as np
from scipy import linalg

from bayesirt.estimation.objective import OptimizationResult, repeat_by_coordinate
from bayesirt.inference import Normal
from bayesirt.parameters.correlations import Correlations

# The curvature is evaluated at the correlations times this factor, where finite differences are accurate.
_INTERIOR_FACTOR = 0.995
_HESSIAN_STEP, _JACOBIAN_STEP = 1e-4, 1e-5
# Limits the standard error of a correlation without information to 1.
_MIN_PRECISION = 1.0
# The covariance factor is dense.
_MAX_COORDINATE_COUNT = 5000


def build_unconstrained_normal(result: OptimizationResult) -> Normal | None:
    """Return the normal approximation with all correlations free, or None if the mode's has none fixed.

    It is for the delta method only, because its draws would not be correlation matrices.
    """
    mode, parameters = result.mode, result.parameters
    is_correlation = repeat_by_coordinate(parameters, [isinstance(p, Correlations) for p in parameters])
    if (
        result.objective_type != "ml"
        or len(mode.point) > _MAX_COORDINATE_COUNT
        or not mode.normal.is_fixed[is_correlation].any()
    ):
        return None
    blocks = [p for p in parameters if isinstance(p, Correlations) and p.free_count]
    centre = _INTERIOR_FACTOR * np.concatenate([result.values[p.name][p.free_indices] for p in blocks])
    block_starts, identity = np.cumsum([p.free_count for p in blocks[:-1]], dtype=int), np.eye(len(centre))

    def compute_coordinates(correlations: np.ndarray) -> np.ndarray:
        parts = np.split(correlations, block_starts, axis=1)
        return np.hstack([p.to_unit_interval(part) for p, part in zip(blocks, parts, strict=True)])

    def compute_jacobian(correlations: np.ndarray) -> np.ndarray:
        """Return the derivatives of the coordinates, with a row for each correlation."""
        upper, lower = (compute_coordinates(correlations + s * _JACOBIAN_STEP * identity) for s in (1, -1))
        return (upper - lower) / (2 * _JACOBIAN_STEP)

    rows = np.vstack([centre, centre + _HESSIAN_STEP * identity])
    points = np.tile(mode.point, (len(rows), 1))
    points[:, is_correlation] = compute_coordinates(rows)
    gradients, jacobians = result.density.evaluate_batch(points)[1], np.array([*map(compute_jacobian, rows)])
    gradients[:, is_correlation] = np.matvec(jacobians, gradients[:, is_correlation])
    precision = (gradients[0] - gradients[1:]) / _HESSIAN_STEP

    # The other coordinates given the correlations, and then the correlations' marginal precision.
    factor = mode.normal.covariance_factor
    basis = linalg.orth(factor[is_correlation].T)
    conditional = ~is_correlation[:, None] * (factor - factor @ basis @ basis.T)
    cross = precision @ conditional
    marginal = precision[:, is_correlation] - cross @ cross.T
    eigenvalues, eigenvectors = linalg.eigh((marginal + marginal.T) / 2)
    directions = -conditional @ cross.T
    directions[is_correlation] = jacobians[0].T
    marginal_factor = directions @ eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), _MIN_PRECISION))
    return Normal(points[0], np.hstack([conditional, marginal_factor]))
