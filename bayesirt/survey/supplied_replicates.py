"""Validation of supplied replicate weights, and inference of sampling units from them."""

import numpy as np
import pandas as pd

from bayesirt.errors import DataError, format_labels, warn
from bayesirt.survey.specification import SurveySpec

# A relative weight change below this tolerance is rounding error.
ROUNDING_TOLERANCE = 1e-3
# The maximum number of rows, evenly spaced, that the checks use.
MAX_CHECKED_ROWS = 5000


def compute_relative_change(weight: np.ndarray, weight_deviation: np.ndarray) -> np.ndarray:
    """Return replicate weight / full weight − 1, or 0 where `weight` is 0."""
    return weight_deviation / np.where(weight > 0, weight, np.inf)[:, None]


def compute_supplied_coefficients(
    survey: SurveySpec, weight: np.ndarray, weight_deviation: np.ndarray, ids: pd.Index
) -> np.ndarray:
    """Validate the replicates against `weight`, and return the coefficient of each squared deviation."""
    replicate_count = weight_deviation.shape[1]
    if replicate_count < 2:
        raise DataError(
            "`replicates` matches one column. Pass all of them, as a list or a glob such as 'rep*'."
        )
    if (is_inconsistent := weight_deviation[weight == 0].any(axis=1)).any():
        raise DataError(
            f"The persons {format_labels(ids[weight == 0][is_inconsistent])} have replicate weights but a "
            "weight of 0. Check that the weights and the replicates were joined by person."
        )
    coefficients = _compute_coefficients(survey, replicate_count)
    if survey.roster is None:  # A subset may be too small to check; its full sample was validated.
        rows = np.flatnonzero(weight)
        rows = rows[:: 1 + len(rows) // MAX_CHECKED_ROWS]
        change = compute_relative_change(weight[rows], weight_deviation[rows])
        _check_replicates_match_weight(change)
        if survey.scale is None:
            _check_declared_method(survey, change, coefficients)
    return coefficients


def infer_units(weight: np.ndarray, weight_deviation: np.ndarray) -> np.ndarray:
    """Return unit codes, equal for persons whose weights every replicate changes in the same direction."""
    change = compute_relative_change(weight, weight_deviation)
    magnitude = np.abs(change)
    # Non-response adjustment adds noise to the ratios. Under Fay's method all ratios are far from 1, so the
    # sign of the change identifies the unit. Under a jackknife most are nominally 1, so only large changes
    # are used.
    all_weights_change = np.mean(magnitude[weight > 0] > 0.05) > 0.9
    threshold = (
        ROUNDING_TOLERANCE
        if all_weights_change
        else np.maximum(magnitude.max(axis=1, keepdims=True) / 4, ROUNDING_TOLERANCE)
    )
    sign_bits = np.packbits(np.hstack([change > threshold, change < -threshold]), axis=1)
    return pd.factorize(np.array([row.tobytes() for row in sign_bits], object))[0]


def _compute_coefficients(survey: SurveySpec, replicate_count: int) -> np.ndarray:
    if isinstance(survey.scale, tuple) and len(survey.scale) != replicate_count:
        raise DataError(f"`scale` has {len(survey.scale)} values for {replicate_count} replicates.")
    if survey.scale is not None:
        return np.full(replicate_count, survey.scale, float)
    if survey.resolved_method == "jackknife":
        return np.full(replicate_count, (replicate_count - 1) / replicate_count)
    return np.full(replicate_count, 1 / (replicate_count * (1 - (survey.fay or 0)) ** 2))


def _check_replicates_match_weight(change: np.ndarray) -> None:
    """Raise unless each person's replicate weights vary around the full weight, as every method implies."""
    change_sd = change.std(axis=1)
    if change_sd.max() < ROUNDING_TOLERANCE:
        raise DataError(
            "The `replicates` are all the same, so they give no standard errors. Check the columns."
        )
    standard_error = np.median(change_sd[change_sd >= ROUNDING_TOLERANCE]) / np.sqrt(change.shape[1])
    absolute_bias = np.abs(change.mean(axis=1))
    if (
        np.median(absolute_bias) > 0.02 + 2 * standard_error
        or np.quantile(absolute_bias, 0.9) > 0.02 + 4 * standard_error
    ):
        low, high = 1 + np.quantile(change.mean(axis=1), [0.05, 0.95])
        raise DataError(
            f"The `replicates` do not match `weight`: a person's replicates average from {low:.3g} to "
            f"{high:.3g} times their weight, but about 1 is expected. They must be full weights (multiply "
            "factors by the weight), on the scale of `weight`, and joined by person."
        )


def _check_declared_method(survey: SurveySpec, change: np.ndarray, coefficients: np.ndarray) -> None:
    """Check that each person's squared relative changes, times `coefficients`, sum to about 1."""
    if survey.resolved_method == "jackknife" and np.median(change) < 0.5 / change.shape[1]:
        raise DataError(
            "With supplied `replicates`, 'jackknife' means dropping one unit of an unstratified sample, "
            "which these do not. Pass `scale=`: 1 for one replicate per pair, "
            "or (n − 1)/n in strata of n units."
        )
    ratio = np.sqrt(np.median(change**2 @ coefficients))
    if not 0.75 < ratio < 1.33:
        warn(
            f"The `replicates` do not vary as the declared rule implies: standard errors will be about "
            f"{ratio:.2g} times the correct value. Check `fay` and `method`, or pass the factor as `scale=`."
        )
