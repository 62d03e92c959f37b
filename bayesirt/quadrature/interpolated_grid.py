"""The rule for long tests, which interpolates each person's log-likelihood between a few knots.

A long test has narrow posteriors, which need many nodes. The log-likelihood is as smooth as one item's curve,
so the curves need far fewer abilities, and the cost per response does not grow with the test's length.
Among many items with few responses, some have very steep estimates. Only those get denser knots.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, Self, cast

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import sparse, special

from bayesirt._backend.simd import VECTOR_WIDTH
from bayesirt._backend.sparse_dot import SparseMatrixProduct, get_sparse_inputs, multiply_csr_matrix
from bayesirt.data import Responses
from bayesirt.families.curves import compute_linear_logit
from bayesirt.labels import find_first_rows
from bayesirt.latent import ContinuousDistribution, NormalWeights
from bayesirt.likelihood import Plan
from bayesirt.likelihood.block_plan import BlockPlan
from bayesirt.likelihood.complete_logistic import CompleteLogisticLikelihood
from bayesirt.likelihood.interpolation import build_interpolation_matrix, interpolate_rows
from bayesirt.measurement import MeasurementModel
from bayesirt.parameters import GraphDeclaration, Tensor, Values
from bayesirt.quadrature.base import (
    Integrand,
    NodeTable,
    SymbolicIntegrand,
    add_count_correction,
    add_node_sum,
)
from bayesirt.quadrature.grid import (
    COARSENING_FACTOR,
    Grid,
    build_default_grid,
    choose_grid,
    is_within_tolerance,
    read_grid,
)
from bayesirt.quadrature.segments import PatternResponses, get_segment_plan

_MIN_TEST_LENGTH = 250
_MIN_KNOT_COUNT, _MAX_KNOT_COUNT = 24, 256
# The multiple of a grid's tolerance that the interpolation may use.
_KNOT_TOLERANCE_FACTOR = 5
# The curvature along the scale's origin is a small difference of large terms, which needs denser nodes than
# the likelihood does.
_NODE_FACTOR = 1.4
# The error of few narrow posteriors oscillates with their positions, so the least size needs a margin.
_NODE_MARGIN = 1.15
# The ratio of the steep items' knots to the others', and the others' combined error in a log-likelihood.
_STEEP_KNOT_FACTOR, _MAX_SMOOTH_ERROR = 8, 3e-4
_MAX_PLAIN_TABLE_SIZE = 10_000_000


@dataclass(frozen=True)
class InterpolatedGrid(Grid):
    """A `Grid` on which the curves are evaluated at `knot_count` abilities, densest at the centre.

    The virtual items at `steep_items` have more knots, if all items are in one block.
    """

    knot_count: int
    steep_items: tuple[int, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        """Users do not create this rule, so it has no limits to check."""

    @classmethod
    def from_grid(cls, grid: Grid, min_knot_count: float, steep_items: tuple[int, ...] = ()) -> Self:
        knot_count = math.ceil(min_knot_count / VECTOR_WIDTH) * VECTOR_WIDTH
        return cls(grid.lower, grid.upper, grid.size, knot_count, steep_items)

    @classmethod
    def from_attributes(cls, attributes: Mapping[Any, Any]) -> Grid:
        """Invert `to_attributes`, or that of a plain grid."""
        grid, steep_items = read_grid(attributes), tuple(np.ravel(attributes.get("steep_items", ())).tolist())
        return (
            cls.from_grid(grid, attributes["knot_count"], steep_items) if "knot_count" in attributes else grid
        )

    @classmethod
    def create_for_long_test(cls, data: Responses, block_count: int = 1) -> Grid:
        """Return `build_default_grid`, interpolated if each block is a long test on average."""
        grid = build_default_grid(data)
        if not is_long_test(data, block_count):
            return grid
        return cls.from_grid(replace(grid, size=round(grid.size * _NODE_FACTOR)), _MIN_KNOT_COUNT)

    @property
    def knots(self) -> np.ndarray:
        return self._space_knots(self.knot_count)

    @property
    def steep_knots(self) -> np.ndarray:
        return self._space_knots(_STEEP_KNOT_FACTOR * self.knot_count)

    def halve_spacing(self) -> InterpolatedGrid:
        return self.from_grid(super().halve_spacing(), self.knot_count, self.steep_items)

    def extend_range(self) -> InterpolatedGrid:
        return self.from_grid(super().extend_range(), 1.25 * self.knot_count, self.steep_items)

    def declare_inputs(self, declaration: GraphDeclaration, integrand: Integrand) -> None:
        super().declare_inputs(declaration, integrand)
        self.declare_sum_inputs(declaration, integrand)
        if _is_complete_logistic(integrand):
            self._declare_logistic_inputs(declaration, integrand, self.get_steep_items(integrand.measurement))

    def declare_sum_inputs(self, declaration: GraphDeclaration, integrand: Integrand) -> None:
        """Add the plan, the inputs of `build_knot_sums`, and the weights that interpolate its result."""
        declaration.add_inputs("plan", **self._get_row_plan(integrand).arrays)
        matrices, items = self._split_responses(integrand), self.get_steep_items(integrand.measurement)
        declaration.add_inputs("responses", **matrices[0])
        weights = self.build_interpolation(integrand.measurement, self.nodes).T
        declaration.add_inputs("spline", knots=self.knots, weights=np.ascontiguousarray(weights))
        if len(items):
            declaration.add_inputs("steep_responses", **matrices[1])
            declaration.add_inputs("steep", knots=self.steep_knots, items=items)

    def add_likelihood(self, integrand: SymbolicIntegrand[ContinuousDistribution]) -> None:
        context = integrand.context
        log_weights = integrand.distribution.build_log_weights(integrand.latent, context.inputs["nodes"])
        if "logistic.order" in context.inputs and not isinstance(log_weights, NormalWeights):
            _add_logistic_likelihood(integrand, log_weights)
            return
        log_table, sums = self.build_knot_sums(integrand, SymbolicIntegrand.build_log_table)
        add_node_sum(context, log_table, log_weights, sums @ context.inputs["spline.weights"])

    def build_knot_sums(
        self, integrand: SymbolicIntegrand, build_table: Callable[[SymbolicIntegrand, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the log table at `knots`, and the concatenated sums of `sum_at_knots`."""
        context = integrand.context

        def sum_responses(log_table: Tensor, prefix: str) -> Tensor:
            matrix = context.get_inputs(prefix).values()
            sums = SparseMatrixProduct(transpose=True)(log_table, *matrix, context.inputs["plan.factors"])
            return cast("Tensor", sums)

        log_table = build_table(integrand, context.inputs["spline.knots"])
        sums = sum_responses(log_table, "responses")
        if steep := context.get_inputs("steep"):
            arguments = {name: x[..., steep["items"]] for name, x in integrand.items.arguments[0].items()}
            items = integrand.items._replace(arguments=[arguments])
            steep_table = build_table(replace(integrand, items=items), steep["knots"])
            sums = pt.concatenate([sums, sum_responses(steep_table, "steep_responses")], axis=1)
        return log_table, sums

    def get_steep_items(self, measurement: MeasurementModel) -> np.ndarray:
        """Return those of `steep_items` that apply to `measurement`, as the rule may be another model's."""
        items, curves = np.array(self.steep_items, int), measurement.virtual_items
        return items[items < len(curves.labels)] if len(items) and len(curves.blocks) == 1 else items[:0]

    def compute_knot_tables(self, measurement: MeasurementModel, values: Values) -> list[np.ndarray]:
        """Return the log table at `knots`, and that of any steep items at `steep_knots`."""
        tables, curves = [measurement.compute_log_table(values, self.knots)], measurement.virtual_items
        if len(items := self.get_steep_items(measurement)):
            table = curves.compute_log_probabilities(values, self.steep_knots, item=items)[0]
            tables.append(table.reshape(-1, table.shape[-1]))
        return tables

    def build_interpolation(self, measurement: MeasurementModel, nodes: np.ndarray) -> np.ndarray:
        """Return the weights at `nodes` of the concatenated columns of `compute_knot_tables`."""
        return np.hstack([build_interpolation_matrix(x, nodes) for x in self._list_knots(measurement)])

    def compute_pattern_table(self, integrand: Integrand) -> tuple[Plan, NodeTable]:
        """Return the kernel's arguments, with one row of the table for each response pattern."""
        return self._build_pattern_table(integrand, self.sum_at_knots(integrand), self)

    def compute_loglik(self, integrand: Integrand) -> np.ndarray:
        return self._integrate_sums(integrand, self.sum_at_knots(integrand), self)

    def is_accurate(self, integrand: Integrand, tolerance_factor: float) -> bool:
        reference, weight = self._reference, integrand.model_data.plan.weight
        integrate = partial(reference._integrate_sums, integrand, reference.sum_at_knots(integrand))
        expected, coarse = integrate(reference), Grid(self.lower, self.upper, round(self.size / _NODE_FACTOR))
        return is_within_tolerance(integrate(coarse), expected, weight, tolerance_factor) and (
            is_within_tolerance(
                self.compute_loglik(integrand), expected, weight, tolerance_factor * _KNOT_TOLERANCE_FACTOR
            )
        )

    def refine_nodes(self, integrand: Integrand, may_coarsen: bool = False) -> Grid:  # type: ignore[override]
        """Return a plain grid if the curves are too irregular to interpolate, and their table is small."""
        model_data, rule, node_factor = integrand.model_data, self, _NODE_FACTOR * _NODE_MARGIN
        mean, sd = self._compute_moments(integrand)
        spacing = node_factor * self.spacing * (COARSENING_FACTOR if may_coarsen else 1)
        row_count = integrand.measurement.score_count * model_data.data.n_items
        while True:
            reference = rule._reference
            integrate = partial(reference._integrate_sums, integrand, reference.sum_at_knots(integrand))
            grid = choose_grid(integrate, model_data.plan.weight, mean, sd, spacing)
            rule = replace(rule, lower=grid.lower, upper=grid.upper, size=round(grid.size * node_factor))
            if rule.knot_count >= _MAX_KNOT_COUNT or is_within_tolerance(
                rule.compute_loglik(integrand),
                integrate(rule),
                model_data.plan.weight,
                _KNOT_TOLERANCE_FACTOR,
            ):
                return rule
            if (steep_items := rule._find_steep_items(integrand)) not in ((), rule.steep_items):
                rule = replace(rule, steep_items=steep_items)
                continue
            rule = self.from_grid(rule, min(1.4 * rule.knot_count, _MAX_KNOT_COUNT))
            if rule.knot_count > grid.size / 2 and row_count * rule.size <= _MAX_PLAIN_TABLE_SIZE:
                return rule._choose_plain_grid(integrand)

    def to_attributes(self) -> dict[str, Any]:
        steep = {"steep_items": list(self.steep_items)} if self.steep_items else {}
        return super().to_attributes() | {"knot_count": self.knot_count} | steep

    def restore_from_attributes(self, attributes: Mapping[Any, Any], integrand: Integrand) -> Grid:  # type: ignore[override]
        return self.from_attributes(attributes)

    @property
    def _reference(self) -> InterpolatedGrid:
        """A wider rule with denser nodes and knots, against which errors are measured."""
        return self.from_grid(self.extend_range().halve_spacing(), 1.8 * self.knot_count, self.steep_items)

    def _declare_logistic_inputs(
        self, declaration: GraphDeclaration, integrand: Integrand, steep_items: np.ndarray
    ) -> None:
        """Add the constants of `CompleteLogisticLikelihood`, with `steep_items` last."""
        data, plan = integrand.model_data.data, integrand.model_data.plan
        order = np.append(np.delete(np.arange(data.n_items), steep_items), steep_items)
        scores = data.cells.score.reshape(-1, data.n_items)[find_first_rows(plan.pattern)]
        knots = np.append(self.knots, self.steep_knots) if len(steep_items) else self.knots
        limits = np.array([0, data.n_items - len(steep_items), data.n_items])
        spans = np.where(np.arange(len(knots))[:, None] < self.knot_count, limits[:2], limits[1:])
        scores = np.take(scores, order, axis=1).astype(np.int8, copy=False)
        declaration.add_inputs("logistic", order=order, scores=scores, knots=knots, spans=spans)

    def _list_knots(self, measurement: MeasurementModel) -> list[np.ndarray]:
        return [self.knots, self.steep_knots] if len(self.get_steep_items(measurement)) else [self.knots]

    def _space_knots(self, count: int) -> np.ndarray:
        offsets = np.sinh(np.linspace(-1, 1, count) * np.arcsinh(2)) / 4
        return (self.lower + self.upper) / 2 + (self.upper - self.lower) * offsets

    def _find_steep_items(self, integrand: Integrand) -> tuple[int, ...]:
        """Return `steep_items` and those with the largest errors, or none if they would double the cost."""
        measurement, knots = integrand.measurement, self.knots
        midpoints, item_count = (knots[1:] + knots[:-1]) / 2, len(measurement.virtual_items.labels)
        expected, at_knots = (self._compute_log_table(integrand, x) for x in (midpoints, knots))
        errors = interpolate_rows(at_knots, knots, midpoints) - expected
        # The range of the rule is about ten SDs of ability.
        weights = special.softmax(-50 * ((midpoints - midpoints.mean()) / np.ptp(knots)) ** 2)
        variances = ((np.exp(expected) * errors**2) @ weights).reshape(-1, item_count).sum(axis=0)
        order = np.argsort(variances)
        items = np.union1d(order[variances[order].cumsum() > _MAX_SMOOTH_ERROR**2], self.steep_items)
        rule = replace(self, steep_items=tuple(items.astype(int).tolist()))
        is_useful = len(rule.get_steep_items(measurement)) and _STEEP_KNOT_FACTOR * len(items) <= item_count
        return rule.steep_items if is_useful else ()

    def _split_responses(self, integrand: Integrand) -> list[dict[str, np.ndarray]]:
        """Return the sparse matrix by which each of `compute_knot_tables` is summed over responses."""
        matrix, item_count = self._get_response_matrix(integrand), integrand.model_data.data.n_items
        if not len(items := self.get_steep_items(integrand.measurement)):
            return [matrix]
        row_lengths = np.diff(matrix["row_start"])
        is_steep_row = np.isin(np.arange(len(row_lengths)) % item_count, items)
        is_steep = is_steep_row.repeat(row_lengths)
        steep_matrix = {name: matrix[name][is_steep] for name in ("column", "entries")}
        steep_start = np.cumulative_sum(row_lengths[is_steep_row], include_initial=True)
        return [
            matrix | {"entries": matrix["entries"] * ~is_steep},
            {"row_start": steep_start} | steep_matrix,
        ]

    def sum_at_knots(self, integrand: Integrand) -> list[np.ndarray]:
        """Return the sums by pattern of each of `compute_knot_tables`."""
        tables, row_count = self.compute_curve_tables(integrand), len(self._get_row_plan(integrand).factors)
        return [
            multiply_csr_matrix(np.ascontiguousarray(table), *matrix.values(), row_count, True)
            for table, matrix in zip(tables, self._split_responses(integrand), strict=True)
        ]

    def interpolate_sums(self, integrand: Integrand, sums: list[np.ndarray], nodes: np.ndarray) -> np.ndarray:
        pairs = zip(sums, self._list_knots(integrand.measurement), strict=True)
        return reduce(np.add, (interpolate_rows(rows, knots, nodes) for rows, knots in pairs))

    def _build_pattern_table(
        self, integrand: Integrand, sums: list[np.ndarray], grid: Grid
    ) -> tuple[Plan, NodeTable]:
        nodes, model_data = grid.nodes, integrand.model_data
        log_weights = integrand.distribution.compute_log_weights(
            integrand.values, model_data.covariates, nodes
        )
        log_table = self.interpolate_sums(integrand, sums, nodes)
        return build_pattern_plan(model_data.plan), NodeTable(nodes, log_table, log_weights)

    def _integrate_sums(self, integrand: Integrand, sums: list[np.ndarray], grid: Grid) -> np.ndarray:
        """Return each pattern's log-likelihood on the nodes of `grid`, from its `sums` at the knots."""
        plan, table = self._build_pattern_table(integrand, sums, grid)
        return plan.compute_loglik(table.log_table, table.log_weights)

    # `SegmentGrid` overrides these methods and `_integrate_sums`, for several abilities.

    def _get_row_plan(self, integrand: Integrand) -> Plan | BlockPlan:
        return build_pattern_plan(integrand.model_data.plan)

    def _get_response_matrix(self, integrand: Integrand) -> dict[str, np.ndarray]:
        model_data = integrand.model_data
        build_matrix = partial(build_response_matrix, model_data.data, len(model_data.plan.group))
        return get_segment_plan(model_data, InterpolatedGrid, build_matrix)

    def _compute_log_table(self, integrand: Integrand, nodes: np.ndarray) -> np.ndarray:
        return integrand.measurement.compute_log_table(integrand.values, nodes)

    def compute_curve_tables(self, integrand: Integrand) -> list[np.ndarray]:
        return self.compute_knot_tables(integrand.measurement, integrand.values)

    def _compute_moments(self, integrand: Integrand) -> tuple[np.ndarray, np.ndarray]:
        return integrand.distribution.compute_moments(integrand.values, integrand.model_data.covariates)

    def _choose_plain_grid(self, integrand: Integrand) -> Grid:
        return Grid(self.lower, self.upper, self.size).refine_nodes(integrand)


