"""The precision of many item effects, from its diagonal and its products with a few vectors.

Between items it is small, except along a few directions such as the scale's origin. It is exact along a
basis of those directions, and its Schur complement on the other directions is expanded around its diagonal.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from bayesirt.inference.blocks import multiply_sparse_product
from bayesirt.inference.normal import BlockLowRankNormal

# The basis grows until it has an eigenvalue below `_MAX_OMITTED_EIGENVALUE`.
_BASIS_SIZES, _MAX_OMITTED_EIGENVALUE, _POWER_ITERATION_COUNT = (8, 24, 56, 120), 0.1, 3
_PROBE_COUNT = 8


class ImplicitInformation(NamedTuple):
    """The matrix with this `diagonal`, and with the entries of −`factor`ᵀ·`factor` elsewhere."""

    diagonal: np.ndarray
    factor: sparse.csr_array
    #: The diagonal of `factor`ᵀ·`factor`.
    factor_diagonal: np.ndarray
    #: Rows from `find_basis`. They must be constant for the determinant to be smooth in the parameters.
    basis: np.ndarray

    def multiply_rows(self, vectors: np.ndarray) -> np.ndarray:
        products = multiply_sparse_product(vectors, self.factor, self.factor)
        return vectors * (self.diagonal + self.factor_diagonal) - products

    def find_basis(self) -> np.ndarray:
        """Return the directions in which the entries off the diagonal matter most, by subspace iteration."""
        # The effects' distribution adds about 1 to the diagonal.
        scale, rng = (np.maximum(self.diagonal, 0) + 1) ** -0.5, np.random.default_rng(0)
        products = 1 / scale[None]
        for size in _BASIS_SIZES:
            products = np.vstack([products, rng.standard_normal((size - len(products), len(scale)))])
            for _ in range(_POWER_ITERATION_COUNT):
                basis = _orthonormalise_rows(products)
                products = multiply_sparse_product(basis * scale, self.factor, self.factor) * scale
            excess = (products - basis * self.factor_diagonal * scale**2) @ basis.T
            if np.linalg.eigvalsh(excess)[0] < _MAX_OMITTED_EIGENVALUE:
                break
        return _orthonormalise_rows(products) * scale


class DeflatedPrecision:
    """I + diag(`sd`)·(`information` − `border`ᵀ·diag(`weights`)·`border`)·diag(`sd`)."""

    def __init__(
        self, information: ImplicitInformation, border: sparse.csr_array, weights: np.ndarray, sd: np.ndarray
    ) -> None:
        diagonal = 1 + sd**2 * (information.diagonal - weights @ border.power(2))
        scale = diagonal**-0.5
        # In the coordinates of `basis` and `probes`, the precision has a unit diagonal.
        basis = _orthonormalise_rows(information.basis / scale)
        probes = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBE_COUNT, len(sd)))
        vectors = np.vstack([basis, probes]) * scale
        effects = vectors * sd
        products = information.multiply_rows(effects) - (effects @ border.T * weights) @ border
        products, probe_products = np.split((vectors + products * sd) * scale, [len(basis)])
        cholesky_factor = np.linalg.cholesky(products @ basis.T)
        inverse = np.linalg.inv(cholesky_factor)
        loadings = inverse @ products
        # With the Schur complement I + R, the determinant has tr R − tr R²/2.
        remainder = probe_products - probes @ loadings.T @ loadings - probes + probes @ basis.T @ basis
        expansion = len(basis) - np.sum(loadings**2) - np.sum(remainder**2) / (2 * _PROBE_COUNT)
        #: Only the sum is meaningful, which suffices as all items have the same weight.
        self.log_pivots = np.log(diagonal) + (2 * np.log(np.diag(cholesky_factor)).sum() + expansion) / len(
            sd
        )
        self.normal = BlockLowRankNormal(
            np.zeros(len(sd)),
            sparse.diags_array(scale, format="csr"),
            inverse @ basis * scale,
            basis - loadings,
            np.zeros(len(basis), bool),
        )
        self._scale = scale

    def solve_system(self, vector: np.ndarray) -> np.ndarray:
        z = vector * self._scale + (self.normal.left @ vector) @ self.normal.right
        return z * self._scale + (self.normal.right @ z) @ self.normal.left


def _orthonormalise_rows(vectors: np.ndarray) -> np.ndarray:
    return linalg.qr(vectors.T, mode="economic", check_finite=False)[0].T
