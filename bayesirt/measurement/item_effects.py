"""How the effects of a model, and values that several virtual items share, determine item parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from bayesirt.parameters import ParameterSpec, Values
from bayesirt.parameters.independent import TOTAL_SLOPE
from bayesirt.parameters.linear_predictor import shift_values

#: The value in `ItemEffects.representatives` for a column without an independent value by item.
NO_ITEM_VALUE = -1


@dataclass(frozen=True, eq=False)
class ItemEffects:
    """All mappings are by parameter column, and their rows are the virtual items."""

    #: The design matrices. A row is 0 if the item lacks the column, or if its whole value is fixed.
    designs: Mapping[str, sparse.csr_array]
    #: The first virtual item that has the same independent value.
    representatives: Mapping[str, np.ndarray]
    specs: Mapping[str, ParameterSpec]
    #: 1 where the effects on "intercept" are effects on the difficulty, and otherwise 0.
    difficulty_mask: np.ndarray

    def has_item_values(self, column: str) -> bool:
        """Return whether the column has independent values, to which any effects are added."""
        if column in self.representatives:
            return bool(self.representatives[column][0] != NO_ITEM_VALUE)
        return column not in self.designs

    def find_affected_items(self, column: str) -> np.ndarray:
        """Return a mask of the items whose value in `column` depends on effects."""
        if column not in self.designs:
            return np.zeros(len(self.difficulty_mask), bool)
        return np.diff(self.designs[column].indptr) > 0

    @cached_property
    def is_trivial(self) -> bool:
        """Whether each item has its own value of every parameter, without effects."""
        sources = self.find_source_items()
        return sources is not None and np.array_equal(sources, np.arange(len(sources)))

    def find_source_items(self) -> np.ndarray | None:
        """Return the first item with each item's parameters, or None with partial sharing or effects."""
        sources, *others = self.representatives.values() or [np.arange(len(self.difficulty_mask))]
        has_effects = NO_ITEM_VALUE in sources or any(design.nnz for design in self.designs.values())
        return None if has_effects or any((other != sources).any() for other in others) else sources

    def remove_effects(self, values: Values, effects: np.ndarray) -> Values:
        """Return `values` without the contribution of `effects`, a vector or an array of them."""
        shifts = {
            column: (design @ effects.reshape(-1, design.shape[1]).T).T.reshape(*effects.shape[:-1], -1)
            for column, design in self.designs.items()
            if column in values and design.nnz
        }
        base = {
            column: shift_values(self.specs[column], values[column], -shift, np.exp)
            for column, shift in shifts.items()
        }
        if self.difficulty_mask.any() and {"slope", "intercept"} <= values.keys():
            mask, shift = self.difficulty_mask, shifts.get("intercept", 0)
            intercept = values["intercept"] - shift * (1 - mask - mask * values["slope"])
            base["intercept"] = intercept * np.exp(-mask * shifts.get("slope", 0))
        return {**values, **base} | ({TOTAL_SLOPE: values["slope"]} if "slope" in base else {})