def is_long_test(data: Responses, block_count: int = 1) -> bool:
    """Return whether a person has at least `_MIN_TEST_LENGTH` responses to a block, on average."""
    return data.n_responses >= _MIN_TEST_LENGTH * max(data.n_persons, 1) * block_count


def build_initial_grid(data: Responses) -> Grid:
    return InterpolatedGrid.create_for_long_test(data)


def _is_complete_logistic(integrand: Integrand) -> bool:
    blocks, data = integrand.measurement.virtual_items.blocks, integrand.model_data.data
    is_logistic = len(blocks) == 1 and blocks[0].family.curve is compute_linear_logit
    return (
        is_logistic
        and blocks[0].family.returns == "logit"
        and data.n_responses == data.n_persons * data.n_items
    )


def _add_logistic_likelihood(integrand: SymbolicIntegrand, log_weights: Tensor) -> None:
    context, arguments = integrand.context, integrand.items.arguments[0]
    (order, *constants), inputs = context.get_inputs("logistic").values(), context.inputs
    parameters = pt.stack([arguments["slope"][order], arguments["intercept"][order]])
    constants += [inputs["spline.weights"], inputs["nodes"], *context.get_inputs("plan").values()]
    pm.Potential(
        "responses", CompleteLogisticLikelihood().make_node(parameters, log_weights, *constants).outputs[0]
    )
    add_count_correction(context, integrand.build_log_table(inputs["spline.knots"][:1]))


def build_pattern_plan(plan: Plan) -> Plan:
    """Return the plan for a table that has one row for each pattern of `plan`."""
    indices = np.arange(len(plan.group) + 1)
    return replace(plan, pairs=plan.pairs[:0], start=indices, factors=indices[:-1].astype(plan.factors.dtype))


def build_response_matrix(
    data: Responses, pattern_count: int, responses: PatternResponses
) -> dict[str, np.ndarray]:
    """Return the sparse matrix that marks, for each row of the curves' table, the patterns that have it."""
    pattern, item, score = responses
    shape = (int(data.max_score.max()) + 1) * data.n_items, pattern_count
    row = score * np.int64(data.n_items) + item
    return get_sparse_inputs(sparse.csr_array((np.ones(len(row)), (row, pattern)), shape))
