"""The distribution of one ability on several occasions: unrestricted, or with linear growth."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from scipy import sparse

from bayesirt.errors import ModelError, format_labels
from bayesirt.labels import join_labels
from bayesirt.latent.factor_structures import FACTOR_SPECS, GroupedLabels, list_pairs
from bayesirt.latent.model_data import ModelData
from bayesirt.latent.multivariate_normal import MultivariateNormal
from bayesirt.measurement import MeasurementModel
from bayesirt.parameters import (
    GraphContext,
    GraphDeclaration,
    Independent,
    Prior,
    ReportedVariable,
    Tensor,
    Values,
)
from bayesirt.parameters.correlations import Correlations
from bayesirt.parameters.integrated_effects import build_known_design

#: A person's line at the first occasion, and its change until the last. Neither depends on the unit of time.
GROWTH_FACTORS = pd.Index(["initial", "change"], name="growth_factor")
#: The variable with the effect of each predictor on each occasion, which linear growth implies.
OCCASION_COEFFICIENT = "occasion_coefficient"
GROWTH_SPECS = {
    "growth_mean": FACTOR_SPECS["mean"],
    "growth_sd": FACTOR_SPECS["sd"],
    "growth_correlation": FACTOR_SPECS["correlation"],
    "residual_sd": replace(FACTOR_SPECS["sd"], prior=Prior("Gamma", alpha=2, beta=3), start=0.5),
}


@dataclass(frozen=True, eq=False)
class OccasionNormal(MultivariateNormal):
    """The dimensions are occasions, in chronological order, which shared items link to one scale."""

    def resolve_symmetry(
        self, measurement: MeasurementModel, draws: Values, reference: Values | None
    ) -> Values:
        """No occasion can be reflected alone. The model reflects the whole scale."""
        return draws

    def format_description(self) -> Iterator[str]:
        columns = self.design.columns
        groups = f" by {', '.join(map(str, columns))} ({len(self.design.groups)} groups)" * bool(columns)
        yield f"Occasions, with equal parameters for a shared item: {', '.join(map(str, self.dimensions))}"
        yield self._format_equation(" + effects" * bool(self._fixed_terms)) + groups
        for name, parameter in self.parameters.items():
            if not isinstance(parameter, Correlations):
                yield parameter.format_prior()
            else:
                yield (
                    f"  (1 + {name})/2 ~ {parameter.prior}" if parameter.free_count else f"  {name} is fixed"
                )

    def _format_equation(self, effects: str) -> str:
        return f"θ ~ Normal(mean{effects}, sd), with correlations between the occasions"


@dataclass(frozen=True, eq=False)
class LinearGrowth(OccasionNormal):
    """θ = initial + change·progress + residual. The effects apply to `GROWTH_FACTORS`.

    `mean`, `sd` and `correlation` are functions of `growth_parameters`, and only label the reported values.
    The first occasion's entries have the fixed values of the factor "initial", which identify the scale.
    """

    growth_parameters: Mapping[str, Independent] = field(kw_only=True)
    #: By occasion.
    times: np.ndarray = field(kw_only=True)

    @classmethod
    def from_occasions(
        cls, base: OccasionNormal, times: np.ndarray, fixed: Mapping[str, Any], priors: Mapping[str, Prior]
    ) -> Self:
        """The factor "initial" has the default mean and SD of the first occasion of `base`."""
        parameters: dict[str, Independent] = {}
        attributes = {entry.name: getattr(base, entry.name) for entry in fields(base)}
        for name, spec in GROWTH_SPECS.items():
            grouped = _list_labels(name, base)
            # Two occasions have three moments of second order, which the growth factors exhaust.
            defaults = np.full(
                len(grouped.labels), 0.0 if (name, len(times)) == ("residual_sd", 2) else np.nan
            )
            if (moment := name.removeprefix("growth_")) in ("mean", "sd"):
                defaults[::2] = attributes[moment].fixed_values[:: len(times)]
            values = grouped.read_fixed_values(name, fixed.get(name, {}), defaults)
            if name.endswith("sd") and (is_invalid := (values <= 0) & (values != defaults)).any():
                labels = format_labels(grouped.labels[is_invalid])
                raise ModelError(f"The fixed {name} of {labels} must be above zero.")
            if moment in ("mean", "sd"):
                by_occasion = np.full(len(base.mean.labels), np.nan)
                by_occasion[:: len(times)] = values[::2]
                attributes[moment] = replace(attributes[moment], fixed_values=by_occasion)
            spec = spec if moment == "mean" else replace(spec, support=spec.optimizer_bounds)
            build = Correlations.from_correlations if moment == "correlation" else Independent.from_spec
            parameters[name] = build(name, spec, priors, values, grouped.labels)
        return cls(**attributes, growth_parameters=parameters, times=times)

    @property
    def parameters(self) -> dict[str, Independent]:
        return dict(self.growth_parameters)

    @property
    def progress(self) -> np.ndarray:
        """`times`, scaled to run from 0 to 1."""
        return (self.times - self.times[0]) / np.ptp(self.times)

    def get_moment_parameter(self, name: str) -> Independent:
        return self.mean if name == "mean" else self.sd

    def describe_variables(self, measurement: MeasurementModel) -> dict[str, ReportedVariable]:
        is_free = {name: bool(parameter.free_count) for name, parameter in self.growth_parameters.items()}
        has_free_mean = is_free.pop("growth_mean")
        base = OccasionNormal(**{entry.name: getattr(self, entry.name) for entry in fields(OccasionNormal)})
        variables = {
            name: replace(variable, is_free=has_free_mean if name == "mean" else any(is_free.values()))
            for name, variable in base.describe_variables(measurement).items()
        }
        for name, parameter in self.growth_parameters.items():
            variable = replace(parameter.describe_variable(), index=_list_labels(name, self).index)
            variables[name] = replace(variable, support=(0, np.inf)) if name.endswith("sd") else variable
        if (terms := self._fixed_terms) and (coding := terms[0].coding):
            labels = pd.MultiIndex.from_product(
                [self.dimensions, coding.labels], names=["dimension", "predictor"]
            )
            variables[OCCASION_COEFFICIENT] = ReportedVariable(
                join_labels(labels.to_frame(index=False)).rename("dimension_predictor"),
                any(term.coefficients.free_count for term in terms),
                reflection_point=0.0,
                index=labels,
            )
        return variables

    def derive_variables(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if not (terms := self._fixed_terms):
            return {}
        basis = np.vander(self.progress, 2, increasing=True).T
        return {OCCASION_COEFFICIENT: values["coefficient"] @ np.kron(basis, np.eye(len(terms[0].scale)))}

    def declare_inputs(self, declaration: GraphDeclaration, model_data: ModelData) -> None:
        super().declare_inputs(declaration, model_data)
        for derived in filter(None, (self.mean, self.sd, self.correlation)):
            # These need the inputs of their predictors, but have no coordinates.
            declaration.initial_values.pop(derived.variable_name, None)
        for name, parameter in self.growth_parameters.items():
            parameter.declare_inputs(declaration, declaration.start.values.get(name))
        group, occasion = np.divmod(np.arange(len(self.mean.labels)), len(self.times))
        declaration.add_inputs(
            "growth", group=group, initial=2 * group, change=2 * group + 1, progress=self.progress[occasion]
        )

    def _derive_moments(self, context: GraphContext, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs, pairs = context.get_inputs("growth"), context.get_inputs("factors")
        initial, change, progress = inputs["initial"], inputs["change"], inputs["progress"]
        mean, sd = tensors["growth_mean"], tensors["growth_sd"]
        correlation = tensors["growth_correlation"][inputs["group"]]
        # Each occasion's loadings on two independent standard normal variables.
        first = sd[initial] + progress * sd[change] * correlation
        second = progress * sd[change] * pt.sqrt(1 - correlation**2)
        total_sd = pt.sqrt(first**2 + second**2 + tensors["residual_sd"] ** 2)
        left, right = pairs["first"], pairs["second"]
        covariance = first[left] * first[right] + second[left] * second[right]
        return tensors | {
            "mean": mean[initial] + progress * mean[change],
            "sd": total_sd,
            "correlation": covariance / (total_sd[left] * total_sd[right]),
        }

    def _build_design(self, target: str, table: pd.DataFrame) -> sparse.csr_array:
        initial, change = (build_known_design(self.effects, target, table, k) for k in range(2))
        progress = self.progress[:, None]
        return sparse.csr_array(sparse.kron(initial, np.ones_like(progress)) + sparse.kron(change, progress))

    def _format_equation(self, effects: str) -> str:
        progress = f"(time − {self.times[0]:g})/{np.ptp(self.times):g}"
        return (
            f"θ = initial + change·{progress} + Normal(0, residual_sd)\n"
            f"(initial, change) ~ Normal(growth_mean{effects}, growth_sd), with growth_correlation"
        )


def _list_labels(name: str, distribution: MultivariateNormal) -> GroupedLabels:
    if name == "residual_sd":
        return GroupedLabels(distribution.design, distribution.dimensions, "dimension")
    if name == "growth_correlation":
        return GroupedLabels(distribution.design, list_pairs(GROWTH_FACTORS), "growth_pair")
    return GroupedLabels(distribution.design, GROWTH_FACTORS, "growth_factor")
