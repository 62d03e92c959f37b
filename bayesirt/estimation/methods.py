"""The four methods, from a model to a DataTree of draws."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from bayesirt.core import LatentVariableModel
from bayesirt.errors import ModelError, format_labels, suggest_name
from bayesirt.estimation.corrections import Corrections
from bayesirt.estimation.criteria import summarise_likelihood
from bayesirt.estimation.estimators import check_parameter_count, select_estimator
from bayesirt.estimation.objective import (
    ObjectiveType,
    OptimizationResult,
    count_dense_scores,
    has_sparse_scores,
    repeat_by_coordinate,
)
from bayesirt.estimation.slope_potential import has_slope_potential
from bayesirt.inference import BaseNormal, Density, SamplerOptions, check_approximation, fit_advi, sample_nuts
from bayesirt.inference.block_low_rank import approximate_block_low_rank
from bayesirt.likelihood.kernel import SINGLE_UNDERFLOW_THRESHOLD
from bayesirt.parameters import Values
from bayesirt.progress import show_spinner
from bayesirt.quadrature import Grid, Integrand, Quadrature
from bayesirt.validation import check_memory_limit, validate_request_size

_OBJECTIVE_TYPES: dict[str, ObjectiveType] = {
    "nuts": "sampling",
    "advi": "sampling",
    "map": "map",
    "ml": "ml",
}
# The multiple of its tolerance by which a quadrature rule may be inaccurate at a draw.
_DRAW_TOLERANCE_FACTOR = 10
_CHECKED_DRAW_COUNT = 6
# The rounding error of the log-likelihood is then about 0.02.
_MAX_SINGLE_PRECISION_PERSONS = 200_000
# With fewer multiplications in the kernel, single precision saves too little to be worth compiling.
_MIN_SINGLE_PRECISION_PRODUCTS = 150_000
# The default of `draws` for a normal approximation. Its `chains` × `draws` independent draws form one chain.
_APPROXIMATION_DRAW_COUNT = 250
# The default draws of a large model, times its parameters. A fit peaks at about eight times this memory.
_MAX_DEFAULT_VALUES, _MIN_DEFAULT_DRAW_COUNT = 40_000_000, 40
# The memory of a survey's correction for each response and item parameter, in doubles.
_SPARSE_SCORE_COST = 3


class _Draws(NamedTuple):
    """`points` are the uncorrected coordinates by chain and draw."""

    tree: xr.DataTree
    points: np.ndarray
    warning_messages: list[str]


def validate_method(method: str) -> str:
    if str(method).lower() not in _OBJECTIVE_TYPES:
        raise ModelError(f"Unknown method {method!r}. {suggest_name(method, _OBJECTIVE_TYPES)}")
    return method.lower()


def count_posterior_draws(method: str, options: Mapping[str, Any]) -> int:
    """Return the minimum number of draws that NUTS or ADVI gives under `options`, and 0 for an optimum."""
    sampler = SamplerOptions(**{name: options[name] for name in ("draws", "chains") if options.get(name)})
    method = validate_method(method)
    return sampler.chains * _get_draw_count(method, sampler) if method in ("nuts", "advi") else 0


def estimate_model(
    model: LatentVariableModel, method: str, rng: np.random.Generator, options: Mapping[str, Any]
) -> tuple[xr.DataTree, list[str]]:
    """Return the groups of `Fit.idata`, and warning messages."""
    valid_names, estimator = [field.name for field in fields(SamplerOptions)], select_estimator(model)
    for name in options:
        if name not in valid_names:
            raise ModelError(f"Unknown option {name!r}. {suggest_name(name, [*valid_names, 'seed'])}")
    # As in PyMC, None selects the default.
    options = {name: value for name, value in options.items() if value is not None}
    sampler = replace(estimator.get_sampler_options(model), **options)
    if sampler.draws is None and (draws := _limit_default_draws(model, method, sampler)):
        options["draws"], sampler = draws, replace(sampler, draws=draws)
    estimator.check_method(model, method)
    _check_size(model, method, sampler)
    model.check_data()
    with show_spinner("Finding the optimum", sampler.progressbar):
        result = estimator.find_optimum(model, _OBJECTIVE_TYPES[method])
    sampler = replace(sampler, **{**result.sampler_defaults, **options})
    tree, points, messages = _draw_around_optimum(result, method, sampler, rng)
    quadrature = result.quadrature
    if method == "nuts":
        integrands = _select_integrands(result, points)
        messages += quadrature.check_draws(integrands)
        if not model.is_quadrature_fixed and (refined := _refine_for_draws(quadrature, integrands)):
            quadrature, refined_result = refined, result.update_quadrature(refined)
            tree, _, messages = _draw_around_optimum(refined_result, method, sampler, rng)
    if not (
        result.is_quadrature_checked
        or quadrature.is_accurate(result.build_integrand(result.values), _DRAW_TOLERANCE_FACTOR)
    ):
        messages.append(
            f"A finer or wider grid than {quadrature} changes the likelihood. Pass a larger `grid`, or "
            "tighten the prior of the slopes if some are very steep."
        )
    return tree, messages


def _limit_default_draws(model: LatentVariableModel, method: str, sampler: SamplerOptions) -> int | None:
    """Return fewer draws than the default if that would store more than `_MAX_DEFAULT_VALUES`."""
    limit = max(
        _MAX_DEFAULT_VALUES // max(sampler.chains * model.parameter_count, 1), _MIN_DEFAULT_DRAW_COUNT
    )
    return limit if limit < _get_draw_count(method, sampler) else None


def _get_draw_count(method: str, sampler: SamplerOptions) -> int:
    """Return the number of draws for each chain."""
    return sampler.n_draws if method == "nuts" else sampler.draws or _APPROXIMATION_DRAW_COUNT


def _check_size(model: LatentVariableModel, method: str, sampler: SamplerOptions) -> None:
    check_parameter_count(model)
    size, data = model.parameter_count, model.data
    if model.model_data.has_survey:
        score_count = count_dense_scores(model) * data.n_persons
        if has_sparse_scores(model, model.quadrature):
            score_count = size * (_SPARSE_SCORE_COST * data.n_responses // data.n_items)
        check_memory_limit(
            f"The survey correction of {size:,} parameters for {data.n_persons:,} persons",
            score_count,
            "Fit fewer items at once, or calibrate on a subsample and score all persons with `data=`.",
        )
    # A draw is stored as the sampler's coordinates, as parameters, and as reported variables.
    reported_size = sum(len(variable.labels) for variable in model.posterior_variables.values())
    values_per_draw = sampler.chains * max(4 * size, 2 * reported_size)
    validate_request_size("draws", _get_draw_count(method, sampler), values_per_draw)


def _draw_around_optimum(
    result: OptimizationResult, method: str, sampler: SamplerOptions, rng: np.random.Generator
) -> _Draws:
    model, mode, effects = result.model, result.mode, result.integrated_effects
    attributes: dict[str, Any] = {"method": method, **result.quadrature.to_attributes()}
    groups: dict[str, xr.Dataset] = {}
    messages: list[str] = []
    shape = 1, sampler.chains * _get_draw_count(method, sampler)

    def build_posterior(draws: Values) -> xr.Dataset:
        return model.to_dataset(model.select_varying_variables(model.resolve_symmetry(draws, result.values)))

    if not len(mode.point):
        points = np.empty((*shape, 0))
    elif method == "nuts":
        whitening = mode.low_rank or approximate_block_low_rank(mode.point, mode.precision, result.blocks)
        points, groups["sample_stats"], messages = sample_nuts(
            _select_sampling_density(result),
            whitening,
            lambda points: build_posterior(result.evaluate_outputs(points)),
            sampler,
            rng,
        )
    else:
        if method == "advi":
            # With the potential, the mode has the scale's unit more accurately than a sum of noisy variances.
            shifts_low_rank = not has_slope_potential(result.graph)
            normal: BaseNormal = fit_advi(
                result.posterior_density, mode.whitening, rng, sampler.progressbar, shifts_low_rank
            )
        else:
            normal = mode.normal
            messages += _check_optimum(result, normal)
        if method != "ml":
            attributes["pareto_k"], parameter_misfit = _check_normal_approximation(result, normal, rng)
            if parameter_misfit is not None:
                worst = _list_coordinate_names(result)[np.argsort(-parameter_misfit)[:4]]
                messages.append(
                    f"The normal approximation is poor (Pareto k {attributes['pareto_k']:.2f}), most of all "
                    f'for {format_labels(worst)}. Its intervals may mislead: use method="nuts".'
                )
        points = normal.transform_standard_normal(normal.draw_standard_normal(shape[1], rng))
        points = points.reshape(*shape, -1)

    corrections = Corrections(result)
    posterior = build_posterior(
        effects.draw_outputs(points, rng) if effects else corrections.correct_draws(points)
    )
    if corrections.is_needed:
        raw_draws = effects.draw_raw_outputs(points, rng) if effects else result.evaluate_outputs(points)
        groups["posterior_raw"] = build_posterior(raw_draws)
    groups["constant_data"] = model.to_dataset(
        {
            name: values
            for name, values in result.values.items()
            if model.get_stored_variable(name)[0] not in posterior
        }
    )
    if method in ("ml", "map"):
        groups["optimum"] = model.to_dataset(result.values)
        errors = (
            effects.compute_standard_errors(mode.normal) if effects else corrections.compute_standard_errors()
        )
        groups["standard_error"] = model.to_dataset(errors)
    if method == "ml":
        attributes |= summarise_likelihood(result)
        # PyMC's functions require every free variable of `model.pymc` in the posterior.
        posterior.update(model.to_dataset(model.hyperpriors.repeat_typical_values(shape)))
    tree = xr.DataTree.from_dict({"/": xr.Dataset(attrs=attributes), "posterior": posterior, **groups})
    return _Draws(tree, points, messages)


def _select_sampling_density(result: OptimizationResult) -> Density:
    """Use single precision if the likelihoods are within its range and the sum's rounding error is small."""
    density, rule, model_data = result.posterior_density, result.quadrature, result.model.reduced_data
    if not isinstance(rule, Grid) or model_data.data.n_persons > _MAX_SINGLE_PRECISION_PERSONS:
        return density
    if len(model_data.plan.factors) * rule.size < _MIN_SINGLE_PRECISION_PRODUCTS:
        return density
    # The kernel recomputes a batch that underflows, correctly but slowly.
    loglik = result.model.compute_pattern_loglik(result.values, rule, model_data)
    is_in_range = np.mean(loglik > np.log(SINGLE_UNDERFLOW_THRESHOLD)) > 0.998
    return density.with_single_precision() if is_in_range else density


