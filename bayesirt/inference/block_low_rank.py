"""A block diagonal plus low-rank approximation of the precision, from Hessian-vector products only.

The parameters of one item form a block. Between items the precision is small, except along a few directions
such as the scale's origin and unit. The dense matrix is therefore never required.
"""

from dataclasses import replace

import numpy as np
from scipy import linalg, sparse

from bayesirt.inference.blocks import BlockStructure, PrecisionOperator, Stacks
from bayesirt.inference.hessian import MAX_SD, MIN_EIGENVALUE
from bayesirt.inference.normal import BlockLowRankNormal

# Directions whose block-whitened eigenvalue is closer than this to 1 get no low-rank term.
_EIGENVALUE_THRESHOLD = 0.15
_KRYLOV_BLOCK_SIZE = 8
# From this basis size, eigenvalues in this range need not converge.
_MAX_MODERATE_BASIS_SIZE, _MODERATE_RANGE = 64, (0.35, 2.0)
_REMAINDER_PROBE_COUNT = 32


def approximate_block_low_rank(
    centre: np.ndarray, precision: np.ndarray, blocks: BlockStructure
) -> BlockLowRankNormal:
    """Approximate the whitening of a dense `precision` by a block low-rank factor, far cheaper to apply."""
    stacks = blocks.split_stacks(precision[blocks.entry_indices])
    block_factor = blocks.compute_block_factor(stacks, np.ones(len(centre), bool))
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(block_factor.T @ precision @ block_factor))
    return _assemble_normal(centre, blocks, block_factor, eigenvalues, eigenvectors.T)


def estimate_block_low_rank(
    centre: np.ndarray,
    multiply_precision: PrecisionOperator,
    blocks: BlockStructure,
    feasible_directions: np.ndarray,
    stacks: Stacks,
) -> BlockLowRankNormal:
    """Find the significant eigenvectors by block Lanczos, over the free coordinates.

    `stacks` are the diagonal blocks of the precision.
    """
    is_free, rng = feasible_directions == 0, np.random.default_rng(0)
    block_factor = blocks.compute_block_factor(stacks, is_free)
    # Finite differences cannot resolve a coordinate that is unidentified even given all other blocks.
    if (is_flat := block_factor.power(2).sum(axis=1) > MAX_SD**2).any():
        is_free &= ~is_flat
        block_factor = blocks.compute_block_factor(stacks, is_free)

    def multiply_excess(vectors: np.ndarray) -> np.ndarray:
        """Multiply by the block-whitened precision minus the identity."""
        return multiply_precision(vectors @ block_factor.T) @ block_factor - vectors * is_free

    basis, excess_products = np.empty((2, 0, len(centre)))
    new_vectors, next_check_size = (
        rng.standard_normal((_KRYLOV_BLOCK_SIZE, len(centre))) * is_free,
        4 * _KRYLOV_BLOCK_SIZE,
    )
    while True:
        for _ in range(2):
            new_vectors = linalg.qr((new_vectors - new_vectors @ basis.T @ basis).T, mode="economic")[0].T
        basis, new_vectors = np.vstack([basis, new_vectors]), multiply_excess(new_vectors)
        excess_products = np.vstack([excess_products, new_vectors])
        is_complete = len(basis) + _KRYLOV_BLOCK_SIZE > is_free.sum()
        if len(basis) < next_check_size and not is_complete:
            continue
        projected = basis @ excess_products.T
        eigenvalues, ritz_coefficients = np.linalg.eigh((projected + projected.T) / 2)
        # Eigenvalues just below the threshold must converge too, as they may still exceed it.
        is_selected = np.abs(eigenvalues) > 0.8 * _EIGENVALUE_THRESHOLD
        eigenvalues, eigenvectors = eigenvalues[is_selected], ritz_coefficients.T[is_selected] @ basis
        residual_norm = linalg.norm(
            ritz_coefficients.T[is_selected] @ excess_products - eigenvalues[:, None] * eigenvectors, axis=1
        )
        is_converged = residual_norm < 0.05 * np.sqrt(
            np.maximum(np.abs(1 + eigenvalues), 100 * MIN_EIGENVALUE)
        )
        if is_complete or is_converged.all():
            return _assemble_normal(centre, blocks, block_factor, 1 + eigenvalues, eigenvectors)
        # Sparse data have very many moderate eigenvalues, whose effect on the variances is estimated in sum.
        is_moderate = (_MODERATE_RANGE[0] < 1 + eigenvalues) & (1 + eigenvalues < _MODERATE_RANGE[1])
        if len(basis) >= _MAX_MODERATE_BASIS_SIZE and (is_converged | is_moderate).all():
            probes = rng.choice([-1.0, 1.0], (_REMAINDER_PROBE_COUNT, len(centre))) * is_free
            remainder = multiply_excess(probes) - (probes @ eigenvectors.T * eigenvalues) @ eigenvectors
            normal = _assemble_normal(centre, blocks, block_factor, 1 + eigenvalues, eigenvectors)
            # To second order, the inverse of I + R has the blocks of I + R².
            entries = blocks.compute_product_entries(remainder, remainder) / len(probes)
            scale = blocks.apply_to_eigenvalues(lambda x: np.sqrt(1 + x), entries)
            return replace(normal, block_factor=normal.block_factor @ scale)
        next_check_size = int(1.2 * len(basis))


def _assemble_normal(
    centre: np.ndarray,
    blocks: BlockStructure,
    block_factor: sparse.csr_array,
    eigenvalues: np.ndarray,
    eigenvectors: np.ndarray,
) -> BlockLowRankNormal:
    """Build the normal from eigenvalues and row eigenvectors of the precision whitened by `block_factor`."""
    is_significant = np.abs(eigenvalues - 1) > _EIGENVALUE_THRESHOLD
    eigenvalues, eigenvectors = eigenvalues[is_significant], eigenvectors[is_significant]
    # The whitened precision has identity blocks, so the omitted eigenvectors contribute those minus the
    # blocks of the low-rank term.
    scale = blocks.apply_to_eigenvalues(
        lambda x: (1 - np.clip(x, -_EIGENVALUE_THRESHOLD, _EIGENVALUE_THRESHOLD)) ** -0.5,
        blocks.compute_product_entries((eigenvalues - 1)[:, None] * eigenvectors, eigenvectors),
    )
    direction_scale = np.maximum(np.abs(eigenvalues), MIN_EIGENVALUE) ** -0.5 - np.vecdot(
        eigenvectors @ scale, eigenvectors
    )
    left = (direction_scale[:, None] * eigenvectors) @ block_factor.T
    return BlockLowRankNormal(
        centre,
        block_factor @ scale,
        left,
        eigenvectors,
        eigenvalues < 10 * MIN_EIGENVALUE,
        blocks.assign_colours(1),
    )
