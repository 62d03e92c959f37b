"""Several abilities for every person under each draw of a fit, drawn jointly."""

import math
from collections.abc import Iterable, Iterator
from operator import methodcaller

import numpy as np
from scipy import sparse

from bayesirt.labels import find_first_rows
from bayesirt.latent import ModelData
from bayesirt.likelihood.block_plan import find_segments
from bayesirt.likelihood.interpolation import interpolate_rows
from bayesirt.measurement.dimension_assignment import count_responses
from bayesirt.parallel import map_parallel
from bayesirt.parameters import Values
from bayesirt.parameters.correlations import compute_cholesky_factor
from bayesirt.quadrature.expectation_propagation import ExpectationPropagation
from bayesirt.results import Fit
from bayesirt.scoring.alignment import Alignment
from bayesirt.scoring.chains import create_aligner, merge_pools
from bayesirt.scoring.conditioning import Conditioning, Draw
from bayesirt.scoring.conditioning.factor_draws import BlockLikelihood, update_factors
from bayesirt.scoring.conditioning.factors import (
    OUTPUT_STEP_COUNT,
    BaseDistribution,
    FactorDraw,
    FactorSampler,
)
from bayesirt.scoring.joint_scores import get_factor_distribution
from bayesirt.validation import check_memory_limit

# In SDs of a block's ability over all persons.
_NODES = np.linspace(-7, 7, 141)
_MIN_LOG_PROBABILITY = -700.0
# The smallest eigenvalue of a correlation matrix, which keeps its inverse accurate.
_MIN_EIGENVALUE = 1e-6


class _BlockResponses:
    """The persons' responses by block, with the result of expectation propagation at the estimates."""

    def __init__(self, fit: Fit, model_data: ModelData) -> None:
        self._measurement, distribution = fit.model.measurement, get_factor_distribution(fit)
        self._loadings, data, pattern = distribution.factor_loadings, model_data.data, model_data.plan.pattern
        rule, integrand = (
            ExpectationPropagation.from_data(data, self._loadings),
            fit.model.build_integrand(fit.point, model_data),
        )
        rule = rule.refine_nodes(integrand) if data.n_responses else rule
        integral = rule.build_integral(integrand)
        # The draws interpolate linearly, which needs nodes as dense as a long test's posteriors do.
        factor = math.ceil((_NODES[1] - _NODES[0]) / rule.grid.spacing)
        self._nodes = np.linspace(_NODES[0], _NODES[-1], factor * (len(_NODES) - 1) + 1)
        self._dtype = np.float32 if factor == 1 else np.float64
        posterior, prior, codes = integral.compute_posterior(), integral.prior, model_data.covariates.codes
        #: By person and factor, the standardised posterior mean and variance.
        self.z, self.variance = posterior.mean[pattern], posterior.covariance.diagonal(0, 1, 2)[pattern]
        self._centre = distribution.compute_moments(fit.point, model_data.covariates)[0].mean(axis=0)
        self._variance = np.mean(prior.sd**2 + prior.mean**2, axis=0)

        cells, block_count = data.cells, len(prior.weights)
        keys = cells.person * np.int64(block_count) + self._loadings.blocks.codes[cells.item]
        shape = self._measurement.score_count, data.n_items
        segments, plan = find_segments(keys, cells.item, cells.score, shape)
        check_memory_limit(
            f"The likelihoods of {len(plan.group):,} response patterns",
            len(plan.group) * len(self._nodes) * np.dtype(self._dtype).itemsize // 8,
            "Draw the values of some groups at a time, by passing them as `data=`.",
        )
        self._indicators = sparse.csr_array(
            (
                np.ones(len(keys), self._dtype),
                (segments.searchsorted(keys), cells.score * np.int64(data.n_items) + cells.item),
            ),
            (len(segments), shape[0] * shape[1]),
        )[find_first_rows(plan.pattern)]
        person, block = np.divmod(segments, block_count)
        precision, shift = posterior.sites[pattern[person], block, :2].T
        # A negative precision is raised to 0, keeping the site's slope at the posterior mean.
        ability = ((prior.mean[codes] + prior.sd[codes] * self.z) @ prior.weights.T)[person, block]
        sites = np.column_stack([precision.clip(0), shift - np.minimum(precision, 0) * ability])
        self._segments = person.searchsorted(np.arange(data.n_persons + 1)), block, plan.pattern, sites

    def build_likelihood(self, draw: Values, alignment: Alignment) -> BlockLikelihood:
        """Return the likelihood under `draw`, of factors on the scale of the estimates."""
        blocks = self._loadings.blocks
        weights = self._loadings.compute_weights(draw)[blocks.first_items]
        origin, weights = weights @ alignment.to_draw_scale(self._centre), weights * alignment.stretch
        scale = np.sqrt(weights**2 @ self._variance + 1e-20)[:, None]
        table = self._measurement.compute_item_log_table(
            draw, (origin[:, None] + scale * _NODES)[blocks.codes]
        )
        rows = self._indicators @ table.clip(_MIN_LOG_PROBABILITY).astype(self._dtype)
        if len(self._nodes) > len(_NODES):
            rows = interpolate_rows(rows - rows.max(axis=1, keepdims=True), _NODES, self._nodes).astype(
                np.float32, order="C"
            )
        return BlockLikelihood(*self._segments, rows, self._nodes, weights / scale, self._centre)


