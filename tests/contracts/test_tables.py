"""Schemas of the tables that come from data or from several fits, against recorded/tables.json."""

import numpy as np
import pytest

import bayesirt as birt
from tests.contracts.models import (
    ANCHORS,
    FIT_OPTIONS,
    PERSON_COUNT,
    fit_model,
    ignore_fit_warnings,
    simulate_responses,
)
from tests.contracts.records import describe_schema, read_record
from tests.data.test_distractors import read_choices, simulate_choices


def collect_tables(result, names):
    """Read each attribute in `names`, and call those that are methods."""
    attributes = {name: getattr(result, name) for name in names.split()}
    return {name: value() if callable(value) else value for name, value in attributes.items()}


def simulate_occasions():
    return birt.stack_occasions({2020: simulate_responses(), 2024: simulate_responses(seed=2)}, "year")


def simulate_countries():
    parts = {name: simulate_responses(seed=seed) for seed, name in enumerate("ABCD")}
    return birt.Responses.concat(parts, "country")


def build_data_tables():
    data = simulate_occasions()
    return collect_tables(data, "describe to_wide items persons") | {
        "common_items": data.common_items("year"),
        "population_table": birt.population_table(data, "year", "group"),
        "comparable_persons": birt.comparable_persons(data, "year", "group"),
        "item_pool": birt.item_pool(simulate_countries()),
        "joint_ml": birt.joint_ml(simulate_responses(), seed=1).items(),
        "simulate_responses": collect_tables(
            birt.simulate_responses("2PL", ANCHORS, 5, seed=1), "items persons"
        ),
        "analyse_distractors": birt.analyse_distractors(read_choices(simulate_choices())),
        "convert_item_parameters": birt.convert_item_parameters(
            ANCHORS.rename(columns={"intercept": "difficulty"}), scaling_constant=1.7
        ),
    }


def build_survey_tables():
    data = simulate_responses(survey=True)
    values = birt.plausible_values(fit_model("irt_survey"), 3, ["group", "age"], seed=1, progressbar=False)
    below_cut = data.persons["age"] < 0
    return {
        "mean": birt.estimate(data, values),
        "mean_by_group": birt.estimate(data, values, by="group"),
        "sd": birt.estimate(data, values, "sd"),
        "agreement": birt.agreement(below_cut, below_cut ^ (data.persons["weight"] < 0.8)),
    }


def build_trend_tables():
    result = birt.trend(simulate_occasions(), "year", "difference", "group", "ml", **FIT_OPTIONS)
    return collect_tables(result, "means changes sds links items")


def build_omission_tables():
    as_wrong = simulate_occasions()
    scores = as_wrong.to_wide()[as_wrong.item_ids]
    omitted = (scores == 0) & (np.arange(scores.size).reshape(scores.shape) % 7 == 0)
    as_missing = birt.Responses.from_wide(scores.mask(omitted)).with_persons(as_wrong.persons)
    result = birt.omission_sensitivity(as_wrong, as_missing, "year", method="ml", **FIT_OPTIONS)
    return collect_tables(result, "changes occasions items")


def build_scaling_tables():
    data = simulate_responses(survey=True)
    study = birt.scaling_study(data, "group", ["1PL", "2PL"], "ml", PERSON_COUNT, n_values=2, **FIT_OPTIONS)
    return collect_tables(study, "by_model criteria standard_errors uncertainty weight_sensitivity") | {
        "model_error": birt.model_error(study.by_model()),
        "model_distances": birt.model_distances(study),
    }


def build_selection_tables():
    selection = birt.select_classes(simulate_responses(), [1, 2], 19, starts=1, seed=1, progressbar=False)
    return collect_tables(selection, "table shares balance")


def build_variance_tables():
    binary = simulate_countries()
    scores = binary.to_wide()[binary.item_ids]
    data = birt.Responses.from_wide(scores.assign(q5=scores["q5"] + scores["q6"]).drop(columns="q6"))
    data = data.with_persons(binary.persons)
    domains = {"math": data.drop(items="q1"), "reading": data.drop(items="q2")}
    study = birt.variance_study(domains, partial="wrong", method="ml", **FIT_OPTIONS)
    names = (
        "across_countries components domain_correlations estimates mean_ranges ranges success_correlations"
    )
    return collect_tables(study, names) | {
        "rank_correlation": study.rank_correlation({"A": 1, "B": 2, "C": 3, "D": 4}),
        **{
            function.__name__: collect_tables(function(study), "components domain_correlations summary")
            for function in (birt.common_item_sensitivity, birt.partial_credit_sensitivity)
        },
    }


BUILDERS = {
    "data": build_data_tables,
    "survey": build_survey_tables,
    "trend": build_trend_tables,
    "omission_sensitivity": build_omission_tables,
    "scaling_study": build_scaling_tables,
    "select_classes": build_selection_tables,
    "variance_study": build_variance_tables,
}


def describe_tables(name):
    with ignore_fit_warnings():
        return describe_schema(BUILDERS[name]())


def build_record():
    return {name: describe_tables(name) for name in BUILDERS}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in ("data", "survey") else pytest.mark.slow) for name in BUILDERS],
)
def test_table_schemas_equal_the_record(name):
    assert describe_tables(name) == read_record("tables")[name]
