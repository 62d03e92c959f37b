"""Laplace's approximation to the marginal density of a formula model, with its gradient and its Hessian.

With the effects Λz and their negative Hessian H, the density is F(ẑ) − ½·log det(I + ΛᵀHΛ). The determinant
depends on the other parameters through tr(ΣH), where Σ is the conditional covariance of the effects. That
trace is a sum of second derivatives of the log-likelihood along a factor of Σ, so second differences of the
graph's gradient give its gradient in all parameters at once.
"""

from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
from scipy import sparse

from bayesirt.estimation.laplace.base import compute_min_sd_precision
from bayesirt.estimation.laplace.effect_covariance import EffectCovariance
from bayesirt.estimation.laplace.effect_hessian import EffectPrecision, ImplicitEffectPrecision
from bayesirt.estimation.laplace.graph_likelihood import GraphLikelihood
from bayesirt.estimation.laplace.integral import WarmStart, find_conditional_mode
from bayesirt.inference.hessian import build_normal_approximation
from bayesirt.parameters import GaussianSite

# More columns of the factor of Σ than this are summed with random signs. The error is in the gradient only:
# it is 0 for nested factors, and otherwise about 0.01 standard errors.
_MAX_PROBE_COUNT = 16
# Finite-difference steps: along the factor of Σ, along the adjoint, and in the covariance coordinates.
_PROBE_STEP, _RESPONSE_STEP, _COVARIANCE_STEP = 0.02, 1e-4, 1e-3
# A small finite-difference step, as the Schur complement cancels up to five digits of second derivatives.
_PARAMETER_STEP = 1e-7
# The finite-difference step of the determinant correction, in standard errors.
_CORRECTION_STEP = 0.02


class MarginalPoint(NamedTuple):
    """The density at `point`, and the conditional mode `z` of the effects there."""

    point: np.ndarray
    value: float
    z: np.ndarray
    factor: sparse.csr_array
    #: The gradient of the `GraphLikelihood`.
    graph_gradient: np.ndarray
    precision: EffectPrecision | ImplicitEffectPrecision
    warm_start: WarmStart


