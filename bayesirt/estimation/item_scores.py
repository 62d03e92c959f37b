"""The persons' scores in the coordinates of all items at once, from one finite difference for each slot.

A slot is the same parameter of every item. An item's curve depends on only one coordinate of each slot.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from bayesirt.core import LatentVariableModel
from bayesirt.inference import ModelGraph
from bayesirt.latent import ModelData
from bayesirt.likelihood.score_covariance import ScoreExpansion
from bayesirt.measurement import ItemCurves
from bayesirt.parameters import Values
from bayesirt.quadrature import Grid, Quadrature
from bayesirt.quadrature.class_nodes import ClassNodes
from bayesirt.quadrature.interpolated_grid import InterpolatedGrid

# With fewer item coordinates, a finite difference in each is as fast.
_MIN_COORDINATE_COUNT = 48
# The gaps of an item with 101 categories amplify the error of a forward difference 100,000-fold.
_FINITE_DIFFERENCE_STEP = 1e-7
_MAX_DERIVATIVE_COUNT = 100_000_000


@dataclass(frozen=True, eq=False)
class ItemScores:
    """`coordinates` is items × slots. It is -1 for a value that is fixed or partly shared.

    An item with a curve for each class has the slots of all of them.
    """

    model: LatentVariableModel
    grid: Grid | ClassNodes
    graph: ModelGraph
    coordinates: np.ndarray
    #: The distinct rows of `coordinates`.
    distinct_coordinates: np.ndarray

    @classmethod
    def from_model(cls, model: LatentVariableModel, rule: Quadrature, graph: ModelGraph) -> Self:
        assert isinstance(rule, Grid | ClassNodes)
        return cls(model, rule, graph, *_get_item_coordinates(model))

    @cached_property
    def others(self) -> np.ndarray:
        """The indices of the coordinates that are not in `coordinates`."""
        indices = np.arange(sum(map(len, self.graph.start.values())))
        return indices[np.isin(indices, self.coordinates, invert=True)]

    def build_probes(self, signs: np.ndarray) -> np.ndarray:
        """Return a row for each slot, which has `signs` at that slot's coordinates."""
        coordinates = self.coordinates
        probes, (item, slot) = np.zeros((coordinates.shape[1], len(signs))), np.nonzero(coordinates >= 0)
        probes[slot, coordinates[item, slot]] = signs[coordinates[item, slot]]
        return probes

    def expand_scores(self, point: np.ndarray, signs: np.ndarray, model_data: ModelData) -> ScoreExpansion:
        """`signs` has the direction of each coordinate's finite difference."""
        grid, measurement = self.grid, self.model.measurement
        centre, *shifted = self._evaluate_steps(point, self.build_probes(signs))
        integrand = self.model.build_integrand(centre, model_data)
        if isinstance(grid, InterpolatedGrid):
            plan, (nodes, *tables) = grid.compute_pattern_table(integrand)
            interpolation = grid.build_interpolation(measurement, nodes)
            steep_items = grid.get_steep_items(measurement)
        else:
            plan, (_, *tables) = model_data.plan, grid.compute_node_table(integrand)
            interpolation, steep_items = np.empty((0, 0)), np.empty(0, int)
        derivatives = self._differentiate_tables(centre, shifted, signs, steep_items)
        return ScoreExpansion(
            plan, model_data.data.cells, tables, derivatives, steep_items, interpolation, self.coordinates
        )

    def compute_pattern_scores(self, point: np.ndarray, signs: np.ndarray) -> sparse.csr_array:
        """Return the gradient of each pattern's log-likelihood at `point`, as patterns × coordinates."""
        model, size = self.model, len(point)
        expansion = self.expand_scores(point, signs, model.model_data)
        scores = expansion.build_coefficients(range(1), np.ones(len(expansion.plan.weight)), size)
        if not len(self.others):
            return scores
        selection = sparse.eye_array(size, format="csr")[self.others]
        centre, *shifted = self._evaluate_steps(point, selection.toarray() * signs)
        loglik = model.compute_pattern_loglik(centre, self.grid)
        # A group's parameters leave the log-likelihoods of the other groups exactly unchanged.
        changes = [sparse.csr_array([model.compute_pattern_loglik(x, self.grid) - loglik]) for x in shifted]
        return scores + sparse.vstack(changes).T @ (selection * (signs / _FINITE_DIFFERENCE_STEP))

    def _differentiate_tables(
        self, centre: Values, shifted: list[Values], signs: np.ndarray, steep_items: np.ndarray
    ) -> list[np.ndarray]:
        """Return `ScoreExpansion.derivatives`. `shifted` has the values after a step in each slot."""
        log_tables, scales = (
            self._compute_log_tables(centre),
            signs[self.coordinates] / _FINITE_DIFFERENCE_STEP,
        )
        derivatives = [np.empty((len(table), len(shifted), table.shape[1])) for table in log_tables]
        for slot, values in enumerate(shifted):
            for level, table in enumerate(self._compute_log_tables(values)):
                row_scales = np.resize(scales[steep_items if level else slice(None), slot], (len(table), 1))
                np.multiply(table - log_tables[level], row_scales, out=derivatives[level][:, slot])
        return derivatives

    def _compute_log_tables(self, values: Values) -> list[np.ndarray]:
        if isinstance(self.grid, InterpolatedGrid):
            return self.grid.compute_knot_tables(self.model.measurement, values)
        return [self.grid.compute_node_table(self.model.build_integrand(values)).log_table]

    def _evaluate_steps(self, point: np.ndarray, directions: np.ndarray) -> list[Values]:
        """Return the reported variables at `point`, and after a step along each of `directions`."""
        points = point + _FINITE_DIFFERENCE_STEP * np.vstack([0 * point, directions])
        outputs = self.graph.evaluate_outputs(points)
        return [{name: x[k] for name, x in outputs.items()} for k in range(len(points))]


