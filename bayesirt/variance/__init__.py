"""Response variance split between pupils, schools and items, after Marcq & Braeken (2022)."""

from bayesirt.variance.components import (
    item_effects,
    school_effects,
    success_probability,
    variance_components,
    variance_draws,
)
from bayesirt.variance.sensitivity import (
    VarianceSensitivity,
    common_item_sensitivity,
    item_pool,
    partial_credit_sensitivity,
)
from bayesirt.variance.study import variance_study
from bayesirt.variance.summaries import VarianceStudy

__all__ = [
    "VarianceSensitivity",
    "VarianceStudy",
    "common_item_sensitivity",
    "item_effects",
    "item_pool",
    "partial_credit_sensitivity",
    "school_effects",
    "success_probability",
    "variance_components",
    "variance_draws",
    "variance_study",
]
