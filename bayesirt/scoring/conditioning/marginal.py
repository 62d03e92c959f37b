"""Abilities of a pool without terms, whose distribution is drawn with the persons integrated out.

Persons with nearly the same posterior share a bin, so the marginal likelihood of the distribution has a few
hundred rows. A draw maximises its posterior under random weights of the bins and a random prior mean (the
weighted Bayesian bootstrap). Unlike a normal approximation, that follows the curved ridges of the likelihood
of a short test. The draws are independent, and need no burn-in.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from bayesirt.likelihood.person_posteriors import PatternLikelihoods, Segments
from bayesirt.scoring.conditioning.abilities import Draw
from bayesirt.scoring.conditioning.covariates import cross_classify_codes
from bayesirt.scoring.conditioning.pools import Pool
from bayesirt.scoring.conditioning.residual_density import (
    MAX_LOG_DENSITY_CHANGE,
    PRIOR_PRECISIONS,
    condition_prior_mixture,
    evaluate_basis,
)

# Binning loses width²/12 of the variance of the posterior means, which is under 0.1%.
_MEAN_BIN_WIDTH, _VARIANCE_BIN_WIDTH = 0.1, 0.05
# With less information on the scale coefficient, the posterior is too skewed for the bootstrap.
_MIN_SCALE_INFORMATION = 200
# With more weight at an end node, the responses do not bound that tail, and recentring moves mass into it.
_MAX_END_WEIGHT = 1e-4
# The coefficients of location and scale move the mean and SD here, so their priors are wide.
_PRECISIONS = np.where(np.arange(PRIOR_PRECISIONS.shape[1]) < 2, 1.0, PRIOR_PRECISIONS)
_MIN_LOG_BASE = -40.0
# The basis is recentred until the fitted mean and SD differ from its own by this many SDs.
_MOMENT_TOLERANCE, _MAX_RECENTRING_COUNT = 0.02, 8
# The tolerance is on the squared length of a step, in posterior SDs.
_STEP_TOLERANCE, _MAX_ITERATION_COUNT = 0.05, 200
# The information matrix costs more than a step, so this many steps share it.
_STEPS_PER_MATRIX = 3
_SUBSAMPLE_FACTOR, _MIN_SUBSAMPLE_SIZE = 64, 500
# A bin's persons are drawn only at the nodes where more than this many of them are expected.
_MIN_EXPECTED_COUNT = 1e-4


def choose_subsample_stride(variance: np.ndarray, parameter_count: int) -> int:
    """Return the stride of the persons who measure the effect of an item draw on the distribution.

    `variance` has the standardised posterior variances of the persons with responses. A subsample adds
    2·`variance`·`parameter_count`/size to the relative imputation variance of a mean, which is then 3%.
    """
    size = _SUBSAMPLE_FACTOR * parameter_count * variance.sum() / max(len(variance), 1)
    return max(int(len(variance) / max(size, _MIN_SUBSAMPLE_SIZE)), 1)


class BaseDensity(NamedTuple):
    """The fit's distribution for a pool. `compute_log_shape` takes standardised `nodes`."""

    nodes: np.ndarray
    mean: float
    sd: float
    compute_log_shape: Callable[[np.ndarray], np.ndarray]


class _Point(NamedTuple):
    """The nodes' weights under `coefficients`, and each bin's marginal likelihood."""

    coefficients: np.ndarray
    prior: np.ndarray
    marginal: np.ndarray


class _Mode(NamedTuple):
    """The information matrix is that of the likelihood. `log_weights` are by component of the prior."""

    point: _Point
    information: np.ndarray
    log_weights: np.ndarray


