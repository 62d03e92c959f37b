"""The sandwich covariance of a model with many parameters, in block diagonal plus low-rank form.

The meat is the design covariance of the total score, plus the precision of the priors. In the whitened
coordinates it is a Nyström approximation plus the diagonal blocks of the remainder. That keeps each item's
covariance and the directions that couple the items, and is exact if there are few replicates and no priors.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from bayesirt.inference.blocks import BlockStructure, PrecisionOperator, multiply_sparse_product
from bayesirt.inference.hessian import map_eigenvalues
from bayesirt.inference.normal import BlockLowRankNormal

#: The most values in the low-rank factor of each part of the meat that is represented exactly.
MAX_FACTOR_VALUES = 20_000_000
_MAX_EXACT_RANK = 256
_MIN_RELATIVE_EIGENVALUE, _MIN_RESIDUAL_SHARE = 1e-10, 1e-3


class Meat(NamedTuple):
    """The sum of ``left.T @ right`` over the dense or CSR `factor_pairs`, plus the priors' precision."""

    factor_pairs: Iterable[tuple[Any, Any]]
    #: The total number of rows of the left factors.
    rank: int
    multiply_prior: PrecisionOperator
    #: Rows that are orthonormal under the Hessian, and the matrix that replaces the meat between them.
    exact_part: tuple[np.ndarray, np.ndarray] | None = None

    def transform_coordinates(self, jacobian: sparse.csr_array) -> Meat:
        """Return the meat in y, where x = `jacobian` @ y. The two factors of each pair must be equal."""
        factors = (left @ jacobian for left, _ in self.factor_pairs)
        return Meat(
            ((x, x) for x in factors), self.rank, lambda y: self.multiply_prior(y @ jacobian.T) @ jacobian
        )

    def compute_products(self, vectors: np.ndarray, blocks: BlockStructure) -> tuple[np.ndarray, np.ndarray]:
        """Return the products with `vectors` and the entries of `blocks`, in one pass over the factors."""
        products = self.multiply_prior(vectors)
        entries = blocks.estimate_entries(self.multiply_prior, np.zeros(vectors.shape[1]), colour_count=1)
        for left, right in self.factor_pairs:
            is_sparse = sparse.issparse(left)
            products += (
                multiply_sparse_product(vectors, left, right) if is_sparse else vectors @ left.T @ right
            )
            entries += blocks.compute_product_entries(left, right)
        return products, entries


