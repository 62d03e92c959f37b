"""The items of pivoted responses, whose copies on several occasions have equal parameters."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesirt.labels import find_first_rows
from bayesirt.measurement.item_map import ItemMap


@dataclass(frozen=True, eq=False)
class OccasionItems(ItemMap):
    """`codes` has each copy's index in `source_ids`. Tables of parameters have one row for each of those."""

    codes: np.ndarray
    source_ids: pd.Index

    def format_table(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.iloc[find_first_rows(self.codes)].set_axis(self.source_ids.rename("item"))
