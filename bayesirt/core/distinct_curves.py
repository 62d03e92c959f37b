"""Labels under which the equal curves of one item are displayed once."""

import numpy as np
import pandas as pd

from bayesirt.core.data_items import get_item_indices, get_item_split
from bayesirt.core.model import LatentVariableModel
from bayesirt.parameters import Values


def label_distinct_curves(model: LatentVariableModel, values: Values, curve_indices: np.ndarray) -> pd.Index:
    """Return the item's label where all of its curves are equal, and otherwise a label such as "male/q1"."""
    item_indices = get_item_indices(model)
    item_labels = model.data.item_ids[item_indices]
    if (split := get_item_split(model)) is None:
        return item_labels[curve_indices]
    probabilities = np.exp(model.curves.compute_log_probabilities(values, np.array([-1.0, 0.0, 1.0]))[0])
    _, first_indices, item_codes = np.unique(item_indices, return_index=True, return_inverse=True)
    distance = np.abs(probabilities - probabilities[:, first_indices[item_codes]]).max(axis=(0, 2))
    is_invariant = np.bincount(item_codes, distance > 1e-9)[item_codes] == 0
    return pd.Index(np.where(is_invariant, item_labels.astype(str), split.labels)[curve_indices], name="item")
