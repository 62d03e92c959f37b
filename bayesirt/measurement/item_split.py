"""Virtual items for the observed combinations of an item with person or response columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesirt.data import Responses
from bayesirt.design_matrix import check_columns, find_known_indices
from bayesirt.errors import DataError, format_labels
from bayesirt.labels import factorize_groups, join_labels, normalize_labels
from bayesirt.measurement.item_map import ItemMap

MAX_VIRTUAL_ITEMS = 200_000


@dataclass(frozen=True, eq=False)
class ItemSplit(ItemMap):
    """`keys` numbers the combinations of an item and the `levels` of the columns, in row-major order.

    As the item varies slowest, recoding keeps the order of each person's responses.
    """

    item_ids: Sequence[Any]
    person_columns: Sequence[Any]
    response_columns: Sequence[Any]
    levels: Sequence[Sequence[Any]]
    keys: Sequence[int]

    @classmethod
    def from_responses(
        cls, data: Responses, person_columns: Sequence[Any], response_columns: Sequence[Any]
    ) -> Self:
        tables = _select_tables(data, person_columns, response_columns)
        levels = [
            factorize_groups(table[[name]], sort=True)[1].tolist() for table in tables for name in table
        ]
        arguments = data.item_ids.tolist(), list(person_columns), list(response_columns), levels
        keys = np.sort(pd.unique(cls(*arguments, [])._compute_keys(data)))
        if len(keys) > MAX_VIRTUAL_ITEMS:
            raise DataError(
                f"The items have {len(keys):,} different combinations with the columns "
                f"{format_labels([*person_columns, *response_columns])} (maximum {MAX_VIRTUAL_ITEMS:,}). Use "
                "fewer columns in the item formulas, or merge their levels."
            )
        return cls(*arguments, keys.tolist())

    @property
    def columns(self) -> list[Any]:
        return [*self.person_columns, *self.response_columns]

    @property
    def item_indices(self) -> np.ndarray:
        """By virtual item, the index of its item in the data."""
        return self._split_keys(self.keys)[0]

    @cached_property
    def table(self) -> pd.DataFrame:
        """Each virtual item's level of each column."""
        return self._build_table(self.keys).drop(columns="item")

    @cached_property
    def labels(self) -> pd.Index:
        """The levels and the item, joined by "/"."""
        return join_labels(self._build_table(self.keys)).rename("item")

    def get_person_columns(self) -> list[Any]:
        return list(self.person_columns)

    def build_item_table(self, data: Responses) -> pd.DataFrame:
        """Return the item columns of `data` by virtual item."""
        return data.items.iloc[self.item_indices].set_axis(self.labels)

    def recode_responses(self, data: Responses) -> Responses:
        keys = self._compute_keys(data)
        indices = pd.Index(self.keys, dtype=np.int64).get_indexer(keys)
        if (indices < 0).any():
            unknown = join_labels(self._build_table(np.unique(keys[indices < 0])))
            raise DataError(
                f"The fit has not seen the combinations {format_labels(unknown)} of "
                f"{format_labels(self.columns)} and the item. Leave these responses out, or fit them too."
            )
        return Responses(
            data.cells._replace(item=indices),
            data.persons,
            self.build_item_table(data),
            data.credit,
            survey=data.survey,
            response_columns=data.response_columns,
        )

    def format_table(self, table: pd.DataFrame) -> pd.DataFrame:
        index = pd.MultiIndex.from_frame(self._build_table(self.keys))
        item_indices, *level_codes = self._split_keys(self.keys)
        return table.set_axis(index).iloc[np.lexsort([item_indices, *level_codes[::-1]])]

    def _compute_keys(self, data: Responses) -> np.ndarray:
        """Return the key of each response."""
        keys, levels = data.cells.item.astype(np.int64), iter(self.levels)
        persons, responses = _select_tables(data, self.person_columns, self.response_columns)
        for table, repeats in ((persons, np.diff(data.cells.start)), (responses, 1)):
            for name, column in table.items():
                codes, present = pd.factorize(column)
                known = pd.Index(next(levels))
                indices = find_known_indices(
                    normalize_labels(present), known, f"values of {format_labels([name])}"
                )
                keys = keys * len(known) + indices[codes].repeat(repeats)
        return keys

    def _split_keys(self, keys: Sequence[int] | np.ndarray) -> tuple[np.ndarray, ...]:
        return np.unravel_index(np.array(keys, np.int64), (len(self.item_ids), *map(len, self.levels)))

    def _build_table(self, keys: Sequence[int] | np.ndarray) -> pd.DataFrame:
        item_indices, *level_codes = self._split_keys(keys)
        columns = zip(self.columns, self.levels, level_codes, strict=True)
        table = {name: pd.Categorical.from_codes(codes, levels) for name, levels, codes in columns}
        return pd.DataFrame(table | {"item": pd.Categorical.from_codes(item_indices, self.item_ids)})


def _select_tables(
    data: Responses, person_columns: Sequence[Any], response_columns: Sequence[Any]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    check_columns(data.persons, person_columns, "persons")
    check_columns(data.response_columns, response_columns, "responses")
    return data.persons[list(person_columns)], data.response_columns[list(response_columns)]
