"""The multivariate normal distribution of several abilities, by group and with fixed and random effects."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from scipy import sparse

from bayesirt.errors import ModelError, format_labels
from bayesirt.labels import normalize_labels
from bayesirt.latent.base import LatentDraw
from bayesirt.latent.factor_structures import (
    FACTOR_SPECS,
    STRUCTURES,
    WHOLE_TEST,
    GroupedLabels,
    list_pairs,
    prepend_general_label,
)
from bayesirt.latent.model_data import ModelData
from bayesirt.latent.person_design import CovariatePatterns, PersonDesign
from bayesirt.latent.predicted import PredictedDistribution
from bayesirt.measurement import ItemTensors, MeasurementModel
from bayesirt.measurement.factor_loadings import FactorLoadings
from bayesirt.parameters import (
    Effects,
    GraphContext,
    GraphDeclaration,
    Independent,
    Prior,
    ReportedVariable,
    StartingPoint,
    Tensor,
    Tensors,
    Values,
)
from bayesirt.parameters.ability_levels import SLOPE_NAMES
from bayesirt.parameters.correlations import CorrelationMatrix, Correlations, compute_cholesky_factor
from bayesirt.parameters.integrated_effects import build_known_design
from bayesirt.parameters.sources import ParameterSource


class FactorMoments(NamedTuple):
    """`mean` and `sd` are covariate patterns × factors. `codes` has each pattern's index in `correlation`."""

    mean: np.ndarray
    sd: np.ndarray
    correlation: np.ndarray
    codes: np.ndarray