class _BinnedLikelihood(NamedTuple):
    """`rows` is bins × nodes. The nodes' unnormalised log weights are ``log_base + basis @ coefficients``."""

    rows: np.ndarray
    weight: np.ndarray
    log_base: np.ndarray
    basis: np.ndarray

    def evaluate_point(self, coefficients: np.ndarray) -> _Point:
        log_prior = self.log_base + self.basis @ coefficients
        prior = np.exp(log_prior - np.logaddexp.reduce(log_prior))
        return _Point(coefficients, prior, self.rows @ prior)

    def compute_score(self, point: _Point) -> np.ndarray:
        return (point.prior * ((self.weight / point.marginal) @ self.rows - self.weight.sum())) @ self.basis

    def compute_information(self, point: _Point) -> np.ndarray:
        """Return the weighted sum of the outer products of the bins' scores."""
        scores = self.rows @ (point.prior[:, None] * (self.basis - point.prior @ self.basis))
        return (scores.T * (self.weight / point.marginal**2)) @ scores

    def find_mode(self) -> _Mode:
        """Maximise the posterior under the prior's most probable component, by Laplace's method."""
        point, visited = self.evaluate_point(np.zeros(self.basis.shape[1])), set()
        while True:
            information = self.compute_information(point)
            score = self.compute_score(point) + information @ point.coefficients
            log_weights = condition_prior_mixture(_PRECISIONS, information, score)[0]
            if (component := log_weights.argmax()) in visited:
                return _Mode(point, information, log_weights)
            visited.add(component)
            point = self.maximise_posterior(point.coefficients, information, _PRECISIONS[component], 0)

    def maximise_posterior(
        self,
        start: np.ndarray,
        information: np.ndarray,
        precision: np.ndarray,
        prior_mean: np.ndarray | float,
    ) -> _Point:
        """Run Gauss-Newton steps, and halve each until it increases the posterior."""

        def evaluate_objective(coefficients: np.ndarray) -> tuple[_Point, float]:
            point = self.evaluate_point(coefficients)
            return point, self.weight @ np.log(point.marginal) - precision @ (
                coefficients - prior_mean
            ) ** 2 / 2

        point, objective = evaluate_objective(start)
        for iteration in range(_MAX_ITERATION_COUNT):
            if iteration % _STEPS_PER_MATRIX == 0:
                information = self.compute_information(point) if iteration else information
                covariance = np.linalg.inv(information + np.diag(precision))
            gradient = self.compute_score(point) - precision * (point.coefficients - prior_mean)
            step = covariance @ gradient
            if step @ gradient < _STEP_TOLERANCE:
                break
            step /= max(np.abs(self.basis @ step).max() / MAX_LOG_DENSITY_CHANGE, 1)
            while (candidate := evaluate_objective(point.coefficients + step))[1] < objective:
                step /= 2
            point, objective = candidate
        return point


def _compute_moments(nodes: np.ndarray, prior: np.ndarray) -> tuple[float, float]:
    mean = prior @ nodes
    return mean, np.sqrt(prior @ (nodes - mean) ** 2)


class _BinnedPersons(NamedTuple):
    pattern: np.ndarray
    weight: np.ndarray
    bin_index: np.ndarray

    def select_persons(self, indices: np.ndarray) -> _BinnedPersons:
        return _BinnedPersons(*(values[indices] for values in self))

    def sum_posteriors(self, likelihoods: PatternLikelihoods, log_prior: np.ndarray) -> np.ndarray:
        """Return bins × nodes."""
        return likelihoods.sum_posteriors(self.pattern, log_prior, self.weight, self.bin_index)


class _Estimate(NamedTuple):
    nodes: np.ndarray
    likelihood: _BinnedLikelihood
    mode: _Mode


