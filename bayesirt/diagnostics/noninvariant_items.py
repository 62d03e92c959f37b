"""The item parameters that a partially invariant model should free, and in which groups."""

import numpy as np
import pandas as pd
from scipy.special import stdtr
from scipy.stats import false_discovery_control

from bayesirt.diagnostics.aligned_items import AlignedItems, ItemAligner, average_over_draws
from bayesirt.diagnostics.dif_anchors import MODERATE_DIF
from bayesirt.diagnostics.differential import find_reference_index
from bayesirt.diagnostics.groups import Groups, divide_or_nan
from bayesirt.diagnostics.interpolated_likelihood import create_group_likelihood
from bayesirt.diagnostics.replication import DEFAULT_DRAW_COUNT, SIGNIFICANCE_LEVEL
from bayesirt.results import Fit


def select_items_to_free(
    fit: Fit, has_own_slope: np.ndarray, rng: np.random.Generator, progressbar: bool
) -> pd.DataFrame:
    """Return by (parameter, group, item) the DIF that is significant and at least of grade B's size.

    `has_own_slope` masks the virtual items whose slopes may be freed.
    """
    columns = fit.model.distribution.group_columns
    groups = Groups.from_fit(fit, columns, fit_distributions=False)
    assert groups.labels is not None
    reference_index = find_reference_index(fit, columns, groups.labels, None)
    likelihood = create_group_likelihood(groups)
    aligner = ItemAligner(likelihood, None, None, DEFAULT_DRAW_COUNT, rng, progressbar)
    candidates = {
        "difficulty": np.ones(likelihood.item_count, bool),
        "slope": likelihood.sum_by_item(has_own_slope) > 0,
    }
    tables = {}
    for name, is_candidate in candidates.items():
        if is_candidate.any():
            aligned = aligner.align_parameter(name)
            df = aligner.compute_degrees_of_freedom(aligned.baseline)
            tables[name] = _select_steps(_remove_groups_stepwise(aligned, is_candidate, df, reference_index))
    table = pd.concat(tables, names=["parameter"]).reset_index("parameter")
    labels = table.pop("parameter"), groups.labels[table.pop("group")], fit.data.item_ids[table.pop("item")]
    return table.set_axis(pd.MultiIndex.from_arrays(labels, names=["parameter", "group", "item"]))


def _remove_groups_stepwise(
    aligned: AlignedItems, is_candidate: np.ndarray, df: np.ndarray, reference_index: int
) -> pd.DataFrame:
    """For each item, repeatedly remove the group that differs most from the other remaining groups.

    One outlying group therefore does not cause others to be flagged. Of two groups, the reference group
    remains.
    """
    by_item = np.stack([average_over_draws(_sum_group_products, errors) for errors in aligned.errors], axis=1)
    rows = []
    for item in np.flatnonzero(is_candidate):
        covariances = by_item[item]
        remaining = np.flatnonzero(aligned.baseline.is_common[:, item])
        while (count := len(remaining)) > 1:
            weights = aligned.baseline.precision[remaining, item] * (1 - np.eye(count))
            contrasts = np.eye(count) - weights / weights.sum(axis=1, keepdims=True)
            difference = contrasts @ aligned.values[remaining, item, 0]
            variance = (contrasts @ covariances[:, remaining][:, :, remaining] * contrasts).sum(axis=2)
            se = np.sqrt(np.maximum(variance.max(axis=0), 0))
            t = np.nan_to_num(divide_or_nan(np.abs(difference), se))
            if count == 2:
                k = int(remaining[1] != reference_index)
                p = 2 * stdtr(df[remaining].min(), -t[k])
            else:
                # Bonferroni's correction allows for the choice of the group.
                p_values = 2 * count * stdtr(df[remaining], -t)
                k = int(np.lexsort([-t, p_values])[0])
                p = min(p_values[k], 1)
            logit = difference[k] * aligned.logit_factor[item]
            rows.append((remaining[k], item, difference[k], se[k], logit, p))
            remaining = np.delete(remaining, k)
    table = pd.DataFrame(rows, columns=["group", "item", "dif", "dif_sd", "logit", "p"], dtype=float)
    return table.astype({"group": int, "item": int})


def _sum_group_products(errors: np.ndarray) -> np.ndarray:
    """Sum groups × items × draws to items × groups × groups."""
    errors = np.nan_to_num(errors).swapaxes(0, 1)
    return errors @ errors.mT


def _select_steps(steps: pd.DataFrame) -> pd.DataFrame:
    """Keep each item's steps until one is insignificant at the items' Benjamini-Hochberg level."""
    first_p = steps.groupby("item")["p"].first().to_numpy()
    discovery_count = np.sum(false_discovery_control(first_p) <= SIGNIFICANCE_LEVEL) if len(steps) else 0
    is_significant = steps["p"] <= SIGNIFICANCE_LEVEL * discovery_count / max(len(first_p), 1)
    return steps[is_significant.groupby(steps["item"]).cummin() & (steps["logit"].abs() >= MODERATE_DIF)]