@dataclass(frozen=True, eq=False)
class MultivariateNormal(PredictedDistribution):
    """Parameters by group. The dimensions correlate by `correlation`, through `loading`, or not at all.

    `loading` is each dimension's correlation with a higher-order factor, which is not one of the factors.
    The values of all parameters, and the rows of the predictors, have the factor or pair as the fastest axis.
    """

    structure: str
    #: The measurement model's loadings, which define the factors.
    factor_loadings: FactorLoadings
    design: PersonDesign
    effects: Effects
    mean: Independent
    sd: Independent
    correlation: CorrelationMatrix | None = None
    loading: Correlations | None = None

    @classmethod
    def from_settings(
        cls,
        structure: str,
        factor_loadings: FactorLoadings,
        design: PersonDesign,
        effects: Effects,
        defaults: Mapping[str, np.ndarray],
        fixed: Mapping[str, Any],
        priors: Mapping[str, Prior],
    ) -> Self:
        """`defaults` has the means and SDs by group and factor, with NaN if free. `fixed` overrides it."""
        dimensions, parameters = factor_loadings.assignment.dimensions, dict[str, Any]()
        factors = prepend_general_label(dimensions) if factor_loadings.general_count else dimensions
        for name in STRUCTURES[structure].parameter_names:
            grouped = _list_labels(
                name, design, dimensions if name in ("correlation", "loading") else factors
            )
            values = grouped.read_fixed_values(name, fixed.get(name, {}), defaults.get(name, np.nan))
            # An estimate on an optimiser bound is valid, so those bounds count as the support.
            spec = FACTOR_SPECS[name]
            spec = spec if name == "mean" else replace(spec, support=spec.optimizer_bounds)
            arguments = name, spec, priors, values, grouped.labels
            if name == "correlation":
                parameters[name] = CorrelationMatrix.from_correlations(
                    *arguments, matrix_count=len(design.groups)
                )
            else:
                parameters[name] = (
                    Correlations.from_correlations if name == "loading" else Independent.from_spec
                )(*arguments)
        sd = parameters["sd"]
        if (is_invalid := sd.fixed_values <= 0).any():
            raise ModelError(f"The fixed sd of {format_labels(sd.labels[is_invalid])} must be above zero.")
        return cls(structure, factor_loadings, design, effects, **parameters)

    @property
    def parameters(self) -> dict[str, Independent]:
        return {p.name: p for p in (self.mean, self.sd, self.correlation, self.loading) if p is not None}

    @property
    def dimensions(self) -> pd.Index:
        return self.factor_loadings.assignment.dimensions

    @property
    def general_count(self) -> int:
        return self.factor_loadings.general_count

    @property
    def factors(self) -> pd.Index:
        """The abilities that items load on."""
        return prepend_general_label(self.dimensions) if self.general_count else self.dimensions

    @property
    def ability_labels(self) -> pd.Index:
        """The factors, after any higher-order factor."""
        return prepend_general_label(self.dimensions) if self.loading else self.factors

    @property
    def population_dimension(self) -> str:
        return str(self.sd.labels.name)

    @property
    def is_standard(self) -> bool:
        """Whether all persons have the same distribution, whose mean is 0."""
        return not (
            self.design.columns or self._fixed_terms or self._random_terms or self.mean.fixed_values.any()
        )

    def get_base_indices(self, covariates: CovariatePatterns) -> np.ndarray:
        return (covariates.group[:, None] * len(self.factors) + np.arange(len(self.factors))).ravel()

    def list_main_indices(self) -> np.ndarray:
        indices = np.arange(len(self.sd.labels))
        return indices[np.isin(indices % len(self.factors), self.factor_loadings.main_factors)]

    def find_predictor_rows(self, codes: np.ndarray, item: np.ndarray) -> np.ndarray:
        return codes * len(self.factors) + self.factor_loadings.main_factors[item]

    def describe_variables(self, measurement: MeasurementModel) -> dict[str, ReportedVariable]:
        variables = super().describe_variables(measurement)
        variables["sd"] = replace(variables["sd"], support=FACTOR_SPECS["sd"].support)
        if self.is_standard:
            del variables["mean"]
        if self.loading:
            variables["correlation"] = variables["loading"]
        if self.loading or self.general_count:
            sources = measurement.variables | variables
            names = sources.keys() & {"slope", "specific_slope", "cross_slope", "sd", "loading"}
            variables["general_share"] = ReportedVariable(
                self.dimensions, any(sources[n].is_free for n in names), (0, 1)
            )
        for name, variable in variables.items():
            grouped = _list_labels(
                name, self.design, self.factors if name in ("mean", "sd") else self.dimensions
            )
            variables[name] = replace(
                variable, labels=grouped.labels, index=grouped.index if self.design.columns else None
            )
        return variables

    def list_sources(self, context: GraphContext, start: StartingPoint) -> list[ParameterSource]:
        sources = super().list_sources(context, start)
        return [source for source in sources if source.name != "mean" or not self.is_standard]

    def declare_inputs(self, declaration: GraphDeclaration, model_data: ModelData) -> None:
        super().declare_inputs(declaration, model_data)
        for parameter in filter(None, (self.correlation, self.loading)):
            parameter.declare_inputs(declaration, declaration.start.values.get(parameter.name))
        declaration.cache_key += [self.general_count]
        offsets = np.arange(len(self.design.groups))[:, None] * len(self.dimensions)
        first, second = ((offsets + indices).ravel() for indices in np.triu_indices(len(self.dimensions), 1))
        is_member = self.factor_loadings.assignment.is_member
        declaration.add_inputs(
            "factors",
            first=first,
            second=second,
            matrix_indices=self._matrix_indices.ravel(),
            is_general=np.tile(self._is_general, len(self.design.groups)),
            parts=np.insert(is_member, 0, True, axis=1).T * 1.0,
        )

    def add_variables(
        self, context: GraphContext, model_data: ModelData, items: ItemTensors
    ) -> dict[str, Tensor]:
        """Also return "correlation_matrix", the flat matrices of the factors by group."""
        tensors, inputs = super().add_variables(context, model_data, items), context.get_inputs("factors")
        tensors["general_correlation"] = tensors.get("loading", inputs["is_general"])
        if self.loading:
            tensors["correlation"] = (
                tensors["loading"][inputs["first"]] * tensors["loading"][inputs["second"]]
            )
        entries = pt.concatenate([np.arange(2.0), tensors.get("correlation", np.empty(0))])
        tensors["correlation_matrix"] = entries[inputs["matrix_indices"]]
        if self.loading or self.general_count:
            tensors["general_share"] = _build_general_share(
                tensors, items.variables["slope_matrix"], inputs["parts"]
            )
        return tensors

    def compute_correlation_matrices(self, values: Values) -> np.ndarray:
        """Return groups × factors × factors."""
        return np.concatenate([np.arange(2.0), values.get("correlation", ())])[self._matrix_indices]

    def compute_general_correlations(self, values: Values) -> np.ndarray:
        """Return each factor's correlation with the general or higher-order factor, as groups × factors."""
        by_group = values["loading"] if self.loading else np.tile(self._is_general, len(self.design.groups))
        return by_group.reshape(len(self.design.groups), -1)

    def get_correlation_codes(self, covariates: CovariatePatterns) -> np.ndarray:
        """Return `FactorMoments.codes`. The effects of unknown levels give each pattern its own matrix."""
        has_unknown_levels = covariates.integrated_effects and covariates.integrated_effects.multipliers
        return np.arange(len(covariates.group)) if has_unknown_levels else covariates.group

    def compute_factor_moments(self, values: Values, covariates: CovariatePatterns) -> FactorMoments:
        mean, sd = (x.reshape(-1, len(self.factors)) for x in self.compute_pattern_values(values, covariates))
        correlation = self.compute_correlation_matrices(values)
        if (integrated := covariates.integrated_effects) and integrated.multipliers:
            covariance = integrated.compute_covariance(
                values, sd[:, None] * correlation[covariates.group] * sd[..., None]
            )
            sd = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
            correlation = covariance / sd[:, None] / sd[..., None]
        return FactorMoments(mean, sd, correlation, self.get_correlation_codes(covariates))

    def compute_moments(self, values: Values, covariates: CovariatePatterns) -> tuple[np.ndarray, np.ndarray]:
        return self.compute_factor_moments(values, covariates)[:2]

    def regress_higher_order_factor(
        self, values: Values, covariates: CovariatePatterns
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return by pattern its coefficients on the standardised factors, and its residual variance."""
        _, sd, correlation, codes = self.compute_factor_moments(values, covariates)
        residual_sd = self.compute_pattern_values(values, covariates)[1].reshape(sd.shape)
        covariance = self.compute_general_correlations(values)[covariates.group] * residual_sd / sd
        coefficients = np.matvec(np.linalg.inv(correlation)[codes], covariance)
        return coefficients, 1 - np.vecdot(coefficients, covariance)

    def draw_persons(
        self, values: Values, covariates: CovariatePatterns, rng: np.random.Generator
    ) -> LatentDraw:
        (mean, sd, correlation, codes), pattern = (
            self.compute_factor_moments(values, covariates),
            covariates.codes,
        )
        factors = compute_cholesky_factor(correlation)
        z = rng.standard_normal((len(pattern), len(self.factors)))
        z = np.matvec(factors[0] if len(factors) == 1 else factors[codes[pattern]], z)
        rows = list(abilities := (mean[pattern] + sd[pattern] * z).T)
        if self.loading:
            coefficients, variance = self.regress_higher_order_factor(values, covariates)
            rows.insert(0, rng.normal(np.vecdot(coefficients[pattern], z), np.sqrt(variance[pattern])))
        names = [f"true_ability_{label}" for label in self.ability_labels]
        return LatentDraw(abilities, true_values=dict(zip(names, rows, strict=True)))

    def resolve_symmetry(
        self, measurement: MeasurementModel, draws: Values, reference: Values | None
    ) -> Values:
        """Reflect each factor whose slopes oppose those of `reference`, or are mostly negative."""
        curves, loadings = measurement.virtual_items, self.factor_loadings
        is_reversed = (
            loadings.find_reversed_factors(curves, draws, reference) & self._find_symmetric_factors()
        )
        signs, group_count = np.where(is_reversed, -1.0, 1.0), len(self.design.groups)
        dimension_signs = signs[..., self.general_count :]
        first, second = np.triu_indices(len(self.dimensions), 1)
        by_entry = {"mean": signs, "correlation": dimension_signs[..., first] * dimension_signs[..., second]}
        variable_signs = {name: np.tile(x, group_count) for name, x in by_entry.items()}
        if loading := self.loading:
            products = draws["loading"] * np.tile(dimension_signs, group_count)
            products = (products * (1 if reference is None else reference["loading"])).reshape(
                *signs.shape[:-1], group_count, -1
            )
            is_symmetric = loading.prior == loading.spec.prior and not loading.is_fixed_nonzero.any()
            general_signs = np.where((products.sum(axis=-1, keepdims=True) < 0) & is_symmetric, -1, 1)
            variable_signs["loading"] = (general_signs * dimension_signs[..., None, :]).reshape(
                draws["loading"].shape
            )
        variable_signs |= self.effects.compute_variable_signs(signs)
        locations = draws.keys() & {f"{name}_location" for name in SLOPE_NAMES}
        variable_signs |= {name: signs[..., : draws[name].shape[-1]] for name in locations}
        reflected = {name: draws[name] * x for name, x in variable_signs.items() if name in draws}
        return {**draws, **reflected, **loadings.reflect_items(curves.variables, draws, signs)}

    def format_description(self) -> Iterator[str]:
        loadings, columns = self.factor_loadings, self.design.columns
        terms = (
            "slope·θ[dimension]"
            + " + cross_slope·θ[each further dimension]" * loadings.assignment.has_cross_loadings
        )
        if self.general_count:
            terms = f"slope·θ[general] + {STRUCTURES[self.structure].further_slopes or 'slope'}·θ[dimension]"
        yield f"{self.structure.capitalize()} structure: slope·θ stands for {terms}"
        sizes = zip(self.dimensions, loadings.assignment.item_counts, strict=True)
        yield f"  dimensions (items): {', '.join(f'{name} ({size})' for name, size in sizes)}"
        mean = (
            "0"
            if self.is_standard
            else " + ".join(["mean", *["effects"] * bool(self.effects.get_terms("mean"))])
        )
        groups = f" by {', '.join(map(str, columns))} ({len(self.design.groups)} groups)" * bool(columns)
        yield f"θ ~ Normal({mean}, sd){groups}, {STRUCTURES[self.structure].description}"
        if not self.is_standard:
            yield self.mean.format_prior()
        subjects = {"correlation": "(1 + partial correlation)/2", "loading": "(1 + loading)/2"}
        for parameter in filter(None, (*loadings.parameters, self.sd, self.correlation, self.loading)):
            name = parameter.name
            prior = f"  {subjects.get(name, name)} ~ {parameter.prior}{', as LKJ' * (name == 'correlation')}"
            yield prior if parameter.free_count else f"  {name} is fixed"

    def _build_design(self, target: str, table: pd.DataFrame) -> sparse.csr_array:
        designs = [build_known_design(self.effects, target, table, k) for k in range(len(self.factors))]
        order = np.arange(len(designs) * len(table)).reshape(len(designs), -1).T.ravel()
        return sparse.vstack(designs, format="csr")[order]

    def _find_symmetric_factors(self) -> np.ndarray:
        """Return a mask of the factors whose sign no fixed value or prior of this distribution determines."""
        group_count = len(self.design.groups)
        is_symmetric = ~np.nan_to_num(self.mean.fixed_values).reshape(group_count, -1).any(axis=0)
        is_symmetric &= self.mean.prior == self.mean.spec.prior
        for term in self._fixed_terms:
            is_symmetric[term.factor_index] &= term.coefficients.is_symmetric
        if self.loading:
            is_symmetric &= ~self.loading.is_fixed_nonzero.reshape(group_count, -1).any(axis=0)
        if self.correlation:
            is_symmetric[self.general_count :] &= ~self.correlation.is_fixed_nonzero.any()
        return is_symmetric

    @cached_property
    def _matrix_indices(self) -> np.ndarray:
        """By group and pair of factors, the index of their correlation in (0, 1, *correlation)."""
        group_count, size = len(self.design.groups), len(self.factors)
        indices = np.tile(np.eye(size, dtype=int), (group_count, 1, 1))
        if self.correlation or self.loading:
            first, second = np.array(np.triu_indices(len(self.dimensions), 1)) + self.general_count
            pairs = 2 + np.arange(group_count * len(first)).reshape(group_count, -1)
            indices[:, first, second] = indices[:, second, first] = pairs
        return indices

    @property
    def _is_general(self) -> np.ndarray:
        """By factor, 1 for the general factor and 0 for a dimension."""
        return (np.arange(len(self.factors)) < self.general_count) * 1.0


def _list_labels(name: str, design: PersonDesign, factors: pd.Index) -> GroupedLabels:
    """Return the labels of the variable `name`."""
    if name == "correlation":
        return GroupedLabels(design, list_pairs(factors), "pair")
    if name == "general_share":
        return GroupedLabels(design, normalize_labels([WHOLE_TEST, *factors]).rename("part"), "part")
    return GroupedLabels(design, factors, "dimension")


def _build_general_share(tensors: Tensors, slopes: Tensor, parts: Tensor) -> Tensor:
    """Return by group and part of the test the general factor's share of the squared standardised slopes."""
    squares, variance = pt.dot(parts, slopes**2), tensors["sd"] ** 2
    general, total = (
        pt.dot(by_factor.reshape((-1, slopes.shape[1])), squares.T)
        for by_factor in (variance * tensors["general_correlation"] ** 2, variance)
    )
    return (general / total).ravel()
