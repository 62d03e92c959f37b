"""NumPy log densities and precision matrices whose modes and covariances are known in closed form."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from bayesirt.inference.blocks import BlockStructure


@dataclass
class NumpyDensity:
    """The interface of `Density`, for a `function` that returns the log density and its gradient."""

    function: Callable

    def __call__(self, point):
        return self.function(point)

    def evaluate_batch(self, points):
        values, gradients = zip(*map(self.function, points), strict=True)
        return np.array(values), np.array(gradients)


def make_normal_density(mean, precision):
    def evaluate_density(point):
        gradient = precision @ (mean - point)
        return 0.5 * gradient @ (point - mean), gradient

    return NumpyDensity(evaluate_density)


def make_blocks(block_sizes):
    block = np.repeat(np.arange(len(block_sizes)), block_sizes)
    return BlockStructure(block, np.zeros(len(block), int))


def make_precision(seed, eigenvalues):
    """Return a symmetric matrix with the given `eigenvalues` and random eigenvectors."""
    eigenvectors = linalg.qr(np.random.default_rng(seed).normal(size=(len(eigenvalues),) * 2))[0]
    return (eigenvectors * eigenvalues) @ eigenvectors.T


def make_block_precision(seed, block_sizes, low_rank_eigenvalues=()):
    """Return a block diagonal plus low-rank matrix, with `low_rank_eigenvalues` after block whitening."""
    rng, eigenvalues = np.random.default_rng(seed), np.array(low_rank_eigenvalues)
    cholesky_factor = linalg.block_diag(
        *[np.linalg.cholesky(make_precision(rng, rng.uniform(20, 400, size))) for size in block_sizes]
    )
    size = len(cholesky_factor)
    directions = np.linalg.qr(rng.choice([-1.0, 1.0], (size, len(eigenvalues))))[0]
    whitened_precision = np.eye(size) + (directions * (eigenvalues - 1)) @ directions.T
    return cholesky_factor @ whitened_precision @ cholesky_factor.T


def compute_covariance(normal):
    return normal.covariance_factor @ normal.covariance_factor.T


def compute_sd(precision):
    return np.sqrt(np.diag(linalg.inv(precision)))
