"""Gibbs sampling of abilities and of their conditional distribution, with the items fixed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesirt.likelihood.inversion import invert_rows
from bayesirt.scoring.conditioning.multilevel import NO_SITE, GaussianSite, MultilevelRegression
from bayesirt.scoring.conditioning.pools import Pool
from bayesirt.scoring.conditioning.regression import Regression
from bayesirt.scoring.conditioning.residual_density import ResidualDensity

_MAX_THINNING, _MAX_AUTOCORRELATION = 40, 0.1
# The first sweeps measure the reliability. The burn-in then lasts this many more thinning intervals.
_BURN_IN_INTERVALS = 3
# Without and with terms, whose scales mix more slowly.
_PILOT_SWEEPS, _MIN_THINNING = (6, 36), (2, 6)
_MAX_SQUARED_RESIDUAL, MAX_SD_RATIO = 25, 4
_CLUSTER_ROW = np.array([[0.0], [1.0]])


class Likelihood(NamedTuple):
    """A row over the `nodes` for each response pattern, and each person's `pattern`."""

    rows: np.ndarray
    pattern: np.ndarray
    nodes: np.ndarray


class Draw(NamedTuple):
    """By person, a value and its standardised difference from what the conditioning model expects."""

    values: np.ndarray
    residual: np.ndarray


class LocationScaleModel:
    """response = mean terms + exp(log variance terms / 2) · residual, for the tested persons of one pool."""

    def __init__(self, pool: Pool, density: ResidualDensity) -> None:
        self._pool, self.density, self._variance_correction = pool, density, 0.0
        self.mean = MultilevelRegression(pool)
        self.log_variance = Regression(pool.terms.log_variance, pool.weight, len(pool.members))

    def run_sweep(self, residual: np.ndarray, sd: np.ndarray, site: GaussianSite = NO_SITE) -> np.ndarray:
        """`residual` is standardised by `sd`. Return the response minus the new mean."""
        weight, rng, response = self._pool.weight, self._pool.rng, residual * sd + self.mean.fitted
        self.density.update_shape(residual, weight, rng)
        if self._pool.terms.clusters:
            # A normal likelihood would move part of the residuals' skewness into the cluster effects on
            # every sweep. The person-level terms keep it, so that they reproduce the means.
            score, information = self.density.compute_score_correction(residual)
            site = site[0] + _CLUSTER_ROW * (score / sd), site[1] + _CLUSTER_ROW * (information / sd**2)
        self.mean.run_sweep(residual * sd, 1 / sd**2, site)
        deviation = response - self.mean.fitted
        # The working response of Fisher scoring for a log variance.
        working = np.minimum((deviation / sd) ** 2, _MAX_SQUARED_RESIDUAL) - 1 - self._variance_correction
        self.log_variance.run_sweep(working, weight / max(self.density.kurtosis - 1, 1), rng)
        return deviation

    def calibrate_variance(self, first: np.ndarray, second: np.ndarray, slope_count: int = 0) -> float:
        """From two draws of the residuals, return the proportion of their variance that responses explain.

        `slope_count` is the number of unshrunk parameters beyond the pool's terms.
        """
        reliability = float(np.clip(1 - np.sum((first - second) ** 2) / max(2 * len(first), 1), 0.05, 0.95))
        # An unshrunk coefficient adds its error variance to that of the values twice: once as estimated
        # and once as drawn. A prior that lowers the residual variance by as much removes that bias.
        count = self._pool.terms.unshrunk_count + slope_count
        self._variance_correction = 2 * reliability * count / max(self._pool.weight.sum(), 1)
        return reliability


class Schedule:
    """The burn-in and the thinning of a chain."""

    def __init__(self, has_terms: bool) -> None:
        self._has_terms, self._thinning = has_terms, 0

    def advance_chain(self, run_sweeps: Callable[[int], None], calibrate: Callable[[], float]) -> None:
        """Run to the next draw. `calibrate` is called once after the pilot, and returns the reliability."""
        if not self._thinning:
            run_sweeps(_PILOT_SWEEPS[self._has_terms])
            self._thinning = _compute_thinning_interval(calibrate(), self._has_terms)
            run_sweeps(_BURN_IN_INTERVALS * self._thinning)
        run_sweeps(self._thinning)


class AbilitySampler:
    """θ = offset + base SD · the response of a `LocationScaleModel`, for the persons of one pool.

    Persons without responses carry no information on the parameters, so they are drawn only for the output.
    """

    def __init__(
        self, pool: Pool, density: ResidualDensity, measured_range: tuple[float, float] | None = None
    ) -> None:
        """Beyond `measured_range`, the shape is not estimated."""
        self._pool, self._model, self._measured_range = (
            pool,
            LocationScaleModel(pool, density),
            measured_range,
        )
        self._schedule = Schedule(bool(pool.terms.mean or pool.terms.clusters))

    def draw_values(self, likelihood: Likelihood, offset: np.ndarray, base_sd: np.ndarray) -> Draw:
        """Return the next draw. The priors are centred on each person's mean `offset` and SD `base_sd`."""
        pool, model = self._pool, self._model
        likelihood = likelihood._replace(pattern=likelihood.pattern[pool.members])
        offset, base_sd = offset[pool.members], base_sd[pool.members]
        prior = offset[: pool.tested_count], base_sd[: pool.tested_count]

        def draw_residuals() -> tuple[np.ndarray, np.ndarray]:
            mean, sd = _compute_moments(likelihood, *prior, model.mean.fitted, model.log_variance.fitted)
            if self._measured_range and len(mean):
                model.density.restrict_shape(*(self._measured_range - mean.mean()) / sd.mean())
            # The regressions work in units of `base_sd`, so the priors are invariant to the scale.
            return self._draw_abilities(likelihood, mean, sd).residual, sd / prior[1]

        def run_sweeps(count: int) -> None:
            # Without any responses, the persons keep the fit's population distribution.
            for _ in range(count if pool.tested_count else 0):
                model.run_sweep(*draw_residuals())

        self._schedule.advance_chain(
            run_sweeps, lambda: model.calibrate_variance(draw_residuals()[0], draw_residuals()[0])
        )
        fitted = model.mean.predict_values(), model.log_variance.predict_values()
        return self._draw_abilities(likelihood, *_compute_moments(likelihood, offset, base_sd, *fitted))

    def _draw_abilities(self, likelihood: Likelihood, mean: np.ndarray, sd: np.ndarray) -> Draw:
        rows, pattern, nodes = likelihood
        probability = self._pool.rng.random(len(mean))
        ability = invert_rows(
            rows, pattern[: len(mean)], nodes, mean, sd, probability, self._model.density.table
        )
        return Draw(ability, (ability - mean) / sd)


def _compute_thinning_interval(reliability: float, has_terms: bool) -> int:
    """The variance mixes most slowly, with an autocorrelation of 1 − reliability²."""
    interval = np.ceil(np.log(_MAX_AUTOCORRELATION) / np.log(1 - reliability**2))
    return int(np.clip(interval, _MIN_THINNING[has_terms], _MAX_THINNING))


def _compute_moments(
    likelihood: Likelihood,
    offset: np.ndarray,
    base_sd: np.ndarray,
    shift: np.ndarray,
    log_variance: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and SD by person. The nodes cannot represent an SD far below their spacing."""
    sd = base_sd * np.minimum(np.exp(log_variance / 2), MAX_SD_RATIO)
    return offset + base_sd * shift, np.maximum(sd, 0.7 * (likelihood.nodes[1] - likelihood.nodes[0]))
