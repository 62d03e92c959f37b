"""The shape of the standardised residual: a log-linear density that is shrunk towards a base density."""

from collections.abc import Callable

import numpy as np

from bayesirt.likelihood.inversion import DensityTable

_STEP, _LIMIT = 1 / 16, 10
_POINTS = np.arange(-_LIMIT, _LIMIT + _STEP / 2, _STEP)
_PRIOR_SCALES, _PRIOR_PROBABILITIES = np.array([0.01, 0.1, 0.3, 1, 3]), np.array([0.6, 0.2, 0.1, 0.07, 0.03])
#: The coefficients' prior is a mixture of normals, with a row of precisions for each component.
PRIOR_PRECISIONS = np.outer(_PRIOR_SCALES, [0.5, 0.25, 0.05, *[1] * 9]) ** -2.0
# Skewness is common and moves the percentiles most, so its prior is never narrow.
PRIOR_PRECISIONS[:, 2] = 0.15**-2
# A Newton step of a log-linear model overshoots where the counts are far above their expectation.
MAX_LOG_DENSITY_CHANGE = 3.0
_CANDIDATE_COUNT, _MAX_EXPONENT = 16, 700


def compute_normal_log_shape(points: np.ndarray) -> np.ndarray:
    return -(points**2) / 2


def evaluate_basis(points: np.ndarray) -> np.ndarray:
    """Return the location, scale, skewness and nine radial basis functions, as `points` × functions.

    All are bounded, so the far tails stay normal.
    """
    bounded, radial = 4 * np.tanh(points / 4), np.exp(-((points[:, None] - np.arange(-4, 5)) ** 2) / 2)
    return np.column_stack([bounded, bounded**2, bounded**3 - 2.4 * bounded, radial])


def condition_prior_mixture(
    precisions: np.ndarray, information: np.ndarray, score: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Update each component of the prior by a normal likelihood, whose gradient at zero is `score`.

    Return the components' log posterior weights, the Cholesky factors of their precisions, and their whitened
    means.
    """
    factors = np.linalg.cholesky(information + precisions[:, None] * np.eye(len(score)))
    whitened = np.linalg.solve(factors, score)
    terms = whitened**2 + np.log(precisions / factors.diagonal(axis1=1, axis2=2) ** 2)
    return np.log(_PRIOR_PROBABILITIES) + terms.sum(axis=1) / 2, factors, whitened


_BASIS = evaluate_basis(_POINTS)


class ResidualDensity:
    """The state of the shape's chain. `table` always has mean 0 and SD 1."""

    def __init__(
        self, compute_log_base: Callable[[np.ndarray], np.ndarray] = compute_normal_log_shape
    ) -> None:
        """`compute_log_base` evaluates a standardised log density."""
        self._log_base, self._basis = compute_log_base(_POINTS), _BASIS
        self._set_coefficients(np.zeros(_BASIS.shape[1]))

    def restrict_shape(self, lower: float, upper: float) -> None:
        """Keep the density proportional to the base below `lower`, and above `upper`.

        Otherwise errors in the items move the mass of zero and perfect scores arbitrarily far out.
        """
        self._basis = evaluate_basis(_POINTS.clip(lower, upper))
        self._set_coefficients(self._coefficients)

    def update_shape(self, residual: np.ndarray, weight: np.ndarray, rng: np.random.Generator) -> None:
        """Draw the prior's scale and the coefficients, by importance resampling of a normal approximation."""
        if np.count_nonzero(weight) < 3:
            return
        size = weight.sum()
        centred = residual - weight @ residual / size
        position = (centred / np.sqrt(weight @ centred**2 / size) + _LIMIT) / _STEP + 0.5
        counts = np.bincount(position.clip(0, len(_POINTS) - 1).astype(int), weight, len(_POINTS))
        basis = self._basis - self._mass @ self._basis
        information = size * (basis.T * self._mass) @ basis
        log_posterior, factors, whitened = condition_prior_mixture(
            PRIOR_PRECISIONS, information, counts @ basis + information @ self._coefficients
        )
        index = np.argmax(log_posterior + rng.gumbel(size=len(log_posterior)))
        noise = rng.standard_normal((basis.shape[1], _CANDIDATE_COUNT))
        steps = np.linalg.solve(factors[index].T, whitened[index, :, None] + noise)
        steps -= self._coefficients[:, None]
        steps /= np.maximum((basis[counts > 0] @ steps).max(axis=0) / MAX_LOG_DENSITY_CHANGE, 1)
        # The ratio of the likelihood to its approximation. The approximation has no information where the
        # density is near 0, and would allow any mass in tails that have no residuals.
        log_ratio = np.sum(steps * (information @ steps), axis=0) / 2
        log_ratio -= size * np.log(self._mass @ np.exp(np.minimum(basis @ steps, _MAX_EXPONENT)))
        selected = np.argmax(log_ratio + rng.gumbel(size=_CANDIDATE_COUNT))
        self._set_coefficients(self._coefficients + steps[:, selected])

    def compute_log_density(self, residual: np.ndarray) -> np.ndarray:
        """Return the log density at `residual`, up to a constant."""
        density, origin, step = self.table
        return np.interp(residual, origin + step * np.arange(len(density)), np.log(density + 1e-300))

    def compute_score_correction(self, residual: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the score of a location at `residual` and its Fisher information, minus the normal's."""
        _, origin, step = self.table
        points = origin + step * np.arange(len(_POINTS))
        score = -np.gradient(self._basis @ self._coefficients + self._log_base, step)
        index = ((residual - origin) / step + 0.5).clip(0, len(points) - 1).astype(int)
        return (score - points)[index], max(float(self._mass @ score**2) - 1, 0)

    def _set_coefficients(self, coefficients: np.ndarray) -> None:
        log_density = self._basis @ coefficients + self._log_base
        density = np.exp(log_density - log_density.max())
        self._coefficients, self._mass = coefficients, density / density.sum()
        mean = self._mass @ _POINTS
        # The table is interpolated linearly, which adds step²/6 to its variance.
        variance = self._mass @ (_POINTS - mean) ** 2 + _STEP**2 / 6
        self.table = DensityTable(density, (-_LIMIT - mean) / np.sqrt(variance), _STEP / np.sqrt(variance))
        self.kurtosis = float(self._mass @ (_POINTS - mean) ** 4 / variance**2)
