"""The estimator of mixtures with class-specific items."""

from functools import partial

import numpy as np

from bayesirt.core import LatentVariableModel
from bayesirt.estimation.multistart.base import MixtureEstimator, create_objective
from bayesirt.estimation.multistart.em import EM, EMState
from bayesirt.estimation.objective import (
    Objective,
    ObjectiveType,
    OptimizationResult,
    optimize_with_refinement,
)
from bayesirt.latent.normal_mixture import NormalMixture
from bayesirt.measurement.class_items import ClassItems
from bayesirt.measurement.columns import list_gap_columns
from bayesirt.parameters import Values
from bayesirt.quadrature import Grid
from bayesirt.quadrature.class_nodes import ClassNodes

_EM_GRID = Grid(-3.5, 3.5, 8)
# The largest absolute initial intercept of a step, without and with priors.
_MAX_ML_INTERCEPT, _MAX_BAYESIAN_INTERCEPT = 30, 5


class MultiStart(MixtureEstimator):
    """EM screens random starts, and the model's objective selects among the best of them."""

    def supports_model(self, model: LatentVariableModel) -> bool:
        return isinstance(model.distribution, NormalMixture) and isinstance(
            model.measurement.item_map, ClassItems
        )

    def _optimize_starts(
        self, model: LatentVariableModel, objective_type: ObjectiveType
    ) -> OptimizationResult:
        distribution, item_map = model.distribution, model.measurement.item_map
        assert isinstance(distribution, NormalMixture) and isinstance(item_map, ClassItems)

        def create_sorted_objective(values: Values) -> Objective:
            return create_objective(model, objective_type, model.resolve_symmetry(values))

        max_intercept = _MAX_ML_INTERCEPT if objective_type == "ml" else _MAX_BAYESIAN_INTERCEPT
        candidates = []
        for state in model.get_cached_value(EM, partial(_run_em, model, distribution)):
            start = _convert_state(state, distribution, item_map, max_intercept)
            objective = create_objective(model, objective_type, start)
            objective = create_sorted_objective(objective.evaluate_outputs(objective.density.start))
            point = objective.find_approximate_mode()
            candidates.append((objective.density(point)[0], objective.evaluate_outputs(point)))
        objective = create_sorted_objective(max(candidates, key=lambda candidate: candidate[0])[1])
        return optimize_with_refinement(objective, objective.find_approximate_mode())


def _run_em(model: LatentVariableModel, distribution: NormalMixture) -> list[EMState]:
    data, class_count = model.data, len(distribution.class_labels)
    scores = np.arange(model.measurement.score_count)[:, None]
    slope = model.measurement.virtual_items.fixed_values["slope"][: data.n_items]
    rule = ClassNodes(class_count, _EM_GRID if distribution.sd else None)
    em = EM(
        model.model_data.plan,
        data.category_counts.T,
        scores <= data.max_score,
        scores * slope,
        rule.standard_nodes,
        rule.standard_log_weights,
    )
    return em.find_best_states(class_count, distribution.start_count if class_count > 1 else 0)


def _convert_state(
    state: EMState, distribution: NormalMixture, item_map: ClassItems, max_intercept: float
) -> Values:
    """Return `state` as reported variables, with the steps' intercepts clipped to ±`max_intercept`."""
    steps = np.clip(np.diff(state.log_odds, axis=0), -max_intercept, max_intercept)
    has_step = np.arange(len(steps))[:, None] < item_map.max_score
    # Classes × steps × items.
    steps = np.where(has_step, steps.transpose(2, 0, 1), np.nan)
    columns = {name: steps[:, k] - steps[:, k + 1] for k, name in enumerate(list_gap_columns(len(has_step)))}
    columns["intercept"] = np.nanmean(steps, axis=1)
    coefficients = np.zeros((len(state.share), 1 + len(distribution.design.predictors.scale)))
    coefficients[:, 0] = np.log(state.share)
    item_values = item_map.split_by_class({name: values.ravel() for name, values in columns.items()})
    return item_values | distribution.shares.convert_coefficients(coefficients) | {"sd": state.sd}
