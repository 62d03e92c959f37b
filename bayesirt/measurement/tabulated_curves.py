"""Item curves that are given by their values at equally spaced nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from scipy import special
from scipy.interpolate import CubicSpline

from bayesirt.data import Responses
from bayesirt.families import Family
from bayesirt.families.curves import UNREACHABLE_INTERCEPT
from bayesirt.measurement.item_curves import ItemCurves
from bayesirt.parameters import GraphContext, Prior, ReportedVariable, Tensor, Tensors, Values

_MIN_LOG_PROBABILITY = -300.0
# It describes the items to the analyses. `TabulatedCurves` evaluates the curves itself.
_FAMILY = Family(
    "tabulated", lambda theta, log_odds: log_odds, returns="logit", priors={"log_odds": Prior("Normal")}
)


@dataclass(frozen=True, eq=False, kw_only=True)
class TabulatedCurves(ItemCurves):
    """The variable "log_odds" compares each score above 0 with score 0, by score, item and node.

    A natural cubic spline interpolates it, and is linear beyond the nodes. That is exact for the GPCM.
    """

    nodes: np.ndarray

    @classmethod
    def from_responses(cls, data: Responses, nodes: np.ndarray) -> Self:
        families, free = [_FAMILY] * data.n_items, {"log_odds": np.full(data.n_items, np.nan)}
        return cls(data.item_ids, data.max_score, families, families, free, {}, nodes=nodes)

    @cached_property
    def variables(self) -> dict[str, ReportedVariable]:
        size = (self.score_count - 1) * len(self.labels) * len(self.nodes)
        return {"log_odds": ReportedVariable(pd.RangeIndex(size, name="score_item_node"), is_free=True)}

    def build_log_odds(self, log_table: Tensor) -> Tensor:
        """Return the variable, from the kernel's table."""
        table = pt.maximum(log_table, _MIN_LOG_PROBABILITY).reshape((self.score_count, len(self.labels), -1))
        return pt.switch(self._has_score[..., None], table[1:] - table[0], 0).ravel()

    def build_log_table(self, context: GraphContext, arguments: Sequence[Tensors], theta: Tensor) -> Tensor:
        """`theta` must be `nodes`."""
        return arguments[0]["log_table"]

    def compute_log_probabilities(
        self, values: Values, theta: np.ndarray, order: int = 0, item: np.ndarray | None = None
    ) -> list[np.ndarray]:
        item = np.arange(len(self.labels)) if item is None else item
        theta, nodes = np.broadcast_to(theta, (len(item), np.shape(theta)[-1])), self.nodes
        table = values["log_odds"].reshape(self.score_count - 1, len(self.labels), -1)
        coefficients = CubicSpline(nodes, table, axis=2, bc_type="natural").c.transpose(0, 2, 3, 1)
        clipped = np.clip(theta, nodes[0], nodes[-1])
        interval = (np.searchsorted(nodes, clipped) - 1).clip(0)
        x, (cubic, quadratic, linear, constant) = (
            clipped - nodes[interval],
            coefficients[:, :, item[:, None], interval],
        )
        derivative = (3 * cubic * x + 2 * quadratic) * x + linear
        log_odds = ((cubic * x + quadratic) * x + linear) * x + constant + derivative * (theta - clipped)
        log_odds = np.where(self._has_score[:, item, None], log_odds, UNREACHABLE_INTERCEPT)

        def add_score_zero(array: np.ndarray) -> np.ndarray:
            return np.concatenate([np.zeros((1, *theta.shape)), array])

        results = [special.log_softmax(add_score_zero(log_odds), axis=0)]
        if order:
            probability = np.exp(results[0])
            first, second = add_score_zero(derivative), add_score_zero(6 * cubic * x + 2 * quadratic)
            first -= np.sum(probability * first, axis=0)
            results += [first, second - np.sum(probability * (second + first**2), axis=0)]
        return results[: order + 1]

    @cached_property
    def _has_score(self) -> np.ndarray:
        return np.arange(1, self.score_count)[:, None] <= self.max_score
