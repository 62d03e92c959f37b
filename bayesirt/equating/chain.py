"""Calibration of the occasions and their transformation to a common scale."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import Self

import numpy as np
import pandas as pd

from bayesirt.aliases import ColumnSelector
from bayesirt.equating.affine import compose_transformations, invert_transformation
from bayesirt.equating.calibrations import Calibration, compute_rasch_parameters
from bayesirt.equating.drift import LinkErrors
from bayesirt.equating.estimators import Calibrator
from bayesirt.equating.item_positions import (
    compute_curve_positions,
    compute_item_information,
    compute_rasch_positions,
)
from bayesirt.equating.link_items import LinkErrorSpec
from bayesirt.equating.linking import DEFAULT_THETA, Link, build_link, choose_method, pair_groups
from bayesirt.equating.moments import Scorer
from bayesirt.equating.occasions import LinkStep, Occasions, PooledData, find_components
from bayesirt.equating.solver import LinkSolver
from bayesirt.measurement import Anchors
from bayesirt.models.anchors import validate_anchors

# With fewer link items per person, the link items alone determine the occasions' SDs too imprecisely.
_MIN_LINK_ITEMS_PER_PERSON = 5


@dataclass(frozen=True, eq=False)
class Chain:
    """Occasions on the common scale, which is the standard scale of the first occasion.

    An occasion's standard scale has its mean item difficulty at 0, in logits, if all slopes are 1. Otherwise
    its persons have mean 0 and SD 1 on it.

    By occasion: `separate_calibrations` has its separate calibration, `scorers` the calibration that scores
    it, and `transformations` the (shift, stretch) from the latter to the common scale, at the estimate and
    for each draw. `origins` maps its standard scale to the common scale. `links` compare the separate
    calibrations.
    """

    occasions: Occasions
    steps: Sequence[LinkStep]
    separate_calibrations: Sequence[Calibration]
    scorers: Sequence[Scorer]
    transformations: np.ndarray
    origins: np.ndarray
    links: Sequence[Link]
    errors: LinkErrors

    @classmethod
    def from_occasions(
        cls,
        occasions: Occasions,
        steps: Sequence[LinkStep],
        estimator: Calibrator,
        error: LinkErrorSpec,
        by: ColumnSelector,
    ) -> Self:
        component_ids = find_components(steps, "concurrent", "anchor")
        separate = [
            (
                estimator
                if np.sum(component_ids == component_ids[occasion]) == 1
                else estimator.point_estimator
            )(pool.data, occasions.format_names([occasion]))
            for occasion, pool in enumerate(occasions.separate_pools)
        ]
        is_curve_link = any(
            choose_method(separate[step.reference], separate[step.new]) != "mean" for step in steps
        )
        link_method = "stocking-lord" if is_curve_link else "mean"
        links = _build_links(occasions, steps, separate, estimator, link_method, error, by)
        separate_scorers = list(map(Scorer, occasions.separate_pools, separate, strict=True))
        scorers = separate_scorers.copy()
        for indices in _split_components(component_ids):
            if len(indices) > 1:
                for occasion, scorer in _build_scorers(
                    occasions, steps, indices, separate, estimator
                ).items():
                    scorers[occasion] = scorer

        compute_origin = cache(
            lambda occasion, scorer: (
                _compute_item_origin(occasions, occasion, separate[occasion], scorer)
                if estimator.has_unit_slopes
                else _compute_person_origin(occasions, occasion, scorer)
            )
        )
        origins, separate_origins = (
            np.array([compute_origin(*pair) for pair in enumerate(by_occasion)])
            for by_occasion in (scorers, separate_scorers)
        )
        to_scorer = compose_transformations(origins, invert_transformation(separate_origins))
        transformations = np.tile(invert_transformation(origins[0]), (len(separate), 1, 1))
        for (new, reference, equating, _), link in zip(steps, links, strict=True):
            transformations[new] = transformations[reference]
            if equating == "difference":
                transformations[new] = compose_transformations(
                    transformations[reference],
                    to_scorer[reference],
                    np.vstack([[link.shift, link.stretch], link.draws.to_dataarray()[:, 0].T]),
                    invert_transformation(to_scorer[new]),
                )

        if estimator.has_unit_slopes:
            positions = compute_rasch_positions(occasions, separate)
        else:
            to_common = compose_transformations(transformations, to_scorer)[:, 0]
            positions = compute_curve_positions(occasions, separate, to_common, link_method)
        errors = LinkErrors(
            steps, positions, occasions.testlet_codes.to_numpy()[occasions.is_link_item], error
        )
        origins = compose_transformations(transformations, origins)[:, 0]
        return cls(occasions, steps, separate, scorers, transformations, origins, links, errors)

    @property
    def is_rasch(self) -> bool:
        return all(calibration.is_rasch for calibration in self.separate_calibrations)

    def build_link_table(self) -> pd.DataFrame:
        """Return the table `Trend.links`."""
        labels, rows = self.occasions.labels, []
        for (new, reference, equating, items), link in zip(self.steps, self.links, strict=True):
            shift, stretch = compose_transformations(
                invert_transformation(self.origins[reference]), self.origins[new]
            )
            constants = {"shift": shift, "stretch": stretch}
            if self.is_rasch:
                by_group = link.shift - link.groups["shift"] - shift
                constants = {
                    "constant": -shift,
                    "constant_min": by_group.min(),
                    "constant_max": by_group.max(),
                }
            gradients = np.array([[1, self.origins[new, 0]], [-1, -self.origins[reference, 0]]])
            variance = self.errors.compute_variance([new, reference], gradients).variance
            rows.append(
                {
                    "occasion": labels[new],
                    "onto": labels[reference],
                    "equating": equating,
                    "n_items": items.sum(),
                    **constants,
                    "error": np.sqrt(variance) / self.origins[reference, 1],
                    "drifting": link.flagged,
                }
            )
        return pd.DataFrame(rows).set_index("occasion")


def _split_components(component_ids: np.ndarray) -> list[list[int]]:
    return [np.flatnonzero(component_ids == label).tolist() for label in np.unique(component_ids)]


def _compute_item_origin(
    occasions: Occasions, occasion: int, separate: Calibration, scorer: Scorer
) -> np.ndarray:
    """Return rows of (mean difficulty of the items of `occasion`, 1), on the scale of `scorer`."""
    indices = scorer.pool.item_indices[occasion, occasions.is_administered[occasion]][separate.is_identified]
    mean = scorer.calibration.difficulty[:, indices].mean(axis=1)
    return np.column_stack([mean, np.ones_like(mean)])


def _compute_person_origin(occasions: Occasions, occasion: int, scorer: Scorer) -> np.ndarray:
    """Return rows of (mean, SD) of the persons of `occasion`, under the items of `scorer`."""
    weight, rows = scorer.calibration.fit.model.model_data.weight, scorer.pool.rows
    is_included = (occasions.occasion_codes[rows] == occasion) & (weight > 0)
    moments = scorer.compute_statistics(rows[is_included], weight[is_included])
    return moments.value + np.vstack([[0, 0], moments.deviations])


def _build_links(
    occasions: Occasions,
    steps: Sequence[LinkStep],
    separate: Sequence[Calibration],
    estimator: Calibrator,
    method: str,
    error: LinkErrorSpec,
    by: ColumnSelector,
) -> list[Link]:
    get_group_calibrations = cache(
        lambda occasion: estimator.calibrate_groups(
            separate[occasion], by, occasions.format_names([occasion])
        )
    )
    links = []
    for new, reference, equating, items in steps:
        estimates_stretch = not any(family.unit_slope for family in compress(occasions.families, items))
        solver = LinkSolver.from_options(method, estimates_stretch, DEFAULT_THETA, "normal")
        names = occasions.format_names([reference]), occasions.format_names([new])
        is_grouped = by is not None and equating == "difference"
        pairs = (
            pair_groups(get_group_calibrations(reference), get_group_calibrations(new), names)
            if is_grouped
            else {"all": (separate[reference], separate[new])}
        )
        links.append(
            build_link(separate[new], pairs, occasions.testlet_codes[items], solver, error, names, is_grouped)
        )
    return links


def _build_scorers(
    occasions: Occasions,
    steps: Sequence[LinkStep],
    occasion_indices: list[int],
    separate: Sequence[Calibration],
    estimator: Calibrator,
) -> Mapping[int, Scorer]:
    """Return a scorer for each of `occasion_indices`, which concurrent and anchor steps connect."""

    def calibrate_component(
        component: list[int], pool: PooledData, anchors: pd.DataFrame | Anchors | None = None
    ) -> Calibration:
        return estimator(
            pool.data,
            occasions.format_names(component),
            occasions.columns if len(component) > 1 else None,
            anchors,
        )

    components = [
        component
        for component in _split_components(find_components(steps, "concurrent"))
        if component[0] in occasion_indices
    ]
    if len(components) == 1:
        return dict.fromkeys(
            occasion_indices,
            Scorer(
                pool := occasions.build_pool(occasion_indices), calibrate_component(occasion_indices, pool)
            ),
        )

    link_mask = occasions.get_link_mask(occasion_indices)
    link_response_counts = occasions.counts.sum(axis=2) * link_mask
    has_sufficient_links = all(
        link_response_counts[occasion].sum()
        >= _MIN_LINK_ITEMS_PER_PERSON * np.sum(occasions.occasion_codes == occasion)
        for occasion in occasion_indices
    )
    joint_pool = occasions.build_pool(occasion_indices, links_only=has_sufficient_links)
    joint = calibrate_component(occasion_indices, joint_pool)
    scorers: dict[int, Scorer] = {}
    for component in components:
        pool = (
            occasions.separate_pools[component[0]] if len(component) == 1 else occasions.build_pool(component)
        )
        is_link_item = link_mask[component].any(axis=0)
        anchor_indices, joint_indices = (
            np.max(pooled.item_indices[component] * link_mask[component], axis=0)[is_link_item]
            for pooled in (pool, joint_pool)
        )
        if estimator.has_unit_slopes:
            joint_steps = joint.steps[:, joint_indices]
            anchors = pd.DataFrame(
                compute_rasch_parameters(joint_steps[0]), pool.data.item_ids[anchor_indices]
            )
            weight = sum(
                compute_item_information(separate[k])[occasions.separate_pools[k].item_indices[k]]
                * link_mask[k]
                for k in component
            )
            calibration = _add_anchor_draws(
                calibrate_component(component, pool, anchors),
                anchor_indices,
                joint_steps,
                np.compress(is_link_item, weight),
            )
        else:
            link_data = pool.data.select(items=np.isin(np.arange(pool.data.n_items), anchor_indices))
            anchored = calibrate_component(component, pool, validate_anchors(joint.fit, link_data))
            calibration = anchored.align_anchor_draws()
        scorers |= dict.fromkeys(component, Scorer(pool, calibration))
    return scorers


def _add_anchor_draws(
    calibration: Calibration, anchor_indices: np.ndarray, anchors: np.ndarray, weight: np.ndarray
) -> Calibration:
    """Add the draws of `anchors` to a `calibration` in which they were fixed at their estimates.

    In each draw, the other items shift by the anchors' mean deviation, weighted by `weight`.
    """
    difficulty = np.nanmean(anchors, axis=2)
    steps = calibration.steps + np.average(difficulty - difficulty[0], 1, weight)[:, None, None]
    step_count = min(steps.shape[2], anchors.shape[2])
    steps[:, anchor_indices, :step_count] = anchors[..., :step_count]
    return calibration.with_steps(steps)
