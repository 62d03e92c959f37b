"""Checks of the responses before a fit."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from bayesirt.core.administration import is_complete
from bayesirt.core.keying import MIN_Z, find_reversed_items
from bayesirt.data import Responses, find_connected_subsets
from bayesirt.errors import DataError, format_labels, warn
from bayesirt.latent import LatentDistribution, ModelData
from bayesirt.measurement import ItemCurves, MeasurementModel
from bayesirt.measurement.columns import is_intercept

_MIN_DEGREES_OF_FREEDOM, _MIN_REFERENCE_SIZE = 8, 30


def check_items(
    data: Responses,
    measurement: MeasurementModel,
    estimate_slope_z: Callable[[], np.ndarray] | None = None,
    check_keys: bool = True,
) -> None:
    """Raise for free items without responses; warn about constant or reversed items, and unused scores.

    Routing distorts item-rest correlations, so in an incomplete design `estimate_slope_z` confirms them.
    """
    if not data.n_responses:
        raise DataError("There are no responses to fit. A fit saved with persons=False keeps none.")
    labels, counts, curves = data.item_ids, data.category_counts, measurement.virtual_items

    def merge_copies(mask: np.ndarray) -> np.ndarray:
        return mask.reshape(-1, data.n_items).any(axis=0)

    is_free, is_specific = measurement.has_free_parameter, merge_copies(curves.has_specific_parameter)
    is_nominal = merge_copies(curves.is_nominal)
    # Shared thresholds depend on the scores of all their items.
    pooled_counts = curves.pool_category_counts(counts)
    if (is_unobserved := is_specific & ~counts.any(axis=1)).any():
        raise DataError(
            f"The items {format_labels(labels[is_unobserved])} have no responses. Remove them with "
            "data.drop(items=...)."
        )
    # Under shared thresholds, a constant score between the extremes has a finite estimate.
    is_extreme = (counts.argmax(axis=1) % data.max_score == 0) | merge_copies(curves.has_specific_thresholds)
    if (is_constant := is_specific & is_extreme & (np.count_nonzero(counts, axis=1) == 1)).any():
        warn(
            f"Everyone has the same score on the items {format_labels(labels[is_constant])}, so their "
            "estimates depend only on the prior, and are not finite by ML. Remove them with "
            "data.drop(items=...)."
        )
    is_unused = (
        (pooled_counts == 0)
        & (np.arange(counts.shape[1]) <= data.max_score[:, None])
        & (merge_copies(curves.has_free_thresholds) & ~is_constant)[:, None]
    )
    if is_unused.any():
        cases = [f"{score} on {labels[item]}" for item, score in np.argwhere(is_unused)]
        warn(
            f"Nobody has the score {format_labels(cases)}. The steps keep their labels, but the adjacent "
            "ones depend on the prior, and have no finite ML estimate. To collapse the scores, read the "
            f"data with a `key`.{' If the scale starts at 1, pass `lowest=1`.' * bool(is_unused[:, 0].any())}"
        )
    if check_keys:
        check_keying(data, is_free, is_nominal, estimate_slope_z)


def check_keying(
    data: Responses,
    is_free: np.ndarray,
    is_nominal: np.ndarray,
    estimate_slope_z: Callable[[], np.ndarray] | None,
) -> None:
    """Warn about free items that oppose the others, all of which measure one ability."""
    is_checked, is_reversed = is_free & ~is_nominal, np.zeros_like(is_free)
    if is_checked.any():
        ordered_data = data.select(items=~is_nominal) if is_nominal.any() else data
        is_reversed[~is_nominal] = find_reversed_items(ordered_data) & is_free[~is_nominal]
    if is_reversed.any() and estimate_slope_z and not is_complete(data):
        is_reversed = is_checked & (estimate_slope_z() < -MIN_Z)
    if is_reversed.any():
        warn(
            f"Higher scores on the items {format_labels(data.item_ids[is_reversed], 30)} correlate with "
            "lower scores on most others. They may be reverse-keyed: check their key, or remove them."
        )


def check_clusters(model_data: ModelData, groups: pd.Index) -> None:
    """Warn if a group has too few clusters for a stable variance estimate."""
    if not model_data.has_survey or (design := model_data.data.design) is None or not design.clustered:
        return
    members = pd.Series(codes := model_data.covariates.person_groups).groupby(codes).indices
    if small_groups := [k for k, rows in members.items() if design.take(rows).df < _MIN_DEGREES_OF_FREEDOM]:
        subject = f"the groups {format_labels(groups[small_groups])}" if len(groups) > 1 else "these persons"
        warn(
            f"The survey has fewer than {_MIN_DEGREES_OF_FREEDOM} degrees of freedom for {subject}, so their "
            "intervals are unreliable, and likely too narrow. Merge small groups, or omit `cluster`."
        )


def check_links(
    model_data: ModelData,
    curves: ItemCurves,
    distribution: LatentDistribution,
    is_mean_declared: bool,
    item_mask: np.ndarray | slice = slice(None),
    mean_indices: slice = slice(None),
) -> None:
    """Raise if a group has no link to the scale. `is_mean_declared` is true if `fixed` has a mean.

    For one of several abilities, `model_data` has the items in `item_mask`, and its means are at
    `mean_indices`.
    """
    data, design = model_data.data, distribution.design
    has_fixed_location = curves.has_fixed_location[item_mask] & data.category_counts.any(axis=1)
    has_free_mean = distribution.parameters["mean"].is_free[mean_indices]
    if any(map(is_intercept, curves.fixed_values)) and has_free_mean.all() and not has_fixed_location.any():
        raise DataError(
            "Nothing fixes the scale: every mean is free, and no item with responses has a fixed intercept. "
            'Give `anchors` that these persons took, or fix a mean with fixed={"mean": ...}.'
        )
    if model_data.response_counts.max() == data.n_items and not design.columns:
        return
    group = model_data.covariates.person_groups
    size = np.bincount(group, model_data.weight > 0, len(has_free_mean))
    if not has_fixed_location.any() and size[~has_free_mean].sum() < min(_MIN_REFERENCE_SIZE, size.max() / 2):
        warn(
            f"The scale rests on the {size[~has_free_mean].sum():.0f} persons of "
            f"{format_labels(design.labels[~has_free_mean])}, so all estimates have large standard errors. "
            "Choose a larger `reference` group."
        )
    if (is_empty := has_free_mean & (size == 0)).any():
        raise DataError(
            f"The groups {format_labels(design.labels[is_empty])} have no responses, or no weight. "
            "Remove them."
        )
    subsets = find_connected_subsets(data, group if design.columns else None)
    if len(subsets) == 1 and not has_free_mean.all():
        return
    if not design.columns:
        if (
            not is_mean_declared
            and not all(has_fixed_location[items].any() for items, _ in subsets)
            and len(subsets) > 1
        ):
            description = "; ".join(f"({format_labels(data.item_ids[items], 4)})" for items, _ in subsets[:8])
            warn(
                f"No person links these {len(subsets)} sets of items: {description}. They are comparable "
                "only if their respondents come from one population. Declare that with "
                'fixed={"mean": 0}, or give `anchors`.'
            )
        return
    if any(has_free_mean[groups].all() and not has_fixed_location[items].any() for items, groups in subsets):
        description = "; ".join(
            f"{format_labels(design.labels[groups], 4)} took {format_labels(data.item_ids[items], 4)}"
            for items, groups in subsets[:8]
        )
        raise DataError(
            f"No chain of common items links all groups to one scale: {description}. Add common items or "
            '`anchors`, or declare a common population with fixed={"mean": 0, "sd": 1}. For PISA and '
            "TIMSS, read with `trend_names=True` instead."
        )