def _check_normal_approximation(
    result: OptimizationResult, normal: BaseNormal, rng: np.random.Generator
) -> tuple[float, np.ndarray | None]:
    if result.integrated_effects:
        return result.integrated_effects.check_approximation(normal, rng)
    return check_approximation(result.posterior_density, normal, rng)


def _check_optimum(result: OptimizationResult, normal: BaseNormal) -> list[str]:
    """Return warning messages for non-convergence and for unidentified parameters."""
    messages, mode = [], result.mode
    fixing = "with pm.do" if result.model.has_user_graph else "with `fixed`"
    if not mode.converged:
        messages.append(
            f'The optimiser did not converge. Fix some parameters {fixing}, or use method="nuts".'
        )
    support = repeat_by_coordinate(result.parameters, [p.spec.support for p in result.parameters])
    # A bound of the support, such as guessing = 0, is a valid estimate. A bound of the optimiser is not.
    is_on_support_bound = mode.on_bound & (np.abs(mode.point[:, None] - support) < 1e-9).any(axis=1)
    if (is_unidentified := normal.is_fixed & ~is_on_support_bound & ~result.is_constrained).any():
        messages.append(
            f"The data do not determine {format_labels(_list_coordinate_names(result)[is_unidentified])}. "
            f"These have no standard error, and are constant in the draws. Fix them {fixing}, choose a "
            'simpler family, or use method="nuts".'
        )
    return messages


def _list_coordinate_names(result: OptimizationResult) -> np.ndarray:
    return np.array([name for parameter in result.parameters for name in parameter.list_coordinate_names()])


def _select_integrands(result: OptimizationResult, points: np.ndarray) -> list[Integrand]:
    """Return the integrand at evenly spaced draws."""
    rows = points.reshape(points.shape[0] * points.shape[1], points.shape[2])
    indices = ((np.arange(_CHECKED_DRAW_COUNT) + 0.5) * len(rows) / _CHECKED_DRAW_COUNT).astype(int)
    draws = result.evaluate_outputs(rows[indices])
    return [result.build_integrand({name: v[k] for name, v in draws.items()}) for k in range(len(indices))]


def _refine_for_draws(quadrature: Quadrature, integrands: list[Integrand]) -> Quadrature | None:
    """Return a larger rule if `quadrature` is inaccurate at two or more draws."""
    inaccurate = [
        integrand for integrand in integrands if not quadrature.is_accurate(integrand, _DRAW_TOLERANCE_FACTOR)
    ]
    if len(inaccurate) < 2:
        return None
    return max(map(quadrature.refine_nodes, inaccurate), key=lambda rule: rule.node_count)
