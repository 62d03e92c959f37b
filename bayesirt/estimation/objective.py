"""A model's density as an objective function, its optimum, and the interface of an estimator."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, Literal, Protocol

import numpy as np
import pandas as pd

from bayesirt.core import LatentVariableModel
from bayesirt.estimation.boundary import Boundary
from bayesirt.estimation.item_hessian import ItemHessian
from bayesirt.estimation.item_scores import supports_item_scores
from bayesirt.estimation.slope_potential import add_slope_potential
from bayesirt.inference import (
    BaseNormal,
    Density,
    Mode,
    ModelGraph,
    SamplerOptions,
    find_approximate_mode,
    find_low_rank_mode,
    find_mode,
)
from bayesirt.inference.blocks import BlockStructure, PrecisionOperator
from bayesirt.inference.nuts import NORMAL_OPTIONS
from bayesirt.inference.steps import Bounds, compute_hessian_products
from bayesirt.parameters import Independent, StartingPoint, Values
from bayesirt.parameters.correlations import CorrelationMatrix
from bayesirt.parameters.graph import MODE_SWITCH
from bayesirt.quadrature import Grid, Integrand, Quadrature

#: "sampling" is the density in the sampler's coordinates, with Jacobians, compiled for many evaluations.
type ObjectiveType = Literal["ml", "map", "sampling"]

_MAX_REFINEMENTS = 5
# On the scale (1 + r)/2.
_INTERIOR_MARGIN = 0.05
# Up to this many parameters the Hessian is dense. A sampler needs only an approximation.
_MAX_DENSE_SIZE = {"ml": 1500, "map": 1500, "sampling": 700}


@dataclass(frozen=True, eq=False)
class Objective:
    """A model's log density under a quadrature rule, with coordinates that begin at `start`."""

    model: LatentVariableModel
    objective_type: ObjectiveType
    quadrature: Quadrature
    start: StartingPoint
    _: KW_ONLY
    #: Whether "ml" constrains the parameters of empty categories to their `Boundary`.
    uses_boundary: bool = True
    #: Whether "ml" has sandwich errors even without a survey.
    has_robust_errors: bool = False
    #: Replacements for some inputs of the graph.
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)

    @cached_property
    def graph(self) -> ModelGraph:
        start, curves = self.start, self.model.measurement.virtual_items
        if self.boundary.values:
            start = replace(start, values=self.boundary.constrain_start(start.values, curves))
        graph = self.model.build_graph(self.quadrature, start, with_priors=self.objective_type != "ml")
        if self.objective_type != "ml" and start.site is not None and start.site_slopes is not None:
            graph = add_slope_potential(graph, self.model, start.site_slopes)
        return _switch_mode_potential(graph.with_data(self.inputs), 1.0)

    @cached_property
    def posterior_density(self) -> Density:
        """The posterior in the graph's coordinates. `density` may have terms that serve only the mode."""
        backend: Any = "numba" if self.objective_type == "sampling" else "numpy"
        return Density(_switch_mode_potential(self.graph, 0.0), backend)

    @property
    def graph_parameters(self) -> list[Independent]:
        """The parameters of the graph's coordinates."""
        return self.model.parameters + self.model.hyperpriors.parameters * (self.objective_type != "ml")

    @cached_property
    def boundary(self) -> Boundary:
        if self.objective_type != "ml" or not self.uses_boundary:
            return Boundary()
        return Boundary.from_counts(
            self.model.measurement.virtual_items, self.model.model_data.data.category_counts
        )

    @cached_property
    def constrained_values(self) -> np.ndarray:
        """By coordinate, the value that `boundary` assigns, or NaN."""
        return self.boundary.get_coordinates(self.model.measurement, self.model.parameter_count)

    @property
    def is_constrained(self) -> np.ndarray | np.bool_:
        return ~np.isnan(self.constrained_values) if self.boundary.values else np.False_

    @cached_property
    def density(self) -> Density:
        is_sampling = self.objective_type == "sampling"
        return Density(self.graph, "numba" if is_sampling else "numpy", jacobian=is_sampling)

    @cached_property
    def bounds(self) -> Bounds | None:
        if self.objective_type != "ml":
            return None
        lower, upper = get_optimizer_bounds(self.model.parameters).T
        if self.boundary.values:
            lower, upper = np.where(self.is_constrained, self.constrained_values, [lower, upper])
        return lower.astype(float), upper.astype(float)

    @property
    def blocks(self) -> BlockStructure:
        """The coordinates of one item, or of one group, form a block of the Hessian."""
        key = BlockStructure, self.objective_type == "ml"
        return self.model.get_cached_value(key, lambda: _find_blocks(self.graph_parameters))

    @property
    def uses_sandwich(self) -> bool:
        """Whether the standard errors depend on the scores as well as on the Hessian."""
        return self.model.model_data.has_survey or (self.has_robust_errors and self.objective_type == "ml")

    def clip_to_bounds(self, points: np.ndarray) -> np.ndarray:
        return points if self.bounds is None else np.clip(points, *self.bounds)

    def evaluate_outputs(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """Return the reported variables at `points`."""
        return self.graph.evaluate_outputs(self.clip_to_bounds(points))

    def build_integrand(self, values: Values) -> Integrand:
        """Return the integrand on which the quadrature error at `values` is estimated."""
        return self.model.build_integrand(values, self.model.reduced_data)

    def build_prior_operator(self, point: np.ndarray, **inputs: np.ndarray) -> PrecisionOperator:
        """Return the product with the part of the precision at `point` that is not the likelihood's.

        `inputs` replace those of the graph.
        """
        if self.objective_type == "ml":
            return np.zeros_like
        graph = _switch_mode_potential(self.model.build_graph(None, self.start, with_priors=True), 1.0)
        density = Density(graph, "numpy", jacobian=self.objective_type == "sampling").with_data(inputs)
        return partial(compute_hessian_products, density, point, density(point)[1], np.array(np.inf))

    def with_quadrature(self, quadrature: Quadrature) -> Objective:
        if type(self) is Objective and isinstance(quadrature, Grid) and quadrature == self.quadrature:
            # This keeps the bound `density`.
            return self
        return Objective(**self._get_arguments(quadrature=quadrature))

    def with_start_values(self, values: Values) -> Objective:
        return Objective(**self._get_arguments(start=replace(self.start, values=values)))

    def find_approximate_mode(self, point: np.ndarray | None = None) -> np.ndarray:
        """Return a point near the mode, without computing the Hessian."""
        point = self._find_interior_start() if point is None else point
        # Under ML, an asymptote or a shape parameter is nearly collinear with its item's slope and intercept.
        is_ill_conditioned = self.objective_type == "ml" and any(
            block.family.simpler and block.parameters["slope"].free_count
            for block in self.model.measurement.virtual_items.blocks
        )
        # A gap of a graded item mostly determines the probability of one score.
        is_nearly_diagonal = all(
            block.family.ordered for block in self.model.measurement.virtual_items.blocks
        )
        return find_approximate_mode(
            self.density, point, lambda: self.blocks, self.bounds, is_ill_conditioned, is_nearly_diagonal
        )

    def find_mode(self, point: np.ndarray) -> OptimizationResult:
        """Return the mode near `point`, with its Hessian."""
        hessian = ItemHessian.create_if_faster(
            self.model, self.quadrature, self.graph, self.density, self.bounds
        )
        if self.has_dense_hessian(len(point)):
            mode = hessian.find_mode(point) if hessian else find_mode(self.density, point, self.bounds)
        elif hessian:
            mode = hessian.find_low_rank_mode(point, self.blocks)
        else:
            mode = find_low_rank_mode(self.density, point, self.blocks, self.bounds)
        return self.with_mode(mode)

    def has_dense_hessian(self, coordinate_count: int) -> bool:
        # The sandwich doubles the error of a low-rank Hessian, so even a sampler needs an accurate one.
        return coordinate_count <= _MAX_DENSE_SIZE["ml" if self.uses_sandwich else self.objective_type]

    def with_mode(self, mode: Mode, **options: Any) -> OptimizationResult:
        return OptimizationResult(**self._get_arguments(), mode=mode, **options)

    def _find_interior_start(self) -> np.ndarray:
        """Return the initial point, or under ML the optimum with moderate partial correlations.

        A first step to a correlation of ±1 would trap the optimiser, as others then have no gradient.
        """
        start, parameters = self.density.start, self.model.parameters
        is_correlation = repeat_by_coordinate(
            parameters, [isinstance(p, CorrelationMatrix) for p in parameters]
        )
        if self.bounds is None or is_correlation.sum() < 2:
            return start
        limits = np.minimum(start, _INTERIOR_MARGIN), np.maximum(start, 1 - _INTERIOR_MARGIN)
        lower, upper = np.where(is_correlation, limits, self.bounds)
        return find_approximate_mode(self.density, start, lambda: self.blocks, (lower, upper))

    def _get_arguments(self, **changes: Any) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(Objective)} | changes


