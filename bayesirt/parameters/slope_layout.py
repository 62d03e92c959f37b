"""Which abilities the slopes of each item multiply."""

from typing import Any, NamedTuple, Self

import numpy as np


class SlopeLayout(NamedTuple):
    """Arrays or tensors of items × abilities. An item has one main slope, and may have further slopes."""

    main_mask: Any
    further_mask: Any
    #: The index of each further slope in its parameter.
    further_indices: Any

    @classmethod
    def from_main_mask(cls, mask: np.ndarray) -> Self:
        return cls(mask * 1.0, np.zeros(mask.shape), np.zeros(mask.shape, int))

    def build_matrix(self, slope: Any, further_slopes: Any | None) -> Any:
        """Return the slopes by item and ability, after any leading axes of the arguments."""
        matrix = slope[..., None] * self.main_mask
        if further_slopes is None:
            return matrix
        return matrix + further_slopes[..., self.further_indices] * self.further_mask
