"""Joint maximum likelihood for the Rasch model, as programs such as QUEST computed it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy import linalg, sparse

from bayesirt._backend.ufuncs import compute_exp
from bayesirt.aliases import Seed
from bayesirt.data import Responses, find_connected_subsets
from bayesirt.equating.calibrations import DRAW_COUNT, compute_rasch_parameters
from bayesirt.equating.joint_hessian import StepCovariance, StepHessian, subtract_origin
from bayesirt.errors import DataError, format_labels
from bayesirt.measurement.cell_curves import compute_cell_log_probabilities
from bayesirt.measurement.columns import list_gap_columns
from bayesirt.measurement.item_curves import ItemCurves
from bayesirt.models import IRT
from bayesirt.parallel import limit_blas_threads
from bayesirt.quadrature import Grid, Quadrature
from bayesirt.results import Fit
from bayesirt.scoring.raw_scores import RawScores
from bayesirt.survey import estimate
from bayesirt.validation import check_memory_limit

_MAX_ITERATIONS, _TOLERANCE = 60, 1e-9


@dataclass(frozen=True, eq=False)
class Expectations:
    """Expectations for rows of raw scores at their abilities, with a column for each item and step.

    `exceedance` is P(item score ≥ step), and `covariance` is the covariance of that indicator with the raw
    score.
    """

    exceedance: sparse.csr_array
    covariance: sparse.csr_array

    @classmethod
    def from_raw_scores(
        cls, curves: ItemCurves, steps: np.ndarray, rows: RawScores, theta: np.ndarray
    ) -> Self:
        log_p = compute_cell_log_probabilities(
            curves, compute_rasch_parameters(steps), theta[rows.cell_rows, None], rows.is_administered.indices
        )
        p, score = compute_exp(log_p), np.arange(len(log_p))[:, None]
        deviation = p * (score - np.sum(p * score, axis=0))
        return cls(
            *(_expand_by_step(rows.is_administered, sum_upper_tails(values)) for values in (p, deviation))
        )

    @cached_property
    def information(self) -> np.ndarray:
        return self.covariance.sum(axis=1)

    def compute_hessian(self, weight: np.ndarray, is_free: np.ndarray) -> StepHessian:
        """`weight` is by row, and `is_free` is items × steps."""
        step_count, exceedance = is_free.shape[1], self.exceedance
        weighted, index = exceedance.data * weight.repeat(np.diff(exceedance.indptr)), np.arange(step_count)
        cell_start = np.arange(0, exceedance.nnz + 1, step_count)
        by_cell = sparse.csc_array(
            (weighted, exceedance.indices, cell_start), (is_free.size, len(cell_start) - 1)
        )
        # Within an item with score X, Cov(X ≥ j, X ≥ k) = P(X ≥ max(j, k)) − P(X ≥ j)·P(X ≥ k).
        blocks = (weight @ exceedance).reshape(is_free.shape)[:, np.maximum.outer(index, index)]
        blocks -= (by_cell @ exceedance.data.reshape(-1, step_count)).reshape(blocks.shape)
        coupling = sparse.diags_array(np.sqrt(weight / self.information)) @ self.covariance
        return StepHessian.from_terms(blocks, coupling, is_free)


def sum_upper_tails(by_score: np.ndarray) -> np.ndarray:
    """Return the sums along axis 0 over scores ≥ 1, scores ≥ 2, and so on."""
    return np.cumsum(by_score[:0:-1], axis=0)[::-1]


def joint_ml(
    data: Responses, *, shrink: bool = True, anchors: Fit | pd.DataFrame | None = None, seed: Seed = None
) -> Fit:
    """Calibrate the Rasch or partial credit model by joint maximum likelihood, to compare with old reports.

    Persons with a zero or perfect score are excluded, and the difficulties average 0. For new work use
    ``IRT(data, "Rasch")``, whose estimates are consistent.

    Parameters
    ----------
    data : Responses
        Its survey, if any, supplies the weights and the design for the standard errors.
    shrink : bool
        Whether to multiply the steps by (I − 1)/I, where I is the mean number of items that a person took.
        That removes most of the method's bias. It does not apply with `anchors`.
    anchors : Fit or DataFrame, optional
        Items whose parameters are fixed, in any form that `IRT` accepts.
    seed : int or Generator, optional
        For the draws, which come from the normal approximation.

    Returns
    -------
    Fit
        With difficulties in logits. Its ``population()`` has the mean and SD of the persons' estimates in
        `score_table`.

    See Also
    --------
    IRT : Marginal estimation of the same model.
    score_table : The ability for each sum score.

    References
    ----------
    Wright, B. D., & Stone, M. H. (1979). *Best test design*. MESA Press.

    Examples
    --------
    >>> fit = birt.joint_ml(birt.datasets.load("lsat"), seed=1)
    >>> fit.items()["difficulty"].round(2).tolist()
    [-0.55, 0.53, -0.15, 0.83, -0.67]
    """
    model = IRT(data, "Rasch", anchors=anchors)
    data, rng = model.data, np.random.default_rng(seed)
    scores, score_indices = RawScores.from_responses(data)
    step_count = data.n_items * int(data.max_score.max())
    # The errors need about ten arrays with a row for each axis of the covariance, and five for each draw.
    axis_count = min(step_count, data.n_persons if model.model_data.has_survey else len(scores.score))
    check_memory_limit(
        f"`joint_ml` on {data.n_items:,} items",
        step_count * (10 * axis_count + 5 * DRAW_COUNT + model.model_data.has_survey * 2 * data.n_persons),
        'Calibrate fewer items at once, or use birt.IRT(data, "Rasch").',
    )
    weight = model.model_data.weight * ~scores.is_extreme[score_indices]
    with limit_blas_threads():
        steps, theta, covariance = _estimate_steps(model, scores, score_indices, weight)
    theta = theta - np.nanmean(steps)
    origin_weights, bias_correction = np.zeros(steps.shape), 1.0
    if anchors is None:
        origin_weights = ~np.isnan(steps) / (data.n_items * data.max_score.astype(float)[:, None])
        bias_correction -= shrink / np.average(model.model_data.response_counts, weights=weight)
    step_draws = subtract_origin(steps + covariance.draw_deviations(DRAW_COUNT, rng), origin_weights)
    steps = subtract_origin(steps, origin_weights)
    point, shifted, draws = (
        compute_rasch_parameters(bias_correction * values)
        for values in (steps, steps + covariance.list_axes(origin_weights), step_draws[None])
    )
    errors = {name: linalg.norm(shifted[name] - point[name], axis=0, check_finite=False) for name in point}

    def estimate_abilities(grid: Quadrature) -> np.ndarray:
        """The grid sets the range of the search."""
        return scores.estimate_abilities(_build_fit(model, grid, point, errors, draws))[0][score_indices]

    mean, min_sd = point["difficulty"].mean(keepdims=True) + theta.mean(), scores.max_total.max() ** -0.5
    point |= {"mean": mean, "sd": np.maximum([theta.std()], min_sd)}
    is_tested, (lower, upper) = model.model_data.response_counts > 0, mean + point["sd"] * [-5, 5]
    # The grid is refined for a population that covers the abilities, as it would not converge otherwise.
    ability = estimate_abilities(Grid(lower, upper, 2))[is_tested]
    point |= {"mean": ability.mean(keepdims=True), "sd": np.maximum([ability.std()], min_sd)}
    quadrature = model.quadrature.refine_nodes(model.build_integrand(point, model.reduced_data))
    abilities = pd.Series(estimate_abilities(quadrature), data.person_ids)
    for name in ("mean", "sd"):
        result = estimate(data, abilities, name, where=is_tested)
        point[name], errors[name] = result["estimate"].to_numpy(), result["se"].to_numpy()
        draws[name] = point[name] + errors[name] * rng.standard_normal((1, DRAW_COUNT, 1))
    return _build_fit(model, quadrature, point, errors, draws)


def _build_fit(model: IRT, quadrature: Quadrature, point: dict, errors: dict, draws: dict) -> Fit:
    varying = model.select_varying_variables(draws)
    groups = {
        "posterior": varying,
        "constant_data": {name: values for name, values in point.items() if name not in varying},
        "optimum": point,
        "standard_error": errors,
    }
    attrs = {"method": "jml", **quadrature.to_attributes()}
    tree = {"/": xr.Dataset(attrs=attrs)} | {
        name: model.to_dataset(variables) for name, variables in groups.items()
    }
    return Fit(model, xr.DataTree.from_dict(tree))


def _estimate_steps(
    model: IRT, scores: RawScores, score_indices: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray, StepCovariance]:
    """Return the steps (items × steps), the non-extreme rows' abilities and the steps' covariance.

    It uses Newton's method. Without anchors, the origin is arbitrary.
    """
    data, cells = model.data, model.data.cells
    steps = _get_anchor_steps(model)
    step_count = steps.shape[1]
    is_free = np.isnan(steps) & (np.arange(step_count) < data.max_score[:, None])
    _check_estimability(model, weight, is_free.any(axis=1))
    steps[is_free] = 0 if model.anchors is None else np.nanmean(steps)
    observed = _expand_by_step(cells.to_sparse(data.n_items), cells.score > np.arange(step_count)[:, None])
    nonextreme_indices, inverse_indices = np.unique(score_indices[weight > 0], return_inverse=True)
    rows, weighted_counts = (
        scores.select_rows(nonextreme_indices),
        np.bincount(inverse_indices, weight[weight > 0]),
    )
    # With equal steps, an item's score has the variance max_score·(max_score + 2)/12 at their location.
    lengths, observed_totals = np.diff(rows.is_administered.indptr), weight @ observed
    theta = np.log(rows.score / (rows.max_total - rows.score)) * 3 / (rows.max_total / lengths + 2)
    theta += np.nanmean(steps)
    # The likelihood is invariant to a common shift of steps and abilities, so one step needs an anchor.
    is_estimated = is_free.copy()
    is_estimated[0, 0] &= model.anchors is not None

    try:
        for _ in range(_MAX_ITERATIONS):
            expected = Expectations.from_raw_scores(model.curves, steps, rows, theta)
            hessian = expected.compute_hessian(weighted_counts, is_estimated)
            residual = rows.score - expected.exceedance.sum(axis=1)
            gradient = weighted_counts @ expected.exceedance - observed_totals
            gradient += (weighted_counts * residual / expected.information) @ expected.covariance
            update = hessian.solve_system(gradient)
            if model.anchors is None:
                update[is_free] -= update[is_free].mean()
            # An ability moves an item's expected score by at most about one SD.
            limit = np.minimum(np.sqrt(lengths / expected.information), 1)
            theta += np.clip(
                (residual + expected.covariance @ update.ravel()) / expected.information, -limit, limit
            )
            steps += np.clip(update, -1, 1)
            if max(np.abs(update).max(), np.abs(residual).max()) < _TOLERANCE:
                break
        covariance = hessian.compute_covariance() if np.abs(update).max() <= 1e-6 else None
    except linalg.LinAlgError:
        covariance = None
    if covariance is None:
        most_difficult = data.item_ids[[np.nanargmax(steps) // step_count]]
        raise DataError(
            f"Joint ML has no estimate: every person with a correct response in a subset of items, "
            f"including {format_labels(most_difficult)}, answers all other items correctly. "
            'Use IRT(data, "Rasch").'
        )
    if not model.model_data.has_survey:
        return steps, theta, covariance
    person_rows = np.searchsorted(nonextreme_indices, score_indices).clip(max=len(nonextreme_indices) - 1)
    gradients = sparse.diags_array((weight > 0) * 1.0) @ (expected.exceedance[person_rows] - observed)
    assert model.data.design is not None
    factor = model.data.design.compute_total_factor(gradients * model.model_data.weight_ratio[:, None])
    deviations = np.linalg.qr(factor, mode="r").reshape(-1, *steps.shape)
    return steps, theta, StepCovariance(covariance.multiply_rows(deviations), covariance.specific[:0])


def _get_anchor_steps(model: IRT) -> np.ndarray:
    """Return the anchors' steps as items × steps, with NaN for the other items."""
    fixed_values, step_count = model.curves.fixed_values, int(model.data.max_score.max())
    if np.any(fixed_values["slope"] != 1):
        raise DataError("Joint ML is for the Rasch model, but `anchors` has slopes other than 1.")
    increments = [fixed_values[name] for name in list_gap_columns(step_count)]
    cumulative_increments = np.cumsum([0 * fixed_values["intercept"], *increments], axis=0).T
    return (
        cumulative_increments
        - (np.nansum(cumulative_increments, axis=1) / model.data.max_score + fixed_values["intercept"])[
            :, None
        ]
    )


