"""A call of every public function, for the sweep. An argument is the result of the entry of that name.

`shape`, `size`, `method` and `output_directory` are given.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit

import bayesirt as birt
from benchmarks.custom import build_custom_model
from benchmarks.workloads import (
    draw_booklet_mask,
    draw_responses,
    simulate_adaptive_test,
    simulate_logistic,
    simulate_sliders,
)

QUIET = {"seed": 1, "progressbar": False}
POLYTOMOUS_FAMILIES = ("GPCM", "GRM", "RSM", "GRSM", "sequential", "nominal")


def _simulate_booklets(rng: np.random.Generator, size: tuple[int, int], school: np.ndarray) -> pd.DataFrame:
    """Three correlated abilities that vary by school. Each pupil sees three quarters of the items."""
    n_persons, n_items = size
    ability = rng.normal(school % 4 * 0.1 + rng.normal(0, 0.4, n_persons)[school], 0.9)[:, None]
    ability = ability + rng.normal(0, 0.5, (n_persons, 3))[:, np.arange(n_items) % 3]
    logit = rng.lognormal(0.1, 0.2, n_items) * ability + rng.normal(size=n_items)
    return draw_responses(rng, 0.1 + 0.88 * expit(logit), draw_booklet_mask(rng, size, 4, 3))


def simulate_frame(shape: str, size: tuple[int, int]) -> pd.DataFrame:
    """Persons in schools of up to 25, in four countries and two years."""
    rng, n_persons = np.random.default_rng(1), size[0]
    school = np.arange(n_persons) // min(25, n_persons // 16)
    frame = {
        "booklets": lambda: _simulate_booklets(rng, size, school),
        "wide": lambda: simulate_logistic(rng, size),
        "sparse": lambda: simulate_adaptive_test(rng, *size, 20),
        "many_category": lambda: simulate_sliders(rng, size, 101),
    }[shape]()
    columns = {"school": school, "country": school % 4, "year": 2000 + school // 4 % 2}
    return frame.assign(**columns, weight=rng.uniform(1, 3, n_persons), age=rng.normal(size=n_persons))


def _sum_item_pairs(frame: pd.DataFrame) -> pd.DataFrame:
    """From the fifth on, each item plus the next."""
    scores = frame.filter(regex=r"^i\d").iloc[:, 4:]
    return frame.drop(columns=scores.columns).join(scores.iloc[:, ::2] + scores.iloc[:, 1::2].to_numpy())


def _build_long_frame(frame: pd.DataFrame) -> pd.DataFrame:
    scores = frame.filter(regex=r"^i\d")
    person, item = np.nonzero(scores.notna())
    return pd.DataFrame({"id": person, "item": scores.columns[item], "resp": scores.to_numpy()[person, item]})


def _simulate_panel(long: pd.DataFrame) -> birt.Responses:
    """The persons and items of `long` on three occasions, with linear growth."""
    rng, item, max_score = np.random.default_rng(1), pd.factorize(long["item"])[0], long["resp"].max()
    initial, rate = rng.normal([[0], [0.3]], [[0.9], [0.3]], (2, long["id"].max() + 1))
    difficulty, occasions = rng.normal(0, 1 / max_score, item.max() + 1), {}
    for k in range(3):
        logit = 1.2 * (rng.normal(initial + k * rate, 0.4)[long["id"]] - difficulty[item])
        scores = np.floor((max_score + 1) * expit(rng.logistic(logit) / 2))
        occasions[k] = birt.Responses.from_long(
            long.assign(resp=scores), "id", "item", "resp", max_score=max_score
        )
    return birt.Responses.concat(occasions, "occasion")


def _write_csv(frame: pd.DataFrame, path: Path) -> Path:
    frame.to_csv(path, index=False)
    return path


def _build_item_responses(data: birt.Responses) -> pt.TensorVariable:
    with pm.Model() as model:
        birt.ItemResponses("x", data, "Rasch", intercept=pm.Normal("intercept", shape=data.n_items))
    return model.logp()


def _build_pymc_model(data: birt.Responses) -> pm.Model:
    nodes = np.linspace(-5, 5, 32)
    with pm.Model() as model:
        easiness = pm.Normal("easiness", shape=data.n_items)
        birt.marginal_likelihood("x", data, logit=nodes + easiness[:, None], log_weights=-(nodes**2) / 2)
    return model


#: What the calls need, and is not timed.
INPUTS: dict[str, Callable[..., Any]] = {
    "frame": simulate_frame,
    "options": lambda method: (
        {"method": method, **QUIET} | ({"draws": 100, "chains": 2} if method == "nuts" else {})
    ),
    "csv": lambda frame, output_directory: _write_csv(frame, output_directory / "wide.csv"),
    "long": _build_long_frame,
    "family": lambda shape: "GRM" if shape == "many_category" else "2PL",
    "placements": lambda: pd.DataFrame({"panelist": [1, 2, 3], "round": 1, "page": [3, 4, 6]}),
    "long_csv": lambda long, output_directory: _write_csv(long, output_directory / "long.csv"),
    "survey": lambda: birt.Survey(weight="weight", cluster="school", stratum="country"),
    "weighted": lambda data, survey: data.with_survey(survey),
    "summed": lambda shape, frame, data: (
        birt.Responses.from_wide(_sum_item_pairs(frame), "i*") if shape in ("booklets", "wide") else data
    ),
    "keyed": lambda frame: birt.Responses.from_wide(frame, "i*", key={"i*": 1}),
    "omitting": lambda frame: frame.assign(i1=frame["i1"].mask((frame["i1"] == 0) & (frame["age"] > 1), 9)),
    "parameters": lambda fit: fit.items()[["slope", "difficulty"]],
    "panel": _simulate_panel,
    "thirds": lambda data: {k: list(data.item_ids[k::3]) for k in range(3)},
    "years": lambda data, options: [
        birt.IRT(part, "Rasch").fit(**options) for part in data.split("year").values()
    ],
    "curves": lambda fit: birt.Curves.of(
        "3PL", slope=fit.point["slope"], intercept=fit.point["intercept"], guessing=0.2
    ),
    "working": lambda fit: birt.Curves.of("2PL", slope=fit.point["slope"], intercept=fit.point["intercept"]),
    "cut": lambda cuts: cuts.iloc[0],
}

#: By the name of the result: the public name and any variant, and the call.
CALLS: dict[str, tuple[str, Callable[..., Any]]] = {
    "data": ("Responses.from_wide", lambda frame: birt.Responses.from_wide(frame, "i*")),
    "fit": (
        "IRT groups",
        lambda data, family, options: birt.IRT(data, family, groups="country").fit(**options),
    ),
    "rasch": ("IRT Rasch", lambda data, options: birt.IRT(data, "Rasch").fit(**options)),
    "crossed": ("Crossed", lambda data, options: birt.Crossed(data, "school").fit(**options)),
    "mixture": ("MixtureRasch", lambda data, options: birt.MixtureRasch(data, 3).fit(**options)),
    "factors": (
        "Multidimensional correlated",
        lambda data, thirds, family, options: birt.Multidimensional(data, thirds, family=family).fit(
            **options
        ),
    ),
    "bifactor": (
        "Multidimensional bifactor",
        lambda data, thirds, family, options: birt.Multidimensional(
            data, thirds, "bifactor", family=family
        ).fit(**options),
    ),
    "saved": (
        "Fit.save",
        lambda fit, output_directory: (fit.save(output_directory / "fit.nc"), output_directory / "fit.nc")[1],
    ),
    "values": ("plausible_values", lambda fit: birt.plausible_values(fit, **QUIET)),
    "surveyed": (
        "IRT survey",
        lambda weighted, family, options: birt.IRT(weighted, family, groups="country").fit(**options),
    ),
    "survey_values": ("plausible_values survey", lambda surveyed: birt.plausible_values(surveyed, **QUIET)),
    "wle": ("abilities wle", lambda fit: birt.abilities(fit, "wle")),
    "items": ("item_fit", lambda fit: birt.item_fit(fit, **QUIET)),
    "persons": ("person_fit", lambda fit: birt.person_fit(fit, **QUIET)),
    "pairs": ("q3", lambda fit: birt.q3(fit, **QUIET)),
    "cells": ("residuals bivariate", lambda fit: birt.residuals(fit, kind="bivariate", **QUIET)),
    "gaps": ("dif", lambda fit: birt.dif(fit, "country", **QUIET)),
    "scores": ("score_distribution", lambda fit: birt.score_distribution(fit, **QUIET)),
    "odds": ("odds_ratios", lambda fit: birt.odds_ratios(fit, **QUIET)),
    "screening": ("screen", lambda data, options: birt.screen(birt.IRT(data, "Rasch"), **options)),
    "scaling": (
        "scaling_study",
        lambda weighted, options: birt.scaling_study(weighted, "country", ["1PL", "2PL", "3PL"], **options),
    ),
    "variances": (
        "variance_study",
        lambda data, summed, options: birt.variance_study(
            {"a": data, "b": summed}, partial="wrong", **options
        ),
    ),
    "selection": (
        "select_classes",
        lambda data, method: birt.select_classes(data, range(1, 5), 19, method=method, **QUIET),
    ),
    "bookmark": ("Bookmark", lambda rasch: birt.Bookmark(rasch)),
    "score_pages": ("Bookmark score", lambda fit: birt.Bookmark(fit, pages="score")),
    "cuts": ("Bookmark.cuts", lambda bookmark, placements: bookmark.cuts(placements)),
    "low": ("Bookmark.low", lambda bookmark, cut: bookmark.low(cut)),
    "modal": ("classify", lambda mixture: birt.classify(mixture)),
    "link": ("link mean", lambda years: birt.link(*years, **QUIET)),
    "trend": ("trend", lambda weighted, options: birt.trend(weighted, "year", by="country", **options)),
    "multilevel": (
        "IRT multilevel",
        lambda data, family, options: birt.IRT(data, family, formula="ability ~ year + (1 | school)").fit(
            **options
        ),
    ),
    "sensitivity": ("common_item_sensitivity", lambda variances: birt.common_item_sensitivity(variances)),
    "growth": (
        "Longitudinal",
        lambda panel, family, options: birt.Longitudinal(panel, family, growth="linear").fit(**options),
    ),
    "recovery": (
        "run_recovery_study",
        lambda rasch, options: birt.run_recovery_study(rasch.model, rasch, 4, **options),
    ),
}
_OTHERS: dict[str, Callable[..., Any]] = {
    **{
        name: lambda growth, name=name: getattr(birt, name)(growth)
        for name in ("estimate_change", "estimate_growth")
    },
    "score_change": lambda growth: birt.score_change(growth, progressbar=False),
    "select_dimension": lambda factors: birt.select_dimension(factors, 0),
    "summarise_slopes": lambda factors: birt.summarise_slopes(factors),
    "summarise_effects": lambda multilevel: birt.summarise_effects(multilevel, "school"),
    "summarise_variances": lambda multilevel: birt.summarise_variances(multilevel),
    "plot_effects": lambda multilevel: birt.plot_effects(multilevel, "school"),
    "plot_recovery": lambda recovery: birt.plot_recovery(recovery, "intercept"),
    "compare_invariance_levels": lambda fit, options: birt.compare_invariance_levels(fit.model, **options),
    "run_predictive_check": lambda fit: birt.run_predictive_check(fit, lambda x: x.mean(), **QUIET),
    "simulate_responses": lambda parameters, size: birt.simulate_responses(
        "2PL", parameters, size[0], seed=1
    ),
    "convert_item_parameters": lambda parameters: birt.convert_item_parameters(
        parameters, scaling_constant=1
    ),
    "Responses.from_long": lambda long: birt.Responses.from_long(long, "id", "item", "resp"),
    "Responses.describe": lambda data: data.describe(),
    "analyse_distractors": lambda keyed: birt.analyse_distractors(keyed),
    "assess_model_fit": lambda fit: birt.assess_model_fit(fit),
    "Responses.split": lambda data: data.split("country"),
    "Responses.concat": lambda data: birt.Responses.concat({"a": data, "b": data}, "part"),
    "Responses.select": lambda data: data.select(items=data.item_ids[::2]),
    "Responses.drop": lambda data: data.drop(persons=data.person_ids[::2]),
    "Responses.common_items": lambda data: data.common_items("country"),
    "Responses.dichotomise": lambda summed: summed.dichotomise(),
    "Responses.to_wide": lambda data: data.to_wide(),
    "read_responses": lambda csv: birt.read_responses(csv, "i*"),
    "read_irw": lambda long_csv: birt.read_irw(long_csv),
    **{
        f"IRT {name}": lambda data, summed, options, name=name: birt.IRT(
            summed if name in POLYTOMOUS_FAMILIES else data, name
        ).fit(**options)
        for name in (*birt.FAMILIES, *POLYTOMOUS_FAMILIES)
    },
    "IRT predictors": lambda data, family, options: birt.IRT(data, family, predictors="age").fit(**options),
    "IRT anchors": lambda data, rasch, options: birt.IRT(data, anchors=rasch).fit(**options),
    "IRT spline": lambda data, family, options: birt.IRT(data, family, distribution="spline").fit(**options),
    "IRT random items": lambda data, options: birt.IRT(data, "Rasch", formula="difficulty ~ (1 | item)").fit(
        **options
    ),
    "IRT free_by_group": lambda data, options: birt.IRT(
        data, "Rasch", groups="year", free_by_group={"difficulty": data.item_ids[::10]}
    ).fit(**options),
    "Multidimensional testlet": lambda data, thirds, family, options: birt.Multidimensional(
        data, thirds, "testlet", family=family
    ).fit(**options),
    "IRT.simulate": lambda fit: fit.model.simulate(fit, seed=1),
    "IRT.prior_predictive": lambda fit: fit.model.prior_predictive(20, seed=1),
    "LatentClass": lambda data, options: birt.LatentClass(data, 3).fit(**options),
    "UnconstrainedMixtureRasch": lambda data, options: birt.UnconstrainedMixtureRasch(data, 2).fit(**options),
    "marginal_likelihood": _build_pymc_model,
    "ItemResponses": _build_item_responses,
    "CustomModel": lambda data, options: build_custom_model(data).fit(**options),
    "fit_many": lambda data, family, options: birt.fit_many(
        {k: birt.IRT(part, family) for k, part in data.split("country").items()}, **options
    ),
    **{
        f"Fit.{name}": lambda fit, name=name: getattr(fit, name)()
        for name in ("items", "population", "criteria")
    },
    "Fit.coefficients": lambda multilevel: multilevel.coefficients(),
    **{
        f"Fit.idata_with {unit}": lambda fit, unit=unit: fit.idata_with(
            "log_likelihood", "posterior_predictive", unit=unit, draws=20, **QUIET
        )
        for unit in ("person", "response")
    },
    "write_csv": lambda data, output_directory: birt.write_csv(
        data.persons, output_directory / "persons.csv"
    ),
    "write_report": lambda fit, output_directory: birt.write_report(
        fit, output_directory / "report.html", progressbar=False
    ),
    "load": lambda saved: birt.load(saved),
    "compare": lambda fit, rasch: birt.compare({"2PL": fit, "Rasch": rasch}, progressbar=False),
    **{
        f"abilities {estimator}": lambda fit, estimator=estimator: birt.abilities(fit, estimator)
        for estimator in ("eap", "ml")
    },
    "ability_draws": lambda fit: birt.ability_draws(fit, **QUIET),
    "plausible_values conditioned": lambda fit: birt.plausible_values(
        fit, condition_on=["age", "year"], **QUIET
    ),
    "estimate": lambda weighted, survey_values: birt.estimate(weighted, survey_values, "mean", by="country"),
    "estimate variance_share": lambda weighted, survey_values: birt.estimate(
        weighted, survey_values, "variance_share", cluster="country"
    ),
    "export_plausible_values": lambda weighted, survey_values, output_directory: birt.export_plausible_values(
        survey_values, weighted, output_directory / "values.sav"
    ),
    "estimate p90": lambda weighted, survey_values: birt.estimate(
        weighted, survey_values, "p90", by="country"
    ),
    "information": lambda fit: birt.information(fit),
    "reliability": lambda fit: birt.reliability(fit),
    "score_table": lambda rasch: birt.score_table(rasch),
    "score_table eap": lambda fit: birt.score_table(fit, method="eap"),
    **{
        f"equate_scores {equating}": lambda fit, equating=equating: birt.equate_scores(
            fit, fit.data.item_ids[::2], fit.data.item_ids[1::2], equating
        )
        for equating in ("true", "observed")
    },
    "assess_cut_scores": lambda fit: birt.assess_cut_scores(fit, fit.data.n_items // 2),
    "item_curves": lambda fit: birt.item_curves(fit),
    "empirical_curves": lambda fit: birt.empirical_curves(fit),
    "residuals": lambda fit: birt.residuals(fit, **QUIET),
    "dimension_correlations": lambda factors: birt.dimension_correlations(factors),
    "dimension_scores": lambda factors: birt.dimension_scores(factors, progressbar=False),
    "dimension_table": lambda factors: birt.dimension_table(factors),
    "general_share": lambda bifactor: birt.general_share(bifactor),
    "ScalingStudy.uncertainty": lambda scaling: scaling.uncertainty("p10"),
    **{
        f"ScalingStudy.{name}": lambda scaling, name=name: getattr(scaling, name)()
        for name in ("by_model", "criteria", "standard_errors", "weight_sensitivity")
    },
    "model_distances": lambda scaling: birt.model_distances(scaling),
    "model_error": lambda scaling: birt.model_error(scaling.by_model("mean"), "uniform"),
    "project_curves": lambda curves: birt.project_curves(curves, "2PL"),
    "optimal_weights": lambda curves: birt.optimal_weights(curves),
    "misspecification_bias": lambda curves, working: birt.misspecification_bias(curves, working),
    "group_bias": lambda curves, working: birt.group_bias(curves, working),
    **{
        name: lambda crossed, name=name: getattr(birt, name)(crossed)
        for name in (
            "variance_components",
            "variance_draws",
            "success_probability",
            "item_effects",
            "school_effects",
        )
    },
    "item_pool": lambda data: birt.item_pool(data),
    "VarianceSensitivity.summary": lambda sensitivity: sensitivity.summary(),
    **{
        f"VarianceStudy.{name}": lambda variances, name=name: getattr(variances, name)()
        for name in (
            "components",
            "across_countries",
            "ranges",
            "mean_ranges",
            "domain_correlations",
            "success_correlations",
        )
    },
    "partial_credit_sensitivity": lambda variances: birt.partial_credit_sensitivity(variances),
    "classes": lambda mixture: birt.classes(mixture),
    "class_profiles": lambda mixture: birt.class_profiles(mixture),
    "class_draws": lambda mixture: birt.class_draws(mixture, **QUIET),
    "Bookmark.accuracy": lambda bookmark, cut: bookmark.accuracy(cut, seed=1),
    "Bookmark.cuts score": lambda score_pages, placements: score_pages.cuts(placements),
    "Bookmark.impact": lambda bookmark: bookmark.impact(),
    "Bookmark.below": lambda bookmark, cut: bookmark.below(cut),
    "Bookmark.low_draws": lambda bookmark, cut: bookmark.low_draws(cut, **QUIET),
    "Link.summary": lambda link: link.summary(),
    "Link.items": lambda link: link.items(),
    "Trend.items": lambda trend: trend.items(),
    "agreement": lambda modal, low: birt.agreement(modal["modal"] == 1, low),
    "link stocking-lord": lambda years: birt.link(*years, "stocking-lord", **QUIET),
    "joint_ml": lambda data: birt.joint_ml(data, seed=1),
    "reporting_scale": lambda rasch: birt.reporting_scale(rasch).items(),
    "stack_occasions": lambda data: birt.stack_occasions(data.split("country"), "occasion"),
    "population_table": lambda weighted: birt.population_table(weighted, "year", "country"),
    "comparable_persons": lambda weighted: birt.comparable_persons(weighted, "year", "country"),
    "omission_sensitivity": lambda omitting, options: birt.omission_sensitivity(
        *(birt.Responses.from_wide(omitting, "i*", **{treatment: 9}) for treatment in ("wrong", "missing")),
        "year",
        **options,
    ),
    "plot_changes": lambda trend: birt.plot_changes(trend),
    "plot_class_criteria": lambda selection: birt.plot_class_criteria(selection),
    "plot_class_profiles": lambda mixture: birt.plot_class_profiles(mixture),
    "plot_class_scores": lambda mixture, wle: birt.plot_class_scores(mixture, wle["ability"]),
    "plot_crossed_design": lambda data: birt.plot_crossed_design(data, "school"),
    "plot_dif": lambda gaps: birt.plot_dif(gaps),
    "plot_difficulties": lambda rasch, mixture: birt.plot_difficulties({"a": rasch, "b": mixture}),
    "plot_dimensions": lambda factors: birt.plot_dimensions(factors),
    "plot_distractors": lambda keyed: birt.plot_distractors(keyed, keyed.item_ids[:12]),
    "plot_group_means": lambda trend: birt.plot_group_means(trend),
    "plot_information": lambda fit: birt.plot_information(fit),
    "plot_item_curves": lambda fit: birt.plot_item_curves(fit, fit.data.item_ids[:12]),
    "plot_item_curves all": lambda fit: birt.plot_item_curves(fit),
    "plot_distractors all": lambda keyed: birt.plot_distractors(keyed),
    "plot_item_fit": lambda items: birt.plot_item_fit(items),
    "plot_link": lambda link: birt.plot_link(link),
    "plot_misspecification_bias": lambda curves, working: birt.plot_misspecification_bias(curves, working),
    "plot_model_dendrogram": lambda scaling: birt.plot_model_dendrogram(scaling),
    "plot_model_error": lambda scaling: birt.plot_model_error(scaling),
    "plot_model_residuals": lambda rasch, mixture: birt.plot_model_residuals({"a": rasch, "b": mixture}),
    "plot_odds_ratios": lambda odds: birt.plot_odds_ratios(odds),
    "plot_optimal_weights": lambda curves: birt.plot_optimal_weights(curves),
    "plot_person_fit": lambda persons: birt.plot_person_fit(persons),
    "plot_projection": lambda: birt.plot_projection(
        birt.Curves.of("3PL", slope=1, intercept=0, guessing=0.2)
    ),
    "plot_q3": lambda pairs: birt.plot_q3(pairs),
    "plot_residuals": lambda cells: birt.plot_residuals(cells),
    "plot_score_distribution": lambda scores: birt.plot_score_distribution(scores),
    "plot_screening": lambda screening: birt.plot_screening(screening),
    "plot_success_probability": lambda variances: birt.plot_success_probability(variances),
    "plot_trend": lambda trend: birt.plot_trend(trend),
    "plot_variance_components": lambda variances: birt.plot_variance_components(variances, "a"),
    "plot_variance_profiles": lambda variances: birt.plot_variance_profiles(variances),
    "plot_wright_map": lambda fit: birt.plot_wright_map(fit),
}
CALLS |= {label: (label, call) for label, call in _OTHERS.items()}
