"""Agreement between two binary classifications of persons."""

from typing import Any

import numpy as np
import pandas as pd
import scipy
import xarray as xr

from bayesirt.aliases import Numbers, PersonValues
from bayesirt.data import Responses
from bayesirt.errors import DataError, format_labels
from bayesirt.intervals import Interval, build_columns
from bayesirt.labels import check_unique_labels
from bayesirt.latent.model_data import validate_responses
from bayesirt.standards.cell_shares import CellShares
from bayesirt.survey import Design, rubin
from bayesirt.survey.values import build_value_table

CELL_NAMES = ("both_low", "low_only", "reference_only", "neither_low")
# Each proportion's numerator and denominator, as weights of the four cells.
_PROPORTIONS = {
    "low_share": ((1, 1, 0, 0), (1, 1, 1, 1)),
    "reference_share": ((1, 0, 1, 0), (1, 1, 1, 1)),
    "agreement": ((1, 0, 0, 1), (1, 1, 1, 1)),
    "sensitivity": ((1, 0, 0, 0), (1, 0, 1, 0)),
    "specificity": ((0, 0, 0, 1), (0, 1, 0, 1)),
    "dis_low": ((0, 1, 1, 0), (1, 1, 1, 0)),
    "dis_lit": ((0, 1, 1, 0), (0, 1, 1, 1)),
}
_KAPPA_UPPER_BOUNDS = {
    "poor": 0.2,
    "fair": 0.4,
    "moderate": 0.6,
    "substantial": 0.8,
    "almost perfect": 1 - 1e-12,
}


def agreement(
    low: PersonValues,
    reference: PersonValues,
    *,
    data: Responses | None = None,
    weights: Numbers | None = None,
    correction: bool = True,
    ci_prob: float | None = None,
) -> pd.Series:
    """Compare two binary classifications of the same persons, with Cohen's kappa and McNemar's test.

    Parameters
    ----------
    low, reference : Series, DataArray, DataFrame or sequence
        The two classifications, true for the persons who are below the standard. `reference` is the criterion
        for sensitivity and specificity. Labelled values are matched by person, and a person who is NA in
        either is excluded. Draws, such as ``class_draws(fit, 100) == 1``, have a column for each draw.
    data : Responses, optional
        The classified persons, or a superset of them. Their survey gives the weights, and the errors follow
        its design. Classifications of persons with a survey need `data` or `weights`.
    weights : Series or sequence, optional
        Instead of `data`, the weights of independently sampled persons. Errors then use Kish's effective
        sample size.
    correction : bool
        Whether McNemar's statistic has the continuity correction.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    Series
        ``n`` and the cells ``both_low`` (A), ``low_only`` (B), ``reference_only`` (C), ``neither_low`` (D).
        With their uncertainty: ``kappa``, ``low_share``, ``reference_share``, ``agreement``,
        ``sensitivity`` A/(A + C), ``specificity`` D/(B + D), ``dis_low`` (B + C)/(A + B + C) and ``dis_lit``
        (B + C)/(B + C + D). Then ``kappa_p``, against agreement by chance, ``mcnemar`` and ``mcnemar_p``.
        A measure of 0/0 is NaN, and without any disagreement ``mcnemar`` is 0.
        ``attrs`` has κ's ``strength`` in words, and ``n_left_out``.

    See Also
    --------
    Bookmark.low : Classify by a cut score.
    classify : Classify by a mixture.

    Notes
    -----
    Over draws, each measure is its mean, and its variance adds that between draws to that of sampling.

    References
    ----------
    Cohen, J. (1960). A coefficient of agreement for nominal scales. *Educational and Psychological
    Measurement*, 20, 37-46.

    Feseker, T., Gnambs, T., & Artelt, C. (2021). Setting a standard for low reading proficiency: A comparison
    of the bookmark procedure and constrained mixture Rasch model. *PLOS ONE*, 16(11), e0257871.

    McNemar, Q. (1947). Note on the sampling error of the difference between correlated proportions or
    percentages. *Psychometrika*, 12, 153-157.

    Examples
    --------
    >>> low = [True] * 25 + [False] * 75
    >>> reference = [True] * 20 + [False] * 70 + [True] * 10
    >>> birt.agreement(low, reference)[["kappa", "sensitivity", "specificity"]].round(2).to_dict()
    {'kappa': 0.63, 'sensitivity': 0.67, 'specificity': 0.93}
    """
    interval = Interval(Interval.from_probability(ci_prob).prob, "eti")
    _check_survey_arguments(low, reference, data, weights)
    first, second, weight, design = _align_classifications(low, reference, weights, data)
    is_included = ~(np.isnan(first).any(axis=1) | np.isnan(second).any(axis=1)) & (weight > 0)
    if not is_included.any():
        raise DataError("No person has both classifications.")
    cell = (3 - 2 * first[is_included] - second[is_included]).astype(int)
    cells = CellShares.from_persons(cell, weight[is_included], design and design.take(is_included))
    df, compute_counts = cells.df, cells.compute_effective_counts

    with np.errstate(divide="ignore", invalid="ignore"):
        influence = _compute_kappa_influence(cells.shares.reshape(-1, 2, 2))[2].reshape(-1, 4)
        kappa, variance, null_variance = compute_cohen_kappa(compute_counts(influence).reshape(-1, 2, 2))
        pooled = rubin(kappa[:, None], variance[:, None])
        result: dict[str, Any] = {"n": len(cell)}
        result |= dict(zip(CELL_NAMES, cells.counts.mean(axis=0), strict=True))
        sd, quantile = np.sqrt(pooled.total), scipy.stats.t.ppf(interval.tails[1], df)
        limits = (np.clip(pooled.estimate + sign * quantile * sd, -1, 1) for sign in (-1, 1))
        result |= build_columns("kappa", pooled.estimate, sd, *limits)
        for name, (numerator, denominator) in _PROPORTIONS.items():
            counts = compute_counts(
                numerator - (cells.shares @ numerator / (cells.shares @ denominator))[:, None] * denominator
            )
            result |= _estimate_proportion(name, counts @ numerator, counts @ denominator, interval, df)
        statistic = pooled.estimate**2 / (null_variance.mean() + pooled.imputation)
        result["kappa_p"] = 2 * scipy.stats.t.sf(np.sqrt(statistic), df)
    counts = compute_counts(np.array([[0, 1, -1, 0]]))
    discordance = rubin(counts[:, [1]] - counts[:, [2]], counts[:, [1]] + counts[:, [2]])
    result["mcnemar"] = np.maximum(np.abs(discordance.estimate) - bool(correction), 0) ** 2 / np.maximum(
        discordance.total, 1e-300
    )
    result["mcnemar_p"] = 2 * scipy.stats.t.sf(np.sqrt(result["mcnemar"]), df)

    measures = pd.Series({name: np.asarray(value, float).item() for name, value in result.items()})
    strength_labels = [
        label
        for label, upper_bound in (_KAPPA_UPPER_BOUNDS | {"perfect": 2}).items()
        if measures["kappa"] <= upper_bound
    ]
    measures.attrs = {
        "ci_prob": interval.prob,
        "ci_kind": interval.kind,
        "weighted": design.weighted if design else weights is not None,
        "strength": strength_labels[0] if strength_labels else "undefined",
        "n_draws": len(cells.shares),
        "n_left_out": int(np.sum(~is_included)),
    }
    return measures


