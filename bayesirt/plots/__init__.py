"""Plots, by matplotlib. Those with one panel take `ax` and return it; the others return the figure."""

from bayesirt.plots.diagnostics import (
    plot_dif,
    plot_item_fit,
    plot_odds_ratios,
    plot_person_fit,
    plot_q3,
    plot_residuals,
    plot_score_distribution,
    plot_screening,
)
from bayesirt.plots.dimensions import plot_dimensions
from bayesirt.plots.distractors import plot_distractors
from bayesirt.plots.effects import plot_effects
from bayesirt.plots.equating import plot_changes, plot_group_means, plot_link, plot_trend
from bayesirt.plots.items import plot_information, plot_item_curves
from bayesirt.plots.recovery import plot_recovery
from bayesirt.plots.standards import (
    plot_class_criteria,
    plot_class_profiles,
    plot_class_scores,
    plot_difficulties,
    plot_model_residuals,
)
from bayesirt.plots.study import (
    plot_misspecification_bias,
    plot_model_dendrogram,
    plot_model_error,
    plot_optimal_weights,
    plot_projection,
)
from bayesirt.plots.variance import (
    plot_crossed_design,
    plot_success_probability,
    plot_variance_components,
    plot_variance_profiles,
)
from bayesirt.plots.wright_map import plot_wright_map

__all__ = [
    "plot_changes",
    "plot_class_criteria",
    "plot_class_profiles",
    "plot_class_scores",
    "plot_crossed_design",
    "plot_dif",
    "plot_difficulties",
    "plot_dimensions",
    "plot_distractors",
    "plot_effects",
    "plot_group_means",
    "plot_information",
    "plot_item_curves",
    "plot_item_fit",
    "plot_link",
    "plot_misspecification_bias",
    "plot_model_dendrogram",
    "plot_model_error",
    "plot_model_residuals",
    "plot_odds_ratios",
    "plot_optimal_weights",
    "plot_person_fit",
    "plot_projection",
    "plot_q3",
    "plot_recovery",
    "plot_residuals",
    "plot_score_distribution",
    "plot_screening",
    "plot_success_probability",
    "plot_trend",
    "plot_variance_components",
    "plot_variance_profiles",
    "plot_wright_map",
]
