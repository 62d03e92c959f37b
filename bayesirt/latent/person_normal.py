"""A normal distribution whose mean or SD is given for each fitted person."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from bayesirt.data import Responses
from bayesirt.latent.base import NormalWeights
from bayesirt.latent.model_data import ModelData
from bayesirt.latent.normal import Normal
from bayesirt.latent.person_design import CovariatePatterns
from bayesirt.measurement import MeasurementModel
from bayesirt.parameters import PARAMETER_SPECS, ReportedVariable, Tensor, Tensors, Values


class _PersonPatterns(CovariatePatterns):
    """One pattern for each fitted person."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PersonNormal(Normal):
    """The variables "mean" and "sd" are each group's marginal moments, which apply to new persons."""

    has_person_moments: ClassVar[bool] = True

    data: Responses
    #: The variables of the conditional mean and SD: "person_mean" or "mean", "person_sd" or "residual_sd".
    moment_names: Sequence[str]

    def describe_variables(self, measurement: MeasurementModel) -> dict[str, ReportedVariable]:
        variables = super().describe_variables(measurement)
        for name, spec in zip(
            self.moment_names, (PARAMETER_SPECS["mean"], PARAMETER_SPECS["sd"]), strict=True
        ):
            labels = self.data.person_ids.rename("person") if _is_by_person(name) else self.design.labels
            variables.setdefault(name, ReportedVariable(labels, False, spec.support))
        return variables

    def find_patterns(self, data: Responses) -> CovariatePatterns:
        if data is not self.data:
            return super().find_patterns(data)
        return _PersonPatterns(np.arange(data.n_persons), self._person_groups)

    def derive_variables(self, values: Mapping[str, Any]) -> dict[str, Any]:
        def average_by_group(x: np.ndarray) -> np.ndarray:
            return (x.reshape(-1, x.shape[-1]) @ self._averaging_matrix).reshape(*x.shape[:-1], -1)

        mean, sd = self.expand_moments(values)
        group_mean = average_by_group(mean) if _is_by_person(self.moment_names[0]) else values["mean"]
        variance = average_by_group((mean - group_mean[..., self._person_groups]) ** 2 + sd**2)
        return {"mean": group_mean, "sd": np.sqrt(variance)}

    def expand_moments(self, values: Mapping[str, Any]) -> tuple[Any, Any]:
        """Return each fitted person's mean and SD, from arrays or tensors."""
        mean, sd = (
            values[name] if _is_by_person(name) else values[name][..., self._person_groups]
            for name in self.moment_names
        )
        return mean, sd

    def compute_moments(self, values: Values, covariates: CovariatePatterns) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(covariates, _PersonPatterns):
            return self.expand_moments(values)
        return super().compute_moments(values, covariates)

    def build_log_weights(self, tensors: Tensors, nodes: Tensor) -> NormalWeights:
        return NormalWeights(nodes, tensors["pattern.mean"], tensors["pattern.sd"])

    @cached_property
    def _person_groups(self) -> np.ndarray:
        return self.design.encode_groups(self.data)

    @cached_property
    def _averaging_matrix(self) -> sparse.csr_array:
        """Persons × groups. A group without weight averages its persons equally."""
        group = self._person_groups
        weight = ModelData(self.data, self.find_patterns(self.data)).weight + 1e-12
        shares = weight / np.bincount(group, weight)[group]
        shape = len(group), len(self.design.groups)
        return sparse.csr_array((shares, (np.arange(len(group)), group)), shape=shape)


def _is_by_person(name: str) -> bool:
    return name.startswith("person_")
