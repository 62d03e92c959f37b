from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from tests.support import create_responses, get_cached_fit, load_dataset
from tests.variance.support import (
    FIT_OPTIONS,
    simulate_countries_frame,
    simulate_school_data,
    simulate_school_frame,
)


def test_pupil_in_two_schools_raises():
    long = simulate_school_frame(1).drop(columns="theta").reset_index().melt(["index", "school"])
    long.loc[7, "school"] = 21
    columns = {"person": "index", "item": "variable", "score": "value"}
    with pytest.warns(birt.FitWarning, match="'school' is not a person column"):
        data = birt.Responses.from_long(long, **columns)
    with pytest.raises(birt.DataError, match=r"two schools.*keep='school'"):
        birt.Crossed(data, "school")
    with pytest.raises(birt.DataError, match=r"school.*7|7.*school"):
        birt.Responses.from_long(long, **columns, keep="school")


@pytest.mark.parametrize(
    ("school", "message"),
    [
        (lambda frame: frame["school"].where(frame.index != 17), r"17"),
        (lambda frame: "only", r"one school, 'only'.*school=None"),
        (lambda frame: frame.index, r"single pupil.*school=None"),
    ],
)
def test_degenerate_school_column_raises(school, message):
    with pytest.raises(birt.DataError, match=message):
        birt.Crossed(create_responses(simulate_school_frame(1).assign(school=school)), "school")


def test_partial_credit_requires_explicit_recoding():
    frame = simulate_countries_frame(1).assign(q3=lambda frame: frame["q3"] + frame["q4"])
    with pytest.raises(birt.DataError, match=r"'q3' give partial credit.*dichotomise"):
        birt.Crossed(create_responses(frame), ["country", "school"])
    with pytest.raises(birt.DataError, match='partial="wrong"'):
        birt.variance_study(create_responses(frame))


def test_repeated_school_labels_stay_distinct_across_countries():
    data = create_responses(simulate_countries_frame(1))
    with pytest.raises(birt.DataError, match=r"school=\['country', 'school'\]"):
        birt.Crossed(data, "school")
    assert len(birt.school_effects(birt.Crossed(data, ["country", "school"]).fit("ml", **FIT_OPTIONS))) == 80


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scores: scores.where(np.arange(12) == scores.index.to_numpy()[:, None] % 12), "one item"),
        (lambda scores: scores * 0 + 1, "Every response is 1"),
    ],
)
def test_degenerate_responses_raise(change, message):
    frame = simulate_school_frame(1)
    frame = change(frame.filter(like="q")).join(frame["school"])
    with pytest.raises(birt.DataError, match=message):
        birt.Crossed(create_responses(frame), "school").fit("ml")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed": {"sd_scool": 1}}, "sd_school"),
        ({"fixed": {"sd_pupil": 0}}, "above zero"),
        ({"fixed": {"sd_item": -1}}, "zero or more"),
        ({"priors": {"slope": birt.Prior("Normal", mu=0, sigma=1)}}, "does not have"),
        ({"priors": {"sd_item": birt.Prior("Normal", mu=0, sigma=1)}}, "sd_item"),
        ({"grid": 41}, "birt.Grid"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(birt.ModelError, match=message):
        birt.Crossed(simulate_school_data(1), "school", **options)


def test_layout_without_schools_cannot_be_fitted():
    data = simulate_school_data(1)
    layout = replace(birt.Crossed(data, "school").layout, groups=[])
    with pytest.raises(birt.ModelError, match="`layout` has no schools"):
        birt.Crossed(data, "school", layout=layout).fit("ml")


def test_predictor_name_shared_by_persons_and_items_raises():
    data = load_dataset("pisa_math")
    data = data.with_items(pd.DataFrame({"hisei": np.arange(11.0)}, data.item_ids))
    with pytest.raises(birt.ModelError, match="'hisei' names a predictor of both"):
        birt.Crossed(data, "school", predictors="hisei", item_predictors="hisei")


def test_fits_without_variance_components_raise():
    with pytest.raises(birt.ModelError, match=r"birt\.Crossed"):
        birt.variance_components(get_cached_fit("lsat", "Rasch"))
    with pytest.raises(birt.ModelError, match="no fits"):
        birt.variance_components({})


def test_design_plot_rejects_school_labels_repeated_across_countries():
    with pytest.raises(birt.DataError, match="different schools would be merged"):
        birt.plot_crossed_design(create_responses(simulate_countries_frame(0)), "school")