class MarginalSampler:
    """A draw of the items changes a bin's likelihood by the same factor as that of its `subsample`.

    `members` are the pool's persons in the order of the draws: by bin, and then those without responses.
    """

    def __init__(
        self,
        pool: Pool,
        pattern: np.ndarray,
        persons: _BinnedPersons,
        likelihoods: PatternLikelihoods,
        estimate: _Estimate,
        stride: int,
    ) -> None:
        self._rng, (self._nodes, likelihood, self._mode) = pool.rng, estimate
        # NumPy sorts small integers by radix.
        order = persons.bin_index.astype(np.min_scalar_type(len(likelihood.weight))).argsort(stable=True)
        self.members = np.concatenate([pool.members[order], pool.members[pool.tested_count :]])
        self._pattern, self._counts = pattern[self.members], np.bincount(persons.bin_index)
        self._start = np.concatenate([[0], self._counts.cumsum(), [len(self.members)]])
        self._subsample = persons.select_persons(
            order[np.union1d(np.arange(0, len(order), stride), self._start[:-2])]
        )
        subsample_sums = self._subsample.sum_posteriors(likelihoods, likelihood.log_base)
        self._ratios = likelihood._replace(rows=likelihood.rows / subsample_sums)

    def prepare_draw(self, likelihoods: PatternLikelihoods) -> Callable[[], Draw]:
        """Draw the distribution under `likelihoods`, and return the task that draws the persons from it."""
        rng, (mode, information, log_weights) = self._rng, self._mode
        rows = self._ratios.rows * self._subsample.sum_posteriors(likelihoods, self._ratios.log_base)
        precision = _PRECISIONS[np.argmax(log_weights + rng.gumbel(size=len(log_weights)))]
        prior_mean = rng.standard_normal(len(precision)) / np.sqrt(precision)
        likelihood = self._ratios._replace(rows=rows, weight=rng.standard_gamma(self._ratios.weight))
        point = likelihood.maximise_posterior(mode.coefficients, information, precision, prior_mean)
        # The bins' expected counts at the nodes give each its segment. The last has no responses.
        threshold = _MIN_EXPECTED_COUNT * point.marginal / self._counts
        is_used = np.ones((len(rows) + 1, len(self._nodes)), bool)
        is_used[:-1] = rows * point.prior > threshold[:, None]
        # A segment must end with a node of negligible mass.
        upper = len(self._nodes) + 1 - is_used[:, ::-1].argmax(axis=1)
        segments = Segments(self._start, is_used.argmax(axis=1), upper)
        return partial(self._draw_abilities, likelihoods, point.prior, segments, *rng.spawn(1))

    def _draw_abilities(
        self, likelihoods: PatternLikelihoods, prior: np.ndarray, segments: Segments, rng: np.random.Generator
    ) -> Draw:
        nodes, probability = self._nodes, rng.random(len(self.members))
        position = likelihoods.compute_quantiles(self._pattern, np.log(prior), segments, probability)
        ability, (mean, sd) = nodes[0] + (nodes[1] - nodes[0]) * position, _compute_moments(nodes, prior)
        return Draw(ability, (ability - mean) / sd)


def create_marginal_sampler(
    pool: Pool,
    pattern: np.ndarray,
    summary: tuple[np.ndarray, np.ndarray],
    likelihoods: PatternLikelihoods,
    base: BaseDensity,
    stride: int,
) -> MarginalSampler | None:
    """Return None if the pool has terms, or if its responses determine the distribution poorly.

    `pattern`, and the standardised posterior means and variances in `summary`, cover all persons.
    """
    if pool.has_terms or pool.weight.sum() < _MIN_SCALE_INFORMATION / 2:
        return None
    tested = pool.members[: pool.tested_count]
    mean, variance = (values[tested] for values in summary)
    bin_index = cross_classify_codes(
        ((mean - mean.min()) / (_MEAN_BIN_WIDTH * mean.std() + 1e-6)).astype(int),
        (variance / _VARIANCE_BIN_WIDTH).astype(int),
    )
    persons = _BinnedPersons(pattern[tested], pool.weight, bin_index)
    estimate = _estimate_distribution(persons, likelihoods, base)
    return estimate and MarginalSampler(pool, pattern, persons, likelihoods, estimate, stride)


def _estimate_distribution(
    persons: _BinnedPersons, likelihoods: PatternLikelihoods, base: BaseDensity
) -> _Estimate | None:
    """Return None if the responses determine the distribution poorly."""
    (nodes, mean, sd, compute_log_shape), weight = base, np.bincount(persons.bin_index, persons.weight)
    for _ in range(_MAX_RECENTRING_COUNT):
        z = (nodes - mean) / sd
        log_base = compute_log_shape(z)
        log_base = np.maximum(log_base - log_base.max(), _MIN_LOG_BASE)
        rows = persons.sum_posteriors(likelihoods, log_base) / np.exp(log_base)
        likelihood = _BinnedLikelihood(rows, weight, log_base, evaluate_basis(z))
        mode = likelihood.find_mode()
        (base_mean, base_sd), (mean, sd) = (mean, sd), _compute_moments(nodes, mode.point.prior)
        if max(abs(mean - base_mean), abs(sd - base_sd)) < _MOMENT_TOLERANCE * base_sd:
            (location, product), (_, scale) = mode.information[:2, :2]
            is_determined = scale - product**2 / (location + 1) >= _MIN_SCALE_INFORMATION
            is_bounded = mode.point.prior[[0, -1]].max() < _MAX_END_WEIGHT
            return _Estimate(nodes, likelihood, mode) if is_determined and is_bounded else None
    return None
