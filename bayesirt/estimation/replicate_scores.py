"""The design covariance of any model's total score, from one gradient for each replicate of the weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import batched

import numpy as np

from bayesirt.estimation.level_weights import LEVEL_WEIGHT_INPUT, build_averaging_matrix, find_sampled_levels
from bayesirt.estimation.objective import Objective
from bayesirt.inference import Density
from bayesirt.parallel import map_parallel
from bayesirt.survey import Design, Survey

# Replicates beyond this multiple of the responses per item are grouped. The error of the grouping is then at
# most half the sampling error of an item's variance, or 1.6% of its standard error.
_GROUPS_PER_RESPONSE, _GROUP_COUNT_RANGE = 4, (512, 2048)
_MAX_CHUNK_ROW_COUNT, _MAX_CHUNK_VALUES = 128, 4_000_000


@dataclass(frozen=True, eq=False)
class ReplicateScores:
    """The changes in the gradient of `objective` at `point`, which is linear in the persons' weights."""

    objective: Objective
    point: np.ndarray

    @cached_property
    def design(self) -> Design:
        data = self.objective.model.model_data.data
        return (data.design or Survey().design(data.persons)).refine_jackknife()

    @cached_property
    def row_count(self) -> int:
        data = self.objective.model.model_data.data
        group_count = np.clip(_GROUPS_PER_RESPONSE * data.n_responses // data.n_items, *_GROUP_COUNT_RANGE)
        return min(self.design.n_replicates, int(group_count))

    def iterate_rows(self) -> Iterator[np.ndarray]:
        """Yield chunks of the `row_count` rows whose outer products sum to the design covariance."""
        perturbations = self.design.iterate_weight_perturbations(self.row_count)
        chunk_size = min(
            _MAX_CHUNK_ROW_COUNT, _MAX_CHUNK_VALUES // max(len(self.point), len(self.design.weight))
        )
        for chunk in batched(perturbations, max(chunk_size, 8), strict=False):
            yield np.array(map_parallel(self.compute_gradient_change, chunk))

    def compute_gradient_change(self, perturbation: np.ndarray) -> np.ndarray:
        """Return the effect of adding `perturbation` to the weights of `design`."""
        raw_weight, weight = self.design.weight, self.objective.model.model_data.weight
        factors = np.divide(perturbation, raw_weight, out=np.zeros(len(weight)), where=raw_weight > 0)
        # The weights in the likelihood have a constant sum, and must not become negative.
        factors -= np.average(factors, weights=weight)
        step = 0.5 / max(np.abs(factors).max(), 1e-8)
        density = self._reweight_density(weight * (1 + step * factors))
        return (density(self.point)[1] - self._gradient) / step

    def _reweight_density(self, weight: np.ndarray) -> Density:
        """Return the density under another `weight` by person."""
        objective, (name, indices) = self.objective, self._weight_input
        model, data = objective.model, objective.graph.data
        responses, inputs = model.reduced_data.build_graph_inputs(weight), {name: np.zeros_like(data[name])}
        inputs[name][indices] = responses["plan.weight"]
        if "count_correction" in data:
            inputs["count_correction"] = responses["count_correction"]
        if objective.start.site is not None and model.model_data.has_survey:
            changes = build_averaging_matrix(model) @ (weight - model.model_data.weight)
            inputs[LEVEL_WEIGHT_INPUT] = data[LEVEL_WEIGHT_INPUT] + self._is_sampled * changes
        return objective.density.with_data(inputs)

    @cached_property
    def _gradient(self) -> np.ndarray:
        return self.objective.density(self.point)[1]

    @cached_property
    def _is_sampled(self) -> np.ndarray:
        return find_sampled_levels(self.objective.model)

    @cached_property
    def _weight_input(self) -> tuple[str, np.ndarray | slice]:
        objective = self.objective
        integrand = objective.build_integrand(objective.graph.evaluate_outputs(self.point))
        return objective.quadrature.locate_pattern_weights(integrand)
