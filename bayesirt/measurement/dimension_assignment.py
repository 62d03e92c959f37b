"""The assignment of items to dimensions."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesirt.data import Responses
from bayesirt.errors import DataError, ModelError, format_labels, suggest_name
from bayesirt.labels import convert_to_list, match_names, normalize_labels


@dataclass(frozen=True, eq=False)
class DimensionAssignment:
    """`is_member` is items × dimensions. An item in several dimensions has cross-loadings."""

    items: pd.Index
    dimensions: pd.Index
    is_member: np.ndarray

    @classmethod
    def from_spec(cls, spec: object, data: Responses) -> Self:
        """`spec` maps dimensions to items or globs, names an item column, or is a loading pattern."""
        if isinstance(spec, pd.DataFrame):
            return cls(
                data.item_ids, normalize_labels(spec.columns).rename("dimension"), _read_pattern(spec, data)
            )
        selectors = dict(spec.items()) if hasattr(spec, "items") else _read_item_column(spec, data.items)
        items, is_member = data.item_ids, np.zeros((data.n_items, len(selectors)), bool)
        for index, (name, selector) in enumerate(selectors.items()):
            try:
                is_member[items.get_indexer(match_names(convert_to_list(selector), items, "item")), index] = (
                    True
                )
            except DataError as error:
                raise ModelError(f"In dimension {format_labels([name])}: {error}") from None
        if (is_repeated := is_member.sum(axis=1) > 1).any():
            raise ModelError(
                f"Items {format_labels(items[is_repeated])} are in several dimensions. Assign each to one, "
                "or for cross-loadings pass a DataFrame of 0 and 1, with a row for each item and a column "
                "for each dimension."
            )
        return cls(items, normalize_labels(selectors).rename("dimension"), is_member)

    @cached_property
    def is_assigned(self) -> np.ndarray:
        return self.is_member.any(axis=1)

    @cached_property
    def dimension_indices(self) -> np.ndarray:
        """The first dimension of each item. An unassigned item has the index ``len(dimensions)``."""
        return np.where(self.is_assigned, self.is_member.argmax(axis=1), len(self.dimensions))

    @property
    def item_counts(self) -> np.ndarray:
        """The number of items in each dimension."""
        return self.is_member.sum(axis=0)

    @property
    def has_cross_loadings(self) -> bool:
        return bool((self.is_member.sum(axis=1) > 1).any())

    def select_items(self, indices: np.ndarray, labels: pd.Index) -> Self:
        return replace(self, items=labels, is_member=self.is_member[indices])

    def to_setting(self) -> dict[Any, list[Any]] | pd.DataFrame:
        """Return the argument `dimensions` that gives this assignment."""
        if self.has_cross_loadings:
            return pd.DataFrame(self.is_member * 1, self.items, self.dimensions)
        return {
            name: self.items[mask].tolist()
            for name, mask in zip(self.dimensions.tolist(), self.is_member.T, strict=True)
        }


def count_responses(data: Responses, item_masks: np.ndarray) -> np.ndarray:
    """Return each person's number of responses in each column of `item_masks`, which is items × sets."""
    indicators = data.cells._replace(score=np.ones_like(data.cells.score))
    return indicators.to_sparse(data.n_items) @ item_masks.astype(int)


def _read_pattern(pattern: pd.DataFrame, data: Responses) -> np.ndarray:
    """Return items × dimensions. An item without a row is in no dimension."""
    items, dimensions = normalize_labels(pattern.index), normalize_labels(pattern.columns)
    for name, labels in (("items", items), ("dimensions", dimensions)):
        if not labels.is_unique:
            raise ModelError(
                f"The loading pattern lists the {name} {format_labels(labels[labels.duplicated()])} more "
                "than once."
            )
    if (is_unknown := ~items.isin(data.item_ids)).any():
        raise ModelError(
            f"The loading pattern has the rows {format_labels(items[is_unknown])}, which are not items of "
            "the data. Its index must have the items, and its columns the dimensions."
        )
    if (is_invalid := ~pattern.isin([0, 1]).all(axis=1).to_numpy()).any():
        raise ModelError(
            "The loading pattern has values other than 0 and 1 for the items "
            f"{format_labels(items[is_invalid])}. Give 1 where an item measures a dimension, and 0 elsewhere."
        )
    return pattern.set_axis(items).astype(bool).reindex(data.item_ids, fill_value=False).to_numpy()


def _read_item_column(name: object, items: pd.DataFrame) -> dict[Any, pd.Index]:
    """Return the items by value, in order of appearance or of the categories. Blank values are omitted."""
    if not isinstance(name, str | int):
        raise ModelError(
            '`dimensions` takes a mapping such as {"algebra": "A*", "geometry": ["G1", "G2"]}, the name '
            f"of an item column, or a DataFrame of 0 and 1 by item and dimension, not {type(name).__name__}."
        )
    if name not in items:
        raise ModelError(
            f"There is no item column {name!r}. {suggest_name(name, items.columns)} Add one with "
            "data.with_items(table), or give a mapping from dimension to items."
        )
    column = items[name].dropna()
    column = column[column.astype("str").str.strip() != ""]
    codes, labels = pd.factorize(column, sort=isinstance(column.dtype, pd.CategoricalDtype))
    return {label: column.index[codes == code] for code, label in enumerate(labels)}