def build_low_rank_sandwich(
    normal: BlockLowRankNormal, blocks: BlockStructure, meat: Meat
) -> BlockLowRankNormal:
    """Return `normal` with the design's covariance. Its z keep nearly their meaning."""
    directions, exact_meat = meat.exact_part or (np.empty((0, normal.size)), np.empty((0, 0)))
    exact_basis, factor = standardise_points(normal, blocks, directions), normal.block_factor
    rank = meat.rank * (meat.rank <= min(_MAX_EXACT_RANK, MAX_FACTOR_VALUES // normal.size))
    random_rows = np.random.default_rng(0).standard_normal((rank, normal.size)) * ~normal.is_fixed
    basis = _orthonormalise_rows(exact_basis, normal.right, random_rows)
    vectors = np.vstack([normal.left, normal.transform_standard_normal(basis) - normal.centre])
    products, entries = meat.compute_products(vectors, blocks)
    left_products, products = (
        products[: len(normal.left)],
        normal.whiten_gradient(products[len(normal.left) :]),
    )
    overlap = exact_basis @ basis.T
    correction = (exact_meat - overlap @ products @ exact_basis.T) @ exact_basis
    products += overlap.T @ correction
    core = products @ basis.T
    nystrom_factor = map_eigenvalues(_invert_square_root, (core + core.T) / 2) @ products

    # The blocks of the whitened meat: those of `factor`'s own term, and of the terms with `normal.left`.
    cross_terms = 2 * left_products @ factor + left_products @ normal.left.T @ normal.right
    entries = (factor.T @ blocks.join_stacks([entries]) @ factor).tocsr()[blocks.entry_indices]
    for pair in ((normal.right, cross_terms), (exact_basis, correction)):
        entries += blocks.compute_product_entries(*pair)
    entries -= blocks.compute_product_entries(nystrom_factor, nystrom_factor)

    # The blocks' term omits the directions of `basis`, and is rescaled for the share that those remove.
    roots = blocks.apply_to_eigenvalues(lambda x: np.sqrt(np.maximum(x, 0)), entries)
    scales = blocks.apply_to_eigenvalues(
        lambda x: np.maximum(1 - x, _MIN_RESIDUAL_SHARE) ** -0.5,
        blocks.compute_product_entries(basis, basis),
    )
    offsets = normal.transform_standard_normal(nystrom_factor) - normal.centre
    return _replace_factor(normal, factor @ roots @ scales, basis, offsets)


def build_marginal_sandwich(
    normal: BlockLowRankNormal,
    blocks: BlockStructure,
    meat: Meat,
    is_integrated: np.ndarray,
    sd_ratio: np.ndarray,
) -> BlockLowRankNormal:
    """Apply `build_low_rank_sandwich` to the coordinates outside `is_integrated`.

    The others keep their regression on those, and their residuals are multiplied by `sd_ratio`.
    """
    is_kept, kept_blocks = ~is_integrated, blocks.select_coordinates(~is_integrated)
    embedding = sparse.eye_array(normal.size, format="csr")[is_kept]
    exact_part = meat.exact_part and (meat.exact_part[0][:, is_kept], meat.exact_part[1])
    marginal = marginalise_normal(normal, blocks, is_kept)
    sandwich = build_low_rank_sandwich(
        marginal, kept_blocks, meat.transform_coordinates(embedding.T.tocsr())._replace(exact_part=exact_part)
    )

    def standardise_offsets(offsets: np.ndarray) -> np.ndarray:
        return standardise_points(marginal, kept_blocks, offsets)

    # The covariance of the integrated coordinates with the z of `marginal` is ``loadings.T @ projection``.
    factor_products, left = normal.right @ normal.block_factor.T, normal.left
    loadings = np.vstack([factor_products, left]) * is_integrated
    cross_terms = factor_products + normal.right @ normal.right.T @ left
    projection = standardise_offsets(np.vstack([left, cross_terms])[:, is_kept])

    # The new factor is block diagonal, except along `basis`.
    regressors = marginal.right @ _invert_block_factor(marginal, kept_blocks) @ sandwich.block_factor
    basis = _orthonormalise_rows(
        normal.right, np.vstack([marginal.right, sandwich.right, regressors]) @ embedding
    )
    offsets = normal.transform_standard_normal(basis) - normal.centre
    z, scale = standardise_offsets(offsets[:, is_kept]), sd_ratio * is_integrated
    kept_offsets = sandwich.transform_standard_normal(z) - sandwich.centre
    offsets = (offsets - z @ projection.T @ loadings) * scale + kept_offsets @ embedding
    offsets += standardise_offsets(kept_offsets) @ projection.T @ loadings
    block_factor = (
        embedding.T @ sandwich.block_factor @ embedding + sparse.diags_array(scale) @ normal.block_factor
    )
    return _replace_factor(normal, block_factor.tocsr(), basis, offsets)


def marginalise_normal(
    normal: BlockLowRankNormal, blocks: BlockStructure, is_kept: np.ndarray
) -> BlockLowRankNormal:
    """Return the distribution of the coordinates in `is_kept`, which share no block with the others."""
    factor = normal.block_factor.tocsr()[is_kept][:, is_kept]
    normal = replace(normal, centre=normal.centre[is_kept], block_factor=factor, colours=None)
    inverse = _invert_block_factor(normal, blocks.select_coordinates(is_kept))
    left, right = normal.left[:, is_kept] @ inverse.T, normal.right[:, is_kept]
    basis = _orthonormalise_rows(left, right)
    left, right = left @ basis.T, right @ basis.T
    excess = left.T @ right + right.T @ left + left.T @ (normal.right @ normal.right.T) @ left
    eigenvalues, eigenvectors = np.linalg.eigh(excess)
    basis, scale = eigenvectors.T @ basis, np.sqrt(np.maximum(1 + eigenvalues, 0))
    return _replace_factor(normal, factor, basis, scale[:, None] * basis @ factor.T)


def standardise_points(normal: BlockLowRankNormal, blocks: BlockStructure, offsets: np.ndarray) -> np.ndarray:
    """Return the z at which `normal` has these `offsets` from its centre, by Woodbury's identity."""
    inverse = _invert_block_factor(normal, blocks)
    z, left = offsets.reshape(-1, normal.size) @ inverse.T, normal.left @ inverse.T
    z -= z @ normal.right.T @ np.linalg.solve(np.eye(len(left)) + left @ normal.right.T, left)
    return z.reshape(offsets.shape)


def _invert_block_factor(normal: BlockLowRankNormal, blocks: BlockStructure) -> sparse.csr_array:
    entries = normal.block_factor.tocsr()[blocks.entry_indices]
    return blocks.join_stacks(map(np.linalg.pinv, blocks.reshape_entries(entries)))


def _replace_factor(
    normal: BlockLowRankNormal, block_factor: sparse.csr_array, basis: np.ndarray, offsets: np.ndarray
) -> BlockLowRankNormal:
    """Return `normal` with a factor that maps the orthonormal rows `basis` to `offsets`."""
    left, is_singular = offsets - basis @ block_factor.T, np.zeros(len(basis), bool)
    return replace(normal, block_factor=block_factor, left=left, right=basis, is_singular=is_singular)


def _orthonormalise_rows(*matrices: np.ndarray) -> np.ndarray:
    return linalg.qr(np.vstack(matrices).T, mode="economic")[0].T


def _invert_square_root(eigenvalues: np.ndarray) -> np.ndarray:
    """Return 0 for the `eigenvalues` that are negative or are rounding errors."""
    is_positive = eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues.max(initial=0)
    return np.where(is_positive, eigenvalues, np.inf) ** -0.5