def compute_cohen_kappa(tables: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return κ, its variance (Fleiss, Cohen & Everitt) and its variance under κ = 0, for each of `tables`."""
    total = tables.sum(axis=(1, 2))
    shares = tables / total[:, None, None]
    rows, columns = shares.sum(axis=2), shares.sum(axis=1)
    kappa, chance_agreement, influence = _compute_kappa_influence(shares)
    scale = np.where(np.isnan(kappa), np.nan, 1 - chance_agreement)
    variance = np.sum(shares * influence**2, axis=(1, 2)) - (kappa - chance_agreement * (1 - kappa)) ** 2
    null_variance = chance_agreement + chance_agreement**2 - np.sum(rows * columns * (rows + columns), axis=1)
    return (
        kappa,
        np.maximum(variance, 0) / (total * scale**2),
        np.maximum(null_variance, 0) / (total * scale**2),
    )


def _compute_kappa_influence(shares: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return κ, the chance agreement p_e and κ's gradient times (1 − p_e), for each table in `shares`."""
    rows, columns = shares.sum(axis=2), shares.sum(axis=1)
    chance_agreement = np.sum(rows * columns, axis=1)
    kappa = (np.trace(shares, axis1=1, axis2=2) - chance_agreement) / np.where(
        chance_agreement < 1 - 1e-12, 1 - chance_agreement, np.nan
    )
    margins = columns[:, :, None] + rows[:, None, :]
    return kappa, chance_agreement, np.eye(shares.shape[1]) - (1 - kappa)[:, None, None] * margins


def _estimate_proportion(
    name: str, numerator: np.ndarray, denominator: np.ndarray, interval: Interval, df: float
) -> dict[str, Any]:
    """Return a proportion with Jeffreys's interval at its effective sample size.

    The interval has a nonzero width even at 0 or 1.
    """
    if not (is_defined := denominator > 0).any():
        return build_columns(name, *np.full((4, 1), np.nan))
    share, denominator = (
        numerator[is_defined, None] / denominator[is_defined, None],
        denominator[is_defined, None],
    )
    pooled = rubin(share, share * (1 - share) / denominator)
    mean, variance = pooled.estimate, pooled.total
    effective_count = np.where(variance > 0, mean * (1 - mean) / variance, denominator.mean())
    # Korn and Graubard's adjustment for the design's degrees of freedom.
    effective_count = (
        effective_count
        * (scipy.stats.norm.ppf(interval.tails[1]) / scipy.stats.t.ppf(interval.tails[1], df)) ** 2
    )
    lower, upper = (
        scipy.stats.beta.ppf(tail, effective_count * mean + 0.5, effective_count * (1 - mean) + 0.5)
        for tail in interval.tails
    )
    return build_columns(name, mean, np.sqrt(variance), np.minimum(lower, mean), np.maximum(upper, mean))


def _check_survey_arguments(
    low: PersonValues, reference: PersonValues, data: Responses | None, weights: Numbers
) -> None:
    if data is not None and weights is not None:
        raise DataError("Pass `data` or `weights`, not both: the survey of `data` has its own weights.")
    for name, values in (("low", low), ("reference", reference)):
        attrs = getattr(values, "attrs", {})
        flags = ("weighted", "clustered") if isinstance(values, xr.DataArray) else ("surveyed",)
        if data is None and weights is None and any(map(attrs.get, flags)):
            raise DataError(
                f"`{name}` classifies persons with sampling weights or clusters. Pass their Responses as "
                "`data=`, so that the measures and their errors follow the survey."
            )


def _align_design(data: Responses, person_ids: pd.Index | None, person_count: int) -> Design | None:
    """Return the design of `data` for `person_ids`, or for all persons in order if that is None."""
    if person_ids is None:
        if person_count != validate_responses(data).n_persons:
            raise DataError(f"`low` has {person_count:,} persons without ids, and `data` {data.n_persons:,}.")
        return data.design
    rows = validate_responses(data).person_ids.get_indexer(person_ids)
    if (rows < 0).any():
        raise DataError(f"`data` lacks the classified persons {format_labels(person_ids[rows < 0])}.")
    return data.design and data.design.take(rows)


def _align_classifications(
    low: PersonValues, reference: PersonValues, weights: Numbers, data: Responses | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Design | None]:
    """Return both classifications as persons × draws, the weights and the design, aligned by person."""
    arguments = {"low": low, "reference": reference} | ({} if weights is None else {"weights": weights})
    tables = {name: _convert_to_table(name, values) for name, values in arguments.items()}
    labelled = [
        name for name in arguments if isinstance(arguments[name], pd.Series | pd.DataFrame | xr.DataArray)
    ]
    for name in labelled[1:]:
        ids, other_ids = tables[labelled[0]].index, tables[name].index
        if not other_ids.equals(ids):
            for index in (ids, other_ids):
                check_unique_labels(index, "Person ids", "Classifications are matched by the index.")
            if len(unmatched_ids := ids.symmetric_difference(other_ids, sort=False)):
                raise DataError(
                    f"`{labelled[0]}` and `{name}` are of different persons: only one has "
                    f"{format_labels(unmatched_ids)}. Classify the same persons, or select those in common."
                )
            tables[name] = tables[name].reindex(ids)
    if len({len(table) for table in tables.values()}) > 1:
        sizes = ", ".join(f"`{name}` has {len(table):,}" for name, table in tables.items())
        raise DataError(f"These are of different persons: {sizes}.")
    first, second = (_convert_to_indicators(name, tables[name]) for name in ("low", "reference"))
    if first.shape != second.shape and 1 not in (first.shape[1], second.shape[1]):
        raise DataError(
            f"`low` has {first.shape[1]} draws and `reference` {second.shape[1]}. Draw equally many."
        )
    if weights is None:
        person_ids = tables[labelled[0]].index if labelled else None
        design = None if data is None else _align_design(data, person_ids, len(first))
        return first, second, design.weight if design else np.ones(len(first)), design
    if (n_columns := tables["weights"].shape[1]) > 1:
        raise DataError(f"`weights` must be one column, not {n_columns}.")
    weight = pd.to_numeric(tables["weights"].iloc[:, 0], errors="coerce").to_numpy(float)
    if not (is_valid := np.isfinite(weight) & (weight >= 0)).all():
        raise DataError(
            f"The weights of {format_labels(tables['weights'].index[~is_valid])} must be finite and "
            "non-negative."
        )
    return first, second, weight, None


def _convert_to_table(name: str, values: PersonValues) -> pd.DataFrame:
    if isinstance(values, xr.DataArray) and "person" in values.indexes:
        return build_value_table(pd.DataFrame(index=values.indexes["person"]), values)
    if isinstance(values, xr.DataArray) or np.ndim(values) not in (1, 2) or not np.size(values):
        raise DataError(f"`{name}` must have a value for each person, or a row of draws, such as a Series.")
    return pd.DataFrame(values)


def _convert_to_indicators(name: str, table: pd.DataFrame) -> np.ndarray:
    """Return the values of `table` as 1, 0 or NaN."""
    if (table.dtypes == np.dtype(bool)).all():
        return table.to_numpy(np.float32)
    values = table.to_numpy(object)
    is_missing = pd.isna(values)
    filled = np.where(is_missing, 0, values)
    if (is_invalid := (filled != 0) & (filled != 1)).any():
        raise DataError(
            f"`{name}` must be True or False for each person, not "
            f"{format_labels(pd.unique(filled[is_invalid]), 3)}. "
            'Compare first, as in `classify(fit)["modal"] == 1` or `bookmark.below(cut) > 0.5`.'
        )
    return np.where(is_missing, np.nan, filled).astype(np.float32)