def supports_item_scores(model: LatentVariableModel, rule: Quadrature) -> bool:
    """Return whether `ItemScores` applies, and is faster than a finite difference in each coordinate."""
    has_item_curves = isinstance(rule, Grid) and model.measurement.item_map.has_one_curve
    if model.has_user_graph or not (has_item_curves or isinstance(rule, ClassNodes)):
        return False
    coordinates, distinct = _get_item_coordinates(model)
    ability_count = rule.knot_count if isinstance(rule, InterpolatedGrid) else rule.node_count
    return bool(
        np.count_nonzero(distinct >= 0) >= max(_MIN_COORDINATE_COUNT, 4 * coordinates.shape[1])
        and coordinates.size * model.measurement.score_count * ability_count <= _MAX_DERIVATIVE_COUNT
    )


def _get_item_coordinates(model: LatentVariableModel) -> tuple[np.ndarray, np.ndarray]:
    curves, copy_count = model.measurement.virtual_items, model.measurement.item_map.copy_count
    return model.get_cached_value(ItemScores, lambda: _list_item_coordinates(curves, copy_count))


def _list_item_coordinates(curves: ItemCurves, copy_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `ItemScores.coordinates` and its distinct rows. A model's first parameters are its items'."""
    tables, offset = [], 0
    for block in curves.blocks:
        columns = []
        for parameter in block.parameters.values():
            codes = parameter.free_codes.reshape(-1, len(block.item_indices))
            columns += list(np.where(codes < 0, -1, codes + offset))
            offset += parameter.free_count
        tables.append(np.transpose(columns))
    coordinates = np.full((len(curves.labels), max(table.shape[1] for table in tables)), -1)
    for block, table in zip(curves.blocks, tables, strict=True):
        coordinates[block.item_indices, : table.shape[1]] = table
    coordinates = np.hstack(np.split(coordinates, copy_count))
    use_count = np.bincount(np.unique(coordinates, axis=0).ravel() + 1)
    coordinates[use_count[coordinates + 1] > 1] = -1
    coordinates = np.ascontiguousarray(coordinates[:, (coordinates >= 0).any(axis=0)])
    return coordinates, np.unique(coordinates, axis=0)