def generate_joint_abilities(
    fit: Fit, conditioning: Conditioning, draws: Iterable[Values], rng: np.random.Generator
) -> Iterator[Draw]:
    """Yield persons × abilities from the conditioning model, on the scale of the item estimates."""
    model_data, distribution = conditioning.model_data, get_factor_distribution(fit)
    responses, base = _BlockResponses(fit, model_data), _build_base(fit, model_data, fit.point)
    factors, general_count = base.mean + base.sd * responses.z, distribution.general_count
    aligner = create_aligner(fit, model_data, base.mean, base.sd)
    main = slice(general_count or None)
    pools = conditioning.create_pools(
        model_data.plan.pattern,
        (factors[:, main] - base.mean[:, main].mean(axis=0)) / base.sd[:, main].mean(axis=0),
        responses.variance[:, main].mean(axis=1),
        rng,
    )
    if not conditioning.is_new:
        # The group means and effects were estimated from these persons, so they are not prior information.
        base = _marginalise_base(base, [pool.members for pool in pools])
    z, factor_count = (factors - base.mean) / base.sd, factors.shape[1]
    has_responses = count_responses(model_data.data, distribution.factor_loadings.factor_mask) > 0
    pools = [pool.shrink_untested_terms(has_responses[pool.members]) for pool in pools]
    samplers = [
        FactorSampler(pool, z[pool.members], factor_count - general_count, conditioning.is_new)
        for pool in pools
    ]
    confounded = _find_confounded_direction(fit) if general_count else None
    for draw in draws:
        alignment = aligner.find_alignment(draw)
        if conditioning.is_new:
            drawn_base = _build_base(fit, model_data, draw)
            mean, sd = alignment.to_estimate_scale(drawn_base.mean), drawn_base.sd / alignment.stretch
            base = drawn_base._replace(mean=mean, sd=sd)
        readout, higher_order = np.eye(factor_count), None
        if distribution.loading:
            higher_order = _HigherOrderFactor(fit, draw, alignment)
            readout = np.vstack([higher_order.weights, readout])
        arguments = (
            responses.build_likelihood(draw, alignment),
            base if confounded is None else _rotate_base(base, confounded),
            readout,
        )
        drawn = merge_pools(pools, map_parallel(methodcaller("draw_values", *arguments), samplers))
        if higher_order:
            higher_order.replace_score(drawn, rng)
        yield Draw(drawn.values, (drawn.values - drawn.mean) / drawn.sd)


