"""The Hessian of the joint likelihood in the steps, with the abilities eliminated, and its inverse."""

from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, cg

from bayesirt.estimation.sparsity import choose_matrix_format

_SOLVER_TOLERANCE, _MAX_SOLVER_ITERATIONS = 1e-5, 500
_MIN_PIVOT = 1e-10


class StepCovariance(NamedTuple):
    """Deviations of the steps, as axes × items × steps, whose coefficients are standard normal.

    A `shared` axis has one coefficient, and a `specific` axis has one for each item.
    """

    shared: np.ndarray
    specific: np.ndarray

    def draw_deviations(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return draws × items × steps."""
        shared = np.tensordot(rng.standard_normal((count, len(self.shared))), self.shared, 1)
        by_item = self.specific.swapaxes(0, 1)
        return shared + (rng.standard_normal((len(by_item), count, len(self.specific))) @ by_item).swapaxes(
            0, 1
        )

    def multiply_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the products of `rows`, which are rows × items × steps, with the covariance matrix."""
        shared = np.tensordot(np.tensordot(rows, self.shared, ([1, 2], [1, 2])), self.shared, 1)
        by_item = self.specific.swapaxes(0, 1)
        return shared + (rows.swapaxes(0, 1) @ (by_item.mT @ by_item)).swapaxes(0, 1)

    def list_axes(self, origin_weights: np.ndarray) -> np.ndarray:
        """Return axes that give the covariance within each item, of the steps minus their weighted sum.

        `origin_weights` is items × steps.
        """
        origin_terms = np.vecdot(self.specific, origin_weights)
        variance = np.sum(origin_terms**2, axis=0)
        other_items = np.sqrt(np.maximum(variance.sum() - variance, 0))
        return np.vstack(
            [
                subtract_origin(self.shared, origin_weights),
                self.specific - origin_terms[..., None],
                np.broadcast_to(other_items[:, None], (1, *origin_weights.shape)),
            ]
        )


def subtract_origin(steps: np.ndarray, origin_weights: np.ndarray) -> np.ndarray:
    """Subtract the weighted sum over the last two axes, which are items × steps."""
    return steps - np.tensordot(np.nan_to_num(steps), origin_weights)[..., None, None]


class StepHessian(NamedTuple):
    """The negative Hessian is block diagonal by item, minus ``coupling.T @ coupling``.

    `blocks` is items × steps × steps. `coupling` has a row for each ability. Only the steps in the mask
    `is_free` count. The methods raise `LinAlgError` if the matrix is singular.
    """

    blocks: np.ndarray
    coupling: sparse.csr_array
    is_free: np.ndarray

    @classmethod
    def from_terms(cls, blocks: np.ndarray, coupling: sparse.csr_array, is_free: np.ndarray) -> Self:
        """Replace the rows and columns of the fixed steps by those of the identity matrix."""
        blocks = np.where(is_free[:, None] & is_free[..., None], blocks, np.eye(is_free.shape[1]))
        return cls(blocks, coupling @ sparse.diags_array(is_free.ravel() * 1.0), is_free)

    def solve_system(self, gradient: np.ndarray) -> np.ndarray:
        """Return the Newton step as items × steps, by conjugate gradients."""
        shape, inverse_blocks = self.is_free.shape, np.linalg.inv(self.blocks)

        def multiply_vector(x: np.ndarray) -> np.ndarray:
            return np.matvec(self.blocks, x.reshape(shape)).ravel() - self.coupling @ x @ self.coupling

        matrix, preconditioner = (
            LinearOperator((gradient.size,) * 2, multiply, dtype=float)
            for multiply in (multiply_vector, lambda x: np.matvec(inverse_blocks, x.reshape(shape)).ravel())
        )
        with np.errstate(all="ignore"):
            step, _ = cg(
                matrix,
                gradient * self.is_free.ravel(),
                rtol=_SOLVER_TOLERANCE,
                maxiter=_MAX_SOLVER_ITERATIONS,
                M=preconditioner,
            )
        if not np.isfinite(step).all():
            raise linalg.LinAlgError("The Newton step is not finite.")
        return step.reshape(shape)

    def compute_covariance(self) -> StepCovariance:
        """Return the inverse, from a dense matrix by step or, by Woodbury's identity, by ability."""
        roots = np.linalg.inv(np.linalg.cholesky(self.blocks)) * self.is_free[:, None]
        free, indices = np.flatnonzero(self.is_free), np.arange(len(roots) + 1)
        whitening = sparse.bsr_array((roots, indices[:-1], indices)).tocsr()[free]
        whitened = whitening @ choose_matrix_format(self.coupling).T
        if self.coupling.shape[0] < len(free):
            shared, specific = _invert_complement(whitened.T @ whitened) @ whitened.T, roots.swapaxes(0, 1)
        else:
            shared, specific = _invert_complement(whitened @ whitened.T), roots.swapaxes(0, 1)[:0]
        return StepCovariance((shared @ whitening).reshape(-1, *self.is_free.shape), specific)


def _invert_complement(gram: np.ndarray | sparse.csr_array) -> np.ndarray:
    """Return the inverse of the lower Cholesky factor of the identity matrix minus `gram`."""
    factor = linalg.cholesky(np.eye(gram.shape[0]) - gram, lower=True, overwrite_a=True)
    if factor.diagonal().min(initial=1) ** 2 < _MIN_PIVOT:
        raise linalg.LinAlgError(f"A pivot is below {_MIN_PIVOT:g}.")
    return linalg.inv(factor, overwrite_a=True, assume_a="lower triangular")