def _check_estimability(model: IRT, weight: np.ndarray, is_free: np.ndarray) -> None:
    if not weight.any():
        raise DataError("Every person has a zero or perfect score, so joint ML has no data to calibrate.")
    nonextreme_data = model.data.select(persons=weight > 0)
    if (
        has_empty_category := is_free
        & (np.count_nonzero(nonextreme_data.category_counts, axis=1) <= nonextreme_data.max_score)
    ).any():
        raise DataError(
            "Joint ML has no estimate for the items "
            f"{format_labels(nonextreme_data.item_ids[has_empty_category])}: one of their scores does not "
            "occur, excluding zero and perfect scorers. Drop the items, or collapse their scores."
        )
    subsets = [items for items, _ in find_connected_subsets(nonextreme_data)]
    if (len(subsets) > 1 or not is_free.all()) and any(is_free[items].all() for items in subsets):
        subset_labels = "; ".join(
            f"({format_labels(nonextreme_data.item_ids[items], 4)})" for items in subsets[:8]
        )
        raise DataError(
            f"No person links these sets of items: {subset_labels}. Calibrate them separately, or anchor "
            "each."
        )


def _expand_by_step(matrix: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
    """Expand `matrix` to a column for each item and step, filled from `values` (steps × stored entries)."""
    step_count = len(values)
    columns = matrix.indices[:, None] * step_count + np.arange(step_count)
    entries = values.T.ravel().astype(float), columns.ravel(), matrix.indptr * step_count
    return sparse.csr_array(entries, shape=(matrix.shape[0], matrix.shape[1] * step_count))
