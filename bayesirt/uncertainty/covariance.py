"""A statistic under every model, with its error covariance."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesirt.survey.requests import build_statistic_request
from bayesirt.uncertainty.scaling import GroupedSample, Scaling


class Estimates(NamedTuple):
    """`values` is groups × models. The other fields are groups × models × models.

    `covariance` gives the errors of each model and of any composite. `bias_covariance` is the covariance of
    the estimation error that would inflate the model error.
    """

    values: np.ndarray
    covariance: np.ndarray
    bias_covariance: np.ndarray


def compute_estimates(
    statistic: str, scalings: Sequence[Scaling], values: Sequence[np.ndarray] | None
) -> Estimates:
    """Refit the groups under each replicate or, if plausible `values` are given, reweight those."""
    groups = scalings[0].groups
    expected, errors = (
        np.stack(arrays, -1)
        for arrays in zip(*(scaling.compute_draw_errors(statistic) for scaling in scalings), strict=True)
    )
    draw_count, at_optimum = len(errors), scalings[0].fit.is_optimum
    if values is None:
        deviations = np.stack(
            [scaling.compute_replicate_deviations(statistic) for scaling in scalings], axis=-1
        )
        estimates, sampling = expected, _sum_outer_products(deviations, groups.members[0].design.coefficients)
    else:
        by_value, sampling = _compute_reweighted_statistic(statistic, groups, values)
        estimates = by_value.mean(axis=0)
        # The plausible values also vary with the item draws, whose variance is added below.
        imputation = by_value - estimates - (0 if at_optimum else errors)
        sampling += _sum_outer_products(
            imputation, np.full(draw_count, (1 + 1 / draw_count) / (draw_count - 1))
        )
    sampling[[not group.design.df for group in groups.members]] = np.nan

    if at_optimum:
        # The models share their perturbations, so their common error cancels from their differences.
        covariance = sampling + _sum_outer_products(errors, np.full(draw_count, 1 / draw_count))
        return Estimates(estimates, covariance, covariance)
    # The models' draws are independent, but their errors come from the same calibration sample.
    sd = errors.std(axis=0, ddof=1)
    bias_covariance = sampling + sd[:, :, None] ** 2 / draw_count * np.eye(len(scalings))
    return Estimates(estimates, bias_covariance + sd[:, :, None] * sd[:, None, :], bias_covariance)


def _sum_outer_products(deviations: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Return each group's weighted sum of outer products of `deviations` (variants × groups × models)."""
    by_group = deviations.swapaxes(0, 1)
    return (by_group.mT * coefficients) @ by_group


def _compute_reweighted_statistic(
    statistic: str, groups: GroupedSample, values: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return `statistic` as values × groups × models, and its sampling covariance averaged over `values`."""
    compute_functions = [
        build_statistic_request(statistic, pd.DataFrame(array, copy=False), None, ()).compute
        for array in values
    ]
    by_value, sampling = [], []
    for rows, design, *_ in groups.members:
        results = [compute(design, rows) for compute in compute_functions]
        deviations = np.nan_to_num(
            np.stack([result.replicates - result.estimate for result in results], axis=-1)
        )
        deviations[design.first_value_only] = deviations[design.first_value_only, :1]
        by_value.append(np.column_stack([result.estimate for result in results]))
        sampling.append(_sum_outer_products(deviations, design.coefficients).mean(axis=0))
    return np.stack(by_value, axis=1), np.array(sampling)
