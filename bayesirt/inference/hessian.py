"""Normal approximations and whitening factors from a dense precision matrix (negative Hessian)."""

from collections.abc import Callable

import numpy as np
from scipy import linalg

from bayesirt.inference.normal import Normal

#: With the precision scaled to a unit diagonal, finite differences cannot resolve smaller eigenvalues.
MIN_EIGENVALUE = 1e-6
MAX_SD = 50.0
# From this size, an eigendecomposition is noticeably slower than two Cholesky factorisations.
_MIN_CHOLESKY_SIZE = 150


def build_normal_approximation(centre: np.ndarray, precision: np.ndarray, on_bound: np.ndarray) -> Normal:
    """Return the normal at `centre`, with zero variance for `on_bound` and unidentified coordinates."""
    free_indices = np.flatnonzero(~on_bound & (np.diag(precision) > MAX_SD**-2))
    precision = (
        precision[np.ix_(free_indices, free_indices)] if len(free_indices) < len(centre) else precision
    )
    if len(precision) >= _MIN_CHOLESKY_SIZE and is_well_conditioned(precision, MIN_EIGENVALUE):
        factor = linalg.lapack.dtrtri(linalg.cholesky(precision, check_finite=False), overwrite_c=True)[0]
    else:
        scale, eigenvalues, eigenvectors = decompose_scaled_matrix(precision)
        is_singular = eigenvalues < MIN_EIGENVALUE
        factor = eigenvectors[:, ~is_singular] / np.sqrt(eigenvalues[~is_singular]) / scale[:, None]
        factor[linalg.norm(eigenvectors[:, is_singular], axis=1) > 0.02] = 0
    factor[linalg.norm(factor, axis=1) > MAX_SD] = 0
    covariance_factor = np.zeros((len(centre), factor.shape[1]))
    covariance_factor[free_indices] = factor
    return Normal(centre, covariance_factor)


def is_well_conditioned(precision: np.ndarray, min_eigenvalue: float) -> bool:
    """Return whether all eigenvalues of `precision`, scaled to a unit diagonal, exceed `min_eigenvalue`."""
    shifted = precision.copy()
    shifted.flat[:: len(precision) + 1] *= 1 - min_eigenvalue
    return (
        np.isfinite(precision.sum()) and not linalg.lapack.dpotrf(shifted.T, clean=False, overwrite_a=True)[1]
    )


def compute_whitening_factor(precision: np.ndarray) -> np.ndarray:
    """Return the factor from approximately standard normal z to x, with each z[k] closest to its x[k].

    `precision` is a matrix or a stack of matrices.
    """
    scale, eigenvalues, eigenvectors = decompose_scaled_matrix(precision)
    eigenvectors /= scale[..., None]
    sd, eigenvalues, eigenvectors = decompose_scaled_matrix(
        (eigenvectors / np.maximum(np.abs(eigenvalues), MIN_EIGENVALUE)[..., None, :]) @ eigenvectors.mT
    )
    return sd[..., None] * (eigenvectors * np.sqrt(np.abs(eigenvalues))[..., None, :]) @ eigenvectors.mT


def map_eigenvalues(function: Callable, matrices: np.ndarray) -> np.ndarray:
    """Return the symmetric `matrices` with `function` applied to their eigenvalues."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrices)
    return (eigenvectors * function(eigenvalues)[..., None, :]) @ eigenvectors.mT


def decompose_scaled_matrix(
    matrix: np.ndarray, min_diagonal: float = 1e-12
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the diagonal's square root, and the eigendecomposition of `matrix` scaled to a unit diagonal."""
    scale = np.sqrt(np.maximum(np.abs(np.diagonal(matrix, axis1=-2, axis2=-1)), min_diagonal))
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(matrix / scale[..., None] / scale[..., None, :]))
    return scale, eigenvalues, eigenvectors
