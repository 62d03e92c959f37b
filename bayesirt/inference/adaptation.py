"""A whitening for a posterior that the normal approximation at its mode does not describe."""

from functools import partial

import numpy as np
from scipy import linalg, sparse

from bayesirt.inference.block_lbfgs import estimate_blocks
from bayesirt.inference.block_low_rank import estimate_block_low_rank
from bayesirt.inference.blocks import BlockStructure
from bayesirt.inference.density import Density
from bayesirt.inference.mode import Mode
from bayesirt.inference.normal import BaseNormal, BlockLowRankNormal
from bayesirt.inference.nuts import SamplerOptions, run_chains
from bayesirt.inference.steps import compute_hessian_products, make_infinite_bounds

_PILOT_OPTIONS = SamplerOptions(draws=250, tune=300, chains=2, max_treedepth=7, progressbar=False)
_TEST_DRAW_COUNT = 24


def compute_gradient_misfit(density: Density, normal: BaseNormal, rng: np.random.Generator) -> np.ndarray:
    """Return the mean squared error of the gradient of `normal`, by whitened coordinate. 0 is exact."""
    z = normal.draw_standard_normal(_TEST_DRAW_COUNT, rng)
    gradients = density.evaluate_batch(normal.transform_standard_normal(z))[1]
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.mean((normal.whiten_gradient(gradients) + z) ** 2, axis=0), nan=np.inf)


def adapt_mode(
    density: Density, start: np.ndarray, scale: np.ndarray, is_dense: bool, rng: np.random.Generator
) -> Mode:
    """Return the mean of a pilot run of NUTS, with the precision that minimises the Fisher divergence.

    That precision P solves P·Cov(x)·P = Cov(gradient). Unless `is_dense`, it is diagonal. The pilot starts
    within `scale` of `start`.
    """
    points = run_chains(density, _build_diagonal_normal(start, scale), _PILOT_OPTIONS, rng)[0]
    points = points.reshape(-1, len(start))
    centre, gradients = points.mean(axis=0), density.evaluate_batch(points)[1]
    with np.errstate(all="ignore"):
        estimate = np.sqrt(points.std(axis=0) / gradients.std(axis=0))
    scale = np.where(np.isfinite(estimate) & (estimate > 0), estimate, scale)
    value, on_bound = density(centre)[0], np.zeros(len(centre), bool)
    if not is_dense:
        return Mode(centre, value, np.empty((0, 0)), on_bound, True, _build_diagonal_normal(centre, scale))
    # The ridge shrinks the directions that the draws do not determine towards the diagonal estimate.
    ridge = np.eye(len(centre)) * len(centre) / len(points) / 2
    point_covariance, gradient_covariance = (
        np.atleast_2d(np.cov(x.T)) + ridge for x in (points / scale, gradients * scale)
    )
    root, inverse_root = (_compute_matrix_power(point_covariance, power) for power in (0.5, -0.5))
    precision = inverse_root @ _compute_matrix_power(root @ gradient_covariance @ root, 0.5) @ inverse_root
    return Mode(centre, value, precision / np.outer(scale, scale), on_bound, True)


def estimate_local_normal(density: Density, start: BaseNormal, blocks: BlockStructure) -> BlockLowRankNormal:
    """Return the block low-rank approximation of the Hessian at the centre of `start`."""
    point, bounds = start.centre, make_infinite_bounds(start.centre)
    gradient, (row, column) = density(point)[1], blocks.entry_indices
    stacks = blocks.split_stacks((row == column) / start.sd[row] ** 2)
    stacks = estimate_blocks(density, point, gradient, blocks, bounds, stacks)
    multiply_precision = partial(compute_hessian_products, density, point, gradient, bounds[1])
    return estimate_block_low_rank(point, multiply_precision, blocks, np.zeros(len(point)), stacks)


def _build_diagonal_normal(centre: np.ndarray, sd: np.ndarray) -> BlockLowRankNormal:
    empty = np.empty((0, len(centre)))
    return BlockLowRankNormal(centre, sparse.diags_array(sd, format="csr"), empty, empty, np.empty(0, bool))


def _compute_matrix_power(matrix: np.ndarray, power: float) -> np.ndarray:
    eigenvalues, eigenvectors = linalg.eigh(matrix)
    return (eigenvectors * np.maximum(eigenvalues, 1e-12) ** power) @ eigenvectors.T
