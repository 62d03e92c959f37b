"""The intercepts and gaps of items whose steps are tensors."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pytensor.tensor as pt

from bayesirt.measurement.columns import list_gap_columns
from bayesirt.parameters import Tensor


def build_location_columns(
    slope: Tensor, steps: Sequence[Tensor], max_score: np.ndarray
) -> dict[str, Tensor]:
    """Return "intercept" and both kinds of gap. Steps beyond an item's `max_score` are ignored."""
    steps = [pt.switch(k < max_score, step, 0) for k, step in enumerate(steps)]
    differences = [upper - lower for lower, upper in pairwise(steps)]
    return {
        "intercept": -slope * sum(steps) / max_score.astype(float),
        **dict(zip(list_gap_columns(len(steps)), [slope * x for x in differences], strict=True)),
        **dict(zip(list_gap_columns(len(steps), "threshold_gap"), differences, strict=True)),
    }
