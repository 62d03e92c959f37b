"""Integration over several abilities by expectation propagation, with its error measured and corrected."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayesirt.data import Responses
from bayesirt.latent import ModelData
from bayesirt.latent.multivariate_normal import MultivariateNormal
from bayesirt.likelihood.block_integral import BlockIntegral
from bayesirt.likelihood.expectation_propagation import PropagationLikelihood
from bayesirt.likelihood.importance_sampling import MAX_SAMPLE_COUNT, SampledErrors
from bayesirt.measurement.factor_loadings import FactorLoadings
from bayesirt.parameters import GraphDeclaration, Tensor
from bayesirt.quadrature.base import Quadrature, SymbolicIntegrand
from bayesirt.quadrature.block_grid import (
    FactorIntegrand,
    SegmentGrid,
    build_plain_integral,
    choose_block_grid,
    compute_plain_loglik,
    get_block_plan,
    standardise_blocks,
)
from bayesirt.quadrature.error_expansion import ErrorExpansion
from bayesirt.quadrature.grid import Grid, is_grid_accurate
from bayesirt.quadrature.segments import MAX_TOTAL_ERROR

DEFAULT_SAMPLE_COUNT = 256
# Samples are added until the total log-likelihood has this standard error, or they cost this many
# evaluations.
_TARGET_ERROR, _MAX_EVALUATION_COUNT = 0.12, 6e8
# The distance, in standard errors, within which the correction at one point also holds at another.
_MAX_CENTRE_DISTANCE = 0.5
# With more items, the squared distance may grow in proportion, as the optimiser's tolerance does.
_CENTRE_ITEM_COUNT = 500
_MAX_SPACING = 0.45


class Correction(NamedTuple):
    """The sampled `errors` of `integral`, which is at the point `arguments` of the `ErrorExpansion`."""

    integral: BlockIntegral
    arguments: np.ndarray
    errors: SampledErrors

    @property
    def standard_error(self) -> float:
        """The sampling error of the corrected total log-likelihood."""
        return float(np.linalg.norm(self.weight * self.errors.loglik_error))

    @property
    def weight(self) -> np.ndarray:
        return self.integral.plan.weight[self.integral.plan.slots]


@dataclass(frozen=True, eq=False)
class ExpectationPropagation(Quadrature[MultivariateNormal]):
    """Each block of items is summed on `grid`, in units of the block's ability over all persons.

    The error at `centre` is measured by importance sampling. The graph adds its expansion, which moves
    the optimum to that of the exact likelihood. Results by person add it as a constant.
    """

    grid: Grid
    #: The minimum number of samples for each person.
    sample_count: int = DEFAULT_SAMPLE_COUNT
    centre: FactorIntegrand | None = field(default=None, repr=False)
    #: Points near `centre`, in whose directions the error's curvature is corrected too.
    probes: Sequence[FactorIntegrand] = field(default=(), repr=False)
    _expansions: WeakKeyDictionary[ModelData, ErrorExpansion] = field(
        default_factory=WeakKeyDictionary, init=False, repr=False
    )
    _corrections: WeakKeyDictionary[ModelData, Correction] = field(
        default_factory=WeakKeyDictionary, init=False, repr=False
    )

    @classmethod
    def from_data(
        cls, data: Responses, loadings: FactorLoadings, min_sample_count: int | None = None
    ) -> Self:
        """Return the initial rule, which interpolates if the persons answer many items of each block."""
        grid = SegmentGrid.create_for_long_test(data, len(loadings.blocks.first_items))
        return cls(grid, max(int(min_sample_count or 0), DEFAULT_SAMPLE_COUNT))

    @property
    def node_count(self) -> int:
        return self.grid.size

    def declare_inputs(self, declaration: GraphDeclaration, integrand: FactorIntegrand) -> None:
        grid, blocks = self.grid, integrand.distribution.factor_loadings.blocks
        if isinstance(grid, SegmentGrid):
            grid.declare_sum_inputs(declaration, integrand)
            declaration.add_inputs("blocks", item_count=np.array(len(blocks.codes), float))
            table_size = len(declaration.inputs["plan.factors"]) * len(declaration.inputs["spline.weights"])
        else:
            declaration.add_inputs("plan", **get_block_plan(integrand).arrays)
            table_size = integrand.measurement.score_count * len(blocks.codes) * grid.size
        declaration.add_inputs("blocks", nodes=grid.nodes, **blocks._asdict())
        if self.centre is None:
            factor_count, covariate_count, group_count = declaration.inputs["plan.sizes"]
            size = factor_count * (2 * covariate_count + group_count * factor_count + len(blocks.first_items))
            zeros = np.zeros(table_size + size)
            term = ErrorExpansion.from_gradient(zeros, 0.0, zeros)
        else:
            term = self._get_expansion(integrand.model_data)
        declaration.add_inputs("correction", **term._asdict())

    def add_likelihood(self, integrand: SymbolicIntegrand[MultivariateNormal]) -> None:
        context, latent = integrand.context, integrand.latent
        inputs = context.get_inputs("blocks")
        weights = integrand.items.variables["weights"][inputs["first_items"]]
        mean, sd = (latent[f"pattern.{name}"].reshape((-1, weights.shape[1])) for name in ("mean", "sd"))
        mean, weights, scale = standardise_blocks(mean, sd, weights)

        def build_table(source: SymbolicIntegrand, nodes: Tensor) -> Tensor:
            is_steep = nodes is context.inputs.get("steep.knots")
            codes = inputs["codes"][context.inputs["steep.items"]] if is_steep else inputs["codes"]
            theta = scale.compute_abilities(nodes, codes)
            return source.measurement.build_item_log_table(context, source.items, theta)

        if isinstance(self.grid, SegmentGrid):
            sums = self.grid.build_knot_sums(integrand, build_table)[1]
            log_table, table_argument = sums @ context.inputs["spline.weights"], sums / inputs["item_count"]
            barrier = self.grid.build_barrier(integrand, scale.unit[:, 0][inputs["codes"]])
        else:
            log_table = table_argument = build_table(integrand, inputs["nodes"])
            barrier = pt.zeros(())
        prior = pt.concatenate([x.ravel() for x in (mean, sd, latent["correlation_matrix"], weights)])[None]
        node = PropagationLikelihood().make_node(
            log_table, prior, inputs["nodes"], *context.get_inputs("plan").values()
        )
        correction = ErrorExpansion(**context.get_inputs("correction")).evaluate_at(
            _flatten_arguments(table_argument, prior, pt)
        )
        pm.Potential("responses", node.outputs[0] + correction - barrier)

    def build_integral(self, integrand: FactorIntegrand) -> BlockIntegral:
        """Return the kernel's arguments, whose prior has centred means and standardised weights."""
        return self._build_arguments(integrand)[0]

    def get_correction(self, model_data: ModelData) -> Correction:
        """Return the errors at `centre` for the persons of `model_data`."""
        assert self.centre is not None
        if model_data not in self._corrections:
            self._corrections[model_data] = self._sample_errors(replace(self.centre, model_data=model_data))
        return self._corrections[model_data]

    def compute_loglik(self, integrand: FactorIntegrand) -> np.ndarray:
        loglik = self.build_integral(integrand).compute_loglik()
        return loglik + (
            0 if self.centre is None else self.get_correction(integrand.model_data).errors.loglik
        )

    def compute_standardised_posterior(self, integrand: FactorIntegrand) -> tuple[np.ndarray, np.ndarray]:
        """Return by response pattern the posterior mean and covariance matrix of (factor − mean)/sd."""
        mean, covariance, _ = self.build_integral(integrand).compute_posterior()
        if self.centre is None:
            return mean, covariance
        errors = self.get_correction(integrand.model_data).errors
        return mean + errors.mean, covariance + errors.covariance

    def locate_pattern_weights(self, integrand: FactorIntegrand) -> tuple[str, np.ndarray]:
        return "plan.weight", self.build_integral(integrand).plan.slots

    def compute_posterior_moments(self, integrand: FactorIntegrand) -> np.ndarray:
        distribution, covariates = integrand.distribution, integrand.model_data.covariates
        z, covariance = self.compute_standardised_posterior(integrand)
        codes = integrand.model_data.plan.group
        mean, sd = (x[codes] for x in distribution.compute_moments(integrand.values, covariates))
        mean, variance = mean + sd * z, sd**2 * np.diagonal(covariance, axis1=1, axis2=2)
        if distribution.loading:
            coefficients, residual = (
                x[codes] for x in distribution.regress_higher_order_factor(integrand.values, covariates)
            )
            mean = np.column_stack([np.vecdot(coefficients, z), mean])
            variance = np.column_stack(
                [residual + np.vecdot(coefficients, np.matvec(covariance, coefficients)), variance]
            )
        return np.stack([mean, variance + mean**2])

    def is_accurate(self, integrand: FactorIntegrand, tolerance_factor: float) -> bool:
        return self.centre is not None and self._is_grid_accurate(integrand, tolerance_factor)

    def move_centre(self, integrand: FactorIntegrand | None) -> Self:
        return replace(self, centre=integrand, probes=())

    def is_centred(self, integrand: FactorIntegrand) -> bool:
        if self.centre is None or self.centre.measurement is not integrand.measurement:
            return False
        current, previous = (self.build_integral(x).compute_loglik() for x in (integrand, self.centre))
        # The persons' squared changes in log-likelihood sum to the squared distance in standard errors.
        squared_distance = integrand.model_data.plan.weight @ (current - previous) ** 2
        item_factor = max(integrand.model_data.data.n_items / _CENTRE_ITEM_COUNT, 1)
        return bool(squared_distance < item_factor * _MAX_CENTRE_DISTANCE**2)

    def refine_nodes(self, integrand: FactorIntegrand, may_coarsen: bool = False) -> Self:
        """`may_coarsen` also means that `integrand` is near the optimum, and may become the centre."""
        if not may_coarsen:
            return replace(self, grid=self._choose_grid(integrand, may_coarsen))
        if self.is_centred(integrand) and self._is_grid_accurate(integrand, 1):
            return self
        return replace(self, grid=self._choose_grid(integrand, may_coarsen), centre=integrand, probes=())

    def refine_for_scoring(self, integrand: FactorIntegrand, is_new_data: bool) -> Self:
        rule = self
        if (
            is_new_data
            and integrand.model_data.data.n_responses
            and not self._is_grid_accurate(integrand, 10)
        ):
            rule = self.refine_nodes(integrand)
        return replace(
            rule, grid=rule.grid.halve_spacing().extend_range(), sample_count=4 * self.sample_count
        )

    def check_draws(self, integrands: Sequence[FactorIntegrand]) -> list[str]:
        if self.centre is None:
            return []
        term, residuals = self._get_expansion(integrands[0].model_data), []
        # The draws share their random numbers, so most of the sampling error cancels.
        for correction in map(self._sample_errors, integrands):
            error = correction.weight @ correction.errors.loglik
            residuals.append(error - term.evaluate_at(correction.arguments))
        if (error_sd := np.std(residuals)) <= MAX_TOTAL_ERROR:
            return []
        return [
            f"The integration error of the log-likelihood varies by {error_sd:.1f} between draws, which "
            "distorts the posterior. Add items to the shortest dimensions, merge them, or use tighter priors."
        ]

    def to_attributes(self) -> dict[str, Any]:
        attributes = self.grid.to_attributes() | {"node_count": self.grid.size}
        attributes["block_grid"] = attributes.pop("grid")
        if self.centre is None or not self.centre.model_data.data.n_responses:
            return attributes
        correction = self.get_correction(self.centre.model_data)
        total = float(correction.weight @ correction.errors.loglik)
        return attributes | {"sample_count": self.sample_count, "loglik_correction": total}

    def summarise_loglik(self, integrand: FactorIntegrand, loglik: float) -> dict[str, float]:
        """Add samples until the total is accurate, which takes more than the estimates need."""
        if self.centre is None:
            return {"loglik": loglik}
        correction, sample_count = self.get_correction(integrand.model_data), self.sample_count
        integral, initial_total = correction.integral, correction.weight @ correction.errors.loglik
        segment_count = (
            np.count_nonzero(np.diff(integral.plan.start)) * np.maximum(correction.weight, 1).mean()
        )
        max_exponent = math.floor(math.log2(min(_MAX_EVALUATION_COUNT / segment_count, MAX_SAMPLE_COUNT)))
        while correction.standard_error > _TARGET_ERROR and sample_count < 2**max_exponent:
            # In a few dimensions, the error falls about as the sample count to the power -3/4.
            required = sample_count * (correction.standard_error / _TARGET_ERROR) ** (4 / 3)
            sample_count = 2 ** min(math.ceil(math.log2(required)), max_exponent)
            correction = correction._replace(errors=integral.estimate_errors(sample_count))
        change = float(correction.weight @ correction.errors.loglik - initial_total)
        return {"loglik": loglik + change, "loglik_error": correction.standard_error}

    def restore_from_attributes(self, attributes: Mapping[Any, Any], integrand: FactorIntegrand) -> Self:
        if "block_grid" in attributes:
            grid = SegmentGrid.from_attributes({**attributes, "grid": attributes["block_grid"]})
            return replace(self, grid=grid, centre=integrand)
        # A fit in format 1 was summed over a lattice.
        rule = replace(self, centre=integrand)
        return rule.refine_nodes(integrand) if integrand.model_data.data.n_responses else rule

    def _get_expansion(self, model_data: ModelData) -> ErrorExpansion:
        if model_data not in self._expansions:
            centre = self.get_correction(model_data)
            value = centre.weight @ centre.errors.loglik
            expansion = ErrorExpansion.from_gradient(centre.arguments, value, self._compute_gradient(centre))
            for probe in self.probes:
                correction = self.move_centre(probe).get_correction(model_data)
                expansion = expansion.add_secant(correction.arguments, self._compute_gradient(correction))
            self._expansions[model_data] = expansion
        return self._expansions[model_data]

    def _build_arguments(self, integrand: FactorIntegrand) -> tuple[BlockIntegral, np.ndarray]:
        """Return the integral, and the table among the arguments of the `ErrorExpansion`."""
        if not isinstance(grid := self.grid, SegmentGrid):
            integral = build_plain_integral(integrand, grid)
            return integral, integral.log_table
        # The expansion saturates at a change that is large for one item, so the sums are scaled.
        sums, item_count = grid.sum_at_knots(integrand), integrand.model_data.data.n_items
        return grid.build_integral(integrand, sums, grid), np.hstack(sums) / item_count

    def _sample_errors(self, integrand: FactorIntegrand) -> Correction:
        integral, table = self._build_arguments(integrand)
        arguments = _flatten_arguments(table, integral.prior.flatten_arrays(), np)
        return Correction(integral, arguments, integral.estimate_errors(self.sample_count))

    def _compute_gradient(self, correction: Correction) -> np.ndarray:
        """Return the gradient of the total error in `correction.arguments`."""
        assert self.centre is not None
        gradient = correction.errors.table_gradient
        if isinstance(self.grid, SegmentGrid):
            weights = self.grid.build_interpolation(self.centre.measurement, self.grid.nodes)
            gradient = gradient @ weights * self.centre.model_data.data.n_items
        return _flatten_arguments(gradient, correction.errors.prior_gradient, np)

    def _is_grid_accurate(self, integrand: FactorIntegrand, tolerance_factor: float) -> bool:
        if isinstance(self.grid, SegmentGrid):
            return self.grid.is_accurate(integrand, tolerance_factor)
        weight = integrand.model_data.plan.weight
        return is_grid_accurate(partial(compute_plain_loglik, integrand), weight, self.grid, tolerance_factor)

    def _choose_grid(self, integrand: FactorIntegrand, may_coarsen: bool) -> Grid:
        if isinstance(self.grid, SegmentGrid):
            return self.grid.refine_nodes(integrand, may_coarsen)
        return choose_block_grid(integrand, _MAX_SPACING if may_coarsen else self.grid.spacing)


def _flatten_arguments(log_table: Any, prior: Any, xp: Any) -> Any:
    """`xp` is NumPy or `pytensor.tensor`."""
    return xp.concatenate([log_table.ravel(), prior.ravel()])
