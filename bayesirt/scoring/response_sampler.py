"""A Markov chain on each person's joint posterior, which yields the probabilities of their responses."""

from typing import NamedTuple

import numpy as np

from bayesirt.core.model import LatentVariableModel
from bayesirt.latent import ModelData
from bayesirt.latent.multivariate_normal import MultivariateNormal
from bayesirt.parameters import Values
from bayesirt.parameters.correlations import compute_cholesky_factor
from bayesirt.quadrature.expectation_propagation import ExpectationPropagation

# Each item's θ is rounded to this many nodes, which span `_HALF_WIDTH` SDs around every mean.
_NODE_COUNT, _HALF_WIDTH = 257, 6
_STEP_COUNT, _WARMUP_STEP_COUNT = 2, 8
# The proposal is a multivariate t, whose tails are heavier than any posterior's.
_DEGREES_OF_FREEDOM_PER_FACTOR = 8


class ResponseSample(NamedTuple):
    """`log_p` is scores × items × nodes. `offset` has each response's flat index in its last two axes."""

    log_p: np.ndarray
    offset: np.ndarray

    def locate_scores(self, score: np.ndarray) -> np.ndarray:
        """Return each response's flat index in `log_p`."""
        return score * np.int64(self.log_p[0].size) + self.offset

    def draw_scores(self, rng: np.random.Generator) -> np.ndarray:
        upper_tails = np.exp(self.log_p[:0:-1]).cumsum(axis=0).reshape(len(self.log_p) - 1, -1)
        return (rng.random(len(self.offset)) < upper_tails.take(self.offset, 1)).sum(axis=0, dtype=np.int8)


class _Target:
    """The posteriors under one draw, in coordinates that whiten their normal approximations."""

    def __init__(
        self, model: LatentVariableModel, model_data: ModelData, rule: ExpectationPropagation, values: Values
    ) -> None:
        distribution, self.values, self._cells = model.distribution, values, model_data.data.cells
        assert isinstance(distribution, MultivariateNormal)
        loadings, pattern, codes = (
            distribution.factor_loadings,
            model_data.plan.pattern,
            model_data.covariates.codes,
        )
        z, covariance = rule.compute_standardised_posterior(model.build_integrand(values, model_data))
        self.centre, self._factor = z[pattern], compute_cholesky_factor(covariance)[pattern]
        mean, sd, correlation, matrix_codes = distribution.compute_factor_moments(
            values, model_data.covariates
        )
        self._mean, self._sd = mean[codes], sd[codes]
        self._whitening = np.linalg.inv(compute_cholesky_factor(correlation))[matrix_codes[codes]]

        blocks = loadings.blocks
        weights = loadings.compute_weights(values)[blocks.first_items]
        scaled = sd[:, None] * weights
        half_width = _HALF_WIDTH * np.sqrt(np.vecdot(scaled @ correlation[matrix_codes], scaled) + 1e-20)
        lower, upper = (
            (mean @ weights.T - half_width).min(axis=0),
            (mean @ weights.T + half_width).max(axis=0),
        )
        spacing = (upper - lower) / (_NODE_COUNT - 1) + 1e-12
        self._weights, self._origin = weights.T / spacing, lower / spacing - 0.5
        nodes = np.linspace(lower, upper, _NODE_COUNT, axis=1)[blocks.codes]
        table = model.measurement.compute_item_log_table(values, nodes)
        self.log_p = table.reshape(-1, *nodes.shape)
        self._person, item = self._cells.person, self._cells.item
        self._block_indices = self._person * np.int64(len(weights)) + blocks.codes[item]
        self._item_offset = item * np.int64(_NODE_COUNT)

    def build_sample(self, points: np.ndarray) -> tuple[ResponseSample, np.ndarray]:
        """Return the sample at `points`, which are persons × factors, and each person's log density."""
        z = self.centre + np.matvec(self._factor, points)
        nodes = ((self._mean + self._sd * z) @ self._weights - self._origin).clip(0, _NODE_COUNT - 1)
        sample = ResponseSample(
            self.log_p, self._item_offset + nodes.astype(np.int16).take(self._block_indices)
        )
        loglik = np.bincount(self._person, self.log_p.take(sample.locate_scores(self._cells.score)), len(z))
        return sample, loglik - np.square(np.matvec(self._whitening, z)).sum(axis=1) / 2


class ResponseSampler:
    """Independence Metropolis-Hastings. The state is whitened, so it stays valid when the draw changes.

    The random stream is fixed, so that point estimates do not depend on a seed.
    """

    def __init__(self, model: LatentVariableModel, model_data: ModelData, point: Values) -> None:
        self._model, self._model_data, self._rng = model, model_data, np.random.default_rng(0)
        assert isinstance(model.distribution, MultivariateNormal)
        rule = ExpectationPropagation.from_data(model_data.data, model.distribution.factor_loadings)
        self._rule = rule.refine_nodes(model.build_integrand(point, model_data))
        self._target = _Target(model, model_data, self._rule, point)
        self._points = np.zeros_like(self._target.centre)
        self._advance_chains(_WARMUP_STEP_COUNT)

    def draw_sample(self, values: Values) -> ResponseSample:
        """Draw each person's abilities under the parameters `values`."""
        if values is not self._target.values:
            self._target = _Target(self._model, self._model_data, self._rule, values)
        self._advance_chains(_STEP_COUNT)
        return self._target.build_sample(self._points)[0]

    def _advance_chains(self, step_count: int) -> None:
        person_count, factor_count = self._points.shape
        df = _DEGREES_OF_FREEDOM_PER_FACTOR * factor_count

        def compute_log_ratio(points: np.ndarray) -> np.ndarray:
            log_proposal = -(df + factor_count) / 2 * np.log1p(np.vecdot(points, points) / df)
            return self._target.build_sample(points)[1] - log_proposal

        current = compute_log_ratio(self._points)
        for _ in range(step_count):
            proposal = self._rng.standard_normal(self._points.shape)
            proposal *= np.sqrt(df / self._rng.chisquare(df, (person_count, 1)))
            proposed = compute_log_ratio(proposal)
            is_accepted = current - proposed < self._rng.exponential(size=person_count)
            self._points[is_accepted], current[is_accepted] = proposal[is_accepted], proposed[is_accepted]
