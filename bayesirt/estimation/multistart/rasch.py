"""The estimator of located classes with Rasch items."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from bayesirt.core import LatentVariableModel
from bayesirt.estimation.multistart.base import MixtureEstimator, create_objective
from bayesirt.estimation.multistart.search import Search, Solution
from bayesirt.estimation.multistart.weighted_scores import WeightedScores
from bayesirt.estimation.objective import ObjectiveType, OptimizationResult, has_sparse_scores
from bayesirt.inference import Mode, ModelGraph, Normal, find_low_rank_mode
from bayesirt.latent import ModelData
from bayesirt.latent.located_classes import MAX_FINITE_SPACING, LocatedClasses
from bayesirt.measurement import ItemCurves
from bayesirt.measurement.class_items import RASCH
from bayesirt.parameters import Values

# The largest absolute gradient of the log-likelihood at which the search has converged.
_GRADIENT_TOLERANCE = 0.1
# With few response patterns, the Hessian's term between items has a low rank.
_MAX_ALWAYS_DENSE_SIZE, _MIN_PARAMETERS_PER_PATTERN = 500, 5


class RaschMultiStart(MixtureEstimator):
    """Newton's method on sufficient statistics gives the ML optimum, and the start of any other objective."""

    def supports_model(self, model: LatentVariableModel) -> bool:
        measurement = model.measurement
        return (
            isinstance(model.distribution, LocatedClasses)
            and measurement.item_map.has_one_curve
            and set(measurement.virtual_items.families) == {RASCH}
            and not model.effects.terms
        )

    def _optimize_starts(
        self, model: LatentVariableModel, objective_type: ObjectiveType
    ) -> OptimizationResult:
        problem = get_rasch_problem(model)
        is_optimal = objective_type == "ml" and not problem.has_class_constraints
        objective = create_objective(model, objective_type, problem.build_start_values(is_optimal))
        if not is_optimal:
            return objective.find_mode(objective.find_approximate_mode())
        size, pattern_count = model.parameter_count, len(model.model_data.plan.weight)
        is_wide = size > max(_MAX_ALWAYS_DENSE_SIZE, _MIN_PARAMETERS_PER_PATTERN * pattern_count)
        if objective.has_dense_hessian(size) and not (is_wide and has_sparse_scores(model, model.quadrature)):
            return objective.with_mode(problem.build_mode(objective.graph))
        density = objective.density
        return objective.with_mode(
            find_low_rank_mode(density, density.start, objective.blocks, objective.bounds)
        )


@dataclass(frozen=True, eq=False)
class RaschProblem:
    """A model that `RaschMultiStart` supports, in the form of a `Search`."""

    curves: ItemCurves
    distribution: LocatedClasses
    model_data: ModelData

    @cached_property
    def scores(self) -> WeightedScores:
        return WeightedScores.from_model_data(self.model_data, self.curves.fixed_values["slope"])

    @cached_property
    def search(self) -> Search:
        return Search.from_curves(self.scores.compute_statistics(self.scores.cells.score), self.curves)

    @cached_property
    def solution(self) -> Solution:
        """The ML optimum with unordered classes. It ignores any `has_class_constraints`."""
        distribution = self.distribution
        return self.search.find_best_solution(len(distribution.class_labels), distribution.start_count)

    @property
    def has_fixed_item(self) -> bool:
        return not self.curves.is_free["intercept"].all()

    @property
    def has_class_constraints(self) -> bool:
        """Whether the fixed values of the distribution differ from those that only identify the scale."""
        distribution, default_mean = self.distribution, [np.nan if self.has_fixed_item else 0]
        return (
            distribution.shares.has_fixed_value
            or distribution.has_fixed_locations
            or not np.array_equal(distribution.origin.fixed_values, default_mean, equal_nan=True)
        )

    def build_start_values(self, is_optimal: bool) -> Values:
        """Convert `solution` to reported variables. Unless `is_optimal`, clip extreme spacings and shares."""
        search, solution = self.search, self.solution
        order = np.argsort(solution.classes[:, 0])
        classes, share = solution.classes[order], search.compute_shares(solution)[order]
        location, coefficients = classes[:, 0], classes[:, 1:].copy()
        if not is_optimal:
            offset = np.append(0, np.clip(np.diff(location), 0.3, 4).cumsum())
            location = offset + (location - offset)[share.argmax()]
            coefficients[:, 0] = np.maximum(coefficients[:, 0], coefficients[:, 0].max() - 5)
        items = np.full(search.is_free.shape, np.nan)
        items[search.is_free] = solution.items
        values, mean = dict(zip(search.columns, items.T, strict=True)), share @ location
        if not self.has_fixed_item:
            values["intercept"] += search.items.slope * mean
            location, mean = location - mean, 0.0
        values |= self.distribution.shares.convert_coefficients(coefficients)
        return values | {"location": location, "mean": np.array([mean])}

    def build_mode(self, graph: ModelGraph) -> Mode:
        """Return the mode at the start of `graph`. The search's Hessian avoids compiling the density."""
        point, convert_points = (
            np.concatenate(list(graph.start.values())),
            partial(self._convert_points, graph),
        )
        jacobian = Normal(point, np.eye(len(point))).compute_jacobians(convert_points)["point"]
        loglik, gradient, precision = self.search.evaluate_derivatives(
            convert_points(point[None])["point"][0]
        )
        spacing_name = self.distribution.spacing.variable_name
        is_infinite = np.concatenate(
            [(values > MAX_FINITE_SPACING) & (name == spacing_name) for name, values in graph.start.items()]
        )
        has_converged = bool(np.abs(gradient).max() < _GRADIENT_TOLERANCE)
        return Mode(point, loglik, jacobian @ precision @ jacobian.T, is_infinite, has_converged)

    def _convert_points(self, graph: ModelGraph, points: np.ndarray) -> dict[str, np.ndarray]:
        """Convert rows of coordinates of `graph` to those of `search`."""
        values, search = graph.evaluate_outputs(points), self.search
        share_values = self.distribution.shares.get_parameter_values(values)
        classes = np.zeros((len(points), *self.solution.classes.shape))
        classes[..., 0], classes[..., 1] = values["location"], share_values["share"]
        if "coefficient" in share_values:
            classes[:, 1:, 2:] = share_values["coefficient"].reshape(classes[:, 1:, 2:].shape)
        items = np.stack([values[name] for name in search.columns], axis=-1)[:, search.is_free]
        return {"point": np.hstack([items, classes.reshape(len(points), -1)])}


def get_rasch_problem(model: LatentVariableModel) -> RaschProblem:
    """Return the cached problem of a model that `RaschMultiStart` supports."""
    distribution = model.distribution
    assert isinstance(distribution, LocatedClasses)
    return model.get_cached_value(
        RaschProblem, lambda: RaschProblem(model.curves, distribution, model.model_data)
    )
