"""Necessary conditions for shared items and returning persons to identify change."""

import numpy as np

from bayesirt.data import Responses, find_connected_subsets
from bayesirt.errors import DataError, format_labels
from bayesirt.labels import join_labels
from bayesirt.latent import ModelData
from bayesirt.latent.factor_structures import list_pairs
from bayesirt.latent.growth import LinearGrowth, OccasionNormal
from bayesirt.measurement import ItemCurves
from bayesirt.measurement.dimension_assignment import count_responses


def check_attendance(distribution: OccasionNormal, model_data: ModelData) -> None:
    """Raise if a group's persons do not inform the variances and covariances of the occasions."""
    design, occasions = distribution.design, distribution.dimensions
    is_present = count_responses(model_data.data, distribution.factor_loadings.assignment.is_member) > 0
    for index, group in enumerate(design.groups):
        present = is_present[(model_data.weight > 0) & (model_data.covariates.person_groups == index)]
        nobody = "Nobody" + f" in the group {format_labels([group])}" * bool(design.columns)
        if (is_empty := ~present.any(axis=0)).any():
            raise DataError(
                f"{nobody} has responses on the occasions {format_labels(occasions[is_empty])}. Remove these "
                f"occasions{', or merge groups' * bool(design.columns)}."
            )
        has_overlap = present.T @ present
        if isinstance(distribution, LinearGrowth):
            if _is_growth_identified(distribution, index, has_overlap):
                continue
            consequence = "the remaining pairs do not identify the variances of linear growth"
        elif has_overlap.all() or not distribution.parameters["correlation"].free_count:
            continue
        else:
            consequence = "their correlation cannot be estimated"
        pairs = list_pairs(occasions)[~has_overlap[np.triu_indices(len(occasions), 1)]]
        raise DataError(
            f"{nobody} attended both occasions in {format_labels(join_labels(pairs.to_frame(index=False)))}, "
            f"so {consequence}. Check that `person` has the same id for a person on every occasion. For "
            "separate samples, use birt.IRT with the occasions as `groups`. "
            'growth="linear" usually needs only three pairs of occasions with persons in common.'
        )


def check_shared_items(
    distribution: OccasionNormal, stacked: Responses, curves: ItemCurves, codes: np.ndarray
) -> None:
    """Raise unless items link every occasion to the scale. `codes` has each row's index in the means."""
    labels, subsets = distribution.mean.labels, find_connected_subsets(stacked, codes)
    has_fixed_slope = ~curves.is_free.get("slope", np.ones(stacked.n_items, bool))
    if all(
        (curves.has_fixed_location[items].any() or not distribution.mean.is_free[cells].all())
        and (has_fixed_slope[items].any() or not distribution.sd.is_free[cells].all() or len(subsets) == 1)
        for items, cells in subsets
    ):
        return
    if len(subsets) == 1:
        raise DataError(
            "Nothing fixes the scale: every mean is free, and no item with responses has a fixed intercept. "
            "Give `anchors` that these persons took, or fix the first occasion's mean."
        )
    description = "; ".join(
        f"{format_labels(labels[cells], 4)} had {format_labels(stacked.item_ids[items], 4)}"
        for items, cells in subsets[:8]
    )
    raise DataError(
        f"No chain of shared items links all occasions to one scale: {description}. A change in ability is "
        "then confounded with a change in difficulty. Give a repeated item the same label on every occasion, "
        "or give `anchors` for each set of items."
    )


def _is_growth_identified(distribution: LinearGrowth, group: int, has_overlap: np.ndarray) -> bool:
    """The covariances are linear in those of the growth factors, and in the residual variances."""
    first, second = np.nonzero(np.triu(has_overlap))
    left, right = distribution.progress[first], distribution.progress[second]
    is_free = {
        name: parameter.is_free.reshape(len(distribution.design.groups), -1)[group]
        for name, parameter in distribution.parameters.items()
    }
    residuals = np.eye(len(has_overlap))[first] * (first == second)[:, None]
    matrix = np.column_stack([np.ones(len(left)), left + right, left * right, residuals])
    # The initial variance counts as free, because fixing it only sets the unit of the scale.
    matrix = matrix[
        :, [True, *is_free["growth_correlation"], is_free["growth_sd"][1], *is_free["residual_sd"]]
    ]
    return bool(np.linalg.matrix_rank(matrix) == matrix.shape[1])
