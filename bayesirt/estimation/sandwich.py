"""The design-based covariance of an estimate, with or without random effects."""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy import linalg, sparse

from bayesirt.core import LatentVariableModel
from bayesirt.estimation.item_scores import ItemScores
from bayesirt.estimation.level_weights import (
    LEVEL_WEIGHT_INPUT,
    build_averaging_matrix,
    compute_level_weights,
    find_sampled_levels,
)
from bayesirt.estimation.low_rank_sandwich import (
    MAX_FACTOR_VALUES,
    Meat,
    build_low_rank_sandwich,
    build_marginal_sandwich,
)
from bayesirt.estimation.objective import Objective, has_sparse_scores
from bayesirt.estimation.replicate_scores import ReplicateScores
from bayesirt.inference import BaseNormal, Normal
from bayesirt.inference.blocks import BlockStructure, draw_probe_signs
from bayesirt.inference.hessian import map_eigenvalues
from bayesirt.inference.normal import BlockLowRankNormal, OutputFunction
from bayesirt.inference.steps import get_feasible_directions, make_infinite_bounds
from bayesirt.parameters import Values
from bayesirt.survey.total_covariance import FactorPair, factorise_total_covariance
from bayesirt.validation import check_memory_limit

_FINITE_DIFFERENCE_STEP = 1e-5
_CHUNK_ROW_COUNT = 2000
_MAX_SMALL_COORDINATE_COUNT = 100
_MIN_PRIOR_HESSIAN_COUNT = 48


def build_sandwich_normal(
    objective: Objective,
    normal: BaseNormal,
    evaluate_outputs: OutputFunction,
    score_indices: np.ndarray,
    low_rank_parts: tuple[BlockStructure, Meat] | None = None,
) -> BaseNormal:
    """Return `normal` with the design's covariance.

    `score_indices` has the coordinate of each level's score, or -1 for a level without one. A block low-rank
    `normal` needs `low_rank_parts`, unless it has the coordinates of the graph.

    Levels within a sampling unit are integrated out first. Their scores keep their regression on the other
    coordinates, and their conditional variance is multiplied by the weight that divided it.
    """
    model, size = objective.model, len(normal.centre)
    is_integrated, sd_ratio = np.zeros(size, bool), np.ones(size)
    if (has_score := score_indices >= 0).any():
        is_integrated[score_indices[has_score]] = find_sampled_levels(model)[has_score]
        sd_ratio[score_indices[has_score]] = np.sqrt(compute_level_weights(model)[has_score])
    if isinstance(normal, BlockLowRankNormal):
        blocks, meat = low_rank_parts or (objective.blocks, build_meat(objective, normal.centre))
        if not has_sparse_scores(model, objective.quadrature):
            part = _restrict_to_small_variables(normal, blocks, ~is_integrated)
            if part.size:
                exact_meat = _compute_dense_meat(objective, part, evaluate_outputs)
                meat = meat._replace(exact_part=(part.covariance_factor.T, exact_meat))
        if is_integrated.any():
            return build_marginal_sandwich(normal, blocks, meat, is_integrated, sd_ratio)
        return build_low_rank_sandwich(normal, blocks, meat)
    factor = normal.covariance_factor
    if not is_integrated.any():
        return Normal(normal.centre, _correct_factor(objective, normal, evaluate_outputs))
    basis = linalg.orth(factor[~is_integrated].T)
    marginal = Normal(normal.centre, factor @ basis)
    conditional_factor = (sd_ratio * is_integrated)[:, None] * (factor - marginal.covariance_factor @ basis.T)
    marginal_factor = (
        _correct_factor(objective, marginal, evaluate_outputs) if marginal.size else factor @ basis
    )
    return Normal(normal.centre, marginal_factor @ basis.T + conditional_factor)


def build_meat(objective: Objective, point: np.ndarray) -> Meat:
    """Return the meat in the coordinates of the graph.

    The density of the levels outside the design counts as a prior, with their squared weights.
    """
    model, inputs = objective.model, {}
    if has_sparse_scores(model, objective.quadrature):
        factors = factorise_score_covariance(objective, point)
        return Meat([factors], factors[0].shape[0], objective.build_prior_operator(point))
    if model.effects.random_terms:
        # A graph without sites has only the likelihood of the effects.
        is_prior = ~find_sampled_levels(model) & (objective.start.site is not None)
        inputs[LEVEL_WEIGHT_INPUT] = is_prior * compute_level_weights(model) ** 2
    scores = ReplicateScores(objective, point)
    factor_pairs = ((rows, rows) for rows in scores.iterate_rows())
    return Meat(factor_pairs, scores.row_count, objective.build_prior_operator(point, **inputs))


