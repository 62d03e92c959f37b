"""Information criteria."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.estimation.objective import OptimizationResult


def summarise_likelihood(result: OptimizationResult) -> dict[str, Any]:
    """Return the statistics of an ML optimum that the criteria depend on."""
    model_data = result.model.model_data
    return {
        **result.quadrature.summarise_loglik(result.build_integrand(result.values), result.mode.value),
        "n_parameters": len(result.mode.point),
        "n_on_bound": int(result.mode.on_bound.sum()),
        "n_persons": float(model_data.weight.sum()),
        "n_responses": float(model_data.weight @ model_data.response_counts),
    }


def compute_information_criteria(summary: Mapping[Any, Any], count_boundary: bool) -> pd.Series:
    parameter_count = summary["n_parameters"] - (0 if count_boundary else summary["n_on_bound"])
    deviance, person_count = -2 * summary["loglik"], summary["n_persons"]
    aic = deviance + 2 * parameter_count
    criteria = {
        "loglik": summary["loglik"],
        "n_parameters": parameter_count,
        "aic": aic,
        "bic": deviance + parameter_count * np.log(person_count),
        "abic": deviance + parameter_count * np.log((person_count + 2) / 24),
        "ghp": aic / (2 * summary["n_responses"]),
    }
    return pd.Series(criteria, dtype=float)
