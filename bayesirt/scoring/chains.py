"""One ability or class for every person under each draw of a fit, from the conditioning model's chains."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial, singledispatch
from operator import methodcaller
from typing import Protocol

import numpy as np

from bayesirt.core.posterior import GridPosterior, LatentPosterior, compute_latent_posterior
from bayesirt.errors import ModelError
from bayesirt.latent import ContinuousDistribution, ModelData
from bayesirt.likelihood import Plan
from bayesirt.likelihood.person_posteriors import PatternLikelihoods
from bayesirt.parallel import map_parallel, map_parallel_lazily
from bayesirt.parameters import Values
from bayesirt.quadrature.interpolated_grid import InterpolatedGrid
from bayesirt.results import Fit
from bayesirt.scoring.alignment import Alignment, ScaleAligner
from bayesirt.scoring.cohort_range import CohortRange
from bayesirt.scoring.conditioning import (
    AbilitySampler,
    ClassSampler,
    Conditioning,
    Draw,
    Likelihood,
    draw_classes,
)
from bayesirt.scoring.conditioning.marginal import (
    BaseDensity,
    choose_subsample_stride,
    create_marginal_sampler,
)
from bayesirt.scoring.conditioning.residual_density import ResidualDensity, compute_normal_log_shape
from bayesirt.validation import check_memory_limit

# The number of draws that may be prepared ahead, each with its table in memory.
_DRAW_BUFFER_SIZE = 4


def generate_abilities(
    fit: Fit, conditioning: Conditioning, draws: Iterable[Values], rng: np.random.Generator
) -> Iterator[Draw]:
    """Yield abilities on the scale of the item estimates."""
    posterior = compute_latent_posterior(fit, conditioning.model_data)
    return _generate_conditional_abilities(posterior, fit, conditioning, draws, rng)


def generate_classes(
    fit: Fit, conditioning: Conditioning, draws: Iterable[Values], rng: np.random.Generator
) -> Iterator[Draw]:
    """Yield zero-based class indices."""
    posterior = compute_latent_posterior(fit, conditioning.model_data)
    return (classes for _, classes in _generate_class_draws(posterior, conditioning, draws, rng))


@singledispatch
def _generate_conditional_abilities(
    posterior: LatentPosterior,
    fit: Fit,
    conditioning: Conditioning,
    draws: Iterable[Values],
    rng: np.random.Generator,
) -> Iterator[Draw]:
    """Yield the location of each person's class, or a node within the class."""
    model_data = conditioning.model_data
    if "sd" in fit.get_names("class") and (
        model_data.has_survey or set(conditioning.columns) - set(fit.model.distribution.predictor_columns)
    ):
        raise ModelError(
            "Abilities within classes cannot be conditioned on further columns or on a survey. Use "
            "birt.class_draws for the classes, or the plausible values of a birt.IRT fit."
        )
    aligner = create_aligner(fit, model_data, fit.point["location"], np.ones(1))
    for draw_posterior, (class_index, residual) in _generate_class_draws(posterior, conditioning, draws, rng):
        ability = draw_posterior.draw_within_classes(class_index, rng)
        yield Draw(aligner.find_alignment(draw_posterior.draws[0]).to_estimate_scale(ability), residual)


