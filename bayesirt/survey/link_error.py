"""The addition of a link error to a table of estimates."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.errors import DataError, format_labels

type LinkError = float | Mapping[Any, float] | pd.Series


def align_link_error(
    link_error: LinkError, keys: Mapping[str, pd.Index], is_unitless: np.ndarray
) -> np.ndarray:
    """Return the link error of each row. `keys` has the rows' statistic, dimension and group."""
    errors = dict(link_error) if isinstance(link_error, Mapping | pd.Series) else None
    for error in [link_error] if errors is None else errors.values():
        if isinstance(error, bool) or not (isinstance(error, Real) and 0 <= float(error) < np.inf):
            raise DataError(
                f"`link_error` must be a finite number of at least 0, or a mapping to those, not {error!r}."
            )
    key_name = "" if errors is None else _find_key_name(errors, keys)
    aligned = np.array(
        [link_error] * len(is_unitless) if errors is None else [errors[key] for key in keys[key_name]], float
    )
    has_mixed_units = key_name != "statistic" and is_unitless.any() and not is_unitless.all()
    if (has_mixed_units and aligned.any()) or (aligned[is_unitless] >= 1).any():
        raise DataError(
            "`link_error` is in the units of the statistic, and an error in score points does not apply to "
            f"{format_labels(keys['statistic'][is_unitless].unique())}. Give each statistic its own, as in "
            "`link_error={'mean': 3.9, 'shares': 0.01}`."
        )
    return aligned


def _find_key_name(errors: Mapping[Any, float], keys: Mapping[str, pd.Index]) -> str:
    for name, column in keys.items():
        if all(key in errors for key in column):
            return name
    choices = " or ".join(f"each {name} ({format_labels(column.unique())})" for name, column in keys.items())
    raise DataError(f"`link_error` needs a value for {choices}, but has {format_labels(errors)}.")
