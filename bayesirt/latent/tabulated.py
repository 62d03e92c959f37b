"""A distribution of ability that is given by its log weights at equally spaced nodes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from scipy.interpolate import CubicSpline

from bayesirt.latent.base import LatentDraw
from bayesirt.latent.location_scale import LocationScale
from bayesirt.latent.person_design import CovariatePatterns
from bayesirt.measurement import MeasurementModel
from bayesirt.parameters import ReportedVariable, Tensor, Tensors, Values

#: The lowest log weight. It also applies beyond the nodes.
MIN_LOG_WEIGHT = -300.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Tabulated(LocationScale):
    """The variable "log_weights" is by group and node. A cubic spline interpolates it between the nodes."""

    nodes: np.ndarray

    def describe_variables(self, measurement: MeasurementModel) -> dict[str, ReportedVariable]:
        labels = [f"{group}/{index}" for group in self.design.groups for index in range(len(self.nodes))]
        log_weights = ReportedVariable(pd.Index(labels, name="group_node"), is_free=False)
        return super().describe_variables(measurement) | {"log_weights": log_weights}

    def derive_variables(self, values: Mapping[str, Any]) -> dict[str, Any]:
        weights = np.exp(self._split_groups(values))
        mean = weights @ self.nodes
        return {"mean": mean, "sd": np.sqrt(np.sum(weights * (self.nodes - mean[..., None]) ** 2, axis=-1))}

    def build_log_weights(self, tensors: Tensors, nodes: Tensor) -> Tensor:
        """`nodes` must be this distribution's."""
        return tensors["node_log_weights"]

    def compute_log_weights(
        self, values: Values, covariates: CovariatePatterns, nodes: np.ndarray
    ) -> np.ndarray:
        table = self._split_groups(values)
        clipped = np.clip(nodes, self.nodes[0], self.nodes[-1])
        # The spline would overshoot beside a node of almost no weight.
        upper = np.searchsorted(self.nodes, clipped).clip(1, len(self.nodes) - 1)
        limit = np.maximum(table[:, upper - 1], table[:, upper]) + 0.5
        log_weights = np.minimum(CubicSpline(self.nodes, table, axis=1)(clipped), limit)
        log_weights[:, np.abs(nodes - clipped) > 1e-9] = MIN_LOG_WEIGHT
        return special.log_softmax(log_weights, axis=1)[covariates.group]

    def draw_persons(
        self, values: Values, covariates: CovariatePatterns, rng: np.random.Generator
    ) -> LatentDraw:
        nodes = np.linspace(self.nodes[0], self.nodes[-1], 16 * len(self.nodes))
        cumulative = np.exp(self.compute_log_weights(values, covariates, nodes)).cumsum(axis=1)
        abilities = rng.random(len(covariates.codes))
        for pattern, row in enumerate(cumulative):
            members = covariates.codes == pattern
            abilities[members] = np.interp(abilities[members], row, nodes + (nodes[1] - nodes[0]) / 2)
        return LatentDraw(abilities, true_values={"true_ability": abilities})

    def draw_residuals(self, values: Values, size: int, rng: np.random.Generator) -> np.ndarray:
        raise NotImplementedError("Each group has its own shape.")

    def _split_groups(self, values: Mapping[str, Any]) -> np.ndarray:
        return values["log_weights"].reshape(*values["log_weights"].shape[:-1], -1, len(self.nodes))
