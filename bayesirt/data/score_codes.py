"""The codes that the scores had in the user's file."""

import numpy as np
import pandas as pd

from bayesirt.data.recoding import LOWEST_CODE, get_reflected_mask

#: The item column that marks a {code: score} key, under which `LOWEST_CODE` does not determine the codes.
IS_MAPPED = "is_mapped"


def list_score_codes(items: pd.DataFrame) -> list[list[int] | None]:
    """Return each item's codes of the scores 0, 1, ..., or None unless `lowest` or `reverse` recoded it."""
    columns = items.reindex(columns=[LOWEST_CODE, IS_MAPPED])
    lowest_codes = columns[LOWEST_CODE].fillna(0).to_numpy(float).astype(int)
    is_reflected = get_reflected_mask(items)
    is_recoded = ((lowest_codes != 0) | is_reflected) & ~columns[IS_MAPPED].isin([True]).to_numpy()
    codes = (
        (lowest + np.arange(max_score + 1))[:: -1 if reverse else 1].tolist()
        for lowest, max_score, reverse in zip(lowest_codes, items["max_score"], is_reflected, strict=True)
    )
    return [item_codes if recoded else None for item_codes, recoded in zip(codes, is_recoded, strict=True)]
