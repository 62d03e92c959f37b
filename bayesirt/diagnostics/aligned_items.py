"""Group-specific item locations or slopes, aligned to a common scale."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from bayesirt.diagnostics.dif_anchors import select_anchors
from bayesirt.diagnostics.dif_baselines import Baseline, PooledBaseline, ReferenceBaseline
from bayesirt.diagnostics.group_likelihood import HESSIAN_DRAW_FACTOR, ErrorBatches, GroupLikelihood
from bayesirt.diagnostics.low_rank_errors import BATCH_SIZE
from bayesirt.diagnostics.scaled_items import ScaledItems
from bayesirt.diagnostics.shifted_items import ShiftedItems
from bayesirt.parallel import limit_blas_threads
from bayesirt.validation import check_memory_limit

# The lower bound of slope multipliers. Smaller ones are outliers, and negative ones have no logarithm.
_MIN_MULTIPLIER = 0.2


class AlignedItems(NamedTuple):
    """`values` is groups × items × 1, like a single draw of `errors`."""

    values: np.ndarray
    #: Error draws from the Hessian and from any survey design. The larger standard error is used.
    errors: list[ErrorBatches]
    baseline: Baseline
    #: By item, the root mean square change in the logit for a unit change in `values`.
    logit_factor: np.ndarray
    #: The SD of ability in each group.
    sd: np.ndarray
    #: Each group's mean ability minus the baseline's or, for slopes, its SD divided by the baseline's.
    impact: np.ndarray


def average_over_draws(sum_draws: Callable[[np.ndarray], np.ndarray], batches: ErrorBatches) -> np.ndarray:
    """Return the mean over all draws of a term that `sum_draws` sums over one batch."""
    total, draw_count = np.zeros(()), 0
    with limit_blas_threads():
        for batch in batches:
            total, draw_count = total + sum_draws(batch), draw_count + batch.shape[-1]
    return total / draw_count


@dataclass(frozen=True, eq=False)
class ItemAligner:
    """Without `reference_index` the baseline is pooled. Without `anchor_indices` anchors are selected."""

    likelihood: GroupLikelihood
    reference_index: int | None
    anchor_indices: np.ndarray | None
    draws: int
    rng: np.random.Generator
    progressbar: bool

    def align_parameter(self, name: str) -> AlignedItems:
        """Align the parameter `name`, which is "difficulty" or "slope", across the groups."""
        if self.draws:
            self._check_memory()
        with limit_blas_threads():
            return self._align_slopes() if name == "slope" else self._align_difficulties()

    def compute_degrees_of_freedom(self, baseline: Baseline) -> np.ndarray:
        """By group: those of the draws, and of the design in the smaller of the group and the baseline."""
        groups = self.likelihood.groups
        design = groups.model_data.data.design if groups.model_data.has_survey else None
        if design is None:
            return np.full(len(groups.group_data), float(HESSIAN_DRAW_FACTOR * self.draws))
        df = np.array([design.take(group.rows).df for group in groups.group_data])
        df = np.minimum(df, df[baseline.group_shares > 0].max(initial=1))
        return 1 / (1 / self.draws + 1 / np.maximum(df, 1))

    def _check_memory(self) -> None:
        likelihood, draws = self.likelihood, self.draws
        group_count, parameter_count = likelihood.group_count, 2 * likelihood.item_count + 1
        if likelihood.has_sparse_hessians:
            hessian_size = 4 * likelihood.factor_entry_count
            vector_count = 8 * BATCH_SIZE + 2 * draws * likelihood.groups.model_data.has_survey
        else:
            hessian_size, vector_count = (
                parameter_count**2 * (2 * group_count + 8),
                3 * HESSIAN_DRAW_FACTOR * draws,
            )
        check_memory_limit(
            f"`dif` on {likelihood.item_count:,} items and {group_count:,} groups, with draws={draws:,},",
            hessian_size + vector_count * parameter_count * group_count,
            "Compare fewer groups or items at once, or lower `draws`.",
        )

    def _align_difficulties(self) -> AlignedItems:
        model = ShiftedItems(self.likelihood)
        shifts = model.optimum.group_values[:, :-1, None]
        slope = self.likelihood.slope * np.exp(model.optimum.log_slope_ratio)
        baseline = self._build_baseline(shifts[..., 0], model.shift_variances, np.abs(slope))
        # Where the slope is negative, a shift up the scale makes the item easier.
        sign = np.where(slope < 0, -1, 1)[:, None]

        def align_shifts(values: np.ndarray) -> np.ndarray:
            return sign * (values - baseline.compute_offsets(values))

        values, errors = align_shifts(shifts), self._draw_errors(model, align_shifts)
        mean, sd = model.compute_group_moments().T
        mean = mean - baseline.compute_offsets(shifts).ravel()
        return AlignedItems(values, errors, baseline, np.abs(slope), sd, mean - baseline.average_groups(mean))

    def _align_slopes(self) -> AlignedItems:
        """A group's SD multiplies all its slopes, so the offsets are on the log scale."""
        model = ScaledItems(self.likelihood)
        multipliers = model.multipliers[..., None]
        positive = np.maximum(multipliers, _MIN_MULTIPLIER)
        # The variances underestimate a slope's error, so anchors are not purified by DIF grade.
        no_grades = np.zeros(self.likelihood.item_count)
        baseline = self._build_baseline(np.log(positive[..., 0]), model.multiplier_variances, no_grades)
        scale = np.exp(baseline.compute_offsets(np.log(positive)))
        factor, sd = (
            self.likelihood.slope[:, None] / scale,
            self.likelihood.group_moments[:, 1] * scale.ravel(),
        )
        errors = self._draw_errors(
            model, lambda x: factor * (x - multipliers * baseline.compute_offsets(x / positive))
        )
        baseline_sd = baseline.average_groups(sd) or np.nan
        logit_factor = np.full(self.likelihood.item_count, baseline_sd)
        return AlignedItems(factor * multipliers, errors, baseline, logit_factor, sd, sd / baseline_sd)

    def _draw_errors(
        self, model: ShiftedItems | ScaledItems, align_errors: Callable[[np.ndarray], np.ndarray]
    ) -> list[ErrorBatches]:
        sources = model.draw_errors(self.draws, self.rng, self.progressbar) if self.draws else []
        return [map(align_errors, batches) for batches in sources]

    def _build_baseline(self, values: np.ndarray, variance: np.ndarray, slope: np.ndarray) -> Baseline:
        selector = partial(select_anchors, slope=slope, anchor_indices=self.anchor_indices)
        arguments = values, variance, self.likelihood.respondent_count, selector
        if self.reference_index is None:
            return PooledBaseline.from_estimates(*arguments)
        return ReferenceBaseline.from_estimates(*arguments, self.reference_index)
