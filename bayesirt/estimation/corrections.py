"""Sources of error that the likelihood omits: the sampling design, and uncertain anchors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from bayesirt.core import LatentVariableModel
from bayesirt.estimation.boundary import Boundary
from bayesirt.estimation.correlation_bounds import build_unconstrained_normal
from bayesirt.estimation.low_rank_sandwich import standardise_points
from bayesirt.estimation.objective import OptimizationResult
from bayesirt.estimation.sandwich import build_sandwich_normal, compute_scores
from bayesirt.inference import BaseNormal, Normal
from bayesirt.inference.adaptation import estimate_local_normal
from bayesirt.inference.normal import BlockLowRankNormal, OutputFunction


@dataclass(frozen=True, eq=False)
class Corrections:
    """The survey and anchor corrections of the draws around the mode of `result`."""

    result: OptimizationResult

    @cached_property
    def normal(self) -> BaseNormal:
        mode = self.result.mode
        if self.result.is_adapted and mode.low_rank:
            # The pilot's whitening is diagonal, and the sandwich needs the directions that couple the items.
            return estimate_local_normal(self.result.density, mode.low_rank, self.result.blocks)
        return mode.whitening if self.result.objective_type == "sampling" else mode.normal

    @property
    def is_needed(self) -> bool:
        return self.result.uses_sandwich or self.result.model.measurement.has_uncertain_anchors

    @cached_property
    def sandwich_normal(self) -> BaseNormal:
        """The approximation with the design's covariance."""
        return self._apply_sandwich(self.normal)

    def _apply_sandwich(self, normal: BaseNormal) -> BaseNormal:
        result = self.result
        if not result.uses_sandwich or not normal.size:
            return normal
        # The scores are the last of the model's parameters.
        is_free = result.model.effects.random_effects.is_free
        score_indices = np.full(len(is_free), -1)
        score_indices[is_free] = np.arange(-np.count_nonzero(is_free), 0) + result.model.parameter_count
        return build_sandwich_normal(result, normal, result.graph.evaluate_outputs, score_indices)

    def correct_draws(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """Return the corrected reported variables at `points`, which are by chain, draw and coordinate."""
        result = self.result
        if result.uses_sandwich and self.sandwich_normal is not self.normal:
            centre = points.mean(axis=(0, 1)) if result.objective_type == "sampling" else self.normal.centre
            if isinstance(self.normal, BlockLowRankNormal):
                z = standardise_points(self.normal, result.blocks, points - centre)
            else:
                z = Normal(centre, self.normal.covariance_factor).standardise_offsets(points - centre)
            points = self.sandwich_normal.transform_standard_normal(z) + (centre - self.normal.centre)
        return evaluate_interleaved_points(self._anchor_functions or [result.evaluate_outputs], points)

    def compute_standard_errors(self) -> dict[str, np.ndarray]:
        """Return delta-method standard errors, with NaN for unidentified variables."""
        result, evaluate_outputs = self.result, self.result.graph.evaluate_outputs
        unconstrained = build_unconstrained_normal(result)
        corrected = self._apply_sandwich(unconstrained) if unconstrained else self.sandwich_normal
        variances = corrected.compute_variances(evaluate_outputs)
        is_unidentified = (unconstrained or self.normal).is_fixed & ~result.is_constrained
        return mask_undetermined_errors(
            add_anchor_variances(variances, self._anchor_functions, self.normal.centre),
            evaluate_outputs,
            self.normal.centre,
            is_unidentified,
            result.boundary,
        )

    @cached_property
    def _anchor_functions(self) -> list[OutputFunction]:
        """For each draw of the anchors, the reported variables after the Newton step from the mode."""
        result = self.result
        if not (draws := list_anchor_inputs(result.model)):
            return []

        def evaluate_shifted_outputs(
            inputs: Mapping[str, np.ndarray], shift: np.ndarray, points: np.ndarray
        ) -> dict[str, np.ndarray]:
            return result.graph.with_data(inputs).evaluate_outputs(result.clip_to_bounds(points + shift))

        gradients = np.array([result.density.with_data(inputs)(result.mode.point)[1] for inputs in draws])
        shifts = compute_newton_shifts(gradients, self.normal)
        return [partial(evaluate_shifted_outputs, *pair) for pair in zip(draws, shifts, strict=True)]


def list_anchor_inputs(model: LatentVariableModel) -> list[dict[str, np.ndarray]]:
    """Return the graph's inputs for the items' fixed values, under each draw of the anchors."""
    return [
        {f"{p.variable_name}.fixed": np.nan_to_num(p.fixed_values) for p in measurement.parameters}
        for measurement in model.measurement.iterate_anchor_draws()
    ]


def compute_newton_shifts(gradients: np.ndarray, normal: BaseNormal) -> np.ndarray:
    """Return the centred Newton step for each row of `gradients`."""
    return normal.multiply_covariance(gradients - gradients.mean(axis=0))


def evaluate_interleaved_points(
    functions: Sequence[OutputFunction], points: np.ndarray
) -> dict[str, np.ndarray]:
    """Split `points` equally among `functions`, and evaluate them. The new data do not update the anchors."""
    if len(functions) == 1:
        return dict(functions[0](points))
    rows, stride = points.reshape(math.prod(points.shape[:-1]), points.shape[-1]), len(functions)
    draws: dict[str, np.ndarray] = {}
    for index, evaluate_outputs in enumerate(functions):
        for name, values in evaluate_outputs(rows[index::stride]).items():
            if name not in draws:
                draws[name] = np.empty((len(rows), values.shape[-1]))
            draws[name][index::stride] = values
    return {name: values.reshape(*points.shape[:-1], -1) for name, values in draws.items()}


def add_anchor_variances(
    variances: dict[str, np.ndarray], anchor_functions: Sequence[OutputFunction], centre: np.ndarray
) -> dict[str, np.ndarray]:
    if not (shifted := [evaluate_outputs(centre) for evaluate_outputs in anchor_functions]):
        return variances
    return {name: v + np.var([values[name] for values in shifted], axis=0) for name, v in variances.items()}


def mask_undetermined_errors(
    variances: Mapping[str, np.ndarray],
    evaluate_outputs: OutputFunction,
    centre: np.ndarray,
    is_unidentified: np.ndarray,
    boundary: Boundary,
) -> dict[str, np.ndarray]:
    """Return the standard errors, with NaN for outputs that depend on a coordinate in `is_unidentified`."""
    # The steps differ, so that the effects of two unidentified coordinates do not cancel.
    steps = is_unidentified * np.linspace(1, 2, len(centre))
    changes = Normal(centre, steps[:, None]).compute_jacobians(evaluate_outputs)
    # A NaN or infinite output has a NaN change, for which `any` is true.
    is_undetermined = {name: changes[name].any(axis=0) for name in variances}
    for name, item in boundary.undetermined:
        if name in is_undetermined:
            is_undetermined[name][item] = True
    return {name: np.where(is_undetermined[name], np.nan, np.sqrt(v)) for name, v in variances.items()}


def compute_pattern_scores(result: OptimizationResult, normal: BaseNormal) -> np.ndarray:
    """Return `compute_scores` in the coordinates of the graph of `result`."""
    return compute_scores(result, normal, result.graph.evaluate_outputs)
