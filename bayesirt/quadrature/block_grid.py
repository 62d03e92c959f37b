"""The grid on which expectation propagation sums each block of items, and its interpolation for long tests.

The nodes are in units of the block's ability over all persons.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from bayesirt.latent.multivariate_normal import MultivariateNormal
from bayesirt.likelihood.block_integral import BlockIntegral
from bayesirt.likelihood.block_plan import BlockPlan, FactorPrior
from bayesirt.measurement import MeasurementModel
from bayesirt.parameters import GraphDeclaration, Tensor
from bayesirt.quadrature.base import Integrand, SymbolicIntegrand
from bayesirt.quadrature.grid import Grid, choose_grid
from bayesirt.quadrature.interpolated_grid import InterpolatedGrid, build_response_matrix
from bayesirt.quadrature.segments import PatternResponses, get_segment_plan

# The change of a logit between adjacent knots, far above any at which the interpolation is accurate.
_MAX_LOGIT_STEP = 2.5
# Larger slopes count as this in the barrier, which thus leaves single steep items to the choice of knots.
_MAX_BARRIER_SLOPE = 3.0

type FactorIntegrand = Integrand[MultivariateNormal]


class BlockScale(NamedTuple):
    """By block, θ is `origin` + `unit` × node. The fields are arrays or tensors, with one column."""

    origin: Any
    unit: Any

    def compute_abilities(self, nodes: Any, codes: Any) -> Any:
        """Return θ at `nodes`, with a row for each of the blocks `codes`."""
        return (self.origin + self.unit * nodes)[codes]


@dataclass(frozen=True)
class SegmentGrid(InterpolatedGrid):
    """Interpolates each segment's log-likelihood, so the kernel's table has a row for each segment."""

    def get_steep_items(self, measurement: MeasurementModel) -> np.ndarray:
        # The graph resets the slopes of composite items by a mask of all items.
        return np.empty(0, int) if measurement.loadings.parameters else super().get_steep_items(measurement)

    def declare_sum_inputs(self, declaration: GraphDeclaration, integrand: Integrand) -> None:
        super().declare_sum_inputs(declaration, integrand)
        spacing = np.full(integrand.model_data.data.n_items, np.diff(self.knots).min())
        spacing[self.get_steep_items(integrand.measurement)] = np.diff(self.steep_knots).min()
        declaration.add_inputs("barrier", spacing=spacing, weight=integrand.model_data.plan.weight.sum())

    def build_barrier(self, integrand: SymbolicIntegrand, item_units: Tensor) -> Tensor:
        """Return a penalty that is 0 unless the knots are far too sparse for the blocks' units.

        The knots follow the SDs. At huge SDs the spline overshoots, which would create a spurious maximum.
        """
        variables, inputs = integrand.items.variables, integrand.context.get_inputs("barrier")
        slopes, weights = (pt.abs(variables[name]).sum(axis=1) for name in ("slope_matrix", "weights"))
        steps = pt.minimum(slopes / (weights + 1e-20), _MAX_BARRIER_SLOPE) * item_units * inputs["spacing"]
        return inputs["weight"] * pt.sum(pt.maximum(steps - _MAX_LOGIT_STEP, 0) ** 2)

    def build_integral(self, integrand: FactorIntegrand, sums: list[np.ndarray], grid: Grid) -> BlockIntegral:
        """Return the kernel's arguments on the nodes of `grid`, from the result of `sum_at_knots`."""
        log_table, prior = self.interpolate_sums(integrand, sums, grid.nodes), _compute_prior(integrand)[0]
        return BlockIntegral(self._get_row_plan(integrand), log_table, prior, grid.nodes)

    def _integrate_sums(self, integrand: FactorIntegrand, sums: list[np.ndarray], grid: Grid) -> np.ndarray:
        return self.build_integral(integrand, sums, grid).compute_loglik()

    def _get_row_plan(self, integrand: FactorIntegrand) -> BlockPlan:
        return _get_segments(integrand)[0]

    def _get_response_matrix(self, integrand: FactorIntegrand) -> dict[str, np.ndarray]:
        return _get_segments(integrand)[1]

    def _compute_log_table(self, integrand: FactorIntegrand, nodes: np.ndarray) -> np.ndarray:
        return _compute_item_table(integrand, _compute_prior(integrand)[1], nodes)

    def compute_curve_tables(self, integrand: FactorIntegrand) -> list[np.ndarray]:
        measurement, scale = integrand.measurement, _compute_prior(integrand)[1]
        tables = [_compute_item_table(integrand, scale, self.knots)]
        if len(items := self.get_steep_items(measurement)):
            codes = integrand.distribution.factor_loadings.blocks.codes[items]
            theta = scale.compute_abilities(self.steep_knots, codes)
            table = measurement.virtual_items.compute_log_probabilities(integrand.values, theta, item=items)[
                0
            ]
            tables.append(table.reshape(-1, table.shape[-1]))
        return tables

    def _compute_moments(self, integrand: FactorIntegrand) -> tuple[np.ndarray, np.ndarray]:
        return _compute_block_moments(integrand)

    def _choose_plain_grid(self, integrand: FactorIntegrand) -> Grid:
        return choose_block_grid(integrand, self.spacing)


def standardise_blocks(mean: Any, sd: Any, weights: Any) -> tuple[Any, Any, BlockScale]:
    """Return the centred means, the standardised weights and the blocks' scale, from arrays or tensors.

    The nodes thus follow the parameters, and resolve an SD of any size.
    """
    centre = mean.mean(axis=0)
    mean = mean - centre
    unit = ((weights**2 * (sd**2 + mean**2).mean(axis=0)).sum(axis=1)[:, None] + 1e-20) ** 0.5
    return mean, weights / unit, BlockScale((weights * centre).sum(axis=1)[:, None], unit)


