"""Checking a fit, and comparing fits."""

from bayesirt.diagnostics.comparison import compare
from bayesirt.diagnostics.dependence import q3
from bayesirt.diagnostics.differential import dif
from bayesirt.diagnostics.effect_summaries import summarise_effects, summarise_variances
from bayesirt.diagnostics.empirical import empirical_curves, item_curves
from bayesirt.diagnostics.invariance import compare_invariance_levels
from bayesirt.diagnostics.item_statistics import item_fit
from bayesirt.diagnostics.margins import residuals
from bayesirt.diagnostics.model_fit import assess_model_fit
from bayesirt.diagnostics.person_statistics import person_fit
from bayesirt.diagnostics.predictive_checks import odds_ratios, score_distribution
from bayesirt.diagnostics.screening import Screening, screen
from bayesirt.diagnostics.user_statistics import run_predictive_check

__all__ = [
    "Screening",
    "assess_model_fit",
    "compare",
    "compare_invariance_levels",
    "dif",
    "empirical_curves",
    "item_curves",
    "item_fit",
    "odds_ratios",
    "person_fit",
    "q3",
    "residuals",
    "run_predictive_check",
    "score_distribution",
    "screen",
    "summarise_effects",
    "summarise_variances",
]
