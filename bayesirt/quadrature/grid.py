"""The quadrature grid of abilities, and the selection of its size."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from numbers import Integral
from typing import Any, Self

import numpy as np

from bayesirt._backend.simd import VECTOR_WIDTH
from bayesirt.data import Responses
from bayesirt.errors import ModelError
from bayesirt.latent import ContinuousDistribution
from bayesirt.parameters import GraphDeclaration
from bayesirt.quadrature.base import Integrand, NodeTable, Quadrature, SymbolicIntegrand, add_node_sum

MAX_NODES = 1024
_MAX_USER_NODES = 100_000
_HALF_WIDTHS_IN_SD = (5.0, 5.5, 6.0, 7.0, 8.0, 10.0)
_TOTAL_TOLERANCE = 0.01
_PERSON_TOLERANCE = 3e-4
_MIN_TRUNCATION_RATIO = 2
COARSENING_FACTOR = 1.3

type PatternLoglik = Callable[[Grid], np.ndarray]


@dataclass(frozen=True)
class Grid(Quadrature[ContinuousDistribution]):
    """Equally spaced quadrature nodes, over which ability is integrated out.

    By default a model chooses a grid that gives an accurate likelihood. Pass one as `grid` to fix it, for
    example to reproduce the results of another program.

    Parameters
    ----------
    lower, upper : float
        The first and the last node, on the ability scale.
    size : int
        The number of nodes, at least 2.

    See Also
    --------
    Fit.grid : The grid that a fit used.
    IRT : The argument `grid`.

    Examples
    --------
    >>> grid = birt.Grid(-6, 6, 61)
    >>> grid.spacing
    0.2
    >>> birt.IRT(birt.datasets.load("lsat"), grid=grid).fit("ml", seed=1).grid.size
    61
    """

    lower: float
    upper: float
    size: int

    def __post_init__(self) -> None:
        if not (
            -math.inf < self.lower < self.upper < math.inf
            and isinstance(self.size, Integral)
            and 1 < self.size <= _MAX_USER_NODES
        ):
            raise ModelError(
                f"{self} is invalid: `lower` and `upper` must be finite with `lower` < `upper`, "
                f"and `size` must be an integer from 2 to {_MAX_USER_NODES:,}."
            )

    @property
    def nodes(self) -> np.ndarray:
        """The abilities at the nodes, in increasing order."""
        return np.linspace(self.lower, self.upper, self.size)

    @property
    def spacing(self) -> float:
        """The distance between adjacent nodes."""
        return (self.upper - self.lower) / (self.size - 1)

    def halve_spacing(self) -> Grid:
        """Return the grid with half the spacing."""
        return _RefinedGrid(self.lower, self.upper, 2 * self.size - 1)

    def extend_range(self) -> Grid:
        """Return the grid extended at each end by a sixth of its nodes, at the same spacing."""
        extra_count = self.size // 6 + 1
        return _RefinedGrid(
            self.lower - extra_count * self.spacing,
            self.upper + extra_count * self.spacing,
            self.size + 2 * extra_count,
        )

    def scale_range(self, factor: float) -> Self:
        """Return the grid with its nodes multiplied by `factor`."""
        return replace(self, lower=factor * self.lower, upper=factor * self.upper)

    @property
    def node_count(self) -> int:
        return self.size

    def declare_inputs(self, declaration: GraphDeclaration, integrand: Integrand) -> None:
        declaration.inputs |= {"nodes": self.nodes, **integrand.model_data.graph_inputs}

    def add_likelihood(self, integrand: SymbolicIntegrand[ContinuousDistribution]) -> None:
        nodes = integrand.context.inputs["nodes"]
        log_weights = integrand.distribution.build_log_weights(integrand.latent, nodes)
        add_node_sum(integrand.context, integrand.build_log_table(nodes), log_weights)

    def compute_node_table(self, integrand: Integrand[ContinuousDistribution]) -> NodeTable:
        nodes, values = self.nodes, integrand.values
        log_weights = integrand.distribution.compute_log_weights(
            values, integrand.model_data.covariates, nodes
        )
        return NodeTable(nodes, integrand.measurement.compute_log_table(values, nodes), log_weights)

    def is_accurate(self, integrand: Integrand, tolerance_factor: float) -> bool:
        weight = integrand.model_data.plan.weight
        return is_grid_accurate(lambda grid: grid.compute_loglik(integrand), weight, self, tolerance_factor)

    def refine_nodes(self, integrand: Integrand, may_coarsen: bool = False) -> Grid:
        return choose_ability_grid(integrand, self.spacing * (COARSENING_FACTOR if may_coarsen else 1))

    def refine_for_scoring(self, integrand: Integrand, is_new_data: bool) -> Grid:
        needs_refinement = (
            is_new_data
            and integrand.model_data.data.n_responses
            and not self.is_accurate(integrand, tolerance_factor=10)
        )
        return (self.refine_nodes(integrand) if needs_refinement else self).halve_spacing().extend_range()

    def to_attributes(self) -> dict[str, Any]:
        return {"grid": [self.lower, self.upper, self.size]}

    def restore_from_attributes(self, attributes: Mapping[Any, Any], integrand: Integrand) -> Grid:
        return read_grid(attributes)


class _RefinedGrid(Grid):
    """A grid exempt from `_MAX_USER_NODES`, as diagnostics and scoring refine user-supplied grids."""

    def __post_init__(self) -> None:
        pass


def read_grid(attributes: Mapping[Any, Any]) -> Grid:
    """Invert `Grid.to_attributes`."""
    lower, upper, size = attributes["grid"]
    return Grid(float(lower), float(upper), int(size))


def build_default_grid(data: Responses) -> Grid:
    """Return an initial grid for a standard normal ability, with a spacing that follows the test's length."""
    # Further categories add little information.
    step_count = np.diff(data.cells.start).max(initial=0) * np.mean(np.minimum(data.max_score, 6) ** 1.5)
    spacing = min(0.45, 1.2 / np.sqrt(1 + step_count / 4))
    return Grid(-5.5, 5.5, int(np.ceil(11 / spacing / 8)) * 8)


