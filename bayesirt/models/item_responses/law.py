"""The likelihood and the draws of `ItemResponses`."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from types import ModuleType
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt

from bayesirt._backend.node_grid import NodeGrid
from bayesirt._backend.person_loglik import PersonLoglik
from bayesirt._backend.random_variable import get_law, get_law_parameters
from bayesirt.core.response_law import ResponseLaw, build_pattern_weights
from bayesirt.core.simulation import draw_cell_scores
from bayesirt.data import Responses
from bayesirt.errors import ModelError
from bayesirt.families import Family
from bayesirt.latent import ModelData, NormalWeights, PersonDesign
from bayesirt.latent.normal import compute_normal_log_weights
from bayesirt.latent.person_design import CovariatePatterns
from bayesirt.measurement import ItemCurves
from bayesirt.measurement.cell_curves import compute_cell_log_probabilities
from bayesirt.measurement.columns import get_family_masks, get_parameter_columns, is_slope
from bayesirt.parameters import PARAMETER_SPECS, GraphContext, GraphDeclaration, StartingPoint, Tensor
from bayesirt.quadrature.base import build_node_sum
from bayesirt.quadrature.grid import MAX_NODES, Grid

type Level = Literal["scalar", "group", "person"]

_HALF_WIDTH_IN_SD = 6.0
# The spacing is at most these multiples of the narrowest posterior SD and of the smallest prior SD.
_POSTERIOR_SPACING, _PRIOR_SPACING = 1.2, 0.5
# JAX has a constant number of nodes. It suffices for this slope and this range in SDs.
_STATIC_SLOPE, _STATIC_RANGE = 2.0, 16.0


class ItemResponsesLaw(ResponseLaw):
    """The parameters are the columns `column_names`, then the mean and the SD, all as vectors.

    If `is_by_group`, `curves` has a copy of the items for each group, and the columns follow those.
    """

    def __init__(
        self,
        name: str,
        data: Responses,
        families: Sequence[Family],
        design: PersonDesign,
        levels: tuple[Level, Level],
        is_by_group: bool,
        grid: Grid | None,
    ) -> None:
        super().__init__(name, data)
        self.families, self.design, self.levels = families, design, levels
        self.is_by_group, self.grid = is_by_group, grid
        self.copy_count = len(design.groups) if is_by_group else 1
        self._column_masks = get_parameter_columns(families, data.max_score)
        self.column_names = list(self._column_masks)

    @cached_property
    def curves(self) -> ItemCurves:
        labels = pd.RangeIndex(self.copy_count * self.data.n_items, name="item")
        families, max_score = (
            [*self.families] * self.copy_count,
            np.tile(self.data.max_score, self.copy_count),
        )
        free_values = {name: np.full(len(labels), np.nan) for name in self.column_names}
        return ItemCurves(labels, max_score, families, families, free_values, {})

    def draw_scores(self, parameters: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        *columns, mean, sd = parameters
        if not self.is_valid(parameters, np):
            raise ModelError(
                f"{self.name!r} cannot be drawn, because a parameter is NaN or outside its range. `sd` must "
                "be positive, asymptotes within 0 and 1, and the steps of a graded item increasing."
            )
        values, model_data = dict(zip(self.column_names, columns, strict=True)), self._model_data
        abilities = rng.normal(*(x[model_data.covariates.codes] for x in self._expand_moments(mean, sd)))

        def compute_log_probabilities(person: np.ndarray, item: np.ndarray) -> np.ndarray:
            return compute_cell_log_probabilities(self.curves, values, abilities[person, None], item)

        return draw_cell_scores(model_data.data, compute_log_probabilities, rng)

    def build_person_loglik(self, data: Responses, parameters: Sequence[Tensor]) -> Tensor:
        model_data = self._model_data if data is self.data else self._build_model_data(data)
        # Unlike constants, shared variables are not compiled into the function.
        plan = [pytensor.shared(x, f"{self.name}.plan.{key}") for key, x in model_data.plan.arrays.items()]
        op = PersonLoglik(
            partial(self._compute_loglik, model_data),
            partial(self._build_total, model_data),
            len(parameters) + 1,
            data.n_persons,
        )
        return cast("Tensor", op(self.build_nodes(parameters), *parameters, *plan))

    def build_nodes(self, parameters: Sequence[Tensor]) -> Tensor:
        """Return `grid`, or nodes that cover every population and resolve the narrowest posterior."""
        if self.grid is not None:
            return pt.constant(self.grid.nodes)
        *columns, mean, sd = parameters
        masks = [np.tile(mask, self.copy_count) for mask in self._column_masks.values()]
        squares = [
            pt.switch(mask, column, 0) ** 2
            for name, column, mask in zip(self.column_names, columns, masks, strict=True)
            if is_slope(name)
        ]
        # An item of a family without a slope counts as one with slope 1.
        has_no_slope = ~np.any([False * masks[0], *self._select_slope_masks(masks)], axis=0)
        square = pt.max(pt.stack([*squares, pt.constant(1.0 * has_no_slope)]), axis=0)
        information = (self._information_weights * square.reshape((self.copy_count, -1))).sum(axis=1).max()
        spacing = pt.minimum(
            _POSTERIOR_SPACING / pt.sqrt(1 / sd.min() ** 2 + information), _PRIOR_SPACING * sd.min()
        )
        mean, sd = self._expand_moments(mean, sd)
        static_precision = 1 + _STATIC_SLOPE**2 * self._information_weights.sum()
        static_count = math.ceil(_STATIC_RANGE * math.sqrt(static_precision) / _POSTERIOR_SPACING)
        return cast(
            "Tensor",
            NodeGrid(MAX_NODES, min(max(static_count, 64), MAX_NODES))(
                pt.min(mean - _HALF_WIDTH_IN_SD * sd), pt.max(mean + _HALF_WIDTH_IN_SD * sd), spacing
            ),
        )

    def _select_slope_masks(self, masks: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [mask for name, mask in zip(self.column_names, masks, strict=True) if is_slope(name)]

    def _compute_loglik(
        self, model_data: ModelData, nodes: np.ndarray, *parameters: np.ndarray
    ) -> np.ndarray:
        if not self.is_valid(parameters, np):
            return np.full(self.data.n_persons, -np.inf)
        *columns, mean, sd = parameters
        table = self.curves.compute_log_probabilities(
            dict(zip(self.column_names, columns, strict=True)), nodes
        )
        log_weights = compute_normal_log_weights(nodes, *self._expand_moments(mean, sd))
        loglik = model_data.plan.compute_loglik(table[0].reshape(-1, len(nodes)), log_weights)
        return model_data.weight * loglik[model_data.plan.pattern]

    def _build_total(self, model_data: ModelData, inputs: Sequence[Tensor], factors: Tensor | None) -> Tensor:
        parameter_count = len(self.column_names) + 2
        nodes, parameters, plan = inputs[0], inputs[1 : 1 + parameter_count], [*inputs[1 + parameter_count :]]
        if factors is not None:
            plan[-1] = build_pattern_weights(model_data.plan.pattern, model_data.weight, factors)
        *columns, mean, sd = parameters
        arguments = self.curves.build_arguments(dict(zip(self.column_names, columns, strict=True)))
        table, (mean, sd) = (
            self.curves.build_log_table(self._context, arguments, nodes),
            self._expand_moments(mean, sd),
        )
        log_weights: Any = NormalWeights(nodes, mean, sd)
        if "person" not in self.levels:
            log_weights = pt.special.log_softmax(-0.5 * ((nodes - mean[:, None]) / sd[:, None]) ** 2, axis=1)
        return pt.switch(self.is_valid(parameters, pt), build_node_sum(table, log_weights, plan), -np.inf)

    def is_valid(self, parameters: Sequence[Any], xp: ModuleType) -> Tensor | np.bool:
        """Return whether all parameters are within their ranges. `xp` is NumPy or `pytensor.tensor`."""
        *columns, mean, sd = parameters
        is_valid = xp.all(sd > 0) & xp.all(mean > -np.inf)
        values = dict(zip(self.column_names, columns, strict=True))
        for name, (lower, upper, is_absent) in self._bounds.items():
            is_valid &= xp.all(((values[name] >= lower) & (values[name] <= upper)) | is_absent)
        return is_valid

    @cached_property
    def _bounds(self) -> dict[str, tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """By column, its lower and upper bounds and a mask of the items without it."""
        bounds = {}
        for column, mask in self._column_masks.items():
            name = self.curves.parameter_names[column]
            support = np.tile([-np.inf, np.inf], (len(mask), 1))
            for family, family_mask in get_family_masks(self.families).items():
                # The support of a slope, or of a user's parameter, comes from a prior that does not apply.
                if name in family.parameters and name in PARAMETER_SPECS and name != "slope":
                    support[family_mask] = family.kind(name).support
            lower, upper, is_absent = (np.tile(x, self.copy_count) for x in (*support.T, ~mask))
            bounds[column] = lower, upper, is_absent
        return bounds

    def _expand_moments[T: (np.ndarray, Tensor)](self, mean: T, sd: T) -> tuple[T, T]:
        """Return the mean and the SD of each covariate pattern."""
        group = self._model_data.covariates.group
        indices = {"scalar": 0 * group, "group": group, "person": slice(None)}
        return mean[indices[self.levels[0]]], sd[indices[self.levels[1]]]

    @cached_property
    def _information_weights(self) -> np.ndarray:
        """By item, its greatest information at slope 1, times the share of the items that a person takes."""
        information, theta = np.empty(self.data.n_items), np.linspace(-4, 4, 33)[None]
        for family, family_mask in get_family_masks(self.families).items():
            for step_count in np.unique(self.data.max_score[family_mask]).tolist():
                values = family.build_probe_values(step_count, 1)
                log_p, derivative = family.compute_log_probabilities(theta, values, order=1)
                # Unordered steps can be closer than the probe's, which gives more information.
                minimum = 0.25 if family.ordered else step_count**1.5 / 4
                information[family_mask & (self.data.max_score == step_count)] = max(
                    np.max(np.sum(np.exp(log_p) * derivative**2, axis=0)), minimum
                )
        return information * np.diff(self.data.cells.start).max() / self.data.n_items

    @cached_property
    def _context(self) -> GraphContext:
        declaration = GraphDeclaration(StartingPoint(), with_priors=False)
        self.curves.declare_inputs(declaration)
        return GraphContext(declaration.inputs, with_priors=False)

    @cached_property
    def _model_data(self) -> ModelData:
        return self._build_model_data(self.data)

    def _build_model_data(self, data: Responses) -> ModelData:
        group = self.design.encode_groups(data)
        covariates = CovariatePatterns(group, np.arange(len(self.design.groups)))
        if "person" in self.levels:
            covariates = CovariatePatterns(np.arange(data.n_persons), group)
        if self.is_by_group:
            cells = data.cells._replace(item=data.cells.item + data.n_items * group[data.cells.person])
            items = pd.DataFrame({"max_score": self.curves.max_score}, self.curves.labels)
            data = Responses(cells, data.persons, items, data.credit, survey=data.survey)
        return ModelData(data, covariates)


class ItemResponsesTerm(NamedTuple):
    """An `ItemResponses` variable of a PyMC model, with its present scores and parameters."""

    variable: Tensor
    law: ItemResponsesLaw
    data: Responses
    #: By parameter column, a vector by item, or groups × items if `law.is_by_group`.
    columns: Mapping[str, Tensor]
    #: Vectors of length 1, or by group or person, according to `law.levels`.
    mean: Tensor
    sd: Tensor


def find_item_responses(pymc_model: pm.Model) -> list[ItemResponsesTerm]:
    """Return the model's `ItemResponses` variables. This also works after `pm.do` and `pm.observe`."""
    terms = []
    for variable in pymc_model.observed_RVs:
        if isinstance(law := get_law(variable), ItemResponsesLaw):
            *columns, mean, sd = get_law_parameters(variable)
            if law.is_by_group:
                columns = [column.reshape((law.copy_count, law.data.n_items)) for column in columns]
            data = law.read_responses(pymc_model.rvs_to_values[variable])
            by_name = dict(zip(law.column_names, columns, strict=True))
            terms.append(ItemResponsesTerm(variable, law, data, by_name, mean, sd))
    return terms
