"""Necessary conditions for the data to identify a model's parameters."""

import math
from itertools import combinations

import numpy as np

from bayesirt.data import find_connected_subsets
from bayesirt.errors import DataError, ModelError, format_labels
from bayesirt.latent import LatentDistribution
from bayesirt.latent.model_data import ModelData
from bayesirt.measurement.item_curves import ItemCurves

# With 20 persons, the relative standard error of an SD is at least 16%.
MIN_POPULATION_SIZE, MIN_GROUP_SIZE = 20, 5
# A person with `_SUFFICIENT_LENGTH` responses adds at least 16 degrees of freedom for each of those items.
_SUFFICIENT_LENGTH = 5


def check_degrees_of_freedom(model_data: ModelData, curves: ItemCurves, parameter_count: int) -> None:
    """Raise if the model, or the items of one connected subset, have more parameters than the data allow."""
    data, length = model_data.data, model_data.response_counts
    parts = [("The model has", np.arange(data.n_persons), parameter_count)]
    if ((length > 0) & (length < _SUFFICIENT_LENGTH)).any():
        for items, persons in find_connected_subsets(data):
            count = sum(
                int(np.isin(p.label_indices, items).sum()) for p in curves.parameters if not p.is_common
            )
            parts.append((f"The items {format_labels(data.item_ids[items])} have", persons, count))
    for subject, persons, count in parts:
        if (limit := _count_degrees_of_freedom(model_data, persons, count)) < count:
            raise ModelError(
                f"{subject} {count} free parameters, but the responses have only {limit} degrees of freedom, "
                "so they cannot identify them. Add items or persons, choose a family with fewer parameters, "
                "or fix some with `fixed`."
            )


def _count_degrees_of_freedom(model_data: ModelData, persons: np.ndarray, limit: int) -> int:
    """Count the joint moments of jointly administered items, by covariate pattern, up to `limit`."""
    cells, max_score, length = (
        model_data.data.cells,
        model_data.data.max_score.tolist(),
        model_data.response_counts[persons],
    )
    limit = min(limit, int(length.sum()))
    if 2 ** int(length.max()) > limit:
        return limit
    forms = (
        (
            model_data.covariates.codes[person],
            *cells.item[cells.start[person] : cells.start[person + 1]].tolist(),
        )
        for person in persons
    )
    seen_moments: set[tuple[int, ...]] = set()
    seen_forms, count = set(), 0
    for form in forms:
        if form in seen_forms:
            continue
        seen_forms.add(form)
        moments = {
            (form[0], *items) for size in range(1, len(form)) for items in combinations(form[1:], size)
        }
        count += sum(math.prod([max_score[item] for item in moment[1:]]) for moment in moments - seen_moments)
        seen_moments |= moments
        if count >= limit:
            return limit
    return count


def check_anchored_population(
    model_data: ModelData, distribution: LatentDistribution, indices: slice = slice(None)
) -> None:
    """Raise if the items fix the scale, and too few persons remain to estimate the distribution on it.

    `indices` selects the means and SDs of one of several abilities.
    """
    has_free_mean, has_free_sd = (
        distribution.get_moment_parameter(name).is_free[indices] for name in ("mean", "sd")
    )
    if not has_free_mean.all():
        return
    size = np.bincount(model_data.covariates.person_groups, model_data.weight > 0, len(has_free_mean))
    scoring = "To score any number of persons on an earlier calibration, use birt.abilities(fit, data=...)."
    if size.sum() < MIN_POPULATION_SIZE:
        raise DataError(
            f"With `anchors` or a free reference mean, the distribution of ability is estimated from these "
            f"{size.sum():.0f} persons (minimum {MIN_POPULATION_SIZE}). {scoring} Or state the population, "
            'as in fixed={"mean": 0, "sd": 1}.'
        )
    if (is_small := has_free_sd & (size < MIN_GROUP_SIZE)).any():
        raise DataError(
            f"The groups {format_labels(distribution.design.labels[is_small])} have fewer than "
            f"{MIN_GROUP_SIZE} persons with responses, too few to estimate their SD. Merge them, or give it "
            f'in fixed={{"sd": ...}}. {scoring}'
        )
