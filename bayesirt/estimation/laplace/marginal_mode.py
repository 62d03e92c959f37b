"""The marginal density of the coefficients and the SDs, and its mode by finite-difference Newton steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import linalg

from bayesirt.estimation.laplace.base import get_natural_bounds
from bayesirt.estimation.laplace.integral import (
    ConditionalMode,
    Integral,
    MarginalLikelihood,
    ParameterVectors,
    WarmStart,
)
from bayesirt.estimation.objective import repeat_by_coordinate
from bayesirt.inference import Mode
from bayesirt.parallel import check_cancellation
from bayesirt.parameters import Independent

FINITE_DIFFERENCE_STEP = 5e-3
# Limits of the Newton decrement. Below the first, one more step is taken; below the second, none.
_CONVERGENCE_TOLERANCE, _NEGLIGIBLE_DECREMENT = 1e-3, 1e-7
_MAX_ITERATIONS = 40
_MAX_STEP = 0.7


class MarginalMode(NamedTuple):
    """The mode of the parameters, and the integral there."""

    mode: Mode
    integral: Integral
    #: By coordinate, the mode of the effects after adding `FINITE_DIFFERENCE_STEP` to it.
    shifted_modes: list[ConditionalMode]


@dataclass(frozen=True, eq=False)
class LaplaceObjective:
    """The coordinates are the free coefficients, then for each free SD the x with SD = scale·|sinh x|.

    For a large SD that is the log scale, on which its likelihood is nearly normal. At zero the likelihood is
    even and smooth in x, so a variance of zero is an interior optimum, with an interval above it.
    """

    likelihood: MarginalLikelihood
    with_priors: bool
    #: For each SD, in the order of the coordinates, the typical standard error of one of its effects.
    sd_scales: Mapping[Independent, float]
    #: Lower bounds in addition to those of the `ParameterSpec`.
    lower_bounds: Mapping[Independent, float]

    @cached_property
    def parameters(self) -> list[Independent]:
        return [*(term.coefficients for term in self.likelihood.effects.fixed_terms), *self.sd_scales]

    @cached_property
    def coordinate_indices(self) -> dict[Independent, np.ndarray]:
        limits = np.cumsum([parameter.free_count for parameter in self.parameters])
        return dict(zip(self.parameters, np.split(np.arange(limits[-1]), limits[:-1]), strict=True))

    @cached_property
    def is_sd(self) -> np.ndarray:
        return repeat_by_coordinate(self.parameters, [p in self.sd_scales for p in self.parameters])

    @cached_property
    def bounds(self) -> np.ndarray:
        """The lower and the upper bounds, with a margin for the finite differences."""
        limits = []
        for parameter in self.parameters:
            lower, upper = get_natural_bounds(parameter, self.with_priors)
            if parameter in self.lower_bounds:
                lower = min(max(lower, self.lower_bounds[parameter]), 0.9 * upper)
            limits.append((-upper if parameter in self.sd_scales and not lower else lower, upper))
        margin = FINITE_DIFFERENCE_STEP * np.array([[1.01], [-1.01]])
        return self.to_coordinates(repeat_by_coordinate(self.parameters, limits).T) + margin

    def to_natural(self, points: np.ndarray) -> np.ndarray:
        return np.where(self.is_sd, self._scales * np.abs(np.sinh(points)), points)

    def to_coordinates(self, natural_values: np.ndarray) -> np.ndarray:
        return np.where(self.is_sd, np.arcsinh(natural_values / self._scales), natural_values)

    def unpack_point(self, point: np.ndarray) -> ParameterVectors:
        natural_values, vectors = self.to_natural(point), {}
        for parameter, indices in self.coordinate_indices.items():
            vectors[parameter] = parameter.fixed_values.copy()
            vectors[parameter][parameter.free_indices] = natural_values[indices]
        return vectors

    def evaluate_density(
        self, point: np.ndarray, warm_start: WarmStart, is_exact: bool = True
    ) -> tuple[float, Integral]:
        """Return the marginal log density at `point`, and the integral that it contains."""
        check_cancellation()
        vectors = self.unpack_point(point)
        integral = self.likelihood.integrate_effects(vectors, warm_start, is_exact)
        log_prior = sum(
            p.compute_log_prior(vectors[p]).sum()
            for p in self.parameters
            if self.with_priors and p.free_count
        )
        return integral.loglik + log_prior, integral

    def find_mode(self, start: ParameterVectors, warm_start: WarmStart) -> MarginalMode:
        lower, upper = self.bounds
        point = self.to_coordinates(np.concatenate([start[p][p.free_indices] for p in self.parameters]))
        point, has_converged = np.clip(point, lower, upper), False
        value, integral = self.evaluate_density(point, warm_start)
        for _ in range(_MAX_ITERATIONS):
            gradient, precision, _ = self._compute_derivatives(point, value, integral.warm_start)
            on_bound = (point <= lower) & (gradient < 0) | (point >= upper) & (gradient > 0)
            eigenvalues, eigenvectors = linalg.eigh(precision[np.ix_(~on_bound, ~on_bound)])
            step, eigenvalues = np.zeros(len(point)), np.maximum(np.abs(eigenvalues), 1e-6)
            step[~on_bound] = eigenvectors @ (gradient[~on_bound] @ eigenvectors / eigenvalues)
            has_converged = bool(gradient @ step < _CONVERGENCE_TOLERANCE)
            if gradient @ step < _NEGLIGIBLE_DECREMENT:
                break
            if (improvement := self._run_line_search(point, step, value, integral.warm_start)) is None:
                break
            point, value, integral = improvement
            if has_converged:
                break
        if (is_near_zero := self.is_sd & (np.abs(point) < 4 * FINITE_DIFFERENCE_STEP)).any():
            trial_point = np.clip(np.where(is_near_zero, 0, point), lower, upper)
            trial_value, trial_integral = self.evaluate_density(trial_point, integral.warm_start)
            if trial_value > value - _NEGLIGIBLE_DECREMENT:
                point, value, integral = trial_point, trial_value, trial_integral
        _, precision, shifted_modes = self._compute_derivatives(point, value, integral.warm_start)
        return MarginalMode(Mode(point, value, precision, on_bound, has_converged), integral, shifted_modes)

    def _run_line_search(
        self, point: np.ndarray, step: np.ndarray, value: float, warm_start: WarmStart
    ) -> tuple[np.ndarray, float, Integral] | None:
        """Backtrack along `step` to the first point whose log density exceeds `value`, if there is one."""
        for step_length in min(1, _MAX_STEP / np.abs(step).max()) * 0.4 ** np.arange(12):
            trial_point = np.clip(point + step_length * step, *self.bounds)
            trial_value, integral = self.evaluate_density(trial_point, warm_start)
            if trial_value > value:
                return trial_point, trial_value, integral
        return None

    def _compute_derivatives(
        self, point: np.ndarray, value: float, warm_start: WarmStart
    ) -> tuple[np.ndarray, np.ndarray, list[ConditionalMode]]:
        """Return the gradient, the negative Hessian and `MarginalMode.shifted_modes`.

        Mixed derivatives in a coefficient difference `Integral.coefficient_gradient`, so they omit the log
        determinant, and the number of integrals is linear in the number of predictors.
        """
        step_size, size = FINITE_DIFFERENCE_STEP, len(point)
        steps, precision, shifted_modes = step_size * np.eye(size), np.zeros((size, size)), []
        is_free = np.concatenate([p.is_free for p in self.parameters])[
            : self.likelihood.effects.coefficient_count
        ]
        forward, backward = np.empty((2, size))
        for k, step in enumerate(steps):
            forward[k], forward_integral = self.evaluate_density(point + step, warm_start)
            backward[k], backward_integral = self.evaluate_density(point - step, warm_start)
            difference = backward_integral.coefficient_gradient - forward_integral.coefficient_gradient
            precision[k, ~self.is_sd] = precision[~self.is_sd, k] = difference[is_free] / (2 * step_size)
            shifted_modes.append(forward_integral.mode)
        for j, k in combinations(np.flatnonzero(self.is_sd).tolist(), 2):
            corner_value = self.evaluate_density(point + steps[j] + steps[k], warm_start)[0]
            precision[j, k] = precision[k, j] = (
                forward[j] + forward[k] - corner_value - value
            ) / step_size**2
        np.fill_diagonal(precision, (2 * value - forward - backward) / step_size**2)
        return (forward - backward) / (2 * step_size), precision, shifted_modes

    @cached_property
    def _scales(self) -> np.ndarray:
        return repeat_by_coordinate(self.parameters, [self.sd_scales.get(p, 1.0) for p in self.parameters])
