"""Validation of columns that must be numeric and finite in every row."""

import numpy as np
import pandas as pd

from bayesirt.errors import DataError, format_labels


def validate_finite_numbers(table: pd.DataFrame, role: str, remedy: str) -> np.ndarray:
    """Return `table` as floats. Errors start with `role`; those for missing values end with `remedy`."""
    for name, column in table.items():
        if column.dtype.kind not in "biuf":
            is_text = pd.to_numeric(column.astype(object), errors="coerce").isna() & column.notna()
            if is_text.any() or column.dtype.kind in "mM":
                invalid_values = (column[is_text] if is_text.any() else column).unique()
                raise DataError(
                    f"{role} {format_labels([name])} must be numeric, but contains "
                    f"{format_labels(invalid_values, 3)}."
                )
    numbers = table.to_numpy(float, na_value=np.nan)
    if (is_nonfinite := ~np.isfinite(numbers)).any():
        column_index = is_nonfinite.any(axis=0).argmax()
        raise DataError(
            f"{role} {format_labels([table.columns[column_index]])} is missing or infinite for the persons "
            f"{format_labels(table.index[is_nonfinite[:, column_index]])}. {remedy}"
        )
    return numbers