def choose_ability_grid(integrand: Integrand, spacing: float) -> Grid:
    """Return `choose_grid` for the distribution and the responses of `integrand`."""
    model_data = integrand.model_data
    mean, sd = integrand.distribution.compute_moments(integrand.values, model_data.covariates)
    return choose_grid(lambda grid: grid.compute_loglik(integrand), model_data.plan.weight, mean, sd, spacing)


@np.errstate(invalid="ignore")
def choose_grid(
    loglik: PatternLoglik, weight: np.ndarray, mean: np.ndarray, sd: np.ndarray, spacing: float
) -> Grid:
    """Return the smallest grid, of about `spacing` or finer, that agrees with a wider and a finer one.

    It covers normal populations with the given `mean` and `sd`, and has at most `MAX_NODES` nodes.
    """
    loglik = cache(loglik)
    for half_width in _HALF_WIDTHS_IN_SD:
        lower, upper = float(np.min(mean - half_width * sd)), float(np.max(mean + half_width * sd))
        grid = Grid(lower, upper, _round_to_vector_width((upper - lower) / spacing))
        while grid.size < MAX_NODES and not is_within_tolerance(
            loglik(grid), loglik(grid.halve_spacing()), weight
        ):
            # Denser nodes cannot correct a narrow posterior that the range truncates.
            spacing_error, range_error = (
                np.abs(loglik(other) - loglik(grid)).max()
                for other in (grid.halve_spacing(), grid.extend_range())
            )
            if range_error > _MIN_TRUNCATION_RATIO * spacing_error and half_width < _HALF_WIDTHS_IN_SD[-1]:
                break
            grid = Grid(lower, upper, _round_to_vector_width(grid.size * 1.15))
        if is_within_tolerance(loglik(grid), loglik(grid.extend_range()), weight):
            break
        spacing = (upper - lower) / (grid.size - VECTOR_WIDTH / 2)
    return grid


def is_grid_accurate(loglik: PatternLoglik, weight: np.ndarray, grid: Grid, tolerance_factor: float) -> bool:
    """Return whether a wider and finer grid agrees with `grid` within `tolerance_factor` × the tolerance."""
    return is_within_tolerance(
        loglik(grid), loglik(grid.extend_range().halve_spacing()), weight, tolerance_factor
    )


@np.errstate(invalid="ignore")
def is_within_tolerance(
    coarse: np.ndarray, fine: np.ndarray, weight: np.ndarray, tolerance_factor: float = 1.0
) -> bool:
    """Return whether two rules' log-likelihoods by pattern agree. Infinite ones do not."""
    # The total alone is insufficient, as the patterns' errors can cancel.
    error = (coarse - fine) / tolerance_factor
    rms_error = math.sqrt(np.average(error**2, weights=weight))
    return bool(abs(np.sum(weight * error)) <= _TOTAL_TOLERANCE and rms_error <= _PERSON_TOLERANCE)


def _round_to_vector_width(size: float) -> int:
    return min(max(math.ceil(size / VECTOR_WIDTH), 2) * VECTOR_WIDTH, MAX_NODES)
