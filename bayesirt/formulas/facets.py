"""The effects of person and response columns on the items, such as DIF and the severity of raters."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bayesirt.measurement.item_split import ItemSplit
from bayesirt.parameters import Effects, RandomEffect


def build_facet_design(
    effects: Effects,
    target: str,
    table: pd.DataFrame,
    split: ItemSplit | None,
    reference_levels: Mapping[Any, Any] | None = None,
) -> sparse.csr_array:
    """Return the matrix from the effects to the deviation of each virtual item from its item's pooled value.

    `table` has the columns by virtual item. The pooled value holds at the mean of the random effects over a
    column of `split`. For fixed effects it holds at `reference_levels`, by default each column's first level.
    """
    columns, reference = set(split.columns if split else ()), table.copy()
    for name, levels in zip(split.columns, split.levels, strict=True) if split else ():
        level = (reference_levels or {}).get(name)
        code = levels.index(level) if level in levels else 0
        reference[name] = pd.Categorical.from_codes(np.full(len(table), code), levels)
    blocks = [sparse.csr_array((len(table), 0))]
    for term, index in effects.slices.items():
        block = sparse.csr_array((len(table), index.stop - index.start))
        if term.target == target and isinstance(term, RandomEffect) and columns & set(term.columns):
            block = term.build_design(table, "items")
        elif term.target == target and term.coding and columns & set(term.coding.columns):
            at_reference = term.build_design(reference, "items")
            block = term.build_design(table, "items") - at_reference
            if at_reference.nnz and not isinstance(term, RandomEffect):
                # A term without contrasts has no coefficient for an item that lacks the reference level.
                block = sparse.diags_array(1.0 * (np.diff(at_reference.indptr) > 0)) @ block
        blocks.append(block)
    return sparse.hstack(blocks, format="csr")
