"""The interface of a distribution with latent classes."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from bayesirt.data import Responses
from bayesirt.latent.base import LatentDistribution, LatentDraw
from bayesirt.latent.class_shares import ClassShares
from bayesirt.latent.model_data import ModelData
from bayesirt.latent.person_design import CovariatePatterns, PersonDesign
from bayesirt.parameters import GraphDeclaration, Tensor, Tensors, Values


@dataclass(frozen=True, eq=False)
class ClassDistribution(LatentDistribution):
    """A finite mixture. The variable "location" has each class's mean ability."""

    shares: ClassShares
    #: The number of random starts of the optimiser, as the likelihood has local optima.
    start_count: int

    #: Whether the locations increase with the class in every draw.
    is_ordered: ClassVar[bool]

    @property
    def design(self) -> PersonDesign:  # type: ignore[override]
        return self.shares.design

    @property
    def class_labels(self) -> pd.Index:
        return self.shares.labels

    def find_patterns(self, data: Responses) -> CovariatePatterns:
        return self.shares.find_patterns(data)

    def get_parameter_values(self, values: Values) -> dict[str, np.ndarray]:
        """Return the values of `parameters`, from the reported variables."""
        return self.shares.get_parameter_values(values)

    def get_class_sds(self, values: Values) -> np.ndarray:
        """Return the SD of ability within each class."""
        return np.zeros(len(self.class_labels))

    def declare_inputs(self, declaration: GraphDeclaration, model_data: ModelData) -> None:
        start = declaration.start.values
        initial_values = self.get_parameter_values(start) if self.shares.base_name in start else {}
        for name, parameter in self.parameters.items():
            parameter.declare_inputs(declaration, initial_values.get(name))
        self.shares.declare_inputs(declaration, model_data)

    def get_intermediate_size(self, model_data: ModelData) -> int:
        return len(model_data.covariates.group) * len(self.class_labels)

    @abstractmethod
    def build_curve_abilities(self, tensors: Tensors, standard_nodes: Tensor) -> Tensor:
        """Return the measurement model's abilities at `standard_nodes`, in SDs from each class's location."""

    @abstractmethod
    def compute_curve_abilities(self, values: Values, standard_nodes: np.ndarray) -> np.ndarray:
        """As `build_curve_abilities`, for one draw."""

    def compute_moments(self, values: Values, covariates: CovariatePatterns) -> tuple[np.ndarray, np.ndarray]:
        shares, location = np.exp(self.shares.compute_log_shares(values, covariates)), values["location"]
        mean = shares @ location
        squared_deviations = (location - mean[:, None]) ** 2 + self.get_class_sds(values) ** 2
        return mean, np.sqrt(np.sum(shares * squared_deviations, axis=1))

    def draw_persons(
        self, values: Values, covariates: CovariatePatterns, rng: np.random.Generator
    ) -> LatentDraw:
        log_shares = self.shares.compute_log_shares(values, covariates)[covariates.codes]
        class_index = np.argmax(log_shares + rng.gumbel(size=log_shares.shape), axis=1)
        abilities = self._draw_curve_abilities(values, class_index, rng)
        return LatentDraw(abilities, class_index, {"true_class": class_index + 1})

    def compute_log_priors(self, values: Values) -> dict[str, np.ndarray]:
        log_priors = super().compute_log_priors(self.get_parameter_values(values))
        if "share" in log_priors:
            log_priors[self.shares.base_name] = log_priors.pop("share")
        return log_priors

    def format_description(self) -> Iterator[str]:
        yield self.shares.format_equation()
        for name, parameter in self.parameters.items():
            prior = (
                f"Dirichlet({self.shares.log_odds.concentration:g})" if name == "share" else parameter.prior
            )
            if len(parameter.fixed_values):
                yield f"  {name} ~ {prior}" if parameter.free_count else f"  {name} is fixed"

    @abstractmethod
    def _draw_curve_abilities(
        self, values: Values, class_index: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw the measurement model's ability for each person, given their class."""
