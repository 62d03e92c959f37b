"""Items whose parameters are taken from another calibration."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesirt.errors import ModelError, format_labels
from bayesirt.families import Family
from bayesirt.measurement.columns import (
    get_common_codes,
    get_family_masks,
    get_parameter_columns,
    get_parameter_name,
    is_slope,
    list_columns,
)
from bayesirt.measurement.fixed_values import get_fixable_columns, read_fixed_item_values, read_item_table
from bayesirt.measurement.item_curves import ItemCurves
from bayesirt.parameters import PARAMETER_SPECS

# Gaps that are computed from the steps in a table differ by rounding and by posterior summaries.
_THRESHOLD_TOLERANCE = 0.1


@dataclass(frozen=True, eq=False)
class Anchors:
    """`table` has a row for each anchor item. A fit also supplies their `families`, and `draws` by column."""

    table: pd.DataFrame
    families: Sequence[Family] | None = None
    draws: Mapping[str, np.ndarray] | None = None

    def iterate_curves(self, curves: ItemCurves) -> Iterator[ItemCurves]:
        """Yield `curves`, which `fix_items` returned, with the anchors' fixed values at each draw."""
        draws = self.draws or {}
        constant_columns = self.table.drop(columns=list(draws))
        # Other items change only through a parameter that they share with the anchors.
        has_common = any(family.common for family in set(curves.families))
        indices = np.flatnonzero((self.table.index.get_indexer(curves.labels) >= 0) | has_common)
        items = (
            [curves.families[k] for k in indices.tolist()],
            curves.labels[indices],
            curves.max_score[indices],
        )
        for draw in zip(*draws.values(), strict=True):
            table = pd.DataFrame(np.transpose(draw), self.table.index, list(draws))
            values = Anchors(pd.concat([table, constant_columns], axis=1))._read_values(*items)
            fixed_values = {name: curves.fixed_values[name].copy() for name in values}
            for name, column in values.items():
                # `free_by_group` can free single values of an anchor.
                is_replaced = ~np.isnan(column) & ~curves.is_free[name][indices]
                fixed_values[name][indices[is_replaced]] = column[is_replaced]
            yield curves.with_fixed_values(fixed_values)

    def fix_items(self, curves: ItemCurves) -> ItemCurves:
        """Return `curves` with the anchors' values in place of any other fixed values of those items."""
        values = self._read_values(curves.families, curves.labels, curves.max_score)
        return curves.with_fixed_values(
            {name: np.where(np.isnan(v), curves.fixed_values[name], v) for name, v in values.items()}
        )

    def _read_values(
        self, families: Sequence[Family], labels: pd.Index, max_score: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return the anchors' values by parameter column, with NaN for other items."""
        is_anchor, table = self.table.index.get_indexer(labels) >= 0, self.table.reindex(labels)
        fixable, family_masks = get_fixable_columns(families, max_score), get_family_masks(families)
        for name in self.table.columns.drop("bend", errors="ignore"):
            if name not in PARAMETER_SPECS and get_parameter_name(name, family_masks) == name:
                continue
            has_value = table[name].to_numpy(float, na_value=0) != 0
            if (is_unsupported := has_value & ~fixable.get(name, np.False_)).any():
                raise ModelError(
                    f"The anchors {format_labels(labels[is_unsupported])} have {name!r}, which their family "
                    "lacks. Choose one that has it."
                )
        items = families, labels, max_score
        values = read_fixed_item_values(read_item_table(table, *items), *items)
        for name, has_column in get_parameter_columns(families, max_score).items():
            if (is_incomplete := is_anchor & has_column & np.isnan(values[name])).any():
                raise ModelError(
                    f"The anchors {format_labels(labels[is_incomplete])} lack {name!r}, so they cannot fix "
                    "the scale. Add that column."
                )
            values[name][~is_anchor] = np.nan
        slopes = np.array([column for name, column in values.items() if is_slope(name)])
        if not np.isnan(slopes).all() and not np.nansum(np.abs(slopes)):
            raise ModelError("The anchors' slopes are all zero, so they cannot fix the scale.")
        for family, family_mask in family_masks.items():
            for name in family.common:
                codes = get_common_codes(family, name, max_score)
                tolerance = _THRESHOLD_TOLERANCE * (name in family.category_axes)
                for code in np.unique(codes[family_mask & is_anchor]):
                    members = family_mask & (codes == code)
                    for column in list_columns(family, name, code):
                        if np.ptp(known := values[column][members & is_anchor]) <= tolerance:
                            values[column][members & ~is_anchor] = np.median(known)
        return values
