"""Leave-one-person-out cross-validation by Pareto-smoothed importance sampling."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from bayesirt.core.posterior import compute_latent_posterior
from bayesirt.latent.model_data import ModelData
from bayesirt.progress import track_progress
from bayesirt.results import Fit
from bayesirt.validation import validate_request_size

# Pareto smoothing is unnecessary for log importance ratios whose SD is below `_SMOOTHING_SD_THRESHOLD`.
_SMOOTHING_SD_THRESHOLD, _MIN_SMOOTHED_COUNT = 0.3, 200


@dataclass(frozen=True)
class LooResult:
    """By person: the leave-one-out and in-sample log predictive densities, and Pareto k where smoothed."""

    elpd: np.ndarray
    lpd: np.ndarray
    pareto_k: np.ndarray


def compute_loo(fit: Fit, draw_count: int, progressbar: bool) -> LooResult:
    """Run importance sampling in two passes, so that draws × persons is stored only for smoothed persons.

    Ability is integrated out. Omitting a person removes their whole weight from the likelihood.
    """
    model_data, draws = fit.get_model_data(None), fit.select_draws(draw_count, raw=True)
    posterior = compute_latent_posterior(fit, model_data, quadrature=fit.quadrature)
    cases, first_rows, case_index = np.unique(
        model_data.plan.pattern + 1j * model_data.weight, return_index=True, return_inverse=True
    )
    pattern, weight = cases.real.astype(int), cases.imag
    point_loglik = posterior.compute_loglik()[pattern]
    sums = np.zeros((5, len(cases)))
    for draw in track_progress(draws, "Leaving persons out", progressbar):
        loglik_difference = np.clip(
            posterior.with_draw(draw).compute_loglik()[pattern] - point_loglik, -300, 300
        )
        ratio, likelihood = np.exp(np.minimum(-weight * loglik_difference, 300)), np.exp(loglik_difference)
        sums += likelihood, ratio * likelihood, ratio, loglik_difference, loglik_difference**2
    mean_likelihood, mean_weighted_likelihood, mean_ratio, mean, mean_square = sums / len(draws)
    with np.errstate(divide="ignore", invalid="ignore"):
        elpd, pareto_k = (
            point_loglik + np.log(mean_weighted_likelihood / mean_ratio),
            np.full(len(cases), np.nan),
        )

    log_ratio_sd = weight * np.sqrt(np.maximum(mean_square - mean**2, 0))
    ranked = np.argsort(-log_ratio_sd)[
        : max(_MIN_SMOOTHED_COUNT, np.sum(log_ratio_sd > _SMOOTHING_SD_THRESHOLD))
    ]
    if len(smoothed_indices := ranked[log_ratio_sd[ranked] > 1e-6]):
        validate_request_size("draws", len(draws), 4 * len(smoothed_indices))
        from arviz_stats.base import array_stats

        data = model_data.data.with_survey(None).select(
            persons=model_data.data.person_ids[first_rows[smoothed_indices]]
        )
        smoothed_sample = ModelData(data, model_data.covariates.select_persons(first_rows[smoothed_indices]))
        smoothed_posterior = compute_latent_posterior(fit, smoothed_sample, quadrature=fit.quadrature)
        loglik = np.array(
            [
                smoothed_posterior.with_draw(draw).compute_loglik()[smoothed_sample.plan.pattern]
                for draw in draws
            ]
        ).T
        log_weights, pareto_k[smoothed_indices] = array_stats.psislw(weight[smoothed_indices, None] * loglik)
        elpd[smoothed_indices] = logsumexp(log_weights + loglik, axis=1)
    return LooResult(
        elpd[case_index], (point_loglik + np.log(mean_likelihood))[case_index], pareto_k[case_index]
    )
