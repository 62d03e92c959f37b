"""The items' complete-data scores under expectation propagation, for `ItemHessian`."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from bayesirt.core import LatentVariableModel
from bayesirt.estimation.item_scores import ItemScores, supports_item_scores
from bayesirt.latent import ModelData
from bayesirt.likelihood.segment_covariance import SegmentExpansion
from bayesirt.measurement.factor_loadings import FactorLoadings
from bayesirt.parameters import Values
from bayesirt.quadrature import Grid
from bayesirt.quadrature.block_grid import SegmentGrid, build_plain_integral, get_segment_responses
from bayesirt.quadrature.expectation_propagation import ExpectationPropagation

# Outside these limits, a finite difference in each coordinate is as fast.
_MIN_PARAMETER_COUNT, _MAX_BLOCK_COUNT = 200, 10


@dataclass(frozen=True, eq=False)
class SegmentScores(ItemScores):
    """`grid` is that of the blocks. No item may have a slope on several factors."""

    grid: Grid

    def expand_scores(self, point: np.ndarray, signs: np.ndarray, model_data: ModelData) -> SegmentExpansion:  # type: ignore[override]
        grid, measurement = self.grid, self.model.measurement
        centre, *shifted = self._evaluate_steps(point, self.build_probes(signs))
        steep_items, interpolation = np.empty(0, int), np.empty((0, 0))
        if isinstance(grid, SegmentGrid):
            steep_items = grid.get_steep_items(measurement)
            interpolation = grid.build_interpolation(measurement, grid.nodes)
        derivatives = self._differentiate_tables(centre, shifted, signs, steep_items)
        integrand = self.model.build_integrand(centre, model_data)
        return SegmentExpansion(
            ExpectationPropagation(grid).build_integral(integrand),
            get_segment_responses(integrand),
            (derivatives, steep_items, interpolation),
            self.coordinates,
        )

    def _compute_log_tables(self, values: Values) -> list[np.ndarray]:
        integrand = self.model.build_integrand(values)
        if isinstance(self.grid, SegmentGrid):
            return self.grid.compute_curve_tables(integrand)
        return [build_plain_integral(integrand, self.grid).log_table]


def count_blocks(model: LatentVariableModel) -> int:
    """Return the number of blocks of items in a model with several abilities."""
    return len(cast("FactorLoadings", model.measurement.loadings).blocks.first_items)


def supports_segment_scores(model: LatentVariableModel, rule: ExpectationPropagation) -> bool:
    """Return whether `SegmentScores` applies, and is faster than a finite difference in each coordinate."""
    return (
        not model.measurement.loadings.parameters
        and model.parameter_count >= _MIN_PARAMETER_COUNT
        and count_blocks(model) <= _MAX_BLOCK_COUNT
        and supports_item_scores(model, rule.grid)
    )
