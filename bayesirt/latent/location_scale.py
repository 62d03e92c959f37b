"""The mean and SD of ability, by group and with fixed and random effects."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from bayesirt.aliases import Label
from bayesirt.errors import ModelError, format_labels
from bayesirt.latent.base import ContinuousDistribution, LatentDraw
from bayesirt.latent.person_design import CovariatePatterns, PersonDesign
from bayesirt.latent.predicted import PredictedDistribution
from bayesirt.measurement import MeasurementModel
from bayesirt.parameters import (
    PARAMETER_SPECS,
    Effects,
    Independent,
    ParameterSpec,
    Prior,
    ReportedVariable,
    Values,
)
from bayesirt.parameters.integrated_effects import PERSON_TARGETS
from bayesirt.parameters.settings import broadcast_to_labels
from bayesirt.parameters.specs import build_sd_spec


@dataclass(frozen=True, eq=False)
class LocationScale(PredictedDistribution, ContinuousDistribution):
    """θ = mean[group] + effects on "mean" + sd[group]·exp(effects on "sd")·residual.

    A subclass defines the residual, which has mean 0 and SD 1. If the parameter `sd` has another name, the
    variable "sd" is reported too, and includes the variance of the random effects on the mean.
    """

    #: The value of the argument `distribution` that selects the class.
    name: ClassVar[str]
    #: The parameters of the residual's shape.
    shape_specs: ClassVar[Mapping[str, ParameterSpec]] = {}

    design: PersonDesign
    mean: Independent
    sd: Independent
    effects: Effects = field(default_factory=Effects)

    @classmethod
    def from_settings(
        cls,
        design: PersonDesign,
        effects: Effects,
        reference: Label,
        reference_values: Mapping[str, float],
        fixed: Mapping[str, Any],
        priors: Mapping[str, Prior],
        scale: float = 1.0,
    ) -> Self:
        """`reference_values` has the reference group's mean and SD (NaN if free). `fixed` overrides it.

        `scale` is the typical SD.
        """
        labels, parameters = design.labels, []
        for name, spec in zip(PERSON_TARGETS, (PARAMETER_SPECS["mean"], build_sd_spec(scale)), strict=True):
            values = np.full(len(labels), np.nan)
            values[design.get_reference_index(reference)] = reference_values[name]
            if name in fixed:
                values = broadcast_to_labels(name, fixed[name], labels, "group", values)
            parameters.append(Independent.from_spec(name, spec, priors, values, labels))
        mean, sd = parameters
        if (is_invalid := sd.fixed_values <= 0).any():
            raise ModelError(
                f"The sd given for groups {format_labels(labels[is_invalid])} must be above zero."
            )
        return cls(design, mean, sd, effects, **cls.build_shape_parameters(fixed, priors))

    @classmethod
    def build_shape_parameters(
        cls, fixed: Mapping[str, Any], priors: Mapping[str, Prior]
    ) -> dict[str, Independent]:
        """Return the fields that a subclass adds."""
        return {}

    @property
    def parameters(self) -> dict[str, Independent]:
        return {self.mean.name: self.mean, self.sd.name: self.sd}

    def with_fixed_sd(self, sd: np.ndarray) -> Self:
        return replace(self, sd=replace(self.sd, fixed_values=sd))

    def describe_variables(self, measurement: MeasurementModel) -> dict[str, ReportedVariable]:
        components = [self.sd, *(term.sd for term in self._random_terms)]
        total_sd = replace(self.sd.describe_variable(), is_free=any(sd.free_count for sd in components))
        return {
            "mean": self.mean.describe_variable(),
            "sd": total_sd,
            self.sd.name: self.sd.describe_variable(),
        }

    def derive_variables(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if self.sd.name == "sd":
            return {}
        effect_variance = sum(values[term.sd.name] ** 2 for term in self._random_terms)
        return {"sd": (values[self.sd.name] ** 2 + effect_variance) ** 0.5}

    def compute_moments(self, values: Values, covariates: CovariatePatterns) -> tuple[np.ndarray, np.ndarray]:
        mean, sd = self.compute_pattern_values(values, covariates)
        return (
            mean,
            sd
            if covariates.integrated_effects is None
            else covariates.integrated_effects.compute_sd(values, sd),
        )

    def compute_moments_by_source(
        self, values: Values, covariates: CovariatePatterns
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As `compute_moments`, with the SD split into the residual's and that of unknown levels' effects."""
        mean, sd = self.compute_moments(values, covariates)
        effect_sd = np.zeros(len(mean))
        if covariates.integrated_effects is not None:
            effect_sd = covariates.integrated_effects.compute_sd(values, effect_sd)
        return mean, np.sqrt(sd**2 - effect_sd**2), effect_sd

    def draw_persons(
        self, values: Values, covariates: CovariatePatterns, rng: np.random.Generator
    ) -> LatentDraw:
        mean, sd, effect_sd = (
            x[covariates.codes] for x in self.compute_moments_by_source(values, covariates)
        )
        abilities = mean + sd * self.draw_residuals(values, len(mean), rng)
        if effect_sd.any():
            abilities += rng.normal(0, effect_sd)
        return LatentDraw(abilities, true_values={"true_ability": abilities})

    @abstractmethod
    def draw_residuals(self, values: Values, size: int, rng: np.random.Generator) -> np.ndarray: ...

    def format_description(self) -> Iterator[str]:
        columns, mean = self.design.columns, " + ".join(["mean", *self.effects.format_terms("mean")])
        groups = f" by {', '.join(map(str, columns))} ({len(self.design.groups)} groups)" * bool(columns)
        yield f"θ ~ {type(self).__name__}({mean}, {self.sd.name}){groups}"
        yield from (parameter.format_prior() for parameter in self.parameters.values())
