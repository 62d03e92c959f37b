"""A distribution of ability whose shape is estimated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pytensor.tensor as pt
from scipy import linalg

from bayesirt.latent.base import NormalWeights
from bayesirt.latent.location_scale import LocationScale
from bayesirt.latent.model_data import ModelData
from bayesirt.latent.person_design import CovariatePatterns
from bayesirt.latent.spline_basis import IS_ODD_TERM, POINTS, TERM_LABELS, TERM_POLYNOMIALS, evaluate_terms
from bayesirt.likelihood.splines import compute_spline_weights
from bayesirt.measurement import ItemTensors, MeasurementModel
from bayesirt.parameters import (
    GraphContext,
    GraphDeclaration,
    Independent,
    ParameterSpec,
    Prior,
    ReportedVariable,
    Tensor,
    Tensors,
    Values,
)
from bayesirt.parameters.settings import broadcast_to_labels

SPLINE_PRIOR_SD = 1.0
SPLINE_SPEC = ParameterSpec(
    Prior("Normal", mu=0, sigma=SPLINE_PRIOR_SD), 0.0, optimizer_bounds=(-30, 30), reflection_point=0.0
)
_TERMS_AT_POINTS = evaluate_terms(POINTS)
_SIMULATION_POINTS = np.linspace(POINTS[0], POINTS[-1], 4001)


@dataclass(frozen=True, eq=False)
class ShapeMoments[T: (np.ndarray, Tensor)]:
    """The moments of u, as numbers or tensors. `kurtosis` is 0 for a normal."""

    mean: T
    sd: T
    skewness: T
    kurtosis: T

    def locate_base_normal(self, mean: T, sd: T) -> tuple[T, T]:
        """Return the a and b for which a + b·u has this `mean` and `sd`."""
        return mean - self.mean * sd / self.sd, sd / self.sd


def compute_shape_moments[T: (np.ndarray, Tensor)](
    coefficients: T, exp: Callable[..., Any] = np.exp
) -> ShapeMoments[T]:
    """Accepts an array or a tensor, with the `exp` of its library."""
    density = exp((coefficients[None] * _TERMS_AT_POINTS).sum(axis=1) - POINTS**2 / 2)
    mass = density / density.sum()
    mean = (mass * POINTS).sum()
    # PyTensor rewrites higher integer powers to an Op that NumPy graphs evaluate element by element.
    deviation = -mean + POINTS
    terms = mass * deviation**2
    variance, third, fourth = terms.sum(), (terms * deviation).sum(), (terms * deviation**2).sum()
    return ShapeMoments(mean, variance**0.5, third / variance**1.5, fourth / variance**2 - 3)


@dataclass(frozen=True, eq=False)
class LogSpline(LocationScale):
    """The residual is u, standardised, where log p(u) = −u²/2 + Σ spline[k]·term_k(u) + constant.

    All persons share the shape. The terms are bounded, so the tails are those of a normal.
    """

    name: ClassVar[str] = "spline"
    shape_specs: ClassVar[Mapping[str, ParameterSpec]] = {"spline": SPLINE_SPEC}

    spline: Independent = field(kw_only=True)

    @classmethod
    def build_shape_parameters(
        cls, fixed: Mapping[str, Any], priors: Mapping[str, Prior]
    ) -> dict[str, Independent]:
        values = broadcast_to_labels("spline", fixed.get("spline"), TERM_LABELS, "term")
        return {"spline": Independent.from_spec("spline", SPLINE_SPEC, priors, values, TERM_LABELS)}

    @property
    def parameters(self) -> dict[str, Independent]:
        return super().parameters | {"spline": self.spline}

    def describe_variables(self, measurement: MeasurementModel) -> dict[str, ReportedVariable]:
        by_group = ReportedVariable(self.design.labels, bool(self.spline.free_count))
        return super().describe_variables(measurement) | {
            "skewness": replace(by_group, reflection_point=0.0),
            "kurtosis": replace(by_group, support=(-2, np.inf)),
            "spline": replace(
                self.spline.describe_variable(), reflection_point=np.where(IS_ODD_TERM, 0.0, np.nan)
            ),
        }

    def declare_inputs(self, declaration: GraphDeclaration, model_data: ModelData) -> None:
        super().declare_inputs(declaration, model_data)
        self.spline.declare_inputs(declaration, declaration.start.values.get("spline"))

    def add_variables(
        self, context: GraphContext, model_data: ModelData, items: ItemTensors
    ) -> dict[str, Tensor]:
        tensors = super().add_variables(context, model_data, items)
        moments = compute_shape_moments(tensors["spline"], pt.exp)
        mean, sd = moments.locate_base_normal(tensors["pattern.mean"], tensors["pattern.sd"])
        return tensors | {
            "skewness": pt.full_like(tensors["mean"], moments.skewness),
            "kurtosis": pt.full_like(tensors["mean"], moments.kurtosis),
            "base_normal.mean": mean,
            "base_normal.sd": sd,
        }

    def get_intermediate_size(self, model_data: ModelData) -> int:
        return _TERMS_AT_POINTS.size

    def build_log_weights(self, tensors: Tensors, nodes: Tensor) -> NormalWeights:
        polynomials = (tensors["spline"] * TERM_POLYNOMIALS).sum(axis=-1)
        return NormalWeights(nodes, tensors["base_normal.mean"], tensors["base_normal.sd"], polynomials)

    def compute_log_weights(
        self, values: Values, covariates: CovariatePatterns, nodes: np.ndarray
    ) -> np.ndarray:
        mean, sd, effect_sd = self.compute_moments_by_source(values, covariates)
        mean, sd = compute_shape_moments(values["spline"]).locate_base_normal(mean, sd)
        log_weights, weights = compute_spline_weights(nodes, mean, sd, TERM_POLYNOMIALS @ values["spline"])
        # The effect of an unknown level is normal, and is convolved with the residual.
        for kernel_sd in np.unique(effect_sd[effect_sd > 0]):
            rows = effect_sd == kernel_sd
            mass = weights[rows] @ linalg.toeplitz(np.exp(-0.5 * ((nodes - nodes[0]) / kernel_sd) ** 2))
            log_weights[rows] = np.log(np.maximum(mass / mass.sum(axis=1, keepdims=True), 1e-300))
        return log_weights

    def draw_residuals(self, values: Values, size: int, rng: np.random.Generator) -> np.ndarray:
        moments, points = compute_shape_moments(values["spline"]), _SIMULATION_POINTS
        density = np.exp(evaluate_terms(points) @ values["spline"] - points**2 / 2)
        cdf = (density.cumsum() - density / 2) / density.sum()
        return (np.interp(rng.random(size), cdf, points) - moments.mean) / moments.sd