def generate_fitted_abilities(
    fit: Fit, model_data: ModelData, draws: Iterable[Values], rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield persons × abilities under the model as fitted, on the scale of each draw."""
    distribution, responses = get_factor_distribution(fit), _BlockResponses(fit, model_data)
    z, covariates = responses.z, model_data.covariates
    for draw in draws:
        base, likelihood = _build_base(fit, model_data, draw), responses.build_likelihood(draw, Alignment())
        update_factors(z, np.arange(len(z)), likelihood, base.build_prior(), OUTPUT_STEP_COUNT, rng)
        abilities = base.mean + base.sd * z
        if distribution.loading:
            slopes, variance = (
                x[covariates.codes] for x in distribution.regress_higher_order_factor(draw, covariates)
            )
            abilities = np.column_stack(
                [rng.normal(np.vecdot(slopes, z), np.sqrt(variance.clip(0))), abilities]
            )
        yield abilities


class _HigherOrderFactor:
    """Its Bartlett score, ``weights @ factors − offset``, is the factor plus an independent error.

    The score has the loadings and the scale of the reference group, so that groups can be compared.
    """

    def __init__(self, fit: Fit, draw: Values, alignment: Alignment) -> None:
        distribution = get_factor_distribution(fit)
        loading, fixed_mean = distribution.compute_general_correlations(draw), distribution.mean.fixed_values
        group = np.isnan(fixed_mean).reshape(loading.shape).sum(axis=1).argmin()
        mean, sd = (x.reshape(loading.shape)[group] for x in (draw.get("mean", fixed_mean), draw["sd"]))
        weights = loading[group] / np.maximum(1 - loading[group] ** 2, _MIN_EIGENVALUE)
        self._error_variance = 1 / max(weights @ loading[group], _MIN_EIGENVALUE)
        self.weights = self._error_variance * weights * alignment.stretch / sd
        self._offset = self.weights @ alignment.to_estimate_scale(mean)

    def replace_score(self, drawn: FactorDraw, rng: np.random.Generator) -> None:
        """Replace the score in the first column of `drawn` by a draw of the factor."""
        values, mean, sd = (array[:, 0] for array in drawn)
        reliability = np.maximum(1 - self._error_variance / sd**2, _MIN_EIGENVALUE)
        deviation = rng.normal(reliability * (values - mean), np.sqrt(reliability * self._error_variance))
        mean -= self._offset
        values[:] = mean + deviation
        sd *= np.sqrt(reliability)


def _build_base(fit: Fit, model_data: ModelData, values: Values) -> BaseDistribution:
    moments = get_factor_distribution(fit).compute_factor_moments(values, model_data.covariates)
    mean, sd, codes = (x[model_data.covariates.codes] for x in (moments.mean, moments.sd, moments.codes))
    return BaseDistribution(mean, sd, _compute_whitening(moments.correlation), codes.astype(np.int64))


def _compute_whitening(correlation: np.ndarray) -> np.ndarray:
    identity = np.eye(correlation.shape[-1])
    return np.linalg.inv(compute_cholesky_factor(correlation + _MIN_EIGENVALUE * (identity - correlation)))


def _marginalise_base(base: BaseDistribution, pools: list[np.ndarray]) -> BaseDistribution:
    """Give the members of each of `pools` the moments of their mixture."""
    mean, sd, codes, correlations = base.mean.copy(), base.sd.copy(), base.codes.copy(), []
    correlation = np.linalg.inv(base.whitening.mT @ base.whitening)
    for index, members in enumerate(pools):
        pool = base.select_persons(members)
        deviation = pool.mean - pool.mean.mean(axis=0)
        covariance = deviation.T @ deviation + np.einsum(
            "pj,pjk,pk->jk", pool.sd, correlation[pool.codes], pool.sd
        )
        scale = np.sqrt(covariance.diagonal())
        mean[members], sd[members], codes[members] = (
            pool.mean.mean(axis=0),
            scale / len(members) ** 0.5,
            index,
        )
        correlations.append(covariance / np.outer(scale, scale))
    return BaseDistribution(mean, sd, _compute_whitening(np.array(correlations)), codes)


def _find_confounded_direction(fit: Fit) -> np.ndarray:
    """Return the change in the specific factors that best imitates a unit change in the general factor."""
    slopes = np.nan_to_num(get_factor_distribution(fit).factor_loadings.compute_slope_matrix(fit.point))
    return np.append(0, np.linalg.lstsq(slopes[:, 1:], slopes[:, 0])[0])


def _rotate_base(base: BaseDistribution, direction: np.ndarray) -> BaseDistribution:
    """Reflect the specific components so that the last is along `direction` of the factors.

    The responses cannot separate that component from the general factor, so it has no conditioning model.
    """
    target = base.whitening.mean(axis=0) @ (direction / base.sd.mean(axis=0))
    normal = target / (np.linalg.norm(target) + 1e-300)
    # A fixed sign keeps the reflection continuous between draws.
    normal[-1] += 1 if direction[-1] >= 0 else -1
    reflection = np.eye(len(normal)) - 2 * np.outer(normal, normal) / (normal @ normal + 1e-300)
    return base._replace(whitening=reflection @ base.whitening)
