"""Normal distributions, by a square root of their covariance."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg, sparse

from bayesirt.parallel import map_chunks

type OutputFunction = Callable[[np.ndarray], Mapping[str, np.ndarray]]

#: In a model's coordinates.
FINITE_DIFFERENCE_STEP = 1e-6
_CHUNK_COLUMN_COUNT, _MAX_CHUNK_ELEMENTS = 128, 4_000_000
# With fewer rows, reading the low-rank factors takes longer than multiplying by them.
_MIN_CHUNK_ROW_COUNT = 48
_TRIAL_COUNT, _MAX_COLOUR_SPLIT = 12, 2048


class BaseNormal(ABC):
    """The distribution of ``centre + covariance_factor @ z`` for a standard normal z."""

    centre: np.ndarray
    covariance_factor: np.ndarray

    @property
    @abstractmethod
    def size(self) -> int:
        """The length of z."""

    @property
    @abstractmethod
    def is_fixed(self) -> np.ndarray:
        """A mask of the coordinates with zero variance."""

    @abstractmethod
    def transform_standard_normal(self, z: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def whiten_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Convert a gradient with respect to the points into the gradient with respect to z."""

    @abstractmethod
    def apply_affine_transform(self, shift: np.ndarray, matrix: np.ndarray | sparse.sparray) -> Self:
        """Return the distribution of ``transform_standard_normal(shift + matrix @ z)``."""

    @abstractmethod
    def compute_gradient_error(self, gradients: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Return `gradients` minus this normal's gradients at `transform_standard_normal(z)`, in SD units."""

    @abstractmethod
    def compute_variances(self, function: OutputFunction) -> dict[str, np.ndarray]:
        """Return the variances of the outputs of `function`, by the delta method."""

    @property
    @abstractmethod
    def sd(self) -> np.ndarray: ...

    def multiply_covariance(self, vectors: np.ndarray) -> np.ndarray:
        """Return the product of each row of `vectors` with the covariance: a gradient's Newton step."""
        return self.transform_standard_normal(self.whiten_gradient(vectors)) - self.centre

    def compute_jacobians(self, function: OutputFunction) -> dict[str, np.ndarray]:
        """Return the Jacobian of `function` at `centre`, with one row for each coordinate of z."""
        values = function(
            self.centre
            + FINITE_DIFFERENCE_STEP * np.vstack([np.zeros(len(self.centre)), self.covariance_factor.T])
        )
        with np.errstate(invalid="ignore"):
            return {name: (value[1:] - value[0]) / FINITE_DIFFERENCE_STEP for name, value in values.items()}

    def draw_standard_normal(self, draw_count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((draw_count, self.size))


@dataclass(frozen=True)
class Normal(BaseNormal):
    """A normal distribution with a dense covariance factor."""

    centre: np.ndarray
    covariance_factor: np.ndarray

    @property
    def size(self) -> int:
        return self.covariance_factor.shape[1]

    @property
    def is_fixed(self) -> np.ndarray:
        return ~self.covariance_factor.any(axis=1)

    @property
    def sd(self) -> np.ndarray:
        return linalg.norm(self.covariance_factor, axis=1)

    def transform_standard_normal(self, z: np.ndarray) -> np.ndarray:
        return self.centre + z @ self.covariance_factor.T

    def whiten_gradient(self, gradient: np.ndarray) -> np.ndarray:
        return gradient @ self.covariance_factor

    def apply_affine_transform(self, shift: np.ndarray, matrix: np.ndarray | sparse.sparray) -> Self:
        return replace(
            self,
            centre=self.transform_standard_normal(shift),
            covariance_factor=self.covariance_factor @ matrix,
        )

    def compute_gradient_error(self, gradients: np.ndarray, z: np.ndarray) -> np.ndarray:
        return (gradients + _solve_least_squares(self.covariance_factor.T, z)) * self.sd

    def standardise_offsets(self, offsets: np.ndarray) -> np.ndarray:
        """Return the shortest z that best gives these `offsets` from the centre."""
        return _solve_least_squares(self.covariance_factor, offsets)

    def compute_variances(self, function: OutputFunction) -> dict[str, np.ndarray]:
        return {
            name: np.sum(jacobian**2, axis=0) for name, jacobian in self.compute_jacobians(function).items()
        }


@dataclass(frozen=True)
class BlockLowRankNormal(BaseNormal):
    """A normal whose `covariance_factor` is ``block_factor + left.T @ right``: block diagonal plus low rank.

    `is_singular` marks the low-rank directions in which the precision is not positive. Coordinates with equal
    `colours` are in different blocks.
    """

    centre: np.ndarray
    block_factor: sparse.csr_array
    left: np.ndarray
    right: np.ndarray
    is_singular: np.ndarray
    colours: np.ndarray | None = None

    @cached_property
    def covariance_factor(self) -> np.ndarray:  # type: ignore[override]
        """The dense covariance factor, for callers that require the full matrix."""
        return self.block_factor + self.left.T @ self.right

    @property
    def size(self) -> int:
        return len(self.centre)

    @property
    def is_fixed(self) -> np.ndarray:
        return abs(self.block_factor).sum(axis=1) == 0

    @property
    def sd(self) -> np.ndarray:
        low_rank_variance = np.sum(
            self.left.T * (2 * self.block_factor @ self.right.T + self.left.T @ (self.right @ self.right.T)),
            axis=1,
        )
        return np.sqrt(np.maximum(self.block_factor.power(2).sum(axis=1) + low_rank_variance, 0))

    def fix_coordinates(self, is_fixed: np.ndarray) -> Self:
        """Drop the singular directions, and fix the coordinates that load on them or are in `is_fixed`."""
        is_free = ~is_fixed & (
            linalg.norm(self.right[self.is_singular], axis=0) < min(0.02, 0.5 / np.sqrt(self.size))
        )
        left = self.left * np.outer(~self.is_singular, is_free)
        return replace(self, block_factor=sparse.diags_array(is_free * 1.0) @ self.block_factor, left=left)

    def transform_standard_normal(self, z: np.ndarray) -> np.ndarray:
        rows = z.reshape(-1, self.size)
        points = np.empty(rows.shape)

        def transform_chunk(chunk: slice) -> None:
            np.matmul(rows[chunk] @ self.right.T, self.left, out=points[chunk])
            # A product with several rows would transpose them twice, at several times the cost.
            for point, row in zip(points[chunk], rows[chunk], strict=True):
                point += self.centre + self.block_factor @ row

        map_chunks(
            transform_chunk, len(rows), max(_MAX_CHUNK_ELEMENTS // 4 // self.size, _MIN_CHUNK_ROW_COUNT)
        )
        return points.reshape(z.shape)

    def whiten_gradient(self, gradient: np.ndarray) -> np.ndarray:
        return gradient @ self.block_factor + (gradient @ self.left.T) @ self.right

    def apply_affine_transform(self, shift: np.ndarray, matrix: np.ndarray | sparse.sparray) -> Self:
        return replace(
            self,
            centre=self.transform_standard_normal(shift),
            block_factor=self.block_factor @ matrix,
            right=self.right @ matrix,
        )

    def compute_gradient_error(self, gradients: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Return the error in z, as each z[k] approximates the standardised coordinate k."""
        return self.whiten_gradient(gradients) + z

    def compute_variances(self, function: OutputFunction) -> dict[str, np.ndarray]:
        """Avoid the dense matrix: each output's variance is that of the blocks, plus the low-rank terms."""

        def compute_derivatives(directions: np.ndarray) -> dict[str, np.ndarray]:
            return Normal(self.centre, directions).compute_jacobians(function)

        variances, gram = self._compute_block_variances(compute_derivatives), self.right @ self.right.T
        cross_directions = 2 * (self.block_factor @ self.right.T) + self.left.T @ gram
        left, cross = compute_derivatives(self.left.T), compute_derivatives(cross_directions)
        with np.errstate(invalid="ignore"):
            return {
                name: np.maximum(variance + np.sum(left[name] * cross[name], axis=0), 0)
                for name, variance in variances.items()
            }

    def _compute_block_variances(
        self, compute_derivatives: Callable[[np.ndarray], dict[str, np.ndarray]]
    ) -> dict[str, np.ndarray]:
        """Differentiate along sums of the columns of `block_factor`, unless an output depends on several."""

        def sum_squares(colours: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
            directions = (self.block_factor @ sparse.csr_array((weights, (coordinates, colours)))).tocsc()
            totals: dict[str, np.ndarray] = {}
            for start in range(0, directions.shape[1], chunk_size):
                jacobians = compute_derivatives(directions[:, start : start + chunk_size].toarray())
                totals = {name: np.sum(x**2, axis=0) + totals.get(name, 0) for name, x in jacobians.items()}
            return totals

        coordinates, ones = np.arange(self.size), np.ones(self.size)
        chunk_size = min(_CHUNK_COLUMN_COUNT, _MAX_CHUNK_ELEMENTS // self.size)
        if self.colours is None:
            return sum_squares(coordinates, ones)
        variances, rng = sum_squares(self.colours, ones), np.random.default_rng(0)
        # An output that depends on two columns of one sum changes with their relative sign.
        trials = (sum_squares(self.colours, rng.choice([-1.0, 1.0], self.size)) for _ in range(_TRIAL_COUNT))
        if all(np.allclose(x[name], variances[name], 1e-2, 1e-12, True) for x in trials for name in x):
            return variances
        # With random signs, the variance of an output that depends on very many columns has an error of 3%.
        keys = self.colours * _MAX_COLOUR_SPLIT + coordinates % _MAX_COLOUR_SPLIT
        return sum_squares(np.unique(keys, return_inverse=True)[1], rng.choice([-1.0, 1.0], self.size))


def _solve_least_squares(matrix: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return ``vectors @ pinv(matrix).T``, by a pivoted QR decomposition, which is faster than an SVD."""
    columns, min_ratio = vectors.reshape(-1, len(matrix)).T, max(matrix.shape) * np.finfo(float).eps
    solution = linalg.lstsq(matrix, columns, min_ratio, lapack_driver="gelsy")[0]
    return solution.T.reshape(*vectors.shape[:-1], -1)