def build_plain_integral(integrand: FactorIntegrand, grid: Grid) -> BlockIntegral:
    """Return the kernel's arguments, with every curve evaluated at every node of `grid`."""
    prior, scale = _compute_prior(integrand)
    log_table = _compute_item_table(integrand, scale, grid.nodes)
    return BlockIntegral(get_block_plan(integrand), log_table, prior, grid.nodes)


def compute_plain_loglik(integrand: FactorIntegrand, grid: Grid) -> np.ndarray:
    return build_plain_integral(integrand, grid).compute_loglik()


def choose_block_grid(integrand: FactorIntegrand, spacing: float) -> Grid:
    """Return `choose_grid` for the blocks' abilities, without interpolation."""
    weight, moments = integrand.model_data.plan.weight, _compute_block_moments(integrand)
    return choose_grid(partial(compute_plain_loglik, integrand), weight, *moments, spacing)


def get_block_plan(integrand: FactorIntegrand) -> BlockPlan:
    """Return the plan for a table with a row for each score and item."""
    item_blocks = integrand.distribution.factor_loadings.blocks.codes
    return get_segment_plan(
        integrand.model_data,
        (BlockPlan, *_get_block_key(integrand)),
        partial(_build_plan, integrand, item_blocks, integrand.measurement.score_count),
    )


def get_segment_responses(integrand: FactorIntegrand) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (start, item, score) of every pattern's segment of every block, in that order."""
    model_data, blocks = integrand.model_data, integrand.distribution.factor_loadings.blocks

    def sort_responses(responses: PatternResponses) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        (pattern, item, score), block_count = responses, len(blocks.first_items)
        keys = pattern * np.int64(block_count) + blocks.codes[item]
        order, lengths = (
            np.argsort(keys, kind="stable"),
            np.bincount(keys, minlength=len(model_data.plan.group) * block_count),
        )
        return np.cumulative_sum(lengths, include_initial=True), item[order], score[order]

    return get_segment_plan(model_data, (get_segment_responses, blocks.codes.tobytes()), sort_responses)


def _get_segments(integrand: FactorIntegrand) -> tuple[BlockPlan, dict[str, np.ndarray]]:
    """Return the plan for a table with a row for each segment, and the segments' response matrix."""
    model_data, blocks = integrand.model_data, integrand.distribution.factor_loadings.blocks

    def build_segments(_: PatternResponses) -> tuple[BlockPlan, dict[str, np.ndarray]]:
        start, item, score = get_segment_responses(integrand)
        segments = np.flatnonzero(lengths := np.diff(start))
        (pattern, block), indices = np.divmod(segments, len(blocks.first_items)), np.arange(len(segments))
        return (
            _build_plan(integrand, block, 1, (pattern, indices, 0 * indices)),
            build_response_matrix(
                model_data.data, len(segments), (indices.repeat(lengths[segments]), item, score)
            ),
        )

    return get_segment_plan(model_data, (SegmentGrid, *_get_block_key(integrand)), build_segments)


def _get_block_key(integrand: FactorIntegrand) -> tuple[bytes, bytes]:
    loadings = integrand.distribution.factor_loadings
    return loadings.blocks.codes.tobytes(), loadings.factor_mask[loadings.blocks.first_items].tobytes()


def _build_plan(
    integrand: FactorIntegrand, item_blocks: np.ndarray, score_count: int, responses: PatternResponses
) -> BlockPlan:
    model_data, distribution = integrand.model_data, integrand.distribution
    loadings, codes = distribution.factor_loadings, distribution.get_correlation_codes(model_data.covariates)
    # With unknown levels, the codes exceed the groups.
    group_count = len(codes) if codes is not model_data.covariates.group else len(distribution.design.groups)
    block_mask, shape = loadings.factor_mask[loadings.blocks.first_items], (score_count, group_count)
    return BlockPlan.from_patterns(model_data.plan, responses, item_blocks, block_mask, codes, shape)


def _compute_prior(integrand: FactorIntegrand) -> tuple[FactorPrior, BlockScale]:
    """Return the kernel's prior, which has centred means and standardised weights."""
    distribution, values = integrand.distribution, integrand.values
    loadings = distribution.factor_loadings
    mean, sd, correlation, _ = distribution.compute_factor_moments(values, integrand.model_data.covariates)
    weights = loadings.compute_weights(values)[loadings.blocks.first_items]
    mean, weights, scale = standardise_blocks(mean, sd, weights)
    return FactorPrior(mean, sd, correlation, weights), scale


def _compute_item_table(integrand: FactorIntegrand, scale: BlockScale, nodes: np.ndarray) -> np.ndarray:
    theta = scale.compute_abilities(nodes, integrand.distribution.factor_loadings.blocks.codes)
    return integrand.measurement.compute_item_log_table(integrand.values, theta)


def _compute_block_moments(integrand: FactorIntegrand) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and SDs of the blocks' abilities by covariate pattern, in the units of the nodes."""
    mean, sd, correlation, weights = _compute_prior(integrand)[0]
    loadings = sd[:, None] * weights
    codes = integrand.distribution.get_correlation_codes(integrand.model_data.covariates)
    return mean @ weights.T, np.sqrt(np.vecdot(loadings @ correlation[codes], loadings))
