"""The plans of the rules that sum over blocks of items separately."""

from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from bayesirt.data import Cells
from bayesirt.labels import find_first_rows
from bayesirt.latent import ModelData

#: The error of the total log-likelihood above which a fit warns: the AIC penalty of one parameter.
MAX_TOTAL_ERROR = 1.0

# All rules of a fit share one plan.
_PLAN_CACHE: WeakKeyDictionary[ModelData, dict[Hashable, Any]] = WeakKeyDictionary()

type PatternResponses = tuple[np.ndarray, np.ndarray, np.ndarray]


def get_segment_plan[T](
    model_data: ModelData, key: Hashable, build_plan: Callable[[PatternResponses], T]
) -> T:
    """Return the cached result of `build_plan` on the pattern, item and score of each pattern's responses."""
    plans = _PLAN_CACHE.setdefault(model_data, {})
    if key not in plans:
        data = model_data.data
        cells = Cells.from_sparse(
            data.cells.to_sparse(data.n_items)[find_first_rows(model_data.plan.pattern)]
        )
        plans[key] = build_plan((cells.person, cells.item, cells.score))
    return plans[key]