class IntegratedEffects(Protocol):
    """Random effects that were integrated out of a mode. Points have the coordinates of `parameters`."""

    @property
    def parameters(self) -> list[Independent]: ...

    def evaluate_outputs(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """Return the reported variables, with the effects at their conditional modes."""

    def draw_outputs(self, points: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return the reported variables, with the effects drawn given each point."""

    def draw_raw_outputs(self, points: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """As `draw_outputs`, without the corrections for a survey and for anchors."""

    def compute_standard_errors(self, normal: BaseNormal) -> dict[str, np.ndarray]: ...

    def check_approximation(
        self, normal: BaseNormal, rng: np.random.Generator
    ) -> tuple[float, np.ndarray | None]:
        """As `inference.check_approximation`, for the marginal density."""


@dataclass(frozen=True, eq=False)
class OptimizationResult(Objective):
    """An objective with its mode."""

    mode: Mode
    #: Whether the estimator found the quadrature rule accurate at the mode.
    is_quadrature_checked: bool = False
    integrated_effects: IntegratedEffects | None = None
    #: The `SamplerOptions` that this posterior needs, where they differ from the estimator's.
    sampler_defaults: Mapping[str, Any] = field(default_factory=dict)
    #: Whether `mode` holds the moments of a pilot run, because the density has no usable mode.
    is_adapted: bool = False

    def update_quadrature(self, quadrature: Quadrature) -> OptimizationResult:
        """Return the result under a finer rule."""
        objective = self.with_quadrature(quadrature)
        return objective.with_mode(self.mode) if self.is_adapted else objective.find_mode(self.mode.point)

    @property
    def parameters(self) -> list[Independent]:
        """The parameters of the mode's coordinates."""
        return self.integrated_effects.parameters if self.integrated_effects else self.graph_parameters

    @cached_property
    def values(self) -> dict[str, np.ndarray]:
        """The reported variables at the mode."""
        return (self.integrated_effects or self.graph).evaluate_outputs(self.mode.point)


class Estimator(ABC):
    """A strategy for finding the optimum of the models that it supports."""

    @abstractmethod
    def supports_model(self, model: LatentVariableModel) -> bool: ...

    @abstractmethod
    def find_optimum(
        self, model: LatentVariableModel, objective_type: ObjectiveType
    ) -> OptimizationResult: ...

    def find_dense_reason(self, model: LatentVariableModel) -> str:
        """Return why the cost for `model` grows faster than its parameters, or "" if it does not."""
        return ""

    def check_method(self, model: LatentVariableModel, method: str) -> None:  # noqa: B027
        """Raise if this estimator does not support `method`."""

    def get_sampler_options(self, model: LatentVariableModel) -> SamplerOptions:
        """Return the default options, which suit an approximately normal posterior unless overridden."""
        return NORMAL_OPTIONS


def has_sparse_scores(model: LatentVariableModel, rule: Quadrature) -> bool:
    """Return whether the sandwich can use `ItemScores`."""
    return not model.effects.random_terms and supports_item_scores(model, rule)


def count_dense_scores(model: LatentVariableModel) -> int:
    """Return the number of parameters in which a dense sandwich would store each person's score, or 0."""
    count = model.parameter_count - np.count_nonzero(model.effects.random_effects.is_free)
    return int(count) if count <= _MAX_DENSE_SIZE["ml"] else 0


def _find_blocks(parameters: list[Independent]) -> BlockStructure:
    dimensions = pd.Index([p.variable_name if p.is_common else str(p.labels.name) for p in parameters])
    dimension_codes = repeat_by_coordinate(parameters, dimensions.factorize()[0].tolist())
    labels = np.concatenate([p.label_indices for p in parameters])
    return BlockStructure(
        pd.factorize(labels * len(parameters) + dimension_codes)[0],
        repeat_by_coordinate(parameters, range(len(parameters))),
    )


def _switch_mode_potential(graph: ModelGraph, value: float) -> ModelGraph:
    return graph.with_data({MODE_SWITCH: np.array(value)}) if MODE_SWITCH in graph.data else graph


def repeat_by_coordinate(parameters: list[Independent], values: Sequence[Any]) -> np.ndarray:
    """Repeat each parameter's element of `values` once for each of its free values."""
    return np.repeat(np.array(values), [parameter.free_count for parameter in parameters], axis=0)


def get_optimizer_bounds(parameters: list[Independent]) -> np.ndarray:
    """Return the lower and upper bound of each coordinate. A spec has one pair, or a pair for each."""
    return np.concatenate([np.broadcast_to(p.spec.optimizer_bounds, (p.free_count, 2)) for p in parameters])


def refine_quadrature(objective: Objective, point: np.ndarray) -> tuple[Objective, np.ndarray]:
    """Update the quadrature rule and a `point` near the optimum in turn, until the point need not move."""
    for _ in range(0 if objective.model.is_quadrature_fixed else _MAX_REFINEMENTS):
        integrand = objective.build_integrand(objective.graph.evaluate_outputs(point))
        previous_rule = objective.quadrature
        objective = objective.with_quadrature(previous_rule.refine_nodes(integrand, may_coarsen=True))
        if previous_rule.is_accurate(integrand, tolerance_factor=100):
            break
        point = objective.find_approximate_mode(point)
    return objective, point


def optimize_with_refinement(objective: Objective, point: np.ndarray) -> OptimizationResult:
    """Return the optimum near `point`, under a quadrature rule that is accurate there."""
    if objective.model.is_quadrature_fixed:
        return objective.find_mode(point)
    for _ in range(_MAX_REFINEMENTS):
        objective, point = refine_quadrature(objective, point)
        result = objective.find_mode(point)
        rule, integrand = result.quadrature, result.build_integrand(result.values)
        if rule.is_accurate(integrand, tolerance_factor=2) and rule.is_centred(integrand):
            return replace(result, is_quadrature_checked=True)
        point = result.mode.point
    return result
