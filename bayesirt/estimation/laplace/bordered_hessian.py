"""A Hessian whose first block is diagonal, as for a factor in which the persons are nested."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from bayesirt.estimation.laplace.deflation import DeflatedPrecision, ImplicitInformation
from bayesirt.inference import Normal


class BorderedHessian(NamedTuple):
    """The symmetric matrix [[diag(`diagonal`), `border`], [`border`ᵀ, `items`]]."""

    diagonal: np.ndarray
    border: np.ndarray | sparse.csr_array
    items: np.ndarray | ImplicitInformation

    def get_diagonal(self) -> np.ndarray:
        items = self.items
        return np.append(self.diagonal, np.diag(items) if isinstance(items, np.ndarray) else items.diagonal)

    def factorize_precision(self, sd: np.ndarray) -> BorderedPrecision:
        return BorderedPrecision(self, sd)


class BorderedPrecision:
    """I + diag(`sd`)·`hessian`·diag(`sd`), factorised in time linear in the size of the diagonal block."""

    def __init__(self, hessian: BorderedHessian, sd: np.ndarray) -> None:
        (diagonal, self._border, items), (diagonal_sd, self._item_sd) = (
            hessian,
            np.split(sd, [len(hessian.diagonal)]),
        )
        self._diagonal = 1 + diagonal_sd**2 * diagonal
        self._border_scale = diagonal_sd / self._diagonal
        weights = diagonal_sd * self._border_scale
        self._schur_complement = (
            CholeskyPrecision(items - (self._border.T * weights) @ self._border, self._item_sd)
            if isinstance(items, np.ndarray)
            else DeflatedPrecision(items, self._border, weights, self._item_sd)
        )

    @property
    def log_pivots(self) -> np.ndarray:
        return np.concatenate([np.log(self._diagonal), self._schur_complement.log_pivots])

    def solve_system(self, vector: np.ndarray) -> np.ndarray:
        diagonal_part, item_part = np.split(vector, [len(self._diagonal)])
        item_part = self._schur_complement.solve_system(
            item_part - (diagonal_part * self._border_scale) @ self._border * self._item_sd
        )
        return np.concatenate([diagonal_part / self._diagonal - self._apply_regression(item_part), item_part])

    def transform_standard_normal(self, noise: np.ndarray) -> np.ndarray:
        diagonal_part, item_part = np.split(noise, [len(self._diagonal)], axis=1)
        item_part = self._schur_complement.normal.transform_standard_normal(item_part)
        return np.hstack(
            [diagonal_part / np.sqrt(self._diagonal) - self._apply_regression(item_part), item_part]
        )

    def compute_variances(self) -> np.ndarray:
        normal = self._schur_complement.normal
        loadings = normal.whiten_gradient(self._border @ sparse.diags_array(self._item_sd))
        diagonal_part = 1 / self._diagonal + self._border_scale**2 * np.vecdot(loadings, loadings)
        return np.concatenate([diagonal_part, normal.sd**2])

    def _apply_regression(self, item_part: np.ndarray) -> np.ndarray:
        return (item_part * self._item_sd) @ self._border.T * self._border_scale


class CholeskyPrecision:
    """I + diag(`sd`)·`information`·diag(`sd`), for a dense matrix."""

    def __init__(self, information: np.ndarray, sd: np.ndarray) -> None:
        precision = np.eye(len(sd)) + sd[:, None] * information * sd
        self._cholesky_factor = linalg.cholesky(precision, lower=True, check_finite=False)
        self.log_pivots = 2 * np.log(np.diag(self._cholesky_factor))

    def solve_system(self, vector: np.ndarray) -> np.ndarray:
        return linalg.cho_solve((self._cholesky_factor, True), vector, check_finite=False)

    @cached_property
    def normal(self) -> Normal:
        identity = np.eye(len(self._cholesky_factor))
        inverse = linalg.solve_triangular(self._cholesky_factor, identity, lower=True)
        return Normal(np.zeros(len(identity)), inverse.T)
