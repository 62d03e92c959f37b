"""Model error: the dependence of an estimate on the choice of model (Robitzsch 2022)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.aliases import GroupCovariances, Label
from bayesirt.errors import DataError, ModelError, format_labels, suggest_name
from bayesirt.labels import check_unique_labels

# The model weights of Robitzsch (2022) in units of 1/132, as the paper's rounded values sum to 0.999.
PAPER_WEIGHTS = {
    "1PL": 36,
    "1PCL": 8,
    "1PLL": 8,
    "1PGL": 8,
    "2PL": 18,
    "4PGL": 6,
    "3PL": 18,
    "4PL": 6,
    "3PLQ": 9,
    "4PLQ": 6,
    "3PLRH": 9,
}

type ModelWeights = str | Mapping[Any, float] | pd.Series


def model_error(
    by_model: pd.DataFrame, model_weights: ModelWeights = "paper", covariance: GroupCovariances | None = None
) -> pd.DataFrame:
    """Average the estimates of several models, and quantify the model error: their variation.

    Parameters
    ----------
    by_model : DataFrame
        A row for each group and a column for each model.
    model_weights : "paper", "uniform" or mapping
        The weight of each model, which must be chosen beforehand and never from model fit. "paper" has the
        weights of Robitzsch (2022) for the eleven `FAMILIES`. Weights are scaled to sum to 1, so it applies
        to any subset of them. A mapping must name exactly the models.
    covariance : array, mapping or DataFrame, optional
        The covariance of the models' estimates in each group: an array (group, model, model), a mapping
        from group to matrix, or a DataFrame indexed by (group, model) with a column for each model.

    Returns
    -------
    DataFrame
        By group, in the units of `by_model`: ``composite``, the weighted mean over the models; their
        ``range``; ``se``, the standard error of the composite; the model error ``me``, which is the weighted
        SD over the models; ``me_bc``, the same corrected for estimation error; the error ratio ``er``, which
        is ``me_bc / se``; and the total error ``te``, the square root of ``se² + me_bc²``. Without
        `covariance`, ``se``, ``me_bc``, ``er`` and ``te`` are NaN.

    Raises
    ------
    DataError
        If an estimate is missing, or the covariance does not match the table.
    ModelError
        If the weights do not match the models.

    See Also
    --------
    scaling_study : Compute the estimates and their covariance.
    model_distances : The differences between pairs of models.

    References
    ----------
    Robitzsch, A. (2022). On the choice of the item response model for scaling PISA data: Model selection
    based on information criteria and quantifying model uncertainty. *Entropy*, 24(6), 760.

    Examples
    --------
    >>> import pandas as pd
    >>> by_model = pd.DataFrame({"1PL": [510, 490], "2PL": [512, 488], "3PL": [517, 483]}, ["A", "B"])
    >>> birt.model_error(by_model, "uniform")[["composite", "range", "me"]].round(2)
       composite  range    me
    A      513.0    7.0  2.94
    B      487.0    7.0  2.94
    """
    check_estimate_table(by_model)
    weights = normalise_weights(model_weights, by_model.columns)
    if covariance is None:
        matrices = np.full((len(by_model), len(weights), len(weights)), np.nan)
    else:
        matrices = _validate_covariances(covariance, by_model)
    return build_error_table(by_model, weights, matrices, matrices @ weights @ weights)


def build_error_table(
    by_model: pd.DataFrame, weights: np.ndarray, bias_covariance: np.ndarray, composite_variance: np.ndarray
) -> pd.DataFrame:
    """The table of `model_error`, where the bias and the composite's error have different sources.

    Parameters
    ----------
    by_model : DataFrame
        Groups × models.
    weights : ndarray, shape (models,)
        As from `normalise_weights`.
    bias_covariance : ndarray, shape (groups, models, models)
        The covariance of the estimation error that inflates the variance between models.
    composite_variance : ndarray, shape (groups,)
    """
    estimates = by_model.to_numpy(float)
    composite = estimates @ weights
    model_variance = (estimates - composite[:, None]) ** 2 @ weights
    # The expansion of Σ w_m (e_m − w)′V(e_m − w), for w = `weights`, V = `bias_covariance` and unit vectors
    # e_m.
    bias = bias_covariance.diagonal(axis1=1, axis2=2) @ weights - bias_covariance @ weights @ weights
    corrected = np.sqrt(np.maximum(model_variance - np.maximum(bias, 0), 0))
    se = np.sqrt(np.maximum(composite_variance, 0))
    table = pd.DataFrame(
        {
            "composite": composite,
            "range": np.ptp(estimates, axis=1),
            "se": se,
            "me": np.sqrt(model_variance),
            "me_bc": corrected,
            "er": corrected / np.where(se > 0, se, np.nan),
            "te": np.hypot(se, corrected),
        },
        by_model.index,
    )
    table.attrs = {"model_weights": dict(zip(by_model.columns, weights.tolist(), strict=True))}
    return table


def normalise_weights(model_weights: ModelWeights, models: pd.Index) -> np.ndarray:
    """Return the weight of each of `models`, normalised to sum to 1."""
    models = list(models)
    weights_by_model: Mapping[Any, Any]
    if isinstance(model_weights, Mapping | pd.Series):
        weights_by_model = dict(model_weights.items())
    elif isinstance(model_weights, str) and model_weights == "uniform":
        weights_by_model = dict.fromkeys(models, 1)
    elif isinstance(model_weights, str) and model_weights == "paper":
        if unsupported := [model for model in models if model not in PAPER_WEIGHTS]:
            raise ModelError(
                f"The paper has no weight for {format_labels(unsupported)}, only for "
                f"{format_labels(PAPER_WEIGHTS, 11)}. Pass `model_weights='uniform'` or a mapping, and check "
                "that the models are the columns."
            )
        weights_by_model = {model: PAPER_WEIGHTS[model] for model in models}
    else:
        raise ModelError(
            f"`model_weights` is 'paper', 'uniform' or a mapping from model to weight, not {model_weights!r}."
        )
    if unknown := [model for model in weights_by_model if model not in models]:
        raise ModelError(
            f"`model_weights` names {format_labels(unknown)}, not a model. {suggest_name(unknown[0], models)}"
        )
    if missing := [model for model in models if model not in weights_by_model]:
        raise ModelError(
            f"`model_weights` has no weight for {format_labels(missing)}. Pass 0 to exclude a model."
        )
    weights = pd.to_numeric(
        pd.Series([weights_by_model[model] for model in models]), errors="coerce"
    ).to_numpy(float)
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise ModelError(
            f"`model_weights` must be non-negative numbers, not all 0, but are {weights_by_model}."
        )
    return weights / weights.sum()


def check_estimate_table(by_model: object) -> None:
    if not isinstance(by_model, pd.DataFrame) or by_model.empty:
        raise DataError(
            "`by_model` must be a DataFrame with a row for each group and a column for each model."
        )
    check_unique_labels(by_model.columns, "Models", "Give each model one column.")
    check_unique_labels(by_model.index, "Groups", "Give each group one row.")
    for model, column in by_model.items():
        if (missing := ~np.isfinite(pd.to_numeric(column, errors="coerce").to_numpy(float))).any():
            raise DataError(
                f"Column {format_labels([model])} has no number for the groups "
                f"{format_labels(by_model.index[missing])}. Labels belong in the index; drop a model or "
                "group that lacks estimates."
            )


def _validate_covariances(covariance: GroupCovariances, by_model: pd.DataFrame) -> np.ndarray:
    """Return `covariance` as an array (group, model, model), in the order of `by_model`."""
    groups, models = by_model.index, by_model.columns
    if isinstance(covariance, pd.DataFrame):
        if (level_count := groups.nlevels) != covariance.index.nlevels - 1:
            raise DataError("As a DataFrame, `covariance` must be indexed by (group, model).")
        levels = list(range(level_count))
        parts = covariance.groupby(level=levels if level_count > 1 else 0)
        covariance = {group: part.droplevel(levels) for group, part in parts}
    if isinstance(covariance, Mapping):
        if missing := [group for group in groups if group not in covariance]:
            raise DataError(f"`covariance` has no matrix for the groups {format_labels(missing)}.")
        covariance = [covariance[group] for group in groups]
    if not hasattr(covariance, "__len__") or len(covariance) != len(groups):  # type: ignore[arg-type]
        raise DataError(f"`covariance` must hold a matrix for each of the {len(groups)} groups.")
    return np.stack(
        [
            _validate_covariance_matrix(matrix, models, group)
            for group, matrix in zip(groups, covariance, strict=True)  # type: ignore[arg-type]
        ]
    )


def _validate_covariance_matrix(covariance: GroupCovariances, models: pd.Index, group: Label) -> np.ndarray:
    description = f"The covariance of the group {format_labels([group])}"
    if isinstance(covariance, pd.DataFrame):
        if missing := [
            model for model in models if model not in covariance.index or model not in covariance.columns
        ]:
            raise DataError(f"{description} lacks a row or column for {format_labels(missing)}.")
        covariance = covariance.loc[models, models]
    matrix = np.asarray(covariance, float)
    if matrix.shape != (len(models), len(models)):
        raise DataError(f"{description} has the shape {matrix.shape}, but there are {len(models)} models.")
    tolerance = 1e-4 * np.abs(matrix).max()  # Allows for rounded matrix entries.
    if (
        not np.isfinite(tolerance)
        or np.abs(matrix - matrix.T).max() > tolerance
        or np.linalg.eigvalsh(matrix)[0] < -tolerance
    ):
        raise DataError(f"{description} must be finite, symmetric and positive semi-definite.")
    return matrix
