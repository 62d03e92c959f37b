"""How codes became scores, recorded in the item table so that data read separately stay comparable."""

import numpy as np
import pandas as pd

from bayesirt.data.cells import Cells
from bayesirt.errors import DataError, format_labels

LOWEST_CODE, IS_REFLECTED = "lowest_code", "is_reflected"


def get_reflected_mask(items: pd.DataFrame) -> np.ndarray:
    """Return whether each item was in `reverse=`."""
    return items.reindex(columns=[IS_REFLECTED])[IS_REFLECTED].isin([True]).to_numpy()


def shift_reflected_scores(cells: Cells, items: pd.DataFrame, max_score: np.ndarray) -> Cells:
    """Shift `cells` so that reflected `items` are reflected about `max_score`, not the table's value."""
    shift = get_reflected_mask(items) * (max_score - items["max_score"].to_numpy())
    return cells._replace(score=cells.score + shift[cells.item]).as_read_only() if shift.any() else cells


def check_same_recoding(cells: Cells, items: pd.DataFrame, fitted_items: pd.DataFrame) -> None:
    """Raise if new responses lack a recoding that the same rows of `fitted_items` had."""
    is_answered = np.bincount(cells.item, minlength=len(items)) > 0
    if IS_REFLECTED not in items and (is_lacking := get_reflected_mask(fitted_items) & is_answered).any():
        raise DataError(
            f"The fit's items {format_labels(items.index[is_lacking])} were read with `reverse=`. Pass the "
            "same `reverse=` for the new responses, or `reverse=[]` if they are reflected already."
        )
    if LOWEST_CODE not in fitted_items:
        return
    lowest = fitted_items[LOWEST_CODE].fillna(0).to_numpy(float)
    is_lacking = (
        (lowest != 0) & is_answered & items.reindex(columns=[LOWEST_CODE])[LOWEST_CODE].isna().to_numpy()
    )
    item, score = (values[is_lacking[cells.item]] for values in (cells.item, cells.score))
    score = np.where(get_reflected_mask(items)[item], items["max_score"].to_numpy()[item] - score, score)
    highest = lowest + fitted_items["max_score"].to_numpy()
    if is_lacking.any() and ((lowest[item] <= score) & (score <= highest[item])).all():
        raise DataError(
            f"The fit's items {format_labels(items.index[is_lacking])} had codes from "
            f"{lowest[is_lacking][0]:g}, and the new responses could be such codes. Pass the same `lowest=` "
            "or `key=` for them, or `lowest=0` if they are scores already."
        )
