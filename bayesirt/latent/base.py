"""The interface of a distribution of ability."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from bayesirt.data import Responses
from bayesirt.latent.model_data import ModelData
from bayesirt.latent.person_design import CovariatePatterns, PersonDesign
from bayesirt.measurement import ItemTensors, MeasurementModel
from bayesirt.parameters import (
    GraphContext,
    GraphDeclaration,
    Independent,
    ReportedVariable,
    StartingPoint,
    Tensor,
    Tensors,
    Values,
)
from bayesirt.parameters.sources import ParameterSource


class LatentDraw(NamedTuple):
    """Simulated persons. The last axis of each array runs over persons."""

    #: As the measurement model takes them: a vector, or a row for each dimension.
    abilities: np.ndarray
    class_index: np.ndarray | None = None
    #: The person columns that `Model.simulate` adds.
    true_values: Mapping[str, np.ndarray] | None = None


class NormalWeights(NamedTuple):
    """Normal weights by covariate pattern, which the kernel computes in chunks instead of as one table."""

    nodes: Tensor
    mean: Tensor
    sd: Tensor
    #: A spline that is added to the log weights, in the form of `likelihood.splines`.
    polynomials: Tensor | None = None


class LatentDistribution(ABC):
    """A distribution of abilities or classes for each covariate pattern.

    `values` is one draw of the reported variables, unless a method says otherwise.
    """

    design: PersonDesign
    #: Whether the fitted persons' moments depend on covariates that `predictor_columns` cannot list.
    has_person_moments: ClassVar[bool] = False

    @property
    @abstractmethod
    def parameters(self) -> Mapping[str, Independent]:
        """By name, in the order of the coordinates."""

    @property
    def group_columns(self) -> list[Any]:
        """The person columns whose groups have their own parameters."""
        return list(self.design.columns)

    @property
    def cluster_columns(self) -> list[Any]:
        """The person columns that define the levels of random effects."""
        return []

    @property
    def predictor_columns(self) -> list[Any]:
        return list(self.design.predictors.columns)

    @property
    def class_labels(self) -> pd.Index:
        """The latent classes, if any."""
        return pd.Index([], name="class")

    @property
    def population_dimension(self) -> str:
        """The dimension of the variables that `Fit.population` shows."""
        return "group"

    def get_moment_parameter(self, name: str) -> Independent:
        """Return "mean" or "sd", whose fixed values identify the scale."""
        return self.parameters[name]

    def describe_variables(self, measurement: MeasurementModel) -> dict[str, ReportedVariable]:
        return {name: parameter.describe_variable() for name, parameter in self.parameters.items()}

    def find_patterns(self, data: Responses) -> CovariatePatterns:
        return self.design.find_patterns(data, [], lambda _: {})

    def declare_inputs(self, declaration: GraphDeclaration, model_data: ModelData) -> None:
        for name, parameter in self.parameters.items():
            parameter.declare_inputs(declaration, declaration.start.values.get(name))

    def add_variables(
        self, context: GraphContext, model_data: ModelData, items: ItemTensors
    ) -> dict[str, Tensor]:
        """Add the free variables to the PyMC model in context.

        Return the reported variables, and under other names any tensors that a quadrature rule needs.
        """
        return {name: parameter.add_variable(context) for name, parameter in self.parameters.items()}

    def list_sources(self, context: GraphContext, start: StartingPoint) -> list[ParameterSource]:
        """Return the reported variables that determine `parameters`, each after those that it depends on."""
        return [ParameterSource.from_parameters(name, [p], start) for name, p in self.parameters.items()]

    def get_intermediate_size(self, model_data: ModelData) -> int:
        """Return the size of the largest array that computing one draw of the reported variables needs."""
        return 0

    def derive_variables(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the reported variables that are computed outside the graph, from arrays or tensors."""
        return {}

    @abstractmethod
    def compute_moments(self, values: Values, covariates: CovariatePatterns) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and SD of ability by pattern. With several dimensions, these are the last axis."""

    @abstractmethod
    def draw_persons(
        self, values: Values, covariates: CovariatePatterns, rng: np.random.Generator
    ) -> LatentDraw:
        """Draw each person from the distribution, regardless of their responses."""

    def compute_log_priors(self, values: Values) -> dict[str, np.ndarray]:
        """Return the log prior of each value in each draw, by reported variable with free values."""
        return {
            name: p.compute_log_prior(values[name], values)
            for name, p in self.parameters.items()
            if p.free_count
        }

    def resolve_symmetry(
        self, measurement: MeasurementModel, draws: Values, reference: Values | None
    ) -> Values:
        """Reorder classes or reflect dimensions in `draws` to match `reference`, or a convention if None."""
        return draws

    @abstractmethod
    def format_description(self) -> Iterator[str]:
        """Yield the lines that `print(model)` shows."""


class ContinuousDistribution(LatentDistribution):
    """The distribution of one continuous ability, which a `Grid` can integrate."""

    @abstractmethod
    def build_log_weights(self, tensors: Tensors, nodes: Tensor) -> Tensor | NormalWeights:
        """Return normalised log weights, patterns × nodes, from the result of `add_variables`."""

    @abstractmethod
    def compute_log_weights(
        self, values: Values, covariates: CovariatePatterns, nodes: np.ndarray
    ) -> np.ndarray:
        """As `build_log_weights`, for one draw."""

    def compute_standardised_log_weights(
        self, values: Values, data: Responses, points: np.ndarray
    ) -> np.ndarray:
        """Return the log weights of (θ − mean)/sd on equally spaced `points`, for the first person."""
        covariates = self.find_patterns(data.select(persons=np.arange(data.n_persons) == 0))
        mean, sd = (x[covariates.codes] for x in self.compute_moments(values, covariates))
        return self.compute_log_weights(values, covariates, mean + sd * points)[covariates.codes[0]]
