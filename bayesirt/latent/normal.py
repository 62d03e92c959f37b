"""Normal distributions of ability."""

from typing import ClassVar

import numpy as np
import pytensor.tensor as pt

from bayesirt.latent.base import NormalWeights
from bayesirt.latent.location_scale import LocationScale
from bayesirt.latent.person_design import CovariatePatterns
from bayesirt.likelihood.normals import compute_log_weights_and_moments
from bayesirt.parameters import Tensor, Tensors, Values


def compute_normal_log_weights(nodes: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Return for each mean and SD the logs of normal weights on equally spaced `nodes`, which sum to 1."""
    return compute_log_weights_and_moments(nodes, np.array(mean, float), np.array(sd, float))[0]


class Normal(LocationScale):
    """The residual is standard normal."""

    name: ClassVar[str] = "normal"

    def build_log_weights(self, tensors: Tensors, nodes: Tensor) -> Tensor | NormalWeights:
        mean, sd = tensors["pattern.mean"], tensors["pattern.sd"]
        # With predictors, the table could have a row for each person.
        if self._has_predictors:
            return NormalWeights(nodes, mean, sd)
        return pt.special.log_softmax(-0.5 * ((nodes[None] - mean[:, None]) / sd[:, None]) ** 2, axis=1)

    def compute_log_weights(
        self, values: Values, covariates: CovariatePatterns, nodes: np.ndarray
    ) -> np.ndarray:
        return compute_normal_log_weights(nodes, *self.compute_moments(values, covariates))

    def draw_residuals(self, values: Values, size: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal(size)