def _restrict_to_small_variables(
    normal: BlockLowRankNormal, blocks: BlockStructure, is_eligible: np.ndarray
) -> Normal:
    """Return the regression of all coordinates on those of the variables with the fewest coordinates.

    These include the population's parameters, and the SDs on which partial centring depends. The priors'
    Hessian omits the curvature of that nonlinear dependence, so their meat requires `_compute_dense_meat`.
    """
    is_eligible = is_eligible & ~normal.is_fixed
    counts = np.bincount(blocks.variable, is_eligible)
    order, limit = np.argsort(counts), min(_MAX_SMALL_COORDINATE_COUNT, MAX_FACTOR_VALUES // normal.size)
    indices = np.flatnonzero(is_eligible & np.isin(blocks.variable, order[counts[order].cumsum() <= limit]))
    rows = normal.whiten_gradient((indices[:, None] == np.arange(normal.size)) * 1.0)
    basis = linalg.qr(rows.T, mode="economic")[0].T
    return Normal(normal.centre, (normal.transform_standard_normal(basis) - normal.centre).T)


def compute_scores(objective: Objective, normal: BaseNormal, evaluate_outputs: OutputFunction) -> np.ndarray:
    """Return the gradient of each pattern's log-likelihood in the coordinates z of `normal`: patterns × z."""
    model = objective.model
    check_memory_limit(
        f"The scores of {model.data.n_persons:,} persons in {normal.size:,} parameters",
        model.data.n_persons * normal.size,
        "Calibrate on a subsample, and score all persons with `data=`.",
    )
    loglik = model.compute_pattern_loglik(evaluate_outputs(normal.centre), objective.quadrature)
    scores = np.empty((normal.size, len(loglik)))
    for row, values in zip(scores, _iterate_shifted_values(normal, evaluate_outputs), strict=True):
        row[:] = model.compute_pattern_loglik(values, objective.quadrature) - loglik
    scores /= _FINITE_DIFFERENCE_STEP
    return scores.T


def _correct_factor(objective: Objective, normal: BaseNormal, evaluate_outputs: OutputFunction) -> np.ndarray:
    """Return a factor of V = H⁻¹MH⁻¹, where M is the meat."""
    meat = _compute_dense_meat(objective, normal, evaluate_outputs)
    return normal.covariance_factor @ map_eigenvalues(lambda x: np.sqrt(np.maximum(x, 0)), meat)


def _compute_dense_meat(
    objective: Objective, normal: BaseNormal, evaluate_outputs: OutputFunction
) -> np.ndarray:
    """Return J + (H − Σ w s sᵀ − L)₊ in the coordinates z of `normal`.

    J is the design covariance of the score. The second term is the part of the Hessian that does not come
    from the sample: that of the priors, and of the random effects other than the sampled levels' share L.
    With many parameters, the positive part of its noise would inflate the variances. Without random effects,
    it is then the priors' own Hessian.
    """
    model, factor = objective.model, normal.covariance_factor
    if is_sparse := has_sparse_scores(model, objective.quadrature):
        score_covariance = _multiply_factors(*factorise_score_covariance(objective, normal.centre))
        covariance = factor.T @ score_covariance @ factor
    else:
        covariance, sample_information = _sum_dense_scores(objective, normal, evaluate_outputs)
    if is_sparse or _needs_prior_hessian(model):
        remainder = objective.build_prior_operator(normal.centre)(factor.T) @ factor
    elif objective.objective_type != "ml" or model.effects.random_terms:
        remainder = np.eye(len(covariance)) - sample_information
    else:
        return covariance
    return covariance + map_eigenvalues(lambda x: np.maximum(x, 0), (remainder + remainder.T) / 2)


def _needs_prior_hessian(model: LatentVariableModel) -> bool:
    """The priors' Hessian omits the curvature of partial centring, in effects and in users' graphs."""
    is_partially_centred = model.effects.random_terms or model.has_user_graph
    return model.parameter_count >= _MIN_PRIOR_HESSIAN_COUNT and not is_partially_centred


def _sum_dense_scores(
    objective: Objective, normal: BaseNormal, evaluate_outputs: OutputFunction
) -> tuple[np.ndarray, np.ndarray]:
    """Return J and Σ w s sᵀ + L of `_compute_dense_meat`, from a finite difference in each coordinate z."""
    model, model_data = objective.model, objective.model.model_data
    plan, scores = model_data.plan, compute_scores(objective, normal, evaluate_outputs)
    sample_information = (scores.T * plan.weight) @ scores
    if not model_data.has_survey:
        return sample_information, sample_information
    person_scores = scores[plan.pattern]
    if model.effects.random_terms:
        level_scores, level_information = _differentiate_level_terms(
            objective, evaluate_outputs(normal.centre), _iterate_shifted_values(normal, evaluate_outputs)
        )
        person_scores += build_averaging_matrix(model).T @ level_scores
        sample_information = sample_information + level_information
    # The weights have a constant sum, so the mean score, which offsets the priors' gradient, does not vary.
    mean, total = np.average(person_scores, axis=0, weights=model_data.weight, returned=True)
    covariance = model_data.compute_total_covariance(person_scores - mean)
    return covariance, sample_information - np.outer(mean, total * mean)


def _multiply_factors(left: sparse.csr_array, right: sparse.csr_array) -> np.ndarray:
    """Return ``left.T @ right``, by dense products, which are faster than sparse ones at this size."""
    chunks = (slice(start, start + _CHUNK_ROW_COUNT) for start in range(0, left.shape[0], _CHUNK_ROW_COUNT))
    return sum((left[rows].toarray().T @ right[rows].toarray() for rows in chunks), np.zeros((1, 1)))


def factorise_score_covariance(objective: Objective, point: np.ndarray) -> FactorPair:
    """Return the factors of the covariance of the total score at `point`, by the design if there is one."""
    model_data = objective.model.model_data
    directions = get_feasible_directions(point, objective.bounds or make_infinite_bounds(point))
    item_scores = ItemScores.from_model(objective.model, objective.quadrature, objective.graph)
    scores = item_scores.compute_pattern_scores(point, draw_probe_signs(directions))
    if not model_data.has_survey:
        return sparse.diags_array(model_data.plan.weight, format="csr") @ scores, scores
    assert model_data.data.design is not None
    selection = sparse.csr_array(
        (model_data.weight_ratio, model_data.plan.pattern, np.arange(model_data.data.n_persons + 1))
    )
    return factorise_total_covariance(model_data.data.design, selection @ scores)


def _differentiate_level_terms(
    objective: Objective, values: Values, shifted_values: Iterable[Values]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores of the sampled levels' terms (levels × z), and the matrix L of `_compute_dense_meat`.

    A level's term is −z²/2 + log(1 − reliability)/2, for its standardised effect z. Its information is that
    of the level's marginal likelihood under its `GaussianSite`, less that of its persons. A level outside
    the design keeps that information in the covariance, multiplied by its squared weight.
    """
    model, site, effects = objective.model, objective.start.site, objective.model.effects
    assert site is not None
    weights, is_sampled = compute_level_weights(model), find_sampled_levels(model)

    def standardise_effects(values: Values) -> np.ndarray:
        z, sd = effects.random_effects.compute_innovations(values, effects.pack_values(values))
        return np.array([z, sd, -np.log1p(sd**2 * site.information / weights) / 2])

    z, sd, log_conditional_sd = standardise_effects(values)
    shifted_z, shifted_sd, shifted_log = np.stack([*map(standardise_effects, shifted_values)], axis=1)
    # 2·reliability − 1.
    contrast, is_free = 1 - 2 * np.exp(2 * log_conditional_sd), effects.random_effects.is_free
    # Relative to `shifted_sd`, as an estimate of the SD may be 0.
    relative_sd_change = (shifted_sd - sd) / np.where(shifted_sd > 0, shifted_sd, 1)
    location = (shifted_z - z + contrast * shifted_z * relative_sd_change) / _FINITE_DIFFERENCE_STEP
    scale = (shifted_log - log_conditional_sd) / _FINITE_DIFFERENCE_STEP
    scores = scale - (shifted_z**2 - z**2) / (2 * _FINITE_DIFFERENCE_STEP)
    multipliers = is_free * np.where(is_sampled, weights, weights - weights**2)
    information = (location * multipliers) @ location.T + (scale * 2 * contrast * multipliers) @ scale.T
    return (scores * (is_sampled & is_free)).T, information


def _iterate_shifted_values(normal: BaseNormal, evaluate_outputs: OutputFunction) -> Iterator[Values]:
    """Yield the reported variables after a step in each coordinate z of `normal`."""
    shifted = evaluate_outputs(normal.centre + _FINITE_DIFFERENCE_STEP * normal.covariance_factor.T)
    for index in range(normal.size):
        yield {name: array[index] for name, array in shifted.items()}
