"""One minimal call of each analysis. Each takes a Fit; the keys are the rows of support.csv."""

from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import bayesirt as birt
from tests.contracts.models import FIT_OPTIONS

QUIET = {"progressbar": False}
SEEDED = {"seed": 1, **QUIET}
THETA = [-1.0, 0.0, 1.0]


def bind_arguments(function_name, *arguments, **options):
    return lambda fit: getattr(birt, function_name)(fit, *arguments, **options)


def save_and_load(fit, persons):
    with TemporaryDirectory() as directory:
        fit.save(path := Path(directory, "fit.nc"), persons=persons)
        loaded = birt.load(path)
    # Tabulated curves have no item parameters.
    return loaded.population() if "log_odds" in loaded.model.variables else loaded.items()


def write_report(fit):
    with TemporaryDirectory() as directory:
        birt.write_report(fit, path := Path(directory, "report.html"), **QUIET)
        return path.read_text(encoding="utf-8")


@cache
def run_check(function_name, fit):
    """The result is shared with the analysis that plots it."""
    arguments = ["group"] if function_name == "dif" else []
    return getattr(birt, function_name)(fit, *arguments, draws=40, **SEEDED)


def plot_check(function_name, fit):
    return getattr(birt, f"plot_{function_name}")(run_check(function_name, fit))


def run_screening(fit):
    screening = birt.screen(fit.model, method=fit.method, **FIT_OPTIONS)
    birt.plot_screening(screening)
    return {"log": screening.log, "items": screening.items}


def run_linking(fit):
    link = birt.link(fit, fit, **SEEDED)
    birt.plot_link(link)
    return {"table": link.table, "summary": link.summary(), "items": link.items()}


def run_recovery_study(fit):
    table = birt.run_recovery_study(fit.model, fit, 2, fit.method, **FIT_OPTIONS)
    birt.plot_recovery(table, table.index[0][0])
    return table


def assess_model_fit(fit):
    """Three 2PL items in a dimension leave no degrees of freedom, so such models are refitted as Rasch."""
    if type(fit.model) is birt.Multidimensional and fit.model.structure in ("correlated", "higher-order"):
        fit = fit.model.replace(family="Rasch").fit(fit.method, **FIT_OPTIONS)
    return birt.assess_model_fit(fit)


def plot_wright_map(fit):
    return birt.plot_wright_map(fit, dimension="a" if hasattr(fit.model.distribution, "dimensions") else None)


def run_bookmark(fit):
    bookmark = birt.Bookmark(fit)
    cuts = bookmark.cuts(pd.DataFrame({"panelist": ["a", "b", "c"], "round": 1, "page": [3, 4, 5]}))
    return {"cuts": cuts, "impact": bookmark.impact(0.0, seed=1), "accuracy": bookmark.accuracy(0.0, seed=1)}


def select_form(fit, pattern):
    """Select the first level's curves, if items differ by group or rater."""
    level, separator, _ = fit.model.model_data.data.item_ids[0].rpartition("/")
    return level + separator + pattern


def run_score_equating(fit, method):
    return birt.equate_scores(fit, select_form(fit, "q[1-5]"), select_form(fit, "q[4-9]"), method)


def export_values(fit):
    values = birt.plausible_values(fit, 2, "group", **SEEDED)
    with TemporaryDirectory() as directory:
        codebook = birt.export_plausible_values(values, fit.data, Path(directory, "values.sav"))
    return {"codebook": codebook, "estimates": birt.estimate(fit.data, values, ["mean", "sd"], "group")}


def compute_sum_scores(fit):
    return fit.data.to_wide()[fit.data.item_ids].sum(axis=1)


DEFAULT_ARGUMENT_FUNCTIONS = """
    abilities class_profiles classes classify dimension_correlations dimension_table empirical_curves
    general_share information item_curves item_effects optimal_weights reliability school_effects score_table
    success_probability variance_components variance_draws plot_class_profiles plot_dimensions
    plot_information plot_success_probability plot_variance_components
"""
PREDICTIVE_CHECKS = ["dif", "item_fit", "odds_ratios", "person_fit", "q3", "residuals", "score_distribution"]
IDATA_GROUPS = ["log_likelihood", "log_prior", "prior", "prior_predictive", "posterior_predictive"]