@_generate_conditional_abilities.register(GridPosterior)
def _generate_continuous_abilities(
    posterior: GridPosterior,
    fit: Fit,
    conditioning: Conditioning,
    draws: Iterable[Values],
    rng: np.random.Generator,
) -> Iterator[Draw]:
    model, model_data = fit.model, conditioning.model_data

    def compute_moments(values: Values) -> list[np.ndarray]:
        moments = model.distribution.compute_moments(values, model_data.covariates)
        return [by_code[model_data.covariates.codes] for by_code in moments]

    mean, sd = compute_moments(fit.point)
    grid, measured_range = CohortRange(posterior.quadrature)
    if conditioning.is_new:
        grid, measured_range = CohortRange.from_persons(grid, fit, model_data)
    aligner, nodes = create_aligner(fit, model_data, mean, sd), grid.nodes
    scored_data = model_data if conditioning.is_new else model.reduced_data
    plan = scored_data.plan

    def compute_table(values: Values, alignment: Alignment) -> tuple[Plan, np.ndarray]:
        """Return the log table at `nodes` on the scale of `values`, and a plan of the same patterns."""
        # An interpolated table has a row for each pattern, instead of rows for each item.
        if not isinstance(grid, InterpolatedGrid) or len(plan.group) > scored_data.data.n_items:
            return plan, model.measurement.compute_log_table(values, alignment.to_draw_scale(nodes))
        lower, upper = alignment.to_draw_scale(nodes[[0, -1]])
        integrand = model.build_integrand(values, scored_data)
        pattern_plan, table = replace(grid, lower=lower, upper=upper).compute_pattern_table(integrand)
        # A row is a whole pattern's log-likelihood, which single precision resolves only near 0.
        return pattern_plan, table.log_table - table.log_table.max(axis=1, keepdims=True)

    def create_likelihoods(values: Values, alignment: Alignment) -> PatternLikelihoods:
        return PatternLikelihoods.from_table(*compute_table(values, alignment))

    likelihoods = create_likelihoods(fit.point, Alignment())
    summary = _summarise_posteriors(likelihoods, plan.pattern, nodes, mean, sd)
    pools = conditioning.create_pools(plan.pattern, *summary, rng)
    assert isinstance(model.distribution, ContinuousDistribution)
    # The fitted shape is prior information only for new persons.
    compute_log_shape: Callable[[np.ndarray], np.ndarray] = compute_normal_log_shape
    if conditioning.is_new:
        compute_log_shape = partial(
            model.distribution.compute_standardised_log_weights, fit.point, model_data.data
        )
    stride = choose_subsample_stride(summary[1][model_data.weight > 0], model_data.data.max_score.sum())

    marginal_samplers, gibbs_samplers = [], {}
    for pool in pools:
        # The group means and effects were estimated from these persons, so they are not prior information.
        moments = _compute_marginal_moments(mean[pool.members], sd[pool.members])
        mean[pool.members], sd[pool.members] = moments
        base = BaseDensity(nodes, float(moments[0]), float(moments[1]), compute_log_shape)
        if not (model.distribution.has_person_moments or measured_range) and (
            sampler := create_marginal_sampler(pool, plan.pattern, summary, likelihoods, base, stride)
        ):
            marginal_samplers.append(sampler)
        else:
            gibbs_samplers[pool] = AbilitySampler(pool, ResidualDensity(compute_log_shape), measured_range)
    if gibbs_samplers:
        check_memory_limit(
            f"The likelihoods of {len(plan.group):,} response patterns",
            len(plan.group) * len(nodes),
            "Draw the values of some groups at a time, by passing them as `data=`.",
        )
        stored = Likelihood(np.empty((len(plan.group), len(nodes))), plan.pattern, nodes)

    def advance_chains(draw: Values, alignment: Alignment) -> list[Draw]:
        draw_plan, table = compute_table(draw, alignment)
        stored.rows.fill(0)
        draw_plan.compute_loglik(table, None, add_to=stored.rows)
        prior = mean, sd
        if conditioning.is_new or model.distribution.has_person_moments:
            draw_mean, draw_sd = compute_moments(draw)
            prior = alignment.to_estimate_scale(draw_mean), draw_sd / alignment.stretch
        return map_parallel(methodcaller("draw_values", stored, *prior), list(gibbs_samplers.values()))

    def prepare_draw(draw: Values) -> tuple[list[Callable[[], Draw]], list[Draw]]:
        alignment, tasks = aligner.find_alignment(draw), []
        if marginal_samplers:
            draw_likelihoods = create_likelihoods(draw, alignment)
            tasks = [sampler.prepare_draw(draw_likelihoods) for sampler in marginal_samplers]
        return tasks, advance_chains(draw, alignment) if gibbs_samplers else []

    def complete_draw(prepared: tuple[list[Callable[[], Draw]], list[Draw]]) -> Draw:
        tasks, gibbs_draws = prepared
        return merge_pools([*marginal_samplers, *gibbs_samplers], [task() for task in tasks] + gibbs_draws)

    # This thread, which needs the GIL, prepares the next draws while others sample the persons.
    return map_parallel_lazily(complete_draw, map(prepare_draw, draws), _DRAW_BUFFER_SIZE)


