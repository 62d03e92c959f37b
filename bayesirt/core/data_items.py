"""The items of the data, in a model that can give an item a curve for each group, rater or position."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from bayesirt.aliases import ItemSelector
from bayesirt.core.model import LatentVariableModel
from bayesirt.errors import DataError, ModelError, format_labels
from bayesirt.formulas.design import build_item_table
from bayesirt.formulas.facets import build_facet_design
from bayesirt.labels import convert_to_list, find_indices
from bayesirt.measurement import ItemCurves
from bayesirt.measurement.item_effects import ItemEffects
from bayesirt.measurement.item_split import ItemSplit
from bayesirt.parameters import Values


def get_item_split(model: LatentVariableModel) -> ItemSplit | None:
    item_map = model.measurement.item_map
    return item_map if isinstance(item_map, ItemSplit) else None


def get_item_indices(model: LatentVariableModel) -> np.ndarray:
    """Return the index in `model.data` of each item of `model.model_data`."""
    split = get_item_split(model)
    return np.arange(model.data.n_items) if split is None else split.item_indices


def get_facet_levels(model: LatentVariableModel) -> dict[Any, list[Any]]:
    """Return the levels of each person or response column that has fixed effects on the items."""
    split, terms = get_item_split(model), model.effects.fixed_terms
    columns = {name for term in terms if term.target not in ("mean", "sd") for name in term.columns}
    pairs = zip(split.columns, split.levels, strict=True) if split else ()
    return {name: list(levels) for name, levels in pairs if name in columns}


def find_curve_indices(model: LatentVariableModel, items: ItemSelector | None) -> np.ndarray:
    """Return indices into the items of `model.model_data`, by default all.

    An item's label selects all its curves. A label such as "male/q1" or "male/*" selects by curve.
    """
    item_ids, item_indices = model.data.item_ids, get_item_indices(model)
    if items is None:
        return np.arange(len(item_indices))
    if (split := get_item_split(model)) is None:
        return find_indices(items, item_ids, "item")
    selectors, indices = convert_to_list(items), [np.empty(0, int)]
    for selector in [items] if infer_dtype(selectors) == "boolean" else selectors:
        try:
            indices += [np.flatnonzero(item_indices == k) for k in find_indices(selector, item_ids, "item")]
        except DataError:
            if not (isinstance(selector, str) and "/" in selector):
                raise
            indices.append(find_indices(selector, split.labels, "item"))
    return pd.unique(np.concatenate(indices))


def compute_curve_weights(model: LatentVariableModel, curve_indices: np.ndarray) -> np.ndarray:
    """Return equal weights that sum to 1 over the selected curves of each item."""
    item_indices = get_item_indices(model)[curve_indices]
    return 1 / np.bincount(item_indices)[item_indices]


def check_one_curve_per_item(model: LatentVariableModel, curve_indices: np.ndarray, subject: str) -> None:
    """Raise if `curve_indices` has several curves of one item. `subject` is the error message's prefix."""
    is_repeated = compute_curve_weights(model, curve_indices) < 1
    if (split := get_item_split(model)) is not None and is_repeated.any():
        items = model.data.item_ids[np.unique(split.item_indices[curve_indices[is_repeated]])]
        example = split.labels[curve_indices[0]].rpartition("/")[0] + "/*"
        raise ModelError(
            f"{subject} needs one curve for each item, but those of {format_labels(items)} differ by "
            f"{format_labels(split.columns)}. Select one level's curves, as in {example!r}."
        )


@dataclass(frozen=True, eq=False)
class PooledItems:
    """One curve for each item of `model`, without the effects of person and response columns.

    A value that `free_by_group` frees is that of the item's first group.
    """

    model: LatentVariableModel
    #: The level of each fixed-effect column at which the curves are evaluated. An absent or unknown level
    #: defaults to the column's first.
    reference_levels: Mapping[Any, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.model.measurement.check_one_curve()

    @cached_property
    def curve_indices(self) -> np.ndarray:
        """The first curve of each item. An item without responses has none if the model splits items."""
        return np.unique(get_item_indices(self.model), return_index=True)[1]

    @cached_property
    def curves(self) -> ItemCurves:
        curves, indices = self.model.measurement.virtual_items, self.curve_indices
        if get_item_split(self.model) is None:
            return curves
        return ItemCurves(
            self.model.data.item_ids[get_item_indices(self.model)[indices]],
            curves.max_score[indices],
            [curves.families[k] for k in indices.tolist()],
            [curves.declared_families[k] for k in indices.tolist()],
            {name: values[indices] for name, values in curves.fixed_values.items()},
            {},
        )

    @cached_property
    def is_invariant(self) -> np.ndarray:
        """A mask of the items that `free_by_group` gives no separate values."""
        item_codes = pd.factorize(get_item_indices(self.model))[0]
        is_freed = np.zeros(len(item_codes), bool)
        for representatives in self.model.measurement.virtual_items.representatives.values():
            is_freed |= representatives != representatives[self.curve_indices][item_codes]
        return np.bincount(item_codes, is_freed) == 0

    def compute_values(self, values: Values) -> dict[str, np.ndarray]:
        """Return the item variables of one or more draws. Steps are omitted if effects are removed."""
        variables = self.model.measurement.virtual_items.variables
        if any(design.nnz for design in self._facet_effects.designs.values()):
            values = self._facet_effects.remove_effects(values, self.model.effects.pack_values(values))
            variables = {n: v for n, v in variables.items() if not v.is_item_location or n == "difficulty"}
            if "difficulty" in variables:
                with np.errstate(divide="ignore", invalid="ignore"):
                    values = {**values, "difficulty": -values["intercept"] / values["slope"]}
        indices = self.curve_indices if get_item_split(self.model) else slice(None)
        return {name: values[name][..., indices] for name in variables}

    @cached_property
    def _facet_effects(self) -> ItemEffects:
        model, split = self.model, get_item_split(self.model)
        curves = model.measurement.virtual_items
        item_effects, table = curves.item_effects, build_item_table(model.data, split)
        designs, item_indices = {}, get_item_indices(model)
        for column in item_effects.designs:
            # A fixed value replaces a formula without the term `item`.
            has_effects = (
                np.bincount(item_indices, item_effects.find_affected_items(column))[item_indices] > 0
            )
            has_effects |= curves.is_free[column] | item_effects.has_item_values(column)
            design = build_facet_design(model.effects, column, table, split, self.reference_levels)
            designs[column] = design.multiply(has_effects[:, None]).tocsr()
        return replace(item_effects, designs=designs)
