"""Finite-difference derivatives of the score probabilities and the node weights in each parameter."""

from collections.abc import Iterator
from itertools import batched
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesirt.core.labelled_draws import select_hyperparameters
from bayesirt.diagnostics.groups import Groups
from bayesirt.estimation.item_scores import ItemScores, supports_item_scores
from bayesirt.estimation.objective import get_optimizer_bounds
from bayesirt.parameters import StartingPoint, Values
from bayesirt.quadrature import Grid
from bayesirt.results import Fit

_FINITE_DIFFERENCE_STEP = 1e-6
_BATCH_SIZE = 256
# Smaller derivatives are rounding error.
_MIN_DERIVATIVE = 1e-8


class TableDerivative(NamedTuple):
    """`probability` is scores × `items` × nodes. `density` is covariate patterns × nodes, or None if zero."""

    items: np.ndarray
    probability: np.ndarray
    density: np.ndarray | None


def iterate_table_derivatives(groups: Groups) -> Iterator[TableDerivative]:
    """Yield the derivatives at the estimates, for each coordinate of the model, random effects included."""
    model, model_data, quadrature = groups.fit.model, groups.model_data, groups.quadrature
    if not model.parameter_count:
        return
    graph = model.build_graph(None, StartingPoint(_compute_estimates(groups.fit)), with_priors=False)
    point = np.concatenate(list(graph.start.values()))
    upper = get_optimizer_bounds(model.parameters)[:, 1]
    steps = np.where(point + _FINITE_DIFFERENCE_STEP > upper, -1, 1) * _FINITE_DIFFERENCE_STEP
    centre = graph.evaluate_outputs(point)
    nodes, log_table, log_weights = model.compute_node_table(centre, model_data, quadrature)
    shape = -1, model_data.data.n_items, len(nodes)
    log_table, density = log_table.reshape(shape), np.exp(log_weights)
    is_possible = (np.arange(len(log_table))[:, None] <= model_data.data.max_score)[..., None]
    other_names = [name for name in model.variables if name not in model.measurement.variables]

    def differentiate_tables(values: Values, step: float) -> TableDerivative:
        density_derivative = None
        # With predictors, the node weights cost far more than the curves.
        if isinstance(quadrature, Grid) and all(
            np.array_equal(values[name], centre[name], equal_nan=True) for name in other_names
        ):
            shifted = model.measurement.compute_log_table(values, nodes).reshape(shape)
        else:
            tables = model.compute_node_table(values, model_data, quadrature)
            shifted, difference = (
                tables.log_table.reshape(shape),
                (np.exp(tables.log_weights) - density) / step,
            )
            if (is_changed := np.abs(difference).max(axis=1) > _MIN_DERIVATIVE).any():
                density_derivative = difference * is_changed[:, None]
        items = np.flatnonzero((shifted != log_table).any(axis=(0, 2)))
        derivative = (np.exp(shifted[:, items]) - np.exp(log_table[:, items])) * is_possible[:, items] / step
        is_changed = np.abs(derivative).max(axis=(0, 2)) > _MIN_DERIVATIVE
        return TableDerivative(items[is_changed], derivative[:, is_changed], density_derivative)

    remaining_indices = np.arange(len(point))
    if supports_item_scores(model, quadrature):
        # One table has the derivatives in the same parameter of every item.
        scores = ItemScores.from_model(model, quadrature, graph)
        outputs, remaining_indices = graph.evaluate_outputs(point + scores.build_probes(steps)), scores.others
        for slot, coordinates in enumerate(scores.coordinates.T):
            items, change, _ = differentiate_tables(
                {name: x[slot] for name, x in outputs.items()}, _FINITE_DIFFERENCE_STEP
            )
            for coordinate, rows in pd.Series(items).groupby(coordinates[items]).indices.items():
                yield TableDerivative(items[rows], change[:, rows] * np.sign(steps[coordinate]), None)
    for indices in map(list, batched(remaining_indices, _BATCH_SIZE, strict=False)):
        points = np.tile(point, (len(indices), 1))
        points[range(len(indices)), indices] += steps[indices]
        outputs = graph.evaluate_outputs(points)
        for row, step in enumerate(steps[indices]):
            yield differentiate_tables({name: values[row] for name, values in outputs.items()}, step)


def _compute_estimates(fit: Fit) -> Values:
    """Return `fit.point` with the variables of a user's graph, which are that graph's parameters."""
    variables = select_hyperparameters(fit.model, fit.idata, "optimum" if fit.is_optimum else "posterior")
    return fit.point | {n: v.to_numpy().reshape(-1, v.shape[-1]).mean(axis=0) for n, v in variables.items()}