def _generate_class_draws(
    posterior: LatentPosterior, conditioning: Conditioning, draws: Iterable[Values], rng: np.random.Generator
) -> Iterator[tuple[LatentPosterior, Draw]]:
    """Yield the posterior under each of `draws`, with the classes. `posterior` is at the estimates."""
    model_data, class_count = conditioning.model_data, len(posterior.model.distribution.class_labels)

    def compute_probabilities(draw_posterior: LatentPosterior) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior and the prior probabilities, by person and class."""
        return (
            draw_posterior.compute_class_probabilities()[model_data.plan.pattern],
            draw_posterior.compute_class_priors()[model_data.covariates.codes],
        )

    draw_posteriors = map(posterior.with_draw, draws)
    if class_count == 1 or conditioning.is_redundant:
        for draw_posterior in draw_posteriors:
            yield draw_posterior, draw_classes(*compute_probabilities(draw_posterior), rng)
        return
    probabilities, shares = compute_probabilities(posterior)
    uncertainty = (1 - np.sum(probabilities**2, axis=1)) / np.maximum(1 - np.sum(shares**2, axis=1), 1e-9)
    pools = conditioning.create_pools(
        model_data.plan.pattern, probabilities @ np.arange(class_count), uncertainty, rng
    )
    samplers = [ClassSampler(pool, class_count) for pool in pools]
    for draw_posterior in draw_posteriors:
        probabilities, shares = compute_probabilities(draw_posterior)
        likelihood = probabilities / np.maximum(shares, 1e-300)
        if not conditioning.is_new:
            shares = np.broadcast_to(shares.mean(axis=0), shares.shape)
        pool_draws = map_parallel(methodcaller("draw_values", likelihood, shares), samplers)
        yield draw_posterior, merge_pools(pools, pool_draws)


def create_aligner(fit: Fit, model_data: ModelData, mean: np.ndarray, sd: np.ndarray) -> ScaleAligner:
    # A calibration saved without persons has no category counts.
    data = (fit.model.model_data if fit.data.n_persons else model_data).data
    return ScaleAligner(fit, *_compute_marginal_moments(mean, sd), data.category_counts.sum(axis=1))


def _compute_marginal_moments(mean: np.ndarray, sd: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return mean.mean(axis=0), np.sqrt(mean.var(axis=0) + np.mean(sd**2, axis=0))


def _summarise_posteriors(
    likelihoods: PatternLikelihoods, pattern: np.ndarray, nodes: np.ndarray, mean: np.ndarray, sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each person's standardised posterior mean and variance, under a common normal prior."""
    centre, scale = _compute_marginal_moments(mean, sd)
    z, patterns = (nodes - centre) / scale, np.arange(len(likelihoods.start) - 1)
    posterior_mean, mean_square = likelihoods.compute_expectations(patterns, -(z**2) / 2, np.stack([z, z**2]))
    return posterior_mean[pattern], np.maximum(mean_square - posterior_mean**2, 0)[pattern]


class _HasMembers(Protocol):
    @property
    def members(self) -> np.ndarray: ...


def merge_pools[D: tuple](pools: Sequence[_HasMembers], draws: Sequence[D]) -> D:
    """Combine the arrays of the pools' `draws`, in the order of the persons."""
    person_count = sum(len(pool.members) for pool in pools)
    merged = type(draws[0])(*(np.empty((person_count, *part.shape[1:]), part.dtype) for part in draws[0]))
    for pool, draw in zip(pools, draws, strict=True):
        for array, part in zip(merged, draw, strict=True):
            array[pool.members] = part
    return merged