class MarginalDensity:
    """A point has the coordinates of `likelihood`, then those of `covariance`. Not thread-safe."""

    def __init__(self, likelihood: GraphLikelihood, covariance: EffectCovariance, site: GaussianSite) -> None:
        self.likelihood, self.covariance, self._size = likelihood, covariance, len(likelihood.indices)
        self._initial_site = site
        #: The point with the highest density so far. Each Newton iteration starts from its conditional mode.
        self._best: MarginalPoint | None = None
        #: By coordinate and level, the derivative of the scores' conditional mode at the last Hessian.
        self.score_jacobian = np.empty((0, len(site.information)))

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        graph_bounds = self.likelihood.objective.bounds
        bounds = (
            np.full((2, self._size), [[-np.inf], [np.inf]])
            if graph_bounds is None
            else np.array(graph_bounds)[:, self.likelihood.indices]
        )
        lower, upper = np.hstack([bounds, self.covariance.bounds])
        return lower, upper

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        try:
            state = self.integrate_effects(point)
        except np.linalg.LinAlgError:
            return -np.inf, np.zeros_like(point)
        return state.value, self.compute_gradient(state)

    def integrate_effects(
        self, point: np.ndarray, is_exact: bool = True, start: MarginalPoint | None = None
    ) -> MarginalPoint:
        """Integrate out the effects from `start` or `_best`, whose Hessian is reused unless `is_exact`."""
        best, covariance, covariance_point = start or self._best, self.covariance, point[self._size :]
        if start is None and best is not None and np.array_equal(point, best.point):
            return best
        site, hessian = best.warm_start if best else WarmStart(self._initial_site)
        scores = self.compute_scores(best, site) if best else np.zeros(len(site.information))
        factor = covariance.build_factor(covariance_point)
        density, decrement, hessian, precision = find_conditional_mode(
            self.likelihood.bind_parameters(point[: self._size]),
            factor,
            covariance.convert_scores(covariance_point, site, scores)[0],
            hessian,
            is_exact,
        )
        value = density.value + (decrement - covariance.level_weights @ precision.log_pivots) / 2
        information, level_gradient = hessian.get_diagonal(), density.likelihood.level_gradient
        site = GaussianSite(
            information, level_gradient + information * (factor @ density.z), covariance.level_weights
        )
        state = MarginalPoint(
            point,
            float(value + covariance.compute_log_prior(covariance_point)),
            density.z,
            factor,
            np.append(density.likelihood.compute_coefficient_gradient(), level_gradient),
            cast(EffectPrecision, precision),
            WarmStart(site, hessian),
        )
        if is_exact and state.value > (best.value if best else -np.inf):
            self._best = state
        return state

    def evaluate_outputs(self, state: MarginalPoint) -> dict[str, np.ndarray]:
        values = self.likelihood.evaluate_outputs(state.point[: self._size], state.factor @ state.z)
        return values | self.covariance.compute_values(state.point[self._size :])

    def compute_scores(self, state: MarginalPoint, site: GaussianSite) -> np.ndarray:
        return self.covariance.compute_scores(state.point[self._size :], site, state.z)

    def compute_gradient(self, state: MarginalPoint, is_exact: bool = True) -> np.ndarray:
        """Return the gradient. Unless `is_exact`, the effects' negative Hessian is treated as constant."""
        size, precision, weights = self._size, state.precision, self.covariance.level_weights
        rows, columns = self.covariance.entry_indices
        gradient, entry_gradient = state.graph_gradient, np.zeros(len(rows))
        if is_exact:
            directions = _PROBE_STEP * self._build_probes(precision) @ state.factor.T
            shifted = self._evaluate_shifted_gradients(state, np.vstack([directions, -directions]))
            trace_gradient = (shifted - gradient).sum(axis=0) / (2 * _PROBE_STEP**2)
            # The trace also depends on ẑ. `adjoint` reduces that term to one directional derivative.
            adjoint = precision.solve_system(trace_gradient[size:] @ state.factor)
            forward, backward = self._evaluate_shifted_gradients(
                state, np.outer([_RESPONSE_STEP, -_RESPONSE_STEP], state.factor @ adjoint)
            )
            entry_gradient += gradient[size:][rows] * adjoint[columns]
            gradient = gradient + trace_gradient + (forward - backward) / (2 * _RESPONSE_STEP)
        entry_gradient += gradient[size:][rows] * state.z[columns]
        entry_gradient += precision.compute_entry_gradient(rows, columns, weights)
        covariance_gradient = self.covariance.convert_gradient(state.point[size:], entry_gradient)
        return np.append(gradient[:size], covariance_gradient)

    def compute_precision(self, point: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return the negative Hessian, and update `score_jacobian`.

        The rows of the covariance are differences of the exact gradient. Among the other parameters, the
        log determinant enters along the one direction in which it changes most.
        """
        size, state = self._size, self.integrate_effects(point)
        site, precision = state.warm_start.site, np.empty((len(point), len(point)))
        scores, self.score_jacobian = self.compute_scores(state, site), np.empty((len(point), len(state.z)))
        if size:
            precision[:size, :size], z_jacobian = self._compute_profile_precision(state)
            self.score_jacobian[:size] = (
                self.compute_scores(state._replace(z=state.z + z_jacobian), site) - scores
            )
            precision[:size, :size] += self._compute_determinant_correction(
                state, gradient, precision[:size, :size]
            )
        for k, shifted, step in zip(range(size, len(point)), *self.shift_covariance(point), strict=True):
            precision[k] = (gradient - self.compute_gradient(shifted)) / step
            self.score_jacobian[k] = (self.compute_scores(shifted, site) - scores) / step
        precision[:size, size:] = precision[size:, :size].T
        return (precision + precision.T) / 2

    def compute_min_precisions(self, state: MarginalPoint) -> np.ndarray:
        """Return `compute_min_sd_precision`, or −∞, for each covariance coordinate."""
        covariance, point = self.covariance, state.point[self._size :]
        sds, minima = (
            np.linalg.norm(covariance.compute_term_factor(point), axis=1),
            np.full(len(point), -np.inf),
        )
        for k, term in enumerate(np.flatnonzero(covariance.is_free[: len(sds)])):
            information = state.warm_start.site.information[covariance.level_slices[term]]
            minima[k] = compute_min_sd_precision(sds[term], covariance.sd_scales[term], information)
        return minima

    def shift_covariance(self, point: np.ndarray) -> tuple[list[MarginalPoint], np.ndarray]:
        """Return the states after a small feasible step in each covariance coordinate, and the steps."""
        steps = _COVARIANCE_STEP * np.where(point + _COVARIANCE_STEP < self.bounds[1], 1, -1)[self._size :]
        shifts = steps[:, None] * np.eye(len(steps), len(point), self._size)
        return [self.integrate_effects(point + shift) for shift in shifts], steps

    def _compute_profile_precision(self, state: MarginalPoint) -> tuple[np.ndarray, np.ndarray]:
        """Return the negative Hessian of F(ẑ) in the likelihood's coordinates, and the derivatives of ẑ."""
        size, vector = self._size, np.append(state.point[: self._size], state.factor @ state.z)
        steps = _PARAMETER_STEP * np.where(vector[:size] + _PARAMETER_STEP > self.bounds[1][:size], -1, 1)
        gradients = self.likelihood.evaluate_batch(vector + steps[:, None] * np.eye(size, len(vector)))[1]
        derivatives = (gradients - state.graph_gradient) / steps[:, None]
        mixed = derivatives[:, size:] @ state.factor
        z_jacobian = state.precision.solve_system(mixed.T).T
        precision = -derivatives[:, :size] - mixed @ z_jacobian.T
        return (precision + precision.T) / 2, z_jacobian

    def _compute_determinant_correction(
        self, state: MarginalPoint, gradient: np.ndarray, precision: np.ndarray
    ) -> np.ndarray | float:
        """Return the rank-two update that makes `precision` exact along the determinant's Newton step."""
        size, point, (lower, upper) = self._size, state.point, self.bounds
        on_bound = ((point <= lower) | (point >= upper))[:size]
        factor = build_normal_approximation(point[:size], precision, on_bound).covariance_factor
        direction = (gradient[:size] - state.graph_gradient[:size]) @ factor
        if (length := np.linalg.norm(direction)) < 1e-3:
            return 0.0
        step = np.pad(_CORRECTION_STEP * factor @ direction / length, (0, len(point) - size))
        shifted_point = np.clip(point + step, lower, upper)
        step = (shifted_point - point)[:size]
        predicted = precision @ step
        residual = (gradient - self.compute_gradient(self.integrate_effects(shifted_point)))[
            :size
        ] - predicted
        dual = predicted / (step @ predicted)
        update = np.outer(residual - (step @ residual) * dual / 2, dual)
        return update + update.T

    def _build_probes(self, precision: EffectPrecision | ImplicitEffectPrecision) -> np.ndarray:
        """Return rows d whose second derivatives in z sum to the weighted trace. No two blocks interact."""
        (blocks, remainder), root_weights = precision.order, self.covariance.level_weights**0.5
        probe_count, block_size = min(len(remainder), _MAX_PROBE_COUNT), blocks.shape[1] * bool(blocks.size)
        block_sums = precision.order.build_block_sums()[:block_size] * root_weights[blocks.ravel()]
        signs = np.random.default_rng(0).choice([-1, 1], len(remainder)) * root_weights[remainder]
        is_member = np.arange(len(remainder)) % _MAX_PROBE_COUNT == np.arange(probe_count)[:, None]
        noise = np.zeros((block_size + probe_count, len(root_weights)))
        noise[:block_size, : blocks.size], noise[block_size:, blocks.size :] = block_sums, is_member * signs
        return precision.transform_standard_normal(noise)

    def _evaluate_shifted_gradients(self, state: MarginalPoint, shifts: np.ndarray) -> np.ndarray:
        """Return the graph's gradient after adding each row of `shifts` to the effects."""
        points = np.tile(state.point[: self._size], (len(shifts), 1))
        return self.likelihood.evaluate_batch(np.hstack([points, state.factor @ state.z + shifts]))[1]
