"""Correlations as parameters, and correlation matrices parameterised by partial correlations.

A pair's partial correlation conditions on all variables before the pair's first, so each can take any value
in (−1, 1). Pairs are in the order of `numpy.triu_indices`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self, cast

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise

from bayesirt.errors import ModelError, format_labels
from bayesirt.parameters.graph import GraphContext, GraphDeclaration, Tensor, Tensors, Values
from bayesirt.parameters.independent import Independent
from bayesirt.parameters.prior import Prior
from bayesirt.parameters.specs import ParameterSpec
from bayesirt.parameters.variables import ReportedVariable

#: On the scale (1 + r)/2. The gradient is degenerate at r = ±1, so the optimiser's bounds are ±0.999.
CORRELATION = ParameterSpec(Prior("Beta", alpha=2, beta=2), 0.5, (0, 1), (5e-4, 1 - 5e-4))
# Makes a matrix positive definite if rounding errors alone prevent that.
_JITTER = 1e-13


def build_correlation_matrix(correlations: np.ndarray) -> np.ndarray:
    """Return the symmetric matrix of `correlations`, whose last axis runs over pairs."""
    size = _count_variables(correlations.shape[-1])
    first, second = np.triu_indices(size, 1)
    matrix = np.tile(np.eye(size), (*correlations.shape[:-1], 1, 1))
    matrix[..., first, second] = matrix[..., second, first] = correlations
    return matrix


def compute_cholesky_factor(matrix: np.ndarray) -> np.ndarray:
    return np.linalg.cholesky(matrix + _JITTER * np.eye(matrix.shape[-1]))


def compute_partial_correlations(correlations: np.ndarray) -> np.ndarray:
    factor = compute_cholesky_factor(build_correlation_matrix(correlations))
    first, second = np.triu_indices(factor.shape[-1], 1)
    residual_variance = np.cumsum(factor[..., ::-1] ** 2, axis=-1)[..., ::-1]
    return factor[..., second, first] / np.sqrt(residual_variance[..., second, first])


def build_cholesky_factor(partials: Tensor, lower_mask: Tensor, identity: Tensor) -> Tensor:
    """Return the factor of the matrix with these `partials` below its diagonal, where `lower_mask` is 1."""
    log_residual_variance = pt.dot(pt.log1p(-(partials**2)), lower_mask.T)
    return (partials + identity) * pt.exp(log_residual_variance / 2)


def factorize_correlations(correlations: Tensor, size: int) -> Tensor:
    """As `compute_cholesky_factor`, for the tensor of the pairs of `size` variables."""
    upper = pt.zeros((size, size))[np.triu_indices(size, 1)].set(correlations)
    return pt.linalg.cholesky(upper + upper.T + (1 + _JITTER) * np.eye(size))


def _count_variables(pair_count: int) -> int:
    return (1 + math.isqrt(1 + 8 * pair_count)) // 2


class Correlations(Independent):
    """Independent correlations r. `prior`, `spec` and `fixed_values` apply to (1 + r)/2."""

    @classmethod
    def from_correlations(
        cls,
        name: str,
        spec: ParameterSpec,
        priors: Mapping[str, Prior],
        fixed_correlations: np.ndarray,
        labels: pd.Index,
        **options: int,
    ) -> Self:
        parameter = cls.from_spec(name, spec, priors, fixed_correlations, labels, **options)
        parameter._check_fixed_values()
        return replace(parameter, fixed_values=parameter.to_unit_interval(fixed_correlations))

    @property
    def is_fixed_nonzero(self) -> np.ndarray:
        """A mask of the correlations that are fixed at a value other than 0."""
        return ~self.is_free & (self.fixed_values != 0.5)

    def describe_variable(self) -> ReportedVariable:
        return ReportedVariable(self.labels, bool(self.free_count), (-1, 1))

    def compute_initial_values(self, values: np.ndarray | None, with_priors: bool) -> np.ndarray:
        unit_values = None if values is None else self.to_unit_interval(values)
        return super().compute_initial_values(unit_values, with_priors)

    def add_variable(self, context: GraphContext, add_prior: bool = True) -> Tensor:
        return 2 * super().add_variable(context, add_prior) - 1

    def build_reported_values(self, values: Tensor) -> Tensor:
        return 2 * values - 1

    def read_reported_values(self, reported: Tensor) -> Tensor:
        return (1 + reported) / 2

    def compute_log_prior(self, values: np.ndarray, draws: Values | None = None) -> np.ndarray:
        return super().compute_log_prior(self.to_unit_interval(values))

    def to_unit_interval(self, correlations: np.ndarray) -> np.ndarray:
        return (1 + correlations) / 2

    def _check_fixed_values(self) -> None:
        """Raise unless `fixed_values`, before their conversion to the unit interval, are correlations."""
        if (is_invalid := np.abs(self.fixed_values) >= 1).any():
            raise ModelError(
                f"The fixed {self.name} of {format_labels(self.labels[is_invalid])} must be above −1 and "
                "below 1."
            )


@dataclass(frozen=True, eq=False)
class CorrelationMatrix(Correlations):
    """The correlations of all pairs. The free variable is (1 + partial correlation)/2.

    The prior Beta(η, η) gives the matrix the LKJ(η) distribution, whatever the order of the variables.
    """

    #: The number of independent matrices, such as one for each group. Their pairs are consecutive.
    matrix_count: int = field(default=1, kw_only=True)

    @property
    def prior_title(self) -> str:
        return "LKJ" if self.prior.distribution == "Beta" else super().prior_title

    def declare_inputs(self, declaration: GraphDeclaration, values: np.ndarray | None) -> None:
        super().declare_inputs(declaration, values)
        size, offsets = self._variable_count, np.arange(self.matrix_count)[:, None] * self._variable_count
        first, second = np.triu_indices(size, 1)
        pair_index = np.zeros((self.matrix_count, size, size), int)
        pair_index[:, second, first] = np.arange(len(self.labels)).reshape(self.matrix_count, -1)
        # The matrices' Cholesky factors are stacked vertically.
        declaration.add_inputs(
            self._prefix,
            first=(offsets + first).ravel(),
            second=(offsets + second).ravel(),
            pair_index=pair_index.reshape(-1, size),
            lower_mask=np.tri(size, k=-1),
            stacked_mask=np.tile(np.tri(size, k=-1), (self.matrix_count, 1)),
            identity=np.tile(np.eye(size), (self.matrix_count, 1)),
            exponents=self._jacobian_exponents,
        )

    def add_variable(self, context: GraphContext, add_prior: bool = True) -> Tensor:
        partials, inputs = super().add_variable(context, add_prior), context.get_inputs(self._prefix)
        if context.with_priors and add_prior:
            exponents = inputs["exponents"] * self.get_free_mask(context)
            pm.Potential(f"log_jacobian_{self.name}", (exponents * pt.log1p(-(partials**2))).sum())
        lower = partials[inputs["pair_index"]] * inputs["stacked_mask"]
        factor = build_cholesky_factor(lower, inputs["lower_mask"], inputs["identity"])
        return (factor[inputs["first"]] * factor[inputs["second"]]).sum(axis=1)

    def build_reported_values(self, values: Tensor) -> Tensor:
        size, (first, second) = self._variable_count, np.triu_indices(self._variable_count, 1)

        def build_correlations(partials: Tensor) -> Tensor:
            lower = pt.zeros((size, size))[second, first].set(2 * partials - 1)
            factor = build_cholesky_factor(lower, pt.constant(np.tri(size, k=-1)), pt.eye(size))
            return (factor[first] * factor[second]).sum(axis=1)

        return self._map_matrices(build_correlations, values)

    def read_reported_values(self, reported: Tensor) -> Tensor:
        size, (first, second) = self._variable_count, np.triu_indices(self._variable_count, 1)

        def build_partials(correlations: Tensor) -> Tensor:
            factor = factorize_correlations(correlations, size)
            residual_variance = pt.dot(factor**2, np.tri(size))
            return (1 + factor[second, first] / pt.sqrt(residual_variance[second, first])) / 2

        return self._map_matrices(build_partials, reported)

    def build_log_jacobian(self, free_values: Tensor) -> Tensor:
        return self._jacobian_exponents * pt.log(4 * free_values * (1 - free_values))

    def build_draw(self, rng: Variable, settings: Tensors, size: int) -> tuple[Variable, Tensor]:
        if self.prior.signature == CORRELATION.prior.signature:
            settings = {name: value + self._jacobian_exponents for name, value in settings.items()}
            return super().build_draw(rng, settings, size)
        rng, draw = super().build_draw(rng, settings, size)
        message = f"Drawing {self.name!r} needs a Beta prior with `alpha` and `beta`."
        return rng, cast("Tensor", CheckAndRaise(ModelError, message)(draw, size == 1))

    def draw_free_values(
        self, shape: tuple[int, ...], rng: np.random.Generator, draws: Values | None = None
    ) -> np.ndarray:
        settings, exponents = dict(self.prior.settings), self._jacobian_exponents[self.free_indices]
        return rng.beta(settings["alpha"] + exponents, settings["beta"] + exponents, (*shape, len(exponents)))

    @property
    def _jacobian_exponents(self) -> np.ndarray:
        """By pair, the exponent of 1 − partial² in the Jacobian from partial correlations to correlations."""
        size = self._variable_count
        return np.tile((size - 2 - np.triu_indices(size, 1)[0]) / 2, self.matrix_count)

    def _map_matrices(self, function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        size = len(self.labels) // self.matrix_count
        return pt.concatenate([function(values[k * size : (k + 1) * size]) for k in range(self.matrix_count)])

    @property
    def _variable_count(self) -> int:
        return _count_variables(len(self.labels) // self.matrix_count)

    @property
    def _prefix(self) -> str:
        return f"{self.name}_matrix{self.suffix}"

    def to_unit_interval(self, correlations: np.ndarray) -> np.ndarray:
        if not np.isnan(correlations).any():
            by_matrix = correlations.reshape(*correlations.shape[:-1], self.matrix_count, -1)
            correlations = compute_partial_correlations(by_matrix).reshape(correlations.shape)
        return (1 + correlations) / 2

    def _check_fixed_values(self) -> None:
        super()._check_fixed_values()
        if self.is_free.all():
            return
        if self.is_free.any():
            raise ModelError(
                f"Fix all correlations, or none. {format_labels(self.labels[self.is_free])} have no value."
            )
        matrices = build_correlation_matrix(self.fixed_values.reshape(self.matrix_count, -1))
        if np.linalg.eigvalsh(matrices).min() < -1e-14:
            raise ModelError("The fixed correlations are not positive semidefinite: check their matrix.")
