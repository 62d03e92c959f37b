"""A fit's parameters as arrays for linking: row 0 is the point estimate, and the other rows are draws."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesirt.core.data_items import PooledItems, compute_curve_weights, get_item_indices, get_item_split
from bayesirt.core.requirements import is_single_level
from bayesirt.data import Responses
from bayesirt.errors import DataError, ModelError
from bayesirt.families import curves, is_built_in
from bayesirt.measurement import ItemCurves
from bayesirt.measurement.columns import is_gap, is_step, list_gap_columns, list_step_columns
from bayesirt.parameters import Values
from bayesirt.results import Fit, validate_fit

DRAW_COUNT = 1000
_FINITE_DIFFERENCE_STEP = 1e-6
# A logit that is bounded only by its prior has an SD of about 1 or more at any sample size.
_MIN_PRIOR_BOUND_SD, _OUTLIER_FACTOR = 0.7, 4
_CURVES_WITHOUT_LOCATION = (
    curves.compute_quadratic_logit,
    curves.compute_4plq,
    curves.compute_heterogeneous_logit,
)


@dataclass(frozen=True, eq=False)
class Calibration:
    """`values` maps each variable of `fit` to an array with 1 + `DRAW_COUNT` rows."""

    fit: Fit
    values: Values
    #: If given, `values` has the pooled item variables only.
    pooled: PooledItems | None = None

    @classmethod
    def from_fit(cls, fit: Fit, first_draw: int = 0) -> Self:
        if not is_single_level(validate_fit(fit).model):
            raise ModelError(
                "Links and scales need fits of IRT with one ability and no random effects, unlike a fit of "
                f"{type(fit.model).__name__}. For several abilities, pass birt.select_dimension(fit, name)."
            )
        draw_indices = np.roll(np.arange(DRAW_COUNT) * fit.n_draws // DRAW_COUNT, -first_draw)
        return cls(fit, _stack_draws(fit, draw_indices))

    def align_anchor_draws(self) -> Self:
        """Select draws so that each row has the same draw of the anchors in all fits with these anchors."""
        anchors = self.fit.model.measurement.anchors
        assert anchors is not None and anchors.draws is not None
        # A fit cycles through the draws of its anchors.
        period, draw_count = len(next(iter(anchors.draws.values()))), self.fit.n_draws
        draw_indices = np.arange(DRAW_COUNT) % (draw_count // period * period or draw_count)
        return replace(self, values=_stack_draws(self.fit, draw_indices))

    def pool_items(self, reference_levels: Mapping[Any, Any]) -> Self:
        """Return the calibration with one curve for each item of the data."""
        if get_item_split(self.fit.model) is None:
            return self
        pooled = PooledItems(self.fit.model, reference_levels)
        return replace(self, values=pooled.compute_values(self.values), pooled=pooled)

    @cached_property
    def data(self) -> Responses:
        """The fitted responses, with one item for each curve."""
        if self.pooled is None:
            return self.fit.model.model_data.data
        return self.fit.data.select(items=self.fit.data.item_ids.isin(self.curves.labels))

    @property
    def curves(self) -> ItemCurves:
        return (self.pooled or self.fit.model).curves

    @property
    def freed_items(self) -> list[Any]:
        """The items of a pooled calibration that `free_by_group` frees."""
        return [] if self.pooled is None else self.curves.labels[~self.pooled.is_invariant].tolist()

    @cached_property
    def is_rasch(self) -> bool:
        has_unit_slopes = all(family.unit_slope for family in self.curves.declared_families)
        return has_unit_slopes and bool(np.all(self.values["slope"][0] == 1))

    @property
    def has_location(self) -> np.ndarray:
        """Mask of the items whose curves depend on ability only through slope·θ + intercept."""
        return np.array(
            [
                is_built_in(family) and family.curve not in _CURVES_WITHOUT_LOCATION
                for family in self.curves.declared_families
            ]
        )

    @cached_property
    def is_identified(self) -> np.ndarray:
        """Mask of the items that are fixed or have every score observed.

        The estimates of the other items depend on the prior.
        """
        data, model = self.fit.data, self.fit.model
        item_indices = get_item_indices(model)
        is_invariant = PooledItems(model).is_invariant[pd.factorize(item_indices)[0], None]
        counts = np.where(
            is_invariant, data.category_counts[item_indices], model.model_data.data.category_counts
        )
        pooled_counts = model.curves.pool_category_counts(counts)
        has_all_scores = np.count_nonzero(pooled_counts, axis=1) > model.curves.max_score
        has_all_scores &= np.count_nonzero(counts, axis=1) > 1
        is_identified = has_all_scores if data.n_persons else self._has_regular_errors()
        is_identified |= ~model.curves.has_free_parameter
        return is_identified if self.pooled is None else is_identified[self.pooled.curve_indices]

    def _has_regular_errors(self) -> np.ndarray:
        """Return the item mask for a fit without category counts.

        An empty category gives a standard error that is NaN or an outlier.
        """
        free = self.fit.model.curves.is_free
        names = [name for name in free if name == "intercept" or is_gap(name)]
        if not names:
            return np.ones(len(self.fit.model.curves.labels), bool)
        table = self.fit.build_table(names)
        sd = np.max([np.where(free[name], table[f"{name}_sd"].fillna(np.inf), 0) for name in names], axis=0)
        finite_sds = sd[np.isfinite(sd) & (sd > 0)]
        return sd <= max(
            _MIN_PRIOR_BOUND_SD, _OUTLIER_FACTOR * np.median(finite_sds) if len(finite_sds) else 0
        )

    def compute_mean_difficulty(self) -> np.ndarray:
        """Return the mean difficulty of the `is_identified` items, at the estimate and for each draw."""
        if not self.is_identified.any():
            raise DataError(
                "Every item has a score that does not occur, so the mean difficulty is undetermined. "
                "Collapse the scores with a `key`."
            )
        indices = np.flatnonzero(self.is_identified)
        return np.average(self.difficulty[:, indices], 1, compute_curve_weights(self.fit.model, indices))

    @cached_property
    def parameter_errors(self) -> np.ndarray:
        """Deviations of the draws from the estimates: draws × varying parameter columns × items."""
        errors = [self.values[name][1:] - self.values[name][0] for name in self._varying_columns]
        return np.nan_to_num(np.stack(errors, 1))

    def compute_log_derivatives(self, nodes: np.ndarray) -> np.ndarray:
        """Return the derivatives of the log-probabilities: those columns × scores × items × `nodes`."""
        point = {name: values[0] for name, values in self.values.items()}
        # A forward difference stays within the lower bounds of asymptotes and of ordered gaps.
        perturbed = [point | {name: point[name] + _FINITE_DIFFERENCE_STEP} for name in self._varying_columns]
        base, *tables = (
            np.nan_to_num(self.curves.compute_log_probabilities(values, nodes)[0])
            for values in (point, *perturbed)
        )
        return (np.array(tables) - base) / _FINITE_DIFFERENCE_STEP

    @property
    def _varying_columns(self) -> list[str]:
        return [name for name in self.curves.is_free if name != "slope" or not self.is_rasch]

    @cached_property
    def steps(self) -> np.ndarray:
        """Step parameters as rows × items × steps, padded with NaN for items with fewer steps."""
        return np.stack([self.values[name] for name in filter(is_step, self.values)] or [self.difficulty], -1)

    @property
    def difficulty(self) -> np.ndarray:
        return self.values["difficulty"]

    def with_steps(self, steps: np.ndarray) -> Self:
        """Return a copy of this Rasch calibration with the step parameters `steps`."""
        return replace(self, values={**self.values, **compute_rasch_parameters(steps)})


def _stack_draws(fit: Fit, draw_indices: np.ndarray) -> Values:
    return {
        name: np.vstack([fit.point[name], fit.get_values(name)[draw_indices]]) for name in fit.get_names()
    }


def compute_rasch_parameters(steps: np.ndarray) -> dict[str, np.ndarray]:
    """Return the item parameters of a Rasch fit, given `steps` along the last axis."""
    difficulty, step_count = np.nanmean(steps, axis=-1), steps.shape[-1]
    parameters = {"slope": np.ones_like(difficulty), "intercept": -difficulty, "difficulty": difficulty}
    if step_count > 1:
        parameters |= {name: steps[..., k] for k, name in enumerate(list_step_columns(step_count))}
        parameters |= {
            name: steps[..., k + 1] - steps[..., k] for k, name in enumerate(list_gap_columns(step_count))
        }
    return parameters