ANALYSES = {
    "Model.pymc": lambda fit: fit.model.pymc,
    "Model.prior_predictive": lambda fit: fit.model.prior_predictive(5, seed=1),
    "Model.simulate": lambda fit: fit.model.simulate(seed=1).persons,
    "Model.simulate(fit)": lambda fit: fit.model.simulate(fit, seed=1).items,
    "Fit.items": lambda fit: fit.items(),
    "Fit.population": lambda fit: fit.population(),
    "Fit.coefficients": lambda fit: fit.coefficients(),
    "Fit.criteria": lambda fit: birt.Fit(fit.model, fit.idata.copy()).criteria(),
    "Fit.save": lambda fit: save_and_load(fit, persons=True),
    "Fit.save(persons=False)": lambda fit: save_and_load(fit, persons=False),
    **{
        f"Fit.idata_with({group})": lambda fit, group=group: fit.idata_with(group, draws=4, **SEEDED)[
            group
        ].to_dataset()
        for group in IDATA_GROUPS
    },
    **{name: bind_arguments(name) for name in DEFAULT_ARGUMENT_FUNCTIONS.split()},
    **{name: partial(run_check, name) for name in PREDICTIVE_CHECKS},
    **{f"plot_{name}": partial(plot_check, name) for name in PREDICTIVE_CHECKS},
    "Fit.idata_with(unit=response)": lambda fit: fit.idata_with(
        "log_likelihood", "posterior_predictive", unit="response", draws=4, **SEEDED
    )["log_likelihood"].to_dataset(),
    "run_predictive_check": bind_arguments(
        "run_predictive_check", lambda scores: scores.mean(), "group", draws=40, **SEEDED
    ),
    "run_recovery_study": run_recovery_study,
    "abilities(wle)": bind_arguments("abilities", "wle"),
    "abilities(data=)": lambda fit: birt.abilities(fit, data=fit.data.drop(items=fit.data.item_ids[0])),
    "ability_draws": bind_arguments("ability_draws", 3, **SEEDED),
    "plausible_values": bind_arguments("plausible_values", 2, **SEEDED),
    "plausible_values(condition_on=)": bind_arguments("plausible_values", 2, "group", **SEEDED),
    "export_plausible_values": export_values,
    "class_draws": bind_arguments("class_draws", 2, **SEEDED),
    "dimension_scores": bind_arguments("dimension_scores", **QUIET),
    "select_dimension": lambda fit: birt.select_dimension(fit, "a").items(),
    "estimate_change": bind_arguments("estimate_change"),
    "estimate_growth": bind_arguments("estimate_growth"),
    "score_change": bind_arguments("score_change", **QUIET),
    "summarise_slopes": bind_arguments("summarise_slopes"),
    "compare": lambda fit: birt.compare({"first": fit, "second": fit}, **QUIET),
    "fit_many": lambda fit: birt.fit_many({"first": fit.model}, fit.method, **FIT_OPTIONS)["first"],
    "compare_invariance_levels": lambda fit: birt.compare_invariance_levels(
        fit.model, method=fit.method, **FIT_OPTIONS
    ),
    "summarise_effects": bind_arguments("summarise_effects", "item"),
    "summarise_variances": bind_arguments("summarise_variances"),
    "plot_effects": bind_arguments("plot_effects", "item"),
    "assess_model_fit": assess_model_fit,
    "plot_wright_map": plot_wright_map,
    "screen": run_screening,
    "write_report": write_report,
    "link": run_linking,
    "reporting_scale": lambda fit: birt.reporting_scale(fit).items(),
    "Bookmark": run_bookmark,
    "Bookmark(pages=score)": lambda fit: birt.Bookmark(fit, pages="score").booklet,
    "score_table(eap)": lambda fit: birt.score_table(fit, method="eap", items=select_form(fit, "*")),
    "equate_scores": lambda fit: run_score_equating(fit, "true"),
    "equate_scores(observed)": lambda fit: run_score_equating(fit, "observed"),
    "assess_cut_scores": lambda fit: birt.assess_cut_scores(fit, [3, 6], items=select_form(fit, "*")),
    "VarianceStudy": lambda fit: birt.VarianceStudy({"first": fit, "second": fit}).components(),
    "project_curves": bind_arguments("project_curves", "2PL"),
    "group_bias": lambda fit: birt.group_bias(fit, fit),
    "misspecification_bias": lambda fit: birt.misspecification_bias(fit, fit, THETA),
    "plot_class_scores": lambda fit: birt.plot_class_scores(fit, compute_sum_scores(fit)),
    "plot_difficulties": lambda fit: birt.plot_difficulties({"first": fit, "second": fit}),
    "plot_item_curves": lambda fit: birt.plot_item_curves(fit, fit.data.item_ids[0]),
    "plot_misspecification_bias": lambda fit: birt.plot_misspecification_bias(fit, fit, theta=THETA),
    "plot_model_residuals": lambda fit: birt.plot_model_residuals({"first": fit}),
    "plot_optimal_weights": bind_arguments("plot_optimal_weights", "q1"),
    "plot_variance_profiles": lambda fit: birt.plot_variance_profiles(
        birt.VarianceStudy({"first": {"math": fit, "reading": fit}})
    ),
    "plot_projection": bind_arguments("plot_projection", ["2PL"], "q1"),
}
