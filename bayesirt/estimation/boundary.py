"""ML estimates that lie on the boundary of the parameter space because a score was never observed.

The likelihood rises as an empty category's probability falls to 0. Constraining the parameters that control
it to that limit leaves a regular problem in all others.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self

import numpy as np

from bayesirt.families import Family, is_built_in
from bayesirt.families.curves import compute_sequential_response
from bayesirt.measurement import ItemCurves, MeasurementModel
from bayesirt.measurement.columns import (
    is_gap,
    is_intercept,
    list_columns,
    list_gap_columns,
    list_parameter_columns,
    list_step_columns,
)
from bayesirt.parameters import PARAMETER_SPECS, Values

# These limits give an empty category a log-probability about 15 or more below those of adjacent categories.
_OUTER_GAP, _INNER_GAP, _ORDERED_INNER_GAP = 35.0, -30.0, 2e-6
_INFINITE_LOGIT = 20.0
# A constant item has no information. A slope of exactly 0 would make its difficulty infinite.
_CONSTANT_ITEM = {name: spec.start for name, spec in PARAMETER_SPECS.items()} | {
    "slope": 0.01,
    "specific_slope": 0.0,
    "guessing": 0.0,
    "slipping": 0.0,
}


@dataclass(frozen=True, eq=False)
class Boundary:
    """`values` and `undetermined` are keyed by (column, item index), and `observed_scores` by item index."""

    values: dict[tuple[str, int], float] = field(default_factory=dict)
    undetermined: list[tuple[str, int]] = field(default_factory=list)
    observed_scores: dict[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_counts(cls, curves: ItemCurves, counts: np.ndarray) -> Self:
        """From `counts` by item and score. Only items whose steps are all free are constrained.

        Items that share all their parameters, such as an item's copies on several occasions, count as one.
        """
        if (sources := curves.item_effects.find_source_items()) is None:
            return cls()
        totals = np.zeros_like(counts)
        np.add.at(totals, sources, counts)
        counts = totals[sources]
        boundary, observed_count = cls(), np.count_nonzero(counts, axis=1)
        pooled_counts = curves.pool_category_counts(counts)
        for item in np.flatnonzero((observed_count > 0) & (observed_count <= curves.max_score)).tolist():
            family, step_count = curves.families[item], int(curves.max_score[item])
            columns = list_parameter_columns(family, step_count)
            free = [name for name in columns if curves.is_free[name][item]]
            locations = {name for name in columns if name == "intercept" or is_gap(name) or family.nominal}
            if not is_built_in(family) or not locations <= set(free):
                continue
            item_scores, scores = np.flatnonzero(counts[item]), np.flatnonzero(pooled_counts[item])
            if family.nominal:
                values, undetermined = _constrain_categories(family, scores, step_count)
            else:
                values, undetermined = _constrain_steps(family, scores, step_count)
            if not family.nominal and len(item_scores) == 1 and item_scores[0] in scores[[0, -1]]:
                specific = [name for name in free if name not in family.common and not is_gap(name)]
                gaps = [values.get(name, 1.0) for name in filter(is_gap, columns)]
                constants = {name: _CONSTANT_ITEM.get(name, 1) for name in [*specific, "specific_slope"]}
                values |= constants | {"intercept": _find_constant_intercept(item_scores[0], np.array(gaps))}
                undetermined += [*constants, "difficulty", *list_step_columns(step_count)]
                undetermined += ["quadratic"] * ("bend" in values)
            if values:
                boundary.observed_scores[item] = scores
            boundary.values.update({(name, item): value for name, value in values.items()})
            boundary.undetermined.extend((name, item) for name in undetermined)
        return boundary

    def get_coordinates(self, measurement: MeasurementModel, coordinate_count: int) -> np.ndarray:
        """Return the constrained value or NaN for each coordinate. Those of `measurement` come first."""
        curves = measurement.virtual_items
        columns = {
            parameter: list_columns(block.family, name, block.step_count)
            for block in curves.blocks
            for name, parameter in block.parameters.items()
        }
        values = [
            self.values.get((columns.get(p, [p.name])[category], item), np.nan)
            for p in measurement.parameters
            for category, item in zip(p.category_indices.tolist(), p.label_indices.tolist(), strict=True)
        ]
        return np.pad(np.array(values, float), (0, coordinate_count - len(values)), constant_values=np.nan)

    def constrain_start(self, start: Values, curves: ItemCurves) -> Values:
        """Return `start` with the constrained values, preserving the mean step between observed scores."""
        names = {name for name, _ in self.values if name in curves.is_free}
        names |= {name for name in curves.is_free if is_gap(name) or is_intercept(name)}
        default = np.ones(len(curves.labels))
        constrained = {
            name: np.array(start.get(name, default * (1 if is_gap(name) else np.nan))) for name in names
        }
        for item, scores in self.observed_scores.items():
            family, step_count = curves.families[item], curves.max_score[item]
            gaps = list(filter(is_gap, list_parameter_columns(family, step_count)))
            initial_gaps = np.array([constrained[name][item] for name in gaps])
            if gaps and ("intercept", item) not in self.values:
                constrained_gaps = [self.values.get((name, item), constrained[name][item]) for name in gaps]
                shift = _compute_step_offsets(initial_gaps - constrained_gaps)
                constrained["intercept"][item] += shift[scores[0] : scores[-1]].mean()
            if family.nominal and scores[0]:
                for name in list_columns(family, "category_intercept", step_count):
                    constrained[name][item] = _INFINITE_LOGIT
            for name in names:
                constrained[name][item] = self.values.get((name, item), constrained[name][item])
        return {**start, **constrained}


def _compute_step_offsets(gaps: np.ndarray) -> np.ndarray:
    """Each step's intercept, less the mean of the item's."""
    cumulative = np.cumulative_sum(gaps, include_initial=True)
    return cumulative.mean() - cumulative


def _find_constant_intercept(score: int, gaps: np.ndarray) -> float:
    """Return the intercept at which an item with these `gaps` always has `score`."""
    lower, upper = PARAMETER_SPECS["intercept"].optimizer_bounds
    if score in (0, len(gaps) + 1):
        return upper if score else lower
    return -_compute_step_offsets(gaps)[score - 1 : score + 1].mean()


def _constrain_steps(
    family: Family, scores: np.ndarray, step_count: int
) -> tuple[dict[str, float], list[str]]:
    """For the observed `scores`, return the constrained gaps and the columns without a finite estimate."""
    lowest, highest = scores[0], scores[-1]
    gaps = {k: 1.0 for k in range(1, step_count) if not lowest < k < highest}
    gaps |= {k: _OUTER_GAP for k in (lowest, highest) if k in gaps}
    infinite = {k for k in range(1, step_count + 1) if not lowest < k <= highest}
    is_sequential = family.curve is compute_sequential_response
    for below, above in pairwise(scores):
        if not (empty := range(below + 1, above)):
            continue
        if family.ordered:
            gaps |= dict.fromkeys(empty, _ORDERED_INNER_GAP)
        elif is_sequential:
            # Every person who reaches an empty category passes the next step with probability 1.
            gaps |= dict.fromkeys(empty, 0.0) | {empty[0]: -_INFINITE_LOGIT}
            gaps |= {above: 2 * _INFINITE_LOGIT} if above in gaps else {}
            infinite |= {k + 1 for k in empty}
        else:
            gaps |= dict.fromkeys(empty, _INNER_GAP / len(empty))
            infinite |= {*empty, above}
    gap_columns = dict(enumerate(list_gap_columns(step_count, family.gap_name), 1))
    step_columns = dict(enumerate(list_step_columns(step_count), 1))
    undetermined = [step_columns[k] for k in infinite]
    undetermined += [name for k, name in gap_columns.items() if k in gaps or infinite & {k, k + 1}]
    if lowest > 0 or highest < step_count or (is_sequential and infinite):
        undetermined += ["intercept", "difficulty"]
    return {gap_columns[k]: gap for k, gap in gaps.items()}, undetermined


def _constrain_categories(
    family: Family, scores: np.ndarray, step_count: int
) -> tuple[dict[str, float], list[str]]:
    """As `_constrain_steps`, for a nominal item. If score 0 is empty, the lowest observed one replaces it."""
    values: dict[str, float] = {}
    slopes, intercepts = (list_columns(family, name, step_count) for name in family.by_category)
    for score, (slope, intercept) in enumerate(zip(slopes, intercepts, strict=True), 1):
        if score not in scores[1:]:
            values |= {slope: 0.0, intercept: _INFINITE_LOGIT if score == scores[0] else -_INFINITE_LOGIT}
    return values, [*slopes, *intercepts] if scores[0] else list(values)
