"""Bayesian item response theory on PyMC.

An analysis has three steps. Read the data into `Responses`. Specify a model such as `IRT`, and call its `fit`
method. Then pass the `Fit` to functions such as `abilities`, `item_fit` and `plausible_values`.

Tables are DataFrames, in which the uncertainty of a column ``x`` is in ``x_sd``, ``x_lower`` and ``x_upper``.
`FAMILIES` names the eleven item response functions for binary items. The examples in the docstrings assume
``import bayesirt as birt``.
"""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from bayesirt import datasets
from bayesirt.batch import fit_many
from bayesirt.data import (
    DataFile,
    Responses,
    analyse_distractors,
    read_irw,
    read_pisa,
    read_responses,
    read_timss,
)
from bayesirt.diagnostics import (
    Screening,
    assess_model_fit,
    compare,
    compare_invariance_levels,
    dif,
    empirical_curves,
    item_curves,
    item_fit,
    odds_ratios,
    person_fit,
    q3,
    residuals,
    run_predictive_check,
    score_distribution,
    screen,
    summarise_effects,
    summarise_variances,
)
from bayesirt.dimensions import (
    dimension_correlations,
    dimension_scores,
    dimension_table,
    estimate_change,
    estimate_growth,
    general_share,
    score_change,
    select_dimension,
    summarise_slopes,
)
from bayesirt.equating import (
    Link,
    OmissionSensitivity,
    Scale,
    Trend,
    comparable_persons,
    convert_item_parameters,
    equate_scores,
    joint_ml,
    link,
    omission_sensitivity,
    population_table,
    reporting_scale,
    stack_occasions,
    trend,
)
from bayesirt.errors import DataError, FitWarning, ModelError
from bayesirt.export import write_csv
from bayesirt.families import FAMILIES, Family
from bayesirt.models import (
    IRT,
    Crossed,
    CustomModel,
    ItemResponses,
    LatentClass,
    Longitudinal,
    MixtureRasch,
    Multidimensional,
    UnconstrainedMixtureRasch,
    load,
    marginal_likelihood,
)
from bayesirt.parameters import Prior
from bayesirt.quadrature import Grid
from bayesirt.results import Fit
from bayesirt.scoring import abilities, ability_draws, information, plausible_values, reliability, score_table
from bayesirt.scoring.export import export_plausible_values
from bayesirt.simulation import run_recovery_study, simulate_responses
from bayesirt.standards import (
    Bookmark,
    Selection,
    agreement,
    assess_cut_scores,
    class_draws,
    class_profiles,
    classes,
    classify,
    select_classes,
)
from bayesirt.survey import Survey, estimate
from bayesirt.uncertainty import (
    Curves,
    ScalingStudy,
    group_bias,
    misspecification_bias,
    model_distances,
    optimal_weights,
    project_curves,
    scaling_study,
)
from bayesirt.uncertainty.model_error import model_error
from bayesirt.variance import (
    VarianceSensitivity,
    VarianceStudy,
    common_item_sensitivity,
    item_effects,
    item_pool,
    partial_credit_sensitivity,
    school_effects,
    success_probability,
    variance_components,
    variance_draws,
    variance_study,
)

if TYPE_CHECKING:
    from bayesirt.plots import (
        plot_changes,
        plot_class_criteria,
        plot_class_profiles,
        plot_class_scores,
        plot_crossed_design,
        plot_dif,
        plot_difficulties,
        plot_dimensions,
        plot_distractors,
        plot_effects,
        plot_group_means,
        plot_information,
        plot_item_curves,
        plot_item_fit,
        plot_link,
        plot_misspecification_bias,
        plot_model_dendrogram,
        plot_model_error,
        plot_model_residuals,
        plot_odds_ratios,
        plot_optimal_weights,
        plot_person_fit,
        plot_projection,
        plot_q3,
        plot_recovery,
        plot_residuals,
        plot_score_distribution,
        plot_screening,
        plot_success_probability,
        plot_trend,
        plot_variance_components,
        plot_variance_profiles,
        plot_wright_map,
    )
    from bayesirt.reports import write_report

__version__ = version("bayesirt")
__all__ = [
    "FAMILIES",
    "IRT",
    "Bookmark",
    "Crossed",
    "Curves",
    "CustomModel",
    "DataError",
    "DataFile",
    "Family",
    "Fit",
    "FitWarning",
    "Grid",
    "ItemResponses",
    "LatentClass",
    "Link",
    "Longitudinal",
    "MixtureRasch",
    "ModelError",
    "Multidimensional",
    "OmissionSensitivity",
    "Prior",
    "Responses",
    "Scale",
    "ScalingStudy",
    "Screening",
    "Selection",
    "Survey",
    "Trend",
    "UnconstrainedMixtureRasch",
    "VarianceSensitivity",
    "VarianceStudy",
    "abilities",
    "ability_draws",
    "agreement",
    "analyse_distractors",
    "assess_cut_scores",
    "assess_model_fit",
    "class_draws",
    "class_profiles",
    "classes",
    "classify",
    "common_item_sensitivity",
    "comparable_persons",
    "compare",
    "compare_invariance_levels",
    "convert_item_parameters",
    "datasets",
    "dif",
    "dimension_correlations",
    "dimension_scores",
    "dimension_table",
    "empirical_curves",
    "equate_scores",
    "estimate",
    "estimate_change",
    "estimate_growth",
    "export_plausible_values",
    "fit_many",
    "general_share",
    "group_bias",
    "information",
    "item_curves",
    "item_effects",
    "item_fit",
    "item_pool",
    "joint_ml",
    "link",
    "load",
    "marginal_likelihood",
    "misspecification_bias",
    "model_distances",
    "model_error",
    "odds_ratios",
    "omission_sensitivity",
    "optimal_weights",
    "partial_credit_sensitivity",
    "person_fit",
    "plausible_values",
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
    "population_table",
    "project_curves",
    "q3",
    "read_irw",
    "read_pisa",
    "read_responses",
    "read_timss",
    "reliability",
    "reporting_scale",
    "residuals",
    "run_predictive_check",
    "run_recovery_study",
    "scaling_study",
    "school_effects",
    "score_change",
    "score_distribution",
    "score_table",
    "screen",
    "select_classes",
    "select_dimension",
    "simulate_responses",
    "stack_occasions",
    "success_probability",
    "summarise_effects",
    "summarise_slopes",
    "summarise_variances",
    "trend",
    "variance_components",
    "variance_draws",
    "variance_study",
    "write_csv",
    "write_report",
]


def __getattr__(name: str) -> Any:
    # The plots and reports are imported on first access, because importing matplotlib takes a second.
    if name in __all__:
        return getattr(
            import_module("bayesirt.reports" if name == "write_report" else "bayesirt.plots"), name
        )
    raise AttributeError(f"module 'bayesirt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
