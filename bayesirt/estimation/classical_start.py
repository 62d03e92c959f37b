"""Initial values from the items' score distributions."""

import numpy as np
from scipy.special import logit

from bayesirt.core import LatentVariableModel
from bayesirt.families import Family
from bayesirt.families.coordinates import compute_attenuation
from bayesirt.families.curves import (
    compute_partial_credit,
    compute_partial_credit_slope,
    compute_sequential_response,
)
from bayesirt.measurement.columns import get_family_masks, list_gap_columns
from bayesirt.parameters import StartingPoint


def compute_classical_start(model: LatentVariableModel) -> StartingPoint:
    """Return values that about reproduce each item's distribution of scores."""
    data, curves = model.model_data.data, model.measurement.virtual_items
    counts, max_score = data.category_counts, data.max_score
    proportion = (counts @ np.arange(counts.shape[1]) + 0.5) / (counts.sum(axis=1) * max_score + 1)
    values = {"intercept": logit(proportion) * compute_attenuation(np.ones(1))}
    if len(curves.labels) != len(counts):
        return StartingPoint(values)
    if curves.ability_scale < 1:
        values["sd"] = np.full(len(model.distribution.parameters["sd"].labels), curves.ability_scale)
    for family, is_member in get_family_masks(curves.families).items():
        if not family.has_steps or not (items := np.flatnonzero(is_member & (max_score > 1))).size:
            continue
        slope = np.ones(len(items))
        if family.curve is compute_partial_credit:
            slope = compute_partial_credit_slope(max_score[items])
        has_score = np.arange(counts.shape[1]) <= max_score[items, None]
        steps, pooled_steps = (
            _compute_step_intercepts(family, np.where(has_score, x[items] + 0.5, np.nan), slope[:, None])
            for x in (counts, curves.pool_category_counts(counts))
        )
        values["intercept"][items] = np.nansum(steps, axis=1) / max_score[items]
        gaps = -np.diff(pooled_steps).T / (1 if family.gap_name == "gap" else slope)
        columns = dict(zip(list_gap_columns(steps.shape[1], family.gap_name), gaps, strict=True))
        for name, column in (columns | {"slope": slope}).items():
            values.setdefault(name, np.full(len(counts), np.nan))[items] = column
    return StartingPoint(values)


def _compute_step_intercepts(family: Family, counts: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """`counts` is items × scores, with NaN above an item's highest score, which also gives NaN steps."""
    shares = counts / np.nansum(counts, axis=1, keepdims=True)
    at_least = np.nancumsum(shares[:, ::-1], axis=1)[:, ::-1] + 0 * shares
    if family.ordered:
        return logit(at_least[:, 1:]) * compute_attenuation(slope)
    if family.curve is compute_sequential_response:
        return logit(at_least[:, 1:] / at_least[:, :-1]) * compute_attenuation(slope)
    # A score's variance is v + (slope·v)², where v is its variance given ability.
    scores = np.arange(shares.shape[1])
    deviations = scores - np.nansum(shares * scores, axis=1, keepdims=True)
    variance = np.nansum(shares * deviations**2, axis=1, keepdims=True)
    conditional_variance = 2 * variance / (1 + np.sqrt(1 + 4 * slope**2 * variance))
    return np.diff(np.log(shares) - deviations**2 / 2 * (1 / conditional_variance - 1 / variance))
