"""Distributions of ability whose mean and SD are linear predictors of groups and effects."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bayesirt.data import Responses
from bayesirt.labels import find_first_rows
from bayesirt.latent.base import LatentDistribution
from bayesirt.latent.model_data import ModelData
from bayesirt.latent.person_design import CovariatePatterns
from bayesirt.measurement import ItemTensors
from bayesirt.parameters import (
    Effects,
    FixedEffect,
    GraphContext,
    GraphDeclaration,
    Independent,
    LinearPredictor,
    RandomEffect,
    Tensor,
    Values,
)
from bayesirt.parameters.integrated_effects import PERSON_TARGETS, IntegratedEffects, build_known_design


class PredictedDistribution(LatentDistribution):
    """The predictors have a row for each covariate pattern, unless `get_base_indices` is overridden."""

    mean: Independent
    sd: Independent
    effects: Effects

    @property
    def cluster_columns(self) -> list[Any]:
        return list(
            dict.fromkeys(name for term in self._random_terms if len(term.levels) for name in term.columns)
        )

    @property
    def predictor_columns(self) -> list[Any]:
        codings = [
            term.coding for term in self.effects.terms if term.coding and term.target in PERSON_TARGETS
        ]
        return list(dict.fromkeys(name for coding in codings for name in coding.columns))

    def get_base_indices(self, covariates: CovariatePatterns) -> np.ndarray:
        """Return for each row of the predictors its index in `mean` and `sd`."""
        return covariates.group

    def list_main_indices(self) -> np.ndarray:
        """Return the indices in `mean` and `sd` of the abilities that the items' `slope` multiplies."""
        return np.arange(len(self.sd.labels))

    def find_predictor_rows(self, codes: np.ndarray, item: np.ndarray) -> np.ndarray:
        """Return the row of the predictors for responses to `item` under the covariate patterns `codes`."""
        return codes

    def find_patterns(self, data: Responses) -> CovariatePatterns:
        targets = [t for t in PERSON_TARGETS if self.effects.is_general or self.effects.get_terms(t)]
        columns = [*self.cluster_columns, *self.predictor_columns]
        patterns = self.design.find_patterns(
            data, columns, lambda table: {target: self._build_design(target, table) for target in targets}
        )
        if not self._random_terms:
            return patterns
        table = (
            data.persons.iloc[find_first_rows(patterns.codes)] if columns else self.design.labels.to_frame()
        )
        return replace(patterns, integrated_effects=IntegratedEffects.from_table(self.effects, table))

    def declare_inputs(self, declaration: GraphDeclaration, model_data: ModelData) -> None:
        declaration.cache_key += [self._has_predictors, self.sd.name]
        declaration.add_inputs("covariates", group=self.get_base_indices(model_data.covariates))
        predictors = self._get_predictors(model_data.covariates)
        for target, parameter in zip(PERSON_TARGETS, (self.mean, self.sd), strict=True):
            model = predictors.get(target, parameter)
            model.declare_inputs(declaration, declaration.start.values.get(parameter.name))

    def add_variables(
        self, context: GraphContext, model_data: ModelData, items: ItemTensors
    ) -> dict[str, Tensor]:
        """Also return "pattern.mean" and "pattern.sd", by row of the predictors."""
        tensors = self._derive_moments(context, super().add_variables(context, model_data, items))
        predictors = self._get_predictors(model_data.covariates)
        for target, by_group in zip(PERSON_TARGETS, (tensors["mean"], tensors[self.sd.name]), strict=True):
            if target in predictors:
                tensors[f"pattern.{target}"] = predictors[target].add_effects(context, by_group)
            else:
                tensors[f"pattern.{target}"] = (
                    by_group[context.inputs["covariates.group"]] if predictors else by_group
                )
        return tensors

    def compute_pattern_values(self, values: Values, covariates: CovariatePatterns) -> list[np.ndarray]:
        """Return the mean and the SD by row of the predictors, without the effects of unknown levels."""
        predictors, effects = self._get_predictors(covariates), self.effects.pack_values(values)
        by_group = values.get("mean", self.mean.fixed_values), values[self.sd.name]
        return [
            predictors[target].compute_values(base, effects)
            if target in predictors
            else base[self.get_base_indices(covariates)]
            for target, base in zip(PERSON_TARGETS, by_group, strict=True)
        ]

    def _derive_moments(self, context: GraphContext, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Add to the `tensors` of `parameters` any moments by group that are functions of them."""
        return tensors

    def _build_design(self, target: str, table: pd.DataFrame) -> sparse.csr_array:
        return build_known_design(self.effects, target, table)

    def _get_predictors(self, covariates: CovariatePatterns) -> dict[str, LinearPredictor]:
        base_indices = self.get_base_indices(covariates)
        return {
            target: LinearPredictor(self.mean if target == "mean" else self.sd, design, base_indices)
            for target, design in covariates.designs.items()
        }

    @property
    def _has_predictors(self) -> bool:
        return self.effects.is_general or bool(self._fixed_terms)

    @property
    def _fixed_terms(self) -> list[FixedEffect]:
        return [term for term in self.effects.fixed_terms if term.target in PERSON_TARGETS]

    @property
    def _random_terms(self) -> list[RandomEffect]:
        return [term for term in self.effects.random_terms if term.target in PERSON_TARGETS]
