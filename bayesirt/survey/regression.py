"""Weighted least squares under the full weights and every replicate."""

from typing import Any

import numpy as np
import pandas as pd

from bayesirt.errors import DataError, format_labels
from bayesirt.labels import check_no_missing_values, factorize_groups
from bayesirt.survey.design import Design
from bayesirt.survey.numeric import validate_finite_numbers
from bayesirt.survey.statistics import Replicated, compute_replicate_averages, compute_srs_variance
from bayesirt.validation import check_memory_limit

# A term is collinear if its component orthogonal to the preceding terms has a smaller relative norm.
COLLINEARITY_TOLERANCE = 1e-9
SINGULARITY_TOLERANCE = 1e-10


def build_design_matrix(table: pd.DataFrame) -> pd.DataFrame:
    """Return an intercept, the numeric columns, and indicators "name[level]" of all levels but the first."""
    terms: list[tuple[Any, np.ndarray]] = [("intercept", np.ones(len(table)))]
    remedy = "Impute it, or exclude those persons with `where=`."
    for name, column in table.items():
        if column.dtype.kind in "biuf":
            terms.append((name, validate_finite_numbers(table[[name]], "The regressor", remedy)[:, 0]))
            continue
        check_no_missing_values(table[[name]], "persons")
        codes, levels = factorize_groups(table[[name]], sort=True)
        if len(levels) == 1:
            raise DataError(f"The regressor {format_labels([name])} is constant. Remove it from `on`.")
        if 2 * len(levels) > len(table):
            raise DataError(
                f"The regressor {format_labels([name])} is not numeric, and has {len(levels)} levels for "
                f"{len(table)} persons. Convert it to numbers, or merge levels."
            )
        check_memory_limit(
            f"A regression on the {len(levels):,} levels of {format_labels([name])}",
            6 * len(table) * (len(terms) + len(levels)),
            "Merge levels, or pass the column as `by`.",
        )
        terms += [(f"{name}[{level}]", codes == code) for code, level in enumerate(levels) if code]
    names, columns = zip(*terms, strict=True)
    return pd.DataFrame(np.column_stack(columns), columns=names)


def fit_weighted_regression(design: Design, values: np.ndarray, terms: pd.DataFrame) -> Replicated:
    """Regress each column of `values` on `terms` from `build_design_matrix`: shape (L, number of terms)."""
    x = terms.to_numpy()
    normalized_weight = design.weight / design.weight.sum()
    r_factor = np.linalg.qr(x * np.sqrt(normalized_weight)[:, None], mode="r")
    _check_full_rank(terms[normalized_weight > 0], r_factor)
    # In an orthonormal basis each replicate's Gram matrix is near the identity, for any scale of the terms.
    r_inverse = np.linalg.inv(r_factor)
    basis = x @ r_inverse
    basis_coefficients = (basis.T * normalized_weight) @ values
    residuals = values - basis @ basis_coefficients

    basis_and_residuals = np.hstack([basis, residuals])
    moments = np.stack(
        [compute_replicate_averages(design, term[:, None] * basis_and_residuals) for term in basis.T], axis=1
    )
    gram, cross_moments = np.split(np.nan_to_num(moments), [x.shape[1]], axis=2)
    is_solvable = np.linalg.eigvalsh(gram)[:, 0] > SINGULARITY_TOLERANCE
    coefficient_updates = np.full(cross_moments.shape, np.nan)
    coefficient_updates[is_solvable] = np.linalg.solve(gram[is_solvable], cross_moments[is_solvable])

    leverage = basis @ r_inverse.T
    srs_variance = np.stack(
        [compute_srs_variance(design, leverage * residual[:, None]) for residual in residuals.T]
    )
    return Replicated(
        (r_inverse @ basis_coefficients).T,
        (r_inverse @ (basis_coefficients + coefficient_updates)).mT,
        srs_variance,
    )


def _check_full_rank(terms: pd.DataFrame, r_factor: np.ndarray) -> None:
    if len(terms) <= terms.shape[1]:
        raise DataError(f"{len(terms)} persons are too few for a regression with {terms.shape[1]} terms.")
    column_norms = np.linalg.norm(r_factor, axis=0)
    for index in np.flatnonzero(np.abs(np.diag(r_factor)) <= COLLINEARITY_TOLERANCE * column_norms)[:1]:
        name = format_labels([terms.columns[index]])
        if terms.iloc[:, index].nunique() == 1:
            raise DataError(f"The regressor {name} is constant. Remove it from `on`, or merge its levels.")
        contributions = (
            np.abs(np.linalg.solve(r_factor[:index, :index], r_factor[:index, index])) * column_norms[:index]
        )
        collinear_terms = terms.columns[:index][contributions > 1e-6 * column_norms[index]]
        raise DataError(
            f"The regressor {name} is collinear with {format_labels(collinear_terms)}. Remove one from `on`."
        )
